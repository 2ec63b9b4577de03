"""AR(1): the correlation of two columns is theta to the power of the time between them, in typical gaps."""

from libc.math cimport sqrt
from libc.string cimport memset

from hbcore._native.terms.covariance cimport Covariance
from hbcore._native.terms.serial cimport Link, link_over

import numpy as np


cdef class Autoregressive(Covariance):
    """theta may be negative if all the gaps are whole multiples of the typical one."""

    cdef const Py_ssize_t[::1] order
    cdef const double[::1] gaps

    def __init__(self, times, equal_sds):
        self.order = order = np.argsort(times)
        gaps = np.diff(times[order])
        typical = np.argmax(np.isclose(gaps, np.sort(gaps)[(len(gaps) - 1) // 2], 1e-6, 0))
        gaps = gaps / gaps[typical]
        are_whole = np.allclose(gaps, gaps.round(), 1e-6, 0)
        self.gaps = gaps.round() if are_whole else gaps
        Covariance.__init__(self, len(times), equal_sds, [order[typical:typical + 2]], -1 if are_whole else 0)

    cdef void find_root(self, const double* theta, double* root, double* work) noexcept nogil:
        cdef Py_ssize_t k = self.k, a, b
        cdef Link link
        memset(root, 0, k * k * sizeof(double))
        root[self.order[0] * k] = 1
        for a in range(1, k):
            link = link_over(theta[0], self.gaps[a - 1])
            for b in range(a):
                root[self.order[a] * k + b] = link.slope * root[self.order[a - 1] * k + b]
            root[self.order[a] * k + a] = sqrt(link.variance)
