"""Indexes and labelled tables."""

from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from hbcore.storage.kinds import Kind, expect_codes


def _write_index(index: pd.Index) -> dict[str, Any]:
    plain = isinstance(index.dtype, np.dtype)
    return {"values": np.asarray(index) if plain else index.to_numpy(object, na_value=None), "name": index.name}


def _write_times(index: pd.DatetimeIndex) -> dict[str, Any]:
    """A zone or a frequency is kept only if its name brings it back."""
    fields: dict[str, Any] = {"values": index.values, "name": index.name, "zone": index.tz and "UTC", "step": None}
    for key, name in [("zone", index.tz and str(index.tz)), ("step", index.freqstr)]:
        with suppress(ValueError, KeyError, OSError):
            _read_times(**{**fields, key: name})
            fields[key] = name
    return fields


def _read_times(values: np.ndarray, name: Any, zone: str | None, step: str | None) -> pd.DatetimeIndex:
    index = pd.DatetimeIndex(values, name=name)
    if zone is not None:
        if zone.startswith("dateutil/"):  # pandas would open the rest as a path
            raise ValueError(f"the time zone {zone!r} is not known")
        index = index.tz_localize("UTC").tz_convert(zone)
    return pd.DatetimeIndex(index, freq=step)


def _read_levels(levels: list[pd.Index], codes: list[np.ndarray], names: list[Any]) -> pd.MultiIndex:
    for own, numbers in zip(levels, codes, strict=True):
        expect_codes(numbers, len(codes[0]), len(own), "codes of an index", least=-1)
    return pd.MultiIndex(levels, codes, names=names)


KINDS = {
    "Index": Kind(pd.Index, _write_index, lambda values, name: pd.Index(values, name=name, tupleize_cols=False)),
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
