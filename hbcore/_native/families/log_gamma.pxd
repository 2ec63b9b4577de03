# The parts of log Gamma that densities need, as jets. Their argument is a dispersion, the reciprocal of a shape, so
# that a dispersion near zero is an ordinary point.

from hbcore._native.families.jets cimport (Jet, add, choose, constant, log, log1p, multiply, reciprocal, scale, shift,
                                           subtract)


cdef inline Jet bounded(Jet x) noexcept nogil:
    """The logarithm of an argument, kept where the functions below do not overflow."""
    return choose(abs(x.value) < 95, x, constant(95 if x.value > 0 else -95))


cdef inline Jet stirling_error(Jet z) noexcept nogil:
    """log Gamma(k) - (k - 1/2) log k + k - log(2 pi) / 2, at k = 1 / z. A k below 8 is first raised by 8."""
    cdef double step = 1 if z.value > 0.125 else 0
    cdef Jet small = scale(step, z), growth = shift(1, scale(8, small)), x = multiply(z, reciprocal(growth))
    cdef Jet square = multiply(x, x), series = shift(1.0 / 1188, scale(-691.0 / 360360, square))
    series = shift(1.0 / 1260, multiply(square, shift(-1.0 / 1680, multiply(square, series))))
    series = shift(1.0 / 12, multiply(square, shift(-1.0 / 360, multiply(square, series))))
    # The product of 1 + j z for j = 1 .. 7, in pairs: (1 + j z) (1 + (8 - j) z) = growth + j (8 - j) z^2.
    square = multiply(small, small)
    cdef Jet product = multiply(multiply(add(growth, scale(7, square)), add(growth, scale(12, square))),
                                multiply(add(growth, scale(15, square)), shift(1, scale(4, small))))
    cdef Jet raised = subtract(multiply(shift(7.5, reciprocal(z)), log(growth)), log(product))
    return add(multiply(x, series), scale(step, shift(-8, raised)))


cdef inline Jet over_dispersion(Jet logarithm, Jet a, Jet x) noexcept nogil:
    """log(1 + a x) / a, given that logarithm. For a small a x its derivatives by s cancel, and come from a series."""
    cdef Jet direct = multiply(logarithm, reciprocal(a)), z = multiply(a, x)
    cdef Jet series = shift(1.0 / 3, multiply(z, shift(-0.25, multiply(z, shift(0.2, scale(-1.0 / 6, z))))))
    series = choose(z.value < 1e-3, multiply(x, shift(1, multiply(z, shift(-0.5, multiply(z, series))))), direct)
    return Jet(direct.value, direct.t, direct.tt, series.s, series.st, series.stt)


cdef inline Jet log_rising(double y, Jet a) noexcept nogil:
    """The sum of log(1 + a j) for j < y, which is log Gamma(1 / a + y) - log Gamma(1 / a) + y log a."""
    cdef Jet logarithm = log1p(scale(y, a)), end = multiply(a, reciprocal(shift(1, scale(y, a))))
    cdef Jet leading = add(shift(-y, over_dispersion(logarithm, a, constant(y))), scale(y - 0.5, logarithm))
    return add(leading, subtract(stirling_error(end), stirling_error(a)))
