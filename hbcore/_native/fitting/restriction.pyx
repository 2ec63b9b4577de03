"""What REML adds to a GLMM's log-likelihood: -log det(X' inv(V) X) / 2 over the mean's X (Cox and Reid, 1987).

V has the expected weights at a frozen predictor, so it moves only with the variances, the dispersion and the shapes.
The determinant is that of all the equations over that of the random effects' own, and so is its gradient.
"""

cimport cython
from libc.math cimport INFINITY, log, sqrt
from libc.string cimport memcpy, memset

from hbcore._native.base.arena cimport Arena, copy_of
from hbcore._native.base.simd cimport axpy
from hbcore._native.families.row_likelihood cimport RowLikelihood
from hbcore._native.fitting.laplace cimport Laplace
from hbcore._native.mme.equations cimport Equations
from hbcore._native.mme.iterative cimport IterativeEquations
from hbcore._native.mme.rows cimport Rows

import numpy as np

cdef double RIDGE = 1e-11  # of a row's weight. It serves a level that has none, and the further columns of X.
N_PROBES, TRACE_TOLERANCE = 64, 1e-6  # of the iterative solver; both determinants get the same probes


@cython.final
cdef class Restriction(Laplace):
    """The likelihood holds its further predictors, and has the expected weights as its own.

    `start` is the point at which the `effects` were frozen. The mean has `n_mean` coefficients. `constant` is added.
    """

    cdef Rows mean_rows
    cdef double* frozen  # the stacked predictors, without their offsets
    cdef double* moved   # the point, with beta measured from the start's
    cdef double* identity
    cdef double* random_gradient
    cdef double ridge, constant
    cdef RowLikelihood first_term, second_term

    def __init__(self, layout, gram, blocks, Rows rows not None, likelihood, start, effects, n_mean, constant):
        Laplace.__init__(self, layout, gram, blocks, rows, likelihood, start)
        cdef Py_ssize_t p = layout.pattern.border, f
        self.mean_rows, self.ridge = rows.head(self.rows.n, True), RIDGE * self.rows.n
        self.frozen = self.arena.hold_doubles(rows.predictor(effects), rows.n)
        self.moved, self.random_gradient = self.arena.doubles(self.cone.size), self.arena.doubles(self.cone.size)
        self.identity = self.arena.hold_doubles(np.eye(p), p * p)
        # The ridge is in the determinant once for each further column, and its reciprocal for each sparse one.
        self.constant = constant + 0.5 * (p - n_mean) * log(self.ridge)
        for equations in {self.equations, self.whole} if self.equations.is_probed else ():
            equations.use_probes(N_PROBES, TRACE_TOLERANCE)
        for f in range(self.gram.n_random, self.gram.n_factors):
            self.whole.roots[f][0] = 1 / sqrt(self.ridge)

    def add_terms(self, RowLikelihood first_term not None, RowLikelihood second_term not None):
        """Two more likelihoods like the first, whose values at the frozen predictor are added."""
        if {(each.n, each.n_held) for each in (first_term, second_term)} != {(self.rows.n, self.likelihood.n_held)}:
            raise ValueError("the likelihoods do not belong together")
        self.first_term, self.second_term = first_term, second_term
        first_term.held = second_term.held = self.fixed_part

    cdef bint factor_part(self, Equations equations) noexcept nogil:
        if equations.is_probed:
            (<IterativeEquations>equations).effects_only = False
        equations.refresh()
        return equations.factor(self.identity, self.ridge)

    cdef double value_at(self, const double* point) noexcept nogil:
        cdef Py_ssize_t p = self.gram.width[self.gram.n_factors], first = self.cone.n_packed, a
        memcpy(self.moved, point, self.cone.size * sizeof(double))
        axpy(-1, self.start + first, self.moved + first, p)
        self.move_to(self.moved)
        memcpy(self.fixed_part, self.likelihood.offset, self.rows.n * sizeof(double))
        axpy(1, self.frozen, self.fixed_part, self.fixed_rows.n)
        self.likelihood.curvatures(self.fixed_part, self.dispersion, self.score, self.weight)
        self.mean_rows.accumulate(self.weight, self.gram, self.weighing)
        if not self.factor_part(self.equations) or not (self.flat is None or self.factor_part(self.whole)):
            return -INFINITY
        cdef double value = self.constant + 0.5 * (self.equations.log_determinant - self.whole.log_determinant)
        for a in range(p):
            value -= log(self.equations.fixed_root()[a * p + a])
        self.is_factored, self.noise = True, 1e-9 + 1e-13 * self.rows.n + self.whole.noise + self.equations.noise
        if self.first_term is not None:
            value += self.sum_of(self.first_term) + self.sum_of(self.second_term)
        return value

    cdef double sum_of(self, RowLikelihood likelihood) noexcept nogil:
        return likelihood.values(self.fixed_part, likelihood.use_scalars(self.scalars), self.change)

    cdef void invert_part(self, Equations equations, bint with_fixed, double* leverages,
                          double* gradient) noexcept nogil:
        """Also the gradient of half its log-determinant by the variances, with the sign changed."""
        memset(self.covariance, 0, self.gram.n_values * sizeof(double))
        equations.invert(with_fixed, self.blocks, self.traces, self.covariance)
        self.mean_rows.leverage(self.gram, self.covariance, with_fixed, leverages)
        self.find_gradient(self.v, 1, 0, gradient, NULL)

    cdef void find_fixed_leverages(self, double* gradient) noexcept nogil:
        """In `first_spare`: the variance of each row's predictor that is due to the fixed effects."""
        self.invert_part(self.whole, True, self.first_spare, gradient)
        if self.flat is None and not self.equations.is_probed:  # the inverse took the factor's place
            self.factor_part(self.equations)
        self.invert_part(self.equations, False, self.second_spare, self.random_gradient)
        axpy(-1, self.second_spare, self.first_spare, self.rows.n)
        axpy(-1, self.random_gradient, gradient, self.cone.size)

    cdef void differentiate(self, double* gradient, double* curvature) noexcept nogil:
        """A second call at one point leaves the gradient as it is."""
        cdef Py_ssize_t n = self.rows.n, n_scalars = self.likelihood.n_scalars, k, i
        if not self.is_factored:
            return
        self.is_factored = False
        self.find_fixed_leverages(gradient)
        for i in range(n):
            self.first_spare[i] *= -0.5
        self.likelihood.weight_slopes(self.fixed_part, self.dispersion, self.first_spare, self.slope,
                                      gradient + self.first_scalar)
        for k in range(n_scalars + self.likelihood.n_held):
            if k >= n_scalars:
                self.add_by_parameter(k, self.slope + (1 + k - n_scalars) * n, gradient)
            if self.first_term is not None:
                self.first_term.by_scalar(k, self.fixed_part, self.dispersion, self.change, NULL)
                self.add_by_parameter(k, self.change, gradient)
                self.second_term.by_scalar(k, self.fixed_part, self.dispersion, self.change, NULL)
                self.add_by_parameter(k, self.change, gradient)
        memset(self.slope, 0, n * sizeof(double))
        self.write_fixed_gradient(self.slope, gradient)

    @property
    def error(self):
        """The standard error that probes left in the latest value. A `noise` is 1/2 plus two of a determinant's."""
        return max(self.whole.noise - 0.5, 0) / 4 if self.flat is not None else 0

    def leverages(self):
        """At the start: the variance of each row's predictor that is due to the fixed effects."""
        cdef Arena scratch = Arena()
        cdef double* unused = scratch.doubles(self.cone.size)
        with nogil:
            self.value_at(self.start)
            self.find_fixed_leverages(unused)
        return copy_of(self.first_spare, self.rows.n)

    def response(self, scores):
        """At the start: the change in each row's predictor, were these added to the rows' scores."""
        cdef Arena scratch = Arena()
        cdef double* rows = scratch.hold_doubles(scores, self.rows.n)
        cdef double* effects = self.work + self.gram.size
        cdef Py_ssize_t f
        with nogil:
            self.value_at(self.start)
            for f in range(self.gram.n_factors + 1):
                self.mean_rows.project(f, NULL, rows, self.work)
            self.whole.load(self.work)
            self.whole.forward(NULL, 0)
            self.whole.backward(NULL, effects, NULL)
        return self.mean_rows.predictor(copy_of(effects, self.gram.size))
