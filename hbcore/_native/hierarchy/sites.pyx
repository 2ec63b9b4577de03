"""Updates without gradients, for the entries of one node: Gibbs draws by enumeration, or slice steps (Neal, 2003).

A count k is held as a real number in [k, k + 1). Entries that are independent given the other nodes move together.
"""

from libc.math cimport INFINITY, fabs, log

from hbcore._native.base.rng cimport exponential, uniform


cdef class Sites:
    """`n_values` is how many values to enumerate, or zero to slice."""

    def __init__(self, Machine machine not None, program, address, size, logs, together, n_values, least_width):
        self.arena, self.machine, self.program, self.size = Arena(), machine, program, size
        self.together, self.n_values, self.least_width = together, n_values, least_width
        self.x, self.logs = machine.locate(address, size, []), machine.locate(logs, together, [])
        self.widths = self.arena.hold_doubles([max(least_width, 4.0)] * size, size)
        self.scratch = self.arena.doubles(4 * together)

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
        """Shrink a window that is placed at random. A site that has moved has a level of minus infinity."""
        cdef Py_ssize_t n = self.together, waiting = n, i, _attempt
        cdef double* level = self.scratch
        cdef double* start = level + n
        cdef double* low = start + n
        cdef double* high = low + n
        self.machine.run(self.program, rng)
        for i in range(n):
            level[i], start[i] = max(self.logs[i] - exponential(rng), -1e308), x[i]
            low[i] = x[i] - widths[i] * uniform(rng)
            high[i] = low[i] + widths[i]
        for _attempt in range(100):
            for i in range(n):
                if level[i] != -INFINITY:
                    x[i] = low[i] + (high[i] - low[i]) * uniform(rng)
            self.machine.run(self.program, rng)
            for i in range(n):
                if level[i] == -INFINITY:
                    continue
                if self.logs[i] > level[i]:
                    level[i], waiting = -INFINITY, waiting - 1
                    if adapt:
                        widths[i] = max(0.9 * widths[i] + 0.8 * fabs(x[i] - start[i]), self.least_width)
                elif x[i] < start[i]:
                    low[i] = x[i]
                else:
                    high[i] = x[i]
            if not waiting or self.machine.cancelled:
                return
        for i in range(n):
            if level[i] != -INFINITY:
                x[i] = start[i]

    cdef void move(self, Rng* rng, bint adapt) noexcept nogil:
        cdef Py_ssize_t batch
        for batch in range(self.size // self.together):
            if self.machine.cancelled:
                return
            if self.n_values:
                self.enumerate(self.x + batch, rng)
            else:
                self.slice(self.x + batch, self.widths + batch, rng, adapt)

    cdef int exchange(self, Checkpoint kept) except -1:
        kept.doubles(self.x, self.size)
        return kept.doubles(self.widths, self.size)
