"""Collapsed Gibbs sampling of a Gaussian mixed model.

Given the other blocks' effects, a block's variances and sigma are drawn with its own effects integrated out, and then
those effects are drawn jointly. With one block this samples the exact marginal posterior of the variances.
"""

from libc.math cimport INFINITY, log
from libc.string cimport memset

from hbcore._native.base.rng cimport Stream, fill_normal
from hbcore._native.mcmc.checkpoint cimport Checkpoint
from hbcore._native.moves.mixed_sampler cimport Setup

from hbcore._native.mcmc.delayed_acceptance import DelayedAcceptance

cdef double DEAR = 5e4  # nanoseconds for a factorisation, from which training a guide repays its cost


cdef class GaussianBlock(Block):
    cdef double log_density(self, const double* x) noexcept nogil:
        cdef double total = self.set_parameters(x, True), variance = self.scalar * self.scalar, explained
        if not total > -INFINITY or not self.equations.factor(self.setup.fixed_precision, variance):
            return -INFINITY
        explained = self.equations.forward(self.setup.fixed_side, variance)
        return (total - (self.gram.n_rows - self.gram.width[self.gram.n_factors]) * log(self.scalar)
                - 0.5 * (self.equations.log_determinant + (self.total_squares - explained) / variance))

    cdef void find_own_squares(self, const double* u, double* work) noexcept nogil:
        cdef Py_ssize_t* first = self.gram.first
        cdef Py_ssize_t f, g
        for f in range(self.gram.n_factors):
            if self.holds[f]:
                memset(work + first[f], 0, (first[f + 1] - first[f]) * sizeof(double))
                for g in range(f, self.gram.n_factors):
                    if self.holds[g]:
                        self.gram.multiply(f, g, 1 + (g != f), u, work)
        self.own_squares = self.inner_product(u, work)

    cdef int exchange(self, Checkpoint kept) except -1:
        self.total_squares, self.own_squares = kept.real(self.total_squares), kept.real(self.own_squares)
        return Block.exchange(self, kept)


cdef class GaussianSampler(MixedSampler):
    """The response enters as [Z X]' W y and y' W y."""

    def __init__(self, Setup setup not None, right_side, double total_squares, Stream stream not None):
        MixedSampler.__init__(self, setup, [GaussianBlock(setup, planned) for planned in setup.plan], stream)
        cdef Block block = <Block>self.blocks[0]
        steady = type(self) is GaussianSampler and self.n_blocks == 1  # nothing changes the block's density
        if steady and block.kernel.size and block.equations.layout.cost > DEAR:
            block.kernel = DelayedAcceptance(block.kernel.size, block.kernel.least_rounds, block.kernel.most_rounds)
        self.right_side, self.squares = self.arena.hold_doubles(right_side, setup.gram.size), total_squares
        self.side, self.work = self.arena.doubles(setup.gram.size), self.arena.doubles(setup.gram.size)

    cdef int update(self, Block block, bint settle, bint learn) except -1 nogil:
        return update_gaussian(self, <GaussianBlock>block, self.n_blocks > 1, settle, learn)

    cdef int exchange(self, Checkpoint kept) except -1:
        self.squares = kept.real(self.squares)
        if kept.restoring and self.n_blocks == 1:  # which is loaded only once
            (<Block>self.blocks[0]).equations.load(self.right_side)
        return MixedSampler.exchange(self, kept)


cdef int update_gaussian(GaussianSampler self, GaussianBlock block, bint shared, bint settle,
                         bint learn) except -1 nogil:
    cdef Py_ssize_t i
    if shared or settle:
        block.subtract_others(self.right_side, self.u, self.side)
        block.total_squares = self.squares - block.own_squares + 2 * block.inner_product(self.u, self.side)
        block.equations.load(self.side)
    if settle:
        block.find_mode()
    block.kernel.move(block, self.rng, shared or settle, learn)
    fill_normal(self.rng, self.work, block.equations.n_effects)
    for i in range(block.equations.n_effects):
        self.work[i] *= block.scalar
    block.equations.backward(self.work, self.u, NULL)
    if shared:
        block.find_own_squares(self.u, self.work)
        self.squares = block.total_squares + block.own_squares - 2 * block.inner_product(self.u, self.side)
    return 0
