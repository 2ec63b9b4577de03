"""Integrals of a product of nodes' densities: in closed form, by quadrature, or by Monte Carlo, in that order."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np

from hbcore._checks import RngLike, as_choice, as_flag, as_generator, as_integer, listing
from hbcore.hierarchy import calculus, ops, quadrature
from hbcore.hierarchy.chart import Chart
from hbcore.hierarchy.exploration import Explorer
from hbcore.hierarchy.nodes import Known, Part, ancestry
from hbcore.hierarchy.ops import Op
from hbcore.hierarchy.quadrature import Grid, Peaks
from hbcore.hierarchy.recipes import Support
from hbcore.hierarchy.reduction import Reduction
from hbcore.hierarchy.sampling import NoStartError, Setup, likely_point
from hbcore.hierarchy.starts import LogDensity, RandomStarts
from hbcore.hierarchy.tape import Function
from hbcore.mcmc import Estimate, ImproperPriorError
from hbcore.mcmc.evidence import LogJoint, UnreliableEvidenceError, bridge_each_mode

METHODS = ("auto", "quadrature", "monte carlo")
_MOST_WORK = 1e9  # entries computed for one grid; about a second
_MORE_DRAWS = 4  # times as many, for the one further attempt before an estimate is refused
_RANGE_POINTS = 200
_WIDE = 15  # a range of logarithms
_LARGEST_ERROR = 0.01  # of quadrature, beyond which Monte Carlo does better


class Integral:
    """Over the counted parts that are not known. Those known as None are inputs, which `set` gives values."""

    def __init__(self, counted: Sequence[Part], known: Known, collapse: bool = True) -> None:
        self.reduction = Reduction(counted, known, collapse)
        self.left = self.reduction.left
        self._inputs: dict[Op, np.ndarray] = {}
        self._chart = Chart(self.left, known, adaptive=False)
        self._coordinates = [self._chart.coordinates[part] for part in self.left]
        self.size = sum(z.size for z in self._coordinates)
        self._peaks: Peaks | None = None
        self._one_peak = False  # once a survey has found no other, new inputs are not surveyed

    def set(self, inputs: dict[Op, np.ndarray]) -> None:
        self._inputs = inputs

    @property
    def is_continuous(self) -> bool:
        return all(part.recipe.support is not Support.COUNT for part in self.left)

    def _layouts(self) -> Iterator[np.ndarray]:
        """Ways to arrange the coordinates as (cell, d)."""
        for d in range(1, quadrature.MOST_DIMENSIONS + 1):
            if self.size > d and self.size % d == 0:
                yield np.arange(self.size).reshape(d, -1).T
                if d > 1:
                    yield np.arange(self.size).reshape(-1, d)

    @cached_property
    def _cells(self) -> tuple[np.ndarray, Function]:
        """The places of each independent cell's coordinates, and the function for each cell's log-density."""
        terms = [*map(self._chart.express, self.reduction.terms), *self._chart.jacobians]
        cuts = np.cumsum([z.size for z in self._coordinates])[:-1]
        for places in self._layouts():
            cell = np.argsort(places.ravel()) // places.shape[1]
            if split := calculus.by_cell(
                terms, dict(zip(self._coordinates, np.split(cell, cuts), strict=True)), len(places)
            ):
                shared = ops.add_all(map(ops.total, split[1])) * (1 / len(places))
                return places, Function(self._coordinates, [split[0] + shared])
        return np.arange(self.size)[None], Function(self._coordinates, [ops.add_all(map(ops.total, terms))])

    @property
    def cell_size(self) -> int:
        return self._cells[0].shape[1]

    def integrand(self, points: np.ndarray) -> np.ndarray:
        places, function = self._cells
        function.set(self._inputs)
        logs = function(points.reshape(len(points), self.size)[:, np.argsort(places.ravel())])
        return np.where(logs < np.inf, logs, -np.inf)

    def closed_form(self) -> float:
        return float(self.integrand(np.empty((1, 1, 0)))[0, 0])

    def peaks(self) -> Peaks | None:
        """None if the integrand seems to be zero. The search starts from the last one's result."""
        places = self._cells[0]
        if self._peaks and self._peaks.converged and np.isfinite(self.integrand(self._peaks.mode[None])).all():
            self._peaks = quadrature.find_peaks(self.integrand, self._peaks.mode, self._peaks.root)
            return self._peaks
        start = RandomStarts(self._chart, self.left).find(
            lambda rows: self.integrand(rows[:, places]).sum(axis=1), np.random.default_rng(0)
        )
        self._peaks = None if start is None else quadrature.find_peaks(self.integrand, start[places])
        return self._peaks

    def _find_first_peaks(self) -> Peaks | None:
        """From where a chain would start. Newton's method alone can stall on the plateaus of a vague prior."""
        with suppress(NoStartError):
            point = likely_point(self.reduction, self._inputs)
            start = np.concatenate([point[part] for part in self.left])[self._cells[0]]
            if np.isfinite(self.integrand(start[None])).all():
                self._peaks = quadrature.find_peaks(self.integrand, start)
        return self._peaks

    @property
    def _is_small(self) -> bool:
        return self.is_continuous and self.cell_size <= quadrature.MOST_DIMENSIONS

    def grid(self, peaks: Peaks | None = None) -> Grid | None:
        """None unless the integral splits into small ones on which quadrature succeeds."""
        if not self._is_small:
            return None
        if not (peaks := peaks or self.peaks()) or not np.abs(peaks.root).max() < 1e100:
            return None
        most_points = _MOST_WORK / self._cells[1].work
        every = [peaks] if self._one_peak else quadrature.survey(self.integrand, peaks, most_points)
        self._one_peak = len(every) == 1
        grid = quadrature.integrate(self.integrand, every, most_points)
        return grid if grid and grid.error < _LARGEST_ERROR else None

    @cached_property
    def setup(self) -> Setup:
        setup = Setup(self.reduction)
        setup.record(setup.coordinates, [])
        return setup

    def draws(self, generator: np.random.Generator, count: int, chains: int) -> tuple[np.ndarray, LogJoint]:
        """Of some coordinates, and the log-integrand in those at the latest inputs."""
        explorer = Explorer(self.setup, self._inputs, generator, count)
        draws = explorer.run(explorer.scattered(chains))
        explorer.complain()

        def log_integrand(points: np.ndarray) -> np.ndarray:
            for variable, values in self._inputs.items():
                explorer.machine.write(self.setup.tape.address(variable), values)
            return explorer.log_density(points)

        return draws, log_integrand

    def estimate(self, generator: np.random.Generator, method: str, draws: int) -> Estimate:
        """The logarithm of the integral."""
        if not self.left:
            return Estimate(self.closed_form())
        if method != "monte carlo":
            is_first = self._peaks is None
            if grid := self.grid(self._find_first_peaks() if is_first and self._is_small else None):
                if is_first:
                    self._check_grid_range(grid)
                return Estimate(grid.value, grid.error, "quadrature")
        if method == "quadrature":
            raise ValueError(
                f"the integral over {_names(self.left)} does not split into small, smooth ones; use method='auto'"
            )
        try:
            return self._bridge(generator, draws)
        except UnreliableEvidenceError:
            return self._bridge(generator, _MORE_DRAWS * draws)

    def _bridge(self, generator: np.random.Generator, count: int) -> Estimate:
        explorer = Explorer(self.setup, self._inputs, generator, count)
        draws = explorer.everywhere()
        points = np.concatenate(draws[:, :: max(count // 50, 1)])
        require_representable(self.setup.chart, self.setup.order, explorer.inputs, points, explorer.log_density)
        return bridge_each_mode(draws, explorer.log_density, generator)

    def _check_grid_range(self, grid: Grid) -> None:
        """On quantiles of the grid's weights."""
        places = self._cells[0]
        levels = (np.arange(_RANGE_POINTS) + 0.5) / _RANGE_POINTS
        shares = np.cumsum(np.exp(grid.log_weights), axis=0)
        chosen = np.column_stack([own.searchsorted(levels * own[-1]) for own in shares.T])
        points = np.empty((_RANGE_POINTS, self.size))
        points[:, places] = grid.points[chosen, np.arange(len(places))]
        require_representable(
            self._chart, self.left, self._inputs, points, lambda rows: self.integrand(rows[:, places]).sum(axis=1)
        )


def require_representable(
    chart: Chart, parts: Sequence[Part], inputs: dict[Op, np.ndarray], points: np.ndarray, log_density: LogDensity
) -> None:
    """Refuse an integrand with mass where a positive or bounded node overflows or underflows, which would be lost.

    That shows as `points` from it that span many powers of ten, and have no density a little further out.
    """
    coordinates = [chart.coordinates[part] for part in parts]
    for part, z, end in zip(parts, coordinates, np.cumsum([z.size for z in coordinates]), strict=True):
        own, logs = points[:, end - z.size : end], chart.constraints[part]
        if part.recipe.support not in (Support.POSITIVE, Support.INTERVAL) or logs.size != z.size:
            continue
        function = Function(coordinates, [logs])
        function.set(inputs)
        if not (is_wide := np.ptp(function(points), axis=0) > _WIDE).any():
            continue
        further = points.copy()
        further[:, end - z.size : end] += 0.25 * is_wide * (own - np.median(own, axis=0))
        if np.mean(~np.isfinite(log_density(further))) > 0.01:
            raise ValueError(
                f"the integral has mass at values of {part.name} that are too extreme to compute with, because the "
                "data do not rule out its prior's tail; state a less vague prior, such as a HalfNormal for a scale"
            )


def _names(parts: Sequence[Part]) -> str:
    return listing(dict.fromkeys(part.name for part in parts))


def require_proper(parts: Sequence[Part], what: str) -> None:
    if improper := [part for part in parts if part.recipe.draw is None]:
        raise ImproperPriorError(
            f"{what} is not defined, because the prior of {_names(improper)} is improper; state a proper one"
        )


def conditional_parts(of: Known, given: Known) -> tuple[list[Part], list[Part]]:
    """The parts whose densities are integrated for the numerator and the denominator of p(of | given).

    If nothing between the two is also an ancestor of what is given, the levels above cancel and are left out.
    """
    between, above = ancestry(of, given.keys()), ancestry(given)
    return (between, []) if set(between).isdisjoint(above) else (ancestry([*of, *given]), above)


def log_conditional(
    what: str, of: Known, given: Known, generator: np.random.Generator, method: str, draws: int, collapse: bool
) -> Estimate:
    """log p(of | given), with every other node integrated out."""
    numerator, denominator = conditional_parts(of, given)
    # An improper prior's constant cancels, but only data can make the two integrals finite.
    informed = ancestry(part for part in given if part.is_data)
    require_proper([part for part in numerator if part not in informed], what)
    result = Integral(numerator, {**of, **given}, collapse).estimate(generator, method, draws)
    if not denominator:
        return result
    below = Integral(denominator, given, collapse).estimate(generator, method, draws)
    if not np.isfinite(below.value):
        raise ValueError(f"{what} is not defined: what it is conditional on has no finite, positive density")
    return result - below


class Integrator:
    """The options that every integral takes."""

    def __init__(self, rng: RngLike = None, method: str = "auto", draws: int = 1000, collapse: bool = True) -> None:
        self.generator, self.method = as_generator(rng), as_choice("method", method, METHODS)
        self.draws, self.collapse = as_integer("draws", draws, minimum=20), as_flag("collapse", collapse)

    def __call__(self, what: str, of: Known, given: Known) -> Estimate:
        return log_conditional(what, of, given, self.generator, self.method, self.draws, self.collapse)
