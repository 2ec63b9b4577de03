"""LAPACK routines for large matrices, without the GIL. SciPy's wrappers hold it, which would block Ctrl-C."""

from scipy.linalg.cython_lapack cimport dpotri, dpstrf

from hbcore._native.base.arena cimport Arena, data_of

import numpy as np


def pivoted_cholesky(matrix, double tolerance):
    """The lower trapezoidal factor, with as many columns as pivots above `tolerance`, and the order of its rows."""
    cdef Arena arena = Arena()
    cdef int n = len(matrix), rank = 0, info
    factor, order = np.array(matrix, float, order="C").reshape(n, n), np.empty(n, np.intc)
    cdef double* a = data_of(factor)
    cdef double* work = arena.doubles(2 * n)
    cdef int* pivots = arena.hold_ints(order, n)
    with nogil:
        dpstrf("L", &n, a, &n, pivots, &rank, &tolerance, work, &info)
    return np.triu(factor[:rank]).T, order - 1


def cholesky_inverse(lower):
    """The inverse of lower @ lower.T, exactly symmetric."""
    cdef int n = len(lower), info
    inverse = np.array(lower, float, order="C").reshape(n, n)
    cdef double* a = data_of(inverse)
    with nogil:
        dpotri("U", &n, a, &n, &info)
    return inverse + np.tril(inverse, -1).T
