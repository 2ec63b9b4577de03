"""Conditioning a normal state on several observed variables at once, where no digits are at risk.

Gaussian elimination on the rows [F, Z P], with F = Z P Z' + H, gives the innovations and gains of the variables taken
in turn. But P is read and written once, and correlated errors need no factor for each pattern of gaps.
"""

from hbcore._native.base.unrolled cimport can_unroll, unrolled_void
from hbcore._native.linalg.padded cimport LANES, add_scaled, lanes, padded_length, reflect
from hbcore._native.linalg.tiles cimport Factors, square_product, strip

cdef double LEAST_SHARE = 1e-3  # a variance below this share of its terms has cancelled too far for this method

cdef enum:  # the places in the work space of five vectors over the variables, and of the rows
    SPAN = MOST_IN_BLOCK + 4
    VALUES = 0
    PREDICTED = SPAN
    DIAGONAL = 2 * SPAN
    GROSS = 3 * SPAN  # the size of the terms of each variance
    ERRORS = 4 * SPAN
    ROWS = 5 * SPAN


cdef struct Elimination:
    double ahead, link, precision  # the next pivot is ahead - link^2 precision, which need not wait for its whole row
    double product, squares
    Py_ssize_t n_missing
    bint safe


cdef inline void form_rows(Block* block, const Belief* belief, Py_ssize_t start, int count, Py_ssize_t ld,
                           Py_ssize_t lp) noexcept nogil:
    """Some rows of Z P, and of Z P Z' from their diagonal block on."""
    cdef Py_ssize_t width = lp + ld
    cdef double* rows = block.work + ROWS
    strip(Factors(block.columns, 1, lp, belief.cov, ld, belief.m), start, count, ld, False, rows + lp, width)
    strip(Factors(rows + lp, width, 1, block.columns + start, lp, belief.m), start, count, lp - start, False,
          rows + start, width)


cdef inline void reduce_row(double* rows, double* gains, Py_ssize_t i, const double* noise, double precision,
                            Py_ssize_t start, Py_ssize_t lp, Py_ssize_t width) noexcept nogil:
    """From column `start`, add the noise to row i and eliminate the earlier variables, in registers."""
    cdef lanes[2 * MOST_IN_BLOCK] sums
    cdef lanes* row = <lanes*>(rows + i * width)
    cdef Py_ssize_t j, c
    for c in range(start // LANES, width // LANES):
        sums[c] = row[c] + (<const lanes*>noise)[c] if c < lp // LANES else row[c]
    for j in range(i):
        for c in range(start // LANES, width // LANES):
            sums[c] = sums[c] + gains[j * width + i] * (<const lanes*>(rows + j * width))[c]
    for c in range(start // LANES, width // LANES):
        row[c] = sums[c]
        (<lanes*>(gains + i * width))[c] = -precision * sums[c]


cdef inline void eliminate(Block* block, Elimination* e, const double* y, Py_ssize_t start, Py_ssize_t lp,
                           Py_ssize_t width) noexcept nogil:
    """Up to four variables. A missing one is scaled by zero, as a branch would often be mispredicted."""
    cdef double* work = block.work
    cdef double* rows = work + ROWS
    cdef double* gains = rows + lp * width
    cdef double pivot, error
    cdef volatile Py_ssize_t stop = min(start + 4, block.p)  # a known bound would have every loop unrolled, to no gain
    cdef Py_ssize_t i, j
    cdef bint present
    for i in range(start, stop):
        present = y[i] == y[i]
        pivot = (present * e.ahead + (1 - present)) - (present * e.link * e.link) * e.precision
        e.precision = present / pivot
        reduce_row(rows, gains, i, block.noise + i * lp, e.precision, start, lp, width)
        e.ahead, e.link = work[DIAGONAL + i + 1], rows[i * width + i + 1]
        work[ERRORS + i] = error = work[VALUES + i] - work[PREDICTED + i]
        for j in range(start // LANES, lp // LANES):
            (<lanes*>(work + DIAGONAL))[j] += (<lanes*>(rows + i * width))[j] * (<lanes*>(gains + i * width))[j]
        add_scaled(-error, gains + i * width + start, work + PREDICTED + start, lp - start)
        e.product *= pivot
        e.squares += error * e.precision * error
        e.n_missing += 1 - present
        e.safe &= (pivot > present * LEAST_SHARE * work[GROSS + i] + 1e-100) & (1e-200 < e.product < 1e200)


cdef inline bint update(Block* block, const double* y, Belief* belief, double* mean, Py_ssize_t ld,
                        Py_ssize_t lp) noexcept nogil:
    cdef Py_ssize_t m = belief.m, p = block.p, width = lp + ld, i, j
    cdef double* cov = belief.cov
    cdef double* work = block.work
    cdef double* rows = work + ROWS
    cdef double* gains = rows + lp * width  # each row over minus its pivot, or zero at a gap
    cdef double* lost = belief.work         # minus what each state's variance loses
    cdef lanes column
    cdef lanes[MOST_IN_BLOCK] predicted, gross, total
    for i in range(lp // 4):
        if i + 1 < lp // 4 or p - 4 * i > 2:
            form_rows(block, belief, 4 * i, 4, ld, lp)
        else:
            form_rows(block, belief, 4 * i, 2, ld, lp)
    for j in range(lp // LANES):
        column = (<lanes*>block.columns)[j]
        predicted[j], gross[j] = mean[0] * column, cov[0] * (column * column)
    for i in range(1, m):
        for j in range(lp // LANES):
            column = (<lanes*>(block.columns + i * lp))[j]
            predicted[j], gross[j] = predicted[j] + mean[i] * column, gross[j] + cov[i * ld + i] * (column * column)
    for j in range(lp // LANES):
        (<lanes*>(work + PREDICTED))[j], (<lanes*>(work + GROSS))[j] = predicted[j], gross[j]
    for i in range(p):
        work[DIAGONAL + i] = rows[i * width + i] + block.noise[i * lp + i]
        work[GROSS + i] += work[DIAGONAL + i]
        work[VALUES + i] = y[i]
        work[VALUES + i + (y[i] == y[i]) * (p - i)] = 0  # at a gap, or else in a spare place

    cdef Elimination e = Elimination(work[DIAGONAL], 0, 0, 1, 0, 0, True)
    eliminate(block, &e, y, 0, lp, width)
    if lp > 4:
        eliminate(block, &e, y, 4, lp, width)
    if lp > 8:
        eliminate(block, &e, y, 8, lp, width)
    for j in range(ld // LANES):
        total[j] = (<lanes*>(rows + lp))[j] * (<lanes*>(gains + lp))[j]
    for i in range(1, p):
        for j in range(ld // LANES):
            total[j] = total[j] + (<lanes*>(rows + i * width + lp))[j] * (<lanes*>(gains + i * width + lp))[j]
    for j in range(ld // LANES):
        (<lanes*>lost)[j] = total[j]
    for i in range(ld):
        e.safe &= lost[i] >= (LEAST_SHARE - 1) * cov[i * ld + i]
    if not e.safe:
        return False

    square_product(Factors(rows + lp, 1, width, gains + lp, width, p), m, True, True, cov, ld)
    reflect(cov, ld)
    strip(Factors(work + ERRORS, 0, 1, gains + lp, width, p), 0, 1, ld, False, lost, ld)
    add_scaled(-1, lost, mean, ld)
    block.product, block.squares, block.n_missing = e.product, e.squares, e.n_missing
    return True


cdef inline bint update_states(Block* block, const double* y, Belief* belief, double* mean,
                               Py_ssize_t lp) noexcept nogil:
    if belief.ld == 4:
        return update(block, y, belief, mean, 4, lp)
    if belief.ld == 8:
        return update(block, y, belief, mean, 8, lp)
    return update(block, y, belief, mean, MOST_IN_BLOCK, lp)


cdef unrolled_void sized_update(Block* block, const double* y, Belief* belief, double* mean, bint* done) noexcept nogil:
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
    if can_unroll():
        sized_update(block, y, belief, mean, &done)
    return done
