"""The joint likelihood of a GH autoregression, and its maximum."""

from collections.abc import Sequence
from functools import partial
from itertools import count, product
from typing import Any, NamedTuple

import numpy as np
from scipy import special
from scipy.interpolate import CubicSpline

from .._optimise import Step, bounded_step, central_differences, newton, stencil
from .autoregression_rounding import coarser_stretches, count_cells, log_chance, on_grid, stale, transitions
from .gh import GH
from .gh_problem import Family

_STEP, _TURN = 0.1, np.exp(-1j * np.pi / 8)  # the trapezoidal rule on this ray is good to about 1e-11
_KNOTS = 96
_MOST_LAM = 25  # beyond it K overflows, and the distribution is all but normal
_SPACING = 1e-3
_SHIFTS = (0, -0.4, 0.4, -0.8, 0.8)  # of the starts' atanh(rho), from the autocorrelation's
_HOPELESS = 20  # a start whose log-likelihood is so far below the best start's is not followed
_HAS_EDGE = np.array([True, False, True, True, False, False])  # rho, chi and psi, at their lower bounds
_FEWEST_VALUES = 5
_FEW_STEPS = 10  # a peak on fewer, and on less than a quarter of them all, is a spike


def _peak_width(marginal: GH, rho: float) -> float:
    """Of the innovation's density: that of a Cauchy distribution, unless it is nearly normal."""
    return float(np.fmin(np.sqrt(marginal.chi) * (1 - abs(rho)), np.sqrt(marginal.var() * (1 - rho**2))))


def innovation_logpdf(marginal: GH, rho: float, e: np.ndarray) -> np.ndarray:
    """The density of x[t] - rho x[t - 1], whose characteristic function is the marginal's at t over that at rho t.

    The inversion integral is taken along a ray in the complex plane, where it decays instead of oscillating. The ray
    starts from an exponential tilt, which keeps the digits of a far tail. Many points share a spline.
    """
    lam, chi, psi, mu, beta = marginal.parameters.values()
    x, kept = e - (1 - rho) * mu, max(abs(rho), 1e-8)
    delta, alpha, sd = np.sqrt(chi), np.sqrt(psi + beta**2), np.sqrt(marginal.var() * (1 - rho**2))
    peak, width = delta * (1 - kept), _peak_width(marginal, kept)
    # Where the density is nearly normal, the tilt and the ray must turn at the mean, or the integrand oscillates.
    # It still decays for x on the wrong side of zero, by up to 2.4 times the peak's width.
    reach = peak * min(np.nan_to_num(peak / sd) / 5, 2)
    middle = np.clip(np.nan_to_num((1 - rho) * (marginal.mean() - mu)), -reach, reach)

    def log_transform(t: np.ndarray) -> np.ndarray:
        z = delta * np.sqrt(psi + t * (t - 2j * beta) + 1e-18 / chi)
        return np.log(special.kve(lam, z)) - lam * np.log(z) - z

    def inverted(x: np.ndarray) -> np.ndarray:
        found, least = np.empty(len(x)), 1 / (np.abs(x).max() + np.nan_to_num(sd, posinf=0) + width)
        u = np.arange(-3.3, np.log(((50 + 3 * abs(lam)) / peak + 3 * alpha) / least), _STEP)
        along = least * np.exp(u - np.exp(-u))
        for side, own in ((1, x >= middle), (-1, x < middle)):
            tilt, turn = np.fmin(0.9 * (alpha - side * beta), 1.5 / sd), _TURN**side
            t = along * turn - 1j * side * tilt
            terms = np.exp(log_transform(t) - log_transform(kept * t) - 1j * turn * np.outer(x[own], along))
            terms *= turn * along * (1 + np.exp(-u)) * _STEP / np.pi
            density = np.maximum(terms.sum(axis=1).real, 1e-12 * np.abs(terms).sum(axis=1))
            found[own] = np.log(density) - side * tilt * x[own]
        return found

    if len(x) <= _KNOTS or not np.ptp(places := np.arcsinh(x / width)) > 0:
        return inverted(x)
    knots = np.linspace(places.min(), places.max(), _KNOTS)
    values = inverted(width * np.sinh(knots))
    if not np.isfinite(values).all():
        return np.full(len(x), -np.inf)
    piece = np.minimum((places - knots[0]) / (knots[1] - knots[0]), _KNOTS - 2).astype(int)  # faster than a search
    (a, b, c, d), u = CubicSpline(knots, values).c.take(piece, axis=1), places - knots.take(piece)
    return ((a * u + b) * u + c) * u + d


class Maximum(NamedTuple):
    marginal: GH
    rho: float
    se: dict[str, float]
    loglik: float
    n_obs: int
    n_parameters: int
    converged: bool


class _Search:
    """The data fix the innovations best, so the coordinates describe those, in units of their spread. They are
    atanh(rho), the centre, the log of the peak's width, log sqrt(psi), asinh(beta) and lam, less what the family holds.
    """

    def __init__(self, series: np.ndarray, gaps: np.ndarray, family: Family, rho: float) -> None:
        series, widths = on_grid(series)
        widths = np.maximum(widths, coarser_stretches(series))
        fresh = ~stale(series, widths)
        if fresh.sum() < _FEWEST_VALUES:
            raise ValueError(f"x has {fresh.sum()} values that are not repeats, but the fit needs {_FEWEST_VALUES}")
        series, widths, gaps = series[fresh], widths[fresh], np.diff(np.r_[0, gaps.cumsum()][fresh])
        self.family, self.centre = family, series.mean()
        steps = (series[1:] - rho * series[:-1])[gaps <= np.quantile(gaps, 0.25)]
        distances = np.sort(np.abs(steps - np.median(steps)))
        self.unit = distances.mean() + 1e-9 * series.std()
        self.series = (series - self.centre) / self.unit
        self.n_cells = count_cells(widths, distances)
        self.widths = np.maximum(widths, 0.01 * np.quantile(widths, 0.9)) / self.unit  # no interval may be empty
        # The distinct steps, as rows of the gap and the two values' places, and the row of each step in turn.
        intervals, places = np.unique(self.series + 1j * self.widths, return_inverse=True)
        rows, self.order = np.unique(np.c_[gaps, places[:-1], places[1:]], axis=0, return_inverse=True)
        self.pairs = {int(gap): rows[rows[:, 0] == gap, 1:].T for gap in np.unique(gaps)}
        self.values, self.counts = intervals.real, np.bincount(self.order)
        self.edges = self.values[:, None] + np.outer(intervals.imag, np.linspace(-0.5, 0.5, self.n_cells + 1))
        self.first_edges = self.edges[places[0]]
        # A narrower peak could sit on a few values, or on tied ones, and a density would gain without end.
        ties = 0 if self.n_cells else max(np.sum(np.diff(series) == 0), np.bincount(places).max() - 1)
        narrowest = np.log(max(0.5 * distances[min(ties + 2, len(steps) // 2)] / self.unit, 1e-3))
        self.lower = np.array([-7 * family.symmetric, -1e3, narrowest, -14, -4, -_MOST_LAM])
        self.upper = np.array([7, 1e3, 3, 3, 4, _MOST_LAM if family.has_psi else -0.25])
        self.free = np.array([True, True, True, family.has_psi, not family.symmetric, family.lam is None])
        self.bounds = self.lower[self.free], self.upper[self.free]

    def process(self, x: np.ndarray) -> tuple[GH, float]:
        whole = np.array([0, 0, 0, -np.inf, 0, self.family.lam or 0])
        whole[self.free] = x
        rho, (_, centre, width, gamma, beta, lam) = np.tanh(whole[0]), whole
        chi = (np.exp(width) / (1 - abs(rho))) ** 2
        return GH(lam, chi, np.exp(2 * gamma), centre / (1 - rho), np.sinh(beta)), float(rho)

    def _log_densities(self, marginal: GH, rho: float) -> np.ndarray:
        """Of the distinct steps. Across a gap of k periods the process has the coefficient rho^k."""
        return np.concatenate(
            [
                innovation_logpdf(marginal, rho**gap, self.values[after] - rho**gap * self.values[before])
                for gap, (before, after) in self.pairs.items()
            ]
        )

    def _transitions(self, marginal: GH, rho: float) -> np.ndarray:
        centred, edges, found = marginal.affine(1, -marginal.mu), self.edges - marginal.mu, []
        for gap, pair in self.pairs.items():
            kept = rho**gap
            logpdf = partial(innovation_logpdf, centred, kept)
            found.append(transitions(logpdf, _peak_width(marginal, kept), kept, *edges[pair]))
        return np.concatenate(found)

    def __call__(self, x: np.ndarray) -> float:
        """The log-likelihood. The probability of rounded values is divided by their widths, to be like a density."""
        marginal, rho = self.process(x)
        if self.n_cells:
            first = marginal.pdf((self.first_edges[1:] + self.first_edges[:-1]) / 2) / self.n_cells
            total = log_chance(first, self._transitions(marginal, rho), self.order) - np.log(self.widths[1:]).sum()
        else:
            total = marginal.logpdf(self.series[0]) + self.counts @ self._log_densities(marginal, rho)
        return float(total) if np.isfinite(total) else -np.inf

    def derivatives(self, x: np.ndarray, value: float) -> tuple[np.ndarray, np.ndarray]:
        changes = np.array([self(point) for point in x + stencil(len(x), _SPACING)]) - value
        return central_differences(changes, len(x), _SPACING)

    def climb(self, x: np.ndarray, last_below: float, known: Sequence[np.ndarray] = ()) -> np.ndarray:
        """To a local maximum. The last step is the first whose Newton decrement is below `last_below`.

        A climb that has come to the rho of a `known` maximum, and is still below it after a few steps, is given up.
        """
        tops, steps = [(top[0], self.merit(top)) for top in known], count()

        def propose(x: np.ndarray, here: tuple[float]) -> Step:
            if next(steps) > 2 and any(abs(x[0] - z) < 0.1 and here[0] < value for z, value in tops):
                return Step(x, 0)
            return bounded_step(x, *self.derivatives(x, here[0]), self.bounds)

        options: dict[str, Any] = {"last_below": last_below, "bounds": self.bounds, "most_steps": 20}
        return newton(lambda x: (self(x),), propose, x, tolerance=1e-11, **options)[0]

    def merit(self, x: np.ndarray) -> float:
        """The log-likelihood, less what it owes to a spike: the height of a few steps' densities above the rest."""
        if self.n_cells:
            return self(x)
        highest = np.sort(self._log_densities(*self.process(x))[self.order])[-min(_FEW_STEPS, len(self.series) // 4) :]
        excess = float(np.sum(highest - highest[0]))
        return self(x) - (excess if excess > 2 else 0)

    def starts(self, marginal: GH, rho: float) -> list[np.ndarray]:
        """The steps' centre and their edge can each be sharp at a rho of their own, which makes several maxima.

        So at several values of rho there is a start for a central peak, and one for an edge.
        """
        lam, chi, psi, mu, beta = marginal.affine(1 / self.unit, -self.centre / self.unit).parameters.values()
        own = [np.log(np.sqrt(chi) * (1 - abs(rho))), np.log(psi) / 2, np.arcsinh(beta)]
        groups = [[[np.arctanh(rho), (1 - rho) * mu, *own, lam]]]
        for z in np.unique(np.clip(np.arctanh(rho) + np.array(_SHIFTS), self.lower[0], self.upper[0])):
            steps, lost = self.series[1:] - np.tanh(z) * self.series[:-1], 1 - abs(np.tanh(z))
            central = product([z], [np.median(steps)], (0.3, 1, 3), (-2, -0.5, 2))
            groups.append([[z, m, np.log(w), np.log(w / lost / self.series.var()), 0, lam] for z, m, w, lam in central])
            if not self.family.symmetric:
                side = np.copysign(1, np.sum((steps - steps.mean()) ** 3))
                edge = side * np.quantile(side * steps, 0.02)
                # As for a gamma marginal of shape lam, whose rate is about psi / (2 beta).
                jump = max(side * (steps.mean() - edge), 1e-3) / lost
                shapes = product((1.5, 3), (0.1, 0.3), (-1, 0.5, 2))
                groups.append(
                    [
                        [z, edge, np.log(w), np.log(2 * np.sinh(b) * max(lam, 0.5) / jump) / 2, side * b, lam]
                        for b, w, lam in shapes
                    ]
                )
        best = []
        for group in groups:
            points = np.unique(np.clip(group, self.lower, self.upper)[:, self.free], axis=0)
            best.append(max(((self(point), point) for point in points), key=lambda pair: pair[0]))
        best.sort(key=lambda pair: -pair[0])
        return [point for value, point in best if value >= best[0][0] - _HOPELESS]

    def in_user_units(self, x: np.ndarray) -> tuple[GH, float]:
        marginal, rho = self.process(x)
        return marginal.affine(self.unit, self.centre), rho

    def reported(self, x: np.ndarray) -> np.ndarray:
        marginal, rho = self.in_user_units(x)
        return np.array([rho, *marginal.parameters.values()])


def maximise(series: np.ndarray, gaps: np.ndarray, family: Family, marginal: GH, rho: float) -> Maximum:
    """From consistent estimates."""
    if not family.has_chi:
        raise ValueError("variance-gamma innovations have an atom, and so no likelihood; use family='gh'")
    if abs(family.lam or 0) > _MOST_LAM:
        raise ValueError(f"lam must be from -{_MOST_LAM} to {_MOST_LAM}, beyond which the marginal is all but normal")
    search = _Search(series, gaps, family, rho)
    lower, upper = search.bounds
    with np.errstate(all="ignore"):
        ends: list[np.ndarray] = []
        for start in search.starts(marginal, rho):
            ends.append(search.climb(start, 0.1, ends))
        x = max(ends, key=search.merit)
        for _ in range(4):
            x = search.climb(x, 1e-4)
            value, inside = search(x), (lower < x) & (x < upper)
            gradient, curvature = search.derivatives(x, value)
            sizes, vectors = np.linalg.eigh(np.nan_to_num(curvature[inside][:, inside]))
            if converged := bool((gradient[inside] @ vectors) ** 2 @ (1 / (np.abs(sizes) + 0.1)) < 0.02):
                break
    # The other bounds only cut short a ridge towards light tails, and the errors must allow for the doubt along it.
    off_edge = (lower < x) | ~_HAS_EDGE[search.free]
    sizes, vectors = np.linalg.eigh(np.nan_to_num(curvature[off_edge][:, off_edge]))
    steps = 1e-5 * np.eye(len(x))[off_edge]
    slopes = np.array([search.reported(x + step) - search.reported(x - step) for step in steps]) / 2e-5
    errors = np.sqrt((slopes.T @ vectors) ** 2 @ (1 / np.abs(sizes)))
    estimated = np.zeros(6, bool)
    estimated[search.free] = off_edge
    se = np.where(estimated[[0, 5, 2, 3, 1, 4]], errors, np.nan).tolist()
    if x[0] == 0:  # on the edge of a skewed process, that of the autocorrelation of independent values
        se[0] = float(np.sum(gaps == 1) ** -0.5)
    n, named = len(search.series), dict(zip(["rho", *marginal.parameters], se, strict=True))
    return Maximum(*search.in_user_units(x), named, value - n * np.log(search.unit), n, len(x), converged)
