from hbcore._native.mixed_sampler cimport MixedSampler
from hbcore._native.transport cimport State, TransportBlock


cdef class DiscreteSampler(MixedSampler):
    cdef State state
    cdef bint conditional  # whether a subclass changes the model between sweeps
    cdef double n_observed
    cdef double* anchor
    cdef double* weights   # summed over the observed states, as are the next
    cdef double* working
    cdef double* weighing

    cdef void observe(self, const double* eta) noexcept nogil
    cdef void linearise(self) noexcept nogil
    cdef int approach(self, TransportBlock block, bint with_variances) except -1 nogil
    cdef int update_transport(self, TransportBlock block, bint settle, bint learn) except -1 nogil
