"""Observations as an array shaped (series, step, variable), and the way back to the user's shape and labels."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hbcore._checks import as_flag
from hbcore.distributions.base import numbers, require


def is_pandas(value: object) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, (pandas.Series, pandas.DataFrame))


def with_gaps(y: Any) -> np.ndarray:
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
    array = numbers("y", array)
    if np.count_nonzero(infinite := np.isinf(array)):
        require(~infinite, "y", array, "finite, or NaN where it is missing")
    return array


@dataclass(frozen=True, eq=False)
class Labels:
    """What results take from the observations. Without an `index` they are arrays."""

    many: bool = False
    index: Any = None
    series: Any = None
    variables: Any = None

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


def read_observations(y: Any, p: int, many: bool) -> tuple[np.ndarray, Labels]:
    given = with_gaps(y)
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
        raise ValueError(f"y is empty: it has shape {given.shape}")
    if not is_pandas(y):
        return array, Labels(True) if many else ONE_ARRAY
    if many:
        return array, Labels(True, y.index, y.columns)
    return array, Labels(False, y.index, None, y.columns if y.ndim == 2 else None if y.name is None else [y.name])


def read_inputs(inputs: Any, k: int, count: int, n: int, index: Any = None) -> np.ndarray | None:
    """Shaped (series or 1, step, input), or None for a model that takes none."""
    if (inputs is None) != (k == 0):
        raise ValueError(f"this model needs inputs= with {k} values a step" if k else "this model takes no inputs")
    if inputs is None:
        return None
    if index is not None and is_pandas(inputs) and not inputs.index.equals(index):
        raise ValueError("inputs and y have different indexes; align them, or pass inputs as an array")
    array = numbers("inputs", inputs)
    require(np.isfinite(array), "inputs", array, "finite")
    shaped = array.reshape(-1, 1) if k == 1 and array.ndim < 2 else np.atleast_2d(array)
    if shaped.shape not in ((n, k), (count, n, k)):
        raise ValueError(f"inputs must have shape ({n}, {k}), or ({count}, {n}, {k}) by series; got {array.shape}")
    return shaped.reshape(-1, n, k)


def continue_index(index: Any, skip: int, steps: int) -> Any:
    """The labels that follow a regular index after `skip` more steps; for an irregular one, the steps ahead."""
    import pandas as pd

    ahead = np.arange(skip + 1, skip + steps + 1)
    if isinstance(index, pd.PeriodIndex | pd.DatetimeIndex | pd.TimedeltaIndex):
        periods = isinstance(index, pd.PeriodIndex)
        freq = index.freq or (not periods and len(index) > 2 and type(index)(index, freq="infer").freq)
        if freq:
            dates = pd.date_range if isinstance(index, pd.DatetimeIndex) else pd.timedelta_range
            make = pd.period_range if periods else dates
            return make(index[-1], periods=ahead[-1] + 1, freq=freq, name=index.name)[skip + 1 :]
    elif index.dtype.kind in "iuf" and len(index) > 1:
        gaps = np.diff(index.to_numpy())
        if gaps[0] > 0 and np.allclose(gaps, gaps[0], rtol=1e-9, atol=0):
            return pd.Index(index[-1] + gaps[0] * ahead, name=index.name)
    return pd.RangeIndex(1, steps + 1, name="steps ahead")
