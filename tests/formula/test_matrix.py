"""Columns of X and Z. R's matrices are in r_reference.json, which r_reference.R writes."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from hbcore.formula import build_design
from tests.catalogue import as_stored

R = json.loads(Path(__file__).with_name("r_reference.json").read_text())


@pytest.mark.parametrize("formula", R["columns"])
def test_training_and_new_rows_are_those_of_r(formula):
    design = build_design(formula, R["data"])
    assert_allclose(
        np.vstack([design.X, design.encoder.encode(R["new"]).X]).T, R["columns"][formula], rtol=1e-9, atol=1e-10
    )
    assert len(design.fixed_names) == design.X.shape[1]


@pytest.mark.parametrize("formula", R["training"])
def test_training_rows_are_those_of_r_and_new_ones_follow_them(formula):
    design, table = build_design(formula, R["data"]), pd.DataFrame(R["data"])
    assert_allclose(design.X.T, R["training"][formula], rtol=1e-9, atol=1e-10)
    for place, row in enumerate(range(14) if design.rows is None else design.rows):
        assert_allclose(as_stored(design.encoder).encode(table[row : row + 1]).X[0], design.X[place])


@pytest.mark.parametrize("call", R["labels"])
def test_intervals_are_named_as_in_r(call):
    assert build_design(f"y ~ (1 | {call})", R["data"]).factors[0].levels.tolist() == R["labels"][call]


def test_a_contrast_matrix_is_matched_by_level_and_kept_as_narrow_as_it_is(data):
    matrix = pd.DataFrame({"ends": [1.0, -1, 0], "middle": [-1.0, -1, 2]}, ["r", "p", "q"])
    for given in matrix, matrix[["ends"]]:
        design = build_design("y ~ ordered(f)", data, contrasts={"f": given})
        assert design.fixed_names[1:] == [f"ordered(f)[{name}]" for name in given]
        assert_array_equal(design.X[:, 1:], given.loc[data.f])
        assert_array_equal(as_stored(design.encoder).encode(data[:2]).X, design.X[:2])
    assert_array_equal(build_design("y ~ f", data, contrasts={"f": matrix.sort_index().values}).X[:, 1], design.X[:, 1])


@pytest.mark.parametrize(
    ("right", "names"),
    [
        ("x:h + log(z) + I(x**2) + h", "Intercept, log(z), I(x^2), h[T.v], x:h[u], x:h[v]"),
        ("x * h - 1", "x, h[u], h[v], x:h[T.v]"),
        ("0 + f:h", "f[p]:h[u], f[q]:h[u], f[r]:h[u], f[p]:h[v], f[q]:h[v], f[r]:h[v]"),
        ("C(f, Sum) + (x>0)", "Intercept, C(f, Sum)[S.p], C(f, Sum)[S.q], x > 0[T.True]"),
        ("poly(x,2)", "Intercept, poly(x, 2)[1], poly(x, 2)[2]"),
        ("C(f, contr.sdif)", "Intercept, C(f, contr.sdif)[D.q-p], C(f, contr.sdif)[D.r-q]"),
        ("dummy(f) + dummy(h)", "Intercept, dummy(f)[q], dummy(f)[r], dummy(h)"),
        (". - g - f - h", "Intercept, x, z"),
    ],
)
def test_names(data, right, names):
    assert ", ".join(build_design(f"y ~ {right}", data).fixed_names) == names


def test_terms_locate_their_columns(data):
    expected = {"Intercept": slice(0, 1), "f": slice(1, 3), "x": slice(3, 4), "f:x": slice(4, 6)}
    assert build_design("y ~ f * x", data).fixed_terms == expected


@pytest.mark.parametrize("kind", ["treatment", "sum", "helmert", "poly"])
def test_every_spelling_of_a_contrast(data, kind):
    expected = build_design(f"y ~ C(g, contr.{kind})", data).X
    for spelling in kind.title(), f"{kind.title()}()", f"'{kind}'", f"contr.{kind}(4)":
        assert_array_equal(build_design(f"y ~ C(g, {spelling})", data).X, expected)
    for key in "g", "factor(g)":
        assert_array_equal(build_design("y ~ factor(g)", data, contrasts={key: kind}).X, expected)


@pytest.mark.parametrize("term", ["relevel(g, 308)", "relevel(g, ref='308')", "relevel(g, 3)", "C(g, Treatment(308))"])
def test_reference_level(data, term):
    design = build_design(f"y ~ {term}", data)
    assert_array_equal(design.X[:, 1:], data[["g"]].to_numpy() == [7, 12, 1000])
    assert_array_equal(design.encoder.encode({"g": [12]}).X, [[1, 0, 1, 0]])


def test_polynomial_contrasts_stay_orthonormal():
    X = build_design("y ~ C(k, Poly)", {"y": np.zeros(95), "k": np.arange(95)}).X[:, 1:]
    assert_allclose(X.T @ X, np.eye(94), atol=1e-13)


def test_bases_do_not_depend_on_units(data):
    formula = "y ~ poly(x, 4) + scale(x) + ns(x, 3) + bs(x, 5)"
    for x in data.x + 1e6, data.x * 1e-12, data.x * 1e12:
        assert_allclose(build_design(formula, data.assign(x=x)).X, build_design(formula, data).X, atol=1e-8)


@pytest.mark.parametrize(
    ("random", "expected"),
    [
        ("(x | g)", [("g", ["Intercept", "x"], (2,))]),
        ("(x || g)", [("g", ["Intercept", "x"], (1, 1))]),
        ("(f || g)", [("g", ["Intercept", "f[T.q]", "f[T.r]"], (1, 1, 1))]),
        ("(1 | g) + (0 + f | g)", [("g", ["Intercept", "f[p]", "f[q]", "f[r]"], (1, 3))]),
        ("(1 | g) + (1 | g) + (x || g)", [("g", ["Intercept", "x"], (1, 1))]),
        ("(x * z | g) + (z * x | g)", [("g", ["Intercept", "x", "z", "x:z"], (4,))]),
        ("(1 | g:h) + (x - 1 | h:g)", [("g:h", ["Intercept", "x"], (1, 1))]),
        ("(1 | h/g/f)", [(name, ["Intercept"], (1,)) for name in ("h", "h:g", "h:g:f")]),
        ("((1 | factor(g)) + (1 | f))", [(name, ["Intercept"], (1,)) for name in ("factor(g)", "f")]),
        ("1", []),
    ],
)
def test_random_terms(data, random, expected):
    design = build_design(f"y ~ x + {random}", data)
    assert [(factor.name, factor.columns, factor.blocks) for factor in design.factors] == expected
    assert design.fixed_names == ["Intercept", "x"]


def test_random_effect_arrays(data):
    (factor,) = build_design("y ~ (x + h | g)", data).factors
    assert_array_equal(factor.Z, np.column_stack([np.ones(len(data)), data.x, data.h == "v"]))
    assert factor.Z.flags.c_contiguous
    assert factor.codes.dtype == np.int32
    assert factor.levels.tolist() == [7, 12, 308, 1000]
    assert_array_equal(factor.levels[factor.codes], data.g)


def test_six_nested_factors_have_only_observed_combinations():
    ids = pd.DataFrame(np.random.default_rng(1).integers(2000, size=(3000, 6)), columns=list("abcdef"))
    factors = build_design("y ~ (1 | a/b/c/d/e/f)", ids.assign(y=0.0)).factors
    for depth, factor in enumerate(factors, 1):
        assert_array_equal(factor.codes, ids.groupby(list("abcdef"[:depth])).ngroup())
    assert factors[-1].levels[factors[-1].codes[0]] == ":".join(map(str, ids.iloc[0]))


def test_colons_in_ids_merge_no_groups():
    table = {"y": [1, 2, 3], "a": ["1:2", "1", "1"], "b": ["3", "2:3", "2"]}
    (factor,) = build_design("y ~ (1 | a:b)", table).factors
    assert factor.levels[factor.codes].tolist() == ['"1:2":3', '1:"2:3"', "1:2"]
