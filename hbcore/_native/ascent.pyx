"""Maximisation over covariance matrices: Newton steps within the cone, then BFGS updates near the optimum."""

from libc.math cimport INFINITY, isfinite
from libc.string cimport memcpy

from hbcore._native.simd cimport axpy, dot

cdef enum:
    MOST_STEPS = 300

cdef double NEAR = 0.02  # a gain below which secants correct the approximate curvature better than a fresh one would


cdef class Objective:
    """A smooth function of the packed covariance matrices."""

    def cancel(self):
        self.cancelled = True

    cdef double value_at(self, const double* point) noexcept nogil:
        """The value, or minus infinity."""
        return -INFINITY

    cdef void differentiate(self, double* gradient, double* curvature) noexcept nogil:
        """At the latest point: the gradient and, unless NULL, a positive approximation to minus the Hessian."""


cdef class Ascent:
    def __init__(self, Objective objective not None):
        cdef Py_ssize_t n = objective.cone.size
        self.arena, self.objective, self.size = Arena(), objective, n
        self.point = self.arena.doubles(n * (n + 6))
        self.gradient, self.step, self.trial = self.point + n, self.point + 2 * n, self.point + 3 * n
        self.change, self.predicted, self.curvature = self.point + 4 * n, self.point + 5 * n, self.point + 6 * n

    cdef void climb(self, double tolerance) noexcept nogil:
        """Move `point` until no feasible step promises more than `tolerance`. What remains is left in `gain`."""
        cdef Py_ssize_t n = self.size, _step, i
        cdef bint fresh = True
        cdef double ridge
        self.gain = INFINITY
        self.value = self.objective.value_at(self.point)
        if not isfinite(self.value):
            return
        self.objective.differentiate(self.gradient, self.curvature)
        for _step in range(MOST_STEPS):
            ridge = 1e-10
            self.gain = self.objective.cone.maximise(self.point, self.gradient, self.curvature, self.step)
            while self.gain < 0 and ridge < 1e3:
                for i in range(n):
                    self.curvature[i * n + i] *= 1 + ridge
                ridge *= 100
                self.gain = self.objective.cone.maximise(self.point, self.gradient, self.curvature, self.step)
            if not self.gain >= 0 or self.objective.cancelled:
                self.gain = INFINITY
                return
            if self.gain <= tolerance:
                return
            if not self.search_line():
                if fresh:
                    return
                self.objective.value_at(self.point)
                self.objective.differentiate(self.gradient, self.curvature)
                fresh = True
                continue
            memcpy(self.change, self.gradient, n * sizeof(double))
            fresh = self.gain > NEAR
            self.objective.differentiate(self.gradient, self.curvature if fresh else NULL)
            if not fresh:
                axpy(-1, self.gradient, self.change, n)
                self.update_curvature()

    cdef bint search_line(self) noexcept nogil:
        """Shorten the step until it gains, and take it."""
        cdef Py_ssize_t n = self.size, i, _attempt
        cdef double slope, value, shrink
        for _attempt in range(25):
            slope = dot(self.gradient, self.step, n)
            for i in range(n):
                self.trial[i] = self.point[i] + self.step[i]
            value = self.objective.value_at(self.trial)
            if value - self.value >= 0.1 * slope - self.objective.noise:
                self.value = value
                memcpy(self.point, self.trial, n * sizeof(double))
                return True
            if self.objective.cancelled:
                break
            shrink = 0.5 * slope / (slope - (value - self.value))  # the top of the parabola through what is known
            for i in range(n):
                self.step[i] *= min(shrink, 0.7) if shrink > 0.2 else 0.2
        return False

    cdef void update_curvature(self) noexcept nogil:
        """BFGS, with Powell's damping to keep the curvature positive."""
        cdef Py_ssize_t n = self.size, i
        cdef double expected, observed, share
        for i in range(n):
            self.predicted[i] = dot(self.curvature + i * n, self.step, n)
        expected, observed = dot(self.predicted, self.step, n), dot(self.change, self.step, n)
        if not expected > 1e-14:
            return
        if observed < 0.2 * expected:
            share = 0.8 * expected / (expected - observed)
            for i in range(n):
                self.change[i] = share * self.change[i] + (1 - share) * self.predicted[i]
            observed = 0.2 * expected
        for i in range(n):
            axpy(self.change[i] / observed, self.change, self.curvature + i * n, n)
            axpy(-self.predicted[i] / expected, self.predicted, self.curvature + i * n, n)
