"""A formula on part of a table: what can be evaluated there, and levels that are united with those of other parts."""

from collections.abc import Sequence
from dataclasses import dataclass
from inspect import signature

import numpy as np

from .evaluate import Frame
from .factor import Factor, as_factor, combine
from .functions import LEARNERS
from .syntax import Call, names_in
from .table import Table, read_column
from .terms import Term
from .values import Value, categorical

_STATE_INSTEAD = {
    "scale": "scale(x, center=50, scale=10)",
    "center": "I(x - 50)",
    "poly": "poly(x, 2, raw=TRUE)",
    "bs": "bs(x, knots=c(3, 6), Boundary.knots=c(0, 9))",
    "ns": "ns(x, knots=c(3, 6), Boundary.knots=c(0, 9))",
}


class ChunkFrame(Frame):
    """Refuses a call whose value in one row depends on other rows."""

    def arguments(self, call: Call) -> tuple[list[Value], dict[str, Value]]:
        positional, named = super().arguments(call)
        if call.function == "relevel":  # its reference may be in another chunk, so the order waits for all the levels
            self.memos[str(call)] = {"reference": np.empty(0)}
        elif call.function in LEARNERS and _learns(call.function, positional, named):
            advice = f"write {_STATE_INSTEAD[call.function]}" if call.function in _STATE_INSTEAD else "write its value"
            raise ValueError(
                f"{call.function}() learns from the whole column, which no chunk holds; {advice} or the like instead"
            )
        return positional, named


def _learns(function: str, positional: list[Value], named: dict[str, Value]) -> bool:
    given = dict(zip(list(signature(LEARNERS[function]).parameters)[1:], positional, strict=False))
    given |= {keyword.lower().replace(".", "_"): value for keyword, value in named.items()}
    if function == "scale":
        return given.get("center", True) is True or given.get("scale", True) is True
    if function in ("bs", "ns"):
        return "boundary_knots" not in given or ("df" in given and "knots" not in given)
    return function != "poly" or "raw" not in given or np.array_equal(given["raw"], 0)


def combined(factors: Sequence[Factor]) -> tuple[np.ndarray, np.ndarray | None]:
    """The rows' codes, and for several factors each observed combination."""
    return (factors[0].codes, None) if len(factors) == 1 else combine(factors)


@dataclass(frozen=True, eq=False)
class Levels:
    """The observed levels of a term, as one example of each in the columns that it reads.

    Evaluating the term on the examples gives the labels, order and contrasts that the whole table would give.
    """

    term: Term
    columns: dict[str, np.ndarray | Factor]
    count: int

    @classmethod
    def find(cls, frame: Frame, term: Term) -> tuple["Levels", np.ndarray]:
        """The levels in a frame, and each row's."""
        codes = combined([frame.labels(node) for node in term])[0]
        rows = np.empty(int(codes.max()) + 1, np.intp)
        rows[codes] = np.arange(len(codes)) if frame.rows is None else frame.rows
        columns = {name: frame.table[name].values[rows] for v in term for name in names_in(v) if name in frame.columns}
        columns |= {name: x.observed() for name, x in columns.items() if isinstance(x, Factor) and not x.declared}
        return cls(term, columns, len(rows)), codes

    @classmethod
    def of_examples(cls, term: Term, columns: dict[str, np.ndarray | Factor]) -> tuple["Levels", np.ndarray]:
        return cls.find(ChunkFrame(Table(columns), None, columns, {}, {}), term)

    def union(self, other: "Levels") -> tuple["Levels", list[np.ndarray]]:
        """All the levels, and the places among them of each side's."""
        columns = {name: _concatenate(x, other.columns[name], name) for name, x in self.columns.items()}
        levels, places = Levels.of_examples(self.term, columns)
        return levels, np.split(places, [self.count])


def _concatenate(first: np.ndarray | Factor, second: np.ndarray | Factor, name: str) -> np.ndarray | Factor:
    """As in pandas, categories keep an order of their own only if both columns have the same."""
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return _stack(first, second, name)
    declared = any(isinstance(x, Factor) and x.declared for x in (first, second))
    a, b = (x if isinstance(x, Factor) else categorical(x) for x in (first, second))
    if a.levels.dtype == b.levels.dtype and np.array_equal(a.levels, b.levels):
        return Factor(np.concatenate([a.codes, b.codes]), a.levels, declared)
    union = as_factor(_stack(a.levels, b.levels, name))
    return Factor(union.codes[np.concatenate([a.codes, b.codes + len(a.levels)])], union.levels, declared)


def _stack(first: np.ndarray, second: np.ndarray, name: str) -> np.ndarray | Factor:
    if first.dtype.kind != second.dtype.kind:
        if {first.dtype.kind, second.dtype.kind} & {"M", "m"}:
            raise ValueError(f"column {name!r} is {first.dtype} in one chunk and {second.dtype} in another; use one")
        first, second = first.astype(object), second.astype(object)  # so that long integers keep their digits
    return read_column(np.concatenate([first, second]), f"column {name!r}").values
