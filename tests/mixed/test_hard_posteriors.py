"""Variances with several modes or on a ridge, against quadrature of their marginal posterior."""

import numpy as np
import pytest
from scipy import special

import hbcore as hb
from hbcore.mixed.form.blocks import plan_blocks
from tests.catalogue import assert_same_draws
from tests.oracles.calibration import assert_calibrated, assert_means

FLAT = hb.Normal(0, 1e4)


def marginal_posterior(variances, X, y, sds, scale):
    """The mass and the mean of beta at each point of a grid, with independent rows and half-normal priors."""
    weights = 1 / variances
    information, score = np.einsum("gi,ia,ib->gab", weights, X, X), (weights * y) @ X
    beta = np.linalg.solve(information, score[..., None])[..., 0]
    deviance = np.log(variances).sum(axis=1) + np.linalg.slogdet(information)[1] + weights @ y**2
    return special.softmax(-0.5 * (deviance - (score * beta).sum(axis=1) + sum(s * s for s in sds) / scale**2)), beta


def two_slopes(between, noise=0.1, **options):
    """x has no effect within groups and a large one between them: either beta explains that, or the intercepts do."""
    rng, g = np.random.default_rng(0), np.repeat(np.arange(40), 3)
    centres = rng.normal(size=40)[g]
    data = {"g": g, "x": centres + noise * rng.normal(size=120), "y": between * centres + noise * rng.normal(size=120)}
    priors = {"beta": FLAT, "sd_g": hb.HalfNormal(10), "sigma": hb.HalfNormal(10)}
    return data, hb.MixedModel("y ~ x + (1 | g)", data, priors=priors | options.pop("priors", {}), **options)


@pytest.mark.parametrize(("between", "noise"), [(3.5, 0.1), (3.65, 0.1), (3.8, 0.1), (16.6, 0.005)])
def test_every_chain_gives_two_modes_their_weights(between, noise):
    data, model = two_slopes(between, noise)
    values, vectors = np.linalg.eigh(1.0 * (data["g"][:, None] == data["g"]))
    axes = np.geomspace(1e-6, 40, 200), np.geomspace(0.5, 30, 90) * noise
    sd, sigma = (axis.ravel() for axis in np.meshgrid(*axes))
    X, y = vectors.T @ np.c_[np.ones(120), data["x"]], vectors.T @ data["y"]
    mass, beta = marginal_posterior(np.outer(sd * sd, values) + (sigma * sigma)[:, None], X, y, [sd, sigma], 10)
    mass *= sd * sigma / (mass @ (sd * sigma))  # the grid is even in the logs
    weight = mass @ (sd > 0.8)
    assert 0.02 < weight < 0.98
    assert mass @ ((sd > 0.5) & (sd < 1.2)) < 1e-6, "the valley is to be too deep for a local step"

    post = model.sample(chains=12, rng=1)
    high = 1.0 * (post["sd_g"][..., 0] > 0.8)
    assert np.all(abs(high.mean(axis=1) - weight) < 6 * np.sqrt(weight * (1 - weight) / 500))
    found = {"high": high, "beta": post["beta"], "sigma": post["sigma"]}
    assert_means(found, {"high": weight, "beta": mass @ beta, "sigma": mass @ sigma}, fewest_effective=5000)


def test_nearly_normal_t_errors_give_the_modes_the_same_weights():
    models = two_slopes(3.65), two_slopes(3.65, family="student_t", priors={"df": hb.Uniform(5000, 6000)})
    normal, heavy = (1.0 * (model.sample(rng=1)["sd_g"][..., 0] > 0.8) for _, model in models)
    exact, error = {"high": normal.mean()}, {"high": hb.diagnose(normal).mcse}
    assert_means({"high": heavy}, exact, exact_error=error, fewest_effective=1000)


def test_two_modes_of_the_heterogeneity_of_studies():
    """The precise studies agree, and the imprecise ones differ by more than their errors."""
    se = np.repeat([0.01, 1.0], [8, 12])
    y = se * np.tile([-1, 1], 10) * np.repeat([0.9, 2.85], [8, 12])
    priors = {"beta": FLAT, "sd_study": hb.HalfNormal(10)}
    model = hb.MixedModel("y ~ (1 | study)", {"y": y, "se": se, "study": range(20)}, known_se="se", priors=priors)
    sd = (np.arange(40_000) + 0.5) / 4000
    mass, _ = marginal_posterior((sd * sd)[:, None] + se * se, np.ones((20, 1)), y, [sd], 10)
    assert 0.02 < mass @ (sd > 0.2) < 0.98
    high = 1.0 * (model.sample(rng=1)["sd_study"][..., 0] > 0.2)
    assert_means({"high": high}, {"high": mass @ (sd > 0.2)}, fewest_effective=2000)


def nearly_the_same_factors(rng, levels, sds):
    """Each level has two rows. In all but ten levels of a, those share their level of b too."""
    a = np.repeat(np.arange(levels), 2)
    b = np.where(a < 10, levels + np.arange(2 * levels), a)
    y = sum(sd * rng.normal(size=3 * levels)[g] for sd, g in zip(sds, (a, b, np.arange(2 * levels)), strict=True))
    return {"a": a, "b": b, "y": y}


@pytest.mark.parametrize("levels", [300, pytest.param(8000, marks=pytest.mark.slow)])
def test_a_ridge_is_followed_to_both_ends(levels):
    data = nearly_the_same_factors(np.random.default_rng(1), levels, (1, 1, 2))
    priors = {"beta": hb.Normal(0, 1e-6), **dict.fromkeys(["sd_a", "sd_b", "sigma"], hb.HalfNormal(5))}
    post = hb.MixedModel("y ~ (1 | a) + (1 | b)", data, priors=priors).sample(rng=1, latent_memory=1e6)

    pairs, reach = data["y"].reshape(-1, 2), np.linspace(-1, 1, 41) * 10 / np.sqrt(levels)
    axes = np.sqrt(2) * (1 + reach), (np.arange(60) + 0.5) * np.pi / 120, 2 + reach
    total, angle, sigma = (axis.ravel() for axis in np.meshgrid(*axes))
    a, b = total * np.cos(angle), total * np.sin(angle)
    deviance = (total**2 + sigma**2) / 25 - 2 * np.log(total)
    for rows, of_sum, of_difference in (pairs[:10], 2 * a * a + b * b, b * b), (pairs[10:], 2 * total**2, 0):
        for values, variance in (rows @ [1, 1], of_sum + sigma**2), (rows @ [1, -1], of_difference + sigma**2):
            deviance += len(rows) * np.log(variance) + values @ values / (2 * variance)
    mass = special.softmax(-deviance / 2)

    drawn = np.arctan2(post["sd_b"][..., 0], post["sd_a"][..., 0])
    found = {"a": post["sd_a"][..., 0], "sigma": post["sigma"]}
    found |= {"one end": 1.0 * (drawn < np.pi / 20), "other end": 1.0 * (drawn > 9 * np.pi / 20)}
    exact = {"a": mass @ a, "sigma": mass @ sigma}
    exact |= {"one end": mass @ (angle < np.pi / 20), "other end": mass @ (angle > 9 * np.pi / 20)}
    assert_means(found, exact, fewest_effective=1500)


def test_large_factors_share_a_block_only_if_they_are_entangled():
    rng = np.random.default_rng(1)
    data = nearly_the_same_factors(rng, 8000, (1, 1, 2)) | {"c": rng.integers(0, 2000, 16_000)}
    plan = plan_blocks(hb.MixedModel("y ~ (1 | a) + (1 | b) + (1 | c)", data)._form, True)
    assert sorted(len(layout.members) for layout, *_ in plan) == [1, 2]


@pytest.mark.filterwarnings("ignore::hbcore.ConvergenceWarning")
@pytest.mark.parametrize("replicates", [60, pytest.param(1000, marks=pytest.mark.slow)])
def test_calibration_on_a_ridge(replicates):
    def replicate(rng):
        sds = abs(rng.normal(size=3))
        data = nearly_the_same_factors(rng, 100, sds)
        priors = {"beta": hb.Normal(0, 1e-6), **dict.fromkeys(["sd_a", "sd_b", "sigma"], hb.HalfNormal(1))}
        post = hb.MixedModel("y ~ (1 | a) + (1 | b)", data, priors=priors).sample(100, chains=1, warmup=60, rng=rng)
        return {"sd_a": sds[:1], "sd_b": sds[1:2], "sigma": sds[2]}, post

    assert_calibrated(replicate, replicates=replicates)


@pytest.mark.filterwarnings("ignore::hbcore.ConvergenceWarning")
def test_modes_and_ridges_survive_a_break():
    ridge = hb.MixedModel("y ~ (1 | a) + (1 | b)", nearly_the_same_factors(np.random.default_rng(1), 300, (1, 1, 2)))
    for model in two_slopes(3.65)[1], ridge:
        assert_same_draws(model.sample(5, rng=1).extend(30), model.sample(35, rng=1))
