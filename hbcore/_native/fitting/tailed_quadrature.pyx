"""Quadrature for a GLMM whose only random term is one heavy-tailed column.

A level with no events has a likelihood that is flat on one side. A normal cavity cuts that side off, and with it much
of the evidence for heavy tails. So here expectation propagation only places the nodes: the trapezoid rule in t, at
v = mean + sd sinh(t + t^3 / 20), reaches thousands of sds with few of them (Takahasi and Mori, 1974).
"""

cimport cython
from libc.math cimport INFINITY, M_PI, cosh, exp, isfinite, log, sinh, sqrt
from libc.string cimport memset

from hbcore._native.base.simd cimport axpy
from hbcore._native.families.tilted cimport Item, tilt
from hbcore._native.fitting.laplace cimport Laplace
from hbcore._native.fitting.tailed_effects cimport N_SCORES, TailedEffects, scores_of

cdef enum:
    N_NODES = 61

cdef double STEP = 0.15
cdef double FARTHEST = 300  # linear predictor, beyond which a likelihood is flat or zero


@cython.final
cdef class TailedQuadrature(TailedEffects):
    cdef Laplace glmm
    cdef double* nodes   # this and the next are indexed [node][level]
    cdef double* shares  # of each level's integral
    cdef double* scores  # of the mixture, indexed [node][level][score]
    cdef double* sums

    def __init__(self, Laplace inner not None, *arguments):
        TailedEffects.__init__(self, inner, *arguments)
        if self.gram.n_random != 1 or self.gram.width[0] != 1 or inner.stacked_rows.n > inner.likelihood.n_observations:
            raise ValueError("quadrature needs a single random term of one column, and one linear predictor")
        cdef Py_ssize_t m = self.gram.n_levels[0]
        self.glmm, self.sums = inner, self.arena.doubles(m)
        self.nodes, self.shares = self.arena.doubles(N_NODES * m), self.arena.doubles(N_NODES * m)
        self.scores = self.arena.doubles(N_NODES * m * N_SCORES)

    cdef void move_to_node(self, Py_ssize_t q) noexcept nogil:
        """change = the linear predictor at node q. The inner fixed part includes the sites' means."""
        cdef const int* codes = self.glmm.rows.entry_of_row(0, 0)
        cdef const double* nodes = self.nodes + q * self.gram.n_levels[0]
        cdef double root = self.equations.roots[0][0], effect
        cdef Py_ssize_t i
        for i in range(self.glmm.rows.n):
            effect = self.glmm.rows.columns[0][i] * (root * nodes[codes[i]] - self.inner.prior_mean[codes[i]])
            self.glmm.change[i] = min(max(self.glmm.fixed_part[i] + effect, -FARTHEST), FARTHEST)

    cdef double value_at(self, const double* point) noexcept nogil:
        cdef double value = TailedEffects.value_at(self, point), point_mass = 0, t, spread, largest, total
        if not isfinite(value) or self.terms[0].rank == 0:  # with no variance, propagation is exact
            return value
        cdef Py_ssize_t m = self.gram.n_levels[0], q, j, i
        cdef const int* codes = self.glmm.rows.entry_of_row(0, 0)
        cdef const double* information = self.gram.values_of(0, 0)
        cdef double variance = self.equations.roots[0][0] ** 2
        cdef double* shares
        cdef Item item
        for q in range(N_NODES):
            t, shares = STEP * (q - N_NODES // 2), self.shares + q * m
            for j in range(m):
                spread = 1 / sqrt(self.tails[0].precisions[j] + variance * information[j])
                self.nodes[q * m + j] = self.v[j] + spread * sinh(t + t ** 3 / 20)
                tilt(&self.tails[0].gig, self.nodes + q * m + j, &point_mass, 1, &item, NULL, NULL)
                shares[j] = item.log_mass + log(STEP * spread * cosh(t + t ** 3 / 20) * (1 + 3 * t * t / 20))
                scores_of(self.tails, &item, self.scores + (q * m + j) * N_SCORES)
            self.move_to_node(q)
            self.glmm.likelihood.values(self.glmm.change, self.glmm.dispersion, self.glmm.first_spare)
            for i in range(self.glmm.rows.n):
                shares[codes[i]] += self.glmm.first_spare[i]
        value = self.glmm.likelihood.constant(self.glmm.dispersion, NULL)
        for j in range(m):
            largest, total = -INFINITY, 0
            for q in range(N_NODES):
                if self.shares[q * m + j] > largest:
                    largest = self.shares[q * m + j]
            for q in range(N_NODES):
                t = self.shares[q * m + j] - largest
                self.shares[q * m + j] = exp(t) if t > -100 else 0
                total += self.shares[q * m + j]
            for q in range(N_NODES):
                self.shares[q * m + j] /= total
            value += largest + log(total) - self.tails[0].gig.log_constant - 0.5 * log(2 * M_PI)
        return value

    cdef void differentiate(self, double* gradient, double* curvature) noexcept nogil:
        """The means of the scores under each level's posterior. Propagation lends its curvature."""
        cdef Py_ssize_t n = self.glmm.rows.n, m = self.gram.n_levels[0], q, j, k, i
        cdef const int* codes = self.glmm.rows.entry_of_row(0, 0)
        cdef double* by_row = self.glmm.slope
        cdef double* spare = self.glmm.first_spare
        cdef const double* shares
        cdef double by_root = 0
        if curvature != NULL or self.terms[0].rank == 0:
            TailedEffects.differentiate(self, gradient, curvature)
        if self.terms[0].rank == 0:
            return
        memset(by_row, 0, n * sizeof(double))
        memset(gradient, 0, self.cone.size * sizeof(double))
        self.glmm.likelihood.constant(self.glmm.dispersion, gradient + 1)
        for q in range(N_NODES):
            shares = self.shares + q * m
            self.move_to_node(q)
            self.glmm.likelihood.scores(self.glmm.change, self.glmm.dispersion, spare)
            for i in range(n):
                spare[i] = shares[codes[i]] * spare[i] if shares[codes[i]] else 0
            axpy(1, spare, by_row, n)
            self.glmm.rows.project(0, NULL, spare, self.sums)
            for j in range(m):
                by_root += self.sums[j] * self.nodes[q * m + j]
                axpy(shares[j], self.scores + (q * m + j) * N_SCORES + 1, gradient + self.first, self.n_own)
            for k in range(self.glmm.likelihood.n_scalars):
                self.glmm.likelihood.by_scalar(k, self.glmm.change, self.glmm.dispersion, spare, NULL)
                for i in range(n):
                    gradient[1 + k] += shares[codes[i]] * spare[i] if shares[codes[i]] else 0
        gradient[0] = by_root / (2 * self.equations.roots[0][0])
        self.glmm.write_fixed_gradient(by_row, gradient + self.n_own)
        self.restrict_gradient(gradient)
