from hbcore._native.base.rng cimport Rng
from hbcore._native.mcmc.reference cimport Reference
from hbcore._native.mcmc.target cimport Target


cdef class Elliptical(Reference):
    cdef readonly Py_ssize_t rounds, least_rounds, most_rounds
    cdef int* is_held        # for each coordinate
    cdef bint is_awkward     # whether there are several modes, or a funnel
    cdef double duty         # the share of moves that are made; the others only evaluate the target
    cdef double value        # the target's log-density at x
    cdef bint is_refitted    # since the next three were set
    cdef double log_ratio    # of the target to the reference, at x
    cdef Py_ssize_t current  # the component that x is counted to
    cdef double* z           # x, standardised by that component
    cdef double* point       # work space, as are the next two
    cdef double* proposal
    cdef double* other
    cdef double n_seen, n_jumps
    cdef double* latest      # x as the first component warps it, which is the scale on which mixing is judged
    cdef double* totals      # of that, since the modes were found
    cdef double* squares     # likewise, of its squares
    cdef double* jumps       # since the latest refit: of the squared change in each coordinate

    cdef void choose(self, Py_ssize_t place, bint moves) noexcept nogil
    cdef bint find_mode(self, Target target) noexcept nogil
    cdef void enter(self, Target target, Rng* rng, bint target_changed) noexcept nogil
    cdef void return_to_x(self, Target target) noexcept nogil
    cdef bint try_point(self, Target target, Py_ssize_t c, const double* proposal, double level) noexcept nogil
    cdef void draw_standard(self, Rng* rng, double* out) noexcept nogil
    cdef double draw_scale(self, Rng* rng) noexcept nogil
    cdef void jump(self, Target target, Rng* rng) noexcept nogil
    cdef void slide(self, Target target, Rng* rng) noexcept nogil
    cdef void observe(self, bint is_start) noexcept nogil
    cdef void move(self, Target target, Rng* rng, bint target_changed, bint learn) noexcept nogil
    cdef void choose_rounds(self, double progress) noexcept nogil
    cdef void refit(self) noexcept nogil
    cdef void adapt(self, Py_ssize_t iteration, Py_ssize_t warmup) noexcept nogil
