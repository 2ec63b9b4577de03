"""The likelihood as a function of the shrunk coefficients, with the rest of a mixed model held.

Few columns also stand in Henderson's equations, whose sampler draws them jointly with all other effects. Many columns
are only an offset to it. A sweep runs `begin`, then moves (`aim`, `gain` at some lengths, `commit`), then `finish`.
"""

from libc.math cimport pow
from libc.string cimport memcpy, memset

from hbcore._native.base.rng cimport Stream
from hbcore._native.base.simd cimport axpy, dot
from hbcore._native.families.outcomes cimport Outcomes
from hbcore._native.linalg.dense cimport add_matrix_vector
from hbcore._native.mcmc.checkpoint cimport Checkpoint
from hbcore._native.mcmc.elliptical cimport Elliptical
from hbcore._native.mme.gram cimport Gram
from hbcore._native.mme.rows cimport Rows
from hbcore._native.moves.discrete_sampler cimport DiscreteSampler
from hbcore._native.moves.gaussian_sampler cimport GaussianBlock, GaussianSampler, update_gaussian
from hbcore._native.moves.mixed_sampler cimport Block, Setup
from hbcore._native.moves.row_space cimport RowSpace
from hbcore._native.moves.transport cimport State, TransportBlock

import numpy as np

cdef enum:
    MOST_ROUNDS = 2  # of variance updates: the shrunk coefficients hold them back, and more rounds cannot cure that


cdef inline double scalar_of(MixedSampler sampler) noexcept nogil:
    return (<Block>sampler.blocks[sampler.n_blocks - 1]).scalar


cdef class ShrunkColumns:
    def __init__(self, MixedSampler others not None, matrix, bint joint):
        cdef Block block
        self.arena, self.others, self.precision = Arena(), others, 1
        self.p, self.n = matrix.shape
        self.matrix, self.curvature = self.arena.hold_doubles(matrix, matrix.size), self.arena.doubles(self.p * BATCH)
        self.score, self.change = self.arena.doubles(self.n), self.arena.doubles(self.n)
        self.joint = others.u + others.setup.gram.size - self.p if joint else NULL
        for block in others.owned:  # a plain kernel, which assumes nothing of a target that moves
            least = block.kernel.least_rounds
            block.kernel = Elliptical(block.kernel.size, least, max(least, MOST_ROUNDS))
            block.start(others.rng)

    cdef void weigh(self, const double* weights) noexcept nogil:
        cdef Py_ssize_t n = self.n, i, j, k
        for j in range(self.p):
            if self.others.cancelled:
                return
            for i in range(n):
                self.change[i] = weights[i] * self.matrix[j * n + i]
            for k in range(j - j % BATCH, j + 1):
                self.curvature[j * BATCH + k % BATCH] = dot(self.change, self.matrix + k * n, n)
                self.curvature[k * BATCH + j % BATCH] = self.curvature[j * BATCH + k % BATCH]

    cdef bint hold(self) noexcept nogil:
        """Prepare for `marginal`, if that can be. The other sampler's step must then be the next to read effects."""
        cdef double* x = (<Block>self.others.blocks[0]).kernel.x
        if self.others.setup.has_scalar:
            x[0] = (<Block>self.others.blocks[self.others.n_blocks - 1]).kernel.x[0]
        return True

    cdef double marginal(self) noexcept nogil:
        """The first block's log-density under the present prior of beta, less that prior's normalising constant.

        Its effects, joint coefficients included, are integrated out, or follow the prior with their noise held.
        """
        cdef double* x = (<Block>self.others.blocks[0]).kernel.x
        return (<Block>self.others.blocks[0]).log_density(x)

    cdef void temper(self, double share) noexcept nogil:
        """For a warm-up: weaken the likelihood, from not at all to as much as if each row said little.

        Precise data would at first call on every column, and that dense fit is hard to leave. A sigma does this anyway.
        """

    cdef void begin(self) noexcept nogil:
        pass

    cdef bint propose_all(self, const double* variances, const double* x, double* new) noexcept nogil:
        """Where it is possible, draw all coefficients and sigma, as if the prior of x were all that they affect."""
        return False

    cdef void accept_all(self) noexcept nogil:
        """Take the sigma of that proposal."""

    cdef void gradient(self, Py_ssize_t first, Py_ssize_t count, bint at_trial, double* out) noexcept nogil:
        """Add that of the log-likelihood to out. If it is not quadratic, it can also be had at the latest `gain`."""
        add_matrix_vector(self.precision, self.matrix + first * self.n, count, self.n, False, self.score, out)

    cdef void aim(self, Py_ssize_t first, Py_ssize_t count, const double* direction) noexcept nogil:
        cdef Py_ssize_t done = 0
        memset(self.change, 0, self.n * sizeof(double))
        while done < count and not self.others.cancelled:
            add_matrix_vector(1, self.matrix + (first + done) * self.n, min(count - done, BATCH), self.n, True,
                              direction + done, self.change)
            done += BATCH

    cdef void measure(self, Py_ssize_t first, Py_ssize_t count, const double* direction) noexcept nogil:
        """After `aim`, prepare for `gain` where the log-likelihood is quadratic."""

    cdef double gain(self, double length) noexcept nogil:
        """In log-likelihood."""
        return self.precision * length * (self.slope - 0.5 * length * self.bend)

    cdef void commit(self, double length) noexcept nogil:
        """Unless the log-likelihood is quadratic, the length must be that of the latest `gain`."""

    cdef void finish(self, const double* x) noexcept nogil:
        if self.joint != NULL:
            memcpy(self.joint, x, self.p * sizeof(double))


cdef class ConditionalGaussian(GaussianSampler):
    """Its response and its prior of beta may change between sweeps."""

    cdef Rows rows
    cdef const double* weights
    cdef double* response

    def __init__(self, Setup setup not None, Rows rows not None, response, weights, Stream stream not None):
        GaussianSampler.__init__(self, setup, np.zeros(setup.gram.size), 0, stream)
        self.rows, self.weights = rows, self.arena.hold_doubles(weights, rows.n)
        self.response = self.arena.hold_doubles(np.array(response), rows.n)
        self.read_response(self.arena.doubles(rows.n))

    cdef void subtract_effects(self, bint with_fixed, double* out) noexcept nogil:
        cdef Py_ssize_t f
        memcpy(out, self.response, self.rows.n * sizeof(double))
        for f in range(self.rows.n_factors + with_fixed):
            self.rows.predict(f, -1, self.u, out)

    cdef void read_response(self, double* scratch) noexcept nogil:
        cdef Py_ssize_t i
        self.subtract_effects(False, scratch)
        self.squares = 0
        for i in range(self.rows.n):
            self.squares += self.weights[i] * scratch[i] * scratch[i]
            scratch[i] = self.weights[i] * self.response[i]
        for i in range(self.rows.n_factors + 1):
            self.rows.project(i, NULL, scratch, self.right_side)

    cdef void enter(self, GaussianBlock block) noexcept nogil:
        block.subtract_others(self.right_side, self.u, self.side)
        block.total_squares = self.squares - block.own_squares + 2 * block.inner_product(self.u, self.side)
        block.equations.load(self.side)

    cdef int settle(self, Py_ssize_t iteration, Py_ssize_t warmup) except -1 nogil:
        if iteration in (0, warmup // 16, warmup // 4, warmup // 2):
            self.sweep(True, False)
        return 0

    cdef int update(self, Block block, bint settle, bint learn) except -1 nogil:
        return update_gaussian(self, <GaussianBlock>block, True, settle, learn)

    cdef int exchange(self, Checkpoint kept) except -1:
        kept.doubles(self.response, self.rows.n)
        kept.doubles(self.right_side, self.setup.gram.size)
        return GaussianSampler.exchange(self, kept)


cdef class JointGaussian(ShrunkColumns):
    """The last p columns of the equations. It works on their cross-products, and never visits the rows."""

    cdef ConditionalGaussian sampler

    def __init__(self, ConditionalGaussian sampler not None, Py_ssize_t p):
        cdef Gram gram = sampler.setup.gram
        cdef Py_ssize_t j, k
        ShrunkColumns.__init__(self, sampler, np.array(gram.part(gram.n_factors, gram.n_factors)[0, -p:, -p:]), True)
        self.sampler, self.quadratic = sampler, True
        for j in range(p):
            for k in range(j - j % BATCH, min(j - j % BATCH + BATCH, p)):
                self.curvature[j * BATCH + k % BATCH] = self.matrix[j * p + k]

    cdef bint hold(self) noexcept nogil:
        ShrunkColumns.hold(self)
        self.sampler.enter(<GaussianBlock>self.sampler.blocks[0])
        return True

    cdef void begin(self) noexcept nogil:
        cdef Py_ssize_t size = self.sampler.setup.gram.size, fixed = self.sampler.rows.n_factors, f
        memcpy(self.sampler.work, self.sampler.right_side, size * sizeof(double))
        for f in range(fixed + 1):
            self.sampler.setup.gram.multiply(fixed, f, -1, self.sampler.u, self.sampler.work)
        memcpy(self.score, self.sampler.work + size - self.p, self.p * sizeof(double))
        self.precision = scalar_of(self.sampler) ** -2

    cdef void gradient(self, Py_ssize_t first, Py_ssize_t count, bint at_trial, double* out) noexcept nogil:
        axpy(self.precision, self.score + first, out, count)

    cdef void measure(self, Py_ssize_t first, Py_ssize_t count, const double* direction) noexcept nogil:
        self.slope, self.bend = dot(direction, self.score + first, count), dot(direction, self.change + first, count)

    cdef void commit(self, double length) noexcept nogil:
        axpy(-length, self.change, self.score, self.p)


cdef class WideGaussian(ShrunkColumns):
    """The score is the weighted residuals."""

    cdef ConditionalGaussian sampler
    cdef bint weighed

    def __init__(self, ConditionalGaussian sampler not None, matrix, bint few_rows):
        ShrunkColumns.__init__(self, sampler, matrix, False)
        self.sampler, self.quadratic = sampler, True
        if self.n != sampler.rows.n:
            raise ValueError("the shrunk columns do not belong to these rows")
        if few_rows:
            self.space = RowSpace(self.p, self.n)
            self.space.matrix, self.space.weights = self.matrix, sampler.weights

    cdef bint propose_all(self, const double* variances, const double* x, double* new) noexcept nogil:
        cdef Py_ssize_t i
        if self.space is None:
            return False
        self.aim(0, self.p, x)
        for i in range(self.n):
            self.space.target[i] = self.score[i] / self.sampler.weights[i] + self.change[i]
        if not self.sampler.setup.has_scalar:
            return self.space.draw(self.sampler.rng, NULL, variances, new)
        self.space.coordinate = (<Block>self.sampler.blocks[self.sampler.n_blocks - 1]).kernel.x[0]
        return self.space.draw(self.sampler.rng, &self.sampler.setup.scalar, variances, new)

    cdef void accept_all(self) noexcept nogil:
        cdef double* x = (<Block>self.sampler.blocks[self.sampler.n_blocks - 1]).kernel.x
        if self.sampler.setup.has_scalar:
            x[0], self.precision = self.space.coordinate, self.space.sigma ** -2
            (<Block>self.sampler.blocks[self.sampler.n_blocks - 1]).scalar = self.space.sigma

    cdef void begin(self) noexcept nogil:
        cdef Py_ssize_t i
        if not self.weighed:
            self.weigh(self.sampler.weights)
        self.sampler.subtract_effects(True, self.score)
        for i in range(self.n):
            self.score[i] *= self.sampler.weights[i]
        self.weighed, self.precision = True, scalar_of(self.sampler) ** -2

    cdef void measure(self, Py_ssize_t first, Py_ssize_t count, const double* direction) noexcept nogil:
        cdef Py_ssize_t i
        self.slope, self.bend = dot(self.change, self.score, self.n), 0
        for i in range(self.n):
            self.bend += self.sampler.weights[i] * self.change[i] * self.change[i]

    cdef void commit(self, double length) noexcept nogil:
        cdef Py_ssize_t i
        axpy(-length, self.change, self.sampler.response, self.n)
        for i in range(self.n):
            self.score[i] -= length * self.sampler.weights[i] * self.change[i]

    cdef void finish(self, const double* x) noexcept nogil:
        self.sampler.read_response(self.change)


cdef class ConditionalDiscrete(DiscreteSampler):
    """Its offset and its prior of beta may change between sweeps, so the outcomes must be its own."""

    cdef double* stand_in_weights
    cdef bint reweighted

    def __init__(self, Setup setup not None, Rows rows not None, Outcomes outcomes not None, start,
                 Stream stream not None):
        cdef double* offset = outcomes.arena.doubles(outcomes.n)
        outcomes.offset = <double*>memcpy(offset, outcomes.offset, outcomes.n * sizeof(double))
        DiscreteSampler.__init__(self, setup, rows, outcomes, start, stream)
        self.conditional, self.stand_in_weights = True, self.arena.doubles(rows.n)

    cdef void linearise(self) noexcept nogil:
        cdef Py_ssize_t i
        for i in range(self.state.rows.n):
            self.stand_in_weights[i] = self.weights[i] / self.n_observed
        self.reweighted = True
        DiscreteSampler.linearise(self)

    cdef int exchange(self, Checkpoint kept) except -1:
        kept.doubles(self.state.outcomes.offset, self.state.rows.n)
        kept.doubles(self.stand_in_weights, self.state.rows.n)
        self.reweighted |= kept.restoring
        return DiscreteSampler.exchange(self, kept)


cdef class DiscreteColumns(ShrunkColumns):
    """The curvature is that of the sampler's Gaussian stand-in; gains and gradients are exact."""

    cdef ConditionalDiscrete sampler
    cdef State state
    cdef double value, trial_value
    cdef double* trial_score
    cdef bint scored  # whether that belongs to the latest trial
    cdef double* moved
    cdef double* row_weights

    def __init__(self, ConditionalDiscrete sampler not None, matrix, bint joint, bint few_rows):
        ShrunkColumns.__init__(self, sampler, matrix, joint)
        self.sampler, self.state = sampler, sampler.state
        self.trial_score, self.moved = self.arena.doubles(self.n), self.arena.doubles(self.n)
        if self.n != self.state.rows.n:
            raise ValueError("the shrunk columns do not belong to these rows")
        self.row_weights = self.arena.doubles(self.n)
        if few_rows and not joint:
            self.space = RowSpace(self.p, self.n)
            self.space.matrix, self.space.weights = self.matrix, self.row_weights

    cdef void temper(self, double share) noexcept nogil:
        cdef double total = 0
        cdef Py_ssize_t i
        for i in range(self.n if share > 0 and self.joint == NULL else 0):
            total += self.sampler.stand_in_weights[i]
        self.precision = pow(max(3 * total / self.n, 1.0), -share)

    cdef bint hold(self) noexcept nogil:
        return ShrunkColumns.hold(self) and self.sampler.resume(<TransportBlock>self.sampler.blocks[0])

    cdef void begin(self) noexcept nogil:
        cdef Py_ssize_t i
        for i in range(self.n):
            self.row_weights[i] = max(self.precision * self.sampler.stand_in_weights[i], 1e-8)
        if self.sampler.reweighted:
            self.weigh(self.sampler.stand_in_weights)
        self.sampler.reweighted = False
        self.value = self.state.outcomes.values(self.state.eta, scalar_of(self.sampler), self.state.other_values)
        self.state.outcomes.scores(self.state.eta, scalar_of(self.sampler), self.score)
        memset(self.moved, 0, self.n * sizeof(double))

    cdef void score_trial(self) noexcept nogil:
        if not self.scored:
            self.state.outcomes.scores(self.state.other_eta, scalar_of(self.sampler), self.trial_score)
        self.scored = True

    cdef void gradient(self, Py_ssize_t first, Py_ssize_t count, bint at_trial, double* out) noexcept nogil:
        if at_trial:
            self.score_trial()
        add_matrix_vector(self.precision, self.matrix + first * self.n, count, self.n, False,
                          self.trial_score if at_trial else self.score, out)

    cdef double gain(self, double length) noexcept nogil:
        cdef double* eta = self.state.other_eta
        cdef Py_ssize_t i
        for i in range(self.n):
            eta[i] = self.state.eta[i] + length * self.change[i]
        self.trial_value = self.state.outcomes.values(eta, scalar_of(self.sampler), self.state.other_values)
        self.scored = False
        return self.precision * (self.trial_value - self.value)

    cdef void commit(self, double length) noexcept nogil:
        self.score_trial()
        self.value, self.score, self.trial_score = self.trial_value, self.trial_score, self.score
        memcpy(self.state.eta, self.state.other_eta, self.n * sizeof(double))
        axpy(length, self.change, self.moved, self.n)

    cdef void finish(self, const double* x) noexcept nogil:
        cdef Py_ssize_t size = self.state.gram.size, i
        ShrunkColumns.finish(self, x)
        if self.joint != NULL:
            memcpy(self.state.v + size - self.p, x, self.p * sizeof(double))
            return
        axpy(1, self.moved, self.state.outcomes.offset, self.n)
        for i in range(self.n):
            self.moved[i] *= self.sampler.stand_in_weights[i]
        for i in range(self.state.rows.n_factors + 1):
            self.state.rows.project(i, NULL, self.moved, self.state.side)
        axpy(-1, self.state.side, self.state.right_side, size)
