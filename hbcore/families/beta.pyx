"""Shares between 0 and 1, with the shapes mean / dispersion and (1 - mean) / dispersion."""

from hbcore._native.base.elementary cimport inline_log
from hbcore._native.families.density cimport Shapes
from hbcore._native.families.jets cimport Jet, add, exp, inline_log1p, multiply, reciprocal, scale, shift, subtract
from hbcore._native.families.links cimport CLOGLOG, LOGIT, PROBIT, Link, Linked
from hbcore._native.families.log_gamma cimport bounded, stirling_error
from hbcore._native.families.means cimport LONG_DENSITY

import numpy as np
from scipy import special

from hbcore.families.conditional import Positive


cdef enum:
    LINKS = 1 << LOGIT | 1 << PROBIT | 1 << CLOGLOG | LONG_DENSITY


cdef inline Jet side(double log_y, Jet log_mean, Linked dispersion) noexcept nogil:
    """The terms of one shape, by Stirling's formula. The parts that would cancel the other's are left out."""
    cdef Jet divergence = multiply(multiply(exp(log_mean), shift(-log_y, log_mean)), reciprocal(dispersion.value))
    cdef Jet log_spread = subtract(dispersion.log, log_mean), within = bounded(log_spread)
    cdef Jet error = add(stirling_error(exp(within)), scale(0.5, subtract(log_spread, within)))
    return subtract(scale(0.5, log_mean), add(divergence, error))


cdef inline Jet log_density(double y, double trials, Linked mean, Linked dispersion, Shapes shapes) noexcept nogil:
    return add(side(inline_log(y), mean.log, dispersion), side(inline_log1p(-y), mean.log_complement, dispersion))


cdef inline Jet log_normaliser(double y, Linked dispersion, Shapes shapes) noexcept nogil:
    return add(scale(-0.5, dispersion.log), stirling_error(dispersion.value))


class Distribution(Positive):
    is_chance = True
    support, upper, peaks_at_response = "above 0 and below 1", 1 - 2**-53, False

    def log_constant(self, y, trials):
        return super().log_constant(y, trials) - np.log1p(-y)

    def variance(self, at):
        return at.mean * at.complement * at.dispersion / (1 + at.dispersion)

    def sf(self, y, at):
        return special.betaincc(*self.powers(at), y)

    def draw(self, at, generator):
        return self.inside(generator.beta(*self.powers(at)))

    def powers(self, at):
        return at.mean / at.dispersion + 1e-300, at.complement / at.dispersion + 1e-300


include "loops.pxi"
