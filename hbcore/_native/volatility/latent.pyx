"""The moves of a stochastic volatility model given its parameters: the path, and all that is drawn given the path.

Blocks of the path are proposed from its Gaussian approximation, between random knots (Shephard and Pitt, 1997), and
are judged by the true density.
"""

cimport cython
from libc.math cimport exp, fabs, log, sqrt
from libc.string cimport memcpy, memset

from hbcore._native.base.rng cimport Rng, exponential, fill_normal, uniform
from hbcore._native.base.simd cimport axpy
from hbcore._native.distributions.canonical cimport draw_canonical
from hbcore._native.distributions.mixing cimport chi_given, draw_mixing
from hbcore._native.linalg cimport dense
from hbcore._native.linalg.tridiagonal cimport STRETCH, step_variance, surprise
from hbcore._native.mcmc.checkpoint cimport Checkpoint
from hbcore._native.volatility.errors cimport NORMAL, Days, standardise_mixing
from hbcore._native.volatility.parameters cimport FEW_DAYS
from hbcore._native.volatility.state cimport sum_of

cdef double ACCEPTANCE = 0.8  # of blocks, to which their length is tuned
cdef double LEAST_NOISE = 0.2  # the share of a step's variance, below which they shorten


@cython.final
cdef class PathBlocks(Transition):
    def __init__(self, VolatilityState state not None):
        Transition.__init__(self, state)
        self.state, self.length = state, 30

    cdef double move_anchor(self, double share) noexcept nogil:
        """Towards the smoothed path, under the present parameters. Returns the greatest distance from it."""
        cdef double least = min(5 / sqrt(self.state.n), 0.7)  # for the doubt about the parameters
        cdef double furthest = 0, distance
        cdef double* anchor = self.state.anchor
        cdef double* spread = self.state.spread
        cdef double* mean = self.state.trial.g
        cdef double* sd = self.state.work
        cdef Py_ssize_t t
        self.state.path.marginals(self.state.ar, mean, sd)
        for t in range(self.state.n):
            distance = mean[t] - anchor[t]
            furthest = max(furthest, fabs(distance))
            anchor[t] += share * min(max(distance, -1.5), 1.5)
            spread[t] += share * (min(max(sd[t], least), 1.5) - spread[t])
        self.state.linearise()
        return furthest

    cdef void settle_anchor(self) noexcept nogil:
        cdef int _attempt
        self.state.anchor_errors = self.state.errors
        self.state.linearise()
        for _attempt in range(60):
            if self.move_anchor(0.7) < 0.1 or self.cancelled[0]:
                break
        self.n_anchored = 2

    cdef double move_blocks(self, double length) noexcept nogil:
        """Of about this length. Returns the share of the days that moved."""
        cdef Days days = self.state.days, trial = self.state.trial
        cdef Rng* rng = self.state.rng
        cdef double* gain = self.state.work
        cdef Py_ssize_t n = self.state.n, gap = 2 + <Py_ssize_t>(length * (0.5 + uniform(rng)))
        cdef Py_ssize_t knot = n - 1 - <Py_ssize_t>(gap * uniform(rng)), end = n, first, size
        cdef double moved = 0
        fill_normal(rng, self.state.u, n)
        self.state.path.filter(self.state.ar, days.g, knot, gap)
        for first from 0 <= first < n by STRETCH:
            size = min(n - first, STRETCH)
            self.state.draw(trial, first, size)
            memset(gain + first, 0, size * sizeof(double))
            self.state.add_gain(first, size)
        while end > 0:
            first = max(knot, 0)
            size = end - first
            if sum_of(gain + first, size) > -exponential(rng):
                memcpy(days.g + first, trial.g + first, size * sizeof(double))
                if self.state.kind != NORMAL:
                    memcpy(days.loglik + first, trial.loglik + first, size * sizeof(double))
                    memcpy(days.z + first, trial.z + first, size * sizeof(double))
                    memcpy(days.w + first, trial.w + first, size * sizeof(double))
                moved += size
            end, knot = first, knot - gap
        return moved / n

    cdef void move_widely(self) noexcept nogil:
        """A day's likelihood falls only linearly as g rises, so the chain could stick high up, where the approximation
        is too thin. Short blocks from a wider one bring it down.
        """
        cdef Py_ssize_t t
        cdef double* pull = self.state.path.pull
        cdef double* weight = self.state.path.weight
        for t in range(self.state.n):
            pull[t] -= 0.8 * weight[t] * self.state.anchor[t]
            weight[t] *= 0.2
        self.move_blocks(min(self.length, 30) ** uniform(self.state.rng))
        self.state.linearise()

    cdef void tune(self, double rate) noexcept nogil:
        self.length = min(max(self.length * exp(rate * (self.moved - ACCEPTANCE)), 1), 4.0 * self.state.n)

    cdef Py_ssize_t prepare(self, Py_ssize_t iteration, Py_ssize_t warmup) except -1 nogil:
        if iteration % 8 == 7:
            self.n_anchored += 1
            self.move_anchor(1 / self.n_anchored)
        return 0

    cdef int update(self, bint settle, bint learn) except -1 nogil:
        # The misfit of a step counts for more as its own noise vanishes, so blocks shorten as rho nears -1 or 1.
        cdef double noise = self.state.ar.variance / step_variance(self.state.ar, 1)
        self.state.refresh()
        self.moved = self.move_blocks(self.length * min(noise / LEAST_NOISE, 1))
        if settle:
            self.tune(2)
        elif self.state.n < FEW_DAYS or uniform(self.state.rng) * self.length < 20:
            self.move_widely()
        return 0

    cdef void adapt(self, Py_ssize_t iteration, Py_ssize_t warmup) noexcept nogil:
        self.tune(8 / (8.0 + iteration))

    cdef int exchange(self, Checkpoint kept) except -1:
        self.length = kept.between(self.length, 1, 30 + 4.0 * self.state.n)
        return 0


cdef inline double z_of(VolatilityState state, double raw, double w) noexcept nogil:
    return (raw - state.errors.gig.skew * (w - 1)) / sqrt(w)


cdef inline double expected_z(VolatilityState state, Py_ssize_t t, double* precision) noexcept nogil:
    """The mean of z[t] given the path."""
    if t == state.n - 1 or not state.ar.lever:
        precision[0] = 1
        return 0
    precision[0] = step_variance(state.ar, 1) / state.ar.variance
    return state.ar.lever / step_variance(state.ar, 1) * surprise(state.ar, state.days.g[t], 0, state.days.g[t + 1])


cdef inline double log_z_ratio(VolatilityState state, Py_ssize_t t, double new, double old) noexcept nogil:
    cdef double precision, mean = expected_z(state, t, &precision)
    return 0.5 * precision * (old - new) * (old + new - 2 * mean)


@cython.final
cdef class RoundedZeros(Transition):
    """The returns that were rounded to zero, by Metropolis steps from the uniform distribution."""

    cdef VolatilityState state
    cdef Py_ssize_t count
    cdef int* days
    cdef double origin      # what a zero reads as, if the returns were shifted
    cdef double resolution  # a zero stands for a return within this of it

    def __init__(self, VolatilityState state not None, problem):
        Transition.__init__(self, state)
        self.state, self.count, self.origin, self.resolution = (
            state, len(problem.zeros), problem.origin, problem.resolution
        )
        self.days = self.arena.hold_ints(problem.zeros, self.count)

    cdef int update(self, bint settle, bint learn) except -1 nogil:
        cdef const double* inverse_scale = self.state.open_days()
        cdef double* residual = self.state.residual
        cdef double* y = self.state.y
        cdef Py_ssize_t i, t
        cdef double change, new, old
        for i in range(self.count):
            t = self.days[i]
            if t >= self.state.n:
                break
            change = self.origin + self.resolution * (2 * uniform(self.state.rng) - 1) - y[t]
            new = z_of(self.state, (residual[t] + change) * inverse_scale[t], self.state.days.w[t])
            old = z_of(self.state, residual[t] * inverse_scale[t], self.state.days.w[t])
            if -exponential(self.state.rng) < log_z_ratio(self.state, t, new, old):
                y[t] += change
                residual[t] += change
        return 0


@cython.final
cdef class Coefficients(Transition):
    """Given the path and w, this is a weighted regression. It is solved for the change in beta."""

    cdef VolatilityState state
    cdef double* gram
    cdef double* change
    cdef double* weighted  # the rows of a stretch

    def __init__(self, VolatilityState state not None):
        Transition.__init__(self, state)
        self.state, self.gram, self.change = state, self.arena.doubles(state.p * state.p), self.arena.doubles(state.p)
        self.weighted = self.arena.doubles(STRETCH * state.p)

    cdef void add_days(self, Py_ssize_t first, Py_ssize_t size) noexcept nogil:
        cdef const double* inverse_scale = self.state.open_days()
        cdef Py_ssize_t p = self.state.p, t, i
        cdef double[STRETCH] score
        cdef double precision, mean, slope, w
        for t in range(first, first + size):
            mean, w = expected_z(self.state, t, &precision), self.state.days.w[t]
            slope = inverse_scale[t] / sqrt(w)
            score[t - first] = precision * slope * (
                z_of(self.state, self.state.residual[t] * inverse_scale[t], w) - mean
            )
            for i in range(p):
                self.weighted[(t - first) * p + i] = precision * slope * slope * self.state.X[t * p + i]
        dense.add_inner_product(self.weighted, self.state.X + first * p, size, p, self.gram)
        dense.add_matrix_vector(1, self.state.X + first * p, size, p, True, score, self.change)

    cdef int update(self, bint settle, bint learn) except -1 nogil:
        cdef Py_ssize_t p = self.state.p, first, i
        memset(self.gram, 0, p * p * sizeof(double))
        for i in range(p):
            self.gram[i * p + i] = self.state.prior_precision[i]
            self.change[i] = self.state.prior_precision[i] * (self.state.prior_mean[i] - self.state.beta[i])
        for first from 0 <= first < self.state.n by STRETCH:
            self.add_days(first, min(self.state.n - first, STRETCH))
        if draw_canonical(self.state.rng, self.gram, self.change, p):
            axpy(1, self.change, self.state.beta, p)
        self.state.find_residuals()
        return 0


@cython.final
cdef class MixingVariables(Transition):
    cdef VolatilityState state

    def __init__(self, VolatilityState state not None):
        Transition.__init__(self, state)
        self.state = state

    cdef void draw_given_errors(self, Py_ssize_t first, Py_ssize_t size) noexcept nogil:
        """Each w is proposed given its error, and with leverage is then judged by the next step of the path."""
        cdef const double* inverse_scale = self.state.open_days() + first
        cdef double* w = self.state.days.w + first
        cdef double[STRETCH] raw, chi, proposal
        cdef double new, old, gain, level
        cdef bint has_lever = self.state.ar.lever != 0
        cdef Py_ssize_t t
        for t in range(size):
            raw[t] = inverse_scale[t] * self.state.residual[first + t]
            chi[t] = chi_given(self.state.errors.gig, raw[t])
        draw_mixing(self.state.rng, self.state.errors.gig, 1, chi, False, &proposal[0] if has_lever else w, size)
        if has_lever:
            for t in range(size):
                new, old = z_of(self.state, raw[t], proposal[t]), z_of(self.state, raw[t], w[t])
                gain = log_z_ratio(self.state, first + t, new, old) + 0.5 * (new - old) * (new + old)
                gain, level = self.state.seen[first + t] * gain, uniform(self.state.rng)
                if level < 1 + gain or log(level) < gain:
                    w[t] = proposal[t]
        standardise_mixing(self.state.errors, raw, w, self.state.v + first, size)

    cdef void draw_given_path(self, Py_ssize_t first, Py_ssize_t size) noexcept nogil:
        """Each r is proposed from N(0, 1), which moves w where the leverage is too strong for the other proposal."""
        cdef Days days = self.state.days, trial = self.state.trial
        cdef double* gain = self.state.work
        cdef double* r = self.state.r
        cdef double* new = self.state.u
        cdef Py_ssize_t t
        fill_normal(self.state.rng, new + first, size)
        memcpy(trial.g + first, days.g + first, min(size + 1, self.state.n - first) * sizeof(double))
        self.state.evaluate(trial, new, first, size)
        for t in range(first, first + size):
            gain[t] = 0.5 * self.state.seen[t] * (new[t] - r[t]) * (new[t] + r[t])
        self.state.add_gain(first, size)
        for t in range(first, first + size):
            if gain[t] > -exponential(self.state.rng):
                r[t], days.loglik[t], days.z[t], days.w[t] = new[t], trial.loglik[t], trial.z[t], trial.w[t]

    cdef int update(self, bint settle, bint learn) except -1 nogil:
        cdef Py_ssize_t n = self.state.n, first
        for first from 0 <= first < n by STRETCH:
            self.draw_given_errors(first, min(n - first, STRETCH))
        if self.state.follows_path:
            self.state.refresh()
            for first from 0 <= first < n by STRETCH:
                self.draw_given_path(first, min(n - first, STRETCH))
        return 0


def day_moves(VolatilityState state not None, problem):
    """Those that the model needs, of all that are made given the path."""
    moves = [RoundedZeros(state, problem)] if len(problem.zeros) else []
    if state.p:
        moves.append(Coefficients(state))
    if state.kind != NORMAL:
        moves.append(MixingVariables(state))
    return moves
