"""The generalised hyperbolic log-density."""

from libc.math cimport M_LN2, M_PI, fabs

from hbcore._native.simd cimport cloned_void


cdef Hyperbola make_hyperbola(double lam, double delta, double gamma, double beta, double dimension) noexcept nogil:
    cdef Hyperbola h
    h.nu, h.delta, h.gamma, h.beta, h.alpha = lam - 0.5 * dimension, delta, gamma, beta, norm(gamma, beta)
    h.constant = -0.5 * dimension * log(2 * M_PI) - log_scaled_mass(lam, delta, gamma)
    h.table_constant = h.constant + (M_LN2 - 2 * h.nu * log(h.alpha) if h.alpha else log_scaled_mass(h.nu, 1, 0))
    return h


cdef cloned_void fill(
    Hyperbola h, BesselTable* table, const double* along, const double* across, double* out, Py_ssize_t n
) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n):
        if fabs(along[i]) == INFINITY:
            out[i] = -INFINITY
        else:
            out[i] = gh_log_density(&h, table, along[i], 0 if across == NULL else across[i])


cdef void fill_gh_log_density(
    const Hyperbola* h, BesselTable* table, const double* along, const double* across, double* out, Py_ssize_t n
) noexcept nogil:
    """`table` and `across` may be NULL, and `out` may be an input."""
    fill(h[0], table, along, across, out, n)
