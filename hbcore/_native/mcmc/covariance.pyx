"""A covariance matrix as unconstrained coordinates, and its prior density in them.

The first k coordinates are the standard deviations, on the log scale (logit, if the prior bounds them). The others
are the inverse hyperbolic tangents of the canonical partial correlations, which are independent under the LKJ law
(Lewandowski, Kurowicka and Joe, 2009).
"""

from libc.math cimport INFINITY, exp, fabs, log, log1p, sqrt
from libc.string cimport memcpy, memset

from hbcore._native.base.simd cimport dot
from hbcore._native.distributions.densities cimport N_PARAMETERS, log_density
from hbcore._native.linalg cimport dense


cdef CovariancePrior read_prior(prior, Arena arena) except *:
    """From a `hbcore.distributions.priors.TermPrior`."""
    cdef Py_ssize_t k = len(prior.start), a
    cdef CovariancePrior out = CovariancePrior(
        k, NULL, prior.eta, 0, NULL, arena.hold_doubles(prior.to_standard, k * k), arena.hold_doubles(prior.start, k))
    if prior.wishart is not None:
        out.wishart_df, out.wishart_root = prior.wishart[0], arena.hold_doubles(prior.wishart[1].T, k * k)
        return out
    out.scales = <ScaleLaw*>arena.zeros(k * sizeof(ScaleLaw))
    for a in range(k):
        law, parameters = prior.scales[a]._native()
        lower, upper = prior.scales[a].support()
        out.scales[a] = ScaleLaw(law, prior.on_variance, max(lower, 0), upper,
                                 arena.hold_doubles(parameters, N_PARAMETERS))
    return out


cdef void set_start(const CovariancePrior* prior, double* x) noexcept nogil:
    cdef Py_ssize_t a
    cdef const ScaleLaw* scale
    cdef double value, share
    memset(x, 0, prior.k * (prior.k + 1) // 2 * sizeof(double))
    for a in range(prior.k):
        x[a] = log(prior.start[a])
        if prior.scales != NULL and prior.scales[a].upper < INFINITY:
            scale, value = prior.scales + a, prior.start[a]
            share = ((value * value if scale.on_variance else value) - scale.lower) / (scale.upper - scale.lower)
            share = 0.1 if share <= 0 else min(share, 0.9)
            x[a] = log(share / (1 - share))


cdef inline double scale_density(const ScaleLaw* scale, double x, double* sd) noexcept nogil:
    cdef double value, log_jacobian
    if scale.upper < INFINITY:
        value = scale.lower + (scale.upper - scale.lower) / (1 + exp(-x))
        log_jacobian = -fabs(x) - 2 * log1p(exp(-fabs(x)))
    else:
        log_jacobian = 2 * x if scale.on_variance else x
        value = scale.lower + exp(log_jacobian)
    sd[0] = sqrt(value) if scale.on_variance else value
    return log_density(scale.law, value, scale.parameters) + log_jacobian if value > 0 else -INFINITY


cdef double log_prior(const CovariancePrior* prior, const double* x, double* root, double* scratch) noexcept nogil:
    """Up to a constant. Writes a root of the covariance of the equations' columns; scratch holds k x k values."""
    cdef Py_ssize_t k = prior.k, a, b
    cdef const double* partial = x + k
    cdef double* lower = scratch
    cdef double total = 0, sd, left, decay, secant
    memset(lower, 0, k * k * sizeof(double))
    for a in range(k):
        if prior.scales != NULL:
            total += scale_density(prior.scales + a, x[a], &sd)
        else:
            sd = exp(x[a])
            total += (k + 1) * x[a]  # the Jacobian from the covariance to log sds and correlations
        left = sd
        for b in range(a):
            decay = exp(-fabs(partial[0]))
            secant = 2 * decay / (1 + decay * decay)  # sqrt(1 - tanh^2), without cancellation
            lower[a * k + b] = left * (1 - decay * secant) * (1 if partial[0] > 0 else -1)
            total += (2 * prior.eta + k - 2 - b) * log(secant)
            left *= secant
            partial += 1
        lower[a * k + a] = left
    if prior.scales == NULL:
        memcpy(root, prior.wishart_root, k * k * sizeof(double))
        dense.solve_lower(lower, k, root, k)
        total -= 0.5 * dot(root, root, k * k)
        for a in range(k):
            total -= (prior.wishart_df + k + 1) * log(lower[a * k + a])
    dense.multiply(prior.to_standard, False, lower, False, k, root)
    return total
