"""Indexes and labelled tables."""

from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from hbcore.storage.kinds import Kind, expect, expect_codes

_TYPES = {"object", "str", "string", "boolean", "Float32", "Float64"}
_TYPES |= {f"{kind}{bits}" for kind in ("Int", "UInt") for bits in (8, 16, 32, 64)}


def _write_index(index: pd.Index) -> dict[str, Any]:
    if isinstance(index.dtype, np.dtype):
        return {"values": np.asarray(index), "name": index.name, "type": "object" if index.dtype == object else None}
    known = index.dtype.name if index.dtype.name in _TYPES else None
    return {"values": index.to_numpy(object, na_value=None), "name": index.name, "type": known}


def _read_index(values: np.ndarray, name: Any, type: str | None) -> pd.Index:
    expect(type is None or type in _TYPES, "types of an index")
    dtype = None if type == "str" else type  # which pandas infers, if its version has it
    return pd.Index(values, dtype, name=name, tupleize_cols=False)


def _in_zone(times: Any, zone: str | None) -> Any:
    """From times in UTC."""
    if zone is None:
        return times
    if zone.startswith("dateutil/"):  # pandas would open the rest as a path
        raise ValueError(f"the time zone {zone!r} is not known")
    return times.tz_localize("UTC").tz_convert(zone)


def _zone_of(times: Any) -> str | None:
    """UTC, unless the zone's name brings it back."""
    if times.tz is None:
        return None
    with suppress(ValueError, KeyError, OSError):
        _in_zone(pd.Timestamp(0), str(times.tz))
        return str(times.tz)
    return "UTC"


def _write_times(index: pd.DatetimeIndex) -> dict[str, Any]:
    """The frequency too is kept only if its name brings it back."""
    values = (index if index.tz is None else index.tz_convert(None)).to_numpy()
    fields: dict[str, Any] = {"values": values, "name": index.name, "zone": _zone_of(index)}
    with suppress(ValueError):
        if _read_times(**fields, step=index.freqstr).freq == index.freq:
            return fields | {"step": index.freqstr}
    return fields | {"step": None}


def _read_times(values: np.ndarray, name: Any, zone: str | None, step: str | None) -> pd.DatetimeIndex:
    return pd.DatetimeIndex(_in_zone(pd.DatetimeIndex(values, name=name), zone), freq=step)


def _ticks(time: pd.Timestamp | pd.Timedelta) -> dict[str, Any]:
    return {"count": time.asm8.view("i8"), "unit": time.unit}


def _read_levels(levels: list[pd.Index], codes: list[np.ndarray], names: list[Any]) -> pd.MultiIndex:
    for own, numbers in zip(levels, codes, strict=True):
        expect_codes(numbers, len(codes[0]), len(own), "codes of an index", least=-1)
    return pd.MultiIndex(levels, codes, names=names)


KINDS = {
    "Index": Kind(pd.Index, _write_index, _read_index),
    "Timestamp": Kind(
        pd.Timestamp,
        lambda time: _ticks(time) | {"zone": _zone_of(time)},
        lambda count, unit, zone: _in_zone(pd.Timestamp(np.datetime64(count, unit)), zone),
    ),
    "Timedelta": Kind(pd.Timedelta, _ticks, lambda count, unit: pd.Timedelta(np.timedelta64(count, unit))),
    "TimedeltaIndex": Kind(
        pd.TimedeltaIndex,
        lambda index: {"values": index.to_numpy(), "step": index.freqstr, "name": index.name},
        lambda values, step, name: pd.TimedeltaIndex(values, freq=step, name=name),
    ),
    "CategoricalIndex": Kind(
        pd.CategoricalIndex,
        lambda index: {"codes": index.codes, "levels": index.categories, "ordered": index.ordered, "name": index.name},
        lambda codes, levels, ordered, name: pd.Index(pd.Categorical.from_codes(codes, levels, ordered), name=name),
    ),
    "IntervalIndex": Kind(
        pd.IntervalIndex,
        lambda index: {"left": index.left, "right": index.right, "closed": index.closed, "name": index.name},
        lambda left, right, closed, name: pd.IntervalIndex.from_arrays(left, right, closed, name),
    ),
    "Interval": Kind(
        pd.Interval,
        lambda interval: {"left": interval.left, "right": interval.right, "closed": interval.closed},
        lambda left, right, closed: pd.Interval(left, right, closed),
    ),
    "Period": Kind(
        pd.Period,
        lambda period: {"ordinal": period.ordinal, "step": period.freqstr},
        lambda ordinal, step: pd.Period(ordinal=ordinal, freq=step),
    ),
    "RangeIndex": Kind(
        pd.RangeIndex,
        lambda index: {"values": range(index.start, index.stop, index.step), "name": index.name},
        lambda values, name: pd.RangeIndex.from_range(values, name),
    ),
    "DatetimeIndex": Kind(pd.DatetimeIndex, _write_times, _read_times),
    "PeriodIndex": Kind(
        pd.PeriodIndex,
        lambda index: {"ordinals": index.asi8, "step": index.freqstr, "name": index.name},
        lambda ordinals, step, name: pd.PeriodIndex.from_ordinals(ordinals, freq=step, name=name),
    ),
    "MultiIndex": Kind(
        pd.MultiIndex,
        lambda index: {"levels": list(index.levels), "codes": list(index.codes), "names": list(index.names)},
        _read_levels,
    ),
    "Series": Kind(
        pd.Series,
        lambda series: {"values": series.to_numpy(), "index": series.index, "name": series.name},
        lambda values, index, name: pd.Series(values, index, name=name),
    ),
    "DataFrame": Kind(
        pd.DataFrame,
        lambda table: {
            "values": [x.to_numpy() for _, x in table.items()],
            "index": table.index,
            "columns": table.columns,
        },
        lambda values, index, columns: pd.DataFrame(dict(enumerate(values)), index).set_axis(columns, axis=1),
    ),
}
