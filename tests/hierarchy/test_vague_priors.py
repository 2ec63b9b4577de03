"""Under vague priors the chains and searches find the posterior, and the evidence is right or refused."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import hbcore as hb
from tests.hierarchy.test_levels import assert_close
from tests.oracles.calibration import assert_means

VAGUE = {
    "gamma": (hb.Gamma(0.001, 0.001), stats.gamma(0.001, scale=1000)),
    "exponential": (hb.Exponential(0.01), stats.expon(scale=100)),
    "uniform": (hb.Uniform(0, 1000), stats.uniform(0, 1000)),
}
GROUP = np.arange(90) % 3
TIMES = 40 * np.random.default_rng(2).weibull(2.5, 90) * (1 + GROUP / 4)


def weibull(prior):
    h = hb.Hierarchy()
    shape, log_rate = h.add("shape", prior), h.add("log_rate", hb.Normal(0, 100), size=3)[GROUP]
    hazard = hb.exp(log_rate) * TIMES**shape
    h.observe("t", hb.Likelihood(hb.log(shape) + log_rate + (shape - 1) * np.log(TIMES) - hazard), TIMES)
    return h


def exact_weibull(prior):
    """The log evidence and the mean shape. Given the shape, each group's integral is one sum over a grid."""
    shapes, offsets, logs = np.linspace(1, 5, 401), np.linspace(-2, 2, 201), 0
    for t in (TIMES[g == GROUP] for g in range(3)):
        exposure = (t ** shapes[:, None]).sum(axis=1, keepdims=True)
        log_rate = np.log(30 / exposure) + offsets
        own = 30 * log_rate - np.exp(log_rate) * exposure + stats.norm.logpdf(log_rate, 0, 100)
        logs += special.logsumexp(own, axis=1) + np.log(0.02) + 30 * np.log(shapes) + (shapes - 1) * np.log(t).sum()
    logs += prior.logpdf(shapes)
    return special.logsumexp(logs) + np.log(0.01), special.softmax(logs) @ shapes


@pytest.mark.filterwarnings("ignore::hbcore.ConvergenceWarning")  # assert_means checks the mixing
@pytest.mark.parametrize("name", VAGUE)
def test_a_weibull_regression(name):
    h, (evidence, mean) = weibull(VAGUE[name][0]), exact_weibull(VAGUE[name][1])
    for seed in range(2):
        assert_means(h.sample(rng=seed), {"shape": mean})
        assert_close(h.log_evidence(rng=seed), evidence, 0.1)  # its error runs from 0.003 to 0.04 over seeds
    found = h.laplace()
    assert found.log_evidence == pytest.approx(evidence, abs=0.1)
    assert found.mode["shape"] == pytest.approx(mean, abs=0.05)

    def minus_profile(k):
        return 30 * np.log(np.bincount(GROUP, TIMES**k)).sum() - 90 * np.log(k) - k * np.log(TIMES).sum()

    best = optimize.minimize_scalar(minus_profile, bounds=(1, 5)).x
    assert h.empirical_bayes().estimates["shape"] == pytest.approx(best, abs=1e-3)


@pytest.mark.filterwarnings("ignore::hbcore.ConvergenceWarning")  # the chains are short
@pytest.mark.parametrize("seed", range(8))
def test_poisson_regressions_in_any_units(seed):
    rng, h = np.random.default_rng(seed), hb.Hierarchy()
    p = rng.integers(2, 9)
    standard = np.column_stack([np.ones(150), rng.normal(size=(150, p - 1))])
    X = (standard + np.r_[0, rng.uniform(0, 30, p - 1)]) * np.r_[1, 10 ** rng.uniform(-1, 4, p - 1)]
    y = rng.poisson(np.exp(3 + 0.2 * standard[:, 1:].sum(axis=1)))
    h.observe("y", hb.Poisson(hb.exp(X @ h.add("b", hb.Normal(0, 1000), size=p))), y)
    best = np.linalg.lstsq(X, np.log(y + 0.5))[0]
    for _ in range(20):  # IRLS
        cov = np.linalg.inv(X.T * np.exp(X @ best) @ X + 1e-6 * np.eye(p))
        best += cov @ (X.T @ (y - np.exp(X @ best)) - 1e-6 * best)
    sd = np.sqrt(np.diag(cov))
    assert np.abs((h.sample(100, rng=seed)["b"] - best) / sd).max() < 6
    assert_allclose((h.laplace().mode["b"] - best) / sd, 0, atol=0.01)


def test_a_change_point_between_vague_levels():
    t, h = np.arange(60), hb.Hierarchy()
    y = np.random.default_rng(0).poisson(np.where(t > 20, 400, 150))
    level, jump = h.add("level", hb.Normal(0, 100)), h.add("jump", hb.Normal(0, 100))
    h.observe("y", hb.Poisson(hb.exp(level + jump * (t > h.add("time", hb.Uniform(0, 60))))), y)
    for seed in range(4):
        assert_means(h.sample(rng=seed), {"time": 20.5})


def test_empirical_bayes_for_counts_in_groups():
    rng, h, g = np.random.default_rng(0), hb.Hierarchy(), np.arange(60) % 12
    y = rng.poisson(np.exp(3 + 0.7 * rng.normal(size=12)[g]))
    effects = h.add("u", hb.Normal(0, h.add("precision", hb.Gamma(0.001, 0.001)) ** -0.5), size=12)
    h.observe("y", hb.Poisson(hb.exp(h.add("mean", hb.Normal(0, 100)) + effects[g])), y)
    grid = np.linspace(0, 6, 1201)
    logs = stats.poisson.logpmf(y[:, None], np.exp(grid)).reshape(5, 12, -1).sum(axis=0)
    best = optimize.minimize(
        lambda x: -special.logsumexp(logs + stats.norm.logpdf(grid, *x), axis=1).sum(), [3, 0.7], method="Nelder-Mead"
    ).x
    found = h.empirical_bayes()
    assert found.converged
    assert_allclose([found.estimates["mean"], found.estimates["precision"] ** -0.5], best, atol=1e-3)


def test_chains_do_not_start_where_a_component_has_collapsed_on_ties():
    y, h = np.random.default_rng(0).normal(np.repeat([0, 5], 50)).round(1), hb.Hierarchy()
    z = h.add("z", hb.Bernoulli(0.5), size=100)
    mean, sd = h.add("mean", hb.Normal([0, 5], 1), size=2), h.add("sd", hb.HalfCauchy(1), size=2)
    h.observe("y", hb.Normal(mean[z], sd[z]), y)
    for seed in range(3):
        assert h.sample(rng=seed)["sd"].min() > 0.4


@pytest.mark.parametrize("method", ["auto", "monte carlo"])
@pytest.mark.parametrize("prior", [hb.Gamma(0.001, 0.001), hb.LogNormal(0, 1000)])
def test_evidence_with_mass_beyond_floating_point_is_refused(prior, method):
    """The data allow a scale of zero, and both priors put a third or more of their mass below 1e-160."""
    h = hb.Hierarchy()
    h.observe("y", hb.Normal(h.add("u", hb.Normal(0, h.add("scale", prior)), size=4), 1), [0.3, -0.5, 0.9, 0.1])
    with pytest.raises(ValueError, match="values of scale that are too extreme"):
        h.log_evidence(method=method, rng=1)


def standard_normal(x):
    return stats.norm.logpdf(x).sum(axis=1)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda x: x / 2, "do not follow the density"),
        (lambda x: x + np.array([3, 0]), "do not follow the density|too few"),
        (lambda x: x / 100 + 1, "do not follow the density"),
        (lambda x: x + np.array([0, 0, 0, 2])[:, None, None], "have not mixed"),
        (lambda x: x.cumsum(axis=1) / 100, "have not mixed|separate places"),
    ],
)
def test_the_bridge_refuses_draws_that_are_not_of_the_density(spoil, cause):
    with pytest.raises(ValueError, match=cause):
        hb.bridge_sampling(spoil(np.random.default_rng(0).normal(size=(4, 1000, 2))), standard_normal, rng=1)


@pytest.mark.parametrize("d", [3, 60, 400])
def test_the_bridge_in_many_dimensions(d):
    """All coordinates follow the first, and there are too few draws to learn every correlation."""
    draws = np.random.default_rng(d).normal(size=(4, 500, d))
    draws[..., 1:] += draws[..., :1]
    found = hb.bridge_sampling(draws, lambda x: standard_normal(np.c_[x[:, 0], x[:, 1:] - x[:, :1]]), rng=1)
    assert_close(found, 0, 0.05)


def test_the_bridge_refuses_too_few_draws_for_the_dimension():
    draws = np.log(np.random.default_rng(0).gamma(0.3, size=(2, 200, 150)))
    with pytest.raises(ValueError, match=r"too few for their dimension|have not mixed"):
        hb.bridge_sampling(draws, lambda x: (0.3 * x - np.exp(x)).sum(axis=1), rng=1)
