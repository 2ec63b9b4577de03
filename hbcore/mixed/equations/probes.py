"""What conjugate gradients can tell of the inverse of a matrix that is too large to factor."""

import math
from typing import Any, TypeVar

import numpy as np
import scipy

from hbcore._native.linalg.pcg import N_LANES, Pcg

T = TypeVar("T")

SOLVERS = ["auto", "direct", "iterative"]
STALLED = "conjugate gradients did not converge, because the equations are close to singular; try solver='direct'"

_ACCURACY = 0.02  # the relative error of a standard error to aim for, in all but one item in a hundred
_WORK = 1e8  # probes times entries of the matrix that are cheap enough to use whether needed or not
_FEWEST, _MOST = 64, 2048
_CHEAP_PER_EXACT = 4  # draws from the preconditioner for each one that needs solves
_SIGNS = 1.0 - 2.0 * np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, count=N_LANES)


def most_direct_cost(n_entries: int) -> float:
    """The nanoseconds for one factorisation up to which exact answers are worth the wait."""
    return max(1e9, 300.0 * n_entries)


def signs_of(octets: np.ndarray, dtype: Any = float, lanes: int = N_LANES) -> np.ndarray:
    """A row of signs from each byte."""
    return _SIGNS[:, :lanes].astype(dtype).take(octets, axis=0)


def converged(result: T | None) -> T:
    if result is None:
        raise ValueError(STALLED)
    return result


def sample_variances(system: Pcg, lower: Any, to_user: Any, widths: np.ndarray | None) -> tuple[np.ndarray, ...]:
    """The diagonal of M inv(C) M', for M = `to_user`, and the standard error of each item.

    It is the mean square of draws x with that covariance, so its relative variance is at most 2 / draws, however small
    an item is. The same noise z gives w = M inv(U)' z, a control variate whose own mean square comes from many cheap
    draws. If M mixes rows only within blocks, and `widths` gives that of each row's block, the part of w that is due
    to a block's own z is averaged exactly.
    """
    own_root = (
        scipy.sparse.csr_array(to_user.shape) if widths is None else to_user @ _inverse_blocks(system, lower, widths)
    )
    own = (own_root * own_root).sum(axis=1)
    generator, tolerance = np.random.default_rng(0), min(0.1 / math.sqrt(system.size), 1e-3)  # or one mode could hide
    sums, count, wanted = np.zeros((7, to_user.shape[0])), 0, np.clip(_WORK / lower.nnz, _FEWEST, _MOST)

    def noise() -> np.ndarray:
        return signs_of(generator.integers(256, size=system.size, dtype=np.uint8))

    while True:
        while count < wanted:
            z = noise()
            x = np.square(to_user @ converged(system.exact_draws(z, tolerance)))
            w = np.square(to_user @ converged(system.approximate_draws(z)))
            sums[:5] += [np.einsum("ij->i", x), np.einsum("ij->i", w), _dots(x, x), _dots(x, w), _dots(w, w)]
            for _ in range(_CHEAP_PER_EXACT):
                rest = to_user @ converged(system.approximate_draws(z := noise()))
                rest -= own_root @ z
                sums[5] += (squares := _dots(rest, rest) / N_LANES)
                sums[6] += squares**2
            count += N_LANES
        variances, relative = _ratio_estimate(sums, count, own)
        shortfall = np.quantile(relative / 2, 0.99) / _ACCURACY
        if shortfall <= 1 or count >= _MOST:
            return variances, variances * np.hypot(relative, tolerance)
        wanted = min(1.1 * count * min(shortfall**2, 4), _MOST)


def _dots(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", a, b)


def _ratio_estimate(sums: np.ndarray, count: int, own: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """mean(x^2) (E w^2 / mean(w^2))^slope, a regression estimate that stays positive, and its relative error."""
    n_batches = _CHEAP_PER_EXACT * count // N_LANES
    (x, w, xx, xw, ww), (rest, rest_squared) = sums[:5] / count, sums[5:] / n_batches
    with np.errstate(divide="ignore", invalid="ignore"):  # an effect with no variance has no draws but zero
        xx, xw, ww = xx / x / x - 1, xw / x / w - 1, ww / w / w - 1  # relative variances and covariance
        ww = ww / count + (rest_squared - rest**2) / (own + rest) ** 2 / n_batches  # of the ratio
        slope = np.clip(xw / count / (ww + 1e-14), 0, 1.5)
        variances = x * ((own + rest) / w) ** slope
        relative = np.sqrt(np.maximum((xx - 2 * slope * xw) / count + slope**2 * ww, 0))
    return np.where(x > 0, variances, 0), np.where(x > 0, relative, 0)


def _inverse_blocks(system: Pcg, lower: Any, widths: np.ndarray) -> Any:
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


def solve_columns(system: Pcg, sides: np.ndarray, tolerance: float) -> np.ndarray:
    solved = np.pad(sides, [(0, 0), (0, -sides.shape[1] % N_LANES)])
    for start in range(0, sides.shape[1], N_LANES):
        solved[:, start : start + N_LANES] = converged(system.solve(solved[:, start : start + N_LANES], tolerance))
    return solved[:, : sides.shape[1]]
