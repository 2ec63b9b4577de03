"""Runs the straight-line programs over arrays to which a hierarchy is compiled (see hierarchy/tape.py)."""

from libc.math cimport INFINITY, NAN, fabs
from libc.string cimport memcmp, memcpy, memset

from hbcore._native.hierarchy cimport vector_math as v
from hbcore._native.linalg cimport dense
from hbcore._native.base.arena cimport copy_of, data_of
from hbcore._native.base.rng cimport Stream
from hbcore._native.base.simd cimport dot
from hbcore._native.base.wide_vectors cimport cloned_void
from hbcore._native.hierarchy.family_rows cimport FamilyRows
from hbcore._native.hierarchy.vector_math cimport LINE, long_dot, times
from hbcore._native.linalg.cholesky cimport Cholesky
from hbcore._native.linalg.sparse_system cimport SparseSystem
from hbcore._native.linalg.tiles cimport Factors, strip
from hbcore._native.terms.precision cimport PrecisionAt

import numpy as np

cdef extern from *:
    ctypedef double* Unaliased "double* __restrict"

cdef enum:
    # Shortcuts. The first three are added to the code of a sum, difference or product.
    OF_SINGLES = 1
    OF_ARRAYS = 4
    SINGLE_FIRST = 7
    SINGLE_SECOND = 10
    SQUARE = 13
    DOT
    MOVE   # of one value
    PICK   # likewise, from an array
    RECIPROCAL
    SINGLE_SQUARE


cdef class Precision(SparseSystem):
    """The pattern of a sparse positive definite matrix, from its lower triangle. Each machine factors its own copy."""

    cdef Py_ssize_t count
    cdef Py_ssize_t* places

    def __init__(self, Py_ssize_t size, rows, columns):
        cdef Py_ssize_t count = len(rows), e
        super().__init__(size, rows, columns, np.zeros(count))
        cdef int* row = self.arena.hold_ints(rows, count)
        cdef int* column = self.arena.hold_ints(columns, count)
        self.cholesky, self.count, self.places = None, count, self.arena.offsets(count)
        for e in range(count):
            self.places[e] = self.pattern.locate(self.column_of[row[e]], self.column_of[column[e]])


cdef class Factor(Cholesky):
    cdef Precision precision
    cdef double* entries  # of the latest matrix: a draw is recorded where the density was last found
    cdef double* solved   # likewise the latest right-hand side, and then its solution
    cdef bint is_factored, is_solved

    cdef void execute(self, int code, const Operands* o, double* scratch) noexcept nogil:
        """For all but FACTOR, a is the log-determinant, which is NaN if there is no factor."""
        cdef Py_ssize_t i
        cdef const Py_ssize_t* places = self.precision.places
        if code == v.FACTOR:
            if not self.is_factored or memcmp(self.entries, o.a, o.size_a * sizeof(double)):
                memcpy(self.entries, o.a, o.size_a * sizeof(double))
                self.clear()
                for i in range(o.size_a):
                    self.values[places[i]] = o.a[i]
                self.is_factored, self.is_solved = self.factor(), False
            o.out[0] = self.log_determinant if self.is_factored else NAN
        elif o.a[0] != o.a[0]:
            fill(o.out, NAN, o.n)
        elif code == v.INVERSE:
            self.invert(True)
            self.is_factored = False
            for i in range(o.n):
                o.out[i] = self.values[places[i]]
        elif code == v.SOLVE:
            if not self.is_solved or memcmp(self.solved, o.b, o.n * sizeof(double)):
                memcpy(self.solved, o.b, o.n * sizeof(double))
                self.substitute(code, o.b, self.solved + o.n, scratch)
                self.is_solved = True
            memcpy(o.out, self.solved + o.n, o.n * sizeof(double))
        else:
            self.substitute(code, o.b, o.out, scratch)

    cdef void substitute(self, int code, const double* rhs, double* out, double* scratch) noexcept nogil:
        cdef Py_ssize_t n = self.pattern.size, i
        cdef const int* column_of = self.precision.column_of
        for i in range(n):
            scratch[column_of[i]] = rhs[i]
        if code != v.PERTURB:
            self.forward(scratch)
        if code != v.FORWARD:
            self.backward(scratch)
        for i in range(n):
            out[i] = scratch[column_of[i]]


cdef inline void fill(double* out, double value, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n):
        out[i] = value


cdef inline Py_ssize_t whole_lines(Py_ssize_t n) noexcept nogil:
    return (n + LINE - 1) & -LINE


cdef inline double padded_dot(const double* values, const double* a, Py_ssize_t m) noexcept nogil:
    """The values are padded with zeros. What lies beyond the end of a may be NaN."""
    cdef double[LINE] sums, others
    cdef Py_ssize_t lines = (m - 1) // LINE, line, j
    cdef double total
    for j in range(LINE):
        sums[j] = values[lines * LINE + j] * a[lines * LINE + j]
        sums[j] = sums[j] if values[lines * LINE + j] != 0 else 0
        others[j] = 0
    if lines & 1:
        for j in range(LINE):
            others[j] = values[(lines - 1) * LINE + j] * a[(lines - 1) * LINE + j]
    for line in range(lines >> 1):
        for j in range(LINE):
            sums[j] += values[2 * line * LINE + j] * a[2 * line * LINE + j]
        for j in range(LINE):
            others[j] += values[(2 * line + 1) * LINE + j] * a[(2 * line + 1) * LINE + j]
    for j in range(LINE):
        sums[j] += others[j]
    total = ((sums[0] + sums[4]) + (sums[2] + sums[6])) + ((sums[1] + sums[5]) + (sums[3] + sums[7]))
    if total != total:  # perhaps zero times infinity
        total = 0
        for j in range(m):
            total += times(values[j], a[j])
    return total


cdef inline void follow_runs(const Instruction* step) noexcept nogil:
    cdef const int* run = step.runs
    cdef const double* values = step.values + step.k if step.code == v.SPARSE else NULL
    cdef const double* a
    cdef double* out
    cdef double single
    cdef Py_ssize_t _run, length, i
    for _run in range(step.n_runs):
        out, a, length = step.operands.out + run[0], step.operands.a + run[1], run[2]
        single = a[0]
        if step.code == v.GATHER and run[4]:
            for i in range(length):
                out[i] = a[i]
        elif step.code == v.GATHER:
            fill(out, single, length)
        elif not run[3]:
            out[0] += long_dot(values, a, length) if length >= 64 else dot(values, a, length)
        elif run[4]:
            for i in range(length):
                out[i] += values[i] * a[i]
        else:
            for i in range(length):
                out[i] += values[i] * single
        run += 5
        if step.code == v.SPARSE:
            values += length


cdef cloned_void multiply(const Instruction* step) noexcept nogil:
    """A constant matrix times a. See hierarchy.matrix.Native."""
    cdef Py_ssize_t n = step.operands.n, m = step.operands.size_a, count = step.k, i, j
    cdef const double* a = step.operands.a
    cdef const double* values = step.values
    cdef const int* rows = step.rows
    cdef const int* columns = step.columns
    cdef double* out = step.operands.out
    cdef bint is_plain = True
    if step.code == v.GATHER and not step.n_runs:
        for i in range(n >> 2):
            for j in range(4):
                out[4 * i + j] = a[columns[4 * i + j]]
        for i in range(n & ~3, n):
            out[i] = a[columns[i]]
    elif step.code == v.GATHER:
        for i in range(count):
            out[rows[i]] = a[columns[i]]
        follow_runs(step)
    elif step.code == v.SPARSE:  # successive entries are seldom in one row, so their sums do not wait for each other
        memset(out, 0, whole_lines(n) * sizeof(double) if n > 1 else sizeof(double))
        follow_runs(step)
        for i in range(count >> 2):
            for j in range(4):
                out[rows[4 * i + j]] += values[4 * i + j] * a[columns[4 * i + j]]
        for i in range(count & ~3, count):
            out[rows[i]] += values[i] * a[columns[i]]
    elif n <= m:
        for i in range(n):
            out[i] = padded_dot(values + i * whole_lines(m), a, m)
    else:
        n = whole_lines(n)
        for j in range(m):
            is_plain &= 0 < fabs(a[j]) < INFINITY  # zero times infinity is to be zero
        if is_plain:
            strip(Factors(a, 0, 1, values, n, m), 0, 1, n, False, out, n)
            return
        memset(out, 0, n * sizeof(double))
        for j in range(m):
            for i in range(n):
                out[i] += times(values[j * n + i], a[j])


cdef inline void combine(int code, int form, Unaliased out, const double* a, const double* b,
                         Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t i
    cdef double x = a[0], y = b[0]
    for i in range(1 if form == OF_SINGLES else n & -LINE):
        if form == OF_ARRAYS or form == SINGLE_SECOND:
            x = a[i]
        if form == OF_ARRAYS or form == SINGLE_FIRST:
            y = b[i]
        out[i] = x + y if code == v.ADD else x - y if code == v.SUBTRACT else (
            times(x, y) if code == v.MULTIPLY else x * y)


cdef cloned_void run_shortcuts(Instruction** position, const Instruction* end) noexcept nogil:
    """Advance over the commonest instructions. On short arrays a call and a loop's remainder would cost the most."""
    cdef Instruction* step = position[0]
    cdef Operands* o
    cdef int shortcut
    while step < end and step.shortcut:
        o, shortcut = &step.operands, step.shortcut
        if shortcut == 1:
            combine(v.ADD, OF_SINGLES, o.out, o.a, o.b, o.n)
        elif shortcut == 2:
            combine(v.SUBTRACT, OF_SINGLES, o.out, o.a, o.b, o.n)
        elif shortcut == 3:
            combine(v.MULTIPLY, OF_SINGLES, o.out, o.a, o.b, o.n)
        elif shortcut == 4:
            combine(v.ADD, OF_ARRAYS, o.out, o.a, o.b, o.n)
        elif shortcut == 5:
            combine(v.SUBTRACT, OF_ARRAYS, o.out, o.a, o.b, o.n)
        elif shortcut == 6:
            combine(v.MULTIPLY, OF_ARRAYS, o.out, o.a, o.b, o.n)
        elif shortcut == 7:
            combine(v.ADD, SINGLE_FIRST, o.out, o.a, o.b, o.n)
        elif shortcut == 8:
            combine(v.SUBTRACT, SINGLE_FIRST, o.out, o.a, o.b, o.n)
        elif shortcut == 9:
            combine(v.MULTIPLY, SINGLE_FIRST, o.out, o.a, o.b, o.n)
        elif shortcut == 10:
            combine(v.ADD, SINGLE_SECOND, o.out, o.a, o.b, o.n)
        elif shortcut == 11:
            combine(v.SUBTRACT, SINGLE_SECOND, o.out, o.a, o.b, o.n)
        elif shortcut == 12:
            combine(v.MULTIPLY, SINGLE_SECOND, o.out, o.a, o.b, o.n)
        elif shortcut == SQUARE:
            combine(v.IEEE_MULTIPLY, OF_ARRAYS, o.out, o.a, o.a, o.n)
        elif shortcut == DOT:
            o.out[0] = padded_dot(step.values, o.a, o.size_a)
        elif shortcut == MOVE:
            o.out[0] = o.a[0]
        elif shortcut == PICK:
            o.out[0] = o.a[step.columns[0]]
        elif shortcut == RECIPROCAL:
            o.out[0] = 1 / o.a[0]
        else:
            o.out[0] = o.a[0] * o.a[0]
        step += 1
    position[0] = step


cdef void choose_shortcut(Instruction* step) noexcept:
    """Also extend to whole lines the loops that have no branches."""
    cdef Operands* o = &step.operands
    cdef int code = step.code
    cdef bint is_single = o.n == 1
    cdef double exponent = o.b[0] if code == v.POWER else 0
    if code <= v.MULTIPLY:
        step.shortcut = code + (
            OF_SINGLES if is_single else SINGLE_FIRST if o.size_a == 1 else SINGLE_SECOND if o.size_b == 1
            else OF_ARRAYS)
    elif exponent == 2:
        step.shortcut = SINGLE_SQUARE if is_single else SQUARE
    elif is_single:
        step.shortcut = (RECIPROCAL if exponent == -1 else DOT if code == v.DENSE else MOVE if code == v.COPY
                         else PICK if code == v.GATHER else 0)
    if not is_single and (code <= v.DIGAMMA and code not in (v.RAISE, v.POWER) or fabs(exponent) in (0.5, 1, 2, 3)):
        o.n = whole_lines(o.n)


cdef void look_up(int code, const Operands* o) noexcept nogil:
    cdef Py_ssize_t i
    if code == v.SELECT:
        for i in range(o.n):
            o.out[i] = o.a[<Py_ssize_t>o.b[i]] if 0 <= o.b[i] < o.size_a else NAN
        return
    memset(o.out, 0, o.n * sizeof(double))
    for i in range(o.size_b):
        if 0 <= o.b[i] < o.n:
            o.out[<Py_ssize_t>o.b[i]] += o.a[i]


cdef void whiten(const Operands* o, Py_ssize_t k, double* scratch) noexcept nogil:
    cdef Py_ssize_t i, j
    memcpy(scratch, o.a, o.n * sizeof(double))
    if not dense.cholesky(scratch, k):
        fill(o.out, NAN, o.n)
        return
    for i in range(k):
        for j in range(k):
            o.out[i * k + j] = i == j
    dense.solve_upper(scratch, k, o.out, k)


cdef void fill_precision(PrecisionAt field, const Operands* o) noexcept nogil:
    cdef Py_ssize_t n = field.precision.n_entries, i
    if not (o.a[0] == o.a[0] and field.move_to(o.a) > -INFINITY):
        fill(o.out, NAN, o.n)
        return
    field.differentiate()
    memcpy(o.out, field.values, n * sizeof(double))
    o.out[n] = field.log_determinant
    for i in range(n + 1):
        o.out[n + 1 + i] = field.slopes[i] / (o.a[0] if field.precision.is_log[0] else 1)


cdef inline void copy(double* out, const double* values, Py_ssize_t n) noexcept nogil:
    if n == 1:  # most states are one number, for which a call costs more than the copy
        out[0] = values[0]
    else:
        memcpy(out, values, n * sizeof(double))


cdef class Loop:
    """The body of a scan, on a machine of its own. See hierarchy.tape.Body for the layout."""

    cdef Machine machine
    cdef Py_ssize_t length, n_recorded
    cdef double* inputs
    cdef double* outputs

    def __init__(self, body):
        self.machine, self.length, self.n_recorded = body.tape.machine(), body.length, body.n_recorded
        self.inputs, self.outputs = self.machine.locate(body.inputs, 0, []), self.machine.locate(body.outputs, 0, [])

    cdef void execute(self, const Operands* o, Rng* rng, const volatile bint* cancelled) noexcept nogil:
        cdef Py_ssize_t n_state = o.size_a, width = o.size_b // self.length, t
        copy(self.inputs, o.a, n_state)
        copy(self.inputs + n_state + width, o.c, o.size_c)
        for t in range(self.length):
            if cancelled[0]:
                return
            copy(self.inputs + n_state, o.b + t * width, width)
            self.machine.run(0, rng)
            copy(self.inputs, self.outputs, n_state)
            copy(o.out + t * self.n_recorded, self.outputs + n_state, self.n_recorded)
        copy(o.out + self.length * self.n_recorded, self.inputs, n_state)


cdef class Machine:
    """The memory of one chain, and the programs bound to it.

    A row of `code` is an operation, its size, the addresses of its result and three operands, their sizes, and the
    index of its entry in `tables`. A negative address -1 - i is that of `constants[i]`, which machines share.
    """

    def __init__(self, Py_ssize_t size, const Py_ssize_t[:, ::1] code, starts, list constants, list tables):
        cdef Py_ssize_t i, k, scratch = 1
        cdef Instruction* step
        cdef Factor factor
        cdef FamilyRows family
        self.arena, self.size, self.systems = Arena(), size, [None] * len(tables)
        self.arena.held.append(constants)
        self.memory, self.starts = self.arena.doubles(size + LINE), self.arena.hold_offsets(starts, len(starts))
        self.instructions = <Instruction*>self.arena.zeros(code.shape[0] * sizeof(Instruction))
        for i in range(code.shape[0]):
            step = self.instructions + i
            step.code = code[i, 0]
            step.operands = Operands(
                code[i, 1], self.locate(code[i, 2], code[i, 1], constants),
                self.locate(code[i, 3], code[i, 6], constants), self.locate(code[i, 4], code[i, 7], constants),
                self.locate(code[i, 5], code[i, 8], constants), code[i, 6], code[i, 7], code[i, 8],
            )
            choose_shortcut(step)
            if step.code == v.TOTAL_LOG:
                scratch = max(scratch, 2 * code[i, 6] + LINE)
            if step.code in (v.FAMILY, v.FAMILY_SLOPES):
                term, addresses, sizes = tables[code[i, 9]]
                family = self.systems[code[i, 9]] = FamilyRows(term)
                for k in range(len(sizes)):
                    family.operands[k], family.sizes[k] = self.locate(addresses[k], sizes[k], constants), sizes[k]
                step.system = <void*>family
                continue
            if step.code < v.DRAW_CATEGORY or step.code in (v.SELECT, v.SCATTER, v.TOTAL_LOG):
                continue
            table = tables[code[i, 9]]
            if step.code in (v.SCAN, v.FILL):
                self.systems[code[i, 9]] = self.systems[code[i, 9]] or (
                    Loop(table) if step.code == v.SCAN else PrecisionAt(table))
                step.system = <void*>self.systems[code[i, 9]]
            elif step.code >= v.FACTOR:
                if self.systems[code[i, 9]] is None:
                    factor = self.systems[code[i, 9]] = Factor(table.pattern)
                    factor.precision, factor.cancelled = table, &self.cancelled
                    factor.entries = self.arena.doubles(factor.precision.count)
                    factor.solved = self.arena.doubles(2 * factor.pattern.size)
                step.system, scratch = <void*>self.systems[code[i, 9]], max(scratch, code[i, 1])
            elif step.code in (v.GATHER, v.SPARSE, v.DENSE):
                rows, columns, values, runs = table
                step.k, step.n_runs = 0 if columns is None else len(columns), 0 if runs is None else len(runs)
                step.rows = NULL if rows is None else self.arena.hold_ints(rows, step.k)
                step.columns = NULL if columns is None else self.arena.hold_ints(columns, step.k)
                step.values = NULL if values is None else self.arena.hold_doubles(values, len(values))
                step.runs = NULL if runs is None else self.arena.hold_ints(runs, 5 * step.n_runs)
            else:
                step.k, step.inner = table
                scratch = max(scratch, step.k, step.inner, code[i, 1])
        self.scratch = self.arena.doubles(scratch)

    cdef double* locate(self, Py_ssize_t address, Py_ssize_t size, list constants) except NULL:
        if address < 0:
            return data_of(constants[-1 - address])
        if address + size > self.size:
            raise ValueError(f"address {address} is outside the machine's memory")
        return self.memory + address

    cdef void run(self, Py_ssize_t program, Rng* rng) noexcept nogil:
        cdef Instruction* step = self.instructions + self.starts[program]
        cdef Instruction* end = self.instructions + self.starts[program + 1]
        while step < end and not self.cancelled:
            if step.shortcut:
                run_shortcuts(&step, end)
                continue
            if step.code == v.FAMILY or step.code == v.FAMILY_SLOPES:
                (<FamilyRows>step.system).write(step.operands.out, step.operands.n)
            elif step.code <= v.COPY:
                v.elementwise(step.code, &step.operands)
            elif step.code < v.DRAW_CATEGORY:
                v.draw(step.code, &step.operands, rng)
            elif step.code == v.DRAW_CATEGORY:
                v.draw_category(&step.operands, step.k, step.inner, rng)
            elif step.code == v.LOG_SUM_EXP:
                v.log_sum_exp(&step.operands, step.k, step.inner, self.scratch)
            elif step.code == v.TOTAL_LOG:
                v.total_log(&step.operands, self.scratch)
            elif step.code <= v.DENSE:
                multiply(step)
            elif step.code <= v.SCATTER:
                look_up(step.code, &step.operands)
            elif step.code == v.WHITEN:
                whiten(&step.operands, step.k, self.scratch)
            elif step.code == v.PRODUCT:
                dense.product(step.operands.a, False, step.operands.b, step.k, step.k, step.k, step.operands.out)
            elif step.code == v.SCAN:
                (<Loop>step.system).execute(&step.operands, rng, &self.cancelled)
            elif step.code == v.FILL:
                fill_precision(<PrecisionAt>step.system, &step.operands)
            else:
                (<Factor>step.system).execute(step.code, &step.operands, self.scratch)
            step += 1

    def cancel(self):
        self.cancelled = True

    def read(self, Py_ssize_t address, Py_ssize_t size):
        return copy_of(self.locate(address, size, []), size)

    def write(self, Py_ssize_t address, values):
        values = np.ascontiguousarray(values, float)
        memcpy(self.locate(address, values.size, []), data_of(values), values.nbytes)

    def map(self, Py_ssize_t program, Py_ssize_t source, rows, Py_ssize_t result, Py_ssize_t width, Stream stream):
        """For each row: write it at `source`, run the program, and read `width` values at `result`."""
        rows, out = np.ascontiguousarray(rows, float), np.empty((len(rows), width))
        cdef Py_ssize_t count = rows.shape[0], length = rows.shape[1], i
        cdef double* given = data_of(rows)
        cdef double* found = data_of(out)
        cdef double* inputs = self.locate(source, length, [])
        cdef double* outputs = self.locate(result, width, [])
        cdef Rng* rng = NULL if stream is None else &stream.state
        with nogil:
            for i in range(count):
                if self.cancelled:
                    break
                memcpy(inputs, given + i * length, length * sizeof(double))
                self.run(program, rng)
                memcpy(found + i * width, outputs, width * sizeof(double))
        return out
