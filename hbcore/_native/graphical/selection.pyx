"""Gaussian graphical models: completing a covariance matrix, and completing the data."""

from libc.math cimport M_PI, fabs, isnan, log

import numpy as np

from hbcore._native.base.arena cimport Arena, data_of
from hbcore._native.base.simd cimport axpy, dot
from hbcore._native.graphical.projection cimport breathe, fill
from hbcore._native.linalg.dense cimport cholesky, invert_from_cholesky, solve_lower, solve_upper


cdef int solve_block(const double* matrix, Py_ssize_t p, const int* rows, Py_ssize_t k, double* lower,
                     double* x) except -1:
    """Solve in place with the block at `rows`, leaving its Cholesky factor in `lower`."""
    cdef Py_ssize_t a, b
    for a in range(k):
        for b in range(a + 1):
            lower[a * k + b] = matrix[rows[a] * p + rows[b]]
    if not cholesky(lower, k):
        raise np.linalg.LinAlgError("a block is not positive definite")
    solve_lower(lower, k, x, 1)
    solve_upper(lower, k, x, 1)
    return breathe((k + 1) * (k * k + p))


def raise_determinant(double[:, ::1] cov, adjacency, Py_ssize_t sweeps):
    """Coordinate ascent of log det over the entries off the graph, a row at a time. Returns the last sweep's change.

    A row's best entries are those implied by the regression of its variable on the neighbours. At the maximum the
    inverse is zero off the graph.
    """
    cdef Arena arena = Arena()
    cdef Py_ssize_t p = cov.shape[0], _sweep, i, j, k
    cdef double* w = arena.hold_doubles(cov, p * p)
    cdef int* joined = arena.hold_ints(adjacency, p * p)
    cdef int* neighbours = arena.ints(p)
    cdef double* lower = arena.doubles(np.sum(adjacency, axis=1).max() ** 2)
    cdef double* slopes = arena.doubles(p)
    cdef double* row = arena.doubles(p)
    cdef double change = 0
    for _sweep in range(sweeps):
        change = 0
        for j in range(p):
            k = 0
            for i in range(p):
                if joined[j * p + i]:
                    neighbours[k], slopes[k] = i, w[j * p + i]
                    k += 1
            solve_block(w, p, neighbours, k, lower, slopes)
            fill(row, p, 0)
            for i in range(k):
                axpy(slopes[i], w + neighbours[i] * p, row, p)
            for i in range(p):
                if i != j and not joined[j * p + i]:
                    change = max(change, fabs(row[i] - w[j * p + i]))
                    w[j * p + i] = w[i * p + j] = row[i]
    return change


def impute(double[:, ::1] deviations, precision):
    """Replace each NaN by its conditional mean, for rows that are normal about zero.

    Returns the sum of the rows' conditional covariances, and what integrating out the gaps adds to the log-density
    of the completed rows.
    """
    cdef Arena arena = Arena()
    cdef Py_ssize_t n = deviations.shape[0], p = deviations.shape[1], row, a, b, k
    cdef double* inverse = arena.hold_doubles(precision, p * p)
    cdef double* lower = arena.doubles(p * p)
    cdef double* means = arena.doubles(p)
    cdef int* gaps = arena.ints(p)
    cdef double* x
    cdef double gain = 0
    spread = np.zeros((p, p))
    cdef double* total = data_of(spread)
    for row in range(n):
        x, k = &deviations[row, 0], 0
        for a in range(p):
            if isnan(x[a]):
                gaps[k], x[a] = a, 0
                k += 1
        for a in range(k):
            means[a] = -dot(inverse + gaps[a] * p, x, p)
        solve_block(inverse, p, gaps, k, lower, means)
        for a in range(k):
            x[gaps[a]] = means[a]
            gain += 0.5 * log(2 * M_PI) - log(lower[a * k + a])
        invert_from_cholesky(lower, k)
        for a in range(k):
            for b in range(a + 1):
                total[gaps[a] * p + gaps[b]] += lower[a * k + b]
    return spread + np.tril(spread, -1).T, gain
