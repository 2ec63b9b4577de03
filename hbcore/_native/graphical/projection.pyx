"""Margins of many-way tables, and iterative proportional fitting (IPF; Deming and Stephan, 1940)."""

from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport INFINITY, exp, fabs, log1p

import numpy as np

from hbcore._native.base.arena cimport Arena, data_of

cdef enum:
    MOST_AXES = 64
    SHORTEST_RUN = 8  # below this, a list of places beats a vector loop
    LONGEST_RUN = 4096
    MOST_PLACES = 256
    WORK_BETWEEN_BREATHS = 1 << 20

cdef Py_ssize_t work_since_breath = 0


cdef int breathe(Py_ssize_t work) except -1:
    """Every few milliseconds, let other threads run and see Ctrl-C. Small jobs never pay for releasing the GIL."""
    global work_since_breath
    work_since_breath += work
    if work_since_breath > WORK_BETWEEN_BREATHS:
        work_since_breath = 0
        with nogil:
            pass
        PyErr_CheckSignals()
    return 0


cdef int plan(Projection* p, Arena arena, sizes, axes, kept) except -1:
    """From a table over the variables `axes` to one over `kept`, in any order. `sizes` counts each one's levels."""
    cdef Py_ssize_t[MOST_AXES] variables, lengths, strides
    cdef Py_ssize_t n = 0, i, j, axis, filled, variable, size
    p.n_cells = p.n_margin = p.n_block = 1
    for j in reversed(range(len(axes))):  # fastest first
        size = sizes[axes[j]]
        if size > 1:
            if n == MOST_AXES:
                raise ValueError("a table has too many axes")
            variables[n], lengths[n], strides[n] = axes[j], size, 0
            p.n_cells *= size
            n += 1
    for j in reversed(range(len(kept))):
        variable = kept[j]
        for i in range(n):
            if variables[i] == variable:
                strides[i] = p.n_margin
                p.n_margin *= lengths[i]
    p.step, p.places, i = strides[0] if n else 0, NULL, 0
    while i < n and strides[i] == p.step * p.n_block and (i == 0 or p.n_block * lengths[i] <= LONGEST_RUN):
        p.n_block *= lengths[i]
        i += 1
    if p.n_block < SHORTEST_RUN and i < n:
        while i < n and p.n_block * lengths[i] <= MOST_PLACES:
            p.n_block *= lengths[i]
            i += 1
        p.places, filled = arena.offsets(p.n_block), 1
        for axis in range(i):
            for j in range(filled, filled * lengths[axis]):
                p.places[j] = p.places[j - filled] + strides[axis]
            filled *= lengths[axis]
    p.n_outer = n - i
    if p.n_outer:
        p.lengths, p.strides = arena.offsets(p.n_outer), arena.offsets(p.n_outer)
        for j in range(p.n_outer):
            p.lengths[j], p.strides[j] = lengths[i + j], strides[i + j]
    return 0


cdef inline void sum_block(const Projection* p, const double* x, double* margin) noexcept nogil:
    cdef Py_ssize_t i, n = p.n_block
    cdef double even = 0, odd = 0
    if p.places:
        for i in range(n):
            margin[p.places[i]] += x[i]
    elif p.step:
        for i in range(n):
            margin[i * p.step] += x[i]
    else:
        for i in range(n >> 1):
            even += x[2 * i]
            odd += x[2 * i + 1]
        margin[0] += even + odd + (x[n - 1] if n & 1 else 0)


cdef inline void multiply_block(const Projection* p, double* x, const double* margin) noexcept nogil:
    cdef Py_ssize_t i, n = p.n_block
    cdef double factor = margin[0]
    if p.places:
        for i in range(n):
            x[i] *= margin[p.places[i]]
    elif p.step:
        for i in range(n):
            x[i] *= margin[i * p.step]
    else:
        for i in range(n):
            x[i] *= factor


cdef void log_block(const Projection* p, Operation operation, double* x, double* margin) noexcept nogil:
    cdef Py_ssize_t i
    cdef double* cell
    for i in range(p.n_block):
        cell = margin + (p.places[i] if p.places else i * p.step)
        if operation == ADD:
            x[i] += cell[0]
        elif x[i] > -INFINITY:
            cell[0] = max(cell[0], x[i]) + log1p(exp(-fabs(cell[0] - x[i])))


cdef int walk(const Projection* p, Operation operation, double* table, double* margin) except -1:
    cdef Py_ssize_t[MOST_AXES] counters
    cdef Py_ssize_t axis, work = 16
    for axis in range(p.n_outer):
        counters[axis] = 0
    while True:
        if operation == SUM:
            sum_block(p, table, margin)
        elif operation == MULTIPLY:
            multiply_block(p, table, margin)
        else:
            log_block(p, operation, table, margin)
        table += p.n_block
        work += p.n_block
        if work > WORK_BETWEEN_BREATHS:
            work = breathe(work)
        for axis in range(p.n_outer):
            margin += p.strides[axis]
            counters[axis] += 1
            if counters[axis] < p.lengths[axis]:
                break
            margin -= p.strides[axis] * p.lengths[axis]
            counters[axis] = 0
        else:
            return breathe(work)


cdef class Margins:
    """Some margins of the tables of one shape. Their cells lie end to end in one vector."""

    cdef Arena arena
    cdef Projection* projections
    cdef Py_ssize_t n_margins, n_cells
    cdef readonly list starts

    def __init__(self, shape, margins):
        self.arena, self.n_margins, self.n_cells, self.starts = Arena(), len(margins), np.prod(shape), [0]
        self.projections = <Projection*>self.arena.zeros(self.n_margins * sizeof(Projection))
        for k in range(self.n_margins):
            plan(&self.projections[k], self.arena, shape, range(len(shape)), margins[k])
            self.starts.append(self.starts[k] + self.projections[k].n_margin)

    def of(self, table):
        cdef Arena arena = Arena()
        cdef double* cells = arena.hold_doubles(table, self.n_cells)
        sums = np.zeros(self.starts[self.n_margins])
        for k in range(self.n_margins):
            walk(&self.projections[k], SUM, cells, data_of(sums) + <Py_ssize_t>self.starts[k])
        return sums

    def spread(self, values):
        """The transpose of `of`: for each cell, the sum of the values at its places in the margins."""
        cdef Arena arena = Arena()
        cdef double* given = arena.hold_doubles(values, self.starts[self.n_margins])
        table = np.zeros(self.n_cells)
        for k in range(self.n_margins):
            walk(&self.projections[k], ADD, data_of(table), given + <Py_ssize_t>self.starts[k])
        return table

    def fit(self, double[::1] table, targets, Py_ssize_t most_sweeps, double tolerance):
        """Scale the table to each margin in turn, until none is off by a relative `tolerance`.

        Returns the number of sweeps, and whether that was reached.
        """
        cdef Arena arena = Arena()
        cdef double* cells = arena.hold_doubles(table, self.n_cells)
        cdef double* wanted = arena.hold_doubles(targets, self.starts[self.n_margins])
        cdef double* ratio = arena.doubles(np.diff(self.starts).max())
        cdef double* target
        cdef const Projection* p
        cdef Py_ssize_t sweep, k, i, n_matched = 0
        cdef double gap
        for sweep in range(most_sweeps):
            target = wanted
            for k in range(self.n_margins):
                p, gap = &self.projections[k], 0
                fill(ratio, p.n_margin, 0)
                walk(p, SUM, cells, ratio)
                for i in range(p.n_margin):
                    if ratio[i] > 0:
                        ratio[i] = target[i] / ratio[i]
                        gap = max(gap, fabs(ratio[i] - 1))
                if gap > tolerance:
                    walk(p, MULTIPLY, cells, ratio)
                    n_matched = 0
                n_matched += 1
                if n_matched == self.n_margins:
                    return sweep + 1, True
                target += p.n_margin
        return most_sweeps, False
