"""Sampling of binary and count mixed models: the sweep, and the fitting of the Gaussian stand-in during warm-up."""

from libc.string cimport memcpy, memset

from hbcore._native.gram cimport Gram
from hbcore._native.mixed_sampler cimport Block, MixedSampler, Setup
from hbcore._native.outcomes cimport Outcomes
from hbcore._native.rng cimport Stream
from hbcore._native.rows cimport Rows
from hbcore._native.transport cimport State, TransportBlock

cdef enum:
    SEARCHES = 8  # linearisations on the way to the first mode

cdef double TRUST = 1.5  # how far a row's eta may move between two of them


cdef class DiscreteSampler(MixedSampler):
    """`start` is a linear predictor that fits each row by itself. A subclass may bring its own Gram and blocks."""

    def __init__(self, Setup setup not None, Rows rows not None, Outcomes outcomes not None, start,
                 Stream stream not None, Gram gram=None, block_type=TransportBlock):
        self.state = State(rows, outcomes, setup.gram.copy() if gram is None else gram)
        MixedSampler.__init__(self, setup, [block_type(setup, planned, self.state) for planned in setup.plan], stream)
        self.u, self.weighing = self.state.u, self.arena.doubles(rows.scratch_size)
        self.anchor, self.working = self.arena.doubles(rows.n), self.arena.doubles(rows.n)
        self.weights = self.arena.doubles(rows.n)
        memcpy(self.anchor, self.arena.hold_doubles(start, rows.n), rows.n * sizeof(double))

    cdef void observe(self, const double* eta) noexcept nogil:
        """Add the likelihood's derivatives at eta to the running sums."""
        cdef double* score = self.state.other_eta
        cdef double* weight = self.state.other_values
        cdef Py_ssize_t i
        self.state.outcomes.curvatures(eta, (<Block>self.blocks[self.n_blocks - 1]).scalar, score, weight, NULL)
        self.n_observed += 1
        for i in range(self.state.rows.n):
            self.weights[i] += weight[i]
            self.working[i] += score[i]
            self.anchor[i] += (eta[i] - self.anchor[i]) / self.n_observed

    cdef void linearise(self) noexcept nogil:
        """Make the stand-in match the average score and curvature of the observed states, at their average eta."""
        cdef Py_ssize_t n = self.state.rows.n, i
        for i in range(n):
            self.weights[i] /= self.n_observed
            self.working[i] = (self.working[i] / self.n_observed
                               + self.weights[i] * (self.anchor[i] - self.state.outcomes.offset[i]))
        self.state.rows.accumulate(self.weights, self.state.gram, self.weighing)
        for i in range(self.state.gram.n_factors + 1):
            self.state.rows.project(i, NULL, self.working, self.state.right_side)
        for i in range(self.n_blocks):
            (<Block>self.blocks[i]).equations.refresh()
        memset(self.weights, 0, n * sizeof(double))
        memset(self.working, 0, n * sizeof(double))
        self.n_observed = 0

    cdef int approach(self, TransportBlock block, bint with_variances) except -1 nogil:
        """Go to the mode of the stand-in, with no noise."""
        block.enter(self.n_blocks > 1)
        if with_variances:
            block.find_mode()
        block.log_density(block.kernel.x)
        return 0

    cdef int settle(self, Py_ssize_t iteration, Py_ssize_t warmup) except -1 nogil:
        cdef Py_ssize_t search, b, i
        if iteration == 0:
            for search in range(SEARCHES):
                self.observe(self.anchor)
                self.linearise()
                for b in range(self.n_blocks):
                    self.approach(<TransportBlock>self.blocks[b], search in (3, 5))
                for i in range(self.state.rows.n):
                    self.anchor[i] += min(max(self.state.eta[i] - self.anchor[i], -TRUST), TRUST)
            self.sweep(True, False)
        elif iteration < warmup // 2:
            self.observe(self.state.eta)
            if iteration in (warmup // 16, warmup // 4, warmup // 2 - 1):
                self.linearise()
                self.sweep(True, False)
        return 0

    cdef int update(self, Block block, bint settle, bint learn) except -1 nogil:
        return self.update_transport(<TransportBlock>block, settle, learn)

    cdef int update_transport(self, TransportBlock block, bint settle, bint learn) except -1 nogil:
        cdef double constant
        if settle or self.conditional or self.n_blocks > 1:
            block.enter(self.n_blocks > 1)
            if block.factor(block.kernel.x, &constant):
                block.recover_noise()
            block.place(True)
        block.move_reduced(self.rng, learn)
        if settle:
            block.find_mode()
        block.kernel.move(block, self.rng, True, learn)
        block.move_absorbed(self.rng)
        return 0
