"""Exact updates of a block of effects whose likelihood is not Gaussian.

A fixed Gaussian stand-in for the likelihood gives Henderson's equations, and with them a map from noise to effects at
any variances: effects = solution + inv(L)' noise. The chain runs on the noise, whose true posterior is then nearly
N(0, I) and nearly independent of the variances. The stand-in only shapes the moves; each is corrected by the true
likelihood. Unlike data augmentation this does not slow down with rare events or large counts.
"""

from libc.math cimport INFINITY, M_PI, ceil, cos, exp, fabs, isfinite, sin, sqrt
from libc.string cimport memcpy, memset

from hbcore._native.base.elementary cimport inline_exp, inline_log
from hbcore._native.base.rng cimport exponential, fill_normal, uniform
from hbcore._native.base.simd cimport axpy, cloned_void, dot
from hbcore._native.mcmc.checkpoint cimport Checkpoint
from hbcore._native.moves.mixed_sampler cimport Setup

cdef enum:
    MOST_STEPS = 20

cdef double ACCEPTANCE = 0.8
cdef double LONGEST_STEP = 2.1
cdef double LOGISTIC_SCALE = 0.6  # as near N(0, 1) as it gets, with tails that outlast any Gaussian prior's


cdef class State:
    """One chain's effects and linear predictor, which its blocks share."""

    def __init__(self, Rows rows not None, Outcomes outcomes not None, Gram gram not None):
        cdef Py_ssize_t n = rows.n, size = gram.size
        if outcomes.n != n or rows.patterns is not gram.patterns:
            raise ValueError("the rows, the outcomes and the Gram do not belong together")
        self.arena, self.rows, self.outcomes, self.gram = Arena(), rows, outcomes, gram
        self.right_side, self.u, self.v = self.arena.doubles(size), self.arena.doubles(size), self.arena.doubles(size)
        self.side, self.prior_side = self.arena.doubles(size), self.arena.doubles(size)
        self.other_u, self.other_v = self.arena.doubles(size), self.arena.doubles(size)
        self.eta, self.values, self.base = self.arena.doubles(n), self.arena.doubles(n), self.arena.doubles(n)
        self.other_eta, self.other_values = self.arena.doubles(n), self.arena.doubles(n)


cdef cloned_void propose_logistic(const double* old, double* new, double* log_ratios, Py_ssize_t n) noexcept nogil:
    """Turn the uniforms in `new` into logistic draws, and add log q(old) - log q(new)."""
    cdef Py_ssize_t i
    cdef double distance, spread
    for i in range(n):
        distance = fabs(old[i]) / LOGISTIC_SCALE
        spread = 1 + inline_exp(-distance)
        log_ratios[i] -= distance + inline_log(spread * spread * new[i] * (1 - new[i]))
        new[i] = LOGISTIC_SCALE * inline_log(new[i] / (1 - new[i]))


cdef class TransportBlock(Block):
    """As a Target: the density of the variance parameters, and last of the intercept's noise, with the rest held.

    The intercept comes along because the link ties it to the variances, in a way that no Gaussian stand-in knows.
    """

    def __init__(self, Setup setup not None, planned, State state not None):
        Block.__init__(self, setup, planned, state.gram, state.gram.shapes[state.gram.n_factors][1] > 0)
        cdef Py_ssize_t size = self.equations.n_effects
        self.state, self.step = state, 0.8
        self.noise, self.saved = self.arena.doubles(size), self.arena.doubles(size)
        self.velocity, self.force = self.arena.doubles(size), self.arena.doubles(size)
        self.odds = self.arena.doubles(self.equations.layout.n_levels)

    cdef bint factor(self, const double* x, double* log_density) noexcept nogil:
        """Set up the map at x, and give the part of the density that does not depend on the noise."""
        cdef double slope
        log_density[0] = self.set_parameters(x, False)
        if not log_density[0] > -INFINITY or not self.equations.factor(self.setup.fixed_precision, 1):
            return False
        self.equations.forward(self.setup.fixed_side, 1)
        log_density[0] += self.state.outcomes.constant(self.scalar, &slope) - 0.5 * self.equations.log_determinant
        return True

    cdef double log_density(self, const double* x) noexcept nogil:
        cdef Py_ssize_t p = self.equations.layout.pattern.border
        cdef double total
        if p:
            self.noise[self.equations.layout.pattern.size - p] = x[self.kernel.size - 1]
        return total + self.place(True) if self.factor(x, &total) else -INFINITY

    cdef void enter(self, bint shared) noexcept nogil:
        """Condition on the other blocks' effects."""
        cdef Py_ssize_t f
        self.subtract_others(self.state.right_side, self.state.u, self.state.side)
        self.equations.load(self.state.side)
        memcpy(self.state.base, self.state.outcomes.offset, self.state.rows.n * sizeof(double))
        for f in range(self.gram.n_factors if shared else 0):
            if not self.holds[f]:
                self.state.rows.predict(f, 1, self.state.u, self.state.base)

    cdef void find_prior_side(self) noexcept nogil:
        """Minus the gradient of the effects' log prior density, by v."""
        cdef Py_ssize_t fixed = self.gram.n_factors, p = self.gram.width[fixed], first = self.gram.first[fixed], f, a
        cdef double* out = self.state.prior_side
        for f in range(fixed):
            if self.holds[f]:
                self.gram.apply_precision(f, self.state.v, out)
        for a in range(p):
            out[first + a] = dot(self.setup.fixed_precision + a * p, self.state.v + first, p) - self.setup.fixed_side[a]

    cdef void recover_noise(self) noexcept nogil:
        """After `enter` and `factor`: the noise that gives the current effects, inv(L) (C v - R' b)."""
        cdef Py_ssize_t f, g
        cdef double* side = self.state.side
        for f in range(self.gram.size):
            side[f] = -side[f]
        for f in range(self.gram.n_factors + 1):
            for g in range(self.gram.n_factors + 1):
                if self.holds[f] and self.holds[g]:
                    self.gram.multiply(f, g, 1, self.state.u, side)
        self.find_prior_side()
        self.equations.whiten_side(side, self.state.prior_side, self.noise)

    cdef double place(self, bint evaluate) noexcept nogil:
        """Map the noise to effects and eta. If asked, also set `value` and return it."""
        cdef Py_ssize_t fixed = self.gram.n_factors, p = self.gram.width[fixed], first = self.gram.first[fixed], f
        self.equations.backward(self.noise, self.state.u, self.state.v)
        memcpy(self.state.eta, self.state.base, self.state.rows.n * sizeof(double))
        for f in range(fixed + 1):
            if self.holds[f]:
                self.state.rows.predict(f, 1, self.state.u, self.state.eta)
        self.find_prior_side()
        if evaluate:
            self.value = self.state.outcomes.values(self.state.eta, self.scalar, self.state.values) - 0.5 * (
                self.inner_product(self.state.v, self.state.prior_side)
                + dot(self.state.v + first, self.state.prior_side + first, p)
                - dot(self.state.v + first, self.setup.fixed_side, p))
        return self.value

    cdef void find_force(self) noexcept nogil:
        """After `place`: the gradient by the noise of minus the log-density, less that of N(0, I)."""
        cdef Py_ssize_t f, i
        cdef double* side = self.state.side
        self.state.outcomes.scores(self.state.eta, self.scalar, self.state.other_values)
        for f in range(self.gram.n_factors + 1):
            if self.holds[f]:
                self.state.rows.project(f, NULL, self.state.other_values, side)
        for i in range(self.gram.size):
            side[i] = -side[i]
        self.equations.whiten_side(side, self.state.prior_side, self.force)
        axpy(-1, self.noise, self.force, self.equations.layout.pattern.size)

    cdef void move_reduced(self, Rng* rng, bint learn) noexcept nogil:
        """Hamiltonian steps on the noise of all but the absorbed levels, exact for N(0, I): about a quarter turn.

        It must follow `place`. Afterwards the effects may be those of a rejected proposal.
        """
        cdef Py_ssize_t size = self.equations.layout.pattern.size, step, i
        cdef double turn = M_PI * (0.4 + 0.25 * uniform(rng))
        cdef Py_ssize_t n_steps = <Py_ssize_t>min(ceil(turn / self.step), MOST_STEPS)
        cdef double angle = min(turn / n_steps, self.step), along = cos(angle), across = sin(angle), gain
        cdef double* x = self.kernel.x
        if size == 0:
            return
        memcpy(self.saved, self.noise, size * sizeof(double))
        fill_normal(rng, self.velocity, size)
        gain = 0.5 * dot(self.velocity, self.velocity, size) - self.value
        self.find_force()
        for step in range(n_steps):
            axpy(-0.5 * angle, self.force, self.velocity, size)
            for i in range(size):
                self.noise[i], self.velocity[i] = (along * self.noise[i] + across * self.velocity[i],
                                                   along * self.velocity[i] - across * self.noise[i])
            self.place(step == n_steps - 1)
            self.find_force()
            axpy(-0.5 * angle, self.force, self.velocity, size)
            if self.cancelled[0]:
                return
        gain += self.value - 0.5 * dot(self.velocity, self.velocity, size)
        if not isfinite(gain):
            gain = -INFINITY
        if gain < -exponential(rng):
            memcpy(self.noise, self.saved, size * sizeof(double))
        if self.equations.layout.pattern.border:
            x[self.kernel.size - 1] = self.noise[size - self.equations.layout.pattern.border]
        if learn:
            self.n_tuned += 1
            self.step *= exp(1.5 * (exp(min(gain, 0)) - ACCEPTANCE) / sqrt(self.n_tuned + 3))
            self.step = min(self.step, LONGEST_STEP)

    cdef void move_absorbed(self, Rng* rng) noexcept nogil:
        """Given the rest, the absorbed levels are independent: propose new noise for all, and judge each on its own.

        It must follow `place`, and keeps all that `place` sets up to date, except the rows' own values.
        """
        cdef Py_ssize_t f = self.equations.layout.lead, k = self.equations.layout.k, m = self.equations.layout.n_levels
        cdef Py_ssize_t size = self.equations.layout.pattern.size, n = self.state.rows.n, i, a, level, e
        if f < 0:
            return
        cdef const int* level_at = self.equations.layout.level_at
        cdef const int* codes = self.state.rows.entry_of_row(f, f)
        cdef const double* precision = self.gram.precisions[f].values
        cdef double* log_ratios = self.velocity
        cdef double* odds = self.odds
        cdef double* v = self.state.v + self.gram.first[f]
        cdef double* new_v = self.state.other_v + self.gram.first[f]
        memcpy(self.saved, self.noise, size * sizeof(double))
        memset(log_ratios, 0, m * sizeof(double))
        for i in range(k * m):
            self.saved[size + i] = uniform(rng)
        for a in range(k):
            propose_logistic(self.noise + size + a * m, self.saved + size + a * m, log_ratios, m)
        self.equations.backward(self.saved, self.state.other_u, self.state.other_v)
        for e in range(self.gram.first[f], self.gram.first[f + 1]):
            self.state.side[e] = self.state.other_u[e] - self.state.u[e]
        memcpy(self.state.other_eta, self.state.eta, n * sizeof(double))
        self.state.rows.predict(f, 1, self.state.side, self.state.other_eta)
        self.state.outcomes.values(self.state.other_eta, self.scalar, self.state.other_values)
        for level in range(m):
            odds[level] = 0.5 * (dot(v + level * k, v + level * k, k) - dot(new_v + level * k, new_v + level * k, k))
            odds[level] *= precision[level] if precision != NULL else 1.0
        for i in range(n):
            odds[codes[i]] += self.state.other_values[i] - self.state.values[i]
        for i in range(m):
            level = level_at[i]
            if odds[level] + log_ratios[i] > -exponential(rng):
                self.value += odds[level]
                for a in range(k):
                    e = self.gram.first[f] + level * k + a
                    self.noise[size + a * m + i] = self.saved[size + a * m + i]
                    self.state.u[e], self.state.v[e] = self.state.other_u[e], self.state.other_v[e]
            else:
                memset(self.state.side + self.gram.first[f] + level * k, 0, k * sizeof(double))
        self.state.rows.predict(f, 1, self.state.side, self.state.eta)
        self.find_prior_side()

    cdef int exchange(self, Checkpoint kept) except -1:
        self.value, self.step = kept.real(self.value), kept.between(self.step, 0, LONGEST_STEP)
        kept.doubles(self.noise, self.equations.n_effects)
        return Block.exchange(self, kept)
