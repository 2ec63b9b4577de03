"""Tests under an estimated dispersion, against the exact ones of normal models and by their level."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import hbcore as hb


def pairs(count):
    return pd.DataFrame({"id": np.arange(2 * count) // 2, "x": np.arange(2 * count) % 2})


@pytest.mark.parametrize(("count", "dispersion"), [(8, None), (8, "~ 1"), (1200, None)])
def test_lognormal_pairs_give_the_paired_t_test(count, dispersion):
    z = np.random.default_rng(0).normal(size=2 * count)
    table, want = pairs(count).assign(y=np.exp(z)), stats.ttest_rel(z[1::2], z[::2])
    fit = hb.MixedModel("y ~ x + factor(id)", table, family="lognormal", dispersion=dispersion).fit()
    found = fit.contrast({"x": 1})[["t", "df", "p", "lower", "upper"]].iloc[0]
    assert_allclose(found, [want.statistic, want.df, want.pvalue, *want.confidence_interval()], rtol=1e-3)
    if count < 100 and not dispersion:
        limits = np.var(z[1::2] - z[::2]) * count / 2 / stats.chi2.isf([0.025, 0.975], count - 1)
        assert_allclose(fit.confint("dispersion", method="wald").iloc[0, 1:], limits, rtol=1e-3)


@pytest.mark.parametrize("dispersion", [None, "~ 1"])
@pytest.mark.parametrize("method", ["laplace", "quadrature"])
def test_a_lognormal_split_plot_gives_the_tests_of_reml(method, dispersion):
    generator, row = np.random.default_rng(1), np.arange(72)
    table = pd.DataFrame({"block": row // 12, "v": row // 4 % 3, "n": row % 4}).astype(str)
    table["y"] = np.exp(sum(generator.normal(size=72)[row // size] for size in (1, 4, 12)))
    terms = " ~ v * n + (1 | block / v)"
    want = hb.MixedModel("log(y)" + terms, table).fit()
    fit = hb.MixedModel("y" + terms, table, family="lognormal", dispersion=dispersion).fit(method)
    assert_allclose(fit.tests()[["se", "df"]][3:12], want.tests()[["se", "df"]][3:], rtol=2e-3)
    assert_allclose(fit.anova()[:3], want.anova(), rtol=5e-3)


def test_a_dispersion_for_each_group_gives_welchs_test():
    x = np.repeat([0, 1], [5, 30])
    z = np.random.default_rng(2).normal(size=35) * (3 - 2 * x)
    fit = hb.MixedModel("y ~ x", {"x": x, "y": np.exp(z)}, family="lognormal", dispersion="~ x").fit()
    want = stats.ttest_ind(z[5:], z[:5], equal_var=False)
    assert_allclose(fit.tests().loc["x", ["t", "df"]], [want.statistic, want.df], rtol=0.01)


def test_counts_whose_dispersion_is_absorbed_are_tested_by_pearsons_statistic():
    table = pairs(6).assign(y=[20, 31, 40, 30, 12, 19, 25, 19, 50, 59, 33, 27])
    fit = hb.MixedModel("y ~ x + factor(id)", table, family="negative_binomial").fit()
    factor = np.sum((table.y - fit.predict()) ** 2 / fit.predict()) / 5
    assert fit.family_parameters["dispersion"] == 0
    assert factor > 1.3
    assert_allclose(fit.tests().loc["x", ["se", "df"]], [fit.se["x"] * factor**0.5, 5], rtol=1e-4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::hbcore.ConvergenceWarning")
@pytest.mark.parametrize(("family", "spread"), [("gamma", 1), ("beta", 0.1), ("negative_binomial", 0.1)])
def test_levels_with_a_fixed_effect_for_each_pair(family, spread):
    generator, table, rejected = np.random.default_rng(3), pairs(20), []
    for _ in range(600):
        eta = 0.3 * generator.normal(size=20)[table.id]
        y = generator.gamma(1 / spread, spread * 12 * np.exp(eta))
        if family == "beta":
            y = generator.beta(special.expit(eta) / spread, special.expit(-eta) / spread)
        y = generator.poisson(y) if family == "negative_binomial" else y
        fit = hb.MixedModel("y ~ x + factor(id)", table.assign(y=y), family=family).fit()
        rejected.append(fit.contrast({"x": 1}).p.iloc[0] < 0.05)
    assert 0.02 < np.mean(rejected) < 0.085


def test_a_flat_profile_of_zero_inflation_has_an_infinite_limit():
    y = np.repeat(np.arange(7), [8, 13, 20, 19, 14, 9, 5])
    limits = hb.MixedModel("y ~ 1", {"y": y}, family="poisson", zero_inflation="~ 1").fit().confint().to_numpy()
    means = np.linspace(2, 4, 2000)[:, None]

    def profile(logit):
        masses = special.expit(logit) * (y == 0) + special.expit(-logit) * stats.poisson.pmf(y, means)
        return np.log(masses).sum(axis=1).max()

    top = profile(limits[1, 0])
    assert 2 * (top - profile(-np.inf)) < 3.84
    assert limits[1, 1] == -np.inf
    assert_allclose(2 * (top - profile(limits[1, 2])), 3.8415, atol=2e-3)


@pytest.mark.filterwarnings("ignore:The fit did not converge")
def test_truncated_counts_that_may_be_logarithmic_bound_their_dispersion_only_from_below():
    y = np.random.default_rng(1).logseries(0.8, 100)
    fit = hb.MixedModel("y ~ 1", {"y": y}, family="truncated_negative_binomial").fit()
    (_, least_mean, _), (_, low, high) = fit.confint().to_numpy()
    chances = np.linspace(0.3, 0.95, 2000)[:, None]
    assert 2 * (fit.loglik - stats.logser.logpmf(y, chances).sum(axis=1).max()) < 3.84
    assert (least_mean, high) == (-np.inf, np.inf)
    counts = stats.nbinom(1 / low, 1 - chances)
    assert_allclose(2 * (fit.loglik - (counts.logpmf(y) - counts.logsf(0)).sum(axis=1).max()), 3.8415, atol=2e-3)
