import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import hbcore as hb

COV = np.array([[2, 0.6, -0.3], [0.6, 1, 0.2], [-0.3, 0.2, 0.5]])


def test_normal_agrees_with_scipy():
    dist = hb.MultivariateNormal([1, 2, 3], COV)
    x = dist.rvs(20_000, rng=1)
    assert_allclose(dist.logpdf(x), stats.multivariate_normal([1, 2, 3], COV).logpdf(x))
    assert_allclose(x.mean(axis=0), dist.mean(), atol=0.05)
    assert_allclose(np.cov(x.T), COV, atol=0.1)
    stacked = hb.MultivariateNormal([1, 2, 3], [2 * COV, COV])
    assert_allclose(stacked.logpdf(x[:5, None])[:, 1], dist.logpdf(x[:5]))


def test_inverse_wishart_agrees_with_scipy():
    dist, theirs = hb.InverseWishart(9.5, COV), stats.invwishart(9.5, COV)
    x = dist.rvs(20_000, rng=1)
    assert_allclose(dist.logpdf(x[:5]), theirs.logpdf(x[:5].T))
    assert_allclose([dist.mean(), dist.var()], [theirs.mean(), theirs.var()])
    assert np.all(np.abs(x.mean(axis=0) - theirs.mean()) < 5 * np.sqrt(theirs.var() / len(x)))
    assert dist.logpdf(-COV) == -np.inf


@pytest.mark.parametrize("eta", [0.5, 3])
def test_lkj_correlations_are_beta(eta):
    dist = hb.LKJ(eta, 4)
    x, marginal = dist.rvs(5000, rng=1), stats.beta(eta + 1, eta + 1, -1, 2)
    for i, j in zip(*np.triu_indices(4, 1), strict=True):
        assert stats.kstest(x[:, i, j], marginal.cdf).pvalue > 1e-4
    assert dist.var()[0, 1] == pytest.approx(marginal.var())


def test_lkj_is_normalised():
    assert hb.LKJ(2.5).pdf([[1, 0.3], [0.3, 1]]) == pytest.approx(stats.beta(2.5, 2.5, -1, 2).pdf(0.3))
    assert hb.LKJ(1).pdf(np.eye(3)) == pytest.approx(2 / np.pi**2)  # the elliptope's volume is pi^2 / 2
    assert hb.LKJ(1).pdf(COV) == 0
