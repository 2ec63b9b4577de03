"""Interpolation at Chebyshev points."""

from libc.math cimport M_PI, cos

from hbcore._native.base.simd cimport cloned_void

ctypedef double[N_NODES][N_NODES] Matrix

cdef Matrix TO_SERIES  # row j: the series of the polynomial that is 1 at node j and 0 at the others
cdef Matrix TO_POWERS  # row k: the coefficients of T_k


cdef void build_matrices() noexcept:
    cdef int j, k
    for j in range(N_NODES):
        NODES[j] = -cos(M_PI * (j + 0.5) / N_NODES)
        for k in range(N_NODES):
            TO_SERIES[j][k] = cos(M_PI * (k * (2 * (N_NODES - j) - 1) % (4 * N_NODES)) / (2 * N_NODES)) * 2 / N_NODES
        TO_SERIES[j][0] = 1.0 / N_NODES
    TO_POWERS[0][0] = TO_POWERS[1][1] = 1
    for k in range(2, N_NODES):
        for j in range(k + 1):
            TO_POWERS[k][j] = (2 * TO_POWERS[k - 1][j - 1] if j else 0) - TO_POWERS[k - 2][j]


build_matrices()


cdef cloned_void combine_rows(const double* matrix, const double* weights, double shift, double* out) noexcept nogil:
    cdef double[N_NODES] total
    cdef int j, k
    for k in range(N_NODES):
        total[k] = 0
        for j in range(N_NODES):
            total[k] += (weights[j] - shift) * matrix[j * N_NODES + k]
    for k in range(N_NODES):
        out[k] = total[k]


cdef void chebyshev_series(const double* values, double* series) noexcept nogil:
    cdef double level = values[N_NODES // 2]  # taken out, so that its rounding error stays in the constant term
    combine_rows(&TO_SERIES[0][0], values, level, series)
    series[0] += level


cdef void power_series(const double* series, double* powers) noexcept nogil:
    """Accurate if the series falls faster than 2.5^-k."""
    combine_rows(&TO_POWERS[0][0], series, 0, powers)


cdef void interpolate(const double* values, double* powers) noexcept nogil:
    chebyshev_series(values, powers)
    power_series(powers, powers)
