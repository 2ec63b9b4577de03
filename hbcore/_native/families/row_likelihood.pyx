"""A GLMM's log-likelihood, row by row, and its derivatives by the linear predictors eta.

With m predictors the model's rows are stacked in layers, each with a row for every observation. Layer a holds the
columns of predictor a alone, so its eta is that predictor. Further layers hold the columns of two predictors, a and
a + 1 (mod m). An observation's m x m matrix of weights W is then a sum of scalar weights times outer products:

    W = sum over pairs of W_ab (e_a + e_b) (e_a + e_b)'  +  sum over a of (W_aa - the W_ab of its pairs) e_a e_a'

So Henderson's equations need know nothing of predictors. Without the layers of pairs the weights are W's diagonal.

If only the mean has random terms, a fit holds the further predictors. There is then one layer, and each of them is
like a scalar of the family that has a value for every row.
"""

from libc.math cimport exp, fabs, log
from libc.string cimport memcpy, memset

from hbcore._native.base.arena cimport data_of
from hbcore._native.base.simd cimport axpy, dot
from hbcore._native.families.density cimport (BATCH, DISPERSION, MEAN, MOST_SCALARS, SLOPES, VALUES, WHOLE,
                                              ZERO_INFLATION, Pass)

import numpy as np

cdef enum:  # directions other than those of the layers
    NOWHERE = -1
    FIRST_SCALAR = -2  # the log of scalar k has the direction FIRST_SCALAR - k

cdef double LEAST_DISPERSION = 2e-30  # used in place of zero
LEAST_SHAPE = 1e-5  # a shape is this plus its scalar, so that the scalar may reach zero
cdef double least_shape = LEAST_SHAPE


cdef inline double at_least(double dispersion) noexcept nogil:
    return max(dispersion, LEAST_DISPERSION)


cdef inline void weigh(double scale, const double* weights, const double* x, Py_ssize_t n, double* out) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n):
        out[i] = scale * weights[i] * x[i]


cdef class RowLikelihood:
    """In the methods, eta includes the offset, and arrays have one item a stacked row.

    Only its shapes can change, so a family that has any needs one of these for each search or chain.

    `weights` multiply the log-densities. The predictors are the mean's, the dispersion's if `dispersion_varies`, and
    that of any zero inflation. The normaliser is summed over `distinct` responses with their `frequencies`.
    """

    def __init__(self, Density density not None, y, trials, weights, offset, double base, distinct=(), frequencies=(),
                 bint dispersion_varies=False, bint with_pairs=False, double unit=1):
        if dispersion_varies and not density.has_dispersion:
            raise ValueError("the family has no dispersion")
        predictors = [MEAN] + [DISPERSION] * dispersion_varies + [ZERO_INFLATION] * density.is_inflated
        cdef Py_ssize_t n = len(y), m = len(predictors), a
        for a in range(m):
            self.predictors[a] = predictors[a]
        self.arena, self.density, self.base = Arena(), density, base
        self.n_observations, self.n_predictors, self.n_pairs = n, m, m * (m - 1) // 2 if with_pairs else 0
        self.n = n * (m + self.n_pairs)
        self.has_dispersion = density.has_dispersion and not dispersion_varies
        self.n_scalars, self.unit = self.has_dispersion + density.n_shapes, unit
        self.is_plain = m == 1 and density.loops.run != NULL and not (density.is_truncated or density.is_censored)
        self.y, self.trials = self.arena.hold_doubles(y, n), self.arena.hold_doubles(trials, n)
        self.weights, self.offset = self.arena.hold_doubles(weights, n), self.arena.hold_doubles(offset, self.n)
        self.is_weighted = not np.equal(weights, 1).all()
        self.n_distinct = len(distinct) if self.has_dispersion else 0
        self.distinct = self.arena.hold_doubles(distinct, len(distinct))
        self.frequencies = self.arena.hold_doubles(frequencies, len(distinct))

    cdef double values(self, const double* eta, double dispersion, double* out) noexcept nogil:
        """Each observation's log-likelihood less its share of `constant`, in the first layer, and their sum."""
        cdef double first = 0, second = 0, third = 0, fourth = 0
        cdef Py_ssize_t n = self.n_observations, i
        self.expand_rows(eta, dispersion, out, NULL, NULL)
        for i in range(n >> 2):
            first, second = first + out[4 * i], second + out[4 * i + 1]
            third, fourth = third + out[4 * i + 2], fourth + out[4 * i + 3]
        for i in range(n & ~3, n):
            first += out[i]
        return (first + second) + (third + fourth)

    cdef void scores(self, const double* eta, double dispersion, double* out) noexcept nogil:
        self.expand_rows(eta, dispersion, NULL, out, NULL)

    cdef void values_and_scores(self, const double* eta, double dispersion, double* value,
                                double* score) noexcept nogil:
        self.expand_rows(eta, dispersion, value, score, NULL)

    cdef void curvatures(self, const double* eta, double dispersion, double* score, double* weight) noexcept nogil:
        """The first derivative, and minus the second. A weight may be negative."""
        self.expand_rows(eta, dispersion, NULL, score, weight)

    def hold_further(self):
        """For a likelihood with pairs. Its user must then set `held`."""
        self.count_predictors(1)

    cdef void count_predictors(self, Py_ssize_t n_moving) noexcept nogil:
        self.n_predictors, self.n_held = n_moving, self.n_predictors + self.n_held - n_moving
        self.n_pairs = n_moving * (n_moving - 1) // 2
        self.n = self.n_observations * (n_moving + self.n_pairs)

    cdef void stack_weights(self, const double* eta, double dispersion, const double* mean_weight, double* out,
                            double* scratch) noexcept nogil:
        """Those of every layer, the held ones too, but with this for the mean's entry of W."""
        cdef Py_ssize_t n = self.n_observations, m = 1 + self.n_held, a
        self.count_predictors(m)
        self.curvatures(eta, dispersion, scratch, out)
        memcpy(out, mean_weight, n * sizeof(double))
        for a in range(self.n_pairs):
            if a == 0 or a == m - 1:  # the pairs that the mean is in
                axpy(-1, out + (m + a) * n, out, n)
        self.count_predictors(1)

    cdef void make_positive(self, double* weight) noexcept nogil:
        """Replace each W with the sizes of its diagonal, under which a Newton step always goes uphill."""
        cdef Py_ssize_t n = self.n_observations, m = self.n_predictors, a, i
        for a in range(self.n_pairs):
            axpy(1, weight + (m + a) * n, weight + a * n, n)
            axpy(1, weight + (m + a) * n, weight + (a + 1) % m * n, n)
        for i in range(self.n):
            weight[i] = fabs(weight[i]) if i < m * n else 0

    cdef void expand_rows(self, const double* eta, double dispersion, double* value, double* score,
                          double* weight) noexcept nogil:
        cdef Py_ssize_t n = self.n_observations, m = self.n_predictors, start = 0, a, b
        cdef Batch batch
        cdef Pass rows
        cdef const double* own
        cdef double** outputs = [value, score, weight]
        if self.is_plain:
            rows = Pass(n, self.y, self.trials, eta, self.unit, log(at_least(dispersion)), &self.log_shapes[0],
                        value, score, weight)
            self.density.loops.run(self.density.link, &rows)
            for a in range(3):
                if self.is_weighted and outputs[a] != NULL:
                    weigh(1, self.weights, outputs[a], n, outputs[a])
            return
        if value != NULL:
            memset(value + n, 0, (self.n - n) * sizeof(double))
        if score != NULL:
            memset(score + m * n, 0, self.n_pairs * n * sizeof(double))
        while start < n:
            self.load(&batch, start, eta, dispersion)
            own = self.weights + start
            if weight != NULL:
                for a in range(m):
                    self.evaluate(&batch, WHOLE, a, (a + 1) % m)
                    weigh(1, own, batch.result.t, batch.n, score + a * n + start)
                    weigh(-1, own, batch.result.tt, batch.n, weight + a * n + start)
                    if a < self.n_pairs:
                        weigh(-1, own, batch.result.st, batch.n, weight + (m + a) * n + start)
                for a in range(self.n_pairs):
                    axpy(-1, weight + (m + a) * n + start, weight + a * n + start, batch.n)
                    axpy(-1, weight + (m + a) * n + start, weight + (a + 1) % m * n + start, batch.n)
            elif score != NULL:
                for a in range((m - 1) // 2 * 2, -1, -2):  # the first two come last, since their value is whole
                    b = a + 1 if a + 1 < m + self.n_held * (value != NULL) else NOWHERE
                    self.evaluate(&batch, SLOPES, a, b)
                    weigh(1, own, batch.result.t, batch.n, score + a * n + start)
                    if a + 1 < m:
                        weigh(1, own, batch.result.s, batch.n, score + b * n + start)
            else:
                self.evaluate(&batch, VALUES, NOWHERE, NOWHERE)
            if value != NULL:
                weigh(1, own, batch.result.value, batch.n, value + start)
            start += BATCH

    cdef void weight_slopes(self, const double* eta, double dispersion, const double* leverage, double* out,
                            double* by_scalars) noexcept nogil:
        """The derivatives of the sum of leverage x weight: by eta in `out`, and by the scalars added to the last.

        That sum is also one of shares x minus the second derivative along each layer's direction. Held predictors
        have their layers of `out`.
        """
        cdef Py_ssize_t n = self.n_observations, m = self.n_predictors, start = 0, layer, a, i
        cdef double[2 * MOST_PREDICTORS][BATCH] shares
        cdef Batch batch
        memset(out, 0, (self.n + self.n_held * n) * sizeof(double))
        while start < n:
            self.load(&batch, start, eta, dispersion)
            for layer in range(m + self.n_pairs):
                weigh(-1, self.weights + start, leverage + layer * n + start, batch.n, shares[layer])
            for a in range(self.n_pairs):
                for i in range(batch.n):
                    shares[m + a][i] = 0.5 * (shares[m + a][i] - shares[a][i] - shares[(a + 1) % m][i])
            for a in range(self.n_pairs):
                axpy(-1, shares[m + a], shares[a], batch.n)
                axpy(-1, shares[m + a], shares[(a + 1) % m], batch.n)
            for layer in range(m + self.n_pairs):
                if dot(shares[layer], shares[layer], batch.n) == 0:  # a predictor with no random term
                    continue
                for a in range(m + self.n_held):
                    self.evaluate(&batch, WHOLE, layer, a)
                    for i in range(batch.n):
                        out[a * n + start + i] += shares[layer][i] * batch.result.stt[i]
                for a in range(self.n_scalars):
                    self.evaluate(&batch, WHOLE, layer, FIRST_SCALAR - a)
                    by_scalars[a] += dot(shares[layer], batch.result.stt, batch.n) / self.size_of(a, dispersion)
            start += BATCH

    cdef void by_scalar(self, Py_ssize_t k, const double* eta, double dispersion, double* value,
                        double* score) noexcept nogil:
        """The derivatives by scalar k of the values and, unless that is NULL, of the scores. Held predictors follow."""
        cdef Py_ssize_t n = self.n_observations, m = self.n_predictors, start = 0, a
        cdef Py_ssize_t direction = FIRST_SCALAR - k if k < self.n_scalars else 1 + k - self.n_scalars
        cdef double scale = 1 / self.size_of(k, dispersion) if k < self.n_scalars else 1
        cdef Batch batch
        memset(value + n, 0, (self.n - n) * sizeof(double))
        if score != NULL:
            memset(score + m * n, 0, self.n_pairs * n * sizeof(double))
        while start < n:
            self.load(&batch, start, eta, dispersion)
            if score == NULL:
                self.evaluate(&batch, SLOPES, NOWHERE, direction)
            else:
                for a in range(m):
                    self.evaluate(&batch, WHOLE, a, direction)
                    weigh(scale, self.weights + start, batch.result.st, batch.n, score + a * n + start)
            weigh(scale, self.weights + start, batch.result.s, batch.n, value + start)
            start += BATCH

    cdef double scalar_information(self, Py_ssize_t k, const double* eta, double dispersion) noexcept nogil:
        """Roughly the sum of the observations' squared scores for it, from a quarter of them."""
        cdef Py_ssize_t start = 0, count = 0, i
        cdef double total = 0, scale = 1 / self.size_of(k, dispersion)
        cdef Batch batch
        while start < self.n_observations:
            self.load(&batch, start, eta, dispersion)
            self.aim(&batch, SLOPES, NOWHERE, FIRST_SCALAR - k)
            self.density.evaluate(&batch, True)
            for i in range(batch.n):
                total += self.weights[start + i] * (scale * batch.result.s[i]) ** 2
            start, count = start + 4 * BATCH, count + batch.n
        return total * self.n_observations / count

    cdef double constant(self, double dispersion, double* slopes) noexcept nogil:
        """The rest of the log-likelihood, which does not depend on eta; and unless NULL, its slope by each scalar."""
        cdef Py_ssize_t start = 0, k, i
        cdef double total = self.base, log_dispersion = log(at_least(dispersion))
        cdef Batch batch
        if slopes != NULL:
            memset(slopes, 0, self.n_scalars * sizeof(double))
        while start < self.n_distinct:
            batch.n = min(<Py_ssize_t>BATCH, self.n_distinct - start)
            for k in range(1 if slopes == NULL else self.n_scalars):
                self.aim(&batch, VALUES if slopes == NULL else SLOPES, NOWHERE, FIRST_SCALAR - k)
                for i in range(batch.n):
                    batch.y[i], batch.eta[<int>DISPERSION][i] = self.distinct[start + i], log_dispersion
                    batch.result.value[i] = batch.result.t[i] = batch.result.s[i] = 0
                self.density.loops.add_normaliser(&batch)
                if slopes != NULL:
                    slopes[k] += dot(self.frequencies + start, batch.result.s, batch.n) / self.size_of(k, dispersion)
            total += dot(self.frequencies + start, batch.result.value, batch.n)
            start += BATCH
        return total

    cdef double use_scalars(self, const double* scalars) noexcept nogil:
        """Keep the shapes among them, and return the dispersion."""
        cdef Py_ssize_t k
        for k in range(self.density.n_shapes):
            self.log_shapes[k] = log(least_shape + max(scalars[self.has_dispersion + k], 0))
        return max(scalars[0], 0) if self.has_dispersion else 0

    cdef double size_of(self, Py_ssize_t k, double dispersion) noexcept nogil:
        """The number whose log moves with scalar k."""
        return at_least(dispersion) if k < self.has_dispersion else exp(self.log_shapes[k - self.has_dispersion])

    def use_shapes(self, logs):
        for k, value in zip(range(self.density.n_shapes), logs, strict=True):
            self.log_shapes[k] = value

    cdef void load(self, Batch* batch, Py_ssize_t start, const double* eta, double dispersion) noexcept nogil:
        cdef double log_dispersion = log(at_least(dispersion))
        cdef Py_ssize_t a, i
        batch.n = min(<Py_ssize_t>BATCH, self.n_observations - start)
        memcpy(batch.y, self.y + start, batch.n * sizeof(double))
        memcpy(batch.trials, self.trials + start, batch.n * sizeof(double))
        for i in range(batch.n):
            batch.eta[<int>DISPERSION][i] = log_dispersion
        for a in range(self.n_predictors + self.n_held):
            memcpy(batch.eta[self.predictors[a]], eta + a * self.n_observations + start, batch.n * sizeof(double))
            eta = eta if self.held == NULL else self.held

    cdef void aim(self, Batch* batch, Order order, Py_ssize_t by_t, Py_ssize_t by_s) noexcept nogil:
        """Set the two directions, each of which is a layer's or else one of the named ones."""
        cdef Py_ssize_t m = self.n_predictors, a
        batch.order, batch.unit, batch.log_shapes = order, self.unit, self.log_shapes
        for a in range(MOST_SHAPES):
            batch.shapes_by_s[a] = by_s == FIRST_SCALAR - self.has_dispersion - a
        for a in range(MOST_PREDICTORS):
            batch.by_t[a] = batch.by_s[a] = 0
        if by_t != NOWHERE:
            batch.by_t[self.predictors[by_t % m]] = 1
        if by_t >= m:
            batch.by_t[self.predictors[(by_t + 1) % m]] = 1
        if by_s >= 0:
            batch.by_s[self.predictors[by_s]] = 1
        elif by_s == FIRST_SCALAR and self.has_dispersion:
            batch.by_s[<int>DISPERSION] = 1

    cdef void evaluate(self, Batch* batch, Order order, Py_ssize_t by_t, Py_ssize_t by_s) noexcept nogil:
        """Derivatives need the normaliser only if its arguments move. That of one dispersion is in `constant`."""
        self.aim(batch, order, by_t, by_s)
        cdef bint is_needed = batch.by_t[<int>DISPERSION] or batch.by_s[<int>DISPERSION] or by_s <= FIRST_SCALAR
        self.density.evaluate(batch, (is_needed or order == VALUES) and not self.has_dispersion)

    def expand(self, eta, double dispersion=0):
        """The log-likelihood, and each row's score and weight."""
        cdef Arena scratch = Arena()
        cdef double* predictor = scratch.hold_doubles(eta, self.n)
        score, weight = np.empty(self.n), np.empty(self.n)
        total = self.values(predictor, dispersion, data_of(score)) + self.constant(dispersion, NULL)
        self.curvatures(predictor, dispersion, data_of(score), data_of(weight))
        return total, score, weight

    def normalisers(self, scalars):
        """Each observation's share of `constant`, less its share of the base."""
        cdef Arena scratch = Arena()
        cdef double log_dispersion = log(at_least(self.use_scalars(scratch.hold_doubles(scalars, self.n_scalars))))
        cdef Py_ssize_t start = 0, i
        cdef Batch batch
        found = np.zeros(self.n_observations)
        cdef double* out = data_of(found)
        while start < self.n_observations and self.n_distinct:
            batch.n = min(<Py_ssize_t>BATCH, self.n_observations - start)
            self.aim(&batch, VALUES, NOWHERE, NOWHERE)
            for i in range(batch.n):
                batch.y[i], batch.eta[<int>DISPERSION][i] = self.y[start + i], log_dispersion
                batch.result.value[i] = 0
            self.density.loops.add_normaliser(&batch)
            for i in range(start, start + batch.n):
                if not self.density.is_censored or self.y[i] == self.trials[i]:
                    out[i] = self.weights[i] * batch.result.value[i - start]
            start += BATCH
        return found

    def by_row(self, linear, scalars):
        """At a predictor without its offset: each observation's term of `values`, and each row's score and weight."""
        cdef Arena scratch = Arena()
        cdef double* eta = scratch.hold_doubles(np.array(linear, float), self.n)
        cdef double dispersion = self.use_scalars(scratch.hold_doubles(scalars, self.n_scalars))
        value, score, weight = np.empty(self.n), np.empty(self.n), np.empty(self.n)
        axpy(1, self.offset, eta, self.n)
        self.values(eta, dispersion, data_of(value))
        self.curvatures(eta, dispersion, data_of(score), data_of(weight))
        return value[:self.n_observations], score, weight

    def higher_derivatives(self, eta, double dispersion, leverage, Py_ssize_t k=0):
        """The two results of `weight_slopes`; and by scalar k, those of the log-likelihood and of the scores."""
        cdef Arena scratch = Arena()
        cdef double* predictor = scratch.hold_doubles(eta, self.n)
        cdef double* totals = scratch.doubles(MOST_SCALARS)
        cdef double* slopes = scratch.doubles(MOST_SCALARS)
        if not 0 <= k < max(self.n_scalars, 1):
            raise IndexError("there is no such scalar")
        by_eta, values, scores = np.empty(self.n), np.zeros(self.n), np.zeros(self.n)
        self.weight_slopes(predictor, dispersion, scratch.hold_doubles(leverage, self.n), data_of(by_eta), totals)
        if self.n_scalars:
            self.by_scalar(k, predictor, dispersion, data_of(values), data_of(scores))
            self.constant(dispersion, slopes)
        return by_eta, totals[k], values.sum() + slopes[k], scores
