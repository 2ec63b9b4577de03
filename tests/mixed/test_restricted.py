"""REML of GLMMs and heavy tails, the default where many fixed levels would bias a scale or a zero inflation."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import hbcore as hb

pytestmark = pytest.mark.filterwarnings("ignore:The fit did not converge. there is separation")


def design(levels, rows, seed=0):
    rng, g = np.random.default_rng(seed), np.arange(levels).repeat(rows)
    x, z = rng.normal(size=(2, len(g)))
    return rng, {"g": g, "x": x, "z": z, "s": rng.integers(12, size=len(g))}, rng.normal(0, 0.5, levels)[g] + 0.3 * x


@pytest.mark.parametrize("levels", [40, 210])  # dense and sparse
def test_normal_errors_have_the_restricted_likelihood_of_dense_algebra(levels, tmp_path):
    rng, data, eta = design(levels, 2)
    data["y"] = y = 7 * (eta + rng.normal(size=12)[data["s"]] + rng.normal(0, np.exp(0.3 * data["z"])))
    fit = hb.MixedModel("y ~ x + factor(g) + (1 | s)", data, dispersion="~ z").fit()
    X = np.c_[np.ones(len(y)), data["x"], np.eye(levels)[data["g"], 1:]]

    def loglik(at):
        V = np.diag(np.exp(2 * (at[0] + at[1] * data["z"]))) + np.exp(at[2]) * np.equal.outer(data["s"], data["s"])
        root = np.linalg.cholesky(V)
        R = np.abs(np.linalg.qr(np.linalg.solve(root, np.c_[X, y]), mode="r").diagonal())
        logs = np.log(root.diagonal()).sum() + np.log(R[:-1]).sum()
        return -logs - (R[-1] ** 2 + (len(y) - X.shape[1]) * np.log(2 * np.pi)) / 2

    tests = fit.tests().iloc[-2:]
    found, steps = np.r_[tests.estimate, np.log(fit.cov["s"].iloc[0, 0])], 1e-3 * np.eye(3)
    assert (fit.method, fit.converged) == ("reml", True)
    assert fit.loglik == pytest.approx(loglik(found), abs=1e-5)
    assert_allclose([loglik(found + step) - loglik(found - step) for step in steps], 0, atol=1e-5)
    fit.save(tmp_path / "fit.hb")
    loaded = hb.load(tmp_path / "fit.hb")
    assert (loaded.method, loaded.loglik) == ("reml", pytest.approx(fit.loglik))
    assert_allclose(loaded.tests().se, fit.tests().se, rtol=1e-4)


def test_a_constant_dispersion_formula_gives_the_plain_fit_by_reml():
    formula, sleep = "Reaction ~ Days + (Days | Subject)", hb.datasets.sleepstudy()
    model, plain = hb.MixedModel(formula, sleep, dispersion="~ 1"), hb.MixedModel(formula, sleep).fit()
    fit = model.fit("reml")
    assert model.fit().method == "laplace"
    assert fit.loglik == pytest.approx(plain.loglik, abs=1e-5)
    assert_allclose(fit.cov["Subject"], plain.cov["Subject"], rtol=1e-3)
    assert_allclose(fit.tests()[["se", "df"]][:2], plain.tests()[["se", "df"]], rtol=5e-3)
    wider = hb.MixedModel(formula, sleep, dispersion="~ Days").fit("reml")
    assert hb.compare(fit, wider).chi2.iloc[1] == pytest.approx(2 * (wider.loglik - fit.loglik))


DRAWS = {
    "gamma": lambda rng, eta, phi: np.exp(eta) * rng.gamma(1 / phi, phi),
    "lognormal": lambda rng, eta, phi: np.exp(eta + rng.normal(0, phi**0.5)),
    "weibull": lambda rng, eta, phi: np.exp(eta) * rng.weibull(1 / phi),
    "negative_binomial": lambda rng, eta, phi: rng.poisson(15 * np.exp(eta) * rng.gamma(1 / phi, phi)),
}


@pytest.mark.parametrize("family", DRAWS)
def test_three_rows_a_level_leave_a_dispersion_formula_unbiased(family):
    rng, data, eta = design(1000, 3)
    data["y"] = DRAWS[family](rng, eta, np.exp(-1.2 + 0.3 * data["z"]))
    model = hb.MixedModel("y ~ x + factor(g)", data, family=family, dispersion="~ z")
    default, by_ml = (model.fit(method).tests().iloc[-2:] for method in (None, "ml"))
    assert (abs(default.estimate - [-1.2, 0.3]) < 3 * default.se).all()
    assert by_ml.estimate.iloc[0] < -1.2 - 5 * default.se.iloc[0]


def test_a_scalar_dispersion_is_the_maximum_of_cox_and_reids_likelihood():
    rng, data, eta = design(50, 3)
    data["y"] = y = DRAWS["gamma"](rng, eta, np.full(150, 0.3))
    means = y.reshape(50, 3).mean(axis=1).repeat(3)
    best = optimize.minimize_scalar(
        lambda phi: -stats.gamma.logpdf(y, 1 / phi, scale=means * phi).sum() - 25 * np.log(phi), bounds=(0.05, 2)
    )
    fit = hb.MixedModel("y ~ factor(g)", data, family="gamma").fit()
    assert fit.family_parameters["dispersion"] == pytest.approx(best.x, rel=1e-3)


def test_six_rows_a_level_leave_a_zero_inflation_unbiased():
    rng, data, eta = design(3000, 6)
    data["y"] = rng.poisson(3 * np.exp(eta)) * (rng.random(len(eta)) > 0.3)
    model = hb.MixedModel("y ~ x + factor(g)", data, family="poisson", zero_inflation="~ 1")
    default, by_ml = (model.fit(method).tests().iloc[-1] for method in (None, "ml"))
    assert abs(default.estimate - np.log(3 / 7)) < 2.5 * default.se < np.log(3 / 7) - by_ml.estimate


@pytest.mark.parametrize(("trials", "options"), [(0, {}), (0, {"dispersion": "~ z"}), (30, {})])
def test_four_rows_a_level_leave_the_dispersion_of_shares_unbiased(trials, options):
    rng, data, eta = design(700, 4)
    chances = rng.beta(special.expit(eta) / 0.3, special.expit(-eta) / 0.3)
    data["y"] = rng.binomial(trials, chances) if trials else chances.clip(1e-300, 1 - 1e-15)
    response, family = ("cbind(y, 30 - y)", "beta_binomial") if trials else ("y", "beta")
    fit = hb.MixedModel(f"{response} ~ x + factor(g)", data, family=family, **options).fit()
    found = np.exp(fit.tests().estimate.iloc[-2]) if options else fit.family_parameters["dispersion"]
    assert found == pytest.approx(0.3, abs=0.024)  # 2.5 standard errors; Cox and Reid's adjustment alone gives 0.26


def test_two_rows_a_level_give_heavy_tails_the_likelihood_of_their_differences():
    rng, data, eta = design(300, 2)
    data["y"] = y = eta + 2 * rng.standard_t(6, 600)
    fit = hb.MixedModel("y ~ factor(g)", data, family="student_t").fit(given={"df": 6})
    grid, half = np.linspace(-40, 40, 801)[:, None], (y[::2] - y[1::2]) / 2

    def loglik(sigma):  # with each level's mean integrated out
        return np.log(
            0.1 * (stats.t.pdf(grid - half, 6, 0, sigma) * stats.t.pdf(grid + half, 6, 0, sigma)).sum(0)
        ).sum()

    best = optimize.minimize_scalar(lambda sigma: -loglik(sigma), bounds=(1, 3), options={"xatol": 1e-3})
    assert fit.method == "reml"
    assert fit.sigma == pytest.approx(best.x, rel=0.02)
    assert fit.loglik == pytest.approx(-best.fun, abs=3)


@pytest.mark.parametrize("levels", [40, 210])
@pytest.mark.parametrize(
    ("tails", "options"),
    [
        ({"family": "student_t"}, {}),
        ({"family": "student_t"}, {"variance_by": "half"}),
        ({"family": "student_t"}, {"ar1": ("time", "s")}),
        ({"effects": {"s": "student_t"}}, {}),
        ({"effects": {"s": "student_t"}}, {"variance_by": "half"}),
        ({"effects": {"s": "student_t"}}, {"family": "gamma"}),
    ],
)
def test_light_tails_have_the_restricted_likelihood_of_normal_ones(levels, tails, options, tmp_path):
    rng, data, eta = design(levels, 3)
    data |= {"half": data["z"] > 0, "time": pd.Series(data["s"]).groupby(data["s"]).cumcount().to_numpy()}
    data["y"] = np.exp(eta + rng.normal(0, 0.5, 12)[data["s"]]) + rng.gamma(5, 0.2, len(eta))
    formula, df = "y ~ x + factor(g) + (1 | s)", "df" if "family" in tails else "df_s"
    normal = hb.MixedModel(formula, data, **options).fit()
    fit = hb.MixedModel(formula, data, **options, **tails).fit(given={df: 1e6})
    assert (fit.method, fit.converged) == ("reml", True)
    assert fit.loglik == pytest.approx(normal.loglik, abs=0.02)
    assert_allclose(fit.cov["s"], normal.cov["s"], rtol=0.01)
    fit.save(tmp_path / "fit.hb")
    assert hb.load(tmp_path / "fit.hb").loglik == pytest.approx(fit.loglik, abs=1e-4)


@pytest.mark.parametrize(("sizes", "options"), [([4], {}), ([1, 1, 2, 3, 12], {}), ([4], {"variance_by": "half"})])
def test_few_rows_a_level_leave_student_t_errors_unbiased(sizes, options):
    rng, g = np.random.default_rng(1), np.arange(1000).repeat(np.resize(sizes, 1000))
    data = {"g": g, "half": rng.random(len(g)) < 0.5, "y": rng.normal(size=1000)[g] + rng.standard_t(4, len(g))}
    fit = hb.MixedModel("y ~ factor(g)", data, family="student_t", **options).fit()
    assert abs(fit.family_parameters["df"] - 4) < 3 * fit.family_se["df"] < 1.5  # maximum likelihood gives 2
    assert_allclose(fit._estimate.residuals**0.5, 1, atol=0.09)  # and 0.64


def test_the_iterative_solver_and_quadrature_take_the_restriction():
    rng, data, eta = design(300, 3)
    data["y"] = DRAWS["negative_binomial"](rng, eta + rng.normal(0, 0.4, 12)[data["s"]], np.full(900, 0.3))
    direct, iterative = (
        hb.MixedModel("y ~ x + factor(g) + (1 | s)", data, family="negative_binomial", solver=solver).fit()
        for solver in ("direct", "iterative")
    )
    assert (direct.converged, iterative.converged, "quadrature" in str(direct)) == (True, True, True)
    phi, se = direct.family_parameters["dispersion"], direct.family_se["dispersion"]
    assert abs(phi - 0.3) < 3 * se
    assert abs(iterative.family_parameters["dispersion"] - phi) < 0.2 * se
    assert abs(iterative.loglik - direct.loglik) < 4 * iterative.numerical_error["loglik"] < 4


@pytest.mark.parametrize(
    ("options", "need"),
    [({"family": "poisson"}, "a dispersion"), ({"dispersion": "~ (1 | s)"}, "random terms in the mean alone")],
)
def test_reml_is_refused_where_it_has_no_meaning_here(options, need):
    rng, data, eta = design(10, 10)
    with pytest.raises(ValueError, match=need):
        hb.MixedModel("y ~ x", data | {"y": rng.poisson(np.exp(eta))}, **options).fit("reml")


def amounts(levels=40, rows=3):
    generator, f = np.random.default_rng(0), np.arange(levels).repeat(rows)
    return pd.DataFrame({"f": f, "x": generator.normal(size=len(f)), "y": generator.gamma(5, 0.2, len(f))})


def test_a_log_normal_model_has_the_exact_limits_and_f_test_of_its_logs():
    table = amounts()
    small, large = (hb.MixedModel(f"y ~ {terms}", table, family="lognormal").fit() for terms in ("1", "factor(f)"))
    logs = np.log(table.y).to_numpy().reshape(40, 3)
    limits = 80 * logs.var(axis=1, ddof=1).mean() / stats.chi2.ppf([0.975, 0.025], 80)
    assert_allclose(large.confint("dispersion", method="wald")[["lower", "upper"]].iloc[0], limits, rtol=5e-3)
    assert hb.compare(small, large).p.iloc[1] == pytest.approx(stats.f_oneway(*logs).pvalue, rel=1e-4)


def test_the_units_of_the_response_do_not_choose_the_link():
    def gap(table):
        fits = [
            hb.MixedModel("y ~ x + factor(f)", table, family="gamma", link=own).fit() for own in ("log", "identity")
        ]
        return abs(hb.compare(*fits).aic.diff().iloc[1])

    assert gap(amounts()) == pytest.approx(gap(amounts().eval("y = 1000 * y")), abs=1e-3)
