"""The likelihood of a cumulative link model: P(y <= k) = F((threshold k - eta) / scale) (McCullagh, 1980).

One threshold, the anchor, stays at zero, so that the model's intercept is minus its true value. The family's scalars
are the gaps between neighbouring thresholds, which keeps those in order. A row depends only on its own two thresholds,
and moving both is the same as moving eta back. So one derivative, by the upper threshold, serves all the gaps.
"""

from libc.math cimport expm1, log
from libc.string cimport memcmp, memcpy, memset

from hbcore._native.base.elementary cimport Exponentials, exponentials, inline_exp, inline_log
from hbcore._native.base.simd cimport cloned_void
from hbcore._native.families.density cimport (BATCH, DISPERSION, MEAN, SLOPES, WHOLE, Batch, Density, Loops, Order,
                                              dispersion_at, store)
from hbcore._native.families.jets cimport (Jet, add, chain, choose, constant, exp, log1m_exp, multiply, reciprocal,
                                           scale, subtract, variable)
from hbcore._native.families.links cimport CLOGLOG, LOGIT, PROBIT, Link, cloglog, logit, mills_ratio
from hbcore._native.families.row_likelihood cimport RowLikelihood

import numpy as np

cdef enum:  # directions, besides those of `RowLikelihood.aim`
    FIRST_GAP = -2
    UPPER = -1000000  # each row's upper threshold


cdef struct Bounds:
    # The thresholds of some rows, and how fast they move along the directions t and s.
    double last, upper_t
    double[BATCH] upper, lower, upper_s, lower_s


cdef struct Plain:
    # All the rows, with no scale. The outputs that are not wanted are NULL.
    Py_ssize_t n
    double last
    const double* y
    const double* eta
    const double* upper
    const double* lower  # for the logit link, e^(lower - upper) instead
    const double* log_width
    double* value
    double* score
    double* weight


cdef inline Jet log_normal_mass(Jet upper, Jet lower, bint is_first, bint is_last) noexcept nogil:
    """The interval is reflected to lie mostly below zero. Its mass is then relative to the density at its near end."""
    cdef bint is_reflected = is_last | ((upper.value + lower.value > 0) & (not is_first))
    cdef Jet near = choose(is_reflected, scale(-1, lower), upper), far = choose(is_reflected, scale(-1, upper), lower)
    cdef double a = near.value, b = far.value, log_density = -0.5 * a * a - 0.9189385332046728
    cdef double ratio = inline_exp(0.5 * (a - b) * (a + b)), density = inline_exp(log_density)
    ratio = 0 if is_first | is_last else ratio
    cdef double own = mills_ratio(abs(a)), beyond = ratio * mills_ratio(abs(b))
    cdef double mass = own - beyond if a < 0 else 1 - density * (own + beyond)
    mass = 1e-100 if mass < 1e-100 else mass
    cdef double at_near = (1 if a < 0 else density) / mass, at_far = ratio * at_near
    cdef Jet relative = subtract(chain(near, 1, at_near, -a * at_near, (a * a - 1) * at_near),
                                 chain(far, 0, at_far, -b * at_far, (b * b - 1) * at_far))
    return chain(relative, inline_log(mass) + (log_density if a < 0 else 0), 1, -1, 2)


cdef inline Jet log_mass(Link link, Jet upper, Jet lower, Jet log_width, bint is_first, bint is_last) noexcept nogil:
    """log(F(upper) - F(lower)). Two of the links make it a product, in which log_width = log(1 - e^(lower - upper))."""
    cdef Jet below, above, zero = constant(0)
    if link == PROBIT:
        return log_normal_mass(upper, lower, is_first, is_last)
    log_width = choose(is_first | is_last, zero, log_width)
    if link == LOGIT:
        below, above = add(logit(upper).log, log_width), logit(lower).log_complement
    else:
        below, above = cloglog(add(upper, log_width)).log, scale(-1, exp(lower))
    return add(choose(is_last, zero, below), choose(is_first, zero, above))


cdef inline Jet log_logistic_mass(double upper, double ratio, double log_width, bint is_last) noexcept nogil:
    """The same as a function of eta alone, from one exponential: the mass is width / ((1 + e^-upper) (1 + e^lower))."""
    cdef double within = 600 if upper > 600 else -600 if upper < -600 else upper
    cdef Exponentials e = exponentials(within)
    cdef double above = 0 if is_last else e.down, below = ratio * e.up, product = (1 + above) * (1 + below)
    cdef double share = 1 / product, under = (1 + below) * share, over = (1 + above) * share
    cdef double beyond = abs(upper - within) if (below if upper > 0 else above) > 0 else 0
    return Jet(log_width - inline_log(product) - beyond, (below - above) * share,
               -above * under * under - below * over * over, 0, 0, 0)


cdef inline Jet plain_row(Link link, const Plain* rows, Py_ssize_t i) noexcept nogil:
    if link == LOGIT:
        return log_logistic_mass(rows.upper[i] - rows.eta[i], rows.lower[i], rows.log_width[i], rows.y[i] == rows.last)
    return log_mass(link, variable(rows.upper[i] - rows.eta[i], -1, 0), variable(rows.lower[i] - rows.eta[i], -1, 0),
                    constant(rows.log_width[i]), rows.y[i] == 0, rows.y[i] == rows.last)


cdef inline void run_with(Link link, Plain rows, Py_ssize_t start, Py_ssize_t n) noexcept nogil:
    """The results go first to the stack, where the compiler can see that they overlap no input."""
    cdef double[BATCH] first, second
    cdef Jet row
    cdef Py_ssize_t i
    if rows.weight != NULL:
        for i in range(n):
            row = plain_row(link, &rows, start + i)
            first[i], second[i] = -row.tt, row.t
        memcpy(rows.weight + start, first, n * sizeof(double))
    elif rows.score == NULL:
        for i in range(n):
            first[i] = plain_row(link, &rows, start + i).value
    elif rows.value == NULL:
        for i in range(n):
            second[i] = plain_row(link, &rows, start + i).t
    else:
        for i in range(n):
            row = plain_row(link, &rows, start + i)
            first[i], second[i] = row.value, row.t
    if rows.value != NULL:
        memcpy(rows.value + start, first, n * sizeof(double))
    if rows.score != NULL:
        memcpy(rows.score + start, second, n * sizeof(double))


cdef cloned_void run(Link link, const Plain* rows, Py_ssize_t start, Py_ssize_t n) noexcept nogil:
    if link == LOGIT:
        run_with(LOGIT, rows[0], start, n)
    elif link == PROBIT:
        run_with(PROBIT, rows[0], start, n)
    else:
        run_with(CLOGLOG, rows[0], start, n)


cdef inline void write_with(Link link, bint has_scale, Order order, const Bounds* bounds, Batch* b) noexcept nogil:
    cdef double mean_t = b.by_t[<int>MEAN], mean_s = b.by_s[<int>MEAN], upper_t = bounds.upper_t, last = bounds.last
    cdef double scale_t = b.by_t[<int>DISPERSION], scale_s = b.by_s[<int>DISPERSION]
    cdef double[BATCH] uppers, lowers, uppers_s, lowers_s
    cdef Jet upper, lower, unit
    cdef Py_ssize_t i
    memcpy(uppers, bounds.upper, b.n * sizeof(double))
    memcpy(lowers, bounds.lower, b.n * sizeof(double))
    memcpy(uppers_s, bounds.upper_s, b.n * sizeof(double))
    memcpy(lowers_s, bounds.lower_s, b.n * sizeof(double))
    for i in range(b.n):
        upper = variable(uppers[i] - b.eta[<int>MEAN][i], upper_t - mean_t, uppers_s[i] - mean_s)
        lower = variable(lowers[i] - b.eta[<int>MEAN][i], -mean_t, lowers_s[i] - mean_s)
        if has_scale:
            unit = reciprocal(dispersion_at(b.eta[<int>DISPERSION][i], scale_t, scale_s).value)
            upper, lower = multiply(upper, unit), multiply(lower, unit)
        store(log_mass(link, upper, lower, log1m_exp(subtract(lower, upper)), b.y[i] == 0, b.y[i] == last), order,
              &b.result, i)


cdef inline void write_by_link(Link link, bint has_scale, const Bounds* bounds, Batch* batch) noexcept nogil:
    if has_scale and batch.order == WHOLE:
        write_with(link, True, WHOLE, bounds, batch)
    elif has_scale:
        write_with(link, True, SLOPES, bounds, batch)
    elif batch.order == WHOLE:
        write_with(link, False, WHOLE, bounds, batch)
    else:
        write_with(link, False, SLOPES, bounds, batch)


cdef cloned_void write(Link link, bint has_scale, const Bounds* bounds, Batch* batch) noexcept nogil:
    if link == LOGIT:
        write_by_link(LOGIT, has_scale, bounds, batch)
    elif link == PROBIT:
        write_by_link(PROBIT, has_scale, bounds, batch)
    else:
        write_by_link(CLOGLOG, has_scale, bounds, batch)


cdef void write_by_row(Link link, Batch* batch) noexcept nogil:
    cdef Bounds bounds
    cdef Py_ssize_t i
    bounds.last, bounds.upper_t = batch.trials[0], batch.by_t[<int>DISPERSION]
    for i in range(batch.n):
        bounds.lower[i] = bounds.lower_s[i] = 0
        bounds.upper[i], bounds.upper_s[i] = batch.eta[<int>DISPERSION][i], batch.by_s[<int>DISPERSION]
    write(link, False, &bounds, batch)


def density_by_row(Density binary not None):
    """For rows with thresholds of their own: at zero, and at the second predictor. The trials are the last code."""
    cdef Density density = Density.__new__(Density)
    density.loops, density.link = Loops(NULL, write_by_row, NULL, NULL), binary.link
    return density


cdef class OrdinalLikelihood(RowLikelihood):
    """`codes` number the categories from zero, and `binary` is the binomial density with the same link.

    With `has_scale` a second predictor is the log of the scale.
    """

    def __init__(self, Density binary not None, codes, weights, offset, gaps, Py_ssize_t anchor, bint has_scale=False,
                 bint with_pairs=False):
        cdef Py_ssize_t n = len(codes), count = len(gaps) + 2
        if not (0 <= anchor < count - 1 and 0 <= np.min(codes) and np.max(codes) < count):
            raise ValueError("the codes and the anchor must be among the categories")
        RowLikelihood.__init__(self, binary, codes, np.ones(n), weights, np.zeros(n), 0)
        self.n_predictors, self.n_pairs, self.is_plain = 1 + has_scale, has_scale and with_pairs, not has_scale
        self.n, self.predictors[1] = n * (self.n_predictors + self.n_pairs), DISPERSION
        self.offset, self.codes = self.arena.hold_doubles(offset, self.n), self.arena.hold_ints(codes, n)
        self.n_categories, self.n_scalars, self.anchor = count, count - 2, anchor
        gap, lower = np.arange(count - 2)[:, None], np.maximum(np.arange(count) - 1, 0)
        self.shifts = self.arena.hold_doubles(1.0 * (gap < lower) - (gap < anchor), count * (count - 2))
        self.thresholds, self.log_widths = self.arena.doubles(count + 1), self.arena.doubles(count)
        self.sums, self.kept_eta = self.arena.doubles(3 * count), self.arena.doubles(n)
        self.uppers, self.lowers, self.row_widths = self.arena.doubles(n), self.arena.doubles(n), self.arena.doubles(n)
        self.value_by_upper, self.value_by_both = self.arena.doubles(n), self.arena.doubles(n)
        self.score_by_upper, self.score_by_both = self.arena.doubles(n), self.arena.doubles(n)
        self.crosses = self.arena.doubles((count - 1) * self.n)
        self.use_scalars(self.arena.hold_doubles(np.array(gaps, float), count - 2))

    cdef double use_scalars(self, const double* scalars) noexcept nogil:
        cdef Py_ssize_t count = self.n_categories, k, i
        cdef double* at = self.thresholds
        cdef const double* lowers = self.sums if self.density.link == LOGIT else at
        cdef double gap
        at[0] = 0
        for k in range(count):
            gap = max(scalars[k - 1], 1e-12) if 0 < k < count - 1 else 1
            at[k + 1], self.log_widths[k] = at[k] + gap, log(-expm1(-gap)) if 0 < k < count - 1 else 0
            self.sums[k] = inline_exp(-gap) if k else 0
        gap = at[self.anchor + 1]
        for k in range(count + 1):
            at[k] -= gap
        for i in range(self.n_observations):
            k = self.codes[i]
            self.lowers[i], self.uppers[i], self.row_widths[i] = lowers[k], at[k + 1], self.log_widths[k]
        self.kept_order = -1
        return 0

    cdef double size_of(self, Py_ssize_t k, double dispersion) noexcept nogil:
        """The directions are those of the gaps, and not of their logs."""
        return 1

    cdef void expand_rows(self, const double* eta, double dispersion, double* value, double* score,
                          double* weight) noexcept nogil:
        cdef Py_ssize_t n = self.n_observations, start = 0, a, i
        cdef Plain rows = Plain(n, self.n_categories - 1, self.y, eta, self.uppers, self.lowers, self.row_widths, value,
                                score, weight)
        cdef double** outputs = [value, score, weight]
        if not self.is_plain:
            RowLikelihood.expand_rows(self, eta, dispersion, value, score, weight)
            return
        while start < n:
            run(self.density.link, &rows, start, min(<Py_ssize_t>BATCH, n - start))
            start += BATCH
        for a in range(3):
            if self.is_weighted and outputs[a] != NULL:
                for i in range(n):
                    outputs[a][i] *= self.weights[i]

    cdef void load(self, Batch* batch, Py_ssize_t start, const double* eta, double dispersion) noexcept nogil:
        """There are no trials, so the first of those says where the batch starts."""
        RowLikelihood.load(self, batch, start, eta, dispersion)
        batch.trials[0] = start

    cdef void evaluate(self, Batch* batch, Order order, Py_ssize_t by_t, Py_ssize_t by_s) noexcept nogil:
        cdef Py_ssize_t start = <Py_ssize_t>batch.trials[0], gap = FIRST_GAP - by_s, i
        cdef Bounds bounds
        self.aim(batch, order, max(by_t, -1), max(by_s, -1))
        bounds.last, bounds.upper_t = self.n_categories - 1, by_t == UPPER
        for i in range(batch.n):
            bounds.lower[i] = self.thresholds[self.codes[start + i]]
            bounds.upper[i] = self.uppers[start + i]
            bounds.upper_s[i], bounds.lower_s[i] = by_s == UPPER, 0
        if 0 <= gap < self.n_scalars:
            for i in range(batch.n):
                bounds.lower_s[i] = self.shifts[gap * self.n_categories + self.codes[start + i]]
                bounds.upper_s[i] = bounds.lower_s[i] + (self.codes[start + i] == gap + 1)
        write(self.density.link, not self.is_plain, &bounds, batch)

    cdef void keep_slopes(self, const double* eta, int order) noexcept nogil:
        """The whole order also leaves in `crosses` the derivatives of the weights by the upper thresholds."""
        cdef Py_ssize_t n = self.n_observations, start = 0, i
        cdef Batch batch
        cdef const double* own
        if order <= self.kept_order and memcmp(eta, self.kept_eta, n * sizeof(double)) == 0:
            return
        memcpy(self.kept_eta, eta, n * sizeof(double))
        self.kept_order = order
        while start < n:
            self.load(&batch, start, eta, 1)
            self.evaluate(&batch, <Order>order, 0, UPPER)
            own = self.weights + start
            for i in range(batch.n):
                self.value_by_upper[start + i] = own[i] * batch.result.s[i]
                self.value_by_both[start + i] = -own[i] * batch.result.t[i]
            if order == WHOLE:
                for i in range(batch.n):
                    self.score_by_upper[start + i] = own[i] * batch.result.st[i]
                    self.score_by_both[start + i] = -own[i] * batch.result.tt[i]
                    self.crosses[start + i] = -own[i] * batch.result.stt[i]
            start += BATCH

    cdef void by_scalar(self, Py_ssize_t k, const double* eta, double dispersion, double* value,
                        double* score) noexcept nogil:
        if not self.is_plain:
            RowLikelihood.by_scalar(self, k, eta, dispersion, value, score)
            return
        self.keep_slopes(eta, SLOPES if score == NULL else WHOLE)
        by_gap(self.n_observations, self.y, k, self.anchor, self.value_by_upper, self.value_by_both, value)
        if score != NULL:
            by_gap(self.n_observations, self.y, k, self.anchor, self.score_by_upper, self.score_by_both, score)

    cdef void weight_slopes(self, const double* eta, double dispersion, const double* leverage, double* out,
                            double* by_scalars) noexcept nogil:
        cdef Py_ssize_t count = self.n_categories, start = 0, k, c, i
        cdef double* by_upper = self.sums
        cdef double* by_both = self.sums + count
        cdef Batch batch
        if not self.is_plain:
            RowLikelihood.weight_slopes(self, eta, dispersion, leverage, out, by_scalars)
            return
        memset(self.sums, 0, 2 * count * sizeof(double))
        self.keep_slopes(eta, WHOLE)
        while start < self.n_observations:
            self.load(&batch, start, eta, 1)
            self.evaluate(&batch, WHOLE, 0, 0)
            for i in range(start, start + batch.n):
                out[i] = -self.weights[i] * leverage[i] * batch.result.stt[i - start]
                by_upper[self.codes[i]] += leverage[i] * self.crosses[i]
                by_both[self.codes[i]] -= out[i]
            start += BATCH
        for k in range(count - 2):
            by_scalars[k] += by_upper[k + 1]
            for c in range(count):
                by_scalars[k] += self.shifts[k * count + c] * by_both[c]

    cdef void gap_curvature(self, const double* eta, const double* weights, double* out,
                            Py_ssize_t stride) noexcept nogil:
        """Minus the Hessian of the gaps with eta held, and their `crosses`.

        With no scale, the part that goes with eta is rescaled to the given `weights`, which may be those of
        expectation propagation. The joint curvature then stays positive definite.
        """
        cdef Py_ssize_t n = self.n_observations, count = self.n_categories, start = 0, k, j, c, i
        cdef double[BATCH] both, mixed
        cdef double ratio, upper, total
        cdef const double* shifts = self.shifts
        cdef double* sums = self.sums
        cdef double* crosses = self.crosses
        cdef Batch batch
        memset(sums, 0, 3 * count * sizeof(double))
        while start < n:
            self.load(&batch, start, eta, 1)
            self.evaluate(&batch, WHOLE, 0, UPPER)
            for i in range(batch.n):
                both[i] = -self.weights[start + i] * batch.result.tt[i]
                mixed[i] = self.weights[start + i] * batch.result.st[i]
            self.evaluate(&batch, WHOLE, UPPER, UPPER)
            for i in range(batch.n):
                upper, c = -self.weights[start + i] * batch.result.tt[i], 3 * self.codes[start + i]
                if self.is_plain:
                    ratio = weights[start + i] / both[i] if both[i] > 1e-12 else 0
                    upper += (ratio - 1) * mixed[i] * mixed[i] / max(both[i], 1e-12)
                    both[i], mixed[i] = weights[start + i], ratio * mixed[i]
                    self.score_by_both[start + i], self.score_by_upper[start + i] = both[i], mixed[i]
                sums[c], sums[c + 1], sums[c + 2] = sums[c] + both[i], sums[c + 1] + mixed[i], sums[c + 2] + upper
            start += BATCH
        self.kept_order = -1
        for k in range(count - 2):
            for j in range(count - 2):
                total = shifts[k * count + j + 1] * sums[3 * j + 4] + shifts[j * count + k + 1] * sums[3 * k + 4]
                for c in range(count):
                    total += shifts[k * count + c] * shifts[j * count + c] * sums[3 * c]
                out[k * stride + j] = total + (sums[3 * k + 5] if j == k else 0)
            if self.is_plain:
                by_gap(n, self.y, k, self.anchor, self.score_by_upper, self.score_by_both, crosses + k * n)
            else:  # the values go where the next gap's scores will
                self.by_scalar(k, eta, 1, crosses + (k + 1) * self.n, crosses + k * self.n)


cdef cloned_void by_gap(Py_ssize_t n, const double* y, Py_ssize_t gap, Py_ssize_t anchor, const double* by_upper,
                        const double* by_both, double* out) noexcept nogil:
    """A gap moves the thresholds on its side of the anchor outwards."""
    cdef double own = gap + 1, below = -1 if gap < anchor else 0, above = below + 1
    cdef Py_ssize_t i
    for i in range(n):
        out[i] = (above if y[i] > own else below) * by_both[i] + (1.0 if y[i] == own else 0.0) * by_upper[i]
