import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import hbcore as hb
from tests.mixed.residual_cases import CASES
from tests.oracles.lme4 import load

SLEEP = "Reaction ~ Days + (Days | Subject)"


def test_a_balanced_design_has_known_sampling_distributions():
    fit = hb.MixedModel(SLEEP, hb.datasets.sleepstudy()).fit()
    found = fit.confint(method="bootstrap", replicates=4000, level=0.9, rng=1)[["lower", "upper"]]
    z = (found[:2].to_numpy() - fit.fixed.to_numpy()[:, None]) / fit.se.to_numpy()[:, None]
    assert_allclose(z, [stats.t(17).interval(0.9)] * 2, atol=0.12)
    assert_allclose(found.loc["sigma"], fit.sigma * np.sqrt(144 / stats.chi2(144).ppf([0.95, 0.05])), rtol=0.01)


def test_any_executor_gives_the_local_result():
    fit = hb.MixedModel(SLEEP, hb.datasets.sleepstudy()).fit()
    fit.tests()
    options = {"method": "bootstrap", "replicates": 130}
    local = fit.confint(**options, rng=1)
    assert not local.equals(fit.confint(**options, rng=2))
    for executor in ThreadPoolExecutor(3), ProcessPoolExecutor(1, multiprocessing.get_context("spawn")):
        with executor:
            assert local.equals(fit.confint(**options, rng=1, executor=executor))
    with pytest.raises(TypeError, match="executor"):
        fit.confint(**options, executor=4)


def test_counts_and_shares_agree():
    herds, options = load("lme4.cbpp"), {"method": "bootstrap", "replicates": 200, "rng": 1}
    counts = hb.MixedModel("cbind(incidence, size - incidence) ~ period + (1 | herd)", herds, family="binomial").fit()
    shares = hb.MixedModel("I(incidence / size) ~ period + (1 | herd)", herds, family="binomial", weights="size").fit()
    found = counts.confint(**options)
    assert_allclose(found, shares.confint(**options), atol=1e-4)
    assert_allclose((found.upper - found.lower)[:2], 3.92 * counts.se, rtol=0.25)


def test_a_variance_of_zero_has_an_upper_limit():
    fit = hb.MixedModel("Yield ~ (1 | Batch)", load("lme4.Dyestuff2")).fit()
    found = fit.confint("sd_Batch", method="bootstrap", rng=1).iloc[0]
    assert found.estimate == found.lower == 0
    assert found.upper == pytest.approx(fit.sigma * np.sqrt((1 / stats.f(5, 24).ppf(0.025) - 1) / 5), rel=0.2)


def test_limits_past_the_last_replicates_match_the_exact_ones():
    """With six levels and next to no noise, the variance is a multiple of a chi-squared variable."""
    generator, g = np.random.default_rng(0), np.arange(30) % 6
    fit = hb.MixedModel(
        "y ~ (1 | g)", {"y": 100 * generator.normal(size=6)[g] + generator.normal(size=30), "g": g}
    ).fit()
    found = fit.confint("sd_g", method="bootstrap", replicates=3000, rng=1).iloc[0]
    assert_allclose(found[1:], found.estimate * np.sqrt(5 / stats.chi2(5).ppf([0.975, 0.025])), rtol=0.2)


@pytest.mark.parametrize("name", ["two traits, crossed", "negative ar1"])
def test_structured_residuals(name):
    fit = CASES[name].model(CASES[name].simulate()).fit()
    names = ["beta", "sigma", "phi" if "ar1" in name else "corr_residual"]
    found, wald = fit.confint(names, method="bootstrap", replicates=300, rng=1), fit.confint(names, method="wald")
    assert ((found - wald).abs().max(axis=1) < 0.2 * (wald.upper - wald.lower)).all()
