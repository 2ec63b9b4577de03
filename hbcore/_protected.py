"""Attributes of a result that a caller cannot change, so that the result never disagrees with itself."""

from collections.abc import Callable
from copy import copy
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T", bound=type)


def detached(value: Any) -> Any:
    """A read-only view of an array, or a copy of a table, list or dict."""
    if isinstance(value, np.ndarray):
        view = value.view()
        view.flags.writeable = False
        return view
    if isinstance(value, dict):
        own = copy(value)
        own.update({key: detached(item) for key, item in value.items()})
        return own
    if isinstance(value, list):
        return list(map(detached, value))
    if hasattr(value, "iloc"):
        import pandas as pd

        return value.copy(deep=int(pd.__version__.partition(".")[0]) < 3)  # later versions copy on the first write
    return value


class _Protected:
    """Set once, or computed on first use, and kept under its own name."""

    def __init__(self, name: str, cached: cached_property | None) -> None:
        self._name, self._cached, self.__doc__ = name, cached, None if cached is None else cached.__doc__

    def __get__(self, result: Any, owner: type | None = None) -> Any:
        if result is None:
            return self
        if self._cached is not None:
            return detached(self._cached.__get__(result))
        if self._name not in vars(result):
            raise AttributeError(self._name)
        return detached(vars(result)[self._name])

    def __set__(self, result: Any, value: Any) -> None:
        if self._cached is not None or self._name in vars(result):
            raise AttributeError(f"{self._name} is part of a result, and cannot be changed")
        vars(result)[self._name] = value


def protected(names: str) -> Callable[[T], T]:
    """A class decorator: these attributes, fields or cached properties are read as `detached`, and never set again."""

    def protect(cls: T) -> T:
        for name in names.split():
            own = vars(cls).get(name)
            setattr(cls, name, _Protected(name, own if isinstance(own, cached_property) else None))
        return cls

    return protect
