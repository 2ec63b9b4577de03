"""The restricted and the full likelihood of a Gaussian mixed model, with sigma and the fixed effects profiled out.

The parameters are the covariance matrices G of the terms, relative to sigma^2. With P the usual projection of the
inverse covariance of y, each level has the score h = Z'P y, and the gradient by G is (Q - T) / 2, where
Q = sum h h' / sigma^2 and T = sum Z'P Z. Both come from the equations: h = inv(R)' v, and R' T R = sum (I - inv(C)).
"""

cimport cython
from libc.math cimport INFINITY, M_PI, exp, fabs, log, sqrt
from libc.string cimport memcpy, memset

from hbcore._native cimport dense
from hbcore._native.arena cimport Arena, copy_of
from hbcore._native.ascent cimport Ascent, Objective
from hbcore._native.cone cimport Cone, add_derivative, add_trace_form, unpack
from hbcore._native.equations cimport Equations
from hbcore._native.gram cimport Gram
from hbcore._native.layout cimport Layout
from hbcore._native.simd cimport axpy, dot

# Shares of a level's sampling variance. The gradient divides by the eigenvalues of G, so while searching they are
# raised by FLOOR, which leaves it six digits. An estimate below NEGLIGIBLE is reported as zero.
cdef double FLOOR = 1e-10, NEGLIGIBLE = 1e-7


cdef struct Term:
    Py_ssize_t factor, start, k   # columns start .. start + k of each level of the factor
    Py_ssize_t n_levels, stride, first_equation, first_parameter
    Py_ssize_t rank
    double sampling_variance      # of a typical level's effect, estimated from that level alone
    double* inverse_root          # inv(R)'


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


@cython.final
cdef class Likelihood(Objective):
    """`blocks` gives, for each grouping factor, the widths of its terms. The response enters as [Z X]' W y and y' W y.

    With `known_scale`, sigma is one. Constants that depend only on the weights and on X are left to the caller.
    """

    cdef Gram gram
    cdef Equations equations
    cdef Py_ssize_t n_terms
    cdef Term* terms
    cdef bint restricted, known_scale
    cdef double floor, total_squares, degrees_of_freedom
    cdef readonly double variance  # sigma^2
    cdef double* right_side
    cdef double* u
    cdef double* v
    cdef double* fixed_root
    cdef double* work              # four vectors over the equations
    cdef double* per_parameter     # two vectors over the parameters
    cdef double* scratch
    cdef double** blocks

    def __init__(self, Layout layout not None, blocks, right_side, double total_squares, bint restricted,
                 bint known_scale):
        cdef Gram gram = layout.gram
        cdef Py_ssize_t f, t = 0, start, k, widest = 0, p = layout.pattern.border
        widths = [width for factor in blocks for width in factor]
        self.arena, self.cone, self.gram, self.equations = Arena(), Cone(widths), gram, Equations(layout)
        self.equations.reduced.cancelled = &self.cancelled
        self.restricted, self.known_scale, self.total_squares = restricted, known_scale, total_squares
        self.degrees_of_freedom = gram.n_rows - (p if restricted else 0)
        self.n_terms, self.right_side = len(widths), self.arena.hold_doubles(right_side, gram.size)
        self.terms = <Term*>self.arena.zeros(self.n_terms * sizeof(Term))
        self.blocks = <double**>self.arena.zeros(gram.n_factors * sizeof(double*))
        for f in range(gram.n_factors):
            self.blocks[f] = self.arena.doubles(gram.n_levels[f] * gram.width[f] * gram.width[f])
            start = 0
            for k in blocks[f]:
                self.terms[t] = Term(f, start, k, gram.n_levels[f], gram.width[f], gram.first[f] + start,
                                     self.cone.first[t], k, self.find_sampling_variance(f, start, k),
                                     self.arena.doubles(k * k))
                t, start, widest = t + 1, start + k, max(widest, k)
        self.u = self.arena.doubles(6 * gram.size)
        self.v, self.work = self.u + gram.size, self.u + 2 * gram.size
        self.fixed_root, self.per_parameter = self.arena.doubles(p * p), self.arena.doubles(2 * self.cone.size)
        self.scratch = self.arena.doubles(3 * widest * widest)

    cdef double find_sampling_variance(self, Py_ssize_t f, Py_ssize_t start, Py_ssize_t k) noexcept:
        """The geometric mean over levels, of which a thousand are enough."""
        cdef Py_ssize_t width = self.gram.width[f], m = self.gram.n_levels[f], count = 0, i, a
        cdef const double* block
        cdef double total = 0, information
        for i in range(min(m, 1000)):
            block, information = self.gram.block(f, f).values + i * m // min(m, 1000) * width * width, 0
            for a in range(start, start + k):
                information += block[a * width + a] / k
            if information > 0:
                total, count = total + log(information), count + 1
        return exp(-total / count) if count else <double>m / self.gram.n_rows

    cdef void set_root(self, Term* term, const double* packed) noexcept nogil:
        """R = Q sqrt(eigenvalues): its columns keep their relative accuracy however close G is to singular."""
        cdef Py_ssize_t k = term.k, a, b
        cdef double* vectors = self.scratch + k * k
        cdef double* values = self.scratch + 2 * k * k
        cdef double* root = self.equations.roots[term.factor] + term.start * (term.stride + 1)
        cdef double largest = 0, scale
        unpack(packed, k, self.scratch)
        dense.eigen(self.scratch, k, values, vectors)
        for b in range(k):
            largest = max(largest, values[b])
        term.rank = k
        for b in range(k):
            if values[b] < NEGLIGIBLE * term.sampling_variance + 1e-13 * largest:
                term.rank -= 1
                values[b] = max(values[b], 0) if self.floor else 0
            scale = sqrt(values[b] + self.floor * term.sampling_variance)
            for a in range(k):
                root[a * term.stride + b] = vectors[a * k + b] * scale
                term.inverse_root[a * k + b] = vectors[a * k + b] / scale

    cdef double value_at(self, const double* point) noexcept nogil:
        cdef Py_ssize_t t, a, p = self.equations.layout.pattern.border
        cdef double squares, log_determinant
        self.n_evaluations += 1
        for t in range(self.n_terms):
            self.set_root(self.terms + t, point + self.terms[t].first_parameter)
        if not self.equations.factor(NULL, 0):
            return -INFINITY
        memcpy(self.fixed_root, self.equations.fixed_root(), p * p * sizeof(double))
        self.equations.load(self.right_side)
        squares = self.total_squares - self.equations.forward(NULL, 0)
        if not squares > 0 and not self.known_scale:
            return -INFINITY
        self.equations.backward(NULL, self.u, self.v)
        log_determinant = self.equations.log_determinant
        for a in range(0 if self.restricted else p):
            log_determinant -= 2 * log(self.fixed_root[a * p + a])
        self.variance = 1 if self.known_scale else squares / self.degrees_of_freedom
        self.noise = 1e-13 * (self.total_squares / self.variance + fabs(log_determinant))
        return -0.5 * (log_determinant + squares / self.variance
                       + self.degrees_of_freedom * log(2 * M_PI * self.variance))

    cdef void find_average_information(self, double* curvature) noexcept nogil:
        """y'P V_i P V_j P y / (2 sigma^2). The vector V_i P y is Z E_i h, and is projected by solving for it."""
        cdef Py_ssize_t size = self.gram.size, n = self.cone.size, t, other, a, b, c, level, f, k
        cdef double* effects = self.work
        cdef double* side = self.work + size
        cdef double* solution = self.work + 2 * size
        cdef double* scores = self.work + 3 * size
        cdef double* row = curvature
        cdef Term* term
        memset(curvature, 0, n * n * sizeof(double))
        for t in range(self.n_terms):
            term, k = self.terms + t, self.terms[t].k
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
                    for f in range(self.gram.n_factors + 1):
                        self.gram.multiply(f, term.factor, 1, effects, side)
                    self.equations.load(side)
                    self.equations.forward(NULL, 0)
                    self.equations.backward(NULL, effects, solution)
                    for other in range(t + 1):
                        sum_products(self.terms + other, self.v, solution, self.scratch)
                        c = self.terms[other].k
                        unwhiten(self.terms + other, self.scratch, self.scratch + c * c)
                        add_derivative(0.5 / self.variance, self.scratch, c, row + self.terms[other].first_parameter)
                    row += n
                    if self.cancelled:
                        return
        dense.mirror(curvature, n)

    cdef void differentiate(self, double* gradient, double* curvature) noexcept nogil:
        cdef Py_ssize_t n = self.cone.size, t, k, a, b, level, i, j
        cdef double* observed_part = self.per_parameter
        cdef double* stretch = self.per_parameter + n
        cdef double* observed = self.scratch
        cdef double* expected
        cdef const double* block
        cdef double total, observed_trace, expected_trace
        cdef Term* term
        if curvature != NULL:
            self.find_average_information(curvature)
        self.equations.invert(self.restricted, self.blocks)
        memset(gradient, 0, n * sizeof(double))
        memset(observed_part, 0, n * sizeof(double))
        for t in range(self.n_terms):
            term, k, i = self.terms + t, self.terms[t].k, self.terms[t].first_parameter
            expected, observed_trace, expected_trace = self.scratch + k * k, 0, 0
            sum_products(term, self.v, self.v, observed)
            for a in range(k):
                for b in range(a + 1):
                    block, total = self.blocks[term.factor] + (term.start + a) * term.stride + term.start + b, 0
                    for level in range(term.n_levels):
                        total += (a == b) - block[level * term.stride * term.stride]
                    expected[a * k + b] = expected[b * k + a] = total
                observed_trace += observed[a * k + a] / self.variance
                expected_trace += expected[a * k + a]
            unwhiten(term, observed, self.scratch + 2 * k * k)
            unwhiten(term, expected, self.scratch + 2 * k * k)
            add_derivative(0.5 / self.variance, observed, k, observed_part + i)
            add_derivative(-0.5, expected, k, gradient + i)
            if curvature != NULL:
                # Far from the optimum, Fisher's information is the better guide: it is near (T / Q) x the average
                # information. A small lower bound on it keeps the curvature positive when the scores are degenerate.
                total = sqrt(min(max(expected_trace / observed_trace, 1e-3), 1e3)) if observed_trace > 0 else 1
                for j in range(k * (k + 1) // 2):
                    stretch[i + j] = total
                add_trace_form(1e-3 / (term.n_levels * total * total), expected, expected, k, curvature + i * n + i, n)
        axpy(1, observed_part, gradient, n)
        for i in range(n if curvature != NULL else 0):
            if not self.known_scale:
                axpy(-2 * observed_part[i] / self.degrees_of_freedom, observed_part, curvature + i * n, n)
            for j in range(n):
                curvature[i * n + j] *= stretch[i] * stretch[j]

    cdef void guess(self, double* point) noexcept nogil:
        """Each variance from a one-way analysis of variance that ignores the other terms."""
        cdef double total = self.total_squares / self.gram.n_rows, residual = total, between, information, estimate
        cdef double noise = 1 if self.known_scale else total
        cdef Py_ssize_t t, a, level, column
        cdef const double* diagonal
        cdef Term* term
        memset(point, 0, self.cone.size * sizeof(double))
        for t in range(self.n_terms):
            term = self.terms + t
            diagonal = self.gram.block(term.factor, term.factor).values
            for a in range(term.k):
                between, column = 0, term.start + a
                for level in range(term.n_levels):
                    information = diagonal[(level * term.stride + column) * term.stride + column]
                    if information > 0:
                        estimate = self.right_side[term.first_equation + level * term.stride + a]
                        between += estimate * estimate / information - noise
                estimate = between / max(self.gram.n_rows - term.n_levels, 0.3 * self.gram.n_rows)
                estimate = max(estimate, 0.2 * noise * min(term.sampling_variance, 1))
                point[term.first_parameter + a * (a + 3) // 2] = estimate
                residual -= estimate
        for a in range(0 if self.known_scale else self.cone.size):
            point[a] /= max(residual, 0.25 * total)

    def maximise(self, double tolerance, start=None):
        """Return the estimate, its log-likelihood, and the gain that a further step promises."""
        cdef Ascent ascent = Ascent(self)
        cdef Py_ssize_t t
        cdef bint singular = False
        cdef double value
        if start is None:
            self.guess(ascent.point)
        else:
            memcpy(ascent.point, ascent.arena.hold_doubles(start, self.cone.size), self.cone.size * sizeof(double))
        with nogil:
            self.floor = FLOOR
            ascent.climb(tolerance)
            value = ascent.value
            for t in range(self.n_terms):
                singular |= self.terms[t].rank < self.terms[t].k
            if singular or ascent.gain > tolerance:
                self.floor = 0
                value = self.value_at(ascent.point)
        return copy_of(ascent.point, self.cone.size), value, ascent.gain

    def evaluate(self, point):
        """The log-likelihood and its gradient."""
        cdef Arena scratch = Arena()
        cdef double* packed = scratch.hold_doubles(point, self.cone.size)
        cdef double* gradient = scratch.doubles(self.cone.size)
        cdef double value
        with nogil:
            self.floor = FLOOR
            value = self.value_at(packed)
            self.differentiate(gradient, NULL)
        return value, copy_of(gradient, self.cone.size)

    def error_blocks(self, point):
        """For each factor, the blocks of inv(C): R times them times R' are the prediction error variances / sigma^2."""
        cdef Arena scratch = Arena()
        cdef double* packed = scratch.hold_doubles(point, self.cone.size)
        cdef Gram gram = self.gram
        with nogil:
            self.floor = 0
            self.value_at(packed)
            self.equations.invert(True, self.blocks)
        return [copy_of(self.blocks[f], (gram.n_levels[f], gram.width[f], gram.width[f]))
                for f in range(gram.n_factors)]

    def state(self):
        """At the latest point: the effects, the root of X' inv(V) X, and each factor's R."""
        cdef Gram gram = self.gram
        cdef Py_ssize_t p = gram.width[gram.n_factors]
        roots = [copy_of(self.equations.roots[f], (gram.width[f], gram.width[f])) for f in range(gram.n_factors)]
        return copy_of(self.u, gram.size), copy_of(self.fixed_root, (p, p)), roots

    def ranks(self):
        """Of each term's covariance at the latest point."""
        return [self.terms[t].rank for t in range(self.n_terms)]
