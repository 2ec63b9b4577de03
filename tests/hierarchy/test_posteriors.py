"""Whole posteriors against quadrature, dense algebra and JAGS."""

import _thread
import json
import pickle
import threading
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, special, stats

import hbcore as hb
from bench.hierarchies import PROBLEMS, logistic_data
from tests.oracles.calibration import assert_means

JAGS = json.loads(Path(__file__).with_name("jags_reference.json").read_text())


@pytest.mark.parametrize("collapse", [True, False])
@pytest.mark.parametrize(
    ("name", "means", "log_evidence"),  # by two-dimensional quadrature of the closed-form marginals
    [("pumps", {"alpha": 0.6972, "beta": 0.9268}, -36.57770), ("schools", {"mu": 4.3968, "tau": 3.5977}, -31.31135)],
)
def test_classic_models(name, means, log_evidence, collapse):
    post = PROBLEMS[name].model().sample(rng=1, collapse=collapse)
    assert_means(post, means, fewest_effective=1500)
    found = post.log_evidence(rng=1, collapse=collapse)
    assert found.method == ("quadrature" if collapse else "bridge sampling")
    assert abs(found.value - log_evidence) < 4 * found.se + 1e-5 < 0.05


@pytest.mark.parametrize("name", JAGS)
def test_matches_jags(name):
    post = PROBLEMS[name].model().sample(rng=1)
    draws = {"all": np.concatenate([post[monitored].reshape(4, 1000, -1) for monitored in PROBLEMS[name].monitored], 2)}
    assert_means(draws, {"all": JAGS[name]["mean"]}, exact_error={"all": JAGS[name]["error"]}, fewest_effective=1000)


def test_beta_binomial_matches_quadrature():
    y, n = PROBLEMS["beta-binomial"].data().values()
    mean, weight = np.meshgrid(np.linspace(0.05, 0.25, 81), np.linspace(1, 150, 299))
    logs = stats.betabinom.logpmf(y, n, (mean * weight)[..., None], ((1 - mean) * weight)[..., None]).sum(-1)
    mass = np.exp(logs) * stats.expon.pdf(weight, scale=20) * 0.0025 * 0.5
    exact = {"mean": mean, "weight": weight, "p0": (mean * weight + y[0]) / (weight + n[0])}
    h = PROBLEMS["beta-binomial"].model()
    h.define("p0", h["p"][0])
    assert_means(h.sample(rng=1), {name: np.average(values, weights=mass) for name, values in exact.items()})
    assert h.log_evidence().value == pytest.approx(np.log(mass.sum()), abs=1e-4)


@pytest.mark.parametrize("collapse", [True, False])
def test_change_point_matches_enumeration(collapse):
    y = PROBLEMS["change-point"].data()["y"]
    k, before = np.arange(len(y)), np.cumsum(y) - y
    shapes, rates = 1 + np.array([before, y.sum() - before]), 1 + np.array([k, len(y) - k])
    logs = (special.gammaln(shapes) - shapes * np.log(rates)).sum(0) - special.gammaln(y + 1).sum() - np.log(len(y))
    post = PROBLEMS["change-point"].model().sample(rng=1, collapse=collapse)
    assert_means(post, {"k": k @ special.softmax(logs), "rate": shapes / rates @ special.softmax(logs)})
    found = post.log_evidence(rng=1, collapse=collapse)
    assert abs(found.value - special.logsumexp(logs)) < 4 * found.se + 1e-8


@pytest.mark.parametrize(("trials", "sd"), [(1, 0.1), (10, 0.1), (2000, 0.02), (2000, 2.0)])
def test_funnels_mix_whether_the_data_are_weak_or_strong(trials, sd):
    rng, h = np.random.default_rng(0), hb.Hierarchy()
    theta = h.add("theta", hb.Normal(h.add("mu", hb.Normal(0, 3)), h.add("tau", hb.HalfNormal(2))), size=20)
    h.observe("y", hb.Binomial(trials, hb.logistic(theta)), rng.binomial(trials, special.expit(rng.normal(0, sd, 20))))
    posts = [h.sample(rng=seed) for seed in range(5)]  # one run's least ESS varies by a fifth
    assert np.mean([post.summary().ess_bulk.min() for post in posts]) > 600
    assert np.mean([post.divergences for post in posts]) < 20


@pytest.mark.parametrize(("shift", "unit"), [(0, 1), (1e9, 1), (0, 1e-6), (0, 1e6)])
@pytest.mark.parametrize("collapse", [True, False])
def test_units_do_not_matter(shift, unit, collapse):
    y, se = (np.asarray(column) for column in PROBLEMS["schools"].data().values())
    h = hb.Hierarchy()
    dist = hb.Normal(h.add("mu", hb.Normal(shift, 5 * unit)), h.add("tau", hb.HalfCauchy(5 * unit)))
    h.observe("y", hb.Normal(h.add("theta", dist, size=8), se * unit), shift + unit * y)
    post = h.sample(rng=1, collapse=collapse)
    assert_means({"mu": (post["mu"] - shift) / unit, "tau": post["tau"] / unit}, {"mu": 4.3968, "tau": 3.5977})


@pytest.mark.parametrize("rows", [30, 4000])
def test_crossed_effects_and_a_design_matrix_match_dense_algebra(rows):
    rng, h = np.random.default_rng(0), hb.Hierarchy()
    X, a, b = rng.normal(2000, 1, (rows, 3)) / 1000, rng.integers(5, size=rows), rng.integers(4, size=rows)
    W, y = np.hstack([X, np.eye(5)[a], np.eye(4)[b]]), rng.normal(size=rows)
    beta, u, v = (h.add(name, hb.Normal(1, 2), size=size) for name, size in [("beta", 3), ("u", 5), ("v", 4)])
    h.observe("y", hb.Normal(X @ beta + u[a] + sparse.csr_array(np.eye(4)[b]) @ v, 0.5), y)
    dist = stats.multivariate_normal(
        cov=(cov := np.linalg.inv(4 * W.T @ W + np.eye(12) / 4)), mean=cov @ (4 * W.T @ y + 0.25)
    )
    post = h.sample(rng=1)
    assert_means(post, dict(zip(["beta", "u", "v"], np.split(dist.mean, [3, 8]), strict=True)))
    assert_allclose(post.sd("beta"), np.sqrt(np.diag(cov))[:3], rtol=0.06)
    joint = stats.norm.logpdf(y, W @ dist.mean, 0.5).sum() + stats.norm.logpdf(dist.mean, 1, 2).sum()
    assert h.log_evidence() == hb.Estimate(pytest.approx(joint - dist.logpdf(dist.mean), abs=1e-5))


def test_a_hidden_markov_chain_is_summed_exactly():
    moves, y, h = np.array([[0.9, 0.1], [0.3, 0.7]]), np.random.default_rng(0).normal(0.5, 1, 30), hb.Hierarchy()
    state, forward = 0, np.array([1.0, 0])
    for t, value in enumerate(y):
        state = h.add(f"z{t}", hb.Categorical(hb.constant(moves)[state]))
        h.observe(f"y{t}", hb.Normal(state, 1), value)
        forward = forward @ moves * stats.norm.pdf(value, [0, 1])
    assert h.log_evidence() == hb.Estimate(pytest.approx(np.log(forward.sum())))
    assert_means(h.sample(rng=1), {"z29": forward[1] / forward.sum()})


def test_missing_responses_and_covariates_are_imputed():
    h = hb.Hierarchy()
    x = h.observe("x", hb.Normal(0, 1), [0.5, None, -1])
    h.observe("y", hb.Normal(2 * x, 1), np.ma.masked_invalid([1, 3, np.nan]))
    h.observe("pair", hb.MultivariateNormal([0, 0], [[1, 0.8], [0.8, 1]]), [[1, np.nan], [0, 2], [np.nan, np.nan]])
    post = h.sample(rng=1)
    means = {"x": [0.5, 1.2, -1], "y": [1, 3, -2], "pair": [[1, 0.8], [0, 2], [0, 0]]}
    for name, want in means.items():
        assert_allclose(post.mean(name), want, atol=0.07)
    assert_allclose(post.sd("pair"), [[0, 0.6], [0, 0], [1, 1]], atol=0.05)
    assert list(post.summary(["x", "y"]).index) == ["x[1]", "y[2]"]
    pairs = stats.norm.logpdf(1) + stats.multivariate_normal.logpdf([0, 2], cov=[[1, 0.8], [0.8, 1]])
    others = stats.norm.logpdf([0.5, -1, 1, 3], [0, 0, 1, 0], [1, 1, 1, np.sqrt(5)]).sum()
    assert h.log_evidence().value == pytest.approx(pairs + others)
    assert post.predict(rng=1)["pair"].std() == pytest.approx(1, abs=0.03)


def test_predictive_simulation():
    h = PROBLEMS["schools"].model()
    post, se = h.sample(rng=1), np.asarray(PROBLEMS["schools"].data()["se"])
    assert stats.kstest(((post.predict(rng=2)["y"] - post["theta"]) / se).ravel(), "norm").pvalue > 1e-4
    new = post.predict(fresh="theta", rng=2)
    assert stats.kstest(((new["theta"][..., 0] - post["mu"]) / post["tau"]).ravel(), "norm").pvalue > 1e-4
    prior = h.given(mu=3, tau=4).prior_predictive(4000, rng=3)
    assert stats.kstest(((prior["y"] - 3) / np.hypot(4, se)).ravel(), "norm").pvalue > 1e-4


def test_many_groups_are_thinned_and_still_predicted():
    post = PROBLEMS["logistic"].model(logistic_data(300, 2)).sample(rng=1, draws=300, chains=2, latent_memory=2e5)
    assert post.thinning("u") > 1
    assert post.predict(rng=1)["y"].shape == (*post["u"].shape[:2], 600)
    assert abs(post.mean("sigma") - 0.7) < 4 * post.sd("sigma")


@pytest.mark.filterwarnings("ignore::hbcore.ConvergenceWarning")  # the chains are short
def test_draws_depend_on_the_seed_alone_and_survive_pickling():
    h = PROBLEMS["logistic"].model()
    first, second = (
        h.sample(rng=5, draws=200, threads=1),
        pickle.loads(pickle.dumps(h.sample(rng=5, draws=200, threads=2))),
    )
    assert np.array_equal(first["u"], second["u"])
    assert np.array_equal(first.predict(rng=1)["y"], second.predict(rng=1)["y"])


def test_the_mean_has_the_least_expected_squared_error():
    post = PROBLEMS["pumps"].model().sample(rng=1)
    assert post.expected_squared_error("alpha", 2.0) == pytest.approx(np.square(post["alpha"] - 2).mean(), rel=1e-3)
    assert post.expected_squared_error("alpha") == pytest.approx(post["alpha"].var(), rel=1e-3)


def test_ctrl_c_keeps_the_draws_so_far():
    h = PROBLEMS["logistic"].model()
    timer = threading.Timer(0.5, _thread.interrupt_main)
    timer.start()
    with pytest.warns(hb.ConvergenceWarning, match="interrupted"):
        post = h.sample(rng=1, warmup=50, draws=100_000, thin=50, chains=2, progress=False)
    assert not post.complete
    assert np.isfinite(post["u"]).all()


def test_a_truncated_latent_count_is_summed_out():
    y, k, h = np.array([3, 9, 6]), np.arange(80), hb.Hierarchy()
    rate = h.add("rate", hb.Gamma(20, 1))
    total = h.add("total", hb.Categorical(hb.exp(k * hb.log(rate) - special.gammaln(k + 1))), size=3)
    h.observe("y", hb.Binomial(total, 0.25), y)
    assert_means(h.sample(rng=1), {"rate": (20 + y.sum()) / 1.75}, fewest_effective=2000)  # thinning leaves a Poisson
