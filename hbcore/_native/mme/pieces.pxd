from hbcore._native.base.arena cimport Arena
from hbcore._native.mme.gram cimport Gram


cdef struct Entry:
    int place, weight
    double value


cdef struct Table:
    Entry* entries
    Py_ssize_t count, room


cdef class Pieces:
    cdef Arena arena
    cdef Gram gram        # for its pattern
    cdef Py_ssize_t n, t
    cdef Table matrix     # places among the Gram's values
    cdef Table side       # places in the right side, and then t more, whose sum is y' inv(R) y
    cdef double* y        # n x t, zero where missing
    cdef double* scales   # by record: the root of its weight
    cdef int* kinds       # by record
    cdef int* previous    # by record, or -1
    cdef int* traits      # by equation, and then by column of y

    cdef double combine(self, const double* weights, Gram gram, double* side) noexcept nogil
    cdef void multiply_out(self, double scale, const double* x, const double* y, double* matrix) noexcept nogil
    cdef void add_moments(self, double* matrix, bint with_fixed, const double* side, double* moments) noexcept nogil


cdef inline void add_weighted(const Table* table, const double* weights, double* out) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(table.count):
        out[table.entries[i].place] += weights[table.entries[i].weight] * table.entries[i].value
