"""Henderson's equations at fixed variances, for many right sides, from Python."""

from libc.string cimport memcpy

from hbcore._native.base.arena cimport Arena, data_of
from hbcore._native.mme.equations cimport Equations
from hbcore._native.mme.gram cimport Gram
from hbcore._native.mme.iterative cimport equations_for
from hbcore._native.mme.layout cimport Layout

import numpy as np


cdef class Solver:
    """`roots` holds each random factor's R, and `gram` is as in Equations. Each row of an array is a vector."""

    cdef readonly Equations equations
    cdef Gram gram
    cdef volatile bint cancelled

    def __init__(self, Layout layout not None, roots, Gram gram=None):
        cdef Arena scratch = Arena()
        cdef Py_ssize_t f, area
        self.equations = equations_for(layout, gram)
        self.gram = self.equations.gram
        self.equations.reduced.cancelled = &self.cancelled
        for f in layout.members:
            if f >= self.gram.n_random:
                break
            area = self.gram.width[f] * self.gram.width[f]
            memcpy(self.equations.roots[f], scratch.hold_doubles(roots[f], area), area * sizeof(double))

    def cancel(self):
        self.cancelled = True

    def factor(self):
        cdef bint positive
        with nogil:
            positive = self.equations.factor(NULL, 0)
        if not positive:
            raise ValueError("the mixed model equations are not positive definite at these variances")

    def solve(self, sides):
        """R inv(C) R' b for each b, after `factor`: the covariance of the effects' errors, over sigma^2, times b."""
        cdef Arena scratch = Arena()
        cdef Py_ssize_t size = self.gram.size, count = len(sides), i
        cdef double* side = scratch.hold_doubles(sides, count * size)
        solutions = np.zeros((count, size))
        cdef double* out = data_of(solutions)
        with nogil:
            for i in range(count):
                if self.cancelled:
                    break
                self.equations.load(side + i * size)
                self.equations.forward(NULL, 0)
                self.equations.backward(NULL, out + i * size, NULL)
        return solutions

    def invert(self):
        """R inv(C) R' on the Gram's pattern, as a Gram. It comes after `factor`, and uses up the factor."""
        cdef Arena scratch = Arena()
        cdef Py_ssize_t f, count = self.gram.n_factors
        if self.equations.is_probed:
            raise ValueError("only a factor has a selected inverse")
        cdef Gram inverse = Gram(self.gram.shapes, self.gram.n_rows, self.gram.patterns)
        cdef double** blocks = <double**>scratch.zeros(2 * count * sizeof(double*))
        for f in range(count):
            blocks[f] = scratch.doubles(self.gram.n_levels[f] * self.gram.width[f] * self.gram.width[f])
            blocks[count + f] = scratch.doubles(self.gram.width[f] * self.gram.width[f])
        with nogil:
            self.equations.invert(True, blocks, blocks + count, inverse.values)
        return inverse

    def multiply(self, vectors):
        """[Z X]' W [Z X] x for each x."""
        cdef Arena scratch = Arena()
        cdef Py_ssize_t size = self.gram.size, count = len(vectors), i, f, g
        cdef double* x = scratch.hold_doubles(vectors, count * size)
        products = np.zeros((count, size))
        cdef double* out = data_of(products)
        with nogil:
            for i in range(count):
                if not self.cancelled:
                    for f in range(self.gram.n_factors + 1):
                        for g in range(self.gram.n_factors + 1):
                            self.gram.multiply(f, g, 1, x + i * size, out + i * size)
        return products
