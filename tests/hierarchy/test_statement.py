"""Distributions, expressions and their derivatives against NumPy and SciPy; and what is refused."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import hbcore as hb
from hbcore._native.hierarchy.vector_math import Code, apply
from hbcore.hierarchy.reduction import Reduction
from hbcore.hierarchy.sampling import Setup

K = np.array([[2, 0.5], [0.5, 1]])
DISTRIBUTIONS = [  # functions of a positive number
    lambda a: hb.Normal(a, 2 * a),
    lambda a: hb.StudentT(3 * a, a, a),
    lambda a: hb.Cauchy(a, a),
    lambda a: hb.Laplace(a, a),
    lambda a: hb.HalfNormal(a),
    lambda a: hb.HalfCauchy(a),
    lambda a: hb.HalfStudentT(3 * a, a),
    lambda a: hb.LogNormal(a, a),
    lambda a: hb.Exponential(a),
    lambda a: hb.Gamma(a, 3 * a),
    lambda a: hb.InverseGamma(3 * a, a),
    lambda a: hb.GIG(-a, a, 2 * a),
    lambda a: hb.GH(a, 2 * a, 3 * a, a, -a),
    lambda a: hb.Beta(a, 3 * a),
    lambda a: hb.Uniform(-a, 2 * a),
    lambda a: hb.Bernoulli(special.expit(a)),
    lambda a: hb.Binomial(7, a / (1 + a)),
    lambda a: hb.Binomial(5000, a / (1 + a)),
    lambda a: hb.Poisson(a),
    lambda a: hb.Poisson(900 * a),
    lambda a: hb.NegativeBinomial.from_mean(9 * a, a),
    lambda a: hb.Categorical(np.stack([a, 1, 2]) / (a + 3)),
    lambda a: hb.Dirichlet(a * np.array([1, 2, 3])),
    lambda a: hb.MultivariateNormal(a * np.ones(2), a * K),
    lambda a: hb.MultivariateNormal(1, K + a * np.eye(2)),
    lambda a: hb.InverseWishart(5 * a, K + a * np.eye(2)),
]


def assert_gradient(h):
    setup = Setup(Reduction(h._parts(), h._known))
    machine, n = setup.tape.machine(), setup.n_smooth
    point = np.random.default_rng(0).uniform(-0.3, 0.3, (1, n))
    found = machine.map(setup.gradient_program, setup.position, point, setup.result + 1, n, None)[0]
    above, below = (setup.evaluate(machine, point + step * np.eye(n)) for step in (1e-5, -1e-5))
    assert_allclose(found, (above - below) / 2e-5, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("make", DISTRIBUTIONS, ids=lambda make: type(make(0.7)).__name__)
def test_each_distribution_as_a_node(make):
    dist, h = make(0.7), hb.Hierarchy()
    data = dist.rvs(None if isinstance(dist, hb.InverseWishart) else 20, rng=0)
    h.observe("y", make(h.add("a", hb.LogNormal(0, 1))), data)
    log_density = dist.logpmf if hasattr(dist, "logpmf") else dist.logpdf
    assert h.log_joint(a=0.7) == pytest.approx(log_density(data).sum() + stats.lognorm.logpdf(0.7, 1), rel=1e-10)
    if not isinstance(dist, hb.Uniform):
        assert_gradient(h)
    ours = h.given(a=0.7).prior_predictive(3000, rng=1)["y"]
    ours, theirs = ours if data.shape == (2, 2) else ours[:, 0], dist.rvs(3000, rng=2)
    assert np.min(stats.ks_2samp(ours, theirs, method="asymp").pvalue) > 1e-5


INDEX = np.array([2, 0, 2, 1])
EXPRESSIONS = [
    lambda m, v, z: 1 - m * v / (2 + np.exp(v)) - (-v) ** 3,
    lambda m, v, z: np.log(m**2) + np.sqrt(v**2) + 2**v + np.log1p(abs(v)) + v ** np.array([1, 2, 3]),
    lambda m, v, z: np.log(special.expit(v)) * np.log(np.exp(v) * 3) + special.logit(special.expit(m)),
    lambda m, v, z: m[:, INDEX].sum(axis=0) + v[INDEX] + m[-1, 0] + m.mean(),
    lambda m, v, z: np.arange(4.0).reshape(2, 2) @ m @ v + m.T[1] + (m @ m.T)[0],
    lambda m, v, z: v[z] + m[1, z] + m[:, z].sum(0),
    lambda m, v, z: m[1 * (z >= 1), z] * (z == 2) + (z != 1),
    lambda m, v, z: np.where(z[:, None] < np.arange(3), v, m[0] ** 2),
    lambda m, v, z: np.concatenate([v, m.reshape(6)[::2], [4.0]]) * np.stack([v, m[0]], 1)[2, 1],
    lambda m, v, z: pd.Series([1.0, 2, 3]) * v + v[pd.Series([2, 1, 0])],
]


@pytest.mark.parametrize("function", EXPRESSIONS)
def test_expressions_follow_numpy(function):
    h = hb.Hierarchy()
    nodes = (
        h.add("m", hb.StudentT(9), (2, 3)),
        h.add("v", hb.Normal(), 3),
        h.add("z", hb.Categorical([0.2, 0.3, 0.5]), 4),
    )
    value = h.define("value", function(*nodes))
    found = h.prior_predictive(5, rng=0)
    for m, v, z, got in zip(*found.values(), strict=True):
        assert_allclose(got, function(m, v, z.astype(int)), rtol=1e-11, atol=1e-13)
    h.observe("y", hb.Normal(value, 3), found["value"][0])
    assert_gradient(h)


@pytest.mark.parametrize(
    ("code", "peer"),
    [
        (Code.EXP, np.exp),
        (Code.LOG, np.log),
        (Code.LOG1M, lambda x: np.log1p(-x)),
        (Code.LOGISTIC, special.expit),
        (Code.SOFTPLUS, lambda x: np.logaddexp(0, x)),
    ],
)
def test_elementary_functions(code, peer):
    x = np.r_[np.geomspace(1e-320, 1e300, 400), 0, 1, np.inf, np.nan]
    with np.errstate(all="ignore"):
        assert_allclose(apply(code, np.r_[x, -x]), peer(np.r_[x, -x]), rtol=2e-15, atol=1e-300)


def test_gamma_functions():
    x = np.geomspace(1e-200, 9e12, 2000)
    assert_allclose(apply(Code.LGAMMA, x), special.gammaln(x), rtol=1e-14, atol=5e-14)
    assert_allclose(apply(Code.DIGAMMA, x), special.digamma(x), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda h, v: h.add("v", hb.Normal()), "already has a node named 'v'"),
        (lambda h, v: h.add("x", hb.Normal(v, 1), size=4), r"x has shape \(4,\)"),
        (lambda h, v: h.add("x", hb.Normal(v, [1, 2])), "parameters of x"),
        (lambda h, v: h.add("x", hb.Normal(), size=0), "size of x"),
        (lambda h, v: h.add("x", hb.Normal(), size=10**12), "x must have"),
        (lambda h, v: h.add("x", stats.norm()), "distribution of x"),
        (lambda h, v: h.add("x", hb.Normal(0, -hb.exp(v))), "sd of x"),
        (lambda h, v: h.add("x", hb.Normal(hb.Hierarchy().add("v", hb.Normal()))), "x uses v, .* another model"),
        (lambda h, v: h.observe("y", hb.Normal(v, 1), np.zeros((3, 1))), r"y has shape \(3, 1\)"),
        (lambda h, v: h.observe("y", hb.Poisson(hb.exp(v)), [1, -1, 2]), "data of y .* index 1"),
        (lambda h, v: h.observe("y", hb.Poisson(hb.exp(v)), [1, 1, 2.5]), "data of y .* index 2"),
        (lambda h, v: h.observe("y", hb.Binomial([3, 9, 9], hb.logistic(v)), [4, 1, 2]), "data of y .* index 0"),
        (lambda h, v: h.observe("y", hb.Gamma(2, hb.exp(v)), [1, 0, 2]), "data of y must be positive"),
        (lambda h, v: h.observe("y", hb.Normal(v, 1), [1, np.inf, 2]), "data of y must be finite"),
        (lambda h, v: h.observe("y", hb.Normal(v, 1), ["a", "b", "c"]), "data of y"),
        (lambda h, v: h.observe("y", hb.Categorical([0.5, 0.5]), [0, 2]), "data of y"),
        (lambda h, v: h.observe("y", hb.Dirichlet([1, 1]), [0.5, 0.6]), "sum of 1"),
        (lambda h, v: v + np.ones(2), r"\(v \+ .* do not broadcast"),
        (lambda h, v: v * [1, np.nan, 1], "must be numbers"),
        (lambda h, v: np.ones((2, 2)) @ v, "cannot be multiplied"),
        (lambda h, v: v[[1, 3]], "v, of shape"),
        (lambda h, v: v[[0, -1]], "indexes v"),
        (lambda h, v: v[h.add("k", hb.Poisson(1))], "k must be a whole number from 0 to 2"),
        (lambda h, v: 1 if v[0] > 0 else 0, "hb.where"),
        (lambda h, v: h.given(v=[1, 2]), "v has shape"),
        (lambda h, v: h.given(w=1), "no node 'w'"),
        (lambda h, v: h.add("s", hb.HalfNormal()) is h.given(s=-1), "s must be positive"),
        (lambda h, v: h.log_joint(), "needed for v"),
        (lambda h, v: h.add("f", hb.Flat()) is h.sample(), "prior of f is improper"),
        (lambda h, v: h.observe("y", hb.Poisson(0 * hb.exp(v)), [1, 1, 1]) is h.sample(), "positive, finite density"),
    ],
)
def test_mistakes_are_refused_by_name(mistake, words):
    h = hb.Hierarchy()
    with pytest.raises((ValueError, TypeError), match=words):
        mistake(h, h.add("v", hb.Normal(), 3))


def test_the_graph_is_printed_and_drawn():
    figure, h = pytest.importorskip("matplotlib.figure").Figure(), hb.Hierarchy()
    h.observe('<"$y', hb.Normal(h.add("mu", hb.Normal(), 2), 1), [1, 2])
    assert "mu[2] ~ Normal(mu=0, sd=1)" in repr(h)
    assert '<"' not in h._repr_html_()
    assert '"mu" -> "<\\"$y"' in h.to_dot()
    top, bottom, arrow = h.draw(figure.subplots()).texts
    figure.draw_without_rendering()
    assert top.get_position()[1] > bottom.get_position()[1]
    assert arrow.xy == bottom.get_position()


def test_a_comparison_picks_one_of_two_entries_and_is_no_mask():
    h, times = hb.Hierarchy(), np.arange(5.0)
    k = h.add("k", hb.Normal(2, 1))
    assert h.add("rate", hb.Exponential(1), size=2)[times > k].shape == (5,)
    with pytest.raises(ValueError, match="cannot mask"):
        hb.constant(times)[times > k]


@pytest.mark.parametrize("df", [4, 1e12, 1e20])
def test_a_t_node_with_known_df_keeps_its_digits(df):
    h = hb.Hierarchy()
    h.add("x", hb.StudentT(df, 1, 2))
    assert h.log_joint(x=0.3) == pytest.approx(hb.StudentT(df, 1, 2).logpdf(0.3), abs=1e-12)
