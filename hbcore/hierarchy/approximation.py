"""Point estimates: the posterior mode with its normal approximation, and empirical Bayes by EM."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from hbcore._checks import RngLike, as_generator, as_integer, listing
from hbcore._fits import Fitted
from hbcore._protected import protected
from hbcore._report import Report, Reportable
from hbcore._runtime import ConvergenceWarning, warn
from hbcore._saveable import Saveable
from hbcore.hierarchy import ops
from hbcore.hierarchy.chart import Chart
from hbcore.hierarchy.graph import Graph
from hbcore.hierarchy.integrals import Integral, conditional_parts
from hbcore.hierarchy.nodes import Known, Node, Part, ancestry
from hbcore.hierarchy.quadrature import MOST_DIMENSIONS, Peaks, find_peaks
from hbcore.hierarchy.recipes import Support
from hbcore.hierarchy.reduction import Reduction
from hbcore.hierarchy.sampling import NoStartError, likely_point, no_start
from hbcore.hierarchy.starts import RandomStarts
from hbcore.hierarchy.tape import Function
from hbcore.mcmc import Estimate, Posterior, Variable
from hbcore.mcmc.evidence import LogJoint

_MOST_SEARCHED = 200
_MOST_EXACT_ITERATIONS = 30
_MOST_ITERATIONS = 100
_NOISY_ITERATIONS = 10  # of Monte Carlo EM, averaged once the steps have become small


class _Coordinates:
    """Unconstrained coordinates for some nodes."""

    def __init__(self, nodes: Sequence[Node], known: Known) -> None:
        self.nodes, self.parts = nodes, [node.parts[0] for node in nodes]
        if discrete := [part.name for part in self.parts if part.recipe.support is Support.COUNT]:
            raise ValueError(f"{listing(discrete)} is discrete, so it has no smooth mode; name only continuous nodes")
        self._chart = chart = Chart(self.parts, known, adaptive=False)
        coordinates = [chart.coordinates[part] for part in self.parts]
        self.sizes = [z.size for z in coordinates]
        if sum(self.sizes) > _MOST_SEARCHED:
            raise ValueError(
                f"a mode is sought for at most {_MOST_SEARCHED} values, not {sum(self.sizes):,}; name fewer nodes"
            )
        self._map = Function(coordinates, [*chart.values.values(), ops.add_all(map(ops.total, chart.jacobians))])
        self._cuts = np.cumsum([node.size for node in nodes])

    def natural(self, points: np.ndarray) -> np.ndarray:
        return self._map(points)[:, :-1]

    def named(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        columns = np.split(rows, self._cuts[:-1], axis=-1)
        return {
            node.name: part.reshape(rows.shape[:-1] + node.shape)[()]
            for node, part in zip(self.nodes, columns, strict=True)
        }


class _Search(_Coordinates):
    """For nodes that an integral takes as its inputs."""

    def __init__(self, nodes: Sequence[Node], known: Known, integral: Integral) -> None:
        super().__init__(nodes, known)
        self.integral = integral

    def set(self, row: np.ndarray) -> None:
        self.integral.set({part.variable: x for part, x in zip(self.parts, np.split(row, self._cuts), strict=False)})

    def values(self, function: Callable[[], float], points: np.ndarray, jacobian: bool = False) -> np.ndarray:
        """Of a function of the integral's inputs."""

        def at(row: np.ndarray) -> float:
            self.set(row)
            return function() + jacobian * row[-1]

        with np.errstate(invalid="ignore"):
            found = np.array([at(row) for row in self._map(points)])
        return np.where(found < np.inf, found, -np.inf)

    def likely_point(self, counted: Sequence[Part], known: Known) -> np.ndarray | None:
        """Where a chain on the `counted` parts would start."""
        with suppress(NoStartError):
            found = likely_point(Reduction(counted, known, kept=self.parts), {})
            return np.concatenate([found[part] for part in self.parts])[None]
        return None

    def start(self, function: Callable[[], float], likely: np.ndarray | None) -> np.ndarray:
        """The likely point if it is possible, and otherwise a random one."""
        if likely is not None and np.isfinite(self.values(function, likely)[0]):
            return likely
        start = RandomStarts(self._chart, self.parts).find(partial(self.values, function), np.random.default_rng(0))
        if start is None:
            raise no_start(self.parts)
        return start[None]

    def maximise(
        self,
        function: Callable[[], float],
        start: np.ndarray,
        root: np.ndarray | None = None,
        jacobian: bool = False,
        spacing: float = 0.01,
    ) -> Peaks:
        return find_peaks(lambda points: self.values(function, points[:, 0], jacobian)[:, None], start, root, spacing)


def _labels(shapes: dict[str, tuple[int, ...]]) -> list[str]:
    variables = [Variable(name, shape) for name, shape in shapes.items()]
    return [label for variable in variables for label in variable.row_labels(np.arange(variable.size))]


def _laplace_of(integral: Integral) -> float:
    if not integral.left:
        return integral.closed_form()
    peaks = integral.peaks()
    return float(peaks.laplace().sum()) if peaks else -np.inf


def _best_value_of(integral: Integral) -> float:
    grid = integral.grid() if integral.left else None
    return grid.value if grid else _laplace_of(integral)


@protected("transformed labels cov mode sd log_evidence")
class NormalApproximation(Reportable, Saveable):
    """The normal distribution at the posterior mode, with the inverse of the curvature there as its covariance.

    `mode` and `sd` are by name, and `cov` covers the entries in `labels`; all are in the nodes' own units, by the delta
    method if it is `transformed`. `log_evidence` is Laplace's approximation, None under an improper prior.
    """

    def __init__(
        self,
        model: Graph,
        names: Sequence[str],
        transformed: bool,
        point: np.ndarray,
        spread: np.ndarray,
        log_evidence: float | None,
    ) -> None:
        """`point` is the mode in unconstrained coordinates, and `spread` a root of the covariance there."""
        self._arguments = {"model": model, "names": names, "transformed": transformed}
        self._arguments |= {"point": point, "spread": spread, "log_evidence": log_evidence}
        self._chart = chart = _Coordinates(model._latent(names), model._known)
        if point.shape != (sum(chart.sizes),) or spread.shape != point.shape * 2:
            raise ValueError("the mode does not have the shape of the nodes")
        self._point, self._spread, steps = point, spread, 1e-4 * spread.T
        self._mean = chart.natural(point[None])[0]
        self._root = (chart.natural(point + steps) - chart.natural(point - steps)).T / 2e-4
        self.transformed = transformed
        self.labels = _labels({node.name: node.shape for node in chart.nodes})
        self.cov = self._root @ self._root.T
        self.mode, self.sd = chart.named(self._mean), chart.named(np.sqrt(np.diagonal(self.cov)))
        self.log_evidence = log_evidence

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(self._arguments.values())

    def rvs(self, size: int, *, rng: RngLike = None) -> dict[str, np.ndarray]:
        """Draws from the approximation, by name and in the nodes' own units."""
        normals = as_generator(rng).standard_normal((as_integer("size", size, minimum=1), self._root.shape[1]))
        if self.transformed:
            return self._chart.named(self._chart.natural(self._point + normals @ self._spread.T))
        return self._chart.named(self._mean + normals @ self._root.T)

    def distance(self, posterior: Posterior) -> dict[str, np.ndarray]:
        """For each entry, the largest gap between its distribution function here and in the posterior's draws.

        That is Kolmogorov's distance, from 0 to 1. Chance alone gives about 1 / sqrt(effective draws).
        """

        def gap(ours: np.ndarray, theirs: np.ndarray) -> float:
            below = np.searchsorted(np.sort(ours), np.sort(theirs)) / len(ours)
            return float(np.abs(below - (np.arange(len(theirs)) + 0.5) / len(theirs)).max())

        gaps = [
            gap(*pair)
            for name, ours in self.rvs(40_000, rng=0).items()
            for pair in zip(ours.reshape(len(ours), -1).T, posterior[name].reshape(-1, ours[0].size).T, strict=True)
        ]
        return self._chart.named(np.array(gaps))

    def _report(self) -> Report:
        title = "Normal approximation at the posterior mode"
        if self.transformed:
            title += ", in unconstrained coordinates"
        return (
            Report().heading(title).table({"": self.labels, "mode": self._mean, "sd": np.sqrt(np.diagonal(self.cov))})
        )


def normal_approximation(model: Graph, nodes: Sequence[Node], transformed: bool) -> NormalApproximation:
    known, names = model._known, [node.name for node in nodes]
    inputs = dict.fromkeys(node.parts[0] for node in nodes)
    counted = ancestry([*inputs, *known])
    integral = Integral(counted, {**known, **inputs})
    if not integral.is_continuous or integral.cell_size > _MOST_SEARCHED:
        left = listing(part.name for part in integral.left)
        raise ValueError(f"{left} cannot be integrated out of the mode's density; use sample()")
    search = _Search(nodes, known, integral)
    rough = partial(_laplace_of, integral)  # slightly noisy, hence the wide spacing
    peak = search.maximise(
        rough, search.start(rough, search.likely_point(counted, known)), None, transformed, spacing=0.1
    )
    search.set(search.natural(peak.mode)[0])
    if peak.converged and (not integral.left or integral.grid()):
        peak = search.maximise(partial(_best_value_of, integral), peak.mode, peak.root, transformed)
    if not peak.converged:
        way_out = "use sample()" if transformed else "try transformed=True"
        raise ValueError(f"the posterior of {listing(names)} has no mode inside its support; {way_out}")
    log_jacobian = 0 if transformed else search.values(lambda: 0.0, peak.mode, jacobian=True)[0]
    plain = all(part.recipe.draw for part in counted) and all(part.is_data for part in known)
    log_evidence = float(peak.laplace()[0] + log_jacobian) if plain else None
    return NormalApproximation(model, names, transformed, peak.mode[0], peak.root[0], log_evidence)


@protected("estimates history")
@dataclass(frozen=True, repr=False)
class EmpiricalBayes(Fitted):
    """`estimates` maximise the likelihood with the lower levels integrated out. Pass them to `Hierarchy.given`.

    `history` is that log-likelihood before each step of an exact EM; it is empty after Monte Carlo EM.
    """

    estimates: dict[str, np.ndarray]
    log_likelihood: Estimate
    history: np.ndarray
    converged: bool
    method: str

    @property
    def loglik(self) -> float:
        """The value of `log_likelihood`, which also has its Monte Carlo error."""
        return self.log_likelihood.value

    def _report(self) -> Report:
        labels = _labels({name: x.shape for name, x in self.estimates.items()})
        report = Report().heading(f"Empirical Bayes by {self.method}" + ("" if self.converged else ", NOT CONVERGED"))
        report.table({"": labels, "estimate": [x for values in self.estimates.values() for x in np.ravel(values)]})
        return report.line(f"log-likelihood {self.log_likelihood}")


def empirical_bayes(
    nodes: Sequence[Node], data: Known, given: Known, generator: np.random.Generator, collapse: bool
) -> EmpiricalBayes:
    inputs = dict.fromkeys(node.parts[0] for node in nodes)
    counted, above = conditional_parts(data, {**given, **inputs})
    if shared := [part.name for part in above if part in ancestry(data, inputs.keys()) and part not in given]:
        raise ValueError(f"{listing(shared)} lies above the named nodes and also affects the data; name it too")
    if idle := [part.name for part in inputs if not any(part in other.parents for other in counted)]:
        raise ValueError(f"the data do not depend on {listing(idle)}, given the other named nodes")
    integral = Integral(counted, {**data, **given, **inputs}, collapse)
    search = _Search(nodes, given, integral)
    history: list[float] = []
    likely = search.likely_point(ancestry([*inputs, *data], given.keys()), {**data, **given})
    if not integral.left:
        peak = search.maximise(integral.closed_form, search.start(integral.closed_form, likely))
        point, converged, method = peak.mode, peak.converged, "one M-step, as the lower levels have closed forms"
    else:
        small = integral.is_continuous and integral.cell_size <= MOST_DIMENSIONS
        point = search.start(lambda: _laplace_of(integral) if small else 0.0, likely)
        search.set(search.natural(point)[0])
        if small and integral.grid():
            (point, converged), method = _exact_em(search, point, history), "EM with quadrature"
        else:
            (point, converged), method = _monte_carlo_em(search, point, generator), "Monte Carlo EM"
    if not converged:
        warn(
            "Empirical Bayes did not converge: the maximum may be on a boundary, such as a zero scale.",
            ConvergenceWarning,
        )
    best = search.natural(point)[0]
    search.set(best)
    return EmpiricalBayes(
        search.named(best), integral.estimate(generator, "auto", 1000), np.array(history), converged, method
    )


def _exact_em(search: _Search, point: np.ndarray, history: list[float]) -> tuple[np.ndarray, bool]:
    """EM slows down near the maximum, where small gains prove nothing, so Newton's method finishes."""
    integral, root = search.integral, None
    for _ in range(_MOST_EXACT_ITERATIONS):
        search.set(search.natural(point)[0])
        if not (grid := integral.grid()):
            break
        history.append(grid.value)
        if len(history) > 1 and history[-1] - history[-2] < 1e-8:
            break
        weights = np.exp(grid.log_weights)
        used = weights.max(axis=1) > 1e-14

        def expected(points: np.ndarray = grid.points[used], weights: np.ndarray = weights[used]) -> float:
            return float((weights * np.where(weights > 1e-14, integral.integrand(points), 0)).sum())

        point, _, root, _ = search.maximise(expected, point, root)
    peak = search.maximise(partial(_best_value_of, integral), point, root)
    return peak.mode, peak.converged


def _mean_of(function: LogJoint, points: np.ndarray) -> float:
    return float(np.asarray(function(points)).mean())


def _monte_carlo_em(search: _Search, point: np.ndarray, generator: np.random.Generator) -> tuple[np.ndarray, bool]:
    """Monte Carlo EM (Wei and Tanner, 1990). It is quick, as non-centred effects say little about their scales."""
    integral, root = search.integral, None
    settled: list[np.ndarray] = []
    for _ in range(_MOST_ITERATIONS):
        search.set(search.natural(point)[0])
        draws, log_integrand = integral.draws(generator, 1000, chains=2)

        expected = partial(_mean_of, log_integrand, np.concatenate(draws[:, ::2]))
        previous = point
        point, _, root, found = search.maximise(expected, point, root)
        if not found:
            break
        if settled or np.abs(np.linalg.solve(root[0], (point - previous)[0])).max() < 0.1:
            settled.append(point)
        if len(settled) == _NOISY_ITERATIONS:
            return np.mean(settled, axis=0), True
    return point, False
