"""Functions of whole arrays of nodes: recursions, sums along an axis, and matrices. NumPy's namesakes lead here."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hbcore._checks import as_integer
from hbcore.hierarchy import ops
from hbcore.hierarchy.axes import axes_of
from hbcore.hierarchy.expression import (
    ARRAY_FUNCTIONS,
    FUNCTIONS,
    Expression,
    constant,
    exp,
    require_size,
    step_of,
    where,
)

_REARRANGEMENTS: tuple[Any, ...] = np.repeat, np.tile, np.flip, np.roll
_LONGEST_DENSE_SUM = 128  # a shorter cumulative sum is a matrix product, through which normal nodes are integrated out


def scan(step: Callable[..., Any], initial: Any, *sequences: Any, length: int | None = None) -> Any:
    """The states after each step of `state = step(state, *items)`, stacked along a new first axis.

    The items are the successive entries, or rows, of the `sequences`; with none, give the `length`. A tuple of
    `initial` values makes the state a tuple, and the result too. `step` is called once, on expressions.
    """
    firsts = [constant(x) for x in (initial if isinstance(initial, tuple) else [initial])]
    rows = [constant(x) for x in sequences]
    lengths = {x.shape[0] if x.ndim else 0 for x in rows}
    if length is not None:
        lengths.add(as_integer("length", length, minimum=1))
    if len(lengths) != 1 or 0 in lengths:
        shapes = ", ".join(str(x.shape) for x in rows) or "none"
        raise ValueError(f"scan needs a length, or sequences with one length along their first axis; got {shapes}")
    count, whole = lengths.pop(), _placeholder((sum(x.size for x in firsts),), False, -math.inf, math.inf)
    items = [_placeholder(x.shape[1:], x.whole, *ops.bounds(x.op)) for x in rows]
    state = _unpacked(whole, firsts)
    result = step(tuple(state) if isinstance(initial, tuple) else state[0], *items)
    nexts = [constant(x) for x in (result if isinstance(initial, tuple) and isinstance(result, tuple) else [result])]
    if [x.shape for x in nexts] != [x.shape for x in firsts]:
        raise ValueError(
            f"the step of a scan must return a state shaped like the initial one, {[x.shape for x in firsts]}, "
            f"not {[x.shape for x in nexts]}"
        )
    found = _unpacked(_closed(count, whole, _packed(nexts), _packed(firsts), *items, *rows), firsts)
    return tuple(found) if isinstance(initial, tuple) else found[0]


def _placeholder(shape: Sequence[int], whole: bool, lower: float, upper: float) -> Expression:
    """What a step is given. It stands for data if it is whole, so that its zeros switch terms off."""
    require_size("the state of a scan", math.prod(shape))
    (op,) = ops.placeholders([math.prod(shape)])
    op.range, op.values = (lower, upper), ops.Values.DISCRETE if whole else op.values
    return Expression(
        op, tuple(shape), "<item>", step_of("item", tuple(shape), whole, lower, upper, replay=_replay), whole=whole
    )


def _packed(parts: Sequence[Expression]) -> Expression:
    return ARRAY_FUNCTIONS["concatenate"]([part.reshape(-1) for part in parts])


def _unpacked(packed: Expression, like: Sequence[Expression]) -> list[Expression]:
    ends = np.cumsum([x.size for x in like]).tolist()
    return [
        packed[..., end - x.size : end].reshape(packed.shape[:-1] + x.shape) for x, end in zip(like, ends, strict=True)
    ]


def _closed(
    length: int, state: Expression, following: Expression, initial: Expression, *rest: Expression
) -> Expression:
    """The states, shaped (length, entry). The `rest` are the items, and then their sequences."""
    items, rows = rest[: len(rest) // 2], rest[len(rest) // 2 :]
    own = [x.op for x in (state, *items)]
    fits = state.size == following.size == initial.size and [x.size * length for x in items] == [x.size for x in rows]
    if not (fits and len(set(own)) == len(own) and all(op.code == ops.VARIABLE and op.data is None for op in own)):
        raise ValueError("the parts of a scan do not fit together")
    require_size("a scan", length * state.size)
    op = ops.close_loop(own[0], own[1:], following.op, following.op, initial.op, [x.op for x in rows], length)[0]
    step = step_of("scan", length, state, following, initial, *rest, replay=_replay)
    return Expression(op, (length, state.size), "scan(...)", step)


def _along(x: Any, axis: int | None) -> tuple[Expression, int]:
    """The expression and an axis from zero. None flattens it."""
    x = constant(x).reshape(-1) if axis is None else constant(x)
    if axis is not None and not -x.ndim <= axis < x.ndim:
        raise ValueError(f"{x}, of shape {x.shape}, has no axis {axis}")
    return x, (axis or 0) % x.ndim


def _cut(x: Expression, axis: int, key: Any) -> Expression:
    return x[(slice(None),) * axis + (key,)]


def cumsum(x: Any, axis: int | None = None) -> Expression:
    """Cumulative sums along an axis, as in NumPy."""
    x, axis = _along(x, axis)
    n, places = x.shape[axis], np.moveaxis(x.places(), axis, 0)
    if n <= _LONGEST_DENSE_SUM:
        op = ops.matrix_product(ops.constant(np.tri(n)), x.op, np.arange(n * n).reshape(n, n), places.reshape(n, -1))
    else:
        zeros = ops.constant(np.zeros(x.size // n))
        op = ops.scan(lambda total, row: (total + row,) * 2, zeros, [ops.gather(x.op, places)], n)[0]
    op, step = ops.gather(op, np.argsort(places.ravel())), step_of("cumsum", x, axis, replay=_replay)
    return Expression(op, x.shape, f"cumsum({x})", step, x.axes, whole=x.whole)


def _log_sums(x: Expression, axis: int) -> ops.Op:
    return ops.log_sum_exp(x.op, x.shape[axis], math.prod(x.shape[axis + 1 :]))


def logsumexp(x: Any, axis: int | None = None) -> Expression:
    """log(sum(exp(x))) along an axis, by default over all entries, without overflow."""
    x, axis = _along(x, axis)
    shape, axes = x.shape[:axis] + x.shape[axis + 1 :], x.axes[:axis] + x.axes[axis + 1 :]
    return Expression(_log_sums(x, axis), shape, f"logsumexp({x})", step_of("logsumexp", x, axis, replay=_replay), axes)


def softmax(x: Any, axis: int = -1) -> Expression:
    """exp(x), divided by its sum along an axis."""
    x, axis = _along(x, axis)
    op = exp(x - _cut(logsumexp(x, axis), axis, None)).op
    step = step_of("softmax", x, axis, replay=_replay)
    return Expression(op, x.shape, f"softmax({x})", step, x.axes, simplex=axis == x.ndim - 1)


def cholesky(matrix: Any) -> Expression:
    """The lower triangular factor L of a positive definite matrix L L'."""
    x = constant(matrix)
    if x.ndim != 2 or x.shape[0] != x.shape[1]:
        raise ValueError(f"cholesky takes one square matrix, but {x} has shape {x.shape}")
    op = ops.cholesky(x.op)
    return Expression(op, x.shape, f"cholesky({x})", step_of("cholesky", x, replay=_replay), axes_of(None, 2))


def diag(x: Any) -> Expression:
    """The diagonal matrix of a vector, or the diagonal of a matrix."""
    x = constant(x)
    if x.ndim not in (1, 2):
        raise ValueError(f"diag takes a vector or a matrix, but {x} has shape {x.shape}")
    if x.ndim == 2:
        return x[(np.arange(min(x.shape)),) * 2]
    return where(np.eye(x.size, dtype=bool), x, 0)


def _diff(x: Any, n: int = 1, axis: int = -1) -> Expression:
    x, axis = _along(x, axis)
    for _ in range(as_integer("n", n)):
        x = _cut(x, axis, slice(1, None)) - _cut(x, axis, slice(None, -1))
    return x


def _reduction(name: str) -> Callable[..., Expression]:
    """Combine the halves of an axis until one entry is left."""

    def reduced(x: Any, axis: int | None = None) -> Expression:
        x, axis = _along(x, axis)
        while (n := x.shape[axis]) > 1:
            halves = (_cut(x, axis, start + np.arange(n // 2)) for start in (0, n // 2))
            parts = [FUNCTIONS[name](*halves), *([_cut(x, axis, np.array([n - 1]))] if n % 2 else [])]
            x = ARRAY_FUNCTIONS["concatenate"](parts, axis)
        return _cut(x, axis, 0)

    return reduced


def _clip(x: Any, a_min: Any = None, a_max: Any = None) -> Expression:
    x = constant(x) if a_min is None else FUNCTIONS["maximum"](x, a_min)
    return x if a_max is None else FUNCTIONS["minimum"](x, a_max)


def _rearranged(function: Callable[..., np.ndarray]) -> Callable[..., Expression]:
    return lambda x, *arguments, **options: x.reshape(-1)[function(x.places(), *arguments, **options)]


def _stacked(axis: int, key: Any) -> Callable[..., Expression]:
    """Join matrices along an axis, after this key has made one of each vector."""

    def stacked(values: Sequence[Any]) -> Expression:
        parts = [x if x.ndim else x.reshape(1) for x in map(constant, values)]
        parts = [x[key] if x.ndim == 1 else x for x in parts]
        return ARRAY_FUNCTIONS["concatenate"](parts, min(axis, parts[0].ndim - 1))

    return stacked


def _var(x: Any, axis: int | None = None, *, ddof: int = 0) -> Expression:
    x, axis = _along(x, axis)
    return ((x - _cut(x.mean(axis), axis, None)) ** 2).sum(axis) / (x.shape[axis] - ddof)


def _replay(operation: str, operands: Sequence[Any]) -> Expression:
    return OPERATIONS[operation](*operands)


OPERATIONS: dict[str, Callable[..., Expression]] = {  # users' files depend on these names and arguments
    "item": _placeholder,
    "scan": _closed,
    "cumsum": cumsum,
    "logsumexp": logsumexp,
    "softmax": softmax,
    "cholesky": cholesky,
}
ARRAY_FUNCTIONS.update(
    cumsum=cumsum,
    cholesky=cholesky,
    diag=diag,
    diff=_diff,
    clip=_clip,
    prod=_reduction("multiply"),
    max=_reduction("maximum"),
    min=_reduction("minimum"),
    outer=lambda a, b: constant(a).reshape(-1, 1) * constant(b).reshape(1, -1),
    var=_var,
    std=lambda *arguments, **options: _var(*arguments, **options) ** 0.5,
    trace=lambda x: x[(np.arange(min(x.shape[:2])),) * 2].sum(0),
    hstack=_stacked(1, slice(None)),
    vstack=_stacked(0, None),
    column_stack=_stacked(1, (slice(None), None)),
    append=lambda a, b, axis=None: ARRAY_FUNCTIONS["concatenate"]([_along(x, axis)[0] for x in (a, b)], axis or 0),
    zeros_like=lambda x: np.zeros(x.shape),
    ones_like=lambda x: np.ones(x.shape),
    **{function.__name__: _rearranged(function) for function in _REARRANGEMENTS},
    ravel=lambda x: x.reshape(-1),
    reshape=Expression.reshape,
    transpose=lambda x: x.T,
)
