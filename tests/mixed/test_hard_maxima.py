"""Likelihoods with several maxima. For the random designs, lme4 confirms each value when started from the estimate."""

import numpy as np
import pytest
from scipy import optimize

import hbcore as hb
from bench.agreement import random_design
from tests.oracles.lme4 import load


@pytest.mark.parametrize(
    ("family", "seed", "highest"),
    [
        ("gaussian", [1, 183], 970.82048),
        ("gaussian", [1, 275], 1482.77998),
        ("gaussian", [1, 444], -62.83723),
        ("poisson", [1, 2], -44863.61874),
        ("poisson", [1, 15], -109655.18916),
    ],
)
def test_the_highest_maximum_is_reached(family, seed, highest):
    job = random_design(np.random.default_rng(seed), family)
    model = hb.MixedModel(job.formula, job.table, family=family, weights=job.table.get(".weight"))
    fit = model.fit(job.method, quadrature=1)
    assert fit.converged
    assert fit.loglik == pytest.approx(highest, abs=1e-4)


def test_variances_that_run_away_give_a_fit_that_has_not_converged():
    job = random_design(np.random.default_rng([3, 31]), "binomial")
    with pytest.warns(hb.ConvergenceWarning, match="did not converge"):
        fit = hb.MixedModel(job.formula, job.table, family="binomial").fit(quadrature=1)
    assert not fit.converged
    assert -105 * np.log(2) < fit.loglik < 0


def test_a_search_that_only_rounding_stops_has_not_converged():
    job = random_design(np.random.default_rng([4, 415]), "gaussian")
    with pytest.warns(hb.ConvergenceWarning, match="almost no residual variance"):
        assert not hb.MixedModel(job.formula, job.table, weights=".weight").fit(job.method).converged


def one_way_reml(ratio, y, g, known=None):
    """The restricted log-likelihood of y ~ 1 + (1 | g), up to a constant, by dense algebra."""
    V = (np.eye(len(y)) if known is None else np.diag(known)) + ratio * np.equal.outer(g, g)
    precision = np.linalg.inv(V)
    residuals = y - precision.sum(axis=0) @ y / precision.sum()
    squares = residuals @ precision @ residuals
    fit = (len(y) - 1) * np.log(squares) if known is None else squares
    return -(np.linalg.slogdet(V)[1] + np.log(precision.sum()) + fit) / 2


RATIOS = np.r_[0, np.logspace(-5, 6, 45)]


def test_precise_studies_that_agree_give_a_variance_of_zero_when_that_is_highest():
    n_bimodal = 0
    for seed in range(80):
        generator, g = np.random.default_rng(seed), np.arange(14)
        known = np.exp(generator.uniform(np.log(1e-4), 0, 14))
        y = generator.normal(0, np.sqrt(known + 0.3 * (known > 0.01))) + 3.0 * (g == 0) * (known > 0.01)
        fit = hb.MixedModel("y ~ 1 + (1 | g)", {"y": y, "g": g}, known_se=np.sqrt(known)).fit()
        curve = np.array([one_way_reml(ratio, y, g, known) for ratio in RATIOS])
        n_bimodal += curve[0] > curve[1] and (np.diff(curve) > 0).any()
        assert one_way_reml(fit.cov["g"].iloc[0, 0], y, g, known) > curve.max() - 0.02
    assert n_bimodal > 5


def test_outlying_small_levels_give_a_large_variance_when_that_is_highest():
    g, n_bimodal = np.r_[np.repeat(np.arange(8), 12), 8:14], 0
    for seed in range(25):
        generator = np.random.default_rng(seed)
        y = generator.normal(size=len(g)) + (g >= 8) * generator.normal(0, 3.5, len(g))
        fit = hb.MixedModel("y ~ 1 + (1 | g)", {"y": y, "g": g}).fit()
        curve = np.array([one_way_reml(ratio, y, g) for ratio in RATIOS])
        n_bimodal += np.count_nonzero(np.diff(np.r_[1, np.sign(np.diff(curve))]) < 0) > 1
        assert one_way_reml(fit.cov["g"].iloc[0, 0] / fit.sigma**2, y, g) > curve.max() - 0.02
    assert n_bimodal > 2


@pytest.mark.parametrize("seed", range(6))
def test_slopes_that_vary_most_where_they_are_measured_worst(seed):
    """The dense restricted likelihood is maximised from small and from large variances of the slope."""
    generator, g = np.random.default_rng(seed), np.repeat(np.arange(16), 5)
    x = generator.normal(size=80) * np.where(g < 8, 1, 0.02)
    y = generator.normal(size=80) + x * np.where(g < 8, 0, generator.normal(0, 90, 16)[g])
    X, same = np.c_[np.ones(80), x], np.equal.outer(g, g)

    def deviance(log_ratio):
        precision = np.linalg.inv(V := np.eye(80) + np.exp(log_ratio) * same * np.outer(x, x))
        information = X.T @ precision @ X
        residuals = y - X @ np.linalg.solve(information, X.T @ precision @ y)
        determinants = np.linalg.slogdet(V)[1] + np.linalg.slogdet(information)[1]
        return determinants + 78 * np.log(residuals @ precision @ residuals)

    least = min(optimize.minimize_scalar(deviance, bounds=bounds).fun for bounds in [(-20, 2), (2, 15)])
    fit = hb.MixedModel("y ~ x + (0 + x | g)", {"y": y, "x": x, "g": g}).fit()
    assert deviance(np.log(fit.cov["g"].iloc[0, 0] / fit.sigma**2 + 1e-12)) < least + 1e-3


@pytest.mark.parametrize(
    ("data", "formula", "highest"),
    [
        ("plm.Cigar", "price ~ pimin + (1 | state) + (1 | year)", -4208.38),
        ("nlme.Orthodont", "distance ~ 0 + age + (1 | Subject)", -278.15),
        ("gapminder.gapminder", "lifeExp ~ gdpPercap + (0 + year | country)", -5507.72),
    ],
)
def test_a_slope_that_differs_within_and_between_levels(data, formula, highest):
    """The values are lme4's. Each likelihood has a far lower maximum at a small variance, with the other slope."""
    assert hb.MixedModel(formula, load(data)).fit().loglik == pytest.approx(highest, abs=0.01)


def test_a_covariate_that_separates_within_every_level_is_soon_given_up():
    """No state ever repeals its law, so the slope and the variance are infinite."""
    with pytest.warns(hb.ConvergenceWarning, match="may be infinite"):
        fit = hb.MixedModel("law ~ year + (1 | state)", load("AER.Guns"), family="binomial").fit()
    assert fit._estimate.n_evaluations < 1000


def test_a_response_that_is_constant_within_levels_has_no_maximum():
    with pytest.warns(hb.ConvergenceWarning, match="almost no residual variance"):
        assert not hb.MixedModel("pctmin ~ lprbpris + (lprbpris || county)", load("plm.Crime")).fit().converged
