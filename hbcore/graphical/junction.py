"""Exact inference in a product of tables."""

import math
from collections.abc import Hashable, Sequence
from itertools import pairwise

import numpy as np

from hbcore._checks import listing
from hbcore._native.graphical.elimination import eliminate
from hbcore._native.graphical.junction import Propagation
from hbcore._runtime import require_memory

_SURELY_FITS = 10**6  # cells
_WAY_OUT = "remove edges, merge states or sample instead"


class TooManyCellsError(Exception):
    """A junction tree would pass the budget that its caller set."""


class JunctionTree:
    """For tables over `scopes`. The joint distribution of the variables `together` can be read too."""

    def __init__(
        self,
        names: Sequence[Hashable],
        sizes: Sequence[int],
        scopes: Sequence[Sequence[int]],
        together: Sequence[int] = (),
        budget: float = math.inf,
    ) -> None:
        steps = eliminate(sizes, [*scopes, together], budget)
        cells = [step[2] for step in steps]
        if sum(cells) > budget:
            raise TooManyCellsError
        if (largest := max(cells, default=0)) > _SURELY_FITS:
            v, near, _ = steps[cells.index(largest)]
            members = [names[a] for a in sorted([v, *near])]
            require_memory(16 * largest, f"a clique of {len(members)} variables ({listing(members, 5)})", _WAY_OUT)
        self._kernel = Propagation(sizes, steps, scopes, together)
        require_memory(self._kernel.n_bytes, "the junction tree", _WAY_OUT)
        self._n_factors, self._n_variables = len(scopes), len(sizes)

    def marginals(self, factors: np.ndarray, case: np.ndarray, logs: bool = False) -> tuple[float, list[np.ndarray]]:
        """The log weight of the case, a state or -1 for each variable, and each variable's distribution given it."""
        first, last = self._n_factors, self._n_factors + self._n_variables
        total, distributions = self._kernel.run(factors, case, [1.0], first, last, logs)
        starts = self._kernel.starts[first : last + 1]
        return float(total[0]), [distributions[a - starts[0] : b - starts[0]] for a, b in pairwise(starts)]

    def distribution(
        self, factors: np.ndarray, case: np.ndarray, variable: int | None = None
    ) -> tuple[float, np.ndarray]:
        """The same for one variable, or else for those named `together`."""
        view = self._n_factors + (self._n_variables if variable is None else variable)
        total, distribution = self._kernel.run(factors, case, [1.0], view, view + 1)
        return float(total[0]), distribution

    def expected_counts(self, factors: np.ndarray, cases: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, ...]:
        """Each case's log weight, and the expected count in each cell of the factors."""
        return self._kernel.run(factors, cases, weights, 0, self._n_factors)
