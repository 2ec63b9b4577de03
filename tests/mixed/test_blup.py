"""BLUP by iteration on the records, against dense equations and against the Cholesky factor."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import hbcore as hb
from hbcore._runtime import WORKERS
from hbcore.mixed.fitting.on_records import blup as on_records
from hbcore.mixed.fitting.on_records import equations
from tests.oracles.groups import blup, grouped_parents, tabular

N = 300
PARENTS = grouped_parents(N, 3, 1)
IDS = np.random.default_rng(1).permutation(N)
GIVEN = {"sd_animal": 1.2, "sd_cow": 0.7, "sigma": 1.5}
pytestmark = pytest.mark.filterwarnings("ignore:Dropped as collinear")


def pedigree(**options):
    """With offspring before their parents as often as not."""
    parents = np.asarray(PARENTS)[:, IDS]
    return hb.Pedigree(IDS + 1, *(parents if options else np.maximum(parents, 0)), **options)


def records(n=5000):
    """More than one chunk of them, in no order. Some herds lack a trait."""
    generator = np.random.default_rng(2)
    data = pd.DataFrame(generator.normal(size=(n, 4)), columns=["y", "z", "v", "x"])
    data["animal"] = data["cow"] = generator.integers(20, N - 5, n)
    data[["herd", "year", "pen"]] = generator.integers([220, 210, 7], size=(n, 3))
    data["year"] += 1
    data["dam"] = np.where(np.asarray(PARENTS)[1] > 0, np.asarray(PARENTS)[1], np.nan)[data["animal"] - 1]
    data["foster"] = data["dam"].mask(data["animal"] % 29 == 0, 200 + data["animal"] % 50)
    data["z"] = 1000 * data["z"].mask((data["herd"] % 9 == 0) | (generator.random(n) < 0.3))
    return data.assign(v=data["v"].mask(data["herd"] % 7 == 1), w=generator.uniform(0.2, 5, n))


def covariance(sds, correlation=0.5):
    return np.outer(sds, sds) * (correlation + (1 - correlation) * np.eye(len(sds)))


def of_traits(sds, correlation=0.4):
    own = {"var_animal": covariance(sds), "var_cow": covariance(sds, -0.2) / 2}
    return own | {"sigma": sds, "corr_residual": covariance(np.ones(len(sds)), correlation)}


def test_it_solves_the_dense_equations():
    data = records(600)
    model = hb.MixedModel(
        "y ~ x + (1 | animal) + (1 | cow)", data, relations={"animal": pedigree()}, weights="w", solver="iterative"
    )
    Z, A = np.eye(N)[data["animal"] - 1], tabular(PARENTS, np.zeros((3, 3)))[:N, :N]
    R = np.diag(1.5**2 / data["w"]) + 0.7**2 * Z @ Z.T
    exact = blup(data["y"], np.c_[np.ones(len(Z)), data["x"]], Z, 1.2**2 * A, R, np.eye(N + 2))[0]
    fit = model.fit(given=GIVEN)
    assert_allclose(np.r_[fit.fixed, fit.random["animal"].sort_index()["Intercept"]], exact, atol=1e-8)


BOTH = " + (1 | animal) + (1 | cow)"
CASES = {
    "no factor to absorb": ("y ~ factor(herd) + (1 | animal)", {"sd_animal": 1.2, "sigma": 1.5}, {}),
    "two fixed factors": ("y ~ factor(herd) * x + factor(year) + offset(w)" + BOTH, GIVEN, {"weights": "w"}),
    "no fixed effects": ("y ~ 0 + (1 | pen)" + BOTH, GIVEN | {"sd_pen": 3}, {}),
    "fixed groups": ("y ~ factor(herd)" + BOTH, GIVEN, {"groups": "negative"}),
    "random groups": ("y ~ factor(herd)" + BOTH, GIVEN, {"groups": "negative", "group_variance": 2}),
    "metafounders": ("y ~ factor(herd)" + BOTH, GIVEN, {"groups": "negative", "gamma": covariance([0.8, 0.7, 0.6])}),
    "maternal": (
        "y ~ factor(herd) + (1 | animal) + (1 | dam) + (1 | cow)",
        {"var_animal": covariance([1, 0.6], -0.4), "sd_cow": 0.7, "sigma": 1.5},
        {"roles": ("animal", "dam")},
    ),
    "maternal traits, with foster dams": (
        "cbind(y, v) ~ x + (1 | foster) + (1 | animal) + (1 | pen)",
        {"var_foster": covariance([0.3, 0.6, 0.4, 0.5], -0.2), "var_pen": np.eye(2)}
        | {"sigma": [1, 2], "corr_residual": covariance([1, 1])},
        {"roles": ("foster", "animal")},
    ),
    "any two relatives": (
        "y ~ x + (1 | animal) + (1 | year) + (1 | cow)",
        {"var_animal": covariance([1, 0.6], -0.4), "sd_cow": 0.7, "sigma": 1.5},
        {"roles": ("animal", "year")},
    ),
    "a larger factor that is crossed": (
        "y ~ x + (1 | animal) + (1 | dam) + (1 | herd:pen)",
        {"var_animal": covariance([1, 0.6], -0.4), "sd_herd:pen": 0.7, "sigma": 1.5},
        {"roles": ("animal", "dam")},
    ),
    "slopes": (
        "y ~ x + (w | animal) + (w || cow)",
        {"var_animal": covariance([1, 0.3]), "sd_cow": [0.5, 0.2], "sigma": 1},
        {},
    ),
    "missing traits": ("cbind(y, z, v) ~ x + factor(herd)" + BOTH, of_traits([1, 900, 2]), {"weights": "w"}),
    "own terms": (
        ["y ~ factor(herd) + (w + x | animal) + (1 | cow)", "z ~ factor(year) + x" + BOTH],
        of_traits([1, 900]) | {"var_animal": covariance([1, 0.2, 0.5, 700])},
        {},
    ),
    "variances by group": ("y ~ x" + BOTH, GIVEN | {"sigma": np.arange(1.0, 8)}, {"variance_by": "pen"}),
}


def fits(formula, given, options, solvers=("direct", "iterative"), method=None):
    options = dict(options)
    of_groups = {key: options.pop(key) for key in ("groups", "group_variance", "gamma") if key in options}
    relations = {options.pop("roles", "animal"): pedigree(**of_groups)}
    return [
        hb.MixedModel(formula, records(), relations=relations, solver=x, **options).fit(method, given=given)
        for x in solvers
    ]


@pytest.mark.parametrize("case", CASES)
def test_it_agrees_with_the_factor_and_forms_no_cross_products(case):
    exact, found = fits(*CASES[case])
    for name, values in exact.random.items():
        assert_allclose(found.random[name] / values.std(), values / values.std(), atol=1e-6)
        assert_allclose(found.cov[name], exact.cov[name], rtol=1e-9, atol=1e-12)
    assert_allclose(found.fixed / exact.se, exact.fixed / exact.se, atol=1e-6)
    assert found.solver == "iterative"
    assert found.converged
    assert "gram" not in vars(found._form)


@pytest.fixture
def all_are_large(monkeypatch):
    monkeypatch.setattr(on_records, "_LEAST_VALUES", 0)


@pytest.mark.parametrize(
    "case", [x if x in ("metafounders", "missing traits") else pytest.param(x, marks=pytest.mark.slow) for x in CASES]
)
def test_the_errors_and_the_likelihood_of_a_large_model_need_no_cross_products(case, all_are_large):
    exact, found = fits(*CASES[case])
    assert abs(found.loglik - exact.loglik) < 4 * found.numerical_error["loglik"] < 8
    assert_allclose(found.se, exact.se, rtol=0.06)
    for name, errors in exact.random_se.items():
        assert_allclose(found.random_se[name], errors, rtol=0.08)
    wanted, table = (fit.breeding_values().sort_index() for fit in (exact, found))
    assert_allclose(table["reliability"], wanted["reliability"], atol=0.02)
    assert_allclose(table["se"], wanted["se"], rtol=0.08)
    assert "Solved iteratively" in str(found)
    assert ("gram" in vars(found._form)) == (case == "any two relatives")


@pytest.mark.parametrize("case", ["two fixed factors", "missing traits"])
def test_the_full_likelihood_of_a_large_model_needs_no_cross_products(case, all_are_large):
    exact, found = fits(*CASES[case], method="ml")
    assert abs(found.loglik - exact.loglik) < 4 * found.numerical_error["loglik"] < 8
    assert "gram" not in vars(found._form)


@pytest.mark.parametrize("shape", ["unrelated", "one long line", "sires only", "one dam"])
def test_lines_of_any_shape_are_absorbed(shape):
    ids, data = np.arange(1, N + 1), records()
    sires = ids // 30 * (shape == "sires only")
    dams = {"one long line": ids - 1, "one dam": 1 * (ids > 1)}.get(shape, 0 * ids)
    relations = {"animal": hb.Pedigree(ids, sires, dams)}
    exact, found = (
        hb.MixedModel("y ~ x" + BOTH, data, relations=relations, solver=x).fit(given=GIVEN).random["animal"]
        for x in ("direct", "iterative")
    )
    assert_allclose(found, exact, atol=1e-8)


def test_a_maternal_line_is_solved_in_one_step():
    """With no sires and no fixed effects only its oldest dam is left to iterate on, despite maternal effects."""
    ids, data = np.arange(1, 41), records(400)
    data["animal"] = data["cow"] = data["animal"] % 40 + 1
    data["dam"] = (data["animal"] // 2).where(data["animal"] > 1)
    model = hb.MixedModel(
        "y ~ 0 + (1 | dam)" + BOTH,
        data,
        relations={("animal", "dam"): hb.Pedigree(ids, 0 * ids, ids // 2)},
        solver="iterative",
    )
    assert model.fit(given=CASES["maternal"][1])._estimate.n_steps == 1


def test_residuals_that_are_closely_correlated_cost_few_more_steps():
    formula = "cbind(y, z, v) ~ factor(herd)" + BOTH
    loose, close = (fits(formula, of_traits([1, 900, 2], r), {}, ["iterative"])[0] for r in (0, 0.99))
    assert close._estimate.n_steps < 2 * loose._estimate.n_steps


def test_all_else_is_found_on_first_use(tmp_path):
    exact, found = fits("cbind(y, z) ~ x" + BOTH, of_traits([1, 900]), {})
    found = pickle.loads(pickle.dumps(found))
    assert_allclose(found.se, exact.se, rtol=1e-6)
    assert abs(found.loglik - exact.loglik) < 4 * found.numerical_error["loglik"]
    assert_allclose(found.random_se["cow"], exact.random_se["cow"], rtol=0.08)
    tables = [fit.breeding_values(effect={"y": 500, "z": -1}).sort_index() for fit in (exact, found)]
    assert_allclose(*(table["reliability"] for table in tables), atol=0.02)
    found.save(tmp_path / "fit.hb")
    assert_allclose(hb.load(tmp_path / "fit.hb").fixed, exact.fixed, rtol=1e-6)


def herd_fits(n, solvers=("direct", "iterative"), **options):
    """With weights, a trait that is often missing, and a term that only one trait has."""
    herd = hb.datasets.simulate_herd(n, n_herds=n // 50, lactations=3, genetic_correlation=0.6, rng=1, **options)
    generator, data = np.random.default_rng(1), herd.records.sample(frac=1, random_state=1)
    data = data.assign(cow=data["animal"], w=generator.uniform(0.5, 2, len(data)))
    data["fat"] = data["fat"].mask(generator.random(len(data)) < 0.3)
    formulas = ["milk ~ diet + (1 | herd)" + BOTH, "fat ~ lactation + factor(herd) + (1 | animal)"]
    relations = {"animal": herd.pedigree}
    return [hb.MixedModel(formulas, data, relations=relations, weights="w", solver=x).fit() for x in solvers]


def check_reml(exact, found):
    for tabulate in (lambda fit: fit.components.iloc[:, :2], lambda fit: fit.heritability(exclude="cow")):
        wanted, table = tabulate(exact), tabulate(found)
        assert (abs(table - wanted).iloc[:, 0] < 0.35 * wanted["se"]).all()
        assert_allclose(table["se"], wanted["se"], rtol=0.1)
    assert abs(found.loglik - exact.loglik) < 4 * found.numerical_error["loglik"] + 0.3
    assert "did not converge" not in str(found)
    assert "gram" not in vars(found._form)


def test_monte_carlo_reml_finds_the_exact_estimates_and_errors():
    check_reml(*herd_fits(1500, permanent=0.25))


@pytest.mark.parametrize(
    "kind", ["maternal", *(pytest.param(x, marks=pytest.mark.slow) for x in ("metafounders", "slopes", "in doubles"))]
)
def test_monte_carlo_reml_of_one_trait(kind, all_are_large, monkeypatch, tmp_path):
    herd = hb.datasets.simulate_herd(1500, n_herds=30, lactations=3, maternal=0.15, permanent=0.2, rng=2)
    data, relations = herd.records.assign(cow=herd.records["animal"]), {"animal": herd.pedigree}
    formula = "milk ~ diet + (1 | herd)" + BOTH
    if kind == "maternal":
        formula, relations = formula + " + (1 | dam)", {("animal", "dam"): herd.pedigree}
    elif kind == "metafounders":
        table = herd.pedigree.to_frame().fillna({"sire": "import", "dam": "local"})
        relations = {"animal": hb.Pedigree(table, groups=["import", "local"], gamma=covariance([0.8, 0.6]))}
    elif kind == "slopes":
        data["x"] = np.random.default_rng(0).normal(size=len(data))
        data["milk"] += data["x"] * np.sin(data["cow"]) * 2
        formula = formula.replace("(1 | cow)", "(x | cow)")
    else:
        monkeypatch.setattr(equations, "_MOST_STRENGTH", 0)
    exact, found = (hb.MixedModel(formula, data, relations=relations, solver=x).fit() for x in ("direct", "iterative"))
    check_reml(exact, found)
    found.save(tmp_path / "fit.hb")
    check_reml(exact, hb.load(tmp_path / "fit.hb"))


@pytest.mark.slow
def test_the_results_are_the_same_on_any_number_of_threads(all_are_large, monkeypatch):
    monkeypatch.setattr(equations, "_LEAST_SHARED", 0)
    tables = []
    for count in (1, 3):
        monkeypatch.setattr(WORKERS, "allowed", lambda count=count: count)
        tables.append(herd_fits(1500, ["iterative"], permanent=0.25)[0].breeding_values())
    monkeypatch.undo()
    WORKERS.add(0)
    pd.testing.assert_frame_equal(*tables, check_exact=True)


@pytest.mark.parametrize("case", ["no factor to absorb", "maternal"])
def test_two_threads_can_share_the_records(case, monkeypatch):
    monkeypatch.setattr(equations, "_LEAST_SHARED", 0)
    exact, found = fits(*CASES[case])
    assert_allclose(found.random["animal"], exact.random["animal"], atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["a variance of zero", "a correlation of one", "no genetic variance"])
def test_monte_carlo_reml_on_a_boundary(kind, all_are_large):
    herd = hb.datasets.simulate_herd(1000, n_herds=20, lactations=3, permanent=0.2, rng=3)
    data, generator = herd.records.assign(cow=herd.records["animal"]), np.random.default_rng(1)
    data["pen"], noise = generator.integers(40, size=len(data)), pd.Series(generator.normal(size=len(data)), data.index)
    formula = "milk ~ (1 | herd) + (1 | pen)" + BOTH
    if kind == "a variance of zero":
        data["milk"] -= data.groupby("pen")["milk"].transform("mean")
    elif kind == "no genetic variance":
        data["milk"] = noise - 0.5 * noise.groupby(data["cow"]).transform("mean") + np.sin(data["herd"].factorize()[0])
    else:
        data["fat"] = data["milk"] + 4 * (noise - 0.5 * noise.groupby(data["cow"]).transform("mean"))
        formula = "cbind(milk, fat) ~ factor(herd) + (1 | animal)"
    relations = {"animal": herd.pedigree}
    exact, found = (hb.MixedModel(formula, data, relations=relations, solver=x).fit() for x in ("direct", "iterative"))
    assert found.singular
    assert found._estimate.ranks == exact._estimate.ranks
    wanted, table = exact.components, found.components
    assert (abs(table - wanted)["var_cov"] <= 0.35 * wanted["se"].fillna(0)).all()
    assert_allclose(table[["se", "sd_corr_se"]], wanted[["se", "sd_corr_se"]], rtol=0.15)
    given = {f"var_{name}": own.to_numpy() for name, own in found.cov.items()} | {"sigma": found.sigma}
    given |= {"corr_residual": found.residual_cov / np.outer(found.sigma, found.sigma)} if "fat" in formula else {}
    held = hb.MixedModel(formula, data, relations=relations, solver="direct").fit(given=given)
    wanted, table = (fit.breeding_values().sort_index() for fit in (held, found))
    assert_allclose(table["value"], wanted["value"], atol=1e-4 * wanted["se"].mean())
    assert_allclose(table["reliability"], wanted["reliability"], atol=0.02)
    assert abs(found.loglik - exact.loglik) < 4 * found.numerical_error["loglik"] + 0.3
    assert "gram" not in vars(found._form)


@pytest.mark.parametrize("seed", [1, 9])
def test_monte_carlo_reml_of_weak_variances_is_as_near_as_its_samples_allow(seed):
    """104 samples leave nine parameters a loss of 0.04 in log-likelihood, on average."""
    shares = {"heritability": 0.08, "permanent": 0.25, "genetic_correlation": 0.3}
    herd = hb.datasets.simulate_herd(700, n_herds=5, n_sires=3, lactations=4, rng=seed, **shares)
    arguments = "cbind(milk, fat) ~ factor(herd)" + BOTH, herd.records.assign(cow=herd.records["animal"])
    exact, model = (
        hb.MixedModel(*arguments, relations={"animal": herd.pedigree}, solver=x) for x in ("direct", "iterative")
    )
    found = model.fit()
    given = {f"var_{name}": own for name, own in found.cov.items()} | {"var_residual": found.residual_cov}
    assert exact.fit().loglik - exact.fit(given=given).loglik < 0.1
