"""Labelled series, regressors and inputs against arrays that were arranged beforehand."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import hbcore as hb
from hbcore.statespace import level, regression, seasonal

N, FIRST, LAST, ABSENT = 60, 10, 50, [13, 27, 28, 48]
VALUES, X, U = np.random.default_rng(0).normal(size=(3, N))
KEPT = np.setdiff1d(np.arange(FIRST, LAST), ABSENT)
WHOLE = np.where(np.isin(np.arange(N), KEPT), VALUES, np.nan)[FIRST:LAST]
MONTHS = pd.period_range("2000-01", periods=N, freq="M")
INDEXES = pytest.mark.parametrize(
    "index",
    [
        MONTHS,
        pd.date_range("2020-01-31", periods=N, freq="ME", tz="Asia/Tokyo"),
        pd.bdate_range("2024-03-01", periods=N, tz="America/New_York"),
        pd.date_range("2024-03-01", periods=N).astype(str),
        pd.Index(range(1900, 1900 + N), name="year"),
    ],
    ids=lambda index: str(index.dtype),
)


def build(x, level_sd=0.3, **options):
    return hb.StateSpace.from_parts(level(level_sd), seasonal(5, 0.1), regression(x, 0), noise_sd=1, **options)


def shuffled(values, index, rows=slice(None)):
    return pd.Series(values, index).iloc[rows].sample(frac=1, random_state=1)


@INDEXES
def test_order_gaps_and_longer_histories(index):
    y, x, u = shuffled(VALUES, index, KEPT), shuffled(X, index), shuffled(U, index)
    driven = {"state_input": np.eye(6, 1), "obs_input": 0.5}
    model, plain = build(x, **driven), build(X[FIRST:], **driven)
    got, want = model.smooth(y, inputs=u), plain.smooth(WHOLE, inputs=U[FIRST:LAST])
    assert_allclose(got.mean, want.mean, atol=1e-10)
    assert list(got.index.astype(str)) == list(index[FIRST:LAST].astype(str))
    assert_allclose(model.draw_states(y, 2, inputs=u, rng=1), plain.draw_states(WHOLE, 2, inputs=U[FIRST:LAST], rng=1))

    ahead = plain.forecast(WHOLE, 3, inputs=U[FIRST : LAST + 3])
    for forecast in (model.forecast(y, 3, inputs=u), got.forecast(3, inputs=u)):
        assert_allclose(forecast.mean, ahead.mean)
        assert list(forecast.index.astype(str)) == list(index[LAST : LAST + 3].astype(str))
    later = [
        state.last.update(1, inputs=0).filter([2, 3], inputs=[0, 0]).last.update(4, inputs=0) for state in (got, want)
    ]
    assert_allclose(later[0].mean, later[1].mean)


@INDEXES
def test_batches_go_on_from_each_other(index):
    y, model = pd.Series(VALUES, index).iloc[KEPT], build(pd.Series(X, index))
    state = model.start()
    for rows in np.split(np.arange(len(y)), [2, 3, 4, 16, 34]):
        state = state.filter(y.iloc[rows[::-1]]).last
    assert (state.n_steps, state.loglik) == (LAST - FIRST, pytest.approx(model.loglik(y)))
    assert list(state.forecast(2).index) == list(model.forecast(y, 2).index)
    with pytest.raises(ValueError, match="must go on from the earlier data"):
        state.filter(y.iloc[-1:])


def test_a_missing_step_needs_no_regressor_and_arrays_go_with_the_rows_given():
    y, want = shuffled(VALUES, MONTHS, KEPT), build(X[FIRST:], obs_input=1).loglik(WHOLE, inputs=U[FIRST:LAST])
    x, u = shuffled(X, MONTHS, KEPT), shuffled(U, MONTHS, KEPT)
    assert build(x.sort_index(), obs_input=1).loglik(y, inputs=u.sort_index()) == pytest.approx(want)
    assert build(x.to_numpy(), obs_input=1).loglik(y, inputs=u.to_numpy()) == pytest.approx(want)


def test_regressors_are_joined_to_each_other_and_a_varying_number_to_y():
    y, noise = shuffled(VALUES, MONTHS, KEPT), pd.Series(X**2, MONTHS)[::-1]
    parts = regression(shuffled(X, MONTHS)[MONTHS[5:]], 0, names="x"), regression(shuffled(U, MONTHS), 0, names="u")
    want = hb.StateSpace.from_parts(regression(np.c_[X, U][FIRST:], 0), noise_sd=1).loglik(WHOLE)
    assert hb.StateSpace.from_parts(*parts, noise_sd=1).loglik(y) == pytest.approx(want)
    assert hb.StateSpace(1, 1, 1, noise).loglik(y) == pytest.approx(
        hb.StateSpace(1, 1, 1, X[FIRST:] ** 2).loglik(WHOLE)
    )


def test_fits_and_posteriors_keep_the_labels_when_saved(tmp_path):
    y, model, plain = shuffled(VALUES, MONTHS, KEPT), build(shuffled(X, MONTHS), None), build(X[FIRST:], None)
    model.fit(y).save(tmp_path / "fit.hb")
    hb.load(tmp_path / "fit.hb").model.filter(y).last.save(tmp_path / "state.hb")
    want = plain.fit(WHOLE).model.forecast(WHOLE, 2).mean
    assert_allclose(hb.load(tmp_path / "state.hb").forecast(2).mean, want, rtol=1e-5)
    build(shuffled(X, MONTHS, KEPT).to_numpy(), None).sample(y, 300, rng=1).save(tmp_path / "post.hb")
    assert hb.load(tmp_path / "post.hb").labels("state")[0] == list(MONTHS[FIRST:LAST])


def test_later_values_find_their_series_by_name():
    table = pd.DataFrame({"a": VALUES, "b": X}, MONTHS)
    model = hb.StateSpace(1, 1, 1, 1)
    state = model.filter(table[:-5], many=True).last.filter(table[-5:-1][["b", "a"]]).last
    assert_allclose(state.update(table.iloc[-1][::-1]).mean, model.filter(table, many=True).last.mean)


def test_row_numbers_are_not_times():
    table = pd.DataFrame({"y": VALUES, "x": X}).sample(frac=1, random_state=1)
    assert build(table.x.sort_index()).loglik(table.y) == build(table.x.to_numpy()).loglik(table.y.to_numpy())


GAPS, DATED = pd.Series(VALUES, MONTHS).iloc[KEPT], pd.Series(X, MONTHS)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: build(DATED[20:]).loglik(GAPS), "the regressors lacks 2000-11"),
        (lambda: build(pd.Series(X)).loglik(GAPS), "the regressors lacks"),
        (lambda: build(DATED[:LAST]).forecast(GAPS, 1), "need observation for 2004-03"),
        (lambda: build(DATED[::-1]).loglik(VALUES), "out of order, and y has none"),
        (lambda: build(X).loglik(GAPS), "unclear which steps the rows of observation"),
        (lambda: hb.StateSpace(1, 1, X[KEPT] ** 2, 1).loglik(GAPS), "rows of state_cov"),
        (lambda: hb.StateSpace(1, 1, DATED**2, 1).loglik(GAPS), "same index as y"),
        (lambda: hb.StateSpace(1, 1, 1, 1, state_input=1).loglik(GAPS, inputs=GAPS), "inputs lacks 2001-02"),
        (lambda: hb.StateSpace(1, 1, 1, 1, state_input=1).loglik(GAPS, inputs=U[KEPT]), "rows of inputs"),
        (lambda: hb.StateSpace(1, 1, 1, 1, obs_input=1).forecast(DATED[:-1][::-1], 1, inputs=U), "rows of inputs"),
        (lambda: build(pd.Series(X)).filter(pd.Series(U[:9])).last.filter(pd.Series(U[9:])), "repeats labels"),
    ],
)
def test_what_cannot_be_matched_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
