"""Smoothing the steps before the collapse of augmented.pyx.

The ordinary smoother runs given that b equals its estimate from all the data. The smoothed state is linear in b, and
its slopes add the variance that is due to b (de Jong, 1991).
"""

from libc.math cimport sqrt
from libc.string cimport memcpy, memset

from hbcore._native.base.simd cimport cloned_double
from hbcore._native.linalg cimport dense
from hbcore._native.linalg.padded cimport add_scaled, combine, copy_rows, inner, set_scaled, transpose
from hbcore._native.linalg.products cimport add_gram, multiply
from hbcore._native.linalg.sparse_rows cimport sparse_multiply

cdef double MOST_GAIN = 1e6  # in the precision of b after the collapse; this leaves ten digits


cdef void place_sensitivity(Sensitivity* s, Py_ssize_t ld, double* memory) noexcept nogil:
    cdef Py_ssize_t square = ld * ld
    s[0] = Sensitivity(memory + 4 * square, memory, memory + square, memory + 2 * square, memory + 3 * square)


cdef void start_sensitivity(Sensitivity* s, const Augmented* a, bint means_only) noexcept nogil:
    """From what the filter knew of b."""
    cdef Py_ssize_t ld = a.ld, i, j
    cdef double sd
    set_scaled(1, a.estimate, s.estimate, ld)
    if means_only:
        return
    memset(s.root, 0, ld * ld * sizeof(double))
    memset(s.slopes, 0, ld * ld * sizeof(double))
    for j in range(a.solved.size):
        sd = sqrt(max(a.solved.variances[j], 0))
        for i in range(j + 1):
            s.root[i * ld + j] = sd * a.inverse[j * ld + i]


cdef void revise_estimate(Sensitivity* s, Augmented* a, const double* r, double* shift) noexcept nogil:
    """Add what the steps after the collapse say of b, and take its effect from the smoothed less the predicted mean."""
    cdef Py_ssize_t ld = a.ld, i
    cdef double* u = a.work
    combine(a.root, r, a.m, ld, u)
    for i in range(a.solved.size):
        add_scaled(u[i] * sqrt(max(a.solved.variances[i], 0)), a.inverse + i * ld, s.estimate, ld)
    for i in range(a.m):
        shift[i] -= inner(a.root + i * ld, u, ld)


cdef bint separate(Sensitivity* s, Augmented* a, double* information, const double* smoothed) noexcept nogil:
    """Undo the collapse: make N, and the packed `smoothed` covariance unless it is NULL, those given b.

    The collapse added B B' to the covariance. The later steps shrink the covariance of u from I to G G' = I - B' N B.
    With Y = N B G'^-1, Woodbury's identity makes N + Y Y' of N, and the slopes of r are -Y. False if G G' cancels.
    """
    cdef Py_ssize_t m = a.m, ld = a.ld, square = ld * ld, i
    cdef double* shrunk = a.work
    cdef double* other = a.work + square
    multiply(information, a.root, ld, False, s.slopes)
    transpose(a.root, ld, other)
    multiply(other, s.slopes, ld, False, shrunk)
    set_scaled(-1, shrunk, shrunk, square)
    memset(other, 0, square * sizeof(double))
    for i in range(ld):
        shrunk[i * ld + i] += 1
        other[i * ld + i] = 1
    if not dense.cholesky(shrunk, ld):
        return False
    dense.solve_lower(shrunk, ld, other, ld)
    for i in range(ld):
        memset(shrunk + i * ld + i + 1, 0, (ld - i - 1) * sizeof(double))
        if not inner(other + i * ld, other + i * ld, ld) < MOST_GAIN:
            return False
    dense.solve_lower(shrunk, ld, s.slopes, m)
    add_gram(s.slopes, m, other, information)
    set_scaled(-1, s.slopes, s.slopes, square)
    multiply(s.root, shrunk, ld, False, other)
    memcpy(s.root, other, square * sizeof(double))
    if smoothed != NULL:
        multiply(a.root, shrunk, ld, False, s.spread)
        multiply(a.conditional, s.slopes, ld, True, s.spread)
        memset(shrunk, 0, square * sizeof(double))
        add_gram(s.spread, m, other, shrunk)
        copy_rows(shrunk, ld, m, m, s.conditional, m)
        for i in range(m * m):
            s.conditional[i] = smoothed[i] - s.conditional[i]
    return True


cdef void move_slopes(Sensitivity* s, Augmented* a, SparseRows* back) noexcept nogil:
    sparse_multiply(back, s.slopes, a.work)
    memcpy(s.slopes, a.work, a.m * a.ld * sizeof(double))


cdef void find_spread(Sensitivity* s, Augmented* a, const double* effects, const double* filtered) noexcept nogil:
    """From a step's filtered effects and packed covariance."""
    cdef Py_ssize_t ld = a.ld
    memset(a.work, 0, ld * ld * sizeof(double))
    copy_rows(filtered, a.m, a.m, a.m, a.work, ld)
    multiply(effects, s.root, ld, False, s.spread)
    multiply(a.work, s.slopes, ld, True, s.spread)


cdef void add_spread(Sensitivity* s, Augmented* a, double* cov) noexcept nogil:
    """Add the variance that is due to b to a packed smoothed covariance."""
    cdef Py_ssize_t m = a.m, ld = a.ld
    memcpy(s.conditional, cov, m * m * sizeof(double))
    memset(a.work, 0, ld * ld * sizeof(double))
    copy_rows(cov, m, m, m, a.work, ld)
    add_gram(s.spread, m, a.work + ld * ld, a.work)
    copy_rows(a.work, ld, m, m, cov, m)


cdef double observe_slopes(Sensitivity* s, Augmented* a, const double* z, const double* entry,
                           const double* loadings) noexcept nogil:
    """The update of r for one observation, applied to its slopes. Returns what b adds to that error's mean square."""
    return cloned_observe_slopes(s, a, z, entry, loadings)


cdef cloned_double cloned_observe_slopes(Sensitivity* s, Augmented* a, const double* z, const double* entry,
                                         const double* loadings) noexcept nogil:
    cdef Py_ssize_t m = a.m, ld = a.ld, i
    cdef double* errors = a.work
    cdef double* direct = a.work + ld
    combine(s.slopes, entry, m, ld, errors)
    combine(s.root, loadings, m, ld, direct)
    add_scaled(entry[ld], direct, errors, ld)
    for i in range(m):
        if z[i] != 0:
            add_scaled(-z[i], errors, s.slopes + i * ld, ld)
    return inner(errors, errors, ld)
