"""The pointwise log-likelihood has the latent values of single observations summed or integrated out."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import hbcore as hb

pytestmark = pytest.mark.filterwarnings("ignore::hbcore.ConvergenceWarning")  # short chains serve as points
COUNTS = np.array([0, 0, 1, 4, 0, 9, 2, 0, 3, 40])
Y = np.array([0.3, -1.2, 0.8, 2.1, -0.4, 7.0, 0.1, -0.9, 1.5, 0.6])
NODES, WEIGHTS = np.linspace(-9, 9, 3601), 0.005 * stats.norm.pdf(np.linspace(-9, 9, 3601))


def zero_inflated(h):
    on = h.add("on", hb.Bernoulli(h.add("a", hb.Beta(1, 1))), size=10)
    h.observe("y", hb.Poisson(on * h.add("b", hb.Gamma(1, 0.1))), COUNTS)
    return lambda a, b: np.log(a * stats.poisson.pmf(COUNTS, b) + (1 - a) * (COUNTS == 0))


def mixture(h):
    means = hb.stack([h.add("a", hb.Normal()), h.add("b", hb.Normal(5, 1)), -1.0])
    h.observe("y", hb.Normal(means[h.add("z", hb.Categorical([0.5, 0.2, 0.3]), size=10)], 1), Y)
    return lambda a, b: np.log(0.5 * stats.norm.pdf(Y, a) + 0.2 * stats.norm.pdf(Y, b) + 0.3 * stats.norm.pdf(Y, -1))


def two_switches_in_a_row(h):
    z = h.add("z", hb.Bernoulli(h.add("a", hb.Beta(1, 1))), size=(10, 2))
    h.observe("y", hb.Normal(h.add("b", hb.Normal(2, 1)) * z.sum(axis=1), 1), Y)
    return lambda a, b: np.log(sum(stats.binom.pmf(k, 2, a) * stats.norm.pdf(Y, b * k) for k in range(3)))


def thinned_counts(h):
    present = h.add("present", hb.Poisson(h.add("a", hb.Gamma(20, 1))), size=10)
    h.observe("y", hb.Binomial(present, h.add("b", hb.Beta(5, 15))), COUNTS)
    return lambda a, b: stats.poisson.logpmf(COUNTS, a * b)


def nested_counts(h):
    on = h.add("on", hb.Bernoulli(h.add("a", hb.Beta(1, 1))), size=10)
    h.observe("y", hb.Binomial(h.add("n", hb.Binomial(50, on * h.add("b", hb.Beta(1, 1)))), 0.9), COUNTS)
    return lambda a, b: np.log(a * stats.binom.pmf(COUNTS, 50, 0.9 * b) + (1 - a) * (COUNTS == 0))


def normal_effects(h):
    effects = h.add("u", hb.Normal(h.add("a", hb.Normal(0, 5000)), h.add("b", hb.HalfCauchy(1000))), size=10)
    h.observe("y", hb.Normal(effects, 2000), 1000 * Y)
    return lambda a, b: stats.norm.logpdf(1000 * Y, a, np.hypot(b, 2000))


def gamma_rates(h):
    rates = h.add("u", hb.Gamma(h.add("a", hb.Exponential(1)), h.add("b", hb.Exponential(1))), size=10)
    h.observe("y", hb.Poisson(rates), COUNTS)
    return lambda a, b: stats.nbinom.logpmf(COUNTS, a, b / (1 + b))


def beta_shares(h):
    shares = h.add("u", hb.Beta(h.add("a", hb.Gamma(2, 1)), h.add("b", hb.Gamma(2, 1))), size=10)
    h.observe("y", hb.Binomial(50, shares), COUNTS)
    return lambda a, b: stats.betabinom.logpmf(COUNTS, 50, a, b)


def scales_of_outliers(h):
    precisions = h.add("u", hb.Gamma(1.5, 1.5), size=10)
    h.observe("y", hb.Normal(h.add("a", hb.Normal()), h.add("b", hb.HalfNormal()) / hb.sqrt(precisions)), Y)
    return lambda a, b: stats.t.logpdf(Y, 3, a, b)


def switch_and_effect(h):
    on, b = h.add("on", hb.Bernoulli(0.7), size=10), h.add("b", hb.HalfNormal())
    h.observe("y", hb.Poisson(on * hb.exp(h.add("u", hb.Normal(h.add("a", hb.Normal()), b), size=10))), COUNTS)
    return lambda a, b: np.log(
        0.7 * stats.poisson.pmf(COUNTS[:, None], np.exp(a + b * NODES)) @ WEIGHTS + 0.3 * (COUNTS == 0)
    )


def spike_and_slab(h):
    on, b = h.add("on", hb.Bernoulli(h.add("a", hb.Beta(1, 5))), size=10), h.add("b", hb.HalfNormal(5))
    h.observe("y", hb.Normal(hb.where(on, h.add("u", hb.Normal(0, b), size=10), 0), 1), Y)
    return lambda a, b: np.log(a * stats.norm.pdf(Y, 0, np.hypot(b, 1)) + (1 - a) * stats.norm.pdf(Y))


def two_levels(h):
    upper = h.add("v", hb.Normal(h.add("a", hb.Normal()), h.add("b", hb.HalfNormal())), size=10)
    h.observe("y", hb.Normal(h.add("u", hb.Normal(upper, 1)), 0.1), Y)
    return lambda a, b: stats.norm.logpdf(Y, a, np.sqrt(b**2 + 1.01))


def correlated_pairs(h):
    pairs = h.add("u", hb.MultivariateNormal(h.add("a", hb.Normal()), np.array([[2, 0.5], [0.5, 1]])), size=10)
    h.observe("y", hb.Normal(pairs.sum(axis=1), h.add("b", hb.HalfNormal())), Y)
    return lambda a, b: stats.norm.logpdf(Y, 2 * a, np.sqrt(b**2 + 4))


def some_groups_of_one(h):
    group = np.array([0, 0, 0, 3, 1, 4, 1, 2, 2, 2])
    effects = h.add("u", hb.Normal(0, h.add("b", hb.HalfNormal(3))), size=6)
    h.observe("y", hb.Normal(h.add("a", hb.Normal()) + effects[group], 1), Y)
    return lambda a, b, u: stats.norm.logpdf(Y, a + u[group] * (group < 3), np.hypot(1, b * (group >= 3)))


def missing_covariates(h):
    x = np.where(np.arange(10) % 4, Y[::-1], np.nan)
    covariate = h.observe("x", hb.Normal(h.add("a", hb.Normal()), 2), x)
    h.observe("y", hb.Normal(h.add("b", hb.Normal()) * covariate, 1), Y)
    return lambda a, b: np.r_[
        stats.norm.logpdf(x[~np.isnan(x)], a, 2),
        stats.norm.logpdf(Y, b * np.nan_to_num(x, nan=a), np.hypot(1, 2 * b * np.isnan(x))),
    ]


def partly_missing_vectors(h):
    y, cov = np.array([[0.5, np.nan], [1.0, 2.0], [np.nan, -1.0]]), np.array([[1, 0.8], [0.8, 1]])
    h.observe("y", hb.MultivariateNormal(hb.stack([h.add("a", hb.Normal()), h.add("b", hb.Normal())]), cov), y)
    pair = stats.multivariate_normal(cov=cov)
    return lambda a, b: [stats.norm.logpdf(0.5, a), pair.logpdf(y[1] - [a, b]), stats.norm.logpdf(-1, b)]


def a_random_walk_belongs_to_no_one_observation(h):
    path = np.tri(10) @ h.add("u", hb.Normal(0, 1), size=10)
    h.observe("y", hb.Normal(h.add("a", hb.Normal()) + path, h.add("b", hb.HalfNormal())), Y)
    last = np.arange(10) == 9  # but for its last step
    return lambda a, b, u: stats.norm.logpdf(Y, a + np.cumsum(u * ~last), np.hypot(b, last))


@pytest.mark.parametrize(
    "state",
    [
        *(zero_inflated, mixture, two_switches_in_a_row, thinned_counts, nested_counts, normal_effects, gamma_rates),
        *(
            beta_shares,
            scales_of_outliers,
            switch_and_effect,
            spike_and_slab,
            two_levels,
            correlated_pairs,
            some_groups_of_one,
        ),
        *(missing_covariates, partly_missing_vectors, a_random_walk_belongs_to_no_one_observation),
    ],
)
def test_against_the_marginal_density(state):
    exact = state(h := hb.Hierarchy())
    post = h.sample(40, chains=1, rng=1)
    names = exact.__code__.co_varnames[: exact.__code__.co_argcount]
    expected = [exact(*values) for values in zip(*(post[name][0] for name in names), strict=True)]
    assert_allclose(post.log_likelihood()[0], expected, atol=2e-3)


def test_a_latent_value_beyond_a_threshold():
    """The jump leaves the grid with an error of a few per cent, of either sign."""
    h, y = hb.Hierarchy(), COUNTS > 2
    h.observe("y", hb.Bernoulli(h.add("z", hb.Normal(h.add("mean", hb.Normal()), 1), size=10) > 0), y)
    post = h.sample(200, chains=1, rng=1)
    errors = post.log_likelihood() - stats.norm.logcdf(post["mean"][..., None] * np.where(y, 1, -1))
    assert np.abs(errors).max() < 0.05
    assert abs(errors.mean()) < 0.005


def elpd(found):
    return found.elpd_loo if hasattr(found, "elpd_loo") else found.elpd


def test_loo_of_zero_inflated_counts_is_the_exact_value():
    pytest.importorskip("arviz")
    rng, h = np.random.default_rng(3), hb.Hierarchy()
    y = rng.poisson(4, 60) * (rng.random(60) < 0.6)
    on = h.add("on", hb.Bernoulli(h.add("p", hb.Uniform(0, 1))), size=60)
    h.observe("y", hb.Poisson(on * h.add("rate", hb.Uniform(0, 10))), y)
    p, rate = (x.reshape(-1, 1) for x in np.meshgrid(np.linspace(0.01, 0.99, 50), np.linspace(0.05, 9.95, 100)))
    logs = np.log(p * stats.poisson.pmf(y, rate) + (1 - p) * (y == 0))
    joint = logs.sum(axis=1, keepdims=True)
    exact = np.sum(special.logsumexp(joint) - special.logsumexp(joint - logs, axis=0))
    assert elpd(h.sample(rng=1).loo()) == pytest.approx(exact, abs=0.25)


def test_loo_where_no_parameter_is_shared():
    pytest.importorskip("arviz")
    h = hb.Hierarchy()
    h.observe("y", hb.Binomial(50, h.add("shares", hb.Beta(1, 2), size=10)), COUNTS)
    assert elpd(h.sample(200, rng=1).loo()) == pytest.approx(stats.betabinom.logpmf(COUNTS, 50, 1, 2).sum(), abs=0.01)
