"""The augmented Kalman filter of de Jong (1991), for a start that is diffuse or very wide.

That part of the first state is a vector b of regression coefficients. The ordinary filter runs given b, and each
innovation is an equation in b, which givens.pyx solves over all the rows. The two parts are merged ("collapsed") only
when one covariance matrix can hold their sum without losing digits.
"""

from libc.math cimport INFINITY, copysign, fabs, sqrt
from libc.string cimport memcpy, memset

from hbcore._native.base.simd cimport cloned_double, cloned_void
from hbcore._native.linalg.givens cimport (FLAT, absorb, back_substitute, copy_information, place_information,
                                           reveal_rank, shorten)
from hbcore._native.linalg.padded cimport (LANES, add_scaled, add_square, copy_rows, inner, lanes, magnitude,
                                           padded_length, set_scaled, transpose, turn_block, zero_below, zero_lanes)
from hbcore._native.linalg.products cimport add_gram
from hbcore._native.linalg.sparse_rows cimport index_rows
from hbcore._native.linalg.tiles cimport Factors, strip
from hbcore._native.statespace.belief cimport SHARP, is_well_conditioned, semidefinite_root

cdef double CANCELLED = 1e-13  # an effect this small beside its terms is what rounding has left of zero
cdef double TINY = 1e-140      # and one that has decayed to this is dropped before subnormal numbers slow the loops
cdef double UNCLEAR = 1e-10    # a pivot this small beside its terms is near the tolerance of the rank
cdef double WIDE = 1e3         # a start is wide if its variance is this many times that of a disturbance
cdef double FADED = 100        # b has faded once it adds no more than this many times each state's variance given b


cdef struct Whitened:
    # Variables' loadings on b, rewritten by `whiten`. Each variable has a column, and rows are `width` long.
    Py_ssize_t width
    Py_ssize_t n_finite, n_infinite  # the rows of each matrix that may not be zero
    double* finite    # on independent standard normal variables, a row for each coefficient
    double* infinite  # on those that are still diffuse
    double* sizes     # the magnitudes of the loadings; at the end, those of `infinite`
    double* growth    # each variable's squared rounding error, beside that of an observation's loadings
    double* spare     # eight rows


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


cdef cloned_double variance_along(const double* direction, const double* cov, Py_ssize_t m,
                                  Py_ssize_t ld) noexcept nogil:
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


cdef void move_effects(Augmented* a, SparseRows* transition) noexcept nogil:
    index_rows(transition)
    sized_move(a, transition)


cdef inline void move(Augmented* a, const SparseRows* transition, Py_ssize_t ld, Py_ssize_t first,
                      int n_blocks) noexcept nogil:
    """Write up to four blocks of columns of the moved effects to `work`."""
    cdef Py_ssize_t i, place, k
    cdef int block
    cdef const int* starts = transition.starts
    cdef const int* columns = transition.columns
    cdef const double* weights = transition.dense
    cdef const lanes* effects = <lanes*>a.effects + first
    cdef lanes* out = <lanes*>a.work + first
    cdef lanes[4] total, gross
    cdef lanes term, zero = zero_lanes
    for i in range(transition.m):
        for block in range(n_blocks):
            total[block], gross[block] = zero, zero
        for place in range(starts[i], starts[i + 1]):
            k = columns[place]
            for block in range(n_blocks):
                term = weights[i * ld + k] * effects[k * (ld // LANES) + block]
                total[block], gross[block] = total[block] + term, gross[block] + magnitude(term)
        for block in range(n_blocks):
            out[i * (ld // LANES) + block] = zero_below(total[block], CANCELLED * gross[block] + TINY)


cdef cloned_void sized_move(Augmented* a, const SparseRows* transition) noexcept nogil:
    cdef Py_ssize_t ld = a.ld, first = 0, last = ld // LANES
    while last - first >= 4:
        move(a, transition, ld, first, 4)
        first += 4
    if last - first == 3:
        move(a, transition, ld, first, 3)
    elif last - first == 2:
        move(a, transition, ld, first, 2)
    elif last - first == 1:
        move(a, transition, ld, first, 1)
    set_scaled(1, a.work, a.effects, a.m * ld)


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


cdef inline Whitened whiten(const Augmented* a, const double* loadings, const double* gains, Py_ssize_t width,
                            double* work) noexcept nogil:
    """After `solve`, rewrite `width` rows of loadings, by substitution in I + upper for all the rows at once."""
    cdef const Information* f = &a.solved
    cdef Py_ssize_t ld = a.ld, size = ld * width, i, j
    cdef Whitened w = Whitened(width, 0, 0, work, work + size, work + 2 * size, work + 3 * size,
                               work + 3 * size + width)
    cdef lanes* row
    for i in range(width >> 2):
        for j in range(ld >> 2):
            turn_block(loadings + 4 * (i * ld + j), ld, False, w.finite + 4 * (j * width + i), width)
    for i in range(width):
        w.growth[i] = 1 if gains == NULL else gains[i]
    if f.n_flat:
        for i in range(f.size * width // LANES):
            (<lanes*>w.sizes)[i] = magnitude((<lanes*>w.finite)[i])
    for j in range(f.size):
        row = <lanes*>(w.finite + j * width)
        if w.n_finite:
            strip(Factors(f.upper + j, 0, ld, w.finite, width, w.n_finite), 0, 1, width, False, w.spare, width)
            add_scaled(-1, w.spare, <double*>row, width)
        if f.variances[j] == FLAT:
            note_diffuse(a, &w, j)
            continue
        w.n_finite = j + 1
        for i in range(width // LANES):
            (<lanes*>w.growth)[i] = (<lanes*>w.growth)[i] + f.growths[j] * row[i] * row[i]
    for j in range(f.size):
        set_scaled(sqrt(max(f.variances[j], 0)), w.finite + j * width, w.finite + j * width, width)
    for i in range(w.n_infinite * width // LANES):
        (<lanes*>w.sizes)[i] = magnitude((<lanes*>w.infinite)[i])
    return w


cdef inline void note_diffuse(const Augmented* a, Whitened* w, Py_ssize_t j) noexcept nogil:
    """Keep the loadings on the undetermined coefficient j that are more than rounding explains."""
    cdef Py_ssize_t width = w.width, i
    cdef const double* row = w.finite + j * width
    cdef double* out = w.infinite + w.n_infinite * width
    cdef double* terms = w.spare
    cdef double tolerance = rank_tolerance(a), reach = a.reach[j], weight
    for i in range(width):
        terms[i] = sqrt(w.growth[i]) * reach
    for i in range(j + 1):
        weight = fabs(a.inverse[j * a.ld + i])
        if weight != 0:
            add_scaled(weight, w.sizes + i * width, terms, width)
    for i in range(width // LANES):
        (<lanes*>out)[i] = zero_below((<const lanes*>row)[i], tolerance * (<lanes*>terms)[i])
    for i in range(width):
        if out[i] != 0:
            w.n_infinite += 1
            return


cdef inline void four_products(const double* columns, Py_ssize_t depth, Py_ssize_t width, Py_ssize_t first,
                               double* out) noexcept nogil:
    """Four rows of C' C from row `first`, as far as the diagonal."""
    strip(Factors(columns + first, 1, width, columns, width, depth), 0, 4, first + 4, False, out, width)


cdef void add_moments(const Augmented* a, const double* loadings, const double* gains, Py_ssize_t count, double* mean,
                      double* cov, double* work) noexcept nogil:
    """After `solve`, add the share of b to the mean and the packed covariance of `count` variables.

    Their `loadings` on b are padded to a multiple of four rows. `gains` is NULL for observations.
    """
    cloned_add_moments(a, loadings, gains, count, mean, cov, work)


cdef cloned_void cloned_add_moments(const Augmented* a, const double* loadings, const double* gains, Py_ssize_t count,
                                    double* mean, double* cov, double* work) noexcept nogil:
    cdef Py_ssize_t width = padded_length(count), block, first, i, j, place
    cdef Whitened w = whiten(a, loadings, gains, width, work)
    cdef double* products = w.spare
    cdef double* gross = w.spare + 4 * width
    for i in range(count):
        mean[i] += inner(loadings + i * a.ld, a.estimate, a.ld)
    for block in range(width >> 2):
        first = 4 * block
        if w.n_finite:
            four_products(w.finite, w.n_finite, width, first, products)
            for i in range(first, min(first + 4, count)):
                for j in range(i + 1):
                    cov[i * count + j] = cov[j * count + i] = cov[i * count + j] + products[(i - first) * width + j]
        if w.n_infinite:
            four_products(w.infinite, w.n_infinite, width, first, products)
            four_products(w.sizes, w.n_infinite, width, first, gross)
            for i in range(first, min(first + 4, count)):
                for j in range(i + 1):
                    place = (i - first) * width + j
                    if fabs(products[place]) > CANCELLED * gross[place]:
                        cov[i * count + j] = cov[j * count + i] = copysign(INFINITY, products[place])


cdef cloned_void find_root(Augmented* a, bint* determined) noexcept nogil:
    cdef Whitened w = whiten(a, a.effects, a.gains, a.ld, a.work)
    determined[0] = w.n_infinite == 0
    transpose(w.finite, a.ld, a.root)


cdef bint collapse(Augmented* a, Belief* belief, bint only_if_faded) noexcept nogil:
    """After `solve`, add the share of b to the covariance, if that is safe.

    Rounding changes each element of the sum by a fraction of sqrt(P_ii P_jj). If b has faded, the covariance given b
    has such errors already. If the sum's correlations are well conditioned, they are a small fraction of the variance
    in every direction, and the filter's later steps do not enlarge that fraction.
    """
    cdef Py_ssize_t m = a.m, ld = a.ld, i
    cdef double* total = a.work + ld * ld
    cdef bint faded = True, determined
    for i in range(a.solved.size):  # later rows will correct an exact value from nearly collinear ones
        if a.solved.variances[i] == 0 and a.solved.growths[i] * (SHARP * a.reach[i]) ** 2 > 1:
            return False
    find_root(a, &determined)
    if not determined:
        return False
    for i in range(m):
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
    add_moments(a, a.effects, a.gains, a.m, mean, cov, a.work)
