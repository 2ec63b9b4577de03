"""A family's compiled log-density as an operation of the tape. See hierarchy.families.Term."""

from libc.math cimport INFINITY, NAN, fabs
from libc.string cimport memcpy, memset

from hbcore._native.base.arena cimport data_of
from hbcore._native.base.wide_vectors cimport cloned_void
from hbcore._native.families.density cimport SLOPES, VALUES

import numpy as np

cdef double FAR = 1e6  # stands for an infinite predictor, such as the log of a mean that a switch has made zero


cdef cloned_void copy_rows(const double* values, Py_ssize_t size, Py_ssize_t n, double* out,
                           bint* is_finite) noexcept nogil:
    cdef Py_ssize_t count = 0, i
    cdef double first = values[0]
    if size == 1:
        for i in range(n):
            out[i] = first
        count = n if fabs(first) < INFINITY else 0
    else:
        for i in range(n):
            out[i] = values[i]
            count += fabs(values[i]) < INFINITY
    is_finite[0] = count == n


cdef class FamilyRows:
    """The values, followed by the derivatives by any two operands `term.by`. An operand of one value is repeated."""

    def __init__(self, term):
        self.density, self.is_normaliser = <Density?>term.density, term.is_normaliser
        self.batch.unit, self.batch.order = 1, SLOPES if term.by else VALUES
        if term.by:
            first, second = term.by
            self.batch.by_t[first - FIRST_PREDICTOR] = 1
            if second < FIRST_SHAPE:
                self.batch.by_s[second - FIRST_PREDICTOR] = 1
            else:
                self.batch.shapes_by_s[second - FIRST_SHAPE] = 1

    cdef void load(self, Py_ssize_t start, Py_ssize_t n) noexcept nogil:
        """The next rows that share their shapes."""
        cdef Batch* b = &self.batch
        cdef Py_ssize_t count = min(n - start, <Py_ssize_t>BATCH), k, i
        cdef const double* values
        cdef double* out
        cdef bint is_finite
        self.has_faults = False
        for k in range(FIRST_SHAPE, N_OPERANDS):
            values, i = self.operands[k] + start * (self.sizes[k] > 1), 1
            b.log_shapes[k - FIRST_SHAPE] = self.usable(values[0], 0)
            while self.sizes[k] > 1 and i < count and values[i] == values[0]:
                i += 1
            count = 1 if values[0] != values[0] else i if self.sizes[k] > 1 else count
        b.n = count
        for k in range(FIRST_SHAPE):
            out = &b.y[0] if k == 0 else &b.trials[0] if k == 1 else &b.eta[k - FIRST_PREDICTOR][0]
            copy_rows(self.operands[k] + start * (self.sizes[k] > 1), self.sizes[k], count, out, &is_finite)
            if not is_finite:
                for i in range(count):
                    out[i] = self.usable(out[i], i)

    cdef double usable(self, double x, Py_ssize_t row) noexcept nogil:
        """A finite value. The densities take no NaN, so `faults` carries it past them to the row's result."""
        if x == x:
            return x if fabs(x) < INFINITY else FAR if x > 0 else -FAR
        if not self.has_faults:
            memset(self.faults, 0, sizeof(self.faults))
        self.has_faults, self.faults[row] = True, NAN
        return 1

    cdef void write(self, double* out, Py_ssize_t n) noexcept nogil:
        cdef Batch* b = &self.batch
        cdef Py_ssize_t rows = n if b.order == VALUES else n // 3, start = 0, i
        while start < rows:
            self.load(start, rows)
            if self.is_normaliser:
                for i in range(b.n):
                    b.result.value[i] = b.result.t[i] = b.result.s[i] = 0
                self.density.loops.add_normaliser(b)
            else:
                self.density.evaluate(b, False)
            memcpy(out + start, b.result.value, b.n * sizeof(double))
            if self.has_faults:
                for i in range(b.n):
                    out[start + i] += self.faults[i]
            if b.order == SLOPES:
                memcpy(out + rows + start, b.result.t, b.n * sizeof(double))
                memcpy(out + 2 * rows + start, b.result.s, b.n * sizeof(double))
            start += b.n

    def values(self, list operands):
        """For contiguous vectors of floats."""
        cdef Py_ssize_t k
        for k in range(N_OPERANDS):
            self.operands[k], self.sizes[k] = data_of(operands[k]), len(operands[k])
        out = np.empty(max(map(len, operands)))
        self.write(data_of(out), len(out))
        return out
