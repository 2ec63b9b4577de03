"""What a formula may say, and what it is told when it says something else."""

import random
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from hbcore.formula import build_design
from hbcore.formula.functions import FUNCTIONS, LEARNERS


def test_awkward_column_names(data):
    table = {"yield": data.y, "my col": data.x, "a.b": data.z, "größe": data.x * 2, "T": data.z, "group (id)": data.g}
    design = build_design("yield ~ `my col` + log(a.b) + np.abs(größe) + I(`my col` * T) + (1 | `group (id)`)", table)
    assert design.fixed_names == ["Intercept", "my col", "log(a.b)", "np.abs(größe)", "I(`my col` * T)"]
    assert_allclose(design.X[:, 1:].T, [data.x, np.log(data.z), abs(data.x * 2), data.x * data.z])
    assert design.factors[0].name == "group (id)"


def test_integers_do_not_overflow_or_lose_digits():
    table = {"y": [1, 2], "k": np.array([100, 120], np.int8), "id": [2**62, 2**62 + 1]}
    X = build_design(f"y ~ I(k * k) + I(k^-1) + I(id == {2**62})", table).X
    assert_allclose(X[:, 1:], [[10_000, 1 / 100, 1], [14_400, 1 / 120, 0]])


def test_offsets_add_up(data):
    design = build_design("y ~ x + offset(log(z)) + offset(2 * x)", data)
    assert_allclose(design.offset, np.log(data.z) + 2 * data.x)
    assert design.fixed_names == ["Intercept", "x"]


def test_responses(data):
    assert_allclose(build_design("y / 10 - x ~ 1", data).y, data.y / 10 - data.x)
    assert_allclose(build_design("cbind(x, 1 - x) ~ 1", data).y.T, [data.x, 1 - data.x])
    for left, labels in ("h", ("u", "v")), ("h == 'v'", (False, True)), ("as.numeric(h != 'u')", None):
        design = build_design(f"{left} ~ 1", data, categorical_response=True)
        assert_array_equal(design.y, data.h == "v")
        assert design.response_labels == labels
    assert build_design("relevel(h, 'v') ~ 1", data, categorical_response=True).response_labels == ("v", "u")
    with pytest.raises(ValueError, match="two labels, but this has 'p', 'q', 'r'"):
        build_design("f ~ 1", data, categorical_response=True)


def test_functions_of_the_caller(data):
    def shift(x, by):
        x += by
        return x

    before = data.copy()
    functions = {"shift": shift, "both": lambda x: np.c_[x, -x], "is.p": lambda f: np.where(f == "p", "yes", "no")}
    design = build_design("y ~ 0 + shift(x, by=2) + both(z) + (1 | is.p(f))", data, functions=functions)
    assert_allclose(design.X.T, [data.x + 2, data.z, -data.z])
    assert_array_equal(design.factors[0].codes, data.f == "p")
    assert data.equals(before)
    with pytest.raises(ValueError, match="gave 3 values for 48 rows"):
        build_design("y ~ head(x)", data, functions={"head": lambda x: x[:3]})
    with pytest.raises(ValueError, match=r"^could not convert string to float: 'no'$"):
        build_design("y ~ fail(x)", data, functions={"fail": lambda x: float("no")})


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ __import__('os')", "neither a known function"),
        ("y ~ eval('1')", "neither a known function"),
        ("y ~ np.load('file')", "neither a known function"),
        ("y ~ x.__class__", "no column 'x.__class__'"),
        ("y ~ log(x).real", "cannot read the formula: found '.real'"),
        ("y ~ x[0]", "found '['"),
        ("y ~ data$x", "found '$'"),
        ("y x + (1 | g)", "expected '~'"),
        ("~ x", "expected a response"),
        ("y ~ x ~ z", "found '~'"),
        ("y ~ x +", "found the end"),
        ("y ~ (1 | g", "expected an operator or ')'"),
        ("y ~ my col", "backticks"),
        ("y ~ X", "no column 'X'; did you mean 'x'?"),
        ("y ~ . - zz", "did you mean 'z'?"),
        ("y ~ I(x * T)", "no column 'T'"),
        ("y ~ sqr(z)", "did you mean 'sqrt'?"),
        ("y ~ x * (1 | g)", "(1 | g) can only be added"),
        ("y ~ x - (1 | g)", "(1 | g) can only be added"),
        ("y ~ x:offset(z)", "offset(z) can only be added"),
        ("y ~ x + 1 | g", "its own parentheses"),
        ("y ~ (1 | g | h)", "needs one bar"),
        ("y ~ (x | 1)", "needs one bar"),
        ("y ~ (0 | g)", "has no effect"),
        ("y ~ ((1 | h) | g)", "another random term"),
        ("y ~ (1 | g) + (x | g)", "(1 | g) + (0 + x | g)"),
        ("y ~ x^2", "write I(x^2)"),
        ("y ~ x / 10", "inside I()"),
        ("y ~ y + x", "also on the right"),
        ("y ~ I(2)", "a constant"),
        ("y ~ poly(x, 2, 3, 4)", "wrong arguments to poly()"),
        ("y ~ poly(g, 4)", "distinct values, 4"),
        ("y ~ scale(0 * x + 0.1)", "constant"),
        ("y ~ ns(pmax(x, 1), 3)", "knots must lie inside"),
        ("y ~ relevel(f, 's')", "'s' is not among the levels 'p', 'q', 'r'"),
        ("y ~ factor(f, levels=c('p', 'q'))", "'r' is not among the given levels"),
        ("y ~ lag(x)", "pass it there, or compute the column beforehand"),
        ("y ~ C(f, contr.sdiff)", "not 'contr.sdiff'; did you mean 'sdif'?"),
        ("y ~ C(f, contr.wec(3))", "a contrast is a matrix or one of 'treatment'"),
        ("y ~ C(h, contr.treatment, 2)", "to choose the reference, write base="),
        ("y ~ C(f, c(1, -1))", "has 2 rows, but it has 3 levels"),
        ("y ~ C(f, c(1, 1, 1))", "independent of one another and of a constant"),
        ("y ~ cut(z, c(2, 3, 5))", "is in none of the intervals, from (2,3] to (3,5]"),
        ("y ~ cut(z, c(0, 3, 3, 5))", "breaks must be distinct"),
        ("y ~ factor(f, labels=c('a', 'b'))", "3 levels, but 2 labels"),
        ("y ~ dummy(f, 's')", "'s' is not among 'p', 'q', 'r'"),
        ("y ~ log(f)", "'p' is not a number"),
        ("f ~ x", "'p' is not a number"),
        ("y ~ factor(z > 0)", "only level is 'True'"),
        ("y ~ log(0 * z)", "'log(0 * z)': it is -inf in row 0"),
        ("y ~ I(log(x) > 0)", "not a number"),
        ("y ~ I(z * 1e300):I(x * 1e300)", "the product is"),
    ],
)
def test_errors_say_what_is_wrong(data, formula, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        build_design(formula, data)


def test_bad_arguments(data):
    with pytest.raises(ValueError, match="wrap a numeric column in factor"):
        build_design("y ~ g", data, contrasts={"g": "sum"})
    with pytest.raises(ValueError, match="'poly', 'sdif', 'SAS', not 'total'"):
        build_design("y ~ f", data, contrasts={"f": "total"})
    with pytest.raises(ValueError, match="two columns would be named 'Intercept'"):
        build_design("y ~ Intercept", data.assign(Intercept=data.x))
    with pytest.raises(TypeError, match="formula must be text"):
        build_design(data, "y ~ x")


MANY = [f"x{i}" for i in range(3000)]


@pytest.mark.parametrize(
    ("right", "message"),
    [
        pytest.param("x + " * 200_000 + "x", "characters", id="length"),
        pytest.param("(" * 5000 + "x" + ")" * 5000, "nested", id="parentheses"),
        pytest.param("-" * 5000 + "x", "nested", id="signs"),
        pytest.param("I(" + "x^" * 5000 + "x)", "nested", id="powers"),
        pytest.param("*".join(MANY[:40]), "50,000 terms", id="terms"),
        pytest.param(f"({'+'.join(MANY)})^999999999", "products", id="products"),
        pytest.param(":".join(MANY), "32 variables", id="degree"),
        pytest.param("factor(x):factor(z):factor(y)", "110,593 columns", id="width"),
    ],
)
def test_limits(data, right, message):
    with pytest.raises(ValueError, match=message):
        build_design(f"y ~ {right}", data)


def test_a_matrix_too_large_for_memory_is_refused():
    rows = np.arange(3_000_000)
    with pytest.raises(ValueError, match="'factor\\(k\\)' has 39,999 columns"):
        build_design("y ~ factor(k)", {"y": rows, "k": rows % 40_000})


def test_a_long_sum_is_not_deep():
    table = dict(zip(["y", *MANY], np.random.default_rng(0).normal(size=(3001, 4)), strict=True))
    X = build_design(f"y ~ 0 + {'+'.join(MANY)} + I({'+'.join(MANY)})", table).X
    assert_allclose(X[:, :-1].sum(axis=1), X[:, -1])


def test_any_formula_gives_finite_arrays_or_a_value_error(data):
    pick = random.Random(0).choice
    functions = [name for name in [*FUNCTIONS, *LEARNERS] if not name.startswith(("n", "a", "s"))]
    functions += ["ns", "scale", "as.numeric", "sd", "seq", "signif", "is.na", "I", "I", "I"]
    atoms = ["x", "z", "f", "g", "h", "day", "0", "1", "2", "1e400", "'p'", "TRUE", "Sum", "c(1, 2)", "poly(x, 2)"]
    operators = ["+", "-", "*", "/", ":", "^", "%in%", "|", "&", "==", "<"]

    def expression(depth):
        form = pick(range(4)) if depth else 0
        if form == 0:
            return pick(atoms)
        if form == 1:
            return f"({pick(['', '', '-', '!'])}{expression(depth - 1)} {pick(operators)} {expression(depth - 1)})"
        return f"{pick(functions)}({', '.join(expression(depth - 1) for _ in range(pick([1, 1, 2, 2, 3])))})"

    table = {name: data[name].to_numpy() for name in data} | {"day": np.arange(48).astype("M8[D]")}
    built = 0
    for _ in range(6000):
        formula = pick(["y ~ {}", "y ~ {}", "{} ~ 1", "y ~ (1 | {})"]).format(expression(2))
        try:
            design = build_design(formula, table)
        except ValueError:
            continue
        built += 1
        assert np.isfinite(design.X).all(), formula
        assert np.isfinite(design.y).all(), formula
        again = design.encoder.encode({name: column[5:7] for name, column in table.items()})
        assert_allclose(again.X, design.X[5:7], atol=1e-12, err_msg=formula)
        for new, old in zip(again.factors, design.factors, strict=True):
            assert_array_equal(new.codes, old.codes[5:7], err_msg=formula)
    assert built > 500
