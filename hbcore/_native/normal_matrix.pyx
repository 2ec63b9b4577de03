"""The lower triangle of sparse blocks plus a design's cross-products, reordered, with nothing larger formed."""

from cpython.exc cimport PyErr_CheckSignals

from hbcore._native.arena cimport Arena, data_of
from hbcore._native.ordering cimport Lists

import numpy as np
from scipy import sparse


cdef struct Sparse:
    Lists pattern
    double* values
    Py_ssize_t first_row, first_column
    double scale


cdef struct Cursor:
    Py_ssize_t end  # of a row so far
    int latest      # one more than its last column
    int rank


cdef Sparse hold_sparse(Arena arena, matrix, first_row=0, first_column=0, scale=1) except *:
    cdef Py_ssize_t n = len(matrix.indptr) - 1
    cdef Lists pattern = Lists(n, arena.hold_offsets(matrix.indptr, n + 1), arena.hold_ints(matrix.indices, matrix.nnz))
    return Sparse(pattern, arena.hold_doubles(matrix.data, matrix.nnz), first_row, first_column, scale)


cdef inline void add_entry(Cursor* row, int column, double value, int* columns, double* values) noexcept:
    """Columns arrive in order, so a repeat is the row's last entry. If `values` is NULL, only count."""
    if row.rank < column:
        return
    row.end += row.latest != column + 1
    row.latest = column + 1
    if values != NULL:
        columns[row.end - 1] = column
        values[row.end - 1] += value


cdef int add_columns(const Sparse* parts, Py_ssize_t n_parts, Sparse by_row, Sparse by_column, const double* weights,
                     const int* order, Cursor* rows, int* columns, double* values) except -1:
    cdef Py_ssize_t j, c, e, h, record, own
    cdef const Sparse* part
    for j in range(by_column.pattern.n):
        if j & 1023 == 0:
            PyErr_CheckSignals()
        c = order[j]
        add_entry(rows + c, j, 0, columns, values)
        for h in range(n_parts):
            part, own = parts + h, c - parts[h].first_row
            if 0 <= own < part.pattern.n:
                for e in range(part.pattern.start[own], part.pattern.start[own + 1]):
                    add_entry(rows + part.first_column + part.pattern.items[e], j, part.scale * part.values[e], columns,
                              values)
        for h in range(by_column.pattern.start[c], by_column.pattern.start[c + 1]):
            record = by_column.pattern.items[h]
            for e in range(by_row.pattern.start[record], by_row.pattern.start[record + 1]):
                add_entry(rows + by_row.pattern.items[e], j, weights[record] * by_column.values[h] * by_row.values[e],
                          columns, values)
    return 0


def lower_triangle(list parts not None, order, design=None, weights=None):
    """Of M + W' diag(weights) W, with row and column order[i] in place i, as `Conjugate` takes it. Zeros are kept.

    M is the sum of the `parts`, each (a CSR array, its first row, its first column, a scale). Only those entries
    are read that the order leaves on or above the diagonal. The `design` W is a CSR array too.
    """
    cdef Arena arena = Arena()
    cdef Py_ssize_t n = len(order), i, count
    if design is None:
        design, weights = sparse.csr_array((0, n)), np.empty(0)
    cdef Sparse* blocks = <Sparse*>arena.zeros(len(parts) * sizeof(Sparse))
    for i, part in enumerate(parts):
        blocks[i] = hold_sparse(arena, part[0], part[1], part[2], part[3])
    cdef Sparse by_row = hold_sparse(arena, design), by_column = hold_sparse(arena, design.tocsc())
    cdef double* w = arena.hold_doubles(weights, design.shape[0])
    cdef int* sequence = arena.hold_ints(order, n)
    cdef Cursor* rows = <Cursor*>arena.zeros(n * sizeof(Cursor))
    for i in range(n):
        rows[sequence[i]].rank = i
    add_columns(blocks, len(parts), by_row, by_column, w, sequence, rows, NULL, NULL)
    indptr = np.zeros(n + 1, np.intp)
    cdef Py_ssize_t* start = arena.hold_offsets(indptr, n + 1)
    for i in range(n):
        start[i + 1] = start[i] + rows[sequence[i]].end
        rows[sequence[i]] = Cursor(start[i], 0, i)
    count = start[n]
    if count >= 2**31:
        raise ValueError(f"the equations have {count:,} entries, and the limit is 2,147,483,647")
    indices, values = np.empty(count, np.intc), np.zeros(count)
    add_columns(blocks, len(parts), by_row, by_column, w, sequence, rows, arena.hold_ints(indices, count),
                data_of(values))
    return sparse.csr_array((values, indices, indptr.astype(np.intc)), shape=(n, n))
