cdef enum Role:  # of a coordinate
    UNKNOWN
    LOG_SD
    LOG_SLOPE_SD  # such a posterior can have several modes however many levels there are
    CORRELATION   # on a scale where zero means none


cdef class Target:
    cdef volatile bint* cancelled

    cdef double log_density(self, const double* x) noexcept nogil
    cdef Role role_of(self, Py_ssize_t i) noexcept nogil
