"""The time of an AR(1) is counted in the data's own step, so any calendar gives the fit of the times 0, 1, 2, ..."""

import datetime
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import hbcore as hb
from tests.catalogue import as_stored

N = 24


def panel(times, phi=-0.5):
    """Twelve subjects, which lack a tenth of their times, in no order."""
    generator = np.random.default_rng(0)
    errors = generator.normal(size=(12, N))
    for t in range(1, N):
        errors[:, t] += phi * errors[:, t - 1]
    steps = np.tile(np.arange(N), 12)
    data = pd.DataFrame({"id": np.repeat(np.arange(12), N), "y": errors.ravel(), "time": times[steps], "step": steps})
    return data.sample(frac=0.9, random_state=0)


def fit(data, time="time", **options):
    return hb.MixedModel("y ~ 1 + (1 | id)", data, ar1=(time, "id")).fit(**options)


# Earlier pandas cannot read every system's zone files through dateutil.
OTHER_ZONE = "dateutil/Europe/Berlin" if int(pd.__version__[0]) >= 3 else ZoneInfo("Europe/Berlin")


def dates(start, step, zone=None):
    return pd.date_range(start, periods=N, freq=step, tz=zone)


CALENDARS = [
    (dates("2021-01-04", "7D"), "7 days"),
    (dates("2021-01-04", "28D"), "28 days"),
    (dates("2021-01-04", "W").date, "7 days"),
    (dates("2021-01-04", "B"), "one business day"),
    *((dates("2020-01-01", step), "one month") for step in ("MS", "ME", "BME", "BMS", pd.DateOffset(months=1))),
    (pd.DatetimeIndex([pd.Timestamp("2020-01-30") + pd.DateOffset(months=k) for k in range(N)]), "one month"),
    (dates("2020-01-01", "QE"), "3 months"),
    (dates("2000-01-01", "YS"), "12 months"),
    (dates("2020-01-01", "MS", "America/New_York"), "one month"),
    (dates("2021-03-15", "D", "Europe/Berlin"), "one day"),
    (dates("2021-03-15", "D", OTHER_ZONE), "one day"),
    (dates("2021-03-15", "D", "UTC").tz_convert("Europe/Berlin"), "one day"),
    (dates("2021-10-30 14:00", "h", "Europe/Berlin"), "one hour"),
    (dates("2021-03-25", "12h").tz_localize("Europe/Berlin"), "12 hours"),
    (dates("2021-01-04", "15min"), "15 minutes"),
    (dates("2021-01-04", "100ms"), "100 milliseconds"),
    (pd.timedelta_range(0, periods=N, freq="2h"), "2 hours"),
    (np.array([datetime.time(hour) for hour in range(N)]), "one hour"),
    *((pd.period_range("2020-01-06", periods=N, freq=step), "one period") for step in ("M", "Q", "W")),
]


@pytest.mark.parametrize(("times", "words"), CALENDARS)
def test_any_calendar_gives_the_fit_of_whole_steps(times, words):
    data = panel(times)
    found, expected = fit(data), fit(data, "step")
    assert expected.phi < -0.3
    for each in found, as_stored(found):
        assert_allclose([each.loglik, each.phi], [expected.loglik, expected.phi])
        assert_allclose(each.simulate(2, data[:99], rng=1), expected.simulate(2, data[:99], rng=1))
    assert f"residuals {words} apart" in str(found)


def test_other_tables_and_subjects_that_start_on_their_own_days():
    data = panel(dates("2021-03-15", "D", "Europe/Berlin"))
    expected = fit(data, "step").loglik
    assert fit(pl.from_pandas(data)).loglik == pytest.approx(expected)
    months = np.datetime64("2020-01") + data.step.to_numpy()
    for time in (
        months,
        months + data.id.to_numpy().astype("m8[D]"),
        (7 * data.step + data.id).to_numpy().astype("M8[D]"),
    ):
        assert fit(data, time).loglik == pytest.approx(expected)


def test_uneven_dates_count_days_even_if_they_avoid_weekends():
    days = pd.bdate_range("2021-01-04", periods=200)[np.cumsum(np.resize([1, 4, 7, 3], N))]
    data = panel(days, 0.6)
    assert fit(data).phi == pytest.approx(fit(data, (data.time - days[0]).dt.days).phi)


@pytest.mark.parametrize("step", [7, 2, 1 / 12])
def test_evenly_spaced_numbers_may_alternate_whatever_their_unit(step):
    data = panel(2000 + step * np.arange(N))
    found, expected = fit(data), fit(data, "step")
    assert_allclose([found.loglik, -((-found.phi) ** step)], [expected.loglik, expected.phi])
    assert_allclose(found.residuals("deviance"), expected.residuals("deviance"), atol=1e-7)
    given = {"sd_id": found.cov["id"].iloc[0, 0] ** 0.5, "sigma": found.sigma, "phi": found.phi}
    assert fit(data, given=given).loglik == pytest.approx(found.loglik)


def test_new_times_must_be_of_the_same_kind():
    data = panel(dates("2021-01-04", "B"))
    with pytest.raises(ValueError, match="must hold dates, as in the model"):
        fit(data).simulate(1, data.assign(time=data.step))
    with pytest.raises(ValueError, match="counts business days, but 2021-01-09 is on a weekend"):
        fit(data).simulate(1, data.assign(time=data.time + pd.Timedelta(days=1)).sort_values(["id", "time"]))
