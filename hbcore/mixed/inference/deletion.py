"""The same model, fitted without some groups of its rows."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from hbcore._checks import listing
from hbcore._executors import ExecutorLike, map_tasks
from hbcore._runtime import available_cores
from hbcore.formula import Design, GroupingFactor
from hbcore.formula.factor import as_factor
from hbcore.formula.membership import Members
from hbcore.formula.sparse import is_sparse
from hbcore.mixed.fitting.driver import estimate_of
from hbcore.mixed.fitting.estimate import Estimate
from hbcore.mixed.form.related import RelatedFactor
from hbcore.mixed.form.residual_formula import COLUMN, GROUP, RESIDUAL, ROW, VISIT
from hbcore.mixed.form.trait_designs import TraitsDesign, join_traits

T = TypeVar("T")

_MANY_ROWS = 10_000
_MOST_VALUES = 10_000_000  # of X and the factor, in all the threads


def map_refits(task: Callable[[Any], T], parts: Sequence[Any], estimate: Estimate, executor: ExecutorLike) -> list[T]:
    """Without an executor, threads share refits that are long enough to gain, and small enough to hold together."""
    form = estimate.form
    if executor is not None or form.n < _MANY_ROWS or estimate.solver.name != "direct":
        return map_tasks(task, parts, executor=executor)
    size = form.n + form.design.X.size + form.layout.pattern.n_values
    pool = ThreadPoolExecutor(min(available_cores(), max(_MOST_VALUES // size, 1)))
    try:
        return map_tasks(task, parts, executor=pool)
    finally:
        pool.shutdown(wait=False)


def refit_without(statement: Any, estimate: Estimate, left_out: np.ndarray) -> Estimate:
    """`left_out` is a mask of the rows in use. The columns, the knots and the method stay those of the whole fit."""
    kept = np.flatnonzero(~left_out)
    related = [factor for factor in estimate.form.design.factors if isinstance(factor, RelatedFactor)]
    whole_factors = {role.name for factor in related for role in factor.roles}
    further = statement.further and {name: _rows(own, kept, whole_factors) for name, own in statement.further.items()}
    statement = replace(statement, data=_rows(statement.data, kept, whole_factors), further=further, priors=None)
    given, options = estimate.table.stated, estimate.likelihood.options
    engine = statement.engine_for_fit(statement.engine(), given)
    method = estimate.method if engine.family.is_generalised and engine.form.groups else options["method"]
    found = estimate_of(engine, method, options["quadrature"], engine.parameters(given))
    if fault := found.fault():
        raise ValueError(f"the fit did not converge: {fault}")
    return found


def _rows(design: Design, kept: np.ndarray, whole_factors: set[str]) -> Design:
    if isinstance(design, TraitsDesign):
        base, parts = _rows(design.base, kept, whole_factors), {}
        for name, part in design.parts.items():
            own = np.isin(np.arange(part.n_input) if part.rows is None else part.rows, np.asarray(base.rows))
            if not own.any():
                raise ValueError(f"no row is left with {name}")
            parts[name] = _rows(part, np.flatnonzero(own), whole_factors)
        return join_traits(base, parts)

    def of_each(columns: Mapping[str, Any]) -> dict[str, Any]:
        return {name: column[kept] for name, column in columns.items()}

    labels, encoder = of_each(design.row_labels), design.encoder
    for key in labels.keys() & {GROUP, VISIT}:
        if len(lost := np.delete(labels[key].levels, np.unique(labels[key].codes))):
            raise ValueError(f"no row is left with {listing(lost)} in {key}, so its variance is unknown")
    if ROW in labels:  # whole lines of a field trial may have gone
        memo = encoder.memos[RESIDUAL]
        times = [own[np.unique(labels[key].codes)] for own, key in zip(memo["times"], (ROW, COLUMN), strict=True)]
        encoder = replace(encoder, memos=encoder.memos | {RESIDUAL: memo | {"times": times}})
    return replace(
        design,
        encoder=encoder,
        y=design.y[kept],
        X=design.X[kept] if is_sparse(design.X) else design.X.T.take(kept, axis=1).T,
        offset=None if design.offset is None else design.offset[kept],
        factors=[_factor_rows(factor, kept, factor.name in whole_factors) for factor in design.factors],
        row_values=of_each(design.row_values),
        row_labels={key: own.observed() for key, own in labels.items()},
        predictors=of_each(design.predictors),
        rows=kept if design.rows is None else design.rows[kept],
    )


def _factor_rows(factor: GroupingFactor, kept: np.ndarray, keeps_levels: bool) -> GroupingFactor:
    """A plain factor loses the levels that are left without rows."""
    members = factor.members and Members(*(np.ascontiguousarray(own[:, kept]) for own in factor.members))
    factor = replace(factor, codes=factor.codes[kept], Z=factor.Z.take(kept, axis=0), members=members)
    if keeps_levels or not factor.is_plain:
        return factor
    used = (left := as_factor(factor.codes)).levels
    factor = replace(factor, codes=left.codes, n_levels=len(used))
    if factor.combinations is None:
        return replace(factor, variable_levels=[factor.variable_levels[0][used]])
    return replace(factor, combinations=factor.combinations[used])
