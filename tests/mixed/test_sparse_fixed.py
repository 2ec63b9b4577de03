"""Sparse fixed effects give what dense ones do, and what dense NumPy does."""

import pickle
import warnings
from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import hbcore as hb
from hbcore.formula import build_design, matrix
from hbcore.mixed.inference import tables

pytestmark = pytest.mark.filterwarnings("ignore:Dropped as collinear")


@cache
def table(n=700, seed=0):
    rng = np.random.default_rng(seed)
    f, h, g, s = (rng.integers(count, size=n) for count in (40, 18, 25, 90))
    x, z = rng.normal(size=(2, n))
    eta = 0.5 * x + np.sin(f) + np.cos(h) / 2 + rng.normal(size=25)[g] * (1 + 0.4 * z) + rng.normal(size=90)[s] / 2
    labels = {
        "f": f,
        "h": h,
        "g": g,
        "s": s,
        "a": rng.integers(3, size=n),
        "island": h % 9 + 9 * (f % 2),  # two sets of levels that never meet
        "pupils": 2 * f + (z > 0),  # nested in f
        "rare": np.where(np.arange(n) < 5, 50 + np.arange(n), f),  # five levels have one row
    }
    return pd.DataFrame(
        {name: [f"{name}{code:02}" for code in codes] for name, codes in labels.items()}
        | {"x": x, "z": z, "year": 2000 + 3 * z, "size": np.sqrt(f + 1), "w": rng.uniform(0.2, 3, n)}
        | {"y": 100 + eta + rng.normal(size=n), "count": rng.poisson(np.exp(0.6 + eta / 2))}
        | {"event": (rng.logistic(size=n) < eta / 2).astype(int)}
        | {"inflated": rng.poisson(np.exp(1.5 + eta / 2)) * (rng.logistic(size=n) > z - 1)}
    )


def by_route(sparse, formula, data=None, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(matrix, "SPARSE_WIDTH", 16 if sparse else 10**9)
        model = hb.MixedModel(formula, table() if data is None else data, **options)
    assert bool(model._form.fixed.flat) == sparse
    return model


def both(formula, data=None, fit=None, **options):
    return [by_route(sparse, formula, data, **options).fit(**fit or {}) for sparse in (True, False)]


def assert_alike(fits, function, rtol=2e-5):
    ours, theirs = map(function, fits)
    if isinstance(theirs, pd.DataFrame | pd.Series):
        assert ours.index.equals(theirs.index)
    np.testing.assert_allclose(np.asarray(ours, float), np.asarray(theirs, float), rtol=rtol, atol=rtol / 10)


FORMULAS = [
    "y ~ x + f",
    "y ~ x + f + (1 | g)",
    "y ~ 0 + f + x + (1 | s)",
    "y ~ f + h + poly(x, 2) + a + (1 + z | g) + (1 | s)",
    "y ~ C(f, contr.SAS) + C(a, contr.sum) + (z || g)",
    "y ~ f * a + (1 | g)",
    "y ~ f * x + (1 | g)",
    "y ~ f + f:poly(x, 2) + (1 | g)",
    "y ~ f + f:year + (1 | g)",
    "y ~ a + a:h + (1 | f:g)",
    "y ~ size + f + (1 | g)",
    "y ~ f + size + x + I(x + size) + (1 | g)",
    "y ~ f + island + (1 | g)",
    "y ~ f + pupils + (1 | g)",
    "y ~ pupils + f + (1 | g)",
    "y ~ rare * x + (1 | g)",
    "y ~ x + f:h + (1 | g)",
    "y ~ f * island + (1 | g)",
]


@pytest.mark.parametrize("formula", FORMULAS)
def test_the_sparse_matrix_is_the_dense_one(formula, monkeypatch):
    monkeypatch.setattr(matrix, "SPARSE_WIDTH", 16)
    ours, theirs = (build_design(formula, table(), sparse=sparse) for sparse in (True, False))
    np.testing.assert_array_equal(ours.X.toarray(), theirs.X)
    assert (ours.fixed_names, ours.fixed_terms) == (theirs.fixed_names, theirs.fixed_terms)


@pytest.mark.parametrize("formula", FORMULAS)
def test_fits_agree(formula):
    weighted = FORMULAS.index(formula) % 2
    fits = both(formula, weights="w" if weighted else None, fit={"method": "ml" if len(formula) % 3 == 0 else "reml"})
    assert fits[0].dropped == fits[1].dropped
    assert fits[0].n_parameters == fits[1].n_parameters
    assert fits[0].converged
    assert fits[0].loglik == pytest.approx(fits[1].loglik, abs=1e-6)
    assert_alike(fits, lambda fit: fit.tests())
    assert_alike(fits, lambda fit: fit.se)
    new = table(60, 1).assign(rare="rare03", pupils=table().pupils[:60])
    assert_alike(fits, lambda fit: fit.predict(new))
    if " * " in formula and fits[0].dropped:
        assert_alike(fits, lambda fit: fit.anova(type=2).F)
    elif not fits[0].dropped:
        assert_alike(fits, lambda fit: fit.anova(), 1e-3)


@pytest.mark.parametrize("method", ["reml", "ml"])
@pytest.mark.parametrize(("formula", "weights"), [("y ~ year + f + h", "w"), ("y ~ f + f:x + h", None)])
def test_least_squares_against_numpy(formula, weights, method):
    data = table().sort_values("h")  # which makes runs of rows
    fit = by_route(True, formula, data, weights=weights).fit(method)
    roots = np.sqrt(data.w.to_numpy()) if weights else np.ones(len(data))
    Q, R = np.linalg.qr(build_design(formula, data, sparse=False).X * roots[:, None])
    y, df = data.y.to_numpy() * roots, len(data) - len(R) * (method == "reml")
    variance = np.square(y - Q @ (Q.T @ y)).sum() / df
    determinants = np.log(roots).sum() - np.linalg.slogdet(R)[1] * (method == "reml")
    assert fit.loglik == pytest.approx(determinants - df * (1 + np.log(2 * np.pi * variance)) / 2, abs=1e-8)
    np.testing.assert_allclose(fit.fixed, np.linalg.solve(R, Q.T @ y), atol=1e-8)
    np.testing.assert_allclose(fit.se**2, variance * np.square(np.linalg.inv(R)).sum(axis=1), rtol=1e-9)
    np.testing.assert_allclose(fit.refit(2 * data.y).fixed, 2 * fit.fixed, atol=1e-8)  # the factor is still whole


@pytest.mark.parametrize("method", ["reml", "ml"])
def test_against_dense_numpy(method):
    data = table()
    fit = by_route(True, "y ~ x + f + h + (1 | g)").fit(method)
    X = np.c_[np.ones(len(data)), data.x, pd.get_dummies(data[["f", "h"]], drop_first=True)]
    Z = pd.get_dummies(data.g).to_numpy(float)

    def at(ratio):
        inverse = np.linalg.inv(np.eye(len(data)) + ratio * Z @ Z.T)
        information = X.T @ inverse @ X
        beta = np.linalg.solve(information, X.T @ inverse @ data.y)
        df, left = len(data) - X.shape[1] * (method == "reml"), data.y - X @ beta
        variance = left @ inverse @ left / df
        determinants = np.linalg.slogdet(information)[1] * (method == "reml") - np.linalg.slogdet(inverse)[1]
        return (
            -(determinants + df * (1 + np.log(2 * np.pi * variance))) / 2,
            beta,
            variance * np.linalg.inv(information),
        )

    ratio = fit.cov["g"].iloc[0, 0] / fit.sigma**2
    loglik, beta, covariance = at(ratio)
    assert fit.loglik == pytest.approx(loglik, abs=1e-7)
    assert max(at(ratio * 1.01)[0], at(ratio / 1.01)[0]) < loglik
    np.testing.assert_allclose(fit.fixed, beta, atol=1e-8)
    np.testing.assert_allclose(fit.vcov, covariance, atol=1e-9)


@pytest.mark.parametrize(
    "formula", ["y ~ x + f + h + (1 + z | g) + (1 | s)", "y ~ size + f * a + island + (1 | g)", "y ~ f + (1 | pupils)"]
)
@pytest.mark.parametrize("method", ["reml", pytest.param("ml", marks=pytest.mark.slow)])
def test_analyses_agree(formula, method):
    fits = both(formula, fit={"method": method})
    new = table(40, 2).assign(g=["new"] * 5 + list(table().g[:35]))
    for groups in (True, False):
        assert_alike(fits, lambda fit, groups=groups: fit.predict_interval(new, groups=groups), 1e-4)
    assert_alike(fits, lambda fit: fit.predict_interval(), 1e-4)
    assert_alike(fits, lambda fit: fit.marginal_means("f").table)
    assert_alike(fits, lambda fit: fit.marginal_means("f").pairs("none"), 1e-4)
    assert_alike(fits, lambda fit: fit.confint(method="wald"), 1e-4)
    weights = {"one": {"f[T.f03]": 1, "f[T.f05]": -1}, "two": {"f[T.f39]": 1}}
    assert_alike(fits, lambda fit: fit.contrast(weights))
    assert_alike(fits, lambda fit: fit.contrast(weights, joint=True))
    assert_alike(fits, lambda fit: fit.r2())
    assert_alike(fits, lambda fit: fit.residuals())
    assert_alike(fits, lambda fit: next(iter(fit.random_se.values())))
    assert_alike(fits, lambda fit: fit.refit(table()["count"]).tests())
    assert_alike(fits, lambda fit: fit.simulate(2, rng=1))
    assert repr(fits[0]) == repr(fits[1])


@pytest.mark.slow
def test_slower_methods_agree():
    fits = both("y ~ x + f + (1 | g)")
    assert_alike(fits, lambda fit: fit.tests("kenward_roger"))
    assert_alike(fits, lambda fit: fit.anova("kenward_roger"))
    assert_alike(fits, lambda fit: fit.confint(["beta[x]", "sd_g"]), 1e-4)
    assert_alike(fits, lambda fit: fit.confint("beta", method="bootstrap", replicates=40, rng=1), 1e-3)
    given = both("y ~ x + f + (1 | g)", fit={"given": {"sigma": 1.2, "sd_g": 0.7}})
    assert_alike(given, lambda fit: fit.tests())


@pytest.mark.parametrize("kind", [2, 3])
def test_a_large_joint_test_needs_no_matrix(kind, monkeypatch):
    fits = both("y ~ f * x + h + (1 | g)")
    monkeypatch.setattr(tables, "_MOST_ROWS", 35)
    assert_alike(fits, lambda fit: fit.anova(type=kind)[["num_df", "F"]])
    assert_alike(fits, lambda fit: fit.anova(type=kind).df, 0.02)


def test_comparisons_agree_across_the_routes():
    formulas = {"none": "y ~ x + (1 | g)", "f": "y ~ x + f + (1 | g)", "finer": "y ~ x + pupils + (1 | g)"}
    formulas["other"] = "y ~ x + f:a + (1 | g)"
    ours, theirs = (
        hb.compare({name: by_route(sparse and name != "none", formula).fit() for name, formula in formulas.items()})
        for sparse in (True, False)
    )
    pd.testing.assert_frame_equal(ours, theirs, rtol=1e-6)
    assert ours.p.notna().tolist() == [False, True, True, False]
    assert (
        hb.compare([by_route(s, f"y ~ f + {term}").fit() for s, term in [(True, "(1 | g)"), (False, "(z | g)")]]).method
        == "reml"
    ).all()


@pytest.mark.parametrize("terms", ["(1 | animal)", "(1 | animal) + (1 | dam)"])
def test_with_a_pedigree(terms):
    rng, count = np.random.default_rng(3), 400
    ids = np.arange(1, count + 1)
    sires, dams = (np.where(ids > 40, 2 * rng.integers(0, np.maximum(ids // 2 - 1, 1)) + k, 0) for k in (1, 2))
    animals = rng.integers(40, count, 700)
    data = table().assign(animal=ids[animals], dam=dams[animals])
    data["y"] += rng.normal(size=count)[animals] + rng.normal(size=count + 1)[dams[animals]]
    relations = {("animal", "dam") if "dam" in terms else "animal": hb.Pedigree(ids, sires, dams)}
    fits = both(f"y ~ x + f + {terms}", data, relations=relations)
    assert fits[0].loglik == pytest.approx(fits[1].loglik, abs=1e-6)
    assert_alike(fits, lambda fit: fit.tests(), 1e-4)
    assert_alike(fits, lambda fit: next(iter(fit.random_se.values())), 1e-4)
    assert_alike(fits, lambda fit: fit.predict_interval(data[:50]), 1e-4)


def test_a_random_term_within_the_fixed_ones_is_refused():
    for formula in ("y ~ f + (1 | f)", "y ~ pupils + (1 | f)", "y ~ f * x + (0 + x | f)"):
        with pytest.raises(ValueError, match="already give each level of f"):
            by_route(True, formula).fit()


def test_saving(tmp_path):
    fit = by_route(True, "y ~ size + f + (1 | g)").fit()
    fit.tests()
    fit.save(tmp_path / "fit.hb")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        copies = [hb.load(tmp_path / "fit.hb"), pickle.loads(pickle.dumps(fit))]
    for copy in copies:
        assert copy._form.fixed.flat
        assert_alike([copy, fit], lambda each: each.tests(), 1e-9)
        assert_alike([copy, fit], lambda each: each.predict_interval(table(30, 1)), 1e-9)


def test_sixty_thousand_levels():
    """With one factor, least squares is a regression of deviations from the levels' means."""
    rng, m = np.random.default_rng(4), 60_000
    f, x = np.tile(np.arange(m), 2), rng.normal(size=2 * m)
    y = x + rng.normal(size=m)[f] + rng.normal(size=2 * m)
    fit = hb.MixedModel("y ~ x + factor(f)", {"y": y, "x": x, "f": f}).fit()
    dx, dy = x[:m] - x[m:], y[:m] - y[m:]
    slope = dx @ dy / (dx @ dx)
    variance = np.square(dy - slope * dx).sum() / (m - 1)
    assert fit.tests().loc["x", ["estimate", "se", "df"]].tolist() == pytest.approx(
        [slope, (variance / (dx @ dx)) ** 0.5, m - 1], rel=1e-6
    )
    within = np.c_[np.ones(2 * m), x]
    between = np.square(y - within @ np.linalg.lstsq(within, y)[0]).sum() - variance * (m - 1) / 2
    assert fit.anova().F["factor(f)"] == pytest.approx(between / (m - 1) / (variance / 2), rel=1e-6)
    assert len(repr(fit).splitlines()) < 25
    assert "59,994 more" in repr(fit)


@pytest.mark.parametrize(
    ("formula", "family", "options"),
    [
        ("count ~ x + f + h", "poisson", {}),
        ("count ~ 0 + f + (1 | g)", "poisson", {"method": "laplace"}),
        ("count ~ size + x + f + (1 | g) + (1 | s)", "negative_binomial", {"method": "laplace"}),
        ("event ~ x + f + (1 | g)", "binomial", {}),
        ("event ~ x + h + (1 + z | g)", "binomial", {"method": "ep"}),
        ("count ~ x + h + (1 | f) + (1 | pupils)", "poisson", {"quadrature": 5}),
        ("count ~ x + f + (1 | f:a)", "poisson", {}),
        ("count ~ x + f + (1 | g)", "poisson", {"given": {"sd_g": 0.3}}),
    ],
)
def test_glmms_agree(formula, family, options, tmp_path):
    """The estimates are the same. The levels' errors rest on the working weights, as some dense ones do."""
    fits = both(formula, family=family, fit=options)
    assert fits[0].converged
    assert fits[0].method == fits[1].method
    assert fits[0].loglik == pytest.approx(fits[1].loglik, abs=1e-4)
    assert ((fits[0].fixed - fits[1].fixed).abs() < 2e-3 * fits[1].se).all()
    assert_alike(fits, lambda fit: fit.se, 0.02)
    assert_alike(fits, lambda fit: fit.tests().se, 0.03)
    assert_alike(fits, lambda fit: fit.tests().df.clip(upper=100), 0.15)
    assert_alike(fits, lambda fit: fit.anova().F, 0.03)
    assert_alike(
        fits,
        lambda fit: np.ptp(
            fit.predict_interval(table(12, 1).assign(pupils="new"), scale="link")[["lower", "upper"]], axis=1
        ),
        0.05,
    )
    assert_alike(fits, lambda fit: fit.components, 0.01)
    assert_alike(
        fits, lambda fit: np.concatenate([[], *(each.to_numpy().ravel() for each in fit.random_se.values())]), 0.01
    )
    fits[0].save(tmp_path / "fit.hb")
    assert_alike([hb.load(tmp_path / "fit.hb"), fits[0]], lambda fit: fit.se, 1e-4)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("inflated ~ x + f + (1 | g)", {"family": "poisson", "zero_inflation": "~ z"}),
        ("inflated ~ x + h + (1 | g) + (1 | s)", {"family": "truncated_poisson", "zero_inflation": "~ z + (1 | g)"}),
        ("y ~ size + x + f + (1 | g)", {"dispersion": "~ z + (1 | g)"}),
        ("y ~ x + f + (1 | g)", {"family": "gamma", "link": "inverse"}),
    ],
)
def test_further_predictors_and_links_with_units_agree(formula, options, tmp_path):
    fits = both(formula, **options)
    assert fits[0].converged
    assert fits[0].loglik == pytest.approx(fits[1].loglik, abs=1e-4)
    assert (fits[0].tests().estimate - fits[1].tests().estimate).div(fits[1].tests().se).abs().max() < 2e-3
    assert_alike(fits, lambda fit: fit.tests().se, 0.04)
    assert_alike(fits, lambda fit: fit.anova().F, 0.08)
    assert_alike(fits, lambda fit: fit.marginal_means("f" if "f" in formula.split() else "h").table.se, 0.03)
    for rows in (True, False):
        fits[0].save(tmp_path / "fit.hb", rows=rows)
        assert_alike([hb.load(tmp_path / "fit.hb"), fits[1]], lambda fit: fit.predict(table(12, 1)), 1e-3)


def with_choices(n=2500):
    generator, data = np.random.default_rng(6), table(n)
    odds = np.c_[0 * data.x, data.y - 100, np.cos(data["size"] * 3) - data.x] / 3
    return data.assign(choice=np.take(list("abc"), (odds + generator.gumbel(size=(n, 3))).argmax(axis=1)))


@pytest.mark.parametrize(
    "formula", [pytest.param("choice ~ x + h + (1 | g)", marks=pytest.mark.slow), "choice ~ h * x"]
)
def test_categories_agree(formula, tmp_path):
    fits = both(formula, with_choices(), family="categorical")
    assert fits[0].converged
    assert fits[0].loglik == pytest.approx(fits[1].loglik, abs=1e-4)
    assert ((fits[0].fixed - fits[1].fixed).abs() < 2e-3 * fits[1].se).all()
    assert_alike(fits, lambda fit: fit.tests().se, 0.03)
    for kind in (2, 3):
        assert_alike(fits, lambda fit, kind=kind: fit.anova(type=kind).F, 0.03)
    for rows in (True, False):
        fits[0].save(tmp_path / "fit.hb", rows=rows)
        assert_alike([hb.load(tmp_path / "fit.hb"), fits[1]], lambda fit: fit.predict(table(12, 1)), 1e-3)


@pytest.mark.parametrize("absent", ["a", "c"])
def test_a_level_without_a_category_is_separation(absent):
    data = with_choices().query("h != 'h05' or choice != @absent")
    with pytest.warns(hb.ConvergenceWarning, match=rf"separation: {absent}:h\[T.h05\]"):
        by_route(True, "choice ~ x + h", data, family="categorical").fit()


@pytest.mark.slow
def test_zero_inflation_with_a_hundred_thousand_levels():
    """The likelihood and its slopes are written out here."""
    rng, m = np.random.default_rng(5), 100_000
    f, x = np.tile(np.arange(m), 6), rng.normal(size=6 * m)
    y = rng.poisson(np.exp(2.5 + 0.3 * x + rng.normal(size=m)[f] / 4)) * (rng.uniform(size=6 * m) > 0.1)
    y[:m] += y.reshape(6, m).sum(axis=0) == 0
    model = hb.MixedModel("y ~ x + factor(f)", {"y": y, "x": x, "f": f}, family="poisson", zero_inflation="~ 1")
    fit = model.fit("ml")
    (intercept, slope, *levels), share = fit.fixed, special.expit(fit.tests().estimate.iloc[-1])
    mean = np.exp(intercept + slope * x + np.r_[0, levels][f])
    counted = (1 - share) * stats.poisson.pmf(y, mean)
    masses = counted + share * (y == 0)
    scores = counted / masses * (y - mean)
    assert fit.converged
    assert fit.loglik == pytest.approx(np.log(masses).sum(), abs=1e-3)
    assert np.abs(np.r_[np.bincount(f, scores), scores @ x / 100]).max() < 0.01
    assert np.mean(counted / masses) == pytest.approx(1 - share, abs=1e-6)


@pytest.mark.parametrize("method", ["quadrature", "ep"])
def test_heavy_tailed_effects_in_a_glmm(method):
    fits = both("count ~ x + f + (1 | s)", family="poisson", effects={"s": "student_t"}, fit={"method": method})
    assert fits[0].loglik == pytest.approx(fits[1].loglik, abs=1e-3)
    assert ((fits[0].fixed - fits[1].fixed).abs() < 0.01 * fits[1].se).all()
    assert_alike(fits, lambda fit: fit.tests().se, 0.03)


def test_a_glmm_is_profiled_in_all_but_its_levels():
    fits = both("count ~ x + h + (1 | g)", family="poisson")
    assert_alike(fits, lambda fit: fit.confint(["beta[x]", "sd_g"]), 1e-3)
    assert fits[0].confint("beta[h[T.h03]]").upper.item() == fits[0].tests().upper["h[T.h03]"]


@pytest.mark.parametrize("level", ["f00", "f07"])
@pytest.mark.parametrize("terms", ["", "+ (1 | g)"])
def test_a_level_with_no_events_is_separation(level, terms):
    data = table().assign(count=table()["count"].where(table().f != level, 0))
    fits, messages = [], []
    for sparse in (True, False):
        with pytest.warns(hb.ConvergenceWarning, match="separation") as caught:
            fits.append(by_route(sparse, f"count ~ x + f {terms}", data, family="poisson").fit())
        messages.append(str(caught[0].message))
    assert messages[0] == messages[1]
    assert fits[0].loglik == pytest.approx(fits[1].loglik, abs=1e-3)
    assert_alike(fits, lambda fit: [fit.fixed["x"], fit.se["x"]], 1e-3)


@pytest.mark.parametrize(
    "options",
    [{"family": "student_t"}, {"family": "nig"}, {"effects": {"s": "student_t"}}, {"known_se": "w"}],
    ids=str,
)
def test_other_errors_agree(options):
    data = table().assign(y=table().y + np.random.default_rng(1).standard_t(3, 700))
    fits = both("y ~ x + f + (1 | s)", data, **options)
    assert fits[0].converged
    assert fits[0].loglik == pytest.approx(fits[1].loglik, abs=1e-4)
    assert ((fits[0].fixed - fits[1].fixed).abs() < 5e-3 * fits[1].se).all()
    assert_alike(fits, lambda fit: fit.tests().se, 0.05)
    assert_alike(fits, lambda fit: fit.anova().F, 0.05)
    assert_alike(fits, lambda fit: fit.components, 0.05)
    assert_alike(fits, lambda fit: fit.predict_interval(data[:12], rng=1), 0.05)


@pytest.mark.parametrize(
    ("formula", "family", "method"),
    [
        pytest.param("y ~ size + x + f * a + (1 + z | g) + (1 | s)", "gaussian", "reml", marks=pytest.mark.slow),
        ("y ~ x + f + h + (1 | g) + (1 | s)", "gaussian", "ml"),
        ("count ~ x + f + (1 | g) + (1 | s)", "poisson", "laplace"),
    ],
)
def test_iteration_agrees_with_the_factor(formula, family, method):
    fits = [by_route(True, formula, family=family, solver=each).fit(method) for each in ("iterative", "direct")]
    assert fits[0].solver == "iterative"
    assert fits[0].loglik == pytest.approx(fits[1].loglik, abs=0.02 + 4 * fits[0].numerical_error["loglik"])
    assert ((fits[0].fixed - fits[1].fixed).abs() < 0.03 * fits[1].se).all()
    assert_alike(fits, lambda fit: fit.tests().se, 0.07)
    assert_alike(fits, lambda fit: fit.tests().df.clip(upper=100), 0.3)
    assert_alike(fits, lambda fit: fit.random_se["g"], 0.07)


def test_blup_by_iteration_is_exact():
    given = {"sigma": 1.2, "sd_g": 0.7}
    fits = [
        by_route(sparse, "y ~ x + f + h + (1 | g)", solver=solver).fit(given=given)
        for sparse, solver in [(True, "iterative"), (False, "direct")]
    ]
    assert_alike(fits, lambda fit: fit.fixed, 1e-7)
    assert_alike(fits, lambda fit: fit.random["g"], 1e-6)
    assert_alike(fits, lambda fit: fit.marginal_means("f").table, 1e-6)


@pytest.mark.parametrize(
    ("formula", "options", "method"),
    [
        ("cbind(y, other) ~ x + f + (1 | g)", {}, "reml"),
        ("cbind(y, other) ~ size + rare + h + (1 | g)", {"weights": "w"}, "ml"),
        ("cbind(y, other) ~ x + f + (1 | g) + (1 | s)", {"solver": "iterative"}, "reml"),
        ("y ~ x + f + (1 | g)", {"variance_by": "a"}, "ml"),
        ("y ~ x + f + h + (1 | g)", {"ar1": ("time", "g")}, "reml"),
    ],
)
def test_traits_and_residual_structures_agree(formula, options, method, tmp_path):
    data = table().assign(
        time=table().groupby("g").cumcount(), other=(table().y + 2 * table()["count"]).where(np.arange(700) % 4 > 0)
    )
    fits = both(formula, data, {"method": method}, **options)
    within = 0.08 if "solver" in options else 2e-4
    assert fits[0].dropped == fits[1].dropped
    assert fits[0].loglik == pytest.approx(fits[1].loglik, abs=within + 4 * fits[0].numerical_error["loglik"])
    assert ((fits[0].fixed - fits[1].fixed).abs() < within * fits[1].se).all()
    assert_alike(fits, lambda fit: fit.se, within)
    if "solver" not in options:
        assert_alike(fits, lambda fit: fit.tests().df, 1e-3)
        assert_alike(fits, lambda fit: fit.confint(method="wald"), 1e-3)
        assert_alike(fits, lambda fit: fit.predict(data[:30]), within)
        assert_alike(fits, lambda fit: fit.predict_interval(data[:30]), within)
        fits[0].save(tmp_path / "fit.hb")
        assert repr(hb.load(tmp_path / "fit.hb")) == repr(fits[1])


@pytest.mark.parametrize(
    "held", [{"x": 0.3}, {"f[T.f03]": 1, "Intercept": 99}, {f"f[T.f{j:02}]": 0.1 for j in range(1, 40)}]
)
def test_held_coefficients(held):
    fits = both("y ~ x + f + (1 | g)", fit={"given": {"beta": held}})
    assert_alike(fits, lambda fit: fit.tests())
    assert_alike(fits, lambda fit: fit.predict_interval(table(30, 1)), 1e-4)
    assert_alike(fits, lambda fit: fit.predict_interval(), 1e-4)
