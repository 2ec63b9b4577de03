"""Unconstrained coordinates for the nodes that are not integrated out.

A random effect u ~ N(m, s^2) whose likelihood is roughly N(y, 1 / h) is written as its conditional mean plus its
conditional sd times z. That is the non-centred form where h s^2 is small and the centred form where it is large, for
each entry and at each value of s, so neither funnel appears. Any h and y give a valid chart; warm-up chooses them.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from hbcore._native.vector_math import Code
from hbcore.hierarchy import ops, recipes
from hbcore.hierarchy.nodes import Known, Part, fixing
from hbcore.hierarchy.ops import Op
from hbcore.hierarchy.recipes import Support

_MOST_CENTRED_WIDTH = 8  # a longer normal vector is taken to be shaped mostly by its prior, like a Gaussian process
_STARTS = 24
_ROUNDS = 40


class Effect(NamedTuple):
    precision: Op  # h
    mean: Op  # y
    value: Op
    centre: Op
    spread: Op


class Chart:
    """`coordinates` and `values` are by part. `jacobians` are the log-Jacobians of the map from one to the other."""

    def __init__(self, parts: Sequence[Part], known: Known, *, adaptive: bool) -> None:
        self.coordinates: dict[Part, Op] = {}
        self.values: dict[Part, Op] = {}
        self.effects: dict[Part, Effect] = {}
        self.jacobians: list[Op] = []
        self.constraints: dict[Part, Op] = {}  # the share of the Jacobian that comes from the support
        self.express = fixing(known)
        self._adaptive = adaptive
        self._fixed = {part.variable for part, value in known.items() if value is not None}
        self._usable = {part.variable for part in (*parts, *known)}
        for part in parts:
            self.values[part], self.constraints[part] = self._constrain(part)
            self.jacobians.append(self.constraints[part])
            self.express.bind(part.variable, self.values[part])

    def _coordinate(self, part: Part, size: int) -> Op:
        self.coordinates[part] = ops.variable(size)
        return self.coordinates[part]

    def _constrain(self, part: Part) -> tuple[Op, Op]:
        recipe, n, k = part.recipe, part.variable.size, part.recipe.width
        if recipe.support is Support.COUNT:  # the density is flat on each [k, k + 1)
            x = ops.unary(Code.FLOOR, self._coordinate(part, n))
            top = ops.bounds(part.variable)[1]
            return x, ops.guard(x) + (ops.guard(top - x) if top < np.inf else 0.0)
        if recipe.support is Support.SIMPLEX:
            free = np.flatnonzero(np.arange(n) % k) if k > 1 else np.arange(n)
            z = self._coordinate(part, len(free))
            logs = recipes.log_softmax(ops.scatter(z, free, n), k)
            return ops.exp(logs), logs if k > 1 else -0.5 * z**2 - recipes.LOG_SQRT_2PI
        if recipe.support is Support.COVARIANCE:
            return _covariance(self._coordinate(part, k * (k + 1) // 2), k)
        u = self._standardised(part, self._coordinate(part, n))
        if recipe.support is Support.REAL:
            return u, ops.lift(0.0)
        if recipe.support is Support.POSITIVE:
            return ops.exp(u), u
        assert recipe.upper is not None
        share, lower = ops.unary(ops.LOGISTIC, u), self.express(recipe.lower)
        length = self.express(recipe.upper) - lower
        return lower + length * share, ops.log(length) + ops.log(share) + ops.log1m(share)

    def _standardised(self, part: Part, z: Op) -> Op:
        recipe = part.recipe
        needed = recipe.centre.variables | recipe.scale.variables
        random = not needed <= self._fixed
        if not needed <= self._usable or (random and not self._adaptive):
            return z
        centre, spread = self.express(recipe.centre), self.express(recipe.scale)
        if recipe.root and recipe.width > _MOST_CENTRED_WIDTH:
            correlated, jacobian = map(self.express, recipe.root(z))
            self.jacobians.append(jacobian)
            return centre + correlated
        if not random:
            self.jacobians.append(ops.spread(ops.log(spread), z.size))
            return centre + spread * z
        precision, mean = ops.variable(z.size, 0), ops.variable(z.size)
        prior_share = (1.0 + precision * spread**2) ** -1
        centre, spread = mean + prior_share * (centre - mean), spread * prior_share**0.5
        value = Op(ops.COPY, z.size, (centre + spread * z,))  # opaque to simplification, so that it has a derivative
        self.effects[part] = Effect(precision, mean, value, centre, spread)
        self.jacobians.append(ops.log(spread))
        return value


def _covariance(z: Op, k: int) -> tuple[Op, Op]:
    """D U U' D, from the logs of the diagonal D and the entries of U below its unit diagonal."""
    square, logs = np.arange(k * k).reshape(k, k), ops.gather(z, np.arange(k))
    unit = ops.constant(np.eye(k))
    if k > 1:
        unit += ops.scatter(ops.gather(z, np.arange(k, z.size)), square[np.tril_indices(k, -1)], k * k)
    root = unit * ops.gather(ops.exp(logs), square // k)
    return ops.matrix_product(root, root, square, square.T), (k + 1.0) * logs + np.log(2).item()


def find_start(
    parts: Sequence[Part],
    sizes: Sequence[int],
    log_density: Callable[[np.ndarray], np.ndarray],
    generator: np.random.Generator,
) -> np.ndarray | None:
    """The best of some random points, from as wide as the priors to far narrower. None if none is possible."""
    tops = np.repeat([ops.bounds(part.variable)[1] + 1 for part in parts], sizes)
    counts = np.repeat([part.recipe.support is Support.COUNT for part in parts], sizes)
    for attempt in range(_ROUNDS):
        radii = np.repeat(10 ** generator.uniform(-3, 0.3 + attempt / 8, (_STARTS, len(parts))), sizes, axis=1)
        points = radii * generator.uniform(-1, 1, radii.shape)
        if counts.any():
            levels = np.repeat(2 ** generator.uniform(-1, 12 + attempt / 2, (_STARTS, len(parts))), sizes, axis=1)
            anywhere = np.where(np.isfinite(tops), tops, levels) * generator.random(radii.shape)
            alike = np.minimum(levels, tops - 0.5)  # equal counts satisfy many lower bounds at once
            points = np.where(counts, np.where(np.arange(_STARTS)[:, None] % 2, anywhere, alike), points)
        values = log_density(points)
        if np.isfinite(values).any():
            return points[np.argmax(np.where(np.isfinite(values), values, -np.inf))]
    return None
