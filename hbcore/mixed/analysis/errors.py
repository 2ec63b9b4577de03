"""The error of a fit's linear predictor, from Henderson's equations at the fitted variances."""

from collections.abc import Callable
from typing import Any

import numpy as np

from hbcore._native.solver import Solver
from hbcore.formula import Encoded
from hbcore.mixed.analysis import prediction
from hbcore.mixed.analysis.draws import batches
from hbcore.mixed.engines.estimate import Estimate
from hbcore.mixed.engines.information import Variances
from hbcore.mixed.equations.effort import run_job


def predictor_errors(
    estimate: Estimate, rows: Encoded, noise: Callable[[np.ndarray], np.ndarray] | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's error variance, what estimating the variances adds to it, and Satterthwaite's degrees of freedom.

    `noise` gives the variances of new errors from the residual covariances. The part that comes from fitted levels is
    taken to vary as its trait's residual variance does. Results go trait after trait.
    """
    form, count, rows = estimate.form, len(rows.X), prediction.stacked(rows)
    known = np.zeros(len(rows.X), bool)
    for factor in rows.factors:
        known |= factor.codes >= 0
    fitted, added = np.zeros((2, len(known)))
    if known.any():
        fitted[known] = _known_errors(estimate, rows, known)
    places, X = {group.factor.name: group.index for group in form.groups}, rows.X[~known]

    def by_trait(residuals: np.ndarray) -> np.ndarray:
        return residuals.diagonal(axis1=1, axis2=2).mean(axis=0) + 1e-300

    def total(beta: np.ndarray, groups: Any, residuals: np.ndarray) -> np.ndarray:
        variances = fitted * np.repeat(by_trait(residuals) / by_trait(estimate.residuals), count)
        variances[~known] += (X @ beta * X).sum(axis=1)
        for factor in rows.factors:
            Z = factor.Z[factor.codes < 0]
            variances[factor.codes < 0] += (Z @ groups[places[factor.name]] * Z).sum(axis=1)
        return variances if noise is None else variances + noise(residuals).ravel()

    def relative(at: Variances) -> np.ndarray:
        return total(at.beta, at.groups, at.residuals) / np.where(variances > 0, variances, 1)

    covariances = [root @ root.T for root in map(estimate.root, form.by_size)]
    variances = total(estimate.beta_covariance, covariances, estimate.residuals)
    if estimate.given or estimate.engine.family.kind is not None or not len(known):
        return variances, added, np.full(len(known), np.inf)
    if known.any() and not estimate.engine.tails:
        added[known] = 2 * _shrinkage_errors(estimate, rows)[known]
    if not estimate.engine.has_sigma:
        return variances, added, np.full(len(known), np.inf)
    with np.errstate(divide="ignore"):
        return variances, added, np.maximum(2 / estimate.information.variance_of(relative), 1)


def _shrinkage_errors(estimate: Estimate, rows: Encoded) -> np.ndarray:
    """The variance of each prediction through the estimated variances.

    It counts twice, as in Prasad and Rao's mean squared error: Henderson's variance at the estimates is too small by
    about as much.
    """
    form, objective = estimate.form, estimate.objective()
    groups = {group.factor.name: group for group in form.groups}

    def predictor(at: Variances) -> np.ndarray:
        estimate.run(objective, lambda: objective.settle(at.point))
        solution = objective.state()[0]
        beta = estimate.scale * form.fixed.to_user @ solution[form.fixed_equations]
        effects = [estimate.effects_in(solution, groups[factor.name]) for factor in rows.factors]
        return prediction.linear_predictor(rows, beta, effects)

    return estimate.information.variance_of(predictor)


def _known_errors(estimate: Estimate, rows: Encoded, known: np.ndarray) -> np.ndarray:
    """a' inv(C) a for each row a of [Z X], from one solution for each column in use.

    The largest factor needs none: a row has one level of it, and the fit has each level's block of inv(C).
    """
    form = estimate.form
    if estimate.solver == "iterative":
        raise ValueError(
            "a fit by iteration has no intervals for fitted levels; use sample(), or groups=False or 'new'"
        )
    sizes = [len(g.to_user) * (g.factor.n_levels if g.loadings is None else len(g.loadings)) for g in form.by_size]
    starts, groups = np.cumsum([0, *sizes]), {group.factor.name: group for group in form.groups}
    parts = [
        (groups[f.name], np.maximum(f.codes[known], 0), (f.Z * (f.codes >= 0)[:, None])[known]) for f in rows.factors
    ]
    values = np.hstack([*(Z for _, _, Z in parts), rows.X[known]])
    columns = np.hstack(
        [starts[g.index] + codes[:, None].astype(np.intp) * Z.shape[1] + np.arange(Z.shape[1]) for g, codes, Z in parts]
        + [np.broadcast_to(starts[-1] + np.arange(form.p), (len(values), form.p))]
    )
    result, wanted, others = np.zeros(len(values)), values != 0, values
    lead, *further = [part for part in parts if part[0].index == 0]
    if not further and lead[0].loadings is None and len(values) > 20:
        half = lead[2] @ estimate.root(lead[0])
        result += np.einsum("ia,iab,ib->i", half, estimate._errors[0][0][lead[1]], half)
        wanted, others = wanted & (columns >= sizes[0]), np.where(columns < sizes[0], 2 * values, values)

    gram = None
    if not estimate.engine.constant_weights:
        objective = estimate.objective()
        estimate.run(objective, lambda: objective.settle(estimate.point))
        gram = objective.cross_products()
    solver = Solver(form.layout, estimate.roots, gram)
    run_job(solver.factor, solver.cancel, form.layout.cost, form.layout.pattern.widest)
    row, place = np.nonzero(wanted)
    order = np.argsort(columns[row, place], kind="stable")
    row, place = row[order], place[order]
    used, firsts, which = np.unique(columns[row, place], return_index=True, return_inverse=True)
    firsts, size = np.r_[firsts, len(row)], starts[-1] + form.p
    for batch in batches(len(used), 4 * size):
        units = np.zeros((batch.stop - batch.start, size))
        units[np.arange(len(units)), used[batch]] = estimate.variance
        solved = _times_covariance(estimate, solver, np.split(units, starts[1:], axis=1))
        entries = np.arange(firsts[batch.start], firsts[batch.stop])
        for part in batches(len(entries), values.shape[1]):
            own = entries[part]
            sums = (solved[which[own, None] - batch.start, columns[row[own]]] * others[row[own]]).sum(axis=1)
            np.add.at(result, row[own], values[row[own], place[own]] * sums)
    return np.maximum(result, 0)


def _times_covariance(estimate: Estimate, solver: Solver, vectors: list[np.ndarray]) -> np.ndarray:
    """inv(C) times rows that are split by factor, with beta last, and are in the formula's own columns."""
    form, count = estimate.form, len(vectors[0])
    sides = []
    for group, own in zip(form.by_size, vectors, strict=False):
        side = own.reshape(count, -1, len(group.to_user)) @ group.to_user
        sides.append((side if group.loadings is None else group.loadings.T @ side).reshape(count, -1))
    solved, results = solver.solve(np.hstack([*sides, vectors[-1] @ form.fixed.to_user])), []
    for group in form.by_size:
        own = solved[:, group.equations].reshape(count, -1, len(group.to_user)) @ group.to_user.T
        results.append((own if group.loadings is None else group.loadings @ own).reshape(count, -1))
    return np.hstack([*results, solved[:, form.fixed_equations] @ form.fixed.to_user.T])
