"""Transitions built from the user's own functions."""

from cpython.exc cimport PyErr_CheckSignals
from cpython.pycapsule cimport PyCapsule_GetContext, PyCapsule_GetName, PyCapsule_GetPointer
from cpython.pyport cimport PY_SSIZE_T_MAX
from libc.math cimport INFINITY, exp, pow, sqrt
from libc.string cimport memcpy, memset

from hbcore._native.base.arena cimport Arena, copy_of, data_of
from hbcore._native.base.rng cimport Stream, exponential, fill_normal, normal
from hbcore._native.base.simd cimport axpy, dot
from hbcore._native.linalg cimport dense
from hbcore._native.mcmc.checkpoint cimport Checkpoint
from hbcore._native.mcmc.sampler cimport Sampler

import numpy as np

KINDS = "?bhilqBHILQefdg"  # NumPy's codes for the types that a Gibbs step may return

ctypedef double (*PlainFunction)(int, double*) noexcept nogil
ctypedef double (*FunctionWithData)(int, double*, void*) noexcept nogil


cdef class Metropolis(Sampler):
    """`log_density` is a Python function, or the capsule of a compiled one that `takes_data` or not."""

    cdef Py_ssize_t accepted  # after warm-up
    cdef public object owner  # keeps a compiled function and its data alive
    cdef Arena arena
    cdef object log_density, shape
    cdef void* function
    cdef void* data
    cdef bint takes_data
    cdef double value
    cdef double* x
    cdef double* candidate

    def __init__(self, log_density, bint takes_data, start, Stream stream):
        cdef Py_ssize_t n = start.size
        super().__init__(stream, n)
        self.arena, self.log_density, self.takes_data, self.shape = Arena(), log_density, takes_data, start.shape
        self.x, self.candidate = self.arena.hold_doubles(start.copy(), n), self.arena.hold_doubles(start.copy(), n)
        if not callable(log_density):
            self.function = PyCapsule_GetPointer(log_density, PyCapsule_GetName(log_density))
            self.data = PyCapsule_GetContext(log_density)
        self.evaluate(&self.value)
        if self.value == -INFINITY or self.value != self.value:
            raise ValueError(f"log_density is {self.value} at start; start where the density is positive")

    cdef object present(self, const double* x):
        return copy_of(x, self.shape) if self.shape else np.float64(x[0])

    cdef int evaluate(self, double* value) except -1 nogil:
        """At the candidate."""
        if self.function == NULL:
            with gil:
                value[0] = one_number(self.log_density(self.present(self.candidate)))
        elif self.takes_data:
            value[0] = (<FunctionWithData>self.function)(self.n_parameters, self.candidate, self.data)
        else:
            value[0] = (<PlainFunction>self.function)(self.n_parameters, self.candidate)
        if value[0] == INFINITY:
            with gil:
                raise ValueError(f"log_density is infinite at {self.present(self.candidate)}")
        return 0

    def log_densities(self, rows):
        cdef const double[:, ::1] points = np.ascontiguousarray(rows, float)
        cdef double[::1] out = np.empty(points.shape[0])
        cdef Py_ssize_t i
        for i in range(points.shape[0]):
            PyErr_CheckSignals()
            memcpy(self.candidate, &points[i, 0], min(points.shape[1], self.n_parameters) * sizeof(double))
            self.evaluate(&out[i])
        return np.asarray(out)

    cdef double decide(self, double value, double correction, bint counted) noexcept nogil:
        """Accept the candidate or not, and return the chance that it had. NaN counts as zero density."""
        cdef double gain = value - self.value + correction
        if gain > -exponential(self.rng):
            self.value, self.accepted = value, self.accepted + counted
            memcpy(self.x, self.candidate, self.n_parameters * sizeof(double))
        return exp(min(gain, 0)) if gain == gain else 0

    cdef void record(self, double* parameters, double* latent) noexcept nogil:
        memcpy(parameters, self.x, self.n_parameters * sizeof(double))

    cdef int exchange(self, Checkpoint kept) except -1:
        self.value, self.accepted = kept.real(self.value), kept.count(self.accepted, PY_SSIZE_T_MAX)
        return kept.doubles(self.x, self.n_parameters)

    def tallies(self):
        return {"accepted": self.accepted}


cdef double one_number(value) except? -1:
    if isinstance(value, float):
        return value
    array = np.asarray(value)
    if array.size != 1 or array.dtype.kind not in "iuf":
        raise TypeError(f"log_density must return one number, not {value!r}")
    return array.item()


cdef class RandomWalk(Metropolis):
    """Warm-up first finds each coordinate's scale by moving one at a time. Then it learns the covariance in windows
    (Haario, Saksman and Tamminen, 2001), while a common factor steers the acceptance rate."""

    cdef double factor, count
    cdef double* root
    cdef double* mean
    cdef double* products
    cdef double* work

    def __init__(self, log_density, takes_data, start, stream):
        super().__init__(log_density, takes_data, start, stream)
        cdef Py_ssize_t n = self.n_parameters, i
        self.root, self.products = self.arena.doubles(n * n), self.arena.doubles(n * n)
        self.mean, self.work, self.factor = self.arena.doubles(n), self.arena.doubles(n), 1 / sqrt(n)
        for i in range(n):
            self.root[i * n + i] = max(1, 1e-3 * abs(self.x[i]))

    cdef int step(self, Py_ssize_t iteration, Py_ssize_t warmup) except -1 nogil:
        cdef Py_ssize_t n = self.n_parameters, i = iteration % n
        cdef double value, chance
        memcpy(self.candidate, self.x, n * sizeof(double))
        if iteration < warmup // 5:
            self.candidate[i] += self.root[i * n + i] * normal(self.rng)
            self.evaluate(&value)
            chance = self.decide(value, 0, False)
            self.root[i * n + i] *= exp((chance - 0.44) * max(3 - 15.0 * iteration / warmup, 0.3))
            return 0
        fill_normal(self.rng, self.work, n)
        for i in range(n):
            self.candidate[i] += self.factor * dot(self.root + i * n, self.work, i + 1)
        self.evaluate(&value)
        chance = self.decide(value, 0, iteration >= warmup)
        if iteration < warmup:
            self.learn(chance, iteration, warmup)
        return 0

    cdef void learn(self, double chance, Py_ssize_t iteration, Py_ssize_t warmup) noexcept nogil:
        cdef Py_ssize_t n = self.n_parameters, i, j
        cdef double trust
        self.count += 1
        self.factor *= exp((chance - (0.234 + 0.206 / n)) * pow(self.count + 2, -0.6))
        for i in range(n):
            self.work[i] = self.x[i] - self.mean[i]
            self.mean[i] += self.work[i] / self.count
            axpy((1 - 1 / self.count) * self.work[i], self.work, self.products + i * n, i + 1)
        if 100 * (iteration + 1) // warmup == 100 * iteration // warmup:
            return
        if 100 * (iteration + 1) // warmup not in (23, 26, 30, 35, 42, 52, 66, 94):
            return
        # Blend with the covariance that the proposal implies, by the number of independent draws in the window.
        trust = self.count / (self.count + 4 * n * n)
        for i in range(n):
            for j in range(i + 1):
                self.products[i * n + j] *= trust * 2.38 * 2.38 / (n * self.count)
                self.products[i * n + j] += (
                    (1 - trust) * self.factor * self.factor * dot(self.root + i * n, self.root + j * n, j + 1)
                )
        if dense.cholesky(self.products, n):
            self.factor = 1
            memcpy(self.root, self.products, n * n * sizeof(double))
        self.count = 0
        memset(self.products, 0, n * n * sizeof(double))

    cdef int exchange(self, Checkpoint kept) except -1:
        self.factor = kept.real(self.factor)
        kept.doubles(self.root, self.n_parameters * self.n_parameters)
        return Metropolis.exchange(self, kept)


cdef class Hastings(Metropolis):
    """`draw(x, generator)` proposes, and `log_q(to, origin)` is that proposal's log-density, or None if symmetric."""

    cdef object draw, log_q, generator

    def __init__(self, log_density, takes_data, start, stream, draw, log_q, generator):
        super().__init__(log_density, takes_data, start, stream)
        self.draw, self.log_q, self.generator = draw, log_q, generator

    cdef int step(self, Py_ssize_t iteration, Py_ssize_t warmup) except -1 nogil:
        cdef double value, correction = 0
        with gil:
            store("the proposal", self.draw(self.present(self.x), self.generator), self.shape, self.candidate)
        self.evaluate(&value)
        if value > -INFINITY and self.log_q is not None:
            with gil:
                here, there = self.present(self.x), self.present(self.candidate)
                correction = np.sum(self.log_q(here, there)) - np.sum(self.log_q(there, here))
                if correction != correction:
                    raise ValueError(f"the proposal's log-density is not defined between {here} and {there}")
        self.decide(value, correction, iteration >= warmup)
        return 0

    cdef int exchange(self, Checkpoint kept) except -1:
        exchange_generator(self.generator, kept)
        return Metropolis.exchange(self, kept)


cdef int exchange_generator(generator, Checkpoint kept) except -1:
    """A PCG64, whose increment its seed has fixed."""
    state = generator.bit_generator.state
    state["state"]["state"] = kept.whole(state["state"]["state"], 16)
    state["has_uint32"], state["uinteger"] = kept.count(state["has_uint32"], 1), kept.whole(state["uinteger"], 4)
    generator.bit_generator.state = state
    return 0


cdef int store(what, value, shape, double* out) except -1:
    cdef Py_ssize_t i, n = 1
    if isinstance(value, float) and not shape:
        out[0] = value
    else:
        array = np.asarray(value)
        if array.dtype.kind not in "biuf":
            raise TypeError(f"{what} must return numbers, not {type(value).__name__}")
        if array.shape != shape and array.squeeze().shape != np.empty(shape).squeeze().shape:
            raise ValueError(f"{what} returned shape {array.shape}, but start has shape {shape}")
        array, n = np.ascontiguousarray(array, float), array.size
        memcpy(out, data_of(array), n * sizeof(double))
    for i in range(n):
        if not -INFINITY < out[i] < INFINITY:
            raise ValueError(f"{what} returned {out[i]}")
    return 0


cdef class Gibbs(Sampler):
    """Each of `steps` is a name, its function, a description of that, and the shape and offset of its value."""

    cdef Arena arena
    cdef list steps
    cdef dict state
    cdef object generator
    cdef double* x

    def __init__(self, list steps, dict state, Py_ssize_t size, generator, Stream stream):
        super().__init__(stream, size)
        self.arena, self.steps, self.state, self.generator = Arena(), steps, state, generator
        self.x = self.arena.doubles(size)

    cdef int step(self, Py_ssize_t iteration, Py_ssize_t warmup) except -1 nogil:
        with gil:
            for name, function, what, shape, offset in self.steps:
                self.state[name] = function(self.state, self.generator)
                store(what, self.state[name], shape, self.x + <Py_ssize_t>offset)
        return 0

    cdef void record(self, double* parameters, double* latent) noexcept nogil:
        memcpy(parameters, self.x, self.n_parameters * sizeof(double))

    cdef int exchange(self, Checkpoint kept) except -1:
        kept.doubles(self.x, self.n_parameters)
        for name, _, _, shape, offset in self.steps:  # a step may use another's value as an index
            kind = KINDS[kept.count(KINDS.index(np.asarray(self.state[name]).dtype.char), len(KINDS) - 1)]
            if kept.restoring:
                self.state[name] = copy_of(self.x + <Py_ssize_t>offset, shape).astype(kind)[()]
        return exchange_generator(self.generator, kept)
