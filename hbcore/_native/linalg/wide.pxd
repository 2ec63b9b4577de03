# Matrices are stored as in dense.pxd, where the first five have namesakes.

from libc.math cimport sqrt


cdef bint cholesky(double* a, Py_ssize_t n, volatile bint* cancelled) noexcept nogil
cdef void invert_from_cholesky(double* lower, Py_ssize_t n, volatile bint* cancelled) noexcept nogil
cdef void solve_lower(const double* lower, Py_ssize_t n, double* rows, Py_ssize_t n_rows) noexcept nogil
cdef void solve_upper(const double* lower, Py_ssize_t n, double* rows, Py_ssize_t n_rows) noexcept nogil
cdef void add_inner_product(const double* a, const double* b, Py_ssize_t r, Py_ssize_t w, double* out) noexcept nogil
cdef void outer_product(const double* panel, Py_ssize_t r, Py_ssize_t w, double* out) noexcept nogil
cdef void symmetric_product(const double* a, const double* panel, Py_ssize_t r, Py_ssize_t w,
                            double* out) noexcept nogil


cdef inline Py_ssize_t triangle_boundary(Py_ssize_t n, Py_ssize_t part, Py_ssize_t n_parts) noexcept nogil:
    """The first row of this part of a lower triangle, so that the parts have equal areas."""
    return <Py_ssize_t>(n * sqrt(<double>part / n_parts))
