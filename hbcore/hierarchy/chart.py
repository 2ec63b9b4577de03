"""A chart: unconstrained coordinates for the nodes that are not integrated out."""

from collections.abc import Mapping, Sequence

import numpy as np

from hbcore._native.hierarchy.vector_math import Code
from hbcore.hierarchy import centring, ops, recipes
from hbcore.hierarchy.centring import Effect
from hbcore.hierarchy.intercepts import Intercept
from hbcore.hierarchy.nodes import Known, Part, ancestry, fixing
from hbcore.hierarchy.ops import Op
from hbcore.hierarchy.recipes import Support

_MOST_CENTRED_WIDTH = 8  # a longer normal vector is shaped much by its correlations, like a Gaussian process


class Chart:
    """`coordinates` and `values` are by part. `jacobians` are the log-Jacobians of the map from one to the other.

    An `adaptive` chart centres the random effects partly, and with them the parts that have `multipliers`. The
    coordinates of their `intercepts` include the effects' means.
    """

    def __init__(
        self,
        parts: Sequence[Part],
        known: Known,
        *,
        adaptive: bool,
        multipliers: Mapping[Part, Op] | None = None,
        intercepts: Mapping[Part, Intercept] | None = None,
    ) -> None:
        self.coordinates: dict[Part, Op] = {}
        self.values: dict[Part, Op] = {}
        self.effects: dict[Part, Effect] = {}
        self.units: dict[Part, tuple[np.ndarray, np.ndarray]] = {}  # see `_note_units`
        self.jacobians: list[Op] = []
        self.constraints: dict[Part, Op] = {}  # the share of the Jacobian that comes from the support
        self.express = fixing(known)
        self._adaptive, self._multipliers = adaptive, multipliers or {}
        self._fixed = {part.variable for part, value in known.items() if value is not None}
        self._usable = {part.variable for part in (*parts, *known)}
        factors = {variable for op in self._multipliers.values() for variable in op.variables}
        first = set(ancestry(part for part in parts if part.variable in factors))
        self._intercepts = {part: own for part, own in (intercepts or {}).items() if own.part not in first}
        self._shifts: dict[Part, Op] = {}
        second = set(ancestry(self._intercepts))
        for part in sorted(parts, key=lambda part: 0 if part in first else 1 if part in second else 2):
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
        if recipe.support is Support.CORRELATION:
            return recipes.correlations(self._coordinate(part, k * (k - 1) // 2), k)
        u = (self._increasing if recipe.is_ordered else self._standardised)(part, self._coordinate(part, n))
        if recipe.support is Support.REAL:
            return u - self._shifts.get(part, 0.0), ops.lift(0.0)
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
            if lower is not None and upper is not None and 2 < upper - lower < np.inf:
                value = min(max(0, lower + 1), upper - 1)
                origin = np.log((value - lower) / (upper - value))
                unit = min(1, 1 / (value - lower) + 1 / (upper - value))
        if centre.code == spread.code == ops.CONSTANT:
            with np.errstate(all="ignore"):
                self.units[part] = (origin - centre.data) / spread.data, unit / spread.data

    def _increasing(self, part: Part, z: Op) -> Op:
        """The first value of each row, and the logs of the gaps, in the prior's units if those are known."""
        recipe, k = part.recipe, part.recipe.width
        places, is_first = np.arange(z.size).reshape(-1, k), np.arange(z.size) % k == 0
        centre, spread = ops.lift(0.0), ops.lift(1.0)
        if recipe.centre.variables | recipe.scale.variables <= self._fixed:
            centre, spread = (ops.gather(self.express(x), places[:, [0] * k]) for x in (recipe.centre, recipe.scale))
        if centre.code == spread.code == ops.CONSTANT:
            origins = np.where(is_first, -centre.data / spread.data, -np.log(spread.data))
            self.units[part] = origins, np.where(is_first, 1 / spread.data, 1)
        first, log_gaps = ops.constant(is_first), ops.constant(~is_first) * z
        self.jacobians.append(ops.log(spread) + log_gaps)
        steps = first * z + (1.0 - first) * ops.exp(log_gaps)
        sums = ops.matrix_product(steps, ops.constant(np.tri(k)), places, np.arange(k * k).reshape(k, k).T)
        return centre + spread * sums

    def _standardised(self, part: Part, z: Op) -> Op:
        recipe = part.recipe
        if recipe.sparse and self._adaptive and all(x.variables <= self._usable for x in recipe.sparse.scalars):
            return self._centred(part, centring.sparse(z, recipe.sparse, [*map(self.express, recipe.sparse.scalars)]))
        needed = recipe.centre.variables | recipe.scale.variables
        random = not needed <= self._fixed
        if not needed <= self._usable or (random and not self._adaptive):
            return z
        centre, spread = self.express(recipe.centre), self.express(recipe.scale)
        if recipe.root and recipe.cov and recipe.width > _MOST_CENTRED_WIDTH:
            if ops.whiten(cov := self.express(recipe.cov)).code == Code.WHITEN:  # it is factored at every step anyway
                return self._centred(part, centring.correlated(z, centre, cov, recipe.width))
            correlated, jacobian = map(self.express, recipe.root(z))
            self.jacobians.append(jacobian)
            return centre + correlated
        if recipe.cov and ops.whiten(cov := self.express(recipe.cov)).code == Code.WHITEN:
            return self._centred(part, centring.by_column(z, centre, cov, recipe.width))
        if random and (intercept := self._intercepts.get(part)):
            value = self._centred(part, centring.beside_intercept(z, centre, spread, intercept.precision))
            shift = ops.total(value - centre) * ops.constant(intercept.weights / z.size)
            self._shifts[intercept.part] = self._shifts.get(intercept.part, 0.0) + shift
            return value
        if random:
            return self._centred(part, centring.independent(z, centre, spread))
        self.jacobians.append(ops.spread(ops.log(spread), z.size))
        if part in self._multipliers:
            return spread * self._centred(part, centring.multiplied(z, self.express(self._multipliers[part])))
        self._note_units(part, centre, spread)
        return centre + spread * z

    def _centred(self, part: Part, effect: Effect) -> Op:
        self.effects[part] = effect
        self.jacobians.append(effect.log_jacobian)
        return effect.value


def _finite_part(end: Op) -> tuple[Op, Op]:
    """Whether each entry of an interval's end is finite, and the end with zeros where it is not."""
    if end.code != ops.CONSTANT:
        return ops.lift(1.0), end
    is_finite = np.isfinite(end.data)
    return ops.constant(is_finite), ops.constant(np.where(is_finite, end.data, 0))


def to_interval(u: Op, lower: Op, upper: Op) -> tuple[Op, Op]:
    """A value that increases with u, and the log-Jacobian.

    u is the logit of its place in the interval, or with one finite end is plus or minus the log of its distance.
    """
    (has_lower, lower), (has_upper, upper) = _finite_part(lower), _finite_part(upper)
    both, share, length = has_lower * has_upper, ops.unary(ops.LOGISTIC, u), upper - lower
    above, below, neither = has_lower - both, has_upper - both, (1.0 - has_lower) * (1.0 - has_upper)
    value = both * (lower + length * share) + above * (lower + ops.exp(u)) + below * (upper - ops.exp(-u)) + neither * u
    return value, both * (ops.log(length) + ops.log(share) + ops.log1m(share)) + (above - below) * u


def from_interval(x: Op, lower: Op, upper: Op) -> Op:
    """The inverse of `to_interval`."""
    (has_lower, lower), (has_upper, upper) = _finite_part(lower), _finite_part(upper)
    logs = has_lower * ops.log(x - lower + 1e-300) - has_upper * ops.log(upper - x + 1e-300)
    return logs + (1.0 - has_lower) * (1.0 - has_upper) * x


def _covariance(z: Op, k: int) -> tuple[Op, Op]:
    """D U U' D, from the logs of the diagonal D and the entries of U below its unit diagonal."""
    square, logs = np.arange(k * k).reshape(k, k), ops.gather(z, np.arange(k))
    unit = ops.constant(np.eye(k))
    if k > 1:
        unit += ops.scatter(ops.gather(z, np.arange(k, z.size)), square[np.tril_indices(k, -1)], k * k)
    root = unit * ops.gather(ops.exp(logs), square // k)
    return ops.matrix_product(root, root, square, square.T), (k + 1.0) * logs + np.log(2).item()
