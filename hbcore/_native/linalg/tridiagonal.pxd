from hbcore._native.base.arena cimport Arena

cdef extern from *:
    # An output that overlaps no other argument, so that a loop over many arrays can be vectorised.
    ctypedef double* unaliased "double* __restrict"


cdef enum:
    # Values that go through several loops together. With so few, each array of a long series is read in a steady
    # stream, which the processor fetches ahead; with 256, a million values waited a fifth of their time for memory.
    STRETCH = 64


cdef struct Chain:
    # x[0] ~ N(first_mean, first_variance), and x[t + 1] = slope x[t] + offset + lever z[t] + N(0, variance).
    double first_mean, first_variance, slope, offset, lever, variance


cdef class Tridiagonal:
    cdef Arena arena
    cdef Py_ssize_t n
    cdef double* weight       # the log-likelihood of x[t] is pull x - weight x^2 / 2
    cdef double* pull
    cdef double* shock        # z[t] has the mean shock + shock_slope x[t],
    cdef double* shock_slope
    cdef double* shock_var    # and this variance
    cdef double* top          # these three are what `filter` leaves
    cdef double* bottom
    cdef double* linear

    cdef double filter(self, Chain chain, const double* x, Py_ssize_t last_knot, Py_ssize_t gap) noexcept nogil
    cdef void draw(self, Chain chain, const double* u, double* x, Py_ssize_t first, Py_ssize_t size) noexcept nogil
    cdef void standardise(self, Chain chain, const double* x, double* u) noexcept nogil
    cdef void marginals(self, Chain chain, double* mean, double* sd, double* slope=*, double* step_sd=*) noexcept nogil


cdef inline double step_variance(Chain chain, double shock_var) noexcept nogil:
    return chain.variance + chain.lever * chain.lever * shock_var


cdef inline double surprise(Chain chain, double x, double z, double following) noexcept nogil:
    return (following - chain.offset) - chain.slope * x - chain.lever * z
