from libc.math cimport log

from hbcore._native.base.arena cimport Arena
from hbcore._native.base.rng cimport Rng
from hbcore._native.linalg.products cimport sandwich
from hbcore._native.linalg.sparse_rows cimport SparseRows, sparse_sandwich
from hbcore._native.statespace.augmented cimport RECORD_ROWS, Augmented
from hbcore._native.statespace.belief cimport Belief
from hbcore._native.statespace.block_update cimport Block


cdef struct Path:
    # A packed matrix for each step, or with stride 0 one for all.
    double* values
    Py_ssize_t stride


cdef struct Tally:
    # -2 log-likelihood, summed as a product of variances because a logarithm costs more than a scalar step.
    double product, total, count


cdef struct Series:
    const double* y        # n x p, with NaN where missing
    const double* offsets  # added to the state at each transition, or NULL
    double* belief         # packed as in augmented.pxd; start in, end out
    double* mean           # n x m, or NULL
    double* cov            # n x m x m, or NULL
    double* ahead          # n x (1 + p) x p, the mean and covariance of each y given those before; or NULL
    double loglik
    Py_ssize_t impossible  # the first step whose value has probability zero, or -1
    bint undetermined      # smoothing left a state diffuse
    double cancellation    # the worst ratio of the terms that made up a variance to that variance


cdef class Kalman:
    cdef Arena arena
    cdef Py_ssize_t n, m, p, ld
    cdef Path transition, observation, state_cov, obs_cov
    cdef bint resumed            # the start is the state before the first step, so a transition comes first
    cdef bint correlated, sparse, has_transition
    cdef volatile bint* cancelled
    cdef bint stop
    cdef Belief belief
    cdef double* mean            # of the state; `belief` has its covariance
    cdef double* spread          # that covariance times a row of the observation matrix
    cdef double* before          # the variances before an observation
    cdef SparseRows forth        # the current transition
    cdef SparseRows back         # its transpose
    cdef double* shock           # the current state_cov
    cdef double* shock_root
    cdef Py_ssize_t shock_rank
    cdef double* earlier         # a covariance of the step before
    cdef double* rows            # the current observation, with its errors made independent: p rows,
    cdef double* noise           # their variances,
    cdef double* values          # and their values
    cdef double* lower           # the factor that does so
    cdef int* absent             # the gaps for which it was made
    cdef double* slots           # those four, kept for each of some patterns of gaps
    cdef Py_ssize_t n_slots
    cdef Block block             # for all of a step's variables at once; its p is 0 if that would not pay
    cdef double* variances       # of the current innovations
    cdef double* entries         # for each row its gain, then its innovation's precision and value
    cdef double* record          # the entries of every step, for the smoother; or NULL
    cdef char* repeats           # likewise, whether each step's covariances are those of the step before
    cdef bint recording          # whether this pass is for the smoother

    cdef Augmented augmented
    cdef Py_ssize_t n_augmented  # the steps before the collapse
    cdef Py_ssize_t hold         # the first step at which there may be one
    cdef Py_ssize_t next_try     # the step at which to try one again
    cdef double strain           # the most that a variance cancels: its terms over the noise that is new
    cdef double most_strain      # beyond which the pass stops, to start again with a later collapse
    cdef double* collapsed       # the variances at the collapse
    cdef double* loadings        # on b, of each observed variable; or one observation's record
    cdef double* moments_work    # for their moments
    cdef double* history         # for the smoother, each augmented step's effects and the records of its observations
    cdef Py_ssize_t capacity
    cdef double* start_root      # for draws: a root of the first covariance given b, then the prior variances of b
    cdef Py_ssize_t start_rank

    cdef int keep_record(self) except -1
    cdef void load_transition(self, Py_ssize_t t) noexcept nogil
    cdef void load_observation(self, Py_ssize_t t, const double* y, bint first) noexcept nogil
    cdef int forward(self, Series* series, Rng* rng, bint replay, Py_ssize_t hold) except -1 nogil
    cdef bint is_scalar(self) noexcept nogil


cdef inline void propagate(Kalman k, SparseRows* a, const SparseRows* transposed, const double* s,
                           double* out) noexcept nogil:
    """out = A S A', where A is the transition or its transpose; out may be s."""
    if k.sparse:
        sparse_sandwich(a, s, k.belief.matrices, out)
    else:
        sandwich(a.dense, transposed.dense, s, k.m, k.belief.matrices, out)


cdef inline double* effects_at(Kalman k, Py_ssize_t t) noexcept nogil:
    return k.history + t * (k.ld + k.p * RECORD_ROWS) * k.ld


cdef inline double* record_at(Kalman k, Py_ssize_t t, Py_ssize_t variable) noexcept nogil:
    return effects_at(k, t) + (k.ld + variable * RECORD_ROWS) * k.ld


cdef inline void count_variance(Tally* tally, double variance) noexcept nogil:
    tally.product *= variance
    tally.count += 1
    if not 1e-60 < tally.product < 1e60:
        tally.total += log(tally.product)
        tally.product = 1


cdef inline double log_likelihood(const Tally* tally) noexcept nogil:
    return -0.5 * (tally.total + log(tally.product) + tally.count * 1.8378770664093453)  # log(2 pi)
