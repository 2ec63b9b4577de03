"""What filtering, smoothing and forecasting return."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import ndtri

from hbcore._checks import as_integer, as_real
from hbcore._labels import in_order_of
from hbcore._native.statespace.state_space import with_unclear_rank
from hbcore._protected import protected
from hbcore._report import Report, Reportable, format_number
from hbcore._runtime import require_memory
from hbcore._saveable import Saveable
from hbcore.statespace.alignment import Span
from hbcore.statespace.beliefs import latest_moments
from hbcore.statespace.data import Labels, is_pandas, labels_after, read_observations, with_gaps
from hbcore.statespace.passes import Stretch
from hbcore.statespace.system import System

_PRINTED_COLUMNS = 20


@protected("mean cov index")
class Moments(Reportable, Saveable):
    """A normal distribution at each step. `mean` and `sd` are DataFrames for pandas data; `cov` is an array."""

    mean: Any
    cov: np.ndarray
    index: Any

    def __init__(self, title: str, mean: np.ndarray, cov: np.ndarray, labels: Labels, columns: Any) -> None:
        self._title, self._mean, self._cov, self._labels, self._columns = title, mean, cov, labels, columns
        vars(self).update(mean=labels.table(mean, columns), cov=labels.unstack(cov), index=labels.index)

    @property
    def sd(self) -> Any:
        """The standard deviation of each element at each step, shaped as `mean`."""
        return self._labels.table(_sd(self._cov), self._columns)

    def interval(self, level: float = 0.95) -> tuple[Any, Any]:
        """The lower and upper ends of each element's central interval."""
        half = self.sd * -ndtri((1 - as_real("level", level, above=0, below=1)) / 2)
        return self.mean - half, self.mean + half

    def _report(self) -> Report:
        count, n, width = self._mean.shape
        heading = f"{self._title}: {n:,} steps"
        if self._labels.many:
            return Report().heading(f"{heading} of {count:,} series")
        report = Report().heading(heading)
        names = range(width) if self._columns is None else self._columns
        last = {"at the last step": list(names), "mean": self._mean[0, -1], "sd": _sd(self._cov[0, -1])}
        return report.table({title: column[:_PRINTED_COLUMNS] for title, column in last.items()})


def _sd(cov: np.ndarray) -> np.ndarray:
    return np.sqrt(np.maximum(np.diagonal(cov, axis1=-2, axis2=-1), 0))


def _check_labels_are_new(index: Any, earlier: Any) -> None:
    if earlier is not None and earlier.nlevels == index.nlevels and index.isin(earlier).any():
        raise ValueError(
            "y repeats labels of the earlier data, so it would take their regressors again; "
            "continue the index, or pass y.to_numpy() to take each row as the next step"
        )


class Forecast(Moments):
    """Future observations. `states` holds the future states."""

    states: Moments


@protected("last loglik")
class States(Moments):
    """The states at each step, and the log-likelihood of the observations."""

    last: "FilterState"
    loglik: Any

    def __init__(self, title: str, mean: np.ndarray, cov: np.ndarray, last: "FilterState") -> None:
        super().__init__(title, mean, cov, last._labels, last.model.state_names)
        vars(self).update(last=last, loglik=last.loglik)

    def forecast(self, steps: int, *, inputs: Any = None, **matrices: Any) -> Forecast:
        """See `FilterState.forecast`."""
        return self.last.forecast(steps, inputs=inputs, **matrices)

    def _report(self) -> Report:
        return super()._report().line(f"Log-likelihood {format_number(np.asarray(self.loglik).sum(), digits=7)}")


@dataclass(frozen=True, eq=False, repr=False)
class FilterState(Reportable, Saveable):
    """All that the filter keeps of the past: the distribution of the latest state. Immutable."""

    model: System
    n_steps: int
    _beliefs: np.ndarray  # by series
    _loglik: np.ndarray
    _labels: Labels
    _inputs: np.ndarray | None = None  # of the latest step; they act on the next state
    _unlabelled: int = 0  # steps since the end of the index

    @property
    def mean(self) -> np.ndarray:
        """Of the latest state; with many series, a row for each."""
        return self._labels.unstack(latest_moments(self._beliefs)[0].copy())

    @property
    def cov(self) -> np.ndarray:
        """Infinite where the state is still diffuse."""
        return self._labels.unstack(latest_moments(self._beliefs)[1].copy())

    @property
    def loglik(self) -> Any:
        """Of all observations so far, for each series. NaN while they are too few to tell the diffuse states apart."""
        values = self._loglik
        if unclear := with_unclear_rank(self._beliefs):
            values = values.copy()
            values[unclear] = np.nan
        return self._by_series(values)

    def _by_series(self, values: np.ndarray) -> Any:
        if self._labels.series is not None:
            import pandas as pd

            return pd.Series(values, self._labels.series)
        return values.copy() if self._labels.many else float(values[0])

    def update(self, y: Any, *, inputs: Any = None, **matrices: Any) -> "FilterState":
        """The state after one more step's observation. A matrix given by name replaces the model's for this step."""
        if is_pandas(y):
            self._labels.check_name(y, "y")
            y = self._labels.in_order(y)
        values, count, p = with_gaps(y), len(self._beliefs), self.model.n_observed
        shape = (count, p) if self._labels.many else (p,)
        if y is not None and values.shape not in (shape, shape[: -1 if p == 1 else None]):
            raise ValueError(f"y must be one step's observation, of shape {shape}; got {values.shape}. See filter()")
        values = np.full((count, 1, p), np.nan) if y is None else values.reshape(count, 1, p)
        if self._labels.many and np.ndim(inputs) == 2:
            inputs = np.asarray(in_order_of(self._labels.series, inputs, "inputs", "the series"))[:, None]
        elif is_pandas(inputs):  # a row of a table, whose labels name the inputs
            inputs = inputs.to_numpy()
        return self._advance(values, inputs, matrices)[0]

    def filter(self, y: Any, *, inputs: Any = None, **matrices: Any) -> States:
        """Filter several more steps. The result's `last` is the state after them."""
        values, labels = read_observations(y, self.model.n_observed, self._labels.many, self._labels, self._unlabelled)
        if labels.many != self._labels.many or len(values) != len(self._beliefs):
            raise ValueError(f"y has {len(values):,} series, but this state follows {len(self._beliefs):,}")
        if self.model._indexes and labels.recent is None and labels.index is not None:
            _check_labels_are_new(labels.times, self._labels.times)
        last, _, moments = self._advance(values, inputs, matrices, labels, keep=True)
        return States("Filtered states", **moments, last=last)

    def forecast(self, steps: int, *, inputs: Any = None, **matrices: Any) -> Forecast:
        """The next observations, with their noise. A matrix given by name replaces the model's for those steps."""
        steps, count, p = as_integer("steps", steps, minimum=1), len(self._beliefs), self.model.n_observed
        require_memory(8 * count * steps * (2 + p) * p, f"A forecast of {steps:,} steps", "ask for fewer")
        ahead = np.empty((count, steps, 1 + p, p))
        _, stretch, moments = self._advance(
            np.full((count, steps, p), np.nan), inputs, matrices, keep=True, ahead=ahead
        )
        labels = self._labels
        if labels.index is not None:
            import pandas as pd

            index = labels_after(labels.times, self._unlabelled, steps)
            index = pd.RangeIndex(1, steps + 1, name="steps ahead") if index is None else index
            labels = replace(labels, index=index, rows=None, recent=None)
        mean = ahead[:, :, 0] + (0 if stretch.obs_offsets is None else stretch.obs_offsets)
        forecast = Forecast("Forecast", mean, ahead[:, :, 1:], labels, labels.variables)
        forecast.states = Moments("Forecast states", **moments, labels=labels, columns=self.model.state_names)
        return forecast

    def _stretch(self, y: np.ndarray, inputs: Any, replaced: dict[str, Any], span: Span) -> tuple[Stretch, Any]:
        inputs = self.model._inputs(inputs, len(y), span)
        return Stretch(self.model._window(span, replaced), y, inputs, self.n_steps > 0, self._inputs), inputs

    def _advance(
        self,
        y: np.ndarray,
        inputs: Any,
        replaced: dict[str, Any],
        labels: Labels | None = None,
        *,
        keep: bool = False,
        **options: Any,
    ) -> tuple["FilterState", Stretch, dict[str, np.ndarray]]:
        """The state after y; and the moments on the way, if they are to be kept."""
        skip = None if labels and labels.index is not None else self._unlabelled
        labels = labels or self._labels
        span = Span(self.n_steps, y.shape[1], labels, skip, None if "ahead" in options else y)
        stretch, inputs = self._stretch(y, inputs, replaced, span)
        moments: dict[str, Any] = stretch.moments() if keep else {}
        loglik, beliefs = stretch.run(self._beliefs, **moments, **options)
        last = FilterState(
            self.model,
            self.n_steps + stretch.n,
            beliefs,
            self._loglik + loglik,
            labels,
            None if inputs is None else inputs[:, -1:].copy(),
            0 if skip is None else skip + stretch.n,
        )
        return last, stretch, moments

    def _report(self) -> Report:
        report = Report().heading(f"Filter state after {self.n_steps:,} steps")
        if self._labels.many:
            return report.line(f"{len(self._beliefs):,} series")
        return report.table({"": self.model.state_names, "mean": self.mean, "sd": _sd(self.cov)})
