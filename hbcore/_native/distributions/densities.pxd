# The log-density of every univariate continuous distribution.
#
# A distribution's N_PARAMETERS doubles start with its constructor's arguments, in order. `prepare` fills the rest.

cpdef enum DensityKind:
    NORMAL
    HALF_NORMAL
    STUDENT_T
    HALF_STUDENT_T
    CAUCHY
    HALF_CAUCHY
    LAPLACE
    LOG_NORMAL
    BETA
    EXPONENTIAL
    GAMMA
    INVERSE_GAMMA
    UNIFORM
    GIG
    GH
    LOMAX
    POLYA_GAMMA

cdef enum:
    N_PARAMETERS = 13
    LOG_CONSTANT = N_PARAMETERS - 1

cdef double student_constant(double df, Py_ssize_t dimension) noexcept nogil
cdef void prepare(int density, double* parameters) noexcept nogil
cdef double log_density(int density, double x, const double* parameters) noexcept nogil
