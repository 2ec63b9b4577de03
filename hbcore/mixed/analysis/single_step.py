"""Single-step BLUP as a correction of a pedigree fit, for any number of genotyped animals.

Take effects in units of their covariance. Let P be the fit's prediction error covariance among the genotyped, and u0
its values for them. Single step changes only their prior, from A22 to G* = A22 + D. Its values are G* a, where

    (inv(S) + D) a = inv(S) a0,    a0 = inv(A22) u0,    S = inv(A22) (A22 - P) inv(A22).

Conjugate gradients with S as the preconditioner need no inverse of it, nor of G*, and both may be singular. A step
takes one solve of the fit's equations and two products with the packed genotypes. Every other effect then moves as
it would if the prior mean of the genotyped were D a.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from hbcore.mixed.analysis.indexes import Index
from hbcore.mixed.fitting.estimate import Estimate
from hbcore.mixed.form.group import Group
from hbcore.mixed.form.related import relation_of
from hbcore.relations.genomic_change import GenomicChange

_TOLERANCE = 1e-6  # the products with the genotypes are in single precision
_MOST_STEPS = 2000


class SingleStepValues(NamedTuple):
    """`values` has a row for each id, and includes any fixed groups. `marker_effects` has one for each marker."""

    values: pd.DataFrame
    marker_effects: pd.DataFrame
    fixed: pd.Series


def single_step(estimate: Estimate, group: Group, genomic: Any, blend: float, tune: bool) -> SingleStepValues:
    form, factor, engine = estimate.form, group.factor, estimate.engine
    if not (engine.family.is_gaussian and engine.family.is_linear) or engine.tails:
        raise ValueError(
            "single_step() is exact only for normal errors and effects; relate the animals by a SingleStep"
        )
    change = GenomicChange(relation_of(factor), genomic, blend, tune)
    inverse = estimate.inverse()
    root = estimate.root(group)
    sds = np.linalg.norm(root, axis=1).clip(1e-300)  # so that a trait in small units does not count as constant
    to_standard = np.linalg.pinv(root / sds[:, None], rtol=1e-8) / sds

    def moved_by(pull: np.ndarray) -> np.ndarray:
        """The change of the solution if `pull` is added to the right-hand sides of the genotyped."""
        side = np.zeros(form.fixed_equations.stop)
        side[group.equations].reshape(factor.n_levels, -1)[change.places] = pull @ to_standard @ group.to_user
        return estimate.variance / estimate.scale * inverse.solve(side[None])[0]

    def precondition(values: np.ndarray) -> np.ndarray:
        pull = change.a22_solve(values)
        return pull - change.a22_solve(estimate.effects_in(moved_by(pull), group)[change.places] @ to_standard.T)

    start = change.a22_solve(estimate.effects(group)[change.places] @ to_standard.T)
    weights = _conjugate_gradients(start, change.times, precondition)
    shift = moved_by(change.a22_solve(change.times(weights)))
    effects = estimate.effects(group) + estimate.effects_in(shift, group)
    beta = estimate.beta + estimate.scale * (form.fixed.to_user @ shift[form.fixed_equations])
    indexes = [Index(form, group, own) for own in np.eye(len(root))]
    Index(form, group, 1 / sds).warn_if_confounded()
    return SingleStepValues(
        pd.DataFrame(np.column_stack([own.values(effects, beta) for own in indexes]), factor.levels, factor.columns),
        pd.DataFrame(change.marker_effects(weights) @ root.T, genomic.markers, factor.columns),
        pd.Series(beta, form.fixed_names, name="estimate"),
    )


def _conjugate_gradients(
    start: np.ndarray, change: Callable[[np.ndarray], np.ndarray], precondition: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """`source` is inv(S) times the direction."""
    solution, residual = start.copy(), -change(start)
    direction, source, squares = np.zeros_like(start), np.zeros_like(start), np.inf
    for step in range(_MOST_STEPS):
        image, previous = precondition(residual), squares
        squares = np.vdot(residual, image)
        if not step:
            enough = _TOLERANCE**2 * min(squares, np.vdot(start, start))
        if squares <= max(enough, 0):
            return solution
        direction, source = image + squares / previous * direction, residual + squares / previous * source
        product = source + change(direction)
        if not (curvature := np.vdot(direction, product)) > 0:
            break
        solution += squares / curvature * direction
        residual -= squares / curvature * product
    raise ValueError(
        "single step did not converge; tuning may have left G indefinite, so raise blend or set tune=False"
    )
