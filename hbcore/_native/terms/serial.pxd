from libc.math cimport pow


cdef struct Link:
    # A value of a stationary AR(1) of variance one is slope x an earlier one + N(0, variance).
    double slope, variance


cdef inline Link link_over(double phi, double gap) noexcept nogil:
    cdef double slope = pow(phi, gap)
    return Link(slope, (1 - slope) * (1 + slope))
