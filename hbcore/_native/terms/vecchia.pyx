"""The precision of a Matern field at scattered locations, by Vecchia's (1988) approximation.

A leading set of locations has its exact joint distribution. Each later one is regressed on its nearest earlier ones,
with the weights b and the variance d, and adds (1, -b)(1, -b)' / d to K. So a small field is exact.
"""

from libc.math cimport INFINITY, log
from libc.stdint cimport uint64_t
from libc.string cimport memset

from hbcore._native.base.arena cimport Arena, data_of
from hbcore._native.base.elementary cimport from_bits, to_bits
from hbcore._native.base.simd cimport axpy, dot
from hbcore._native.linalg cimport dense, wide
from hbcore._native.terms.precision cimport Precision

from functools import lru_cache

import numpy as np
from scipy import sparse, special

# Correlations are tabulated in s = (distance / range)^2. The leading bits of s number its piece, which saves a log.
cdef enum:
    LEAST_OCTAVE = -92
    N_OCTAVES = 104
    BITS = 7
    PIECES = 1 << BITS  # of an octave


@lru_cache(maxsize=8)
def tabulate(double nu):
    """Each piece's cubic, by Hermite interpolation. The range is sqrt(8 nu) / kappa (Lindgren et al., 2011)."""
    octave, piece = np.divmod(np.arange(N_OCTAVES * PIECES + 1), PIECES)
    s = np.ldexp(1 + piece / PIECES, octave + LEAST_OCTAVE)
    x = np.sqrt(8 * nu * s)
    factor = 2 * (x / 2) ** nu / special.gamma(nu)
    values, slopes = factor * special.kv(nu, x), -factor * x * special.kv(nu - 1, x) / (2 * s)
    rise, left, right = np.diff(values), slopes[:-1] * np.diff(s), slopes[1:] * np.diff(s)
    return np.column_stack([values[:-1], left, 3 * rise - 2 * left - right, left + right - 2 * rise])


cdef inline double correlation(const double* table, const double* x, const double* y, Py_ssize_t dimensions,
                               double scale, double* slope) noexcept nogil:
    """`scale` is 1 / range^2, and `slope` gets the derivative by the log of the range."""
    cdef double s = 0
    cdef Py_ssize_t a
    for a in range(dimensions):
        s += (x[a] - y[a]) * (x[a] - y[a])
    cdef uint64_t one = 1, least = one * (1023 + LEAST_OCTAVE) << 52
    cdef uint64_t bits = min(max(to_bits(s * scale), least) - least, (one * N_OCTAVES << 52) - 1)
    cdef Py_ssize_t piece = bits >> (52 - BITS)
    cdef double t = from_bits(bits << (12 + BITS) >> 12 | to_bits(1)) - 1
    cdef const double* c = table + 4 * piece
    slope[0] = -2 * (PIECES + (piece & (PIECES - 1)) + t) * (c[1] + t * (2 * c[2] + 3 * t * c[3]))
    return c[0] + t * (c[1] + t * (c[2] + t * c[3]))


cdef class Vecchia(Precision):
    """`leading` lists the first locations. A row of `sets` has a later one's neighbours, and last that location."""

    cdef const double* table
    cdef const double* points
    cdef const int* leading
    cdef const int* sets
    cdef const Py_ssize_t* first_use   # by level, in the next
    cdef const Py_ssize_t* uses        # places in `sets`
    cdef const int* rank               # by level: its place among the leading locations, or -1
    cdef Py_ssize_t n_leading, n_sets, width, dimensions
    cdef double variance               # a little over one, which keeps a smooth field's precision computable

    def __init__(self, points, leading, sets, double nu, parameter):
        cdef Py_ssize_t m = len(points), n = len(leading)
        (self.n_sets, self.width), self.dimensions, self.n_leading = sets.shape, points.shape[1], n
        starts = np.append(self.width * np.arange(self.n_sets + 1), sets.size + n)
        members = sparse.csr_array((np.ones(sets.size + n, bool), np.append(sets, leading), starts), (len(sets) + 1, m))
        members.check_format()
        matrix = sparse.csr_array(members.T @ members, dtype=float)
        matrix.sort_indices()
        Precision.__init__(self, matrix, [parameter])
        self.table = self.arena.hold_doubles(tabulate(nu), 4 * N_OCTAVES * PIECES)
        self.points = self.arena.hold_doubles(points, points.size)
        self.leading, self.sets = self.arena.hold_ints(leading, n), self.arena.hold_ints(sets, sets.size)
        self.uses = self.arena.hold_offsets(np.argsort(sets, axis=None, kind="stable"), sets.size)
        self.first_use = self.arena.hold_offsets(np.r_[0, np.bincount(sets.ravel(), minlength=m).cumsum()], m + 1)
        rank = np.full(m, -1)
        rank[leading] = np.arange(n)
        self.rank = self.arena.hold_ints(rank, m)
        self.variance = 1 + (1e-7 if nu > 0.5 else 1e-11)
        self.n_work = 3 * max(n, self.width) ** 2 + 2 * sets.size + 2 * m

    cdef bint factor_among(self, const int* levels, Py_ssize_t n, double scale, double* lower,
                           double* change) noexcept nogil:
        """The Cholesky factor of their correlations, and the derivative of those by the log of the range."""
        cdef Py_ssize_t d = self.dimensions, i, j
        for i in range(n):
            for j in range(i):
                lower[i * n + j] = correlation(self.table, self.points + levels[i] * d, self.points + levels[j] * d, d,
                                               scale, change + i * n + j)
            lower[i * n + i], change[i * n + i] = self.variance, 0
        return dense.cholesky(lower, n)

    cdef double regress(self, Py_ssize_t i, double scale, double* row, double* row_slope, double* total_slope,
                        double* work) noexcept nogil:
        """row = (-b, 1) / sqrt(d), which is the last row of the inverse of the set's factor L. Returns -log(d)."""
        cdef Py_ssize_t w = self.width, a
        cdef double* change = work + w * w
        if not self.factor_among(self.sets + i * w, w, scale, work, change):
            return -INFINITY
        memset(row, 0, w * sizeof(double))
        row[w - 1] = 1
        dense.solve_upper(work, w, row, 1)
        if row_slope != NULL:  # -inv(L)' times inv(L) dS row, with its last item halved
            memset(row_slope, 0, w * sizeof(double))
            for a in range(1, w):
                row_slope[a] -= dot(change + a * w, row, a)
                axpy(-row[a], change + a * w, row_slope, a)
            dense.solve_lower(work, w, row_slope, 1)
            total_slope[0] += row_slope[w - 1]
            row_slope[w - 1] /= 2
            dense.solve_upper(work, w, row_slope, 1)
        return 2 * log(row[w - 1])

    cdef double fill(self, const double* theta, double* values, double* slopes, double* work) noexcept nogil:
        cdef Py_ssize_t n = self.n_leading, w = self.width, m = self.n_levels, i, a, level, e
        cdef double* rows = work + 3 * max(n, w) ** 2
        cdef double* row_slopes = rows + self.n_sets * w
        cdef double* sums = row_slopes + self.n_sets * w  # for one row of K: each entry, and then its slope
        cdef double* change = work + n * n
        cdef double scale = theta[0] ** -2, total = 0, total_slope = 0
        for i in range(self.n_sets):
            total += self.regress(i, scale, rows + i * w, row_slopes + i * w if slopes else NULL, &total_slope,
                                  work)
        if not (total > -INFINITY and self.factor_among(self.leading, n, scale, work, change)):
            return -INFINITY
        for i in range(n):
            total -= 2 * log(work[i * n + i])
        dense.invert_from_cholesky(work, n)
        dense.mirror(work, n)
        if slopes != NULL:  # dK = -K dS K
            wide.symmetric_product(change, work, n, n, change + n * n)
            wide.symmetric_product(work, change + n * n, n, n, change)
            for i in range(n):
                total_slope -= change[n * n + i * n + i]
            slopes[self.n_entries] = total_slope / theta[0]
        for level in range(m):
            if (i := self.rank[level]) >= 0:
                for a in range(n):
                    sums[2 * self.leading[a]], sums[2 * self.leading[a] + 1] = work[i * n + a], -change[i * n + a]
            for e in self.uses[self.first_use[level]:self.first_use[level + 1]]:
                for a in range(e - e % w, e - e % w + w):
                    sums[2 * self.sets[a]] += rows[e] * rows[a]
                    if slopes != NULL:
                        sums[2 * self.sets[a] + 1] += row_slopes[e] * rows[a] + rows[e] * row_slopes[a]
            for e in range(self.start[level], self.start[level + 1]):
                a = 2 * self.columns[e]
                values[e] = sums[a]
                if slopes != NULL:
                    slopes[e] = sums[a + 1] / theta[0]
                sums[a] = sums[a + 1] = 0
        return total

    def krige(self, targets, neighbours, double field_range):
        """The weights of each target's row of `neighbours`, or of one row for all, and the variance that they leave."""
        cdef Arena scratch = Arena()
        cdef Py_ssize_t count = len(targets), w = neighbours.shape[1], d = self.dimensions, i, a
        cdef bint is_shared = len(neighbours) == 1
        if neighbours.min() < 0 or neighbours.max() >= self.n_levels:
            raise ValueError("a neighbour is no level of the field")
        cdef const int* levels = scratch.hold_ints(neighbours, w if is_shared else count * w)
        cdef const double* x = scratch.hold_doubles(targets, count * d)
        cdef double* lower = scratch.doubles(2 * w * w)
        cdef double scale = field_range ** -2, slope
        weights, variances = np.empty((count, w)), np.empty(count)
        cdef double* out = data_of(weights)
        cdef double* left = data_of(variances)
        cdef Py_ssize_t n_groups = 1 if is_shared else count, size = count if is_shared else 1, _group
        with nogil:
            for _group in range(n_groups):
                self.factor_among(levels, w, scale, lower, lower + w * w)
                for i in range(size):
                    for a in range(w):
                        out[i * w + a] = correlation(self.table, x + i * d, self.points + levels[a] * d, d, scale,
                                                     &slope)
                dense.solve_lower(lower, w, out, size)
                for i in range(size):
                    left[i] = max(self.variance - dot(out + i * w, out + i * w, w), 0)
                dense.solve_upper(lower, w, out, size)
                levels, x, out, left = levels + w, x + size * d, out + size * w, left + size
        return weights, variances
