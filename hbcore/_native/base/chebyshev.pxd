# Polynomials of degree 15 through the Chebyshev points of [-1, 1], and a cover of (0, inf) by such pieces.

from libc.stdint cimport int64_t, uint64_t

from hbcore._native.base.elementary cimport from_bits, to_bits


cdef enum:
    N_NODES = 16

cdef double[N_NODES] NODES  # increasing

cdef void chebyshev_series(const double* values, double* series) noexcept nogil
cdef void power_series(const double* series, double* powers) noexcept nogil
cdef void interpolate(const double* values, double* powers) noexcept nogil


cdef inline double cubic(const double* c, int stride, double u) noexcept nogil:
    return (c[0] + c[stride] * u) + (u * u) * (c[2 * stride] + c[3 * stride] * u)


cdef inline double strided_polynomial(const double* c, int stride, double u) noexcept nogil:
    # Estrin's scheme: a chain of four multiplications where Horner's has fifteen.
    cdef double u4 = (u * u) * (u * u)
    cdef double low = cubic(c, stride, u) + u4 * cubic(c + 4 * stride, stride, u)
    return low + (u4 * u4) * (cubic(c + 8 * stride, stride, u) + u4 * cubic(c + 12 * stride, stride, u))


cdef inline double polynomial(const double* c, double u) noexcept nogil:
    return strided_polynomial(c, 1, u)


# The pieces are 2^k [1, 1.5) and 2^k [1.5, 2), so the bits of x give its piece and its place there. On each, the
# series of a function that is analytic for Re x > 0 gains a digit a term. K has no zeros there, so log K is one.

cdef inline int64_t piece_of(double x) noexcept nogil:
    return to_bits(x) >> 51


cdef inline double place_in_piece(double x) noexcept nogil:
    return from_bits(((to_bits(x) << 13) >> 12) | 0x4000000000000000ULL) - 3


cdef inline double piece_node(int64_t piece, int node) noexcept nogil:
    cdef double start = from_bits(<uint64_t>piece << 51), end = from_bits(<uint64_t>(piece + 1) << 51)
    return start + 0.5 * (end - start) * (1 + NODES[node])
