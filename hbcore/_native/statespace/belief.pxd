cdef struct Belief:
    # The covariance of a state. Storage is as in padded.pxd.
    Py_ssize_t m, ld
    double* cov
    double* work       # a vector of work space,
    double* variances  # another, for the variances that rounding is judged against,
    double* matrices   # and two matrices

cdef double SHARP, ROUNDING

cdef double condition(Belief* belief, const double* z, double noise, double* gain, double* precision) noexcept nogil
cdef double gross_variance(const Belief* belief, const double* z) noexcept nogil
cdef Py_ssize_t semidefinite_root(Belief* belief, const double* cov, double* root) noexcept nogil
cdef bint is_well_conditioned(Belief* belief, const double* cov) noexcept nogil
cdef void factor_noise(const double* cov, const double* y, Py_ssize_t p, double* lower, double* noise) noexcept nogil
cdef void decorrelate(const double* lower, Py_ssize_t p, double* rows, Py_ssize_t ld) noexcept nogil
cdef void decorrelate_values(const double* lower, Py_ssize_t p, double* values) noexcept nogil
