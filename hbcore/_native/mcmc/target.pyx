"""The density that a transition leaves invariant."""

from libc.math cimport INFINITY


cdef class Target:
    cdef double log_density(self, const double* x) noexcept nogil:
        """Up to a constant. After a move, the latest call was at the point that the move reached."""
        return -INFINITY

    cdef Role role_of(self, Py_ssize_t _i) noexcept nogil:
        """Ridges and further modes are sought only among coordinates that are known to be log standard deviations."""
        return UNKNOWN
