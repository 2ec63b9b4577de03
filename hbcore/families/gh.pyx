"""Generalised hyperbolic errors with the dispersion as their scale, for a model with a formula for that scale."""

from hbcore._native.families.density cimport Shapes
from hbcore._native.families.errors cimport hyperbolic, standard_error
from hbcore._native.families.jets cimport Jet, add, exp, multiply, scale, shift, subtract
from hbcore._native.families.links cimport IDENTITY, Link, Linked
from hbcore._native.families.special cimport log_scaled_bessel

from hbcore.families.errors import Hyperbolic
from hbcore.families.shapes import LAM, SHAPE, SKEW


cdef enum:
    LINKS = 1 << IDENTITY


cdef inline Jet log_density(double y, double trials, Linked mean, Linked dispersion, Shapes shapes) noexcept nogil:
    """The mixing variable is divided by its mean."""
    cdef Jet log_shape = scale(-1, shapes.log[0]), shape = exp(log_shape), lam = scale(-1, shapes.log[2])
    cdef Jet log_mass = log_scaled_bessel(lam, shape)
    cdef Jet log_mean = subtract(log_scaled_bessel(shift(1, lam), shape), log_mass)
    cdef Jet kernel = hyperbolic(standard_error(y, trials, mean, dispersion), lam, subtract(log_shape, log_mean),
                                 add(log_shape, log_mean), scale(-1, shapes.log[1]))
    return add(add(kernel, shape), subtract(multiply(lam, log_mean), log_mass))


cdef inline Jet log_normaliser(double y, Linked dispersion, Shapes shapes) noexcept nogil:
    return scale(-1, dispersion.log)


class Distribution(Hyperbolic):
    shapes = SHAPE, SKEW, LAM


include "loops.pxi"
