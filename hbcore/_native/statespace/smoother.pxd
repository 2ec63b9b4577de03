from hbcore._native.base.rng cimport Rng
from hbcore._native.statespace.augmented_smoother cimport Sensitivity
from hbcore._native.statespace.kalman cimport Kalman, Series


cdef class Smoother:
    cdef Kalman kalman
    cdef double* r            # the gradient of the later data's log-density in the state's mean
    cdef double* shift        # the smoothed mean less the filter's
    cdef double* spare        # two vectors of work space
    cdef double* surprise
    cdef double* information  # N: the variance of r
    cdef double* earlier      # its value one step before
    cdef double* smoothed     # a smoothed covariance
    cdef double* gain         # J', where J regresses a state on the next
    cdef double* rows         # the transition as an observation with independent errors,
    cdef double* mixing       # the matrix that makes it so,
    cdef double* lower        # its inverse
    cdef double* noise        # and their variances
    cdef double* state_score  # twice the log-likelihood's derivative in each diagonal element of state_cov,
    cdef double* obs_score    # and of obs_cov
    cdef double* start        # a packed belief
    cdef double* filtered     # the covariances of all steps, for draws
    cdef Sensitivity sensitivity

    cdef int prepare_draws(self) except -1
    cdef int smooth(self, Series* series) except -1 nogil
    cdef bint backward(self, Series* series, bint means_only) noexcept nogil
    cdef int draw(self, Series* series, Rng* rng, bint replay) except -1 nogil
