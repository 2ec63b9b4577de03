"""Products with a padded matrix that is mostly zeros, such as the transition of a trend with seasons."""

from hbcore._native.base.simd cimport cloned_void
from hbcore._native.linalg.padded cimport (LANES, add_scaled, lanes, padded_length, reflect, set_scaled, transpose,
                                           zero_lanes)


cdef void index_rows(SparseRows* a) noexcept nogil:
    cdef Py_ssize_t i, j
    cdef int count = 0
    if a.indexed:
        return
    for i in range(a.ld):
        for j in range(a.m):
            if a.dense[i * a.ld + j] != 0:
                a.columns[count] = j
                count += 1
        a.starts[i + 1] = count
    a.indexed = True


cdef inline void product(const SparseRows* a, const double* b, Py_ssize_t ld, bint lower, double* out) noexcept nogil:
    cdef Py_ssize_t i, place, width, column
    cdef const double* weights = a.dense
    cdef const int* starts = a.starts
    cdef const int* columns = a.columns
    for i in range(ld):
        width = padded_length(i + 1) if lower else ld
        if starts[i] == starts[i + 1]:
            for place in range(width // LANES):
                (<lanes*>out)[place] = zero_lanes
        else:
            column = columns[starts[i]]
            set_scaled(weights[column], b + column * ld, out, width)
            for place in range(starts[i] + 1, starts[i + 1]):
                add_scaled(weights[columns[place]], b + columns[place] * ld, out, width)
        weights, out = weights + ld, out + ld


cdef cloned_void cloned_product(const SparseRows* a, const double* b, double* out) noexcept nogil:
    product(a, b, a.ld, False, out)


cdef void sparse_multiply(SparseRows* a, const double* b, double* out) noexcept nogil:
    """out = A B. Each is ld x ld."""
    index_rows(a)
    cloned_product(a, b, out)


cdef inline void sandwich(const SparseRows* a, const double* s, Py_ssize_t ld, double* work,
                          double* out) noexcept nogil:
    product(a, s, ld, False, work)
    transpose(work, ld, work + ld * ld)
    product(a, work + ld * ld, ld, ld > 16, out)
    reflect(out, ld)


cdef cloned_void sized_sandwich(const SparseRows* a, const double* s, double* work, double* out) noexcept nogil:
    """With a constant size the loops unroll."""
    if a.ld == 12:
        sandwich(a, s, 12, work, out)
    elif a.ld == 16:
        sandwich(a, s, 16, work, out)
    else:
        sandwich(a, s, a.ld, work, out)


cdef void sparse_sandwich(SparseRows* a, const double* s, double* work, double* out) noexcept nogil:
    """out = A S A', exactly symmetric; out may be s. Each is ld x ld, and `work` twice that."""
    index_rows(a)
    sized_sandwich(a, s, work, out)
