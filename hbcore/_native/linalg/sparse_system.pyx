"""The sparse Cholesky factorisation for any positive definite matrix, from Python."""

from libc.math cimport INFINITY

from hbcore._native.base.arena cimport Arena, data_of
from hbcore._native.linalg.cholesky cimport Cholesky
from hbcore._native.linalg.ordering cimport Lists
from hbcore._native.linalg.pattern cimport analyse

import numpy as np


class TooDearError(Exception):
    """One factorisation would take more than `most_cost` nanoseconds."""


cdef class SparseSystem:
    """From the lower triangle, in coordinates without repeats. The last `border` columns are kept last, and dense."""

    def __init__(self, Py_ssize_t size, rows, columns, values, Py_ssize_t border=0, double most_cost=INFINITY):
        cdef Arena scratch = Arena()
        cdef Py_ssize_t count = len(values), n = size - border, e, i
        cdef int* row = scratch.hold_ints(rows, count)
        cdef int* column = scratch.hold_ints(columns, count)
        cdef double* value = scratch.hold_doubles(values, count)
        cdef Lists edges = Lists(0, scratch.offsets(count + 1), scratch.ints(2 * count))
        for e in range(count):
            if not 0 <= column[e] <= row[e] < size:
                raise ValueError(f"entry ({row[e]}, {column[e]}) is outside the lower triangle")
            if column[e] < row[e] < n:
                edges.items[2 * edges.n], edges.items[2 * edges.n + 1] = row[e], column[e]
                edges.n += 1
                edges.start[edges.n] = 2 * edges.n
        self.arena, self.size = Arena(), size
        self.pattern = analyse(edges, n, scratch.hold_ints(np.ones(n), n), border, most_cost)
        if self.pattern is None:
            raise TooDearError
        self.cholesky = Cholesky(self.pattern)
        self.cholesky.cancelled = &self.cancelled
        self.column_of = self.arena.ints(size)
        for i in range(size):
            self.column_of[i] = self.pattern.column_of_node[i] if i < n else i
        for e in range(count):
            self.cholesky.values[self.pattern.locate(self.column_of[row[e]], self.column_of[column[e]])] = value[e]

    def cancel(self):
        self.cancelled = True

    def factor(self):
        """The log-determinant, or None if the matrix is not positive definite."""
        cdef bint positive
        with nogil:
            positive = self.cholesky.factor()
        return self.cholesky.log_determinant if positive else None

    def solve(self, right_sides):
        """For each row of a two-dimensional array. Between `factor` and `invert`."""
        cdef Arena scratch = Arena()
        cdef double* x = scratch.doubles(self.size)
        cdef Py_ssize_t count = len(right_sides), _row, i
        out = np.array(right_sides, dtype=float, order="C").reshape(count, self.size)
        cdef double* side = data_of(out)
        with nogil:
            for _row in range(count):
                if self.cancelled:
                    break
                for i in range(self.size):
                    x[self.column_of[i]] = side[i]
                self.cholesky.forward(x)
                self.cholesky.backward(x)
                for i in range(self.size):
                    side[i] = x[self.column_of[i]]
                side += self.size
        return out

    def invert(self, rows, columns):
        """These entries of the inverse, each on the diagonal or border, or among those given. Uses up the factor."""
        cdef Arena scratch = Arena()
        cdef Py_ssize_t count = len(rows), e
        cdef int* row = scratch.hold_ints(rows, count)
        cdef int* column = scratch.hold_ints(columns, count)
        for e in range(count):
            if not (0 <= row[e] < self.size and 0 <= column[e] < self.size):
                raise ValueError(f"entry ({row[e]}, {column[e]}) is outside the matrix")
        entries = np.empty(count)
        cdef double* out = data_of(entries)
        with nogil:
            self.cholesky.invert(True)
            for e in range(count):
                out[e] = self.cholesky.values[self.pattern.locate(self.column_of[row[e]], self.column_of[column[e]])]
        return entries
