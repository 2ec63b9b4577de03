# exp and log without branches or calls, so that loops over them are vectorised. Both are good to about 2 ulp.

from libc.math cimport M_LN2, M_LOG2E, copysign, fabs
from libc.stdint cimport uint64_t
from libc.string cimport memcpy


cdef struct Exponentials:
    double up, down                # e^s and e^-s
    double up_excess, down_excess  # e^s - 1 - s and e^-s - 1 + s, with full relative accuracy


cdef inline uint64_t to_bits(double x) noexcept nogil:
    cdef uint64_t bits
    memcpy(&bits, &x, 8)
    return bits


cdef inline double from_bits(uint64_t bits) noexcept nogil:
    cdef double x
    memcpy(&x, &bits, 8)
    return x


cdef inline Exponentials exponentials(double s) noexcept nogil:
    """The exponentials saturate at |s| = 708 instead of overflowing."""
    cdef Exponentials e
    cdef double clipped = copysign(min(fabs(s), 708.0), s)
    cdef double shifted = clipped * M_LOG2E + 6755399441055744.0  # adding 1.5 * 2^52 rounds to an integer
    cdef double k = shifted - 6755399441055744.0
    cdef double r = (clipped - k * 0.693145751953125) - k * 1.4286068203094173e-06  # log 2 in two parts
    cdef double r2 = r * r, r4 = r2 * r2
    cdef double even = r2 * (
        (1.0 / 2 + r2 * (1.0 / 24))
        + r4 * ((1.0 / 720 + r2 * (1.0 / 40320)) + r4 * (1.0 / 3628800 + r2 * (1.0 / 479001600)))
    )
    cdef double odd = r2 * r * (
        (1.0 / 6 + r2 * (1.0 / 120))
        + r4 * ((1.0 / 5040 + r2 * (1.0 / 362880)) + r4 * (1.0 / 39916800 + r2 * (1.0 / 6227020800.0)))
    )
    e.up = from_bits((1023 + to_bits(shifted)) << 52) * (1 + (r + (even + odd)))
    e.down = from_bits((1023 - to_bits(shifted)) << 52) * (1 - (r - (even - odd)))
    e.up_excess = even + odd if k == 0 else e.up - 1 - s
    e.down_excess = even - odd if k == 0 else e.down - 1 + s
    return e


cdef inline double inline_exp(double s) noexcept nogil:
    """Zero below e^-708; it saturates above e^708."""
    cdef double value = exponentials(s).up
    return 0 if s < -708 else value


cdef inline double inline_log(double x) noexcept nogil:
    """For a positive, finite x that is not subnormal."""
    cdef uint64_t root_half = 0x3FE6A09E667F3BCDULL
    cdef uint64_t bits = to_bits(x) + (0x3FF0000000000000ULL - root_half)
    cdef double exponent = from_bits((bits >> 52) | 0x4330000000000000ULL) - (4503599627370496.0 + 1023)
    cdef double mantissa = from_bits((bits & 0x000FFFFFFFFFFFFFULL) + root_half)
    cdef double z = (mantissa - 1) / (mantissa + 1), z2 = z * z, z4 = z2 * z2, z8 = z4 * z4
    cdef double series = (
        (2.0 / 3 + z2 * (2.0 / 5)) + z4 * (2.0 / 7 + z2 * (2.0 / 9))
        + z8 * ((2.0 / 11 + z2 * (2.0 / 13)) + z4 * (2.0 / 15 + z2 * (2.0 / 17)) + z8 * (2.0 / 19))
    )
    return exponent * M_LN2 + (2 * z + z * z2 * series)


cdef inline double rough_log(double x) noexcept nogil:
    """At most 0.06 below log x: the bits of a double, read as an integer, are nearly its logarithm."""
    return (from_bits((to_bits(x) >> 12) | 0x40B0000000000000ULL) - (4096 + 1023)) * M_LN2
