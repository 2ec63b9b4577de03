"""The likelihood of a model with heavy-tailed or skewed distributions, and the standard errors.

The errors are those of a Gaussian fit to pseudo-observations (Huber, 1981), in which each residual, and each effect
that has a mixture, is replaced by its score over the score's mean slope. That fit solves the same linearised
equations, so it gives their sandwich variance. The weighted fit of the last step would take the weights as known.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
from scipy.linalg import eigh

from hbcore._checks import as_choice
from hbcore._native.families.mixture import Mixing
from hbcore._native.fitting.mixed_objective import MixedObjective
from hbcore._native.fitting.reweighted import Reweighted
from hbcore._native.fitting.tail_likelihood import GivenCavities
from hbcore._native.mme.layout import Layout
from hbcore.mixed.engines.engine import Engine
from hbcore.mixed.engines.gaussian import ContinuousRows
from hbcore.mixed.fitting.em import Em, Law, Sites, Step
from hbcore.mixed.fitting.estimate import Estimate
from hbcore.mixed.fitting.gaussian import GaussianLikelihood
from hbcore.mixed.fitting.information import Variances
from hbcore.mixed.fitting.likelihood import CONVERGED_GAIN, Fields, MarginalLikelihood, Weights
from hbcore.mixed.fitting.propagation import Propagation, State
from hbcore.mixed.fitting.restarts import End
from hbcore.mixed.form.contrasts import BetaCovariance
from hbcore.mixed.form.related import RelatedFactor
from hbcore.mixed.form.standard import Group
from hbcore.mixed.parameters.table import ParameterTable

_ASTRAY = 0.5  # of log-likelihood; propagation that ends so far from rest, or below EM's bound, has failed
_FAR = 5  # robust standard deviations, from which a level or a row is an outlier
_LEVELS_A_PARAMETER = 5  # at which the slope of the scores is trusted by half
_LEAST_RATIO = 0.6  # of a normal distribution's slope to that one; a gross outlier would bring it to zero
_STEP = 1e-4  # of finite differences, in standard errors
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
    method = "em"

    def __init__(self, engine: Engine[ContinuousRows], options: Fields, table: ParameterTable) -> None:
        if options["quadrature"] not in (None, 1):
            raise ValueError("quadrature is for binary and count families")
        as_choice("the method of a model with heavy tails", options["method"] or "em", ["em", "ml"])
        super().__init__(engine, options, table)
        self.scale, self.cost = engine.response.standard.scale, engine.form.layout.cost
        self._laws: list[Law] = []
        self._sites: list[np.ndarray] = []

    def new_objective(self, layout: Layout) -> Reweighted:
        form = self.form
        objective = Reweighted(layout, self.engine.own_gram(), form.blocks, form.rows, form.known_scale)
        if self._laws:
            Em(self.engine, self.table, objective).load(self._standard_sites())
        return objective

    def objective(self) -> MixedObjective:
        """For the errors of the effects: rows have their mean information, and levels their own weights."""
        self._weigh_rows(objective := super().objective(), self._slopes[0])
        return objective

    def search(self, objective: MixedObjective, tolerance: float, start: np.ndarray | None = None) -> End:
        em, doubt = Em(self.engine, self.table, objective), 0.0
        if self.form.groups:
            propagation = Propagation(em)
            state, doubt = _highest(propagation)
            if state and doubt < _ASTRAY:
                sites = [state.sites[:, span] for span in propagation.spans]
                self._sites = [
                    np.array([own[0] * part.scale**2, own[1] / own[0] / part.scale])
                    for own, part in zip(sites, state.parts, strict=True)
                    if part.law
                ]
                self._take(state.laws, propagation.relative_point(state), state.scales[0], True)
                return self._settled(em, state.loglik, state.gain)
        step, gain = em.converge()
        em.load(em.parts_of(step.given))
        objective.settle(step.point)
        self._sites = [np.array([law.inverses, law.skew * (1 / law.inverses - 1)]) for law in step.laws]
        self._take(step.laws, step.point, math.sqrt(em.objective.variance), False)
        return self._settled(em, step.bound, max(gain, step.gain, doubt))

    def _settled(self, em: Em, loglik: float, gain: float) -> End:
        """Leave the objective at the sites and the point. What the true distributions add is in the `constant`."""
        em.load(self._standard_sites())
        value = em.objective.settle(self.point)
        self.constant = loglik - value + self.form.log_weights / 2 - self.form.n * math.log(self.scale)
        return self.point, value, gain

    def _take(self, laws: list[Law], point: np.ndarray, sigma: float, is_propagated: bool) -> None:
        self._laws, self.point, self._sigma, self._is_propagated = laws, point, sigma, is_propagated
        is_variational = not is_propagated and bool(np.abs(point).max(initial=0) > 1e-10)  # zero, but for rounding
        self.is_bound = is_variational or bool(self.engine.response.tied)
        how = "expectation propagation" if is_propagated else "EM"
        self.method_in_words = "variational EM" if is_variational else f"maximum likelihood ({how})"

    def approximation(self) -> Fields:
        items = {
            law.tail.owner: {name: getattr(law, own) for name, own in _SAVED.items()} | {"sites": sites, "slope": slope}
            for law, sites, slope in zip(self._laws, self._sites, self._slopes, strict=True)
        }
        return {"is_propagated": self._is_propagated, "items": items}

    def restore(self, found: Fields, approximation: Fields) -> np.ndarray:
        laws, parameters = [], found["parameters"]
        for tail in self.engine.tails:
            items, mixture = approximation["items"][tail.owner], tail.mixture()
            values = np.array([parameters[name] for name in tail.names], float)
            coordinates = mixture.coordinates_of(values)
            own = {own: items[name] for name, own in _SAVED.items()}
            if any(np.shape(each)[-1:] != (tail.n,) for each in items.values() if np.ndim(each)):
                raise ValueError("the heavy-tailed items do not suit the model")
            laws.append(Law(tail, coordinates=coordinates, values=values, skew=mixture.skew, loglik=math.nan, **own))
            self._sites.append(items["sites"])
        variance = parameters["sigma"] ** 2 / self.form.mean_weight if self.engine.has_sigma else self.scale**2
        point = self.packed(found["cov_root"], variance)
        self._slopes = [float(approximation["items"][tail.owner]["slope"]) for tail in self.engine.tails]
        self._take(laws, point, math.sqrt(variance) / self.scale, bool(approximation["is_propagated"]))
        return point

    @property
    def _scales(self) -> list[float]:
        """Of each distribution, in standard form. That of several effects a level is in their covariance."""
        sizes = [self._size(law.tail.group) if law.tail.group else self._sigma for law in self._laws]
        return [1.0 if law.tail.dimension > 1 else size for law, size in zip(self._laws, sizes, strict=True)]

    def _size(self, group: Group) -> float:
        first = next(matrix for matrix in self.table.terms if matrix.index == group.index).entries.start
        return self._sigma * math.sqrt(max(self.point[first], 0))

    def _standard_sites(self) -> list[Sites]:
        return [(each[0], scale * each[1], 0.0) for each, scale in zip(self._sites, self._scales, strict=True)]

    def state(self, objective: MixedObjective) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
        self.solution, fixed_root, self._roots = objective.state()
        for law, (_, means, _) in zip(self._laws, self._standard_sites(), strict=True):
            if law.tail.group and law.tail.dimension == 1:
                self.solution[law.tail.group.equations] += means
        return self.solution, fixed_root, self._roots

    def variance_at(self, objective: MixedObjective) -> float:
        return (self._sigma * self.scale) ** 2

    def standard_beta(self, solution: np.ndarray) -> np.ndarray:
        return self.engine.response.standard.origin + self.scale * solution[self.form.fixed_equations]

    @cached_property
    def _slopes(self) -> list[float]:
        return [self._mean_slope(law) for law in self._laws]

    def _mean_slope(self, law: Law) -> float:
        """With Huber's correction, because the fit bends towards the items where the slope is steep."""
        form, tail, slopes = self.form, law.tail, _slopes(law)
        if group := tail.group:  # the fixed effects count as far as they vary between levels
            sizes = form.gram.part(group.index, group.index)[:, 0, 0]
            between = np.square(form.gram.part(group.index, form.gram.n_factors)[:, 0]).sum(axis=1)
            for f in range(form.gram.n_random, form.gram.n_factors):
                levels = np.arange(len(sizes)).repeat(np.diff(form.gram.patterns[group.index, f][0]))
                between += np.bincount(levels, form.gram.part(group.index, f)[:, 0, 0] ** 2, len(sizes))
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

    def linearised(self) -> GaussianLikelihood:
        """That of the pseudo-observations."""
        engine, sigma = self.engine, self._sigma
        objective: Any = self.objective()
        effects, errors = self.solution.copy(), engine.response.y - objective.predictor(self.solution)
        for law, slope in zip(self._laws, self._slopes, strict=True):
            if not (group := law.tail.group):
                errors = sigma * _scores(law) / (slope * engine.response.root_weights)
            elif law.tail.dimension == 1:
                effects[group.equations] = sigma * self._roots[group.index].item() * _scores(law) / slope
            else:
                effects[group.equations] *= np.repeat(law.inverses, law.tail.dimension) / slope
        y = engine.response.standard.y + self.scale * (objective.predictor(effects) + errors - engine.response.y)
        normal = Engine(ContinuousRows(self.form, y))
        # A held scale is not the sd of its pseudo-observations, so only what is held of the normal parts carries over.
        table = normal.parameters(self.table.stated_without([tail.group for tail in engine.tails]))
        return GaussianLikelihood(normal, {"method": "reml", "quadrature": None}, table)

    def beta_covariance(self, estimate: Estimate) -> BetaCovariance:
        """With the skew unknown, the mean is found no better than by the average, which adds to its variance."""
        form, extra = self.form, 0.0
        for law, slope in zip(self._laws, self._slopes, strict=True):
            if law.tail.skewed and law.tail.names[1] not in self.table.held:
                group = law.tail.group
                square = estimate.variance * (self._roots[group.index].item() ** 2 if group else 1)
                extra += square * max(np.mean(law.along**2 + law.across) - 1 / slope, 0) / law.tail.n
        ones = form.fixed.to_user @ form.fixed.regress(form.weighted(np.ones(form.n)))
        assert estimate.linearised
        base = estimate.linearised.beta_covariance
        if not form.flat:
            return self._with_leverage_excess(estimate, base + extra * np.outer(ones, ones))
        from hbcore.mixed.fitting.sparse_covariance import LowRank, Sum

        return self._with_leverage_excess(estimate, Sum([(1, base), (extra, LowRank(ones[:, None], np.eye(1)))]))

    def _weigh_rows(self, objective: MixedObjective, weights: np.ndarray | float) -> None:
        """Load the sites, but for these weights if the errors have a mixture."""
        sites = self._standard_sites()
        if self._laws[0].tail.group is None:
            sites[0] = weights * np.ones(self.form.n), 0.0, 0.0
        Em(self.engine, self.table, objective).load(sites)

    def _with_leverage_excess(self, estimate: Estimate, base: BetaCovariance) -> BetaCovariance:
        """Add what the covariance of beta gains because the rows that say most about it are the outlying ones."""
        law, covariances = self._laws[0], []
        if law.tail.group or not self.form.p:
            return base
        own = np.maximum(_slopes(law), 0) + 0.05 * law.inverses / law.inverses.mean() * self._slopes[0]
        if law.tail.kind == Mixing.LAPLACE:  # too few rows are at the cusp to use their slopes
            own = 1 / law.means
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
        sizes = np.sqrt(covariances[1].diagonal())
        ratios, axes = eigh(*(each / sizes / sizes[:, None] for each in covariances))
        half = covariances[1] / sizes @ axes * np.sqrt(np.maximum(ratios - 1, 0))
        return base + half @ half.T

    def information(self, estimate: Estimate) -> Any:
        return _LinearisedInformation(estimate, self)

    def with_response(self, y: np.ndarray) -> Self:
        return type(self)(
            self.engine.with_response(ContinuousRows(self.form, y, self.engine.family)), self.options, self.table
        )

    def score(self, other: Self) -> np.ndarray:
        """EM has no gradient to offer."""
        return np.empty(0)

    def tail_covariances(self, objective: MixedObjective) -> np.ndarray:
        """Of the laws' coordinates with themselves, and then with the logarithms of the laws' scales.

        Adding t x to a log-likelihood moves its maximum by t times the covariance with x. So each costs two short
        runs, and allows for all else that is estimated. A coordinate at the end of its range does not move.
        """
        em, laws = Em(self.engine, self.table, objective), self._laws
        propagation = Propagation(em) if self._is_propagated else None
        message = np.concatenate(
            [law.message(scale / law.scale) for law, scale in zip(laws, self._scales, strict=True)]
        )

        def reached(tilts: np.ndarray) -> np.ndarray:
            em.tilts, state = tilts, None
            if propagation:
                state = propagation.converge(
                    propagation.resume(self._sites, self.point, self._sigma, self._scales, laws)
                )
            if propagation and state:
                em.load(self._standard_sites())
                em.objective.settle(propagation.relative_point(state))
                moved, sigma = state.laws, state.parts[0].scale
            else:
                step = em.resume(Step(message, message, 0.0, self.point, 0.0, laws))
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

    def extras_at(self, point: np.ndarray) -> dict[str, float]:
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

    def __init__(self, estimate: Estimate, likelihood: HeavyTailedLikelihood) -> None:
        assert estimate.linearised
        self._likelihood, self._information = likelihood, estimate.linearised.information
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
        at, laws = self.estimates, self._likelihood._laws
        *parts, scales = np.split(change, np.cumsum([len(law.tail.names) for law in laws]))
        residuals, groups, extras = at.residuals, list(at.groups), dict[str, float]()
        for law, part, scale in zip(laws, parts, scales, strict=True):
            extras.update(zip(law.tail.names, law.tail.mixture().move_to(law.coordinates + part), strict=True))
            if law.tail.group:
                groups[law.tail.group.index] = at.groups[law.tail.group.index] * math.exp(2 * scale)
            else:
                residuals = residuals * math.exp(2 * scale * self._likelihood.engine.has_sigma)
        return replace(at, residuals=residuals, groups=groups, extras=extras)

    @cached_property
    def _pairs(self) -> list[tuple[Variances, Variances]]:
        """A short step to each side, for each of the independent parts of the laws' errors."""
        likelihood, objective = self._likelihood, self._likelihood.objective()
        covariances = likelihood.run(objective, lambda: likelihood.tail_covariances(objective))
        square = covariances[:, : len(covariances)]
        sizes, axes = np.linalg.eigh((square + square.T) / 2)
        axes = axes[:, sizes > 1e-6] / np.sqrt(sizes[sizes > 1e-6])
        excess = np.diag(
            [
                math.sqrt(_scale_excess(*each))
                for each in zip(self._likelihood._laws, self._likelihood._slopes, strict=True)
            ]
        )
        changes = [*(axes.T @ covariances), *np.pad(excess, [(0, 0), (len(square), 0)])]
        return [(self._moved(_STEP * change), self._moved(-_STEP * change)) for change in changes]

    def variance_of(self, function: Callable[[Variances], np.ndarray]) -> np.ndarray:
        total = self._information.variance_of(lambda at: function(self._rescaled(at)))
        count = len(self.estimates.extras) + len(self._likelihood._laws)
        if np.array_equal(function(self._moved(np.zeros(count))), function(self._moved(np.linspace(0.1, 0.2, count)))):
            return total  # as for tests of beta, which need not wait for EM
        return total + sum(((function(above) - function(below)) / (2 * _STEP)) ** 2 for above, below in self._pairs)


def _tilted(law: Law, scale: float = 1.0, smoothing: float = 0.0) -> tuple[float, np.ndarray]:
    """The log-likelihood under the cavities, and the items' rows. `smoothing` adds to their variances."""
    assert law.cavities is not None
    (means, variances, blur), x = law.cavities, law.coordinates
    likelihood = GivenCavities(scale, blur, law.tail.mixture(1), x, 0 * x, None, False, means, variances + smoothing)
    total, _, _, rows = likelihood(likelihood.start)
    return total, rows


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
