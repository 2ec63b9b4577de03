"""A scan driven by normal innovations, restated in its states so that they can be integrated out.

If state[t] = f(state[t - 1]) + g[t] e[t], then e[t] = (state[t] - f(state[t - 1])) / g[t], which needs no scan. For a
linear f the states have a tridiagonal precision.
"""

from collections.abc import Sequence

import numpy as np

from hbcore._native.hierarchy.vector_math import Code
from hbcore.hierarchy import calculus, gaussian, ops
from hbcore.hierarchy.conjugacy import Elimination
from hbcore.hierarchy.nodes import Part
from hbcore.hierarchy.ops import Op
from hbcore.hierarchy.recipes import Recipe


def in_states(part: Part, terms: Sequence[Op]) -> Elimination | None:
    """The `terms` are those that hold the part. An added one has the states in place of their innovations."""
    e = part.variable
    scans = [op for op in calculus.dependants(terms, {e}) if op.code == Code.SCAN]
    if len(scans) != 1 or not _is_scalar(loop := scans[0].data):
        return None
    initial, n = scans[0].args[0], loop.length
    before, states = ops.variable(n), ops.variable(e.size)
    step = ops.spread(_all_steps(scans[0], before), n)
    if not (entries := gaussian.entries(step, e)):
        return None
    rows, columns, slopes = entries
    if not np.array_equal(np.sort(rows), np.arange(n)) or len(np.unique(columns)) < n:
        return None
    if any(map(_may_switch_off, ops.walk([slopes], lambda op: True))):
        return None
    columns, slopes = columns[np.argsort(rows)], ops.gather(slopes, np.argsort(rows))
    if e in initial.variables and not ((own := gaussian.entries(initial, e)) and not np.isin(own[1], columns).any()):
        return None

    path = ops.gather(states, columns)
    earlier = ops.gather(ops.concatenate([calculus.Substitution({e: states})(initial), path]), np.arange(n))
    undriven = calculus.Substitution({e: ops.constant(np.zeros(e.size)), before: earlier})
    slopes, places = ops.spread(undriven(slopes), n), np.arange(e.size)
    places[columns] = e.size + np.arange(n)
    innovations = ops.gather(ops.concatenate([states, (path - undriven(step)) / slopes]), places)
    restated = calculus.Substitution({e: innovations})
    restated.bind(scans[0], ops.gather(path, np.minimum(np.arange(n + 1), n - 1)))
    states.data = Part(part.name, states, Recipe(ops.lift(0.0), None), ())
    new_terms = [*map(restated, terms), -ops.log(ops.unary(Code.ABS, slopes))]
    return Elimination([part], "normal", new_terms, lambda: [innovations], [states.data])


def _is_scalar(loop: ops.Loop) -> bool:
    body = ops.walk([loop.following, *loop.items, *loop.shared], lambda op: True)
    is_elementwise = all(op.size == 1 and ops.VARIABLE <= op.code <= ops.COPY for op in body)
    return is_elementwise and loop.record is loop.following and loop.state.size == 1


def _may_switch_off(op: Op) -> bool:
    """Whether it could make a slope exactly zero, with positive probability."""
    if op.code == ops.CONSTANT:
        return not op.data.all()
    return op.code in (Code.MAXIMUM, Code.FLOOR, ops.SELECT) or ops.values(op) is ops.Values.DISCRETE


def _pieces(joined: Op, count: int) -> Sequence[Op]:
    """The arrays that were laid side by side. Taking them from the whole would tie each to all the others."""
    whole = joined.args[0] if joined.code == ops.LINEAR else joined
    if count > 1 and whole.code == ops.CONCATENATE and len(whole.args) == count:
        return whole.args
    return [ops.gather(joined, np.arange(k, joined.size, count)) for k in range(count)]


def _all_steps(scan: Op, before: Op) -> Op:
    """Each step's result, given the states before the steps."""
    loop, (_, rows, shared) = scan.data, scan.args
    values = [*_pieces(rows, len(loop.items)), *_pieces(shared, shared.size)]
    bound = dict(zip([loop.state, *loop.items, *loop.shared], [before, *values], strict=False))
    return calculus.Substitution(bound)(loop.following)
