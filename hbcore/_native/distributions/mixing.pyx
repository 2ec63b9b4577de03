"""The mixing variable w of a normal mixture, for mixed models' heavy tails and for the errors of returns."""

from libc.math cimport exp, fabs, log, sqrt

from hbcore._native.base.rng cimport fill_normal, standard_gamma, uniform
from hbcore._native.base.simd cimport cloned_void
from hbcore._native.distributions.bessel cimport log_kve
from hbcore._native.distributions.gig cimport fill_gig_rows
from hbcore._native.distributions.gig_moments cimport cumulant, log_scaled_mass


cdef Natural with_mean_one(double lam, double shape, double skew) noexcept nogil:
    """`shape` is sqrt(chi psi)."""
    cdef double mean = 1 if lam == -0.5 else exp(log_kve(lam + 1, shape) - log_kve(lam, shape))
    return natural(lam, shape / mean, shape * mean, skew)


cdef double mixing_variance(Natural gig) noexcept nogil:
    if gig.lam == -0.5 and gig.chi == gig.psi:
        return 1 / gig.psi
    return cumulant(gig.lam, sqrt(gig.chi), sqrt(gig.psi), 2)


cdef double log_constant_of(Natural gig) noexcept nogil:
    cdef double delta = sqrt(gig.chi), gamma = sqrt(gig.psi)
    return log_scaled_mass(gig.lam, delta, gamma) - delta * gamma


cdef cloned_void fill_chi_square(Rng* rng, double df, double* out, Py_ssize_t n) noexcept nogil:
    """Marsaglia and Tsang (2000), for df >= 2. A trial's chance is at least 1 - z^4 / (108 d min(1, 1 + c z)), which
    is so close that few need a logarithm.
    """
    cdef double d = 0.5 * df - 1.0 / 3, c = 1 / sqrt(9 * d), z, root, cube, height
    cdef Py_ssize_t i
    cdef Rng local
    fill_normal(rng, out, n)
    local = rng[0]
    for i in range(n):
        z, height = out[i], uniform(&local)
        root = 1 + c * z
        cube = root * root * root
        out[i] = 2 * d * cube
        if (z * z) * (z * z) < 108 * d * (1 - height) * (root + 1 - fabs(root - 1)) * 0.5:
            continue
        if not (root > 0 and log(height) < 0.5 * z * z + d * (1 - cube + log(cube))):
            rng[0] = local
            out[i] = 2 * standard_gamma(rng, 0.5 * df)
            local = rng[0]
    rng[0] = local


cdef void draw_mixing(Rng* rng, Natural gig, Py_ssize_t dimension, const double* chi, bint inverts, double* out,
                      Py_ssize_t n) noexcept nogil:
    """Each w, or 1 / w, given its item's `chi_given`. That must not overlap `out`."""
    cdef Py_ssize_t i
    if psi_given(gig) == 0:
        fill_chi_square(rng, dimension - 2 * gig.lam, out, n)
        for i in range(n):
            out[i] = out[i] / chi[i] if inverts else chi[i] / out[i]
        return
    fill_gig_rows(rng, gig.lam - 0.5 * dimension, chi, psi_given(gig), out, n)
    if inverts:
        for i in range(n):
            out[i] = 1 / out[i]
