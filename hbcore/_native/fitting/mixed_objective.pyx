"""What the likelihoods of mixed models share: covariance matrices as parameters, and derivatives by them.

With P the usual projection of the inverse covariance of y, each level has the score h = Z'P y. The gradient by a term's
covariance G is (Q - T) / 2, where Q = sum h h' / sigma^2 and T = sum Z'P Z. Both come from the equations:
h = inv(R)' v, and R' T R = sum (I - inv(C)). Sums over related levels carry their precision K.
The gradient by a parameter of K is (tr(dK (inv(K) - inv(C))) - v' dK v / sigma^2) / 2.
"""

from libc.math cimport INFINITY, NAN, exp, fabs, log, sqrt
from libc.string cimport memcpy, memset

from hbcore._native.base.arena cimport Arena, copy_of, data_of
from hbcore._native.base.simd cimport axpy, dot
from hbcore._native.fitting.ascent cimport Ascent
from hbcore._native.fitting.cone cimport Cone, add_derivative, add_trace_form, unpack
from hbcore._native.linalg cimport dense
from hbcore._native.linalg.pcg cimport LANES
from hbcore._native.mme.iterative cimport equations_for
from hbcore._native.terms.precision cimport PrecisionAt

import numpy as np

# Shares of a level's sampling variance. The gradient divides by the eigenvalues of G, so while searching they are
# raised by FLOOR, which leaves it six digits. An estimate below NEGLIGIBLE is reported as zero.
cdef double FLOOR = 1e-10, NEGLIGIBLE = 1e-7
# In a smooth field a level varies far less given its neighbours than alone. The data see the second variance, so the
# unit of those shares follows the first only so far. Rounding goes with the first, and sets a floor and a noise.
cdef double MOST_UNIT = 10, ROUNDING = 1e-13, VALUE_ROUNDING = 1e-11
cdef double LEAST_INFORMATION = 1e-8  # on a hyperparameter, of which there is none if its term's variance is zero


def eigenvectors(packed, Py_ssize_t k):
    """A packed matrix's eigenvalues and vectors, in the order and with the signs that a `MixedObjective` finds."""
    cdef Arena scratch = Arena()
    cdef double* matrix = scratch.doubles(k * k)
    values, vectors = np.empty(k), np.empty((k, k))
    unpack(scratch.hold_doubles(packed, k * (k + 1) // 2), k, matrix)
    dense.eigen(matrix, k, data_of(values), data_of(vectors))
    return values, vectors


cdef inline double typical_precision(Gram gram, Py_ssize_t f) noexcept nogil:
    return exp(gram.precisions[f].log_determinant / gram.n_levels[f]) if gram.precisions[f].start else 1


cdef inline void sum_products(const Term* term, const double* x, const double* y, double* out) noexcept nogil:
    """out = the sum over the term's levels of x y'."""
    cdef Py_ssize_t a, b, level
    cdef double total
    x, y = x + term.first_equation, y + term.first_equation
    for a in range(term.k):
        for b in range(term.k):
            total = 0
            for level in range(term.n_levels):
                total += x[level * term.stride + a] * y[level * term.stride + b]
            out[a * term.k + b] = total


cdef inline void unwhiten(const Term* term, double* matrix, double* scratch) noexcept nogil:
    """Replace M with inv(R)' M inv(R)."""
    dense.multiply(term.inverse_root, False, matrix, False, term.k, scratch)
    dense.multiply(scratch, False, term.inverse_root, True, term.k, matrix)


cdef void add_information(MixedObjective self, Py_ssize_t first, Py_ssize_t stop, double scale,
                          double* row) noexcept nogil:
    """For these terms, from the solution in the third part of `work`."""
    cdef Py_ssize_t size = self.gram.size, t, k
    for t in range(first, stop):
        k = self.terms[t].k
        sum_products(self.terms + t, self.work + 4 * size, self.work + 2 * size, self.scratch)
        unwhiten(self.terms + t, self.scratch, self.scratch + k * k)
        add_derivative(scale, self.scratch, k, row + self.terms[t].first_parameter)


cdef void find_side(MixedObjective self, Py_ssize_t factor, double* effects, double* side) noexcept nogil:
    """Add [Z X]' W Z times one factor's effects, which are first made to meet any constraints."""
    cdef const int* equation_of_column = self.whole.layout.equation_of_column
    cdef Py_ssize_t i
    if self.whole.constrained is not None:
        for i in range(self.whole.layout.pattern.size):
            self.whole.solution[i] = effects[equation_of_column[i]]
        self.whole.constrained.project(self.whole.solution, False)
        for i in range(self.whole.layout.pattern.size):
            effects[equation_of_column[i]] = self.whole.solution[i]
    for i in range(self.gram.n_factors + 1):
        self.gram.multiply(i, factor, 1, effects, side)


cdef void solve_reduced(MixedObjective self, const Term* term) noexcept nogil:
    """The solution for x = Z R e, outside the absorbed factor. R e is in `work`, and is zero outside the term.

    It is e - inv(C) K e, whose terms cancel no more than those of the gradient's trace.
    """
    cdef Py_ssize_t size = self.gram.size, n = self.whole.layout.pattern.size, level, a, b, i
    cdef const int* equation_of_column = self.whole.layout.equation_of_column
    cdef double* whitened = self.work + size
    cdef double* solution = self.work + 2 * size
    cdef double* reduced = self.whole.solution
    for level in range(term.n_levels):
        i = term.first_equation + level * term.stride
        for a in range(term.k):
            for b in range(term.k):
                whitened[i + a] += term.inverse_root[b * term.k + a] * self.work[i + b]
    self.gram.apply_precision(term.factor, whitened, self.work)
    for i in range(n):
        reduced[i] = self.work[equation_of_column[i]]
    self.whole.reduced.forward(reduced)
    self.whole.reduced.backward(reduced)
    for i in range(n):
        solution[equation_of_column[i]] = whitened[equation_of_column[i]] - reduced[i]


cdef double hausman_statistic(MixedObjective self, const Term* term) except? -1:
    """The fall in the sum of squares if beta were estimated within the term's levels alone, with the other terms held.

    With D, B and h a level's Z'WZ, Z'WX and score, it is t' inv(S) t for t = sum B' inv(D) h and the Schur complement
    S = X'WX - sum B' inv(D) B. What does not vary within the levels has a zero pivot, and is left out.
    """
    cdef Py_ssize_t fixed = self.gram.n_factors, p = self.gram.width[fixed], k = term.k, w = p + 1, level, a, b, c
    cdef Arena scratch = Arena()
    cdef double* schur = scratch.doubles(w * w)  # the last row is t
    cdef double* rows = scratch.doubles(k * w)   # [B h], made orthonormal under D
    cdef double* lower = scratch.doubles(k * k)
    cdef const double* square = self.gram.values_of(fixed, fixed)
    cdef const double* own
    cdef double pivot
    self.gram.apply_precision(term.factor, self.v, self.work)
    for a in range(p):
        memcpy(schur + a * w, square + a * p, p * sizeof(double))
    for level in range(term.n_levels):
        for a in range(k):
            c = level * term.stride + term.start + a
            own = self.gram.values_of(term.factor, term.factor) + c * term.stride + term.start
            memcpy(rows + a * w, self.gram.values_of(term.factor, fixed) + c * p, p * sizeof(double))
            rows[a * w + p] = dot(term.inverse_root + a * k, self.work + term.first_equation + level * term.stride, k)
            for b in range(a):
                lower[a * k + b] = (own[b] - dot(lower + a * k, lower + b * k, b)) * lower[b * k + b]
                axpy(-lower[a * k + b], rows + b * w, rows + a * w, w)
            pivot = own[a] - dot(lower + a * k, lower + a * k, a)
            lower[a * k + a] = 1 / sqrt(pivot) if pivot > 1e-10 * own[a] else 0  # the diagonal holds reciprocals
            for b in range(w):
                rows[a * w + b] *= lower[a * k + a]
            for b in range(w):
                axpy(-rows[a * w + b], rows + a * w, schur + b * w, min(b + 1, p))
    for a in range(p):
        pivot = schur[a * w + a]
        if pivot > 1e-11 * square[a * p + a]:
            for b in range(a + 1, w):
                for c in range(a + 1, b + 1):
                    schur[b * w + c] -= schur[b * w + a] * schur[c * w + a] / pivot
    return -schur[p * w + p]


cdef class MixedObjective(Objective):
    """`blocks` gives, for each grouping factor, the widths of its terms. A point is their packed covariances, in that
    order, then the parameters of the factors' Precisions, which need a chart, then `n_positive` parameters that may
    reach zero, then `n_free` others. A subclass defines `guess`, `value_at` and `differentiate`.
    """

    def __init__(self, Equations equations not None, blocks, Py_ssize_t n_free=0, Py_ssize_t n_positive=0):
        cdef Gram gram = equations.gram
        cdef Py_ssize_t f, t = 0, start, k, widest = 0, p = gram.width[gram.n_factors]
        widths = [width for factor in blocks for width in factor]
        self.arena, self.gram, self.equations = Arena(), gram, equations
        self.cone = Cone(widths + [1] * (gram.n_hyperparameters + n_positive), n_free)
        self.first_hyperparameter = sum([width * (width + 1) // 2 for width in widths])
        if gram.n_hyperparameters:
            self.theta = self.arena.doubles(gram.n_hyperparameters)
            self.sloped = self.arena.doubles((gram.n_hyperparameters + 1) * gram.size)
        self.whole = equations
        equations.reduced.cancelled = &self.cancelled
        self.n_terms = len(widths)
        self.terms = <Term*>self.arena.zeros(self.n_terms * sizeof(Term))
        self.blocks = <double**>self.arena.zeros(2 * gram.n_factors * sizeof(double*))
        self.traces = self.blocks + gram.n_factors
        for f in range(gram.n_factors):
            self.blocks[f] = self.arena.doubles(gram.n_levels[f] * gram.width[f] * gram.width[f])
            self.traces[f], start = self.arena.doubles(gram.width[f] * gram.width[f]), 0
            for k in blocks[f] if f < gram.n_random else ():
                self.terms[t] = Term(f, start, k, gram.n_levels[f], gram.width[f], gram.first[f] + start,
                                     self.cone.first[t], k, self.find_sampling_variance(f, start, k),
                                     self.arena.doubles(k * k))
                t, start, widest = t + 1, start + k, max(widest, k)
            if f < gram.n_random and not equations.is_probed:
                equations.noise = max(equations.noise, VALUE_ROUNDING * (typical_precision(gram, f) - MOST_UNIT))
        self.u = self.arena.doubles(7 * gram.size)
        self.v, self.work = self.u + gram.size, self.u + 2 * gram.size
        self.fixed_root, self.scratch = self.arena.doubles(p * p), self.arena.doubles(3 * widest * widest)
        self.observed_part, self.stretch = self.arena.doubles(self.cone.size), self.arena.doubles(self.cone.size)

    cdef double find_sampling_variance(self, Py_ssize_t f, Py_ssize_t start, Py_ssize_t k) noexcept:
        """The geometric mean over levels, of which a thousand are enough, in the units of their prior precision."""
        cdef Py_ssize_t width = self.gram.width[f], m = self.gram.n_levels[f], count = 0, i, a
        cdef const double* block
        cdef double total = 0, information
        cdef double unit = min(typical_precision(self.gram, f), MOST_UNIT)
        for i in range(min(m, 1000)):
            block, information = self.gram.values_of(f, f) + i * m // min(m, 1000) * width * width, 0
            for a in range(start, start + k):
                information += block[a * width + a] / k
            if information > 0:
                total, count = total + log(information), count + 1
        return unit * exp(-total / count) if count else <double>m / self.gram.n_rows

    cdef void set_root(self, Term* term, const double* packed) noexcept nogil:
        """R = Q sqrt(eigenvalues): its columns keep their relative accuracy however close G is to singular."""
        cdef Py_ssize_t k = term.k, a, b
        cdef double* vectors = self.scratch + k * k
        cdef double* values = self.scratch + 2 * k * k
        cdef double* root = self.equations.roots[term.factor] + term.start * (term.stride + 1)
        cdef double largest = 0, scale
        cdef double floor = max(FLOOR, ROUNDING * typical_precision(self.gram, term.factor) / MOST_UNIT)
        unpack(packed, k, self.scratch)
        dense.eigen(self.scratch, k, values, vectors)
        for b in range(k):
            largest = max(largest, values[b])
        term.rank = k
        for b in range(k):
            if values[b] < NEGLIGIBLE * term.sampling_variance + 1e-13 * largest:
                term.rank -= 1
                values[b] = 0 if self.exact else max(values[b], 0)
            scale = sqrt(values[b] + (0 if self.exact else floor * term.sampling_variance))
            for a in range(k):
                root[a * term.stride + b] = vectors[a * k + b] * scale
                term.inverse_root[a * k + b] = vectors[a * k + b] / scale

    cdef void set_roots(self, const double* point) noexcept nogil:
        cdef Py_ssize_t t, f, j
        cdef const double* own = point + self.first_hyperparameter
        self.n_evaluations += 1
        for f in range(self.gram.n_random):
            if self.gram.precisions[f].varying:
                for j in range(self.gram.precisions[f].n_parameters):
                    self.theta[j] = own[j]
                    if (<PrecisionAt>self.gram.precisions[f].varying).precision.is_log[j]:
                        self.theta[j] = exp(own[j])
                self.gram.move_precision(f, self.theta)
                own += self.gram.precisions[f].n_parameters
        for t in range(self.n_terms):
            self.set_root(self.terms + t, point + self.terms[t].first_parameter)

    cdef bint factor(self) noexcept nogil:
        cdef Py_ssize_t p = self.gram.width[self.gram.n_factors], a
        if not self.equations.factor(NULL, 0):
            return False
        memcpy(self.fixed_root, self.equations.fixed_root(), p * p * sizeof(double))
        self.log_dense_root = 0
        for a in range(p):
            self.log_dense_root += log(self.fixed_root[a * p + a])
        return True

    cdef int add_whole(self, Layout layout, Gram gram) except -1:
        """For a full likelihood, whose `equations` leave out the flat factors since its determinant does."""
        if self.gram.n_random < self.gram.n_factors:
            self.whole = equations_for(layout, self.gram if self.gram.n_hyperparameters else gram)
            self.whole.reduced.cancelled = &self.cancelled
            memcpy(self.whole.roots, self.equations.roots, self.gram.n_random * sizeof(double*))
            if self.whole.is_probed:
                self.whole.use_probes(LANES, 1)
        return 0

    cdef bint factor_whole(self) noexcept nogil:
        cdef Py_ssize_t p = self.gram.width[self.gram.n_factors]
        if not self.whole.factor(NULL, 0):
            return False
        memcpy(self.fixed_root, self.whole.fixed_root(), p * p * sizeof(double))
        return True

    cdef double profile_at(self, const double* point) noexcept nogil:
        if self.flat is None:
            return self.value_at(point)
        cdef Py_ssize_t first = self.gram.first[self.gram.n_random], p = self.gram.width[self.gram.n_factors]
        cdef double value = self.flat.maximise(self, point)
        memcpy(self.fixed_root, self.whole.fixed_root(), p * p * sizeof(double))
        memcpy(self.u + first, self.flat.values + first, (self.gram.n_fixed - p) * sizeof(double))
        return value

    cdef void guess(self, double* point) noexcept nogil:
        """Write a starting point."""

    cdef void find_average_information(self, double variance, double* curvature) noexcept nogil:
        """y'P V_i P V_j P y / (2 sigma^2). The vector V_i P y is Z E_i h, and is projected by solving for it.

        The absorbed factor comes first. Its solves serve every term, so the others need only the reduced equations.
        """
        cdef Py_ssize_t size = self.gram.size, n = self.cone.size, lead = self.whole.layout.lead, n_absorbed = 0
        cdef Py_ssize_t t, a, b, c, level, f, k
        cdef double* effects = self.work
        cdef double* side = self.work + size
        cdef double* scores = self.work + 3 * size
        cdef double* related = self.work + 4 * size
        cdef double* row = curvature
        cdef Term* term
        memset(curvature, 0, n * n * sizeof(double))
        for f in range(self.gram.n_factors):
            self.gram.apply_precision(f, self.v, related)
        self.find_sloped()
        for t in range(self.n_terms):
            term, k = self.terms + t, self.terms[t].k
            n_absorbed += term.factor == lead
            for level in range(term.n_levels):
                c = term.first_equation + level * term.stride
                for a in range(k):
                    scores[c + a] = dot(term.inverse_root + a * k, self.v + c, k)
            for a in range(k):
                for b in range(a + 1):
                    memset(effects, 0, 2 * size * sizeof(double))
                    for level in range(term.n_levels):
                        c = term.first_equation + level * term.stride
                        effects[c + a], effects[c + b] = scores[c + b], scores[c + a]
                    if 0 < n_absorbed <= t:
                        solve_reduced(self, term)
                        add_information(self, n_absorbed, t + 1, 0.5 / variance, row)
                    else:
                        find_side(self, term.factor, effects, side)
                        self.inform_terms(side, self.n_terms if n_absorbed else t + 1, 0.5 / variance, row)
                    row += n
                    if self.cancelled:
                        return
        if 0 < n_absorbed < self.n_terms:
            for a in range(self.terms[n_absorbed].first_parameter):
                for b in range(self.terms[n_absorbed].first_parameter, n):
                    curvature[b * n + a] = curvature[a * n + b]
        self.inform_hyperparameters(variance, curvature)
        dense.mirror(curvature, n)

    cdef void find_sloped(self) noexcept nogil:
        cdef Py_ssize_t f, j
        cdef double* out = self.sloped
        for f in range(self.gram.n_random):
            for j in range(self.gram.precisions[f].n_parameters):
                (<PrecisionAt>self.gram.precisions[f].varying).differentiate()
                (<PrecisionAt>self.gram.precisions[f].varying).apply_slope(
                    j, self.gram.width[f], self.v + self.gram.first[f], out + self.gram.first[f])
                out += self.gram.size

    cdef void inform_hyperparameters(self, double variance, double* curvature) noexcept nogil:
        """Their rows of the average information. For one of them V_i P y is -Z R inv(K) dK v."""
        cdef Py_ssize_t size = self.gram.size, n = self.cone.size, i = self.first_hyperparameter, f, k, e, a, _j
        cdef double* whitened = self.sloped + self.gram.n_hyperparameters * size
        for f in range(self.gram.n_random):
            k = self.gram.width[f]
            for _j in range(self.gram.precisions[f].n_parameters):
                memcpy(whitened, self.sloped + (i - self.first_hyperparameter) * size, size * sizeof(double))
                (<PrecisionAt>self.gram.precisions[f].varying).solve(k, whitened + self.gram.first[f], False)
                memset(self.work, 0, 2 * size * sizeof(double))
                for e in range(self.gram.n_levels[f]):
                    for a in range(k):
                        self.work[self.gram.first[f] + e * k + a] = -dot(self.equations.roots[f] + a * k,
                                                                         whitened + self.gram.first[f] + e * k, k)
                find_side(self, f, self.work, self.work + size)
                self.inform_terms(self.work + size, self.n_terms, 0.5 / variance, curvature + i * n)
                curvature[i * n + i] = fabs(curvature[i * n + i]) + LEAST_INFORMATION
                i += 1

    cdef void inform_terms(self, const double* side, Py_ssize_t n_terms, double scale, double* row) noexcept nogil:
        """Add scale y'P V_i P x for the first terms' parameters and the hyperparameters, where side = [Z X]' W x.

        It leaves x's effects in `work`. During or after `find_average_information`.
        """
        cdef Py_ssize_t size = self.gram.size, j
        self.whole.load(side)
        self.whole.forward_roughly()
        self.whole.backward(NULL, self.work, self.work + 2 * self.gram.size)
        add_information(self, 0, n_terms, scale, row)
        for j in range(self.gram.n_hyperparameters):
            row[self.first_hyperparameter + j] -= scale * dot(self.sloped + j * size, self.work + 2 * size, size)

    cdef void find_gradient(self, const double* other, double variance, double profiled, double* gradient,
                            double* curvature) noexcept nogil:
        """After the equations are inverted: the gradient by the covariances, with R' Q R = sum v other' / variance.

        Unless it is NULL, the curvature holds the average information, and is adjusted here. If sigma is profiled out,
        `profiled` is the reciprocal of its degrees of freedom, and otherwise zero.
        """
        cdef Py_ssize_t n = self.cone.size, t, k, a, b, i, j
        cdef double* observed = self.scratch
        cdef double* expected
        cdef double ratio, floor, observed_trace, expected_trace
        cdef Term* term
        memset(gradient, 0, n * sizeof(double))
        for i in range(n):
            self.observed_part[i], self.stretch[i] = 0, 1
        for t in range(self.gram.n_factors):
            self.gram.apply_precision(t, self.v, self.work)
        for t in range(self.n_terms):
            term, k, i = self.terms + t, self.terms[t].k, self.terms[t].first_parameter
            expected, observed_trace, expected_trace = self.scratch + k * k, 0, 0
            sum_products(term, self.work, other, observed)
            for a in range(k):
                for b in range(k):
                    expected[a * k + b] = self.traces[term.factor][(term.start + a) * term.stride + term.start + b]
                observed_trace += observed[a * k + a] / variance
                expected_trace += expected[a * k + a]
            unwhiten(term, observed, self.scratch + 2 * k * k)
            unwhiten(term, expected, self.scratch + 2 * k * k)
            add_derivative(0.5 / variance, observed, k, self.observed_part + i)
            add_derivative(-0.5, expected, k, gradient + i)
            if curvature != NULL:
                # Far from the optimum, Fisher's information is the better guide: it is near (T / Q) x the average
                # information. A small lower bound on it keeps the curvature positive when the scores are degenerate.
                ratio = min(max(expected_trace / observed_trace, 1e-3), 1e3) if observed_trace > 0 else 1
                for j in range(k * (k + 1) // 2):
                    self.stretch[i + j] = sqrt(ratio)
                floor = 1e-8 if self.gram.precisions[term.factor].varying else 1e-3  # which would bend a ridge
                add_trace_form(floor / (term.n_levels * ratio), expected, expected, k, curvature + i * n + i, n)
        self.find_sloped()
        i, term = 0, self.terms
        for t in range(self.gram.n_random):
            while term.factor < t:
                term += 1
            for j in range(self.gram.precisions[t].n_parameters):
                a = self.first_hyperparameter + i
                self.stretch[a] = self.stretch[term.first_parameter]
                gradient[a] = 0.5 * (<PrecisionAt>self.gram.precisions[t].varying).trace_slope(j, self.gram.width[t])
                self.observed_part[a] = -0.5 * dot(self.sloped + i * self.gram.size, other, self.gram.size) / variance
                i += 1
        axpy(1, self.observed_part, gradient, n)
        if curvature != NULL:
            for i in range(self.cone.n_packed):
                axpy(-2 * profiled * self.observed_part[i], self.observed_part, curvature + i * n, n)
                for j in range(self.cone.n_packed):
                    curvature[i * n + j] *= self.stretch[i] * self.stretch[j]
        if curvature != NULL and self.latest_curvature != NULL:
            memcpy(self.latest_curvature, curvature, n * n * sizeof(double))

    def maximise(self, double tolerance, start=None):
        """Return the estimate, its log-likelihood, and the gain that a further step promises."""
        cdef Arena scratch = Arena()
        cdef Py_ssize_t n = self.cone.size, t
        cdef double* point = scratch.doubles(n) if start is None else scratch.hold_doubles(start, n)
        if start is None:
            self.guess(point)
        self.exact = False
        if self.chart is None:
            found, value, gain = Ascent(self).maximise(tolerance, copy_of(point, n))
        else:
            found, value, gain = self.chart.maximise(self, tolerance, copy_of(point, n), start is None)
        if gain > tolerance or any([self.terms[t].rank < self.terms[t].k for t in range(self.n_terms)]):
            value = self.value(found, True)
        return found, value, gain

    def evaluate(self, point):
        """The log-likelihood and its gradient."""
        return self.expand(point, False)[:2]

    def expand(self, point, bint with_curvature=True):
        """The same, and a positive approximation to minus the Hessian."""
        return self.value(point), *self.derivatives(with_curvature)

    def value(self, point, bint exact=False):
        cdef Arena scratch = Arena()
        cdef double* packed = scratch.hold_doubles(point, self.cone.size)
        cdef double value
        with nogil:
            self.exact = exact
            value = self.profile_at(packed)
        return value

    def derivatives(self, bint with_curvature):
        """At the point of the latest `value`, and only once for each."""
        cdef Arena scratch = Arena()
        cdef Py_ssize_t n = self.cone.size
        cdef double* gradient = scratch.doubles(n)
        cdef double* curvature = scratch.doubles(n * n) if with_curvature else NULL
        with nogil:
            self.differentiate(gradient, curvature)
        return copy_of(gradient, n), copy_of(curvature, (n, n)) if with_curvature else None

    def settle(self, point):
        """The log-likelihood at a point taken as it is, with no gradient."""
        return self.value(point, True)

    def error_blocks(self, point, Gram errors=None):
        """For each factor, the blocks of inv(C): R times them times R' are the prediction error variances / sigma^2.

        `errors`, a copy of the Gram, gets R inv(C) R' on the whole pattern.
        """
        if errors is not None and errors.patterns is not self.gram.patterns:
            raise ValueError("errors must be a copy of the Gram")
        cdef double* on_pattern = NULL if errors is None else errors.values
        cdef Arena scratch = Arena()
        cdef double* packed = scratch.hold_doubles(point, self.cone.size)
        cdef Gram gram = self.gram
        with nogil:
            self.exact = True
            self.profile_at(packed)
            self.whole.invert(True, self.blocks, self.traces, on_pattern)
        return [copy_of(self.blocks[f], (gram.n_levels[f], gram.width[f], gram.width[f]))
                for f in range(gram.n_random)]

    def error_products(self, point, sides):
        """R inv(C) R' times each row of `sides`: the errors' covariances with their sum so weighted, / sigma^2."""
        cdef Arena scratch = Arena()
        cdef Py_ssize_t size = self.gram.size, count = len(sides), i
        products = np.zeros((count, size))
        cdef double* packed = scratch.hold_doubles(point, self.cone.size)
        cdef double* side = scratch.hold_doubles(sides, count * size)
        cdef double* product = data_of(products)
        with nogil:
            self.exact = True
            self.profile_at(packed)
            for i in range(count):
                self.whole.load(side + i * size)
                self.whole.forward(NULL, 0)
                self.whole.backward(NULL, product + i * size, NULL)
        return products

    def state(self):
        """At the latest point: the effects, the root of X' inv(V) X, and each factor's R."""
        cdef Gram gram = self.gram
        cdef Py_ssize_t p = gram.width[gram.n_factors]
        roots = [copy_of(self.equations.roots[f], (gram.width[f], gram.width[f])) for f in range(gram.n_random)]
        return copy_of(self.u, gram.size), copy_of(self.fixed_root, (p, p)), roots

    def keep_curvature(self):
        self.latest_curvature = self.arena.doubles(self.cone.size * self.cone.size)

    def kept_curvature(self):
        """That of the latest step, after `keep_curvature`."""
        return None if self.latest_curvature == NULL else copy_of(self.latest_curvature, (self.cone.size,) * 2)

    def log_fixed_information(self):
        """log det(X' inv(V) X) at the latest point of a full likelihood, but for a constant."""
        return 2 * self.log_dense_root + self.whole.log_determinant - self.equations.log_determinant

    def cross_products(self):
        """As the latest point weights them."""
        return self.gram

    def dimensions(self):
        """The widths of the matrices that a point starts with, a positive scalar's being one; and its length."""
        return [self.cone.widths[b] for b in range(self.cone.n_blocks)], self.cone.size

    def ranks(self):
        """Of each term's covariance at the latest point."""
        return [self.terms[t].rank for t in range(self.n_terms)]

    def sampling_variances(self):
        """For each term, that of a typical level's effect."""
        return [self.terms[t].sampling_variance for t in range(self.n_terms)]

    def misfits(self):
        """For each term, after a gradient: how far the levels with little data disagree with the rest on its size.

        A level's whitened effect v has the variance 1 - inv(C), its reliability. The estimate balances the sums of v^2
        and of that. This is the log of the mean of their ratios, over the ratio of their sums: zero in a balanced
        design. It is NaN where it is not known, as among related levels, or by iteration.
        """
        cdef Py_ssize_t t, a, level, count
        cdef double square, reliability, ratios, squares, reliabilities, worst
        cdef Term* term
        found = []
        for t in range(self.n_terms):
            term, worst = self.terms + t, 0
            for a in range(term.k):
                count = ratios = squares = reliabilities = 0
                for level in range(term.n_levels):
                    square = self.v[term.first_equation + level * term.stride + a] ** 2
                    reliability = 1 - self.blocks[term.factor][level * term.stride * term.stride
                                                               + (term.start + a) * (term.stride + 1)]
                    if 1e-9 < reliability:
                        count, ratios = count + 1, ratios + square / reliability
                        squares, reliabilities = squares + square, reliabilities + reliability
                worst = max(worst, fabs(log(ratios / count * reliabilities / squares)) if squares > 0 else INFINITY)
            is_known = self.gram.precisions[term.factor].values == NULL and self.blocks[term.factor][0] > 0
            is_known = is_known and not self.equations.is_probed
            found.append(worst if is_known else NAN)
        return found

    def hausman_statistics(self):
        """For each term, in units of sigma^2 and for each of its levels."""
        return [hausman_statistic(self, self.terms + t) / self.terms[t].n_levels for t in range(self.n_terms)]
