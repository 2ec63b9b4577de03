"""How a fit changes when each group of rows is left out."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from hbcore._checks import listing
from hbcore._executors import ExecutorLike
from hbcore._runtime import ConvergenceWarning, warn
from hbcore.mixed.analysis import prediction
from hbcore.mixed.analysis.draws import Draws
from hbcore.mixed.analysis.estimable import each_coefficient, is_estimable
from hbcore.mixed.analysis.observed_rows import fitted_observations
from hbcore.mixed.fitting.estimate import Estimate
from hbcore.mixed.form.contrasts import covariance_of
from hbcore.mixed.inference.clusters import read_clusters
from hbcore.mixed.inference.deletion import map_refits, refit_without
from hbcore.mixed.inference.notes import noted
from hbcore.mixed.inference.parameters import Parameters

_BATCH = 10  # refits in a task


def influence(
    statement: Any, estimate: Estimate, y: np.ndarray, group: Any, refits: int, executor: ExecutorLike
) -> pd.DataFrame:
    form, parameters = estimate.form, Parameters(estimate)
    codes, labels = read_clusters(form, statement.titles, group)
    if len(labels) < 2:
        raise ValueError("the rows are all of one group, so it cannot be left out")
    is_shown = parameters.is_shown & ~parameters.is_held
    is_shown[np.setdiff1d(np.arange(form.p), form.dense_coefficients)] = False
    coefficients, names = np.flatnonzero(is_shown[: form.p]), np.array(parameters.names)[is_shown].tolist()
    covariance = covariance_of(each_coefficient(form)[coefficients], estimate.beta_covariance)
    changes, chosen = np.full((len(labels), len(names)), np.nan), np.arange(len(labels))
    notes = ["A change is the estimate without the group, less that with it."]
    if len(labels) > refits and _has_first_order(estimate):
        first_order, others = _first_order(estimate, y, codes)
        changes[:, : len(coefficients)] = first_order[:, coefficients]
        signs = [_cooks_distances(first_order[:, coefficients], covariance), *others]
        ranks = [np.sort(own).searchsorted(own, "right") for own in np.negative(signs)]
        chosen = np.sort(np.min(ranks, axis=0).argsort(kind="stable")[:refits])
        notes.append(f"The {refits:,} most unusual groups were refitted; the rest have first-order changes in beta.")

    batches = [chosen[start : start + _BATCH] for start in range(0, len(chosen), _BATCH)]
    task = partial(_refit_each, statement, estimate, codes, names)
    found = [each for own in map_refits(task, batches, estimate, executor) for each in own]
    whole, faults = parameters.of(estimate)[is_shown], []
    for code, values in zip(chosen, found, strict=True):
        changes[code] = np.nan if isinstance(values, str) else values - whole
        faults += [f"{labels[code]} ({values})"] if isinstance(values, str) else []
    if faults:
        warn(f"The model could not be fitted without {listing(faults, 3)}.", ConvergenceWarning)
    table = pd.DataFrame(changes, labels, names)
    table.insert(0, "cooks_distance", _cooks_distances(changes[:, : len(coefficients)], covariance))
    table.insert(0, "rows", np.bincount(codes))
    table["refitted"] = np.isin(np.arange(len(labels)), chosen)
    return noted(table.sort_values("cooks_distance", ascending=False, kind="stable", na_position="first"), *notes)


def _cooks_distances(changes: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """NaN for a group without which some coefficient cannot be estimated."""
    sds = np.sqrt(covariance.diagonal())
    standard = changes / sds
    precision = np.linalg.pinv(covariance / sds / sds[:, None], hermitian=True)
    return np.vecdot(standard @ precision, standard) / max(len(sds), 1)


def _refit_each(
    statement: Any, estimate: Estimate, codes: np.ndarray, names: list[str], chosen: Sequence[int]
) -> list[np.ndarray | str]:
    """For each group: the named parameters without it, or why there are none."""
    found: list[np.ndarray | str] = []
    places = np.flatnonzero(estimate.form.fixed.kept)[estimate.form.dense_coefficients]
    for code in chosen:
        try:
            own = refit_without(statement, estimate, codes == code)
        except ValueError as error:
            found.append(str(error))
            continue
        parameters, form = Parameters(own), own.form
        values = dict(zip(parameters.names, parameters.of(own).tolist(), strict=True))
        if form.dropped != estimate.form.dropped:  # the other coefficients may then have another meaning
            L = sparse.eye_array(len(form.column_names), format="csr")[places]
            for place in places[~is_estimable(form, L if form.fixed.flat else L.toarray())]:
                values[f"beta[{form.column_names[place]}]"] = np.nan
        found.append(np.array([values.get(name, np.nan) for name in names]))
    return found


def _has_first_order(estimate: Estimate) -> bool:
    """Whether the rows are independent given one linear predictor, whose equations are factored."""
    form = estimate.form
    has_more = form.predictors or form.residual_units is not None or estimate.engine.tails or form.fixed.flat
    return bool(form.p and not (has_more or estimate.likelihood.survey) and estimate.solver.name == "direct")


def _first_order(estimate: Estimate, y: np.ndarray, codes: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """Each group's change in beta by one Newton step, and signs of its pull on the variances.

    The step is -inv(C) [X Z]' times the scores of the group's rows. Effects that lie within the group leave with it,
    so their columns of Z do not count.
    """
    form, point, rows = estimate.form, Draws.of_estimate(estimate), prediction.encode(estimate.form, None, True)
    fitted, eta, values = fitted_observations(estimate.engine, y), point.predictor(rows), point.parameters(rows)
    step = 1e-4 * estimate.scale * form.unit
    scores = (fitted.log_density(eta + step, values) - fitted.log_density(eta - step, values))[0] / (2 * step)
    objective, sides = estimate.objective(), np.zeros((form.p, form.fixed_equations.stop))
    sides[:, form.fixed_equations] = form.fixed.to_user
    products = estimate.run(objective, lambda: objective.error_products(estimate.point, sides)) * estimate.variance
    sizes, effects = np.bincount(codes), {}
    signs = [np.abs(np.bincount(codes, fitted.residuals("pearson", eta, values)[0] ** 2 - 1))]
    for group in form.groups:
        factor, owners = group.factor, np.zeros(len(estimate.effects(group)), int)
        effects[factor.name] = np.array([estimate.effects_in(own, group) for own in products]) / estimate.scale
        if factor.is_smooth:
            continue
        owners[factor.codes] = codes
        if factor.is_plain and np.array_equal(owners[factor.codes], codes):
            effects[factor.name][:] = 0
        standard = estimate.effects(group) @ np.linalg.pinv(estimate.root(group)).T
        if len(np.unique(factor.codes)) >= len(sizes):
            signs.append(np.bincount(owners, np.square(standard).sum(axis=1), len(sizes)))
    of_beta = products[:, form.fixed_equations] @ form.fixed.to_user.T
    pulls = prediction.linear_predictor(
        replace(rows, offset=None), of_beta, [effects[f.name] for f in rows.factors], point.values
    )
    return -np.array([np.bincount(codes, own * scores) for own in pulls]).T, signs
