# Integrals of w^(lam - 1) exp(-(chi / w + psi w) / 2). They take delta = sqrt(chi) and gamma = sqrt(psi).

from hbcore._native.distributions.bell cimport Bell


cdef struct LogGig:
    # log w = log_mode + s, where s has density exp(-decay(s) - log_area).
    Bell bell
    double mode, log_mode, log_area


cdef enum:
    # The log of the integral, then its 3 first and 6 second derivatives in (lam, chi, psi), by rows of the triangle.
    N_DERIVATIVES = 10


cdef LogGig make_log_gig(double lam, double delta, double gamma) noexcept nogil
cdef double centred_log(const LogGig* gig, double w) noexcept nogil
cdef double log_scaled_mass(double lam, double delta, double gamma) noexcept nogil
cdef double raw_moment(double lam, double delta, double gamma, double order) noexcept nogil
cdef double cumulant(double lam, double delta, double gamma, int order) noexcept nogil
cdef double mean_log(double lam, double delta, double gamma) noexcept nogil
cdef int fill_derivatives(double lam, const double* chi, double psi, double* out, Py_ssize_t n) noexcept nogil
