"""What all conjugate models share, and the general exponential family."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NoReturn, Self

import numpy as np
from numpy.typing import ArrayLike

from hbcore._checks import as_integer, as_real
from hbcore._labels import COMPONENT, Axes, any_labelled, joined_axes
from hbcore._saveable import Outside, Saveable
from hbcore.conjugate.statistics import Sums, spread
from hbcore.distributions.base import Shape, Values, finite, numbers, require
from hbcore.distributions.labels import joins_labels, matched, roles


class Conjugate(Saveable, ABC):
    """A prior, with the sufficient statistics of the data seen since. Immutable.

    The prior's parameters broadcast to a `shape` of independent streams. Data with no more axes than that are one
    observation of each stream. Otherwise the first axis counts observations, and the rest broadcast with the streams.
    """

    shape: Shape
    _prior: tuple[Any, ...]  # all that two states must share to be merged
    _seen: Any
    _forgetting = 1.0
    _event_axes: ClassVar[dict[str, int]] = {}  # trailing axes of a prior's parameter that belong to a single stream
    _axes: Axes = {}  # noqa: RUF012  (the labels of the streams and the components; never changed in place)

    def __init_subclass__(cls) -> None:
        if "__init__" in vars(cls):
            cls.__init__ = joins_labels(cls.__init__)  # type: ignore[method-assign]

    def _take_labels(self, axes: Axes) -> None:
        """Those of the observations are of no further use."""
        lasting = COMPONENT, *range(-len(self.shape), 0)
        vars(self)["_axes"] = {role: labels for role, labels in axes.items() if role in lasting}

    def _matched(self, values: Mapping[str, Any], n_event: int = 0) -> dict[str, Any]:
        return matched(self._axes, values, dict.fromkeys(values, n_event), "the state")

    def __init__(self, prior: tuple[Any, ...], shapes: Sequence[Shape], nothing: Any) -> None:
        vars(self).update(_prior=prior, _seen=nothing, shape=_broadcast("the prior's parameters", shapes))

    @property
    def n_obs(self) -> Values:
        """The number of observations in each stream, or with `forgetting` the sum of their weights."""
        return self._seen.count + np.zeros(self.shape, np.int64)

    @property
    @abstractmethod
    def posterior(self) -> Any:
        """The distribution of the parameters given the data."""

    @property
    def log_evidence(self) -> Values:
        """The log-density of all the data in each stream, with the parameters integrated out under the prior."""
        self._refuse_forgetting("has no evidence of all its data; add up the log predictive densities instead")
        return np.where(self.n_obs > 0, self._log_evidence(), 0.0)[()]

    @abstractmethod
    def _log_evidence(self) -> Values: ...

    @abstractmethod
    def _summarise(self, used: np.ndarray | None, *data: np.ndarray) -> Any:
        """The statistics of data shaped (observation, *streams, *event). `used` has their weights, or is None."""

    def forgetting(self, factor: float) -> Self:
        """The same state, in which each new observation first multiplies the weight of its stream's earlier ones by
        `factor`, such as 0.99. The prior keeps its weight.
        """
        if not 0 < as_real("factor", factor) <= 1:
            raise ValueError(f"factor must be above 0 and at most 1, such as 0.99; got {factor:g}")
        state = object.__new__(type(self))
        vars(state).update(vars(self), _forgetting=float(factor))
        return state

    def _refuse_forgetting(self, lack: str) -> None:
        if self._forgetting < 1 or np.asarray(self._seen.count).dtype.kind == "f":
            raise ValueError(f"a state that forgets {lack}")

    def merge(self, *others: Self) -> Self:
        """The state after the data of all these, which must have grown from the same prior on separate data."""
        merged = self
        for other in others:
            if type(other) is not type(self):
                raise TypeError(f"a {type(self).__name__} cannot be merged with a {type(other).__name__}")
            for state in self, other:
                state._refuse_forgetting("cannot be merged, because the order of its data matters")
            if not all(map(np.array_equal, self._prior, other._prior)):
                raise ValueError("only states that started from the same prior can be merged")
            if not all(labels.equals(merged._axes.get(role, labels)) for role, labels in other._axes.items()):
                raise ValueError("the states differ in their labels or in the order of those; give their data the same")
            merged = merged._with(other._seen, _broadcast("the states' streams", [merged.shape, other.shape]))
            merged._take_labels(other._axes | merged._axes)
        return merged

    def _with(self, statistics: Any, shape: Shape, kept: Values = None) -> Self:
        """`kept` is the share of their weight that the earlier data keep, if they lose any."""
        state = object.__new__(type(self))
        vars(state).update(
            vars(self), _seen=(self._seen if kept is None else self._seen * kept) + statistics, shape=shape
        )
        return state

    def _update(self, where: ArrayLike, data: Mapping[str, tuple[ArrayLike, Shape]]) -> Self:
        """`data` gives each argument with the shape of one observation of it."""
        values = {name: value for name, (value, _) in data.items()} | {"where": where}
        if not any_labelled(values.values()):
            return self._update_by_position(where, data)
        own = {name: roles(len(event)) for name, (_, event) in data.items()} | {"where": roles(0)}
        axes, values = joined_axes(values, own, self._axes, "the state")
        data = {name: (values[name], x[1]) for name, x in data.items()}
        times = axes.get(-len(self.shape) - 1) if self._forgetting < 1 else None
        state = self._update_by_position(values["where"], data, slice(None) if times is None else _time_order(times))
        if state is not self:
            state._take_labels(axes)
        return state

    def _update_by_position(
        self, where: ArrayLike, data: Mapping[str, tuple[ArrayLike, Shape]], order: Any = slice(None)
    ) -> Self:
        """`order` lists the observations from the earliest to the latest."""
        used = np.asarray(where)
        if used.dtype != bool:
            raise TypeError(f"where must be True or False for each observation, not {used.dtype}")
        arrays, shapes = [], [used.shape]
        for name, (value, event) in data.items():
            if hasattr(value, "mask") and np.ma.is_masked(value):
                raise TypeError(f"{name} has masked values; pass where=~mask to leave them out")
            array = numbers(name, value)
            leading = array.ndim - len(event)
            if leading < 0 or array.shape[leading:] != event:
                raise ValueError(f"{name} must have shape (..., {', '.join(map(str, event))}); got {array.shape}")
            arrays.append(array)
            shapes.append(array.shape[:leading])
        given = _broadcast(f"the shapes of where, {', '.join(data)}", shapes)
        several = len(given) > len(self.shape)
        streams = _broadcast("the state's streams and the data's", [self.shape, given[several:]])
        whole = (given[0] if several else 1, *streams)
        partly = where is not True and not used.all()
        for index, (name, (_, event)) in enumerate(data.items()):
            array = arrays[index]
            if partly:
                array = np.where(used.reshape(used.shape + (1,) * len(event)), array, 1.0)
            require(np.isfinite(array), name, array, "finite (pass where= to leave out missing values)")
            arrays[index] = array
        self._check(*arrays)
        if whole[0] == 0:
            return self
        arrays = [spread(array, whole + event) for array, (_, event) in zip(arrays, data.values(), strict=True)]
        if self._forgetting < 1:
            used, arrays = spread(used, whole)[order], [array[order] for array in arrays]
            remaining = np.cumsum(used[::-1], axis=0)[::-1]  # this observation and the later ones
            weights = used * self._forgetting ** np.maximum(remaining - 1, 0)
            return self._with(self._summarise(weights, *arrays), streams, self._forgetting ** remaining[0])
        return self._with(self._summarise(spread(used, whole) if partly else None, *arrays), streams)

    def _check(self, *data: np.ndarray) -> None:
        """Refuse values that the model cannot produce."""

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise AttributeError(f"{type(self).__name__} is immutable; update() returns the next state")

    __delattr__ = __setattr__

    def __repr__(self) -> str:
        streams = f" in {np.prod(self.shape):,} streams" if self.shape else ""
        return f"<{type(self).__name__} after {np.round(self.n_obs.sum(), 1):,} observations{streams}>"


def _time_order(index: Any) -> Any:
    from hbcore._times import as_times

    if (times := as_times(index)) is None:
        return slice(None)
    if times.hasnans:
        raise ValueError("the data have a missing time, so their order is unclear; drop it, or pass an array")
    return times.argsort(kind="stable")


def _broadcast(what: str, shapes: Sequence[Shape]) -> Shape:
    if len(distinct := set(shapes) - {()}) < 2:
        return distinct.pop() if distinct else ()
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(f"{what} do not broadcast together: {', '.join(map(str, shapes))}") from None


def _side_by_side(values: Any) -> np.ndarray:
    """From k arrays, to one with k along its last axis."""
    if not isinstance(values, np.ndarray):
        values = list(map(np.asarray, values))
        values = np.array(values if len({x.shape for x in values}) == 1 else np.broadcast_arrays(*values))
    return values.transpose(*range(1, values.ndim), 0)


class ExponentialFamily(Conjugate):
    """The model h(x) exp(eta . T(x) - A(eta)), under the prior exp(eta . statistics - count A(eta)) / Z.

    An update adds T(x) to `statistics` and one to `count`. The functions work on arrays: `statistic(x)` gives the k
    components of T, `log_base(x)` gives log h, and `log_normaliser(statistics, count)` gives log Z. `posterior` and
    `predictive`, if given, make distributions from those same two arguments. One observation has the shape
    `event_shape`.
    """

    _event: Shape
    _distributions: dict[str, Callable[..., Any] | None]

    def __init__(
        self,
        statistic: Callable[..., Any],
        log_normaliser: Callable[[Any, Values], Values],
        statistics: Sequence[ArrayLike] | np.ndarray,
        count: ArrayLike,
        *,
        log_base: Callable[..., Values] | None = None,
        posterior: Callable[[Any, Values], Any] | None = None,
        predictive: Callable[..., Any] | None = None,
        event_shape: Shape = (),
    ) -> None:
        optional = {"log_base": log_base, "posterior": posterior, "predictive": predictive}
        for name, function in {"statistic": statistic, "log_normaliser": log_normaliser, **optional}.items():
            if not callable(function) and not (function is None and name in optional):
                raise TypeError(f"{name} must be a function, not {type(function).__name__}")
        if not np.iterable(statistics) or not len(statistics):
            raise TypeError("statistics must be a list, with the prior's value of each sufficient statistic")
        start, count = finite("statistics", _side_by_side(statistics)), finite("count", count)
        nothing = Sums(np.int64(0), 0.0, 0.0)
        super().__init__(
            (statistic, log_normaliser, log_base, start, count), [start.shape[:-1], np.shape(count)], nothing
        )
        vars(self).update(
            _distributions=optional, _event=tuple(as_integer("event_shape", n, minimum=1) for n in event_shape)
        )
        if not isinstance(log_normaliser, Outside):
            at_start = numbers("log_normaliser", self._log_normaliser(nothing))
            require(np.isfinite(at_start), "log_normaliser", at_start, "finite at the prior, which must be proper")

    @property
    def statistics(self) -> np.ndarray:
        """The prior's statistics plus the data's, along the first axis."""
        return self._parameters(self._seen)[0]

    @property
    def count(self) -> Values:
        """The prior's count plus the number of observations."""
        return self._prior[4] + self.n_obs

    def update(self, x: ArrayLike, *, where: ArrayLike = True) -> Self:
        """The state after x, leaving out the observations at which `where` is false."""
        return self._update(where, {"x": (x, self._event)})

    @property
    def posterior(self) -> Any:
        return self._distribution("posterior")

    def predictive(self, *arguments: Any, **keywords: Any) -> Any:
        """The distribution of the next observation."""
        if any_labelled([*arguments, *keywords.values()]):
            self._matched({f"argument {k + 1}": x for k, x in enumerate(arguments)} | keywords)
        return self._distribution("predictive", *arguments, **keywords)

    def log_predictive(self, *data: ArrayLike) -> Values:
        """The log-density of each value, were it the next observation. This needs only the normaliser."""
        if any_labelled(data):
            data = tuple(self._matched({f"argument {k + 1}": x for k, x in enumerate(data)}, len(self._event)).values())
        arrays = [numbers("x", values) for values in data]
        self._check(*arrays)
        statistics, log_base = self._terms(*arrays)
        after = self._seen + Sums(1, statistics, log_base)
        return log_base + self._log_normaliser(after) - self._log_normaliser(self._seen)

    def _distribution(self, kind: str, *arguments: Any, **keywords: Any) -> Any:
        if (make := self._distributions[kind]) is None:
            raise ValueError(f"this family was made without {kind}=; use statistics, count and log_predictive()")
        return make(*self._parameters(self._seen), *arguments, **keywords)

    def _parameters(self, seen: Sums) -> tuple[np.ndarray, Values]:
        *_, start, count = self._prior
        zeros = np.zeros(self.shape)
        statistics = start + seen.statistics + zeros[..., None]
        return statistics.transpose(-1, *range(statistics.ndim - 1)), count + seen.count + zeros

    def _log_normaliser(self, seen: Sums) -> Values:
        return self._prior[1](*self._parameters(seen))

    def _log_evidence(self) -> Values:
        return self._seen.log_base + (self._log_normaliser(self._seen) - self._log_normaliser(Sums(0, 0.0, 0.0)))

    def _terms(self, *data: np.ndarray) -> tuple[np.ndarray, Values]:
        statistic, _, log_base, start, _ = self._prior
        values, k = statistic(*data), start.shape[-1]
        alone = isinstance(values, np.ndarray | np.number) and values.ndim == data[0].ndim - len(self._event)
        statistics = numbers("the result of statistic", _side_by_side([values] if alone else values))
        if statistics.shape[-1] != k:
            raise ValueError(f"statistic(x) gave {statistics.shape[-1]} components, but the prior has {k}")
        return statistics, 0.0 if log_base is None else log_base(*data)

    def _summarise(self, used: np.ndarray | None, *data: np.ndarray) -> Sums:
        whole = data[0].shape[: data[0].ndim - len(self._event)]
        with np.errstate(all="ignore"):
            statistics, log_base = self._terms(*data)
            if used is not None:
                statistics, log_base = np.where(used[..., None], statistics, 0), np.where(used, log_base, 0)
                statistics, log_base = statistics * used[..., None], log_base * used
            statistics, log_base = spread(statistics, (*whole, statistics.shape[-1])), spread(log_base, whole)
            count = np.int64(whole[0]) if used is None else used.sum(axis=0)
            sums = Sums(count, statistics.sum(axis=0), log_base.sum(axis=0))
        if not (np.isfinite(sums.statistics).all() and np.isfinite(sums.log_base).all()):
            position = (np.isfinite(statistics).all(axis=-1) & np.isfinite(log_base)).reshape(whole[0], -1).all(axis=1)
            raise ValueError(f"observation {position.argmin()} is outside this family: its statistics are not finite")
        return sums
