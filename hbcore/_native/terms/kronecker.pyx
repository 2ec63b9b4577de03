"""A structure for several traits: two effects have the correlation of their columns times that of their traits."""

from hbcore._native.terms.covariance cimport Covariance

import numpy as np


cdef class Kronecker(Covariance):
    """The trait changes fastest. Each trait has its own standard deviations."""

    cdef Covariance columns, traits

    def __init__(self, Covariance columns not None, Covariance traits not None):
        self.columns, self.traits = columns, traits
        Covariance.__init__(self, columns.k * traits.k, False, np.r_[traits.pairs, traits.k * columns.pairs],
                            np.r_[traits.lowest, columns.lowest], np.r_[traits.shapes, columns.shapes])
        self.n_sds = columns.n_sds * traits.k

    cdef void find_root(self, const double* theta, double* root, double* work) noexcept nogil:
        cdef Py_ssize_t m = self.columns.k, t = self.traits.k, a, b
        cdef double* of_columns = work
        cdef double* of_traits = work + m * m
        self.traits.find_root(theta, of_traits, root)
        self.columns.find_root(theta + self.traits.n_correlations, of_columns, root)
        for a in range(self.k):
            for b in range(self.k):
                root[a * self.k + b] = of_columns[a // t * m + b // t] * of_traits[a % t * t + b % t]
