"""The backward pass: smoothed states, joint draws of them, and the score of the variances.

It is the recursion for r and N of Durbin and Koopman (2012, section 6.4), which inverts nothing. Its smoothed
covariance, P - P N P, cancels where the later data say far more than the earlier. Those steps condition the state on
the next one instead (Rauch, Tung and Striebel, 1965), which only adds variances. The steps that hold a diffuse start
apart also need augmented_smoother.pyx.
"""

from libc.math cimport isnan
from libc.string cimport memcpy, memset

from hbcore._native.base.arena cimport Arena
from hbcore._native.base.cache cimport prefetch
from hbcore._native.base.simd cimport cloned_void
from hbcore._native.linalg.padded cimport (add_scaled, add_square, combine, copy_rows, has_settled, inner, set_scaled,
                                           subtract_cross, transpose)
from hbcore._native.linalg.products cimport sandwich
from hbcore._native.statespace.augmented cimport add_effects, packed_size
from hbcore._native.statespace.augmented_smoother cimport (add_spread, find_spread, move_slopes, observe_slopes,
                                                           place_sensitivity, revise_estimate, sensitivity_size,
                                                           separate, start_sensitivity)
from hbcore._native.statespace.belief cimport SHARP, Belief, condition, decorrelate, factor_noise
from hbcore._native.statespace.kalman cimport effects_at, propagate, record_at

from hbcore._runtime import require_memory


cdef class Smoother:
    def __init__(self, Kalman kalman not None):
        cdef Py_ssize_t square = kalman.ld * kalman.ld
        cdef Arena arena = kalman.arena
        self.kalman = kalman
        kalman.keep_record()
        self.information, self.smoothed, self.gain = arena.doubles(square), arena.doubles(square), arena.doubles(square)
        self.rows, self.mixing, self.lower = arena.doubles(square), arena.doubles(square), arena.doubles(square)
        self.earlier, self.noise = arena.doubles(square), arena.doubles(kalman.ld)
        self.state_score, self.obs_score = arena.doubles(kalman.ld), arena.doubles(kalman.p)
        self.r, self.shift = arena.doubles(kalman.ld), arena.doubles(kalman.ld)
        self.spare, self.surprise = arena.doubles(kalman.ld), arena.doubles(kalman.ld)
        self.start = arena.doubles(packed_size(kalman.m))
        place_sensitivity(&self.sensitivity, kalman.ld, arena.doubles(sensitivity_size(kalman.ld)))

    cdef int prepare_draws(self) except -1:
        cdef Py_ssize_t size = self.kalman.n * self.kalman.m * self.kalman.m
        require_memory(8 * size, "Drawing the states", "use a shorter series or fewer states")
        self.filtered = self.kalman.arena.doubles(size)
        return 0

    cdef int draw(self, Series* series, Rng* rng, bint replay) except -1 nogil:
        """Write one draw to `series.mean`. `replay` says that the draw before had the same series and matrices."""
        cdef double* start = series.belief
        memcpy(self.start, start, packed_size(self.kalman.m) * sizeof(double))
        series.belief, series.cov = self.start, self.filtered
        self.kalman.recording = True
        self.kalman.forward(series, rng, replay, 0)
        self.kalman.recording = False
        self.backward(series, True)
        series.belief = start
        return 0

    cdef int smooth(self, Series* series) except -1 nogil:
        """Filter and smooth; or, if the series has no room for the moments, find the scores."""
        cdef Py_ssize_t size = packed_size(self.kalman.m) * sizeof(double)
        memcpy(self.start, series.belief, size)
        self.kalman.recording = True
        self.kalman.forward(series, NULL, False, 0)
        if not self.backward(series, False):
            memcpy(series.belief, self.start, size)
            self.kalman.forward(series, NULL, False, self.kalman.n)
            self.backward(series, False)
        self.kalman.recording = False
        return 0

    cdef bint backward(self, Series* series, bint means_only) noexcept nogil:
        """False if the collapse came too early to be undone accurately."""
        cdef bint accurate = True
        memset(self.information, 0, self.kalman.ld * self.kalman.ld * sizeof(double))
        memset(self.state_score, 0, self.kalman.ld * sizeof(double))
        memset(self.obs_score, 0, self.kalman.p * sizeof(double))
        memset(self.r, 0, self.kalman.ld * sizeof(double))
        memset(self.shift, 0, self.kalman.ld * sizeof(double))
        series.undetermined = self.kalman.n_augmented > 0 and self.kalman.augmented.solved.n_flat > 0
        if not self.kalman.cancelled[0]:  # or the record is incomplete
            sized_steps(self, self.kalman, series, means_only, &accurate)
        return accurate


cdef void regress_on_next(Smoother s, Kalman k, Py_ssize_t t) noexcept nogil:
    """Condition the belief, whose covariance is the filtered one at t, on the next state; and write the gain."""
    cdef Py_ssize_t m = k.m, ld = k.ld, i, j
    cdef Belief* belief = &k.belief
    cdef double* step_gain = s.spare
    cdef double* surprise = s.surprise
    cdef double* gain = k.earlier
    cdef double precision
    factor_noise(k.state_cov.values + t * k.state_cov.stride, NULL, m, s.lower, s.noise)
    memcpy(s.rows, k.forth.dense, m * ld * sizeof(double))
    memset(s.mixing, 0, m * ld * sizeof(double))
    memset(gain, 0, m * ld * sizeof(double))
    for i in range(m):
        s.mixing[i * ld + i] = 1
    decorrelate(s.lower, m, s.rows, ld)
    decorrelate(s.lower, m, s.mixing, ld)
    for i in range(m):
        if k.cancelled[0]:
            return
        condition(belief, s.rows + i * ld, s.noise[i], step_gain, &precision)
        combine(gain, s.rows + i * ld, m, ld, surprise)
        add_scaled(-1, s.mixing + i * ld, surprise, ld)
        for j in range(m):
            add_scaled(-step_gain[j], surprise, gain + j * ld, ld)
    transpose(gain, ld, s.gain)


cdef inline void foresee(const double* values, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(min((count + 7) >> 3, 128)):
        prefetch(values + 8 * i)


cdef inline bint smooth_step(Smoother s, Kalman k, Series* series, Py_ssize_t t, bint means_only, Py_ssize_t height,
                             Py_ssize_t ld) noexcept nogil:
    """On entry `shift` is the smoothed less the predicted mean at t + 1; on exit, less the filtered mean at t.

    Returns whether the step was an ordinary one.
    """
    cdef Py_ssize_t m = k.m, i
    cdef double* shift = s.shift
    cdef double* spare = s.spare
    cdef double* cov = k.belief.cov
    cdef double* work = k.belief.matrices
    cdef double* out = series.cov + t * m * m
    cdef bint regress = False
    copy_rows(out, m, m, m, cov, ld)
    if t >= 4 and m <= 32:  # the processor does not foresee blocks that are read forwards but visited backwards
        foresee(out - 4 * m * m, m * m)
        foresee(k.record + (t - 4) * k.p * (ld + 2), k.p * (ld + 2))
        foresee(k.transition.values + (t - 4) * k.transition.stride, k.transition.stride)
        foresee(k.state_cov.values + (t - 4) * k.state_cov.stride, k.state_cov.stride)
        foresee(k.observation.values + (t - 4) * k.observation.stride, k.observation.stride)
    if not means_only:
        sandwich(cov, cov, s.information, m, work, s.smoothed)
        for i in range(m):
            regress |= s.smoothed[i * ld + i] > (1 - SHARP) * cov[i * ld + i]
            regress |= SHARP * cov[i * ld + i] * s.information[i * ld + i] > 1
    if not regress:
        combine(cov, s.r, height, ld, shift)
        if not means_only:
            add_scaled(-1, s.smoothed, cov, height * ld)
    else:
        regress_on_next(s, k, t)
        combine(s.gain, shift, m, ld, spare)
        set_scaled(1, spare, shift, ld)
        copy_rows(s.sensitivity.conditional if t < k.n_augmented else out + m * m, m, m, m, s.smoothed, ld)
        sandwich(k.earlier, s.gain, s.smoothed, m, work, s.smoothed)
        add_scaled(1, s.smoothed, cov, m * ld)
    if not means_only:
        copy_rows(cov, ld, m, m, out, m)
    for i in range(m):
        series.mean[t * m + i] += shift[i]
    return not regress


cdef bint enter_augmented(Smoother s, Kalman k, Series* series, bint means_only) noexcept nogil:
    """On coming back to the collapse, or at the last step if there was none. False if that would lose digits."""
    cdef const double* smoothed = series.cov + k.n_augmented * k.m * k.m if series.mean != NULL else NULL
    start_sensitivity(&s.sensitivity, &k.augmented, means_only)
    if k.n_augmented == k.n:
        return True
    revise_estimate(&s.sensitivity, &k.augmented, s.r, s.shift)
    return means_only or separate(&s.sensitivity, &k.augmented, s.information, smoothed)


cdef void start_augmented_step(Smoother s, Kalman k, Series* series, Py_ssize_t t, bint means_only) noexcept nogil:
    """What b adds to the scores of the move from t, and to the filtered mean at t."""
    cdef Py_ssize_t m = k.m, ld = k.ld, i
    if not means_only and t < k.n - 1:
        for i in range(m):
            s.state_score[i] += inner(s.sensitivity.slopes + i * ld, s.sensitivity.slopes + i * ld, ld)
        move_slopes(&s.sensitivity, &k.augmented, &k.back)
    if series.mean != NULL:
        add_effects(&k.augmented, effects_at(k, t), s.sensitivity.estimate, series.mean + t * m)
        if not means_only:
            find_spread(&s.sensitivity, &k.augmented, effects_at(k, t), series.cov + t * m * m)


cdef inline bint steps(Smoother s, Kalman k, Series* series, bint means_only, Py_ssize_t height,
                       Py_ssize_t ld) noexcept nogil:
    cdef Py_ssize_t m = k.m, p = k.p, last = k.n - 1, t, i, streak = 0
    cdef double* r = s.r
    cdef double* shift = s.shift
    cdef double* spare = s.spare
    cdef double* information = s.information
    cdef const double* entry
    cdef const double* z
    cdef double innovation, error, variance
    cdef bint augmented = False
    cdef bint settled = False  # N has stopped changing, as the filter's covariance had
    cdef bint rows_vary = k.observation.stride or k.obs_cov.stride or k.correlated
    for t in range(last, -1, -1):
        if k.cancelled[0]:
            break
        settled &= k.repeats[t] != 0
        if t == k.n_augmented - 1:
            augmented = True
            if not enter_augmented(s, k, series, means_only):
                return False
        if t < last and k.transition.stride:
            k.load_transition(t)
        if augmented:
            start_augmented_step(s, k, series, t, means_only)
        if t < last:
            if series.mean == NULL:
                for i in range(m):
                    s.state_score[i] += r[i] * r[i] - information[i * ld + i]
            combine(k.forth.dense, r, height, ld, spare)
            set_scaled(1, spare, r, ld)
            if not (means_only or settled):
                propagate(k, &k.back, &k.forth, information, information)
            if series.mean != NULL:
                streak = streak + 1 if smooth_step(s, k, series, t, means_only or settled, height, ld) else 0
                if settled:
                    copy_rows(series.cov + (t + 1) * m * m, 0, 1, m * m, series.cov + t * m * m, 0)
        if augmented and series.mean != NULL and not means_only:
            add_spread(&s.sensitivity, &k.augmented, series.cov + t * m * m)
        if rows_vary:
            k.load_observation(t, series.y + t * p, False)
        for i in range(p - 1, -1, -1):
            if isnan(series.y[t * p + i]):
                continue
            z, entry = k.rows + i * ld, k.record + (t * p + i) * (ld + 2)
            innovation = entry[ld + 1]
            if augmented:
                innovation -= inner(record_at(k, t, i), s.sensitivity.estimate, ld)
                if not means_only:
                    s.obs_score[i] += observe_slopes(&s.sensitivity, &k.augmented, z, entry, record_at(k, t, i))
            error = innovation * entry[ld] - inner(entry, r, ld)
            add_scaled(error, z, r, ld)
            add_scaled(innovation, entry, shift, ld)
            if means_only or settled:
                continue
            # N becomes z z' / F + (I - z K') N (I - K z'), which is N - z w' - w z' for the w below.
            combine(information, entry, height, ld, spare)
            variance = entry[ld] + inner(entry, spare, ld)
            add_scaled(-0.5 * variance, z, spare, ld)
            subtract_cross(z, spare, height, ld, information)
            s.obs_score[i] += error * error - variance
        if not k.repeats[t]:
            streak = 0
        elif streak & 15 == 14 and not (means_only or settled):
            set_scaled(1, information, s.earlier, m * ld)
        elif streak & 15 == 15 and not (means_only or settled):
            settled = has_settled(information, s.earlier, m, ld)
    if augmented and series.mean == NULL:  # the score of the start takes N given the data alone
        transpose(s.sensitivity.slopes, ld, s.gain)
        for i in range(m):
            add_square(-1, s.gain + i * ld, m, ld, information)
    return True


cdef cloned_void sized_steps(Smoother s, Kalman k, Series* series, bint means_only, bint* accurate) noexcept nogil:
    """Constant sizes let the compiler unroll the loops over rows. Rows of padding are zero, and do no harm."""
    if k.m <= 4:
        accurate[0] = steps(s, k, series, means_only, 4, 4)
    elif k.m <= 8:
        accurate[0] = steps(s, k, series, means_only, 8, 8)
    elif k.m <= 10:
        accurate[0] = steps(s, k, series, means_only, 10, 12)
    else:
        accurate[0] = steps(s, k, series, means_only, k.m, k.ld)
