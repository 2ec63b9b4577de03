"""The Kalman filter for x[t + 1] = T x[t] + c + N(0, Q) and y[t] = Z x[t] + N(0, H).

The elements of y[t] are taken one at a time (Koopman and Durbin, 2000), so gaps need no special case and nothing is
inverted. Where their errors are correlated and their gains need not be kept, block_update.pyx takes them at once if it
safely can. Once the covariance has stopped changing, to rounding, only the mean is updated until the next gap.
"""

from libc.math cimport INFINITY, copysign, fabs, isnan, sqrt
from libc.stdlib cimport free, realloc
from libc.string cimport memcpy, memset

from hbcore._native.belief cimport (ROUNDING, SHARP, condition, decorrelate, decorrelate_values, factor_noise,
                                    flat_loading, gross_variance, move_flat, semidefinite_root)
from hbcore._native.block_update cimport BLOCK_WORK, MOST_IN_BLOCK, update_at_once
from hbcore._native.padded cimport (add_scaled, add_square, combine, copy_rows, has_settled, inner, padded_length,
                                    sandwich, set_scaled, transpose)
from hbcore._native.rng cimport normal
from hbcore._native.simd cimport cloned_void

import numpy as np

from hbcore._runtime import require_memory


cdef enum:
    N_SLOTS = 67  # a prime, with room for every pattern of gaps in six variables
    RETRY = 16    # steps after which the variables are again tried at once, when that was unsafe


cdef Path path_of(Arena arena, matrices, Py_ssize_t size, Py_ssize_t steps) except *:
    cdef Py_ssize_t length = len(matrices)
    if length != 1 and length < steps:
        raise ValueError(f"expected 1 or {steps} matrices, got {length}")
    return Path(arena.hold_doubles(matrices, length * size), size if length > 1 else 0)


cdef cloned_void load_moves(Kalman k, Py_ssize_t t) noexcept nogil:
    """What is constant is loaded only with the first step."""
    cdef Py_ssize_t ld = k.ld
    if t == 0 or k.transition.stride:
        copy_rows(k.transition.values + t * k.transition.stride, k.m, k.m, k.m, k.forth, ld)
        transpose(k.forth, ld, k.back)
    if t == 0 or k.state_cov.stride:
        copy_rows(k.state_cov.values + t * k.state_cov.stride, k.m, k.m, k.m, k.shock, ld)
        k.shock_rank = -1


cdef inline void load_block(Kalman k, Py_ssize_t t, bint first) noexcept nogil:
    cdef Py_ssize_t m = k.m, p = k.p, lp = padded_length(p), i, j
    cdef const double* rows = k.observation.values + t * k.observation.stride
    cdef double* columns = k.block.columns
    if first or k.observation.stride:
        for i in range(p):
            for j in range(m):
                columns[j * lp + i] = rows[i * m + j]
    if first or k.obs_cov.stride:
        copy_rows(k.obs_cov.values + t * k.obs_cov.stride, p, p, p, k.block.noise, lp)


cdef inline Py_ssize_t slot_size(Kalman k) noexcept nogil:
    return padded_length(k.p * (k.ld + 2 + k.p * k.correlated))


cdef inline void choose_slot(Kalman k, Py_ssize_t slot) noexcept nogil:
    k.rows = k.slots + slot * slot_size(k)
    k.noise = k.rows + k.p * k.ld
    k.absent, k.lower = <int*>(k.noise + k.p), k.noise + 2 * k.p


cdef class Kalman:
    """The matrices of n steps, each stacked along a first axis, and the work space to filter one series at a time."""

    def __init__(self, transition, observation, state_cov, obs_cov, Py_ssize_t n, bint resumed):
        cdef Py_ssize_t m = observation.shape[2], p = observation.shape[1], ld = padded_length(m), square = ld * ld, i
        cdef Arena arena = Arena()
        self.arena, self.n, self.m, self.p, self.ld, self.resumed = arena, n, m, p, ld, resumed
        self.cancelled = &self.stop
        self.transition = path_of(arena, transition, m * m, n - 1 + resumed)
        self.state_cov = path_of(arena, state_cov, m * m, n - 1 + resumed)
        self.observation = path_of(arena, observation, p * m, n)
        self.obs_cov = path_of(arena, obs_cov, p * p, n)
        self.sparse = m > 24 and 8 * np.count_nonzero(transition) < transition.size
        for i in range(len(obs_cov) * p * p if p > 1 else 0):
            if self.obs_cov.values[i] != 0 and i % (p * p) % (p + 1):
                self.correlated = True
                break

        self.forth = arena.doubles(9 * square + 12 * ld + p * (ld + 4))
        self.back, self.shock, self.shock_root = self.forth + square, self.forth + 2 * square, self.forth + 3 * square
        self.earlier = self.forth + 4 * square
        self.belief = Belief(m, ld, 0, self.forth + 5 * square, self.forth + 6 * square, self.forth + 7 * square)
        self.vectors = self.forth + 9 * square + 4 * ld
        self.entries = self.vectors + 8 * ld
        self.values, self.variances = self.entries + p * (ld + 2), self.entries + p * (ld + 3)
        self.n_slots = N_SLOTS if self.correlated and self.obs_cov.stride == 0 and p <= 32 and n > N_SLOTS else 1
        self.slots = arena.doubles(self.n_slots * slot_size(self))
        choose_slot(self, 0)
        if self.correlated and 3 <= p <= MOST_IN_BLOCK and m <= MOST_IN_BLOCK:
            self.block.p, self.block.work = p, arena.doubles(BLOCK_WORK)
            self.block.columns = arena.doubles(ld * padded_length(p))
            self.block.noise = arena.doubles(p * padded_length(p))

    def __dealloc__(self):
        free(self.history)

    def cancel(self):
        self.stop = True

    cdef bint is_scalar(self) noexcept nogil:
        return self.m == 1 and self.p == 1

    cdef int keep_record(self) except -1:
        cdef Py_ssize_t size = self.n * self.p * (self.ld + 2)
        require_memory(8 * size, "The smoother's gains", "use filter(), or a shorter series")
        self.record, self.repeats = self.arena.doubles(size), <char*>self.arena.zeros(self.n)
        return 0

    cdef bint keep_flat(self, Py_ssize_t t) noexcept nogil:
        """Add this step's diffuse directions to the history. False if there is no room."""
        cdef Py_ssize_t size = self.m * self.ld + 1, capacity = min(2 * t + self.m, self.n)
        cdef void* history
        if t >= self.capacity:
            history = realloc(self.history, capacity * size * sizeof(double))
            if history == NULL:
                return False
            self.history, self.capacity = <double*>history, capacity
        memcpy(self.history + t * size, self.belief.flat, (size - 1) * sizeof(double))
        self.history[(t + 1) * size - 1], self.n_diffuse = self.belief.rank, t + 1
        return True

    cdef void load_transition(self, Py_ssize_t t) noexcept nogil:
        load_moves(self, t)

    cdef void load_observation(self, Py_ssize_t t, const double* y, bint first) noexcept nogil:
        """Set `rows`, `noise` and, if the errors are correlated, `values`; redoing only what has changed."""
        cdef Py_ssize_t p = self.p, i
        cdef const double* cov = self.obs_cov.values + t * self.obs_cov.stride
        cdef bint changed = first or self.obs_cov.stride != 0
        cdef size_t gaps = 0
        if self.correlated:
            for i in range(self.n_slots if first else 0):
                choose_slot(self, i)
                self.absent[0] = -1
            if self.n_slots > 1:
                for i in range(p):
                    gaps = 2 * gaps + (isnan(y[i]) != 0)
                choose_slot(self, gaps % N_SLOTS)
            for i in range(p):
                changed |= self.absent[i] != (isnan(y[i]) != 0)
                self.absent[i], self.values[i] = isnan(y[i]) != 0, y[i]
            if changed:
                factor_noise(cov, y, p, self.lower, self.noise)
            decorrelate_values(self.lower, p, self.values)
        elif changed:
            for i in range(p):
                self.noise[i] = cov[i * p + i]
        if changed or self.observation.stride:
            copy_rows(self.observation.values + t * self.observation.stride, self.m, p, self.m, self.rows, self.ld)
            if self.correlated:
                decorrelate(self.lower, p, self.rows, self.ld)

    cdef int forward(self, Series* series, Rng* rng, bint replay) except -1 nogil:
        """Filter a series. With `rng`, every mean and observation is perturbed by a draw of its own error, which makes
        the smoothed mean a draw of the states. `replay` reuses the recorded gains, and leaves the covariances alone.
        """
        cdef Py_ssize_t m = self.m, ld = self.ld, i
        cdef Belief* belief = &self.belief
        cdef double* flat = series.belief + m * (1 + m)
        cdef bint failed = False
        copy_rows(series.belief, m, 1, m, self.vectors, ld)
        copy_rows(series.belief + m, m, m, m, belief.cov, ld)
        belief.rank = 0
        if not replay:
            self.n_diffuse = 0
            for i in range(m):
                copy_rows(flat + i * m, m, 1, m, belief.flat + belief.rank * ld, ld)
                belief.rank += inner(belief.flat + belief.rank * ld, belief.flat + belief.rank * ld, ld) != 0
            self.load_transition(0)
        if rng != NULL:
            perturb(self, self.earlier, semidefinite_root(belief, belief.cov, self.earlier), rng)
        series.impossible, series.cancellation, series.undetermined = -1, 0, False
        sized_steps(self, series, rng, replay, &failed)
        if failed:
            with gil:
                raise MemoryError("the diffuse steps do not fit in memory; give the states an initial_cov")
        copy_rows(self.vectors, ld, 1, m, series.belief, m)
        copy_rows(belief.cov, ld, m, m, series.belief + m, m)
        memset(flat, 0, m * m * sizeof(double))
        copy_rows(belief.flat, ld, belief.rank, m, flat, m)
        return 0


cdef inline void perturb(Kalman k, const double* root, Py_ssize_t rank, Rng* rng) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(rank):
        add_scaled(normal(rng), root + i * k.ld, k.vectors, k.ld)


cdef void mark_diffuse(const Belief* belief, double* cov) noexcept nogil:
    cdef Py_ssize_t m = belief.m, i, j, row
    cdef double total, gross, term
    for i in range(m):
        for j in range(m):
            total = gross = 0
            for row in range(belief.rank):
                term = belief.flat[row * belief.ld + i] * belief.flat[row * belief.ld + j]
                total, gross = total + term, gross + fabs(term)
            if fabs(total) > ROUNDING * gross:
                cov[i * m + j] = copysign(INFINITY, total)


cdef void look_ahead(Kalman k, Py_ssize_t t, double* out) noexcept nogil:
    """The mean and covariance of y[t] under the current belief."""
    cdef Py_ssize_t m = k.m, p = k.p, ld = k.ld, i, j, c
    cdef const double* z = k.observation.values + t * k.observation.stride
    cdef double* spread = k.vectors + ld
    cdef double total, infinite
    for i in range(p):
        combine(k.belief.cov, z + i * m, m, ld, spread)
        out[i] = 0
        for c in range(m):
            out[i] += z[i * m + c] * k.vectors[c]
        for j in range(i + 1):
            total = infinite = 0
            for c in range(m):
                total += z[j * m + c] * spread[c]
            for c in range(k.belief.rank):
                infinite += flat_loading(&k.belief, c, z + i * m) * flat_loading(&k.belief, c, z + j * m)
            total = (max(total, 0) if i == j else total) + k.obs_cov.values[t * k.obs_cov.stride + i * p + j]
            out[p + i * p + j] = out[p + j * p + i] = copysign(INFINITY, infinite) if infinite else total


cdef bint contradicts(Kalman k, const double* z, double innovation) noexcept nogil:
    """Whether an observation that has no variance is further from its prediction than rounding explains."""
    cdef double size = 0
    cdef Py_ssize_t i
    for i in range(k.m):
        size += fabs(z[i] * k.vectors[i])
    return fabs(innovation) > 1e-8 * size + 10 * sqrt(ROUNDING * gross_variance(&k.belief, z))


cdef inline bint keeps_digits(const double* cov, const double* z, const double* spread, double variance, Py_ssize_t m,
                              Py_ssize_t ld) noexcept nogil:
    """Whether, with little or no noise, neither the observation's variance nor any state's cancels."""
    cdef Py_ssize_t i
    for i in range(m):
        if (spread[i] * spread[i] > (1 - SHARP) * variance * cov[i * ld + i]
                or not variance > SHARP * z[i] * z[i] * cov[i * ld + i]):
            return False
    return variance > 1e-100


cdef double condition_carefully(Kalman k, Series* series, const double* z, double noise,
                                double* entry) noexcept nogil:
    """Also note by how much the variances cancel. That of a state which is observed alone is exact."""
    cdef Py_ssize_t ld = k.ld, i, n_seen = 0
    cdef double* before = k.vectors + 2 * ld
    cdef double variance, after
    for i in range(k.m):
        before[i] = k.belief.cov[i * ld + i]
        n_seen += z[i] != 0
    variance = condition(&k.belief, z, noise, entry, entry + ld)
    for i in range(k.m if noise > 0 else 0):
        after = k.belief.cov[i * ld + i] + k.shock[i * ld + i]
        if after > 0 and not (n_seen == 1 and z[i] != 0):
            series.cancellation = max(series.cancellation, before[i] / after)
    return variance


cdef inline void steps(Kalman k, Series* series, Rng* rng, bint replay, bint* failed, Py_ssize_t height,
                       Py_ssize_t ld) noexcept nogil:
    cdef Py_ssize_t m = k.m, p = k.p, t, i, move, streak = 0, saved = -2
    cdef Belief* belief = &k.belief
    cdef double* mean = k.vectors
    cdef double* spread = k.vectors + ld
    cdef double* cov = belief.cov
    cdef double* entry
    cdef const double* y
    cdef const double* z
    cdef double variance, innovation
    cdef Tally tally = Tally(1, 0, 0)
    cdef bint moves_vary = k.transition.stride or k.state_cov.stride
    cdef bint rows_vary = k.observation.stride or k.obs_cov.stride
    cdef bint can_settle = not (moves_vary or rows_vary or replay or series.ahead != NULL), frozen = replay
    cdef bint can_block = k.block.p and k.n and rng == NULL and k.record == NULL, at_once, gap
    cdef Py_ssize_t next_block = 1
    if can_block:
        load_block(k, 0, True)
    for t in range(k.n):
        if k.cancelled[0]:
            break
        y, move = series.y + t * p, t - 1 + k.resumed
        gap = False
        for i in range(p):
            gap |= y[i] != y[i]
        streak, frozen = (streak + 1) * (1 - gap), replay | (frozen & (1 - gap))
        # The steps that show the covariance to have settled must leave their gains.
        at_once = can_block and t >= next_block and not (frozen or belief.rank or can_settle and streak & 15 >= 12)
        if at_once:
            load_block(k, t, False)
        elif t == 0 or rows_vary or k.correlated:  # early, so that its divisions overlap the transition
            k.load_observation(t, y, t == 0)

        if move >= 0:
            if moves_vary:
                k.load_transition(move)
            combine(k.back, mean, height, ld, spread)
            set_scaled(1, spread, mean, ld)
            if series.offsets != NULL:
                for i in range(m):
                    mean[i] += series.offsets[move * m + i]
            if rng != NULL:
                if k.shock_rank < 0:
                    k.shock_rank = semidefinite_root(belief, k.shock, k.shock_root)
                perturb(k, k.shock_root, k.shock_rank, rng)
            if not frozen:
                sandwich(k.forth, k.back, k.sparse, cov, m, belief.work + 4 * ld, cov)
                add_scaled(1, k.shock, cov, height * ld)
                if belief.rank:
                    move_flat(belief, k.forth)
        if series.ahead != NULL:
            look_ahead(k, t, series.ahead + t * (1 + p) * p)

        if at_once and update_at_once(&k.block, y, belief, mean):
            count_variance(&tally, k.block.product)
            tally.total, tally.count = tally.total + k.block.squares, tally.count + (p - 1 - k.block.n_missing)
        elif at_once:
            at_once, next_block = False, t + RETRY
            k.load_observation(t, y, False)
        if k.correlated:
            y = k.values
        for i in range(0 if at_once else p):
            if isnan(y[i]):
                continue
            z = k.rows + i * ld
            entry = k.record + (t * p + i) * (ld + 2) if replay else k.entries + i * (ld + 2)
            if not frozen:
                combine(cov, z, height, ld, spread)
                variance = inner(z, spread, ld) + k.noise[i]
                if (t < 2 * m or t & 15 == 0) and k.noise[i] > 0:
                    series.cancellation = max(series.cancellation,
                                              gross_variance(belief, z) / max(variance, k.noise[i]))
                if belief.rank == 0 and (SHARP * variance < k.noise[i] <= variance
                                         or keeps_digits(cov, z, spread, variance, m, ld)):
                    entry[ld] = 1 / variance
                    set_scaled(entry[ld], spread, entry, ld)
                    add_square(-entry[ld], spread, height, ld, cov)
                else:
                    variance = condition_carefully(k, series, z, k.noise[i], entry)
                k.variances[i] = variance
            innovation = y[i] - inner(z, mean, ld)
            if rng != NULL:
                innovation += sqrt(k.noise[i]) * normal(rng)
            add_scaled(innovation, entry, mean, ld)
            entry[ld + 1] = innovation
            if replay:
                continue
            if k.variances[i] != 0:
                tally.total += innovation * innovation * entry[ld]
                count_variance(&tally, k.variances[i])
            elif series.impossible < 0 and contradicts(k, z, innovation):
                series.impossible = t
            if k.record != NULL:
                copy_rows(entry, 0, 1, ld + 2, k.record + (t * p + i) * (ld + 2), 0)

        if k.record != NULL:
            k.repeats[t] = frozen
        if series.mean != NULL:
            copy_rows(mean, ld, 1, m, series.mean + t * m, m)
        if series.cov != NULL and not replay:
            copy_rows(cov, ld, m, m, series.cov + t * m * m, m)
            if belief.rank and k.record == NULL:
                mark_diffuse(belief, series.cov + t * m * m)
            elif belief.rank and not k.keep_flat(t):
                failed[0] = True
                break
        if can_settle and not frozen and belief.rank == 0:
            if streak & 15 == 14:
                set_scaled(1, cov, k.earlier, m * ld)
                saved = t
            elif streak & 15 == 15 and saved == t - 1:
                frozen = has_settled(cov, k.earlier, m, ld)
    series.loglik = log_likelihood(&tally) if series.impossible < 0 else -INFINITY


cdef cloned_void sized_steps(Kalman k, Series* series, Rng* rng, bint replay, bint* failed) noexcept nogil:
    """Constant sizes let the compiler unroll the loops over rows. Rows of padding are zero, and do no harm."""
    if k.m <= 4:
        steps(k, series, rng, replay, failed, 4, 4)
    elif k.m <= 8:
        steps(k, series, rng, replay, failed, 8, 8)
    elif k.m <= 10:
        steps(k, series, rng, replay, failed, 10, 12)
    else:
        steps(k, series, rng, replay, failed, k.m, k.ld)
