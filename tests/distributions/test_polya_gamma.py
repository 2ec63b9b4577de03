import mpmath as mp
import numpy as np
import pytest
from scipy import stats

import hbcore as hb

SHAPES = [0.01, 0.4, 1, 1.5, 2, 7.3, 40, 241, 500.5, 1e6, 1e13]
TILTS = [0, 1.0, -2.9, 3.1, 12, 400]


def cumulants(shape, tilt):
    """The first four, from the definition as a sum of gamma variables."""
    k = np.arange(1, 200_001) - 0.5
    scales = 1 / (2 * np.pi**2 * k**2 + tilt**2 / 2)
    mean = np.tanh(tilt / 2) / (2 * tilt) if tilt else 0.25
    return shape * np.array([mean, np.sum(scales**2), 2 * np.sum(scales**3), 6 * np.sum(scales**4)])


def exact_log_density(shape, tilt, x):
    """The series of Polson, Scott and Windle (2013), with digits to spare for its cancellation."""
    with mp.workdps(250):
        b, x = mp.mpf(shape), mp.mpf(x)
        total, factor = 0, 1
        for n in range(400):
            total += factor * (2 * n + b) * mp.exp(-((2 * n + b) ** 2) / (8 * x))
            factor *= -(n + b) / (n + 1)
        scale = (2 * mp.cosh(tilt / 2)) ** b / 2 / mp.sqrt(2 * mp.pi * x**3)
        return float(mp.log(scale * total) - tilt**2 * x / 2)


@pytest.mark.parametrize("shape", [0.01, 0.4, 1, 2.5, 12, 73, pytest.param(300, marks=pytest.mark.slow)])
def test_density_matches_its_series(shape):
    tilt = 0 if shape in (0.4, 12, 300) else 3.0
    dist = hb.PolyaGamma(shape, tilt)
    x = np.r_[dist.mean() * np.array([0.05, 0.5, 0.9, 1, 1.3, 2]), 0.74, 0.76, 2, 15]
    np.testing.assert_allclose(dist.logpdf(x), [exact_log_density(shape, tilt, v) for v in x], rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("tilt", TILTS)
@pytest.mark.parametrize("n", [4000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_draws_have_the_exact_moments_and_distribution(shape, tilt, n):
    dist, (mean, variance, _, fourth) = hb.PolyaGamma(shape, tilt), cumulants(shape, tilt)
    np.testing.assert_allclose([dist.mean(), dist.var()], [mean, variance], rtol=1e-9)
    x = dist.rvs(n, rng=1)
    assert abs(x.mean() - mean) < 5 * np.sqrt(variance / n)
    assert abs(np.mean((x - mean) ** 2) - variance) < 6 * np.sqrt((fourth + 2 * variance**2) / n)
    assert stats.kstest(dist.cdf(x), "uniform").pvalue > 1e-6


def test_large_shapes_keep_the_skew_that_a_normal_approximation_lacks():
    n, (_, variance, third, _) = 100_000, cumulants(250, 0.5)
    skew, error = third / variance**1.5, np.sqrt(6 / n)
    assert skew > 14 * error
    assert abs(stats.skew(hb.PolyaGamma(250, 0.5).rvs(n, rng=2)) - skew) < 5 * error


@pytest.mark.parametrize("tilt", [0, 2.2, 7.99, 8.0])
def test_unit_shape_in_a_million_draws(tilt):
    dist = hb.PolyaGamma(1, tilt)
    edges = np.r_[0, dist.ppf(np.linspace(0, 1, 41)[1:-1]), np.inf]
    assert stats.chisquare(np.histogram(dist.rvs(10**6, rng=3), edges)[0]).pvalue > 1e-5


def test_unit_shape_at_every_tabulated_tilt():
    dist, n = hb.PolyaGamma(1, np.arange(0.1, 8.5, 0.25)), 50_000
    z = (dist.rvs((n, *dist.batch_shape), rng=5).mean(axis=0) - dist.mean()) * np.sqrt(n) / dist.std()
    assert stats.chi2.sf(z @ z, len(z)) > 1e-5


def test_tails_match_the_closed_form_at_unit_shape():
    x, k = np.array([0.05, 0.25, 1, 8, 60]), np.arange(60)[:, None] + 0.5
    exact = np.sum((-1) ** (k - 0.5) * 2 / (np.pi * k) * np.exp(-2 * np.pi**2 * k**2 * x), axis=0)
    np.testing.assert_allclose(hb.PolyaGamma().sf(x), exact, rtol=1e-10)
    np.testing.assert_allclose(hb.PolyaGamma().isf(exact), x, rtol=1e-10)


def test_parameters_broadcast_out_to_their_limits():
    dist = hb.PolyaGamma(np.array([1e-8, 0.5, 1, 300, 1e15])[:, None], [0, 1e-200, 5, 30, 1e4, -1e15])
    x = dist.rvs((50, 5, 6), rng=4)
    assert (x > 0).all()
    assert np.isfinite(dist.logpdf(x)).all()
    np.testing.assert_allclose(x[:, -1] / dist.mean()[-1], 1, rtol=1e-6)
    np.testing.assert_array_equal(x, dist.rvs((50, 5, 6), rng=4))
    assert (dist.logpdf(np.array([-1, 0, np.inf])[:, None, None]) == -np.inf).all()


@pytest.mark.parametrize(("shape", "tilt", "name"), [(0, 1, "shape"), (1e16, 1, "shape"), (1, np.nan, "tilt")])
def test_bad_parameters_are_named(shape, tilt, name):
    with pytest.raises(ValueError, match=name):
        hb.PolyaGamma(shape, tilt)
