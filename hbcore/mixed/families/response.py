"""How a table's column is read as the response of a GLMM."""

from copy import copy
from dataclasses import replace
from functools import cache, cached_property
from typing import Self

import numpy as np

from hbcore._native.families.row_likelihood import RowLikelihood
from hbcore.families.family import Family
from hbcore.formula import Design
from hbcore.mixed.families.censoring import Limits
from hbcore.mixed.form.predictors import DISPERSION, ZERO_INFLATION, JoinedDesign, predictors_of
from hbcore.mixed.form.replicates import Replicates

FIRST_DISPERSION = 0.3  # of counts


class GlmResponse:
    """Each row's `events`, or its value, in so many trials, with a weight that multiplies its log-likelihood.

    A censored row also has its `limits`. For errors that are added to the mean, weights are precisions, which
    take the place of the trials. The offset and all predictors of the mean count in multiples of `unit`.
    """

    def __init__(self, family: Family, design: Design, y: np.ndarray, unit: float | None = None) -> None:
        self.family, self.design, self.y = family, design, y
        distribution, n = family.distribution, len(y)
        self.limits = self._read_limits() if family.is_censored else None
        y = y if self.limits is None else self.limits.recorded
        self._require(np.isfinite(y), "finite")
        self._require(distribution.allows(y), distribution.support)
        self.weights = design.row_values.get("weights", np.ones(n))
        self.events, self.trials = y, np.ones(n)
        if y.ndim == 2 and (not distribution.has_trials or y.shape[1] != 2):
            raise ValueError(f"{design.response_name} has {y.shape[1]} columns; only cbind(successes, failures) may")
        if y.ndim == 2:
            self.events, self.trials = y[:, 0], y.sum(axis=1)
        elif distribution.has_trials:
            self._require(y <= 1, "0 or 1, two labels, cbind(successes, failures), or a share of `weights` trials")
            if (y % 1).any():  # shares, so the weights are the trials
                self.events, self.trials, self.weights = y * self.weights, self.weights, np.ones(n)
        elif distribution.is_additive and self.limits is None:
            self.trials, self.weights = self.weights, self.trials
        if distribution.is_count:
            whole = np.abs(self.events - self.events.round()) + np.abs(self.trials - self.trials.round()) < 1e-6
            self._require(whole, "whole numbers of events (with shares, give the trials as weights)")
            self.events, self.trials = self.events.round(), self.trials.round()
            is_constant = not self.events.any() or (distribution.has_trials and (self.events == self.trials).all())
        else:
            is_constant = not np.ptp(y)
        if is_constant:
            raise ValueError(f"the response {design.response_name} is constant, so there is nothing to explain")
        self.unit = unit or self._find_unit()
        self.offset = np.zeros(n) if design.offset is None else design.offset / self.unit
        self.further = predictors_of(design)[1:]
        if DISPERSION in self.further and not distribution.has_dispersion:
            raise ValueError(f"the {family.name} family has no dispersion; for counts, use 'negative_binomial'")
        if family.is_inflated and self.is_binary:
            raise ValueError("zero inflation cannot be told from the mean of a binary outcome; leave it out")
        if distribution.has_dispersion and self.is_binary:
            raise ValueError("a dispersion needs several trials a row; for a binary outcome use family='binomial'")

    def _read_limits(self) -> Limits:
        if self.y.shape[1:] not in ((), (2,)):
            raise ValueError(f"{self.design.response_name} needs a lower and an upper limit for each row")
        distribution = self.family.distribution
        lower, upper = limits = Limits.of(self.y, distribution)
        self._require((lower <= upper) & (np.isfinite(lower) | np.isfinite(upper)), "between ordered limits")
        self._require(np.column_stack([np.isinf(x) | distribution.allows(x) for x in limits]), distribution.support)
        if np.isinf(lower).all() or np.isinf(upper).all():
            raise ValueError(
                f"every row of {self.design.response_name} is censored on one side; check the event's coding"
            )
        return limits

    @property
    def _mean(self) -> float:
        """Of one trial. Under a link it must be positive, though a normal response need not be."""
        if not self.family.distribution.is_additive:
            return float(self.weights @ self.events / (self.weights @ self.trials))
        values = self.events if self.family.is_linear else self.events.clip(0)
        if not (values.any() or self.family.is_linear):
            raise ValueError(
                f"the {self.family.link} link gives a positive mean, but no {self.design.response_name} is"
            )
        return float(np.average(values, weights=self.weights * self.trials))

    def _find_unit(self) -> float:
        """A large change in the linear predictor."""
        if self.family.is_linear:
            centred = self.events if self.design.offset is None else self.events - self.design.offset
            precisions = self.weights * self.trials
            unit = np.average((centred - np.average(centred, weights=precisions)) ** 2, weights=precisions) ** 0.5
            if not unit > 1e-25:
                raise ValueError(f"the response {self.design.response_name} has an sd of {unit:.0e}; rescale it")
            return float(unit)
        lower, upper = (link := self.family.link_function).domain
        return 1.0 if lower else float(min(centre := link.predictor(np.array(self._mean)), upper - centre))

    def _require(self, holds: np.ndarray, condition: str) -> None:
        if not holds.all():
            place = int(np.argmin(holds.reshape(len(holds), -1).all(axis=1)))
            row = place if self.design.rows is None else self.design.rows[place]
            raise ValueError(
                f"the {self.family.name} response {self.design.response_name} must be {condition}, "
                f"but row {row} has {self.y[place]}"
            )

    @property
    def is_binary(self) -> bool:
        return self.family.distribution.has_trials and bool(self.trials.max() == 1)

    @property
    def has_residual(self) -> bool:
        """Whether a random effect for each row could not be told from the family's own variation."""
        return self.is_binary or not self.family.is_count

    @property
    def offsets(self) -> list[np.ndarray]:
        """Of each predictor."""
        parts = list(self.design.parts.values())[1:] if self.further and isinstance(self.design, JoinedDesign) else []
        return [self.offset, *(np.zeros(len(self.offset)) if part.offset is None else part.offset for part in parts)]

    def _stacked_offset(self, with_pairs: bool) -> np.ndarray:
        m = 1 + len(self.further)
        pairs = np.zeros(len(self.offset) * m * (m - 1) // 2 * with_pairs)
        return np.concatenate([*self.offsets, pairs]) if self.further else self.offset

    @property
    def _is_averaged(self) -> bool:
        """Whether the log-density is linear in the response, so that replicates may differ in that."""
        return self.family.name in ("binomial", "poisson") and not self.further

    def replicates(self, in_design: Replicates | None) -> Replicates | None:
        """From the sets of observations that have the same design."""
        columns = [self.trials, *self.offsets, *([] if self._is_averaged else self.limits or [self.events])]
        return in_design and in_design.split_by(values for values in columns if values.min() < values.max())

    def likelihood(self, with_pairs: bool = False, merged: Replicates | None = None) -> RowLikelihood:
        """For the form's `rows`, or with pairs for its `paired_rows`. Any shapes are at their starts."""
        distribution, density = self.family.distribution, self.family.density
        seen = self.weights if self.limits is None else self.weights * np.equal(*self.limits)
        base = 0.0 if self.is_binary else float(seen @ distribution.log_constant(self.events, self.trials))
        distinct, frequencies = np.ones(1), seen.sum(keepdims=True)
        if density.has_dispersion and DISPERSION not in self.further and distribution.has_varying_normaliser:
            distinct, frequencies = self._distinct
        (y, trials), varies = self.limits or (self.events, self.trials), DISPERSION in self.further
        rows = self._by_row(y, trials, with_pairs, merged)
        likelihood = RowLikelihood(density, *rows, base, distinct, frequencies, varies, with_pairs, self.unit)
        likelihood.use_shapes([-shape.unbounded(shape.start) for shape in distribution.shapes])
        return likelihood

    def _by_row(
        self, y: np.ndarray, trials: np.ndarray, with_pairs: bool, merged: Replicates | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Those two, the weights and the offset, for each observation or else for each set of replicates."""
        offset = self._stacked_offset(with_pairs)
        if merged is None:
            return y, trials, self.weights, offset
        weights = merged.total(self.weights)
        y = merged.total(self.weights * y) / weights if self._is_averaged else merged.pick(y)
        return y, merged.pick(trials), weights, merged.pick(offset)

    def weighted_likelihood(self, weights: np.ndarray) -> RowLikelihood:
        """For the form's `paired_rows`, with each row's log-likelihood multiplied by these too."""
        own = copy(self)
        own.weights = self.weights * weights
        vars(own).pop("_distinct", None)
        return own.likelihood(with_pairs=bool(self.further))

    @cached_property
    def _distinct(self) -> tuple[np.ndarray, np.ndarray]:
        """The responses, and the total weight of each."""
        distinct, places = np.unique(self.events, return_inverse=True)
        return distinct, np.bincount(places, self.weights)

    def of_mean(self) -> Self:
        """With no other predictor, and without the zeros if they are a hurdle's. It serves for starts and priors."""
        own = copy(self)
        own.family, own.further = replace(self.family, is_inflated=False), []
        if self.family.density.is_truncated:
            own.weights, own.events = self.weights * (self.events > 0), np.maximum(self.events, 1)
            vars(own).pop("_distinct", None)
        return own

    def rough_dispersion(self, likelihood: RowLikelihood, eta: np.ndarray) -> float:
        """For the mean alone, at this predictor. Counts need none to start from."""
        if self.family.is_count:
            return 0.0
        at = self.family.at(self.unit * eta, {DISPERSION: 1.0} | {each.name: each.start for each in self.family.shapes})
        distribution, value = self.family.distribution, cache(lambda x: likelihood.expand(eta, np.exp(x))[0])
        if distribution.is_additive:  # from the errors' root mean square, which suits all but heavy tails and censoring
            best = np.log(np.average(self.trials * (self.events - at.mean) ** 2, weights=self.weights) + 1e-60) / 2
            steps: tuple[float, ...] = (2, 1, 0.5) if self.limits or self.family.name != "gaussian" else ()
        else:
            best, steps = 0.0, (16, 8, 4, 2, 1, 0.5)
        for step in steps:
            best = max(best - step, best, best + step, key=value)
        return float(np.exp(best))

    def start(self, predictor: str, dispersion: float) -> float:
        """A first guess at a further predictor, given the rough dispersion."""
        zeros = (np.count_nonzero(self.events == 0) + 0.5) / (len(self.events) + 1)
        chance = zeros if self.family.density.is_truncated else zeros / 2
        return float(
            np.log({DISPERSION: dispersion or FIRST_DISPERSION, ZERO_INFLATION: chance / (1 - chance)}[predictor])
        )

    def overall_predictor(self) -> float:
        """Roughly the intercept of a model with no other effect."""
        link = self.family.link_function
        if link.inverse is np.exp:
            top = self.offset.max()
            return float(np.log(self._mean / np.average(np.exp(self.offset - top), weights=self.weights)) - top)
        return float(link.predictor(np.array(self._mean)) / self.unit - self.offset.mean())

    def own_predictors(self, dispersion: float) -> np.ndarray:
        """Finite linear predictors for each row by itself. A count gets one event's worth of the overall rate."""
        link, own = self.family.link_function, self.events
        if self.family.is_count:
            overall = link.inverse(self.unit * np.clip(self.offset + self.overall_predictor(), -700, 700))
            overall = np.clip(overall, 1e-12, 1 - 1e-12 if link.complement else None)
            prior_trials = 1 / (np.minimum(overall, 1 - overall) if link.complement else overall)
            own = (self.events + overall * prior_trials) / (self.trials + prior_trials)
        elif not self.family.is_linear and own.min() <= 0:
            own = (own.clip(0) + self._mean) / 2
        eta = link.predictor(np.minimum(own, 1 - 1e-15) if link.complement else own) / self.unit
        return np.concatenate([eta, *(np.full_like(eta, self.start(name, dispersion)) for name in self.further)])
