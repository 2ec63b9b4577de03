"""Durations with the survival function exp(-(y / mu)^(1 / dispersion)), where the link gives mu."""

from hbcore._native.base.elementary cimport inline_log
from hbcore._native.families.density cimport Shapes
from hbcore._native.families.jets cimport Jet, exp, multiply, reciprocal, scale, shift, subtract
from hbcore._native.families.links cimport LOG, Link, Linked, cloglog

import numpy as np
from scipy import special

from hbcore.families.conditional import Positive


cdef enum:
    LINKS = 1 << LOG


cdef inline Jet log_cumulative_hazard(double y, Linked mean, Linked dispersion) noexcept nogil:
    return multiply(shift(inline_log(y), scale(-1, mean.log)), reciprocal(dispersion.value))


cdef inline Jet log_density(double y, double trials, Linked mean, Linked dispersion, Shapes shapes) noexcept nogil:
    cdef Jet z = log_cumulative_hazard(y, mean, dispersion)
    return subtract(z, exp(z))


cdef inline Jet log_normaliser(double y, Linked dispersion, Shapes shapes) noexcept nogil:
    return scale(-1, dispersion.log)


cdef inline Linked log_tails(double y, Linked mean, Linked dispersion) noexcept nogil:
    return cloglog(log_cumulative_hazard(y, mean, dispersion))


class Distribution(Positive):
    has_linked_mean, has_exponential_mean = False, True

    def log_constant(self, y, trials):
        return -np.log(y)

    def mean(self, at):
        return at.mean * special.gamma(1 + np.minimum(at.dispersion, 80))

    def variance(self, at):
        return self.mean(at) ** 2 * (special.binom(2 * at.dispersion, at.dispersion) - 1)

    def sf(self, y, at):
        return np.exp(-np.exp(np.minimum((np.log(y) - at.eta) / at.dispersion, 700)))

    def draw(self, at, generator):
        return self.inside(np.exp(np.minimum(at.eta - at.dispersion * generator.gumbel(size=at.eta.shape), 700)))


include "loops.pxi"
include "tails.pxi"
