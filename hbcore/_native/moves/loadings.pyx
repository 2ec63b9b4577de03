"""Updates of the loadings of a term of low rank, whose effects are u = Lambda v + s e in each level.

Lambda is not anchored, since a rotation changes neither the prior nor the likelihood; results are rotated afterwards.
A row (loadings, s) of n values has a uniform direction, and its length has the prior p of an sd, so its density is
p(sd) / sd^(n - 1). Given v, a row is drawn with u held and then with e held (Yu and Meng, 2011). Whole columns of
Lambda are stretched and sheared with u held (Ghosh and Dunson, 2009), which is what those two do slowly.
"""

from libc.math cimport INFINITY, exp, fabs, isfinite, log, sqrt
from libc.string cimport memcpy, memset

from hbcore._native.base.arena cimport copy_of
from hbcore._native.base.rng cimport exponential, normal, uniform
from hbcore._native.base.simd cimport axpy, cloned_void, dot
from hbcore._native.distributions.densities cimport log_density
from hbcore._native.linalg cimport dense
from hbcore._native.mcmc.checkpoint cimport Checkpoint
from hbcore._native.mcmc.covariance cimport CovariancePrior, ScalePrior
from hbcore._native.mcmc.slice cimport Slice, next_step, open_slice
from hbcore._native.mcmc.sweep cimport Watch, sweeps_needed
from hbcore._native.mme.gram cimport Block as GramBlock
from hbcore._native.mme.gram cimport Gram, between_levels
from hbcore._native.moves.state cimport PARAMETERS, Block, Move, State
from hbcore._native.moves.transport cimport GlmState
from hbcore._native.terms.factors cimport Factors

import numpy as np

cdef double WINDOW = 8  # of a slice, in conditional standard deviations


def loading_moves(State state not None):
    """One for each term of low rank. They go before the blocks in the list, and are made after them."""
    kind = ItemLoadings if isinstance(state, GlmState) else Loadings
    return [kind(state, t) for t in range(state.setup.n_terms)
            if state.setup.terms[t].prior.structure != NULL
            and isinstance(<object>state.setup.terms[t].prior.structure, Factors)]


cdef class Loadings(Move):
    """Arrays over the levels have a row of m values for each column or factor, in the formula's columns."""

    cdef Block block
    cdef Gram gram
    cdef Factors factors
    cdef const CovariancePrior* prior
    cdef Py_ssize_t factor, k, d, n, m, width, first_column, first_coordinate
    cdef double* rows         # the block's coordinates: k rows of n
    cdef double* from_standard
    cdef double* u
    cdef double* v            # a row of ones precedes its d rows, and e for the column in hand follows them
    cdef double* noise        # v given u, standardised. It is independent of all else, so other moves leave it valid
    cdef double* related      # K times each row of v, where K is the precision among the levels
    cdef double* squares      # v K v'
    cdef double* curvature    # with `slope`, a quadratic log-likelihood of the change in a row
    cdef double* slope
    cdef double* before       # the row before its update, and then before the latest step
    cdef double* column       # the one in hand, in the equations' columns
    cdef double* residuals    # the working model's score for the effects; this and the next cover the equations
    cdef double* spare
    cdef double* change
    cdef double* work         # k x k and k more

    def __init__(self, State state not None, Py_ssize_t term):
        cdef Py_ssize_t f = state.setup.terms[term].factor, t
        Move.__init__(self, state)
        self.block, self.prior = <Block>state.block_of_factor[f], &state.setup.terms[term].prior
        self.factors = <Factors>self.prior.structure
        cdef Py_ssize_t k = self.prior.k, d = self.factors.rank, m = state.gram.n_levels[f]
        self.factor, self.k, self.d, self.n, self.m = f, k, d, self.factors.n_in_row, m
        self.width, self.first_column = state.gram.width[f], state.setup.terms[term].start
        self.gram, self.first_coordinate = state.gram, self.block.place_of(f)
        for t in range(term):
            if state.setup.terms[t].factor == f:
                self.first_coordinate += state.setup.terms[t].prior.size
        self.from_standard = self.arena.hold_doubles(np.linalg.inv(copy_of(self.prior.to_standard, (k, k))), k * k)
        self.u = self.arena.doubles(k * m)
        self.v = self.arena.hold_doubles(np.ones((d + 2) * m), (d + 2) * m) + m
        self.noise, self.related = self.arena.doubles(d * m), self.arena.doubles((d + 1) * m)
        self.squares, self.curvature = self.arena.doubles(d * d), self.arena.doubles((d + 1) ** 2)
        self.slope, self.before = self.arena.doubles(d + 1), self.arena.doubles(2 * d + 2)
        self.residuals, self.spare = self.arena.doubles(state.gram.size), self.arena.doubles(state.gram.size)
        self.column, self.change = self.arena.doubles(k), self.arena.doubles(m)
        self.work, self.watches = self.arena.doubles(k * k + k), <Watch*>self.arena.zeros(k * sizeof(Watch))

    cdef Py_ssize_t prepare(self, Py_ssize_t iteration, Py_ssize_t warmup) except -1 nogil:
        """Take the rows from the block's kernel, and start each in a random direction."""
        cdef Py_ssize_t a, b
        cdef double* row
        cdef double sd, length
        cdef const ScalePrior* scale
        if iteration > 0:
            return 0 < iteration == warmup // 4  # the other coordinates' kernel is fitted again, at typical loadings
        for a in range(self.k):
            row, scale = self.block.kernel.x + self.first_coordinate + a * self.n, self.prior.scales + a
            for b in range(self.n):
                self.block.kernel.choose(self.first_coordinate + a * self.n + b, False)
                row[b] = normal(self.state.rng)
            sd = self.prior.start[a] / sqrt(self.k)
            if not scale.lower < (sd * sd if scale.on_variance else sd) < scale.upper:
                sd = min(0.5 * (scale.lower + scale.upper), 2 * scale.lower if scale.lower else INFINITY)
                sd = sqrt(sd) if scale.on_variance else sd
            length = sqrt(dot(row, row, self.n))
            for b in range(self.n):
                row[b] *= sd / length
        return 0

    cdef Py_ssize_t watch(self, Py_ssize_t count) noexcept nogil:
        cdef Py_ssize_t a
        for a in range(self.k):
            self.work[a] = sqrt(dot(self.rows + a * self.n, self.rows + a * self.n, self.n))
        return sweeps_needed(self.watches, self.work, self.k, count)

    cdef int exchange(self, Checkpoint kept) except -1:
        return kept.doubles(self.noise, self.d * self.m)

    cdef inline double* term_of(self, double* vector, Py_ssize_t level) noexcept nogil:
        """A level's part of a vector over the equations."""
        return vector + self.gram.first[self.factor] + level * self.width + self.first_column

    cdef double row_prior(self, Py_ssize_t a) noexcept nogil:
        cdef const ScalePrior* scale = self.prior.scales + a
        cdef double variance = dot(self.rows + a * self.n, self.rows + a * self.n, self.n)
        if self.prior.to_prior != NULL:
            variance *= self.prior.to_prior[a * self.k + a] ** 2
        cdef double value = variance if scale.on_variance else sqrt(variance)
        if not scale.lower < value < scale.upper:
            return -INFINITY
        return (log_density(scale.density, value, scale.parameters)
                - 0.5 * (self.n - 1 - scale.on_variance) * log(variance))

    cdef void relate(self, const double* x, double* out) noexcept nogil:
        """out = K x."""
        cdef const Py_ssize_t* start = self.gram.precisions[self.factor].start
        cdef const double* values = self.gram.precisions[self.factor].values
        cdef Py_ssize_t level, e
        for level in range(self.m):
            if start == NULL:
                out[level] = x[level] * (1 if values == NULL else values[level])
                continue
            out[level] = 0
            for e in range(start[level], start[level + 1]):
                out[level] += values[e] * x[self.gram.precisions[self.factor].columns[e]]

    cdef void redraw(self, double* x) noexcept nogil:
        """A Gibbs sweep for N(0, inv(K)), which is an exact draw if the levels are independent."""
        cdef const Py_ssize_t* start = self.gram.precisions[self.factor].start
        cdef const double* values = self.gram.precisions[self.factor].values
        cdef Py_ssize_t level, e, other
        cdef double own, total
        for level in range(self.m):
            own, total = 1 if values == NULL or start != NULL else values[level], 0
            if start != NULL:
                for e in range(start[level], start[level + 1]):
                    other = self.gram.precisions[self.factor].columns[e]
                    if other == level:
                        own = values[e]
                    else:
                        total += values[e] * x[other]
            x[level] = normal(self.state.rng) / sqrt(own) - total / own

    cdef void standardise(self, bint to_noise) noexcept nogil:
        """Find v from `noise`, or the reverse. Given u, its precision is P = I + Lambda' Lambda / s^2."""
        cdef Py_ssize_t d = self.d, m = self.m, a, b, level
        cdef double* lower = self.curvature
        cdef double* x = self.slope
        cdef double weight
        memset(lower, 0, d * d * sizeof(double))
        memset(self.related, 0, d * m * sizeof(double))
        for b in range(d):
            lower[b * d + b] = 1
        for a in range(self.k):
            weight = self.factors.specific(self.rows, self.prior.start, a) ** -2
            for b in range(d):
                axpy(weight * self.rows[a * self.n + b], self.rows + a * self.n, lower + b * d, d)
                axpy(weight * self.rows[a * self.n + b], self.u + a * m, self.related + b * m, m)
        dense.cholesky(lower, d)
        for level in range(m):
            for b in range(d):
                x[b] = self.related[b * m + level]
            dense.solve_lower(lower, d, x, 1)
            for b in range(d):
                if to_noise:
                    self.noise[b * m + level] = -x[b]
                    for a in range(b, d):
                        self.noise[b * m + level] += lower[a * d + b] * self.v[a * m + level]
                x[b] += self.noise[b * m + level]
            dense.solve_upper(lower, d, x, 1)
            for b in range(d):
                self.v[b * m + level] = x[b]

    cdef void find_squares(self) noexcept nogil:
        cdef Py_ssize_t d = self.d, m = self.m, b, c
        for b in range(d):
            self.relate(self.v + b * m, self.related + b * m)
            for c in range(d):
                self.squares[b * d + c] = dot(self.related + b * m, self.v + c * m, m)

    cdef double column_prior(self, Py_ssize_t b, Py_ssize_t c, double t, bint move) noexcept nogil:
        """The log prior with t times column b of Lambda added to column c, which is done if `move`."""
        cdef Py_ssize_t a
        cdef double total = 0, old
        for a in range(self.k):
            old = self.rows[a * self.n + c]
            self.rows[a * self.n + c] += t * self.rows[a * self.n + b]
            if not move:
                total += self.row_prior(a)
                self.rows[a * self.n + c] = old
        return total

    cdef void move_column(self, Py_ssize_t b, Py_ssize_t c) noexcept nogil:
        """Add a multiple of column b to column c, or if they are one, stretch it. v makes up for the change."""
        cdef Py_ssize_t m = self.m
        cdef double slope = self.squares[b * self.d + c], curvature = self.squares[c * self.d + c], t, gain
        cdef Slice window = open_slice(self.state.rng, self.column_prior(b, c, 0, False),
                                       WINDOW / sqrt(m if b == c else curvature))
        while next_step(&window, self.state.rng):
            t = window.step
            gain = t * (slope - 0.5 * t * curvature)
            if b == c:
                gain, t = (self.k - m) * t + 0.5 * curvature * (1 - exp(-2 * t)), exp(t) - 1
            if self.column_prior(b, c, t, False) + gain > window.level:
                self.column_prior(b, c, t, True)
                axpy(-t / (1 + t) if b == c else -t, self.v + c * m, self.v + b * m, m)
                self.find_squares()
                return

    cdef void move_columns(self) noexcept nogil:
        cdef Py_ssize_t b, c
        self.find_squares()
        for c in range(self.d):
            for b in range(self.d):
                self.move_column(b, c)

    cdef double gain(self, Py_ssize_t a, Py_ssize_t count) noexcept nogil:
        """In the quadratic log-likelihood, from the change in the first `count` values of row a."""
        cdef const double* row = self.rows + a * self.n
        cdef double total = 0, slope
        cdef Py_ssize_t b, c
        for b in range(count):
            slope = self.slope[b]
            for c in range(count):
                slope -= 0.5 * self.curvature[b * count + c] * (row[c] - self.before[c])
            total += slope * (row[b] - self.before[b])
        return total

    cdef void move_row(self, Py_ssize_t a, Py_ssize_t count) noexcept nogil:
        """Slice steps on one of the first `count` values, or on their scale, chosen at random."""
        cdef double* row = self.rows + a * self.n
        cdef double* latest = self.before + self.n
        cdef Py_ssize_t b, c, _step
        cdef Slice window
        memcpy(self.before, row, self.n * sizeof(double))
        for _step in range(2 * count + 2):
            b = <Py_ssize_t>(uniform(self.state.rng) * (count + 1))
            memcpy(latest, row, count * sizeof(double))
            window = open_slice(self.state.rng, self.row_prior(a) + self.gain(a, count), 3 if b >= count else
                                WINDOW / sqrt(max(self.curvature[b * count + b], 0) + self.prior.start[a] ** -2))
            while next_step(&window, self.state.rng):
                for c in range(count):
                    row[c] = latest[c] * exp(window.step) if b >= count else latest[c] + window.step * (c == b)
                if self.row_prior(a) + self.gain(a, count) + (b >= count) * count * window.step > window.level:
                    break
                memcpy(row, latest, count * sizeof(double))

    cdef void find_specific(self, Py_ssize_t a) noexcept nogil:
        """Set e for column a."""
        cdef double* e = self.v + self.d * self.m
        cdef double sd = self.rows[a * self.n + self.d]
        cdef Py_ssize_t b
        memset(e, 0, self.m * sizeof(double))
        axpy(1 / sd, self.u + a * self.m, e, self.m)
        for b in range(self.d):
            axpy(-self.rows[a * self.n + b] / sd, self.v + b * self.m, e, self.m)

    cdef void move_given_effects(self, Py_ssize_t a) noexcept nogil:
        """Column a of u is a regression on v, whose errors have the specific sd."""
        cdef Py_ssize_t d = self.d, m = self.m, b
        cdef double* specific = self.rows + a * self.n + d
        cdef double sd = specific[0]
        self.find_specific(a)
        for b in range(d):
            self.slope[b] = dot(self.related + b * m, self.v + d * m, m) / sd
        for b in range(d * d):
            self.curvature[b] = self.squares[b] / (sd * sd)
        self.move_row(a, d)
        self.find_specific(a)
        self.relate(self.v + d * m, self.change)
        cdef double half = 0.5 * dot(self.change, self.v + d * m, m)
        cdef Slice window = open_slice(self.state.rng, self.row_prior(a) - half, WINDOW / sqrt(m))
        while next_step(&window, self.state.rng):
            specific[0] = sd * exp(window.step)
            if self.row_prior(a) + (1 - m) * window.step - half * exp(-2 * window.step) > window.level:
                return
        specific[0] = sd

    cdef void along_column(self, double* vector, double* out) noexcept nogil:
        """Each level's part of a vector over the equations, times `column`."""
        cdef Py_ssize_t level
        for level in range(self.m):
            out[level] = dot(self.column, self.term_of(vector, level), self.k)

    cdef void choose(self, Py_ssize_t a) noexcept nogil:
        """Set `column` and e."""
        if self.factors.has_specific:
            self.find_specific(a)
        self.choose_column(a)

    cdef void choose_column(self, Py_ssize_t a) noexcept nogil:
        cdef Py_ssize_t c
        for c in range(self.k):
            self.column[c] = self.prior.to_standard[c * self.k + a]

    cdef void add_along(self, const double* x, double* vector) noexcept nogil:
        """Add x times `column` to each level's effects."""
        cdef Py_ssize_t level
        for level in range(self.m):
            axpy(x[level], self.column, self.term_of(vector, level), self.k)

    cdef void clear_spare(self) noexcept nogil:
        memset(self.spare + self.gram.first[self.factor], 0, self.m * self.width * sizeof(double))

    cdef void find_curvature(self, const double* x, Py_ssize_t count, double precision, double* out) noexcept nogil:
        """That of the working model, for effects along `column` that are combinations of the rows of x."""
        cdef Py_ssize_t b, c
        for b in range(count):
            self.clear_spare()
            add_products(self, precision, x + b * self.m, self.spare)
            self.along_column(self.spare, self.change)
            for c in range(count):
                out[b * count + c] = dot(self.change, x + c * self.m, self.m)

    cdef void follow_row(self, Py_ssize_t a, const double* before) noexcept nogil:
        """Give the effects the change in row a, with v and e held. It is left in `change`."""
        cdef Py_ssize_t b
        memset(self.change, 0, self.m * sizeof(double))
        for b in range(self.n):
            axpy(self.rows[a * self.n + b] - before[b], self.v + b * self.m, self.change, self.m)
        self.add_along(self.change, self.state.u)
        axpy(1, self.change, self.u + a * self.m, self.m)

    cdef void move_given_scores(self) noexcept nogil:
        """With v and e held, a row changes one effect of each level. The working model is the true one."""
        cdef Py_ssize_t f = self.factor, a, b
        cdef Py_ssize_t* first = self.gram.first
        cdef double precision = 1 / self.state.scalar ** 2
        memcpy(self.residuals + first[f], self.state.right_side + first[f], (first[f + 1] - first[f]) * sizeof(double))
        for b in range(self.gram.n_factors + 1):
            self.gram.multiply(f, b, -1, self.state.u, self.residuals)
        for a in range(self.k):
            if self.cancelled[0]:
                return
            self.choose(a)
            self.along_column(self.residuals, self.change)
            for b in range(self.n):
                self.slope[b] = precision * dot(self.change, self.v + b * self.m, self.m)
            self.find_curvature(self.v, self.n, precision, self.curvature)
            self.move_row(a, self.n)
            self.follow_row(a, self.before)
            add_products(self, -1, self.change, self.residuals)

    cdef int update(self, bint settle, bint _learn) except -1 nogil:
        cdef Py_ssize_t k = self.k, m = self.m, level, a, b
        self.rows = self.block.kernel.x + self.first_coordinate
        if settle:  # there may be no effects yet
            return 0
        self.state.refresh()
        for level in range(m):
            for a in range(k):
                self.u[a * m + level] = dot(self.from_standard + a * k, self.term_of(self.state.u, level), k)
        for b in range(self.d):
            self.redraw(self.noise + b * m)
        self.standardise(False)
        self.move_columns()
        if self.factors.has_specific:
            for a in range(k):
                self.move_given_effects(a)
        self.move_given_scores()
        self.standardise(True)
        self.block.set_parameters(self.block.kernel.x, self.block.unit != 1)
        self.state.changed(PARAMETERS)
        return 0


cdef cloned_void add_products(Loadings self, double scale, const double* x, double* out) noexcept nogil:
    """Add to the term's part of `out` scale Z'WZ times the effects that are x along `column`."""
    cdef const GramBlock* between = between_levels(self.gram, self.factor)
    cdef Py_ssize_t k = self.k, width = self.width, corner = self.first_column * (width + 1), level, e, a, c
    cdef const double* blocks = self.gram.values_of(self.factor, self.factor) + corner
    cdef const double* others = self.gram.values + between.offset + corner
    cdef double* own
    for c in range(k):
        if not self.column[c]:
            continue
        for level in range(self.m):
            own = self.term_of(out, level)
            axpy(scale * self.column[c] * x[level], blocks + (level * width + c) * width, own, k)
            if between.start != NULL:
                for e in range(between.start[level], between.start[level + 1]):
                    for a in range(k):
                        own[a] += scale * self.column[c] * x[between.columns[e]] * others[(e * width + a) * width + c]


include "glm_loadings.pxi"
