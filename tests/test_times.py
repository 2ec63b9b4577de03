"""The step of an index of times, against pandas' own ranges with some periods taken out."""

import numpy as np
import pandas as pd
import pytest

from hbcore._times import in_time_order, steps_of

FREQUENCIES = ["250ms", "15min", "h", "D", "2D", "B", "W-WED", "2W", "MS", "ME", "BME", "BMS", "QS", "QE", "YS", "YE"]
RANGES = [
    *(pd.date_range("2021-03-24", periods=70, freq=f, tz=tz) for f in FREQUENCIES for tz in (None, "Europe/London")),
    pd.date_range("2021-10-29", periods=70, freq="h", tz="Europe/London"),
    pd.date_range("2021-03-24", periods=70, freq="6h").tz_localize("Asia/Beirut", nonexistent="shift_forward")[1::2],
    pd.date_range("2021-03-24", periods=70, freq="6h", tz="Europe/London"),
    pd.date_range("2021-01-01", periods=70, freq="MS") + pd.Timedelta(days=14, hours=9),
    pd.bdate_range("2021-03-24", periods=70, freq="C", weekmask="Sun Mon Tue Wed Thu"),
    *(pd.period_range("2021-03-24", periods=70, freq=f) for f in ("h", "D", "W", "M", "2M", "Q", "Y")),
    pd.timedelta_range(0, periods=70, freq="90s"),
    pd.Index(range(1900, 2250, 5), name="year"),
]


@pytest.mark.parametrize("whole", RANGES, ids=lambda index: f"{index.dtype}-{getattr(index, 'freqstr', '')}")
def test_shuffled_times_with_gaps_are_completed_and_continued(whole):
    n = len(whole) - 3
    kept = np.random.default_rng(0).permutation(np.delete(np.arange(n), [1, 9, 10, 22]))
    index, rows = in_time_order(whole[kept], "y")
    assert list(index) == list(whole[:n])
    assert np.array_equal(kept[rows[rows >= 0]], np.sort(kept))
    assert list(steps_of(index).label(n + np.arange(3))) == list(whole[n:])


@pytest.mark.parametrize(
    ("times", "numbers"),
    [
        (["2024-03-15", "2024-03-22", "2024-03-28", "2024-04-05", "2024-04-19"], [0, 1, 2, 3, 5]),  # Good Friday
        (["2024-01-31", "2024-02-29", "2024-03-28", "2024-04-30", "2024-06-28"], [0, 1, 2, 3, 5]),
        (["2024-01-05", "2024-02-02", "2024-03-01", "2024-04-05", "2024-06-07"], [0, 1, 2, 3, 5]),  # first Fridays
        (["2024-01-01 09:03", "2024-01-02 08:51", "2024-01-04 09:20"], [0, 1, 3]),
        (["2024-01-01 09:00:00.2", "2024-01-01 09:01:00.0", "2024-01-01 09:03:00.1"], [0, 1, 3]),
    ],
)
def test_times_that_are_a_little_off(times, numbers):
    assert steps_of(pd.to_datetime(times)).numbers.tolist() == numbers


def test_other_ways_of_writing_times():
    days = pd.to_datetime(["2024-01-04", "2024-01-02", "2024-01-01"])
    fractions = pd.Index(np.round(1949 + np.array([3, 1, 0]) / 12, 3))
    for index in (pd.Index(days.date), days.astype(str), days.astype("timestamp[s][pyarrow]"), fractions):
        assert in_time_order(index, "y")[1].tolist() == [2, 1, -1, 0]


@pytest.mark.parametrize("index", [[5, 0, 9, 2], [1, 1, 2], list("cab"), [(1, 2), (0, 1)], [1990, 1991, 1992]])
def test_row_labels_are_left_alone(index):
    assert in_time_order(pd.Index(index), "y")[1] is None


@pytest.mark.parametrize(
    ("index", "message"),
    [
        (pd.to_datetime(["2024-01-01", "2024-01-02", "2024-01-02"]), "repeats 2024-01-02"),
        (pd.to_datetime(["2024-01-01", None]), "missing time"),
        (pd.to_datetime(["2024-01-01", "2024-01-06", "2024-01-14", "2024-01-27"]), "not evenly spaced"),
        (pd.date_range("2024-01-01", periods=30, freq="W").union(pd.to_datetime(["2024-01-08"])), "not evenly spaced"),
        (pd.date_range("2024", periods=200, freq="30min").to_series().between_time("9:00", "16:00").index, "each day"),
        (pd.Index([1992, 1991, 1990]), "rename_axis"),
    ],
)
def test_what_is_ambiguous_is_refused(index, message):
    with pytest.raises(ValueError, match=f"{message}.*to_numpy"):
        in_time_order(index, "y")
