"""Expectation propagation (Minka, 2001) for a mixed model with normal mixtures, from where EM ended.

Each item, an error or a level's effect, has a normal site in place of its distribution, so the model is Henderson's.
Leaving an item's site out gives its cavity, and the cavity times its true distribution is its tilted distribution. A
step maximises the Gaussian likelihood over beta and the normal factors' variances, then each distribution's likelihood
under the cavities, and then moves the sites so that the items have their tilted means and variances. At rest, all
slopes of the approximate likelihood are zero. All is in standard form, and sigma is no unit: it is the scale of the
errors' distribution.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from hbcore._native.families.mixture import Mixing
from hbcore._native.fitting.tail_likelihood import GivenCavities
from hbcore._native.linalg.anderson import Anderson
from hbcore._optimise import bounded_step, line_search
from hbcore._runtime import stop_if_abandoned
from hbcore.formula.design import spans_of
from hbcore.mixed.fitting.em import Em, FittedTail, Step
from hbcore.mixed.parameters.chart import Chart
from hbcore.mixed.parameters.table import ParameterTable
from hbcore.mixed.priors.tails import Tail

_NARROWEST = 1e-5  # scale of effects, over sigma; it stands for zero
_REACH = 0.7  # of a distribution's log width in one step
_MEMORY, _MOST_STEPS = 9, 200
_SHORT = 0.03  # a move of a distribution's coordinates

_Value = tuple[float, np.ndarray, float, np.ndarray]  # with the gradient, the distribution's scale, and the items' rows
_Model = tuple[np.ndarray, np.ndarray]  # the curvature, and the slopes of those rows


@dataclass
class Items:
    """What one step finds for the errors, or for one factor's effects. A site is a precision, and that times a mean."""

    sites: np.ndarray
    misfit: np.ndarray  # of the old sites; its squares are in units of log-likelihood
    correction: float  # from the Gaussian log-likelihood towards the true one
    scale: float
    fitted: FittedTail | None = None
    gain: float = 0.0
    missed: float = 0.0  # of the slope in log sigma, by sites that cannot match their items' moments
    model: _Model | None = None  # which serves while the distribution moves little


@dataclass
class State:
    """`sites` are those that the step started from, for the errors and then for each factor that has a mixture."""

    sites: np.ndarray
    point: np.ndarray
    loglik: float
    gain: float
    effects: np.ndarray
    parts: list[Items]

    @property
    def scales(self) -> list[float]:
        return [part.scale for part in self.parts]

    @property
    def fits(self) -> list[FittedTail]:
        return [part.fitted for part in self.parts if part.fitted]


class Propagation:
    def __init__(self, em: Em) -> None:
        """`em` lends its objective, and its tilts."""
        self.em, self.engine, self.form = em, em.engine, em.form
        tails = self.engine.tails
        self._tails: list[Tail | None] = [None, *tails] if tails[0].group else [*tails]
        self.spans = spans_of([tail.n if tail else self.form.n for tail in self._tails])  # among the sites
        self.objective = em.objective
        self._diagonal = [i == j for k in self.form.widths for i in range(k) for j in range(i + 1)]
        entries = [[matrix.entries for matrix in em.table.terms if matrix.index == g.index] for g in self.form.by_size]
        self._places = [slice(own[0].start, own[-1].stop) for own in entries]  # of each factor in a point
        self._held = {t.group.index: self._places[t.group.index].start for t in tails if t.group and t.dimension == 1}
        self._chart = None
        if em.table.is_constrained:  # here sigma is in the weights
            stated = em.table.stated_without([None, *(self.form.by_size[f] for f in self._held)])
            table = ParameterTable(self.form, False, [], stated)
            self._chart = Chart(table, self.objective, self.engine.response.standard.scale)

    def start(self, step: Step) -> State:
        """From EM's end, but away from a variance of zero, which EM favours."""
        objective = self.em.objective
        self.em.load(self.em.parts_of(step.given))
        objective.settle(step.point)
        singular, sigma = objective.ranks() != self.form.widths, math.sqrt(objective.variance)
        point = self._scaled(step.point, sigma**2)
        point[np.flatnonzero(self._diagonal)] += 0.2 * singular * sigma**2
        parts, fits = [], iter(step.fits)
        for tail in self._tails:
            fitted, scale, sites = next(fits) if tail else None, sigma, np.zeros((2, tail.n if tail else self.form.n))
            if fitted and (group := fitted.tail.group):
                scale = math.sqrt(point[self._held[group.index]]) if group.index in self._held else 1.0
                if fitted.tail in self.em.held_scales:
                    scale = sigma * math.sqrt(step.point[self._held[group.index]])
                # With no variance the effects' distribution is arbitrary, so it returns to its starting values.
                if group.index in self._held and step.point[self._held[group.index]] < 1e-8:
                    fitted = replace(fitted, coordinates=self.em.box(fitted.tail)[1][1 : 1 + len(fitted.tail.names)])
            sites[0] = (fitted.inverses if fitted else 1) / scale**2
            sites[1] = fitted.skew * (1 - fitted.inverses) / scale if fitted else 0
            parts.append(Items(sites, np.empty(0), 0.0, scale, fitted))
        point[list(self._held.values())] = 1
        sites = np.hstack([part.sites for part in parts])
        return replace(
            self._step(sites, State(sites, point, 0.0, 0.0, np.empty(0), parts), maximise=False), gain=math.inf
        )

    def resume(
        self, sites: list[np.ndarray], point: np.ndarray, sigma: float, scales: list[float], fits: list[FittedTail]
    ) -> State:
        """From a `relative_point`, and the precisions and means of each distribution's sites in units of its scale."""
        items = (
            [] if self._tails[0] else [Items(np.outer([sigma**-2, 0], np.ones(self.form.n)), np.empty(0), 0.0, sigma)]
        )
        for (precisions, means), size, fitted in zip(sites, scales, fits, strict=True):
            scale = max(size, _NARROWEST * sigma)
            items.append(
                Items(np.array([precisions / scale**2, precisions * means / scale]), np.empty(0), 0.0, scale, fitted)
            )
        point = self._scaled(point, sigma**2)
        point[list(self._held.values())] = 1
        joined = np.hstack([part.sites for part in items])
        return self._step(joined, State(joined, point, 0.0, 0.0, np.empty(0), items))

    def converge(self, state: State) -> State | None:
        """By Anderson's acceleration of damped steps, each shortened if it leaves the sites much further from rest.

        None if Laplace errors are left with no random effects. The sites then have no limit, and EM is exact.
        """
        best, share, lowest, stalled = state, 0.8, math.inf, 0
        anderson = Anderson(state.sites.size, sum(part.misfit.size for part in state.parts), _MEMORY, 1e-8)
        for _ in range(_MOST_STEPS):
            change = np.hstack([part.sites for part in state.parts]) - state.sites
            target = state.sites + share * change
            move = anderson.accelerate(target, np.concatenate([part.misfit for part in state.parts])) - target
            move /= np.maximum(np.abs(move[0]) / target[0] / 0.7, 1)  # no precision changes by more than 70%
            earlier, state = state, self._step(target + move, state)
            for shrink in share * 0.3 ** np.arange(anderson.count == 1, 4):
                if state.gain < 3 * earlier.gain:
                    break
                state = self._step(earlier.sites + shrink * change, earlier)
                anderson.restart()
            best = state if state.gain < best.gain else best
            if state.gain < min(1e-9 + 3e-12 * self.form.n, 3e-7):
                break
            lowest, stalled = (state.gain, 0) if state.gain < 0.7 * lowest else (lowest, stalled + 1)
            if stalled > 15:
                share, lowest, stalled = max(share / 2, 0.1), state.gain, 0
                anderson.restart()
        laplace = self._tails[0] is not None and self._tails[0].kind == Mixing.LAPLACE
        largest = np.abs(self.relative_point(best)[: len(self._diagonal)]).max(initial=0)
        return None if laplace and largest < 1e-10 and not self.objective.is_restricted else best

    def _factor_scales(self, scales: list[float]) -> dict[int, float]:
        return {t.group.index: scale for t, scale in zip(self._tails, scales, strict=True) if t and t.group}

    def relative_point(self, state: State) -> np.ndarray:
        """The covariances over sigma^2."""
        point, sigma = state.point.copy(), state.scales[0]
        for f, scale in self._factor_scales(state.scales).items():
            point[self._places[f]] *= scale**2 * (f not in self._held or scale > 30 * _NARROWEST * sigma)
        return self._scaled(point, sigma**-2)

    def _scaled(self, point: np.ndarray, factor: float) -> np.ndarray:
        """Hyperparameters follow the covariances, and have no such units."""
        return np.r_[factor * point[: len(self._diagonal)], point[len(self._diagonal) :]]

    @contextmanager
    def _scales_in_sites(self) -> Iterator[None]:
        """The objective is EM's, for which sigma and those scales are parameters."""
        objective, of_em = self.objective, (self.objective.chart, self.objective.stated_variance)
        objective.chart, objective.stated_variance = self._chart, 1.0
        objective.hold(self._held)
        try:
            yield
        finally:
            objective.chart, objective.stated_variance = of_em
            objective.hold(())

    def _step(self, sites: np.ndarray, latest: State, maximise: bool = True) -> State:
        stop_if_abandoned()
        engine, objective = self.engine, self.objective
        precisions, means = (
            [sites[0, span] for span in self.spans],
            [sites[1, span] / sites[0, span] for span in self.spans],
        )
        shift, root_weights = np.zeros(self.form.gram.size), engine.response.root_weights
        for tail, precision, mean in zip(self._tails, precisions, means, strict=True):
            if tail and tail.group:
                objective.set_levels(tail.group.index, precision, 0.0)
                shift[tail.group.equations] = np.repeat(mean, tail.dimension)
        objective.set_rows(precisions[0] * root_weights**2, engine.response.y - means[0] / root_weights, shift, 0.0)
        with self._scales_in_sites():
            point, value, gain = objective.maximise(1e-12 if maximise else math.inf, latest.point)
            if not math.isfinite(value):
                raise self.em.no_maximum()
            v, _, blocks, _, _, leverages = objective.moments(point)
        effects = objective.state()[0] + shift

        parts: list[Items] = []
        for tail, precision, mean, before in [*zip(self._tails, precisions, means, latest.parts, strict=True)][::-1]:
            if tail and (group := tail.group):
                found, variances = effects[group.equations], blocks[group.index].trace(axis1=1, axis2=2)
            else:
                found = (engine.response.y - self.form.rows.predictor(effects)) * root_weights
                variances = np.maximum(leverages, 0) * root_weights**2
            if not tail:
                parts.append(self._normal(found, variances, precision, sum(part.missed for part in parts)))
            elif tail.group and tail.dimension > 1:
                parts.append(self._vectors(v[tail.group.equations], blocks[tail.group.index], precision, before))
            else:
                left = np.maximum(1 - precision * variances, 1e-13)
                cavity = found + (found - mean) * precision * variances / left, variances / left
                least = _NARROWEST * latest.scales[0] if tail.group else 0.0
                parts.append(self._tilted(*cavity, precision, mean, before, least))
        parts.reverse()
        gain += sum(part.gain + part.misfit @ part.misfit for part in parts)
        value += (
            sum(np.log(each).sum() * (t.dimension if t else 1) for t, each in zip(self._tails, precisions, strict=True))
            / 2
        )
        loglik = value + sum(part.correction for part in parts)
        return State(sites, point, loglik, gain, effects, parts)

    def _normal(self, errors: np.ndarray, variances: np.ndarray, precisions: np.ndarray, missed: float) -> Items:
        """Normal errors, whose variance takes a step of Fisher's scoring under the cavities."""
        variance, left = 1 / precisions.mean(), 1 - precisions * variances
        score, information = precisions @ errors**2 - left.sum() + missed, left @ left + 1e-300
        change = np.clip(score / information, -0.5, 2) * (self.engine.has_sigma and "sigma" not in self.em.table.held)
        sites = np.outer([1 / variance / (1 + change), 0], np.ones(len(errors)))
        return Items(sites, np.array([change * math.sqrt(information) / 2]), 0.0, math.sqrt(variance))

    def _vectors(self, v: np.ndarray, blocks: np.ndarray, precisions: np.ndarray, before: Items) -> Items:
        """Levels with several effects, in units of the root of their covariance in the Gaussian half.

        A level's site has one precision and no mean. So that half finds the covariance's shape, and the tail its size.
        """
        assert before.fitted
        tail, levels, (sizes, axes) = before.fitted.tail, v.reshape(len(blocks), -1), np.linalg.eigh(blocks)
        left = np.maximum(1 - precisions[:, None] * sizes, 1e-9)
        r, variances = np.einsum("la,lab->lb", levels, axes) / left, np.maximum(sizes, 1e-300) / left
        likelihood = _CavityLikelihood(before, r, variances, np.zeros(tail.n), self.em)
        x, (value, _, scale, rows), gain = likelihood.maximise(0.0)
        coordinates, totals = x[1 : 1 + len(tail.names)], variances + 1 / precisions[:, None]
        across = (np.square(levels[:, 1:]).sum(axis=1) + sizes.sum(axis=1)) / scale**2
        values = likelihood.mixture.move_to(coordinates)
        fitted = FittedTail(tail, levels[:, 0] / scale, across, coordinates, values, 1.0, 0.0, value, *rows[4:])
        normal = -(np.log(2 * math.pi * totals) + r**2 / totals).sum() / 2
        missed = rows[2].sum() - np.sum(variances / totals * (r**2 / totals - 1))
        misfit = np.log(rows[1] / precisions) * left.max(axis=1) / 2
        return Items(
            np.array([rows[1], np.zeros(tail.n)]), misfit, value - normal, scale, fitted, gain, missed, likelihood.model
        )

    def _tilted(
        self, r: np.ndarray, v: np.ndarray, precisions: np.ndarray, means: np.ndarray, before: Items, least: float
    ) -> Items:
        """For cavities with the means r and the variances v."""
        assert before.fitted
        tail = before.fitted.tail
        blur = np.zeros(tail.n) if tail.group else self.engine.response.blur
        # Newton's steps for beta need several rows within the Laplace distribution's cusp.
        wider = np.maximum(0.1 * before.scale**2 / tail.n - v, 0) * (tail.kind == Mixing.LAPLACE and not tail.group)
        likelihood = _CavityLikelihood(before, r, v + wider, blur, self.em)
        x, (value, _, scale, rows), gain = likelihood.maximise(least)
        scores, curvatures, rests, along, inverses, mixing_means = rows
        rests, along = rests + wider / scale**2 * curvatures, along + wider / scale**2 * scores
        mixture, coordinates = likelihood.mixture, x[1 : 1 + len(tail.names)]
        values, width, spread = mixture.move_to(coordinates), math.exp(2 * mixture.spread), v / scale**2

        # An outlier's site would have a precision near or below zero, and a far mean that misleads its neighbours. So
        # none gets less than about its weight in EM, and all then shrink alike, to keep the total information.
        own = np.maximum(curvatures / rests, (1 + np.abs(scores * along)) / (width + along**2))
        raised = own / (1 + own * spread)
        own *= 1 - min((raised - curvatures).sum() / (raised**2 / own).sum(), 0.5)
        sites = np.array([own / scale**2, (own * along - scores) / scale])

        old, new, total = precisions / (1 + precisions * v), own / (scale**2 + own * v), v + width * scale**2
        total = total / (1 + np.maximum(old, new) * total)
        misfit = np.concatenate([(scores / scale - old * (r - means)) * np.sqrt(total), (new - old) * total])
        normal = (np.log(old / (2 * math.pi)) - old * (r - means) ** 2).sum() / 2
        across = spread * rests + blur / scale**2
        fitted = FittedTail(tail, along, across, coordinates, values, 1.0, mixture.skew, value, inverses, mixing_means)
        fitted.cavities = np.array([along + spread * scores, spread, blur / scale**2])
        return Items(sites, misfit, value - normal, scale, fitted, gain, model=likelihood.model)


class _CavityLikelihood:
    """Of a distribution's log width, its coordinates and, if the intercept must follow the skew, its centre."""

    def __init__(self, before: Items, r: np.ndarray, v: np.ndarray, blur: np.ndarray, em: Em) -> None:
        fitted, scale, self.model = before.fitted, before.scale, before.model
        assert fitted
        self._slow = before.gain + 1e-9  # a promised gain of half this shows that `model` is stale
        tail, self._unit, self._has_scale = fitted.tail, scale, fitted.tail not in em.held_scales
        self._n, self.mixture, (self._least, _, self._most) = tail.n, tail.mixture(1), em.box(tail)
        self._at = GivenCavities(
            scale, blur, self.mixture, fitted.coordinates, em.tilts_of(tail), tail.ones, self._has_scale, r, v
        )

    def _differences(self, x: np.ndarray, here: _Value) -> _Model:
        others = [self._at(x + 1e-3 * step) for step in np.eye(len(x))]
        curvature = np.array([here[1] - other[1] for other in others]) / 1e-3
        return (curvature + curvature.T) / 2, np.array([(other[3] - here[3]).ravel() for other in others]) / 1e-3

    def maximise(self, narrowest: float) -> tuple[np.ndarray, _Value, float]:
        """Newton's method. Returns the point, what is there, and the gain that the first step promised."""
        x, least, most = self._at.start, self._least, self._most
        least[0], most[0] = x[0] + np.clip(math.log(narrowest / self._unit + 1e-300), -_REACH, 0), x[0] + _REACH
        if not self._has_scale:
            least[0] = most[0] = x[0]
        here, promises = self._at(x), []
        for _ in range(4):
            step = bounded_step(x, here[1], self.model[0], (least, most)) if self.model else None
            if self.model is None or step is None or np.abs(step.move).max() > _SHORT or step.decrement > self._slow:
                self.model = self._differences(x, here)
                step = bounded_step(x, here[1], self.model[0], (least, most))
            promises.append(step.decrement / 2)
            if np.abs(step.move).max() < _SHORT:  # so the integrals can be extrapolated
                move = np.clip(x + step.move, least, most) - x
                rows = here[3] + (move @ self.model[1]).reshape(here[3].shape)
                if (np.abs(rows[2] - here[3][2]) <= np.abs(here[3][2]) / 2).all():
                    scale = self._unit * self._at.scale_at(x + move)
                    return x + move, (here[0] + move @ here[1] / 2, here[1], scale, rows), promises[0]
            if (found := line_search(self._at, x, here[0], step, (least, most))) is None:
                promises[-1] *= promises[-1] > 1e-3  # on a flat ridge, a small one is only the error of the integrals
                break
            x, here = found
            if promises[-1] < 0.01 + 1e-2 * self._n:
                break
        self.model = None
        return x, here, promises[0]
