"""Normal inverse Gaussian errors with the dispersion as their scale, for a model with a formula for that scale."""

from hbcore._native.families.density cimport Shapes
from hbcore._native.families.errors cimport hyperbolic, standard_error
from hbcore._native.families.jets cimport Jet, add, constant, exp, scale, shift, subtract
from hbcore._native.families.links cimport IDENTITY, Link, Linked

from hbcore.families.errors import Hyperbolic
from hbcore.families.shapes import SHAPE, SKEW


cdef enum:
    LINKS = 1 << IDENTITY


cdef inline Jet log_density(double y, double trials, Linked mean, Linked dispersion, Shapes shapes) noexcept nogil:
    cdef Jet log_shape = scale(-1, shapes.log[0]), z = standard_error(y, trials, mean, dispersion)
    return add(hyperbolic(z, constant(-0.5), log_shape, log_shape, scale(-1, shapes.log[1])), exp(log_shape))


cdef inline Jet log_normaliser(double y, Linked dispersion, Shapes shapes) noexcept nogil:
    return subtract(shift(-0.9189385332046728, scale(-0.5, shapes.log[0])), dispersion.log)


class Distribution(Hyperbolic):
    shapes = SHAPE, SKEW


include "loops.pxi"
