from hbcore._native.base.chebyshev cimport N_NODES


cdef struct Panel:
    double start, width
    double mass, below, above  # inside it, and on either side
    double[N_NODES] integral   # of the density from `start`, as a polynomial on [-1, 1]


cdef class Tails:
    cdef Panel* storage
    cdef Panel* panels
    cdef int count
    cdef double depth, total
    cdef double[2] end_slope   # of the log-density beyond the first and the last panel

    # Set by a subclass, in its coordinate t.
    cdef double centre, width  # a point of the bulk, and the bulk's width at most
    cdef double limit          # beyond |t| = limit the density is exponential in t, or nothing
    cdef double magnitude      # of the terms that cancel in the log-density

    cdef void log_densities(self, const double* t, double* out) noexcept
    cdef double coordinate(self, double x) noexcept
    cdef double position(self, double t) noexcept

    cdef int march(self, int side) except -1
    cdef int build(self, double depth) except -1
    cdef double mass_beyond(self, double t, bint upper) noexcept
    cdef double tail(self, double x, bint upper) except? -1
    cdef double quantile(self, double q, bint upper) except? -1
