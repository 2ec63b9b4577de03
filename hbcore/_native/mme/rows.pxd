from hbcore._native.base.arena cimport Arena
from hbcore._native.mme.gram cimport Gram


cdef class Rows:
    cdef Arena arena
    cdef readonly Py_ssize_t n, n_factors, size
    cdef readonly list shapes
    cdef public dict patterns
    cdef Py_ssize_t* width
    cdef Py_ssize_t* first
    cdef int** entries
    cdef double** columns
    cdef double* ones  # shared by the factors whose one column is an intercept

    cdef int* entry_of_row(self, Py_ssize_t f, Py_ssize_t g) noexcept nogil
    cdef int find_pairs(self, Py_ssize_t f, Py_ssize_t first_flat) except -1
    cdef void accumulate(self, const double* weights, Gram gram, double* scratch) noexcept nogil
    cdef void accumulate_into(self, const double* weights, Gram gram, double* values, double* scratch) noexcept nogil
    cdef void project(self, Py_ssize_t f, const double* weights, const double* y, double* out) noexcept nogil
    cdef void predict(self, Py_ssize_t f, double scale, const double* u, double* out) noexcept nogil
    cdef void leverage(self, Gram gram, const double* matrix, bint with_fixed, double* out) noexcept nogil
