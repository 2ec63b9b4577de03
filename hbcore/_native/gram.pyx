"""The cross-products [Z X]' W [Z X], which are all that a Gaussian mixed model needs of its rows."""

from cpython.exc cimport PyErr_CheckSignals
from libc.string cimport memset

from hbcore._native.arena cimport copy_of, data_of
from hbcore._native.ordering cimport Lists, transpose
from hbcore._native.simd cimport axpy, cloned_void, dot

import numpy as np


cdef inline void add_rows(Py_ssize_t n, const int* entry_of_row, const double* weights, const double* left,
                          Py_ssize_t k, const double* right, Py_ssize_t width, double* values) noexcept nogil:
    cdef Py_ssize_t i, a
    for i in range(n):
        for a in range(k):
            axpy(left[i * k + a] * (weights[i] if weights != NULL else 1.0), right + i * width,
                 values + (entry_of_row[i] * k + a) * width, width)


cdef cloned_void sum_outer_products(Py_ssize_t n, const int* entry_of_row, const double* weights, const double* left,
                                    Py_ssize_t k, const double* right, Py_ssize_t width, double* values) noexcept nogil:
    """Add each row's weight x left x right' to the k x width matrix of its entry."""
    if k == 1 and width == 1:
        add_rows(n, entry_of_row, weights, left, 1, right, 1, values)
    elif k == 1 and width == 2:
        add_rows(n, entry_of_row, weights, left, 1, right, 2, values)
    elif width == 1:
        add_rows(n, entry_of_row, weights, left, k, right, 1, values)
    elif width == 2:
        add_rows(n, entry_of_row, weights, left, k, right, 2, values)
    else:
        add_rows(n, entry_of_row, weights, left, k, right, width, values)


cdef inline double sum_at(const double* x, const int* places, Py_ssize_t n) noexcept nogil:
    cdef double first = 0, second = 0
    cdef Py_ssize_t i
    for i in range(n >> 2):
        first += x[places[4 * i]] + x[places[4 * i + 1]]
        second += x[places[4 * i + 2]] + x[places[4 * i + 3]]
    for i in range(n & ~3, n):
        first += x[places[i]]
    return first + second


cdef inline void add_at(double* out, const int* places, Py_ssize_t n, double value) noexcept nogil:
    cdef Py_ssize_t i, j
    for i in range(n >> 2):
        for j in range(4 * i, 4 * i + 4):
            out[places[j]] += value
    for i in range(n & ~3, n):
        out[places[i]] += value


cdef inline void multiply_sparse(const Block* block, Py_ssize_t m, Py_ssize_t k, Py_ssize_t width, bint all_ones,
                                 bint transposed, double scale, const double* x, double* out) noexcept nogil:
    cdef Py_ssize_t level, a, e
    cdef const int* columns = block.columns
    cdef const double* values = block.values
    cdef double total
    for level in range(m):
        for a in range(k):
            if transposed:
                total = scale * x[level * k + a]
                if all_ones:
                    add_at(out, columns + block.start[level], block.start[level + 1] - block.start[level], total)
                else:
                    for e in range(block.start[level], block.start[level + 1]):
                        axpy(total, values + (e * k + a) * width, out + columns[e] * width, width)
            else:
                total = 0
                if all_ones:
                    total = sum_at(x, columns + block.start[level], block.start[level + 1] - block.start[level])
                else:
                    for e in range(block.start[level], block.start[level + 1]):
                        total += dot(values + (e * k + a) * width, x + columns[e] * width, width)
                out[level * k + a] += scale * total


cdef inline void multiply_dense(const double* values, Py_ssize_t m, Py_ssize_t k, Py_ssize_t width, Py_ssize_t stride,
                                bint transposed, double scale, const double* x, double* out) noexcept nogil:
    """One matrix per level, against a vector that moves by `stride` from level to level."""
    cdef Py_ssize_t level, a
    cdef double first = 0, second = 0
    if transposed and 1 <= width <= 2:  # sum in registers
        for a in range(m * k):
            first += x[a] * values[a * width]
            second += x[a] * values[a * width + width - 1]
        for a in range(width):
            out[a] += scale * (second if a else first)
        return
    for level in range(m):
        for a in range(level * k, level * k + k):
            if transposed:
                axpy(scale * x[a], values + a * width, out + level * stride, width)
            else:
                out[a] += scale * dot(values + a * width, x + level * stride, width)


cdef cloned_void multiply_block(const Block* block, Py_ssize_t m, Py_ssize_t k, Py_ssize_t width, bint diagonal,
                                bint transposed, double scale, const double* x, double* out) noexcept nogil:
    if block.start != NULL:
        if block.all_ones:
            multiply_sparse(block, m, 1, 1, True, transposed, scale, x, out)
        elif k == 1 and width == 1:
            multiply_sparse(block, m, 1, 1, False, transposed, scale, x, out)
        elif width == 1:
            multiply_sparse(block, m, k, 1, False, transposed, scale, x, out)
        elif width == 2:
            multiply_sparse(block, m, k, 2, False, transposed, scale, x, out)
        else:
            multiply_sparse(block, m, k, width, False, transposed, scale, x, out)
    elif diagonal and k == 1:
        multiply_dense(block.values, m, 1, 1, 1, False, scale, x, out)
    elif diagonal and k == 2:
        multiply_dense(block.values, m, 2, 2, 2, False, scale, x, out)
    elif diagonal:
        multiply_dense(block.values, m, k, k, k, False, scale, x, out)
    elif width == 1:
        multiply_dense(block.values, m * k, 1, 1, 0, transposed, scale, x, out)
    elif width == 2:
        multiply_dense(block.values, m * k, 1, 2, 0, transposed, scale, x, out)
    else:
        multiply_dense(block.values, m * k, 1, width, 0, transposed, scale, x, out)


cdef class Gram:
    """`factors` lists (codes, n_levels, columns) for each grouping factor; `fixed_square` is X' W X."""

    def __init__(self, factors, X, fixed_square, weights):
        cdef Py_ssize_t f, g, i, n = len(X), count = len(factors) + 1
        cdef Arena scratch = Arena()
        cdef Block* block
        self.arena, self.n_rows, self.n_factors = Arena(), n, count - 1
        self.n_levels, self.width = self.arena.offsets(count), self.arena.offsets(count)
        self.first = self.arena.offsets(count + 1)
        self.blocks = <Block*>self.arena.zeros(count * count * sizeof(Block))
        self.codes = <int**>self.arena.zeros(count * sizeof(int*))
        self.columns = <double**>self.arena.zeros(count * sizeof(double*))
        self.weights = NULL if weights is None else self.arena.hold_doubles(weights, n)
        for f, (codes, n_levels, columns) in enumerate([*factors, (np.zeros(n, np.intc), 1, X)]):
            self.n_levels[f], self.width[f] = n_levels, columns.shape[1]
            self.first[f + 1] = self.first[f] + self.n_levels[f] * self.width[f]
            self.codes[f] = self.arena.hold_ints(codes, n)
            self.columns[f] = self.arena.hold_doubles(columns, n * self.width[f])
            for i in range(n):
                if not 0 <= self.codes[f][i] < self.n_levels[f]:
                    raise ValueError(f"row {i} has a level code outside 0 .. {n_levels - 1}")
        self.size = self.first[count]
        if self.size >= 2**31 or n >= 2**31:
            raise ValueError("a model is limited to 2,147,483,647 rows and as many effects")
        block = self.block(count - 1, count - 1)
        block.n_entries, block.values = 1, self.arena.hold_doubles(fixed_square, X.shape[1] ** 2)
        for f in range(self.n_factors):
            for g in (f, self.n_factors):
                PyErr_CheckSignals()
                block = self.block(f, g)
                block.n_entries = self.n_levels[f]
                block.values = self.arena.doubles(block.n_entries * self.width[f] * self.width[g])
                self.accumulate(f, g, self.codes[f])
        if self.n_factors > 1:
            entry_of_row = scratch.ints(n)
            for f in range(self.n_factors - 1):
                self.find_pairs(f, entry_of_row)

    cdef Block* block(self, Py_ssize_t f, Py_ssize_t g) noexcept nogil:
        return self.blocks + f * (self.n_factors + 1) + g

    cdef int find_pairs(self, Py_ssize_t f, int* entry_of_row) except -1:
        """Form factor f's blocks with every later grouping factor, from the pairs of levels that share a row."""
        cdef Arena scratch = Arena()
        cdef Py_ssize_t n = self.n_rows, g, level, e, count
        cdef Lists rows = transpose(Lists(n, scratch.hold_offsets(np.arange(n + 1), n + 1), self.codes[f]),
                                    self.n_levels[f], scratch)
        cdef int* found = scratch.ints(n)
        cdef int* latest  # one more than the latest entry of each level of g
        cdef int other
        cdef Block* block
        for g in range(f + 1, self.n_factors):
            PyErr_CheckSignals()
            block, latest, count = self.block(f, g), scratch.ints(self.n_levels[g]), 0
            block.start = self.arena.offsets(rows.n + 1)
            for level in range(rows.n):
                for e in range(rows.start[level], rows.start[level + 1]):
                    other = self.codes[g][rows.items[e]]
                    if latest[other] <= block.start[level]:
                        found[count] = other
                        count += 1
                        latest[other] = count
                    entry_of_row[rows.items[e]] = latest[other] - 1
                block.start[level + 1] = count
            block.n_entries, block.columns = count, self.arena.ints(count)
            block.values = self.arena.doubles(count * self.width[f] * self.width[g])
            self.accumulate(f, g, entry_of_row)
            block.all_ones = self.width[f] * self.width[g] == 1
            for e in range(count):
                block.columns[e] = found[e]
                block.all_ones &= block.values[e] == 1
        return 0

    cdef void accumulate(self, Py_ssize_t f, Py_ssize_t g, const int* entry_of_row) noexcept nogil:
        sum_outer_products(self.n_rows, entry_of_row, self.weights, self.columns[f], self.width[f], self.columns[g],
                           self.width[g], self.block(f, g).values)

    cdef void multiply(self, Py_ssize_t f, Py_ssize_t g, double scale, const double* x, double* out) noexcept nogil:
        """Add scale Z_f' W Z_g x_g to out_f. Both x and out are vectors over all the equations."""
        cdef Py_ssize_t low = min(f, g), high = max(f, g)
        multiply_block(self.block(low, high), self.n_levels[low], self.width[low], self.width[high], f == g, f > g,
                       scale, x + self.first[g], out + self.first[f])

    cdef void project(self, const double* y, double* out) noexcept nogil:
        cdef Py_ssize_t f
        memset(out, 0, self.size * sizeof(double))
        for f in range(self.n_factors + 1):
            sum_outer_products(self.n_rows, self.codes[f], self.weights, y, 1, self.columns[f], self.width[f],
                               out + self.first[f])

    def residualise(self, y, double centre):
        """For r = y - centre - X b, with b by least squares on the orthonormal X: b, [Z X]' W r and r' W r."""
        cdef Arena scratch = Arena()
        cdef Py_ssize_t n = self.n_rows, p = self.width[self.n_factors], i
        cdef double* values = scratch.hold_doubles(y, n)
        cdef double* residuals = scratch.doubles(n)
        cdef double* X = self.columns[self.n_factors]
        cdef double squares = 0
        coefficients, side = np.zeros(p), np.empty(self.size)
        cdef double* b = data_of(coefficients)
        for i in range(n):
            residuals[i] = (values[i] - centre) / n
        sum_outer_products(n, self.codes[self.n_factors], self.weights, residuals, 1, X, p, b)
        for i in range(n):
            residuals[i] = values[i] - centre - dot(X + i * p, b, p)
            squares += residuals[i] * residuals[i] * (self.weights[i] if self.weights != NULL else 1.0)
        self.project(residuals, data_of(side))
        return coefficients, side, squares

    def diagonal(self, Py_ssize_t f):
        """Z_f' W Z_f, one matrix per level."""
        return copy_of(self.block(f, f).values, (self.n_levels[f], self.width[f], self.width[f]))

    def against_fixed(self, Py_ssize_t f):
        """Z_f' W X, one matrix per level."""
        return copy_of(self.block(f, self.n_factors).values,
                       (self.n_levels[f], self.width[f], self.width[self.n_factors]))

    def n_pairs(self, Py_ssize_t f, Py_ssize_t g):
        """How many pairs of levels of two factors share a row."""
        return self.block(min(f, g), max(f, g)).n_entries
