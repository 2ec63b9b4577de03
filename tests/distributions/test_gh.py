import signal
import subprocess
import sys
import threading
import time

import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

import hbcore as hb
from tests.oracles.hyperbolic import GigRule, gh_logpdf

DISTRIBUTIONS = [
    hb.GH(1, 1, 5, 0, 2),
    hb.GH(-0.5, 1e-4, 1e4, 1e-3, -8),
    hb.GH(0, 1e-12, 1e-12, 0, 1e-7),
    hb.GH(0.3, 1e-24, 1, 0, 0.5),
    hb.GH(-3, 1e3, 1e-3, 0, 1),
    hb.GH(-0.5, 1, 1e12, 0, 1e6),
    hb.GH(2, 1e12, 1e12, 0, 0.5),
    hb.GH(1e4, 1, 2e4, 0, 3),
    hb.GH(-1e4, 2e4, 1e-6, 0, 0.1),
    hb.GH(0.2, 0, 1, 0, 0.3),
    hb.GH(0.5, 0, 1, 0, -0.3),
    hb.GH(4, 0, 1, 1, 2),
    hb.GH.student_t(0.8),
    hb.GH.skew_t(5, 0, 1, 0.2),
    hb.GH.skew_t(5, 0, 1, -1e-9),
]


@pytest.mark.parametrize(  # mpmath is slow on some
    "dist",
    [pytest.param(dist, marks=[pytest.mark.slow] * (k in (1, 7))) for k, dist in enumerate(DISTRIBUTIONS)],
    ids=repr,
)
def test_density_agrees_with_mpmath(dist):
    x = np.r_[dist.ppf([1e-30, 0.01, 0.45]), dist.isf([0.01, 1e-30])]
    with mp.workdps(80):
        exact = [gh_logpdf(value, *dist.parameters.values()) for value in x]
    atol = 1e-12 + 1e-14 * (abs(dist.lam) * 3 + (dist.chi * dist.psi) ** 0.25)
    assert_allclose(dist.logpdf(x), exact, rtol=1e-13, atol=atol)
    assert_allclose(dist.logpdf(np.tile(x, 60))[:5], exact, rtol=1e-13, atol=atol)
    assert_allclose(dist.replace(mu=[dist.mu]).logpdf(x), exact, rtol=1e-13, atol=atol)


@pytest.mark.parametrize("dist", DISTRIBUTIONS, ids=repr)
def test_tails_agree_with_the_mixture_of_normal_tails(dist):
    rule = GigRule(dist.lam, dist.chi, dist.psi, depth=130, panels=12_000)
    rtol = 1e-10 + 1e-13 * (abs(dist.lam) + (dist.chi * dist.psi) ** 0.25)
    # A heavy skewed tail is a step in w, too sharp for the rule far out.
    for q in [0.3, 1e-3, *([1e-9, 1e-35] if dist.psi > 1e-3 or dist.beta == 0 else [])]:
        for sign, quantile, tail in [(1, dist.ppf, dist.cdf), (-1, dist.isf, dist.sf)]:
            x = quantile(q)
            exact = rule.expect(
                lambda w, x=x, sign=sign: special.ndtr(sign * (x - dist.mu - dist.beta * w) / np.sqrt(w))
            )
            assert_allclose([q, tail(x)], exact, rtol=rtol)


@pytest.mark.parametrize("dist", DISTRIBUTIONS, ids=repr)
def test_draws_and_edges(dist):
    x = np.sort(dist.rvs(20_000, rng=1))
    assert stats.kstest(x, dist.cdf).pvalue > 1e-4
    assert_allclose(dist.cdf(x) + dist.sf(x), 1, rtol=1e-14)
    assert_allclose(dist.cdf([-np.inf, np.inf, np.nan]), [0, 1, np.nan])
    assert_allclose(dist.pdf([-np.inf, np.inf, np.nan, 1e300]), [0, 0, np.nan, 0])
    assert dist.sf(dist.isf(1e-200)) == pytest.approx(1e-200, rel=1e-7, abs=0)


def test_far_tails_in_closed_form():
    x = np.array([3, 1e5, 1e60])
    assert_allclose(hb.GH.student_t(4).sf(x), special.stdtr(4, -x), rtol=1e-12)
    assert_allclose(hb.GH.student_t(0.01).cdf(-x), special.stdtr(0.01, -x), rtol=1e-12)
    assert_allclose(hb.GH.variance_gamma(1, 2, 1).sf([1, 700]), 0.75 * np.exp([-1, -700]), rtol=1e-11)
    # Far out, a skew-t's heavy tail is that of beta w.
    assert hb.GH.skew_t(5, beta=2).sf(1e20) == pytest.approx(special.gammainc(2.5, 5 / 1e20), rel=1e-12, abs=0)


def test_variance_gamma_with_mass_closer_to_mu_than_any_double():
    dist = hb.GH(0.002, 0, 1, 0, 0.3)
    rule = GigRule(0.002, 0, 1, panels=30_000)
    for x in (1e-100, 1e-3, 2):
        assert dist.sf(x) == pytest.approx(
            rule.expect(lambda w, x=x: special.ndtr((0.3 * w - x) / np.sqrt(w))), rel=1e-10
        )


def test_cases_that_defeat_scipy():
    dist = hb.GH.from_scipy(1, 3, 2)
    exact = integrate.quad(lambda x: np.exp(2 * x - 3 * np.hypot(1, x) + 85), 85, 200, epsabs=0)[0]
    assert dist.cdf(85) == 1
    assert dist.sf(85) * np.exp(85) == pytest.approx(exact * np.sqrt(5) / (6 * special.k1(np.sqrt(5))), rel=1e-10)
    nig = hb.GH.from_scipy(-0.5, 1.414e6, 1e6)
    assert nig.pdf(nig.mean()) == pytest.approx(1 / (nig.std() * np.sqrt(2 * np.pi)), rel=1e-5)


def test_agrees_with_scipy_and_converts_both_ways():
    arguments = {"p": 0.7, "a": 2.0, "b": -0.6, "loc": 1.0, "scale": 3.0}
    dist, theirs = hb.GH.from_scipy(**arguments), stats.genhyperbolic(**arguments)
    assert dist.to_scipy() == pytest.approx(arguments)
    assert dist.to_alpha_delta() == pytest.approx({"lam": 0.7, "alpha": 2 / 3, "beta": -0.2, "delta": 3, "mu": 1})
    assert hb.GH.from_alpha_delta(**dist.to_alpha_delta()).logpdf(2) == pytest.approx(theirs.logpdf(2))
    assert_allclose([dist.mean(), dist.var(), dist.skewness(), dist.kurtosis()], theirs.stats("mvsk"), rtol=1e-10)
    assert dist.mgf(0.3) == pytest.approx(integrate.quad(lambda x: np.exp(0.3 * x) * theirs.pdf(x), -90, 90)[0])
    assert dist.mgf(0.9) == np.inf
    assert dist.affine(-2, 1).cdf(-3) == pytest.approx(theirs.sf(2))


def test_named_members():
    x = np.linspace(-4, 4, 9)
    assert_allclose(hb.GH.nig(2, 0.5, 3, 1).pdf(x), stats.norminvgauss.pdf(x, 6, 1.5, 1, 3))
    assert_allclose(hb.GH.student_t(3, 1, 2).pdf(x), stats.t.pdf(x, 3, 1, 2))
    assert_allclose(hb.GH.variance_gamma(1, 2).pdf(x), stats.laplace.pdf(x, scale=0.5))
    assert np.ptp(hb.GH.hyperbolic(2, 0.5, 3).logpdf(x) + 2 * np.hypot(3, x) - 0.5 * x) < 1e-13
    assert_allclose(hb.GH.student_t([0.5, 2, 3]).mean(), [np.nan, 0, 0])
    assert_allclose(hb.GH.skew_t([3, 3, 6], beta=[0, 1, 1]).var(), [3, np.inf, 1.5 + 2.25])
    with pytest.raises(ValueError, match="alpha must be at least"):
        hb.GH.nig(1, 2, 1)


def test_mixing_posterior_obeys_bayes_rule():
    dist, x, w = hb.GH(-1.2, 2, 0.5, 0.3, -0.4), np.array([-3, 0.3, 8]), 1.7
    joint = dist.mixing.logpdf(w) + stats.norm.logpdf(x, 0.3 - 0.4 * w, np.sqrt(w))
    assert_allclose(dist.mixing_given(x).logpdf(w), joint - dist.logpdf(x), rtol=1e-12)


@pytest.mark.parametrize(
    "dist",
    [
        *DISTRIBUTIONS[:2],
        hb.GH(0.2, 0, 1, 2, 0.3),
        *(hb.GH.skew_t(*a) for a in [(1.8,), (1.5, 1, 1, 0.4), (5, 0, 1, -0.3)]),
    ],
    ids=repr,
)
def test_expected_shortfall_is_the_mean_loss_in_the_tail(dist):
    for level, var, shortfall in zip(
        [0.9, 0.99], dist.value_at_risk([0.9, 0.99]), dist.expected_shortfall([0.9, 0.99]), strict=True
    ):
        assert dist.cdf(-var) == pytest.approx(1 - level)
        loss = integrate.quad(lambda x: -x * dist.pdf(x), -np.inf, -var)[0]
        assert shortfall == pytest.approx(loss / (1 - level), rel=1e-6)


def test_expected_shortfall_is_infinite_without_a_mean():
    assert hb.GH.skew_t([1, 1.9], beta=[0, -0.1]).expected_shortfall().tolist() == [np.inf, np.inf]
    with pytest.raises(ValueError, match=r"level must be a confidence from 0\.5 to below 1"):
        hb.GH.student_t(3).value_at_risk(99)
    with pytest.raises(ValueError, match="a confidence"):  # and not the tail's probability
        hb.GH.student_t(3).expected_shortfall(0.01)


def test_a_long_computation_obeys_ctrl_c():
    dist = hb.GH(1, np.linspace(1, 2, 200_000), 1)  # a table for each: many seconds
    dist.logpdf(0)
    started = time.perf_counter()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        dist.cdf(1)
    signal.signal(signal.SIGINT, previous)
    assert time.perf_counter() - started < 5


def test_fitting_imports_nothing_heavy():
    code = (
        "import sys, hbcore as hb; from hbcore.distributions import *; "
        "fit = GH.fit(GH(1, 1, 1).rvs(99, rng=1)); fit.dist.ppf(0.1); str(fit); print(*sys.modules)"
    )
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"pandas", "scipy.stats"} & set(modules)


def test_random_distributions_invert_their_tails():
    rng = np.random.default_rng(1)
    n = 200
    lam = rng.choice([-1, 1], n) * 10 ** rng.uniform(-2, 4, n)
    omega, unit = 10 ** rng.uniform(-12, 12, n), 10 ** rng.uniform(-8, 8, n)
    chi, psi = omega * unit**2, omega / unit**2
    edge = rng.random(n) < 0.3
    beta = rng.normal(size=n) * 10 ** rng.uniform(-3, 2, n) * np.sqrt(psi)
    dist = hb.GH(lam, np.where(edge & (lam > 0.1), 0, chi), np.where(edge & (lam < -0.1), 0, psi), 0, beta)
    q = np.array([[1e-20], [0.02], [0.6]])
    assert_allclose(dist.cdf(dist.ppf(q)) / q, 1, rtol=1e-6)
    assert stats.kstest(dist.cdf(dist.rvs((30, n), rng=rng)).ravel(), "uniform").pvalue > 1e-4
