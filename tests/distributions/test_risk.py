"""Risk measures, portfolios and back-tests, against quadrature, simulation and closed forms."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats

import hbcore as hb
from hbcore.distributions import MultivariateT

COV = np.array([[1.0, 0.3, 0.1], [0.3, 2.0, -0.4], [0.1, -0.4, 4.0]])
VECTORS = [
    hb.MultivariateNormal([0.1, 0, 0.3], COV),
    MultivariateT(5, [0.1, 0, 0.3], COV),
    hb.MultivariateGH(-1, 2, 1, [0.1, 0, 0.3], [-0.4, 0.1, 0.2], COV),
]


@pytest.mark.parametrize(
    "dist",
    [
        *(hb.Normal(1, 2), hb.StudentT(1.5, 1, 2), hb.Laplace(1, 2), hb.Uniform(-1, 3), hb.LogNormal(0, 1)),
        *(hb.Gamma(2, 3), hb.Beta(2, 3), hb.GIG(-1, 2, 3), hb.HalfCauchy(2), hb.GH.skew_t(1.5, beta=0.5)),
    ],
    ids=repr,
)
def test_expected_shortfall_is_the_mean_beyond_the_value_at_risk(dist):
    edge = -dist.value_at_risk(0.95)
    exact = -integrate.quad(lambda x: x * dist.pdf(x), dist.support()[0], edge)[0] / 0.05
    assert dist.cdf(edge) == pytest.approx(0.05)
    assert dist.expected_shortfall([0.95, 0.99])[0] == pytest.approx(exact, rel=1e-6)


def test_tails_with_no_mean_and_counts():
    assert hb.Cauchy().expected_shortfall() == hb.StudentT(1).expected_shortfall() == np.inf
    quantiles = stats.poisson.ppf((np.arange(20_000)[:, None] + 0.5) / 200_000, [1, 30])
    assert_allclose(hb.Poisson([1, 30]).expected_shortfall(0.9), -quantiles.mean(axis=0), atol=1e-3)


@pytest.mark.parametrize("measure", ["expected_shortfall", "value_at_risk"])
@pytest.mark.parametrize("dist", VECTORS, ids=lambda dist: type(dist).__name__)
def test_contributions_are_weights_times_slopes(dist, measure):
    weights, steps = np.array([0.7, -0.2, 0.5]), 1e-4 * np.eye(3)
    above, below = (getattr(dist.portfolio(weights + side * steps), measure)(0.95) for side in (1, -1))
    found = dist.risk_contributions(weights, 0.95, measure=measure)
    assert_allclose(found, weights * (above - below) / 2e-4, atol=1e-6)
    assert stats.kstest(dist.rvs(2000, rng=1) @ weights, dist.portfolio(weights).cdf).pvalue > 1e-4


def test_the_least_shortfall_of_a_centred_normal_is_the_least_variance():
    cov = COV * np.outer(*[[1e-6, 1e-4, 1e-5]] * 2)
    exact = np.linalg.solve(cov, np.ones(3))
    assert_allclose(hb.MultivariateNormal(0, cov).least_shortfall(lower=None), exact / exact.sum(), atol=1e-5)


def test_no_other_portfolio_within_the_limits_has_less_shortfall():
    dist = VECTORS[2].replace(names=list("abc"))
    best = dist.least_shortfall(0.975, upper={"c": 0.9, "a": 0.3, "b": 1}, mean=0.2)
    others = np.random.default_rng(0).dirichlet(np.ones(3), 400)
    others = others[(others[:, 0] < 0.3) & (others[:, 2] < 0.9) & (others @ dist.mean() > 0.2)]
    assert (best.sum(), best[0] <= 0.3, best @ dist.mean() > 0.2 - 1e-8) == (pytest.approx(1), True, True)
    assert dist.portfolio(best).expected_shortfall(0.975) <= dist.portfolio(others).expected_shortfall(0.975).min()
    with pytest.raises(ValueError, match="none meets"):
        dist.least_shortfall(mean=5)


def test_backtest():
    x = pd.Series(0.0, pd.bdate_range("2024-01-01", periods=200))
    x.iloc[[10, 11, 12, 90, 150, 151]] = -3
    found = hb.backtest(x.sample(frac=1, random_state=0), pd.Series(2.0, x.index[::-1]), 0.99)
    rate = 2 * (stats.binom.logpmf(6, 200, 0.03) - stats.binom.logpmf(6, 200, 0.01))
    pairs = stats.chi2_contingency([[190, 3], [3, 3]], correction=False, lambda_="log-likelihood")
    expected = [200, 6, 2, stats.binom.sf(5, 200, 0.01), stats.chi2.sf(rate, 1), pairs.pvalue]
    assert_allclose(found, [*expected, stats.chi2.sf(rate + pairs.statistic, 2)])
    assert hb.backtest([0, np.nan, 1], 1.0)[["days", "p_independence"]].tolist() == [2, 1]
    with pytest.raises(ValueError, match="change their sign"):
        hb.backtest(x, -2.0)


def test_tweedie_risk_counts_its_zeros():
    dist, levels = hb.Tweedie(2, 1.2, 1.5), np.array([0.95, 0.8, 0.5])  # 9.5% of it is at zero
    edges = -dist.value_at_risk(levels)
    assert edges[0] == 0
    assert_allclose(dist.cdf(edges[1:]), 1 - levels[1:])
    means = [integrate.quad(lambda x: x * dist.pdf(x), 0, edge)[0] for edge in edges]
    assert_allclose(dist.expected_shortfall(levels), -(means / (1 - levels)))
    assert_allclose(dist.sf(dist.ppf(1 - 2.0**-30)), 2.0**-30)
    assert_allclose(dist.ppf([0, 1, np.nan]), [0, np.inf, np.nan])
