"""The rows of [Z X], each with one level of every grouping factor: the passes over them that models need."""

from libc.string cimport memcmp, memset

from hbcore._native.base.arena cimport data_of
from hbcore._native.base.cache cimport prefetch
from hbcore._native.base.simd cimport axpy, cloned_void, dot
from hbcore._native.base.threads cimport count_parts, run_parts
from hbcore._native.linalg cimport dense
from hbcore._native.mme cimport pairs

import numpy as np

cdef enum:
    CHUNK_VALUES = 8192  # of X, weighted at a time
    NARROW = 6           # columns whose sums fit in registers
    AHEAD = 32           # rows, by which a scattered entry is fetched early


cdef inline void add_rows(Py_ssize_t n, const int* entry_of_row, const double* weights, const double* left,
                          Py_ssize_t k, const double* right, Py_ssize_t width, double* values) noexcept nogil:
    cdef Py_ssize_t i, a
    for i in range(n):
        if k * width > 1:
            prefetch(values + entry_of_row[min(i + AHEAD, n - 1)] * k * width)
        for a in range(k):
            if k > NARROW and not left[i * k + a]:  # as in (0 + item | g)
                continue
            axpy(left[i * k + a] * (weights[i] if weights != NULL else 1.0), right + i * width,
                 values + (entry_of_row[i] * k + a) * width, width)


cdef inline void add_run(Py_ssize_t n, const double* weights, const double* left, Py_ssize_t k, Py_ssize_t height,
                         const double* right, Py_ssize_t width, double* values) noexcept nogil:
    """Sum one or two rows of an entry's matrix in registers."""
    cdef double[2 * NARROW] total
    cdef Py_ssize_t i, a, b
    for b in range(height * width):
        total[b] = 0
    for i in range(n):
        for a in range(height):
            axpy(left[i * k + a] * (weights[i] if weights != NULL else 1.0), right + i * width, total + a * width,
                 width)
    axpy(1, total, values, height * width)


cdef inline void add_runs(Py_ssize_t n, const int* entry_of_row, const double* weights, const double* left,
                          Py_ssize_t k, const double* right, Py_ssize_t width, double* values) noexcept nogil:
    """As `add_rows`, for a narrow and constant width, by runs of rows with one entry."""
    cdef Py_ssize_t start = 0, end, last, a
    cdef const double* own
    cdef double* out
    while start < n:
        end, last, out = start + 1, min(n, start + 256), values + entry_of_row[start] * k * width
        while end < last and entry_of_row[end] == entry_of_row[start]:
            end += 1
        own = weights + start if weights != NULL else NULL
        for a in range(0, k - 1, 2):
            add_run(end - start, own, left + start * k + a, k, 2, right + start * width, width, out + a * width)
        if k & 1:
            add_run(end - start, own, left + start * k + k - 1, k, 1, right + start * width, width,
                    out + (k - 1) * width)
        start = end


cdef inline void add_long_runs(Py_ssize_t n, const int* entry_of_row, const double* weights, const double* right,
                               double* values) noexcept nogil:
    """The same for an intercept and one column. Added one by one, each row would wait for the one before."""
    cdef Py_ssize_t i, j
    cdef const int* entries
    for i in range(0, n & ~7, 8):
        entries = entry_of_row + i
        if memcmp(entries, entries + 1, 7 * sizeof(int)) == 0:
            values[entries[0]] += dot(weights + i, right + i, 8)
        else:
            for j in range(8):
                values[entries[j]] += weights[i + j] * right[i + j]
    for i in range(n & ~7, n):
        values[entry_of_row[i]] += weights[i] * right[i]


cdef inline bint has_runs(Py_ssize_t n, const int* entry_of_row, Py_ssize_t length) noexcept nogil:
    """Whether the first rows come in runs of about this length or more."""
    cdef Py_ssize_t count = min(n, 256), changes = 0, i
    for i in range(1, count):
        changes += entry_of_row[i] != entry_of_row[i - 1]
    return length * changes < count


cdef cloned_void sum_outer_products(Py_ssize_t n, const int* entry_of_row, const double* weights, const double* left,
                                    Py_ssize_t k, const double* right, Py_ssize_t width, const double* ones,
                                    double* values) noexcept nogil:
    """Add each row's weight x left x right' to the k x width matrix of its entry. A column at `ones` is all one."""
    cdef Py_ssize_t i
    if 1 < width <= NARROW and (k > 0 if weights != NULL else k == 1) and has_runs(n, entry_of_row, 6):
        if width == 2:
            add_runs(n, entry_of_row, weights, left, k, right, 2, values)
        elif width == 3:
            add_runs(n, entry_of_row, weights, left, k, right, 3, values)
        elif width == 4:
            add_runs(n, entry_of_row, weights, left, k, right, 4, values)
        elif width == 5:
            add_runs(n, entry_of_row, weights, left, k, right, 5, values)
        else:
            add_runs(n, entry_of_row, weights, left, k, right, NARROW, values)
    elif k == 1 and width == 1 and (left == ones or weights == NULL) and has_runs(n, entry_of_row, 16):
        add_long_runs(n, entry_of_row, weights if weights != NULL else left, right, values)
    elif k == 1 and width == 1 and left == right == ones:
        for i in range(n):
            values[entry_of_row[i]] += weights[i] if weights != NULL else 1.0
    elif k == 1 and width == 1 and left == ones:
        for i in range(n):
            values[entry_of_row[i]] += right[i] * (weights[i] if weights != NULL else 1.0)
    elif k == 1 and width == 1:
        add_rows(n, entry_of_row, weights, left, 1, right, 1, values)
    elif k == 1 and width == 2:
        add_rows(n, entry_of_row, weights, left, 1, right, 2, values)
    elif k == 1:
        add_rows(n, entry_of_row, weights, left, 1, right, width, values)
    elif width == 1:
        add_rows(n, entry_of_row, weights, left, k, right, 1, values)
    elif k == 2 and width == 2:
        add_rows(n, entry_of_row, weights, left, 2, right, 2, values)
    elif width == 2:
        add_rows(n, entry_of_row, weights, left, k, right, 2, values)
    else:
        add_rows(n, entry_of_row, weights, left, k, right, width, values)


cdef cloned_void add_effects(Py_ssize_t n, const int* codes, const double* columns, Py_ssize_t k, const double* ones,
                             double scale, const double* u, double* out) noexcept nogil:
    cdef Py_ssize_t i
    if k == 1 and columns == ones:
        for i in range(n):
            out[i] += scale * u[codes[i]]
    elif k == 1:
        for i in range(n):
            out[i] += scale * (columns[i] * u[codes[i]])
    elif k == 2:
        for i in range(n):
            out[i] += scale * dot(columns + 2 * i, u + 2 * codes[i], 2)
    else:
        for i in range(n):
            out[i] += scale * dot(columns + i * k, u + codes[i] * k, k)


cdef cloned_void add_forms(Py_ssize_t n, const int* entry_of_row, const double* left, Py_ssize_t k, const double* right,
                           Py_ssize_t width, const double* values, double scale, double* out) noexcept nogil:
    """Add scale x left' (the matrix of the row's entry) right to each row's result."""
    cdef Py_ssize_t i, a
    if k == 1 and width == 1:
        for i in range(n):
            out[i] += scale * left[i] * values[entry_of_row[i]] * right[i]
        return
    for i in range(n):
        for a in range(k):
            out[i] += scale * left[i * k + a] * dot(values + (entry_of_row[i] * k + a) * width, right + i * width,
                                                    width)


cdef struct Blocks:
    void* rows
    void* gram
    const double* weights
    double* values
    Py_ssize_t n_parts


cdef void sum_blocks(void* job, Py_ssize_t part) noexcept nogil:
    sum_own_blocks(<Rows>(<Blocks*>job).rows, <Gram>(<Blocks*>job).gram, <Blocks*>job, part)


cdef void sum_own_blocks(Rows rows, Gram gram, const Blocks* job, Py_ssize_t part) noexcept nogil:
    """The parts take turns at the blocks of the Gram that have a factor."""
    cdef Py_ssize_t f, g, turn = 0
    for f in range(rows.n_factors):
        for g in range(f, rows.n_factors + (rows.width[rows.n_factors] > 0)):
            if turn % job.n_parts == part:
                sum_outer_products(rows.n, rows.entry_of_row(f, g), job.weights, rows.columns[f], rows.width[f],
                                   rows.columns[g], rows.width[g], rows.ones, job.values + gram.block(f, g).offset)
            turn += 1


cdef columns_of(Rows rows, Py_ssize_t f):
    if not rows.width[f]:
        return np.empty((rows.n, 0))
    return np.asarray(<double[:rows.n, :rows.width[f]]>rows.columns[f])


cdef class Rows:
    """`factors` lists (codes, n_levels, columns) for each grouping factor. Immutable, so threads share it.

    In the last `n_flat` factors, which have one column, a row whose value is zero has no level.
    In the methods, weights may be NULL or None for ones, and a vector of effects covers all the equations.
    """

    def __init__(self, factors, X, Py_ssize_t n_flat=0):
        cdef Py_ssize_t f, n = len(X), count = len(factors) + 1
        cdef int* codes
        if n >= 2**31:
            raise ValueError("a model is limited to 2,147,483,647 rows")
        self.arena, self.n, self.n_factors, self.patterns = Arena(), n, count - 1, {}
        self.shapes = [(n_levels, columns.shape[1]) for _, n_levels, columns in factors] + [(1, X.shape[1])]
        self.width, self.first = self.arena.offsets(count), self.arena.offsets(count + 1)
        self.entries = <int**>self.arena.zeros(count * count * sizeof(int*))
        self.columns = <double**>self.arena.zeros(count * sizeof(double*))
        for f, (own, n_levels, columns) in enumerate([*factors, (np.zeros(n, np.intc), 1, X)]):
            self.width[f] = columns.shape[1]
            self.first[f + 1] = self.first[f] + n_levels * self.width[f]
            codes = self.entries[f * count + f] = self.entries[f * count + count - 1] = self.arena.hold_ints(own, n)
            self.columns[f] = self.arena.hold_doubles(columns, n * self.width[f])
            if self.width[f] == 1 and all_ones(self.columns[f], n):
                self.columns[f] = self.ones = self.ones if self.ones != NULL else self.columns[f]
            if not all_below(codes, n, n_levels):
                raise ValueError(f"a level code is outside 0 .. {n_levels - 1}")
        self.size = self.first[count]
        for f in range(self.n_factors - 1):
            self.find_pairs(f, self.n_factors - n_flat)

    cdef int* entry_of_row(self, Py_ssize_t f, Py_ssize_t g) noexcept nogil:
        """In the Gram's block (f, g). For g = f that is the row's level."""
        return self.entries[f * (self.n_factors + 1) + g]

    cdef int find_pairs(self, Py_ssize_t f, Py_ssize_t first_flat) except -1:
        """Find the pairs of levels that share a row, for factor f and every later one."""
        cdef Py_ssize_t g
        for g in range(f + 1, self.n_factors):
            self.entries[f * (self.n_factors + 1) + g] = self.arena.ints(self.n)
            self.patterns[f, g] = pairs.find_pairs(
                self.n, self.entry_of_row(f, f), self.shapes[f][0], self.entry_of_row(g, g), self.shapes[g][0],
                self.columns[f] if f >= first_flat else NULL, self.columns[g] if g >= first_flat else NULL,
                self.entry_of_row(f, g))
        return 0

    cdef void accumulate(self, const double* weights, Gram gram, double* scratch) noexcept nogil:
        """Set the Gram's values to [Z X]' W [Z X]. Scratch holds `scratch_size` values."""
        self.accumulate_into(weights, gram, gram.values, scratch)

    cdef void accumulate_into(self, const double* weights, Gram gram, double* values, double* scratch) noexcept nogil:
        cdef Py_ssize_t p = self.width[self.n_factors], chunk = max(CHUNK_VALUES // max(p, 1), 64), start = 0, i
        cdef const double* X = self.columns[self.n_factors]
        cdef double* square = values + gram.block(self.n_factors, self.n_factors).offset
        cdef Py_ssize_t n_blocks = self.n_factors * (self.n_factors + 1) // 2 + self.n_factors * (p > 0)
        cdef Blocks blocks = Blocks(<void*>self, <void*>gram, weights, values,
                                    min(count_parts(self.n * n_blocks, 0), n_blocks))
        memset(values, 0, gram.n_values * sizeof(double))
        run_parts(sum_blocks, &blocks, blocks.n_parts)
        if weights != NULL and 1 < p <= NARROW:  # too narrow for BLAS to pay
            sum_outer_products(self.n, self.entry_of_row(self.n_factors, self.n_factors), weights, X, p, X, p,
                               self.ones, square)
            start = self.n
        while start < self.n and p:
            chunk = min(chunk, self.n - start)
            if weights != NULL:
                memset(scratch, 0, chunk * p * sizeof(double))
                for i in range(chunk):
                    axpy(weights[start + i], X + (start + i) * p, scratch + i * p, p)
            dense.add_inner_product(X + start * p, scratch if weights != NULL else <double*>X + start * p,
                                    chunk, p, square)
            start += chunk
        dense.mirror(square, p)

    cdef void project(self, Py_ssize_t f, const double* weights, const double* y, double* out) noexcept nogil:
        """out_f = Z_f' W y."""
        cdef Py_ssize_t k = self.width[f]
        out += self.first[f]
        memset(out, 0, (self.first[f + 1] - self.first[f]) * sizeof(double))
        if f == self.n_factors and weights == NULL:
            dense.add_matrix_vector(1, self.columns[f], self.n, k, True, y, out)
        elif k == 1:
            sum_outer_products(self.n, self.entry_of_row(f, f), weights, self.columns[f], 1, y, 1, self.ones, out)
        else:
            sum_outer_products(self.n, self.entry_of_row(f, f), weights, y, 1, self.columns[f], k, self.ones, out)

    cdef void predict(self, Py_ssize_t f, double scale, const double* u, double* out) noexcept nogil:
        """Add scale Z_f u_f to out."""
        if f == self.n_factors:
            dense.add_matrix_vector(scale, self.columns[f], self.n, self.width[f], False, u + self.first[f], out)
        else:
            add_effects(self.n, self.entry_of_row(f, f), self.columns[f], self.width[f], self.ones, scale,
                        u + self.first[f], out)

    cdef void leverage(self, Gram gram, const double* matrix, bint with_fixed, double* out) noexcept nogil:
        """z' M z for each row z of Z, or of [Z X], where M is laid out like the Gram's values."""
        cdef Py_ssize_t f, g
        memset(out, 0, self.n * sizeof(double))
        for f in range(self.n_factors + with_fixed):
            for g in range(f, self.n_factors + with_fixed):
                add_forms(self.n, self.entry_of_row(f, g), self.columns[f], self.width[f], self.columns[g],
                          self.width[g], matrix + gram.block(f, g).offset, 1 + (f != g), out)

    @property
    def scratch_size(self):
        return max(CHUNK_VALUES, 64 * self.width[self.n_factors])

    def head(self, Py_ssize_t n, bint with_fixed):
        """A view of the first n rows. Without the fixed effects it leaves their blocks of the same Gram zero."""
        cdef Rows view = type(self).__new__(type(self))
        view.arena, view.n, view.n_factors, view.size = Arena(), min(n, self.n), self.n_factors, self.size
        view.shapes, view.patterns, view.first = self.shapes, self.patterns, self.first
        view.entries, view.columns, view.ones = self.entries, self.columns, self.ones
        view.width = view.arena.hold_offsets([k for _, k in self.shapes], self.n_factors + 1)
        view.width[self.n_factors] *= with_fixed
        view.arena.held.append(self)
        return view

    def predictor(self, effects):
        """[Z X] times the effects."""
        cdef Arena scratch = Arena()
        cdef double* values = scratch.hold_doubles(effects, self.size)
        cdef Py_ssize_t f
        total = np.zeros(self.n)
        for f in range(self.n_factors + 1):
            self.predict(f, 1, values, data_of(total))
        return total

    def by_factor(self):
        """Views of each factor's codes and columns, and last of those of X. They last as long as the rows do."""
        cdef Py_ssize_t f
        return [(np.asarray(<int[:self.n]>self.entry_of_row(f, f)), columns_of(self, f))
                for f in range(self.n_factors + 1)]

    def take(self, places):
        """These rows alone. They have the same Gram, whether or not they reach all its entries."""
        cdef Rows view = Rows.head(self, len(places), True)
        cdef Py_ssize_t count = self.n_factors + 1, f
        view.entries = <int**>view.arena.zeros(count * count * sizeof(int*))
        view.columns, view.ones = <double**>view.arena.zeros(count * sizeof(double*)), NULL
        for f in range(count * count):
            if self.entries[f] != NULL:
                view.entries[f] = view.arena.hold_ints(np.asarray(<int[:self.n]>self.entries[f])[places], view.n)
        for f in range(count):
            if self.columns[f] != NULL:
                view.columns[f] = view.arena.hold_doubles(columns_of(self, f)[places], view.n * self.width[f])
            if self.columns[f] == self.ones != NULL:
                view.columns[f] = view.ones = view.ones if view.ones != NULL else view.columns[f]
        return view

    def cross_products(self, weights=None, relations=None):
        """A new Gram."""
        cdef Arena scratch = Arena()
        cdef Gram gram = Gram(self.shapes, self.n, self.patterns, relations)
        cdef double* values = NULL if weights is None else scratch.hold_doubles(weights, self.n)
        cdef double* work = NULL if weights is None else scratch.doubles(self.scratch_size)
        with nogil:
            self.accumulate(values, gram, work)
        return gram

    def products(self, values):
        """[Z X]' values."""
        cdef Arena scratch = Arena()
        cdef double* y = scratch.hold_doubles(values, self.n)
        cdef Py_ssize_t f
        found = np.empty(self.size)
        for f in range(self.n_factors + (self.width[self.n_factors] > 0)):
            self.project(f, NULL, y, data_of(found))
        return found

    def add_product(self, effects, double[::1] total not None):
        """total += [Z X] effects."""
        cdef Arena scratch = Arena()
        cdef double* u = scratch.hold_doubles(effects, self.size)
        cdef Py_ssize_t f
        if len(total) != self.n:
            raise ValueError("the total does not match the rows")
        for f in range(self.n_factors + (self.width[self.n_factors] > 0) if self.n else 0):
            self.predict(f, 1, u, &total[0])

    def residualise(self, y, double centre, weights=None):
        """For r = y - centre - X b, with b by least squares where X'WX = n I: b, [Z X]' W r and r' W r."""
        cdef Arena scratch = Arena()
        cdef Py_ssize_t n = self.n, fixed = self.n_factors, i, f
        cdef double* values = scratch.hold_doubles(y, n)
        cdef double* w = NULL if weights is None else scratch.hold_doubles(weights, n)
        cdef double* residuals = scratch.doubles(n)
        cdef double* weighted = residuals if w == NULL else scratch.doubles(n)
        side = np.empty(self.size)
        cdef double* out = data_of(side)
        for i in range(n):
            residuals[i] = values[i] - centre
        self.project(fixed, w, residuals, out)
        coefficients = side[self.first[fixed]:] / n
        self.predict(fixed, -1.0 / n, out, residuals)
        if w != NULL:
            for i in range(n):
                weighted[i] = w[i] * residuals[i]
        for f in range(fixed + 1):
            self.project(f, NULL, weighted, out)
        return coefficients, side, dot(weighted, residuals, n)


cdef bint all_ones(const double* values, Py_ssize_t n) noexcept:
    cdef Py_ssize_t i
    for i in range(n):
        if values[i] != 1:
            return False
    return True


cdef bint all_below(const int* codes, Py_ssize_t n, unsigned int limit) noexcept:
    cdef Py_ssize_t i
    cdef unsigned int largest = 0
    for i in range(n):
        largest = max(largest, <unsigned int>codes[i])
    return largest < limit
