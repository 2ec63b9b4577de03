from hbcore._native.base.arena cimport Arena
from hbcore._native.mcmc.checkpoint cimport Checkpoint
from hbcore._native.mcmc.target cimport Target
from hbcore._native.mcmc.warp cimport Ridge, Side

cdef enum:
    MOST_COMPONENTS = 4


cdef struct Component:
    # A point is bend(mode + unwarp(centre + root z)), where z has a standard multivariate t distribution.
    Py_ssize_t n_ridges
    Ridge* ridges
    Side* sides         # two for each coordinate
    double* mode        # in straightened coordinates
    double* centre
    double* root        # lower triangular
    double log_height   # log(weight / det(root))
    double weight
    double* covariance  # that the curvature at the mode implies; this and the rest serve only the warm-up
    double peak         # the target's log-density at the mode
    double share        # of the target's mass, by Laplace's approximation
    double count        # of the draws that belong to the component
    double* sums        # of those draws, warped
    double* products    # of their outer products


cdef class Reference:
    cdef Arena arena
    cdef Py_ssize_t size     # of the target's argument
    cdef Py_ssize_t n        # how many of those coordinates move; a point has only these
    cdef int* places         # of the ones that move
    cdef double* x           # the chain's state, with all coordinates
    cdef double df
    cdef Component* components
    cdef readonly Py_ssize_t n_components, n_evaluations
    cdef double* whole       # work space, from here on
    cdef double* probe
    cdef double* bent
    cdef double* warped
    cdef double* standard
    cdef double* spacing
    cdef double* gradient
    cdef double* step
    cdef double* curvature
    cdef double* axes
    cdef double* densities   # each component's part of the latest `log_mixture`, on the log scale

    cdef double evaluate(self, Target target, const double* point) noexcept nogil
    cdef void get_point(self, double* point) noexcept nogil
    cdef void set_point(self, const double* point) noexcept nogil
    cdef double log_t(self, const double* z) noexcept nogil
    cdef double place(self, const Component* component, const double* z, double* point) noexcept nogil
    cdef double standardise(self, const Component* component, const double* point, double* z) noexcept nogil
    cdef double log_mixture(self, const double* point, Py_ssize_t known, double log_known) noexcept nogil
    cdef void locate_mode(self, const Component* component, double* point) noexcept nogil
    cdef double height(self, Target target, const Component* component, const double* straight) noexcept nogil
    cdef void differentiate(self, Target target, const Component* component, bint jointly) noexcept nogil
    cdef bint is_covered(self, const Component* component) noexcept nogil
    cdef bint maximise(self, Target target, Component* component, bint jointly) noexcept nogil
    cdef double along(self, Target target, const Component* component, const double* direction,
                      double length) noexcept nogil
    cdef bint add_ridge(self, Target target, Component* component) noexcept nogil
    cdef bint correct_ridge(self, Component* component) noexcept nogil
    cdef void fit_warp(self, Target target, Component* component) noexcept nogil
    cdef void fit_scale(self, Component* component, double trust) noexcept nogil
    cdef void set_weight(self, Component* component, double weight) noexcept nogil
    cdef bint add_mode(self, Target target, const double* start) noexcept nogil
    cdef void drop_light_modes(self) noexcept nogil
    cdef void search(self, Target target, double* start) noexcept nogil
    cdef bint has_funnel(self, Target target) noexcept nogil
    cdef int exchange(self, Checkpoint kept) except -1
