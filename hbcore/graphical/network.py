"""Discrete Bayesian networks."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from hbcore._checks import RngLike, as_generator, as_integer, as_names, listing
from hbcore._labels import by_name, index_of
from hbcore._report import Report, Reportable
from hbcore._runtime import require_memory
from hbcore.distributions.base import non_negative
from hbcore.graphical.cases import as_levels, state_of
from hbcore.graphical.junction import JunctionTree, TooManyCellsError
from hbcore.graphical.structure import checked_edges, position, topological_order

if TYPE_CHECKING:
    from hbcore.graphical.learning import NetworkFit

Evidence = Mapping[Any, Any] | None

_FEW_CELLS = 3000  # a node; propagating through so many costs less than planning a smaller tree
_MOST_CELLS = 4 * 10**6
_KEPT_TREES = 16


def parents_of(graph: Any) -> dict[Any, tuple[Any, ...]]:
    """From a networkx DiGraph, a dict of parents, or (parent, child) pairs."""
    parents: dict[Any, list[Any]] = {}
    if hasattr(graph, "is_directed"):
        if not graph.is_directed():
            raise ValueError("a Bayesian network needs a directed graph")
        graph = graph.pred
    if isinstance(graph, Mapping):
        parents = {node: as_names(above) for node, above in graph.items()}
    else:
        for parent, child in checked_edges(graph):
            parents.setdefault(parent, [])
            parents.setdefault(child, []).append(parent)
    for node in topological_order(parents):
        if len(set(parents.setdefault(node, []))) < len(parents[node]):
            raise ValueError(f"{node!r} lists a parent twice")
    return {node: tuple(above) for node, above in parents.items()}


def _checked_table(node: Hashable, values: ArrayLike, n_parents: int) -> np.ndarray:
    table = np.asarray(non_negative(f"the table of {node!r}", values))
    if table.ndim != n_parents + 1:
        raise ValueError(f"the table of {node!r} needs an axis for each of its {n_parents} parents, then its own")
    totals = table.sum(axis=-1, keepdims=True)
    if (wrong := np.abs(totals - 1) > 1e-6).any():
        raise ValueError(f"the table of {node!r} must sum to 1 along its last axis, not to {totals[wrong][0]:g}")
    table = table / totals
    table.flags.writeable = False
    return table


def _by_state(
    parents: Mapping[Any, tuple[Any, ...]], tables: Mapping[Any, Any], states: Mapping[Any, Any]
) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """The states, which are a labelled table's unless they are given, and such tables in their order."""
    states, tables = dict(states), dict(tables)
    scopes = {node: (*above, node) for node, above in parents.items() if index_of(tables[node]) is not None}
    scopes = {node: scope for node, scope in scopes.items() if len(scope) == tables[node].ndim}
    for node, scope in scopes.items():
        for member, labels in zip(scope, tables[node].axes, strict=True):
            if not isinstance(labels, pd.RangeIndex):
                states.setdefault(member, labels)
    for node, scope in scopes.items():
        levels = [as_levels(v, states.get(v, size)) for v, size in zip(scope, tables[node].shape, strict=True)]
        tables[node] = by_name(tables[node], f"the table of {node!r}", *levels)
    return states, tables


class BayesianNetwork(Reportable):
    """`graph` is a dict of parents, (parent, child) pairs or a networkx DiGraph.

    `tables[node]` has an axis for each parent, in the graph's order, and a last axis that sums to one. `states[node]`
    labels the node's states, which are otherwise those of a labelled table, or numbered from 0.
    """

    def __init__(self, graph: Any, tables: Mapping[Any, ArrayLike], states: Mapping[Any, Any] | None = None) -> None:
        if not isinstance(tables, Mapping) or not tables:
            raise TypeError("tables must be a dict with a table of probabilities for each node")
        self._parents, states = dict.fromkeys(tables, ()) | parents_of(graph), states or {}
        if lacking := [node for node in self._parents if node not in tables]:
            raise ValueError(f"there is no table for {listing(map(repr, lacking))}")
        self.names = tuple(self._parents)
        self._index = {node: v for v, node in enumerate(self.names)}
        for node in states:
            position(self._index, node, "node")
        self._scopes = [[self._index[a] for a in (*above, node)] for node, above in self._parents.items()]
        states, tables = _by_state(self._parents, tables, states)
        self._tables = [_checked_table(node, tables[node], len(above)) for node, above in self._parents.items()]
        self._levels = [
            as_levels(node, states.get(node, table.shape[-1]))
            for node, table in zip(self.names, self._tables, strict=True)
        ]
        self._sizes = list(map(len, self._levels))
        for node, scope, table in zip(self.names, self._scopes, self._tables, strict=True):
            if table.shape != (shape := tuple(self._sizes[v] for v in scope)):
                axes = listing(self.names[v] for v in scope)
                raise ValueError(f"the table of {node!r} has shape {table.shape}, but {axes} have {shape} states")
        self._factors = np.concatenate(self._tables, axis=None)
        self._trees: dict[Any, tuple[list[int], JunctionTree]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._parents, self.tables, self.states)

    @property
    def parents(self) -> Mapping[Any, tuple[Any, ...]]:
        """Each node's parents, in the order of its table's axes."""
        return MappingProxyType(self._parents)

    @property
    def tables(self) -> dict[Any, np.ndarray]:
        """Each node's conditional probabilities, with an axis for each parent and a last one for itself."""
        return dict(zip(self.names, self._tables, strict=True))

    @property
    def states(self) -> dict[Any, list[Any]]:
        """Each node's states, in the order of its axis."""
        return {levels.name: levels.tolist() for levels in self._levels}

    @staticmethod
    def learn(
        graph: Any,
        data: Any,
        *,
        counts: str | None = None,
        states: Mapping[Any, Any] | None = None,
        prior_count: float | Mapping[Any, ArrayLike] = 1.0,
        rng: RngLike = None,
        tolerance: float = 1e-8,
        max_iterations: int = 10_000,
    ) -> "NetworkFit[BayesianNetwork]":
        """Tables from data, by EM if values are missing. A node with `states` and no column is hidden.

        `prior_count` cases are spread evenly over each table; a dict gives each node's Dirichlet parameters instead.
        `rng` breaks the symmetry among a hidden node's states.
        """
        from hbcore.graphical.learning import learn

        return learn(
            BayesianNetwork, parents_of(graph), data, counts, states or {}, prior_count, rng, tolerance, max_iterations
        )

    def _case(self, given: Evidence) -> dict[int, int]:
        if not isinstance(given, Mapping | None):
            raise TypeError(f"the evidence must be a dict from nodes to states, not {type(given).__name__}")
        case = {position(self._index, node, "node"): label for node, label in (given or {}).items()}
        return {v: state_of(self._levels[v], label) for v, label in case.items()}

    @cached_property
    def _small_tree(self) -> JunctionTree | None:
        """The tree of the whole network, if it is cheap enough to serve every query."""
        budget = min(_FEW_CELLS * len(self.names), _MOST_CELLS)
        try:
            return JunctionTree(self.names, self._sizes, self._scopes, budget=budget)
        except TooManyCellsError:
            return None

    def _ancestry(self, nodes: Iterable[int]) -> list[int]:
        found = set(nodes)
        waiting = list(found)
        while waiting:
            for v in self._scopes[waiting.pop()]:
                if v not in found:
                    found.add(v)
                    waiting.append(v)
        return sorted(found)

    def _prepare(
        self, wanted: Sequence[int] | None, case: dict[int, int]
    ) -> tuple[JunctionTree, np.ndarray, np.ndarray]:
        """A tree for the joint distribution of `wanted`, or for all marginals, with its factors and row of evidence.

        In a large network only ancestors matter, and each seen node is cut out of the tables, which opens loops.
        """
        if (wanted is None or len(wanted) < 2) and self._small_tree:
            row = np.full(len(self.names), -1, np.int32)
            row[list(case)] = list(case.values())
            return self._small_tree, self._factors, row
        cut = {v: state for v, state in case.items() if v not in (wanted or ())}
        key = None if wanted is None else tuple(wanted), frozenset(case)
        if (plan := self._trees.get(key)) is None:
            kept = list(range(len(self.names))) if wanted is None else self._ancestry([*wanted, *case])
            place = {v: k for k, v in enumerate(kept)}
            names, sizes = [self.names[v] for v in kept], [1 if v in cut else self._sizes[v] for v in kept]
            scopes = [[place[a] for a in self._scopes[v]] for v in kept]
            if len(self._trees) >= _KEPT_TREES:
                self._trees.clear()
            plan = self._trees[key] = kept, JunctionTree(names, sizes, scopes, [place[v] for v in wanted or ()])
        kept, tree = plan
        slices = [self._tables[v] for v in kept]
        for k, v in enumerate(kept):
            if not cut.keys().isdisjoint(self._scopes[v]):
                slices[k] = slices[k][tuple([cut.get(a, slice(None)) for a in self._scopes[v]])]
        return tree, np.concatenate(slices, axis=None), np.array([-1 if v in cut else case.get(v, -1) for v in kept])

    def _distribution(self, wanted: list[int], given: Evidence) -> tuple[float, np.ndarray]:
        tree, factors, row = self._prepare(wanted, self._case(given))
        return tree.distribution(factors, row, wanted[0] if len(wanted) == 1 and self._small_tree else None)

    def query(self, *nodes: Hashable, given: Evidence = None) -> pd.Series:
        """The distribution of one node, or the joint distribution of several, given the states of others."""
        wanted = [position(self._index, node, "node") for node in nodes]
        if not wanted or len(set(wanted)) < len(wanted):
            raise ValueError("name one node or several distinct ones")
        total, distribution = self._distribution(wanted, given)
        _require_possible(total, given)
        levels = [self._levels[v] for v in wanted]
        return pd.Series(
            distribution, levels[0].view() if len(levels) == 1 else pd.MultiIndex.from_product(levels), copy=False
        )

    def marginals(self, given: Evidence = None) -> dict[Any, pd.Series]:
        """Every node's distribution given the evidence, from one propagation."""
        tree, factors, row = self._prepare(None, case := self._case(given))
        total, distributions = tree.marginals(factors, row)
        _require_possible(total, given)
        for v, state in case.items():
            distributions[v] = np.eye(1, self._sizes[v], state)[0]
        return {
            node: pd.Series(distribution, levels.view(), copy=False)
            for node, levels, distribution in zip(self.names, self._levels, distributions, strict=True)
        }

    def log_probability(self, evidence: Evidence) -> float:
        """Of the evidence; minus infinity if it is impossible."""
        return min(self._distribution([], evidence)[0], 0.0) if self._case(evidence) else 0.0

    def probability(self, evidence: Evidence) -> float:
        """The probability that the nodes in `evidence` have those states."""
        return math.exp(self.log_probability(evidence))

    def simulate(self, n: int, *, rng: RngLike = None) -> pd.DataFrame:
        """Independent cases, with a categorical column for each node."""
        n, generator = as_integer("n", n), as_generator(rng)
        require_memory(n * (8 * len(self.names) + 32), f"{n:,} cases", "simulate them in batches")
        codes = np.zeros((len(self.names), n), np.int32)
        for v in map(self._index.__getitem__, topological_order(self._parents)):
            above, size = self._scopes[v][:-1], self._sizes[v]
            bounds = self._tables[v].cumsum(axis=-1)
            bounds = (bounds / bounds[..., -1:]).ravel()
            rows = size * np.ravel_multi_index(tuple(codes[above]), self._tables[v].shape[:-1]) if above else 0
            uniform = generator.random(n)
            for bit in reversed(range((size - 1).bit_length())):  # bisection, in all rows at once
                passed = bounds[rows + np.minimum(codes[v] + (1 << bit), size) - 1] <= uniform
                codes[v] += passed << bit
        columns = map(pd.Categorical.from_codes, codes, (levels.rename(None) for levels in self._levels))
        return pd.DataFrame(dict(zip(self.names, columns, strict=True)))

    def _report(self) -> Report:
        parents = [listing(above) for above in self._parents.values()]
        columns = {"node": self.names, "states": map(listing, self._levels), "parents": parents}
        return Report().heading(f"Bayesian network of {len(self.names):,} nodes").table(columns)


def _require_possible(log_probability: float, given: Evidence) -> None:
    if log_probability == -math.inf:
        shown = listing(f"{node}={label!r}" for node, label in (given or {}).items())
        raise ValueError(f"the evidence {shown} is impossible: it has probability zero; check it and the tables' zeros")
