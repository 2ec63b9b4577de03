"""The sparse fixed effects of a GLMM, which are profiled out at each point of the search.

They are too many for a dense curvature. Henderson's equations at the working weights give inv(X' inv(V) X) times the
exact gradient, and Barzilai and Borwein's (1988) step length corrects for the curvature that this lacks.
"""

from libc.math cimport INFINITY, fabs, isfinite, sqrt
from libc.string cimport memcpy, memset

from hbcore._native.base.simd cimport axpy, dot

import numpy as np

cdef enum:
    MOST_STEPS = 200

cdef double RIDGE = 1e-13  # of a row's weight: where a separated level stops on its way to infinity
cdef double SMALL_GAIN = 1e-8
cdef double REDUCTION = 1e-8  # of the first gain, so that differences of the gradient have four digits
cdef double LONGEST = 4  # change in a row's eta


cdef class FlatEffects:
    """The objective keeps the `equations`' Gram at its working weights, and their roots at its point."""

    def __init__(self, Equations equations not None, Rows rows not None):
        cdef Py_ssize_t size = equations.gram.size, p = equations.layout.pattern.border
        self.arena, self.equations, self.gram, self.rows = Arena(), equations, equations.gram, rows
        equations.make_proper()
        self.values, self.earlier_values = self.arena.doubles(size), self.arena.doubles(size)
        self.gradient, self.earlier_gradient = self.arena.doubles(size), self.arena.doubles(size)
        self.step, self.earlier_step = self.arena.doubles(size), self.arena.doubles(size)
        self.change = self.arena.doubles(rows.n)
        self.identity = self.arena.hold_doubles(np.eye(p), p * p)

    cdef void predict(self, const double* effects, double* out) noexcept nogil:
        cdef Py_ssize_t f
        for f in range(self.gram.n_random, self.gram.n_factors):
            self.rows.predict(f, 1, effects, out)

    cdef void set_gradient(self, const double* row_values) noexcept nogil:
        cdef Py_ssize_t f
        for f in range(self.gram.n_random, self.gram.n_factors):
            self.rows.project(f, NULL, row_values, self.gradient)

    cdef bint factor(self) noexcept nogil:
        """With a ridge on the fixed effects, which grows if negative weights call for that."""
        cdef double ridge = RIDGE * self.rows.n
        cdef Py_ssize_t f, _attempt
        self.equations.refresh()
        for _attempt in range(18):
            for f in range(self.gram.n_random, self.gram.n_factors):
                self.equations.roots[f][0] = 1 / sqrt(ridge)
            if self.equations.factor(self.identity, ridge):
                return True
            ridge *= 10
        return False

    cdef double find_step(self) noexcept nogil:
        """With the dense fixed effects held. Returns the gain that it promises."""
        self.equations.load(self.gradient)
        self.equations.forward(NULL, 0)
        self.equations.hold_fixed()
        self.equations.backward(NULL, self.step, NULL)
        return 0.5 * dot(self.gradient, self.step, self.gram.size)

    cdef double maximise(self, Objective objective, const double* point) noexcept nogil:
        """The objective's value at the best `values`. It is left there, and so is the factor of all the equations."""
        cdef Py_ssize_t size = self.gram.size, count, i, _attempt
        cdef double value = objective.value_at(point), first = 0, gain = INFINITY, length = 1
        cdef double previous, trial, along, across, longest
        if self.n_unused < objective.cone.size:
            with gil:
                self.unused, self.n_unused = self.arena.doubles(objective.cone.size), objective.cone.size
        for count in range(MOST_STEPS):
            if not isfinite(value) or objective.cancelled:
                break
            objective.differentiate(self.unused, NULL)
            if not self.factor():
                break
            previous, gain = gain, self.find_step()
            first = max(first, gain)
            if gain < min(SMALL_GAIN, max(REDUCTION * first, 1e-20)) or 0.2 * previous < gain < 10 * SMALL_GAIN:
                return value
            if count:
                along = across = 0
                for i in range(size):
                    along += length * self.earlier_step[i] * (self.earlier_gradient[i] - self.gradient[i])
                    across += (self.earlier_step[i] - self.step[i]) * (self.earlier_gradient[i] - self.gradient[i])
                length = min(max(along / across, 0.3), 3) if along > 0 and across > 0 and gain < 0.1 * previous else 1
            memset(self.change, 0, self.rows.n * sizeof(double))
            self.predict(self.step, self.change)
            longest = 0
            for i in range(self.rows.n):
                longest = max(longest, fabs(self.change[i]))
            length = min(length, LONGEST / longest)
            memcpy(self.earlier_values, self.values, size * sizeof(double))
            memcpy(self.earlier_gradient, self.gradient, size * sizeof(double))
            memcpy(self.earlier_step, self.step, size * sizeof(double))
            for _attempt in range(30):
                axpy(length, self.earlier_step, self.values, size)
                trial = objective.value_at(point)
                if trial >= value + 0.5 * length * gain - objective.noise:
                    break
                memcpy(self.values, self.earlier_values, size * sizeof(double))
                length *= 0.5
            else:
                break
            value = trial
        return -INFINITY
