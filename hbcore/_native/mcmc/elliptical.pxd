from hbcore._native.base.arena cimport Arena
from hbcore._native.base.rng cimport Rng
from hbcore._native.mcmc.checkpoint cimport Checkpoint
from hbcore._native.mcmc.warp cimport Side


cdef class Target:
    cdef volatile bint* cancelled

    cdef double log_density(self, const double* x) noexcept nogil


cdef class Elliptical:
    cdef Arena arena
    cdef Py_ssize_t size
    cdef readonly Py_ssize_t rounds, least_rounds, most_rounds, n_evaluations
    cdef double df
    cdef double value          # the target's log-density at x
    cdef double* x
    cdef double log_slope      # of the warp at x
    cdef Side* sides           # two for each coordinate
    cdef double* warped        # x under the warp, where the reference law lives
    cdef double* centre        # of the reference law
    cdef double* root          # the Cholesky factor of its scale matrix
    cdef double* mode
    cdef double* at_mode       # the covariance that the curvature at the mode implies
    cdef double* spacing       # for finite differences
    cdef double* scratch
    cdef double n_seen, n_jumps
    cdef double* sums          # since the mode was found: of the warped x, then of its outer product
    cdef double* jumps         # since the latest refit: of the squared change in each coordinate

    cdef double evaluate(self, Target target, const double* x) noexcept nogil
    cdef bint find_mode(self, Target target) noexcept nogil
    cdef void differentiate(self, Target target, double* gradient, double* curvature) noexcept nogil
    cdef void fit_warp(self, Target target) noexcept nogil
    cdef double log_reference(self, double squared_norm) noexcept nogil
    cdef bint try_point(self, Target target, const double* proposal, double level, double* z) noexcept nogil
    cdef void jump(self, Target target, Rng* rng, double* z) noexcept nogil
    cdef void slide(self, Target target, Rng* rng, double* z) noexcept nogil
    cdef void move(self, Target target, Rng* rng, bint target_changed, bint learn) noexcept nogil
    cdef void refit(self) noexcept nogil
    cdef void adapt(self, Py_ssize_t iteration, Py_ssize_t warmup) noexcept nogil
    cdef int exchange(self, Checkpoint kept) except -1
