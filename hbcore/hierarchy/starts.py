"""Where chains and searches start: random points, and the way from them to where the posterior is."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from hbcore.hierarchy import calculus, ops
from hbcore.hierarchy.chart import Chart
from hbcore.hierarchy.nodes import Part
from hbcore.hierarchy.recipes import Support
from hbcore.hierarchy.tape import Function
from hbcore.mcmc.modes import Mode

LogDensity = Callable[[np.ndarray], np.ndarray]  # of rows

_CANDIDATES = 24
_SHARES_OF_ORDER_ONE = np.linspace(-0.3, 1.3, _CANDIDATES)[:, None]  # from no part to all
_ROUNDS = 40
_FEWEST_SEARCHES = 4
_MORE_SEARCHES = 16  # if the first disagree, or may agree by chance
_MOST_SEARCHES = 100  # while all end on a plateau
_MOST_RIVALS = 4
_APART = 2  # the heights of two modes
_MOST_TRIED = 50  # values, for a plateau
_VAGUE = 5  # a prior's sd
_NEGLIGIBLE = 10  # a mode's log-mass below the greatest
_RESOLUTION = 1e-8  # relative; a peak narrower than this is a singularity


class RandomStarts:
    """Each part lies about its prior's centre, from as wide as the prior to far narrower, or is of order one."""

    def __init__(self, chart: Chart, parts: Sequence[Part]) -> None:
        sizes = [chart.coordinates[part].size for part in parts]
        self._n_parts, self._owners = len(parts), np.arange(len(parts)).repeat(sizes)
        self._tops = np.array([ops.bounds(part.variable)[1] + 1 for part in parts])[self._owners]
        self._counts = np.array([part.recipe.support is Support.COUNT for part in parts], bool)[self._owners]
        self._origins, self._units = np.zeros(sum(sizes)), np.ones(sum(sizes))
        for part, size, end in zip(parts, sizes, accumulate(sizes), strict=True):
            if part in chart.units:
                self._origins[end - size : end], self._units[end - size : end] = chart.units[part]

    def find(self, log_density: LogDensity, generator: np.random.Generator) -> np.ndarray | None:
        """The best of some random points, or None if none is possible."""
        shape, owners, tops = (_CANDIDATES, self._n_parts), self._owners, self._tops
        for attempt in range(_ROUNDS):
            radii = (10 ** generator.uniform(-3, 0.3 + attempt / 8, shape))[:, owners]
            points = radii * generator.uniform(-1, 1, radii.shape)
            of_order_one = generator.random(shape) < _SHARES_OF_ORDER_ONE
            points = np.where(of_order_one[:, owners], self._origins + self._units * points, points)
            if np.count_nonzero(self._counts):
                levels = (2 ** generator.uniform(-1, 12 + attempt / 2, shape))[:, owners]
                anywhere = np.where(np.isfinite(tops), tops, levels) * generator.random(radii.shape)
                alike = np.minimum(levels, tops - 0.5)  # equal counts satisfy many lower bounds at once
                points = np.where(self._counts, np.where(np.arange(_CANDIDATES)[:, None] % 2, anywhere, alike), points)
            values = log_density(points)
            values[~np.isfinite(values)] = -np.inf
            if values[best := values.argmax()] > -np.inf:
                return points[best]
        return None


def coordinates_of(chart: Chart, part: Part, value: np.ndarray, others: Mapping[Part, np.ndarray]) -> np.ndarray:
    """Invert the chart for one part by least squares, given the coordinates of the others."""
    from scipy.optimize import minimize

    if part.recipe.support is Support.COUNT:
        return value + 0.5
    z, found, wanted = chart.coordinates[part], chart.values[part], ops.constant(value)
    if part.recipe.support in (Support.POSITIVE, Support.SIMPLEX):
        found, wanted = ops.log(found), ops.log(wanted + 1e-300)
    loss = ops.total((found - wanted) ** 2)
    function = Function([z], [loss, ops.spread(calculus.gradients(loss, {z}).get(z, ops.lift(0.0)), z.size)])
    function.set({chart.coordinates[other]: x for other, x in others.items() if other is not part})

    def loss_and_slope(x: np.ndarray) -> tuple[float, np.ndarray]:
        result = function(x[None])[0]
        return (result[0], result[1:]) if np.isfinite(result).all() else (1e100, 0 * x)

    return minimize(loss_and_slope, np.zeros(z.size), jac=True, method="L-BFGS-B", tol=1e-20).x


class Maximum(NamedTuple):
    """Where a search ended, and the log-density there. `rivals` are lower ends, if the searches ended far apart."""

    point: np.ndarray
    value: float
    rivals: tuple["Maximum", ...] = ()
    stands_alone: bool = False  # the rivals have been found to hold no mass

    def is_singular(self, log_density: LogDensity) -> bool:
        """As where a mixture's component shrinks onto tied values. Such a point says nothing of where the mass is."""
        return not log_density(self.point * _nudges(len(self.point))).max() > self.value - 0.01


@lru_cache(1)
def _nudges(size: int) -> np.ndarray:
    signs = np.random.default_rng(0).choice([-1, 1], size)
    return 1 + _RESOLUTION * np.array([signs, -signs])


def highest(
    search: Callable[[], Maximum | None], is_plateau: Callable[[Maximum], bool], size: int, oscillates: bool
) -> Maximum | None:
    """The best of a few searches in `size` dimensions, and of more if they end at different heights or on a plateau.

    Where the model `oscillates`, a few searches often agree on a wrong period.
    """

    def ranked(count: int) -> list[Maximum]:
        return sorted(filter(None, found + [search() for _ in range(count)]), key=lambda each: -each.value)

    found: list[Maximum] = []
    found = ranked(_FEWEST_SEARCHES)
    if oscillates or len(found) < _FEWEST_SEARCHES or found[0].value - found[-1].value > typical_deficit(size):
        found = ranked(_MORE_SEARCHES - _FEWEST_SEARCHES)
    for _ in range(_MOST_SEARCHES // _FEWEST_SEARCHES):
        if not (found and is_plateau(found[0])):
            break
        found = ranked(_FEWEST_SEARCHES)
    found = [each for each in found if each.value > found[0].value - hopeless_deficit(size)]
    if not found or found[0].value - found[-1].value <= typical_deficit(size):
        return found[0] if found else None
    rivals = [lower for higher, lower in pairwise(found) if higher.value - lower.value > _APART]
    return found[0]._replace(rivals=tuple(rivals[:_MOST_RIVALS]))


def is_plateau(chart: Chart, parts: Sequence[Part], log_density: LogDensity, found: Maximum) -> bool:
    """Whether some value can move a whole sd of its vague prior, and the data hardly mind.

    So it is where a growth curve's rate is large enough to make it flat. Most of a vague prior may lie there.
    """
    sizes, steps = [chart.coordinates[part].size for part in parts], []
    for part, size, end in zip(parts, sizes, np.cumsum(sizes), strict=True):
        if part in chart.units and part.recipe.support is Support.REAL and size <= _MOST_TRIED:
            is_vague = np.broadcast_to(chart.units[part][1], size) < 1 / _VAGUE
            steps += [np.eye(1, sum(sizes), place)[0] for place in np.arange(end - size, end)[is_vague]]
    if not 0 < len(steps) <= _MOST_TRIED:
        return False
    return bool((log_density(found.point + np.vstack([steps, np.negative(steps)])) > found.value - 1).any())


def is_negligible(rival: np.ndarray, best: np.ndarray) -> bool:
    """Whether a short chain found no other mode with any mass. Rows hold coordinates, and last the log-density.

    A log-mass is the mean log-density plus the entropy. A normal's is taken, with correlations only for the `best`.
    """
    own, other = Mode.of(rival[:, :-1]), Mode.of(best[:, :-1])
    log_correlation = np.linalg.slogdet(np.atleast_2d(np.cov(best[:, :-1].T / other.sd[:, None])))[1] / 2
    gap = best[:, -1].mean() + other.log_volume + log_correlation - rival[:, -1].mean() - own.log_volume
    is_same = np.all(np.abs(own.mean - other.mean) < 3 * other.sd) and np.all(own.sd < 3 * other.sd)
    return bool(is_same or gap > _NEGLIGIBLE)


def typical_deficit(size: int) -> float:
    """How far below the maximum a chain may start. Draws lie about size / 2 below it, so starts stay overdispersed."""
    return size + 3.0


def hopeless_deficit(size: int) -> float:
    """How far below the maximum another mode has no mass, even if it is e^5 times as wide in up to ten directions."""
    return 15.0 + 5 * min(size, 10) + size
