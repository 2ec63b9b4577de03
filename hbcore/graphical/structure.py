"""The orderings of a graph's nodes that the models compute with."""

import graphlib
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from hbcore._checks import hint


def position(names: Mapping[Any, int], name: Hashable, what: str = "variable") -> int:
    if name not in names:
        raise ValueError(f"the model has no {what} {name!r}{hint(name, map(str, names))}")
    return names[name]


def checked_edges(edges: Any) -> list[tuple[Any, Any]]:
    if isinstance(edges, str) or not isinstance(edges, Iterable):
        raise TypeError(f"graph must be a networkx graph, a dict or a list of edges, not {type(edges).__name__}")
    pairs = []
    for edge in edges:
        if isinstance(edge, str) or not hasattr(edge, "__len__") or len(edge) != 2:
            raise ValueError(f"each edge must be a pair of nodes, not {edge!r:.60}")
        first, second = edge
        if first == second:
            raise ValueError(f"{first!r} cannot neighbour itself; remove that edge")
        pairs.append((first, second))
    return pairs


def topological_order(parents: Mapping[Any, Iterable[Any]]) -> list[Any]:
    try:
        return list(graphlib.TopologicalSorter(parents).static_order())
    except graphlib.CycleError as error:
        cycle = " -> ".join(map(str, error.args[1]))
        raise ValueError(f"the graph has a cycle, {cycle}; remove or reverse one of its arrows") from None


def adjacency_of(n: int, complete_sets: Iterable[Iterable[int]]) -> np.ndarray:
    adjacency = np.zeros((n, n), bool)
    for members in map(list, complete_sets):
        adjacency[np.ix_(members, members)] = True
    np.fill_diagonal(adjacency, False)
    return adjacency


def named_edges(adjacency: np.ndarray, names: Any) -> list[tuple[Any, Any]]:
    return [(names[i], names[j]) for i, j in np.argwhere(np.triu(adjacency, 1)).tolist()]


def perfect_parents(adjacency: np.ndarray) -> dict[int, list[int]] | None:
    """A directed graph with the same independences, parents first, or None if the graph is not decomposable.

    By maximum cardinality search (Tarjan and Yannakakis, 1984). Each node's parents are all joined to one another.
    """
    n = len(adjacency)
    parents, placed, votes = {}, np.zeros(n, bool), np.zeros(n, int)
    for _ in range(n):
        node = int(np.where(placed, -1, votes).argmax())
        earlier = np.flatnonzero(adjacency[node] & placed)
        if adjacency[np.ix_(earlier, earlier)].sum() != len(earlier) * (len(earlier) - 1):
            return None
        parents[node], placed[node] = earlier.tolist(), True
        votes += adjacency[node]
    return parents


def maximal(sets: Iterable[Iterable[int]]) -> list[tuple[int, ...]]:
    """The distinct sets that no other contains, each sorted, in their first order."""
    distinct = list(dict.fromkeys(map(frozenset, sets)))
    return [tuple(sorted(members)) for members in distinct if not any(members < other for other in distinct)]


def perfect_cliques(parents: Mapping[int, list[int]]) -> list[tuple[int, ...]]:
    return maximal([*earlier, node] for node, earlier in parents.items())
