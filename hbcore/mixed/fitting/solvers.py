"""The solver as a part of a fit: what differs between a Cholesky factor and conjugate gradients."""

from collections.abc import Mapping
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np

from hbcore._native.fitting.mixed_objective import MixedObjective
from hbcore._runtime import run_interruptibly
from hbcore.mixed.fitting.restarts import End
from hbcore.mixed.form import loadings

if TYPE_CHECKING:
    from hbcore.mixed.fitting.estimate import Estimate
    from hbcore.mixed.fitting.likelihood import MarginalLikelihood


class Solver:
    """The direct one, whose results are exact."""

    name = "direct"
    numerical_error: Mapping[str, float] = MappingProxyType({"effects": 0.0, "variances": 0.0, "loglik": 0.0})

    def prepared(self, objective: MixedObjective) -> MixedObjective:
        """A new objective, ready for use."""
        return objective

    def search(self, likelihood: "MarginalLikelihood", objective: MixedObjective, tolerance: float) -> End:
        return likelihood.search(objective, tolerance)

    def value_at(self, objective: MixedObjective, point: np.ndarray) -> float:
        """As accurately as a search reports it."""
        return objective.settle(point)

    def error_variances(self, estimate: "Estimate") -> list[np.ndarray]:
        """For each group, by size: the prediction error variances, and their numerical standard errors."""
        (blocks, whole), form, found = estimate.error_blocks, estimate.form, []
        for f, group in enumerate(form.by_size):
            if group.loadings is not None and whole is not None:
                arguments = form.gram, f, whole, group.loadings, group.to_user, estimate.roots[f][0, 0] ** 2
                found.append(estimate.variance * run_interruptibly(partial(loadings.error_variances, *arguments)))
            else:
                root = estimate.root(group)
                found.append((root @ blocks[f] * root).sum(axis=2))
        return [np.array([variances, np.zeros_like(variances)]) for variances in found]

    def notes(self, estimate: "Estimate") -> list[str]:
        return []

    def approximation(self) -> dict[str, Any]:
        """What the search chose, for a file."""
        return {"solver": self.name}

    def restore(self, approximation: dict[str, Any]) -> None:
        """Be as that search left it."""
