"""Expected figures are from lme4's confint(), which interpolates its profiles, and anova()."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import hbcore as hb
from hbcore.mixed.inference import profile
from tests.catalogue import table
from tests.oracles.lme4 import load
from tests.oracles.mixed import DenseModel
from tests.oracles.residuals import derivatives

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
    table = hb.MixedModel(SLEEP, hb.datasets.sleepstudy()).fit("ml").confint()
    assert table.index.tolist() == list(want)
    assert_allclose(table[["lower", "upper"]], list(want.values()), rtol=1e-4)


def test_a_reml_fit_profiles_the_restricted_likelihood():
    """In this balanced design both profiles have closed forms."""
    fit, cut = sleep(), stats.chi2(1).ppf(0.95)
    table = fit.confint()[["lower", "upper"]]
    t, ratio = (table.loc["beta[Days]"] - fit.fixed["Days"]) / fit.se["Days"], (fit.sigma / table.loc["sigma"]) ** 2
    assert_allclose(17 * np.log1p(t**2 / 17), cut, rtol=1e-4)
    assert_allclose(144 * (ratio - 1 - np.log(ratio)), cut, rtol=1e-4)


def test_wald_limits_of_a_dispersion_match_statsmodels():
    from statsmodels.discrete.discrete_model import NegativeBinomial

    generator = np.random.default_rng(0)
    x = generator.normal(size=300)
    y = generator.negative_binomial(2, 2 / (2 + np.exp(1 + x / 2)))
    want = NegativeBinomial(y, np.c_[np.ones(300), x]).fit(disp=0)
    fit = hb.MixedModel("y ~ x", {"x": x, "y": y}, family="negative_binomial").fit()
    assert fit.family_se == {"dispersion": pytest.approx(want.bse[2], rel=1e-3)}
    reach = np.array([0, -1.96, 1.96]) * want.bse[2] / want.params[2]  # which the chi-squared limits tend to
    assert_allclose(fit.confint("dispersion", method="wald").iloc[0], want.params[2] * np.exp(reach), rtol=5e-3)


@pytest.mark.parametrize("family", ["student_t", "nig"])
def test_wald_limits_of_tails_match_the_observed_information(family):
    generator = np.random.default_rng(0)
    y = generator.standard_t(4, 500) + (family == "nig") * generator.exponential(size=500)
    fit = hb.MixedModel("y ~ 1", {"y": y}, family=family).fit()
    table = fit.confint(method="wald")

    def loglik(x):
        if family == "student_t":
            return stats.t.logpdf(y, x[2], x[0], x[1]).sum()
        centre, sigma, shape, skew = x
        root = np.sqrt(shape)
        return stats.norminvgauss.logpdf(
            y, np.hypot(shape, skew * root), skew * root, centre - sigma * skew, sigma * root
        ).sum()

    errors = np.sqrt(
        np.linalg.inv(-derivatives(loglik, table.estimate.to_numpy(), np.full(len(table), 1e-3))[1]).diagonal()
    )
    above = (table[["estimate", "upper"]] - (table.index == "df")[:, None])[1:3]
    scale, tail = above.estimate * np.log(above.upper / above.estimate) / 1.96
    assert tail == pytest.approx(errors[2], rel=0.01)
    assert scale == pytest.approx(errors[1], rel=0.1)  # which is an approximation
    if family == "nig":
        assert (table.upper - table.estimate)["skew"] == pytest.approx(1.96 * errors[3], rel=0.02)


def test_profile_intervals_from_the_boundary():
    table = hb.MixedModel("Yield ~ 1 + (1 | Batch)", load("lme4.Dyestuff2")).fit("ml").confint()
    assert_allclose(table[["lower", "upper"]], [[4.3121, 7.0190923], [2.892831, 4.8158326], [0, 2.0840435]], rtol=3e-4)


def test_profile_intervals_of_a_binomial_model():
    formula = "cbind(incidence, size - incidence) ~ factor(period) + (1 | herd)"
    fit = hb.MixedModel(formula, load("lme4.cbpp"), family="binomial").fit(quadrature=1)
    table = fit.confint(["sd_herd", "beta[Intercept]"])
    assert_allclose(table[["lower", "upper"]], [[0.3460732, 1.09997465], [-1.901212, -0.947754]], rtol=2e-3)


def test_wald_intervals_cover():
    generator, replicates = np.random.default_rng(0), 200
    table = {"x": generator.normal(size=240), "g": np.arange(240) % 40, "y": generator.normal(size=240)}
    fit, dense = hb.MixedModel("y ~ x + (1 | g)", table).fit(), DenseModel("y ~ x + (1 | g)", table)
    truth, covered = np.array([1, 0.5, 2, 1.5]), 0
    for _ in range(replicates):
        limits = fit.refit(dense.simulate(truth[:2], {"g": [[1.5**2]]}, 2, generator)[0]).confint(
            method="wald", level=0.8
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


def test_fits_that_weigh_their_rows_differently_are_not_nested():
    data = hb.datasets.sleepstudy().assign(w=lambda t: 1 + t.Days, half=lambda t: t.Days > 4, odd=lambda t: t.Days % 2)

    def p_value(small, large):
        first = hb.MixedModel("Reaction ~ 1 + (1 | Subject)", data, **small).fit()
        return hb.compare(first, hb.MixedModel("Reaction ~ Days + (1 | Subject)", data, **large).fit()).p.iloc[1]

    assert np.isnan(p_value({}, {"weights": "w"}))
    assert np.isnan(p_value({"known_se": 10 * data.w}, {"known_se": 20 * data.w}))
    assert np.isnan(p_value({"variance_by": "half"}, {"variance_by": "odd"}))
    assert p_value({"variance_by": "half"}, {"variance_by": "Days"}) < 1e-6
    assert p_value({"weights": "w"}, {"weights": 3 * data.w}) == pytest.approx(p_value(*[{"weights": "w"}] * 2), abs=0)


def test_limits_by_chords_are_those_of_the_general_search(monkeypatch):
    """The last fit is singular, and its intercept has a saddle point at a variance of zero."""
    rng = np.random.default_rng(2)
    g, x, noise = np.arange(2000) % 400, *rng.normal(size=(2, 2000))
    data = {"g": g, "x": x, "y": noise + rng.normal(size=400)[g] * (1 + x) + rng.normal(size=400)[g]}
    few = {"g": g[:30] % 5, "y": noise[:30] - 0.3 * noise[:30].reshape(6, 5).mean(axis=0)[g[:30] % 5]}
    fits = [hb.MixedModel("y ~ x + (x | g)", data).fit(), hb.MixedModel("y ~ (1 | g)", few).fit()]
    assert fits[1].singular
    with monkeypatch.context() as patch:
        patch.setattr(profile.Contour, "_push", None)
        found = [fits[0].confint()]
    found.append(fits[1].confint())
    monkeypatch.setattr(profile.Contour, "_by_chords", lambda *_: None)
    for ours, fit in zip(found, fits, strict=True):
        assert_allclose(ours[["lower", "upper"]], fit.confint()[["lower", "upper"]], atol=1e-6)


@pytest.mark.parametrize(("share", "seed"), [(1, 2), (1, 3), (0.85, 21), (0.85, 26), (0.85, 29)])
def test_a_search_that_stalls_on_the_contour_goes_on_to_the_limit(share, seed):
    data = table().sample(frac=share, random_state=seed)
    model = hb.MixedModel("yes ~ x + (1 | g) + (1 | h)", data, family="binomial", link="probit")
    fit, quantile = model.fit(), stats.chi2.ppf(0.95, 1)
    limits = fit.confint()
    for group in "gh":
        for sd in limits.loc[f"sd_{group}[Intercept]", ["lower", "upper"]]:
            deviance = 2 * (fit.loglik - model.fit(given={f"sd_{group}": sd}).loglik)
            assert deviance < quantile if sd == 0 else deviance == pytest.approx(quantile, abs=0.01)
