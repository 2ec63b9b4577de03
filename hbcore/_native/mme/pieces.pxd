cimport cython

from hbcore._native.base.arena cimport Arena
from hbcore._native.mme.gram cimport Gram
from hbcore._native.mme.rows cimport Rows

cdef enum:
    CHUNK = 256  # records that are multiplied at a time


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
    cdef Rows unlisted    # the rows, if the tables leave out their dense X'X, which would take p^2 entries a kind
    cdef bint serial

    cdef Builder builder(self, Rows rows, records)
    cdef void find_residuals(self, Rows rows, const double* u, double* work, double* out) noexcept nogil
    cdef double combine(self, const double* weights, Gram gram, double* side) noexcept nogil
    cdef double combine_into(self, const double* weights, double* values, double* side) noexcept nogil
    cdef void multiply_out(self, double scale, const double* x, const double* y, double* matrix) noexcept nogil
    cdef void add_moments(self, double* matrix, bint with_fixed, const double* side, double* moments) noexcept nogil


@cython.final
cdef class Builder:
    cdef Arena arena
    cdef Pieces pieces
    cdef Rows rows
    cdef Gram gram
    cdef bint serial, has_gil
    cdef Py_ssize_t n_kinds, n_parts  # the latter counts the factors, X, and y unless it is left out
    cdef double* counts   # by kind
    cdef int* records     # sorted by kind, as are the next two
    cdef int* previous
    cdef double* roots    # of the records' precisions
    cdef double* in_hand  # those of the kind being summed
    cdef double* sums
    cdef char* seen
    cdef Py_ssize_t* touched
    cdef Py_ssize_t[CHUNK] places
    cdef double* panels

    cdef int build(self, const double* precisions, const double* blur) except -1 nogil
    cdef int add_blur(self, const int* records, Py_ssize_t count, const double* blur, Py_ssize_t weight) except -1 nogil
    cdef int check_signals(self) except -1 nogil
    cdef Py_ssize_t width(self, Py_ssize_t f) noexcept nogil
    cdef void locate(self, Py_ssize_t f, Py_ssize_t g, const int* left, const int* right,
                     Py_ssize_t count) noexcept nogil
    cdef int add_block(self, Py_ssize_t f, Py_ssize_t g, const int* left, const int* right, Py_ssize_t count,
                       Py_ssize_t weight) except -1 nogil
    cdef int add_fixed(self, const int* left, const int* right, Py_ssize_t count, Py_ssize_t weight) except -1 nogil
    cdef int list_values(self, Py_ssize_t f, Py_ssize_t g, Py_ssize_t place, Py_ssize_t weight) except -1 nogil
    cdef int add_side(self, const int* left, const int* right, Py_ssize_t count, Py_ssize_t weight) except -1 nogil


cdef inline void add_weighted(const Table* table, const double* weights, double* out) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(table.count):
        out[table.entries[i].place] += weights[table.entries[i].weight] * table.entries[i].value
