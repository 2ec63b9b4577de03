"""Counts with the variance mean + dispersion mean^2. At a dispersion of zero they are Poisson."""

from hbcore._native.base.wide_vectors cimport cloned_void  # no-cython-lint
from hbcore._native.families.density cimport Shapes
from hbcore._native.families.jets cimport Jet, add, scale, subtract
from hbcore._native.families.links cimport LOG, Link, Linked, softplus
from hbcore._native.families.log_gamma cimport log_rising, over_dispersion

from hbcore.families.conditional import GammaPoisson


cdef enum:
    LINKS = 1 << LOG


cdef inline Jet log_density(double y, double trials, Linked mean, Linked dispersion, Shapes shapes) noexcept nogil:
    cdef Jet log_excess = softplus(add(mean.log, dispersion.log))  # of the variance over the mean
    return subtract(scale(y, subtract(mean.log, log_excess)), over_dispersion(log_excess, dispersion.value, mean.value))


cdef inline Jet log_normaliser(double y, Linked dispersion, Shapes shapes) noexcept nogil:
    return log_rising(y, dispersion.value)


class Distribution(GammaPoisson):
    def rate_variance(self, at):
        return at.dispersion


include "loops.pxi"
