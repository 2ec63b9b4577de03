"""The fields of mixed models as nodes: normal values with the sparse precision K(theta) / sd^2 of a `Precision`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

import numpy as np

from hbcore._native.hierarchy.tape import Precision as Pattern
from hbcore._native.hierarchy.vector_math import Code
from hbcore._native.terms.precision import Precision
from hbcore.distributions.base import Distribution, Parameter, Shape, Symbolic, finite, positive, require
from hbcore.hierarchy import ops, recipes
from hbcore.hierarchy.expression import Expression, constant
from hbcore.hierarchy.matrix import Matrix
from hbcore.hierarchy.ops import Op
from hbcore.hierarchy.recipes import Recipe

_STEP = 1e-4  # relative, of a difference


class GaussianField(Distribution):
    """A value for each level of a `field` from `hb.field`. `parameter` is its phi, mixing, dependence or range."""

    def __init__(self, field: Any, sd: Parameter, parameter: Parameter | None = None) -> None:
        if not isinstance(getattr(field, "part", None), Precision):
            raise TypeError(f"field must come from hb.field(term, data), and not be a {type(field).__name__}")
        wanted, own = field.part.parameters, {}
        if bool(wanted) != (parameter is not None):
            needs = f"needs its {wanted[0].name} after its sd" if wanted else "has no parameter but its sd"
            raise ValueError(f"{field.factor.name} {needs}")
        if parameter is not None:
            own["parameter"], (low, high) = finite(wanted[0].name, parameter), wanted[0].domain
            if not isinstance(value := own["parameter"], Symbolic):
                require((low <= value) & (value <= high), wanted[0].name, value, f"from {low:g} to {high:g}")
        super().__init__(field=field, sd=positive("sd", sd), **own)

    def _draw(self, generator: np.random.Generator, shape: Shape) -> NoReturn:
        raise ValueError("a GaussianField is drawn within a Hierarchy: add it, and call prior_predictive()")


def is_constrained(distribution: Distribution) -> bool:
    return isinstance(distribution, GaussianField) and len(distribution.parameters["field"].part.constraints) > 0


def constrained(node: Expression, field: Any) -> Expression:
    """The effects of an intrinsic field, as `Precision` defines them, without any hidden levels."""
    shown, part = len(field), field.part
    return node[:shown] - constant(part.null_vectors.T[:shown]) @ (constant(part.constraints) @ node)


@dataclass(frozen=True)
class Sparse:
    """`scalars` are the sd and any other parameter."""

    precision: Precision
    scalars: tuple[Op, ...]

    @cached_property
    def _lower(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The places, rows and columns of the lower triangle's entries."""
        matrix = self.precision.matrix
        rows = np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))
        places = np.flatnonzero(rows >= matrix.indices)
        return places, rows[places], matrix.indices[places].astype(np.intp)

    def _filled(self, *theta: Op) -> tuple[Op, Op]:
        """K's lower triangle, and its log-determinant."""
        filled = ops.fill(self.precision, *theta)
        return ops.gather(filled, self._lower[0]), ops.gather(filled, np.array([self.precision.n_entries]))

    def _factored(self, entries: Op) -> Op:
        return Op(Code.FACTOR, 1, (entries,), Pattern(self.precision.n_levels, *self._lower[1:]))

    def recipe(self, x: Op) -> Recipe:
        """x'Kx is a weighted sum of squared values and differences, so that x can be integrated out."""
        (sd, *theta), (_, rows, columns), m = self.scalars, self._lower, x.size
        entries, log_determinant = self._filled(*theta)
        links = np.flatnonzero(rows != columns)
        sums = Matrix((m, len(rows)), np.r_[rows, columns[links]], np.r_[np.arange(len(rows)), links])
        differences = ops.gather(x, rows[links]) - ops.gather(x, columns[links])
        form = ops.total(ops.linear(sums, entries) * x**2) - ops.total(ops.gather(entries, links) * differences**2)
        density = -0.5 * sd**-2 * form + (0.5 * log_determinant - m * (ops.log(sd) + recipes.LOG_SQRT_2PI))
        checks = ops.add_all(
            ops.guard(value - own.domain[0]) + ops.guard(own.domain[1] - value)
            for value, own in zip(theta, self.precision.parameters, strict=True)
        )

        def draw() -> Op:
            factor = self._factored(entries)
            return sd * Op(Code.PERTURB, m, (factor, recipes.normals(m)), factor.data)

        return Recipe(density, draw, width=m, sparse=self).guarded(checks, 1)

    def conditional(self, scalars: list[Op], z: Op, precision: Op, mean: Op) -> tuple[Op, Op, Callable[[Op], Op]]:
        """The map from z to the field given pseudo-data with these precisions; its log-Jacobian; and its inverse.

        Its slopes by the scalars are differences. They only guide NUTS, whose draws stay exact.
        """
        (_, rows, columns), m = self._lower, z.size
        diagonal = np.flatnonzero(rows == columns)

        def system(sd: Op, *theta: Op) -> tuple[Op, Op, Op]:
            """The entries of sd^2 times the conditional precision, their factor, and the conditional mean."""
            entries = self._filled(*theta)[0] + ops.scatter(sd**2 * precision, diagonal, len(rows))
            factor = self._factored(entries)
            return entries, factor, Op(Code.SOLVE, m, (factor, sd**2 * precision * mean), factor.data)

        def mapped(sd: Op, *theta: Op) -> Op:
            _, factor, centre = system(sd, *theta)
            value = ops.held(centre) + sd * Op(Code.PERTURB, m, (factor, z), factor.data)
            return ops.concatenate([value, m * ops.log(sd) - 0.5 * ops.held(factor)])

        held = [ops.held(x) for x in scalars]
        result = at_hand = mapped(*held)
        for place, (low, high) in enumerate([(0, np.inf), *(own.domain for own in self.precision.parameters)]):
            if (x := held[place]).variables:
                step = _STEP * (x - low) * ((high - x) / (high - low) if high < np.inf else 1.0)
                slope = (mapped(*held[:place], x + step, *held[place + 1 :]) - at_hand) / step
                result += ops.binary(Code.GAP, scalars[place], x) * ops.held(slope)

        def coordinates_at(value: Op) -> Op:
            """L'x = inv(L) P x, where P = L L'."""
            entries, factor, centre = system(*held)
            x, beside = (value - centre) / held[0], ops.constant(rows != columns) * entries
            product = ops.scatter(entries * ops.gather(x, columns), rows, m)
            product += ops.scatter(beside * ops.gather(x, rows), columns, m)
            return Op(Code.FORWARD, m, (factor, product), factor.data)

        return ops.gather(result, np.arange(m)), ops.gather(result, np.array([m])), coordinates_at
