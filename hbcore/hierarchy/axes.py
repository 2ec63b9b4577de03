"""The labels along an expression's axes, by which Series and DataFrames are joined where they meet."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hbcore._labels import in_order_of, index_of


class Axis:
    """Axes that have been paired become one. So a node without labels takes those of the first Series that it meets."""

    __slots__ = ("_labels", "_merged_into", "cut_from")

    def __init__(self, labels: Any = None, cut_from: "Axis | None" = None) -> None:
        self._labels, self.cut_from = labels, cut_from
        self._merged_into: Axis | None = None

    @property
    def root(self) -> "Axis":
        axis = self
        while axis._merged_into:
            axis = axis._merged_into
        if axis is not self:
            self._merged_into = axis
        return axis

    @property
    def labels(self) -> Any:
        """A pandas Index, or None."""
        return self.root._labels

    def adopt(self, other: "Axis") -> None:
        """Take the labels of the other, and any that it gets later, unless this has its own."""
        if self.labels is None and self.root is not other.root:
            self.root._merged_into = other.root

    def cut(self, key: Any) -> "Axis":
        """The entries that a slice or a mask keeps. A reversal is meant to pair other rows, so it drops the labels."""
        if self.labels is None or (isinstance(key, slice) and (key.step or 1) < 0):
            return Axis()
        return Axis(self.labels[key], self if isinstance(key, slice) else None)


Axes = tuple[Axis, ...]


def axes_of(value: Any, ndim: int) -> Axes:
    """Of data."""
    return tuple(map(Axis, [None] * ndim if index_of(value) is None else value.axes))


class Operand(NamedTuple):
    """An array or an expression. `roles` name its axes, and axes with the same role are paired."""

    name: str
    value: Any
    axes: Axes
    roles: Sequence[Hashable]


def broadcasting(name: str, value: Any, axes: Axes) -> Operand:
    return Operand(name, value, axes, range(-len(axes), 0))


def align(operands: Sequence[Operand]) -> tuple[list[Any], dict[Hashable, Axis]]:
    """The values, each in the order of the first that has labels in that role; and the axis of each role.

    Axes of different lengths are left for the caller's check of shapes.
    """
    values = [operand.value for operand in operands]
    found: dict[Hashable, Axis] = defaultdict(Axis)
    by_role = defaultdict(list)
    for k, (_, value, axes, roles) in enumerate(operands):
        for place, role in enumerate(roles):
            if value.shape[place] > 1:
                by_role[role].append((k, place, axes[place]))
    for role, members in by_role.items():
        if len({values[k].shape[place] for k, place, _ in members}) > 1:
            continue
        first, _, lead = next((member for member in members if member[2].labels is not None), members[0])
        unlabelled = [k for k, _, axis in members if axis.labels is None]
        for k, place, axis in members:
            if (order := _order(lead, axis, operands[k].name, operands[first].name)) is not None:
                if unlabelled:
                    raise ValueError(
                        f"{operands[first].name} and {operands[k].name} have their labels in different orders, and "
                        f"{operands[unlabelled[0]].name} has none, so it could go with either; give them one order"
                    )
                values[k] = values[k][(slice(None),) * place + (order,)]
            axis.adopt(lead)
        found[role] = lead
    return values, found


def _order(lead: Axis, axis: Axis, name: str, owner: str) -> np.ndarray | None:
    """The places along `axis` of the lead's labels. None if the two are paired as they stand."""
    if axis.labels is None or axis.labels is lead.labels or axis.labels.equals(lead.labels):
        return None
    if lead.cut_from and axis.cut_from and lead.cut_from.labels.equals(axis.cut_from.labels):
        return None  # a lag, such as x[1:] - x[:-1]
    import pandas as pd

    return in_order_of(lead.labels, pd.Series(np.arange(len(axis.labels)), axis.labels), name, owner).to_numpy()


def reshaped(axes: Axes, old: tuple[int, ...], new: tuple[int, ...]) -> Axes | None:
    """Labels last only if nothing but axes of length one come or go."""
    if [n for n in old if n > 1] != [n for n in new if n > 1]:
        return None
    kept = (axis for axis, n in zip(axes, old, strict=True) if n > 1)
    return tuple(next(kept) if n > 1 else Axis() for n in new)


def align_keys(indexed: Operand, keys: Sequence[Operand]) -> tuple[list[Any], Axes | None]:
    """The keys of an indexing, joined, and the axes of its result by NumPy's rules.

    A mask is joined with the axes that it masks, and arrays of integers with each other.
    """
    values = [key.value for key in keys]
    widths = [0 if x is None or x is ... else x.ndim if _is_mask(x) else 1 for x in values]
    if sum(widths) > len(indexed.axes) or any(isinstance(x, bool) for x in values):
        return values, None
    basic: list[Axis] = []
    arrays: dict[int, Operand] = {}  # NumPy treats single integers as arrays too
    place = position = 0
    for k, (key, width) in enumerate(zip(keys, widths, strict=True)):
        x, width = key.value, len(indexed.axes) - sum(widths) if key.value is ... else width
        own = indexed.axes[place : place + width]
        if x is None or x is ...:
            basic += [Axis()] if x is None else own
        elif isinstance(x, slice):
            length = indexed.value.shape[place]
            basic.append(own[0] if x.indices(length) == (0, length, 1) else own[0].cut(x))
        else:
            position = position if arrays else len(basic)
            if _is_mask(x):
                roles = range(place, place + width)
                values[k] = align([indexed._replace(roles=range(len(indexed.axes))), key._replace(roles=roles)])[0][1]
                fits = x.shape == indexed.value.shape[place : place + 1]
                key = broadcasting(key.name, np.flatnonzero(values[k]), (own[0].cut(values[k]) if fits else Axis(),))
            elif own and isinstance(x, np.ndarray):
                _refuse_labels_as_places(indexed.name, own[0], key)
            arrays[k] = key
        place += width
    joined, found = align(list(arrays.values()))
    for (k, key), value in zip(arrays.items(), joined, strict=True):
        if value is not key.value:
            values[k] = value
    ndim = max((len(key.axes) for key in arrays.values()), default=0)
    position = position if not arrays or max(arrays) - min(arrays) < len(arrays) else 0
    basic[position:position] = [found[role] for role in range(-ndim, 0)]
    return values, (*basic, *indexed.axes[place:])


def _is_mask(key: Any) -> bool:
    return isinstance(key, np.ndarray) and key.dtype == bool


def _refuse_labels_as_places(name: str, axis: Axis, key: Operand) -> None:
    """Integers index by position. In a Series they might be meant as labels, where those are integers too."""
    labels = axis.labels
    if labels is None or not labels.is_unique or not key.axes or key.axes[0].labels is None:
        return
    used = np.unique(key.value)
    if labels.nlevels == 1 and ((places := labels.get_indexer(used)) >= 0).all() and (places != used).any():
        raise ValueError(
            f"{key.name} could be positions or labels of {name}, and the two differ; sort the labelled input by "
            "its index and number the groups from 0, or pass the positions as an array"
        )
