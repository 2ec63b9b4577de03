"""Distributions fitted to tables: components by name, comparison, and simulation from the posterior."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import hbcore as hb

DISTRIBUTION = hb.MultivariateGH(-1, 2, 0.5, mu=[0, 1, 2], beta=[-0.1, 0, 0.2], dispersion=0.5 + np.diag([0.5, 2, 8]))
TABLE = pd.DataFrame(DISTRIBUTION.rvs(300, rng=1), columns=["a", "b", "c"])


@pytest.fixture(scope="module")
def fit():
    return hb.MultivariateGH.fit(TABLE, family="nig")


def test_labelled_arguments_are_matched_by_name(fit):
    dist, turned = fit.dist, TABLE[["c", "a", "b"]]
    assert dist.portfolio(pd.Series({"c": 0.1, "a": 0.7, "b": 0.2})) == dist.portfolio([0.7, 0.2, 0.1])
    assert dist.portfolio({"c": 1}) == dist.marginal("c") == dist.marginal(2)
    assert dist.portfolio(pd.Series([0, 0, 1])) == dist.marginal(2)
    assert_allclose(dist.logpdf(turned).sum(), fit.loglik)
    assert dist.mixing_given(turned) == dist.mixing_given(TABLE.to_numpy())
    assert dist.log_mgf({"b": 0.01, "c": 0, "a": 0}) == dist.log_mgf([0, 0.01, 0])
    assert dist.linear(turned[:2]) == dist.linear(TABLE[:2].to_numpy())
    given = dist.conditional(["c", "a"], {"a": 1, "c": 5})
    assert (given, given.names, dist.marginal([2, 0]).names) == (dist.conditional([2, 0], [5, 1]), ("b",), ("c", "a"))
    assert "mu[b]" in str(fit.summary())


def test_numbers_may_be_names():
    dist = hb.MultivariateGH.fit(TABLE.set_axis([30, 10, 20], axis=1), family="nig").dist
    assert dist.portfolio(pd.Series({10: 1.0, 20: 0.0, 30: 0.0})) == dist.marginal(1)


def test_wrong_labels_are_named(fit):
    with pytest.raises(ValueError, match="'d'"):
        fit.dist.portfolio({"d": 1})
    with pytest.raises(ValueError, match="each of a, b, c once"):
        fit.dist.logpdf(TABLE[["a", "b"]])
    with pytest.raises(TypeError, match="column 'date'"):
        hb.MultivariateGH.fit(TABLE.assign(date=pd.date_range("2020", periods=300)))


@pytest.mark.filterwarnings("ignore::hbcore.ConvergenceWarning")
def test_names_are_kept(fit, tmp_path):
    post = hb.MultivariateGH.sample_posterior(TABLE, family="nig", draws=20, warmup=20, chains=1, rng=1)
    for result in (fit, post):
        result.save(tmp_path / "a.hb")
        assert hb.load(tmp_path / "a.hb").dist.names == pickle.loads(pickle.dumps(result)).dist.names == ("a", "b", "c")
    assert (post["mu[c]"] == post["mu"][..., 2]).all()
    assert post.simulate(7, rng=1).shape == (7, 3)


def test_fits_compare_only_on_the_same_data():
    fits = [hb.GH.fit(TABLE.a, family="nig"), hb.GH.fit(TABLE.a[::-1], family="student_t")]
    table = hb.compare(fits)
    assert table.aic.is_monotonic_increasing
    assert_allclose(table.aic["student_t"], 6 - 2 * stats.t.logpdf(TABLE.a, *stats.t.fit(TABLE.a)).sum(), atol=1e-3)
    with pytest.raises(ValueError, match="different data"):
        hb.compare(fits[0], hb.GH.fit(TABLE.b))


def test_simulations_follow_the_predictive_distribution():
    post = hb.GH.sample_posterior(TABLE.a[:60], family="nig", draws=300, chains=2, rng=1)
    new = post.simulate(30_000, rng=1)
    for x in (-4, 0, 3):
        p = post.dist.cdf(x).mean()
        assert abs(np.mean(new < x) - p) < 4.5 * np.sqrt(p * (1 - p) / len(new))
    frame = post.to_frame()
    assert list(frame) == list(post.summary().index)
    assert frame.loc[(1, 7), "mu"] == post["mu"][1, 7]
