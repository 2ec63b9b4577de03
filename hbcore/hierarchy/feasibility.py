"""A way into the support, where the data allow only a sliver of the prior and random points all miss it."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from hbcore._native.hierarchy.vector_math import Code
from hbcore.hierarchy import calculus, ops
from hbcore.hierarchy.chart import Chart
from hbcore.hierarchy.nodes import Part
from hbcore.hierarchy.ops import Op
from hbcore.hierarchy.recipes import Support
from hbcore.hierarchy.tape import Function

_ATTEMPTS = 6
_STEPS = 150
_LENGTHS = np.r_[1 + 0.1 ** np.arange(1, 7), 1.5, 2.0 ** np.arange(-40, 8)]  # of the step that just reaches the bounds


def _margins(term: Op, variables: set[Op]) -> Iterator[Op]:
    """Values that must not be negative if the term is to be finite."""
    for weight, op in calculus.weighted_parts(term, variables):
        if op.code in (Code.GUARD, ops.LOG, ops.LOG1M):
            x, flipped = op.args[0], op.code == ops.LOG1M
            if x.code in ops.COMPARISONS and op.code != Code.GUARD:
                margin = (x.args[1] - x.args[0]) * (-1.0 if flipped else 1.0)
            else:
                margin = 1.0 - x if flipped else x
            yield margin * ops.less(ops.lift(0.0), weight**2)


class Shortfall:
    """Half the sum of squares by which a point breaks the density's bounds, with its gradient."""

    def __init__(self, chart: Chart, order: Sequence[Part], terms: Sequence[Op]) -> None:
        coordinates = [chart.coordinates[part] for part in order]
        margins = [margin for term in terms for margin in _margins(term, set(coordinates))]
        total = ops.add_all(ops.total(0.5 * (x * ops.less(x, ops.lift(0.0))) ** 2) for x in margins)
        slopes = calculus.gradients(total, set(coordinates))
        # A count's coordinate takes the slope by its whole part.
        movers = [(chart.values if part.recipe.support is Support.COUNT else chart.coordinates)[part] for part in order]
        self._function = Function(
            coordinates, [total, *(ops.spread(slopes.get(x, ops.lift(0.0)), x.size) for x in movers)]
        )
        owners = np.repeat(np.arange(len(order)), [z.size for z in coordinates])
        self._blocks = np.vstack([owners >= 0, owners == np.arange(len(order))[:, None]])

    def remove(
        self,
        inputs: dict[Op, np.ndarray],
        log_density: Callable[[np.ndarray], np.ndarray],
        generator: np.random.Generator,
    ) -> np.ndarray | None:
        """A possible point, by projections towards the broken bounds: in all nodes at once, and in each alone."""
        self._function.set(inputs)
        for attempt in range(_ATTEMPTS):
            point = generator.uniform(-1, 1, self._blocks.shape[1]) * 0.5**attempt
            for step in range(_STEPS * min(len(self._blocks), 10)):
                total, slope = np.split(self._function(point[None])[0], [1])
                slope *= self._blocks[step % len(self._blocks)]
                if not 0 < total[0] < np.inf:
                    break
                if not 0 < (size := slope @ slope) < np.inf:
                    continue
                tried = point - _LENGTHS[:, None] * (2 * total / size * slope)
                left = np.nan_to_num(self._function(tried)[:, 0], nan=np.inf)
                if not left.all() and np.isfinite(values := log_density(tried[left == 0])).any():
                    return tried[left == 0][np.where(np.isfinite(values), values, -np.inf).argmax()]
                if left.min() < total[0]:
                    point = tried[left.argmin()]
        return None
