"""Dask turns every column of Python objects into text, dates and decimals included. This turns them back."""

from collections.abc import Callable, Iterator, Mapping
from datetime import date, datetime, time
from decimal import Decimal
from functools import partial
from typing import Any
from uuid import UUID

import pandas as pd

Parser = Callable[[str], Any]
_PARSERS: dict[type, Parser] = {
    **{cls: cls.fromisoformat for cls in (date, datetime, time)},
    **{cls: cls for cls in (Decimal, UUID, int, float, pd.Timestamp)},
    bool: {"True": True, "False": False}.__getitem__,
}


def parsers_for(frame: Any) -> dict[Any, Parser]:
    """For each column of text that held objects of one known type in the table that Dask was given."""
    texts = [name for name, dtype in frame.dtypes.items() if isinstance(dtype, pd.StringDtype)]
    parsers = {}
    for source in _sources(frame, texts) if texts else ():
        for name in [name for name in texts if name in source and source[name].dtype == object]:
            values = source[name].dropna()
            if len(types := set(map(type, values))) == 1 and (cls := types.pop()) in (*_PARSERS, pd.Period):
                parsers[name] = partial(pd.Period, freq=values.iloc[0].freq) if cls is pd.Period else _PARSERS[cls]
    return parsers


def _sources(frame: Any, names: list[Any]) -> Iterator[pd.DataFrame]:
    """The tables behind a frame, or the first partition of each, before the conversion. A CSV file has only text."""
    for step in frame.expr.walk():
        if type(step).__name__ == "FromPandas" and step.ndim == 2:
            yield step.frame.loc[:]
        elif type(step).__name__ == "ArrowStringConversion" and step.ndim == 2 and "csv" not in step.frame._name:
            own = [name for name in names if name in step.columns]
            if own:
                yield type(frame)(step.frame)[own].partitions[0].compute()


def restored(parsers: Mapping[Any, Parser], table: pd.DataFrame) -> pd.DataFrame:
    table = table.copy(deep=False)
    for name, parse in parsers.items():
        codes, texts = table[name].factorize()
        table[name] = pd.Series([*map(parse, texts), None], dtype=object).to_numpy()[codes]
    return table
