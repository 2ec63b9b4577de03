"""Fields on a graph of neighbours: `icar`, `bym2` and `car`."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from hbcore._native.terms.convolution import Convolution
from hbcore._native.terms.leroux import Leroux
from hbcore._native.terms.precision import Precision
from hbcore._runtime import require_memory
from hbcore.formula import GroupingFactor
from hbcore.mixed.fields.field import Conditionals, Field, conditionals, pinned
from hbcore.mixed.fields.hyperparameter import Hyperparameter, Tabulated, penalised_share
from hbcore.relations.graphs import Graph

_SHARES = 1e-4, 1 - 1e-4  # of a search
_MAINLAND = 0.9  # the least share of the areas in a component that stands for the whole map


class Areal(Field):
    """Its levels are the graph's nodes, with or without rows."""

    needs_graph = True

    def __init__(self, factor: GroupingFactor, graph: Graph) -> None:
        self.factor, self.graph = factor, graph.tied_to(factor.levels, factor.name)
        self.places, weights = self.graph.places(factor.levels, factor.name), self.graph.weights
        if not weights.nnz:
            raise ValueError(f"the graph of {factor.name} has no edges; write (1 | area) for independent effects")
        weights = weights / weights.data.mean()  # so that their units mean nothing
        self.laplacian = sparse.csr_array(sparse.diags_array(weights.sum(axis=1)) - weights)
        self.n_components, self.component = connected_components(weights, directed=False)
        self.part = self._precision()

    @abstractmethod
    def _precision(self) -> Precision: ...

    def labels(self) -> Any:
        return self.graph.ids_like(self.factor.variable_levels[0])

    def locate(self, columns: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        return self.graph.locate(columns[0], self.factor.name), np.full((len(columns[0]), 1), np.nan)


class Icar(Areal):
    """Besag's intrinsic autoregression, scaled as by Freni-Sterrantino, Ventrucci and Rue (2018).

    Each component sums to zero, and the geometric mean of its variances is one. An island has an independent effect.
    """

    @cached_property
    def _scaled(self) -> tuple[Any, np.ndarray, np.ndarray]:
        """The singular precision, its null vectors, and a level of each."""
        sizes, m = np.bincount(self.component), len(self.component)
        joined, islands = np.flatnonzero(sizes > 1), sparse.diags_array(1.0 * (sizes[self.component] == 1))
        require_memory(100 * len(joined) * m, f"the {len(joined):,} components of a graph", "use car() instead")
        null = (self.component == joined[:, None]) / np.sqrt(sizes[joined, None])
        variances = pinned(self.laplacian + islands, null, pins := null.argmax(axis=1)).at().variances()
        scales = np.exp(np.bincount(self.component, np.log(variances)) / sizes)
        return sparse.diags_array(scales[self.component]) @ self.laplacian + islands, null, pins

    def _precision(self) -> Precision:
        return pinned(*self._scaled)

    def conditionals(self, theta: np.ndarray, effects: np.ndarray, has_constant: bool) -> Conditionals:
        """A constant takes up the sum of only one component, and must shift any others negligibly."""
        sizes = np.bincount(self.component)[self.component]
        return conditionals(self._scaled[0], effects, (sizes == 1) | (has_constant & (sizes >= _MAINLAND * len(sizes))))


class Bym2(Icar):
    """Riebler et al.'s (2016) sum of that field and independent effects. `mixing` is the field's share of variance."""

    hidden = "structured"

    def _precision(self) -> Precision:
        words = "penalised complexity, with P(mixing < 0.5) about 2/3"
        mixing = Hyperparameter("mixing", (0, 1), _SHARES, (0.5,), self._prior, words)
        return Convolution(super()._precision(), mixing)

    def conditionals(self, theta: np.ndarray, effects: np.ndarray, has_constant: bool) -> Conditionals:
        """The independent part is free even where the structured one is tied."""
        sums, structured = np.split(effects, 2, axis=1)
        deviations, variances = map(np.nan_to_num, super().conditionals(theta, structured, has_constant))
        return sums - structured + deviations, 1 - theta + theta * variances

    def _prior(self) -> Tabulated:
        """The divergence leaves out each component's mean, which would put the pure field infinitely far away."""
        (Q, null, pins), field = self._scaled, super()._precision().at()
        m, count, trace = Q.shape[0], len(null), field.variances().sum()
        log_product = field.relation()[1] - np.log(Q.diagonal()[pins] * null.max(axis=1) ** 2).sum()  # of eigenvalues

        def divergence(share: float) -> float:
            blend = Precision(sparse.csr_array((1 - share) * Q + share * sparse.eye_array(m))).at().relation()[1]
            return share * (trace - m + count) - (blend - count * math.log(share) - log_product)

        return penalised_share(divergence)


class Car(Areal):
    """Leroux's proper autoregression, which has independent effects at a `dependence` of zero."""

    def _precision(self) -> Precision:
        words = "penalised complexity, with P(dependence < 0.5) about 2/3"
        dependence = Hyperparameter("dependence", (0, 1), (0, _SHARES[1]), (0.5, 0.97), self._prior, words)
        matrix = (self.laplacian + sparse.eye_array(len(self.component))).tocsr().sorted_indices()
        matrix.setdiag(self.laplacian.diagonal())  # which stores an island's zero
        return Leroux(matrix, dependence)

    def _prior(self) -> Tabulated:
        """The divergence is from independent effects of the same mean variance, without the components' means."""
        count, rank = self.n_components, len(self) - self.n_components

        def divergence(dependence: float) -> float:
            own = self.part.at([dependence])
            trace = own.variances().sum() - count / (1 - dependence)
            return rank * math.log(max(trace, 1e-300) / rank) + own.relation()[1] - count * math.log1p(-dependence)

        return penalised_share(divergence)

    def variance(self, recorded: np.ndarray) -> float:
        raise ValueError(
            f"the sd of {self.factor.name} is conditional on the neighbours, so it has no share; use bym2()"
        )

    @property
    def diagonal(self) -> np.ndarray:
        return np.array(self.variance(self.places))
