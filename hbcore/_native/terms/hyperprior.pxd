from hbcore._native.base.arena cimport Arena


cdef struct Coordinate:
    double held, start, lower, upper  # `held` is NaN for a free parameter
    int density                       # of a stated prior
    double* parameters                # of that; or NULL, and then the next four are a table of the log-density
    double* table
    Py_ssize_t n_points
    double first, step


cdef class Hyperprior:
    cdef Arena arena
    cdef Py_ssize_t n_parameters, size  # the last counts the free ones
    cdef Coordinate* coordinates

    cdef double locate(self, Py_ssize_t j, double value) noexcept nogil
    cdef double place(self, Py_ssize_t j, double x, double* value) noexcept nogil
    cdef void set_start(self, double* x) noexcept nogil
    cdef double log_prior(self, const double* x, double* theta) noexcept nogil
