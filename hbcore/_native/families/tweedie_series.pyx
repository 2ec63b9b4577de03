"""The normaliser of the Tweedie density: a sum over the number j of gamma variables (Dunn and Smyth, 2005).

With their shape alpha = (2 - p) / (p - 1), J = y^(2 - p) / ((2 - p) dispersion) and Stirling's error e, it is

    sqrt(alpha) / (2 pi y) x the sum of exp((1 + alpha) j (1 + log J - log j) - e(j) - e(alpha j)).

The terms form a bell about J, with the variance J / (1 + alpha). A wide bell needs only every h-th term, as in the
trapezium rule, and a very wide one has an asymptotic formula. So no row costs more than a few dozen terms.
"""

from libc.math cimport INFINITY, M_PI, NAN, ceil, fabs, floor, log, sqrt
from libc.string cimport memcpy, memset

from hbcore._native.base.elementary cimport inline_exp, inline_log
from hbcore._native.base.simd cimport cloned_void
from hbcore._native.families.density cimport BATCH, DISPERSION, VALUES, WHOLE, dispersion_at, load, store
from hbcore._native.families.jets cimport Jet, add, constant, exp, multiply, scale, shift, subtract, variable
from hbcore._native.families.links cimport Linked, logit
from hbcore._native.families.log_gamma cimport stirling_error
from hbcore._native.families.log_sums cimport Sums, add_term, log_sum

import numpy as np

cdef enum:
    MOST_TERMS = 256

cdef double DEPTH = 36  # terms below e^-DEPTH of the largest are left out
cdef double ASYMPTOTIC = 2e4  # J, and alpha J, from which the formula is good to 1e-11


cdef struct Terms:
    # The part of each term's logarithm that does not depend on J, and its derivative by log alpha.
    double[MOST_TERMS] log, slope


cdef cloned_void find_terms(double alpha, double first, double step, int count, double* logs,
                            double* slopes) noexcept nogil:
    cdef int i
    cdef double j, entropy, spread
    cdef Jet error
    for i in range(count):
        j = first + step * i
        entropy, spread = j * inline_log(j), 1 / (alpha * j)
        error = stirling_error(variable(spread, 0, -spread))
        logs[i] = -(1 + alpha) * entropy - stirling_error(constant(1 / j)).value - error.value
        slopes[i] = -alpha * entropy - error.s


cdef cloned_void exponentiate(double* terms, int count, double top) noexcept nogil:
    cdef int i
    for i in range(count):
        terms[i] = inline_exp(terms[i] - top)


cdef inline Jet asymptotic(Jet log_peak, Jet log_alpha) noexcept nogil:
    """Laplace's method, to the order 1 / J."""
    cdef Linked share = logit(scale(-1, log_alpha))  # 1 / (1 + alpha)
    cdef Jet correction = add(scale(1.0 / 12, shift(1, exp(scale(-1, log_alpha)))), scale(1.0 / 24, share.value))
    cdef Jet width = shift(0.9189385332046728, scale(0.5, add(log_peak, share.log)))
    return subtract(add(exp(subtract(log_peak, share.log)), width), multiply(correction, exp(scale(-1, log_peak))))


cdef void add_series(Batch* b) noexcept nogil:
    """All but the factor 1 / (2 pi y). The rows share a table of the first terms, which grows as they need it."""
    cdef Jet log_alpha = variable(min(max(b.log_shapes[0], -30), 30), 0, b.shapes_by_s[0])
    cdef Jet rate = shift(1, exp(log_alpha)), log_peak, x, row
    cdef Linked rest = logit(log_alpha)  # 2 - p
    cdef double alpha = inline_exp(log_alpha.value), reach = DEPTH / rate.value
    cdef double peak, half, first, last, step, centre, top
    cdef double[MOST_TERMS] terms
    cdef Terms table, own
    cdef const double* logs
    cdef const double* slopes
    cdef Sums sums
    cdef int i, k, count, stride, n_known = 0, needed
    for i in range(b.n):
        if not b.y[i] > 0:
            continue
        log_peak = dispersion_at(b.eta[<int>DISPERSION][i], b.by_t[<int>DISPERSION], b.by_s[<int>DISPERSION]).log
        log_peak = subtract(scale(inline_log(b.y[i]), rest.value), add(rest.log, log_peak))
        peak = max(inline_exp(log_peak.value), 1)
        if not (peak * min(alpha, 1) < ASYMPTOTIC or peak < 9 * rate.value):
            row = asymptotic(log_peak, log_alpha)
        else:
            half = sqrt(2 * reach * peak)  # the bell's reach to the left; Bernstein's bound gives that to the right
            first, last = max(floor(peak - half), 1), ceil(peak + reach / 3 + sqrt(reach * reach / 9 + half * half))
            step = 1 if first == 1 else max(floor(0.7 * sqrt(peak / rate.value)), 1)
            count = <int>min((last - first) / step + 1, MOST_TERMS)
            if last <= MOST_TERMS:
                if last > n_known:
                    needed = min((<int>last + 15) & ~15, MOST_TERMS)
                    find_terms(alpha, n_known + 1, 1, needed - n_known, table.log + n_known, table.slope + n_known)
                    n_known = needed
                logs, slopes, stride = table.log + <int>first - 1, table.slope + <int>first - 1, <int>step
            else:
                find_terms(alpha, first, step, count, own.log, own.slope)
                logs, slopes, stride = own.log, own.slope, 1
            x, top, centre = multiply(rate, shift(1, log_peak)), -1e300, floor(peak)
            for k in range(count):
                terms[k] = (first + step * k) * x.value + logs[k * stride]
                top = max(top, terms[k])
            exponentiate(terms, count, top)
            sums = Sums(0, 0, 0, 0, 0, 0, 0)
            if b.order == VALUES:
                for k in range(count):
                    sums.total += terms[k]
            else:
                for k in range(count):
                    add_term(&sums, terms[k], first - centre + step * k, slopes[k * stride])
            row = log_sum(sums, top + inline_log(step * sums.total), x, centre, log_alpha.s)
        store(add(load(&b.result, i), add(row, scale(0.5, log_alpha))), b.order, &b.result, i)


cdef void write_standard(Column y, Column dispersion, Column alpha, Py_ssize_t n, double* out) noexcept nogil:
    """The whole log-density at a mean of one. Y / mean has that, with the dispersion times mean^(p - 2)."""
    cdef Batch b
    cdef Py_ssize_t start = 0, i
    cdef double shape, value
    cdef Jet log_dispersion
    memset(&b, 0, <char*>b.y - <char*>&b)
    b.order = VALUES
    while start < n:
        shape, b.n = alpha.values[start * alpha.step], 1
        while b.n < BATCH and start + b.n < n and alpha.values[(start + b.n) * alpha.step] == shape:
            b.n += 1
        b.log_shapes[0] = log(shape) if 0 < shape < INFINITY else 0
        for i in range(b.n):
            value = y.values[(start + i) * y.step]
            log_dispersion = constant(log(dispersion.values[(start + i) * dispersion.step]))
            b.y[i], b.eta[<int>DISPERSION][i] = value, log_dispersion.value
            if not (0 < shape < INFINITY and fabs(log_dispersion.value) <= 69 and 0 <= value < INFINITY):
                b.y[i], value = 0, NAN if value != value else -INFINITY
            else:
                value = exponent(value, constant(0), log_dispersion, constant(b.log_shapes[0])).value - (
                    log(2 * M_PI * value) if value > 0 else 0)
            store(constant(value), WHOLE, &b.result, i)
        add_series(&b)
        memcpy(out + start, b.result.value, b.n * sizeof(double))
        start += b.n


def standard_log_density(const double[::1] y, const double[::1] dispersion, const double[::1] alpha):
    if not y.shape[0] == dispersion.shape[0] == alpha.shape[0]:
        raise ValueError("the arrays must have one length")
    result = np.empty(y.shape[0])
    cdef double[::1] out = result
    if y.shape[0]:
        with nogil:
            write_standard(Column(&y[0], 1), Column(&dispersion[0], 1), Column(&alpha[0], 1), y.shape[0], &out[0])
    return result
