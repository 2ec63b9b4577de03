"""Intervals, simulation and checks with several traits, variances by group and AR(1) errors, against dense algebra."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, stats

import hbcore as hb
from tests.mixed.residual_cases import CASES, TRAITS


def by_trait(values):
    """Rows and then traits, stacked trait after trait."""
    return np.asarray(values).T.ravel()


def prepared(name):
    case = CASES[name]
    table = case.simulate()
    fit = case.model(table).fit()
    parameters = case.unpack(table, fit.components.var_cov)
    stated = {"weights": "w"} if "weights" in case.options else {}
    return case, table, fit, case.dense(table, *parameters), case.parts(table, *parameters)[1], stated


@pytest.mark.parametrize("name", CASES)
def test_a_fit_matches_dense_algebra(name):
    case, table, fit, dense, R, stated = prepared(name)
    K = sum((Z @ G @ Z.T for Z, G in dense.terms), np.zeros_like(R))
    gain = np.linalg.solve(dense.V, K[dense.seen]).T
    left = dense.all_X - gain @ dense.X
    errors = (K - gain @ K[dense.seen] + left @ dense.vcov @ left.T).diagonal()
    found = fit.predict_interval()
    assert_allclose(found.estimate, fit.predict())
    assert_allclose(by_trait(found.se) ** 2, errors, rtol=1e-4)
    assert (found.upper - found.estimate > 1.96 * found.se).all(axis=None)
    new = fit.predict_interval(table, kind="observation", **stated)
    assert_allclose(by_trait(new.se) ** 2, errors + R.diagonal(), rtol=1e-4)
    if "relations" not in case.options:
        want = (dense.all_X @ dense.vcov @ dense.all_X.T + K).diagonal()
        assert_allclose(by_trait(fit.predict_interval(groups="new").se) ** 2, want, rtol=1e-4)

    raw = by_trait(table[TRAITS[: case.t]]) - dense.fitted()
    assert_allclose(by_trait(fit.residuals("pearson")), raw / np.sqrt(R.diagonal()), atol=1e-4)
    squares = raw[dense.seen] @ np.linalg.solve(R[np.ix_(dense.seen, dense.seen)], raw[dense.seen])
    assert np.nansum(fit.residuals("deviance") ** 2) == pytest.approx(squares, rel=1e-4)

    n, root = 3000, np.linalg.cholesky(K + R)
    for options in {}, {"data": table, **stated}:
        draws = fit.simulate(n, rng=1, **options).T.reshape(len(R), n)
        white = linalg.solve_triangular(root, draws - (dense.all_X @ dense.beta)[:, None], lower=True)
        assert np.abs(white @ white.T / n - np.eye(len(R))).max() < 7 / np.sqrt(n)
        assert white.var() == pytest.approx(1, abs=0.01)


@pytest.mark.filterwarnings("ignore::hbcore.ConvergenceWarning")
@pytest.mark.parametrize("name", ["two traits by group", "negative ar1", "continuous ar1 by group", "two traits, ar1"])
def test_a_posterior_gives_each_row_its_density_given_the_others(name):
    case = CASES[name]
    table = case.simulate()
    post, t, n = case.model(table).sample(150, chains=2, rng=1), case.t, len(table)
    at, y, eta = (1, 7), by_trait(table[TRAITS[:t]]), post.overall_effects()
    sds = post["sigma"][at].reshape(-1, t, 1)
    residuals = sds * sds.mT * (post["corr_residual"][at] if t > 1 else 1)
    R = case.parts(table, [np.eye(1)] * len(case.terms), residuals, post["phi"][at] if "phi" in post else 0)[1]

    def joint(kept):
        return stats.multivariate_normal(by_trait(eta[at])[kept], R[np.ix_(kept, kept)]).logpdf(y[kept])

    want = [joint(~np.isnan(y)) - joint(~np.isnan(y) & (np.arange(t * n) % n != row)) for row in range(8)]
    assert_allclose(post.log_likelihood()[at][:8], want)
    assert_allclose(post.predict_interval().se, eta.std(axis=(0, 1)))
    new = post.predict_interval(kind="observation", rng=1)
    assert_allclose(by_trait(new.se).mean(), np.sqrt(by_trait(eta.var(axis=(0, 1))) + R.diagonal()).mean(), rtol=0.2)
    assert post.predictive_check({"sd": np.std}, n=200, rng=1).p.between(0.02, 0.98).all()
    assert_array_equal(np.isnan(by_trait(post.residuals("deviance"))), np.isnan(y))


@pytest.mark.filterwarnings("ignore:Estimated shape parameter")
def test_traits_reach_arviz():
    case = CASES["two traits, crossed"]
    table = case.simulate()
    full, plain = case.model(table).sample(400, rng=1), hb.MixedModel("cbind(p, q) ~ x", table).sample(400, rng=1)
    assert_array_equal(full.to_arviz(log_likelihood=True).observed_data["cbind(p, q)"].sel(trait="q"), table.q)
    assert list(hb.compare(plain=plain, full=full).index) == ["full", "plain"]
    assert full.predictive_check(n=5).observed["q", "mean"] == pytest.approx(table.q.mean())


def test_an_unseen_level_has_effects_for_all_its_traits():
    case = CASES["two traits, slopes"]
    fit = case.model(case.simulate()).fit()
    draws = fit.simulate(20000, {"x": [2.0], "subject": [99]}, groups=True, rng=1)[:, 0]
    Z = np.kron(np.eye(2), [1, 2])
    assert_allclose(np.cov(draws.T), Z @ fit.cov["subject"].to_numpy() @ Z.T + fit.residual_cov, rtol=0.04, atol=0.2)


def test_traits_that_no_row_shares_are_simulated():
    table = CASES["two traits, ar1"].simulate()
    table = table.assign(p=table.p.where(table.sex == 0), q=table.q.where(table.sex == 1))
    fit = hb.MixedModel("cbind(p, q) ~ x + (1 | rater)", table).fit()
    assert_allclose(fit.simulate(3000, groups=True, rng=1).std(axis=0).mean(axis=0), fit.sigma, rtol=0.01)
    assert fit.predict_interval(kind="observation").notna().all(axis=None)


def test_new_rows_need_their_labels():
    table = CASES["negative ar1"].simulate()
    fit = hb.MixedModel("p ~ x", table, variance_by=table.sex.to_numpy(), ar1=("day", "subject")).fit()
    new = pd.DataFrame({"x": [0, 0, np.nan], "day": [1, 2, np.nan], "subject": 5})
    draws = fit.simulate(20000, new, variance_by=[1, 0, 0], rng=1)
    assert_allclose(draws[:, :2].std(axis=0), fit.sigma.iloc[::-1], rtol=0.03)
    assert np.corrcoef(draws[:, :2].T)[0, 1] == pytest.approx(fit.phi, abs=0.02)
    assert np.isnan(draws[:, 2]).all()
    assert fit.predict_interval(new[["x"]], kind="observation", variance_by=[1, 0, 0]).se[0] > fit.sigma.iloc[1]
    for options, message in [
        ({}, "give variance_by="),
        ({"variance_by": [1, 7, 0]}, "has 7, for which"),
        ({"variance_by": [1, 0]}, "2 values"),
        ({"variance_by": [1, 0, 0], "ar1": ([1, np.nan, 2], "subject")}, "missing in row 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit.simulate(1, new, **options)
