"""Fits with heavy-tailed structured errors, or Mendelian sampling terms, against integration on a grid."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import hbcore as hb
from tests.mixed.test_sparse_fixed import by_route
from tests.mixed.test_tailed_effects import assert_maximum

pytestmark = pytest.mark.filterwarnings("error")
GRID = np.linspace(-6, 6, 121)
LOG_MASSES = stats.norm.logpdf(GRID) + np.log(GRID[1] - GRID[0])


def log_t(squares, df, k=1):
    peak = special.gammaln((df + k) / 2) - special.gammaln(df / 2) - k / 2 * np.log(np.pi * df)
    return peak - (df + k) / 2 * np.log1p(squares / df)


def log_density(z, own):
    """Of Student's t or of the NIG distribution, with mean zero and unit scale."""
    if len(own) == 1:
        return log_t(z**2, *own)
    shape, skew = own
    alpha, radius = np.sqrt(shape + skew**2), np.sqrt(shape + (z + skew) ** 2)
    kernel = np.log(alpha * special.k1e(alpha * radius) / radius) - alpha * radius
    return kernel + np.log(shape) / 2 - np.log(np.pi) + shape + skew * (z + skew)


def draws(name, shape, generator):
    w = generator.wald(1, 1.5, shape) if name == "nig" else 1 / generator.gamma(2, 0.5, shape)
    return (name == "nig") * 0.8 * (w - 1) + np.sqrt(w) * generator.normal(size=shape)


def panel(name, m=60, k=6):
    generator, n = np.random.default_rng(1), m * k
    errors, x = draws(name, (m, k), generator), generator.normal(size=n)
    for j in range(1, k):
        errors[:, j] = 0.5 * errors[:, j - 1] + 0.75**0.5 * errors[:, j]
    table = pd.DataFrame({"g": np.arange(n) // k, "time": np.arange(n) % k, "half": np.arange(n) % 2, "x": x})
    table["w"] = generator.uniform(0.5, 2, n)
    return table.assign(y=x / 2 + generator.normal(size=m)[table.g] + errors.ravel() * (1 + table.half) / table.w**0.5)


def hessian_of(function, values):
    steps = np.diag(2e-3 * np.maximum(np.abs(values), 0.3))
    corners = [(1, 1, 1), (1, -1, -1), (-1, 1, -1), (-1, -1, 1)]
    return np.array(
        [
            [sum(s * function(values + i * a + j * b) for i, j, s in corners) / (4 * a.sum() * b.sum()) for a in steps]
            for b in steps
        ]
    )


@pytest.mark.parametrize("terms", ["+ (1 | g)", ""])
@pytest.mark.parametrize("family", ["student_t", "nig"])
def test_innovations_with_scales_by_group(family, terms):
    table, k = panel(family), 6
    options = {"family": family, "variance_by": "half", "ar1": ("time", "g"), "weights": "w"}
    fit = hb.MixedModel(f"y ~ x {terms}", table, **options).fit()
    grid, masses = (GRID[::3], LOG_MASSES[::3] + np.log(3)) if terms else (np.zeros(1), 0)

    def exact(values):
        intercept, slope, low, high, phi, *own = values
        sd = own.pop() if terms else 0
        scales = (np.where(table.half, high, low) / table.w.to_numpy() ** 0.5).reshape(-1, k, 1)
        z = ((table.y - intercept - slope * table.x).to_numpy().reshape(-1, k, 1) - sd * grid) / scales
        z[:, 1:] = (z[:, 1:] - phi * z[:, :-1]) / np.sqrt(1 - phi**2)
        by_level = (log_density(z, own) - np.log(scales)).sum(axis=1) - (k - 1) / 2 * np.log(1 - phi**2)
        return special.logsumexp(by_level + masses, axis=1).sum()

    sds = [fit.cov["g"].iloc[0, 0] ** 0.5] if terms else []
    values = np.r_[fit.fixed, fit.sigma, fit.phi, list(fit.family_parameters.values()), sds]
    assert fit.converged
    assert_maximum(exact, values, fit.loglik, 0.15 if terms else 5e-6 * len(table))  # the rule over each w
    assert fit.n_parameters == len(values)
    if not terms:
        errors = np.sqrt(np.linalg.inv(-hessian_of(exact, values)).diagonal())
        np.testing.assert_allclose(fit.se, errors[:2], rtol=0.1)
        np.testing.assert_allclose(list(fit.family_se.values()), errors[5:], rtol=0.02)


@pytest.mark.slow
def test_multivariate_t_errors_with_missing_traits():
    generator, m, k = np.random.default_rng(2), 40, 5
    errors = generator.normal(size=(m, k, 2)) @ [[1, 0.5], [0, 2]] / np.sqrt(generator.gamma(2, 0.5, (m, k, 1)))
    y = errors + generator.normal(size=(m, 1, 2)) @ [[1, 0.3], [0, 1.5]]
    y[::2, 0, 0] = y[::3, 1, 1] = np.nan
    table = {"a": y[..., 0].ravel(), "b": y[..., 1].ravel(), "g": np.arange(m).repeat(k)}
    fit = hb.MixedModel("cbind(a, b) ~ (1 | g)", table, family="student_t").fit()
    nodes, lower = np.stack(np.meshgrid(GRID[::3], GRID[::3]), axis=-1).reshape(-1, 2), np.tril_indices(2)
    masses = np.add.outer(LOG_MASSES[::3], LOG_MASSES[::3]).ravel() + np.log(9)

    def exact(values):
        G, R = np.zeros((2, 2, 2))
        G[lower], R[lower], df = values[2:5], values[5:8], values[8]
        e, sds = y[:, :, None] - values[:2] - nodes @ G.T, np.linalg.norm(R, axis=1)
        both = log_t(np.square(e @ np.linalg.inv(R).T).sum(axis=-1), df, 2) - np.log(abs(R.diagonal().prod()))
        alone = np.nansum(log_t((e / sds) ** 2, df) - np.log(sds), axis=-1)
        return special.logsumexp(np.where(np.isnan(both), alone, both).sum(axis=1) + masses, axis=1).sum()

    roots = [np.linalg.cholesky(each)[lower] for each in (fit.cov["g"], fit.residual_cov)]
    assert fit.converged
    assert_maximum(exact, np.r_[fit.fixed, *roots, fit.family_parameters["df"]], fit.loglik, 0.3)


def test_one_group_gives_the_fit_without_a_structure():
    """That one has a scheme of its own. Tied values and a gross outlier are where they could part."""
    table = panel("student_t").assign(one=0)
    table.loc[::4, "y"], table.loc[1, "y"] = 0.0, 1e6
    plain, grouped = (
        hb.MixedModel("y ~ x + (1 | g)", table, family="student_t", **own).fit() for own in ({}, {"variance_by": "one"})
    )
    assert grouped.converged
    assert grouped.loglik == pytest.approx(plain.loglik, abs=0.5)
    np.testing.assert_allclose(grouped.fixed, plain.fixed, atol=0.01)
    np.testing.assert_allclose(grouped.se, plain.se, rtol=0.15)
    assert grouped.family_parameters == pytest.approx(plain.family_parameters, rel=0.03)


def families(name, sires=25, sons=4, records=5):
    """The dams are unknown, so given a sire's value his sons are independent. Only they have records."""
    generator, n = np.random.default_rng(3), sires * sons
    values = draws(name, (sires, 1), generator) / 2 + 0.75**0.5 * draws(name, (sires, sons), generator)
    parents = [None] * sires + (np.arange(n) // sons + 1).tolist()
    pedigree = hb.Pedigree(np.arange(sires + n) + 1, parents, [None] * (sires + n))
    table = pd.DataFrame({"animal": sires + 1 + np.arange(n).repeat(records), "eta": values.ravel().repeat(records)})
    table["y"], table["count"] = generator.normal(table.eta), generator.poisson(np.exp(1.5 + table.eta / 3))
    return table.assign(f=generator.integers(20, size=len(table)), other=generator.normal(table.eta / 2)), pedigree


@pytest.mark.parametrize(
    ("response", "family", "tail"),
    [("y", "gaussian", "student_t"), ("y", "gaussian", "nig"), ("count", "poisson", "student_t")],
)
def test_mendelian_sampling_terms(response, family, tail):
    table, pedigree = families(tail)
    options = {"family": family, "relations": {"animal": pedigree}, "effects": {"animal": tail}}
    fit = hb.MixedModel(f"{response} ~ (1 | animal)", table, **options).fit()
    y, grid = table[response].to_numpy().reshape(25, 4, 5, 1), np.linspace(-30, 30, 401)

    def exact(values):
        intercept, scale, *own = values
        eta, step = intercept + scale * grid / 2, grid[1] - grid[0]
        rows = stats.poisson.logpmf(y, np.exp(eta)) if family == "poisson" else stats.norm.logpdf(y, eta, own.pop())
        sons = np.exp(log_density(np.subtract.outer(grid, grid) / 3**0.5, own)) * step / 3**0.5
        given_sires = np.log(np.exp(rows.sum(axis=2)) @ sons).sum(axis=1)
        return special.logsumexp(given_sires + log_density(grid, own), b=step, axis=1).sum()

    values = np.r_[fit.fixed, fit.cov["animal"].iloc[0, 0] ** 0.5, list(fit.family_parameters.values())]
    assert fit.converged
    assert_maximum(exact, np.r_[values, [fit.sigma] if family == "gaussian" else []], fit.loglik, 0.2)


def test_the_search_leaves_a_saddle_between_the_two_tails():
    """With one record an animal the data hardly say which is heavy."""
    rng, ids = np.random.default_rng(2), np.arange(300)
    first = ids // 60 * 60 - 60  # of the generation before
    sires, dams = (np.where(first < 0, -1, first + 2 * rng.integers(k, size=300) + sex) for k, sex in ((3, 0), (30, 1)))
    u, terms, x = np.zeros(301), rng.standard_t(4, 300), rng.normal(size=300)
    for i in ids:
        u[i] = (u[sires[i]] + u[dams[i]]) / 2 + terms[i] * (1 if first[i] < 0 else 0.5**0.5)
    table = {"animal": ids + 1, "x": x, "y": x + u[:300] + rng.normal(size=300)}
    options = {"relations": {"animal": hb.Pedigree(ids + 1, sires + 1, dams + 1)}, "effects": {"animal": "student_t"}}
    assert hb.MixedModel("y ~ x + (1 | animal)", table, family="student_t", **options).fit().converged


def test_founders_are_unrelated_levels():
    table, _ = families("student_t")
    ids = table.animal.unique()
    founders = {"animal": hb.Pedigree(ids, [None] * len(ids), [None] * len(ids))}
    related, unrelated = (
        hb.MixedModel(
            "cbind(y, other) ~ (1 | animal) + (1 | f)", table, effects={"animal": "student_t"}, relations=own
        ).fit()
        for own in (founders, None)
    )
    assert related.loglik == pytest.approx(unrelated.loglik, abs=1e-3)
    np.testing.assert_allclose(related.cov["animal"], unrelated.cov["animal"], rtol=1e-3)


def test_both_tails_with_a_sparse_X_and_their_analyses(tmp_path):
    table, pedigree = families("student_t")
    table["y"] += draws("student_t", len(table), np.random.default_rng(4))
    options = {"family": "student_t", "relations": {"animal": pedigree}, "effects": {"animal": "student_t"}}
    fit, dense = (by_route(sparse, "y ~ factor(f) + (1 | animal)", table, **options).fit() for sparse in (True, False))
    assert fit.loglik == pytest.approx(dense.loglik, abs=1e-4)
    np.testing.assert_allclose(fit.tests(), dense.tests(), rtol=0.01, atol=1e-3)
    np.testing.assert_allclose(fit.random_se["animal"], dense.random_se["animal"], rtol=1e-3)
    assert fit.row_weights.argmin() == np.abs(fit.residuals()).argmax()
    assert stats.kstest(fit.residuals("quantile", rng=1), "norm").pvalue > 1e-3
    assert fit.refit(table.y + 1).fixed.iloc[0] == pytest.approx(fit.fixed.iloc[0] + 1, abs=1e-3)
    fit.save(tmp_path / "fit.hb")
    assert repr(hb.load(tmp_path / "fit.hb")) == repr(fit)
