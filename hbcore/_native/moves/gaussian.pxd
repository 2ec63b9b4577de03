from hbcore._native.families.mixture cimport Mixture
from hbcore._native.moves.state cimport Block, State


cdef class GaussianState(State):
    cdef double total_squares  # y' inv(R) y
    cdef double squares        # the same of y - Z u, kept only if nothing changes the working model
    cdef Py_ssize_t n_own      # coordinates of R, beside the scalar
    cdef double* own
    cdef Py_ssize_t n_values   # of the response
    cdef double* y             # less any offset that a move has added
    cdef double* precisions    # what each row's weight is multiplied by, or NULL

    cdef double set_own(self, const double* x) noexcept nogil
    cdef void find_residuals(self, double* out) noexcept nogil
    cdef void weigh(self, const double* x, double* out) noexcept nogil


cdef class RowState(GaussianState):
    cdef double* root_weights  # the user's
    cdef double* weights       # their squares, times the precisions
    cdef double drift          # a weighted error's mean is this times (1 / its precision - 1)
    cdef Mixture errors        # their distribution, or None if it is normal; it holds the weighted errors
    cdef Py_ssize_t errors_revision
    cdef double rounding       # the part of the squares that comes from the rounding of y
    cdef double* working
    cdef double* scratch

    cdef void subtract_effects(self, double* out) noexcept nogil
    cdef void find_errors(self) noexcept nogil


cdef class GaussianBlock(Block):
    cdef GaussianState model
    cdef Py_ssize_t n_own              # the state's coordinates, if they move with the block's
    cdef double own_value              # what the state last made of those
    cdef Py_ssize_t own_revision       # of its weights then
    cdef bint keeps_squares
    cdef double total_squares          # of y less the known effects
    cdef double own_squares            # u' Z'WZ u of this block's random effects
    cdef double* side
    cdef double* work

    cdef void condition(self) noexcept nogil
    cdef double move_own(self, const double* x) noexcept nogil
    cdef void draw(self) noexcept nogil
    cdef void update_squares(self) noexcept nogil
