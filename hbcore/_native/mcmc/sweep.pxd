from hbcore._native.base.arena cimport Arena
from hbcore._native.base.rng cimport Rng
from hbcore._native.mcmc.checkpoint cimport Checkpoint
from hbcore._native.mcmc.elliptical cimport Elliptical
from hbcore._native.mcmc.inheritance cimport Inheritance
from hbcore._native.mcmc.sampler cimport Sampler
from hbcore._native.mcmc.target cimport Target


cdef enum:
    MOST_SWEEPS = 5  # for each draw


cdef struct Watch:
    double latest, mean, squares, jumps


cdef class ChainState:
    cdef Arena arena
    cdef Rng* rng
    cdef volatile bint cancelled
    cdef Py_ssize_t iteration, warmup, sweep  # the last counts within a draw
    cdef Py_ssize_t n_moves
    cdef void** moves

    cdef int exchange(self, Checkpoint kept) except -1


cdef class Transition(Target):
    cdef Arena arena
    cdef readonly Elliptical kernel  # None if it has no coordinates of its own
    cdef Watch* watches
    cdef Py_ssize_t least_sweeps     # for each draw

    cdef int start(self) except -1
    cdef Py_ssize_t prepare(self, Py_ssize_t iteration, Py_ssize_t warmup) except -1 nogil
    cdef int update(self, bint settle, bint learn) except -1 nogil
    cdef Py_ssize_t watch(self, Py_ssize_t count) noexcept nogil
    cdef void adapt(self, Py_ssize_t iteration, Py_ssize_t warmup) noexcept nogil
    cdef int exchange(self, Checkpoint kept) except -1


cdef class SweepSampler(Sampler):
    cdef ChainState shared
    cdef readonly list moves
    cdef readonly Py_ssize_t n_sweeps  # for each draw
    cdef Inheritance inheritance

    cdef int sweep(self, bint settle, bint learn) except -1 nogil


cdef Py_ssize_t sweeps_needed(Watch* watches, const double* x, Py_ssize_t n, Py_ssize_t count) noexcept nogil
