# Products of small matrices, a block at a time in registers. Rows of B and of the result are padded as in padded.pxd.

from hbcore._native.linalg.padded cimport LANES, lanes


cdef struct Factors:
    # A B, where A[i, k] is a[i * down + k * across], and B has `depth` rows that are `ld` apart.
    const double* a
    Py_ssize_t down, across
    const double* b
    Py_ssize_t ld, depth


cdef inline void tile(Factors f, bint add, double* out, Py_ssize_t out_ld, int height, int width) noexcept nogil:
    """Set or add to a block of the product: `add`, `height` and `width` are constants wherever this is inlined."""
    cdef lanes[4][3] sums
    cdef Py_ssize_t k
    cdef int i, j
    for i in range(height):
        for j in range(width):
            sums[i][j] = f.a[i * f.down] * (<const lanes*>f.b)[j]
    for k in range(1, f.depth):
        for i in range(height):
            for j in range(width):
                sums[i][j] = sums[i][j] + f.a[i * f.down + k * f.across] * (<const lanes*>(f.b + k * f.ld))[j]
    for i in range(height):
        for j in range(width):
            if add:
                sums[i][j] = sums[i][j] + (<lanes*>(out + i * out_ld))[j]
            (<lanes*>(out + i * out_ld))[j] = sums[i][j]


cdef inline void strip(Factors f, Py_ssize_t first, int height, Py_ssize_t columns, bint add, double* out,
                       Py_ssize_t out_ld) noexcept nogil:
    """The same for the leading columns of up to four rows, from row `first`."""
    f.a += first * f.down
    out += first * out_ld
    while columns >= 3 * LANES:
        tile(f, add, out, out_ld, height, 3)
        f.b, out, columns = f.b + 3 * LANES, out + 3 * LANES, columns - 3 * LANES
    if columns == 2 * LANES:
        tile(f, add, out, out_ld, height, 2)
    elif columns == LANES:
        tile(f, add, out, out_ld, height, 1)


cdef inline void square_product(Factors f, Py_ssize_t m, bint lower, bint add, double* out,
                                Py_ssize_t ld) noexcept nogil:
    """The same for m padded rows, or just their lower triangle. A row of padding may be computed too."""
    cdef Py_ssize_t block, i
    for block in range(ld // 4):
        i = 4 * block
        if m - i > 2:
            strip(f, i, 4, i + 4 if lower else ld, add, out, ld)
        else:
            strip(f, i, 2, ld, add, out, ld)
