"""Cross-validation that leaves out whole groups, so that it measures how well a new group is predicted."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from hbcore._executors import ExecutorLike
from hbcore._report import format_number
from hbcore.formula import Encoded
from hbcore.formula.sparse import to_dense
from hbcore.mixed.analysis import prediction
from hbcore.mixed.analysis.categories import mean_probabilities
from hbcore.mixed.analysis.draws import Draws, batches, some_rows
from hbcore.mixed.analysis.errors import predictor_errors
from hbcore.mixed.analysis.estimable import is_estimable
from hbcore.mixed.analysis.marginal import marginal_mean
from hbcore.mixed.analysis.observations import Observations
from hbcore.mixed.analysis.observed_rows import fitted_observations
from hbcore.mixed.fitting.estimate import Estimate
from hbcore.mixed.form.related import RelatedFactor
from hbcore.mixed.form.standard import StandardForm
from hbcore.mixed.form.survey import population_counts
from hbcore.mixed.inference.clusters import read_clusters
from hbcore.mixed.inference.deletion import map_refits, refit_without
from hbcore.mixed.inference.notes import noted

_NODES = np.linspace(-8, 8, 33)[:, None]  # of the trapezoidal rule, in standard deviations
_MOST_PASSES = 12


def cross_validate(
    statement: Any,
    estimate: Estimate,
    y: np.ndarray,
    group: Any,
    folds: int,
    generator: np.random.Generator,
    executor: ExecutorLike,
) -> pd.DataFrame:
    form, categories = estimate.form, estimate.engine.response.categories
    codes, labels = read_clusters(form, statement.titles, group)
    if (folds := min(folds, len(labels))) < 2:
        raise ValueError("the rows are all of one group, so it cannot be left out")
    fold_of = (np.arange(folds) if folds == len(labels) else generator.permutation(len(labels)) % folds)[codes]
    results = map_refits(partial(_of_fold, statement, estimate, y, fold_of), range(folds), estimate, executor)
    back = fold_of.argsort(kind="stable").argsort()
    means, log_density = (np.hstack(own)[:, back] for own in zip(*results, strict=True))

    fitted, traits = fitted_observations(estimate.engine, y), form.trait_names
    observed = np.atleast_2d(fitted.y / np.where(fitted.trials > 0, fitted.trials, np.nan))
    counts = population_counts(form.design, estimate.engine.response.frequencies)
    columns = {"group": labels[codes], "fold": fold_of} | _named("observed", observed, traits)
    columns |= _named("predicted", means, categories.names if categories else traits)
    notes = [f"{len(labels):,} groups in {folds:,} folds."]
    if not (categories or fitted.limits):
        squares = np.ma.average(np.ma.masked_invalid(np.square(observed - means)), 1, counts)
        errors = np.sqrt(np.ma.filled(squares, np.nan))
        notes.append(f"Root mean squared error: {', '.join(map(format_number, errors))}.")
    if not np.isnan(log_density).all():
        log_density *= 1 if counts is None else counts
        columns |= _named("log_density", log_density, traits)
        sums = np.bincount(codes, np.nansum(log_density, axis=0))
        error = sums.std(ddof=1) * np.sqrt(len(sums))
        notes.append(f"Log predictive density: {sums.sum():.1f}, with a standard error of {error:.1f} over groups.")
    if counts is not None and (counts != 1).any():
        notes.append("Each row counts by its weight, in those and in log_density.")
    if lost := np.isnan(means).any(axis=0).sum():
        notes.append(f"{lost:,} rows are left out of that, as they need fixed effects that only their own fold has.")
    places = np.arange(len(y)) if form.design.rows is None else form.design.rows
    return noted(pd.DataFrame(columns, places if form.design.index is None else form.design.index[places]), *notes)


def _named(name: str, values: np.ndarray, labels: list[str] | None) -> dict[str, np.ndarray]:
    return dict(zip([f"{name}[{label}]" for label in labels] if labels else [name], values, strict=True))


def _of_fold(
    statement: Any, estimate: Estimate, y: np.ndarray, fold_of: np.ndarray, fold: int
) -> tuple[np.ndarray, np.ndarray]:
    """The means and the log-densities of its rows, each shaped (trait or category, row)."""
    try:
        own = refit_without(statement, estimate, fold_of == fold)
    except ValueError as error:
        raise ValueError(f"the model cannot be fitted without fold {fold}: {error}") from None
    places, point, engine = np.flatnonzero(fold_of == fold), Draws.of_estimate(own), own.engine
    rows, estimable = _as_new(estimate.form, own.form, places)
    fitted = fitted_observations(estimate.engine, y)[places]  # type: ignore[index]
    if estimate.engine.response.frequencies is not None:  # each of the rows that one stands for is predicted alone
        fitted = replace(fitted, weights=np.ones(rows.n))
    if categories := engine.response.categories:
        means = mean_probabilities(point, rows)
        log_density = np.log(means[categories.codes(fitted.y), np.arange(rows.n)] + 1e-300)
    else:
        means = (point.predictor(rows) if engine.family.is_linear else marginal_mean(point, rows))[0]
        log_density = _log_density(own, rows, fitted)
    return np.atleast_2d(np.where(estimable, means, np.nan)), np.atleast_2d(np.where(estimable, log_density, np.nan))


def _as_new(whole: StandardForm, part: StandardForm, places: np.ndarray) -> tuple[Encoded, Any]:
    """These rows of the `whole` model, on the columns and levels of the `part`; and whether it can estimate them."""
    rows = some_rows(prediction.encode(whole, None, True), places)
    estimable: Any = True
    columns: Any = slice(None)
    if isinstance(rows, prediction.TraitRows):
        rows = replace(rows, form=part)  # type: ignore[arg-type]
        parts = [
            (own.form, rows.X[:, at]) for own, at in zip(rows.form.traits, rows.form.columns_of_traits, strict=True)
        ]
        estimable = np.array([is_estimable(own, X if own.fixed.flat else to_dense(X)) for own, X in parts])
        estimable &= rows.estimable[..., places] if rows.estimable is not None else True
    elif part.dropped != whole.dropped:
        estimable = is_estimable(part, whole.design.X[places])
        columns = np.flatnonzero(whole.fixed.kept).searchsorted(np.flatnonzero(part.fixed.kept))
    recodings, kept = {}, np.delete(np.arange(len(whole.design.y)), places)
    for old, new in zip(whole.design.factors, part.design.factors, strict=True):
        if old.is_plain:
            recodings[old.name] = np.full(old.n_levels, -1, np.int32)
            has_level = old.Z[kept].any(axis=1)  # a row may lack a factor that only other traits have
            recodings[old.name][old.codes[kept][has_level]] = new.codes[has_level]
        elif old.members and not isinstance(old, RelatedFactor):
            has_rows = np.bincount(new.members.codes.ravel(), new.members.weights.ravel(), old.n_levels) != 0  # type: ignore[union-attr]
            recodings[old.name] = np.where(has_rows, np.arange(old.n_levels), -1).astype(np.int32)

    def moved(rows: Encoded) -> Encoded:
        factors = [replace(f, codes=recodings[f.name][f.codes]) if f.name in recodings else f for f in rows.factors]
        rows = replace(rows, X=rows.X[:, columns], factors=factors)
        if isinstance(rows, prediction.Rows):
            rows.further = {name: moved(own) for name, own in rows.further.items()}
        return rows

    return moved(rows), estimable


def _log_density(estimate: Estimate, rows: Encoded, fitted: Observations) -> np.ndarray:
    """Of each row alone, over the normal error of its predictor. NaN where more than that is unknown."""
    point, engine = Draws.of_estimate(estimate), estimate.engine
    eta = point.predictor(rows)
    unseen = [f for own in prediction.further_of(rows).values() for f in own.factors if f.Z[f.codes < 0].any()]
    if unseen or any(tail.owner or estimate.form.trait_names for tail in engine.tails):
        return np.full(eta.shape[1:], np.nan)
    variances = predictor_errors(estimate, rows, None)[0].reshape(eta.shape)
    if engine.family.is_gaussian:
        variances = variances + fitted.variance(eta, point.scalars)
        return -(np.square(fitted.y - eta) / variances + np.log(2 * np.pi * variances))[0] / 2
    nodes, result = point.repeated(len(_NODES)), np.empty(rows.n)
    for part in batches(rows.n, 4 * len(_NODES)):
        values = nodes.scalars | {
            k: v for k, v in point.parameters(some_rows(rows, part)).items() if k not in point.values
        }
        result[part] = _integral(fitted[part], eta[0, part], np.sqrt(variances[0, part]), values)
    return result


def _integral(fitted: Observations, mean: np.ndarray, sd: np.ndarray, values: dict[str, np.ndarray]) -> np.ndarray:
    """The nodes move to the mean and the sd of the integrand, which may be far narrower than the normal."""
    centre, width = np.zeros_like(mean), np.ones_like(mean)
    for _ in range(_MOST_PASSES):
        z = centre + width * _NODES
        terms = np.nan_to_num(fitted.log_density(mean + sd * z, values), nan=-1e300, neginf=-1e300) - z**2 / 2
        total = special.logsumexp(terms, axis=0)
        result, shares = total + np.log(width * np.diff(_NODES[:2, 0]) / np.sqrt(2 * np.pi)), np.exp(terms - total)
        middle = (shares * z).sum(axis=0)
        spread, is_inside = np.sqrt((shares * np.square(z - middle)).sum(axis=0)), np.abs(middle - centre) < 3 * width
        if (is_inside & (spread > width / 2)).all():
            break
        centre, width = middle, np.where(is_inside, np.maximum(spread, width / 4), width)
    return result
