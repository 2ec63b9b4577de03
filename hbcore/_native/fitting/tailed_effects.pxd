from hbcore._native.families.tilted cimport Item, Natural
from hbcore._native.fitting.mixed_objective cimport MixedObjective
from hbcore._native.fitting.tailed_records cimport TailedRecords

cdef enum:
    N_SCORES = 4  # by the log of the scale, and by at most three coordinates


cdef struct Tail:
    void* mixture
    void* pedigree                           # its Mendelian, or NULL
    Py_ssize_t factor, first, n_coordinates  # the errors' factor is -1; `first` is its coordinates' place in a point
    Py_ssize_t n, k                          # items, and the most values that one has
    Natural gig
    Natural[3] changes          # of those, by each coordinate
    double* precisions      # of the sites
    double* means
    double* targets         # the precisions that the latest sweep asks for
    double* mean_targets
    double* deviations      # of the items' posterior means from their sites'
    double* blocks          # their posterior covariances
    double share            # of its weight, which an error's site gets as its precision
    double* weights
    double* by_covariance   # the slope by the covariance of v
    double[N_SCORES] scores
    double[N_SCORES * N_SCORES] information  # the sum over levels of the scores' outer products


cdef class TailedEffects(MixedObjective):
    cdef readonly MixedObjective inner
    cdef TailedRecords records  # the same, if its errors have a tail
    cdef bint with_fixed        # whether `inner` integrates over beta too
    cdef MixedObjective restriction  # what REML adds to a GLMM's
    cdef Tail* tails
    cdef Py_ssize_t n_tails, first, n_own
    cdef double* inner_point
    cdef double* inner_gradient
    cdef double* inner_curvature
    cdef double* restriction_gradient
    cdef double* means       # of v under the sites
    cdef double* on_pattern  # NULL unless the errors or the solver need it
    cdef double* pair        # room for two points
    cdef double* small       # room for one level

    cdef void forget_sites(self) noexcept nogil
    cdef void set_natural(self, Tail* tail, const double* point) noexcept nogil
    cdef double inner_value(self, bint exact) noexcept nogil
    cdef void observe_terms(self, Tail* tail) noexcept nogil
    cdef void observe(self) noexcept nogil
    cdef double tilt_items(self, Tail* tail, double* squared_change) noexcept nogil
    cdef void move_sites(self, Tail* tail, double share) noexcept nogil
    cdef Py_ssize_t place_of(self, Py_ssize_t inner_place) noexcept nogil
    cdef void restrict_gradient(self, double* gradient) noexcept nogil
    cdef void write_gradient(self, const Tail* tail, double* gradient) noexcept nogil
    cdef void mend_curvature(self, const Tail* tail, double* curvature) noexcept nogil


cdef void scores_of(const Tail* tail, const Item* item, double* scores) noexcept nogil
