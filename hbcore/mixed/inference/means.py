"""A table of means or slopes of a fit or a posterior, and the comparisons among them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from hbcore._checks import as_choice, as_real
from hbcore._protected import protected
from hbcore._report import Report, Reportable
from hbcore.families.links import LINKS, Link
from hbcore.mixed.inference import cells
from hbcore.mixed.inference.estimands import UNADJUSTED, Drawn, Estimands, Fitted, on_scale, taken_back
from hbcore.mixed.inference.multiplicity import ADJUSTMENTS
from hbcore.mixed.inference.notes import noted

_PRINTED_ROWS = 100
_LINK_OF_KIND = {"difference": "identity", "ratio": "log", "odds_ratio": "logit"}
_ADJUSTED = {
    "tukey": "p and the limits are adjusted by Tukey's method",
    "dunnett": "p and the limits are adjusted by Dunnett's method",
    "holm": "p is adjusted by Holm's method, and the limits by Bonferroni's",
    "bonferroni": "p and the limits are adjusted by Bonferroni's method",
}


@protected("table")
class Means(Reportable):
    """`table` has a row for each combination: a fit's estimates with their limits, or a posterior's summary."""

    def __init__(
        self,
        title: str,
        estimands: Estimands,
        index: pd.Index,
        level: float,
        notes: Sequence[str],
        link: Link | None = None,
        kind: str | None = None,
        is_tested: bool = False,
    ) -> None:
        """The estimands are on the scale of `link`. With a `kind` of comparison, they are shown on the response's."""
        self._title, self._estimands, self._index, self._link, self._kind = title, estimands, index, link, kind
        self._level, self._notes = as_real("level", level, above=0, below=1), [*notes, *estimands.notes()]
        table = estimands.table(index, self._level, link if kind else None, UNADJUSTED if is_tested else None)
        if isinstance(estimands, Fitted) and link and not kind:
            table[["mean", "mean_lower", "mean_upper"]] = taken_back(table, link)[["estimate", "lower", "upper"]]
        self.table = table

    @property
    def draws(self) -> np.ndarray:
        """A posterior's draws of the rows of `table`, shaped (chain, draw, row)."""
        if not isinstance(self._estimands, Drawn):
            raise ValueError("a fit's means have no draws; use those of a posterior")
        return self._estimands.draws(self._link if self._kind else None).copy()

    def pairs(
        self,
        adjust: str | None = None,
        *,
        within: str | Sequence[str] = (),
        reference: Any = None,
        kind: str | None = None,
    ) -> pd.DataFrame:
        """Compare every pair of rows, or each row with one.

        Parameters
        ----------
        adjust : {"tukey", "dunnett", "holm", "bonferroni", "none"}, optional
            A fit's adjustment for multiplicity: by default the first for all pairs, and the second with a reference.
        within : str or list of str, optional
            Compare only the rows that agree in these columns, and adjust each such set by itself.
        reference : label, optional
            The row with which the others are compared.
        kind : {"difference", "ratio", "odds_ratio"}, optional
            How the means of the response are compared. By default it follows the table.

        Returns
        -------
        DataFrame
            A fit's estimate, test and limits for each comparison, or a posterior's summary.
        """
        adjust, kind = self._read(adjust, "tukey" if reference is None else "dunnett", kind)
        if adjust == "tukey" and reference is not None:
            raise ValueError("Tukey's adjustment is for all pairs; with a reference, use 'dunnett' or 'holm'")
        reference = cells.FIRST if adjust == "dunnett" and reference is None else reference
        sign = "-" if kind in (None, "difference") else "/"
        return self._compare(cells.pairs(self._index, within, reference, sign), adjust, kind)

    def contrast(self, weights: Any, adjust: str | None = None, *, kind: str | None = None) -> pd.DataFrame:
        """Linear combinations of the rows. For a ratio, they are of the logarithms, and are then exponentiated.

        Parameters
        ----------
        weights : dict or array_like
            A dict by row, such as {"A": 1, "B": -0.5, "C": -0.5}; a weight for every row; or a dict of either by name.
        adjust : {"none", "holm", "bonferroni"}, optional
            A fit's adjustment for multiplicity; by default none.
        kind : str, optional
            As in `pairs`.

        Returns
        -------
        DataFrame
            As from `pairs`.
        """
        adjust, kind = self._read(adjust, "none", kind)
        if adjust in ("tukey", "dunnett"):
            raise ValueError(f"adjust={adjust!r} is for pairs(); use 'holm' or 'bonferroni'")
        return self._compare(cells.stated(self._index, weights), adjust, kind)

    def _read(self, adjust: str | None, default: str, kind: str | None) -> tuple[str, str | None]:
        if isinstance(self._estimands, Drawn):
            if adjust not in (None, "none"):
                raise ValueError("a posterior's comparisons are not adjusted; leave adjust out")
            default = "none"
        adjust = as_choice("adjust", default if adjust is None else adjust, ADJUSTMENTS)
        return adjust, self._kind if kind is None else as_choice("kind", kind, _LINK_OF_KIND)

    def _compare(self, comparisons: cells.Comparisons, adjust: str, kind: str | None) -> pd.DataFrame:
        estimands, notes, back = self._estimands, list(self._notes), None
        if kind and (target := LINKS[_LINK_OF_KIND[kind]]) is not self._link:
            if self._link:
                estimands = estimands.transformed(self._link.inverse, self._link.slope)
            if kind != "difference":
                if (outside := (estimands.values < 0) | ((estimands.values > 1) & (kind == "odds_ratio"))).any():
                    needed = "between 0 and 1" if kind == "odds_ratio" else "positive"
                    value = estimands.values[outside][0]
                    raise ValueError(f"kind={kind!r} needs means that are {needed}, not {value:.4g}")
                estimands = on_scale(estimands, target)
        if kind in ("ratio", "odds_ratio"):
            back = LINKS["log"]
            notes.insert(0, f"{kind.replace('_', ' ').capitalize()}s of the means, compared on the log scale.")
        elif self._link:
            notes.insert(0, f"Differences on the scale of the {'response' if kind else 'linear predictor'}.")
        if adjust != "none" and (count := comparisons.weights.shape[0] // comparisons.n_sets) > 1:
            notes.append(f"{_ADJUSTED[adjust]}, for {count:,} comparisons{' in each set' * (comparisons.n_sets > 1)}.")
        table = estimands.combined(comparisons.weights).table(
            comparisons.labels, self._level, back, (adjust, comparisons)
        )
        return noted(table, *notes)

    def _report(self) -> Report:
        table = self.table.head(_PRINTED_ROWS)
        if isinstance(self._estimands, Drawn):
            table = table.drop(columns=["mcse", "ess_tail"])
        labels = [(name or "", table.index.get_level_values(place)) for place, name in enumerate(table.index.names)]
        columns = [*labels, *table.items()]
        report = Report().heading(self._title).table((name, own.tolist()) for name, own in columns)
        if more := len(self._index) - len(table):
            report.line(f"... and {more:,} more, which are in table.")
        for note in self._notes:
            report.line(note)
        return report
