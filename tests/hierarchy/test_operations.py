"""Every operation against NumPy at zero, infinity and below zero: compiled, folded, simplified and differentiated."""

import itertools
import operator

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

import hbcore as hb
from hbcore.hierarchy import calculus, ops
from hbcore.hierarchy.expression import FUNCTIONS
from hbcore.hierarchy.tape import Function
from tests.oracles.calibration import assert_means

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's own, at these arguments
EDGES = np.array([-np.inf, -3, -2, -1.5, -1, -0.5, -1e-20, 0, 1e-20, 0.5, 1, 1.5, 2, 3, np.inf, np.nan])
UFUNCS = {
    name: getattr(np, name, None) or getattr(special, name)
    for name in FUNCTIONS
    if name != "matmul" and not name.startswith("logical")
}
UNARY, BINARY = ([f for f in UFUNCS.values() if f.nin == count] for count in (1, 2))


def as_ratio(values):
    """Nodes are finite, so an infinity or NaN is the ratio of two."""
    return np.where(np.isfinite(values), values, np.sign(np.nan_to_num(values))), 1.0 * np.isfinite(values)


def evaluations(function, arguments, positive=False):
    """The function as it is recorded and as it is in a density; each on the tape, and folded into a constant."""
    h, inputs, operands = hb.Hierarchy(), {}, []
    for k, values in enumerate(arguments):
        prior = hb.Exponential(1) if positive else hb.Normal()
        top, bottom = (h.add(f"{name}{k}", prior, size=values.shape) for name in "tb")
        inputs[top.op], inputs[bottom.op] = map(np.ravel, as_ratio(values))
        operands.append(top if np.isfinite(values).all() else top / bottom)
    stated = h.define("f", function(*operands))
    fold = calculus.Substitution({variable: ops.constant(values) for variable, values in inputs.items()})
    for is_recorded, op in [(True, h._quantities()["f"].op), (False, stated.op)]:
        yield is_recorded, Function(list(inputs), [op])(np.concatenate(list(inputs.values()))[None])[0]
        yield is_recorded, Function([], [fold(op)])(np.empty((1, 0)))[0]


def assert_as_numpy(function, *arguments, positive=False, usable=True):
    want = np.ravel(function(*arguments)).astype(float)
    for _, got in evaluations(function, arguments, positive):
        assert_allclose(got[usable], want[usable], rtol=1e-12, atol=1e-13)


@pytest.mark.parametrize("name", UFUNCS)
@pytest.mark.parametrize("positive", [False, True])
def test_each_function_at_every_edge(name, positive):
    edges = EDGES[~(EDGES < 0)] if positive else EDGES
    for values in (edges, edges[np.isfinite(edges)]):
        assert_as_numpy(UFUNCS[name], *np.meshgrid(*[values] * UFUNCS[name].nin), positive=positive)


@pytest.mark.parametrize("function", BINARY)
def test_each_function_with_data_on_either_side(function):
    data = EDGES[:-1]
    nodes = np.repeat(EDGES[:, None], len(data), axis=1)
    for fixed, swap in itertools.product([data, *data], [False, True]):

        def partly(x, fixed=fixed, swap=swap):
            return function(fixed, x) if swap else function(x, fixed)

        want = partly(nodes).ravel().astype(float)
        # For the exponent 0.5 NumPy takes either sqrt or pow, which differ at minus infinity.
        usable = ~((function is np.power) & np.isneginf(nodes) & (fixed == 0.5)).ravel()
        for is_recorded, got in evaluations(partly, [nodes]):
            switched_off = np.isnan(want) & (got == 0) & (function in (np.multiply, np.divide)) & (not is_recorded)
            assert_allclose(got[usable & ~switched_off], want[usable & ~switched_off], rtol=1e-12, atol=1e-13)


POWERS = [lambda x, p=p: x**p for p in (-2, -1, -0.5, 1 / 3, 1.5, 2, 3)]


@pytest.mark.parametrize("positive", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_simplified_compositions(positive):
    x = np.array([0, 0.5, 1, 2, np.inf, np.nan, *([] if positive else [-0.5, -1, -2, -np.inf])])
    arithmetic = [f for f in UNARY if f is not special.gammaln] + POWERS
    for outer, inner in itertools.product(arithmetic, repeat=2):
        usable = ~np.signbit(inner(x)) | (inner(x) != 0)  # a density does not keep the sign of a zero
        usable &= (inner(x) != 0) | (inner is not special.logit)
        assert_as_numpy(lambda x, f=outer, g=inner: f(g(x)), x, positive=positive, usable=usable)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: np.log(a * b),
        lambda a, b: np.log(a**b),
        lambda a, b: (a * b).sum(axis=1),
        lambda a, b: (a - b).mean(axis=1),
        lambda a, b: a[:, :1] @ b[:1],
        lambda a, b: np.where(a > b, np.log(a), np.sqrt(b)),
        lambda a, b: np.where(np.array([True, False]), a, b).sum(axis=1),
        lambda a, b: np.stack([a, b])[:, ::-1].T,
    ],
)
def test_sums_products_and_choices(function):
    a, b = np.random.default_rng(0).choice([-np.inf, -2, 0, 1, 3, np.inf], (2, 300, 2))
    assert_as_numpy(function, a, b)
    assert_as_numpy(function, abs(a), abs(b), positive=True)


def test_a_zero_in_data_or_a_count_switches_a_term_of_a_density_off():
    h, y = hb.Hierarchy(), np.array([0.0, 2.0])
    rate, on = h.add("rate", hb.Flat(), size=2), h.add("on", hb.Bernoulli(0.5))
    h.observe("y", hb.Likelihood(y * hb.log(rate) + (on * rate[1]) * hb.log(rate[0])), y)
    assert h.log_joint(rate=[0, 3], on=0) == pytest.approx(2 * np.log(3) + np.log(0.5))


def test_an_underflow_does_not_switch_off_an_overflow():
    h = hb.Hierarchy()
    a, b = h.add("a", hb.Flat()), h.add("b", hb.Flat())
    h.observe("y", hb.Likelihood(-2 * hb.exp(a) * hb.exp(b)), 0.0)
    assert h.log_joint(a=-800, b=900) == -np.inf


def test_whole_powers_of_counts_are_exact():
    h = hb.Hierarchy()
    n = h.add("n", hb.Binomial(30, 0.5))
    h.observe("y", hb.Bernoulli(3**n == 3**7), 1)
    assert h.log_evidence().value == pytest.approx(stats.binom.logpmf(7, 30, 0.5))


ZEROS = np.array([0.0, 0, 1, 2, 0.5, 3])


@pytest.mark.parametrize(
    "function",
    [
        *(lambda a, b, f=f: f(a * ZEROS[2:] + b) for f in (np.tanh, special.gammaln, abs)),
        lambda a, b: np.logaddexp(a, np.log(ZEROS * b**2)),
        lambda a, b: np.logaddexp(np.log(ZEROS * b**2), a),
        lambda a, b: np.logaddexp(np.logaddexp(np.log(ZEROS * a), np.log(ZEROS * -b)), b),
        lambda a, b: np.exp(np.log(ZEROS) * a + b),
        lambda a, b: ZEROS**a * b,
        lambda a, b: (a * ZEROS) ** -b,
        lambda a, b: (b * ZEROS) ** np.arange(6),
        lambda a, b: np.sqrt(a * ZEROS) + b,
        lambda a, b: abs(np.stack([a, b])[:, None] - np.stack([a, b])) ** a,
        lambda a, b: np.where(ZEROS > 0, np.log(a * ZEROS), b),
        lambda a, b: np.where(b > 0, np.sqrt(b), a),
        lambda a, b: np.log(special.expit(a / ZEROS)) + special.expit(b / ZEROS),
        lambda a, b: np.tanh(a / ZEROS) + 1 / (1 + np.exp(-5000 * b)),
    ],
)
def test_gradients_are_right_wherever_the_value_is_smooth(function):
    h, at = hb.Hierarchy(), np.array([0.7, -1.3])
    x = h.add("x", hb.Normal(), size=2)
    total = function(x[0], x[1]).sum().op
    got = Function([x.op], [total, calculus.gradients(total, {x.op})[x.op]])(at[None])[0]
    slopes = [np.sum(function(*at + step) - function(*at - step)) / 2e-6 for step in 1e-6 * np.eye(2)]
    assert_allclose(got, [function(*at).sum(), *slopes], rtol=1e-6, atol=1e-8, equal_nan=False)


def mean_by_quadrature(density, *limits, **options):
    return operator.truediv(*(integrate.quad(lambda x, p=p: x**p * density(x), *limits, **options)[0] for p in (1, 0)))


def test_a_mixture_with_a_component_of_zero_density():
    y, h = np.array([0.3, 1.1, 2.2, 3.4]), hb.Hierarchy()
    top = h.add("top", hb.Uniform(1, 6))
    h.observe("y", hb.Likelihood(np.logaddexp(-y, hb.where(y < top, -hb.log(top), -np.inf))), y)
    exact = mean_by_quadrature(lambda k: np.prod(np.exp(-y) + (y < k) / k), 1, 6, points=y[1:])
    assert_means(h.sample(rng=1), {"top": exact})


def test_a_negative_base_to_the_power_of_a_count():
    h, n = hb.Hierarchy(), np.arange(5)
    h.observe("y", hb.Normal(h.add("base", hb.Normal()) ** h.add("n", hb.Binomial(4, 0.5)), 0.7), -0.6)
    exact = mean_by_quadrature(
        lambda x: stats.norm.pdf(x) * stats.norm.pdf(-0.6, x**n, 0.7) @ stats.binom.pmf(n, 4, 0.5), -8, 8
    )
    assert_means(h.sample(rng=1), {"base": exact})


def test_infinite_slopes_that_cancel_do_not_stop_the_chain():
    h = hb.Hierarchy()
    x = h.add("x", hb.Normal(), size=12)
    h.observe("y", hb.Normal(x + hb.sqrt(x - x), 1), np.ones(12))
    assert_means(h.sample(rng=1), {"x": np.full(12, 0.5)})


COMPOSED = [
    *(np.positive, np.reciprocal, np.exp2, special.log_expit, np.arccosh, np.var, np.trace, np.flip, np.ones_like),
    lambda x: np.std(+x, axis=1, ddof=1),
    lambda x: np.repeat(x, [1, 2], axis=0),
    lambda x: np.tile(x, 2),
    lambda x: np.roll(x, 1, 1),
    lambda x: np.append(x, 1),
    lambda x: np.append(x, x, axis=1),
    lambda x: np.hstack([0, x[0], 1]),
    lambda x: np.hstack([x, x]),
    lambda x: np.vstack([x, x[0]]),
    lambda x: np.column_stack([x, x[:, 0]]),
]


@pytest.mark.parametrize("function", COMPOSED)
def test_functions_that_are_composed_of_others(function):
    h, values = hb.Hierarchy(), np.array([[0, 1, -2], [1e-3, 1.5, 40]])
    h.define("f", hb.constant(function(h.add("x", hb.Normal(), size=(2, 3)))))
    with np.errstate(all="ignore"):
        assert_allclose(h.given(x=values).prior_predictive(1)["f"][0], function(values), rtol=1e-12, strict=True)
