"""Threshold traits beside Gaussian ones, against quadrature and by simulation-based calibration."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import hbcore as hb
from hbcore._runtime import WORKERS
from hbcore.mixed.fitting.on_records import blup, equations
from tests.oracles.calibration import assert_calibrated, assert_means

FORMULAS, FAMILIES = ["milk ~ 1", "ease ~ offset(x) + (1 | g)"], ["gaussian", "ordinal"]
PRIORS = {"beta": hb.Normal(0, 1), "sd_g": hb.HalfNormal(1), "gaps": hb.HalfNormal(1.5)}
GIVEN = {"beta[milk:Intercept]": 10, "sigma[milk]": 2}


def herds(count):
    rng, g = np.random.default_rng(1), np.arange(6 * count) // 6
    errors, x = rng.multivariate_normal([0, 0], [[1, 0.6], [0.6, 1]], len(g)), rng.normal(0, 0.3, len(g))
    ease = np.digitize(0.4 + x + 0.8 * rng.normal(size=count)[g] + errors[:, 1], [0, 1]) + 1.0
    table = pd.DataFrame({"milk": 10 + 2 * errors[:, 0], "ease": ease, "g": g, "x": x})
    return table.assign(milk=table.milk.where(table.index % 7 > 0), ease=table.ease.where(table.index % 7 != 3))


@pytest.fixture(scope="module")
def table():
    return herds(10)


@pytest.fixture(scope="module")
def post(table):
    return hb.MixedModel(FORMULAS, table, family=FAMILIES, priors=PRIORS).sample(2500, chains=1, given=GIVEN, rng=1)


def log_category(table, eta, gap, rho, z=None):
    """Of each row's category given its milk, over leading axes; zero if it has none."""
    z, codes = ((table.milk - 10) / 2).to_numpy() if z is None else z, table.ease.to_numpy()
    rho = rho * np.isfinite(z)
    mean, sd = eta + table.x.to_numpy() + rho * np.nan_to_num(z), np.sqrt(1 - rho**2)
    first, second = special.ndtr(-mean / sd), special.ndtr((gap - mean) / sd)
    return np.log(np.select([codes == 1, codes == 2, codes == 3], [first, second - first, 1 - second], 1) + 1e-300)


def test_the_posterior_is_that_of_quadrature(table, post):
    """The herds' effects are integrated by Gauss-Hermite, and the four parameters by importance sampling."""
    draws = {
        "intercept": post["beta"][..., 1],
        "gap": post["thresholds"][..., 1],
        "sd": post["sd_g"][..., 0],
        "rho": post["corr_residual"][..., 0, 1],
    }
    free = np.c_[draws["intercept"][0], np.log(draws["gap"][0]), draws["sd"][0], np.arctanh(draws["rho"][0])]
    proposal = stats.multivariate_t(free.mean(axis=0), 1.2 * np.cov(free.T), df=6, seed=0)
    x = proposal.rvs(2500)
    x = x[x[:, 2] > 0]
    intercept, gap, sd, rho = values = np.array([x[:, 0], np.exp(x[:, 1]), x[:, 2], np.tanh(x[:, 3])])
    nodes, weights = np.polynomial.hermite_e.hermegauss(31)
    rows = log_category(table, (intercept + sd * nodes[:, None])[..., None], gap[:, None], rho[:, None])
    logs = special.logsumexp(rows.reshape(31, -1, 10, 6).sum(axis=-1), axis=0, b=weights[:, None, None]).sum(axis=1)
    logs += -(intercept**2 + sd**2 + (gap / 1.5) ** 2) / 2 + np.log(gap * (1 - rho**2)) - proposal.logpdf(x)
    shares = special.softmax(logs)
    means = values @ shares
    errors = np.sqrt(np.square(values - means[:, None]) @ shares**2)
    assert_means(draws, dict(zip(draws, means, strict=True)), exact_error=dict(zip(draws, errors, strict=True)))


def test_the_log_likelihood_is_that_of_milk_and_of_ease_given_milk(table, post):
    eta = post["beta"][0, :, 1:] + post["u_g"][0, :, :, 0][:, table.g]
    want = log_category(table, eta, post["thresholds"][0, :, 1:], post["corr_residual"][0, :, 0, 1:])
    np.testing.assert_allclose(post.log_likelihood()[0], want + np.nan_to_num(stats.norm(10, 2).logpdf(table.milk)))


def test_predictions_are_the_means_of_simulations(post):
    new = pd.DataFrame({"g": [0, 99], "x": [0.5, -1.0]})
    simulated = post.simulate(20_000, new, rng=1)
    assert set(simulated[..., 1].ravel()) == {1, 2, 3}
    errors = simulated.std(axis=0) / np.sqrt(len(simulated))
    assert (np.abs(simulated.mean(axis=0) - post.predict(new)) < 4.5 * errors).all()
    assert post.predict(new, scale="link")[1, 1] == pytest.approx(post.mean("beta")[1] - 1)
    sd = post["sd_g"][..., 0]
    assert post.heritability("g")["mean"]["ease"] == pytest.approx(np.mean(sd**2 / (1 + sd**2)))


def quadrature_loglik(table, x):
    """Of herds of six with correlated effects on both traits. That on ease is integrated given that on milk."""
    mean, intercept, sigma, rho, gap, sd_milk, sd_ease, correlation = x
    nodes, weights = np.polynomial.hermite_e.hermegauss(25)
    milk = table.milk.to_numpy().reshape(-1, 6)
    variance = 1 / (sd_milk**-2 + np.isfinite(milk).sum(axis=1) / sigma**2)
    u = variance * np.nansum(milk - mean, axis=1) / sigma**2 + np.sqrt(variance) * nodes[:, None]
    z = (milk - mean - u[..., None]) / sigma
    of_milk = np.nansum(-(z**2) / 2 - np.log(sigma * np.sqrt(2 * np.pi)), axis=-1) - (u / sd_milk) ** 2 / 2
    of_milk += nodes[:, None] ** 2 / 2 + np.log(np.sqrt(variance) / sd_milk)
    v = sd_ease * (correlation * u / sd_milk + np.sqrt(1 - correlation**2) * nodes[:, None, None])
    rows = log_category(table, intercept + v.repeat(6, axis=-1), gap, rho, z.reshape(25, -1))
    logs = of_milk + rows.reshape(25, 25, -1, 6).sum(axis=-1)
    return special.logsumexp(logs, axis=(0, 1), b=np.outer(weights, weights)[..., None] / (2 * np.pi)).sum()


def test_the_fit_is_the_maximum_of_quadrature(tmp_path):
    table = herds(25)
    table["milk"] += 1.5 * np.random.default_rng(2).normal(size=25)[table.g]
    fit = hb.MixedModel(["milk ~ (1 | g)", FORMULAS[1]], table, family=FAMILIES).fit()
    names = ["beta", "sigma", "corr_residual", "thresholds", "sd_g", "corr_g"]
    found = fit.tidy(names).drop("sigma[ease]", errors="ignore")
    x, steps = found.estimate.to_numpy(), np.diag(0.05 * found.se)
    assert fit.converged
    centre = quadrature_loglik(table, x)
    assert fit.loglik == pytest.approx(centre, abs=0.05)
    ahead, behind = (np.array([quadrature_loglik(table, x + sign * step) for step in steps]) for sign in (1, -1))
    information = np.diag(2 * centre - ahead - behind)
    for a, b in zip(*np.triu_indices(8, 1), strict=True):
        both = quadrature_loglik(table, x + steps[a] + steps[b])
        information[a, b] = information[b, a] = ahead[a] + ahead[b] - centre - both
    covariance = np.linalg.inv(information)
    np.testing.assert_allclose(0.05 * covariance @ (ahead - behind) / 2, 0, atol=0.03)  # in standard errors
    np.testing.assert_allclose(0.05 * np.sqrt(covariance.diagonal()), 1, atol=0.03)
    assert fit.thresholds.to_dict() == {"ease:1|2": 0, "ease:2|3": x[4]}
    with pytest.raises(ValueError, match="scale='link'"):
        fit.predict_interval()
    fit.save(tmp_path / "fit.hb")
    np.testing.assert_allclose(hb.load(tmp_path / "fit.hb").predict(table), fit.predict(table), rtol=1e-6)


def test_with_no_correlations_the_fit_is_those_of_each_trait():
    table = herds(20).assign(dead=lambda table: np.where(table.x > 0.1 * table.ease, "yes", "no"))
    formulas = ["ease ~ x + (1 | g)", "milk ~ x", "dead ~ 1"]
    fit = hb.MixedModel(formulas, table, family=["ordinal", "gaussian", "binomial"]).fit(
        given={"corr_residual": np.eye(3)}
    )
    ease = hb.MixedModel(formulas[0], table, family="ordinal", link="probit").fit()
    milk = hb.MixedModel(formulas[1], table).fit("ml")
    dead = hb.MixedModel(formulas[2], table, family="binomial", link="probit").fit()
    assert fit.loglik == pytest.approx(ease.loglik + milk.loglik + dead.loglik, abs=0.05)
    np.testing.assert_allclose(
        fit.fixed, np.r_[-ease.thresholds.iloc[0], ease.fixed, milk.fixed, dead.fixed], atol=0.01
    )


def test_traits_of_different_sexes_are_fitted_as_if_alone():
    table = herds(24)
    table = table.assign(milk=(table.milk + table.g % 5).where(table.g < 12), ease=table.ease.where(table.g >= 12))
    formulas = ["milk ~ (1 | g)", "ease ~ x + (1 | g)"]
    fit = hb.MixedModel(formulas, table, family=["gaussian", "ordinal"]).fit()
    milk = hb.MixedModel(formulas[0], table).fit("ml")
    ease = hb.MixedModel(formulas[1], table, family="ordinal", link="probit").fit()
    assert fit.converged
    assert fit.loglik == pytest.approx(milk.loglik + ease.loglik, abs=0.05)
    assert fit.n_parameters == milk.n_parameters + ease.n_parameters
    np.testing.assert_allclose(fit.cov["g"], np.diag([x.cov["g"].iloc[0, 0] for x in (milk, ease)]), 0.03, 1e-9)


def test_a_variance_that_runs_away_is_no_convergence(table):
    model = hb.MixedModel(FORMULAS, table.assign(ease=table.g % 2), family=["gaussian", "binomial"])
    with pytest.warns(hb.ConvergenceWarning, match="may be infinite"):
        model.fit()


@pytest.mark.filterwarnings("ignore:The chains")
def test_thresholds_can_be_held(table):
    model = hb.MixedModel(FORMULAS, table, family=FAMILIES)
    post = model.sample(20, warmup=20, chains=1, rng=1, given={"thresholds": {"ease:2|3": 0.7}})
    assert (post["thresholds"] == [0, 0.7]).all()
    assert (post["sigma"][..., 1] == 1).all()
    for given, message in [({"sigma": [1, 2]}, "sd of 1"), ({"thresholds": [0.1, 1]}, "rise from 0")]:
        with pytest.raises(ValueError, match=message):
            model.sample(given=given)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"family": ["gaussian"] * 3}, "3 traits"),
        ({"family": ["gaussian", "poisson"]}, "one of several traits"),
        ({"family": ["gaussian", "binomial"]}, "0 or 1"),
        ({"family": FAMILIES, "link": [None, "logit"]}, "probit"),
        ({"family": FAMILIES, "variance_by": "g"}, "variance_by"),
    ],
)
def test_what_is_not_covered_is_refused(table, options, message):
    with pytest.raises(ValueError, match=message):
        hb.MixedModel(FORMULAS, table, **options).fit()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_an_animal_model_with_an_ordinal_and_a_binary_trait_is_calibrated():
    n, ids = 48, np.arange(1, 13)
    pedigree = hb.Pedigree(ids, np.where(ids > 4, 1 + ids % 2, 0), np.where(ids > 4, 3 + ids // 2 % 2, 0))
    root = np.linalg.cholesky(pedigree.relationship(ids).to_numpy())
    formulas = ["milk ~ x + (1 | animal)", "ease ~ x + (1 | animal) + (1 | herd)", "dead ~ 1"]
    priors = {"beta": hb.Normal(0, 0.6), "gaps": hb.Gamma(4, 4), "sigma": hb.Gamma(4, 4)}
    priors |= {"sd_animal": hb.HalfNormal(1), "sd_herd": hb.HalfNormal(0.7), "corr_residual": hb.LKJ(2)}

    def replicate(rng):
        while True:  # a condition on the data alone leaves the ranks uniform
            beta, (gap, sigma) = rng.normal(0, 0.6, 5), priors["gaps"].rvs(size=2, rng=rng)
            sds, rho = np.abs(rng.normal(size=3)) * [1, 1, 0.7], rng.uniform(-1, 1)
            S = stats.wishart.rvs(6, np.eye(3), random_state=rng)  # whose correlations are LKJ(2)
            R = S / np.sqrt(np.outer(S.diagonal(), S.diagonal()))
            u = root @ rng.multivariate_normal([0, 0], [[1, rho], [rho, 1]], 12) * sds[:2]
            x, animal, herd = rng.normal(size=n), np.arange(n) % 12, rng.permutation(n) % 5
            y = rng.multivariate_normal(np.zeros(3), R, n) * [sigma, 1, 1] + beta[[0, 2, 4]]
            y[:, :2] += x[:, None] * beta[[1, 3]] + u[animal]
            y[:, 1] += sds[2] * rng.normal(size=5)[herd]
            table = pd.DataFrame({"milk": y[:, 0], "ease": np.digitize(y[:, 1], [0, gap]), "dead": 1 * (y[:, 2] > 0)})
            table = table.where(rng.random((n, 3)) > 0.1).assign(x=x, animal=ids[animal], herd=herd)
            if table.ease.nunique() == 3 and table.dead.nunique() == 2:
                break
        families, relations = ["gaussian", "ordinal", "binomial"], {"animal": pedigree}
        model = hb.MixedModel(formulas, table, family=families, relations=relations, priors=priors)
        post = model.sample(300, warmup=100, chains=1, rng=rng)
        pairs = np.triu_indices(3, 1)
        found = {name: post[name] for name in ("beta", "sd_animal", "sd_herd")}
        found |= {"gap": post["thresholds"][..., 1], "sigma": post["sigma"][..., 0], "u": post["u_animal"][:, :, 0]}
        found |= {"R": post["corr_residual"][..., *pairs], "rho": post["corr_animal"][..., 0, 1]}
        truth = {"beta": beta, "sd_animal": sds[:2], "sd_herd": sds[2:], "gap": gap, "sigma": sigma}
        return truth | {"u": u[0], "R": R[pairs], "rho": rho}, found

    assert_calibrated(replicate, replicates=200)


@pytest.mark.slow
def test_an_iterative_fit_agrees_with_the_direct_one():
    herd = hb.datasets.simulate_herd(700, n_herds=8, lactations=2, genetic_correlation=0.6, rng=1)
    data = herd.records.assign(ease=np.digitize(herd.records["fat"], herd.records["fat"].quantile([0.5, 0.85])) + 1)
    options = {"family": FAMILIES, "relations": {"animal": herd.pedigree}}
    formula = "cbind(milk, ease) ~ diet + (1 | herd) + (1 | animal)"
    exact, found = (hb.MixedModel(formula, data, solver=x, **options).fit() for x in ("direct", "iterative"))
    assert found.solver == "iterative"
    assert (abs(found.random["animal"] - exact.random["animal"]) < 0.1 * exact.random_se["animal"]).all(axis=None)
    assert (abs(found.thresholds - exact.thresholds) <= 0.2 * exact.thresholds_se).all()
    errors = exact.components.xs("animal")["se"].to_numpy()[[[0, 2], [2, 1]]]
    assert (abs(found.cov["animal"] - exact.cov["animal"]) < 0.2 * errors).all(axis=None)
    assert abs(found.loglik - exact.loglik) < 4 * found.numerical_error["loglik"]


RESIDUALS = {"sigma[milk]": 3.5, "corr_residual": [[1, 0.3], [0.3, 1]]}
STRONG = {"var_animal": [[10, 2], [2, 2]], "var_herd": [[6, 0], [0, 1]]} | RESIDUALS
BOTH = "cbind(milk, ease) ~ diet + (1 | herd) + (1 | animal)"
ON_RECORDS = {
    "large variances": (BOTH, FAMILIES, "reml", STRONG),
    "given thresholds": (BOTH, FAMILIES, "ep", STRONG | {"thresholds": {"ease:2|3": 1.5, "ease:3|4": 2.2}}),
    "a rare event": (
        ["milk ~ factor(herd) + (1 | animal) + (1 | cow)", "dead ~ diet + (1 | herd) + (1 | animal)"],
        ["gaussian", "binomial"],
        "ep",
        {"var_animal": [[10, 0.3], [0.3, 0.2]], "sd_herd": 0.5, "sd_cow": 1} | RESIDUALS,
    ),
    "two threshold traits": (
        ["ease ~ factor(herd) + offset(x) + (1 | animal)", "high ~ x + (1 | animal)"],
        ["ordinal", "binomial"],
        "reml",
        {"var_animal": [[0.6, 0.3], [0.3, 0.5]], "corr_residual": [[1, 0.6], [0.6, 1]]},
    ),
}


def calving_fits(case, solvers=("direct", "iterative")):
    formula, family, method, given = ON_RECORDS[case]
    herd = hb.datasets.simulate_herd(800, n_herds=8, lactations=2, genetic_correlation=0.6, rng=1)
    data, ranks = herd.records.sample(frac=1, random_state=1), herd.records["fat"].rank(pct=True)
    rows = np.arange(len(data))
    data = data.assign(cow=data["animal"], x=np.sin(rows) / 2, high=1 * (data["milk"] > data["milk"].median()))
    data = data.assign(ease=1 + (ranks > 0.5) + (ranks > 0.8) + (ranks > 0.93), dead=1 * (ranks > 0.93))
    data = data.assign(milk=data["milk"].mask(rows % 5 == 0), ease=data["ease"].mask(rows % 5 == 1))
    options = {"family": family, "relations": {"animal": herd.pedigree}}
    return [hb.MixedModel(formula, data, solver=x, **options).fit(method, given=given) for x in solvers]


@pytest.mark.parametrize(
    "case", [x if x == "large variances" else pytest.param(x, marks=pytest.mark.slow) for x in ON_RECORDS]
)
def test_a_large_fit_at_given_variances_works_on_the_records(case, monkeypatch, tmp_path):
    """With large variances the posterior mode would be 9% too small, and up to 0.4 standard errors away."""
    monkeypatch.setattr(blup, "_LEAST_VALUES", 0)
    exact, found = calving_fits(case)
    errors = (found.random["animal"] - exact.random["animal"]) / exact.random_se["animal"]
    assert np.sqrt(np.square(errors).mean()).max() < min(found.numerical_error["effects"], 0.02)
    assert np.abs(errors).max(axis=None) < 0.1
    assert (abs(found.fixed - exact.fixed) < 0.1 * exact.se).all()
    assert (abs(found.thresholds - exact.thresholds) <= 0.1 * exact.thresholds_se).all()
    np.testing.assert_allclose(found.se, exact.se, rtol=0.02)
    np.testing.assert_allclose(found.thresholds_se, exact.thresholds_se, rtol=0.02)
    assert abs(found.loglik - exact.loglik) < 4 * found.numerical_error["loglik"] < 6
    wanted, table = (fit.breeding_values(effect=list(fit.cov["animal"])[1]).sort_index() for fit in (exact, found))
    np.testing.assert_allclose(table["reliability"], wanted["reliability"], atol=0.02)
    np.testing.assert_allclose(found.heritability()["estimate"], exact.heritability()["estimate"])
    assert found.converged
    assert "Sampled leverages" in str(found)
    assert "gram" not in vars(found._form)
    found.save(tmp_path / "fit.hb")
    np.testing.assert_allclose(hb.load(tmp_path / "fit.hb").thresholds_se, found.thresholds_se, rtol=1e-5)


@pytest.mark.slow
def test_a_fit_on_the_records_is_the_same_on_any_number_of_threads(monkeypatch):
    monkeypatch.setattr(blup, "_LEAST_VALUES", 0)
    monkeypatch.setattr(equations, "_LEAST_SHARED", 0)
    values = []
    for count in (1, 3):
        monkeypatch.setattr(WORKERS, "allowed", lambda count=count: count)
        values.append(calving_fits("large variances", ["iterative"])[0].random["animal"])
    monkeypatch.undo()
    WORKERS.add(0)
    np.testing.assert_array_equal(*values)


@pytest.mark.slow
def test_many_small_fixed_levels_make_reml_the_default():
    """Maximum likelihood would take a quarter of the linear trait's residual variance for its fixed effects."""
    generator, rows = np.random.default_rng(1), np.arange(400)
    effects, errors = generator.normal(size=(20, 2))[rows % 20] / 2, generator.normal(size=(400, 2))
    data = {"y": (effects + errors)[:, 0], "z": 1 * ((effects + errors)[:, 1] > 0), "pen": rows // 4, "g": rows % 20}
    model = hb.MixedModel(["y ~ factor(pen) + (1 | g)", "z ~ (1 | g)"], data, family=["gaussian", "binomial"])
    given = {"var_g": np.eye(2) / 4, "corr_residual": np.eye(2)}
    assert abs(model.fit(given=given).sigma["y"] / errors[:, 0].std() - 1) < 0.05
    assert model.fit("ep", given=given).sigma["y"] / errors[:, 0].std() < 0.91
