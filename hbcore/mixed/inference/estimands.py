"""A vector of quantities to report, with its uncertainty: by the delta method in a fit, or as a posterior's draws."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse, special

from hbcore.families.links import Link
from hbcore.formula.sparse import Matrix
from hbcore.mixed.analysis.estimable import is_estimable
from hbcore.mixed.analysis.joint_errors import JointErrors
from hbcore.mixed.analysis.smooths import smooth_groups
from hbcore.mixed.form.contrasts import covariance_of, values_of
from hbcore.mixed.form.group import Group
from hbcore.mixed.form.standard import StandardForm
from hbcore.mixed.inference import multiplicity
from hbcore.mixed.inference.asymptotic import Asymptotic
from hbcore.mixed.inference.cells import Comparisons
from hbcore.mixed.inference.derived import summarise
from hbcore.mixed.inference.grid import Linear
from hbcore.mixed.inference.tables import t_table

Function = Callable[[np.ndarray], np.ndarray]
Tests = tuple[str, Comparisons]  # an adjustment, and the comparisons that it covers
UNADJUSTED = "none", Comparisons(None, None)


@dataclass(frozen=True, eq=False)
class Fitted:
    """To first order, a value's error is L times that of beta, plus what it owes directly to the variances' errors."""

    distribution: Asymptotic
    values: np.ndarray
    L: Matrix  # with the dropped columns too, unless every row is known to be estimable or is NaN
    M: dict[Group, np.ndarray]  # the same for fitted effects, such as those of smooths
    through: np.ndarray  # a column for each row of `Information.errors_of`, or none

    @classmethod
    def linear(cls, distribution: Asymptotic, rows: Linear) -> Self:
        estimate, (L, M, offsets) = distribution.estimate, rows
        curves = {group: estimate.effects(group).ravel() for group in smooth_groups(estimate.form)}
        values = L[:, estimate.form.fixed.kept] @ estimate.beta + M @ np.concatenate([[], *curves.values()]) + offsets
        parts = np.split(M, np.cumsum([*map(len, curves.values())], dtype=int), axis=1)
        return cls(distribution, values, L, dict(zip(curves, parts, strict=False)), M[:, :0])

    def notes(self) -> list[str]:
        return [self.distribution.describe()]

    def combined(self, weights: sparse.csr_array) -> Self:
        M = {group: weights @ own for group, own in self.M.items()}
        return replace(self, M=M, **{name: weights @ getattr(self, name) for name in ("values", "L", "through")})

    def _estimable(self) -> Self:
        form = self.distribution.estimate.form
        if self.L.shape[1] == form.p:
            return self
        return replace(
            self, values=np.where(is_estimable(form, self.L), self.values, np.nan), L=self.L[:, form.fixed.kept]
        )

    def transformed(self, function: Function, slope: Function) -> Self:
        own = self._estimable()
        slopes = sparse.diags_array(np.nan_to_num(slope(own.values), posinf=0, neginf=0))
        return replace(own.combined(slopes.tocsr()), values=function(own.values))

    def _errors(self) -> tuple[Matrix, np.ndarray, np.ndarray, np.ndarray | None]:
        """L, A and B, where the covariance is that of L beta plus the symmetric part of A B'; and any df but L's."""
        estimate, L, A, B, df = self.distribution.estimate, self.L, self.through[:, :0], self.through[:, :0], None
        form, of_variances = estimate.form, self.through.copy()
        if M := {group: np.nan_to_num(own) for group, own in self.M.items() if own.any()}:
            if self.distribution.is_robust and any(group.factor.is_smooth for group in M):
                raise ValueError("cluster= covers the fixed effects, and these estimates also move along a smooth")
            joint = JointErrors(estimate, L, M)
            L, A, B = joint.through_beta()
            df = self.distribution.of_predictions(L, joint.freedom)
        if self.through.size and estimate.likelihood.has_fixed_in_point and form.n_dense:
            moves = form.fixed.to_user[:, -form.n_dense :] @ estimate.information.parts_of_dense()[1]
            of_variances[:, :-1] += 2 * L @ moves
        return L, np.hstack([A, of_variances]), np.hstack([B, self.through]), df

    def table(self, labels: Any, level: float, back: Link | None, tests: Tests | None = None) -> pd.DataFrame:
        """Tests and limits are found on the scale of the values, and then taken `back`."""
        own = self._estimable()
        L, A, B, df = own._errors()
        shift = own.values - L @ self.distribution.estimate.beta
        table = t_table(self.distribution, L, labels, level, shift, (A * B).sum(axis=1), df)

        def covariance(rows: np.ndarray) -> np.ndarray:
            added = A[rows] @ B[rows].T
            return covariance_of(L[rows], self.distribution.covariance) + (added + added.T) / 2

        table.loc[table.estimate.isna().to_numpy()] = np.nan
        if tests is None:
            table = table.drop(columns=["t", "p"])
        else:
            _adjust(table, covariance, 1 - level, *tests)
        return table if back is None else taken_back(table, back)


def _adjust(table: pd.DataFrame, covariance: Function, tail: float, adjust: str, family: Comparisons) -> None:
    t, df, p = (table[name].to_numpy().reshape(family.n_sets, -1) for name in ("t", "df", "p"))
    known = np.isfinite(p)
    if adjust == "none" or p.shape[1] == 1:
        return
    if adjust == "tukey":
        log_tail = multiplicity.all_pairs(family.n_means)
        reach = multiplicity.studentised_quantile(log_tail, p.shape[1], tail, df.ravel())
        p = multiplicity.studentised_tail(log_tail, np.abs(t).ravel(), df.ravel())
    elif adjust == "dunnett":
        p, reach = np.full((2, *p.shape), np.nan)
        for i in np.flatnonzero(known.any(axis=1)):
            own = np.flatnonzero(known[i])
            log_tail = multiplicity.against_one(covariance(own + i * p.shape[1]))
            p[i, own] = multiplicity.studentised_tail(log_tail, np.abs(t[i, own]), df[i, own])
            reach[i, own] = multiplicity.studentised_quantile(log_tail, len(own), tail, df[i, own])
    else:  # Holm's steps give no limits of their own
        counts = np.maximum(known.sum(axis=1, keepdims=True), 1)
        p = multiplicity.holm(p) if adjust == "holm" else np.minimum(counts * p, 1)
        reach = -special.stdtrit(df, tail / (2 * counts))
    reach = table.se * reach.ravel()
    table["p"], table["lower"], table["upper"] = p.ravel(), table.estimate - reach, table.estimate + reach


def taken_back(table: pd.DataFrame, back: Link) -> pd.DataFrame:
    """A table of estimates, with errors by the delta method. The inverse may be decreasing."""
    centre = table.estimate.to_numpy()
    lower, upper = np.sort(back.inverse(table[["lower", "upper"]].to_numpy())).T
    return table.assign(
        estimate=back.inverse(centre), se=table.se * np.abs(back.slope(centre)), lower=lower, upper=upper
    )


@dataclass(frozen=True, eq=False)
class Drawn:
    form: StandardForm
    values: np.ndarray  # shaped (chain, draw, row)
    L: Matrix | None = None  # of values that are linear in beta. Their differences may be estimable where they are not.

    @classmethod
    def linear(cls, form: StandardForm, beta: np.ndarray, curves: Iterable[np.ndarray], rows: Linear) -> Self:
        effects = np.concatenate([beta[..., :0], *(own.reshape(*beta.shape[:-1], -1) for own in curves)], axis=-1)
        return cls(form, values_of(rows.L[:, form.fixed.kept], beta) + effects @ rows.M.T + rows.offsets, rows.L)

    def notes(self) -> list[str]:
        return []

    def draws(self, back: Link | None = None) -> np.ndarray:
        values = self.values if self.L is None else np.where(is_estimable(self.form, self.L), self.values, np.nan)
        return values if back is None else back.inverse(values)

    def combined(self, weights: sparse.csr_array) -> Self:
        return replace(self, values=values_of(weights, self.values), L=None if self.L is None else weights @ self.L)

    def transformed(self, function: Function, slope: Function) -> Self:
        return replace(self, values=function(self.draws()), L=None)

    def table(self, labels: Any, level: float, back: Link | None, tests: Tests | None = None) -> pd.DataFrame:
        return summarise(self.draws(back), labels, level)


Estimands = Fitted | Drawn


def on_scale(estimands: Estimands, link: Link) -> Estimands:
    """From the scale of the response."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return estimands.transformed(link.predictor, lambda mean: 1 / link.slope(link.predictor(mean)))
