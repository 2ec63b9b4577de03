# A monotone, piecewise linear map of one coordinate, under which a skewed density is close to a standard normal one.

from libc.math cimport sqrt

cdef enum:
    KNOTS_A_SIDE = 6


cdef struct Side:
    # Distances from the mode, both increasing from zero. The last piece goes on for ever.
    double[KNOTS_A_SIDE + 1] z
    double[KNOTS_A_SIDE + 1] x


cdef inline double next_probe(const Side* side, int knot, double sd) noexcept nogil:
    """How far from the mode to place this knot: about one unit of z past the one before."""
    if knot == 1:
        return 0.7 * sd
    cdef double width = side.x[knot - 1] - side.x[knot - 2]
    return side.x[knot - 1] + 0.9 * width / (side.z[knot - 1] - side.z[knot - 2])


cdef inline void set_knot(Side* side, int knot, double distance, double drop) noexcept nogil:
    """z is the root of twice the drop in log-density, kept from changing the map's slope by more than a few times."""
    cdef double z = sqrt(2 * drop) if drop > 0 else 0
    side.x[knot] = distance
    side.z[knot] = min(max(z, side.z[knot - 1] + 0.4), side.z[knot - 1] + 2)


cdef inline double interpolate(const double* given, const double* wanted, double value, double* slope) noexcept nogil:
    cdef int knot = 1
    while knot < KNOTS_A_SIDE and value > given[knot]:
        knot += 1
    slope[0] = (wanted[knot] - wanted[knot - 1]) / (given[knot] - given[knot - 1])
    return wanted[knot - 1] + slope[0] * (value - given[knot - 1])


cdef inline double unwarp(const Side* sides, double z, double* slope) noexcept nogil:
    """x less the mode. `sides` are the one below the mode and the one above."""
    if z < 0:
        return -interpolate(sides[0].z, sides[0].x, -z, slope)
    return interpolate(sides[1].z, sides[1].x, z, slope)


cdef inline double warp(const Side* sides, double x, double* slope) noexcept nogil:
    if x < 0:
        return -interpolate(sides[0].x, sides[0].z, -x, slope)
    return interpolate(sides[1].x, sides[1].z, x, slope)
