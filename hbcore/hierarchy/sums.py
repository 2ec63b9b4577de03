"""The sum of a density's terms, arranged so that it and its gradient take few operations."""

import heapq
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hbcore._native.hierarchy.vector_math import Code
from hbcore.hierarchy import ops
from hbcore.hierarchy.matrix import Matrix
from hbcore.hierarchy.ops import ADD, CONCATENATE, CONSTANT, LINEAR, SUBTRACT, VARIABLE, Op

_MOST_COMPARED = 10_000  # entries of constants or indices
_FEWEST_MULTIPLIED = 32  # entries, for the log of their product to cost less than their logs
_LOGS = ops.LOG, int(Code.SOFTPLUS), int(Code.LOG_ADD_EXP)
_LOG_SUM_EXP = int(Code.LOG_SUM_EXP)


def merged(terms: Sequence[Op]) -> dict[Op, Op]:
    """For each operation, the one that stands for all that are equal to it, so that it is differentiated once."""
    same: dict[Op, Op] = {}
    by_key: dict[Any, Op] = {}
    for op in ops.walk(terms, lambda op: True):
        args, data, code = tuple([same[arg] for arg in op.args]), op.data, op.code
        if code == VARIABLE or code == ops.COPY:
            data = op
        elif code == CONSTANT:
            data = data.tobytes() if op.size <= _MOST_COMPARED else op
        elif code == LINEAR and data.is_gather and op.size <= _MOST_COMPARED:
            data = data.columns.tobytes()
        if (found := by_key.get(key := (code, op.size, args, data))) is None:
            if code == _LOG_SUM_EXP and op.data == (2, op.size) and (halves := _halves(args[0])):
                found = ops.binary(Code.LOG_ADD_EXP, *halves)
            else:
                found = op if args == op.args else Op(code, op.size, args, op.data)
        same[op] = by_key[key] = found
    return same


def _halves(op: Op) -> tuple[Op, ...]:
    return op.args if op.code == CONCATENATE and len(op.args) == 2 and 2 * op.args[0].size == op.size else ()


def _weighted(terms: Sequence[Op]) -> Iterator[tuple[Any, Op]]:
    """Split the sum as far as its weights are constant, and add those of each operation: a number, or an array."""
    weights: dict[Op, Any] = {}
    waiting: list[tuple[int, Op]] = []
    cancelled: list[Op] = []

    def add(op: Op, weight: Any, size: int) -> None:
        if op.size < size:
            weight = weight * size if isinstance(weight, float) else float(weight.sum())
        if op not in weights:
            weights[op] = weight
            heapq.heappush(waiting, (-op.serial, op))
            return
        weights[op] = weights[op] + weight
        if op.code == ops.LOG and np.any((weights[op] == 0) & (weight != 0)):  # it may be what rules out a sign
            cancelled.append(op)

    for term in terms:
        add(term, 1.0, 1)
    while waiting:
        op = heapq.heappop(waiting)[1]
        weight, args = weights[op], op.args
        if op.code == ADD or op.code == SUBTRACT:
            add(args[0], weight, op.size)
            add(args[1], weight if op.code == ADD else -weight, op.size)
        elif ops.is_product(op) and (factor := _finite_constant(args)):
            add(args[args[0] is factor], weight * (factor.data if factor.number is None else factor.number), op.size)
        elif op.code == LINEAR:
            weight = op.data.transposed.apply(np.broadcast_to(weight, op.size))
            add(args[0], float(weight[0]) if (weight == weight[0]).all() else weight, 1)
        else:
            yield weight, op
    yield from ((1.0, op - op) for op in cancelled)


def _finite_constant(args: Sequence[Op]) -> Op | None:
    return next((arg for arg in args if arg.code == CONSTANT and ops.values(arg) is not ops.Values.ANY), None)


def _total_of_logs(op: Op) -> Op:
    """With one logarithm for many entries. It has no derivative."""
    if op.code == ops.LOG:
        return Op(Code.TOTAL_LOG, 1, op.args)
    larger, small = ops.softplus_parts(op.code, op.size, op.args)
    return ops.total(larger) + Op(Code.TOTAL_LOG, 1, (1.0 + small,))


def total(terms: Sequence[Op]) -> tuple[Op, Op]:
    """The sum of all their entries: in a form that can be differentiated, and in one that is quicker to compute."""
    constant, shared, logs, quick = 0.0, ops.lift(0.0), [], []
    for weight, op in _weighted(terms):
        if not isinstance(weight, float) and (weight == weight[0]).all():
            weight = float(weight[0])
        if not isinstance(weight, float):
            shared += ops.linear(Matrix((1, op.size), np.zeros(op.size, np.intp), np.arange(op.size), weight), op)
        elif op.code == CONSTANT:
            constant += weight * float(op.data.sum() if op.size > 1 else op.data[0]) if weight else 0.0
        elif op.code in _LOGS and op.size >= _FEWEST_MULTIPLIED:
            logs.append(weight * ops.total(op))
            quick.append(weight * _total_of_logs(op))
        else:
            shared = shared - ops.total(op) if weight == -1 else shared + weight * ops.total(op)
    return sum(logs, shared + constant), sum(quick, shared + constant)
