# The part of loadings.pyx for GLMMs, whose rows need Metropolis steps.

cimport cython

from hbcore._native.mme.rows cimport Rows

cdef Py_ssize_t STEPS = 6  # of Metropolis, for each value of a row
cdef Py_ssize_t CYCLES = 5  # of Newton steps for the items and then for the levels
cdef double OPPOSITE = -0.5, NEAR = 0.8  # a proposal's correlation with the present value: as a rule, and once a sweep


cdef class GlmLoadings(Loadings):
    """Given v, rows take Metropolis steps under the true likelihood, with a shape from the working model.

    If no observation has two of the columns, as with items or species, one pass over the data judges every row's step.
    A column's mean moves with its row, where X has one: for a rare outcome the two lie along a ridge.
    """

    cdef GlmState glm
    cdef Py_ssize_t batch     # the number of rows that step together: k or one
    cdef int* owner           # for each observation, its row within the batch
    cdef double* means        # for each column, the fixed effects that add it to the predictor, or zeros
    cdef int* has_mean
    cdef double* design       # what the mean and each value of a row add to the predictor
    cdef double* shapes       # this and the next three go by row: Cholesky factors of the curvature
    cdef double* steps
    cdef double* odds
    cdef double* origins
    cdef double* values       # of the observations' log-likelihood

    def __init__(self, GlmState state not None, Py_ssize_t term):
        Loadings.__init__(self, state, term)
        cdef Gram gram = state.setup.gram
        cdef Py_ssize_t k = self.k, size = self.n + 1, n = state.rows.n, f = self.factor, a
        cdef Py_ssize_t count = state.likelihood.n_observations
        self.glm, self.design, self.values = state, self.arena.doubles(size * n), self.arena.doubles(n)
        self.shapes, self.steps = self.arena.doubles(k * size * size), self.arena.doubles(k * size)
        self.odds, self.origins = self.arena.doubles(k), self.arena.doubles(k * self.n)
        columns, owner, uses = copy_of(self.prior.to_standard, (k, k)), np.zeros(count, np.intc), np.zeros(count, int)
        cdef double[::1] effects = np.sin(np.arange(1.0, self.m + 1) ** 2), column
        for a in range(k):
            column = columns[:, a].copy()
            memcpy(self.column, &column[0], k * sizeof(double))
            self.clear_spare()
            self.add_along(&effects[0], self.spare)
            self.predict_spare(self.design)
            is_touched = copy_of(self.design, n).reshape(-1, count).any(axis=0)
            owner[is_touched], uses = a, uses + is_touched
        self.batch = k if uses.max() == 1 else 1
        self.owner = self.arena.hold_ints(owner * (self.batch > 1), count)

        own = slice(self.first_column, self.first_column + k)
        squares = gram.part(f, f).sum(axis=0) + (gram.part(f, f, True).sum(axis=0) if (f, f) in gram.patterns else 0)
        across = columns.T @ gram.part(f, gram.n_factors).sum(axis=0)[own]
        means = across @ np.linalg.pinv(gram.part(gram.n_factors, gram.n_factors)[0], hermitian=True)
        squares = (columns.T @ squares[own, own] @ columns).diagonal()
        has_mean = np.isclose((means * across).sum(axis=1), squares, 1e-11, 0)
        self.has_mean, self.means = self.arena.hold_ints(has_mean, k), self.arena.hold_doubles(means, means.size)

    cdef void predict_spare(self, double* out) noexcept nogil:
        memset(out, 0, self.glm.rows.n * sizeof(double))
        self.glm.rows.predict(self.factor, 1, self.spare, out)

    cdef double mean_prior(self, Py_ssize_t a, double step) noexcept nogil:
        """The gain in the log prior of the fixed effects from this step in a column's mean."""
        cdef Py_ssize_t p = self.gram.width[self.gram.n_factors], j
        cdef const double* beta = self.state.u + self.gram.first[self.gram.n_factors]
        cdef const double* mean = self.means + a * p
        cdef const double* row
        cdef double total = dot(mean, self.state.fixed_side, p)
        for j in range(p):
            row = self.state.fixed_precision + j * p
            total -= mean[j] * (dot(row, beta, p) + 0.5 * step * dot(row, mean, p))
        return step * total

    cdef void propose(self, Py_ssize_t a, bint stretch) noexcept nogil:
        """A normal step of a random length, or a stretch of the row. `odds` starts at the log of its Jacobian."""
        cdef Py_ssize_t size = self.n + 1, b
        cdef double* step = self.steps + a * size
        cdef const double* shape = self.shapes + a * size * size
        cdef double length = 2.4 / sqrt(size) * exp(2 * uniform(self.state.rng) - 1), t = 0
        for b in range(size):
            step[b] = length * normal(self.state.rng)
        if stretch:
            t, step[0] = 0.25 * step[0], 0
            for b in range(1, size):
                step[b] = (exp(t) - 1) * self.rows[a * self.n + b - 1]
                step[0] -= shape[b * size] * step[b] / shape[0]
        else:
            dense.solve_upper(shape, size, step, 1)
        step[0], self.odds[a] = step[0] * self.has_mean[a], self.n * t

    cdef void step_together(self, Py_ssize_t first, bint stretch) noexcept nogil:
        cdef Py_ssize_t n = self.glm.rows.n, count = self.glm.likelihood.n_observations, size = self.n + 1, i, a, b
        cdef Py_ssize_t p = self.gram.width[self.gram.n_factors], layer
        cdef double* trial = self.glm.other_eta
        cdef double* step
        for a in range(first, first + self.batch):
            self.propose(a, stretch)
        memcpy(self.glm.other_eta, self.glm.eta, n * sizeof(double))
        for b in range(size):
            step = self.steps + first * size + b
            for layer in range(n // count):
                for i in range(count):
                    trial[layer * count + i] += self.design[b * n + layer * count + i] * step[self.owner[i] * size]
        self.glm.likelihood.values(self.glm.other_eta, self.glm.scalar, self.glm.other_values)
        for i in range(count):
            self.odds[first + self.owner[i]] += self.glm.other_values[i] - self.values[i]
        for a in range(first, first + self.batch):
            step = self.steps + a * size
            memcpy(self.before, self.rows + a * self.n, self.n * sizeof(double))
            self.odds[a] += (self.mean_prior(a, step[0]) if step[0] else 0) - self.row_prior(a)
            axpy(1, step + 1, self.rows + a * self.n, self.n)
            self.odds[a] = self.odds[a] + self.row_prior(a) > -exponential(self.state.rng)
            if self.odds[a]:
                axpy(step[0], self.means + a * p, self.state.u + self.gram.first[self.gram.n_factors], p)
            else:
                memcpy(self.rows + a * self.n, self.before, self.n * sizeof(double))
        for i in range(count):
            if self.odds[first + self.owner[i]]:
                self.values[i] = self.glm.other_values[i]
                for layer in range(n // count):
                    self.glm.eta[layer * count + i] = self.glm.other_eta[layer * count + i]

    cdef void move_batch(self, Py_ssize_t first) noexcept nogil:
        cdef Py_ssize_t size = self.n + 1, m = self.m, a, b
        cdef double* shape
        for a in range(first, first + self.batch):
            shape = self.shapes + a * size * size
            self.choose(a)
            self.find_curvature(self.v - m, size, 1, shape)
            for b in range(size):
                shape[b * size + b] += self.prior.start[a] ** -2 if b or self.has_mean[a] else 1e20
            if not dense.cholesky(shape, size):  # negative weights
                for b in range(size * size):
                    shape[b] = (b % (size + 1) == 0) * sqrt(m) / self.prior.start[a]
        for b in range(size):
            self.clear_spare()
            for a in range(first, first + self.batch):
                self.choose(a)
                self.add_along(self.v + (b - 1) * m, self.spare)
            self.predict_spare(self.design + b * self.glm.rows.n)
        for b in range(STEPS * size):
            self.step_together(first, b % STEPS == 0)
        for a in range(first, first + self.batch):  # e is that of the row as it was
            memcpy(self.before, self.rows + a * self.n, self.n * sizeof(double))
            memcpy(self.rows + a * self.n, self.origins + a * self.n, self.n * sizeof(double))
            self.choose(a)
            memcpy(self.rows + a * self.n, self.before, self.n * sizeof(double))
            self.follow_row(a, self.origins + a * self.n)

    cdef void alternate(self) noexcept nogil:
        """Any further steps that keep u and eta up to date."""

    cdef void move_given_scores(self) noexcept nogil:
        cdef Py_ssize_t k = self.k, level, a
        memcpy(self.origins, self.rows, k * self.n * sizeof(double))
        self.glm.likelihood.values(self.glm.eta, self.glm.scalar, self.values)
        for a in range(k // self.batch):
            if not self.cancelled[0]:
                self.move_batch(a)
        self.alternate()
        self.factors.find_lower(self.rows, self.prior.start, self.work, self.work + k * k)
        for level in range(self.m):  # the state also keeps the effects whitened by the root
            for a in range(k):
                self.term_of(self.glm.v, level)[a] = self.u[a * self.m + level]
            dense.solve_lower(self.work, k, self.term_of(self.glm.v, level), 1)


@cython.final
cdef class ItemLoadings(GlmLoadings):
    """Where each observation has one column and one independent level, as in an item-response model.

    Given v each item is then a small regression, and given the items so is each level. They take turns at Metropolis
    steps, proposed from the Gaussian of one Newton step (Gamerman, 1997). Proposals on its far side (Adler, 1981) undo
    the correlation from turn to turn. A step's `design` holds what each of its values adds to the predictor.
    """

    cdef int* codes           # the observations' levels, or NULL if these steps do not apply
    cdef double* z            # and the values of their columns
    cdef double* errors       # u - Lambda v, over the specific sd if there is one
    cdef double* scores
    cdef double* weights
    cdef double* new_scores
    cdef double* new_weights
    cdef double* roots        # this and the next three go by item or level: of the curvature
    cdef double* pulls        # the slope, and then inv(root) times it
    cdef double* moves
    cdef double* ratios

    def __init__(self, GlmState state not None, Py_ssize_t term):
        GlmLoadings.__init__(self, state, term)
        cdef Py_ssize_t n = state.rows.n, count = max(self.k, self.m), size = self.n + 1, a
        if (self.batch == 1 or n != state.likelihood.n_observations or type(state.rows) is not Rows
                or self.gram.precisions[self.factor].start != NULL):
            return
        self.codes, self.z = state.rows.entry_of_row(self.factor, self.factor), self.arena.doubles(n)
        self.clear_spare()
        for a in range(self.k):
            self.choose_column(a)
            self.add_along(self.v - self.m, self.spare)
        self.predict_spare(self.z)
        self.errors, self.scores = self.arena.doubles(self.k * self.m), self.arena.doubles(4 * n)
        self.weights, self.new_scores, self.new_weights = self.scores + n, self.scores + 2 * n, self.scores + 3 * n
        self.roots, self.ratios = self.arena.doubles(count * size * size), self.arena.doubles(count)
        self.pulls, self.moves = self.arena.doubles(count * size), self.arena.doubles(count * size)

    cdef inline double precision_of(self, Py_ssize_t level) noexcept nogil:
        cdef const double* values = self.gram.precisions[self.factor].values
        return 1 if values == NULL else values[level]

    cdef void expand(self, bint of_items, const double* scores, const double* weights, double moved) noexcept nogil:
        """Set `roots` and `pulls`, at `moved` times the moves. An item's prior adds only a ridge to them."""
        cdef Py_ssize_t size = self.n + 1 if of_items else self.d, count = self.k if of_items else self.m, j, b
        cdef double* root
        memset(self.roots, 0, count * size * size * sizeof(double))
        memset(self.pulls, 0, count * size * sizeof(double))
        sum_regressions(self.glm.rows.n, size, self.owner if of_items else self.codes, self.design, scores, weights,
                        self.roots, self.pulls)
        for j in range(count):
            root = self.roots + j * size * size
            for b in range(size):
                root[b * size + b] += self.prior.start[j] ** -2 if of_items else self.precision_of(j)
                if not of_items:
                    self.pulls[j * size + b] -= self.precision_of(j) * (self.v[b * self.m + j]
                                                                        + moved * self.moves[j * size + b])
            if not dense.cholesky(root, size):
                self.ratios[j] = -INFINITY
            dense.solve_lower(root, size, self.pulls + j * size, 1)

    cdef void judge(self, bint of_items, double correlation) noexcept nogil:
        """Propose `moves`, and set `ratios` to their log odds without the prior."""
        cdef Py_ssize_t size = self.n + 1 if of_items else self.d, count = self.k if of_items else self.m
        cdef Py_ssize_t n = self.glm.rows.n, i, j, b, c
        cdef const int* owner = self.owner if of_items else self.codes
        cdef const double* root
        cdef double* move
        cdef double spread = sqrt(1 - correlation ** 2), noise, scale
        memset(self.ratios, 0, count * sizeof(double))
        self.expand(of_items, self.scores, self.weights, 0)
        for j in range(count):
            root, move, scale = self.roots + j * size * size, self.moves + j * size, 1
            for b in range(size):
                noise, scale = normal(self.state.rng), scale * root[b * size + b]
                move[b] = (1 - correlation) * self.pulls[j * size + b] + spread * noise
                self.ratios[j] += 0.5 * noise * noise
            self.ratios[j] -= log(scale)
            dense.solve_upper(root, size, move, 1)
        for i in range(n):
            self.glm.other_eta[i] = self.glm.eta[i] + dot(self.design + i * size, self.moves + owner[i] * size, size)
        self.glm.likelihood.values(self.glm.other_eta, self.glm.scalar, self.glm.other_values)
        self.glm.likelihood.curvatures(self.glm.other_eta, self.glm.scalar, self.new_scores, self.new_weights)
        for i in range(n):
            self.ratios[owner[i]] += self.glm.other_values[i] - self.values[i]
        self.expand(of_items, self.new_scores, self.new_weights, 1)
        for j in range(count):
            root, move, scale = self.roots + j * size * size, self.moves + j * size, 1
            for b in range(size):
                noise, scale = (1 - correlation) * self.pulls[j * size + b], scale * root[b * size + b]
                for c in range(b, size):
                    noise += root[c * size + b] * move[c]
                self.ratios[j] -= 0.5 * (noise / spread) ** 2
            self.ratios[j] = self.ratios[j] + log(scale) if isfinite(scale) else -INFINITY

    cdef void keep(self, const int* owner) noexcept nogil:
        """The observations of those whose `ratios` are now one take their proposed values."""
        cdef Py_ssize_t i
        for i in range(self.glm.rows.n):
            if self.ratios[owner[i]]:
                self.glm.eta[i], self.values[i] = self.glm.other_eta[i], self.glm.other_values[i]
                self.scores[i], self.weights[i] = self.new_scores[i], self.new_weights[i]

    cdef void step_items(self, double correlation) noexcept nogil:
        cdef Py_ssize_t size = self.n + 1, m = self.m, p = self.gram.width[self.gram.n_factors], i, a, b
        cdef double* move
        for i in range(self.glm.rows.n):
            self.design[i * size] = self.z[i] * self.has_mean[self.owner[i]]
            for b in range(self.d):
                self.design[i * size + 1 + b] = self.z[i] * self.v[b * m + self.codes[i]]
            if self.factors.has_specific:
                self.design[i * size + self.n] = self.z[i] * self.errors[self.owner[i] * m + self.codes[i]]
        self.judge(True, correlation)
        for a in range(self.k):
            move = self.moves + a * size
            memcpy(self.before, self.rows + a * self.n, self.n * sizeof(double))
            self.ratios[a] += (self.mean_prior(a, move[0]) if self.has_mean[a] else 0) - self.row_prior(a)
            axpy(1, move + 1, self.rows + a * self.n, self.n)
            self.ratios[a] = self.ratios[a] + self.row_prior(a) > -exponential(self.state.rng)
            if not self.ratios[a]:
                memcpy(self.rows + a * self.n, self.before, self.n * sizeof(double))
            elif self.has_mean[a]:
                axpy(move[0], self.means + a * p, self.state.u + self.gram.first[self.gram.n_factors], p)
        self.keep(self.owner)

    cdef void step_levels(self, double correlation) noexcept nogil:
        cdef Py_ssize_t d = self.d, m = self.m, i, level, b
        cdef double* move
        for i in range(self.glm.rows.n):
            for b in range(d):
                self.design[i * d + b] = self.z[i] * self.rows[self.owner[i] * self.n + b]
        self.judge(False, correlation)
        for level in range(m):
            move = self.moves + level * d
            for b in range(d):
                self.ratios[level] -= self.precision_of(level) * move[b] * (self.v[b * m + level] + 0.5 * move[b])
            self.ratios[level] = self.ratios[level] > -exponential(self.state.rng)
            for b in range(d if self.ratios[level] else 0):
                self.v[b * m + level] += move[b]
        self.keep(self.codes)

    cdef void alternate(self) noexcept nogil:
        cdef Py_ssize_t d = self.d, m = self.m, cycle, a, b
        if self.codes == NULL:
            return
        for a in range(self.k):
            if self.factors.has_specific:
                self.find_specific(a)
            memcpy(self.errors + a * m, self.v + d * m if self.factors.has_specific else self.u + a * m,
                   m * sizeof(double))
            for b in range(0 if self.factors.has_specific else d):
                axpy(-self.rows[a * self.n + b], self.v + b * m, self.errors + a * m, m)
        self.glm.likelihood.curvatures(self.glm.eta, self.glm.scalar, self.scores, self.weights)
        for cycle in range(CYCLES):
            if self.cancelled[0]:
                break
            self.step_levels(OPPOSITE if cycle else NEAR)
            self.move_columns()
            self.step_items(OPPOSITE if cycle else NEAR)
        for a in range(self.k):
            memset(self.change, 0, m * sizeof(double))
            axpy(self.rows[a * self.n + d] if self.factors.has_specific else 1, self.errors + a * m, self.change, m)
            axpy(-1, self.u + a * m, self.change, m)
            for b in range(d):
                axpy(self.rows[a * self.n + b], self.v + b * m, self.change, m)
            self.choose_column(a)
            self.add_along(self.change, self.state.u)
            axpy(1, self.change, self.u + a * m, m)


cdef inline void sum_regressions_of(Py_ssize_t n, Py_ssize_t size, const int* owner, const double* design,
                                    const double* scores, const double* weights, double* squares,
                                    double* slopes) noexcept nogil:
    cdef Py_ssize_t i, b
    for i in range(n):
        axpy(scores[i], design + i * size, slopes + owner[i] * size, size)
        for b in range(size):
            axpy(fabs(weights[i]) * design[i * size + b], design + i * size, squares + (owner[i] * size + b) * size,
                 b + 1)


cdef cloned_void sum_regressions(Py_ssize_t n, Py_ssize_t size, const int* owner, const double* design,
                                 const double* scores, const double* weights, double* squares,
                                 double* slopes) noexcept nogil:
    """Add each owner's X'|W|X, in its lower triangle, and X' scores. Constant sizes are unrolled."""
    if size == 1:
        sum_regressions_of(n, 1, owner, design, scores, weights, squares, slopes)
    elif size == 2:
        sum_regressions_of(n, 2, owner, design, scores, weights, squares, slopes)
    else:
        sum_regressions_of(n, size, owner, design, scores, weights, squares, slopes)
