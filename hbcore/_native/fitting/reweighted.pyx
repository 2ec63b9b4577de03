"""The Gaussian half of EM for a mixed model with normal mixtures: a likelihood whose weights and response change."""

cimport cython

from hbcore._native.base.arena cimport Arena, copy_of, data_of
from hbcore._native.base.simd cimport dot
from hbcore._native.fitting.reml cimport Likelihood
from hbcore._native.mme.gram cimport Gram
from hbcore._native.mme.layout cimport Layout
from hbcore._native.mme.rows cimport Rows

import numpy as np


@cython.final
cdef class Reweighted(Likelihood):
    """`gram` is its own, with a diagonal precision for each factor that has a mixture."""

    cdef Rows rows
    cdef double row_squares
    cdef double* level_squares  # by factor: what the uncertainty of w adds to a skewed effect's squares
    cdef double* held           # by factor: whether its one variance stays where a search starts
    cdef double* on_pattern
    cdef double* weighing

    def __init__(self, Layout layout not None, Gram gram not None, blocks, Rows rows not None, bint known_scale,
                 bint restricted):
        Likelihood.__init__(self, layout, blocks, np.zeros(gram.size), 0, restricted, known_scale, gram)
        self.rows, self.level_squares = rows, self.arena.doubles(gram.n_factors)
        self.held = self.arena.doubles(gram.n_factors)
        self.on_pattern, self.weighing = self.arena.doubles(gram.n_values), self.arena.doubles(rows.scratch_size)

    @property
    def is_restricted(self):
        return self.restricted

    def set_levels(self, Py_ssize_t f, precisions, double squares):
        """Takes effect at the next `set_rows`."""
        self.gram.relations[f][:] = precisions
        self.level_squares[f] = squares

    def hold(self, factors):
        for f in range(self.gram.n_factors):
            self.held[f] = f in factors

    def set_rows(self, weights, y, shift, double squares):
        """The response is y - Z shift, and `squares` are added to its own."""
        cdef Arena scratch = Arena()
        cdef Py_ssize_t n = self.rows.n, i
        cdef const double* w = scratch.hold_doubles(weights, n)
        cdef const double* effects = scratch.hold_doubles(shift, self.gram.size)
        cdef double* response = scratch.hold_doubles(np.array(y), n)
        cdef double* weighted = scratch.doubles(n)
        with nogil:
            for i in range(self.gram.n_factors):
                self.rows.predict(i, -1, effects, response)
            for i in range(n):
                weighted[i] = w[i] * response[i]
            self.rows.accumulate(w, self.gram, self.weighing)
            for i in range(self.gram.n_factors + 1):
                self.rows.project(i, NULL, weighted, self.right_side)
            self.total_squares = self.row_squares = squares + dot(weighted, response, n)
            self.equations.refresh()
            if self.whole is not self.equations:
                self.whole.refresh()

    cdef double value_at(self, const double* point) noexcept nogil:
        cdef Py_ssize_t t
        self.total_squares = self.row_squares
        for t in range(self.n_terms):
            if self.level_squares[self.terms[t].factor]:
                self.total_squares += self.level_squares[self.terms[t].factor] / point[self.terms[t].first_parameter]
        return Likelihood.value_at(self, point)

    cdef void differentiate(self, double* gradient, double* curvature) noexcept nogil:
        cdef Py_ssize_t t, f, i, j, size = self.cone.size
        cdef double variance, slope
        Likelihood.differentiate(self, gradient, curvature)
        for t in range(self.n_terms):
            f, i = self.terms[t].factor, self.terms[t].first_parameter
            if self.level_squares[f]:
                variance = self.equations.roots[f][0] ** 2
                slope = 0.5 * self.level_squares[f] / (self.variance * variance * variance)
                gradient[i] += slope
                if curvature != NULL:
                    curvature[i * size + i] += slope / variance
            if self.held[f]:
                gradient[i] = 0
                if curvature != NULL:
                    for j in range(size):
                        curvature[i * size + j] = curvature[j * size + i] = i == j

    def moments(self, point):
        """The distribution of the random effects u = R v given y and the estimate of beta, in units of sigma^2.

        Returns the mean of v, K times that, each factor's blocks of its covariance, the traces of I - K times those,
        the log-determinant of its precision over K's, and the variance of each row's Z u. Under REML beta is not
        given: it is one more effect, whose prior is flat.
        """
        cdef Arena scratch = Arena()
        cdef Gram gram = self.gram
        cdef Py_ssize_t n = gram.n_random, f
        cdef double* packed = scratch.hold_doubles(point, self.cone.size)
        cdef double log_determinant
        leverages = np.empty(self.rows.n)
        cdef double* out = data_of(leverages)
        with nogil:
            self.exact = False
            self.value_at(packed)
            log_determinant = self.equations.log_determinant
            if not self.restricted:
                log_determinant -= 2 * self.log_dense_root
            self.equations.invert(self.restricted, self.blocks, self.traces, self.on_pattern)
            self.rows.leverage(gram, self.on_pattern, self.restricted, out)
            for f in range(n):
                gram.apply_precision(f, self.v, self.work)
        blocks = [copy_of(self.blocks[f], (gram.n_levels[f], gram.width[f], gram.width[f])) for f in range(n)]
        traces = [copy_of(self.traces[f], (gram.width[f], gram.width[f])).trace() for f in range(n)]
        return copy_of(self.v, gram.size), copy_of(self.work, gram.size), blocks, traces, log_determinant, leverages
