"""One set of invariants over every family and link."""

from dataclasses import replace

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats

import hbcore as hb
from hbcore._native.families.row_likelihood import RowLikelihood
from hbcore.mixed.families import Family
from hbcore.mixed.families.conditional import Parameters
from hbcore.mixed.families.family import GENERALISED, _load

FAMILIES = [Family(name, link) for name in GENERALISED for link in _load(name)[1]]
INFLATED = [replace(family, is_inflated=True) for family in FAMILIES if family.is_count and "log" in family.link[:3]]
TRIALS = 3


def each_of(families):
    return pytest.mark.parametrize("family", families, ids=lambda family: f"{family.title}, {family.link}")


INVERSE_LINKS = {
    "log": lambda eta: (mpmath.exp(eta), None),
    "logit": lambda eta: (mpmath.sigmoid(eta), mpmath.sigmoid(-eta)),
    "probit": lambda eta: (mpmath.ncdf(eta), mpmath.ncdf(-eta)),
    "cloglog": lambda eta: (-mpmath.expm1(-mpmath.exp(eta)), mpmath.exp(-mpmath.exp(eta))),
}


def negative_binomial(y, mean, size):
    choices = mpmath.loggamma(y + size) - mpmath.loggamma(size) - mpmath.loggamma(y + 1)
    return choices + y * mpmath.log(mean / (size + mean)) - size * mpmath.log1p(mean / size)


def beta(y, a, b):
    return (a - 1) * mpmath.log(y) + (b - 1) * mpmath.log1p(-y) - mpmath.log(mpmath.beta(a, b))


TEXTBOOK = {
    "binomial": lambda y, p, q, _: mpmath.log(mpmath.binomial(TRIALS, y) * p**y * q ** (TRIALS - y)),
    "poisson": lambda y, mean, _, __: y * mpmath.log(mean) - mean - mpmath.loggamma(y + 1),
    "negative_binomial": lambda y, mean, _, dispersion: negative_binomial(y, mean, 1 / dispersion),
    "negative_binomial_1": lambda y, mean, _, dispersion: negative_binomial(y, mean, mean / dispersion),
    "gamma": lambda y, mean, _, d: (mpmath.log(y / mean / d) - y / mean) / d - mpmath.loggamma(1 / d) - mpmath.log(y),
    "lognormal": lambda y, median, _, d: mpmath.log(mpmath.npdf(mpmath.log(y), mpmath.log(median), d**0.5) / y),
    "beta": lambda y, p, q, d: beta(mpmath.mpf(y), p / d, q / d),
}


def textbook(family, y, eta, dispersion):
    density, arguments = TEXTBOOK[family.name.removeprefix("truncated_")], INVERSE_LINKS[family.link](eta)
    lost = mpmath.log(-mpmath.expm1(density(0, *arguments, dispersion))) if "truncated" in family.name else 0
    return density(y, *arguments, dispersion) - lost


def responses(family):
    if not family.is_count:
        return [1e-6, 0.4]
    values = np.array([0, 1, 3] if family.distribution.has_trials else [0, 7, 5000])
    return values[family.distribution.allows(values)].tolist()


def trials_of(family):
    return TRIALS if family.distribution.has_trials else 1


def one_row(family, y, weight=1.0):
    base = weight * family.distribution.log_constant(y, trials_of(family))
    return RowLikelihood(family.density, [y], [trials_of(family)], [weight], [0], base, [y], [weight])


@each_of(FAMILIES)
def test_the_density_and_its_derivatives_match_mpmath(family):
    dispersions = (1e-12 if family.is_count else 1e-3, 0.05, 80) if family.distribution.has_dispersion else (1,)
    with mpmath.workdps(60):
        for y, dispersion in [(y, dispersion) for y in responses(family) for dispersion in dispersions]:
            likelihood = one_row(family, y, weight=2.0)

            def exact(eta, dispersion=mpmath.mpf(dispersion), y=y):  # noqa: B008
                return 2 * textbook(family, y, eta, dispersion)

            for eta in (-45, -8.5, -1.3, 4, 12):
                value, *slopes = map(float, mpmath.diffs(exact, eta, 3))
                by_eta, *by_dispersion = likelihood.higher_derivatives([eta], dispersion, [1.0])
                got = np.hstack([*likelihood.expand([eta], dispersion), by_eta])
                tolerance = 1e-13 * (1 + y) * (1 + abs(eta)) ** 2 + 1e-14 * abs(slopes[0])
                assert_allclose(got[:3], [value, slopes[0], -slopes[1]], rtol=1e-9, atol=tolerance)
                assert_allclose(got[3], -slopes[2], rtol=1e-6, atol=tolerance)
                if likelihood.has_dispersion and abs(eta) < 5:
                    want = [float(mpmath.diff(exact, (eta, dispersion), (k, 1))) for k in (2, 0, 1)]
                    assert_allclose(np.hstack(by_dispersion), want * np.array([-1, 1, 1]), rtol=1e-7, atol=1e-7)


@each_of(FAMILIES)
def test_extreme_arguments_give_no_nan_and_no_false_maximum(family):
    etas = np.array([-1e6, -800, -300, -40, 40, 300, 800, 1e6])
    for y in responses(family):
        likelihood = one_row(family, y)
        for dispersion in (0, 1e-20, 0.5, 1e20, 1e300):
            for eta in etas:
                value, *slopes = likelihood.expand([eta], dispersion)
                assert value < (1e-9 if family.is_count else 0 if 1e-9 < dispersion < 1e9 else np.inf)
                assert np.isfinite(
                    np.hstack([value, *slopes, *likelihood.higher_derivatives([eta], dispersion, [1])])
                ).all()
    at = Parameters(family.link_function, etas, trials_of(family), 0.5)
    distribution = family.distribution
    for values in distribution.draw(at, np.random.default_rng(0)), distribution.variance(at), distribution.cdf(y, at):
        assert (values >= 0).all()


@each_of([family for family in FAMILIES + INFLATED if family.is_count])
@pytest.mark.parametrize(("eta", "dispersion"), [(-2.0, 0.3), (0.4, 1e-9), (1.5, 1.2)])
def test_the_moments_the_cdf_and_the_draws_follow_from_the_density(family, eta, dispersion):
    distribution, trials = family.distribution, trials_of(family)
    y = np.arange(TRIALS + 1.0 if distribution.has_trials else 400.0)
    masses = np.exp(family.density(y, trials, eta, np.log(dispersion), -0.7) + distribution.log_constant(y, trials))
    at = Parameters(family.link_function, np.full(20_000, eta), trials, dispersion, -0.7)
    one, mean = Parameters(family.link_function, np.array(eta), trials, dispersion, -0.7), masses @ y
    assert_allclose(distribution.cdf(y, one), masses.cumsum(), atol=1e-11)
    assert_allclose([distribution.mean(one), distribution.variance(one)], [mean, masses @ (y - mean) ** 2], rtol=1e-9)

    generator = np.random.default_rng(1)
    draws = distribution.draw(at, generator).astype(int)
    uniforms = masses.cumsum()[draws] - generator.random(len(draws)) * masses[draws]
    assert stats.kstest(uniforms, "uniform").pvalue > 1e-4


@each_of([family for family in FAMILIES if not family.is_count])
@pytest.mark.parametrize(("eta", "dispersion"), [(-1.0, 0.05), (0.3, 0.1)])
def test_the_same_for_a_continuous_response(family, eta, dispersion):
    distribution, one = family.distribution, Parameters(family.link_function, np.array(eta), 1, dispersion)
    y = np.linspace(1e-12, min(distribution.upper, 20), 40_001)
    density = np.exp(family.density(y, 1, eta, np.log(dispersion)) + distribution.log_constant(y, 1))
    mean, variance = distribution.mean(one), distribution.variance(one)
    assert_allclose(distribution.cdf(y, one), integrate.cumulative_simpson(density, x=y, initial=0), atol=1e-5)
    assert_allclose(integrate.simpson(density * [y, (y - mean) ** 2], x=y), [mean, variance], rtol=1e-4)
    draws = distribution.draw(replace(one, eta=np.full(20_000, eta)), np.random.default_rng(1))
    assert stats.kstest(distribution.cdf(draws, one), "uniform").pvalue > 1e-4


@each_of(FAMILIES + INFLATED)
@pytest.mark.parametrize("varies", [False, True])
def test_stacked_rows_carry_the_derivatives_of_every_predictor(family, varies):
    """By differences of the log-density, on more rows than a batch has."""
    generator, n, distribution = np.random.default_rng(2), 150, family.distribution
    varies &= distribution.has_dispersion
    m, trials, weights = 1 + varies + family.is_inflated, np.full(n, trials_of(family)), generator.uniform(1, 2, n)
    y = distribution.draw(Parameters(family.link_function, np.zeros(n), trials, 0.7, -1.0), generator)
    pairs = (np.eye(m) + np.roll(np.eye(m), 1, axis=1))[: m * (m - 1) // 2]
    layers, eta = np.vstack([np.eye(m), pairs]), generator.normal(0, 0.7, (m, n))
    likelihood = RowLikelihood(
        family.density, y, trials, weights, np.zeros(n * len(layers)), 0, y, weights, varies, True
    )
    leverage = generator.normal(size=(len(layers), n))

    def expand(eta, dispersion=0.6):
        """Each observation's value, scores and weights, and what `weight_slopes` differentiates."""
        total, *by_layer = likelihood.expand((layers @ eta).ravel(), dispersion)
        scores, own = np.reshape(by_layer, (2, -1, n))
        values = weights * family.density(y, trials, eta[0], eta[1] if varies else np.log(dispersion), eta[-1])
        assert_allclose(total, values.sum())
        return values, layers.T @ scores, np.einsum("ra,rb,ri->abi", layers, layers, own), (leverage * own).sum(axis=0)

    _, scores, curvatures, _ = expand(eta)
    slopes, *by_dispersion = likelihood.higher_derivatives((layers @ eta).ravel(), 0.6, leverage.ravel())
    for a, step in enumerate(1e-5 * np.eye(m)[..., None]):
        changes = [(above - below) / 2e-5 for above, below in zip(expand(eta + step), expand(eta - step), strict=True)]
        assert_allclose(scores[a], changes[0], atol=1e-7)
        assert_allclose(curvatures[a], -changes[1], atol=1e-7)
        assert_allclose((layers.T @ slopes.reshape(-1, n))[a], changes[3], atol=1e-6)
    if likelihood.has_dispersion:
        changes = [(a - b) / 2e-5 for a, b in zip(expand(eta, 0.6 + 1e-5), expand(eta, 0.6 - 1e-5), strict=True)]
        want = np.r_[changes[3].sum(), changes[0].sum(), changes[1].ravel()]
        assert_allclose(np.hstack(by_dispersion)[: len(want)], want, atol=1e-5)


def test_the_distributions_of_counts_have_the_same_densities():
    y, mean = np.arange(4.0), 0.6
    same = {
        "binomial": hb.Binomial(TRIALS, mean),
        "poisson": hb.Poisson(mean),
        "negative_binomial": hb.NegativeBinomial.from_mean(mean, 2),
    }
    for name, distribution in same.items():
        family = Family.named(name, None)
        terms = family.density(y, trials_of(family), family.link_function.predictor(mean), np.log(0.5))
        assert_allclose(terms + family.distribution.log_constant(y, TRIALS), distribution.logpmf(y), rtol=1e-12)


@each_of(FAMILIES)
def test_the_link_agrees_with_itself(family):
    link, eta = family.link_function, np.linspace(-4, 2, 13)
    assert_allclose(link.predictor(link.inverse(eta)), eta, atol=1e-10)
    assert_allclose(link.slope(eta), (link.inverse(eta + 1e-5) - link.inverse(eta - 1e-5)) / 2e-5, rtol=1e-7)
    for sd in 0.3, 3.0:
        want = [stats.norm(centre, sd).expect(link.inverse, lb=-40, ub=40) for centre in eta[::6]]
        assert_allclose(link.normal_mean(eta[::6], np.full(3, sd**2)), want, rtol=1e-4)


@pytest.mark.parametrize(("eta", "dispersion"), [(-600, 0), (-30, 1e13), (0, 0), (1, 1e-12), (1, 50), (12, 2)])
def test_truncated_draws_are_right_however_likely_a_zero_is(eta, dispersion):
    family, generator = Family.named("truncated_negative_binomial", None), np.random.default_rng(0)
    at = Parameters(family.link_function, np.full(5000, float(eta)), 1.0, dispersion)
    draws = family.distribution.draw(at, generator)
    above, from_here = (family.distribution.sf(y, at) for y in (draws, draws - 1))
    assert draws.min() >= 1
    assert stats.kstest(generator.uniform(above, from_here), "uniform").pvalue > 1e-4
