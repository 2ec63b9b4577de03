"""A chart: unconstrained coordinates for the nodes that are not integrated out.

Random effects are partially non-centred (Papaspiliopoulos, Roberts and Sköld, 2007).
A random effect u ~ N(m, s^2) whose likelihood is roughly N(y, 1 / h) is written as its conditional mean plus its
conditional sd times z. That is the non-centred form where h s^2 is small and the centred form where it is large, for
each entry and at each value of s, so neither funnel appears. Any h and y give a valid chart; warm-up chooses them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hbcore._native.hierarchy.vector_math import Code
from hbcore.hierarchy import ops, recipes
from hbcore.hierarchy.nodes import Known, Part, fixing
from hbcore.hierarchy.ops import Op
from hbcore.hierarchy.recipes import Support

_MOST_CENTRED_WIDTH = 8  # a longer normal vector is taken to be shaped mostly by its prior, like a Gaussian process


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
        self.units: dict[Part, tuple[np.ndarray, np.ndarray]] = {}  # see `_note_units`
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
        return to_interval(u, self.express(recipe.lower), self.express(recipe.upper))

    def _note_units(self, part: Part, centre: Op, spread: Op) -> None:
        """The coordinates at which the value is of order one, and the change in them that alters it by about as much.

        The coordinates themselves are in the units of the prior, which say nothing of the posterior if it is vague.
        """
        origin, unit = 0.0, 1.0
        if part.recipe.support is Support.INTERVAL and part.recipe.upper:
            lower, upper = (self.express(end).number for end in (part.recipe.lower, part.recipe.upper))
            if lower is not None and upper is not None and upper - lower > 2:
                value = min(max(0, lower + 1), upper - 1)
                origin = np.log((value - lower) / (upper - value))
                unit = min(1, 1 / (value - lower) + 1 / (upper - value))
        if centre.code == spread.code == ops.CONSTANT:
            with np.errstate(all="ignore"):
                self.units[part] = (origin - centre.data) / spread.data, unit / spread.data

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
            self._note_units(part, centre, spread)
            self.jacobians.append(ops.spread(ops.log(spread), z.size))
            return centre + spread * z
        precision, mean = ops.variable(z.size, 0), ops.variable(z.size)
        prior_share = (1.0 + precision * spread**2) ** -1
        centre, spread = mean + prior_share * (centre - mean), spread * prior_share**0.5
        value = Op(ops.COPY, z.size, (centre + spread * z,))  # opaque to simplification, so that it has a derivative
        self.effects[part] = Effect(precision, mean, value, centre, spread)
        self.jacobians.append(ops.log(spread))
        return value


def to_interval(u: Op, lower: Op, upper: Op) -> tuple[Op, Op]:
    """The value whose place in the interval has the logit u, and the log-Jacobian."""
    share, length = ops.unary(ops.LOGISTIC, u), upper - lower
    return lower + length * share, ops.log(length) + ops.log(share) + ops.log1m(share)


def _covariance(z: Op, k: int) -> tuple[Op, Op]:
    """D U U' D, from the logs of the diagonal D and the entries of U below its unit diagonal."""
    square, logs = np.arange(k * k).reshape(k, k), ops.gather(z, np.arange(k))
    unit = ops.constant(np.eye(k))
    if k > 1:
        unit += ops.scatter(ops.gather(z, np.arange(k, z.size)), square[np.tril_indices(k, -1)], k * k)
    root = unit * ops.gather(ops.exp(logs), square // k)
    return ops.matrix_product(root, root, square, square.T), (k + 1.0) * logs + np.log(2).item()
