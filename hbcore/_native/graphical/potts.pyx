"""Gibbs sweeps over a Potts field."""

from libc.math cimport exp

from hbcore._native.base.arena cimport Arena
from hbcore._native.base.rng cimport uniform
from hbcore._native.mcmc.checkpoint cimport Checkpoint
from hbcore._native.mcmc.sampler cimport Sampler


cdef class PottsSampler(Sampler):
    """The log weight is the sum of field[i, x_i], and of the bonds between neighbours in the same state.

    It records the energy, which is `shift` less the log weight, and then the share of each state, or for `spins`
    (two states, read as -1 and 1) their mean. The latent values are the nodes' states.
    """

    cdef Arena arena
    cdef Py_ssize_t n, q
    cdef Py_ssize_t* starts
    cdef int* neighbours
    cdef int* states
    cdef double* bonds
    cdef double* field
    cdef double* odds
    cdef double shift
    cdef bint spins

    def __init__(self, stream, bonds, field, double shift, bint spins):
        self.n, self.q = field.shape
        super().__init__(stream, 2 if spins else 1 + self.q, self.n)
        self.arena, self.shift, self.spins = Arena(), shift, spins
        self.starts = self.arena.hold_offsets(bonds.indptr, self.n + 1)
        self.neighbours = self.arena.hold_ints(bonds.indices, bonds.nnz)
        self.bonds = self.arena.hold_doubles(bonds.data, bonds.nnz)
        self.field = self.arena.hold_doubles(field, self.n * self.q)
        self.states, self.odds = self.arena.ints(self.n), self.arena.doubles(self.q)
        cdef Py_ssize_t i
        for i in range(self.n):
            self.states[i] = <int>(uniform(self.rng) * self.q)

    cdef inline int draw_of_two(self, Py_ssize_t i) noexcept nogil:
        cdef double against = self.field[2 * i] - self.field[2 * i + 1]
        cdef Py_ssize_t e
        for e in range(self.starts[i], self.starts[i + 1]):
            against += self.bonds[e] * (1 - 2 * self.states[self.neighbours[e]])
        return uniform(self.rng) * (1 + exp(against)) < 1

    cdef inline int draw(self, Py_ssize_t i) noexcept nogil:
        cdef double* odds = self.odds
        cdef double top, total = 0
        cdef Py_ssize_t e, s
        cdef int state = 0
        for s in range(self.q):
            odds[s] = self.field[i * self.q + s]
        for e in range(self.starts[i], self.starts[i + 1]):
            odds[self.states[self.neighbours[e]]] += self.bonds[e]
        top = odds[0]
        for s in range(self.q):
            top = max(top, odds[s])
        for s in range(self.q):
            total += exp(odds[s] - top)
            odds[s] = total
        total *= uniform(self.rng)
        for s in range(self.q - 1):
            state += odds[s] < total
        return state

    cdef int step(self, Py_ssize_t iteration, Py_ssize_t warmup) except -1 nogil:
        cdef Py_ssize_t i
        for i in range(self.n):
            if self.cancelled:
                break
            self.states[i] = self.draw_of_two(i) if self.q == 2 else self.draw(i)
        self.swap_states()
        return 0

    cdef void swap_states(self) noexcept nogil:
        """A Gibbs step on whether two states trade places everywhere, which crosses between ordered phases.

        No bond changes, so only the field counts.
        """
        cdef int a = <int>(uniform(self.rng) * self.q), b = <int>(uniform(self.rng) * self.q)
        cdef double against = 0
        cdef Py_ssize_t i
        if a == b:
            return
        for i in range(self.n):
            against += ((self.states[i] == a) - (self.states[i] == b)) * (self.field[i * self.q + a]
                                                                          - self.field[i * self.q + b])
        if uniform(self.rng) * (1 + exp(against)) < 1:
            for i in range(self.n):
                self.states[i] += ((self.states[i] == a) - (self.states[i] == b)) * (b - a)

    cdef void record(self, double* parameters, double* latent) noexcept nogil:
        cdef Py_ssize_t i, e
        cdef double log_weight = 0, agreed
        cdef int state
        for i in range(self.q):
            self.odds[i] = 0
        for i in range(self.n):
            state, agreed = self.states[i], 0
            for e in range(self.starts[i], self.starts[i + 1]):
                agreed += self.bonds[e] * <int>(self.states[self.neighbours[e]] == state)
            log_weight += self.field[i * self.q + state] + 0.5 * agreed
            latent[i] = 2 * state - 1 if self.spins else state
            self.odds[state] += 1
        parameters[0] = self.shift - log_weight
        if self.spins:
            parameters[1] = (self.odds[1] - self.odds[0]) / self.n
        else:
            for i in range(self.q):
                parameters[1 + i] = self.odds[i] / self.n

    cdef int exchange(self, Checkpoint kept) except -1:
        cdef Py_ssize_t i
        for i in range(self.n):
            self.states[i] = kept.count(self.states[i], self.q - 1)
        return 0
