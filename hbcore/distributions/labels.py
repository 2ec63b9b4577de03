"""Labelled parameters and arguments of distributions, and the names of a vector's components."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import wraps
from inspect import signature
from typing import Any, TypeVar, cast

import numpy as np

from .._checks import listing, numbers
from .._labels import COMPONENT, Axes, any_labelled, joined_axes, places_among

F = TypeVar("F", bound=Callable[..., Any])
Names = tuple[str, ...] | None


def roles(n_event: int) -> tuple[Hashable, ...]:
    """Of an array's axes, of which the last `n_event` are components. The rest broadcast, so count from the right."""
    return (-2, -1, *[COMPONENT] * n_event)


def joins_labels(function: F) -> F:
    """Join a function's labelled arguments as they broadcast. What it builds gets their labels, by `_take_labels`."""

    @wraps(function)
    def joining(*arguments: Any, **keywords: Any) -> Any:
        if not (any_labelled(arguments) or (keywords and any_labelled(keywords.values()))):
            return function(*arguments, **keywords)
        bound = signature(function).bind(*arguments, **keywords)
        events = getattr(arguments[0], "_event_axes", {}) if arguments else {}
        axes, ordered = joined_axes(bound.arguments, {name: roles(events.get(name, 0)) for name in bound.arguments})
        bound.arguments.update(ordered)
        result = function(*bound.args, **bound.kwargs)
        if hasattr(built := arguments[0] if result is None else result, "_take_labels"):
            built._take_labels(axes)
        return result

    return cast(F, joining)


def matched(known: Axes, values: Mapping[str, Any], events: Mapping[str, int], owner: str) -> dict[str, Any]:
    """The arguments of a method of `owner`, whose labels are `known`, with their components in its order.

    Any other axis must be in that order already: the result is an array, so a change of order would not show.
    """
    own_roles = {name: roles(events.get(name, 0)) for name in values}
    ordered = joined_axes(values, own_roles, known, owner)[1]
    for name, value in values.items():
        if ordered[name] is not value:
            for role, before, after in zip(own_roles[name][-value.ndim :], value.axes, ordered[name].axes, strict=True):
                if role != COMPONENT and role in known and not before.equals(after):
                    raise ValueError(f"{name} has the labels of {owner} in another order; reindex it to theirs")
    return ordered


def with_labels(value: Any, axes: Axes, n_event: int) -> Any:
    """A vector or a matrix as a Series or a DataFrame, if all its axes have labels."""
    if isinstance(value, np.ndarray) and value.ndim in (1, 2):
        labels = [axes.get(role, ()) for role in roles(n_event)[-value.ndim :]]
        if tuple(map(len, labels)) == value.shape:
            import pandas as pd

            return pd.Series(value, *labels) if value.ndim == 1 else pd.DataFrame(value, *labels)
    return value


def labels_of(value: Any) -> Names:
    """The keys of a dict, the columns of a table or the index of a Series, as text. 0, 1, 2, ... are no labels."""
    if isinstance(value, Mapping):
        return tuple(map(str, value))
    for attribute in ("column_names", "columns", "index"):
        if (labels := getattr(value, attribute, None)) is not None and not callable(labels):
            return None if list(labels) == list(range(len(labels))) else tuple(map(str, labels))
    return None


def column_names(table: Any) -> Names:
    """Labels that repeat cannot name the components."""
    labels = labels_of(table)
    return labels if labels and len(set(labels)) == len(labels) else None


def checked_names(names: Sequence[str] | None, dimension: int) -> Names:
    if names is None:
        return None
    found = tuple(map(str, names))
    if len(found) != dimension or len(set(found)) != dimension:
        raise ValueError(f"the {dimension} components need a different name each, not {listing(found)}")
    return found


def in_order(what: str, value: Any, names: Names, *, complete: bool = True) -> Any:
    """A labelled value with its last axis in the order of `names`. Unless `complete`, one left out counts as zero."""
    if names is None or (labels := labels_of(value)) is None:
        return value
    if (places := places_among(names, labels, what, complete=complete)) is None:
        return value
    given = numbers(what, list(value.values()) if isinstance(value, Mapping) else value)
    given = np.moveaxis(given, 0, -1) if isinstance(value, Mapping) else given
    ordered = np.zeros((*given.shape[:-1], len(names)))
    ordered[..., places] = given
    return ordered
