from hbcore._native.base.arena cimport Arena
from hbcore._native.base.rng cimport Rng
from hbcore._native.families.mixture cimport Mixture
from hbcore._native.mcmc.checkpoint cimport Checkpoint
from hbcore._native.mcmc.covariance cimport ScaleLaw
from hbcore._native.mcmc.elliptical cimport Elliptical
from hbcore._native.mcmc.target cimport Target
from hbcore._native.moves.mixed_sampler cimport Block, MixedSampler, Watch


cdef class MixtureUpdate(Target):
    cdef Arena arena
    cdef Mixture law
    cdef Py_ssize_t factor         # or -1, for the errors
    cdef Block block               # the one whose coordinates hold the scale
    cdef readonly Elliptical kernel
    cdef ScaleLaw[3] priors
    cdef Watch[4] watches
    cdef Py_ssize_t* places        # of the log scales among the block's coordinates
    cdef Py_ssize_t n_places
    cdef double* effects           # or the errors
    cdef double* whitened
    cdef double* lower             # the Cholesky factor of a level's scale matrix
    cdef double* precisions        # each 1 / w
    cdef double drift              # skew x scale, which the block's update holds
    cdef double* constant          # the fixed effects that add one to every row, if the intercept follows the skew
    cdef double* ones              # what that takes from each item
    cdef double* fixed
    cdef double* held              # the items and the fixed effects as the move found them
    cdef double held_centre
    cdef double* sums
    cdef double n_recorded

    cdef int attach(self, MixedSampler sampler) except -1
    cdef double scale_in(self, Block block) noexcept nogil
    cdef double log_prior(self, Py_ssize_t i, double value) noexcept nogil
    cdef double follow_centre(self) noexcept nogil
    cdef double whiten(self) noexcept nogil
    cdef void move(self, Rng* rng, bint settle, bint learn) noexcept nogil
    cdef void record(self, double* parameters) noexcept nogil
    cdef int exchange(self, Checkpoint kept) except -1


cdef class Mixtures:
    cdef Arena arena
    cdef list owned
    cdef Py_ssize_t n, n_parameters
    cdef bint moves_effects
    cdef void** updates
    cdef double* shift  # the mean of the effects given w
    cdef Watch* fixed_watches

    cdef int attach(self, MixedSampler sampler) except -1
    cdef double log_skew_prior(self, Block block) noexcept nogil
    cdef bint displace(self, MixedSampler sampler, double sign, double* right_side) noexcept nogil
    cdef void find_whitened_effects(self, double* v) noexcept nogil
    cdef void move(self, Rng* rng, bint settle, bint learn) noexcept nogil
    cdef void watch(self, MixedSampler sampler, Py_ssize_t count, bint last) noexcept nogil
    cdef void adapt(self, Py_ssize_t iteration, Py_ssize_t warmup) noexcept nogil
    cdef void record(self, double* end) noexcept nogil
    cdef int exchange(self, Checkpoint kept) except -1
