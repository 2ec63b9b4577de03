"""The exact posterior of a stochastic volatility model: its list of moves, their start, and the record of a draw."""

cimport cython
from libc.math cimport sqrt
from libc.string cimport memcpy

from hbcore._native.base.rng cimport Stream, fill_normal, normal
from hbcore._native.linalg.tridiagonal cimport step_variance, surprise
from hbcore._native.mcmc.checkpoint cimport Checkpoint
from hbcore._native.mcmc.sweep cimport SweepSampler, Transition
from hbcore._native.volatility.errors cimport Days
from hbcore._native.volatility.latent cimport PathBlocks
from hbcore._native.volatility.parameters cimport ENOUGH_DAYS, Parameters
from hbcore._native.volatility.state cimport VolatilityState, sum_of

from hbcore._native.volatility.latent import day_moves


@cython.final
cdef class VolatilitySampler(SweepSampler):
    """Records the parameters, the coefficients and the next day's h; and the path h."""

    cdef VolatilityState state
    cdef PathBlocks blocks
    cdef Parameters parameters
    cdef bint is_resumed
    cdef double h_next

    def __init__(self, Stream stream, problem):
        self.state = state = VolatilityState(problem)
        self.blocks, self.parameters = PathBlocks(state), Parameters(state, problem)
        moves = [*day_moves(state, problem), self.blocks, self.parameters]
        SweepSampler.__init__(self, state, moves, stream, self.parameters.size + self.state.p + 1, self.state.n)

    def start_at(self, const double[::1] values, const double[::1] beta, const double[::1] h):
        """A draw given the first days alone."""
        cdef Py_ssize_t i
        if values.shape[0] != self.parameters.size or beta.shape[0] != self.state.p or not (
            0 < h.shape[0] <= self.state.n
        ):
            raise ValueError("the draw to start from does not belong to this model")
        for i in range(self.parameters.size):
            self.parameters.values[self.parameters.slots[i]] = values[i]
        for i in range(self.state.p):
            self.state.beta[i] = beta[i]
        self.parameters.derive_errors()
        for i in range(self.state.n):
            self.state.anchor[i] = h[min(i, h.shape[0] - 1)] + self.state.shift()
        self.is_resumed = True

    cdef int start(self) except -1 nogil:
        """A long series starts from its first tenth, since the search takes longer the more sds it has to cross."""
        cdef Py_ssize_t n = self.state.n, t
        cdef bint is_near = self.is_resumed
        if not is_near and sum_of(self.state.seen, n // 10) > ENOUGH_DAYS:
            self.state.n = self.state.path.n = n // 10
            self.start()
            self.state.n = self.state.path.n = n
            is_near = True
        for t in range(n):
            self.state.spread[t] = 0.3
        return self.settle(is_near)

    cdef int settle(self, bint is_near) except -1 nogil:
        """Alternate between the other moves and the parameters' mode until they agree."""
        cdef Py_ssize_t stage, _sweep, i
        self.state.find_residuals()
        self.parameters.locate()
        for stage in range(12):
            self.blocks.settle_anchor()
            if stage == 0:
                fill_normal(self.rng, self.state.u, self.state.n)
                self.parameters.log_density(self.parameters.kernel.x)
            for _sweep in range(5):
                if self.cancelled:
                    return 0
                for i in range(self.state.n_moves - 1):
                    (<Transition>self.state.moves[i]).update(True, False)
            if self.parameters.find_mode() and (stage or is_near):
                break
        self.blocks.settle_anchor()
        return 0

    cdef int step(self, Py_ssize_t iteration, Py_ssize_t warmup) except -1 nogil:
        cdef Py_ssize_t last = self.state.n - 1
        if iteration == 0:
            self.start()
        SweepSampler.step(self, iteration, warmup)
        cdef Days day = self.state.evaluate(self.state.days, self.state.r, last, 1)
        self.h_next = sqrt(step_variance(self.state.ar, self.state.unseen[last])) * normal(self.rng)
        self.h_next -= surprise(self.state.ar, day.g[0], day.z[0], self.state.shift())
        return 0

    cdef void record(self, double* parameters, double* latent) noexcept nogil:
        cdef Py_ssize_t size = self.parameters.size, i
        cdef double shift = self.state.shift()
        cdef const double* g = self.state.days.g
        for i in range(size):
            parameters[i] = self.parameters.values[self.parameters.slots[i]]
        memcpy(parameters + size, self.state.beta, self.state.p * sizeof(double))
        parameters[size + self.state.p] = self.h_next
        for i in range(self.state.n):
            latent[i] = g[i] - shift

    cdef int exchange(self, Checkpoint kept) except -1:
        SweepSampler.exchange(self, kept)
        if kept.restoring:
            self.state.find_residuals()
            self.state.linearise()
        return 0
