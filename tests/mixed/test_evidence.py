import numpy as np
import pytest
from scipy import integrate, special, stats

import hbcore as hb
from tests.mixed.test_glmm import model, outcome_table
from tests.mixed.test_sample import EXACT, draw_covariance
from tests.oracles.glmm import DenseGlmm
from tests.oracles.lme4 import CASES, load
from tests.oracles.mixed import DenseModel, random_table


def assert_evidence(post, want, error=0.0):
    found = post.log_evidence(rng=1)
    assert found.se < 0.03
    assert found.value == pytest.approx(want, abs=4 * np.hypot(found.se, error) + 1e-4)


@pytest.mark.parametrize(
    ("name", "want"), [("dyestuff2_singular", -88.168947), ("penicillin", -177.602221), ("sleepstudy", -894.324601)]
)
def test_real_data_match_importance_sampling(name, want):
    post = hb.MixedModel(CASES[name].formula, load(CASES[name].data), priors=EXACT[name][0]).sample(rng=1)
    assert_evidence(post, want, 0.003)


def test_eight_schools_match_quadrature():
    priors, data = {"beta": hb.Normal(0, 5), "sd_school": hb.HalfCauchy(5)}, hb.datasets.eight_schools()
    varied = hb.MixedModel("y ~ 1 + (1 | school)", data, known_se="se", priors=priors).sample(rng=1)
    common = hb.MixedModel("y ~ 1", data, known_se="se", priors={"beta": priors["beta"]}).sample(rng=1)
    exact = stats.multivariate_normal(cov=25 + np.diag(data.se**2)).logpdf(data.y)
    assert_evidence(varied, -31.31135)
    assert_evidence(common, exact)
    with pytest.raises(ValueError, match="8 observations and second 7"):
        hb.bayes_factor(varied, hb.MixedModel("y ~ 1", data[:7], known_se="se").sample(rng=1))
    assert hb.bayes_factor(varied, common, rng=1).log.value == pytest.approx(-31.31135 - exact, abs=0.02)


@pytest.mark.parametrize(
    "priors",
    [
        {"var_a": hb.InverseWishart(6, [[2, 0.5, 0], [0.5, 1, 0], [0, 0, 0.4]]), "sd_b": hb.Uniform(0.1, 1)},
        {"sd_a": hb.Normal(0.2, 0.4), "corr_a": hb.LKJ(2), "var_b": hb.Gamma(2, 4)},
    ],
)
def test_every_kind_of_prior_is_normalised(priors):
    """Against the mean of the likelihood over draws from the prior."""
    generator, formula = np.random.default_rng(0), "y ~ x + (x + z | a) + (1 | b)"
    table = random_table(generator, n=14, levels=(3, 3, 2)).assign(z=lambda t: t.z - 3)
    dense, sigma = DenseModel(formula, table, table.w), hb.LogNormal(0.3, 0.2)
    drawn = {k: hb.Uniform(0.5, 1) if isinstance(v, hb.Normal) else v for k, v in priors.items()}
    values = []
    for _ in range(1500):
        cov = {f.name: draw_covariance(drawn, f.name, f, generator) for f in dense.factors}
        if "sd_a" in priors:  # a normal distribution cut at zero
            sd = 0.2 + 0.4 * special.ndtri(generator.uniform(special.ndtr(-0.5), 1, 3))
            cov["a"] = cov["a"] * np.outer(*[sd / np.sqrt(np.diag(cov["a"]))] * 2)
        V = dense.marginal_covariance(cov, sigma.rvs(rng=generator)) + 9 * dense.X @ dense.X.T
        residual = dense.y - dense.X.sum(axis=1)
        values.append(-(np.linalg.slogdet(2 * np.pi * V)[1] + residual @ np.linalg.solve(V, residual)) / 2)
    ratios = np.exp(values - np.max(values))
    post = hb.MixedModel(formula, table, weights="w", priors=priors | {"beta": hb.Normal(1, 3), "sigma": sigma}).sample(
        rng=1
    )
    assert_evidence(post, np.max(values) + np.log(ratios.mean()), stats.sem(ratios) / ratios.mean())


@pytest.mark.parametrize("family", ["logit", "negative_binomial"])
def test_binary_and_count_models_match_quadrature(family):
    table = outcome_table(family, 3, n=12, levels=(4, 2, 2)).assign(y=lambda t: np.minimum(t.y, t.trials))
    priors = {"beta": hb.Normal(0, 1), "sd_a": hb.HalfNormal(0.5)}
    priors |= {"dispersion": hb.Uniform(0.299, 0.301)} if family == "negative_binomial" else {}
    dense, beta, sd = DenseGlmm(family, "1 + (1 | a)", table), np.linspace(-3, 3, 31), np.linspace(0, 2, 13)
    likelihood = np.exp([[dense.integrated([b], s, 0.3) for s in sd] for b in beta])
    total = 0.2 * stats.norm.pdf(beta) @ integrate.simpson(likelihood * stats.halfnorm(scale=0.5).pdf(sd), x=sd)
    assert_evidence(model(family, "1 + (1 | a)", table, priors=priors).sample(rng=1), np.log(total), 1e-3)


def test_models_that_it_does_not_cover_are_refused():
    post = hb.MixedModel("Reaction ~ Days + (1 | Subject)", hb.datasets.sleepstudy(), family="student_t").sample(rng=1)
    with pytest.raises(ValueError, match="without heavy tails"):
        post.log_evidence()
