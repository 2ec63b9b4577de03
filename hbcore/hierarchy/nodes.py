"""Nodes: a distribution and a shape checked against each other and the data, and turned into operations."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hbcore import distributions
from hbcore._checks import as_integer
from hbcore._labels import index_of
from hbcore.distributions.base import Distribution, Shape, numbers, require
from hbcore.distributions.multivariate import is_positive_definite
from hbcore.hierarchy import families, fields, markov, ops, recipes, restrictions
from hbcore.hierarchy.axes import Axes, Axis, Operand, align, axes_of, broadcasting
from hbcore.hierarchy.calculus import Substitution
from hbcore.hierarchy.expression import Expression, constant, require_size, step_of
from hbcore.hierarchy.ops import Op
from hbcore.hierarchy.recipes import MATRICES, Recipe, Support
from hbcore.hierarchy.restrictions import RESTRICTIONS

KINDS = {*families.ELEMENTWISE, "Categorical", "Dirichlet", "MultivariateNormal", "InverseWishart"}
KINDS |= {"Multinomial", "LKJ", "MarkovChain", "GaussianField", "Response"}
_NOT_NUMBERS = "dimension", "field", "family", "link"
_EVENT_AXES = {
    "Categorical": 0,
    "MarkovChain": 0,
    "Response": 0,
    "InverseWishart": 2,
}  # of a value, if not as for the parameters
_ANY_SIGN = {*restrictions.LIMITS, "mu", "mean", "cov", "lam", "beta", "lower", "upper", "log_density", "parameter"}


@dataclass(eq=False)
class Part:
    """A variable and its distribution. A node is one part, or two if some of its data are missing."""

    name: str
    variable: Op
    recipe: Recipe
    parents: tuple["Part", ...]
    is_data: bool = False


Known = Mapping[Part, np.ndarray | None]  # None leaves a part as an input, to be given values later


def fixing(known: Known) -> Substitution:
    return Substitution({part.variable: ops.constant(value) for part, value in known.items() if value is not None})


def ancestry(start: Iterable[Part], stop: Set[Part] = frozenset()) -> list[Part]:
    """The parts and their ancestors, parents first. Those in `stop` are neither included nor passed."""
    found = set(start)
    waiting = list(found)
    while waiting:
        new = set(waiting.pop().parents) - found - stop
        found |= new
        waiting += new
    return sorted(found, key=lambda part: part.variable.serial)


class Node(Expression):
    """A named random array. `data` is None for a latent node, and is NaN where an observation is missing."""

    def __init__(self, name: str, distribution: Distribution, size: Any = None, data: Any = None) -> None:
        self._restrictions, plain = restrictions.unwrapped(distribution)
        self.name, self.distribution, self.kind = name, distribution, type(plain).__name__
        if not isinstance(distribution, Distribution) or self.kind not in KINDS:
            raise TypeError(
                f"the distribution of {name} must be one that hierarchies take, like hb.Normal, not {self.kind}"
            )
        self._parameters = {key: constant(x) for key, x in distribution._arguments().items() if key not in _NOT_NUMBERS}
        self.data = None if data is None else _observations(name, data)
        if self.kind == "Likelihood":
            self._check_likelihood()
        self._batch, self._event = self._shapes(size)
        self.shape = self._batch + self._event
        axes = self._join(data)
        if self.data is not None and "Censored" in self._restrictions:
            self.data = restrictions.at_limits(self.data, self.distribution)
        require_size(name, math.prod(self.shape))
        self.missing = np.zeros(self.shape, bool) if self.data is None else np.isnan(self.data)
        self.parts, op = self._split() if self.missing.any() and not self.missing.all() else self._whole()
        support = self.parts[0].recipe.support
        kinds = " ".join([*self._restrictions[::-1], self.kind])
        step = step_of(
            "node", name, kinds, self._batch, self.data, *self.distribution.parameters.values(), replay=replay_node
        )
        super().__init__(
            op, self.shape, name, step, axes, whole=support is Support.COUNT, simplex=support is Support.SIMPLEX
        )
        self.observed: dict[Part, np.ndarray] = {}
        if self.data is not None and not self.missing.all():
            if self.parts[-1].recipe.draw is None:
                raise ValueError(
                    f"{name} cannot be observed under {self.kind}, which is not a probability distribution"
                )
            self._check_support(f"the data of {name}", self.data)
            self.observed, self.parts[-1].is_data = {self.parts[-1]: self.data[~self.missing]}, True

    @property
    def parents(self) -> list[str]:
        return list(dict.fromkeys(part.name for part in self.parts[0].parents))

    @property
    def _is_series(self) -> bool:
        """Whether the entries along the last axis depend on each other."""
        return self.kind == "MarkovChain" or "Ordered" in self._restrictions

    def _check_likelihood(self) -> None:
        if self.data is None or np.isnan(self.data).any():
            raise ValueError(f"{self.name} has a Likelihood, so it must be observed, with no missing values")
        if (shape := self._parameters["log_density"].shape) != self.data.shape:  # a total must not count n times
            raise ValueError(f"the log-density of {self.name} has shape {shape}, but its data have {self.data.shape}")

    def _sources(self) -> set[Op]:
        """The variables of the nodes that its parameters name."""
        return {variable for value in self._parameters.values() for variable in value.op.variables}

    def _shapes(self, size: Any) -> tuple[Shape, Shape]:
        """Those of the batch of distributions, and of one distribution's value."""
        shapes: list[Shape] = []
        lengths: set[int] = set()
        for key, value in self._parameters.items():
            axes = self.distribution._event_axes.get(key, 0)
            if value.ndim < axes and key != "mean":
                raise ValueError(f"{key} of {self.name} needs {axes} or more axes, but has shape {value.shape}")
            shapes.append(value.shape[: max(value.ndim - axes, 0)])
            lengths.update(value.shape[len(shapes[-1]) :])
            if axes == 2 and shapes[-1] and self.kind != "MarkovChain":
                raise ValueError(f"{key} of {self.name} must be one matrix, but has shape {value.shape}")
        found = ", ".join(f"{key} {value.shape}" for key, value in self._parameters.items())
        if len(lengths) > 1 or (batch := _broadcast(*shapes)) is None:
            raise ValueError(f"the parameters of {self.name} do not fit together: {found}")
        event = (*lengths,) * _EVENT_AXES.get(self.kind, 1)
        if self.kind == "LKJ":
            if (order := self.distribution.parameters["dimension"] or 0) < 2:
                raise ValueError(f"{self.name} needs the order of its matrix, 2 or more: hb.LKJ(eta, dimension=...)")
            event = order, order
        if self.kind == "GaussianField":
            event = (self.distribution.parameters["field"].part.n_levels,)
            if batch or (self.data is not None and fields.is_constrained(self.distribution)):
                raise ValueError(f"{self.name} needs single values as parameters, and cannot be observed if intrinsic")
        if self.data is not None:
            shape = self.data.shape
        elif size is not None:
            shape = tuple(as_integer(f"the size of {self.name}", n, minimum=1) for n in np.ravel(size).tolist()) + event
        else:
            shape = batch + event
        wanted = shape[: max(len(shape) - len(event), 0)]
        if shape[len(wanted) :] != event or _broadcast(batch, wanted) != wanted:
            raise ValueError(f"{self.name} has shape {shape}, which its parameters do not broadcast to: {found}")
        if (len(event) == 2 or self.kind == "GaussianField") and wanted:
            raise ValueError(
                f"{self.name} must be one {'field' if len(event) == 1 else 'matrix'}, but has shape {shape}"
            )
        if self._is_series and (not shape or shape[-1] < 2):
            raise ValueError(f"{self.name} needs a last axis of 2 or more values, but has shape {shape}; give a size")
        return wanted, event

    def _join(self, data: Any) -> Axes:
        """Put the parameters in the order of the data, or else of the first with labels. Returns the node's axes."""

        def roles(ndim: int, event_axes: int) -> list[int | str]:
            return [*range(event_axes - ndim, 0), *["event"] * min(event_axes, ndim)]

        own, operands = roles(len(self.shape), len(self._event)), []
        if self.data is not None:
            operands.append(Operand(f"the data of {self.name}", self.data, axes_of(data, self.data.ndim), own))
        for key, value in self._parameters.items():
            stated, event_axes = self.distribution.parameters[key], self.distribution._event_axes.get(key, 0)
            operands.append(
                Operand(
                    f"{key} of {self.name}", stated if value.ndim else value, value.axes, roles(value.ndim, event_axes)
                )
            )
        values, axes = align(operands)
        if self.data is not None:
            self.data = values[0]
        pairs = zip(reversed(self._parameters), reversed(operands), reversed(values), strict=False)
        if moved := {key: value for key, operand, value in pairs if value is not operand.value}:
            self.distribution = self.distribution.replace(**moved)
            self._parameters |= {key: constant(value) for key, value in moved.items()}
        return tuple(axes[role] for role in own)

    def _recipe(self, x: Op, rows: np.ndarray | None = None) -> Recipe:
        """For the distributions at these places in the batch, by default all."""
        parameters, batch = self._parameters, self._batch
        checks = ops.add_all(self._guards(key, value) for key, value in parameters.items())

        def flat(value: Expression) -> Op:
            op = value.flat(self.shape)
            return op if rows is None or op.size == 1 else ops.gather(op, rows)

        def rows_of(vectors: Expression) -> np.ndarray:
            """The places of each distribution's vector."""
            places = np.broadcast_to(vectors.places(), (*batch, vectors.shape[-1])).reshape(-1, vectors.shape[-1])
            return places if rows is None else places[rows]

        if self.kind == "Categorical":
            p = _normalised(parameters["p"])
            recipe = recipes.categorical(x, p.op, rows_of(p))
        elif self.kind == "Multinomial":
            k, p = self._event[0], _normalised(parameters["p"])
            n = flat(parameters["n"][..., None])
            recipe = recipes.multinomial(x, n if n.size == 1 else ops.gather(n, np.arange(0, x.size, k)), flat(p), k)
        elif self.kind == "MarkovChain":
            initial, moves = map(_normalised, parameters.values())
            recipe = markov.recipe(x, self.shape, initial.op, initial.places(), moves.op, moves.places())
        elif self.kind == "GaussianField":
            scalars = tuple(value.op for value in parameters.values())
            recipe = fields.Sparse(self.distribution.parameters["field"].part, scalars).recipe(x)
        elif isinstance(self.distribution, families.Response):
            values = {key: flat(value) for key, value in parameters.items() if key != "thresholds"}
            if (cuts := parameters.get("thresholds")) is None:
                recipe = self.distribution.recipe(x, values)
            else:
                recipe = families.ordinal(x, self.distribution.parameters["link"], cuts.op, rows_of(cuts), **values)
        elif self.kind == "LKJ":
            recipe = recipes.lkj(x, parameters["eta"].op, self._event[0])
        elif self.kind == "Dirichlet":
            recipe = recipes.dirichlet(x, flat(parameters["alpha"]), self._event[0])
        elif self.kind == "MultivariateNormal":
            recipe = recipes.multivariate_normal(x, flat(parameters["mean"]), parameters["cov"].op, self._event[0])
        elif self.kind == "InverseWishart":
            recipe = recipes.inverse_wishart(x, parameters["df"].op, parameters["scale"].op, self._event[0])
        else:
            values = {key: flat(value) for key, value in parameters.items()}
            recipe = restrictions.recipe(self.name, self.kind, self._restrictions, x, values, self.shape)
        count = math.prod(batch) if rows is None else len(rows) // math.prod(self._event)
        if checks.size > 1:
            checks = ops.total(checks) if rows is not None or checks.size != count else checks
        return recipe.guarded(checks, count)

    def _guards(self, key: str, value: Expression) -> Op:
        """Zero density where an expression takes a value that the parameter cannot."""
        if value.op.code == ops.CONSTANT and key not in ("log_density", *restrictions.LIMITS):
            require(np.isfinite(value.op.data), f"{key} of {self.name}", value.op.data, "finite")
        if key in _ANY_SIGN or self.kind in ("InverseWishart", "Response"):
            return ops.lift(0.0)
        if key == "n" and self.kind in ("Binomial", "BetaBinomial", "Multinomial") and not value.whole:
            raise ValueError(f"n of {self.name} must be a whole number, and {value} need not be")
        low, high = ops.bounds(value.op)
        if low < 0 and high <= 0:
            raise ValueError(f"{key} of {self.name} cannot be negative, and {value} always is")
        if self.kind == "MarkovChain":  # a negative probability has no logarithm
            return ops.lift(0.0)
        if self.kind in ("Categorical", "Multinomial", "LKJ"):
            return ops.guard(value.op)
        op = value.flat(self.shape)
        return ops.guard(op) + (ops.guard(1.0 - op) if key == "p" else 0.0)

    def _part(self, variable: Op, recipe: Recipe, others: Iterable[Op] = ()) -> Part:
        if recipe.support not in (Support.REAL, *MATRICES):
            upper = (
                1.0 if recipe.support is Support.SIMPLEX else ops.bounds(recipe.upper)[1] if recipe.upper else np.inf
            )
            variable.range = ops.bounds(recipe.lower)[0], upper
        if recipe.support is Support.COUNT:
            variable.values = ops.Values.DISCRETE
        sources = sorted({*self._sources(), *others}, key=lambda op: op.serial)
        variable.data = Part(self.name, variable, recipe, tuple(source.data for source in sources))
        return variable.data

    def _whole(self) -> tuple[list[Part], Op]:
        x = ops.variable(math.prod(self.shape))
        return [self._part(x, self._recipe(x))], x

    def _split(self) -> tuple[list[Part], Op]:
        """The missing entries, then the observed ones."""
        absent, present = np.flatnonzero(self.missing), np.flatnonzero(~self.missing)
        unseen, seen = ops.variable(len(absent)), ops.variable(len(present))
        joined = ops.gather(ops.concatenate([unseen, seen]), np.argsort(np.r_[absent, present]))
        axes = tuple(range(len(self._batch), len(self.shape)))
        if "Ordered" in self._restrictions:
            raise ValueError(f"{self.name} is Ordered, so it must be wholly observed or wholly missing")
        if not self._is_series and (self.missing.any(axes) == self.missing.all(axes)).all():
            return [
                self._part(unseen, self._recipe(unseen, absent)),
                self._part(seen, self._recipe(seen, present)),
            ], joined
        if self.kind not in ("MultivariateNormal", "MarkovChain", "GaussianField"):
            raise ValueError(f"each value of {self.name} must be wholly observed or wholly missing")
        # The entries of a vector are dependent, so the observed part carries the density of all.
        whole = self._recipe(joined)
        assert whole.draw is not None
        draw = whole.draw()

        def some(places: np.ndarray) -> Callable[[], Op]:
            return lambda: ops.gather(draw, places)

        imputed = Recipe(
            ops.lift(0.0), some(absent), whole.support, ops.gather(whole.centre, absent), upper=whole.upper
        )
        return [self._part(unseen, imputed), self._part(seen, replace(whole, draw=some(present)), [unseen])], joined

    def checked_value(self, value: Any) -> np.ndarray:
        """A value for the whole node. One number is repeated."""
        array = numbers(self.name, value)
        if array.shape not in (self.shape, ()):
            raise ValueError(f"{self.name} has shape {self.shape}, but its value has shape {array.shape}")
        require(~np.isnan(array), self.name, array, "a number")
        if index_of(value) is not None:  # the node's own labels stay as they are
            own = broadcasting(self.name, array, tuple(Axis(axis.labels) for axis in self.axes))
            array = align([own, broadcasting(f"the value of {self.name}", array, axes_of(value, array.ndim))])[0][1]
        return np.broadcast_to(array, self.shape).copy()

    def outside_support(self, values: np.ndarray) -> np.ndarray:
        """Where the values are impossible whatever the parents. NaN stands for a missing value, and passes."""
        recipe, (low, high) = self.parts[-1].recipe, ops.bounds(self.parts[-1].variable)
        bad = np.isinf(values) | (values < low) | (values > high)
        if recipe.support is Support.COUNT:
            bad |= values > np.floor(values)
        elif recipe.support in MATRICES:
            bad |= ~is_positive_definite(values)
            if recipe.support is Support.CORRELATION:
                bad |= np.diag(np.abs(np.diagonal(values) - 1) > 1e-8)
        elif not recipe.allows_zero:
            bad |= (values == low) | (values == high)
        if recipe.support is Support.SIMPLEX:
            bad |= np.abs(values.sum(-1, keepdims=True) - 1) > 1e-6
        if recipe.allows:
            bad |= ~(recipe.allows(values) | np.isnan(values))
        if (trials := self._parameters.get("trials")) is not None and not trials.op.variables:
            bad |= values > trials.op.data.reshape(trials.shape)
        if recipe.is_ordered:
            bad[..., 1:] |= np.diff(values) <= 0
        for key, limit in self.distribution.parameters.items():
            if isinstance(limit, Expression):
                continue
            if key.startswith("lower"):
                bad |= values < limit
            elif key.startswith("upper") or (key == "n" and self.kind in ("Binomial", "BetaBinomial")):
                bad |= values > limit
            elif key == "n" and self.kind == "Multinomial":
                bad |= (np.abs(values.sum(-1) - limit) > 0)[..., None]
        return np.asarray(bad)

    def _check_support(self, what: str, values: np.ndarray) -> None:
        recipe, is_plain = self.parts[-1].recipe, not self._restrictions and self.kind != "Response"
        condition = "zero or " * bool(recipe.allows and recipe.allows_zero) + recipe.support.value
        condition += f" under {self.kind if is_plain else self.distribution}"
        condition += ", with a sum of n" * (self.kind == "Multinomial")
        require(~self.outside_support(values), what, values, condition)

    def supported_value(self, value: Any) -> np.ndarray:
        array = self.checked_value(value)
        self._check_support(self.name, array)
        return array


def replay_node(operation: str, operands: Sequence[Any]) -> Node:
    """The node that a step stated."""
    name, kinds, size, data, *parameters = operands
    return Node(name, _distribution(kinds, parameters), size, data)


def _distribution(kinds: str, parameters: list[Any]) -> Distribution:
    """From names such as "Truncated Normal", and the parameters from the innermost outwards."""
    kind, _, inner = kinds.partition(" ")
    if inner and kind in RESTRICTIONS:
        cut = len(parameters) - len(RESTRICTIONS[kind]._keys)
        return RESTRICTIONS[kind](_distribution(inner, parameters[:cut]), *parameters[cut:])
    if kinds not in KINDS:
        raise ValueError(f"a hierarchy takes no distribution named {kinds!r}")
    if kind == "Response":
        return families.restated(*parameters)
    home = next(module for module in (recipes, markov, fields, distributions) if hasattr(module, kind))
    return getattr(home, kind)(*parameters)


def _normalised(p: Expression) -> Expression:
    return p if p.simplex else p / p.sum(-1)[..., None]


def _broadcast(*shapes: Shape) -> Shape | None:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        return None


def _observations(name: str, data: Any) -> np.ndarray:
    """A copy as floats, in which None, a mask and a table's nulls have become NaN."""
    if isinstance(data, np.ma.MaskedArray):
        return numbers(f"the data of {name}", data.data) + np.where(np.ma.getmaskarray(data), np.nan, 0)
    array = np.asarray(data)
    if array.dtype == object:
        import pandas as pd

        array = np.array(np.where(pd.isna(array), np.nan, array).tolist())
    return numbers(f"the data of {name}", array).copy()
