"""Metropolis moves between the modes that Student-t errors give a level's effect, with the weights integrated out.

There can be a mode at each cluster of the level's rows, and one at zero, where all are outliers. Given the weights, an
effect stays by the rows that it fits now. So a leap proposes a value from near any row, or from near zero. The factor's
sd changes in step with the effects' root mean square, or it would hold them in their present modes.
"""

cimport cython
from libc.math cimport INFINITY, fabs, log, sqrt
from libc.string cimport memcpy, memset

from hbcore._native.base.arena cimport Arena
from hbcore._native.base.rng cimport Rng, exponential, uniform
from hbcore._native.base.simd cimport axpy
from hbcore._native.families.mixture cimport Mixture
from hbcore._native.linalg cimport dense
from hbcore._native.linalg.cholesky cimport LogSum, add_log, sum_of
from hbcore._native.linalg.ordering cimport Lists, transpose
from hbcore._native.mcmc.sweep cimport MOST_SWEEPS
from hbcore._native.mme.rows cimport Rows
from hbcore._native.moves.gaussian cimport RowState
from hbcore._native.moves.state cimport PARAMETERS, Block, Move

import numpy as np

cdef double LEAPING_DF = 2  # below this the errors have no variance, and effects with several modes are the rule
cdef double FAR = 4         # sigmas
cdef double PLAUSIBLE = -5  # a log ratio of acceptance


cdef inline double cauchy(Rng* rng) noexcept nogil:
    """The slope of a point in the unit disc."""
    cdef double x, y
    while True:
        x, y = uniform(rng), 2 * uniform(rng) - 1
        if x > 0 and x * x + y * y < 1:
            return y / x


cdef inline void add_square(double weight, const double* u, Py_ssize_t k, double* products) noexcept nogil:
    cdef Py_ssize_t a
    for a in range(k):
        axpy(weight * u[a], u, products + a * k, k)


@cython.final
cdef class Leaps(Move):
    """For the first column of a factor whose levels are independent, with mean zero.

    The errors' local scales must be drawn afresh before they are next used.
    """

    cdef RowState model
    cdef Rows rows
    cdef Block block       # the one that holds the factor
    cdef Mixture errors
    cdef Py_ssize_t factor, width
    cdef bint found_mode   # a plausible one, far enough away to matter to the sd
    cdef Lists members     # each level's rows, listed when first needed
    cdef const double* root_weights
    cdef double* effects
    cdef double* products  # the sum over levels of precision x u u'
    cdef double* proposed
    cdef double* scratch

    def __init__(self, RowState state not None, Py_ssize_t factor):
        cdef Py_ssize_t k = state.gram.shapes[factor][1]
        Move.__init__(self, state)
        if state.errors is None or state.block_of_factor[factor] == NULL or state.rows.columns[factor] == NULL:
            raise ValueError("leaps need heavy-tailed errors, the factor's block, and one level a row")
        self.model, self.rows, self.errors, self.root_weights = state, state.rows, state.errors, state.root_weights
        self.factor, self.width, self.block = factor, k, <Block>state.block_of_factor[factor]
        self.effects = state.u + state.gram.first[factor]
        self.products, self.proposed = self.arena.doubles(k * k), self.arena.doubles(k * k)
        self.scratch = self.arena.doubles(2 * k * k)

    cdef int list_members(self) except -1:
        cdef Arena scratch = Arena()
        cdef Py_ssize_t n = self.rows.n, f = self.factor
        self.members = transpose(Lists(n, scratch.hold_offsets(np.arange(n + 1), n + 1), self.rows.entry_of_row(f, f)),
                                 self.block.gram.n_levels[f], self.arena)
        return 0

    cdef double log_prior(self, const double* products) noexcept nogil:
        """The log prior density of the block's coordinates, and of effects with these cross-products."""
        cdef Py_ssize_t k = self.width, a
        cdef double* root = self.block.equations.roots[self.factor]
        cdef double* lower = self.scratch
        cdef double* solved = self.scratch + k * k
        cdef double total = self.block.set_parameters(self.block.kernel.x, False)
        dense.multiply(root, False, root, True, k, lower)
        if not dense.cholesky(lower, k):
            return -INFINITY
        memcpy(solved, products, k * k * sizeof(double))
        dense.solve_lower(lower, k, solved, k)
        dense.solve_upper(lower, k, solved, k)
        for a in range(k):
            total -= self.members.n * log(lower[a * k + a]) + 0.5 * solved[a * k + a]
        return total

    cdef double propose(self, Rng* rng, Py_ssize_t level, double sigma, double spread) noexcept nogil:
        """A change in the effect: Cauchy around the value that fits one row, or around zero."""
        cdef Py_ssize_t first = self.members.start[level], count = self.members.start[level + 1] - first
        cdef Py_ssize_t choice = <Py_ssize_t>(uniform(rng) * (count + 1)), row
        if choice >= count:
            return spread * cauchy(rng) - self.effects[level * self.width]
        row = self.members.items[first + choice]
        cdef double z = self.rows.columns[self.factor][row * self.width] * self.root_weights[row]
        return (self.errors.along[row] + sigma * cauchy(rng)) / z if z else 0

    cdef double log_odds(self, Py_ssize_t level, double change, double sigma, double spread) noexcept nogil:
        """The log of the ratio of likelihoods, over that of the proposal's densities."""
        cdef double df = self.errors.values[0], variance = sigma * sigma, u = self.effects[level * self.width]
        cdef double back = spread / (spread * spread + u * u), forth = spread / (spread * spread + (u + change) ** 2)
        cdef double z, before, after, floor
        cdef const double* column = self.rows.columns[self.factor]
        cdef LogSum ratios = LogSum(0, 1)
        cdef Py_ssize_t e, row
        for e in range(self.members.start[level], self.members.start[level + 1]):
            row = self.members.items[e]
            z, floor = column[row * self.width] * self.root_weights[row], df * variance + self.errors.across[row]
            before, after = self.errors.along[row] ** 2, (self.errors.along[row] - z * change) ** 2
            back += fabs(z) * sigma / (variance + before)
            forth += fabs(z) * sigma / (variance + after)
            add_log(&ratios, (floor + before) / (floor + after))
        return 0.5 * (df + 1) * sum_of(ratios) + log(back / forth)

    cdef int update(self, bint settle, bint learn) except -1 nogil:
        """Try one leap for each level."""
        if self.errors.values[0] >= LEAPING_DF:
            return 0
        cdef Rng* rng = self.state.rng
        cdef double sigma = self.state.scalar
        cdef Py_ssize_t k = self.width, level, e, row
        cdef const double* precisions = self.block.gram.precisions[self.factor].values
        cdef const double* column = self.rows.columns[self.factor]
        cdef double* log_sd = self.block.kernel.x + self.block.place_of(self.factor)
        cdef double* errors = self.errors.along
        cdef double* u
        cdef double weight, others, spread, change, odds, prior, held_effect, held_sd, current
        self.model.find_errors()
        if self.members.start == NULL:
            with gil:
                self.list_members()
        memset(self.products, 0, k * k * sizeof(double))
        for level in range(self.members.n):
            add_square(precisions[level] if precisions != NULL else 1, self.effects + level * k, k, self.products)
        current = self.log_prior(self.products)
        for level in range(self.members.n):
            u, weight = self.effects + level * k, precisions[level] if precisions != NULL else 1
            others = self.products[0] - weight * u[0] * u[0]  # which the leap leaves as it is
            if not others > 0:
                continue
            spread = sqrt(others / (weight * self.members.n))
            change = self.propose(rng, level, sigma, spread)
            odds = self.log_odds(level, change, sigma, spread)
            held_effect, held_sd = u[0], log_sd[0]
            memcpy(self.proposed, self.products, k * k * sizeof(double))
            add_square(-weight, u, k, self.proposed)
            u[0] += change
            add_square(weight, u, k, self.proposed)
            log_sd[0] += 0.5 * log(self.proposed[0] / self.products[0])
            prior = self.log_prior(self.proposed)
            odds += prior - current
            if odds > PLAUSIBLE and fabs(change) > FAR * sigma:  # the log sd's own sd is 1 / sqrt(2 levels)
                self.found_mode |= 2 * self.members.n * (log_sd[0] - held_sd) ** 2 > 1
            if not odds > -exponential(rng):
                u[0], log_sd[0] = held_effect, held_sd
                continue
            current, self.products, self.proposed = prior, self.proposed, self.products
            for e in range(self.members.start[level], self.members.start[level + 1]):
                row = self.members.items[e]
                errors[row] -= change * column[row * k] * self.root_weights[row]
        self.block.set_parameters(self.block.kernel.x, False)
        self.state.changed(PARAMETERS)
        self.model.errors_revision = self.state.revision
        return 0

    cdef Py_ssize_t watch(self, Py_ssize_t count) noexcept nogil:
        """The warm-up is too short to time the moves between modes, so a sign of another mode is enough."""
        self.found_mode &= count > 1
        return MOST_SWEEPS if self.found_mode else 1
