"""What all distributions share: checked, immutable, broadcasting parameters and scipy's method names."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from inspect import signature
from types import MappingProxyType
from typing import Any, ClassVar, NoReturn, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from .._checks import RngLike, as_generator, as_integer, numbers
from .._labels import Axes, by_name
from .._runtime import require_memory, run_interruptibly
from . import _arrays
from .labels import joins_labels, matched, with_labels
from .risk import Risk

Values: TypeAlias = Any  # a float for scalar input, otherwise an array of floats
Shape: TypeAlias = tuple[int, ...]
Size: TypeAlias = int | Sequence[int] | None

_MANY_POINTS = 50_000  # SciPy takes up to a microsecond a point
_BROADCASTING = (  # the methods whose arguments broadcast with the parameters
    "logpdf pdf logpmf pmf cdf sf ppf isf interval moment log_mgf mgf affine given mixing_given "
    "value_at_risk expected_shortfall"
)


class Symbolic:
    """Base of the expressions that may stand for a parameter. A distribution keeps them unchecked."""


Parameter: TypeAlias = ArrayLike | Symbolic


def require(holds: Values, name: str, value: Values, condition: str) -> None:
    """Raise ValueError, quoting the first offending element, unless the condition holds everywhere."""
    if holds is True or holds is np.True_ or np.all(holds):
        return
    index = tuple(int(i) for i in np.argwhere(np.logical_not(holds))[0])
    where = f" at index {', '.join(map(str, index))}" if index else ""
    raise ValueError(f"{name} must be {condition}; got {np.broadcast_to(value, np.shape(holds))[index]:g}{where}")


def stacked(value: Any) -> Any:
    """A list that holds expressions, at any depth, becomes one. Anything else is returned as it is."""
    if not isinstance(value, list | tuple) or {*map(type, value)} <= {int, float}:
        return value
    items = [*map(stacked, value)]
    return np.stack(items) if any(isinstance(item, Symbolic) for item in items) else value


def finite(name: str, value: Parameter) -> Values:
    """A parameter as it is stored: a float, a read-only copy of an array, or an expression."""
    if isinstance(value, (float, int)) and abs(value) < 1e308:
        return float(value)
    if isinstance(value := stacked(value), Symbolic):
        return value
    array = numbers(name, value).copy()
    require(np.isfinite(array), name, array, "finite")
    array.flags.writeable = False
    return array if array.ndim else float(array)


def non_negative(name: str, value: Parameter) -> Values:
    checked = finite(name, value)
    if not isinstance(checked, Symbolic):
        require(checked >= 0, name, checked, "zero or positive")
    return checked


def positive(name: str, value: Parameter) -> Values:
    checked = finite(name, value)
    if not isinstance(checked, Symbolic):
        require(checked > 0, name, checked, "positive")
    return checked


class Distribution(ABC):
    """An immutable probability distribution. Its parameters are attributes, and are listed in `parameters`."""

    _parameters: dict[str, Values]
    _event_axes: ClassVar[dict[str, int]] = {}  # trailing axes of a parameter that belong to a single distribution
    _class_attributes: ClassVar[frozenset[str]] = frozenset()
    _axes: Axes = {}  # noqa: RUF012  (the labels of parameters that were Series or DataFrames; never changed in place)

    def __init_subclass__(cls) -> None:
        cls._class_attributes = frozenset(dir(cls))
        for name, member in list(vars(cls).items()):
            if name == "__init__":
                setattr(cls, name, joins_labels(member))
            elif isinstance(member, classmethod) and not name.startswith("_"):
                setattr(cls, name, classmethod(joins_labels(member.__func__)))

    def _take_labels(self, axes: Axes) -> None:
        """Only a distribution with labels pays for checking those of its methods' arguments."""
        methods = {name: getattr(type(self), name) for name in _BROADCASTING.split() if hasattr(type(self), name)}
        vars(self).update({name: partial(self._call_matched, method) for name, method in methods.items()}, _axes=axes)

    def _call_matched(self, method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        values = signature(method).bind(self, *arguments, **keywords).arguments
        point = min(self._event_axes.values(), default=0)
        events = dict.fromkeys(("x", "k", "t", "location"), point) | self._event_axes
        return method(**matched(self._axes, values, events, "the parameters"))

    def _arguments(self) -> dict[str, Any]:
        """The parameters, with the labels that they came with."""
        if not self._axes:
            return self._parameters
        return {name: with_labels(x, self._axes, self._event_axes.get(name, 0)) for name, x in self._parameters.items()}

    def _by_name(self, names: Sequence[str], what: str) -> Self:
        """With labelled parameters in the order of `names`."""
        if not self._axes:
            return self
        return self.replace(**{key: by_name(x, what, names, names) for key, x in self._arguments().items()})

    def __init__(self, **parameters: Values) -> None:
        # A parameter that shares its name with a method, such as `mean`, is found in `parameters` only.
        attributes = vars(self)
        attributes.update(parameters, _parameters=parameters)
        for name in self._class_attributes.intersection(parameters):
            del attributes[name]
        scalar = set(map(type, parameters.values())) == {float}
        if scalar or not self.is_symbolic:
            attributes["batch_shape"] = () if scalar else self._broadcast_parameters()
            self._check()

    def _broadcast_parameters(self) -> Shape:
        arrays = {name: value for name, value in self._parameters.items() if isinstance(value, np.ndarray)}
        shapes = [value.shape[: value.ndim - self._event_axes.get(name, 0)] for name, value in arrays.items()]
        try:
            return np.broadcast_shapes(*shapes) if shapes else ()
        except ValueError:
            found = ", ".join(f"{name} {value.shape}" for name, value in arrays.items())
            raise ValueError(f"the parameters of {type(self).__name__} do not broadcast together: {found}") from None

    def _check(self) -> None:
        """Check the conditions that tie numerical parameters together."""

    @property
    def parameters(self) -> MappingProxyType[str, Values]:
        """The constructor's arguments, in order."""
        return MappingProxyType(self._parameters)

    @property
    def is_symbolic(self) -> bool:
        """Whether some parameter is an expression rather than a number."""
        return any(isinstance(value, Symbolic) for value in self._parameters.values())

    @cached_property
    def batch_shape(self) -> Shape:
        """The broadcast shape of the parameters: one distribution for each element."""
        raise TypeError(f"{self!r} has parameters that are not numbers yet; give them values with replace()")

    def replace(self, **parameters: Parameter) -> Self:
        """The same distribution with some parameters changed."""
        return type(self)(**{**self._arguments(), **parameters})

    def rvs(self, size: Size = None, *, rng: RngLike = None) -> Values:
        """Random draws. `size` defaults to the shape of the parameters, which must broadcast to it."""
        shape = self.batch_shape
        if size is not None:
            shape = tuple(as_integer("size", n) for n in np.atleast_1d(size).tolist())
            lengths = zip(self.batch_shape[::-1], shape[::-1], strict=False)
            if len(shape) < len(self.batch_shape) or any(m not in (1, n) for m, n in lengths):
                raise ValueError(f"size {shape} must be a shape to which the parameters, {self.batch_shape}, broadcast")
        require_memory(8 * math.prod(shape), f"draws of size {shape}", "ask for fewer at a time")
        return np.asarray(self._draw(as_generator(rng), shape))[()]

    @abstractmethod
    def _draw(self, generator: np.random.Generator, shape: Shape) -> Values: ...

    def _interruptibly(self, function: Callable[..., Values], x: np.ndarray, *arguments: object) -> Values:
        """SciPy's special functions release the GIL, but do not look for Ctrl-C."""
        points = np.broadcast(x, np.empty(self.batch_shape, bool)) if self.batch_shape else x
        return run_interruptibly(lambda: function(x, *arguments), long=points.size >= _MANY_POINTS)

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise AttributeError(f"{type(self).__name__} is immutable; use replace({name}=...)")

    __delattr__ = __setattr__

    def __reduce__(self) -> tuple[type[Self], tuple[Values, ...]]:
        return type(self), tuple(self._arguments().values())

    def _key(self) -> tuple[object, ...]:
        def key(value: Values) -> object:
            if isinstance(value, np.ndarray):
                return value.shape, value.tobytes()
            return (Symbolic, id(value)) if isinstance(value, Symbolic) else value

        return type(self), *map(key, self._parameters.values())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Distribution) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        def text(value: Values) -> str:
            if isinstance(value, np.ndarray):
                return " ".join(np.array2string(value, separator=", ", threshold=16, formatter={"all": text}).split())
            return f"{value:g}" if isinstance(value, float) else repr(value)

        given = (f"{name}={text(value)}" for name, value in self._parameters.items() if value is not None)
        return f"{type(self).__name__}({', '.join(given)})"


class Density(Distribution):
    """A distribution with a density."""

    @abstractmethod
    def logpdf(self, x: ArrayLike) -> Values:
        """The log-density; minus infinity outside the support. x broadcasts with the parameters."""

    def pdf(self, x: ArrayLike) -> Values:
        """The density. Use `logpdf` where it may underflow."""
        return np.exp(self.logpdf(x))


class Continuous(Density, Risk):
    """A univariate continuous distribution. Subclasses define the hooks below, and a case in densities.pyx."""

    _density: ClassVar[int]
    _lower: ClassVar[float] = -np.inf

    @abstractmethod
    def _tail(self, x: np.ndarray, upper: bool) -> Values:
        """The probability above or below x, which is in the closed support or NaN."""

    @abstractmethod
    def _quantile(self, q: np.ndarray, upper: bool) -> Values:
        """The inverse of `_tail`, for q in (0, 1) or NaN."""

    @abstractmethod
    def _moments(self) -> tuple[Values, Values]:
        """The mean and the variance."""

    @cached_property
    def _prepared(self) -> np.ndarray:
        return _arrays.prepared(self._density, self.batch_shape, self._parameters.values())

    def _native(self) -> tuple[int, np.ndarray]:
        """The arguments of the compiled `log_density`: the distribution, and its parameters along a last axis."""
        return int(self._density), self._prepared

    def _spread(self, value: Values) -> Values:
        return value + np.zeros(self.batch_shape)

    def support(self) -> tuple[Values, Values]:
        """The least and greatest possible values."""
        return self._lower, np.inf

    def logpdf(self, x: ArrayLike) -> Values:
        return _arrays.logpdf(self._density, numbers("x", x), self._prepared)

    def _probability(self, x: ArrayLike, upper: bool) -> Values:
        with np.errstate(divide="ignore", over="ignore"):
            return np.asarray(self._interruptibly(self._tail, np.clip(numbers("x", x), *self.support()), upper))[()]

    def cdf(self, x: ArrayLike) -> Values:
        """The probability of a value at or below x."""
        return self._probability(x, upper=False)

    def sf(self, x: ArrayLike) -> Values:
        """1 - cdf, accurate where it is small."""
        return self._probability(x, upper=True)

    def _invert(self, q: ArrayLike, upper: bool) -> Values:
        q = numbers("q", q)
        require(~((q < 0) | (q > 1)), "q", q, "a probability, from 0 to 1")
        ends = (q == 0) | (q == 1)
        with np.errstate(divide="ignore", over="ignore"):
            x = self._interruptibly(self._quantile, np.where(ends, 0.5, q), upper)
        return np.where(ends, np.where(q == upper, *self.support()), x)[()]

    def ppf(self, q: ArrayLike) -> Values:
        """The quantile: the inverse of `cdf`."""
        return self._invert(q, upper=False)

    def isf(self, q: ArrayLike) -> Values:
        """The inverse of `sf`."""
        return self._invert(q, upper=True)

    def median(self) -> Values:
        """The quantile at one half."""
        return self.ppf(0.5)

    def interval(self, confidence: ArrayLike) -> tuple[Values, Values]:
        """The interval with equal tails that holds this probability."""
        level = numbers("confidence", confidence)
        require((level >= 0) & (level <= 1), "confidence", level, "from 0 to 1")
        return self.ppf((1 - level) / 2), self.isf((1 - level) / 2)

    def mean(self) -> Values:
        """Infinite if one tail's integral diverges, NaN if both do."""
        with np.errstate(all="ignore"):
            return self._spread(self._moments()[0])

    def var(self) -> Values:
        """The variance, which heavy tails can make infinite."""
        with np.errstate(all="ignore"):
            return self._spread(self._moments()[1])

    def std(self) -> Values:
        """The standard deviation."""
        return np.sqrt(self.var())
