from hbcore._native.base.arena cimport Arena


cdef class Anderson:
    cdef Arena arena
    cdef Py_ssize_t n_targets, n_residuals, memory
    cdef readonly Py_ssize_t count  # of the steps that are remembered
    cdef double ridge
    cdef double* targets    # the latest first
    cdef double* residuals  # likewise
    cdef double* changes    # the latest residual minus each earlier one
    cdef double* weighted   # the metric times one change
    cdef double* normal     # the matrix of the normal equations
    cdef double* weights

    cdef void keep(self, Py_ssize_t most) noexcept nogil
    cdef void remember(self, const double* target, const double* residual) noexcept nogil
    cdef bint extrapolate(self, const double* metric, double* out) noexcept nogil
