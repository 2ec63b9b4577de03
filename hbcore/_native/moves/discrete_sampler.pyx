"""Sampling of binary and count mixed models: the sweep, and the fitting of the Gaussian stand-in during warm-up."""

from libc.math cimport INFINITY, exp, fabs, sqrt
from libc.string cimport memcpy

from hbcore._native.base.rng cimport Stream
from hbcore._native.base.simd cimport dot
from hbcore._native.families.outcomes cimport Outcomes
from hbcore._native.mcmc.checkpoint cimport Checkpoint
from hbcore._native.mcmc.covariance cimport CovariancePrior
from hbcore._native.mcmc.slice cimport Slice, next_step, open_slice
from hbcore._native.mme.gram cimport Gram
from hbcore._native.mme.rows cimport Rows
from hbcore._native.moves.mixed_sampler cimport Block, MixedSampler, Setup
from hbcore._native.moves.transport cimport State, TransportBlock

cdef enum:
    SEARCHES = 8  # linearisations on the way to the first mode

cdef double WIDE = 4  # a variance of eta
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
        self.state.outcomes.curvatures(eta, (<Block>self.blocks[self.n_blocks - 1]).scalar, score, weight)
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
                self.plan_stretch()
                self.linearise()
                self.sweep(True, False)
        return 0

    cdef void plan_stretch(self) noexcept nogil:
        """It is needed where eta varies widely, and the rows say less about its scale than the effects do."""
        cdef Py_ssize_t n = self.state.rows.n, i, a
        cdef double* weight = self.state.other_values
        cdef double information = 0, total = 0, squares = 0, eta
        cdef const CovariancePrior* prior
        self.stretch_width = 0
        for i in range(self.setup.n_terms):  # the sds' coordinates must be their logs
            prior = &self.setup.terms[i].prior
            for a in range(prior.k if prior.scales != NULL else 0):
                if prior.scales[a].lower > 0 or prior.scales[a].upper < INFINITY:
                    return
        self.state.outcomes.curvatures(self.state.eta, (<Block>self.blocks[self.n_blocks - 1]).scalar,
                                       self.state.other_eta, weight)
        for i in range(n):
            eta = self.state.eta[i] - self.state.outcomes.offset[i]
            information, total, squares = information + weight[i] * eta * eta, total + eta, squares + eta * eta
        if not self.conditional and squares / n - (total / n) ** 2 > WIDE and information < 2 * self.n_latent:
            self.stretch_width = 8 / sqrt(4 + information)

    cdef double shift_scales(self, double t) noexcept nogil:
        """Add t to every log sd, and return their log prior density."""
        cdef Py_ssize_t b, i, a, k
        cdef double total = 0
        cdef double* x
        for b in range(self.n_blocks):
            x = (<Block>self.blocks[b]).kernel.x + self.setup.has_scalar
            for i in range(self.setup.n_terms):
                k = self.setup.terms[i].prior.k * (<Block>self.blocks[b]).holds[self.setup.terms[i].factor]
                for a in range(k):
                    x[a] += t
                x += k * (k + 1) // 2
            x = (<Block>self.blocks[b]).kernel.x
            total += (<Block>self.blocks[b]).set_parameters(x, False)
        return total

    cdef double stretched(self, double t, double slope, double bend) noexcept nogil:
        """The log-density of the rows and the fixed effects, with its Jacobian. Their eta is left in `other_eta`."""
        cdef const double* offset = self.state.outcomes.offset
        cdef double factor = exp(t), scalar = (<Block>self.blocks[self.n_blocks - 1]).scalar
        cdef Py_ssize_t i
        for i in range(self.state.rows.n):
            self.state.other_eta[i] = offset[i] + factor * (self.state.eta[i] - offset[i])
        return (self.state.outcomes.values(self.state.other_eta, scalar, self.state.other_values)
                + factor * (slope - 0.5 * factor * bend) + (self.state.gram.size - self.n_latent) * t)

    cdef void stretch(self) noexcept nogil:
        """Multiply all effects and sds by one factor, drawn by slice sampling.

        When the sds are large, binary outcomes tell little more than the sign of eta, which no Gaussian stand-in knows.
        """
        cdef Py_ssize_t first = self.n_latent, p = self.state.gram.size - first, i
        cdef double* beta = self.state.v + first
        cdef double slope = dot(beta, self.setup.fixed_side, p), bend = 0, t = 0, previous
        for i in range(p):
            bend += beta[i] * dot(self.setup.fixed_precision + i * p, beta, p)
        cdef Slice window = open_slice(self.rng, self.shift_scales(0) + self.stretched(0, slope, bend),
                                       self.stretch_width)
        while next_step(&window, self.rng):
            previous, t = t, window.step
            if self.shift_scales(t - previous) + self.stretched(t, slope, bend) > window.level:
                memcpy(self.state.eta, self.state.other_eta, self.state.rows.n * sizeof(double))
                for i in range(first + p):
                    self.u[i] *= exp(t)
                for i in range(p):
                    beta[i] *= exp(t)
                return
        self.shift_scales(-t)

    cdef int sweep(self, bint settle, bint learn) except -1 nogil:
        MixedSampler.sweep(self, settle, learn)
        if self.stretch_width and not self.cancelled:
            self.stretch()
        return 0

    cdef int update(self, Block block, bint settle, bint learn) except -1 nogil:
        return self.update_transport(<TransportBlock>block, settle, learn)

    cdef bint resume(self, TransportBlock block) noexcept nogil:
        """Find the block's noise for the present effects. False if rounding spoils the map between the two.

        That happens while a heavy-tailed prior is all but flat on more columns than the rows can tell apart.
        """
        cdef Py_ssize_t size = block.equations.layout.pattern.size, p = block.equations.layout.pattern.border, i
        cdef double constant, error = 0, largest = 1
        block.enter(self.n_blocks > 1)
        if not block.factor(block.kernel.x, &constant):
            return False
        block.recover_noise()
        if p:
            block.kernel.x[block.kernel.size - 1] = block.noise[size - p]
        if self.conditional:
            block.equations.backward(block.noise, self.state.other_u, self.state.other_v)
            for i in range(self.state.gram.size - p, self.state.gram.size):
                error += fabs(self.state.other_v[i] - self.state.v[i])
                largest = max(largest, fabs(self.state.v[i]))
        return error < 1e-5 * largest

    cdef int update_transport(self, TransportBlock block, bint settle, bint learn) except -1 nogil:
        if settle or self.conditional or self.stretch_width or self.n_blocks > 1:
            if not self.resume(block) and self.conditional:
                return 0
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
        self.stretch_width = kept.between(self.stretch_width, 0, 4)
        MixedSampler.exchange(self, kept)
        if kept.restoring and self.n_blocks == 1 and not self.conditional:  # a step then starts from the last factor
            block.enter(False)
            block.factor(block.kernel.x, &constant)
            block.find_prior_side()
        return 0
