from hbcore._native.base.arena cimport Arena
from hbcore._native.base.rng cimport Rng
from hbcore._native.families.outcomes cimport Outcomes
from hbcore._native.mme.gram cimport Gram
from hbcore._native.mme.rows cimport Rows
from hbcore._native.moves.mixed_sampler cimport Block


cdef class State:
    cdef Arena arena
    cdef Rows rows
    cdef Outcomes outcomes
    cdef Gram gram           # of the stand-in Gaussian likelihood
    cdef double* right_side  # likewise
    cdef double* u           # this and the next five cover the equations
    cdef double* v
    cdef double* side
    cdef double* prior_side
    cdef double* other_u
    cdef double* other_v
    cdef double* eta         # this and the next four have one item a row
    cdef double* values
    cdef double* base        # the offset plus the effects of the blocks not being updated
    cdef double* other_eta
    cdef double* other_values


cdef class TransportBlock(Block):
    cdef State state
    cdef double* noise
    cdef double* saved
    cdef double* velocity
    cdef double* force
    cdef double* odds        # for each absorbed level
    cdef double value        # log p(y, effects), less what is constant given the variances
    cdef readonly double step
    cdef double n_tuned

    cdef bint factor(self, const double* x, double* log_density) noexcept nogil
    cdef void enter(self, bint shared) noexcept nogil
    cdef void find_prior_side(self) noexcept nogil
    cdef void recover_noise(self) noexcept nogil
    cdef double place(self, bint evaluate) noexcept nogil
    cdef void find_force(self) noexcept nogil
    cdef void move_reduced(self, Rng* rng, bint learn) noexcept nogil
    cdef void move_absorbed(self, Rng* rng) noexcept nogil
