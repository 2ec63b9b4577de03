"""What conjugate gradients can tell of the inverse of a matrix that is too large to factor."""

from typing import Any

import numpy as np
import scipy

from hbcore._native.conjugate import N_LANES, Conjugate

SOLVERS = ["auto", "direct", "iterative"]
STALLED = "conjugate gradients did not converge, because the equations are close to singular; try solver='direct'"

_TOLERANCE = 1e-5  # far below the sampling error
_WORK = 5e8  # probes times entries of the matrix
_FEWEST, _MOST = 128, 2048


def most_direct_cost(n_entries: int) -> float:
    """The nanoseconds for one factorisation up to which exact answers are worth the wait."""
    return max(1e9, 300.0 * n_entries)


def sample_variances(system: Conjugate, lower: Any, to_user: Any, widths: np.ndarray | None) -> tuple[np.ndarray, ...]:
    """The diagonal of M inv(C) M', for M = `to_user`, and the standard error of each item.

    A probe z gives x = inv(C) U z and w = inv(U)' z, and x w' has the mean inv(C). If M mixes rows only within blocks,
    and `widths` gives that of each row's block, the part of w that is due to a block's own z is averaged exactly.
    """
    own_root = None if widths is None else to_user @ _inverse_blocks(system, lower, widths)
    count = int(np.clip(_WORK / lower.nnz, _FEWEST, _MOST)) // N_LANES * N_LANES
    generator, total, squares = np.random.default_rng(0), *np.zeros((2, to_user.shape[0]))
    for _ in range(count // N_LANES):
        signs = 1.0 - 2.0 * generator.integers(2, size=(system.size, N_LANES), dtype=np.int8)
        if (pair := system.probe(signs, _TOLERANCE)) is None:
            raise ValueError(STALLED)
        samples, plain = to_user @ pair[0], to_user @ pair[1]
        samples -= plain
        samples *= plain
        if own_root is not None:
            plain -= own_root @ signs
        samples += np.square(plain, out=plain)
        total += np.einsum("ij->i", samples)
        squares += np.einsum("ij,ij->i", samples, samples)
    errors = np.sqrt(np.maximum(squares - total**2 / count, 0) / (count * (count - 1)))
    return np.maximum(total / count + (0 if own_root is None else (own_root * own_root).sum(axis=1)), 0), errors


def _inverse_blocks(system: Conjugate, lower: Any, widths: np.ndarray) -> Any:
    """The transposed inverse of the block diagonal of U."""
    parts = []
    for k in np.unique(widths):
        rows = np.flatnonzero(widths == k).reshape(-1, k)
        a, b = np.tril_indices(k)
        blocks = np.zeros((len(rows), k, k))
        blocks[:, a, b] = system.root_entries(lower.indptr[rows[:, a] + 1] - 1 - (a - b))
        if k > 1:  # the diagonal holds reciprocals
            blocks[:, range(k), range(k)] **= -1
            blocks[:] = np.linalg.inv(blocks)
        parts.append((blocks[:, a, b].ravel(), rows[:, a].ravel(), rows[:, b].ravel()))
    values, rows, columns = map(np.concatenate, zip(*parts, strict=True))
    return scipy.sparse.csr_array((values, (rows, columns)), shape=lower.shape)


def solve_columns(system: Conjugate, sides: np.ndarray, tolerance: float) -> np.ndarray:
    solved = np.pad(sides, [(0, 0), (0, -sides.shape[1] % N_LANES)])
    for start in range(0, sides.shape[1], N_LANES):
        if (batch := system.solve(solved[:, start : start + N_LANES], tolerance)) is None:
            raise ValueError(STALLED)
        solved[:, start : start + N_LANES] = batch
    return solved[:, : sides.shape[1]]
