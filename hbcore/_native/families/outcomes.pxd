from hbcore._native.base.arena cimport Arena


cpdef enum Kind:
    LOGIT
    PROBIT
    POISSON
    NEGATIVE_BINOMIAL


cdef class Outcomes:
    cdef Arena arena
    cdef readonly Kind kind
    cdef readonly Py_ssize_t n
    cdef readonly bint has_dispersion
    cdef double* events    # successes or counts, times the row's weight
    cdef double* sizes     # trials or one, times the row's weight
    cdef double* offset
    cdef double base       # the terms of the log-likelihood that hold no parameter
    cdef Py_ssize_t n_distinct
    cdef double* distinct  # the distinct counts, and the total weight of each
    cdef double* frequencies

    cdef double values(self, const double* eta, double dispersion, double* out) noexcept nogil
    cdef void scores(self, const double* eta, double dispersion, double* out) noexcept nogil
    cdef void values_and_scores(self, const double* eta, double dispersion, double* value,
                                double* score) noexcept nogil
    cdef void curvatures(self, const double* eta, double dispersion, double* score, double* weight,
                         double* slope) noexcept nogil
    cdef void by_dispersion(self, const double* eta, double dispersion, double* value, double* score,
                            double* weight) noexcept nogil
    cdef double constant(self, double dispersion, double* slope) noexcept nogil
