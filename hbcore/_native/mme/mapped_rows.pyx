"""Rows that touch several levels of one factor, as with maternal effects or a covariance given by loadings.

A factor is then the sum of parts, Z = sum Z_i T_i. Each Z_i has one level a row, and T_i is the identity or a dense
matrix from the factor's levels to the part's. Every pass is made over the parts, and carried to the factors by T.
"""

from libc.math cimport NAN
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy, memset

from hbcore._native.base.arena cimport Arena
from hbcore._native.base.simd cimport axpy, cloned_void, dot
from hbcore._native.linalg cimport dense
from hbcore._native.mme.gram cimport Block, Gram, between_levels
from hbcore._native.mme.pieces cimport Builder, Pieces
from hbcore._native.mme.rows cimport Rows

import numpy as np

from hbcore._runtime import run_interruptibly

cdef double BRIEF = 1e6  # nanoseconds, for which a thread is not worth starting


cdef struct Part:
    Py_ssize_t factor, n_levels
    Py_ssize_t n_reached  # T is n_levels x n_reached: the factor's later levels are in no row
    double* loadings      # T, or NULL for the identity


cdef struct Transfer:
    # A block S of the parts' Gram becomes T_right' S T_left, indexed [right level][value of an entry][left level].
    Py_ssize_t offset, n_entries, area
    Part* left            # NULL if neither part has loadings: then S is carried over as it is
    Part* right           # NULL if only the left one has
    int* left_levels      # of each entry
    int* right_levels
    Py_ssize_t n_right, size
    bint diagonal         # only the diagonal is wanted, because the loadings were rotated to leave nothing else
    int* targets          # among the factors' Gram values
    int* mirrors          # the same of the transpose, between two parts of one factor; otherwise NULL


cdef cloned_void spread(const Transfer* transfer, const double* values, double* out) noexcept nogil:
    """out = S T_left."""
    cdef Py_ssize_t s = transfer.left.n_reached, area = transfer.area, e, c, t
    cdef const double* row
    memset(out, 0, transfer.n_right * area * s * sizeof(double))
    for e in range(transfer.n_entries):
        row = transfer.left.loadings + transfer.left_levels[e] * s
        if transfer.diagonal:
            for c in range(area):
                for t in range(s):
                    out[c * s + t] += values[e * area + c] * row[t] * row[t]
            continue
        for c in range(area):
            axpy(values[e * area + c], row, out + (transfer.right_levels[e] * area + c) * s, s)


cdef cloned_void collect(const Transfer* transfer, double* matrix, double* values) noexcept nogil:
    """The adjoint of `spread`. If it is diagonal, as much room again must follow the matrix."""
    cdef Py_ssize_t s = transfer.left.n_reached, area = transfer.area, e, c, t, first
    cdef const double* row
    cdef double* squares = matrix + transfer.size
    for e in range(transfer.n_entries):
        row = transfer.left.loadings + transfer.left_levels[e] * s
        if transfer.diagonal:
            for t in range(s):
                squares[t] = row[t] * row[t]
            row = squares
        first = 0 if transfer.diagonal else transfer.right_levels[e] * area
        for c in range(area):
            values[e * area + c] = dot(row, matrix + (first + c) * s, s)


cdef inline double* borrow(Py_ssize_t n) noexcept nogil:
    """Threads share the rows, so a pass that is given no scratch finds its own."""
    return <double*>malloc((n + 1) * sizeof(double))


cdef inline void fail(double* out, Py_ssize_t n) noexcept nogil:
    """For want of memory. Every caller takes a result that is not finite for a failure."""
    cdef Py_ssize_t i
    for i in range(n):
        out[i] = NAN


cdef class MappedRows(Rows):
    """Made by `hbcore.mixed.form.mapping`. `inner` has a factor for each of `parts`, which are (factor, T or None).

    If a factor was rotated, `accumulate` holds only for the weights that it was rotated for, and `leverage` not at all.
    """

    cdef Rows inner
    cdef Gram inner_gram  # for its pattern alone
    cdef Part* parts
    cdef Transfer* transfers
    cdef Py_ssize_t n_transfers, most_work
    cdef readonly double cost  # of carrying a Gram over, in nanoseconds

    def __init__(self, Rows inner not None, list shapes not None, dict patterns not None, parts, transfers):
        cdef Py_ssize_t f, i, j, count = len(shapes)
        cdef Transfer* transfer
        cdef Block* block
        self.arena, self.inner, self.shapes, self.patterns = Arena(), inner, shapes, patterns
        self.n, self.n_factors, self.inner_gram = inner.n, count - 1, Gram(inner.shapes, inner.n, inner.patterns)
        self.width, self.first = self.arena.offsets(count), self.arena.offsets(count + 1)
        for f in range(count):
            self.width[f], self.first[f + 1] = shapes[f][1], self.first[f] + shapes[f][0] * shapes[f][1]
        self.size, self.n_transfers = self.first[count], len(transfers)
        self.parts = <Part*>self.arena.zeros(len(parts) * sizeof(Part))
        self.entries = <int**>self.arena.zeros(count * count * sizeof(int*))
        self.columns = <double**>self.arena.zeros(count * sizeof(double*))
        for i, (f, loadings) in enumerate(parts):
            if loadings is None and (f, f) not in patterns:  # a factor with one level a row has codes and columns
                self.entries[f * count + f], self.columns[f] = inner.entry_of_row(i, i), inner.columns[i]
            self.parts[i].factor, self.parts[i].n_levels = f, inner.shapes[i][0]
            if loadings is not None:
                self.parts[i].n_reached = loadings.shape[1]
                self.parts[i].loadings = self.arena.hold_doubles(loadings, inner.shapes[i][0] * loadings.shape[1])
        self.transfers = <Transfer*>self.arena.zeros(self.n_transfers * sizeof(Transfer))
        for f, plan in enumerate(transfers):
            transfer, (i, j) = self.transfers + f, plan.parts
            block = between_levels(self.inner_gram, i) if plan.between else self.inner_gram.block(i, j)
            transfer.offset, transfer.n_entries = block.offset, block.n_entries
            transfer.area, transfer.size = inner.width[i] * inner.width[j], plan.targets.size
            transfer.targets, transfer.diagonal = self.arena.hold_ints(plan.targets, transfer.size), plan.diagonal
            if plan.mirrors is not None:
                transfer.mirrors = self.arena.hold_ints(plan.mirrors, transfer.size)
            if self.parts[i].loadings == NULL:
                i, j = j, i
            if self.parts[i].loadings != NULL:
                transfer.left, transfer.right = self.parts + i, self.parts + j if self.parts[j].loadings else NULL
                transfer.left_levels = self.arena.hold_ints(plan.left_levels, transfer.n_entries)
                transfer.right_levels = self.arena.hold_ints(plan.right_levels, transfer.n_entries)
                transfer.n_right = 1 if transfer.diagonal else plan.n_right
                self.most_work = max(self.most_work, transfer.n_right * transfer.area * transfer.left.n_reached)
            self.most_work = max(self.most_work, transfer.size)
            self.cost += transfer.size * (2 + (0.07 * transfer.n_right if transfer.right != NULL else 0))

    @property
    def scratch_size(self):
        return self.inner_gram.n_values + max(2 * self.most_work, self.inner.scratch_size)

    def head(self, Py_ssize_t n, bint with_fixed):
        return self.around(Rows.head(self, n, with_fixed), self.inner.head(n, with_fixed))

    def by_factor(self):
        return self.inner.by_factor()

    def take(self, places):
        return self.around(Rows.take(self, places), self.inner.take(places))

    cdef MappedRows around(self, MappedRows view, Rows inner):
        view.inner, view.inner_gram, view.parts, view.cost = inner, self.inner_gram, self.parts, self.cost
        view.transfers, view.n_transfers, view.most_work = self.transfers, self.n_transfers, self.most_work
        return view

    def cross_products(self, weights=None, relations=None):
        weights = np.ones(self.n) if weights is None else weights  # only then is there scratch
        return run_interruptibly(lambda: Rows.cross_products(self, weights, relations),
                                 long=self.cost + 30 * self.n > BRIEF)

    cdef void carry(self, double* values, Gram gram, double* work) noexcept nogil:
        """Set the factors' Gram from the values of the parts'. Work holds twice `most_work`."""
        cdef double* result
        cdef Transfer* transfer
        cdef Py_ssize_t t, i
        memset(gram.values, 0, gram.n_values * sizeof(double))
        for t in range(self.n_transfers):
            transfer = self.transfers + t
            result = values + transfer.offset
            if transfer.left != NULL:
                spread(transfer, result, work)
                result = work
            if transfer.right != NULL and not transfer.diagonal:
                result = work + self.most_work
                dense.product(transfer.right.loadings, True, work, transfer.right.n_reached, transfer.n_right,
                              transfer.area * transfer.left.n_reached, result)
            for i in range(transfer.size):
                gram.values[transfer.targets[i]] += result[i]
            if transfer.mirrors != NULL:
                for i in range(transfer.size):
                    gram.values[transfer.mirrors[i]] += result[i]

    cdef bint carry_back(self, const double* matrix, double* values, double* work) noexcept nogil:
        """values = T M T' on the parts' pattern, for an M on the factors'.

        False if a factor was rotated: then only their sum over the rows, under the same weights, is right.
        """
        cdef bint by_row = True
        cdef double* result
        cdef Transfer* transfer
        cdef Py_ssize_t t, i
        for t in range(self.n_transfers):
            transfer = self.transfers + t
            by_row &= not transfer.diagonal
            result = values + transfer.offset if transfer.left == NULL else work
            for i in range(transfer.size):
                result[i] = matrix[transfer.targets[i]]
            if transfer.right != NULL and not transfer.diagonal:
                result = work + self.most_work
                dense.product(transfer.right.loadings, False, work, transfer.n_right, transfer.right.n_reached,
                              transfer.area * transfer.left.n_reached, result)
            if transfer.left != NULL:
                collect(transfer, result, values + transfer.offset)
        return by_row

    cdef void add_side(self, Py_ssize_t i, const double* side, double* out, double* work) noexcept nogil:
        """Add T' times part i's share of `side` to its factor's share of `out`. Work holds that factor's effects."""
        cdef Part* part = self.parts + i
        cdef Py_ssize_t k = self.width[part.factor]
        side, out = side + self.inner.first[i], out + self.first[part.factor]
        if part.loadings == NULL:
            axpy(1, side, out, part.n_levels * k)
        else:
            dense.product(part.loadings, True, side, part.n_reached, part.n_levels, k, work)
            axpy(1, work, out, part.n_reached * k)

    cdef void set_effects(self, Py_ssize_t i, const double* u, double* out) noexcept nogil:
        """Set part i's share of `out` to T times its factor's share of u."""
        cdef Part* part = self.parts + i
        cdef Py_ssize_t k = self.width[part.factor]
        u, out = u + self.first[part.factor], out + self.inner.first[i]
        if part.loadings == NULL:
            memcpy(out, u, part.n_levels * k * sizeof(double))
        else:
            dense.product(part.loadings, False, u, part.n_levels, part.n_reached, k, out)

    cdef void accumulate(self, const double* weights, Gram gram, double* scratch) noexcept nogil:
        self.inner.accumulate_into(weights, self.inner_gram, scratch, scratch + self.inner_gram.n_values)
        self.carry(scratch, gram, scratch + self.inner_gram.n_values)

    cdef void leverage(self, Gram gram, const double* matrix, bint with_fixed, double* out) noexcept nogil:
        cdef double* values = borrow(self.inner_gram.n_values + 2 * self.most_work)
        if values != NULL and self.carry_back(matrix, values, values + self.inner_gram.n_values):
            self.inner.leverage(self.inner_gram, values, with_fixed, out)
        else:
            fail(out, self.n)
        free(values)

    cdef void project(self, Py_ssize_t f, const double* weights, const double* y, double* out) noexcept nogil:
        cdef Py_ssize_t size = self.first[f + 1] - self.first[f], i
        cdef double* side = borrow(self.inner.size + size)
        if side == NULL:
            fail(out + self.first[f], size)
            return
        memset(out + self.first[f], 0, size * sizeof(double))
        for i in range(self.inner.n_factors + 1):
            if self.parts[i].factor == f:
                self.inner.project(i, weights, y, side)
                self.add_side(i, side, out, side + self.inner.size)
        free(side)

    cdef void predict(self, Py_ssize_t f, double scale, const double* u, double* out) noexcept nogil:
        cdef double* effects = borrow(self.inner.size)
        cdef Py_ssize_t i
        if effects == NULL:
            fail(out, self.n)
            return
        for i in range(self.inner.n_factors + 1):
            if self.parts[i].factor == f:
                self.set_effects(i, u, effects)
                self.inner.predict(i, scale, effects, out)
        free(effects)


cdef class MappedPieces(Pieces):
    """The Pieces of the parts, carried to the factors."""

    cdef MappedRows rows
    cdef Pieces inner
    cdef Py_ssize_t n_values, room  # the parts' Gram, then their right side, then work

    def __init__(self, MappedRows rows not None, Gram gram not None, records, y, scales, traits):
        cdef Arena scratch = Arena()
        cdef Py_ssize_t i, f
        if gram.patterns is not rows.patterns:
            raise ValueError("the rows, the records and the Gram do not belong together")
        own_traits = []
        for i in range(rows.inner.n_factors + 1):
            f = rows.parts[i].factor
            own_traits.append(np.tile(traits[rows.first[f]:rows.first[f] + rows.width[f]], rows.parts[i].n_levels))
        self.inner = records.pieces(rows.inner, rows.inner_gram.copy(), records, y, scales, np.concatenate(own_traits))
        self.arena, self.rows, self.gram, self.n, self.t = Arena(), rows, gram, self.inner.n, self.inner.t
        self.y, self.scales, self.kinds = self.inner.y, self.inner.scales, self.inner.kinds
        self.previous, self.n_values = self.inner.previous, rows.inner_gram.n_values
        self.traits = self.arena.hold_ints(np.concatenate([traits, np.arange(self.t)]), gram.size + self.t)
        self.room = self.n_values + rows.inner.size + self.t + max(2 * rows.most_work, rows.size)
        rows.carry(self.inner.gram.values, gram, scratch.doubles(2 * rows.most_work))

    @property
    def cost(self):
        return self.inner.cost + self.rows.cost

    @property
    def of_rows(self):
        return self.inner

    cdef Builder builder(self, Rows rows, records):
        return self.inner.builder(self.rows.inner, records)

    cdef double combine(self, const double* weights, Gram gram, double* side) noexcept nogil:
        cdef Py_ssize_t size = self.rows.inner.size, i
        cdef double* values = borrow(self.room)
        cdef double* own = values + self.n_values
        if values == NULL:
            return NAN
        cdef double total = self.inner.combine_into(weights, values, own)
        self.rows.carry(values, gram, own + size + self.t)
        memset(side, 0, gram.size * sizeof(double))
        for i in range(self.rows.inner.n_factors + 1):
            self.rows.add_side(i, own, side, own + size + self.t)
        for i in range(self.t):
            side[gram.size + i] = own[size + i]
        free(values)
        return total

    cdef void add_moments(self, double* matrix, bint with_fixed, const double* side, double* moments) noexcept nogil:
        cdef Py_ssize_t size = self.rows.inner.size, i
        cdef double* values = borrow(self.room)
        cdef double* own = values + self.n_values
        if values == NULL:
            fail(moments, 1)
            return
        self.rows.carry_back(matrix, values, own)
        if side == NULL:
            self.inner.add_moments(values, with_fixed, NULL, moments)
        else:
            for i in range(self.rows.inner.n_factors + 1):
                self.rows.set_effects(i, side, own)
            memcpy(own + size, side + self.gram.size, self.t * sizeof(double))
            self.inner.add_moments(values, with_fixed, own, moments)
        free(values)
