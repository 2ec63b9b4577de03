"""The move of a stochastic volatility model's parameters.

The path is held in the standard coordinates u of its Gaussian approximation, so that it follows the parameters, nearly
as if it were integrated out. The move is judged by the true density.

As rho nears -1 or 1 the steps lose their own noise, and any misfit of that approximation pins the chain. There the
noise itself is held as well, in a further move under which the path follows by the model's own recursion.
"""

cimport cython
from libc.math cimport INFINITY, M_PI, NAN, asinh, cos, cosh, exp, fabs, hypot, isfinite, log, sin, sqrt, tanh

from hbcore._native.base.rng cimport fill_normal
from hbcore._native.base.simd cimport cloned_double
from hbcore._native.linalg.tridiagonal cimport STRETCH, Chain, step_variance, surprise
from hbcore._native.mcmc.checkpoint cimport Checkpoint
from hbcore._native.mcmc.coordinate cimport slice_coordinate
from hbcore._native.mcmc.elliptical cimport Elliptical
from hbcore._native.mcmc.slice cimport Slice, next_step, open_slice
from hbcore._native.terms.hyperprior cimport Coordinate
from hbcore._native.volatility.errors cimport Days, evaluate_days, make_errors
from hbcore._native.volatility.state cimport chain_of, sum_of

cdef double STRONG_LEVERAGE = 0.98


cdef cloned_double log_joint(Chain ar, Days days, const double* unseen, Py_ssize_t n, bint is_last) noexcept nogil:
    """Of up to STRETCH days: their log-likelihood, and the exponents of the steps that follow them."""
    cdef double[STRETCH] terms
    cdef Py_ssize_t t
    cdef double e, precision = 1 / ar.variance
    if ar.lever:
        for t in range(n - is_last):
            e = surprise(ar, days.g[t], days.z[t], days.g[t + 1])
            terms[t] = days.loglik[t] - 0.5 * e * e / step_variance(ar, unseen[t])
    else:
        for t in range(n - is_last):
            e = surprise(ar, days.g[t], 0, days.g[t + 1])
            terms[t] = days.loglik[t] - 0.5 * e * e * precision
    return sum_of(terms, n - is_last) + (days.loglik[n - 1] if is_last else 0)


@cython.final
cdef class Parameters(Transition):
    """Its density is that of the coordinates, given u and r. Evaluating it moves the state to go with them."""

    def __init__(self, VolatilityState state not None, problem):
        Transition.__init__(self, state)
        self.state, self.size = state, len(problem.parameters)
        self.prior = Hyperprior(problem.parameters, [own.prior for own in problem.parameters], [NAN] * self.size)
        for i, own in enumerate(problem.parameters):
            self.slots[i], self.values[own.slot] = own.slot, own.starts[0]
        self.mu_centre, self.mu_width = problem.mu_prior
        ranges = {own.slot: own.domain for own in problem.parameters}
        self.is_polar = ranges.get(TAIL) == (0, INFINITY) and ranges.get(LAM) == (-INFINITY, INFINITY)
        self.moves_intercept, self.intercept_unit = state.follows_errors and problem.intercept, problem.unit
        # Further rounds would only wait for u and v to move. A very long series has a normal posterior, and needs one.
        self.kernel = Elliptical(self.size + self.moves_intercept, 1, 1 + (state.n < 10 * ENOUGH_DAYS))

    cdef double unit_of(self, Py_ssize_t i, double* centre) noexcept nogil:
        """The prior's ith coordinate is centre + unit x the kernel's. It takes the others' `values`.

        The sd of mu grows without bound as phi nears one, and that of the skew as the tails thin, while sigma
        shrinks. Measuring them in such units removes the funnels and the bend.
        """
        cdef double phi = self.values[<int>PHI], tail = self.values[<int>TAIL], n = self.state.n, variance, prior, share
        cdef int slot = self.slots[i]
        centre[0] = 0.35 * log(1.1 - phi * phi) if slot == SIGMA and self.prior.coordinates[i].upper == INFINITY else 0
        if self.prior.coordinates[i].lower > -INFINITY or slot == LAM:
            return 1
        if slot == SKEW:
            return 1 / (0.05 + 1 / hypot(1, hypot(tail, self.values[<int>LAM])))
        variance = self.values[<int>SIGMA] ** 2 / ((1 - phi) * ((n - 1) * (1 - phi) + 1 + phi)) + 2 / n
        prior = self.mu_width * self.mu_width
        share = prior / (prior + variance)
        centre[0] = share * (self.mean_g - self.state.shift()) + (1 - share) * self.mu_centre
        return sqrt(share * variance)

    cdef void derive_errors(self) noexcept nogil:
        self.state.errors = make_errors(self.state.kind, self.values[<int>TAIL], self.values[<int>SKEW],
                                        self.values[<int>LAM])

    cdef double place(self, const double* x) noexcept nogil:
        """Set the parameters from their coordinates, and return the log prior density of those. mu is the first."""
        cdef double total = 0, unit, own
        cdef double* value
        cdef Coordinate* bounds
        cdef Py_ssize_t i, turn
        for turn in range(1, self.size + 1):
            i = turn % self.size
            value, bounds = self.values + self.slots[i], self.prior.coordinates + i
            if self.slots[i] == MU:
                self.derive_errors()
            if self.is_polar and self.slots[i] == TAIL:  # lam comes next
                unit, own = 1, x[i] - log(cosh(x[i + 1]))
            elif self.is_polar and self.slots[i] == LAM:
                unit = exp(x[i - 1])
                own = unit * tanh(x[i])
            else:
                unit = self.unit_of(i, &own)
                own += unit * x[i]
            total += self.prior.place(i, own, value) + log(unit)
            if not (value[0] < bounds.upper and value[0] - bounds.lower > 1e-12):  # or rounding would swamp g's steps
                return -INFINITY
        self.state.ar = chain_of(self.values[<int>MU] + self.state.shift(), self.values[<int>PHI],
                                 self.values[<int>SIGMA], self.values[<int>RHO])
        if self.moves_intercept:
            self.state.beta[0] = x[self.size] * self.intercept_unit
            total -= 0.5 * self.state.prior_precision[0] * (self.state.beta[0] - self.state.prior_mean[0]) ** 2
            self.state.find_residuals()
        return total

    cdef void locate(self) noexcept nogil:
        """Put the kernel at `values`."""
        cdef double* x = self.kernel.x
        cdef double value, centre, unit
        cdef Py_ssize_t i
        self.derive_errors()
        for i in range(self.size):
            value = self.values[self.slots[i]]
            if self.is_polar and self.slots[i] == LAM:
                x[i - 1], x[i] = log(hypot(value, self.values[<int>TAIL])), asinh(value / self.values[<int>TAIL])
            else:
                unit = self.unit_of(i, &centre)
                x[i] = (self.prior.locate(i, value) - centre) / unit
        if self.moves_intercept:
            x[self.size] = self.state.beta[0] / self.intercept_unit
        self.place(x)

    cdef double log_density(self, const double* x) noexcept nogil:
        cdef double total = self.place(x)
        cdef Py_ssize_t n = self.state.n, first, size
        cdef Chain ar = self.state.ar
        cdef Days days = self.state.days, part
        if not isfinite(total):
            return -INFINITY
        if self.holds_noise:
            return total + self.follow_noise(False) if fabs(self.values[<int>RHO]) > STRONG_LEVERAGE else -INFINITY
        if self.state.follows_errors:
            self.state.linearise()
        # The Jacobians of u and r and the normalising constants of the steps leave only this ratio.
        total -= 0.5 * self.state.path.filter(ar, NULL, -1, 1)
        for first from 0 <= first < n by STRETCH:
            size = min(n - first, STRETCH)
            part = self.state.draw(days, first, size)
            total += log_joint(ar, part, self.state.unseen + first, size, first + size == n)
        return total - 0.5 * (days.g[0] - ar.first_mean) ** 2 / ar.first_variance

    cdef void hold_path(self) noexcept nogil:
        self.state.path.standardise(self.state.ar, self.state.days.g, self.state.u)

    cdef double follow_noise(self, bint is_inverse) noexcept nogil:
        """The path whose steps have the standard noise u, or the reverse. Returns the days' log-likelihood."""
        cdef Chain ar = self.state.ar
        cdef double* u = self.state.u
        cdef double total = 0, along = cos(self.angle), across = sin(self.angle), sd, noise
        cdef Py_ssize_t t
        cdef Days day
        for t in range(self.state.n):
            day = self.state.part_of(self.state.days, t)
            evaluate_days(self.state.errors, self.state.residual + t, self.state.seen + t, self.state.v + t, day, 1)
            total += day.loglik[0]
            sd = sqrt(step_variance(ar, self.state.unseen[t]))
            if t + 1 == self.state.n:
                break
            if is_inverse:
                u[t] = surprise(ar, day.g[0], day.z[0], day.g[1]) / sd
            else:
                noise = along * u[t] + across * self.state.work[t] if self.state.seen[t] else u[t]
                day.g[1] = sd * noise - surprise(ar, day.g[0], day.z[0], 0)
        return total

    cdef void move_with_noise(self) noexcept nogil:
        """An elliptical slice step of the noise, and a slice step of rho given it."""
        cdef Slice angles = open_slice(self.state.rng, self.follow_noise(True), 2 * M_PI)
        fill_normal(self.state.rng, self.state.work, self.state.n)
        while next_step(&angles, self.state.rng) and not self.cancelled[0]:
            self.angle = angles.step
            if self.follow_noise(False) > angles.level:
                break
        else:
            self.angle = 0
        self.holds_noise = True
        self.slice_each(RHO, RHO + 1)
        self.log_density(self.kernel.x)
        self.holds_noise = False

    cdef int find_mode(self) except -1 nogil:
        """Returns whether the parameters were already typical."""
        self.mean_g = sum_of(self.state.anchor, self.state.n) / self.state.n
        self.locate()
        self.hold_path()
        cdef double before = self.log_density(self.kernel.x)
        if not self.kernel.find_mode(self) and not self.cancelled[0]:
            raise ValueError("the posterior density is zero where the chains start; check that the priors suit the "
                             "units of the returns")
        return self.log_density(self.kernel.x) < before + self.size

    cdef void slice_each(self, Py_ssize_t first, Py_ssize_t end) noexcept nogil:
        cdef double value = self.log_density(self.kernel.x)
        cdef Py_ssize_t i
        for i in range(first, end):
            value = slice_coordinate(self, self.state.rng, self.kernel.x, i, value, 5)

    cdef int update(self, bint settle, bint learn) except -1 nogil:
        if self.moves_intercept:
            self.kernel.x[self.size] = self.state.beta[0] / self.intercept_unit
        self.hold_path()
        if self.state.n < FEW_DAYS:
            self.slice_each(1, self.size)  # all but mu's
        elif self.state.follows_path:
            self.slice_each(RHO, RHO + 1)
        self.kernel.move(self, self.state.rng, True, learn)
        if fabs(self.values[<int>RHO]) > STRONG_LEVERAGE and not self.cancelled[0]:
            self.move_with_noise()
        return 0

    cdef int exchange(self, Checkpoint kept) except -1:
        self.mean_g = kept.real(self.mean_g)
        self.kernel.exchange(kept)
        if kept.restoring:
            self.place(self.kernel.x)
        return 0

    def tallies(self):
        return {"evaluations": self.kernel.n_evaluations}
