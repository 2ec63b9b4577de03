"""Laplace's approximation to the likelihood of a GLMM, with its exact gradient.

    log L = log p(y | eta) - v'K v / 2 - log det(R' Z'WZ R + K) / 2, at the mode of v for the given beta.

The determinant depends on eta through the weights W. Its derivative by eta is c = -(leverage x slope of W) / 2, and
one more solve carries c through the mode's own response to the parameters.

The mode needs no cross-products of X, so those are formed only for a curvature, or for a caller who allows no slack.
"""

from libc.math cimport INFINITY, NAN, fabs, isfinite, isnan, log
from libc.string cimport memcmp, memcpy, memset

from hbcore._native.base.arena cimport copy_of
from hbcore._native.base.simd cimport axpy, dot
from hbcore._native.families.density cimport MOST_SCALARS
from hbcore._native.families.ordinal cimport OrdinalLikelihood
from hbcore._native.fitting.flat_effects cimport FlatEffects
from hbcore._native.fitting.gap_curvature cimport write_gap_curvature
from hbcore._native.linalg cimport dense
from hbcore._native.mme.gram cimport Gram
from hbcore._native.mme.iterative cimport IterativeEquations, equations_for
from hbcore._native.mme.layout cimport Layout

from functools import cache

from numpy.polynomial.hermite_e import hermegauss

cdef double FLAT_MODE = 30  # a variance given the data, over that of the prior
cdef double AT_MODE = 1e-9  # this and the next two are the largest changes in a row's eta
cdef double ROUGHEST = 1e-3
cdef double SHORT = 0.1  # too short to overshoot


@cache
def gauss_hermite(n_nodes):
    """The nodes and weights for a mean over the standard normal distribution."""
    nodes, weights = hermegauss(n_nodes)
    return nodes, weights / weights.sum()


cdef bint has_negative(const double* values, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n):
        if values[i] < 0:
            return True
    return False


cdef inline void add_products(const double* x, const double* y, double* out, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n):
        out[i] += x[i] * y[i]


cdef double largest(const double* values, Py_ssize_t n) noexcept nogil:
    """In size. Infinite if any is NaN."""
    cdef double top = 0
    cdef Py_ssize_t i
    for i in range(n):
        if not fabs(values[i]) <= top:
            top = INFINITY if isnan(values[i]) else fabs(values[i])
    return top


cdef class Laplace(MixedObjective):
    """A point is the terms' covariances, the family's scalars, and the dense part of beta.

    `gram` is overwritten.
    """

    def __init__(self, Layout layout not None, Gram gram not None, blocks, Rows rows not None,
                 RowLikelihood likelihood not None, start):
        cdef Py_ssize_t n = rows.n, n_held = likelihood.n_held
        cdef Py_ssize_t n_stacked = likelihood.n * (n_held + 1) * (n_held + 2) // 2
        if n_stacked != n or rows.patterns is not gram.patterns:
            raise ValueError("the rows, the likelihood and the Gram do not belong together")
        MixedObjective.__init__(self, equations_for(layout.without_flat(), gram), blocks, layout.pattern.border,
                                likelihood.n_scalars)
        self.first_scalar = self.cone.n_packed - likelihood.n_scalars
        self.scalars = self.arena.doubles(max(likelihood.n_scalars, <Py_ssize_t>MOST_SCALARS))
        self.rows, self.fixed_rows = rows.head(likelihood.n, False), rows.head(likelihood.n * (n_held + 1), True)
        self.stacked_rows, self.likelihood, self.has_rough_curvature = rows, likelihood, True
        self.start, self.latest_terms = self.arena.hold_doubles(start, self.cone.size), self.arena.doubles(len(start))
        self.fixed_part, self.eta, self.change = self.arena.doubles(n), self.arena.doubles(n), self.arena.doubles(n)
        self.score, self.weight, self.slope = self.arena.doubles(n), self.arena.doubles(n), self.arena.doubles(n)
        self.first_spare, self.second_spare = self.arena.doubles(n), self.arena.doubles(n)
        self.by_scalars = self.arena.doubles(likelihood.n_scalars)
        self.gap_rows = rows if isinstance(likelihood, OrdinalLikelihood) else None
        if n_held:
            likelihood.held, self.by_held = self.fixed_part, self.arena.doubles(self.fixed_rows.n)
            self.stacked = self.arena.doubles(2 * n)
        self.covariance = self.arena.doubles(gram.n_values)
        self.square = self.arena.doubles(max(gram.width[gram.n_factors] ** 2, 3 * self.cone.n_packed ** 2))
        self.weighing, self.n_nodes = self.arena.doubles(rows.scratch_size), 1
        if gram.n_random < gram.n_factors:
            self.add_whole(layout, gram)
            self.flat = FlatEffects(self.whole, self.rows)

    def start_flat(self, values):
        """Where the flat factors' effects start from."""
        cdef Py_ssize_t count = self.gram.n_fixed - self.gram.width[self.gram.n_factors]
        if count:
            memcpy(self.flat.values + self.gram.first[self.gram.n_random], self.arena.hold_doubles(values, count),
                   count * sizeof(double))

    def start_effects(self, values):
        """Where the first search for the mode starts from, given for all the equations."""
        memcpy(self.u, self.arena.hold_doubles(values, self.gram.size),
               self.gram.first[self.gram.n_random] * sizeof(double))

    def maximise(self, double tolerance, start=None):
        """At the end it makes up for what the search's slack left out."""
        point, value, gain = MixedObjective.maximise(self, tolerance, start)
        if isfinite(value) and self.roughness:
            value = self.value(point)
        elif isfinite(value) and not self.has_fixed:
            with nogil:
                self.factor_with_fixed()
        return point, value, gain

    def gradient(self, point, double slack=1e-5):
        """Accurate enough for differences, and without the work that only the value or the state needs."""
        self.slack, self.skips_value = slack, True
        try:
            return self.evaluate(point)[1]
        finally:
            self.slack, self.skips_value = 0, False

    def restrict(self, Laplace restriction not None):
        """From now on its value and gradient are added."""
        if restriction.cone.size != self.cone.size:
            raise ValueError("the restriction is that of another model")
        self.restriction, self.restriction_gradient = restriction, self.arena.doubles(self.cone.size)
        restriction.equations.reduced.cancelled = restriction.whole.reduced.cancelled = &self.cancelled

    def posterior(self):
        """After a gradient by expectation propagation or Laplace's approximation, and given beta: each row's mean
        score, the whitened effects, and each factor's blocks of their covariance.
        """
        cdef Gram gram = self.gram
        shapes = [(gram.n_levels[f], gram.width[f], gram.width[f]) for f in range(gram.n_random)]
        blocks = [copy_of(self.blocks[f], shapes[f]) for f in range(gram.n_random)]
        return copy_of(self.score, self.rows.n), copy_of(self.v, gram.size), blocks

    def use_nodes(self, Py_ssize_t n_nodes):
        nodes, weights = gauss_hermite(n_nodes)
        self.nodes = self.arena.hold_doubles(nodes, n_nodes)
        self.node_weights, self.n_nodes = self.arena.hold_doubles(weights, n_nodes), n_nodes

    cdef void guess(self, double* point) noexcept nogil:
        memcpy(point, self.start, self.cone.size * sizeof(double))

    cdef double profile_at(self, const double* point) noexcept nogil:
        self.is_profiled = False
        cdef double value = MixedObjective.profile_at(self, point)
        self.is_profiled = True
        if self.restriction is not None and isfinite(value):
            self.restriction.exact = self.exact
            value += self.restriction.value_at(point)
            self.noise += self.restriction.noise
        return value

    cdef void move_to(self, const double* point) noexcept nogil:
        cdef Py_ssize_t fixed = self.gram.n_factors
        self.set_roots(point)
        self.is_factored &= self.slack > 0 and not memcmp(point, self.latest_terms, self.first_scalar * sizeof(double))
        memcpy(self.latest_terms, point, self.first_scalar * sizeof(double))
        if self.equations.is_probed:  # the search for the mode needs only the effects
            (<IterativeEquations>self.equations).effects_only = True
            (<IterativeEquations>self.equations).tolerance = 0.1 * min(max(self.slack / self.gram.size, AT_MODE), 1e-5)
        memcpy(self.scalars, point + self.first_scalar, self.likelihood.n_scalars * sizeof(double))
        self.dispersion = self.likelihood.use_scalars(self.scalars)
        memcpy(self.work + self.gram.first[fixed], point + self.cone.n_packed, self.gram.width[fixed] * sizeof(double))
        memcpy(self.fixed_part, self.likelihood.offset, self.fixed_rows.n * sizeof(double))
        self.fixed_rows.predict(fixed, 1, self.work, self.fixed_part)
        if self.flat is not None:
            self.flat.predict(self.flat.values, self.fixed_part)
        if self.prior_mean != NULL:
            self.add_random(self.prior_mean, self.fixed_part)

    cdef bint factor_or_ridge(self) noexcept nogil:
        """False if the random effects' equations are not positive definite. Those of beta only guide the search.

        Under separation X'WX is singular, and rounding decides the sign of a pivot. Where weights are negative it
        may be indefinite: a large ridge then reveals X' inv(V) X, and so the ridge that it needs.
        """
        cdef Py_ssize_t fixed = self.gram.n_factors, p = self.gram.width[fixed], a, b
        cdef double size = 0, ridge
        if self.factor():
            return True
        if not self.has_fixed:
            return False
        for a in range(p * p):
            size += fabs(self.gram.values_of(fixed, fixed)[a])
        if self.factor_with_ridge(1e-13 * size):
            return True
        if not self.factor_with_ridge(1e3 * size):
            return False
        ridge = 1e-12 * size
        while ridge < 1e3 * size:
            for a in range(p):
                for b in range(a + 1):
                    self.square[a * p + b] = dot(self.fixed_root + a * p, self.fixed_root + b * p, b + 1)
                self.square[a * p + a] += ridge - 1e3 * size
            if dense.cholesky(self.square, p):
                break
            ridge *= 2
        return self.factor_with_ridge(2 * ridge)

    cdef bint factor_with_ridge(self, double ridge) noexcept nogil:
        cdef Py_ssize_t p = self.gram.width[self.gram.n_factors], a
        memset(self.fixed_root, 0, p * p * sizeof(double))
        for a in range(p):
            self.fixed_root[a * p + a] = 1
        if not self.equations.factor(self.fixed_root, ridge):
            return False
        memcpy(self.fixed_root, self.equations.fixed_root(), p * p * sizeof(double))
        return True

    cdef bint factor_with_weights(self) noexcept nogil:
        """The identity stands in for X'WX."""
        cdef Py_ssize_t fixed = self.gram.n_factors, p = self.gram.width[fixed], a
        self.rows.accumulate(self.weight, self.gram, self.weighing)
        for a in range(p):
            self.gram.values_of(fixed, fixed)[a * p + a] = 1
        self.has_fixed = self.is_expanded = False
        self.equations.refresh()
        return self.factor_or_ridge()

    cdef bint factor_with_fixed(self) noexcept nogil:
        cdef const double* weights = self.weight
        if self.likelihood.n_held:
            weights = self.stacked
            self.likelihood.stack_weights(self.eta, self.dispersion, self.weight, self.stacked,
                                          self.stacked + self.stacked_rows.n)
        self.stacked_rows.accumulate(weights, self.gram, self.weighing)
        self.has_fixed = True
        self.equations.refresh()
        return self.factor_or_ridge()

    cdef void find_leverages(self, double* out) noexcept nogil:
        """The variance of each row's eta, given y and beta. This uses up the factor."""
        self.equations.invert(False, self.blocks, self.traces, self.covariance)
        self.rows.leverage(self.gram, self.covariance, False, out)

    cdef double log_prior(self, const double* v) noexcept nogil:
        cdef Py_ssize_t f
        for f in range(self.gram.n_random):
            self.gram.apply_precision(f, v, self.work)
        return -0.5 * dot(v, self.work, self.gram.first[self.gram.n_random])

    cdef double penalised(self, const double* eta, const double* v) noexcept nogil:
        return self.likelihood.values(eta, self.dispersion, self.first_spare) + self.log_prior(v)

    cdef void solve(self, const double* row_values, double* u, double* v) noexcept nogil:
        """For the right side Z' row_values, with the fixed effects held."""
        cdef Py_ssize_t f
        for f in range(self.gram.n_random):
            self.rows.project(f, NULL, row_values, self.work)
        self.equations.load(self.work)
        self.equations.forward(NULL, 0)
        self.equations.hold_fixed()
        self.equations.backward(NULL, u, v)

    cdef void add_random(self, const double* u, double* out) noexcept nogil:
        cdef Py_ssize_t f
        for f in range(self.gram.n_random):
            self.rows.predict(f, 1, u, out)

    cdef double step_from_eta(self, bint with_fixed, double* u, double* v) noexcept nogil:
        """Expand at eta, and return as `newton_target` does; infinity on failure.

        A likelihood that is not log-concave may give the expansion no mode. Positive weights then stand in.
        """
        cdef double longest = INFINITY
        self.likelihood.curvatures(self.eta, self.dispersion, self.score, self.weight)
        if self.factor_with_fixed() if with_fixed else self.factor_with_weights():
            longest = self.newton_target(u, v)  # conjugate gradients find out only here
        self.is_concave = longest < INFINITY
        if self.is_concave:
            return longest
        self.likelihood.make_positive(self.weight)
        return self.newton_target(u, v) if self.factor_with_weights() else INFINITY

    cdef double newton_target(self, double* u, double* v) noexcept nogil:
        """The mode of the quadratic expansion. `change` is the step to it in eta, whose largest item is returned."""
        cdef Py_ssize_t i
        for i in range(self.rows.n):
            self.change[i] = self.fixed_part[i] - self.eta[i]
            self.first_spare[i] = self.score[i] - self.weight[i] * self.change[i]
        self.solve(self.first_spare, u, v)
        self.add_random(u, self.change)
        return largest(self.change, self.rows.n)

    cdef void begin_mode(self) noexcept nogil:
        """One step from the previous mode, by the expansion there if it is kept; or zero effects, if better."""
        cdef Py_ssize_t n = self.rows.n, size = self.gram.size
        cdef double* zero = self.work + size
        cdef double value = -INFINITY, longest
        cdef bint is_ready = self.is_expanded
        if is_ready and not self.is_factored:
            self.equations.refresh()
            is_ready = self.factor_or_ridge()
        self.is_expanded = self.is_factored = False
        if not is_ready:
            memcpy(self.eta, self.fixed_part, n * sizeof(double))
            self.add_random(self.u, self.eta)
        longest = self.newton_target(self.u, self.v) if is_ready else self.step_from_eta(False, self.u, self.v)
        if longest < INFINITY:
            axpy(1, self.change, self.eta, n)
            if is_ready and longest < 1:
                return
            value = self.penalised(self.eta, self.v)
        memset(zero, 0, size * sizeof(double))
        if not value >= self.penalised(self.fixed_part, zero):
            memset(self.u, 0, 2 * size * sizeof(double))
            memcpy(self.eta, self.fixed_part, n * sizeof(double))

    cdef double find_mode(self) noexcept nogil:
        """Damped Newton steps. Returns the penalised log-likelihood.

        Stopping short by d in eta leaves an error of order d^2 in that, but up to d / 4 an effect in the determinant.
        """
        cdef Py_ssize_t n = self.rows.n, size = self.gram.size, i, _step, _attempt
        cdef double* u = self.work + size
        cdef double* v = self.work + 2 * size
        cdef double* trial_v = self.work + 3 * size
        cdef double value = NAN, trial, length, longest, previous = INFINITY  # the value is found only when needed
        cdef double tolerance = min(max(4 * self.slack / max(size, 1), AT_MODE), ROUGHEST)
        self.begin_mode()
        for _step in range(200):
            longest = self.step_from_eta(self.slack == 0 and previous ** 2 < AT_MODE, u, v)
            if self.cancelled or longest == INFINITY:
                break
            # Stop if the step is negligible, or if it is small and rounding keeps it from shrinking.
            if self.is_concave and (longest < tolerance or 0.5 * previous < longest < 1e-5):
                memcpy(self.u, u, 2 * size * sizeof(double))
                for i in range(n):
                    self.eta[i] += self.change[i]
                    self.score[i] -= self.weight[i] * self.change[i]
                value = self.penalised(self.eta, self.v) if self.flat is not None or not self.skips_value else 0
                if not isfinite(value):
                    break
                self.is_expanded, self.roughness = True, 0.25 * size * longest * (AT_MODE < longest < tolerance)
                return value
            length, previous = min(1, 5 / longest), longest
            if self.is_concave and longest < SHORT:
                memcpy(self.u, u, 2 * size * sizeof(double))
                axpy(1, self.change, self.eta, n)
                value = NAN
                continue
            value = self.penalised(self.eta, self.v) if isnan(value) else value
            if not isfinite(value):
                break
            if not self.is_concave:  # near a saddle such steps are far too short
                length = max(length, 0.5 / longest)
            for _attempt in range(30):
                for i in range(n):
                    self.second_spare[i] = self.eta[i] + length * self.change[i]
                for i in range(size):
                    trial_v[i] = self.v[i] + length * (v[i] - self.v[i])
                trial = self.penalised(self.second_spare, trial_v)
                if trial > value or (length * longest < SHORT and self.is_concave):
                    break
                length *= 0.5
            value = trial
            self.eta, self.second_spare = self.second_spare, self.eta
            for i in range(size):
                self.u[i], self.v[i] = self.u[i] + length * (u[i] - self.u[i]), trial_v[i]
        memset(self.u, 0, size * sizeof(double))
        return -INFINITY

    cdef double value_at(self, const double* point) noexcept nogil:
        self.move_to(point)
        return self.completed(self.find_mode())

    cdef double completed(self, double value) noexcept nogil:
        """The log-likelihood, from its penalised part: add the constant and the random effects' determinant."""
        cdef Py_ssize_t p = self.gram.width[self.gram.n_factors], a
        cdef double constant = self.likelihood.constant(self.dispersion, NULL)
        if not isfinite(value):
            return -INFINITY
        if self.equations.is_probed and self.skips_value and self.flat is None:
            return value
        if self.equations.is_probed:
            (<IterativeEquations>self.equations).effects_only = False
        if self.equations.is_probed or (not self.has_fixed and (self.slack == 0 or self.flat is not None)):
            if not (self.factor_or_ridge() if self.has_fixed else self.factor_with_fixed()):
                return -INFINITY
        self.noise = 1e-13 * (fabs(value) + fabs(constant)) + 1e-9 + self.equations.noise + self.roughness
        for a in range(p):
            value += log(self.fixed_root[a * p + a])
        return value + constant - 0.5 * self.equations.log_determinant

    cdef void find_curvature(self, double* curvature) noexcept nogil:
        """Of the Gaussian model with the present weights: the average information, and X' inv(V) X."""
        cdef Py_ssize_t count = self.cone.size, first = self.cone.n_packed, p = count - first, i, j
        if not self.has_fixed:
            self.factor_with_fixed()
        self.find_average_information(1, curvature)
        for i in range(p):
            for j in range(p):
                curvature[(first + i) * count + first + j] = dot(self.fixed_root + i * p, self.fixed_root + j * p,
                                                                 min(i, j) + 1)
        if self.gap_rows is not None:
            write_gap_curvature(self, self.gap_rows, <OrdinalLikelihood>self.likelihood, self.eta,
                                self.stacked if self.likelihood.n_held else self.weight, curvature)
        elif self.likelihood.n_scalars:
            self.write_scalar_curvature(curvature + self.first_scalar * (count + 1))

    cdef double widest_effect(self) noexcept nogil:
        """After an inverse: the largest variance of a whitened effect, among unrelated levels."""
        cdef Py_ssize_t f, i
        cdef double widest = 0
        for f in range(self.gram.n_random):
            if self.gram.precisions[f].values == NULL:
                for i in range(self.gram.n_levels[f] * self.gram.width[f] * self.gram.width[f]):
                    widest = max(widest, self.blocks[f][i])
        return widest

    cdef void make_definite(self, double* curvature) noexcept nogil:
        """Negative weights can give the variances' curvature negative eigenvalues, whose signs are then reversed."""
        cdef Py_ssize_t count = self.cone.size, k = self.cone.n_packed, a, b, c
        cdef double* vectors = self.square + k * k
        cdef double* values = self.square + 2 * k * k
        if curvature == NULL or not (self.likelihood.n_held or has_negative(self.weight, self.rows.n)):
            return
        for a in range(k):
            memcpy(self.square + a * k, curvature + a * count, k * sizeof(double))
        dense.eigen(self.square, k, values, vectors)
        for c in range(k):
            if values[c] < 0:
                for a in range(k):
                    for b in range(k):
                        curvature[a * count + b] -= 2 * values[c] * vectors[a * k + c] * vectors[b * k + c]

    cdef void add_by_parameter(self, Py_ssize_t k, const double* row_values, double* gradient) noexcept nogil:
        """Add the observations' derivatives by a scalar or by a held predictor, numbered as for `by_scalar`."""
        cdef Py_ssize_t n = self.likelihood.n_observations, i
        cdef double total = 0
        if k >= self.likelihood.n_scalars:
            axpy(1, row_values, self.by_held + (1 + k - self.likelihood.n_scalars) * n, n)
            return
        for i in range(n):
            total += row_values[i]
        gradient[self.first_scalar + k] += total

    cdef void write_fixed_gradient(self, const double* row_values, double* gradient) noexcept nogil:
        """From the derivatives by eta, and those that were added for held predictors. This ends every gradient."""
        cdef Py_ssize_t fixed = self.gram.n_factors
        if self.flat is not None:
            self.flat.set_gradient(row_values)
        if self.likelihood.n_held:
            memcpy(self.by_held, row_values, self.rows.n * sizeof(double))
            self.fixed_rows.project(fixed, NULL, self.by_held, self.work)
            memset(self.by_held, 0, self.fixed_rows.n * sizeof(double))
        else:
            self.fixed_rows.project(fixed, NULL, row_values, self.work)
        memcpy(gradient + self.cone.n_packed, self.work + self.gram.first[fixed],
               self.gram.width[fixed] * sizeof(double))
        if self.restriction is not None and self.is_profiled:
            self.restriction.differentiate(self.restriction_gradient, NULL)
            axpy(1, self.restriction_gradient, gradient, self.cone.size)

    cdef void sum_scalar_slopes(self, const double* scalars, double* slopes) noexcept nogil:
        """Of the rows' log-likelihood at these scalars, with eta held."""
        cdef double dispersion = self.likelihood.use_scalars(scalars)
        cdef Py_ssize_t k, i
        self.likelihood.constant(dispersion, slopes)
        for k in range(self.likelihood.n_scalars):
            self.likelihood.by_scalar(k, self.eta, dispersion, self.first_spare, NULL)
            for i in range(self.likelihood.n_observations):
                slopes[k] += self.first_spare[i]
        self.likelihood.use_scalars(self.scalars)

    cdef void write_scalar_curvature(self, double* curvature) noexcept nogil:
        """By differences of those slopes. Each scalar's is at least a tenth of its usual size, and all is definite."""
        cdef Py_ssize_t m = self.likelihood.n_scalars, count = self.cone.size, k, j, _attempt
        cdef double[MOST_SCALARS] here, moved, there
        cdef double[MOST_SCALARS * MOST_SCALARS] own, root
        cdef double usual, step, share = 0.5
        self.sum_scalar_slopes(self.scalars, here)
        for k in range(m):
            usual = self.likelihood.scalar_information(k, self.eta, self.dispersion) + 1e-200
            step = (0.01 if m == 1 else 1e-4) * (self.scalars[k] + usual ** -0.5)
            memcpy(moved, self.scalars, sizeof(moved))
            moved[k] += step
            self.sum_scalar_slopes(moved, there)
            for j in range(m):
                own[k * m + j] = (here[j] - there[j]) / step
            own[k * m + k] = max(own[k * m + k], 0.1 * usual)
        for _attempt in range(20):
            for k in range(m):
                for j in range(m):
                    root[k * m + j] = own[k * m + k] if j == k else share * (own[k * m + j] + own[j * m + k])
                    curvature[k * count + j] = root[k * m + j]
            if dense.cholesky(root, m):
                return
            share *= 0.7

    cdef void differentiate(self, double* gradient, double* curvature) noexcept nogil:
        cdef Py_ssize_t n = self.rows.n, size = self.gram.size, each = self.likelihood.n_observations, k, i
        cdef double* leverage = self.change
        cdef double* response = self.work + size
        cdef double* other = self.work + 2 * size
        self.find_leverages(leverage)
        cdef bint is_flat = has_negative(self.weight, n) and self.widest_effect() > FLAT_MODE
        if not self.equations.is_probed:  # the inverse took the factor's place
            self.is_factored = self.factor_or_ridge() if self.has_fixed or not curvature else self.factor_with_fixed()
        if curvature != NULL:
            self.find_curvature(curvature)
        for i in range(n):
            leverage[i] *= -0.5
        self.likelihood.constant(self.dispersion, self.by_scalars)
        self.likelihood.weight_slopes(self.eta, self.dispersion, leverage, self.slope, self.by_scalars)
        self.solve(self.slope, response, other)
        for i in range(self.gram.first[self.gram.n_random]):  # no solve renews the flat factors' part
            other[i] = self.v[i] + 2 * other[i]
        self.find_gradient(other, 1, 0, gradient, curvature)
        self.make_definite(curvature)
        if is_flat:  # the approximation rises without limit as a mode flattens, so the search must end
            gradient[0] = NAN

        memset(self.first_spare, 0, n * sizeof(double))
        self.add_random(response, self.first_spare)
        memcpy(gradient + self.first_scalar, self.by_scalars, self.likelihood.n_scalars * sizeof(double))
        for k in range(self.likelihood.n_held):
            self.add_by_parameter(self.likelihood.n_scalars + k, self.slope + (1 + k) * n, gradient)
        for k in range(self.likelihood.n_scalars + self.likelihood.n_held):
            self.likelihood.by_scalar(k, self.eta, self.dispersion, self.change, self.second_spare)
            for i in range(self.likelihood.n_predictors):
                add_products(self.first_spare + i * each, self.second_spare + i * each, self.change, each)
            self.add_by_parameter(k, self.change, gradient)
        for i in range(n):
            self.first_spare[i] = self.score[i] + self.slope[i] - self.weight[i] * self.first_spare[i]
        self.write_fixed_gradient(self.first_spare, gradient)
