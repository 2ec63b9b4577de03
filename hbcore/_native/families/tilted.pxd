from hbcore._native.distributions.mixing cimport Natural
from hbcore._native.families.mixture cimport Mixture


cdef struct Item:
    double log_mass, score, curvature, rest, mean  # as `GivenCavities` describes them
    double log_w, inverse, w, by_skew, by_scale


cdef Natural natural_of(Mixture mixture) noexcept nogil
cdef void tilt(const Natural* gig, const double* r, const double* v, Py_ssize_t k, Item* item, double* scores,
               double* by_covariance) noexcept nogil
