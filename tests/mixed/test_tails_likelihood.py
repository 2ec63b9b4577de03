"""Heavy-tailed fits against the exact likelihood. `pytest -m slow -s` on this file prints the figures."""

import numpy as np
import pytest
from scipy import integrate, optimize, special, stats

import hbcore as hb
from hbcore._native.families.mixture import Mixing, Mixture
from hbcore._native.fitting.tail_likelihood import GivenCavities
from hbcore.mixed.fitting import propagation
from tests.oracles import mixtures

NORMAL = "gaussian", {}


def one_way(errors, effects, rows, sd, seed, levels=100):
    rng = np.random.default_rng(seed)
    u, e = (
        rng.normal(size=(n, 1)) if distribution == "gaussian" else mixtures.draw(distribution, rng, n, **own)
        for (distribution, own), n in ((effects, levels), (errors, levels * rows))
    )
    return sd * u + e.reshape(levels, rows)


def fitted(y, errors, effects):
    data = {"y": y.ravel(), "g": np.repeat(np.arange(len(y)), y.shape[1])}
    return hb.MixedModel("y ~ 1 + (1 | g)", data, family=errors[0], effects={"g": effects[0]}).fit()


def gaps(errors, effects, rows, sd, seed):
    """The exact log-likelihood that the fit falls short by, the error of `loglik`, and those of sigma and the sd."""
    y = one_way(errors, effects, rows, sd, seed)
    fit, names = fitted(y, errors, effects), [*errors[1], *effects[1]]

    def loglik(at):
        own = {name: x if name == "skew" else np.exp(x) + (name == "df") for name, x in zip(names, at[3:], strict=True)}
        distributions = [(distribution, own if parameters else {}) for distribution, parameters in (errors, effects)]
        nodes = int((81 + 40 * sd) * (3 if "laplace" in (errors[0], effects[0]) else 1))
        return mixtures.one_way_loglik(y - at[0], np.exp(at[1]), abs(at[2]) + 1e-9, *distributions, nodes)

    pairs = zip(names, fit.family_parameters.values(), strict=True)
    own = [value if name == "skew" else np.log(value - (name == "df")) for name, value in pairs]
    found = np.array([fit.fixed.iloc[0], np.log(fit.sigma), fit.cov["g"].iloc[0, 0] ** 0.5, *own])
    best = optimize.minimize(lambda at: -loglik(at), found + 0.02, method="L-BFGS-B", options={"ftol": 1e-9})
    assert fit.converged
    errors_of_scales = fit.sigma - np.exp(best.x[1]), found[2] - abs(best.x[2])
    return -best.fun - loglik(found), fit.loglik - loglik(found), *errors_of_scales


def student(df):
    return "student_t", {"df": df}


@pytest.mark.parametrize(
    ("errors", "effects", "rows", "sd"),
    [
        (student(3), NORMAL, 2, 0.5),
        (student(3), NORMAL, 3, 0.5),
        (student(2), NORMAL, 2, 4),
        (("laplace", {}), NORMAL, 3, 0.7),
        pytest.param(("nig", {"shape": 1, "skew": 0.6}), NORMAL, 3, 0.7, marks=pytest.mark.slow),
        (NORMAL, student(3), 2, 0.5),
        (NORMAL, ("laplace", {}), 3, 0.7),
        (NORMAL, ("nig", {"shape": 1, "skew": 0.6}), 3, 1),
    ],
)
def test_with_few_rows_a_level_the_fit_is_at_the_exact_maximum(errors, effects, rows, sd):
    short, error, *_ = gaps(errors, effects, rows, sd, 0)
    assert short < 0.15  # about half a standard error
    assert abs(error) < (2 if effects is NORMAL else 0.05)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [2, 3, 5, 20])
@pytest.mark.parametrize("where", ["errors", "effects"])
def test_a_grid_of_designs(where, rows):
    distributions = [(student(df), NORMAL)[:: 1 if where == "errors" else -1] for df in (2, 3, 5)]
    worst = np.abs(
        [gaps(*pair, rows, sd, seed) for pair in distributions for seed, sd in enumerate([0.5, 1.5, 4])]
    ).max(axis=0)
    print(f"\n{where}, {rows} rows: shortfall, and errors of loglik, sigma and the sd:", worst.round(3))
    assert worst[0] < 0.3
    assert worst[1] < 2


@pytest.mark.parametrize("distribution", ["student_t", "laplace"])
def test_a_level_with_two_effects(distribution):
    rng, t = np.random.default_rng(0), np.linspace(-12, 12, 81)
    Z = np.stack([np.ones((100, 3)), rng.normal(size=(100, 3))], axis=2)
    u = mixtures.draw(distribution, rng, 100, 2, df=3) @ [[0.7, 0.2], [0, 0.4]]
    y = np.einsum("lra,la->lr", Z, u) + rng.normal(size=(100, 3))
    data = {"y": y.ravel(), "x": Z[..., 1].ravel(), "g": np.repeat(np.arange(100), 3)}
    fit = hb.MixedModel("y ~ x + (x | g)", data, effects={"g": distribution}).fit()

    def loglik(at):
        half, df = Z @ [[at[3], 0], at[4:6]], 1 + np.exp(at[6])
        sizes, axes = np.linalg.eigh(half @ half.transpose(0, 2, 1))
        r = np.einsum("lr,lrs->ls", y - Z @ at[:2], axes)[..., None]
        variances = np.maximum(sizes, 0)[..., None] * np.exp(t) + at[2] ** 2
        mixing = t + (
            stats.invgamma.logpdf(np.exp(t), df / 2, scale=df / 2) if distribution == "student_t" else -np.exp(t)
        )
        given = -(np.log(2 * np.pi * variances) + r**2 / variances).sum(axis=1) / 2
        return special.logsumexp(given + special.log_softmax(mixing), axis=1).sum()

    root = np.linalg.cholesky(fit.cov["g"])
    found = np.array([*fit.fixed, fit.sigma, root[0, 0], *root[1], np.log(fit.family_parameters.get("df_g", 2) - 1)])
    assert fit.converged
    assert fit.loglik == pytest.approx(loglik(found), abs=0.01)
    assert -optimize.minimize(lambda at: -loglik(at), found, options={"gtol": 0.1}).fun < fit.loglik + 0.5


@pytest.mark.parametrize(
    ("kind", "coordinates"),
    [*(("student_t", [x]) for x in (-4, 1, 6.9)), ("laplace", []), ("nig", [-2, 1]), ("gh", [1, -0.5, 3])],
)
@pytest.mark.parametrize(("r", "v"), [(0.01, 1e-4), (0.5, 0.3), (2, 0.08), (-3, 0.15), (-6, 1), (25, 0.01), (9, 400)])
def test_tilted_moments_match_quadrature_over_the_item(kind, coordinates, r, v):
    mixture = Mixture(Mixing[kind.upper()], 1, 1)
    own = dict(
        zip(["df"] if kind == "student_t" else ["shape", "skew", "lam"], mixture.move_to(coordinates), strict=False)
    )
    x = np.array(coordinates, float)
    likelihood = GivenCavities(1, np.zeros(1), mixture, x, 0 * x, None, False, np.array([r]), np.array([v]))
    total, _, _, rows = likelihood(likelihood.start)
    e = r + v**0.5 * np.linspace(-12, 12, 24001)
    if kind == "laplace":
        e -= e[np.abs(e).argmin()] * (e[0] < 0)
    density = np.exp(mixtures.logpdf(kind, e, **own) + stats.norm.logpdf(e, r, v**0.5) - total)
    mass, mean, variance = (integrate.trapezoid(density * each, e) for each in (1, e, (e - rows[3]) ** 2))
    assert [mass, mean, variance] == pytest.approx([1, rows[3, 0], v * rows[2, 0]], rel=3e-4)
    assert rows[:2, 0] == pytest.approx([(r - rows[3, 0]) / v, (1 - rows[2, 0]) / v], rel=1e-6, abs=1e-9)


@pytest.mark.parametrize("outlier", [30, 1e6, 1e20])
@pytest.mark.parametrize("rows", [2, 5])
def test_gross_outliers_leave_the_fit_at_rest(rows, outlier):
    y = one_way(student(3), NORMAL, rows, 1, 1)
    y[:3, 0] += [outlier, -outlier, outlier]
    fit = fitted(y, student(3), NORMAL)
    sd, distribution = fit.cov["g"].iloc[0, 0] ** 0.5, student(fit.family_parameters["df"])
    assert fit.converged
    assert sd == pytest.approx(1, abs=0.3)
    assert fit.loglik == pytest.approx(
        mixtures.one_way_loglik(y - fit.fixed.iloc[0], fit.sigma, sd, distribution, NORMAL), abs=2
    )


@pytest.mark.parametrize("errors", [student(3), ("laplace", {})])
def test_levels_that_do_not_differ_give_the_exact_fit_without_them(errors):
    y = np.tile(one_way(errors, NORMAL, 7, 0, 2, levels=1), (9, 1)) + np.random.default_rng(0).normal(0, 0.01, (9, 7))
    fit, plain = fitted(y, errors, NORMAL), hb.MixedModel("y ~ 1", {"y": y.ravel()}, family=errors[0]).fit()
    assert fit.converged
    assert fit.singular
    assert fit.loglik == pytest.approx(plain.loglik, abs=1e-4)


@pytest.mark.parametrize("steps", [1, 3])
def test_a_fit_that_is_not_at_rest_says_so(steps, monkeypatch):
    monkeypatch.setattr(propagation, "_MOST_STEPS", steps)
    with pytest.warns(hb.ConvergenceWarning):
        assert not fitted(one_way(student(2), NORMAL, 2, 2, 0), student(2), NORMAL).converged


@pytest.mark.parametrize(("errors", "effects"), [(student(3), NORMAL), (NORMAL, student(3))])
def test_the_error_of_df_is_that_of_the_exact_curvature(errors, effects):
    y = one_way(errors, effects, 3, 1, 3)
    fit, steps = fitted(y, errors, effects), 0.01 * np.eye(4)

    def loglik(at):
        distributions = [
            distribution if distribution is NORMAL else student(at[3]) for distribution in (errors, effects)
        ]
        return mixtures.one_way_loglik(y - at[0], at[1], at[2], *distributions)

    x = np.array([*fit.fixed, fit.sigma, fit.cov["g"].iloc[0, 0] ** 0.5, *fit.family_parameters.values()])
    bend = [
        [loglik(x + a - b) + loglik(x - a + b) - loglik(x + a + b) - loglik(x - a - b) for a in steps] for b in steps
    ]
    assert list(fit.family_se.values()) == pytest.approx([0.02 * np.linalg.inv(bend)[3, 3] ** 0.5], rel=0.05)
