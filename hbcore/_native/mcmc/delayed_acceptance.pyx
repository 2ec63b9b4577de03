"""Delayed acceptance: the elliptical transition for an expensive, fixed density, at about one evaluation a draw.

The warm-up's evaluations train a polynomial surrogate for log(target / reference). A move makes several independence
steps on the surrogate, which cost next to nothing, and the target then accepts or rejects their result (Liu, 2001;
Christen and Fox, 2005). That is exact however poor the surrogate. One that is often rejected is given up, and a density
with several modes gets none.
"""

from libc.math cimport INFINITY, fabs, sqrt
from libc.string cimport memcpy, memset

from hbcore._native.base.rng cimport Rng, exponential
from hbcore._native.base.simd cimport axpy, dot
from hbcore._native.linalg cimport dense
from hbcore._native.mcmc.checkpoint cimport Checkpoint
from hbcore._native.mcmc.slice cimport Slice, next_step, open_slice

from hbcore._native.mcmc.checkpoint import CheckpointError

cdef enum:
    MOST_POINTS = 2000
    RADIAL = 2        # terms before the monomials
    MOST_TERMS = 222
    MOST_STEPS = 16   # on the surrogate, in a move
    MOST_SHRINKS = 8
    PLAIN_EVERY = 16  # moves; the plain transition gets out of places that the surrogate misjudges

cdef double EXPENSIVE = 5e4  # nanoseconds for an evaluation, beside which the largest surrogate costs little
cdef double RIM = 1.5  # above the log ratio at the mode
cdef double FAR = 1.5  # standard deviations of the reference
cdef double WINDOW = 3  # of a slice step, in units such as a log sd
cdef double DEEPEST = 4  # below the current log ratio; how much lower a point is does not matter


cdef class DelayedAcceptance(Elliptical):
    """`cost` is the rough nanoseconds of an evaluation. The cheaper, the smaller the surrogate."""

    def __init__(self, Py_ssize_t size, Py_ssize_t least_rounds=1, Py_ssize_t most_rounds=1000, double cost=EXPENSIVE):
        Elliptical.__init__(self, size, least_rounds, most_rounds)
        self.cost, self.rim = min(max(cost, 1), EXPENSIVE), INFINITY
        cdef Py_ssize_t m = min(RADIAL + <Py_ssize_t>sqrt(self.cost), <Py_ssize_t>MOST_TERMS)  # training takes m^2
        self.points, self.shrunk = self.arena.doubles(MOST_POINTS * (size + 1)), self.arena.doubles(size)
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

    cdef double log_ratio_at(self, const double* x, double value, double* z) noexcept nogil:
        """Find the z of x, and return log(target / reference) there, given the target's log-density."""
        return value - self.standardise(self.components, x, z)

    cdef void expand(self, const double* z) noexcept nogil:
        """The polynomial's terms: two powers of z's length, then its monomials. z is first shrunk into a ball.

        That keeps them bounded. Much of what the reference gets wrong is the weight of its tails, a matter of length.
        """
        cdef double squared_norm = dot(z, z, self.size), shrink = 1 / (1 + squared_norm / (16 + 4 * self.size))
        cdef double radial = squared_norm * shrink / (1 + self.size)
        cdef double* terms = self.terms
        cdef Py_ssize_t j
        for j in range(self.size):
            self.shrunk[j] = z[j] * sqrt(shrink)
        terms[0], terms[1], terms[RADIAL] = radial * radial, radial * radial * radial, 1
        for j in range(RADIAL + 1, self.n_terms):
            terms[j] = terms[self.parents[j]] * self.shrunk[self.variables[j]]

    cdef double surrogate(self, const double* z) noexcept nogil:
        self.expand(z)
        return min(max(dot(self.terms, self.coefficients, self.n_terms), self.lowest), self.highest)

    cdef void choose_terms(self) noexcept nogil:
        """All monomials up to the highest degree from 3 to 6 that the points can support, or none."""
        cdef Py_ssize_t count = RADIAL + 1, first = RADIAL, last, degree, j, i
        self.n_terms = 0
        if self.n_components > 1:
            return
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
        cdef double* z = self.proposal
        cdef double origin = self.log_ratio_at(self.x, self.value, z), ratio, weight
        cdef const double* point
        cdef Py_ssize_t m, e, j
        self.choose_terms()
        m, self.lowest, self.highest, self.n_tried, self.n_accepted = self.n_terms, -DEEPEST, 0, 0, 0
        memset(self.normal_matrix, 0, m * m * sizeof(double))
        memset(self.coefficients, 0, m * sizeof(double))
        for e in range(self.n_points):
            point = self.points + e * (self.size + 1)
            ratio = max(self.log_ratio_at(point, point[self.size], z) - origin, self.lowest)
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

    cdef void follow_surrogate(self, Target target, Rng* rng) noexcept nogil:
        cdef Py_ssize_t affordable = <Py_ssize_t>(0.2 * self.cost / (60 + 2 * self.n_terms)), _step
        cdef double* reached = self.other
        cdef double* proposal = self.proposal
        self.enter(target, rng, False)
        cdef double start = self.surrogate(self.z), current = start, value
        memcpy(reached, self.z, self.size * sizeof(double))
        for _step in range(min(max(affordable, 3 * self.rounds), <Py_ssize_t>MOST_STEPS)):
            self.draw_standard(rng, proposal)
            value = self.surrogate(proposal)
            if value > current - exponential(rng):
                current, reached, proposal = value, proposal, reached
        self.n_tried += 1
        if self.try_point(target, 0, reached, self.log_ratio + current - start - exponential(rng)):
            self.n_accepted += current != start
        else:
            self.return_to_x(target)

    cdef bint is_far(self, const double* x, Py_ssize_t i) noexcept nogil:
        """Whether a coordinate is well away from the mode."""
        self.standardise(self.components, x, self.standard)
        return fabs(self.warped[i]) > FAR

    cdef void cross_thin_region(self, Target target, Rng* rng) noexcept nogil:
        """Where the reference is far too thin, an independence step is seldom accepted, and the chain would stick.

        So slice steps are made along each far coordinate. They are confined to that region, which leaves the target
        invariant, and carry the chain to its rim.
        """
        cdef double* x = self.other
        cdef double offset
        cdef Slice window
        cdef Py_ssize_t i
        cdef bint moved = True
        if not self.log_ratio > self.rim:
            return
        for i in range(self.size):
            if not self.is_far(self.x, i):
                continue
            memcpy(x, self.x, self.size * sizeof(double))
            window = open_slice(rng, self.value, WINDOW)
            window.attempts, moved = MOST_SHRINKS, False
            while not moved and next_step(&window, rng):
                x[i] = self.x[i] + window.step
                offset = self.log_ratio_at(x, 0, self.proposal)  # from the log-density to the log ratio
                if self.is_far(x, i):
                    moved = self.try_point(target, 0, self.proposal, max(self.rim, window.level + offset))
        if not moved:
            self.return_to_x(target)

    cdef bint works(self) noexcept nogil:
        """Whether the surrogate has been tried, and is accepted often enough to repay the draws that it repeats."""
        return self.n_accepted >= (0.6 if self.cost == EXPENSIVE else 0.85) * self.n_tried > 0

    cdef void move(self, Target target, Rng* rng, bint target_changed, bint learn) noexcept nogil:
        self.recording, self.n_moves = learn, self.n_moves + 1
        if target_changed:
            self.n_points = self.n_terms = 0
            self.rim = INFINITY
        elif not learn:
            self.enter(target, rng, False)
            self.cross_thin_region(target, rng)
        if self.n_terms and self.n_moves % PLAIN_EVERY:
            self.follow_surrogate(target, rng)
        else:
            Elliptical.move(self, target, rng, target_changed, learn)
        self.recording = False

    cdef void adapt(self, Py_ssize_t iteration, Py_ssize_t warmup) noexcept nogil:
        """The reference stays as it is while a surrogate is in use. None is kept that has not been tried."""
        cdef bint last = iteration + 1 == warmup
        if not self.n_terms:
            Elliptical.adapt(self, iteration, warmup)
        if last and self.n_components == 1:
            self.locate_mode(self.components, self.point)
            self.rim = self.log_ratio_at(self.point, self.components.peak, self.proposal) + RIM
        if last and not self.works():
            self.n_terms = 0
        elif last or iteration + 1 in (3 * warmup // 8, 5 * warmup // 8):
            self.train()

    cdef int exchange(self, Checkpoint kept) except -1:
        if kept.restoring:  # the terms in use are the first of all that there can be
            self.n_points, self.n_components = MOST_POINTS, 1
            self.choose_terms()
        self.n_terms = kept.count(self.n_terms, self.n_terms)
        self.n_moves = kept.count(self.n_moves % PLAIN_EVERY, PLAIN_EVERY)
        self.lowest, self.highest, self.rim = kept.real(self.lowest), kept.real(self.highest), kept.real(self.rim)
        kept.doubles(self.coefficients, self.most_terms)
        Elliptical.exchange(self, kept)
        if self.n != self.size:
            raise CheckpointError()
        return 0
