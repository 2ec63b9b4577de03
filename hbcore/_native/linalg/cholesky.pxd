from libc.math cimport log

from hbcore._native.base.arena cimport Arena
from hbcore._native.linalg.pattern cimport Pattern


cdef struct LogSum:
    # A sum of logarithms that takes one log for many terms.
    double total, product


cdef class Cholesky:
    cdef Arena arena
    cdef Pattern pattern
    cdef double* values
    cdef double* panel
    cdef double* update
    cdef double log_determinant
    cdef volatile bint* cancelled

    cdef void clear(self) noexcept nogil
    cdef void subtract_outer(self, const int* stencil, const double* panel, Py_ssize_t r, Py_ssize_t w) noexcept nogil
    cdef void subtract_rows(self, const int* stencil, const double* panel, Py_ssize_t r, Py_ssize_t w, Py_ssize_t low,
                            Py_ssize_t high) noexcept nogil
    cdef void subtract_square(self, const int* stencil, const double* square, Py_ssize_t r) noexcept nogil
    cdef void multiply(self, const int* stencil, const double* panel, Py_ssize_t r, Py_ssize_t w,
                       double* out) noexcept nogil
    cdef bint factor(self) noexcept nogil
    cdef void factor_semidefinite(self, const double* negligible, int* is_zero) noexcept nogil
    cdef void forward(self, double* x) noexcept nogil
    cdef void backward(self, double* x) noexcept nogil
    cdef void invert(self, bint with_border) noexcept nogil


cdef inline void add_log(LogSum* logs, double x) noexcept nogil:
    logs.product *= x
    if not 1e-100 < logs.product < 1e100:
        logs.total += log(logs.product)
        logs.product = 1


cdef inline double sum_of(LogSum logs) noexcept nogil:
    return logs.total + log(logs.product)
