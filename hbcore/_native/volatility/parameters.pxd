from hbcore._native.mcmc.sweep cimport Transition
from hbcore._native.terms.hyperprior cimport Hyperprior
from hbcore._native.volatility.state cimport VolatilityState


cdef enum:  # the slots of the parameters; those that a model lacks stay at zero
    MU, PHI, SIGMA, RHO, TAIL, SKEW, LAM, N_SLOTS

cdef enum:
    FEW_DAYS = 750      # leave a posterior of an awkward shape, and make evaluations cheap
    ENOUGH_DAYS = 2000  # to find the parameters roughly


cdef class Parameters(Transition):
    cdef VolatilityState state
    cdef Py_ssize_t size
    cdef Hyperprior prior
    cdef int[N_SLOTS] slots
    cdef double[N_SLOTS] values
    cdef double mu_centre, mu_width  # of its prior
    cdef double mean_g               # roughly
    cdef bint is_polar               # whether GH tails go by an angle and hypot(lam, shape), which the data fix
    cdef bint moves_intercept        # as a last coordinate, since with leverage the path pins it down
    cdef double intercept_unit
    cdef bint holds_noise            # and v, in place of u and r
    cdef double angle                # by which that noise is turned towards a fresh draw

    cdef double unit_of(self, Py_ssize_t i, double* centre) noexcept nogil
    cdef void derive_errors(self) noexcept nogil
    cdef double place(self, const double* x) noexcept nogil
    cdef void locate(self) noexcept nogil
    cdef void hold_path(self) noexcept nogil
    cdef double follow_noise(self, bint is_inverse) noexcept nogil
    cdef void move_with_noise(self) noexcept nogil
    cdef int find_mode(self) except -1 nogil
    cdef void slice_each(self, Py_ssize_t first, Py_ssize_t end) noexcept nogil
