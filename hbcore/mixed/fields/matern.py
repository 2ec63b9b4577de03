"""`matern(x, y, nu=)`: a stationary field at scattered locations, whose `range` is estimated."""

import math
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy.spatial import KDTree

from hbcore._checks import as_real
from hbcore._native.terms.precision import Precision
from hbcore._native.terms.vecchia import Vecchia
from hbcore._runtime import require_memory, run_interruptibly
from hbcore.formula import GroupingFactor
from hbcore.mixed.fields.field import ContinuousField
from hbcore.mixed.fields.hyperparameter import Hyperparameter, Tabulated
from hbcore.mixed.fields.times import elapsed

MOST_EXACT = 500  # locations. Beyond that the set that is treated exactly shrinks by degrees.


class Matern(ContinuousField):
    """At a distance of one `range` the correlation is about 0.13, whatever the smoothness `nu`."""

    part: Vecchia

    def __init__(self, factor: GroupingFactor, graph: Any = None) -> None:
        super().__init__(factor)
        self._nu = as_real(f"nu in {factor.name}", self.options["nu"], above=0.0999, below=10.001)
        if any(own.dtype.kind not in "iufMm" for own in factor.variable_levels):
            raise ValueError(f"{factor.name} needs coordinates that are numbers; for labelled areas use bym2()")
        if factor.n_levels < 4:
            raise ValueError(f"{factor.name} needs at least 4 distinct locations, and has {factor.n_levels}")
        self.points = self.coordinates(self.columns)
        diameter, dimensions = float(np.linalg.norm(np.ptp(self.points, axis=0))), self.points.shape[1]
        spacing = max(float(np.median(self._tree.query(self.points, [2])[0])), 1e-6 * diameter)
        starts = math.sqrt(3 * spacing * diameter / 2), 2 * spacing, diameter
        short = float(np.linalg.norm(np.ptp(self.points[self.first_levels], axis=0))) / 20
        words = f"penalised complexity, with P(range < {short:.4g}) = 0.05"
        prior, limits = (
            partial(_prior, short, dimensions),
            (spacing / 10, diameter * 100 ** np.clip(1 / self._nu, 1, 2)),
        )
        ridge = partial(_ridge, 2 * self._nu, math.log(starts[0]))
        self._range = Hyperparameter("range", (0, math.inf), limits, starts, prior, words, True, ridge)
        self.part = self._precision(self.points)

    @cached_property
    def _tree(self) -> KDTree:
        return KDTree(self.points)

    def coordinates(self, columns: Sequence[np.ndarray]) -> np.ndarray:
        return np.column_stack(list(map(elapsed, self.factor.variable_levels, columns)))

    def _precision(self, points: np.ndarray) -> Vecchia:
        m = len(points)
        count = _n_neighbours(m)
        require_memory(600 * count * m, f"a field at {m:,} locations", "round the coordinates")
        n_leading = min(m, max(MOST_EXACT**2 // m, count))
        order = np.arange(m) if n_leading == m else coarse_to_fine(points)
        sets = run_interruptibly(lambda: earlier_neighbours(points[order], n_leading, count), long=m > 10_000)
        return Vecchia(points, order[:n_leading], order[sets], self._nu, self._range)

    def neighbours(self, targets: np.ndarray) -> np.ndarray:
        if len(self.points) <= 2 * MOST_EXACT:
            return np.arange(len(self.points))[None]
        return self._tree.query(targets, 2 * _n_neighbours(len(self.points)))[1]

    def krige(self, targets: np.ndarray, neighbours: np.ndarray, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.part.krige(targets, neighbours, theta[0])

    def extended(self, targets: np.ndarray) -> tuple[Precision, np.ndarray]:
        return self._precision(points := np.vstack([self.points, targets])), np.arange(len(points))


def _n_neighbours(n_locations: int) -> int:
    """Fewer in a large field, since the factor costs their 1.5th power."""
    return int(np.clip(round(30 * (1e4 / n_locations) ** 0.3), 15, 30))


def coarse_to_fine(points: np.ndarray) -> np.ndarray:
    """An order in which each location is far from the earlier ones, as the approximation needs (Guinness, 2018).

    On ever finer grids, each cell that has no location yet takes the one nearest its centre.
    """
    scaled = (points - points.min(axis=0)) / np.ptp(points, axis=0).max() * (1 - 1e-9)
    rounds, ties = np.full(len(points), 99), np.random.default_rng(0).random(len(points))
    for level in range(20):
        cells = (scaled * 2**level).astype(np.int64)
        keys, offsets = cells @ (1 << 20) ** np.arange(points.shape[1]), scaled * 2**level - cells - 0.5
        free = np.flatnonzero(~np.isin(keys, keys[rounds < level]))
        free = free[np.square(offsets[free]).sum(axis=1).argsort(kind="stable")]
        rounds[free[np.unique(keys[free], return_index=True)[1]]] = level
        if rounds.max() == level:
            break
    return np.lexsort([ties, rounds])


def earlier_neighbours(points: np.ndarray, first: int, count: int) -> np.ndarray:
    """For each point from the `first` on: its nearest `count` among those before it, and then itself."""
    sets, start = np.empty((len(points) - first, count + 1), np.int32), first
    sets[:, -1] = np.arange(first, len(points))
    while start < len(points):
        stop = min(start + start // 2, len(points))
        tree, waiting, asked = KDTree(points[:stop]), np.arange(start, stop), count
        while len(waiting):
            asked = min(2 * asked, stop)
            found = tree.query(points[waiting], asked)[1]
            is_earlier = found < waiting[:, None]
            is_done = is_earlier.sum(axis=1) >= count
            chosen = is_earlier & (is_earlier.cumsum(axis=1) <= count) & is_done[:, None]
            sets[waiting[is_done] - first, :-1] = found[chosen].reshape(-1, count)
            waiting = waiting[~is_done]
        start = stop
    return sets


def _ridge(power: float, onset: float, log_range: float) -> tuple[float, float]:
    log_factor = float(np.logaddexp(0, power * (log_range - onset)))
    return log_factor, -power * math.expm1(-log_factor)


def _prior(short: float, dimensions: int) -> Tabulated:
    """Fuglstad et al.'s (2019), from an infinite range: range^(-dimensions / 2) is exponential."""
    x = np.arange(-8, 15, 0.02)
    return Tabulated(x[0] + math.log(short), 0.02, -x * dimensions / 2 + math.log(0.05) * np.exp(-x * dimensions / 2))
