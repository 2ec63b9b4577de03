"""Limited-memory BFGS (Nocedal, 1980), to bring a chain from a point of tiny density to near a mode.

Under a vague prior and an exponential link, the log-density at the start may be -1e200. A quasi-Newton step then gains
only a factor of e, so the line search lengthens its step for as long as that pays.
"""

from libc.math cimport INFINITY, fabs, sqrt
from libc.string cimport memcpy

from hbcore._native.base.arena cimport Arena, copy_of
from hbcore._native.mcmc.nuts cimport Smooth
from hbcore._native.base.simd cimport axpy, dot

cdef enum:
    MEMORY = 12
    PATIENCE = 10  # steps, which must together gain LEAST_GAIN

cdef double LEAST_GAIN = 0.01
cdef double STEEPEST = 1e100  # beyond it, products of two gradients may overflow


cdef class Lbfgs:
    cdef Arena arena
    cdef Smooth target
    cdef Py_ssize_t size, n_pairs
    cdef double value
    cdef double* x          # each of these three points is followed by its gradient
    cdef double* trial
    cdef double* best
    cdef double* direction
    cdef double* free       # 1 for a coordinate that may move, and 0 for one that is held
    cdef double* diagonal   # of the inverse curvature, before the pairs correct it
    cdef double* moves      # rings of the latest steps, and of the falls in the gradient over them
    cdef double* falls
    cdef double[MEMORY] products

    def __init__(self, Smooth target not None, free):
        cdef Py_ssize_t size = len(free)
        self.arena, self.target, self.size = Arena(), target, size
        self.x, self.trial = self.arena.doubles(2 * size), self.arena.doubles(2 * size)
        self.best, self.free = self.arena.doubles(2 * size), self.arena.hold_doubles(free, size)
        self.direction, self.diagonal = self.arena.doubles(size), self.arena.doubles(size)
        self.moves, self.falls = self.arena.doubles(MEMORY * size), self.arena.doubles(MEMORY * size)

    def maximise(self, const double[::1] start, double enough, Py_ssize_t most_steps):
        """The point where the log-density first exceeds `enough`, or else stops rising; and its value there."""
        if start.shape[0] != self.size or not self.size:
            raise ValueError(f"the start must have {self.size} coordinates, and at least one")
        memcpy(self.x, &start[0], self.size * sizeof(double))
        with nogil:
            self.run(enough, most_steps)
        return copy_of(self.x, self.size), self.value

    cdef double evaluate(self, double* point) noexcept nogil:
        """Where the gradient overflows there is no way on, so the point counts as impossible."""
        cdef Py_ssize_t i
        cdef double* gradient = point + self.size
        cdef double value = self.target.with_gradient(point, gradient)
        for i in range(self.size):
            gradient[i] *= self.free[i]
            if not fabs(gradient[i]) < INFINITY:
                return -INFINITY
        return value

    cdef void run(self, double enough, Py_ssize_t most_steps) noexcept nogil:
        cdef Py_ssize_t step
        cdef double earlier = -INFINITY, reached
        self.value, self.n_pairs = self.evaluate(self.x), 0
        for step in range(most_steps):
            if not -INFINITY < self.value < enough or self.target.cancelled[0]:
                return
            if step % PATIENCE == 0:
                if self.value < earlier + LEAST_GAIN:
                    return
                earlier = self.value
            self.choose_direction()
            reached = self.search_line()
            if reached > self.value:
                self.remember(reached)
                self.value = reached
                memcpy(self.x, self.best, 2 * self.size * sizeof(double))
            elif self.n_pairs and fabs(dot(self.direction, self.x + self.size, self.size)) > 1e-6:
                self.n_pairs = 0
            else:
                return

    cdef void choose_direction(self) noexcept nogil:
        """By the two-loop recursion, or with no pairs along the gradient, by at most one in each coordinate."""
        cdef Py_ssize_t n = self.size, kept = min(self.n_pairs, MEMORY), i, age, k
        cdef double[MEMORY] weights
        cdef double steepest = 1
        memcpy(self.direction, self.x + n, n * sizeof(double))
        if not kept:
            for i in range(n):
                steepest = max(steepest, fabs(self.direction[i]))
            for i in range(n):
                self.direction[i] /= steepest
            return
        for age in range(kept):
            k = (self.n_pairs - 1 - age) % MEMORY
            weights[k] = dot(self.moves + k * n, self.direction, n) / self.products[k]
            axpy(-weights[k], self.falls + k * n, self.direction, n)
        for i in range(n):
            self.direction[i] *= self.diagonal[i]
        for age in range(kept - 1, -1, -1):
            k = (self.n_pairs - 1 - age) % MEMORY
            weights[k] -= dot(self.falls + k * n, self.direction, n) / self.products[k]
            axpy(weights[k], self.moves + k * n, self.direction, n)

    cdef double search_line(self) noexcept nogil:
        """Shorten the step until it gains, or double it while the density still rises fast. The result is `best`."""
        cdef Py_ssize_t n = self.size, _attempt
        cdef double slope = dot(self.direction, self.x + n, n), length = 1, reached = self.value, value
        if not slope > 1e-8:
            return reached
        for _attempt in range(30):
            memcpy(self.trial, self.x, n * sizeof(double))
            axpy(length, self.direction, self.trial, n)
            value = self.evaluate(self.trial)
            if self.target.cancelled[0]:
                break
            if value > reached:
                reached, self.best, self.trial = value, self.trial, self.best
                if length < 1 or not self.is_rising(slope, value):
                    break
                length *= 2
            elif reached > self.value:
                break
            else:
                length *= 0.25
        return reached

    cdef bint is_rising(self, double first_slope, double value) noexcept nogil:
        """At `best`: either the slope has hardly fallen, or it has fallen only as the log-density itself has."""
        cdef double slope = dot(self.direction, self.best + self.size, self.size)
        return slope > 0.5 * first_slope or (slope > 0 and self.value < 2 * value < -1e4)

    cdef void remember(self, double reached) noexcept nogil:
        """Keep the step from x to `best`, and update the diagonal (Gilbert and Lemaréchal, 1989)."""
        cdef Py_ssize_t n = self.size, k = self.n_pairs % MEMORY, i
        cdef double* move = self.moves + k * n
        cdef double* fall = self.falls + k * n
        cdef double product, of_fall = 0, of_move = 0, inverse
        for i in range(n):
            move[i], fall[i] = self.best[i] - self.x[i], self.x[n + i] - self.best[n + i]
        product = dot(move, fall, n)
        # Where the log-density has shrunk tenfold, so has the curvature, and the pairs no longer describe it.
        if not (product > 0 and sqrt(dot(fall, fall, n)) < STEEPEST) or self.value < 10 * reached < -1e4:
            self.n_pairs = 0
            return
        for i in range(n):
            if not self.n_pairs:
                self.diagonal[i] = 1
            of_fall += fall[i] * fall[i] * self.diagonal[i]
            of_move += move[i] * move[i] / self.diagonal[i]
        for i in range(n):
            inverse = of_fall / self.diagonal[i] * (1 - move[i] * move[i] / (self.diagonal[i] * of_move))
            inverse = (inverse + fall[i] * fall[i]) / product
            self.diagonal[i] = 1 / inverse if inverse > 0 else self.diagonal[i] * product / of_fall
        self.products[k] = product
        self.n_pairs += 1
