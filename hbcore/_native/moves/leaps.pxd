from hbcore._native.base.arena cimport Arena
from hbcore._native.base.rng cimport Rng
from hbcore._native.families.mixture cimport Mixture
from hbcore._native.linalg.ordering cimport Lists
from hbcore._native.mme.rows cimport Rows
from hbcore._native.moves.mixed_sampler cimport Block


cdef class Leaps:
    cdef Arena arena
    cdef Rows rows
    cdef Block block
    cdef Mixture errors
    cdef Py_ssize_t factor, width
    cdef bint found_mode          # a plausible one, far enough away to matter to the sd
    cdef Lists members            # each level's rows, listed when first needed
    cdef const double* root_weights
    cdef double* effects
    cdef double* products         # the sum over levels of precision x u u'
    cdef double* proposed
    cdef double* scratch

    cdef int list_members(self) except -1
    cdef double log_prior(self, const double* products) noexcept nogil
    cdef double propose(self, Rng* rng, Py_ssize_t level, double sigma, double spread) noexcept nogil
    cdef double log_odds(self, Py_ssize_t level, double change, double sigma, double spread) noexcept nogil
    cdef int move(self, Rng* rng, double sigma, double* residuals) except -1 nogil
