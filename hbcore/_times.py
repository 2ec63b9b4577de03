"""The step of some dates, periods or numbers: which period each falls in, and the labels of those that are absent.

Importing this module imports pandas.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from hbcore._checks import listing
from hbcore._runtime import require_memory

_JITTER = 0.1  # of a step, by which a gap may differ from a whole number of steps
_DAY = pd.Timedelta(days=1)
_MONDAY = np.datetime64("1970-01-05")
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
    found = _even(times.to_numpy()) if len(times) > 1 else None
    return found and Steps(found[0], lambda k: pd.Index(times[-1] + found[1] * (k - found[0][-1])))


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
        return index, None
    if times.hasnans:
        raise ValueError(f"the index of {name} has a missing time; drop that row, {way_out}")
    if not times.is_unique:
        repeated = listing(times[times.duplicated()].unique(), 3)
        raise ValueError(f"the index of {name} repeats {repeated}; combine those rows, {way_out}")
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


def _may_be_years(index: pd.Index) -> bool:
    return index.dtype.kind in "iu" and len(index) > 1 and int(index.min()) in _YEARS and int(index.max()) in _YEARS


def _closes_at_night(times: pd.Index, steps: Steps) -> bool:
    """Whether several days all lack a quarter or more of the hours in which their step would put a time."""
    if not isinstance(times, pd.DatetimeIndex) or times[-1] - times[0] < 2 * _DAY:
        return False
    per_day = steps.numbers[-1] / ((times[-1] - times[0]) / _DAY)
    return bool(per_day > 1.5 and times.hour.nunique() <= 0.75 * min(per_day, 24))


def _even(values: np.ndarray) -> tuple[np.ndarray, Any] | None:
    """The number of steps to each value, and the step: the least gap, if that is a usual one and divides the others."""
    gaps = np.diff(values)
    if not gaps.min() > 0 or not np.isfinite(gaps).all():
        return None
    least = gaps[gaps <= (1 + 4 * _JITTER) * gaps.min()]
    excess = np.mean(least - gaps.min())
    step = gaps.min() + (round(excess) if values.dtype.kind == "i" else excess)
    counts = np.rint(gaps / step)
    if np.abs(gaps / step - counts).max() > _JITTER or counts.sum() > 2**53:
        return None
    if 2 * len(least) < np.unique(counts, return_counts=True)[1].max():
        return None
    return np.r_[0, np.cumsum(counts)].astype(np.int64), step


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
    found = _whole_steps(ordinals) if len(times) > 2 else None
    step = found[1] if found else abs(times.freq.n)
    if (ordinals % step).any():
        return None
    return Steps(ordinals // step, lambda k: pd.PeriodIndex.from_ordinals(times.asi8[0] + step * k, freq=times.freq))


def _of_clock(times: pd.Index) -> Steps | None:
    if (found := _even(times.asi8)) is None:
        return None
    numbers, step = found

    def label(k: np.ndarray) -> pd.Index:
        before = np.searchsorted(numbers, k, side="right") - 1
        return times[before] + (step * (k - numbers[before])).astype(f"m8[{times.unit}]")

    return Steps(numbers, label)


def _of_dates(times: pd.DatetimeIndex) -> Steps | None:
    local = times.tz_localize(None)
    elapsed = ((local - local[0]) / _DAY).to_numpy()
    days = np.rint(elapsed)
    if np.abs(elapsed - days).max() > _JITTER or not (np.diff(days) > 0).all():
        # A change of the clocks adds a gap of another length to whichever kind of time the data do not follow.
        by_wall = len(np.unique(np.diff(local.asi8))) < len(np.unique(np.diff(times.asi8)))
        if by_wall and (wall := _of_clock(local)) is not None:
            return Steps(wall.numbers, lambda k: _in_zone(wall.label(k), times))
        return _of_clock(times)
    dates = local[:1].to_numpy().astype("M8[D]") + days.astype(np.int64)
    found = _monthly(dates, 0) or _weekly(dates) or _monthly(dates, 6) or _daily(dates)
    if found is None:
        return None
    time_of_day, (numbers, dates_at) = local[0] - local[0].normalize(), found
    return Steps(numbers, lambda k: _in_zone(pd.DatetimeIndex(dates_at(k)) + time_of_day, times))


def _in_zone(local: pd.DatetimeIndex, like: pd.DatetimeIndex) -> pd.DatetimeIndex:
    earlier = np.ones(len(local), bool)
    return local.as_unit(like.unit).tz_localize(like.tz, ambiguous=earlier, nonexistent="shift_forward")


Calendar = tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]  # as Steps, for NumPy's dates


def _whole_steps(counts: np.ndarray) -> tuple[np.ndarray, int] | None:
    found = _even(counts.astype(np.int64))
    return found if found and not (np.diff(counts.astype(np.int64)) % found[1]).any() else None


def _monthly(dates: np.ndarray, slack: int) -> Calendar | None:
    """Dates within `slack` days of one distance from the start of their month, or from its end."""
    months = dates.astype("M8[M]")
    after, before = (dates - months).astype(int), (months + 1 - dates).astype(int)
    if min(np.ptp(after), np.ptp(before)) > slack or (found := _whole_steps(months)) is None:
        return None
    from_end = np.ptp(before) < np.ptp(after) or (before == 1).all()
    day = np.bincount(before if from_end else after).argmax()
    on_weekdays = slack > 0 and np.is_busday(dates).all()

    def dates_at(k: np.ndarray) -> np.ndarray:
        month = months[0] + found[1] * k
        start, end = month.astype("M8[D]"), (month + 1).astype("M8[D]")
        chosen = np.clip(end - day if from_end else start + day, start, end - 1)
        return np.busday_offset(chosen, 0, "modifiedfollowing") if on_weekdays else chosen

    return found[0], dates_at


def _weekly(dates: np.ndarray) -> Calendar | None:
    """Dates on one weekday, but for some that a holiday has moved."""
    days = (dates - _MONDAY).astype(np.int64)
    tally = np.bincount(days % 7)
    weeks = (days - tally.argmax() + 3) // 7
    if tally.max() < 0.7 * len(dates) or (found := _whole_steps(weeks)) is None:
        return None
    return found[0], lambda k: _MONDAY + tally.argmax() + 7 * (weeks[0] + found[1] * k)


def _daily(dates: np.ndarray) -> Calendar | None:
    """The weekdays on which the data are never taken are no steps. A holiday is an absent step."""
    tally = np.bincount((dates - _MONDAY).astype(np.int64) % 7, minlength=7)
    weeks = []
    if tally[tally > 0].min() >= max(3, tally.max() / 2) and not tally.all():
        weeks.append(tally > 0)
    if not tally[5:].any() and np.busday_count(dates[0], dates[-1], "Sat Sun"):
        weeks.append(np.arange(7) < 5)
    for week in weeks:
        found = _whole_steps(np.busday_count(dates[0], dates, week))
        if found and found[1] == 1:
            return found[0], partial(_open_days, dates[0], week)
    found = _whole_steps(dates)
    return found and (found[0], lambda k: dates[0] + found[1] * k)


def _open_days(first: np.datetime64, week: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    return np.busday_offset(first, numbers, weekmask=week)
