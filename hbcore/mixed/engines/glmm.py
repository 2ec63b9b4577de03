"""The response of a GLMM: its starting values, its default priors and the moves of its sampler."""

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from hbcore._checks import listing
from hbcore._native.families.row_likelihood import LEAST_SHAPE, RowLikelihood
from hbcore._native.mme.gram import Gram
from hbcore._native.moves.glm_moves import Linearisation, Stretch
from hbcore._native.moves.shapes import FamilyShapes
from hbcore._native.moves.state import Move, Setup, State
from hbcore._native.moves.transport import GlmState, TransportBlock
from hbcore._runtime import single_blas_thread, warn
from hbcore.distributions import HalfCauchy, HalfStudentT, LogNormal
from hbcore.distributions.base import Continuous
from hbcore.families.shapes import Shape
from hbcore.mcmc import Variable
from hbcore.mixed.engines.regression import Regression
from hbcore.mixed.engines.response import ResponsePart
from hbcore.mixed.families import Family, GlmResponse
from hbcore.mixed.families.response import FIRST_DISPERSION
from hbcore.mixed.form.predictors import DISPERSION, ZERO_INFLATION, describe
from hbcore.mixed.form.replicates import Replicates, alike_in_design
from hbcore.mixed.form.standard import StandardForm
from hbcore.mixed.form.units import count_in
from hbcore.mixed.parameters import table
from hbcore.mixed.priors.glmm import GlmmPriors
from hbcore.mixed.priors.link_scale import link_prior, width_of_levels
from hbcore.mixed.priors.stated import SD_DF, SD_SCALE, Priors, Scalar, Units

_FEW_VALUES = 8000  # of X, for which BLAS starts no threads


class GlmRows(ResponsePart):
    def __init__(self, form: StandardForm, family: Family, y: np.ndarray) -> None:
        self.form, self.family, self.observed = form, family, GlmResponse(family, form.design, form.design.y)
        if self.observed.unit != form.unit:
            count_in(form, self.observed.unit)
        if y is not form.design.y:
            self.observed = GlmResponse(family, form.design, y, form.unit)
        self.likelihood = self.observed.likelihood()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.form, self.family, self.observed.y)

    @property
    def title(self) -> str:
        return f"{self.family.title} {'mixed ' * bool(self.form.groups)}model ({self.family.link} link)"

    @cached_property
    def frequencies(self) -> np.ndarray | None:  # type: ignore[override]
        return None if (self.observed.weights == 1).all() else self.observed.weights

    def notes(self) -> list[str]:
        design, labels = self.form.design, self.form.design.response_labels
        notes = [] if labels is None else [f"Success: {design.response_name} = {labels[1]}"]
        notes += [self.observed.limits.describe()] if self.observed.limits else []
        return notes + [describe(name, self.form.predictors[name].design) for name in self.observed.further]

    @cached_property
    def regression(self) -> Regression:
        """Of the mean alone."""
        observed = self.observed.of_mean()
        with single_blas_thread() if self.form.design.X.size > _FEW_VALUES else nullcontext():
            return Regression(
                self.form.of_mean, observed, observed.likelihood() if self.form.predictors else self.likelihood
            )

    def start(self) -> np.ndarray:
        """Of a search: the dispersion, if it is one number, any shapes, and the whitened beta."""
        dispersion = self.regression.dispersion
        further = [self._constant(name, self.observed.start(name, dispersion)) for name in self.observed.further]
        scalars = [dispersion or FIRST_DISPERSION] * self.likelihood.has_dispersion
        scalars += [to_point(shape, shape.start) for shape in self.family.shapes]
        return np.concatenate([scalars, self.form.in_order(np.concatenate([self.regression.coefficients, *further]))])

    def _constant(self, predictor: str, value: float) -> np.ndarray:
        """The whitened coefficients that bring a predictor nearest to one value."""
        form = self.form.predictors[predictor]
        return form.fixed.regress(form.weighted(np.full(form.n, value) - form.offset))

    @cached_property
    def replicates(self) -> Replicates | None:
        return self.observed.replicates(alike_in_design(self.form.rows, self.form.n))

    def _merged_in(self, form: StandardForm) -> Replicates | None:
        """Another form has shrunk columns too, in which the rows may differ."""
        return self.replicates if form is self.form else None

    @property
    def _changes_likelihood(self) -> bool:
        return bool(self.family.shapes)

    def _own_likelihood(self, merged: Replicates | None) -> RowLikelihood:
        """For one search or chain, which changes its shapes."""
        return self.observed.likelihood(False, merged) if merged or self._changes_likelihood else self.likelihood

    def paired(self, merged: Replicates | None = None) -> tuple[RowLikelihood, np.ndarray]:
        """For the form's `paired_rows`, perhaps merged: the likelihood, and weights of a typical size."""
        weights = [self.regression.weights, *[self.observed.weights / 4] * len(self.observed.further)]
        weights = [merged.total(own) for own in weights] if merged else weights
        if not self.form.predictors:
            return self._own_likelihood(merged), weights[0]
        likelihood = self.observed.likelihood(True, merged)
        return likelihood, np.concatenate([*weights, np.zeros(likelihood.n - len(weights) * len(weights[0]))])

    def separation(self) -> str | None:
        if not (names := self.regression.separating):
            return None
        return f"separation: {listing(names)} can predict {self.form.design.response_name} perfectly in some rows"

    @cached_property
    def pure_factor(self) -> str | None:
        """The name of a factor whose every level has only successes or only failures, some of them more than one."""
        observed = self.observed
        for group in self.form.groups if self.family.distribution.has_trials else []:
            factor = group.factor
            if "Intercept" in factor.columns:
                events, trials = np.bincount(factor.codes, observed.events), np.bincount(factor.codes, observed.trials)
                if trials.max() > 1 and ((events == 0) | (events == trials)).all():
                    return factor.name
        return None

    def scalars(self) -> list[table.Scalar]:
        return [table.Scalar(self.family.dispersion_name, {"above": 0}, float)] * self.likelihood.has_dispersion + [
            table.Scalar(shape.name, {"above": shape.least, "below": shape.most}, partial(to_point, shape))
            for shape in self.family.shapes
        ]

    def variables(self) -> list[Variable]:
        return [Variable(shape.name) for shape in self.family.shapes]

    def priors(self, stated: Mapping[str, Any] | None, tails: Sequence[Any] = ()) -> Priors:
        return GlmmPriors(self.form, self.units(), stated, tails, self.family.shapes)

    def _dispersion_prior(self) -> Continuous:
        """It follows the units of the response, where the dispersion has any."""
        observed = self.observed
        if self.family.distribution.is_additive:
            spread = np.std(observed.events) * np.exp(np.log(observed.trials).mean() / 2)
            return HalfStudentT(SD_DF, SD_SCALE * spread)
        if self.family.name == "tweedie":  # its units are those of y^(2 - power), so the prior must cover every power
            log_mean = np.log(observed.events.mean())
            return LogNormal(np.log(self.regression.dispersion), np.hypot(2.5, log_mean / 2))
        return HalfCauchy(1.0)

    def units(self) -> Units:
        form, observed = self.form.of_mean, self.observed.of_mean()
        centre = observed.overall_predictor() if form.constant is not None else 0.0
        start = self.regression.dispersion or FIRST_DISPERSION
        scalar = None
        if self.likelihood.has_dispersion:
            scalar = Scalar(self.family.dispersion_name, self._dispersion_prior(), 1.0, start)
        estimate = None if self.separation() else self.regression.coefficients
        mean = np.zeros(form.p) if form.constant is None else centre * form.constant
        width, mean_width, separated = link_prior(form, observed, mean, estimate)
        separated = separated if separated is None else np.pad(separated, [(0, 0), (0, self.form.p - form.p)])
        # A continuous response's dispersion has no natural size, so its prior is centred on a rough estimate.
        centres = {DISPERSION: np.log(self.regression.dispersion or 1), ZERO_INFLATION: 0}
        further = np.concatenate([[], *(self._constant(name, centres[name]) for name in self.observed.further)])
        origin = np.zeros(self.form.p)
        return Units(
            centre, 1.0, width, origin, 1.0, scalar, mean_width=mean_width, separated=separated, further=further
        )

    def level_sd(self, trait: int, n_levels: int) -> float:
        return width_of_levels(self.form.of_mean, self.observed.of_mean(), self.regression.coefficients)

    def before_sampling(self) -> None:
        if separation := self.separation():
            warn(f"There is {separation}, so the size of that effect comes from its prior.")

    def _intercepts(self, form: StandardForm) -> np.ndarray:
        """In a location-scale model: for each predictor, the whitened coefficients that add one to it."""
        constants = [own.constant for own in form.predictors.values()]
        if form is not self.form or not self.family.has_scale_formula or any(own is None for own in constants):
            return np.empty((0, form.p))
        return block_diag(*constants)

    def chain(self, setup: Setup, form: StandardForm, gram: Gram | None) -> tuple[State, list[Move]]:
        merged, rows = self._merged_in(form), form.rows
        start = self.observed.own_predictors(self.regression.dispersion)
        if merged:
            rows, start = merged.rows_of(rows), merged.pick(start)
        state = GlmState(setup, gram or form.gram.copy(), rows, self._own_likelihood(merged))
        blocks = [TransportBlock(state, planned) for planned in setup.plan]
        bounds = np.divide(self.family.link_function.domain, self.observed.unit)
        shapes = [FamilyShapes(state, self.family.shapes, self._intercepts(form))] if self.family.shapes else []
        return state, [Linearisation(state, start, *bounds), *blocks, *shapes, Stretch(state)]


def to_point(shape: Shape, value: float) -> float:
    """The scalar that stands for a shape in a fit. It is zero near the shape's upper limit."""
    return max(math.exp(min(-shape.unbounded(value), 700)) - LEAST_SHAPE, 0.0)


def from_point(shape: Shape, scalar: float) -> float:
    return float(shape.bounded(-math.log(max(scalar, 0) + LEAST_SHAPE)))
