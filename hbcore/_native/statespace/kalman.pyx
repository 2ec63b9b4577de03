"""The Kalman filter for x[t + 1] = T x[t] + c + N(0, Q) and y[t] = Z x[t] + N(0, H).

The elements of y[t] are taken one at a time (Koopman and Durbin, 2000), so gaps need no special case and nothing is
inverted. Where their errors are correlated and their gains need not be kept, block_update.pyx takes them at once if it
safely can. Once the covariance has stopped changing, to rounding, only the mean is updated until the next gap.
A diffuse or very wide start is held apart from the covariance, by augmented.pyx, until it can safely be added.
"""

from libc.math cimport INFINITY, fabs, isnan, sqrt
from libc.stdlib cimport free, realloc
from libc.string cimport memcpy

from hbcore._native.base.rng cimport normal
from hbcore._native.base.simd cimport cloned_void
from hbcore._native.base.unrolled cimport can_unroll, unrolled_void
from hbcore._native.linalg.givens cimport Equation, absorb_again, back_substitute
from hbcore._native.linalg.padded cimport (add_scaled, add_square, combine, copy_rows, has_settled, inner,
                                           padded_length, set_scaled, transpose)
from hbcore._native.statespace.augmented cimport (add_effects, add_moments, add_state_moments, augmented_size, collapse,
                                                  moments_size, move_effects, observe, pack, place_augmented, retract,
                                                  solve, split_start, unpack)
from hbcore._native.statespace.belief cimport (ROUNDING, SHARP, condition, decorrelate, decorrelate_values,
                                               factor_noise, gross_variance, semidefinite_root)
from hbcore._native.statespace.block_update cimport BLOCK_WORK, MOST_IN_BLOCK, update_at_once

import numpy as np

from hbcore._runtime import require_memory


cdef enum:
    N_SLOTS = 67  # a prime, with room for every pattern of gaps in six variables
    RETRY = 16    # steps after which the variables are again tried at once, when that was unsafe
    # The smoother loses digits where the steps after a collapse say far more than those before. Unless the start has
    # faded, it therefore waits for this fraction of the series.
    SMOOTHER_WAIT = 16
    UNCHECKED_BYTES = 1 << 24

cdef double MOST_STRAIN = 1e6  # leaves ten digits


cdef Path path_of(Arena arena, matrices, Py_ssize_t size, Py_ssize_t steps) except *:
    cdef Py_ssize_t length = len(matrices)
    if length != 1 and length < steps:
        raise ValueError(f"expected 1 or {steps} matrices, got {length}")
    return Path(arena.hold_doubles(matrices, length * size), size if length > 1 else 0)


cdef cloned_void load_moves(Kalman k, Py_ssize_t t) noexcept nogil:
    """A constant transition is loaded once. A constant state_cov is loaded with each first step: a fit changes it."""
    cdef Py_ssize_t ld = k.ld
    if k.transition.stride or not k.has_transition:
        copy_rows(k.transition.values + t * k.transition.stride, k.m, k.m, k.m, k.forth.dense, ld)
        transpose(k.forth.dense, ld, k.back.dense)
        k.has_transition, k.forth.indexed, k.back.indexed = True, False, False
    if t == 0 or k.state_cov.stride:
        copy_rows(k.state_cov.values + t * k.state_cov.stride, k.m, k.m, k.m, k.shock, ld)
        k.shock_rank = -1


cdef SparseRows new_rows(Arena arena, Py_ssize_t m, Py_ssize_t ld) except *:
    return SparseRows(m, ld, arena.doubles(ld * ld), arena.ints(ld + 1), arena.ints(m * m), False)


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
        if m > (24 if self.transition.stride else 8):
            self.sparse = (8 if self.transition.stride else 4) * np.count_nonzero(transition) < transition.size
        if p > 1:
            for i in range(len(obs_cov) * p * p):
                if self.obs_cov.values[i] != 0 and i % (p * p) % (p + 1):
                    self.correlated = True
                    break

        self.forth, self.back = new_rows(arena, m, ld), new_rows(arena, m, ld)
        self.shock, self.shock_root, self.earlier = arena.doubles(square), arena.doubles(square), arena.doubles(square)
        self.belief = Belief(m, ld, arena.doubles(square), arena.doubles(ld), arena.doubles(ld),
                             arena.doubles(2 * square))
        self.mean, self.spread = arena.doubles(ld), arena.doubles(ld)
        self.before, self.collapsed = arena.doubles(ld), arena.doubles(ld)
        self.entries, self.values, self.variances = arena.doubles(p * (ld + 2)), arena.doubles(p), arena.doubles(p)
        self.loadings = arena.doubles(max(<Py_ssize_t>RECORD_ROWS, padded_length(p)) * ld)
        self.moments_work = arena.doubles(moments_size(ld, padded_length(p)))
        place_augmented(&self.augmented, m, arena.doubles(augmented_size(ld)))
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
        self.start_root = self.arena.doubles((self.ld + 1) * self.ld)
        return 0

    cdef void load_transition(self, Py_ssize_t t) noexcept nogil:
        load_moves(self, t)

    cdef void load_observation(self, Py_ssize_t t, const double* y, bint first) noexcept nogil:
        """Set `rows`, `noise` and, if the errors are correlated, `values`; redoing only what has changed."""
        cdef Py_ssize_t p = self.p, i
        cdef const double* cov = self.obs_cov.values + t * self.obs_cov.stride
        cdef bint changed = first or self.obs_cov.stride != 0
        cdef size_t gaps = 0
        if self.correlated:
            if first:
                for i in range(self.n_slots):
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

    cdef int forward(self, Series* series, Rng* rng, bint replay, Py_ssize_t hold) except -1 nogil:
        """Filter a series. With `rng`, every mean and observation is perturbed by a draw of its own error, which makes
        the smoothed mean a draw of the states. `replay` reuses the recorded gains, and leaves the covariances alone.

        Before step `hold`, all that is wide in the start is held apart. Where a later step would lose digits to it, the
        pass starts again and holds it for twice as long.
        """
        cdef Py_ssize_t m = self.m, ld = self.ld, reached = 0
        cdef double at_start = 0
        self.hold = hold
        while True:
            copy_rows(series.belief, m, 1, m, self.mean, ld)
            if not replay:
                at_start = load_start(self, series)
            if rng != NULL:
                draw_start(self, rng, replay)
            series.impossible, series.cancellation, series.undetermined = -1, 0, False
            if can_unroll():
                sized_steps(self, series, rng, replay, &reached)
            else:
                steps(self, series, rng, replay, &reached, self.m, self.ld)
            if reached < 0:
                with gil:
                    raise MemoryError("the diffuse steps do not fit in memory; use filter(), or a shorter series")
            if replay or self.cancelled[0] or self.hold >= self.n:
                break
            if reached < self.n:
                self.hold = 2 * reached + m + 1
            elif rng != NULL and self.n_augmented < self.n and has_shrunk(self):
                self.hold = self.n
            else:
                break
        if replay:
            if self.n_augmented == self.n:
                estimate_again(self)
            return 0
        series.loglik += (solve(&self.augmented) if self.n_augmented == self.n else 0) - at_start
        copy_rows(self.mean, ld, 1, m, series.belief, m)
        copy_rows(self.belief.cov, ld, m, m, series.belief + m, m)
        pack(&self.augmented, self.n_augmented == self.n, series.belief)
        return 0


cdef double load_start(Kalman k, Series* series) noexcept nogil:
    """Returns the part of the earlier steps' log-likelihood that `solve` gave, and will now give afresh."""
    cdef Py_ssize_t m = k.m, ld = k.ld
    cdef Augmented* a = &k.augmented
    copy_rows(series.belief + m, m, m, m, k.belief.cov, ld)
    unpack(a, series.belief)
    k.load_transition(0)
    if k.hold or a.running.size and a.age == 0:
        propagate(k, &k.forth, &k.back, k.shock, k.earlier)
        add_scaled(1, k.shock, k.earlier, m * ld)  # two steps' disturbances, which reach a level through its slope
        split_start(a, &k.belief, k.earlier)
    k.n_augmented, k.next_try = k.n if a.running.size else 0, k.hold
    k.strain, k.most_strain = 0, INFINITY if a.running.size or k.hold else MOST_STRAIN
    note_variances(k)
    return solve(a) if a.running.size and a.age else 0


cdef inline void note_variances(Kalman k) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(k.m):
        k.collapsed[i] = k.belief.cov[i * k.ld + i]


cdef bint has_shrunk(Kalman k) noexcept nogil:
    """Whether a variance has fallen so far since the collapse that smoothing the means alone would lose digits."""
    cdef Py_ssize_t i
    cdef double last
    for i in range(k.m):
        last = k.belief.cov[i * k.ld + i] + k.shock[i * k.ld + i]
        if 0 < MOST_STRAIN * last < k.collapsed[i]:
            return True
    return False


cdef void draw_start(Kalman k, Rng* rng, bint replay) noexcept nogil:
    cdef Py_ssize_t ld = k.ld, j
    cdef double* variances = k.start_root + ld * ld
    if not replay:
        k.start_rank = semidefinite_root(&k.belief, k.belief.cov, k.start_root)
        set_scaled(1, k.augmented.running.variances, variances, ld)
    perturb(k, k.start_root, k.start_rank, rng)
    for j in range(k.augmented.running.size):
        k.augmented.running.values[j] = sqrt(variances[j]) * normal(rng) if variances[j] > 0 else 0


cdef inline void estimate_again(Kalman k) noexcept nogil:
    back_substitute(&k.augmented.running, k.augmented.estimate)


cdef bint make_room(Kalman k, Py_ssize_t t) noexcept nogil:
    """For step t in the history. False if there is none."""
    cdef Py_ssize_t capacity = min(2 * t + k.m, k.n)
    cdef Py_ssize_t size = capacity * (k.ld + k.p * RECORD_ROWS) * k.ld * sizeof(double)
    cdef void* history
    if t >= k.capacity:
        if size > UNCHECKED_BYTES:
            with gil:
                try:
                    require_memory(size, "The diffuse steps", "use a shorter series")
                except MemoryError:
                    return False
        history = realloc(k.history, size)
        if history == NULL:
            return False
        k.history, k.capacity = <double*>history, capacity
    return True


cdef bint stays_augmented(Kalman k, Py_ssize_t t, bint replay, Tally* tally) noexcept nogil:
    """Collapse the prediction for step t, if that is due and safe."""
    cdef Augmented* a = &k.augmented
    cdef double change
    cdef bint waits
    if replay:
        if t < k.n_augmented:
            return True
        estimate_again(k)
    else:
        if t < k.next_try or a.age == 0 or (a.running.n_flat and a.age < 2 * k.m):
            return True
        change, waits = solve(a), k.recording and SMOOTHER_WAIT * t < k.n
        if not collapse(a, &k.belief, waits):
            k.next_try = t + 2 + a.age // 2  # a try costs several steps
            if waits:
                k.next_try = min(k.next_try, k.n // SMOOTHER_WAIT + 1)
            return True
        tally.total -= 2 * change
        # The strain so far is not due to b, so a later collapse would not remove it.
        k.n_augmented, k.most_strain = t, max(MOST_STRAIN, 100 * k.strain)
        note_variances(k)
    add_effects(a, a.effects, a.estimate, k.mean)
    return False


cdef void observe_augmented(Kalman k, Series* series, Py_ssize_t t, Py_ssize_t i, const double* entry, bint replay,
                            Tally* tally) noexcept nogil:
    cdef const double* z = k.rows + i * k.ld
    cdef double* record = record_at(k, t, i) if k.recording else k.loadings
    cdef Equation equation = Equation(entry[k.ld + 1], k.variances[i], 1, 0, 0)
    if replay:
        absorb_again(&k.augmented.running, equation.value, record + k.ld)
        return
    observe(&k.augmented, z, entry, &equation, record)
    if equation.flat:
        count_variance(tally, equation.flat)
    elif equation.variance:
        tally.total += equation.value * equation.value / equation.variance
        count_variance(tally, equation.variance)
    elif contradicts(k, z, equation.value / sqrt(equation.growth), equation.gross):
        retract(&k.augmented, record)
        if series.impossible < 0:
            series.impossible = t


cdef void end_augmented_step(Kalman k, Series* series, Py_ssize_t t) noexcept nogil:
    """The smoother takes the moments given b, and the filter's user those given the data."""
    k.augmented.age += 1
    if k.recording:
        memcpy(effects_at(k, t), k.augmented.effects, k.ld * k.ld * sizeof(double))
    elif series.mean != NULL:
        add_state_moments(&k.augmented, series.mean + t * k.m, series.cov + t * k.m * k.m)


cdef inline void perturb(Kalman k, const double* root, Py_ssize_t rank, Rng* rng) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(rank):
        add_scaled(normal(rng), root + i * k.ld, k.mean, k.ld)


cdef void look_ahead(Kalman k, Py_ssize_t t, bint augmented, double* out) noexcept nogil:
    """The mean and covariance of y[t] under the current belief."""
    cdef Py_ssize_t m = k.m, p = k.p, ld = k.ld, i, j, c
    cdef const double* z = k.observation.values + t * k.observation.stride
    cdef double* spread = k.spread
    cdef double total
    for i in range(p):
        combine(k.belief.cov, z + i * m, m, ld, spread)
        out[i] = 0
        for c in range(m):
            out[i] += z[i * m + c] * k.mean[c]
        for j in range(i + 1):
            total = 0
            for c in range(m):
                total += z[j * m + c] * spread[c]
            total = (max(total, 0) if i == j else total) + k.obs_cov.values[t * k.obs_cov.stride + i * p + j]
            out[p + i * p + j] = out[p + j * p + i] = total
    if augmented:
        solve(&k.augmented)
        for i in range(p):
            combine(k.augmented.effects, z + i * m, m, ld, k.loadings + i * ld)
        add_moments(&k.augmented, k.loadings, NULL, p, out, out + p, k.moments_work)


cdef bint contradicts(Kalman k, const double* z, double innovation, double size) noexcept nogil:
    """Whether an observation that has no variance is further from its prediction than rounding explains.

    `size` is that of the prediction's terms, other than those from the mean.
    """
    cdef Py_ssize_t i
    for i in range(k.m):
        size += fabs(z[i] * k.mean[i])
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


cdef inline void note_strain(Kalman k, Series* series, const double* z, double variance,
                             double noise) noexcept nogil:
    """Compare the terms of an observation's variance with its noise and the latest two steps' disturbances."""
    cdef Py_ssize_t ld = k.ld, i, j
    cdef double gross = gross_variance(&k.belief, z), fresh = noise
    if noise > 0:
        series.cancellation = max(series.cancellation, gross / max(variance, noise))
    for i in range(k.m):
        fresh += z[i] * z[i] * k.shock[i * ld + i]
    if gross > MOST_STRAIN * fresh:
        for i in range(k.m):
            for j in range(k.m):
                fresh += (z[i] * k.forth.dense[i * ld + j]) ** 2 * k.shock[j * ld + j]
    if gross > k.strain * fresh:
        k.strain = gross / fresh if fresh else INFINITY


cdef double condition_carefully(Kalman k, Series* series, Py_ssize_t t, const double* z, double noise,
                                double* entry) noexcept nogil:
    """Also note how the variances cancel, beside the next disturbance. That of a state observed alone is exact."""
    cdef Py_ssize_t ld = k.ld, i, n_seen = 0
    cdef const double* shock = k.state_cov.values + max(min(t, k.n - 2) + k.resumed, 0) * k.state_cov.stride
    cdef double* before = k.before
    cdef double variance, after
    for i in range(k.m):
        before[i] = k.belief.cov[i * ld + i]
        n_seen += z[i] != 0
    variance = condition(&k.belief, z, noise, entry, entry + ld)
    if not noise > 0:
        return variance
    for i in range(k.m):
        after = k.belief.cov[i * ld + i] + shock[i * k.m + i]
        if after > 0 and not (n_seen == 1 and z[i] != 0):
            series.cancellation = max(series.cancellation, before[i] / after)
    return variance


cdef inline void steps(Kalman k, Series* series, Rng* rng, bint replay, Py_ssize_t* reached, Py_ssize_t height,
                       Py_ssize_t ld) noexcept nogil:
    """Sets `reached` to the step at which the strain became too great, to -1 if memory ran out, or else to n."""
    cdef Py_ssize_t m = k.m, p = k.p, t, i, move, streak = 0, saved = -2
    cdef Belief* belief = &k.belief
    cdef double* mean = k.mean
    cdef double* spread = k.spread
    cdef double* cov = belief.cov
    cdef double* entry
    cdef const double* y
    cdef const double* z
    cdef double variance, innovation
    cdef Tally tally = Tally(1, 0, 0)
    cdef bint moves_vary = k.transition.stride or k.state_cov.stride
    cdef bint rows_vary = k.observation.stride or k.obs_cov.stride
    cdef bint can_settle = not (moves_vary or rows_vary or replay or series.ahead != NULL), frozen = replay
    cdef bint can_block = k.block.p and k.n and not k.recording, at_once, gap, noisy
    cdef bint augmented = k.n_augmented > 0
    cdef Py_ssize_t next_block = 1
    reached[0] = k.n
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
        at_once = can_block and t >= next_block and not (frozen or augmented or can_settle and streak & 15 >= 12)
        if at_once:
            load_block(k, t, False)
        elif t == 0 or rows_vary or k.correlated:  # early, so that its divisions overlap the transition
            k.load_observation(t, y, t == 0)

        if move >= 0:
            if moves_vary:
                k.load_transition(move)
            combine(k.back.dense, mean, height, ld, spread)
            set_scaled(1, spread, mean, ld)
            if series.offsets != NULL:
                for i in range(m):
                    mean[i] += series.offsets[move * m + i]
            if rng != NULL:
                if k.shock_rank < 0:
                    k.shock_rank = semidefinite_root(belief, k.shock, k.shock_root)
                perturb(k, k.shock_root, k.shock_rank, rng)
            if not frozen:
                propagate(k, &k.forth, &k.back, cov, cov)
                add_scaled(1, k.shock, cov, height * ld)
                if augmented:
                    move_effects(&k.augmented, &k.forth)
        if augmented:
            augmented = stays_augmented(k, t, replay, &tally)
            if augmented and k.recording and not make_room(k, t):
                reached[0] = -1
                break
        if series.ahead != NULL:
            look_ahead(k, t, augmented, series.ahead + t * (1 + p) * p)

        if at_once and update_at_once(&k.block, y, belief, mean):
            count_variance(&tally, k.block.product)
            tally.total, tally.count = tally.total + k.block.squares, tally.count + (p - 1 - k.block.n_missing)
        elif at_once:
            at_once, next_block = False, t + RETRY
            k.load_observation(t, y, False)
        if k.correlated:
            y = k.values
        for i in range(p):
            if at_once:
                break
            if isnan(y[i]):
                continue
            z = k.rows + i * ld
            entry = k.record + (t * p + i) * (ld + 2) if replay else k.entries + i * (ld + 2)
            if not frozen:
                combine(cov, z, height, ld, spread)
                variance = inner(z, spread, ld) + k.noise[i]
                noisy = SHARP * variance < k.noise[i] <= variance
                if t < 2 * m or t & 15 == 0 or not noisy:
                    note_strain(k, series, z, variance, k.noise[i])
                if noisy or keeps_digits(cov, z, spread, variance, m, ld):
                    entry[ld] = 1 / variance
                    set_scaled(entry[ld], spread, entry, ld)
                    add_square(-entry[ld], spread, height, ld, cov)
                else:
                    variance = condition_carefully(k, series, t, z, k.noise[i], entry)
                k.variances[i] = variance
            innovation = y[i] - inner(z, mean, ld)
            if rng != NULL:
                innovation += sqrt(k.noise[i]) * normal(rng)
            add_scaled(innovation, entry, mean, ld)
            entry[ld + 1] = innovation
            if augmented:
                observe_augmented(k, series, t, i, entry, replay, &tally)
            elif replay:
                continue
            elif k.variances[i] != 0:
                tally.total += innovation * innovation * entry[ld]
                count_variance(&tally, k.variances[i])
            elif series.impossible < 0 and contradicts(k, z, innovation, 0):
                series.impossible = t
            if k.recording and not replay:
                copy_rows(entry, 0, 1, ld + 2, k.record + (t * p + i) * (ld + 2), 0)

        if k.recording:
            k.repeats[t] = frozen
        if series.mean != NULL:
            copy_rows(mean, ld, 1, m, series.mean + t * m, m)
        if series.cov != NULL and not replay:
            copy_rows(cov, ld, m, m, series.cov + t * m * m, m)
        if frozen:
            continue
        if augmented:
            end_augmented_step(k, series, t)
        elif k.strain > k.most_strain:
            reached[0] = t
            break
        elif can_settle:
            if streak & 15 == 14:
                set_scaled(1, cov, k.earlier, m * ld)
                saved = t
            elif streak & 15 == 15 and saved == t - 1:
                frozen = has_settled(cov, k.earlier, m, ld)
    series.loglik = log_likelihood(&tally) if series.impossible < 0 else -INFINITY


cdef unrolled_void sized_steps(Kalman k, Series* series, Rng* rng, bint replay, Py_ssize_t* reached) noexcept nogil:
    """Constant sizes let the compiler unroll the loops over rows. Rows of padding are zero, and do no harm."""
    if k.m <= 4:
        steps(k, series, rng, replay, reached, 4, 4)
    elif k.m <= 8:
        steps(k, series, rng, replay, reached, 8, 8)
    elif k.m <= 10:
        steps(k, series, rng, replay, reached, 10, 12)
    else:
        steps(k, series, rng, replay, reached, k.m, k.ld)
