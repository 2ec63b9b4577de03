"""The users' functions that take more than one operation, with NumPy's values at zero, infinity and below zero.

In a density one product differs, where NumPy has NaN: a zero in data, a count or a comparison switches off whatever
it multiplies, so that y * log(p) is zero at y = p = 0. Any other zero may be an underflow, and switches off nothing.
"""

from hbcore._native.hierarchy.vector_math import Code
from hbcore.hierarchy import ops
from hbcore.hierarchy.ops import Op, Values

_DEEPEST_SWITCH = 4  # products within products


def ieee_product(a: Op, b: Op) -> Op:
    return ops.binary(Code.IEEE_MULTIPLY, a, b)


def product(a: Op, b: Op) -> Op:
    kinds = ops.values(a), ops.values(b)
    if Values.DISCRETE in kinds or Values.ANY not in kinds:
        return a * b
    (first_switch, first), (second_switch, second) = _switch_and_rest(a), _switch_and_rest(b)
    return ops.spread(first_switch * second_switch * ieee_product(first, second), max(a.size, b.size))


def _switch_and_rest(op: Op, depth: int = _DEEPEST_SWITCH) -> tuple[Op, Op]:
    """The product of the discrete factors, and that of the others."""
    if ops.values(op) is Values.DISCRETE:
        return op, ops.lift(1.0)
    if not (depth and ops.is_product(op)):
        return ops.lift(1.0), op
    (first_switch, first), (second_switch, second) = (_switch_and_rest(arg, depth - 1) for arg in op.args)
    switch = first_switch * second_switch
    return (switch, op) if switch.number == 1 else (switch, first * second)


def ieee_power(base: Op, exponent: Op) -> Op:
    return ops.binary(Code.RAISE, base, exponent)


def power(base: Op, exponent: Op) -> Op:
    """As an exponential where it can be, which a later logarithm cancels. Powers among counts stay exact."""
    are_counts = ops.values(base) is ops.values(exponent) is Values.DISCRETE
    if exponent.number is None and ops.bounds(base)[0] >= 0 and not are_counts:
        return ops.exp(exponent * ops.log(base))
    return ieee_power(base, exponent)


def equal(a: Op, b: Op) -> Op:
    return ops.less_equal(a, b) * ops.less_equal(b, a)


def log_gamma(x: Op) -> Op:
    return ops.lgamma(x) if ops.bounds(x)[0] >= 0 else ops.unary(Code.LGAMMA_ANY, x)


def quotient(a: Op, b: Op) -> Op:
    """exp(u) / (1 + exp(v)) is taken in logs. A logistic that is written so would be NaN from u = 710."""
    if b.code == ops.ADD and _is_exponential(a):
        for one, other in b.args, b.args[::-1]:
            if one.number == 1 and _is_exponential(other):
                return ops.spread(ops.exp(ops.log(a) - ops.unary(Code.SOFTPLUS, ops.log(other))), max(a.size, b.size))
    return product(a, b**-1)


def _is_exponential(op: Op) -> bool:
    return op.code == ops.EXP or (op.code == ops.LINEAR and op.data.is_gather and op.args[0].code == ops.EXP)
