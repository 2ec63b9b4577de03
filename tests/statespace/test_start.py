"""Diffuse and very wide starts whose first rows are nearly collinear, against QR and against 250 digits."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

import hbcore as hb
from hbcore.statespace import autoregressive, level, regression, seasonal, trend
from tests.oracles.calibration import assert_means
from tests.oracles.state_space_exact import least_squares, textbook

T = np.arange(40.0)
NOISE = np.random.default_rng(0).normal(size=40)
REGRESSORS = {
    "unix minutes": 1.7e9 + 60 * T,
    "unix nanoseconds": 1e9 * (1.7e9 + T),
    "years": 1980 + T,
    "far from zero": 1e7 + NOISE,
    "zero at first": np.where(T < 20, 0, 1.7e9 + T),
    "tiny at first": np.where(T < 20, 1e-9, 1) * NOISE,
    "growing": np.exp(T / 2),
}


def assert_moments(got, mean, cov, tolerance=1e-6):
    """In units of the true standard deviations."""
    sd = np.sqrt(np.diagonal(cov, axis1=-2, axis2=-1))
    assert np.abs((got[0] - mean) / sd).max() < tolerance
    assert np.abs((got[1] - cov) / sd[..., None] / sd[..., None, :]).max() < tolerance


def assert_draws(draws, mean, sd):
    scores = (draws - mean) / sd
    assert np.abs(scores.mean(axis=0)).max() < 5 / np.sqrt(len(draws))
    assert np.abs(scores.std(axis=0) - 1).max() < 5 / np.sqrt(2 * len(draws))


def waves(t, period, count):
    angles = 2 * np.pi * np.outer(t, np.arange(1, count + 1)) / period
    return np.column_stack([np.ones(len(t)), np.stack([np.cos(angles), np.sin(angles)], axis=2).reshape(len(t), -1)])


def walk_cov(n, level_sd, noise_sd):
    return level_sd**2 * np.minimum.outer(np.arange(n), np.arange(n)) + noise_sd**2 * np.eye(n)


@pytest.mark.parametrize("period", [24, 48, 52.18, 96, 168, 288, 365.25])
@pytest.mark.parametrize("count", range(1, 11))
def test_harmonics_are_generalised_least_squares(period, count):
    rng, n = np.random.default_rng(count), int(period) + 40
    level_sd, noise_sd = [(0, 1), (0.2, 1), (0.2, 0)][count % 3]
    X, cov = waves(np.arange(n + 1), period, count), walk_cov(n + 1, level_sd, noise_sd) + 1
    y = X @ rng.normal(size=X.shape[1]) + np.linalg.cholesky(cov) @ rng.normal(size=n + 1)
    y[rng.random(n + 1) < 0.1] = y[n] = np.nan
    start, start_cov, loglik = least_squares(y, X, cov)  # the 1 that was added to cov is the diffuse level's too
    model = hb.StateSpace.from_parts(level(level_sd), seasonal(period, 0, harmonics=count), noise_sd=noise_sd)
    smoothed, state = model.smooth(y[:n]), model.start()
    for part in np.split(y[:n], [1, 2, 7, 30, 31]):
        state = state.filter(part).last
    assert_allclose([smoothed.loglik, model.loglik(y[:n]), state.loglik], loglik, rtol=0, atol=1e-7)
    assert_moments((smoothed.mean[0, 1:], smoothed.cov[0, 1:, 1:]), start[1:], start_cov[1:, 1:], 1e-7)
    assert_moments((state.mean, state.cov), smoothed.mean[-1], smoothed.cov[-1], 1e-7)

    seen = ~np.isnan(y)
    weights = np.linalg.solve(cov[np.ix_(seen, seen)], cov[seen, n])
    rest = X[n] - weights @ X[seen]
    variance = cov[n, n] - weights @ cov[seen, n] + rest @ start_cov @ rest
    ahead = state.forecast(1)
    assert_allclose([ahead.mean.item(), ahead.cov.item()], [weights @ y[seen] + rest @ start, variance], rtol=1e-7)


@pytest.mark.parametrize("name", REGRESSORS)
@pytest.mark.parametrize(
    ("level_sd", "noise_sd", "initial_cov"), [(0, 1, None), (0.5, 1, None), (0.5, 0, None), (0, 1, 1e20), (1, 0, 1e12)]
)
def test_awkward_regressors(name, level_sd, noise_sd, initial_cov):
    x, rng = REGRESSORS[name], np.random.default_rng(1)
    y = np.where(rng.random(40) < 0.15, np.nan, 3 * x / x.max() + rng.normal(size=40))
    parts = level(level_sd), regression(x, 0), seasonal(2, 0.1)
    model = hb.StateSpace.from_parts(*parts, noise_sd=noise_sd, initial_cov=initial_cov)
    matrices = np.diag([1, 1, -1]), np.column_stack([T**0, x, T**0]), np.diag([level_sd**2, 0, 0.1**2]), noise_sd**2
    filtered, smoothed, loglik = textbook(y, *matrices, initial_cov and initial_cov * np.eye(3))
    forwards, backwards, state = model.filter(y), model.smooth(y), model.start()
    for value in y:
        state = state.update(value)
    assert_moments((forwards.mean[25:], forwards.cov[25:]), filtered[0][25:], filtered[1][25:], 1e-5)
    assert_moments((backwards.mean, backwards.cov), *smoothed, 1e-5)
    assert_moments((state.mean, state.cov), filtered[0][-1], filtered[1][-1], 1e-5)
    assert_allclose([forwards.loglik, backwards.loglik, state.loglik], loglik, rtol=0, atol=1e-5)
    assert_draws(model.draw_states(y, 500, rng=1), smoothed[0], np.sqrt(np.einsum("tii->ti", smoothed[1])))


@pytest.mark.parametrize("initial_cov", [None, 1e3, 1e30])
@pytest.mark.parametrize("n", [15, 17, 1000, 30_000])
def test_a_fixed_line_however_early_the_collapse(n, initial_cov):
    X, y = np.column_stack([np.ones(n), np.arange(n)]), np.random.default_rng(n).normal(size=n)
    R = np.linalg.qr(np.vstack([np.c_[X, y], np.eye(2, 3) / np.sqrt(initial_cov or np.inf)]), mode="r")
    root = np.linalg.inv(R[:2, :2])
    model = hb.StateSpace.from_parts(trend(0, 0), noise_sd=1, initial_cov=initial_cov)
    smoothed = model.smooth(y)
    assert_moments((smoothed.mean[0], smoothed.cov[0]), root @ R[:2, 2], root @ root.T)
    assert_draws(model.draw_states(y, 100, rng=1)[:, 0], root @ R[:2, 2], np.linalg.norm(root, axis=1))


def test_one_state_whose_first_loading_is_tiny():
    x = REGRESSORS["tiny at first"] * np.where(T < 20, 1e-6, 1)
    last = hb.StateSpace.from_parts(regression(x, 0), noise_sd=1).filter(NOISE[::-1]).last
    assert_allclose([last.mean.item(), last.cov.item()], [x @ NOISE[::-1] / (x @ x), 1 / (x @ x)], rtol=1e-12)


@pytest.mark.parametrize(
    ("parts", "repeated"),
    [
        ([regression(1.7e9 + np.arange(601), 0)], regression(np.arange(601), 0, names="since")),
        ([seasonal(168, 0, harmonics=8)], seasonal(24, 0, harmonics=1, name="daily")),
        ([seasonal(365.25, 0, harmonics=5)], regression(np.full(601, 0.3), 0)),
    ],
)
def test_a_part_that_repeats_others_is_undetermined_and_changes_no_forecast(parts, repeated):
    y, parts = np.random.default_rng(2).normal(size=600), [autoregressive([0.5], 1), level(0.1), *parts]
    model, plain = (hb.StateSpace.from_parts(*each, noise_sd=1) for each in ([*parts, repeated], parts))
    filtered, want = model.filter(y), plain.filter(y)
    assert np.isinf(filtered.sd[-1, -1])
    assert_allclose(filtered.sd[-1, 0], want.sd[-1, 0], rtol=1e-6)
    got, want = filtered.forecast(1), want.forecast(1)
    assert_allclose([got.mean, got.sd], [want.mean, want.sd], atol=1e-5)
    assert model.loglik(y) - model.loglik(2 * y) == pytest.approx(plain.loglik(y) - plain.loglik(2 * y), abs=1e-4)
    with pytest.raises(ValueError, match="do not determine every diffuse state"):
        model.smooth(y)


@pytest.mark.parametrize("n", [30, 50, 100])
def test_variances_are_refused_where_rounding_decides_the_rank(n):
    y, parts = np.random.default_rng(n).normal(size=n), (level(), seasonal(365.25, 0, harmonics=10))
    model = hb.StateSpace.from_parts(*parts)
    known = model.given(level=0.1, noise=1)
    assert np.isnan(known.filter(y).loglik)
    for call in (model.fit, known.loglik, lambda y: model.sample(y, states=False)):
        with pytest.raises(ValueError, match="too few to tell the diffuse states apart"):
            call(y)
    assert hb.StateSpace.from_parts(*parts, initial_cov=100).fit(y).converged
    unused = hb.StateSpace.from_parts(level(), regression(np.zeros(n), 0))
    assert_allclose(unused.fit(y).sd, hb.StateSpace.from_parts(level()).fit(y).sd, atol=1e-5)


def test_a_stream_recovers_its_likelihood_once_the_rank_is_clear():
    y = np.random.default_rng(1).normal(size=(2, 250))
    y[0, 30:100] = np.nan
    model = hb.StateSpace.from_parts(level(0), seasonal(365.25, 0, harmonics=6), noise_sd=1)
    early = model.filter(y[:, :100], many=True).last
    assert np.isnan(early.loglik).tolist() == [True, False]
    want = least_squares(y[1], waves(np.arange(250), 365.25, 6), np.eye(250))[2]
    assert_allclose(early.filter(y[:, 100:]).loglik, [model.loglik(y[0]), want], rtol=1e-9)


def test_an_exact_pattern_of_harmonics_is_recovered():
    X = waves(np.arange(400), 365.25, 6)
    start = np.random.default_rng(3).normal(size=13)
    model = hb.StateSpace.from_parts(level(0), seasonal(365.25, 0, harmonics=6), noise_sd=0)
    assert_allclose(model.smooth(X @ start).mean[0], start, atol=1e-8)


def test_a_state_saved_before_the_collapse_goes_on(tmp_path):
    model = hb.StateSpace.from_parts(level(0.1), regression(REGRESSORS["unix minutes"], 0), noise_sd=1)
    model.filter(NOISE[:9]).last.save(tmp_path / "state.hb")
    assert_allclose(hb.load(tmp_path / "state.hb").filter(NOISE[9:]).mean, model.filter(NOISE).mean[9:], rtol=1e-9)


def test_variances_are_estimated_and_sampled_under_harmonics():
    rng, n = np.random.default_rng(4), 130
    X = waves(np.arange(n), 96, 6)
    y = X @ rng.normal(size=13) + 0.5 * rng.normal(size=n).cumsum() + rng.normal(size=n)
    model = hb.StateSpace.from_parts(level(), seasonal(96, 0, harmonics=6))
    want = optimize.minimize(lambda x: -least_squares(y, X, walk_cov(n, *np.exp(x)))[2], [0, 0], method="Nelder-Mead")
    for method in ("ml", "em"):
        fit = model.fit(y, method)
        assert_allclose(fit.sd, np.exp(want.x), rtol=1e-3)
        assert fit.loglik == pytest.approx(-want.fun, abs=1e-6)

    grid = np.array([(a, b) for a in np.arange(0.025, 1.4, 0.05) for b in np.arange(0.5, 1.5, 0.05)])
    exact = [least_squares(y, X, walk_cov(n, *sds)) for sds in grid]
    weights = np.exp([each[2] + want.fun for each in exact] - (grid**2).sum(axis=1) / 2)
    weights /= weights.sum()
    post = model.sample(y, 400, priors={"sd_level": hb.HalfNormal(1), "sd_noise": hb.HalfNormal(1)}, rng=1)
    draws = {"level": post["sd_level"], "noise": post["sd_noise"], "start": post["state"][:, :, 0]}
    means = {"level": weights @ grid[:, 0], "noise": weights @ grid[:, 1], "start": weights @ [e[0] for e in exact]}
    assert_means(draws, means)
