"""Inputs with an index are joined by label or refused."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import hbcore as hb
from hbcore._labels import in_order_of, joined
from hbcore.conjugate import BetaBinomial, DirichletMultinomial, LinearRegression, NormalInverseWishart, NormalMean
from hbcore.graphical import BayesianNetwork, GaussianGraph, Potts
from hbcore.statespace import level
from tests.catalogue import as_stored

SERIES = pd.Series([10.0, 20.0, 30.0], ["a", "b", "c"])


def test_rows_are_reordered_and_extra_rows_left_out():
    assert in_order_of(pd.Index(["c", "a"]), SERIES, "weights", "data").tolist() == [30, 10]


def test_equal_indexes_may_repeat_a_label_and_arrays_go_by_position():
    repeated, array = SERIES.set_axis([0, 0, 1]), np.arange(3)
    assert in_order_of(pd.Index([0, 0, 1]), repeated, "weights", "data") is repeated
    assert in_order_of(SERIES.index, array, "weights", "data") is array


@pytest.mark.parametrize(
    ("labels", "message"),
    [(["a", "d"], "weights lacks d"), (["a", "a"], "that of data repeats a"), ([("a", 1), ("b", 1)], "weights lacks")],
)
def test_labels_that_cannot_be_matched_are_refused(labels, message):
    with pytest.raises(ValueError, match=message):
        in_order_of(pd.Index(labels), SERIES, "weights", "data")


def test_peers_are_joined_and_none_loses_rows():
    index, values = joined({"w": [1, 2, 3], "x": SERIES, "y": SERIES[::-1]})
    assert index.tolist() == ["a", "b", "c"]
    assert values["y"].tolist() == [10, 20, 30]
    with pytest.raises(ValueError, match="'x' lacks c"):
        joined({"x": SERIES[:2], "y": SERIES})


def test_the_levels_of_an_index_are_matched_by_their_names():
    index = pd.MultiIndex.from_product([[0, 1], [0, 1]], names=["g", "t"])
    swapped = pd.Series([1, 2, 3, 4], index).swaplevel().sort_index()
    assert in_order_of(index, swapped, "weights", "data").tolist() == [1, 2, 3, 4]


SLEEP = hb.datasets.sleepstudy().assign(w=1 + np.arange(180) % 7, half=np.arange(180) % 2)
SLEEP.index = [f"r{i}" for i in range(180)]
FORMULA = "Reaction ~ Days + (1 | Subject)"


def shuffled(values, seed=0):
    return values.sample(frac=1, random_state=seed)


def loglik(data, **options):
    return hb.MixedModel(FORMULA, data, **options).fit().loglik


@pytest.mark.parametrize(("option", "column"), [("weights", "w"), ("known_se", "w"), ("variance_by", "half")])
def test_row_options_of_a_model(option, column):
    assert loglik(SLEEP[5:], **{option: shuffled(SLEEP[column])}) == loglik(SLEEP[5:], **{option: column})
    with pytest.raises(ValueError, match=f"the index of {option} lacks r0"):
        loglik(SLEEP, **{option: SLEEP[column].reset_index(drop=True)})


def test_the_time_and_subject_of_ar1():
    ar1 = shuffled(SLEEP.Days), shuffled(SLEEP.Subject, 1)
    assert loglik(SLEEP, ar1=ar1) == loglik(SLEEP, ar1=("Days", "Subject"))
    with pytest.raises(ValueError, match="cannot be placed"):
        loglik(pl.from_pandas(SLEEP), ar1=ar1)


def test_a_dict_of_series():
    data = {"unused": SERIES} | {name: shuffled(SLEEP[name], seed) for seed, name in enumerate(SLEEP)}
    fit = hb.MixedModel(FORMULA, data).fit()
    assert fit.loglik == pytest.approx(loglik(SLEEP))
    assert_allclose(fit.predict_interval(data).loc[SLEEP.index], fit.predict_interval(SLEEP))
    with pytest.raises(ValueError, match="rows of column 'Days', which has none"):
        loglik(data | {"Days": SLEEP.Days.to_numpy()})
    with pytest.raises(ValueError, match="lacks r0"):
        loglik(data | {"Days": SLEEP.Days[1:]})


def test_new_responses():
    data = SLEEP.assign(Days=SLEEP.Days.mask(SLEEP.w == 3))
    fit = hb.MixedModel(FORMULA, data).fit()
    for y in shuffled(data.Reaction), shuffled(data.dropna().Reaction):
        assert_allclose(fit.refit(y).fixed, fit.fixed)
        for responses in y.to_frame(), {"a": y, "b": y[::-1]}:
            assert_allclose(fit.refit_many(responses).loglik, fit.loglik)
    with pytest.raises(ValueError, match="the index of y lacks r0"):
        fit.refit(data.Reaction.reset_index(drop=True))
    traits = hb.MixedModel("cbind(Reaction, w) ~ Days", SLEEP).fit()
    assert_allclose(traits.refit(shuffled(SLEEP[["w", "Reaction"]])).fixed, traits.fixed)


def test_row_arguments_of_intervals_and_simulations():
    fit = hb.MixedModel(FORMULA, SLEEP, weights="w", variance_by="half", ar1=("Days", "Subject")).fit()
    named, series = {"weights": "w"}, {"weights": shuffled(SLEEP.w), "variance_by": shuffled(SLEEP.half, 1)}
    new, ar1 = SLEEP[20:50], (shuffled(SLEEP.Days), shuffled(SLEEP.Subject, 2))
    assert_allclose(*(fit.predict_interval(new, kind="observation", **rows) for rows in (series, named)))
    assert_allclose(fit.simulate(2, new, **series, ar1=ar1, rng=1), fit.simulate(2, new, **named, rng=1))


def test_priors_given_values_and_contrasts_go_by_name():
    formula, names = "Reaction ~ Days + (Days | Subject)", ["Intercept", "Days"]
    mean, sd = pd.Series([250.0, 3], names), pd.Series([30.0, 0.5], names)
    cov = pd.DataFrame([[900.0, 5], [5, 0.25]], names, names)

    def draws(priors):
        model = as_stored(hb.MixedModel(formula, SLEEP, priors=priors).fit())._statement
        post = hb.MixedModel._stated(model).sample(400, chains=1, rng=1, progress=False)
        assert_allclose(post.expected_squared_error("beta", mean[::-1]), post.expected_squared_error("beta", [250, 3]))
        return post["beta"]

    for make in (
        lambda m, s, _: {"beta": hb.Normal(m, s), "sd_Subject": hb.HalfNormal(s)},
        lambda m, s, _: {"beta": hb.StudentT(5, m, s)},
        lambda m, _, c: {"beta": hb.MultivariateNormal(m, c), "var_Subject": hb.InverseWishart(4, c)},
    ):
        assert_allclose(draws(make(mean[::-1], sd[::-1], cov[::-1])), draws(make(mean.values, sd.values, cov.values)))
    with pytest.raises(ValueError, match="each label of the prior of beta must be one of Intercept, Days"):
        draws({"beta": hb.Normal(mean.set_axis(["a", "b"]), 1)})
    model = hb.MixedModel(FORMULA, SLEEP, variance_by="half")
    fits = [model.fit(given={"sd_Subject": 30, "sigma": sigma}) for sigma in ([20, 40], pd.Series([40, 20], [1, 0]))]
    assert fits[0].loglik == fits[1].loglik
    assert_allclose(fits[0].contrast(sd[::-1]), fits[0].contrast(sd.to_numpy()))


def test_henderson():
    y, X, Z = SLEEP.Reaction, SLEEP[["w", "Days"]], pd.get_dummies(SLEEP.Subject, dtype=float)
    G, R = pd.DataFrame(np.diag(np.arange(1.0, 19)) + 0.5, Z.columns, Z.columns), SLEEP.w
    found = hb.henderson(y, shuffled(X), shuffled(Z, 1), shuffled(G).iloc[:, ::-1], shuffled(R, 2))
    expected = hb.henderson(*(part.to_numpy() for part in (y, X, Z, G, R)))
    assert_allclose(np.r_[found.beta, found.u], np.r_[expected.beta, expected.u])
    with pytest.raises(ValueError, match="the index of G lacks 308"):
        hb.henderson(y, X, Z, pd.DataFrame(G.to_numpy()), 1)


@pytest.mark.parametrize(
    "make",
    [
        hb.Normal,
        hb.Gamma,
        hb.NegativeBinomial.from_mean,
        lambda a, b: hb.GH.nig(a, 0, delta=b),
        lambda a, b: hb.GH.nig(1, 0, 1).affine(a, b),
    ],
)
def test_parameters_of_distributions(make):
    found, expected = make(SERIES, SERIES[::-1] / 7), make(SERIES.to_numpy(), SERIES.to_numpy() / 7)
    assert found == expected
    for dist in found, found.replace(), pickle.loads(pickle.dumps(found)), as_stored(found):
        assert_allclose(dist.cdf(SERIES), expected.cdf([10, 20, 30]))
        with pytest.raises(ValueError, match="labels of the parameters in another order"):
            dist.cdf(SERIES[::-1])
    with pytest.raises(ValueError, match="lacks c"):
        make(SERIES, SERIES[:2])


@pytest.mark.parametrize("function", [hb.log_kv, hb.kv_ratio, hb.log_kv_order_derivative])
def test_bessel_functions(function):
    assert_allclose(function(SERIES, SERIES[::-1]), function([10, 20, 30], [10, 20, 30]))


COV = pd.DataFrame(np.diag([1.0, 4, 9]) + 0.5, SERIES.index, SERIES.index)
POINTS = pd.DataFrame(np.random.default_rng(0).normal(SERIES, size=(6, 3)), columns=SERIES.index)


def test_components_of_distributions():
    x, expected = POINTS.iloc[:, ::-1], stats.multivariate_normal(SERIES, COV).logpdf(POINTS)
    for cov in COV[::-1], pd.DataFrame(COV.to_numpy(), columns=COV.columns):
        assert_allclose(hb.MultivariateNormal(SERIES, cov).logpdf(x), expected)
    expected = hb.MultivariateGH(1, 1, 1, SERIES.values, SERIES.values / 50, COV.values).logpdf(POINTS.values)
    for names in None, ["b", "c", "a"]:
        assert_allclose(hb.MultivariateGH(1, 1, 1, SERIES, SERIES[::-1] / 50, COV[::-1], names).logpdf(x), expected)
    assert_allclose(hb.Dirichlet(SERIES).logpdf(SERIES[::-1] / 60), stats.dirichlet(SERIES).logpdf(SERIES / 60))


def test_rows_of_conjugate_updates():
    X, y, kept, prior = SLEEP[["w", "Days"]], SLEEP.Reaction, SLEEP.half > 0, LinearRegression([0, 0], 100, 1, 1)
    found, expected = (
        prior.update(X, shuffled(y), where=shuffled(kept, 1)),
        prior.update(X[kept].values, y[kept].values),
    )
    assert_allclose(found.coefficients, expected.coefficients)
    later = as_stored(found).update(X.iloc[:5, ::-1], y[:5])
    assert_allclose(later.predictive(X.iloc[:, ::-1]).mu, expected.update(X[:5].values, y[:5]).predictive(X.values).mu)
    assert BetaBinomial().update(SERIES, 2 * SERIES[::-1]).posterior == hb.Beta(61, 61)


def test_streams_and_components_of_conjugate_states():
    streams = BetaBinomial(SERIES, SERIES[::-1]).update(SERIES[::-1], 40)
    assert streams.posterior == hb.Beta([20, 40, 60], [40, 40, 40])
    counts = DirichletMultinomial([1, 1, 1]).update(SERIES).update(SERIES[::-1])
    assert counts.posterior == hb.Dirichlet([21, 41, 61])
    assert counts.log_predictive(SERIES[::-1]) == counts.log_predictive([10, 20, 30])
    for prior in NormalMean(0, 10, 1), NormalInverseWishart(np.zeros(3), 1, 5, np.eye(3)):
        found = prior.update(POINTS[:3]).update(POINTS.iloc[3:, ::-1])
        assert_allclose(found.log_evidence, prior.update(POINTS.to_numpy()).log_evidence)
        with pytest.raises(ValueError, match="differ in their labels"):
            found.merge(prior.update(POINTS.iloc[:, ::-1]))


def test_graphical_models():
    rain = pd.Series({"yes": 0.2, "no": 0.8})
    grass = pd.DataFrame([[0.1, 0.9], [0.7, 0.3]], ["no", "yes"], ["wet", "dry"])
    for states in None, {"rain": ["no", "yes"], "grass": ["dry", "wet"]}:
        network = BayesianNetwork([("rain", "grass")], {"rain": rain, "grass": grass}, states)
        assert network.marginals()["grass"]["wet"] == pytest.approx(0.2 * 0.7 + 0.8 * 0.1)
    learnt = BayesianNetwork.learn({"rain": []}, {"rain": ["no", "yes"]}, prior_count={"rain": 10 * rain})
    assert_allclose(learnt.network.tables["rain"], [9 / 12, 3 / 12])
    field = pd.DataFrame([[2.0, 0], [0, 1]], ["a", "b"])
    assert_allclose(*(Potts([("a", "b")], 2, field=each)._field for each in (field.iloc[::-1, ::-1], field.values)))
    assert (
        GaussianGraph.from_covariance(COV[::-1], 9).fit().loglik == GaussianGraph.from_covariance(COV, 9).fit().loglik
    )


MONTHS = pd.period_range("1998-01", periods=36, freq="M")


@pytest.mark.parametrize(
    "times",
    [
        MONTHS.year * 100 + MONTHS.month,
        MONTHS.year + MONTHS.month / 100,
        (MONTHS.year * 10 + MONTHS.quarter).unique(),
        (MONTHS.year + MONTHS.quarter / 10).unique(),
        pd.date_range("2020-01-20", periods=30).strftime("%Y%m%d").astype(int),
        pd.date_range("2020-12-20", periods=30).strftime("%Y%j").astype(int),
    ],
)
def test_dates_written_as_numbers_are_refused(times):
    y = pd.Series(np.random.default_rng(0).normal(size=len(times)), times.rename("time"))
    with pytest.raises(ValueError, match="the index of y looks like dates written as YYYY"):
        hb.StateSpace.from_parts(level(1), noise_sd=1).loglik(y)
    with pytest.raises(ValueError, match="looks like dates written as YYYY"):
        hb.MixedModel("y ~ 1", {"y": y.to_numpy(), "time": times.to_numpy()}, ar1="time")


@pytest.mark.parametrize("step", [1, 1 / 4, 1 / 10, 1 / 12])
def test_years_and_their_fractions_are_times(step):
    y, model = np.random.default_rng(0).normal(size=30), hb.StateSpace.from_parts(level(1), noise_sd=1)
    y[[4, 17]] = np.nan
    series = pd.Series(y, pd.Index(1990 + step * np.arange(30), name="time"))
    assert model.loglik(series.dropna()) == pytest.approx(model.loglik(y))
