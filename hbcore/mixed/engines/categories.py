"""Ordinal and categorical responses as kinds of GLMM: their likelihoods, starts and tests for separation."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from scipy import special

from hbcore._checks import listing
from hbcore._native.families.multinomial import MultinomialLikelihood
from hbcore._native.families.ordinal import OrdinalLikelihood
from hbcore._native.families.row_likelihood import RowLikelihood
from hbcore._native.mme.gram import Gram
from hbcore._native.moves.gaps import Gaps
from hbcore._native.moves.glm_moves import Linearisation, Stretch
from hbcore._native.moves.state import Move, Setup, State
from hbcore._native.moves.transport import GlmState, TransportBlock
from hbcore._optimise import least_squares_step
from hbcore.mcmc import Variable
from hbcore.mixed.engines.glmm import GlmRows
from hbcore.mixed.engines.regression import Regression, moving_columns
from hbcore.mixed.families import Family, GlmResponse
from hbcore.mixed.families.categories import CategoryFamily, category_family
from hbcore.mixed.form.predictors import DISPERSION, MEAN, StackedForm, predictor_of
from hbcore.mixed.form.replicates import Replicates
from hbcore.mixed.form.standard import StandardForm
from hbcore.mixed.parameters.table import Scalar
from hbcore.mixed.priors.categories import MultinomialPriors, OrdinalPriors
from hbcore.mixed.priors.link_scale import LINK_SD, MEAN_SD, width_of_stacked
from hbcore.mixed.priors.stated import Priors, Units

_SAMPLED = 30  # rows of each category for each column, which mostly suffice to rule out separation


class CategoryResponse(GlmResponse):
    """`codes` number the rows' categories from zero, and `shares` are the categories' of all the weight."""

    family: CategoryFamily

    def __init__(self, family: CategoryFamily, design: Any, y: np.ndarray) -> None:
        super().__init__(family, design, y, 1.0)
        self.codes = family.categories.codes(y)
        totals = np.bincount(self.codes, self.weights, len(family.labels))
        if not totals.all():
            raise ValueError(f"no row of {design.response_name} is in the category {family.labels[totals.argmin()]!r}")
        self.shares = totals / totals.sum()

    @property
    def has_residual(self) -> bool:
        return True

    @cached_property
    def marginal(self) -> np.ndarray:
        """With no effects: the thresholds, or the log odds against the first category."""
        if self.family.is_ordinal:
            return self.family.link_function.predictor(self.shares.cumsum()[:-1].clip(1e-300, 1 - 1e-15))
        return np.log(self.shares[1:] / self.shares[0])

    def likelihood(self, with_pairs: bool = False, merged: Replicates | None = None) -> RowLikelihood:
        family, m = self.family, 1 + len(self.further)
        codes, _, weights, offset = self._by_row(self.codes, self.trials, with_pairs, merged)
        arguments = family.density, codes, weights, offset
        if family.is_ordinal:
            return OrdinalLikelihood(*arguments, np.diff(self.marginal), family.anchor, m > 1, with_pairs)
        return MultinomialLikelihood(*arguments, m + 1, with_pairs)

    def start(self, predictor: str, dispersion: float) -> float:
        return 0.0 if self.family.is_ordinal else self.marginal[self.family.predictors.index(predictor)]

    def overall_predictor(self) -> float:
        return (-self.marginal[self.family.anchor] if self.family.is_ordinal else self.marginal[0]) - self.offset.mean()

    def own_predictors(self, dispersion: float) -> np.ndarray:
        starts = [self.offset + self.overall_predictor()]
        return np.concatenate(starts + [np.full(len(self.y), self.start(name, 0)) for name in self.further])


class CategoryRows(GlmRows):
    family: CategoryFamily
    observed: CategoryResponse

    def __init__(self, form: StandardForm, family: CategoryFamily, y: np.ndarray) -> None:
        self.form, self.family, self.observed = form, family, CategoryResponse(family, form.design, y)
        self.categories, self.ordinal = family.categories, family.ordinal if family.is_ordinal else None
        self.likelihood = self.observed.likelihood()

    @abstractmethod
    def _orderings(self, rows: np.ndarray) -> np.ndarray:
        """A matrix A for these rows, such that moving the parameters by d lowers no row's likelihood if A d >= 0."""

    @abstractmethod
    def _moving(self, direction: np.ndarray) -> list[str]:
        """The coefficients that such a d moves."""

    @cached_property
    def _separating(self) -> list[str]:
        """If some rows alone bound every direction, so do all (Albert and Anderson, 1984)."""
        if self.form.fixed.flat:  # whose levels can be separated only in the end categories, with the gaps held
            return self.regression.separating
        own = [np.flatnonzero(self.observed.codes == code) for code in range(len(self.family.labels))]
        some = np.concatenate([rows[:: max(len(rows) // (_SAMPLED * self.form.of_mean.p + 1), 1)] for rows in own])
        if len(some) < self.form.n and _has_full_rank(A := self._orderings(some)) and _recession(A) is None:
            return []
        direction = _recession(self._orderings(np.arange(self.form.n)))
        return [] if direction is None else self._moving(direction)

    def separation(self) -> str | None:
        if not (self.form.of_mean.p and self._separating):
            return None
        names, response = listing(self._separating), self.form.design.response_name
        return f"separation: {names} can rule out categories of {response} perfectly in some rows"

    @cached_property
    def pure_factor(self) -> str | None:
        codes = self.observed.codes
        for factor in [group.factor for group in self.form.groups if group.factor.is_plain]:
            if factor.n_levels < len(codes) and factor.columns[0].rpartition(":")[2] == "Intercept":
                own = np.empty(factor.n_levels, codes.dtype)
                own[factor.codes] = codes
                if np.array_equal(own[factor.codes], codes):
                    return factor.name
        return None


def _has_full_rank(A: np.ndarray) -> bool:
    return bool(np.linalg.eigvalsh(A.T @ A)[0] > 1e-10 * len(A))


def _recession(A: np.ndarray) -> np.ndarray | None:
    """A direction d with A d >= 0, if there is one: that in which a logistic regression of successes on A runs off."""
    eta = np.zeros(len(A))
    for _ in range(200):
        score = special.expit(-eta)
        step = least_squares_step(A, score, score * (1 - score))
        change = A @ step
        if change @ score < 1e-8:
            break
        eta += change / max(1, (np.minimum(eta, 0) - eta - change).max() / 4)  # no row goes far the wrong way
    return None if np.abs(change).max() < 0.05 or _has_full_rank(A[score > 1e-6]) else step


class OrdinalRows(CategoryRows):
    @property
    def _changes_likelihood(self) -> bool:
        return True

    def notes(self) -> list[str]:
        lines = [f"Categories: {' < '.join(self.family.categories.names)}", *super().notes()[1:]]
        if self.form.predictors and self.form.design.encoder.origin.any():  # type: ignore[attr-defined]
            lines.append("The scale is one at the means of its columns, since zero is far from their values.")
        return [line.replace("Log dispersion", "Log scale") for line in lines]

    def _orderings(self, rows: np.ndarray) -> np.ndarray:
        """Each row's upper threshold less its eta, and its eta less its lower threshold."""
        form, codes, last = self.form.of_mean, self.observed.codes[rows], len(self.family.labels) - 1
        X, thresholds = form.fixed.columns[rows], np.delete(np.eye(last), self.family.anchor, axis=1)
        below, above = codes < last, codes > 0
        return np.block([[-X[below], thresholds[codes[below]]], [X[above], -thresholds[codes[above] - 1]]])

    def _moving(self, direction: np.ndarray) -> list[str]:
        return moving_columns(self.form.of_mean, direction[: self.form.of_mean.p])

    def start(self) -> np.ndarray:
        return np.r_[np.diff(self.observed.marginal), super().start()]

    def scalars(self) -> list[Scalar]:
        return [Scalar(name, {"above": 0}, float) for name in self.family.ordinal.gap_names]

    def variables(self) -> list[Variable]:
        names = self.family.ordinal.threshold_names
        return [Variable("thresholds", (len(names),), [names])]

    def priors(self, stated: Mapping[str, Any] | None, tails: Sequence[Any] = ()) -> Priors:
        return OrdinalPriors(self.form, self.units(), stated, tails, np.diff(self.observed.marginal))

    def chain(self, setup: Setup, form: StandardForm, gram: Gram | None) -> tuple[State, list[Move]]:
        state, (*moves, stretch) = super().chain(setup, form, gram)
        assert isinstance(state, GlmState)
        priors, names = setup.priors, self.family.ordinal.gap_names
        free = [None if name in priors.held else prior for name, prior in zip(names, priors.gaps, strict=True)]
        in_mean = [[predictor_of(column) == MEAN for column in group.factor.columns] for group in form.by_size]
        level, row_levels = np.zeros(self.form.p), np.empty(0)
        if scale := self.form.predictors.get(DISPERSION):
            level[self.form.of_mean.p :] = own = self._constant(DISPERSION, 1.0)
            row_levels = scale.fixed.predict(own)
            row_levels = merged.pick(row_levels) if (merged := self._merged_in(form)) else row_levels
        in_mean.append([place < self.form.of_mean.p for place in range(self.form.p)])
        held = [priors.held.get(name, 1.0) for name in names]
        return state, [*moves, Gaps(state, free, held, in_mean, level, row_levels), stretch]


class BinaryRows(CategoryRows):
    """Two unordered categories, which need only one predictor."""

    def notes(self) -> list[str]:
        names = self.family.categories.names
        return [f"Log odds of {listing(names[1:])} against {self.form.design.response_name} = {names[0]}"]

    def _orderings(self, rows: np.ndarray) -> np.ndarray:
        """Each row's log odds of its own category against each other one."""
        codes, forms = self.observed.codes[rows], list(self.form.predictors.values()) or [self.form]
        units = np.eye(len(forms) + 1)[:, 1:]
        others = (codes + np.arange(1, len(units))[:, None]) % len(units)
        signs = np.moveaxis(units[codes] - units[others], -1, 0)
        blocks = [sign[..., None] * form.fixed.columns[rows] for sign, form in zip(signs, forms, strict=True)]
        return np.concatenate(blocks, axis=-1).reshape(-1, self.form.p)

    def _moving(self, direction: np.ndarray) -> list[str]:
        return moving_columns(self.form, direction)


class _NoEffects(Regression):
    """The first category's part of a start at the overall shares."""

    def __init__(self, coefficients: np.ndarray, weights: np.ndarray) -> None:
        self.coefficients, self.weights, self.dispersion, self.separating = coefficients, weights, 0.0, []


class MultinomialRows(BinaryRows):
    form: StackedForm

    @cached_property
    def regression(self) -> Regression:
        observed = self.observed
        weights = observed.weights * observed.shares[1] * (1 - observed.shares[1])
        return _NoEffects(self._constant(next(iter(self.form.predictors)), observed.overall_predictor()), weights)

    @cached_property
    def _separating(self) -> list[str]:
        """With a sparse X, those that separate one category from all the rest."""
        if not self.form.fixed.flat:
            return super()._separating
        form, found = self.form.of_mean, list[str]()
        for code, name in enumerate(self.family.categories.names):
            observed = GlmResponse(Family("binomial", "logit"), form.design, 1.0 * (self.observed.codes == code))
            found += [f"{name}:{each}" for each in Regression(form, observed, observed.likelihood()).separating]
        return found

    def level_sd(self, trait: int, n_levels: int) -> float:
        """A log odds is the difference of two categories' effects."""
        return LINK_SD / 2**0.5

    def paired(self, merged: Replicates | None = None) -> tuple[RowLikelihood, np.ndarray]:
        likelihood, eta = self.observed.likelihood(True, merged), self.observed.own_predictors(0)
        eta = merged.pick(eta) if merged else eta
        return likelihood, likelihood.expand(np.pad(eta, (0, likelihood.n - len(eta))))[2]

    def chain(self, setup: Setup, form: StandardForm, gram: Gram | None) -> tuple[State, list[Move]]:
        """The log odds share their reference, so an approximation needs the weights between them."""
        merged = self._merged_in(form)
        rows = merged.rows_of(form.paired_rows) if merged else form.paired_rows
        state = GlmState(setup, gram or form.gram.copy(), rows, self.observed.likelihood(True, merged))
        blocks = [TransportBlock(state, planned) for planned in setup.plan]
        start = (self.form.layers @ self.observed.own_predictors(0).reshape(len(form.predictors), -1)).ravel()
        start = merged.pick(start) if merged else start
        return state, [Linearisation(state, start, -np.inf, np.inf), *blocks, Stretch(state)]

    def units(self) -> Units:
        form = self.form
        X, mean = form.stacked_fixed(form.layers), self.start()
        width = width_of_stacked(self.observed, X, mean) if form.p else 1.0
        return Units(0.0, 1.0, width, np.zeros(form.p), 1.0, None, mean_width=max(width, MEAN_SD), further=mean)

    def priors(self, stated: Mapping[str, Any] | None, tails: Sequence[Any] = ()) -> Priors:
        return MultinomialPriors(self.form, self.units(), stated, tails)


def kind_of_rows(family: Family) -> type[CategoryRows]:
    own = category_family(family)
    return OrdinalRows if own.is_ordinal else MultinomialRows if len(own.labels) > 2 else BinaryRows
