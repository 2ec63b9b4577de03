"""Every family against Bayes' rule and exact arithmetic, and under every way of splitting its data."""

import pickle
from copy import deepcopy
from fractions import Fraction

import mpmath
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

import hbcore as hb
from hbcore import conjugate as cj

MATRIX = np.array([[2.0, 0.6], [0.6, 1.0]])


def log_of(x):
    return np.log(x)


def pareto_normaliser(statistics, count):
    return special.gammaln(count) - count * np.log(statistics[0])


def pareto_base(x):
    return np.where(x >= 1, -np.log(x), -np.inf)


def pareto_posterior(statistics, count):
    return hb.Gamma(count, statistics[0])


def pareto(scale):
    """A user's own family: the tail index of a Pareto distribution, with a gamma prior."""
    return cj.ExponentialFamily(log_of, pareto_normaliser, [scale], 3, log_base=pareto_base, posterior=pareto_posterior)


def normal(rng, size):
    return (rng.normal(3, 2, size),)


def rows(rng, size):
    return rng.normal(size=(*size, 2)), rng.normal(size=size)


# By name: the prior, from a parameter that may be an array; data of a given size; a point; the log-likelihood there.
FAMILIES = {
    "beta-binomial": (
        lambda a: cj.BetaBinomial(a, 3),
        lambda rng, size: (rng.integers(0, 5, size), rng.integers(4, 9, size)),
        (0.3,),
        lambda p, k, n: stats.binom.logpmf(k, n, p),
    ),
    "dirichlet": (
        lambda a: cj.DirichletMultinomial(np.multiply.outer(a, [1, 2, 0.3])),
        lambda rng, size: (rng.integers([1, 0, 0], 4, (*size, 3)),),
        ([0.2, 0.5, 0.3],),
        lambda p, k: stats.multinomial.logpmf(k, k.sum(axis=-1), p),
    ),
    "poisson": (
        lambda a: cj.GammaPoisson(a, 0.5),
        lambda rng, size: (rng.poisson(4, size), rng.uniform(0.5, 2, size)),
        (3.0,),
        lambda rate, k, exposure: stats.poisson.logpmf(k, rate * exposure),
    ),
    "exponential": (
        lambda a: cj.GammaExponential(a, 0.5),
        lambda rng, size: (rng.exponential(2, size),),
        (0.4,),
        lambda rate, x: stats.expon.logpdf(x, scale=1 / rate),
    ),
    "own": (pareto, lambda rng, size: (1 + rng.pareto(2, size),), (1.5,), lambda b, x: stats.pareto.logpdf(x, b)),
    "mean": (lambda a: cj.NormalMean(a, 3, 1.5), normal, (2.0,), lambda mu, x: stats.norm.logpdf(x, mu, 1.5)),
    "variance": (lambda a: cj.NormalVariance(a, 2, 1), normal, (4.0,), lambda v, x: stats.norm.logpdf(x, 1, v**0.5)),
    "gig": (lambda a: cj.GIGVariance(a, 2, 0.5, 1), normal, (4.0,), lambda v, x: stats.norm.logpdf(x, 1, v**0.5)),
    "both": (
        lambda a: cj.NormalInverseGamma(1, a, 3, 2),
        normal,
        (2.0, 4.0),
        lambda mu, v, x: stats.norm.logpdf(x, mu, v**0.5),
    ),
    "wishart": (
        lambda a: cj.NormalInverseWishart([1, -1], a, 4, MATRIX),
        lambda rng, size: rows(rng, size)[:1],
        ([0.1, 0.2], MATRIX / 2),
        lambda mu, cov, x: stats.multivariate_normal.logpdf(x, mu, cov),
    ),
    "regression": (
        lambda a: cj.LinearRegression([1, -1], MATRIX, a, 2),
        rows,
        ([0.1, 0.2], 1.3),
        lambda beta, v, X, y: stats.norm.logpdf(y, X @ beta, v**0.5),
    ),
    "known-noise": (
        lambda a: cj.KnownNoiseRegression([1, -1], MATRIX, a),
        rows,
        ([0.1, 0.2],),
        lambda beta, X, y: stats.norm.logpdf(y, X @ beta, 2),
    ),
}
EVERY_FAMILY = pytest.mark.parametrize("name", FAMILIES)


def case(name, size, parameter=2.0, seed=0):
    make, simulate, *_ = FAMILIES[name]
    return make(parameter), simulate(np.random.default_rng(seed), size)


def take(data, index):
    return [column[index] for column in data]


def assert_same_posterior(got, want, stream=(), rtol=1e-10):
    for name, value in want.posterior.parameters.items():
        found = got.posterior.parameters[name]
        assert_allclose(found[stream] if np.ndim(found) > np.ndim(value) else found, value, rtol=rtol, atol=1e-13)


def assert_same(got, want, stream=(), rtol=1e-10):
    assert_same_posterior(got, want, stream, rtol)
    assert_allclose(got.log_evidence[stream], want.log_evidence, rtol=rtol)
    assert got.n_obs[stream] == want.n_obs


@EVERY_FAMILY
def test_bayes_rule(name):
    """Prior times likelihood equals evidence times posterior."""
    (prior, data), (*_, point, log_likelihood) = case(name, (15,)), FAMILIES[name]
    state = prior.update(*data)
    joint = prior.posterior.logpdf(*point) + log_likelihood(*point, *data).sum()
    assert state.log_evidence + state.posterior.logpdf(*point) == pytest.approx(joint, rel=1e-11)
    assert (prior.log_evidence, prior.n_obs, state.n_obs) == (0, 0, 15)


@pytest.mark.parametrize(
    ("state", "want"),
    [
        (cj.BetaBinomial(2, 3), hb.Beta(2, 3)),
        (cj.BetaBinomial(2, 3).update(7, 10), hb.Beta(9, 6)),
        (cj.BetaBinomial(2, 3).update([True, False, True]), hb.Beta(4, 4)),
        (cj.DirichletMultinomial([1, 2]).update([3, 0]), hb.Dirichlet([4, 2])),
        (cj.GammaPoisson(2, 3).update([1, 4]), hb.Gamma(7, 5)),
        (cj.GammaExponential(2, 3).update([1, 4]), hb.Gamma(4, 8)),
        (cj.NormalMean(1, 4, 2), hb.Normal(1, 4)),
        (cj.NormalVariance(2, 3, 1).update(3), hb.InverseGamma(2.5, 5)),
        (cj.GIGVariance(2, 3, 4, 1).update(3), hb.GIG(1.5, 7, 4)),
        (cj.KnownNoiseRegression([1, 2], [4, 16], 2), hb.MultivariateNormal([1, 2], np.diag([4, 16]))),
    ],
)
def test_textbook_posteriors(state, want):
    assert type(state.posterior) is type(want)
    for name, value in want.parameters.items():
        assert_allclose(state.posterior.parameters[name], value, atol=1e-14)


@EVERY_FAMILY
def test_the_predictive_distribution_is_the_ratio_of_evidences(name):
    prior, data = case(name, (9,))
    state, last = prior.update(*take(data, slice(8))), take(data, 8)
    want = state.update(*last).log_evidence - state.log_evidence
    if isinstance(state, cj.ExponentialFamily):
        assert state.log_predictive(*last) == pytest.approx(want)
    if name != "own":
        value, *given = last[::-1] if name in ("regression", "known-noise") else last
        dist = state.predictive(*([value.sum()] if name == "dirichlet" else given))
        assert (dist.logpmf if hasattr(dist, "logpmf") else dist.logpdf)(value) == pytest.approx(want)


@pytest.mark.parametrize("prior", [(2, 0, 1), (-2, 1, 0), (0, 1, 1), (40, 1e-3, 5)])
def test_gig_evidence_by_quadrature(prior):
    (lam, chi, psi), x = prior, np.array([0.3, -1.2, 2.0])

    def mass(x):
        def integrand(v):
            return v ** (lam - 1) * np.exp(-(psi * v + chi / v) / 2) * stats.norm.pdf(x, 0, v**0.5).prod()

        return integrate.quad(integrand, 0, 20, epsabs=0)[0] + integrate.quad(integrand, 20, np.inf, epsabs=0)[0]

    assert cj.GIGVariance(*prior).update(x).log_evidence == pytest.approx(np.log(mass(x) / mass([])))


@EVERY_FAMILY
@pytest.mark.parametrize("seed", range(10))
def test_any_split_order_and_merge_equals_one_update(name, seed):
    rng = np.random.default_rng(seed)
    n = rng.integers(1, 40)
    prior, data = case(name, (n,), seed=seed)
    pieces = np.split(rng.permutation(n), np.sort(rng.integers(0, n + 1, rng.integers(1, 12))))  # some are empty
    in_turn, shards = prior, [pickle.loads(pickle.dumps(prior.update(*take(data, piece)))) for piece in pieces]
    for piece in pieces:
        in_turn = in_turn.update(*take(data, piece[0] if len(piece) == 1 else piece))
    while len(shards) > 1:
        first, second = (shards.pop(rng.integers(len(shards))) for _ in range(2))
        shards.append(first.merge(second))
    for state in (in_turn, shards[0]):
        assert_same(state, prior.update(*data))


@EVERY_FAMILY
def test_equal_sufficient_statistics_give_equal_posteriors(name):
    prior, data = case(name, (12,))
    rng = np.random.default_rng(1)
    if name in ("beta-binomial", "dirichlet", "poisson"):  # everything in the first observation
        other = [np.concatenate([column.sum(axis=0, keepdims=True), 0 * column[1:]]) for column in data]
    elif name == "exponential":
        other = [data[0].sum() * rng.dirichlet(np.ones(12))]
    elif name == "own":
        other = [data[0].prod() ** rng.dirichlet(np.ones(12))]
    else:  # a reflection that keeps the sums and the cross-products
        direction = rng.normal(size=12)
        direction -= direction.mean()
        other = [(np.eye(12) - 2 * np.outer(direction, direction) / (direction @ direction)) @ each for each in data]
    assert not np.allclose(np.sort(other[0], axis=0), np.sort(data[0], axis=0))
    assert_same_posterior(prior.update(*other), prior.update(*data))


@EVERY_FAMILY
@pytest.mark.parametrize("parameters", [2.0, np.array([0.5, 2.0, 3.0])])
def test_streams_are_independent_and_may_be_ragged(name, parameters):
    prior, data = case(name, (8, 3), parameters)
    used = np.random.default_rng(2).random((8, 3)) < 0.7
    used[:4, 1] = used[:, 2] = False
    gappy = [np.where(used.reshape(8, 3, *[1] * (column.ndim - 2)), column, np.nan) for column in data]
    state = prior.update(*take(gappy, slice(4)), where=used[:4])
    for t in range(4, 8):
        state = state.update(*take(gappy, t), where=used[t])
    assert state.shape == (3,)
    for i, parameter in enumerate(np.broadcast_to(parameters, 3)):
        assert_same(state, FAMILIES[name][0](parameter).update(*take(data, (used[:, i], i))), i)


@pytest.mark.parametrize("batch", [1, 7, 300])
def test_a_mean_of_1e9_with_a_spread_of_1(batch):
    near = (1e9 + np.random.default_rng(3).normal(size=(300, 2))) - 1e9  # so that adding 1e9 is exact
    for make, column in [
        (lambda at: cj.NormalMean(at, 2, 1), 0),
        (lambda at: cj.NormalVariance(2, 1, at), 0),
        (lambda at: cj.GIGVariance(2, 1, 1, at), 0),
        (lambda at: cj.NormalInverseGamma(at, 1, 2, 1), 0),
        (lambda at: cj.NormalInverseWishart(at, 1, 4, MATRIX), slice(2)),
    ]:
        want, state = make(0.0).update(near[:, column]), make(1e9)
        for start in range(0, 300, batch):
            state = state.update(1e9 + near[start : start + batch, column])
        assert_allclose(state.log_evidence, want.log_evidence, rtol=1e-12)
        assert_allclose(state.predictive().var(), want.predictive().var(), rtol=1e-11)
        assert_allclose(state.predictive().mean() - 1e9, want.predictive().mean(), atol=2e-7)


@pytest.mark.parametrize(("x_shift", "y_shift"), [(0, 1e9), (1e9, 0), (1e9, 1e9)])
@pytest.mark.parametrize("intercept", [0, 1])
def test_regression_far_from_the_origin_matches_exact_arithmetic(x_shift, y_shift, intercept):
    rng, n, wide = np.random.default_rng(4), 40, 2.0**80
    x = rng.normal(size=n)
    X, y = np.insert((x_shift + x)[:, None], intercept, 1, axis=1), y_shift + 2 * x + rng.normal(size=n)
    state = cj.LinearRegression([0, 0], wide, 2, 1)
    for start in range(0, n, 3):
        state = state.update(X[start : start + 3], y[start : start + 3])
    with mpmath.workdps(80):
        A, b = mpmath.matrix(X.tolist()), mpmath.matrix(y.tolist())
        precision = A.T * A + mpmath.eye(2) / wide
        beta = precision**-1 * A.T * b
        scale = 1 + (b.T * (b - A * beta))[0] / 2
        evidence = -mpmath.log(mpmath.det(precision * wide) * (2 * mpmath.pi) ** n) / 2 - 22 * mpmath.log(scale)
        leverage, fitted = (A * precision**-1 * A.T)[0, 0], (A * beta)[0]
        variances = [float((precision**-1)[k, k] * scale / 21) for k in range(2)]
        peak = float(mpmath.log(mpmath.det(precision)) / 2 - mpmath.log(2 * mpmath.pi))
    assert state.log_evidence == pytest.approx(float(evidence) + special.gammaln(22), abs=1e-5)
    assert_allclose(state.coefficients, [float(each) for each in beta], rtol=1e-6)
    assert state.predictive(X[0]).mean() == pytest.approx(float(fitted), abs=1e-5)
    assert state.predictive(X[0]).var() == pytest.approx(float((1 + leverage) * scale / 21), rel=1e-6)

    posterior = pickle.loads(pickle.dumps(deepcopy(state.posterior)))
    assert_allclose(posterior.location.var(), variances, rtol=1e-6)
    assert posterior.given(1.0).logpdf(posterior.mu) == pytest.approx(peak, abs=1e-5)
    # The intercept and the slope must cancel in each draw, to nine digits.
    dist = stats.t(44, float(fitted), np.sqrt(float(leverage * scale / 22)))
    for draws in (posterior.rvs(4000, rng=1)[0], posterior.location.rvs(4000, rng=1)):
        assert stats.kstest(draws @ X[0], dist.cdf).pvalue > 1e-4
    half = cj.LinearRegression([0, 0], wide, 2, 1).update(X[:20], y[:20])
    rest = cj.LinearRegression(*half.posterior.parameters.values()).update(X[20:], y[20:])
    assert half.log_evidence + rest.log_evidence == pytest.approx(state.log_evidence, abs=1e-4)


def test_vectors_far_from_the_prior_mean_have_a_predictive_distribution():
    x = 1e9 + np.random.default_rng(5).normal(size=(30, 2))
    before = cj.NormalInverseWishart(0, 1, 4, MATRIX).update(x[1:])
    gain = before.update(x[0]).log_evidence - before.log_evidence
    assert before.predictive().logpdf(x[0]) == pytest.approx(gain, abs=1e-4)


def test_a_posterior_covariance_acts_as_a_plain_array():
    cov = cj.KnownNoiseRegression([0, 0], 1, 1).update(np.eye(2), [1, 2]).posterior.cov
    assert type(2 * cov) is type(cov[0]) is np.ndarray
    changed = cov.copy()
    changed[0, 0] = 4
    assert hb.distributions.MultivariateNormal(0, changed).logpdf([0, 0]) == pytest.approx(-np.log(2 * np.pi * 2**0.5))


def test_a_table_with_mixed_and_nullable_columns():
    table = pd.DataFrame({"on": [True, False, True], "dose": pd.array([1, 2, 4], "Int64")})
    state = cj.KnownNoiseRegression([0, 0], 1, 1).update(table, [1, 2, 3])
    assert_allclose(state.coefficients, np.linalg.solve([[3, 5], [5, 22]], [4, 17]))


def test_a_distant_vague_prior_does_not_cost_digits():
    x, count = [0.001, 0.002, 0.004], 1e-15
    want = (Fraction(count) * 10**12 + sum(map(Fraction, x))) / (Fraction(count) + 3)
    assert cj.NormalInverseGamma(1e12, count, 1, 1).update(x).posterior.mu == pytest.approx(float(want), rel=1e-13)


@EVERY_FAMILY
def test_states_are_immutable(name):
    prior, data = case(name, (1,))
    state = prior.update(*data)
    before = state.log_evidence
    for column in data:
        column += 1
    state.update(*data)
    with pytest.raises(AttributeError, match="immutable"):
        state.shape = (3,)
    assert state.log_evidence == before
    assert "after 1 observations" in repr(state)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cj.BetaBinomial(0, 1), "a must be positive"),
        (lambda: cj.BetaBinomial().update([1, 3], 2), "successes must be at most trials; got 3 at index 1"),
        (lambda: cj.BetaBinomial().update(0.5), "whole number"),
        (lambda: cj.BetaBinomial([1, 2]).update([1, 0, 1]), "do not broadcast"),
        (lambda: cj.BetaBinomial().update([1, 0], where=[1, 0]), "where must be True or False"),
        (lambda: cj.BetaBinomial().merge(cj.BetaBinomial(2)), "same prior"),
        (lambda: cj.NormalMean(0, 1, 1).merge(cj.NormalMean(0, 2, 1)), "same prior"),
        (lambda: cj.GammaPoisson(1, 1).merge(cj.GammaExponential(1, 1)), "cannot be merged"),
        (lambda: cj.GammaPoisson(1, 1).update(-1), "whole number"),
        (lambda: cj.GammaPoisson(1, 1).update(1, 0), "exposure must be positive"),
        (lambda: cj.GammaExponential(1, 1).update(-1), "zero or positive"),
        (lambda: cj.DirichletMultinomial([1, 1, 1]).update([1, 2]), r"shape \(..., 3\)"),
        (lambda: cj.NormalMean(0, 1, 1).update([1, np.nan]), "where="),
        (lambda: cj.NormalMean(0, 1, 1).update(np.ma.masked_equal([1, 2], 2)), "masked"),
        (lambda: cj.NormalMean(0, 1, 1).update(["1"]), "real number"),
        (lambda: cj.LinearRegression([0, 0], 1, 1, 1).update(np.eye(2), np.ones((2, 1))), "one axis more"),
        (lambda: pareto(1).update([2, 0.5]), "observation 1 is outside this family"),
        (lambda: pareto(1).predictive(), "without predictive="),
        (lambda: cj.ExponentialFamily(log_of, pareto_normaliser, [1], 0), "must be proper"),
        (lambda: cj.ExponentialFamily(log_of, pareto_normaliser, [1, 1], 1).update(2), "gave 1 components"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64])
def test_tallied_integers_give_what_floats_do(dtype):
    counts = np.random.default_rng(1).binomial(9, 0.2, 3000).astype(dtype)
    for prior, second in (hb.conjugate.BetaBinomial(2, 3), 9), (hb.conjugate.GammaPoisson(2, 3), 0.7):
        ours, theirs = prior.update(counts, second), prior.update(counts * 1.0, second)
        assert ours.n_obs == 3000
        np.testing.assert_allclose([*ours.statistics, ours.log_evidence], [*theirs.statistics, theirs.log_evidence])
    counts = np.r_[np.zeros(2000, int), 4]
    with pytest.raises(ValueError, match="at most trials; got 4 at index 2000"):
        hb.conjugate.BetaBinomial().update(counts, 3)
    with pytest.raises(ValueError, match="got -4 at index 2000"):
        hb.conjugate.GammaPoisson(1, 1).update(-counts)
