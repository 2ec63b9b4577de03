from hbcore._native.moves.mixed_sampler cimport MixedSampler
from hbcore._native.moves.transport cimport State, TransportBlock


cdef class DiscreteSampler(MixedSampler):
    cdef State state
    cdef bint conditional  # whether a subclass changes the model between sweeps
    cdef double n_observed
    cdef double* anchor
    cdef double* scores    # their mean over the observed states, of which `anchor` is the mean eta
    cdef double* weights   # the sum of minus the products of the two's deviations
    cdef double* squares   # the sum of eta's squared deviations
    cdef double* weighing
    cdef double stretch_width  # of the slice for `stretch`, or zero if that move is not needed

    cdef void observe(self, const double* eta) noexcept nogil
    cdef void linearise(self) noexcept nogil
    cdef int approach(self, TransportBlock block, bint with_variances) except -1 nogil
    cdef void plan_stretch(self) noexcept nogil
    cdef double shift_scales(self, double t) noexcept nogil
    cdef double stretched(self, double t, double slope, double bend) noexcept nogil
    cdef void stretch(self) noexcept nogil
    cdef bint resume(self, TransportBlock block) noexcept nogil
    cdef int update_transport(self, TransportBlock block, bint settle, bint learn) except -1 nogil
