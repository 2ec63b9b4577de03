"""The observed information of a GLMM's fixed effects, at known variances.

X' inv(V) X, from the working weights, comes free with the fit. It lacks the way those weights change with beta, which
matters most along the intercept and along the directions in which beta follows the variances. Differences of the
gradient give the true curvature along those, or along every direction if there are few, and a block BFGS update
puts it in.
"""

from typing import TYPE_CHECKING, Any, cast

import numpy as np
from scipy.linalg import orth, solve_triangular

from hbcore._native.fitting.laplace import Laplace
from hbcore._native.fitting.mixed_objective import MixedObjective
from hbcore.mixed.fitting.working import working_covariance
from hbcore.mixed.form.contrasts import BetaCovariance
from hbcore.mixed.form.standard import StandardForm
from hbcore.mixed.parameters.table import unpack

if TYPE_CHECKING:
    from hbcore.mixed.fitting.estimate import Estimate
    from hbcore.mixed.fitting.iterative import IterativeSolver

_STEP = 1e-3  # in standard errors
_NEGLIGIBLE = 1e-3  # a share of beta's variance that is due to other parameters, for which a rough curvature serves
_WELL_CURVED = 0.01  # the least eigenvalue of a Hessian whose diagonal is one
MOST_PROBED = 30  # directions, at one evaluation each


def regular_covariance(estimate: "Estimate") -> np.ndarray | None:
    """That of the whitened beta, at a maximum that is far from every bound and ridge; otherwise None.

    One-sided differences then suffice, and cost half of what the whole `Information` does.
    """
    point, p, table = estimate.point, estimate.form.n_dense, estimate.table
    if (found := working_covariance(estimate)) is not None:
        return found
    if table.held or table.fields or table.hyperplaces or estimate.singular or p > MOST_PROBED or estimate.engine.tails:
        return None
    if getattr(estimate.engine.response, "ordinal", None):  # its thresholds need the whole in any case
        return None
    objective = estimate.objective()
    assert isinstance(objective, Laplace)
    chart = estimate.likelihood.chart(objective) if table.is_constrained else None
    if chart and not chart.has_curvature:
        return None
    z = chart.locate(point) if chart else point
    k = len(z) - p
    step = _STEP if estimate.method in ("ep", "reml") else _STEP / 10  # EP's gradient has fewer digits
    slack = 1e-5
    if estimate.solver.name == "iterative":
        longer = cast("IterativeSolver", estimate.solver).for_differences(objective, step)
        step, slack = longer, slack * longer / step

    def find() -> np.ndarray | None:
        back = chart.chain_rule(z) if chart else np.asarray
        _, gradient, curvature = objective.expand(chart.point(z) if chart else z)
        gradient, curvature = back(gradient), back(back(curvature).T)
        if not (curvature.diagonal() > 0).all():
            return None
        units = curvature.diagonal() ** -0.5
        room = z[:k].copy()
        for matrix in table.terms:
            span = chart.spans[chart.of_matrix[matrix]] if chart else matrix.entries
            if chart and matrix.held:
                room[span] = np.minimum(z - chart.lower, chart.upper - z)[span]
            else:
                room[span] = np.linalg.eigvalsh(unpack(z[span]))[0]
        if (room < 0.1 * units[:k]).any():
            return None

        def gradient_at(moved: np.ndarray) -> np.ndarray:
            if not chart:
                return objective.gradient(moved, slack)
            rule = back if np.array_equal(moved[:k], z[:k]) else chart.chain_rule(moved)
            return rule(objective.gradient(chart.point(moved), slack))

        def rows(places: range) -> np.ndarray:
            moved = z + step * np.diag(units)[places]
            falls = [gradient - gradient_at(each) for each in moved]
            return np.reshape(falls, moved.shape) * units / step

        hessian = curvature * units * units[:, None]
        hessian[k:] = rows(range(k, k + p))
        hessian[:k, k:] = hessian[k:, :k].T
        if not np.isfinite(hessian).all() or np.linalg.eigvalsh(hessian[k:, k:])[0] < _WELL_CURVED:
            return None
        through = np.linalg.solve(hessian[k:, k:], hessian[k:, :k])
        if np.trace(np.linalg.pinv(hessian[:k, :k]) @ hessian[:k, k:] @ through) > _NEGLIGIBLE:
            hessian[:k] = rows(range(k))
        hessian = (hessian + hessian.T) / 2
        if not np.isfinite(hessian).all() or np.linalg.eigvalsh(hessian)[0] < _WELL_CURVED:
            return None
        return np.linalg.inv(hessian)[k:, k:] * units[k:] * units[k:, None]

    return estimate.run(objective, find)


def with_moves_of_beta(estimate: "Estimate", known: BetaCovariance) -> BetaCovariance:
    """For a beta that is profiled out: its covariance at `known` parameters, plus what their errors move it by."""
    form = estimate.form
    if estimate.given or estimate.fault() or not form.p:
        return known
    objective = estimate.objective()

    def beta(at: Any) -> np.ndarray:
        estimate.run(objective, lambda: objective.settle(at.point))
        return estimate.likelihood.standard_beta(objective.state()[0])

    return widened(form, known, np.nan_to_num(estimate.information.errors_of(beta)).T)


def widened(form: StandardForm, known: BetaCovariance, axes: np.ndarray) -> BetaCovariance:
    """By independent errors of the standard coefficients, one for each column of `axes`."""
    if not form.fixed.flat:
        return known.plus(axes @ axes.T)
    from hbcore.mixed.fitting.sparse_covariance import LowRank, Sum

    return Sum([(1, known), (1, LowRank(form.fixed.to_user @ axes, np.eye(axes.shape[1])))])


class FixedInformation:
    """`mixed` is the block of the information between beta and the variances' coordinates.

    `covariance` is beta's, and `response` is minus the change in its estimate for each of those coordinates.
    """

    def __init__(self, estimate: "Estimate", objective: MixedObjective, mixed: np.ndarray) -> None:
        p, root = estimate.form.n_dense, np.tril(estimate.fixed_root)
        to_beta = solve_triangular(root, np.eye(p), lower=True).T  # from coordinates in which X' inv(V) X = I
        is_whole = p <= MOST_PROBED + mixed.shape[1]
        if is_whole:
            directions = np.eye(p)
        else:
            beta, constant = estimate.point[-p:], estimate.form.constant
            leading = np.column_stack(
                [to_beta.T @ mixed, root.T @ beta, root.T @ (beta if constant is None else constant[-p:])]
            )
            directions = orth(leading / (np.linalg.norm(leading, axis=0) + 1e-300))

        gradient_at = objective.gradient if isinstance(objective, Laplace) else lambda x: objective.evaluate(x)[1]

        def slope(direction: np.ndarray) -> np.ndarray:
            point = estimate.point.copy()
            point[-p:] += _STEP * to_beta @ direction
            return gradient_at(point)[-p:] @ to_beta

        at_estimate = slope(np.zeros(p))
        products = np.transpose([at_estimate - slope(direction) for direction in directions.T]) / _STEP
        probed = directions.T @ products
        inverse = np.linalg.pinv((probed + probed.T) / 2, hermitian=True)
        rest = np.eye(p) - directions @ inverse @ products.T
        if not is_whole:  # the other directions take the curvature of one that mixes them all
            mix = np.cos(np.arange(p) ** 2)
            mix -= directions @ (directions.T @ mix)
            mix /= np.linalg.norm(mix)
            rest /= np.sqrt(abs(mix @ (at_estimate - slope(mix))) / _STEP)
        self.covariance = to_beta @ (directions @ inverse @ directions.T + rest @ rest.T) @ to_beta.T
        self.response = self.covariance @ mixed
