"""Newton's step within a box, for a few coordinates and a function that need not be concave."""

from libc.math cimport fabs, isfinite

from hbcore._native.base.arena cimport Arena, data_of
from hbcore._native.linalg cimport dense

import numpy as np


def uphill(x, gradient, curvature, least, most):
    """In the coordinates that the bounds leave free. Along each eigenvector of the curvature it is at most one."""
    cdef Arena scratch = Arena()
    cdef Py_ssize_t n = len(x), m = 0, a, b
    cdef const double* point = scratch.hold_doubles(x, n)
    cdef const double* slopes = scratch.hold_doubles(gradient, n)
    cdef const double* bends = scratch.hold_doubles(curvature, n * n)
    cdef const double* low = scratch.hold_doubles(least, n)
    cdef const double* high = scratch.hold_doubles(most, n)
    cdef Py_ssize_t* free = scratch.offsets(n)
    cdef double* matrix = scratch.doubles(n * n)
    cdef double* axes = scratch.doubles(n * n)
    cdef double* sizes = scratch.doubles(n)
    cdef double slope
    move = np.zeros(n)
    cdef double* out = data_of(move)
    for a in range(n * n):
        if not isfinite(bends[a]):
            return move
    for a in range(n):
        if point[a] < high[a] if slopes[a] > 0 else point[a] > low[a]:
            free[m], m = a, m + 1
    for a in range(m):
        for b in range(m):
            matrix[a * m + b] = bends[free[a] * n + free[b]]
    if m:
        dense.eigen(matrix, m, sizes, axes)
    for b in range(m):
        slope = 0
        for a in range(m):
            slope += slopes[free[a]] * axes[a * m + b]
        for a in range(m):
            out[free[a]] += axes[a * m + b] * slope / max(fabs(sizes[b]), fabs(slope) + 1e-300)
    return move
