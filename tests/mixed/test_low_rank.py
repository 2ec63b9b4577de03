"""rr() and fa(), against their likelihoods written out in full."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats

import hbcore as hb
from hbcore.mixed import MixedFit
from hbcore.mixed.fitting.driver import likelihood_of
from hbcore.mixed.fitting.estimate import Estimate
from hbcore.mixed.fitting.glmm import GlmmLikelihood
from hbcore.mixed.fitting.low_rank import LowRankLikelihood
from tests.oracles.calibration import assert_calibrated, assert_means

LOADINGS = np.array([[1.2, 0.0], [0.9, 0.6], [0.7, -0.8], [-0.6, 0.9], [1.0, 0.4], [0.3, 1.0]])


def layout(m, k, repeats):
    g, f = np.indices((m, k)).reshape(2, -1).repeat(repeats, axis=1)
    return pd.DataFrame({"g": g, "f": pd.Categorical(f)}), g, f


def simulated(specific, m=40, seed=0):
    rng, (data, g, f) = np.random.default_rng(seed), layout(m, 6, 2)
    u = rng.normal(size=(m, 2)) @ LOADINGS.T + specific * rng.normal(size=(m, 6))
    return data.assign(y=f / 4 + u[g, f] + rng.normal(0, 0.6, len(g)))


@pytest.mark.parametrize(("name", "specific"), [("rr", 0.0), ("fa", 0.6)])
def test_the_fit_is_the_maximum_of_the_dense_likelihood(name, specific):
    data, Z = simulated(specific), np.eye(6).repeat(2, axis=0)
    y = data.y.to_numpy().reshape(-1, 12)
    residuals = y - y.mean(axis=0) @ Z @ Z.T / 2

    def covariance(x):
        return x[:12].reshape(6, 2) @ x[:12].reshape(6, 2).T + np.diag(x[12:18] ** 2) * bool(specific)

    def loss(x):
        return -stats.multivariate_normal(cov=Z @ covariance(x) @ Z.T + x[18] ** 2 * np.eye(12)).logpdf(residuals).sum()

    best = optimize.minimize(loss, np.r_[LOADINGS.ravel(), [0.6] * 7])
    fit = hb.MixedModel(f"y ~ f + {name}(0 + f | g, d=2)", data).fit("ml")
    assert fit.converged
    assert fit.loglik == pytest.approx(-best.fun, abs=1e-5)
    assert fit.n_parameters == 6 + 11 + 6 * bool(specific) + 1
    np.testing.assert_allclose(fit.cov["g"], covariance(best.x), atol=2e-3)

    table = fit.loadings().to_numpy()
    loadings, sds = table[:, :2], table[:, 2:].sum(axis=1)
    np.testing.assert_allclose(loadings @ loadings.T + np.diag(sds**2), fit.cov["g"], atol=1e-7)
    assert loadings[:, 0] @ loadings[:, 1] == pytest.approx(0, abs=1e-7)
    V = Z @ fit.cov["g"].to_numpy() @ Z.T + fit.sigma**2 * np.eye(12)
    np.testing.assert_allclose(fit.scores(), residuals @ np.linalg.solve(V, Z @ loadings), atol=1e-5)
    assert "Singular" not in str(fit) or not sds.all()


@pytest.mark.slow
def test_rr_with_diag_is_fa_and_full_rank_is_unstructured():
    data = simulated(0.6)

    def loglik(term):
        return hb.MixedModel(f"y ~ f + {term}", data).fit().loglik

    assert loglik("rr(0 + f | g, d=1) + diag(0 + f | g)") == pytest.approx(loglik("fa(0 + f | g, 1)"))
    assert loglik("rr(0 + f | g, d=6)") == pytest.approx(loglik("(0 + f | g)"), abs=1e-5)
    assert loglik("rr(f | g)") == pytest.approx(loglik("rr(0 + f | g)"), abs=1e-5)


@pytest.mark.parametrize(("m", "steepest"), [(150, 1.8), (4000, 3.0)])
def test_an_item_response_model_is_that_of_quadrature(m, steepest):
    rng, (data, g, f) = np.random.default_rng(1), layout(m, 6, 1)
    truth = np.r_[np.linspace(-1, 1, 6), np.linspace(0.7, steepest, 6)]
    answers = rng.random((m, 6)) < special.expit(truth[:6] + rng.normal(size=(m, 1)) * truth[6:])
    y, counts = np.unique(answers, axis=0, return_counts=True)
    nodes, weights = np.polynomial.hermite_e.hermegauss(101)

    def loss(x):
        eta = x[:6] + nodes[:, None] * x[6:]
        return -counts @ special.logsumexp(y @ eta.T - np.logaddexp(0, eta).sum(axis=1), 1, weights / weights.sum())

    best = optimize.minimize(loss, truth)
    fit = hb.MixedModel("y ~ 0 + f + rr(0 + f | g, d=1)", data.assign(y=answers[g, f]), family="binomial").fit()
    found = np.r_[fit.fixed, fit.loadings()["factor 1"]]
    hessian = optimize.approx_fprime(best.x, lambda x: optimize.approx_fprime(x, loss, 1e-4), 1e-4)
    errors = np.sqrt(np.linalg.inv(hessian).diagonal())
    assert (np.abs(found - best.x) < 0.06 * errors).all()
    assert fit.loglik == pytest.approx(-best.fun, abs=0.08)
    np.testing.assert_allclose(fit.se, errors[:6], rtol=0.02)
    np.testing.assert_allclose(fit.components.sd_corr_se.iloc[:6], errors[6:], rtol=0.03)


def counts_of(m, family="poisson", loadings=LOADINGS, seed=4):
    """Shuffled, with some rows missing, a covariate, an offset and weights."""
    rng, (data, g, f) = np.random.default_rng(seed), layout(m, len(loadings), 1)
    x, t = rng.normal(size=(2, len(g)))
    eta = 0.5 + 0.3 * x + t / 5 + (rng.normal(size=(m, loadings.shape[1])) @ loadings.T)[g, f]
    means = np.exp(eta) * (1 if family == "poisson" else rng.gamma(4, 1 / 4, len(g)))
    y = means if family == "gamma" else rng.logistic(eta) > 0.5 if family == "binomial" else rng.poisson(means)
    return data.assign(y=y, x=x + 2000, t=t / 5, w=rng.integers(1, 3, len(g))).sample(frac=0.9, random_state=1)


@pytest.mark.parametrize("family", ["negative_binomial", "gamma"])
def test_d_effects_a_level_give_the_fit_that_all_k_do(family):
    formula = "y ~ f + x + offset(t) + rr(f | g, d=2)"
    fit = hb.MixedModel(formula, counts_of(40, family), family=family, weights="w").fit(quadrature=1)
    own = fit._estimate.likelihood
    wide = MixedFit(fit._statement, Estimate(GlmmLikelihood(own.engine, own.options, own.table)))
    assert isinstance(own, LowRankLikelihood)
    assert fit.converged
    assert fit.loglik == pytest.approx(wide.loglik, abs=1e-5)
    for name in "se", "components":
        found, expected = (pd.DataFrame(getattr(each, name)).select_dtypes(float) for each in (fit, wide))
        np.testing.assert_allclose(found, expected, rtol=5e-3, atol=1e-3)
    np.testing.assert_allclose(fit.tests(), wide.tests(), rtol=0.02, atol=2e-3)
    np.testing.assert_allclose(fit.random["g"], wide.random["g"], atol=2e-3)
    np.testing.assert_allclose(fit.random_se["g"], wide.random_se["g"], rtol=5e-3)


@pytest.mark.parametrize(("d", "count"), [(1, 5), (2, 1), (2, 5), (3, 1), (3, 11)])
def test_the_derivatives_are_those_of_the_value(d, count):
    model = hb.MixedModel(f"y ~ f + rr(0 + f | g, d={d})", counts_of(30, "mixed"), family="negative_binomial")
    objective = likelihood_of(model._engine, quadrature=count).new_objective(None)
    kernel, x = objective.kernel, np.r_[np.random.default_rng(0).normal(0, 0.4, 6 + 6 * d), 0.3]
    ends = [[kernel.evaluate(x + sign * step) for sign in (1, -1)] for step in 1e-5 * np.eye(len(x))]
    np.testing.assert_allclose(kernel.evaluate(x)[1], [(a[0] - b[0]) / 2e-5 for a, b in ends], atol=1e-4)
    if count > 1:
        hessian = np.array([(b[1] - a[1]) / 2e-5 for a, b in ends])
        assert np.linalg.norm(kernel.information(True) - hessian) < 0.03 * np.linalg.norm(hessian)


def three_factors(m, seed=0):
    loadings = np.random.default_rng(seed).normal(0, 0.9, (12, 3))
    return hb.MixedModel("y ~ f + rr(0 + f | g, d=3)", counts_of(m, "binomial", loadings), family="binomial").fit()


def test_a_loading_that_runs_away_is_named():
    with pytest.warns(hb.ConvergenceWarning, match=r"f\[5\].* may be infinite"):
        three_factors(400)


@pytest.mark.slow
def test_three_factors_are_fitted_as_by_a_product_rule():
    fit = three_factors(600, seed=2)
    objective = fit._estimate.likelihood.surface()
    objective.settle(fit._estimate.point)
    (nodes, weights), places = np.polynomial.hermite_e.hermegauss(9), np.indices((9,) * 3).reshape(3, -1).T
    objective.kernel.use_rules(nodes[places][None], (weights / weights.sum())[places].prod(axis=1))
    value, gradient = objective.kernel.evaluate(objective.x)
    sizes, axes = np.linalg.eigh(objective.kernel.information(True))
    covariance = axes[:, 3:] / sizes[3:] @ axes[:, 3:].T  # less the three rotations
    assert fit.converged
    assert np.abs(covariance @ gradient / np.sqrt(covariance.diagonal())).max() < 0.25
    assert fit.loglik == pytest.approx(value, abs=0.5)


@pytest.mark.parametrize("d", [2, 3])
def test_a_fit_by_quadrature_is_held_saved_and_compared(d, tmp_path):
    data = counts_of(50, "mixed")
    model = hb.MixedModel(f"y ~ f + rr(0 + f | g, d={d})", data, family="negative_binomial")
    fit = model.fit()
    fit.save(tmp_path / "fit.hb")
    np.testing.assert_allclose(hb.load(tmp_path / "fit.hb").se, fit.se, rtol=1e-3)
    for given in {"var_g": fit.cov["g"]}, fit.family_parameters:
        held = model.fit(given=given)
        assert held.loglik == pytest.approx(fit.loglik, abs=0.02)
        assert (held.se < 1.01 * fit.se).all()
    plain = hb.MixedModel("y ~ f + (1 | g)", data, family="negative_binomial")
    assert hb.compare(plain.fit(), fit).loglik.iloc[1] == fit.loglik
    assert hb.compare(plain.fit(quadrature=1), fit).loglik.iloc[1] == pytest.approx(fit.loglik, abs=0.5)


def test_a_factor_that_the_data_lack_has_no_loadings():
    data = layout(60, 4, 1)[0].assign(y=np.tile([2, 3, 3, 2, 3, 2, 2, 3], 30))
    fit = hb.MixedModel("y ~ f + rr(0 + f | g, d=2)", data, family="poisson").fit()
    plain = hb.MixedModel("y ~ f", data, family="poisson").fit()
    assert fit.converged
    assert fit.singular
    assert fit.loglik == pytest.approx(plain.loglik)
    np.testing.assert_allclose(fit.se, plain.se, rtol=1e-4)


def test_the_posterior_of_items_is_that_of_quadrature():
    """The levels are integrated out on a grid, and the items' parameters by importance sampling from their prior."""
    rng, (data, g, f), n = np.random.default_rng(5), layout(12, 3, 1), 60_000
    y = rng.logistic(1.5 * rng.normal(size=(12, 1)), size=(12, 3)) > 0
    beta, loadings = rng.normal(size=(2, n, 1, 3))
    nodes, masses = np.polynomial.hermite_e.hermegauss(15)
    eta = beta + nodes[:, None] * loadings
    weights = np.prod(masses @ np.exp(eta @ y.T - np.logaddexp(0, eta).sum(axis=2, keepdims=True)), axis=1)
    exact = {"beta": beta[:, 0].T @ weights / weights.sum(), "sd_g": abs(loadings[:, 0]).T @ weights / weights.sum()}
    priors = {"beta": hb.Normal(0, 1), "sd_g": hb.HalfNormal(1)}
    model = hb.MixedModel("y ~ 0 + f + rr(0 + f | g, d=1)", data.assign(y=y[g, f]), family="binomial", priors=priors)
    post = model.sample(4000, chains=1, rng=6)
    assert_means({name: post[name] for name in exact}, exact, exact_error={"beta": 0.007, "sd_g": 0.007})


@pytest.mark.slow
def test_the_loadings_of_items_mix_well():
    data = counts_of(300, "binomial", np.linspace(0.7, 2, 12)[:, None])
    post = hb.MixedModel("y ~ 0 + f + rr(0 + f | g, d=1)", data, family="binomial").sample(rng=1)
    assert post.summary().ess_bulk.filter(regex="^(beta|sd_)").min() > 500  # one chain gives from 170 to 430


@pytest.mark.parametrize("name", ["rr", "fa"])
def test_the_posterior_is_that_of_importance_sampling(name):
    rng, data, n = np.random.default_rng(2), layout(5, 3, 2)[0], 200_000
    y = rng.normal(size=(5, 1)) * np.array([1, 1, 0.5, 0.5, -1, -1]) + rng.normal(size=(5, 6))
    rows = rng.normal(size=(n, 3, 2))
    rows *= [1, name == "fa"]
    sds = np.abs(rng.normal(size=(n, 3)))
    rows *= (sds / np.linalg.norm(rows, axis=2))[..., None]
    G = rows[..., :1] * rows[:, None, :, 0] + rows[..., 1:] ** 2 * np.eye(3)
    V, means = G + np.eye(3) / 2, y.reshape(5, 3, 2).mean(axis=2)
    weights = special.softmax(-2.5 * np.linalg.slogdet(V)[1] - (np.linalg.inv(V) * (means.T @ means)).sum((1, 2)) / 2)
    model = hb.MixedModel(
        f"y ~ 0 + {name}(0 + f | g, d=1)", data.assign(y=y.ravel()), priors={"sd_g": hb.HalfNormal(1)}
    )
    post = model.sample(2500, chains=2, given={"sigma": 1}, rng=3)
    exact = {"sd_g": weights @ sds, "corr_g": np.tensordot(weights, G / sds[:, None] / sds[..., None], 1)}
    draws = {"sd_g": post["sd_g"], "corr_g": post["corr_g"][..., 0, 1:]}
    assert_means(draws, exact | {"corr_g": exact["corr_g"][0, 1:]}, exact_error={"sd_g": 0.004, "corr_g": 0.004})


def test_a_posterior_has_loadings_and_is_saved(tmp_path):
    model = hb.MixedModel("y ~ f + fa(0 + f | g, d=2)", simulated(0.6, m=100))
    fit, post = model.fit(), model.sample(500, chains=2, rng=1)
    table = post.loadings()
    assert (np.abs(table["mean"] - fit.loadings().stack()) < 1.5 * table["sd"]).all()
    assert np.corrcoef(post.scores()["factor 1"], fit.scores()["factor 1"])[0, 1] > 0.98
    for result in (fit, post):
        result.save(tmp_path / "result.hb")
        np.testing.assert_allclose(hb.load(tmp_path / "result.hb").scores(), result.scores(), atol=1e-5)
    assert model.fit(given={"var_g": fit.cov["g"]}).loglik == pytest.approx(fit.loglik)
    assert hb.compare(hb.MixedModel("y ~ f + fa(0 + f | g, d=1)", simulated(0.6, m=100)).fit(), fit).p.iloc[1] < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "term", "size"),
    [
        ("gaussian", "fa(0 + f | g, d=2)", 3),
        ("poisson", "fa(0 + f | g, d=1)", 2),
        ("binomial", "rr(0 + f | g, d=2)", 2),
        ("poisson", "rr(0 + x0 + x1 + x2 + x3 + x4 | g, d=1)", 1),
    ],
)
def test_calibration(family, term, size):
    data, g, f = layout(8, 5, 2)
    Z = np.random.default_rng(0).normal(0, 0.5, (len(g), 5)) if "x0" in term else np.eye(5)[f]
    data, d = data.assign(**{f"x{j}": Z[:, j] for j in range(5)}), size - term.startswith("fa")
    priors = {"beta": hb.Normal(0, 1), "sd_g": hb.HalfNormal(0.8)}

    def replicate(rng):
        rows, sds, beta = rng.normal(size=(5, size)), np.abs(rng.normal(0, 0.8, 5)), rng.normal(size=5)
        rows *= (sds / np.linalg.norm(rows, axis=1))[:, None]
        u = rng.normal(size=(8, d)) @ rows[:, :d].T + rng.normal(size=(8, 5)) * rows[:, d:].sum(axis=1)
        eta = beta[f] + (Z * u[g]).sum(axis=1)
        y = {"gaussian": rng.normal(eta), "poisson": rng.poisson(np.exp(eta)), "binomial": rng.logistic(eta) > 0}
        model = hb.MixedModel(f"y ~ 0 + f + {term}", data.assign(y=y[family]), family=family, priors=priors)
        post = model.sample(150, warmup=60, chains=1, rng=rng, given={"sigma": 1} if family == "gaussian" else None)
        covariance = post["corr_g"][..., 0, 1] * post["sd_g"][..., 0] * post["sd_g"][..., 1]
        draws = {"sd": post["sd_g"], "beta": post["beta"], "u": post["u_g"][:, :, 0], "covariance": covariance}
        return {"sd": sds, "beta": beta, "u": u[0], "covariance": rows[0, :d] @ rows[1, :d]}, draws

    assert_calibrated(replicate, replicates=150)


@pytest.mark.parametrize(
    ("term", "given", "message"),
    [
        ("rr(0 + f | g, d=7)", None, "at most 6 factors"),
        ("fa(0 + f | g, d=4)", None, "at most 3 factors"),
        ("rr(0 + f | g, d=0)", None, "number of factors"),
        ("rr(0 + f | g, k=2)", None, "number of factors"),
        ("rr(1 | g, d=1)", None, "has one column"),
        ("rr(0 + f | g)", {"sd_g": [1] * 6}, "whole or not at all"),
    ],
)
def test_a_mistake_is_named(term, given, message):
    with pytest.raises(ValueError, match=message):
        hb.MixedModel(f"y ~ {term}", simulated(0)).fit(given=given)


def test_specific_variances_need_repeated_rows():
    with pytest.raises(ValueError, match="use rr"):
        hb.MixedModel("y ~ f + fa(0 + f | g)", simulated(0.5)[::2])


def test_a_search_for_the_loadings_of_counts_does_not_creep():
    rng, (data, g, f) = np.random.default_rng(4), layout(40, 6, 1)
    counts = rng.poisson(np.exp(1 + (rng.normal(size=(40, 2)) @ LOADINGS.T)[g, f]))
    fit = hb.MixedModel("y ~ f + rr(0 + f | g)", data.assign(y=counts), family="poisson").fit(quadrature=1)
    assert fit.converged
    assert fit._estimate.n_evaluations < 200  # over three starts
