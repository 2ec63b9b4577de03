"""The generalised hyperbolic log-density."""

from libc.math cimport M_LN2, M_PI

from hbcore._native.base.simd cimport cloned_void

cdef enum:
    BLOCK = 256

cdef double[BLOCK] ZEROS


cdef Hyperbola make_hyperbola(double lam, double delta, double gamma, double beta, double dimension) noexcept nogil:
    cdef Hyperbola h
    h.nu, h.delta, h.gamma, h.beta, h.alpha = lam - 0.5 * dimension, delta, gamma, beta, norm(gamma, beta)
    h.constant = -0.5 * dimension * log(2 * M_PI) - log_scaled_mass(lam, delta, gamma)
    h.table_constant = h.constant + (M_LN2 - 2 * h.nu * log(h.alpha) if h.alpha else log_scaled_mass(h.nu, 1, 0))
    return h


cdef cloned_void fill(
    Hyperbola h, BesselTable* table, const double* along, const double* across, double* out, Py_ssize_t n
) noexcept nogil:
    """Up to BLOCK points. The roots and quotients come first, in a loop without branches that is vectorised."""
    cdef double[BLOCK] z, exponent
    cdef double square
    cdef Py_ssize_t i
    for i in range(n):
        square = h.delta * h.delta + across[i] + along[i] * along[i]
        z[i] = h.alpha * sqrt(square if square > 1e-290 else 0)
        exponent[i] = h.table_constant + gh_exponent(&h, along[i], across[i], z[i])
    for i in range(n):
        if table != NULL and 0 < z[i] < INFINITY:
            out[i] = look_up(table, z[i]) + exponent[i]
        elif fabs(along[i]) == INFINITY:
            out[i] = -INFINITY
        else:
            out[i] = gh_log_density(&h, table, along[i], across[i])


cdef void fill_gh_log_density(
    const Hyperbola* h, BesselTable* table, const double* along, const double* across, double* out, Py_ssize_t n
) noexcept nogil:
    """`table` and `across` may be NULL, and `out` may be an input."""
    cdef const double* zeros = ZEROS
    cdef Py_ssize_t block, i
    for block in range((n + BLOCK - 1) // BLOCK):
        i = block * BLOCK
        fill(h[0], table, along + i, across + i if across != NULL else zeros, out + i, min(n - i, BLOCK))
