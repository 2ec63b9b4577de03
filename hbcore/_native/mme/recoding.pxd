from hbcore._native.base.arena cimport Arena
from hbcore._native.linalg.sparse_system cimport SparseSystem


cdef struct Csr:
    Py_ssize_t n_rows
    Py_ssize_t* start
    int* columns
    double* values


cdef class Recoding:
    cdef Arena arena
    cdef Csr products, to_user
    cdef SparseSystem system
    cdef double* origin
    cdef readonly Py_ssize_t n_effects, size
    cdef readonly Py_ssize_t n_chosen  # the coefficients that are recorded at every draw
    cdef int* chosen

    cdef void apply(self, const double* effects, double* work, double* beta) noexcept nogil
