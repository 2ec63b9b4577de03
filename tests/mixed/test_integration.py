"""Default fits of binary and count models against the exact likelihood, where Laplace's approximation is far off."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import hbcore as hb
from hbcore.mixed.fitting import fixed_information
from tests.oracles.glmm import FAMILIES, distribution
from tests.oracles.lme4 import load

GRID = np.linspace(-6, 6, 41)  # for the trapezium rule, which converges geometrically on these integrands
LOG_MASSES = stats.norm.logpdf(GRID) + np.log(GRID[1] - GRID[0])


def households(family, seed=0, n_villages=40):
    """Three households a village, of two people each, with large variances."""
    generator, n = np.random.default_rng(seed), 6 * n_villages
    table = pd.DataFrame({"x": generator.normal(size=n), "home": np.arange(n) // 2, "village": np.arange(n) // 6})
    eta = -1 + 0.5 * table.x + generator.normal(0, 1.3, n)[table.home] + generator.normal(0, 0.9, n)[table.village]
    eta += generator.normal(0, 0.8, n)[table.village] * table.x
    return table.assign(
        y=distribution(family, 0.7 * eta if family != "logit" else eta, 1, 0.5).rvs(random_state=generator)
    )


def exact(family, terms, table, beta, cov, dispersion):
    """The log-likelihood on a fixed grid of two dimensions."""
    x, first, second = table.x.to_numpy(), GRID[:, None, None], GRID[:, None]
    if terms == "(x | village)":
        values, axes = np.linalg.eigh(cov["village"])
        root = axes * np.sqrt(np.maximum(values, 0))
        eta = (root[0, 0] + root[1, 0] * x) * first + (root[0, 1] + root[1, 1] * x) * second
    else:
        eta = np.sqrt(np.asarray(cov.get("village", 0.0))) * first + np.sqrt(np.asarray(cov["home"])) * second
    rows = distribution(
        family, np.clip(beta[0] + beta[1] * x + eta, -7 if family == "probit" else -30, 7.5), 1, dispersion
    )
    logs = rows.logpmf(table.y.to_numpy())
    if terms == "(x | village)":
        villages = special.logsumexp(logs.reshape(41, 41, -1, 6).sum(3) + LOG_MASSES[:, None], axis=1)
    else:
        homes = special.logsumexp(logs.reshape(41, 41, -1, 2).sum(3) + LOG_MASSES[:, None], axis=1)
        villages = homes.reshape(41, -1, 3).sum(2)
    return special.logsumexp(villages + LOG_MASSES[:, None], axis=0).sum()


@pytest.mark.parametrize("terms", ["(1 | home)", "(1 | home) + (1 | village)", "(x | village)"])
@pytest.mark.parametrize("family", FAMILIES)
def test_quadrature_reaches_the_exact_maximum(family, terms):
    table = households(family)
    table["y"] = np.minimum(table.y, 6)  # so that the oracle's grid resolves every level
    fit = hb.MixedModel(f"y ~ x + {terms}", table, **FAMILIES[family]).fit("quadrature")
    dispersion = fit.family_parameters.get("dispersion", 0)
    assert (fit.converged, fit.method) == (True, "quadrature")

    def along(step, direction):
        cov = {name: fit.cov[name].to_numpy() * (1 + step * d) for name, d in zip(fit.cov, direction, strict=False)}
        beta = fit.fixed.to_numpy() + step * direction[2:4]
        return exact(family, terms, table, beta, cov, dispersion * (1 + step * direction[4]))

    direction = np.random.default_rng(1).normal(size=5)
    below, at, above = (along(step, direction) for step in (-0.02, 0, 0.02))
    assert fit.loglik == pytest.approx(at, abs=0.06)
    assert abs(above - below) / 2 / np.sqrt(2 * at - above - below) < 0.05  # standard errors from the line's maximum


def test_children_in_families_in_villages():
    """The figures are from nested quadrature by another program. Laplace's approximation gives sds of 1.04 and 0.89."""
    fit = hb.MixedModel("immun ~ kid2p + (1 | mom) + (1 | comm)", load("mlmRev.guImmun"), family="binomial").fit()
    sds = [np.sqrt(fit.cov[name].iloc[0, 0]) for name in ("mom", "comm")]
    assert_allclose([fit.loglik, *fit.fixed, *sds], [-1354.70, -1.722, 1.669, 2.268, 1.255], atol=0.02)
    assert "adaptive quadrature" in str(fit)


def rare_pairs(sd, intercept, n=2000):
    generator, pair = np.random.default_rng(5), np.arange(n) // 2
    x = generator.normal(size=n)
    y = generator.random(n) < special.expit(intercept + 0.5 * x + generator.normal(0, sd, n)[pair])
    return pd.DataFrame({"y": y, "x": x, "pair": pair, "rater": generator.integers(12, size=n)})


@pytest.mark.parametrize(("sd", "intercept"), [(0.3, 0), (1.5, -3.5), (6, -3)])
def test_the_default_uses_enough_nodes(sd, intercept):
    model = hb.MixedModel("y ~ x + (1 | pair)", rare_pairs(sd, intercept), family="binomial")
    fit, finest = model.fit(), model.fit(quadrature=100)
    assert fit.converged
    assert fit.loglik == pytest.approx(finest.loglik, abs=0.01)
    assert_allclose(fit.fixed, finest.fixed, atol=0.02 * finest.se.min())
    assert_allclose(fit.se, finest.se, rtol=0.02)


def test_crossed_factors_get_expectation_propagation_where_laplace_fails():
    table = rare_pairs(1.5, -3.5, 4000)
    model = hb.MixedModel("y ~ x + (1 | pair) + (1 | rater)", table, family="binomial")
    nested = hb.MixedModel("y ~ x + (1 | pair)", table, family="binomial").fit()  # the raters have no effect
    fit = model.fit()
    assert (fit.converged, fit.method) == (True, "ep")
    assert (abs(fit.fixed - nested.fixed) < nested.se).all()
    assert abs(model.fit("laplace").fixed - nested.fixed)["Intercept"] > 10 * nested.se["Intercept"]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_gradient_of_expectation_propagation_is_that_of_its_value(family):
    table = households(family).assign(rater=np.arange(240) % 7)
    estimate = hb.MixedModel("y ~ x + (x | village) + (1 | rater)", table, **FAMILIES[family]).fit("ep")._estimate
    objective, point = estimate.objective(), (estimate.likelihood._start() + estimate.point) / 2
    steps = 1e-4 * np.eye(len(point))
    differences = [(objective.settle(point + step) - objective.settle(point - step)) / 2e-4 for step in steps]
    assert_allclose(objective.evaluate(point)[1], differences, rtol=0.01, atol=0.05)  # its sd is about 3


def test_laplace_stays_where_it_is_accurate():
    formula = "r2 ~ Anger + Gender + btype + situ + (1 | id) + (1 | item)"
    model = hb.MixedModel(formula, load("lme4.VerbAgg"), family="binomial")
    fit, propagated = model.fit(), model.fit("ep")
    assert fit.method == "laplace"
    assert (abs(fit.fixed - propagated.fixed) < 0.1 * fit.se).all()


@pytest.mark.parametrize("terms", ["(1 | home)", "(1 | home) + (1 | village)", "(1 | home) + (1 | rater)"])
def test_results_follow_the_method(terms, tmp_path):
    table = households("logit", n_villages=100).assign(rater=np.arange(600) % 7)
    model = hb.MixedModel(f"y ~ x + {terms}", table, family="binomial")
    (fit := model.fit()).save(tmp_path / "fit.hb")
    loaded = hb.load(tmp_path / "fit.hb")
    assert loaded.method == fit.method != "laplace"
    assert_allclose(loaded.se, fit.se, rtol=1e-6)
    assert fit.refit(table.y).loglik == fit.loglik
    held = model.fit(given={f"var_{name}": cov for name, cov in fit.cov.items()})
    assert_allclose(held.fixed, fit.fixed, atol=0.05 * fit.se.min())
    profile, wald = (fit.confint("beta[x]", method=how)[["lower", "upper"]] for how in ("profile", "wald"))
    assert_allclose(profile, wald, atol=0.4 * fit.se["x"])


@pytest.mark.parametrize(("added", "method"), [("(1 | village)", "quadrature"), ("(1 | rater)", "ep")])
def test_a_comparison_refits_by_one_method(added, method):
    table = households("logit", n_villages=100).assign(rater=np.arange(600) % 7)
    small, large = (hb.MixedModel(f"y ~ x + (1 | home){more}", table, family="binomial") for more in ("", "+" + added))
    compared = hb.compare(small=small.fit(), large=large.fit(quadrature=1))
    assert compared.method.tolist() == [method] * 2
    assert_allclose(compared.loglik, [small.fit(method).loglik, large.fit(method).loglik])


@pytest.mark.parametrize("quadrature", [1, None])
@pytest.mark.parametrize("terms", ["(1 | id)", "(1 | id) + (1 | rater)"])
def test_standard_errors_are_as_good_with_many_columns(terms, quadrature, monkeypatch):
    """Beyond a limit only a few directions are probed. The reference probes them all."""
    data, generator = dict(load("geepack.ohio")), np.random.default_rng(0)
    data["N"] = np.c_[generator.normal(size=(2148, 18)), generator.normal(size=(537, 16)).repeat(4, axis=0)]
    data["rater"] = np.arange(2148) % 11
    model = hb.MixedModel(f"resp ~ age + N + {terms}", data, family="binomial")
    fit = model.fit(quadrature=quadrature)
    found, components = fit.se, fit.components
    monkeypatch.setattr(fixed_information, "MOST_PROBED", 100)
    whole = model.fit(quadrature=quadrature)
    assert_allclose(found, whole.se, rtol=0.03)
    assert_allclose(components.select_dtypes(float), whole.components.select_dtypes(float), rtol=0.03)


def test_an_outcome_that_is_constant_within_every_level_is_said_to_be():
    g = np.arange(200) // 4
    data = {"y": g % 3 == 0, "x": np.random.default_rng(0).normal(size=200), "g": g}
    with pytest.warns(hb.ConvergenceWarning, match="y is constant within every level of g"):
        assert not hb.MixedModel("y ~ x + (1 | g)", data, family="binomial").fit().converged


@pytest.mark.parametrize("spread", [3, 6])
@pytest.mark.parametrize("link", ["logit", "probit"])
def test_a_skewed_covariate_is_not_separation(link, spread):
    for seed in range(10):
        generator, g = np.random.default_rng(seed), np.arange(1000) % 20
        x = np.exp(spread * generator.normal(size=1000))
        y = distribution(link, -1 + 0.5 * x + generator.normal(0, 0.5, 20)[g]).rvs(random_state=generator)
        fit = hb.MixedModel("y ~ x + (1 | g)", {"y": y, "x": x, "g": g}, family="binomial", link=link).fit()
        assert fit.converged
        assert abs(fit.fixed["x"] - 0.5) < 4 * fit.se["x"] < 1
