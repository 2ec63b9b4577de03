"""Every operator, function and constant that a formula may use. Nothing else can be reached from its text."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from itertools import chain
from typing import Any

import numpy as np

from .._runtime import require_memory
from . import bases
from .contrasts import KINDS, Contrast, as_contrast
from .factor import Factor, combination_labels, combine, level_name, match_levels, number, plain
from .table import read_column
from .values import Memo, Value, categorical, constants, finite_vector, level_position, numeric, whole_number

MAX_CONSTANTS = 100_000

_ARITHMETIC: dict[str, np.ufunc] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "^": np.power,
    "%%": np.mod,
    "%/%": np.floor_divide,
}
_COMPARISONS: dict[str, np.ufunc] = {
    "==": np.equal,
    "!=": np.not_equal,
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
}


def apply_prefix(operator: str, x: Value) -> Value:
    return ~_truth(x) if operator == "!" else apply_infix(operator, 0, x)


def apply_infix(operator: str, left: Value, right: Value) -> Value:
    if operator in _ARITHMETIC:
        if type(left) is type(right) is int and operator in "+-":  # a negative id keeps all its digits
            return left + right if operator == "+" else left - right
        return _by_row(_ARITHMETIC[operator], numeric(left), numeric(right))
    if operator in _COMPARISONS:
        return _compare(operator, left, right)
    if operator == "%in%":
        return _is_among(left, right)
    if operator == ":":
        if isinstance(left, Factor) and isinstance(right, Factor):
            return _interaction(left, right)
        first = whole_number(left, "the start of a range", -(2**53), 2**53)
        last = whole_number(right, "the end of a range", first - MAX_CONSTANTS, first + MAX_CONSTANTS)
        return range(first, last + 1) if first <= last else range(first, last - 1, -1)
    return _by_row(np.logical_and if "&" in operator else np.logical_or, _truth(left), _truth(right))


def _by_row(function: Callable[..., np.ndarray], *arrays: np.ndarray) -> np.ndarray:
    """Apply elementwise, pairing a column with each column of a matrix."""
    return function(*(array.T for array in arrays)).T


def _defined(value: Value) -> np.ndarray:
    """NaN would compare as false in silence."""
    x = numeric(value)
    if np.isnan(x).any():
        raise ValueError("it compares a value that is not a number")
    return x


def _truth(value: Value) -> np.ndarray:
    return _defined(value) != 0


def _is_among(column: Value, options: Value) -> np.ndarray:
    factor, levels = categorical(column), constants(options)
    return (match_levels(levels[number(levels)[1]], factor.levels) >= 0).take(factor.codes)


def _compare(operator: str, left: Value, right: Value) -> Value:
    compare, sides = _COMPARISONS[operator], (left, right)
    if operator in ("==", "!="):
        for column, other in (sides, sides[::-1]):
            exact = isinstance(column, Factor) or (isinstance(column, np.ndarray) and column.dtype.kind in "iuM")
            if exact and isinstance(other, str | int | float):
                return compare(_is_among(column, other), True)
        if isinstance(left, Factor) and isinstance(right, Factor):
            return compare(left.codes, match_levels(left.levels, right.levels).take(right.codes))
    if any(map(_holds_dates, sides)):
        left, right = (np.datetime64(side) if isinstance(side, str) else side for side in sides)
    return _by_row(compare, _defined(left), _defined(right))


def _holds_dates(value: Value) -> bool:
    values = plain(value.levels) if isinstance(value, Factor) else value
    return isinstance(values, np.ndarray) and values.dtype.kind == "M"


def _log(x: Value, base: Value = None) -> np.ndarray:
    return np.log(numeric(x)) if base is None else _by_row(np.divide, np.log(numeric(x)), np.log(numeric(base)))


def _ifelse(test: Value, yes: Value, no: Value) -> Value:
    if not any(isinstance(branch, str | Factor) for branch in (yes, no)):
        return _by_row(np.where, _truth(test), numeric(yes), numeric(no))
    labels = (np.asarray(branch.labels() if isinstance(branch, Factor) else branch, object) for branch in (yes, no))
    return read_column(_by_row(np.where, _truth(test), *labels), "the result").values


def _concatenate(*items: Value) -> tuple:
    parts = [item if isinstance(item, tuple | range) else (item,) for item in items]
    whole_number(sum(map(len, parts)), "the number of values in c()", 1, MAX_CONSTANTS)
    return tuple(chain.from_iterable(parts))


def _cbind(first: Value, *others: Value) -> np.ndarray:
    columns = list(map(numeric, (first, *others)))
    n_rows = max(column.shape[:1] for column in columns)
    require_memory(8 * sum(max(column.size, *n_rows, 1) for column in columns), "cbind()", "bind fewer columns")
    return np.column_stack([column if column.ndim else np.full(n_rows, column) for column in columns])


def _factor(x: Value, levels: Value = None, labels: Value = None) -> Factor:
    factor = replace(categorical(x), declared=True)
    if levels is None:
        if labels is not None:
            raise ValueError("labels= needs levels= too")
        return factor
    levels = constants(levels)
    labels = levels if labels is None else constants(labels)
    if not len(levels) == len(labels) == len(number(levels)[1]):
        raise ValueError("levels must be distinct, and as many as labels")
    positions = match_levels(levels, factor.levels)
    if (positions < 0).any():
        raise ValueError(f"the value {level_name(factor.levels[positions.argmin()])!r} is not among the given levels")
    merged, firsts = number(labels)
    return Factor(merged[positions].take(factor.codes), labels[firsts])


def _contrasted(x: Value, contr: Value = None, base: Value = None, levels: Value = None) -> Factor:
    contrast = None if contr is None else as_contrast(contr)
    if base is not None:
        contrast = _r_contrast(contrast.kind if contrast else "treatment", base=base)
    factor = _factor(x, levels)
    return replace(factor, contrast=contrast or factor.contrast)


def _r_contrast(kind: str, n: Value = None, base: Value = None) -> Contrast:
    """contr.treatment(3, base=2) and its like. The data give the number of levels."""
    base = n if isinstance(n, str) else base
    if base is None or isinstance(base, str):
        return Contrast(kind, base)
    return Contrast(kind, position=whole_number(base, "base", 1, 2**31 - 1))


def _relevel(memo: Memo, x: Value, ref: Value) -> Factor:
    factor = _factor(x)
    if memo:  # new rows need not hold the reference
        first = match_levels(memo["reference"], factor.levels) == 0
    else:
        first = np.arange(len(factor.levels)) == level_position(factor.levels, ref)
        memo["reference"] = plain(factor.levels[first])
    return factor.reordered(np.argsort(~first, kind="stable"))


def _interaction(first: Value, *others: Value) -> Factor:
    factors = list(map(categorical, (first, *others)))
    codes, combinations = combine(factors)
    return Factor(codes, combination_labels([factor.levels for factor in factors], combinations))


def _elementwise(function: Callable[[np.ndarray], np.ndarray]) -> Callable[..., np.ndarray]:
    return lambda x: function(numeric(x))


def _parallel(function: np.ufunc) -> Callable[..., np.ndarray]:
    return lambda x, *others: reduce(partial(_by_row, function), map(numeric, others), numeric(x))


def _summary(function: Callable[[np.ndarray], Any]) -> Callable[..., float]:
    def summarise(memo: Memo, x: Value, *, na_rm: Value = True) -> float:  # incomplete rows are gone already
        if not memo:
            memo["value"] = float(function(finite_vector(x)))
        return memo["value"]

    return summarise


def _variance(x: np.ndarray) -> float:
    return np.square(x - x.mean()).sum() / (len(x) - 1)


_MATH = "abs sqrt exp expm1 log2 log10 log1p sin cos tan sinh cosh tanh floor trunc sign"
_NUMPY: dict[str, Callable[..., Value]] = {
    **{name: _elementwise(getattr(np, name)) for name in _MATH.split()},
    **{
        prefix + name: _elementwise(getattr(np, "arc" + name))
        for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")
        for prefix in ("a", "arc")
    },
    "log": _log,
    "ceil": _elementwise(np.ceil),
    "square": _elementwise(np.square),
    "power": lambda x, y: apply_infix("^", x, y),
    "round": lambda x, digits=0: np.round(numeric(x), whole_number(digits, "digits", -20, 20)),
    "minimum": _parallel(np.minimum),
    "maximum": _parallel(np.maximum),
    "where": _ifelse,
}
FUNCTIONS: dict[str, Callable[..., Value]] = {
    **{prefix + name: function for name, function in _NUMPY.items() for prefix in ("", "np.", "numpy.")},
    "ceiling": _NUMPY["ceil"],
    "pmin": _NUMPY["minimum"],
    "pmax": _NUMPY["maximum"],
    "ifelse": _ifelse,
    "qlogis": _elementwise(lambda p: np.log(p) - np.log1p(-p)),
    "plogis": _elementwise(lambda x: 1 / (1 + np.exp(-x))),
    "I": lambda x: x,
    "offset": lambda x: numeric(x),
    "as.numeric": lambda x: numeric(x, parse=True),
    "as.integer": lambda x: np.trunc(numeric(x, parse=True)),
    "c": _concatenate,
    "cbind": _cbind,
    "factor": _factor,
    "as.factor": lambda x: _factor(x),
    "interaction": _interaction,
    "C": _contrasted,
    "Treatment": lambda reference=None: Contrast("treatment", reference),
    "Sum": lambda omit=None: Contrast("sum", omit),
    "Helmert": lambda: Contrast("helmert"),
    "Poly": lambda: Contrast("poly"),
    **{f"contr.{kind}": partial(_r_contrast, kind) for kind in KINDS},
}

_SUMMARIES: dict[str, Callable[[np.ndarray], Any]] = {
    "mean": np.mean,
    "median": np.median,
    "min": np.min,
    "max": np.max,
    "sum": np.sum,
}
# These take a memo first, so that new rows are transformed as the training rows were.
LEARNERS: dict[str, Callable[..., Value]] = {
    **{prefix + name: _summary(function) for name, function in _SUMMARIES.items() for prefix in ("", "np.", "numpy.")},
    "var": _summary(_variance),
    "sd": _summary(lambda x: np.sqrt(_variance(x))),
    "scale": bases.scale,
    "center": bases.center,
    "poly": bases.poly,
    "bs": bases.bs,
    "ns": bases.ns,
    "relevel": _relevel,
}

# A column of the same name comes first.
CONSTANTS: dict[str, Value] = {
    **dict.fromkeys(("TRUE", "True"), True),
    **dict.fromkeys(("FALSE", "False"), False),
    **dict.fromkeys(("pi", "np.pi"), math.pi),
}
# Only as a later argument of a call: in I(x * T) a column T that is absent must be an error.
OPTIONS: dict[str, Value] = {
    "T": True,
    "F": False,
    **{name: Contrast(kind) for kind in KINDS for name in (kind, kind.title(), f"contr.{kind}")},
}
