"""The parameters of a latent process as a sampler's coordinates: logits between two bounds, and logs above one."""

cimport cython
from libc.math cimport INFINITY, exp, fabs, floor, isfinite, isnan, log, log1p

from hbcore._native.distributions.densities cimport N_PARAMETERS, log_density


@cython.final
cdef class Hyperprior:
    """For each `Hyperparameter`: its prior, a distribution or a `Tabulated`; and its value, or NaN if it is free."""

    def __init__(self, parameters, priors, held):
        cdef Coordinate* own
        self.arena, self.n_parameters = Arena(), len(parameters)
        self.coordinates = <Coordinate*>self.arena.zeros(self.n_parameters * sizeof(Coordinate))
        for j, (parameter, prior) in enumerate(zip(parameters, priors, strict=True)):
            own = self.coordinates + <Py_ssize_t>j
            own.held, own.start, (own.lower, own.upper) = held[j], parameter.starts[0], parameter.domain
            self.size += isnan(own.held) != 0
            if hasattr(prior, "log_densities"):
                own.n_points, own.first, own.step = len(prior.log_densities), prior.first, prior.step
                own.table = self.arena.hold_doubles(prior.log_densities, max(own.n_points, 2))
                continue
            (own.density, values), (lower, upper) = prior._native(), prior.support()
            own.parameters = self.arena.hold_doubles(values, N_PARAMETERS)
            own.lower, own.upper = max(own.lower, lower), min(own.upper, upper)
            if not own.lower < own.start < own.upper:
                own.start = (own.lower + own.upper) / 2 if own.upper < INFINITY else 2 * own.lower

    cdef double locate(self, Py_ssize_t j, double value) noexcept nogil:
        """The coordinate of a parameter's value."""
        cdef Coordinate* own = self.coordinates + j
        if own.lower == -INFINITY:
            return value
        return log(value - own.lower) - (log(own.upper - value) if own.upper < INFINITY else 0)

    cdef double place(self, Py_ssize_t j, double x, double* value) noexcept nogil:
        """The reverse. Returns the coordinate's log prior, up to a constant. A table is extended linearly."""
        cdef Coordinate* own = self.coordinates + j
        cdef double log_jacobian, position
        cdef Py_ssize_t i
        if not isfinite(x):
            return -INFINITY
        if own.lower == -INFINITY:
            value[0], log_jacobian = x, 0
        elif own.upper < INFINITY:
            value[0] = own.lower + (own.upper - own.lower) / (1 + exp(-x))
            log_jacobian = -fabs(x) - 2 * log1p(exp(-fabs(x)))
        else:
            value[0], log_jacobian = own.lower + exp(x), x
        if own.parameters != NULL:
            return log_density(own.density, value[0], own.parameters) + log_jacobian
        position = (x - own.first) / own.step
        i = <Py_ssize_t>min(max(floor(position), 0), own.n_points - 2)
        return own.table[i] + (position - i) * (own.table[i + 1] - own.table[i])

    cdef void set_start(self, double* x) noexcept nogil:
        cdef Py_ssize_t j
        for j in range(self.n_parameters):
            if isnan(self.coordinates[j].held):
                x[0] = self.locate(j, self.coordinates[j].start)
                x += 1

    cdef double log_prior(self, const double* x, double* theta) noexcept nogil:
        """Of the free coordinates. Writes all the parameters."""
        cdef Py_ssize_t j
        cdef double total = 0
        for j in range(self.n_parameters):
            theta[j] = self.coordinates[j].held
            if isnan(theta[j]):
                total, x = total + self.place(j, x[0], theta + j), x + 1
        return total if total < INFINITY else -INFINITY
