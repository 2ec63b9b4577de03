"""A normal vector with a tridiagonal precision: a Markov `Chain` times a Gaussian likelihood for each of its values.

A backward information filter factors that precision without forming it, so nothing cancels however small the steps are.
"""

cimport cython
from libc.math cimport log, sqrt
from libc.string cimport memcpy

from hbcore._native.base.arena cimport data_of
from hbcore._native.base.simd cimport cloned_double, cloned_void

import numpy as np


cdef cloned_double filter_back(Tridiagonal path, Chain chain, const double* x, Py_ssize_t knot,
                               Py_ssize_t gap) noexcept nogil:
    """What the likelihoods from t on say of x[t] is a precision J and a linear term k. They are kept as the fractions
    J = top / bottom and k = linear / bottom, whose recursion has no division to wait for. A knot has bottom = 0.

    Returns the log of the product of 1 + J x the step's variance.
    """
    cdef Py_ssize_t t = path.n - 1
    cdef const double* weight = path.weight
    cdef const double* pull = path.pull
    cdef double top = weight[t], bottom = 1, linear = pull[t], log_scale = 0
    cdef double a = chain.slope, c = chain.offset, variance = chain.variance
    while True:
        if t == knot:
            top, bottom, linear, knot = 1, 0, x[t], knot - gap
        if bottom > 1e100:
            top, linear, log_scale, bottom = top / bottom, linear / bottom, log_scale + log(bottom), 1
        elif top + bottom < 1e-100:
            top, linear, bottom = 1e100 * top, 1e100 * linear, 1e100 * bottom
        path.top[t], path.bottom[t], path.linear[t] = top, bottom, linear
        if t == 0:
            return log_scale + log(bottom + chain.first_variance * top)
        t -= 1
        if chain.lever:  # otherwise three arrays need not be read
            a, c = chain.slope + chain.lever * path.shock_slope[t], chain.offset + chain.lever * path.shock[t]
            variance = step_variance(chain, path.shock_var[t])
        # Each comes straight from the three earlier ones, so that none waits for another.
        linear = a * linear + (pull[t] * bottom + (pull[t] * variance - a * c) * top)
        top, bottom = weight[t] * bottom + (weight[t] * variance + a * a) * top, bottom + variance * top


cdef struct Steps:
    # Into each value of a stretch: x[t] = slope x[t - 1] + offset + sd u[t]. They stay in the cache.
    double[STRETCH + 1] slope, offset, sd


cdef inline void condition(Tridiagonal path, Py_ssize_t t, double a, double c, double variance, Steps* out,
                           Py_ssize_t i) noexcept nogil:
    """Combine the step N(a x + c, variance) into x[t] with what `filter_back` left."""
    cdef double bottom = path.bottom[t], inverse = 1 / (bottom + variance * path.top[t])
    out.slope[i] = a * bottom * inverse
    out.offset[i] = (c * bottom + variance * path.linear[t]) * inverse
    out.sd[i] = sqrt(variance * bottom * inverse)


cdef cloned_void find_steps(Tridiagonal path, Chain chain, Py_ssize_t first, Py_ssize_t end,
                            unaliased steps) noexcept nogil:
    cdef Steps* out = <Steps*>steps
    cdef Py_ssize_t t
    if first == 0:
        condition(path, 0, 0, chain.first_mean, chain.first_variance, out, 0)
    if chain.lever:
        for t in range(max(first, 1), end):
            condition(path, t, chain.slope + chain.lever * path.shock_slope[t - 1],
                      chain.offset + chain.lever * path.shock[t - 1], step_variance(chain, path.shock_var[t - 1]), out,
                      t - first)
    else:
        for t in range(max(first, 1), end):
            condition(path, t, chain.slope, chain.offset, chain.variance, out, t - first)


cdef cloned_void run_forward(const Steps* steps, const double* u, double value, double* x, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t t
    for t in range(n):
        value = (steps.offset[t] + steps.sd[t] * u[t]) + steps.slope[t] * value
        x[t] = value


@cython.final
cdef class Tridiagonal:
    def __init__(self, Py_ssize_t n):
        cdef Arena arena = Arena()
        if n < 1:
            raise ValueError("a chain needs at least one value")
        self.arena, self.n = arena, n
        self.weight, self.pull = arena.doubles(n), arena.doubles(n)
        self.shock, self.shock_slope, self.shock_var = arena.doubles(n), arena.doubles(n), arena.doubles(n)
        self.top, self.bottom, self.linear = arena.doubles(n), arena.doubles(n), arena.doubles(n)

    cdef double filter(self, Chain chain, const double* x, Py_ssize_t last_knot, Py_ssize_t gap) noexcept nogil:
        """Given x at `last_knot` and at every `gap` places before it. Without knots (-1), returns the log of the ratio
        of the determinants of the precision, with and without the likelihood.
        """
        return filter_back(self, chain, x, last_knot, gap)

    cdef void draw(self, Chain chain, const double* u, double* x, Py_ssize_t first, Py_ssize_t size) noexcept nogil:
        """After `filter`, each stretch in turn: the x that a standard normal u stands for, and one more."""
        cdef Steps steps
        cdef Py_ssize_t end = min(first + size + 1, self.n)
        first += first > 0
        find_steps(self, chain, first, end, <double*>&steps)
        run_forward(&steps, u + first, x[first - 1] if first else 0, x + first, end - first)

    cdef void standardise(self, Chain chain, const double* x, double* u) noexcept nogil:
        cdef Steps steps
        cdef Py_ssize_t first, i
        cdef double before = 0
        self.filter(chain, NULL, -1, 1)
        for first from 0 <= first < self.n by STRETCH:
            find_steps(self, chain, first, min(first + STRETCH, self.n), <double*>&steps)
            for i in range(min(self.n - first, STRETCH)):
                u[first + i] = (x[first + i] - steps.slope[i] * before - steps.offset[i]) / steps.sd[i]
                before = x[first + i]

    cdef void marginals(self, Chain chain, double* mean, double* sd, double* slope=NULL,
                        double* step_sd=NULL) noexcept nogil:
        cdef Steps steps
        cdef double value = 0, variance = 0
        cdef Py_ssize_t first, i
        self.filter(chain, NULL, -1, 1)
        for first from 0 <= first < self.n by STRETCH:
            find_steps(self, chain, first, min(first + STRETCH, self.n), <double*>&steps)
            for i in range(min(self.n - first, STRETCH)):
                value = steps.offset[i] + steps.slope[i] * value
                variance = steps.sd[i] * steps.sd[i] + steps.slope[i] * steps.slope[i] * variance
                mean[first + i], sd[first + i] = value, sqrt(variance)
                if slope != NULL:
                    slope[first + i], step_sd[first + i] = steps.slope[i], steps.sd[i]

    def smooth(self, Chain chain, arrays):
        """The five `arrays` are those from `weight` to `shock_var`. Returns each value's mean and sd, and its slope on
        the one before and sd given that.
        """
        cdef Arena scratch = Arena()
        cdef (double*)[5] places = [self.weight, self.pull, self.shock, self.shock_slope, self.shock_var]
        for i in range(5):
            memcpy(places[i], scratch.hold_doubles(arrays[i], self.n), self.n * sizeof(double))
        mean, sd, slope, step_sd = np.empty((4, self.n))
        self.marginals(chain, data_of(mean), data_of(sd), data_of(slope), data_of(step_sd))
        return mean, sd, slope, step_sd
