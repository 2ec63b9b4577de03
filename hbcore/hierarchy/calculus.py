"""Transformations of operations: substitution, differentiation, batching, and finding which entries depend on which."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from functools import partial

import numpy as np

from hbcore._native.hierarchy.vector_math import Code
from hbcore.hierarchy import ops
from hbcore.hierarchy.matrix import Matrix
from hbcore.hierarchy.ops import ADD, CONCATENATE, COPY, LINEAR, MULTIPLY, SELECT, SUBTRACT, Op

NOBODY, SEVERAL = -1, -2
_MOST_CHOICES = 32
_FEW_OPERATIONS = 60
_FEWEST_SLICES = 8  # that would cover an array, for each to count as a small part of it


def dependants(roots: Iterable[Op], variables: Set[Op]) -> list[Op]:
    return ops.walk(roots, lambda op: not variables.isdisjoint(op.variables))


class Substitution:
    """Replaces variables, and remembers its results so that what was shared stays shared."""

    def __init__(self, values: Mapping[Op, Op]) -> None:
        self._variables, self._done = set(values), dict(values)

    def bind(self, variable: Op, value: Op) -> None:
        """Before anything that depends on the variable has been substituted."""
        self._variables.add(variable)
        self._done[variable] = value

    def __call__(self, root: Op) -> Op:
        done, variables = self._done, self._variables
        for op in ops.walk([root], lambda op: op not in done and not variables.isdisjoint(op.variables)):
            done[op] = ops.rebuild(op, [done.get(arg, arg) for arg in op.args])
        return done.get(root, root)


def gradients(root: Op, variables: Set[Op]) -> dict[Op, Op]:
    """The derivative of a single value by each operation between it and the variables, in reverse mode.

    Zero times anything is zero here, so an infinite or undefined slope of a branch without effect does no harm.
    """
    found = {root: ops.lift(1.0)}
    slices: dict[Op, list[Op]] = defaultdict(list)  # by the array that they are taken from
    for op in reversed(dependants([root], variables)):
        if op in slices:
            found[op] = found.get(op, ops.lift(0.0)) + _through_slices(slices[op], found)
        if op not in found:
            continue
        if op.code == LINEAR and _FEWEST_SLICES * len(op.data.columns) <= op.args[0].size:
            slices[op.args[0]].append(op)
            continue
        pull_back: Callable[[int], Op | None]
        pull_back = _through_scan(op, found[op]).get if op.code == Code.SCAN else partial(_pull_back, op, found[op])
        for place, arg in enumerate(op.args):
            if not variables.isdisjoint(arg.variables) and (part := pull_back(place)):
                part = ops.total(part) if arg.size == 1 else part
                found[arg] = found[arg] + part if arg in found else part
    return found


def _through_slices(slices: Sequence[Op], found: Mapping[Op, Op]) -> Op:
    """In one product. A loop in Python takes x[t] for every t, and padding each derivative would cost the square."""
    starts = np.cumsum([0, *(op.size for op in slices)])
    rows = np.concatenate([op.data.columns for op in slices])
    columns = np.concatenate([start + op.data.rows for op, start in zip(slices, starts, strict=False)])
    matrix = Matrix(
        (slices[0].args[0].size, starts[-1]), rows, columns, np.concatenate([op.data.values for op in slices])
    )
    return ops.linear(matrix, ops.concatenate([ops.spread(found[op], op.size) for op in slices]))


def _pull_back(op: Op, outer: Op, place: int) -> Op | None:
    """None where the derivative is zero. So it is for SOLVE: the density is stationary at its solution."""
    code, x = op.code, op.args[place]
    if op.data is ops.HELD:
        return None
    if code in (ADD, SUBTRACT, Code.GAP, COPY):
        return -outer if code != ADD and place else outer
    if code == MULTIPLY:
        return outer * op.args[1 - place]
    if code == LINEAR:
        return ops.linear(op.data.transposed, outer)
    if code == CONCATENATE:
        return ops.gather(outer, sum(arg.size for arg in op.args[:place]) + np.arange(x.size))
    if code == SELECT:
        return None if place else Op(Code.SCATTER, x.size, (outer, op.args[1]))
    if code == Code.LOG_SUM_EXP:
        k, inner = op.data
        index = np.arange(op.size).reshape(-1, 1, inner).repeat(k, axis=1)
        return ops.gather(outer, index) * ops.exp(x - ops.gather(op, index))
    if code == Code.FACTOR:
        return outer * op.data.multiplicity * Op(Code.INVERSE, x.size, (op,), op.data)
    if code == Code.PERTURB:  # whose matrix must be held
        return Op(Code.FORWARD, x.size, (op.args[0], ops.spread(outer, x.size)), op.data) if place else None
    if code == Code.FILL:
        values, slopes = np.arange(op.size).reshape(2, -1)
        return ops.gather(outer, values) * ops.gather(op, slopes)
    if code == Code.WHITEN:
        return _through_whitening(op, outer)
    if code == Code.PRODUCT:
        outer, other = ops.spread(outer, op.size), ops.transposed(op.args[1 - place])
        return ops.square_product(other, outer) if place else ops.square_product(outer, other)
    slope = _slope(op, place)
    return slope and outer * slope


def _slope(op: Op, place: int) -> Op | None:
    x = op.args[0]
    match op.code:
        case Code.POWER:
            if op.args[1].number in (-1, -0.5):  # by products, which cost less than a further root and division
                return op.args[1] * (op * op if op.args[1].number == -1 else op * op * op)
            slope = op.args[1] * x ** (op.args[1].data[0] - 1)
            # The root of a difference such as u[i] - u[i] would otherwise have the slope inf - inf.
            is_root_of_difference = 0 < op.args[1].data[0] < 1 and ops.bounds(x)[0] < 0
            return slope * ops.less(ops.lift(0.0), x) if is_root_of_difference else slope
        case Code.RAISE:
            exponent = op.args[1]
            return op * ops.log(x) if place else exponent * ops.binary(Code.RAISE, x, exponent - 1.0)
        case Code.LOG_ADD_EXP:
            gap = ops.binary(Code.GAP, *op.args)
            return ops.unary(Code.LOGISTIC, -gap if place else gap)
        case Code.TANH:
            return 1.0 - op**2
        case Code.LGAMMA_ANY:
            return ops.unary(Code.DIGAMMA_ANY, x)
        case Code.EXP:
            return op
        case Code.LOG:
            return x**-1
        case Code.LOG1M:
            return (x - 1.0) ** -1
        case Code.LOGISTIC:
            return op * (1.0 - op)
        case Code.SOFTPLUS:
            return ops.unary(Code.LOGISTIC, x)
        case Code.LGAMMA:
            return ops.unary(Code.DIGAMMA, x)
        case Code.ABS:
            return ops.less(ops.lift(0.0), x) - ops.less(x, ops.lift(0.0))
        case Code.MAXIMUM:
            return ops.less_equal(x, op.args[1]) if place else ops.less(op.args[1], x)
        case Code.LOG_NORMAL_CDF:
            return ops.exp(-0.5 * x**2 - op) * (2 * np.pi) ** -0.5
        case Code.EXPM1:
            return ops.exp(x)
        case Code.SIN:
            return ops.unary(Code.COS, x)
        case Code.COS:
            return -ops.unary(Code.SIN, x)
        case Code.ARCSIN | Code.ARCCOS:
            return (1.0 - x**2) ** -0.5 * (1.0 if op.code == Code.ARCSIN else -1.0)
        case Code.ARCTAN | Code.ARCSINH:
            return (1.0 + x**2) ** (-1 if op.code == Code.ARCTAN else -0.5)
        case Code.GAMMA_TAIL if place:
            at, upper = op.args[1:]
            return (1.0 - 2.0 * upper) * ops.exp((x - 1.0) * ops.log(at) - at - ops.lgamma(x) - op)
        case Code.BETA_TAIL if place == 2:
            b, logit = op.args[1:]
            kernel = x * ops.unary(Code.SOFTPLUS, -logit) + b * ops.unary(Code.SOFTPLUS, logit)
            return ops.exp(ops.lgamma(x + b) - ops.lgamma(x) - ops.lgamma(b) - kernel - op)
        case Code.FAMILY:
            return op.data.slope(op, place)
        case Code.GAMMA_TAIL | Code.BETA_TAIL:  # by a positive argument, with no closed form
            up, down = (
                ops.rebuild(op, [arg * factor if k == place else arg for k, arg in enumerate(op.args)])
                for factor in (1 + 1e-5, 1 - 1e-5)
            )
            return ops.binary(Code.GAP, up, down) * 5e4 / op.args[place]
        case Code.GIG_MASS if place:
            return -0.5 * ops.exp(ops.gig_mass(x + (2.0 * place - 3), *op.args[1:]) - op)
        case Code.GIG_MASS:
            return (ops.gig_mass(x + 1e-5, *op.args[1:]) - ops.gig_mass(x - 1e-5, *op.args[1:])) * 5e4
    return None


def _through_scan(op: Op, outer: Op) -> dict[int, Op]:
    """The derivatives by a scan's three arguments, from a scan backwards. Its records must be its states."""
    loop: ops.Loop = op.data
    length, size = loop.length, loop.state.size
    initial, rows, shared = op.args
    moving = {loop.state, *loop.items, *loop.shared} - loop.fixed

    def pieces(x: Op, variables: Sequence[Op]) -> dict[Op, Op]:
        starts = np.cumsum([0, *(variable.size for variable in variables)])
        return {v: ops.gather(x, start + np.arange(v.size)) for v, start in zip(variables, starts, strict=False)}

    def step(carried: Op, before: Op, row: Op, own: Op) -> tuple[Op, Op]:
        """What is carried is the derivative by the state, and the sum so far of those by the shared values."""
        weights = own + ops.gather(carried, np.arange(size))
        slopes = gradients(ops.total(weights * loop.following), moving)
        bind = Substitution({loop.state: before} | pieces(row, loop.items) | pieces(shared, loop.shared))

        def by(variables: Sequence[Op]) -> list[Op]:
            return [ops.spread(bind(slopes.get(v, ops.lift(0.0))), v.size) for v in variables]

        sums = ops.gather(carried, size + np.arange(shared.size)) + ops.concatenate([*by(loop.shared), ops.lift(0.0)])
        return ops.concatenate([*by([loop.state]), sums]), ops.concatenate(by(loop.items) or [ops.lift(0.0)])

    recorded = np.arange(length * size)
    earlier = ops.gather(ops.concatenate([initial, op]), recorded)
    last = ops.concatenate([ops.gather(outer, length * size + np.arange(size)), ops.constant(np.zeros(shared.size))])
    sequences = [ops.backwards(x, length) for x in (earlier, rows, ops.gather(outer, recorded))]
    by_row, first = ops.scan(step, last, sequences, length)
    by_initial, by_shared = (ops.gather(first, own) for own in np.split(np.arange(first.size), [size]))
    return {0: by_initial, 1: ops.backwards(by_row, length), 2: by_shared}


def _through_whitening(w: Op, outer: Op) -> Op:
    """dW = -H(W dC W') W, where H keeps the lower triangle and halves the diagonal."""
    k, turned = w.data[0], ops.transposed(w)
    halved = ops.constant(np.eye(k) / 2 - np.tri(k)) * ops.square_product(ops.spread(outer, w.size), turned)
    return ops.square_product(turned, ops.square_product(halved, w))


def at_each_value(root: Op, variable: Op, count: int) -> Op:
    """The root with every entry of the variable at 0, then at 1, and so on: `count` results, end to end."""
    affected = dependants([root], {variable})
    if count == 2 and len(affected) <= _FEW_OPERATIONS:  # a switch, of which each side often simplifies
        sides = (Substitution({variable: ops.constant(np.full(variable.size, value))})(root) for value in (0, 1))
        return ops.concatenate([ops.spread(side, root.size) for side in sides])
    done = {variable: ops.constant(np.repeat(np.arange(count), variable.size))}

    def copies(op: Op, size: int) -> Op:
        places = np.arange(size) % op.size + (op in done) * op.size * np.arange(count)[:, None]
        return ops.gather(done.get(op, op), places)

    for op in affected[1:]:
        if op.code == LINEAR:
            done[op] = ops.linear(op.data.repeated(count), done[op.args[0]])
        elif op.code == CONCATENATE:
            sizes = [arg.size for arg in op.args]
            places = np.split(np.arange(count * op.size), count * np.cumsum(sizes[:-1]))
            joined = ops.concatenate([copies(arg, arg.size) for arg in op.args])
            done[op] = ops.gather(joined, np.hstack([part.reshape(count, -1) for part in places]))
        elif op.code == SELECT:
            table, index = op.args
            shift = ops.constant(np.repeat(np.arange(count) * table.size * (table in done), op.size))
            done[op] = ops.select(done.get(table, table), copies(index, op.size) + shift)
        elif op.code == Code.LOG_SUM_EXP:
            done[op] = ops.log_sum_exp(done[op.args[0]], *op.data)
        else:
            args = [arg if arg.size == 1 and arg not in done else copies(arg, op.size) for arg in op.args]
            done[op] = ops.rebuild(op, args)
    return copies(root, root.size)


def weighted_parts(term: Op, variables: Set[Op]) -> Iterator[tuple[Op, Op]]:
    """Split a sum as far as it is linear: pairs (weight, part), with weights that are free of the variables.

    The entries of all the products weight * part add up to the entries of the term.
    """
    waiting = [(ops.spread(ops.lift(1.0), term.size), term)]
    while waiting:
        weight, op = waiting.pop()
        weight = ops.total(weight) if op.size == 1 else weight
        free = [variables.isdisjoint(arg.variables) for arg in op.args]
        if all(free):
            yield weight, op
        elif op.code in (ADD, SUBTRACT):
            waiting += [(weight, op.args[0]), (weight if op.code == ADD else -weight, op.args[1])]
        elif op.code == MULTIPLY and any(free):
            waiting.append((weight * op.args[free[1]], op.args[free[0]]))
        elif op.code == LINEAR:
            waiting.append((ops.linear(op.data.transposed, weight), op.args[0]))
        else:
            yield weight, op


def merged_owners(owners: np.ndarray, rows: np.ndarray, size: int) -> np.ndarray:
    """The one owner among those that fall in each row."""
    rows, owners = rows[owners != NOBODY], owners[owners != NOBODY]
    merged = np.full(size, NOBODY)
    merged[rows] = owners
    merged[rows[merged[rows] != owners]] = SEVERAL
    return merged


def _owners(root: Op, cells: Mapping[Op, np.ndarray], found: dict[Op, np.ndarray]) -> np.ndarray:
    """For each entry, its owner: the one independent group of variables, or cell, on which it depends."""

    def of(op: Op) -> np.ndarray:
        return found[op] if op in found else np.full(op.size, NOBODY)

    def pooled(op: Op) -> np.ndarray:
        return merged_owners(of(op), np.zeros(op.size, np.intp), 1)

    for op in ops.walk([root], lambda op: op not in found and not cells.keys().isdisjoint(op.variables)):
        if op.code == LINEAR:
            found[op] = merged_owners(of(op.args[0])[op.data.columns], op.data.rows, op.size)
        elif op.code == CONCATENATE:
            found[op] = np.concatenate([of(arg) for arg in op.args])
        elif op.code == Code.LOG_SUM_EXP:
            rows = np.arange(op.size).reshape(-1, 1, op.data[1]).repeat(op.data[0], axis=1)
            found[op] = merged_owners(of(op.args[0]), rows.ravel(), op.size)
        else:
            aligned = [op.code <= COPY or (op.code == SELECT and place == 1) for place in range(len(op.args))]
            first, *others = (
                of(arg) if same else pooled(arg) for arg, same in zip(op.args, aligned, strict=True) if arg in found
            )
            for other in others:
                agree = (other == NOBODY) | (other == first)
                first = np.where(first == NOBODY, other, np.where(agree, first, SEVERAL))
            found[op] = first if len(first) == op.size else np.repeat(first, op.size)
    return of(root)


def _choices(index: Op, depth: int = 4) -> np.ndarray | None:
    """Rows that between them hold every value that each entry of an index can take. None if there are too many."""
    if index.code == ops.CONSTANT:
        return index.data[None]
    if depth and index.code in (ADD, MULTIPLY):
        a, b = (_choices(arg, depth - 1) for arg in index.args)
        if a is None or b is None or len(a) * len(b) > _MOST_CHOICES:
            return None
        return (a[:, None] + b if index.code == ADD else a[:, None] * b).reshape(-1, index.size)
    low, high = ops.bounds(index)
    if not high - low < _MOST_CHOICES:
        return None
    return np.repeat(np.arange(np.ceil(low), high + 1)[:, None], index.size, axis=1)


def pass_on_users(root: Op, users: np.ndarray, found: dict[Op, np.ndarray]) -> None:
    """Given the one observation that uses each entry of the root, find which uses each entry of its variables.

    They are merged with those already `found`.
    """

    def note(among: dict[Op, np.ndarray], op: Op, owners: np.ndarray, entries: np.ndarray) -> None:
        if op in among:
            owners, entries = np.concatenate([among[op], owners]), np.concatenate([np.arange(op.size), entries])
        among[op] = merged_owners(owners, entries, op.size)

    reached = {root: users}
    for op in reversed(ops.walk([root], lambda op: bool(op.variables))):
        own, start = reached.pop(op), 0
        if op.code == ops.VARIABLE:
            note(found, op, own, np.arange(op.size))
        for place, arg in enumerate(op.args):
            entries = np.arange(arg.size)
            if op.code == LINEAR:
                owners, entries = own[op.data.rows], op.data.columns
            elif op.code == CONCATENATE:
                owners, start = own[start : start + arg.size], start + arg.size
            elif arg.size == op.size and (op.code <= COPY or (op.code == SELECT and place == 1)):
                owners = own
            elif op.code == SELECT and place == 0 and (choices := _choices(op.args[1])) is not None:
                valid = (choices >= 0) & (choices < arg.size)
                owners, entries = np.broadcast_to(own, choices.shape)[valid], choices[valid].astype(np.intp)
            else:
                owners = np.repeat(merged_owners(own, np.zeros(op.size, np.intp), 1), arg.size)
            if arg.variables:
                note(reached, arg, owners, entries)


def restricted(root: Op, entries: np.ndarray) -> Op:
    """These entries of the root, without computing the others as far as its operations go entry by entry."""
    done: dict[Op, Op] = {}
    for op in ops.walk([root], lambda op: ADD <= op.code <= COPY and op.size == root.size):
        args = [arg if arg.size == 1 else done.get(arg) or ops.gather(arg, entries) for arg in op.args]
        done[op] = ops.spread(ops.rebuild(op, args), len(entries))
    return done.get(root) or ops.gather(root, entries)


def by_cell(terms: Sequence[Op], cells: Mapping[Op, np.ndarray], n_cells: int) -> tuple[Op, list[Op]] | None:
    """Sum the terms' entries by the cell on which each depends, and list those that depend on none.

    `cells` gives the cell of each entry of some variables. None if an entry depends on more than one.
    """
    found, sums, rest = dict(cells), ops.spread(ops.lift(0.0), n_cells), []
    waiting = [(term, True) for term in terms]
    while waiting:
        term, whole = waiting.pop()
        owners = _owners(term, cells, found)
        if owners.min() >= 0:
            sums += ops.scatter(term, owners, n_cells)
        elif owners.min() == NOBODY:
            owned = np.flatnonzero(owners >= 0)
            rest.append(ops.gather(term, np.flatnonzero(owners < 0)))
            if len(owned):
                sums += ops.linear(Matrix((n_cells, term.size), owners[owned], owned), term)
        elif whole:
            waiting += [(weight * part, False) for weight, part in weighted_parts(term, cells.keys())]
        else:
            return None
    return sums, rest
