"""Sum-product propagation on a junction tree."""

from libc.math cimport INFINITY, exp, log

import numpy as np

from hbcore._native.arena cimport Arena, data_of
from hbcore._native.projection cimport ADD, LOG_SUM, MULTIPLY, SUM, Operation, Projection, breathe, fill, plan, walk

cdef extern from "<fenv.h>" nogil:
    int FE_UNDERFLOW
    int feclearexcept(int)
    int fetestexcept(int)


cdef struct Clique:
    Py_ssize_t parent, table, message  # the last two are places in the workspace
    Projection own, parents            # of its table and of its parent's, onto their separator


cdef struct View:
    Py_ssize_t clique, start
    Projection projection


cdef class Propagation:
    """Cliques come parents first, and the root, clique 0, has an empty separator.

    A view is a margin of one clique. The first views are the factors, the next are the variables one by one, and any
    others are only read. `starts` lays their cells end to end.
    """

    cdef Arena arena
    cdef Clique* cliques
    cdef View* views
    cdef Py_ssize_t n_cliques, n_factors, n_variables, n_cells, n_work, n_scratch
    cdef readonly list starts

    def __init__(self, sizes, cliques, parents, separators, scopes, homes, Py_ssize_t n_factors):
        cdef Clique* clique
        cdef View* view
        self.arena, self.starts, self.n_scratch = Arena(), [0], max(sizes, default=1)
        self.n_cliques, self.n_factors, self.n_variables = len(cliques), n_factors, len(sizes)
        self.cliques = <Clique*>self.arena.zeros(self.n_cliques * sizeof(Clique))
        self.views = <View*>self.arena.zeros(len(scopes) * sizeof(View))
        for c in range(self.n_cliques):
            clique = &self.cliques[c]
            plan(&clique.own, self.arena, sizes, cliques[c], separators[c])
            plan(&clique.parents, self.arena, sizes, cliques[parents[c]], separators[c])
            clique.parent, clique.table = parents[c], self.n_cells
            self.n_cells += clique.own.n_cells
        self.n_work = self.n_cells
        for c in range(self.n_cliques):
            self.cliques[c].message = self.n_work
            self.n_work += self.cliques[c].own.n_margin
            self.n_scratch = max(self.n_scratch, self.cliques[c].own.n_margin)
        for v in range(len(scopes)):
            view = &self.views[v]
            view.clique, view.start = homes[v], self.starts[v]
            plan(&view.projection, self.arena, sizes, cliques[view.clique], scopes[v])
            self.starts.append(view.start + view.projection.n_margin)

    cdef inline int apply(self, Py_ssize_t v, Operation operation, double* work, double* margin) except -1:
        return walk(&self.views[v].projection, operation, work + self.cliques[self.views[v].clique].table, margin)

    cdef double collect(self, double* work, double* factors, const int* states, bint logs) except? -1:
        """The log of the total weight. Afterwards a table over its message is the law given the separator."""
        cdef double zero = -INFINITY if logs else 0, one = 0 if logs else 1, total = 0, top
        cdef Operation product = ADD if logs else MULTIPLY
        cdef double* scratch = work + self.n_work
        cdef double* message
        cdef double* table
        cdef Clique* clique
        cdef Py_ssize_t v, c, i
        for c in range(0, self.n_cells, 65536):
            fill(work + c, min(self.n_cells - c, 65536), one)
            breathe(min(self.n_cells - c, 65536))
        for v in range(self.n_factors):
            self.apply(v, product, work, factors + self.views[v].start)
        for v in range(self.n_variables):
            if states[v] >= 0:
                fill(scratch, self.views[self.n_factors + v].projection.n_margin, zero)
                scratch[states[v]] = one
                self.apply(self.n_factors + v, product, work, scratch)
        for c in reversed(range(self.n_cliques)):
            clique = &self.cliques[c]
            table, message, top = work + clique.table, work + clique.message, zero
            fill(message, clique.own.n_margin, zero)
            walk(&clique.own, LOG_SUM if logs else SUM, table, message)
            for i in range(clique.own.n_margin):
                top = max(top, message[i])
            if top == zero:
                return -INFINITY
            total += top if logs else log(top)
            if c:
                for i in range(clique.own.n_margin):
                    scratch[i] = message[i] - top if logs else message[i] / top
                walk(&clique.parents, product, work + self.cliques[clique.parent].table, scratch)
            if logs:
                for i in range(clique.own.n_margin):
                    scratch[i], message[i] = 0 if message[i] == zero else -message[i], 1
                walk(&clique.own, ADD, table, scratch)
                for i in range(clique.own.n_cells):
                    table[i] = exp(table[i])
                    breathe(4)
        return total

    cdef int distribute(self, double* work, const int* needed) except -1:
        """Turn the needed tables into joint probabilities."""
        cdef double* scratch = work + self.n_work
        cdef Clique* clique
        cdef Py_ssize_t c, i
        for c in range(self.n_cliques):
            if needed[c]:
                clique = &self.cliques[c]
                fill(scratch, clique.own.n_margin, c == 0)
                if c:
                    walk(&clique.parents, SUM, work + self.cliques[clique.parent].table, scratch)
                for i in range(clique.own.n_margin):
                    if scratch[i] > 0:
                        scratch[i] /= work[clique.message + i]
                walk(&clique.own, MULTIPLY, work + clique.table, scratch)
        return 0

    def run(self, factors, cases, weights, Py_ssize_t first, Py_ssize_t last, bint logs=False):
        """Each case's log weight, and the weighted sum over cases of the laws of the views from `first` to `last`.

        A case is a row of states, -1 where unseen. With `logs` the factors are logarithms.
        """
        cdef Arena arena = Arena()
        cdef Py_ssize_t n = len(weights), row, v, c, i
        cdef Py_ssize_t n_values = self.starts[self.n_factors], offset = self.starts[first]
        cdef Py_ssize_t n_read = self.starts[last] - offset
        cdef double* values = arena.hold_doubles(factors, n_values)
        cdef double* log_values = values if logs else NULL
        cdef double* weight = arena.hold_doubles(weights, n)
        cdef int* states = arena.hold_ints(cases, n * self.n_variables)
        cdef int* needed = arena.ints(self.n_cliques)
        cdef double* laws = arena.doubles(n_read)
        workspace, totals, sums = np.empty(self.n_work + self.n_scratch), np.empty(n), np.zeros(n_read)
        cdef double* work = data_of(workspace)
        cdef double* total = data_of(totals)
        cdef double* summed = data_of(sums)
        for v in range(first, last):
            needed[self.views[v].clique] = True
        for c in reversed(range(self.n_cliques)):
            needed[self.cliques[c].parent] |= needed[c]
        for row in range(n):
            feclearexcept(FE_UNDERFLOW)
            total[row] = self.collect(work, values, states, logs)
            if not logs and fetestexcept(FE_UNDERFLOW):  # a lost state may be the one that later evidence favours
                if log_values == NULL:
                    log_values = arena.doubles(n_values)
                    for i in range(n_values):
                        log_values[i] = log(values[i])
                total[row] = self.collect(work, log_values, states, True)
            states += self.n_variables
            if total[row] > -INFINITY:
                self.distribute(work, needed)
                for v in range(first, last):
                    self.apply(v, SUM, work, laws + self.views[v].start - offset)
                for i in range(n_read):
                    summed[i], laws[i] = summed[i] + weight[row] * laws[i], 0
        return totals, sums
