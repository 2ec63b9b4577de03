"""Henderson's mixed model equations on arrays, at given variances."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
from scipy import sparse

from hbcore._checks import as_choice
from hbcore._labels import COMPONENT, any_labelled, joined_axes
from hbcore._native.linalg.normal_matrix import lower_triangle
from hbcore._native.linalg.pcg import Pcg
from hbcore._native.linalg.sparse_system import SparseSystem, TooCostlyError
from hbcore._native.mme.iterative import TOLERANCE, tolerance_for
from hbcore._protected import detached, protected
from hbcore._runtime import NotEnoughMemoryError, require_memory, run_on_threads
from hbcore._saveable import Saveable
from hbcore.mixed.equations.effort import run_job
from hbcore.mixed.equations.matrices import (
    Matrix,
    as_matrix,
    as_square,
    compact,
    covariance_root,
    diagonal_matrix,
    is_diagonal,
    require_symmetric,
)
from hbcore.mixed.equations.probes import SOLVERS, STALLED, most_direct_cost, sample_variances, solve_columns
from hbcore.mixed.equations.whitening import whiten

T = TypeVar("T")

_FEW_FIXED = 50  # a sparse X with more columns stays sparse
_MANY = 100_000  # equations, from which a solve by iteration is over before a factor could be laid out
_NOT_POSITIVE = "the equations are not positive definite; check that G_inv and R_inv are"


def henderson(
    y: Any, X: Any, Z: Any, G: Any = None, R: Any = None, *, G_inv: Any = None, R_inv: Any = None, solver: str = "auto"
) -> "HendersonSolution":
    """Solve the mixed model equations for y = X beta + Z u + e, where Var(u) = G and Var(e) = R.

    Parameters
    ----------
    y : array_like
        The response.
    X, Z : dense or sparse matrix
        The columns of the fixed and of the random effects.
    G, R : matrix, vector or float, optional
        The covariances, their diagonals, or one variance. G may be singular.
    G_inv, R_inv : matrix, vector or float, optional
        Their inverses, in place of them.
    solver : {"auto", "direct", "iterative"}, default "auto"
        By default it is chosen by size.

    Returns
    -------
    HendersonSolution
        `beta` and `u`, with their errors.
    """
    solver = as_choice("solver", solver, SOLVERS)
    if any_labelled((y, X, Z, G, R, G_inv, R_inv)):
        y, X, Z, G, R, G_inv, R_inv = _joined(y=y, X=X, Z=Z, G=G, R=R, G_inv=G_inv, R_inv=R_inv)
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
    q, R_inv = Z.shape[1], _residual_precision(R, R_inv, len(y))
    checks: list[Callable[[], Any]] = []
    # With G = L L', solve for v = inv(L) u, whose precision is I even where G is singular.
    if G_inv is None:
        loadings = covariance_root("G", require_symmetric("G", as_square("G", G, q, "columns of Z")))
        Z, precision = compact(Z) @ loadings, diagonal_matrix(np.ones(q))
    else:
        loadings, precision = diagonal_matrix(np.ones(q)), as_square("G_inv", G_inv, q, "columns of Z")
        checks.append(partial(require_symmetric, "G_inv", precision))
    X, to_user = _standardise(X)
    if sparse.issparse(X):
        checks.append(partial(_require_independent, X))
    form: Callable[[], Any] = partial(_equations, y, X, compact(Z), sparse.csr_array(precision), R_inv)

    def check() -> Any:
        return [call() for call in checks]

    _, (lower, order, right_side) = [check(), form()] if q < _MANY else run_on_threads([check, form])
    return HendersonSolution(lower, order, right_side, precision.diagonal(), loadings, to_user, solver)


def _joined(**values: Any) -> list[Any]:
    """With the records in the order of y, and the effects in that of the columns of Z."""
    roles: dict[str, tuple[Any, ...]] = {name: ("row", None)[: np.ndim(values[name])] for name in ("y", "X")}
    roles["Z"] = "row", COMPONENT
    roles |= dict.fromkeys(("G", "G_inv"), (COMPONENT, COMPONENT)) | dict.fromkeys(("R", "R_inv"), ("row", "row"))
    return list(joined_axes(values, roles)[1].values())


def _residual_precision(R: Any, R_inv: Any, n: int) -> Matrix:
    if R is not None and (R := as_matrix("R", R)).shape in ((), (n,)) and (R > 0).all():
        return diagonal_matrix(np.broadcast_to(1 / R, n))
    if R is None:
        return require_symmetric("R_inv", as_square("R_inv", R_inv, n, "rows"))
    root = covariance_root("R", require_symmetric("R", as_square("R", R, n, "rows")), inverse=True)
    return root @ root.T


def _equations(y: np.ndarray, X: Matrix, Z: Matrix, precision: Matrix, R_inv: Matrix) -> tuple[Any, ...]:
    """Their lower triangle, the equation in each of its rows, and the right side in the order of (u, beta)."""
    q = Z.shape[1]
    right_side = np.r_[(weighted_y := R_inv @ y) @ Z, weighted_y @ X]
    parts, design, weights, counts = [(precision, 0, 0, 1.0)], None, None, np.diff(precision.indptr)
    if is_diagonal(R_inv) and sparse.issparse(Z) and (sparse.issparse(X) or X.shape[1] <= _FEW_FIXED):
        design, weights = sparse.hstack([Z, sparse.csr_array(X)], format="csr"), R_inv.diagonal()
        counts = counts + np.bincount(Z.indices, minlength=q)
    else:
        weighted_X = R_inv @ X
        blocks = [(Z.T @ (R_inv @ Z), 0, 0), (Z.T @ weighted_X, 0, q), (X.T @ weighted_X, q, q)]
        parts += [(sparse.csr_array(block), row, column, 1.0) for block, row, column in blocks]
        counts = counts + np.diff(parts[1][0].indptr)
    # An incomplete factorisation drops least if the equations with the fewest entries come last.
    sparsity = (counts < 4).astype(np.uint8) + (counts < 64) + (counts < 1024)
    order = np.r_[q : len(right_side), np.argsort(sparsity, kind="stable")]
    return lower_triangle(parts, order, design, weights), order, right_side


def _require_independent(X: Matrix) -> None:
    square, known = X.T.tocsr() @ X, np.cos(np.arange(X.shape[1]) ** 2.0)
    solved = _factored(square, 0, lambda system: system.solve((square @ known)[None]))
    if solved is None or np.abs(solved - known).max() > 1e-4:
        raise ValueError("the columns of X are linearly dependent; remove the redundant ones")


def _standardise(X: Matrix) -> tuple[Matrix, Matrix]:
    """X with well-scaled columns, and the map from their coefficients to beta. Only a dense X is checked."""
    if sparse.issparse(X) and X.shape[1] > _FEW_FIXED:
        norms = np.sqrt(np.bincount(X.indices, X.data**2, X.shape[1]))
        scales = 1 / np.where(norms > 0, norms, 1)
        return sparse.csr_array((X.data * scales[X.indices], X.indices, X.indptr), X.shape), sparse.diags_array(scales)
    X = X.toarray() if sparse.issparse(X) else X
    whitened = whiten(X, None, has_intercept=bool(X.shape[1] and (X[:, 0] == 1).all()))
    if not whitened.kept.all():
        raise ValueError(f"column {np.argmin(whitened.kept)} of X is a combination of those before it; remove it")
    return whitened.columns, whitened.to_user


def _factored(matrix: Matrix, border: int, use: Callable[[SparseSystem], T], most_cost: float = math.inf) -> T | None:
    """Use the factor of the matrix whose lower triangle is given. None if it is not positive definite."""
    lower = sparse.tril(matrix, format="coo")
    system = SparseSystem(matrix.shape[0], lower.row, lower.col, lower.data, border, most_cost)
    return run_job(
        lambda: None if system.factor() is None else use(system),
        system.cancel,
        system.pattern.cost,
    )


@protected("u beta beta_covariance")
class HendersonSolution(Saveable):
    """`beta` is the generalised least-squares estimate, and `u` the best linear unbiased prediction.

    Together they are the posterior mean under a flat prior on beta. Error variances are computed on first use.
    `solver` says how beta and u were found, and `numerical_error` bounds the relative residual that iteration left.
    """

    def __init__(
        self,
        lower: Matrix,
        order: np.ndarray,
        right_side: np.ndarray,
        priors: np.ndarray,
        loadings: Matrix,
        to_user: Matrix,
        solver: str,
    ) -> None:
        self._lower, self._order, self._loadings, self._to_user = lower, order, loadings, to_user
        self._q, self._p = loadings.shape[0], to_user.shape[0]
        self._most_cost = {"auto": most_direct_cost(lower.nnz), "direct": math.inf, "iterative": 0}[solver]
        found = None
        if solver == "auto" and len(order) < _MANY:
            found = self._directly(self._matrix, lambda system: system.solve(right_side[None])[0], self._most_cost)
        self.solver = "direct"
        if found is None and solver != "direct":
            own, diagonal = priors[order[self._p :]], lower.data[lower.indptr[self._p + 1 :] - 1]
            tolerance = tolerance_for(np.max(diagonal / np.where(own > 0, own, np.inf)), TOLERANCE)
            ordered = self._iteratively(lambda system: system.solve(right_side[order], tolerance))
            if ordered is not None:
                found, self.solver = np.empty(len(order)), "iterative"
                found[order] = ordered
        if found is None:
            if solver == "iterative":
                raise ValueError(f"{STALLED}, and check that G_inv and R_inv are positive definite")
            self._most_cost = math.inf
            found = self._directly(self._matrix, lambda system: system.solve(right_side[None])[0], math.inf)
        assert found is not None
        self.numerical_error = TOLERANCE if self.solver == "iterative" else 0.0
        self.u: np.ndarray = loadings @ found[: self._q]
        self.beta: np.ndarray = to_user @ found[self._q :]

    @property
    def _matrix(self) -> Matrix:
        """The lower triangle, in the order of (u, beta)."""
        entries = self._lower.tocoo()
        rows, columns = self._order[entries.row], self._order[entries.col]
        return sparse.coo_array((entries.data, (np.maximum(rows, columns), np.minimum(rows, columns))), entries.shape)

    def _directly(self, matrix: Matrix, use: Callable[[SparseSystem], T], most_cost: float) -> T | None:
        """None if the factor would be too slow or too large."""
        with suppress(*[TooCostlyError, NotEnoughMemoryError] * (most_cost < math.inf)):
            if most_cost > 0:
                border = 0 if sparse.issparse(self._to_user) else self._p
                if (result := _factored(matrix, border, use, most_cost)) is None:
                    raise ValueError(_NOT_POSITIVE)
                return result
        return None

    def _iteratively(self, use: Callable[[Pcg], T]) -> T:
        system = Pcg(self._lower)

        def job() -> T:
            if not system.factor():
                raise ValueError(_NOT_POSITIVE)
            return use(system)

        return run_job(job, system.cancel, 200 * self._lower.nnz)

    @cached_property
    def beta_covariance(self) -> np.ndarray:
        """Var(estimate - beta)."""
        p, q = self._p, self._q
        require_memory(16 * p * (p + q), "the covariance of beta", "use beta_variance")
        if self.solver == "direct":
            solved = self._directly(self._matrix, lambda system: system.solve(np.eye(p, p + q, k=q))[:, q:], math.inf)
        else:
            solved = self._iteratively(lambda system: solve_columns(system, np.eye(p + q, p), TOLERANCE)[:p])
        assert solved is not None
        return self._to_user @ solved @ self._to_user.T

    @cached_property
    def _variances(self) -> tuple[np.ndarray, ...]:
        """The diagonal of M inv(C) M', where M maps the solution to (u, beta), and its numerical standard errors."""
        maps = [self._loadings, self._to_user]
        if self._most_cost > 0 and (exact := self._exact_variances(maps)) is not None:
            return exact, np.zeros(len(exact))
        whole = sparse.block_diag([sparse.coo_array(M) for M in maps], format="csr")[:, self._order]
        if dense_fixed := not sparse.issparse(self._to_user):
            whole = whole[: self._q]
        widths = np.ones(whole.shape[1], int) if np.diff(whole.indptr).max() <= 1 else None
        found, errors = self._iteratively(lambda system: sample_variances(system, self._lower, whole, widths))
        if dense_fixed:
            return np.r_[found, self.beta_covariance.diagonal()], np.r_[errors, np.zeros(self._p)]
        return found, errors

    def _exact_variances(self, maps: list[Matrix]) -> np.ndarray | None:
        """They need inv(C) only where M'M is not zero."""
        wanted = sparse.block_diag([sparse.coo_array(abs(M.T) @ abs(M)) for M in maps], format="coo")
        entries = self._matrix
        rows, columns = np.r_[entries.row, wanted.row], np.r_[entries.col, wanted.col]
        padded = sparse.csr_array((np.r_[entries.data, np.zeros(wanted.nnz)], (rows, columns)), shape=entries.shape)
        values = self._directly(padded, lambda system: system.invert(wanted.row, wanted.col), self._most_cost)
        if values is None:
            return None
        inverse = sparse.csr_array((values, (wanted.row, wanted.col)), shape=wanted.shape)
        blocks = inverse[: self._q, : self._q], inverse[self._q :, self._q :]
        return np.concatenate([(M @ compact(block) * M).sum(axis=1) for M, block in zip(maps, blocks, strict=True)])

    @property
    def u_variance(self) -> np.ndarray:
        """The prediction error variances, Var(prediction - u)."""
        return detached(self._variances[0][: self._q])

    @property
    def beta_variance(self) -> np.ndarray:
        """The error variances of `beta`."""
        return detached(self._variances[0][self._q :])

    @property
    def u_variance_error(self) -> np.ndarray:
        """The numerical standard error of `u_variance`: zero unless that had to be estimated from random probes."""
        return detached(self._variances[1][: self._q])

    @property
    def beta_variance_error(self) -> np.ndarray:
        """As `u_variance_error`, for `beta_variance`."""
        return detached(self._variances[1][self._q :])

    def __repr__(self) -> str:
        return f"HendersonSolution(beta={self.beta!r}, u={self.u!r}, solver={self.solver!r})"
