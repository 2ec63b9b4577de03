"""Sandwich standard errors for a fit with heavy tails.

The errors are those of a Gaussian fit to pseudo-observations (Huber, 1981), in which each residual, and each effect
that has a mixture, is replaced by its score over the score's mean slope. That fit solves the same linearised
equations, so it gives their sandwich variance. The weighted fit of the last step would take the weights as known.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np

from hbcore._native.families.mixture import Mixing
from hbcore._native.fitting.tail_likelihood import GivenCavities
from hbcore.mixed.fitting.em import FittedTail
from hbcore.mixed.fitting.estimate import Estimate
from hbcore.mixed.fitting.information import Variances
from hbcore.mixed.form.standard import StandardForm

_LEVELS_A_PARAMETER = 5  # at which the slope of the scores is trusted by half
_LEAST_RATIO = 0.6  # of a normal distribution's slope to that one; a gross outlier would bring it to zero
_STEP = 1e-4  # of finite differences, in standard errors


def mean_slope(form: StandardForm, fitted: FittedTail, is_restricted: bool) -> float:
    """With Huber's correction, because the fit bends towards the items where the slope is steep."""
    tail, slopes = fitted.tail, score_slopes(fitted)
    if group := tail.group:  # the fixed effects count as far as they vary between levels
        sizes = form.gram.part(group.index, group.index)[:, 0, 0]
        between = np.square(form.gram.part(group.index, form.gram.n_factors)[:, 0]).sum(axis=1)
        for f in range(form.gram.n_random, form.gram.n_factors):
            levels = np.arange(len(sizes)).repeat(np.diff(form.gram.patterns[group.index, f][0]))
            between += np.bincount(levels, form.gram.part(group.index, f)[:, 0, 0] ** 2, len(sizes))
        n_fitted = (between[sizes > 0] / sizes[sizes > 0]).sum() / form.n
    else:
        n_fitted = fitted.across @ (fitted.inverses if fitted.cavities is None else np.maximum(slopes, 0))
        n_fitted += 0 if is_restricted else form.p
    share = min((n_fitted + 1 + len(tail.names)) / tail.n, 1)
    slope = slopes.mean() ** 3 / (slopes.mean() ** 2 + share * slopes.var())
    if not group and fitted.cavities is None and tail.kind == Mixing.GH:
        # At a pole the slopes can cancel. The errors are then at most twice those of least squares.
        slope = max(slope, float(np.linalg.norm(scores_of(fitted)) / np.linalg.norm(fitted.along)) / 2)
    if group and fitted.cavities is not None:
        # With few levels, much of what the tails seem to gain over a normal distribution is overfitting.
        trust = tail.n / (tail.n + _LEVELS_A_PARAMETER * (n_fitted + 1 + len(tail.names)))
        slope = trust * slope + (1 - trust) * np.clip(_normal_slope(fitted), _LEAST_RATIO * slope, slope / _LEAST_RATIO)
    return float(min(slope, 2) if tail.kind == Mixing.LAPLACE else slope)  # its information, at most


class LinearisedInformation:
    """That of the Gaussian fit to the pseudo-observations, with the errors of the distributions' parameters and scales.

    `covariances` computes those of the coordinates with themselves, and then with the log scales.
    """

    def __init__(
        self, estimate: Estimate, fits: list[FittedTail], slopes: list[float], covariances: Callable[[], np.ndarray]
    ) -> None:
        assert estimate.linearised
        self._fits, self._slopes, self._covariances = fits, slopes, covariances
        self._has_sigma, self._information = estimate.engine.has_sigma, estimate.linearised.information
        groups = [root @ root.T for root in map(estimate.root, estimate.form.by_size)]
        self.estimates = replace(
            self._information.estimates,
            residuals=estimate.residuals,
            groups=groups,
            extras=estimate.extras,
            hyperparameters=estimate.hyperparameters,
        )

    def _rescaled(self, at: Variances) -> Variances:
        """The estimates, changed in the proportions in which `at` differs from the Gaussian fit."""
        own, centre, groups = self.estimates, self._information.estimates, []
        for G, moved, middle in zip(own.groups, at.groups, centre.groups, strict=True):
            ratios = np.sqrt(G.diagonal() / np.where(middle.diagonal() > 0, middle.diagonal(), np.inf))
            groups.append(G + (moved - middle) * np.outer(ratios, ratios))
        shifted = {
            name: x + at.hyperparameters[name] - centre.hyperparameters[name] for name, x in own.hyperparameters.items()
        }
        residuals = own.residuals * at.residuals / centre.residuals
        return replace(own, beta=at.beta, residuals=residuals, groups=groups, hyperparameters=shifted)

    def _moved(self, change: np.ndarray) -> Variances:
        """By a change to the tails' coordinates and log scales."""
        at, fits = self.estimates, self._fits
        *parts, scales = np.split(change, np.cumsum([len(fitted.tail.names) for fitted in fits]))
        residuals, groups, extras = at.residuals, list(at.groups), dict[str, float]()
        for fitted, part, scale in zip(fits, parts, scales, strict=True):
            extras.update(zip(fitted.tail.names, fitted.tail.mixture().move_to(fitted.coordinates + part), strict=True))
            if fitted.tail.group:
                groups[fitted.tail.group.index] = at.groups[fitted.tail.group.index] * math.exp(2 * scale)
            else:
                residuals = residuals * math.exp(2 * scale * self._has_sigma)
        return replace(at, residuals=residuals, groups=groups, extras=extras)

    @cached_property
    def _pairs(self) -> list[tuple[Variances, Variances]]:
        """A short step to each side, for each of the independent parts of the distributions' errors."""
        covariances = self._covariances()
        square = covariances[:, : len(covariances)]
        sizes, axes = np.linalg.eigh((square + square.T) / 2)
        axes = axes[:, sizes > 1e-6] / np.sqrt(sizes[sizes > 1e-6])
        excess = np.diag([math.sqrt(_scale_excess(*each)) for each in zip(self._fits, self._slopes, strict=True)])
        changes = [*(axes.T @ covariances), *np.pad(excess, [(0, 0), (len(square), 0)])]
        return [(self._moved(_STEP * change), self._moved(-_STEP * change)) for change in changes]

    def variance_of(self, function: Callable[[Variances], np.ndarray]) -> np.ndarray:
        total = self._information.variance_of(lambda at: function(self._rescaled(at)))
        count = len(self.estimates.extras) + len(self._fits)
        if np.array_equal(function(self._moved(np.zeros(count))), function(self._moved(np.linspace(0.1, 0.2, count)))):
            return total  # the function ignores the tails' parameters, as a test of beta does, so EM need not run
        return total + sum(((function(above) - function(below)) / (2 * _STEP)) ** 2 for above, below in self._pairs)


def _tilted(fitted: FittedTail, scale: float = 1.0, smoothing: float = 0.0) -> tuple[float, np.ndarray]:
    """The log-likelihood under the cavities, and the items' rows. `smoothing` adds to their variances."""
    assert fitted.cavities is not None
    (means, variances, blur), x = fitted.cavities, fitted.coordinates
    likelihood = GivenCavities(scale, blur, fitted.tail.mixture(1), x, 0 * x, None, False, means, variances + smoothing)
    total, _, _, rows = likelihood(likelihood.start)
    return total, rows


def _scale_excess(fitted: FittedTail, slope: float) -> float:
    """How much more the log of the scale varies than it would for a normal distribution, at known parameters."""
    tail, scales = fitted.tail, fitted.scale * np.exp([-0.01, 0, 0.01])
    if fitted.cavities is None:
        mixture = tail.mixture()
        mixture.move_to(fitted.coordinates)
        mixture.observe(fitted.along, fitted.across + 1e-10)
        (below, middle, above), normal = map(mixture.total, scales), 2.0 * tail.n * tail.dimension
    else:
        below, middle, above = (_tilted(fitted, scale)[0] for scale in scales)
        normal = 2 * np.sum((1 + slope * fitted.cavities[1]) ** -2.0)
    return max(0.01**2 / max(2 * middle - below - above, 1e-12) - 1 / normal, 0)


def scores_of(fitted: FittedTail) -> np.ndarray:
    """Of items of one dimension."""
    return (
        fitted.inverses * (fitted.along + fitted.skew) - fitted.skew
        if fitted.cavities is None
        else _tilted(fitted)[1][0]
    )


def _normal_slope(fitted: FittedTail) -> float:
    """The precision of the normal distribution whose scores, under the cavities, have the same sum of squares."""
    assert fitted.cavities is not None
    (means, variances, _), size, slope = fitted.cavities, np.linalg.norm(scores_of(fitted)), 1.0
    for _ in range(20):
        slope = min(slope * size / (np.linalg.norm(means / (variances + 1 / slope)) + 1e-300), 1e3) + 1e-300
    return float(slope)


def score_slopes(fitted: FittedTail) -> np.ndarray:
    """Of each item's score. The wide difference smooths the Laplace distribution's cusp."""
    tail, mixture = fitted.tail, fitted.tail.mixture()
    mixture.move_to(fitted.coordinates)
    step, scores = tail.n ** (-1 / 3) / math.sqrt(np.median(fitted.inverses)), []
    if fitted.cavities is not None:
        # Their mean is the one precision that, given to every site, keeps the total information.
        (_, curvatures, rests, *_), variances = _tilted(fitted, smoothing=step**2 / 3)[1], fitted.cavities[1]
        slope = max(np.mean(curvatures / rests), 1e-3)
        for _ in range(20):
            slope = max(slope * curvatures.sum() / np.sum(slope / (1 + slope * variances)), slope / 2)
        return curvatures * (1 + slope * variances)
    for along in (fitted.along - step, fitted.along + step):
        mixture.observe(along, fitted.across)
        scores.append(mixture.expectations(1)[0] * (along + fitted.skew))
    return (scores[1] - scores[0]) / (2 * step)
