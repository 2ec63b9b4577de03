"""Dates with time zones, times of day and periods."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hbcore as hb
from hbcore.formula import build_design
from tests.catalogue import as_stored

FORMS = {
    "pandas": pd.Series,
    "objects": lambda times: list(times.to_pydatetime()),
    "polars": lambda times: pl.from_pandas(pd.Series(times)),
    "arrow": pa.array,
    "pandas on arrow": lambda times: pd.Series(pd.arrays.ArrowExtensionArray(pa.array(times))),
}


@pytest.mark.parametrize("zone", ["Europe/Berlin", "America/New_York", "Pacific/Auckland", "UTC"])
@pytest.mark.parametrize("form", FORMS)
def test_dates_keep_their_local_day(form, zone):
    naive = pd.date_range("2021-03-10", periods=30)
    days, y = naive.tz_localize(zone), np.zeros(30)
    formula = "y ~ day + I(day >= '2021-03-30') + I(day == '2021-03-12') + I(day %in% c('2021-04-01')) + factor(day)"
    design, expected = (build_design(f"{formula} + (1 | day)", {"y": y, "day": x}) for x in (FORMS[form](days), naive))
    assert_array_equal(design.X, expected.X)
    assert design.X[:, 2:5].sum(axis=0).tolist() == [10, 1, 1]
    assert design.fixed_names == expected.fixed_names
    assert design.factors[0].levels.tolist() == days.tolist()
    for new in naive, days, FORMS[form](days.tz_convert("UTC")), FORMS[form](days.tz_convert("Asia/Tokyo")):
        encoded = as_stored(design.encoder).encode({"day": new})
        assert_array_equal(encoded.X, design.X)
        assert_array_equal(encoded.factors[0].codes, np.arange(30))


def test_dates_that_each_carry_an_offset():
    days = [datetime.datetime.fromisoformat(text) for text in ("2021-03-28T00:00+01:00", "2021-03-29T00:00+02:00")]
    assert np.diff(build_design("y ~ day", {"y": [0, 1], "day": days}).X[:, 1]) == 1


@pytest.mark.parametrize("form", ["pandas", "polars", "arrow"])
def test_the_repeated_hour_is_two_groups_and_differences_are_elapsed_time(form):
    hours = pd.date_range("2021-10-31", periods=6, freq="h", tz="Europe/Berlin")
    table = {"y": np.zeros(6), "t": FORMS[form](hours), "start": FORMS[form](hours[[0] * 6].tz_convert("Asia/Tokyo"))}
    design = build_design("y ~ I(t - start) + (1 | t)", table)
    assert_allclose(24 * design.X[:, 1], np.arange(6), atol=1e-8)
    assert design.factors[0].levels.tz_convert("UTC").tolist() == hours.tz_convert("UTC").tolist()
    assert design.encoder.encode(table | {"t": hours[::-1]}).factors[0].codes.tolist() == [5, 4, 3, 2, 1, 0]


@pytest.mark.parametrize("form", [list, pl.Series, pa.array])
def test_times_of_day_are_fractions_of_a_day(form):
    times = form([datetime.time(6), datetime.time(9), datetime.time(18)])
    design = build_design("y ~ t + I(t >= '09:00') + I(t == '09:00')", {"y": np.zeros(3), "t": times})
    assert_array_equal(design.X[:, 1:].T, [[0.25, 0.375, 0.75], [0, 1, 1], [0, 1, 0]])
    assert as_stored(design.encoder).encode({"t": [datetime.time(12)]}).X[0, 1] == 0.5
    assert build_design("y ~ factor(t)", {"y": np.zeros(3), "t": times}).fixed_names[1] == "factor(t)[T.09:00:00]"


def test_periods_are_numbered_and_keep_their_frequency():
    months = pd.period_range("1970-02", periods=200, freq="M")
    design = build_design("y ~ t + I(t > '1970-04')", {"y": np.zeros(200), "t": months})
    assert_array_equal(design.X[:, 1:].T, [np.arange(1, 201), np.arange(200) > 2])
    for other in months.asfreq("Q"), months.to_timestamp():
        with pytest.raises(ValueError, match=r"'t' holds .*, but the model's holds periods of frequency M"):
            as_stored(design.encoder).encode({"t": other})


def test_marginal_means_hold_a_time_at_its_mean():
    sleep = hb.datasets.sleepstudy().assign(late=lambda d: d.Days > 6, hour=np.arange(180) % 7 // 2)
    sleep["start"] = [datetime.time(hour) for hour in sleep.hour]
    fits = [hb.MixedModel(f"Reaction ~ late + {x} + (1 | Subject)", sleep).fit() for x in ("hour", "start")]
    assert_allclose(*(fit.marginal_means("late").table for fit in fits), rtol=1e-5)


@pytest.mark.parametrize(("pattern", "step"), [("%Y-%m-%d", "D"), ("%H:%M", "min")])
def test_many_times_held_as_text_are_refused(pattern, step):
    table = {"y": np.zeros(120), "t": pd.date_range("2021-01-01", periods=120, freq=step).strftime(pattern)}
    with pytest.raises(ValueError, match="is text; convert it with pandas"):
        build_design("y ~ t", table)
    assert build_design("y ~ factor(t)", table).X.shape[1] == 120


def test_text_with_an_offset_is_an_instant():
    table = {"y": np.zeros(4), "t": pd.date_range("2021-01-01", periods=4, freq="h", tz="Asia/Tokyo")}
    X = build_design("y ~ I(t >= '2021-01-01T02:00+09:00') + I(t == '2020-12-31T16:00Z')", table).X
    assert X[:, 1:].T.tolist() == [[0, 0, 1, 1], [0, 1, 0, 0]]
