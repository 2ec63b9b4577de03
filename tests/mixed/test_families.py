"""One set of invariants over every family and link."""

from dataclasses import replace

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

import hbcore as hb
from hbcore._native.families.row_likelihood import RowLikelihood
from hbcore.families.conditional import Parameters
from hbcore.families.family import CENSORED, GENERALISED, NORMAL_MIXTURES, _load
from hbcore.families.shapes import mixing_of
from hbcore.mixed.families import Family

FAMILIES = [
    Family.named(name, link, has_scale_formula=True)
    for name in GENERALISED + NORMAL_MIXTURES
    for link in _load(name)[1]
]
SMOOTH = [family for family in FAMILIES if family.distribution.is_smooth]
IN_MPMATH = [family for family in SMOOTH if family.name not in ("nig", "gh")]  # whose Bessel functions take minutes
SLOW_IN_MPMATH = "beta_binomial", "tweedie"
SHAPES = {"power": 1.3, "df": 6.0, "shape": 2.0, "skew": 0.4, "lam": 0.7}
INFLATED = [replace(family, is_inflated=True) for family in FAMILIES if family.is_count and "log" in family.link[:3]]
TRIALS = 3


def each_of(families):
    return pytest.mark.parametrize("family", families, ids=lambda family: f"{family.title}, {family.link}")


def shapes_of(family):
    return tuple(SHAPES[shape.name] for shape in family.shapes)


def log_shapes(family):
    return [-shape.unbounded(SHAPES[shape.name]) for shape in family.shapes]


def inside(family, eta):
    """Any predictor, moved into the link's domain if that is bounded."""
    if (domain := family.link_function.domain) == (-np.inf, np.inf):
        return eta
    return special.expit(eta / 4) if domain[1] == 1 else np.exp(eta / 4) * (1 if domain[1] else -1)


INVERSE_LINKS = {
    "identity": lambda eta: (eta, 1 - eta),
    "inverse": lambda eta: (1 / eta, None),
    "sqrt": lambda eta: (eta**2, None),
    "log": lambda eta: (mpmath.exp(eta), -mpmath.expm1(eta)),
    "logit": lambda eta: (mpmath.sigmoid(eta), mpmath.sigmoid(-eta)),
    "probit": lambda eta: (mpmath.ncdf(eta), mpmath.ncdf(-eta)),
    "cloglog": lambda eta: (-mpmath.expm1(-mpmath.exp(eta)), mpmath.exp(-mpmath.exp(eta))),
}


def negative_binomial(y, mean, size):
    choices = mpmath.loggamma(y + size) - mpmath.loggamma(size) - mpmath.loggamma(y + 1)
    return choices + y * mpmath.log(mean / (size + mean)) - size * mpmath.log1p(mean / size)


def beta(y, a, b):
    return (a - 1) * mpmath.log(y) + (b - 1) * mpmath.log1p(-y) - mpmath.log(mpmath.beta(a, b))


def tweedie(y, mean, _, dispersion, power):
    """The Poisson mixture of gamma densities."""
    count, shape = mean ** (2 - power) / (dispersion * (2 - power)), (2 - power) / (power - 1)
    if not y:
        return -count
    size, peak = mean / (count * shape), float(y ** (2 - power) / (dispersion * (2 - power)))
    x, reach = mpmath.log(count) + shape * mpmath.log(y / size), 9 * (peak / float(1 + shape)) ** 0.5 + 12
    numbers = range(max(int(peak - reach), 1), int(peak + 1.3 * reach))
    terms = [mpmath.exp(j * x - mpmath.loggamma(j + 1) - mpmath.loggamma(j * shape)) for j in numbers]
    return mpmath.log(mpmath.fsum(terms) / y) - count - y / size


def student_t(z, df):
    return -(df + 1) / 2 * mpmath.log1p(z**2 / df) - mpmath.log(mpmath.beta(df / 2, 0.5) * mpmath.sqrt(df))


def errors(standard):
    return lambda y, mean, _, scale, *shapes: standard((y - mean) / scale, *shapes) - mpmath.log(scale)


TEXTBOOK = {
    "gaussian": errors(lambda z: -(z**2 + mpmath.log(2 * mpmath.pi)) / 2),
    "student_t": errors(student_t),
    "tweedie": tweedie,
    "weibull": lambda y, mu, _, d: mpmath.log(y / mu) / d - (y / mu) ** (1 / d) - mpmath.log(d * y),
    "beta_binomial": lambda y, p, q, d: mpmath.log(
        mpmath.binomial(TRIALS, y) * mpmath.rf(p / d, y) * mpmath.rf(q / d, TRIALS - y) / mpmath.rf(1 / d, TRIALS)
    ),
    "binomial": lambda y, p, q, _: mpmath.log(mpmath.binomial(TRIALS, y) * p**y * q ** (TRIALS - y)),
    "poisson": lambda y, mean, _, __: y * mpmath.log(mean) - mean - mpmath.loggamma(y + 1),
    "negative_binomial": lambda y, mean, _, dispersion: negative_binomial(y, mean, 1 / dispersion),
    "negative_binomial_1": lambda y, mean, _, dispersion: negative_binomial(y, mean, mean / dispersion),
    "gamma": lambda y, mean, _, d: (mpmath.log(y / mean / d) - y / mean) / d - mpmath.loggamma(1 / d) - mpmath.log(y),
    "lognormal": lambda y, median, _, d: mpmath.log(mpmath.npdf(mpmath.log(y), mpmath.log(median), d**0.5) / y),
    "beta": lambda y, p, q, d: beta(mpmath.mpf(y), p / d, q / d),
}


def textbook(family, y, eta, dispersion, shapes):
    density, arguments = TEXTBOOK[family.name.removeprefix("truncated_")], INVERSE_LINKS[family.link](mpmath.mpf(eta))
    lost = mpmath.log(-mpmath.expm1(density(0, *arguments, dispersion))) if "truncated" in family.name else 0
    return density(y, *arguments, dispersion, *shapes) - lost


def responses(family):
    if not family.is_count:
        return [0 if family.name == "tweedie" else 1e-6, 0.4]
    values = np.array([0, 1, 3] if family.distribution.has_trials else [0, 7, 5000])
    return values[family.distribution.allows(values)].tolist()


def trials_of(family):
    return TRIALS if family.distribution.has_trials else 1


def one_row(family, y, weight=1.0):
    base = weight * family.distribution.log_constant(y, trials_of(family))
    likelihood = RowLikelihood(family.density, [y], [trials_of(family)], [weight], [0], base, [y], [weight])
    likelihood.use_shapes(log_shapes(family))
    return likelihood


@each_of([pytest.param(each, marks=[pytest.mark.slow] * (each.name in SLOW_IN_MPMATH)) for each in IN_MPMATH])
def test_the_density_and_its_derivatives_match_mpmath(family):
    dispersions = (1e-12 if family.is_count else 1e-3, 0.05, 80) if family.distribution.has_dispersion else (1,)
    dispersions = (0.2, 80) if family.name == "weibull" else dispersions  # whose terms would saturate
    with mpmath.workdps(60):
        for y, dispersion in [(y, dispersion) for y in responses(family) for dispersion in dispersions]:
            likelihood = one_row(family, y, weight=2.0)

            def exact(eta, dispersion=mpmath.mpf(dispersion), y=y):  # noqa: B008
                return 2 * textbook(family, y, eta, dispersion, list(map(mpmath.mpf, shapes_of(family))))

            for eta in inside(family, np.array([-45, -8.5, -1.3, 4, 12])).tolist():
                value, *slopes = map(float, mpmath.diffs(exact, eta, 3))
                by_eta, *by_dispersion = likelihood.higher_derivatives([eta], dispersion, [1.0])
                got = np.hstack([*likelihood.expand([eta], dispersion), by_eta])
                tolerance = 1e-13 * (1 + y) * (1 + abs(eta)) ** 2 + 1e-14 * abs(slopes[0])
                tolerance /= min(abs(eta), 1) ** 2  # near the edge of a link's domain
                assert_allclose(got[:3], [value, slopes[0], -slopes[1]], rtol=1e-9, atol=tolerance)
                assert_allclose(got[3], -slopes[2], rtol=1e-6, atol=tolerance)
                if likelihood.has_dispersion and abs(eta) < 5:
                    want = [float(mpmath.diff(exact, (eta, dispersion), (k, 1))) for k in (2, 0, 1)]
                    assert_allclose(
                        np.hstack(by_dispersion), want * np.array([-1, 1, 1]), 1e-7, 1e-7 + 1e-9 * abs(want[1])
                    )


@each_of(FAMILIES)
def test_extreme_arguments_give_no_nan_and_no_false_maximum(family):
    etas = np.array([-1e6, -800, -300, -40, 40, 300, 800, 1e6])
    for y in responses(family):
        likelihood = one_row(family, y)
        for dispersion in (0, 1e-20, 0.5, 1e20, 1e300):
            for eta in etas:
                value, *slopes = likelihood.expand([eta], dispersion)
                is_bounded = 1e-9 < dispersion < 1e9 and y > 1e-6
                assert value < (1e-9 if family.is_count else 1 if is_bounded else np.inf)
                assert np.isfinite(
                    np.hstack([value, *slopes, *likelihood.higher_derivatives([eta], dispersion, [1])])
                ).all()
    at = Parameters(family.link_function, etas, trials_of(family), 0.5, shapes=shapes_of(family))
    distribution = family.distribution
    for values in distribution.draw(at, np.random.default_rng(0)), distribution.variance(at), distribution.cdf(y, at):
        assert (values >= (-np.inf if distribution.is_additive else 0)).all()


@each_of([family for family in FAMILIES + INFLATED if family.is_count])
@pytest.mark.parametrize(("eta", "dispersion"), [(-2.0, 0.3), (0.4, 1e-9), (1.5, 1.2)])
def test_the_moments_the_cdf_and_the_draws_follow_from_the_density(family, eta, dispersion):
    distribution, trials, eta = family.distribution, trials_of(family), inside(family, eta)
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
    distribution, eta = family.distribution, inside(family, eta)
    one = Parameters(family.link_function, np.array(eta), 1, dispersion, shapes=shapes_of(family))
    y = np.linspace(1e-12, getattr(distribution, "upper", 20) if distribution.is_chance else 20, 20_001)
    y = one.mean + np.linspace(-40, 40, 8001) * dispersion if distribution.is_additive else y
    terms = family.density(y, 1, eta, np.log(dispersion), 0, log_shapes(family))
    density, mean = np.exp(terms + distribution.log_constant(y, 1)), distribution.mean(one)
    below = distribution.cdf(y[::100], one)
    assert_allclose(below - below[0], integrate.cumulative_simpson(density, x=y, initial=0)[::100], atol=2e-5)
    assert_allclose([below[-1], integrate.simpson(density * y, x=y)], [1, mean], rtol=1e-4)
    if not (distribution.is_additive and family.shapes):  # whose `variance` is the square of a scale
        variance = integrate.simpson(density * (y - mean) ** 2, x=y) + below[0] * mean**2
        assert_allclose(variance, distribution.variance(one), rtol=1e-4)
    generator = np.random.default_rng(1)
    draws = distribution.draw(replace(one, eta=np.full(4000, eta)), generator)
    uniforms = distribution.cdf(draws, one) * np.where(draws == 0, generator.random(4000), 1)
    assert stats.kstest(uniforms, "uniform").pvalue > 1e-4


@each_of(SMOOTH + INFLATED)
@pytest.mark.parametrize("varies", [False, True])
def test_stacked_rows_carry_the_derivatives_of_every_predictor(family, varies):
    """By differences of the log-density, on more rows than a batch has."""
    generator, n, distribution = np.random.default_rng(2), 150, family.distribution
    varies &= distribution.has_dispersion
    m, trials, weights = 1 + varies + family.is_inflated, np.full(n, trials_of(family)), generator.uniform(1, 2, n)
    at = Parameters(family.link_function, inside(family, np.zeros(n)), trials, 0.7, -1.0, shapes_of(family))
    y = distribution.draw(at, generator)
    pairs = (np.eye(m) + np.roll(np.eye(m), 1, axis=1))[: m * (m - 1) // 2]
    layers, eta = np.vstack([np.eye(m), pairs]), generator.normal(0, 0.7, (m, n))
    likelihood = RowLikelihood(
        family.density, y, trials, weights, np.zeros(n * len(layers)), 0, y, weights, varies, True
    )
    likelihood.use_shapes(shapes := log_shapes(family))
    leverage, eta[0] = generator.normal(size=(len(layers), n)), inside(family, eta[0])

    def expand(eta, dispersion=0.6):
        """Each observation's value, scores and weights, and what `weight_slopes` differentiates."""
        total, *by_layer = likelihood.expand((layers @ eta).ravel(), dispersion)
        scores, own = np.reshape(by_layer, (2, -1, n))
        values = weights * family.density(y, trials, eta[0], eta[1] if varies else np.log(dispersion), eta[-1], shapes)
        assert_allclose(total, values.sum())
        return values, layers.T @ scores, np.einsum("ra,rb,ri->abi", layers, layers, own), (leverage * own).sum(axis=0)

    _, scores, curvatures, _ = expand(eta)
    slopes, *by_dispersion = likelihood.higher_derivatives((layers @ eta).ravel(), 0.6, leverage.ravel())
    for a, step in enumerate(1e-5 * np.eye(m)[..., None]):
        changes = [(above - below) / 2e-5 for above, below in zip(expand(eta + step), expand(eta - step), strict=True)]
        assert_allclose(scores[a], changes[0], 1e-6, 1e-7)
        assert_allclose(curvatures[a], -changes[1], 1e-6, 1e-7)
        assert_allclose((layers.T @ slopes.reshape(-1, n))[a], changes[3], 1e-6, 1e-6)
    if likelihood.has_dispersion:
        changes = [(a - b) / 2e-5 for a, b in zip(expand(eta, 0.6 + 1e-5), expand(eta, 0.6 - 1e-5), strict=True)]
        want = np.r_[changes[3].sum(), changes[0].sum(), changes[1].ravel()]
        assert_allclose(np.hstack(by_dispersion)[: len(want)], want, 1e-6, 1e-5)
    for k, value in enumerate(list(shapes)):
        ends = []
        for step in 1e-5, -1e-5, 0:
            shapes[k] = np.log(np.exp(value) + step)
            likelihood.use_shapes(shapes)
            ends.append(expand(eta))
        changes = [(a - b) / 2e-5 for a, b in zip(*ends[:2], strict=True)]
        want = np.r_[changes[3].sum(), changes[0].sum(), changes[1].ravel()]
        got = likelihood.higher_derivatives(
            (layers @ eta).ravel(), 0.6, leverage.ravel(), k + likelihood.has_dispersion
        )
        assert_allclose(np.hstack(got[1:])[: len(want)], want, 1e-6, 1e-5)


@pytest.mark.parametrize("power", [1.002, 1.2, 1.5, 1.9, 1.999])
def test_the_series_of_tweedie_on_both_sides_of_its_thresholds(power):
    family, shape = Family.named("tweedie", None), (2 - power) / (power - 1)
    for peak in 1e-3, 0.9, 20, 90, 240, 3000, 1.9e4 / min(shape, 1), 2.1e4 / min(shape, 1):
        dispersion, j = 3 ** (2 - power) / (peak * (2 - power)), np.arange(-60_000, 60_000) + int(peak)
        j = j[(j > 0) & (np.abs(j - peak) < 10 * peak**0.5 + 40)]
        terms = stats.poisson.logpmf(j, peak) + stats.gamma.logpdf(3, j * shape, scale=3 / (peak * shape))
        got = family.density(3, 1, np.log(3), np.log(dispersion), 0, [np.log(shape)]) - np.log(6 * np.pi)
        assert_allclose(got, special.logsumexp(terms), 1e-11, 1e-11 + 2e-14 * peak * (1 + shape))


TAILS = {  # below and above y
    "gaussian": lambda y, mean, sd: (mpmath.ncdf((y - mean) / sd), mpmath.ncdf((mean - y) / sd)),
    "lognormal": lambda y, median, d: TAILS["gaussian"](mpmath.log(y), mpmath.log(median), mpmath.sqrt(d)),
    "weibull": lambda y, mu, d: (-mpmath.expm1(-((y / mu) ** (1 / d))), mpmath.exp(-((y / mu) ** (1 / d)))),
    "gamma": lambda y, mean, d: tuple(
        mpmath.gammainc(1 / d, *ends, regularized=True) for ends in [(0, y / mean / d), (y / mean / d, mpmath.inf)]
    ),
}


@each_of([Family.named(name, None, is_censored=True) for name in CENSORED])
@pytest.mark.parametrize(("lower", "upper"), [(-np.inf, 1.5), (1.5, np.inf), (1.2, 1.5)])
def test_censored_rows_match_mpmath_far_into_the_tails(family, lower, upper):
    def exact(eta, dispersion):
        mean = INVERSE_LINKS[family.link](eta)[0]
        a, b = ((y > 0, y < 0) if np.isinf(y) else TAILS[family.name](y, mean, dispersion) for y in (lower, upper))
        return mpmath.log(b[0] - a[0] if a[0] < 0.5 else a[1] - b[1])

    likelihood = RowLikelihood(family.density, [lower], [upper], [1], [0], 0)
    with mpmath.workdps(40):
        for eta, dispersion in (-4, 0.25), (0.1, 0.031), (0.5, 6.3), (9, 0.27):
            value, *slopes = map(float, mpmath.diffs(lambda x, d=dispersion: exact(x, mpmath.mpf(d)), eta, 3))
            by_eta, *by_dispersion = likelihood.higher_derivatives([eta], dispersion, [1.0])
            got = np.hstack([*likelihood.expand([eta], dispersion), by_eta, *by_dispersion[1:]])
            others = [float(mpmath.diff(exact, (eta, dispersion), (k, 1))) for k in (0, 1)]
            assert_allclose(got, [value, slopes[0], -slopes[1], -slopes[2], *others], 2e-6, 1e-8)


@pytest.mark.parametrize("values", [(0.01, 0.0), (2.0, -1.5), (3e3, 4.0), (0.02, 0.3, -4.0), (50.0, -2.0, 2.5)])
def test_hyperbolic_errors_have_the_density_of_the_distribution(values):
    family = Family.named("nig" if len(values) == 2 else "gh", None, has_scale_formula=True)
    z, logs = np.array([-300, -2, 0, 0.7, 40]), [-np.log(values[0]), *-np.array(values[1:])]
    want = hb.GH(*mixing_of(values[0], *values[2:]), mu=-values[1], beta=values[1]).logpdf(z)
    assert_allclose(family.density(z, 1, 0, 0, 0, logs) - np.log(2 * np.pi) / 2, want, rtol=1e-9)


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
    link, eta = family.link_function, inside(family, np.linspace(-4, 2, 13))
    assert_allclose(link.predictor(link.inverse(eta)), eta, atol=1e-10)
    assert_allclose(link.slope(eta), (link.inverse(eta + 1e-5) - link.inverse(eta - 1e-5)) / 2e-5, rtol=1e-7)
    for sd in (0.3, 3.0) if np.isinf(link.domain).all() else (0.02,):
        want = [
            stats.norm(centre, sd).expect(link.inverse, lb=centre - 12 * sd, ub=centre + 12 * sd) for centre in eta[::6]
        ]
        assert_allclose(link.normal_mean(eta[::6], np.full(3, sd**2)), want, 1e-4, 1e-12)


@pytest.mark.parametrize(("eta", "dispersion"), [(-600, 0), (-30, 1e13), (0, 0), (1, 1e-12), (1, 50), (12, 2)])
def test_truncated_draws_are_right_however_likely_a_zero_is(eta, dispersion):
    family, generator = Family.named("truncated_negative_binomial", None), np.random.default_rng(0)
    at = Parameters(family.link_function, np.full(5000, float(eta)), 1.0, dispersion)
    draws = family.distribution.draw(at, generator)
    above, from_here = (family.distribution.sf(y, at) for y in (draws, draws - 1))
    assert draws.min() >= 1
    assert stats.kstest(generator.uniform(above, from_here), "uniform").pvalue > 1e-4
