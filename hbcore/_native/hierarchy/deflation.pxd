from hbcore._native.base.rng cimport Rng
from hbcore._native.mcmc.checkpoint cimport Checkpoint
from hbcore._native.mcmc.nuts cimport Metric, Smooth


cdef class DeflatedMetric(Metric):
    cdef readonly Py_ssize_t rank
    cdef Py_ssize_t n_kept
    cdef double* kept        # points, each followed by its gradient
    cdef double* directions  # orthonormal, among the whitened coordinates
    cdef double* changes     # the factor by which each is stretched, less one
    cdef double* basis
    cdef double* work        # three vectors

    cdef void keep(self, const double* point) noexcept nogil
    cdef bint apply_hessian(self, Smooth target, const double* direction, double* out) noexcept nogil
    cdef Py_ssize_t project_hessian(self, Smooth target, Rng* rng, double* projected) noexcept nogil
    cdef double mean_square_force(self, const double* direction) noexcept nogil
    cdef void deflate(self, Smooth target, Rng* rng) noexcept nogil
    cdef int exchange(self, Checkpoint kept) except -1
