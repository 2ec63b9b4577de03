"""HMC with trajectories of a tuned, random length (Neal, 2011), mixed with NUTS.

NUTS throws away half of its steps, and turns back with the bulk of the coordinates even if a scale has hardly moved.
So warm-up finds the time in which the slowest of the leading coordinates forgets its start. A share of the
transitions stay with NUTS, whose length follows the place, as in a long tail.
"""

from libc.math cimport INFINITY, M_PI, acos, exp, log, sqrt
from libc.string cimport memcpy, memset

from hbcore._native.base.rng cimport uniform
from hbcore._native.mcmc.checkpoint cimport Checkpoint

cdef double NUTS_SHARE = 0.1
cdef double SHORTEST = 2.4  # a standard normal is independent after pi / 2, and a skewed scale needs longer
cdef double MOST_STEPS = 600
cdef double FEWEST_NOTED = 25  # transitions, from which to judge the mixing
cdef double WANTED = 0.55 * M_PI  # the angle through which the slowest coordinate is to turn
cdef double SLOW = 0.55  # progress, below which NUTS has a larger share
cdef double RARE = 0.03  # halved steps in a transition


cdef class TunedHmc(LocalNuts):
    def __init__(self, Py_ssize_t size, double target_accept):
        LocalNuts.__init__(self, size, target_accept)
        cdef Py_ssize_t n = self.metric.most_dense
        self.n_watched, self.progress, self.origin_x = n, 1, self.arena.doubles(n)
        self.means, self.squares, self.jumps = self.arena.doubles(n), self.arena.doubles(n), self.arena.doubles(3 * n)
        self.whole, self.half = self.jumps + n, self.jumps + 2 * n

    cdef void transition(self, Smooth target, Rng* rng, bint learn) noexcept nogil:
        cdef Py_ssize_t i
        cdef double deviation
        if learn:
            memcpy(self.origin_x, self.x, self.n_watched * sizeof(double))
        if self.length and uniform(rng) > max(NUTS_SHARE, SLOW - self.progress):
            self.run_for(target, rng, self.length * (0.5 + uniform(rng)), learn)
        else:
            self.move(target, rng)
        if not learn:
            return
        self.adapt_step()
        self.n_stiff += self.n_halved
        self.add_jump(self.x, 1, self.jumps)
        self.n_seen, self.n_noted, self.n_leaps = self.n_seen + 1, self.n_noted + 1, self.n_leaps + self.n_steps
        for i in range(self.n_watched):
            deviation = self.x[i] - self.means[i]
            self.means[i] += deviation / self.n_seen
            self.squares[i] += deviation * (self.x[i] - self.means[i])

    cdef void run_for(self, Smooth target, Rng* rng, double time, bint learn) noexcept nogil:
        cdef double step = self.step * (0.85 + 0.3 * uniform(rng))
        cdef Py_ssize_t count = <Py_ssize_t>max(1, min(MOST_STEPS, time / step + uniform(rng))), k
        cdef double start = self.launch(rng), gain, value, weight = 0, accepted = 0
        for k in range(1, count + 1):
            gain = self.leapfrog(target, self.front, step, &value) - start
            self.diverged = -INFINITY < gain < -1000
            if not gain >= -1000 or target.cancelled[0]:
                weight = 0
                break
            if learn or k == count:
                weight = exp(min(gain, 0))
                accepted += weight
            if learn and count - 1 <= 2 * k <= count + 1:
                self.add_jump(self.front.x, weight * (0.5 if count & 1 else 1), self.half)
        self.acceptance = accepted / self.n_steps
        if learn:
            self.n_timed += 1
            if weight:
                self.add_jump(self.front.x, weight, self.whole)
        if uniform(rng) < weight:
            self.value = value
            memcpy(self.x, self.front.x, 2 * self.size * sizeof(double))

    cdef void add_jump(self, const double* x, double weight, double* sums) noexcept nogil:
        cdef Py_ssize_t i
        for i in range(self.n_watched):
            sums[i] += weight * (x[i] - self.origin_x[i]) * (x[i] - self.origin_x[i])

    cdef double least_progress(self, const double* sums, double count) noexcept nogil:
        cdef double least = 2
        cdef Py_ssize_t i
        for i in range(self.n_watched):
            least = min(least, sums[i] / count / (2 * self.squares[i] / self.n_seen + 1e-300))
        return least * (1 + sqrt(2 * log(self.n_watched) / count))  # the least of noisy estimates is too low

    cdef void review(self) noexcept nogil:
        """Judge the transitions since the last review. A length grows only while twice the time goes twice as far."""
        cdef double progress, reached, factor, gain
        self.leaps = self.n_leaps / max(self.n_noted, 1)
        if self.n_noted < FEWEST_NOTED:
            return
        progress = self.least_progress(self.jumps, self.n_noted)
        self.progress = sqrt(progress * self.progress) if self.n_timed else progress
        if not self.n_timed:
            self.length = max(SHORTEST, 0.5 * self.leaps * self.step)
        else:
            reached = self.least_progress(self.whole, self.n_timed)
            gain = reached / (self.least_progress(self.half, self.n_timed) + 1e-300)
            factor = min(WANTED / acos(max(1 - reached, -1)), 2 if gain > 2 else 1 if gain > 1.3 else 0.7)
            self.length = max(SHORTEST, min(self.length * factor, MOST_STEPS * self.step))
        self.n_noted = self.n_timed = self.n_leaps = 0
        memset(self.jumps, 0, 3 * self.n_watched * sizeof(double))

    cdef double slowness(self, double others) noexcept nogil:
        """Roughly how many transitions make a good draw, given the progress of any coordinates that move otherwise.

        A short warm-up overrates slow progress, and seldom sees the long visits to a region where steps are halved.
        """
        cdef double shortfall = SLOW / (min(self.progress, others) + 1e-3)
        return max(shortfall ** 3, self.n_stiff / max(self.n_seen, FEWEST_NOTED) / RARE)

    cdef void forget(self) noexcept nogil:
        """All that was noted, when the coordinates have changed."""
        self.n_seen = self.n_stiff = self.n_noted = self.n_timed = self.n_leaps = 0
        memset(self.squares, 0, self.n_watched * sizeof(double))
        memset(self.jumps, 0, 3 * self.n_watched * sizeof(double))

    cdef int exchange(self, Checkpoint kept) except -1:
        self.length, self.progress = kept.between(self.length, 0, INFINITY), kept.real(self.progress)
        return LocalNuts.exchange(self, kept)
