"""Checks of arguments. Each returns the value in its plain type, or raises an error that names the argument."""

import math
from collections.abc import Iterable
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any, NoReturn, TypeAlias

import numpy as np

RngLike: TypeAlias = "int | np.integer | np.random.SeedSequence | np.random.Generator | None"


class UnknownNameError(KeyError, ValueError):
    """A result was asked for a name that it does not hold."""

    __str__ = ValueError.__str__  # KeyError would quote the whole message


class ByName(dict[str, Any]):
    """A dict that answers an unknown key with those that it has."""

    def __missing__(self, name: object) -> NoReturn:
        raise UnknownNameError(f"there is no {name!r} among {listing(map(repr, self))}{hint(name, self)}")


def as_generator(rng: RngLike) -> np.random.Generator:
    """The caller's generator, or a new one from a seed, which is left as it was, or from the system's entropy."""
    if rng is None or isinstance(rng, np.random.Generator | np.random.SeedSequence):
        return np.random.default_rng(rng)
    if not isinstance(rng, int | np.integer):
        raise TypeError(
            f"rng must be None, an integer, or numpy.random's SeedSequence or Generator, not {type(rng).__name__}"
        )
    return np.random.default_rng(as_integer("rng", rng))


def as_integer(name: str, value: object, *, minimum: int = 0, maximum: float = math.inf) -> int:
    """An integer within inclusive bounds. Booleans and floats are refused."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    number = int(value)
    if number < minimum:
        raise ValueError(f"{name} must be at least {minimum:,}, not {number:,}")
    if number > maximum:
        raise ValueError(f"{name} must be at most {maximum:,}, not {number:,}")
    return number


def as_real(name: str, value: object, *, above: float = -math.inf, below: float = math.inf) -> float:
    """A finite number within exclusive bounds."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    number = float(value)
    if not above < number < below:
        bounds = [f" {word} {bound:g}" for word, bound in (("above", above), ("below", below)) if math.isfinite(bound)]
        raise ValueError(f"{name} must be a finite number{' and'.join(bounds)}, not {number:g}")
    return number


def as_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {type(value).__name__}")
    return bool(value)


def as_choice(name: str, value: object, choices: Iterable[str]) -> str:
    choices = list(choices)
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {listing(map(repr, choices))}, not {value!r}{hint(value, choices)}")
    return value


def as_names(names: str | Iterable[Any]) -> list[Any]:
    """One name or several, as a list."""
    return [names] if isinstance(names, str) else list(names)


def unmasked(name: str, value: Any) -> np.ndarray:
    """The value as a plain array. `np.asarray` alone would use what lies under a mask."""
    if type(value) is not np.ndarray and isinstance(value, np.ndarray) and np.ma.is_masked(value):
        raise TypeError(f"{name} has masked values; drop or fill them first")
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be an array with rows of equal length") from error


def numbers(name: str, value: Any) -> np.ndarray:
    """The value as an array of floats; text, None, complex numbers and masked values are refused."""
    array = unmasked(name, value)
    if array.dtype.kind == "O":  # as from a table with nullable or mixed columns
        array = unmasked(name, array.tolist())
    if array.dtype.kind not in "biuf":
        for label, dtype in getattr(getattr(value, "dtypes", None), "items", list)():
            if dtype.kind not in "biuf":
                raise TypeError(f"{name} must hold real numbers, but its column {label!r} is {dtype}; leave it out")
        raise TypeError(f"{name} must be a real number or an array of them, not {type(value).__name__} ({array.dtype})")
    return array.astype(float, copy=False)


def refuse_date_codes(name: str, times: np.ndarray) -> None:
    """Distinct times such as 199912 and 200001, or 1999.4 and 2000.1, are neighbours that seem far apart."""
    if times.dtype.kind not in "iuf" or len(times) < 4 or times.min() < 1499:
        return
    for base, last, layout in (10, 4, "YYYYQ"), (100, 53, "YYYYMM"), (1000, 366, "YYYYDDD"), (10_000, 1231, "YYYYMMDD"):
        codes = times * float(base if times.max() < 2200 else 1)
        years, within = np.divmod(np.rint(codes), base)
        is_coded = 1500 <= years.min() <= years.max() < 2200 and 1 <= within.min() < within.max() <= last
        if is_coded and layout == "YYYYMMDD":
            is_coded, years = within.min() > 100 and (within % 100).max() <= 31, codes // 100
        if is_coded and np.ptp(years) > 0 and np.allclose(codes, np.rint(codes), rtol=1e-12, atol=0):
            raise ValueError(
                f"{name} looks like dates written as {layout}, such as {times.max():.10g}, whose gaps are no measure "
                "of time; convert it to dates or periods, or subtract its first value if it is a plain number"
            )


def hint(value: object, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known name as a question, or nothing."""
    by_lower_case = {name.lower(): name for name in known}
    nearest = get_close_matches(str(value).lower(), by_lower_case, n=1)
    return f"; did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""


def listing(items: Iterable[object], limit: int = 10) -> str:
    """The first few items for a message, and a count of the rest."""
    items = list(items)
    shown = ", ".join(map(str, items[:limit]))
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit:,} more"
