import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import hbcore as hb

COUNTS = [
    (hb.Bernoulli(0.3), stats.bernoulli(0.3)),
    (hb.Binomial([0, 7, 40], 0.2), stats.binom([0, 7, 40], 0.2)),
    (hb.Binomial(3, [0, 1]), stats.binom(3, [0, 1])),
    (hb.Poisson([0, 0.1, 12]), stats.poisson([0, 0.1, 12])),
    (hb.NegativeBinomial([0.4, 5], 0.3), stats.nbinom([0.4, 5], 0.3)),
    (hb.NegativeBinomial.from_mean(6, 2), stats.nbinom(2, 0.25)),
    (hb.Categorical([0.25, 0, 0.75]), stats.rv_discrete(values=([0, 1, 2], [0.25, 0, 0.75]))),
    (hb.Categorical([[0.7, 0.3], [0.1, 0.9]]), stats.bernoulli([0.3, 0.9])),
]


@pytest.mark.parametrize(("dist", "peer"), COUNTS, ids=lambda value: type(value).__name__)
def test_counts_match_scipy(dist, peer):
    k = np.array([-1, 0, 1, 2, 7, 30, np.nan])[:, None]
    for method in ("logpmf", "cdf", "sf"):
        assert_allclose(getattr(dist, method)(k), getattr(peer, method)(k), rtol=1e-11, atol=1e-14)
    assert np.all(dist.pmf(0.5) == 0)
    assert_allclose(dist.ppf([[0.2], [0.95]]), peer.ppf([[0.2], [0.95]]))
    assert_allclose([dist.mean(), dist.var()], [peer.mean(), peer.var()])
    draws = dist.rvs((20_000, *dist.batch_shape), rng=0)
    assert draws.dtype.kind == "i"
    assert np.all(np.abs(draws.mean(axis=0) - dist.mean()) <= 5 * dist.std() / np.sqrt(20_000))
    assert pickle.loads(pickle.dumps(dist)) == dist


@pytest.mark.parametrize(
    ("dist", "peer"),
    [
        (hb.Binomial(300, 0.02), stats.binom(300, 0.02)),
        (hb.Binomial([9, 10**7], 0.4), stats.binom([9, 10**7], 0.4)),
        (hb.Poisson(40), stats.poisson(40)),
        (hb.Poisson(1e5), stats.poisson(1e5)),
        (hb.NegativeBinomial(0.2, 1e-4), stats.nbinom(0.2, 1e-4)),
        (hb.distributions.BetaBinomial(30, 0.5, 2), stats.betabinom(30, 0.5, 2)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_quantiles_invert_the_tails_of_many_counts(dist, peer):
    q = np.r_[1e-12, np.linspace(0.001, 0.999, 300), 1 - 1e-9][:, None]
    k = dist.ppf(q)
    assert np.all((peer.cdf(k - 1) < q) & (q <= peer.cdf(k)))
    assert np.array_equal(dist.ppf(dist.cdf(k)), k)
    assert np.array_equal(dist.ppf(q[7]), k[7])
    for method in ("logpmf", "cdf", "sf"):
        assert_allclose(getattr(dist, method)(k), getattr(peer, method)(k), rtol=1e-7)
    end = dist.support()[1] + np.zeros(dist.batch_shape)
    assert_allclose([dist.ppf(0), dist.ppf(1), dist.ppf(np.nan)], [np.zeros_like(end), end, end * np.nan])
    assert_allclose([dist.cdf(-np.inf), dist.cdf(np.inf), dist.sf(np.inf)], np.multiply.outer([0, 1, 0], end > 0))
    assert dist.ppf(np.empty((0, 1))).size == 0


def test_small_upper_tails_keep_their_digits():
    assert hb.Binomial(50, 0.5).cdf(0) == pytest.approx(0.5**50, rel=1e-12, abs=0)
    assert hb.NegativeBinomial(1, 0.25).sf(999) == pytest.approx(0.75**1000, rel=1e-12, abs=0)
    assert hb.Categorical([1, 1e-30, 1e-40]).sf([0, 1]) == pytest.approx([1e-30 + 1e-40, 1e-40], rel=1e-14, abs=0)
    assert hb.Beta(1, 1e12).sf(1e-10) == pytest.approx(np.exp(-100), rel=1e-7, abs=0)


def test_beta_matches_scipy():
    a, b = [0.3, 1, 40], [2, 1, 0.7]
    dist, peer, x = hb.Beta(a, b), stats.beta(a, b), np.array([-1, 0, 1e-9, 0.3, 0.999, 1, 2])[:, None]
    for method in ("logpdf", "cdf", "sf"):
        assert_allclose(getattr(dist, method)(x), getattr(peer, method)(x), rtol=1e-10, atol=1e-13)
    assert_allclose(dist.ppf(0.2), peer.ppf(0.2))
    assert_allclose([dist.mean(), dist.var()], peer.stats())
    assert stats.kstest(dist.cdf(dist.rvs((5000, 3), rng=0)).ravel(), "uniform").pvalue > 1e-4


def test_dirichlet_matches_scipy():
    dist, peer = hb.Dirichlet([0.5, 2, 3]), stats.dirichlet([0.5, 2, 3])
    draws = dist.rvs(5000, rng=0)
    assert_allclose(dist.logpdf(draws[:9]), peer.logpdf(draws[:9].T))
    assert_allclose([dist.mean(), dist.var()], [peer.mean(), peer.var()])
    assert stats.kstest(draws[:, 0], stats.beta(0.5, 5).cdf).pvalue > 1e-4
    assert dist.logpdf([0.5, 0.5, 0.5]) == -np.inf
    assert_allclose(hb.Dirichlet([1e-5, 1e-5]).rvs(100, rng=0).sum(axis=1), 1)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: hb.Bernoulli(1.5), "p must be a probability"),
        (lambda: hb.Binomial(2.5, 0.5), "n must be a whole number"),
        (lambda: hb.Poisson(-1), "rate"),
        (lambda: hb.NegativeBinomial(1, 0), "p must be positive"),
        (lambda: hb.Categorical([0.5, 0.6]), "sum of p"),
        (lambda: hb.Dirichlet(1), "each component"),
        (lambda: hb.Beta(0, 1), "a must be positive"),
    ],
)
def test_bad_parameters_are_refused(make, words):
    with pytest.raises(ValueError, match=words):
        make()
