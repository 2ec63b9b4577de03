"""The elliptical transition for a fixed density that is not trivial to evaluate, at about one evaluation a draw.

The warm-up's evaluations train a polynomial for log(target / reference). A move makes several independence steps on
that guide, which cost next to nothing, and the target then accepts or rejects their result (Liu's surrogate transition,
2001). That is exact however poor the guide; a guide that is often rejected is given up.
"""

from libc.math cimport INFINITY, fabs, sqrt
from libc.string cimport memcpy, memset

from hbcore._native.base.rng cimport Rng, exponential, fill_normal, standard_gamma, uniform
from hbcore._native.base.simd cimport axpy, dot
from hbcore._native.linalg cimport dense
from hbcore._native.linalg.cholesky cimport LogSum, add_log, sum_of
from hbcore._native.mcmc.checkpoint cimport Checkpoint
from hbcore._native.mcmc.elliptical cimport Elliptical, Target
from hbcore._native.mcmc.warp cimport warp

cdef enum:
    MOST_POINTS = 2000
    RADIAL = 2        # terms before the monomials
    MOST_TERMS = 222
    MOST_STEPS = 16   # on the guide, in a move
    MOST_SHRINKS = 8
    PLAIN_EVERY = 16  # moves; the plain transition gets out of places that the guide misjudges

cdef double DEAR = 5e4  # nanoseconds for an evaluation, beside which the largest guide costs little
cdef double RIM = 1.5  # above the log ratio at the mode
cdef double FAR = 1.5  # standard deviations of the reference
cdef double WINDOW = 3  # of a slice step, in units such as a log sd
cdef double DEEPEST = 4  # below the current log ratio; how much lower a point is does not matter


cdef class Guided(Elliptical):
    """`cost` is the rough nanoseconds of an evaluation. The cheaper that is, the less is spent on the guide."""

    def __init__(self, Py_ssize_t size, Py_ssize_t least_rounds=1, Py_ssize_t most_rounds=1000, double cost=DEAR):
        Elliptical.__init__(self, size, least_rounds, most_rounds)
        self.cost, self.rim = min(max(cost, 1), DEAR), INFINITY
        cdef Py_ssize_t m = min(RADIAL + <Py_ssize_t>sqrt(self.cost), <Py_ssize_t>MOST_TERMS)  # training takes m^2
        self.points, self.vectors = self.arena.doubles(MOST_POINTS * (size + 1)), self.arena.doubles(4 * size)
        self.most_terms, self.coefficients, self.terms = m, self.arena.doubles(m), self.arena.doubles(m)
        self.normal_matrix = self.arena.doubles(m * m)
        self.parents, self.variables = self.arena.ints(m), self.arena.ints(m)

    cdef double evaluate(self, Target target, const double* x) noexcept nogil:
        cdef double value = Elliptical.evaluate(self, target, x)
        if self.recording and self.n_points < MOST_POINTS:
            memcpy(self.points + self.n_points * (self.size + 1), x, self.size * sizeof(double))
            self.points[self.n_points * (self.size + 1) + self.size] = value
            self.n_points += 1
        return value

    cdef double standardise(self, const double* x, double value, double* z) noexcept nogil:
        """Find the z of x, and return log(target / reference) there."""
        cdef LogSum slopes = LogSum(0, 1)
        cdef double slope
        cdef Py_ssize_t i
        for i in range(self.size):
            z[i] = warp(self.sides + 2 * i, x[i] - self.mode[i], &slope) - self.centre[i]
            add_log(&slopes, slope)
        dense.solve_lower(self.root, self.size, z, 1)
        return value - sum_of(slopes) - self.log_reference(dot(z, z, self.size))

    cdef void expand(self, const double* z) noexcept nogil:
        """For z drawn into a ball, which keeps them bounded: two powers of its length, and then its monomials.

        Much of what the reference gets wrong is the weight of its tails, which is a matter of length alone.
        """
        cdef double squared_norm = dot(z, z, self.size), shrink = 1 / (1 + squared_norm / (16 + 4 * self.size))
        cdef double radial = squared_norm * shrink / (1 + self.size)
        cdef double* terms = self.terms
        cdef double* drawn = self.vectors + 3 * self.size
        cdef Py_ssize_t j
        for j in range(self.size):
            drawn[j] = z[j] * sqrt(shrink)
        terms[0], terms[1], terms[RADIAL] = radial * radial, radial * radial * radial, 1
        for j in range(RADIAL + 1, self.n_terms):
            terms[j] = terms[self.parents[j]] * drawn[self.variables[j]]

    cdef double guide(self, const double* z) noexcept nogil:
        self.expand(z)
        return min(max(dot(self.terms, self.coefficients, self.n_terms), self.lowest), self.highest)

    cdef void choose_terms(self) noexcept nogil:
        """All monomials up to the highest degree from 3 to 6 that the points can support, or none."""
        cdef Py_ssize_t count = RADIAL + 1, first = RADIAL, last, degree, j, i
        self.n_terms = 0
        for degree in range(1, 7):
            if RADIAL + (count - RADIAL) * (self.size + degree) // degree > min(self.n_points // 3, self.most_terms):
                return
            last = count
            for j in range(first, last):
                for i in range(self.variables[j], self.size):
                    self.parents[count], self.variables[count] = j, i
                    count += 1
            first, self.n_terms = last, count if degree >= 3 else 0

    cdef void train(self) noexcept nogil:
        """By least squares, with little weight on the points that no chain would reach."""
        cdef double* z = self.vectors
        cdef double origin = self.standardise(self.x, self.value, z), ratio, weight
        cdef const double* point
        cdef Py_ssize_t m, e, j
        self.choose_terms()
        m, self.lowest, self.highest, self.n_tried, self.n_accepted = self.n_terms, -DEEPEST, 0, 0, 0
        memset(self.normal_matrix, 0, m * m * sizeof(double))
        memset(self.coefficients, 0, m * sizeof(double))
        for e in range(self.n_points):
            point = self.points + e * (self.size + 1)
            ratio = max(self.standardise(point, point[self.size], z) - origin, self.lowest)
            weight, self.highest = 1 / (1 + min(ratio, 0) ** 2), max(self.highest, ratio)
            self.expand(z)
            axpy(weight * ratio, self.terms, self.coefficients, m)
            for j in range(m):
                axpy(weight * self.terms[j], self.terms, self.normal_matrix + j * m, j + 1)
        for j in range(m):
            self.normal_matrix[j * m + j] += 1e-2
        if not (m and self.highest < INFINITY and dense.cholesky(self.normal_matrix, m)):
            self.n_terms = 0
            return
        dense.solve_lower(self.normal_matrix, m, self.coefficients, 1)
        dense.solve_upper(self.normal_matrix, m, self.coefficients, 1)

    cdef void follow_guide(self, Target target, Rng* rng) noexcept nogil:
        cdef Py_ssize_t n = self.size, i, _step
        cdef double* z = self.vectors
        cdef double* reached = self.vectors + n
        cdef double* proposal = self.vectors + 2 * n
        cdef double ratio = self.standardise(self.x, self.value, z), start = self.guide(z)
        cdef double current = start, value, scale
        cdef Py_ssize_t affordable = <Py_ssize_t>(0.2 * self.cost / (60 + 2 * self.n_terms))
        memcpy(reached, z, n * sizeof(double))
        for _step in range(min(max(affordable, 3 * self.rounds), <Py_ssize_t>MOST_STEPS)):
            scale = sqrt(0.5 * self.df / standard_gamma(rng, 0.5 * self.df))
            fill_normal(rng, proposal, n)
            for i in range(n):
                proposal[i] *= scale
            value = self.guide(proposal)
            if value > current - exponential(rng):
                current, reached, proposal = value, proposal, reached
        self.n_tried += 1
        if self.try_point(target, reached, ratio + current - start - exponential(rng), z):
            self.n_accepted += current != start
        else:
            Elliptical.evaluate(self, target, self.x)

    cdef bint is_far(self, Py_ssize_t i, double value) noexcept nogil:
        """Whether a coordinate is well away from the mode."""
        cdef double slope
        return fabs(warp(self.sides + 2 * i, value - self.mode[i], &slope)) > FAR

    cdef void wander(self, Target target, Rng* rng) noexcept nogil:
        """Where the reference is far too thin, as at the end of a bent ridge, independence steps are seldom accepted.

        Slice steps along each far coordinate, which stay in that region and so leave the
        target invariant, carry the chain between its depths and its rim.
        """
        cdef Py_ssize_t n = self.size, i, _attempt
        cdef double* z = self.vectors
        cdef double* x = self.vectors + n
        cdef double* proposal = self.vectors + 2 * n
        cdef double level, low, high, t, offset
        cdef bint moved = True
        if self.rim == INFINITY or not self.standardise(self.x, self.value, z) > self.rim:
            return
        for i in range(n):
            if not self.is_far(i, self.x[i]):
                continue
            memcpy(x, self.x, n * sizeof(double))
            level, low = self.value - exponential(rng), -WINDOW * uniform(rng)
            high = low + WINDOW
            for _attempt in range(MOST_SHRINKS):
                t = low + (high - low) * uniform(rng)
                x[i] = self.x[i] + t
                offset = self.standardise(x, 0, proposal)  # from the log-density to the log ratio
                moved = self.is_far(i, x[i]) and self.try_point(target, proposal, max(self.rim, level + offset), z)
                if moved:
                    break
                low, high = (t, high) if t < 0 else (low, t)
        if not moved:
            Elliptical.evaluate(self, target, self.x)

    cdef bint find_mode(self, Target target) noexcept nogil:
        cdef bint found = Elliptical.find_mode(self, target)
        self.peak = self.value
        return found

    cdef bint works(self) noexcept nogil:
        """Whether the guide has been tried, and is accepted often enough to repay the draws that it repeats."""
        return self.n_accepted >= (0.6 if self.cost == DEAR else 0.9) * self.n_tried > 0

    cdef void move(self, Target target, Rng* rng, bint target_changed, bint learn) noexcept nogil:
        self.recording, self.n_moves = learn, self.n_moves + 1
        if target_changed:
            self.n_points = self.n_terms = 0
            self.rim = INFINITY
        elif not learn:
            self.wander(target, rng)
        if self.n_terms and self.n_moves % PLAIN_EVERY:
            self.follow_guide(target, rng)
        else:
            Elliptical.move(self, target, rng, target_changed, learn)
        self.recording = False

    cdef void adapt(self, Py_ssize_t iteration, Py_ssize_t warmup) noexcept nogil:
        """The reference stays as it is while a guide is in use. No guide is kept that has not been tried."""
        cdef bint last = iteration + 1 == warmup
        if not self.n_terms:
            Elliptical.adapt(self, iteration, warmup)
        if last:
            self.rim = self.standardise(self.mode, self.peak, self.vectors) + RIM
        if last and not self.works():
            self.n_terms = 0
        elif last or iteration + 1 in (3 * warmup // 8, 5 * warmup // 8):
            self.train()

    cdef int exchange(self, Checkpoint kept) except -1:
        if kept.restoring:  # fewer terms are the first of these
            self.n_points = MOST_POINTS
            self.choose_terms()
        self.n_terms = kept.count(self.n_terms, self.n_terms)
        self.n_moves = kept.count(self.n_moves % PLAIN_EVERY, PLAIN_EVERY)
        self.lowest, self.highest, self.rim = kept.real(self.lowest), kept.real(self.highest), kept.real(self.rim)
        kept.doubles(self.coefficients, self.most_terms)
        return Elliptical.exchange(self, kept)
