"""Posteriors whose support is a sliver of the prior's, and those with unbounded latent counts."""

import numpy as np
import pytest
from scipy import special, stats

import hbcore as hb
from hbcore.hierarchy.reduction import Reduction
from hbcore.hierarchy.sampling import Setup
from tests.oracles.calibration import assert_means


def test_a_location_that_the_data_pin_between_two_bounds():
    y, h = 700 + np.random.default_rng(0).random(200), hb.Hierarchy()
    start = h.add("start", hb.Normal(0, 1000))
    h.observe("y", hb.Uniform(start, start + 1), y)
    assert_means(h.sample(rng=1), {"start": stats.truncnorm.mean((y.max() - 1) / 1e3, y.min() / 1e3, scale=1e3)})


def test_many_unknown_bounds():
    y, h = np.random.default_rng(0).uniform(0, 10, (6, 40)), hb.Hierarchy()
    h.observe("y", hb.Uniform(0, h.add("top", hb.Uniform(0, 10), size=40)), y)
    low = y.max(axis=0)  # each top is a Pareto variable, cut off at 10
    assert_means(h.sample(3000, rng=1), {"top": 5 / 4 * (low**-4 - 1e-4) / (low**-5 - 1e-5)})


def test_unknown_numbers_of_trials_that_share_a_known_total():
    h, seen = hb.Hierarchy(), np.array([4000, 2995])
    first = h.add("first", hb.Poisson(4000))
    h.observe("y", hb.Binomial(hb.stack([first, 7000 - first]), 0.999), seen)
    n = np.arange(4000, 4006)
    weights = stats.poisson.pmf(n, 4000) * stats.binom.pmf(4000, n, 0.999) * stats.binom.pmf(2995, 7000 - n, 0.999)
    assert_means(h.sample(rng=1), {"first": np.average(n, weights=weights)})


def test_bounds_that_nothing_meets_are_refused():
    h = hb.Hierarchy()
    start = h.add("start", hb.Normal(0, 10))
    h.observe("y", hb.Uniform(start, start + 1), [0, 2])
    with pytest.raises(ValueError, match="no values of start were found"):
        h.sample(rng=1)


def abundance(sites):
    """Royle's (2004) model of repeated counts, and its exact posterior means on a grid."""
    generator = np.random.default_rng(0)
    y, h = generator.binomial(generator.poisson(8, sites), 0.3, (3, sites)), hb.Hierarchy()
    present = h.add("present", hb.Poisson(h.add("rate", hb.Gamma(2, 0.15))), size=sites)
    h.observe("y", hb.Binomial(present, h.add("p", hb.Beta(2, 2))), y)
    rate, p, n = np.geomspace(1, 120, 150), special.expit(np.linspace(-5, 2, 200)), np.arange(220)
    of_counts = stats.binom.pmf(y[..., None, None], n[:, None], p).prod(axis=0)
    of_sites = stats.poisson.pmf(n, rate[:, None]) @ of_counts
    weights = of_sites.prod(axis=0) * np.outer(stats.gamma.pdf(rate, 2, scale=1 / 0.15) * rate, (p * (1 - p)) ** 2)
    weights /= weights.sum()
    means = (n * stats.poisson.pmf(n, rate[:, None])) @ of_counts / np.maximum(of_sites, 1e-300)
    return h, {"rate": weights.sum(1) @ rate, "p": weights.sum(0) @ p, "present": (means * weights).sum(axis=(1, 2))}


def test_unbounded_counts_do_not_hold_their_parameters_back():
    h, exact = abundance(12)
    assert_means(h.sample(rng=1), exact, fewest_effective=400)


def test_counts_beyond_those_that_are_summed_keep_their_share(monkeypatch):
    h = hb.Hierarchy()
    h.observe("y", hb.Binomial(h.add("n", hb.Poisson(30), size=3), 0.1), [0, 3, 5])
    largest = {h["n"].parts[0]: 2}
    monkeypatch.setattr("hbcore.hierarchy.source.prepared", lambda *arguments: Setup(Reduction(*arguments, largest)))
    assert_means(h.sample(rng=1), {"n": 27 + np.array([0, 3, 5])})  # about half lie beyond the 28 that are summed
