"""Zero or positive, with the variance dispersion x mean^power: the sum of a Poisson number of gamma variables."""

from hbcore._native.families.density cimport Shapes
from hbcore._native.families.jets cimport Jet, constant
from hbcore._native.families.links cimport LOG, Link, Linked
from hbcore._native.families.tweedie_series cimport add_series, exponent

import numpy as np

from hbcore.distributions import tweedie
from hbcore.families.conditional import Conditional
from hbcore.families.shapes import POWER


cdef enum:
    LINKS = 1 << LOG


cdef inline Jet log_density(double y, double trials, Linked mean, Linked dispersion, Shapes shapes) noexcept nogil:
    return exponent(y, mean.log, dispersion.log, shapes.log[0])


cdef inline Jet log_normaliser(double y, Linked dispersion, Shapes shapes) noexcept nogil:
    return constant(0)  # `add_series` takes its place, since rows share its tables


class Distribution(Conditional):
    support, has_dispersion, shapes = "zero or positive (from 1e-300 to 1e300)", True, (POWER,)

    def allows(self, y):
        return (y == 0) | ((y >= 1e-300) & (y <= 1e300))

    def log_constant(self, y, trials):
        return -np.log(np.where(y > 0, 2 * np.pi * y, 1))

    def variance(self, at):
        return at.dispersion * at.mean ** at.shapes[0]

    def sf(self, y, at):
        return tweedie.tail(y, at.mean + 1e-300, at.dispersion, *at.shapes)

    def draw(self, at, generator):
        return tweedie.draw(at.mean + 1e-300, at.dispersion, *at.shapes, generator, None)


include "loops.pxi"

DENSITIES = density.densities_by_link(density.Loops(run, write_density, add_series, NULL), has_link, Distribution)
