"""Positive responses whose logarithm is normal, with the dispersion as its variance. The link gives their median."""

from hbcore._native.base.elementary cimport inline_log
from hbcore._native.families.density cimport Shapes
from hbcore._native.families.jets cimport Jet, exp, multiply, reciprocal, scale, shift
from hbcore._native.families.links cimport LOG, Link, Linked, probit

import numpy as np
from scipy import special

from hbcore.families.conditional import Positive


cdef enum:
    LINKS = 1 << LOG


cdef inline Jet log_density(double y, double trials, Linked mean, Linked dispersion, Shapes shapes) noexcept nogil:
    cdef Jet error = shift(-inline_log(y), mean.log)
    return multiply(multiply(error, error), scale(-0.5, reciprocal(dispersion.value)))


cdef inline Jet log_normaliser(double y, Linked dispersion, Shapes shapes) noexcept nogil:
    return scale(-0.5, dispersion.log)


cdef inline Linked log_tails(double y, Linked mean, Linked dispersion) noexcept nogil:
    return probit(multiply(shift(inline_log(y), scale(-1, mean.log)), exp(scale(-0.5, dispersion.log))))


class Distribution(Positive):
    has_linked_mean, has_exponential_mean = False, True

    def mean(self, at):
        return at.mean * np.exp(np.minimum(at.dispersion / 2, 300))

    def variance(self, at):
        return self.mean(at) ** 2 * np.expm1(at.dispersion)

    def sf(self, y, at):
        return special.ndtr((at.eta - np.log(y)) / np.sqrt(at.dispersion))

    def draw(self, at, generator):
        return self.inside(generator.lognormal(np.minimum(at.eta, 600), np.sqrt(at.dispersion)))


include "loops.pxi"
include "tails.pxi"
