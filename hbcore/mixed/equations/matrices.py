"""Checks and roots of the matrices that `henderson` is given, dense or sparse."""

from typing import Any, TypeAlias

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from hbcore._checks import unmasked
from hbcore._runtime import require_memory

Matrix: TypeAlias = Any  # a float64 ndarray or scipy.sparse.csr_array


def as_matrix(name: str, value: Any) -> Matrix:
    matrix = sparse.csr_array(value) if sparse.issparse(value) else unmasked(name, value)
    if matrix.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers, not {matrix.dtype}")
    matrix = matrix.astype(float, copy=False)
    if not np.isfinite(matrix.data if sparse.issparse(matrix) else matrix).all():
        raise ValueError(f"{name} has missing or infinite values")
    return matrix


def compact(matrix: Matrix) -> Matrix:
    """In whichever form multiplies faster."""
    filled = matrix.nnz if sparse.issparse(matrix) else np.count_nonzero(matrix)
    if filled <= 0.1 * matrix.shape[0] * matrix.shape[1]:
        return sparse.csr_array(matrix)
    return matrix.toarray() if sparse.issparse(matrix) else matrix


def as_square(name: str, value: Any, size: int, of: str) -> Matrix:
    """From a matrix, its diagonal, or one number for a multiple of the identity."""
    matrix = as_matrix(name, value)
    if matrix.shape not in ((), (size,), (size, size)):
        raise ValueError(
            f"{name} must be a number, a diagonal or a square matrix for the {size:,} {of}; its shape is {matrix.shape}"
        )
    return diagonal_matrix(np.broadcast_to(matrix, size)) if matrix.ndim < 2 else compact(matrix)


def diagonal_matrix(values: np.ndarray) -> Matrix:
    places = np.arange(len(values) + 1, dtype=np.intc)
    return sparse.csr_array((np.ascontiguousarray(values), places[:-1], places), shape=(len(values),) * 2)


def require_symmetric(name: str, matrix: Matrix) -> Matrix:
    if not _is_symmetric(matrix):
        raise ValueError(f"{name} is not symmetric")
    if (matrix.diagonal() < 0).any():
        raise ValueError(f"{name} has a negative value on its diagonal, in row {np.argmin(matrix.diagonal())}")
    return matrix


def _is_symmetric(matrix: Matrix) -> bool:
    """By one product each way, which costs far less than a sparse transpose."""
    probe, values = (
        1 + np.random.default_rng(0).random(matrix.shape[0]),
        matrix.data if sparse.issparse(matrix) else matrix,
    )
    largest = max(values.max(initial=0), -values.min(initial=0))
    return bool(np.abs(matrix @ probe - probe @ matrix).max() <= 1e-8 * largest)


def is_diagonal(matrix: Matrix) -> bool:
    return (
        sparse.issparse(matrix) and matrix.nnz <= matrix.shape[0] and matrix.nnz == np.count_nonzero(matrix.diagonal())
    )


def covariance_root(name: str, matrix: Matrix, *, inverse: bool = False) -> Matrix:
    """L such that L L' is the matrix, or its inverse. Independent groups of rows are decomposed apart."""
    if is_diagonal(matrix) and (variances := matrix.diagonal()).all():
        return diagonal_matrix(variances ** (-0.5 if inverse else 0.5))
    entries = sparse.coo_array(matrix)
    entries.sum_duplicates()
    component = connected_components(entries, directed=False)[1]
    sizes = np.bincount(component)
    order = np.argsort(component, kind="stable")
    place = np.empty_like(order)
    place[order] = np.arange(len(order)) - (np.cumsum(sizes) - sizes)[component[order]]
    require_memory(64 * np.square(sizes, dtype=float).sum(), f"decomposing {name}", f"pass {name}_inv instead")
    parts = []
    for size in np.unique(sizes):
        members = order[sizes[component[order]] == size].reshape(-1, size)
        own = sizes[component[entries.row]] == size
        rows, columns = entries.row[own], entries.col[own]
        blocks = np.zeros((len(members), size, size))
        blocks[(np.cumsum(sizes == size) - 1)[component[rows]], place[rows], place[columns]] = entries.data[own]
        roots = _roots(name, blocks, inverse)
        parts.append((roots.ravel(), np.repeat(members, size, axis=1).ravel(), np.tile(members, size).ravel()))
    values, rows, columns = map(np.concatenate, zip(*parts, strict=True))
    return compact(sparse.csr_array((values, (rows, columns)), shape=matrix.shape))


def _roots(name: str, blocks: np.ndarray, inverse: bool) -> np.ndarray:
    """By the eigenvalues of the correlations, so that units do not decide what counts as singular."""
    sds = np.sqrt(np.diagonal(blocks, axis1=1, axis2=2))[:, :, None]
    scales = np.where(sds > 0, sds, 1)
    values, vectors = np.linalg.eigh(blocks / scales / scales.transpose(0, 2, 1))
    rounding = 1e-14 * blocks.shape[1] * values[:, -1:]
    if (values < -1e4 * rounding).any():
        raise ValueError(f"{name} is not a covariance matrix: it has a negative eigenvalue")
    if not inverse:
        return sds * vectors * np.sqrt(np.maximum(values, 0))[:, None, :]
    if (values <= rounding).any():
        raise ValueError(f"{name} is singular; every combination of the residuals must have a positive variance")
    return vectors / np.sqrt(values)[:, None, :] / scales
