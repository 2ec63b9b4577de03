"""Positive responses with the variance dispersion x mean^2. The shape is 1 / dispersion."""

from hbcore._native.base.elementary cimport inline_log
from hbcore._native.families.density cimport Shapes, shapes_at
from hbcore._native.families.jets cimport Jet, add, exp, multiply, reciprocal, scale, shift, subtract
from hbcore._native.families.links cimport INVERSE, LOG, POSITIVE_IDENTITY, SQRT, Link, Linked, probit
from hbcore._native.families.log_gamma cimport stirling_error
from hbcore._native.families.special cimport gamma_tails

from scipy import special

from hbcore.families.conditional import Positive


cdef enum:
    LINKS = 1 << LOG | 1 << POSITIVE_IDENTITY | 1 << INVERSE | 1 << SQRT


cdef inline Jet log_density(double y, double trials, Linked mean, Linked dispersion, Shapes shapes) noexcept nogil:
    cdef Jet log_ratio = shift(inline_log(y), scale(-1, mean.log))
    return multiply(shift(1, subtract(log_ratio, exp(log_ratio))), reciprocal(dispersion.value))


cdef inline Jet log_normaliser(double y, Linked dispersion, Shapes shapes) noexcept nogil:
    return subtract(scale(-0.5, dispersion.log), stirling_error(dispersion.value))


cdef inline Linked log_tails(double y, Linked mean, Linked dispersion) noexcept nogil:
    cdef Jet log_ratio = shift(inline_log(y), scale(-1, mean.log)), z, log_kernel
    cdef double[3] zeros = [0, 0, 0]
    cdef Shapes none = shapes_at(zeros, NULL)
    if dispersion.value.value < 1e-6:  # Wilson and Hilferty's cube root, whose error is below 1e-8
        z = add(shift(-1, exp(scale(1.0 / 3, log_ratio))), scale(1.0 / 9, dispersion.value))
        return probit(multiply(scale(3, z), exp(scale(-0.5, dispersion.log))))
    log_kernel = add(log_density(y, 1, mean, dispersion, none), log_normaliser(y, dispersion, none))
    return gamma_tails(reciprocal(dispersion.value), exp(subtract(log_ratio, dispersion.log)),
                       shift(-0.9189385332046728, log_kernel))


class Distribution(Positive):
    def variance(self, at):
        return at.dispersion * at.mean**2

    def sf(self, y, at):
        return special.gammaincc(1 / at.dispersion, y / (at.dispersion * at.mean + 1e-300))

    def draw(self, at, generator):
        return self.inside(generator.gamma(1 / at.dispersion, at.dispersion * at.mean))


include "loops.pxi"
include "tails.pxi"
