"""The conjugate posterior of a decomposable log-linear model: hyper-Dirichlet (Dawid and Lauritzen, 1993)."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from hbcore._checks import RngLike, as_generator, as_integer, listing
from hbcore._report import Report, Reportable
from hbcore._runtime import require_memory
from hbcore._saveable import Saveable
from hbcore.distributions import Dirichlet
from hbcore.graphical import support
from hbcore.graphical.cases import Cases


class HyperDirichlet(Reportable, Saveable):
    """A distribution of cell probabilities: an independent Dirichlet for each variable given its perfect parents."""

    def __init__(self, cases: Cases, cliques: support.Sets, parents: dict[int, list[int]], prior_count: float) -> None:
        self._cases, self._cliques, self._parents, self._prior_count = cases, cliques, parents, prior_count
        self.log_evidence = sum(
            cases.log_evidence([*earlier, axis], prior_count)
            - (cases.log_evidence(earlier, prior_count) if earlier else 0)
            for axis, earlier in parents.items()
        )

    def _alpha(self, axes: Sequence[int]) -> np.ndarray:
        counts = self._cases.tabulate(axes)
        return counts + self._prior_count / counts.size

    def _names(self, axes: Iterable[int]) -> tuple[Any, ...]:
        return tuple(self._cases.levels[axis].name for axis in axes)

    @property
    def cliques(self) -> dict[tuple[Any, ...], Dirichlet]:
        """The distribution of each clique's table of probabilities, flattened in C order."""
        return {self._names(clique): Dirichlet(self._alpha(clique).ravel()) for clique in self._cliques}

    def _conditionals(self) -> dict[int, Dirichlet]:
        return {axis: Dirichlet(self._alpha([*earlier, axis])) for axis, earlier in self._parents.items()}

    def _joint(self, tables: Mapping[int, np.ndarray], leading: tuple[int, ...]) -> np.ndarray:
        shape = self._cases.shape
        joint = np.ones((*leading, *shape))
        for axis, table in tables.items():
            family, k = [*self._parents[axis], axis], len(leading)
            ordered = table.transpose(*range(k), *np.argsort(family) + k)
            joint *= ordered.reshape(*leading, *(n if a in family else 1 for a, n in enumerate(shape)))
        return joint

    def mean(self) -> np.ndarray:
        """The probability that the next case falls in each cell."""
        return self._joint({axis: distribution.mean() for axis, distribution in self._conditionals().items()}, ())

    def rvs(self, size: int, *, rng: RngLike = None) -> np.ndarray:
        """Independent tables of probabilities, along a first axis."""
        size, generator = as_integer("size", size), as_generator(rng)
        require_memory(40.0 * size * math.prod(self._cases.shape), f"{size:,} tables", "draw them in batches")
        distributions = self._conditionals().items()
        return self._joint(
            {
                axis: distribution.rvs((size, *distribution.batch_shape), rng=generator)
                for axis, distribution in distributions
            },
            (size,),
        )

    def _report(self) -> Report:
        cliques = listing((":".join(map(str, self._names(clique))) for clique in self._cliques), 30)
        return Report().heading("Hyper-Dirichlet posterior").line(cliques).line(f"Log evidence {self.log_evidence:.4f}")
