"""Updates without gradients, for the entries of one node: Gibbs draws by enumeration, or slice steps (Neal, 2003).

A count k is held as a real number in [k, k + 1). Entries that are independent given the other nodes move together.
"""

from libc.math cimport INFINITY, fabs, log

from hbcore._native.base.rng cimport exponential, uniform
from hbcore._native.mcmc.slice cimport next_step, open_slice

cdef enum:
    FEW = 10  # sites, whose mixing is watched

cdef double FORGETTING = 0.015


cdef class Sites:
    """`n_values` is how many values to enumerate, or zero to slice."""

    def __init__(self, Machine machine not None, program, address, size, logs, together, n_values, least_width):
        self.arena, self.machine, self.program, self.size = Arena(), machine, program, size
        self.together, self.n_values, self.least_width = together, n_values, least_width
        self.x, self.logs = machine.locate(address, size, []), machine.locate(logs, together, [])
        self.widths = self.arena.hold_doubles([max(least_width, 4.0)] * size, size)
        self.scratch, self.recent = self.arena.doubles(2 * together), self.arena.doubles(3 * FEW)
        for i in range(min(self.size, <Py_ssize_t>FEW)):
            self.recent[3 * i] = self.x[i]
        self.windows = <Slice*>self.arena.zeros(together * sizeof(Slice))

    cdef void enumerate(self, double* x, Rng* rng) noexcept nogil:
        """The value whose log-density is largest after Gumbel noise is added is a draw."""
        cdef Py_ssize_t n = self.together, i, k
        cdef double* best = self.scratch
        cdef double* chosen = best + n
        cdef double score
        for i in range(n):
            best[i], chosen[i] = -INFINITY, x[i]
        for k in range(self.n_values):
            for i in range(n):
                x[i] = k
            self.machine.run(self.program, rng)
            for i in range(n):
                score = self.logs[i] - log(exponential(rng))
                if score > best[i]:
                    best[i], chosen[i] = score, k + 0.999999999 * uniform(rng)
        for i in range(n):
            x[i] = chosen[i]

    cdef void slice(self, double* x, double* widths, Rng* rng, bint adapt) noexcept nogil:
        """One slice step for each site, side by side. A site that has moved has a level of minus infinity."""
        cdef Py_ssize_t n = self.together, waiting = n, i
        cdef Slice* windows = self.windows
        cdef double* start = self.scratch
        cdef bint has_attempts = True
        self.machine.run(self.program, rng)
        for i in range(n):
            start[i], windows[i] = x[i], open_slice(rng, max(self.logs[i], -1e308), widths[i])
        while waiting and has_attempts and not self.machine.cancelled:
            for i in range(n):
                if windows[i].level != -INFINITY:
                    has_attempts = next_step(windows + i, rng)
                    x[i] = start[i] + windows[i].step if has_attempts else start[i]
            self.machine.run(self.program, rng)
            for i in range(n):
                if windows[i].level != -INFINITY and self.logs[i] > windows[i].level:
                    windows[i].level, waiting = -INFINITY, waiting - 1
                    if adapt:
                        widths[i] = max(0.9 * widths[i] + 0.8 * fabs(x[i] - start[i]), self.least_width)

    cdef void move(self, Rng* rng, bint adapt) noexcept nogil:
        cdef Py_ssize_t n_watched = self.size if adapt and self.size <= FEW and not self.n_values else 0, batch, i
        cdef double[FEW] before
        cdef double* recent
        for i in range(n_watched):
            before[i] = self.x[i]
        for batch in range(self.size // self.together):
            if self.machine.cancelled:
                return
            if self.n_values:
                self.enumerate(self.x + batch, rng)
            else:
                self.slice(self.x + batch, self.widths + batch, rng, adapt)
        for i in range(n_watched):
            recent = self.recent + 3 * i
            recent[0] += FORGETTING * (self.x[i] - recent[0])
            recent[1] += FORGETTING * ((self.x[i] - recent[0]) ** 2 - recent[1])
            recent[2] += FORGETTING * ((self.x[i] - before[i]) ** 2 - recent[2])

    cdef double progress(self) noexcept nogil:
        """One less the autocorrelation of the slowest site that was watched."""
        cdef double least = 1
        cdef Py_ssize_t i
        for i in range(FEW):
            if self.recent[3 * i + 2] < 2 * least * self.recent[3 * i + 1]:
                least = self.recent[3 * i + 2] / (2 * self.recent[3 * i + 1])
        return least

    cdef int exchange(self, Checkpoint kept) except -1:
        kept.doubles(self.x, self.size)
        return kept.doubles(self.widths, self.size)
