# The elementwise operations of a tape, and its random draws.

from hbcore._native.base.rng cimport Rng


cpdef enum Code:
    # Elementwise; an operand of one value is repeated.
    ADD
    SUBTRACT
    MULTIPLY     # zero times anything is zero, so that 0 log 0 = 0
    IEEE_MULTIPLY  # zero times infinity is NaN
    GAP          # a - b, but zero between equal infinities
    LOG_ADD_EXP
    ADD_LOG1P    # a + log(1 + b), for b from 0 to 1
    SHARE        # the logistic function of a, given b = exp(-|a|)
    RAISE        # a to the power b
    MAXIMUM      # NaN if either is
    LESS_EQUAL
    LESS
    POWER        # the exponent is one value
    EXP
    LOG
    LOG1M        # log(1 - x)
    LOGISTIC
    SOFTPLUS
    DECAY        # exp(-|a|)
    TANH
    LGAMMA       # of a count or a shape parameter
    DIGAMMA
    LGAMMA_ANY   # log |gamma(a)| on the whole line
    DIGAMMA_ANY
    LOG_NORMAL_CDF
    EXPM1
    SIN
    COS
    ARCSIN
    ARCCOS
    ARCTAN
    ARCSINH
    ABS
    FLOOR
    GUARD        # 0 where x >= 0, and otherwise minus infinity
    GIG_MASS     # the log of the integral of w^(a - 1) exp(-(b / w + c w) / 2)
    GAMMA_TAIL   # the log-probability that Gamma(a, 1) is below b, or above it if c is 1
    BETA_TAIL    # the log-probability that the logit of Beta(a, b) is below c
    FAMILY       # a family's log-density, which has more operands: see family_rows.pxd
    COPY
    # Random.
    DRAW_NORMAL
    DRAW_UNIFORM
    DRAW_LOG_GAMMA
    DRAW_GIG
    DRAW_POISSON
    DRAW_BINOMIAL
    DRAW_CATEGORY  # from log-weights laid out as for LOG_SUM_EXP
    # Others, which tape.pyx runs.
    LOG_SUM_EXP  # over the middle axis of three
    TOTAL_LOG    # the sum of the logarithms
    GATHER
    SPARSE
    DENSE
    SELECT       # a[b]
    SCATTER      # the sums of a by the indices b
    WHITEN       # the inverse of a small dense matrix's Cholesky factor
    PRODUCT      # of two square matrices
    SCAN         # a program run once for each row of b, from the state a and with the inputs c
    FILL         # a field's precision at the parameter a: its entries and log-determinant, and then their slopes
    FAMILY_SLOPES
    FACTOR       # of a sparse matrix; its value is the log-determinant
    SOLVE
    PERTURB      # from standard normals to normals whose precision is the matrix
    FORWARD      # the transpose of that
    INVERSE      # the inverse's entries on the matrix's pattern; it uses up the factor


cpdef enum:
    LINE = 8  # entries; results have room for whole lines, and operands can be read that far


cdef struct Operands:
    Py_ssize_t n
    double* out
    double* a
    double* b
    double* c
    Py_ssize_t size_a, size_b, size_c


cdef void elementwise(int code, const Operands* o) noexcept nogil
cdef void draw(int code, const Operands* o, Rng* rng) noexcept nogil
cdef void log_sum_exp(const Operands* o, Py_ssize_t k, Py_ssize_t inner, double* scratch) noexcept nogil
cdef void total_log(const Operands* o, double* scratch) noexcept nogil
cdef void draw_category(const Operands* o, Py_ssize_t k, Py_ssize_t inner, Rng* rng) noexcept nogil


cdef inline double times(double x, double y) noexcept nogil:
    cdef double product = x * y
    product = 0 if x == 0 else product
    return 0 if y == 0 else product


cdef inline double long_dot(const double* x, const double* y, Py_ssize_t n) noexcept nogil:
    """With enough partial sums that a vectorised loop waits for none."""
    cdef double[16] sums
    cdef double total = 0
    cdef Py_ssize_t block, lane, i
    if n >= 16:
        for lane in range(16):
            sums[lane] = 0
        for block in range(n >> 4):
            for lane in range(16):
                sums[lane] += x[16 * block + lane] * y[16 * block + lane]
        for lane in range(4):
            total += (sums[lane] + sums[lane + 4]) + (sums[lane + 8] + sums[lane + 12])
    for i in range(n & ~15, n):
        total += x[i] * y[i]
    return total
