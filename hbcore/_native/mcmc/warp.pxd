# Changes of coordinates under which a posterior of variances is close to normal: one for ridges, and one for skew.

from libc.math cimport exp, log1p, sqrt

cdef enum:
    KNOTS_A_SIDE = 6


cdef struct Ridge:
    # Where the data fix only c sd1^2 + sd2^2, the two log sds lie along an L. They are replaced by log(sd1 / sd2) and
    # by half the log of that sum, which makes the ridge straight. The Jacobian is one.
    Py_ssize_t ratio, total  # the places of sd1 and sd2, and of what replaces them
    double shift             # log(c) / 2


cdef inline double total_over_second(const Ridge* ridge, double log_ratio) noexcept nogil:
    cdef double t = log_ratio + ridge.shift
    return t + 0.5 * log1p(exp(-2 * t)) if t > 0 else 0.5 * log1p(exp(2 * t))


cdef inline void straighten(const Ridge* ridges, Py_ssize_t count, double* x) noexcept nogil:
    cdef Py_ssize_t r
    for r in range(count):
        x[ridges[r].ratio] -= x[ridges[r].total]
        x[ridges[r].total] += total_over_second(ridges + r, x[ridges[r].ratio])


cdef inline void bend(const Ridge* ridges, Py_ssize_t count, double* x) noexcept nogil:
    """The inverse of `straighten`."""
    cdef Py_ssize_t r
    for r in range(count - 1, -1, -1):
        x[ridges[r].total] -= total_over_second(ridges + r, x[ridges[r].ratio])
        x[ridges[r].ratio] += x[ridges[r].total]


cdef struct Side:
    # Half of a monotone, piecewise linear warp of one coordinate, from a skewed density to a standard normal one.
    # Both arrays are distances from the mode, increasing from zero. The last piece goes on for ever.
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
