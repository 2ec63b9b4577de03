"""The lower triangle of sparse blocks plus a design's cross-products, reordered, with nothing larger formed."""

from cpython.exc cimport PyErr_CheckSignals
from libc.string cimport memset

from hbcore._native.base.arena cimport Arena
from hbcore._native.base.cache cimport prefetch
from hbcore._native.linalg.ordering cimport Lists

import numpy as np
from scipy import sparse

cdef enum:
    SHORT = 24  # entries of a row that are searched and sorted in place
    WORK_BETWEEN_CHECKS = 1 << 20


cdef struct Sparse:
    Lists pattern
    double* values
    Py_ssize_t first_row, first_column
    double scale


cdef struct Entry:
    int column
    double value


cdef struct Row:
    int rank, length
    Entry* entries
    Entry* spare
    int* places  # of each column among the entries, once they are many


cdef Sparse hold_sparse(Arena arena, matrix, first_row=0, first_column=0, scale=1) except *:
    cdef Py_ssize_t n = len(matrix.indptr) - 1
    cdef Lists pattern = Lists(n, arena.hold_offsets(matrix.indptr, n + 1), arena.hold_ints(matrix.indices, matrix.nnz))
    return Sparse(pattern, arena.hold_doubles(matrix.data, matrix.nnz), first_row, first_column, scale)


cdef void sort_entries(Row* row) noexcept nogil:
    """A radix sort, by bytes of the column."""
    cdef int[257] places
    cdef int shift = 0, i = 1
    while i < row.length and row.entries[i - 1].column < row.entries[i].column:
        i += 1
    if i >= row.length:
        return
    while shift < 32 and row.rank >> shift:
        memset(places, 0, sizeof(places))
        for i in range(row.length):
            places[(row.entries[i].column >> shift & 255) + 1] += 1
        for i in range(256):
            places[i + 1] += places[i]
        for i in range(row.length):
            row.spare[places[row.entries[i].column >> shift & 255]] = row.entries[i]
            places[row.entries[i].column >> shift & 255] += 1
        row.entries, row.spare, shift = row.spare, row.entries, shift + 8


cdef inline void add_entry(Row* row, int column, double value) noexcept nogil:
    cdef Py_ssize_t place = row.length, i
    if row.length >= SHORT:
        place = row.places[column]
        if place >= row.length or row.entries[place].column != column:
            place = row.places[column] = row.length
            row.entries[place] = Entry(column, 0)
            row.length += 1
        row.entries[place].value += value
        return
    while place > 0 and row.entries[place - 1].column > column:
        place -= 1
    if place > 0 and row.entries[place - 1].column == column:
        row.entries[place - 1].value += value
        return
    for i in range(row.length, place, -1):
        row.entries[i] = row.entries[i - 1]
    row.entries[place] = Entry(column, value)
    row.length += 1
    if row.length == SHORT:
        for i in range(SHORT):
            row.places[row.entries[i].column] = i


cdef inline void add_row(Row* row, const Sparse* part, Py_ssize_t own, double scale, const int* ranks) noexcept nogil:
    cdef Py_ssize_t e
    for e in range(part.pattern.start[own], part.pattern.start[own + 1]):
        if ranks[part.pattern.items[e]] <= row.rank:
            add_entry(row, ranks[part.pattern.items[e]], scale * part.values[e])


cdef inline void foresee(const Sparse* part, const int* rows) noexcept nogil:
    """Ask for two of the rows to come."""
    prefetch(part.pattern.start + rows[16])
    prefetch(part.pattern.items + part.pattern.start[rows[8]])
    prefetch(part.values + part.pattern.start[rows[8]])


cdef struct Sum:
    Py_ssize_t n, n_parts
    Sparse* parts
    Sparse by_row, by_column  # the design
    double* weights
    int* order
    int* ranks


cdef Py_ssize_t gather_row(const Sum* total, Py_ssize_t i, Row* row) noexcept nogil:
    """Returns a measure of the work done."""
    cdef const Lists* records = &total.by_column.pattern
    cdef Py_ssize_t equation = total.order[i], e, own, n_read = 1
    row.rank, row.length = i, 0
    for e in range(total.n_parts):
        own = equation - total.parts[e].first_row
        if 0 <= own < total.parts[e].pattern.n:
            add_row(row, total.parts + e, own, total.parts[e].scale, total.ranks + total.parts[e].first_column)
    for e in range(records.start[equation], records.start[equation + 1]):
        if e + 16 < records.start[total.n]:
            foresee(&total.by_row, records.items + e)
            prefetch(total.weights + records.items[e + 16])
        own = records.items[e]
        add_row(row, &total.by_row, own, total.weights[own] * total.by_column.values[e], total.ranks)
        n_read += total.by_row.pattern.start[own + 1] - total.by_row.pattern.start[own]
    add_entry(row, i, 0)
    if row.length > SHORT:
        sort_entries(row)
    return n_read + row.length


def lower_triangle(list parts not None, order, design=None, weights=None):
    """Of M + W' diag(weights) W, with row and column order[i] in place i, as `Pcg` takes it. Zeros are kept.

    M is the sum of the `parts`, each (a CSR array, its first row, its first column, a scale). Only those entries
    are read that the order leaves on or below the diagonal. The `design` W is a CSR array too.
    """
    cdef Arena arena = Arena()
    cdef Py_ssize_t n = len(order), n_parts = len(parts), count = 0, work, i, e
    if design is None:
        design, weights = sparse.csr_array((0, n)), np.empty(0)
    cdef Sparse* blocks = <Sparse*>arena.zeros(n_parts * sizeof(Sparse))
    for i, part in enumerate(parts):
        blocks[i] = hold_sparse(arena, part[0], part[1], part[2], part[3])
    cdef Sum total = Sum(n, n_parts, blocks, hold_sparse(arena, design), hold_sparse(arena, design.tocsc()),
                         arena.hold_doubles(weights, design.shape[0]), arena.hold_ints(order, n), arena.ints(n))
    cdef Row row = Row(0, 0, <Entry*>arena.zeros((n + 1) * sizeof(Entry)),
                       <Entry*>arena.zeros((n + 1) * sizeof(Entry)), arena.ints(n))
    cdef int[::1] start = np.zeros(n + 1, np.intc)
    cdef int[::1] columns = np.empty(2 * n + design.nnz + sum([part[0].nnz for part in parts]), np.intc)
    cdef double[::1] values = np.empty(len(columns))
    for i in range(n):
        total.ranks[total.order[i]] = i
    i = 0
    while i < n:
        PyErr_CheckSignals()
        if count + i + 1 > columns.shape[0]:
            columns, values = np.pad(columns, (0, count + n)), np.pad(values, (0, count + n))
        with nogil:
            work = 0
            while i < n and work < WORK_BETWEEN_CHECKS and count + i + 1 <= columns.shape[0]:
                work += gather_row(&total, i, &row)
                for e in range(row.length):
                    columns[count + e], values[count + e] = row.entries[e].column, row.entries[e].value
                count, i = count + row.length, i + 1
                start[i] = count
        if count >= 2**31:
            raise ValueError("the equations have more than 2,147,483,647 entries, which is the limit")
    return sparse.csr_array((np.asarray(values)[:count], np.asarray(columns)[:count], np.asarray(start)), shape=(n, n))


def expand_triangle(lower, prior, const int[::1] factors, const int[::1] widths, bint is_diagonal):
    """From a lower triangle among levels, as `lower_triangle` gives it, to that among their effects.

    Level i belongs to `factors[i]`, whose levels have `widths[factors[i]]` effects. An entry of `lower` is one more
    than the place of a block of values, whose rows are those of the factor with the lower number; or zero for none.
    Returns each new entry's place, or -1, as a CSR array; and at the same entries, `prior` times an identity matrix.
    The pattern of `prior` lies within that of `lower`. If it `is_diagonal`, only the diagonal is returned.
    """
    cdef const int[::1] start = lower.indptr, items = lower.indices
    cdef const int[::1] prior_start = prior.indptr, prior_items = prior.indices
    cdef const double[::1] blocks = lower.data, prior_values = prior.data
    cdef Py_ssize_t n = len(factors), count = 0, level, e, a, b, k, width, other, first, step, next_prior
    cdef const Py_ssize_t[::1] firsts = np.r_[0, np.take(widths, factors).cumsum(dtype=np.intp)]
    for level in range(n):
        k = widths[factors[level]]
        count += k * (k + 1) // 2
        for e in range(start[level], start[level + 1] - 1):
            count += k * widths[factors[items[e]]]
    if count >= 2**31:
        raise ValueError("the equations have more than 2,147,483,647 entries, which is the limit")
    cdef int[::1] ends = np.zeros(firsts[n] + 1, np.intc), columns = np.empty(count, np.intc)
    cdef int[::1] sources = np.empty(count, np.intc)
    cdef double[::1] values = np.zeros(firsts[n] if is_diagonal else count)
    count = 0
    with nogil:
        for level in range(n):
            k = widths[factors[level]]
            for a in range(k):
                next_prior = prior_start[level]
                for e in range(start[level], start[level + 1]):
                    other, first = items[e], <Py_ssize_t>blocks[e] - 1
                    width, step = widths[factors[other]], 1
                    if first < 0:
                        step = 0
                    elif factors[other] < factors[level]:
                        first, step = first + a, k
                    else:
                        first += a * width
                    if prior_items[next_prior] == other:
                        values[(firsts[level] if is_diagonal else count) + a] = prior_values[next_prior]
                        next_prior += 1
                    for b in range(a + 1 if other == level else width):
                        columns[count], sources[count] = firsts[other] + b, first + b * step
                        count += 1
                ends[firsts[level] + a + 1] = count
    parts = np.asarray(sources), np.asarray(columns), np.asarray(ends)
    return sparse.csr_array(parts, shape=(firsts[n], firsts[n])), np.asarray(values)
