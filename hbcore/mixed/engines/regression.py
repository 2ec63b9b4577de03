"""The fit of a GLMM without its random terms: a starting point, and the test for separation."""

from itertools import compress

import numpy as np

from hbcore._native.families.row_likelihood import RowLikelihood
from hbcore._native.mme.solver import Solver
from hbcore._optimise import least_squares_step, line_search, step_in_predictor
from hbcore.formula.sparse import to_dense
from hbcore.mixed.equations.effort import run_job
from hbcore.mixed.equations.whitening import whiten
from hbcore.mixed.families import GlmResponse
from hbcore.mixed.form.standard import StandardForm

_MOST_STEPS = 100
_SETTLED = 1e-8  # the gain in log-likelihood that the next step promises
_PERFECT = 1e-6  # a row's score, below which it counts as predicted perfectly


class Regression:
    """`coefficients` are those of the whitened X. `separating` names the columns whose estimates run off to infinity.
    `dispersion` is a rough one, and zero for counts.

    Under separation Newton's steps stay long, about one unit of eta, while their gain vanishes. They do so too for a
    while if a covariate has extreme values; but then the rows that are not predicted perfectly fix every coefficient.
    """

    def __init__(self, form: StandardForm, observed: GlmResponse, likelihood: RowLikelihood) -> None:
        predict = form.fixed.predict
        beta = np.zeros(form.p) if form.constant is None else observed.overall_predictor() * form.constant
        if form.constant is None and np.isfinite(observed.family.link_function.domain).any():  # zero is its edge
            beta = form.fixed.regress(form.weighted(np.full(form.n, observed.overall_predictor())))
        eta = observed.offset + predict(beta)
        self.dispersion = observed.rough_dispersion(likelihood, eta)

        def expand(beta: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
            value, score, weights = likelihood.expand(observed.offset + predict(beta), self.dispersion)
            return value, score, np.abs(weights)  # so that each step goes uphill

        value, score, weights = expand(beta)
        self.coefficients, self.weights, self.separating = beta, weights, []
        if not form.p:
            return
        for count in range(_MOST_STEPS):
            step = _newton_step(form, score, weights)
            change = predict(step)
            longest = np.abs(change).max()
            if change @ score < _SETTLED or count == _MOST_STEPS - 1:
                if longest > 0.05 and not _fix_all(form, np.abs(score) + weights > _PERFECT * observed.weights):
                    self.separating = moving_columns(form, step)
                    return
                self.coefficients, self.weights = beta, weights
                if longest <= 0.05:
                    self.dispersion = observed.rough_dispersion(likelihood, observed.offset + predict(beta))
                    return
            if (found := line_search(expand, beta, value, step_in_predictor(step, change, score))) is None:
                return
            beta, (value, score, weights) = found
            if count < 3:  # still finite if there proves to be separation
                self.coefficients, self.weights = beta, weights


def _newton_step(form: StandardForm, score: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """A slight ridge keeps the equations positive definite under separation."""
    if not form.fixed.flat:
        return least_squares_step(form.fixed.columns, score, weights)
    layout, side = form.fixed_layout, np.zeros(form.gram.size)
    solver = Solver(layout, [], form.rows.cross_products(weights + 1e-13 * weights.mean(), form.gram.relations))
    run_job(solver.factor, solver.cancel, layout.cost)
    side[form.fixed_equations] = form.fixed.products(score)
    return solver.solve(side[None])[0, form.fixed_equations]


def _fix_all(form: StandardForm, rows: np.ndarray) -> bool:
    """Whether X has full rank in these rows."""
    if form.fixed.flat:
        return rows.sum() >= form.p and form.fixed.has_full_rank(form.design.X[rows], form.has_intercept)
    X = form.design.X[np.ix_(rows, form.fixed.kept)]
    return len(X) >= form.p and bool(whiten(X, None, form.has_intercept).kept.all())


def moving_columns(form: StandardForm, step: np.ndarray) -> list[str]:
    """The columns through which a step changes eta; the intercept only if it is alone."""
    X = form.design.X[:, form.fixed.kept]
    sizes = np.abs(form.fixed.to_user @ step) * to_dense(X.max(axis=0) - X.min(axis=0)).ravel()
    if sizes.max() < 0.01 * np.abs(step).max():
        sizes = np.abs(form.fixed.to_user @ step * to_dense(X[:1])[0])
    return list(compress(form.fixed_names, (sizes >= 0.01 * sizes.max()).tolist()))
