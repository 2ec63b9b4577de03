from hbcore._native.linalg.tridiagonal cimport Chain, Tridiagonal
from hbcore._native.mcmc.sweep cimport ChainState
from hbcore._native.volatility.errors cimport Days, Errors, Tails


cdef class VolatilityState(ChainState):
    cdef Py_ssize_t n        # the days in use, which at first may be only some
    cdef Py_ssize_t p
    cdef Tails kind
    cdef double log_unit     # mu less that of the scaled returns
    cdef double* y           # scaled, and with a value in place of each zero
    cdef double* seen
    cdef double* unseen
    cdef double* X
    cdef double* prior_mean  # of the coefficients
    cdef double* prior_precision

    cdef Chain ar
    cdef Errors errors
    cdef Days days
    cdef double* beta
    cdef double* residual
    cdef double* v
    cdef double* r           # the same array, unless v follows the path

    cdef Tridiagonal path
    cdef double* anchor        # the days are linearised over N(anchor, spread^2)
    cdef double* spread
    cdef double* v_slope       # of z
    cdef Errors anchor_errors  # and with these errors,
    cdef bint follows_errors   # unless anew for each value of the tails, which with leverage move every step
    cdef bint follows_path     # whether v does
    cdef bint is_stale         # whether a move has changed the residuals or w

    cdef Days trial  # work space, as are the next two
    cdef double* u
    cdef double* work

    cdef double shift(self) noexcept nogil
    cdef void find_residuals(self) noexcept nogil
    cdef Days part_of(self, Days days, Py_ssize_t first) noexcept nogil
    cdef Days evaluate(self, Days days, const double* r, Py_ssize_t first, Py_ssize_t size) noexcept nogil
    cdef Days draw(self, Days days, Py_ssize_t first, Py_ssize_t size) noexcept nogil
    cdef void add_gain(self, Py_ssize_t first, Py_ssize_t size) noexcept nogil
    cdef void evaluate_node(self, Py_ssize_t first, Py_ssize_t size, double g_side, double v) noexcept nogil
    cdef void linearise_stretch(self, Py_ssize_t first, Py_ssize_t size) noexcept nogil
    cdef void linearise(self) noexcept nogil
    cdef const double* open_days(self) noexcept nogil
    cdef void refresh(self) noexcept nogil


cpdef Chain chain_of(double level, double phi, double sigma, double rho) noexcept nogil


cdef inline double sum_of(const double* x, Py_ssize_t n) noexcept nogil:
    cdef double s0 = 0, s1 = 0, s2 = 0, s3 = 0
    cdef Py_ssize_t i
    for i in range(n >> 2):
        s0, s1, s2, s3 = s0 + x[4 * i], s1 + x[4 * i + 1], s2 + x[4 * i + 2], s3 + x[4 * i + 3]
    for i in range(n & ~3, n):
        s0 += x[i]
    return (s0 + s2) + (s1 + s3)
