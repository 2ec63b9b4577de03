"""Binomial, Poisson and negative binomial models."""

import pickle
from itertools import product

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

import hbcore as hb
from hbcore._native.mme.layout import lay_out
from hbcore.mixed.fitting.fixed_information import regular_covariance
from tests.oracles.calibration import assert_calibrated, assert_means
from tests.oracles.glmm import FAMILIES, DenseGlmm, distribution, response
from tests.oracles.lme4 import load
from tests.oracles.mixed import random_table

CBPP = "cbind(incidence, size - incidence) ~ factor(period) + (1 | herd)"
# glmmTMB(formula, data, family): the log-likelihood, and the intercept with its standard error.
REAL = {
    "cbpp": ("lme4.cbpp", CBPP, "binomial", -92.026282, -1.398532, 0.232472),
    "contraception": (
        "mlmRev.Contraception",
        "use ~ age + I(age^2) + urban + livch + (1 | district)",
        "binomial",
        -1186.364291,
        -1.035076,
        None,
    ),
    "verbagg": (
        "lme4.VerbAgg",
        "r2 ~ Anger + Gender + btype + situ + (1 | id) + (1 | item)",
        "binomial",
        -4075.699860,
        0.199065,
        0.406533,
    ),
    "grouseticks": (
        "lme4.grouseticks",
        "TICKS ~ factor(YEAR) + cHEIGHT + (1 | BROOD) + (1 | INDEX) + (1 | LOCATION)",
        "poisson",
        -890.271330,
        0.372782,
        0.196374,
    ),
}


def outcome_table(family, seed, n=150, levels=(20, 8, 4)):
    generator = np.random.default_rng(seed)
    table = random_table(generator, n, levels)
    table["trials"], table["shift"] = generator.integers(1, 7, n), generator.normal(0, 0.3, n)
    eta = 0.4 * table.x + generator.normal(0, 0.6, levels[0])[table.a] + generator.normal(0, 0.4, levels[1])[table.b]
    eta += table["shift"] + (family == "negative_binomial") * 2.5
    return table.assign(y=distribution(family, eta, table.trials, 0.3).rvs(random_state=generator))


def model(family, terms, table, **options):
    return hb.MixedModel(f"{response(family)} ~ offset(shift) + {terms}", table, **FAMILIES[family], **options)


def slow_but(values, *quick):
    return [value if value in quick else pytest.param(value, marks=pytest.mark.slow) for value in values]


def assert_mixed(post, least=400):
    summary = post.summary()
    assert summary.r_hat.max() < 1.01
    assert summary.ess_bulk.min() > least


@pytest.mark.parametrize("name", REAL)
def test_real_data_match_glmmtmb(name):
    data, formula, family, loglik, intercept, se = REAL[name]
    fit = hb.MixedModel(formula, load(data), family=family).fit(quadrature=1)
    assert fit.converged
    assert fit.loglik == pytest.approx(loglik, abs=1e-5)
    assert fit.fixed["Intercept"] == pytest.approx(intercept, abs=2e-5)
    assert se is None or fit.se["Intercept"] == pytest.approx(se, rel=1e-4)


@pytest.mark.parametrize("name", slow_but(REAL, "cbpp"))
def test_real_data_mix(name):
    data, formula, family, *_ = REAL[name]
    assert_mixed(hb.MixedModel(formula, load(data), family=family).sample(rng=1, progress=False))


@pytest.mark.parametrize("dispersion", [1e-3, 0.4, 20])
def test_negative_binomial_likelihood_of_small_and_large_counts(dispersion):
    y = np.array([500, 0, 31, 3, 30, 29, 3, 1, 70_000, 45.0])
    likelihood = hb.MixedModel("y ~ 1", {"y": y}, family="negative_binomial")._engine.response.likelihood
    expected = stats.nbinom.logpmf(y, 1 / dispersion, 1 / (1 + dispersion * (y + 2))).sum()
    assert likelihood.expand(np.log(y + 2), dispersion)[0] == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize("terms", ["x + (1 | a) + (1 | b)", "x + f + (x | a) + (z || b)"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_fit_maximises_a_dense_laplace_approximation(family, terms):
    table = outcome_table(family, 0)
    fit = model(family, terms, table, weights="w").fit(quadrature=1)
    dense, dispersion = DenseGlmm(family, terms, table, table.w), fit.family_parameters.get("dispersion", 0)
    assert fit.converged
    assert fit.loglik == pytest.approx(dense.laplace(fit.fixed.to_numpy(), fit.cov, dispersion), abs=1e-5)
    generator = np.random.default_rng(0)
    for _ in range(2):  # the slope along random directions is zero
        along, stretch = generator.normal(size=len(fit.fixed)), generator.normal(size=3)
        above, below = (
            dense.laplace(
                fit.fixed.to_numpy() + h * along,
                {name: fit.cov[name] * (1 + h * s) for name, s in zip("ab", stretch, strict=False)},
                dispersion * (1 + h * stretch[2]),
            )
            for h in (5e-4, -5e-4)
        )
        assert (above - below) / 1e-3 == pytest.approx(0, abs=5e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_quadrature_reaches_the_exact_likelihood(family):
    table, terms = outcome_table(family, 1), "x + (0 + z | a)"
    built, dense = model(family, terms, table), DenseGlmm(family, terms, table)
    fit = built.fit(quadrature=25)
    sd, dispersion = np.sqrt(fit.cov["a"].iloc[0, 0]), fit.family_parameters.get("dispersion")
    assert fit.converged
    assert fit.loglik == pytest.approx(dense.integrated(fit.fixed.to_numpy(), sd, dispersion), abs=1e-6)
    # With few nodes the gradient must still be that of the rule itself.
    estimate = built.fit(quadrature=3)._estimate
    objective, point = estimate.objective(), 1.3 * estimate.point
    differences = [
        (objective.evaluate(point + step)[0] - objective.evaluate(point - step)[0]) / 2e-4
        for step in 1e-4 * np.eye(len(point))
    ]
    assert_allclose(objective.evaluate(point)[1], differences, rtol=1e-4, atol=1e-4)


def test_counts_without_extra_spread_are_poisson():
    table = outcome_table("poisson", 2).assign(y=lambda t: 2 + t.a % 3 + (t.x > 0), shift=0.0)
    wide, plain = (model(family, "x + (1 | a)", table).fit() for family in ("negative_binomial", "poisson"))
    assert wide.converged
    assert wide.family_parameters == {"dispersion": 0}
    assert wide.loglik == pytest.approx(plain.loglik, abs=1e-8)
    assert_allclose(wide.se, plain.se, rtol=1e-5)


def test_every_spelling_of_a_binary_response_gives_one_fit():
    table = outcome_table("logit", 0).assign(y=lambda t: (2 * t.y > t.trials).astype(int))
    want = hb.MixedModel("y ~ x + (1 | a)", table, family="binomial").fit()
    for y, shown in [(table.y == 1, "y = True"), (np.where(table.y, "pass", "fail"), "y = pass")]:
        fit = hb.MixedModel("y ~ x + (1 | a)", table.assign(y=y), family="binomial").fit()
        assert fit.loglik == want.loglik
        assert f"Success: {shown}" in str(fit)
    assert hb.MixedModel("cbind(y, 1 - y) ~ x + (1 | a)", table, family="binomial").fit().loglik == want.loglik


def test_shares_with_their_trials_as_weights_equal_counts():
    data = load("lme4.cbpp")
    fit = hb.MixedModel(
        "I(incidence / size) ~ factor(period) + (1 | herd)", data, family="binomial", weights="size"
    ).fit(quadrature=1)
    assert fit.loglik == pytest.approx(REAL["cbpp"][3], abs=1e-5)
    counts = hb.MixedModel("cbind(incidence, size - incidence) ~ factor(period) + (1 | herd)", data, family="binomial")
    assert_allclose(fit.tests(), counts.fit(quadrature=1).tests(), rtol=1e-3)
    assert fit.predict({"period": [1]}, groups=False) == pytest.approx(special.expit(REAL["cbpp"][4]), abs=1e-5)


def test_refit_and_pickle():
    table = outcome_table("logit", 0)
    first, other = model("logit", "x + (1 | a)", table).fit(), table.assign(y=table.trials - table.y)
    refit = pickle.loads(pickle.dumps(first)).refit(np.c_[other.y, table.y])
    assert refit.loglik == pytest.approx(model("logit", "x + (1 | a)", other).fit().loglik)


@pytest.mark.parametrize(
    ("family", "outcome", "named"),
    [
        ("logit", lambda t: t.trials * (t.x > 0.2), "x"),
        ("probit", lambda t: t.y.mask(t.f == "q", t.trials), r"f\[T.q\]"),
        ("poisson", lambda t: t.y.mask(t.f == "r", 0), r"f\[T.r\]"),
    ],
)
def test_separation_is_named_and_the_posterior_is_finite(family, outcome, named):
    built = model(family, "x + f + (1 | a)", outcome_table(family, 0).assign(y=outcome))
    with pytest.warns(hb.ConvergenceWarning, match=f"separation: {named}"):
        assert not built.fit().converged
    with pytest.warns(UserWarning, match=f"separation: {named}"):
        post = built.sample(rng=1)
    assert np.abs(post["beta"]).max() < 50
    assert post.summary().ess_bulk.min() > 100


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ x + (1 | a)", {"family": "binomial"}, "must be 0 or 1.* but row"),
        ("I(y / 7) ~ x + (1 | a)", {"family": "binomial"}, "give the trials as weights"),
        ("I(y - 1) ~ x + (1 | a)", {"family": "poisson"}, "from 0 to"),
        ("z ~ x + (1 | a)", {"family": "negative_binomial"}, "whole numbers"),
        ("I(0 * y) ~ x + (1 | a)", {"family": "poisson"}, "constant"),
        ("f ~ x + (1 | a)", {"family": "binomial"}, "two labels"),
        ("cbind(y, trials) ~ x + (1 | a)", {"family": "poisson"}, "2 columns"),
        ("I(y > 1) ~ x + (1 | z)", {"family": "binomial"}, "one row for each level"),
        ("y ~ x + (1 | a)", {"family": "poisson", "link": "logit"}, "link of poisson"),
        ("y ~ x + (1 | a)", {"family": "poisson", "known_se": "w"}, "known_se"),
    ],
)
def test_bad_outcomes_are_refused(formula, options, message):
    with pytest.raises(ValueError, match=message):
        hb.MixedModel(formula, outcome_table("logit", 0), **options)


def test_methods_that_do_not_apply_are_refused():
    built = model("poisson", "x + (1 | a) + (1 | b)", outcome_table("poisson", 0))
    with pytest.raises(ValueError, match="needs a dispersion"):
        built.fit("reml")
    with pytest.raises(ValueError, match="nested factors"):
        built.fit(quadrature=5)


def test_cbpp_matches_a_long_jags_run():
    priors = {"beta": hb.Normal(0, 5), "sd_herd": hb.HalfNormal(1)}
    post = hb.MixedModel(CBPP, load("lme4.cbpp"), family="binomial", priors=priors).sample(5000, rng=1)
    means = {"beta": [-1.417585, -0.998885, -1.138805, -1.622071], "sd_herd": [0.728446]}
    assert_means(post, means, exact_error={"beta": np.array([0.0014, 0.0029, 0.003, 0.0066]), "sd_herd": 0.0019})
    shares = special.expit(post.overall_effects()).mean(axis=(0, 1))
    assert_allclose(post.predict(), shares)


@pytest.mark.parametrize("family", slow_but(FAMILIES, "logit", "negative_binomial"))
def test_posterior_means_match_quadrature(family):
    table = outcome_table(family, 3, n=12, levels=(4, 2, 2)).assign(y=lambda t: np.minimum(t.y, t.trials))
    priors = {"beta": hb.Normal(0, 1), "sd_a": hb.HalfNormal(0.5)}
    if family == "negative_binomial":
        priors["dispersion"] = hb.Uniform(0.299, 0.301)
    dense = DenseGlmm(family, "1 + (1 | a)", table)
    beta, sd = np.linspace(-3, 3, 21), np.linspace(0, 2, 13)
    density = np.exp([[dense.integrated([b], s, 0.3) - b * b / 2 - 2 * s * s for s in sd] for b in beta])
    moments = [integrate.simpson(density * value, x=sd).sum() for value in (1, beta[:, None], sd)]
    post = model(family, "1 + (1 | a)", table, priors=priors).sample(4000, rng=1)
    assert_means(post, {"beta": moments[1] / moments[0], "sd_a": moments[2] / moments[0]}, exact_error={"sd_a": 1e-3})


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "separate", "replicates"),
    [
        ("probit", False, 40),
        ("poisson", True, 40),
        *(pytest.param(*case, 1000, marks=pytest.mark.slow) for case in product(FAMILIES, [False, True])),
    ],
)
def test_calibration(family, separate, replicates, monkeypatch):
    if separate:
        blocks = lambda form, pool: [(lay_out(form.gram, [f], pool), 1, 4) for f in range(2)]  # noqa: E731
        monkeypatch.setattr("hbcore.mixed.sampling.plan_blocks", blocks)
    table, terms = outcome_table(family, 0, n=50, levels=(8, 5, 2)), "x + (x | a) + (1 | b)"
    priors = {"beta": hb.Normal([0.3, 0], 0.4), "sd_a": hb.HalfNormal(0.5), "corr_a": hb.LKJ(2, 2)}
    priors |= {"sd_b": hb.HalfNormal(0.5)} | ({"dispersion": hb.Gamma(2, 4)} if "negative" in family else {})
    dense = DenseGlmm(family, terms, table)

    def replicate(generator):
        truth = {name: prior.rvs({"sd_a": 2, "sd_b": 1}.get(name), rng=generator) for name, prior in priors.items()}
        cov = {"a": np.outer(truth["sd_a"], truth["sd_a"]) * truth["corr_a"], "b": [truth["sd_b"] ** 2]}
        eta, u = dense.simulate(truth["beta"], cov, 0, generator)
        y = distribution(family, eta + dense.shift, dense.trials, truth.get("dispersion")).rvs(random_state=generator)
        post = model(family, terms, table.assign(y=y), priors=priors).sample(310, chains=1, warmup=80, rng=generator)
        draws = {name: post[name] for name in truth} | {"corr_a": post["corr_a"][..., 0, 1], "u": post["u_a"][:, :, 0]}
        truth |= {"corr_a": truth["corr_a"][0, 1], "u": u["a"][0], "agreement": y @ (eta + dense.shift)}
        return truth, draws | {"agreement": post.overall_effects() @ y}

    assert_calibrated(replicate, replicates=replicates)


@pytest.mark.parametrize("separate", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_large_sds_of_binary_pairs_mix_and_match_quadrature(separate, monkeypatch):
    """The pairs seldom differ, so the data say little of the scale of eta. The factor b has next to no variance."""
    if separate:
        blocks = lambda form, pool: [(lay_out(form.gram, [f], pool), 1, 4) for f in range(2)]  # noqa: E731
        monkeypatch.setattr("hbcore.mixed.sampling.plan_blocks", blocks)
    counts = np.array([50, 20, 80])  # of pairs with no, one and two successes
    y = np.repeat([[0, 0], [0, 1], [1, 1]], counts, axis=0).ravel()
    data = {"y": y, "a": np.arange(300) // 2, "b": np.arange(300) % 7}
    priors = {"beta": hb.Normal(1, 2), "sd_a": hb.HalfNormal(8), "sd_b": hb.HalfNormal(1e-4)}
    built = hb.MixedModel("y ~ (1 | a) + (1 | b)", data, family="binomial", priors=priors)
    post = built.sample(500, rng=1)
    assert_allclose(built.sample(490, chains=1, rng=1).extend(10)["sd_a"][0], post["sd_a"][0], rtol=1e-6)
    beta, sd, v = np.linspace(-3, 7, 60)[:, None], np.linspace(1, 22, 90), np.linspace(-6, 6, 401)
    p, weights = special.expit(beta[..., None] + sd[:, None] * v), special.softmax(-(v**2) / 2)
    logs = np.log(np.stack([(1 - p) ** 2, p * (1 - p), p**2], axis=2) @ weights) @ counts
    density = special.softmax(logs - (beta - 1) ** 2 / 8 - sd**2 / 128)
    assert_means(post, {"beta": (density * beta).sum(), "sd_a": (density * sd).sum()}, fewest_effective=250)


@pytest.mark.parametrize(
    ("family", "intercept", "trials", "n"),
    [
        pytest.param("logit", -7, 1, 30_000, marks=pytest.mark.slow),
        ("logit", -7, 100, 300),
        ("logit", -1, 10**6, 300),
        ("probit", 0, 10**4, 300),
        ("poisson", 12, 1, 300),
        ("poisson", -3, 1, 600),
        ("negative_binomial", 10, 1, 300),
    ],
)
def test_rare_events_and_large_counts_mix(family, intercept, trials, n):
    generator = np.random.default_rng(0)
    table = pd.DataFrame({"x": generator.normal(size=n), "a": np.arange(n) % 30, "b": generator.integers(8, size=n)})
    eta = intercept + 0.3 * table.x + generator.normal(0, 0.7, 30)[table.a] + generator.normal(0, 0.3, 8)[table.b]
    table = table.assign(trials=trials, shift=0.0, y=distribution(family, eta, trials, 0.1).rvs(random_state=generator))
    built = model(family, "x + (1 | a) + (1 | b)", table)
    fit, post = built.fit(), built.sample(rng=1, progress=False)
    assert fit.converged
    assert_mixed(post)
    assert post.mean("beta")[1] == pytest.approx(fit.fixed["x"], abs=0.2 * fit.se["x"])


@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_a_saturated_table_has_woolf_s_errors(family):
    response, cells = ("cbind(s, 20 - s)", [3, 17, 9, 11]) if family == "binomial" else ("s", [3, 9])
    fit = hb.MixedModel(f"{response} ~ arm", {"s": [3, 9], "arm": ["a", "b"]}, family=family).fit()
    assert fit.tests().se.iloc[1] == pytest.approx(np.sqrt(np.sum(1 / np.array(cells))))
    assert "arm[T.b]" in repr(fit)


@pytest.mark.parametrize("term", ["ar1(0 + factor(t) | g)", "homcs(0 + factor(t) | g) + (1 | h)"])
def test_one_sided_errors_with_a_structure_are_those_of_the_whole_information(term):
    rng, (g, t) = np.random.default_rng(1), np.divmod(np.arange(600), 4)
    x, h, u = rng.normal(size=600), rng.integers(30, size=600), rng.normal(0, 0.5, (3, 600))
    data = {"y": rng.poisson(np.exp(0.5 + x / 3 + u[0] + u[1, g] + u[2, h])), "x": x, "g": g, "t": t, "h": h}
    estimate = hb.MixedModel(f"y ~ x + {term}", data, family="poisson").fit(quadrature=1)._estimate
    np.testing.assert_allclose(regular_covariance(estimate), estimate.information.covariance_of_fixed(), 1e-4, 1e-8)
