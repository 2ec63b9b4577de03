"""The absorbed factor's share of a Gram, in a Layout's order."""

from cpython.exc cimport PyErr_CheckSignals

from hbcore._native.linalg.dense cimport mirror
from hbcore._native.linalg.wide cimport outer_product


cdef class Coefficients:
    def __init__(self, Layout layout not None, Gram gram not None):
        cdef Py_ssize_t i
        if gram.patterns is not layout.gram.patterns or (layout.n_pooled and gram is not layout.gram):
            raise ValueError("the layout was made for another Gram")
        self.arena, self.layout, self.gram = Arena(), layout, gram
        self.diagonal = self.arena.doubles(layout.k * layout.k * layout.n_slots)
        self.prior = self.arena.doubles(layout.n_slots)
        self.couplings, self.moments = self.arena.doubles(layout.n_couplings), self.arena.doubles(layout.n_moments)
        self.gather()
        for i in range(layout.n_pooled):
            self.pool(layout.batches + i)

    cdef void gather(self) noexcept nogil:
        cdef Py_ssize_t area = self.layout.k * self.layout.k, n = self.layout.n_slots, i, level, c
        cdef Py_ssize_t shift = self.layout.n_pooled_levels - self.layout.n_pooled
        cdef const int* sources = self.layout.coupling_sources
        cdef const double* values = self.gram.values
        cdef const double* blocks = self.gram.values_of(self.layout.lead, self.layout.lead)
        cdef const double* prior = self.gram.precisions[self.layout.lead].values
        for i in range(self.layout.n_couplings):
            self.couplings[i] = values[sources[i]] if sources[i] >= 0 else 0
        for i in range(n):
            level = self.layout.level_at[self.layout.batches[i].first if i < self.layout.n_pooled else i + shift]
            self.prior[i] = prior[level] if prior != NULL else 1
            for c in range(area):
                self.diagonal[c * n + i] = blocks[level * area + c]

    cdef int pool(self, const Batch* batch) except -1:
        cdef Arena scratch = Arena()
        cdef Py_ssize_t k = self.layout.k, r = batch.n_rows, size = r * k, a, b, i, j
        cdef double* products = scratch.doubles(size * size)
        cdef double* square = self.moments + batch.moments
        PyErr_CheckSignals()
        if r:
            outer_product(self.couplings + batch.coupling, size, batch.count, products)
        mirror(products, size)
        for a in range(k):
            for b in range(a + 1):
                for i in range(r):
                    for j in range(r):
                        square[i * r + j] = products[(i * k + a) * size + j * k + b]
                        if a != b:
                            square[i * r + j] += products[(i * k + b) * size + j * k + a]
                square += r * r
        return 0
