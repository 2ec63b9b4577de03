"""The restricted and the full likelihood of a Gaussian mixed model, with sigma and the fixed effects profiled out."""

from libc.math cimport INFINITY, M_PI, fabs, log
from libc.string cimport memset

from hbcore._native.fitting.mixed_objective cimport MixedObjective, Term
from hbcore._native.mme.gram cimport Gram
from hbcore._native.mme.iterative cimport equations_for
from hbcore._native.mme.layout cimport Layout

import numpy as np


cdef class Likelihood(MixedObjective):
    """A function of the terms' covariances over sigma^2. The response enters as [Z X]' W y and y' W y.

    sigma^2 is the `stated_variance`, unless that is zero. Constants that depend only on the weights and on X are left
    to the caller. `gram` is as in Equations.
    """

    def __init__(self, Layout layout not None, blocks, right_side, double total_squares, bint restricted,
                 double stated_variance, Gram gram=None):
        MixedObjective.__init__(self, equations_for(layout if restricted else layout.without_flat(), gram), blocks)
        self.restricted, self.known_scale, self.total_squares = restricted, stated_variance > 0, total_squares
        self.stated_variance = stated_variance
        self.degrees_of_freedom = self.gram.n_rows - (self.gram.n_fixed if restricted else 0)
        self.right_side = self.arena.hold_doubles(right_side, self.gram.size)
        if not restricted:
            self.add_whole(layout, gram)

    cdef double value_at(self, const double* point) noexcept nogil:
        cdef double squares, log_determinant
        self.set_roots(point)
        self.whole.load(self.right_side)  # first, so that iteration solves it along with the fixed effects
        if not self.factor() or (self.whole is not self.equations and not self.factor_whole()):
            return -INFINITY
        squares = self.total_squares - self.whole.forward(NULL, 0)
        if not squares > 0 and not self.stated_variance:
            return -INFINITY
        self.whole.backward(NULL, self.u, self.v)
        log_determinant = self.equations.log_determinant
        if not self.restricted:
            log_determinant -= 2 * self.log_dense_root
        squares = max(squares, 0)
        self.squares, self.variance = squares, self.stated_variance or squares / self.degrees_of_freedom
        self.noise = 1e-13 * (self.total_squares / self.variance + fabs(log_determinant)) + self.equations.noise
        return -0.5 * (log_determinant + squares / self.variance
                       + self.degrees_of_freedom * log(2 * M_PI * self.variance))

    cdef void differentiate(self, double* gradient, double* curvature) noexcept nogil:
        if curvature != NULL:
            self.find_average_information(self.variance, curvature)
        self.equations.invert(self.restricted, self.blocks, self.traces, NULL)
        self.find_gradient(self.v, self.variance, 0 if self.stated_variance else 1 / self.degrees_of_freedom,
                           gradient, curvature)

    def by_log_variance(self):
        """After `derivatives`: the slope by the log of a stated sigma^2, and its row of the curvature, itself last."""
        row = [self.observed_part[i] * self.stretch[i] for i in range(self.cone.size)]
        scaled = 0.5 * self.squares / self.variance
        return scaled - 0.5 * self.degrees_of_freedom, np.array([*row, scaled])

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
            diagonal = self.gram.values_of(term.factor, term.factor)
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
        if not self.known_scale:
            for a in range(self.cone.size):
                point[a] /= max(residual, 0.25 * total)
