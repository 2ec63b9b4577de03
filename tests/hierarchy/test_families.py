"""The families of mixed models as nodes and as distributions: all three have one density."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import hbcore as hb
from hbcore.mixed.families.family import Family
from tests.hierarchy.test_constructs import assert_survives_saving
from tests.oracles.calibration import assert_means

COUNTS, AMOUNTS = np.array([1.0, 2, 7, 9]), np.array([0.01, 0.3, 0.5, 0.97])
NODES = {
    "poisson": (COUNTS - 1, lambda m, d: hb.Poisson(m)),
    "binomial": (COUNTS - 1, lambda m, d: hb.Binomial(9, m)),
    "negative_binomial": (COUNTS - 1, lambda m, d: hb.NegativeBinomial.from_mean(m, 1 / d)),
    "negative_binomial_1": (COUNTS - 1, lambda m, d: hb.NegativeBinomial.from_mean(m, m / d)),
    "truncated_poisson": (COUNTS, lambda m, d: hb.Truncated(hb.Poisson(m), lower=1)),
    "truncated_negative_binomial": (COUNTS, lambda m, d: hb.Truncated(hb.NegativeBinomial.from_mean(m, 1 / d), 1)),
    "beta": (AMOUNTS, lambda m, d: hb.Beta(m / d, (1 - m) / d)),
    "beta_binomial": (COUNTS - 1, lambda m, d: hb.BetaBinomial(9, m / d, (1 - m) / d)),
    "gamma": (AMOUNTS, lambda m, d: hb.Gamma(1 / d, 1 / (d * m))),
    "weibull": (AMOUNTS, lambda m, d: hb.Weibull(1 / d, m)),
    "tweedie": (COUNTS - 1, lambda m, d: hb.Tweedie(m, d, 1.5)),
}


@pytest.mark.parametrize("name", NODES)
@pytest.mark.parametrize(("m", "d"), [(0.3, 0.6), (0.9, 0.02)])
def test_a_node_has_the_density_of_its_family(name, m, d):
    (y, node), family, h = NODES[name], Family.named(name, None), hb.Hierarchy()
    h.observe("y", node(h.add("m", hb.Uniform(0, 1)), h.add("d", hb.Uniform(0, 1))), y)
    eta = special.logit(m) if family.distribution.is_chance else np.log(m)
    trials = np.full(4, 9.0 if family.distribution.has_trials else 1)
    logs = family.density(y, trials, eta, np.log(d), log_shapes=[0.0] * (name == "tweedie"))
    logs = logs + family.distribution.log_constant(y, trials)
    assert h.log_joint(m=m, d=d) == pytest.approx(logs.sum(), rel=1e-9)
    if not name.startswith("truncated"):
        assert_allclose(getattr(node(m, d), "logpmf" if family.is_count else "logpdf")(y), logs, rtol=1e-9)


def summed(y, mu, dispersion, power, of="pdf"):
    """Over the number of gamma variables."""
    count, j = mu ** (2 - power) / (dispersion * (2 - power)), np.arange(1, 120).reshape(-1, 1, 1)
    each = stats.gamma(j * (2 - power) / (power - 1), scale=dispersion * (power - 1) * mu ** (power - 1))
    positive = (stats.poisson.pmf(j, count) * getattr(each, of)(np.where(y > 0, y, -1))).sum(0)
    return positive + np.exp(-count) * ((y == 0) | (of == "cdf"))


def test_the_tweedie_distribution():
    y, power = np.array([[0], [0.1], [2], [9]]), np.array([1.1, 1.5, 1.8])
    dist = hb.Tweedie(2, 0.7, power)
    assert_allclose(dist.pdf(y), summed(y, 2, 0.7, power), rtol=1e-9)
    assert_allclose([dist.cdf(y), 1 - dist.sf(y)], [summed(y, 2, 0.7, power, "cdf")] * 2, rtol=1e-9)
    edges = np.array([[-1], [np.inf], [np.nan]])
    assert_allclose([dist.pdf(edges)[:, 0], dist.cdf(edges)[:, 0]], [[0, 0, np.nan], [0, 1, np.nan]])
    h = hb.Hierarchy()
    h.add("y", dist)
    for x in dist.rvs((5000, 3), rng=1), h.prior_predictive(5000, rng=1)["y"]:
        assert_means({"x": x[None], "v": (x[None] - 2) ** 2}, {"x": dist.mean(), "v": dist.var()})
        assert_allclose((x == 0).mean(0), dist.pdf(0), atol=0.01)
    with pytest.raises(ValueError, match="power must be above 1 and below 2"):
        hb.Tweedie(1, 1, 2)


@pytest.mark.parametrize("unknown", ["mu", "dispersion", "power"])
def test_a_tweedie_node_against_quadrature(unknown, tmp_path):
    y, h, grid = np.array([0, 0.4, 3, 0, 1.2, 6]), hb.Hierarchy(), np.linspace(1.1, 1.8, 141)[:-1] + 0.0025
    given = {"mu": 2, "dispersion": 1.5, "power": 1.4}
    h.observe("y", hb.Tweedie(**given | {unknown: h.add("t", hb.Uniform(1.1, 1.8))}), np.r_[y, np.nan])
    logs = np.log(summed(y[:, None], **given | {unknown: grid})).sum(0)
    assert float(h.log_evidence(rng=1)) == pytest.approx(special.logsumexp(logs) - np.log(140), abs=1e-3)
    assert_means(post := h.sample(rng=1), {"t": special.softmax(logs) @ grid})
    assert post.divergences == 0
    assert_survives_saving(h, tmp_path)
    h.observe("below", hb.Normal(h["y"][-1], 1), 0.0)
    with pytest.raises(ValueError, match="Poisson number of gamma"):
        h.sample()
