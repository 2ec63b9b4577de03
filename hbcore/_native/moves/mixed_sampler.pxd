from hbcore._native.base.arena cimport Arena
from hbcore._native.base.rng cimport Rng
from hbcore._native.mcmc.checkpoint cimport Checkpoint
from hbcore._native.mcmc.covariance cimport CovariancePrior
from hbcore._native.mcmc.elliptical cimport Elliptical
from hbcore._native.mcmc.sampler cimport Sampler
from hbcore._native.mcmc.target cimport Target
from hbcore._native.mme.equations cimport Equations
from hbcore._native.mme.gram cimport Gram


cdef enum:
    MOST_SWEEPS = 5  # for each draw


cdef struct TermPrior:
    Py_ssize_t factor, start
    CovariancePrior prior


cdef struct Watch:
    double latest, mean, squares, jumps


cdef class Setup:
    cdef Arena arena
    cdef readonly Gram gram
    cdef readonly list plan
    cdef readonly object priors
    cdef Py_ssize_t n_terms, widest
    cdef TermPrior* terms
    cdef bint has_scalar
    cdef CovariancePrior scalar
    cdef double* fixed_precision
    cdef double* fixed_side
    cdef double** to_user  # for each factor and then the fixed effects
    cdef double* fixed_origin
    cdef int* order


cdef class Block(Target):
    cdef Arena arena
    cdef Setup setup
    cdef Gram gram
    cdef Equations equations
    cdef readonly Elliptical kernel
    cdef int* holds     # by factor, the fixed effects last
    cdef double scalar  # sigma or the dispersion; one if the model has neither
    cdef double unit    # the roots are relative to this
    cdef double* scratch

    cdef void start(self, Rng* rng) noexcept nogil
    cdef double set_parameters(self, const double* x, bint relative) noexcept nogil
    cdef Py_ssize_t place_of(self, Py_ssize_t factor) noexcept nogil
    cdef int find_mode(self) except -1 nogil
    cdef void subtract_others(self, const double* right_side, const double* u, double* side) noexcept nogil
    cdef double inner_product(self, const double* x, const double* y) noexcept nogil
    cdef int exchange(self, Checkpoint kept) except -1


cdef class MixedSampler(Sampler):
    cdef Arena arena
    cdef Setup setup
    cdef readonly list owned
    cdef Py_ssize_t n_blocks
    cdef void** blocks
    cdef int* block_of_factor
    cdef double* u
    cdef double* root
    cdef readonly Py_ssize_t n_sweeps  # for each draw
    cdef Watch* watches                # one for each variance coordinate of each block

    cdef int update(self, Block block, bint settle, bint learn) except -1 nogil
    cdef int sweep(self, bint settle, bint learn) except -1 nogil
    cdef void follow(self, Watch* watches, const double* x, Py_ssize_t n, Py_ssize_t count, bint last) noexcept nogil
    cdef void watch(self, Py_ssize_t count, bint last) noexcept nogil
    cdef int settle(self, Py_ssize_t iteration, Py_ssize_t warmup) except -1 nogil
