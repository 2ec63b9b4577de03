"""The likelihood of a heavy-tailed distribution's own parameters, given what the rest of the model says of its items.

The coordinates x are its log width, those of its `Mixture` and, if the intercept must follow the skew, its centre.
Without that last one, EM crawls.
"""

cimport cython
from libc.math cimport M_PI, exp, log
from libc.string cimport memcpy

from hbcore._native.base.arena cimport Arena, copy_of, data_of
from hbcore._native.base.simd cimport dot
from hbcore._native.families.mixture cimport Mixture
from hbcore._native.families.tilted cimport Item, Natural, natural_of, tilt

import numpy as np

cdef enum:
    MOST_COORDINATES = 5
    N_NATURAL = 7  # the first five numbers of a Natural, the log of the scale, and the items' shift

cdef double SPACING = 1e-4  # of differences of the natural parameters


cdef class TailLikelihood:
    """`ones` are the items that add one to every row, or None. `tilts` times the mixture's coordinates are added."""

    cdef Arena arena
    cdef Mixture mixture
    cdef Py_ssize_t n, size, n_values
    cdef bint has_scale
    cdef double centre, log_scale, shift
    cdef double* ones
    cdef double* tilts
    cdef double* first   # the items' means
    cdef double* second  # and their variances
    cdef readonly object start

    def __init__(self, Mixture mixture not None, coordinates, tilts, ones, bint has_scale, means, variances):
        cdef Py_ssize_t count = mixture.n_parameters
        self.arena, self.mixture, self.has_scale, self.n = Arena(), mixture, has_scale, len(means)
        self.size, self.tilts = 1 + count + (ones is not None), self.arena.hold_doubles(tilts, count)
        self.ones = NULL if ones is None else self.arena.hold_doubles(ones, self.n)
        self.n_values, self.first = means.size, self.arena.hold_doubles(means, means.size)
        self.second = self.arena.hold_doubles(variances, means.size)
        self.start = np.zeros(self.size)
        self.start[1:1 + count] = coordinates
        mixture.place(data_of(self.start) + 1)
        self.start[0], self.centre = mixture.spread, mixture.centre()

    cdef void read(self, const double[::1] x, double* out) except *:
        if x.shape[0] != self.size:
            raise ValueError(f"there are {self.size} coordinates")
        memcpy(out, &x[0], self.size * sizeof(double))

    cdef double place(self, const double* x) noexcept nogil:
        """Set the mixture, the scale and the shift, both in units of the first scale. Returns what the tilts add."""
        self.mixture.place(x + 1)
        self.log_scale, self.shift = x[0] - self.mixture.spread if self.has_scale else 0, 0
        if self.ones != NULL:
            self.shift = self.mixture.centre() * exp(self.log_scale) - self.centre + x[self.size - 1]
        return dot(self.tilts, x + 1, self.mixture.n_parameters)

    def scale_at(self, x):
        """Over the first scale. The mixture is left at x."""
        cdef double[MOST_COORDINATES] own
        self.read(x, own)
        self.place(own)
        return exp(self.log_scale)


@cython.final
cdef class GivenMoments(TailLikelihood):
    """EM's bound. `means` are the items' first components, and `variances` the rest of their expected squares."""

    def __init__(self, *arguments):
        TailLikelihood.__init__(self, *arguments)
        if self.n != self.mixture.n:
            raise ValueError("the mixture has another number of items")
        memcpy(self.mixture.along, self.first, self.n * sizeof(double))
        memcpy(self.mixture.across, self.second, self.n * sizeof(double))

    def __call__(self, x):
        cdef double[MOST_COORDINATES] own
        cdef double* along = self.mixture.along
        cdef double value
        cdef Py_ssize_t i
        self.read(x, own)
        with nogil:
            value = self.place(own)
            if self.ones != NULL:
                for i in range(self.n):
                    along[i] = self.first[i] + self.shift * self.ones[i]
            value += self.mixture.log_likelihood(exp(self.log_scale))
        return value


@cython.final
cdef class GivenCavities(TailLikelihood):
    """Expectation propagation's. The cavities are shaped (item, axis), and `blur` adds to an item's square.

    The first scale is `unit`.
    """

    cdef Py_ssize_t k
    cdef double unit
    cdef double* blur
    cdef double* cavity

    def __init__(self, double unit, blur, *arguments):
        TailLikelihood.__init__(self, *arguments)
        self.unit, self.blur, self.k = unit, self.arena.hold_doubles(blur, self.n), self.mixture.dimension
        if self.n_values != self.n * self.k:
            raise ValueError("each cavity needs an axis for each dimension of the mixture")
        self.cavity = self.arena.doubles(2 * self.k)

    cdef void find_natural(self, const double* x, double* out) noexcept nogil:
        self.place(x)
        cdef Natural gig = natural_of(self.mixture)
        memcpy(out, &gig, 5 * sizeof(double))
        out[5], out[6] = self.log_scale, self.shift

    def __call__(self, x):
        """The value, its gradient, the scale, and six rows about the items, in units of that scale.

        With Z the mean of the density under a cavity, those are minus the first and second derivatives of log Z by the
        cavity's mean; and under the tilted distribution the item's variance over the cavity's, its mean, E(1 / w) and
        E(w). With several axes the first and fourth are zero, the second is the precision of a normal distribution that
        shrinks as much, and the third is the slope of log Z by the log of the cavity's width.
        """
        cdef double[MOST_COORDINATES] own, gradient
        cdef double[N_NATURAL] slopes, above, below
        cdef Py_ssize_t a, i
        cdef double value, scale, middle
        rows = np.empty((6, self.n))
        cdef double* out = data_of(rows)
        self.read(x, own)
        with nogil:
            value, scale = self.place(own), self.unit * exp(self.log_scale)
            value += self.integrate(scale, slopes, out)
            for a in range(self.size):
                middle = own[a]
                own[a] = middle + SPACING
                self.find_natural(own, above)
                own[a] = middle - SPACING
                self.find_natural(own, below)
                own[a], gradient[a] = middle, self.tilts[a - 1] if 0 < a <= self.mixture.n_parameters else 0
                for i in range(N_NATURAL):
                    gradient[a] += slopes[i] * (above[i] - below[i]) / (2 * SPACING)
        return value, copy_of(gradient, self.size), scale, rows

    cdef double integrate(self, double scale, double* slopes, double* rows) noexcept nogil:
        """The sum of log Z, and its slopes by the natural parameters."""
        cdef Py_ssize_t n = self.n, k = self.k, i, a
        cdef Natural gig = natural_of(self.mixture)
        cdef double total = 0, chi = gig.chi, blur, one
        cdef double constant = gig.log_constant + k * log(2 * M_PI * scale ** 2) / 2
        cdef Item item = Item(0, 0, 0, 0, 0, 0, 0, 0, 0, 0)
        for a in range(N_NATURAL):
            slopes[a] = -n if a == 4 else 0
        for i in range(n):
            one, blur = 0 if self.ones == NULL else self.ones[i] * self.unit / scale, self.blur[i] / (scale * scale)
            for a in range(k):
                self.cavity[a] = self.first[i * k + a] / scale + self.shift * one
                self.cavity[k + a] = self.second[i * k + a] / (scale * scale)
            gig.chi = chi + blur
            tilt(&gig, self.cavity, self.cavity + k, k, &item, NULL, NULL)
            total += item.log_mass - constant
            slopes[0] += item.log_w
            slopes[1] -= 0.5 * item.inverse
            slopes[2] -= 0.5 * item.w if gig.psi else 0
            slopes[3] += item.by_skew
            slopes[5] += item.by_scale + blur * item.inverse
            slopes[6] -= item.score * one
            rows[i], rows[n + i], rows[2 * n + i] = item.score, item.curvature, item.rest
            rows[3 * n + i], rows[4 * n + i], rows[5 * n + i] = item.mean, item.inverse, item.w
        return total
