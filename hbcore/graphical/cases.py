"""Cross-classified data: the states of some variables in each row, and the row's count."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import special

from hbcore._checks import hint, listing, unmasked
from hbcore._native.base.codes import look_up, number_rows
from hbcore._runtime import require_memory
from hbcore.formula.factor import Factor, as_factor
from hbcore.formula.table import Table


def checked_counts(values: Any, what: str) -> np.ndarray:
    counts = unmasked(what, values)
    if counts.dtype.kind not in "biuf":
        raise TypeError(f"{what} must hold numbers")
    counts = np.array(counts, float, order="C")
    if counts.size and not (counts.min() >= 0 and counts.max() < np.inf):
        place = tuple(np.argwhere(~(np.isfinite(counts) & (counts >= 0)))[0].tolist())
        kind = "negative" if counts[place] < 0 else "missing or infinite"
        where = f"row {place[0]}" if len(place) == 1 else f"cell {place}"
        raise ValueError(f"{what} has a {kind} count, {counts[place]:g} in {where}; counts must be zero or more")
    if not counts.any():
        raise ValueError(f"{what} has no observations")
    return counts


def as_levels(name: Hashable, states: Any) -> pd.Index:
    """The labels of a variable's states, from those labels or from their number."""
    levels = pd.Index(range(states) if isinstance(states, int) else list(states), name=name, tupleize_cols=False)
    if not len(levels) or not levels.is_unique:
        raise ValueError(f"the states of {name!r} must be distinct, and at least one")
    return levels


def state_of(levels: pd.Index, label: Any) -> int:
    labels = levels.tolist()
    if label not in labels:
        advice = isinstance(label, str) and hint(label, [known for known in labels if isinstance(known, str)])
        raise ValueError(f"{levels.name!r} has no state {label!r}{advice or f'; it has {listing(map(repr, labels))}'}")
    return labels.index(label)


def _read(table: Table, name: Hashable, states: Any) -> tuple[np.ndarray, pd.Index]:
    if states is not None and str(name) not in table.keys:
        return np.full(len(table), -1, np.int32), as_levels(name, states)
    values, missing = table[str(name)]
    if isinstance(values, Factor):
        factor = values
    elif values.ndim != 1:
        raise ValueError(f"column {name!r} must have one value a row")
    else:
        seen = slice(None) if missing is None else ~missing
        if values.dtype.kind == "f" and np.isinf(values[seen]).any():
            raise ValueError(f"column {name!r} has infinite values; correct them, or write a missing value as NaN")
        known = as_factor(values[seen])
        factor = Factor(np.full(len(values), -1, np.int32), known.levels)
        factor.codes[seen] = known.codes
    if states is None:
        if not len(factor.levels):
            raise ValueError(f"column {name!r} has no values, so its states are unknown")
        return factor.codes, pd.Index(factor.levels, name=name, tupleize_cols=False)
    levels, factor = as_levels(name, states), factor.observed()
    places = [state_of(levels, label) for label in pd.Index(factor.levels, tupleize_cols=False).tolist()]
    return look_up(factor.codes, np.array(places, np.int32)), levels


@dataclass(frozen=True, eq=False)
class Cases:
    levels: list[pd.Index]  # each is named for its variable
    codes: np.ndarray  # (variable, row); -1 where unseen
    weights: np.ndarray

    @classmethod
    def read(cls, table: Table, names: Sequence[Hashable], counts: str | None, states: Mapping[Any, Any]) -> Self:
        """A variable with stated `states` and no column is unseen in every row."""
        if not names or len(set(names)) < len(names) or (counts is not None and counts in names):
            raise ValueError("the variables must be distinct, at least one, and not the column of counts")
        if counts is None:
            weights = checked_counts(np.ones(len(table)), "the data")
        elif counts not in table.keys:
            raise ValueError(f"{table.lacks(counts)} (counts= names the counts; None takes each row as one case)")
        else:
            values, missing = table[counts]
            if isinstance(values, Factor) or values.ndim != 1:
                raise TypeError(f"column {counts!r} must hold one number a row")
            weights = checked_counts(
                np.where(False if missing is None else missing, np.nan, values), f"column {counts!r}"
            )
        codes, levels = zip(*(_read(table, name, states.get(name)) for name in names), strict=True)
        return cls(list(levels), np.array(codes, np.int32), weights)

    @classmethod
    def of_array(cls, counts: np.ndarray, levels: list[pd.Index]) -> Self:
        return cls(levels, np.array(counts.nonzero(), np.int32), counts[counts > 0])

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.levels))

    @property
    def complete(self) -> np.ndarray:
        return self.codes.min(axis=0) >= 0

    def __getitem__(self, rows: np.ndarray) -> Self:
        return replace(self, codes=self.codes[:, rows], weights=self.weights[rows])

    def distinct(self, axes: Sequence[int] | slice = slice(None)) -> tuple[np.ndarray, np.ndarray]:
        """The distinct rows of states of these variables, shaped (row, variable), and their counts."""
        rows = np.ascontiguousarray(self.codes[axes].T)
        which, firsts = number_rows(rows.view(np.uint8))
        return rows[firsts], np.bincount(which, self.weights)

    def tabulate(self, axes: Sequence[int]) -> np.ndarray:
        """The counts by these variables, which every row must have."""
        shape = [len(self.levels[axis]) for axis in axes]
        what = f"the table of {listing(self.levels[axis].name for axis in axes)}"
        require_memory(48 * math.prod(map(float, shape)), what, "use fewer variables or merge levels")
        cells = np.ravel_multi_index(tuple(self.codes[axis] for axis in axes), shape)
        return np.bincount(cells, self.weights, math.prod(shape)).astype(float, copy=False).reshape(shape)

    def log_evidence(self, axes: Sequence[int], prior_count: float) -> float:
        """Of these variables' states, case by case, with `prior_count` spread evenly over their table."""
        n_cells = math.prod(len(self.levels[axis]) for axis in axes)
        counts = self.tabulate(axes) if n_cells <= 4 * len(self.weights) else self.distinct(axes)[1]
        counts, total = counts[counts > 0], self.weights.sum()
        # log Gamma(a + n) / Gamma(a) as log Gamma(n) - log B(a, n), which stays accurate when a is large.
        cells = special.gammaln(counts) - special.betaln(prior_count / n_cells, counts)
        return float(cells.sum() - special.gammaln(total) + special.betaln(prior_count, total))
