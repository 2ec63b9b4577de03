"""Partial centring of random effects (Papaspiliopoulos, Roberts and Sköld, 2007).

A random effect u ~ N(m, s^2) whose likelihood is roughly N(y, 1 / h) is written as its conditional mean plus its
conditional sd times z. That is the non-centred form where h s^2 is small and the centred form where it is large, for
each entry and at each value of s, so neither funnel appears. Any h and y give a valid chart; warm-up chooses them.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from hbcore.hierarchy import calculus, ops, recipes
from hbcore.hierarchy.fields import Sparse
from hbcore.hierarchy.nodes import Part, ancestry
from hbcore.hierarchy.ops import Op
from hbcore.hierarchy.recipes import Support

_ONE = ops.lift(1.0)
_LINEAR_CODES = ops.ADD, ops.SUBTRACT, ops.MULTIPLY, ops.LINEAR


class Effect(NamedTuple):
    """The likelihood that h and y describe is that of `multiplier` times `value`."""

    precision: Op  # h
    mean: Op  # y
    value: Op
    spread: Op  # how far a probe may move each entry
    multiplier: Op
    log_jacobian: Op
    coordinates_at: Callable[[Op], Op]  # the inverse of the map to `value`


def _opaque(value: Op) -> Op:
    """To simplification, so that it has a derivative."""
    return Op(ops.COPY, value.size, (value,))


def independent(z: Op, centre: Op, spread: Op) -> Effect:
    """For entries with these means and sds."""
    precision, mean = ops.variable(z.size, 0), ops.variable(z.size)
    both, own, pull = _conditional(precision, mean, centre, spread**-2)
    value = _opaque(own * (own * pull + z))
    return Effect(precision, mean, value, own, _ONE, -0.5 * ops.log(both), lambda x: x / own - own * pull)


def _conditional(precision: Op, mean: Op, centre: Op, prior: Op) -> tuple[Op, Op, Op]:
    """Given the prior's centre and precision: the whole precision, the sd, and the precision times the mean."""
    both = precision + prior
    return both, both**-0.5, precision * mean + prior * centre


def by_column(z: Op, centre: Op, cov: Op, k: int) -> Effect:
    """For short rows N(centre, cov). Each entry's prior is that given the earlier ones, so a correlation may near 1."""
    precision, mean = ops.variable(z.size, 0), ops.variable(z.size)
    columns, whitening, n = np.arange(z.size).reshape(-1, k).T, ops.whiten(cov), z.size // k
    centres = [ops.gather(centre, places) for places in columns]

    def given(earlier: Sequence[Op]) -> tuple[Op, Op, Op]:
        j = len(earlier)
        *weights, last = (ops.gather(whitening, np.array([j * k + i])) for i in range(j + 1))
        pulled = ops.add_all(w / last * (x - m) for w, x, m in zip(weights, earlier, centres, strict=False))
        return _conditional(
            ops.gather(precision, columns[j]), ops.gather(mean, columns[j]), centres[j] - pulled, last**2
        )

    def coordinates_at(x: Op) -> Op:
        own = [ops.gather(x, places) for places in columns]
        found = [(own[j], *given(own[:j])) for j in range(k)]
        return ops.side_by_side([x / sd - sd * pull for x, _, sd, pull in found], n)

    values: list[Op] = []
    sds, logs = [], []
    for places in columns:
        both, sd, pull = given(values)
        values.append(sd * (sd * pull + ops.gather(z, places)))
        sds.append(sd)
        logs.append(-0.5 * ops.total(ops.log(both)))
    value, spread = _opaque(ops.side_by_side(values, n)), ops.side_by_side(sds, n)
    return Effect(precision, mean, value, spread, _ONE, ops.add_all(logs), coordinates_at)


def beside_intercept(z: Op, centre: Op, spread: Op, held: float) -> Effect:
    """The same for one sd, where the data say nothing of the entries' mean, and other priors give it precision `held`.

    The direction of z that would move all entries alike is scaled to that mean's sd.
    """
    precision, mean, n = ops.variable(z.size, 0), ops.variable(z.size), z.size
    prior = spread**-2
    both = precision + prior
    own, total, of_mean = both**-0.5, ops.total(both), n * prior + held
    stretch, pull = (total * of_mean) ** -0.5, own * precision * (mean - centre)
    steps = own * (pull + z)
    value = _opaque(centre + (steps + (stretch * ops.total(both * own * z) - ops.total(steps) * (1 / n))))

    def coordinates_at(x: Op) -> Op:
        shifted = (x - centre) / own - pull
        return shifted + both * own * (
            (ops.total(x - centre) * (1 / n) / stretch - ops.total(both * own * shifted)) / total
        )

    log_jacobian = -0.5 * ops.log(both) + (0.5 / n) * (ops.log(total) - ops.log(of_mean))
    return Effect(precision, mean, value, own, _ONE, log_jacobian, coordinates_at)


def multiplied(z: Op, multiplier: Op) -> Effect:
    """For standard entries that a model multiplies by their scale, as in a non-centred form written by hand."""
    precision, mean = ops.variable(z.size, 0), ops.variable(z.size)
    both = 1.0 + precision * multiplier**2
    spread = both**-0.5
    offset = multiplier * (precision * mean * spread)
    value = _opaque(spread * (offset + z))
    return Effect(precision, mean, value, spread, multiplier, -0.5 * ops.log(both), lambda x: x / spread - offset)


def correlated(z: Op, centre: Op, cov: Op, k: int) -> Effect:
    """For rows N(centre, L L'). They share one conditional covariance, L inv(I + L' H L) L', with H their mean h."""
    precision, mean = ops.variable(z.size, 0), ops.variable(z.size)
    rows, square = np.arange(z.size).reshape(-1, k), np.arange(k * k).reshape(k, k)

    def applied(matrix: Op, x: Op) -> Op:
        return ops.matrix_product(ops.spread(x, z.size), matrix, rows, square.T)

    shared = ops.scatter(precision, rows.ravel() % k, k) * (1 / len(rows))
    lower, whitening = ops.cholesky(cov), ops.whiten(cov)
    information = ops.square_product(ops.transposed(lower), ops.gather(shared, square // k) * lower)
    information += ops.constant(np.eye(k))
    inner = ops.whiten(information)
    root = ops.square_product(lower, ops.transposed(inner))
    pull = applied(ops.transposed(root), ops.gather(shared, rows % k) * (mean - centre))
    value = _opaque(centre + applied(root, pull + z))
    log_jacobian = (recipes.log_diagonal(inner, k) - recipes.log_diagonal(whitening, k)) * float(len(rows))
    spread = ops.gather(recipes.row_sums(root**2, k * k, k) ** 0.5, rows % k)

    def coordinates_at(x: Op) -> Op:
        return applied(inner, applied(information, applied(whitening, x - centre))) - pull

    return Effect(precision, mean, value, spread, _ONE, log_jacobian, coordinates_at)


def sparse(z: Op, field: Sparse, scalars: list[Op]) -> Effect:
    """For a field with this sd and any other parameter."""
    precision, mean = ops.variable(z.size, 0), ops.variable(z.size)
    value, log_jacobian, coordinates_at = field.conditional(scalars, z, precision, mean)
    spread = (precision + scalars[0] ** -2) ** -0.5
    return Effect(precision, mean, _opaque(value), spread, _ONE, log_jacobian, coordinates_at)


def find_multipliers(parts: Sequence[Part], terms: Sequence[Op], priors: Mapping[Part, Op]) -> dict[Part, Op]:
    """Of the parts with fixed priors about zero that enter the `terms` only as multiples of other parts' functions.

    A chart must take those others first, so none of them has a multiplier itself.
    """
    found: dict[Part, Op] = {}
    earlier: set[Part] = set()
    for part in sorted(filter(_is_standard, parts), key=lambda part: -part.variable.size):
        others = [term for term in terms if term is not priors.get(part)]
        multiplier = _multiplier(part.variable, others)
        needed = [other for other in parts if other.variable in multiplier.variables]
        is_smooth = all(other.recipe.support is not Support.COUNT for other in needed)
        if needed and is_smooth and part not in earlier and {part, *found}.isdisjoint(ancestry(needed)):
            found[part] = multiplier
            earlier.update(ancestry(needed))
    return found


def _is_standard(part: Part) -> bool:
    recipe = part.recipe
    is_plain = recipe.support is Support.REAL and recipe.draw and recipe.width == 1 and part.variable.size > 1
    return bool(is_plain and recipe.centre.number == 0 and not part.parents)


def linear_path(x: Op, terms: Sequence[Op]) -> list[Op]:
    """The sums and products through which x passes, as long as each has one use."""
    users: dict[Op, list[Op]] = defaultdict(list)
    for op in calculus.dependants(terms, {x}):
        for arg in op.args:
            users[arg].append(op)
    path = [x]
    while len(following := users[path[-1]]) == 1 and following[0].code in _LINEAR_CODES:
        path += following
    return path[1:]


def _multiplier(x: Op, terms: Sequence[Op]) -> Op:
    """The product of the factors on the way from x to its first use that is not linear.

    It is one if entries are mixed on that way, since the likelihood of one then says little without the others.
    """
    product, current, is_aligned = _ONE, x, True
    for op in linear_path(x, terms):
        if op.code == ops.LINEAR and np.bincount(op.data.rows).max() > 1:
            return _ONE
        if op.code == ops.MULTIPLY:
            factor = op.args[op.args[0] is current]
            if x in factor.variables or (factor.variables and factor.size > 1 and not is_aligned):
                break
            product *= factor if factor.variables else 1.0
        current, is_aligned = op, is_aligned and op.code != ops.LINEAR
    return product
