"""Orthonormal columns that span the same space as a design matrix.

Cross-products square the condition number, so a covariate such as a calendar year would cost most of the digits.
Every computation therefore runs on whitened columns, and results are mapped back at the end.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import scipy
from scipy.linalg import lapack, qr_delete, solve_triangular

_WELL_CONDITIONED = 1e-3  # the least share of a column's norm, new given earlier columns, for Cholesky to suffice
REDUNDANT = 1e-8  # the share of its norm about its mean at or below which a column is dropped; lm() uses 1e-7
ROUNDING = 1e-13  # the same, of its whole norm
_RIDGE = 1e-11  # of a mean square: above its rounding, and far below the square of _WELL_CONDITIONED
_SPARSE_WORK = 1e9  # n k^2 from which it pays to look for zeros, as among the indicators of a factor with many levels
_SPARSE_SHARE = 1 / 16  # of entries that are not zero, up to which sparse products beat BLAS


@dataclass(frozen=True, eq=False)
class Whitened:
    columns: np.ndarray  # (n, r), C order: the kept columns times `to_user`, with weighted mean square I
    to_user: np.ndarray  # (r, r), upper triangular: coefficients of `columns` to those of the kept columns
    kept: np.ndarray  # a mask: false for each column that the earlier ones span
    flat: ClassVar[Sequence[Any]] = ()  # the factors of a sparse X, whose coefficients come before those of `dense`

    @property
    def dense(self) -> np.ndarray:
        return self.columns

    @property
    def log_scale(self) -> float:
        """The log-determinant of `to_user`."""
        return float(np.log(self.to_user.diagonal()).sum())

    def predict(self, coefficients: np.ndarray) -> np.ndarray:
        return self.columns @ coefficients

    def regress(self, weighted: np.ndarray) -> np.ndarray:
        """The coefficients of least squares, from a vector or columns that are multiplied by the weights."""
        return (weighted.T @ self.columns).T / len(weighted)

    def solve(self, sides: np.ndarray) -> np.ndarray:
        """With the weighted mean products of `columns`."""
        return sides

    def mean_square(self, coefficients: np.ndarray) -> float:
        """The weighted one of `predict`."""
        return float(coefficients @ coefficients)


def refuse_overflow(squares: np.ndarray) -> None:
    if not np.isfinite(squares).all():
        raise ValueError("a predictor has values beyond 1e150, whose squares overflow; rescale it")


def whiten(
    columns: np.ndarray,
    weights: np.ndarray | None,
    has_intercept: bool,
    centres: np.ndarray | None = None,
    floor: Any = 0.0,
) -> Whitened:
    """`weights` have mean one. The intercept, if there is one, is the first column.

    `centres` are the columns' means if the caller has taken them out; the rows may then be any rotation of the data's.
    A column is also dropped if the root mean square of what it adds is within its `floor`.
    """
    n, k = columns.shape
    if k == 1 and has_intercept:
        return Whitened(columns, np.array([[1.0]]), np.array([True]))
    kept = np.ones(k, bool)
    if k == 0:
        return Whitened(columns, np.empty((0, 0)), kept)

    centred, centres = _centre(columns, weights, has_intercept) if centres is None else (columns, centres)
    weighted = centred if weights is None else centred * np.sqrt(weights)[:, None]
    with np.errstate(over="ignore", invalid="ignore"):
        square = _dense(weighted.T @ weighted) / n
    refuse_overflow(square)
    spreads = np.sqrt(square.diagonal())
    negligible = np.maximum(REDUNDANT * spreads, np.maximum(ROUNDING * np.abs(centres), floor))
    doubtful = np.maximum(_WELL_CONDITIONED * spreads, negligible)
    root, failed = lapack.dpotrf(square)
    if failed or np.count_nonzero(root.diagonal() <= doubtful):
        found = None if isinstance(weighted, np.ndarray) else _root_if_plain(weighted, square, doubtful, negligible)
        root, kept = found or _root_without_redundant(np.linalg.qr(_dense(weighted), mode="r") / np.sqrt(n), negligible)
        centred, centres = centred[:, kept], centres[kept]
    inverse = lapack.dtrtri(root)[0] if len(root) else root
    to_user = inverse.copy()
    to_user[:1] -= centres @ inverse
    return Whitened(centred @ inverse, to_user, kept)


def _centre(columns: np.ndarray, weights: np.ndarray | None, has_intercept: bool) -> tuple[Any, np.ndarray]:
    """The columns less their centres, as a sparse array if that pays, and the centres."""
    n, k = columns.shape
    centres = np.zeros(k)
    if has_intercept:
        centres[1:] = (np.ones(n) if weights is None else weights) @ columns[:, 1:] / n
    if n * k * k > _SPARSE_WORK:
        filled = columns.T != 0
        counts = np.array(list(map(np.count_nonzero, filled)))
        full = counts > n / 4 if weights is None else np.array([weights[own].sum() for own in filled]) > n / 4
        if np.where(full, n, counts).sum() < _SPARSE_SHARE * n * k:
            filled[full], centres[~full] = True, 0  # the mean of a column that is mostly zero costs it no digits
            column, row = np.divmod(np.flatnonzero(filled), n)
            return scipy.sparse.csr_array((columns[row, column] - centres[column], (row, column)), (n, k)), centres
    return columns - centres if has_intercept else columns, centres


def _dense(matrix: Any) -> np.ndarray:
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()


def _root_if_plain(
    weighted: Any, square: np.ndarray, doubtful: np.ndarray, negligible: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """As `_root_without_redundant` but with no QR, if each column is plainly either new or redundant.

    A ridge carries Cholesky past the redundant ones, and their residuals on the earlier columns then prove them so.
    """
    ridged, failed = lapack.dpotrf(square + np.diag(_RIDGE * square.diagonal() + 1e-300))
    kept = ridged.diagonal() > doubtful + 1e-149
    if failed or not kept.any():
        return None
    root, failed = lapack.dpotrf(square[np.ix_(kept, kept)])
    if failed or (root.diagonal() <= doubtful[kept]).any():
        return None
    own, others = np.flatnonzero(kept), np.flatnonzero(~kept)
    half = solve_triangular(root, square[np.ix_(own, others)], trans="T") * (own[:, None] < others)
    combinations = -np.eye(len(kept))[:, others]
    combinations[own] = solve_triangular(root, half)
    residuals = weighted @ combinations
    spreads = np.sqrt(np.einsum("ij,ij->j", residuals, residuals) / len(residuals))
    return (root, kept) if (spreads <= negligible[others]).all() else None


def _root_without_redundant(triangle: np.ndarray, negligible: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Delete from a QR factor, first to last, each column that adds next to nothing to those before it."""
    kept = np.ones(len(negligible), bool)
    rotation, rank = np.eye(len(triangle)), 0
    for column, limit in enumerate(negligible):
        if rank < len(triangle) and abs(triangle[rank, rank]) > limit:
            rank += 1
            continue
        kept[column] = False
        if rank < min(len(triangle), triangle.shape[1] - 1):
            rotation, triangle = qr_delete(rotation, triangle, rank, which="col", overwrite_qr=True, check_finite=False)
    root = triangle[:rank, :rank]
    return root * np.sign(root.diagonal())[:, None], kept
