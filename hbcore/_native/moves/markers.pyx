"""Marker effects x under a spike-and-slab prior: BayesC (Habier et al., 2011) and BayesR (Erbe et al., 2012).

A factor's effects are u = M x, for the centred genotypes M. Marker j is in class k with probability share_k, and then
x_j ~ N(0, v_k). The v_k have fixed ratios and v_0 = 0, and they are scaled so that the covariance of u is sd^2 G.

Each marker's class and effect are drawn together from the working Gaussian model, by one pass over its packed calls.
The fixed effects follow by -K_j x_j, their regression on the marker, so that neither holds the other back. If the
working model only approximates the likelihood, a scan in a random direction is a reversible proposal, which a
Metropolis step corrects.
"""

cimport cython
from libc.math cimport INFINITY, exp, isfinite, log, sqrt
from libc.string cimport memcpy, memset

from hbcore._native.base.arena cimport Arena, copy_of
from hbcore._native.base.rng cimport Rng, exponential, normal, uniform
from hbcore._native.base.simd cimport axpy, dot
from hbcore._native.linalg cimport dense
from hbcore._native.mcmc.checkpoint cimport Checkpoint
from hbcore._native.mcmc.covariance cimport CovariancePrior, log_prior, set_start
from hbcore._native.mcmc.slice cimport Slice, next_step, open_slice
from hbcore._native.mcmc.sweep cimport Watch, sweeps_needed
from hbcore._native.mme.gram cimport Gram
from hbcore._native.moves.gaussian cimport GaussianState
from hbcore._native.moves.mixed_sampler cimport FactorMove
from hbcore._native.moves.state cimport PARAMETERS, State
from hbcore._native.moves.transport cimport GlmState
from hbcore._native.pedigree.packed cimport ANIMALS, BYTES, add_marker, dot_marker, place_of

cdef enum:
    CLASSES = 8
    MOST_FOLLOWERS = 24  # fixed effects that move with each marker
    FURTHEST = 64        # markers between two that trade their effects

cdef double ACCEPTANCE = 0.65
cdef double EVIDENT = 4  # an effect's square over its error variance, from which scans seldom pass it to a neighbour


cdef struct Mixture:
    double theta[CLASSES + 1]  # the coordinate of the sd, and then the log shares
    double shares[CLASSES]
    double variances[CLASSES]
    double root, log_prior


cdef inline double weigh_classes(const Mixture* mixture, Py_ssize_t n_classes, double b, double h, double* totals,
                                 double* variances) noexcept nogil:
    """Where the log-likelihood is b x - h x^2 / 2: each class's variance of x, and the running sums of their weights.

    Returns the log of the weights' unit.
    """
    cdef double widest = mixture.variances[n_classes - 1], unit = 0.5 * b * b * widest / (1 + h * widest), shrink
    cdef Py_ssize_t k
    if unit < 300:
        unit = 0
    totals[0] = mixture.shares[0] * (exp(-unit) if unit else 1)
    for k in range(1, n_classes):
        shrink = 1 / (1 + h * mixture.variances[k])
        variances[k] = shrink * mixture.variances[k]
        totals[k] = totals[k - 1] + mixture.shares[k] * sqrt(shrink) * exp(0.5 * b * b * variances[k] - unit)
    return unit


@cython.final
cdef class MarkerEffects(FactorMove):
    """Records the shares of the classes other than the first, and x as latent. Make it after the other moves.

    `calls` is a `hbcore.relations.packed.PackedCalls` of the factor's levels, and `tables` has M's entry for each
    marker and code. G is M M' / divisor. `prior` is a `hbcore.relations.markers.MarkerMixture`.
    """

    cdef Gram gram
    cdef GlmState model  # None if the working model is exact
    cdef Rng* rng
    cdef const unsigned char[:, ::1] data
    cdef const unsigned char* end  # of the data
    cdef unsigned char* spare_row
    cdef Py_ssize_t* rows
    cdef double* tables
    cdef Py_ssize_t n, n_blocks, m, q, n_classes  # animals, their blocks, markers, and fixed effects that follow

    cdef CovariancePrior* sd_prior
    cdef double* ratios         # of the classes' variances
    cdef double* concentration  # of the shares' Dirichlet prior, or NULL if they are known
    cdef double divisor
    cdef Mixture mixture
    cdef double* x
    cdef int* classes
    cdef double* kept_x  # this and the next are as before the proposal in hand
    cdef int* kept_classes

    cdef Py_ssize_t weights_revision
    cdef double* products    # M_j' W X, by marker
    cdef double* followers   # K_j = inv(X'WX + P) times that, where P is the fixed effects' prior precision
    cdef double* curvatures  # M_j' W M_j - K_j' X'W M_j
    cdef double* stiffness   # K_j' P K_j
    cdef double* square      # the factor of X'WX + P

    cdef double variance    # of the working model
    cdef float* weights     # this and the next two cover the animals, in the order of the packed kernels
    cdef float* residuals   # weighted. They follow a proposal's x, and not its fixed effects.
    cdef float* sums
    cdef double* side       # over the equations: the weighted residuals before the proposal
    cdef double* step       # the proposal's change in the effects
    cdef double* image      # the Gram times that
    cdef double* shift      # the fixed effects' part of the step
    cdef double* pull       # the gradient of their log prior before the proposal
    cdef double* gradient   # of the whole log-density by them, times the variance
    cdef double log_likelihood

    cdef double span                  # markers that one Metropolis step judges
    cdef double[CLASSES + 1] strides  # of `drag`, by coordinate; their signs are its directions
    cdef double* n_included
    cdef double n_counted

    def __init__(self, State state not None, Py_ssize_t factor, calls, tables, double divisor, prior):
        cdef Gram gram = state.gram
        cdef Py_ssize_t p = gram.width[gram.n_factors], t, k
        FactorMove.__init__(self, state)
        cdef Arena arena = self.arena
        (self.n, self.m), self.data, self.n_classes = calls.shape, calls.data, len(prior.variances)
        if not (0 <= factor < gram.n_random and gram.shapes[factor] == (self.n, 1) and gram.is_block_diagonal(factor)
                and self.data.shape[1] == (self.n + 3) // 4 and 2 <= self.n_classes <= CLASSES
                and 0 <= calls.rows.min() <= calls.rows.max() < self.data.shape[0]):
            raise ValueError("the genotypes do not belong to this factor")
        self.gram, self.factor, self.model = gram, factor, state if isinstance(state, GlmState) else None
        self.n_recorded, self.n_latent = self.n_classes - 1, self.m
        state.is_conditional = state.is_reweighted = True  # u, like weights, moves sigma's conditional distribution
        self.n_blocks = (self.n + ANIMALS - 1) // ANIMALS
        self.end = &self.data[self.data.shape[0] - 1, 0] + self.data.shape[1]
        self.spare_row = <unsigned char*>arena.zeros(self.n_blocks * BYTES)
        self.rows, self.tables = arena.hold_offsets(calls.rows, self.m), arena.hold_doubles(tables, 4 * self.m)

        for t in range(state.setup.n_terms):
            if state.setup.terms[t].factor == factor:
                self.sd_prior = &state.setup.terms[t].prior
        self.ratios = arena.hold_doubles(prior.variances, self.n_classes)
        self.divisor = divisor
        if prior.concentration is not None:
            self.concentration = arena.hold_doubles(prior.concentration, self.n_classes)
        for k, share in enumerate(prior.shares):
            self.mixture.theta[k + 1] = log(max(share, 1e-300))
        self.x, self.kept_x, self.n_included = arena.doubles(self.m), arena.doubles(self.m), arena.doubles(self.m)
        self.classes, self.kept_classes = arena.ints(self.m), arena.ints(self.m)

        # Each follower costs a pass over the genotypes whenever the weights change.
        cdef GaussianState gaussian = state if self.model is None else None
        is_reweighted = gaussian is not None and (gaussian.precisions != NULL or gaussian.n_own > 0)
        self.q, self.weights_revision = min(p, 1 if is_reweighted else <Py_ssize_t>MOST_FOLLOWERS), -1
        self.products, self.followers = arena.doubles(self.m * self.q), arena.doubles(self.m * self.q)
        self.curvatures, self.stiffness = arena.doubles(self.m), arena.doubles(self.m)
        self.square, self.pull, self.gradient = arena.doubles(self.q ** 2), arena.doubles(p), arena.doubles(p)
        self.weights = <float*>arena.zeros(3 * self.n_blocks * ANIMALS * sizeof(float))
        self.residuals, self.sums = self.weights + self.n_blocks * ANIMALS, self.weights + 2 * self.n_blocks * ANIMALS
        self.side, self.step, self.image = arena.doubles(gram.size), arena.doubles(gram.size), arena.doubles(gram.size)
        self.shift, self.span = self.step + gram.size - p, self.m
        self.watches = <Watch*>arena.zeros((CLASSES + 1) * sizeof(Watch))

    cdef int start(self) except -1:
        """With no marker in the model, and at scattered parameters."""
        cdef Py_ssize_t k
        self.rng = self.state.rng
        if self.sd_prior.size:
            set_start(self.sd_prior, self.mixture.theta)
            self.mixture.theta[0] += 0.4 * normal(self.rng)
        for k in range(self.n_classes + 1):
            self.strides[k] = 0.1 if k == 0 else 0.3
            if k > 1 and self.concentration != NULL:
                self.mixture.theta[k] += normal(self.rng) - k
        self.complete(&self.mixture)
        self.root = self.mixture.root
        return 0

    cdef void complete(self, Mixture* mixture) noexcept nogil:
        """Find all else from theta."""
        cdef double total = 0, mean = 0, scratch
        cdef Py_ssize_t k
        mixture.log_prior = log_prior(self.sd_prior, mixture.theta, &mixture.root, &scratch)
        for k in range(self.n_classes):
            total += exp(mixture.theta[k + 1])
        for k in range(self.n_classes):
            mixture.theta[k + 1] -= log(total)
            mixture.shares[k] = exp(mixture.theta[k + 1])
            mean += mixture.shares[k] * self.ratios[k]
            if self.concentration != NULL:
                mixture.log_prior += self.concentration[k] * mixture.theta[k + 1]
                if mixture.theta[k + 1] < -200:
                    mixture.log_prior = -INFINITY
        for k in range(self.n_classes):
            mixture.variances[k] = mixture.root * mixture.root * self.ratios[k] / (mean * self.divisor)

    cdef inline Mixture moved(self, Py_ssize_t coordinate, double step) noexcept nogil:
        cdef Mixture mixture = self.mixture
        mixture.theta[coordinate] += step
        self.complete(&mixture)
        return mixture

    cdef inline bint is_free(self, Py_ssize_t coordinate) noexcept nogil:
        return self.concentration != NULL if coordinate else self.sd_prior.size > 0

    cdef inline const unsigned char* row(self, Py_ssize_t j) noexcept nogil:
        """Whole blocks of it can be read. What follows the last animal has no weight."""
        cdef const unsigned char* row = &self.data[self.rows[j], 0]
        if self.end - row >= self.n_blocks * BYTES:
            return row
        memcpy(self.spare_row, row, self.data.shape[1])
        return self.spare_row

    cdef void interleave(self, const double* values, Py_ssize_t stride, float* out) noexcept nogil:
        cdef Py_ssize_t i
        memset(out, 0, self.n_blocks * ANIMALS * sizeof(float))
        for i in range(self.n):
            out[place_of(i)] = values[i * stride]

    cdef int follow_weights(self) except -1 nogil:
        cdef Py_ssize_t fixed = self.gram.n_factors, p = self.gram.width[fixed], q = self.q, a, b, j
        cdef const double* precision = self.state.fixed_precision
        cdef double* own
        cdef double[4] squares
        self.weights_revision = self.state.weights_revision
        self.interleave(self.gram.values_of(self.factor, self.factor), 1, self.weights)
        for a in range(q):
            self.interleave(self.gram.values_of(self.factor, fixed) + a, p, self.sums)
            for j in range(self.m):
                if self.cancelled[0]:
                    return 0
                self.products[j * q + a] = dot_marker(self.row(j), self.n_blocks, self.tables + 4 * j, self.sums)
            for b in range(q):
                self.square[a * q + b] = self.gram.values_of(fixed, fixed)[a * p + b] + precision[a * p + b]
        memcpy(self.followers, self.products, self.m * q * sizeof(double))
        if not dense.cholesky(self.square, q):
            raise ValueError("the fixed effects' prior is too wide for the weights of these rows; state a narrower one")
        dense.solve_lower(self.square, q, self.followers, self.m)
        dense.solve_upper(self.square, q, self.followers, self.m)
        for j in range(self.m):
            own = self.followers + j * q
            for a in range(4):
                squares[a] = self.tables[4 * j + a] ** 2
            self.curvatures[j] = (dot_marker(self.row(j), self.n_blocks, squares, self.weights)
                                  - dot(own, self.products + j * q, q))
            self.stiffness[j] = 0
            for a in range(q):
                self.stiffness[j] += own[a] * dot(precision + a * p, own, q)
        return 0

    cdef void begin(self) noexcept nogil:
        """A proposal, from the state's effects."""
        cdef Py_ssize_t fixed = self.gram.n_factors, p = self.gram.width[fixed], first = self.gram.first[fixed], g, a
        memcpy(self.side, self.state.right_side, self.gram.size * sizeof(double))
        for g in range(fixed + 1):
            self.gram.multiply(self.factor, g, -1, self.state.u, self.side)
            self.gram.multiply(fixed, g, -1, self.state.u, self.side)
        self.interleave(self.side + self.gram.first[self.factor], 1, self.residuals)
        for a in range(self.q):
            self.pull[a] = self.state.fixed_side[a] - dot(self.state.fixed_precision + a * p, self.state.u + first, p)
            self.gradient[a], self.shift[a] = self.side[first + a] + self.variance * self.pull[a], 0

    cdef inline double curvature(self, Py_ssize_t j) noexcept nogil:
        """This and the slope are those of the working log-density in x_j, without its prior."""
        return max(self.curvatures[j] + (self.variance - 1) * self.stiffness[j], 0.0) / self.variance

    cdef inline double slope(self, Py_ssize_t j) noexcept nogil:
        return (dot_marker(self.row(j), self.n_blocks, self.tables + 4 * j, self.residuals)
                - dot(self.products + j * self.q, self.shift, self.q)
                - dot(self.followers + j * self.q, self.gradient, self.q)) / self.variance

    cdef inline void set_effect(self, Py_ssize_t j, double value) noexcept nogil:
        cdef Py_ssize_t p = self.gram.width[self.gram.n_factors], a
        cdef const double* own = self.followers + j * self.q
        cdef double change = value - self.x[j]
        if change == 0:
            return
        self.x[j] = value
        add_marker(self.row(j), self.n_blocks, self.tables + 4 * j, -change, self.weights, self.residuals)
        for a in range(self.q):
            self.shift[a] -= change * own[a]
            self.gradient[a] += change * (self.variance - 1) * dot(self.state.fixed_precision + a * p, own, self.q)

    cdef double scan(self, Py_ssize_t first, Py_ssize_t count, const Mixture* mixture) noexcept nogil:
        """Draw these markers in turn. Returns the sum of the logs of their evidence for `mixture` over the present."""
        cdef double[CLASSES] totals, variances
        cdef Py_ssize_t last = self.n_classes - 1, turn, j, k
        cdef bint backward = uniform(self.rng) < 0.5
        cdef double log_ratio = 0, ratio = 1, b, h, level
        for turn in range(count):
            if self.cancelled[0]:
                break
            j = first + (count - 1 - turn if backward else turn)
            h = self.curvature(j)
            b = self.slope(j) + h * self.x[j]
            if mixture != &self.mixture:
                log_ratio -= weigh_classes(&self.mixture, self.n_classes, b, h, totals, variances)
                ratio /= totals[last]
            level = weigh_classes(mixture, self.n_classes, b, h, totals, variances)
            if mixture != &self.mixture:
                log_ratio, ratio = log_ratio + level, ratio * totals[last]
                if not 1e-30 < ratio < 1e30:
                    log_ratio, ratio = log_ratio + log(ratio), 1
            level, k = uniform(self.rng) * totals[last], 0
            while k < last and level >= totals[k]:
                k += 1
            self.classes[j] = k
            self.set_effect(j, b * variances[k] + sqrt(variances[k]) * normal(self.rng) if k else 0)
        return log_ratio + log(ratio)

    cdef void find_step(self, Py_ssize_t first, Py_ssize_t count, bint anew) noexcept nogil:
        """The change in u from these markers. Summing all of them `anew` rids u of its rounding errors."""
        cdef Py_ssize_t start = self.gram.first[self.factor], i, j
        cdef double value
        memset(self.sums, 0, self.n_blocks * ANIMALS * sizeof(float))
        for j in range(first, first + count):
            value = self.x[j] if anew else self.x[j] - self.kept_x[j]
            if value and not self.cancelled[0]:
                add_marker(self.row(j), self.n_blocks, self.tables + 4 * j, value, NULL, self.sums)
        for i in range(self.n):
            self.step[start + i] = self.sums[place_of(i)] - (self.state.u[start + i] if anew else 0)

    cdef (double, double) measure_step(self) noexcept nogil:
        """The slope and the curvature of the working log-likelihood along it."""
        cdef Py_ssize_t fixed = self.gram.n_factors, size = self.gram.size
        memset(self.image, 0, size * sizeof(double))
        self.gram.multiply(self.factor, self.factor, 1, self.step, self.image)
        self.gram.multiply(fixed, self.factor, 2, self.step, self.image)
        self.gram.multiply(fixed, fixed, 1, self.step, self.image)
        return dot(self.step, self.side, size) / self.variance, dot(self.step, self.image, size) / self.variance

    cdef bint judge(self, Py_ssize_t first, Py_ssize_t count, double log_ratio) noexcept nogil:
        """Take the step, or restore these markers. `log_ratio` is that of acceptance under the working model."""
        cdef double value = 0, slope, bend
        cdef bint accepted = False
        if self.model is not None and log_ratio > -INFINITY:
            memcpy(self.model.other_eta, self.model.eta, self.state.rows.n * sizeof(double))
            self.state.rows.predict(self.factor, 1, self.step, self.model.other_eta)
            self.state.rows.predict(self.gram.n_factors, 1, self.step, self.model.other_eta)
            value = self.model.likelihood.values(self.model.other_eta, self.state.scalar, self.model.other_values)
            slope, bend = self.measure_step()
            log_ratio += value - self.log_likelihood - slope + 0.5 * bend
            # The approximation is fitted where the chain has been, so at first any gain is taken.
            accepted = value > self.log_likelihood and self.state.iteration < self.state.warmup // 4
        if not (isfinite(log_ratio) and (accepted or log_ratio > -exponential(self.rng))):
            memcpy(self.x + first, self.kept_x + first, count * sizeof(double))
            memcpy(self.classes + first, self.kept_classes + first, count * sizeof(int))
            return False
        memcpy(self.kept_x + first, self.x + first, count * sizeof(double))
        memcpy(self.kept_classes + first, self.classes + first, count * sizeof(int))
        axpy(1, self.step, self.state.u, self.gram.size)
        if self.model is not None:
            memcpy(self.model.eta, self.model.other_eta, self.state.rows.n * sizeof(double))
            self.log_likelihood = value
        return True

    cdef void move_markers(self, bint learn) noexcept nogil:
        cdef Py_ssize_t n_parts = <Py_ssize_t>(self.m / self.span + 0.999), part, first, count
        cdef double n_accepted = 0
        n_parts = max(n_parts, 1)
        for part in range(n_parts):
            if self.cancelled[0]:
                return
            first = part * self.m // n_parts
            count = (part + 1) * self.m // n_parts - first
            self.begin()
            self.scan(first, count, &self.mixture)
            self.find_step(first, count, n_parts == 1)
            n_accepted += self.judge(first, count, 0)
        if learn:
            self.span *= exp(3 * (n_accepted / n_parts - ACCEPTANCE) / sqrt(self.state.iteration + 4.0))
            self.span = min(max(self.span, 1.0), 4.0 * self.m)

    cdef void drag(self, bint learn) noexcept nogil:
        """Propose a parameter, and carry the markers over to it one by one, each integrated out in its turn.

        Given the classes, the shares are known to 1 / sqrt(m), however little the data say. This move is limited only
        by what each marker's evidence says (as in Nilmeier et al., 2011). It keeps its direction until it is refused.
        """
        cdef Py_ssize_t coordinate = <Py_ssize_t>(uniform(self.rng) * (self.n_classes + 1))
        if not self.is_free(coordinate):
            return
        cdef Mixture proposed = self.moved(coordinate, self.strides[coordinate] * (0.5 + uniform(self.rng)))
        cdef double log_ratio = proposed.log_prior - self.mixture.log_prior
        if isfinite(log_ratio):
            self.begin()
            log_ratio += self.scan(0, self.m, &proposed)
            self.find_step(0, self.m, True)
        cdef bint accepted = self.judge(0, self.m, log_ratio)
        if accepted:
            self.mixture = proposed
        else:
            self.strides[coordinate] *= -1
        if learn:
            self.strides[coordinate] *= exp(2 * (accepted - ACCEPTANCE) / sqrt(self.state.iteration + 9.0))
            self.strides[coordinate] = min(max(self.strides[coordinate], -3.0), 3.0)

    cdef void trade(self) noexcept nogil:
        """Swap evident effects between markers that are near each other, and so may be in strong linkage."""
        cdef Py_ssize_t distance = <Py_ssize_t>((min(self.m, <Py_ssize_t>FURTHEST) + 0.0) ** uniform(self.rng))
        cdef Py_ssize_t turn, j, k
        cdef bint backward = uniform(self.rng) < 0.5, moved = False
        cdef double own, other, sign, gain
        self.begin()
        for turn in range(self.m - distance):
            j = self.m - distance - 1 - turn if backward else turn
            k = j + distance
            own, other = self.x[j], self.x[k]
            if (max(own * own, other * other) * min(self.curvature(j), self.curvature(k)) < EVIDENT
                    or self.classes[j] == self.classes[k] or self.cancelled[0]):
                continue
            sign = 1 if uniform(self.rng) < 0.5 else -1  # the markers may count opposite alleles
            gain = (sign * other - own) * (self.slope(j) - 0.5 * self.curvature(j) * (sign * other - own))
            self.set_effect(j, sign * other)
            gain += (sign * own - other) * (self.slope(k) - 0.5 * self.curvature(k) * (sign * own - other))
            if gain > -exponential(self.rng):
                self.set_effect(k, sign * own)
                self.classes[j], self.classes[k], moved = self.classes[k], self.classes[j], True
            else:
                self.set_effect(j, own)
        if moved:
            self.find_step(0, self.m, False)
            self.judge(0, self.m, 0)

    cdef double given_effects(self, const Mixture* mixture, const double* counts, const double* squares) noexcept nogil:
        cdef double total = mixture.log_prior + counts[0] * mixture.theta[1]
        cdef Py_ssize_t k
        for k in range(1, self.n_classes):
            total += counts[k] * (mixture.theta[k + 1] - 0.5 * log(mixture.variances[k]))
            total -= 0.5 * squares[k] / mixture.variances[k]
        return total

    cdef void move_parameters(self) noexcept nogil:
        """Given the classes and the effects."""
        cdef double[CLASSES] counts, squares
        cdef Py_ssize_t coordinate, j
        cdef double information
        cdef Mixture trial
        cdef Slice window
        memset(counts, 0, sizeof(counts))
        memset(squares, 0, sizeof(squares))
        for j in range(self.m):
            counts[self.classes[j]] += 1
            squares[self.classes[j]] += self.x[j] * self.x[j]
        for coordinate in range(self.n_classes + 1):
            if not self.is_free(coordinate):
                continue
            j = max(coordinate - 1, 0)
            information = min(counts[j], self.m - counts[j]) if coordinate else self.m - counts[0]
            window = open_slice(self.rng, self.given_effects(&self.mixture, counts, squares), 8 / sqrt(1 + information))
            while next_step(&window, self.rng):
                trial = self.moved(coordinate, window.step)
                if self.given_effects(&trial, counts, squares) > window.level:
                    self.mixture = trial
                    break

    cdef void stretch(self) noexcept nogil:
        """The sd, with x / sd held (Yu and Meng, 2011)."""
        cdef Py_ssize_t start = self.gram.first[self.factor], p = self.gram.width[self.gram.n_factors], a, j
        cdef double slope, bend, length
        cdef Mixture trial
        self.begin()
        memcpy(self.step + start, self.state.u + start, self.n * sizeof(double))
        dense.add_matrix_vector(-1, self.followers, self.m, self.q, True, self.x, self.shift)
        slope, bend = self.measure_step()
        for a in range(self.q):
            slope += self.shift[a] * self.pull[a]
            bend += self.shift[a] * dot(self.state.fixed_precision + a * p, self.shift, self.q)
        cdef Slice window = open_slice(self.rng, self.mixture.log_prior, 3)
        while next_step(&window, self.rng):
            trial = self.moved(0, window.step)
            length = trial.root / self.mixture.root - 1
            if trial.log_prior + length * (slope - 0.5 * length * bend) > window.level:
                for j in range(self.m):
                    self.x[j] *= 1 + length
                for j in range(self.gram.size):
                    self.step[j] *= length
                if self.judge(0, self.m, 0):
                    self.mixture = trial
                return

    cdef Py_ssize_t prepare(self, Py_ssize_t iteration, Py_ssize_t warmup) except -1 nogil:
        """The blocks' modes move as the markers come in."""
        return iteration in (0, warmup // 16, warmup // 4)

    cdef int update(self, bint settle, bint learn) except -1 nogil:
        cdef Py_ssize_t f
        self.state.refresh()
        self.variance = self.state.scalar * self.state.scalar if self.model is None else 1
        if self.weights_revision != self.state.weights_revision:
            self.follow_weights()
        if self.model is not None:
            if self.state.iteration % 16 == 0:
                self.find_step(0, self.m, True)
                f = self.gram.first[self.factor]
                axpy(1, self.step + f, self.state.u + f, self.n)
            memcpy(self.model.eta, self.model.offset, self.state.rows.n * sizeof(double))
            for f in range(self.gram.n_factors + 1):
                self.state.rows.predict(f, 1, self.state.u, self.model.eta)
            self.log_likelihood = self.model.likelihood.values(self.model.eta, self.state.scalar,
                                                               self.model.other_values)
        self.move_markers(learn)
        self.trade()
        self.move_parameters()
        if self.span >= self.m:
            self.drag(learn)
        if self.is_free(0):
            self.stretch()
        self.root = self.mixture.root
        self.state.changed(PARAMETERS)
        return 0

    cdef Py_ssize_t watch(self, Py_ssize_t count) noexcept nogil:
        return sweeps_needed(self.watches, self.mixture.theta, self.n_classes + 1, count)

    cdef void record(self, double* parameters) noexcept nogil:
        cdef Py_ssize_t j
        memcpy(parameters + self.first_recorded, self.mixture.shares + 1, self.n_recorded * sizeof(double))
        self.n_counted += 1
        for j in range(self.m):
            self.n_included[j] += self.classes[j] > 0

    cdef void record_latent(self, double* latent) noexcept nogil:
        cdef Py_ssize_t j
        for j in range(self.m):
            latent[j] = self.state.setup.to_user[self.factor][0] * self.x[j]

    cdef int exchange(self, Checkpoint kept) except -1:
        cdef Py_ssize_t j
        kept.doubles(<double*>&self.mixture, sizeof(Mixture) // sizeof(double))
        kept.doubles(self.x, self.m)
        kept.doubles(self.n_included, self.m)
        kept.doubles(self.strides, self.n_classes + 1)
        self.n_counted, self.span = kept.real(self.n_counted), kept.between(self.span, 1, 4 * self.m)
        for j in range(self.m):
            self.kept_classes[j] = self.classes[j] = kept.count(self.classes[j], self.n_classes - 1)
            self.kept_x[j] = self.x[j]
        self.root = self.mixture.root
        return 0

    def tallies(self):
        """The number of draws recorded, and of those in which each marker has an effect."""
        return {"recorded": self.n_counted, f"included_{self.factor}": copy_of(self.n_included, self.m)}
