"""REML for a GLMM. Maximum likelihood takes the mean's coefficients for known, so many of them bias a dispersion.

Cox and Reid's (1987) adjustment removes that bias to first order if the mean is orthogonal to the other parameters,
and it is exactly REML for normal errors. Neither a zero inflation nor the dispersion of a share is orthogonal, so they
get what is left of Firth's (1993) adjustment. For a parameter psi, the density f and its derivatives by eta, that is

    the sum over rows of  leverage / 2 x E(f'' / f x score of psi)  -  move x E(f' / f x score of psi),

where the moves of eta are those that the same adjustment of the mean's coefficients would cause.
"""

import math
from collections.abc import Iterator
from copy import copy
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np
from scipy import special

from hbcore._native.families.row_likelihood import RowLikelihood
from hbcore._native.fitting.restriction import Restriction
from hbcore._native.mme.layout import Layout
from hbcore.mixed.families import GlmResponse
from hbcore.mixed.families.censoring import Limits
from hbcore.mixed.form.predictors import DISPERSION

if TYPE_CHECKING:
    from hbcore.mixed.fitting.likelihood import MarginalLikelihood

_NEAR_ZERO = 1e-300  # a count that has the density of zero, but cannot be one of the extra zeros
_LEAST_WEIGHT = 1e-6  # below which a row's level is on its way to infinity
_STEP = 1e-4
_NODES = 28


def restriction_at(
    likelihood: "MarginalLikelihood", layout: Layout, point: np.ndarray, effects: np.ndarray
) -> Restriction:
    """`effects` are those of all the equations at the point."""
    engine, form, family = likelihood.engine, likelihood.form, likelihood.engine.family
    rows = _Frozen(likelihood, point, effects)
    kind = _Orthogonal
    if family.is_inflated and family.is_count and not family.density.is_truncated:
        kind = _Inflated
    elif family.distribution.is_chance and family.distribution.has_dispersion:
        kind = _Shares
    own, p = kind(rows), form.of_mean.p
    gram = form.paired_rows.cross_products(engine.response.paired()[1], engine.own_relations())
    constant = form.of_mean.log_fixed_scale + p * math.log(form.unit * math.sqrt(2 * math.pi))
    weighing = rows.held(own.response, own.weights)
    found = Restriction(layout, gram, form.blocks, form.paired_rows, weighing, point, effects, p, constant)
    own.adjust(found)
    return found


class _Frozen:
    """The rows at their frozen predictors, with any response."""

    def __init__(self, likelihood: "MarginalLikelihood", point: np.ndarray, effects: np.ndarray) -> None:
        form, self.family = likelihood.form, likelihood.engine.family
        self.observed, self.n, self.unit = likelihood.engine.response.observed, form.n, form.unit
        self.linear = form.rows.predictor(effects)
        self.scalars = point[likelihood.table.n_packed : len(point) - form.n_dense]
        self.eta = form.unit * (self.observed.offset + self.linear[: form.n])

    def at(self, y: np.ndarray | float, step: float = 0.0) -> np.ndarray:
        """Each log-density less its constant, and the mean's score and weight. `step` is in log dispersion."""
        linear, scalars, n = self.linear.copy(), self.scalars.copy(), self.n
        if DISPERSION in self.observed.further:
            linear[n : 2 * n] += step
        else:
            scalars[:1] *= math.exp(step)
        found = _with_response(self.observed, y, 1.0).likelihood().by_row(linear, scalars)
        return np.array([each[:n] for each in found])

    def with_slopes(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Those, and their slopes by the log of the dispersion."""
        return (here := self.at(y)), (self.at(y, _STEP) - here) / _STEP

    def dispersion(self) -> np.ndarray:
        if DISPERSION not in self.observed.further:
            return self.scalars[:1]
        return np.exp(self.linear[self.n : 2 * self.n] + self.observed.offsets[1])

    def held(self, y: np.ndarray | float, weights: np.ndarray) -> RowLikelihood:
        own = _with_response(self.observed, y, weights).likelihood(with_pairs=bool(self.observed.further))
        own.hold_further()
        return own


class _Orthogonal:
    """The expected weights are `weights` times those at the `response`: that of no score, if the score is linear."""

    def __init__(self, rows: _Frozen) -> None:
        family, self.rows, self.weights = rows.family, rows, rows.observed.weights
        mean = rows.eta if family.is_linear else np.maximum(family.mean(rows.eta), 1e-100)
        self.response = mean * rows.observed.trials if family.distribution.has_trials else mean
        if family.density.is_truncated:
            one, two = rows.at(1.0)[1], rows.at(2.0)[1]
            self.response = 1 - np.minimum(one, 0) / (two - one)
            self.weights = self.weights * (rows.observed.events > 0)

    def adjust(self, restriction: Restriction) -> None:
        """Cox and Reid's determinant is all that is needed."""


class _Inflated(_Orthogonal):
    """Zero inflation changes any score only at zero, by the slope of log f(0) / f(near zero)."""

    def __init__(self, rows: _Frozen) -> None:
        super().__init__(rows)
        (log_zero, score, weight), (log_own, own_score, _) = rows.at(0.0), rows.at(_NEAR_ZERO)
        zero = np.exp(log_zero + _with_response(rows.observed, 0.0, 1.0).likelihood().normalisers(rows.scalars))
        self.kept = 1 + zero * np.expm1(log_own - log_zero)  # the chance that a row is not an extra zero
        self.slope, self.bend = zero * score, zero * (score**2 - weight)  # f'(0) and f''(0)
        self.shift, self.information = score - own_score, rows.at(self.response)[2]
        shares = self.kept + self.slope * self.shift / (self.information + 1e-300)
        self.weights = self.weights * np.clip(shares, 1e-6, 1)

    def adjust(self, restriction: Restriction) -> None:
        rows, weights = self.rows, self.rows.observed.weights
        slopes = [rows.family.link_function.slope(rows.eta + step * rows.unit) for step in (_STEP, -_STEP)]
        of_link = (slopes[0] - slopes[1]) / (_STEP * (slopes[0] + slopes[1]) + 1e-300)
        leverages = restriction.leverages() * (self.information > _LEAST_WEIGHT)
        of_mean = self.kept * self.information * of_link + self.bend * self.shift
        moves = restriction.response(weights * leverages * of_mean / 2)
        shares = weights * (leverages * self.bend / 2 - moves * self.slope)
        restriction.add_terms(rows.held(0.0, shares), rows.held(_NEAR_ZERO, -shares))


class _Shares(_Orthogonal):
    """The expectations are sums over a grid of responses."""

    def __init__(self, rows: _Frozen) -> None:
        super().__init__(rows)
        trials, is_count = rows.observed.trials, rows.family.is_count
        self.response = mean = np.minimum(self.response, trials * (1 - 1e-15))
        grid = _grid_of_counts if is_count else _grid_of_shares
        sums, top = np.zeros((3, 3, rows.n)), np.full(rows.n, -np.inf)
        for y, width in grid(mean, trials, rows.dispersion()):
            (value, score, weight), by_dispersion = rows.with_slopes(np.maximum(y, _NEAR_ZERO))
            value += rows.family.distribution.log_constant(y, trials)
            earlier, top = top, np.maximum(top, value)
            left, right = [np.ones(rows.n), score, score**2 - weight], [np.ones(rows.n), score, by_dispersion[0]]
            sums = sums * np.exp(earlier - top) + width * np.exp(value - top) * np.array(left)[:, None] * right
        means = sums / sums[0, 0]
        # The covariances of f' / f and f'' / f with the scores of the mean and of the log of the dispersion.
        self.first, self.second = means[1:, 1:] - means[1:, :1] * means[:1, 1:]
        (_, _, weight), (_, _, weight_slope) = rows.with_slopes(mean)
        scale = np.clip(self.first[0] / np.maximum(weight, 1e-300), 0.05, 20)
        self.weights, self.weight_slope = self.weights * scale, weight_slope * scale

    def adjust(self, restriction: Restriction) -> None:
        """A far response favours a larger dispersion than a middle one, so their difference can carry any slope."""
        rows, mean, trials = self.rows, self.response, self.rows.observed.trials
        leverages = restriction.leverages() * (self.first[0] > _LEAST_WEIGHT)
        moves = restriction.response(rows.observed.weights * leverages * self.second[0] / 2)
        wanted = leverages * (self.second[1] + self.weight_slope) / 2 - moves * self.first[1]  # beyond the determinant
        far, middle = mean + (np.where(2 * mean < trials, trials, 0) - mean) * 0.9, mean
        if rows.family.is_count:
            far, middle = np.where(2 * mean < trials, np.ceil(far), np.floor(far)), np.round(mean).clip(1, trials - 1)
        far, middle = np.maximum([far, middle], _NEAR_ZERO)
        offered = rows.with_slopes(far)[1][0] - rows.with_slopes(middle)[1][0]
        shares = rows.observed.weights * wanted / np.where(offered > 1e-8, offered, np.inf)
        restriction.add_terms(rows.held(far, shares), rows.held(middle, -shares))


def _grid_of_counts(mean: np.ndarray, trials: np.ndarray, dispersion: np.ndarray) -> Iterator[np.ndarray]:
    """The trapezoid rule on whole numbers, which takes every one near the ends. Yields a node and its weight."""
    reach = 10 * np.sqrt(mean * (trials - mean) * (dispersion + 1 / np.maximum(trials, 1)) / (1 + dispersion)) + 3
    low, high = np.floor(mean - reach).clip(0), np.minimum(np.ceil(mean + reach), trials)
    shares = np.sin(np.linspace(0, np.pi / 2, min(_NODES, int(1.6 * trials.max()) + 2))) ** 2
    before, here = low - 1, low
    for after in chain((np.round(low + share * (high - low)) for share in shares[1:]), [high + 1]):
        yield np.array([here, after - before])
        before, here = here, after


def _grid_of_shares(mean: np.ndarray, trials: np.ndarray, dispersion: np.ndarray) -> Iterator[np.ndarray]:
    """The same in t, where the logit is its mean plus its sd times sinh(t)."""
    powers = np.array([mean, 1 - mean]) / dispersion + 1e-100
    centre, sd = np.subtract(*special.digamma(powers)), np.sqrt(special.zeta(2, powers).sum(axis=0))
    for t in np.linspace(-3, 3, _NODES // 2):
        y = special.expit(np.clip(logit := centre + sd * math.sinh(t), -600, 36))
        yield np.array([y, y * (1 - y) * math.cosh(t) * np.where((logit > -600) & (logit < 36), 1, 1e-100)])


def _with_response(observed: GlmResponse, y: np.ndarray | float, weights: np.ndarray | float) -> GlmResponse:
    """It need not be in the family's support. A censored row keeps its limits."""
    own, ones = copy(observed), np.ones(len(observed.events))
    own.events, own.weights = y * ones, weights * ones
    if limits := observed.limits:
        own.limits = Limits(*np.where(np.equal(*limits), y, limits))
    vars(own)["_distinct"] = np.zeros(1), np.zeros(1)  # so that its weights are not summed for the normaliser
    return own
