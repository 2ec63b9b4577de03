"""Likelihood-ratio tests, and the search over decomposable graphs."""

import heapq
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from hbcore._checks import as_integer


class Test(NamedTuple):
    """Twice the log-likelihood ratio, referred to the chi-square distribution."""

    deviance: float
    df: int
    p_value: float

    @classmethod
    def of(cls, deviance: float, df: int) -> "Test":
        deviance = max(float(deviance), 0.0)
        return cls(deviance, df, float(special.chdtrc(df, deviance)) if df > 0 else np.nan)


def bit_sets(adjacency: np.ndarray) -> list[int]:
    """Each node's neighbours as the bits of an integer."""
    return [int.from_bytes(row.tobytes(), "little") for row in np.packbits(adjacency, axis=1, bitorder="little")]


def _members(bits: int) -> Iterator[int]:
    while bits:
        yield (bits & -bits).bit_length() - 1
        bits &= bits - 1


def stays_decomposable(near: Sequence[int], a: int, b: int) -> bool:
    """An edge may go if its ends' common neighbours are complete, and may come if they separate its ends."""
    common = near[a] & near[b]
    if near[a] >> b & 1:
        return all(common & ~near[c] == 1 << c for c in _members(common))
    reached = frontier = 1 << a
    while frontier:
        beyond = 0
        for c in _members(frontier):
            beyond |= near[c]
        if beyond >> b & 1:
            return False
        frontier = beyond & ~(reached | common)
        reached |= frontier
    return True


def search(names: Sequence[Any], log_evidence: Callable[[list[int]], float], max_graphs: int) -> pd.DataFrame:
    """Best-first search from the empty graph, one edge at a time. `log_evidence` is that of a complete set.

    An edge ab whose ends share the neighbours S changes only the terms Sab, Sa, Sb and S of the graph's evidence.
    Sets of variables, and of edges, are the bits of an integer.
    """
    max_graphs = as_integer("max_graphs", max_graphs, minimum=1)
    pairs = list(combinations(range(len(names)), 2))

    @cache
    def score(bits: int) -> float:
        return log_evidence(list(_members(bits))) if bits else 0.0

    @cache
    def worth(a: int, b: int, common: int) -> float:
        return score(common | 1 << a | 1 << b) - score(common | 1 << a) - score(common | 1 << b) + score(common)

    # A queued move is (minus the evidence after it, the graph before it, its edge): most are never made.
    queue = [(-sum(score(1 << a) for a in range(len(names))), 0, -1)]
    found: dict[int, float] = {}
    neighbours = {0: [0] * len(names)}
    best, since_best = -np.inf, 0
    while queue and since_best < max_graphs:
        cost, edges, move = heapq.heappop(queue)
        near = neighbours[edges].copy()
        if move >= 0:
            (a, b), edges = pairs[move], edges ^ 1 << move
            if edges in found:
                continue
            near[a] ^= 1 << b
            near[b] ^= 1 << a
        found[edges], neighbours[edges] = -cost, near
        best, since_best = (-cost, 1) if -cost > best else (best, since_best + 1)
        for move, (a, b) in enumerate(pairs):
            if stays_decomposable(near, a, b):
                gain = worth(a, b, near[a] & near[b])
                heapq.heappush(queue, (cost + gain if near[a] >> b & 1 else cost - gain, edges, move))
    ranked = heapq.nlargest(max_graphs, found, key=found.__getitem__)
    evidence = np.array([found[edges] for edges in ranked])
    graphs = [[(names[pairs[k][0]], names[pairs[k][1]]) for k in _members(edges)] for edges in ranked]
    result = pd.DataFrame({"edges": graphs, "log_evidence": evidence, "probability": special.softmax(evidence)})
    result.attrs["exhaustive"] = (
        all(edges ^ 1 << move in found for _, edges, move in queue) and len(found) <= max_graphs
    )
    return result
