"""The Gaussian working model of a GLMM that has many rows for each effect.

With the weights held, one pass over the rows serves any number of evaluations (Breslow and Clayton, 1993). What that
leaves out of the likelihood is of the order of the variance of a row's predictor given the data. So it gives a start
that is near the maximum and, where that variance is small, the observed information too.
"""

from typing import TYPE_CHECKING

import numpy as np

from hbcore._native.fitting.reweighted import Reweighted
from hbcore.mixed.parameters.table import unpack

if TYPE_CHECKING:
    from hbcore.mixed.fitting.estimate import Estimate
    from hbcore.mixed.fitting.likelihood import MarginalLikelihood

_FEWEST_ROWS, _ROWS_AN_EFFECT = 10_000, 50
_MOST_ROUNDS = 10
_LONGEST = 3  # change of a row's predictor in one round
_NEAR = 0.15  # such a change, after which the next is negligible
_TYPICAL_VARIANCE, _LARGEST_VARIANCE = 0.005, 0.1  # of a row's predictor; a standard error is off by a quarter of it
_STEP = 1e-3  # relative
_WELL_CURVED = 0.01  # the least eigenvalue of a Hessian whose diagonal is one


def _suits(likelihood: "MarginalLikelihood") -> bool:
    form, table = likelihood.form, likelihood.table
    if form.n < max(_FEWEST_ROWS, _ROWS_AN_EFFECT * form.gram.size) or likelihood.solver.name != "direct":
        return False
    is_plain = not (form.predictors or form.flat or table.places or table.is_constrained or likelihood.engine.tails)
    return is_plain and bool(form.groups) and form.layout.cost < 10 * form.n


class _WorkingModel:
    def __init__(self, likelihood: "MarginalLikelihood") -> None:
        form, self._response = likelihood.form, likelihood.engine.response
        self.objective = Reweighted(form.layout, likelihood.engine.own_gram(), form.blocks, form.rows, True, False)
        self._no_shift = np.zeros(form.gram.size)

    def expand(self, predictor: np.ndarray) -> bool:
        """At a predictor without its offset. False unless every weight is positive."""
        value, scores, self.weights = self._response.likelihood.expand(predictor + self._response.observed.offset)
        if not (np.isfinite(value) and self.weights.min() > 1e-12):
            return False
        self.objective.set_rows(self.weights, predictor + scores / self.weights, self._no_shift, 0.0)
        return True


def working_start(likelihood: "MarginalLikelihood", start: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """A point and the effects there, by penalised quasi-likelihood from a first point; or None."""
    form = likelihood.form
    if not _suits(likelihood):
        return None
    model, (variances, beta) = _WorkingModel(likelihood), np.split(start, [len(start) - form.p])

    def iterate(variances: np.ndarray, predictor: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        for _ in range(_MOST_ROUNDS):
            if not model.expand(predictor):
                break
            variances, value, _ = model.objective.maximise(1e-4, variances)
            effects = model.objective.state()[0]
            change = form.rows.predictor(effects) - predictor
            if not np.isfinite(value + (longest := np.abs(change).max())):
                break
            if longest < _NEAR:
                return np.r_[variances, effects[form.fixed_equations]], effects
            predictor += change * min(1, _LONGEST / longest)
        return None

    return likelihood.run(model.objective, lambda: iterate(variances, form.fixed.predict(beta)))


def working_covariance(estimate: "Estimate") -> np.ndarray | None:
    """That of the whitened beta, which allows for the error in the variances; or None. Zero variances stay at zero."""
    form, terms = estimate.form, list(zip(estimate.table.terms, estimate.ranks, strict=True))
    if not _suits(estimate.likelihood) or any(0 < rank < len(term.columns) for term, rank in terms):
        return None
    model, (point, beta) = _WorkingModel(estimate.likelihood), np.split(estimate.point, [len(estimate.point) - form.p])
    objective, effects, steps = model.objective, estimate.solution.copy(), np.zeros(len(point))
    effects[form.fixed_equations] = beta
    for term, rank in terms:
        steps[term.entries] = _STEP * np.linalg.eigvalsh(unpack(point[term.entries]))[0] if rank else 0

    def slopes(point: np.ndarray) -> np.ndarray:
        """The gradient with beta profiled out, for a step in each variance; and then that beta."""
        gradient = objective.evaluate(point)[1] * steps
        return np.r_[gradient[steps > 0], objective.state()[0][form.fixed_equations]]

    def find() -> np.ndarray | None:
        if not model.expand(form.rows.predictor(effects)):
            return None
        variances = objective.moments(point)[-1]
        leverages = model.weights * variances
        if variances.max() > _LARGEST_VARIANCE or leverages @ variances > _TYPICAL_VARIANCE * leverages.sum():
            return None
        half = np.linalg.inv(np.tril(objective.state()[1]))
        if not (count := np.count_nonzero(steps)):
            return half.T @ half
        falls = np.array([slopes(point - step) - slopes(point + step) for step in np.diag(steps)[steps > 0]]) / 2
        hessian, moves = (falls[:, :count] + falls[:, :count].T) / 2, falls[:, count:]
        if not (np.isfinite(falls).all() and (sizes := hessian.diagonal()).min() > 0):
            return None
        if np.linalg.eigvalsh(hessian / np.sqrt(np.outer(sizes, sizes)))[0] < _WELL_CURVED:
            return None
        return half.T @ half + moves.T @ np.linalg.solve(hessian, moves)

    return estimate.run(objective, find)
