"""Any correlation matrix, from its canonical partial correlations (Lewandowski, Kurowicka and Joe, 2009)."""

from libc.math cimport sqrt
from libc.string cimport memset

from hbcore._native.terms.covariance cimport Covariance

import numpy as np


cdef class Unstructured(Covariance):
    """The columns are conditioned on in the given `order`."""

    cdef const Py_ssize_t[::1] order

    def __init__(self, order):
        k, (later, earlier) = len(order), np.tril_indices(len(order), -1)
        self.order = order = np.array(order, np.intp)
        Covariance.__init__(self, k, False, np.c_[order[earlier], order[later]], shapes=(k - 2 - earlier) / 2)

    cdef void find_root(self, const double* theta, double* root, double* work) noexcept nogil:
        cdef Py_ssize_t k = self.k, a, b
        cdef double* row
        cdef double left
        memset(root, 0, k * k * sizeof(double))
        for a in range(k):
            row, left = root + self.order[a] * k, 1
            for b in range(a):
                row[b] = left * theta[0]
                left *= sqrt((1 - theta[0]) * (1 + theta[0]))
                theta += 1
            row[a] = left
