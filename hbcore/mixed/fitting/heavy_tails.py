"""The estimate of a model with heavy-tailed or skewed laws, and its standard errors.

The errors are those of a Gaussian fit to pseudo-observations (Huber, 1981), in which each residual, and each effect
that has a mixture, is replaced by its score over the score's mean slope. That fit solves the same linearised
equations, so it gives their sandwich variance. The weighted fit of the last step would take the weights as known.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy.linalg import eigh

from hbcore._native.families.mixture import Mixing
from hbcore._native.families.tilted import integrate, mixing
from hbcore.mixed.engines.gaussian import GaussianEngine
from hbcore.mixed.engines.robust import RobustEngine
from hbcore.mixed.fitting.em import Em, Law, Step
from hbcore.mixed.fitting.estimate import CONVERGED_GAIN, Estimate, Weights
from hbcore.mixed.fitting.gaussian import GaussianEstimate
from hbcore.mixed.fitting.information import Variances
from hbcore.mixed.fitting.propagation import Propagation, State
from hbcore.mixed.form.related import RelatedFactor

_ASTRAY = 0.5  # of log-likelihood; propagation that ends so far from rest, or below EM's bound, has failed
_FAR = 5  # robust standard deviations, from which a level or a row is an outlier
_LEVELS_A_PARAMETER = 5  # at which the slope of the scores is trusted by half
_LEAST_RATIO = 0.6  # of a normal distribution's slope to that one; a gross outlier would bring it to zero
_STEP = 1e-4  # of finite differences, in standard errors


class RobustEstimate(GaussianEstimate):
    """`variance` and the roots are the squared scales of the normal parts."""

    engine: RobustEngine

    def __init__(self, engine: RobustEngine) -> None:
        form, em = engine.form, Em(engine)
        self.engine, self.form, self.scale, self.restricted = engine, form, engine.response.scale, False
        self.method, self._cost = "em", form.layout.cost
        if not form.groups:
            self._take_em(em)
        else:
            propagation = Propagation(em)
            state, doubt = _highest(propagation)
            if state and doubt < _ASTRAY:
                self._take_propagated(propagation, state)
            else:
                self._take_em(em)
                self.gain = max(self.gain, doubt)
        self.loglik += form.log_weights / 2 - form.n * math.log(self.scale)
        self.ranks, (_, self.fixed_root, self.roots) = em.objective.ranks(), em.objective.state()
        self._slopes = [self._mean_slope(law) for law in self._laws]
        self._pseudo_response = self._pseudo_observations(em)

    def _take_em(self, em: Em) -> None:
        """Either `_take` leaves EM's objective at the estimate."""
        step, gain = em.converge()
        self.loglik, self.gain, self._laws, self._message = step.bound, max(gain, step.gain), step.laws, step.given
        em.load(step.given)
        self.point, self.n_evaluations = em.climb(step.point)[0], em.objective.n_evaluations
        self.variance, self._effects = self.variance_at(em.objective), em.objective.state()[0] + em.shift
        self._sites, self._scales = np.empty((2, 0)), np.empty(0)
        has_effects = bool(np.abs(self.point).max(initial=0) > 1e-10)  # zero, but for rounding
        self.is_bound = has_effects or bool(self.engine.tied)
        self.method_in_words = "variational EM" if has_effects else "maximum likelihood (EM)"

    def _take_propagated(self, propagation: Propagation, state: State) -> None:
        em, self.method_in_words = propagation.em, "maximum likelihood (expectation propagation)"
        self.loglik, self.gain, self._laws, self._effects = state.loglik, state.gain, state.laws, state.effects
        self._sites, self._scales = state.sites, np.array(state.scales)
        self._message, self.point = propagation.message(state), propagation.relative_point(state)
        self.variance = (state.parts[0].scale * self.scale) ** 2
        self.is_bound = bool(self.engine.tied)
        em.load(self._message)
        em.run(lambda: em.objective.settle(self.point))
        for group, root in zip(self.form.by_size, em.objective.state()[2], strict=True):
            self._effects[group.equations] *= root.any()
        self.n_evaluations = em.objective.n_evaluations + propagation.objective.n_evaluations

    def _mean_slope(self, law: Law) -> float:
        """With Huber's correction, because the fit bends towards the items where the slope is steep."""
        form, tail, slopes = self.form, law.tail, _slopes(law)
        if group := tail.group:  # the fixed effects count as far as they vary between levels
            sizes = form.gram.part(group.index, group.index)[:, 0, 0]
            between = np.square(form.gram.part(group.index, len(form.groups))[:, 0]).sum(axis=1)
            fitted = (between[sizes > 0] / sizes[sizes > 0]).sum() / form.n
        else:
            fitted = form.p + law.across @ (law.inverses if law.cavities is None else np.maximum(slopes, 0))
        share = min((fitted + 1 + len(tail.names)) / tail.n, 1)
        slope = slopes.mean() ** 3 / (slopes.mean() ** 2 + share * slopes.var())
        if not group and law.cavities is None and tail.kind == Mixing.GH:
            # At a pole the slopes can cancel. The errors are then at most twice those of least squares.
            slope = max(slope, float(np.linalg.norm(_scores(law)) / np.linalg.norm(law.along)) / 2)
        if group and law.cavities is not None:
            # With few levels, much of what the tails seem to gain over a normal distribution is overfitting.
            trust = tail.n / (tail.n + _LEVELS_A_PARAMETER * (fitted + 1 + len(tail.names)))
            slope = trust * slope + (1 - trust) * np.clip(
                _normal_slope(law), _LEAST_RATIO * slope, slope / _LEAST_RATIO
            )
        return float(min(slope, 2) if tail.kind == Mixing.LAPLACE else slope)  # its information, at most

    def _pseudo_observations(self, em: Em) -> np.ndarray:
        engine, sigma = self.engine, math.sqrt(self.variance) / self.scale
        effects, errors = self._effects.copy(), engine.y - em.objective.predictor(self._effects)
        for law, slope in zip(self._laws, self._slopes, strict=True):
            if not (group := law.tail.group):
                errors = sigma * _scores(law) / (slope * engine.root_weights)
            elif law.tail.dimension == 1:
                effects[group.equations] = sigma * self.roots[group.index].item() * _scores(law) / slope
            else:
                effects[group.equations] *= np.repeat(law.inverses, law.tail.dimension) / slope
        return engine.response.y + self.scale * (em.objective.predictor(effects) + errors - engine.y)

    @cached_property
    def linearised(self) -> GaussianEstimate:
        return GaussianEstimate(GaussianEngine(self.form, self._pseudo_response), True)

    @cached_property
    def beta_covariance(self) -> np.ndarray:
        """With the skew unknown, the mean is found no better than by the average, which adds to its variance."""
        form, extra = self.form, 0.0
        for law, slope in zip(self._laws, self._slopes, strict=True):
            if law.tail.skewed:
                group = law.tail.group
                square = self.variance * (self.roots[group.index].item() ** 2 if group else 1)
                extra += square * max(np.mean(law.along**2 + law.across) - 1 / slope, 0) / law.tail.n
        ones = form.fixed.to_user @ (form.weighted(np.ones(form.n)) @ form.fixed.columns / form.n)
        return self.linearised.beta_covariance + self._leverage_excess() + extra * np.outer(ones, ones)

    def _with_rows(self, weights: np.ndarray | float) -> Any:
        """The Gaussian likelihood of the last step, with these weights if the errors have a mixture."""
        em, message = Em(self.engine), self._message.copy()
        if self._laws[0].tail.group is None:
            message[: self.form.n] = np.log(weights)
        em.load(message)
        return em.objective

    def objective(self) -> Any:
        """For the errors of the effects: rows have their mean information, and levels their own weights."""
        return self._with_rows(self._slopes[0])

    def _leverage_excess(self) -> np.ndarray:
        """What the covariance of beta gains because the rows that say most about it are the outlying ones."""
        law, covariances = self._laws[0], []
        if law.tail.group or not self.form.p:
            return np.zeros((self.form.p,) * 2)
        own = np.maximum(_slopes(law), 0) + 0.05 * law.inverses / law.inverses.mean() * self._slopes[0]
        if law.tail.kind == Mixing.LAPLACE:  # too few rows are at the cusp to use their slopes
            own = 1 / law.means
        for weights in (own / own.mean(), 1.0):
            objective = self._with_rows(weights * self._slopes[0])
            self.run(objective, partial(objective.moments, self.point))
            covariances.append(self.variance * self.fixed_covariance(objective.state()[1]))
        sizes = np.sqrt(covariances[1].diagonal())
        ratios, axes = eigh(*(each / sizes / sizes[:, None] for each in covariances))
        half = covariances[1] / sizes @ axes * np.sqrt(np.maximum(ratios - 1, 0))
        return half @ half.T

    @cached_property
    def information(self) -> Any:
        return _LinearisedInformation(self)

    def refit(self, y: np.ndarray) -> Estimate:
        return RobustEstimate(RobustEngine(self.form, y, self.engine.tails))

    def score(self, other: Estimate) -> np.ndarray:
        """EM has no gradient to offer."""
        return np.empty(0)

    def rough_errors(self) -> np.ndarray:
        """Those of the last step would take its weights as known."""
        return self.linearised.rough_errors()

    def tail_covariances(self) -> np.ndarray:
        """Of the laws' coordinates with themselves, and then with the logarithms of the laws' scales.

        Adding t x to a log-likelihood moves its maximum by t times the covariance with x. So each costs two short
        runs, and allows for all else that is estimated. A coordinate at the end of its range does not move.
        """
        em, laws = Em(self.engine), self._laws
        propagation = Propagation(em) if len(self._scales) else None

        def reached(tilts: np.ndarray) -> np.ndarray:
            em.tilts, state = tilts, None
            if propagation:
                state = propagation.converge(propagation.resume(self._sites, self.point, list(self._scales), laws))
            if propagation and state:
                em.load(self._message)
                em.objective.settle(propagation.relative_point(state))
                moved, sigma = state.laws, state.parts[0].scale
            else:
                step = em.resume(Step(self._message, self._message, 0.0, self.point, 0.0, laws))
                em.objective.settle(step.point)
                moved, sigma = step.laws, math.sqrt(em.objective.variance)
            roots = em.objective.state()[2]
            sizes = [np.linalg.norm(roots[law.tail.group.index]) if law.tail.group else 1 for law in laws]
            return np.concatenate([*(law.coordinates for law in moved), np.log(sigma * np.array(sizes) + 1e-300)])

        counts = [law.tail.n for law in laws for _ in law.tail.names]
        found = np.zeros((len(counts), len(counts) + len(laws)))
        for i, unit in enumerate(np.eye(len(counts))):
            tilt = 0.01 * math.sqrt(counts[i])
            for _ in range(3):  # until the move is small, in itself and beside its standard error
                found[i] = (reached(tilt * unit) - reached(-tilt * unit)) / (2 * tilt)
                if (reach := tilt * max(abs(found[i, i]), math.sqrt(abs(found[i, i])))) < 0.2:
                    break
                tilt *= 0.05 / reach
        return found

    @property
    def extras(self) -> dict[str, float]:
        return {
            name: float(value) for law in self._laws for name, value in zip(law.tail.names, law.values, strict=True)
        }

    @property
    def weights(self) -> Weights:
        return {
            law.tail.owner: 1 / law.means if law.tail.kind == Mixing.LAPLACE else law.inverses for law in self._laws
        }

    def notes(self) -> list[str]:
        bound = "The log-likelihood is a lower bound, with all its constants; AIC and BIC are upper bounds."
        return [bound] if self.is_bound else []


def _highest(propagation: Propagation) -> tuple[State | None, float]:
    """The best end of propagation, and how far it may be from rest. None if there are no effects, so EM is exact."""

    def attempt(rough: bool, row_weights: np.ndarray | None = None) -> tuple[State | None, float]:
        start = propagation.em.converge(rough, row_weights)[0]
        state = propagation.converge(propagation.start(start))
        return state, max(state.gain, start.bound - state.loglik) if state else 0.0

    best, doubt = attempt(True)
    if best and (best.gain > CONVERGED_GAIN or doubt >= _ASTRAY):
        best, doubt = min((best, doubt), attempt(False), key=lambda end: end[1])
    for row_weights in _other_readings(propagation, best) if best else []:
        with suppress(ValueError):
            state, own = attempt(True, row_weights)
            if best and state and own < _ASTRAY and (doubt >= _ASTRAY or state.loglik > best.loglik + 0.01):
                best, doubt = state, own
    return best, doubt


def _other_readings(propagation: Propagation, state: State) -> Iterator[np.ndarray]:
    """An outlying level can also be read as several outlying rows. These weights start from the reading not taken."""
    form, errors = propagation.form, state.laws[0]
    if errors.tail.group:
        return
    weights = errors.inverses / np.median(errors.inverses)
    residuals = errors.along / _robust_sd(errors.along)
    student = [tail.group for tail in propagation.engine.tails if tail.kind == Mixing.STUDENT_T]
    for group in form.groups:
        codes, n_levels = group.factor.codes, group.factor.n_levels
        if isinstance(group.factor, RelatedFactor):
            continue
        far = _FAR * max(n_levels / 20, 1) ** 0.25  # so that among many levels chance alone seldom costs a restart
        leaning = np.bincount(codes, np.sign(residuals) * (np.abs(residuals) > far), n_levels)
        if (as_rows := np.abs(leaning) > np.maximum(np.bincount(codes, None, n_levels) / 2, 1)).any():
            yield np.where(as_rows[codes], 1.0, weights)
        effects = state.effects[group.equations].reshape(n_levels, -1)
        effects = effects - np.median(effects, axis=0)
        distances = (np.abs(effects) / _robust_sd(effects)).max(axis=1)
        if group not in student and distances.max() > far:  # one Student-t effect costs less than several errors
            yield np.where(distances[codes] > far, 1e-6 * distances[codes].clip(far, 1e50) ** -2, weights)


def _robust_sd(centred: np.ndarray) -> np.ndarray:
    return 1.4826 * np.median(np.abs(centred), axis=0) + 1e-100


class _LinearisedInformation:
    """That of the Gaussian fit to the pseudo-observations, with the errors of the laws' parameters and scales."""

    def __init__(self, estimate: RobustEstimate) -> None:
        self._estimate, self._information = estimate, estimate.linearised.information
        groups = [root @ root.T for root in map(estimate.root, estimate.form.by_size)]
        self.estimates = replace(
            self._information.estimates, residuals=estimate.residuals, groups=groups, extras=estimate.extras
        )

    def _rescaled(self, at: Variances) -> Variances:
        """The estimates, changed in the proportions in which `at` differs from the Gaussian fit."""
        own, centre, groups = self.estimates, self._information.estimates, []
        for G, moved, middle in zip(own.groups, at.groups, centre.groups, strict=True):
            ratios = np.sqrt(G.diagonal() / np.where(middle.diagonal() > 0, middle.diagonal(), np.inf))
            groups.append(G + (moved - middle) * np.outer(ratios, ratios))
        return replace(own, beta=at.beta, residuals=own.residuals * at.residuals / centre.residuals, groups=groups)

    def _moved(self, change: np.ndarray) -> Variances:
        """By a change to the laws' coordinates and log scales."""
        at, laws = self.estimates, self._estimate._laws
        *parts, scales = np.split(change, np.cumsum([len(law.tail.names) for law in laws]))
        residuals, groups, extras = at.residuals, list(at.groups), dict[str, float]()
        for law, part, scale in zip(laws, parts, scales, strict=True):
            extras.update(zip(law.tail.names, law.tail.mixture().move_to(law.coordinates + part), strict=True))
            if law.tail.group:
                groups[law.tail.group.index] = at.groups[law.tail.group.index] * math.exp(2 * scale)
            else:
                residuals = residuals * math.exp(2 * scale * self._estimate.engine.has_sigma)
        return replace(at, residuals=residuals, groups=groups, extras=extras)

    @cached_property
    def _pairs(self) -> list[tuple[Variances, Variances]]:
        """A short step to each side, for each of the independent parts of the laws' errors."""
        covariances = self._estimate.tail_covariances()
        square = covariances[:, : len(covariances)]
        sizes, axes = np.linalg.eigh((square + square.T) / 2)
        axes = axes[:, sizes > 1e-6] / np.sqrt(sizes[sizes > 1e-6])
        excess = np.diag(
            [math.sqrt(_scale_excess(*each)) for each in zip(self._estimate._laws, self._estimate._slopes, strict=True)]
        )
        changes = [*(axes.T @ covariances), *np.pad(excess, [(0, 0), (len(square), 0)])]
        return [(self._moved(_STEP * change), self._moved(-_STEP * change)) for change in changes]

    def variance_of(self, function: Callable[[Variances], np.ndarray]) -> np.ndarray:
        total = self._information.variance_of(lambda at: function(self._rescaled(at)))
        count = len(self.estimates.extras) + len(self._estimate._laws)
        if np.array_equal(function(self._moved(np.zeros(count))), function(self._moved(np.linspace(0.1, 0.2, count)))):
            return total  # as for tests of beta, which need not wait for EM
        return total + sum(((function(above) - function(below)) / (2 * _STEP)) ** 2 for above, below in self._pairs)


def _tilted(law: Law, scale: float = 1.0, smoothing: float = 0.0) -> tuple[float, np.ndarray]:
    """The log-likelihood under the cavities, and the rows of `integrate`. `smoothing` adds to their variances."""
    assert law.cavities is not None
    mixture, (means, variances, blur) = law.tail.mixture(1), law.cavities
    mixture.move_to(law.coordinates)
    total, _, rows = integrate(
        np.array(mixing(mixture)), means[:, None] / scale, (variances[:, None] + smoothing) / scale**2, blur / scale**2
    )
    return total - law.tail.n * math.log(scale), rows


def _scale_excess(law: Law, slope: float) -> float:
    """How much more the logarithm of a law's scale varies than a normal law's does, at known parameters."""
    tail, scales = law.tail, law.scale * np.exp([-0.01, 0, 0.01])
    if law.cavities is None:
        mixture = tail.mixture()
        mixture.move_to(law.coordinates)
        mixture.observe(law.along, law.across + 1e-10)
        (below, middle, above), normal = map(mixture.total, scales), 2.0 * tail.n * tail.dimension
    else:
        below, middle, above = (_tilted(law, scale)[0] for scale in scales)
        normal = 2 * np.sum((1 + slope * law.cavities[1]) ** -2.0)
    return max(0.01**2 / max(2 * middle - below - above, 1e-12) - 1 / normal, 0)


def _scores(law: Law) -> np.ndarray:
    """Of items of one dimension."""
    return law.inverses * (law.along + law.skew) - law.skew if law.cavities is None else _tilted(law)[1][0]


def _normal_slope(law: Law) -> float:
    """The precision of the normal distribution whose scores, under the cavities, have the same sum of squares."""
    assert law.cavities is not None
    (means, variances, _), size, slope = law.cavities, np.linalg.norm(_scores(law)), 1.0
    for _ in range(20):
        slope = min(slope * size / (np.linalg.norm(means / (variances + 1 / slope)) + 1e-300), 1e3) + 1e-300
    return float(slope)


def _slopes(law: Law) -> np.ndarray:
    """Of each item's score. The wide difference smooths the Laplace law's cusp."""
    tail, mixture = law.tail, law.tail.mixture()
    mixture.move_to(law.coordinates)
    step, scores = tail.n ** (-1 / 3) / math.sqrt(np.median(law.inverses)), []
    if law.cavities is not None:
        # Their mean is the one precision that, given to every site, keeps the total information.
        (_, curvatures, rests, *_), variances = _tilted(law, smoothing=step**2 / 3)[1], law.cavities[1]
        slope = max(np.mean(curvatures / rests), 1e-3)
        for _ in range(20):
            slope = max(slope * curvatures.sum() / np.sum(slope / (1 + slope * variances)), slope / 2)
        return curvatures * (1 + slope * variances)
    for along in (law.along - step, law.along + step):
        mixture.observe(along, law.across)
        scores.append(mixture.expectations(1)[0] * (along + law.skew))
    return (scores[1] - scores[0]) / (2 * step)
