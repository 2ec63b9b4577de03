from hbcore._native.distributions.mixing cimport Natural


cdef enum Tails:
    NORMAL
    STUDENT_T
    SKEW_T
    NIG
    GH


cdef struct Errors:
    Tails kind
    double log_variance  # of skew (w - 1) + sqrt(w) z
    double log_typical   # the log of the squared width that data fix best, whatever the tails
    Natural gig


cdef struct Days:
    # A path of log variances, and what follows from it for each day.
    double* g
    double* loglik
    double* z
    double* w


cdef Errors make_errors(Tails kind, double tail, double skew, double lam) noexcept nogil
cdef void evaluate_days(Errors errors, const double* residual, const double* seen, const double* v, Days days,
                        Py_ssize_t n) noexcept nogil
cdef void standardise_mixing(Errors errors, const double* raw, const double* w, double* v, Py_ssize_t n) noexcept nogil
