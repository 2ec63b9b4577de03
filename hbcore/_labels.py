"""The one rule for labelled inputs: two that have an index are joined by label or refused, never paired by position.

An input without an index, such as an array or a Polars column, goes by position with the first labelled one.
"""

import sys
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from hbcore._checks import hint, listing

K = TypeVar("K")
Axes = dict[Hashable, Any]  # the labels along each axis, by its role
COMPONENT = "component"  # the role of the axis along a vector, and of both axes of its covariance matrix


def index_of(value: Any) -> Any:
    """The row labels of a pandas Series or DataFrame, and None for anything else. It never imports pandas."""
    pandas = sys.modules.get("pandas")
    return value.index if pandas is not None and isinstance(value, (pandas.Series, pandas.DataFrame)) else None


def name_of(value: Any) -> Any:
    """That of a Series or of a table's only column, or None."""
    names = value.columns if hasattr(type(value), "columns") else [getattr(value, "name", None)]
    return names[0] if len(names) == 1 and isinstance(names[0], Hashable) and str(names[0]) else None


def refuse_other_name(earlier: Any, value: Any, what: str) -> None:
    """`value` is to go on from one series with the name `earlier`. A row of a table has that name in its index."""
    if earlier is None or (name := name_of(value)) is None or len(both := {str(earlier), str(name)}) == 1:
        return
    if "0" in both and not all(map(str.isdigit, both)):  # beside a name, pandas' default is none
        return
    if (index := index_of(value)) is None or value.ndim > 1 or list(index) != [earlier]:
        raise ValueError(
            f"{what} is named {name!r}, but the earlier data are {earlier!r}; if they are one series, rename it"
        )


def any_labelled(values: Iterable[Any]) -> bool:
    if (pandas := sys.modules.get("pandas")) is not None:
        for value in values:
            if type(value) is not float and isinstance(value, (pandas.Series, pandas.DataFrame)):
                return True
    return False


def _places(index: Any, own: Any, name: str, owner: str, *, exact: bool) -> Any:
    """Where each label of `index` is in `own`, or None if they are equal. Unless `exact`, `own` may have more."""
    if own is index:
        return None
    if own.names != index.names and set(own.names) == set(index.names) and len(set(own.names)) == own.nlevels > 1:
        own = own.reorder_levels(index.names)
    if own.equals(index):
        return None
    way_out = f"give both the same index, or pass {name} as an array to pair them by position"
    for whose, labels in ((name, own), (owner, index)):
        if not labels.is_unique:
            repeated = listing(labels[labels.duplicated()].unique(), 3)
            raise ValueError(
                f"{name} and {owner} have different indexes, and that of {whose} repeats {repeated}, "
                f"so they cannot be matched; {way_out}"
            )
    places = own.get_indexer(index) if own.nlevels == index.nlevels else None
    if places is None or (places < 0).any():
        absent = listing(index if places is None else index[places < 0], 3)
        raise ValueError(f"the index of {name} lacks {absent}, which {owner} has; {way_out}")
    if exact and len(own) > len(index):
        raise ValueError(f"the index of {owner} lacks {listing(own.delete(places), 3)}, which {name} has; {way_out}")
    return places


def in_order_of(index: Any, value: Any, name: str, owner: str, *, exact: bool = False) -> Any:
    """The rows of `value` that `index` names, in its order. `name` and `owner` say whose labels they are, in errors.

    Equal indexes may repeat a label. Otherwise labels must be unique, and `value` must have them all. Unless `exact`,
    it may have more.
    """
    own = index_of(value)
    places = None if index is None or own is None else _places(index, own, name, owner, exact=exact)
    return value if places is None else value.iloc[places]


def joined(values: Mapping[K, Any]) -> tuple[Any, dict[K, Any]]:
    """The index of the first labelled value, or None, and all the values with their rows in that order.

    No value leads here, so each must have exactly the same labels.
    """
    first, index = next(((key, found) for key in values if (found := index_of(values[key])) is not None), (None, None))
    return index, {key: in_order_of(index, x, repr(key), repr(first), exact=True) for key, x in values.items()}


def joined_axes(
    values: Mapping[str, Any], roles: Mapping[str, Sequence[Hashable]], known: Axes | None = None, owner: str = ""
) -> tuple[Axes, dict[str, Any]]:
    """As `joined`, for rows and columns alike. The labels that `owner` already has are `known`, and come first.

    `roles[name]` ends with the roles of that value's axes. Axes of one role are joined, unless the role is None.
    """
    axes, owners, ordered = dict(known or {}), dict[Hashable, str](), dict(values)
    for name, value in values.items():
        if index_of(value) is None:
            continue
        for axis, role in enumerate([None, *roles[name]][-value.ndim :]):
            own, first = value.axes[axis], axes.get(role)
            if role is None or (role == COMPONENT and first is not None and _only_counts(own, first)):
                continue
            if first is None or (role == COMPONENT and _only_counts(first, own)):
                axes[role], owners[role] = own, name
            elif (places := _places(first, own, name, owners.get(role, owner), exact=True)) is not None:
                value = ordered[name] = value.take(places, axis=axis)
    return axes, ordered


def _only_counts(labels: Any, names: Any) -> bool:
    """Beside names, pandas' default 0, 1, 2, ... are no labels."""
    return names.inferred_type == "string" and list(labels) == list(range(len(labels)))


def places_among(names: Sequence[Any], labels: Iterable[Any], what: str, *, complete: bool = True) -> list[int] | None:
    """Where each label is among `names`, compared as text. None for 0, 1, 2, ..., unless those are names."""
    known, given = {str(name): place for place, name in enumerate(names)}, list(map(str, labels))
    if unknown := [label for label in given if label not in known]:
        if given == list(map(str, range(len(given)))):
            return None
        raise ValueError(
            f"each label of {what} must be one of {listing(names)}, not {unknown[0]!r}{hint(unknown[0], known)}"
        )
    if len(set(given)) < len(given) or (complete and len(given) < len(names)):
        raise ValueError(f"{what} must name each of {listing(names)} once, but names {listing(given)}")
    return [known[label] for label in given]


def by_name(value: Any, what: str, *names: Sequence[Any]) -> Any:
    """A Series or DataFrame whose last axes are in the order of these `names`, such as those of the coefficients."""
    if index_of(value) is not None:
        for axis, wanted in zip(range(value.ndim)[::-1], names[::-1], strict=False):
            if (places := places_among(wanted, value.axes[axis], what)) is not None:
                value = value.take(sorted(range(len(places)), key=places.__getitem__), axis=axis)
    return value
