"""Ising and Potts fields on any graph."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Unpack

import numpy as np
import pandas as pd
from scipy import sparse

from hbcore._checks import as_integer, as_real, listing, numbers
from hbcore._labels import by_name
from hbcore._native.graphical.potts import PottsSampler
from hbcore._report import Report, Reportable
from hbcore._runtime import require_memory
from hbcore.distributions.base import finite
from hbcore.graphical.junction import JunctionTree
from hbcore.mcmc import ChainOptions, Posterior, Run, Source, Variable, run_chains
from hbcore.mcmc.source import MakeSampler
from hbcore.relations.graphs import edges_of, is_matrix, weight_matrix

_LARGEST_ENERGY = 1e300


def _read_graph(graph: Any) -> tuple[pd.Index, Any]:
    """The nodes, and the symmetric matrix of the edges' weights."""
    if is_matrix(graph):
        nodes = np.arange(graph.shape[0])
        if isinstance(graph, pd.DataFrame):
            if not (graph.index.is_unique and set(graph.index) == set(graph.columns)):
                raise ValueError("a table of weights must name each node once in its index and once in its columns")
            nodes, graph = graph.index.to_numpy(), graph.loc[:, graph.index].to_numpy()
        weights = sparse.csr_array(graph if sparse.issparse(graph) else numbers("graph", graph), dtype=float)
        if weights.shape != weights.shape[::-1] or (abs(weights - weights.T) > 0).nnz:
            raise ValueError("a matrix of weights must be square and symmetric")
    else:
        listed, first, second, weight = edges_of(graph)
        columns = [column for column in (listed, first, second) if column is not None and len(column)]
        codes, nodes = pd.factorize(pd.concat(columns)) if columns else np.zeros((2, 0), int)
        if (codes < 0).any():
            raise ValueError("a node of the graph is missing (None or NaN); name it or drop its edges")
        low, high = np.sort(codes[len(codes) - 2 * len(weight) :].reshape(2, -1), axis=0)
        weights = weight_matrix(np.asarray(nodes), low, high, weight)
    names = pd.Index(nodes, tupleize_cols=False)
    if not len(names):
        raise ValueError("the graph has no nodes")
    if (loops := weights.diagonal() != 0).any():
        raise ValueError(f"{names[loops.argmax()]!r} cannot neighbour itself; remove that edge")
    return names, weights


class _Field(Reportable):
    """The log weight sums the field at each node's state and the bonds of agreeing neighbours, less a shift."""

    _spins: bool
    _shift = 0.0

    def __init__(self, graph: Any, coupling: float) -> None:
        self.names, weights = _read_graph(graph)
        self._bonds = sparse.csr_array(weights * as_real("coupling", coupling))

    def _set_field(self, field: np.ndarray) -> None:
        self._field = field
        with np.errstate(over="ignore"):
            if not np.abs(self._bonds.data).sum() + np.abs(field).sum() < _LARGEST_ENERGY:
                raise ValueError("the edges' weights, the coupling and the field must be finite, and so must their sum")

    def _by_node(self, field: Any, tail: tuple[int, ...]) -> np.ndarray:
        shape = (len(self.names), *tail)
        require_memory(24.0 * np.prod(shape, dtype=float), "the field", "use fewer nodes or states")
        if isinstance(field, pd.Series | pd.DataFrame):
            if not field.index.is_unique:
                raise ValueError(
                    f"field names {field.index[field.index.duplicated()][0]!r} twice; give each node one row"
                )
            field = by_name(field, "field", range(tail[0])) if tail and field.ndim == 2 else field
            field = dict(zip(field.index, field.to_numpy(), strict=True))
        if isinstance(field, Mapping):
            places = self.names.get_indexer(pd.Index(list(field), tupleize_cols=False))
            if unknown := [node for node, place in zip(field, places, strict=True) if place < 0]:
                raise ValueError(f"field names {listing(map(repr, unknown))}, which the graph lacks")
            given = list(field.values()) or 0.0
        else:
            places, given = slice(None), field
        values, given = np.zeros(shape), finite("field", given)
        try:
            values[places] = given
        except ValueError:
            raise ValueError(f"field must broadcast to the shape {shape}, or be a dict by node") from None
        return values

    @property
    def edges(self) -> list[tuple[Any, Any]]:
        """The joined pairs, by name."""
        upper = sparse.triu(self._bonds, format="coo")
        return list(zip(self.names[upper.row], self.names[upper.col], strict=True))

    @cached_property
    def _exact(self) -> tuple[float, np.ndarray]:
        (n, q), upper = self._field.shape, sparse.triu(self._bonds, format="coo")
        scopes = [*([v] for v in range(n)), *np.column_stack([upper.row, upper.col]).tolist()]
        tree = JunctionTree(self.names.tolist(), [q] * n, scopes)
        require_memory(16.0 * upper.nnz * q * q, "the edges' tables", "sample instead")
        factors = np.concatenate([self._field, np.multiply.outer(upper.data, np.eye(q))], axis=None)
        total, distributions = tree.marginals(factors, np.full(n, -1), logs=True)
        return total - self._shift, np.array(distributions)

    def log_partition(self) -> float:
        """The log of the sum of exp(-energy) over all states, by junction tree: exact, if the graph is thin enough."""
        return self._exact[0]

    def marginals(self) -> pd.DataFrame:
        """The probability of each state at each node, likewise."""
        return pd.DataFrame(self._exact[1], self.names, [-1, 1] if self._spins else None, copy=True)

    def sample(self, draws: int = 1000, *, warmup: int = 1000, **options: Unpack[ChainOptions]) -> Posterior:
        """Gibbs sweeps from random states: `energy`, `magnetisation` (Ising) or `shares` (Potts), and each `state`.

        The options are those of every sampler, such as `chains` and `rng`.
        """
        return run_chains(FieldSource(self), draws, warmup, **options)

    def _report(self) -> Report:
        (n, q), edges = self._field.shape, self._bonds.nnz // 2
        return Report().heading(f"{type(self).__name__} field").line(f"{n:,} nodes, {edges:,} edges, {q:,} states")


@dataclass(frozen=True, eq=False)
class FieldSource(Source):
    field: _Field

    def variables(self) -> list[Variable]:
        n, q = self.field._field.shape
        order = Variable("magnetisation") if self.field._spins else Variable("shares", (q,))
        state = Variable("state", (n,), lambda: [self.field.names.tolist()], latent=True, discrete=True)
        return [Variable("energy", discrete=True), order, state]

    def prepare(self) -> MakeSampler:
        field = self.field
        return lambda stream: PottsSampler(stream, field._bonds, field._field, field._shift, field._spins)

    def posterior(self, run: Run) -> Posterior:
        return Posterior(run, self)


class Potts(_Field):
    """States 0, 1, ... with -energy = coupling * (the weight of the edges whose ends agree) + sum of field[i, x_i].

    `graph` is a networkx graph, a dict of neighbours, edges with optional weights, or a matrix of weights.
    """

    _spins = False

    def __init__(self, graph: Any, states: int, coupling: float = 1.0, field: Any = 0.0) -> None:
        super().__init__(graph, coupling)
        self._set_field(self._by_node(field, (as_integer("states", states, minimum=2, maximum=10**6),)))


class Ising(_Field):
    """Spins -1 and 1 with -energy = coupling * (the sum over edges of weight s_i s_j) + the sum of field[i] s_i."""

    _spins = True

    def __init__(self, graph: Any, coupling: float = 1.0, field: Any = 0.0) -> None:
        super().__init__(graph, 2 * as_real("coupling", coupling))  # s_i s_j = 2 [s_i = s_j] - 1
        self._set_field(np.outer(self._by_node(field, ()), [-1, 1]))
        self._shift = float(self._bonds.sum()) / 4
