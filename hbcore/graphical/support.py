"""Tables with empty cells: which cells a log-linear model can fill, and how many parameters those identify.

A parameter is a cell whose non-zero coordinates lie within a margin. Its column of the design marks the cells that
share those coordinates. The design is never formed: products with it take one pass along each axis.
"""

from collections.abc import Sequence

import numpy as np
from scipy import linalg, sparse

from hbcore._native.graphical.projection import Margins
from hbcore._runtime import require_memory, run_interruptibly
from hbcore.graphical.structure import adjacency_of, perfect_cliques, perfect_parents

Sets = Sequence[tuple[int, ...]]

_LARGEST_PROGRAMME = 2 * 10**7  # coefficients
_MOST_PARAMETERS = 5000  # for which a programme is attempted
_PROGRAMME_SECONDS = 20


def decomposition(n_axes: int, margins: Sets) -> dict[int, list[int]] | None:
    """The perfect parents of the axes in the margins, if those are the cliques of a decomposable graph."""
    parents = perfect_parents(adjacency_of(n_axes, margins))
    if parents is not None:
        used = set().union(*margins)
        parents = {axis: earlier for axis, earlier in parents.items() if axis in used}
    return parents if parents and set(perfect_cliques(parents)) == set(margins) else None


def _parameters(shape: Sequence[int], margins: Sets) -> np.ndarray:
    chosen = np.zeros(shape, bool)
    for margin in margins:
        chosen[tuple(slice(None) if axis in margin else 0 for axis in range(len(shape)))] = True
    return np.flatnonzero(chosen)


def _gram(cells: np.ndarray, parameters: np.ndarray) -> np.ndarray:
    """The design's cross-products over the marked cells: the number that match two parameters at once."""
    n = len(parameters)
    require_memory(40.0 * n * n, f"the rank of {n:,} parameters", "fit smaller margins or merge sparse levels")
    matches = cells.astype(float)
    for axis in range(cells.ndim):
        np.moveaxis(matches, axis, 0)[0] = matches.sum(axis=axis)
    both, agree = np.add.outer(parameters, parameters), np.ones((n, n), bool)
    for levels, stride in zip(np.unravel_index(parameters, cells.shape), matches.strides, strict=True):
        active = np.flatnonzero(levels)
        block, same = np.ix_(active, active), np.equal.outer(levels[active], levels[active])
        agree[block] &= same
        both[block] -= levels[active] * (stride // 8)
    return matches.take(both, mode="clip") * agree


def _factorise(gram: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows of a pivoted Cholesky factor, one for each unit of rank, with its pivots and its scaling."""
    scale = 1 / np.sqrt(np.maximum(gram.diagonal(), 1))
    upper, pivots, rank, _ = linalg.lapack.dpstrf((gram * scale * scale[:, None]).T, tol=1e-11, overwrite_a=True)
    return upper[:rank], pivots - 1, scale


def rank(cells: np.ndarray, margins: Sets) -> int:
    """The number of parameters that the marked cells identify."""
    if cells.all():
        return len(_parameters(cells.shape, margins))
    if parents := decomposition(cells.ndim, margins):
        sums = Margins(cells.shape, margins)
        if np.array_equal(sums.spread(sums.of(cells) == 0) == 0, cells.ravel()):  # only empty margins remove cells

            def filled(axes: list[int]) -> int:
                return int(np.count_nonzero(Margins(cells.shape, [axes]).of(cells)))

            return 1 + sum(filled([*earlier, axis]) - filled(earlier) for axis, earlier in parents.items())
    return run_interruptibly(lambda: len(_factorise(_gram(cells, _parameters(cells.shape, margins)))[0]))


def vanishing(positive: np.ndarray, possible: np.ndarray, margins: Sets) -> np.ndarray:
    """The possible cells whose maximum-likelihood fit is zero, by a linear programme. If that is too large, no cells.

    They are those where some combination of the design's columns is positive, while it is zero at every positive count
    and nowhere negative: subtracting ever more of it raises the likelihood.
    """
    from scipy.optimize import linprog

    shape, lost = positive.shape, np.zeros(positive.shape, bool)
    empty, parameters = np.flatnonzero(possible & ~positive), _parameters(shape, margins)
    if not len(empty) or len(parameters) > _MOST_PARAMETERS:
        return lost
    upper, pivots, _ = _factorise(_gram(possible, parameters))
    parameters = parameters[pivots[: len(upper)]]
    upper, pivots, scale = _factorise(_gram(positive, parameters))
    known, free = len(upper), len(parameters) - len(upper)
    if not 0 < free * len(empty) <= _LARGEST_PROGRAMME:
        return lost
    null = np.vstack([-linalg.solve_triangular(upper[:, :known], upper[:, known:]), np.eye(free)])
    values = np.empty((len(empty), free))
    for k, direction in enumerate(null.T * scale[pivots]):
        table = np.zeros(shape)
        table.flat[parameters[pivots]] = direction / np.abs(direction).max()
        for axis in range(len(shape)):
            along = np.moveaxis(table, axis, 0)
            along[1:] += along[0]
        values[:, k] = table.flat[empty]
    values[np.abs(values) < 1e-9] = 0
    # Maximise the sum of t, with 0 <= t <= 1 and t <= values @ c.
    n = len(empty)
    result = linprog(
        np.r_[np.zeros(free), -np.ones(n)],
        sparse.hstack([sparse.csr_array(-values), sparse.eye_array(n)]),
        np.zeros(n),
        bounds=[(None, None)] * free + [(0, 1)] * n,
        options={"time_limit": _PROGRAMME_SECONDS},
    )
    if result.success:
        lost.flat[empty] = result.x[free:] > 0.5
    return lost
