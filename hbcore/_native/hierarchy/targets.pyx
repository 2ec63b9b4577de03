"""A hierarchy's log-density, as the transitions take it."""

from libc.math cimport INFINITY, isfinite
from libc.string cimport memcpy


cdef class Density(Smooth):
    """The log-density of a hierarchy.sampling.Setup in its differentiable coordinates, with the others held fixed."""

    def __init__(self, setup, Machine machine not None):
        self.machine, self.size, self.cancelled = machine, setup.n_smooth, &machine.cancelled
        self.value_program, self.gradient_program, self.temperature = setup.value_program, setup.gradient_program, 1
        self.position = machine.locate(setup.position, self.size, [])
        self.result = machine.locate(setup.result, 1 + self.size, [])

    cdef double with_gradient(self, const double* x, double* gradient) noexcept nogil:
        cdef Py_ssize_t i
        memcpy(self.position, x, self.size * sizeof(double))
        self.machine.run(self.gradient_program, NULL)
        if self.temperature != 1:
            for i in range(1 + self.size):
                self.result[i] /= self.temperature
        memcpy(gradient, self.result + 1, self.size * sizeof(double))
        return self.result[0] if isfinite(self.result[0]) else -INFINITY


cdef class Standardised(Target):
    """The density in the units of a metric's scales, about an origin."""

    cdef void place(self, const double* y, double* x) noexcept nogil:
        cdef Py_ssize_t i
        for i in range(self.density.size):
            x[i] = self.origin[i] + self.scale[i] * y[i]

    cdef void standardise(self, const double* x, double* y) noexcept nogil:
        cdef Py_ssize_t i
        for i in range(self.density.size):
            y[i] = (x[i] - self.origin[i]) / self.scale[i]

    cdef double log_density(self, const double* x) noexcept nogil:
        self.place(x, self.density.position)
        self.density.machine.run(self.density.value_program, NULL)
        return self.density.result[0]
