from hbcore._native.base.arena cimport Arena
from hbcore._native.base.rng cimport Rng
from hbcore._native.distributions.bessel cimport BesselTable
from hbcore._native.distributions.mixing cimport Natural


cpdef enum Mixing:
    STUDENT_T
    LAPLACE
    NIG
    GH


cdef class Mixture:
    cdef Arena arena
    cdef readonly Mixing kind
    cdef readonly Py_ssize_t n, dimension, n_parameters
    cdef readonly bint skewed
    cdef double[3] values          # df; or shape, skew and lam
    cdef Natural gig
    cdef readonly double skew
    cdef readonly double spread    # roughly the log of the mixture's width over its scale
    cdef double log_jacobian       # from the coordinates to `values`
    cdef double* along             # each item's first component
    cdef double* across            # the rest of its squared length
    cdef double* work
    cdef BesselTable* tables

    cdef double set_mixing(self) noexcept nogil
    cdef void place(self, const double* x) noexcept nogil
    cdef void locate(self, double* x) noexcept nogil
    cpdef double centre(self) noexcept nogil
    cdef double log_likelihood(self, double scale) noexcept nogil
    cdef double condition(self, double scale) noexcept nogil
    cdef void draw_precisions(self, Rng* rng, double scale, double* out) noexcept nogil
