"""LAPACK routines for large matrices, without the GIL. SciPy's wrappers hold it, which would block Ctrl-C."""

from scipy.linalg.cython_lapack cimport dpotri, dpstrf
from scipy_blas cimport blas_int

from hbcore._native.base.arena cimport Arena, data_of
from hbcore._native.linalg cimport dense

import numpy as np


def pivoted_cholesky(matrix, double tolerance):
    """The lower trapezoidal factor, with as many columns as pivots above `tolerance`, and the order of its rows."""
    cdef Arena arena = Arena()
    cdef blas_int n = len(matrix), rank = 0, info
    factor = np.array(matrix, float, order="C").reshape(n, n)
    cdef double* a = data_of(factor)
    cdef double* work = arena.doubles(2 * n)
    cdef blas_int* pivots = <blas_int*>arena.zeros(n * sizeof(blas_int))
    with nogil:
        dpstrf("L", &n, a, &n, pivots, &rank, &tolerance, work, &info)
    return np.triu(factor[:rank]).T, np.array([pivots[i] - 1 for i in range(n)], np.intp)


def solve_lower_each(lower, rows):
    """Over leading axes that broadcast: inv(lower) times each of the `rows`."""
    cdef Arena arena = Arena()
    cdef Py_ssize_t n = np.size(rows, -1), n_rows = np.size(rows, -2), i
    shape = np.broadcast(lower[..., 0, 0], rows[..., 0, 0]).shape
    cdef Py_ssize_t count = np.prod(shape, dtype=int)
    cdef double* triangles = arena.hold_doubles(np.broadcast_to(lower, (*shape, n, n)), count * n * n)
    solved = np.array(np.broadcast_to(rows, (*shape, n_rows, n)), float, order="C")
    cdef double* out = data_of(solved)
    with nogil:
        for i in range(count):
            dense.solve_lower(triangles + i * n * n, n, out + i * n_rows * n, n_rows)
    return solved


def cholesky_inverse(lower):
    """The inverse of lower @ lower.T, exactly symmetric."""
    cdef blas_int n = len(lower), info
    inverse = np.array(lower, float, order="C").reshape(n, n)
    cdef double* a = data_of(inverse)
    with nogil:
        dpotri("U", &n, a, &n, &info)
    return inverse + np.tril(inverse, -1).T
