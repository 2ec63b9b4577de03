"""The value of an expression on the chosen rows of a table."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from inspect import signature

import numpy as np

from .contrasts import as_contrast, unknown_contrast
from .factor import Factor
from .functions import (
    CONSTANTS,
    FUNCTIONS,
    LEARNERS,
    LEGACY_FUNCTIONS,
    OPTIONS,
    SUMMARIES,
    apply_infix,
    apply_prefix,
    bind_columns,
)
from .syntax import Call, Chain, Literal, Name, Node, Parens, Prefix, calls_in, label, names_in, operands
from .table import Column, Table, read_column
from .times import in_utc
from .unknown import advice
from .values import Memo, Value, categorical, numeric

# A few characters make a range or a basis, so a formula's length does not bound its work.
_MAX_CONSTANTS, _MAX_COLUMNS = 2_000_000, 200_000


class _FromCaller(Exception):
    """Carries an exception from the caller's own function past `about`, unchanged."""


@contextmanager
def about(subject: str) -> Iterator[None]:
    """Name `subject` in any ValueError. NumPy's warnings are off, because every result is checked to be finite."""
    try:
        with np.errstate(all="ignore"):
            yield
        return
    except MemoryError:
        raise
    except ValueError as error:
        raise ValueError(f"cannot use {subject!r:.200}: {error}") from None
    except _FromCaller as carrier:
        original = carrier.args[0]
    raise original


def tests_missing(node: Node) -> bool:
    """Whether it calls is.na(), and so may have a value in a row that lacks one of its columns."""
    return not isinstance(node, Name) and any(call.function == "is.na" for call in calls_in(node))


def needed_names(variables: Iterable[Node]) -> set[str]:
    """Those without which a row is incomplete."""
    return {name for node in variables if not tests_missing(node) for name in names_in(node)}


def check_contrast_names(variables: Iterable[Node], columns: Collection[str]) -> None:
    """A misspelt contrast should not be reported as an absent column."""
    for call in (call for variable in variables for call in calls_in(variable) if call.function == "C"):
        for place, (keyword, node) in enumerate(call.arguments):
            is_contrast = keyword == "contr" or (place, keyword) == (1, None)
            if is_contrast and isinstance(node, Name) and node.name not in OPTIONS and node.name not in columns:
                as_contrast(node.name)


class Frame:
    """The rows `rows` of a table (all if None), where `columns` are the names that mean a column."""

    def __init__(
        self,
        table: Table,
        rows: np.ndarray | None,
        columns: Collection[str],
        memos: dict[str, Memo],
        functions: Mapping[str, Callable],
    ) -> None:
        self.table, self.rows, self.columns, self.memos, self.functions = table, rows, columns, memos, functions
        self.n_rows = len(table) if rows is None else len(rows)
        self.called: dict[str, Callable] = {}  # those of `functions` that the formula uses
        self.n_constants = self.n_columns = 0  # made so far
        self.may_have_gaps = False  # under is.na(), where a column may be missing in some of the rows

    def keep(self, values: np.ndarray | Factor) -> np.ndarray | Factor:
        return values if self.rows is None else values[self.rows]

    def on_rows(self, chosen: np.ndarray) -> "Frame":
        """The rows for which `chosen` is true."""
        frame = copy(self)
        frame.rows = np.flatnonzero(chosen) if self.rows is None else self.rows[chosen]
        frame.n_rows = len(frame.rows)
        return frame

    def rows_with_values(self, variables: Iterable[Node]) -> np.ndarray | None:
        """`rows`, less those in which a variable that calls is.na() has no value."""
        frame = self
        for node in filter(tests_missing, variables):
            with about(label(node)):
                if frame.n_rows and (gaps := frame.with_gaps().gaps(node)).any():
                    frame = frame.on_rows(~gaps)
        return frame.rows

    def with_gaps(self) -> "Frame":
        frame = copy(self)
        frame.may_have_gaps = True
        return frame

    def gaps(self, node: Node) -> np.ndarray:
        """The rows in which R would give NA."""
        match node:
            case Call(function, _) if function == "is.na" or function in SUMMARIES:
                return np.zeros(self.n_rows, bool)
            case Call("ifelse", [(None | "test", test), (None | "yes", yes), (None | "no", no)]):
                return self.gaps(test) | np.where(self._truth(test), self.gaps(yes), self.gaps(no))
            case Chain(_, [("&" | "&&" | "|" | "||" as operator, _), *_]):  # FALSE & NA is FALSE; TRUE | NA is TRUE
                decisive = [~self.gaps(each) & (self._truth(each) == ("|" in operator)) for each in operands(node)]
                return self._input_gaps(node) & ~np.logical_or.reduce(decisive)
        return self._input_gaps(node)

    def lacking(self, column: Column) -> np.ndarray:
        if column.missing is None:
            return np.zeros(self.n_rows, bool)
        return column.missing if self.rows is None else column.missing[self.rows]

    def _input_gaps(self, node: Node) -> np.ndarray:
        if isinstance(node, Name) and node.name in self.columns:
            return self.lacking(self.table[node.name])
        return np.logical_or.reduce([np.zeros(self.n_rows, bool), *map(self.gaps, operands(node))])

    def _truth(self, node: Node) -> np.ndarray:
        if (value := numeric(self.evaluate(node))).ndim > 1:
            raise ValueError("with is.na(), a condition must be one column")
        return value != 0

    def _around_gaps(self, node: Node) -> Value:
        """The value on the rows that have the inputs, and another row's in the rest. None if no input is missing."""
        if isinstance(node, Call) and node.function in ("is.na", "ifelse"):
            return None
        if not (gaps := self._input_gaps(node)).any():
            return None
        if self.gaps(node).all():
            return np.zeros(self.n_rows)
        if not isinstance(node, Name | Call):
            return None
        value = self.on_rows(~gaps).evaluate(node)
        return value[(np.cumsum(~gaps) - 1).clip(0)] if isinstance(value, np.ndarray | Factor) else value

    def column(self, node: Node) -> np.ndarray | Factor:
        """The value of `node`, which must be finite and vary by row."""
        value = (self.with_gaps() if tests_missing(node) else self).evaluate(node)
        if not isinstance(value, np.ndarray | Factor) or len(value) != self.n_rows:
            raise ValueError("it is a constant, not a column")
        return value if isinstance(node, Name) else self.finite(value, "it")

    def numbers(self, node: Node) -> np.ndarray:
        with about(label(node)):
            values = numeric(self.column(node))
            if values.ndim == 2 and values.shape[1] > 1:
                raise ValueError(f"it has {values.shape[1]} columns, where one is needed")
            return values.reshape(self.n_rows)

    def labels(self, node: Node) -> Factor:
        with about(label(node)):
            return categorical(self.column(node))

    def finite(self, values: np.ndarray | Factor, subject: str) -> np.ndarray | Factor:
        if isinstance(values, np.ndarray) and values.dtype.kind == "f" and not np.isfinite(values).all():
            bad = np.argwhere(~np.isfinite(values))
            row = bad[0, 0] if self.rows is None else self.rows[bad[0, 0]]
            others = f" and not finite in {n:,} more" if (n := len(np.unique(bad[:, 0])) - 1) else ""
            raise ValueError(
                f"{subject} is {values[tuple(bad[0])]} in row {row} (counting from 0){others}; "
                "correct or remove such rows"
            )
        return values

    def evaluate(self, node: Node) -> Value:
        if self.may_have_gaps and (value := self._around_gaps(node)) is not None:
            return value
        match node:
            case Name(name) if name in self.columns:
                return self.finite(self.keep(self.table[name].values), f"column {name!r}")
            case Name(name):
                if name not in CONSTANTS:
                    raise self.table.lacks(name)
                return CONSTANTS[name]
            case Literal(value, _):
                return value
            case Parens(inner):
                return self.evaluate(inner)
            case Prefix(operator, operand):
                result = apply_prefix(operator, self.evaluate(operand))
            case Chain(first, rest):
                result = self.evaluate(first)
                if instants := self._instants(first, rest[0][1]):
                    result, rest = apply_infix(rest[0][0], *instants), rest[1:]
                for operator, operand in rest:
                    result = self.counted(apply_infix(operator, result, self.evaluate(operand)))
            case Call(function, _) if function in self.functions:
                return self.call_passed(node)
            case Call("is.na", [(_, argument)]):
                return self.gaps(argument)
            case Call("cbind", arguments):
                values = [self.evaluate(argument) for _, argument in arguments]
                result = self.counted(bind_columns(values, [keyword for keyword, _ in arguments]))
            case Call():
                result = self.counted(self.call_listed(node))
        return result.item() if isinstance(result, np.ndarray | np.generic) and result.ndim == 0 else result

    def _instants(self, *nodes: Node) -> list[Value]:
        """Times that all have zones are subtracted and compared as instants, not as what their clocks show."""
        found: list[Value] = []
        for node in nodes if self.table.instants else ():
            if isinstance(node, Name) and node.name in self.table.instants:
                found.append(self.keep(self.table.instants[node.name]))
            elif isinstance(node, Literal) and (text := in_utc(node.value)):
                found.append(text)
        return found if len(found) == len(nodes) else []

    def counted(self, value: Value) -> Value:
        if isinstance(value, tuple | range):
            self.n_constants += len(value)
        elif isinstance(value, np.ndarray) and value.ndim == 2:
            self.n_columns += value.shape[1]
        if self.n_constants > _MAX_CONSTANTS or self.n_columns > _MAX_COLUMNS:
            raise ValueError(
                f"the formula makes over {_MAX_CONSTANTS:,} constants or {_MAX_COLUMNS:,} columns on the way; "
                "compute part of it beforehand"
            )
        return value

    def arguments(self, call: Call) -> tuple[list[Value], dict[str, Value]]:
        keywords = [keyword for keyword, _ in call.arguments if keyword]
        if len(set(keywords)) < len(keywords):
            raise ValueError(f"{call.function}() is given the same argument twice")
        positional, named = [], {}
        for i, (keyword, node) in enumerate(call.arguments):
            if i and isinstance(node, Name) and node.name in OPTIONS and node.name not in self.columns:
                value = OPTIONS[node.name]
            elif (call.function, i) == ("C", 1) and isinstance(node, Call) and self._is_unknown(node):
                raise unknown_contrast(node.function)
            else:
                value = self.evaluate(node)
            if keyword:
                named[keyword] = value
            else:
                positional.append(value)
        return positional, named

    def _is_unknown(self, call: Call) -> bool:
        return not any(call.function in known for known in (self.functions, FUNCTIONS, LEARNERS))

    def call_listed(self, call: Call) -> Value:
        function = FUNCTIONS.get(call.function) or LEARNERS.get(call.function)
        if self.table.clocks is None:
            function = LEGACY_FUNCTIONS.get(call.function, function)
        if function is None:
            if call.function.startswith("contr."):
                as_contrast(call.function)
            if call.function == "is.na":
                raise ValueError("is.na() takes one argument")
            raise ValueError(advice(call, self.functions))
        positional, named = self.arguments(call)
        named = {keyword.lower().replace(".", "_"): value for keyword, value in named.items()}
        if call.function in LEARNERS:
            positional.insert(0, self.memos.setdefault(str(call), {}))
        try:
            return function(*positional, **named)
        except TypeError:
            try:
                signature(function).bind(*positional, **named)
            except TypeError as error:
                raise ValueError(f"wrong arguments to {call.function}(): {error}") from None
            raise

    def call_passed(self, call: Call) -> Value:
        function = self.called[call.function] = self.functions[call.function]
        positional, named = self.arguments(call)
        try:
            result = function(*map(_own_copy, positional), **{key: _own_copy(x) for key, x in named.items()})
        except Exception as error:
            raise _FromCaller(error) from None
        values, missing = read_column(result, f"the result of {call.function}()")
        if len(values) != self.n_rows:
            raise ValueError(f"{call.function}() gave {len(values):,} values for {self.n_rows:,} rows")
        if missing is not None:
            self.finite(np.where(missing, np.nan, 0), f"the result of {call.function}()")
        return values


def _own_copy(value: Value) -> Value:
    """The caller's function may write to its argument, but not to the table."""
    if isinstance(value, Factor):
        return value.labels()
    return value.copy() if isinstance(value, np.ndarray) else value
