from hbcore._native.mixed_sampler cimport MixedSampler
from hbcore._native.transport cimport State, TransportBlock


cdef class DiscreteSampler(MixedSampler):
    cdef State state
    cdef bint conditional  # whether a subclass changes the model between sweeps
    cdef double n_observed
    cdef double* anchor
    cdef double* scores    # their mean over the observed states, of which `anchor` is the mean eta
    cdef double* weights   # the sum of minus the products of the two's deviations
    cdef double* squares   # the sum of eta's squared deviations
    cdef double* weighing

    cdef void observe(self, const double* eta) noexcept nogil
    cdef void linearise(self) noexcept nogil
    cdef int approach(self, TransportBlock block, bint with_variances) except -1 nogil
    cdef int update_transport(self, TransportBlock block, bint settle, bint learn) except -1 nogil
