"""What a posterior says of rows, where heavy tails or shrinkage meet traits, residual structures or a pedigree."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

import hbcore as hb
from tests.mixed.test_moves import ANIMAL, HALF, IDS, PEDIGREE, TIME, WEIGHTS, M, N, X, inherit
from tests.oracles.calibration import assert_means

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
QUICK = {"warmup": 40, "chains": 1, "rng": 0}


def table():
    generator = np.random.default_rng(2)
    y, w = (generator.standard_t(3, (N, 2)) + generator.normal(size=(M, 2))[ANIMAL]).T
    columns = {"g": np.take(IDS, ANIMAL), "time": TIME, "half": HALF, "weight": WEIGHTS}
    return pd.DataFrame({"y": y + X[:, 0], "w": 100 * (w + y / 2), "a": X[:, 0], "b": X[:, 1]} | columns)


def test_a_row_with_missing_traits_is_multivariate_t():
    data = table()
    data.loc[::5, "w"] = np.nan
    model = hb.MixedModel("cbind(y, w) ~ a + (1 | g)", data, family="student_t", variance_by="half", weights="weight")
    post = model.sample(3, **QUICK)
    errors, sds = data[["y", "w"]].to_numpy() - post.overall_effects()[0, -1], post["sigma"][0, -1]
    scales = sds[..., None] * post["corr_residual"][0, -1] * sds[:, None]
    exact = [
        stats.multivariate_t(shape=scale[np.ix_(seen, seen)] / weight, df=post["df"][0, -1]).logpdf(error[seen])
        for error, seen, scale, weight in zip(errors, ~np.isnan(errors), scales[HALF], WEIGHTS, strict=True)
    ]
    assert_allclose(post.log_likelihood()[0, -1], exact, 1e-9)
    assert np.argmin(post.row_weights) in np.argsort(exact)[:4]


@pytest.mark.parametrize(("family", "df"), [("student_t", 1.2), ("student_t", 6), ("student_t", 80), ("laplace", None)])
@pytest.mark.parametrize("phi", [-0.9, 0.02, 0.6])
def test_a_row_of_a_series_is_given_its_neighbours(family, df, phi):
    data = table()
    data.loc[1, "y"] = 40.0
    model = hb.MixedModel("y ~ a", data, family=family, ar1=("time", "g"))
    post = model.sample(2, given={"phi": phi, "sigma": 1.5} | ({"df": df} if df else {}), **QUICK)
    errors, rho = (data["y"].to_numpy() - post.overall_effects()[0, -1])[:4], np.r_[0, phi ** np.diff(TIME[:4])]
    innovation = stats.t(df) if df else stats.laplace(scale=0.5**0.5)

    def joint(values, row):
        series = np.tile(errors, (len(values), 1))
        series[:, row] = values
        return innovation.logpdf((series - rho * np.roll(series, 1, axis=1)) / (1.5 * np.sqrt(1 - rho**2))).sum(axis=1)

    for row in range(4):
        grid = 30 * np.sinh(np.linspace(-11, 11, 20_001))
        total = integrate.trapezoid(np.exp(joint(grid, row) - joint(errors[[row]], row)), grid)
        assert_allclose(post.log_likelihood()[0, -1, row], -np.log(total), atol=2e-3)


@pytest.mark.parametrize("family", ["student_t", "laplace"])
def test_two_traits_given_their_neighbours_have_a_density(family):
    """The sum of two items has mass one, and the right mean square."""
    model = hb.MixedModel("cbind(y, w) ~ a", table(), family=family, ar1=("time", "g"))
    squares, df = np.exp(np.linspace(-25, 12, 2000))[None], [np.array([[8.0]])] * (family == "student_t")
    density = np.pi * squares * np.exp(model._engine.tails[0].log_of_sum(df, squares, np.array(0.3), np.array(0.5)))
    moments = [integrate.trapezoid(density * power, np.log(squares)).item() for power in (1, squares)]
    assert_allclose(moments, [1, 2 * 0.8 * (8 / 6 if df else 1)], 1e-4)


def test_simulated_innovations_share_a_scale_across_traits():
    model = hb.MixedModel("cbind(y, w) ~ a", table(), family="student_t", ar1=("time", "g"))
    post = model.sample(200, given={"df": 3, "phi": 0.7}, **QUICK)
    errors = (post.simulate(200, rng=1) - post.overall_effects()[0]) / post["sigma"][0, :, None]
    rho = np.where(TIME, 0.7 ** np.abs(TIME - np.roll(TIME, 1)), 0)[:, None]
    innovations = (errors - rho * np.roll(errors, 1, axis=1)) / np.sqrt(1 - rho**2)
    squares = (innovations @ np.linalg.inv(post["corr_residual"][0]) * innovations).sum(axis=-1)
    assert stats.kstest(squares.ravel() / 2, stats.f(2, 3).cdf).pvalue > 1e-4


def test_new_breeding_values_have_heavy_tailed_mendelian_terms():
    data = table().assign(se=1e-6)[::4]
    model = hb.MixedModel("y ~ (1 | g)", data, known_se="se", relations={"g": PEDIGREE}, effects={"g": "student_t"})
    post = model.sample(500, given={"df_g": 2.5}, **QUICK)
    values = (post.simulate(500, groups="new", rng=1) - post["beta"][0]) / post["sd_g"][0]
    terms = np.linalg.solve(inherit(np.eye(M)), values.T)
    assert stats.kstest(terms.ravel(), stats.t(2.5).cdf).pvalue > 1e-4
    with pytest.raises(ValueError, match=r"use sample\(\)"):
        model.fit()
    with pytest.raises(ValueError, match="give a pedigree"):
        hb.MixedModel("y ~ (1 | g)", table(), relations={"g": PEDIGREE.relationship()}, effects={"g": "laplace"})


@pytest.mark.parametrize("response", ["y", pytest.param("cbind(y, w)", marks=pytest.mark.slow)])
def test_leave_one_out_is_that_of_a_refit(response):
    data = table().assign(w=lambda x: x.w / 100)[::2].reset_index(drop=True)
    data.loc[6, "y"] += 4
    t = response.count(",") + 1
    given = {"df": 6, "df_g": 4, "var_g": np.eye(t) * 2, "sigma": [1, 1] if t > 1 else 1}
    given |= {"corr_residual": np.eye(t)} if t > 1 else {}
    options = {"family": "student_t", "effects": {"g": "student_t"}, "relations": {"g": PEDIGREE}}

    def sample(rows):
        model = hb.MixedModel(f"{response} ~ (1 | g)", rows, priors={"beta": hb.Normal(0, 2)}, **options)
        return model.sample(2000, given=given, **QUICK)

    post, refit = sample(data), sample(data.drop(6))
    found = post.log_likelihood()
    assert 6 in post._steady_for_loo(found)
    errors = data.loc[6, ["y", "w"][:t]].to_numpy(float) - refit.overall_effects(data[6:7]).reshape(-1, t)
    exact = special.logsumexp(stats.multivariate_t(shape=np.eye(t), df=6).logpdf(errors), b=1 / 2000)
    assert_allclose(-special.logsumexp(-found[0, :, 6], b=1 / 2000), exact, atol=0.3)


def test_each_trait_has_its_own_shrinkage_in_its_own_units():
    data, priors = table().assign(again=lambda x: 2 * x.time), {"beta": {("a", "b"): hb.Horseshoe()}}
    data.loc[::5, "w"] = np.nan
    formula = "cbind(y, w) ~ time + a + again + b + (1 | g)"
    post = hb.MixedModel(formula, data, priors=priors).sample(20, **QUICK)
    scaled = hb.MixedModel(formula, data.assign(w=data.w * 1024), priors=priors).sample(20, **QUICK)
    assert_allclose(scaled["scale_beta"], post["scale_beta"] * [1, 1024], 1e-3)
    assert {"scale_beta[w:a, b]", "beta[y:b]", "beta[w:time]"} <= set(post.summary().index)
    columns = data.assign(one=1)[["one", "time", "a", "b"]].to_numpy()
    assert_allclose(post.predict(data), columns @ post.mean("beta").reshape(2, 4).T + post.mean("u_g")[ANIMAL])
    assert np.isnan(post.predict(data.assign(again=data.again + 1))).all()


def test_priors_of_one_trait_beside_shrinkage():
    def model(beta):
        return hb.MixedModel("cbind(y, w) ~ a + b", table(), priors={"beta": beta})

    post = model({"a": hb.Lasso(), "w:b": hb.Normal(7, 1e-4)}).sample(20, **QUICK)
    assert_allclose(post["beta"][..., -1], 7, 1e-3)
    with pytest.raises(ValueError, match="shrunk in every trait"):
        model({"a": hb.Lasso(), "w:a": hb.Normal(0, 1)})
    with pytest.raises(ValueError, match="in every trait"):
        model({"w:a": hb.Lasso()})


def test_ties_and_gross_outliers_leave_the_scales_of_groups_sensible():
    data = table()
    data.loc[:15, "y"], data.loc[30, "y"] = 0.0, 1e12
    post = hb.MixedModel("y ~ 1", data, family="student_t", variance_by="half").sample(300, **QUICK)
    assert "taken as rounded" in str(post)
    assert (post["sigma"] > 1e-2).all()
    assert (post["sigma"] < 20).all()
    assert post.row_weights[30] < 1e-15


def test_successes_and_failures_are_not_traits():
    data = table().assign(hits=np.arange(N) % 4, misses=3 - np.arange(N) % 4)
    single = data.loc[data.index.repeat(3)].assign(hit=(np.tile(np.arange(3), N) < data.hits.to_numpy().repeat(3)) * 1)
    options = {"family": "binomial", "priors": {"beta": {"Intercept": hb.Normal(0, 1), ".": hb.Lasso(scale=0.3)}}}
    grouped = hb.MixedModel("cbind(hits, misses) ~ a + b", data, **options).sample(**QUICK)
    apart = hb.MixedModel("hit ~ a + b", single, **options).sample(**QUICK)
    assert_means(grouped, {"beta": apart.mean("beta")}, exact_error={"beta": hb.diagnose(apart["beta"]).mcse})


def test_shrinkage_of_the_mean_beside_further_predictors():
    data = table().assign(count=np.arange(N) % 5 * (np.arange(N) % 3), kind=np.take(["p", "q"], HALF))
    options = {"family": "negative_binomial", "zero_inflation": "~ time", "dispersion": "~ half"}
    formula, priors = "count ~ a + kind + b + (1 | g)", {"beta": {("a", "b"): hb.Horseshoe()}}
    post = hb.MixedModel(formula, data, priors=priors, effects={"g": "laplace"}, **options).sample(50, **QUICK)
    beta, columns = post["beta"][0], data.assign(one=1)
    mean = np.exp(beta[:, :4] @ columns[["one", "a", "half", "b"]].T.to_numpy() + post["u_g"][0][:, ANIMAL, 0])
    zeros = special.expit(beta[:, 6:] @ columns[["one", "time"]].T.to_numpy())
    assert_allclose(post.predict(data), (mean * (1 - zeros)).mean(axis=0))
    assert np.isfinite(post.log_likelihood()).all()
    assert len(post.marginal_means("kind").table) == 2
    with pytest.raises(ValueError, match="must be Gaussian"):
        hb.MixedModel(formula, data, effects={"g": "laplace"}, **options | {"dispersion": "~ (1 | g)"})
    with pytest.raises(ValueError, match="a column of the mean"):
        hb.MixedModel(formula, data, priors={"beta": {"dispersion~half": hb.Lasso()}}, **options)
