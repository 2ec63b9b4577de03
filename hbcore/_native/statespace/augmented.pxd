from hbcore._native.linalg.givens cimport ROTATION_ROWS, Equation, Information
from hbcore._native.linalg.sparse_rows cimport SparseRows
from hbcore._native.statespace.belief cimport Belief


cdef enum:
    RECORD_ROWS = 1 + ROTATION_ROWS  # kept of each observation: its loadings on b, and its rotation


cdef struct Augmented:
    # The state is mean + effects b + an error, and the ordinary filter follows it given b. Matrices are ld x ld.
    Py_ssize_t m, ld
    Py_ssize_t age        # the steps for which there have been coefficients b
    double* effects
    double* gains         # each state's largest squared Kalman gain, which scales the rounding in its effects
    Information running
    # What `solve` finds:
    Information solved    # with its rank revealed
    double* estimate
    double* inverse       # as `reveal_rank` leaves them
    double* reach
    # What `collapse` leaves for the smoother:
    double* root          # the effects of b in units of its posterior's independent standard deviations
    double* conditional   # the covariance given b
    double* work          # `moments_size(ld, ld)` values


cdef inline Py_ssize_t moments_size(Py_ssize_t ld, Py_ssize_t width) noexcept nogil:
    """Of the work space for the moments of `width` variables, a multiple of four."""
    return (3 * ld + 9) * width


cdef inline Py_ssize_t augmented_size(Py_ssize_t ld) noexcept nogil:
    return (6 * ld + 11) * ld + moments_size(ld, ld)


cdef inline Py_ssize_t packed_size(Py_ssize_t m) noexcept nogil:
    """Of a belief, in rows of m: the mean; the covariance; the effects of each coefficient; `upper`; the values,
    variances, growths and norms; the number of coefficients; their age; the gains. At age 0 the rows of effects that
    are not zero are diffuse directions, and the later rows are not read.
    """
    return (3 * m + 8) * m


cdef inline bint is_holding(const double* packed, Py_ssize_t m) noexcept nogil:
    """Whether a packed belief has taken steps with coefficients b, and has not collapsed."""
    return packed[packed_size(m) - 2 * m] >= 1


cdef void place_augmented(Augmented* a, Py_ssize_t m, double* memory) noexcept nogil
cdef void unpack(Augmented* a, const double* packed) noexcept nogil
cdef void pack(const Augmented* a, bint active, double* packed) noexcept nogil
cdef void split_start(Augmented* a, Belief* belief, const double* disturbance) noexcept nogil
cdef void move_effects(Augmented* a, SparseRows* transition) noexcept nogil
cdef void observe(Augmented* a, const double* z, const double* gain, Equation* equation, double* record) noexcept nogil
cdef void retract(Augmented* a, double* record) noexcept nogil
cdef double solve(Augmented* a) noexcept nogil
cdef bint has_unclear_rank(const Augmented* a) noexcept nogil
cdef void add_effects(const Augmented* a, const double* effects, const double* b, double* mean) noexcept nogil
cdef void add_moments(const Augmented* a, const double* loadings, const double* gains, Py_ssize_t count, double* mean,
                      double* cov, double* work) noexcept nogil
cdef bint collapse(Augmented* a, Belief* belief, bint only_if_faded) noexcept nogil
cdef void add_state_moments(Augmented* a, double* mean, double* cov) noexcept nogil
