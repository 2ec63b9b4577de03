"""Intervals, simulation and residuals, against dense algebra, scipy.stats and statsmodels."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, special, stats

import hbcore as hb
from tests.oracles.lme4 import load
from tests.oracles.mixed import FORMULAS, DenseModel, random_table

SLEEP = "Reaction ~ Days + (Days | Subject)"
HERDS = "cbind(incidence, size - incidence) ~ factor(period) + (1 | herd)"


def dense_errors(X, Z, G, weights):
    """Var(x beta + z u - its estimate) for each row, with G possibly singular."""
    values, vectors = np.linalg.eigh(G)
    A = np.hstack([Z @ vectors * np.sqrt(np.abs(values)), X])
    C = A.T * weights @ A + np.diag(np.arange(A.shape[1]) < len(G))
    return (A @ np.linalg.inv(C) * A).sum(axis=1)


def stacked(dense, cov):
    return dense.X, np.hstack(list(dense.Z.values())), linalg.block_diag(*dense.effects_covariance(cov).values())


@pytest.fixture(scope="module")
def sleep():
    model = hb.MixedModel(SLEEP, hb.datasets.sleepstudy())
    return model.fit(), model.sample(rng=1)


@pytest.mark.parametrize("formula", FORMULAS)
def test_errors_match_dense_algebra(formula):
    table = random_table(np.random.default_rng(3))
    fit = hb.MixedModel(formula, table, weights="w").fit()
    want = dense_errors(*stacked(DenseModel(formula, table), fit.cov), table.w.to_numpy() / fit.sigma**2)
    found = fit.predict_interval()
    assert_allclose(found.estimate, fit.predict())
    assert_allclose(found.se**2, want, rtol=1e-6, atol=1e-12)
    few = fit.predict_interval(table[:7], kind="observation", weights="w")
    assert_allclose(few.se**2, (want + fit.sigma**2 / table.w)[:7], rtol=1e-6)


def test_an_unseen_group_gets_the_population_mean_and_a_wider_interval(sleep):
    new = pd.DataFrame({"Days": [5, 5, np.nan], "Subject": [308, 999, 308]}, index=list("abc"))
    for result in sleep:
        found, population = result.predict_interval(new, rng=1), result.predict_interval(new[["Days"]], groups=False)
        assert list(found.index) == list("abc")
        assert found.loc["c"].isna().all()
        assert found.estimate.b == pytest.approx(population.estimate.b)
        assert found.se.b > 3 * max(found.se.a, population.se.b)
    fit, post = sleep
    x = np.array([1, 5])
    assert fit.predict_interval(new).se.b ** 2 == pytest.approx(x @ (fit.vcov + fit.cov["Subject"]) @ x)
    assert_allclose(fit.predict_interval(new, groups="new").loc["a"], fit.predict_interval(new).loc["b"])
    contrast = fit.contrast([x])[["lower", "upper"]]
    assert_allclose(fit.predict_interval(new[:1], groups=False)[["lower", "upper"]], contrast, rtol=1e-6)
    draws = post.overall_effects(new[:2], rng=2).reshape(-1, 2)
    found = post.predict_interval(new[:2], kind="observation", rng=3)
    assert_allclose(found.se**2, draws.var(axis=0) + np.mean(post["sigma"] ** 2), rtol=0.15)


def test_a_linear_model_has_the_textbook_interval():
    from statsmodels.formula.api import ols

    data = hb.datasets.sleepstudy()[:12]
    want = ols("Reaction ~ Days", data).fit().get_prediction(data).conf_int(obs=True)
    found = hb.MixedModel("Reaction ~ Days", data).fit().predict_interval(kind="observation")
    assert_allclose(found[["lower", "upper"]], want, rtol=1e-5)


def test_known_errors():
    table = random_table(np.random.default_rng(1))
    fit = hb.MixedModel("y ~ x + (1 | a)", table, known_se="w").fit()
    want = dense_errors(*stacked(DenseModel("y ~ x + (1 | a)", table), fit.cov), table.w.to_numpy() ** -2)
    assert_allclose(fit.predict_interval(kind="observation").se ** 2, want + table.w**2, rtol=1e-6)
    assert_allclose(fit.predict_interval(table, kind="observation", known_se=2).se ** 2, want + 4, rtol=1e-6)
    assert_allclose(fit.residuals("pearson"), (table.y - fit.predict()) / table.w)
    with pytest.raises(ValueError, match="needs its known_se"):
        fit.simulate(1, table)
    with pytest.raises(ValueError, match="weights does not apply"):
        fit.simulate(1, table, weights=2)


@pytest.mark.parametrize("as_matrix", [False, True])
def test_related_levels(as_matrix):
    generator, m = np.random.default_rng(0), 40
    ids = [f"a{i}" for i in range(m)]
    parents, A = [(None, None)] * 8 + [(i % 4, 4 + i // 3) for i in range(m - 8)], np.eye(m)
    for i, (sire, dam) in list(enumerate(parents))[8:]:
        A[i, :i] = A[:i, i] = (A[sire, :i] + A[dam, :i]) / 2
        A[i, i] += A[sire, dam] / 2
    pedigree = hb.Pedigree(ids, *([None if p is None else ids[p] for p in each] for each in zip(*parents, strict=True)))
    codes = np.tile(np.arange(m), 2)
    table = pd.DataFrame({"id": np.array(ids)[codes], "y": generator.normal(size=2 * m)})
    table.loc[codes < 5, "y"] = np.nan
    relation = pd.DataFrame(A, ids, ids) if as_matrix else pedigree
    fit = hb.MixedModel("y ~ (1 | id)", table, relations={"id": relation}).fit(given={"sd_id": 2, "sigma": 1})
    want = dense_errors(np.ones((2 * m, 1)), np.eye(m)[codes], 4 * A, 1.0 * (codes >= 5))
    assert_allclose(fit.predict_interval(table).se ** 2, want, rtol=1e-6)
    assert_allclose(np.cov(fit.simulate(20000, table[:m], rng=1).T), 4 * A + np.eye(m), atol=0.3)


@pytest.mark.parametrize("family", ["binomial", "poisson", "negative_binomial"])
def test_glmm_families(family):
    generator = np.random.default_rng(2)
    table = random_table(generator)
    eta = 0.3 * table.x + generator.normal(size=25)[table.a] * 0.7
    table["y"] = generator.poisson(np.exp(eta) * generator.gamma(2, 0.5, len(eta)))
    table["y"] = table.y.clip(upper=1 if family == "binomial" else None)
    formula = "y ~ x + offset(z / 5) + (1 | a) + (1 | b)"
    model = hb.MixedModel(formula, table, family=family)
    fit, y = model.fit(), table.y.to_numpy()
    mean, alpha = fit.predict(), fit.family_parameters.get("dispersion", 0)

    def distribution(mean, alpha=alpha):
        if family == "negative_binomial":
            return stats.nbinom(1 / alpha, 1 / (1 + alpha * mean))
        return stats.bernoulli(mean) if family == "binomial" else stats.poisson(mean)

    inverse = special.expit if family == "binomial" else np.exp
    weights = distribution(mean).var() if family == "binomial" else mean * (1 + alpha * y) / (1 + alpha * mean) ** 2
    link = fit.predict_interval(scale="link")
    assert_allclose(link.estimate, fit.predict(scale="link"))
    assert_allclose(link.se**2, dense_errors(*stacked(DenseModel(formula, table), fit.cov), weights), rtol=1e-4)
    assert_allclose(fit.predict_interval().upper, inverse(link.upper))
    assert_allclose(fit.residuals("pearson"), (y - mean) / distribution(mean).std())
    deviance = 2 * (distribution(np.maximum(y, 1e-12)).logpmf(y) - distribution(mean).logpmf(y))
    assert_allclose(fit.residuals("deviance") ** 2, deviance, atol=1e-8)
    z = (fit.simulate(500, groups=True, rng=1) - mean) / distribution(mean).std()
    assert abs(z.mean()) < 0.015
    assert z.var() == pytest.approx(1, abs=0.04)

    new = fit.predict_interval(kind="observation", level=0.8, rng=1)
    means = inverse(link.estimate.to_numpy() + link.se.to_numpy() * stats.norm.ppf(np.arange(0.005, 1, 0.01))[:, None])
    assert (distribution(means).cdf(new.upper).mean(axis=0) > 0.88).all()
    assert (distribution(means).cdf(new.upper - 1).mean(axis=0) < 0.92).all()

    post = model.sample(400, chains=2, rng=1)
    alphas = post["dispersion"][..., None] if alpha else 0
    assert_allclose(post.log_likelihood(), distribution(inverse(post.overall_effects()), alphas).logpmf(y), rtol=1e-7)
    assert_allclose(post.predict_interval().estimate, post.predict())
    assert_allclose(post.predict(scale="link"), post.overall_effects().mean(axis=(0, 1)))


def test_trials():
    herds = load("lme4.cbpp")
    fit = hb.MixedModel(HERDS, herds, family="binomial", link="probit").fit()
    assert_allclose(fit.simulate(4000, groups=True, rng=1).mean(axis=0), fit.predict() * herds["size"], atol=0.15)
    assert_array_equal(fit.simulate(3, rng=1), fit.simulate(3, herds, trials="size", rng=1))
    assert_allclose(fit.residuals(), herds.incidence / herds["size"] - fit.predict())
    with pytest.raises(ValueError, match="needs its trials"):
        fit.predict_interval(herds, kind="observation")
    with pytest.raises(ValueError, match="whole numbers"):
        fit.simulate(trials=2.5)


def test_simulations_have_the_marginal_covariance_and_unseen_levels_share_effects(sleep):
    fit, data = sleep[0], hb.datasets.sleepstudy()
    V = DenseModel(SLEEP, data).marginal_covariance(fit.cov, fit.sigma)[:20, :20]
    unseen = data[:20].assign(Subject=[1] * 10 + [2] * 10)
    for draws in fit.simulate(10000, rng=1)[:, :20], fit.simulate(10000, unseen, groups=True, rng=1):
        assert np.abs((np.cov(draws.T) - V) / np.sqrt(np.outer(V.diagonal(), V.diagonal()))).max() < 0.06
        assert_allclose(draws.mean(axis=0), fit.predict(groups=False)[:20], atol=3)


def error_distribution(family, values, eta, scale):
    if family == "student_t":
        return stats.t(values["df"], eta, scale)
    if family == "laplace":
        return stats.laplace(eta, scale / 2**0.5)
    shape, skew, lam = values["shape"], values["skew"], values.get("lam", -0.5)
    delta = np.sqrt(shape * special.kv(lam, shape) / special.kv(lam + 1, shape))
    return stats.genhyperbolic(lam, np.hypot(shape, skew * delta), skew * delta, eta - scale * skew, scale * delta)


@pytest.mark.filterwarnings("ignore::hbcore.ConvergenceWarning")
@pytest.mark.parametrize("family", ["student_t", "laplace", "nig", "gh"])
def test_heavy_tails(family):
    generator = np.random.default_rng(1)
    table = random_table(generator)
    table["y"] += generator.exponential(size=200) ** 1.5 / np.sqrt(table.w)
    model, roots = hb.MixedModel("y ~ x + (1 | a)", table, family=family, weights="w"), np.sqrt(table.w.to_numpy())
    post = model.sample(10, chains=2, rng=1)
    values = {name: post[name][..., None] for name in ("df", "shape", "skew", "lam") if name in post}
    distribution = error_distribution(family, values, post.overall_effects(), post["sigma"][..., None] / roots)
    assert_allclose(post.log_likelihood(), distribution.logpdf(table.y), rtol=1e-7, atol=1e-9)
    draws = post.simulate(20, rng=1).reshape(2, 10, 200)
    assert (
        stats.ks_2samp(
            distribution.logpdf(draws).ravel(), distribution.logpdf(distribution.rvs(random_state=generator)).ravel()
        ).pvalue
        > 1e-3
    )

    fit = model.fit()
    unit = error_distribution(family, fit.family_parameters, 0, 1)
    errors = (fit.simulate(100, groups=True, rng=1) - fit.predict()) * roots / fit.sigma
    shares = np.array([0.02, 0.3, 0.7, 0.98])
    assert_allclose(unit.cdf(np.quantile(errors, shares)), shares, atol=0.012)
    z, grid = (table.y - fit.predict()) * roots / fit.sigma, np.linspace(-2, 2, 2001)
    mode = grid[unit.logpdf(grid).argmax()]
    want = np.sign(z - mode) * np.sqrt(np.abs(2 * (unit.logpdf(mode) - unit.logpdf(z))))
    assert_allclose(fit.residuals("deviance"), want, atol=0.01)

    mean, new = (fit.predict_interval(table[:1], **more) for more in ({}, {"kind": "observation", "weights": 0.05}))
    centres = mean.estimate[0] + mean.se[0] * stats.norm.ppf((np.arange(10) + 0.5) / 10)
    distribution = error_distribution(family, fit.family_parameters, centres, fit.sigma / 0.05**0.5)
    assert_allclose([distribution.cdf(new.lower[0]).mean(), distribution.sf(new.upper[0]).mean()], 0.025, atol=0.012)


def test_heavy_tailed_effects_of_a_fit():
    generator, g = np.random.default_rng(0), np.arange(1200) % 200
    table = {"y": generator.standard_t(3, 200)[g] + generator.normal(size=1200), "g": g}
    fit = hb.MixedModel("y ~ 0 + (1 | g)", table, effects={"g": "student_t"}).fit()
    assert_allclose(fit.predict_interval().se[:200], fit.random_se["g"].Intercept)
    new = fit.predict_interval({"g": [-1] * 50}, level=0.99, rng=1)
    want = stats.t(fit.family_parameters["df_g"], 0, fit.cov["g"].iloc[0, 0] ** 0.5).ppf(0.995)
    assert_allclose([-new.lower.mean(), new.upper.mean()], want, rtol=0.05)


def test_a_model_from_chunks_predicts_new_rows_as_a_whole_table_does():
    table, formula = random_table(np.random.default_rng(3)), "y ~ x + f + (x | a) + (1 | b)"
    whole, chunked = (hb.MixedModel(formula, data, weights="w") for data in (table, iter([table[:90], table[90:]])))
    new, options = table[:30].assign(a=np.arange(30)), {"kind": "observation", "weights": "w", "rng": 1}
    want = whole.fit().predict_interval(new, **options)
    assert_allclose(chunked.fit().predict_interval(new, **options), want, rtol=1e-4, atol=1e-4)
    assert_allclose(chunked.sample(rng=1).predict_interval(new, **options).se, want.se, rtol=0.2)
    found, want = (model.fit().simulate(4000, new, weights=2, rng=1).std(axis=0) for model in (chunked, whole))
    assert_allclose(found, want, rtol=0.07)
    with pytest.raises(ValueError, match="needs the training rows"):
        chunked.fit().residuals()


def test_a_posterior_with_shrinkage_priors():
    table = random_table(np.random.default_rng(3))
    post = hb.MixedModel("y ~ x * f + z + (1 | a)", table, weights="w", priors={"beta": hb.Horseshoe()}).sample(rng=1)
    X = DenseModel("y ~ x * f + z", table).X
    eta = post["beta"] @ X.T + post["u_a"][:, :, np.unique(table.a, return_inverse=True)[1], 0]
    distribution = stats.norm(eta, post["sigma"][..., None] / np.sqrt(table.w.to_numpy()))
    assert_allclose(post.log_likelihood(), distribution.logpdf(table.y))
    assert_allclose(post.predict_interval(table).se, eta.std(axis=(0, 1)))
    assert (
        stats.kstest(distribution.cdf(post.simulate(4000, rng=1).reshape(eta.shape)).ravel(), "uniform").pvalue > 1e-3
    )


def test_limits_allow_for_the_estimated_shrinkage():
    """In a balanced layout the share of a level's own mean is 1 - 1 / F, whose variance is known."""
    generator, m, r = np.random.default_rng(1), 12, 5
    y = generator.normal(size=m) + generator.normal(size=(r, m))
    found = hb.MixedModel("y ~ (1 | g)", {"y": y.ravel(), "g": np.arange(m * r) % m}).fit().predict_interval()[:m]
    F, df = r * y.mean(axis=0).var(ddof=1) / y.var(axis=0, ddof=1).mean(), m * (r - 1)
    through = (y.mean(axis=0) - y.mean()) ** 2 * (2 / (m - 1) + 2 / df) / F**2
    ratios = np.linspace(1.01, 3 * F, 5000)  # the expected F at each variance; then the one off the boundary
    best = np.argmax(np.log(ratios - 1) - (m * r - 1) * np.log(df + (m - 1) * F / ratios) - (m - 1) * np.log(ratios))
    shortfall = y.var(axis=0, ddof=1).mean() / r * (1 - 1 / m) * (1 / F - 1 / ratios[best])
    variances = found.se**2 + through + np.maximum(through, shortfall)
    assert_allclose(found.upper - found.estimate, stats.t(df).ppf(0.975) * np.sqrt(variances), rtol=1e-3)


def test_a_variance_of_zero_does_not_make_fitted_levels_certain():
    data, formula = load("lme4.Dyestuff2"), "Yield ~ (1 | Batch)"
    fit, dense = hb.MixedModel(formula, data).fit(), DenseModel(formula, data)
    ratios, squares = np.geomspace(0.01, 2, 500), 5 * data.groupby("Batch").Yield.mean().var(ddof=0) * 6
    within = data.Yield.var(ddof=0) * 30 - squares
    restricted = -29 / 2 * np.log(within + squares / (1 + 5 * ratios)) - 5 / 2 * np.log1p(5 * ratios)
    ratio = ratios[np.argmax(restricted + np.log(ratios) / 2)]
    want = dense_errors(*stacked(dense, {"Batch": [[ratio * fit.sigma**2]]}), np.full(30, fit.sigma**-2))
    found = fit.predict_interval()
    assert_allclose(found.se, fit.se.item())
    assert_allclose(found.upper - found.estimate, stats.t(29).ppf(0.975) * np.sqrt(want), rtol=0.01)


def test_a_check_finds_overdispersion():
    generator = np.random.default_rng(1)
    table = {"y": generator.negative_binomial(1, 0.2, 300), "g": np.arange(300) % 10}
    posts = [hb.MixedModel("y ~ (1 | g)", table, family=f).sample(rng=1) for f in ("poisson", "negative_binomial")]
    wrong, right = (post.predictive_check(n=300, rng=1).p for post in posts)
    assert wrong.sd == wrong.zeros == 0
    assert right.between(0.02, 0.98).all()


def test_refusals(sleep):
    with pytest.raises(ValueError, match="groups must be"):
        sleep[0].simulate(groups="old")
    with pytest.raises(ValueError, match="kind='observation'"):
        sleep[0].predict_interval(weights=2)
    with pytest.raises(ValueError, match="variance_by does not apply"):
        sleep[0].simulate(variance_by="Days")
