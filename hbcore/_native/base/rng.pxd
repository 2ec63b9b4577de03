from libc.math cimport fabs, log
from libc.stdint cimport int64_t, uint64_t


cdef struct Rng:
    # SFC64, word for word the state of numpy.random.SFC64.
    uint64_t a, b, c, counter


cdef class Stream:
    cdef Rng state


cdef enum:
    N_EDGES = 257  # named, because versions of Cython spell a literal size differently in the exported signature

cdef double[N_EDGES] ZIGGURAT_X

cdef double normal_outside_core(Rng* rng, int layer, double x) noexcept nogil
cdef void fill_normal(Rng* rng, double* out, Py_ssize_t n) noexcept nogil
cdef double standard_gamma(Rng* rng, double shape) noexcept nogil


cdef inline uint64_t next_bits(Rng* rng) noexcept nogil:
    cdef uint64_t bits = rng.a + rng.b + rng.counter
    rng.counter += 1
    rng.a = rng.b ^ (rng.b >> 11)
    rng.b = rng.c + (rng.c << 3)
    rng.c = ((rng.c << 24) | (rng.c >> 40)) + bits
    return bits


cdef inline double uniform(Rng* rng) noexcept nogil:
    """Uniform on the open interval (0, 1), so that its logarithm is finite."""
    return (<int64_t>(next_bits(rng) >> 12) + 0.5) * (1.0 / 4503599627370496.0)


cdef inline double exponential(Rng* rng) noexcept nogil:
    return -log(uniform(rng))


cdef inline double normal(Rng* rng) noexcept nogil:
    # The low 8 bits pick the ziggurat's layer; the high 53, with their sign, the place in it.
    cdef uint64_t bits = next_bits(rng)
    cdef int layer = bits & 255
    cdef double x = ((<int64_t>bits) >> 11) * (1.0 / 4503599627370496.0) * ZIGGURAT_X[layer]
    if fabs(x) < ZIGGURAT_X[layer + 1]:
        return x
    return normal_outside_core(rng, layer, x)
