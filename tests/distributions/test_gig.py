import pickle
from pathlib import Path

import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import hbcore as hb
from tests.oracles.hyperbolic import GIG_GRID, GigRule, log_mass

# Cells of probability, fine in the tails.
CELLS = np.r_[0, 2e-4, 1e-3, 5e-3, np.linspace(0.02, 0.98, 33), 0.995, 0.999, 0.9998, 1]


@pytest.fixture(scope="module")
def downstream(compile_pyx):
    return compile_pyx(Path(__file__).with_name("downstream.pyx"))


@pytest.mark.parametrize("n", [20_000, pytest.param(1_000_000, marks=pytest.mark.slow)])
def test_each_generator_passes_goodness_of_fit_on_the_grid(downstream, n):
    rng, p_values = np.random.default_rng(1), {}
    for parameters in GIG_GRID:
        dist, rule = hb.GIG(*parameters), GigRule(*parameters)
        columns = [np.full(n, float(value)) for value in parameters]
        paths = {
            "fixed": dist.rvs(n, rng=rng),
            "each": hb.GIG(*columns).rvs(rng=rng),
            "one": downstream.draws(rng, *columns),
        }
        cuts = dist.ppf(CELLS[1:-1])
        expected = n * np.diff(np.r_[0, rule.tails(cuts)[0], 1])
        counts = [np.diff(np.r_[0, np.searchsorted(np.sort(draws), cuts, "right"), n]) for draws in paths.values()]
        for path, p_value in zip(paths, stats.chisquare(counts, expected, axis=1).pvalue, strict=True):
            p_values[path, parameters] = p_value
    assert min(p_values.values()) > 1e-3 / len(p_values), min(p_values, key=p_values.get)
    assert stats.kstest(list(p_values.values()), "uniform").pvalue > 1e-4


def test_every_row_is_drawn_from_its_own_distribution(downstream):
    rng = np.random.default_rng(2)
    rows = rng.integers(len(GIG_GRID), size=30_000)
    draws = hb.GIG(*np.array(GIG_GRID)[rows].T).rvs(rng=rng)
    levels = [GigRule(*parameters).tails(draws[rows == k])[0] for k, parameters in enumerate(GIG_GRID)]
    assert stats.kstest(np.concatenate(levels), "uniform").pvalue > 1e-4

    chi = np.tile([0.1, 50.0], 3000)
    downstream.draws_in_place(rng, -1.3, chi, 2.0)
    levels = [GigRule(-1.3, value, 2).tails(chi[k::2])[0] for k, value in enumerate([0.1, 50])]
    assert stats.kstest(np.concatenate(levels), "uniform").pvalue > 1e-4


def test_downstream_extension_gets_log_kv_and_nan_for_no_distribution(downstream):
    assert downstream.bessel(2.5, 3) == pytest.approx([np.log(special.kv(2.5, 3))] * 2, rel=1e-14)
    bad = np.array([[0, 0, 1], [1, 1, 0], [1, -1, -1], [np.nan, 1, 1], [1, np.inf, 1], [1, 0, np.inf], [1, 1, np.nan]])
    assert np.isnan(downstream.draws(np.random.default_rng(1), *bad.T)).all()


def test_draws_end_at_the_limits_of_double_precision():
    sizes = [5e-324, 1e-300, 1e-101, 1e-99, 1, 1e149, 1e300]
    lam, chi, psi = np.meshgrid([-1e300, -1e100, -0.1, -1e-300, 0, 5e-324, 0.1001, 1e140], sizes, sizes)
    assert (hb.GIG(lam, chi, psi).rvs((20, *lam.shape), rng=1) >= 0).all()
    for parameters in zip(lam.flat, chi.flat, psi.flat, strict=True):
        assert (hb.GIG(*parameters).rvs(2000, rng=1) >= 0).all(), parameters


def test_tails_and_quantiles_agree_with_quadrature():
    q = np.array([1e-100, 1e-12, 1e-3, 0.4])
    for parameters in GIG_GRID:
        dist, rule = hb.GIG(*parameters), GigRule(*parameters, depth=280, panels=3000)
        # Rounding x alone moves the tails of a narrow distribution.
        rtol = 2e-11 + 1e-12 * np.sqrt(np.hypot(parameters[0], np.sqrt(parameters[1] * parameters[2])))
        for side, (quantile, tail) in enumerate([(dist.ppf, dist.cdf), (dist.isf, dist.sf)]):
            x = quantile(q)
            seen = (x > 1e-300) & (x < 1e300)
            assert seen[-1]
            assert_allclose(rule.tails(x[seen])[side], q[seen], rtol=rtol, err_msg=repr(dist))
            assert_allclose(tail(x[seen]), q[seen], rtol=rtol, err_msg=repr(dist))


@pytest.mark.parametrize("parameters", GIG_GRID[::4], ids=str)
def test_density_and_moments_agree_with_mpmath(parameters):
    (lam, chi, psi), dist = parameters, hb.GIG(*parameters)
    with mp.workdps(60):
        lam, base = mp.mpf(lam), log_mass(lam, chi, psi)
        for x in map(mp.mpf, dist.ppf([0.01, 0.5, 0.99])):
            exact = (lam - 1) * mp.log(x) - (chi / x + psi * x) / 2 - base
            assert dist.logpdf(float(x)) == pytest.approx(float(exact), abs=1e-11 + 1e-14 * (chi * psi) ** 0.25)
        step = mp.mpf(10) ** -15
        slope = (log_mass(lam + step, chi, psi) - log_mass(lam - step, chi, psi)) / (2 * step)
        assert dist.mean_log() == pytest.approx(float(slope), rel=1e-12, abs=1e-12)
        if psi > 0 or lam < -2:
            first, second = (mp.exp(log_mass(lam + k, chi, psi) - base) for k in (1, 2))
            assert_allclose([dist.mean(), dist.var()], [float(first), float(second - first**2)], rtol=1e-11)
            assert dist.moment(2) == pytest.approx(float(second), rel=1e-9)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (hb.GIG(2.5, 0, 3), stats.gamma(2.5, scale=2 / 3)),
        (hb.GIG(1, 0, 3), stats.expon(scale=2 / 3)),
        (hb.GIG(-60, 3, 0), stats.invgamma(60, scale=1.5)),
        (hb.GIG(-0.5, 4, 1), stats.invgauss(0.5, scale=4)),
        (hb.GIG(1.3, 8, 2), stats.geninvgauss(1.3, 4, scale=2)),
    ],
)
def test_members_agree_with_scipy(ours, theirs):
    x = [-1, 0, 0.02, 1, 4]
    assert_allclose([ours.pdf(x), ours.cdf(x)], [theirs.pdf(x), theirs.cdf(x)], atol=1e-10)
    assert_allclose([ours.mean(), ours.var(), ours.skewness(), ours.kurtosis()], theirs.stats("mvsk"), rtol=1e-10)
    assert ours.mgf(-0.4) == pytest.approx(
        theirs.expect(lambda w: np.exp(-0.4 * w), lb=0, ub=min(60, 50 * ours.mean()))
    )
    assert theirs.pdf(ours.mode()) >= theirs.pdf(ours.mode() + np.array([-1e-4, 1e-4])).max()
    assert pickle.loads(pickle.dumps(ours)).cdf(1) == ours.cdf(1)


def test_missing_moments_are_infinite():
    dist = hb.GIG(-1.5, 1, 0)
    assert [dist.mean(), dist.var(), dist.mgf(0.1), dist.mgf(0)] == [pytest.approx(1), np.inf, np.inf, 1]
    assert hb.GIG(1, 0, 1).moment(-1) == np.inf


def test_parameters_broadcast():
    lam, chi, x = np.array([[-1.0], [2]]), np.array([0.5, 1, 3]), np.array([0.3, 2]).reshape(2, 1, 1)
    dist, theirs = hb.GIG(lam, chi, chi), stats.geninvgauss(lam, chi)
    assert_allclose([dist.pdf(x), dist.cdf(x)], [theirs.pdf(x), theirs.cdf(x)], rtol=1e-7)
    assert_allclose(dist.isf(dist.sf(x)), np.broadcast_to(x, (2, 2, 3)))
    assert_allclose(dist.rvs((40_000, 2, 3), rng=1).mean(axis=0), theirs.mean(), rtol=0.05)


@pytest.mark.parametrize(
    "parameters", [(0, 0, 1), (-1, 0, 1), (0, 1, 0), (1, 1, 0), (1, 0, 0), (1, -1, 1), (1, 1, np.inf)]
)
def test_refuses_invalid_corners(parameters):
    with pytest.raises(ValueError, match=r"(lam|chi|psi) must be"):
        hb.GIG(*parameters)


@pytest.mark.parametrize(
    "parameters", [(-0.5, 2, 1), (3, 0, 2), (-4, 1e-6, 0), (0.1, 1e-3, 1e-3), (2, 500, 500)], ids=str
)
def test_fit_is_a_maximum(parameters):
    x = hb.GIG(*parameters).rvs(2000, rng=1)
    fit = hb.GIG.fit(x)
    unit, mean, mean_inverse = np.exp(np.log(x).mean()), x.mean(), np.mean(1 / x)

    def loss(v):
        lam, omega, scale = v[0], np.exp(v[1]), unit * np.exp(v[2])
        exponent = (lam - 1) * np.log(unit / scale) - omega * (mean / scale + mean_inverse * scale - 2) / 2
        return len(x) * (np.log(2 * scale * special.kve(lam, omega)) - exponent)

    assert fit.converged
    assert fit.loglik >= -optimize.minimize(loss, np.zeros(3), method="Nelder-Mead").fun - 1e-6
    assert 0 <= fit.loglik - hb.GIG(*parameters).logpdf(x).sum() < 10


@pytest.mark.parametrize(
    "parameters", [(0.05, 0, 1), (-0.05, 1, 0), (0, 1e-20, 1e-20), (1e4, 0, 1), (3, 1e8, 1e8)], ids=str
)
def test_fit_holds_for_very_wide_and_very_narrow_distributions(parameters):
    dist = hb.GIG(*parameters)
    x = dist.rvs(500, rng=1)
    fit = hb.GIG.fit(x)
    assert fit.converged
    assert 0 < fit.loglik - dist.logpdf(x).sum() < 10


def test_fit_with_lam_fixed_gives_the_inverse_gaussian_estimates():
    x = hb.GIG(-0.5, 2, 1).rvs(500, rng=1)
    fit, chi = hb.GIG.fit(x, lam=-0.5), 1 / np.mean(1 / x - 1 / x.mean())
    assert_allclose(
        [fit.dist.chi, fit.dist.psi, fit.se["chi"]], [chi, chi / x.mean() ** 2, chi * np.sqrt(2 / 500)], rtol=1e-5
    )
    with pytest.raises(ValueError, match="x must be positive; got 0 at index 1"):
        hb.GIG.fit([1, 0, 2])
