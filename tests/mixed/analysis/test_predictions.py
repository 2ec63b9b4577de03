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
def test_discrete_families(family):
    generator = np.random.default_rng(2)
    table = random_table(generator)
    eta = 0.3 * table.x + generator.normal(size=25)[table.a] * 0.7
    table["y"] = generator.poisson(np.exp(eta) * generator.gamma(2, 0.5, len(eta)))
    table["y"] = table.y.clip(upper=1 if family == "binomial" else None)
    formula = "y ~ x + offset(z / 5) + (1 | a) + (1 | b)"
    model = hb.MixedModel(formula, table, family=family)
    fit, y = model.fit(), table.y.to_numpy()
    mean, alpha = fit.predict(), fit.family_parameters.get("dispersion", 0)

    def law(mean, alpha=alpha):
        if family == "negative_binomial":
            return stats.nbinom(1 / alpha, 1 / (1 + alpha * mean))
        return stats.bernoulli(mean) if family == "binomial" else stats.poisson(mean)

    inverse = special.expit if family == "binomial" else np.exp
    weights = law(mean).var() if family == "binomial" else mean * (1 + alpha * y) / (1 + alpha * mean) ** 2
    link = fit.predict_interval(scale="link")
    assert_allclose(link.estimate, fit.predict(scale="link"))
    assert_allclose(link.se**2, dense_errors(*stacked(DenseModel(formula, table), fit.cov), weights), rtol=1e-4)
    assert_allclose(fit.predict_interval().upper, inverse(link.upper))
    assert_allclose(fit.residuals("pearson"), (y - mean) / law(mean).std())
    deviance = 2 * (law(np.maximum(y, 1e-12)).logpmf(y) - law(mean).logpmf(y))
    assert_allclose(fit.residuals("deviance") ** 2, deviance, atol=1e-8)
    z = (fit.simulate(500, groups=True, rng=1) - mean) / law(mean).std()
    assert abs(z.mean()) < 0.015
    assert z.var() == pytest.approx(1, abs=0.04)

    new = fit.predict_interval(kind="observation", level=0.8, rng=1)
    means = inverse(link.estimate.to_numpy() + link.se.to_numpy() * stats.norm.ppf(np.arange(0.005, 1, 0.01))[:, None])
    assert (law(means).cdf(new.upper).mean(axis=0) > 0.88).all()
    assert (law(means).cdf(new.upper - 1).mean(axis=0) < 0.92).all()

    post = model.sample(400, chains=2, rng=1)
    alphas = post["dispersion"][..., None] if alpha else 0
    assert_allclose(post.log_likelihood(), law(inverse(post.overall_effects()), alphas).logpmf(y), rtol=1e-7)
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


@pytest.mark.parametrize("family", ["student_t", "laplace"])
def test_heavy_tails(family):
    table = random_table(np.random.default_rng(1))
    model = hb.MixedModel("y ~ x + (1 | a)", table, family=family, weights="w")
    post = model.sample(500, rng=1)
    scale = post["sigma"][..., None] / np.sqrt(table.w.to_numpy())
    eta = post.overall_effects()
    law = stats.t(post["df"][..., None], eta, scale) if family == "student_t" else stats.laplace(eta, scale / 2**0.5)
    assert_allclose(post.log_likelihood(), law.logpdf(table.y), rtol=1e-8, atol=1e-10)
    assert stats.kstest(law.cdf(post.simulate(2000, rng=1).reshape(eta.shape)).ravel(), "uniform").pvalue > 1e-3
    with pytest.raises(ValueError, match="use sample"):
        model.fit().simulate()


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
    fit = hb.MixedModel("y ~ (1 | a)", random_table(np.random.default_rng(1)), variance_by="f").fit()
    for method in fit.simulate, fit.residuals, fit.predict_interval, lambda: fit.confint(method="bootstrap"):
        with pytest.raises(ValueError, match="variance_by"):
            method()


@pytest.mark.slow
def test_coverage(sleep):
    data, generator, hits = hb.datasets.sleepstudy(), np.random.default_rng(1), []
    fit, dense = sleep[0], DenseModel(SLEEP, data)
    for _ in range(400):
        (y, u), (other, _) = (dense.simulate(fit.fixed, fit.cov, fit.sigma, generator) for _ in range(2))
        again, population = fit.refit(y), dense.X @ fit.fixed
        mean = population + dense.Z["Subject"] @ u["Subject"].ravel()
        cases = [
            ({"groups": False}, population),
            ({}, mean),
            ({"kind": "observation"}, generator.normal(mean, fit.sigma)),
            ({"kind": "observation", "groups": "new"}, other),
        ]
        tables = [(again.predict_interval(**options), truth) for options, truth in cases]
        hits.append([((table.lower < truth) & (truth < table.upper)).mean() for table, truth in tables])
    print(np.mean(hits, axis=0))
    assert_allclose(np.mean(hits, axis=0), 0.95, atol=0.025)
