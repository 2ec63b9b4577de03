"""Successes whose chance varies between rows, with the beta distribution. At a dispersion of zero they are binomial."""

from hbcore._native.families.density cimport Shapes
from hbcore._native.families.jets cimport Jet, add, constant, exp, scale, subtract
from hbcore._native.families.links cimport CLOGLOG, LOGIT, PROBIT, Link, Linked
from hbcore._native.families.log_gamma cimport bounded, log_rising
from hbcore._native.families.means cimport LONG_DENSITY

import numpy as np

from hbcore.mixed.families.conditional import Successes


cdef enum:
    LINKS = 1 << LOGIT | 1 << PROBIT | 1 << CLOGLOG | LONG_DENSITY


cdef Jet log_product(double count, Jet log_chance, Jet log_dispersion) noexcept nogil:
    """The sum of log(chance + j dispersion) for j < count."""
    cdef Jet log_spread = subtract(log_dispersion, log_chance), within = bounded(log_spread)
    cdef Jet total = scale(count, log_chance)
    if count < 2:
        return total
    if log_spread.value > 0:
        total = add(total, scale(count - 1, subtract(log_spread, within)))
    return add(total, log_rising(count, exp(within)))


# Called through a pointer: three copies in each of the loops would take the compiler gigabytes.
cdef Jet (*product)(double, Jet, Jet) noexcept nogil
product = log_product


cdef inline Jet log_density(double y, double trials, Linked mean, Linked dispersion, Shapes shapes) noexcept nogil:
    cdef Jet both = add(product(y, mean.log, dispersion.log), product(trials - y, mean.log_complement, dispersion.log))
    return subtract(both, product(trials, constant(0), dispersion.log))


cdef inline Jet log_normaliser(double y, Linked dispersion, Shapes shapes) noexcept nogil:
    return constant(0)


class Distribution(Successes):
    has_dispersion, peaks_at_response = True, False

    def variance(self, at):
        return at.trials * at.mean * at.complement * (1 + at.trials * at.dispersion) / (1 + at.dispersion)

    def sf(self, y, at):
        """By the ratios of successive probabilities, which stay accurate as the dispersion falls to zero."""
        p, q, n, d = at.mean + 1e-300, at.complement + 1e-300, at.trials, at.dispersion
        log_mass, total, above = 0.0, 0.0, np.full(np.broadcast(y, p, n, d).shape, -np.inf)
        for j in range(int(np.max(n, initial=0))):
            left = np.maximum(n - j, 1)
            ratio = np.log(left * (p + j * d)) - np.log((j + 1) * (q + (left - 1) * d))
            log_mass = np.where(j < n, log_mass + ratio, -np.inf)
            total, above = np.logaddexp(total, log_mass), np.where(j >= y, np.logaddexp(above, log_mass), above)
        return np.exp(above - total)

    def draw(self, at, generator):
        spread = np.maximum(at.dispersion, 1e-30)
        chances = generator.beta(at.mean / spread + 1e-300, at.complement / spread + 1e-300)
        return generator.binomial(np.asarray(at.trials, np.int64), chances).astype(float)


include "loops.pxi"
