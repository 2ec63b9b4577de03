"""AR(1) series end to end, as a tridiagonal precision. Levels a gap apart have the correlation phi^gap."""

from libc.math cimport INFINITY, log, pow

from hbcore._native.terms.precision cimport Precision

import numpy as np
from scipy import sparse


cdef class Serial(Precision):
    """`gaps` are those between successive levels, and infinite where a series ends. A negative phi needs whole ones."""

    cdef const double* gaps

    def __init__(self, gaps, parameter):
        linked = np.isfinite(gaps).astype(float)
        matrix = sparse.diags_array([linked, np.ones(len(gaps) + 1), linked], offsets=[-1, 0, 1], format="csr")
        matrix.eliminate_zeros()
        matrix.sort_indices()
        Precision.__init__(self, matrix, [parameter])
        self.gaps = self.arena.hold_doubles(np.append(gaps, INFINITY), self.n_levels)

    cdef double fill(self, const double* theta, double* values, double* slopes, double* work) noexcept nogil:
        """A link with the correlation r adds r^2 / (1 - r^2) to both diagonal entries, and -r / (1 - r^2) between."""
        cdef double phi = min(max(theta[0], -1 + 1e-12), 1 - 1e-12), gap = -1, total = 0, total_slope = 0
        cdef double r = 0, inflation = 1, log_inflation = 0, rate = 0
        cdef Py_ssize_t level, e = 0
        cdef Link link
        values[0] = 1
        if slopes != NULL:
            slopes[0] = 0
        for level in range(self.n_levels - 1):  # e is the place of its diagonal entry
            if self.gaps[level] == INFINITY:
                e += 1
                values[e] = 1
                if slopes != NULL:
                    slopes[e] = 0
                continue
            if self.gaps[level] != gap:
                gap = self.gaps[level]
                link = link_over(phi, gap)
                r, inflation = link.slope, 1 / link.variance
                rate = gap * pow(phi, gap - 1) if slopes != NULL else 0
                log_inflation = log(inflation)
            values[e] += r * r * inflation
            values[e + 1] = values[e + 2] = -r * inflation
            values[e + 3] = inflation
            total += log_inflation
            if slopes != NULL:
                slopes[e + 3] = 2 * r * inflation * inflation * rate
                slopes[e] += slopes[e + 3]
                slopes[e + 1] = slopes[e + 2] = -(1 + r * r) * inflation * inflation * rate
                total_slope += 2 * r * inflation * rate
            e += 3
        if slopes != NULL:
            slopes[self.n_entries] = total_slope
        return total if total < INFINITY else -INFINITY
