"""The one rule for labelled inputs: two that have an index are joined by label or refused, never paired by position.

An input without an index, such as an array or a Polars column, goes by position with the first labelled one.
"""

import sys
from collections.abc import Mapping
from typing import Any, TypeVar

from hbcore._checks import listing

K = TypeVar("K")


def index_of(value: Any) -> Any:
    """The row labels of a pandas Series or DataFrame, and None for anything else. It never imports pandas."""
    pandas = sys.modules.get("pandas")
    return value.index if pandas is not None and isinstance(value, pandas.Series | pandas.DataFrame) else None


def in_order_of(index: Any, value: Any, name: str, owner: str) -> Any:
    """The rows of `value` that `index` names, in its order. `name` and `owner` say whose labels they are, in errors.

    Equal indexes may repeat a label. Otherwise labels must be unique, and `value` must have them all; it may have more.
    """
    own = index_of(value)
    if index is None or own is None or own is index or own.equals(index):
        return value
    way_out = f"give both the same index, or pass {name} as an array to pair the rows by position"
    for whose, labels in ((name, own), (owner, index)):
        if not labels.is_unique:
            repeated = listing(labels[labels.duplicated()].unique(), 3)
            raise ValueError(
                f"{name} and {owner} have different indexes, and that of {whose} repeats {repeated}, "
                f"so their rows cannot be matched; {way_out}"
            )
    places = own.get_indexer(index) if own.nlevels == index.nlevels else None
    if places is None or (places < 0).any():
        absent = listing(index if places is None else index[places < 0], 3)
        raise ValueError(f"the index of {name} lacks {absent}, which {owner} has; {way_out}")
    return value.iloc[places]


def joined(values: Mapping[K, Any]) -> tuple[Any, dict[K, Any]]:
    """The index of the first labelled value, or None, and all the values with their rows in that order.

    No value leads here, so each must have exactly the same labels.
    """
    first, index = next(((key, found) for key in values if (found := index_of(values[key])) is not None), (None, None))
    ordered = {}
    for key, value in values.items():
        ordered[key] = in_order_of(index, value, repr(key), repr(first))
        if ordered[key] is not value:
            in_order_of(index_of(value), values[first], repr(first), repr(key))  # type: ignore[index]
    return index, ordered
