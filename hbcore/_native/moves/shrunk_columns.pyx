"""The likelihood as a function of the shrunk coefficients, with the rest of a mixed model held.

Few columns also stand in Henderson's equations, where a block draws them jointly with other effects. Many columns
are only an offset there. A sweep runs `begin`, then moves (`aim`, `gain` at some lengths, `commit`), then `finish`.
"""

from libc.math cimport pow
from libc.string cimport memcpy, memset

from hbcore._native.base.simd cimport axpy, dot
from hbcore._native.linalg.dense cimport add_matrix_vector
from hbcore._native.moves.gaussian cimport GaussianState, RowState
from hbcore._native.moves.state cimport OFFSET
from hbcore._native.moves.transport cimport GlmState

import numpy as np


cdef class ShrunkColumns:
    def __init__(self, State state not None, matrix, bint joint):
        self.arena, self.state, self.precision, self.revision = Arena(), state, 1, -1
        self.p, self.n = matrix.shape
        self.matrix, self.curvature = self.arena.hold_doubles(matrix, matrix.size), self.arena.doubles(self.p * BATCH)
        self.score, self.change = self.arena.doubles(self.n), self.arena.doubles(self.n)
        self.joint = state.u + state.gram.size - self.p if joint else NULL

    cdef void weigh(self, const double* x, double* out) noexcept nogil:
        """Multiply by the working model's weights."""

    cdef void find_curvature(self) noexcept nogil:
        cdef Py_ssize_t n = self.n, j, k
        for j in range(self.p):
            if self.state.cancelled:
                return
            self.weigh(self.matrix + j * n, self.change)
            for k in range(j - j % BATCH, j + 1):
                self.curvature[j * BATCH + k % BATCH] = dot(self.change, self.matrix + k * n, n)
                self.curvature[k * BATCH + j % BATCH] = self.curvature[j * BATCH + k % BATCH]

    cdef void temper(self, double share) noexcept nogil:
        """For a warm-up: weaken the likelihood, from not at all to as much as if each row said little.

        Precise data would at first call on every column, and that dense fit is hard to leave. A sigma does this anyway.
        """

    cdef void begin(self) noexcept nogil:
        if self.revision != self.state.weights_revision:
            self.find_curvature()
        self.revision = self.state.weights_revision

    cdef bint propose_all(self, const double* variances, const double* x, double* new) noexcept nogil:
        """Where it is possible, draw all coefficients and sigma, as if the prior of x were all that they affect."""
        return False

    cdef void accept_all(self) noexcept nogil:
        """Take the sigma of that proposal."""

    cdef void gradient(self, Py_ssize_t first, Py_ssize_t count, bint at_trial, double* out) noexcept nogil:
        """Add the log-likelihood's gradient to out: here, or `at_trial` at the latest `gain` if it is not quadratic."""
        add_matrix_vector(self.precision, self.matrix + first * self.n, count, self.n, False, self.score, out)

    cdef void aim(self, Py_ssize_t first, Py_ssize_t count, const double* direction) noexcept nogil:
        cdef Py_ssize_t done = 0
        memset(self.change, 0, self.n * sizeof(double))
        while done < count and not self.state.cancelled:
            add_matrix_vector(1, self.matrix + (first + done) * self.n, min(count - done, BATCH), self.n, True,
                              direction + done, self.change)
            done += BATCH

    cdef void measure(self, Py_ssize_t first, Py_ssize_t count, const double* direction) noexcept nogil:
        """After `aim`, prepare for `gain` where the log-likelihood is quadratic."""

    cdef double gain(self, double length) noexcept nogil:
        """The rise in log-likelihood from a step of this length in the direction of `aim`."""
        return self.precision * length * (self.slope - 0.5 * length * self.bend)

    cdef void commit(self, double length) noexcept nogil:
        """Take the step. Unless the log-likelihood is quadratic, the length must be that of the latest `gain`."""

    cdef void finish(self, const double* x) noexcept nogil:
        if self.joint != NULL:
            memcpy(self.joint, x, self.p * sizeof(double))

    cdef int exchange(self, Checkpoint kept) except -1:
        return 0


cdef class JointGaussian(ShrunkColumns):
    """The last p columns of the equations. It works on their cross-products, and never visits the rows."""

    cdef double* work

    def __init__(self, GaussianState state not None, Py_ssize_t p):
        if not 0 <= p <= state.gram.width[state.gram.n_factors]:
            raise ValueError("the shrunk columns are not in these equations")
        ShrunkColumns.__init__(self, state, np.zeros((p, p)), True)
        self.quadratic, self.work = True, self.arena.doubles(state.gram.size)

    cdef void find_curvature(self) noexcept nogil:
        cdef Py_ssize_t fixed = self.state.gram.n_factors, width = self.state.gram.width[fixed], p = self.p, j, first
        cdef const double* products = self.state.gram.values_of(fixed, fixed) + (width - p) * (width + 1)
        for j in range(p):
            first = j - j % BATCH
            memcpy(<double*>self.matrix + j * p, products + j * width, p * sizeof(double))
            memcpy(self.curvature + j * BATCH, products + j * width + first, min(BATCH, p - first) * sizeof(double))

    cdef void begin(self) noexcept nogil:
        cdef Py_ssize_t size = self.state.gram.size, fixed = self.state.gram.n_factors, f
        ShrunkColumns.begin(self)
        memcpy(self.work, self.state.right_side, size * sizeof(double))
        for f in range(fixed + 1):
            self.state.gram.multiply(fixed, f, -1, self.state.u, self.work)
        memcpy(self.score, self.work + size - self.p, self.p * sizeof(double))
        self.precision = self.state.scalar ** -2

    cdef void gradient(self, Py_ssize_t first, Py_ssize_t count, bint at_trial, double* out) noexcept nogil:
        axpy(self.precision, self.score + first, out, count)

    cdef void measure(self, Py_ssize_t first, Py_ssize_t count, const double* direction) noexcept nogil:
        self.slope, self.bend = dot(direction, self.score + first, count), dot(direction, self.change + first, count)

    cdef void commit(self, double length) noexcept nogil:
        axpy(-length, self.change, self.score, self.p)


cdef class WideGaussian(ShrunkColumns):
    """The score is the weighted residuals. `few_rows` is for independent rows alone."""

    cdef GaussianState model
    cdef double* weighted

    def __init__(self, GaussianState state not None, matrix, bint few_rows):
        ShrunkColumns.__init__(self, state, matrix, False)
        self.model, self.quadratic, self.weighted = state, True, self.arena.doubles(self.n)
        if self.n != state.n_values:
            raise ValueError("the shrunk columns do not belong to these rows")
        if few_rows:
            self.space = RowSpace(self.p, self.n)
            self.space.matrix, self.space.weights = self.matrix, (<RowState?>state).weights

    cdef void weigh(self, const double* x, double* out) noexcept nogil:
        self.model.weigh(x, out)

    cdef bint moves_sigma(self) noexcept nogil:
        """Not with skewed errors, where the prior of the skew would depend on sigma too."""
        return self.state.setup.has_scalar and not (<RowState>self.model).drift

    cdef bint propose_all(self, const double* variances, const double* x, double* new) noexcept nogil:
        cdef Py_ssize_t i
        if self.space is None:
            return False
        self.aim(0, self.p, x)
        for i in range(self.n):
            self.space.target[i] = self.score[i] / self.space.weights[i] + self.change[i]
        self.space.coordinate, self.space.sigma = self.state.coordinate, self.state.scalar
        self.space.rounding = (<RowState>self.model).rounding
        return self.space.draw(self.state.rng, &self.state.setup.scalar if self.moves_sigma() else NULL, variances, new)

    cdef void accept_all(self) noexcept nogil:
        self.state.coordinate, self.state.scalar = self.space.coordinate, self.space.sigma
        self.precision = self.space.sigma ** -2

    cdef void begin(self) noexcept nogil:
        ShrunkColumns.begin(self)
        self.model.find_residuals(self.change)
        self.weigh(self.change, self.score)
        self.precision = self.state.scalar ** -2

    cdef void measure(self, Py_ssize_t first, Py_ssize_t count, const double* direction) noexcept nogil:
        self.weigh(self.change, self.weighted)
        self.slope, self.bend = dot(self.change, self.score, self.n), dot(self.change, self.weighted, self.n)

    cdef void commit(self, double length) noexcept nogil:
        self.weigh(self.change, self.weighted)
        axpy(-length, self.change, self.model.y, self.n)
        axpy(-length, self.weighted, self.score, self.n)

    cdef void finish(self, const double* x) noexcept nogil:
        self.state.changed(OFFSET)

    cdef int exchange(self, Checkpoint kept) except -1:
        return kept.doubles(self.model.y, self.n)


cdef class GlmColumns(ShrunkColumns):
    """The curvature is that of the Gaussian approximation; gains and gradients are exact."""

    cdef GlmState model
    cdef double value, trial_value
    cdef double* trial_score
    cdef bint scored  # whether that belongs to the latest trial
    cdef double* moved
    cdef double* row_weights

    def __init__(self, GlmState state not None, matrix, bint joint, bint few_rows):
        ShrunkColumns.__init__(self, state, matrix, joint)
        if self.n != state.rows.n:
            raise ValueError("the shrunk columns do not belong to these rows")
        self.model, self.row_weights = state, self.arena.doubles(self.n)
        self.trial_score, self.moved = self.arena.doubles(self.n), self.arena.doubles(self.n)
        state.offset = <double*>memcpy(state.arena.doubles(self.n), state.offset, self.n * sizeof(double))
        if few_rows and not joint:
            self.space = RowSpace(self.p, self.n)
            self.space.matrix, self.space.weights = self.matrix, self.row_weights

    cdef void weigh(self, const double* x, double* out) noexcept nogil:
        cdef Py_ssize_t i
        for i in range(self.n):
            out[i] = self.model.weights[i] * x[i]

    cdef void temper(self, double share) noexcept nogil:
        cdef double total = 0
        cdef Py_ssize_t i
        if share > 0 and self.joint == NULL:
            for i in range(self.n):
                total += self.model.weights[i]
        self.precision = pow(max(3 * total / self.n, 1.0), -share)

    cdef void begin(self) noexcept nogil:
        cdef Py_ssize_t i
        ShrunkColumns.begin(self)
        for i in range(self.n):
            self.row_weights[i] = max(self.precision * self.model.weights[i], 1e-8)
        self.value = self.model.likelihood.values(self.model.eta, self.model.scalar, self.model.other_values)
        self.model.likelihood.scores(self.model.eta, self.model.scalar, self.score)
        memset(self.moved, 0, self.n * sizeof(double))

    cdef void score_trial(self) noexcept nogil:
        if not self.scored:
            self.model.likelihood.scores(self.model.other_eta, self.model.scalar, self.trial_score)
        self.scored = True

    cdef void gradient(self, Py_ssize_t first, Py_ssize_t count, bint at_trial, double* out) noexcept nogil:
        if at_trial:
            self.score_trial()
        add_matrix_vector(self.precision, self.matrix + first * self.n, count, self.n, False,
                          self.trial_score if at_trial else self.score, out)

    cdef double gain(self, double length) noexcept nogil:
        cdef double* eta = self.model.other_eta
        cdef Py_ssize_t i
        for i in range(self.n):
            eta[i] = self.model.eta[i] + length * self.change[i]
        self.trial_value = self.model.likelihood.values(eta, self.model.scalar, self.model.other_values)
        self.scored = False
        return self.precision * (self.trial_value - self.value)

    cdef void commit(self, double length) noexcept nogil:
        self.score_trial()
        self.value, self.score, self.trial_score = self.trial_value, self.trial_score, self.score
        memcpy(self.model.eta, self.model.other_eta, self.n * sizeof(double))
        axpy(length, self.change, self.moved, self.n)

    cdef void finish(self, const double* x) noexcept nogil:
        cdef Py_ssize_t f
        ShrunkColumns.finish(self, x)
        if self.joint != NULL:
            return
        axpy(1, self.moved, self.model.offset, self.n)
        self.weigh(self.moved, self.moved)
        for f in range(self.model.rows.n_factors + 1):
            self.model.rows.project(f, NULL, self.moved, self.model.side)
        axpy(-1, self.model.side, self.model.right_side, self.model.gram.size)
        self.state.changed(OFFSET)

    cdef int exchange(self, Checkpoint kept) except -1:
        kept.doubles(self.model.offset, self.n)
        return kept.doubles(self.model.weights, self.n)
