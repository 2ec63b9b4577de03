import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import hbcore as hb
from tests.oracles.lme4 import load
from tests.oracles.mixed import DenseModel

SLEEP = "Reaction ~ Days + (Days | Subject)"


def test_a_balanced_design_has_known_sampling_laws():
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
    assert found.upper == pytest.approx(fit.sigma * np.sqrt((stats.f(5, 24).ppf(0.975) - 1) / 5), rel=0.2)


@pytest.mark.slow
def test_coverage():
    data, generator, hits = hb.datasets.sleepstudy(), np.random.default_rng(1), []
    fit, dense = hb.MixedModel(SLEEP, data).fit(), DenseModel(SLEEP, data)
    truth = fit.confint(method="wald").estimate
    for _ in range(300):
        again = fit.refit(dense.simulate(fit.fixed, fit.cov, fit.sigma, generator)[0])
        found = again.confint(method="bootstrap", replicates=399, rng=generator)
        hits.append((found.lower <= truth) & (truth <= found.upper))
    print(np.mean(hits, axis=0))
    # With 18 levels the group's sds and correlation fall short of the nominal 95%, as the docs say.
    assert_allclose(np.mean(hits, axis=0), [0.95, 0.95, 0.95, 0.92, 0.92, 0.92], atol=0.04)
