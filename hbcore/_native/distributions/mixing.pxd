from hbcore._native.base.rng cimport Rng


cdef struct Natural:
    # The natural parameters of skew (w - 1) + sqrt(w) z: those of w, which is generalised inverse Gaussian (GIG), and
    # the skew.
    double lam, chi, psi, skew
    double log_constant        # that divides w's density; whoever needs it or the next two fills them in
    double log_gamma, digamma  # for Student's t: at 1/2 - lam, the shape of 1 / w given an item


cdef Natural with_mean_one(double lam, double shape, double skew) noexcept nogil
cdef double mixing_variance(Natural gig) noexcept nogil
cdef double log_constant_of(Natural gig) noexcept nogil
cdef void draw_mixing(Rng* rng, Natural gig, Py_ssize_t dimension, const double* chi, bint inverts, double* out,
                      Py_ssize_t n) noexcept nogil


cdef inline Natural natural(double lam, double chi, double psi, double skew) noexcept nogil:
    return Natural(lam, chi, psi, skew, 0, 0, 0)


cdef inline double log_kernel(Natural gig, double log_w, double w, double inverse) noexcept nogil:
    """The log-density of log w, plus the `log_constant`."""
    return gig.lam * log_w - 0.5 * (gig.chi * inverse + gig.psi * w)


cdef inline double chi_given(Natural gig, double item) noexcept nogil:
    """Given its item, w is GIG(lam - dimension / 2, chi_given, psi_given). Further components add their squares."""
    return gig.chi + (item + gig.skew) * (item + gig.skew)


cdef inline double psi_given(Natural gig) noexcept nogil:
    return gig.psi + gig.skew * gig.skew
