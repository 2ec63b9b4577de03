"""Fits with heavy-tailed effects in GLMMs and with residual structures, against dense integration."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import hbcore as hb
from tests.catalogue import as_stored
from tests.mixed.test_sparse_fixed import by_route

pytestmark = pytest.mark.filterwarnings("error")
T = np.linspace(-9, 9, 1201)
NODES, WIDTHS = 0.3 * np.sinh(T), 0.3 * np.cosh(T) * (T[1] - T[0])


def simulated(m, k, seed=0, df=3):
    generator, g, n = np.random.default_rng(seed), np.repeat(np.arange(m), k), m * k
    x, h = generator.normal(size=n), generator.integers(12, size=n)
    effects = generator.normal(size=(m, 2)) @ [[0.8, 0.3], [0, 0.4]] / np.sqrt(generator.gamma(df / 2, 2 / df, (m, 1)))
    eta = np.minimum(0.3 + 0.5 * x + effects[g, 0], 7)
    table = {"g": g, "h": h, "x": x, "half": np.arange(n) % 2, "time": np.arange(n) % k}
    return pd.DataFrame(table).assign(
        bit=1 * (generator.random(n) < special.expit(eta)),
        count=generator.poisson(np.exp(eta) * generator.gamma(4, 1 / 4, n)),
        y=eta + generator.normal(size=n) * (1 + table["half"]),
        z=effects[g, 1] + generator.normal(size=n),
    )


def values_of(fit):
    """beta, the scale of g, and the parameters of the family and the tails."""
    return np.r_[fit.fixed, np.sqrt(fit.cov["g"].iloc[0, 0]), list(fit.family_parameters.values())]


def density_of(tail, scale, own):
    if tail == "student_t":
        return stats.t.pdf(NODES, own[0], scale=scale)
    if tail == "laplace":
        return stats.laplace.pdf(NODES, scale=scale / np.sqrt(2))
    shape, skew = own
    return (
        stats.norminvgauss.pdf(
            NODES / scale + skew, np.sqrt(shape**2 + shape * skew**2), skew * shape**0.5, scale=shape**0.5
        )
        / scale
    )


def log_likelihood(values, table, family, tail):
    (intercept, slope, scale), others = values[:3], values[3:]
    eta = np.clip((intercept + slope * table.x.to_numpy())[:, None] + NODES, -200, 200)
    if family == "binomial":
        rows = table.bit.to_numpy()[:, None] * eta - np.logaddexp(0, eta)
    else:
        y, size, others = table["count"].to_numpy()[:, None], 1 / others[0], others[1:]
        rows = special.gammaln(y + size) - special.gammaln(size) - special.gammaln(y + 1)
        rows = rows + y * eta + size * np.log(size) - (y + size) * np.logaddexp(eta, np.log(size))
    by_level = rows.reshape(table.g.nunique(), -1, len(NODES)).sum(axis=1)
    return special.logsumexp(by_level, b=density_of(tail, scale, others) * WIDTHS, axis=1).sum()


def assert_maximum(function, values, loglik, within):
    """The function has this value there, and no coordinate could gain as much as `within`. Returns the curvatures."""
    top, curvatures = function(values), []
    assert top == pytest.approx(loglik, abs=within)
    for step in np.diag(1e-3 * np.maximum(np.abs(values), 0.1)):
        above, below = function(values + step) - top, function(values - step) - top
        assert 0 < ((above - below) / 2) ** 2 / -(2 * (above + below)) < within / 5
        curvatures.append(-(above + below) / step.sum() ** 2)
    return np.array(curvatures)


@pytest.mark.parametrize(
    ("family", "response", "tail", "within"),
    [
        ("binomial", "bit", "student_t", 0.01),
        ("negative_binomial", "count", "student_t", 0.01),
        ("negative_binomial", "count", "nig", 0.01),
        ("binomial", "bit", "laplace", 0.1),  # its cusp lies between the nodes
    ],
)
def test_one_column_in_a_glmm_is_maximum_likelihood(family, response, tail, within):
    table = simulated(80, 12)
    fit = hb.MixedModel(f"{response} ~ x + (1 | g)", table, family=family, effects={"g": tail}).fit()
    assert (fit.method, fit.converged) == ("quadrature", True)
    curvatures = assert_maximum(lambda x: log_likelihood(x, table, family, tail), values_of(fit), fit.loglik, within)
    assert fit.se["x"] == pytest.approx(curvatures[1] ** -0.5, rel=0.03)  # the slope is nearly orthogonal to the rest
    assert fit.n_parameters == len(curvatures)


def normal_mixture_loglik(residuals, Z, G, R, df):
    """`residuals` has a row for each level, whose covariance is w Z G Z' + R."""
    log_w = np.linspace(-6, 14, 81)
    masses = stats.invgamma.pdf(np.exp(log_w), df / 2, scale=df / 2) * np.exp(log_w) * (log_w[1] - log_w[0])
    by_w = [stats.multivariate_normal.logpdf(residuals, cov=w * Z @ G @ Z.T + R) for w in np.exp(log_w)]
    return special.logsumexp(by_w, b=masses[:, None], axis=0).sum()


def test_variances_by_group_and_ar1_errors_are_maximum_likelihood():
    table, k = simulated(60, 6), 6
    options = {"variance_by": "half", "ar1": ("time", "g"), "effects": {"g": "student_t"}}
    fit = hb.MixedModel("y ~ x + (1 | g)", table, **options).fit()

    def exact(values):
        intercept, slope, scale, df, low, high, phi = values
        sds, residuals = np.tile([low, high], k // 2), (table.y - intercept - slope * table.x).to_numpy()
        R = np.outer(sds, sds) * phi ** np.abs(np.subtract.outer(range(k), range(k)))
        return normal_mixture_loglik(residuals.reshape(-1, k), np.ones((k, 1)), np.array([[scale**2]]), R, df)

    assert (fit.method, fit.converged) == ("ep", True)
    curvatures = assert_maximum(exact, np.r_[values_of(fit), fit.sigma, fit.phi], fit.loglik, 1e-3)
    assert_allclose(fit.se, curvatures[:2] ** -0.5, rtol=0.05)  # beta is nearly orthogonal to the rest


def test_traits_share_each_levels_scale():
    table, k = simulated(60, 4), 4
    fit = hb.MixedModel("cbind(y, z) ~ 1 + (1 | g)", table, effects={"g": "student_t"}).fit()
    lower, Z = np.tri(2, dtype=bool), np.tile(np.eye(2), (k, 1))

    def exact(values):
        G, R = (np.array([[a, b], [b, c]]) for a, b, c in values[2:8].reshape(2, 3))
        residuals = (table[["y", "z"]].to_numpy() - values[:2]).reshape(-1, 2 * k)
        return normal_mixture_loglik(residuals, Z, G, np.kron(np.eye(k), R), values[8])

    values = np.r_[fit.fixed, fit.cov["g"].to_numpy()[lower], fit.residual_cov.to_numpy()[lower]]
    assert fit.converged
    assert_maximum(exact, np.r_[values, fit.family_parameters["df_g"]], fit.loglik, 0.02)


MODELS = {
    "crossed": ("count ~ x + (1 | g) + (1 | h)", {"family": "negative_binomial"}, {"g": "student_t", "h": "laplace"}),
    "slopes": ("bit ~ x + (x | g)", {"family": "binomial"}, {"g": "student_t"}),
    "one column": ("count ~ x + (1 | g)", {"family": "poisson"}, {"g": "gh"}),
    "by group": ("y ~ x + (1 | g) + (1 | h)", {"variance_by": "half"}, {"g": "nig"}),
    "zeros": ("count ~ x + (1 | g)", {"family": "poisson", "zero_inflation": "~ 1"}, {"g": "student_t"}),
    "iterative": ("count ~ x + (1 | g) + (1 | h)", {"family": "poisson", "solver": "iterative"}, {"g": "student_t"}),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_fit_finishes_an_analysis(name):
    formula, options, effects = MODELS[name]
    table = simulated(40, 10, seed=1)
    fit, normal = (hb.MixedModel(formula, table, effects=each, **options).fit() for each in (effects, None))
    assert fit.converged
    assert fit.level_weights["g"].idxmin() in fit.random["g"].iloc[:, 0].abs().nlargest(4).index
    assert_allclose(fit.se["x"], normal.se["x"], rtol=0.2)
    assert np.isfinite(fit.confint(method="wald").loc[:, "lower"].iloc[:2]).all()
    compared = hb.compare(normal=normal, tailed=fit)
    assert compared.loglik["tailed"] > compared.loglik["normal"] - 1  # the Laplace distribution has no normal limit
    loaded = as_stored(fit)
    assert str(loaded) == str(fit)
    assert_allclose(loaded.random_se["g"], fit.random_se["g"], rtol=1e-4)
    assert fit.refit(table[formula.split()[0]]).loglik == pytest.approx(fit.loglik, abs=1e-6)


@pytest.mark.parametrize("name", ["crossed", "by group"])
def test_holding_the_estimates_leaves_the_maximum(name):
    formula, options, _ = MODELS[name]
    model = hb.MixedModel(formula, simulated(40, 10, seed=1), effects={"g": "student_t"}, **options)
    fit = model.fit()
    for given in ({"df_g": fit.family_parameters["df_g"]}, {"sd_g": fit.cov["g"].iloc[0, 0] ** 0.5}):
        held = model.fit(given=given)
        assert (held.n_parameters, held.converged) == (fit.n_parameters - 1, True)
        assert_allclose(values_of(held), values_of(fit), rtol=2e-3)


@pytest.mark.parametrize(("response", "options"), [("count", {"family": "poisson"}), ("y", {"variance_by": "half"})])
def test_sparse_fixed_effects_give_what_dense_ones_do(response, options):
    table = simulated(40, 15).assign(f=np.arange(600) % 23)
    formula, options = f"{response} ~ x + factor(f) + (1 | g)", options | {"effects": {"g": "student_t"}}
    sparse, dense = (by_route(route, formula, table, **options).fit("ep") for route in (True, False))
    assert sparse.converged
    assert sparse.loglik == pytest.approx(dense.loglik, abs=1e-4)
    assert_allclose(values_of(sparse), values_of(dense), rtol=2e-3, atol=1e-4)
    assert_allclose(sparse.se, dense.se, rtol=0.02)
    assert_allclose(sparse.random_se["g"], dense.random_se["g"], rtol=2e-3)
    assert_allclose(as_stored(sparse).se, sparse.se, rtol=1e-4)


def test_no_effects_give_the_plain_regression():
    table = simulated(30, 8).assign(bit=np.tile([0, 1], 120))
    fit = hb.MixedModel("bit ~ 1 + (1 | g)", table, family="binomial", effects={"g": "student_t"}).fit()
    assert fit.singular
    assert fit.converged
    assert fit.loglik == pytest.approx(240 * np.log(0.5), abs=1e-4)


def test_propagation_is_no_default_where_many_levels_have_no_events():
    generator, g = np.random.default_rng(0), np.arange(600) // 4
    data = {"y": generator.poisson(np.exp(generator.normal(-2, 1, 150))[g]), "g": g, "h": np.arange(600) % 7}
    model = hb.MixedModel("y ~ 1 + (1 | g) + (1 | h)", data, family="poisson", effects={"g": "student_t"})
    with pytest.raises(ValueError, match="of the levels of g have no events"):
        model.fit()
    assert model.fit("ep").method == "ep"
