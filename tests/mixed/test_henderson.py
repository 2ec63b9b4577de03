import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, sparse

import hbcore as hb


def covariance(generator, size, rank=None):
    half = generator.normal(size=(size, rank or 2 * size))
    return half @ half.T / half.shape[1]


def problem(seed, n=60, p=3, q=12):
    generator = np.random.default_rng(seed)
    X = np.c_[np.ones(n), generator.normal(size=(n, p - 1))]
    Z = np.eye(q)[generator.integers(q, size=n)] + np.eye(q)[generator.integers(q, size=n)] * X[:, 1:2]
    return generator, generator.normal(size=n), X, Z


def assert_matches_marginal_form(solution, y, X, Z, G, R):
    """Generalised least squares on V = Z G Z' + R, and u = G Z' inv(V) (y - X beta)."""
    inverse = np.linalg.inv(Z @ G @ Z.T + R)
    vcov = np.linalg.inv(X.T @ inverse @ X)
    beta = vcov @ X.T @ inverse @ y
    P = inverse - inverse @ X @ vcov @ X.T @ inverse
    assert_allclose(solution.beta, beta, atol=1e-9)
    assert_allclose(solution.u, G @ Z.T @ inverse @ (y - X @ beta), atol=1e-9)
    assert_allclose(solution.beta_covariance, vcov, atol=1e-9)
    assert_allclose(solution.beta_variance, np.diag(vcov), atol=1e-9)
    assert_allclose(solution.u_variance, np.diag(G - G @ Z.T @ P @ Z @ G), atol=1e-9)


@pytest.mark.parametrize("form", [np.asarray, sparse.csc_matrix, sparse.coo_array])
@pytest.mark.parametrize("inverses", [False, True])
def test_the_equations_agree_with_generalised_least_squares(form, inverses):
    generator, y, X, Z = problem(0)
    G, R = covariance(generator, 12), covariance(generator, 60)
    given = {"G_inv": np.linalg.inv(G), "R_inv": np.linalg.inv(R)} if inverses else {"G": G, "R": R}
    solution = hb.henderson(y, form(X), form(Z), **{name: form(matrix) for name, matrix in given.items()})
    assert_matches_marginal_form(solution, y, X, Z, G, R)


def test_the_solution_is_the_posterior_mean_under_a_flat_prior():
    generator, y, X, Z = problem(1)
    G, W = covariance(generator, 12), np.c_[X, Z]
    prior = linalg.block_diag(1e7 * np.eye(3), G)
    gain = prior @ W.T @ np.linalg.inv(W @ prior @ W.T + 2 * np.eye(60))
    solution = hb.henderson(y, X, Z, G=G, R=2)
    assert_allclose(np.r_[solution.beta, solution.u], gain @ y, atol=1e-5)


def test_singular_and_block_diagonal_covariances():
    generator, y, X, Z = problem(2, n=90, q=40)
    blocks = [covariance(generator, size, rank=2) for size in (3, 3, 2, 4, 1)] + [np.zeros((1, 1)), np.eye(26)]
    shuffle = generator.permutation(40)
    G, r = linalg.block_diag(*blocks)[np.ix_(shuffle, shuffle)], generator.uniform(1, 2, 90)
    assert_matches_marginal_form(hb.henderson(y, X, Z, G=sparse.csr_array(G), R=r), y, X, Z, G, np.diag(r))


@pytest.mark.parametrize("seed", range(6))
def test_any_sparsity_pattern(seed):
    """Random graphs from trees to nearly dense ones, with many sparse fixed effects or with none."""
    generator = np.random.default_rng(seed)
    n, q, p = 400, 300, 60 * (seed % 2)
    edges = sparse.random_array((q, q), density=0.002 * 2**seed, random_state=generator)
    G_inv = sparse.diags_array((edges + edges.T).sum(axis=0) + 0.5) - edges - edges.T
    X, Z, y = np.eye(60)[np.arange(n) % 60, :p], np.eye(q)[generator.integers(q, size=n)], generator.normal(size=n)
    solution = hb.henderson(y, sparse.csr_array(X), sparse.csr_array(Z), G_inv=G_inv, R=1.5)
    assert_matches_marginal_form(solution, y, X, Z, np.linalg.inv(G_inv.toarray()), 1.5 * np.eye(n))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"G": None}, "either G or G_inv"),
        ({"R_inv": 1}, "either R or R_inv"),
        ({"G": np.ones(5)}, "12 columns of Z"),
        ({"G": np.tri(12)}, "G is not symmetric"),
        ({"G": 2 - np.eye(12)}, "negative eigenvalue"),
        ({"G": None, "G_inv": 100 - 99 * np.eye(12)}, "not positive definite"),
        ({"R": 0}, "R is singular"),
        ({"R": -1}, "negative"),
        ({"y": np.full(60, np.nan)}, "y has missing"),
        ({"X": np.ones((60, 2))}, "column 1 of X"),
        ({"X": sparse.csr_array(np.c_[np.ones(60), np.eye(55)[np.arange(60) % 55]])}, "linearly dependent"),
        ({"Z": np.ones((5, 12))}, "60 rows"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    _, y, X, Z = problem(0)
    with pytest.raises(ValueError, match=message):
        hb.henderson(**{"y": y, "X": X, "Z": Z, "G": 1, "R": 1} | changes)


def test_it_does_not_import_pandas():
    code = "import sys, hbcore as hb; hb.henderson([1, 2], [1, 1], [[1], [0]], 1, 1); sys.exit('pandas' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
