"""The augmented Kalman filter of de Jong (1991), for a start that is diffuse or very wide.

That part of the first state is a vector b of regression coefficients. The ordinary filter runs given b, and each
innovation is an equation in b, which givens.pyx solves over all the rows. The two parts are merged ("collapsed") only
when one covariance matrix can hold their sum without losing digits.
"""

from libc.math cimport INFINITY, copysign, fabs, sqrt
from libc.string cimport memcpy, memset

from hbcore._native.base.simd cimport cloned_void
from hbcore._native.linalg.givens cimport (FLAT, absorb, back_substitute, copy_information, place_information,
                                           reveal_rank, shorten)
from hbcore._native.linalg.padded cimport (LANES, add_gram, add_scaled, add_square, copy_rows, inner, lanes, magnitude,
                                           padded_length, set_scaled, zero_below)
from hbcore._native.statespace.belief cimport SHARP, is_well_conditioned, semidefinite_root

cdef double CANCELLED = 1e-13  # an effect this small beside its terms is what rounding has left of zero
cdef double TINY = 1e-140      # and one that has decayed to this is dropped before subnormal numbers slow the loops
cdef double UNCLEAR = 1e-10    # a pivot this small beside its terms is near the tolerance of the rank
cdef double WIDE = 1e3         # a start is wide if its variance is this many times that of a disturbance
cdef double FADED = 100        # b has faded once it adds no more than this many times each state's variance given b


cdef void place_augmented(Augmented* a, Py_ssize_t m, double* memory) noexcept nogil:
    """`memory` has `augmented_size` zeros."""
    cdef Py_ssize_t ld = padded_length(m), square = ld * ld
    a.m, a.ld = m, ld
    a.effects, a.inverse, a.root, a.conditional = memory, memory + square, memory + 2 * square, memory + 3 * square
    a.estimate = a.conditional + square
    a.reach, a.gains = a.estimate + ld, a.estimate + 2 * ld
    place_information(&a.running, ld, a.gains + ld)
    place_information(&a.solved, ld, a.running.upper + square)
    a.work = a.solved.upper + square


cdef void append(Augmented* a, const double* direction, double variance) noexcept nogil:
    """Add a coefficient, with a prior mean of zero."""
    cdef Py_ssize_t i, j = a.running.size
    for i in range(a.m):
        a.effects[i * a.ld + j] = direction[i]
    a.running.variances[j] = variance
    a.running.size += 1
    a.running.n_flat += variance == FLAT


cdef void unpack(Augmented* a, const double* packed) noexcept nogil:
    """Read all but the mean and covariance of a packed belief."""
    cdef Py_ssize_t m = a.m, ld = a.ld, i, j
    cdef const double* directions = packed + m * (1 + m)
    cdef const double* vectors = directions + 2 * m * m
    cdef double size = vectors[4 * m], age = vectors[5 * m]
    if a.running.size:
        memset(a.effects, 0, m * ld * sizeof(double))
        memset(a.gains, 0, ld * sizeof(double))
        memset(a.running.values, 0, (4 + m) * ld * sizeof(double))
    a.running.size = a.running.n_flat = a.age = 0
    if 1 <= age < 1e18 and 1 <= size <= m:
        a.age = <Py_ssize_t>age
        for j in range(<Py_ssize_t>size):
            append(a, directions + j * m, vectors[m + j])
        copy_rows(directions + m * m, m, a.running.size, m, a.running.upper, ld)
        copy_rows(vectors, m, 4, m, a.running.values, ld)
        copy_rows(vectors + 6 * m, m, 1, m, a.gains, ld)
        return
    for j in range(m):
        for i in range(m):
            if directions[j * m + i] != 0:
                append(a, directions + j * m, FLAT)
                break


cdef void pack(const Augmented* a, bint active, double* packed) noexcept nogil:
    cdef Py_ssize_t m = a.m, ld = a.ld, i, j
    cdef double* directions = packed + m * (1 + m)
    cdef double* vectors = directions + 2 * m * m
    memset(directions, 0, (packed_size(m) - m * (1 + m)) * sizeof(double))
    if not active:
        return
    for j in range(a.running.size):
        for i in range(m):
            directions[j * m + i] = a.effects[i * ld + j]
    copy_rows(a.running.upper, ld, a.running.size, m, directions + m * m, m)
    copy_rows(a.running.values, ld, 4, m, vectors, m)
    copy_rows(a.gains, ld, 1, m, vectors + 6 * m, m)
    vectors[4 * m], vectors[5 * m] = a.running.size, a.age


cdef double variance_along(const double* direction, const double* cov, Py_ssize_t m, Py_ssize_t ld) noexcept nogil:
    """That of c in x = c direction + the rest."""
    cdef double total = 0, square = inner(direction, direction, ld)
    cdef Py_ssize_t i
    for i in range(m):
        if direction[i] != 0:
            total += direction[i] * inner(cov + i * ld, direction, ld)
    return max(total, 0) / square / square


cdef void split_start(Augmented* a, Belief* belief, const double* disturbance) noexcept nogil:
    """Move the wide directions of the covariance into b.

    Each direction leaves one disturbance's worth of variance in the covariance, and a new diffuse one adds as much.
    That changes no result, but spares the regression exact or nearly exact equations when y has little noise.
    """
    cdef Py_ssize_t m = a.m, ld = a.ld, n_diffuse = a.running.size if a.age == 0 else 0, i, j
    cdef Py_ssize_t rank = semidefinite_root(belief, belief.cov, a.work)
    cdef double* direction
    cdef double share
    memset(belief.cov, 0, m * ld * sizeof(double))
    for j in range(rank):
        direction = a.work + j * ld
        share = variance_along(direction, disturbance, m, ld)
        if WIDE * share < 1 and a.running.size < m:
            append(a, direction, 1 - share)
        else:
            share = 1
        add_square(share, direction, m, ld, belief.cov)
    direction = a.work
    memset(direction, 0, ld * sizeof(double))
    for j in range(n_diffuse):
        for i in range(m):
            direction[i] = a.effects[i * ld + j]
        share = variance_along(direction, disturbance, m, ld)
        if share > 0:
            add_square(share, direction, m, ld, belief.cov)


cdef void move_effects(Augmented* a, const double* transition) noexcept nogil:
    cloned_move_effects(a, transition)


cdef cloned_void cloned_move_effects(Augmented* a, const double* transition) noexcept nogil:
    cdef Py_ssize_t m = a.m, ld = a.ld, width = padded_length(a.running.size) // LANES, i, k, block
    cdef lanes* gross = <lanes*>(a.work + ld * ld)
    cdef lanes* total
    cdef lanes term
    memset(a.work, 0, (ld + 1) * ld * sizeof(double))
    for i in range(m):
        total = <lanes*>(a.work + i * ld)
        for k in range(m):
            if transition[i * ld + k] != 0:
                for block in range(width):
                    term = transition[i * ld + k] * (<lanes*>(a.effects + k * ld))[block]
                    total[block], gross[block] = total[block] + term, gross[block] + magnitude(term)
        for block in range(width):
            total[block] = zero_below(total[block], CANCELLED * gross[block] + TINY)
            gross[block] = 0 * gross[block]
    memcpy(a.effects, a.work, m * ld * sizeof(double))


cdef void observe(Augmented* a, const double* z, const double* gain, Equation* equation, double* record) noexcept nogil:
    """Take an observation's innovation and variance given b, and make them those given only the earlier data."""
    cloned_observe(a, z, gain, record)
    if equation.variance == 0:
        copy_information(&a.running, &a.solved)  # for `retract`
    absorb(&a.running, a.work, equation, record + a.ld)


cdef cloned_void cloned_observe(Augmented* a, const double* z, const double* gain, double* loadings) noexcept nogil:
    cdef Py_ssize_t m = a.m, ld = a.ld, i, block
    cdef lanes total, gross, term
    cdef lanes* effect
    for i in range(m):
        a.gains[i] = max(a.gains[i], gain[i] * gain[i])
    for block in range(ld // LANES):
        total = z[0] * (<lanes*>a.effects)[block]
        gross = magnitude(total)
        for i in range(1, m):
            term = z[i] * (<lanes*>(a.effects + i * ld))[block]
            total, gross = total + term, gross + magnitude(term)
        (<lanes*>loadings)[block] = total
        (<lanes*>a.work)[block] = total
        (<lanes*>a.running.norms)[block] = (<lanes*>a.running.norms)[block] + gross * gross
        for i in range(m):
            effect, term = <lanes*>(a.effects + i * ld) + block, gain[i] * total
            effect[0] = zero_below(effect[0] - term, CANCELLED * magnitude(term))


cdef void retract(Augmented* a, double* record) noexcept nogil:
    """Ignore the latest observation, which had no variance."""
    copy_information(&a.solved, &a.running)
    memset(record + a.ld, 0, a.ld * sizeof(double))


cdef inline double rank_tolerance(const Augmented* a) noexcept nogil:
    """The relative error that the effects may have gathered."""
    return min(1e-12 + 1e-15 * a.age, 1e-11)


cdef double solve(Augmented* a) noexcept nogil:
    """Estimate b. Returns what its undetermined directions add to the log-likelihood of the equations."""
    copy_information(&a.running, &a.solved)
    cdef double change = reveal_rank(&a.solved, rank_tolerance(a), a.inverse, a.reach, a.work)
    back_substitute(&a.solved, a.estimate)
    return -0.5 * (change + shorten(&a.solved, a.inverse, a.estimate, a.work))


cdef bint has_unclear_rank(const Augmented* a) noexcept nogil:
    """After `solve`, whether rounding has chosen the undetermined directions: others only just escaped being so."""
    cdef Py_ssize_t j
    for j in range(a.solved.size):
        if a.solved.n_flat and a.solved.growths[j] * (UNCLEAR * a.reach[j]) ** 2 > 1:
            return True
    return False


cdef void add_effects(const Augmented* a, const double* effects, const double* b, double* mean) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(a.m):
        mean[i] += inner(effects + i * a.ld, b, a.ld)


cdef cloned_void whiten(Augmented* a, const double* loadings, double growth, double* finite,
                        double* infinite) noexcept nogil:
    """Write loadings on b as loadings on independent standard normal variables, and on those that are still diffuse.

    `growth` is their squared rounding error, beside that of an observation's loadings.
    """
    cdef const Information* f = &a.solved
    cdef Py_ssize_t ld = a.ld, i, j, first
    cdef double gross
    set_scaled(1, loadings, finite, ld)
    memset(infinite, 0, ld * sizeof(double))
    for j in range(f.size):
        if finite[j] == 0:
            continue
        if f.variances[j] != FLAT:
            first = (j + 1) & ~3
            add_scaled(-finite[j], f.upper + j * ld + first, finite + first, ld - first)
            growth += finite[j] * finite[j] * f.growths[j]
            finite[j] *= sqrt(f.variances[j])
            continue
        gross = sqrt(growth) * a.reach[j]
        for i in range(j + 1):
            gross += fabs(loadings[i] * a.inverse[j * ld + i])
        infinite[j], finite[j] = finite[j] if fabs(finite[j]) > rank_tolerance(a) * gross else 0, 0


cdef void add_moments(Augmented* a, double* rows, const double* gains, Py_ssize_t count, double* mean,
                      double* cov) noexcept nogil:
    """After `solve`, add the share of b to the mean and the packed covariance of `count` variables.

    `rows` has their loadings on b, and room for twice as many rows after them. `gains` is NULL for observations.
    """
    cdef Py_ssize_t ld = a.ld, i, j, c
    cdef double* finite = rows + count * ld
    cdef double* infinite = finite + count * ld
    cdef double total, gross, term
    for i in range(count):
        mean[i] += inner(rows + i * ld, a.estimate, ld)
        whiten(a, rows + i * ld, 1 if gains == NULL else gains[i], finite + i * ld, infinite + i * ld)
    add_products(finite, count, ld, cov)
    for i in range(count if a.solved.n_flat else 0):
        for j in range(i + 1):
            total = gross = 0
            for c in range(a.solved.size):
                term = infinite[i * ld + c] * infinite[j * ld + c]
                total, gross = total + term, gross + fabs(term)
            if fabs(total) > CANCELLED * gross:
                cov[i * count + j] = cov[j * count + i] = copysign(INFINITY, total)


cdef cloned_void add_products(const double* rows, Py_ssize_t count, Py_ssize_t ld, double* cov) noexcept nogil:
    cdef Py_ssize_t i, j
    for i in range(count):
        for j in range(i + 1):
            cov[i * count + j] += inner(rows + i * ld, rows + j * ld, ld)
            cov[j * count + i] = cov[i * count + j]


cdef bint is_due(const Augmented* a) noexcept nogil:
    """Whether to try a collapse: four times as the age doubles, so that the tries cost little."""
    cdef Py_ssize_t spacing = 1
    while 8 * spacing <= a.age:
        spacing *= 2
    return a.age > 0 and a.age & (spacing - 1) == 0 and (a.running.n_flat == 0 or a.age >= 2 * a.m)


cdef bint collapse(Augmented* a, Belief* belief, bint only_if_faded) noexcept nogil:
    """After `solve`, add the share of b to the covariance, if that is safe.

    Rounding changes each element of the sum by a fraction of sqrt(P_ii P_jj). If b has faded, the covariance given b
    has such errors already. If the sum's correlations are well conditioned, they are a small fraction of the variance
    in every direction, and the filter's later steps do not enlarge that fraction.
    """
    cdef Py_ssize_t m = a.m, ld = a.ld, i
    cdef double* total = a.work + ld * ld
    cdef bint faded = True
    for i in range(a.solved.size):  # an exact value that rests on nearly collinear rows will yet improve
        if a.solved.variances[i] == 0 and a.solved.growths[i] * (SHARP * a.reach[i]) ** 2 > 1:
            return False
    for i in range(m):
        whiten(a, a.effects + i * ld, a.gains[i], a.root + i * ld, a.work)
        if inner(a.work, a.work, ld) != 0:
            return False
        faded &= inner(a.root + i * ld, a.root + i * ld, ld) <= FADED * belief.cov[i * ld + i]
    if only_if_faded and not faded:
        return False
    memcpy(total, belief.cov, ld * ld * sizeof(double))
    add_gram(a.root, m, a.work, total)
    if not (faded or is_well_conditioned(belief, total)):
        return False
    memcpy(a.conditional, belief.cov, m * ld * sizeof(double))
    memcpy(belief.cov, total, m * ld * sizeof(double))
    return True


cdef void add_state_moments(Augmented* a, double* mean, double* cov) noexcept nogil:
    """Turn the state's mean and packed covariance given b into those given the data so far."""
    solve(a)
    memcpy(a.work, a.effects, a.m * a.ld * sizeof(double))
    add_moments(a, a.work, a.gains, a.m, mean, cov)
