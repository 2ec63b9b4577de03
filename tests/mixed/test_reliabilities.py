"""Reliabilities from an iterative fit against those from the Cholesky factor, in populations of many shapes."""

import numpy as np
import pandas as pd
import pytest

import hbcore as hb
from bench.herds import national
from hbcore.mixed.equations import reliabilities
from hbcore.mixed.fitting.on_records import blup
from hbcore.mixed.fitting.on_records import errors as on_records

FORMULA = "y ~ factor(group) + (1 | animal) + (1 | cow)"
GIVEN = {"sd_animal": 1, "sd_cow": 0.5, "sigma": 1.2}


@pytest.fixture(autouse=True, params=[pytest.param("whole", marks=pytest.mark.slow), "records"])
def equations(request, monkeypatch):
    monkeypatch.setattr(blup, "_LEAST_VALUES", 0 if request.param == "records" else np.inf)


def population(n, kind):
    """Ten generations, with ids in no order."""
    generator, size = np.random.default_rng(3), n // 10
    place, earlier = np.arange(n) % size, np.arange(n) // size * size - size
    families = generator.integers(size, size=(2, n))
    sires, dams = {
        "proven sires": (families[0] % 3, np.maximum(families[1], 3)),
        "a bull for each herd": (place // 20 * 20, place // 20 * 20 + 1 + families[1] % 19),
        "large litters": families[:, np.arange(n) // 25],
        "selfing": (families[0], np.where(place % 3, families[0], families[1])),
        "sparse records": families,
    }[kind]
    ids = np.append(1 + generator.permutation(n), 0)
    pedigree = hb.Pedigree(ids[:n], *(ids[np.where(earlier < 0, -1, earlier + own)] for own in (sires, dams)))
    rows = np.flatnonzero(place % 20 == 7 if kind == "sparse records" else place > 2).repeat(2)
    groups = rows // (200 if kind == "sparse records" else 5) * 2 + np.arange(len(rows)) % 2
    groups = generator.permutation(groups) if kind == "proven sires" else groups
    data = pd.DataFrame(generator.normal(size=(len(rows), 3)), columns=["y", "z", "x"])
    return pedigree, data.assign(
        animal=ids[rows], cow=ids[rows], group=groups, dam=ids[np.maximum(earlier, 0) + dams][rows]
    )


def check(formula, data, relations, given, **options):
    exact, found = (
        hb.MixedModel(formula, data, relations=relations, solver=solver).fit(given=given).breeding_values(**options)
        for solver in ("direct", "iterative")
    )
    errors = found["reliability"] - exact["reliability"]
    assert errors.abs().max() < 0.02
    assert np.sqrt(np.mean(errors**2)) < 0.005
    assert np.abs(found["se"] / exact["se"] - 1).max() < 0.1


@pytest.mark.parametrize(
    ("kind", "n"),
    [
        ("proven sires", 600),
        ("sparse records", 600),
        pytest.param("proven sires", 8000, marks=pytest.mark.slow),
        pytest.param("a bull for each herd", 600, marks=pytest.mark.slow),
        pytest.param("large litters", 1000, marks=pytest.mark.slow),
        pytest.param("selfing", 1000, marks=pytest.mark.slow),
    ],
)
def test_every_animal_is_within_the_bound(kind, n):
    pedigree, data = population(n, kind)
    check(FORMULA, data, {"animal": pedigree}, GIVEN)


def test_standard_errors_stay_accurate_where_reliabilities_are_nearly_one():
    pedigree, data = population(1500, "proven sires")
    check(FORMULA, data, {"animal": pedigree}, GIVEN | {"sd_animal": 100})


@pytest.mark.parametrize("correlation", [pytest.param(-0.5, marks=pytest.mark.slow), 1])
def test_maternal_effects(correlation):
    pedigree, data = population(600, "large litters")
    given = {"var_animal": [[1, correlation / 2], [correlation / 2, 0.25]], "sigma": 1}
    check("y ~ x + (1 | animal) + (1 | dam)", data, {("animal", "dam"): pedigree}, given, effect="dam")


@pytest.mark.slow
def test_what_only_the_prior_determines_is_not_missed():
    """The records cannot tell the metafounder of all sires from that of all dams, a mode that a rough solve hides."""
    pedigree, data = national(100_000)
    table = pedigree.to_frame().fillna({"sire": "-1", "dam": "-2"}).astype(int)
    relation = hb.Pedigree(table, groups=[-1, -2], gamma=[[0.7, 0.5], [0.5, 0.6]])
    check(FORMULA, data.rename(columns={"y0": "y", "hys": "group"}), {"animal": relation}, GIVEN)


def test_outlying_items_are_solved_for(monkeypatch):
    monkeypatch.setattr(reliabilities, "_OUTLYING", 0)
    pedigree, data = population(200, "selfing")
    given = {"var_animal": [[1, 0.7], [0.7, 1]], "sigma": [0.5, 2], "corr_residual": np.eye(2)}
    exact, found = (
        hb.MixedModel("cbind(y, z) ~ x + (1 | animal)", data, relations={"animal": pedigree}, solver=solver)
        .fit(given=given)
        .random_se["animal"]
        for solver in ("direct", "iterative")
    )
    np.testing.assert_allclose(found, exact, rtol=1e-4)


def selfed_lines(generations, n_records):
    """Ten of them. The variance of Mendelian sampling halves in each generation."""
    generator, ids = np.random.default_rng(1), np.arange(1, 10 * generations + 1)
    parents, animals = np.maximum(ids - 10, 0), generator.choice(ids, n_records)
    data = {"y": generator.normal(size=10)[animals % 10] + generator.normal(size=n_records), "animal": animals}
    return "y ~ (1 | animal)", data, {"animal": hb.Pedigree(ids, parents, parents)}, {"sd_animal": 1, "sigma": 1}


@pytest.mark.parametrize("generations", [25, 35])
def test_the_records_serve_lines_that_are_almost_pure(generations, monkeypatch):
    monkeypatch.setattr(blup, "_LEAST_VALUES", 0)
    check(*selfed_lines(generations, 21_000))


def test_the_whole_equations_refuse_lines_that_single_precision_would_lose(monkeypatch):
    monkeypatch.setattr(blup, "_LEAST_VALUES", np.inf)
    check(*selfed_lines(20, 600))
    with pytest.raises(ValueError, match="too inbred"):
        check(*selfed_lines(30, 600))


@pytest.mark.parametrize("equations", ["records"], indirect=True)
@pytest.mark.parametrize("factor", ["animal", pytest.param("cow", marks=pytest.mark.slow)])
def test_the_first_step_of_outlying_items_is_exact(factor, monkeypatch):
    """The full solves, which would hide a fault in it, are left out. The later terms leave errors of under 0.001."""
    monkeypatch.setattr(reliabilities, "_WORST", 0.001 if factor == "animal" else 0.0005)
    monkeypatch.setattr(reliabilities, "_OUTLYING", 0)
    monkeypatch.setattr(on_records, "sum_of_terms", lambda *x: reliabilities.sum_of_terms(*x[:5], x[5][:1], x[6]))
    pedigree, data = population(600, "sparse records")
    data = pd.concat([data, population(600, "proven sires")[1]])
    exact, found = (
        hb.MixedModel("y ~ (1 | group) + (1 | animal) + (1 | cow)", data, relations={"animal": pedigree}, solver=solver)
        .fit(given=GIVEN | {"sd_group": 0.5})
        .random_se[factor]
        for solver in ("direct", "iterative")
    )
    np.testing.assert_allclose(found, exact, rtol=0.004)


def test_a_trait_that_few_animals_have():
    pedigree, data = population(600, "proven sires")
    given = {"var_animal": [[1, 0.7], [0.7, 1]], "sigma": [0.5, 2], "corr_residual": np.eye(2)}
    data = data.assign(z=data["z"].where(data["animal"] % 7 == 0))
    check("cbind(y, z) ~ x + (1 | animal)", data, {"animal": pedigree}, given, effect="z")


def test_a_variance_of_zero_leaves_no_reliability():
    pedigree, data = population(600, "selfing")
    model = hb.MixedModel(FORMULA, data, relations={"animal": pedigree}, solver="iterative")
    assert not model.fit(given=GIVEN | {"sd_animal": 0}).breeding_values()[["se", "reliability"]].any(axis=None)


def test_sampling_that_stops_short_says_so(monkeypatch):
    monkeypatch.setattr(reliabilities, "_MOST_PASSES", 600)
    monkeypatch.setattr(reliabilities, "_MOST_ROWS", 0)
    pedigree, data = population(1000, "a bull for each herd")
    fit = hb.MixedModel(FORMULA, data, relations={"animal": pedigree}, solver="iterative").fit(given=GIVEN)
    with pytest.warns(UserWarning, match="hardly connect"):
        fit.breeding_values()
