"""Henderson's equations by conjugate gradients, for designs whose Cholesky factor is too large.

C, U and B are as in `pcg`, for the random effects alone. The fixed effects are p more right sides, so their
estimates and covariance are exact. What a factor would give besides is found in one of two ways.

A likelihood uses probes of random signs, the same at all variances, so that it is smooth and repeatable. Then
log det C = log det U U' + the mean of z' log(B) z, and the traces are Hutchinson's, for one factor at a time.
The same solves estimate inv(C) on the pattern of the cross-products, and so the rows' leverages.

A sampler needs no determinant. It writes the effects as their mean + sigma inv(U)' e, and moves the variances with e
held. Their exact density then has log det U U' + e' B e for log det C, and since B is near I, e hardly holds them back.
If the likelihood is not Gaussian, that is only a map from noise to effects, whose Jacobian needs just log det U.
"""

cimport cython
from libc.math cimport INFINITY, NAN, log, sqrt
from libc.stdint cimport uint64_t
from libc.string cimport memcmp, memcpy, memset

from hbcore._native.base.arena cimport Arena, copy_of
from hbcore._native.base.rng cimport Rng, next_bits
from hbcore._native.base.simd cimport axpy, cloned_void, dot
from hbcore._native.base.threads cimport count_parts, first_of_part, run_parts
from hbcore._native.linalg cimport dense
from hbcore._native.linalg.pcg cimport LANES
from hbcore._native.mme.gram cimport Block, Gram, between_levels

import numpy as np

from hbcore._native.mme.layout import lay_out

TOLERANCE = 1e-10  # of the solves for the effects

cdef double ROUGH_TOLERANCE = 1e-6
cdef double STEP_COST = 200  # nanoseconds for each entry of C in one evaluation


cdef void fill_probes(Py_ssize_t n, Py_ssize_t count, Py_ssize_t first, uint64_t seed, double* out) noexcept nogil:
    """LANES of `count` probes, from the `first`: random signs, or if there are enough for that, the unit vectors."""
    cdef Rng rng = Rng(seed, first, 0x9E3779B97F4A7C15ULL, 1)
    cdef Py_ssize_t i, lane, _round
    cdef uint64_t bits
    for _round in range(16):
        next_bits(&rng)
    for i in range(n):
        bits = next_bits(&rng)
        for lane in range(LANES):
            out[i * LANES + lane] = (i == first + lane) if n <= count else 1 - 2.0 * <int>((bits >> lane) & 1)


cdef inline void turn_items(const double* root, Py_ssize_t k, bint transposed, double* x, const Py_ssize_t* places,
                            double* scratch) noexcept nogil:
    """Multiply k items by R or its transpose. They are adjacent if `places` is NULL."""
    cdef Py_ssize_t a, c
    for a in range(k):
        scratch[a] = 0
        for c in range(k):
            scratch[a] += root[c * k + a if transposed else a * k + c] * x[c if places == NULL else places[c]]
    for a in range(k):
        x[a if places == NULL else places[a]] = scratch[a]


cdef cloned_void add_block(Gram gram, const Block* block, Py_ssize_t f, Py_ssize_t g, const double* x, const double* y,
                           double weight, double* on_pattern) noexcept nogil:
    cdef Py_ssize_t height = gram.width[f], width = gram.width[g], level, e, first, stop, other, a, b, i, j, lane
    cdef double[4] sums
    for level in range(gram.n_levels[f]):
        first, stop, other = level, level + 1, level if f == g else 0
        if block.start != NULL:
            first, stop = block.start[level], block.start[level + 1]
        for e in range(first, stop):
            if block.start != NULL:
                other = block.columns[e]
            for a in range(height):
                i = (gram.first[f] + level * height + a) * LANES
                for b in range(width):
                    j = (gram.first[g] + other * width + b) * LANES
                    memset(sums, 0, sizeof(sums))
                    for lane in range(LANES):
                        sums[lane & 3] += x[i + lane] * y[j + lane] + y[i + lane] * x[j + lane]
                    on_pattern[block.offset + (e * height + a) * width + b] += weight * ((sums[0] + sums[2])
                                                                                         + (sums[1] + sums[3]))


cdef inline double own_prior(IterativeEquations self, Py_ssize_t i) noexcept nogil:
    return self.prior[i if self.plan.is_diagonal else self.system.start[i + 1] - 1]


cdef inline void add_prior(IterativeEquations self, Py_ssize_t i) noexcept nogil:
    """Set a row of C. Most priors are diagonal, and their zeros are not read."""
    cdef Py_ssize_t f = self.plan.factor_of_row[i], first = self.system.start[i], last = self.system.start[i + 1] - 1, e
    cdef double* values = self.system.values
    self.data_diagonal[i] = self.data[last]
    if self.data != values:
        memcpy(values + first, self.data + first, (last + 1 - first) * sizeof(double))
    if self.is_proper or f < self.gram.n_random:
        values[last] += own_prior(self, i)
        if self.gram.precisions[f].start != NULL:
            for e in range(first, last):
                values[e] += self.prior[e]


cdef void swap_diagonals(IterativeEquations self) noexcept nogil:
    """Around a product with `data`, if that shares its other entries with C."""
    cdef Py_ssize_t i, last
    if self.data == self.system.values:
        for i in range(self.system.size):
            last = self.system.start[i + 1] - 1
            self.data[last], self.data_diagonal[i] = self.data_diagonal[i], self.data[last]


cdef void scale_rows(void* job, Py_ssize_t part) noexcept nogil:
    scale_part(<IterativeEquations>job, part)


cdef void scale_part(IterativeEquations self, Py_ssize_t part) noexcept nogil:
    """Take some rows of the data from the Gram, times the roots that are scalars."""
    cdef const Py_ssize_t* start = self.system.start
    cdef const int* sources = self.plan.sources
    cdef const int* columns = self.system.columns
    cdef const double* values = self.gram.values
    cdef const double* scales = self.scales
    cdef double* data = self.data
    cdef Py_ssize_t n = self.system.size, n_parts = count_parts(start[n], 0), i, e, f, source
    for i in range(first_of_part(start, n, part, n_parts), first_of_part(start, n, part + 1, n_parts)):
        f = self.plan.factor_of_row[i]
        for e in range(start[i], start[i + 1]):
            data[e] = values[max(sources[e], 0)] * (sources[e] >= 0) * scales[i] * scales[columns[e]]
        if self.prior_sources[f] != NULL and self.plan.is_diagonal:
            self.prior[i] = self.gram.precisions[f].values[self.prior_sources[f][i - self.plan.first_row[f]]]
        elif self.prior_sources[f] != NULL:
            for e in range(start[i], start[i + 1]):
                source = self.prior_sources[f][e - start[self.plan.first_row[f]]]
                self.prior[e] = self.gram.precisions[f].values[source] if source >= 0 else 0
        if not self.has_blocks:
            add_prior(self, i)


cpdef double tolerance_for(double strength, double tolerance) noexcept nogil:
    """At most `tolerance`, for effects whose data are `strength` times as precise as their prior.

    Only the priors tell a rise in one factor's effects from a fall in another's. So B has an eigenvalue near
    1 / strength, and a residual that is not well below it leaves that shift unfound.
    """
    return min(tolerance, max(1e-3 / max(strength, 1), 1e-16))


cdef double tightened(IterativeEquations self, double tolerance) noexcept nogil:
    """For the second strongest factor, whose prior decides a shift between it and the strongest."""
    cdef double strongest = INFINITY if self.gram.n_random < self.gram.n_factors and not self.is_proper else 1
    cdef double second = 1, total, prior
    cdef Py_ssize_t f, first, i
    for f in range(self.gram.n_random if self.system.n_active else 0):
        total, prior, first = 0, 0, self.plan.first_row[f]
        for i in range(first + 1, first + 1 + self.gram.n_levels[f] * self.gram.width[f]):
            total += self.system.values[self.system.start[i] - 1]
            prior += own_prior(self, i - 1)
        second, strongest = max(second, min(strongest, total / prior)), max(strongest, total / prior)
    return tolerance_for(second, tolerance)


cdef inline double* residual_of(IterativeEquations self, Py_ssize_t column) noexcept nogil:
    """What the solve left of a side. The residuals are stored after the sides."""
    return self.sides + (self.gram.size - self.system.size + 1 + column) * self.system.size


cdef double inverse_form(IterativeEquations self, Py_ssize_t a, Py_ssize_t b) noexcept nogil:
    """Side a times inv(C) times side b, with an error that is the product of the two solves' errors.

    It cancels nearly all of X'WX where a factor with a large variance spans a fixed effect, as any does the intercept.
    """
    cdef Py_ssize_t n = self.system.size
    cdef double form = dot(self.sides + a * n, self.solved + b * n, n)
    return form + dot(self.solved + a * n, residual_of(self, b), n) if self.system.n_active else form


cdef Equations equations_for(Layout layout, Gram gram):
    """Those of the layout's solver."""
    return IterativeEquations(layout, gram) if isinstance(layout, IterativeLayout) else Equations(layout, gram)


@cython.final
cdef class IterativeLayout(Layout):
    """Its `pattern` is that of the fixed effects alone. See `hbcore.mixed.form.solvers.lay_out_iteratively`."""

    def __init__(self, Gram gram not None, lower, prior, order, list relations not None):
        cdef Py_ssize_t n = gram.first[gram.n_factors], f
        self.arena, self.gram, self.lead, self.members = Arena(), gram, -1, tuple(range(gram.n_factors))
        self.pattern, self.cost = lay_out(gram, []).pattern, STEP_COST * lower.nnz + 3e6
        self.lower, self.order, self.relations = lower, order, relations
        self.sources = self.arena.hold_ints(lower.data, lower.nnz)
        self.is_diagonal = not any([isinstance(each, tuple) for each in gram.relations])
        self.n_prior = n if self.is_diagonal else lower.nnz
        self.prior = self.arena.hold_doubles(prior, self.n_prior)
        factors = np.repeat(np.arange(gram.n_factors), [m * k for m, k in gram.shapes[:gram.n_factors]])[order]
        self.equation_of_row, self.factor_of_row = self.arena.hold_ints(order, n), self.arena.hold_ints(factors, n)
        self.first_row = self.arena.offsets(gram.n_factors)
        self.related = <void**>self.arena.zeros(gram.n_factors * sizeof(void*))
        for f in range(gram.n_factors):
            self.first_row[f] = np.argmax(factors == f)
            if relations[f] is not None:
                self.related[f] = <void*><Pcg?>relations[f]

    def without_flat(self):
        if self.random_part is None and self.gram.n_random < self.gram.n_factors:
            prior = copy_of(self.prior, self.n_prior)
            self.random_part = IterativeLayout(self.gram, self.lower, prior, self.order, self.relations)
            (<IterativeLayout>self.random_part).leaves_out_flat = True
        return self if self.random_part is None else self.random_part


@cython.final
cdef class IterativeEquations(Equations):
    """For a sampler, until `use_probes` is called. `invert` gives blocks only along with `on_pattern`."""

    def __init__(self, IterativeLayout layout not None, Gram gram=None):
        cdef Py_ssize_t n = layout.lower.shape[0], p = layout.pattern.border
        Equations.__init__(self, layout, gram)
        lower = layout.lower
        self.plan, self.n_effects, self.tolerance = layout, n + p, 100 * TOLERANCE
        self.system = Pcg(type(lower)((np.empty(lower.nnz), lower.indices, lower.indptr), shape=lower.shape))
        self.data = self.system.values if layout.is_diagonal else self.arena.doubles(lower.nnz)
        self.data_diagonal, self.right_side = self.arena.doubles(n), self.arena.doubles(n + p)
        self.is_probed, self.prior, self.is_proper = True, layout.prior, layout.leaves_out_flat
        for f in range(self.gram.n_random, self.gram.n_factors):
            self.roots[f][0] = not layout.leaves_out_flat
        self.prior_sources = <int**>self.arena.zeros(self.gram.n_factors * sizeof(int*))
        for f, (own, first) in enumerate(zip(self.gram.relations, layout.gram.relations)):
            if isinstance(own, np.ndarray) or own is not first:  # a precision that may change
                self.follow_precision(f)
        self.sides, self.solved = self.arena.doubles(2 * (p + 1) * n), self.arena.doubles((p + 1) * n)
        self.scales, self.held, self.signs = self.arena.doubles(n), self.arena.doubles(n), self.arena.doubles(n * LANES)
        self.n_traces = sum([k * k for _, k in self.gram.shapes[:self.gram.n_factors]])
        self.scratch, self.sampled_roots = self.arena.doubles(3 * self.n_traces), self.arena.doubles(self.n_traces)

    cdef int follow_precision(self, Py_ssize_t f) except -1:
        """Find where the factor's precision holds each entry of its rows, or -1."""
        cdef Py_ssize_t m = self.gram.n_levels[f], k = self.gram.width[f], first = self.plan.first_row[f]
        lower, relation = self.plan.lower, self.gram.relations[f]
        if self.prior == self.plan.prior:
            self.prior = self.arena.hold_doubles(copy_of(self.plan.prior, self.plan.n_prior), self.plan.n_prior)
        start, equations = lower.indptr[first:first + m * k + 1], self.plan.order.astype(np.int64) - self.gram.first[f]
        if self.plan.is_diagonal:
            self.prior_sources[f] = self.arena.hold_ints(equations[first:first + m * k] // k, m * k)
            return 0
        rows = equations[first:first + m * k].repeat(np.diff(start))
        columns = equations[lower.indices[start[0]:start[m * k]]]
        keys = np.arange(m) * (m + 1)
        if isinstance(relation, tuple):
            keys = np.arange(m).repeat(np.diff(relation[0].indptr)) * m + relation[0].indices
        order, wanted = keys.argsort(), rows // k * m + columns // k
        sources = order.take(keys[order].searchsorted(wanted), mode="clip")
        is_own = (columns >= 0) & (columns < m * k) & (rows % k == columns % k) & (keys[sources] == wanted)
        self.prior_sources[f] = self.arena.hold_ints(np.where(is_own, sources, -1).astype(np.intc), len(sources))
        return 0

    def use_probes(self, Py_ssize_t count, double trace_tolerance):
        if count <= 0 or count % LANES:
            raise ValueError(f"the number of probes must be a multiple of {LANES}")
        self.n_probes, self.tolerance, self.trace_tolerance = count, TOLERANCE, trace_tolerance
        self.samples = self.arena.doubles(count * self.n_traces)
        if self.pair == NULL and self.gram is not self.plan.gram:
            self.pair = self.arena.doubles(2 * LANES * self.gram.size)

    def solve_only(self):
        """From now on the determinant is the preconditioner's, and there are no traces, which spares a copy of C."""
        self.data, self.only_solves = self.system.values, True

    cdef void turn(self, bint transposed, double* x) noexcept nogil:
        """Multiply a vector over the rows by R or its transpose."""
        cdef Py_ssize_t f, k, level
        for f in range(self.gram.n_factors):
            k = self.gram.width[f]
            for level in range(self.gram.n_levels[f]):
                if k == 1:
                    x[self.plan.first_row[f] + level] *= self.roots[f][0]
                else:
                    turn_items(self.roots[f], k, transposed, x + self.plan.first_row[f] + level * k, NULL, self.scratch)

    cdef void assemble(self) noexcept nogil:
        cdef Py_ssize_t n = self.system.size, n_parts = count_parts(self.system.start[n], 0), i, f
        for i in range(n):
            f = self.plan.factor_of_row[i]
            self.scales[i] = self.roots[f][0] if self.gram.width[f] == 1 else 1
        run_parts(scale_rows, <void*>self, n_parts)
        if not self.has_blocks:
            return
        i = 0
        while i < n:
            self.turn_blocks(i, self.plan.factor_of_row[i])
            i += self.gram.width[self.plan.factor_of_row[i]]
        for i in range(n):
            add_prior(self, i)

    cdef void turn_blocks(self, Py_ssize_t row, Py_ssize_t f) noexcept nogil:
        """Apply the roots wider than one to a level's rows, which meet the same columns before their own."""
        cdef const Py_ssize_t* start = self.system.start + row
        cdef Py_ssize_t k = self.gram.width[f], n_before = start[1] - start[0] - 1, e = 0, g, a, b
        cdef double* own = self.scratch + k * k
        while e < n_before:
            g = self.plan.factor_of_row[self.system.columns[start[0] + e]]
            if self.gram.width[g] > 1:
                for a in range(k):
                    turn_items(self.roots[g], self.gram.width[g], True, self.data + start[a] + e, NULL, self.scratch)
            e += self.gram.width[g]
        if k == 1:
            return
        for e in range(n_before):
            turn_items(self.roots[f], k, True, self.data + e, start, self.scratch)
        for a in range(k):
            memcpy(own + a * k, self.data + start[a] + n_before, (a + 1) * sizeof(double))
        dense.mirror(own, k)
        dense.multiply(self.roots[f], True, own, False, k, self.scratch)
        dense.multiply(self.scratch, False, self.roots[f], False, k, own)
        for a in range(k):
            for b in range(a + 1):
                self.data[start[a] + n_before + b] = own[a * k + b]

    cdef void load(self, const double* right_side) noexcept nogil:
        self.is_solved &= memcmp(self.right_side, right_side, self.gram.size * sizeof(double)) == 0
        memcpy(self.right_side, right_side, self.gram.size * sizeof(double))

    cdef void set_side(self, Py_ssize_t column) noexcept nogil:
        cdef Py_ssize_t n = self.system.size, p = self.gram.size - n, f, first, i
        cdef double* side = self.sides + column * n
        cdef const double* source
        for f in range(self.gram.n_factors):
            source = self.right_side
            if column:
                source = self.gram.values_of(f, self.gram.n_factors) + column - 1 - self.gram.first[f] * p
            first = self.plan.first_row[f]
            for i in range(first, first + self.gram.n_levels[f] * self.gram.width[f]):
                side[i] = source[self.plan.equation_of_row[i] * (p if column else 1)]
        self.turn(True, side)

    cdef bint solve_sides(self, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
        cdef Py_ssize_t n = self.system.size, lanes, count, lane, first, i
        cdef double* residual
        cdef double tolerance = tightened(self, self.tolerance)
        while start < stop:
            lanes = LANES if stop - start > 4 else 4 if stop - start > 2 else stop - start
            count = min(lanes, stop - start)
            for lane in range(count):
                self.set_side(start + lane)
            for i in range(n):
                for lane in range(lanes):
                    self.system.rhs[i * lanes + lane] = self.sides[(start + lane) * n + i] if lane < count else 0
            if not self.system.iterate(lanes, tolerance, NULL):
                return False
            if self.system.n_active:
                self.system.multiply(self.system.values, lanes, self.system.solution, self.system.image)
            for lane in range(count):
                first, residual = (start + lane) * n, residual_of(self, start + lane)
                for i in range(n):
                    self.solved[first + i] = self.system.solution[i * lanes + lane]
                for i in range(n if self.system.n_active else 0):
                    residual[i] = self.sides[first + i] - self.system.image[i * lanes + lane]
            start += count
        return True

    cdef bint factor(self, const double* fixed_precision, double weight) noexcept nogil:
        if self.reduced.cancelled != NULL:
            self.system.cancelled = self.reduced.cancelled
        self.assemble()
        self.is_solved = False
        return self.system.precondition() and (self.effects_only or self.complete(fixed_precision, weight))

    cdef bint complete(self, const double* fixed_precision, double weight) noexcept nogil:
        """The fixed effects' root and the determinant, which take several solves each."""
        cdef Py_ssize_t n = self.system.size, p = self.gram.size - n, a, b
        cdef double* square = self.fixed_root()
        self.is_solved = self.solve_sides(0, p + 1)
        if not self.is_solved:
            return False
        memcpy(square, self.gram.values_of(self.gram.n_factors, self.gram.n_factors), p * p * sizeof(double))
        for a in range(p):
            for b in range(a + 1):
                square[a * p + b] -= inverse_form(self, a + 1, b + 1)
        if fixed_precision != NULL:
            axpy(weight, fixed_precision, square, p * p)
            self.deviation = sqrt(weight)
        if not dense.cholesky(square, p):
            return False
        if self.is_map or self.only_solves:
            self.excess = 0
        elif self.n_probes == 0:
            memcpy(self.system.rhs, self.held, n * sizeof(double))
            self.system.unwhiten(1, self.system.rhs)
            self.system.multiply(self.system.values, 1, self.system.rhs, self.system.image)
            self.excess = dot(self.system.rhs, self.system.image, n)
        elif not self.find_excess():
            return False
        self.log_determinant = self.system.log_determinant + self.excess
        for a in range(self.gram.n_factors):
            self.log_determinant -= self.gram.width[a] * self.gram.precisions[a].log_determinant
        for a in range(p):
            self.log_determinant += 2 * log(square[a * p + a])
        return True

    cdef bint find_excess(self) noexcept nogil:
        """From one batch of probes, which is enough to guard a step."""
        cdef Py_ssize_t n = self.system.size, lane
        cdef double[LANES] forms
        cdef double total = 0, squares = 0
        fill_probes(n, LANES, 0, self.gram.n_factors, self.signs)
        if not self.system.find_log_forms(self.signs, forms):
            return False
        for lane in range(LANES):
            total, squares = total + forms[lane], squares + forms[lane] * forms[lane]
        self.excess = total if n <= LANES else total / LANES
        self.noise = 0.5
        if n > LANES:
            self.noise += 2 * sqrt(max(squares - total * total / LANES, 0) / (LANES * (LANES - 1)))
        return True

    cdef double forward(self, const double* fixed_side, double weight) noexcept nogil:
        cdef Py_ssize_t n = self.system.size, p = self.gram.size - n, a
        self.is_solved, self.holds_fixed = self.is_solved or self.solve_sides(0, 1), False
        if not self.is_solved:
            self.solved[0] = NAN
        for a in range(p):
            self.forwarded[a] = self.right_side[n + a] - inverse_form(self, a + 1, 0)
        if fixed_side != NULL:
            axpy(weight, fixed_side, self.forwarded, p)
        dense.solve_lower(self.fixed_root(), p, self.forwarded, 1)
        return inverse_form(self, 0, 0) + dot(self.forwarded, self.forwarded, p)

    cdef void forward_roughly(self) noexcept nogil:
        cdef double tolerance = self.tolerance
        self.tolerance = max(tolerance, ROUGH_TOLERANCE)
        self.forward(NULL, 0)
        self.tolerance, self.is_solved = tolerance, False

    cdef void hold_fixed(self) noexcept nogil:
        Equations.hold_fixed(self)
        self.holds_fixed = True

    cdef void backward(self, const double* noise, double* u, double* v) noexcept nogil:
        cdef Py_ssize_t n = self.system.size, p = self.gram.size - n, i
        cdef double* effects = self.signs
        memcpy(u + n, self.forwarded, p * sizeof(double))
        memcpy(effects, self.solved, n * sizeof(double))
        if self.is_map:
            axpy(1, noise, u + n, p)
            memcpy(effects, noise + p, n * sizeof(double))
            self.system.unwhiten(1, effects)
            axpy(1, self.solved, effects, n)
        elif noise != NULL and self.system.draw(1, noise + p, self.tolerance):
            axpy(1, noise, u + n, p)
            axpy(1, self.system.solution, effects, n)
            self.system.whiten(self.system.solution, self.held)
            for i in range(n):
                self.held[i] /= self.deviation
        if not self.holds_fixed:
            dense.solve_upper(self.fixed_root(), p, u + n, 1)
            for i in range(p):
                axpy(-u[n + i], self.solved + (i + 1) * n, effects, n)
        if v != NULL:
            memcpy(v + n, u + n, p * sizeof(double))
            for i in range(n):
                v[self.plan.equation_of_row[i]] = effects[i]
        self.turn(False, effects)
        for i in range(n):
            u[self.plan.equation_of_row[i]] = effects[i]

    cdef void find_noise(self, const double* v, double* noise) noexcept nogil:
        """The inverse of the map, after `forward`."""
        cdef Py_ssize_t n = self.system.size, p = self.gram.size - n, i, a
        cdef const double* root = self.fixed_root()
        cdef double* deviations = self.signs
        for i in range(n):
            deviations[i] = v[self.plan.equation_of_row[i]] - self.solved[i]
        for a in range(p):
            axpy(v[n + a], self.solved + (a + 1) * n, deviations, n)
            noise[a] = -self.forwarded[a]
            axpy(v[n + a], root + a * p, noise, a + 1)
        self.system.whiten(deviations, noise + p)

    cdef void whiten_side(self, const double* side, const double* prior_side, double* out) noexcept nogil:
        """The transpose of the map."""
        cdef Py_ssize_t n = self.system.size, p = self.gram.size - n, i
        cdef double* by_row = out + p
        for i in range(n):
            by_row[i] = side[self.plan.equation_of_row[i]]
        self.turn(True, by_row)
        for i in range(n):
            by_row[i] += prior_side[self.plan.equation_of_row[i]]
        for i in range(p):
            out[i] = side[n + i] + prior_side[n + i] - dot(self.solved + (i + 1) * n, by_row, n)
        dense.solve_lower(self.fixed_root(), p, out, 1)
        self.system.uncolour(by_row)

    cdef void invert(self, bint with_fixed, double** blocks, double** traces, double* on_pattern) noexcept nogil:
        cdef Py_ssize_t f, k, a, b, probe, offset = 0
        cdef double* sample
        if on_pattern != NULL:
            memset(on_pattern, 0, self.gram.n_values * sizeof(double))
        # A flat factor has no trace to find, but it has a part in the inverse.
        for f in range(self.gram.n_random if on_pattern == NULL or self.plan.leaves_out_flat else self.gram.n_factors):
            k = self.gram.width[f]
            memcpy(self.sampled_roots + offset, self.roots[f], k * k * sizeof(double))
            memset(traces[f], 0, k * k * sizeof(double))
            if not self.sample_trace(f, self.samples + offset, blocks[f], on_pattern):
                traces[f][0] = NAN
            for probe in range(self.n_probes):
                sample = self.samples + probe * self.n_traces + offset
                for a in range(k):
                    for b in range(a):
                        sample[a * k + b] = sample[b * k + a] = (sample[a * k + b] + sample[b * k + a]) / 2
                axpy(1.0 / self.n_probes, sample, traces[f], k * k)
            offset += k * k
        if with_fixed:
            self.subtract_fixed(traces, on_pattern)

    cdef bint sample_trace(self, Py_ssize_t f, double* samples, double* blocks, double* on_pattern) noexcept nogil:
        """I - K inv(C) = R' Z'WZ R inv(C), which keeps its digits when a variance is near zero.

        With K near M M', the probes M z and inv(M)' z make the variance of a sample at most Fisher's information.
        If K = I and the data outweigh it, the left side loses no digits, and needs no product with the data.
        """
        cdef Py_ssize_t m = self.gram.n_levels[f], k = self.gram.width[f], count = self.n_probes
        cdef Py_ssize_t offset = self.plan.first_row[f] * LANES, batch, level, lane, a, b
        cdef double[LANES] sums
        cdef double* coloured = self.system.image
        cdef double* product
        cdef double strength
        cdef bint is_plain = f < self.gram.n_random and self.gram.precisions[f].values == NULL and count < m
        if on_pattern != NULL:
            memset(blocks, 0, m * k * k * sizeof(double))
        for batch in range((min(count, m) + LANES - 1) // LANES):
            for b in range(k):
                fill_probes(m, count, batch * LANES, f + (self.seed << 32), self.signs)
                if self.plan.related[f] == NULL:
                    memcpy(coloured, self.signs, m * LANES * sizeof(double))
                else:
                    (<Pcg>self.plan.related[f]).colour(LANES, self.signs, coloured)
                    (<Pcg>self.plan.related[f]).unwhiten(LANES, self.signs)
                memset(self.system.rhs, 0, self.system.size * LANES * sizeof(double))
                strength = 0
                for level in range(m):
                    memcpy(self.system.rhs + offset + (level * k + b) * LANES, coloured + level * LANES, sizeof(sums))
                    strength += self.data_diagonal[self.plan.first_row[f] + level * k + b] / m
                if is_plain and strength > 1 and k == 1 and on_pattern == NULL:
                    if not self.system.find_inverse_forms(tightened(self, self.trace_tolerance), sums):
                        return False
                    for lane in range(LANES):
                        samples[(batch * LANES + lane) * self.n_traces] = m - sums[lane]
                    continue
                if not self.system.iterate(LANES, self.trace_tolerance * sqrt(min(strength, 1)), NULL):
                    return False
                if on_pattern != NULL:
                    self.sample_inverse(f, b, 1 if m <= count else 1.0 / count, blocks, on_pattern)
                product = self.system.solution if is_plain and strength > 1 else self.system.image
                if product == self.system.image:
                    swap_diagonals(self)
                    self.system.multiply(self.data, LANES, self.system.solution, product)
                    swap_diagonals(self)
                for a in range(k):
                    memset(sums, 0, sizeof(sums))
                    for level in range(m):
                        for lane in range(LANES):
                            sums[lane] += (self.signs[level * LANES + lane]
                                           * product[offset + (level * k + a) * LANES + lane])
                    for lane in range(LANES):
                        samples[(batch * LANES + lane) * self.n_traces + a * k + b] = (
                            sums[lane] if product == self.system.image else m * (a == b) - sums[lane])
        if m <= count:  # the unit vectors' sum is exact
            for a in range(k * k):
                strength = 0
                for level in range(m):
                    strength += samples[level * self.n_traces + a]
                for level in range(count):
                    samples[level * self.n_traces + a] = strength
        return True

    cdef void sample_inverse(self, Py_ssize_t f, Py_ssize_t b, double weight, double* blocks,
                             double* on_pattern) noexcept nogil:
        """A solution times its probe, in `signs`, has as its mean the columns of inv(C) for f's b-th effects."""
        cdef Py_ssize_t size = self.gram.size, g, k, level, row, a, c
        cdef double* solved = self.pair
        cdef double* probed = self.pair + size * LANES
        cdef const double* own
        cdef double product
        memset(self.pair, 0, 2 * size * LANES * sizeof(double))
        for g in range(self.gram.n_factors):
            k = self.gram.width[g]
            for level in range(self.gram.n_levels[g]):
                row = self.plan.first_row[g] + level * k
                own, row = self.system.solution + row * LANES, self.plan.equation_of_row[row]
                for a in range(k):
                    for c in range(k):
                        axpy(self.roots[g][a * k + c], own + c * LANES, solved + (row + a) * LANES, LANES)
                    if g == f:
                        axpy(self.roots[g][a * k + b], self.signs + level * LANES, probed + (row + a) * LANES, LANES)
                        product = weight / 2 * dot(own + a * LANES, self.signs + level * LANES, LANES)
                        blocks[(row - self.gram.first[f] + a) * k + b] += product
                        blocks[(row - self.gram.first[f] + b) * k + a] += product
        self.add_products(solved, probed, weight, on_pattern)

    cdef void add_products(self, const double* x, const double* y, double weight, double* on_pattern) noexcept nogil:
        """Add weight (x y' + y x') / 2, summed over the lanes, wherever the Gram has a value."""
        cdef Py_ssize_t f, g
        for f in range(self.gram.n_factors + 1):
            for g in range(f, self.gram.n_factors + 1):
                add_block(self.gram, self.gram.block(f, g), f, g, x, y, weight / 2, on_pattern)
            if f < self.gram.n_factors and between_levels(self.gram, f).n_entries:
                add_block(self.gram, between_levels(self.gram, f), f, f, x, y, weight / 2, on_pattern)

    cdef void subtract_fixed(self, double** traces, double* on_pattern) noexcept nogil:
        """The fixed effects add H H' to inv(C), where H = inv(C) R' Z'WX inv(fixed_root)'."""
        cdef Py_ssize_t n = self.system.size, p = self.gram.size - n, column, i, f, k, a, b
        cdef double* half = self.system.rhs
        cdef double* related = self.system.image
        cdef bint any_related = False
        for f in range(self.gram.n_factors):
            any_related |= self.gram.precisions[f].start != NULL
        for column in range(p):
            memset(self.solution, 0, p * sizeof(double))
            self.solution[column] = 1
            dense.solve_upper(self.fixed_root(), p, self.solution, 1)
            memset(half, 0, n * sizeof(double))
            for a in range(column + 1):
                axpy(self.solution[a], self.solved + (a + 1) * n, half, n)
            if any_related:
                self.system.multiply(self.prior, 1, half, related)
            else:
                for i in range(n):
                    related[i] = own_prior(self, i) * half[i]
            for f in range(self.gram.n_factors):
                k = self.gram.width[f]
                for i in range(self.gram.n_levels[f]):
                    for a in range(k):
                        for b in range(k):
                            traces[f][a * k + b] -= (related[self.plan.first_row[f] + i * k + a]
                                                     * half[self.plan.first_row[f] + i * k + b])
            if on_pattern == NULL:
                continue
            if column % LANES == 0:
                memset(self.pair, 0, self.gram.size * LANES * sizeof(double))
            self.turn(False, half)
            for i in range(n):
                self.pair[self.plan.equation_of_row[i] * LANES + column % LANES] = -half[i]
            for a in range(p):
                self.pair[(n + a) * LANES + column % LANES] = self.solution[a]
            if column % LANES == LANES - 1 or column == p - 1:
                self.add_products(self.pair, self.pair, 1, on_pattern)

    def trace_samples(self):
        """As of the latest gradient, with the factors' matrices side by side: R, and each probe's traces."""
        return copy_of(self.sampled_roots, self.n_traces), copy_of(self.samples, (self.n_probes, self.n_traces))

    def fixed_solutions(self):
        """inv(C) R' Z'WX, transposed."""
        return copy_of(self.solved + self.system.size, (self.gram.size - self.system.size, self.system.size))
