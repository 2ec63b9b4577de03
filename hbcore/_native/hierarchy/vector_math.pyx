"""Loops over arrays for the tape. The functions have no branches or calls, so that the loops are vectorised."""

from libc.math cimport (
    INFINITY, M_LN2, M_PI, M_SQRT1_2, NAN, acos, asin, asinh, atan, copysign, cos, erfc, exp, expm1, fabs, floor, log,
    pow, sin, sqrt, tan,
)

from hbcore._native.base.arena cimport data_of
from hbcore._native.base.elementary cimport exponentials, inline_exp, inline_log
from hbcore._native.distributions.gig cimport gig
from hbcore._native.distributions.gig_moments cimport log_scaled_mass
from hbcore._native.base.rng cimport exponential, normal, standard_gamma, uniform
from hbcore._native.base.wide_vectors cimport cloned_void

import numpy as np

cdef int MOST_TERMS = 100000  # of a series or continued fraction
cdef double LOG_SQRT_2PI = 0.5 * log(2 * M_PI)


cdef inline double any_exp(double x) noexcept nogil:
    cdef double value = inline_exp(x)
    return value if x <= 708 else x * INFINITY


cdef inline double any_log(double x) noexcept nogil:
    cdef double boost = 18014398509481984.0 if x < 1e-300 else 1.0, offset = 54 * M_LN2 if x < 1e-300 else 0.0
    cdef double value = inline_log(x * boost) - offset
    value = value if x < INFINITY else x
    value = value if x > 0 else NAN
    return -INFINITY if x == 0 else value


cdef inline double log_one_plus(double x) noexcept nogil:
    cdef double rounded = 1 + x
    return any_log(rounded) - times((rounded - 1) - x, 1 / rounded)


cdef inline double share(double x, double small) noexcept nogil:
    return (1.0 if x > 0 else small) / (1 + small) if x == x else x


cdef inline double add_log1p(double x, double small) noexcept nogil:
    cdef double rounded = 1 + small
    return x + inline_log(rounded) - ((rounded - 1) - small) * (2 - rounded)  # the rounding, over about `rounded`


cdef inline double logistic(double x) noexcept nogil:
    return share(x, inline_exp(-fabs(x)))


cdef inline double softplus(double x) noexcept nogil:
    return add_log1p(0.0 if x < 0 else x, inline_exp(-fabs(x)))


cdef inline double log_add_exp(double x, double y) noexcept nogil:
    cdef double gap = -fabs(x - y)
    return (x if x > y else y) + softplus(0.0 if x == y else gap)


cdef inline double tanh(double x) noexcept nogil:
    """From expm1(2 |x|), which keeps its digits near zero."""
    cdef double doubled = min(2 * fabs(x), 100.0), grown = exponentials(doubled).up_excess + doubled
    return copysign(grown / (grown + 2), x) if x == x else x


cdef inline double log_gamma(double x) noexcept nogil:
    """Stirling's series at x + 8. NaN from 1e13, where rounding would swamp the differences that densities take."""
    cdef double y = x + 8, r = 1 / y, s = r * r, u = x * (x + 7)
    cdef double series = 1.0 / 12 - s * (1.0 / 360 - s * (1.0 / 1260 - s * (1.0 / 1680 - s * (
        1.0 / 1188 - s * (691.0 / 360360)))))
    cdef double rising = u * (u + 6) * (u + 10) * (u + 12)  # x (x + 1) ... (x + 7)
    cdef double value = (y - 0.5) * inline_log(y) - y + LOG_SQRT_2PI + r * series - any_log(rising)
    value = value if x >= 0 else NAN
    value = value if x < 1e13 else NAN
    return x if x == INFINITY else value


cdef inline double digamma(double x) noexcept nogil:
    cdef double y = x + 8, r = 1 / y, s = r * r, u = x * (x + 7)
    cdef double series = 1.0 / 12 - s * (1.0 / 120 - s * (1.0 / 252 - s * (1.0 / 240 - s * (1.0 / 132))))
    cdef double steps = (2 * u + 6) / (u * (u + 6)) + (2 * u + 22) / ((u + 10) * (u + 12))
    return inline_log(y) - 0.5 * r - s * series - (2 * x + 7) * steps


cdef double any_log_gamma(double x) noexcept nogil:
    """By reflection below zero, and by the leading terms of Stirling's series where `log_gamma` stops."""
    if fabs(x) == INFINITY:
        return x
    if x < 0:
        return log(M_PI / sin(M_PI * fabs(x - floor(x + 0.5)))) - any_log_gamma(1 - x)
    return (x - 0.5) * log(x) - x + LOG_SQRT_2PI if x >= 1e13 else log_gamma(x)


cdef double any_digamma(double x) noexcept nogil:
    if x < 0:
        return any_digamma(1 - x) - M_PI / tan(M_PI * (x - floor(x + 0.5)))
    return log(x) - 0.5 / x if x >= 1e13 else digamma(x)


cdef double log_normal_cdf(double x) noexcept nogil:
    """By the asymptotic series where the probability would underflow."""
    cdef double s = 1 / (x * x), tail = 0.5 * erfc(fabs(x) * M_SQRT1_2)
    if x < -35:
        return log_one_plus(-s * (1 - s * (3 - s * (15 - s * (105 - s * 945))))) - 0.5 * x * x - log(-x) - LOG_SQRT_2PI
    return log_one_plus(-tail) if x > 0 else log(tail)


cdef double gamma_tail(double shape, double x, bint upper) noexcept nogil:
    """The lower tail by its series, or the upper by its continued fraction (DLMF 8.7.1 and 8.9.2).

    A shape of zero or less puts all the mass at zero, as the tails of a count need.
    """
    if shape <= 0 or x == INFINITY:
        return -INFINITY if upper else 0
    if x <= 0:
        return 0 if upper else -INFINITY
    cdef bint is_upper = x > shape + 1
    cdef double total = x + 1 - shape if is_upper else 1, ahead = total, behind = 0, term = 1
    cdef int j
    for j in range(1, MOST_TERMS):
        if is_upper:
            term = x + 2 * j + 1 - shape
            ahead, behind = term + j * (shape - j) / ahead, 1 / (term + j * (shape - j) * behind)
            total, term = total * ahead * behind, total * (ahead * behind - 1)
        else:
            term *= x / (shape + j)
            total += term
        if not fabs(term) > 1e-15 * total:
            break
    else:
        return NAN
    cdef double value = shape * log(x) - x - log_gamma(shape) + (-log(total) if is_upper else log(total / shape))
    return value if is_upper == upper else log_one_plus(-exp(value))


cdef double beta_tail(double a, double b, double logit) noexcept nogil:
    """The continued fraction of DLMF 8.17.22 by Lentz's method, in the tail where it converges quickly."""
    if a <= 0 or b <= 0:
        return 0 if a <= 0 else -INFINITY
    cdef bint is_upper = logistic(logit) > (a + 1) / (a + b + 2)
    if is_upper:
        a, b, logit = b, a, -logit
    cdef double x = logistic(logit), fraction = 1, ahead = 1, behind = 0, term, m
    cdef int j
    for j in range(1, MOST_TERMS):
        m = j // 2
        term = x * (-(a + m) * (a + b + m) if j & 1 else m * (b - m)) / ((a + j - 1) * (a + j))
        ahead, behind = 1 + term / ahead, 1 / (1 + term * behind)
        fraction *= ahead * behind
        if not fabs(ahead * behind - 1) > 1e-15:
            break
    else:
        return NAN
    cdef double value = log_gamma(a + b) - log_gamma(a + 1) - log_gamma(b) - log(fraction)
    value -= a * softplus(-logit) + b * softplus(logit)
    return log_one_plus(-exp(value)) if is_upper else value


cdef double from_c_library(int code, double x) noexcept nogil:
    if code == LOG_NORMAL_CDF:
        return log_normal_cdf(x)
    if code == EXPM1:
        return expm1(x)
    if code == SIN:
        return sin(x)
    if code == COS:
        return cos(x)
    if code == ARCSIN:
        return asin(x)
    if code == ARCCOS:
        return acos(x)
    return atan(x) if code == ARCTAN else asinh(x)


cdef inline double unary(int code, double x) noexcept nogil:
    if code == EXP:
        return any_exp(x)
    if code == LOG:
        return any_log(x)
    if code == LOG1M:
        return log_one_plus(-x)
    if code == LOGISTIC:
        return logistic(x)
    if code == SOFTPLUS:
        return softplus(x)
    if code == DECAY:
        return inline_exp(-fabs(x))
    if code == TANH:
        return tanh(x)
    if code == LGAMMA:
        return log_gamma(x)
    if code == DIGAMMA:
        return digamma(x)
    if code == ABS:
        return fabs(x)
    if code == FLOOR:
        return floor(x)
    return 0 if x >= 0 else -INFINITY


cdef inline void map_unary(int code, const double* a, double* out, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n):
        out[i] = unary(code, a[i])


cdef inline double larger(double x, double y) noexcept nogil:
    cdef double value = x if x > y else y
    return value if x == x else x


cdef inline double binary(int code, double x, double y) noexcept nogil:
    if code == ADD:
        return x + y
    if code == SUBTRACT:
        return x - y
    if code == MULTIPLY:
        return times(x, y)
    if code == IEEE_MULTIPLY:
        return x * y
    if code == GAP:
        return 0.0 if x == y else x - y
    if code == LOG_ADD_EXP:
        return log_add_exp(x, y)
    if code == ADD_LOG1P:
        return add_log1p(x, y)
    if code == SHARE:
        return share(x, y)
    if code == RAISE:
        return any_exp(times(y, any_log(x)))
    if code == MAXIMUM:
        return larger(x, y)
    if code == LESS_EQUAL:
        return 1.0 if x <= y else 0.0
    return 1.0 if x < y else 0.0


cdef inline void map_binary(int code, const Operands* o) noexcept nogil:
    cdef Py_ssize_t i
    cdef double* out = o.out
    cdef const double* a = o.a
    cdef const double* b = o.b
    cdef double x = a[0], y = b[0]
    if o.n == 1:
        out[0] = binary(code, x, y)
    elif o.size_a == 1:
        for i in range(o.n):
            out[i] = binary(code, x, b[i])
    elif o.size_b == 1:
        for i in range(o.n):
            out[i] = binary(code, a[i], y)
    else:
        for i in range(o.n):
            out[i] = binary(code, a[i], b[i])


cdef inline double root(double x) noexcept nogil:
    """The square root as `pow` takes it: positive at minus zero and at minus infinity."""
    return sqrt(INFINITY if x == -INFINITY else x + 0.0)


cdef inline void map_power(const double* a, double exponent, double* out, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t i
    cdef double size = fabs(exponent)
    if size == 1:
        for i in range(n):
            out[i] = a[i]
    elif size == 2:
        for i in range(n):
            out[i] = a[i] * a[i]
    elif size == 3:
        for i in range(n):
            out[i] = a[i] * a[i] * a[i]
    elif exponent == 0.5:
        for i in range(n):
            out[i] = sqrt(a[i])
    elif size == 0.5:
        for i in range(n):
            out[i] = root(a[i])
    elif size == 1.5:
        for i in range(n):
            out[i] = fabs(a[i]) * root(a[i])
    else:
        for i in range(n):
            out[i] = pow(a[i], size)
    if exponent < 0:
        for i in range(n):
            out[i] = 1 / out[i]


cdef inline double item(const double* values, Py_ssize_t size, Py_ssize_t i) noexcept nogil:
    return values[i if size > 1 else 0]


cdef inline void map_raise(const Operands* o) noexcept nogil:
    """exp(b log a) is vectorised. `pow` redoes the bases that have no logarithm, and whole powers of whole numbers."""
    cdef Py_ssize_t i
    cdef double base, exponent
    map_binary(RAISE, o)
    for i in range(o.n):
        base, exponent = item(o.a, o.size_a, i), item(o.b, o.size_b, i)
        if base <= 0 or (base == floor(base) and exponent == floor(exponent)):
            o.out[i] = pow(base, exponent)


cdef cloned_void dispatch(int code, const Operands* o) noexcept nogil:
    # Each call has a constant code, for which the compiler makes a loop of its own.
    cdef Py_ssize_t i
    cdef double delta, gamma
    if code == ADD:
        map_binary(ADD, o)
    elif code == SUBTRACT:
        map_binary(SUBTRACT, o)
    elif code == MULTIPLY:
        map_binary(MULTIPLY, o)
    elif code == IEEE_MULTIPLY:
        map_binary(IEEE_MULTIPLY, o)
    elif code == GAP:
        map_binary(GAP, o)
    elif code == LOG_ADD_EXP:
        map_binary(LOG_ADD_EXP, o)
    elif code == ADD_LOG1P:
        for i in range(o.n):
            o.out[i] = add_log1p(o.a[i], o.b[i])
    elif code == SHARE:
        for i in range(o.n):
            o.out[i] = share(o.a[i], o.b[i])
    elif code == DECAY:
        map_unary(DECAY, o.a, o.out, o.n)
    elif code == LESS_EQUAL:
        map_binary(LESS_EQUAL, o)
    elif code == RAISE:
        map_raise(o)
    elif code == LESS:
        map_binary(LESS, o)
    elif code == POWER:
        map_power(o.a, o.b[0], o.out, o.n)
    elif code == EXP:
        map_unary(EXP, o.a, o.out, o.n)
    elif code == LOG:
        map_unary(LOG, o.a, o.out, o.n)
    elif code == LOG1M:
        map_unary(LOG1M, o.a, o.out, o.n)
    elif code == LOGISTIC:
        map_unary(LOGISTIC, o.a, o.out, o.n)
    elif code == SOFTPLUS:
        map_unary(SOFTPLUS, o.a, o.out, o.n)
    elif code == LGAMMA:
        map_unary(LGAMMA, o.a, o.out, o.n)
    elif code == DIGAMMA:
        map_unary(DIGAMMA, o.a, o.out, o.n)
    elif code == TANH:
        map_unary(TANH, o.a, o.out, o.n)
    elif code == LGAMMA_ANY:
        map_unary(LGAMMA, o.a, o.out, o.n)
        for i in range(o.n):
            if o.out[i] != o.out[i]:
                o.out[i] = any_log_gamma(o.a[i])
    elif code == DIGAMMA_ANY:
        map_unary(DIGAMMA, o.a, o.out, o.n)
        for i in range(o.n):
            if not 0 <= o.a[i] < 1e13:
                o.out[i] = any_digamma(o.a[i])
    elif code == MAXIMUM:
        map_binary(MAXIMUM, o)
    elif LOG_NORMAL_CDF <= code <= ARCSINH:
        for i in range(o.n):
            o.out[i] = from_c_library(code, o.a[i])
    elif code == GAMMA_TAIL:
        for i in range(o.n):
            o.out[i] = gamma_tail(item(o.a, o.size_a, i), item(o.b, o.size_b, i), o.c[0] == 1)
    elif code == BETA_TAIL:
        for i in range(o.n):
            o.out[i] = beta_tail(item(o.a, o.size_a, i), item(o.b, o.size_b, i), item(o.c, o.size_c, i))
    elif code == ABS:
        map_unary(ABS, o.a, o.out, o.n)
    elif code == FLOOR:
        map_unary(FLOOR, o.a, o.out, o.n)
    elif code == GUARD:
        map_unary(GUARD, o.a, o.out, o.n)
    elif code == GIG_MASS:
        for i in range(o.n):
            delta, gamma = sqrt(item(o.b, o.size_b, i)), sqrt(item(o.c, o.size_c, i))
            o.out[i] = log_scaled_mass(item(o.a, o.size_a, i), delta, gamma) - delta * gamma
    else:
        for i in range(o.n):
            o.out[i] = o.a[i]


cdef void elementwise(int code, const Operands* o) noexcept nogil:
    dispatch(code, o)


def apply(int code, *arrays):
    """One elementwise operation on contiguous vectors of floats, each of the common length or of one value."""
    cdef Operands o
    first, second, third = (arrays * 3)[:3]
    o.size_a, o.size_b, o.size_c = len(first), len(second), len(third)
    o.a, o.b, o.c, o.n = data_of(first), data_of(second), data_of(third), max(o.size_a, o.size_b, o.size_c)
    out = np.empty(o.n)
    o.out = data_of(out)
    dispatch(code, &o)
    return out


cdef cloned_void sum_exponentials(const double* a, Py_ssize_t k, Py_ssize_t inner, double* top,
                                  double* total) noexcept nogil:
    cdef Py_ssize_t i, j
    for i in range(inner):
        top[i] = -1e308
    for j in range(k):
        for i in range(inner):
            top[i] = a[j * inner + i] if a[j * inner + i] > top[i] else top[i]
    if inner == 1:
        for j in range(k):
            total[j] = any_exp(a[j] - top[0])
        for j in range(1, k):
            total[0] += total[j]
    else:
        for i in range(inner):
            total[i] = 0
        for j in range(k):
            for i in range(inner):
                total[i] += any_exp(a[j * inner + i] - top[i])
    for i in range(inner):
        top[i] += any_log(total[i])


cdef void log_sum_exp(const Operands* o, Py_ssize_t k, Py_ssize_t inner, double* scratch) noexcept nogil:
    """`scratch` has room for the larger of k and inner."""
    cdef Py_ssize_t outer
    for outer in range(o.n // inner):
        sum_exponentials(o.a + outer * k * inner, k, inner, o.out + outer * inner, scratch)


cdef cloned_void multiply_eights(const double* a, Py_ssize_t count, double* out) noexcept nogil:
    """NaN where the product could underflow, or hide two negative factors."""
    cdef Py_ssize_t i, k
    cdef double product, least
    for i in range(count):
        product = least = a[i]
        for k in range(1, 8):
            product, least = product * a[k * count + i], min(least, a[k * count + i])
        out[i] = product if least > 1e-35 else NAN


cdef void total_log(const Operands* o, double* scratch) noexcept nogil:
    """One logarithm serves eight values. `scratch` has room for twice the values and a line."""
    cdef Py_ssize_t count = o.size_a // 8, n = o.size_a - 7 * count, i
    cdef Operands logs = Operands((n + LINE - 1) & -LINE, scratch + o.size_a, scratch, NULL, NULL, n, 0, 0)
    cdef double total = 0
    multiply_eights(o.a, count, scratch)
    for i in range(count, logs.n):
        scratch[i] = o.a[7 * count + i] if i < n else 1
    dispatch(LOG, &logs)
    for i in range(logs.n // 2):
        total += logs.out[2 * i] + logs.out[2 * i + 1]
    if not fabs(total) < INFINITY:
        total = 0
        for i in range(o.size_a):
            total += log(o.a[i])
    o.out[0] = total


cdef cloned_void choose_sides(const double* logs, const double* totals, double* out, Py_ssize_t n) noexcept nogil:
    """Turn uniform draws into one of two categories, without the branches that would be mispredicted."""
    cdef Py_ssize_t i
    cdef double first
    for i in range(n):
        first = any_exp(logs[i] - totals[i])
        out[i] = (0.0 if out[i] <= first else 1.0) if first == first else NAN


cdef void draw_category(const Operands* o, Py_ssize_t k, Py_ssize_t inner, Rng* rng) noexcept nogil:
    """b is the log-sum-exp of a."""
    cdef Py_ssize_t i, j
    cdef double left, weight
    cdef const double* logs
    if k == 2 and inner == o.n:
        for i in range(o.n):
            o.out[i] = uniform(rng)
        choose_sides(o.a, o.b, o.out, o.n)
        return
    for i in range(o.n):
        logs, left, o.out[i] = o.a + (i // inner) * k * inner + i % inner if i >= inner else o.a + i, uniform(rng), NAN
        for j in range(k):
            weight = exp(logs[j * inner] - o.b[i])
            if weight > 0:
                o.out[i], left = j, left - weight
                if left <= 0:
                    break


cdef double binomial(Rng* rng, double n, double p) noexcept nogil:
    """Splits the trials at their median order statistic, a beta variable, until few are left (Devroye, 1986, X.4)."""
    cdef double count = 0, rank, median
    if not (0 <= n < 1e15 and 0 <= p <= 1):
        return NAN
    while n > 24:
        rank = floor(0.5 * (n + 1))
        median = standard_gamma(rng, rank)
        median /= median + standard_gamma(rng, n + 1 - rank)
        if median <= p:
            count, n, p = count + rank, n - rank, (p - median) / (1 - median)
        else:
            n, p = rank - 1, p / median
    while n >= 1:
        count, n = count + (uniform(rng) < p), n - 1
    return count


cdef double poisson(Rng* rng, double rate) noexcept nogil:
    """Jumps ahead to a late arrival, a gamma variable, until few are left (Devroye, 1986, X.3)."""
    cdef double count = 0, rank, arrival
    if not 0 <= rate < 1e15:
        return floor(rate + sqrt(rate) * normal(rng))  # NaN if negative; so large a count is normal to rounding
    while rate > 16:
        rank = floor(0.875 * rate)
        arrival = standard_gamma(rng, rank)
        if arrival > rate:
            return count + binomial(rng, rank - 1, rate / arrival)
        count, rate = count + rank, rate - arrival
    arrival, rate = uniform(rng), exp(-rate)
    while arrival > rate:
        count, arrival = count + 1, arrival * uniform(rng)
    return count


cdef double log_gamma_draw(Rng* rng, double shape) noexcept nogil:
    if shape >= 1:
        return log(standard_gamma(rng, shape))
    return log(standard_gamma(rng, shape + 1)) - exponential(rng) / shape if shape > 0 else NAN


cdef void draw(int code, const Operands* o, Rng* rng) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(o.n):
        if code == DRAW_NORMAL:
            o.out[i] = normal(rng)
        elif code == DRAW_UNIFORM:
            o.out[i] = uniform(rng)
        elif code == DRAW_LOG_GAMMA:
            o.out[i] = log_gamma_draw(rng, item(o.a, o.size_a, i))
        elif code == DRAW_GIG:
            o.out[i] = gig(rng, item(o.a, o.size_a, i), item(o.b, o.size_b, i), item(o.c, o.size_c, i))
        elif code == DRAW_POISSON:
            o.out[i] = poisson(rng, item(o.a, o.size_a, i))
        else:
            o.out[i] = binomial(rng, item(o.a, o.size_a, i), item(o.b, o.size_b, i))
