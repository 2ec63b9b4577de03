"""Successes whose chance varies between rows, with the beta distribution. At a dispersion of zero they are binomial."""

from libc.string cimport memset

from hbcore._native.base.simd cimport cloned_void
from hbcore._native.families.density cimport (BATCH, DISPERSION, SLOPES, VALUES, WHOLE, Batch, Jets, Loops, Order,
                                              densities_by_link, dispersion_at, load, store)
from hbcore._native.families.jets cimport Jet, add, choose, exp, scale, subtract
from hbcore._native.families.links cimport CLOGLOG, LOGIT, PROBIT, Link
from hbcore._native.families.log_gamma cimport bounded, log_rising
from hbcore._native.families.means cimport Means, find_means

import numpy as np

from hbcore.families.conditional import Successes, draw_binomial


cdef inline Jet log_product(double count, Jet log_chance, Jet log_dispersion) noexcept nogil:
    """The sum of log(chance + j dispersion) for j < count."""
    cdef Jet log_spread = subtract(log_dispersion, log_chance), within = bounded(log_spread)
    cdef Jet beyond = scale(count - 1 if log_spread.value > 0 else 0, subtract(log_spread, within))
    cdef Jet total = scale(count, log_chance)
    return choose(count < 2, total, add(add(total, beyond), log_rising(count, exp(within))))


cdef inline void add_at(Order order, double sign, const double* counts, const Jets* log_chances,
                        Batch* b) noexcept nogil:
    cdef double by_t = b.by_t[<int>DISPERSION], by_s = b.by_s[<int>DISPERSION]
    cdef Jet row
    cdef Py_ssize_t i
    for i in range(b.n):
        row = log_product(counts[i], load(log_chances, i), dispersion_at(b.eta[<int>DISPERSION][i], by_t, by_s).log)
        store(add(load(&b.result, i), scale(sign, row)), order, &b.result, i)


cdef cloned_void add_products(double sign, const double* counts, const Jets* log_chances, Batch* batch) noexcept nogil:
    if batch.order == VALUES:
        add_at(VALUES, sign, counts, log_chances, batch)
    elif batch.order == SLOPES:
        add_at(SLOPES, sign, counts, log_chances, batch)
    else:
        add_at(WHOLE, sign, counts, log_chances, batch)


cdef void write_density(Link link, Batch* batch) noexcept nogil:
    """Three products share one loop. In those of "loops.pxi" the density would take minutes to compile."""
    cdef Means means
    cdef double[BATCH] failures
    cdef Py_ssize_t i
    find_means(link, NULL, batch, &means)
    for i in range(batch.n):
        failures[i] = batch.trials[i] - batch.y[i]
    memset(&batch.result, 0, sizeof(Jets))
    add_products(1, batch.y, &means.log, batch)
    add_products(1, failures, &means.complement, batch)
    memset(&means.log, 0, sizeof(Jets))
    add_products(-1, batch.trials, &means.log, batch)


cdef void add_no_normaliser(Batch* batch) noexcept nogil:
    pass


cdef bint has_link(Link link) noexcept nogil:
    return link in (LOGIT, PROBIT, CLOGLOG)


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
        return draw_binomial(at.trials, chances, generator)


DENSITIES = densities_by_link(Loops(NULL, write_density, add_no_normaliser, NULL), has_link, Distribution)
