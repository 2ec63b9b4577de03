"""Sampling under priors x_j ~ N(0, scale^2 w_j) on some fixed effects, in turn with the rest of a mixed model.

The columns arrive orthogonal to the other fixed effects', so that the two do not hold each other back. Each w_j is
drawn with its x_j integrated out, and each learned scale is interwoven between parametrisations (Yu and Meng, 2011).
Where the coefficients are in Henderson's equations, the scales are also drawn with all of them integrated out.
"""

cimport cython
from libc.math cimport ceil, exp, fabs, isfinite, log, log1p, sqrt
from libc.string cimport memcpy, memset

from hbcore._native.base.arena cimport Arena
from hbcore._native.base.rng cimport Rng, exponential, normal, uniform
from hbcore._native.base.simd cimport axpy, dot
from hbcore._native.distributions.densities cimport N_PARAMETERS, log_density
from hbcore._native.linalg.cholesky cimport LogSum, add_log, sum_of
from hbcore._native.linalg.dense cimport add_matrix_vector
from hbcore._native.mcmc.checkpoint cimport Checkpoint
from hbcore._native.mcmc.slice cimport Slice, next_step, open_slice
from hbcore._native.moves.coefficient_scales cimport (SQUARED_CAUCHY, Local, draw_from_prior, in_range,
                                                      log_prior_of_log, make_local, update_local, variance_of)
from hbcore._native.moves.state cimport PARAMETERS, Block, Move, State
from hbcore._native.moves.shrunk_columns cimport BATCH, ShrunkColumns

cdef double SLAB = 8  # a prior variance this many times the data's lets a coefficient leave zero
cdef double ACCEPTANCE = 0.7
cdef double MOST_LEAPS = 12


cdef struct Scale:
    Py_ssize_t first, count  # of its coefficients
    int prior
    double* parameters
    double value


cdef struct Choice:
    # A value of w. Where the log-likelihood is b x - h x^2 / 2, x ~ N(b variance, variance) given that w.
    double w, variance, log_weight


cdef struct Stretch:
    # The log-density of t, where a scale is multiplied by e^t: its prior, - power t - inverse e^-2t, and the
    # sums of -log(1 + each e^-2t) over `falling` and of -log(1 + each e^2t) over `rising`.
    double power, inverse
    double* falling
    double* rising
    Py_ssize_t n_falling, n_rising
    double slope, bend  # of the other fixed effects' log prior, along the move of the coefficients that follow
    bint moves          # whether any do
    bint collapsed      # whether instead the coefficients are integrated out


cdef inline Choice make_choice(const Local* local, double w, double h, double slab) noexcept nogil:
    """Its weight is prior / proposal. The proposal is half the prior, and half logistic in log(w / slab)."""
    cdef double shrink = 1 / (1 + h * local.squared_scale * w), ratio = w / slab
    cdef double excess = log(ratio / ((1 + ratio) * (1 + ratio))) - log_prior_of_log(local, w)
    cdef double log_weight = log(sqrt(shrink) / (1 + exp(-fabs(excess)))) - max(excess, 0.0)
    return Choice(w, local.squared_scale * w * shrink, log_weight)


cdef inline double sum_log1p(const double* values, Py_ssize_t n, double factor) noexcept nogil:
    cdef LogSum total = LogSum(0, 1)
    cdef Py_ssize_t j
    for j in range(n):
        add_log(&total, 1 + factor * values[j])
    return sum_of(total)


@cython.final
cdef class ShrunkCoefficients(Move):
    """Records the learned scales, and puts all of beta in the formula's order. A draw takes at least `n_sweeps`.

    `priors` is a `hbcore.mixed.engines.shrunk.ShrunkPriors`. The k other fixed effects have a normal prior, on their
    values in the equations less coupling' x.
    """

    cdef ShrunkColumns columns
    cdef Rng* rng
    cdef Py_ssize_t p, k, n_scales
    cdef double* x
    cdef Local* mixing
    cdef Scale* scales
    cdef list starts         # for each scale, the range in which it starts
    cdef double* spans       # by batch: how many coefficients one Metropolis step moves
    cdef double* information  # the curvature of the log-density in each x_j, less its own prior
    cdef double* work
    cdef double leap         # the step of the Hamiltonian move
    cdef bint coupled
    cdef double* coupling    # p x k, as are the next two
    cdef double* weighted    # coupling times the precision
    cdef double* loadings    # what x takes from the other fixed effects, in the user's units
    cdef double* precision   # of the others' prior; the next is that times their mean
    cdef double* side
    cdef double* pull        # the gradient of their log prior
    cdef double* own         # k items of scratch, twice
    cdef double* base_precision
    cdef double* base_side
    cdef Py_ssize_t n_intercepts  # that have a mixture prior
    cdef double* intercept_rows   # k + 1 items give each from the other fixed effects and a constant
    cdef Local* intercepts
    cdef double* centres
    cdef Py_ssize_t* places  # in beta: of the other fixed effects, then of x

    def __init__(self, ShrunkColumns columns not None, priors, Py_ssize_t n_sweeps):
        cdef State state = columns.state
        cdef Py_ssize_t p = columns.p, width = state.gram.width[state.gram.n_factors], j
        cdef Py_ssize_t k = width - (p if columns.joint != NULL else 0)
        Move.__init__(self, state)
        cdef Arena arena = self.arena
        self.columns, self.p, self.k, self.least_sweeps, self.precedes_groups = columns, p, k, n_sweeps, True
        self.n_recorded = self.n_scales = len(priors.scales)
        state.n_coefficients, state.is_conditional = k + p, True
        self.x, self.information, self.work = arena.doubles(p), arena.doubles(p), arena.doubles(5 * p)
        self.leap = 0.2
        self.spans = arena.doubles(p // BATCH + 1)
        self.centres, self.places = arena.hold_doubles(priors.centres, p), arena.hold_offsets(priors.places, k + p)
        self.coupling = arena.hold_doubles(priors.coupling, p * k)
        self.loadings = arena.hold_doubles(priors.loadings, p * k)
        self.coupled, self.weighted = priors.coupling.any(), arena.doubles(p * k)
        self.base_precision = arena.hold_doubles(priors.others.fixed_precision, k * k)
        self.base_side = arena.hold_doubles(priors.others.fixed_side, k)
        self.precision, self.side = arena.doubles(k * k), arena.doubles(k)
        self.pull, self.own = arena.doubles(k), arena.doubles(2 * k)
        state.fixed_precision, state.fixed_side = arena.doubles(width * width), arena.doubles(width)

        cdef double* stated = arena.hold_doubles(priors.mixing, 4 * p)
        self.mixing = <Local*>arena.zeros(p * sizeof(Local))
        for j in range(p):
            self.mixing[j] = make_local(<int>stated[4 * j], stated[4 * j + 1], stated[4 * j + 2], stated[4 * j + 3])
            self.spans[j // BATCH] = BATCH
        self.n_intercepts = len(priors.intercepts)
        self.intercepts = <Local*>arena.zeros(self.n_intercepts * sizeof(Local))
        self.intercept_rows = arena.doubles(self.n_intercepts * (k + 1))
        for j, ((kind, shape, rate, scale), row) in enumerate(priors.intercepts):
            self.intercepts[j] = make_local(kind, shape, rate, scale)
            memcpy(self.intercept_rows + j * (k + 1), arena.hold_doubles(row, k + 1), (k + 1) * sizeof(double))
        self.scales = <Scale*>arena.zeros(self.n_scales * sizeof(Scale))
        for j, (first, count, prior, (low, _)) in enumerate(priors.scales):
            code, parameters = prior._native()
            self.scales[j] = Scale(first, count, code, arena.hold_doubles(parameters, N_PARAMETERS), low)
        self.starts = [starts for _, _, _, starts in priors.scales]

    cdef int start(self) except -1:
        self.rng = self.state.rng
        for j, (low, high) in enumerate(self.starts):
            self.rescale(self.scales + <Py_ssize_t>j, (high / low) ** uniform(self.rng))
        self.set_other_prior()
        self.publish()
        return 0

    cdef void set_other_prior(self) noexcept nogil:
        cdef Py_ssize_t k = self.k, a, j
        cdef double* row
        cdef double weight
        memcpy(self.precision, self.base_precision, k * k * sizeof(double))
        memcpy(self.side, self.base_side, k * sizeof(double))
        for j in range(self.n_intercepts):
            row = self.intercept_rows + j * (k + 1)
            for a in range(k):
                weight = row[a] / variance_of(self.intercepts + j)
                axpy(weight, row, self.precision + a * k, k)
                self.side[a] -= weight * row[k]
        if self.coupled:
            for j in range(self.p):
                for a in range(k):
                    self.weighted[j * k + a] = dot(self.precision + a * k, self.coupling + j * k, k)

    cdef void publish(self) noexcept nogil:
        """Give the state the prior of the fixed effects in its equations."""
        cdef Py_ssize_t k = self.k, p = self.p, width = k + (p if self.columns.joint != NULL else 0), a, j
        cdef double* precision = self.state.fixed_precision
        cdef double* side = self.state.fixed_side
        self.state.changed(PARAMETERS)
        memcpy(side, self.side, k * sizeof(double))
        for a in range(k):
            memcpy(precision + a * width, self.precision + a * k, k * sizeof(double))
        if self.columns.joint == NULL:
            add_matrix_vector(1, self.weighted, p, k, True, self.x, side)
            return
        for j in range(p):
            for a in range(k):
                precision[(k + j) * width + a] = precision[a * width + k + j] = -self.weighted[j * k + a]
            if self.coupled:
                for a in range(p):
                    precision[(k + j) * width + k + a] = self.prior_product(j, a)
            precision[(k + j) * (width + 1)] = self.prior_product(j, j) + 1 / variance_of(self.mixing + j)
            side[k + j] = -dot(self.coupling + j * k, self.side, k)

    cdef inline double prior_product(self, Py_ssize_t i, Py_ssize_t j) noexcept nogil:
        return dot(self.coupling + i * self.k, self.weighted + j * self.k, self.k) if self.coupled else 0

    cdef void read_state(self) noexcept nogil:
        cdef Py_ssize_t k = self.k, j
        cdef const double* row
        self.columns.begin()
        if self.columns.joint != NULL:
            memcpy(self.x, self.columns.joint, self.p * sizeof(double))
        memcpy(self.own, self.state.u + self.state.gram.first[self.state.gram.n_factors], k * sizeof(double))
        add_matrix_vector(-1, self.coupling, self.p, k, True, self.x, self.own)
        for j in range(self.n_intercepts):
            row = self.intercept_rows + j * (k + 1)
            update_local(self.rng, self.intercepts + j, dot(row, self.own, k) + row[k])
        if self.n_intercepts:
            self.set_other_prior()
        for j in range(k):
            self.pull[j] = self.side[j] - dot(self.precision + j * k, self.own, k)

    cdef void move_all(self) noexcept nogil:
        cdef double* direction = self.work + self.p
        cdef Stretch prior
        cdef Py_ssize_t j
        for j in range(self.p):
            self.work[j] = variance_of(self.mixing + j)
        if not self.columns.propose_all(self.work, self.x, direction):
            return
        axpy(-1, self.x, direction, self.p)
        self.measure_prior(0, self.p, direction, &prior)
        if prior.slope - 0.5 * prior.bend > -exponential(self.rng):
            self.columns.accept_all()
            self.columns.aim(0, self.p, direction)
            self.columns.commit(1)
            axpy(1, self.own, self.pull, self.k)
            axpy(1, direction, self.x, self.p)

    cdef void kick(self, double length, bint at_trial, double* momentum) noexcept nogil:
        cdef double* direction = self.work + self.p
        cdef double* gradient = self.work + 2 * self.p
        cdef Py_ssize_t j
        self.find_gradient(0, self.p, at_trial, gradient)
        for j in range(self.p):
            momentum[j] += length * (gradient[j] - (self.x[j] + direction[j]) / self.work[j])

    cdef void move_all_by_gradient(self, double adaptation) noexcept nogil:
        """Hamiltonian steps in the metric of the Gaussian approximation, if the likelihood is not quadratic."""
        cdef Py_ssize_t p = self.p, j, step
        cdef double* variances = self.work
        cdef double* direction = self.work + p
        cdef double* momentum = self.work + 3 * p
        cdef double* velocity = self.work + 4 * p
        cdef double leap = self.leap * (0.4 + 0.8 * uniform(self.rng)), gain = 0, log_ratio
        cdef Py_ssize_t n_steps = <Py_ssize_t>min(ceil(1.5 / leap), MOST_LEAPS)
        cdef Stretch prior
        for j in range(p):
            variances[j], direction[j] = variance_of(self.mixing + j), 0
        if not self.columns.space.draw_momentum(self.rng, variances, momentum):
            return
        self.columns.space.find_velocity(variances, momentum, velocity)
        log_ratio = 0.5 * dot(momentum, velocity, p)
        self.kick(0.5 * leap, False, momentum)
        for step in range(n_steps):
            self.columns.space.find_velocity(variances, momentum, velocity)
            axpy(leap, velocity, direction, p)
            self.columns.aim(0, p, direction)
            self.measure_prior(0, p, direction, &prior)
            gain = self.columns.gain(1) + prior.slope - 0.5 * prior.bend
            if self.cancelled[0]:
                return
            self.kick(leap if step < n_steps - 1 else 0.5 * leap, True, momentum)
        self.columns.space.find_velocity(variances, momentum, velocity)
        log_ratio += gain - 0.5 * dot(momentum, velocity, p)
        for j in range(p):
            log_ratio -= direction[j] * (self.x[j] + 0.5 * direction[j]) / variances[j]
        self.leap *= exp(adaptation * ((exp(min(log_ratio, 0.0)) if isfinite(log_ratio) else 0) - ACCEPTANCE))
        self.leap = min(max(self.leap, 1e-3), 1.0)
        if isfinite(log_ratio) and log_ratio > -exponential(self.rng):
            self.columns.commit(1)
            axpy(1, self.own, self.pull, self.k)
            axpy(1, direction, self.x, p)

    cdef void find_information(self) noexcept nogil:
        cdef Py_ssize_t j
        for j in range(self.p):
            self.information[j] = (self.columns.precision * self.columns.curvature[j * BATCH + j % BATCH]
                                   + self.prior_product(j, j))

    cdef double scan(self, Py_ssize_t first, Py_ssize_t count, const Choice* choices, double* gradient, bint backward,
                     const double* old, double* new, double* w) noexcept nogil:
        """Gibbs steps on the quadratic model with this gradient at `old`, each choosing between two values of w.

        Returns the log chance of reaching `new`, over its prior density. If w is NULL, `new` is given, not drawn.
        """
        cdef Py_ssize_t step, a, j, c
        cdef double total = 0, h, b, kept, swapped, odds
        cdef const Choice* choice
        for step in range(count):
            a = count - 1 - step if backward else step
            j, choice = first + a, choices + 2 * a
            h = self.information[j]
            b = gradient[a] + h * old[a]
            kept = choice[0].log_weight + 0.5 * b * b * choice[0].variance
            swapped = choice[1].log_weight + 0.5 * b * b * choice[1].variance
            odds = exp(-fabs(kept - swapped))
            if w != NULL:
                choice += (uniform(self.rng) * (1 + odds) < 1) == (swapped > kept)
                w[a], new[a] = choice.w, b * choice.variance + sqrt(choice.variance) * normal(self.rng)
            if not self.columns.quadratic:
                total += new[a] * (b - 0.5 * h * new[a]) - max(kept, swapped) - log1p(odds)
            axpy((old[a] - new[a]) * self.columns.precision, self.columns.curvature + j * BATCH + first % BATCH,
                 gradient, count)
            if self.coupled:
                for c in range(count):
                    gradient[c] += (old[a] - new[a]) * self.prior_product(j, first + c)
        return total

    cdef void measure_prior(self, Py_ssize_t first, Py_ssize_t count, const double* direction,
                            Stretch* out) noexcept nogil:
        """The slope and bend of the others' log prior along a direction. `own` is left with the change in `pull`."""
        cdef Py_ssize_t k = self.k
        memset(self.own, 0, 2 * k * sizeof(double))
        if self.coupled:
            add_matrix_vector(1, self.weighted + first * k, count, k, True, direction, self.own)
            add_matrix_vector(1, self.coupling + first * k, count, k, True, direction, self.own + k)
        out.slope, out.bend = -dot(self.own + k, self.pull, k), dot(self.own + k, self.own, k)

    cdef void find_gradient(self, Py_ssize_t first, Py_ssize_t count, bint at_trial, double* out) noexcept nogil:
        cdef Py_ssize_t k = self.k, a
        for a in range(count):
            out[a] = -dot(self.coupling + (first + a) * k, self.pull, k) if self.coupled else 0
            if at_trial and self.coupled:
                out[a] -= dot(self.coupling + (first + a) * k, self.own, k)
        self.columns.gradient(first, count, at_trial, out)

    cdef bint move_some(self, Py_ssize_t first, Py_ssize_t count, bint greedy) noexcept nogil:
        """Update coefficients of one batch with their w. If `greedy` it accepts any gain, as only a warm-up may."""
        cdef Choice[2 * BATCH] choices
        cdef double[BATCH] gradient, new, w, direction
        cdef double* old = self.x + first
        cdef Local* local
        cdef Stretch prior
        cdef double h, slab, level, log_ratio, gain
        cdef bint backward = not self.columns.quadratic and uniform(self.rng) < 0.5
        cdef Py_ssize_t a
        memset(choices, 0, sizeof(choices))
        for a in range(count):
            local, h, level = self.mixing + first + a, self.information[first + a], 2 * uniform(self.rng)
            slab = min(max(SLAB / (h * local.squared_scale), 1e-40), 1e40)
            choices[2 * a] = make_choice(local, local.w, h, slab)
            choices[2 * a + 1] = make_choice(
                local, slab * level / (1 - level) if level < 1 else draw_from_prior(self.rng, local), h, slab)
        self.find_gradient(first, count, False, gradient)
        log_ratio = -self.scan(first, count, choices, gradient, backward, old, new, w)
        for a in range(count):
            direction[a] = new[a] - old[a]
        self.columns.aim(first, count, direction)
        self.measure_prior(first, count, direction, &prior)
        if not self.columns.quadratic:
            gain = self.columns.gain(1) + prior.slope - 0.5 * prior.bend
            self.find_gradient(first, count, True, gradient)
            log_ratio += gain + self.scan(first, count, choices, gradient, not backward, new, old, NULL)
            if not (isfinite(log_ratio) and (log_ratio > -exponential(self.rng) or (greedy and gain > 0))):
                return False
        self.columns.commit(1)
        axpy(1, self.own, self.pull, self.k)
        for a in range(count):
            old[a], self.mixing[first + a].w = new[a], w[a]
        return True

    cdef void move_coefficients(self, Py_ssize_t iteration, Py_ssize_t warmup) noexcept nogil:
        cdef Py_ssize_t first = 0, batch, count
        cdef bint accepted
        while first < self.p and not self.cancelled[0]:
            batch = first // BATCH
            count = min(<Py_ssize_t>self.spans[batch], (batch + 1) * BATCH - first, self.p - first)
            accepted = self.move_some(first, count, iteration < warmup // 8)
            if iteration < warmup:
                self.spans[batch] *= exp((accepted - ACCEPTANCE) * count / <double>BATCH * 2 / sqrt(iteration + 4.0))
                self.spans[batch] = min(max(self.spans[batch], 1.0), 1.5 * BATCH)
            first += count

    cdef double stretch_density(self, const Scale* scale, const Stretch* stretch, double t) noexcept nogil:
        cdef double factor = exp(t), square = factor * factor, length = factor - 1
        cdef double total = (log_density(scale.prior, scale.value * factor, scale.parameters) + (1 - stretch.power) * t
                             - stretch.inverse / square - sum_log1p(stretch.falling, stretch.n_falling, 1 / square)
                             - sum_log1p(stretch.rising, stretch.n_rising, square))
        if stretch.collapsed:
            self.set_scale(scale, scale.value * factor)
            self.publish()
            total += (<Block>self.state.blocks[0]).log_density((<Block>self.state.blocks[0]).kernel.x)
        if stretch.moves and t != 0:
            total += self.columns.gain(length) + length * (stretch.slope - 0.5 * length * stretch.bend)
        return total

    cdef double draw_factor(self, const Scale* scale, const Stretch* stretch, double information) noexcept nogil:
        """Draw a multiplier of the scale by slice sampling. One means that nothing moved."""
        cdef Slice window = open_slice(self.rng, self.stretch_density(scale, stretch, 0), 12 / sqrt(1 + information))
        while next_step(&window, self.rng) and not self.cancelled[0]:
            if (1e-100 < scale.value * exp(window.step) < 1e100
                    and self.stretch_density(scale, stretch, window.step) > window.level):
                return exp(window.step)
        return 1

    cdef void set_scale(self, const Scale* scale, double value) noexcept nogil:
        cdef Py_ssize_t j
        for j in range(scale.first, scale.first + scale.count):
            self.mixing[j].squared_scale = value * value

    cdef void rescale(self, Scale* scale, double factor) noexcept nogil:
        scale.value *= factor
        self.set_scale(scale, scale.value)

    cdef void move_scale_collapsed(self, Scale* scale) noexcept nogil:
        cdef Stretch stretch = Stretch(scale.count, 0, NULL, NULL, 0, 0, 0, 0, False, True)
        cdef double factor = self.draw_factor(scale, &stretch, 4 + 0.5 * scale.count)
        if factor == 1:
            self.stretch_density(scale, &stretch, 0)
        self.rescale(scale, factor)

    cdef void move_scale_alone(self, Scale* scale) noexcept nogil:
        cdef Stretch stretch = Stretch(scale.count, 0, NULL, NULL, 0, 0, 0, 0, False, False)
        cdef Py_ssize_t j
        for j in range(scale.first, scale.first + scale.count):
            stretch.inverse += 0.5 * self.x[j] * self.x[j] / variance_of(self.mixing + j)
        self.rescale(scale, self.draw_factor(scale, &stretch, 2 * scale.count))

    cdef void move_scale_with_noise(self, Scale* scale, double eagerness) noexcept nogil:
        """Coefficients that the data pin down keep their value and prior variance; the rest grow with the scale.

        Which are pinned is an auxiliary variable, whose odds are eagerness x prior variance / the data's variance.
        """
        cdef Stretch stretch = Stretch(0, 0, self.work + self.p, self.work + 2 * self.p, 0, 0, 0, 0, True, False)
        cdef Local* mixing = self.mixing + scale.first
        cdef double* x = self.x + scale.first
        cdef double* direction = self.work
        cdef double odds, factor
        cdef Py_ssize_t j
        for j in range(scale.count):
            odds = eagerness * self.information[scale.first + j] * variance_of(mixing + j)
            direction[j] = 0
            if uniform(self.rng) * (1 + odds) < 1:
                direction[j], stretch.rising[stretch.n_rising] = x[j], odds
                stretch.n_rising += 1
            elif mixing[j].kind == SQUARED_CAUCHY:
                stretch.power, stretch.falling[stretch.n_falling] = stretch.power + 1, mixing[j].w
                stretch.n_falling += 1
            else:
                stretch.power += 2 * mixing[j].shape
                stretch.inverse += mixing[j].rate * mixing[j].w
        self.columns.aim(scale.first, scale.count, direction)
        self.columns.measure(scale.first, scale.count, direction)
        self.measure_prior(scale.first, scale.count, direction, &stretch)
        factor = self.draw_factor(scale, &stretch, stretch.power)
        if factor == 1:
            return
        self.rescale(scale, factor)
        self.columns.commit(factor - 1)
        axpy(factor - 1, self.own, self.pull, self.k)
        for j in range(scale.count):
            if direction[j] != 0:
                x[j] *= factor
            else:
                mixing[j].w = in_range(mixing[j].w / (factor * factor))

    cdef void move_large(self) noexcept nogil:
        """Stretch the coefficients that the data pin down, with their prior sds.

        Where they nearly separate a binary response, the data fix their ratios and hardly their size. Which they are
        is an auxiliary variable, as for `move_scale_with_noise`.
        """
        cdef double* direction = self.work
        cdef double odds, t = 2 * normal(self.rng) * exp(-3 * uniform(self.rng)), square = exp(2 * t), log_ratio = 0
        cdef double length = exp(t) - 1
        cdef Local* local
        cdef Stretch prior
        cdef Py_ssize_t j
        for j in range(self.p):
            local = self.mixing + j
            odds, direction[j] = self.information[j] * variance_of(local), 0
            if uniform(self.rng) * (1 + odds) >= 1:
                if in_range(local.w * square) != local.w * square:
                    return
                direction[j] = self.x[j]
                log_ratio += log_prior_of_log(local, local.w * square) - log_prior_of_log(local, local.w)
                log_ratio += log(square * (1 + odds) / (1 + square * odds))
        self.columns.aim(0, self.p, direction)
        self.measure_prior(0, self.p, direction, &prior)
        log_ratio += self.columns.gain(length) + length * (prior.slope - 0.5 * length * prior.bend)
        if not (isfinite(log_ratio) and log_ratio > -exponential(self.rng)):
            return
        self.columns.commit(length)
        axpy(length, self.own, self.pull, self.k)
        for j in range(self.p):
            if direction[j] != 0:
                self.x[j], self.mixing[j].w = self.x[j] * (1 + length), self.mixing[j].w * square

    cdef Py_ssize_t prepare(self, Py_ssize_t iteration, Py_ssize_t warmup) except -1 nogil:
        return iteration in (0, warmup // 16, warmup // 4) or (iteration == warmup // 2 and self.columns.quadratic)

    cdef int update(self, bint settle, bint learn) except -1 nogil:
        if settle:
            return 0
        cdef Py_ssize_t warmup = self.state.warmup, j
        cdef Py_ssize_t iteration = self.state.iteration if self.state.sweep == 0 else warmup  # only sweep 0 adapts
        cdef bint all_at_once = self.state.sweep % 4 == 0
        self.columns.temper(max(1 - 5 * self.state.iteration / (warmup + 1.0), 0.0) if warmup else 0)
        self.state.refresh()
        self.read_state()
        if all_at_once and self.columns.quadratic:
            self.move_all()
        elif all_at_once and self.columns.space is not None:
            self.move_all_by_gradient(2 / sqrt(iteration + 4.0) if iteration < warmup else 0)
        self.find_information()
        self.move_coefficients(iteration, warmup)
        for j in range(self.n_scales):
            self.move_scale_with_noise(self.scales + j, 1)
            if not self.columns.quadratic:
                self.move_scale_with_noise(self.scales + j, 0)
        if not self.columns.quadratic:
            self.move_large()
        for j in range(self.p):
            update_local(self.rng, self.mixing + j, self.x[j])
        for j in range(self.n_scales):
            self.move_scale_alone(self.scales + j)
            if self.columns.joint == NULL:
                self.move_scale_with_noise(self.scales + j, 0.05)
        self.columns.finish(self.x)
        self.publish()
        return 0

    cdef void record(self, double* parameters) noexcept nogil:
        cdef Py_ssize_t k = self.k, j
        memcpy(self.own, parameters, k * sizeof(double))
        add_matrix_vector(-1, self.loadings, self.p, k, True, self.x, self.own)
        for j in range(k):
            parameters[self.places[j]] = self.own[j]
        for j in range(self.p):
            parameters[self.places[k + j]] = self.centres[j] + self.x[j]
        for j in range(self.n_scales):
            parameters[self.first_recorded + j] = self.scales[j].value

    cdef int exchange(self, Checkpoint kept) except -1:
        cdef Py_ssize_t j
        kept.doubles(self.x, self.p)
        for j in range(self.p):
            self.mixing[j].w = kept.real(self.mixing[j].w)
        for j in range(self.p // BATCH + (self.p % BATCH > 0)):
            self.spans[j] = kept.between(self.spans[j], 1, 1.5 * BATCH)
        for j in range(self.n_scales):
            self.scales[j].value = kept.real(self.scales[j].value)
            self.set_scale(self.scales + j, self.scales[j].value)
        self.leap = kept.between(self.leap, 1e-3, 1)
        for j in range(self.n_intercepts):
            self.intercepts[j].w = kept.real(self.intercepts[j].w)
        if kept.restoring:
            self.set_other_prior()
            self.publish()
        return self.columns.exchange(kept)


@cython.final
cdef class CollapsedScales(Move):
    """Draws the learned scales of coefficients that are in the equations. The first block must move next.

    That block's effects, the coefficients among them, are integrated out, or follow the prior with their noise held.
    """

    cdef ShrunkCoefficients coefficients

    def __init__(self, ShrunkCoefficients coefficients not None):
        Move.__init__(self, coefficients.state)
        self.coefficients = coefficients

    cdef int update(self, bint settle, bint learn) except -1 nogil:
        cdef Py_ssize_t j
        if settle:
            return 0
        if (<Block>self.state.blocks[0]).enter():
            for j in range(self.coefficients.n_scales):
                self.coefficients.move_scale_collapsed(self.coefficients.scales + j)
        (<Block>self.state.blocks[0]).leave()
        self.coefficients.publish()
        return 0
