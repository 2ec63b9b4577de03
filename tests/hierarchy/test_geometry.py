"""Posteriors whose shape a plain metric cannot follow, each against quadrature or a closed form."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import hbcore as hb
from hbcore._native.base.rng import Stream
from hbcore._native.hierarchy.vector_math import Code
from hbcore.hierarchy import ops
from hbcore.hierarchy.source import posterior_setup
from hbcore.hierarchy.tape import Function
from tests.oracles.calibration import assert_means

NOISE = np.random.default_rng(1).normal(size=200)


def against_a_grid(h, name, values, logs, **options):
    """`logs` are those of the marginal posterior density at equally spaced values."""
    post = h.sample(rng=1, **options)
    assert_means(post, {name: special.softmax(logs) @ values})
    found = h.log_evidence(rng=1, draws=300, **options)
    assert abs(found.value - special.logsumexp(logs) - np.log(values[1] - values[0])) < 4 * found.se + 1e-3
    return post


def warmed_up(h):
    setup = posterior_setup(h, False)[0]
    setup.record([], [])
    setup.advance(sampler := setup.sampler(Stream(np.random.default_rng(1)), {}, setup.maximum({})), 500, 1)
    return sampler


def test_a_non_centred_form_with_strong_data_is_centred_again():
    h, y, sds = hb.Hierarchy(), 2 * NOISE[:12], np.linspace(0.01, 8, 800)
    z = h.add("z", hb.Normal(0, 2), size=12)
    h.observe("y", hb.Normal(h.add("sd", hb.HalfNormal(2)) * z, 0.01), y)
    logs = stats.norm.logpdf(y[:, None], 0, np.hypot(2 * sds, 0.01)).sum(0) + stats.halfnorm.logpdf(sds, 0, 2)
    assert hb.ess_bulk(against_a_grid(h, "sd", sds, logs, collapse=False)["sd"]) > 1500


@pytest.mark.parametrize("width", [0.3, 30])
def test_the_mean_of_few_effects_trades_off_against_an_intercept(width):
    h, g, x, sds = hb.Hierarchy(), np.arange(40) % 4, NOISE[40:80], np.linspace(0.001, 10, 2000)
    y, X = 0.1 * NOISE[:40] + 0.2 * NOISE[g] + x, np.c_[x, np.full(40, 2)]
    u = h.add("u", hb.Normal(0.5, h.add("sd", hb.Uniform(0, 10))), size=4)
    h.observe("y", hb.Normal(X @ h.add("beta", hb.Normal(0, width), size=2) + u[g], 0.1), y)
    assert posterior_setup(h, False)[0].chart._intercepts
    covs = sds[:, None, None] ** 2 * (g[:, None] == g) + width**2 * X @ X.T + 0.01 * np.eye(40)
    logs = -(np.linalg.slogdet(2 * np.pi * covs)[1] + np.linalg.solve(covs, y - 0.5) @ (y - 0.5)) / 2 - np.log(10)
    assert hb.ess_tail(against_a_grid(h, "sd", sds, logs, collapse=False)["sd"]) > 500
    setup = posterior_setup(h, False)[0]
    (effect,) = setup.chart.effects.values()
    z = setup.chart.coordinates[h["u"].parts[0]]
    inverse = Function([*setup.coordinates, *effect[:2]], [effect.coordinates_at(effect.value) - z])
    assert_allclose(inverse(np.abs(NOISE[None, :15])), 0, atol=1e-10)


def test_effects_whose_correlation_nears_one():
    h, y, rhos = hb.Hierarchy(), np.c_[NOISE[:20], NOISE[:20] + 0.3 * NOISE[20:40]], np.linspace(-0.9995, 0.9995, 2000)
    rho = h.add("rho", hb.Uniform(-1, 1))
    u = h.add("u", hb.MultivariateNormal([0.2, -0.1], hb.stack([[1, rho], [rho, 1]])), size=20)
    h.observe("y", hb.Normal(u, 0.5), y)
    sums, gaps = ((y - [0.2, -0.1]) @ [[1, 1], [1, -1]] / 2**0.5).T
    logs = stats.norm.logpdf(sums[:, None], 0, (1.25 + rhos) ** 0.5) + stats.norm.logpdf(
        gaps[:, None], 0, (1.25 - rhos) ** 0.5
    )
    assert hb.ess_tail(against_a_grid(h, "rho", rhos, logs.sum(0) - np.log(2), collapse=False)["rho"]) > 800


@pytest.mark.parametrize("rows", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_a_gaussian_process_with_strong_data(rows):
    x, h, lengths = np.arange(10.0), hb.Hierarchy(), np.linspace(0.02, 12, 300)
    y, distances = np.sin(x / 2 + np.arange(rows)[:, None]), np.abs(x[:, None] - x)
    cov = hb.exp(-distances / h.add("length", hb.Gamma(4, 2)))
    h.observe("y", hb.Normal(h.add("f", hb.MultivariateNormal(0.5, cov), size=rows), 0.02), y)
    marginals = (stats.multivariate_normal(0.5 + 0 * x, np.exp(-distances / a) + 4e-4 * np.eye(10)) for a in lengths)
    logs = [np.sum(each.logpdf(y)) for each in marginals] + stats.gamma.logpdf(lengths, 4, scale=0.5)
    assert hb.ess_bulk(against_a_grid(h, "length", lengths, logs, collapse=False)["length"]) > 1500


def test_scaled_coefficients_of_many_rows_are_integrated_out():
    rng, h, sds = np.random.default_rng(1), hb.Hierarchy(), np.linspace(0.002, 2, 200)
    X, decay = rng.normal(size=(150, 40)), np.arange(40) % 2
    y = X @ rng.normal(0, 0.3, 40) + NOISE[:150]
    scales = h.add("sd", hb.HalfNormal(1)) ** (1 + decay)
    h.observe("y", hb.Normal(X @ (scales * h.add("z", hb.Normal(), size=40)), 1), y)
    assert "integrated out" in str(h.plan())
    covs = (X * sd ** (2 + 2 * decay) @ X.T + np.eye(150) for sd in sds)
    logs = [-(np.linalg.slogdet(2 * np.pi * cov)[1] + y @ np.linalg.solve(cov, y)) / 2 for cov in covs]
    against_a_grid(h, "sd", sds, logs + stats.halfnorm.logpdf(sds))


@pytest.mark.filterwarnings("ignore::hbcore.ConvergenceWarning")
def test_a_soft_constraint_among_many_values_does_not_shorten_the_steps():
    h = hb.Hierarchy()
    x = h.add("x", hb.Normal(), size=200)
    h.observe("total", hb.Normal(x.sum(), 0.1), 3.0)
    h.define("sum", x.sum()), h.define("squares", (x**2).sum())
    assert warmed_up(h).leaps < 40  # the ratio of the scales is 140
    post, variance = h.sample(400, collapse=False, rng=1), 1 / (1 / 200 + 100)
    assert_means(post, {"sum": 300 * variance, "squares": 199 + (variance + (300 * variance) ** 2) / 200})
    assert_allclose(post["sum"].var(), variance, 0.15)
    assert_array_equal(h.sample(10, collapse=False, rng=1).extend(10)["sum"], post["sum"][:, :20])


def test_an_orbit_is_seen_to_turn_whatever_its_period():
    for size in 100, 200, 400, 800:
        h = hb.Hierarchy()
        h.observe("y", hb.Normal(h.add("x", hb.Normal(), size=size), 1), np.zeros(size))
        assert warmed_up(h).leaps < 20


def test_a_growth_curve_is_found_beside_the_plateau_of_its_vague_prior():
    h, days = hb.Hierarchy(), np.linspace(2e3, 3e4, 12)
    y, log_rates = 1 - np.exp(-1e-4 * days) + 0.06 * NOISE[:12], np.linspace(-12, -6, 500)
    h.observe("y", hb.Normal(1 - hb.exp(-hb.exp(h.add("log_rate", hb.Normal(0, 100))) * days), 0.12), y)
    logs = stats.norm.logpdf(y, 1 - np.exp(-np.exp(log_rates)[:, None] * days), 0.12).sum(1)
    assert logs.max() - stats.norm.logpdf(y, 1, 0.12).sum() > 18
    assert_means(h.sample(300, chains=12, rng=1), {"log_rate": special.softmax(logs) @ log_rates})


def test_slices_in_a_loop_cost_no_more_than_their_number():
    def work(n):
        h = hb.Hierarchy()
        x, total = hb.exp(h.add("a", hb.Normal()) * NOISE[:n]), 0
        for t in range(n):
            total = np.tanh(total + x[t])
        h.observe("y", hb.Normal(total, 1), 0.0)
        return posterior_setup(h, True)[0].tape.work

    assert work(200) < 2.1 * work(100)


def test_only_the_censored_rows_take_a_tail():
    h = hb.Hierarchy()
    h.observe("y", hb.Censored(hb.StudentT(3, h.add("b", hb.Normal()) * NOISE[::-1], 1), -1.5, 2), NOISE.clip(-1.5, 2))
    setup, b = posterior_setup(h, True)[0], np.linspace(-1, 1, 400)
    tails = [op.size for op in ops.walk([setup.log_density], lambda op: True) if op.code == Code.BETA_TAIL]
    assert sum(tails) == np.sum((NOISE <= -1.5) | (NOISE >= 2))
    t = stats.t(3, b[:, None] * NOISE[::-1])
    logs = np.select([NOISE <= -1.5, NOISE >= 2], [t.logcdf(-1.5), t.logsf(2)], t.logpdf(NOISE)).sum(1)
    against_a_grid(h, "b", b, logs + stats.norm.logpdf(b))


@pytest.mark.slow
def test_the_error_of_the_evidence_is_honest_with_many_groups():
    h, y = hb.Hierarchy(), np.random.default_rng(1).binomial(5, special.expit(np.r_[NOISE, -NOISE]))
    h.observe("y", hb.Binomial(5, hb.logistic(h.add("u", hb.Normal(0, h.add("sd", hb.HalfNormal(2))), size=400))), y)
    (z, weights), sds = np.polynomial.hermite_e.hermegauss(60), np.linspace(0.3, 2, 200)
    masses = stats.binom.pmf(np.arange(6)[:, None, None], 5, special.expit(sds[:, None] * z)) @ weights / weights.sum()
    exact = special.logsumexp(np.log(masses)[y].sum(0) + stats.halfnorm.logpdf(sds, 0, 2)) + np.log(sds[1] - sds[0])
    found = [h.log_evidence(rng=seed, draws=500) for seed in range(6)]
    assert sum(((each.value - exact) / each.se) ** 2 for each in found) < stats.chi2.isf(1e-3, 6)
