"""The lower triangle of sparse blocks plus a design's cross-products, reordered, with nothing larger formed."""

from cpython.exc cimport PyErr_CheckSignals
from libc.stdlib cimport qsort

from hbcore._native.arena cimport Arena
from hbcore._native.ordering cimport Lists

import numpy as np
from scipy import sparse

cdef enum:
    SHORT = 24  # entries of a row that are searched and sorted in place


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
    int* places  # of each column among the entries, once they are many


cdef Sparse hold_sparse(Arena arena, matrix, first_row=0, first_column=0, scale=1) except *:
    cdef Py_ssize_t n = len(matrix.indptr) - 1
    cdef Lists pattern = Lists(n, arena.hold_offsets(matrix.indptr, n + 1), arena.hold_ints(matrix.indices, matrix.nnz))
    return Sparse(pattern, arena.hold_doubles(matrix.data, matrix.nnz), first_row, first_column, scale)


cdef int compare_entries(const void* a, const void* b) noexcept nogil:
    return (<Entry*>a).column - (<Entry*>b).column


cdef inline void add_entry(Row* row, int column, double value) noexcept:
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
    for i in range(SHORT if row.length == SHORT else 0):
        row.places[row.entries[i].column] = i


cdef inline void add_row(Row* row, const Sparse* part, Py_ssize_t own, double scale, const int* ranks) noexcept:
    cdef Py_ssize_t e
    for e in range(part.pattern.start[own], part.pattern.start[own + 1]):
        if ranks[part.pattern.items[e]] <= row.rank:
            add_entry(row, ranks[part.pattern.items[e]], scale * part.values[e])


def lower_triangle(list parts not None, order, design=None, weights=None):
    """Of M + W' diag(weights) W, with row and column order[i] in place i, as `Conjugate` takes it. Zeros are kept.

    M is the sum of the `parts`, each (a CSR array, its first row, its first column, a scale). Only those entries
    are read that the order leaves on or below the diagonal. The `design` W is a CSR array too.
    """
    cdef Arena arena = Arena()
    cdef Py_ssize_t n = len(order), n_parts = len(parts), count = 0, i, e, own
    if design is None:
        design, weights = sparse.csr_array((0, n)), np.empty(0)
    cdef Sparse* blocks = <Sparse*>arena.zeros(n_parts * sizeof(Sparse))
    for i, part in enumerate(parts):
        blocks[i] = hold_sparse(arena, part[0], part[1], part[2], part[3])
    cdef Sparse by_row = hold_sparse(arena, design), by_column = hold_sparse(arena, design.tocsc())
    cdef double* w = arena.hold_doubles(weights, design.shape[0])
    cdef int* sequence = arena.hold_ints(order, n)
    cdef int* ranks = arena.ints(n)
    cdef Row row = Row(0, 0, <Entry*>arena.zeros((n + 1) * sizeof(Entry)), arena.ints(n))
    cdef int[::1] start = np.zeros(n + 1, np.intc)
    cdef int[::1] columns = np.empty(n + design.nnz + sum([part[0].nnz for part in parts]), np.intc)
    cdef double[::1] values = np.empty(len(columns))
    for i in range(n):
        ranks[sequence[i]] = i
    for i in range(n):
        if i & 255 == 0:
            PyErr_CheckSignals()
        row.rank, row.length = i, 0
        for e in range(n_parts):
            own = sequence[i] - blocks[e].first_row
            if 0 <= own < blocks[e].pattern.n:
                add_row(&row, blocks + e, own, blocks[e].scale, ranks + blocks[e].first_column)
        for e in range(by_column.pattern.start[sequence[i]], by_column.pattern.start[sequence[i] + 1]):
            own = by_column.pattern.items[e]
            add_row(&row, &by_row, own, w[own] * by_column.values[e], ranks)
        add_entry(&row, i, 0)
        if row.length > SHORT:
            qsort(row.entries, row.length, sizeof(Entry), compare_entries)
        if count + row.length >= 2**31:
            raise ValueError("the equations have more than 2,147,483,647 entries, which is the limit")
        if count + row.length > columns.shape[0]:
            columns, values = np.pad(columns, (0, count + n)), np.pad(values, (0, count + n))
        for e in range(row.length):
            columns[count + e], values[count + e] = row.entries[e].column, row.entries[e].value
        count += row.length
        start[i + 1] = count
    return sparse.csr_array((np.asarray(values)[:count], np.asarray(columns)[:count], np.asarray(start)), shape=(n, n))
