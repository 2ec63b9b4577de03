"""A self-tuning transition for a smooth density in a few dimensions, such as that of variance parameters.

Each coordinate is warped to remove its skew, and a multivariate t law is fitted to the result, at the mode and then
from the warm-up. Each round makes an independence Metropolis step from that law, and then an elliptical slice step
around it (Nishihara, Murray and Adams, 2014). Where the fit is good the first gives independent draws; where it is
poor the second still moves, and more rounds are made.
"""

from libc.math cimport INFINITY, M_PI, ceil, cos, fabs, isfinite, log, log1p, sin, sqrt
from libc.string cimport memcpy, memset

from hbcore._native.base.rng cimport exponential, fill_normal, standard_gamma, uniform
from hbcore._native.base.simd cimport axpy, dot
from hbcore._native.linalg cimport dense
from hbcore._native.linalg.cholesky cimport LogSum, add_log, sum_of
from hbcore._native.mcmc.warp cimport KNOTS_A_SIDE, next_probe, set_knot, unwarp, warp

cdef double LEAST_CURVATURE = 0.1
cdef double LONGEST_STEP = 2
cdef double DECAY = 1.6  # the rounds of a move should cut the autocorrelation to exp(-DECAY)


cdef class Target:
    cdef double log_density(self, const double* x) noexcept nogil:
        """Up to a constant. After a move, the latest call was at the point that the move reached."""
        return -INFINITY


cdef class Elliptical:
    def __init__(self, Py_ssize_t size, Py_ssize_t least_rounds=1, Py_ssize_t most_rounds=1000):
        cdef Py_ssize_t i
        self.arena, self.size, self.df = Arena(), size, 5 + 1.5 * size
        self.rounds = self.least_rounds = least_rounds
        self.most_rounds = min(most_rounds, 6 + 3 * size)
        self.sides, self.warped = <Side*>self.arena.zeros(2 * size * sizeof(Side)), self.arena.doubles(size)
        self.x = self.arena.doubles(size * (12 + 5 * size))
        self.centre, self.mode, self.spacing, self.jumps = (self.x + size, self.x + 2 * size, self.x + 3 * size,
                                                            self.x + 4 * size)
        self.sums = self.x + 5 * size
        self.root = self.sums + size * (size + 1)
        self.at_mode = self.root + size * size
        self.scratch = self.at_mode + size * size
        for i in range(size):
            self.spacing[i] = 0.02

    cdef double evaluate(self, Target target, const double* x) noexcept nogil:
        if target.cancelled[0]:
            return -INFINITY
        self.n_evaluations += 1
        cdef double value = target.log_density(x)
        return value if isfinite(value) else -INFINITY

    cdef void differentiate(self, Target target, double* gradient, double* curvature) noexcept nogil:
        """By central differences. What cannot be evaluated counts as zero."""
        cdef Py_ssize_t n = self.size, i, j
        cdef double* x = self.centre
        cdef double* h = self.spacing
        cdef double above, below, mixed
        memcpy(x, self.x, n * sizeof(double))
        for i in range(n):
            for j in range(i, -1, -1):
                x[i], x[j] = self.x[i] + h[i], self.x[j] + h[j]
                above = self.evaluate(target, x) - self.value
                x[i], x[j] = self.x[i] - h[i], self.x[j] - h[j]
                below = self.evaluate(target, x) - self.value
                x[i], x[j] = self.x[i], self.x[j]
                if i == j:
                    gradient[i] = (above - below) / (2 * h[i]) if isfinite(above + below) else 0
                    mixed = -(above + below) / (h[i] * h[i])
                else:
                    mixed = -(above + below + curvature[i * n + i] * h[i] * h[i]
                              + curvature[j * n + j] * h[j] * h[j]) / (2 * h[i] * h[j])
                curvature[i * n + j] = curvature[j * n + i] = mixed if isfinite(mixed) else 0
        for i in range(n):
            h[i] = 0.1 / sqrt(fabs(curvature[i * n + i]) + 1)

    cdef bint find_mode(self, Target target) noexcept nogil:
        """Climb from x by Newton's method, and centre the reference there. False if the density at x is zero."""
        cdef Py_ssize_t n = self.size, i, j, _step, _attempt
        cdef double* gradient = self.scratch
        cdef double* step = self.scratch + n
        cdef double* values = self.scratch + 2 * n
        cdef double* curvature = self.scratch + 3 * n
        cdef double* vectors = curvature + n * n
        cdef double length, value = -INFINITY
        self.value = self.evaluate(target, self.x)
        if self.value == -INFINITY:
            return False
        for _step in range(50):
            self.differentiate(target, gradient, curvature)
            if target.cancelled[0]:
                return True
            dense.eigen(curvature, n, values, vectors)
            length = 1
            for i in range(n):
                for j in range(n):
                    vectors[i * n + j] /= sqrt(max(fabs(values[j]), LEAST_CURVATURE))
            for i in range(n):
                for j in range(n):
                    self.at_mode[i * n + j] = dot(vectors + i * n, vectors + j * n, n)
                step[i] = dot(self.at_mode + i * n, gradient, n)
                length = min(length, LONGEST_STEP / fabs(step[i]))
            for _attempt in range(12):
                for i in range(n):
                    self.mode[i] = self.x[i] + length * step[i]
                value = self.evaluate(target, self.mode)
                if value > self.value:
                    break
                length *= 0.4
            if not value > self.value:
                break
            self.value = value
            memcpy(self.x, self.mode, n * sizeof(double))
            if dot(step, gradient, n) < 0.5:
                break
        memcpy(self.mode, self.x, n * sizeof(double))
        self.fit_warp(target)
        self.n_seen = self.n_jumps = 0
        self.rounds = self.least_rounds
        memset(self.jumps, 0, n * (n + 2) * sizeof(double))
        self.refit()
        return True

    cdef void fit_warp(self, Target target) noexcept nogil:
        """Probe each coordinate's profile: the better of leaving the others at the mode and of letting them follow."""
        cdef Py_ssize_t n = self.size, i, j
        cdef int above, knot
        cdef double* x = self.scratch
        cdef double* covariance
        cdef double distance, shift, value
        for i in range(n):
            covariance = self.at_mode + i * n
            for above in range(2):
                for knot in range(1, KNOTS_A_SIDE + 1):
                    distance = next_probe(self.sides + 2 * i + above, knot, sqrt(covariance[i]))
                    shift = distance if above else -distance
                    memcpy(x, self.mode, n * sizeof(double))
                    x[i] += shift
                    value = self.evaluate(target, x)
                    for j in range(n):
                        x[j] = self.mode[j] + shift * covariance[j] / covariance[i]
                    if n > 1:
                        value = max(value, self.evaluate(target, x))
                    set_knot(self.sides + 2 * i + above, knot, distance, self.value - value)

    cdef double log_reference(self, double squared_norm) noexcept nogil:
        return -0.5 * (self.df + self.size) * log(1 + squared_norm / self.df)

    cdef bint try_point(self, Target target, const double* proposal, double level, double* z) noexcept nogil:
        """Move z to the proposal if log(target / reference) exceeds the level there. In z the reference is standard."""
        cdef Py_ssize_t n = self.size, i
        cdef double* warped = self.scratch + 3 * n
        cdef double* x = self.scratch + 4 * n
        cdef LogSum slopes = LogSum(0, 1)
        cdef double slope
        for i in range(n):
            warped[i] = self.centre[i] + dot(self.root + i * n, proposal, i + 1)
            x[i] = self.mode[i] + unwarp(self.sides + 2 * i, warped[i], &slope)
            add_log(&slopes, slope)
        cdef double value = self.evaluate(target, x), log_slope = sum_of(slopes)
        if not value + log_slope - self.log_reference(dot(proposal, proposal, n)) > level:
            return False
        self.value, self.log_slope = value, log_slope
        memcpy(z, proposal, n * sizeof(double))
        memcpy(self.warped, warped, n * sizeof(double))
        memcpy(self.x, x, n * sizeof(double))
        return True

    cdef void jump(self, Target target, Rng* rng, double* z) noexcept nogil:
        cdef Py_ssize_t n = self.size, i
        cdef double* proposal = self.scratch + 2 * n
        cdef double scale = sqrt(0.5 * self.df / standard_gamma(rng, 0.5 * self.df))
        cdef double level = self.value + self.log_slope - self.log_reference(dot(z, z, n)) - exponential(rng)
        fill_normal(rng, proposal, n)
        for i in range(n):
            proposal[i] *= scale
        self.try_point(target, proposal, level, z)

    cdef void slide(self, Target target, Rng* rng, double* z) noexcept nogil:
        cdef Py_ssize_t n = self.size, i, _attempt
        cdef double* proposal = self.scratch + 2 * n
        cdef double* other = self.scratch + 5 * n
        cdef double squared_norm = dot(z, z, n), along, across
        cdef double scale = sqrt(0.5 * (self.df + squared_norm) / standard_gamma(rng, 0.5 * (self.df + n)))
        cdef double level = self.value + self.log_slope - self.log_reference(squared_norm) - exponential(rng)
        cdef double angle = 2 * M_PI * uniform(rng), low = angle - 2 * M_PI, high = angle
        fill_normal(rng, other, n)
        for _attempt in range(60):
            along, across = cos(angle), scale * sin(angle)
            for i in range(n):
                proposal[i] = along * z[i] + across * other[i]
            if self.try_point(target, proposal, level, z):
                return
            if angle < 0:
                low = angle
            else:
                high = angle
            angle = low + (high - low) * uniform(rng)
        self.evaluate(target, self.x)

    cdef void move(self, Target target, Rng* rng, bint target_changed, bint learn) noexcept nogil:
        """Update x, leaving the target invariant. Say if the target, or x, has changed since the last move."""
        cdef Py_ssize_t n = self.size, i, _round
        cdef double* z = self.scratch
        cdef double* before = self.scratch + n
        cdef LogSum slopes = LogSum(0, 1)
        cdef double slope
        if target_changed:
            self.value = self.evaluate(target, self.x)
            for i in range(n):
                self.warped[i] = warp(self.sides + 2 * i, self.x[i] - self.mode[i], &slope)
                add_log(&slopes, slope)
            self.log_slope = -sum_of(slopes)
        for i in range(n):
            z[i] = self.warped[i] - self.centre[i]
        dense.solve_lower(self.root, n, z, 1)
        for _round in range(self.rounds):
            memcpy(before, self.warped, n * sizeof(double))
            self.jump(target, rng, z)
            self.slide(target, rng, z)
            if not learn:
                continue
            self.n_seen += 1
            self.n_jumps += 1
            for i in range(n):
                self.jumps[i] += (self.warped[i] - before[i]) ** 2
                self.sums[i] += self.warped[i]
                axpy(self.warped[i], self.warped, self.sums + (i + 1) * n, i + 1)

    cdef void refit(self) noexcept nogil:
        """Blend the draws' moments with those at the mode, by how many independent draws they are worth."""
        cdef Py_ssize_t n = self.size, i, j
        cdef double count = max(self.n_seen, 1), progress = 1, typical = 0, variance, trust = 0, own
        if self.n_jumps >= 10:
            for i in range(n):
                variance = self.sums[(i + 1) * n + i] / count - (self.sums[i] / count) ** 2
                own = self.jumps[i] / (2 * self.n_jumps * variance) if variance > 0 else 0  # 1 - autocorrelation
                progress, typical = min(progress, own), typical + own / n
            typical = min(typical, 1)
            trust = count * typical / (count * typical + (2 - typical) * 3 * n)
            self.rounds = <Py_ssize_t>ceil(DECAY / -log1p(-min(max(progress, 1e-4), 0.99)) - 0.2)
            self.rounds = max(min(self.rounds, self.most_rounds), self.least_rounds)
            self.n_jumps = 0
            memset(self.jumps, 0, n * sizeof(double))
        for i in range(n):
            self.centre[i] = trust * self.sums[i] / count
            for j in range(i + 1):
                variance = self.sums[(i + 1) * n + j] / count - trust * self.sums[i] * self.sums[j] / (count * count)
                own = self.at_mode[i * n + j] / sqrt(self.at_mode[i * n + i] * self.at_mode[j * n + j])
                self.root[i * n + j] = trust * variance + (1 - trust) * own
        if not dense.cholesky(self.root, n):
            memset(self.root, 0, n * n * sizeof(double))
            for i in range(n):
                self.root[i * n + i] = 1

    cdef void adapt(self, Py_ssize_t iteration, Py_ssize_t warmup) noexcept nogil:
        """Call after each step of the warm-up."""
        if iteration + 1 in (warmup // 8, 3 * warmup // 8, 5 * warmup // 8, warmup):
            self.refit()

    cdef int exchange(self, Checkpoint kept) except -1:
        cdef Py_ssize_t n = self.size
        self.rounds = kept.count(self.rounds, max(self.least_rounds, self.most_rounds))
        self.value, self.log_slope = kept.real(self.value), kept.real(self.log_slope)
        kept.doubles(self.x, n)
        kept.doubles(self.warped, n)
        kept.doubles(self.centre, n)
        kept.doubles(self.mode, n)
        kept.doubles(self.root, n * n)
        return kept.doubles(<double*>self.sides, 2 * n * sizeof(Side) // sizeof(double))
