# The distribution of w in a coefficient's prior N(0, scale^2 w), and draws of w.

from libc.math cimport M_PI, lgamma, log, sqrt

from hbcore._native.base.rng cimport Rng, exponential, normal, standard_gamma
from hbcore._native.distributions.gig cimport gig


cdef enum:  # as hbcore.mixed.priors.shrinkage numbers them
    GAMMA
    INVERSE_GAMMA
    SQUARED_CAUCHY


cdef struct Local:
    int kind
    double shape, rate, log_constant
    double squared_scale, w


cdef inline Local make_local(int kind, double shape, double rate, double scale) noexcept nogil:
    cdef double log_constant = -log(M_PI) if kind == SQUARED_CAUCHY else shape * log(rate) - lgamma(shape)
    return Local(kind, shape, rate, log_constant, scale * scale, 1)


cdef inline double variance_of(const Local* local) noexcept nogil:
    return local.squared_scale * local.w


cdef inline double in_range(double w) noexcept nogil:
    return min(w, 1e100) if w > 1e-100 else 1e-100


cdef inline double log_prior_of_log(const Local* local, double w) noexcept nogil:
    """The log-density of log w."""
    if local.kind == SQUARED_CAUCHY:
        return local.log_constant + log(sqrt(w) / (1 + w))
    if local.kind == INVERSE_GAMMA:
        w = 1 / w
    return local.log_constant + local.shape * log(w) - local.rate * w


cdef inline double draw_from_prior(Rng* rng, const Local* local) noexcept nogil:
    cdef double w
    if local.kind == SQUARED_CAUCHY:
        w = normal(rng) / normal(rng)
        return in_range(w * w)
    w = standard_gamma(rng, local.shape) / local.rate
    return in_range(w if local.kind == GAMMA else 1 / w)


cdef inline void update_local(Rng* rng, Local* local, double coefficient) noexcept nogil:
    """A Gibbs step. The horseshoe's goes through the auxiliary variable of Makalic and Schmidt (2016)."""
    cdef double square = coefficient * coefficient / local.squared_scale
    if local.kind == GAMMA:
        local.w = gig(rng, local.shape - 0.5, max(square, 1e-200), 2 * local.rate)
    elif local.kind == INVERSE_GAMMA:
        local.w = (local.rate + 0.5 * square) / standard_gamma(rng, local.shape + 0.5)
    else:
        local.w = (exponential(rng) * local.w / (1 + local.w) + 0.5 * square) / exponential(rng)
    local.w = in_range(local.w)
