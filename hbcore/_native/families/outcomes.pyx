"""Log-likelihoods of binary and count outcomes, row by row, and their derivatives by the linear predictor eta.

The negative binomial has mean mu and variance mu + dispersion mu^2, and is written so that the Poisson law at
dispersion zero is an ordinary point.
"""

from libc.math cimport M_PI, exp, fabs, log, log1p

from hbcore._native.base.arena cimport data_of
from hbcore._native.base.elementary cimport inline_exp, inline_log
from hbcore._native.base.simd cimport cloned_void

import numpy as np

cdef enum:
    MILLS_TERMS = 24  # good to a few units in the last place
    HEAD = 30         # terms of a rising factorial that are summed before Stirling's series takes over

cdef double LEAST_DISPERSION = 1e-100
cdef double LOG_ROOT_TWO_PI = 0.5 * log(2 * M_PI)

# mpmath.chebyfit of the polynomial in `mills_ratio`, lowest power first. A C constant, so that loops can be vectorised.
cdef extern from *:
    """
    static const double hb_mills[] = {
        0.47330476582712133, 0.38094272770499576, 0.24260238871690462, 0.11688524074959261,
        0.03784794057775381, 0.004725112715183613, -0.0021805738119242235, -0.0010219639173980068,
        8.356109022673688e-05, 0.000144817306977347, -1.195453958527937e-06, -2.202385524056202e-05,
        4.477967705630784e-07, 3.7106178719367225e-06, -3.916068807380375e-07, -6.418452926484993e-07,
        1.6586645128112744e-07, 9.974149252725655e-08, -4.93473292837637e-08, -1.0915817923503033e-08,
        1.0059063242271839e-08, 2.6178497851665356e-10, -1.0564486872851603e-09, 9.360050466075089e-11,
    };
    """
    const double* MILLS "hb_mills"


cdef struct Point:
    double value, score
    double weight, slope  # minus the second and the third derivative


cdef inline double inline_log1p(double x) noexcept nogil:
    cdef double rounded = 1 + x
    return inline_log(rounded) + (x - (rounded - 1)) / rounded


cdef inline Point logit_at(double events, double size, double eta) noexcept nogil:
    cdef double odds = inline_exp(-fabs(eta)), likely = 1 / (1 + odds), unlikely = odds * likely
    cdef double rare = size - events if eta > 0 else events, sign = 1 if eta > 0 else -1
    cdef double weight = size * likely * unlikely
    return Point(-rare * fabs(eta) - size * inline_log1p(odds), sign * (size * unlikely - rare), weight,
                 sign * weight * (unlikely - likely))


cdef inline double mills_ratio(double x) noexcept nogil:
    """P(Z > x) over the normal density, for x >= 0. With t = 4 / (4 + x), it is t times a polynomial in 2 t - 1."""
    cdef double t = 4 / (4 + x), s = 2 * t - 1, s2 = s * s, even = 0, odd = 0
    cdef int j
    for j in range(MILLS_TERMS // 2 - 1, -1, -1):
        even, odd = even * s2 + MILLS[2 * j], odd * s2 + MILLS[2 * j + 1]
    return t * (even + s * odd)


cdef inline Point tail_point(double value, double hazard, double x, double count, double sign) noexcept nogil:
    """For count x log P(Z < x), given that logarithm and its derivative; eta is sign x."""
    cdef double excess = x + hazard, weight = count * hazard
    return Point(count * value, sign * weight, weight * excess, sign * weight * (1 - excess * (excess + hazard)))


cdef inline Point probit_at(double events, double size, double eta) noexcept nogil:
    cdef double x = fabs(eta), ratio = mills_ratio(x), log_density = -0.5 * x * x - LOG_ROOT_TWO_PI
    cdef double density = inline_exp(log_density), tail = density * ratio
    cdef double rare = size - events if eta > 0 else events, sign = 1 if eta > 0 else -1
    cdef Point low = tail_point(log_density + inline_log(ratio), 1 / ratio, -x, rare, -sign)
    cdef Point high = tail_point(inline_log1p(-tail), density / (1 - tail), x, size - rare, sign)
    return Point(low.value + high.value, low.score + high.score, low.weight + high.weight, low.slope + high.slope)


cdef inline Point point_at(Kind kind, double events, double size, double eta, double dispersion) noexcept nogil:
    if kind == LOGIT:
        return logit_at(events, size, eta)
    if kind == PROBIT:
        return probit_at(events, size, eta)
    cdef double mean = inline_exp(300 if eta > 300 else eta), excess = dispersion * mean, damping = 1 / (1 + excess)
    cdef double value = events * (600 - eta if eta > 300 else eta)  # falls on, where the mean would overflow
    if kind == POISSON:
        return Point(value - size * mean, events - size * mean, size * mean, size * mean)
    cdef double weight = mean * damping * (size + events * dispersion) * damping
    return Point(value - (events + size / dispersion) * inline_log1p(excess), (events - size * mean) * damping, weight,
                 weight * (1 - excess) * damping)


cdef inline void fill_kind(Kind kind, Outcomes outcomes, const double* eta, double dispersion, double* value,
                           double* score, double* weight, double* slope) noexcept nogil:
    cdef const double* events = outcomes.events
    cdef const double* sizes = outcomes.sizes
    cdef Py_ssize_t i
    cdef Point point
    if value != NULL and score != NULL:
        for i in range(outcomes.n):
            point = point_at(kind, events[i], sizes[i], eta[i], dispersion)
            value[i], score[i] = point.value, point.score
    elif value != NULL:
        for i in range(outcomes.n):
            value[i] = point_at(kind, events[i], sizes[i], eta[i], dispersion).value
    elif weight == NULL:
        for i in range(outcomes.n):
            score[i] = point_at(kind, events[i], sizes[i], eta[i], dispersion).score
    elif slope == NULL:
        for i in range(outcomes.n):
            point = point_at(kind, events[i], sizes[i], eta[i], dispersion)
            score[i], weight[i] = point.score, point.weight
    else:
        for i in range(outcomes.n):
            slope[i] = point_at(kind, events[i], sizes[i], eta[i], dispersion).slope


cdef cloned_void fill(Outcomes outcomes, const double* eta, double dispersion, double* value, double* score,
                      double* weight, double* slope) noexcept nogil:
    # Each call has a constant kind, for which the compiler makes loops of their own.
    if outcomes.kind == LOGIT:
        fill_kind(LOGIT, outcomes, eta, 0, value, score, weight, slope)
    elif outcomes.kind == PROBIT:
        fill_kind(PROBIT, outcomes, eta, 0, value, score, weight, slope)
    elif outcomes.kind == POISSON:
        fill_kind(POISSON, outcomes, eta, 0, value, score, weight, slope)
    else:
        fill_kind(NEGATIVE_BINOMIAL, outcomes, eta, max(dispersion, LEAST_DISPERSION), value, score, weight, slope)


cdef inline double shortfall(double x) noexcept nogil:
    """(x - log(1 + x)) / x^2."""
    return 0.5 - x * (1.0 / 3 - x * (0.25 - x * 0.2)) if x < 1e-3 else (x - log1p(x)) / (x * x)


cdef double rising_tail(double head, double count, double a, double* slope) noexcept nogil:
    """The sum of log(1 + a j) for j from head to below count, and its derivative by a, by Stirling's series."""
    cdef double y = count - head, shrink = 1 / (1 + a * head), b = a * shrink, t = b * y, q = 1 / (1 + t)
    cdef double q2 = q * q, lack = shortfall(t)
    slope[0] = y * head * shrink + shrink * shrink * (y * y * lack - 0.5 * y * q + (q2 - 1) / 12
                                                      - b * b * (q2 * q2 - 1) / 120)
    return (y * log1p(a * head) + (y - 0.5) * log1p(t) - y * t * lack + b * (q - 1) / 12
            - b * b * b * (q2 * q - 1) / 360)


cdef class Outcomes:
    """Immutable. In the methods, eta includes the offset, and results have one item a row.

    `distinct` lists the negative binomial's counts in increasing order.
    """

    def __init__(self, Kind kind, events, sizes, offset, double base, distinct=(), frequencies=()):
        self.arena, self.kind, self.n, self.base = Arena(), kind, len(events), base
        self.has_dispersion, self.n_distinct = kind == NEGATIVE_BINOMIAL, len(distinct)
        self.events, self.sizes = self.arena.hold_doubles(events, self.n), self.arena.hold_doubles(sizes, self.n)
        self.offset = self.arena.hold_doubles(offset, self.n)
        self.distinct = self.arena.hold_doubles(distinct, self.n_distinct)
        self.frequencies = self.arena.hold_doubles(frequencies, self.n_distinct)

    cdef double values(self, const double* eta, double dispersion, double* out) noexcept nogil:
        """Each row's log-likelihood less its share of `constant`, and their sum."""
        cdef double first = 0, second = 0, third = 0, fourth = 0
        cdef Py_ssize_t i
        fill(self, eta, dispersion, out, NULL, NULL, NULL)
        for i in range(self.n >> 2):
            first, second = first + out[4 * i], second + out[4 * i + 1]
            third, fourth = third + out[4 * i + 2], fourth + out[4 * i + 3]
        for i in range(self.n & ~3, self.n):
            first += out[i]
        return (first + second) + (third + fourth)

    cdef void scores(self, const double* eta, double dispersion, double* out) noexcept nogil:
        fill(self, eta, dispersion, NULL, out, NULL, NULL)

    cdef void values_and_scores(self, const double* eta, double dispersion, double* value,
                                double* score) noexcept nogil:
        fill(self, eta, dispersion, value, score, NULL, NULL)

    cdef void curvatures(self, const double* eta, double dispersion, double* score, double* weight,
                         double* slope) noexcept nogil:
        """The first derivative, minus the second and, unless slope is NULL, minus the third."""
        fill(self, eta, dispersion, NULL, score, weight, NULL)
        if slope != NULL:
            fill(self, eta, dispersion, NULL, score, weight, slope)

    cdef void by_dispersion(self, const double* eta, double dispersion, double* value, double* score,
                            double* weight) noexcept nogil:
        """The derivatives of those three by the dispersion."""
        cdef Py_ssize_t i
        cdef double mean, damping, damped, events, size
        for i in range(self.n):
            mean, events, size = exp(min(eta[i], 300)), self.events[i], self.sizes[i]
            damping = 1 / (1 + dispersion * mean)
            damped = mean * damping
            value[i] = size * mean * mean * (damping - shortfall(dispersion * mean)) - events * damped
            score[i] = (size * mean - events) * damped * damping
            weight[i] = damped * damping * (events - 2 * damped * (size + events * dispersion))

    cdef double constant(self, double dispersion, double* slope) noexcept nogil:
        """The rest of the log-likelihood, which does not depend on eta, and its derivative by the dispersion."""
        cdef double total = self.base, head = 0, head_slope = 0, tail = 0, tail_slope = 0
        cdef Py_ssize_t i, j = 0
        slope[0] = 0
        for i in range(self.n_distinct):
            while j < HEAD and j < self.distinct[i]:
                head += log1p(dispersion * j)
                head_slope += j / (1 + dispersion * j)
                j += 1
            if self.distinct[i] > HEAD:
                tail = rising_tail(HEAD, self.distinct[i], dispersion, &tail_slope)
            total += self.frequencies[i] * (head + tail)
            slope[0] += self.frequencies[i] * (head_slope + tail_slope)
        return total

    def expand(self, eta, double dispersion=0):
        """The log-likelihood, and each row's score and weight."""
        cdef Arena scratch = Arena()
        cdef double* predictor = scratch.hold_doubles(eta, self.n)
        cdef double slope
        score, weight = np.empty(self.n), np.empty(self.n)
        total = self.values(predictor, dispersion, data_of(score)) + self.constant(dispersion, &slope)
        self.curvatures(predictor, dispersion, data_of(score), data_of(weight), NULL)
        return total, score, weight
