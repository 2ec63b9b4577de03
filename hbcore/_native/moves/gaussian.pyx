"""Collapsed Gibbs sampling of a mixed model that is Gaussian, or is so given the rest of the state.

Given the other blocks' effects, a block's variances and sigma are drawn with its own effects integrated out, and then
those effects are drawn jointly. With one block this samples the exact marginal posterior of the variances.
"""

cimport cython
from libc.math cimport INFINITY, isfinite, log
from libc.string cimport memcmp, memcpy, memset

from hbcore._native.base.rng cimport fill_normal
from hbcore._native.base.simd cimport cloned_double, dot
from hbcore._native.mcmc.checkpoint cimport Checkpoint
from hbcore._native.mcmc.elliptical cimport Elliptical
from hbcore._native.mme.gram cimport Gram
from hbcore._native.mme.rows cimport Rows
from hbcore._native.moves.state cimport OFFSET, WEIGHTS, Setup

import numpy as np

from hbcore._native.mcmc.delayed_acceptance import DelayedAcceptance
from hbcore._native.mcmc.tracking import Tracking

cdef enum:
    BATCH = 256  # rows that stay in the cache through several loops

cdef double EXPENSIVE = 5e4  # nanoseconds for a factorisation, from which delayed acceptance repays its training


cdef class GaussianState(State):
    """A normal response, given by [Z X]' W y and y' W y. A subclass has the values too, so moves may change them."""

    def __init__(self, Setup setup not None, Gram gram not None, right_side, double total_squares, Rows rows=None):
        State.__init__(self, setup, gram, rows)
        if len(right_side) < gram.size:
            raise ValueError("the right-hand side does not belong to this Gram")
        self.right_side = self.arena.hold_doubles(right_side, len(right_side))
        self.squares = self.total_squares = total_squares

    cdef double set_own(self, const double* x) noexcept nogil:
        """Set R and the working model. Returns the log prior density of x, less half of log |R|."""
        return 0

    cdef void find_residuals(self, double* out) noexcept nogil:
        """y less its mean in the working model."""

    cdef void weigh(self, const double* x, double* out) noexcept nogil:
        """out = inv(R) x, in units of sigma."""

    cdef int exchange(self, Checkpoint kept) except -1:
        self.squares = kept.real(self.squares)
        kept.doubles(self.own, self.n_own)
        return State.exchange(self, kept)


@cython.final
cdef class RowState(GaussianState):
    """Independent rows, with the standard response y."""

    def __init__(self, Setup setup not None, Gram gram not None, Rows rows not None, y, weights):
        cdef Py_ssize_t n = rows.n
        GaussianState.__init__(self, setup, gram, np.zeros(gram.size), 0, rows)
        self.n_values, self.y, self.errors_revision = n, self.arena.hold_doubles(np.array(y), n), -1
        self.weights = self.arena.hold_doubles(np.array(weights), n)
        self.root_weights = self.arena.hold_doubles(np.sqrt(weights), n)
        self.working, self.scratch = self.arena.doubles(n), self.arena.doubles(rows.scratch_size)
        self.changed(OFFSET)

    cdef int rebuild(self) except -1 nogil:
        cdef Py_ssize_t i
        if self.precisions == NULL:
            self.weigh(self.y, self.working)
            self.total_squares = dot(self.y, self.working, self.rows.n)
        else:
            self.total_squares = weigh_rows(self)
            if self.stale & WEIGHTS:
                self.rows.accumulate(self.weights, self.gram, self.scratch)
        for i in range(self.gram.n_factors + 1):
            self.rows.project(i, NULL, self.working, self.right_side)
        return 0

    cdef void subtract_effects(self, double* out) noexcept nogil:
        cdef Py_ssize_t f
        memcpy(out, self.y, self.rows.n * sizeof(double))
        for f in range(self.gram.n_factors + 1):
            self.rows.predict(f, -1, self.u, out)

    cdef void find_residuals(self, double* out) noexcept nogil:
        cdef Py_ssize_t i
        self.subtract_effects(out)
        if self.drift:
            for i in range(self.rows.n):
                out[i] -= self.drift * (1 / self.precisions[i] - 1) / self.root_weights[i]

    cdef void find_errors(self) noexcept nogil:
        """Bring the residuals in `errors` up to date."""
        cdef double* errors = self.errors.along
        cdef Py_ssize_t i
        if self.errors_revision != self.revision:
            self.subtract_effects(errors)
            for i in range(self.rows.n):
                errors[i] *= self.root_weights[i]
        self.errors_revision = self.revision

    cdef void weigh(self, const double* x, double* out) noexcept nogil:
        cdef Py_ssize_t i
        for i in range(self.rows.n):
            out[i] = self.weights[i] * x[i]


cdef cloned_double weigh_rows(RowState self) noexcept nogil:
    """Set the weights W and W (y - the errors' means). Returns the weighted squares of that."""
    cdef double[BATCH] centred
    cdef double total = 0, drift = self.drift
    cdef Py_ssize_t batch, start, n, i
    cdef double* weights
    cdef double* working
    cdef const double* roots
    cdef const double* own
    cdef const double* y
    self.rounding = dot(self.precisions, self.errors.across, self.rows.n)
    for batch in range((self.rows.n + BATCH - 1) // BATCH):
        start = batch * BATCH
        n, own, roots = min(self.rows.n - start, <Py_ssize_t>BATCH), self.precisions + start, self.root_weights + start
        weights, working, y = self.weights + start, self.working + start, self.y + start
        if drift:
            for i in range(n):
                centred[i] = y[i] - drift * (1 - own[i]) / (own[i] * roots[i])
            y = centred
        for i in range(n):
            weights[i] = own[i] * roots[i] * roots[i]
        for i in range(n):
            working[i] = weights[i] * y[i]
        total += dot(working, y, n)
    return total + self.rounding


@cython.final
cdef class GaussianBlock(Block):
    """If it is `joint`, the state's own coordinates follow those of its variances, and move with them."""

    def __init__(self, GaussianState state not None, planned, bint joint=False):
        self.model, self.n_own, self.own_revision = state, state.n_own if joint else 0, -1
        Block.__init__(self, state, planned, self.n_own)
        self.side, self.work = self.arena.doubles(self.gram.size), self.arena.doubles(self.gram.size)

    cdef Elliptical choose_kernel(self, Py_ssize_t least_rounds, Py_ssize_t most_rounds):
        cdef Py_ssize_t size = self.kernel.size
        if self.state.is_reweighted and self.setup.has_scalar:
            return Tracking(size, least_rounds, most_rounds + 1, True)  # a round mostly costs one evaluation
        is_steady = self.state.n_moves == 1 and self.iterative is None  # nothing changes the density
        if is_steady and size and self.equations.layout.cost > EXPENSIVE:
            return DelayedAcceptance(size, least_rounds, most_rounds)
        return Elliptical(size, least_rounds, most_rounds)

    cdef int start(self) except -1:
        self.keeps_squares = self.state.n_moves == self.state.n_blocks > 1
        return Block.start(self)

    cdef Py_ssize_t prepare(self, Py_ssize_t iteration, Py_ssize_t warmup) except -1 nogil:
        """If other moves change this density, find its mode again once they have reached typical values."""
        cdef bint is_alone = self.state.n_blocks == 1 and self.iterative is None and self.n_own == self.model.n_own
        return (iteration == 0) + (not is_alone and iteration in (0, warmup // 4))

    cdef void condition(self) noexcept nogil:
        """Load the equations of the working model, given the effects that this block holds fixed."""
        cdef Py_ssize_t* first = self.gram.first
        cdef Py_ssize_t n = self.gram.n_factors, f, g, i
        self.load_equations(self.side)
        if self.keeps_squares:  # update the sum of squares, which spares the products among the other blocks
            self.total_squares = self.model.squares - self.own_squares + 2 * self.inner_product(self.state.u, self.side)
            return
        self.total_squares = self.model.total_squares
        for f in range(n):
            if self.known(f) == NULL:
                continue
            for i in range(first[f], first[f + 1]):
                self.work[i] = -2 * self.state.right_side[i]
            for g in range(f, n):
                if self.known(g) != NULL:
                    self.gram.multiply(f, g, 1 + (g != f), self.known(g), self.work)
            self.total_squares += dot(self.known(f) + first[f], self.work + first[f], first[f + 1] - first[f])

    cdef void update_squares(self) noexcept nogil:
        cdef Py_ssize_t* first = self.gram.first
        cdef Py_ssize_t f, g
        for f in range(self.gram.n_factors):
            if self.holds[f]:
                memset(self.work + first[f], 0, (first[f + 1] - first[f]) * sizeof(double))
                for g in range(f, self.gram.n_factors):
                    if self.holds[g]:
                        self.gram.multiply(f, g, 1 + (g != f), self.state.u, self.work)
        self.own_squares = self.inner_product(self.state.u, self.work)
        self.model.squares = self.total_squares + self.own_squares - 2 * self.inner_product(self.state.u, self.side)

    cdef double move_own(self, const double* x) noexcept nogil:
        """Call the state's `set_own`, unless its coordinates are x already."""
        if self.own_revision != self.state.weights_revision or memcmp(x, self.model.own, self.n_own * sizeof(double)):
            self.own_value = self.model.set_own(x)
            self.own_revision = self.state.weights_revision
            self.condition()
        return self.own_value if isfinite(self.own_value) else -INFINITY

    cdef double log_density(self, const double* x) noexcept nogil:
        cdef double total = self.log_parameters(x, True), variance = self.scalar * self.scalar, explained
        if self.n_own:
            total += self.move_own(x + self.kernel.size - self.n_own)
        if not total > -INFINITY or not self.equations.factor(self.state.fixed_precision, variance):
            return -INFINITY
        # Effects that can fit every row let sigma near zero, where rounding in the squares would make false modes.
        if self.gram.size >= self.gram.n_rows and (self.setup.has_scalar or self.n_own):
            if self.total_squares > 1e14 * variance:
                return -INFINITY
        explained = self.equations.forward(self.state.fixed_side, variance)
        return (total - (self.gram.n_rows - self.gram.width[self.gram.n_factors]) * log(self.scalar)
                - 0.5 * (self.equations.log_determinant + (self.total_squares - explained) / variance))

    cdef void draw(self) noexcept nogil:
        """The effects, at the parameters of the latest evaluation."""
        cdef Py_ssize_t i
        fill_normal(self.state.rng, self.work, self.equations.n_effects)
        for i in range(self.equations.n_effects):
            self.work[i] *= self.scalar
        self.equations.backward(self.work, self.state.u, NULL)
        self.shift_effects(1)

    cdef int enter(self) except -1 nogil:
        Block.enter(self)
        if self.n_own:
            memcpy(self.kernel.x + self.kernel.size - self.n_own, self.model.own, self.n_own * sizeof(double))
            self.own_revision = -1
        else:
            self.condition()
        # An iterative solver holds the noise of the latest draw, which has its distribution only in that draw's model.
        if self.iterative is not None and self.state.n_moves > 1 and self.log_density(self.kernel.x) > -INFINITY:
            self.draw()
        return True

    cdef int update(self, bint settle, bint learn) except -1 nogil:
        cdef bint changed = self.revision != self.state.revision
        if self.iterative is not None:
            self.iterative.system.stalled = False
        if changed:
            self.enter()
        if settle:
            self.find_mode()
        self.kernel.move(self, self.state.rng, changed or settle or self.iterative is not None, learn)
        self.draw()
        if self.keeps_squares:
            self.update_squares()
        self.leave()
        if self.iterative is not None and self.iterative.system.stalled and not (settle or learn):
            raise ValueError("conjugate gradients did not converge while sampling; use solver='direct'")
        return 0

    cdef int exchange(self, Checkpoint kept) except -1:
        self.own_squares = kept.real(self.own_squares)
        if self.iterative is not None:
            kept.doubles(self.iterative.held, self.iterative.system.size)
        Block.exchange(self, kept)
        if kept.restoring and self.revision >= 0:  # the next update skips `enter`, so condition here
            self.state.refresh()
            self.condition()
        return 0
