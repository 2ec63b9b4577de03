"""Anderson's (1965) acceleration of a fixed-point iteration.

Each step has a target, where it would lead, and a residual, which is zero at the fixed point. Least squares finds the
weights, with a sum of one, under which the latest residuals most nearly cancel. The same weights then mix the targets.
"""

import numpy as np

from libc.string cimport memcpy, memmove

from hbcore._native.base.arena cimport data_of
from hbcore._native.base.simd cimport axpy, dot
from hbcore._native.linalg cimport dense


cdef class Anderson:
    """It remembers `memory` steps. The diagonal of the normal equations is multiplied by 1 + `ridge`."""

    def __init__(self, Py_ssize_t n_targets, Py_ssize_t n_residuals, Py_ssize_t memory, double ridge):
        if min(n_targets, n_residuals, memory - 1) < 0:
            raise ValueError("the sizes cannot be negative, and at least one step must be remembered")
        self.arena = Arena()
        self.n_targets, self.n_residuals, self.memory, self.ridge = n_targets, n_residuals, memory, ridge
        self.targets = self.arena.doubles(memory * n_targets)
        self.residuals = self.arena.doubles(memory * n_residuals)
        self.changes, self.weighted = self.arena.doubles(memory * n_residuals), self.arena.doubles(n_residuals)
        self.normal, self.weights = self.arena.doubles(memory * memory), self.arena.doubles(memory)

    cdef void keep(self, Py_ssize_t most) noexcept nogil:
        """Forget all but the latest steps."""
        self.count = max(min(self.count, most), 0)

    cdef void remember(self, const double* target, const double* residual) noexcept nogil:
        self.keep(self.memory - 1)
        memmove(self.targets + self.n_targets, self.targets, self.count * self.n_targets * sizeof(double))
        memmove(self.residuals + self.n_residuals, self.residuals, self.count * self.n_residuals * sizeof(double))
        memcpy(self.targets, target, self.n_targets * sizeof(double))
        memcpy(self.residuals, residual, self.n_residuals * sizeof(double))
        self.count += 1

    cdef bint extrapolate(self, const double* metric, double* out) noexcept nogil:
        """False, with `out` untouched, if the steps give no mixture. `metric` is a square matrix, or NULL for I."""
        cdef Py_ssize_t n = self.n_residuals, m = self.count - 1, i, j
        cdef double* change
        cdef double* weighted
        for j in range(m):
            change = weighted = self.changes + j * n
            for i in range(n):
                change[i] = self.residuals[i] - self.residuals[(j + 1) * n + i]
            if metric != NULL:
                weighted = self.weighted
                for i in range(n):
                    weighted[i] = dot(metric + i * n, change, n)
            for i in range(j + 1):
                self.normal[j * m + i] = dot(weighted, self.changes + i * n, n)
            self.normal[j * m + j] *= 1 + self.ridge
            self.weights[j] = dot(weighted, self.residuals, n)
        if m < 1 or not dense.cholesky(self.normal, m):
            return False
        dense.solve_lower(self.normal, m, self.weights, 1)
        dense.solve_upper(self.normal, m, self.weights, 1)
        memcpy(out, self.targets, self.n_targets * sizeof(double))
        for j in range(m):
            axpy(self.weights[j], self.targets + (j + 1) * self.n_targets, out, self.n_targets)
            axpy(-self.weights[j], self.targets, out, self.n_targets)
        return True

    def restart(self):
        self.keep(0)

    def accelerate(self, target, residual):
        """Remember a step, and return the mixture of the targets, or this one if there is none."""
        target, residual = np.array(target, float, order="C"), np.ascontiguousarray(residual, float)
        if (target.size, residual.size) != (self.n_targets, self.n_residuals):
            raise ValueError("every step must have the stated sizes")
        self.remember(data_of(target), data_of(residual))
        self.extrapolate(NULL, data_of(target))
        return target
