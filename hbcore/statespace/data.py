"""Observations as an array shaped (series, step, variable), and the way back to the user's shape and labels."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from hbcore._checks import as_flag
from hbcore._labels import in_order_of, name_of, refuse_other_name
from hbcore.distributions.base import numbers, require

_RECENT = 64  # labels of earlier batches that are kept, to tell the step


def is_pandas(value: object) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, (pandas.Series, pandas.DataFrame))


def with_gaps(y: Any, name: str = "y") -> np.ndarray:
    """Floats, with NaN for None and for masked and null values."""
    if is_pandas(y):
        kinds = {dtype.kind for dtype in (y.dtypes if y.ndim == 2 else [y.dtype])}
        y = y.to_numpy(float, na_value=np.nan) if kinds <= set("biuf") else y.to_numpy()
    elif isinstance(y, np.ma.MaskedArray):
        y = np.where(np.ma.getmaskarray(y), np.nan, y.data)
    array = np.asarray(y)
    if array.dtype == object:
        null = sys.modules["pandas"].isna(array) if "pandas" in sys.modules else np.equal(array, np.array(None))
        array = np.where(null, np.nan, array)
    array = numbers(name, array)
    if np.count_nonzero(infinite := np.isinf(array)):
        require(~infinite, name, array, "finite, or NaN where it is missing")
    return array


@dataclass(frozen=True, eq=False)
class Labels:
    """What results take from the observations. Without an `index` they are arrays."""

    many: bool = False
    index: Any = None
    series: Any = None
    variables: Any = None
    rows: Any = None  # if y was out of order or lacked some periods: the row that gave each step, or -1
    recent: Any = None  # the latest labels of all batches so far, where those say more than `index`
    later: dict[str, Any] = field(default_factory=dict, init=False)  # a cache of where the next steps find their rows

    @cached_property
    def times(self) -> Any:
        """The labels that end with the latest labelled step, as times if they are."""
        return self.recent if self.recent is not None or self.index is None else time_index(self.index)

    @property
    def n_rows(self) -> int:
        """Of a y that was rearranged."""
        return int(np.count_nonzero(self.rows >= 0))

    @property
    def columns(self) -> Any:
        """The names of the series, or of several variables."""
        names = self.series if self.many else self.variables
        return names if names is not None and len(names) > 1 else None

    def check_name(self, y: Any, what: str) -> None:
        """Of later values of a single series."""
        if (names := self.series if self.many else self.variables) is not None and len(names) == 1:
            refuse_other_name(names[0], y, what)

    def in_order(self, values: Any) -> Any:
        """Of values with a label for each of those names."""
        return in_order_of(self.columns, values, "y", "the earlier data")

    def unstack(self, values: np.ndarray) -> Any:
        """Drop the axis of series, if the user gave only one."""
        return values if self.many else values[0]

    def table(self, values: np.ndarray, columns: Sequence[Any] | None) -> Any:
        """Present an array shaped (series, step, column)."""
        if self.index is None:
            return self.unstack(values)
        import pandas as pd

        index = pd.MultiIndex.from_product([self.series, self.index]) if self.many else self.index
        return pd.DataFrame(values.reshape(len(index), -1), index, columns, copy=False)


ONE_ARRAY = Labels()


def read_observations(
    y: Any, p: int, many: bool, past: Labels = ONE_ARRAY, skip: int = 0, name: str = "y"
) -> tuple[np.ndarray, Labels]:
    """In time order, with NaN for absent periods. y may go on from data labelled `past`, after `skip` more steps."""
    past.check_name(y, name)
    if is_pandas(y) and y.ndim == 2:
        y = past.in_order(y.T).T if past.columns is not None and not y.columns.equals(past.columns) else y
    given = with_gaps(y, name)
    many = as_flag("many", many) or given.ndim == 3
    array = given.T if many and is_pandas(y) else given
    array = array if many else array[None]
    if array.ndim == 2 and p == 1:
        array = array[..., None]
    if array.ndim != 3 or array.shape[2] != p:
        wanted = ("series, " if many else "") + ("steps" if p == 1 else f"steps, {p}")
        advice = "; pass many=True if these are separate series" if p == 1 and given.ndim == 2 else ""
        raise ValueError(f"y must have shape ({wanted}) for this model; got {given.shape}{advice}")
    if array.size == 0:
        raise ValueError(f"{name} is empty: it has shape {given.shape}")
    variables = past.variables if (own := name_of(y)) is None or many else [own]
    if not is_pandas(y):
        is_plain = not many and past.times is None and variables is None
        return array, ONE_ARRAY if is_plain else Labels(many, variables=variables, recent=past.times)
    labels = _continuing(y.index, past.times, skip, name)
    if labels.rows is not None:
        array = np.where(labels.rows[:, None] < 0, np.nan, array[:, labels.rows])
    if many:
        return array, replace(labels, many=True, series=y.columns)
    return array, replace(labels, variables=y.columns if y.ndim == 2 else variables if y.name is None else [y.name])


def _continuing(index: Any, earlier: Any, skip: int, name: str) -> Labels:
    """The steps from the one after the earlier data to the last of the index."""
    from hbcore._times import as_times, in_time_order

    times = None if earlier is None else as_times(index)
    if times is not None and tells_time(earlier) and earlier.is_monotonic_increasing:
        expected = labels_after(earlier, 0, skip + len(times))
        if expected is not None and expected[skip:].equals(times):
            return Labels(index=index, recent=earlier[-_RECENT:].append(expected).rename(times.name))
        if expected is not None or not skip:
            return _after_a_break(times, earlier[-_RECENT:].append(expected[:skip] if skip else []), name)
    whole, rows = in_time_order(index, name)
    return Labels(index=whole, rows=rows)


def _after_a_break(times: Any, earlier: Any, name: str) -> Labels:
    from hbcore._times import in_time_order

    both, count = earlier.append(times).rename(times.name), len(earlier)
    if both.dtype != object and not times.min() <= earlier[-1]:
        whole, rows = in_time_order(both, name)
        if rows is None or rows[count - 1] == count - 1:
            rows = None if rows is None else np.maximum(rows[count:] - count, -1)
            return Labels(index=whole[count:], rows=rows, recent=whole)
    raise ValueError(
        f"{name} must go on from the earlier data, which end at {earlier[-1]}, with the same step; "
        f"or pass {name}.to_numpy() to take each row as the next step"
    )


def joined_in_time(earlier: Labels, later: Labels, count: int) -> Labels:
    """Of earlier steps and the `count` that follow. Steps that came without labels take the next ones, if any."""
    index = earlier.index
    if index is not None:
        following = labels_after(earlier.times, 0, count) if later.index is None else later.index
        index = None if following is None else time_index(index).append(time_index(following)).rename(index.name)
    rows = None
    if index is not None and (earlier.rows is not None or later.rows is not None):
        first = np.arange(len(index) - count) if earlier.rows is None else earlier.rows
        second = np.arange(count) if later.rows is None else later.rows
        rows = np.concatenate([first, np.where(second < 0, -1, second + first.max() + 1)])
    return Labels(earlier.many, index, earlier.series, earlier.variables, rows)


def time_index(index: Any) -> Any:
    """The same labels, as dates if they are dates written in another way."""
    from hbcore._times import as_times

    return index if (times := as_times(index)) is None else times


def tells_time(index: Any) -> bool:
    from hbcore._times import as_times

    return as_times(index) is not None


def labels_after(times: Any, skip: int, count: int) -> Any:
    """Those that follow a regular index after `skip` more steps; None for an irregular one."""
    from hbcore._times import steps_of

    if (times.dtype.kind in "iu" or tells_time(times)) and times.is_monotonic_increasing and times.is_unique:
        steps = steps_of(times.astype(np.int64) if times.dtype.kind in "iu" else times)
        if steps is not None and steps.numbers[-1] < len(times):
            return steps.label(len(times) + skip + np.arange(count)).rename(times.name)
    return None
