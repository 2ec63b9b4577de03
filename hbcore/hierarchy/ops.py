"""A small language of operations on flat arrays. Its constructors simplify as they build.

They fold constants, so data reduce to sufficient statistics; apply a function before an index repeats its argument;
and cancel pairs such as log and exp, which keeps densities accurate far into the tails.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import count
from operator import attrgetter
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from hbcore._native.hierarchy.vector_math import Code, apply
from hbcore.hierarchy.matrix import Matrix

CONSTANT, VARIABLE, LINEAR, CONCATENATE = -1, -2, -3, -4  # the codes that a machine never sees
ADD, SUBTRACT, MULTIPLY, LESS, POWER = map(int, (Code.ADD, Code.SUBTRACT, Code.MULTIPLY, Code.LESS, Code.POWER))
EXP, LOG, LOG1M, LOGISTIC, COPY = map(int, (Code.EXP, Code.LOG, Code.LOG1M, Code.LOGISTIC, Code.COPY))
SELECT = int(Code.SELECT)
COMPARISONS = LESS, int(Code.LESS_EQUAL)
_EXPENSIVE = Code.LOG_NORMAL_CDF, Code.GAMMA_TAIL, Code.BETA_TAIL, Code.FAMILY
OF_FAMILIES = int(Code.FAMILY), int(Code.FAMILY_SLOPES)  # whose `data` is a `families.Term`
HELD = "held"  # the `data` of a copy that has no derivative
IEEE = "IEEE"  # the `data` of a product in which zero times infinity is NaN. In other products it is zero.


class Values(IntEnum):
    """What the entries of an operation can be, each kind including those before it."""

    DISCRETE = 0  # finite, and made only of data, counts and comparisons, so that a zero is no underflow
    FINITE = 1
    ANY = 2


Operand: TypeAlias = "Op | float"
_serials = count()
_NO_VARIABLES: frozenset["Op"] = frozenset()


class Op:
    """An array of `size` floats. `variables` are those that it depends on; `serial` orders it after its arguments."""

    __slots__ = ("args", "code", "data", "number", "range", "serial", "size", "values", "variables")
    __array_ufunc__ = None

    def __init__(self, code: int, size: int, args: tuple["Op", ...] = (), data: Any = None) -> None:
        self.code, self.size, self.args, self.data, self.serial = code, size, args, data, next(_serials)
        self.number: float | None = None  # of a constant whose entries are all equal
        self.range: tuple[float, float] | None = None
        self.values: Values | None = None
        self.variables: frozenset[Op] = args[0].variables if args else _NO_VARIABLES
        for arg in args[1:]:
            if not arg.variables <= self.variables:
                self.variables = self.variables | arg.variables

    def __add__(self, other: Operand) -> "Op":
        return binary(ADD, self, lift(other))

    def __sub__(self, other: Operand) -> "Op":
        return binary(SUBTRACT, self, lift(other))

    def __rsub__(self, other: Operand) -> "Op":
        return binary(SUBTRACT, lift(other), self)

    def __mul__(self, other: Operand) -> "Op":
        return binary(MULTIPLY, self, lift(other))

    def __truediv__(self, other: Operand) -> "Op":
        return self * lift(other) ** -1

    def __neg__(self) -> "Op":
        return self * -1.0

    def __pow__(self, exponent: float) -> "Op":
        return power(self, float(exponent))

    __radd__, __rmul__ = __add__, __mul__


def constant(values: ArrayLike) -> Op:
    array = np.ascontiguousarray(values, float).ravel()
    op = Op(CONSTANT, len(array), (), array)
    if len(array) == 1 or _is_uniform(array.view(np.int64)):  # 0 and -0 have different reciprocals
        op.number = float(array[0])
    return op


def _is_uniform(bits: np.ndarray) -> bool:
    return bits[0] == bits[-1] and not np.count_nonzero(bits != bits[0])


_COMMON = {number: constant(number) for number in (0.0, 1.0, -1.0, 2.0, -2.0, 0.5, -0.5)}


def lift(value: Operand) -> Op:
    if isinstance(value, Op):
        return value
    return constant(value) if value == 0 and math.copysign(1, value) < 0 else _COMMON.get(value) or constant(value)


def variable(size: int, lower: float = -math.inf, upper: float = math.inf) -> Op:
    op = Op(VARIABLE, size)
    op.variables, op.range, op.values = frozenset([op]), (lower, upper), Values.FINITE
    return op


def walk(roots: Iterable[Op], wanted: Callable[[Op], bool]) -> list[Op]:
    """What the roots reach through wanted operations, arguments first."""
    found = {root for root in roots if wanted(root)}
    waiting = list(found)
    while waiting:
        for arg in waiting.pop().args:
            if arg not in found and wanted(arg):
                found.add(arg)
                waiting.append(arg)
    return sorted(found, key=attrgetter("serial"))


def single(op: Op) -> Op:
    """The one value that an array repeats, or else the array."""
    if op.size == 1:
        return op
    if op.number is not None:
        return lift(op.number)
    return op.args[0] if op.code == LINEAR and op.args[0].size == 1 else op


def spread(op: Op, size: int) -> Op:
    """One value repeated, or an array that has this size already."""
    if op.size == size:
        return op
    if op.code == CONSTANT:
        return constant(np.full(size, op.number))
    return Op(LINEAR, size, (op,), Matrix((size, 1), None, np.zeros(size, np.intp)))


def binary(code: int, a: Op, b: Op) -> Op:
    if a.code == b.code == CONSTANT:
        return constant(apply(code, a.data, b.data))
    if (size := max(a.size, b.size)) > 1:
        a, b = single(a), single(b)
        if a.size == b.size == 1:
            return spread(binary(code, a, b), size)
    if code == MULTIPLY:
        return _multiply(a, b, size)
    if code == Code.IEEE_MULTIPLY:
        return Op(
            MULTIPLY, size, (a, b) if (a.size, a.code != CONSTANT) <= (b.size, b.code != CONSTANT) else (b, a), IEEE
        )
    if code == Code.RAISE and b.number is not None:
        return spread(power(a, b.number), size)
    if b.number == 0 and code in (ADD, SUBTRACT):
        return a
    return b if a.number == 0 and code == ADD else Op(code, size, (a, b))


def is_product(op: Op) -> bool:
    """Whether it is a product whose factors may be regrouped."""
    return op.code == MULTIPLY and op.data is None


def _multiply(a: Op, b: Op, size: int) -> Op:
    """Single values go first and outermost, where sums can leave them outside."""
    if (b.size > 1, b.code != CONSTANT) < (a.size > 1, a.code != CONSTANT):
        a, b = b, a
    if a.number in (0, 1):
        return b if a.number else spread(a, size)
    if is_product(b) and b.args[0].size == 1:
        if (a.size == 1 and size > 1) or (a.number is not None and b.args[0].number is not None):
            return (a * b.args[0]) * b.args[1]
        if size > 1:
            return b.args[0] * (a * b.args[1])
    if a.size > 1 and is_product(a) and a.args[0].size == 1:
        return a.args[0] * (a.args[1] * b)
    return Op(MULTIPLY, size, (a, b))


def _before_repeating(function: Callable[[Op], Op], x: Op) -> Op | None:
    if x.args and x.args[0].size < x.size:
        if x.code == LINEAR and x.data.is_gather:
            return linear(x.data, function(x.args[0]))
        if x.code == SELECT:
            return select(function(x.args[0]), x.args[1])
    return None


def power(x: Op, exponent: float) -> Op:
    if exponent in (0, 1):
        return x if exponent else spread(lift(1.0), x.size)
    if x.code == CONSTANT:
        return constant(apply(POWER, x.data, lift(exponent).data))
    if x.code == POWER:
        inner = float(x.args[1].data[0])
        if math.isfinite(exponent * inner) and (exponent % 1 == inner % 1 == 0 or bounds(x.args[0])[0] >= 0):
            return power(x.args[0], exponent * inner)
    return _before_repeating(lambda base: power(base, exponent), x) or Op(POWER, x.size, (x, lift(exponent)))


def unary(code: int, x: Op) -> Op:
    if x.code == CONSTANT:
        return constant(apply(code, x.data))
    if moved := _before_repeating(lambda inner: unary(code, inner), x):
        return moved
    if code == LOG and (simpler := _simpler_log(x)):
        return simpler
    if code == LOG1M and x.code == LOGISTIC:
        return -unary(Code.SOFTPLUS, x.args[0])
    if code == LOG1M and x.code == EXP and x.args[0].code == Code.LOG_NORMAL_CDF:
        return unary(Code.LOG_NORMAL_CDF, -x.args[0].args[0])
    if code == Code.LGAMMA and x.code == ADD and x.size >= 16:  # counts take few distinct values
        shift, data = sorted(x.args, key=attrgetter("size"))
        if shift.size == 1 and data.code == CONSTANT:
            distinct, index = np.unique(data.data, return_inverse=True)
            if len(distinct) < 0.7 * x.size:
                return gather(unary(code, shift + constant(distinct)), index)
    return Op(code, x.size, (x,))


def _simpler_log(x: Op) -> Op | None:
    if x.code == EXP:
        return x.args[0]
    if x.code == LOGISTIC:
        return binary(
            Code.GAP if values(x.args[0]) is Values.ANY else SUBTRACT, x.args[0], unary(Code.SOFTPLUS, x.args[0])
        )
    if x.code == POWER and bounds(x.args[0])[0] >= 0:
        return x.args[1] * log(x.args[0])
    if x.code == MULTIPLY and all(bounds(arg)[0] >= 0 for arg in x.args):
        return log(x.args[0]) + log(x.args[1])
    return None


def exp(x: Op) -> Op:
    return unary(EXP, x)


def log(x: Op) -> Op:
    return unary(LOG, x)


def log1m(x: Op) -> Op:
    return unary(LOG1M, x)


def lgamma(x: Op) -> Op:
    return unary(Code.LGAMMA, x)


def less(a: Op, b: Op) -> Op:
    return binary(LESS, a, b)


def less_equal(a: Op, b: Op) -> Op:
    return binary(Code.LESS_EQUAL, a, b)


def guard(x: Op) -> Op:
    """Zero where x >= 0, and otherwise minus infinity."""
    return lift(0.0) if bounds(x)[0] >= 0 else unary(Code.GUARD, x)


def maximum(a: Op, b: Op) -> Op:
    return binary(Code.MAXIMUM, a, b)


def minimum(a: Op, b: Op) -> Op:
    return -maximum(-a, -b)


def decay(x: Op) -> Op:
    """exp(-|x|), for a tape."""
    return Op(Code.DECAY, x.size, x.args[1:] if x.code == MULTIPLY and x.args[0].number == -1 else (x,))


def softplus_parts(code: int, size: int, args: tuple[Op, ...]) -> tuple[Op, Op]:
    """(m, e) such that a softplus or log-add-exp is m + log(1 + e). Its derivative needs the same e."""
    if code == Code.SOFTPLUS:
        return Op(Code.MAXIMUM, size, (*args, lift(0.0))), decay(args[0])
    return Op(Code.MAXIMUM, size, args), decay(Op(Code.GAP, size, args))


def log1m_exp(x: Op) -> Op:
    """log(1 - exp(x))."""
    return log(-unary(Code.EXPM1, x))


def ternary(code: int, a: Op, b: Op, c: Op) -> Op:
    if a.code == b.code == c.code == CONSTANT:
        return constant(apply(code, a.data, b.data, c.data))
    return Op(code, max(a.size, b.size, c.size), (a, b, c))


def gig_mass(lam: Op, chi: Op, psi: Op) -> Op:
    return ternary(Code.GIG_MASS, lam, chi, psi)


def linear(matrix: Matrix, x: Op) -> Op:
    """A single value x stands for a vector of copies."""
    n, m = matrix.shape
    x = single(x)
    if x.size == 1:
        return spread(x, n) if matrix.is_gather else constant(matrix.row_sums) * x
    if x.code == CONSTANT:
        return constant(matrix.apply(x.data))
    if x.code == LINEAR and (product := matrix.after(x.data)):
        return linear(product, x.args[0])
    if 2 * n <= m and not matrix.is_gather:
        if x.code in (ADD, SUBTRACT):
            return binary(x.code, linear(matrix, x.args[0]), linear(matrix, x.args[1]))
        if is_product(x) and x.args[0].size == 1:
            return x.args[0] * linear(matrix, x.args[1])
        if is_product(x) and x.args[0].code == CONSTANT and values(x.args[0]) is not Values.ANY:
            return linear(matrix.scaled(x.args[0].data), x.args[1])
        if x.code in _EXPENSIVE and 0 < (used := len(matrix.columns)) < m:  # as where few rows are censored
            args = [arg if arg.size == 1 else gather(arg, matrix.columns) for arg in x.args]
            return linear(Matrix((n, used), matrix.rows, np.arange(used), matrix.values), rebuild(x, args))
    return Op(LINEAR, n, (x,), matrix) if len(matrix.columns) else spread(lift(0.0), n)


def _is_identity(index: np.ndarray, size: int) -> bool:
    return len(index) == size and index[-1] == size - 1 and bool((index == np.arange(size)).all())


def gather(x: Op, index: np.ndarray) -> Op:
    index = index.ravel()
    if x.size == 1:
        return spread(x, len(index))
    return x if _is_identity(index, x.size) else linear(Matrix((len(index), x.size), None, index), x)


def scatter(x: Op, index: np.ndarray, size: int) -> Op:
    """The sums of x by index."""
    if _is_identity(index, size):
        return spread(x, size)
    return linear(Matrix((size, len(index)), index, np.arange(len(index))), x)


def total(x: Op) -> Op:
    return x if x.size == 1 else scatter(x, np.zeros(x.size, np.intp), 1)


def add_all(terms: Iterable[Op]) -> Op:
    return sum(terms, lift(0.0))


def select(table: Op, index: Op) -> Op:
    if index.code == CONSTANT:
        return spread(gather(table, single(index).data.astype(np.intp)), index.size)
    return Op(SELECT, index.size, (table, index))


def concatenate(parts: Sequence[Op]) -> Op:
    if all(part.code == CONSTANT for part in parts):
        return constant(np.concatenate([part.data for part in parts]))
    return parts[0] if len(parts) == 1 else Op(CONCATENATE, sum(part.size for part in parts), tuple(parts))


def log_sum_exp(x: Op, k: int, inner: int) -> Op:
    """Over the middle axis, for x shaped (outer, k, inner)."""
    return Op(Code.LOG_SUM_EXP, x.size // k, (x,), (k, inner))


def matrix_product(a: Op, b: Op, rows: np.ndarray, columns: np.ndarray, ieee: bool = False) -> Op:
    """`rows` (n, k) and `columns` (k, m) are the places in a and b of the two matrices' entries."""
    left, right = np.broadcast_arrays(rows[:, None, :], columns.T[None, :, :])
    (n, m, k), left, right = left.shape, left.ravel(), right.ravel()
    cell = np.repeat(np.arange(n * m), k)
    if ieee:
        return scatter(binary(Code.IEEE_MULTIPLY, gather(a, left), gather(b, right)), cell, n * m)
    if b.code == CONSTANT:
        a, b, left, right = b, a, right, left
    if a.code == CONSTANT:
        return linear(Matrix((n * m, b.size), cell, right, a.data[left]), b)
    return scatter(gather(a, left) * gather(b, right), cell, n * m)


def transposed(square: Op) -> Op:
    return gather(square, np.arange(square.size).reshape(math.isqrt(square.size), -1).T)


def square_product(a: Op, b: Op) -> Op:
    """Of two finite square matrices. It is opaque to algebra, but takes no more memory than they do."""
    k = math.isqrt(a.size)
    if a.code == b.code == CONSTANT:
        return constant(a.data.reshape(k, k) @ b.data.reshape(k, k))
    return Op(Code.PRODUCT, k * k, (a, b), (k, 1))


def cholesky(covariance: Op) -> Op:
    """The lower factor, which is the matrix times the transpose of that factor's inverse."""
    k = math.isqrt(covariance.size)
    return constant(np.tri(k)) * square_product(covariance, transposed(whiten(covariance)))


def whiten(covariance: Op) -> Op:
    """The inverse of a square matrix's Cholesky factor."""
    k = math.isqrt(covariance.size)
    if covariance.code == CONSTANT:
        return constant(np.tril(np.linalg.inv(np.linalg.cholesky(covariance.data.reshape(k, k)))))
    if covariance.code == MULTIPLY and covariance.args[0].size == 1 and bounds(covariance.args[0])[0] >= 0:
        return covariance.args[0] ** -0.5 * whiten(covariance.args[1])
    return Op(Code.WHITEN, k * k, (covariance,), (k, 1))


def held(x: Op) -> Op:
    """The same values, through which no derivative passes."""
    return Op(COPY, x.size, (x,), HELD) if x.variables else x


def fill(precision: Any, *theta: Op) -> Op:
    """The entries of a field's `Precision` and its log-determinant, and then any slopes of those."""
    if any(value.code != CONSTANT for value in theta):
        return Op(Code.FILL, 2 * (precision.n_entries + 1), theta, precision)
    matrix, log_determinant, _ = precision.at([value.number for value in theta]).relation()
    return constant(np.r_[matrix.data, log_determinant, np.zeros(matrix.nnz + 1)])


@dataclass(eq=False)
class Loop:
    """The `data` of a SCAN: one step, as a function of its own variables.

    The operation's arguments hold the first `state`, each step's `items` in turn, and the `shared` values. Its entries
    are each step's `record`, and then the last state. The variables in `fixed` stand for data.
    """

    length: int
    state: Op
    items: list[Op]
    shared: list[Op]
    fixed: set[Op]
    following: Op  # the next state
    record: Op


def scan(step: Callable[..., tuple[Op, Op]], initial: Op, sequences: Sequence[Op], length: int) -> tuple[Op, Op]:
    """Every step's record, and the last state. `step(state, *items)` gives the next state and the record."""
    state, *items = placeholders([initial.size, *(sequence.size // length for sequence in sequences)])
    return close_loop(state, items, *step(state, *items), initial, sequences, length)


def placeholders(sizes: Iterable[int]) -> list[Op]:
    """Variables that may be infinite."""
    made = [variable(size) for size in sizes]
    for op in made:
        op.values = Values.ANY
    return made


def close_loop(
    state: Op, items: Sequence[Op], following: Op, record: Op, initial: Op, sequences: Sequence[Op], length: int
) -> tuple[Op, Op]:
    """As `scan`, for a step that is already built. What does not change from step to step is computed outside."""
    own = {state, *items}
    inner: dict[Op, Op] = {}
    shared: dict[Op, Op] = {}

    def within(op: Op) -> Op:
        if op in inner or op in own or op.code == CONSTANT:
            return inner.get(op, op)
        if op not in shared:
            (shared[op],) = placeholders([op.size])
        return shared[op]

    for op in walk([following, record], lambda op: op not in own and not own.isdisjoint(op.variables)):
        inner[op] = Op(op.code, op.size, tuple(map(within, op.args)), op.data)
    following, record = within(following), within(record)
    fixed = {item for item, sequence in zip(items, sequences, strict=True) if not sequence.variables}
    loop = Loop(length, state, list(items), list(shared.values()), fixed, following, record)
    rows = side_by_side(sequences or [constant(np.zeros(length))], length)
    op = Op(Code.SCAN, length * record.size + state.size, (initial, rows, concatenate([*shared, lift(0.0)])), loop)
    return gather(op, np.arange(op.size - state.size)), gather(op, np.arange(op.size - state.size, op.size))


def side_by_side(parts: Sequence[Op], n_rows: int) -> Op:
    """Join matrices that have equally many rows."""
    places = np.split(
        np.arange(sum(part.size for part in parts)), np.cumsum([part.size for part in parts[:-1]]).astype(int)
    )
    return gather(concatenate(parts), np.hstack([own.reshape(n_rows, -1) for own in places]))


def backwards(x: Op, n_rows: int) -> Op:
    """The rows in reverse order."""
    return gather(x, np.arange(x.size).reshape(n_rows, -1)[::-1])


def work(op: Op) -> int:
    """Roughly the entries that one operation computes."""
    if op.code == Code.SCAN:
        return op.data.length * sum(map(work, walk([op.data.following, op.data.record], lambda op: bool(op.args))), 8)
    if op.code in OF_FAMILIES:
        return 20 * op.size
    if op.code in (Code.PRODUCT, Code.WHITEN):
        return 4 + op.size * (1 + op.data[0] // 8)
    if op.code == LINEAR:
        return 4 + (math.prod(op.data.shape) // 5 if op.data.is_dense else len(op.data.columns))
    return 4 + op.size


def rebuild(op: Op, args: Sequence[Op]) -> Op:
    """The same operation on other arguments."""
    code = op.code
    if code == LINEAR:
        return linear(op.data, args[0])
    if code == CONCATENATE:
        return concatenate(args)
    if code <= LESS:
        return binary(Code.IEEE_MULTIPLY if op.data is IEEE else code, args[0], args[1])
    if code == POWER:
        return power(args[0], float(args[1].data[0]))
    if code < Code.GIG_MASS:
        return unary(code, args[0])
    if code < COPY:
        return op.data.at(*args) if op.data else ternary(code, *args)
    builder = _BUILDERS.get(code)
    return builder(*args) if builder else Op(code, op.size, tuple(args), op.data)


_BUILDERS: dict[int, Callable[..., Op]] = {SELECT: select, Code.WHITEN: whiten, Code.PRODUCT: square_product}


def bounds(root: Op) -> tuple[float, float]:
    """An interval that holds every entry that is not NaN, whatever the variables."""
    if root.range is None:
        for op in walk([root], lambda op: op.range is None):
            low, high = _bounds(op, [arg.range for arg in op.args])
            op.range = -math.inf if math.isnan(low) else low, math.inf if math.isnan(high) else high
    assert root.range is not None
    return root.range


def _bounds(op: Op, of_args: list[Any]) -> tuple[float, float]:
    if op.code == CONSTANT:
        return (op.number, op.number) if op.number is not None else (float(op.data.min()), float(op.data.max()))
    if op.code in (*COMPARISONS, LOGISTIC):
        return 0, 1
    if op.code == Code.LOG_NORMAL_CDF:
        return -math.inf, 0
    if op.code == Code.MAXIMUM:
        return max(low for low, _ in of_args), max(high for _, high in of_args)
    if op.code in (Code.TANH, Code.SIN, Code.COS):
        return -1, 1
    if op.code == Code.LOG_ADD_EXP:
        return max(low for low, _ in of_args), math.inf
    if op.code in (EXP, Code.ABS, Code.SOFTPLUS):
        return 0, 1 if op.code == EXP and of_args[0][1] <= 0 else math.inf
    if op.code == CONCATENATE:
        return min(low for low, _ in of_args), max(high for _, high in of_args)
    if op.code in (SELECT, COPY) or (op.code == LINEAR and op.data.is_gather):
        return of_args[0]
    if op.code == LINEAR and of_args[0][0] >= 0 and (op.data.values >= 0).all():
        return 0, of_args[0][1] * (float(op.data.row_sums.max()) or 1)
    if (op.code in (POWER, Code.RAISE) and of_args[0][0] >= 0) or (op.code == POWER and of_args[1][0] % 2 == 0):
        return 0, math.inf
    if op.code in (ADD, SUBTRACT, MULTIPLY):
        (a, b), (c, d) = of_args
        if op.code != MULTIPLY:
            return (a + c, b + d) if op.code == ADD else (a - d, b - c)
        corners = [x * y if x and y else 0 for x in (a, b) for y in (c, d)]
        return min(corners), max(corners)
    return -math.inf, math.inf


_KEEPING_FINITE = {
    ADD,
    SUBTRACT,
    MULTIPLY,
    LINEAR,
    CONCATENATE,
    SELECT,
    COPY,
    Code.ABS,
    Code.SOFTPLUS,
    LOGISTIC,
    Code.TANH,
    Code.MAXIMUM,
    Code.SIN,
    Code.COS,
}


def values(root: Op) -> Values:
    """Only powers and exponentials are taken to overflow."""
    if root.values is None:
        for op in walk([root], lambda op: op.values is None):
            if op.code == CONSTANT:
                op.values = Values.DISCRETE if np.isfinite(op.data).all() else Values.ANY
            elif op.code in COMPARISONS:
                op.values = Values.DISCRETE
            elif op.code in _KEEPING_FINITE or (op.code == POWER and op.args[1].number in (2, 3)):
                op.values = max(map(values, op.args))
            else:
                op.values = Values.ANY
    assert root.values is not None
    return root.values
