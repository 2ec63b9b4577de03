"""The kinds of object that a file can hold. A file chooses among these rules, and can name nothing else."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from inspect import signature
from typing import Any, NamedTuple, get_origin

import numpy as np

_AREAS = (  # each has its module here
    *("conjugate", "distributions", "formula", "graphical", "hierarchy", "mcmc", "mixed", "relations", "statespace"),
    *("pandas", "scipy"),
)


class Kind(NamedTuple):
    """`write` gives an object's fields, and `read` takes them as keywords. It must refuse what could harm a kernel."""

    cls: type
    write: Callable[[Any], dict[str, Any]]
    read: Callable[..., Any]


def call_with(function: Callable[..., Any], fields: dict[str, Any]) -> Any:
    """Where it wants text, a dict or one of hbcore's classes, nothing else is let through."""
    for name, cls in _wanted_types(function).items():
        if name in fields and not isinstance(fields[name], cls):
            raise ValueError(f"{name} is a {type(fields[name]).__name__}, not a {cls.__name__}")
    return function(**fields)


@cache
def _wanted_types(function: Callable[..., Any]) -> dict[str, type]:
    hints = {name: get_origin(p.annotation) or p.annotation for name, p in signature(function).parameters.items()}
    classes = {name: hint for name, hint in hints.items() if isinstance(hint, type)}
    return {name: cls for name, cls in classes.items() if cls in (str, dict) or cls.__module__.startswith("hbcore.")}


def record(cls: type, names: str, check: Callable[[Any], object] | None = None) -> Kind:
    """For a class whose constructor takes these attributes by name."""

    def read(**fields: Any) -> Any:
        made = call_with(cls, {name: fields[name] for name in names.split()})
        if check is not None:
            check(made)
        return made

    return Kind(cls, lambda value: {name: getattr(value, name) for name in names.split()}, read)


@cache
def _kinds(area: str) -> dict[str, Kind]:
    return import_module(f"hbcore.storage.{area}").KINDS if area in _AREAS else {}


def kind_named(name: str) -> Kind:
    area, _, own = name.partition(".")
    if own not in _kinds(area):
        raise ValueError(f"it holds a {name!r}, which this version of hbcore does not know")
    return _kinds(area)[own]


def kind_of(value: Any) -> tuple[str, Kind] | None:
    """That of its class or the nearest base. A user's subclass has none, since its own behaviour would be lost."""
    for cls in type(value).__mro__:
        package, _, rest = cls.__module__.partition(".")
        if package != "hbcore" and package not in _AREAS:
            if cls is type(value):
                return None
            continue
        area = rest.partition(".")[0] if package == "hbcore" else package
        area = "mixed" if area == "families" else area  # files name them after the models that have them
        for name, kind in _kinds(area).items():
            if kind.cls is cls:
                return f"{area}.{name}", kind
    return None


def expect(condition: object, what: str) -> None:
    if not condition:
        raise ValueError(f"the {what} do not fit the rest")


def expect_numbers(array: Any, shape: tuple[int, ...], what: str, *, finite: bool = True) -> None:
    is_array = isinstance(array, np.ndarray) and array.dtype == float and array.shape == shape
    expect(is_array and (not finite or np.isfinite(array).all()), what)


def expect_codes(array: Any, n: int, count: int, what: str, *, least: int = 0) -> None:
    """n integers from `least` to below `count`."""
    expect(isinstance(array, np.ndarray) and array.dtype.kind == "i" and array.shape == (n,), what)
    expect(not n or least <= array.min() <= array.max() < count, what)
