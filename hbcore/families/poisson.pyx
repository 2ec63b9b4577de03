"""Count whose variance is their mean."""

from hbcore._native.base.wide_vectors cimport cloned_void  # no-cython-lint
from hbcore._native.families.density cimport Shapes
from hbcore._native.families.jets cimport Jet, constant, scale, subtract
from hbcore._native.families.links cimport LOG, POSITIVE_IDENTITY, SQRT, Link, Linked

from scipy import special

from hbcore.families.conditional import Count, draw_poisson


cdef enum:
    LINKS = 1 << LOG | 1 << POSITIVE_IDENTITY | 1 << SQRT


cdef inline Jet log_density(double y, double trials, Linked mean, Linked dispersion, Shapes shapes) noexcept nogil:
    return subtract(scale(y, mean.log), mean.value)


cdef inline Jet log_normaliser(double y, Linked dispersion, Shapes shapes) noexcept nogil:
    return constant(0)


class Distribution(Count):
    def variance(self, at):
        return at.mean

    def sf(self, y, at):
        return special.gammainc(y + 1, at.mean)

    def draw(self, at, generator):
        return draw_poisson(at.mean, generator)


include "loops.pxi"
