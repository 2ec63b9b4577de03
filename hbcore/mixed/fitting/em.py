"""EM for a mixed model with normal mixtures, accelerated by SQUAREM (Varadhan and Roland, 2008).

The E-step takes the mixing variables w to be independent of the random effects, so what rises is a lower bound on the
log-likelihood, and the log-likelihood itself if there are no random terms. A step has two halves. Given the
distribution of w, the model is Gaussian, and its likelihood is maximised. Given the distribution of the effects, each
mixture's own likelihood is maximised with w integrated out. With random terms the bound's maximum is biased, and is
only a start for propagation.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from hbcore._checks import listing
from hbcore._native.families.mixture import Mixing
from hbcore._native.fitting.reweighted import Reweighted
from hbcore._native.fitting.tail_likelihood import GivenMoments
from hbcore._optimise import Squarem, maximise_within
from hbcore._runtime import stop_if_abandoned
from hbcore.formula.design import spans_of
from hbcore.mixed.fitting.restarts import maximise
from hbcore.mixed.parameters.chart import Chart
from hbcore.mixed.parameters.table import ParameterTable
from hbcore.mixed.priors.tails import Tail

if TYPE_CHECKING:
    from hbcore.mixed.engines.engine import Engine
    from hbcore.mixed.engines.gaussian import ContinuousRows

# The least, first and greatest value of each of a distribution's coordinates. At the ends it is as good as its limit.
_DF = math.log(0.01), math.log(4), math.log(999)
_SHAPE, _SKEW, _LAM = (math.log(1e-3), 0, math.log(1e3)), (-3, 0, 3), (-10, -0.5, 10)
_COORDINATES: dict[Mixing, list[tuple[float, float, float]]] = {
    Mixing.STUDENT_T: [_DF],
    Mixing.LAPLACE: [],
    Mixing.NIG: [_SHAPE, _SKEW],
    Mixing.GH: [_SHAPE, _SKEW, _LAM],
}
_WIDTH, _CENTRE = (-10, 0, 10), (-10, 0, 10)
_CUSP = 1e-10  # added to a squared residual, in units of sigma^2, so that the Laplace distribution's weights are finite
_MOST_CYCLES = 300

Sites = tuple[np.ndarray, Any, float]  # the items' precisions and means, and what their variance adds to the squares


@dataclass
class FittedTail:
    """A mixture, fitted to items of which the mean and the variance are known, in units of their present scale."""

    tail: Tail
    along: np.ndarray
    across: np.ndarray
    coordinates: np.ndarray
    values: np.ndarray
    scale: float
    skew: float
    loglik: float
    inverses: np.ndarray  # E(1 / w)
    means: np.ndarray  # E(w)
    cavities: np.ndarray | None = None  # means, variances and blur, if the moments are those of tilted distributions

    def message(self, unit: float) -> np.ndarray:
        """To the Gaussian half: log precisions; if skewed, also the items' means, and the root of the squares left."""
        if not self.tail.skewed:
            return np.log(self.inverses)
        drift, harmonic = unit * self.scale * self.skew, 1 / self.inverses
        doubt = abs(drift) * math.sqrt(max((self.means - harmonic).sum(), 0) / self.tail.n)
        return np.concatenate([np.log(self.inverses), drift * (harmonic - 1), [doubt]])


@dataclass
class Step:
    """Where one step leads. `given` is the message that it started from, and `message` the next."""

    given: np.ndarray
    message: np.ndarray
    bound: float
    point: np.ndarray
    gain: float  # in log-likelihood, that the Gaussian half of the step still promised
    fits: list[FittedTail]


class Em:
    """All in standard form."""

    def __init__(self, engine: "Engine[ContinuousRows]", table: ParameterTable, objective: Any) -> None:
        self.engine, self.form, self.table = engine, engine.form, table
        self.objective: Reweighted = objective
        if table.is_constrained:
            self.objective.chart = Chart(table, self.objective, engine.response.standard.scale)
        self._boxes = {tail: _box(tail, table.held) for tail in engine.tails}
        self.held_scales = {tail for tail in engine.tails if _holds_scale(tail, table)}
        self._mixtures = [tail.mixture() for tail in engine.tails]
        self._spans = spans_of([tail.n + tail.skewed * (tail.n + 1) for tail in engine.tails])  # in a message
        self._as_nig = False  # a GH distribution starts from the best NIG one
        self.shift = np.zeros(self.form.gram.size)  # the effects' means given w
        # The bound gains a linear term: these times the distributions' coordinates.
        self.tilts = np.zeros(sum(len(tail.names) for tail in engine.tails))

    def no_maximum(self) -> ValueError:
        name = self.form.design.response_name
        return ValueError(f"the model reproduces most of {name} exactly, so the likelihood has no maximum")

    def box(self, tail: Tail) -> np.ndarray:
        """The least, first and greatest values of a log width, the tail's coordinates, and any centre that can move."""
        return self._boxes[tail].copy()

    def tilts_of(self, tail: Tail) -> np.ndarray:
        earlier = self.engine.tails[: self.engine.tails.index(tail)]
        return self.tilts[sum(len(each.names) for each in earlier) :][: len(tail.names)]

    def converge(self, rough: bool = False, row_weights: np.ndarray | None = None) -> tuple[Step, float]:
        """The last step, and what the last cycle gained. A rough end serves as a start. `row_weights` are the first."""
        self._as_nig, tolerance = True, 0.01 + 1e-4 * self.form.n if rough else 0.0
        message = np.zeros(self._spans[-1].stop)
        if row_weights is not None:
            message[: self.form.n] = np.log(row_weights)
        elif self.engine.tails[0].group is None:  # so that a gross outlier cannot spoil the start
            message[: self.form.n] = -np.log1p(0.04 * (self.engine.response.y * self.engine.response.root_weights) ** 2)
        best, gain = self._accelerate(self.step(message, None), tolerance)
        if any(tail.kind == Mixing.GH for tail in self.engine.tails):
            self._as_nig = False
            return self._accelerate(self.step(best.message, best), tolerance)
        return best, gain

    def resume(self, start: Step) -> Step:
        """The maximum, near `start`, of the bound plus the tails' coordinates times `tilts`."""
        return self._accelerate(self.step(start.given, start))[0]

    def _accelerate(self, best: Step, tolerance: float = 0.0) -> tuple[Step, float]:
        squarem, gain = Squarem(), math.inf
        for _ in range(_MOST_CYCLES):
            first, second = best, self.step(best.message, best)
            leap = self._leap(first.given + squarem.leap(first.given, first.message, second.message), second)
            squarem.learn(leap is not None)
            best = leap or second
            gain, earlier = best.bound - first.bound, gain
            if max(gain, earlier) < tolerance + 1e-8 + 1e-13 * self.form.n:
                break
        return best, gain

    def _leap(self, message: np.ndarray, latest: Step) -> Step | None:
        """Two steps from an extrapolated message, if they lead higher."""
        if np.abs(message - latest.message).max() > 30:
            return None
        try:
            leap = self.step(self.step(message, latest).message, latest)
        except ValueError:
            return None
        return leap if leap.bound >= latest.bound else None

    def parts_of(self, message: np.ndarray) -> list[Sites]:
        parts = zip(self.engine.tails, [message[span] for span in self._spans], strict=True)
        return [
            (np.exp(part[: t.n]), *((part[t.n : -1], t.n * part[-1] ** 2) if t.skewed else (0.0, 0.0)))
            for t, part in parts
        ]

    def load(self, sites: list[Sites]) -> None:
        """Make the objective the Gaussian likelihood that the sites imply."""
        engine, weights, y, squares = self.engine, self.engine.response.root_weights**2, self.engine.response.y, 0.0
        for tail, (precisions, means, doubt) in zip(engine.tails, sites, strict=True):
            if tail.group is None:
                weights, y = weights * precisions, y - means / engine.response.root_weights
                squares = doubt + float(precisions @ engine.response.blur)
            else:
                self.objective.set_levels(tail.group.index, precisions, doubt)
                self.shift[tail.group.equations] = means if tail.dimension == 1 else 0.0
        self.objective.set_rows(weights, y, self.shift, squares)

    def maximise_from(self, start: np.ndarray | None) -> tuple[np.ndarray, float, float]:
        """The Gaussian half of a step: the maximum for the items' present precisions and means."""
        if start is None:
            return maximise(self.table, self.objective, 1e-6, self.form.layout.cost + 20 * self.form.n)
        return self.objective.maximise(1e-11, start)

    def step(self, message: np.ndarray, latest: Step | None) -> Step:
        engine, form, objective = self.engine, self.form, self.objective
        stop_if_abandoned()
        self.load(self.parts_of(message))
        point, value, gain = self.maximise_from(latest.point if latest else None)
        if not math.isfinite(value):
            raise self.no_maximum()
        v, related, blocks, traces, log_determinant, leverages = objective.moments(point)
        effects, _, roots = objective.state()
        sigma = math.sqrt(objective.variance)
        errors = (engine.response.y - form.rows.predictor(effects + self.shift)) * engine.response.root_weights / sigma
        variances = np.maximum(leverages, 0) * engine.response.root_weights**2 + engine.response.blur / sigma**2

        # Each part's expected log-density, in units of its scale, and the entropy of the effects.
        parts: dict[str | None, float] = {
            None: -0.5 * (form.n * math.log(2 * math.pi) + errors @ errors + variances.sum())
        }
        for g in form.groups:
            parts[g.factor.name] = 0.5 * (traces[g.index] - v[g.equations] @ related[g.equations] / sigma**2)
        fits, messages = [], []
        for place, tail in enumerate(engine.tails):
            along, across, unit, entropy = errors, variances, sigma, 0.0
            if group := tail.group:
                unit, entropy = sigma * roots[group.index][0, 0], tail.n * tail.dimension * (1 + math.log(2 * math.pi))
                levels = v[group.equations].reshape(tail.n, -1) / sigma
                along = levels[:, 0] + (self.shift[group.equations] / unit if tail.skewed else 0)
                across = np.square(levels[:, 1:]).sum(axis=1) + blocks[group.index].trace(axis1=1, axis2=2)
            fits.append(self.fit_tail(place, along, across, latest.fits[place] if latest else None))
            messages.append(fits[-1].message(unit))
            parts[tail.owner] = fits[-1].loglik + entropy / 2
        bound = sum(parts.values()) - form.n * math.log(sigma) - log_determinant / 2
        if objective.is_restricted:  # the rest of beta's entropy
            bound += form.p * (1 + math.log(2 * math.pi * sigma**2)) / 2
        return Step(message, np.concatenate(messages), bound, point, gain, fits)

    def fit_tail(self, place: int, along: np.ndarray, across: np.ndarray, latest: FittedTail | None) -> FittedTail:
        tail, mixture = self.engine.tails[place], self._mixtures[place]
        least, x, most = self.box(tail)
        if tail.kind == Mixing.GH and self._as_nig:
            least[3] = most[3] = x[3]
        across = across + _CUSP * (tail.kind == Mixing.LAPLACE)
        has_scale, first = tail not in self.held_scales, latest.coordinates if latest else x[1 : 1 + len(tail.names)]
        bound = GivenMoments(mixture, first, self.tilts_of(tail), tail.ones, has_scale, along, across)
        if not has_scale:
            least[0] = most[0] = bound.start[0]
        x = maximise_within(bound, bound.start, (least, most))
        value, scale, coordinates = bound(x), bound.scale_at(x), x[1 : 1 + len(tail.names)]
        values = mixture.move_to(coordinates)
        return FittedTail(
            tail, along, across, coordinates, values, scale, mixture.skew, value, *mixture.expectations(scale)
        )


def _box(tail: Tail, held: Mapping[str, float]) -> np.ndarray:
    limits = np.array([_WIDTH, *_COORDINATES[tail.kind], *[_CENTRE] * (tail.ones is not None)], float).T
    if is_held := np.flatnonzero([name in held for name in tail.names]).tolist():
        if tail.skewed and held.get(tail.names[1]) and len(is_held) < len(tail.names):  # its coordinate needs them all
            raise ValueError(f"fit() can hold {tail.names[1]} only at zero, or with all of {listing(tail.names)}")
        values = [held.get(name, each.start) for name, each in zip(tail.names, tail.parameters, strict=True)]
        limits[:, np.add(is_held, 1)] = tail.mixture(1).coordinates_of(np.array(values))[is_held]
    return limits


def _holds_scale(tail: Tail, table: ParameterTable) -> bool:
    if tail.group is None:
        return "sigma" in table.held
    sds = [
        row.value for row in table.rows if row.is_sd and row.is_held and row.matrix and row.matrix.group == tail.group
    ]
    if sds and (tail.dimension > 1 or not sds[0]):
        raise ValueError(
            f"the effects of {tail.owner} are heavy-tailed, so fit() can hold only a lone sd of theirs, above zero; "
            "use sample()"
        )
    return bool(sds)
