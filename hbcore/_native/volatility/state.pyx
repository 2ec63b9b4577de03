"""A chain's state in a stochastic volatility model, with a Gaussian approximation to its path.

With each day's log-likelihood quadratic in its log variance, and the normal part z of its error linear, the path has a
tridiagonal precision. The days are linearised about an anchor, which is learnt in the warm-up and never depends on
what is being moved.

The path is held as g = h + log_typical - log_variance, so that it need not move when the tails do. With leverage and
skew, a day's mixing variable v and the next step nearly determine each other. The approximation then has z linear in
v too, and what is held is r, which is v standardised given the path.

Passes go stretch by stretch, so that each array of a long series comes into the cache only once. Under normal errors
a day's log-likelihood and z cost less to find again than to fetch from memory, so only the latest stretch's are kept.
"""

cimport cython
from libc.math cimport log, sqrt
from libc.string cimport memcpy, memset

from hbcore._native.base.arena cimport Arena
from hbcore._native.base.elementary cimport exponentials
from hbcore._native.base.simd cimport axpy, cloned_void
from hbcore._native.linalg cimport dense
from hbcore._native.linalg.tridiagonal cimport STRETCH, step_variance, surprise, unaliased
from hbcore._native.mcmc.checkpoint cimport Checkpoint
from hbcore._native.terms.serial cimport Link, link_over
from hbcore._native.volatility.errors cimport NORMAL, evaluate_days

import numpy as np

cdef double ROOT_3 = sqrt(3)  # the outer nodes of the three-point Gauss-Hermite rule


cpdef Chain chain_of(double level, double phi, double sigma, double rho) noexcept nogil:
    """A stationary AR(1) whose innovations have the sd sigma, and the correlation rho with the day before's z."""
    cdef Link link = link_over(phi, 1)
    return Chain(level, sigma * sigma / link.variance, link.slope, level * (1 - link.slope), sigma * rho,
                 sigma * sigma * (1 - rho) * (1 + rho))


cdef Days new_days(Arena arena, Py_ssize_t n, Py_ssize_t n_kept) except *:
    return Days(arena.doubles(n), arena.doubles(n_kept), arena.doubles(n_kept), arena.hold_doubles(np.ones(n), n))


cdef cloned_void add_misfit(Tridiagonal path, Chain ar, Days part, const double* unseen, double sign,
                            unaliased out, Py_ssize_t first, Py_ssize_t size) noexcept nogil:
    """Each day's log-likelihood and the exponent of the step that follows it, less those of the approximation."""
    cdef Py_ssize_t i, t
    cdef double e, linear, g
    for i in range(size):
        t, g = first + i, part.g[i]
        out[t] += sign * (part.loglik[i] - g * (path.pull[t] - 0.5 * path.weight[t] * g))
    if ar.lever:
        for i in range(min(size, path.n - 1 - first)):
            t, g = first + i, part.g[i]
            e = surprise(ar, g, part.z[i], part.g[i + 1])
            linear = surprise(ar, g, path.shock[t] + path.shock_slope[t] * g, part.g[i + 1])
            out[t] -= sign * 0.5 * (e * e / step_variance(ar, unseen[t])
                                    - linear * linear / step_variance(ar, path.shock_var[t]))


cdef cloned_void map_mixing(Tridiagonal path, Chain ar, const double* g, const double* v_slope, const double* given,
                            bint is_inverse, unaliased out, Py_ssize_t first, Py_ssize_t end) noexcept nogil:
    """From r to v, or back."""
    cdef Py_ssize_t t
    cdef double gain, mean, sd
    for t in range(first, min(end, path.n - 1)):
        gain = ar.lever * v_slope[t] / step_variance(ar, path.shock_var[t])
        mean = gain * surprise(ar, g[t], path.shock[t] + path.shock_slope[t] * g[t], g[t + 1])
        sd = sqrt(1 - gain * ar.lever * v_slope[t])
        out[t] = (given[t] - mean) / sd if is_inverse else mean + sd * given[t]
    if end == path.n:
        out[end - 1] = given[end - 1]


cdef cloned_void add_node(Days days, double side, unaliased loglik_bend, unaliased loglik_rise, unaliased z_total,
                          unaliased z_rise, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t t
    cdef double bend = -1 if side else 2, share = 1.0 / 6 if side else 2.0 / 3
    for t in range(n):
        loglik_bend[t] += bend * days.loglik[t]
        loglik_rise[t] += side * days.loglik[t]
        z_total[t] += share * days.z[t]
        z_rise[t] += side * days.z[t]


cdef cloned_void finish_nodes(const double* anchor, const double* spread, unaliased weight, unaliased pull,
                              unaliased shock, unaliased shock_slope, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t t
    cdef double inverse
    for t in range(n):
        inverse = 1 / (ROOT_3 * spread[t])
        weight[t] = max(weight[t] * inverse * inverse, 0)
        pull[t] = 0.5 * inverse * pull[t] + weight[t] * anchor[t]
        shock_slope[t] *= 0.5 * inverse
        shock[t] -= shock_slope[t] * anchor[t]


cdef cloned_void fill_inverse_scales(const double* g, double log_typical, unaliased out, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t t
    for t in range(n):
        out[t] = exponentials(0.5 * (log_typical - g[t])).up


@cython.final
cdef class VolatilityState(ChainState):
    def __init__(self, problem):
        cdef Arena arena = Arena()
        cdef Py_ssize_t n = len(problem.y), p = problem.X.shape[1], t
        self.arena, self.n, self.p, self.path = arena, n, p, Tridiagonal(n)
        self.kind, self.log_unit = <Tails><int>problem.kind, 2 * log(problem.unit)
        cdef Py_ssize_t n_kept = STRETCH if self.kind == NORMAL else n
        self.follows_errors = problem.leverage and self.kind != NORMAL
        self.follows_path = self.follows_errors and "skew" in problem.names
        self.y, self.seen = arena.hold_doubles(problem.y.copy(), n), arena.hold_doubles(problem.seen, n)
        self.X = arena.hold_doubles(problem.X.ravel(), n * p)
        self.beta = arena.hold_doubles(problem.beta_start.copy(), p)
        self.prior_mean = arena.hold_doubles(problem.beta_prior[0], p)
        self.prior_precision = arena.hold_doubles(problem.beta_prior[1] ** -2, p)
        self.days, self.trial = new_days(arena, n, n_kept), new_days(arena, n, n_kept)
        self.u, self.work, self.unseen = arena.doubles(n), arena.doubles(n), arena.doubles(n)
        self.anchor, self.spread, self.residual = arena.doubles(n), arena.doubles(n), arena.doubles(n)
        self.r = self.v = arena.doubles(n)
        if self.follows_path:
            self.r, self.v_slope = arena.doubles(n), arena.doubles(n)
        for t in range(n):
            self.unseen[t] = self.path.shock_var[t] = 1 - self.seen[t]

    cdef double shift(self) noexcept nogil:
        """g less h, in the user's units."""
        return self.errors.log_typical - self.errors.log_variance - self.log_unit

    cdef void find_residuals(self) noexcept nogil:
        memcpy(self.residual, self.y, self.n * sizeof(double))
        dense.add_matrix_vector(-1, self.X, self.n, self.p, False, self.beta, self.residual)

    cdef Days part_of(self, Days days, Py_ssize_t first) noexcept nogil:
        cdef Py_ssize_t kept = 0 if self.kind == NORMAL else first
        return Days(days.g + first, days.loglik + kept, days.z + kept, days.w + first)

    cdef Days evaluate(self, Days days, const double* r, Py_ssize_t first, Py_ssize_t size) noexcept nogil:
        """Fill up to STRETCH of the days from their path and r, and return them."""
        cdef Days part = self.part_of(days, first)
        if self.follows_path:
            map_mixing(self.path, self.ar, days.g, self.v_slope, r, False, self.v, first, first + size)
        evaluate_days(self.errors, self.residual + first, self.seen + first, self.v + first, part, size)
        return part

    cdef Days draw(self, Days days, Py_ssize_t first, Py_ssize_t size) noexcept nogil:
        """As `evaluate`, for the path that u stands for. The stretches come in turn, after the path's `filter`."""
        self.path.draw(self.ar, self.u, days.g, first, size)
        return self.evaluate(days, self.r, first, size)

    cdef void add_gain(self, Py_ssize_t first, Py_ssize_t size) noexcept nogil:
        """Add to `work` each day's part of the log of the Metropolis ratio for `trial`, which was just evaluated."""
        if self.kind == NORMAL:
            self.evaluate(self.days, self.r, first, size)
        add_misfit(self.path, self.ar, self.part_of(self.trial, first), self.unseen, 1, self.work, first, size)
        add_misfit(self.path, self.ar, self.part_of(self.days, first), self.unseen, -1, self.work, first, size)

    cdef void evaluate_node(self, Py_ssize_t first, Py_ssize_t size, double g_side, double v) noexcept nogil:
        """Into the start of `trial`. Unless v follows the path, each day keeps its own v."""
        cdef Py_ssize_t t
        memcpy(self.trial.g, self.anchor + first, size * sizeof(double))
        axpy(g_side * ROOT_3, self.spread + first, self.trial.g, size)
        if self.follows_path:
            for t in range(size):
                self.work[t] = v
        evaluate_days(self.errors if self.follows_errors else self.anchor_errors, self.residual + first,
                      self.seen + first, self.work if self.follows_path else self.v + first, self.trial, size)

    cdef void linearise_stretch(self, Py_ssize_t first, Py_ssize_t size) noexcept nogil:
        cdef Py_ssize_t i, t
        cdef (double*)[4] sums = [self.path.weight, self.path.pull, self.path.shock, self.path.shock_slope]
        for i in range(4):
            sums[i] += first
            memset(sums[i], 0, size * sizeof(double))
        for i in range(-1, 2):
            self.evaluate_node(first, size, i, 0)
            add_node(self.trial, i, sums[0], sums[1], sums[2], sums[3], size)
            if self.follows_path and i == 0:  # the mean over v = -1 and 1 takes the place of this z
                axpy(-1, self.trial.z, sums[2], size)
        if self.follows_path:
            memset(self.v_slope + first, 0, size * sizeof(double))
            for i in range(-1, 2, 2):
                self.evaluate_node(first, size, 0, i)
                axpy(0.5, self.trial.z, sums[2], size)
                axpy(0.5 * i, self.trial.z, self.v_slope + first, size)
            for t in range(first, first + size):
                self.path.shock_var[t] = self.unseen[t] + self.v_slope[t] * self.v_slope[t]
        finish_nodes(self.anchor + first, self.spread + first, sums[0], sums[1], sums[2], sums[3], size)

    cdef void linearise(self) noexcept nogil:
        """Fit each day's quadratic and line by Gauss-Hermite quadrature about the anchor."""
        cdef Py_ssize_t first
        for first from 0 <= first < self.n by STRETCH:
            self.linearise_stretch(first, min(self.n - first, STRETCH))

    cdef const double* open_days(self) noexcept nogil:
        """For a move that changes the residuals or w: what turns each residual into its raw error."""
        if not self.is_stale:
            fill_inverse_scales(self.days.g, self.errors.log_typical, self.trial.g, self.n)
        self.is_stale = True
        return self.trial.g

    cdef void refresh(self) noexcept nogil:
        """Make the approximation and the days follow such moves."""
        cdef Py_ssize_t first, size
        if not self.is_stale:
            return
        for first from 0 <= first < self.n by STRETCH:
            size = min(self.n - first, STRETCH)
            self.linearise_stretch(first, size)
            if self.follows_path:
                map_mixing(self.path, self.ar, self.days.g, self.v_slope, self.v, True, self.r, first, first + size)
            if self.kind != NORMAL:
                self.evaluate(self.days, self.r, first, size)
        self.is_stale = False

    cdef int exchange(self, Checkpoint kept) except -1:
        cdef (double*)[6] arrays = [self.days.g, self.days.w, self.v, self.anchor, self.spread, self.y]
        for i in range(6):
            kept.doubles(arrays[i], self.n)
        kept.doubles(self.beta, self.p)
        self.anchor_errors.kind = self.kind
        return kept.doubles(&self.anchor_errors.log_variance, 7)
