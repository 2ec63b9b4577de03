"""The Gibbs sampler: a list of moves that update one state in turn."""

from libc.math cimport ceil

from hbcore._native.base.rng cimport Stream

import numpy as np

from hbcore._native.mcmc.inheritance import bequest

cdef double PROGRESS = 0.5  # the target for 1 - the autocorrelation of successive draws

cdef enum:
    FEWEST_WATCHED = 80  # sweeps of the warm-up from which to judge the mixing


cdef class ChainState:
    """What a chain's moves share."""

    cdef int exchange(self, Checkpoint kept) except -1:
        return 0


cdef class Transition(Target):
    """A move that leaves the posterior invariant. As a Target, it is the density that its kernel samples."""

    def __init__(self, ChainState state not None):
        self.arena, self.cancelled = Arena(), &state.cancelled

    cdef int start(self) except -1:
        """Called in the list's order, once all the moves are made and the state has its random numbers."""
        return 0

    cdef Py_ssize_t prepare(self, Py_ssize_t iteration, Py_ssize_t warmup) except -1 nogil:
        """Called before each step of the warm-up, and the first in any case. Returns how many sweeps should settle."""
        return 0

    cdef int update(self, bint settle, bint learn) except -1 nogil:
        """To `settle` is to go to the conditional mode and fit the kernel there first. To `learn` is to tune it."""
        return 0

    cdef Py_ssize_t watch(self, Py_ssize_t count) noexcept nogil:
        """After the count-th step of the late warm-up: how many sweeps a draw seems to need."""
        if self.kernel is None:
            return 1
        self.kernel.get_point(self.kernel.point)
        return sweeps_needed(self.watches, self.kernel.point, self.kernel.n, count)

    cdef void adapt(self, Py_ssize_t iteration, Py_ssize_t warmup) noexcept nogil:
        """After each step of the warm-up."""
        if self.kernel is not None:
            self.kernel.adapt(iteration, warmup)

    cdef int exchange(self, Checkpoint kept) except -1:
        return 0 if self.kernel is None else self.kernel.exchange(kept)

    def tallies(self):
        return {}


cdef Py_ssize_t sweeps_needed(Watch* watches, const double* x, Py_ssize_t n, Py_ssize_t count) noexcept nogil:
    """Follow n values from step to step. Returns enough sweeps a draw for the slowest."""
    cdef Watch* watch
    cdef Py_ssize_t i
    cdef double gap, needed = 1
    for i in range(n):
        watch = watches + i
        gap = x[i] - watch.mean
        watch.jumps += (x[i] - watch.latest) ** 2 * (count > 1)
        watch.latest, watch.mean = x[i], watch.mean + gap / count
        watch.squares += gap * (x[i] - watch.mean)
        if watch.jumps > 0:
            needed = max(needed, ceil(PROGRESS * 2 * watch.squares / watch.jumps - 0.25))
    return <Py_ssize_t>min(needed, MOST_SWEEPS)


cdef class SweepSampler(Sampler):
    """A subclass writes the record of a draw."""

    def __init__(self, ChainState state not None, list moves not None, Stream stream, n_parameters, n_latent):
        cdef Transition move
        Sampler.__init__(self, stream, n_parameters, n_latent)
        self.shared, self.moves, self.n_sweeps = state, moves, 1
        state.rng, state.n_moves = self.rng, len(moves)
        state.moves = <void**>state.arena.zeros(len(moves) * sizeof(void*))
        for i, move in enumerate(moves):
            state.moves[i] = <void*>move
            move.start()
            if move.kernel is not None:
                move.watches = <Watch*>move.arena.zeros(move.kernel.size * sizeof(Watch))
            self.n_sweeps = max(self.n_sweeps, move.least_sweeps)

    def cancel(self):
        self.cancelled = self.shared.cancelled = True

    def _kernels(self, kind=Transition):
        return [move.kernel for move in self.moves if isinstance(move, kind) and move.kernel is not None]

    def _order(self):
        """Whatever decides the meaning of the kernels' coordinates, and may change with the data."""
        return []

    def tuning(self):
        return np.r_[self.n_sweeps, self._order(), bequest(self._kernels())]

    def inherit(self, tuning, worth):
        order = self._order()
        if list(tuning[1 : 1 + len(order)]) == order:
            self.inheritance = Inheritance(self._kernels(), tuning[1 + len(order) :], worth)
            if 0 < tuning[0] <= MOST_SWEEPS:
                self.n_sweeps = max(self.n_sweeps, int(tuning[0]))

    cdef int sweep(self, bint settle, bint learn) except -1 nogil:
        cdef Py_ssize_t i
        for i in range(self.shared.n_moves):
            if not self.cancelled:
                (<Transition>self.shared.moves[i]).update(settle, learn)
        return 0

    cdef int step(self, Py_ssize_t iteration, Py_ssize_t warmup) except -1 nogil:
        cdef Py_ssize_t n = self.shared.n_moves, n_settling = 0, needed, i
        cdef void** moves = self.shared.moves
        self.shared.iteration, self.shared.warmup = iteration, warmup
        if iteration == 0 or iteration < warmup:
            for i in range(n):
                needed = (<Transition>moves[i]).prepare(iteration, warmup)
                n_settling = max(n_settling, needed)
        for _ in range(n_settling):
            self.sweep(True, False)
        for i in range(self.n_sweeps):
            self.shared.sweep = i
            self.sweep(False, iteration < warmup)
        if iteration >= warmup:
            return 0
        for i in range(n):
            if iteration >= warmup // 2 >= FEWEST_WATCHED:
                needed = (<Transition>moves[i]).watch(iteration + 1 - warmup // 2)
                if iteration + 1 == warmup:
                    self.n_sweeps = max(self.n_sweeps, needed)
            (<Transition>moves[i]).adapt(iteration, warmup)
        if self.inheritance is not None:
            self.inheritance.after_step(self.rng, iteration + 1 == warmup)
        return 0

    cdef int exchange(self, Checkpoint kept) except -1:
        cdef Transition move
        self.n_sweeps = kept.count(self.n_sweeps, max([move.least_sweeps for move in self.moves] + [MOST_SWEEPS]))
        self.shared.exchange(kept)
        for move in self.moves:
            move.exchange(kept)
        return 0

    def tallies(self):
        return {name: value for move in self.moves for name, value in move.tallies().items()}
