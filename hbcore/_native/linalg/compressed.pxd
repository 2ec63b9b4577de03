# The nonzero entries of a dense matrix, by rows in a chosen order.

from hbcore._native.base.arena cimport Arena


cdef struct Sparse:
    Py_ssize_t* start
    int* columns
    double* values


cdef inline Sparse compress(Arena arena, const double[:, :] matrix, const Py_ssize_t[::1] order) except *:
    cdef Py_ssize_t n = len(order), i, j, row, e = 0
    cdef Sparse rows
    for i in range(n):
        for j in range(matrix.shape[1]):
            e += matrix[i, j] != 0
    rows, e = Sparse(arena.offsets(n + 1), arena.ints(e), arena.doubles(e)), 0
    for i in range(n):
        row = order[i]
        for j in range(matrix.shape[1]):
            if matrix[row, j]:
                rows.columns[e], rows.values[e], e = j, matrix[row, j], e + 1
        rows.start[i + 1] = e
    return rows
