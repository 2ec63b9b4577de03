from hbcore._native.base.rng cimport Rng
from hbcore._native.mcmc.elliptical cimport Elliptical
from hbcore._native.mcmc.target cimport Target


cdef class DelayedAcceptance(Elliptical):
    cdef double* points  # x, then the log-density
    cdef double* coefficients
    cdef double* terms
    cdef double* normal_matrix
    cdef double* shrunk
    cdef int* parents    # a monomial is an earlier one times a variable
    cdef int* variables
    cdef Py_ssize_t n_points, n_moves, n_tried, n_accepted, most_terms
    cdef readonly Py_ssize_t n_terms  # zero while there is no surrogate
    cdef bint recording
    cdef double cost, lowest, highest
    cdef double rim   # the log(target / reference) above which the reference counts as too thin

    cdef double log_ratio_at(self, const double* x, double value, double* z) noexcept nogil
    cdef void expand(self, const double* z) noexcept nogil
    cdef double surrogate(self, const double* z) noexcept nogil
    cdef void choose_terms(self) noexcept nogil
    cdef void train(self) noexcept nogil
    cdef void follow_surrogate(self, Target target, Rng* rng) noexcept nogil
    cdef bint is_far(self, const double* x, Py_ssize_t i) noexcept nogil
    cdef void cross_thin_region(self, Target target, Rng* rng) noexcept nogil
    cdef bint works(self) noexcept nogil
