"""Log-likelihoods of binary and count outcomes, row by row, and their derivatives by the linear predictor eta.

The negative binomial has mean mu and variance mu + dispersion mu^2, and is written so that the Poisson law at
dispersion zero is an ordinary point.
"""

from libc.math cimport M_PI, M_SQRT1_2, erfc, exp, fabs, log, log1p, sqrt

from hbcore._native.arena cimport data_of
from hbcore._native.elementary cimport inline_exp, inline_log
from hbcore._native.simd cimport cloned_void

import numpy as np

cdef double LEAST_DISPERSION = 1e-100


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


cdef inline Point log_normal_cdf(double x) noexcept nogil:
    cdef double value, hazard, excess, cdf, r
    if x > -25:
        cdf = 0.5 * erfc(-x * M_SQRT1_2)
        value, hazard = log(cdf), exp(-0.5 * x * x) / (sqrt(2 * M_PI) * cdf)
        excess = x + hazard
    else:  # Laplace's continued fraction
        r = -x
        excess = 1 / (r + 2 / (r + 3 / (r + 4 / (r + 5 / (r + 6 / r)))))
        hazard = r + excess
        value = -0.5 * x * x - log(sqrt(2 * M_PI) * hazard)
    return Point(value, hazard, hazard * excess, hazard * (1 - excess * (excess + hazard)))


cdef inline Point probit_at(double events, double size, double eta) noexcept nogil:
    cdef Point total = Point(0, 0, 0, 0), part
    cdef double failures = size - events
    if events > 0:
        part = log_normal_cdf(eta)
        total = Point(events * part.value, events * part.score, events * part.weight, events * part.slope)
    if failures > 0:
        part = log_normal_cdf(-eta)
        total = Point(total.value + failures * part.value, total.score - failures * part.score,
                      total.weight + failures * part.weight, total.slope - failures * part.slope)
    return total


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
    if value != NULL:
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


cdef double rising_sum(double count, double a, double* slope) noexcept nogil:
    """The sum of log(1 + a j) for j below count, and its derivative by a: 30 terms, then Stirling's series."""
    cdef Py_ssize_t j, head = <Py_ssize_t>min(count, 30)
    cdef double total = 0
    slope[0] = 0
    for j in range(head):
        total += log1p(a * j)
        slope[0] += j / (1 + a * j)
    cdef double y = count - head, shrink = 1 / (1 + a * head), b = a * shrink, t = b * y, q = 1 / (1 + t)
    slope[0] += y * head * shrink + shrink * shrink * (y * y * shortfall(t) - 0.5 * y * q + (q * q - 1) / 12
                                                       - b * b * (q ** 4 - 1) / 120)
    return (total + y * log1p(a * head) + (y - 0.5) * log1p(t) - y * t * shortfall(t) + b * (q - 1) / 12
            - b ** 3 * (q ** 3 - 1) / 360)


cdef class Outcomes:
    """Immutable. In the methods, eta includes the offset, and results have one item a row."""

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
            mean, events, size = exp(eta[i]), self.events[i], self.sizes[i]
            damping = 1 / (1 + dispersion * mean)
            damped = mean * damping
            value[i] = size * mean * mean * (damping - shortfall(dispersion * mean)) - events * damped
            score[i] = (size * mean - events) * damped * damping
            weight[i] = damped * damping * (events - 2 * damped * (size + events * dispersion))

    cdef double constant(self, double dispersion, double* slope) noexcept nogil:
        """The rest of the log-likelihood, which does not depend on eta, and its derivative by the dispersion."""
        cdef double total = self.base, own
        cdef Py_ssize_t i
        slope[0] = 0
        for i in range(self.n_distinct):
            total += self.frequencies[i] * rising_sum(self.distinct[i], dispersion, &own)
            slope[0] += self.frequencies[i] * own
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
