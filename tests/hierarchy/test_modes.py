"""The evidence of models with several modes counts them all, or is refused."""

import itertools

import numpy as np
import pytest
from scipy import integrate, special, stats

import hbcore as hb
from tests.hierarchy.test_levels import assert_close


def clusters(k, size=8, gap=8):
    return np.random.default_rng(0).normal(gap * (np.arange(k)[:, None] - (k - 1) / 2), 1, (k, size))


def mixture(y, k, centres=0.0, nested=False):
    """Unit variances and unknown weights. If `nested`, the means' common centre is unknown too."""
    h = hb.Hierarchy()
    means = h.add("means", hb.Normal(h.add("centre", hb.Normal(0, 5)) if nested else centres, 10), size=k)
    labels = h.add("z", hb.Categorical(h.add("weights", hb.Dirichlet(np.full(k, 3.0)))), size=y.size)
    h.observe("y", hb.Normal(means[labels], 1), y.ravel())
    return h


def summed(y, k, labellings, centres=0.0, nested=False):
    """Given the labels, y is normal, and the labels are Dirichlet-multinomial."""
    logs = []
    for z in map(np.array, labellings):
        cov = np.eye(y.size) + 100 * (z[:, None] == z) + 25 * nested
        gap = y.ravel() - np.broadcast_to(centres, k)[z]
        of_labels = np.sum(special.gammaln(3 + np.bincount(z, minlength=k)) - special.gammaln(3))
        logs.append(of_labels - (gap @ np.linalg.solve(cov, gap) + np.linalg.slogdet(2 * np.pi * cov)[1]) / 2)
    return special.logsumexp(logs) + special.gammaln(3 * k) - special.gammaln(3 * k + y.size)


@pytest.mark.parametrize(
    ("k", "options"),
    [
        (2, {}),
        (2, {"nested": True}),
        (2, {"centres": np.array([-10.0, 10])}),
        pytest.param(3, {}, marks=pytest.mark.slow),
        pytest.param(3, {"centres": np.array([-5.0, 0, 5])}, marks=pytest.mark.slow),
        pytest.param(4, {"nested": True}, marks=pytest.mark.slow),
    ],
)
def test_the_bridge_counts_every_labelling(k, options):
    y = clusters(k)
    exact = summed(y, k, (np.repeat(order, 8) for order in itertools.permutations(range(k))), **options)
    assert_close(mixture(y, k, **options).log_evidence(rng=1, method="monte carlo", draws=400), exact, 0.04)


@pytest.mark.slow
@pytest.mark.parametrize(("k", "gap"), [(2, 2), (2, 3.5), (3, 3), (3, 5)])
def test_components_that_overlap_are_not_counted_twice(k, gap):
    y = clusters(k, 12 // k - (k == 3), gap)
    assert_close(mixture(y, k).log_evidence(rng=1, method="monte carlo"), summed(y, k, np.ndindex(*[k] * y.size)), 0.15)


@pytest.mark.parametrize("centres", [0.0, np.array([-5.0, 0, 5])])
def test_quadrature_counts_the_six_labellings_of_three_means(centres):
    y, h = clusters(3), hb.Hierarchy()
    means = h.add("means", hb.Normal(centres, 10), size=3)
    h.observe("y", hb.Normal(means[h.add("z", hb.Categorical(np.ones(3) / 3), size=24)], 1), y.ravel())
    dist = stats.multivariate_normal(cov=np.eye(8) + 100)
    logs = [dist.logpdf(y - np.c_[list(order)]).sum() for order in itertools.permutations(centres + np.zeros(3))]
    assert_close(h.log_evidence(rng=1), special.logsumexp(logs) - 24 * np.log(3), 0.02)


def test_the_bridge_counts_both_signs_of_a_loading():
    y, h = np.array([24.0, 25.5, 26]), hb.Hierarchy()
    h.observe("y", hb.Normal(h.add("root", hb.Normal(1, 3)) ** 2, 1), y)
    exact = integrate.quad(lambda x: stats.norm.pdf(x, 1, 3) * stats.norm.pdf(y, x * x).prod(), -8, 8, points=[-5, 5])
    assert_close(h.log_evidence(rng=1, method="monte carlo", draws=400), np.log(exact[0]), 0.02)


def test_too_many_labellings_are_refused():
    with pytest.raises(ValueError, match=r"too many separate modes.*order them"):
        mixture(clusters(6, 4), 6).log_evidence(rng=1, draws=100)


def test_draws_from_separate_modes_are_refused():
    draws = np.random.default_rng(0).normal(size=(4, 500, 2)) + np.array([10, 10, 10, -10])[:, None, None]
    with pytest.raises(ValueError, match="settled in 2 separate places"):
        hb.bridge_sampling(draws, lambda x: -np.square(np.abs(x) - 10).sum(axis=1) / 2)
