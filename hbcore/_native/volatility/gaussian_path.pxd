from hbcore._native.base.arena cimport Arena

cdef extern from *:
    # An output that overlaps no other argument, so that a loop over many arrays can be vectorised.
    ctypedef double* unaliased "double* __restrict"


cdef enum:
    # Days that go through several loops together. With so few, each array of a long series is read in a steady stream,
    # which the processor fetches ahead; with 256, a million days waited a fifth of their time for memory.
    STRETCH = 64


cdef struct Dynamics:
    double level, phi, sigma, rho


cdef class GaussianPath:
    cdef Arena arena
    cdef Py_ssize_t n
    cdef double* weight       # a day's log-likelihood is about pull g - weight g^2 / 2
    cdef double* pull
    cdef double* shock        # its z has a mean of about shock + shock_slope g,
    cdef double* shock_slope
    cdef double* shock_var    # and this variance: one on a missing day, and zero if z is known
    cdef double* top          # these three are what `filter` leaves
    cdef double* bottom
    cdef double* linear

    cdef double filter(self, Dynamics ar, const double* g, Py_ssize_t last_knot, Py_ssize_t gap) noexcept nogil
    cdef void draw(self, Dynamics ar, const double* u, double* g, Py_ssize_t first, Py_ssize_t size) noexcept nogil
    cdef void standardise(self, Dynamics ar, const double* g, double* u) noexcept nogil
    cdef void marginals(self, Dynamics ar, double* mean, double* sd, double* slope=*, double* step_sd=*) noexcept nogil


cdef inline double step_variance(Dynamics ar, double shock_var) noexcept nogil:
    return ar.sigma * ar.sigma * ((1 - ar.rho) * (1 + ar.rho) + ar.rho * ar.rho * shock_var)


cdef inline double stationary_variance(Dynamics ar) noexcept nogil:
    return ar.sigma * ar.sigma / ((1 - ar.phi) * (1 + ar.phi))
