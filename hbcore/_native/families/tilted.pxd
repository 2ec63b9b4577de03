from hbcore._native.families.mixture cimport Mixture


cdef struct Law:
    double lam, chi, psi, skew
    double log_constant  # that divides w's density


cdef struct Item:
    double log_mass, score, curvature, rest, mean  # as `GivenCavities` describes them
    double log_w, inverse, w, by_skew, by_scale


cdef Law law_of(Mixture mixture) noexcept nogil
cdef void tilt(const Law* law, const double* r, const double* v, Py_ssize_t k, Item* item, double* scores,
               double* by_covariance) noexcept nogil
