"""A S A' for padded matrices. At ten rows, two calls to the BLAS cost several times the arithmetic."""

from libc.string cimport memset

from hbcore._native.simd cimport cloned_void


cdef inline void tile(const double* a, const double* b, Py_ssize_t m, Py_ssize_t ld, double* out, int height,
                      int width) noexcept nogil:
    """A block of A B, summed in registers: `height` and `width` are constants wherever this is inlined."""
    cdef lanes[4][3] sums
    cdef Py_ssize_t k
    cdef int i, j
    for i in range(height):
        for j in range(width):
            sums[i][j] = a[i * ld] * (<const lanes*>b)[j]
    for k in range(1, m):
        for i in range(height):
            for j in range(width):
                sums[i][j] = sums[i][j] + a[i * ld + k] * (<const lanes*>(b + k * ld))[j]
    for i in range(height):
        for j in range(width):
            (<lanes*>(out + i * ld))[j] = sums[i][j]


cdef inline void strip(const double* a, const double* b, Py_ssize_t m, Py_ssize_t ld, double* out, int height,
                       Py_ssize_t columns) noexcept nogil:
    cdef Py_ssize_t j = 0
    while columns - j >= 3 * LANES:
        tile(a, b + j, m, ld, out + j, height, 3)
        j += 3 * LANES
    if columns - j == 2 * LANES:
        tile(a, b + j, m, ld, out + j, height, 2)
    elif columns - j == LANES:
        tile(a, b + j, m, ld, out + j, height, 1)


cdef inline void product(const double* a, const double* b, Py_ssize_t m, Py_ssize_t ld, bint lower,
                         double* out) noexcept nogil:
    cdef Py_ssize_t block, i
    for block in range(ld // 4):
        i = 4 * block
        if m - i > 2:
            strip(a + i * ld, b, m, ld, out + i * ld, 4, i + 4 if lower else ld)
        else:
            strip(a + i * ld, b, m, ld, out + i * ld, 2, ld)


cdef inline void dense_sandwich(const double* a, const double* a_transposed, const double* s, Py_ssize_t m,
                                Py_ssize_t ld, double* work, double* out) noexcept nogil:
    product(s, a_transposed, m, ld, False, work)
    product(a, work, m, ld, True, out)
    reflect(out, ld)


cdef inline void sparse_product(const double* a, const double* b, Py_ssize_t m, Py_ssize_t ld,
                                double* out) noexcept nogil:
    cdef Py_ssize_t i, k
    memset(out, 0, m * ld * sizeof(double))
    for i in range(m):
        for k in range(m):
            if a[i * ld + k] != 0:
                add_scaled(a[i * ld + k], b + k * ld, out + i * ld, ld)


cdef cloned_void sized_sandwich(const double* a, const double* a_transposed, bint sparse, const double* s,
                                Py_ssize_t m, double* work, double* out) noexcept nogil:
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
    elif not sparse:
        dense_sandwich(a, a_transposed, s, m, ld, work, out)
    else:
        sparse_product(a, s, m, ld, work)
        transpose(work, ld, work + ld * ld)
        sparse_product(a, work + ld * ld, m, ld, out)
        reflect(out, ld)


cdef void sandwich(const double* a, const double* a_transposed, bint sparse, const double* s, Py_ssize_t m,
                   double* work, double* out) noexcept nogil:
    """out = A S A', exactly symmetric; out may be s. Each is ld x ld, and `work` twice that."""
    sized_sandwich(a, a_transposed, sparse, s, m, work, out)
