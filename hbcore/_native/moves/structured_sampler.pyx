"""Collapsed Gibbs sampling of a Gaussian mixed model whose residuals have a structure.

The parameters of R either move with one block's variances, that block's effects integrated out, or are drawn given
all the effects, a group at a time. The second way is for large crossed models and for many groups.
"""

cimport cython
from libc.math cimport INFINITY, exp, fabs, isfinite, log, log1p, sqrt
from libc.string cimport memmove, memset

from hbcore._native.base.arena cimport Arena
from hbcore._native.base.rng cimport Stream, fill_normal
from hbcore._native.base.simd cimport dot
from hbcore._native.distributions.densities cimport N_PARAMETERS, log_density as log_law
from hbcore._native.families.residuals cimport Residuals
from hbcore._native.linalg cimport dense
from hbcore._native.mcmc.checkpoint cimport Checkpoint
from hbcore._native.mcmc.covariance cimport CovariancePrior, log_prior, read_prior, set_start
from hbcore._native.mcmc.elliptical cimport Elliptical
from hbcore._native.mcmc.target cimport Target
from hbcore._native.mme.gram cimport Gram
from hbcore._native.mme.pieces cimport Pieces
from hbcore._native.moves.gaussian_sampler cimport GaussianBlock
from hbcore._native.moves.mixed_sampler cimport Block, MixedSampler, Setup

import numpy as np


@cython.final
cdef class State:
    """One chain's R, and the cross-products at it. Its parts are each group's covariance, and then the AR(1)."""

    cdef Arena arena
    cdef Residuals residuals
    cdef Pieces pieces
    cdef Gram gram
    cdef Py_ssize_t n_parts, n_packed, size  # n_packed coordinates to a group, and `size` in all
    cdef CovariancePrior* priors
    cdef int law                             # of the correlation over `lag` least gaps
    cdef double* parameters
    cdef double lower, upper, lag, least_gap
    cdef double total_squares
    cdef double* right_side
    cdef double* moments                     # the derivative of e' inv(R) e by each weight
    cdef double* scratch

    def __init__(self, Pieces pieces, records, priors):
        cdef Py_ssize_t t = pieces.t, group, n_groups = records.n_groups
        self.arena, self.residuals, self.pieces, self.gram = Arena(), Residuals(records), pieces, pieces.gram.copy()
        self.n_parts, self.n_packed = n_groups + records.serial, t * (t + 1) // 2
        self.size = n_groups * self.n_packed + records.serial
        self.priors = <CovariancePrior*>self.arena.zeros(n_groups * sizeof(CovariancePrior))
        for group in range(n_groups):
            self.priors[group] = read_prior(priors.residuals[group], self.arena)
        if records.serial:
            law, self.lower, self.upper, self.lag = priors.phi
            self.law, parameters = law._native()
            self.parameters, self.least_gap = self.arena.hold_doubles(parameters, N_PARAMETERS), records.least_gap
        self.right_side, self.scratch = self.arena.doubles(self.gram.size + t), self.arena.doubles(2 * t * t)
        self.moments = self.arena.doubles(self.residuals.n_weights)

    cdef void start(self, Py_ssize_t part, double* x) noexcept nogil:
        if part < self.residuals.n_groups:
            set_start(self.priors + part, x)
        else:
            x[0] = 0

    cdef double set_part(self, Py_ssize_t part, const double* x) noexcept nogil:
        """Returns the log prior density of x."""
        cdef Py_ssize_t t = self.pieces.t
        cdef double total, value
        if part < self.residuals.n_groups:
            total = log_prior(self.priors + part, x, self.scratch, self.scratch + t * t)
            dense.multiply(self.scratch, False, self.scratch, True, t, self.residuals.covariances + part * t * t)
            return total
        value = self.lower + (self.upper - self.lower) / (1 + exp(-x[0]))
        self.residuals.alternates, self.residuals.log_decay = value < 0, log(fabs(value)) / self.lag
        return log_law(self.law, value, self.parameters) - fabs(x[0]) - 2 * log1p(exp(-fabs(x[0])))

    cdef double combine(self) noexcept nogil:
        """Bring the cross-products up to date. Returns log |R|."""
        cdef double log_determinant = self.residuals.weigh_all()
        self.total_squares = self.pieces.combine(self.residuals.weights, self.gram, self.right_side)
        return log_determinant

    cdef void find_moments(self, const double* u) noexcept nogil:
        """Spoils the cross-products."""
        cdef Py_ssize_t i
        memset(self.moments, 0, self.residuals.n_weights * sizeof(double))
        self.pieces.multiply_out(0.5, u, u, self.gram.values)
        for i in range(self.gram.size + self.pieces.t):
            self.right_side[i] = -2 * u[i] if i < self.gram.size else 1
        self.pieces.add_moments(self.gram.values, True, self.right_side, self.moments)

    cdef void record(self, double* out) noexcept nogil:
        """Each group's standard deviations; their correlations, if there are several traits; and phi."""
        cdef Py_ssize_t t = self.pieces.t, n_groups = self.residuals.n_groups, group, a, b
        cdef const double* covariance
        cdef double* correlations = out + n_groups * t
        for group in range(n_groups):
            covariance = self.residuals.covariances + group * t * t
            for a in range(t):
                out[group * t + a] = sqrt(covariance[a * t + a]) / self.priors[group].to_standard[a * t + a]
                for b in range(t if t > 1 else 0):
                    correlations[0] = covariance[a * t + b] / sqrt(covariance[a * t + a] * covariance[b * t + b])
                    correlations += 1
        if self.residuals.serial:
            correlations[0] = exp(self.residuals.log_decay / self.least_gap) * (-1 if self.residuals.alternates else 1)


@cython.final
cdef class Part(Target):
    """The density of one part of R, given the other parts and all the effects."""

    cdef Arena arena
    cdef State state
    cdef Elliptical kernel
    cdef Py_ssize_t part, n_kinds
    cdef Py_ssize_t* kinds  # those that depend on it

    def __init__(self, State state, records, Py_ssize_t part):
        cdef bint is_group = part < records.n_groups
        in_group = (records.groups == part) | (records.previous_groups == part)
        kinds = np.flatnonzero(in_group if is_group else records.gaps)
        self.arena, self.state, self.part, self.n_kinds = Arena(), state, part, len(kinds)
        self.kinds = self.arena.hold_offsets(kinds, len(kinds))
        self.kernel = Elliptical(state.n_packed if is_group else 1)
        state.start(part, self.kernel.x)
        state.set_part(part, self.kernel.x)

    cdef double log_density(self, const double* x) noexcept nogil:
        cdef Py_ssize_t stride = self.state.residuals.stride, i, first
        cdef double total = self.state.set_part(self.part, x)
        for i in range(self.n_kinds):
            total -= 0.5 * self.state.residuals.weigh(self.kinds[i])
            first = self.kinds[i] * stride
            total -= 0.5 * dot(self.state.residuals.weights + first, self.state.moments + first, stride)
        return total


@cython.final
cdef class StructuredBlock(GaussianBlock):
    """If it is `joint`, the coordinates of R follow those of its variances."""

    cdef State state
    cdef bint joint
    cdef Py_ssize_t first_own
    cdef const double* u
    cdef double* side

    def __init__(self, Setup setup, planned, State state, bint joint):
        cdef Py_ssize_t part
        GaussianBlock.__init__(self, setup, planned, state.gram)
        self.state, self.joint, self.first_own = state, joint, self.kernel.size
        self.side = self.arena.doubles(self.gram.size)
        if joint:
            self.kernel = Elliptical(self.first_own + state.size, *planned[1:])
            for part in range(state.n_parts):
                state.start(part, self.kernel.x + self.first_own + part * state.n_packed)
            self.set_residuals(self.kernel.x)

    cdef double set_residuals(self, const double* x) noexcept nogil:
        cdef Py_ssize_t part
        cdef double total = 0
        for part in range(self.state.n_parts):
            total += self.state.set_part(part, x + self.first_own + part * self.state.n_packed)
        return total

    cdef void condition(self) noexcept nogil:
        """On the current R and the other blocks' effects."""
        cdef Py_ssize_t* first = self.gram.first
        cdef Py_ssize_t f, g, i
        self.total_squares = self.state.total_squares
        for f in range(self.gram.n_factors):
            if self.holds[f]:
                continue
            for i in range(first[f], first[f + 1]):
                self.side[i] = -2 * self.state.right_side[i]
            for g in range(f, self.gram.n_factors):
                if not self.holds[g]:
                    self.gram.multiply(f, g, 1 + (g != f), self.u, self.side)
            self.total_squares += dot(self.u + first[f], self.side + first[f], first[f + 1] - first[f])
        self.subtract_others(self.state.right_side, self.u, self.side)
        self.equations.refresh()
        self.equations.load(self.side)

    cdef double log_density(self, const double* x) noexcept nogil:
        cdef double total = 0
        if self.joint:
            total = self.set_residuals(x)
            total -= 0.5 * self.state.combine()
            if not isfinite(total):
                return -INFINITY
            self.condition()
        return total + GaussianBlock.log_density(self, x)


@cython.final
cdef class StructuredSampler(MixedSampler):
    """Records the parameters of R after beta. They move with the block numbered `joint`, or alone if that is -1."""

    cdef State state
    cdef list held
    cdef Py_ssize_t n_parts, n_recorded
    cdef void** parts
    cdef double* noise

    def __init__(self, Setup setup not None, Pieces pieces not None, records, Py_ssize_t joint, Stream stream not None):
        cdef Py_ssize_t t = pieces.t, i
        cdef State state = State(pieces, records, setup.priors)
        cdef StructuredBlock block
        cdef Part part
        blocks = [StructuredBlock(setup, planned, state, i == joint) for i, planned in enumerate(setup.plan)]
        MixedSampler.__init__(self, setup, blocks, stream)
        for block in blocks:
            block.u = self.u
        self.state, self.noise = state, self.arena.doubles(setup.gram.size)
        self.n_recorded = records.n_groups * (t + t * t * (t > 1)) + records.serial
        self.n_parameters += self.n_recorded
        self.n_parts = state.n_parts if joint < 0 else 0
        self.held = [Part(state, records, i) for i in range(self.n_parts)]
        self.parts = <void**>self.arena.zeros(self.n_parts * sizeof(void*))
        for i, part in enumerate(self.held):
            self.parts[i], part.cancelled = <void*>part, &self.cancelled
        state.combine()

    cdef int update(self, Block block, bint settle, bint learn) except -1 nogil:
        if not (<StructuredBlock>block).joint:
            (<StructuredBlock>block).condition()
        if settle:
            block.find_mode()
        block.kernel.move(block, self.rng, settle or self.n_blocks > 1 or self.n_parts > 0, learn)
        fill_normal(self.rng, self.noise, block.equations.n_effects)
        block.equations.backward(self.noise, self.u, NULL)
        return 0

    cdef int update_part(self, Part part, bint settle, bint learn) except -1 nogil:
        if settle and not part.kernel.find_mode(part) and not self.cancelled:
            raise ValueError("the posterior density is zero at plausible residual variances; check the priors' scales")
        part.kernel.move(part, self.rng, True, learn)
        return 0

    cdef int sweep(self, bint settle, bint learn) except -1 nogil:
        cdef Py_ssize_t i
        MixedSampler.sweep(self, settle, learn)
        if self.n_parts and not self.cancelled:
            self.state.find_moments(self.u)
            for i in range(self.n_parts):
                self.update_part(<Part>self.parts[i], settle, learn)
            self.state.combine()
        return 0

    cdef int settle(self, Py_ssize_t iteration, Py_ssize_t warmup) except -1 nogil:
        if self.n_parts and self.n_blocks == 1 and iteration in (0, warmup // 4):  # R acts as another block
            self.sweep(True, False)
        return MixedSampler.settle(self, iteration, warmup)

    cdef int step(self, Py_ssize_t iteration, Py_ssize_t warmup) except -1 nogil:
        cdef Py_ssize_t i
        MixedSampler.step(self, iteration, warmup)
        for i in range(self.n_parts if iteration < warmup else 0):
            (<Part>self.parts[i]).kernel.adapt(iteration, warmup)
        return 0

    cdef void record(self, double* parameters, double* latent) noexcept nogil:
        cdef Py_ssize_t p = self.setup.gram.width[self.setup.gram.n_factors]
        MixedSampler.record(self, parameters + self.n_recorded, latent)
        memmove(parameters, parameters + self.n_recorded, p * sizeof(double))
        self.state.record(parameters + p)

    cdef int exchange(self, Checkpoint kept) except -1:
        cdef StructuredBlock block
        cdef Part part
        MixedSampler.exchange(self, kept)
        for block in self.owned:
            if block.joint:
                block.set_residuals(block.kernel.x)
        for part in self.held:
            part.kernel.exchange(kept)
            self.state.set_part(part.part, part.kernel.x)
        if kept.restoring:
            self.state.combine()
        return 0
