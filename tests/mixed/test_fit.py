import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

import hbcore as hb
from tests.oracles.lme4 import CASES, load
from tests.oracles.mixed import FORMULAS, DenseModel, random_table

SLEEP = "Reaction ~ Days + (Days | Subject)"


@pytest.fixture(scope="module")
def sleep():
    return hb.MixedModel(SLEEP, hb.datasets.sleepstudy()).fit()


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_real_data_match_lme4(case):
    model = hb.MixedModel(case.formula, load(case.data))
    fit = model.fit()
    assert (fit.converged, fit.singular) == (True, case.singular)
    assert fit.loglik == pytest.approx(case.reml, abs=1e-5)
    assert fit.fixed["Intercept"] == pytest.approx(case.fixed, abs=1e-3 * case.se)
    assert fit.se["Intercept"] == pytest.approx(case.se, rel=1e-3)
    sds = [fit.sigma, *(sd for cov in fit.cov.values() for sd in np.sqrt(np.diag(cov)))]
    assert_allclose(sorted(sds), case.sds, rtol=1e-3)
    if case.ml is not None:
        assert model.fit(method="ml").loglik == pytest.approx(case.ml, abs=1e-5)


@pytest.mark.parametrize("method", ["reml", "ml"])
@pytest.mark.parametrize("seed", range(2 * len(FORMULAS)))
def test_everything_reported_matches_dense_algebra(seed, method):
    generator = np.random.default_rng(seed)
    formula, table = FORMULAS[seed // 2], random_table(generator)
    weights = table.w if seed % 2 else None
    fit = hb.MixedModel(formula, table, weights=weights).fit(method)
    dense = DenseModel(formula, table, weights)
    want = dense.solve(fit.cov, fit.sigma, method == "reml")
    assert fit.converged
    assert fit.loglik == pytest.approx(want["loglik"], abs=1e-8)
    assert_allclose(fit.fixed, want["beta"], atol=1e-8)
    assert_allclose(fit.vcov, want["vcov"], atol=1e-8)
    for name in fit.cov:
        assert_allclose(fit.random[name].to_numpy().ravel(), want["random"][name], atol=1e-8)
        assert_allclose(fit.random_se[name].to_numpy().ravel() ** 2, want["pev"][name], atol=1e-8)
    for _ in range(6):  # no nearby covariance does better
        nearby = {}
        for factor in dense.factors:
            k, term = len(factor.columns), np.repeat(np.arange(len(factor.blocks)), factor.blocks)
            turn, extra = np.eye(k) + 1e-3 * generator.normal(size=(k, k)), 3e-3 * generator.normal(size=(k, 1))
            nearby[factor.name] = (turn @ fit.cov[factor.name].to_numpy() @ turn.T + extra @ extra.T) * (
                term == term[:, None]
            )
        assert dense.solve(nearby, fit.sigma, method == "reml")["loglik"] <= fit.loglik + 1e-9


def test_wide_crossed_factors_match_dense_algebra():
    """Large enough for the supernodes, the ordering and the BLAS paths."""
    table = random_table(np.random.default_rng(1), n=900, levels=(220, 120, 40))
    formula = "y ~ poly(x, 4) * f + (x + z | a) + (x | b) + (1 | c)"
    fit = hb.MixedModel(formula, table).fit()
    want = DenseModel(formula, table).solve(fit.cov, fit.sigma)
    assert fit.converged
    assert fit.loglik == pytest.approx(want["loglik"], abs=1e-7)
    for name in "abc":
        assert_allclose(fit.random_se[name].to_numpy().ravel() ** 2, want["pev"][name], atol=1e-8)


def test_densely_crossed_factors_match_dense_algebra():
    """Levels that meet most of the other factor are padded into batches; the small ones are not."""
    table, formula = random_table(np.random.default_rng(2), n=1500, levels=(40, 70, 2)), "y ~ x + (x | a) + (1 | b)"
    fit = hb.MixedModel(formula, table).fit()
    want = DenseModel(formula, table).solve(fit.cov, fit.sigma)
    assert fit.converged
    assert fit.loglik == pytest.approx(want["loglik"], abs=1e-7)
    for name in "ab":
        assert_allclose(fit.random_se[name].to_numpy().ravel() ** 2, want["pev"][name], atol=1e-8)
    # A gradient by the weights reads the inverse through the same batches.
    estimate = hb.MixedModel("I(y > 3) ~ x + (x | a) + (1 | b)", table, family="binomial").fit()._estimate
    objective, point = estimate.objective(), estimate.point + np.array([0.2, 0, 0.2, 0.2, 0.1, 0.1])
    slopes = [(objective.settle(point + step) - objective.settle(point - step)) / 2e-4 for step in 1e-4 * np.eye(6)]
    assert_allclose(objective.evaluate(point)[1], slopes, rtol=1e-4, atol=1e-4)


def test_no_random_term_is_least_squares():
    table = random_table(np.random.default_rng(0))
    fit = hb.MixedModel("y ~ x + z", table).fit()
    beta, (squares,), *_ = np.linalg.lstsq(np.c_[np.ones(200), table.x, table.z], table.y)
    assert_allclose(fit.fixed, beta)
    assert fit.sigma**2 == pytest.approx(squares / 197)
    assert_allclose(fit.tests().df, 197)
    assert (fit.cov, fit.random, fit.converged) == ({}, {}, True)


@pytest.mark.parametrize("spread", [1, 1000])
def test_meta_analysis_matches_a_scalar_search(spread):
    generator = np.random.default_rng(3)
    se = np.geomspace(1 / spread, 2, 14)
    table = pd.DataFrame({"study": range(14), "se": se, "y": generator.normal(1, np.hypot(se, 1.5))})
    fit = hb.MixedModel("y ~ 1 + (1 | study)", table, known_se="se").fit()
    dense = DenseModel("y ~ 1 + (1 | study)", table, se**-2)
    best = optimize.minimize_scalar(
        lambda tau: -dense.solve({"study": [[tau**2]]}, 1)["loglik"], bounds=(0, 9), options={"xatol": 1e-8}
    )
    assert fit.converged
    assert fit.loglik == pytest.approx(-best.fun, abs=1e-7)
    assert np.sqrt(fit.cov["study"].iloc[0, 0]) == pytest.approx(best.x, rel=1e-4)
    assert fit.sigma == 1


def test_errors_of_the_variances_match_a_numerical_hessian(sleep):
    dense = DenseModel(SLEEP, hb.datasets.sleepstudy())
    at = sleep.components.var_cov.to_numpy()
    steps = np.diag(2e-3 * sleep.components.se)

    def loglik(x):
        return dense.solve({"Subject": [[x[0], x[2]], [x[2], x[1]]]}, np.sqrt(x[3]))["loglik"]

    hessian = [
        [(loglik(at + a + b) - loglik(at + a - b) - loglik(at - a + b) + loglik(at - a - b)) / 4 for a in steps]
        for b in steps
    ]
    covariance = steps @ np.linalg.inv(-np.array(hessian)) @ steps
    assert_allclose(sleep.components.se, np.sqrt(np.diag(covariance)), rtol=1e-3)
    assert sleep.components.sd_corr_se.iloc[0] == pytest.approx(np.sqrt(covariance[0, 0] / at[0]) / 2, rel=1e-3)


def test_a_variance_on_the_boundary_has_no_standard_error():
    components = hb.MixedModel("Yield ~ 1 + (1 | Batch)", load("lme4.Dyestuff2")).fit().components
    assert components.var_cov.iloc[0] == 0
    assert np.isnan(components.se.iloc[0])
    assert components.se.iloc[1] == pytest.approx(components.var_cov.iloc[1] * np.sqrt(2 / 29))


def test_satterthwaite_matches_lmertest(sleep):
    assert_allclose(sleep.tests().df, 17, rtol=1e-4)
    exam = CASES["exam"]
    found = hb.MixedModel(exam.formula, load(exam.data)).fit().tests(df="satterthwaite").df
    assert_allclose(found, [79.349106, 56.454303, 4031.30989, 67.483271, 59.795141], rtol=1e-3)


def test_refit_equals_a_new_model():
    table = random_table(np.random.default_rng(0))
    table.loc[[3, 8], "x"] = np.nan
    formula, y = "y ~ x + offset(z) + (x | a) + (1 | b)", table.y + table.w
    first = hb.MixedModel(formula, table).fit("ml")
    want = hb.MixedModel(formula, table.assign(y=y)).fit("ml")
    for values in (y, y[table.x.notna()]):
        assert first.refit(values).loglik == pytest.approx(want.loglik, abs=1e-9)
    with pytest.raises(ValueError, match="200 rows"):
        first.refit(y.to_numpy()[:5])
    with pytest.raises(ValueError, match="missing or infinite in 1 of"):
        first.refit(y.where(y.index != 0))


def test_predictions_add_the_effects_of_known_groups(sleep):
    new = pd.DataFrame({"Days": [2, 2, np.nan], "Subject": [309, 999, 309]}, index=[7, 7, 1])
    population = sleep.fixed @ [1, 2]
    assert_allclose(sleep.predict(new), [population + sleep.random["Subject"].loc[309] @ [1, 2], population, np.nan])
    assert_allclose(sleep.predict({"Days": [2]}, groups=False), [population])
    assert_allclose(sleep.predict(), sleep.predict(hb.datasets.sleepstudy()))


def test_summary_reads_like_lme4s(sleep):
    text = " ".join(str(sleep).split())
    for line in ["REML criterion: 1743.6", "Subject Intercept 612.1 24.74", "Days 35.07 5.922 0.07", "251.4 6.825"]:
        assert line in text
    assert str(sleep.summary()) == str(sleep)


def test_labels_stay_text_in_html():
    table = random_table(np.random.default_rng(0)).replace({"f": {"q": "q<script>"}})
    html = hb.MixedModel("y ~ f + (1 | a)", table).fit()._repr_html_()
    assert "&lt;script&gt;" in html
    assert "<script>" not in html


def test_models_and_fits_pickle(sleep):
    copy = pickle.loads(pickle.dumps(sleep))
    assert_allclose(copy.random_se["Subject"], sleep.random_se["Subject"])
    assert_allclose(copy.predict(), sleep.predict())
    model = hb.MixedModel(SLEEP, hb.datasets.sleepstudy(), priors={"sd_Subject": hb.HalfNormal(9)})
    assert_allclose(pickle.loads(pickle.dumps(model)).sample(rng=1)["beta"], model.sample(rng=1)["beta"])


def test_threads_can_share_a_model():
    model = hb.MixedModel(FORMULAS[4], random_table(np.random.default_rng(0), n=2000, levels=(300, 80, 5)))
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: round(model.fit().loglik, 8), range(8)))) == 1


def test_an_unknown_factor_is_answered_with_those_there_are():
    data = hb.datasets.sleepstudy().assign(week=lambda table: table.Days // 5)
    with pytest.raises(KeyError, match="no 'week' among 'Subject', 'Subject:week'"):
        hb.MixedModel("Reaction ~ Days + (1 | Subject/week)", data).fit().random["week"]
