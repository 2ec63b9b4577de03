"""The Gibbs update of a normal mixture that is the distribution of the errors, or of one factor's effects.

Given the mixing variables w, the local scales, the model is the usual one with other weights, prior precisions and
means. Given the errors or effects, the scale, tail and skew move together with w integrated out, and then w is drawn.
Given w instead, the tail parameter could hardly move.
"""

cimport cython
from libc.math cimport INFINITY, copysign, log, sqrt
from libc.string cimport memcpy

from hbcore._native.base.arena cimport copy_of
from hbcore._native.base.rng cimport normal
from hbcore._native.base.simd cimport axpy, dot
from hbcore._native.distributions.densities cimport N_PARAMETERS
from hbcore._native.distributions.densities cimport log_density as density_of
from hbcore._native.families.mixture cimport Mixing, Mixture
from hbcore._native.linalg cimport dense
from hbcore._native.mcmc.checkpoint cimport Checkpoint
from hbcore._native.mcmc.covariance cimport ScalePrior
from hbcore._native.mcmc.covariance cimport log_prior as scale_prior
from hbcore._native.mcmc.elliptical cimport Elliptical
from hbcore._native.mcmc.sweep cimport Watch, sweeps_needed
from hbcore._native.moves.gaussian cimport RowState
from hbcore._native.moves.state cimport PARAMETERS, PRECISIONS, WEIGHTS, Block, Move, State
from hbcore._native.moves.structured cimport StructuredState
from hbcore._native.terms.mendelian cimport Mendelian

import numpy as np

from hbcore._native.mcmc.tracking import Tracking

cdef enum:
    SEARCHES = 6  # sweeps on the way to the first mode


cdef class LocalScales(Move):
    """Its coordinates are the log of the mixture's width, and then its free ones. A subclass knows the items.

    `tail` is a `hbcore.mixed.priors.tails.Tail`, and `number` its place among the model's. A skewed distribution's
    mean is far from its peak, so the intercept moves to keep the peak in place. That needs the tail's
    `constant` and `ones`.
    """

    cdef Mixture mixture
    cdef Py_ssize_t number
    cdef ScalePrior[3] priors
    cdef double[3] whole      # all the mixture's coordinates
    cdef bint[3] is_held
    cdef double* coordinates  # those among which the log scales are
    cdef Py_ssize_t* places   # of the log scales
    cdef Py_ssize_t n_places
    cdef double scale         # of a distribution in one dimension, as of the latest evaluation
    cdef double divisor       # of the items that the mixture holds
    cdef double* items
    cdef double* precisions   # each 1 / w
    cdef double drift         # skew x scale, which the other moves hold
    cdef double* constant     # NULL unless the intercept follows the skew
    cdef double* ones         # what that takes from each item
    cdef double* held         # the items and the fixed effects as the move found them
    cdef double held_centre
    cdef Watch* fixed_watches
    cdef double* sums
    cdef double n_summed

    def __init__(self, State state not None, tail, Py_ssize_t number):
        cdef Py_ssize_t p = state.gram.width[state.gram.n_factors], i
        cdef Mixture mixture = tail.mixture()
        Move.__init__(self, state)
        self.mixture, self.number, self.n_recorded, self.divisor = mixture, number, mixture.n_parameters, 1
        held = state.setup.priors.held
        n_free = sum([name not in held for name in tail.names])
        if tail.group is None and mixture.kind == Mixing.STUDENT_T and n_free:
            self.kernel = Tracking(2, 1, 2, False)
        else:  # these densities change shape between sweeps, as well as place, so they need full slice steps
            self.kernel = Elliptical(1 + n_free, 1, min(n_free + 1, 3))
        self.sums, self.fixed_watches = self.arena.doubles(mixture.n), <Watch*>self.arena.zeros(p * sizeof(Watch))
        for i, name in enumerate(tail.names):
            prior, start, _ = state.setup.priors.tails[name]
            code, parameters = prior._native()
            lower, upper = prior.support()
            self.priors[i] = ScalePrior(code, False, lower, upper, self.arena.hold_doubles(parameters, N_PARAMETERS))
            mixture.values[i], self.is_held[i] = held.get(name, start), name in held
        if self.is_held[1] and mixture.values[1]:  # the other moves change the scale at a constant drift
            raise ValueError(f"sample() can hold {tail.names[1]} only at zero; give it a narrow prior instead")
        self.locate()
        if tail.ones is not None:
            self.constant = self.arena.hold_doubles(np.pad(tail.constant, (0, p - len(tail.constant))), p)
            self.ones, self.held = self.arena.hold_doubles(tail.ones, mixture.n), self.arena.doubles(mixture.n + p)
        state.is_conditional = True
        state.is_coupled |= mixture.skewed

    cdef int set_places(self, places) except -1:
        self.places, self.n_places = self.arena.hold_offsets(np.array(places), len(places)), len(places)
        return 0

    cdef void locate(self) noexcept nogil:
        """Set the kernel's coordinates from the mixture's values."""
        cdef Py_ssize_t i, place = 1
        self.mixture.locate(self.whole)
        for i in range(self.mixture.n_parameters):
            if not self.is_held[i]:
                self.kernel.x[place], place = self.whole[i], place + 1

    cdef double place(self, const double* x) noexcept nogil:
        """The reverse. Returns the log prior density of the free coordinates."""
        cdef Py_ssize_t i
        for i in range(self.mixture.n_parameters):
            if not self.is_held[i]:
                self.whole[i], x = x[0], x + 1
        self.mixture.place(self.whole)
        cdef double total = self.mixture.log_jacobian
        if self.is_held[1]:  # the skew's coordinate has no part in the Jacobian
            total += log(self.mixture.set_mixing())
        for i in range(self.mixture.n_parameters):
            total += 0 if self.is_held[i] else self.log_prior(i, self.mixture.values[i])
        return total

    cdef void find_items(self) noexcept nogil:
        """Compute the items, which are errors or effects, from the rest of the state."""

    cdef double set_scales(self) noexcept nogil:
        """Set the state's scales from `coordinates`. Returns their log prior density."""
        return 0

    cdef double whiten(self) noexcept nogil:
        """Give the mixture the items, at a scale of `divisor`. Returns the log of that map's Jacobian."""
        return 0

    cdef void publish(self) noexcept nogil:
        """Tell the state of new precisions and a new drift."""

    cdef double log_prior(self, Py_ssize_t i, double value) noexcept nogil:
        if not self.priors[i].lower < value < self.priors[i].upper:
            return -INFINITY
        return density_of(self.priors[i].density, value, self.priors[i].parameters)

    cdef double log_drift_prior(self, double scale) noexcept nogil:
        return self.log_prior(1, self.drift / scale) - log(scale) if self.drift else 0

    cdef double follow_centre(self) noexcept nogil:
        """Trade the change in the mixture's centre between the items and the intercept. Returns beta's log prior."""
        cdef Py_ssize_t n = self.mixture.n, p = self.state.gram.width[self.state.gram.n_factors], i
        cdef double* fixed = self.state.u + self.state.gram.size - p
        cdef double change = self.mixture.centre() * self.scale - self.held_centre, total = 0
        for i in range(n):
            self.items[i] = self.held[i] + change * self.ones[i]
        for i in range(p):
            fixed[i] = self.held[n + i] - change * self.constant[i]
        for i in range(p):
            total += fixed[i] * (self.state.fixed_side[i] - 0.5 * dot(self.state.fixed_precision + i * p, fixed, p))
        return total

    cdef double log_density(self, const double* x) noexcept nogil:
        cdef double* own = self.coordinates
        cdef Py_ssize_t i
        cdef double total = self.place(x + 1), first = x[0] - self.mixture.spread
        if not -700 < first < 700:
            return -INFINITY
        for i in range(self.n_places - 1, -1, -1):
            own[self.places[i]] = first + (own[self.places[i]] - own[self.places[0]])
        total += self.set_scales()
        if self.constant != NULL:
            total += self.follow_centre()
        total += self.whiten()
        return total + self.mixture.log_likelihood(self.divisor) if total > -INFINITY else -INFINITY

    cdef Py_ssize_t prepare(self, Py_ssize_t iteration, Py_ssize_t warmup) except -1 nogil:
        return SEARCHES if iteration == 0 else iteration in (warmup // 16, warmup // 4)

    cdef int update(self, bint settle, bint learn) except -1 nogil:
        cdef Py_ssize_t n = self.mixture.n, p = self.state.gram.width[self.state.gram.n_factors]
        self.find_items()
        self.set_scales()
        if self.drift:
            self.mixture.values[1] = self.drift / self.scale
        self.locate()
        self.kernel.x[0] = self.coordinates[self.places[0]] + self.mixture.spread
        if self.constant != NULL:
            self.held_centre = self.mixture.centre() * self.scale
            memcpy(self.held, self.items, n * sizeof(double))
            memcpy(self.held + n, self.state.u + self.state.gram.size - p, p * sizeof(double))
        if settle:
            self.kernel.find_mode(self)
        self.kernel.move(self, self.state.rng, True, learn)
        if not self.cancelled[0]:
            self.drift = self.mixture.skew * self.scale
            self.mixture.draw_precisions(self.state.rng, self.divisor, self.precisions)
            self.publish()
        return 0

    cdef Py_ssize_t watch(self, Py_ssize_t count) noexcept nogil:
        """The local scales can also hold back the fixed effects."""
        cdef Py_ssize_t p = self.state.gram.width[self.state.gram.n_factors], own = Move.watch(self, count)
        return max(own, sweeps_needed(self.fixed_watches, self.state.u + self.state.gram.size - p, p, count))

    cdef void record(self, double* parameters) noexcept nogil:
        cdef Py_ssize_t i
        memcpy(parameters + self.first_recorded, self.mixture.values, self.mixture.n_parameters * sizeof(double))
        self.n_summed += 1
        if self.mixture.kind == Mixing.LAPLACE:  # where 1 / w has no mean
            for i in range(self.mixture.n):
                self.sums[i] += 1 / self.precisions[i]
        else:
            axpy(1, self.precisions, self.sums, self.mixture.n)

    cdef int exchange(self, Checkpoint kept) except -1:
        self.drift, self.n_summed = kept.real(self.drift), kept.real(self.n_summed)
        kept.doubles(self.mixture.values, self.mixture.n_parameters)
        kept.doubles(self.precisions, self.mixture.n)
        kept.doubles(self.sums, self.mixture.n)
        if kept.restoring:
            self.publish()
        return self.kernel.exchange(kept)

    def tallies(self):
        """The number of draws recorded, and the sums of 1 / w over them; for the Laplace distribution, of w."""
        return {"recorded": self.n_summed, f"sums_{self.number}": copy_of(self.sums, self.mixture.n)}


cdef inline double first_precision(double squares) noexcept nogil:
    """An item's starting 1 / w. It falls with its standard squares, so that a gross outlier cannot spoil the start."""
    return 1 / (1 + 0.04 * squares)


@cython.final
cdef class ErrorScales(LocalScales):
    """Of independent rows. `blur` is the variance of each one's rounding, times its weight."""

    cdef RowState model

    def __init__(self, RowState state not None, tail, Py_ssize_t number, blur):
        cdef Py_ssize_t n = state.rows.n, i
        LocalScales.__init__(self, state, tail, number)
        if self.mixture.n != n:
            raise ValueError("the distribution of the errors does not belong to these rows")
        self.model, self.coordinates, self.items = state, &state.coordinate, self.mixture.along
        self.set_places([0])
        self.mixture.across, self.precisions = self.arena.hold_doubles(blur, n), self.arena.doubles(n)
        for i in range(n):
            self.precisions[i] = first_precision((state.y[i] * state.root_weights[i]) ** 2)
        state.errors, state.precisions, state.is_reweighted = self.mixture, self.precisions, True
        self.publish()

    cdef void find_items(self) noexcept nogil:
        self.model.find_errors()

    cdef double set_scales(self) noexcept nogil:
        cdef double scratch, total = scale_prior(&self.state.setup.scalar, self.coordinates, &self.scale, &scratch)
        self.state.scalar = self.divisor = self.scale
        return total

    cdef void publish(self) noexcept nogil:
        self.model.drift = self.drift
        self.state.changed(WEIGHTS)

    cdef double log_coupling(self, Block block) noexcept nogil:
        return self.log_drift_prior(block.scalar)


@cython.final
cdef class RecordScales(LocalScales):
    """Of structured residuals: one w for each record's innovation, over all its traits. All the sds move in step.

    A missing trait is filled in with a standard innovation given w, so that every item has the same dimension.
    `blur` is the variance of each value's rounding. Other moves hold the skew, and not the drift.
    """

    cdef StructuredState model
    cdef double* filled  # by record: the squares of what was filled in
    cdef double* weighted

    def __init__(self, StructuredState state not None, tail, Py_ssize_t number, blur):
        cdef Py_ssize_t n = state.pieces.n, t = state.pieces.t, i
        LocalScales.__init__(self, state, tail, number)
        if self.mixture.n != n or (self.mixture.skewed and t > 1) or state.builder is None:
            raise ValueError("the distribution of the errors does not belong to these records")
        self.model, self.coordinates = state, state.own
        self.set_places([group * state.n_packed + a for group in range(state.residuals.n_groups) for a in range(t)])
        self.items, self.weighted = self.arena.doubles(n * t), self.arena.doubles(t)
        self.filled, self.precisions = self.arena.doubles(n), self.arena.doubles(n)
        for i in range(n):
            self.precisions[i] = first_precision(state.pieces.scales[i] ** 2 * dot(state.y + i * t, state.y + i * t, t))
        state.precisions = self.precisions
        if blur.any():
            state.blur = state.arena.hold_doubles(blur, n * t)
        if self.mixture.skewed:
            state.shifts, state.pulls = state.arena.doubles(2 * n), state.arena.doubles(2 * state.residuals.n_kinds)
        self.publish()

    cdef void find_items(self) noexcept nogil:
        cdef Py_ssize_t t = self.model.pieces.t, i, a
        cdef const int* present
        self.model.pieces.find_residuals(self.model.rows, self.model.u, self.model.scratch, self.items)
        self.drift = 0
        for i in range(self.mixture.n):
            self.filled[i], present = 0, self.model.residuals.present + self.model.pieces.kinds[i] * t
            for a in range(t):
                if not present[a]:
                    self.filled[i] += normal(self.state.rng) ** 2 / self.precisions[i]

    cdef double set_scales(self) noexcept nogil:
        cdef double total = self.model.set_parts()
        self.scale = sqrt(self.model.residuals.covariances[0])
        return total

    cdef double whiten(self) noexcept nogil:
        cdef double log_determinant = self.model.residuals.weigh_all()
        cdef double* squares = self.mixture.across
        cdef Py_ssize_t i
        for i in range(self.mixture.n):
            squares[i] = self.filled[i] + self.model.weigh_innovation(self.items, i, self.weighted)
            if self.mixture.skewed:
                self.mixture.along[i], squares[i] = copysign(sqrt(squares[i]), self.weighted[0]), 0
            if self.model.blur != NULL:
                squares[i] += self.model.rounding_of(i)
        return -0.5 * log_determinant

    cdef void publish(self) noexcept nogil:
        self.model.skew = self.mixture.values[1] if self.mixture.skewed else 0
        self.state.changed(WEIGHTS)


@cython.final
cdef class EffectScales(LocalScales):
    """Of a factor's effects u; or, if they are related, of the independent terms B u, where B'B is their precision.

    For a pedigree those are the Mendelian sampling terms. The precision given w is B' diag(1 / w) B.
    """

    cdef Block block          # the one that holds the factor
    cdef Py_ssize_t factor
    cdef double* effects
    cdef double* whitened
    cdef double* lower        # the Cholesky factor of a level's scale matrix
    cdef Mendelian pedigree   # None if the levels are unrelated

    def __init__(self, State state not None, tail, Py_ssize_t number):
        cdef Py_ssize_t f = tail.group.index, k = state.gram.width[f], m = state.gram.n_levels[f], place, t
        LocalScales.__init__(self, state, tail, number)
        if state.block_of_factor[f] == NULL or state.gram is state.setup.gram or not state.gram.precisions[f].values:
            raise ValueError("local scales need the factor's block, and a precision of the chain's own")
        self.factor, self.block, state.has_local_scales[f] = f, <Block>state.block_of_factor[f], True
        self.items = self.effects = state.u + state.gram.first[f]
        self.precisions = state.gram.precisions[f].values
        self.whitened, self.lower = self.arena.doubles(m * k), self.arena.doubles(k * k)
        place, places = self.block.place_of(f), []
        for t in range(state.setup.n_terms):
            if state.setup.terms[t].factor == f:
                places += range(place, place + state.setup.terms[t].prior.n_scales)
                place += state.setup.terms[t].prior.size
        self.set_places(places)
        if self.mixture.skewed:
            state.is_shifted[f] = True
            if state.shift == NULL:
                state.shift = state.arena.doubles(state.gram.size)
        self.pedigree = tail.mendelian
        if self.pedigree is not None:
            self.items, self.precisions = self.arena.doubles(m * k), self.arena.hold_doubles(np.ones(m), m)

    cdef int start(self) except -1:
        self.coordinates = self.block.kernel.x
        return 0

    cdef void find_items(self) noexcept nogil:
        if self.pedigree is not None:
            self.pedigree.multiply(self.effects, self.mixture.dimension, self.items)

    cdef double set_scales(self) noexcept nogil:
        cdef double total = self.block.set_parameters(self.coordinates, False)
        self.scale = self.block.equations.roots[self.factor][0]
        return total

    cdef double whiten(self) noexcept nogil:
        cdef Py_ssize_t k = self.mixture.dimension, m = self.mixture.n, i
        cdef double* root = self.block.equations.roots[self.factor]
        cdef double total = 0
        dense.multiply(root, False, root, True, k, self.lower)
        if not dense.cholesky(self.lower, k):
            return -INFINITY
        memcpy(self.whitened, self.items, m * k * sizeof(double))
        dense.solve_lower(self.lower, k, self.whitened, m)
        for i in range(m):
            self.mixture.along[i] = self.whitened[i * k]
            self.mixture.across[i] = dot(self.whitened + i * k + 1, self.whitened + i * k + 1, k - 1)
        for i in range(k):
            total -= m * log(self.lower[i * k + i])
        return total

    cdef void publish(self) noexcept nogil:
        """The effects' mean given w is inv(B) times that of the items."""
        cdef Py_ssize_t first = self.state.gram.first[self.factor], i
        if self.mixture.skewed:
            for i in range(self.mixture.n):
                self.state.shift[first + i] = self.drift * (1 / self.precisions[i] - 1)
        if self.pedigree is not None:
            self.pedigree.weigh(self.precisions, self.state.gram.precisions[self.factor].values)
            if self.mixture.skewed:
                self.pedigree.solve(self.state.shift + first, 1)
        self.state.changed(PARAMETERS | PRECISIONS)

    cdef double log_coupling(self, Block block) noexcept nogil:
        return self.log_drift_prior(block.unit * block.equations.roots[self.factor][0]) if block is self.block else 0
