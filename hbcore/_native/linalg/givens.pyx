"""Least squares a row at a time, by Givens rotations without square roots (Gentleman, 1973).

It is as accurate as a QR factorisation of all the rows, however nearly collinear the first ones are. Variances are
kept in place of weights, so that an exact equation and a coefficient of which nothing is known are ordinary cases.
"""

from libc.math cimport fabs, log, sqrt
from libc.string cimport memcpy, memset

from hbcore._native.base.simd cimport cloned_double, cloned_void
from hbcore._native.linalg.padded cimport LANES, add_scaled, inner, lanes, padded_length, set_scaled, sum_lanes
from hbcore._native.linalg.tiles cimport Factors, strip

# A loading below this share of its column's norm is zero. The bar is higher in an exact equation, which is final.
cdef double LEAST_LOADING = 1e-14
cdef double LEAST_EXACT_LOADING = 1e-11

# Windows on these select lanes. Writing one element of a row would instead stall the next load of the whole row.
cdef double[8] LATER = [0, 0, 0, 0, 1, 1, 1, 1]
cdef double[8] ONLY = [0, 0, 0, 1, 0, 0, 0, 0]


cdef void place_information(Information* information, Py_ssize_t ld, double* memory) noexcept nogil:
    """`memory` has (4 + ld) ld zeros."""
    information[0] = Information(0, ld, 0, memory, memory + ld, memory + 2 * ld, memory + 3 * ld, memory + 4 * ld)


cdef void copy_information(const Information* source, Information* out) noexcept nogil:
    out.size, out.n_flat = source.size, source.n_flat
    memcpy(out.values, source.values, (4 + source.size) * source.ld * sizeof(double))


cdef void absorb(Information* information, double* x, Equation* equation, double* rotation) noexcept nogil:
    """Add an equation. Destroys x, and writes the ROTATION_ROWS rows that `absorb_again` takes."""
    cloned_absorb(information, x, equation, rotation)


cdef cloned_void cloned_absorb(Information* f, double* x, Equation* equation, double* rotation) noexcept nogil:
    cdef Py_ssize_t ld = f.ld, j, block
    cdef Equation e = equation[0]
    cdef double loading, least, variance, total, keep, take, value
    cdef lanes own, new, later
    memset(rotation, 0, ld * sizeof(double))
    for j in range(f.size):
        loading, variance = x[j], f.variances[j]
        least = LEAST_EXACT_LOADING if e.variance == 0 else LEAST_LOADING if variance == FLAT else 0
        if loading * loading <= (least * least * f.norms[j] * e.growth if variance != 0 else 0):
            continue
        total = e.variance + loading * loading * variance
        if variance == FLAT:
            keep, take, e.flat = 0, 1 / loading, loading * loading
            f.variances[j] = e.variance / e.flat
            f.n_flat -= 1
        elif total > 0:
            keep, take = e.variance / total, loading * variance / total
            f.variances[j], e.variance = keep * variance, total
        else:  # exact equations that repeat each other are averaged, as they would be with a little noise
            total = e.growth + loading * loading * f.growths[j]
            keep, take = e.growth / total, loading * f.growths[j] / total
        rotation[j], rotation[ld + j], rotation[2 * ld + j] = loading, keep, take
        later = (<lanes*>(LATER + 4 - (j + 1) % LANES))[0]
        for block in range((j + 1) // LANES, ld // LANES):
            own, new = (<lanes*>(f.upper + j * ld))[block], later * (<lanes*>x)[block]
            later = (<lanes*>(LATER + 4))[0]
            (<lanes*>(f.upper + j * ld))[block] = keep * own + take * new
            (<lanes*>x)[block] = new - loading * own
        value = f.values[j]
        f.values[j] = keep * value + take * e.value
        e.value, e.gross = e.value - loading * value, e.gross + fabs(loading * value)
        f.growths[j], e.growth = (keep * keep * f.growths[j] + take * take * e.growth,
                                  e.growth + loading * loading * f.growths[j])
        if e.flat:
            break
    equation[0] = e


cdef void absorb_again(Information* information, double value, const double* rotation) noexcept nogil:
    """Repeat an equation's effect on the values alone, with another right-hand side."""
    cdef Py_ssize_t ld = information.ld, j
    cdef double own
    for j in range(information.size):
        if rotation[j] != 0:
            own = information.values[j]
            information.values[j] = rotation[ld + j] * own + rotation[2 * ld + j] * value
            value -= rotation[j] * own


cdef double reveal_rank(Information* information, double tolerance, double* inverse, double* reach,
                        double* work) noexcept nogil:
    """Make FLAT each coefficient whose column is within a relative `tolerance` of the span of the earlier ones.

    Writes the columns of the inverse of I + upper, as rows; and for each, in `reach`, the size of the terms that cancel
    when it multiplies the data. Returns the change in -2 log-likelihood. `work` has 1 + ROTATION_ROWS rows.
    """
    cdef double change = 0
    cloned_reveal_rank(information, tolerance, inverse, reach, work, &change)
    return change


cdef cloned_void cloned_reveal_rank(Information* f, double tolerance, double* inverse, double* reach, double* work,
                                    double* change) noexcept nogil:
    cdef Py_ssize_t ld = f.ld, j, block
    cdef lanes* column
    cdef lanes total
    cdef Equation e
    memset(inverse, 0, f.size * ld * sizeof(double))
    for j in range(f.size):
        column = <lanes*>(inverse + j * ld)
        if j:
            strip(Factors(f.upper + j, 0, ld, inverse, ld, j), 0, 1, padded_length(j), False, inverse + j * ld, ld)
        block = j // LANES
        column[block] = (<lanes*>(ONLY + 3 - j % LANES))[0] - column[block]
        total = column[block] * column[block] * (<lanes*>f.norms)[block]
        for block in range(j // LANES):
            column[block] = -column[block]
            total = total + column[block] * column[block] * (<lanes*>f.norms)[block]
        reach[j] = sqrt(sum_lanes(&total))
        if f.variances[j] == FLAT or not f.growths[j] * (tolerance * reach[j]) ** 2 > 1:
            continue
        # The rest of its row is an equation in the later coefficients (Miller, 1992).
        e = Equation(f.values[j], f.variances[j], f.growths[j], 0, 0)
        set_scaled(1, f.upper + j * ld, work, ld)
        memset(f.upper + j * ld, 0, ld * sizeof(double))
        f.values[j], f.variances[j], f.growths[j] = 0, FLAT, 0
        f.n_flat += 1
        absorb(f, work, &e, work + ld)
        if e.flat:
            change[0] += log(e.flat)
        elif e.variance:
            change[0] += log(e.variance) + e.value * e.value / e.variance


cdef void back_substitute(const Information* information, double* out) noexcept nogil:
    """The estimate, with zero for the FLAT coefficients."""
    cloned_back_substitute(information, out)


cdef cloned_void cloned_back_substitute(const Information* f, double* out) noexcept nogil:
    cdef Py_ssize_t ld = f.ld, j, k, far
    cdef double total
    memset(out, 0, ld * sizeof(double))
    for j in range(f.size - 1, -1, -1):
        far, total = padded_length(j + 8), f.values[j]  # nearer values are too newly written to load as vectors
        if far < f.size:
            total -= inner(f.upper + j * ld + far, out + far, ld - far)
        for k in range(min(far, f.size) - 1, j, -1):
            total -= f.upper[j * ld + k] * out[k]
        out[j] = total


cdef double shorten(const Information* information, const double* inverse, double* estimate,
                    double* work) noexcept nogil:
    """Make the estimate the shortest of those that fit equally well, as equal and very wide priors would.

    Returns what such priors add to -2 log-likelihood: the log-determinant of the cross-products of the directions that
    are undetermined. `work` has a row for each of them.
    """
    return cloned_shorten(information, inverse, estimate, work) if information.n_flat else 0


cdef cloned_double cloned_shorten(const Information* f, const double* inverse, double* estimate,
                                  double* work) noexcept nogil:
    """By modified Gram-Schmidt. The direction of coefficient j has only j + 1 entries, and the last of them is 1."""
    cdef Py_ssize_t ld = f.ld, count = 0, done = 0, length, i, j
    cdef double total = 0, product = 1, square, precision
    cdef double* direction
    for j in range(f.size):
        if f.variances[j] == FLAT:
            set_scaled(1, inverse + j * ld, work + count * ld, ld)
            count += 1
    for j in range(f.size):
        if f.variances[j] != FLAT:
            continue
        direction, length, done = work + done * ld, padded_length(j + 1), done + 1
        square = inner(direction, direction, length)
        precision = 1 / square
        for i in range(done, count):
            add_scaled(-precision * inner(direction, work + i * ld, length), direction, work + i * ld, length)
        add_scaled(-precision * inner(direction, estimate, length), direction, estimate, length)
        if product * square > 1e100:
            total, product = total + log(product), 1
        product *= square
    return total + log(product)
