"""Restricted distributions, chains and recursions against SciPy, enumeration and quadrature."""

import itertools
import pickle
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, special, stats

import hbcore as hb
from hbcore.hierarchy import calculus, ops
from hbcore.hierarchy.tape import Function
from tests.oracles.calibration import assert_means

CONTINUOUS = {  # each has one parameter, t, that a test makes a node
    "Normal": (lambda t: hb.Normal(t, 0.5), lambda t: stats.norm(t, 0.5)),
    "StudentT": (lambda t: hb.StudentT(3 * t, 0.2, t), lambda t: stats.t(3 * t, 0.2, t)),
    "Cauchy": (lambda t: hb.Cauchy(t, 2), lambda t: stats.cauchy(t, 2)),
    "Laplace": (lambda t: hb.Laplace(0.5, t), lambda t: stats.laplace(0.5, t)),
    "HalfNormal": (hb.HalfNormal, lambda t: stats.halfnorm(0, t)),
    "HalfCauchy": (hb.HalfCauchy, lambda t: stats.halfcauchy(0, t)),
    "LogNormal": (lambda t: hb.LogNormal(0, t), stats.lognorm),
    "Exponential": (hb.Exponential, lambda t: stats.expon(0, 1 / t)),
    "Weibull": (lambda t: hb.Weibull(t, 2), lambda t: stats.weibull_min(t, 0, 2)),
    "Gamma": (lambda t: hb.Gamma(t, 2 * t), lambda t: stats.gamma(t, 0, 0.5 / t)),
    "InverseGamma": (lambda t: hb.InverseGamma(t, t), lambda t: stats.invgamma(t, 0, t)),
    "Beta": (lambda t: hb.Beta(t, 2 * t), lambda t: stats.beta(t, 2 * t)),
    "Uniform": (lambda t: hb.Uniform(0, t), lambda t: stats.uniform(0, t)),
}
COUNTS = {
    "Poisson": (lambda t: hb.Poisson(3 * t), lambda t: stats.poisson(3 * t)),
    "Binomial": (lambda t: hb.Binomial(9, t / 4), lambda t: stats.binom(9, t / 4)),
    "NegativeBinomial": (lambda t: hb.NegativeBinomial(t, t / 4), lambda t: stats.nbinom(t, t / 4)),
}
T = 1.3


def log_likelihood_and_slope(state, data):
    h = hb.Hierarchy()
    t = h.add("t", hb.HalfFlat())
    h.observe("y", state(t), data)
    part = h["y"].parts[0]
    total = ops.total(calculus.Substitution({part.variable: ops.constant(data)})(part.recipe.density))
    return Function([t.op], [total, calculus.gradients(total, {t.op})[t.op]])(np.array([[T]]))[0]


def with_slope(function):
    return function(T), (function(T + 1e-5) - function(T - 1e-5)) / 2e-5


@pytest.mark.parametrize("name", [*CONTINUOUS, *COUNTS])
def test_densities_and_slopes_against_scipy(name):
    (ours, theirs), is_count = (CONTINUOUS | COUNTS)[name], name in COUNTS
    a, y, b = (1, 3, 6) if is_count else (0.2, 0.4, 0.9)
    lower, upper = np.array([a, -np.inf, a, -np.inf]), np.array([b, b, np.inf, np.inf])

    def own(t):
        return theirs(t).logpmf(y) if is_count else theirs(t).logpdf(y)

    def truncated(t):
        return (own(t) - np.log(theirs(t).cdf(upper) - theirs(t).cdf(lower - is_count))).sum()

    def censored(t):
        return theirs(t).logcdf(a) + own(t) + theirs(t).logsf(b - is_count)

    found = log_likelihood_and_slope(lambda t: hb.Truncated(ours(t), lower, upper), np.full(4, y))
    assert_allclose(found, with_slope(truncated), rtol=1e-6, atol=1e-8)
    found = log_likelihood_and_slope(lambda t: hb.Censored(ours(t), a, b), np.array([a, y, b]))
    assert_allclose(found, with_slope(censored), rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("name", ["Normal", "Gamma", "Beta", "Poisson", "Binomial"])
@pytest.mark.parametrize("sides", [(1, 0), (0, 1), (1, 1)])
def test_truncated_draws_and_posteriors(name, sides):
    (ours, theirs), is_count = (CONTINUOUS | COUNTS)[name], name in COUNTS
    lower, upper = np.where(sides, (2, 6) if is_count else (0.2, 0.9), (-np.inf, np.inf))
    low, high = np.clip((lower, upper), *theirs(T).support())
    mean = theirs(T).expect(lambda x: x, lb=low, ub=high, conditional=True)
    h = hb.Hierarchy()
    x = h.add("x", hb.Truncated(ours(T), lower, upper))
    assert_means({"x": h.prior_predictive(1000, rng=1)["x"][None]}, {"x": mean})
    h.observe("nothing", hb.Likelihood(np.sin(x) ** 2 + np.cos(x) ** 2 - 1), 0.0)
    assert_means(h.sample(500, rng=1), {"x": mean})
    if not is_count:
        assert h.log_evidence().value == pytest.approx(0, abs=1e-6)


def test_truncation_far_in_a_tail():
    h = hb.Hierarchy()
    h.add("x", hb.Truncated(hb.Normal(), lower=50))
    assert h.log_joint(x=50.01) == pytest.approx(stats.truncnorm(50, np.inf).logpdf(50.01))
    assert_means({"x": h.prior_predictive(rng=1)["x"][None]}, {"x": stats.truncnorm(50, np.inf).mean()})


def assert_matches_quadrature(h, name, log_joint, low, high):
    grid = np.linspace(low, high, 2001)
    logs = np.array([log_joint(value) for value in grid])
    evidence = h.log_evidence(rng=1)
    exact = special.logsumexp(logs) + np.log(grid[1] - grid[0])
    assert evidence.value == pytest.approx(exact, abs=1e-4 + 5 * evidence.se)
    post = h.sample(rng=1)
    assert_means(post, {name: special.softmax(logs) @ grid})
    return post


def assert_survives_saving(h, tmp_path):
    with warnings.catch_warnings(action="ignore"):
        h.sample(5, warmup=0, chains=1, rng=1).save(tmp_path / "post.hb")
    expected = h.prior_predictive(3, rng=1)
    for other in hb.load(tmp_path / "post.hb").model, pickle.loads(pickle.dumps(h)):
        assert repr(other).count("~") == len(h.names)
        for name, values in other.prior_predictive(3, rng=1).items():
            assert_array_equal(values, expected[name])


def test_censored_lifetimes_with_late_entry(tmp_path):
    times, ends = np.array([0.7, 1.1, 2.0, 2.5, 3.0]), np.array([3, 3, 2, np.inf, 3])
    h = hb.Hierarchy()
    lifetime = hb.Truncated(hb.Weibull(1.5, hb.exp(h.add("b", hb.Normal()))), lower=0.5)
    h.observe("t", hb.Censored(lifetime, upper=ends), times)

    def log_joint(b):
        hazard, entry = (times / np.exp(b)) ** 1.5, (0.5 / np.exp(b)) ** 1.5
        return ((times < ends) * np.log(1.5 * hazard / times) - hazard + entry).sum() - (b * b + np.log(2 * np.pi)) / 2

    post = assert_matches_quadrature(h, "b", log_joint, -4, 6)
    replicates = post.predict(rng=1)["t"]
    assert (replicates <= ends).all()
    chance = np.exp((0.5**1.5 - 2**1.5) * np.exp(-1.5 * post["b"])).mean()
    assert (replicates[..., 2] == 2).mean() == pytest.approx(chance, abs=0.03)
    assert_survives_saving(h, tmp_path)


def test_a_limit_that_is_a_node():
    h = hb.Hierarchy()
    a = h.add("a", hb.Normal())
    h.observe("y", hb.Normal(h.add("x", hb.Truncated(hb.Normal(), lower=a)), 1), 1.0)

    def log_joint(a):  # x given y is N(1/2, 1/2)
        normals = -(a * a + 0.5) / 2 - np.log(2 * np.pi * 2**0.5)
        return normals + special.log_ndtr((0.5 - a) * 2**0.5) - special.log_ndtr(-a)

    assert_matches_quadrature(h, "a", log_joint, -8, 8)


@pytest.mark.parametrize("means", [0, [0.5, 0]])
def test_an_ordered_pair(means, tmp_path):
    y, m = np.array([0.3, 1.0]), np.broadcast_to(means, 2)
    h = hb.Hierarchy()
    x = h.add("x", hb.Ordered(hb.Normal(means, 1)), size=2)
    h.observe("y", hb.Normal(x, 1), y)
    h.define("gap", np.diff(x)[0])
    before, after = m[1] - m[0], np.diff(m + y)[0] / 2  # the unrestricted gap has variance 2, and then 1
    exact = stats.norm.logpdf(y, m, 2**0.5).sum() + special.log_ndtr(after) - special.log_ndtr(before / 2**0.5)
    assert h.log_evidence().value == pytest.approx(exact, abs=1e-5)
    assert_means(h.sample(rng=1), {"gap": stats.truncnorm(-after, np.inf, after).mean()})
    prior = stats.truncnorm(-before / 2**0.5, np.inf, before, 2**0.5)
    assert stats.kstest(h.prior_predictive(rng=1)["gap"], prior.cdf).pvalue > 1e-4
    assert_survives_saving(h, tmp_path)


def test_ordered_rows_have_the_means_of_order_statistics():
    h = hb.Hierarchy()
    u, e = h.add("u", hb.Ordered(hb.Uniform(0, 1)), size=(2, 3)), h.add("e", hb.Ordered(hb.Exponential(2)), size=3)
    exact = {"u": np.tile([0.25, 0.5, 0.75], (2, 1)), "e": np.cumsum(1 / np.array([6, 4, 2]))}
    assert_means({name: x[None] for name, x in h.prior_predictive(rng=1).items()}, exact)
    h.observe("nothing", hb.Likelihood(np.minimum(u.sum() + e.sum(), 0)), 0.0)
    assert_means(h.sample(rng=1), exact)


def test_multinomial(tmp_path):
    counts, alpha = np.array([[3, 0, 4], [1, 1, 0]]), np.array([1, 2, 0.5])
    h = hb.Hierarchy()
    h.observe("y", hb.Multinomial([7, 2], h.add("p", hb.Dirichlet(alpha), size=2)), counts)
    assert h.log_evidence().value == pytest.approx(stats.dirichlet_multinomial.logpmf(counts, alpha, [7, 2]).sum())
    exact, post = (alpha + counts) / (alpha + counts).sum(1, keepdims=True), h.sample(rng=1)
    assert_means(post, {"p": exact})
    assert_means(post.predict(rng=1), {"y": exact * [[7], [2]]})
    assert_survives_saving(h, tmp_path)
    assert_allclose(hb.Multinomial(7, exact[0]).logpmf(counts[0]), stats.multinomial.logpmf(counts[0], 7, exact[0]))


def test_a_multinomial_logit_and_a_probit():
    h, x = hb.Hierarchy(), np.array([0, 1, -2.0])
    b = h.add("b", hb.Normal())
    h.observe("y", hb.Multinomial(7, hb.softmax(b * x)), [2, 4, 1])
    h.observe("z", hb.Bernoulli(hb.normal_cdf(b * x - 1)), [0, 1, 0])

    def log_joint(b):
        choices = np.log(105) + special.log_softmax(b * x) @ [2, 4, 1]
        return choices + special.log_ndtr((b * x - 1) * [-1, 1, -1]).sum() - (b * b + np.log(2 * np.pi)) / 2

    assert_matches_quadrature(h, "b", log_joint, -6, 6)


def test_a_correlation_matrix(tmp_path):
    y = np.array([[1, 1.5], [-0.4, -2], [0.2, 1]])
    h = hb.Hierarchy()
    R = h.add("R", hb.LKJ(2, 2))
    root = np.diag([1, 2]) @ np.linalg.cholesky(R)
    h.observe("y", hb.MultivariateNormal([0, 0], root @ root.T), y)
    h.define("r", R[0, 1]), h.define("root", root)

    def log_joint(r):
        a, b = (y / [1, 2]).T
        normals = -(a * a - 2 * r * a * b + b * b) / (2 - 2 * r * r) - np.log(4 * np.pi * np.sqrt(1 - r * r))
        return normals.sum() + np.log(0.75 * (1 - r * r))

    assert_matches_quadrature(h, "r", log_joint, -0.99999, 0.99999)
    assert_survives_saving(h, tmp_path)


def test_lkj_of_order_four():
    h, dist = hb.Hierarchy(), hb.LKJ(1.5, 4)
    R = h.add("R", dist)
    h.define("squares", R[np.tril_indices(4, -1)] ** 2)
    prior = h.prior_predictive(rng=1)
    assert h.log_joint(R=prior["R"][0]) == pytest.approx(dist.logpdf(prior["R"][0]))
    assert_means({"squares": prior["squares"][None]}, {"squares": np.full(6, 1 / 6)})
    h.observe("nothing", hb.Likelihood(np.minimum(R.sum(), 0)), 0.0)
    assert_means(h.sample(rng=1), {"squares": np.full(6, 1 / 6)})
    evidence = h.log_evidence(rng=1)
    assert abs(evidence.value) < 5 * evidence.se < 0.1


@pytest.mark.parametrize("varying", [False, True])
@pytest.mark.parametrize("collapse", [True, False])
def test_a_hidden_markov_model_against_enumeration(varying, collapse, tmp_path):
    rng, first = np.random.default_rng(0), np.array([0.6, 0.4, 0])
    y, moves = rng.normal(1, 1, (2, 4)), rng.dirichlet([2, 2, 2], (2, 4, 3) if varying else 3)
    h = hb.Hierarchy()
    z = h.add("z", hb.MarkovChain(first, moves), size=(2, 4))
    h.observe("y", hb.Normal(h.add("gap", hb.Normal(1, 1)) * z, 1), y)
    paths, every = np.array(list(itertools.product(range(3), repeat=4))), np.broadcast_to(moves, (2, 4, 3, 3))
    chances = first[paths[:, 0]] * every[:, [1, 2, 3], paths[:, :-1], paths[:, 1:]].prod(-1)
    grid = np.linspace(-6, 8, 281)
    weights = chances * stats.norm.pdf(y[:, None], grid[:, None, None, None] * paths).prod(-1)  # (gap, series, path)
    joint = weights.sum(-1).prod(-1) * stats.norm.pdf(grid, 1)
    states = np.tensordot(joint / joint.sum(), weights @ paths / weights.sum(-1, keepdims=True), 1)
    assert_means(h.sample(rng=1, collapse=collapse), {"gap": joint @ grid / joint.sum(), "z": states})
    if collapse:
        assert h.log_evidence().value == pytest.approx(np.log(integrate.trapezoid(joint, grid)))
        assert_means({"z": h.prior_predictive(rng=1)["z"][None]}, {"z": chances @ paths})
        assert_survives_saving(h, tmp_path)


def test_a_partly_observed_chain_learns_its_moves():
    h = hb.Hierarchy()
    p = h.add("p", hb.Uniform(0, 1))
    h.observe("z", hb.MarkovChain([0.5, 0.5], hb.stack([[p, 1 - p], [1 - p, p]])), [0, 0, None, None, 1, 1])
    assert_matches_quadrature(h, "p", lambda p: np.log(p * p * (1 - (2 * p - 1) ** 3) / 4), 1e-9, 1 - 1e-9)


def test_garch_by_scan(tmp_path):
    y = np.random.default_rng(0).standard_t(4, 30)
    h = hb.Hierarchy()
    b = h.add("b", hb.Beta(2, 2))
    variances = hb.scan(lambda v, shock: 0.3 + 0.2 * shock**2 + b * v, 1.0, y[:-1])
    h.observe("y", hb.Normal(0, hb.sqrt(variances)), y[1:])

    def log_joint(b):
        v = np.array([*itertools.accumulate(y[:-1], lambda v, x: 0.3 + 0.2 * x * x + b * v, initial=1)][1:])
        return -(y[1:] ** 2 / v + np.log(2 * np.pi * v)).sum() / 2 + np.log(6 * b * (1 - b))

    assert_matches_quadrature(h, "b", log_joint, 1e-9, 1 - 1e-9)
    assert_survives_saving(h, tmp_path)


SERIES = np.sin(np.arange(140) / 3) + np.random.default_rng(2).normal(0, 0.3, 140)
LATENT_SERIES = {  # from a coefficient and the innovations
    "stationary": lambda lib, a, e: lib.scan(lambda x, e: a * x + e, e[0] / (1 - a * a) ** 0.5, 0.5 * e[1:]),
    "inputs": lambda lib, a, e: lib.scan(lambda x, u, e: u * x / 2 + u - a * e, 0.3, SERIES[::-1], e[::-1]),
    "walk": lambda lib, a, e: np.cumsum(a * e),
    "paused": lambda lib, a, e: lib.scan(lambda x, e: a * x + e, 0.0, a * (np.arange(12) % 3) * e[:12]),
}


@pytest.mark.parametrize("name", LATENT_SERIES)
def test_the_states_of_a_linear_scan_are_integrated_out(name):
    class Plain:
        scan = staticmethod(looped)

    h, series, grid = hb.Hierarchy(), LATENT_SERIES[name], np.linspace(0.05, 0.95, 31)[:-1] + 0.015
    x = h.define("x", series(hb, h.add("a", hb.Uniform(0.05, 0.95)), h.add("e", hb.Normal(), size=140)))
    h.observe("y", hb.Normal(x, 0.3), y := SERIES[: x.size])
    assert ("integrated out" in repr(h.plan())) == (name != "paused")
    logs, means = [], []
    for a in grid:
        both = np.array([series(Plain, a, e) for e in np.eye(141)[:, 1:]]).T
        mean, root = both[:, 0], both[:, 1:] - both[:, :1]
        weights = np.linalg.solve(cov := root @ root.T + 0.09 * np.eye(len(y)), y - mean)
        logs.append(-(np.linalg.slogdet(2 * np.pi * cov)[1] + weights @ (y - mean)) / 2)
        means.append(np.r_[a, (y - 0.09 * weights)[[0, 5, -1]]])
    post, found = h.sample(300, rng=1), h.log_evidence(rng=1)
    assert_means({"all": np.dstack([post["a"], post["x"][..., [0, 5, -1]]])}, {"all": special.softmax(logs) @ means})
    assert found.value == pytest.approx(special.logsumexp(logs) - np.log(30), abs=4 * found.se + 0.02)


def looped(step, state, *sequences, length=None):
    states = []
    for t in range(length or len(sequences[0])):
        states.append(state := step(state, *(x[t] for x in sequences)))
    return tuple(map(np.array, zip(*states, strict=True))) if isinstance(state, tuple) else np.array(states)


FUNCTIONS = [
    lambda x, lib: lib.scan(lambda s, row: np.sin(s * x[0, 0]) + row * x[1], x[2], x),
    lambda x, lib: lib.scan(lambda s: (s[1].sum() * s[0], np.cos(s[1] + s[0])), (x[0, 0], x[1]), length=3)[1],
    lambda x, lib: lib.scan(lambda s, i: s * x[i, 0] + 1, 0.5, np.array([2, 0, 0, 1])),
    lambda x, lib: lib.scan(lambda s, row: lib.scan(lambda a, b: a * b + s, s, row)[-1], x[0, 1], x),
    lambda x, lib: lib.scan(lambda s, row: row, x[0], x),
    lambda x, lib: np.cumsum(x, axis=0) + x.cumsum(axis=-1) + np.cumsum(x).reshape(3, 4),
    lambda x, lib: np.cumsum(x[np.arange(150) % 3], axis=0),
    lambda x, lib: lib.softmax(x, axis=0) + lib.logsumexp(x, axis=1)[:, None] + lib.logsumexp(x),
    lambda x, lib: np.prod(x, axis=0) + x.max(axis=0) + np.min(x) + np.diff(x, 2, axis=0)[0],
    lambda x, lib: np.outer(x[0], x[:, 1]) + np.clip(x, -0.3, x[0, 0] + 2).T,
    lambda x, lib: np.linalg.cholesky(x @ x.T + np.diag(x[:, 0] ** 2)) + np.diag(x),
    lambda x, lib: np.arcsin(x / 9) * np.arccos(x / 8) + np.arctan(x) * np.arcsinh(x) + np.tan(x) * np.expm1(x),
    lambda x, lib: np.where((x > 0) & ~(x > 1) | (x < -1), special.ndtr(x), np.sinh(x)),
]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_values_and_gradients_against_numpy(function):
    class Plain:
        scan, softmax, logsumexp = map(staticmethod, (looped, special.softmax, special.logsumexp))

    rng, x = np.random.default_rng(0), hb.Hierarchy().add("x", hb.Normal(), size=(3, 4))
    at, stated = rng.normal(size=(3, 4)), function(x, hb)
    weights, direction = rng.normal(size=stated.shape), rng.normal(size=(3, 4))
    slope = calculus.gradients((stated * weights).sum().op, {x.op})[x.op]
    found = Function([x.op], [slope, stated.op])(at.reshape(1, -1))[0]
    assert_allclose(found[12:].reshape(stated.shape), function(at, Plain), atol=1e-12)
    change = function(at + 1e-6 * direction, Plain) - function(at - 1e-6 * direction, Plain)
    assert found[:12] @ direction.ravel() == pytest.approx((weights * change).sum() / 2e-6, rel=1e-6)


def test_a_scan_has_as_many_operations_whatever_its_length():
    b = hb.Hierarchy().add("b", hb.Normal())
    slopes = [calculus.gradients(hb.scan(lambda s: s * b, 1, length=n).sum().op, {b.op})[b.op] for n in (100, 10_000)]
    assert len({len(ops.walk([slope], lambda op: True)) for slope in slopes}) == 1


def test_the_nig_density():
    h, dist = hb.Hierarchy(), hb.GH(-0.5, 2, 3, 0.5, -1)
    h.add("x", dist)
    assert h.log_joint(x=1.2) == pytest.approx(dist.logpdf(1.2))


def test_weibull_against_scipy():
    ours, theirs, x = hb.Weibull([0.7, 1, 3], 2), stats.weibull_min([0.7, 1, 3], 0, 2), np.c_[[-1, 0, 0.3, 0.9]]
    for method in "logpdf", "cdf", "sf":
        assert_allclose(getattr(ours, method)(x), getattr(theirs, method)(x))
    assert_allclose([ours.mean(), ours.var(), ours.isf(0.1)], [theirs.mean(), theirs.var(), theirs.isf(0.1)])


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (lambda h, m: hb.Truncated(hb.Normal(), 1, 0), "lower must be below upper"),
        (lambda h, m: hb.Truncated(hb.Dirichlet([1, 1]), 0), "takes one of"),
        (lambda h, m: h.observe("y", hb.Truncated(hb.Normal(m, 1), lower=0), -1), "the data of y must be"),
        (lambda h, m: h.observe("y", hb.Censored(hb.Normal(m, 1), upper=0), 1), "the data of y must be"),
        (lambda h, m: h.observe("y", hb.Multinomial(3, [0.5, 0.5]), [1, 1]), "sum of n"),
        (lambda h, m: h.add("x", hb.Ordered(hb.Normal(m * np.arange(2), 1))), "no closed form"),
        (lambda h, m: h.add("x", hb.Ordered(hb.Normal([30, 0], 1))), "rule out"),
        (lambda h, m: h.add("x", hb.Ordered(hb.Normal())), "give a size"),
        (lambda h, m: h.add("x", hb.LKJ(2)), "dimension"),
        (lambda h, m: hb.MarkovChain([0.5, 0.5], [[0.9, 0.2], [0.1, 0.8]]), "sum of transition"),
        (lambda h, m: hb.scan(lambda s, x: s + x, 0.0, np.ones((3, 2))), "shaped like the initial"),
        (lambda h, m: hb.scan(lambda s: h.add("x", hb.Normal(s, 1)), m, length=3), "outside its step"),
        (lambda h, m: m & (m > 0), "take comparisons"),
        (
            lambda h, m: (h.observe("y", hb.Normal(h.add("x", hb.Censored(hb.Normal(), 0)), 1), 0), h.sample()),
            "np.clip",
        ),
    ],
)
def test_refusals(state, message):
    h = hb.Hierarchy()
    with pytest.raises((TypeError, ValueError), match=message):
        state(h, h.add("m", hb.Normal()))


@pytest.mark.parametrize("limit", [0.2, 0.2000003, 0.1999997])
def test_a_rounded_value_at_the_limit_is_censored(limit):
    y = np.maximum(np.random.default_rng(0).normal(0.3, 0.4, 60), 0.2).astype(np.float32)
    model = hb.Hierarchy()
    model.observe("y", hb.Censored(hb.Normal(model.add("m", hb.Normal(0, 1)), 0.4), lower=limit), y)
    grid, seen = np.linspace(-0.5, 1, 301), y[y > 0.2001]
    logs = stats.norm.logpdf(grid) + stats.norm.logpdf(seen[:, None], grid, 0.4).sum(axis=0)
    logs += (len(y) - len(seen)) * stats.norm.logcdf(0.2, grid, 0.4)
    assert model.sample(chains=2, rng=1).mean("m") == pytest.approx(np.average(grid, weights=np.exp(logs)), abs=0.008)


def test_a_logistic_written_by_hand_does_not_overflow():
    model = hb.Hierarchy()
    b = model.add("b", hb.Normal(0, 1000))
    model.observe("y", hb.Binomial(50, hb.exp(b) / (1 + hb.exp(b))), 50)
    assert model.sample(rng=1).mean("b") == pytest.approx(801, abs=80)  # of a half-normal, cut at about 4
