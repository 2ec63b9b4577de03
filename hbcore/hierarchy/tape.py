"""Compiles operations into the programs that a native machine runs."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from hbcore._native.base.rng import Stream
from hbcore._native.hierarchy.tape import Machine
from hbcore._native.hierarchy.vector_math import LINE, Code
from hbcore._runtime import require_memory, run_interruptibly
from hbcore.hierarchy import ops
from hbcore.hierarchy.ops import CONCATENATE, CONSTANT, COPY, LINEAR, VARIABLE, Op

_RANDOM = range(Code.DRAW_NORMAL, Code.DRAW_CATEGORY + 1)
_SOFTPLUSES = int(Code.SOFTPLUS), int(Code.LOG_ADD_EXP)
_SLOPES = int(Code.FAMILY_SLOPES)
_PADDING = np.zeros(LINE - 1)
_BRIEF_WORK = 3e6  # entries; a few milliseconds, which Ctrl-C can wait for


class Tape:
    """Programs over one memory, in which each variable has a fixed address."""

    def __init__(self) -> None:
        self.work = 0  # roughly the entries computed by the longest program
        self._size = 1
        self._addresses: dict[Op, int] = {}
        self._spare: defaultdict[int, list[int]] = defaultdict(list)  # by size
        self._code: list[int] = []
        self._starts = [0]
        self._constants: list[np.ndarray] = []
        self._tables: dict[int, tuple[int, Any]] = {}

    def place(self, variables: Iterable[Op]) -> int:
        """Put new variables end to end, and return the address of the first."""
        first = self._size
        for variable in variables:
            self._addresses[variable] = self._reserve(variable.size)
        return first

    def address(self, op: Op) -> int:
        """Of a variable or a constant."""
        if op not in self._addresses:
            if op.code == CONSTANT:
                self._constants.append(op.data if op.size == 1 else np.concatenate([op.data, _PADDING]))
            self._addresses[op] = -len(self._constants) if op.code == CONSTANT else self._reserve(op.size)
        return self._addresses[op]

    def _reserve(self, size: int) -> int:
        self._size += size
        return self._size - size

    def _reserve_aligned(self, size: int) -> int:
        """An array takes whole cache lines, so that its loops need no remainder and no load straddles two."""
        if size == 1:
            return self._reserve(1)
        self._size += -self._size % LINE
        return self._reserve(size + -size % LINE)

    def outputs(self, values: Sequence[Op]) -> tuple[int, list[tuple[Op, Op]]]:
        """An address, and the assignments that leave the values there end to end."""
        variables = [ops.variable(value.size) for value in values]
        return self.place(variables), list(zip(variables, values, strict=True))

    def program(self, assignments: Iterable[tuple[Op, Op]]) -> int:
        """Set variables in order. Equal operations are computed once, and results share memory when they can."""
        steps = _with_shared_jets(_schedule(assignments))
        last_use = {arg: index for index, (_, args) in enumerate(steps) for arg in args}
        held: dict[Op, int] = {}
        work = 0
        for index, (op, args) in enumerate(steps):
            sources = [held[arg] if arg in held else self.address(arg) for arg in args]
            if op.code == VARIABLE:
                self._emit(COPY, op.size, self.address(op), sources, args)
            else:
                spare = self._spare[op.size]
                held[op] = spare.pop() if spare else self._reserve_aligned(op.size)
                self._translate(op, held[op], sources, args)
            work += ops.work(op)
            for arg in args:
                if last_use[arg] == index and arg in held:
                    self._spare[arg.size].append(held.pop(arg))
        self.work = max(self.work, work)
        self._starts.append(len(self._code) // 10)
        return len(self._starts) - 2

    def _translate(self, op: Op, out: int, sources: list[int], args: Sequence[Op]) -> None:
        if op.code == CONCATENATE:
            for source, arg in zip(sources, args, strict=True):
                self._emit(COPY, arg.size, out, [source], [arg])
                out += arg.size
        elif op.code == Code.FAMILY and len(args) == 1:  # see `_with_shared_jets`
            self._emit(COPY, op.size, out, sources, args)
        elif op.code in ops.OF_FAMILIES:  # an instruction has room for only three operands
            self._emit(op.code, op.size, out, [], [], (op.data, sources, [arg.size for arg in args]))
        elif op.data is ops.IEEE:
            self._emit(Code.IEEE_MULTIPLY, op.size, out, sources, args)
        else:
            code, table = op.data.native if op.code == LINEAR else (op.code, op.data)
            table = Body(table) if code == Code.SCAN else table
            self._emit(code, op.size, out, sources, args, table)

    def _emit(self, code: int, size: int, out: int, sources: list[int], args: Sequence[Op], table: Any = None) -> None:
        unused = [0] * (3 - len(args))
        entry = 0 if table is None else self._tables.setdefault(id(table), (len(self._tables), table))[0]
        self._code += [code, size, out, *sources, *unused, *[arg.size for arg in args], *unused, entry]

    def machine(self) -> Machine:
        require_memory(8 * self._size, "the model's working arrays", "use fewer chains or a smaller model")
        code = np.array(self._code, np.intp).reshape(-1, 10)
        return Machine(self._size, code, self._starts, self._constants, [table for _, table in self._tables.values()])


class Body:
    """A loop's step, compiled: from the state, items and shared values at `inputs`, to the next state and record."""

    def __init__(self, loop: ops.Loop) -> None:
        self.tape, self.length, self.n_recorded = Tape(), loop.length, loop.record.size
        no_items, last_shared = ops.placeholders([1, 1])
        self.inputs = self.tape.place([loop.state, *(loop.items or [no_items]), *loop.shared, last_shared])
        self.outputs, assignments = self.tape.outputs([loop.following, loop.record])
        self.tape.program(assignments)


def _schedule(assignments: Iterable[tuple[Op, Op]]) -> list[tuple[Op, tuple[Op, ...]]]:
    """The distinct operations in order, each with its distinct arguments. A variable's argument is its new value."""
    steps: list[tuple[Op, tuple[Op, ...]]] = []
    same: dict[Op, Op] = {}
    by_key: dict[Any, Op] = {}

    def add(root: Op) -> Op:
        for op in ops.walk([root], lambda op: op not in same):
            args, code = tuple([same[arg] for arg in op.args]), op.code
            if code == COPY and args[0].code != VARIABLE:  # it only kept the algebra out
                same[op] = args[0]
            elif code in _SOFTPLUSES and op.size > 1:  # these two share their exponential
                same[op] = add(Op(Code.ADD_LOG1P, op.size, ops.softplus_parts(code, op.size, op.args)))
            elif code == ops.LOGISTIC and op.size > 1:
                same[op] = add(Op(Code.SHARE, op.size, (*op.args, ops.decay(*op.args))))
            elif code == VARIABLE or (code == CONSTANT and op.number is None):
                same[op] = op
            else:
                data = op if code in _RANDOM else op.data if op.number is None else op.number.hex()
                same[op] = by_key.setdefault((code, op.size, args, data), op)
                if same[op] is op and code != CONSTANT:
                    steps.append((op, args))
        return same[root]

    for variable, value in assignments:
        steps.append((variable, (add(value),)))
    return steps


def _with_shared_jets(steps: list[tuple[Op, tuple[Op, ...]]]) -> list[tuple[Op, tuple[Op, ...]]]:
    """A family's slopes begin with its values, which then need no pass of their own."""
    slopes = {(args, op.data._replace(by=())): op for op, args in steps if op.code == _SLOPES}
    if not slopes:
        return steps
    shared, early = [], set()
    for op, args in steps:
        if op.code == Code.FAMILY and (whole := slopes.get((args, op.data))):
            shared += [(whole, args)] * (whole not in early) + [(op, (whole,))]
            early.add(whole)
        elif op.code != _SLOPES or op not in early:
            shared.append((op, args))
            early.add(op)
    return shared


class Function:
    """Results as a function of some variables, for many rows of their values at once."""

    def __init__(self, arguments: Sequence[Op], results: Sequence[Op], first: Iterable[tuple[Op, Op]] = ()) -> None:
        self._tape = Tape()
        self._source = self._tape.place(arguments)
        self._result, assignments = self._tape.outputs(results)
        self._program = self._tape.program([*first, *assignments])
        self._width = sum(result.size for result in results)
        self._others: dict[Op, np.ndarray] = {}
        self._machine: Machine | None = None

    @property
    def work(self) -> int:
        return self._tape.work

    def set(self, values: dict[Op, np.ndarray]) -> None:
        """Give values to the variables that are not arguments."""
        self._others.update(values)

    def __call__(self, rows: np.ndarray, stream: Stream | None = None) -> np.ndarray:
        require_memory(8 * len(rows) * self._width, f"{len(rows):,} draws", "ask for fewer")
        addresses = [self._tape.address(variable) for variable in self._others]
        machine, self._machine = self._machine or self._tape.machine(), None  # a cancelled one is not used again
        for address, values in zip(addresses, self._others.values(), strict=True):
            machine.write(address, values)

        def run() -> np.ndarray:
            return machine.map(self._program, self._source, rows, self._result, self._width, stream)

        results = run() if len(rows) * self.work < _BRIEF_WORK else run_interruptibly(run, machine.cancel)
        self._machine = machine
        return results
