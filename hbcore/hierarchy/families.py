"""Any family of mixed models as a node.

The tape calls the family's compiled log-density. Its constant and its draws are the family's NumPy code, run once on
expressions.
"""

import math
from collections import ChainMap
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, ClassVar, NamedTuple, NoReturn, cast

import numpy as np

from hbcore._checks import as_choice, listing
from hbcore._native.hierarchy.family_rows import FamilyRows
from hbcore._native.hierarchy.vector_math import Code
from hbcore.distributions.base import Distribution, Parameter, Shape, finite, require
from hbcore.families.family import CATEGORIES, Family
from hbcore.hierarchy import functions, ops, recipes
from hbcore.hierarchy.expression import Expression, constant, step_of
from hbcore.hierarchy.ops import Op, exp, guard, log
from hbcore.hierarchy.recipes import Recipe, Support

_ZERO, _ONE = ops.lift(0.0), ops.lift(1.0)
_Y, _TRIALS, _ETA, _DISPERSION, _INFLATION, _SHAPE = range(6)  # the operands of a `Term`, and then further shapes
_N_OPERANDS = 8
_STEP = 1e-5  # relative, of a difference
_EDGE = 1e-6  # nearer to 0 or 1, a share is known by its logarithms
_POWERS = {"identity": 1, "sqrt": 2, "inverse": -1}  # of eta, that give the mean
_LINKS_OF_CATEGORIES = {"ordinal": ["logit", "probit", "cloglog"], "categorical": ["logit"]}
_RANGES = {"dispersion": (0.0, math.inf), "zero_inflation": (0.0, 1.0)}


def family(
    name: str, eta: Parameter, dispersion: Parameter | None = None, *, link: str | None = None, **others: Parameter
) -> Distribution:
    """A family of mixed models as the distribution of a node. Its parameters may be numbers, arrays or expressions.

    Parameters
    ----------
    name : str
        Any `family` of `MixedModel`.
    eta : array_like or expression
        The linear predictor. For "categorical", its last axis has the log odds of categories 1, 2, ... against 0.
    dispersion : array_like or expression, optional
        As a mixed model reports it, if the family has one.
    link : str, optional
        By default the family's usual one.
    **others : dict
        Any `trials`; the chance `zero_inflation`; an ordinal family's `thresholds`; shapes such as `power` and `df`.

    Returns
    -------
    distribution
        For `Hierarchy.add` and `Hierarchy.observe`.
    """
    stated = {key: x for key, x in {"eta": eta, "dispersion": dispersion, **others}.items() if x is not None}
    if name in CATEGORIES:
        link = as_choice(f"the link of {name}", link or "logit", _LINKS_OF_CATEGORIES[name])
    else:
        link = Family.named(name, link, "zero_inflation" in stated).link
    wanted, ranges = _wanted(name), dict(_RANGES)
    if extra := [key for key in stated if key not in wanted]:
        raise TypeError(f"the {name} family takes {listing(wanted)}, and no {listing(extra)}")
    if lacking := [key for key, default in wanted.items() if default is ... and key not in stated]:
        raise TypeError(f"the {name} family needs its {listing(lacking)}")
    if name not in CATEGORIES:
        ranges |= {shape.name: (shape.least, shape.most) for shape in Family(name, link).distribution.shapes}
    given = {key: stated.get(key, default) for key, default in wanted.items()}
    values = {
        key: _checked(key, x, *ranges.get(key, (-math.inf, math.inf))) for key, x in given.items() if x is not None
    }
    if name != "categorical":
        return Response(name, link, **values)
    from hbcore.distributions import Categorical

    if not (odds := values["eta"]).ndim:
        raise ValueError("eta of the categorical family needs a last axis, for the categories after the first")
    return Categorical(functions.softmax(np.concatenate([np.zeros((*odds.shape[:-1], 1)), odds], -1)))


def _wanted(name: str) -> dict[str, Any]:
    """The parameters in order, with their defaults. An ellipsis marks those that must be given."""
    if name in CATEGORIES:
        return {"eta": ...} | ({"thresholds": ..., "dispersion": 1} if name == "ordinal" else {})
    own = Family(name, "").distribution
    needed = ["eta", *["dispersion"] * own.has_dispersion, *(shape.name for shape in own.shapes)]
    return dict.fromkeys(needed, ...) | ({"trials": 1} if own.has_trials else {}) | {"zero_inflation": None}


def _checked(key: str, value: Any, low: float, high: float) -> Expression:
    finite(key, value)
    found = constant(value)
    if key == "trials" and not found.whole:
        raise ValueError(f"trials must be whole numbers, and {found} need not be")
    if found.op.code == ops.CONSTANT:
        x = found.op.data.reshape(found.shape)
        if key == "zero_inflation":
            require((low <= x) & (x <= high), key, x, "a probability, from 0 to 1")
        else:
            within = f"above {low:g}" + f" and below {high:g}" * (high < math.inf) if low > -math.inf else "finite"
            require((low < x) & (x < high), key, x, within)
        require(key != "trials" or x >= 0, key, x, "zero or more")
        if key == "thresholds" and x.ndim:
            require(np.diff(x) > 0, key, x[..., 1:], "increasing")
    return found


def restated(name: str, link: str, *values: Any) -> Distribution:
    """From the `parameters` of a `Response`."""
    return family(name, link=link, **dict(zip(_wanted(name), values, strict=False)))


class Response(Distribution):
    """What `family` makes. Its parameters are the family's name and link, and then expressions."""

    _event_axes: ClassVar = {"thresholds": 1}

    def __init__(self, family: str, link: str, **values: Expression) -> None:
        super().__init__(family=family, link=link, **values)

    def __reduce__(self) -> Any:
        return restated, tuple(self._parameters.values())

    def __repr__(self) -> str:
        name, link, *values = self._parameters.items()
        return f"family({name[1]!r}, {', '.join(f'{key}={value!r}' for key, value in [*values, link])})"

    def _draw(self, generator: np.random.Generator, shape: Shape) -> NoReturn:
        raise ValueError("a family is drawn within a Hierarchy: add it, and call prior_predictive()")

    def recipe(self, x: Op, values: Mapping[str, Op]) -> Recipe:
        own = Family(self._parameters["family"], self._parameters["link"], "zero_inflation" in values)
        return recipe(x, own, **values)


class Term(NamedTuple):
    """The `data` of a FAMILY: the terms of a log-density that depend on the mean, or else its normaliser.

    That of a FAMILY_SLOPES also has the two operands `by` which it differentiates. `support` is that of y.
    """

    density: Any
    support: Support
    is_normaliser: bool = False
    by: tuple[int, ...] = ()

    def at(self, *operands: Op) -> Op:
        size = max(op.size for op in operands)
        y, *rest = args = [*map(ops.single, operands), *[_ZERO] * (_N_OPERANDS - len(operands))]
        if all(op.code == ops.CONSTANT for op in args):
            return ops.spread(ops.constant(FamilyRows(self).values([op.data for op in args])), size)
        if y.code == ops.CONSTANT and all(op.size == 1 for op in rest):  # counts take few distinct values
            distinct, index = np.unique(y.data, return_inverse=True)
            if len(distinct) < 0.7 * y.size:
                return ops.gather(self.at(ops.constant(distinct), *rest), index)
        return ops.spread(Op(Code.FAMILY, max(op.size for op in args), tuple(args), self), size)

    def slope(self, op: Op, place: int) -> Op | None:
        """One pass of the jets gives two derivatives. They have none by y, so that of a latent node is a difference."""
        y, *rest = op.args
        if place >= _ETA:
            by = (_ETA, _DISPERSION) if place <= _DISPERSION else (_INFLATION, max(place, _SHAPE))
            jets = Op(Code.FAMILY_SLOPES, 3 * op.size, op.args, self._replace(by=by))
            return ops.gather(jets, (1 + by.index(place)) * op.size + np.arange(op.size))
        if self.support in (Support.COUNT, Support.POSITIVE) or place == _TRIALS:
            return None
        step = _STEP * (y * (1.0 - y) if self.support is Support.INTERVAL else exp(op.args[_DISPERSION]))
        return 0.5 * ops.binary(Code.GAP, self.at(y + step, *rest), self.at(y - step, *rest)) / step


def _traced(op: Op) -> Any:
    return Expression(op, (op.size,), "", step_of("constant"))


def _op(value: Any) -> Op:
    return constant(value).op


class _Generator:
    """Stands for NumPy's in a family's `draw`. Every draw has the node's size."""

    def __init__(self, size: int) -> None:
        self._x = ops.variable(size)

    def _from(self, kind: str, *parameters: Any) -> Any:
        return _traced(cast(Any, recipes.ELEMENTWISE[kind](self._x, *map(_op, parameters)).draw)())

    def random(self, size: Any = None) -> Any:
        return self._from("Uniform", 0, 1)

    def standard_normal(self, size: Any = None) -> Any:
        return self._from("Normal", 0, 1)

    def standard_t(self, df: Any, size: Any = None) -> Any:
        return self._from("StudentT", df, 0, 1)

    def laplace(self, loc: Any, scale: Any, size: Any = None) -> Any:
        return self._from("Laplace", loc, scale)

    def lognormal(self, mean: Any, sigma: Any, size: Any = None) -> Any:
        return self._from("LogNormal", mean, sigma)

    def gumbel(self, size: Any = None) -> Any:
        return -np.log(self._from("Exponential", 1))

    def gamma(self, shape: Any, scale: Any, size: Any = None) -> Any:
        return (constant(shape) > 0) * self._from("Gamma", shape, 1) * scale

    def beta(self, a: Any, b: Any, size: Any = None) -> Any:
        return self._from("Beta", a, b)

    def poisson(self, lam: Any, size: Any = None) -> Any:
        return self._from("Poisson", lam)

    def binomial(self, n: Any, p: Any, size: Any = None) -> Any:
        return self._from("Binomial", n, p)


def _hyperbolic(size: int, shape: Op, skew: Op, lam: Op = ops.lift(-0.5)) -> Op:  # noqa: B008
    """Standard NIG or GH errors, whose arrays are drawn by a distribution and not by a generator."""
    w = Op(Code.DRAW_GIG, size, (lam, shape, shape))
    w *= exp(ops.gig_mass(lam, shape, shape) - ops.gig_mass(lam + 1.0, shape, shape))
    return skew * (w - 1.0) + w**0.5 * recipes.normals(size)


def _clipped(x: Op, low: float, high: float) -> Op:
    return ops.minimum(ops.maximum(x, ops.lift(low)), ops.lift(high))


def _beyond_edge(log_share: Op) -> Op:
    return ops.minimum(log_share - math.log(_EDGE), _ZERO) + ops.maximum(log_share - math.log1p(-_EDGE), _ZERO)


def _with_usual_link(own: Family, eta: Op) -> tuple[Family, Op, Op]:
    """Where eta can leave the range of the mean, a fit's density has a steep wall. A node's must be zero there."""
    if own.link_function.domain == (-math.inf, math.inf):
        return own, eta, _ZERO
    (low, high), usual = own.link_function.domain, Family.named(own.name, None, own.is_inflated)
    held = _clipped(eta, low, high)
    mean = exp(held) if own.link == "log" else held ** _POWERS[own.link]
    return usual, _op(usual.link_function.predictor(_traced(mean))), guard(eta - low) + guard(high - eta)


def recipe(
    x: Op, own: Family, eta: Op, dispersion: Op = _ONE, trials: Op = _ONE, zero_inflation: Op = _ZERO, **named: Op
) -> Recipe:
    own, eta, checks = _with_usual_link(own, eta)
    kind, link = own.distribution, own.link_function
    shapes, logit_of_zero = (
        [named[shape.name] for shape in kind.shapes],
        log(zero_inflation) - ops.log1m(zero_inflation),
    )
    checks += guard(dispersion) + guard(zero_inflation) + guard(1.0 - zero_inflation)
    unbounded = []
    for shape, value in zip(kind.shapes, shapes, strict=True):
        checks += guard(value - shape.least) + guard(shape.most - value)
        unbounded.append(-_op(shape.unbounded(_traced(value))))

    def draw() -> Op:
        from hbcore.families.conditional import Parameters
        from hbcore.families.errors import Hyperbolic

        if isinstance(kind, Hyperbolic):
            return eta + dispersion * _hyperbolic(x.size, *shapes)
        least = ops.maximum(dispersion, ops.lift(1e-100))  # a vague prior's draws underflow to zero
        predictor, n, spread, zero = map(_traced, (ops.spread(eta, x.size), trials, least, logit_of_zero))
        at = Parameters(link, predictor, n, spread, zero, tuple(map(_traced, shapes)))
        return _op(kind.draw(at, cast(Any, _Generator(x.size))))

    found, y, predictor = Recipe(_ZERO, draw, allows=kind.allows), x, eta
    if kind.is_count:
        found.support, found.upper = Support.COUNT, trials if kind.has_trials else None
    elif kind.is_additive:
        found.centre, found.scale = eta if own.is_linear else exp(eta), dispersion
    else:
        found.support, found.upper = (Support.INTERVAL, _ONE) if kind.is_chance else (Support.POSITIVE, None)
        found.centre, found.scale = eta, dispersion**0.5 if dispersion.variables else _ONE
        # A latent x can round to an end of its range, where only the logarithms from its chart stay exact.
        if kind.is_chance:  # the log-density is linear in both of them
            mean, rest = (_op(f(_traced(eta))) for f in (link.inverse, cast(Any, link.complement)))
            y = _clipped(x, _EDGE, 1 - _EDGE)
            found.density = (_beyond_edge(log(x)) * mean + _beyond_edge(ops.log1m(x)) * rest) / dispersion
        elif kind.allows(np.zeros(1))[0]:
            found.allows_zero = True
            found.never_latent = (
                "it may be zero and is otherwise continuous; write it as a Poisson number of gamma variables"
            )
        else:  # exp(eta) is a scale
            y, predictor = _ONE, eta - log(x)
    most = ops.maximum(trials, x) if kind.has_trials else trials  # keeps the rest finite where the guard applies
    found.density += guard(trials - x) if kind.has_trials else 0.0
    term, log_dispersion = Term(own.density, found.support), log(dispersion)
    found.density += term.at(
        y, most, predictor, log_dispersion, logit_of_zero if own.is_inflated else _ZERO, *unbounded
    )
    if kind.has_dispersion:
        y = x if kind.has_varying_normaliser else _ONE
        found.density += term._replace(is_normaliser=True).at(y, _ONE, _ZERO, log_dispersion, _ZERO, *unbounded)
    found.density += _op(kind.log_constant(_traced(x), _traced(most)))
    return found.guarded(checks, x.size)


@cache
def _of_categories(link: str) -> Term:
    from hbcore._native.families.ordinal import density_by_row

    return Term(density_by_row(Family("binomial", link).density), Support.COUNT)


def ordinal(x: Op, link: str, cuts: Op, places: np.ndarray, eta: Op, dispersion: Op) -> Recipe:
    """P(x <= k) = F((threshold k - eta) / dispersion). Each row of `places` has a value's thresholds in `cuts`."""
    last, own = ops.lift(float(places.shape[1])), np.arange(cuts.size).reshape(-1, places.shape[1])
    # The end categories get a width of one, which only keeps the arithmetic finite.
    lowers = ops.side_by_side([ops.gather(cuts, own[:, 0]) - 1.0, cuts], len(own))
    widths = ops.side_by_side([cuts, ops.gather(cuts, own[:, -1]) + 1.0], len(own)) - lowers
    rows = places[:, 0] // places.shape[1]
    index = ops.constant(rows * (places.shape[1] + 1)) + x
    width = ops.select(ops.maximum(widths, ops.lift(1e-300)), index) / dispersion
    density = _of_categories(link).at(x, last, (eta - ops.select(lowers, index)) / dispersion, width)
    checks = ops.gather(recipes.row_sums(guard(widths), widths.size, places.shape[1] + 1), rows) + guard(dispersion)

    def draw() -> Op:
        entries = np.arange(x.size).repeat(places.shape[1])
        bounds = (ops.gather(cuts, places) - ops.gather(eta, entries)) / ops.gather(dispersion, entries)
        below = _op(Family("binomial", link).link_function.inverse(_traced(bounds)))
        return ops.scatter(ops.less(below, ops.gather(Op(Code.DRAW_UNIFORM, x.size), entries)), entries, x.size)

    return Recipe(density, draw, Support.COUNT, upper=last).guarded(checks, x.size)


def _weibull(x: Op, shape: Op, scale: Op) -> Recipe:
    found = recipe(x, Family("weibull", "log"), log(scale), shape**-1)
    found.scale = found.scale**2
    return found


def _beta_binomial(x: Op, n: Op, a: Op, b: Op) -> Recipe:
    return recipe(x, Family("beta_binomial", "logit"), log(a) - log(b), (a + b) ** -1, n)


# Distributions that are families in other parameters.
_OF_FAMILIES: dict[str, Callable[..., Recipe]] = {
    "Weibull": _weibull,
    "BetaBinomial": _beta_binomial,
    "Tweedie": lambda x, mu, dispersion, power: recipe(x, Family("tweedie", "log"), log(mu), dispersion, power=power),
}
ELEMENTWISE = ChainMap(_OF_FAMILIES, recipes.ELEMENTWISE)
