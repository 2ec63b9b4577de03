"""The logarithm of the Bessel function K, from K_nu(x) = 1/2 of the integral of exp(nu t - x cosh t) over the line."""

from libc.math cimport INFINITY, NAN, fabs, isnan, log
from libc.string cimport memset

from hbcore._native.base.chebyshev cimport interpolate, piece_node
from hbcore._native.distributions.bell cimport Bell, area, make_bell, peak


cdef double log_kve(double nu, double x) noexcept nogil:
    """log(e^x K_nu(x)); NaN if x is negative."""
    if isnan(nu) or not x >= 0:
        return NAN
    if x == INFINITY:
        return -INFINITY
    nu = fabs(nu)
    cdef Bell bell = make_bell(nu, x)
    if x == 0 or bell.a == INFINITY:
        return INFINITY
    # The exponent at its peak, plus x, is nu t - (hypot(nu, x) - x).
    cdef double shortfall = nu / (bell.a + bell.b + x) if nu > 0 else 0
    return nu * (peak(&bell) - shortfall) + log(0.5 * area(&bell))


cdef double log_kv(double nu, double x) noexcept nogil:
    """log K_nu(x); NaN if x is negative."""
    return log_kve(nu, x) - x


cdef void reset_table(BesselTable* table, double nu, double power) noexcept nogil:
    table.nu, table.power = nu, power
    memset(table.ready, 0, sizeof(table.ready))


cdef inline double tabulated(const BesselTable* table, double x) noexcept nogil:
    return log_kve(table.nu, x) + (table.power * log(x) if table.power else 0)


cdef double extend_table(BesselTable* table, double x) noexcept nogil:
    cdef uint64_t slot = piece_of(x) - <int64_t>FIRST_PIECE
    cdef int j
    if slot >= N_PIECES or not fabs(table.nu) < 1e300:
        return tabulated(table, x)
    for j in range(N_NODES):
        table.pieces[slot][j] = tabulated(table, piece_node(piece_of(x), j))
    interpolate(table.pieces[slot], table.pieces[slot])
    table.ready[slot] = True
    return look_up(table, x)
