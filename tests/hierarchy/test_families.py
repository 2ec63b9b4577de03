"""The families of mixed models as nodes."""

import copy

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import hbcore as hb
from hbcore.families.family import GENERALISED, Family
from hbcore.hierarchy import calculus, ops
from hbcore.hierarchy.chart import to_interval
from hbcore.hierarchy.tape import Function
from tests.hierarchy.test_constructs import assert_survives_saving
from tests.mixed.test_families import FAMILIES, INFLATED, SHAPES, each_of, inside, responses, trials_of
from tests.oracles.calibration import assert_means

COUNTS, AMOUNTS = np.array([1.0, 2, 7, 9]), np.array([0.01, 0.3, 0.5, 0.97])
NODES = {
    "poisson": (COUNTS - 1, lambda m, d: hb.Poisson(m)),
    "binomial": (COUNTS - 1, lambda m, d: hb.Binomial(9, m)),
    "negative_binomial": (COUNTS - 1, lambda m, d: hb.NegativeBinomial.from_mean(m, 1 / d)),
    "negative_binomial_1": (COUNTS - 1, lambda m, d: hb.NegativeBinomial.from_mean(m, m / d)),
    "truncated_poisson": (COUNTS, lambda m, d: hb.Truncated(hb.Poisson(m), lower=1)),
    "truncated_negative_binomial": (COUNTS, lambda m, d: hb.Truncated(hb.NegativeBinomial.from_mean(m, 1 / d), 1)),
    "beta": (AMOUNTS, lambda m, d: hb.Beta(m / d, (1 - m) / d)),
    "beta_binomial": (COUNTS - 1, lambda m, d: hb.BetaBinomial(9, m / d, (1 - m) / d)),
    "gamma": (AMOUNTS, lambda m, d: hb.Gamma(1 / d, 1 / (d * m))),
    "weibull": (AMOUNTS, lambda m, d: hb.Weibull(1 / d, m)),
    "tweedie": (COUNTS - 1, lambda m, d: hb.Tweedie(m, d, 1.5)),
}


@pytest.mark.parametrize("name", NODES)
@pytest.mark.parametrize(("m", "d"), [(0.3, 0.6), (0.9, 0.02)])
def test_a_node_has_the_density_of_its_family(name, m, d):
    (y, node), family, h = NODES[name], Family.named(name, None), hb.Hierarchy()
    h.observe("y", node(h.add("m", hb.Uniform(0, 1)), h.add("d", hb.Uniform(0, 1))), y)
    eta = special.logit(m) if family.distribution.is_chance else np.log(m)
    trials = np.full(4, 9.0 if family.distribution.has_trials else 1)
    logs = family.density(y, trials, eta, np.log(d), log_shapes=[0.0] * (name == "tweedie"))
    logs = logs + family.distribution.log_constant(y, trials)
    assert h.log_joint(m=m, d=d) == pytest.approx(logs.sum(), rel=1e-9)
    if not name.startswith("truncated"):
        assert_allclose(getattr(node(m, d), "logpmf" if family.is_count else "logpdf")(y), logs, rtol=1e-9)


def summed(y, mu, dispersion, power, of="pdf"):
    """Over the number of gamma variables."""
    count, j = mu ** (2 - power) / (dispersion * (2 - power)), np.arange(1, 120).reshape(-1, 1, 1)
    each = stats.gamma(j * (2 - power) / (power - 1), scale=dispersion * (power - 1) * mu ** (power - 1))
    positive = (stats.poisson.pmf(j, count) * getattr(each, of)(np.where(y > 0, y, -1))).sum(0)
    return positive + np.exp(-count) * ((y == 0) | (of == "cdf"))


def test_the_tweedie_distribution():
    y, power = np.array([[0], [0.1], [2], [9]]), np.array([1.1, 1.5, 1.8])
    dist = hb.Tweedie(2, 0.7, power)
    assert_allclose(dist.pdf(y), summed(y, 2, 0.7, power), rtol=1e-9)
    assert_allclose([dist.cdf(y), 1 - dist.sf(y)], [summed(y, 2, 0.7, power, "cdf")] * 2, rtol=1e-9)
    edges = np.array([[-1], [np.inf], [np.nan]])
    assert_allclose([dist.pdf(edges)[:, 0], dist.cdf(edges)[:, 0]], [[0, 0, np.nan], [0, 1, np.nan]])
    h = hb.Hierarchy()
    h.add("y", dist)
    for x in dist.rvs((5000, 3), rng=1), h.prior_predictive(5000, rng=1)["y"]:
        assert_means({"x": x[None], "v": (x[None] - 2) ** 2}, {"x": dist.mean(), "v": dist.var()})
        assert_allclose((x == 0).mean(0), dist.pdf(0), atol=0.01)
    with pytest.raises(ValueError, match="power must be above 1 and below 2"):
        hb.Tweedie(1, 1, 2)


@pytest.mark.parametrize("unknown", ["mu", "dispersion", "power"])
def test_a_tweedie_node_against_quadrature(unknown, tmp_path):
    y, h, grid = np.array([0, 0.4, 3, 0, 1.2, 6]), hb.Hierarchy(), np.linspace(1.1, 1.8, 141)[:-1] + 0.0025
    given = {"mu": 2, "dispersion": 1.5, "power": 1.4}
    h.observe("y", hb.Tweedie(**given | {unknown: h.add("t", hb.Uniform(1.1, 1.8))}), np.r_[y, np.nan])
    logs = np.log(summed(y[:, None], **given | {unknown: grid})).sum(0)
    assert float(h.log_evidence(rng=1)) == pytest.approx(special.logsumexp(logs) - np.log(140), abs=1e-3)
    assert_means(post := h.sample(rng=1), {"t": special.softmax(logs) @ grid})
    assert post.divergences == 0
    assert_survives_saving(h, tmp_path)
    h.observe("below", hb.Normal(h["y"][-1], 1), 0.0)
    with pytest.raises(ValueError, match="Poisson number of gamma"):
        h.sample()


def options_of(family, dispersion=0.6, zero=0.3, shapes=SHAPES):
    own = {shape.name: shapes[shape.name] for shape in family.shapes}
    own |= {"trials": trials_of(family)} if family.distribution.has_trials else {}
    own |= {"dispersion": dispersion} if family.distribution.has_dispersion else {}
    return own | {"link": family.link} | ({"zero_inflation": zero} if family.is_inflated else {})


EVERY = [*FAMILIES, *INFLATED, Family.named("tweedie", None, is_inflated=True)]


@each_of(EVERY)
def test_every_registered_family_has_its_density_slopes_and_draws(family):
    h, y, kind = hb.Hierarchy(), np.minimum(responses(family), 40) * 1.0, family.distribution
    x = h.add("x", hb.Flat(), size=6)
    point = np.array([inside(family, 0.3), 0.6, 0.3, *[SHAPES[shape.name] for shape in family.shapes], 1, 1, 1])[:6]
    shapes = {shape.name: x[3 + k] for k, shape in enumerate(family.shapes)}
    part = h.observe("y", hb.family(family.name, x[0], **options_of(family, x[1], x[2], shapes)), y).parts[0]
    total = ops.total(calculus.Substitution({part.variable: ops.constant(y)})(part.recipe.density))
    function = Function([x.op], [total, calculus.gradients(total, {x.op})[x.op]])
    value, *slopes = function(point[None])[0]
    log_shapes = [-shape.unbounded(SHAPES[shape.name]) for shape in family.shapes]
    logs = family.density(y, trials_of(family), point[0], np.log(0.6), special.logit(0.3), log_shapes)
    assert value == pytest.approx((logs + kind.log_constant(y, trials_of(family))).sum(), rel=1e-11)
    assert h.log_joint(x=point) == pytest.approx(value, rel=1e-11)
    up, down = (function(point + step * np.eye(6))[:, 0] for step in (1e-6, -1e-6))
    assert_allclose(slopes, (up - down) / 2e-6, rtol=1e-5, atol=1e-6)

    draws = h.given(x=point).prior_predictive(1500, rng=1)["y"].ravel()
    at = family.at(point[:1], {"dispersion": 0.6, "zero_inflation": special.logit(0.3), **SHAPES}, trials_of(family))
    for cut in np.quantile(draws, [0.2, 0.5, 0.9], method="lower"):
        assert (draws <= cut).mean() == pytest.approx(kind.cdf(cut, at)[0], abs=0.035)  # 3.8 standard errors


def ordinal_logs(y, eta, thresholds, cdf, scale=1):
    cuts = np.r_[-np.inf, thresholds, np.inf]
    return np.log(cdf((cuts[y + 1] - eta) / scale) - cdf((cuts[y] - eta) / scale))


def hurdle(y, mean, zero):
    above = stats.nbinom.logpmf(y, 2, 2 / (2 + mean)) - stats.nbinom.logsf(0, 2, 2 / (2 + mean))
    return np.where(y > 0, np.log1p(-zero) + above, np.log(zero))


SOME, CODES = np.array([0, 0, 1, 2, 4]), np.array([0, 1, 1, 2, 2])
CASES = {  # of t, which is uniform from 0.1 to 0.9: the data, the node, and its log-density by SciPy
    "negative binomial": (
        SOME,
        lambda t: ("negative_binomial", t, t),
        lambda y, t: stats.nbinom.logpmf(y, 1 / t, 1 / (1 + t * np.exp(t))),
    ),
    "negative binomial 1": (
        SOME,
        lambda t: ("negative_binomial_1", t, t),
        lambda y, t: stats.nbinom.logpmf(y, np.exp(t) / t, 1 / (1 + t)),
    ),
    "beta": (AMOUNTS, lambda t: ("beta", 0, t), lambda y, t: stats.beta.logpdf(y, 0.5 / t, 0.5 / t)),
    "beta-binomial": (
        SOME,
        lambda t: ("beta_binomial", 0, t, {"trials": 4}),
        lambda y, t: stats.betabinom.logpmf(y, 4, 0.5 / t, 0.5 / t),
    ),
    "gamma": (AMOUNTS, lambda t: ("gamma", t, t, {"link": "inverse"}), lambda y, t: stats.gamma.logpdf(y, 1 / t)),
    "lognormal": (AMOUNTS, lambda t: ("lognormal", -t, t), lambda y, t: stats.lognorm.logpdf(y, t**0.5, 0, np.exp(-t))),
    "weibull": (AMOUNTS, lambda t: ("weibull", -t, t), lambda y, t: stats.weibull_min.logpdf(y, 1 / t, 0, np.exp(-t))),
    "truncated": (
        COUNTS,
        lambda t: ("truncated_poisson", t, None),
        lambda y, t: stats.poisson.logpmf(y, np.exp(t)) - stats.poisson.logsf(0, np.exp(t)),
    ),
    "inflated": (
        SOME,
        lambda t: ("poisson", t, None, {"zero_inflation": t}),
        lambda y, t: np.log(t * (y == 0) + (1 - t) * stats.poisson.pmf(y, np.exp(t))),
    ),
    "hurdle": (
        SOME,
        lambda t: ("truncated_negative_binomial", t, 0.5, {"zero_inflation": t}),
        lambda y, t: hurdle(y, np.exp(t), t),
    ),
    "logit": (
        CODES,
        lambda t: ("ordinal", t, None, {"thresholds": [-t, 2 * t]}),
        lambda y, t: ordinal_logs(y, t, [-t, 2 * t], special.expit),
    ),
    "probit": (
        CODES,
        lambda t: ("ordinal", 0.3, t, {"thresholds": [0, t], "link": "probit"}),
        lambda y, t: ordinal_logs(y, 0.3, [0, t], special.ndtr, t),
    ),
    "cloglog": (
        CODES,
        lambda t: ("ordinal", t, None, {"thresholds": [0, 1], "link": "cloglog"}),
        lambda y, t: ordinal_logs(y, t, [0, 1], stats.gumbel_l.cdf),
    ),
    "categorical": (
        CODES,
        lambda t: ("categorical", [t, -3 * t], None),
        lambda y, t: special.log_softmax([0, t, -3 * t])[y],
    ),
}
QUICK = "hurdle", "logit", "categorical"


@pytest.mark.parametrize("case", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in CASES])
def test_posterior_evidence_and_imputation_against_quadrature(case, tmp_path):
    (y, node, log_density), h = CASES[case], hb.Hierarchy()
    name, eta, dispersion, *options = node(h.add("t", hb.Uniform(0.1, 0.9)))
    h.observe("y", hb.family(name, eta, dispersion, **dict(*options)), np.r_[y, np.nan])
    grid = np.linspace(0.1, 0.9, 201)[1::2]
    logs = np.array([log_density(y, t).sum() for t in grid])
    assert float(h.log_evidence(rng=1)) == pytest.approx(special.logsumexp(logs) - np.log(100), abs=1e-3)
    post, weights = h.sample(rng=1), special.softmax(logs)
    assert_means(post, {"t": weights @ grid})
    if y is not AMOUNTS:
        chance = weights @ np.exp([log_density(y[-3:-2], t)[0] for t in grid])
        assert_means({"same": 1.0 * (post["y"][..., -1] == y[-3])}, {"same": chance})
    assert_allclose(post.log_likelihood()[0, 0], log_density(y, post["t"][0, 0]), rtol=1e-9)
    assert_survives_saving(h, tmp_path)


@pytest.mark.parametrize(
    ("prior", "exact"),
    [
        (hb.Weibull(0.7, 2), stats.weibull_min(0.7, 0, 2)),
        (hb.family("beta", 0, 0.2), stats.beta(2.5, 2.5)),
        (hb.family("student_t", 1, 2, df=3), stats.t(3, 1, 2)),
        (hb.BetaBinomial(5, 2, 3), stats.betabinom(5, 2, 3)),
        (hb.family("ordinal", 0, thresholds=[0]), stats.bernoulli(0.5)),
    ],
    ids=lambda each: type(each).__name__,
)
def test_a_latent_family(prior, exact):
    h = hb.Hierarchy()
    h.observe("y", hb.Normal(h.add("x", prior), 0.5), 0.8)
    is_count = hasattr(exact, "pmf")
    grid = np.arange(6) if is_count else exact.ppf(np.linspace(0, 1, 40_001)[1::2])
    weights = stats.norm.pdf(0.8, grid, 0.5) * (exact.pmf(grid) if is_count else 1 / len(grid))
    assert float(h.log_evidence(rng=1)) == pytest.approx(np.log(weights.sum()), abs=1e-3)
    assert_means(post := h.sample(rng=1), {"x": weights @ grid / weights.sum()})
    assert post.divergences == 0


@pytest.mark.parametrize(
    ("name", "link", "dispersion", "exact"),
    [
        ("beta", "logit", 1e3, lambda u: 5e-4 * (u - 2 * np.logaddexp(0, u)) - special.betaln(5e-4, 5e-4)),
        ("beta", "probit", 0.1, lambda u: 5 * (u - 2 * np.logaddexp(0, u)) - special.betaln(5, 5)),
        ("gamma", "log", 1e3, stats.loggamma(1e-3, np.log(1e3)).logpdf),
        ("weibull", "log", 1e3, stats.gumbel_l(0, 1e3).logpdf),
        ("lognormal", "log", 1e6, stats.norm(0, 1e3).logpdf),
    ],
    ids=["beta", "probit beta", "gamma", "weibull", "lognormal"],
)
def test_a_latent_value_keeps_its_density_where_it_rounds_to_an_end(name, link, dispersion, exact):
    part, u = hb.Hierarchy().add("x", hb.family(name, 0, dispersion, link=link)).parts[0], ops.variable(1)
    x, log_jacobian = to_interval(u, ops.lift(0.0), ops.lift(1.0)) if name == "beta" else (ops.exp(u), u)
    density = calculus.Substitution({part.variable: x})(part.recipe.density) + log_jacobian
    at = np.array([-2000, -50, -13, 0.3, 9, *[13, 30, 50, 2000] * (name != "gamma")])
    values, slopes = Function([u], [density, calculus.gradients(density, {u})[u]])(at[:, None]).T
    assert_allclose(values, exact(at), rtol=1e-9)
    assert_allclose(slopes, (exact(at + 1e-4) - exact(at - 1e-4)) / 2e-4, rtol=1e-4, atol=1e-7)


@pytest.mark.slow
def test_latent_shares_at_both_ends_give_the_beta_binomial_posterior():
    y, h = np.array([0] * 4 + [10] * 5 + [4]), hb.Hierarchy()
    shares = h.add("shares", hb.family("beta", 0, hb.exp(h.add("t", hb.Uniform(0, 4)))), size=10)
    h.observe("y", hb.Binomial(10, shares), y)
    grid = np.linspace(0, 4, 201)[1::2]
    logs = stats.betabinom.logpmf(y[:, None], 10, np.exp(-grid) / 2, np.exp(-grid) / 2).sum(0)
    assert_means(h.sample(rng=1), {"t": special.softmax(logs) @ grid})


@pytest.mark.parametrize(
    "state",
    [
        lambda t: hb.Normal(0, t),
        lambda t: hb.Binomial(3, t),
        lambda t: hb.Weibull(2, t),
        lambda t: hb.Categorical([t, 2]),
        lambda t: hb.Dirichlet([t, 2]),
        lambda t: hb.family("negative_binomial", 0, t),
        lambda t: hb.family("poisson", 0, zero_inflation=t),
        lambda t: hb.family("gamma", t, 1, link="identity"),
        lambda t: hb.family("tweedie", 0, 1, power=1 + t),
        lambda t: hb.family("ordinal", 0, thresholds=[0, t]),
    ],
)
def test_a_draw_is_nan_just_where_a_parameter_is_impossible(state):
    h = hb.Hierarchy()
    h.add("x", state(h.add("t", hb.Uniform(-1, 1))), size=2)
    draws = h.prior_predictive(50, rng=1)
    assert ((draws["t"] < 0) == np.isnan(draws["x"]).T).all()


@pytest.mark.parametrize(("name", "mean"), [("gamma", 1), ("beta", 0.5)])
def test_a_dispersion_that_underflows_draws_the_mean(name, mean):
    h = hb.Hierarchy()
    h.add("x", hb.family(name, 0, hb.exp(h.add("t", hb.Normal(-1000, 1)))))
    assert_allclose(h.prior_predictive(5, rng=1)["x"], mean)


def test_switches_latent_trials_and_impossible_means():
    h = hb.Hierarchy()
    on, n = h.add("on", hb.Bernoulli(0.4), size=2), h.add("n", hb.Binomial(6, 0.5))
    h.observe("y", hb.family("negative_binomial", hb.log(3 * on), 0.5), [0, 2])
    h.observe("k", hb.BetaBinomial(n, 2, 3), 4)
    masses, counts = stats.nbinom.pmf([0, 2], 2, 0.4), np.arange(4, 7)
    trials = stats.binom.pmf(counts, 6, 0.5) @ stats.betabinom.pmf(4, counts, 2, 3)
    assert float(h.log_evidence()) == pytest.approx(np.log((0.6 + 0.4 * masses[0]) * 0.4 * masses[1] * trials))
    h = hb.Hierarchy()
    h.observe("y", hb.family("poisson", h.add("mean", hb.Normal(0, 1)), link="identity"), 0)
    assert float(h.log_evidence(rng=1)) == pytest.approx(0.5 + special.log_ndtr(-1), abs=0.02)
    assert h.sample(rng=1)["mean"].min() > 0


def test_a_parameter_may_be_a_list_that_holds_nodes():
    h = hb.Hierarchy()
    r = h.add("r", hb.Uniform(0, 1))
    h.observe("x", hb.MultivariateNormal([r, 0], [[1, r], (r, 2)]), [1, 2])
    h.observe("k", hb.Categorical([[r, 1 - r], [0.4, 0.6]]), [1, 0])
    exact = stats.multivariate_normal([0.3, 0], [[1, 0.3], [0.3, 2]]).logpdf([1, 2]) + np.log(0.7 * 0.4)
    assert h.log_joint(r=0.3) == pytest.approx(exact)


def test_labelled_parameters_are_joined():
    h, y = hb.Hierarchy(), pd.Series([0, 3, 5], list("abc"))
    h.observe("y", hb.family("binomial", pd.Series([1, 0, -1], list("cba")), trials=(y + 1)[["b", "a", "c"]]), y)
    assert h.log_joint() == pytest.approx(stats.binom.logpmf(y, y + 1, special.expit([-1, 0, 1])).sum())


@pytest.mark.parametrize(
    "state",
    [
        lambda h: hb.Poisson(h.add("x", hb.Gamma(2, 1))),
        lambda h: hb.Binomial(3, h.add("x", hb.Beta(2, 1))),
        lambda h: hb.NegativeBinomial(3, h.add("x", hb.Beta(2, 1))),
        lambda h: hb.Gamma(3, h.add("x", hb.Gamma(2, 1))),
        lambda h: hb.LogNormal(h.add("x", hb.Normal(2, 1)), 1),
        lambda h: hb.Categorical(h.add("x", hb.Dirichlet([1, 1, 1]))),
    ],
)
def test_the_recipes_that_restate_a_family_are_conjugate(state):
    h = hb.Hierarchy()
    h.observe("y", state(h), [1, 2])
    assert "integrated out" in str(h.plan())


@pytest.mark.parametrize(
    ("state", "data", "message"),
    [
        (lambda: hb.family("poison", 0), 1, "poisson"),
        (lambda: hb.family("gamma", 0), 1, "needs its dispersion"),
        (lambda: hb.family("tweedie", 0, 1), 1, "needs its power"),
        (lambda: hb.family("tweedie", 0, 1, power=2), 1, "above 1 and below 2"),
        (lambda: hb.family("poisson", 0, 1), 1, "no dispersion"),
        (lambda: hb.family("poisson", 0, link="logit"), 1, "link of poisson"),
        (lambda: hb.family("gamma", 0, 1, zero_inflation=0.1), 1, "is for counts"),
        (lambda: hb.family("poisson", 0, zero_inflation=-1), 1, "a probability"),
        (lambda: hb.family("beta", 0, -1), 0.5, "dispersion must be above 0"),
        (lambda: hb.family("beta", np.nan, 1), 0.5, "eta must be finite"),
        (lambda: hb.family("binomial", 0, trials=2.5), 1, "whole numbers"),
        (lambda: hb.family("binomial", 0, trials=[2, 5]), [3, 3], "data of y must be"),
        (lambda: hb.family("truncated_poisson", 0), 0, "data of y must be"),
        (lambda: hb.family("beta", 0, 1), 1, "data of y must be"),
        (lambda: hb.family("ordinal", 0, thresholds=[1, 0]), 1, "increasing"),
        (lambda: hb.family("ordinal", 0, thresholds=1), 1, "1 or more axes"),
        (lambda: hb.family("ordinal", 0, thresholds=[0, 1]), 3, "data of y must be"),
        (lambda: hb.family("categorical", 0), 1, "last axis"),
        (lambda: hb.Truncated(hb.family("gamma", 0, 1), lower=1), 2, "takes one of"),
    ],
)
def test_refusals(state, data, message):
    with pytest.raises((TypeError, ValueError), match=message):
        hb.Hierarchy().observe("y", state(), data)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*GENERALISED, "ordinal", "categorical"])
def test_the_posterior_is_that_of_the_mixed_model(name):
    rng, group, h = np.random.default_rng(0), np.arange(64) % 8, hb.Hierarchy()
    priors = {"beta": hb.Normal(0, 1), "sd_g": hb.HalfNormal(1), "dispersion": hb.Gamma(4, 8), "gaps": hb.Gamma(2, 1)}
    priors["power"], x = hb.Uniform(1.2, 1.8), rng.normal(size=64)
    kind = Family.named("poisson" if name in ("ordinal", "categorical") else name, None).distribution
    names = ["sd_g", *["dispersion"] * kind.has_dispersion, *["power"] * (name == "tweedie")]
    own = {key: h.add(key, priors[key]) for key in names + ["gaps"] * (name == "ordinal")}
    beta = h.add("beta", priors["beta"], size=2)
    eta = beta[0] + beta[1] * x + h.add("u", hb.Normal(0, own["sd_g"]), size=8)[group]
    options = {key: own[key] for key in names[1:]} | ({"trials": 5} if kind.has_trials else {})
    options |= {"thresholds": [0, own["gaps"]]} if name == "ordinal" else {}
    node, truth = hb.family(name, eta[:, None] if name == "categorical" else eta, **options), copy.copy(h)
    truth.add("y", node)
    y = truth.given(beta=[0.5, 0.5], **dict.fromkeys(own, 1.3)).prior_predictive(1, rng=1)["y"][0]
    h.observe("y", node, y)
    formula = f"{'cbind(y, 5 - y)' if kind.has_trials else 'y'} ~ x + (1 | g)"
    stated = {key: priors[key] for key in ["beta", *own]}
    ours = h.sample(rng=1)
    theirs = hb.MixedModel(formula, {"y": y, "x": x, "g": group}, family=name, priors=stated).sample(rng=1)
    pairs = [(ours["beta"][..., 1], theirs["beta"].reshape(4, 1000, -1)[..., -1])]
    for a, b in pairs + [(ours[key], theirs[key].reshape(4, 1000)) for key in names]:
        assert abs(a.mean() - b.mean()) < 4 * np.hypot(hb.mcse(a), hb.mcse(b))
        assert a.std() == pytest.approx(b.std(), rel=0.12)
