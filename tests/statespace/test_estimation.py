"""Unknown variances: maximum likelihood and EM against other optimisers, and MCMC against quadrature."""

from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import hbcore as hb
from hbcore.statespace import Unknown, autoregressive, level, regression, seasonal, trend
from tests.oracles.calibration import assert_calibrated, assert_means
from tests.oracles.state_space import dense_posterior

NILE = hb.datasets.nile().set_index("year")["flow"]
LOCAL_LEVEL = hb.StateSpace.from_parts(level())
METHODS = pytest.mark.parametrize("method", ["ml", "em"])


@METHODS
@pytest.mark.parametrize(("shift", "scale"), [(0, 1), (1e9, 1), (0, 1e-9), (0, 1e9)])
def test_nile_in_any_units(method, shift, scale):
    fit = LOCAL_LEVEL.fit(shift + scale * NILE, method=method)
    assert fit.converged
    # Durbin and Koopman's local level model, as statsmodels fits it with use_exact_diffuse=True
    assert_allclose((fit.sd[["level", "noise"]] / scale) ** 2, [1469.18, 15098.5], rtol=3e-4)
    assert fit.loglik + 99 * np.log(scale) == pytest.approx(-633.464564, abs=1e-5)
    assert fit.model.loglik(shift + scale * NILE) == fit.loglik


@METHODS
@pytest.mark.parametrize("seed", range(3))
def test_a_structural_model_reaches_at_least_statsmodels_maximum(method, seed):
    from statsmodels.tsa.statespace.structural import UnobservedComponents

    rng = np.random.default_rng(seed)
    y = rng.normal(size=120).cumsum() + np.tile([3, -1, 0, -2], 30) + rng.normal(size=120)
    y[rng.random(120) < 0.1] = np.nan
    fit = hb.StateSpace.from_parts(trend(), seasonal(4)).fit(y, method=method)
    peer = UnobservedComponents(y, "lltrend", seasonal=4, use_exact_diffuse=True)
    assert fit.converged
    assert fit.loglik >= peer.fit(disp=False).llf - 1e-4
    assert fit.loglik == pytest.approx(peer.loglike(fit.sd[["noise", "level", "slope", "seasonal"]] ** 2), abs=1e-7)


def test_aic_counts_the_diffuse_states_as_statsmodels_does():
    from statsmodels.tsa.statespace.structural import UnobservedComponents

    fit = LOCAL_LEVEL.fit(NILE)
    peer = UnobservedComponents(np.asarray(NILE, float), "llevel", use_exact_diffuse=True)
    assert (fit.n_obs, fit.n_parameters) == (100, 3)
    assert fit.aic == pytest.approx(peer.smooth(fit.sd[["noise", "level"]] ** 2).aic, abs=1e-6)


@METHODS
def test_shared_stationary_and_multivariate_unknowns_over_many_series(method):
    rng = np.random.default_rng(3)
    T, Z = np.array([[0.7, 0], [0, 1]]), np.array([[1, 1], [0, 1], [1, 0], [0.5, -1]])
    known = np.array([[0, 0, 0, 0], [0, 0, 0, 0], [0, 0, 1, 0.4], [0, 0, 0.4, 1]])
    obs_cov = known.astype(object)
    obs_cov[0, 0] = obs_cov[1, 1] = Unknown("noise")
    model = hb.StateSpace(T, Z, [Unknown("ar"), Unknown("walk")], obs_cov, stationary=[True, False])
    y = (rng.normal(size=(2, 12, 2)).cumsum(axis=1) @ Z.T) + rng.normal(size=(2, 12, 4))
    y[rng.random(y.shape) < 0.15] = np.nan

    def loss(logs):
        ar, walk, noise = np.exp(2 * logs)
        H, start = known + np.diag([noise, noise, 0, 0]), np.diag([ar / (1 - 0.49), 0])
        return -sum(dense_posterior(each, T, Z, np.diag([ar, walk]), H, [0, 0], start, [False, True])[2] for each in y)

    want, fit = optimize.minimize(loss, np.zeros(3)), model.fit(y, method=method)
    assert_allclose(fit.sd, np.exp(want.x), rtol=1e-3)
    assert fit.loglik == pytest.approx(-want.fun, abs=1e-7)


@METHODS
def test_a_variance_of_zero_is_an_ordinary_answer(method):
    y = np.tile([1.0, -1.0, 0.5, -0.7], 25)
    fit = LOCAL_LEVEL.fit(y, method=method)
    assert fit.converged
    assert_allclose(fit.sd, [0, y.std(ddof=1)], rtol=1e-5)
    fit = LOCAL_LEVEL.fit(walk := np.sin(np.arange(100) / 5), method=method)
    assert_allclose(fit.sd, [np.sqrt(np.mean(np.diff(walk) ** 2)), 0], rtol=1e-5)


@METHODS
def test_data_that_cannot_give_an_estimate_are_refused(method):
    with pytest.raises(ValueError, match="fits y exactly"):
        LOCAL_LEVEL.fit(np.full(30, 2.5), method=method)
    with pytest.raises(ValueError, match="2 observations cannot determine"):
        LOCAL_LEVEL.fit([1, np.nan, 2], method=method)


@pytest.mark.parametrize("seed", range(6))
def test_the_fit_is_the_highest_peak_of_a_short_series(seed):
    """Against a grid that includes every set of zero variances, with their common scale profiled out."""
    rng, t = np.random.default_rng(seed), np.arange(16)
    y = 2 * np.sin(t * rng.uniform(0.2, 2)) + (t > 8) * rng.normal(0, 3) + rng.standard_t(3, 16)
    fit = hb.StateSpace.from_parts(trend(), autoregressive([0.7])).fit(y)
    walk, X = np.tri(16, k=-1), np.c_[t**0, t]
    contrasts = np.linalg.qr(X, mode="complete")[0][:, 2:]
    parts = [walk @ walk.T, walk @ walk @ (walk @ walk).T, 0.7 ** abs(t - t[:, None]) / 0.51, np.eye(16)]
    shares = np.array(list(product([0, *np.logspace(-3, 0, 6)], repeat=4))[1:])
    covs, z = np.tensordot(shares, contrasts.T @ parts @ contrasts, 1), contrasts.T @ y
    scales = np.linalg.solve(covs, z) @ z / 14
    peaks = -0.5 * (14 * np.log(scales) + 14 + np.linalg.slogdet(covs)[1] + np.linalg.slogdet(X.T @ X)[1])
    assert -1e-6 < fit.loglik - (peaks.max() - 8 * np.log(2 * np.pi)) < 0.3


def test_the_posterior_matches_quadrature():
    y = NILE.to_numpy(float)[:25, None].copy()
    y[7] = np.nan
    priors = {"sd_level": hb.HalfNormal(50), "var_noise": hb.InverseGamma(3, 3e4)}
    post = LOCAL_LEVEL.sample(y, priors=priors, draws=2000, rng=1)
    grid = np.array([(a, b) for a in np.arange(4, 240, 8.0) for b in np.arange(50, 300, 10.0)])
    one, zero = np.eye(1), np.zeros((1, 1))
    exact = [dense_posterior(y, one, one, one * a**2, one * b**2, [0], zero, True) for a, b in grid]
    log_prior = (
        -0.5 * (grid[:, 0] / 50) ** 2 + stats.invgamma.logpdf(grid[:, 1] ** 2, 3, scale=3e4) + np.log(grid[:, 1])
    )
    weights = special.softmax(log_prior + [each[2] for each in exact])
    state = np.tensordot(weights, [each[0] for each in exact], 1)
    assert_means(post, {"sd_level": weights @ grid[:, 0], "sd_noise": weights @ grid[:, 1], "state": state})
    square = weights @ [(mean[7, 0] - state[7, 0]) ** 2 + joint[7, 0, 7, 0] for mean, joint, _ in exact]
    assert_means({"square": (post["state"][:, :, 7, 0] - state[7, 0]) ** 2}, {"square": square})


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::hbcore.ConvergenceWarning")
def test_calibration():
    x = np.random.default_rng(0).normal(size=20)
    model = hb.StateSpace.from_parts(autoregressive([0.6]), regression(x), initial_cov=1)
    priors = {f"sd_{name}": hb.HalfNormal(1) for name in model.unknowns}

    def replicate(rng):
        ar, drift, noise = np.abs(rng.normal(size=3))
        state = [rng.normal(size=2) * [ar / 0.8, 1]]
        for _ in range(19):
            state.append(state[-1] * [0.6, 1] + rng.normal(size=2) * [ar, drift])
        state = np.array(state)
        y = state[:, 0] + x * state[:, 1] + noise * rng.normal(size=20)
        truth = {"sd_ar": ar, "sd_x0": drift, "sd_noise": noise, "state": state}
        return truth, model.sample(y, priors=priors, draws=150, chains=2, rng=rng)

    assert_calibrated(replicate)


def test_a_posterior_is_labelled_and_repeatable():
    post = LOCAL_LEVEL.sample(NILE, rng=2)
    assert post.labels("state") == [list(NILE.index), ["level"]]
    assert list(post.summary().index) == ["sd_level", "sd_noise"]
    assert "HalfStudentT" in repr(post)
    assert np.array_equal(post["state"], LOCAL_LEVEL.sample(NILE, rng=2, threads=1)["state"])
    assert LOCAL_LEVEL.sample(NILE, states=False, rng=2).names == ("sd_level", "sd_noise")
    assert LOCAL_LEVEL.sample(np.reshape(NILE.to_numpy(), (4, 25)), many=True, rng=2)["state"].shape == (
        4,
        1000,
        4,
        25,
        1,
    )
