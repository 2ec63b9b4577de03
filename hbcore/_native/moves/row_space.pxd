from hbcore._native.base.arena cimport Arena
from hbcore._native.base.rng cimport Rng
from hbcore._native.mcmc.covariance cimport CovariancePrior


cdef class RowSpace:
    cdef Arena arena
    cdef Py_ssize_t p, n
    cdef const double* matrix  # p x n
    cdef const double* weights
    cdef double* target        # set by the caller: the response less all other effects
    cdef double* signal        # n x n: the covariance that the coefficients give it
    cdef double* root
    cdef double* work
    cdef double coordinate     # of sigma under its prior; set by the caller, and moved by `draw`
    cdef double sigma       # likewise
    cdef double rounding    # set by the caller: weighted squares that the rounding of the response adds

    cdef double log_density(self, const CovariancePrior* prior, double coordinate) noexcept nogil
    cdef void find_signal(self, const double* variances) noexcept nogil
    cdef void add_correction(self, const double* variances, double* x) noexcept nogil
    cdef bint draw_momentum(self, Rng* rng, const double* variances, double* momentum) noexcept nogil
    cdef void find_velocity(self, const double* variances, const double* momentum, double* velocity) noexcept nogil
    cdef bint draw(self, Rng* rng, const CovariancePrior* prior, const double* variances, double* x) noexcept nogil
