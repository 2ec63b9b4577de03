"""The forward-backward algorithm for a Markov chain with normal steps, by the trapezoid rule (Kitagawa, 1987)."""

from libc.math cimport M_PI, ceil, floor, sqrt

from hbcore._native.base.elementary cimport inline_exp
from hbcore._native.base.simd cimport cloned_void
from hbcore._native.linalg.tridiagonal cimport unaliased

import numpy as np

cdef double REACH = 6.5  # of a step, in its sds


cdef cloned_void carry(const double* nodes, Py_ssize_t m, const double* means, double sd, const double* given,
                       bint is_backward, unaliased out) noexcept nogil:
    """Add to `out` the product of `given` and one step's transition matrix, on its right or on its left."""
    cdef double spacing = nodes[1] - nodes[0], height = spacing / (sd * sqrt(2 * M_PI)), bend = -0.5 / (sd * sd)
    cdef double mean, total
    cdef Py_ssize_t i, j, first, end
    for i in range(m):
        mean, total = means[i], 0
        if not nodes[0] - REACH < mean < nodes[m - 1] + REACH:
            continue
        first = max(<Py_ssize_t>ceil((mean - REACH * sd - nodes[0]) / spacing), 0)
        end = min(<Py_ssize_t>floor((mean + REACH * sd - nodes[0]) / spacing) + 1, m)
        if is_backward:
            for j in range(first, end):
                total += given[j] * inline_exp(bend * (nodes[j] - mean) * (nodes[j] - mean))
            out[i] += height * total
        else:
            for j in range(first, end):
                out[j] += height * given[i] * inline_exp(bend * (nodes[j] - mean) * (nodes[j] - mean))


def reweigh(const double[::1] nodes, const double[:, ::1] weights, const double[:, ::1] means, const double[::1] sds,
            bint smooths):
    """The chain starts standard normal. At node i, day t has a weight, and the next value is N(means[t, i], sds[t]^2).

    Returns the probabilities of the evenly spaced nodes, given the weights so far or, if it `smooths`, all of them; and
    the log of each day's mean weight given the earlier ones.
    """
    cdef Py_ssize_t n = weights.shape[0], m = nodes.shape[0], t, i
    if not (n and m > 1 and weights.shape[1] == means.shape[1] == m and means.shape[0] == sds.shape[0] == n
            and 0 < np.min(sds) <= np.max(sds) <= 1 and nodes[1] - nodes[0] > 1e-6):
        raise ValueError("the weights and steps do not suit these nodes")
    cdef double[:, ::1] p = np.zeros((n, m))
    cdef double[::1] totals = np.zeros(n), later = np.ones(m), weighted = np.empty(m)
    with nogil:
        for i in range(m):
            p[0, i] = (nodes[1] - nodes[0]) / sqrt(2 * M_PI) * inline_exp(-0.5 * nodes[i] * nodes[i])
        for t in range(n):
            if t:
                carry(&nodes[0], m, &means[t - 1, 0], sds[t - 1], &p[t - 1, 0], False, &p[t, 0])
            for i in range(m):
                totals[t] += p[t, i] * weights[t, i]
            for i in range(m):
                p[t, i] *= weights[t, i] / totals[t]
        if smooths:
            for t in range(n - 1, 0, -1):
                for i in range(m):
                    weighted[i], later[i] = later[i] * weights[t, i] / totals[t], 0
                carry(&nodes[0], m, &means[t - 1, 0], sds[t - 1], &weighted[0], True, &later[0])
                for i in range(m):
                    p[t - 1, i] *= later[i]
    return np.asarray(p), np.log(totals)
