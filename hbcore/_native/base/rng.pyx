"""Random streams that kernels can inline: SFC64 bits, and the normal and gamma draws built on them."""

from libc.math cimport M_PI, copysign, erfc, exp, sqrt

import numpy as np

# Marsaglia and Tsang's ziggurat (2000): 256 layers of equal area under exp(-x^2 / 2), the lowest holding the tail.
cdef double TAIL_START = 3.6541528853610088
cdef double[257] ZIGGURAT_Y


cdef void build_ziggurat() noexcept:
    cdef double height = exp(-0.5 * TAIL_START * TAIL_START)
    cdef double area = TAIL_START * height + sqrt(M_PI / 2) * erfc(TAIL_START / sqrt(2.0))
    cdef int layer
    ZIGGURAT_X[0], ZIGGURAT_Y[0] = area / height, 0
    ZIGGURAT_X[1], ZIGGURAT_Y[1] = TAIL_START, height
    for layer in range(2, 256):
        ZIGGURAT_Y[layer] = ZIGGURAT_Y[layer - 1] + area / ZIGGURAT_X[layer - 1]
        ZIGGURAT_X[layer] = sqrt(-2 * log(ZIGGURAT_Y[layer]))
    ZIGGURAT_X[256], ZIGGURAT_Y[256] = 0, 1


build_ziggurat()


cdef double normal_outside_core(Rng* rng, int layer, double x) noexcept nogil:
    cdef double excess
    if layer == 0:
        while True:
            excess = exponential(rng) / TAIL_START
            if 2 * exponential(rng) > excess * excess:
                return copysign(TAIL_START + excess, x)
    if ZIGGURAT_Y[layer] + uniform(rng) * (ZIGGURAT_Y[layer + 1] - ZIGGURAT_Y[layer]) < exp(-0.5 * x * x):
        return x
    return normal(rng)


cdef void fill_normal(Rng* rng, double* out, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n):
        out[i] = normal(rng)


cdef double standard_gamma(Rng* rng, double shape) noexcept nogil:
    """Marsaglia and Tsang's squeeze (2000). A NaN shape gives NaN."""
    cdef double boost = 1, d, c, x, v, u
    if shape < 1:
        boost = exp(-exponential(rng) / shape)
        shape += 1
    d = shape - 1.0 / 3
    c = 1 / sqrt(9 * d)
    while True:
        x = normal(rng)
        v = 1 + c * x
        if v <= 0:
            continue
        v = v * v * v
        u = uniform(rng)
        if u < 1 - 0.0331 * x * x * x * x or not log(u) >= 0.5 * x * x + d * (1 - v + log(v)):
            return boost * d * v


def draw_seed(generator):
    return generator.integers(2**64, size=3, dtype=np.uint64)


cdef class Stream:
    """An independent stream, from a generator, which it advances, or from a `draw_seed`. For one thread at a time."""

    def __init__(self, seed):
        self.state.a, self.state.b, self.state.c = (seed if isinstance(seed, np.ndarray) else draw_seed(seed)).tolist()
        self.state.counter = 1
        for _ in range(12):  # SFC64's own seeding: mix the words before use
            next_bits(&self.state)

    @property
    def words(self):
        """The four words of the state."""
        return self.state.a, self.state.b, self.state.c, self.state.counter

    def uniforms(self, Py_ssize_t n):
        return np.array([uniform(&self.state) for _ in range(n)])

    def normals(self, Py_ssize_t n):
        cdef double[::1] out = np.empty(n + 1)
        fill_normal(&self.state, &out[0], n)
        return np.asarray(out[:n])

    def gammas(self, double shape, Py_ssize_t n):
        return np.array([standard_gamma(&self.state, shape) for _ in range(n)])
