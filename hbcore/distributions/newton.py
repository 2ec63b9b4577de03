"""Newton's method with a trust region, in coordinates that put the edges of the GIG family at ordinary points."""

from dataclasses import dataclass
from typing import Generic, Protocol, Self, TypeVar

import numpy as np

TOLERANCE = 1e-8  # of the log-likelihood
_MOST_STEPS = 300
_LARGEST = 1e5  # of lam, chi and psi on standardised data; beyond it the Hessian is mostly rounding error


@dataclass(frozen=True)
class Chart:
    """Coordinates t for (lam, chi, psi): edge + sinh(t)^2, or sinh(t) where the edge is minus infinity.

    A maximum on an edge is then a smooth one at t = 0, and the ridge towards the normal distribution is straight.
    """

    edges: np.ndarray
    free: np.ndarray
    held: int = 0  # this many of the parameters after those three stay as they are

    def _coordinates(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        bounded = np.isfinite(self.edges)
        return np.arcsinh(np.where(bounded, np.sqrt(np.abs(values - self.edges)), values)), bounded

    def move(self, values: np.ndarray, step: np.ndarray) -> np.ndarray:
        t, bounded = self._coordinates(values)
        moved = np.sinh(t + step)
        return np.where(self.free, np.where(bounded, self.edges + moved**2, moved), values)

    def pull_back(self, values: np.ndarray, gradient: np.ndarray, hessian: np.ndarray) -> np.ndarray:
        """Rewrite derivatives whose first three variables are the values. Returns the mask of those that may move."""
        t, bounded = self._coordinates(values)
        first = np.where(bounded, np.sinh(2 * t), np.cosh(t))
        second = np.where(bounded, 2 * np.cosh(2 * t), np.sinh(t))
        hessian[:3] *= first[:, None]
        hessian[:, :3] *= first
        hessian[range(3), range(3)] += second * gradient[:3]
        gradient[:3] *= first
        free = np.arange(len(gradient)) >= 3 + self.held
        free[:3] = self.free & (np.abs(values) < _LARGEST)
        return free


class Point(Protocol):
    """Parameters, of which the first three are (lam, chi, psi), with the log-likelihood there."""

    mixing: np.ndarray
    value: float

    def derivatives(self) -> tuple[np.ndarray, np.ndarray]:
        """A new gradient and Hessian."""

    def moved(self, mixing: np.ndarray, step: np.ndarray | None = None) -> Self:
        """With these first three parameters, and the others changed by the step."""

    def polished(self) -> Self:
        """After an ascent in any parameters that the derivatives leave out."""


P = TypeVar("P", bound=Point)


class Model(Generic[P]):
    """The quadratic model at a point. Its trust region is a box along the Hessian's axes, so the axes decouple."""

    def __init__(self, point: P, chart: Chart) -> None:
        self.point, self.chart = point, chart
        gradient, hessian = point.derivatives()
        free = chart.pull_back(point.mixing, gradient, hessian)
        self.curvatures, axes = np.linalg.eigh(-hessian[free][:, free])
        self.axes = np.zeros((len(free), len(axes)))
        self.axes[free] = axes
        self.slopes = gradient @ self.axes
        # Where the model is convex the step goes to the wall, unless the curvature may be only rounding error.
        divisors = np.where(self.curvatures < -1e-3, 0, np.abs(self.curvatures))
        self.newton = self.slopes / np.maximum(divisors, 1e-200)

    def step(self, radius: float) -> np.ndarray:
        return np.minimum(np.maximum(self.newton, -radius), radius)

    def promise(self, radius: float) -> float:
        step = self.step(radius)
        return float(step @ (self.slopes - 0.5 * self.curvatures * step))

    def take(self, radius: float) -> P:
        change = self.axes @ self.step(radius)
        return self.point.moved(self.chart.move(self.point.mixing, change[:3]), change[3:])

    def variance(self, k: int) -> float:
        """Of one coordinate, if the point is a maximum."""
        return float(self.axes[k] ** 2 @ (1 / np.maximum(self.curvatures, 1e-200)))


def _advance(model: Model[P], radius: float) -> tuple[P, float]:
    """A better point, or the same if there is none, and the next radius."""
    start = model.point
    while (promised := model.promise(radius)) > TOLERANCE / 10:
        trial, length = model.take(radius), np.abs(model.step(radius)).max()
        if -np.inf < trial.value < start.value + 0.25 * promised and promised < 1:
            # A long step falls off a curved ridge, but a short one from there regains it further on.
            trial = max(trial, Model(trial, model.chart).take(length / 4), key=lambda point: point.value)
        gain = trial.value - start.value
        if not gain > 0.25 * promised:
            radius = length / 2
        elif gain > 0.75 * promised:
            radius = min(max(radius, 2 * length), 1.0)
        if gain > 0:
            return trial, radius
    return start, 0.1


def maximise(point: P, chart: Chart) -> Model[P]:
    """The quadratic model at a local maximum."""
    radius, history = 0.5, [-np.inf, point.value]
    model = Model(point, chart)
    while len(history) < _MOST_STEPS:
        point = model.point
        if model.promise(1.0) > TOLERANCE:
            point, radius = _advance(model, radius)
        point = point.polished()
        history.append(point.value)
        if point is not model.point:
            model = Model(point, chart)
        # Stop at the top, or when creeping along a ridge that has none.
        if history[-1] - history[-2] < TOLERANCE / 10 or history[-1] - history[max(len(history) - 9, 0)] < 1e-3:
            break
    return model


def has_converged(model: Model[P]) -> bool:
    """Whether the gain that is still on offer nearby is of no statistical consequence."""
    return model.promise(0.01) < 1e-2


def onto_edges(point: P, chart: Chart) -> P:
    """Put chi or psi exactly on its edge if that costs nothing."""
    for k in (1, 2):
        if chart.free[k] and point.mixing[k] - chart.edges[k] < 1e-2:
            mixing = point.mixing.copy()
            mixing[k] = chart.edges[k]
            trial = point.moved(mixing)
            if trial.value > point.value - 10 * TOLERANCE:
                point = trial
    return point
