"""Normalised log-densities, shared by the distribution classes and the samplers."""

from libc.math cimport INFINITY, M_LN2, M_PI, NAN, fabs, isfinite, isnan, lgamma, log, log1p, sqrt

from hbcore._native.distributions.bell cimport decay
from hbcore._native.distributions.gh cimport Hyperbola, gh_log_density, make_hyperbola
from hbcore._native.distributions.gig_moments cimport LogGig, centred_log, make_log_gig
from hbcore._native.distributions.polya_gamma cimport polya_gamma_log_density

cdef double LOG_SQRT_2PI = 0.5 * log(2 * M_PI)


cdef double student_constant(double df, Py_ssize_t dimension) noexcept nogil:
    """The log of Student's t density at its centre, for a unit dispersion matrix. It keeps its digits at any df."""
    cdef double r = 1 / (df * df), total = 0
    cdef Py_ssize_t k
    if dimension % 2 and df > 60:  # the two log-gammas would cancel
        total = -LOG_SQRT_2PI - (1.0 / 4 - r * (1.0 / 24 - r * (1.0 / 20 - r * 17.0 / 112))) / df
    elif dimension % 2:
        total = lgamma(0.5 * (df + 1)) - lgamma(0.5 * df) - 0.5 * log(df * M_PI)
    for k in range(dimension % 2, dimension, 2):  # two dimensions at a time, by gamma(x + 1) = x gamma(x)
        total += log1p(k / df) - 2 * LOG_SQRT_2PI
    return total


cdef inline double log1p_square(double z) noexcept nogil:
    return log1p(z * z) if fabs(z) < 1e100 else 2 * log(fabs(z))


cdef void prepare(int density, double* p) noexcept nogil:
    """Derive the constants that `log_density` needs. Call it again after changing a parameter."""
    cdef double constant = NAN
    if density == NORMAL or density == LOG_NORMAL:
        constant = -LOG_SQRT_2PI - log(p[1])
    elif density == HALF_NORMAL:
        constant = M_LN2 - LOG_SQRT_2PI - log(p[0])
    elif density == STUDENT_T:
        constant = student_constant(p[0], 1) - log(p[2])
    elif density == HALF_STUDENT_T:
        constant = M_LN2 + student_constant(p[0], 1) - log(p[1])
    elif density == CAUCHY:
        constant = -log(M_PI * p[1])
    elif density == HALF_CAUCHY:
        constant = M_LN2 - log(M_PI * p[0])
    elif density == BETA:
        constant = lgamma(p[0] + p[1]) - lgamma(p[0]) - lgamma(p[1])
    elif density == LAPLACE:
        constant = -log(2 * p[1])
    elif density == LOMAX:
        constant = log(p[0]) - log(p[1])
    elif density == EXPONENTIAL:
        constant = log(p[0])
    elif density == GAMMA or density == INVERSE_GAMMA:
        constant = p[0] * log(p[1]) - lgamma(p[0])
    elif density == UNIFORM:
        constant = -log(p[1] - p[0])
    elif density == GIG:
        (<LogGig*>(p + 3))[0] = make_log_gig(p[0], sqrt(p[1]), sqrt(p[2]))
        constant = 0
    elif density == GH:
        (<Hyperbola*>(p + 5))[0] = make_hyperbola(p[0], sqrt(p[1]), sqrt(p[2]), p[4], 1)
        constant = 0
    elif density == POLYA_GAMMA:
        constant = 0
    p[<int>LOG_CONSTANT] = constant


cdef double gig_log_density(const double* p, double x) noexcept nogil:
    cdef const LogGig* density = <const LogGig*>(p + 3)
    if x == 0:
        if p[1] > 0 or p[0] > 1:
            return -INFINITY
        return INFINITY if p[0] < 1 else log(p[2] / 2)
    cdef double s = centred_log(density, x)
    return -decay(&density.bell, s) - density.log_area - (s + density.log_mode)


cdef inline double log_kernel(int density, double x, const double* p) noexcept nogil:
    cdef double z
    if density == NORMAL:
        z = (x - p[0]) / p[1]
        return -0.5 * z * z
    if density == STUDENT_T:
        return -0.5 * (p[0] + 1) * log1p_square((x - p[1]) / (p[2] * sqrt(p[0])))
    if density == CAUCHY:
        return -log1p_square((x - p[0]) / p[1])
    if density == LAPLACE:
        return -fabs(x - p[0]) / p[1]
    if density == UNIFORM:
        return 0 if p[0] <= x <= p[1] else -INFINITY
    if density == GH:
        return gh_log_density(<const Hyperbola*>(p + 5), NULL, x - p[3], 0)

    if x < 0:
        return -INFINITY
    if density == HALF_NORMAL:
        z = x / p[0]
        return -0.5 * z * z
    if density == BETA:
        if x > 1:
            return -INFINITY
        return (0 if p[0] == 1 else (p[0] - 1) * log(x)) + (0 if p[1] == 1 else (p[1] - 1) * log1p(-x))
    if density == HALF_STUDENT_T:
        return -0.5 * (p[0] + 1) * log1p_square(x / (p[1] * sqrt(p[0])))
    if density == HALF_CAUCHY:
        return -log1p_square(x / p[0])
    if density == LOMAX:
        return -(p[0] + 1) * log1p(x / p[1])
    if density == EXPONENTIAL:
        return -p[0] * x
    if density == GIG:
        return gig_log_density(p, x)
    if density == GAMMA:
        return (0 if p[0] == 1 else (p[0] - 1) * log(x)) - p[1] * x

    if x == 0:
        return -INFINITY
    if density == INVERSE_GAMMA:
        return -(p[0] + 1) * log(x) - p[1] / x
    if density == POLYA_GAMMA:
        return polya_gamma_log_density(p[0], p[1], x)
    if density == LOG_NORMAL:
        x = log(x)
        z = (x - p[0]) / p[1]
        return -0.5 * z * z - x
    return NAN


cdef double log_density(int density, double x, const double* parameters) noexcept nogil:
    """Minus infinity outside the support, and NaN at NaN."""
    if not isfinite(x):
        return x if isnan(x) else -INFINITY
    return parameters[<int>LOG_CONSTANT] + log_kernel(density, x, parameters)
