"""Fits with held parameters and structured terms, against dense likelihoods maximised by SciPy."""

import numpy as np
import pandas as pd
import pytest
from scipy import linalg, optimize, special, stats

import hbcore as hb
from tests.mixed.parameters.panels import SLOPES, TIMES, gaussian_loglik, marginal, panel


def maximum(loglik, start, bounds):
    found = optimize.minimize(lambda x: -loglik(x), start, bounds=bounds, options={"ftol": 1e-14, "gtol": 1e-8})
    return found.x, -found.fun


def hessian(function, x, step=1e-3):
    steps = step * np.eye(len(x))
    corners = [
        [(function(x + a + b) + function(x - a - b)) - (function(x + a - b) + function(x - a + b)) for b in steps]
        for a in steps
    ]
    return np.array(corners) / (4 * step**2)


NAMES = ["sigma", "sd_g[Intercept]", "sd_g[t]", "corr_g[Intercept, t]"]


def slopes_oracle(held, restricted=True):
    """As a function of the free ones among NAMES."""
    data, free = panel(), [name for name in NAMES if name not in held]
    X, Z = np.c_[np.ones(len(data)), data.t, data.x], np.c_[np.ones(len(data)), data.t]

    def at(x):
        sigma, a, b, r = ((held | dict(zip(free, x, strict=True)))[name] for name in NAMES)
        V = marginal(data, Z, np.array([[a * a, a * b * r], [a * b * r, b * b]]), sigma)
        return gaussian_loglik(data.y, X, V, restricted)

    bounds = [(-1, 1) if "corr" in name else (1e-3, 9) for name in free]
    return free, at, *maximum(lambda x: at(x)[0], [0.5] * len(free), bounds)


@pytest.mark.parametrize(
    ("given", "held"),
    [
        ({"sigma": 0.6}, {"sigma": 0.6}),
        ({"sd_g": {"t": 0.5}}, {"sd_g[t]": 0.5}),
        ({"var_g[Intercept]": 0.25}, {"sd_g[Intercept]": 0.5}),
        ({"corr_g": 0.3}, {"corr_g[Intercept, t]": 0.3}),
        ({"corr_g": 0, "sigma2": 1}, {"corr_g[Intercept, t]": 0, "sigma": 1}),
        ({"sd_g": [1, 0.3]}, {"sd_g[Intercept]": 1, "sd_g[t]": 0.3}),
        ({"var_g": [[1, 0.1], [0.1, 0.25]]}, {"sd_g[Intercept]": 1, "sd_g[t]": 0.5, "corr_g[Intercept, t]": 0.2}),
    ],
)
def test_the_rest_are_estimated_with_their_errors_and_degrees_of_freedom(given, held):
    fit = hb.MixedModel(SLOPES, panel()).fit(given=given)
    free, at, best, top = slopes_oracle(held)
    table = fit.confint(method="wald")
    assert fit.converged
    assert fit.n_parameters == 3 + len(free)
    assert fit.loglik == pytest.approx(top, abs=1e-6)
    np.testing.assert_allclose(table.estimate[free], best, atol=1e-4)
    np.testing.assert_allclose(table.estimate[list(held)], list(held.values()), atol=1e-9)
    assert table.lower[list(held)].isna().all()
    np.testing.assert_allclose(fit.vcov, at(best)[2], rtol=1e-3, atol=1e-7)

    covariance = np.linalg.inv(-hessian(lambda x: at(x)[0], best))
    errors = pd.Series(fit.components.sd_corr_se.to_numpy(), [*NAMES[1:], "sigma"])
    np.testing.assert_allclose(errors[free], np.sqrt(covariance.diagonal()), rtol=2e-3)
    assert errors[list(held)].isna().all()
    slopes = np.array(
        [(at(best + step)[2] - at(best - step)[2]).diagonal() / 2e-4 for step in 1e-4 * np.eye(len(best))]
    )
    freedom = 2 * at(best)[2].diagonal() ** 2 / np.einsum("ij,ik,kj->j", slopes, covariance, slopes)
    np.testing.assert_allclose(fit.tests().df, freedom, rtol=5e-3)


def test_a_profile_of_the_rest_ends_where_holding_it_too_costs_a_chi_square():
    model = hb.MixedModel(SLOPES, panel())
    fit = model.fit(given={"sd_g[t]": 0.5})
    for name, limits in fit.confint(["sigma", "sd_g[Intercept]"])[["lower", "upper"]].iterrows():
        for limit in limits:
            drop = fit.loglik - model.fit(given={"sd_g[t]": 0.5, name: limit}).loglik
            assert 2 * drop == pytest.approx(stats.chi2.isf(0.05, 1), abs=2e-3)


def test_likelihood_ratio_tests_know_the_boundary():
    model = hb.MixedModel(SLOPES, panel())
    free = model.fit()
    interior = hb.compare({"held": model.fit(given={"corr_g": 0.5, "sigma": 0.7}), "free": free}).iloc[1]
    assert interior.df == 2
    assert interior.p == pytest.approx(stats.chi2.sf(interior.chi2, 2))
    zero = hb.compare({"held": model.fit(given={"sd_g[t]": 0}), "free": free}).iloc[1]
    without = hb.compare({"held": hb.MixedModel("y ~ t + x + (1 | g)", panel()).fit(), "free": free}).iloc[1]
    np.testing.assert_allclose(
        zero[["df", "chi2", "p"]].astype(float), without[["df", "chi2", "p"]].astype(float), 1e-5
    )
    for small, large in [({"sigma": 1, "corr_g": 0}, {"sigma": 2}), ({"sd_g": [1, 1]}, {"sd_g[t]": 0.5})]:
        assert np.isnan(hb.compare({"a": model.fit(given=small), "b": model.fit(given=large)}).p.iloc[1])


def correlations(name, theta, times):
    if name.startswith("ar1"):
        return theta[0] ** np.abs(times - times[:, None])
    return linalg.toeplitz([1, *(theta if "toep" in name else np.repeat(theta, len(times) - 1))])


@pytest.mark.parametrize(
    ("name", "times"),
    [
        *((name, tuple(TIMES)) for name in ["ar1", "ar1h", "homcs", "csh", "homtoep", "toeph"]),
        ("ar1", (0, 0.4, 2, 3.5)),
    ],
)
def test_a_structure_has_the_maximum_of_the_dense_likelihood(name, times):
    data, n_sds, n_correlations = panel(times), 4 if name.endswith("h") else 1, 3 if "toep" in name else 1
    fit = hb.MixedModel(f"y ~ x + {name}(0 + factor(t) | g)", data).fit()

    def covariance(x):
        sds = np.broadcast_to(x[1 : 1 + n_sds], 4)
        return sds * correlations(name, x[1 + n_sds :], np.array(times)) * sds[:, None]

    def loglik(x):
        V = marginal(data, np.eye(4)[data.place], covariance(x), x[0])
        return (
            gaussian_loglik(data.y, np.c_[np.ones(len(data)), data.x], V)[0] if np.linalg.eigvalsh(V)[0] > 0 else -1e4
        )

    best, top = maximum(
        loglik, [1] * (1 + n_sds) + [0.5] * n_correlations, [(0.1, 3)] * (1 + n_sds) + [(0.01, 0.95)] * n_correlations
    )
    assert fit.converged
    assert fit.n_parameters == 2 + len(best) == 2 + len(fit.components)
    assert fit.loglik == pytest.approx(top, abs=1e-6)
    np.testing.assert_allclose(fit.cov["g"], covariance(best), atol=1e-3)
    errors = np.sqrt(np.linalg.inv(-hessian(loglik, best)).diagonal())
    np.testing.assert_allclose(fit.components.sd_corr_se.iloc[[-1, *range(n_sds)]], errors[: 1 + n_sds], rtol=5e-3)
    assert f"({name})" in str(fit)


@pytest.mark.parametrize("seed", [0, 5, 7])
def test_an_ar1_term_that_leaves_no_residual_is_the_model_with_ar1_errors(seed):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"g": np.repeat(range(40), 6), "t": np.tile(range(6), 40), "x": rng.normal(size=240)})
    data["y"] = rng.multivariate_normal(np.zeros(6), correlations("ar1", [0.6], np.arange(6)), 40).ravel()
    fit = hb.MixedModel("y ~ x + ar1(0 + factor(t) | g)", data).fit()
    errors = hb.MixedModel("y ~ x", data, ar1=("t", "g")).fit()
    assert (fit.converged, fit.singular) == (True, True)
    pd.testing.assert_frame_equal(fit.tests()[["se", "df"]], errors.tests()[["se", "df"]], rtol=2e-3)
    np.testing.assert_allclose(fit.components.sd_corr_se[:2], errors.components.sd_corr_se, rtol=2e-3)


def test_a_held_variance_does_not_let_sigma_sink_into_rounding():
    data = panel(m=30, copies=1)
    model = hb.MixedModel("y ~ x + (1 | h) + ar1(0 + factor(t) | g)", data.assign(h=np.arange(len(data)) % 5))
    free, held = model.fit("ml"), model.fit("ml", given={"sd_h": 0.18})
    assert held.converged
    assert free.loglik - 0.01 < held.loglik < free.loglik


def test_a_wide_structure_has_the_dense_maximum():
    times = np.arange(20.0)
    data = panel(tuple(times / 10), m=4)
    fit = hb.MixedModel("y ~ ar1(0 + factor(t) | g)", data).fit()

    def loglik(x):
        V = marginal(data, np.eye(20)[data.place], x[0] ** 2 * correlations("ar1", x[1:], times), x[2])
        return gaussian_loglik(data.y, np.ones((len(data), 1)), V)[0]

    assert fit.loglik == pytest.approx(maximum(loglik, [1, 0.5, 1], [(0.1, 3), (0, 0.999), (0.1, 3)])[1], abs=1e-6)


def test_several_traits_share_a_structure_by_a_kronecker_product():
    data = panel(m=10)
    model = hb.MixedModel("cbind(y, count) ~ ar1(0 + factor(t) | g)", data)
    fit, y, X = model.fit(), data[["y", "count"]].to_numpy().ravel(), np.tile(np.eye(2), (len(data), 1))

    def pair(a, b, r):
        return np.array([[a * a, a * b * r], [a * b * r, b * b]])

    def loglik(x):
        serial = marginal(data, np.eye(4)[data.place], correlations("ar1", x[3:], TIMES), 0)
        return gaussian_loglik(y, X, np.kron(serial, pair(*x[:3])) + np.kron(np.eye(len(data)), pair(*x[4:])))[0]

    best = fit.components.sd_corr.to_numpy()
    bounds = [(0.1, 9), (0.1, 9), (-1, 1), (-1, 1), (0.1, 9), (0.1, 9), (-0.9, 0.9)]
    assert fit.n_parameters == 9
    assert fit.loglik == pytest.approx(loglik(best), abs=1e-6)
    assert fit.loglik == pytest.approx(maximum(loglik, best, bounds)[1], abs=1e-6)
    post = model.sample(400, rng=0, given={"sd_g": {"y:factor(t)[2]": 1.25}})
    assert (post["sd_g"][..., ::2] == 1.25).all()
    np.testing.assert_allclose(post["corr_g"][..., 0, 5], post["corr_g"][..., 0, 1] * post["corr_g"][..., 0, 2] ** 2)
    np.testing.assert_allclose(post.predict(data), fit.predict(data), atol=1)


def test_a_term_held_at_zero_costs_no_degrees_of_freedom():
    data = panel().assign(h=lambda rows: rows.index % 4)
    held = hb.MixedModel("count ~ x + (t | g) + (1 | h)", data, family="poisson")
    without = hb.MixedModel("count ~ x + (1 | g)", data, family="poisson").fit(quadrature=1)
    pd.testing.assert_frame_equal(
        held.fit(quadrature=1, given={"sd_h": 0, "sd_g[t]": 0}).tests(), without.tests(), rtol=0.01
    )


def test_us_and_diag_are_the_single_and_the_double_bar():
    for name, bar in [("us", "|"), ("diag", "||")]:
        fits = [hb.MixedModel(f"y ~ x + {term}", panel()).fit() for term in (f"{name}(t | g)", f"(t {bar} g)")]
        assert fits[0].loglik == fits[1].loglik


@pytest.mark.parametrize("seed", range(12))
def test_ar1_finds_the_highest_point_of_a_grid_even_on_the_boundary(seed):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"g": np.repeat(np.arange(8), 5), "t": np.tile(np.arange(5), 8)})
    signal = [0, 1, (-1) ** data.t][seed % 3] * rng.normal(size=8)[data.g]
    data["y"] = signal + rng.normal(size=40)
    fit, lags = (
        hb.MixedModel("y ~ ar1(0 + factor(t) | g)", data).fit(given={"sigma": 1}),
        np.abs(np.arange(5) - np.arange(5)[:, None]),
    )
    ones, Z = np.ones((40, 1)), np.eye(5)[data.t]
    grid = [
        gaussian_loglik(data.y, ones, marginal(data, Z, sd**2 * rho**lags, 1))[0]
        for sd in np.linspace(0, 1.6, 17)
        for rho in np.linspace(-1, 1, 11)
    ]
    assert fit.converged
    assert fit.loglik >= max(grid) - 1e-7
    assert fit.loglik == pytest.approx(gaussian_loglik(data.y, ones, marginal(data, Z, fit.cov["g"].values, 1))[0])


def test_structures_are_tested_against_those_that_contain_them():
    terms = {
        "intercept": "(1 | g)",
        **{name: f"{name}(0 + factor(t) | g)" for name in ["ar1", "homcs", "toeph", "csh", "us"]},
    }
    fits = {name: hb.MixedModel(f"y ~ x + {term}", panel()).fit() for name, term in terms.items()}

    def test(*names):
        return hb.compare({name: fits[name] for name in names}).iloc[1]

    for pair, df in [(("ar1", "toeph"), 5), (("homcs", "csh"), 3), (("ar1", "us"), 8)]:
        assert test(*pair).p == pytest.approx(stats.chi2.sf(test(*pair).chi2, df))
    assert test("intercept", "ar1").p == pytest.approx(stats.chi2.sf(test("intercept", "ar1").chi2, 1) / 2)
    assert np.isnan(test("ar1", "csh").p)


def laplace_loglik(data, beta, G, dispersion):
    """Of negative binomial counts with an effect for each time within g."""
    total, size, precision = 0.0, 1 / dispersion, np.linalg.inv(G)
    for _, rows in data.groupby("g"):
        Z, y, u = np.eye(len(G))[rows.place], rows["count"].to_numpy(), np.zeros(len(G))
        fixed = beta[0] + beta[1] * rows.x.to_numpy()
        for _ in range(12):
            mean = np.exp(fixed + Z @ u)
            curvature = Z.T * (size * mean * (y + size) / (mean + size) ** 2) @ Z + precision
            u = u + np.linalg.solve(curvature, Z.T @ (size * (y - mean) / (mean + size)) - precision @ u)
        total += np.sum(special.gammaln(y + size) - special.gammaln(size) - special.gammaln(y + 1))
        total += size * np.log(size / (size + mean)).sum() + y @ np.log(mean / (size + mean))
        total -= (u @ precision @ u + np.linalg.slogdet(G @ curvature)[1]) / 2
    return total


def test_a_count_model_takes_a_structure_and_a_held_dispersion():
    model = hb.MixedModel("count ~ x + ar1(0 + factor(t) | g)", panel(), family="negative_binomial")
    fit = model.fit(quadrature=1, given={"dispersion": 0.1})

    def loglik(x):
        return laplace_loglik(panel(), x[:2], x[2] ** 2 * correlations("ar1", x[3:], TIMES), 0.1)

    best = np.r_[fit.fixed, fit.components.sd_corr]
    covariance = np.linalg.inv(-hessian(loglik, best))
    gradient = np.array([loglik(best + step) - loglik(best - step) for step in 1e-5 * np.eye(4)]) / 2e-5
    assert fit.loglik == pytest.approx(loglik(best), abs=1e-6)
    assert gradient @ covariance @ gradient < 1e-6
    np.testing.assert_allclose(np.r_[fit.se, fit.components.sd_corr_se], np.sqrt(covariance.diagonal()), rtol=5e-3)
    assert (fit.family_parameters, fit.n_parameters) == ({"dispersion": 0.1}, 4)


ZERO_INFLATED = {"family": "negative_binomial", "zero_inflation": "~ 1", "dispersion": "~ x"}


@pytest.mark.parametrize(
    ("formula", "options", "names"),
    [
        ("y ~ x + (1 | g)", {"ar1": ("t", "g")}, ["phi", "sigma", "sd_g[Intercept]"]),
        ("y ~ x + (1 | g)", {"variance_by": "place"}, ["sigma[1]"]),
        ("cbind(y, count) ~ x + (1 | g)", {}, ["sigma[y]", "corr_residual[y, count]", "sd_g[count]"]),
        ("y ~ x + (0 + factor(t) | g)", {}, ["corr_g[factor(t)[1], factor(t)[3]]", "sd_g[factor(t)[2]]"]),
        ("y ~ x + toeph(0 + factor(t) | g)", {}, ["corr_g[factor(t)[0], factor(t)[2]]"]),
        ("count ~ x + (t | g)", {"family": "poisson"}, ["sd_g[t]"]),
        ("y ~ x + ar1(0 + factor(t) | g)", {"family": "laplace"}, ["sigma", "corr_g[factor(t)[0], factor(t)[1]]"]),
        ("count ~ x + (1 | g)", {"family": "student_t"}, ["sigma", "df", "sd_g[Intercept]"]),
        ("count ~ x", {"family": "nig"}, ["sigma", "shape"]),
        ("count ~ x + (1 | g)", {"effects": {"g": "laplace"}}, ["sigma", "sd_g[Intercept]"]),
        ("cbind(y, count) ~ x + (1 | g)", {}, ["beta[y:Intercept]", "beta[count:x]"]),
        ("count ~ x + (1 | g)", ZERO_INFLATED, ["beta[x]", "beta[zero_inflation~Intercept]", "beta[dispersion~x]"]),
        ("y ~ x + (1 | g) + (1 | place)", {"solver": "iterative"}, ["sd_g[Intercept]", "sigma"]),
    ],
)
def test_holding_a_parameter_at_its_estimate_changes_nothing_and_elsewhere_costs(formula, options, names, tmp_path):
    data = panel(m=40, copies=1 if "ar1" in options else 2)
    if options is ZERO_INFLATED:
        data = data.assign(count=data["count"] * (np.arange(len(data)) % 4 > 0))
    model, method = hb.MixedModel(formula, data, **options), "ml" if "beta" in names[0] else None
    free, tolerance = model.fit(method), 0.03 if "solver" in options else 1e-3
    estimates = free.confint(method="wald").estimate
    for name in names:
        fit = model.fit(method, given={name: estimates[name]})
        found = fit.confint(method="wald").estimate
        assert fit.n_parameters == free.n_parameters - 1
        np.testing.assert_allclose(found, estimates[found.index], atol=tolerance)
        np.testing.assert_allclose(fit.fixed, free.fixed, atol=tolerance)
        for rows in (None, data.head(4)):
            np.testing.assert_allclose(fit.predict(rows), free.predict(rows), atol=5 * tolerance)
        moved = model.fit(method, given={name: 0.8 * estimates[name]})
        assert moved.converged
        assert moved.loglik < free.loglik
        if not name.startswith("beta"):
            assert moved.confint(method="wald").estimate[name] == pytest.approx(0.8 * estimates[name])
    moved.save(tmp_path / "fit.hb")
    loaded = hb.load(tmp_path / "fit.hb")
    assert str(loaded) == str(moved)
    pd.testing.assert_frame_equal(loaded.components, moved.components, rtol=1e-5)


@pytest.mark.parametrize(
    "labels",
    [
        pd.to_datetime(["2020-01-31", "2020-02-29", "2020-04-30", "2020-05-31"]),
        pd.Categorical(["b", "a", "d", "e"], ["b", "a", "c", "d", "e"]),
        ["9", "10", "12", "13"],
    ],
)
def test_times_keep_their_order_and_their_gaps(labels):
    data = panel((0, 1, 3, 4))
    expected = hb.MixedModel("y ~ ar1(0 + factor(t) | g)", data).fit().loglik
    relabelled = data.assign(t=pd.Series(labels).take(data.place).array)
    assert hb.MixedModel("y ~ ar1(0 + factor(t) | g)", relabelled).fit().loglik == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize(
    ("term", "given", "message"),
    [
        ("cs(t | g)", None, r"csh\(t \| g\) .* homcs\(t \| g\)"),
        ("toep(0 + factor(t) | g)", None, "toeph.*homtoep"),
        ("ar1(factor(t) | g)", None, r"0 \+ factor"),
        ("ar1(0 + t | g)", None, r"0 \+ factor"),
        ("homcs(1 | g)", None, "one column"),
        ("ar1(0 + week | g)", None, "order of the alphabet"),
        ("x:ar1(0 + factor(t) | g)", None, "only be added"),
        ("ar1(0 + factor(t) | g)", {"sd_g": [1, 1, 2, 1]}, "share one"),
        ("ar1(0 + factor(t) | g)", {"corr_g": 0.5 + 0.5 * np.eye(4)}, "structure"),
        ("homcs(0 + factor(t) | g)", {"corr_g": -0.5}, "positive semi-definite"),
        ("(t | g)", {"sd_g": {"T": 1}}, "no entry 'T'"),
        ("(t | g)", {"sd_g": [1, 1], "sd_g[t]": 1}, "twice"),
        ("(t || g)", {"corr_g[Intercept, t]": 0.5}, "independent"),
    ],
)
def test_bad_terms_and_values_are_named(term, given, message):
    data = panel().assign(week="week" + (panel().place + 8).astype(str))
    with pytest.raises(ValueError, match=message):
        hb.MixedModel(f"y ~ x + {term}", data).fit(given=given)


@pytest.mark.parametrize(("response", "family"), [("y", "gaussian"), ("count", "poisson"), ("y", "student_t")])
@pytest.mark.parametrize(("given", "rest"), [({"x": 0.4}, "t"), ({"Intercept": 1, "x": 0.4}, "0 + t")])
def test_held_coefficients_are_an_offset(response, family, given, rest, tmp_path):
    data, known = panel(), f"offset({given.get('Intercept', 0)} + 0.4 * x)"
    model = hb.MixedModel(f"{response} ~ t + x + (1 | g)", data, family=family)
    model.fit(given={"beta": given}).save(tmp_path / "fit.hb")
    fit, expected = (
        hb.load(tmp_path / "fit.hb"),
        hb.MixedModel(f"{response} ~ {rest} + {known} + (1 | g)", data, family=family).fit(),
    )
    assert (fit.n_parameters, fit.dropped) == (expected.n_parameters, [])
    assert fit.loglik == pytest.approx(expected.loglik, abs=1e-6)
    assert fit.fixed.to_dict() == pytest.approx(expected.fixed.to_dict() | given, abs=1e-5)
    assert fit.se.to_dict() == pytest.approx(expected.se.to_dict() | dict.fromkeys(given, 0), abs=1e-5)
    new = data.head(5).assign(x=3.0)
    np.testing.assert_allclose(fit.predict(new), expected.predict(new), rtol=1e-5)
    pd.testing.assert_frame_equal(fit.tests(), expected.tests(), rtol=1e-3)
    means = [each.marginal_means("t", at={"x": 2}).table for each in (fit, expected)]
    pd.testing.assert_frame_equal(*means, rtol=1e-3)
    assert fit.contrast({"t": 1, "x": 2}).estimate.item() == pytest.approx(fit.fixed.t + 0.8)
    assert hb.compare({"held": fit, "free": model.fit()}).df.iloc[1] == len(given)


def test_with_everything_held_the_log_likelihood_is_the_density():
    data, given = panel(), {"beta": [3, 0.1, 0.4], "sigma": 0.8, "sd_g": [1, 0.3], "corr_g": -0.2}
    fit = hb.MixedModel(SLOPES, data).fit(given=given)
    Z = np.c_[np.ones(len(data)), data.t]
    V = marginal(data, Z, np.array([[1, -0.06], [-0.06, 0.09]]), 0.8)
    assert fit.n_parameters == 0
    assert fit.loglik == pytest.approx(stats.multivariate_normal(np.c_[Z, data.x] @ given["beta"], V).logpdf(data.y))
    assert fit.r2().marginal > 0.05
    assert "beta[x]" in str(fit)
