from hbcore._native.base.rng cimport Rng
from hbcore._native.mcmc.checkpoint cimport Checkpoint
from hbcore._native.mcmc.target cimport Target

cdef enum:
    MOST_KNOTS = 400


cdef class Tabulated:
    cdef Py_ssize_t count                     # of knots; zero if there is no table
    cdef double[MOST_KNOTS] knots, heights
    cdef double[MOST_KNOTS] growths, totals   # by cell: exp(its rise) - 1, and the mass up to its end
    cdef int[MOST_KNOTS] guide                # the first cell that reaches each share of the mass
    cdef double log_ratio                     # of the target to the table, at the chain's point

    cdef double insert(self, Target target, Py_ssize_t place, double x) noexcept nogil
    cdef void fit(self, Target target, const double* scouts, Py_ssize_t n_scouts) noexcept nogil
    cdef void accumulate(self) noexcept nogil
    cdef void enter(self, double x, double log_density) noexcept nogil
    cdef void move(self, Target target, Rng* rng, double* x) noexcept nogil
    cdef int exchange(self, Checkpoint kept) except -1
