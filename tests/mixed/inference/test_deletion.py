"""Influence and cross-validation, against models stated anew on the rows that are left."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats

import hbcore as hb
from tests.catalogue import table

MODELS = {
    "slopes": ("z ~ x + (x | g) + (1 | h:f)", {}),
    "binary": ("yes ~ x + (1 | g)", {"family": "binomial"}),
    "zeros": ("count ~ x + (1 | g)", {"family": "poisson", "zero_inflation": "~ 1"}),
    "ordinal": ("pmin(count, 3) ~ x + (1 | g)", {"family": "ordinal"}),
    "censored": ("Surv(exp(y), x > -1) ~ f + (1 | g)", {"family": "weibull"}),
    "traits": ("cbind(y, z) ~ x + (1 | g)", {}),
    "own formulas": (["y ~ x + (1 | g) + (1 | h)", "z ~ f + (1 | g)"], {}),
    "visits": ("y ~ x", {"residual": "homcs(time | g)"}),
    "members": ("y ~ x + (1 | mm(g, time))", {}),
}


@pytest.mark.parametrize("name", MODELS)
def test_they_match_fits_without_a_group(name):
    (formula, options), data = MODELS[name], table()
    fit, rest = (hb.MixedModel(formula, rows, **options).fit() for rows in (data, data[data.g // 4 != 2]))
    row, change = fit.influence(data.g // 4).loc[2], rest.tidy().estimate - fit.tidy().estimate
    assert_allclose(row[change.index].astype(float), change, atol=1e-4)
    if name != "zeros":
        shift = rest.fixed - fit.fixed
        assert row.cooks_distance == pytest.approx(shift @ np.linalg.solve(fit.vcov, shift) / len(shift), rel=1e-3)
    left_out = fit.cross_validate(data.g // 4).query("group == 2")
    expected = rest.predict(data.loc[left_out.index]).reshape(len(left_out), -1)
    assert_allclose(left_out.filter(like="predicted"), expected, atol=1e-4)


def test_the_density_of_large_counts_in_a_new_group():
    rng, g = np.random.default_rng(1), np.arange(60) // 6
    y = rng.poisson(np.exp(5 + 2 * rng.normal(size=10))[g])
    found = hb.MixedModel("y ~ (1 | g)", {"y": y, "g": g}, family="poisson").fit().cross_validate()
    for row in y.argmin(), y.argmax():
        rest = hb.MixedModel("y ~ (1 | g)", {"y": y[g != g[row]], "g": g[g != g[row]]}, family="poisson").fit()
        mean, sd = rest.predict_interval({"g": [-1]}, scale="link").iloc[0, :2]
        eta = np.log(y[row] + 1) + np.linspace(-12, 3, 200_001)
        exact = integrate.trapezoid(stats.poisson.pmf(y[row], np.exp(eta)) * stats.norm.pdf(eta, mean, sd), eta)
        assert found.log_density[row] == pytest.approx(np.log(exact), abs=1e-3)


def test_normal_densities_and_folds():
    data = table()
    fit = hb.MixedModel("y ~ x + (1 | g)", data).fit()
    found = fit.cross_validate(folds=3, rng=1)
    assert (found.groupby("group").fold.nunique() == 1).all()
    rest, own = hb.MixedModel("y ~ x + (1 | g)", data[found.fold != 1]).fit(), data[found.fold == 1]
    new = rest.predict_interval(own, kind="observation")
    assert_allclose(found.log_density[own.index], stats.norm.logpdf(own.y, new.estimate, new.se))


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_many_groups_are_screened(family):
    rng, g, h = np.random.default_rng(2), np.arange(600) // 10, np.arange(600) % 7
    x = rng.normal(size=600) + rng.normal(size=60)[g]
    eta = 0.3 * x + np.r_[2.5, rng.normal(0, 0.5, 59)][g] + rng.normal(0, 0.5, 7)[h]
    data = {"y": rng.poisson(np.exp(eta)) if family == "poisson" else 1e4 * rng.normal(eta), "x": x, "g": g, "h": h}
    fit = hb.MixedModel("y ~ x + (1 | g) + (1 | h)", data, family=family).fit()
    exact, screened = fit.influence("g").sort_index(), fit.influence("g", refits=8).sort_index()
    assert screened.refitted.sum() == 8
    assert screened.refitted[[exact.cooks_distance.idxmax(), exact["sd_g[Intercept]"].idxmin()]].all()
    for name in "beta[Intercept]", "beta[x]":
        assert (screened[name] - exact[name]).std() < 0.2 * exact[name].std()


def test_fixed_effects_that_only_one_group_has():
    data = table().assign(own=lambda rows: (rows.g == 3) * rows.x)
    fit = hb.MixedModel("y ~ x + own + (1 | g)", data).fit()
    changes = fit.influence()
    assert changes.index[changes["beta[own]"].isna()].tolist() == [3] == changes.index[:1].tolist()
    assert changes["beta[x]"].notna().all()
    assert (fit.cross_validate(folds=12).predicted.isna() == (data.g == 3)).all()


def test_errors():
    fit = hb.MixedModel("y ~ x + (1 | g) + (1 | h)", table(), variance_by="f").fit()
    with pytest.raises(ValueError, match="one of g, h"):
        fit.influence()
    with pytest.raises(ValueError, match=r"data\['time'\]"):
        fit.cross_validate("time")
    with pytest.raises(ValueError, match="without fold 0: no row is left with high"):
        fit.cross_validate("f")
    with pytest.warns(hb.ConvergenceWarning, match="could not be fitted without high"):
        assert fit.influence("f").cooks_distance.isna().all()


def weighted_counts():
    rng = np.random.default_rng(0)
    columns = {"g": np.arange(60) % 6, "x": rng.normal(size=60), "k": rng.poisson(2, 60), "w": rng.integers(1, 5, 60)}
    return pd.DataFrame(columns)


def test_cross_validation_counts_rows_by_their_weights():
    data = weighted_counts()
    copies = data.loc[data.index.repeat(data.w)]
    weighted = hb.MixedModel("k ~ x + (1 | g)", data, family="poisson", weights="w").fit().cross_validate()
    repeated = hb.MixedModel("k ~ x + (1 | g)", copies, family="poisson").fit().cross_validate()
    np.testing.assert_allclose(weighted.log_density, repeated.log_density.groupby(level=0).sum(), rtol=1e-4)
    assert weighted.notes[:3] == repeated.notes[:3]


@pytest.mark.parametrize("option", ["sampling_weights", "weights"])
def test_sampling_weights_count_in_cross_validation_and_precisions_do_not(option):
    data = weighted_counts().assign(w=lambda d: d.w / 2)
    table = hb.MixedModel("k ~ x", data, sampling_clusters="g", **{option: "w"}).fit().cross_validate(data.g)
    squares = np.average((data.k - table.predicted) ** 2, weights=data.w if option == "sampling_weights" else None)
    np.testing.assert_allclose(table.observed, data.k)
    assert f"{np.sqrt(squares):.3f}" in table.notes[1]


def test_rows_without_trials_change_no_check():
    data = weighted_counts().assign(n=lambda d: (d.k + d.w) * (d.index % 4 > 0), k=lambda d: d.k * (d.n > 0))
    whole, seen = (hb.MixedModel("cbind(k, n - k) ~ x", d, family="binomial").fit() for d in (data, data[data.n > 0]))
    np.testing.assert_allclose(whole.check_counts(rng=1).observed, seen.check_counts(rng=1).observed, rtol=1e-5)
    assert whole.cross_validate(data.g).notes == seen.cross_validate(data.g[data.n > 0]).notes


def test_refits_on_threads_give_the_same(monkeypatch):
    fit = hb.MixedModel("Reaction ~ Days + (Days | Subject)", hb.datasets.sleepstudy()).fit()
    alone = fit.influence(), fit.cross_validate(rng=1)
    monkeypatch.setattr("hbcore.mixed.inference.deletion._MANY_ROWS", 0)
    assert fit.influence().equals(alone[0])
    assert fit.cross_validate(rng=1).equals(alone[1])
