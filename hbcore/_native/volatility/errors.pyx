"""The errors of returns. A residual is exp((g - log_typical) / 2) times the raw error skew (w - 1) + sqrt(w) z, where
z is standard normal and w is GIG with mean one.

Given its error alone, w is GIG again. The sampler holds it as a nearly standard normal v, through a map that matches
the first three moments of log w. So w follows when g or the tails move, nearly as if it were integrated out, which
leverage does not allow in closed form. Any increasing map would leave the posterior exact.
"""

from libc.math cimport exp, fabs, hypot, log, log1p, sqrt

from hbcore._native.base.elementary cimport exponentials, inline_log
from hbcore._native.base.simd cimport cloned_void
from hbcore._native.distributions.gig_moments cimport mean_log, raw_moment
from hbcore._native.distributions.mixing cimport (chi_given, log_constant_of, log_kernel, mixing_variance, natural,
                                                  psi_given, with_mean_one)
from hbcore._native.linalg.tridiagonal cimport unaliased

import numpy as np


cdef enum:
    BATCH = 256


cdef struct Map:
    # log(w / mode) = width (v + bend (sqrt(9 + v^2) - 2.718)), a hyperbola with the mean and skewness of log w.
    double mode, width, bend


cdef Errors make_errors(Tails kind, double tail, double skew, double lam) noexcept nogil:
    """`tail` is the degrees of freedom of a t distribution, and otherwise sqrt(chi psi)."""
    if kind == NORMAL:
        return Errors(kind, 0, 0, natural(0, 0, 0, 0))
    cdef Natural gig = (natural(-0.5 * tail, tail - 2, 0, skew) if kind == STUDENT_T or kind == SKEW_T
                        else with_mean_one(lam if kind == GH else -0.5, tail, skew))
    cdef double delta = sqrt(gig.chi), gamma = sqrt(gig.psi)
    # This mean of w is its expectation while the tails are light, and nearer its median when they are heavy.
    cdef double log_typical = 3 * mean_log(gig.lam, delta, gamma) + 4 * log(raw_moment(gig.lam, delta, gamma, -0.5))
    log_typical += log1p(skew * skew / (0.5 + hypot(gig.lam, delta * gamma)))
    gig.log_constant = log_constant_of(gig)
    return Errors(kind, log1p(skew * skew * mixing_variance(gig)) if skew else 0, log_typical, gig)


cdef inline Map map_of(Errors errors, double raw) noexcept nogil:
    """From the derivatives at the mode of log w, which are -curvature, -order and -curvature. |bend| is below one."""
    cdef double order = errors.gig.lam - 0.5, chi = chi_given(errors.gig, raw), psi = psi_given(errors.gig)
    cdef double curvature = sqrt(order * order + chi * psi), total = curvature + fabs(order)
    cdef double lean = order / curvature, width = 1 / sqrt(curvature + 1.5)
    return Map((chi if order < 0 else total) / (total if order < 0 else psi),
               width * (1 + (0.5 + 0.47 * lean * lean) * width * width), -1.14 * lean * width)


cdef cloned_void normal_days(const double* residual, const double* seen, const double* g, unaliased loglik,
                             unaliased z, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t t
    for t in range(n):
        z[t] = seen[t] * residual[t] * exponentials(-0.5 * g[t]).up
        loglik[t] = -0.5 * (seen[t] * g[t] + z[t] * z[t])


cdef cloned_void mixture_days(Errors errors, const double* residual, const double* seen, const double* v,
                              const double* g, unaliased loglik, unaliased z, unaliased w,
                              Py_ssize_t n) noexcept nogil:
    """Up to BATCH days, in several loops, each short enough for the processor to overlap its iterations."""
    cdef Py_ssize_t t
    cdef Map own
    cdef double[BATCH] step
    cdef double inverse_root, arm
    for t in range(n):
        z[t] = residual[t] * exponentials(0.5 * (errors.log_typical - g[t])).up
    for t in range(n):
        own, arm = map_of(errors, z[t]), sqrt(9 + v[t] * v[t])
        w[t], step[t] = own.mode, own.width * (v[t] + own.bend * (arm - 2.718))
        loglik[t] = own.width * (1 + own.bend * v[t] / arm)  # the Jacobian
    for t in range(n):
        w[t] *= exponentials(step[t]).up
    for t in range(n):
        loglik[t], step[t] = inline_log(loglik[t]), inline_log(w[t])
    for t in range(n):
        inverse_root = 1 / sqrt(w[t])
        z[t] = seen[t] * (z[t] - errors.gig.skew * (w[t] - 1)) * inverse_root
        loglik[t] += log_kernel(errors.gig, step[t], w[t], inverse_root * inverse_root) - errors.gig.log_constant
        loglik[t] = seen[t] * (loglik[t] - 0.5 * (g[t] - errors.log_typical + step[t] + z[t] * z[t]))


cdef void evaluate_days(Errors errors, const double* residual, const double* seen, const double* v, Days days,
                        Py_ssize_t n) noexcept nogil:
    """From `days.g`: the log-density of each residual and its v, up to a constant, and z. Both are zero if unseen."""
    cdef Py_ssize_t t = 0
    if errors.kind == NORMAL:
        normal_days(residual, seen, days.g, days.loglik, days.z, n)
        return
    while t < n:
        mixture_days(errors, residual + t, seen + t, v + t, days.g + t, days.loglik + t, days.z + t, days.w + t,
                     min(n - t, BATCH))
        t += BATCH


cdef cloned_void standardise(Errors errors, const double* raw, const double* w, unaliased v,
                             Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t t
    cdef Map own
    cdef double height, flatness
    for t in range(n):
        own = map_of(errors, raw[t])
        height, flatness = inline_log(w[t] / own.mode) / own.width + 2.718 * own.bend, 1 - own.bend * own.bend
        v[t] = (height - own.bend * sqrt(height * height + 9 * flatness)) / flatness


cdef void standardise_mixing(Errors errors, const double* raw, const double* w, double* v, Py_ssize_t n) noexcept nogil:
    standardise(errors, raw, w, v, n)


def describe_errors(int kind, const double[:, :] values):
    """For each row of (tail, skew, lam): lam, chi and psi of w, and the sd of the raw error."""
    cdef double[:, ::1] out = np.empty((4, values.shape[0]))
    cdef Errors e
    cdef Py_ssize_t i
    if values.shape[1] != 3:
        raise ValueError("each row must have three values")
    for i in range(values.shape[0]):
        e = make_errors(<Tails>kind, values[i, 0], values[i, 1], values[i, 2])
        out[0, i], out[1, i], out[2, i], out[3, i] = e.gig.lam, e.gig.chi, e.gig.psi, exp(0.5 * e.log_variance)
    return np.asarray(out)
