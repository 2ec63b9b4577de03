"""Unknown coefficients, standard errors and innovations, against dense normal densities."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, optimize, signal, special, stats

import hbcore as hb
from hbcore.statespace import Unknown, autoregressive, level
from hbcore.statespace.joint import Surface
from tests.catalogue import as_stored
from tests.oracles.calibration import assert_calibrated, assert_means

NOISE = np.random.default_rng(0).normal(size=(3, 120))
Y = signal.lfilter([1], [1, -1.2, 0.5], NOISE[0]) + 0.7 * NOISE[1]


def ar_cov(coefficients, sd, n):
    response = signal.lfilter([sd], np.r_[1, -np.array(coefficients)], np.eye(1, 3000)[0])
    return linalg.toeplitz([response[k:] @ response[: 3000 - k] for k in range(n)])


def test_an_autoregression_in_noise_has_the_dense_estimates_and_errors():
    def minus_loglik(x):
        return -stats.multivariate_normal.logpdf(Y, cov=ar_cov(x[2:], x[0], 120) + x[1] ** 2 * np.eye(120))

    fit = as_stored(hb.StateSpace.from_parts(autoregressive([None, None]))).fit(Y)
    x, steps = fit.estimates.to_numpy(), 1e-3 * np.eye(4)
    slopes = [[optimize.approx_fprime(x + side * step, minus_loglik, 1e-6) for side in (1, 0, -1)] for step in steps]
    assert list(fit.estimates.index) == ["sd_ar", "sd_noise", "ar1", "ar2"]
    assert (fit.loglik, fit.n_parameters) == (pytest.approx(-minus_loglik(x)), 4)
    assert_allclose(slopes[0][1], 0, atol=1e-2)
    assert_allclose(as_stored(fit).se, np.sqrt(np.diag(np.linalg.inv([(a - c) / 2e-3 for a, _, c in slopes]))), 1e-2)


def test_an_autoregression_next_to_a_unit_root_has_its_peak_and_errors():
    y = np.cumsum(signal.lfilter([1], [1, -0.4], 1 + np.random.default_rng(3).normal(size=400)))
    model = hb.StateSpace.from_parts(autoregressive([None, None]), noise_sd=0, obs_input=Unknown("mean"))
    fit = model.fit(y, inputs=np.ones(400))

    def minus_loglik(x):
        """By the partial autocorrelations, in which the peak is round."""
        sd, first, second, mean = np.exp(x[0]), np.tanh(x[1]), np.tanh(x[2]), 100 * x[3]
        z, spread = y - mean, sd / np.sqrt(1 - second**2)
        errors = np.r_[z[0], z[1] - first * z[0], z[2:] - first * (1 - second) * z[1:-1] - second * z[:-2]]
        return -stats.norm.logpdf(errors, 0, np.r_[spread / np.sqrt(1 - first**2), spread, np.full(398, sd)]).sum()

    best, steps = optimize.minimize(minus_loglik, [0, 4, -0.5, 3]), 1e-3 * np.eye(4)
    slopes = [[optimize.approx_fprime(best.x + side * step, minus_loglik, 1e-5) for side in (1, -1)] for step in steps]
    error = np.sqrt(np.linalg.inv([(a - b) / 2e-3 for a, b in slopes])[2, 2]) / np.cosh(best.x[2]) ** 2
    assert fit.converged
    assert (fit.loglik, fit.se["ar2"]) == (pytest.approx(-best.fun, abs=1e-3), pytest.approx(error, rel=0.03))


def test_every_kind_of_entry_gives_the_likelihood_of_the_filled_model():
    a, b, c, d, e, f, g = map(Unknown, "abcdefg")
    model = hb.StateSpace(
        [[a, 0.2, 0], [b, a, 0], [0, 0, 1]],
        [[1, c, 1], [0, 1, 0]],
        [[Unknown("q"), d, 0], [d, 1, 0], [0, 0, 0.1]],
        [[Unknown("r"), d], [d, Unknown("r")]],
        initial_mean=[e, 0, 0],
        stationary=[True, True, False],
        state_input=[[f], [0], [0.3]],
        obs_input=[[g], [f]],
    )
    y = np.stack([NOISE[:2].T, NOISE[1:].T])
    y[0, 3:6, 0] = np.nan
    problem = model._problem(y, NOISE[2], True)
    surface = Surface(problem)
    for x in surface.starts():
        assert surface(x) == pytest.approx(problem.given(*surface.values(x))[0].loglik(y, inputs=NOISE[2]).sum())


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_inputs_alone_are_least_squares(unit):
    X = np.c_[np.ones(120), 1900 + np.arange(120)]
    y = unit * (1000 + 0.1 * X[:, 1] + NOISE[0])
    fit = hb.StateSpace(0, 0, 0, Unknown("noise"), initial_cov=0, obs_input=[[Unknown("a"), Unknown("b")]]).fit(
        y, inputs=X
    )
    beta, (squares,), *_ = np.linalg.lstsq(X, y)
    assert_allclose(fit.estimates, [np.sqrt(squares / 120), *beta], rtol=1e-4)
    assert_allclose(fit.se, np.sqrt(squares / 120 * np.r_[1 / 240, np.diag(np.linalg.inv(X.T @ X))]), rtol=1e-2)


def test_unknown_covariances_are_the_sample_ones():
    y, c = NOISE[:2].T @ [[1, 3], [0, 1]], Unknown("c")
    fit = hb.StateSpace(0, [[0], [0]], 0, [[Unknown("a"), c], [c, Unknown("b")]], initial_cov=0).fit(y)
    cov = y.T @ y / 120
    assert_allclose(fit.estimates, [*np.sqrt(np.diag(cov)), cov[0, 1]], rtol=1e-4)


def test_what_the_data_do_not_fix_has_no_standard_error():
    model = hb.StateSpace(Unknown("phi"), Unknown("loading"), Unknown("state"), Unknown("noise"), stationary=True)
    se = model.fit(signal.lfilter([1], [1, -0.8], NOISE[0]) + NOISE[1]).se
    assert list(se.index[se.isna()]) == ["sd_state", "loading"]


def test_the_posterior_of_a_coefficient_is_that_of_quadrature():
    y, grid = Y[:25], np.linspace(-0.99, 0.99, 199)
    logs = [stats.multivariate_normal.logpdf(y, cov=ar_cov([phi], 1, 25) + np.eye(25)) for phi in grid]
    exact = special.softmax(logs + stats.norm.logpdf(grid, 0, 0.3)) @ grid
    model = hb.StateSpace.from_parts(autoregressive(None, 1), noise_sd=1)
    assert_means(model.sample(y, priors={"ar1": hb.Normal(0, 0.3)}, rng=1), {"ar1": exact})


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::hbcore.ConvergenceWarning")
def test_calibration():
    priors = {"sd_q": hb.HalfNormal(1), "sd_r": hb.HalfNormal(1), "phi": hb.Uniform(-1, 1), "b": hb.Normal(0, 1)}
    model = hb.StateSpace(Unknown("phi"), 1, Unknown("q"), Unknown("r"), stationary=True, obs_input=Unknown("b"))

    def replicate(generator):
        truth = {name: prior.rvs(rng=generator) for name, prior in priors.items()}
        shocks = truth["sd_q"] * generator.normal(size=20) / np.sqrt(1 - np.eye(20)[0] * truth["phi"] ** 2)
        state = signal.lfilter([1], [1, -truth["phi"]], shocks)
        y = state + truth["b"] * NOISE[0, :20] + truth["sd_r"] * generator.normal(size=20)
        post = model.sample(y, 300, inputs=NOISE[0, :20], priors=priors, chains=1, rng=generator)
        return truth | {"state": state[:, None]}, post

    assert_calibrated(replicate, replicates=200)


def test_innovations_are_the_data_whitened_in_order():
    loadings, noise = np.array([[1.0], [-0.5]]), np.array([[1, 0.4], [0.4, 2]])
    y = NOISE[:2, :10].T.copy()
    y[2, 0] = y[5] = np.nan
    cov = np.kron(ar_cov([0.7], 1, 10), loadings @ loadings.T) + np.kron(np.eye(10), noise)
    seen = ~np.isnan(y.ravel())
    z = hb.StateSpace(0.7, loadings, 1, noise, stationary=True, obs_input=[[1], [1]]).innovations(
        y + 3, inputs=[3] * 10
    )
    assert_allclose(z.ravel()[seen], np.linalg.solve(np.linalg.cholesky(cov[np.ix_(seen, seen)]), y.ravel()[seen]))
    assert np.isnan(z.ravel()[~seen]).all()


def test_the_checks_of_the_nile_are_the_textbook_ones():
    """Durbin and Koopman (2012, section 2.12.3) give Q(9) = 8.84, N = 0.05 and H(33) = 0.61."""
    flow = hb.datasets.nile().set_index("year").flow
    fit = hb.StateSpace.from_parts(level()).fit(flow)
    found = fit.model.check(flow, lags=9).loc["flow"]
    assert_allclose(found[["n", "ljung_box", "jarque_bera", "variance_ratio"]], [99, 8.84, 0.05, 0.61], atol=0.006)
    z = fit.model.innovations(flow)["flow"]
    assert found["p_jarque_bera"] == pytest.approx(stats.jarque_bera(z.loc[1872:]).pvalue)


@pytest.mark.filterwarnings("ignore::hbcore.ConvergenceWarning")
@pytest.mark.slow
def test_updates_mix_where_a_unit_root_frees_the_mean():
    flow, ones = hb.datasets.nile().to_numpy()[:, -1] * 1.0, np.ones(100)
    model = hb.StateSpace.from_parts(autoregressive([None]), obs_input=Unknown("mean"))
    for seed in range(5):
        first = model.sample(flow[:50], 10, inputs=ones[:50], states=False, rng=seed)
        assert first.update(flow[50:], 1000, inputs=ones[50:], rng=seed).summary().ess_bulk.min() > 500


def test_an_update_is_one_run_on_all_the_steps():
    y, u = (pd.Series(own, pd.period_range("2000-01", periods=120, freq="M")) for own in (Y, NOISE[2]))
    model = hb.StateSpace.from_parts(autoregressive([None, None]), noise_sd=0.7, obs_input=Unknown("b"))
    post = model.sample(y[:20], 10, inputs=u, chains=2, rng=0)
    priors = post._source.priors
    for start in range(20, 120, 10):
        post = post.update(y[start + 1 : start + 10], 600 if start == 110 else None, inputs=u, rng=start)
    whole = model.sample(y.drop(y.index[20::10]), 600, inputs=u, priors=priors, chains=2, rng=1)
    exact = {name: whole.mean(name) for name in whole}
    assert_means(post, exact, exact_error={name: hb.mcse(whole[name]) for name in whole})
    assert post.labels("state") == whole.labels("state")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hb.StateSpace([[Unknown("a"), Unknown("b")], [1, 0]], [1, 0], [1, 0], 1).fit(Y), "at b = 0 a diffuse"),
        (lambda: hb.StateSpace(Unknown("a"), 1, Unknown("a"), 1), "names a coefficient, and a variance"),
        (lambda: hb.StateSpace(Unknown("a"), 1, 1, 1).fit(Y, "em"), "EM estimates only variances"),
        (lambda: hb.StateSpace(Unknown("a"), 1, 1, 1).smooth(Y), r"unknown values \(a\)"),
        (lambda: hb.StateSpace.from_parts(autoregressive([None, 2])).fit(Y), "no plausible coefficients"),
        (lambda: hb.StateSpace(1, [[1], [1]], 1, [[1, Unknown("c")], [0, 1]]), "symmetric"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()
