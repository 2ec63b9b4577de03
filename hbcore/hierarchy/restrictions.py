"""Distributions made from another: truncated, censored or ordered. Each is normalised, so the evidence stays valid."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NoReturn, Self

import numpy as np

from hbcore._checks import listing
from hbcore._native.hierarchy.vector_math import Code
from hbcore.distributions.base import Distribution, Parameter, Shape, Symbolic, Values, numbers, require, stacked
from hbcore.distributions.labels import with_labels
from hbcore.hierarchy import families, ops
from hbcore.hierarchy.ops import Op
from hbcore.hierarchy.recipes import Recipe, Support
from hbcore.hierarchy.tails import TAILS, Tails, bisect
from hbcore.hierarchy.tape import Function

_FLAT = "Flat", "HalfFlat"
_REACH = 700.0  # of the logarithm of a draw
_ATTEMPTS = 8  # at a truncated draw by rejection
_QUANTILES = 4001  # of each distribution, for the chance that unlike ones are in order


class Restricted(Distribution):
    """Its `parameters` are those of `dist`, followed by its own."""

    _keys: ClassVar[tuple[str, ...]] = ()
    dist: Distribution

    def __init__(self, dist: Distribution, *limits: Parameter | None) -> None:
        (inner, plain), kind = unwrapped(dist), type(self).__name__
        allowed = [*TAILS, *_FLAT * (kind != "Censored")]
        if type(plain).__name__ not in allowed:
            raise TypeError(f"{kind} takes one of {', '.join(allowed)}; not {type(plain).__name__}")
        if inner and (inner != ["Truncated"] or kind == "Truncated"):
            raise TypeError(f"{kind} cannot take {listing(inner)}; only Ordered and Censored can take a Truncated")
        ends = zip(self._keys, limits, (-np.inf, np.inf), strict=False)
        own = {key: _limit(key, default if limit is None else limit) for key, limit, default in ends}
        vars(self)["dist"] = dist
        super().__init__(**dist.parameters, **own)
        if own and not any(isinstance(limit, Symbolic) for limit in own.values()):
            lower, upper = own.values()
            require(np.less(lower, upper), "lower", lower, "below upper")

    def _arguments(self) -> dict[str, Any]:
        own = {key: self._parameters[key] for key in self._keys}
        return self.dist._arguments() | {
            key: with_labels(x, self._axes, 0) if self._axes else x for key, x in own.items()
        }

    def replace(self, **parameters: Parameter) -> Self:
        limits = [parameters.pop(key, self._arguments()[key]) for key in self._keys]
        return type(self)(self.dist.replace(**parameters), *limits)

    def __reduce__(self) -> tuple[type[Self], tuple[Values, ...]]:
        return type(self), (self.dist, *(self._arguments()[key] for key in self._keys))

    def _key(self) -> tuple[object, ...]:
        return *super()._key(), self.dist

    def __repr__(self) -> str:
        limits = [f", {key[:5]}={_text(self._parameters[key])}" for key in self._keys]
        return f"{type(self).__name__}({self.dist!r}{''.join(text for text in limits if not text.endswith('inf'))})"

    def _draw(self, generator: np.random.Generator, shape: Shape) -> NoReturn:
        raise ValueError(f"{self!r} is drawn within a Hierarchy: add it, and call prior_predictive()")


class Truncated(Restricted):
    """`dist` given that its value is from `lower` to `upper`, inclusive. The limits may be arrays or expressions."""

    _keys = "lower limit", "upper limit"

    def __init__(self, dist: Distribution, lower: Parameter | None = None, upper: Parameter | None = None) -> None:
        super().__init__(dist, lower, upper)


class Censored(Restricted):
    """`dist`, with each value beyond a limit recorded as that limit. An infinite limit censors nothing."""

    _keys = "lower censoring point", "upper censoring point"

    def __init__(self, dist: Distribution, lower: Parameter | None = None, upper: Parameter | None = None) -> None:
        super().__init__(dist, lower, upper)


class Ordered(Restricted):
    """Independent values of a continuous `dist`, given that they increase along the node's last axis."""

    def __init__(self, dist: Distribution) -> None:
        super().__init__(dist)


RESTRICTIONS: dict[str, Any] = {cls.__name__: cls for cls in (Truncated, Censored, Ordered)}
LIMITS = *Truncated._keys, *Censored._keys
_ROUNDING = 5e-6  # relative: that of six significant digits
_OF_RANGE = 1e-4  # of the data, which caps that where they are far from zero, as dates are


def _limit(name: str, value: Parameter) -> Values:
    if isinstance(value := stacked(value), Symbolic):
        return value
    array = numbers(name, value).copy()
    require(~np.isnan(array), f"the {name}", array, "a number, or infinite for none")
    array.flags.writeable = False
    return array if array.ndim else float(array)


def _text(limit: Values) -> str:
    return "<array>" if isinstance(limit, np.ndarray) else f"{limit:g}" if isinstance(limit, float) else repr(limit)


def unwrapped(dist: Distribution) -> tuple[list[str], Distribution]:
    """The names of the restrictions from the innermost outwards, and the distribution within them."""
    names: list[str] = []
    while isinstance(dist, Restricted):
        names, dist = [type(dist).__name__, *names], dist.dist
    return names, dist


def at_limits(data: np.ndarray, censored: Distribution) -> np.ndarray:
    """A value that differs from its limit only by rounding, as in a float32 column or a text file, is at that limit."""
    seen = data[np.isfinite(data)]
    for limit in (censored.parameters[key] for key in Censored._keys):
        if len(seen) and not isinstance(limit, Symbolic) and np.broadcast(data, limit).shape == data.shape:
            with np.errstate(invalid="ignore"):
                is_near = np.abs(data - limit) <= np.minimum(_ROUNDING * np.abs(limit), _OF_RANGE * np.ptp(seen))
            data = np.where(is_near, limit, data)
    return data


def recipe(name: str, kind: str, restrictions: Sequence[str], x: Op, values: Mapping[str, Op], shape: Shape) -> Recipe:
    """Of an elementwise distribution with these parameters, under any restrictions."""
    own = [value for key, value in values.items() if key not in LIMITS]
    found = plain = families.ELEMENTWISE[kind](x, *own)

    def plain_tails(at: Op) -> Tails:
        if plain.support is Support.POSITIVE or kind == "Beta":
            at = ops.maximum(at, ops.lift(0.0)) if ops.bounds(at)[0] < 0 and at is not x else at
        return TAILS[kind](ops.minimum(at, ops.lift(1.0)) if kind == "Beta" else at, *own)

    tails: Callable[[Op], Tails] = plain_tails
    if "Truncated" in restrictions:
        found, tails = _truncated(found, tails, x, *(values[key] for key in Truncated._keys))
    if "Censored" in restrictions:
        return _censored(found, tails, x, *(values[key] for key in Censored._keys))
    if "Ordered" in restrictions:
        return _ordered(name, found, tails, x, list(values.values()), shape[-1])
    return found


def _choose(condition: Op, yes: Op, no: Op) -> Op:
    return condition * yes + (1.0 - condition) * no


def _tighter(limit: Op, end: Op, sign: float) -> tuple[Op, Op]:
    """The greater of a limit and the support's end, or with a negative sign the less; and whether it is the limit."""
    if end.number == -sign * math.inf and limit.variables:
        return limit, ops.lift(1.0)
    binds = ops.less(sign * end, sign * limit) if not (limit.variables or end.variables) else ops.lift(1.0)
    return (ops.maximum if sign > 0 else ops.minimum)(limit, end), binds


def _truncated(
    plain: Recipe, tails: Callable[[Op], Tails], x: Op, lower: Op, upper: Op
) -> tuple[Recipe, Callable[[Op], Tails]]:
    is_count = plain.support is Support.COUNT
    if is_count:
        lower, upper = -ops.unary(Code.FLOOR, -lower), ops.unary(Code.FLOOR, upper)
    inside = ops.log1m(ops.less(x, lower)) + ops.log1m(ops.less(upper, x))
    lower, has_lower = _tighter(lower, ops.lift(-math.inf) if plain.support is Support.REAL else plain.lower, 1)
    upper, has_upper = _tighter(upper, plain.upper or ops.lift(math.inf), -1)
    found = replace(plain, support=Support.INTERVAL, lower=lower, upper=upper, inside=plain.inside + inside)
    if not (plain_draw := plain.draw):
        return replace(found, allows_zero=True), tails

    def log_mass(low: Op, high: Op, has_low: Op, has_high: Op) -> Op:
        """Of (low, high]. One formula serves both tails, since a log-probability near zero keeps its digits."""
        (below_low, above_low), (below_high, _) = tails(low), tails(high)
        between = below_high + ops.log1m_exp(ops.minimum(ops.binary(Code.GAP, below_low, below_high), ops.lift(0.0)))
        return _choose(has_low, _choose(has_high, between, above_low), has_high * below_high)

    start, always = lower - float(is_count), ops.lift(1.0)
    total = log_mass(start, upper, has_lower, has_upper)

    def own_tails(at: Op) -> Tails:
        at = ops.minimum(ops.maximum(at, start), upper)
        return log_mass(start, at, has_lower, always) - total, log_mass(at, upper, always, has_upper) - total

    def draw() -> Op:
        """The first of a few plain draws that is within the limits, and failing that the inverse of the tails."""
        share, value, is_pending = Op(Code.DRAW_UNIFORM, x.size), ops.lift(0.0), ops.lift(1.0)
        for _ in range(_ATTEMPTS):
            candidate = plain_draw()
            is_taken = is_pending * ops.less_equal(lower, candidate) * ops.less_equal(candidate, upper)
            value, is_pending = value + is_taken * candidate, is_pending - is_taken
        skipped = ops.log(2.0 * is_pending - 1.0)  # NaN, at which the tails cost little, or else zero

        def is_beyond(t: Op) -> Op:
            below, above = own_tails(_stretch(t + skipped, plain.support))
            return _choose(has_upper, ops.less(ops.log(share), below), ops.less(above, ops.log1m(share)))

        inverted = _stretch(bisect(is_beyond, 0, _REACH, x.size), plain.support)
        return value + is_pending * ops.minimum(ops.maximum(inverted, lower), upper)

    if is_count:  # its coordinate is not confined to the interval
        top = upper if ops.bounds(upper)[1] < math.inf else None
        return replace(plain, density=plain.density + inside - total, draw=draw, upper=top), own_tails
    centre, scale = ops.lift(0.0), ops.lift(1.0)
    if plain.support is Support.REAL:  # with one limit, the coordinate is the log of the distance from it
        side = has_lower - has_upper
        gap = side * (plain.centre - _choose(has_lower, lower, has_upper * upper))
        log_distance = ops.unary(Code.ARCSINH, 0.5 * gap / plain.scale)  # a typical one, in units of the scale
        centre = side * (log_distance + ops.log(plain.scale))
        scale = ops.exp(-0.5 * side**2 * ops.unary(Code.SOFTPLUS, 2.0 * log_distance))
    allows_zero = plain.allows_zero or plain.support is Support.REAL or has_lower.number != 0 or has_upper.number != 0
    found = replace(found, density=plain.density - total, draw=draw, centre=centre, scale=scale)
    return replace(found, allows_zero=allows_zero), own_tails


def _stretch(t: Op, support: Support) -> Op:
    """From (-_REACH, _REACH) onto all the numbers that a distribution can give."""
    if support is Support.COUNT:
        return ops.unary(Code.FLOOR, ops.exp(t / 24)) - 1.0  # up to 5e12
    return ops.exp(t) if support is Support.POSITIVE else ops.unary(Code.EXPM1, t) - ops.unary(Code.EXPM1, -t)


def _censored(plain: Recipe, tails: Callable[[Op], Tails], x: Op, lower: Op, upper: Op) -> Recipe:
    """A value at a limit has the probability of the whole tail."""
    is_count, draw = plain.support is Support.COUNT, plain.draw
    assert draw is not None
    if is_count:
        for limit in (limit.data for limit in (lower, upper) if limit.code == ops.CONSTANT):
            require(limit == np.floor(limit), "a count's censoring point", limit, "a whole number")
    density = plain.density + plain.inside
    if lower.number != -math.inf:
        density = _choose(ops.less_equal(x, lower), tails(x)[0], density) + ops.guard(x - lower)
    if upper.number != math.inf:
        density = _choose(ops.less_equal(upper, x), tails(x - float(is_count))[1], density) + ops.guard(upper - x)
    reason = "" if is_count else "add the uncensored node, and apply np.clip to it"
    return replace(
        plain,
        density=density,
        inside=ops.lift(0.0),
        draw=lambda: ops.minimum(ops.maximum(draw(), lower), upper),
        never_latent=reason,
    )


def _ordered(name: str, plain: Recipe, tails: Callable[[Op], Tails], x: Op, parameters: list[Op], k: int) -> Recipe:
    if plain.support is Support.COUNT:
        raise ValueError(f"{name} cannot be Ordered, because counts can tie")
    places = np.arange(x.size).reshape(-1, k)
    gaps = ops.gather(x, places[:, 1:]) - ops.gather(x, places[:, :-1])
    inside = plain.inside + ops.scatter(ops.guard(gaps), places[:, 1:].ravel(), x.size)
    found = replace(plain, inside=inside, width=k, is_ordered=True)
    if not all(_is_alike(end, places) for end in (plain.lower, plain.upper) if end):
        raise ValueError(f"{name} is Ordered, so its limits must be the same along its last axis")
    if not (draw := plain.draw):
        return found
    if all(_is_alike(value, places) for value in parameters):  # all k! orders are equally likely
        return replace(found, density=plain.density + math.lgamma(k + 1) / k, draw=lambda: _sorted(draw(), places))
    if len(places) > 1 or any(value.variables for value in parameters):
        raise ValueError(
            f"the chance that {name} is in order has no closed form, because its parameters differ along its last "
            "axis; make them the same, or make them numbers and the node a single vector"
        )
    log_chance, draw_in_order = _unlike_in_order(name, plain.support, tails, k)
    return replace(found, density=plain.density - log_chance / k, draw=draw_in_order)


def _is_alike(op: Op, places: np.ndarray) -> bool:
    """Whether each row repeats one value."""
    if op.size == 1:
        return True
    if op.code == ops.CONSTANT or (op.code == ops.LINEAR and op.data.is_gather):
        values = (op.data if op.code == ops.CONSTANT else op.data.columns)[places]
        return bool((values == values[:, :1]).all())
    return 0 <= op.code <= ops.COPY and all(_is_alike(arg, places) for arg in op.args)


def _sorted(x: Op, places: np.ndarray) -> Op:
    """Each entry goes to the place given by how many in its row come before it."""
    own, other = (each.ravel() for each in np.broadcast_arrays(places[:, :, None], places[:, None, :]))
    a, b = ops.gather(x, other), ops.gather(x, own)
    before = _choose(ops.constant(other < own), ops.less_equal(a, b), ops.less(a, b))
    ranks = ops.scatter(before, own, x.size) + ops.constant(np.repeat(places[:, 0], places.shape[1]))
    return Op(Code.SCATTER, x.size, (x, ranks))


def _unlike_in_order(
    name: str, support: Support, tails: Callable[[Op], Tails], k: int
) -> tuple[float, Callable[[], Op]]:
    """The log of the chance that k constant distributions give values in order, and a draw given that they do.

    G_j(x) = P(X_1 < ... < X_j <= x) is the integral of G_(j-1) dF_j, on a grid of all the distributions' quantiles.
    Backwards from the last, G_j(X_j) is uniform below G_j(X_(j+1)).
    """
    from scipy.special import ndtr

    at, log_share = ops.variable(k), ops.variable(1)
    below, above = tails(at)
    found = bisect(lambda t: ops.less(log_share, ops.binary(Code.GAP, *tails(_stretch(t, support)))), 0, _REACH, k)
    scores = np.linspace(-8, 8, _QUANTILES)[:, None]
    grid = np.unique(Function([log_share], [_stretch(found, support)])(np.log(ndtr(scores) / ndtr(-scores))))
    low, high = np.hsplit(np.exp(Function([at], [below, above])(np.tile(grid[:, None], k))), 2)
    masses = np.where(low[1:] < 0.5, np.diff(low, axis=0), -np.diff(high, axis=0))
    tables = [np.ones(len(grid))]
    for own in masses.T:
        tables.append(np.r_[0, np.cumsum(own * (tables[-1][1:] + tables[-1][:-1]) / 2)])
    if not tables[-1][-1] > 1e-12:
        raise ValueError(f"{name} is Ordered, but its parameters all but rule out increasing values; reverse them")

    def between(table: np.ndarray, place: Op) -> Op:
        whole = ops.unary(Code.FLOOR, place)
        slopes = ops.select(ops.constant(np.r_[np.diff(table), 0]), whole)
        return ops.select(ops.constant(table), whole) + (place - whole) * slopes

    def draw() -> Op:
        def earlier(table: np.ndarray, later: Op) -> Op:
            level, half = between(table, later) * Op(Code.DRAW_UNIFORM, 1), (len(grid) - 1) / 2
            return bisect(lambda place: ops.less(level, between(table, place)), half, half, 1)

        places = [ops.lift(len(grid) - 1.0)]
        for table in tables[:0:-1]:
            places.append(earlier(table, places[-1]))
        return between(grid, ops.concatenate(places[:0:-1]))

    return math.log(tables[-1][-1]), draw
