"""Profile-likelihood intervals: the least and the greatest value of a parameter on a contour of the likelihood."""

import numpy as np
from scipy import optimize, special

from hbcore._runtime import ConvergenceWarning, warn
from hbcore.mixed.fitting.estimate import Estimate
from hbcore.mixed.fitting.gaussian import GaussianEstimate
from hbcore.mixed.fitting.glmm import DiscreteEstimate
from hbcore.mixed.inference.parameters import Parameters

_STEP = 1e-3  # of finite differences, in about standard errors


class Surface:
    """The log-likelihood that the fit maximised, and the parameters, over unconstrained coordinates.

    Those are each term's Cholesky factor, and then log sigma; or the root of the dispersion, and beta. A Gaussian
    model's beta is profiled in closed form: a last coordinate t moves each coefficient by t of its standard errors.
    """

    def __init__(self, estimate: Estimate, parameters: Parameters) -> None:
        if estimate.given:
            raise ValueError("a profile needs estimated variances, and these were given")
        if type(estimate) not in (GaussianEstimate, DiscreteEstimate):
            raise ValueError('profiles cover direct fits of normal, binary and count models; use method="wald"')
        self._estimate, self._parameters, self.objective = estimate, parameters, estimate.objective()
        self.masks = [np.tri(k, dtype=bool) for k in estimate.form.widths]
        self.ends = np.cumsum([0, *(mask.sum() for mask in self.masks)], dtype=int)
        roots = [estimate.roots[group.index][term, term] for group in estimate.form.by_size for term in group.terms]
        lower = [np.linalg.qr(root.T)[1].T[mask] for root, mask in zip(roots, self.masks, strict=True)]
        rest = estimate.point[self.ends[-1] :].copy()
        rest[: len(estimate.extras)] = np.sqrt(list(estimate.extras.values()))
        if isinstance(estimate, GaussianEstimate):
            rest = np.zeros(1 + estimate.engine.has_sigma)
        self.best = np.concatenate([*lower, rest])

    def at(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        estimate, form, point = self._estimate, self._estimate.form, x.copy()
        for mask, start, stop in zip(self.masks, self.ends, self.ends[1:], strict=False):
            lower = np.zeros(mask.shape)
            lower[mask] = x[start:stop]
            point[start:stop] = (lower @ lower.T)[mask]
        rest = point[self.ends[-1] :]
        rest[: len(estimate.extras)] **= 2
        value = self.objective.settle(point[: len(estimate.point)])
        effects, fixed_root, roots = self.objective.state()
        if isinstance(estimate, GaussianEstimate):
            variance = estimate.variance * np.exp(2 * np.clip(rest[0], -50, 50) * estimate.engine.has_sigma)
            ratio = estimate.variance_at(self.objective) / variance
            freedom = form.n - form.p * estimate.restricted
            value -= (freedom * (ratio - 1 - np.log(ratio)) + rest[-1] ** 2) / 2
            beta = form.fixed.to_user @ (
                estimate.engine.response.origin + estimate.scale * effects[form.fixed_equations]
            )
            beta += rest[-1] * np.sqrt(variance * estimate.fixed_covariance(fixed_root).diagonal())
        else:
            variance, beta = 1.0, form.fixed.to_user @ rest[len(estimate.extras) :]
        user_roots = [group.to_user @ root for group, root in zip(form.by_size, roots, strict=True)]
        return value, self._parameters.join(
            beta,
            estimate.residuals_at(point, variance),
            dict(zip(estimate.extras, rest, strict=False)),
            [variance * root @ root.T for root in user_roots],
        )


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
    surface = Surface(estimate, parameters)

    def search() -> np.ndarray:
        contour, limits = Contour(surface, level), []
        for place in places:
            name = parameters.names[place]
            can_vanish = name.startswith("sd_")
            low, high = contour.extreme(place, -1, 1 + can_vanish), contour.extreme(place, 1, 1)
            limits.append([0.0 if name == "dispersion" and low < 1e-6 * high else low, high])
        return np.reshape(limits, (-1, 2))

    limits = estimate.run(surface.objective, search)
    for place in np.compress(np.isnan(limits).any(axis=1), places):
        warn(f'A profile limit of {parameters.names[place]} was not found; try method="wald".', ConvergenceWarning)
    return limits
