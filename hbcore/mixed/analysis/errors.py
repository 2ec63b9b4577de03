"""The error of a fit's linear predictor, from Henderson's equations at the fitted variances."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import combinations_with_replacement
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import scipy
from scipy import special

from hbcore._native.mme.gram import Gram
from hbcore._native.mme.predictor import add_effects
from hbcore._native.mme.solver import Solver
from hbcore.formula import Encoded
from hbcore.formula.sparse import from_slots
from hbcore.mixed.analysis import prediction
from hbcore.mixed.analysis.draws import batches, some_rows
from hbcore.mixed.analysis.few_levels import FewLevels, has_few_level_error, strata
from hbcore.mixed.analysis.quadratic_forms import quadratic_forms
from hbcore.mixed.analysis.smooths import columns_of, error_covariances
from hbcore.mixed.equations.effort import run_job
from hbcore.mixed.fitting.estimate import Estimate
from hbcore.mixed.fitting.information import Variances
from hbcore.mixed.form.contrasts import side_by_side, variances_of
from hbcore.mixed.form.group import Group
from hbcore.mixed.form.standard import StandardForm

Part = tuple[Group, np.ndarray, np.ndarray]  # each row's level and columns, which are zero if the level is unseen

_MOST_ITERATING = 1e12  # rows times the nanoseconds of an evaluation, which makes some ten solves
_CHEAP = 1e8  # nanoseconds for a factorisation that may be repeated for each parameter
_FEW_ROWS = 20  # for which solving costs less than a selected inverse
_MOST_KEPT = 2**23  # values of a factor

# Kept for a fit's later intervals
_BESIDE: WeakKeyDictionary[Estimate, dict[bytes, Estimate]] = WeakKeyDictionary()
_FACTORS: WeakKeyDictionary[Estimate, tuple[Solver, np.ndarray]] = WeakKeyDictionary()
_INVERSES: WeakKeyDictionary[Estimate, Gram] = WeakKeyDictionary()


def predictor_errors(
    estimate: Estimate,
    rows: Encoded,
    noise: Callable[[np.ndarray], np.ndarray] | None,
    left: Callable[[np.ndarray, float | None], Any] = lambda *_: 1,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's error variance, what estimating the variances adds to it, and Satterthwaite's degrees of freedom.

    `noise` gives the variances of new errors from the residual covariances, and `left` gives from those and phi the
    share of them that the fitted residuals leave. The part that comes from fitted levels is taken to vary as its
    trait's residual variance does, except in a field, whose variance may owe nothing to that. Results go
    trait after trait.
    """
    form, count, rows = estimate.form, rows.n, prediction.stacked(rows)
    known, survey = np.zeros(rows.n, bool), estimate.likelihood.survey
    of_design = np.full(rows.n, np.inf)
    if survey:
        of_design = estimate.likelihood.support.freedom(rows.X, survey.residual_df(form.p))
    for factor in rows.factors:
        known |= factor.codes != -1
    fitted, added = np.zeros((2, len(known)))
    if known.any():
        of_model = _known_errors(estimate, rows, known)
        fitted[known] = of_model + (_of_design(estimate, rows)[known] if survey else 0)
    places, X = {group.factor.name: group.index for group in form.groups}, rows.X[~known]

    follows_point = known.any() and estimate.table.fields and not estimate.engine.tails and form.layout.cost < _CHEAP

    def by_trait(residuals: np.ndarray) -> np.ndarray:
        return residuals.diagonal(axis1=1, axis2=2).reshape(-1, len(form.trait_names or [None])).mean(axis=0) + 1e-300

    def total(
        beta: np.ndarray, groups: Any, residuals: np.ndarray, phi: float | None = estimate.phi, own: Any = fitted
    ) -> np.ndarray:
        variances = own * np.repeat(by_trait(residuals) / by_trait(estimate.residuals), count)
        variances[~known] += variances_of(X, beta)
        for factor in rows.factors:
            Z = factor.Z[factor.codes == -1]
            variances[factor.codes == -1] += (Z @ groups[places[factor.name]] * Z).sum(axis=1)
        return variances if noise is None else variances + (noise(residuals) * left(residuals, phi)).ravel()

    def relative(at: Variances) -> np.ndarray:
        own = fitted.copy()
        if follows_point and not np.array_equal(at.point, estimate.point):
            own[known] = _known_errors(_beside(estimate, at.point), rows, known)
            if not estimate.table.has_lone_sigma:  # the point has the residuals' variances too
                own *= np.repeat(by_trait(estimate.residuals) / by_trait(at.residuals), count)
        return total(at.beta, at.groups, at.residuals, at.phi, own) / np.where(variances > 0, variances, 1)

    covariances = [root @ root.T for root in map(estimate.root, form.by_size)]
    variances = total(estimate.beta_covariance, covariances, estimate.residuals)
    if not (has_few_level_error(estimate) or estimate.engine.has_sigma) or estimate.given or not len(known):
        return variances, added, of_design
    moved = estimate.off_boundary if rows.factors and not estimate.engine.tails else None
    for factor in rows.factors:
        # A variance is not known to be less than the step that takes it off the boundary.
        group, Z = form.by_size[places[factor.name]], factor.Z[factor.codes == -1]
        own, raised = (np.square(Z @ each.root(group)).sum(axis=1) for each in (estimate, moved or estimate))
        added[factor.codes == -1] += np.maximum(raised - 2 * own, 0)
    if known.any() and not estimate.engine.tails:
        # Henderson's variance at estimated variances is too small by about as much again (Prasad and Rao's correction),
        # and by more near a variance of zero, where that expansion fails.
        shortfall = through = _shrinkage_errors(estimate, rows)[known]
        if moved is not None:
            shortfall = np.maximum(shortfall, _known_errors(moved, rows, known) - of_model)
        added[known] += through + shortfall
    if survey:
        return variances, added, of_design
    with np.errstate(divide="ignore"):
        df = np.maximum(2 / estimate.information.variance_of(relative), 1)
    if np.isnan(df).any():  # the variance of the row is not identified
        df[np.isnan(df)] = min((each.df for each in strata(estimate)), default=1)
    for name in estimate.endless:  # a row that is not tied to the field's fitted effects has its unknown level
        tied = [(f.codes != -1) & f.Z.any(axis=1) for f in rows.factors if f.name == name]
        variances = np.where(np.any(tied, axis=0), variances, np.inf)
    if estimate.engine.has_sigma:
        return variances, added, df
    few = FewLevels(estimate)
    corrected = [few.inflation(group) * covariances[group.index] for group in form.by_size]
    added += total(few.covariance, corrected, estimate.residuals) - variances
    df[~known] = few.freedom(df[~known], X)
    return variances, added, df


def _of_design(estimate: Estimate, rows: Encoded) -> np.ndarray:
    """What each row's error variance gains if beta has a survey's covariance in place of the model's."""
    from hbcore.mixed.fitting.survey import through_beta

    form, (directions, change) = estimate.form, through_beta(estimate)
    groups, slopes = {group.factor.name: group for group in form.groups}, np.empty((rows.n, form.p))
    for j, own in enumerate(directions):
        effects = [estimate.effects_in(own, groups[factor.name]) for factor in rows.factors]
        slopes[:, j] = prediction.linear_predictor(replace(rows, offset=None), form.fixed.to_user[:, j], effects)
    return variances_of(slopes, change)


def effect_reach(estimate: Estimate, group: Group, column: int, tail: float) -> np.ndarray:
    """Half the width of the interval for each level's effect, with the corrections of `predictor_errors`."""
    variances = estimate.error_variances(group)[:, column]
    if estimate.given:
        return -special.ndtri(tail) * np.sqrt(variances)
    normal = estimate.linearised or estimate
    solution = normal.information.solutions()
    through = normal.information.variance_of(lambda at: normal.effects_in(solution(at), group)[:, column])
    shortfall = through = np.nan_to_num(through)
    if (moved := normal.off_boundary) is not None:
        shortfall = np.maximum(through, moved.error_variances(group)[:, column] - variances)
    df = next(each.df for each in strata(normal) if each.group == group and column < each.term.stop)
    return -special.stdtrit(df, tail) * np.sqrt(variances + through + shortfall)


def _shrinkage_errors(estimate: Estimate, rows: Encoded) -> np.ndarray:
    """The variance of each prediction through the estimated variances."""
    form, solution_at = estimate.form, estimate.information.solutions()
    groups = {group.factor.name: group for group in form.groups}

    def predictor(at: Variances) -> np.ndarray:
        solution = solution_at(at)
        beta = estimate.scale * (form.fixed.to_user @ solution[form.fixed_equations])
        effects = [estimate.effects_in(solution, groups[factor.name]) for factor in rows.factors]
        return prediction.linear_predictor(rows, beta, effects, at.hyperparameters)

    return np.nan_to_num(estimate.information.variance_of(predictor))


def _beside(estimate: Estimate, point: np.ndarray) -> Estimate:
    """`moved_to`, for the points at which derivatives are taken. Each that is kept keeps its factor."""
    kept = _BESIDE.setdefault(estimate, {})
    if (moved := kept.get(point.tobytes())) is None:
        moved = estimate.moved_to(point)
        if (len(kept) + 1) * (estimate.form.layout.pattern.n_values + estimate.form.gram.n_values) <= _MOST_KEPT:
            kept[point.tobytes()] = moved
    return moved


def _known_errors(estimate: Estimate, rows: Encoded, known: np.ndarray) -> np.ndarray:
    """a' inv(C) a for each row a of [Z X]."""
    if any(factor.unseen for factor in rows.factors):
        return _kriging_errors(estimate, some_rows(rows, np.flatnonzero(known)))
    smooths = [factor for factor in rows.factors if factor.basis is not None]
    rest = replace(rows, factors=[factor for factor in rows.factors if factor.basis is None])
    if not smooths:
        return _level_errors(estimate, rows, known)
    groups = {group.factor.name: group for group in estimate.form.groups}
    beta, effects = error_covariances(estimate, [groups[factor.name] for factor in smooths])
    result = np.zeros(rows.n)
    for part in batches(rows.n, len(beta)):
        # With s for the smooths' columns and r for the rest, this adds s' inv(C) (s + 2 r).
        own = replace(some_rows(rows, part), offset=None)
        doubled = [effects[factor.name] * (1 + (factor.basis is None)) for factor in own.factors]
        across = prediction.linear_predictor(own, 2 * beta, doubled)
        result[part] = np.einsum("ij,ji->i", np.hstack([columns_of(factor, part) for factor in smooths]), across)
    if rest.factors:
        return np.maximum(result[known] + _level_errors(estimate, rest, known), 0)
    covariance = estimate.variance * estimate.fixed_covariance(estimate.fixed_root)
    return np.maximum(result + variances_of(rows.X, covariance), 0)[known]


def _kriging_errors(estimate: Estimate, rows: Encoded) -> np.ndarray:
    """The same where a field has new points, with the variance that the levels leave them."""
    form, is_new = estimate.form, np.any([factor.codes < -1 for factor in rows.factors], axis=0)
    result, factors, groups = np.zeros(rows.n), [], {group.factor.name: group for group in form.groups}
    if not is_new.all():
        old = some_rows(rows, np.flatnonzero(~is_new))
        old.factors = [replace(factor, unseen=None) for factor in old.factors]
        result[~is_new] = _known_errors(estimate, old, np.ones(old.n, bool))
    rows = some_rows(rows, np.flatnonzero(is_new))
    for factor in rows.factors:
        factors.append(factor)
        if factor.unseen:
            (weights, left), codes = factor.unseen.weights(estimate.hyperparameters), np.maximum(-2 - factor.codes, -1)
            factors.append(replace(factor, codes=codes, basis=weights))
            sizes = np.square(factor.Z @ estimate.root(groups[factor.name])).sum(axis=1)
            result[is_new] += np.append(left, 0)[codes] * sizes
    objective = estimate.objective()
    estimate.run(objective, lambda: objective.settle(estimate.point))
    result[is_new] += estimate.variance * quadratic_forms(
        form, estimate.roots, objective.cross_products(), _over_equations(form, replace(rows, factors=factors))
    )
    return result


def _level_errors(estimate: Estimate, rows: Encoded, known: np.ndarray) -> np.ndarray:
    """The same, for rows without smooths."""
    form = estimate.form
    if estimate.solver.name == "iterative":
        return _iterated_errors(estimate, _over_equations(form, rows)[known])
    if form.fixed.flat:
        covariance = estimate.variance * estimate.fixed_covariance(estimate.fixed_root)
        return covariance.error_variances(_over_equations(form, rows)[known])
    try:
        solver, fixed_root = _FACTORS.pop(estimate)  # meanwhile, other threads make their own
    except KeyError:
        solver, fixed_root = _factored(estimate)
    sizes = [len(g.to_user) * (g.factor.n_levels if g.loadings is None else len(g.loadings)) for g in form.by_size]
    starts, groups = np.cumsum([0, *sizes]), {group.factor.name: group for group in form.groups}
    parts = [(groups[f.name], np.maximum(f.codes, 0), f.Z * (f.codes >= 0)[:, None]) for f in rows.factors]
    result, left = _cross_errors(estimate, solver, rows, starts), known
    covariance = estimate.variance * estimate.fixed_covariance(fixed_root)
    for part in batches(len(result), form.p):
        result[part] += variances_of(rows.X[part], covariance)
    n_factors = sum(not group.factor.is_smooth for group in form.groups)  # which come first in the equations
    is_whole = len({part[0].index for part in parts}) == n_factors and len(parts) > 1
    if len(known) > _FEW_ROWS and is_whole and all(g.loadings is None for g in form.groups):
        found = _errors_on_pattern(estimate, sorted(parts, key=lambda part: part[0].index))
        result, left = result + np.nan_to_num(found), known & np.isnan(found)
    if left.any():
        result[left] += _solved_errors(estimate, solver, [(g, codes[left], Z[left]) for g, codes, Z in parts], starts)
    if form.layout.pattern.n_values <= _MOST_KEPT:
        _FACTORS[estimate] = solver, fixed_root
    return np.maximum(result[known], 0)


def _factored(estimate: Estimate) -> tuple[Solver, np.ndarray]:
    """The equations at the estimate, and the root of X' inv(V) X."""
    layout, gram, fixed_root = estimate.form.layout, None, estimate.fixed_root
    if not estimate.engine.constant_weights:
        objective = estimate.objective()
        estimate.run(objective, lambda: objective.settle(estimate.point))
        gram, fixed_root = objective.cross_products(), objective.state()[1]
    solver = Solver(layout, estimate.roots, gram)
    run_job(solver.factor, solver.cancel, layout.cost)
    return solver, fixed_root


def _iterated_errors(estimate: Estimate, rows: Any) -> np.ndarray:
    """With no factor, each row costs a solve."""
    if rows.shape[0] > (most := max(int(_MOST_ITERATING / estimate.form.layout.cost), _FEW_ROWS)):
        raise ValueError(
            f"a fit by iteration gives intervals for at most {most:,} rows of fitted levels at a time; pass fewer, or "
            "use solver='direct', sample(), or groups=False or 'new'"
        )
    objective, result = estimate.objective(), np.empty(rows.shape[0])
    for part in batches(len(result), rows.shape[1] // 16):
        sides = rows[part].toarray()
        products = estimate.run(objective, partial(objective.error_products, estimate.point, sides))
        result[part] = np.einsum("ij,ij->i", sides, products)
    return estimate.variance * result


def _over_equations(form: StandardForm, rows: Encoded) -> Any:
    """[Z X] in standard form, as a sparse array."""
    blocks = []
    for group in form.by_size:
        k, shape = len(group.to_user), (rows.n, group.equations.stop - group.equations.start)
        blocks.append(scipy.sparse.csr_array(shape))
        for factor in [factor for factor in rows.factors if factor.name == group.factor.name]:
            columns = np.maximum(factor.codes, 0)[:, None] * k + np.arange(k)
            Z = factor.Z @ group.to_user * (factor.codes >= 0)[:, None]
            if (basis := group.loadings if factor.basis is None else factor.basis) is None:
                blocks[-1] += from_slots(Z, columns, shape[1])
            else:
                basis = scipy.sparse.csr_array(basis)
                basis = scipy.sparse.kron(basis, np.eye(k), "csr") if k > 1 else basis
                blocks[-1] += from_slots(Z, columns, basis.shape[0]) @ basis
    return side_by_side([*blocks, rows.X @ form.fixed.to_user])


def _errors_on_pattern(estimate: Estimate, parts: list[Part]) -> np.ndarray:
    """z' inv(C) z from one selected inverse, or NaN for a row with two levels that never met in the data."""
    if (errors := _INVERSES.get(estimate)) is None:
        objective, errors = estimate.objective(), estimate.form.gram.copy()
        estimate.run(objective, lambda: objective.error_blocks(estimate.point, errors))
        _INVERSES[estimate] = errors
    standard = [(group.index, codes, Z @ group.to_user) for group, codes, Z in parts]
    total = np.zeros(len(standard[0][1]))
    for one, other in combinations_with_replacement(standard, 2):
        (f, first, left), (g, second, right) = one, other
        blocks, entries = errors.part(f, g), first
        if one is not other:
            entries = np.full(len(total), -1)
            if (f, g) in errors.patterns:
                (start, columns), shape = errors.patterns[f, g], (errors.shapes[f][0], errors.shapes[g][0])
                entries += scipy.sparse.csr_array((np.arange(len(columns)) + 1, columns, start), shape)[first, second]
            if f == g:  # two members, or an animal and its dam
                entries = np.where(first == second, first, np.where(entries < 0, -1, entries + len(blocks)))
                blocks = np.concatenate([blocks, errors.part(f, f, True)])
            total[(entries < 0) & left.any(axis=1) & right.any(axis=1)] = np.nan
        for part in batches(len(total), left.shape[1] * right.shape[1]):
            own = blocks.take(entries[part], axis=0)
            total[part] += (1 + (one is not other)) * np.einsum("ia,iab,ib->i", left[part], own, right[part])
    return estimate.variance * total


def _solved_errors(estimate: Estimate, solver: Solver, parts: list[Part], starts: np.ndarray) -> np.ndarray:
    """z' inv(C) z from one solution for each column in use.

    The largest factor needs none: a row has one level of it, and the fit has each level's block of inv(C).
    """
    values = np.hstack([Z for _, _, Z in parts])
    columns = np.hstack(
        [starts[g.index] + codes[:, None].astype(np.intp) * Z.shape[1] + np.arange(Z.shape[1]) for g, codes, Z in parts]
    )
    result, wanted, others = np.zeros(len(values)), values != 0, values
    lead, *further = [part for part in parts if part[0].index == 0]
    if not further and lead[0].loadings is None and len(values) > _FEW_ROWS:
        half = lead[2] @ estimate.root(lead[0])
        result += np.einsum("ia,iab,ib->i", half, estimate.error_blocks[0][0][lead[1]], half)
        wanted, others = wanted & (columns >= starts[1]), np.where(columns < starts[1], 2 * values, values)

    row, place = np.nonzero(wanted)
    order = np.argsort(columns[row, place], kind="stable")
    row, place = row[order], place[order]
    used, firsts, which = np.unique(columns[row, place], return_index=True, return_inverse=True)
    firsts = np.r_[firsts, len(row)]
    for batch in batches(len(used), 4 * (starts[-1] + estimate.form.p)):
        solved = _covariances(estimate, solver, used[batch], starts)
        entries = np.arange(firsts[batch.start], firsts[batch.stop])
        for part in batches(len(entries), values.shape[1]):
            own = entries[part]
            sums = (solved[which[own, None] - batch.start, columns[row[own]]] * others[row[own]]).sum(axis=1)
            np.add.at(result, row[own], values[row[own], place[own]] * sums)
    return result


def _cross_errors(estimate: Estimate, solver: Solver, rows: Encoded, starts: np.ndarray) -> np.ndarray:
    """The part of a' inv(C) a between X and Z. `starts` are those of each factor's effects, and then of beta."""
    form, used = estimate.form, np.flatnonzero(rows.X.any(axis=0))
    places, size = {group.factor.name: group.index for group in form.groups}, starts[-1] + form.p
    result = np.zeros(rows.n)
    for batch in batches(len(used), max(4 * size, len(result))):
        own = used[batch]
        solved = _covariances(estimate, solver, starts[-1] + own, starts)
        effects = np.split(solved, starts[1:], axis=1)
        across = np.zeros((len(own), len(result)))
        for factor in rows.factors:
            by_level = effects[places[factor.name]].reshape(len(own), -1, factor.Z.shape[1])
            add_effects(across, by_level, factor.codes, factor.Z)
        result += 2 * np.einsum("ji,ij->i", across, rows.X[:, own])
    return result


def _covariances(estimate: Estimate, solver: Solver, chosen: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Rows of the errors' covariance, which runs factor after factor and then beta, in the formula's own columns."""
    form, count = estimate.form, len(chosen)
    units = np.zeros((count, starts[-1] + form.p))
    units[np.arange(count), chosen] = estimate.variance
    vectors, sides = np.split(units, starts[1:], axis=1), []
    for group, own in zip(form.by_size, vectors, strict=False):
        side = own.reshape(count, -1, len(group.to_user)) @ group.to_user
        sides.append((side if group.loadings is None else group.loadings.T @ side).reshape(count, -1))
    solved, results = solver.solve(np.hstack([*sides, vectors[-1] @ form.fixed.to_user])), []
    for group in form.by_size:
        own = solved[:, group.equations].reshape(count, -1, len(group.to_user)) @ group.to_user.T
        results.append((own if group.loadings is None else group.loadings @ own).reshape(count, -1))
    return np.hstack([*results, solved[:, form.fixed_equations] @ form.fixed.to_user.T])
