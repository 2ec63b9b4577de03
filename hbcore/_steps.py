"""The step that pairs of successive times keep to, for one series or for the subjects of a panel.

Times are NumPy's dates, durations or numbers, without a time zone.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

JITTER = 0.1  # of a step, by which a gap may differ from a whole number of steps
DAY = np.timedelta64(1, "D")
_MONDAY = np.datetime64("1970-01-05")
_MONDAY_TO_FRIDAY = np.arange(7) < 5
_MOST_DAYS_OFF = 6  # by which monthly dates may differ, as each month's first Friday does


class Step(NamedTuple):
    """`size` times the `unit`: a "month", a "week", a "business day", or the "tick" in which the gaps are measured.

    `counts` has the number of steps in each pair. `weekdays` marks the business days, or the day of a weekly series.
    """

    unit: str
    size: Any
    counts: np.ndarray
    weekdays: np.ndarray = _MONDAY_TO_FRIDAY


def possible_steps(earlier: np.ndarray, later: np.ndarray, *, rough: bool = False) -> Iterator[Step]:
    """Those of which each gap is a whole number, the calendar's first. The gaps must be positive.

    With `rough`, times may be a little off, as when a holiday moves them, and the week may have any business days.
    """
    gaps = later - earlier
    in_days = gaps.dtype.kind == "m" and not (gaps % DAY).astype(bool).any()
    if in_days and later.dtype.kind == "M" and gaps.max() > DAY:
        days = np.stack([earlier, later]).astype("M8[D]")
        if gaps.min() > 20 * DAY and whole_months_apart(*days).all():
            yield _in_whole("month", months_between(*days))
        if rough:
            yield from _roughly_weekly_or_monthly(days)
        yield from _business_days(days, rough)
    if step := even_step(gaps, JITTER if rough and not in_days else 0):
        yield step


def even_step(gaps: np.ndarray, jitter: float) -> Step | None:
    """The least gap, if every gap is within `jitter` steps of a multiple of it."""
    ticks = gaps.view(np.int64) if gaps.dtype.kind == "m" else gaps
    size = ticks.min()
    if not size > 0 or not np.isfinite(ticks).all():
        return None
    if jitter:
        excess = np.mean(ticks[ticks <= (1 + 4 * jitter) * size] - size)
        size += round(excess) if ticks.dtype.kind == "i" else excess
        counts = np.rint(ticks / size)
        is_even = np.abs(ticks / size - counts).max() <= jitter
    else:
        counts, remainders = np.divmod(ticks, size)
        is_even = not remainders.any()
    return Step("tick", size.astype(gaps.dtype), counts) if is_even else None


def weekday(days: np.ndarray) -> np.ndarray:
    """Monday is 0."""
    return (days - _MONDAY).astype(np.int64) % 7


def nearest_on(day_of_week: int, days: np.ndarray) -> np.ndarray:
    return days + 3 - (weekday(days) - day_of_week + 3) % 7


def days_into_month(days: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The days since the first of the month, and until the first of the next."""
    months = days.astype("M8[M]")
    return (days - months).astype(int), (months + 1 - days).astype(int)


def months_between(earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
    return (later.astype("M8[M]") - earlier.astype("M8[M]")).astype(np.int64)


def whole_months_apart(earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
    """On one day of the month, or the last of a month too short for it; or both the first or last business day."""
    days = np.stack([earlier, later]).astype("M8[D]")
    since, until = days_into_month(days)
    alike = (since[0] == since[1]) | ((until == 1) & (since <= since[::-1])).any(axis=0)
    alike |= (days == np.busday_offset(days - since, 0, "forward")).all(axis=0)
    alike |= (days == np.busday_offset(days + until - 1, 0, "backward")).all(axis=0)
    return alike & (months_between(*days) != 0)


def _in_whole(unit: str, counts: np.ndarray) -> Step:
    """Several of the unit make a step, if all the counts are multiples of the least."""
    step = even_step(counts, 0)
    return step._replace(unit=unit) if step else Step(unit, 1, counts)


def _tally_weekdays(days: np.ndarray) -> np.ndarray:
    return np.bincount(weekday(np.union1d(*days)), minlength=7)


def _roughly_weekly_or_monthly(days: np.ndarray) -> Iterator[Step]:
    tally = _tally_weekdays(days)
    if tally.max() >= 0.7 * tally.sum():
        weeks = np.diff(nearest_on(int(tally.argmax()), days), axis=0)[0] // (7 * DAY)
        if weeks.all():
            yield _in_whole("week", weeks)._replace(weekdays=np.arange(7) == tally.argmax())
    if min(map(np.ptp, days_into_month(days))) <= _MOST_DAYS_OFF and (months := months_between(*days)).all():
        yield _in_whole("month", months)


def _business_days(days: np.ndarray, rough: bool) -> Iterator[Step]:
    """The weekdays on which the data are never taken are no steps. A holiday is an absent step."""
    weeks = [_MONDAY_TO_FRIDAY]
    if rough and (tally := _tally_weekdays(days))[tally > 0].min() >= max(3, tally.max() / 2):
        weeks.insert(0, tally > 0)
    for week in weeks:
        if np.is_busday(days, week.tolist()).all():
            counts = np.busday_count(days[0], days[1], week.tolist())
            if (counts * DAY != days[1] - days[0]).any():
                yield Step("business day", 1, counts, week)
