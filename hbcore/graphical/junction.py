"""Exact inference in a product of tables."""

import heapq
import math
from collections.abc import Hashable, Iterator, Sequence
from itertools import combinations, pairwise

import numpy as np

from hbcore._checks import listing
from hbcore._native.junction import Propagation
from hbcore._runtime import require_memory

_HOPELESS = 64  # neighbours; no memory could hold their table, so its fill is not worth counting


def eliminate(sizes: Sequence[int], scopes: Sequence[Sequence[int]]) -> Iterator[tuple[int, set[int], float]]:
    """Each variable, its neighbours when it is summed out, and the cells of their table.

    The next is the one whose new edges weigh least, an edge weighing the product of its ends' sizes. The heuristics of
    networkx count variables, not cells.
    """
    neighbours: list[set[int]] = [set() for _ in sizes]
    for scope in scopes:
        for a, b in combinations([v for v in scope if sizes[v] > 1], 2):
            neighbours[a].add(b)
            neighbours[b].add(a)

    def cost(v: int) -> tuple[float, float, int]:
        if len(near := neighbours[v]) > _HOPELESS:
            return math.inf, 2.0**_HOPELESS, v
        fill = sum(sizes[a] * sizes[b] for a, b in combinations(near, 2) if b not in neighbours[a])
        return fill, math.prod((sizes[a] for a in near), start=float(sizes[v])), v

    costs = {v: cost(v) for v in range(len(sizes))}
    queue = sorted(costs.values())
    while costs:
        entry = _, cells, v = heapq.heappop(queue)
        if costs.get(v) != entry:
            continue
        del costs[v]
        yield v, neighbours[v], cells
        changed = set(neighbours[v])
        for a, b in combinations(neighbours[v], 2):
            if b not in neighbours[a]:
                changed |= neighbours[a] & neighbours[b]
                neighbours[a].add(b)
                neighbours[b].add(a)
        for a in neighbours[v]:
            neighbours[a].remove(v)
        for a in changed - {v}:
            costs[a] = cost(a)
            heapq.heappush(queue, costs[a])


class JunctionTree:
    """For tables over `scopes`. The joint law of the variables `together` can be read too."""

    def __init__(
        self,
        names: Sequence[Hashable],
        sizes: Sequence[int],
        scopes: Sequence[Sequence[int]],
        together: Sequence[int] = (),
    ) -> None:
        steps, largest = [], 0.0
        for v, near, cells in eliminate(sizes, [*scopes, together]):
            steps.append((v, sorted(near)))
            if cells > largest:
                largest, members = cells, [names[a] for a in (v, *near)]
                what = f"a clique of {len(members)} variables ({listing(members, 5)})"
                require_memory(16 * cells, what, "remove edges, merge states or sample instead")
        rank = {v: k for k, (v, _) in enumerate(steps)}
        cliques: list[list[int]] = [[]]
        separators: list[list[int]] = [[]]
        parents = [0]
        home: dict[int, int] = {}

        def holder(scope: Sequence[int]) -> int:
            varying = [v for v in scope if sizes[v] > 1]
            return home[min(varying, key=rank.__getitem__)] if varying else 0

        for v, earlier in reversed(steps):
            home[v] = parent = holder(earlier)
            if len(cliques[parent]) > len(earlier):
                home[v] = len(cliques)
                cliques.append(earlier.copy())
                separators.append(earlier)
                parents.append(parent)
            if sizes[v] > 1:
                cliques[home[v]].insert(0, v)  # so that the separator's cells are contiguous
        self.n_cells = sum(math.prod(sizes[v] for v in table) for table in cliques + separators)
        require_memory(
            8 * (self.n_cells + largest), "the junction tree", "remove edges, merge states or sample instead"
        )
        views = [*scopes, *([v] for v in range(len(sizes))), together]
        self._kernel = Propagation(sizes, cliques, parents, separators, views, list(map(holder, views)), len(scopes))
        self._n_factors, self._n_variables = len(scopes), len(sizes)

    def marginals(self, factors: np.ndarray, case: np.ndarray, logs: bool = False) -> tuple[float, list[np.ndarray]]:
        """The log weight of the case, a state or -1 for each variable, and each variable's law given it."""
        first, last = self._n_factors, self._n_factors + self._n_variables
        total, laws = self._kernel.run(factors, case, [1.0], first, last, logs)
        starts = self._kernel.starts[first : last + 1]
        return float(total[0]), [laws[a - starts[0] : b - starts[0]] for a, b in pairwise(starts)]

    def law(self, factors: np.ndarray, case: np.ndarray, variable: int | None = None) -> tuple[float, np.ndarray]:
        """The same for one variable, or else for those named `together`."""
        view = self._n_factors + (self._n_variables if variable is None else variable)
        total, law = self._kernel.run(factors, case, [1.0], view, view + 1)
        return float(total[0]), law

    def expected_counts(self, factors: np.ndarray, cases: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, ...]:
        """Each case's log weight, and the expected count in each cell of the factors."""
        return self._kernel.run(factors, cases, weights, 0, self._n_factors)
