"""Expected figures are from lme4's confint(), which interpolates its profiles, and anova()."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import hbcore as hb
from tests.oracles.lme4 import load
from tests.oracles.mixed import DenseModel

SLEEP = "Reaction ~ Days + (Days | Subject)"


def sleep(formula=SLEEP, rows=slice(None)):
    return hb.MixedModel(formula, hb.datasets.sleepstudy()[rows]).fit()


def test_profile_intervals_match_lme4():
    want = {
        "beta[Intercept]": [237.68069551, 265.12951468],
        "beta[Days]": [7.35865328, 13.57591875],
        "sigma": [22.89826688, 28.85799651],
        "sd_Subject[Intercept]": [14.38141816, 37.71599532],
        "sd_Subject[Days]": [3.80116405, 8.75338075],
        "corr_Subject[Intercept, Days]": [-0.48150076, 0.68498627],
    }
    table = sleep().confint()
    assert table.index.tolist() == list(want)
    assert_allclose(table[["lower", "upper"]], list(want.values()), rtol=1e-4)


def test_profile_intervals_from_the_boundary():
    table = hb.MixedModel("Yield ~ 1 + (1 | Batch)", load("lme4.Dyestuff2")).fit().confint()
    assert_allclose(table[["lower", "upper"]], [[4.3121, 7.0190923], [2.892831, 4.8158326], [0, 2.0840435]], rtol=3e-4)


def test_profile_intervals_of_a_binomial_model():
    formula = "cbind(incidence, size - incidence) ~ factor(period) + (1 | herd)"
    table = hb.MixedModel(formula, load("lme4.cbpp"), family="binomial").fit().confint(["sd_herd", "beta[Intercept]"])
    assert_allclose(table[["lower", "upper"]], [[0.3460732, 1.09997465], [-1.901212, -0.947754]], rtol=2e-3)


@pytest.mark.parametrize(
    ("method", "replicates"), [("wald", 200), pytest.param("profile", 600, marks=pytest.mark.slow)]
)
def test_intervals_cover(method, replicates):
    generator = np.random.default_rng(0)
    table = {"x": generator.normal(size=240), "g": np.arange(240) % 40, "y": generator.normal(size=240)}
    fit, dense = hb.MixedModel("y ~ x + (1 | g)", table).fit(), DenseModel("y ~ x + (1 | g)", table)
    truth, covered = np.array([1, 0.5, 2, 1.5]), 0
    for _ in range(replicates):
        limits = fit.refit(dense.simulate(truth[:2], {"g": [[1.5**2]]}, 2, generator)[0]).confint(
            method=method, level=0.8
        )
        covered += ((limits.lower < truth) & (truth < limits.upper)).to_numpy().astype(int)
    assert_allclose(covered / replicates, 0.8, atol=4 * np.sqrt(0.16 / replicates))


def test_reml_fits_with_other_fixed_effects_are_compared_by_ml():
    table = hb.compare(full=sleep(), null=sleep("Reaction ~ 1 + (1 | Subject)"))
    assert table.index.tolist() == ["null", "full"]
    assert (table.method == "ml").all()
    assert_allclose(table[["aic", "bic"]], [[1916.54, 1926.12], [1763.94, 1783.10]], atol=0.006)
    assert table.loc["full", ["chi2", "df"]].tolist() == [pytest.approx(158.602, abs=1e-3), 3]
    assert (hb.compare(sleep(), sleep("Reaction ~ Days + (Days || Subject)")).method == "reml").all()


def test_models_that_are_not_nested_get_no_test():
    assert hb.compare(sleep(), sleep("Reaction ~ I(Days^2) + (1 | Subject)")).p.isna().all()


def test_fits_to_other_rows_or_responses_are_refused():
    fit = sleep()
    for other in (
        sleep(rows=slice(1, None)),
        sleep("log(Reaction) ~ 1 + (1 | Subject)"),
        fit.refit(fit.predict() ** 2 % 7),
    ):
        with pytest.raises(ValueError, match="different rows or responses"):
            hb.compare(fit, other)


def test_shares_of_variance():
    fit = sleep()
    days = hb.datasets.sleepstudy().Days.to_numpy()
    G = fit.cov["Subject"].to_numpy()
    random = np.mean(G[0, 0] + 2 * G[0, 1] * days + G[1, 1] * days**2)
    fixed = np.var(fit.fixed["Days"] * days, ddof=1)
    assert fit.icc()["Subject"] == pytest.approx(random / (random + fit.sigma**2))
    assert_allclose(fit.r2(), np.array([fixed, fixed + random]) / (fixed + random + fit.sigma**2))
