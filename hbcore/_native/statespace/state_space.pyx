"""State-space models from Python: passes over many series, and the likelihood and sampler of the unknowns.

Arrays are C-contiguous doubles with a first axis for the series. A report has a row for each series: its
log-likelihood, its first impossible step, whether a state is undetermined, and its worst cancellation.
"""

from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport INFINITY, fabs, isfinite
from libc.string cimport memcpy

from hbcore._native.base.arena cimport Arena, data_of
from hbcore._native.base.rng cimport Stream, normal
from hbcore._native.base.simd cimport axpy, cloned_void, dot
from hbcore._native.distributions cimport densities
from hbcore._native.linalg cimport dense
from hbcore._native.linalg.padded cimport padded_length
from hbcore._native.mcmc.checkpoint cimport Checkpoint
from hbcore._native.mcmc.coordinate cimport slice_coordinate
from hbcore._native.mcmc.covariance cimport CovariancePrior, log_prior, read_prior, set_start
from hbcore._native.mcmc.elliptical cimport Elliptical
from hbcore._native.mcmc.inheritance cimport Inheritance
from hbcore._native.mcmc.sampler cimport Sampler
from hbcore._native.mcmc.target cimport LOG_SD, UNKNOWN, Role, Target
from hbcore._native.statespace.augmented cimport (Augmented, add_state_moments, augmented_size, has_unclear_rank,
                                                  is_holding, packed_size, place_augmented, solve, unpack)
from hbcore._native.statespace.kalman cimport Kalman, Series
from hbcore._native.statespace.scalar_kalman cimport scalar_backward, scalar_forward
from hbcore._native.statespace.smoother cimport Smoother

import numpy as np

from hbcore._native.mcmc.inheritance import bequest


cdef cloned_void scalar_pass(Kalman k, Series* series, bint smooth) noexcept nogil:
    scalar_forward(k, series)
    if smooth and not k.cancelled[0]:
        scalar_backward(k, series)


cdef inline double* part(double* values, Py_ssize_t start) noexcept nogil:
    return values + start if values != NULL else NULL


def state_moments(beliefs):
    """The mean and covariance of each series' state, from its packed belief."""
    cdef Py_ssize_t count = len(beliefs), m = beliefs.shape[2], index
    cdef Arena arena = Arena()
    cdef double* packed = arena.hold_doubles(beliefs, count * packed_size(m))
    cdef Augmented augmented
    place_augmented(&augmented, m, arena.doubles(augmented_size(padded_length(m))))
    mean, cov = beliefs[:, 0].copy(), beliefs[:, 1:m + 1].copy()
    for index in range(count):
        PyErr_CheckSignals()
        unpack(&augmented, packed + index * packed_size(m))
        if augmented.running.size:
            add_state_moments(&augmented, data_of(mean) + index * m, data_of(cov) + index * m * m)
    return mean, cov


def with_unclear_rank(beliefs):
    """The numbers of the series for which rounding has chosen the diffuse directions that count as undetermined."""
    cdef Py_ssize_t count = len(beliefs), m = beliefs.shape[2], index
    cdef Arena arena = Arena()
    cdef double* packed = arena.hold_doubles(beliefs, count * packed_size(m))
    cdef Augmented augmented
    augmented.m = 0
    found = []
    for index in range(count):
        if is_holding(packed + index * packed_size(m), m):
            PyErr_CheckSignals()
            if augmented.m == 0:
                place_augmented(&augmented, m, arena.doubles(augmented_size(padded_length(m))))
            unpack(&augmented, packed + index * packed_size(m))
            solve(&augmented)
            if has_unclear_rank(&augmented):
                found.append(index)
    return found


cdef class Batch:
    """Series that share a model, with the offsets of their transitions (or None)."""

    cdef Kalman kalman
    cdef Py_ssize_t count, belief_size, offsets_stride
    cdef double* y
    cdef double* offsets

    def __init__(self, Kalman kalman not None, y, offsets):
        self.kalman, self.count, self.belief_size = kalman, len(y), packed_size(kalman.m)
        self.y = self.hold(y, kalman.n * kalman.p)
        if offsets is not None:
            self.offsets = kalman.arena.hold_doubles(offsets, len(offsets) * kalman.n * kalman.m)
            self.offsets_stride = kalman.n * kalman.m if len(offsets) == self.count else 0

    cdef double* hold(self, array, Py_ssize_t size) except? NULL:
        return NULL if array is None else self.kalman.arena.hold_doubles(array, self.count * size)

    cdef Series series(self, Py_ssize_t index, double* belief) noexcept nogil:
        return Series(self.y + index * self.kalman.n * self.kalman.p, part(self.offsets, index * self.offsets_stride),
                      belief, NULL, NULL, NULL, 0, -1, False, 0)

    def run(self, beliefs, report, mean=None, cov=None, ahead=None, bint smooth=False):
        """Filter each series from its belief, which becomes the final one, and fill the arrays that are given.

        False if a final belief, or a first smoothed mean, has overflowed.
        """
        cdef Kalman k = self.kalman
        cdef Py_ssize_t n = k.n, m = k.m, index
        cdef bint scalar = k.is_scalar() and ahead is None, finite = True
        cdef Smoother smoother = Smoother(k) if smooth and not scalar else None
        cdef double* starts = self.hold(beliefs, self.belief_size)
        cdef double* rows = self.hold(report, 4)
        cdef double* means = self.hold(mean, n * m)
        cdef double* covs = self.hold(cov, n * m * m)
        cdef double* aheads = self.hold(ahead, n * (1 + k.p) * k.p)
        cdef Series series
        with nogil:
            for index in range(self.count):
                if k.cancelled[0]:
                    break
                series = self.series(index, starts + index * self.belief_size)
                series.mean, series.cov = part(means, index * n * m), part(covs, index * n * m * m)
                series.ahead = part(aheads, index * n * (1 + k.p) * k.p)
                if scalar:
                    scalar_pass(k, &series, smooth)
                elif smooth:
                    smoother.smooth(&series)
                else:
                    k.forward(&series, NULL, False, 0)
                write_report(&series, rows + 4 * index)
                finite &= all_finite(series.belief, self.belief_size) and (not smooth or all_finite(series.mean, m))
        return finite

    def draw(self, beliefs, report, out, Stream stream not None):
        """Fill `out`, shaped (draw, series, step, state), with joint draws of the states."""
        cdef Kalman k = self.kalman
        cdef Py_ssize_t draws = len(out), size = k.n * k.m, index, draw
        cdef Smoother smoother = Smoother(k)
        cdef double* starts = self.hold(beliefs, self.belief_size)
        cdef double* rows = self.hold(report, 4)
        cdef double* states = self.hold(out, draws * size)
        cdef Series series
        smoother.prepare_draws()
        with nogil:
            for index in range(self.count):
                series = self.series(index, starts + index * self.belief_size)
                for draw in range(draws):
                    if k.cancelled[0]:
                        break
                    series.mean = states + (draw * self.count + index) * size
                    smoother.draw(&series, &stream.state, draw > 0)
                    if draw == 0:
                        write_report(&series, rows + 4 * index)


cdef inline bint all_finite(const double* values, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n):
        if not isfinite(values[i]):
            return False
    return True


cdef inline void write_report(const Series* series, double* row) noexcept nogil:
    row[0], row[1], row[2], row[3] = series.loglik, series.impossible, series.undetermined, series.cancellation


cdef struct Effect:
    # An array of the batch is its base, plus each of its coefficients times that one's slope.
    double* values
    const double* base
    const double* slope
    Py_ssize_t size, coefficient


cdef struct Coefficient:
    double value, unit
    int density
    const double* prior


cdef bint is_semi_definite(const double* cov, Py_ssize_t size, double* work) noexcept nogil:
    cdef Py_ssize_t i
    memcpy(work, cov, size * size * sizeof(double))
    for i in range(size):
        work[i * size + i] += 1e-12 * work[i * size + i] + 1e-300
    return dense.cholesky(work, size)


cdef class Likelihood(Target):
    """The log-likelihood of a batch in its unknowns, which it writes into the batch's own matrices.

    `owners` numbers the unknown, or is -1, at each diagonal place of state_cov and then of obs_cov. Each unknown
    adds itself times its matrix in `shares` to the initial covariance. If there are coefficients, which act through
    `effects`, the covariance of the `stationary` states is found afresh each time instead.
    """

    cdef Batch batch
    cdef Kalman kalman
    cdef Smoother smoother
    cdef Py_ssize_t size
    cdef int* owners
    cdef double* shares
    cdef double* known     # the initial belief without the unknowns
    cdef double* start     # and with them
    cdef double* belief
    cdef double* sds
    cdef double* variances
    cdef CovariancePrior* priors
    cdef Py_ssize_t n_coefficients, n_effects
    cdef Coefficient* coefficients
    cdef Effect* effects
    cdef int* stationary
    cdef bint has_covariances  # among the coefficients
    cdef double* work
    cdef readonly bint unclear  # whether an evaluation has left it to rounding which diffuse states are determined

    def __init__(self, Batch batch not None, belief, owners, shares, effects, stationary):
        cdef Kalman k = batch.kalman
        cdef Arena arena = k.arena
        self.batch, self.kalman, self.size, self.cancelled = batch, k, len(shares), k.cancelled
        self.owners = arena.hold_ints(owners, k.m + k.p)
        self.shares = arena.hold_doubles(shares, self.size * k.m * k.m)
        self.known = arena.hold_doubles(belief.copy(), batch.belief_size)
        self.start, self.belief = arena.doubles(batch.belief_size), arena.doubles(batch.belief_size)
        self.sds, self.variances = arena.doubles(self.size), arena.doubles(self.size)
        if not effects:
            return
        cdef (double*)[7] arrays = [k.transition.values, k.observation.values, k.state_cov.values, k.obs_cov.values,
                                    batch.y, batch.offsets, self.known]
        self.n_effects, self.n_coefficients = len(effects), 1 + max([effect.coefficient for effect in effects])
        self.effects = <Effect*>arena.zeros(self.n_effects * sizeof(Effect))
        self.coefficients = <Coefficient*>arena.zeros(self.n_coefficients * sizeof(Coefficient))
        self.stationary, self.work = arena.hold_ints(stationary, k.m), arena.doubles(4 * k.m * k.m + k.p * k.p)
        for i, (target, coefficient, base, slope) in enumerate(effects):
            self.effects[<int>i] = Effect(arrays[<int>target], arena.hold_doubles(base, base.size),
                                          arena.hold_doubles(slope, base.size), base.size, coefficient)
            self.has_covariances |= target in (2, 3)

    def cancel(self):
        self.kalman.cancel()

    cdef bint add_stationary_cov(self) noexcept nogil:
        """The sum of T^k Q T'^k, with twice the terms at each round (Smith, 1968). False if it diverges."""
        cdef Py_ssize_t m = self.kalman.m, i, j, _round
        cdef double* power = self.work
        cdef double* total = power + m * m
        cdef double* half = total + m * m
        cdef double* term = half + m * m
        for i in range(m):
            for j in range(m):
                power[i * m + j] = self.stationary[i] * self.kalman.transition.values[i * m + j]
                total[i * m + j] = self.stationary[i] * self.stationary[j] * self.kalman.state_cov.values[i * m + j]
                if power[i * m + j] and not self.stationary[j]:
                    return False
        for _round in range(38):  # which reaches roots 1e-10 inside the unit circle
            if dot(power, power, m * m) < 1e-24:
                dense.mirror(total, m)
                axpy(1, total, self.start + m, m * m)
                return True
            dense.multiply(power, False, total, False, m, half)
            dense.multiply(half, False, power, True, m, term)
            axpy(1, term, total, m * m)
            dense.multiply(power, False, power, False, m, half)
            memcpy(power, half, m * m * sizeof(double))
        return False

    cdef bint set_unknowns(self) noexcept nogil:
        """False if they make no valid model."""
        cdef Py_ssize_t m = self.kalman.m, p = self.kalman.p, i
        cdef Effect* effect
        self.kalman.has_transition &= not self.n_effects
        for i in range(self.n_effects):
            memcpy(self.effects[i].values, self.effects[i].base, self.effects[i].size * sizeof(double))
        for i in range(self.n_effects):
            effect = self.effects + i
            axpy(self.coefficients[effect.coefficient].value, effect.slope, effect.values, effect.size)
        for i in range(m):
            if self.owners[i] >= 0:
                self.kalman.state_cov.values[i * m + i] = self.variances[self.owners[i]]
        for i in range(p):
            if self.owners[m + i] >= 0:
                self.kalman.obs_cov.values[i * p + i] = self.variances[self.owners[m + i]]
        memcpy(self.start, self.known, self.batch.belief_size * sizeof(double))
        for i in range(self.size):
            axpy(self.variances[i], self.shares + i * m * m, self.start + m, m * m)
        if self.has_covariances and not (is_semi_definite(self.kalman.state_cov.values, m, self.work)
                                         and is_semi_definite(self.kalman.obs_cov.values, p, self.work)):
            return False
        return not self.n_effects or self.add_stationary_cov()

    cdef double evaluate(self, double* gradient) except? -1 nogil:
        """At `variances`. Adds to the gradient in them, unless it is NULL."""
        cdef Py_ssize_t index
        cdef double total = 0
        cdef Series series
        if not self.set_unknowns():
            return -INFINITY
        for index in range(self.batch.count):
            memcpy(self.belief, self.start, self.batch.belief_size * sizeof(double))
            series = self.batch.series(index, self.belief)
            if gradient != NULL:
                self.smoother.smooth(&series)
                self.add_score(gradient)
            elif self.kalman.is_scalar():
                scalar_pass(self.kalman, &series, False)
            else:
                self.kalman.forward(&series, NULL, False, 0)  # can fail only when it records
            total += series.loglik
            self.unclear |= self.kalman.n_augmented > 0 and has_unclear_rank(&self.kalman.augmented)
        return total

    cdef void add_score(self, double* gradient) noexcept nogil:
        """Koopman and Shephard (1992): each disturbance, and the start, gives (r r' - N) / 2."""
        cdef Py_ssize_t m = self.kalman.m, ld = self.kalman.ld, i, j, u
        cdef const double* r = self.smoother.r
        for i in range(m + self.kalman.p):
            if self.owners[i] >= 0:
                gradient[self.owners[i]] += (self.smoother.state_score[i] if i < m
                                             else self.smoother.obs_score[i - m]) / 2
        for u in range(self.size):
            for i in range(m):
                for j in range(m):
                    if self.shares[(u * m + i) * m + j] != 0:
                        gradient[u] += (self.shares[(u * m + i) * m + j] / 2
                                        * (r[i] * r[j] - self.smoother.information[i * ld + j]))

    def value(self, variances, coefficients=()):
        """The log-likelihood."""
        cdef double value
        cdef Py_ssize_t i
        for i in range(self.n_coefficients):
            self.coefficients[i].value = coefficients[i]
        for i in range(self.size):
            self.variances[i] = variances[i]
        with nogil:
            value = self.evaluate(NULL)
        return value

    def score(self, variances):
        """The log-likelihood and its gradient."""
        gradient = np.zeros(self.size)
        cdef double* out = data_of(gradient)
        cdef double value
        cdef Py_ssize_t i
        for i in range(self.size):
            self.variances[i] = variances[i]
        if self.smoother is None:
            self.smoother = Smoother(self.kalman)
        with nogil:
            value = self.evaluate(out)
        return value, gradient

    cdef double log_density(self, const double* x) noexcept nogil:
        cdef double total = 0, scratch
        cdef Coefficient* own
        cdef Py_ssize_t i
        for i in range(self.size):
            total += log_prior(self.priors + i, x + i, self.sds + i, &scratch)
            self.variances[i] = self.sds[i] * self.sds[i]
        for i in range(self.n_coefficients):
            own = self.coefficients + i
            own.value = own.unit * x[self.size + i]
            total += densities.log_density(own.density, own.value, own.prior)
        return total + self.evaluate(NULL) if total > -INFINITY else -INFINITY

    cdef Role role_of(self, Py_ssize_t i) noexcept nogil:
        return LOG_SD if i < self.size else UNKNOWN


cdef class ParameterSampler(Sampler):
    """Moves the unknowns with the states integrated out, and then draws the states given them."""

    cdef Likelihood target
    cdef Elliptical kernel
    cdef Inheritance inheritance
    cdef double* states

    def __init__(self, Likelihood target not None, start, priors, units, bint states, Stream stream):
        """`start` has the arguments of `start_at`. The `priors` and `units` are the coefficients'."""
        cdef Kalman k = target.kalman
        cdef Py_ssize_t i
        super().__init__(stream, target.size + target.n_coefficients, target.batch.count * k.n * k.m if states else 0)
        self.target, self.kernel = target, Elliptical(self.n_parameters)
        target.cancelled = k.cancelled = &self.cancelled
        target.priors = <CovariancePrior*>k.arena.zeros(target.size * sizeof(CovariancePrior))
        for i in range(target.n_coefficients):
            density, prepared = priors[i]._native()
            target.coefficients[i] = Coefficient(0, units[i], density,
                                                 k.arena.hold_doubles(prepared, densities.N_PARAMETERS))
        self.start_at(*start)
        for i in range(target.size):  # chains that start apart can show that there are several modes
            self.kernel.x[i] += fabs(normal(self.rng)) if target.has_covariances else normal(self.rng)
        if states:
            self.states = k.arena.doubles(self.n_latent)
            target.smoother = Smoother(k)
            target.smoother.prepare_draws()

    def start_at(self, variance_priors, coefficients):
        """Each variance's prior says where it starts."""
        cdef Likelihood target = self.target
        cdef Py_ssize_t i
        for i in range(target.size):
            target.priors[i] = read_prior(variance_priors[i], target.kalman.arena)
            set_start(target.priors + i, self.kernel.x + i)
        for i in range(target.n_coefficients):
            self.kernel.x[target.size + i] = coefficients[i] / target.coefficients[i].unit

    def tuning(self):
        return bequest([self.kernel])

    def inherit(self, tuning, worth):
        self.inheritance = Inheritance([self.kernel], tuning, worth)

    cdef int step(self, Py_ssize_t iteration, Py_ssize_t warmup) except -1 nogil:
        cdef Py_ssize_t index
        cdef Series series
        if iteration == 0 and not self.kernel.find_mode(self.target) and not self.cancelled:
            raise ValueError("the posterior density is zero at plausible variances; check the priors' scales")
        if self.target.n_coefficients:  # near a unit root, a mean is hardly determined and the variances trade off
            for index in range(self.n_parameters):
                self.kernel.value = slice_coordinate(self.target, self.rng, self.kernel.x, index, self.kernel.value, 5)
        self.kernel.move(self.target, self.rng, iteration == 0 or self.target.n_coefficients, iteration < warmup)
        if iteration < warmup:
            self.kernel.adapt(iteration, warmup)
            if self.inheritance is not None:
                self.inheritance.after_step(self.rng, iteration + 1 == warmup)
        elif self.n_latent:
            for index in range(self.target.batch.count):
                series = self.target.batch.series(index, self.target.start)
                series.mean = self.states + index * self.target.kalman.n * self.target.kalman.m
                self.target.smoother.draw(&series, self.rng, False)
        return 0

    cdef void record(self, double* parameters, double* latent) noexcept nogil:
        cdef Py_ssize_t i
        memcpy(parameters, self.target.sds, self.target.size * sizeof(double))
        for i in range(self.target.n_coefficients):
            parameters[self.target.size + i] = self.target.coefficients[i].value
        if self.n_latent:
            memcpy(latent, self.states, self.n_latent * sizeof(double))

    cdef int exchange(self, Checkpoint kept) except -1:
        return self.kernel.exchange(kept)
