"""Toeplitz: a correlation for each lag, from the partial autocorrelations by the Durbin-Levinson recursion."""

from libc.math cimport sqrt
from libc.string cimport memset

from hbcore._native.base.simd cimport axpy
from hbcore._native.terms.covariance cimport Covariance

import numpy as np


cdef class Toeplitz(Covariance):
    """A lag counts columns in the order of their times, however far apart those are."""

    cdef const Py_ssize_t[::1] order

    def __init__(self, times, equal_sds):
        self.order = order = np.argsort(times)
        Covariance.__init__(self, len(times), equal_sds, [(order[0], later) for later in order[1:]])

    cdef void find_root(self, const double* theta, double* root, double* work) noexcept nogil:
        cdef Py_ssize_t k = self.k, a, j
        cdef double* coefficients = work  # of the regression of a column on those before it, the nearest first
        cdef double innovation = 1, partial, near, far
        memset(root, 0, k * k * sizeof(double))
        root[self.order[0] * k] = 1
        for a in range(1, k):
            partial = theta[a - 1]
            for j in range(a // 2):
                near, far = coefficients[j], coefficients[a - 2 - j]
                coefficients[j], coefficients[a - 2 - j] = near - partial * far, far - partial * near
            coefficients[a - 1] = partial
            for j in range(a):
                axpy(coefficients[j], root + self.order[a - 1 - j] * k, root + self.order[a] * k, a)
            innovation *= sqrt((1 - partial) * (1 + partial))
            root[self.order[a] * k + a] = innovation
