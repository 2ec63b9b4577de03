"""The sparse Cholesky factorisation for any positive definite matrix, from Python."""

from libc.math cimport INFINITY, fabs
from libc.string cimport memcpy

from hbcore._native.base.arena cimport Arena, data_of
from hbcore._native.base.simd cimport axpy
from hbcore._native.linalg cimport dense
from hbcore._native.linalg.cholesky cimport Cholesky
from hbcore._native.linalg.ordering cimport Lists
from hbcore._native.linalg.pattern cimport Supernode, analyse

import numpy as np

cdef double ROUNDING = 1e-9  # in a null vector, of which one entry is one


class TooCostlyError(Exception):
    """One factorisation would take more than `most_cost` nanoseconds."""


cdef Py_ssize_t solve_in_subtree(Cholesky cholesky, Py_ssize_t column, const int* child, const int* sibling, int* queue,
                                 double* x, int* places, double* values) noexcept nogil:
    """Solve L' x = the column's unit vector, and count the entries that are not zero. x is zero before and after."""
    cdef Py_ssize_t done = 0, n_queued = 1, length = 0, i, w, s
    cdef Supernode* own
    cdef double* block
    queue[0], x[column] = cholesky.pattern.supernode_of_column[column], 1
    while done < n_queued:
        own, s = cholesky.pattern.supernodes + queue[done], child[queue[done]]
        block, w, done = cholesky.values + own.offset, own.width, done + 1
        for i in range(own.n_rows):
            axpy(-x[own.rows[i]], block + (w + i) * w, x + own.first, w)
        dense.solve_upper(block, w, x + own.first, 1)
        for i in range(own.first, own.first + w):
            if fabs(x[i]) > ROUNDING:
                places[length], values[length] = i, x[i]
                length += 1
            else:
                x[i] = 0
        while s:
            queue[n_queued], s = s - 1, sibling[s - 1]
            n_queued += 1
    for i in range(length):
        x[places[i]] = 0
    return length


cdef Lists cliques_of(const int* row, const int* column, Py_ssize_t count, Py_ssize_t n, Py_ssize_t low,
                      Py_ssize_t high, Arena scratch) except *:
    """Each column from low to high with all its neighbours, which is what its elimination joins; then other pairs."""
    cdef Py_ssize_t m = high - low, e, i, own, place
    cdef Lists cliques = Lists(m, scratch.offsets(m + count + 2), scratch.ints(m + 2 * count))
    cdef Py_ssize_t* ends = scratch.offsets(m)
    for e in range(count):
        own = row[e] if low <= row[e] < high else column[e]
        if column[e] < row[e] < n and low <= own < high:
            ends[own - low] += 1
    for i in range(m):
        cliques.start[i + 1] = cliques.start[i] + 1 + ends[i]
        cliques.items[cliques.start[i]], ends[i] = low + i, cliques.start[i] + 1
    for e in range(count):
        own = row[e] if low <= row[e] < high else column[e]
        if not column[e] < row[e] < n:
            continue
        if low <= own < high:
            cliques.items[ends[own - low]] = row[e] + column[e] - own
            ends[own - low] += 1
        else:
            place = cliques.start[cliques.n]
            cliques.items[place], cliques.items[place + 1] = row[e], column[e]
            cliques.n += 1
            cliques.start[cliques.n] = place + 2
    return cliques


cdef class SparseSystem:
    """From the lower triangle, in coordinates without repeats. The last `border` columns are kept last, and dense.

    If a range of columns has a diagonal block, naming it as `absorbed` saves the search for their order.
    """

    def __init__(self, Py_ssize_t size, rows, columns, values, Py_ssize_t border=0, double most_cost=INFINITY,
                 absorbed=range(0)):
        cdef Arena scratch = Arena()
        cdef Py_ssize_t count = len(values), n = size - border, e, i
        cdef int* row = scratch.hold_ints(rows, count)
        cdef int* column = scratch.hold_ints(columns, count)
        cdef double* value = scratch.hold_doubles(values, count)
        cdef Lists cliques
        for e in range(count):
            if not 0 <= column[e] <= row[e] < size:
                raise ValueError(f"entry ({row[e]}, {column[e]}) is outside the lower triangle")
        if not 0 <= absorbed.start <= absorbed.stop <= n:
            raise ValueError(f"the columns to absorb, {absorbed}, are outside the matrix")
        cliques = cliques_of(row, column, count, n, absorbed.start, absorbed.stop, scratch)
        self.arena, self.size = Arena(), size
        self.pattern = analyse(cliques, n, scratch.hold_ints(np.ones(n), n), border, most_cost)
        if self.pattern is None:
            raise TooCostlyError
        self.cholesky = Cholesky(self.pattern)
        self.cholesky.cancelled = &self.cancelled
        self.column_of = self.arena.ints(size)
        for i in range(size):
            self.column_of[i] = self.pattern.column_of_node[i] if i < n else i
        for e in range(count):
            self.cholesky.values[self.pattern.locate(self.column_of[row[e]], self.column_of[column[e]])] = value[e]

    def copy(self):
        """With the values as they are now, so that `invert` need not use up this factor."""
        cdef SparseSystem other = SparseSystem.__new__(SparseSystem)
        other.arena, other.size, other.pattern, other.column_of = self.arena, self.size, self.pattern, self.column_of
        other.cholesky = Cholesky(self.pattern)
        other.cholesky.cancelled = &other.cancelled
        memcpy(other.cholesky.values, self.cholesky.values, self.pattern.n_values * sizeof(double))
        return other

    def cancel(self):
        self.cancelled = True

    def factor(self):
        """The log-determinant, or None if the matrix is not positive definite."""
        cdef bint positive
        with nogil:
            positive = self.cholesky.factor()
        return self.cholesky.log_determinant if positive else None

    def pivots(self):
        """The squares of the factor's diagonal, by the matrix's own columns."""
        cdef double[::1] found = np.empty(self.size)
        cdef Py_ssize_t i
        for i in range(self.size):
            found[i] = self.cholesky.values[self.pattern.locate(self.column_of[i], self.column_of[i])] ** 2
        return np.asarray(found)

    def null_space(self, negligible):
        """In place of `factor`, for a semidefinite matrix, given the pivot that counts as zero in each column.

        For each such column: its number, and the places and values of a null vector that is one there. The vector
        lies within the column's subtree of the elimination tree, so no other supernode is visited.
        """
        cdef Arena scratch = Arena()
        cdef Py_ssize_t count = self.pattern.n_supernodes, size = self.size, s, j, parent, length
        own_columns = np.argsort(<int[:size]>self.column_of)
        cdef double* limits = scratch.hold_doubles(np.asarray(negligible)[own_columns], size)
        cdef double* x = scratch.doubles(size)
        cdef int* is_zero = scratch.ints(size)
        cdef int* child = scratch.ints(count)  # this and the next hold one more than a supernode's number, or zero
        cdef int* sibling = scratch.ints(count)
        cdef int* queue = scratch.ints(count)
        cdef int[::1] places = np.empty(size, np.intc)
        cdef double[::1] values = np.empty(size)
        with nogil:
            self.cholesky.factor_semidefinite(limits, is_zero)
        for s in range(count):
            if self.pattern.supernodes[s].n_rows:
                parent = self.pattern.supernode_of_column[self.pattern.supernodes[s].rows[0]]
                child[parent], sibling[s] = s + 1, child[parent]
        found = []
        for j in range(size):
            if is_zero[j] and not self.cancelled:
                with nogil:
                    length = solve_in_subtree(self.cholesky, j, child, sibling, queue, x, &places[0], &values[0])
                found.append((own_columns[j], own_columns[places[:length]], np.array(values[:length])))
        return found

    def solve(self, right_sides):
        """For each row of a two-dimensional array. Between `factor` and `invert`."""
        cdef Arena scratch = Arena()
        cdef double* x = scratch.doubles(self.size)
        cdef Py_ssize_t count = len(right_sides), _row, i
        out = np.array(right_sides, dtype=float, order="C").reshape(count, self.size)
        cdef double* rhs = data_of(out)
        with nogil:
            for _row in range(count):
                if self.cancelled:
                    break
                for i in range(self.size):
                    x[self.column_of[i]] = rhs[i]
                self.cholesky.forward(x)
                self.cholesky.backward(x)
                for i in range(self.size):
                    rhs[i] = x[self.column_of[i]]
                rhs += self.size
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
