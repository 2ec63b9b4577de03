# The curve behind K, GIG and GH. If w ~ GIG(lam, chi, psi), m is the mode of log w and s = log w - m, then the
# density of s is proportional to exp(-decay(s)), where
#
#     decay(s) = a (e^s - 1 - s) + b (e^-s - 1 + s),    a - b = lam,    4 a b = omega^2 = chi psi.
#
# Both terms are convex and never negative, so nothing cancels or overflows. A gamma distribution has b = 0.

from libc.math cimport fabs, hypot, sqrt

from hbcore._native.base.elementary cimport Exponentials


cdef struct Bell:
    double lam, omega, a, b


cdef struct BellMoments:
    # Of s, u = e^s - 1 and d = e^-s - 1: each name is the product whose mean it holds.
    double area, s, u, d, ss, su, sd, uu, ud, dd, uuu, uuuu


cdef double decay(const Bell* bell, double s) noexcept nogil
cdef double area(const Bell* bell) noexcept nogil
cdef BellMoments moments(const Bell* bell, int power) noexcept nogil
cdef double peak(const Bell* bell) noexcept nogil


cdef inline double norm(double x, double y) noexcept nogil:
    cdef double square = x * x + y * y
    return sqrt(square) if 1e-290 < square < 1e290 else hypot(x, y)


cdef inline Bell make_bell(double lam, double omega) noexcept nogil:
    cdef double large = 0.5 * norm(lam, omega) + 0.5 * fabs(lam)
    cdef double small = 0.25 * omega * (omega / large) if large > 0 else 0
    return Bell(lam, omega, large, small) if lam >= 0 else Bell(lam, omega, small, large)


cdef inline double near_decay(double a, double b, Exponentials e) noexcept nogil:
    """The decay wherever e^|s| cannot overflow."""
    return a * e.up_excess + b * e.down_excess
