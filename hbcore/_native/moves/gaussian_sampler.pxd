from hbcore._native.moves.mixed_sampler cimport Block, MixedSampler


cdef class GaussianBlock(Block):
    cdef double total_squares  # of y less the other blocks' effects
    cdef double own_squares    # u' Z'WZ u of this block's random effects

    cdef void find_own_squares(self, const double* u, double* work) noexcept nogil


cdef class GaussianSampler(MixedSampler):
    cdef double* right_side
    cdef double squares  # of y - Z u
    cdef double* side
    cdef double* work


cdef int update_gaussian(GaussianSampler self, GaussianBlock block, bint shared, bint settle,
                         bint learn) except -1 nogil
