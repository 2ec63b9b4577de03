"""Products of padded matrices. At ten rows, two calls to the BLAS cost several times the arithmetic."""

from libc.string cimport memset

from hbcore._native.base.simd cimport cloned_void
from hbcore._native.linalg.padded cimport padded_length, reflect, transpose
from hbcore._native.linalg.tiles cimport Factors, square_product


cdef inline void dense_sandwich(const double* a, const double* a_transposed, const double* s, Py_ssize_t m,
                                Py_ssize_t ld, double* work, double* out) noexcept nogil:
    square_product(Factors(s, ld, 1, a_transposed, ld, m), m, False, False, work, ld)
    square_product(Factors(a, ld, 1, work, ld, m), m, True, False, out, ld)
    reflect(out, ld)


cdef cloned_void sized_sandwich(const double* a, const double* a_transposed, const double* s, Py_ssize_t m,
                                double* work, double* out) noexcept nogil:
    cdef Py_ssize_t ld = padded_length(m)
    # With a constant size every loop unrolls, which repays a row or two of zeros.
    if m == 2:
        dense_sandwich(a, a_transposed, s, 2, 4, work, out)
    elif m <= 4:
        dense_sandwich(a, a_transposed, s, 4, 4, work, out)
    elif m <= 6:
        dense_sandwich(a, a_transposed, s, 6, 8, work, out)
    elif m <= 8:
        dense_sandwich(a, a_transposed, s, 8, 8, work, out)
    elif m <= 10:
        dense_sandwich(a, a_transposed, s, 10, 12, work, out)
    elif m <= 12:
        dense_sandwich(a, a_transposed, s, 12, 12, work, out)
    else:
        dense_sandwich(a, a_transposed, s, m, ld, work, out)


cdef void sandwich(const double* a, const double* a_transposed, const double* s, Py_ssize_t m, double* work,
                   double* out) noexcept nogil:
    """out = A S A', exactly symmetric; out may be s. Each is ld x ld, and `work` twice that."""
    sized_sandwich(a, a_transposed, s, m, work, out)


cdef cloned_void cloned_product(const double* a, const double* b, Py_ssize_t ld, bint lower, bint add,
                                double* out) noexcept nogil:
    if not add:
        memset(out, 0, ld * ld * sizeof(double))
    square_product(Factors(a, ld, 1, b, ld, ld), ld, lower, True, out, ld)


cdef void multiply(const double* a, const double* b, Py_ssize_t ld, bint add, double* out) noexcept nogil:
    """Set out to A B, or add that to it. Each is ld x ld."""
    cloned_product(a, b, ld, False, add, out)


cdef void add_gram(const double* a, Py_ssize_t m, double* work, double* s) noexcept nogil:
    """s += A A', exactly symmetric. Each is ld x ld."""
    cdef Py_ssize_t ld = padded_length(m)
    transpose(a, ld, work)
    cloned_product(a, work, ld, True, True, s)
    reflect(s, ld)
