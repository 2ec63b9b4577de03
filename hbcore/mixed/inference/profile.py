"""Profile-likelihood intervals: the least and the greatest value of a parameter on a contour of the likelihood."""

import numpy as np
from scipy import optimize, special

from hbcore._runtime import ConvergenceWarning, warn
from hbcore.mixed.fitting.estimate import Estimate
from hbcore.mixed.inference.parameters import Parameters
from hbcore.mixed.parameters.chart import Root
from hbcore.mixed.parameters.table import Matrix, triangle

_STEP = 1e-3  # of finite differences, in about standard errors


class Surface:
    """The log-likelihood that the fit maximised, and the parameters, over unconstrained coordinates.

    Those are a chart's, with the Cholesky factor of each free matrix. A Gaussian model's sigma and beta are profiled in
    closed form: one coordinate is the log of sigma, and a last one moves each coefficient by so many standard errors.
    """

    def __init__(self, estimate: Estimate) -> None:
        likelihood = estimate.likelihood
        if not (likelihood.is_plain or likelihood.has_fixed_in_point) or estimate.solver.name != "direct":
            raise ValueError('profiles cover direct fits of normal, binary and count models; use method="wald"')

        def free(matrix: Matrix) -> Root:
            lower, k = np.linalg.qr(estimate.roots[matrix.index][matrix.span, matrix.span].T)[1].T, len(matrix.columns)
            return Root(matrix.entries, lower, np.eye(k * k)[triangle(k).ravel()])

        self._estimate, self.objective = estimate, estimate.objective()
        self._chart = likelihood.chart(self.objective, free)
        closed = np.zeros(estimate.likelihood.is_plain + estimate.likelihood.profiled)
        self.best = np.concatenate([self._chart.unfolded(self._chart.locate(estimate.point)), closed])

    def at(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        estimate, form, chart = self._estimate, self._estimate.form, self._chart
        z = chart.folded(x[: chart.size])[0]
        point = chart.place(self.objective, z)
        value = self.objective.settle(point) if np.isfinite(point).all() else -np.inf
        effects, fixed_root, roots = self.objective.state()
        variance = estimate.likelihood.variance_at(self.objective)
        if estimate.likelihood.is_plain:
            if estimate.likelihood.profiled:
                best, variance = variance, estimate.variance * np.exp(2 * np.clip(x[-2], -50, 50))
                value -= (
                    (form.n - form.p * (estimate.method == "reml"))
                    * (best / variance - 1 - np.log(best / variance))
                    / 2
                )
            value -= x[-1] ** 2 / 2
            beta = form.fixed.to_user @ estimate.likelihood.standard_beta(effects)
            beta += x[-1] * np.sqrt(variance * estimate.fixed_covariance(fixed_root, self.objective, roots).diagonal())
        else:
            beta = form.fixed.to_user @ np.r_[effects[form.flat_equations], point[len(point) - form.n_dense :]]
        table = estimate.table
        covariances = [variance * root @ root.T for root in map(table.user_root, form.by_size, roots)]
        scalars = {name: point[place] for name, place in table.places.items()}
        return value, np.r_[beta, table.values(estimate.likelihood.residuals_at(point, variance), covariances, scalars)]


class Contour:
    """Where the log-likelihood is half a chi-squared quantile below its maximum."""

    def __init__(self, surface: Surface, level: float) -> None:
        self._surface, self._drop = surface, special.ndtri((1 + level) / 2) ** 2 / 2
        self._top = surface.at(surface.best)[0]
        self._axes = np.diag([self._reach(axis) for axis in np.eye(len(surface.best))])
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

    def extreme(self, place: int, sign: int, power: int) -> float:
        """The greatest value of sign x parameter^power. Squaring an sd makes it smooth at zero."""
        for attempt in range(3):  # from beside the maximum, where a variance of zero has no slope
            z = np.cos(np.arange(1, len(self._axes) + 1) * (attempt + 0.7) ** 2) * (attempt + 1) / len(self._axes)
            scale = sign / (np.linalg.norm(self._slopes(z)[1 + place]) + 1e-300)
            size = abs(self._at(z)[1 + place]) + 1 / abs(scale) if power > 1 else 1
            weight = scale / (power * size ** (power - 1))
            origin = self._at(z)[1 + place] ** power
            found = optimize.minimize(
                lambda z, w=weight, o=origin: -w * (self._at(z)[1 + place] ** power - o),
                z,
                jac=lambda z, w=weight: -w * power * self._at(z)[1 + place] ** (power - 1) * self._slopes(z)[1 + place],
                constraints={"type": "ineq", "fun": lambda z: self._at(z)[0], "jac": lambda z: self._slopes(z)[0]},
                method="SLSQP",
                options={"ftol": 1e-8, "maxiter": 200},
            )
            height, value = self._at(found.x)[[0, 1 + place]]
            if found.success and height > -1e-4:
                return 0.0 if power > 1 and height > 1e-2 else float(value)
        return np.nan


def profile_limits(estimate: Estimate, parameters: Parameters, places: list[int], level: float) -> np.ndarray:
    surface = Surface(estimate)

    def search() -> np.ndarray:
        contour, limits = Contour(surface, level), []
        for place in places:
            if parameters.is_held[place]:
                limits.append([np.nan, np.nan])
                continue
            name = parameters.names[place]
            can_vanish = name.startswith("sd_")
            low, high = contour.extreme(place, -1, 1 + can_vanish), contour.extreme(place, 1, 1)
            limits.append([0.0 if name == "dispersion" and low < 1e-6 * high else low, high])
        return np.reshape(limits, (-1, 2))

    limits = estimate.run(surface.objective, search)
    for place in np.compress(np.isnan(limits).any(axis=1) & ~parameters.is_held[places], places):
        warn(f'A profile limit of {parameters.names[place]} was not found; try method="wald".', ConvergenceWarning)
    return limits
