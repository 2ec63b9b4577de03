"""A pandas index as one series of times: which period each falls in, and the labels of those that are absent.

Importing this module imports pandas.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from hbcore._checks import listing, refuse_date_codes
from hbcore._runtime import require_memory
from hbcore._steps import JITTER, Step, days_into_month, even_step, nearest_on, possible_steps

_DAY = pd.Timedelta(days=1)
_YEARS = range(1500, 2200)


@dataclass(frozen=True)
class Steps:
    """`numbers` counts the steps from the first time to each. `label` gives the times at any such counts."""

    numbers: np.ndarray
    label: Callable[[np.ndarray], pd.Index]

    def complete(self, times: pd.Index) -> pd.Index:
        """The times, with the absent ones among them."""
        count = int(self.numbers[-1]) + 1
        if count == len(times):
            return times
        require_memory(64 * count, f"The {count:,} periods that the index spans", "resample the series")
        absent = np.delete(np.arange(count), self.numbers)
        return times.append(self.label(absent)).take(np.argsort(np.r_[self.numbers, absent])).rename(times.name)


def as_times(index: pd.Index) -> pd.Index | None:
    """An index as periods, dates, durations or numbers; None if it does not tell the time.

    Whole numbers without a name do not: pandas numbers any table's rows so, and keeps them when the rows are sorted.
    """
    if isinstance(index, pd.PeriodIndex | pd.DatetimeIndex | pd.TimedeltaIndex):
        return index
    if isinstance(index, pd.MultiIndex):
        return None
    if isinstance(index, pd.CategoricalIndex):
        return as_times(index.astype(index.categories.dtype))
    if index.dtype.kind == "f" or (index.dtype.kind in "iu" and index.name is not None):
        return index.astype(float if index.dtype.kind == "f" or index.hasnans else np.int64)
    if index.dtype.kind == "M" or index.inferred_type in ("date", "datetime", "string"):
        try:
            return pd.DatetimeIndex(pd.to_datetime(index.astype(object), format="ISO8601"))
        except ValueError:
            return None
    return None


def steps_of(times: pd.Index) -> Steps | None:
    """Of distinct times in ascending order; None if they keep to no step. Dates go by their local calendar."""
    if isinstance(times, pd.PeriodIndex):
        return _of_periods(times)
    if isinstance(times, pd.DatetimeIndex | pd.TimedeltaIndex):
        if freq := times.freq or _inferred_frequency(times):
            return Steps(np.arange(len(times)), partial(_on_frequency, times, freq))
        if len(times) < 2:
            return None
        return _of_dates(times) if isinstance(times, pd.DatetimeIndex) else _of_clock(times)
    if len(times) < 2 or (found := _usual([even_step(np.diff(times.to_numpy()), JITTER)])) is None:
        return None
    numbers, step = found
    return Steps(numbers, lambda k: pd.Index(times[-1] + step.size * (k - numbers[-1])))


def in_time_order(index: pd.Index, name: str) -> tuple[pd.Index, np.ndarray | None]:
    """Every period from the first to the last, and the row that holds each, or -1.

    The rows are None if they need no change, as when the index does not tell the time.
    """
    if _is_plainly_regular(index):
        return index, None
    way_out = f"or pass {name}.to_numpy() to take each row as one step"
    times = as_times(index)
    if times is None:
        if _may_be_years(index) and not (np.diff(index) == abs(index[1] - index[0])).all():
            raise ValueError(
                f"the index of {name} may hold years that are out of order or incomplete, or only row numbers; "
                f"name it with {name}.rename_axis('year'), {way_out}"
            )
        if _are_unordered_text_dates(index):
            raise ValueError(
                f"the index of {name} has dates as text, which are not in order; convert them with pd.to_datetime, "
                f"{way_out}"
            )
        return index, None
    if times.hasnans:
        raise ValueError(f"the index of {name} has a missing time; drop that row, {way_out}")
    if not times.is_unique:
        repeated = listing(times[times.duplicated()].unique(), 3)
        raise ValueError(f"the index of {name} repeats {repeated}; combine those rows, {way_out}")
    if times.dtype.kind in "iuf":
        refuse_date_codes(f"the index of {name}", times.to_numpy())
    order = None if times.is_monotonic_increasing else times.argsort()
    if order is not None:
        times = times[::-1] if times.is_monotonic_decreasing else times.take(order)  # a slice keeps the frequency
    steps = steps_of(times) if len(times) > 1 else None
    if steps is None and len(times) > 1:
        raise ValueError(
            f"the times in the index of {name} are not evenly spaced, even allowing for absent periods; "
            f"resample it, {way_out}"
        )
    if steps is None or steps.numbers[-1] < len(times):
        return (index, None) if order is None else (times, order)
    if _closes_at_night(times, steps):
        raise ValueError(
            f"the index of {name} covers only part of each day; use {name}.asfreq() to count the other hours as "
            f"missing values, {way_out}"
        )
    whole = steps.complete(times)
    rows = np.full(len(whole), -1)
    rows[steps.numbers] = np.arange(len(times)) if order is None else order
    return whole, rows


def _is_plainly_regular(index: pd.Index) -> bool:
    """The usual case, which must cost far less than filtering a short series."""
    if isinstance(index, pd.RangeIndex):
        return bool(index.step > 0)
    if isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex) and index.freq is not None:
        return bool(index.freq.n > 0)
    values = index.asi8 if isinstance(index, pd.DatetimeIndex | pd.PeriodIndex) else index.values
    if not isinstance(values, np.ndarray) or values.dtype.kind != "i" or len(values) < 3:
        return False
    gaps = values[1:] - values[:-1]
    return bool(gaps[0] > 0 and not np.count_nonzero(gaps != gaps[0]))


def _are_unordered_text_dates(index: pd.Index) -> bool:
    """Such as 01/10/2007, whether its day or its month comes first."""
    if not (len(index) and isinstance(index[0], str) and re.fullmatch(r"\d\d?([/.-])\d\d?\1\d{4}", index[0])):
        return False
    text = index.astype(str).str.replace("[.-]", "/", regex=True)
    readings = [pd.to_datetime(text, format=form, errors="coerce") for form in ("%m/%d/%Y", "%d/%m/%Y")]
    ordered = [own.is_monotonic_increasing for own in readings if not own.hasnans]
    return bool(ordered) and not any(ordered)


def _may_be_years(index: pd.Index) -> bool:
    return index.dtype.kind in "iu" and len(index) > 1 and int(index.min()) in _YEARS and int(index.max()) in _YEARS


def _closes_at_night(times: pd.Index, steps: Steps) -> bool:
    """Whether several days all lack a quarter or more of the hours in which their step would put a time."""
    if not isinstance(times, pd.DatetimeIndex) or times[-1] - times[0] < 2 * _DAY:
        return False
    per_day = steps.numbers[-1] / ((times[-1] - times[0]) / _DAY)
    return bool(per_day > 1.5 and times.hour.nunique() <= 0.75 * min(per_day, 24))


def _usual(steps: Iterable[Step | None]) -> tuple[np.ndarray, Step] | None:
    """The first step that is itself a usual gap, after the number of such steps to each time."""
    for step in filter(None, steps):
        lengths, frequencies = np.unique(step.counts, return_counts=True)
        if lengths[0] == 1 and 2 * frequencies[0] >= frequencies.max() and step.counts.sum(dtype=float) <= 2**53:
            return np.r_[0, np.cumsum(step.counts)].astype(np.int64), step
    return None


def _inferred_frequency(times: pd.Index) -> Any:
    freq = type(times)(times, freq="infer").freq if len(times) > 2 else None
    if isinstance(freq, pd.offsets.WeekOfMonth) and times[0] + (len(times) - 1) * freq != times[-1]:
        return None  # pandas infers this one even if months are absent
    return freq


def _on_frequency(times: pd.Index, freq: Any, numbers: np.ndarray) -> pd.Index:
    """No period is absent, so the numbers lie beyond the times."""
    ahead = numbers - (len(times) - 1)
    make = pd.date_range if isinstance(times, pd.DatetimeIndex) else pd.timedelta_range
    following = make(times[-1], periods=ahead.max() + 1, freq=freq, unit=times.unit)
    return following[ahead[0] :] if (np.diff(ahead) == 1).all() else following[ahead]


def _of_periods(times: pd.PeriodIndex) -> Steps | None:
    """The step is one period, unless the data keep to a multiple of it."""
    ordinals = times.asi8 - times.asi8[0]
    found = _usual([even_step(np.diff(ordinals), 0)]) if len(times) > 2 else None
    step = found[1].size if found else abs(times.freq.n)
    if (ordinals % step).any():
        return None
    return Steps(ordinals // step, lambda k: pd.PeriodIndex.from_ordinals(times.asi8[0] + step * k, freq=times.freq))


def _of_clock(times: pd.Index) -> Steps | None:
    if (found := _usual([even_step(np.diff(times.asi8), JITTER)])) is None:
        return None
    numbers, step = found

    def label(k: np.ndarray) -> pd.Index:
        before = np.searchsorted(numbers, k, side="right") - 1
        return times[before] + (step.size * (k - numbers[before])).astype(f"m8[{times.unit}]")

    return Steps(numbers, label)


def _of_dates(times: pd.DatetimeIndex) -> Steps | None:
    local = times.tz_localize(None)
    elapsed = ((local - local[0]) / _DAY).to_numpy()
    days = np.rint(elapsed)
    if np.abs(elapsed - days).max() > JITTER or not (np.diff(days) > 0).all():
        # A change of the clocks adds a gap of another length to whichever kind of time the data do not follow.
        by_wall = len(np.unique(np.diff(local.asi8))) < len(np.unique(np.diff(times.asi8)))
        if by_wall and (wall := _of_clock(local)) is not None:
            return Steps(wall.numbers, lambda k: _in_zone(wall.label(k), times))
        return _of_clock(times)
    dates = local[:1].to_numpy().astype("M8[D]") + days.astype(np.int64)
    if (found := _usual(possible_steps(dates[:-1], dates[1:], rough=True))) is None:
        return None
    time_of_day, (numbers, step) = local[0] - local[0].normalize(), found
    return Steps(numbers, lambda k: _in_zone(pd.DatetimeIndex(_dates_at(k, step, dates)) + time_of_day, times))


def _in_zone(local: pd.DatetimeIndex, like: pd.DatetimeIndex) -> pd.DatetimeIndex:
    earlier = np.ones(len(local), bool)
    return local.as_unit(like.unit).tz_localize(like.tz, ambiguous=earlier, nonexistent="shift_forward")


def _dates_at(numbers: np.ndarray, step: Step, dates: np.ndarray) -> np.ndarray:
    """Those that are so many steps after the first of `dates`."""
    if step.unit == "tick":
        return dates[0] + step.size * numbers
    if step.unit == "week":
        return nearest_on(int(step.weekdays.argmax()), dates[0]) + 7 * step.size * numbers
    if step.unit == "business day":
        return np.busday_offset(dates[0], numbers, weekmask=np.asarray(step.weekdays).tolist())
    since, until = days_into_month(dates)
    months = dates[0].astype("M8[M]") + step.size * numbers
    start, end = months.astype("M8[D]"), (months + 1).astype("M8[D]")
    from_end = np.ptp(until) < np.ptp(since) or (until == 1).all()
    usual = end - np.bincount(until).argmax() if from_end else start + np.bincount(since).argmax()
    chosen = np.clip(usual, start, end - 1)
    avoids_weekends = np.ptp(since) and np.ptp(until) and np.is_busday(dates).all()
    return np.busday_offset(chosen, 0, "modifiedfollowing") if avoids_weekends else chosen
