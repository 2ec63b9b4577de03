"""Updates of a large covariance matrix L L' that need no factorisation of the equations.

A level's effects are L v. First L is drawn given the effects, which mixes well where the data determine them. Then it
is drawn given v, which mixes well where they do not (Yu and Meng, 2011). Both are slice steps on one entry or scale of
L at a time, so a sweep costs about one factorisation, where a collapsed update of k columns needs some k^2 of them.

Half-t or other priors p on the sds, with LKJ(eta) correlations, give L the density

    prod over a of  L[a, a]^(k - a + 2 eta - 2)  p(sd[a]) / sd[a]^(k + 2 eta - 2)

and an inverse Wishart gives it prod L[a, a]^(k - a - df - k - 1) exp(-trace(scale inv(L L')) / 2), counting a from 0.
"""

cimport cython
from libc.math cimport INFINITY, asinh, exp, isfinite, log, sqrt
from libc.string cimport memcpy, memset

from hbcore._native.base.arena cimport copy_of
from hbcore._native.base.rng cimport exponential, uniform
from hbcore._native.base.simd cimport axpy, cloned_void, dot
from hbcore._native.distributions.densities cimport log_density
from hbcore._native.linalg cimport dense
from hbcore._native.mcmc.covariance cimport CovariancePrior, ScalePrior, log_prior
from hbcore._native.mcmc.slice cimport Slice, next_step, open_slice
from hbcore._native.mcmc.sweep cimport Watch, sweeps_needed
from hbcore._native.mme.gram cimport between_levels
from hbcore._native.moves.state cimport PARAMETERS, Block, Move, State, TermPrior
from hbcore._native.moves.transport cimport GlmState

import numpy as np

cdef enum:
    FEWEST_COLUMNS = 4
    MANY_COORDINATES = 30
    FEWEST_WATCHED = 30  # steps from which to judge a coordinate's mixing

cdef double WINDOW = 8  # of a slice, in conditional standard deviations
# A coordinate returns to the block's kernel if 1 - its lag-one autocorrelation is below these. The limit is higher for
# an sd: one that may be near zero has a long tail on the log scale, which a short run seldom sees.
cdef double SLOW_SD = 0.3, SLOW_CORRELATION = 0.15
cdef double DUTY = 0.5  # the share of sweeps in which the kernel acts, while no coordinate has returned to it


def interweavings(State state not None):
    """A move for each term that gains from one. They go first in the list, and are made after all the others.

    The collapsed update is better while the block has few coordinates, or enough levels to make them nearly normal.
    """
    cdef TermPrior* term
    cdef Py_ssize_t t, f, size
    moves = []
    for t in range(state.setup.n_terms):
        term, f = state.setup.terms + t, state.setup.terms[t].factor
        if term.prior.structure != NULL or state.has_local_scales[f] or between_levels(state.gram, f).n_entries:
            continue
        if state.gram.precision(f) is not None or state.block_of_factor[f] == NULL:  # constrained, or sums of markers
            continue
        size = (<Block>state.block_of_factor[f]).kernel.size
        if term.prior.k >= FEWEST_COLUMNS and (size > MANY_COORDINATES or 8 * state.gram.n_levels[f] < size * size):
            moves.append(Interweaving(state, t))
    return moves


@cython.final
cdef class Interweaving(Move):
    """L and the effects are held in the columns that the prior describes."""

    cdef Block block
    cdef GlmState glm         # the state, if its working model is only an approximation
    cdef const CovariancePrior* prior
    cdef Py_ssize_t factor, k, m, width, first_column, first_coordinate
    cdef double power         # of det(L) in the prior
    cdef double* to_prior     # from the equations' columns
    cdef double* lower        # L
    cdef double* whitened     # v, as k rows of m levels
    cdef double* squares      # V K V', where K is the precision among the levels
    cdef double* variances    # the diagonal of L L'
    cdef double* residuals    # the working model's score for the effects; this and the next cover the equations
    cdef double* effects
    cdef double* pull         # for each level, the fall in its residuals when one of its effects rises by one
    cdef double* scores       # this and the next three are for that effect of each level
    cdef double* information
    cdef double* change
    cdef double* direction
    cdef double* saved        # k values
    cdef double* work         # k x k values

    def __init__(self, State state not None, Py_ssize_t term):
        if not 0 <= term < state.setup.n_terms or state.block_of_factor[state.setup.terms[term].factor] == NULL:
            raise ValueError("there is no such term, or it has no block yet")
        cdef Py_ssize_t f = state.setup.terms[term].factor, k = state.setup.terms[term].prior.k, t
        cdef Py_ssize_t m = state.gram.n_levels[f]
        Move.__init__(self, state)
        self.block, self.prior = <Block>state.block_of_factor[f], &state.setup.terms[term].prior
        self.glm = state if isinstance(state, GlmState) else None
        self.factor, self.k, self.m, self.width = f, k, m, state.gram.width[f]
        self.first_column, self.first_coordinate = state.setup.terms[term].start, self.block.place_of(f)
        for t in range(term):
            if state.setup.terms[t].factor == f:
                self.first_coordinate += state.setup.terms[t].prior.size
        self.power = 2 * self.prior.eta - 2 if self.prior.scales != NULL else -self.prior.wishart_df - k - 1
        self.to_prior = self.arena.hold_doubles(np.linalg.inv(copy_of(self.prior.to_standard, (k, k))), k * k)
        self.lower, self.squares = self.arena.doubles(k * k), self.arena.doubles(k * k)
        self.variances, self.saved, self.work = self.arena.doubles(k), self.arena.doubles(k), self.arena.doubles(k * k)
        self.whitened, self.pull = self.arena.doubles(k * m), self.arena.doubles(m * k)
        self.residuals, self.effects = self.arena.doubles(state.gram.size), self.arena.doubles(state.gram.size)
        self.scores, self.information = self.arena.doubles(m), self.arena.doubles(m)
        self.change, self.direction = self.arena.doubles(m), self.arena.doubles(m)
        self.watches = <Watch*>self.arena.zeros(self.prior.size * sizeof(Watch))

    cdef Py_ssize_t prepare(self, Py_ssize_t iteration, Py_ssize_t warmup) except -1 nogil:
        """Take the term from the block's kernel at first, and later hand back the coordinates that prove slow."""
        cdef Py_ssize_t count = iteration - warmup // 16, last = 3 * warmup // 8, i
        cdef bint any_slow = False
        cdef double slow
        if iteration == 0:
            self.block.kernel.duty = DUTY
            for i in range(self.prior.size):
                self.block.kernel.choose(self.first_coordinate + i, False)
        elif count > 0 and iteration <= last:
            self.watch(count)
        if iteration != last:
            return 0 < iteration == warmup // 16  # by then the chain has reached a typical covariance
        for i in range(self.prior.size):
            slow = SLOW_SD if i < self.k else SLOW_CORRELATION
            if count >= FEWEST_WATCHED and self.watches[i].jumps < 2 * slow * self.watches[i].squares:
                self.block.kernel.choose(self.first_coordinate + i, True)
                self.block.kernel.duty, any_slow = 1, True
        memset(self.watches, 0, self.prior.size * sizeof(Watch))
        return any_slow

    cdef Py_ssize_t watch(self, Py_ssize_t count) noexcept nogil:
        """Follow the log sds and the correlations, in the order of the coordinates that stand for them."""
        cdef Py_ssize_t k = self.k, a, b
        for a in range(k):
            self.variances[a] = dot(self.lower + a * k, self.lower + a * k, a + 1)
            self.work[a] = log(self.variances[a])
            for b in range(a):
                self.work[k + a * (a - 1) // 2 + b] = (dot(self.lower + a * k, self.lower + b * k, b + 1)
                                                       / sqrt(self.variances[a] * self.variances[b]))
        return sweeps_needed(self.watches, self.work, self.prior.size, count)

    cdef inline double* term_of(self, double* vector, Py_ssize_t level) noexcept nogil:
        """A level's part of a vector over the equations."""
        return vector + self.state.gram.first[self.factor] + level * self.width + self.first_column

    cdef inline double sd_density(self, Py_ssize_t a, double variance) noexcept nogil:
        """The log of row a's factor p(sd) / sd^(k + 2 eta - 2)."""
        if self.prior.scales == NULL:
            return 0
        cdef const ScalePrior* scale = self.prior.scales + a
        cdef double value = variance if scale.on_variance else sqrt(variance)
        if not scale.lower < value < scale.upper:
            return -INFINITY
        return (log_density(scale.density, value, scale.parameters)
                - 0.5 * (self.k + self.power - scale.on_variance) * log(variance))

    cdef void whiten_wishart(self) noexcept nogil:
        """Set the rows of `work` to the columns of inv(L) times the root of the inverse Wishart's scale."""
        memcpy(self.work, self.prior.wishart_root, self.k * self.k * sizeof(double))
        dense.solve_lower(self.lower, self.k, self.work, self.k)

    cdef void whiten(self) noexcept nogil:
        """Find v from the effects, for the present L. It is left in `pull` too, level by level."""
        cdef Py_ssize_t k = self.k, level, a
        for level in range(self.m):
            for a in range(k):
                self.pull[level * k + a] = dot(self.to_prior + a * k, self.term_of(self.state.u, level), k)
        dense.solve_lower(self.lower, k, self.pull, self.m)
        for a in range(k):
            self.variances[a] = dot(self.lower + a * k, self.lower + a * k, a + 1)
            for level in range(self.m):
                self.whitened[a * self.m + level] = self.pull[level * k + a]

    cdef void find_squares(self) noexcept nogil:
        """After `whiten`. An inverse Wishart prior adds to them as further levels would."""
        cdef Py_ssize_t k = self.k, level
        for level in range(self.m):
            memcpy(self.term_of(self.effects, level), self.pull + level * k, k * sizeof(double))
        self.state.gram.apply_precision(self.factor, self.effects, self.residuals)
        for level in range(self.m):
            memcpy(self.pull + level * k, self.term_of(self.residuals, level), k * sizeof(double))
        dense.product(self.whitened, False, self.pull, k, self.m, k, self.squares)
        if self.prior.scales == NULL:
            self.whiten_wishart()
            for level in range(k * k):
                axpy(self.work[level], self.work + level - level % k, self.squares + level % k * k, k)

    cdef double column_density(self, Py_ssize_t b, Py_ssize_t c, double t, bint move) noexcept nogil:
        """The sds' part of the log prior with t times column b of L added to column c, which is done if `move`."""
        cdef Py_ssize_t k = self.k, a
        cdef double total = 0, old, new, variance
        for a in range(b, k):
            old = self.lower[a * k + c]
            new = old + t * self.lower[a * k + b]
            variance = max(self.variances[a] - old * old, 0) + new * new
            if move:
                self.lower[a * k + c], self.variances[a] = new, variance
            else:
                total += self.sd_density(a, variance)
        return total

    cdef void shear_column(self, Py_ssize_t b, Py_ssize_t c) noexcept nogil:
        """Add a multiple of a later column b to column c. To hold the effects, v[b] loses that multiple of v[c]."""
        cdef Py_ssize_t k = self.k, a
        cdef double slope = self.squares[b * k + c], curvature = self.squares[c * k + c], t
        cdef Slice window = open_slice(self.state.rng, self.column_density(b, c, 0, False), WINDOW / sqrt(curvature))
        while next_step(&window, self.state.rng):
            t = window.step
            if self.column_density(b, c, t, False) + t * (slope - 0.5 * t * curvature) > window.level:
                self.column_density(b, c, t, True)
                axpy(-t, self.squares + c * k, self.squares + b * k, k)
                for a in range(k):
                    self.squares[a * k + b] -= t * self.squares[a * k + c]
                return

    cdef void scale_column(self, Py_ssize_t c) noexcept nogil:
        """Multiply column c by a factor. To hold the effects, v[c] is divided by it."""
        cdef Py_ssize_t k = self.k, a
        cdef double power = 2 * (k - c) + self.power - self.m, half = 0.5 * self.squares[c * k + c], factor
        cdef Slice window = open_slice(self.state.rng, self.column_density(c, c, 0, False) - half,
                                       WINDOW / sqrt(self.m))
        while next_step(&window, self.state.rng):
            factor = exp(window.step)
            if self.column_density(c, c, factor - 1, False) + power * window.step - half / factor ** 2 > window.level:
                self.column_density(c, c, factor - 1, True)
                for a in range(k):
                    self.squares[a * k + c] /= factor
                    self.squares[c * k + a] /= factor
                return

    cdef double row_density(self, Py_ssize_t a, Py_ssize_t b, double t) noexcept nogil:
        """Set row a of L to `saved` with t added to entry b, or if b > a times exp(t). Returns the log prior."""
        cdef Py_ssize_t k = self.k, c
        cdef double* row = self.lower + a * k
        cdef double total = 0, factor = exp(t) if b > a else 1
        for c in range(a + 1):
            row[c] = factor * self.saved[c]
        if b > a:
            total = (a + 1) * t  # the Jacobian
        else:
            row[b] += t
        if b >= a:
            total += (k - a + self.power) * log(row[a]) if row[a] > 0 else -INFINITY
        if self.prior.scales != NULL:
            return total + self.sd_density(a, dot(row, row, a + 1))
        self.whiten_wishart()
        return total - 0.5 * dot(self.work, self.work, k * k)

    cdef double move_entry(self, Py_ssize_t a, Py_ssize_t b) noexcept nogil:
        """With v held, move L[a, b], or if b > a the scale of the row. Returns the gain in the working likelihood."""
        cdef Py_ssize_t m = self.m, level, c
        cdef double* row = self.lower + a * self.k
        cdef const double* direction = self.direction if b > a else self.whitened + b * m
        cdef double curvature = 0, others = 0, width = 4, length, gain
        if b > a:
            dense.product(self.whitened, True, row, m, a + 1, 1, self.direction)
        cdef double slope = dot(self.scores, direction, m)
        for level in range(m):
            curvature += self.information[level] * direction[level] * direction[level]
        if b <= a:  # the prior keeps an entry to about the size of the row's others
            for c in range(a + 1):
                others += row[c] * row[c] * (c != b)
            width = WINDOW / sqrt(curvature + a / others)
        memcpy(self.saved, row, (a + 1) * sizeof(double))
        cdef Slice window = open_slice(self.state.rng, self.row_density(a, b, 0), width)
        while next_step(&window, self.state.rng):
            length = exp(window.step) - 1 if b > a else window.step
            gain = length * (slope - 0.5 * length * curvature)
            if self.row_density(a, b, window.step) + gain > window.level:
                for level in range(m):
                    self.scores[level] -= length * self.information[level] * direction[level]
                    self.change[level] += length * direction[level]
                return gain
        self.row_density(a, b, 0)
        return 0

    cdef void move_row(self, Py_ssize_t a, double* log_likelihood) noexcept nogil:
        """Move row a of L with v held, which changes one effect of each level.

        The steps are made in one order or its reverse, at random, so that together they are reversible. If the
        working model is an approximation, they are then a proposal that the true likelihood can judge.
        """
        cdef Py_ssize_t k = self.k, level, c
        cdef double* column = self.squares         # of the effect, in the equations' columns
        cdef double* before = self.squares + k
        cdef double gain = 0
        cdef bint is_reversed = uniform(self.state.rng) < 0.5
        for c in range(k):
            column[c], before[c] = self.prior.to_standard[c * k + a], self.lower[a * k + c]
        project_levels(self, column)
        for c in range(a == 0, a + 2):  # the first row has only its scale
            gain += self.move_entry(a, a + 1 + (a == 0) - c if is_reversed else c)
        if self.glm is not None and not self.is_accepted(column, gain, log_likelihood):
            memcpy(self.lower + a * k, before, k * sizeof(double))
            return
        for level in range(self.m):
            axpy(self.change[level], column, self.term_of(self.state.u, level), k)
            axpy(-self.change[level], self.pull + level * k, self.term_of(self.residuals, level), k)

    cdef bint is_accepted(self, const double* column, double expected_gain, double* log_likelihood) noexcept nogil:
        cdef Py_ssize_t n = self.glm.rows.n, level, c
        for level in range(self.m):
            for c in range(self.k):
                self.term_of(self.effects, level)[c] = self.change[level] * column[c]
        memcpy(self.glm.other_eta, self.glm.eta, n * sizeof(double))
        self.glm.rows.predict(self.factor, 1, self.effects, self.glm.other_eta)
        cdef double value = self.glm.likelihood.values(self.glm.other_eta, self.glm.scalar, self.glm.other_values)
        if not (isfinite(value) and value - log_likelihood[0] - expected_gain > -exponential(self.state.rng)):
            return False
        log_likelihood[0] = value
        memcpy(self.glm.eta, self.glm.other_eta, n * sizeof(double))
        return True

    cdef void set_coordinates(self, double* x) noexcept nogil:
        """Set the kernel's coordinates from L: the inverse of the map in `log_prior`."""
        cdef Py_ssize_t k = self.k, a, b
        cdef const ScalePrior* scale
        cdef double left
        for a in range(k):
            left = self.lower[a * k + a] ** 2
            for b in range(a - 1, -1, -1):
                x[k + a * (a - 1) // 2 + b] = asinh(self.lower[a * k + b] / sqrt(left))
                left += self.lower[a * k + b] ** 2
            x[a] = 0.5 * log(left)
            if self.prior.scales != NULL:
                scale = self.prior.scales + a
                left = left if scale.on_variance else sqrt(left)
                if scale.upper < INFINITY:
                    x[a] = log((left - scale.lower) / (scale.upper - left))
                else:
                    x[a] = log(left - scale.lower) / (1 + scale.on_variance)

    cdef int update(self, bint settle, bint _learn) except -1 nogil:
        cdef Py_ssize_t k = self.k, f = self.factor, a, b
        cdef Py_ssize_t* first = self.state.gram.first
        cdef double* x = self.block.kernel.x + self.first_coordinate
        cdef double log_likelihood = 0
        if settle:  # there may be no effects yet
            return 0
        self.state.refresh()
        log_prior(self.prior, x, self.work, self.lower)
        self.whiten()
        self.find_squares()
        for a in range(k):
            self.scale_column(a)
            for b in range(a + 1, k):
                self.shear_column(b, a)

        self.whiten()
        memcpy(self.residuals + first[f], self.state.right_side + first[f], (first[f + 1] - first[f]) * sizeof(double))
        for b in range(self.state.gram.n_factors + 1):
            self.state.gram.multiply(f, b, -1, self.state.u, self.residuals)
        if self.glm is not None:
            log_likelihood = self.glm.likelihood.values(self.glm.eta, self.glm.scalar, self.glm.other_values)
            for a in range(self.m):
                for b in range(k):
                    self.term_of(self.glm.v, a)[b] = self.whitened[b * self.m + a]
        for a in range(k):
            if not self.cancelled[0]:
                self.move_row(a, &log_likelihood)
        self.set_coordinates(x)
        self.block.set_parameters(self.block.kernel.x, self.block.unit != 1)
        self.state.changed(PARAMETERS)
        return 0


cdef cloned_void project_levels(Interweaving self, const double* column) noexcept nogil:
    """Set `pull`, `scores` and `information` for the effect that is this combination of the term's columns."""
    cdef Py_ssize_t k = self.k, width = self.width, level, c
    cdef const double* blocks = self.state.gram.values_of(self.factor, self.factor) + self.first_column * (width + 1)
    cdef double precision = 1 if self.glm is not None else 1 / self.state.scalar ** 2
    cdef double* pull
    memset(self.pull, 0, self.m * k * sizeof(double))
    memset(self.change, 0, self.m * sizeof(double))
    for level in range(self.m):
        pull = self.pull + level * k
        for c in range(k):
            if column[c]:
                axpy(column[c], blocks + (level * width + c) * width, pull, k)
        self.scores[level] = precision * dot(column, self.term_of(self.residuals, level), k)
        self.information[level] = precision * dot(column, pull, k)
