"""The uncertainty of estimated variances, from the observed information."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from hbcore._native.reml import Likelihood
from hbcore.mixed.estimate import Estimate, fixed_covariance

_STEP = 1e-4  # relative; central differences of the exact gradient then have about eight digits


@dataclass(frozen=True)
class Variances:
    """The residual variance, each group's covariance by its index, and the covariance of the estimate of beta."""

    residual: float
    groups: list[np.ndarray]
    beta: np.ndarray


class Information:
    """The delta method for any function of the variances. A variance on the boundary is held there.

    The coordinates move each term's root within its rank. Profiling makes sigma^2 a function of them, and the rest
    of its error is independent of theirs, with relative variance 2 / (degrees of freedom).
    """

    def __init__(self, estimate: Estimate) -> None:
        self._estimate = estimate
        terms = [(group.index, term) for group in estimate.form.by_size for term in group.terms]
        self._terms = terms
        self._moves = [
            (place, move)
            for place, ((index, term), rank) in enumerate(zip(terms, estimate.ranks, strict=True))
            for move in _moves(estimate.roots[index][term, term], rank)
        ]
        likelihood = estimate.likelihood()
        ends = estimate.run(
            likelihood,
            lambda: [[self._probe(likelihood, *move, sign) for sign in (1, -1)] for move in self._moves],
        )
        self._pairs = [(above[1], below[1]) for above, below in ends]
        count = len(ends)
        hessian = np.reshape([below[0] - above[0] for above, below in ends], (count, count)) / (2 * _STEP)
        self._root = _inverse_root((hessian + hessian.T) / 2)
        roots = [estimate.root(group) for group in estimate.form.by_size]
        self.estimates = Variances(estimate.sigma**2, [root @ root.T for root in roots], estimate.beta_covariance)

    def _probe(self, likelihood: Likelihood, place: int, move: np.ndarray, sign: int) -> tuple[np.ndarray, Variances]:
        """The gradient along every move, and the variances, one step away."""
        estimate, form = self._estimate, self._estimate.form
        roots = [root.copy() for root in estimate.roots]
        parts = [roots[index][term, term] for index, term in self._terms]
        parts[place] += sign * _STEP * move
        packed = [(part @ part.T)[np.tri(len(part), dtype=bool)] for part in parts]
        gradient = likelihood.evaluate(np.concatenate(packed))[1]
        by_root = []
        for part, own in zip(parts, np.split(gradient, np.cumsum([len(x) for x in packed])), strict=False):
            lower = np.zeros_like(part)
            lower[np.tri(len(part), dtype=bool)] = own
            by_root.append((lower + lower.T) @ part)
        variance = likelihood.variance * estimate.response.scale**2
        user_roots = [group.to_user @ root for group, root in zip(form.by_size, roots, strict=True)]
        return np.array([np.vdot(by_root[other], along) for other, along in self._moves]), Variances(
            variance * form.mean_weight,
            [variance * root @ root.T for root in user_roots],
            variance * fixed_covariance(form, likelihood.state()[1]),
        )

    def variance_of(self, function: Callable[[Variances], np.ndarray]) -> np.ndarray:
        """The sampling variance of each item of a vector. NaN if the information is singular."""
        at = self.estimates
        slopes = [(function(above) - function(below)) / (2 * _STEP) for above, below in self._pairs]
        total = np.square(self._root.T @ np.reshape(slopes, (len(slopes), len(function(at))))).sum(axis=0)
        if self._estimate.form.known_scale:
            return total
        above, below = (
            function(Variances(c * at.residual, [c * G for G in at.groups], c * at.beta))
            for c in (1 + _STEP, 1 - _STEP)
        )
        return total + ((above - below) / (2 * _STEP)) ** 2 * 2 / self._estimate.degrees_of_freedom


def _moves(root: np.ndarray, rank: int) -> list[np.ndarray]:
    """A basis of the changes to a root with orthogonal columns that change its product but not its rank."""
    axes, sizes, columns = np.linalg.svd(root)
    return [sizes[b] * np.outer(axes[:, a], columns[b]) for b in range(rank) for a in range(b, len(root))]


def _inverse_root(information: np.ndarray) -> np.ndarray:
    scales = np.sqrt(np.abs(information.diagonal())) + 1e-300
    values, vectors = np.linalg.eigh(information / scales / scales[:, None])
    if not (values > 1e-7).all():
        return np.full_like(information, np.nan)
    return vectors / np.sqrt(values) / scales[:, None]
