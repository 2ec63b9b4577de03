"""Updating a posterior in steps gives that of one run on all the data, under the first priors."""

import itertools
import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import hbcore as hb
from hbcore.mcmc.chains import _repeats_values
from tests.catalogue import as_stored, assert_same_draws
from tests.oracles.calibration import assert_means
from tests.oracles.volatility import simulate

pytestmark = pytest.mark.filterwarnings("ignore::hbcore.ConvergenceWarning")
DAYS = pd.bdate_range("2024-01-01", periods=200)
RETURNS = pd.Series(simulate(200, np.random.default_rng(0), "student_t", mu=0, phi=0.9, sigma=0.4, df=6)[0], DAYS)
PAIRS = pd.DataFrame(hb.MultivariateGH(-0.5, 1, 1, 0, [0.5, 0], np.eye(2)).rvs(200, rng=1), columns=["a", "b"])
SHORT = {"chains": 2, "rng": 1}
CASES = {
    "volatility": (
        RETURNS,
        lambda y, **options: hb.StochasticVolatility(y, "student_t", True, options.pop("priors", None)).sample(
            **options
        ),
    ),
    "gh": (RETURNS, lambda x, **options: hb.GH.sample_posterior(x, family="nig", **options)),
    "skew t": (PAIRS, lambda x, **options: hb.MultivariateGH.sample_posterior(x, family="skew_t", **options)),
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "gh")) for name in CASES])
def test_ten_steps_equal_one_run(name):
    data, sample = CASES[name]
    first = post = sample(data[:50], draws=10, **SHORT)
    for start in range(50, 200, 15):
        later = data[start : start + 15]
        later = later.iloc[:, ::-1] if later.ndim == 2 else later
        post = post.update(later, 500 if start == 185 else None, rng=start)
    source = first._source
    whole = sample(data, draws=500, priors=getattr(source, "priors", None) or source.problem.priors, **SHORT)
    names = [v.name for v in whole._parameters() if not np.any(v.constant)]
    assert_means(
        post,
        {key: whole.mean(key) for key in names},
        exact_error={key: hb.mcse(whole[key]) for key in names},
        fewest_effective=80,
    )
    assert (post.priors, post.settings["warmup"] <= 60) == (first.priors, True)
    assert post.labels(post.names[-1]) == whole.labels(post.names[-1])


@pytest.mark.parametrize("name", CASES)
def test_an_update_is_saved_and_extended_like_any_run(name):
    data, sample = CASES[name]
    first = sample(data[:60], draws=10, latent_memory=2000, **SHORT)
    post = as_stored(first).update(data[60:70], 10, latent_memory=1e6, rng=2)
    assert_same_draws(as_stored(post).extend(5), first.update(data[60:70], 15, latent_memory=1e6, rng=2))


def test_later_days_take_their_labels_and_regressors():
    market = pd.Series(np.random.default_rng(1).normal(size=200), DAYS, name="market")
    post = hb.StochasticVolatility(RETURNS[:50], regressors=market).sample(10, **SHORT)
    post = post.update(RETURNS[55:60][::-1], regressors=market).update(RETURNS.iloc[60], regressors=market)
    assert list(post.volatility().index) == list(DAYS[:61])
    seen = post._problem.seen
    assert_array_equal(np.flatnonzero(~seen), range(50, 55))
    assert_array_equal(post._problem.design[seen, 0], market[:61][seen])
    with pytest.raises(ValueError, match="must go on from the earlier data"):
        post.update(RETURNS[58:70], regressors=market)


@pytest.mark.parametrize("name", ["volatility", "gh", "level"])
def test_another_asset_is_refused(name):
    sample = CASES[name][1] if name in CASES else hb.StateSpace.from_parts(hb.statespace.level()).sample
    post = sample(RETURNS[:40].rename("USD"), draws=5, warmup=5, **SHORT)
    post = as_stored(post.update(RETURNS[40:45], warmup=5).update(RETURNS[45:50].to_frame("USD"), warmup=5))
    for other in RETURNS[50:].rename("JPY"), RETURNS[50:].to_frame("JPY"):
        with pytest.raises(ValueError, match="is named 'JPY', but the earlier data are 'USD'"):
            post.update(other)


def test_a_filter_refuses_another_series():
    table = pd.DataFrame({"USD": RETURNS, "JPY": -RETURNS})
    state = hb.StateSpace(1, 1, 1, 1).filter(table.USD[:40]).last.filter(RETURNS[40:45].to_numpy()).last
    assert state.update(table[["USD"]].iloc[45]).loglik == state.update(table.USD[45:46]).loglik
    for step in lambda: state.filter(table.JPY[45:]), lambda: state.update(table.JPY[45:46]):
        with pytest.raises(ValueError, match="is named 'JPY'"):
            step()


def test_data_that_would_count_twice_get_a_warning():
    table, level = PAIRS.assign(g=np.arange(200) % 7), hb.StateSpace.from_parts(hb.statespace.level())
    cases = [
        (RETURNS.to_numpy(), CASES["volatility"][1]),
        CASES["skew t"],
        (RETURNS.to_numpy(), level.sample),
        (table, lambda rows, **options: hb.MixedModel("a ~ b + (1 | g)", rows).sample(**options)),
    ]
    for data, sample in cases:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "The new data")
            post = sample(data[:40], draws=5, warmup=5, **SHORT).update(data[40:60], warmup=5)
        with pytest.warns(UserWarning, match="count twice"):
            post.update(data[45:70], warmup=5)


def test_a_repeat_in_another_order_is_noticed_and_ties_are_not():
    table, generator = hb.datasets.sleepstudy(), np.random.default_rng(0)
    post = hb.MixedModel("Reaction ~ Days + (1 | Subject)", table[table.Days < 9]).sample(5, warmup=5, **SHORT)
    with pytest.warns(UserWarning, match="count twice"):
        post.update(table[::-1], warmup=5)
    for digits, n_old, n_new in itertools.product(range(4), (20, 500, 20_000), (30, 5000)):
        assert not _repeats_values(*(generator.standard_t(3, n).round(digits) for n in (n_old, n_new)))


def test_returns_in_other_units_are_noticed():
    post = hb.GH.sample_posterior(RETURNS[:40], 5, family="nig", warmup=5, **SHORT)
    with pytest.warns(UserWarning, match="units agree"):
        post.update(RETURNS[40:70] / 100, warmup=5)


def test_a_posterior_with_no_data_refuses():
    with pytest.raises(TypeError, match="cannot take new data"):
        hb.metropolis(lambda x: -x @ x, [0.0], 10, warmup=10, **SHORT).update([1.0])
