"""Many small independent integrals at once: their modes by Newton's method, and their values on nested grids."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from hbcore._optimise import central_differences, stencil

LogIntegrand = Callable[[np.ndarray], np.ndarray]  # from points shaped (point, cell, d) to values (point, cell)

MOST_DIMENSIONS = 3
_LENGTHS = np.array([1, 4, 0.5, 0.2, 0.05, 0.01, 1e-3, 1e-5])
_REACH = {1: 16, 2: 8, 3: 6}  # a grid extends for sinh(reach) standard deviations
_TOLERANCE = 1e-8  # of one cell's logarithm
_MOST_COORDINATES = 2e7
_SURVEY_STARTS = 24
_SURVEY_STEPS = 40
_NEGLIGIBLE = 20  # a peak's log-mass below the greatest
_SHARE_DF = 10
_LARGEST_VALUE = 1e8  # of a log-integrand whose second differences rounding does not swamp


class Peaks(NamedTuple):
    """For each cell: the mode, the value there, and a root of the inverse of the curvature."""

    mode: np.ndarray
    value: np.ndarray
    root: np.ndarray
    converged: bool

    def log_volume(self) -> np.ndarray:
        return np.linalg.slogdet(self.root)[1]

    def laplace(self) -> np.ndarray:
        return self.value + self.log_volume() + self.mode.shape[1] / 2 * np.log(2 * np.pi)


def _around(mode: np.ndarray, root: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    points = (offsets @ root.reshape(-1, mode.shape[1]).T).reshape(len(offsets), *mode.shape)
    return points + mode


def find_peaks(
    function: LogIntegrand,
    start: np.ndarray,
    root: np.ndarray | None = None,
    spacing: float = 0.01,
    steps: int = 200,
    lengths: np.ndarray = _LENGTHS,
) -> Peaks:
    """Each step differentiates along the axes that the last one whitened, so that units do not matter.

    `spacing` is that of the finite differences, in standard deviations. The tolerances widen with it. `lengths`
    are the multiples of each step that are tried. Values too large to be differenced are tempered.
    """
    n, d = start.shape
    mode, root = start, np.tile(np.eye(d), (n, 1, 1)) if root is None else root
    offsets = stencil(d, spacing)
    value, cells = function(mode[None])[0], np.arange(n)
    for _ in range(steps):
        temperature = np.where(np.isfinite(value), np.maximum(np.abs(value) / _LARGEST_VALUE, 1), 1)
        with np.errstate(invalid="ignore", over="ignore"):
            changes = (function(_around(mode, root, offsets)).T - value[:, None]) / temperature[:, None]
            slope, curvature = central_differences(changes, d, spacing)
        unusable = ~np.isfinite(curvature).all(axis=(1, 2))
        slope[unusable], curvature[unusable] = 0, 100 * np.eye(d)  # so that the next differences are finer
        sizes, vectors = np.linalg.eigh(curvature)
        whitening = vectors / np.sqrt(np.clip(np.abs(sizes), 0.1, 1e8))[:, None]
        root, step = root @ whitening, np.einsum("cij,ci->cj", whitening, slope)
        tried = mode + lengths[:, None, None] * np.einsum("cij,cj->ci", root, step)
        values = function(tried)
        best = values.argmax(axis=0)
        gain = np.where(values[best, cells] > value, values[best, cells], value)
        settled = (
            (gain <= value + temperature * spacing**4 / 10)
            & (np.abs(step).max(axis=1) < spacing)
            & (np.abs(sizes - 1).max(axis=1) < spacing)
        )
        mode, value = np.where((gain > value)[:, None], tried[best, cells], mode), gain
        if settled.all() or not np.abs(root).max() < 1e100:
            break
    return Peaks(mode, value, root / np.sqrt(temperature)[:, None, None], bool(settled.all()))


def survey(function: LogIntegrand, known: Peaks, most_points: float) -> list[Peaks]:
    """The known peaks, and those beyond a valley that scattered starts reach. A cell with fewer repeats its first."""
    (n, d), generator = known.mode.shape, np.random.default_rng(0)
    pairs = int(min(_SURVEY_STARTS, most_points / (10 * _SURVEY_STEPS), _MOST_COORDINATES / (100 * n * d))) // 2
    if not pairs:
        return [known]
    half = np.geomspace(3, 0.03, pairs)[:, None, None] * generator.standard_normal((pairs, n, d))
    starts = np.concatenate([half, -half])
    starts = np.where(np.isfinite(function(starts))[..., None], starts, known.mode)

    def as_cells(points: np.ndarray) -> np.ndarray:
        return function(points.reshape(-1, n, d)).reshape(len(points), -1)

    ends = find_peaks(as_cells, starts.reshape(-1, d), spacing=0.1, steps=_SURVEY_STEPS)
    modes, values, masses = ends.mode.reshape(-1, n, d), ends.value.reshape(-1, n), ends.laplace().reshape(-1, n)
    new, found = masses > np.maximum(masses.max(axis=0), known.laplace()) - _NEGLIGIBLE, [known]
    while len(found) <= len(modes):
        last = found[-1]
        between = [function(last.mode + share * (modes - last.mode)) for share in (0.2, 0.5, 0.8)]
        new &= np.min(between, axis=0) < np.minimum(values, last.value) - 1
        if not new.any():
            break
        best = np.where(new, masses, -np.inf).argmax(axis=0), np.arange(n)
        found.append(find_peaks(function, np.where(new[best][:, None], modes[best], known.mode)))
        new[best] = False
    return found


class Rule(NamedTuple):
    reach: int  # a grid extends for sinh(reach) standard deviations
    densities: tuple[int, ...]  # points to a unit of t, tried in turn
    tolerance: float


class Grid(NamedTuple):
    points: np.ndarray
    log_weights: np.ndarray  # with the integrand's value, shaped (point, cell)
    values: np.ndarray  # the log of each cell's integral
    errors: np.ndarray

    @property
    def value(self) -> float:
        return float(self.values.sum())

    @property
    def error(self) -> float:
        return float(self.errors.sum())


def integrate(function: LogIntegrand, peaks: list[Peaks], most_points: float) -> Grid | None:
    """Share the integrand among the peaks in proportion to a t density at each, and give every share its own grid."""
    if len(peaks) == 1:
        return trapezoid(function, peaks[0], most_points)
    whitenings = [np.linalg.inv(peak.root) for peak in peaks]

    def share(k: int, points: np.ndarray) -> np.ndarray:
        claims = [
            peak.value - _SHARE_DF / 2 * np.log1p(np.square(white).sum(axis=2) / _SHARE_DF)
            for peak, whitening in zip(peaks, whitenings, strict=True)
            for white in [np.einsum("cij,pcj->pci", whitening, points - peak.mode)]
        ]
        return function(points) + claims[k] - logsumexp(claims, axis=0)

    grids = []
    for k, peak in enumerate(peaks):
        if not (grid := trapezoid(partial(share, k), peak, most_points / len(peaks))):
            return None
        grids.append(grid)
    points, logs, masses, errors = zip(*grids, strict=True)
    total = logsumexp(masses, axis=0)
    parts = np.array(masses) - total
    weights = np.concatenate([own + part for own, part in zip(logs, parts, strict=True)])
    return Grid(np.concatenate(points), weights, total, (np.exp(parts) * errors).sum(axis=0))


def trapezoid(function: LogIntegrand, peaks: Peaks, most_points: float, rule: Rule | None = None) -> Grid | None:
    """The trapezoid rule in t, where x = mode + root sinh(t), halving the step until the result settles.

    The error is the change from the grid with every other point, plus the mass on the grid's edge. Convergence is
    geometric in the number of points, so it is cautious. None if even the coarsest grid has too many points.
    """
    (n, d), grid = peaks.mode.shape, None
    reach, densities, tolerance = rule or Rule(_REACH[d], (4, 8, 16, 32, 64), _TOLERANCE * 30 ** (d - 1))
    for density in densities:
        half = reach * density
        if (2 * half + 1) ** d > min(most_points, _MOST_COORDINATES / (n * d)):
            break
        index = np.indices([2 * half + 1] * d).reshape(d, -1).T - half
        points = _around(peaks.mode, peaks.root, np.sinh(index / density))
        logs = function(points) + np.log(np.cosh(index / density) / density).sum(axis=1)[:, None] + peaks.log_volume()
        fine, coarse = logsumexp(logs, axis=0), logsumexp(logs[(index % 2 == 0).all(axis=1)], axis=0) + d * np.log(2)
        edge = density * np.exp(logs[(np.abs(index) == half).any(axis=1)] - fine).sum(axis=0)
        errors = np.abs(fine - coarse) + edge + 1e-13 * np.abs(fine)
        grid = Grid(points, logs - fine, fine, errors)
        if not (errors >= tolerance).any():  # the error of a zero integral is NaN
            break
    return grid
