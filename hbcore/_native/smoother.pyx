"""The backward pass: smoothed states, joint draws of them, and the score of the variances.

It is the recursion for r and N of Durbin and Koopman (2012, section 6.4), which inverts nothing. Its smoothed
covariance, P - P N P, cancels where the later data say far more than the earlier, and is undefined in a diffuse step.
Those steps condition the state on the next one instead (Rauch, Tung and Striebel, 1965), which only adds variances.
"""

from libc.math cimport isnan
from libc.string cimport memcpy, memset

from hbcore._native.belief cimport SHARP, Belief, condition, decorrelate, factor_noise
from hbcore._native.cache cimport prefetch
from hbcore._native.padded cimport (add_scaled, combine, copy_rows, has_settled, inner, sandwich,
                                    set_scaled, subtract_cross, transpose)
from hbcore._native.simd cimport cloned_void

from hbcore._runtime import require_memory


cdef class Smoother:
    def __init__(self, Kalman kalman not None):
        cdef Py_ssize_t square = kalman.ld * kalman.ld
        self.kalman = kalman
        kalman.keep_record()
        self.information = kalman.arena.doubles(9 * square + 3 * kalman.ld + kalman.p)
        self.smoothed, self.gain = self.information + square, self.information + 2 * square
        self.rows, self.mixing, self.lower = self.gain + square, self.gain + 2 * square, self.gain + 3 * square
        self.earlier, self.noise = self.lower + square, self.lower + 2 * square
        self.state_score = self.noise + kalman.ld
        self.obs_score = self.state_score + kalman.ld
        self.start = self.obs_score + kalman.p

    cdef int prepare_draws(self) except -1:
        cdef Py_ssize_t size = self.kalman.n * self.kalman.m * self.kalman.m
        require_memory(8 * size, "Drawing the states", "use a shorter series or fewer states")
        self.filtered = self.kalman.arena.doubles(size)
        return 0

    cdef int draw(self, Series* series, Rng* rng, bint replay) except -1 nogil:
        """Write one draw to `series.mean`. `replay` says that the draw before had the same series and matrices."""
        cdef double* start = series.belief
        memcpy(self.start, start, self.kalman.m * (1 + 2 * self.kalman.m) * sizeof(double))
        series.belief, series.cov = self.start, self.filtered
        self.kalman.forward(series, rng, replay)
        self.backward(series, True, replay)
        series.belief = start
        return 0

    cdef void backward(self, Series* series, bint means_only, bint replay) noexcept nogil:
        """Turn the filter's output into the smoother's; or, if it has none, find the scores."""
        memset(self.information, 0, self.kalman.ld * self.kalman.ld * sizeof(double))
        memset(self.state_score, 0, (self.kalman.ld + self.kalman.p) * sizeof(double))
        memset(self.kalman.vectors, 0, 8 * self.kalman.ld * sizeof(double))
        series.undetermined = self.kalman.belief.rank > 0
        if not self.kalman.cancelled[0]:  # or the record is incomplete
            sized_steps(self, self.kalman, series, means_only, replay)


cdef void regress_on_next(Smoother s, Kalman k, Series* series, Py_ssize_t t) noexcept nogil:
    """Condition the belief, whose covariance is the filtered one at t, on the next state; and write the gain."""
    cdef Py_ssize_t m = k.m, ld = k.ld, i, j
    cdef Belief* belief = &k.belief
    cdef double* step_gain = k.vectors + 4 * ld
    cdef double* surprise = k.vectors + 5 * ld
    cdef double* gain = k.earlier
    cdef double precision
    belief.rank = 0
    if t < k.n_diffuse:
        memcpy(belief.flat, k.history + t * (m * ld + 1), m * ld * sizeof(double))
        belief.rank = <Py_ssize_t>k.history[t * (m * ld + 1) + m * ld]
    factor_noise(k.state_cov.values + t * k.state_cov.stride, NULL, m, s.lower, s.noise)
    memcpy(s.rows, k.forth, m * ld * sizeof(double))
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
    series.undetermined |= belief.rank > 0
    if t < k.n_diffuse:
        memcpy(k.history + t * (m * ld + 1), s.gain, m * ld * sizeof(double))


cdef inline void foresee(const double* values, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(min((count + 7) >> 3, 128)):
        prefetch(values + 8 * i)


cdef inline bint smooth_step(Smoother s, Kalman k, Series* series, Py_ssize_t t, bint means_only, bint replay,
                             Py_ssize_t height, Py_ssize_t ld) noexcept nogil:
    """On entry `shift` is the smoothed less the predicted mean at t + 1; on exit, less the filtered mean at t.

    Returns whether the step was an ordinary one.
    """
    cdef Py_ssize_t m = k.m, i
    cdef double* shift = k.vectors + ld
    cdef double* spare = k.vectors + 2 * ld
    cdef double* cov = k.belief.cov
    cdef double* work = k.belief.work + 4 * ld
    cdef double* out = series.cov + t * m * m
    cdef bint regress = t < k.n_diffuse
    copy_rows(out, m, m, m, cov, ld)
    if t >= 4 and m <= 32:  # the processor does not foresee blocks that are read forwards but visited backwards
        foresee(out - 4 * m * m, m * m)
        foresee(k.record + (t - 4) * k.p * (ld + 2), k.p * (ld + 2))
        foresee(k.transition.values + (t - 4) * k.transition.stride, k.transition.stride)
        foresee(k.state_cov.values + (t - 4) * k.state_cov.stride, k.state_cov.stride)
        foresee(k.observation.values + (t - 4) * k.observation.stride, k.observation.stride)
    if not (regress or means_only):
        sandwich(cov, cov, False, s.information, m, work, s.smoothed)
        for i in range(m):
            regress |= s.smoothed[i * ld + i] > (1 - SHARP) * cov[i * ld + i]
            regress |= SHARP * cov[i * ld + i] * s.information[i * ld + i] > 1
    if not regress:
        combine(cov, k.vectors, height, ld, shift)
        if not means_only:
            add_scaled(-1, s.smoothed, cov, height * ld)
    else:
        if not replay:
            regress_on_next(s, k, series, t)
        combine(k.history + t * (m * ld + 1) if replay else s.gain, shift, m, ld, spare)
        set_scaled(1, spare, shift, ld)
        if not means_only:
            copy_rows(out + m * m, m, m, m, s.smoothed, ld)
            sandwich(k.earlier, s.gain, False, s.smoothed, m, work, s.smoothed)
            add_scaled(1, s.smoothed, cov, m * ld)
    if not means_only:
        copy_rows(cov, ld, m, m, out, m)
    for i in range(m):
        series.mean[t * m + i] += shift[i]
    return not regress


cdef inline void steps(Smoother s, Kalman k, Series* series, bint means_only, bint replay, Py_ssize_t height,
                       Py_ssize_t ld) noexcept nogil:
    cdef Py_ssize_t m = k.m, p = k.p, last = k.n - 1, t, i, streak = 0
    cdef double* r = k.vectors
    cdef double* shift = k.vectors + ld
    cdef double* spare = k.vectors + 2 * ld
    cdef double* information = s.information
    cdef const double* entry
    cdef const double* z
    cdef double error, variance
    cdef bint settled = False  # N has stopped changing, as the filter's covariance had
    cdef bint rows_vary = k.observation.stride or k.obs_cov.stride or k.correlated
    for t in range(last, -1, -1):
        if k.cancelled[0]:
            return
        settled &= k.repeats[t] != 0
        if t < last:
            if series.mean == NULL:
                for i in range(m):
                    s.state_score[i] += r[i] * r[i] - information[i * ld + i]
            if k.transition.stride:
                k.load_transition(t)
            combine(k.forth, r, height, ld, spare)
            set_scaled(1, spare, r, ld)
            if not (means_only or settled):
                sandwich(k.back, k.forth, k.sparse, information, m, k.belief.work + 4 * ld, information)
            if series.mean != NULL:
                streak = streak + 1 if smooth_step(s, k, series, t, means_only or settled, replay, height, ld) else 0
                if settled:
                    copy_rows(series.cov + (t + 1) * m * m, 0, 1, m * m, series.cov + t * m * m, 0)
        if rows_vary:
            k.load_observation(t, series.y + t * p, False)
        for i in range(p - 1, -1, -1):
            if isnan(series.y[t * p + i]):
                continue
            z, entry = k.rows + i * ld, k.record + (t * p + i) * (ld + 2)
            error = entry[ld + 1] * entry[ld] - inner(entry, r, ld)
            add_scaled(error, z, r, ld)
            add_scaled(entry[ld + 1], entry, shift, ld)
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


cdef cloned_void sized_steps(Smoother s, Kalman k, Series* series, bint means_only, bint replay) noexcept nogil:
    """Constant sizes let the compiler unroll the loops over rows. Rows of padding are zero, and do no harm."""
    if k.m <= 4:
        steps(s, k, series, means_only, replay, 4, 4)
    elif k.m <= 8:
        steps(s, k, series, means_only, replay, 8, 8)
    elif k.m <= 10:
        steps(s, k, series, means_only, replay, 10, 12)
    else:
        steps(s, k, series, means_only, replay, k.m, k.ld)
