"""Tables of t and F tests of the fixed effects."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from hbcore._checks import as_choice, as_integer, as_real, hint, listing, numbers
from hbcore._protected import protected
from hbcore._report import Report, Reportable
from hbcore.mixed.analysis.estimable import kept_or_nan
from hbcore.mixed.fitting.estimate import Estimate
from hbcore.mixed.inference.freedom import Asymptotic, reference
from hbcore.mixed.inference.grid import Grid
from hbcore.mixed.inference.terms import type_three, type_two


def t_table(law: Asymptotic, L: np.ndarray, index: Any, level: float, shift: Any = 0.0) -> pd.DataFrame:
    level = as_real("level", level, above=0, below=1)
    estimates, se = L @ law.estimate.beta + shift, np.sqrt((L @ law.covariance * L).sum(axis=1))
    with np.errstate(invalid="ignore"):
        df, t = law.of_each(L), estimates / se
    reach = se * special.stdtrit(df, (1 + level) / 2)
    columns = {"estimate": estimates, "se": se, "df": df, "t": t, "p": 2 * special.stdtr(df, -np.abs(t))}
    return pd.DataFrame(columns | {"lower": estimates - reach, "upper": estimates + reach}, index)


def f_table(law: Asymptotic, hypotheses: Mapping[str, np.ndarray]) -> pd.DataFrame:
    rows = []
    for L in hypotheses.values():
        if not len(L):
            rows.append((0, np.nan, np.nan, np.nan))
            continue
        q, (df, factor), sds = len(L), law.of_all(L), np.sqrt((L @ law.covariance * L).sum(axis=1))
        t = L @ law.estimate.beta / sds
        F = factor * t @ np.linalg.solve(L @ law.covariance @ L.T / sds / sds[:, None], t) / q
        rows.append((q, df, F, special.chdtrc(q, q * F) if np.isinf(df) else special.fdtrc(q, df, F)))
    return pd.DataFrame(rows, list(hypotheses), ["num_df", "df", "F", "p"])


def anova(estimate: Estimate, kind: int, df: str) -> pd.DataFrame:
    if estimate.form.trait_names:
        raise ValueError("anova covers one response; with several traits use contrast()")
    third = as_integer("type", kind, minimum=2, maximum=3) == 3
    hypotheses = type_three(estimate.form) if third else type_two(estimate.form)
    return f_table(reference(estimate, df), hypotheses)


def contrast(estimate: Estimate, weights: Any, joint: bool, df: str, level: float) -> pd.DataFrame:
    form, names = estimate.form, estimate.form.fixed_names
    columns = np.empty(len(form.fixed.kept), object)
    columns[form.fixed.kept], columns[~form.fixed.kept] = names, form.dropped
    if isinstance(weights, Mapping | pd.Series):
        nested = all(isinstance(row, Mapping) for row in dict(weights).values())
        weights = pd.DataFrame.from_dict(weights if nested else {"contrast": dict(weights)}, orient="index").fillna(0)
    if isinstance(weights, pd.DataFrame):
        for name in weights.columns.difference(columns):
            raise ValueError(f"the contrast names {name!r}, but beta is {listing(names)}{hint(name, names)}")
        weights = weights.reindex(columns=columns, fill_value=0)
    L = np.atleast_2d(numbers("weights", weights))
    if form.dropped and L.shape[1:] == (len(names),):
        L = L @ np.eye(len(columns))[form.fixed.kept]
    if L.shape[1:] != (len(columns),) or not len(L) or not np.isfinite(L).all() or not L.any(axis=1).all():
        raise ValueError(f"a contrast needs finite weights, not all zero, one for each of {listing(names)}")
    law, L = reference(estimate, df), kept_or_nan(form, L)
    if not joint:
        return t_table(law, L, getattr(weights, "index", None) if isinstance(weights, pd.DataFrame) else None, level)
    if np.isnan(L).any():
        return pd.DataFrame(np.nan, ["joint"], ["num_df", "df", "F", "p"])
    scaled = L * np.sqrt(estimate.beta_covariance.diagonal())
    left, sizes, _ = np.linalg.svd(scaled / np.linalg.norm(scaled, axis=1)[:, None], full_matrices=False)
    rank = int(np.sum(sizes > 1e-9 * sizes[0]))
    independent = L if rank == len(L) else left[:, :rank].T @ (L / np.linalg.norm(scaled, axis=1)[:, None])
    return f_table(law, {"joint": independent})


@protected("table")
class MarginalMeans(Reportable):
    """`table` has a row for each combination, on the scale of the link and, if that differs, of the response."""

    def __init__(
        self, estimate: Estimate, by: str | Sequence[str], at: Mapping[str, Any] | None, df: str, level: float
    ) -> None:
        self._grid = grid = Grid(estimate.form, by, at or {})
        self._law, self._level, (self._L, self._offsets) = reference(estimate, df), level, grid.rows()
        L = kept_or_nan(estimate.form, self._L)
        table = t_table(self._law, L, grid.index, level, self._offsets).drop(columns=["t", "p"])
        if (family := estimate.engine.family).link != "identity":
            table[["mean", "mean_lower", "mean_upper"]] = family.mean(table[["estimate", "lower", "upper"]])
        self.table = table

    def pairs(self, adjust: str = "tukey", *, within: str | Sequence[str] = ()) -> pd.DataFrame:
        """Every difference, on the scale of the link. `adjust` is "tukey", "bonferroni" or "none", for p and limits.

        `within` compares only the means that agree in those columns, and adjusts each such set by itself.
        """
        adjust = as_choice("adjust", adjust, ["tukey", "bonferroni", "none"])
        a, b, index, m = self._grid.pairs(within)
        count = m * (m - 1) // 2
        level = 1 - (1 - self._level) / (count if adjust == "bonferroni" else 1)
        L = kept_or_nan(self._law.estimate.form, self._L[a] - self._L[b])
        table = t_table(self._law, L, index, level, self._offsets[a] - self._offsets[b])
        if adjust == "bonferroni":
            table["p"] = np.minimum(count * table.p, 1)
        elif adjust == "tukey" and m > 2:
            from hbcore.mixed.inference.tukey import range_quantile, range_tail

            reach = table.se * range_quantile(1 - level, m, table.df.to_numpy()) / np.sqrt(2)
            table["p"] = range_tail(np.sqrt(2) * table.t.abs().to_numpy(), m, table.df.to_numpy())
            table["lower"], table["upper"] = table.estimate - reach, table.estimate + reach
        return table

    def _report(self) -> Report:
        table = self.table.reset_index()
        return Report().heading("Marginal means").table({name: table[name].tolist() for name in table})
