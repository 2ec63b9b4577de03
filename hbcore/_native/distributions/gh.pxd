# The GH log-density in d dimensions, after whitening. The point x - mu enters through `along`, its component in the
# direction of beta, and `across`, the squared length of the rest. With nu = lam - d/2,
#
#     f = constant * (distance / alpha)^nu K_nu(alpha distance) e^(beta along),  distance^2 = chi + along^2 + across.

from libc.math cimport INFINITY, fabs, log, sqrt

from hbcore._native.distributions.bell cimport norm
from hbcore._native.distributions.bessel cimport BesselTable, look_up
from hbcore._native.distributions.gig_moments cimport log_scaled_mass


cdef struct Hyperbola:
    double nu, delta, gamma, beta, alpha
    double constant        # goes with log_scaled_mass
    double table_constant  # goes with a BesselTable of order and power nu, or if alpha = 0 with log(distance)


cdef Hyperbola make_hyperbola(double lam, double delta, double gamma, double beta, double dimension) noexcept nogil
cdef void fill_gh_log_density(
    const Hyperbola* h, BesselTable* table, const double* along, const double* across, double* out, Py_ssize_t n
) noexcept nogil


cdef inline double gh_exponent(const Hyperbola* h, double along, double across, double z) noexcept nogil:
    # dot - z for the vectors (delta, along) and (gamma, beta). Lagrange's identity avoids cancelling.
    cdef double dot = h.delta * h.gamma + h.beta * along, cross = h.delta * h.beta - h.gamma * along
    cdef bint close = (dot > 0.5 * z) & (z > 2e-300)
    cdef double inverse = 1 / (z + fabs(dot))
    cdef double shortfall = cross * (cross * inverse) + across * h.alpha * (h.alpha * inverse)
    return -shortfall if close else dot - z


cdef inline double gh_log_density(const Hyperbola* h, BesselTable* table, double along, double across) noexcept nogil:
    """`table` may be NULL."""
    cdef double distance = norm(h.delta, along) if across == 0 else norm(sqrt(h.delta * h.delta + across), along)
    if h.alpha == 0:
        return h.table_constant + 2 * h.nu * log(distance)
    cdef double z = h.alpha * distance
    if z == INFINITY:
        return -INFINITY
    cdef double exponent = gh_exponent(h, along, across, z)
    if table != NULL and z > 0:
        return h.table_constant + look_up(table, z) + exponent
    return h.constant + log_scaled_mass(h.nu, distance, h.alpha) + exponent
