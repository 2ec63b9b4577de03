"""The likelihood of a GLMM whose one random term has low rank, at d effects a level.

Row i has eta = offset + x'beta + a'v, with a = Lambda'z and v ~ N(0, I). Each level is integrated by a rule whose
nodes are v = mode + U e, where U = inv(L)' and L L' = I + sum w a a'. One node at zero is Laplace's approximation.

The gradient is exact for any rule, since it follows the nodes as they move. With f the log of the integrand, the value
changes by E[f'] with the mode, and by -trace(K U' d(L L') U) / 2 with L. K is the symmetric matrix with the upper
triangle of I + E[U'f' e']. Minus the Hessian is E[-f''] - Var(f') by the parameters (Louis, 1982).
"""

cimport cython
from libc.math cimport INFINITY, NAN, exp, fabs, isfinite, log, sqrt
from libc.string cimport memcpy, memset

from hbcore._native.base.arena cimport Arena, copy_of, data_of
from hbcore._native.base.simd cimport axpy, cloned_double, cloned_void, dot
from hbcore._native.families.density cimport MOST_SCALARS
from hbcore._native.families.row_likelihood cimport RowLikelihood
from hbcore._native.fitting.ascent cimport Ascent, Objective
from hbcore._native.fitting.cone cimport Cone
from hbcore._native.linalg cimport dense
from hbcore._native.linalg.compressed cimport Sparse, compress

import numpy as np

cdef enum:
    PANEL = 128    # outer products that are added at once
    SAMPLED = 300  # levels from which a rough curvature takes its smallest terms

cdef double AT_MODE = 1e-9, ROUGHEST = 1e-3, SHORT = 0.2  # the largest changes in a row's eta
cdef double FLAT_MODE = 30  # a variance given the data, over that of the prior


cdef inline void multiply(const double* x, const double* y, double* out, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n):
        out[i] = x[i] * y[i]


@cython.final
cdef class LatentFactors(Objective):
    """A point is beta, then Lambda by rows, and then the family's scalars.

    Arrays over the rows hold the level in hand: `r` values for each factor, node or pair of factors.
    """

    cdef RowLikelihood likelihood  # of the rows sorted by level; it sees one level at a time
    cdef double* responses         # its y, trials and weights
    cdef Sparse X, Z
    cdef Py_ssize_t* starts
    cdef Py_ssize_t n, m, p, d, k, size, first_scalar, longest, n_nodes, n_rules
    cdef Py_ssize_t first, r       # the rows in hand
    cdef double* nodes             # levels take the rules in turn
    cdef double* log_weights       # of the nodes, over the normal density
    cdef double* point
    cdef double* gradient
    cdef double* modes
    cdef double* means
    cdef double dispersion, tolerance
    cdef public bint is_exact      # whether a search's curvature comes from the nodes, or else from the mode
    cdef public bint is_positive   # whether the first scalar is a dispersion that cannot reach zero
    cdef bint has_flat_mode
    cdef double* ones
    cdef double* base
    cdef double* a
    cdef double* b                 # U'a
    cdef double* eta
    cdef double* score
    cdef double* weight
    cdef double* slope
    cdef double* spare
    cdef double* other
    cdef double* by_row            # the derivatives by base and by a
    cdef double* products          # E[w (1, v) (1, v)']
    cdef double* node_scores
    cdef double* shares            # this and the next go by node
    cdef double* places
    cdef double* lower             # this and the next two are d x d
    cdef double* U
    cdef double* K
    cdef double* small             # two vectors of d
    cdef double* turns             # orthonormal directions in which Lambda only rotates
    cdef double* panel
    cdef double* missing           # Var(f'), as it is summed
    cdef double* square
    cdef Py_ssize_t width, filled  # of those two, and of the panel

    def __init__(self, RowLikelihood likelihood not None, codes, Py_ssize_t n_levels, X, Z, Py_ssize_t rank):
        cdef Py_ssize_t n = likelihood.n, d = rank
        if type(likelihood) is not RowLikelihood or likelihood.n_predictors + likelihood.n_held != 1 or d < 1:
            raise ValueError("latent factors need a likelihood with one predictor")
        counts, order = np.bincount(codes, minlength=n_levels), np.argsort(codes, kind="stable")
        if not (len(codes) == len(X) == len(Z) == n and len(counts) == n_levels):
            raise ValueError("the rows and the likelihood do not belong together")
        cdef Arena arena = Arena()
        columns = np.array([copy_of(likelihood.y, n), copy_of(likelihood.trials, n), copy_of(likelihood.weights, n),
                            copy_of(likelihood.offset, n)]).take(order, axis=1)
        self.likelihood = RowLikelihood(
            likelihood.density, *columns, likelihood.base, copy_of(likelihood.distinct, likelihood.n_distinct),
            copy_of(likelihood.frequencies, likelihood.n_distinct), unit=likelihood.unit)
        self.arena, self.responses, self.has_rough_curvature = arena, arena.hold_doubles(columns, 4 * n), True
        self.X, self.Z = compress(arena, X, order), compress(arena, Z, order)
        self.starts = arena.hold_offsets(np.append(0, counts.cumsum()), n_levels + 1)
        self.n, self.m, self.p, self.k, self.d = n, n_levels, X.shape[1], Z.shape[1], d
        self.first_scalar, self.longest = self.p + self.k * d, counts.max()
        cdef Py_ssize_t size = self.first_scalar + likelihood.n_scalars, r = self.longest
        self.size, self.cone = size, Cone([], size)
        self.point, self.gradient = arena.doubles(size + MOST_SCALARS), arena.doubles(size)
        self.modes, self.means = arena.doubles(n_levels * d), arena.doubles(n_levels * d)
        self.base, self.eta, self.score = arena.doubles(r), arena.doubles(r), arena.doubles(r)
        self.weight, self.slope, self.spare = arena.doubles(r), arena.doubles(r), arena.doubles(r)
        self.other, self.ones = arena.doubles(r), arena.hold_doubles(np.ones(r), r)
        self.a, self.b, self.by_row = arena.doubles(d * r), arena.doubles(d * r), arena.doubles((d + 1) * r)
        self.products, self.small = arena.doubles((d + 1) ** 2 * r), arena.doubles(2 * d)
        self.lower, self.U, self.K = arena.doubles(d * d), arena.doubles(d * d), arena.doubles(d * d)
        self.turns, self.square = arena.doubles(d * (d - 1) // 2 * self.k * d), arena.doubles(size * size)
        self.panel, self.missing = arena.doubles((PANEL + 1) * size), arena.doubles((size + 1) * size)
        self.use_rules(np.zeros((1, 1, d)), np.ones(1))

    def use_rules(self, nodes, weights):
        """For a mean over the standard normal distribution. `nodes` is shaped (rule, node, factor)."""
        cdef Py_ssize_t count = len(weights)
        self.nodes = self.arena.hold_doubles(nodes, len(nodes) * count * self.d)
        self.log_weights = self.arena.hold_doubles(np.log(weights) + np.square(nodes[0]).sum(axis=1) / 2, count)
        self.node_scores = self.arena.doubles(count * self.longest)
        self.shares, self.places = self.arena.doubles(count), self.arena.doubles(count * self.d)
        self.n_rules, self.n_nodes = len(nodes), count

    def maximise(self, double tolerance, start, lower, upper):
        self.cone.bound(lower, upper)
        return Ascent(self).maximise(tolerance, start)

    def evaluate(self, point):
        """The log-likelihood and its gradient."""
        cdef Arena scratch = Arena()
        cdef double* packed = scratch.hold_doubles(point, self.size)
        cdef double value
        with nogil:
            value = self.value_at(packed)
        return value, copy_of(self.gradient, self.size)

    def information(self, bint is_exact):
        """Minus the Hessian at the latest point."""
        matrix = np.zeros((self.size, self.size))
        cdef double* out = data_of(matrix)
        with nogil:
            self.find_curvature(out, is_exact)
        return matrix

    def fixed_information(self):
        """X' inv(V) X at the latest point, with the weights of the modes."""
        with nogil:
            self.sum_curvature(self.p, False)
        return copy_of(self.square, (self.p, self.p))

    def scores(self):
        """Each level's mean of v at the latest point, which with one node is its mode."""
        return copy_of(self.means, (self.m, self.d))

    def moments(self):
        """At the latest point, which must have no loadings: each level's Z' score, and the sum of Z'WZ."""
        cdef Py_ssize_t level, i, e, f
        cdef double[:, ::1] sums = np.zeros((self.m, self.k)), squares = np.zeros((self.k, self.k))
        for level in range(self.m):
            self.load(level)
            self.likelihood.curvatures(self.base, self.dispersion, self.score, self.weight)
            for i in range(self.r):
                for e in range(self.Z.start[self.first + i], self.Z.start[self.first + i + 1]):
                    sums[level, self.Z.columns[e]] += self.score[i] * self.Z.values[e]
                    for f in range(self.Z.start[self.first + i], self.Z.start[self.first + i + 1]):
                        squares[self.Z.columns[e], self.Z.columns[f]] += (fabs(self.weight[i]) * self.Z.values[e]
                                                                          * self.Z.values[f])
        return np.asarray(sums), np.asarray(squares)

    # One level

    cdef inline void load(self, Py_ssize_t level) noexcept nogil:
        cdef Py_ssize_t first = self.starts[level], r = self.starts[level + 1] - first, d = self.d, i, e, c
        cdef const double* row
        self.first, self.r, self.likelihood.n, self.likelihood.n_observations = first, r, r, r
        self.likelihood.y, self.likelihood.trials = self.responses + first, self.responses + self.n + first
        self.likelihood.weights = self.responses + 2 * self.n + first
        memcpy(self.base, self.responses + 3 * self.n + first, r * sizeof(double))
        memset(self.a, 0, d * r * sizeof(double))
        for i in range(r):
            for e in range(self.X.start[first + i], self.X.start[first + i + 1]):
                self.base[i] += self.X.values[e] * self.point[self.X.columns[e]]
            for e in range(self.Z.start[first + i], self.Z.start[first + i + 1]):
                row = self.point + self.p + self.Z.columns[e] * d
                for c in range(d):
                    self.a[c * r + i] += self.Z.values[e] * row[c]

    cdef inline void combine(self, const double* start, const double* rows, const double* v,
                             double* out) noexcept nogil:
        """out = start, unless that is NULL, plus v times the d rows."""
        cdef Py_ssize_t r = self.r, i, c
        cdef double own = v[0]
        for i in range(r):
            out[i] = own * rows[i] if start == NULL else start[i] + own * rows[i]
        for c in range(1, self.d):
            axpy(v[c], rows + c * r, out, r)

    cdef inline bint factor(self) noexcept nogil:
        cdef Py_ssize_t r = self.r, d = self.d, c, e
        for c in range(d):
            multiply(self.weight, self.a + c * r, self.spare, r)
            for e in range(c + 1):
                self.lower[c * d + e] = (c == e) + dot(self.spare, self.a + e * r, r)
        return dense.cholesky(self.lower, d)

    cdef inline void solve(self, double* x) noexcept nogil:
        cdef Py_ssize_t d = self.d, c
        for c in range(d):
            x[c] = (x[c] - dot(self.lower + c * d, x, c)) / self.lower[c * d + c]
        for c in range(d - 1, -1, -1):
            x[c] /= self.lower[c * d + c]
            axpy(-x[c], self.lower + c * d, x, c)

    cdef inline double penalised(self, const double* v) noexcept nogil:
        self.combine(self.base, self.a, v, self.other)
        return self.likelihood.values(self.other, self.dispersion, self.spare) - 0.5 * dot(v, v, self.d)

    cdef inline bint find_mode(self, double* v) noexcept nogil:
        """Damped Newton steps from v. Sets eta, the scores, the weights, L, U and b."""
        cdef Py_ssize_t r = self.r, d = self.d, c, i, _step, _attempt
        cdef double* step = self.small
        cdef double* trial = self.small + d
        cdef double value = NAN, found, longest, length, previous = INFINITY
        cdef bint is_concave
        for _step in range(200):
            self.combine(self.base, self.a, v, self.eta)
            self.likelihood.curvatures(self.eta, self.dispersion, self.score, self.weight)
            is_concave = self.factor()
            if not is_concave:
                self.likelihood.make_positive(self.weight)
                if not self.factor():
                    return False
            for c in range(d):
                step[c] = dot(self.score, self.a + c * r, r) - v[c]
            self.solve(step)
            self.combine(NULL, self.a, step, self.slope)
            longest = 0 * dot(step, step, d)  # NaN if the step is
            for i in range(r):
                longest = fabs(self.slope[i]) if fabs(self.slope[i]) > longest else longest
            if not isfinite(longest):
                return False
            if is_concave and longest < SHORT:
                axpy(1, step, v, d)
                if longest < self.tolerance or 0.5 * previous < longest < 1e-5:  # or rounding keeps it from shrinking
                    for i in range(r):
                        self.eta[i] += self.slope[i]
                        self.score[i] -= self.weight[i] * self.slope[i]
                    self.find_root()
                    return True
                value, previous = NAN, longest
                continue
            value = value if isfinite(value) else self.penalised(v)
            length, previous = max(min(1, 5 / longest), 0 if is_concave else 0.5 / longest), longest
            for _attempt in range(30):
                for c in range(d):
                    trial[c] = v[c] + length * step[c]
                found = self.penalised(trial)
                if found > value:
                    break
                length *= 0.5
            else:
                return False
            value = found
            memcpy(v, trial, d * sizeof(double))
        return False

    cdef inline void find_root(self) noexcept nogil:
        cdef Py_ssize_t r = self.r, d = self.d, c, e, i
        cdef double reciprocal
        memcpy(self.b, self.a, d * r * sizeof(double))
        for c in range(d):
            reciprocal = 1 / self.lower[c * d + c]
            for e in range(c):
                axpy(-self.lower[c * d + e], self.b + e * r, self.b + c * r, r)
                self.U[e * d + c] = -dot(self.U + e * d, self.lower + c * d, c) * reciprocal
            self.U[c * d + c] = reciprocal
            for i in range(r):
                self.b[c * r + i] *= reciprocal

    cdef inline bint expand(self, Py_ssize_t level) noexcept nogil:
        """From the previous mode, and failing that from zero."""
        cdef double* v = self.modes + level * self.d
        cdef Py_ssize_t _attempt
        self.load(level)
        for _attempt in range(2):
            if self.find_mode(v):
                return True
            memset(v, 0, self.d * sizeof(double))
        return False

    cdef inline double weigh_nodes(self, Py_ssize_t level) noexcept nogil:
        """Find their places, scores and shares, and return the log of the level's integral."""
        cdef Py_ssize_t r = self.r, d = self.d, q, c
        cdef const double* rule = self.nodes + level % self.n_rules * self.n_nodes * d
        cdef double* v
        cdef double top = -INFINITY, total = 0, determinant = 1
        for q in range(self.n_nodes):
            v = self.places + q * d
            for c in range(d):
                v[c] = self.modes[level * d + c] + dot(self.U + c * d, rule + q * d, d)
            self.combine(self.base, self.a, v, self.other)
            self.likelihood.values_and_scores(self.other, self.dispersion, self.spare, self.node_scores + q * r)
            self.shares[q] = self.log_weights[q] - 0.5 * dot(v, v, d) + dot(self.spare, self.ones, r)
            if self.shares[q] > top:
                top = self.shares[q]
        for q in range(self.n_nodes):
            self.shares[q] = exp(self.shares[q] - top) if self.shares[q] > top - 30 else 0
            total += self.shares[q]
        for q in range(self.n_nodes):
            self.shares[q] /= total
        for c in range(d):
            determinant *= self.U[c * d + c]
        return top + log(total * determinant)

    cdef inline void scatter(self, const double* by_row, double* out, Py_ssize_t width) noexcept nogil:
        """From derivatives by base and by a, add those by beta and, if `width` has room, by Lambda."""
        cdef Py_ssize_t r = self.r, d = self.d, i, e, c
        cdef double* row
        for i in range(r):
            for e in range(self.X.start[self.first + i], self.X.start[self.first + i + 1]):
                out[self.X.columns[e]] += self.X.values[e] * by_row[i]
        for i in range(r if width > self.p else 0):
            for e in range(self.Z.start[self.first + i], self.Z.start[self.first + i + 1]):
                row = out + self.p + self.Z.columns[e] * d
                for c in range(d):
                    row[c] += self.Z.values[e] * by_row[(c + 1) * r + i]

    cdef inline void add_score(self, double share, const double* score, const double* v) noexcept nogil:
        cdef Py_ssize_t c
        axpy(share, score, self.by_row, self.r)
        for c in range(self.d):
            axpy(share * v[c], score, self.by_row + (c + 1) * self.r, self.r)

    cdef inline void add_gradient(self, Py_ssize_t level) noexcept nogil:
        cdef Py_ssize_t r = self.r, d = self.d, q, c, e, i, s
        cdef const double* rule = self.nodes + level % self.n_rules * self.n_nodes * d
        cdef double* by_scalars = self.gradient + self.first_scalar
        cdef double* response = self.small
        cdef double* pull = self.small + d
        cdef double* mean = self.means + level * d
        cdef double* v
        cdef double share, whitened
        memset(self.by_row, 0, (d + 1) * r * sizeof(double))
        for c in range(d):
            response[c] = mean[c] = 0
            for e in range(d):
                self.K[c * d + e] = c == e
        for q in range(self.n_nodes):
            share, v = self.shares[q], self.places + q * d
            if not share:
                continue
            self.add_score(share, self.node_scores + q * r, v)
            for c in range(d):
                pull[c] = share * (dot(self.node_scores + q * r, self.a + c * r, r) - v[c])
                response[c], mean[c], whitened = response[c] + pull[c], mean[c] + share * v[c], 0
                for e in range(c + 1):
                    whitened += self.U[e * d + c] * pull[e]
                axpy(whitened, rule + q * d + c, self.K + c * d + c, d - c)
            for s in range(self.likelihood.n_scalars if self.n_nodes > 1 else 0):
                self.combine(self.base, self.a, v, self.other)
                self.likelihood.by_scalar(s, self.other, self.dispersion, self.spare, NULL)
                by_scalars[s] += share * dot(self.spare, self.ones, r)

        memset(self.other, 0, r * sizeof(double))  # through L: it gets minus half of b'K b
        for c in range(d):
            for e in range(c):
                self.K[c * d + e] = self.K[e * d + c]
            self.combine(NULL, self.b, self.K + c * d, self.spare)
            for i in range(r):
                self.other[i] -= 0.5 * self.spare[i] * self.b[c * r + i]
                self.spare[i] *= self.weight[i]
            for e in range(c + 1):
                axpy(-self.U[e * d + c], self.spare, self.by_row + (e + 1) * r, r)
        self.likelihood.weight_slopes(self.eta, self.dispersion, self.other, self.slope, by_scalars)

        for c in range(d):  # through the mode
            response[c] += dot(self.slope, self.a + c * r, r)
            self.has_flat_mode |= dot(self.U + c * d, self.U + c * d, d) > FLAT_MODE
        self.solve(response)
        self.combine(NULL, self.a, response, self.base)
        for i in range(r):
            self.slope[i] -= self.weight[i] * self.base[i]
        self.add_score(1, self.slope, self.modes + level * d)
        for c in range(d):
            axpy(response[c], self.score, self.by_row + (c + 1) * r, r)
        for s in range(self.likelihood.n_scalars):
            self.likelihood.by_scalar(s, self.eta, self.dispersion, self.spare, self.other)
            by_scalars[s] += dot(self.other, self.base, r) + (self.n_nodes == 1) * dot(self.spare, self.ones, r)
        self.scatter(self.by_row, self.gradient, self.size)

    cdef inline double* add_outer(self) noexcept nogil:
        """Add the square of `by_row`, scattered, to `missing`, and clear it. Returns the row of the panel."""
        if self.filled == PANEL:
            dense.add_inner_product(self.panel, self.panel, PANEL, self.width, self.missing)
            self.filled = 0
        cdef double* row = self.panel + self.filled * self.width
        memset(row, 0, self.width * sizeof(double))
        self.scatter(self.by_row, row, self.width)
        memset(self.by_row, 0, (self.d + 1) * self.r * sizeof(double))
        self.filled += 1
        return row

    cdef inline void add_products(self, double share, const double* v, bint with_spread) noexcept nogil:
        cdef Py_ssize_t r = self.r, d = self.d, c, e
        cdef double product
        for c in range(-1, d):
            for e in range(-1, c + 1):
                product = (v[c] if c >= 0 else 1) * (v[e] if e >= 0 else 1)
                if with_spread and e >= 0:
                    product += dot(self.U + c * d, self.U + e * d, d)
                axpy(share * product, self.weight, self.products + ((c + 1) * (d + 1) + e + 1) * r, r)

    cdef inline void moments_by_nodes(self, Py_ssize_t level) noexcept nogil:
        cdef Py_ssize_t r = self.r, d = self.d, q
        cdef double* mean = self.panel + PANEL * self.width
        self.weigh_nodes(level)
        for q in range(self.n_nodes):
            if self.shares[q]:
                self.add_score(self.shares[q], self.node_scores + q * r, self.places + q * d)
        memset(mean, 0, self.width * sizeof(double))
        self.scatter(self.by_row, mean, self.width)
        memset(self.by_row, 0, (d + 1) * r * sizeof(double))
        for q in range(self.n_nodes):
            if self.shares[q]:
                self.add_score(sqrt(self.shares[q]), self.node_scores + q * r, self.places + q * d)
                axpy(-sqrt(self.shares[q]), mean, self.add_outer(), self.width)
                self.combine(self.base, self.a, self.places + q * d, self.other)
                self.likelihood.curvatures(self.other, self.dispersion, self.score, self.weight)
                self.add_products(self.shares[q], self.places + q * d, False)

    cdef inline void moments_at_mode(self, Py_ssize_t level) noexcept nogil:
        """As if the weights were constant. f' is then quadratic in e, and each of its terms is an outer product."""
        cdef Py_ssize_t r = self.r, d = self.d, stride = self.m // SAMPLED + 1, c, e, j
        cdef double scale
        self.add_products(1, self.modes + level * d, True)
        for c in range(d):
            multiply(self.weight, self.b + c * r, self.a + c * r, r)  # a is not needed again
            self.add_score(-1, self.a + c * r, self.modes + level * d)
            for j in range(c + 1):
                axpy(self.U[j * d + c], self.score, self.by_row + (j + 1) * r, r)
            self.add_outer()
        for c in range(d if self.width > self.p and level % stride == 0 else 0):
            for e in range(c + 1):
                scale = sqrt(stride * (0.5 if c == e else 1))
                for j in range(c + 1):
                    axpy(scale * self.U[j * d + e], self.a + c * r, self.by_row + (j + 1) * r, r)
                    axpy(scale * self.U[j * d + c], self.a + e * r, self.by_row + (j + 1) * r, r)
                self.add_outer()

    cdef inline void add_complete(self) noexcept nogil:
        """E[-f''], to the lower triangle of `square`."""
        cdef Py_ssize_t r = self.r, d = self.d, width = self.width, i, row, e, f, c, j
        cdef double* out
        cdef double own
        for i in range(r):
            row = self.first + i
            for e in range(self.X.start[row], self.X.start[row + 1]):
                out, own = self.square + self.X.columns[e] * width, self.X.values[e] * self.products[i]
                for f in range(self.X.start[row], e + 1):
                    out[self.X.columns[f]] += own * self.X.values[f]
            for e in range(self.Z.start[row], self.Z.start[row + (width > self.p)]):
                for c in range(d):
                    out = self.square + (self.p + self.Z.columns[e] * d + c) * width
                    own = self.Z.values[e] * self.products[(c + 1) * (d + 1) * r + i]
                    for f in range(self.X.start[row], self.X.start[row + 1]):
                        out[self.X.columns[f]] += own * self.X.values[f]
                    for j in range(d):
                        own = self.Z.values[e] * self.products[((max(c, j) + 1) * (d + 1) + min(c, j) + 1) * r + i]
                        for f in range(self.Z.start[row], e + 1):
                            out[self.p + self.Z.columns[f] * d + j] += own * self.Z.values[f]

    # All the levels

    cdef double value_at(self, const double* point) noexcept nogil:
        """The gradient comes with it."""
        self.n_evaluations += 1
        memcpy(self.point, point, self.size * sizeof(double))
        self.dispersion = self.likelihood.use_scalars(self.point + self.first_scalar)
        self.tolerance = min(max(4 * self.slack / (self.m * self.d), AT_MODE), ROUGHEST)
        memset(self.gradient, 0, self.size * sizeof(double))
        self.has_flat_mode = False
        cdef double constant = self.likelihood.constant(self.dispersion, self.gradient + self.first_scalar)
        cdef double value = sum_levels(self)
        self.noise = 1e-13 * (fabs(value) + fabs(constant)) + 1e-9 + 0.25 * self.m * self.d * self.tolerance
        if self.has_flat_mode and self.n_nodes == 1:  # the approximation rises without limit, so the search must end
            self.gradient[0] = NAN
        return value + constant if isfinite(value) else -INFINITY

    cdef void sum_curvature(self, Py_ssize_t width, bint is_exact) noexcept nogil:
        """Of the first `width` coordinates, in `square`."""
        self.width, self.filled = width, 0
        if not width:
            return
        memset(self.square, 0, width * width * sizeof(double))
        memset(self.missing, 0, width * width * sizeof(double))
        sum_moments(self, is_exact)
        dense.add_inner_product(self.panel, self.panel, self.filled, width, self.missing)
        axpy(-1, self.missing, self.square, width * width)
        dense.mirror(self.square, width)

    cdef void find_curvature(self, double* out, bint is_exact) noexcept nogil:
        """The scalars' rows are differences of the gradient. The point and its gradient stay as they are."""
        cdef Py_ssize_t n = self.size, first = self.first_scalar, i, j
        cdef double* point = self.missing
        cdef double* gradient = self.missing + n
        cdef double step, slack = self.slack
        self.sum_curvature(first, is_exact)
        for i in range(first):
            memcpy(out + i * n, self.square + i * first, first * sizeof(double))
        memcpy(point, self.point, n * sizeof(double))
        memcpy(gradient, self.gradient, n * sizeof(double))
        for i in range(first, n):
            step = (0.03 if slack else 1e-4) * (point[i] + (0 if i == first and self.is_positive else 0.01))
            point[i] += step
            self.value_at(point)
            point[i] -= step
            for j in range(i + 1):
                out[i * n + j] = out[j * n + i] = (gradient[j] - self.gradient[j]) / step
        memcpy(self.point, point, n * sizeof(double))
        memcpy(self.gradient, gradient, n * sizeof(double))
        self.dispersion = self.likelihood.use_scalars(self.point + first)

    cdef Py_ssize_t find_turns(self) noexcept nogil:
        cdef Py_ssize_t d = self.d, n = self.k * d, count = 0, c, e, j
        cdef const double* loadings = self.point + self.p
        cdef double* turn
        cdef double length
        for c in range(d):
            for e in range(c):
                turn = self.turns + count * n
                memset(turn, 0, n * sizeof(double))
                for j in range(self.k):
                    turn[j * d + c], turn[j * d + e] = loadings[j * d + e], -loadings[j * d + c]
                for j in range(count):
                    axpy(-dot(self.turns + j * n, turn, n), self.turns + j * n, turn, n)
                length = sqrt(dot(turn, turn, n))
                if length > 1e-8:
                    for j in range(n):
                        turn[j] /= length
                    count += 1
        return count

    cdef void differentiate(self, double* gradient, double* curvature) noexcept nogil:
        """Rotations of Lambda get no slope, and a stiff curvature. A ridge on the diagonal makes the rest positive."""
        cdef Py_ssize_t n = self.size, p = self.p, count = self.k * self.d, n_turns = self.find_turns(), t, i, _attempt
        cdef const double* turn
        cdef double stiffness = 0, ridge = 0
        memcpy(gradient, self.gradient, n * sizeof(double))
        for t in range(n_turns):
            turn = self.turns + t * count
            axpy(-dot(turn, gradient + p, count), turn, gradient + p, count)
        if curvature == NULL:
            return
        self.find_curvature(curvature, self.is_exact)
        for i in range(p, p + count):
            stiffness += fabs(curvature[i * n + i]) / count
        for t in range(n_turns):
            turn = self.turns + t * count
            for i in range(count):
                axpy(10 * stiffness * turn[i], turn, curvature + (p + i) * n + p, count)
        for _attempt in range(30):
            memcpy(self.square, curvature, n * n * sizeof(double))
            for i in range(n):
                self.missing[i] = ridge * (fabs(curvature[i * n + i]) + 1e-3 * stiffness * (i < p + count) + 1e-100)
                self.square[i * n + i] += self.missing[i]
            if dense.cholesky(self.square, n):
                break
            ridge = 3 * ridge if ridge else 0.003
        for i in range(n):
            curvature[i * n + i] += 2 * self.missing[i]


cdef cloned_double sum_levels(LatentFactors self) noexcept nogil:
    cdef Py_ssize_t level
    cdef double value = 0
    for level in range(self.m):
        if self.cancelled or not self.expand(level):
            return -INFINITY
        value += self.weigh_nodes(level)
        self.add_gradient(level)
    return value


cdef cloned_void sum_moments(LatentFactors self, bint is_exact) noexcept nogil:
    cdef Py_ssize_t level
    for level in range(self.m):
        if self.cancelled or not self.expand(level):
            return
        memset(self.products, 0, (self.d + 1) ** 2 * self.r * sizeof(double))
        memset(self.by_row, 0, (self.d + 1) * self.r * sizeof(double))
        if is_exact:
            self.moments_by_nodes(level)
        else:
            self.moments_at_mode(level)
        self.add_complete()
