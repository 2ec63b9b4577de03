from hbcore._native.base.arena cimport Arena
from hbcore._native.base.rng cimport Rng
from hbcore._native.mcmc.checkpoint cimport Checkpoint
from hbcore._native.mcmc.target cimport Target


cdef class Smooth(Target):
    cdef double with_gradient(self, const double* x, double* gradient) noexcept nogil


cdef struct Moments:
    double* means
    double* squares   # the sums of squared deviations
    double* products  # and of their products, over the first `most_dense` coordinates


cdef struct End:
    # One end of a trajectory. The four vectors are one block, in this order.
    double* x
    double* gradient
    double* force     # the gradient in whitened coordinates
    double* momentum


cdef class Metric:
    cdef Arena arena
    cdef Py_ssize_t size, most_dense, n_dense
    cdef double count
    cdef double* scale
    cdef double* root       # n_dense x n_dense
    cdef double* padded     # the root and then its transpose, with rows of whole blocks
    cdef Moments points, gradients
    cdef double* scratch

    cdef void colour(self, const double* white, double step, double* x) noexcept nogil
    cdef void pull_back(self, const double* gradient, double* white) noexcept nogil
    cdef void observe(self, const double* x, const double* gradient) noexcept nogil
    cdef void refit(self, bint correlated) noexcept nogil
    cdef void fit_block(self, Py_ssize_t n) noexcept nogil
    cdef void pad_root(self) noexcept nogil


cdef class Nuts:
    cdef Arena arena
    cdef Metric metric
    cdef Py_ssize_t size, most_depth
    cdef double step, acceptance, value, n_adapted
    cdef bint diverged
    cdef double* x          # followed by its gradient
    cdef double* gradient
    cdef End front, back
    cdef double* candidate
    cdef double* old_sum    # of the momenta, over the trajectory before its latest doubling
    cdef double* new_sum    # and over the new half
    cdef double* marks      # for each depth, where a subtree began: the momentum, and the sum and momentum before it
    cdef double* zeros

    cdef void refresh(self, Smooth target) noexcept nogil
    cdef double launch(self, Rng* rng) noexcept nogil
    cdef double leapfrog(self, Smooth target, End end, double step, double* value) noexcept nogil
    cdef double* mark_at(self, Py_ssize_t leaf) noexcept nogil
    cdef bint turned_within(self, Py_ssize_t leaf, const double* momentum) noexcept nogil
    cdef void move(self, Smooth target, Rng* rng) noexcept nogil
    cdef void find_step(self, Smooth target, Rng* rng) noexcept nogil
    cdef void adapt_step(self) noexcept nogil
    cdef int exchange(self, Checkpoint kept) except -1
