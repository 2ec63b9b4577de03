from hbcore._native.families.mixture cimport Mixture


cdef struct Natural:
    # A mixture's natural parameters: those of w, which is generalised inverse Gaussian (GIG), and the skew.
    double lam, chi, psi, skew
    double log_constant  # that divides w's density
    double log_gamma, digamma  # for Student's t: at 1/2 - lam, the shape of 1 / w given an item


cdef struct Item:
    double log_mass, score, curvature, rest, mean  # as `GivenCavities` describes them
    double log_w, inverse, w, by_skew, by_scale


cdef Natural natural_of(Mixture mixture) noexcept nogil
cdef void tilt(const Natural* gig, const double* r, const double* v, Py_ssize_t k, Item* item, double* scores,
               double* by_covariance) noexcept nogil
