"""Structured errors whose innovations have Gaussian sites, for the expectation propagation of tailed_effects.pyx.

With the names of residuals.pyx, a record's innovation is d = e - a e_previous, and P = L L'. Its item is z = L' d, on
the traits that it has. The site gives z a mean and one precision p, so y is shifted and the record's weights are
multiplied by p. The gradient by R is that of the Gaussian likelihood, with E(d d' / w) in place of p E(d d').
"""

cimport cython
from libc.math cimport INFINITY, isfinite
from libc.string cimport memcpy, memset

from hbcore._native.base.simd cimport axpy, dot
from hbcore._native.linalg cimport dense

import numpy as np


cdef inline void transpose(double* matrix, Py_ssize_t k) noexcept nogil:
    cdef Py_ssize_t a, b
    for a in range(k):
        for b in range(a):
            matrix[a * k + b], matrix[b * k + a] = matrix[b * k + a], matrix[a * k + b]


@cython.final
cdef class TailedRecords(StructuredLikelihood):
    """The pieces must be its own. Those `apart` have each record as a kind. `rounding` is as a `TraitForm`'s `blur`."""

    def __init__(self, layout, gram, blocks, rows, pieces, records, start, unseen, floor, Pieces apart not None,
                 rounding, restricted):
        StructuredLikelihood.__init__(self, layout, gram, blocks, rows, pieces, records, start, unseen, floor,
                                      restricted)
        cdef Py_ssize_t n = self.pieces.n, t = self.pieces.t, i
        self.builder, self.apart, present = self.pieces.builder(rows, records), apart, records.present[records.kinds]
        self.precisions, self.spreads = self.arena.doubles(n), self.arena.doubles(n * self.residuals.stride)
        self.sizes = self.arena.hold_ints(np.count_nonzero(present, axis=1), n)
        self.traits = self.arena.hold_ints(np.argsort(present == 0, axis=1, kind="stable"), n * t)
        self.y, self.means = self.arena.doubles(n * t), self.arena.doubles(n * t)
        self.shifts, self.expected = self.arena.doubles(n * t), self.arena.doubles(self.residuals.n_weights)
        self.rounding, self.blurs = self.arena.hold_doubles(np.array(rounding), n * t), self.arena.doubles(n)
        self.roots, self.small = self.arena.doubles(n * t * t), self.arena.doubles(2 * t * t)
        for i in range(n * t):
            self.y[i], self.rounding[i] = self.pieces.y[i], self.rounding[i] * self.pieces.scales[i // t] ** 2
        self.forget_sites()

    cdef void forget_sites(self) noexcept nogil:
        """A precision falls with the record's squares, so that a gross outlier cannot spoil the start."""
        cdef Py_ssize_t t = self.pieces.t, i
        self.is_tilted = False
        memset(self.means, 0, self.pieces.n * t * sizeof(double))
        for i in range(self.pieces.n):
            self.precisions[i] = 1 / (1 + 0.04 * self.pieces.scales[i] ** 2 * dot(self.y + i * t, self.y + i * t, t))

    cdef double value_at(self, const double* point) noexcept nogil:
        cdef Py_ssize_t t = self.pieces.t, step, i, k, a, b
        cdef const double* weights
        cdef const int* traits
        cdef double* root
        self.set_residuals(point + self.first_own)
        if not isfinite(self.residuals.weigh_all()):
            return -INFINITY
        for step in range(self.pieces.n):
            i = self.sequence[step]
            k, traits, root = self.sizes[i], self.traits + i * t, self.roots + i * t * t
            weights, self.blurs[i] = self.residuals.weights + self.pieces.kinds[i] * self.residuals.stride, 0
            for a in range(k):
                for b in range(k):
                    root[a * k + b] = weights[traits[a] * t + traits[b]] if b <= a else 0
                self.blurs[i] += root[a * k + a] * self.rounding[i * t + traits[a]]
            if not dense.cholesky(root, k):
                return -INFINITY
            memcpy(self.small, self.means + i * t, k * sizeof(double))
            dense.solve_upper(root, k, self.small, 1)
            for a in range(k):
                b = i * t + traits[a]
                self.shifts[b] = self.small[a]
                if self.pieces.previous[i] >= 0:
                    self.shifts[b] += slope_of(self, i) * self.shifts[self.pieces.previous[i] * t + a]
                self.pieces.y[b] = self.y[b] - self.shifts[b] / self.pieces.scales[i]
        self.builder.build(self.precisions, NULL)
        return StructuredLikelihood.value_at(self, point)

    cdef void observe(self, double* deviations, double* blocks) noexcept nogil:
        """Each z less its site's mean, and its covariance, once the inverse of the equations is in `changed`."""
        cdef Py_ssize_t t = self.pieces.t, i, k, a, b, place
        cdef double* spread = self.small
        cdef double* work = self.small + t * t
        cdef const double* moments
        cdef const double* root
        cdef double slope
        self.find_errors()
        memset(self.spreads, 0, self.pieces.n * self.residuals.stride * sizeof(double))
        self.apart.add_moments(self.changed.values, self.restricted, NULL, self.spreads)
        for i in range(self.pieces.n):
            k, root, slope = self.sizes[i], self.roots + i * t * t, slope_of(self, i)
            moments = self.spreads + i * self.residuals.stride
            memset(spread, 0, k * k * sizeof(double))
            memset(deviations + i * t, 0, k * sizeof(double))
            for a in range(k):
                axpy(innovation(self, i, self.traits[i * t + a]), root + a * k, deviations + i * t, a + 1)
                for b in range(k):
                    place = self.traits[i * t + a] * t + self.traits[i * t + b]
                    work[0] = moments[place]
                    if slope:
                        work[0] += slope * (slope * moments[2 * t * t + place] - moments[t * t + place])
                    spread[a * k + b] += work[0] / 2
                    spread[b * k + a] += work[0] / 2
            dense.multiply(root, True, spread, False, k, work)
            dense.multiply(work, False, root, False, k, blocks + i * t * t)

    cdef void learn(self, const double* slopes, const double* inverses) noexcept nogil:
        """From each record's E(z z' / w) - I and E(1 / w), after `observe`: the moments that give the gradient.

        That by a needs the covariance of z's score with e_previous, which is the site's once the moments match.
        """
        cdef Py_ssize_t t = self.pieces.t, area = t * t, previous, i, k, a, b
        cdef const int* traits
        cdef const double* moments
        cdef double* out
        cdef double slope, cross
        self.is_tilted = True
        memset(self.expected, 0, self.residuals.n_weights * sizeof(double))
        for i in range(self.pieces.n):
            k, traits, previous = self.sizes[i], self.traits + i * t, self.pieces.previous[i]
            out = self.expected + self.pieces.kinds[i] * self.residuals.stride
            slope, moments = slope_of(self, i), self.spreads + i * self.residuals.stride
            memcpy(self.small, slopes + i * area, k * k * sizeof(double))
            for a in range(k):
                self.small[a * k + a] += 1
            for _ in range(2):
                dense.solve_upper(self.roots + i * area, k, self.small, k)
                transpose(self.small, k)
            for a in range(k):
                self.small[a * k + a] += inverses[i] * self.rounding[i * t + traits[a]]
                for b in range(k):
                    out[traits[a] * t + traits[b]] += self.small[a * k + b]
            if previous >= 0:
                for a in range(area):
                    b = previous * t + a % t
                    cross = 2 * innovation(self, i, a // t) * (self.errors[b] + self.shifts[b])
                    cross = self.precisions[i] * (cross + moments[area + a] - 2 * slope * moments[2 * area + a])
                    out[area + a] += cross
                    out[a] += slope * cross

    cdef void find_own_gradient(self, double* gradient) noexcept nogil:
        cdef Py_ssize_t size = self.residuals.n_weights, i
        if not self.is_tilted:
            StructuredLikelihood.find_own_gradient(self, gradient)
            return
        for i in range(self.n_own):
            gradient[i] = -0.5 * (self.volume_changes[i] + dot(self.jacobian + i * size, self.expected, size))


cdef inline double slope_of(TailedRecords self, Py_ssize_t record) noexcept nogil:
    return self.residuals.slope[self.pieces.kinds[record]]


cdef inline double innovation(TailedRecords self, Py_ssize_t record, Py_ssize_t trait) noexcept nogil:
    """Less its site's mean."""
    cdef Py_ssize_t t = self.pieces.t, previous = self.pieces.previous[record]
    cdef double own = self.errors[record * t + trait]
    return own if previous < 0 else own - slope_of(self, record) * self.errors[previous * t + trait]
