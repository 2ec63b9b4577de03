"""Sampling of binary and count mixed models: the sweep, and the fitting of the Gaussian stand-in during warm-up."""

from libc.string cimport memcpy

from hbcore._native.checkpoint cimport Checkpoint
from hbcore._native.gram cimport Gram
from hbcore._native.mixed_sampler cimport Block, MixedSampler, Setup
from hbcore._native.outcomes cimport Outcomes
from hbcore._native.rng cimport Stream
from hbcore._native.rows cimport Rows
from hbcore._native.transport cimport State, TransportBlock

cdef enum:
    SEARCHES = 8  # linearisations on the way to the first mode

cdef double FAINT = 1e-8
cdef double TRUST = 1.5  # how far a row's eta may move between two of them


cdef class DiscreteSampler(MixedSampler):
    """`start` is a linear predictor that fits each row by itself. A subclass may bring its own Gram and blocks."""

    def __init__(self, Setup setup not None, Rows rows not None, Outcomes outcomes not None, start,
                 Stream stream not None, Gram gram=None, block_type=TransportBlock):
        self.state = State(rows, outcomes, setup.gram.copy() if gram is None else gram)
        # With the noise held, more rounds of variance updates soon add nothing; more sweeps do.
        plan = [(layout, least, min(most, 1 + sum([setup.gram.shapes[f][1] for f in layout.members])))
                for layout, least, most in setup.plan]
        MixedSampler.__init__(self, setup, [block_type(setup, planned, self.state) for planned in plan], stream)
        self.u, self.weighing = self.state.u, self.arena.doubles(rows.scratch_size)
        self.anchor, self.scores = self.arena.doubles(rows.n), self.arena.doubles(rows.n)
        self.weights, self.squares = self.arena.doubles(rows.n), self.arena.doubles(rows.n)
        memcpy(self.anchor, self.arena.hold_doubles(start, rows.n), rows.n * sizeof(double))

    cdef void observe(self, const double* eta) noexcept nogil:
        """Add a state to each row's regression of its score on eta. The first also lends its own curvature, faintly."""
        cdef double* score = self.state.other_eta
        cdef double* weight = self.state.other_values
        cdef Py_ssize_t i
        cdef double gap
        self.state.outcomes.curvatures(eta, (<Block>self.blocks[self.n_blocks - 1]).scalar, score, weight, NULL)
        self.n_observed += 1
        for i in range(self.state.rows.n):
            if self.n_observed == 1:
                self.anchor[i], self.scores[i] = eta[i], score[i]
                self.squares[i], self.weights[i] = FAINT, FAINT * weight[i]
                continue
            gap = eta[i] - self.anchor[i]
            self.anchor[i] += gap / self.n_observed
            self.scores[i] += (score[i] - self.scores[i]) / self.n_observed
            self.squares[i] += gap * (eta[i] - self.anchor[i])
            self.weights[i] -= gap * (score[i] - self.scores[i])

    cdef void linearise(self) noexcept nogil:
        """Make the stand-in's score that regression. Its posterior then has about the true one's mean and variance."""
        cdef Py_ssize_t i
        for i in range(self.state.rows.n):
            self.weights[i] = max(self.weights[i] / self.squares[i], 0)
            self.scores[i] += self.weights[i] * (self.anchor[i] - self.state.outcomes.offset[i])
        self.state.rows.accumulate(self.weights, self.state.gram, self.weighing)
        for i in range(self.state.gram.n_factors + 1):
            self.state.rows.project(i, NULL, self.scores, self.state.right_side)
        for i in range(self.n_blocks):
            (<Block>self.blocks[i]).equations.refresh()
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

    cdef int exchange(self, Checkpoint kept) except -1:
        cdef TransportBlock block = self.owned[0]
        cdef double constant
        kept.doubles(self.state.gram.values, self.state.gram.n_values)
        kept.doubles(self.state.right_side, self.state.gram.size)
        kept.doubles(self.state.v, self.state.gram.size)
        kept.doubles(self.state.eta, self.state.rows.n)
        MixedSampler.exchange(self, kept)
        if kept.restoring and self.n_blocks == 1 and not self.conditional:  # a step then starts from the last factor
            block.enter(False)
            block.factor(block.kernel.x, &constant)
            block.find_prior_side()
        return 0
