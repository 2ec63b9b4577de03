"""What an expression can yield, and the conversions between those kinds."""

import re
from numbers import Real
from typing import Any

import numpy as np

from .factor import Factor, as_factor, level_name, level_names, parse_number, refuse_rounded_ids
from .table import examples
from .times import measured

# A column is an array, (n,) or (n, k), or a Factor. A constant is a Python scalar, a tuple or range, or a Contrast.
Value = Any
Memo = dict[str, Any]  # what one call learnt from the training rows: empty at first, then only read

_MISSING_MARKS = {"", ".", "..", "-", "--", "?", "*", "na", "n/a", "#n/a", "nan", "null", "none", "missing"}
_NUMBER_START = re.compile(r"^[^\S\n]*[-+]?\.?\d", re.MULTILINE)
_COMMA_NUMBER = re.compile(r"[-+]?[0-9][0-9.]*(,[0-9]+)+(\.[0-9]+)?")
_TIME = re.compile(r"[0-9]{4}-[0-9]{2}(-[0-9]{2})?([ T].*)?|[0-9]{1,2}:[0-9]{2}(:[0-9.]+)?")
# Text with more numeric labels than this is taken for a measurement. Whole numbers are often real labels, like years.
_MAX_NUMERIC_LABELS, _MAX_INTEGER_LABELS = 20, 100


def numeric(value: Value, *, parse: bool = False) -> np.ndarray:
    """As float64. Dates, times and durations count days; periods are numbered. Text is refused unless `parse`."""
    if isinstance(value, Factor):
        value = value.observed()
        levels = measured(value.levels)
        if levels.dtype == object and len(levels):
            numbers = list(map(parse_number, levels))
            if None in numbers:
                raise _not_a_number(levels[numbers.index(None)])
            if not parse:
                raise ValueError(f"it holds text such as {levels[0]!r}; convert it to numbers, or use as.numeric()")
            levels = np.array(numbers, np.float64)
        value = levels.take(value.codes)
    elif not isinstance(value, np.ndarray | np.generic):
        if not isinstance(value, Real):
            raise ValueError(f"expected a number or a numeric column, not {value!r:.60}")
        return np.asarray(value, np.float64)
    if value.dtype == object:
        raise ValueError("expected numbers, not text")
    if value.dtype.kind in "Mm":
        return (value - np.datetime64(0, "D") if value.dtype.kind == "M" else value) / np.timedelta64(1, "D")
    return value.astype(np.float64, copy=False)


def finite_vector(value: Value) -> np.ndarray:
    x = numeric(value)
    if x.ndim != 1:
        raise ValueError("it needs one numeric column")
    if not np.isfinite(x).all():
        raise ValueError(f"its argument has the value {x[~np.isfinite(x)][0]}")
    return x


def categorical(value: Value) -> Factor:
    if not (isinstance(value, Factor) or (isinstance(value, np.ndarray) and value.ndim == 1)):
        raise ValueError("it needs one column of labels")
    if isinstance(value, np.ndarray) and value.dtype.kind == "f":
        finite_vector(value)
        refuse_rounded_ids(value)
    return as_factor(value)


def constants(value: Value) -> np.ndarray:
    """One constant, or those of c(...), as an array of levels."""
    items = value if isinstance(value, tuple | range) else (value,)
    if not all(isinstance(item, str | Real) for item in items):
        raise ValueError("expected a constant, or several in c(...)")
    if any(isinstance(item, str) for item in items):
        return np.array(list(map(level_name, items)), object)
    array = np.array(items)
    return array.astype(np.float64) if array.dtype == object else array  # integers past 64 bits


def whole_number(value: Value, name: str, low: int, high: int) -> int:
    if not (isinstance(value, int | float) and low <= value <= high and value == int(value)):
        raise ValueError(f"{name} must be a whole number from {low} to {high:,}")
    return int(value)


def flag(value: Value, name: str) -> bool:
    if not (isinstance(value, int) and value in (0, 1)):
        raise ValueError(f"{name} must be TRUE or FALSE")
    return bool(value)


def level_position(levels: np.ndarray, reference: Value) -> int:
    """Where the level `reference` is. A number that is not a level counts from 1, as in R."""
    names = level_names(levels)
    if isinstance(reference, str | int | float) and level_name(reference) in names:
        return names.index(level_name(reference))
    if type(reference) is int and 1 <= reference <= len(levels):
        return reference - 1
    raise ValueError(f"the reference {reference!r:.60} is not among the levels {examples(names)}")


def refuse_misread_numbers(levels: np.ndarray) -> None:
    """Raise if these text labels look like measurements. Labels such as 0, 1, 2, 3+ or K, 1, 2, 3 pass."""
    if not _NUMBER_START.search("\n".join(levels)):
        return
    numbers = list(map(parse_number, levels))
    words = [text for text, x in zip(levels, numbers, strict=True) if x is None]
    commas = [text for text in words if _COMMA_NUMBER.fullmatch(text.strip())]
    n_numbers = len(levels) - len(words) + len(commas)
    n_marks = sum(text.strip().lower() in _MISSING_MARKS for text in words)
    mostly_numbers = n_numbers > _MAX_NUMERIC_LABELS and n_numbers >= 0.8 * len(levels)
    if words and (mostly_numbers or (n_numbers and n_numbers + n_marks == len(levels))):
        raise _not_a_number(words[0], "; if these are labels, wrap the column in factor()")
    if mostly_numbers and (n_numbers > _MAX_INTEGER_LABELS or float in map(type, numbers)):
        raise ValueError(
            f"it holds {n_numbers:,} different numbers as text, such as {levels[0]!r}; "
            "wrap the column in as.numeric(), or in factor() if these are labels"
        )


def refuse_misread_times(levels: np.ndarray) -> None:
    """Raise if these text labels are too many dates or times to be meant as a factor."""
    most = _MAX_NUMERIC_LABELS if ":" in levels[0] else _MAX_INTEGER_LABELS
    if len(levels) > most and all(map(_TIME.fullmatch, levels)):
        raise _not_a_number(levels[0], "; if these are labels, wrap the column in factor()")


def _not_a_number(text: str, alternative: str = "") -> ValueError:
    if _TIME.fullmatch(text):
        return ValueError(f"the value {text!r:.60} is text; convert it with pandas.to_datetime{alternative}")
    return ValueError(
        f"the value {text!r:.60} is not a number; if the column was misread, see na_values= and decimal= "
        f"in pandas.read_csv{alternative}"
    )


def scores_of(labels: tuple[Any, ...]) -> np.ndarray:
    """The numbers that stand for categories in arrays: their own, or for text their positions from zero."""
    return np.arange(len(labels), dtype=float) if isinstance(labels[0], str) else np.array(labels, float)
