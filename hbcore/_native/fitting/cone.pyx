"""The best step of a concave quadratic model that keeps every covariance matrix positive semi-definite.

A point is the packed lower triangles of the matrices, and then any free coordinates. The problem is convex, so a zero
variance or a correlation of one is an ordinary solution, and the best gain measures how far the point is from optimal.
"""

from libc.math cimport INFINITY, fabs, pow, sqrt
from libc.string cimport memcpy, memset

from hbcore._native.base.arena cimport copy_of
from hbcore._native.base.simd cimport axpy, dot
from hbcore._native.linalg cimport dense

cdef double LEAST_GAP = 1e-14


cdef void add_trace_form(double scale, const double* left, const double* right, Py_ssize_t k, double* out,
                         Py_ssize_t stride) noexcept nogil:
    """Add scale x trace(E_i left E_j right), where E_i is the derivative of a matrix by its i-th packed entry."""
    cdef Py_ssize_t a, b, c, d
    cdef double total
    for a in range(k):
        for b in range(a + 1):
            for c in range(k):
                for d in range(c + 1):
                    total = (left[b * k + c] * right[d * k + a] + left[b * k + d] * right[c * k + a]
                             + left[a * k + c] * right[d * k + b] + left[a * k + d] * right[c * k + b])
                    out[(a * (a + 1) // 2 + b) * stride + c * (c + 1) // 2 + d] += \
                        scale * total / ((1 + (a == b)) * (1 + (c == d)))


cdef inline void pin(Py_ssize_t i, Py_ssize_t n, double* gradient, double* curvature) noexcept nogil:
    """Make a quadratic model whose best step leaves coordinate i as it is."""
    cdef Py_ssize_t j
    gradient[i] = 0
    for j in range(n):
        curvature[i * n + j] = curvature[j * n + i] = i == j


cdef class Cone:
    def __init__(self, widths, Py_ssize_t n_free=0):
        cdef Py_ssize_t b, widest = 0
        self.arena, self.n_blocks = Arena(), len(widths)
        self.widths, self.first = self.arena.offsets(self.n_blocks), self.arena.offsets(self.n_blocks)
        for b in range(self.n_blocks):
            self.widths[b], self.first[b] = widths[b], self.size
            self.size += self.widths[b] * (self.widths[b] + 1) // 2
            self.order += self.widths[b]
            widest = max(widest, self.widths[b])
        self.n_packed, self.size = self.size, self.size + n_free
        self.dual = self.arena.doubles(5 * self.size)
        self.move, self.dual_move = self.dual + self.size, self.dual + 2 * self.size
        self.inverse, self.trial = self.dual + 3 * self.size, self.dual + 4 * self.size
        self.scratch = self.arena.doubles(4 * widest * widest)

    cdef int bound(self, lower, upper) except -1:
        self.lower, self.upper = self.arena.hold_doubles(lower, self.size), self.arena.hold_doubles(upper, self.size)
        self.face = self.arena.doubles(self.size * (self.size + 3))
        return 0

    cdef void clamp(self, double* point) noexcept nogil:
        cdef Py_ssize_t i
        if self.lower != NULL:
            for i in range(self.n_packed, self.size):
                point[i] = min(max(point[i], self.lower[i]), self.upper[i])

    cdef void raise_to(self, double power, double* point) noexcept nogil:
        """Replace each matrix with that power of its absolute value."""
        cdef Py_ssize_t b, k, a, c, i
        cdef double* vectors
        cdef double* values
        for b in range(self.n_blocks):
            k = self.widths[b]
            vectors, values = self.scratch + k * k, self.scratch + 2 * k * k
            unpack(point, k, self.scratch)
            dense.eigen(self.scratch, k, values, vectors)
            for i in range(k):
                values[i] = pow(fabs(values[i]), power)
            for a in range(k):
                for c in range(a + 1):
                    point[0] = 0
                    for i in range(k):
                        point[0] += vectors[a * k + i] * values[i] * vectors[c * k + i]
                    point += 1

    cdef bint contains(self, const double* point, double length, const double* direction) noexcept nogil:
        """Whether point + length x direction is positive definite."""
        cdef Py_ssize_t b, k, i
        cdef double* packed
        for b in range(self.n_blocks):
            k = self.widths[b]
            packed = self.scratch + k * k
            for i in range(k * (k + 1) // 2):
                packed[i] = point[self.first[b] + i] + length * direction[self.first[b] + i]
            unpack(packed, k, self.scratch)
            if not dense.cholesky(self.scratch, k):
                return False
        return True

    cdef double maximise(self, const double* point, const double* gradient, const double* curvature,
                         double* step) noexcept nogil:
        """Find the step s that maximises g's - s'Hs / 2. Return a bound on that gain: -1 if H is not positive."""
        cdef Py_ssize_t n = self.size, i
        cdef double gain
        memcpy(self.system, curvature, n * n * sizeof(double))
        memcpy(step, gradient, n * sizeof(double))
        if not dense.cholesky(self.system, n):
            return -1
        dense.solve_lower(self.system, n, step, 1)
        gain = 0.5 * dot(step, step, n)
        dense.solve_upper(self.system, n, step, 1)
        if self.contains(point, 1, step):
            return gain
        cdef double bound = self.follow_path(point, gradient, curvature, step)
        for i in range(n):
            bound += step[i] * (gradient[i] - 0.5 * dot(curvature + i * n, step, n))
        return min(gain, max(bound, 0))

    cdef double maximise_within_bounds(self, const double* point, const double* gradient, const double* curvature,
                                       double* step) noexcept nogil:
        """The same by an active set: go as far as the first bound, stay on it, and solve again for the rest."""
        if self.lower == NULL:
            return self.maximise(point, gradient, curvature, step)
        cdef Py_ssize_t n = self.size, i, met
        cdef double* reached = self.face
        cdef double* slope = self.face + n
        cdef double* leg = self.face + 2 * n
        cdef double* bend = self.face + 3 * n
        cdef double gain, gained = 0, length, room, change
        memcpy(reached, point, n * sizeof(double))
        memcpy(slope, gradient, n * sizeof(double))
        memcpy(bend, curvature, n * n * sizeof(double))
        memset(step, 0, n * sizeof(double))
        for i in range(self.n_packed, n):
            room = self.upper[i] - point[i] if slope[i] > 0 else point[i] - self.lower[i]
            if room < 1e-14 or bend[i * n + i] == 0:  # on a bound, or flat, as a correlation is at zero variance
                pin(i, n, slope, bend)
        while True:
            gain = self.maximise(reached, slope, bend, leg)
            if not gain >= 0:
                return gain
            length, met = 1, -1
            for i in range(self.n_packed, n):
                room = max(self.upper[i] - reached[i] if leg[i] > 0 else reached[i] - self.lower[i], 0)
                if room < length * fabs(leg[i]):
                    length, met = room / fabs(leg[i]), i
            axpy(length, leg, step, n)
            if met < 0:
                return gained + gain
            for i in range(n):
                change = length * dot(bend + i * n, leg, n)
                gained += length * leg[i] * (slope[i] - 0.5 * change)
                slope[i], reached[i] = slope[i] - change, reached[i] + length * leg[i]
            pin(met, n, slope, bend)

    cdef double follow_path(self, const double* point, const double* gradient, const double* curvature,
                            double* step) noexcept nogil:
        """A primal-dual interior-point method. Returns the duality gap, which bounds the gain that it missed."""
        cdef Py_ssize_t n = self.size, b, a, c, i, _iteration
        cdef double gap = INFINITY, infeasibility = 1, length = 0, scale = 1
        memset(step, 0, n * sizeof(double))
        memset(self.dual, 0, n * sizeof(double))
        for b in range(self.n_blocks):  # start a standard error inside
            for a in range(self.widths[b]):
                i = self.first[b] + a * (a + 3) // 2
                step[i] = 1 / sqrt(curvature[i * n + i]) + 0.1 * point[i]
                scale = max(scale, fabs(gradient[i]) * (point[i] + step[i]))
        for b in range(self.n_blocks):
            for a in range(self.widths[b]):
                i = self.first[b] + a * (a + 3) // 2
                self.dual[i] = scale / (point[i] + step[i])
        for _iteration in range(200):
            gap = 0
            for b in range(self.n_blocks):
                i = self.first[b]
                for a in range(self.widths[b]):
                    for c in range(a + 1):
                        self.trial[i] = point[i] + step[i]
                        gap += (1 + (a != c)) * self.trial[i] * self.dual[i]
                        i += 1
            if infeasibility < 1e-12 and (gap < LEAST_GAP or 1e3 * gap < dot(gradient, step, n) - 1):
                break  # a long step need not be exact
            if not self.find_direction(gradient, curvature, step, (0.03 if length == 1 else 0.3) * gap / self.order):
                break
            length = 1
            while length > 1e-6 and not (self.contains(self.trial, 1.01 * length, self.move)
                                         and self.contains(self.dual, 1.01 * length, self.dual_move)):
                length *= 0.7
            if length <= 1e-6:  # rounding has taken over
                break
            axpy(length, self.move, step, n)
            axpy(length, self.dual_move, self.dual, n)
            infeasibility *= 1 - length
        return fabs(gap) if infeasibility < 1e-8 else INFINITY

    cdef bint find_direction(self, const double* gradient, const double* curvature, const double* step,
                             double target) noexcept nogil:
        """Newton's direction towards X S = target I, for the trial point X and its multiplier S."""
        cdef Py_ssize_t n = self.size, b, k, i, a, c
        cdef double* inverse = self.scratch
        cdef double* other
        cdef double* half
        memcpy(self.system, curvature, n * n * sizeof(double))
        for i in range(n):
            self.move[i] = gradient[i] - dot(curvature + i * n, step, n)
        for b in range(self.n_blocks):
            k, i = self.widths[b], self.first[b]
            other = self.scratch + k * k
            unpack(self.trial + i, k, inverse)
            if not dense.cholesky(inverse, k):
                return False
            dense.invert_from_cholesky(inverse, k)
            dense.mirror(inverse, k)
            unpack(self.dual + i, k, other)
            add_trace_form(1, inverse, other, k, self.system + i * n + i, n)
            add_derivative(target, inverse, k, self.move + i)
            for a in range(k):
                memcpy(self.inverse + i + a * (a + 1) // 2, inverse + a * k, (a + 1) * sizeof(double))
        if not dense.cholesky(self.system, n):
            return False
        dense.solve_lower(self.system, n, self.move, 1)
        dense.solve_upper(self.system, n, self.move, 1)
        for b in range(self.n_blocks):
            k, i = self.widths[b], self.first[b]
            other, half = self.scratch + k * k, self.scratch + 2 * k * k
            unpack(self.inverse + i, k, inverse)
            unpack(self.move + i, k, other)
            dense.multiply(inverse, False, other, False, k, half)
            unpack(self.dual + i, k, other)
            dense.multiply(half, False, other, False, k, inverse)
            for a in range(k):
                for c in range(a + 1):
                    self.dual_move[i] = (target * self.inverse[i] - self.dual[i]
                                         - 0.5 * (inverse[a * k + c] + inverse[c * k + a]))
                    i += 1
        return True


def best_step(widths, point, gradient, curvature):
    """The step of `Cone.maximise` and its gain, for matrices of these widths."""
    cdef Cone cone = Cone(widths)
    cdef Py_ssize_t n = cone.size
    cdef double* step = cone.arena.doubles(n)
    cone.system = cone.arena.doubles(n * n)
    gain = cone.maximise(cone.arena.hold_doubles(point, n), cone.arena.hold_doubles(gradient, n),
                         cone.arena.hold_doubles(curvature, n * n), step)
    return copy_of(step, n), gain
