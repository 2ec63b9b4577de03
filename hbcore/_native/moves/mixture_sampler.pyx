"""Samplers of mixed models whose errors or effects are normal mixtures.

Given the mixing variables the model is the usual one, with other weights, prior precisions and offsets. So each sweep
is the usual sweep, made with the effects' conditional means taken out, followed by the mixtures' own updates.
"""

cimport cython
from libc.string cimport memcpy

from hbcore._native.base.rng cimport Stream
from hbcore._native.base.simd cimport cloned_double, dot
from hbcore._native.families.mixture cimport Mixing
from hbcore._native.families.outcomes cimport Outcomes
from hbcore._native.mcmc.checkpoint cimport Checkpoint
from hbcore._native.mme.gram cimport Gram
from hbcore._native.mme.rows cimport Rows
from hbcore._native.moves.discrete_sampler cimport DiscreteSampler
from hbcore._native.moves.gaussian_sampler cimport GaussianBlock, GaussianSampler, update_gaussian
from hbcore._native.moves.leaps cimport Leaps
from hbcore._native.moves.mixed_sampler cimport MOST_SWEEPS, Block, MixedSampler, Setup
from hbcore._native.moves.mixture_update cimport Mixtures, MixtureUpdate
from hbcore._native.moves.transport cimport TransportBlock

from hbcore._native.mcmc.tracking import Tracking

cdef enum:
    SEARCHES = 6  # sweeps on the way to the first mode
    BATCH = 256   # rows that stay in the cache through several loops

cdef double LEAPING_DF = 2  # below this the errors have no variance, and effects with several modes are the rule


@cython.final
cdef class SkewedGaussianBlock(GaussianBlock):
    cdef Mixtures mixtures

    cdef double set_parameters(self, const double* x, bint relative) noexcept nogil:
        cdef double total = Block.set_parameters(self, x, relative)
        return total + self.mixtures.log_skew_prior(self)


@cython.final
cdef class SkewedTransportBlock(TransportBlock):
    cdef Mixtures mixtures

    cdef double set_parameters(self, const double* x, bint relative) noexcept nogil:
        cdef double total = Block.set_parameters(self, x, relative)
        return total + self.mixtures.log_skew_prior(self)


cdef tuple with_few_rounds(planned, Setup setup):
    """The mixing variables hold the variances back, and more rounds cannot cure that."""
    return planned[0], planned[1], min(planned[2], max(planned[1], 2, setup.widest * setup.widest // 3))


@cython.final
cdef class MixtureSampler(GaussianSampler):
    """`gram` is the chain's own, with a diagonal precision for each factor that has a mixture. The standard response
    y, its prior `weights` and the variance of its rounding, `blur`, matter only if the errors have one.
    """

    cdef Mixtures mixtures
    cdef MixtureUpdate errors
    cdef Rows rows
    cdef Gram gram
    cdef void** leaps  # by factor, or NULL
    cdef double total_squares
    cdef double* y
    cdef double* root_weights
    cdef double* weights
    cdef double* residuals  # y - Z u
    cdef double* working
    cdef double* scratch

    def __init__(self, Setup setup not None, Gram gram not None, Mixtures mixtures not None, Rows rows not None,
                 right_side, double total_squares, y, root_weights, blur, Stream stream not None):
        cdef Py_ssize_t n = rows.n, i
        cdef SkewedGaussianBlock block
        blocks = [SkewedGaussianBlock(setup, with_few_rounds(planned, setup), gram) for planned in setup.plan]
        cdef bint mixed_errors = (<MixtureUpdate>mixtures.owned[0]).factor < 0
        for block in blocks:
            block.mixtures = mixtures
            if mixed_errors:  # whose weights move sigma by several times its sd given them
                most_rounds = block.kernel.most_rounds + 1  # since a round mostly costs one evaluation
                block.kernel = Tracking(block.kernel.size, block.kernel.least_rounds, most_rounds, True)
        MixedSampler.__init__(self, setup, blocks, stream)
        self.mixtures, self.rows, self.gram, self.squares = mixtures, rows, gram, total_squares
        self.total_squares = total_squares
        self.right_side = self.arena.hold_doubles(right_side.copy(), gram.size)
        self.side, self.work = self.arena.doubles(gram.size), self.arena.doubles(gram.size)
        mixtures.attach(self)
        if not mixed_errors:
            return
        self.errors = mixtures.owned[0]
        self.y, self.root_weights = self.arena.hold_doubles(y, n), self.arena.hold_doubles(root_weights, n)
        self.residuals, self.errors.law.across = self.arena.hold_doubles(y.copy(), n), self.arena.hold_doubles(blur, n)
        self.weights, self.working = self.arena.doubles(n), self.arena.doubles(n)
        self.scratch = self.arena.doubles(rows.scratch_size)
        for i in range(n):  # so that a gross outlier cannot spoil the start
            self.errors.precisions[i] = 1 / (1 + 0.04 * (self.y[i] * self.root_weights[i]) ** 2)
        self.plan_leaps()

    cdef int plan_leaps(self) except -1:
        cdef MixtureUpdate update
        cdef Leaps leaps
        cdef Py_ssize_t f
        skewed = [update.factor for update in self.mixtures.owned if update.law.skewed]
        self.leaps = <void**>self.arena.zeros(self.gram.n_factors * sizeof(void*))
        for f in range(self.gram.n_factors if self.errors.law.kind == Mixing.STUDENT_T else 0):
            if self.rows.columns[f] != NULL and self.gram.is_block_diagonal(f) and f not in skewed:
                leaps = Leaps(self.rows, self.owned[self.block_of_factor[f]], f, self.errors.law)
                leaps.effects, leaps.root_weights = self.u + self.gram.first[f], self.root_weights
                self.arena.held.append(leaps)
                self.leaps[f] = <void*>leaps
        return 0

    cdef int leap(self) except -1 nogil:
        """The errors' weights must be drawn afresh before they are next used."""
        cdef Py_ssize_t f
        for f in range(self.gram.n_factors if self.errors.law.values[0] < LEAPING_DF else 0):
            if self.leaps[f] != NULL and not self.cancelled:
                (<Leaps>self.leaps[f]).move(self.rng, self.errors.block.scalar, self.residuals)
        return 0

    cdef void reweigh(self) noexcept nogil:
        """Set up the Gaussian model that the errors' mixing variables imply."""
        cdef Py_ssize_t i
        self.squares = weigh_rows(self, self.errors.precisions, self.errors.drift)
        self.rows.accumulate(self.weights, self.gram, self.scratch)
        for i in range(self.gram.n_factors + 1):
            self.rows.project(i, NULL, self.working, self.right_side)

    cdef void find_errors(self) noexcept nogil:
        cdef Py_ssize_t n = self.rows.n, i
        cdef double* errors = self.errors.law.along
        memcpy(self.residuals, self.y, n * sizeof(double))
        for i in range(self.gram.n_factors):
            self.rows.predict(i, -1, self.u, self.residuals)
        memcpy(errors, self.residuals, n * sizeof(double))
        self.rows.predict(self.gram.n_factors, -1, self.u, errors)
        for i in range(n):
            errors[i] *= self.root_weights[i]

    cdef void find_squares(self) noexcept nogil:
        """Of y - Z u, from the cross-products."""
        cdef Py_ssize_t n = self.gram.first[self.gram.n_factors], f, g
        for f in range(n):
            self.work[f] = -2 * self.right_side[f]
        for f in range(self.gram.n_factors):
            for g in range(self.gram.n_factors):
                self.gram.multiply(f, g, 1, self.u, self.work)
        self.squares = self.total_squares + dot(self.u, self.work, n)

    cdef int update(self, Block block, bint settle, bint learn) except -1 nogil:
        block.equations.refresh()
        (<GaussianBlock>block).find_own_squares(self.u, self.work)
        return update_gaussian(self, <GaussianBlock>block, True, settle, learn)

    cdef int sweep(self, bint settle, bint learn) except -1 nogil:
        if self.errors is not None:
            self.reweigh()
        self.mixtures.displace(self, -1, self.right_side)
        MixedSampler.sweep(self, settle, learn)
        self.mixtures.displace(self, 1, self.right_side)
        if self.errors is not None:
            self.find_errors()
            self.leap()
        self.mixtures.move(self.rng, settle, learn)
        if self.mixtures.moves_effects and self.errors is None:
            self.find_squares()
        elif self.mixtures.moves_effects:
            self.find_errors()
        return 0

    cdef int settle(self, Py_ssize_t iteration, Py_ssize_t warmup) except -1 nogil:
        cdef Py_ssize_t _search
        for _search in range(SEARCHES if iteration == 0 else iteration in (warmup // 16, warmup // 4)):
            if not self.cancelled:
                self.sweep(True, False)
        return 0

    cdef void watch(self, Py_ssize_t count, bint last) noexcept nogil:
        """The warm-up is too short to time the moves between modes, so a sign of another mode is enough."""
        cdef Py_ssize_t f
        MixedSampler.watch(self, count, last)
        self.mixtures.watch(self, count, last)
        for f in range(0 if self.errors is None else self.gram.n_factors):
            if self.leaps[f] != NULL and count == 1:
                (<Leaps>self.leaps[f]).found_mode = False
            elif self.leaps[f] != NULL and last and (<Leaps>self.leaps[f]).found_mode:
                self.n_sweeps = MOST_SWEEPS

    cdef int step(self, Py_ssize_t iteration, Py_ssize_t warmup) except -1 nogil:
        MixedSampler.step(self, iteration, warmup)
        self.mixtures.adapt(iteration, warmup)
        return 0

    cdef void record(self, double* parameters, double* latent) noexcept nogil:
        MixedSampler.record(self, parameters, latent)
        self.mixtures.record(parameters + self.n_parameters)

    cdef int exchange(self, Checkpoint kept) except -1:
        self.mixtures.exchange(kept)
        kept.doubles(self.right_side, self.gram.size)
        kept.doubles(self.residuals, 0 if self.errors is None else self.rows.n)
        return GaussianSampler.exchange(self, kept)

    def tallies(self):
        return self.mixtures.tallies()


cdef cloned_double weigh_rows(MixtureSampler self, const double* precisions, double drift) noexcept nogil:
    """Set the weights W and W (y - the errors' means). Returns the weighted squares of that, less Z u."""
    cdef double[BATCH] squares
    cdef double total = 0
    cdef Py_ssize_t batch, start, n, i
    cdef double* weights
    cdef double* working
    cdef const double* roots
    cdef const double* own
    for batch in range((self.rows.n + BATCH - 1) // BATCH):
        start = batch * BATCH
        n, own, roots = min(self.rows.n - start, <Py_ssize_t>BATCH), precisions + start, self.root_weights + start
        weights, working = self.weights + start, self.working + start
        for i in range(n):
            weights[i] = own[i] * roots[i] * roots[i]
        for i in range(n):
            working[i] = weights[i] * self.y[start + i] - drift * roots[i] * (1 - own[i])
        for i in range(n if drift else 0):
            squares[i] = drift * (1 / own[i] - 1)
        for i in range(n):
            squares[i] = ((roots[i] * self.residuals[start + i] - (squares[i] if drift else 0)) ** 2
                          + self.errors.law.across[start + i])
        total += dot(own, squares, n)
    return total


@cython.final
cdef class DiscreteMixtureSampler(DiscreteSampler):
    """`gram` and `outcomes` are the chain's own, because it changes their precisions and offsets."""

    cdef Mixtures mixtures
    cdef double* offset
    cdef double* shifted_offset

    def __init__(self, Setup setup not None, Gram gram not None, Mixtures mixtures not None, Rows rows not None,
                 Outcomes outcomes not None, start, Stream stream not None):
        cdef SkewedTransportBlock block
        DiscreteSampler.__init__(self, setup, rows, outcomes, start, stream, gram, SkewedTransportBlock)
        for block in self.owned:
            block.mixtures = mixtures
        self.mixtures, self.offset, self.shifted_offset = mixtures, outcomes.offset, self.arena.doubles(rows.n)
        self.conditional = True
        mixtures.attach(self)

    cdef int sweep(self, bint settle, bint learn) except -1 nogil:
        cdef Py_ssize_t fixed = self.state.gram.first[self.state.gram.n_factors], i
        if self.mixtures.displace(self, -1, self.state.right_side):
            memcpy(self.shifted_offset, self.offset, self.state.rows.n * sizeof(double))
            for i in range(self.state.gram.n_factors):
                self.state.rows.predict(i, 1, self.mixtures.shift, self.shifted_offset)
            self.state.outcomes.offset = self.shifted_offset
        self.mixtures.find_whitened_effects(self.state.v)
        memcpy(self.state.v + fixed, self.u + fixed, (self.state.gram.size - fixed) * sizeof(double))
        MixedSampler.sweep(self, settle, learn)
        self.mixtures.displace(self, 1, self.state.right_side)
        self.state.outcomes.offset = self.offset
        self.mixtures.move(self.rng, settle, learn)
        for i in range(self.n_blocks):
            (<Block>self.blocks[i]).equations.refresh()
        return 0

    cdef void watch(self, Py_ssize_t count, bint last) noexcept nogil:
        MixedSampler.watch(self, count, last)
        self.mixtures.watch(self, count, last)

    cdef int step(self, Py_ssize_t iteration, Py_ssize_t warmup) except -1 nogil:
        MixedSampler.step(self, iteration, warmup)
        self.mixtures.adapt(iteration, warmup)
        return 0

    cdef void record(self, double* parameters, double* latent) noexcept nogil:
        MixedSampler.record(self, parameters, latent)
        self.mixtures.record(parameters + self.n_parameters)

    cdef int exchange(self, Checkpoint kept) except -1:
        self.mixtures.exchange(kept)
        return DiscreteSampler.exchange(self, kept)

    def tallies(self):
        return self.mixtures.tallies()
