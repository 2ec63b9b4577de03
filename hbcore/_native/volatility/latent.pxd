from hbcore._native.mcmc.sweep cimport Transition
from hbcore._native.volatility.state cimport VolatilityState


cdef class PathBlocks(Transition):
    cdef VolatilityState state
    cdef double length      # the mean one of a block
    cdef double moved       # the share of the days, in the latest update
    cdef double n_anchored  # the smoothed paths of which the anchor is the mean

    cdef double move_anchor(self, double share) noexcept nogil
    cdef void settle_anchor(self) noexcept nogil
    cdef double move_blocks(self, double length) noexcept nogil
    cdef void move_widely(self) noexcept nogil
    cdef void tune(self, double rate) noexcept nogil
