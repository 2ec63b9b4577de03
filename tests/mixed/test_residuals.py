"""Fits of several traits, variances by group and AR(1) errors."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hbcore as hb
from tests.mixed.residual_cases import CASES, DAYS, RELATED, Case
from tests.oracles.calibration import assert_means
from tests.oracles.residuals import derivatives


@pytest.mark.parametrize(("name", "method"), [(name, method) for name in CASES for method in ("reml", "ml")])
def test_fits_match_the_dense_model(name, method):
    case = CASES[name]
    table = case.simulate()
    fit = case.model(table).fit(method)
    assert fit.converged
    assert not fit.singular
    estimates, errors = fit.components.var_cov.to_numpy(), fit.components.se.to_numpy()
    dense = case.dense(table, *case.unpack(table, estimates))
    assert fit.loglik == pytest.approx(dense.loglik(method == "reml"), abs=1e-8)
    assert (fit.n_obs, fit.n_parameters) == (len(dense.y), len(dense.beta) + len(estimates))
    assert_allclose(fit.fixed, dense.beta, atol=1e-8)
    assert_allclose(fit.vcov, dense.vcov, atol=1e-8)
    assert_allclose(fit.predict().T.ravel(), dense.fitted(), atol=1e-8)
    for term, group in enumerate(case.terms):
        assert_allclose(fit.random[group].to_numpy().ravel(), dense.effects(term), atol=1e-8)
        assert_allclose(fit.random_se[group].to_numpy().ravel() ** 2, dense.error_variances(term), atol=1e-8)

    # Along a few directions in units of standard errors, since the dense Hessian is expensive.
    directions = np.linalg.qr(np.random.default_rng(0).normal(size=(len(errors), min(len(errors), 3))))[0].T * errors
    for direction in directions:
        ends = [case.dense(table, *case.unpack(table, estimates + h * direction)) for h in (1e-4, -1e-4)]
        assert abs(ends[0].loglik(method == "reml") - ends[1].loglik(method == "reml")) / 2e-4 < 1e-4


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (case.t > 1 and bool(case.terms))) for name, case in CASES.items()],
)
def test_standard_errors_match_the_dense_information(name):
    case = CASES[name]
    table = case.simulate()
    fit = case.model(table).fit()
    estimates, errors = fit.components.var_cov.to_numpy(), fit.components.se.to_numpy()
    gradient, hessian = derivatives(
        lambda x: case.dense(table, *case.unpack(table, x)).loglik(True), estimates, errors / 500
    )
    assert np.abs(gradient * errors).max() < 1e-4
    assert_allclose(errors, np.sqrt(np.linalg.inv(-hessian).diagonal()), rtol=1e-3)


def sleep():
    table = hb.datasets.sleepstudy()
    return table.assign(late=np.where(table.Days >= 5, "late", "early"), t=table.Days**1.5)


# nlme 3.1-170, with d the table above and e <- d[(0:179) %% 7 != 3, ]: logLik, the slope, its error, sigma and phi of
#   lme(Reaction ~ Days, d, ~ Days | Subject, correlation = corAR1(form = ~ Days | Subject))
#   lme(Reaction ~ Days, d, ~ Days | Subject, weights = varIdent(form = ~ 1 | late), method = "ML")
#   lme(Reaction ~ Days, e, ~ 1 | Subject, correlation = corAR1(0.5, form = ~ Days | Subject), weights = <the same>)
#   gls(Reaction ~ Days, d, correlation = corCAR1(form = ~ t | Subject))
# Under ML, nlme's table multiplies the errors by sqrt(n / (n - p)).
BY_DAY, BY_HALF = {"ar1": ("Days", "Subject")}, {"variance_by": "late"}
NLME = [
    ("+ (Days | Subject)", BY_DAY, "reml", False, -862.05824455, 10.467008, 1.521824, 30.661275, 0.492073),
    ("+ (Days | Subject)", BY_HALF, "ml", False, -867.63054924, 10.206412, 1.519938, [18.307585, 31.500641], 0),
    (
        "+ (1 | Subject)",
        BY_DAY | BY_HALF,
        "reml",
        True,
        -741.39632984,
        10.262669,
        1.317836,
        [26.2948, 46.0026],
        0.624617,
    ),
    ("", {"ar1": ("t", "Subject")}, "reml", False, -864.98889061, 9.902383, 1.680926, 51.747144, 0.934256),
]


@pytest.mark.parametrize(("terms", "options", "method", "gaps", "loglik", "slope", "se", "sigma", "phi"), NLME)
def test_fits_match_nlme(terms, options, method, gaps, loglik, slope, se, sigma, phi):
    table = sleep()[(np.arange(180) % 7 != 3) | (not gaps)]
    fit = hb.MixedModel(f"Reaction ~ Days {terms}", table, **options).fit(method)
    assert -1e-7 < fit.loglik - loglik < 1e-4  # nlme stops a little short
    assert_allclose([fit.fixed["Days"], fit.se["Days"], fit.phi], [slope, se, phi], rtol=3e-4)
    assert_allclose(fit.sigma, sigma, rtol=3e-4)


def test_one_group_is_the_ordinary_model():
    formula, table = "Reaction ~ Days + (Days | Subject)", sleep().assign(everyone="all")
    plain, grouped = (hb.MixedModel(formula, table, variance_by=by).fit() for by in (None, "everyone"))
    assert_allclose(grouped.components, plain.components, rtol=1e-5)
    assert_allclose(grouped.tests(), plain.tests(), rtol=1e-3)
    assert_allclose(grouped.residual_cov, plain.residual_cov, rtol=1e-6)


def test_units_do_not_matter():
    case = CASES["two traits, slopes"]
    table = case.simulate()
    moved = table.assign(p=1e9 * table.p, q=1e-9 * (table.q + 1e6), x=table.x + 2000)
    fit, other = (case.model(each).fit("ml") for each in (table, moved))
    assert other.loglik == pytest.approx(fit.loglik - (table.p.count() - table.q.count()) * np.log(1e9), abs=1e-6)
    assert_allclose(other.sigma, fit.sigma * [1e9, 1e-9], rtol=1e-5)
    assert_allclose(other.predict() * [1e-9, 1e9] - [0, 1e6], fit.predict(), atol=1e-5)
    post, again = (case.model(each).sample(500, chains=2, rng=1) for each in (table, moved))
    assert_means(
        {"sigma": again["sigma"] * [1e-9, 1e9]},
        {"sigma": post.mean("sigma")},
        exact_error={"sigma": hb.diagnose(post["sigma"]).mcse},
    )


def test_time_may_be_dates_or_in_any_unit():
    table = sleep()
    table = table.assign(
        date=pd.Timestamp("2020-02-25") + pd.to_timedelta(table.Days, "D"), year=2020 + table.Days / 10
    )
    day, date, year = (
        hb.MixedModel("Reaction ~ Days + (1 | Subject)", table, ar1=(time, "Subject")).fit()
        for time in ("Days", "date", "year")
    )
    assert_allclose([date.loglik, year.loglik], day.loglik, atol=1e-7)
    assert_allclose([date.phi, year.phi**0.1], day.phi, rtol=1e-5)


def test_a_correlation_in_continuous_time_stops_at_zero():
    case = CASES["negative ar1"]
    table = case.simulate()
    fit = hb.MixedModel(case.formula, table.assign(day=table.day**0.9), **DAYS).fit()
    assert (fit.phi, fit.converged) == (0, True)
    assert fit.loglik == pytest.approx(hb.MixedModel(case.formula, table).fit().loglik, abs=1e-7)


def test_traits_that_are_never_recorded_together():
    case = Case(2, {"subject": False})
    table = case.simulate()
    table = table.assign(p=table.p.where(table.index % 2 == 0), q=table.q.where(table.index % 2 == 1))
    fit = case.model(table).fit()
    assert fit.converged
    assert np.isnan(fit.residual_cov.loc["p", "q"])
    assert "No row has p with q" in str(fit)
    values, errors = fit.components.var_cov.to_numpy()[:-1], fit.components.se.to_numpy()[:-1]
    gradient, hessian = derivatives(
        lambda x: case.dense(table, *case.unpack(table, [*x, 0])).loglik(True), values, errors / 500
    )
    assert np.abs(gradient * errors).max() < 1e-4
    assert_allclose(errors, np.sqrt(np.linalg.inv(-hessian).diagonal()), rtol=1e-3)


@pytest.mark.parametrize("seed", range(6))
def test_boundaries_are_maxima(seed):
    """With one record an animal and little data, the genetic or the residual covariance usually loses rank."""
    case, generator = Case(2, {"animal": False}, RELATED, missing=0.2), np.random.default_rng(seed)
    table = case.table(generator, 44)
    table = case.respond(table, generator, np.ones(4), [np.eye(2) + 0.5], [0.2 * np.eye(2)], 0)[0]
    fit = case.model(table).fit()
    assert fit.converged

    def loglik(roots):
        genetic, residual = roots @ roots.swapaxes(1, 2) + 1e-12 * np.eye(2)
        return case.dense(table, [genetic], residual[None], 0).loglik(True)

    values, vectors = np.linalg.eigh([fit.cov["animal"], fit.residual_cov])
    roots = vectors * np.sqrt(np.abs(values))[:, None]
    assert fit.singular == (values.min() < 1e-9)
    assert loglik(roots) == pytest.approx(fit.loglik, abs=1e-3)
    assert max(loglik(roots + 0.02 * generator.normal(size=roots.shape)) for _ in range(40)) < fit.loglik + 1e-4


def test_tiny_residuals_are_estimated_and_repeated_traits_reported():
    case = Case(2, {"subject": False})
    table, noise = case.simulate(), np.random.default_rng(0).normal(size=132)
    fit = case.model(table.assign(q=table.subject + 1e-3 * noise)).fit()
    assert fit.converged
    assert fit.sigma["q"] == pytest.approx(1e-3 * noise.std(), rel=0.1)
    with pytest.warns(hb.ConvergenceWarning, match="repeat one another"):
        case.model(table.assign(q=2 * table.p)).fit()


def test_results_read_by_trait():
    case = Case(2, {"subject": False}, missing=0.3)
    table = case.simulate()
    table["kind"] = np.where(table.q.isna() & (table.x > 0), "z", np.where(table.rater > 5, "y", "x"))
    with pytest.warns(UserWarning, match=r"q:kind\[T.z\]"):
        model = hb.MixedModel("cbind(p, q) ~ kind + offset(x) + (1 | subject)", table)
    fit, post = model.fit(), model.sample(200, rng=0)
    assert list(fit.fixed.index) == ["p:Intercept", "p:kind[T.y]", "p:kind[T.z]", "q:Intercept", "q:kind[T.y]"]
    assert list(fit.cov["subject"]) == list(fit.residual_cov) == list(fit.sigma.index) == ["p", "q"]
    new = pd.DataFrame({"kind": ["y", "x", None, "x"], "x": [1.0, 0, 0, 0], "subject": [3, 99, 3, 99]})
    b, u = fit.fixed, fit.random["subject"].loc[3]
    want = [[b[f"{t}:Intercept"] + seen * (1 + b[f"{t}:kind[T.y]"] + u[t]) for t in "pq"] for seen in (1, 0)]
    assert_allclose(fit.predict(new), [*want, [np.nan] * 2, want[1]])
    assert_allclose(post.predict(new), fit.predict(new), atol=0.2)
    draws = post.overall_effects(new, rng=0)
    assert draws.shape == (4, 200, 4, 2)
    assert_allclose(draws[:, :, 0].mean(axis=(0, 1)), post.predict(new)[0])
    sd = post["sd_subject"]
    spread = (sd[..., None] * post["corr_subject"] * sd[..., None, :]).mean(axis=(0, 1))
    assert_array_equal(draws[:, :, 1], draws[:, :, 3])
    draws = post.overall_effects(new.assign(subject=[3, 98, 3, 99]), rng=0)
    assert_allclose(np.cov((draws[:, :, 1] - draws[:, :, 3]).reshape(-1, 2).T) / 2, spread, atol=0.25 * spread.max())
    assert {"sigma[q]", "corr_residual[p, q]", "corr_subject[p, q]"} <= set(post.summary().index)
    assert "Traits: p" in str(fit)
    assert "corr_residual" in str(post)
    assert_array_equal(pickle.loads(pickle.dumps(fit)).predict(new), fit.predict(new))
    assert_array_equal(pickle.loads(pickle.dumps(post)).predict(new), post.predict(new))


def test_refit():
    case = CASES["two traits by group"]
    table = case.simulate()
    Y = table[["q", "p"]].to_numpy() * [3, 1]
    want = case.model(table.assign(p=Y[:, 0], q=Y[:, 1])).fit()
    assert case.model(table).fit().refit(Y).loglik == pytest.approx(want.loglik)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("p ~ x", {"ar1": ("sex", "subject")}, "same subject and the same time"),
        ("p ~ x", {"ar1": ("day", "when")}, "no subject of ar1 has two rows"),
        ("p ~ x", {"ar1": ("day", "subjet")}, "subject"),
        ("p ~ x", {"ar1": ("word", "subject")}, "time of ar1"),
        ("p ~ x", {"variance_by": "when"}, "fewer than two values"),
        ("p ~ x", {"variance_by": "sex", "known_se": "w"}, "known_se"),
        ("day ~ x", {"variance_by": "sex", "family": "poisson"}, "continuous response"),
        ("cbind(p, q) ~ x", {"known_se": "w"}, "known_se"),
        ("cbind(p, q) ~ x", DAYS, "all its traits or none"),
        ("cbind(p, w) ~ x", DAYS | {"variance_by": "site"}, "stay in one group"),
        ("cbind(p, q) ~ x + (1 | day)", {}, "one value of p for each level"),
        ("cbind(p, x) ~ x", {}, "reproduce x exactly"),
        ("cbind(p, q) ~ x", {"priors": {"phi": hb.Uniform()}}, "priors names 'phi'"),
        ("p ~ x", DAYS | {"priors": {"phi": hb.Uniform(2, 3)}}, "between -1 and 1"),
        ("cbind(p, q) ~ x", {"priors": {"sigma2": hb.InverseWishart(4, np.eye(3))}}, "InverseWishart"),
    ],
)
def test_bad_input(formula, options, message):
    table = Case(2, {}).simulate()
    table = table.assign(q=table.q.where(table.index > 3), word=["w" * (i + 1) for i in table.index])
    with pytest.raises(ValueError, match=message):
        hb.MixedModel(formula, table, **options)


@pytest.mark.parametrize(
    "times",
    [
        pd.date_range("2020-01-01", periods=299, tz="Europe/Berlin").tz_convert("UTC"),
        pd.date_range("1990", periods=299, freq="WOM-3FRI"),
        np.round(1990 + np.arange(299) / 12, 3),
    ],
)
def test_nearly_even_times_keep_a_negative_correlation(times):
    y = np.random.default_rng(0).normal(size=299)
    for t in range(1, 299):
        y[t] -= 0.7 * y[t - 1]
    even, nearly = (
        hb.MixedModel("y ~ 1", pd.DataFrame({"y": y, "t": t}), ar1="t").fit() for t in (np.arange(299), times)
    )
    assert nearly.phi < 0
    assert nearly.loglik == pytest.approx(even.loglik, abs=2)
    simulated = nearly.simulate(20, rng=1)
    assert np.corrcoef(simulated[:, 1:].ravel(), simulated[:, :-1].ravel())[0, 1] == pytest.approx(even.phi, abs=0.06)


@pytest.mark.parametrize("jitter", [0, 0.3])
def test_fixed_subjects_may_leave_reml_highest_at_a_random_walk(jitter):
    rng, subject = np.random.default_rng(0), np.arange(12).repeat(15)
    time, x = np.tile(np.arange(15), 12) + rng.uniform(0, jitter, 180), rng.normal(size=180)
    y = x + (rng.normal(size=(12, 1)) + rng.normal(size=(12, 15))).cumsum(axis=1).ravel()
    model = hb.MixedModel("y ~ x + factor(s)", {"y": y, "x": x, "t": time, "s": subject}, ar1=("t", "s"))
    fit = model.fit()
    gaps, steps_x, steps_y = (np.diff(each.reshape(12, 15)).ravel() for each in (time, x, y))
    slope = (steps_x / gaps @ steps_y) / (information := steps_x / gaps @ steps_x)
    variance = ((steps_y - slope * steps_x) ** 2 / gaps).sum() / (len(gaps) - 1)
    assert fit.converged
    assert "random walk" in str(fit)
    assert_allclose([fit.fixed["x"], fit.se["x"]], [slope, np.sqrt(variance / information)], rtol=1e-4)
    lower, upper = fit.confint("phi").iloc[0, 1:]
    assert (upper, fit.loglik - model.fit(given={"phi": lower}).loglik) == (1, pytest.approx(1.9207, abs=0.005))
