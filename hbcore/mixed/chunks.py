"""Gaussian mixed models of data that arrive in chunks, or lie in the partitions of a Dask DataFrame."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from functools import partial, reduce
from operator import add
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from hbcore._runtime import single_blas_thread
from hbcore.formula.contrasts import as_contrast
from hbcore.formula.terms import model_terms

if TYPE_CHECKING:
    from hbcore.mixed.engines.engine import Engine
    from hbcore.mixed.form.sums import Sums

_FAN_IN = 8  # of the tree that adds up partitions


class ChunkSums:
    """The sums behind `CrossProducts`, which adds the way from them to a model."""

    def __init__(self, formula: str, *, weights: str | None = None, contrasts: Mapping[str, Any] | None = None) -> None:
        if not isinstance(formula, str):
            raise TypeError(f"formula must be text such as 'y ~ x + (1 | g)', not {type(formula).__name__}")
        if not isinstance(weights, str | None):
            raise TypeError(f"for data in chunks, weights must be a column's name, not {type(weights).__name__}")
        if not isinstance(contrasts, Mapping | None):
            raise TypeError(f"contrasts must be a dict, not {type(contrasts).__name__}")
        model_terms(formula, ["."])  # a faulty formula should not wait for data
        self._formula, self._weights = formula, weights
        self._contrasts = {name: as_contrast(kind) for name, kind in (contrasts or {}).items()}
        self._n_input = 0
        self._first_clocks: dict[str, Any] | None = {}  # on which to read times until there are sums
        # Each is under half the size of the one before, so that a small chunk does not cost a pass over all the levels.
        self._parts: tuple[Sums, ...] = ()

    @property
    def formula(self) -> str:
        """The formula, which all merged sums must share."""
        return self._formula

    @property
    def n_obs(self) -> int:
        """The rows so far, less those with a missing value or no weight."""
        return sum(part.totals.n for part in self._parts)

    def update(self, data: Any) -> Self:
        """With the rows of a table, of each table of an iterable, or of a Dask DataFrame."""
        if _is_dask(data):
            return self.merge(self._reduce(data))
        is_table = isinstance(data, Mapping | np.ndarray | str | bytes) or hasattr(type(data), "columns")
        if is_table or not isinstance(data, Iterable):
            return self._with_table(data)
        total = self
        for number, table in enumerate(data):
            total = total._with_table(table, f"chunk {number}")
        return total

    def merge(self, *others: Self) -> Self:
        """With the rows that `others` have seen."""
        total = self
        for other in others:
            if not isinstance(other, ChunkSums):
                raise TypeError(
                    f"only CrossProducts can be merged, not {type(other).__name__}; use update() for a table"
                )
            for name in ("formula", "weights", "contrasts"):
                if (own := getattr(self, f"_{name}")) != (theirs := getattr(other, f"_{name}")):
                    raise ValueError(f"cannot merge sums that differ in their {name}: {own!r} and {theirs!r}")
            total = total._with(other._n_input, other._parts)
        return total

    def __repr__(self) -> str:
        return f"<CrossProducts of {self.n_obs:,} rows for {self._formula!r}>"

    def _with_table(self, table: Any, place: str | None = None) -> Self:
        from hbcore.mixed.form.sums import summarise

        try:
            with single_blas_thread():
                clocks = self._parts[0].reading.clocks if self._parts else self._first_clocks
                n_input, sums = summarise(self._formula, self._weights, table, clocks)
            return self._with(n_input, [] if sums is None else [sums])
        except (TypeError, ValueError) as error:
            if place:
                error.add_note(f"This was in {place} (counting from 0).")
            raise

    def _with(self, n_input: int, added: Iterable["Sums"]) -> Self:
        parts = list(self._parts)
        with single_blas_thread():
            for sums in added:
                if parts:
                    parts[0].reading.check_against(sums.reading)
                while parts and 2 * sums.size >= parts[-1].size:
                    sums = parts.pop() + sums
                parts.append(sums)
        total = copy(self)
        total._n_input, total._parts = self._n_input + n_input, tuple(parts)
        return total

    def _reduce(self, frame: Any) -> Self:
        """The tasks are pure and their tree is fixed, so one that is run again changes no bit."""
        from dask import delayed

        from hbcore.mixed.form.dask_text import parsers_for, restored

        empty = copy(self)
        empty._n_input, empty._parts = 0, ()
        empty._first_clocks = self._parts[0].reading.clocks if self._parts else {}
        used = {*model_terms(self._formula, map(str, frame.columns)).names, self._weights}
        frame = frame[[name for name in frame.columns if str(name) in used]]
        partitions = frame.to_delayed()
        if parsers := parsers_for(frame):
            partitions = list(map(delayed(partial(restored, parsers)), partitions))
        summarise, merge = delayed(partial(ChunkSums._with_table, empty)), delayed(ChunkSums.merge)
        tasks = [summarise(part, f"partition {number}") for number, part in enumerate(partitions)]
        while len(tasks) > 1:
            tasks = [merge(*tasks[start : start + _FAN_IN]) for start in range(0, len(tasks), _FAN_IN)]
        return tasks[0].compute()

    def _engine(self) -> "Engine":
        from hbcore.mixed.engines.summed import SummedDesign, summed_engine

        if not self._parts:
            raise ValueError(f"the chunks have {self._n_input:,} rows, and none is complete with a positive weight")
        with single_blas_thread():
            sums, weighted = reduce(add, reversed(self._parts)), self._weights is not None
            return summed_engine(SummedDesign(self._formula, sums, self._contrasts, self._n_input, weighted))


def _is_dask(data: Any) -> bool:
    return isinstance(data, getattr(sys.modules.get("dask.dataframe"), "DataFrame", ()))


def is_chunked(data: Any) -> bool:
    return isinstance(data, ChunkSums | Iterator) or _is_dask(data)


def refuse_options_that_need_rows(**options: Any) -> None:
    for name, value in options.items():
        if value is not None:
            advice = "compute the column in each chunk" if name == "functions" else "pass one whole table"
            raise ValueError(f"data in chunks make a plain Gaussian model, which cannot take this {name}=; {advice}")
