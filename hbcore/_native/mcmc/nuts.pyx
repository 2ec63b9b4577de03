"""Hamiltonian Monte Carlo (HMC) by the No-U-Turn sampler, and its metric, or inverse mass matrix.

It follows Hoffman and Gelman (2014), with the multinomial selection of Betancourt (2017).
"""

from libc.math cimport INFINITY, M_LN2, exp, fabs, isfinite, sqrt
from libc.string cimport memcpy, memset

from hbcore._native.base.rng cimport fill_normal, next_bits, uniform
from hbcore._native.base.simd cimport axpy, cloned_double, dot
from hbcore._native.base.wide_vectors cimport cloned_void
from hbcore._native.linalg cimport dense

cdef enum:
    DEEPEST = 10
    MOST_DENSE = 64
    LANES = 8  # partial sums, so that a loop is vectorised and waits for none
    BLOCK = 16  # entries of a product that are summed at once

cdef double ACCEPTANCE = 0.85


cdef class Smooth(Target):
    cdef double with_gradient(self, const double* x, double* gradient) noexcept nogil:
        return -INFINITY


cdef Moments new_moments(Arena arena, Py_ssize_t size, Py_ssize_t n_dense) except *:
    return Moments(arena.doubles(size), arena.doubles(size), arena.doubles(n_dense * n_dense))


cdef End new_end(Arena arena, Py_ssize_t size) except *:
    cdef double* block = arena.doubles(4 * size)
    return End(block, block + size, block + 2 * size, block + 3 * size)


cdef cloned_void add_sample(Metric metric, Moments moments, const double* values) noexcept nogil:
    """Welford's (1962) update."""
    cdef Py_ssize_t n = metric.most_dense, i
    cdef double deviation, weight = 1 / metric.count
    cdef double* deviations = metric.scratch
    for i in range(n):
        deviations[i] = values[i] - moments.means[i]
        axpy((1 - weight) * deviations[i], deviations, moments.products + i * n, i + 1)
    for i in range(metric.size):
        deviation = values[i] - moments.means[i]
        moments.means[i] += weight * deviation
        moments.squares[i] += (1 - weight) * deviation * deviation


cdef void clear_sums(Metric metric, Moments moments) noexcept nogil:
    memset(moments.squares, 0, metric.size * sizeof(double))
    memset(moments.products, 0, metric.most_dense * metric.most_dense * sizeof(double))


cdef cloned_double least_advance(const double* total, const double* less, const double* more, const double* first,
                                 const double* last, Py_ssize_t n) noexcept nogil:
    """Of a stretch's first and last momenta, along the sum of all its momenta: `total` - `less` + `more`."""
    cdef double[LANES] ahead, behind
    cdef double entry
    cdef Py_ssize_t block, lane, i
    for lane in range(LANES):
        ahead[lane] = behind[lane] = 0
    for block in range(n // LANES):
        for lane in range(LANES):
            i = LANES * block + lane
            entry = total[i] - less[i] + more[i]
            ahead[lane] += entry * last[i]
            behind[lane] += entry * first[i]
    for i in range(n - n % LANES, n):
        entry = total[i] - less[i] + more[i]
        ahead[0] += entry * last[i]
        behind[0] += entry * first[i]
    for lane in range(1, LANES):
        ahead[0] += ahead[lane]
        behind[0] += behind[lane]
    return min(ahead[0], behind[0])


cdef inline Py_ssize_t whole_blocks(Py_ssize_t n) noexcept nogil:
    return (n + BLOCK - 1) // BLOCK * BLOCK


cdef inline void combine_rows(const double* rows, const double* weights, Py_ssize_t n, double* out) noexcept nogil:
    cdef double[BLOCK] even, odd
    cdef Py_ssize_t width = whole_blocks(n), block, i, j
    cdef const double* row
    for block in range(width // BLOCK):
        row = rows + block * BLOCK
        for j in range(BLOCK):
            even[j], odd[j] = weights[n - 1] * row[(n - 1) * width + j] if n & 1 else 0, 0
        for i in range(n >> 1):
            for j in range(BLOCK):
                even[j] += weights[2 * i] * row[2 * i * width + j]
                odd[j] += weights[2 * i + 1] * row[(2 * i + 1) * width + j]
        for j in range(BLOCK):
            out[block * BLOCK + j] = even[j] + odd[j]


cdef cloned_void add_image(const double* columns, Py_ssize_t n_dense, const double* scale, Py_ssize_t size,
                           const double* white, double step, double* x) noexcept nogil:
    cdef double[MOST_DENSE] image
    cdef Py_ssize_t i
    combine_rows(columns, white, n_dense, image)
    for i in range(n_dense):
        x[i] += step * scale[i] * image[i]
    for i in range(n_dense, size):
        x[i] += step * scale[i] * white[i]


cdef cloned_void write_force(const double* rows, Py_ssize_t n_dense, const double* scale, Py_ssize_t size,
                             const double* gradient, double* white) noexcept nogil:
    cdef double[MOST_DENSE] image
    cdef Py_ssize_t i
    for i in range(size):
        white[i] = scale[i] * gradient[i]
    combine_rows(rows, white, n_dense, image)
    for i in range(n_dense):
        white[i] = image[i]


cdef cloned_double kick(double step, const double* force, double* momentum, Py_ssize_t n) noexcept nogil:
    """Returns the kinetic energy."""
    cdef double[LANES] sums
    cdef Py_ssize_t block, lane, i
    axpy(step, force, momentum, n)
    for lane in range(LANES):
        sums[lane] = 0
    for block in range(n // LANES):
        for lane in range(LANES):
            sums[lane] += momentum[LANES * block + lane] * momentum[LANES * block + lane]
    for i in range(n - n % LANES, n):
        sums[0] += momentum[i] * momentum[i]
    return 0.5 * (((sums[0] + sums[4]) + (sums[2] + sums[6])) + ((sums[1] + sums[5]) + (sums[3] + sums[7])))


cdef cloned_void push(double step, const double* force, double* momentum, Py_ssize_t n) noexcept nogil:
    axpy(step, force, momentum, n)


cdef class Metric:
    """The linear map x = scale * (root white) under which the target is nearest a standard normal.

    It is fitted to gradients as well as points: its covariance S solves S cov(gradient) S = cov(x). That is exact for a
    normal target however little of it the points have explored. Only the leading coordinates are correlated.
    """

    def __init__(self, Py_ssize_t size):
        cdef Py_ssize_t n = min(size, MOST_DENSE)
        self.arena, self.size, self.most_dense = Arena(), size, n
        self.scale, self.root = self.arena.hold_doubles([1.0] * size, size), self.arena.doubles(n * n)
        self.points, self.gradients = new_moments(self.arena, size, n), new_moments(self.arena, size, n)
        self.scratch, self.padded = self.arena.doubles(4 * n * n + 2 * n), self.arena.doubles(2 * n * whole_blocks(n))

    cdef void colour(self, const double* white, double step, double* x) noexcept nogil:
        """Add `step` times the image of `white` to x."""
        cdef Py_ssize_t n = self.n_dense
        add_image(self.padded + n * whole_blocks(n), n, self.scale, self.size, white, step, x)

    cdef void pull_back(self, const double* gradient, double* white) noexcept nogil:
        write_force(self.padded, self.n_dense, self.scale, self.size, gradient, white)

    cdef void observe(self, const double* x, const double* gradient) noexcept nogil:
        self.count += 1
        add_sample(self, self.points, x)
        add_sample(self, self.gradients, gradient)

    cdef void refit(self, bint correlated) noexcept nogil:
        """From what was observed since the last fit. The means hold until the next observation."""
        cdef Py_ssize_t i
        cdef double ratio
        for i in range(self.size):
            ratio = self.points.squares[i] / self.gradients.squares[i]
            if 0 < ratio < INFINITY:
                self.scale[i] = sqrt(sqrt(ratio))
            elif self.points.squares[i] > 0 and self.count > 1:
                self.scale[i] = sqrt(self.points.squares[i] / (self.count - 1))
        self.n_dense = 0
        if correlated and self.count >= 10:
            self.fit_block(min(self.most_dense, <Py_ssize_t>((self.count - 6) / 1.5)))
        self.count = 0
        clear_sums(self, self.points)
        clear_sums(self, self.gradients)

    cdef void fit_block(self, Py_ssize_t n) noexcept nogil:
        """With cov(gradient) = R R' and R' cov(x) R = U D U', the root is inv(R') U D^(1/4)."""
        cdef Py_ssize_t m = self.most_dense, i, j
        cdef double* points = self.scratch
        cdef double* slopes = points + n * n
        cdef double* work = slopes + n * n
        cdef double* vectors = work + n * n
        cdef double* values = vectors + n * n
        cdef double unit
        memset(slopes, 0, n * n * sizeof(double))
        for i in range(n):
            for j in range(i + 1):
                unit = self.scale[i] * self.scale[j]
                points[i * n + j] = self.points.products[i * m + j] / (unit * self.count) + 1e-6 * (i == j)
                slopes[i * n + j] = self.gradients.products[i * m + j] * unit / self.count + 1e-6 * (i == j)
        dense.mirror(points, n)
        if not dense.cholesky(slopes, n):
            return
        dense.multiply(points, False, slopes, False, n, work)
        dense.multiply(slopes, True, work, False, n, points)
        dense.eigen(points, n, values, vectors)
        for j in range(n):
            if not 0 < values[j] < INFINITY:
                return
            for i in range(n):
                work[j * n + i] = vectors[i * n + j] * sqrt(sqrt(values[j]))
        dense.solve_upper(slopes, n, work, n)
        for i in range(n):
            for j in range(n):
                self.root[i * n + j] = work[j * n + i]
        self.n_dense = n
        self.pad_root()

    cdef void pad_root(self) noexcept nogil:
        cdef Py_ssize_t n = self.n_dense, width = whole_blocks(n), i, j
        for i in range(n):
            for j in range(n):
                self.padded[i * width + j] = self.padded[(n + j) * width + i] = self.root[i * n + j]


cdef class Nuts:
    def __init__(self, Py_ssize_t size):
        self.arena, self.metric, self.size, self.step, self.most_depth = Arena(), Metric(size), size, 0.25, DEEPEST
        self.x, self.candidate = self.arena.doubles(2 * size), self.arena.doubles(2 * size)
        self.gradient, self.front, self.back = self.x + size, new_end(self.arena, size), new_end(self.arena, size)
        self.old_sum, self.new_sum = self.arena.doubles(size), self.arena.doubles(size)
        self.marks, self.zeros = self.arena.doubles(3 * size * (DEEPEST + 1)), self.arena.doubles(size)

    cdef void refresh(self, Smooth target) noexcept nogil:
        """Call when x or the target has changed."""
        self.value = target.with_gradient(self.x, self.gradient)

    cdef double launch(self, Rng* rng) noexcept nogil:
        """Put both ends at x with a new momentum, and return the log joint density."""
        cdef Py_ssize_t n = self.size
        memcpy(self.front.x, self.x, 2 * n * sizeof(double))
        self.metric.pull_back(self.gradient, self.front.force)
        fill_normal(rng, self.front.momentum, n)
        memcpy(self.back.x, self.front.x, 4 * n * sizeof(double))
        return self.value - 0.5 * dot(self.front.momentum, self.front.momentum, n)

    cdef double leapfrog(self, Smooth target, End end, double step, double* value) noexcept nogil:
        """The kicks are lengthened and the drift shortened, so that on a standard normal it is an exact rotation.

        The error in the energy then comes only from what the metric misses, however many the dimensions.
        """
        cdef double cosine = sqrt(1 - min(0.25 * step * step, 0.5))
        push(0.5 * step / cosine, end.force, end.momentum, self.size)
        self.metric.colour(end.momentum, step * cosine, end.x)
        value[0] = target.with_gradient(end.x, end.gradient)
        self.metric.pull_back(end.gradient, end.force)
        cdef double joint = value[0] - kick(0.5 * step / cosine, end.force, end.momentum, self.size)
        return joint if isfinite(joint) else -INFINITY

    cdef double* mark_at(self, Py_ssize_t leaf) noexcept nogil:
        """That of the smallest subtree with this leaf. Those of the larger ones come before it."""
        cdef Py_ssize_t level = 0, bits = leaf >> 1
        while bits:
            level, bits = level + (bits & 1), bits >> 1
        return self.marks + 3 * self.size * level

    cdef bint turned_within(self, Py_ssize_t leaf, const double* momentum) noexcept nogil:
        """Add a leaf to the new half, and say whether any subtree that it completes has turned back.

        Each half is also checked with the nearest leaf of the other. Without that, an orbit whose period is about a
        power of two steps seems never to turn.
        """
        cdef Py_ssize_t n = self.size
        cdef double* total = self.new_sum
        cdef double* left = self.mark_at(leaf)
        cdef double* right = NULL
        if not leaf & 1:
            memcpy(left, momentum, n * sizeof(double))
            memcpy(left + n, total, n * sizeof(double))
        axpy(1, momentum, total, n)
        while leaf & 1:
            if least_advance(total, left + n, self.zeros, left, momentum, n) <= 0:
                return True
            if right != NULL and (least_advance(right + n, left + n, right, left, right, n) <= 0
                                  or least_advance(total, right + n, right + 2 * n, right + 2 * n, momentum, n) <= 0):
                return True
            leaf, right, left = leaf >> 1, left, left - 3 * n
        return False

    cdef void move(self, Smooth target, Rng* rng) noexcept nogil:
        cdef Py_ssize_t n = self.size, depth, leaf, leaps = 0
        cdef double start = self.launch(rng), total = 1, added, gain, weight, value, chosen = 0, accepted = 0
        cdef double step = self.step * (0.85 + 0.3 * uniform(rng))  # so that no orbit's period is hit every time
        cdef bint backwards, stopped = False
        cdef End end
        cdef const double* far
        memcpy(self.old_sum, self.front.momentum, n * sizeof(double))
        self.diverged = False
        for depth in range(self.most_depth):
            backwards, added = next_bits(rng) >> 63, 0
            end = self.back if backwards else self.front
            far = self.front.momentum if backwards else self.back.momentum
            memset(self.new_sum, 0, n * sizeof(double))
            for leaf in range(1 << depth):
                if not leaf & 1:
                    memcpy(self.mark_at(leaf) + 2 * n, end.momentum, n * sizeof(double))
                gain = self.leapfrog(target, end, -step if backwards else step, &value) - start
                weight = exp(min(gain, 600))
                added, accepted, leaps = added + weight, accepted + min(weight, 1), leaps + 1
                self.diverged = -INFINITY < gain < -1000  # an infinite loss is the edge of the support
                stopped = not gain >= -1000 or target.cancelled[0] or self.turned_within(leaf, end.momentum)
                if stopped:
                    break
                if uniform(rng) * added <= weight:
                    chosen = value
                    memcpy(self.candidate, end.x, 2 * n * sizeof(double))
            if stopped:
                break
            if uniform(rng) * total < added:
                self.value = chosen
                memcpy(self.x, self.candidate, 2 * n * sizeof(double))
            total += added
            if (least_advance(self.old_sum, self.zeros, self.new_sum, far, end.momentum, n) <= 0
                    or least_advance(self.old_sum, self.zeros, self.marks, far, self.marks, n) <= 0
                    or least_advance(self.new_sum, self.zeros, self.marks + 2 * n, self.marks + 2 * n, end.momentum,
                                     n) <= 0):
                break
            axpy(1, self.new_sum, self.old_sum, n)
        self.acceptance = accepted / leaps

    cdef void find_step(self, Smooth target, Rng* rng) noexcept nogil:
        """Halve or double the step until one leapfrog changes the density about twofold, and restart adaptation."""
        cdef double start, value
        cdef bint small, was_small = False
        cdef int attempt
        self.n_adapted = 0
        for attempt in range(100):
            start = self.launch(rng)
            small = fabs(self.leapfrog(target, self.front, self.step, &value) - start) < M_LN2
            if target.cancelled[0] or (small and (self.step > 1 or (attempt and not was_small))):
                return
            self.step *= 2 if small else 0.5
            was_small = small

    cdef void adapt_step(self) noexcept nogil:
        self.n_adapted += 1
        self.step *= exp((self.acceptance - ACCEPTANCE) * 10 / (self.n_adapted + 8))

    cdef int exchange(self, Checkpoint kept) except -1:
        self.step, self.value = kept.real(self.step), kept.real(self.value)
        self.metric.n_dense = kept.count(self.metric.n_dense, self.metric.most_dense)
        kept.doubles(self.metric.root, self.metric.n_dense * self.metric.n_dense)
        self.metric.pad_root()
        kept.doubles(self.metric.scale, self.size)
        kept.doubles(self.metric.points.means, self.size)
        return kept.doubles(self.x, 2 * self.size)
