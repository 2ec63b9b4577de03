"""The likelihood of a model with threshold traits, by expectation propagation (Minka, 2001).

That a liability lies in an interval is replaced by a Gaussian site: a value m, seen with a further variance v. The
model is then Gaussian, with R + diag(v) for each record. With Q the inverse of that, e the residuals and
P = Q - Q W inv(C) W' Q, leaving a site out gives its liability the mean m - (Q e) / P and the variance 1 / P - v.
That cavity, cut to the interval, has the mass Z, and the site is chosen to match its moments. The log-likelihood is the
Gaussian one plus the sum of log Z - log N(m | cavity, v). At the fixed point it is stationary in the sites, so its
gradient is the Gaussian one, and that of log Z by the thresholds.
"""

cimport cython
from libc.math cimport INFINITY, exp, isfinite, log, sqrt
from libc.string cimport memcpy, memset

from hbcore._native.base.simd cimport dot
from hbcore._native.families.normal_mass cimport log_normal_density, log_normal_mass
from hbcore._native.families.residuals cimport Residuals
from hbcore._native.fitting.cone cimport Cone
from hbcore._native.fitting.structured_reml cimport StructuredLikelihood
from hbcore._native.linalg.anderson cimport Anderson
from hbcore._native.mme.pieces cimport Builder

import numpy as np

cdef enum:
    MOST_PASSES = 100
    MEMORY = 6

cdef double LEAST_INFORMATION = 1e-6  # of a site; with less, 1 / P - v would lose its digits
cdef double TOLERANCE = 1e-9          # of a cavity, in units of its site's information
cdef double PROBED_TOLERANCE = 1e-6
cdef double MOST_LEVERAGE = 0.98      # of a probed record


@cython.final
cdef class SiteResiduals(Residuals):
    """Each record is a kind of its own, whose variances have those of its sites `added`."""

    cdef double* added
    cdef double* own

    def __init__(self, records):
        Residuals.__init__(self, records)
        self.added, self.own = self.arena.doubles(self.n_kinds * self.t), self.arena.doubles(self.t * self.t)

    cdef double weigh(self, Py_ssize_t kind) noexcept nogil:
        cdef double* shared = self.covariances
        cdef Py_ssize_t a
        memcpy(self.own, shared, self.t * self.t * sizeof(double))
        for a in range(self.t):
            self.own[a * (self.t + 1)] += self.added[kind * self.t + a]
        self.covariances = self.own
        cdef double total = Residuals.weigh(self, kind)
        self.covariances = shared
        return total


cdef struct Tilted:
    double log_mass
    double slope, information  # the first derivative of that by the cavity's mean, and minus the second
    double by_lower, by_upper


cdef inline Tilted tilt(double lower, double upper, double mean, double variance) noexcept nogil:
    cdef double sd = sqrt(variance), a = (lower - mean) / sd, b = (upper - mean) / sd, log_mass = log_normal_mass(a, b)
    cdef double at_a = exp(log_normal_density(a) - log_mass), at_b = exp(log_normal_density(b) - log_mass)
    cdef double slope = (at_a - at_b) / sd, ends = (b * at_b if at_b else 0) - (a * at_a if at_a else 0)
    return Tilted(log_mass, slope, max(slope * slope + ends / variance, LEAST_INFORMATION), -at_a / sd, at_b / sd)


def tilted(const double[::1] thresholds, const Py_ssize_t[:, ::1] bounds, const double[::1] means,
           const double[::1] variances):
    """For cavities that are cut to `thresholds[bounds]`: rows of their log masses, slopes and informations; and the
    derivatives of the first row's sum by the thresholds.
    """
    cdef Py_ssize_t n = len(means), i
    cdef Tilted own
    if not (len(bounds) == len(variances) == n and bounds.shape[1] == 2
            and 0 <= np.min(bounds) <= np.max(bounds) < len(thresholds)):
        raise ValueError("each cavity needs a variance and two of the thresholds")
    results = np.empty((3, n)), np.zeros(len(thresholds))
    cdef double[:, ::1] found = results[0]
    cdef double[::1] gradient = results[1]
    with nogil:
        for i in range(n):
            own = tilt(thresholds[bounds[i, 0]], thresholds[bounds[i, 1]], means[i], variances[i])
            found[0, i], found[1, i], found[2, i] = own.log_mass, own.slope, own.information
            gradient[bounds[i, 0]] += own.by_lower
            gradient[bounds[i, 1]] += own.by_upper
    return results


@cython.final
cdef class LiabilityLikelihood(StructuredLikelihood):
    """A point ends with the free thresholds. The pieces must be its own, and of `SiteResiduals`.

    A site has a place among the values, which go by record and then by trait. Its `bounds` are two places in the
    vector of minus infinity, zero, infinity and the free thresholds. A liability is its value plus its `offset`.
    """

    cdef SiteResiduals sites
    cdef Builder builder
    cdef Anderson anderson
    cdef Py_ssize_t n_sites, n_thresholds
    cdef Py_ssize_t* places
    cdef Py_ssize_t* bounds
    cdef double* offset
    cdef double* thresholds
    cdef double* by_thresholds
    cdef double* cavities   # the mean and the log variance from which each site is made
    cdef double* settled    # as of the latest fixed point
    cdef double* following  # those that the sites lead to
    cdef double* changes
    cdef public bint is_probed  # whether inv(C) has random errors

    lacks_curvature = True

    def __init__(self, layout, gram, blocks, rows, pieces, records, start, unseen, floor, restricted, places, bounds,
                 offset):
        cdef Py_ssize_t count = len(places), n_free = max(np.max(bounds) - 2, 0)
        StructuredLikelihood.__init__(self, layout, gram, blocks, rows, pieces, records, start[:len(start) - n_free],
                                      unseen, floor, restricted)
        self.sites, self.builder = self.residuals, self.pieces.builder(rows, records)
        if self.sites.n_kinds != self.pieces.n or self.sites.n_groups != 1 or self.sites.serial:
            raise ValueError("each record must be a kind of its own")
        self.cone, self.n_sites, self.n_thresholds = Cone(self.dimensions()[0] + [1] * n_free, 0), count, n_free
        self.start, self.latest = self.arena.hold_doubles(start, self.cone.size), self.arena.doubles(self.cone.size)
        self.observed_part, self.stretch = self.arena.doubles(self.cone.size), self.arena.doubles(self.cone.size)
        self.places, self.bounds = self.arena.hold_offsets(places, count), self.arena.hold_offsets(bounds, 2 * count)
        self.offset, self.by_thresholds = self.arena.hold_doubles(offset, count), self.arena.doubles(3 + n_free)
        self.thresholds = self.arena.hold_doubles(np.r_[-np.inf, 0, np.inf, np.zeros(n_free)], 3 + n_free)
        self.cavities, self.settled = self.arena.doubles(2 * count), self.arena.doubles(2 * count)
        self.following, self.changes = self.arena.doubles(2 * count), self.arena.doubles(2 * count)
        self.anderson = Anderson(2 * count, 2 * count, MEMORY, 1e-10)

    cdef inline Tilted tilted(self, Py_ssize_t i, const double* cavities) noexcept nogil:
        return tilt(self.thresholds[self.bounds[2 * i]], self.thresholds[self.bounds[2 * i + 1]],
                    cavities[2 * i] + self.offset[i], exp(cavities[2 * i + 1]))

    cdef void set_sites(self) noexcept nogil:
        cdef Py_ssize_t i
        cdef Tilted own
        for i in range(self.n_sites):
            own = self.tilted(i, self.cavities)
            self.pieces.y[self.places[i]] = self.cavities[2 * i] + own.slope / own.information
            self.sites.added[self.places[i]] = 1 / own.information - exp(self.cavities[2 * i + 1])

    cdef double find_cavities(self) noexcept nogil:
        """Those that follow from the latest Gaussian value. Returns what they add to it."""
        cdef Py_ssize_t t = self.pieces.t, i, place, record, a
        cdef const double* weights
        cdef double precision, score, total = 0, size
        cdef Tilted own
        self.find_errors()
        memset(self.changed.values, 0, self.gram.n_values * sizeof(double))
        self.equations.invert(self.restricted, self.blocks, self.traces, self.changed.values)
        memset(self.moments, 0, self.sites.n_weights * sizeof(double))
        self.pieces.add_moments(self.changed.values, self.restricted, NULL, self.moments)  # each W inv(C) W'
        memset(self.by_thresholds, 0, (3 + self.n_thresholds) * sizeof(double))
        for i in range(self.n_sites):
            place, record = self.places[i], self.places[i] // t
            weights = self.sites.weights + place * t
            precision, score = weights[place - record * t], dot(weights, self.errors + record * t, t)
            for a in range(t):
                precision -= weights[a] * dot(self.moments + (record * t + a) * t, weights, t)
            if self.is_probed:  # the cavity must keep a finite and positive variance
                size = weights[place - record * t]
                precision = min(max(precision, (1 - MOST_LEVERAGE) * size), (size + 1 / self.sites.added[place]) / 2)
            self.following[2 * i] = self.pieces.y[place] - score / precision
            self.following[2 * i + 1] = log(1 / precision - self.sites.added[place])
            own = self.tilted(i, self.following)
            total += own.log_mass - log_normal_density(score / sqrt(precision)) - 0.5 * log(precision)
            self.by_thresholds[self.bounds[2 * i]] += own.by_lower
            self.by_thresholds[self.bounds[2 * i + 1]] += own.by_upper
            size = sqrt(own.information)
            self.changes[2 * i] = size * (self.following[2 * i] - self.cavities[2 * i])
            self.changes[2 * i + 1] = size * (self.following[2 * i + 1] - self.cavities[2 * i + 1])
        return total

    cdef double value_at(self, const double* point) noexcept nogil:
        cdef Py_ssize_t size = 2 * self.n_sites * sizeof(double), count = self.n_evaluations + 1, i, _pass
        cdef double added, change, least = INFINITY
        memcpy(self.thresholds + 3, point + self.cone.size - self.n_thresholds, self.n_thresholds * sizeof(double))
        memcpy(self.cavities, self.settled, size)
        self.anderson.keep(0)
        for _pass in range(MOST_PASSES):
            self.set_sites()
            self.builder.build(NULL, NULL)
            if self.cancelled or not isfinite(StructuredLikelihood.value_at(self, point)):
                break
            added, self.n_evaluations = self.find_cavities(), count
            change = sqrt(dot(self.changes, self.changes, 2 * self.n_sites) / self.n_sites)
            if not isfinite(added + change):
                break
            if change < (PROBED_TOLERANCE if self.is_probed else TOLERANCE):
                memcpy(self.settled, self.following, size)
                added += StructuredLikelihood.value_at(self, point)  # the inverse has taken the factor's place
                self.n_evaluations = count
                for i in range(self.n_unseen):  # the search uses the gradient that ties these to the start
                    added -= 0.5 * self.pieces.n * (point[self.unseen[i]] - self.start[self.unseen[i]]) ** 2
                return added
            if change > least:
                self.anderson.keep(0)
            least = change
            self.anderson.remember(self.following, self.changes)
            if change > 0.3 or not self.anderson.extrapolate(NULL, self.cavities):
                memcpy(self.cavities, self.following, size)
        return -INFINITY

    cdef void differentiate(self, double* gradient, double* curvature) noexcept nogil:
        cdef Py_ssize_t n = self.cone.size, i
        StructuredLikelihood.differentiate(self, gradient, NULL)
        memcpy(gradient + n - self.n_thresholds, self.by_thresholds + 3, self.n_thresholds * sizeof(double))
        if curvature != NULL:
            for i in range(n * n):
                curvature[i] = self.n_sites * (i % (n + 1) == 0)
