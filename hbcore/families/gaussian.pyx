"""Normal errors with the dispersion as their sd, for a model with a link, censoring or a formula for that sd."""

from hbcore._native.base.wide_vectors cimport cloned_void  # no-cython-lint
from hbcore._native.families.density cimport Shapes
from hbcore._native.families.errors cimport standard_error
from hbcore._native.families.jets cimport Jet, multiply, scale
from hbcore._native.families.links cimport IDENTITY, INVERSE, LOG, Link, Linked, probit

from scipy import special

from hbcore.families.errors import Errors


cdef enum:
    LINKS = 1 << IDENTITY | 1 << LOG | 1 << INVERSE


cdef inline Jet log_density(double y, double trials, Linked mean, Linked dispersion, Shapes shapes) noexcept nogil:
    cdef Jet z = standard_error(y, trials, mean, dispersion)
    return scale(-0.5, multiply(z, z))


cdef inline Jet log_normaliser(double y, Linked dispersion, Shapes shapes) noexcept nogil:
    return scale(-1, dispersion.log)


cdef inline Linked log_tails(double y, Linked mean, Linked dispersion) noexcept nogil:
    return probit(standard_error(y, 1, mean, dispersion))


class Distribution(Errors):
    def standard_sf(self, z, shapes):
        return special.ndtr(-z)

    def standard_draw(self, size, shapes, generator):
        return generator.standard_normal(size)


include "loops.pxi"
include "tails.pxi"
