"""Counts with the variance (1 + dispersion) mean. At a dispersion of zero they are Poisson."""

from hbcore._native.families.density cimport Shapes
from hbcore._native.families.jets cimport Jet, add, constant, exp, log1p, multiply, scale, subtract
from hbcore._native.families.links cimport LOG, Link, Linked
from hbcore._native.families.log_gamma cimport bounded, log_rising, over_dispersion

from hbcore.families.conditional import GammaPoisson


cdef enum:
    LINKS = 1 << LOG


cdef inline Jet log_density(double y, double trials, Linked mean, Linked dispersion, Shapes shapes) noexcept nogil:
    cdef Jet log_excess = log1p(dispersion.value)  # of the variance over the mean
    cdef Jet log_spread = bounded(subtract(dispersion.log, mean.log))
    cdef Jet at_zero = multiply(mean.value, over_dispersion(log_excess, dispersion.value, constant(1)))
    return add(subtract(scale(y, subtract(mean.log, log_excess)), at_zero), log_rising(y, exp(log_spread)))


cdef inline Jet log_normaliser(double y, Linked dispersion, Shapes shapes) noexcept nogil:
    return constant(0)


class Distribution(GammaPoisson):
    peaks_at_response = False

    def rate_variance(self, at):
        return at.dispersion / (at.mean + 1e-150)


include "loops.pxi"
