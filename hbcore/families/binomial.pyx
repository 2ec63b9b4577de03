"""Successes in a known number of trials. The link gives the chance of each."""

from hbcore._native.base.wide_vectors cimport cloned_void  # no-cython-lint
from hbcore._native.families.density cimport Shapes
from hbcore._native.families.jets cimport Jet, add, constant, scale
from hbcore._native.families.links cimport CLOGLOG, IDENTITY_OF_CHANCE, LOG_OF_CHANCE, LOGIT, PROBIT, Link, Linked

import numpy as np
from scipy import special

from hbcore.families.conditional import Successes, draw_binomial


cdef enum:
    LINKS = 1 << LOGIT | 1 << PROBIT | 1 << CLOGLOG | 1 << LOG_OF_CHANCE | 1 << IDENTITY_OF_CHANCE


cdef inline Jet log_density(double y, double trials, Linked mean, Linked dispersion, Shapes shapes) noexcept nogil:
    return add(scale(y, mean.log), scale(trials - y, mean.log_complement))


cdef inline Jet log_normaliser(double y, Linked dispersion, Shapes shapes) noexcept nogil:
    return constant(0)


class Distribution(Successes):
    def variance(self, at):
        return at.trials * at.mean * at.complement

    def sf(self, y, at):
        return np.where(y < at.trials, special.betainc(y + 1, np.maximum(at.trials - y, 1), at.mean), 0.0)

    def draw(self, at, generator):
        return draw_binomial(at.trials, at.mean, generator)


include "loops.pxi"
