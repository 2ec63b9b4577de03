"""REML for a GLMM. Maximum likelihood takes the mean's coefficients for known, so many of them bias a dispersion.

Cox and Reid's (1987) adjustment removes that bias to first order if the mean is orthogonal to the other parameters,
and it is exactly REML for normal errors. A zero inflation is not orthogonal, and gets a further term.
"""

import math
from copy import copy
from typing import TYPE_CHECKING

import numpy as np

from hbcore._native.families.row_likelihood import RowLikelihood
from hbcore._native.fitting.restriction import Restriction
from hbcore._native.mme.layout import Layout
from hbcore.mixed.families import GlmResponse
from hbcore.mixed.families.censoring import Limits

if TYPE_CHECKING:
    from hbcore.mixed.fitting.likelihood import MarginalLikelihood

_NEAR_ZERO = 1e-300  # a count that has the density of zero, but cannot be one of the extra zeros
_LEAST_WEIGHT = 1e-6  # below which a row's level is on its way to infinity
_STEP = 1e-4


def restriction_at(
    likelihood: "MarginalLikelihood", layout: Layout, point: np.ndarray, effects: np.ndarray
) -> Restriction:
    """`effects` are those of all the equations at the point."""
    engine, form, observed = likelihood.engine, likelihood.form, likelihood.engine.response.observed
    family, n, p = engine.family, form.n, form.of_mean.p
    linear, scalars = form.rows.predictor(effects), point[likelihood.table.n_packed : len(point) - form.n_dense]
    eta, weights = form.unit * (observed.offset + linear[:n]), observed.weights

    def at(y: np.ndarray | float) -> list[np.ndarray]:
        """Each row's log-density less its constant, and the mean's score and weight."""
        return [each[:n] for each in _with_response(observed, y, 1.0).likelihood().by_row(linear, scalars)]

    # Where the score is linear in the response, the weight at the response of no score is the expected one.
    mean = np.maximum(family.mean(eta), 1e-100) if not family.is_linear else eta
    mean = mean * observed.trials if family.distribution.has_trials else mean
    if family.density.is_truncated:
        one, two = at(1.0)[1], at(2.0)[1]
        mean, weights = 1 - np.minimum(one, 0) / (two - one), weights * (observed.events > 0)
    if has_zeros := family.is_inflated and family.is_count and not family.density.is_truncated:
        (log_zero, score, weight), (log_own, own_score, _), information = at(0.0), at(_NEAR_ZERO), at(mean)[2]
        zero = np.exp(log_zero + _with_response(observed, 0.0, 1.0).likelihood().normalisers(scalars))
        kept = 1 + zero * np.expm1(log_own - log_zero)  # the chance that a row is not an extra zero
        slope, bend, shift = zero * score, zero * (score**2 - weight), score - own_score
        weights = weights * np.clip(kept + slope * shift / (information + 1e-300), 1e-6, 1)

    def held(y: np.ndarray | float, weights: np.ndarray) -> RowLikelihood:
        own = _with_response(observed, y, weights).likelihood(with_pairs=bool(form.predictors))
        own.hold_further()
        return own

    gram = form.paired_rows.cross_products(engine.response.paired()[1], engine.own_relations())
    constant = form.of_mean.log_fixed_scale + p * math.log(form.unit * math.sqrt(2 * math.pi))
    found = Restriction(layout, gram, form.blocks, form.paired_rows, held(mean, weights), point, effects, p, constant)
    if has_zeros:
        # Firth's (1993) adjustment is half the sum of leverage x E(f'' / f x score), for the density f and its
        # derivatives by eta. Zero inflation changes any score only at zero, by the slope of log f(0) / f(near zero).
        # `bend` is f''(0), and `slope`, which is f'(0), carries the part of the mean's own coefficients.
        slopes = [family.link_function.slope(eta + step * form.unit) for step in (_STEP, -_STEP)]
        of_link = (slopes[0] - slopes[1]) / (_STEP * (slopes[0] + slopes[1]) + 1e-300)
        leverages = found.leverages() * (information > _LEAST_WEIGHT)
        moves = found.response(observed.weights * leverages * (kept * information * of_link + bend * shift) / 2)
        shares = observed.weights * (leverages * bend / 2 - moves * slope)
        found.add_zeros(held(0.0, shares), held(_NEAR_ZERO, -shares))
    return found


def _with_response(observed: GlmResponse, y: np.ndarray | float, weights: np.ndarray | float) -> GlmResponse:
    """It need not be in the family's support. A censored row keeps its limits."""
    own, ones = copy(observed), np.ones(len(observed.events))
    own.events, own.weights = y * ones, weights * ones
    if limits := observed.limits:
        own.limits = Limits(*np.where(np.equal(*limits), y, limits))
    vars(own)["_distinct"] = np.zeros(1), np.zeros(1)  # so that its weights are not summed for the normaliser
    return own
