"""Profile-likelihood intervals: the least and the greatest value of a parameter on a contour of the likelihood."""

import math
from functools import cache, cached_property, lru_cache, partial
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize, special

from hbcore._runtime import ConvergenceWarning, warn
from hbcore.mixed.engines.glmm import from_point
from hbcore.mixed.fields.hyperparameter import Hyperparameter
from hbcore.mixed.fitting.estimate import Estimate
from hbcore.mixed.inference.parameters import Parameters
from hbcore.mixed.parameters.chart import Root
from hbcore.mixed.parameters.table import Matrix, hyperparameters_of, triangle

_STEP = 1e-3  # of finite differences, in about standard errors
_SETTLED = 1e-3  # a last step to a limit, whose error is then of the order of the square
_FIRST_STEP = 0.4  # of a profile by refits, in a logarithm
_WIDEST_ANGLE = 0.3  # of a step in a coordinate that a sine folds between two bounds
_BELOW = 1e-4  # the contour, in log-likelihood, where a search may still end
_RESTARTS = 5
_WALLS = (3, 6, 12, 25)  # on the scale of a link, and in standard errors; the last stands for infinity


class _Settled(NamedTuple):
    """All that needs a factorisation, which the coordinates of closed form do not."""

    point: np.ndarray
    value: float
    variance: float
    roots: list[np.ndarray]
    beta: np.ndarray
    errors: np.ndarray | float  # of beta, at a variance of one


class Surface:
    """The log-likelihood that the fit maximised, and the parameters, over unconstrained coordinates.

    Those are a chart's, with the Cholesky factor of each free matrix. A Gaussian model's sigma and beta are profiled in
    closed form: one coordinate is the log of sigma, and a last one moves each coefficient by so many standard errors.
    Among the parameters, a dispersion is given as log(1 + dispersion).
    """

    def __init__(self, estimate: Estimate) -> None:
        likelihood = estimate.likelihood
        self._is_normal = likelihood.is_plain or bool(estimate.form.records and not estimate.engine.tails)
        if not (self._is_normal or likelihood.has_fixed_in_point) or estimate.solver.name != "direct":
            raise ValueError('profiles cover direct fits of normal models and GLMMs; use method="wald"')

        def free(matrix: Matrix) -> Root:
            root = estimate.roots[matrix.index] if matrix.group else likelihood.other_roots()[matrix.index][0]
            lower, k = np.linalg.qr(root[matrix.span, matrix.span].T)[1].T, len(matrix.columns)
            return Root(matrix.entries, lower, np.eye(k * k)[triangle(k).ravel()])

        self._estimate, self._parameters, self.objective = estimate, Parameters(estimate), likelihood.surface()
        self._chart = likelihood.chart(self.objective, free)
        closed = np.zeros(self._is_normal + estimate.likelihood.profiled)
        self.best = np.concatenate([self._chart.unfolded(self._chart.locate(estimate.point)), closed])
        # A truncated count's mean can fall for ever as its dispersion rises. That ridge is straight in the logarithm.
        rest, place = self._chart.rest, estimate.table.places.get("dispersion", -1)
        self._stretched = self._chart.spans[rest].start + np.flatnonzero(rest.entries == place)
        self.best[self._stretched] = np.arcsinh(self.best[self._stretched])
        self.widest = np.r_[np.where(self._chart.upper < np.inf, _WIDEST_ANGLE, np.inf), closed + np.inf]
        self._ridges = [
            (matrix.entries, estimate.table.hyperplaces[name], each.ridge)
            for matrix in estimate.table.fields
            for name, each in hyperparameters_of(estimate.form, matrix.group).items()
            if each.ridge and not matrix.held
        ]
        self._settled = lru_cache(1)(self._settle)

    def _settle(self, coordinates: bytes) -> _Settled:
        estimate, form, chart = self._estimate, self._estimate.form, self._chart
        z = np.frombuffer(coordinates).copy()
        z[self._stretched] = np.sinh(z[self._stretched].clip(-100, 100))
        z = chart.folded(z)[0]
        point = chart.place(self.objective, z)
        for entries, place, growth in self._ridges:  # which are then straight, as in a search
            point[entries] *= np.exp(growth(point[place])[0] - growth(estimate.point[place])[0])
        value = self.objective.settle(point) if np.isfinite(point).all() else -np.inf
        effects, fixed_root, roots = self.objective.state()
        if self._is_normal:
            beta = form.fixed.to_user @ estimate.likelihood.standard_beta(effects)
            errors = np.sqrt(estimate.fixed_covariance(fixed_root, self.objective, roots).diagonal())
        else:
            beta = form.fixed.to_user @ np.r_[effects[form.flat_equations], point[len(point) - form.n_dense :]]
            errors = 0.0
        return _Settled(point, value, estimate.likelihood.variance_at(self.objective), roots, beta, errors)

    def at(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        estimate, form = self._estimate, self._estimate.form
        point, value, variance, roots, beta, errors = self._settled(x[: self._chart.size].tobytes())
        if self._is_normal:
            if estimate.likelihood.profiled:
                best, variance = variance, estimate.variance * np.exp(2 * np.clip(x[-2], -50, 50))
                value -= (
                    (form.n - form.p * (estimate.method == "reml"))
                    * (best / variance - 1 - np.log(best / variance))
                    / 2
                )
            value -= x[-1] ** 2 / 2
            beta = beta + x[-1] * np.sqrt(variance) * errors
        table = estimate.table
        covariances = [variance * root @ root.T for root in map(table.user_root, form.by_size, roots)]
        scalars = {name: point[place] for name, place in table.places.items()} | table.hyperparameters_at(point)
        if "phi" in scalars:
            scalars["phi"] = estimate.likelihood.phi_at(point)
        if "dispersion" in scalars:
            scalars["dispersion"] = np.log1p(scalars["dispersion"])
        rows = table.values(estimate.likelihood.residuals_at(point, variance), covariances, scalars)
        return value, self._parameters.joined(beta, rows, scalars)


class Contour:
    """Where the log-likelihood is `drop` below its maximum."""

    def __init__(self, surface: Surface, drop: float) -> None:
        self._surface, self._drop = surface, drop
        self._top = surface.at(surface.best)[0]
        self._axes = np.diag(np.minimum([self._reach(axis) for axis in np.eye(len(surface.best))], surface.widest))
        self._latest: tuple[bytes, np.ndarray] = (b"", np.empty(0))

    def _reach(self, axis: np.ndarray) -> float:
        """A distance along an axis that costs about half a unit of log-likelihood."""
        distance = 0.05
        for _ in range(8):
            sides = [self._surface.at(self._surface.best + sign * distance * axis)[0] for sign in (1, -1)]
            drop = self._top - sum(sides) / 2
            if 0.2 < drop < 1:
                break
            distance *= np.clip(np.sqrt(0.5 / drop), 0.1, 4) if drop > 0 else 4
        return distance

    def _at(self, z: np.ndarray) -> np.ndarray:
        """The height above the contour, and then the parameters."""
        value, parameters = self._surface.at(self._surface.best + self._axes @ z)
        return np.nan_to_num(np.r_[max(value - self._top + self._drop, -1e6), parameters])

    def _slopes(self, z: np.ndarray) -> np.ndarray:
        if self._latest[0] != z.tobytes():
            columns = [self._at(z + step) - self._at(z - step) for step in _STEP * np.eye(len(z))]
            self._latest = z.tobytes(), np.transpose(columns) / (2 * _STEP)
        return self._latest[1]

    @cached_property
    def _quadratic(self) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
        """At the maximum: minus the Hessian of the height, if that is well conditioned, and `_at` with its slopes."""
        steps = 10 * _STEP * np.eye(len(self._axes))
        centre, (above, below) = self._at(0 * steps[0]), (np.array(list(map(self._at, s * steps))) for s in (1, -1))
        curvature = np.diag(2 * centre[0] - above[:, 0] - below[:, 0])
        for i, j in combinations(range(len(steps)), 2):
            curvature[i, j] = curvature[j, i] = above[i, 0] + above[j, 0] - centre[0] - self._at(steps[i] + steps[j])[0]
        curvature /= (10 * _STEP) ** 2
        return (
            (curvature, centre, (above - below).T / (20 * _STEP)) if np.linalg.eigvalsh(curvature)[0] > 1e-3 else None
        )

    def _by_chords(self, place: int, sign: int) -> float | None:
        """`extreme` by Newton's method with the curvature at the maximum. None unless that describes the limit too."""
        if self._quadratic is None:
            return None
        curvature, found, slopes = self._quadratic
        z, longest, own = np.zeros(len(curvature)), np.inf, [0, 1 + place]
        found, slopes, moves = found[own], slopes[own], _STEP * np.eye(len(z))

        def changes(moves: np.ndarray) -> np.ndarray:
            """The coordinates of closed form come last, and are moved first."""
            return np.transpose([self._at(z + move)[own] - found for move in moves[::-1]][::-1])

        while True:
            uphill, outwards = np.linalg.solve(curvature, slopes.T).T
            squared_radius, variance = 2 * found[0] + slopes[0] @ uphill, slopes[1] @ outwards
            if not (squared_radius > 0 and variance > 0):
                return None
            multiplier = sign * np.sqrt(squared_radius / variance)
            step = uphill + multiplier * outwards
            if not (length := np.sqrt(step @ curvature @ step)) < longest:
                return None
            if length < _SETTLED:
                break
            z, longest = z + step, length / 2
            found = self._at(z)[own]
            slopes = changes(moves) / _STEP
            slopes[0] += _STEP * curvature.diagonal() / 2
        # A variance of zero has no slope, so this may be a saddle point.
        bends = (changes(-moves) / _STEP + slopes) / _STEP
        bends[0] -= curvature.diagonal() / 2  # which the slopes have gained
        is_maximum = (-bends[0] - multiplier * bends[1] > curvature.diagonal() / 2).all()
        return float(found[1] + slopes[1] @ step) if is_maximum else None

    def extreme(self, place: int, sign: int, power: int, unit: float | None = None) -> float:
        """The greatest value of sign x parameter^power. Squaring an sd makes it smooth at zero.

        With the `unit` of a parameter whose profile may be flat, the search goes from wall to wall. A long step would
        otherwise strand it where there is no slope.
        """
        if (limit := self._by_chords(place, sign)) is not None and (power == 1 or limit > 0):
            return limit
        centre = np.zeros(len(self._axes))
        walls = [np.inf]
        if unit:
            unit = max(unit, float(np.linalg.norm(self._slopes(centre)[1 + place])))
            walls = [max(sign * self._at(centre)[1 + place], 0) + unit * far for far in _WALLS]
        for attempt in range(3):  # from beside the maximum, where a variance of zero has no slope
            z = np.cos(np.arange(1, len(self._axes) + 1) * (attempt + 0.7) ** 2) * (attempt + 1) / len(self._axes)
            for wall in walls:
                found = self._push(z, place, sign, power, wall)
                z, (height, value) = found.x, self._at(found.x)[[0, 1 + place]]
                if not (unit and height > -_BELOW and wall - sign * value < 1e-3 * unit):
                    break
            else:
                return sign * np.inf
            if found.success and height > -_BELOW:
                return 0.0 if power > 1 and height > 1e-2 else float(value)
        return np.nan

    def _push(self, z: np.ndarray, place: int, sign: int, power: int, wall: float) -> optimize.OptimizeResult:
        """From z, as far as the contour or the wall."""

        def value(z: np.ndarray) -> float:
            return self._at(z)[1 + place]

        def slopes(z: np.ndarray) -> np.ndarray:
            return self._slopes(z)[1 + place]

        scale = sign / (np.linalg.norm(slopes(z)) + 1e-300)
        size = abs(value(z)) + 1 / abs(scale) if power > 1 else 1
        weight, origin = scale / (power * size ** (power - 1)), value(z) ** power
        limits = [{"type": "ineq", "fun": lambda z: self._at(z)[0], "jac": lambda z: self._slopes(z)[0]}]
        if wall < np.inf:
            limits += [
                {"type": "ineq", "fun": lambda z: scale * (sign * wall - value(z)), "jac": lambda z: -scale * slopes(z)}
            ]
        search = partial(
            optimize.minimize,
            lambda z: -weight * (value(z) ** power - origin),
            jac=lambda z: -weight * power * value(z) ** (power - 1) * slopes(z),
            constraints=limits,
            method="SLSQP",
            options={"ftol": 1e-8, "maxiter": 200},
        )
        found = search(z)
        # SLSQP also reports success when a poor estimate of the curvature makes its steps tiny. A restart forgets that.
        for _ in range(_RESTARTS):
            again = search(found.x) if found.success else found
            if not (again.fun < found.fun - _SETTLED**2 and self._at(again.x)[0] > -_BELOW):
                break
            found = again
        return found


def _unit(estimate: Estimate, place: int, name: str) -> float | None:
    """The most that a GLMM's coefficient changes when its linear predictor moves by one, in root mean square."""
    if name == "dispersion" and estimate.engine.family.density.is_truncated:
        return 1.0
    if place >= estimate.form.p or not estimate.engine.family.is_generalised:
        return None
    return float((estimate.form.fixed.to_user[[place]] ** 2).sum() ** 0.5)


class Refitted:
    """The profiles of a field's sd and hyperparameters, and of a phi that may reach one, by fits with each one held.

    The contour is too irregular for them: it may take in every range at an sd of zero, or run to an infinite one.
    """

    def __init__(self, estimate: Estimate, drop: float) -> None:
        self._estimate, self._drop, table = estimate, drop, estimate.table
        self._sds = {
            row.name: row.matrix
            for row in table.rows
            if row.is_sd and row.matrix in table.fields and hyperparameters_of(estimate.form, row.matrix.group)
        }
        self._hyperparameters = {
            name: each
            for matrix in table.fields
            for name, each in hyperparameters_of(estimate.form, matrix.group).items()
        }
        self._values = dict(estimate.hyperparameters)
        for phi in table.with_ridges:
            low, high = (estimate.likelihood.phi_at(np.r_[estimate.point[:-1], x]) or 0.0 for x in phi.limits or ())
            self._hyperparameters["phi"] = Hyperparameter("phi", (-1 if low else 0, 1), (low, high), (), float, "")
            self._values["phi"] = estimate.phi or 0.0
        self.names = self._sds.keys() | self._hyperparameters.keys()
        self._excess = cache(self._excess_at)

    def _held(self, name: str, value: float) -> tuple[Estimate, float]:
        """The fit, and how far its log-likelihood is above the contour."""
        estimate, likelihood = self._estimate, self._estimate.likelihood
        table = estimate.engine.parameters({**(estimate.table.stated or {}), name: value})
        held = Estimate(type(likelihood)(estimate.engine, likelihood.options | {"method": estimate.method}, table))
        return held, held.loglik - estimate.loglik + self._drop

    def _excess_at(self, name: str, value: float) -> float:
        """Positive outside the interval, and about linear in the distance from the estimate."""
        return math.sqrt(max(1 - self._held(name, value)[1] / self._drop, 0)) - 1

    @cached_property
    def endless(self) -> list[str]:
        """The hyperparameters whose intervals reach the end at which the level of their field is unknown."""
        names = self._estimate.may_be_endless
        return [name for name in names if self._excess(name, self._hyperparameters[name].limits[1]) < 0]

    @cached_property
    def may_be_random_walk(self) -> bool:
        return "phi" in self.names and self._excess("phi", self._hyperparameters["phi"].limits[1]) < 0

    def limits(self, name: str, value: float) -> list[float]:
        if each := self._hyperparameters.get(name):
            ends = zip(each.limits, each.domain, strict=True)
            return [self._crossing(name, value, end, *_scale(each), beyond) for end, beyond in ends]
        estimate, matrix = self._estimate, self._sds[name]
        unit = estimate.variance**0.5 * np.abs(matrix.to_user).max() / estimate.form.n**0.5  # too small to be seen
        scale = (lambda sd: np.arcsinh(sd / unit)), (lambda x: unit * np.sinh(x))
        low = self._crossing(name, value, 0, *scale, 0)
        if any(estimate.may_be_endless[x] is matrix and self._hyperparameters[x].ridge for x in self.endless):
            return [low, np.inf]
        return [low, self._crossing(name, value, 1e4 * (value + unit), *scale, np.inf)]

    def furthest(self, place: int, sign: int, power: int = 1) -> float:
        """A limit of any other parameter, as the furthest on the contours at each value of one hyperparameter."""
        if not (free := [name for name in self._hyperparameters if name not in self._estimate.table.held]):
            return np.nan
        name = next(iter(self._estimate.may_be_endless), free[0])
        forth, back = _scale(self._hyperparameters[name])

        def loss(x: float) -> float:
            held, height = self._held(name, float(back(x)))
            return -sign * Contour(Surface(held), max(height, 1e-3)).extreme(place, sign, power)

        limits = np.clip(self.limits(name, self._values[name]), *self._hyperparameters[name].limits)
        return -sign * optimize.minimize_scalar(loss, bounds=forth(limits), options={"xatol": 0.02}).fun

    def _crossing(self, name: str, start: float, end: float, forth: Any, back: Any, beyond: float) -> float:
        """The first on the way to `end`, by ever longer steps on the scale `forth`. `beyond` stands for none."""
        inner, last, step = forth(start), forth(end), _FIRST_STEP

        def excess(x: float) -> float:
            return -1.0 if x == forth(start) else self._excess(name, float(back(x)))

        while inner != last:
            outer = np.clip(last, inner - step, inner + step)
            if excess(outer) > 0:
                return float(
                    back(optimize.brentq(excess, inner, outer, xtol=1e-4 * min(step, 1 / (1 + excess(outer)))))
                )
            inner, step = outer, 2 * step
        return beyond


def _scale(hyperparameter: Hyperparameter) -> tuple[Any, Any]:
    return (np.log, np.exp) if hyperparameter.is_log else (np.arctanh, np.tanh)


def profile_limits(estimate: Estimate, parameters: Parameters, places: list[int], level: float) -> np.ndarray:
    surface, drop = Surface(estimate), special.ndtri((1 + level) / 2) ** 2 / 2

    def search() -> np.ndarray:
        contour, limits = Contour(surface, drop), []
        refitted, values = Refitted(estimate, drop), parameters.of(estimate)
        for place in places:
            if parameters.is_held[place]:
                limits.append([np.nan, np.nan])
                continue
            name = parameters.names[place]
            if name in refitted.names:
                limits.append(refitted.limits(name, values[place]))
                continue
            if place < estimate.form.p and any(abs(level[place]) > 1e-6 for level in estimate.levels.values()):
                limits.append([s * np.inf if refitted.endless else refitted.furthest(place, s) for s in (-1, 1)])
                continue
            if refitted.may_be_random_walk:
                is_endless = name.startswith("sigma")
                limits.append([refitted.furthest(place, -1), np.inf if is_endless else refitted.furthest(place, 1)])
                continue
            can_vanish = name.startswith("sd_")
            unit = _unit(estimate, place, name)
            low, high = contour.extreme(place, -1, 1 + can_vanish, unit), contour.extreme(place, 1, 1, unit)
            low = refitted.furthest(place, -1, 1 + can_vanish) if np.isnan(low) else low
            high = refitted.furthest(place, 1) if np.isnan(high) else high
            for shape in [shape for shape in estimate.engine.family.shapes if shape.name == name]:
                low, high = from_point(shape, high), shape.most if low < 1e-6 * high else from_point(shape, low)
            if name == "dispersion":
                low, high = np.expm1([0.0 if low < 1e-6 * min(high, 1) else low, high])
            limits.append([low, high])
        return np.reshape(limits, (-1, 2))

    limits = estimate.run(surface.objective, search)
    for place in np.compress(np.isnan(limits).any(axis=1) & ~parameters.is_held[places], places):
        warn(f'A profile limit of {parameters.names[place]} was not found; try method="wald".', ConvergenceWarning)
    return limits
