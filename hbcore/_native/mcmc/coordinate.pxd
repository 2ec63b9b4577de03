# A slice step in one coordinate of a Target, for the funnels and long tails that a kernel's reference misses.

from hbcore._native.base.rng cimport Rng
from hbcore._native.mcmc.slice cimport Slice, next_step, open_slice
from hbcore._native.mcmc.target cimport Target


cdef inline double slice_coordinate(Target target, Rng* rng, double* x, Py_ssize_t i, double value,
                                    double width) noexcept nogil:
    """Takes the log-density at x, and returns the new one. The target may be left at a point that was rejected."""
    cdef double start = x[i], trial
    cdef Slice window = open_slice(rng, value, width)
    while next_step(&window, rng):
        x[i] = start + window.step
        trial = target.log_density(x)
        if trial > window.level:
            return trial
    x[i] = start
    return value
