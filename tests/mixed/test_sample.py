import signal
import threading

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import hbcore as hb
from hbcore._native.mme.layout import lay_out
from tests.oracles.calibration import assert_calibrated, assert_means
from tests.oracles.lme4 import CASES, load
from tests.oracles.mixed import DenseModel, random_table

SLEEP = "Reaction ~ Days + (Days | Subject)"


@pytest.fixture
def separate_blocks(monkeypatch):
    """Sample small crossed designs the way that large ones are."""

    def plan(form, pool):
        return [(lay_out(form.gram, [f], pool), 1, 20) for f in range(len(form.groups))]

    monkeypatch.setattr("hbcore.mixed.sampling.plan_blocks", plan)


# Posterior means, and their own errors, by importance sampling of the exact marginal.
EXACT = {
    "dyestuff2_singular": (
        {"beta": hb.Normal(0, 20), "sigma": hb.HalfNormal(5), "sd_Batch": hb.HalfNormal(5)},
        {"beta": [5.65366], "sd_Batch": [1.07815], "sigma": 3.85126},
        {"sd_Batch": 0.0026, "sigma": 0.0016},
    ),
    "penicillin": (
        {"beta": hb.Normal(0, 50)} | dict.fromkeys(["sigma", "sd_plate", "sd_sample"], hb.HalfNormal(3)),
        {"beta": [22.96267], "sd_plate": [0.89456], "sd_sample": [2.31633], "sigma": 0.55610},
        {"sd_plate": 0.00044, "sd_sample": 0.0024, "sigma": 0.00011},
    ),
    "sleepstudy": (
        {"beta": hb.Normal(0, 500), "corr_Subject": hb.LKJ(2)}
        | dict.fromkeys(["sigma", "sd_Subject"], hb.HalfNormal(50)),
        {
            "beta": [251.3493, 10.4688],
            "sd_Subject": [26.8724, 6.56925],
            "sigma": 25.8893,
            "corr_Subject": [[1, 0.06817], [0.06817, 1]],
        },
        {"sd_Subject": np.array([0.02, 0.0045]), "sigma": 0.0048, "corr_Subject": 0.00084},
    ),
}


def assert_exact(name):
    priors, means, errors = EXACT[name]
    post = hb.MixedModel(CASES[name].formula, load(CASES[name].data), priors=priors).sample(10_000, rng=1)
    assert_means(post, means, exact_error=errors)


@pytest.mark.parametrize("name", EXACT)
def test_means_match_the_exact_posterior(name):
    assert_exact(name)


def test_separate_blocks_match_the_exact_posterior(separate_blocks):
    assert_exact("penicillin")


def test_eight_schools_match_quadrature():
    priors = {"beta": hb.Normal(0, 5), "sd_school": hb.HalfCauchy(5)}
    model = hb.MixedModel("y ~ 1 + (1 | school)", hb.datasets.eight_schools(), known_se="se", priors=priors)
    post = model.sample(10_000, rng=1)
    assert_means(post, {"beta": [4.3968], "sd_school": [3.5977]})
    assert "sigma" not in post


def test_regression_with_known_errors_is_conjugate():
    table = random_table(np.random.default_rng(0), n=30)
    mean, cov = np.array([1.0, -1]), np.array([[0.5, 0.2], [0.2, 0.3]])
    priors = {"beta": hb.MultivariateNormal(mean, cov)}
    post = hb.MixedModel("y ~ z", table, known_se="w", priors=priors).sample(5000, rng=0)
    X = np.c_[np.ones(30), table.z] / table.w.to_numpy()[:, None]
    want = np.linalg.inv(X.T @ X + np.linalg.inv(cov))
    assert_means(post, {"beta": want @ (X.T @ (table.y / table.w) + np.linalg.solve(cov, mean))})
    assert_allclose(np.cov(post["beta"].reshape(-1, 2).T), want, rtol=0.06)


def draw_covariance(priors, name, factor, generator):
    k = len(factor.columns)
    if isinstance(distribution := priors.get(f"var_{name}"), hb.InverseWishart):
        return stats.invwishart(distribution.df, distribution.scale).rvs(random_state=generator)
    sd = np.sqrt(distribution.rvs(k, rng=generator)) if distribution else priors[f"sd_{name}"].rvs(k, rng=generator)
    if max(factor.blocks) == 1:
        return np.diag(sd**2)
    return np.outer(sd, sd) * hb.LKJ(priors[f"corr_{name}"].eta, k).rvs(rng=generator)


HALF = hb.HalfNormal(1)
DESIGNS = {
    "few groups, variance near zero": ("y ~ x + (1 | c)", {"sd_c": hb.HalfNormal(0.1)}),
    "nested": ("y ~ x + (1 | c/b)", {"sd_c": hb.HalfCauchy(1), "var_c:b": hb.InverseGamma(3, 2)}),
    "crossed": ("y ~ x + (1 | a) + (z || b) + (1 | c)", {"sd_a": HALF, "sd_b": hb.Uniform(0.1, 1), "sd_c": HALF}),
    "slopes": ("y ~ z + (x + z | b)", {"sd_b": hb.Exponential(2), "corr_b": hb.LKJ(1.5)}),
    "crossed slopes": (
        "y ~ z + (x | a) + (z | c)",
        {"var_a": hb.InverseWishart(5, [[2, 0.5], [0.5, 1]]), "sd_c": HALF, "corr_c": hb.LKJ(1)},
    ),
    "equal groups": ("y ~ x + (t | equal) + (1 | c)", {"sd_equal": HALF, "corr_equal": hb.LKJ(1), "sd_c": HALF}),
}


def calibrate(design, replicates, solver="auto"):
    formula, priors = DESIGNS[design]
    priors = priors | {"beta": hb.Normal([1, 0], [2, 0.5]), "sigma": hb.LogNormal(0, 0.5)}
    table = random_table(np.random.default_rng(0), n=60, levels=(12, 6, 3))
    table = table.assign(equal=np.arange(60) // 3, t=np.arange(60) % 3, w=1 if "equal" in design else table.w)
    table["c"] = table.equal % 2 if "equal" in design else table.c
    dense = DenseModel(formula, table, table.w)

    def replicate(generator):
        truth = {name: priors[name].rvs(rng=generator) for name in ("beta", "sigma")}
        cov = {f.name: draw_covariance(priors, f.name, f, generator) for f in dense.factors}
        y, u = dense.simulate(truth["beta"], cov, truth["sigma"], generator)
        model = hb.MixedModel(formula, table.assign(y=y), weights="w", priors=priors, solver=solver)
        post = model.sample(310, chains=1, warmup=80, rng=generator)
        draws = {name: post[name] for name in truth}
        for name, matrix in cov.items():
            sd = np.sqrt(np.diag(matrix))
            truth |= {f"sd_{name}": sd, f"corr_{name}": matrix / np.outer(sd, sd), f"u_{name}": u[name][0]}
            truth[f"corr_{name}"][np.diag_indices(len(sd))] = 1
            draws |= {key: post[key] for key in (f"sd_{name}", f"corr_{name}")} | {
                f"u_{name}": post[f"u_{name}"][:, :, 0]
            }
        mean = dense.X @ truth["beta"] + sum(Z @ u[name].ravel() for name, Z in dense.Z.items())
        truth["misfit"] = np.square(y - mean).sum() / truth["sigma"] ** 2
        draws["misfit"] = np.square(y - post.overall_effects()).sum(axis=2) / post["sigma"] ** 2
        return truth, draws

    assert_calibrated(replicate, replicates=replicates)


SIZES = [80, pytest.param(2000, marks=pytest.mark.slow)]


@pytest.mark.filterwarnings("ignore::hbcore.ConvergenceWarning")
@pytest.mark.parametrize("replicates", SIZES)
@pytest.mark.parametrize("design", DESIGNS)
def test_calibration(design, replicates):
    calibrate(design, replicates)


@pytest.mark.filterwarnings("ignore::hbcore.ConvergenceWarning")
@pytest.mark.parametrize("replicates", SIZES)
@pytest.mark.parametrize("design", ["crossed", "crossed slopes"])
def test_calibration_with_separate_blocks(design, replicates, separate_blocks):
    calibrate(design, replicates)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::hbcore.ConvergenceWarning")
@pytest.mark.parametrize("design", ["crossed", "crossed slopes"])
def test_calibration_with_conjugate_gradients(design):
    calibrate(design, 1000, "iterative")


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * (n == "star")) for n in CASES])
def test_defaults_mix_on_real_data(name):
    case = CASES[name]
    summary = hb.MixedModel(case.formula, load(case.data)).sample(rng=1, progress=False).summary()
    assert summary.r_hat.max() < 1.01
    assert summary[["ess_bulk", "ess_tail"]].min(axis=None) > 400
    assert summary["mean"]["beta[Intercept]"] == pytest.approx(case.fixed, abs=0.15 * case.se)


def test_draws_do_not_depend_on_the_threads(separate_blocks):
    model = hb.MixedModel("y ~ x + (x | a) + (1 | b)", random_table(np.random.default_rng(0)))
    one, three = (model.sample(500, rng=7, threads=threads) for threads in (1, 3))
    for name in one:
        assert_array_equal(one[name], three[name])


def test_thinned_effects_keep_their_moments_and_stay_aligned():
    model = hb.MixedModel(SLEEP, hb.datasets.sleepstudy())
    full, thinned = model.sample(rng=1), model.sample(rng=1, latent_memory=120_000)
    assert thinned["u_Subject"].shape == (4, 100, 18, 2)
    assert_allclose(thinned.sd("u_Subject"), full["u_Subject"].std(axis=(0, 1), ddof=1))
    assert_allclose(thinned.predict(), full.overall_effects().mean(axis=(0, 1)))
    assert_allclose(thinned.overall_effects(), full.overall_effects()[:, ::10])


def test_a_new_group_gets_the_population_mean_and_a_wider_spread():
    post = hb.MixedModel("Reaction ~ Days + (1 | Subject)", hb.datasets.sleepstudy()).sample(rng=1)
    new = pd.DataFrame({"Days": [3], "Subject": [1]})
    population = post["beta"] @ [1, 3]
    assert post.predict(new)[0] == pytest.approx(population.mean())
    want = population.var() + np.mean(post["sd_Subject"] ** 2)
    assert post.overall_effects(new, rng=0).var() == pytest.approx(want, rel=0.12)


def test_priors_are_printed():
    priors = {"beta": {"Days": hb.Normal(0, 0.01)}, "sigma2": hb.InverseGamma(2, 500)}
    post = hb.MixedModel(SLEEP, hb.datasets.sleepstudy(), priors=priors).sample(rng=1)
    assert post.sd("beta")[1] == pytest.approx(0.01, rel=0.1)
    for text in ["Days Normal(mu=0, sd=0.01)", "InverseGamma(", "HalfStudentT(df=3", "LKJ(eta=1)", "standardised"]:
        assert text in str(post)


@pytest.mark.parametrize(
    ("priors", "error", "message"),
    [
        ({"sd_subject": HALF}, ValueError, "did you mean 'sd_Subject'"),
        ({"sd_Subject": HALF, "var_Subject": HALF}, ValueError, "give one"),
        ({"sd_Subject": hb.HalfNormal([1, 2, 3])}, ValueError, "its 2 columns"),
        ({"sd_Subject": 5}, TypeError, "sd_Subject"),
        ({"sigma": hb.Uniform(-2, -1)}, ValueError, "positive"),
        ({"corr_Subject": HALF}, TypeError, "LKJ"),
        ({"var_Subject": hb.InverseWishart(5, np.eye(3))}, ValueError, "InverseWishart"),
        ({"beta": hb.Normal([0, 0, 0], 1)}, ValueError, "Intercept, Days"),
        ({"beta": {"days": hb.Normal(0, 1)}}, ValueError, "did you mean 'Days'"),
        ({"beta": HALF}, TypeError, "beta"),
        ([HALF], TypeError, "dict"),
    ],
)
def test_bad_priors_are_refused_at_once(priors, error, message):
    with pytest.raises(error, match=message):
        hb.MixedModel(SLEEP, hb.datasets.sleepstudy(), priors=priors)


def test_short_chains_are_reported_by_name():
    with pytest.warns(hb.ConvergenceWarning, match="not mixed for .*sd_Subject"):
        hb.MixedModel(SLEEP, hb.datasets.sleepstudy()).sample(10, warmup=0, rng=1)


def test_draws_that_cannot_fit_are_refused():
    with pytest.raises(MemoryError, match="fewer draws"):
        hb.MixedModel(SLEEP, hb.datasets.sleepstudy()).sample(10**12)


def interrupt_after(seconds):
    threading.Timer(seconds, signal.raise_signal, [signal.SIGINT]).start()


def test_ctrl_c_keeps_the_draws():
    model = hb.MixedModel(SLEEP, hb.datasets.sleepstudy())
    interrupt_after(0.5)
    with pytest.warns(hb.ConvergenceWarning, match="Incomplete"):
        post = model.sample(20_000, thin=1000, rng=1)
    assert not post.complete
    assert 0 < post["sigma"].shape[1] < 20_000
    assert (post["sigma"] > 15).all()


def test_ctrl_c_stops_a_fit():
    table = random_table(np.random.default_rng(0), n=40_000, levels=(2000, 900, 5))
    model = hb.MixedModel("y ~ x + (x | a) + (x | b)", table)
    interrupt_after(0.1)
    with pytest.raises(KeyboardInterrupt):  # noqa: PT012
        for _ in range(50):
            model.fit()
