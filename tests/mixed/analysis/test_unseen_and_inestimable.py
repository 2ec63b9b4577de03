"""The mean over a new level's effect, against quadrature; and NaN for what the data do not determine."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, special

import hbcore as hb
from hbcore.families.links import LINKS, _logit_normal_mean

pytestmark = pytest.mark.filterwarnings("ignore::hbcore.ConvergenceWarning", "ignore:Dropped as collinear")

NEW = pd.DataFrame({"x": [1.0, -2, 0.5], "g": [-1, -1, 0], "h": [-1, 0, -1]})
INVERSES = {"log": np.exp, "logit": special.expit, "probit": special.ndtr}


def linked(link, formula="y ~ x + (x | g) + (1 | h)", scale=1.0, **options):
    generator, row = np.random.default_rng(0), np.arange(600)
    table = {"x": generator.normal(size=600), "g": row % 60, "h": row // 30}
    a, b, c = scale * generator.normal(size=(3, 60))
    mean = INVERSES[link](0.5 + 0.7 * a[table["g"]] + (0.3 + 0.4 * b[table["g"]]) * table["x"] + 0.5 * c[table["h"]])
    table["y"] = generator.poisson(mean) if link == "log" else generator.random(600) < mean
    return hb.MixedModel(formula, table, family="poisson" if link == "log" else "binomial", link=link, **options)


def averaged(link, centre, variance):
    nodes, weights = np.polynomial.hermite_e.hermegauss(80)
    return INVERSES[link](centre[..., None] + np.sqrt(variance)[..., None] * nodes) @ weights / weights.sum()


@pytest.mark.parametrize("link", INVERSES)
def test_an_unseen_level_gets_the_mean_over_its_effects(link):
    model, z = linked(link), np.c_[np.ones(3), NEW.x]
    fit, post = model.fit(), model.sample(100, chains=2, rng=1)
    of_g, of_h = (z @ fit.cov["g"].to_numpy() * z).sum(axis=1), fit.cov["h"].iloc[0, 0]
    want = averaged(link, fit.predict(NEW, scale="link"), of_g * (NEW.g < 0).values + of_h * (NEW.h < 0).values)
    assert_allclose(fit.predict(NEW), want, rtol=1e-6)
    assert_allclose(fit.predict(NEW[["x"]], groups="new"), averaged(link, z @ fit.fixed, of_g + of_h), rtol=1e-6)
    assert_allclose(fit.predict(NEW, groups=False), INVERSES[link](z @ fit.fixed))
    assert_allclose(fit.simulate(20_000, NEW, groups=True, rng=1).mean(axis=0), want, rtol=0.05)

    sds = post["sd_g"][..., None, :] * z
    variances = (sds @ post["corr_g"] * sds).sum(axis=-1) + post["sd_h"] ** 2
    want = averaged(link, post["beta"] @ z.T, variances).mean(axis=(0, 1))
    assert_allclose(post.predict(NEW, groups="new"), want, rtol=1e-6)
    for result in fit, post:
        for options in {}, {"groups": "new"}:
            for kind in "mean", "observation":
                found = result.predict_interval(NEW, kind=kind, rng=1, **options).estimate
                assert_allclose(found, result.predict(NEW, **options))


@pytest.mark.parametrize("sd", [0, 0.1, 1, 4, 30])
def test_the_logit_normal_mean_has_a_small_relative_error(sd):
    for centre in -60, -12, -3, 0.2, 8:

        def weighted(z, centre=centre):
            return special.expit(centre + sd * z) * np.exp(-z * z / 2) / np.sqrt(2 * np.pi)

        want = integrate.quad(weighted, -12, 16, points=np.arange(-4, 6), epsabs=0, limit=200)[0]
        assert _logit_normal_mean(np.array([centre]), np.array([sd**2])) == pytest.approx(want, rel=1e-5, abs=0)


@pytest.mark.parametrize("link", ["logit", "cloglog"])
def test_many_rows_with_one_variance_have_the_means_of_each_alone(link):
    centres = np.random.default_rng(0).uniform(-12, 8, (3, 2500)) - [[0], [30], [0]]
    variances = np.array([[0.0], [1], [9]]).repeat(2500, axis=1)
    each = [LINKS[link].normal_mean(*pair) for pair in zip(centres, variances, strict=True)]
    assert LINKS[link].normal_mean(centres, variances) == pytest.approx(np.array(each), rel=1e-8, abs=0)


@pytest.mark.parametrize(
    ("link", "name"), [("log", "laplace"), ("log", "nig"), ("logit", "student_t"), ("logit", "nig")]
)
def test_heavy_tailed_effects(link, name):
    priors = {"shape_g": hb.Gamma(50, 10), "skew_g": hb.Normal(0.5, 0.1)} if name == "nig" else None
    model = linked(link, "y ~ x + (1 | g)", 0.5 if link == "log" else 2, effects={"g": name}, priors=priors)
    post, new = model.sample(500, chains=2, rng=1), pd.DataFrame({"x": 1.0, "g": -1 - np.arange(300)})
    want = INVERSES[link](post.overall_effects(new, rng=2)).mean()
    assert post.predict(new[:1]).item() == pytest.approx(want, rel=0.006)


def test_student_effects_have_no_mean_through_the_log_link():
    post = linked("log", "y ~ x + (1 | g)", effects={"g": "student_t"}).sample(50, chains=2, rng=1)
    with pytest.warns(UserWarning, match="infinite"):
        assert np.isinf(post.predict(NEW)).tolist() == [True, True, False]


def cells(empty=("q", "v"), unit=1.0):
    generator = np.random.default_rng(1)
    table = pd.DataFrame([(a, b) for a in "pq" for b in "uvw" if (a, b) != empty] * 24, columns=["a", "b"])
    x, y, other = generator.normal(size=(3, 120))
    return table.assign(g=np.arange(120) % 8, x=unit * x, twice=2 * unit * x, y=y, other=other)


GRID = pd.DataFrame([(a, b, 0) for a in "pq" for b in "uvw"], columns=["a", "b", "g"])


@pytest.mark.parametrize("coding", ["treatment", "sum", "helmert"])
@pytest.mark.parametrize("place", [0, 4])
def test_an_empty_cell_is_nan_whatever_the_coding(coding, place):
    table, empty = cells(tuple(GRID.iloc[place, :2])), np.arange(6) == place
    model = hb.MixedModel("y ~ a * b + (1 | g)", table, contrasts={"a": coding, "b": coding})
    fit, post = model.fit(), model.sample(50, chains=2, rng=1)
    by_cell = hb.MixedModel("y ~ cell + (1 | g)", table.assign(cell=table.a + table.b)).fit()
    assert_allclose(fit.predict(GRID)[~empty], by_cell.predict(GRID[~empty].assign(cell=GRID.a + GRID.b)), atol=1e-6)
    for result in fit, post:
        means = result.marginal_means(["a", "b"])
        found = [result.predict(GRID), *result.simulate(2, GRID), *result.predict_interval(GRID).to_numpy().T]
        assert_array_equal(np.isnan([*found, means.table.iloc[:, 0]]), [empty] * 8)
        assert_array_equal(means.pairs(within="b").iloc[:, 0].isna(), np.arange(3) == place % 3)
        assert not np.isnan(result.predict(table)).any()
    assert_array_equal(np.isnan(post.overall_effects(GRID)[0, 0]), empty)
    assert np.isnan(fit.contrast({fit.dropped[0]: 1}).estimate.item())
    assert np.isnan(fit.contrast({fit.fixed.index[1]: 1}, joint=True).p.item()) == (coding != "treatment" or not place)


@pytest.mark.parametrize("unit", [1e-9, 1, 1e9])
@pytest.mark.parametrize("kind", ["plain", "chunks", "shrunk"])
def test_a_row_that_breaks_a_collinearity_is_nan(kind, unit):
    table, new = cells(unit=unit), {"x": [unit, unit], "twice": [2 * unit, 2.001 * unit], "other": [0, 1], "g": [0, 0]}
    priors = {"beta": {"other": hb.Lasso()}} if kind == "shrunk" else None
    model = hb.MixedModel(
        "y ~ x + twice + other + (1 | g)", iter([table]) if kind == "chunks" else table, priors=priors
    )
    result = model.sample(20, chains=1, rng=1) if priors else model.fit()
    assert np.isnan(result.predict(new)).tolist() == [False, True]


def test_contrasts_and_differences_of_collinear_columns():
    fit = hb.MixedModel("y ~ a + x + twice + (1 | g)", cells()).fit()
    found = fit.contrast({"alone": {"x": 1}, "small": {"x": 1e-9}, "along": {"x": 1, "twice": 2}}).estimate
    assert_allclose(found, [np.nan, np.nan, fit.fixed["x"]])
    means = fit.marginal_means("a", at={"x": 1, "twice": 0})
    assert means.table.estimate.isna().all()
    assert means.pairs().estimate.item() == pytest.approx(-fit.fixed["a[T.q]"])


def test_a_cell_that_one_trait_lacks():
    table = cells()
    table.loc[table.b == "w", "other"] = np.nan
    fit = hb.MixedModel("cbind(y, other) ~ b + (1 | g)", table).fit()
    assert_array_equal(np.isnan(fit.predict(GRID)), np.c_[np.zeros(6), GRID.b == "w"])
    assert_array_equal(fit.predict_interval(GRID)["upper"].isna(), np.isnan(fit.predict(GRID)))
