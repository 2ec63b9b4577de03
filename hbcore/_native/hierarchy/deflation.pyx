"""A metric that also corrects a few directions among too many coordinates to correlate.

An intercept with the mean of its random effects is a flat direction, and a soft sum-to-zero constraint a stiff one.
A warm-up has too few draws to show them, but they are outlying eigenvectors of the mean Hessian, which Lanczos's
method finds from differences of gradients.
"""

from libc.math cimport INFINITY, sqrt
from libc.string cimport memcpy, memset

from hbcore._native.base.rng cimport fill_normal
from hbcore._native.base.simd cimport axpy, dot
from hbcore._native.base.wide_vectors cimport cloned_void
from hbcore._native.hierarchy.vector_math cimport long_dot
from hbcore._native.linalg cimport dense

cdef enum:
    MOST_KEPT = 6
    MOST_RANK = 10
    KRYLOV = 32  # dimensions

cdef double STEP = 1e-4    # of a difference, in whitened units
cdef double STIFF = 2      # times the curvature of the directions that are left as they are
cdef double FLAT = 0.3     # times that of the bulk
cdef double FLATTEST = 1e-3


cdef cloned_void stretch_along(const double* direction, double change, double* white, Py_ssize_t n) noexcept nogil:
    axpy(change * long_dot(direction, white, n), direction, white, n)


cdef cloned_void stretch_all(const double* directions, const double* changes, Py_ssize_t rank, const double* white,
                             double* out, Py_ssize_t n) noexcept nogil:
    """The directions are orthogonal, so none need wait for another. `out` may be `white`."""
    cdef double[MOST_RANK] moves
    cdef const double* pair
    cdef Py_ssize_t i, k
    for k in range(rank):
        moves[k] = changes[k] * long_dot(directions + k * n, white, n)
    if out != white:
        memcpy(out, white, n * sizeof(double))
    for k in range(rank >> 1):
        pair = directions + 2 * k * n
        for i in range(n):
            out[i] += moves[2 * k] * pair[i] + moves[2 * k + 1] * pair[n + i]
    if rank & 1:
        axpy(moves[rank - 1], directions + (rank - 1) * n, out, n)


cdef class DeflatedMetric(Metric):
    def __init__(self, Py_ssize_t size):
        Metric.__init__(self, size)
        self.kept, self.basis = self.arena.doubles(2 * MOST_KEPT * size), self.arena.doubles((KRYLOV + 1) * size)
        self.directions, self.changes = self.arena.doubles(MOST_RANK * size), self.arena.doubles(MOST_RANK)
        self.work = self.arena.doubles(3 * size)

    cdef void keep(self, const double* point) noexcept nogil:
        """A point, followed by its gradient, for the next `deflate`. The latest few are used."""
        memcpy(self.kept + 2 * self.size * (self.n_kept % MOST_KEPT), point, 2 * self.size * sizeof(double))
        self.n_kept += 1

    cdef void colour(self, const double* white, double step, double* x) noexcept nogil:
        if self.rank:
            stretch_all(self.directions, self.changes, self.rank, white, self.work, self.size)
        Metric.colour(self, self.work if self.rank else white, step, x)

    cdef void pull_back(self, const double* gradient, double* white) noexcept nogil:
        Metric.pull_back(self, gradient, white)
        stretch_all(self.directions, self.changes, self.rank, white, white, self.size)

    cdef void refit(self, bint correlated) noexcept nogil:
        self.rank = 0
        Metric.refit(self, correlated)

    cdef bint apply_hessian(self, Smooth target, const double* direction, double* out) noexcept nogil:
        """That of minus the log-density, in whitened coordinates and averaged over the kept points."""
        cdef Py_ssize_t n = self.size, k
        cdef double* moved = self.work
        cdef double* gradient = moved + n
        cdef double* total = gradient + n
        memset(total, 0, n * sizeof(double))
        for k in range(self.n_kept):
            memcpy(moved, self.kept + 2 * n * k, n * sizeof(double))
            Metric.colour(self, direction, STEP, moved)
            if target.with_gradient(moved, gradient) == -INFINITY:
                return False
            axpy(-1, self.kept + 2 * n * k + n, gradient, n)
            axpy(-1 / (STEP * self.n_kept), gradient, total, n)
        Metric.pull_back(self, total, out)
        return dot(out, out, n) < INFINITY

    cdef Py_ssize_t project_hessian(self, Smooth target, Rng* rng, double* projected) noexcept nogil:
        """On an orthonormal basis of a Krylov space, whose dimension is returned. Zero if that fails."""
        cdef Py_ssize_t n = self.size, m = min(n // 2, <Py_ssize_t>KRYLOV), i, j
        cdef double* latest = self.basis
        cdef double norm
        fill_normal(rng, latest, n)
        for j in range(m):
            norm = sqrt(dot(latest, latest, n))
            for i in range(n):
                latest[i] /= norm
            if not self.apply_hessian(target, latest, latest + n):
                return 0
            latest += n
            for i in range(j, -1, -1):
                projected[i * m + j] = projected[j * m + i] = dot(self.basis + i * n, latest, n)
                axpy(-projected[i * m + j], self.basis + i * n, latest, n)
            for i in range(j + 1):  # again, for what rounding left
                stretch_along(self.basis + i * n, -1, latest, n)
        return m

    cdef double mean_square_force(self, const double* direction) noexcept nogil:
        """It has the same expectation as the curvature, and is never negative."""
        cdef Py_ssize_t n = self.size, k
        cdef double total = 0
        memset(self.work, 0, n * sizeof(double))
        Metric.colour(self, direction, 1, self.work)
        for k in range(self.n_kept):
            total += dot(self.work, self.kept + 2 * n * k + n, n) ** 2
        return total / self.n_kept

    cdef void deflate(self, Smooth target, Rng* rng) noexcept nogil:
        """After `refit`: bring the outlying curvatures at each end to that of the bulk."""
        cdef double[KRYLOV * KRYLOV] projected, vectors
        cdef double[KRYLOV] values
        cdef Py_ssize_t[KRYLOV] order
        cdef Py_ssize_t n = self.size, m = 0, i, j, place
        cdef double curvature, bulk
        cdef bint is_stiff
        cdef double* direction
        self.n_kept = min(self.n_kept, <Py_ssize_t>MOST_KEPT)
        if self.n_kept and self.n_dense < n and n > 2 * MOST_RANK + 1:
            m = self.project_hessian(target, rng, projected)
            dense.eigen(projected, m, values, vectors)
        for j in range(m):
            place = j
            while place and values[order[place - 1]] > values[j]:
                order[place], place = order[place - 1], place - 1
            order[place] = j
        for place in range(m):
            j, bulk = order[place], min(values[order[m // 2]], 1)
            is_stiff = values[j] > STIFF * max(values[order[m - 1 - MOST_RANK // 2]], bulk)
            if not (bulk > 0 and (is_stiff or (place < MOST_RANK // 2 and values[j] < FLAT * bulk))):
                continue
            direction = self.directions + self.rank * n
            memset(direction, 0, n * sizeof(double))
            for i in range(m):
                axpy(vectors[i * m + j], self.basis + i * n, direction, n)
            curvature = values[j] if is_stiff else max(values[j], 0.5 * self.mean_square_force(direction))
            if is_stiff or curvature < FLAT * bulk:
                self.changes[self.rank] = 1 / sqrt(max(curvature / bulk, FLATTEST)) - 1
                self.rank += 1
        self.n_kept = 0

    cdef int exchange(self, Checkpoint kept) except -1:
        self.rank = kept.count(self.rank, MOST_RANK)
        kept.doubles(self.changes, self.rank)
        return kept.doubles(self.directions, self.rank * self.size)
