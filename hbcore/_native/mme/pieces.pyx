"""The cross-products [Z X y]' inv(R) [Z X y], as a linear function of the weights in `residuals`.

A record is one row, in which each trait has columns of its own. The cross-products of each kind of record are formed
once. Each value is then listed with its place and the weight that multiplies it, so the rows need no further visit.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport sqrt
from libc.stdlib cimport free, realloc
from libc.string cimport memset

from hbcore._native.base.simd cimport axpy, cloned_void, dot
from hbcore._native.linalg cimport dense
from hbcore._native.mme.gram cimport Block, between_levels

import numpy as np

from hbcore._runtime import require_memory


cdef int make_room(Table* table, Py_ssize_t room) except -1 with gil:
    room += room // 2 + 1024
    if room > 1 << 20:
        require_memory(room * sizeof(Entry), "the cross-products of each kind of record",
                       "use fewer fixed effects, groups or distinct gaps in time")
    cdef void* entries = realloc(table.entries, room * sizeof(Entry))
    if entries == NULL:
        raise MemoryError()
    table.entries, table.room = <Entry*>entries, room
    return 0


cdef inline Py_ssize_t find_entry(const Block* block, int level, int other) noexcept nogil:
    """In a pattern with sorted columns."""
    cdef Py_ssize_t low = block.start[level], high = block.start[level + 1], middle
    while high - low > 1:
        middle = (low + high) >> 1
        if block.columns[middle] <= other:
            low = middle
        else:
            high = middle
    return low


cdef inline void add_pairs(Builder self, Py_ssize_t count, const double* roots, const int* left, const double* columns,
                           Py_ssize_t k, const int* right, const double* others, Py_ssize_t width) noexcept nogil:
    cdef const double* scales = self.pieces.scales
    cdef Py_ssize_t i, a, r, s
    for i in range(count):
        r, s = left[i], right[i]
        for a in range(k):
            axpy(roots[i] * roots[i] * scales[r] * scales[s] * columns[r * k + a], others + s * width,
                 self.sums + self.places[i] + a * width, width)


cdef cloned_void add_products(Builder self, Py_ssize_t count, const double* roots, const int* left,
                              const double* columns, Py_ssize_t k, const int* right, const double* others,
                              Py_ssize_t width) noexcept nogil:
    if width == 1:
        add_pairs(self, count, roots, left, columns, k, right, others, 1)
    elif width == 2:
        add_pairs(self, count, roots, left, columns, k, right, others, 2)
    else:
        add_pairs(self, count, roots, left, columns, k, right, others, width)


@cython.final
cdef class Builder:
    """Treats y as a last factor with one level. `sums` holds a Gram's values, and then t for each place in a side."""

    def __init__(self, Pieces pieces, Rows rows, records):
        cdef Gram gram = pieces.gram
        cdef Py_ssize_t size = gram.n_values + (gram.size + pieces.t) * pieces.t
        self.arena, self.pieces, self.rows, self.gram, self.serial = Arena(), pieces, rows, gram, records.serial
        self.n_kinds, self.roots = len(records.counts), self.arena.doubles(pieces.n)
        self.n_parts = gram.n_factors + (2 if records.is_whole else 1)
        self.counts = self.arena.hold_doubles(records.counts, self.n_kinds)
        by_kind = np.argsort(records.kinds.astype(np.min_scalar_type(self.n_kinds)), kind="stable").astype(np.intc)
        self.records = self.arena.hold_ints(by_kind, pieces.n)
        self.previous = self.arena.hold_ints(records.previous[by_kind], pieces.n)
        self.sums, self.seen = self.arena.doubles(size), <char*>self.arena.zeros(size)
        self.touched = self.arena.offsets(2 * pieces.n)
        self.panels = self.arena.doubles(2 * CHUNK * gram.width[gram.n_factors])

    cdef int build(self, const double* precisions, const double* blur) except -1 nogil:
        """Fill the tables afresh from y. Each record's three sides are multiplied by its precision, and `blur` is
        added to the squares of y. Either may be NULL.
        """
        cdef Py_ssize_t area = self.pieces.t * self.pieces.t, kind, count, i
        cdef const int* own = self.records
        cdef const int* previous = self.previous
        self.pieces.matrix.count = self.pieces.side.count = 0
        for i in range(self.pieces.n):
            self.roots[i] = 1 if precisions == NULL else sqrt(precisions[own[i]])
        for kind in range(self.n_kinds):
            count, self.in_hand = <Py_ssize_t>self.counts[kind], self.roots + (own - self.records)
            self.add_side(own, own, count, kind * area * (3 if self.serial else 1))
            if blur != NULL:
                self.add_blur(own, count, blur, kind * area * (3 if self.serial else 1))
            if previous[0] >= 0:
                self.add_side(own, previous, count, (3 * kind + 1) * area)
                self.add_side(previous, previous, count, (3 * kind + 2) * area)
            own, previous = own + count, previous + count
        return 0

    cdef int add_blur(self, const int* records, Py_ssize_t count, const double* blur,
                      Py_ssize_t weight) except -1 nogil:
        cdef Py_ssize_t t = self.pieces.t, last = self.gram.n_factors + 1, i, a
        cdef Py_ssize_t place = self.gram.n_values + self.gram.size * t
        cdef const double* scales = self.pieces.scales
        cdef double* squares = self.sums + place
        for i in range(count):
            for a in range(t):
                squares[a * (t + 1)] += (self.in_hand[i] * scales[records[i]]) ** 2 * blur[records[i] * t + a]
        return self.list_values(last, last, place, weight)

    cdef int check_signals(self) except -1 nogil:
        if self.has_gil:
            with gil:
                PyErr_CheckSignals()
        return 0

    cdef Py_ssize_t width(self, Py_ssize_t f) noexcept nogil:
        return self.gram.width[f] if f <= self.gram.n_factors else self.pieces.t

    cdef void locate(self, Py_ssize_t f, Py_ssize_t g, const int* left, const int* right,
                     Py_ssize_t count) noexcept nogil:
        """Find where the products of the left records' columns of f and the right ones' columns of g are summed."""
        cdef Py_ssize_t fixed = self.gram.n_factors, area = self.width(f) * self.width(g), i, entry
        cdef Py_ssize_t first = self.gram.n_values + self.gram.first[f] * self.pieces.t
        cdef const int* entries = NULL
        cdef const int* others = self.rows.entry_of_row(g, g) if self.serial and g < fixed else NULL
        cdef Block* block
        if g <= fixed:
            first = self.gram.block(f, g).offset
        if f < fixed:
            entries = self.rows.entry_of_row(f, g if g < fixed and not self.serial else f)
        for i in range(count):
            self.places[i] = first + entries[left[i]] * area if entries != NULL else first
        if others != NULL:
            for i in range(count):
                if f != g or entries[left[i]] != others[right[i]]:
                    block = between_levels(self.gram, f) if f == g else self.gram.block(f, g)
                    entry = find_entry(block, entries[left[i]], others[right[i]])
                    self.places[i] = block.offset + entry * area

    cdef int add_block(self, Py_ssize_t f, Py_ssize_t g, const int* left, const int* right, Py_ssize_t count,
                       Py_ssize_t weight) except -1 nogil:
        """Sum over pairs of records, both ways round unless they are the same records, and list the result."""
        cdef Py_ssize_t fixed = self.gram.n_factors, k = self.width(f), width = self.width(g), n_touched = 0
        cdef Py_ssize_t i, chunk, start, size, _way
        cdef const double* columns = self.rows.columns[f] if f <= fixed else self.pieces.y
        cdef const double* others = self.rows.columns[g] if g <= fixed else self.pieces.y
        if f == g == fixed:
            return self.add_fixed(left, right, count, weight) if self.pieces.unlisted is None else 0
        for _way in range(1 + (left != right) if k else 0):
            for chunk in range((count + CHUNK - 1) // CHUNK):
                start = chunk * CHUNK
                size = min(count - start, CHUNK)
                self.locate(f, g, left + start, right + start, size)
                add_products(self, size, self.in_hand + start, left + start, columns, k, right + start, others, width)
                for i in range(size):
                    if not self.seen[self.places[i]]:
                        self.seen[self.places[i]], self.touched[n_touched] = True, self.places[i]
                        n_touched += 1
            left, right = right, left
        for i in range(n_touched):
            self.seen[self.touched[i]] = False
            self.list_values(f, g, self.touched[i], weight)
        return 0

    cdef int add_fixed(self, const int* left, const int* right, Py_ssize_t count, Py_ssize_t weight) except -1 nogil:
        cdef Py_ssize_t fixed = self.gram.n_factors, p = self.gram.width[fixed], size, i, a
        cdef Py_ssize_t place = self.gram.block(fixed, fixed).offset
        cdef const double* X = self.rows.columns[fixed]
        cdef double* second = self.panels + CHUNK * p if left != right else self.panels
        cdef const double* roots = self.in_hand
        while count and p:
            self.check_signals()
            size = min(count, CHUNK)
            for i in range(size):
                for a in range(p):
                    self.panels[i * p + a] = roots[i] * self.pieces.scales[left[i]] * X[left[i] * p + a]
                if left != right:
                    for a in range(p):
                        second[i * p + a] = roots[i] * self.pieces.scales[right[i]] * X[right[i] * p + a]
            dense.add_inner_product(self.panels, second, size, p, self.sums + place)
            if left != right:
                dense.add_inner_product(second, self.panels, size, p, self.sums + place)
            left, right, roots, count = left + size, right + size, roots + size, count - size
        dense.mirror(self.sums + place, p)
        return self.list_values(fixed, fixed, place, weight)

    cdef int list_values(self, Py_ssize_t f, Py_ssize_t g, Py_ssize_t place, Py_ssize_t weight) except -1 nogil:
        """Move one matrix from the sums to a table."""
        cdef Py_ssize_t k = self.width(f), width = self.width(g), t = self.pieces.t, a, b
        cdef bint of_side = g > self.gram.n_factors
        cdef Table* table = &self.pieces.side if of_side else &self.pieces.matrix
        cdef const int* traits = self.pieces.traits + self.gram.first[f]
        cdef const int* other_traits = self.pieces.traits + self.gram.first[g]
        cdef Py_ssize_t equation = (place - self.gram.n_values) // t if of_side else 0
        if table.count + k * width > table.room:
            make_room(table, table.count + k * width)
        for a in range(k):
            for b in range(width):
                if self.sums[place] != 0:
                    table.entries[table.count] = Entry(equation + a if of_side else place,
                                                       weight + traits[a] * t + other_traits[b], self.sums[place])
                    table.count += 1
                    self.sums[place] = 0
                place += 1
        return 0

    cdef int add_side(self, const int* left, const int* right, Py_ssize_t count, Py_ssize_t weight) except -1 nogil:
        cdef Py_ssize_t f, g
        for f in range(self.n_parts):
            for g in range(f, self.n_parts):
                self.check_signals()
                self.add_block(f, g, left, right, count, weight)
        return 0


cdef inline void add_adjoint(const Table* table, const double* values, double* out) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(table.count):
        out[table.entries[i].weight] += values[table.entries[i].place] * table.entries[i].value


cdef void add_dense_pair(Pieces self, const double* matrix, Py_ssize_t left, Py_ssize_t right,
                         double* out) noexcept nogil:
    """By pair of traits, x' matrix x for two records' dense columns. A run is the adjacent columns of one trait."""
    cdef Py_ssize_t fixed = self.gram.n_factors, p = self.gram.width[fixed], start = 0, end, a
    cdef const int* traits = self.traits + self.gram.first[fixed]
    cdef const double* x = self.unlisted.columns[fixed]
    cdef double scale = self.scales[left] * self.scales[right]
    for end in range(1, p + 1):
        if end == p or traits[end] != traits[start]:
            for a in range(p):
                out[traits[a] * self.t + traits[start]] += (
                    scale * x[left * p + a] * dot(matrix + a * p + start, x + right * p + start, end - start))
            start = end


cdef void add_unlisted(Pieces self, const double* matrix, double* moments) noexcept nogil:
    cdef Py_ssize_t area = self.t * self.t, previous, i
    cdef double* out
    for i in range(self.n):
        out, previous = moments + self.kinds[i] * area * (3 if self.serial else 1), self.previous[i]
        add_dense_pair(self, matrix, i, i, out)
        if previous >= 0:
            add_dense_pair(self, matrix, i, previous, out + area)
            add_dense_pair(self, matrix, previous, i, out + area)
            add_dense_pair(self, matrix, previous, previous, out + 2 * area)


cdef inline void multiply_block(Gram gram, const Block* block, Py_ssize_t f, Py_ssize_t g, double scale,
                                const double* x, const double* y, double* out) noexcept nogil:
    cdef Py_ssize_t k = gram.width[f], width = gram.width[g], level, e, row, column, a, b
    out += block.offset
    for level in range(gram.n_levels[f]):
        row = gram.first[f] + level * k
        for e in range(block.start[level] if block.start else level,
                       block.start[level + 1] if block.start else level + 1):
            column = gram.first[g] + (block.columns[e] if block.start else level if f == g else 0) * width
            for a in range(k):
                for b in range(width):
                    out[(e * k + a) * width + b] = scale * (x[row + a] * y[column + b] + y[row + a] * x[column + b])


cdef class Pieces:
    """Immutable, so threads share it. `records` is a `hbcore.mixed.form.records.Records`, and `traits` is by equation.

    The pattern of `gram` is that of the rows or, with an AR(1), the sorted one that `records` gives. Its values
    are set to those at R = I.
    """

    def __init__(self, Rows rows not None, Gram gram not None, records, y, scales, traits):
        cdef Py_ssize_t n = rows.n, t = y.shape[1], n_kinds = len(records.counts)
        cdef Arena scratch = Arena()
        self.arena, self.gram, self.n, self.t = Arena(), gram, n, t
        self.serial, self.unlisted = records.serial, None if records.is_whole else rows
        self.y, self.scales = self.arena.hold_doubles(y, n * t), self.arena.hold_doubles(scales, n)
        self.kinds, self.previous = self.arena.hold_ints(records.kinds, n), self.arena.hold_ints(records.previous, n)
        self.traits = self.arena.hold_ints(np.concatenate([traits, np.arange(t)]).astype(np.intc), gram.size + t)
        if type(rows) is not Rows:
            raise TypeError("mapped rows need MappedPieces")
        cdef Builder builder = self.builder(rows, records)
        builder.has_gil = True
        builder.build(NULL, NULL)
        identity = np.zeros((n_kinds, 3 if self.serial else 1, t, t))
        identity[:, 0] = np.eye(t)
        self.combine(scratch.hold_doubles(identity, identity.size), gram, scratch.doubles(gram.size + t))

    def __dealloc__(self):
        free(self.matrix.entries)
        free(self.side.entries)

    @property
    def cost(self):
        """Of one combination, in nanoseconds."""
        return 1.5 * (self.matrix.count + self.side.count)

    @property
    def of_rows(self):
        """The pieces that pass over the rows."""
        return self

    cdef Builder builder(self, Rows rows, records):
        """For one thread's own Pieces, whose y or precisions are to change."""
        return Builder(self, rows, records)

    cdef void find_residuals(self, Rows rows, const double* u, double* work, double* out) noexcept nogil:
        """y less its fit, by record and trait. Work has room for the effects and a value for each record."""
        cdef Py_ssize_t t = self.t, a, i, f
        cdef double* fitted = work + self.gram.size
        for a in range(t):
            for i in range(self.gram.size):
                work[i] = u[i] if self.traits[i] == a else 0
            memset(fitted, 0, self.n * sizeof(double))
            for f in range(self.gram.n_factors + 1):
                rows.predict(f, 1, work, fitted)
            for i in range(self.n):
                out[i * t + a] = self.y[i * t + a] - fitted[i]

    cdef double combine(self, const double* weights, Gram gram, double* side) noexcept nogil:
        """Set the Gram's values and the right side, which has room for t more. Returns y' inv(R) y."""
        return self.combine_into(weights, gram.values, side)

    cdef double combine_into(self, const double* weights, double* values, double* side) noexcept nogil:
        cdef Py_ssize_t a
        cdef double total = 0
        memset(values, 0, self.gram.n_values * sizeof(double))
        memset(side, 0, (self.gram.size + self.t) * sizeof(double))
        add_weighted(&self.matrix, weights, values)
        add_weighted(&self.side, weights, side)
        for a in range(self.t):
            total += side[self.gram.size + a]
        return total

    cdef void multiply_out(self, double scale, const double* x, const double* y, double* matrix) noexcept nogil:
        """matrix = scale (x y' + y x'), laid out like the Gram's values."""
        cdef Py_ssize_t f, g
        for f in range(self.gram.n_factors + 1):
            for g in range(f, self.gram.n_factors + 1):
                multiply_block(self.gram, self.gram.block(f, g), f, g, scale, x, y, matrix)
            if f < self.gram.n_factors and between_levels(self.gram, f).start != NULL:
                multiply_block(self.gram, between_levels(self.gram, f), f, f, scale, x, y, matrix)

    cdef void add_moments(self, double* matrix, bint with_fixed, const double* side, double* moments) noexcept nogil:
        """Add the derivative by each weight of trace(Gram x matrix) + side' (the right side). Spoils the matrix.

        Without the fixed effects, their rows and columns count as zero. side may be NULL.
        """
        cdef Py_ssize_t fixed = self.gram.n_factors, f, g, i, size
        cdef double* values
        for f in range(fixed + 1):
            for g in range(f, fixed + 1):
                values = matrix + self.gram.block(f, g).offset
                size = self.gram.block(f, g).n_entries * self.gram.width[f] * self.gram.width[g]
                if g == fixed and not with_fixed:
                    memset(values, 0, size * sizeof(double))
                elif f != g:  # stored once, but in both triangles of the matrix
                    for i in range(size):
                        values[i] *= 2
        add_adjoint(&self.matrix, matrix, moments)
        if with_fixed and self.unlisted is not None:
            add_unlisted(self, matrix + self.gram.block(fixed, fixed).offset, moments)
        if side != NULL:
            add_adjoint(&self.side, side, moments)
