"""The predictive and joint distributions of conjugate models, against scipy."""

import pickle

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from hbcore import distributions as dists

MATRIX = np.array([[2.0, 0.6], [0.6, 1.0]])
DRAWS = 100_000


def assert_draws_have_the_moments(draws, mean, var):
    for values, want in ((draws, mean), ((draws - mean) ** 2, var)):
        assert np.all(np.abs(values.mean(axis=0) - want) < 5 * values.std(axis=0) / np.sqrt(len(draws)))


@pytest.mark.parametrize(
    ("ours", "theirs", "density", "x"),
    [
        (dists.BetaBinomial(9, [2, 0.4], 3), stats.betabinom(9, [2, 0.4], 3), "logpmf", [[-1], [0], [4], [9], [10]]),
        (dists.Lomax([7, 30], 2), stats.lomax([7, 30], scale=2), "logpdf", [[-1], [0], [1e-12], [3], [1e6]]),
    ],
)
def test_univariate(ours, theirs, density, x):
    for method in (density, "cdf", "sf"):
        assert_allclose(getattr(ours, method)(x), getattr(theirs, method)(x), rtol=1e-9)
    assert_allclose(ours.interval(0.9), theirs.interval(0.9))
    assert_allclose([ours.mean(), ours.var()], theirs.stats())
    assert_draws_have_the_moments(ours.rvs((DRAWS, 2), rng=1), *theirs.stats())


def test_beta_binomial_tails_carry_over_from_block_to_block(monkeypatch):
    monkeypatch.setattr("hbcore.distributions.compound._BLOCK_VALUES", 8)
    k, arguments = np.arange(-1, 32)[:, None], ([30, 5], [2, 0.4], 3)
    assert_allclose(dists.BetaBinomial(*arguments).cdf(k), stats.betabinom(*arguments).cdf(k))


def test_tails_and_missing_moments():
    assert dists.BetaBinomial(100, 1, 200).sf(99) == pytest.approx(stats.betabinom.pmf(100, 100, 1, 200), abs=0)
    assert np.isinf([dists.Lomax(1).mean(), dists.Lomax(2).var()]).all()


def test_dirichlet_multinomial():
    ours, theirs = dists.DirichletMultinomial(6, [1, 0.5, 3]), stats.dirichlet_multinomial([1, 0.5, 3], 6)
    assert_allclose(ours.logpmf([[1, 2, 3], [0, 0, 6]]), theirs.logpmf([[1, 2, 3], [0, 0, 6]]))
    assert not ours.pmf([[1, 1, 1], [-1, 1, 6], [0.5, 0.5, 5]]).any()
    assert_allclose([ours.mean(), ours.var()], [theirs.mean(), theirs.var()])
    assert_draws_have_the_moments(ours.rvs(DRAWS, rng=1), theirs.mean(), theirs.var())


def test_multivariate_t():
    ours, x = dists.MultivariateT(9, [1, -1], MATRIX), [[0, 0], [3, -20]]
    assert_allclose(ours.logpdf(x), stats.multivariate_t([1, -1], MATRIX, 9).logpdf(x))
    assert_allclose(ours.var(), np.diag(MATRIX) * 9 / 7)
    assert_draws_have_the_moments(ours.rvs(DRAWS, rng=1) @ [1, 2], -1, 8.4 * 9 / 7)


@pytest.mark.parametrize(
    ("dist", "location", "variance", "want"),
    [
        (
            dists.NormalInverseGamma(1, 4, 9, 3),
            0.5,
            0.7,
            stats.invgamma.logpdf(0.7, 9, scale=3) + stats.norm.logpdf(0.5, 1, np.sqrt(0.7 / 4)),
        ),
        (
            dists.MultivariateNormalInverseGamma([1, 2], MATRIX, 9, 3),
            [0, 1],
            0.7,
            stats.invgamma.logpdf(0.7, 9, scale=3) + stats.multivariate_normal.logpdf([0, 1], [1, 2], 0.7 * MATRIX),
        ),
        (
            dists.NormalInverseWishart([1, 2], 4, 20, MATRIX),
            [0, 1],
            np.eye(2),
            stats.invwishart.logpdf(np.eye(2), 20, MATRIX) + stats.multivariate_normal.logpdf([0, 1], [1, 2], 1 / 4),
        ),
    ],
)
def test_joint_distributions(dist, location, variance, want):
    assert dist.logpdf(location, variance) == pytest.approx(want)
    assert dist.pdf(location, -variance) == 0
    assert pickle.loads(pickle.dumps(dist)) == dist
    for draws, mean, var in zip(dist.rvs(DRAWS, rng=1), dist.mean(), dist.var(), strict=True):
        assert_draws_have_the_moments(draws, mean, var)


@pytest.mark.parametrize("dimension", [1, 2, 3, 6, 7])
@pytest.mark.parametrize("df", [0.01, 3, 59.9, 60.1, 1e7, 1e15])
def test_student_t_keeps_its_digits_at_any_df(df, dimension):
    with mpmath.workdps(50):
        half, k = mpmath.mpf(df) / 2, mpmath.mpf(dimension) / 2
        want = float(mpmath.loggamma(half + k) - mpmath.loggamma(half) - k * mpmath.log(2 * half * mpmath.pi))
    centre = np.zeros(dimension)
    assert dists.MultivariateT(df, centre, np.eye(dimension)).logpdf(centre) == pytest.approx(want, abs=1e-13)
