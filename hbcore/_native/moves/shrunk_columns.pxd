from hbcore._native.base.arena cimport Arena
from hbcore._native.mcmc.checkpoint cimport Checkpoint
from hbcore._native.moves.state cimport State
from hbcore._native.moves.row_space cimport RowSpace

cdef enum:
    BATCH = 16  # columns whose cross-products are kept, so that one pass over the rows serves them all


cdef class ShrunkColumns:
    cdef Arena arena
    cdef State state
    cdef Py_ssize_t p, n
    cdef const double* matrix  # p x n
    cdef double* joint         # the coefficients among the state's effects, if the equations hold them too
    cdef bint quadratic        # whether the log-likelihood is
    cdef double precision      # multiplies the next two
    cdef double* curvature     # p x BATCH: each column's weighted products with those of its batch
    cdef double* score
    cdef double* change        # the matrix times the direction of a move
    cdef double slope, bend
    cdef Py_ssize_t revision   # of the weights, when the curvature was found
    cdef RowSpace space        # None unless the rows are few enough for moves of all the coefficients at once

    cdef void weigh(self, const double* x, double* out) noexcept nogil
    cdef void find_curvature(self) noexcept nogil
    cdef void temper(self, double share) noexcept nogil
    cdef void begin(self) noexcept nogil
    cdef bint propose_all(self, const double* variances, const double* x, double* new) noexcept nogil
    cdef void accept_all(self) noexcept nogil
    cdef void gradient(self, Py_ssize_t first, Py_ssize_t count, bint at_trial, double* out) noexcept nogil
    cdef void aim(self, Py_ssize_t first, Py_ssize_t count, const double* direction) noexcept nogil
    cdef void measure(self, Py_ssize_t first, Py_ssize_t count, const double* direction) noexcept nogil
    cdef double gain(self, double length) noexcept nogil
    cdef void commit(self, double length) noexcept nogil
    cdef void finish(self, const double* x) noexcept nogil
    cdef int exchange(self, Checkpoint kept) except -1
