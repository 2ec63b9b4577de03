"""Laplace errors with the dispersion as their sd, for a model with a formula for that sd."""

from libc.math cimport M_SQRT2

from hbcore._native.families.density cimport Shapes
from hbcore._native.families.errors cimport standard_error
from hbcore._native.families.jets cimport Jet, chain, scale, shift
from hbcore._native.families.links cimport IDENTITY, Link, Linked

import numpy as np

from hbcore.families.errors import Errors


cdef enum:
    LINKS = 1 << IDENTITY


cdef inline Jet log_density(double y, double trials, Linked mean, Linked dispersion, Shapes shapes) noexcept nogil:
    """All its curvature is in the corner, so the expected curvature stands in. Only the sampler's proposals use it."""
    cdef Jet z = standard_error(y, trials, mean, dispersion)
    return chain(z, -M_SQRT2 * abs(z.value), -M_SQRT2 if z.value > 0 else M_SQRT2, -2, 0)


cdef inline Jet log_normaliser(double y, Linked dispersion, Shapes shapes) noexcept nogil:
    return shift(0.5723649429247001, scale(-1, dispersion.log))  # log(pi) / 2


class Distribution(Errors):
    is_smooth = False

    def standard_sf(self, z, shapes):
        tail = np.exp(-np.sqrt(2) * np.abs(z)) / 2
        return np.where(z > 0, tail, 1 - tail)

    def standard_draw(self, size, shapes, generator):
        return generator.laplace(0, np.sqrt(0.5), size)


include "loops.pxi"
