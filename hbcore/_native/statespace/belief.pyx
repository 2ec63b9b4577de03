"""Conditioning a normal state on one number that has little or no noise, and roots of semi-definite covariances.

After such an observation the textbook update, P - P z z' P / F, need not be positive semi-definite.
"""

from libc.math cimport fabs, sqrt
from libc.string cimport memcpy, memset

from hbcore._native.base.simd cimport cloned_double, cloned_void
from hbcore._native.linalg.padded cimport (LANES, add_scaled, add_square, combine, inner, lanes, magnitude, reflect,
                                           set_scaled, zero_below)

SHARP = 1e-4      # a variance that shrinks by more than this has lost digits to cancellation
ROUNDING = 1e-13  # and one that shrinks by more than this has none left
cdef double TINY = 1e-290


cdef double gross_variance(const Belief* belief, const double* z) noexcept nogil:
    """z' P z without its covariances: the size to which its rounding error is proportional."""
    cdef double total = 0
    cdef Py_ssize_t i
    for i in range(belief.m):
        total += z[i] * z[i] * belief.cov[i * belief.ld + i]
    return total


cdef Py_ssize_t pivoted_root(double* cov, const double* reference, double least, Py_ssize_t m, Py_ssize_t ld,
                             double* root) noexcept nogil:
    """Rows R with R' R = cov, less what is below the share `least` of the variances in `reference`. Destroys cov."""
    return <Py_ssize_t>cloned_pivoted_root(cov, reference, least, m, ld, root)


cdef cloned_double cloned_pivoted_root(double* cov, const double* reference, double least, Py_ssize_t m, Py_ssize_t ld,
                                       double* root) noexcept nogil:
    cdef Py_ssize_t rank, i, pivot
    cdef double share
    cdef double* row
    for rank in range(m):
        pivot, share, row = -1, least, root + rank * ld
        for i in range(m):
            if reference[i] > 0 and cov[i * ld + i] > share * reference[i]:
                pivot, share = i, cov[i * ld + i] / reference[i]
        if pivot < 0:
            return rank
        set_scaled(1 / sqrt(cov[pivot * ld + pivot]), cov + pivot * ld, row, ld)
        add_square(-1, row, m, ld, cov)
        forget(cov, pivot, m, ld)
    return m


cdef inline void forget(double* cov, Py_ssize_t i, Py_ssize_t m, Py_ssize_t ld) noexcept nogil:
    cdef Py_ssize_t j
    for j in range(m):
        cov[i * ld + j] = cov[j * ld + i] = 0


cdef Py_ssize_t semidefinite_root(Belief* belief, const double* cov, double* root) noexcept nogil:
    """Write rows R with R' R = cov, and count them. The belief only lends its sizes and work space."""
    cdef Py_ssize_t m = belief.m, ld = belief.ld, i
    for i in range(m):
        belief.variances[i] = cov[i * ld + i]
    memcpy(belief.matrices, cov, m * ld * sizeof(double))
    return pivoted_root(belief.matrices, belief.variances, ROUNDING, m, ld, root)


cdef bint is_well_conditioned(Belief* belief, const double* cov) noexcept nogil:
    """Whether each pivot keeps the share SHARP of its state's variance, if that has any."""
    cdef Py_ssize_t m = belief.m, ld = belief.ld, n_varying = 0, i
    cdef double* rest = belief.matrices
    for i in range(m):
        belief.variances[i] = cov[i * ld + i]
        n_varying += cov[i * ld + i] != 0
    memcpy(rest, cov, m * ld * sizeof(double))
    return pivoted_root(rest, belief.variances, SHARP, m, ld, rest + ld * ld) == n_varying


cdef void project(Belief* belief, const double* gain, const double* spread, double signal) noexcept nogil:
    """P becomes (I - K z') P (I - K z')', given P z and z' P z, and is rebuilt from a root if digits were lost."""
    cdef Py_ssize_t m = belief.m, ld = belief.ld, i, rank
    cdef double* cov = belief.cov
    cdef double* reference = belief.variances
    cdef double* root = belief.matrices
    cdef bint doubtful = False
    for i in range(m):
        reference[i] = cov[i * ld + i] + signal * gain[i] * gain[i]
        add_scaled(signal * gain[i] - spread[i], gain, cov + i * ld, ld)
        add_scaled(-gain[i], spread, cov + i * ld, ld)
    reflect(cov, ld)
    for i in range(m):
        if cov[i * ld + i] <= ROUNDING * reference[i]:
            forget(cov, i, m, ld)
        elif cov[i * ld + i] < SHARP * reference[i]:
            doubtful = True
    if doubtful:
        rank = pivoted_root(cov, reference, ROUNDING, m, ld, root)
        memset(cov, 0, m * ld * sizeof(double))
        for i in range(rank):
            add_square(1, root + i * ld, m, ld, cov)


cdef double condition(Belief* belief, const double* z, double noise, double* gain, double* precision) noexcept nogil:
    """Condition the covariance on z' x + e, where e has variance `noise`.

    Returns the variance F of that sum, which is 0 if it is already known, and writes the gain and 1 / F.
    """
    return cloned_condition(belief, z, noise, gain, precision)


cdef cloned_double cloned_condition(Belief* belief, const double* z, double noise, double* gain,
                                    double* precision) noexcept nogil:
    cdef Py_ssize_t m = belief.m, ld = belief.ld
    cdef double* spread = belief.work
    cdef double signal, variance
    combine(belief.cov, z, m, ld, spread)
    signal, precision[0] = max(inner(z, spread, ld), 0), 0
    variance = signal + noise
    if variance <= ROUNDING * gross_variance(belief, z) + TINY:
        memset(gain, 0, ld * sizeof(double))
        precision[0] = 1 / noise if noise > TINY else 0
        return noise if noise > TINY else 0
    precision[0] = 1 / variance
    if noise > SHARP * variance:
        add_square(-precision[0], spread, m, ld, belief.cov)
    else:  # as if without noise, and then add what the noise leaves
        set_scaled(1 / signal, spread, gain, ld)
        project(belief, gain, spread, signal)
        if noise:
            add_square(noise * (signal / variance), gain, m, ld, belief.cov)
    set_scaled(precision[0], spread, gain, ld)
    return variance


cdef void factor_noise(const double* cov, const double* y, Py_ssize_t p, double* lower, double* noise) noexcept nogil:
    """L D L' of a packed covariance, leaving out the places where y, if given, is NaN. D goes to `noise`."""
    cloned_factor_noise(cov, y, p, lower, noise)


cdef cloned_void cloned_factor_noise(const double* cov, const double* y, Py_ssize_t p, double* lower,
                                     double* noise) noexcept nogil:
    if p == 2:
        factor_columns(cov, y, 2, lower, noise)
    elif p == 3:
        factor_columns(cov, y, 3, lower, noise)
    elif p == 4:
        factor_columns(cov, y, 4, lower, noise)
    else:
        factor_columns(cov, y, p, lower, noise)


cdef inline void factor_columns(const double* cov, const double* y, Py_ssize_t p, double* lower,
                                double* noise) noexcept nogil:
    """`lower` gets L D below its diagonal and L' above. Gaps are scaled by zero, to avoid mispredicted branches."""
    cdef Py_ssize_t i, j, k
    cdef double total, pivot = 1, kept = 0
    for j in range(p):
        for i in range(j, p):
            total = cov[j * p + i]
            for k in range(j):
                total -= lower[k * p + i] * lower[j * p + k]
            total *= y == NULL or y[i] == y[i]
            if i == j:
                kept = total > ROUNDING * cov[j * p + j]
                noise[j], pivot = kept * total, kept * total + (1 - kept)
            else:
                lower[i * p + j], lower[j * p + i] = kept * total, kept * total / pivot


cdef void decorrelate(const double* lower, Py_ssize_t p, double* rows, Py_ssize_t ld) noexcept nogil:
    """Multiply p padded rows by the inverse of that L. A row that repeats others comes out as exact zeros."""
    cloned_decorrelate(lower, p, rows, ld)


cdef cloned_void cloned_decorrelate(const double* lower, Py_ssize_t p, double* rows, Py_ssize_t ld) noexcept nogil:
    cdef Py_ssize_t i, j, block
    cdef lanes total, gross, term
    for i in range(1, p):
        if not any_nonzero(lower + i * p, i):
            continue
        for block in range(ld // LANES):
            total = (<lanes*>(rows + i * ld))[block]
            term = lower[i] * (<lanes*>rows)[block]
            total, gross = total - term, magnitude(term)
            for j in range(1, i):
                term = lower[j * p + i] * (<lanes*>(rows + j * ld))[block]
                total, gross = total - term, gross + magnitude(term)
            (<lanes*>(rows + i * ld))[block] = zero_below(total, 1e-2 * ROUNDING * gross)


cdef void decorrelate_values(const double* lower, Py_ssize_t p, double* values) noexcept nogil:
    """The same for p numbers. Those that are NaN stay so, and affect no other."""
    cloned_decorrelate_values(lower, p, values)


cdef cloned_void cloned_decorrelate_values(const double* lower, Py_ssize_t p, double* values) noexcept nogil:
    cdef Py_ssize_t i, j
    cdef double total, gross, term
    for i in range(1, p):
        total, gross = values[i], 0
        for j in range(i):
            term = lower[j * p + i] * (values[j] if values[j] == values[j] else 0)
            total, gross = total - term, gross + fabs(term)
        values[i] = 0 if fabs(total) < 1e-2 * ROUNDING * gross else total


cdef inline bint any_nonzero(const double* values, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n):
        if values[i] != 0:
            return True
    return False
