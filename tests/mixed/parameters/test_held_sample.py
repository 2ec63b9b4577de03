"""Posteriors with held parameters and structured terms, against quadrature and by calibration."""

from itertools import product

import numpy as np
import pytest
from scipy import special, stats

import hbcore as hb
from tests.mixed.parameters.panels import SLOPES, marginal, panel
from tests.oracles.calibration import assert_calibrated, assert_means

SDS, CORRELATIONS = np.linspace(0.04, 4, 50), np.linspace(-0.975, 0.975, 40)


def small():
    return panel(m=6, copies=1)


def means_on_grid(log_density, **axes):
    points = np.array(list(product(*axes.values())))
    return dict(zip(axes, special.softmax([log_density(*point) for point in points]) @ points, strict=True))


def log_evidence(data, Z, G, sigma):
    """With beta ~ Normal(0, 3) integrated out."""
    X = np.c_[np.ones(len(data)), data.t, data.x]
    V = marginal(data, Z, G, sigma) + 9 * X @ X.T
    return -(np.linalg.slogdet(V)[1] + data.y.to_numpy() @ np.linalg.solve(V, data.y.to_numpy())) / 2


@pytest.mark.parametrize("prior", ["default", "stated", "wishart"])
def test_a_term_with_slopes_follows_the_conditional_prior(prior):
    data, scale = small(), np.array([[1, 0.3], [0.3, 0.5]])
    stated = {
        "stated": {"sd_g": hb.HalfNormal(1), "corr_g": hb.LKJ(3)},
        "wishart": {"var_g": hb.InverseWishart(4, scale)},
    }
    model = hb.MixedModel(SLOPES, data, priors={"beta": hb.Normal(0, 3), **stated.get(prior, {})})
    post = model.sample(1500, chains=2, rng=1, given={"sd_g[Intercept]": 1.5, "sigma": 0.7})
    Z, standardise = np.c_[np.ones(len(data)), data.t], np.array([[1, data.t.mean()], [0, data.t.std(ddof=0)]])

    def log_density(sd, r):
        G = np.array([[2.25, 1.5 * sd * r], [1.5 * sd * r, sd**2]])
        sds = np.sqrt((standardise @ G @ standardise.T).diagonal())
        if prior == "stated":
            total = 2 * np.log1p(-(r**2)) - sd**2 / 2
        elif prior == "wishart":  # the Jacobian from G to (sds, r) is the product of the squared sds
            total = 2 * np.log(sd) - 3.5 * np.linalg.slogdet(G)[1] - np.trace(np.linalg.solve(G, scale)) / 2
        else:
            total = 2 * np.log(sd) - 2 * np.sum(
                np.log1p((sds / 2.5 / model._priors.units.spread) ** 2 / 3) + np.log(sds)
            )
        return total + log_evidence(data, Z, G, 0.7)

    draws = {"sd": post["sd_g"][..., 1], "r": post["corr_g"][..., 0, 1]}
    assert_means(draws, means_on_grid(log_density, sd=SDS * 0.6, r=CORRELATIONS), exact_error={"sd": 2e-3, "r": 5e-3})
    assert (post["sigma"] == 0.7).all()
    assert (post["sd_g"][..., 0] == 1.5).all()
    assert {"sigma", "sd_g[Intercept]"}.isdisjoint(post.summary().index)


@pytest.mark.parametrize("times", [(0, 1, 2, 4), (0, 0.5, 1.5, 3.2)])
def test_ar1_matches_quadrature(times):
    data, lags = panel(times, m=6, copies=1), np.abs(np.subtract.outer(times, times))
    priors = {"beta": hb.Normal(0, 3), "sd_g": hb.HalfNormal(1)}
    post = hb.MixedModel("y ~ t + x + ar1(0 + factor(t) | g)", data, priors=priors).sample(
        1500, chains=2, rng=2, given={"sigma": 0.5}
    )
    exact = means_on_grid(
        lambda sd, r: log_evidence(data, np.eye(4)[data.place], sd**2 * r**lags, 0.5) - sd**2 / 2,
        sd=SDS,
        r=CORRELATIONS if times[1] == 1 else (CORRELATIONS + 1) / 2,
    )
    pair = (0, 1) if times[1] == 1 else (1, 2)
    assert_means({"sd": post["sd_g"][..., 3], "r": post["corr_g"][..., *pair]}, exact, exact_error={"r": 2e-3})
    assert len(post.summary()) == 3 + 2


def test_one_held_correlation_leaves_the_others_their_conditional_lkj():
    """The sds are too small for the data to say anything."""
    model = hb.MixedModel("y ~ (t + x | g)", small(), priors={"corr_g": hb.LKJ(2)})
    R = model.sample(1500, chains=2, rng=3, given={"sd_g": [1e-5] * 3, "corr_g[t, x]": 0.7})["corr_g"]
    a, b = np.meshgrid(*[np.linspace(-1, 1, 401)] * 2)
    density = np.maximum(1 - a**2 - b**2 - 0.49 + 1.4 * a * b, 0)
    draws = {"square": R[..., 0, 1] ** 2, "product": R[..., 0, 1] * R[..., 0, 2]}
    assert_means(draws, {"square": np.average(a**2, weights=density), "product": np.average(a * b, weights=density)})


def test_a_held_lag_two_correlation_leaves_lag_one_its_conditional_prior():
    """Uniform partial autocorrelations give (r1, r2) the density 1 / (1 - r1^2), where r2 > 2 r1^2 - 1."""
    model = hb.MixedModel("y ~ homtoep(0 + factor(t) | g)", small().query("t < 3"))
    post = model.sample(1500, chains=2, rng=4, given={"sd_g": 1e-5, "corr_g[factor(t)[0], factor(t)[2]]": 0.62})
    r = np.linspace(0, 0.9, 9001)
    assert_means({"square": post["corr_g"][..., 0, 1] ** 2}, {"square": np.average(r**2, weights=1 / (1 - r**2))})


@pytest.mark.parametrize("is_default", [True, False])
def test_held_coefficients_leave_the_others_their_conditional_prior(is_default, tmp_path):
    data = small()
    X = np.c_[np.ones(len(data)), data.t, data.x]
    mean, covariance = np.array([2, 0, 0.0]), 0.1 * (np.eye(3) + 2)
    model = hb.MixedModel(
        "y ~ t + x + (1 | g)", data, priors=None if is_default else {"beta": hb.MultivariateNormal(mean, covariance)}
    )
    if is_default:
        mean, covariance = np.array([data.y.mean(), 0, 0]), 100 * data.y.var(ddof=0) * np.linalg.inv(X.T @ X / len(X))
    sigma = 60 if is_default else 1  # so that the prior matters
    post = model.sample(990, chains=2, rng=5, given={"beta[t]": 9 if is_default else 1, "sigma": sigma, "sd_g": 1})
    post.save(tmp_path / "post.hb")
    post = hb.load(tmp_path / "post.hb").extend(10)
    weighted = np.linalg.solve(marginal(data, X[:, :1], np.eye(1), sigma), X).T
    precision = np.linalg.inv(covariance) + weighted @ X
    side = np.linalg.solve(covariance, mean) + weighted @ data.y - precision[:, 1] * (9 if is_default else 1)
    exact = np.linalg.solve(precision[::2, ::2], side[::2])
    draws = {"beta": post["beta"][..., ::2], "squares": (post["beta"][..., ::2] - exact) ** 2}
    assert_means(draws, {"beta": exact, "squares": np.linalg.inv(precision[::2, ::2]).diagonal()})
    assert (post["beta"][..., 1] == (9 if is_default else 1)).all()


def test_a_held_df_leaves_sigma_and_the_mean_their_exact_posterior():
    y = np.array([-0.4, 0.1, 0.3, 0.9, 1.2, 1.4, 7.0])
    priors = {"beta": hb.Normal(0, 3), "sigma": hb.HalfNormal(2)}
    post = hb.MixedModel("y ~ 1", {"y": y}, family="student_t", priors=priors).sample(1500, rng=6, given={"df": 2.5})
    mean, sigma = np.meshgrid(np.linspace(-5, 7, 200), np.linspace(0.02, 8, 200))
    logs = stats.t(2.5, mean, sigma).logpdf(y[:, None, None]).sum(axis=0) - mean**2 / 18 - sigma**2 / 8
    weights = special.softmax(logs)
    assert_means(post, {"beta": np.sum(weights * mean), "sigma": np.sum(weights * sigma)})
    assert (post["df"] == 2.5).all()


def test_a_held_phi_leaves_sigma_its_exact_posterior():
    data, priors = small(), {"beta": hb.Normal(0, 3), "sigma": hb.HalfNormal(1)}
    post = hb.MixedModel("y ~ t + x", data, ar1=("t", "g"), priors=priors).sample(1500, rng=7, given={"phi": -0.4})
    R = (-0.4) ** np.abs(np.subtract.outer(range(4), range(4)))
    exact = means_on_grid(
        lambda sigma: log_evidence(data, np.eye(4)[data.place], sigma**2 * R, 0) - sigma**2 / 2, sigma=SDS
    )
    assert_means(post, exact)


def test_a_held_residual_correlation_leaves_the_sds_their_exact_posterior():
    data, priors = small(), {"beta": hb.Normal(0, 1e-6), "sigma": hb.HalfNormal(1)}
    post = hb.MixedModel("cbind(x, t) ~ 1", data, priors=priors).sample(1500, rng=8, given={"corr_residual": 0.6})

    def log_density(a, b):
        errors = stats.multivariate_normal(cov=[[a * a, 0.6 * a * b], [0.6 * a * b, b * b]])
        return errors.logpdf(data[["x", "t"]]).sum() - (a * a + b * b) / 2

    assert_means(post, {"sigma": np.array(list(means_on_grid(log_density, a=SDS[::2], b=SDS[::2]).values()))})


@pytest.mark.parametrize(
    ("family", "replicates"),
    [
        ("negative_binomial", 60),
        *(pytest.param(f, 600, marks=pytest.mark.slow) for f in ["negative_binomial", "binomial", "student_t"]),
    ],
)
@pytest.mark.filterwarnings("ignore::hbcore.ConvergenceWarning")
def test_calibration_of_ar1(family, replicates):
    data, lags = panel(m=6), np.abs(np.subtract.outer(range(4), range(4)))
    sd = 3 if family == "binomial" else 0.7
    priors = {"beta": hb.Normal(0.5, 0.5), "sd_g": hb.HalfNormal(sd)}
    given = {"negative_binomial": {"dispersion": 0.2}, "student_t": {"sigma": 0.5, "df": 3}}.get(family)

    def replicate(generator):
        truth = {
            "beta": priors["beta"].rvs(1, rng=generator),
            "sd": priors["sd_g"].rvs(rng=generator),
            "r": generator.uniform(-1, 1),
        }
        u = generator.multivariate_normal(np.zeros(4), truth["sd"] ** 2 * truth["r"] ** lags, 6)
        eta = truth["beta"] + u[data.g, data.place]
        if family == "negative_binomial":
            y = generator.negative_binomial(5, 5 / (5 + np.exp(eta)))
        else:
            y = eta + 0.5 * generator.standard_t(3, len(eta)) if given else generator.binomial(1, special.expit(eta))
        model = hb.MixedModel("y ~ ar1(0 + factor(t) | g)", data.assign(y=y), family=family, priors=priors)
        post = model.sample(310, chains=1, warmup=80, rng=generator, given=given)
        draws = {
            "beta": post["beta"],
            "sd": post["sd_g"][..., 0],
            "r": post["corr_g"][..., 0, 1],
            "u": post["u_g"][:, :, 0],
        }
        return truth | {"u": u[0]}, draws

    assert_calibrated(replicate, replicates=replicates)


@pytest.mark.filterwarnings("ignore::hbcore.ConvergenceWarning")
def test_no_chain_sinks_into_rounding_when_every_row_has_an_effect():
    data = panel(m=30, copies=1)
    model = hb.MixedModel("y ~ x + ar1(0 + factor(t) | g)", data.assign(half=data.g % 2), variance_by="half")
    post = model.sample(100, chains=16, warmup=60, rng=0)
    assert np.median(post["sigma"], axis=1).min() > 0.01


def test_ar1_serves_prediction_simulation_loo_and_saving(tmp_path):
    data = panel()
    model = hb.MixedModel("y ~ x + ar1(0 + factor(t) | g)", data)
    fit, post = model.fit(), model.sample(rng=9)
    post.save(tmp_path / "post.hb")
    new = data.head(20)
    np.testing.assert_allclose(hb.load(tmp_path / "post.hb").predict(new), fit.predict(new), atol=0.1)
    simpler = hb.MixedModel("y ~ x + (1 | g)", data).sample(rng=9)
    assert post.loo().elpd > simpler.loo().elpd
    V = marginal(data, np.eye(4)[data.place], fit.cov["g"].to_numpy(), fit.sigma)
    errors = np.asarray(fit.simulate(200, rng=1)).reshape(200, -1) - fit.predict(groups=False)
    assert np.mean(np.linalg.solve(np.linalg.cholesky(V), errors.T) ** 2) == pytest.approx(1, abs=0.04)
