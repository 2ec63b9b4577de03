"""Default priors leave alone what the data determine, bound what they do not, and follow the data's units."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special

import hbcore as hb

pytestmark = pytest.mark.filterwarnings("ignore::hbcore.ConvergenceWarning", "ignore:There is separation")
FAMILIES = {
    "logit": {"family": "binomial"},
    "probit": {"family": "binomial", "link": "probit"},
    "poisson": {"family": "poisson"},
    "negative_binomial": {"family": "negative_binomial"},
}


def table(n=1000, seed=0):
    rng, g = np.random.default_rng(seed), np.arange(n) % 20
    f = np.where(np.arange(n) < 4, "rare", rng.choice(["a", "b"], n))
    columns = {"x": rng.normal(size=n), "z": rng.normal(size=n), "u": rng.normal(size=20)[g]}
    return pd.DataFrame(columns | {"f": f, "h": rng.choice(["p", "q"], n), "g": g})


def outcomes(family, eta, seed=1):
    rng = np.random.default_rng(seed)
    if family in ("logit", "probit"):
        return 1 * (rng.random(len(eta)) < (special.expit if family == "logit" else special.ndtr)(eta))
    return rng.poisson(np.exp(eta) * (1 if family == "poisson" else rng.gamma(2, 0.5, len(eta))))


def sample(formula, data, draws=600, **options):
    return hb.MixedModel(formula, data, **options).sample(draws, chains=1, rng=1)


def assert_alike(first, second, slack=0.0):
    """Two sets of draws share their 10%, 50% and 90% quantiles, within Monte Carlo error and `slack` of probability."""
    for q in 0.1, 0.5, 0.9:
        cut = np.quantile(np.concatenate([first, second], axis=1), q, axis=(0, 1))
        one, other = (first <= cut).astype(float), (second <= cut).astype(float)
        gap = abs(one.mean(axis=(0, 1)) - other.mean(axis=(0, 1)))
        assert (gap < slack + 4.5 * np.hypot(hb.mcse(one), hb.mcse(other))).all()


@pytest.mark.parametrize(
    ("family", "formula", "eta"),
    [
        ("logit", "x + z", "15 * x + z + u / 2"),
        ("probit", "x + z", "12 * x - 10 * z + u / 2"),
        ("logit", "x", "-20 + 10 * x + u / 2"),  # rare events
        ("logit", "x", "-9 + x + 6 * u"),  # an intercept far from the overall rate
        ("logit", "exp(3 * x) + exp(3 * z)", "-1 + exp(3 * x) / 2 - exp(3 * z) / 5 + u / 2"),
        ("poisson", "x", "-25 + 9 * x + u / 2"),
        ("negative_binomial", "x", "-14 + 7 * x + u / 2"),
        ("poisson", "x", "18 + x + u"),
    ],
)
def test_a_large_effect_has_the_posterior_of_a_flat_prior(family, formula, eta):
    data = table()
    data["y"] = outcomes(family, data.eval(eta))
    default, flat = (
        sample(f"y ~ {formula} + (1 | g)", data, priors=priors, **FAMILIES[family])["beta"]
        for priors in (None, {"beta": hb.Normal(0, 1000)})
    )
    assert_alike(default, flat, slack=0.03)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("n", [200, 3000])
def test_a_level_with_no_events_is_bounded_whatever_its_share_of_the_rows(family, n):
    data = table(n)
    data["y"] = outcomes(family, data.x / 2 + data.u / 2) * (data.f != "rare")
    rare = sample("y ~ x + f + (1 | g)", data, 300, **FAMILIES[family])["beta[f[T.rare]]"]
    assert -6 < rare.mean() < -1.5
    assert 1 < rare.std() < 3


@pytest.mark.parametrize(("rows", "rate"), [(4, 3), (4, 1e4), (500, 3)])
def test_a_level_with_no_events_is_near_its_posterior_under_jeffreys_prior(rows, rate):
    """Under that prior the level's expected total is Gamma(1/2), whose logarithm has the mean -1.96 and the sd 2.22."""
    empty = np.arange(1000) < rows
    data = {"y": np.random.default_rng(0).poisson(rate, 1000) * ~empty, "f": np.where(empty, "a", "b")}
    total = sample("y ~ f", data, 1000, family="poisson")["beta[Intercept]"] + np.log(rows)
    assert total.mean() == pytest.approx(-1.96, abs=0.8)
    assert total.std() == pytest.approx(2.22, abs=0.8)


def test_a_level_whose_covariates_explain_its_lack_of_events_gets_no_effect():
    data = table()
    data.loc[data.f == "rare", "x"] = -2
    data["y"] = outcomes("logit", 15 * data.x)
    post = sample("y ~ x + f", data, family="binomial")
    assert post["beta[f[T.rare]]"].mean() == pytest.approx(0, abs=0.7)
    assert_alike(post["beta[x]"], sample("y ~ x + f", data[4:], family="binomial")["beta[x]"])


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("n", [20, 200])
def test_the_posterior_is_moderate_on_both_sides_of_complete_separation(n, overlap):
    x = np.r_[special.ndtri((np.arange(n) + 0.5) / n), -1e-4, 1e-4]
    y = np.r_[x[:n] > 0, overlap, not overlap]
    slope = sample("y ~ x", {"y": y, "x": x}, family="binomial")["beta[x]"]
    assert slope.min() > 0
    assert n**0.5 / 2 < slope.mean() < 2 * n  # under a flat prior it is above 10,000


@pytest.mark.parametrize("formula", ["x + f + h", "h * f + x", "f * x", "0 + f + h + x"])
def test_the_order_of_levels_and_rows_and_the_units_of_a_covariate_do_not_matter(formula):
    data = table(300)
    data["y"] = outcomes("logit", 6 * data.x + 2 * (data.h == "p") + data.u / 2) * (data.f != "rare")
    recoded = data.replace({"f": {"rare": "0"}, "h": {"p": "r"}}).assign(x=2020 + 1e3 * data.x)
    posts = [sample(f"y ~ {formula}", own, 2000, family="binomial") for own in (data, recoded[::-1])]
    assert posts[0].priors == posts[1].priors
    first, second = posts[0].overall_effects()[..., :8], posts[1].overall_effects()[..., :-9:-1]
    assert_alike(first, second)


@pytest.mark.parametrize("stated", [{"x": hb.Normal(0, 3)}, {"x": hb.Horseshoe()}, {"Intercept": hb.Cauchy(0, 10)}])
def test_the_default_bounds_a_level_beside_stated_priors(stated):
    data = table()
    data["y"] = outcomes("logit", data.x) * (data.f != "rare")
    assert (
        -6 < sample("y ~ x + f", data, 300, family="binomial", priors={"beta": stated})["beta[f[T.rare]]"].mean() < -1
    )


def test_stating_one_coefficient_keeps_the_marginal_prior_of_the_others():
    """With errors this large the posterior is the prior."""
    data = table(50).assign(x=lambda t: t.x + 3, z=lambda t: t.x + t.z, y=lambda t: t.u)
    options = {"priors": {"sigma": hb.Uniform(1e6, 2e6)}}
    default = sample("y ~ x + z", data, 3000, **options)["beta"]
    options["priors"]["beta"] = {"x": hb.Normal(7, 2)}
    stated = sample("y ~ x + z", data, 3000, **options)["beta"]
    assert_alike(default[..., ::2], stated[..., ::2])
    assert_alike(stated[..., 1], np.random.default_rng(0).normal(7, 2, (1, 3000)))


CONTINUOUS = {
    "gaussian": lambda unit: {},
    "student_t": lambda unit: {"family": "student_t", "effects": {"g": "student_t"}},
    "known errors": lambda unit: {"known_se": unit * np.linspace(0.5, 2, 200)},
    "weights": lambda unit: {"weights": np.linspace(0.5, 2, 200) / unit**2},
    "variance_by": lambda unit: {"variance_by": "h"},
    "shrinkage": lambda unit: {"priors": {"beta": {"z": hb.Horseshoe()}}},
}


@pytest.mark.parametrize("kind", CONTINUOUS)
def test_the_posterior_follows_the_units_of_the_response(kind):
    data = table(200)
    y, found = data.x + data.u + np.random.default_rng(1).normal(size=200), []
    for shift, unit, offset in (0, 1, 0), (1e9, 1, 0), (0, 1e-9, 0), (0, 1e9, 0), (0, 1, 1e6 * data.z):
        own = data.assign(y=shift + unit * y + offset, o=offset)
        post = sample("y ~ x + z + offset(o) + (1 | g)", own, 400, **CONTINUOUS[kind](unit))
        found.append(np.concatenate([post["beta"] - [shift, 0, 0], post["sd_g"]], axis=2) / unit)
    for draws in found[1:]:
        assert_alike(found[0], draws)


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson"])
@pytest.mark.parametrize("stated", [None, {"beta": {"z": hb.Normal(0, 1)}}])
@pytest.mark.parametrize(("origin", "unit"), [(2010, 5), (1.7e9, 10)])
def test_a_slope_on_calendar_years_has_the_same_posterior(family, stated, origin, unit):
    data = table(200)
    data["y"] = outcomes("logit" if family == "binomial" else "poisson", data.x + data.u / 2)
    plain, years = (
        sample("y ~ x + z + (x | g)", own, 300, family=family, priors=stated)
        for own in (data, data.assign(x=origin + unit * data.x))
    )
    assert_alike(plain["beta"][..., 1:], years["beta"][..., 1:] * [unit, 1])
    assert_alike(plain["sd_g"][..., 1], years["sd_g"][..., 1] * unit)


@pytest.mark.parametrize(("sd", "sigma"), [(1e4, 1), (1e-4, 1), (1e-5, 1e-5)])
def test_a_huge_or_tiny_variance_has_the_posterior_of_a_flat_prior(sd, sigma):
    data = table(200)
    data["y"] = data.x + sd * data.u + sigma * np.random.default_rng(1).normal(size=200)
    flat = {"beta": hb.Normal(0, 1e7), "sigma": hb.HalfNormal(1e7), "sd_g": hb.HalfNormal(1e7)}
    default, flat = (sample("y ~ x + (1 | g)", data, priors=priors) for priors in (None, flat))
    for name in "beta", "sigma", "sd_g":
        assert_alike(default[name], flat[name], slack=0.03)


@pytest.mark.parametrize("dispersion", [1e-5, 50])
def test_a_huge_or_tiny_dispersion_has_the_posterior_of_a_flat_prior(dispersion):
    rng = np.random.default_rng(0)
    data = {"y": rng.poisson(1e6 * rng.gamma(1 / dispersion, dispersion, 500))}
    default, flat = (
        sample("y ~ 1", data, family="negative_binomial", priors=priors)["dispersion"]
        for priors in (None, {"dispersion": hb.HalfNormal(1e4)})
    )
    assert_alike(default, flat, slack=0.06)


@pytest.mark.parametrize("kind", ["known_se", "weights", "student_t"])
def test_a_far_row_that_counts_for_nothing_does_not_widen_the_prior_of_a_variance(kind):
    """With two groups the upper tail of their sd is all prior."""
    data = table(100).assign(g=np.arange(100) % 2, y=lambda t: t.z + t.g, se=1.0)
    data.loc[0, ["y", "se"]] = 1e6
    limits = []
    for own in data, data[1:]:
        options = {"known_se": own.se, "weights": own.se**-2, "student_t": kind}
        post = sample("y ~ 1 + (1 | g)", own, 2000, **{"family" if kind == "student_t" else kind: options[kind]})
        limits.append(np.quantile(post["sd_g"], 0.9))
    assert_allclose(*limits, rtol=0.25)
