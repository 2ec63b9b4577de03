from hbcore._native.families.density cimport Batch
from hbcore._native.families.jets cimport Jet, add, exp, multiply, scale, subtract
from hbcore._native.families.links cimport Linked, logit


cdef struct Column:
    const double* values
    Py_ssize_t step  # zero if one value serves all rows


cdef void add_series(Batch* batch) noexcept nogil
cdef void write_standard(Column y, Column dispersion, Column alpha, Py_ssize_t n, double* out) noexcept nogil


cdef inline Jet exponent(double y, Jet log_mean, Jet log_dispersion, Jet log_alpha) noexcept nogil:
    """The terms of the log-density that depend on the mean."""
    cdef Linked rest = logit(log_alpha)  # 2 - power, and its complement power - 1
    cdef Jet shared = subtract(multiply(rest.value, log_mean), log_dispersion)
    cdef Jet rate = exp(subtract(shared, add(log_mean, rest.log_complement)))  # of the gamma variables
    return scale(-1, add(exp(subtract(shared, rest.log)), scale(y, rate)))
