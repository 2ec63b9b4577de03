"""The likelihood of a continuous response with heavy-tailed errors or effects, by EM and expectation propagation."""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
from scipy.linalg import eigh

from hbcore._checks import as_choice
from hbcore._native.families.mixture import Mixing
from hbcore._native.fitting.mixed_objective import MixedObjective
from hbcore._native.fitting.reweighted import Reweighted
from hbcore._native.mme.layout import Layout
from hbcore.mixed.engines.engine import Engine
from hbcore.mixed.engines.gaussian import ContinuousRows
from hbcore.mixed.fitting.em import Em, FittedTail, Sites, Step
from hbcore.mixed.fitting.estimate import Estimate
from hbcore.mixed.fitting.fixed_information import widened
from hbcore.mixed.fitting.gaussian import GaussianLikelihood
from hbcore.mixed.fitting.likelihood import CONVERGED_GAIN, Fields, MarginalLikelihood, Weights, takes_reml
from hbcore.mixed.fitting.propagation import Propagation, State
from hbcore.mixed.fitting.restarts import End
from hbcore.mixed.fitting.sandwich import LinearisedInformation, mean_slope, score_slopes, scores_of
from hbcore.mixed.form.contrasts import BetaCovariance
from hbcore.mixed.form.group import Group
from hbcore.mixed.parameters.table import ParameterTable

_ASTRAY = 0.5  # of log-likelihood; propagation that ends so far from rest, or below EM's bound, has failed
_FAR = 5  # robust standard deviations, from which a level or a row is an outlier
_LEVERAGE, _MOST_LEVERAGE_STARTS = 0.1, 5  # a row's hat value from which it can give a maximum of its own
# A file's names for what is known of the items, in units of their scale.
_SAVED = {
    "mean": "along",
    "variance": "across",
    "weight": "inverses",
    "mixing": "means",
    "cavities": "cavities",
    "scale": "scale",
}


class HeavyTailedLikelihood(MarginalLikelihood):
    """`variance` and the roots are the squared scales of the normal parts.

    A search leaves each item, an error or a level's effect, with a normal site in place of its distribution: a
    precision and a mean, in units of that distribution's scale. Given the sites the model is Gaussian.
    """

    engine: Engine[ContinuousRows]

    def __init__(self, engine: Engine[ContinuousRows], options: Fields, table: ParameterTable) -> None:
        if options["quadrature"] not in (None, 1):
            raise ValueError("quadrature is for binary, count and other GLMM families")
        as_choice("the method of a model with heavy tails", options["method"] or "em", ["em", "ml", "reml"])
        super().__init__(engine, options, table)
        self.method = "reml" if takes_reml(self.form, options["method"]) else "em"
        self.scale, self.cost = engine.response.standard.scale, engine.form.layout.cost
        self._fits: list[FittedTail] = []
        self._sites: list[np.ndarray] = []

    def new_objective(self, layout: Layout) -> Reweighted:
        form = self.form
        model = layout, self.engine.own_gram(), form.blocks, form.rows
        objective = Reweighted(*model, form.known_scale, self.method == "reml")
        if self._fits:
            Em(self.engine, self.table, objective).load(self._standard_sites())
        return objective

    def objective(self) -> MixedObjective:
        """For the errors of the effects: rows have their mean information, and levels their own weights."""
        self._weigh_rows(objective := super().objective(), self._slopes[0])
        return objective

    def search(self, objective: MixedObjective, tolerance: float, start: np.ndarray | None = None) -> End:
        em, doubt = Em(self.engine, self.table, objective), 0.0
        if self.form.groups or self.method == "reml":
            propagation = Propagation(em)
            state, doubt = _highest(propagation)
            if state and doubt < _ASTRAY:
                sites = [state.sites[:, span] for span in propagation.spans]
                self._sites = [
                    np.array([own[0] * part.scale**2, own[1] / own[0] / part.scale])
                    for own, part in zip(sites, state.parts, strict=True)
                    if part.fitted
                ]
                self._take(state.fits, propagation.relative_point(state), state.scales[0], True)
                return self._settled(em, state.loglik, state.gain)
        step, gain = em.converge()
        for row_weights in _leverage_starts(self.engine):
            with suppress(ValueError):
                other, other_gain = em.converge(row_weights=row_weights)
                if other.bound > step.bound + 0.01:
                    step, gain = other, other_gain
        em.load(em.parts_of(step.given))
        objective.settle(step.point)
        self._sites = [np.array([fitted.inverses, fitted.skew * (1 / fitted.inverses - 1)]) for fitted in step.fits]
        self._take(step.fits, step.point, math.sqrt(em.objective.variance), False)
        return self._settled(em, step.bound, max(gain, step.gain, doubt))

    def _settled(self, em: Em, loglik: float, gain: float) -> End:
        """Leave the objective at the sites and the point. What the true distributions add is in the `constant`."""
        em.load(self._standard_sites())
        value = em.objective.settle(self.point)
        self.constant = loglik - value + self.form.log_weights / 2 - self.form.n * math.log(self.scale)
        if self.method == "reml":
            self.constant += self.form.p * math.log(self.scale) + self.form.log_fixed_scale
        return self.point, value, gain

    def _take(self, fits: list[FittedTail], point: np.ndarray, sigma: float, is_propagated: bool) -> None:
        self._fits, self.point, self._sigma, self._is_propagated = fits, point, sigma, is_propagated
        largest = np.abs(point[: self.table.n_of_terms]).max(initial=0)
        has_effects = bool(largest > 1e-10) or self.method == "reml"  # any less is zero, but for rounding
        is_variational = has_effects and not is_propagated
        self.is_bound = is_variational or bool(self.engine.response.tied)
        how = "expectation propagation" if is_propagated else "EM"
        criterion = "REML" if self.method == "reml" else "maximum likelihood"
        self.method_in_words = "variational EM" if is_variational else f"{criterion} ({how})"

    def approximation(self) -> Fields:
        items = {
            fitted.tail.owner: {name: getattr(fitted, own) for name, own in _SAVED.items()}
            | {"sites": sites, "slope": slope}
            for fitted, sites, slope in zip(self._fits, self._sites, self._slopes, strict=True)
        }
        return {"is_propagated": self._is_propagated, "items": items}

    def restore(self, found: Fields, approximation: Fields) -> np.ndarray:
        fits, parameters, self.method = [], found["parameters"], found["method"]
        for tail in self.engine.tails:
            items, mixture = approximation["items"][tail.owner], tail.mixture()
            values = np.array([parameters[name] for name in tail.names], float)
            coordinates = mixture.coordinates_of(values)
            own = {own: items[name] for name, own in _SAVED.items()}
            if any(np.shape(each)[-1:] != (tail.n,) for each in items.values() if np.ndim(each)):
                raise ValueError("the heavy-tailed items do not suit the model")
            fits.append(
                FittedTail(tail, coordinates=coordinates, values=values, skew=mixture.skew, loglik=math.nan, **own)
            )
            self._sites.append(items["sites"])
        variance = self.saved_variance(parameters)
        point = self.packed(found["cov_root"], variance)
        self._slopes = [float(approximation["items"][tail.owner]["slope"]) for tail in self.engine.tails]
        self._take(fits, point, math.sqrt(variance) / self.scale, bool(approximation["is_propagated"]))
        return point

    @property
    def _scales(self) -> list[float]:
        """Of each distribution, in standard form. That of several effects a level is in their covariance."""
        sizes = [self._size(fitted.tail.group) if fitted.tail.group else self._sigma for fitted in self._fits]
        return [1.0 if fitted.tail.dimension > 1 else size for fitted, size in zip(self._fits, sizes, strict=True)]

    def _size(self, group: Group) -> float:
        first = next(matrix for matrix in self.table.terms if matrix.index == group.index).entries.start
        return self._sigma * math.sqrt(max(self.point[first], 0))

    def _standard_sites(self) -> list[Sites]:
        return [(each[0], scale * each[1], 0.0) for each, scale in zip(self._sites, self._scales, strict=True)]

    def state(self, objective: MixedObjective) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
        self.solution, fixed_root, self._roots = objective.state()
        for fitted, (_, means, _) in zip(self._fits, self._standard_sites(), strict=True):
            if fitted.tail.group and fitted.tail.dimension == 1:
                self.solution[fitted.tail.group.equations] += means
        return self.solution, fixed_root, self._roots

    def variance_at(self, objective: MixedObjective) -> float:
        return (self._sigma * self.scale) ** 2

    def standard_beta(self, solution: np.ndarray) -> np.ndarray:
        return self.engine.response.standard.origin + self.scale * solution[self.form.fixed_equations]

    @cached_property
    def _slopes(self) -> list[float]:
        return [mean_slope(self.form, fitted, self.method == "reml") for fitted in self._fits]

    def linearised(self) -> GaussianLikelihood:
        """That of the pseudo-observations."""
        engine, sigma = self.engine, self._sigma
        effects, errors = self.solution.copy(), engine.response.y - self.form.rows.predictor(self.solution)
        for fitted, slope in zip(self._fits, self._slopes, strict=True):
            if not (group := fitted.tail.group):
                errors = sigma * scores_of(fitted) / (slope * engine.response.root_weights)
            elif fitted.tail.dimension == 1:
                effects[group.equations] = sigma * self._roots[group.index].item() * scores_of(fitted) / slope
            else:
                effects[group.equations] *= np.repeat(fitted.inverses, fitted.tail.dimension) / slope
        y = engine.response.standard.y + self.scale * (self.form.rows.predictor(effects) + errors - engine.response.y)
        normal = Engine(ContinuousRows(self.form, y))
        # A held scale is not the sd of its pseudo-observations, so only what is held of the normal parts carries over.
        table = normal.parameters(self.table.stated_without([tail.group for tail in engine.tails]))
        return GaussianLikelihood(normal, {"method": "reml", "quadrature": None}, table)

    def beta_covariance(self, estimate: Estimate) -> BetaCovariance:
        """With the skew unknown, the mean is found no better than by the average, which adds to its variance."""
        form, extra = self.form, 0.0
        for fitted, slope in zip(self._fits, self._slopes, strict=True):
            if fitted.tail.skewed and fitted.tail.names[1] not in self.table.held:
                group = fitted.tail.group
                square = estimate.variance * (self._roots[group.index].item() ** 2 if group else 1)
                extra += square * max(np.mean(fitted.along**2 + fitted.across) - 1 / slope, 0) / fitted.tail.n
        ones = form.fixed.regress(form.weighted(np.ones(form.n)))
        assert estimate.linearised
        base = widened(form, estimate.linearised.beta_covariance, extra**0.5 * ones[:, None])
        return self._with_leverage_excess(estimate, base)

    def _weigh_rows(self, objective: MixedObjective, weights: np.ndarray | float) -> None:
        """Load the sites, but for these weights if the errors have a mixture."""
        sites = self._standard_sites()
        if self._fits[0].tail.group is None:
            sites[0] = weights * np.ones(self.form.n), 0.0, 0.0
        Em(self.engine, self.table, objective).load(sites)

    def _with_leverage_excess(self, estimate: Estimate, base: BetaCovariance) -> BetaCovariance:
        """Add what the covariance of beta gains because the rows that say most about it are the outlying ones."""
        fitted, covariances = self._fits[0], []
        if fitted.tail.group or not self.form.p:
            return base
        own = np.maximum(score_slopes(fitted), 0) + 0.05 * fitted.inverses / fitted.inverses.mean() * self._slopes[0]
        if fitted.tail.kind == Mixing.LAPLACE:  # too few rows are at the cusp to use their slopes
            own = 1 / fitted.means
        objective = self.objective()
        for weights in (own / own.mean(), 1.0):
            self._weigh_rows(objective, weights * self._slopes[0])
            self.run(objective, partial(objective.value, self.point))
            covariances.append(estimate.variance * estimate.fixed_covariance(objective.state()[1], objective))
        if self.form.flat:
            from hbcore.mixed.fitting.sparse_covariance import Corrected, Sum

            return Corrected(
                base, covariances[1], Sum([(1, covariances[0]), (-1, covariances[1])]), partial(np.maximum, 0)
            )
        ratios, axes = eigh(*(each.standard for each in covariances))
        half = covariances[1].standard @ axes * np.sqrt(np.maximum(ratios - 1, 0))
        return base.plus(half @ half.T)

    def information(self, estimate: Estimate) -> Any:
        return LinearisedInformation(estimate, self._fits, self._slopes, self._tail_covariances)

    def with_response(self, y: np.ndarray) -> Self:
        return type(self)(
            self.engine.with_response(ContinuousRows(self.form, y, self.engine.family)), self.options, self.table
        )

    def score(self, other: Self) -> np.ndarray:
        """EM has no gradient to offer."""
        return np.empty(0)

    def _tail_covariances(self) -> np.ndarray:
        """Of the tails' coordinates with themselves, and then with the logarithms of the distributions' scales.

        Adding t x to a log-likelihood moves its maximum by t times the covariance with x. So each costs two short
        runs, and allows for all else that is estimated. A coordinate at the end of its range does not move.
        """
        em, fits = Em(self.engine, self.table, self.objective()), self._fits
        propagation = Propagation(em) if self._is_propagated else None
        message = np.concatenate(
            [fitted.message(scale / fitted.scale) for fitted, scale in zip(fits, self._scales, strict=True)]
        )

        def reached(tilts: np.ndarray) -> np.ndarray:
            em.tilts, state = tilts, None
            if propagation:
                state = propagation.converge(
                    propagation.resume(self._sites, self.point, self._sigma, self._scales, fits)
                )
            if propagation and state:
                em.load(self._standard_sites())
                em.objective.settle(propagation.relative_point(state))
                moved, sigma = state.fits, state.parts[0].scale
            else:
                step = em.resume(Step(message, message, 0.0, self.point, 0.0, fits))
                em.objective.settle(step.point)
                moved, sigma = step.fits, math.sqrt(em.objective.variance)
            roots = em.objective.state()[2]
            sizes = [np.linalg.norm(roots[fitted.tail.group.index]) if fitted.tail.group else 1 for fitted in fits]
            return np.concatenate([*(fitted.coordinates for fitted in moved), np.log(sigma * np.array(sizes) + 1e-300)])

        counts = [fitted.tail.n for fitted in fits for _ in fitted.tail.names]
        found = np.zeros((len(counts), len(counts) + len(fits)))
        for i, unit in enumerate(np.eye(len(counts))):
            tilt = 0.01 * math.sqrt(counts[i])
            for _ in range(3):  # until the move is small, in itself and beside its standard error
                above, below = (self.run(em.objective, partial(reached, sign * tilt * unit)) for sign in (1, -1))
                found[i] = (above - below) / (2 * tilt)
                if (reach := tilt * max(abs(found[i, i]), math.sqrt(abs(found[i, i])))) < 0.2:
                    break
                tilt *= 0.05 / reach
        return found

    def extras_at(self, point: np.ndarray) -> dict[str, float]:
        return {
            name: float(value)
            for fitted in self._fits
            for name, value in zip(fitted.tail.names, fitted.values, strict=True)
        }

    @property
    def weights(self) -> Weights:
        return {
            fitted.tail.owner: 1 / fitted.means if fitted.tail.kind == Mixing.LAPLACE else fitted.inverses
            for fitted in self._fits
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
    form, errors = propagation.form, state.fits[0]
    if errors.tail.group:
        return
    yield from _leverage_starts(propagation.engine)
    weights = errors.inverses / np.median(errors.inverses)
    residuals = errors.along / _robust_sd(errors.along)
    student = [tail.group for tail in propagation.engine.tails if tail.kind == Mixing.STUDENT_T]
    for group in form.groups:
        codes, n_levels = group.factor.codes, group.factor.n_levels
        if not group.factor.is_plain:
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


def _leverage_starts(engine: Engine[ContinuousRows]) -> Iterator[np.ndarray]:
    """A row far out in X can hold the line by itself, or be an outlier. These weights leave out one more each time."""
    form = engine.form
    if engine.tails[0].group or not form.n_dense:
        return
    X, weights = form.fixed.dense * engine.response.root_weights[:, None] / math.sqrt(form.n), np.ones(form.n)
    leverages = np.einsum("ij,ij->i", X, X)  # the columns are orthonormal
    for _ in range(_MOST_LEVERAGE_STARTS):
        row = np.argmax(np.where(leverages < 1 - 1e-6, leverages, 0))  # at one, a row has a coefficient of its own
        if not max(_LEVERAGE, 4 * form.p / form.n) < leverages[row] < 1 - 1e-6:
            return
        weights[row] = 1e-12
        yield weights.copy()
        leverages = np.square(np.linalg.qr(X * np.sqrt(weights)[:, None])[0]).sum(axis=1)


def _robust_sd(centred: np.ndarray) -> np.ndarray:
    return 1.4826 * np.median(np.abs(centred), axis=0) + 1e-100
