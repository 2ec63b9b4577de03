"""Expected figures are from lmerTest 3.1.3, pbkrtest and emmeans 1.8.4, by the R call named in each test."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import hbcore as hb
from hbcore.mixed.inference import kenward_roger
from hbcore.mixed.inference.multiplicity import all_pairs, studentised_quantile, studentised_tail
from tests.oracles.lme4 import CASES, load
from tests.oracles.mixed import DenseModel, random_table

CAKE = "angle ~ recipe * factor(temp) + (1 | recipe:replicate)"


def cakes():
    row = np.arange(1, 271)
    return load("lme4.cake")[(row % 7 != 0) & (row % 11 != 3)]


@pytest.fixture(scope="module")
def cake():
    return hb.MixedModel(CAKE, cakes()).fit()


@pytest.mark.parametrize(
    ("kind", "df", "denominators", "F"),
    [
        (2, "satterthwaite", [41.813932, 152.574604, 152.591443], [0.31882142, 17.73210091, 0.79070856]),
        (2, "kenward_roger", [41.851546, 152.611308, 152.627901], [0.31881699, 17.72123362, 0.79033678]),
        (3, "satterthwaite", [41.832276, 152.612330, 152.591443], [0.31793085, 17.79597501, 0.79070856]),
        (3, "Kenward-Roger", [41.86996, 152.64891, 152.62790], [0.31792623, 17.78437592, 0.79033678]),
    ],
)
def test_anova(cake, kind, df, denominators, F):
    """anova(fit, type, ddf)"""
    for fit in (cake, hb.MixedModel(CAKE, cakes(), contrasts={"recipe": "helmert", "temp": "poly"}).fit()):
        table = fit.anova(df, type=kind)
        assert table.num_df.tolist() == [2, 5, 10]
        assert_allclose(table.df, denominators, rtol=1e-3)
        assert_allclose(table.F, F, rtol=1e-5)
        assert_allclose(table.p, stats.f.sf(table.F, table.num_df, table.df))


def test_kenward_roger_with_slopes():
    """summary(fit, ddf = "Kenward-Roger")"""
    data = hb.datasets.sleepstudy()
    data = data[(np.arange(1, 181) % 7 != 0) & ~(data.Subject.isin([308, 309, 310]) & (data.Days > 3))]
    table = hb.MixedModel(CASES["sleepstudy"].formula, data).fit().tests("kenward_roger")
    assert_allclose(table[["se", "df"]], [[6.6955589, 16.839948], [1.5826363, 14.796005]], rtol=1e-4)


@pytest.mark.parametrize(("name", "df"), [("sleepstudy", 17), ("pastes", 9)])
def test_balanced_designs_have_their_classical_degrees_of_freedom(name, df):
    fit = hb.MixedModel(CASES[name].formula, load(CASES[name].data)).fit()
    for method in ("satterthwaite", "kenward_roger"):
        assert_allclose(fit.tests(method).df, df, rtol=1e-4)


@pytest.mark.parametrize("known", [False, True])
def test_kenward_roger_matches_its_dense_definition(known):
    table, formula = random_table(np.random.default_rng(2), n=90, levels=(12, 6, 3)), "y ~ x + f + (x | a) + (1 | b)"
    options, weights = ({"known_se": "w"}, table.w**-2) if known else ({"weights": "w"}, table.w)
    fit, dense = hb.MixedModel(formula, table, **options).fit(), DenseModel(formula, table, weights)
    zero = {"a": np.zeros((2, 2)), "b": [[0]]}
    units = [{"a": E} for E in ([[1, 0], [0, 0]], [[0, 1], [1, 0]], [[0, 0], [0, 1]])] + [{"b": [[1]]}]
    slopes = [dense.marginal_covariance(zero | unit, 0) for unit in units] + [np.diag(1 / weights)] * (not known)
    inverse, X, plain = np.linalg.inv(dense.marginal_covariance(fit.cov, fit.sigma)), dense.X, fit.vcov.to_numpy()
    B = inverse @ X
    P = inverse - B @ plain @ B.T
    W = np.linalg.inv([[np.trace(P @ a @ P @ b) / 2 for a in slopes] for b in slopes])
    middle = sum(W[i, j] * B.T @ a @ P @ b @ B for i, a in enumerate(slopes) for j, b in enumerate(slopes))
    assert_allclose(fit.tests("kenward_roger").se ** 2, np.diag(plain + 2 * plain @ middle @ plain))


def test_marginal_means(cake):
    """emmeans(fit, "recipe", lmer.df = "satterthwaite"), and pairs() of it"""
    means = cake.marginal_means("recipe")
    assert_allclose(means.table.loc["A"], [33.165483, 1.8300834, 41.66, 29.471344, 36.859623], rtol=2e-4)
    want = [2.01778447, 2.5904023, 41.810766, 0.77894637, 0.71788725, -4.2766180, 8.3121870]
    assert_allclose(means.pairs().loc["A - C"], want, rtol=1e-4)
    plain = means.pairs("none").p
    assert_allclose(means.pairs("bonferroni").p, np.minimum(3 * plain, 1))
    assert "31.15" in str(means)


def test_marginal_means_average_predictions_over_the_grid():
    table = random_table(np.random.default_rng(0)).assign(count=lambda t: np.exp(t.y / 3).round())
    fit = hb.MixedModel(
        "count ~ poly(x, 2) * f + factor(c) * z + offset(log(w)) + (1 | a)", table, family="poisson"
    ).fit()
    means = fit.marginal_means(["f", "z"], at={"z": [2, 4], "w": 1}).table
    grid = pd.DataFrame({"c": range(5), "x": table.x.mean(), "z": 4, "f": "q", "w": 1})
    assert means.loc[("q", 4), "mean"] == pytest.approx(stats.gmean(fit.predict(grid, groups=False)))
    with pytest.raises(ValueError, match="too many values"):
        fit.marginal_means("x")
    with pytest.raises(ValueError, match="'a' is not a fixed predictor"):
        fit.marginal_means("a")


def test_an_empty_cell_is_not_estimated():
    data = cakes()
    with pytest.warns(UserWarning, match="collinear"):
        fit = hb.MixedModel(CAKE, data[(data.recipe != "B") | (data.temp != 185)]).fit()
    assert fit.marginal_means("recipe").table.estimate.isna().tolist() == [False, True, False]
    assert fit.anova(type=2).num_df.tolist() == [2, 5, 9]
    with pytest.raises(ValueError, match="use type=2"):
        fit.anova()


def test_contrasts(cake):
    b, c = "recipe[T.B]", "recipe[T.C]"
    rows = {"B": {b: 1}, "C": {c: 1}, "difference": {b: 1, c: -1}}
    table = cake.contrast(rows, "kenward_roger")
    assert_allclose(table.loc["B", ["estimate", "se", "df"]], [-2.0870405, 3.1345500, 84.296675], rtol=1e-5)
    assert table.estimate["difference"] == pytest.approx(cake.contrast({b: 1, c: -1}).estimate.item())
    joint, beta = cake.contrast(rows, joint=True), cake.fixed[[b, c]]
    assert joint.num_df.item() == 2
    assert joint.F.item() == pytest.approx(beta @ np.linalg.solve(cake.vcov.loc[[b, c], [b, c]], beta) / 2)
    with pytest.raises(ValueError, match="did you mean"):
        cake.contrast({"recipe[B]": 1})
    with pytest.raises(ValueError, match="one for each"):
        cake.contrast([1, -1])


def range_tail(q, m, df):
    return studentised_tail(all_pairs(m), q / np.sqrt(2), df)


def range_quantile(tail, m, df):
    return np.sqrt(2) * studentised_quantile(all_pairs(m), m * (m - 1) // 2, tail, df)


@pytest.mark.parametrize("m", [2, 3, 10, 100])
def test_the_studentised_range_matches_scipy(m):
    q, df = np.array([0.5, 3, 5, 8, 30]), np.array([1, 4.5, 30, 500, 2])
    assert_allclose(range_tail(q, m, df), stats.studentized_range.sf(q, m, df), rtol=2e-4)
    assert_allclose(range_tail(range_quantile(0.05, m, df), m, df), 0.05, rtol=1e-4)
    many = np.r_[np.geomspace(1, 1e4, 40), np.inf, np.nan]
    assert_allclose(range_tail(range_quantile(0.05, m, many), m, many), [*[0.05] * 41, np.nan], rtol=1e-4)
    far = range_tail(np.array([12.0]), 2, np.array([np.inf]))
    assert far == pytest.approx(2 * special.ndtr(-12 / np.sqrt(2)), rel=1e-4, abs=0)


def test_kenward_roger_is_refused_where_it_does_not_apply():
    with pytest.raises(ValueError, match="REML"):
        hb.MixedModel(CAKE, cakes()).fit("ml").tests("kenward_roger")


@pytest.mark.parametrize("formula", ["y ~ x + z + (x | g) + (1 | h)", "noise ~ x + z + (x | g) + (1 | h)"])
def test_kenward_roger_from_differences_is_that_from_solves(formula, monkeypatch):
    rng = np.random.default_rng(1)
    g, h, (x, noise), u = rng.integers(300, size=1500), rng.integers(6, size=1500), *rng.normal(size=(2, 2, 1500))
    data = {"g": g, "h": h, "x": x, "z": h % 2, "noise": noise, "y": noise + u[0, g] + x * u[1, g] + u[0, -h]}
    found = hb.MixedModel(formula, data).fit().tests("kenward_roger")
    monkeypatch.setattr(kenward_roger, "_FEW_EFFECTS", 10**9)
    exact = hb.MixedModel(formula, data).fit().tests("kenward_roger")
    assert not found.equals(exact)
    np.testing.assert_allclose(found[["se", "df"]], exact[["se", "df"]], rtol=1e-5)
