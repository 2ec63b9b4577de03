cdef class Covariance:
    cdef readonly Py_ssize_t k, n_sds, n_correlations
    cdef readonly object pairs, lowest, shapes
    cdef tuple arguments
    cdef const Py_ssize_t[:, ::1] _pairs
    cdef const double[::1] _lowest, _shapes

    cdef void find_root(self, const double* theta, double* root, double* work) noexcept nogil
    cdef double complete(self, const double* stated, double* theta, double* root, double* work) noexcept nogil
