"""Formulas for the dispersion and for zero inflation, against dense NumPy and SciPy's distributions."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import hbcore as hb
from tests.oracles.calibration import assert_calibrated, assert_means

FORMULA = "y ~ x + offset(log(t)) + (1 | g)"
BOTH = {"family": "negative_binomial", "dispersion": "~ z + (1 | g)", "zero_inflation": "~ x"}
NAMES = ["Intercept", "x", "dispersion~Intercept", "dispersion~z", "zero_inflation~Intercept", "zero_inflation~x"]


def predictors(table, beta, u):
    """Over any leading axes of beta and of u, whose last two are the level and the predictor."""
    b, u, x = np.moveaxis(np.asarray(beta)[..., None], -2, 0), u[..., table.g.to_numpy(), :], table.x.to_numpy()
    mean = b[0] + b[1] * x + np.log(table.t.to_numpy()) + u[..., 0]
    return mean, b[2] + b[3] * table.z.to_numpy() + u[..., 1], b[4] + b[5] * x


def counts(eta, log_dispersion):
    return stats.nbinom(np.exp(-log_dispersion), special.expit(-eta - log_dispersion))


def log_density(y, eta, log_dispersion, zero):
    return np.log(special.expit(zero) * (y == 0) + special.expit(-zero) * counts(eta, log_dispersion).pmf(y) + 1e-300)


def respond(table, beta, u, generator):
    eta, log_dispersion, zero = predictors(table, beta, u)
    y = counts(eta, log_dispersion).rvs(random_state=generator)
    return table.assign(y=y * (generator.random(len(y)) > special.expit(zero)))


def simulated(n=600, levels=15, seed=0):
    generator = np.random.default_rng(seed)
    x, z = generator.normal(size=(2, n))
    table = pd.DataFrame({"x": x, "z": z, "t": generator.uniform(1, 2, n), "g": np.arange(n) % levels})
    return respond(table, [1.5, 0.4, -1, 0.5, -1, 0.8], generator.normal(0, [0.5, 0.9], (levels, 2)), generator)


TABLE = simulated()


@pytest.fixture(scope="module")
def model():
    return hb.MixedModel(FORMULA, TABLE, **BOTH)


@pytest.fixture(scope="module")
def fit(model):
    return model.fit()


@pytest.fixture(scope="module")
def post(model):
    return model.sample(400, chains=2, rng=1)


def estimates(fit):
    return fit.tests()["estimate"].to_numpy(), np.sqrt(np.diag(fit.cov["g"]))


def by_level(beta, sds, v):
    """Each level's log joint density at whitened effects shaped (..., level, 2)."""
    rows = log_density(TABLE.y.to_numpy(), *predictors(TABLE, beta, v * sds))
    return rows @ np.eye(15)[TABLE.g] + stats.norm.logpdf(v).sum(axis=-1)


def test_the_default_fit_is_the_exact_maximum(fit):
    nodes = np.linspace(-4.5, 4.5, 46)
    grid = np.stack(np.meshgrid(nodes, nodes), axis=-1).reshape(-1, 1, 2).repeat(15, axis=1)

    def loglik(point):
        return (special.logsumexp(by_level(point[:6], point[6:], grid), axis=0) + 2 * np.log(0.2)).sum()

    point, errors = np.concatenate(estimates(fit)), np.r_[fit.tests()["se"], 0.1, 0.2]
    assert (fit.method, fit.converged, fit.n_parameters) == ("quadrature", True, 8)
    assert_allclose(fit.loglik, centre := loglik(point), atol=0.03)
    for step in 0.2 * np.diag(errors)[[0, 2, 5, 7]]:
        above, below = loglik(point + step) - centre, loglik(point - step) - centre
        assert abs(above - below) < -0.5 * (above + below)  # within 0.05 standard errors


def test_laplace_has_the_whole_curvature_of_both_effects(model):
    fit = model.fit(quadrature=1)
    (beta, sds), step = estimates(fit), 1e-3 * np.eye(2)
    mode = fit.random["g"].to_numpy() / sds

    def joint(change):
        return by_level(beta, sds, mode + change)

    assert_allclose([joint(a) - joint(-a) for a in step], 0, atol=1e-7)
    hessians = np.array([[joint(a + b) - joint(a - b) - joint(b - a) + joint(-a - b) for a in step] for b in step])
    want = joint(0) + np.log(2 * np.pi) - np.linalg.slogdet(hessians.T / -4e-6)[1] / 2
    assert_allclose(fit.loglik, want.sum(), atol=1e-4)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8))])
def test_quadrature_finds_the_maximum_where_modes_are_flat(seed):
    """Small counts and a widely varying zero inflation, on which Laplace's approximation often has no maximum."""
    generator, g = np.random.default_rng(seed), np.arange(300) % 30
    y = generator.poisson(np.exp(generator.normal(0.3, 0.5, 30))[g])
    y *= generator.random(300) > special.expit(generator.normal(-1.5, 2, 30))[g]
    fit = hb.MixedModel("y ~ (1 | g)", {"y": y, "g": g}, family="poisson", zero_inflation="~ (1 | g)").fit()
    v, values = np.linspace(-5, 5, 51), np.arange(y.max() + 1)
    frequencies, prior = np.eye(30)[g].T @ (y[:, None] == values), special.log_softmax(-(v**2) / 2)

    def loss(point):
        masses = stats.poisson.pmf(values[:, None, None], np.exp(point[0] + point[2] * v[:, None]))
        zero = special.expit(point[1] + point[3] * v)
        rows = np.log(zero * (values == 0)[:, None, None] + (1 - zero) * masses + 1e-300)
        return -special.logsumexp(np.tensordot(frequencies, rows, 1) + prior + prior[:, None], axis=(1, 2)).sum()

    point = np.concatenate(estimates(fit))
    assert fit.converged
    assert_allclose([-fit.loglik, loss(point)], optimize.minimize(loss, point, tol=0.01).fun, atol=0.06)


def test_a_hurdle_is_a_logistic_and_a_truncated_model():
    hurdle = hb.MixedModel(FORMULA, TABLE, family="truncated_negative_binomial", zero_inflation="~ x + (1 | g)")
    positive = hb.MixedModel(FORMULA, TABLE[TABLE.y > 0], family="truncated_negative_binomial")
    zero = hb.MixedModel("(y == 0) ~ x + (1 | g)", TABLE, family="binomial")
    hurdle, positive, zero = (model.fit(quadrature=1) for model in (hurdle, positive, zero))
    assert_allclose(hurdle.loglik, positive.loglik + zero.loglik, atol=1e-6)
    assert_allclose(hurdle.tests()["estimate"], [*positive.fixed, *zero.fixed], atol=1e-4)
    assert_allclose(hurdle.se, positive.se, rtol=1e-2)
    assert_allclose(hurdle.predict(TABLE), positive.predict(TABLE) * (1 - zero.predict(TABLE)), rtol=1e-3)
    new = TABLE[:2].assign(g=-1)
    assert_allclose(hurdle.simulate(20_000, new, rng=1).mean(axis=0), hurdle.predict(new), rtol=0.04)


def test_without_random_terms_it_matches_a_plain_optimiser():
    fit = hb.MixedModel("y ~ x + offset(log(t))", TABLE, **BOTH | {"dispersion": "~ z"}).fit()

    def loss(beta):
        return -log_density(TABLE.y, *predictors(TABLE, beta, np.zeros((15, 2)))).sum()

    found, table = optimize.minimize(loss, np.zeros(6)), fit.tests(df="asymptotic")
    assert_allclose(table["estimate"], found.x, atol=1e-4)
    steps = 1e-3 * np.eye(6)
    hessian = [
        [sum(s * t * loss(found.x + s * a + t * b) for s in (1, -1) for t in (1, -1)) for a in steps] for b in steps
    ]
    assert_allclose(table["se"], np.sqrt(np.linalg.inv(np.divide(hessian, 4e-6)).diagonal()), rtol=1e-3)


def test_tables_keep_the_mean_apart_and_name_the_rest(fit):
    assert list(fit.fixed.index) == list(fit.se.index) == list(fit.vcov) == NAMES[:2]
    assert list(fit.tests().index) == NAMES
    assert list(fit.cov["g"]) == ["Intercept", "dispersion~Intercept"]
    assert_allclose(fit.anova()["F"], fit.tests()["t"].iloc[1::2] ** 2)
    assert_allclose(fit.marginal_means("x", at={"x": [0], "t": 1}).table["estimate"], fit.fixed["Intercept"])
    assert "Logit of zero inflation: ~ x" in str(fit)
    limits = fit.confint("beta[zero_inflation~x]", method="wald")
    assert limits["lower"].item() < 0.8 < limits["upper"].item()


def test_predictions_residuals_and_simulations_use_every_predictor(fit):
    eta, log_dispersion, zero = predictors(TABLE, estimates(fit)[0], fit.random["g"].to_numpy())
    kept, base = special.expit(-zero), counts(eta, log_dispersion)
    mean = kept * base.mean()
    variance = kept * (base.var() + base.mean() ** 2) - mean**2
    for scale, want in {"response": mean, "link": eta, "dispersion": np.exp(log_dispersion)}.items():
        assert_allclose(fit.predict(TABLE, scale=scale), want)
    assert_allclose(fit.predict(scale="zero_inflation"), 1 - kept)
    assert_allclose(fit.residuals("pearson"), (TABLE.y - mean) / np.sqrt(variance))
    saturated = counts(np.log(TABLE.y + 1e-14), log_dispersion).logpmf(TABLE.y)
    gain = saturated - log_density(TABLE.y, eta, log_dispersion, zero)
    assert_allclose(fit.residuals("deviance") ** 2, 2 * gain, atol=1e-7)
    draws = fit.simulate(500, groups=True, rng=1)
    assert_allclose(
        [np.mean((draws - mean) ** 2 / variance), np.mean(draws == 0)], [1, np.mean(1 - kept * base.sf(0))], 0.03
    )


@pytest.mark.filterwarnings("ignore:Estimated shape parameter")
def test_the_posterior_agrees_with_the_fit_and_with_its_own_draws(fit, post):
    draws = predictors(TABLE, post["beta"], post["u_g"])
    assert_allclose(post.log_likelihood(), log_density(TABLE.y.to_numpy(), *draws), atol=1e-8)
    assert_allclose(post.predict(), (np.exp(draws[0]) * special.expit(-draws[2])).mean(axis=(0, 1)))
    assert_allclose(post.loo().elpd, post.log_likelihood().mean(axis=(0, 1)).sum(), rtol=0.02)
    new = TABLE[:4].assign(g=[0, 1, 2, 3])
    for kind, tolerance in ("mean", 0.12), ("observation", 0.3):
        limits = [result.predict_interval(new, kind=kind, rng=1) for result in (fit, post)]
        assert_allclose(*limits, rtol=tolerance, atol=0.2)


def test_a_posterior_with_a_weakly_known_zero_part_matches_quadrature():
    y = np.repeat([0, 1, 2, 3, 5, 9], [25, 12, 8, 5, 3, 1])
    priors = {"beta": hb.Normal(0, 1.5)}
    options = {"family": "negative_binomial", "dispersion": "~ 1", "zero_inflation": "~ 1", "priors": priors}
    post = hb.MixedModel("y ~ 1", {"y": y}, **options).sample(1500, rng=1)
    grid = np.stack(np.meshgrid(np.linspace(-1, 2, 40), *[np.linspace(-7, 3, 50)] * 2)).reshape(3, -1)
    values, frequencies = np.unique(y, return_counts=True)
    density = special.softmax(frequencies @ log_density(values[:, None], *grid) - (grid**2).sum(axis=0) / 4.5)
    assert_means(post, {"beta": grid @ density}, fewest_effective=600)


@pytest.mark.filterwarnings("ignore:The chains have not mixed")
@pytest.mark.parametrize("replicates", [25, pytest.param(500, marks=pytest.mark.slow)])
def test_calibration(replicates):
    table = simulated(80, 5)
    priors = {"beta": hb.Normal([1, 0, -1, 0, -1, 0], 0.6), "sd_g": hb.HalfNormal(0.6)}

    def replicate(generator):
        truth = {"beta": priors["beta"].rvs(rng=generator), "sd_g": priors["sd_g"].rvs(2, rng=generator)}
        u = generator.normal(0, truth["sd_g"], (5, 2))
        data = respond(table, truth["beta"], u, generator)
        post = hb.MixedModel(FORMULA, data, **BOTH, priors=priors).sample(186, chains=1, warmup=80, rng=generator)
        loglik = log_density(data.y, *predictors(data, truth["beta"], u)).sum()
        draws = {name: post[name] for name in truth} | {"u": post["u_g"][:, :, 0]}
        return truth | {"u": u[0], "loglik": loglik}, draws | {"loglik": post.log_likelihood().sum(axis=-1)}

    assert_calibrated(replicate, replicates=replicates)


def test_comparisons_know_which_models_are_nested(fit):
    def fitted(**options):
        return hb.MixedModel(FORMULA, TABLE, **{"family": "negative_binomial"} | options).fit()

    plain, constant, sloped = fitted(), fitted(zero_inflation="~ 1"), fitted(zero_inflation="~ x")
    table = hb.compare(plain=plain, constant=constant, sloped=sloped, both=fit)
    assert_allclose(table["df"][1:], [1, 1, 2])
    tails = stats.chi2.sf(table["chi2"][1:], [[1], [2]])
    assert_allclose(table["p"][1:], [tails[0, 0] / 2, tails[0, 1], tails[:, 2].mean()])
    assert hb.compare(plain=plain, sloped=sloped)["p"].isna().all()
    assert hb.compare(sloped=sloped, other=fitted(zero_inflation="~ z", dispersion="~ x"))["p"].isna().all()


def test_rows_are_those_complete_in_every_formula_and_files_keep_them(tmp_path):
    gaps = TABLE.assign(z=TABLE.z.mask(TABLE.index < 3), t=TABLE.t.mask(TABLE.index == 7), twice=2 * TABLE.z)
    options = BOTH | {"dispersion": "~ z + twice + (1 | g)"}
    with pytest.warns(UserWarning, match="collinear.*dispersion~twice"):
        fit = hb.MixedModel(FORMULA, gaps, **options).fit(quadrature=1)
    complete = hb.MixedModel(FORMULA, gaps.dropna(), **BOTH).fit(quadrature=1)
    assert_allclose(fit.loglik, complete.loglik)
    fit.save(tmp_path / "fit.hb")
    for own in fit, hb.load(tmp_path / "fit.hb"):
        found = own.predict(gaps)
        assert np.flatnonzero(np.isnan(found)).tolist() == [0, 1, 2, 7]
        assert_allclose(found[~np.isnan(found)], complete.predict(), rtol=1e-5)
        assert_allclose(own.se, complete.se, rtol=1e-3)


def test_the_bootstrap_simulates_from_every_predictor():
    fit = hb.MixedModel("y ~ x", TABLE, **BOTH | {"dispersion": "~ z"}).fit()
    wald, resampled = (fit.confint(method=method, level=0.8, replicates=100, rng=1) for method in ("wald", "bootstrap"))
    assert ((resampled - wald).abs().max(axis=1) < 0.7 * fit.tests()["se"].to_numpy()).all()


def test_a_held_coefficient_of_the_mean(model):
    free = model.fit(quadrature=1)
    held = model.fit(quadrature=1, given={"beta": {"x": free.fixed["x"]}})
    assert_allclose([held.loglik, *held.fixed], [free.loglik, *free.fixed], atol=1e-4)
    assert_allclose(held.predict(TABLE), free.predict(), rtol=1e-4)


def test_a_zero_part_without_a_maximum_is_named():
    table = TABLE.assign(f=np.where((TABLE.y > 0) & (TABLE.z > 1), "b", "a"))
    with pytest.warns(hb.ConvergenceWarning, match=r"do not bound .?zero_inflation~f\[T.b\]"):
        hb.MixedModel(FORMULA, table, family="poisson", zero_inflation="~ f").fit()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"family": "poisson", "dispersion": "~ x"}, "poisson family has no dispersion"),
        ({"zero_inflation": "~ 1"}, "zero_inflation is for counts"),
        ({"family": "poisson", "zero_inflation": "y ~ x"}, "formula with no response"),
        ({"family": "poisson", "zero_inflation": True}, "formula with no response"),
        ({"family": "poisson", "zero_inflation": "~ 0"}, "needs a fixed effect"),
        ({"family": "poisson", "zero_inflation": "~ 0 + offset(x)"}, "needs a fixed effect"),
        ({"family": "poisson", "zero_inflation": "~ w"}, "no column 'w'"),
        ({"family": "truncated_poisson"}, "makes a hurdle"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        hb.MixedModel(FORMULA, TABLE, **options)


def test_the_deviance_residuals_of_a_hurdle_count_both_of_its_parts():
    y = np.repeat([0, 1, 2, 5], [9, 4, 3, 4])
    fit = hb.MixedModel("y ~ 1", {"y": y}, family="truncated_poisson", zero_inflation="~ 1").fit()
    rates = stats.poisson(np.geomspace(1e-8, 10, 20_000)[:, None])
    saturated = (rates.logpmf(y[y > 0]) - rates.logsf(0)).max(axis=0).sum()
    residuals = fit.residuals("deviance")
    assert_allclose(residuals @ residuals, 2 * (saturated - fit.loglik), rtol=1e-5)
    assert_allclose(residuals[y == 0], -np.sqrt(-2 * np.log(9 / 20)), rtol=1e-5)
    assert_allclose(np.sign(residuals), np.sign(y - y.mean()))


@pytest.mark.filterwarnings("ignore::hbcore.ConvergenceWarning")
def test_a_lognormal_has_no_mean_over_a_new_effect_on_its_dispersion():
    generator, g = np.random.default_rng(0), np.arange(120) % 8
    table = {"g": g, "y": np.exp(generator.normal(size=120) * 0.1 * 1.4**g)}
    model, new = hb.MixedModel("y ~ 1", table, family="lognormal", dispersion="~ (1 | g)"), {"g": [0, 99]}
    fit = model.fit()
    for result in fit, model.sample(100, chains=1, rng=1, progress=False):
        with pytest.warns(UserWarning, match="unseen level is infinite"):
            limits = result.predict_interval(new, rng=1)
        assert limits["estimate"].iloc[1] == np.inf
        assert np.isfinite([limits["estimate"].iloc[0], *limits["upper"], *result.predict(new, groups=False)]).all()
    typical = fit.predict(new, groups=False, scale="dispersion")
    assert_allclose(fit.predict(new, groups=False), np.exp(fit.fixed.iloc[0] + typical / 2))


def test_levels_with_many_rows_keep_laplaces_approximation():
    model = hb.MixedModel(FORMULA, simulated(3000, 5), family="negative_binomial", dispersion="~ z + (1 | g)")
    default, exact = model.fit(), model.fit("quadrature")
    assert (default.method, exact.method) == ("laplace", "quadrature")
    assert default.loglik == pytest.approx(exact.loglik, abs=0.03)
    assert_allclose((default.fixed - exact.fixed) / exact.se, 0, atol=0.03)
