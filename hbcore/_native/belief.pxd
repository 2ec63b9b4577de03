cdef struct Belief:
    # The covariance of a state is cov + k flat' flat, as k goes to infinity. Storage is as in padded.pxd.
    Py_ssize_t m, ld
    Py_ssize_t rank  # the rows of `flat` that are in use
    double* cov
    double* flat
    double* work     # (2 ld + 4) ld values

cdef double SHARP, ROUNDING

cdef double condition(Belief* belief, const double* z, double noise, double* gain, double* precision) noexcept nogil
cdef void move_flat(Belief* belief, const double* transition) noexcept nogil
cdef double flat_loading(const Belief* belief, Py_ssize_t row, const double* z) noexcept nogil
cdef double gross_variance(const Belief* belief, const double* z) noexcept nogil
cdef Py_ssize_t semidefinite_root(Belief* belief, const double* cov, double* root) noexcept nogil
cdef void factor_noise(const double* cov, const double* y, Py_ssize_t p, double* lower, double* noise) noexcept nogil
cdef void decorrelate(const double* lower, Py_ssize_t p, double* rows, Py_ssize_t ld) noexcept nogil
cdef void decorrelate_values(const double* lower, Py_ssize_t p, double* values) noexcept nogil
