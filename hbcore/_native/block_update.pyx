"""Conditioning a normal state on several observed variables at once, where no digits are at risk.

Gaussian elimination on the rows [F, Z P], with F = Z P Z' + H, gives the innovations and gains of the variables taken
in turn. But P is read and written once, and correlated errors need no factor for each pattern of gaps.
"""

from hbcore._native.padded cimport LANES, add_scaled, combine, lanes, padded_length, reflect, set_scaled
from hbcore._native.simd cimport cloned_void
from hbcore._native.tiles cimport Factors, square_product, strip

cdef double LEAST_SHARE = 1e-3  # of its terms' size that a variance must keep; ten times what the filter asks elsewhere


cdef inline void multiply(Factors f, Py_ssize_t p, Py_ssize_t columns, double* out, Py_ssize_t out_ld) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(p >> 2):
        strip(f, 4 * i, 4, columns, False, out, out_ld)
    if p & 2:
        strip(f, p & ~3, 2, columns, False, out, out_ld)
    if p & 1:
        strip(f, p - 1, 1, columns, False, out, out_ld)


cdef inline void reduce_row(double* rows, const double* gains, Py_ssize_t i, Py_ssize_t width) noexcept nogil:
    """Eliminate the earlier variables from row i, in registers, and up to six vectors at a time."""
    cdef lanes[6] sums
    cdef lanes* row = <lanes*>(rows + i * width)
    cdef Py_ssize_t first = 0, count, j, c
    while first < width // LANES:
        count = min(width // LANES - first, 6)
        for c in range(count):
            sums[c] = row[first + c]
        for j in range(i):
            for c in range(count):
                sums[c] = sums[c] + gains[j * width + i] * (<const lanes*>(rows + j * width))[first + c]
        for c in range(count):
            row[first + c] = sums[c]
        first += 6


cdef inline bint update(Block* block, const double* y, Belief* belief, double* mean, Py_ssize_t height, Py_ssize_t ld,
                        Py_ssize_t lp) noexcept nogil:
    cdef Py_ssize_t m = belief.m, p = block.p, width = lp + ld, i, j, n_missing = 0
    cdef double* cov = belief.cov
    cdef double* rows = block.work
    cdef double* gains = rows + p * width  # each row over minus its pivot, or zero at a gap
    cdef double* lost = belief.work        # minus what each state's variance loses
    cdef double[MOST_IN_BLOCK] predicted, gross, errors
    cdef double[MOST_IN_BLOCK + 1] values
    cdef double pivot, precision, error, squares = 0
    cdef bint present, safe = True
    cdef lanes column, total
    multiply(Factors(block.rows, m, 1, cov, ld, m), p, ld, rows + lp, width)
    multiply(Factors(rows + lp, width, 1, block.columns, lp, height), p, lp, rows, width)
    combine(block.columns, mean, height, lp, predicted)
    for j in range(lp // LANES):
        column = (<lanes*>block.columns)[j]
        total = cov[0] * (column * column)
        for i in range(1, height):
            column = (<lanes*>(block.columns + i * lp))[j]
            total = total + cov[i * ld + i] * (column * column)
        (<lanes*>gross)[j] = total
    for i in range(p):
        add_scaled(1, block.noise + i * lp, rows + i * width, lp)
        gross[i] += rows[i * width + i]
        values[i] = y[i]
        values[i + (y[i] == y[i]) * (p - i)] = 0  # at a gap, or else in the spare place
    for i in range(p):
        present = y[i] == y[i]  # a gap only scales by zero, since a branch would be a guess
        reduce_row(rows, gains, i, width)
        pivot = present * rows[i * width + i] + (1 - present)
        precision = present / pivot
        set_scaled(-precision, rows + i * width, gains + i * width, width)
        error = values[i] - predicted[i]
        add_scaled(-error, gains + i * width, predicted, lp)
        errors[i], block.variances[i] = error, pivot
        squares += error * precision * error
        n_missing += 1 - present
        safe &= (pivot > present * LEAST_SHARE * gross[i]) & (pivot > 1e-100) & (pivot < 1e100)
    for j in range(ld // LANES):
        total = (<lanes*>(rows + lp))[j] * (<lanes*>(gains + lp))[j]
        for i in range(1, p):
            total = total + (<lanes*>(rows + i * width + lp))[j] * (<lanes*>(gains + i * width + lp))[j]
        (<lanes*>lost)[j] = total
    for i in range(height):
        safe &= lost[i] >= (LEAST_SHARE - 1) * cov[i * ld + i]
    if not safe:
        return False
    square_product(Factors(rows + lp, 1, width, gains + lp, width, p), height, True, True, cov, ld)
    reflect(cov, ld)
    strip(Factors(errors, 0, 1, gains + lp, width, p), 0, 1, ld, False, lost, ld)
    add_scaled(-1, lost, mean, ld)
    block.squares, block.n_missing = squares, n_missing
    return True


cdef inline bint update_states(Block* block, const double* y, Belief* belief, double* mean,
                               Py_ssize_t lp) noexcept nogil:
    if belief.m <= 4:
        return update(block, y, belief, mean, 4, 4, lp)
    if belief.m <= 8:
        return update(block, y, belief, mean, 8, 8, lp)
    if belief.m <= 10:
        return update(block, y, belief, mean, 10, 12, lp)
    return update(block, y, belief, mean, belief.m, belief.ld, lp)


cdef cloned_void sized_update(Block* block, const double* y, Belief* belief, double* mean, bint* done) noexcept nogil:
    """Constant sizes let the compiler unroll the loops along rows."""
    if padded_length(block.p) == 4:
        done[0] = update_states(block, y, belief, mean, 4)
    elif padded_length(block.p) == 8:
        done[0] = update_states(block, y, belief, mean, 8)
    else:
        done[0] = update_states(block, y, belief, mean, MOST_IN_BLOCK)


cdef bint update_at_once(Block* block, const double* y, Belief* belief, double* mean) noexcept nogil:
    """False, with the state as it was, if a variance would cancel. No direction may be diffuse."""
    cdef bint done = False
    sized_update(block, y, belief, mean, &done)
    return done
