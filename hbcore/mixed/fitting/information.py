"""The uncertainty of estimated variances, from the observed information."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from hbcore._native.fitting.mixed_objective import MixedObjective
from hbcore.mixed.fitting.fixed_information import FixedInformation

if TYPE_CHECKING:
    from hbcore.mixed.fitting.estimate import Estimate

_STEP = 1e-4  # relative; central differences of the exact gradient then have about eight digits


@dataclass(frozen=True)
class Variances:
    residuals: np.ndarray  # (residual group, trait, trait); (1, 1, 1) for an ordinary model
    groups: list[np.ndarray]  # each group's covariance, by its index
    beta: np.ndarray  # the covariance of the estimate of beta
    phi: float | None  # of AR(1) errors
    extras: dict[str, float]  # the family's own parameters
    point: np.ndarray  # of the objective
    fixed_root: np.ndarray  # of the precision of the standard fixed effects, in its lower triangle


class Information:
    """The delta method for any function of the variances. A variance on the boundary is held there.

    The coordinates move each term's root within its rank. Profiling makes sigma^2 a function of them, and the rest
    of its error is independent of theirs, with relative variance 2 / (degrees of freedom).

    Where the likelihood is flat, as when only a sum of variances is identified, a generalised inverse serves for every
    function that is flat there too.
    """

    def __init__(self, estimate: "Estimate") -> None:
        self._estimate, self._others = estimate, estimate.other_steps()
        self._terms = [(group.index, term) for group in estimate.form.by_size for term in group.terms]
        self._other_roots = estimate.other_roots()
        parts = [estimate.roots[index][term, term] for index, term in self._terms]
        ranked = [*zip(parts, estimate.ranks, strict=True), *self._other_roots]
        self._whole, ranked = [rank == len(root) for root, rank in ranked], [] if estimate.given else ranked
        self._moves = [(place, move) for place, (root, rank) in enumerate(ranked) for move in _moves(root, rank)]
        objective = estimate.objective()
        hessian = estimate.run(objective, lambda: self._hessian(objective))
        self._root, self._flat = _inverse_root((hessian + hessian.T) / 2)
        self.estimates = self._variances(estimate.point, estimate.variance, estimate.roots, estimate.fixed_root)

    def _hessian(self, objective: MixedObjective) -> np.ndarray:
        """Of the variances' coordinates. A GLMM's beta is profiled out here, and `_fixed` keeps what undoes that."""
        count = len(self._moves) + len(self._others)
        ends = [[self._probe(objective, i, step) for step in (_STEP, -_STEP)] for i in range(count)]
        self._pairs = [(above[1], below[1]) for above, below in ends]
        width = count + self._estimate.form.p * self._estimate.has_fixed_in_point
        rows = np.reshape([below[0] - above[0] for above, below in ends], (count, width)) / (2 * _STEP)
        if width == count:
            return rows
        self._fixed = FixedInformation(self._estimate, objective, rows[:, count:].T)
        return rows[:, :count] - rows[:, count:] @ self._fixed.response

    def _variances(
        self, point: np.ndarray, variance: float, roots: list[np.ndarray], fixed_root: np.ndarray
    ) -> Variances:
        form = self._estimate.form
        user_roots = [group.to_user @ root for group, root in zip(form.by_size, roots, strict=True)]
        return Variances(
            self._estimate.residuals_at(point, variance),
            [variance * root @ root.T for root in user_roots],
            variance * self._estimate.fixed_covariance(fixed_root),
            self._estimate.phi_at(point),
            self._estimate.extras_at(point),
            point,
            fixed_root,
        )

    def _probe(self, objective: MixedObjective, coordinate: int, step: float) -> tuple[np.ndarray, Variances]:
        """The gradient by every coordinate, and the variances, one step away."""
        estimate = self._estimate
        point, roots = estimate.point.copy(), [root.copy() for root in estimate.roots]
        parts = [roots[index][term, term] for index, term in self._terms]
        parts += [root.copy() for root, _ in self._other_roots]
        # Off the boundary the gradient is zero, but for a rest that would bend a flat ridge. Holding the root drops it.
        held = [part.copy() if whole else part for part, whole in zip(parts, self._whole, strict=True)]
        if coordinate < len(self._moves):
            place, move = self._moves[coordinate]
            parts[place] += step * move
        else:
            place, size = list(self._others.items())[coordinate - len(self._moves)]
            point[place] += step * size
        masks = [np.tri(len(part), dtype=bool) for part in parts]
        ends = np.cumsum([mask.sum() for mask in masks], dtype=int)
        for part, mask, own in zip(parts, masks, np.split(point, ends), strict=False):
            own[:] = (part @ part.T)[mask]
        gradient, by_root = objective.evaluate(point)[1], []
        for part, mask, own in zip(held, masks, np.split(gradient, ends), strict=False):
            lower = np.zeros_like(part)
            lower[mask] = own
            by_root.append((lower + lower.T) @ part)
        slopes = [np.vdot(by_root[place], move) for place, move in self._moves]
        slopes += [gradient[place] * size for place, size in self._others.items()]
        if estimate.has_fixed_in_point:
            slopes += list(gradient[len(gradient) - estimate.form.p :])
        return np.array(slopes), self._variances(point, estimate.variance_at(objective), roots, objective.state()[1])

    def covariance_of_fixed(self) -> np.ndarray:
        """Of a GLMM's whitened beta: that at known variances, plus what their error adds."""
        half = self._fixed.response @ self._root
        return self._fixed.covariance + half @ half.T

    def variance_of(self, function: Callable[[Variances], np.ndarray]) -> np.ndarray:
        """The sampling variance of each item of a vector. NaN for one that is not identified."""
        return np.square(self.errors_of(function)).sum(axis=0)

    def errors_of(self, function: Callable[[Variances], np.ndarray]) -> np.ndarray:
        """A column for each item. Their cross-products are the covariances that come from the variances' errors."""
        estimate, at = self._estimate, self.estimates
        form, values = estimate.form, function(at)
        slopes, last = np.zeros((len(self._pairs), len(values))), np.zeros(len(values))
        for row, (above, below) in zip(slopes, self._pairs, strict=True):
            row[:] = (function(above) - function(below)) / (2 * _STEP)
        if estimate.profiled:
            high, low = (
                function(replace(at, residuals=c * at.residuals, groups=[c * G for G in at.groups], beta=c * at.beta))
                for c in (1 + _STEP, 1 - _STEP)
            )
            last = (high - low) / (2 * _STEP) * np.sqrt(2 / (form.n - form.p * (estimate.method == "reml")))
        return self._identified(np.vstack([self._root.T @ slopes, last]), slopes, values)

    def _identified(self, errors: np.ndarray, slopes: np.ndarray, values: np.ndarray | float) -> np.ndarray:
        """With NaN for each item that changes along a flat direction by more than differencing can explain."""
        noise = 1e-3 * np.linalg.norm(errors, axis=0) + 1e-7 * np.abs(values)
        errors[:, np.linalg.norm(self._flat.T @ slopes, axis=0) > noise] = np.nan
        return errors


def _moves(root: np.ndarray, rank: int) -> list[np.ndarray]:
    """A basis of the changes to a root with orthogonal columns that change its product but not its rank."""
    axes, sizes, columns = np.linalg.svd(root)
    return [sizes[b] * np.outer(axes[:, a], columns[b]) for b in range(rank) for a in range(b, len(root))]


def _inverse_root(information: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A root of a generalised inverse, and the directions in which the likelihood does not curve downwards."""
    if not np.isfinite(information).all():
        return np.full_like(information, np.nan), information[:, :0]
    scales = np.sqrt(np.abs(information.diagonal())) + 1e-100
    values, vectors = np.linalg.eigh(information / scales / scales[:, None])
    curved, vectors = values > 1e-7, vectors / scales[:, None]
    return vectors * curved / np.sqrt(np.where(curved, values, 1)), vectors[:, ~curved]
