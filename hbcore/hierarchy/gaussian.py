"""Integrating out, all at once, the nodes that are jointly normal given the rest.

Their log-density is a sum of weight * (A x + b)^2. With P = -2 A' diag(weight) A and the mode m, the integral is the
density at m times (2 pi)^(n/2) det(P)^(-1/2). Unlike the expanded quadratic, that does not cancel as a scale vanishes.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from hbcore._native.hierarchy.tape import Precision
from hbcore._native.hierarchy.vector_math import Code
from hbcore.hierarchy import calculus, ops, recipes
from hbcore.hierarchy.conjugacy import Elimination
from hbcore.hierarchy.matrix import Matrix, join
from hbcore.hierarchy.nodes import Part
from hbcore.hierarchy.ops import Op

_ONE = ops.lift(1.0)
_MANY_ENTRIES = 2e6  # of A
_FEW_PRODUCTS = 1e5  # of two entries of a row of A
_MOST_PRODUCTS = 2e7
_GRADIENTS_SAVED = 300  # rough nanoseconds, for each entry of A, that NUTS would need for one draw


class _Pattern(Precision):
    multiplicity: Op  # how often each entry of the lower triangle appears in the matrix


class _NotGaussianError(Exception):
    """Its argument is the set of variables to leave out."""


class _Design(NamedTuple):
    """The entries of A. Each is a number times one of the `factors`, which may depend on other nodes."""

    rows: np.ndarray
    columns: np.ndarray
    numbers: np.ndarray
    choices: np.ndarray  # among the factors
    factors: Op

    def mapped(self, matrix: Matrix) -> "_Design":
        outer, inner = join(matrix.columns, self.rows, matrix.shape[1])
        if not len(inner):
            return _Design(np.zeros(1, np.intp), self.columns[:1], np.zeros(1), np.zeros(1, np.intp), _ONE)
        numbers = self.numbers[inner] * matrix.values[outer]
        return _Design(matrix.rows[outer], self.columns[inner], numbers, self.choices[inner], self.factors)

    def times(self, by_row: Op) -> "_Design":
        places = self.rows % by_row.size
        if by_row.code == ops.CONSTANT:
            return self._replace(numbers=self.numbers * by_row.data[places])
        if by_row.code == ops.LINEAR and by_row.data.is_gather:
            by_row, places = by_row.args[0], by_row.data.columns[places]
        old, new, choices = _distinct(self.choices, places)
        return self._replace(choices=choices, factors=ops.gather(self.factors, old) * ops.gather(by_row, new))

    def transposed_times(self, x: Op, size: int, n: int) -> Op:
        """A' x, for an x of this size or of one value."""
        columns, choices, index = _distinct(self.columns, self.choices)
        sums = ops.linear(Matrix((len(columns), size), index, self.rows, self.numbers), x)
        return ops.scatter(sums * ops.gather(self.factors, choices), columns, n)


def _unique(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As NumPy's with the inverse, but by counting where the keys are dense enough."""
    if not len(keys) or keys.max() > 4 * len(keys) + 1000:
        return np.unique(keys, return_inverse=True)
    is_present = np.bincount(keys) > 0
    return is_present.nonzero()[0], is_present.cumsum()[keys] - 1


def _distinct(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The two members of each distinct pair, and the place of every pair among those."""
    width = int(second.max()) + 1
    keys, index = _unique(first * width + second)
    return keys // width, keys % width, index


def _stacked(designs: Sequence[_Design]) -> _Design:
    factors = list(dict.fromkeys(design.factors for design in designs))
    starts = dict(zip(factors, np.cumsum([0, *(op.size for op in factors)]), strict=False))
    parts = [(*design[:3], design.choices + starts[design.factors]) for design in designs]
    rows, columns, numbers, choices = map(np.concatenate, zip(*parts, strict=True))
    return _Design(rows, columns, numbers, choices, ops.concatenate(factors))


def _smaller(first: frozenset[Op], second: frozenset[Op]) -> frozenset[Op]:
    return min(first, second, key=lambda variables: sum(variable.size for variable in variables))


def _design(root: Op, starts: dict[Op, int]) -> _Design:
    found: dict[Op, _Design] = {}

    def mapped(arg: Op, matrix: Matrix) -> _Design:
        count = np.bincount(found[arg].rows, minlength=arg.size)[matrix.columns].sum()
        if count > _MANY_ENTRIES + 50 * (len(found[arg].rows) + len(matrix.columns)):  # as x - x.mean() is dense
            raise _NotGaussianError(arg.variables)
        return found[arg].mapped(matrix)

    def widened(arg: Op, size: int) -> _Design:
        return found[arg] if arg.size == size else mapped(arg, Matrix((size, 1), None, np.zeros(size, np.intp)))

    for op in calculus.dependants([root], starts.keys()):
        held = [arg in found for arg in op.args]
        if op.code == ops.VARIABLE:
            own = np.arange(op.size)
            found[op] = _Design(own, starts[op] + own, np.ones(op.size), 0 * own, _ONE)
        elif op.code == ops.LINEAR:
            found[op] = mapped(op.args[0], op.data)
        elif op.code == ops.CONCATENATE:
            shifts = zip(op.args, np.cumsum([0] + [arg.size for arg in op.args]), strict=False)
            found[op] = _stacked([found[arg]._replace(rows=found[arg].rows + by) for arg, by in shifts if arg in found])
        elif op.code in (ops.ADD, ops.SUBTRACT):
            sides = [widened(arg, op.size) for arg in op.args if arg in found]
            if op.code == ops.SUBTRACT and held[1]:
                sides[-1] = sides[-1]._replace(numbers=-sides[-1].numbers)
            found[op] = _stacked(sides)
        elif op.code == ops.MULTIPLY and not all(held):
            found[op] = widened(op.args[held[1]], op.size).times(op.args[held[0]])
        elif op.code == ops.MULTIPLY:
            raise _NotGaussianError(_smaller(*(arg.variables.intersection(starts) for arg in op.args)))
        else:
            raise _NotGaussianError(op.variables)
    return found[root]


def entries(root: Op, *variables: Op) -> tuple[np.ndarray, np.ndarray, Op] | None:
    """The rows, columns and values of A, if the root is A x + b. The variables lie end to end in x."""
    if root.variables.isdisjoint(variables):
        return None
    try:
        design = _design(root, dict(zip(variables, accumulate((x.size for x in variables), initial=0), strict=False)))
    except _NotGaussianError:
        return None
    return design.rows, design.columns, ops.constant(design.numbers) * ops.gather(design.factors, design.choices)


def _is_square(op: Op) -> bool:
    return op.code == ops.POWER and op.args[1].number == 2


def _squares(terms: Sequence[Op], starts: dict[Op, int]) -> tuple[list[tuple[Op, Op, _Design]], list[Op]]:
    """Each square's weight, residual and design, and the terms that are free of the variables."""
    pairs = [pair for term in terms for pair in calculus.weighted_parts(term, starts.keys())]
    held = [(weight, op) for weight, op in pairs if not starts.keys().isdisjoint(op.variables)]
    if others := [op for _, op in held if not _is_square(op)]:
        # In a product with a square, the other factor is the one at fault.
        factors = [arg for op in others for arg in (op.args if op.code == ops.MULTIPLY else [op])]
        culprits = {variable for arg in factors if not _is_square(arg) for variable in arg.variables}
        raise _NotGaussianError(culprits.intersection(starts) or others[0].variables)
    rest = [weight * op for weight, op in pairs if starts.keys().isdisjoint(op.variables)]
    return [(weight, op.args[0], _design(op.args[0], starts)) for weight, op in held], rest


def _cross_products(weight: Op, design: _Design, n: int) -> tuple[np.ndarray, Op] | None:
    """The entries of the lower triangle of A' diag(weight) A, at the places row * n + column. None if too many."""
    rows, columns, numbers, choices, factors = design
    count = np.square(np.bincount(rows)).sum()
    factor, fixed = weight.args if weight.code == ops.MULTIPLY else (ops.lift(1.0), weight)
    if weight.code == ops.LINEAR and weight.args[0].size == 1:
        factor, fixed = weight.args[0], ops.spread(ops.lift(1.0), weight.size)
    if count > _FEW_PRODUCTS and factor.size == 1 and factors.code == fixed.code == ops.CONSTANT:
        from scipy import sparse

        a = sparse.csr_array((numbers, (rows, columns)), (weight.size, n))
        if min(count, float(n) ** 2) > 10 * _MOST_PRODUCTS:
            return None
        lower = sparse.tril(a.T @ (a * fixed.data[:, None])).tocoo()
        return lower.row.astype(np.intp) * n + lower.col, factor * ops.constant(lower.data)
    own_columns, own_choices, kinds = _distinct(columns, choices)  # the entries of one kind share a factor
    varying = min(count, float(len(own_columns)) ** 2) * (factors.code != ops.CONSTANT)
    if count > max(_MOST_PRODUCTS, 12 * len(rows) * bool(varying)) or varying > _FEW_PRODUCTS + 12 * len(rows):
        return None
    i, j = join(rows, rows, weight.size)
    lower = columns[i] >= columns[j]
    i, j = i[lower], j[lower]
    first, second, index = _distinct(kinds[i], kinds[j])
    sums = ops.linear(Matrix((len(first), weight.size), index, rows[i], numbers[i] * numbers[j]), weight)
    sums *= ops.gather(factors, own_choices[first]) * ops.gather(factors, own_choices[second])
    places, index = _unique(own_columns[first] * n + own_columns[second])
    return places, ops.scatter(sums, index, len(places))


def _summed(arrays: Sequence[Op], index: np.ndarray, size: int) -> Op:
    """The sums by index of arrays laid end to end. Products with constants become parts of one matrix."""
    sources: list[Op] = []
    rows, columns, values, width = [], [], [], 0
    for op, own_rows in zip(arrays, np.split(index, [*accumulate(op.size for op in arrays)]), strict=False):
        if op.code == ops.LINEAR:
            source, own_rows, own_columns, own = op.args[0], own_rows[op.data.rows], op.data.columns, op.data.values
        elif op.code == ops.CONSTANT:
            source, own_columns, own = ops.lift(1.0), 0 * own_rows, op.data
        elif op.code == ops.MULTIPLY and op.args[0].size == 1 and op.args[1].code == ops.CONSTANT:
            source, own_columns, own = op.args[0], 0 * own_rows, op.args[1].data
        else:
            source, own_columns, own = op, np.arange(op.size), np.ones(op.size)
        sources.append(source)
        rows.append(own_rows)
        columns.append(width + own_columns)
        values.append(own)
        width += source.size
    matrix = Matrix((size, width), np.concatenate(rows), np.concatenate(columns), np.concatenate(values))
    return ops.linear(matrix, ops.concatenate(sources))


def integrate_block(candidates: Sequence[Part], terms: Sequence[Op], blocked: set[Part]) -> Elimination | None:
    """Of as many candidates as possible. None may be an ancestor, through free parts, of one that stays.

    `blocked` are the parts that stay in any case. The result's terms replace all those that hold its parts.
    """
    parts = list(candidates)
    while True:
        waiting = list(blocked.union(candidates).difference(parts))
        left = set(parts)
        while waiting:
            parents = left.intersection(waiting.pop().parents)
            left -= parents
            waiting += parents
        if not (parts := [part for part in parts if part in left]):
            return None
        sizes = [part.variable.size for part in parts]
        starts = {part.variable: int(start) for part, start in zip(parts, np.cumsum([0, *sizes]), strict=False)}
        try:
            squares, rest = _squares([term for term in terms if not starts.keys().isdisjoint(term.variables)], starts)
        except _NotGaussianError as error:
            parts = [part for part in parts if part.variable not in error.args[0]]
        else:
            return _eliminate(parts, starts, squares, rest) if squares else None


def _eliminate(
    parts: list[Part], starts: dict[Op, int], squares: list[tuple[Op, Op, _Design]], rest: list[Op]
) -> Elimination | None:
    n = sum(variable.size for variable in starts)
    at_zero = calculus.Substitution({variable: ops.constant(np.zeros(variable.size)) for variable in starts})
    products, right_hand_side = [], ops.spread(ops.lift(0.0), n)
    for weight, residual, design in squares:
        if not (product := _cross_products(-2.0 * weight, design, n)):
            return None
        products.append(product)
        right_hand_side += design.transposed_times(2.0 * weight * at_zero(residual), residual.size, n)

    places, index = _unique(np.concatenate([np.arange(n) * (n + 1), *(own for own, _ in products)]))
    rows, columns = np.divmod(places, n)
    pattern = _Pattern(n, rows, columns)
    if pattern.pattern.cost > 1e5 + _GRADIENTS_SAVED * sum(len(design.rows) for _, _, design in squares):
        return None
    pattern.multiplicity = ops.constant(2.0 - (rows == columns))
    entries = _summed([values for _, values in products], index[n:], len(places))
    log_determinant = Op(Code.FACTOR, 1, (entries,), pattern)
    mode = Op(Code.SOLVE, n, (log_determinant, right_hand_side), pattern)

    def split(x: Op) -> list[Op]:
        return [ops.gather(x, start + np.arange(variable.size)) for variable, start in starts.items()]

    at_mode = calculus.Substitution(dict(zip(starts, split(mode), strict=True)))
    terms = [weight * at_mode(residual) ** 2 for weight, residual, _ in squares]
    return Elimination(
        parts,
        "normal",
        [*rest, *terms, n * recipes.LOG_SQRT_2PI - 0.5 * log_determinant],
        lambda: split(mode + Op(Code.PERTURB, n, (log_determinant, recipes.normals(n)), pattern)),
    )
