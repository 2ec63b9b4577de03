"""The names of a vector's components, and labelled arguments put in their order."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._checks import as_choice, listing, numbers

Names = tuple[str, ...] | None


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
    places = [names.index(as_choice(f"each label of {what}", label, names)) for label in labels]
    if len(set(places)) < len(places) or (complete and len(places) < len(names)):
        raise ValueError(f"{what} must name each of {listing(names)} once, but names {listing(labels)}")
    given = numbers(what, list(value.values()) if isinstance(value, Mapping) else value)
    given = np.moveaxis(given, 0, -1) if isinstance(value, Mapping) else given
    ordered = np.zeros((*given.shape[:-1], len(names)))
    ordered[..., places] = given
    return ordered
