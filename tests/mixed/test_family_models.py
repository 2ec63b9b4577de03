"""Whole models of each further family, against SciPy's distributions."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import hbcore as hb
from tests.oracles.calibration import assert_calibrated

FORMULA, LEVELS = "y ~ x + (1 | g)", 12


class Truncated:
    def __init__(self, base):
        self.base = base

    def logpmf(self, y):
        return self.base.logpmf(y) - self.base.logsf(0)

    def mean(self):
        return self.base.mean() / self.base.sf(0)

    def ppf(self, q):
        return self.base.isf((1 - q) * self.base.sf(0))


MODELS = {
    "binomial": lambda eta, _: stats.bernoulli(-np.expm1(-np.exp(np.minimum(eta, 3.4)))),
    "negative_binomial_1": lambda eta, d: stats.nbinom(np.exp(eta) / d, 1 / (1 + d)),
    "truncated_poisson": lambda eta, _: Truncated(stats.poisson(np.exp(eta))),
    "truncated_negative_binomial": lambda eta, d: Truncated(stats.nbinom(1 / d, 1 / (1 + d * np.exp(eta)))),
    "gamma": lambda eta, d: stats.gamma(1 / d, scale=d * np.exp(eta)),
    "lognormal": lambda eta, d: stats.lognorm(np.sqrt(d), scale=np.exp(eta)),
    "beta": lambda eta, d: stats.beta(special.expit(eta) / d, special.expit(-eta) / d),
}
every_family = pytest.mark.parametrize("family", MODELS)


def log_density(family, y, eta, dispersion):
    distribution = MODELS[family](eta, dispersion)
    return distribution.logpdf(y) if hasattr(distribution, "logpdf") else distribution.logpmf(y)


def simulated(family, generator, n=300, beta=(0.3, 0.5), sd=0.5, dispersion=0.3):
    x, g = generator.normal(size=n), np.arange(n) % LEVELS
    eta = beta[0] + beta[1] * x + generator.normal(0, sd, LEVELS)[g]
    y = MODELS[family](eta, dispersion).ppf(generator.random(n))
    return pd.DataFrame({"y": y.clip(1e-300, 1 - 1e-16) if family == "beta" else y, "x": x, "g": g})


def model(family, table, **options):
    return hb.MixedModel(FORMULA, table, family=family, link="cloglog" if family == "binomial" else None, **options)


@every_family
def test_the_fit_and_what_follows_from_it(family, tmp_path):
    table = simulated(family, np.random.default_rng(0))
    fit, v = model(family, table).fit(), np.linspace(-5, 5, 101)[:, None]
    point = np.array([*fit.fixed, fit.cov["g"].iloc[0, 0] ** 0.5, fit.family_parameters.get("dispersion", 1)])

    def loglik(intercept, slope, sd, dispersion):
        rows = log_density(family, table.y.to_numpy(), intercept + slope * table.x.to_numpy() + sd * v, dispersion)
        return special.logsumexp(rows @ np.eye(LEVELS)[table.g] + stats.norm.logpdf(v), axis=0, b=0.1).sum()

    assert fit.converged
    assert_allclose(fit.loglik, loglik(*point), atol=5e-3)
    assert_allclose([loglik(*point + step) - loglik(*point - step) for step in 1e-3 * np.eye(4)], 0, atol=4e-4)

    fit.save(tmp_path / "fit.hb")
    fit, eta, new = hb.load(tmp_path / "fit.hb"), fit.predict(scale="link"), pd.DataFrame({"x": [0.0], "g": [-1]})
    assert_allclose(fit.predict(), MODELS[family](eta, point[3]).mean())
    unseen = special.softmax(-(v**2) / 2).T @ MODELS[family](point[0] + point[2] * v, point[3]).mean()
    assert_allclose(fit.predict(new), unseen[0], rtol=1e-4)
    assert_allclose(fit.simulate(20_000, new, rng=1).mean(), unseen, rtol=0.03)
    assert 0.7 < np.mean(fit.residuals("pearson") ** 2) < 1.3
    others = log_density(family, table.y.to_numpy()[:5], np.linspace(-12, 5, 3000)[:, None], point[3])
    gain = others.max(axis=0) - log_density(family, table.y[:5], eta[:5], point[3])
    assert_allclose(fit.residuals("deviance")[:5] ** 2, 2 * gain, atol=2e-3)
    limits = fit.predict_interval(table[:5])
    assert ((limits["lower"] < limits["estimate"]) & (limits["estimate"] < limits["upper"])).all()

    post = model(family, table).sample(500, chains=2, rng=1)
    assert (np.abs(post.mean("beta") - fit.fixed) < 0.4 * fit.se).all()
    draws, dispersion = post.overall_effects(), post["dispersion"][..., None] if fit.family_parameters else 1
    assert_allclose(post.log_likelihood()[:, :9], log_density(family, table.y.to_numpy(), draws, dispersion)[:, :9])


@pytest.mark.parametrize("units", [1e-9, 1e9])
def test_a_lognormal_model_is_a_linear_one_of_the_logarithm(units):
    table = simulated("lognormal", np.random.default_rng(1), dispersion=1e-4).eval("y = y * @units")
    fit, linear = model("lognormal", table).fit(), hb.MixedModel("log(y) ~ x + (1 | g)", table).fit("ml")
    assert_allclose(fit.loglik, linear.loglik - np.log(table.y).sum(), atol=1e-5)
    assert_allclose([*fit.fixed, *fit.icc()], [*linear.fixed, *linear.icc()], atol=1e-5)
    post = model("lognormal", table, dispersion="~ 1").sample(400, chains=2, rng=1)
    assert_allclose(post.mean("beta")[2], 2 * np.log(linear.sigma), atol=0.08)


def test_densities_compare_with_each_other_and_not_with_probabilities():
    table = simulated("truncated_negative_binomial", np.random.default_rng(2))
    fits = {name: model(name, table).fit() for name in ["gaussian", "gamma", "truncated_poisson"]}
    assert hb.compare(fits["gaussian"], fits["gamma"])["p"].isna().all()
    assert hb.compare(fits["truncated_poisson"], model("truncated_negative_binomial", table).fit())["p"].iloc[1] < 0.01
    with pytest.raises(ValueError, match="a density and the other probabilities"):
        hb.compare(fits["gamma"], fits["truncated_poisson"])


@pytest.mark.parametrize(("family", "value"), [("gamma", 0), ("lognormal", -1), ("beta", 1), ("truncated_poisson", 0)])
def test_a_response_outside_the_support_is_named(family, value):
    table = simulated(family, np.random.default_rng(3))
    table.loc[7, "y"] = value
    with pytest.raises(ValueError, match=f"the {family} response y must be .* row 7 has"):
        model(family, table)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The chains have not mixed")
@every_family
def test_calibration(family):
    priors = {"beta": hb.Normal([0.3, 0], 0.4), "sd_g": hb.HalfNormal(0.5)}
    priors |= {} if family in ("binomial", "truncated_poisson") else {"dispersion": hb.Gamma(4, 30)}

    def replicate(generator):
        truth = {name: prior.rvs(1 if name == "sd_g" else None, rng=generator) for name, prior in priors.items()}
        table = simulated(family, generator, 60, truth["beta"], truth["sd_g"], truth.get("dispersion"))
        return truth, model(family, table, priors=priors).sample(186, chains=1, warmup=80, rng=generator)

    assert_calibrated(replicate, replicates=200)
