"""Henderson's mixed model equations on arrays, at given variances."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from scipy import sparse

from hbcore._native.sparse_system import SparseSystem
from hbcore._runtime import require_memory
from hbcore.mixed.effort import run_job
from hbcore.mixed.matrices import Matrix, as_matrix, as_symmetric, compact, covariance_root
from hbcore.mixed.whitening import whiten

T = TypeVar("T")

_FEW_FIXED = 50  # a sparse X with more columns stays sparse


def henderson(
    y: Any, X: Any, Z: Any, G: Any = None, R: Any = None, *, G_inv: Any = None, R_inv: Any = None
) -> "HendersonSolution":
    """Solve the mixed model equations for y = X beta + Z u + e, where Var(u) = G and Var(e) = R.

    Every matrix may be dense or sparse. G and R are variances: each is a matrix, a diagonal or one number, and may be
    given by its inverse instead. G may be singular.
    """
    y, X, Z = as_matrix("y", y), as_matrix("X", X), as_matrix("Z", Z)
    y = y[:, 0] if y.shape[1:] == (1,) else y
    X = X[:, None] if X.ndim == 1 else X
    if y.ndim != 1 or not len(y):
        raise ValueError(f"y must be a vector with at least one value; its shape is {y.shape}")
    for name, matrix in (("X", X), ("Z", Z)):
        if matrix.ndim != 2 or matrix.shape[0] != len(y) or (name == "Z" and not matrix.shape[1]):
            raise ValueError(f"{name} must be a matrix with y's {len(y):,} rows; its shape is {matrix.shape}")
    for name, direct, inverse in (("G", G, G_inv), ("R", R, R_inv)):
        if (direct is None) == (inverse is None):
            raise ValueError(f"give either {name} or {name}_inv")
    n, q = Z.shape

    if R_inv is None:
        root = covariance_root("R", as_symmetric("R", R, n, "rows"), inverse=True)
        R_inv = root @ root.T
    else:
        R_inv = as_symmetric("R_inv", R_inv, n, "rows")
    # With G = L L', solve for v = inv(L) u, whose precision is I even where G is singular.
    if G_inv is None:
        loadings, precision = covariance_root("G", as_symmetric("G", G, q, "columns of Z")), sparse.eye_array(q)
    else:
        loadings, precision = sparse.eye_array(q, format="csr"), as_symmetric("G_inv", G_inv, q, "columns of Z")
    X, to_user = _standardise(X)
    Z = compact(Z)
    weighted_Z, weighted_X = R_inv @ Z, R_inv @ X
    parts = [
        [loadings.T @ (Z.T @ weighted_Z) @ loadings + precision, None],
        [(loadings.T @ (Z.T @ weighted_X)).T, X.T @ weighted_X],
    ]
    matrix = sparse.block_array([[part if part is None else sparse.coo_array(part) for part in row] for row in parts])
    right_side = np.r_[loadings.T @ (weighted_Z.T @ y), weighted_X.T @ y]
    return HendersonSolution(matrix, right_side, loadings, to_user)


def _standardise(X: Matrix) -> tuple[Matrix, Matrix]:
    """X with well-scaled columns, and the map from their coefficients to beta."""
    if sparse.issparse(X) and X.shape[1] > _FEW_FIXED:
        norms = np.sqrt(X.multiply(X).sum(axis=0))
        to_user = sparse.diags_array(1 / np.where(norms > 0, norms, 1))
        X = X @ to_user
        square, known = X.T @ X, np.cos(np.arange(X.shape[1]) ** 2.0)
        solved = _factored(square, 0, lambda system: system.solve((square @ known)[None]))
        if solved is None or np.abs(solved - known).max() > 1e-4:
            raise ValueError("the columns of X are linearly dependent; remove the redundant ones")
        return X, to_user
    X = X.toarray() if sparse.issparse(X) else X
    whitened = whiten(X, None, has_intercept=bool(X.shape[1] and (X[:, 0] == 1).all()))
    if not whitened.kept.all():
        raise ValueError(f"column {np.argmin(whitened.kept)} of X is a combination of those before it; remove it")
    return whitened.columns, whitened.to_user


def _factored(matrix: Matrix, border: int, use: Callable[[SparseSystem], T]) -> T | None:
    """Use the factor of the matrix whose lower triangle is given. None if it is not positive definite."""
    lower = sparse.tril(matrix, format="coo")
    system = SparseSystem(matrix.shape[0], lower.row, lower.col, lower.data, border)
    return run_job(
        lambda: None if system.factor() is None else use(system),
        system.cancel,
        system.pattern.cost,
        system.pattern.widest,
    )


class HendersonSolution:
    """`beta` is the generalised least-squares estimate, and `u` the best linear unbiased prediction.

    Together they are the posterior mean under a flat prior on beta. Error variances are computed on first use.
    """

    def __init__(self, matrix: Matrix, right_side: np.ndarray, loadings: Matrix, to_user: Matrix) -> None:
        self._matrix, self._loadings, self._to_user = matrix, loadings, to_user
        self._q, self._p = loadings.shape[0], to_user.shape[0]
        solution = self._use(matrix, lambda system: system.solve(right_side[None])[0])
        self.u: np.ndarray = loadings @ solution[: self._q]
        self.beta: np.ndarray = to_user @ solution[self._q :]

    def _use(self, matrix: Matrix, use: Callable[[SparseSystem], T]) -> T:
        result = _factored(matrix, 0 if sparse.issparse(self._to_user) else self._p, use)
        if result is None:
            raise ValueError("the equations are not positive definite; check that G_inv and R_inv are")
        return result

    @cached_property
    def beta_covariance(self) -> np.ndarray:
        """Var(estimate - beta)."""
        p, q = self._p, self._q
        require_memory(16 * p * (p + q), "the covariance of beta", "use beta_variance")
        corner = self._use(self._matrix, lambda system: system.solve(np.eye(p, p + q, k=q)))[:, q:]
        return self._to_user @ corner @ self._to_user.T

    @cached_property
    def _variances(self) -> np.ndarray:
        """The diagonal of M inv(C) M', where M maps the solution to (u, beta). It reads inv(C) on M'M's pattern."""
        maps = [self._loadings, self._to_user]
        wanted = sparse.block_diag([sparse.coo_array(abs(M.T) @ abs(M)) for M in maps], format="coo")
        entries = sparse.coo_array(self._matrix)
        rows, columns = np.r_[entries.row, wanted.row], np.r_[entries.col, wanted.col]
        padded = sparse.csr_array((np.r_[entries.data, np.zeros(wanted.nnz)], (rows, columns)), shape=entries.shape)
        values = self._use(padded, lambda system: system.invert(wanted.row, wanted.col))
        inverse = sparse.csr_array((values, (wanted.row, wanted.col)), shape=wanted.shape)
        blocks = inverse[: self._q, : self._q], inverse[self._q :, self._q :]
        return np.concatenate([(M @ compact(block) * M).sum(axis=1) for M, block in zip(maps, blocks, strict=True)])

    @property
    def u_variance(self) -> np.ndarray:
        """The prediction error variances, Var(prediction - u)."""
        return self._variances[: self._q]

    @property
    def beta_variance(self) -> np.ndarray:
        return self._variances[self._q :]

    def __repr__(self) -> str:
        return f"HendersonSolution(beta={self.beta!r}, u={self.u!r})"
