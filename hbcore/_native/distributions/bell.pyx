"""Integrals over the bell by the trapezoidal rule, whose error falls exponentially with the number of nodes."""

from libc.math cimport M_LN2, asinh, copysign, exp, log
from libc.stdint cimport uint64_t
from libc.string cimport memset

from hbcore._native.base.chebyshev cimport N_NODES, piece_node, piece_of
from hbcore._native.base.elementary cimport exponentials, inline_exp
from hbcore._native.base.simd cimport cloned_void

cdef enum:
    LANES = 8
    N_RUNGS = 16
    N_STORED = 8 * LANES
    N_SUMS = 12  # the fields of BellMoments
    NEAR = 600   # up to here e^|s| is finite, and an a or b that has underflowed is negligible
    FAR = 1600   # beyond the ratio of any two doubles


cdef struct Grid:
    # Nodes at ±(j + 1/2) h. The usual spacings form a ladder, with the exponentials at their first nodes stored.
    double h
    const double* up_excess
    const double* down_excess


cdef Grid[N_RUNGS] LADDER
cdef double[N_RUNGS][2][N_STORED] EXCESS


cdef struct Block:
    # LANES nodes s > 0, the weights at s and at -s, and expm1 of s and of -s.
    double[LANES] s, right, left, up, down


cdef double peak(const Bell* bell) noexcept nogil:
    """The mode of log w when chi = psi."""
    if fabs(bell.lam) < 1e150 * bell.omega:
        return asinh(bell.lam / bell.omega)
    return copysign(M_LN2 + log(fabs(bell.lam)) - log(bell.omega), bell.lam)


cdef double decay(const Bell* bell, double s) noexcept nogil:
    if fabs(s) < NEAR:
        return near_decay(bell.a, bell.b, exponentials(s))
    cdef double log_a = log(norm(bell.lam, bell.omega) + fabs(bell.lam)) - M_LN2
    cdef double log_b = 2 * (log(bell.omega) - M_LN2) - log_a
    if bell.lam < 0:
        log_a, log_b = log_b, log_a
    return exp(log_a + s) + exp(log_b - s) - (bell.a + bell.b) - bell.lam * s


cdef inline Grid grid_for(const Bell* bell, int power) noexcept nogil:
    # The relative error is |K(lam + 2 pi i / h)| / K(lam), which an h of at most 0.73 / sqrt(size) keeps below 1e-16.
    cdef double size = bell.a + bell.b + power + 11
    cdef uint64_t rung = piece_of(size) - piece_of(11)
    return LADDER[rung] if rung < N_RUNGS else Grid(0.73 / sqrt(size), NULL, NULL)


cdef void build_ladder() noexcept:
    cdef int rung, j
    cdef Exponentials e
    for rung in range(N_RUNGS):
        LADDER[rung].h = 0.73 / sqrt(piece_node(piece_of(11) + rung, N_NODES - 1))
        LADDER[rung].up_excess, LADDER[rung].down_excess = &EXCESS[rung][0][0], &EXCESS[rung][1][0]
        for j in range(N_STORED):
            e = exponentials((j + 0.5) * LADDER[rung].h)
            EXCESS[rung][0][j], EXCESS[rung][1][j] = e.up_excess, e.down_excess


build_ladder()


cdef inline bint weigh(const Bell* bell, Grid grid, int first, int power, Block* block) noexcept nogil:
    """Fill a block of nodes, and say whether more are needed to integrate e^(power |s|)."""
    cdef double a = bell.a, b = bell.b, s
    cdef Exponentials e
    cdef int j
    if grid.up_excess != NULL and first < N_STORED:
        for j in range(LANES):
            block.up[j], block.down[j] = grid.up_excess[first + j], grid.down_excess[first + j]
    else:
        for j in range(LANES):
            e = exponentials((first + j + 0.5) * grid.h)
            block.up[j], block.down[j] = e.up_excess, e.down_excess
    for j in range(LANES):
        s = block.s[j] = (first + j + 0.5) * grid.h
        e.up_excess, e.down_excess = block.up[j], block.down[j]
        block.up[j], block.down[j] = e.up_excess + s, e.down_excess - s
        block.right[j], block.left[j] = -near_decay(a, b, e), -near_decay(b, a, e)
    for j in range(LANES):  # loops of their own, so that their iterations overlap
        block.right[j] = inline_exp(block.right[j])
    for j in range(LANES):
        block.left[j] = inline_exp(block.left[j])
    s = block.s[LANES - 1]
    if s >= NEAR:
        for j in range(LANES):
            block.right[j], block.left[j] = exp(-decay(bell, block.s[j])), exp(-decay(bell, -block.s[j]))
    cdef double last = max(block.right[LANES - 1], block.left[LANES - 1])
    return 0 < s < FAR and last > 1e-16 * (exp(-power * s) if power else 1)


cdef cloned_void sum_weights(const Bell* bell, double* out) noexcept nogil:
    cdef Grid grid = grid_for(bell, 0)
    cdef double[LANES] total
    cdef Block block
    cdef int j, first = 0
    cdef bint more = True
    memset(total, 0, sizeof(total))
    while more:
        more = weigh(bell, grid, first, 0, &block)
        first += LANES
        for j in range(LANES):
            total[j] += block.right[j] + block.left[j]
    for j in range(4):
        total[j] += total[j + 4]
    out[0] = grid.h * ((total[0] + total[2]) + (total[1] + total[3]))


cdef inline void accumulate(double* sums, double weight, double s, double u, double d) noexcept nogil:
    cdef double ws = weight * s, wu = weight * u, wd = weight * d
    sums[0] += weight
    sums[LANES] += ws
    sums[2 * LANES] += wu
    sums[3 * LANES] += wd
    sums[4 * LANES] += ws * s
    sums[5 * LANES] += ws * u
    sums[6 * LANES] += ws * d
    sums[7 * LANES] += wu * u
    sums[8 * LANES] += wu * d
    sums[9 * LANES] += wd * d
    sums[10 * LANES] += wu * u * u
    sums[11 * LANES] += wu * u * u * u


cdef cloned_void sum_products(const Bell* bell, int power, double* out) noexcept nogil:
    cdef Grid grid = grid_for(bell, power)
    cdef double[N_SUMS * LANES] sums
    cdef Block block
    cdef int j, k, first = 0
    cdef bint more = True
    memset(sums, 0, sizeof(sums))
    while more:
        more = weigh(bell, grid, first, power, &block)
        first += LANES
        for j in range(LANES):
            accumulate(&sums[j], block.right[j], block.s[j], block.up[j], block.down[j])
            accumulate(&sums[j], block.left[j], -block.s[j], block.down[j], block.up[j])
    for k in range(N_SUMS):
        out[k] = 0
        for j in range(LANES):
            out[k] += sums[k * LANES + j]
        if k:
            out[k] /= out[0]
    out[0] *= grid.h


cdef double area(const Bell* bell) noexcept nogil:
    """The integral of exp(-decay). If omega is zero, |lam| must be at least 0.1."""
    cdef double result
    sum_weights(bell, &result)
    return result


cdef BellMoments moments(const Bell* bell, int power) noexcept nogil:
    """Valid for the products with at most `power` factors u or d, if those exist."""
    cdef BellMoments result
    sum_products(bell, power, <double*>&result)
    return result
