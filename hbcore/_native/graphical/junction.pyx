"""Junction trees: their cliques, and sum-product propagation (Lauritzen and Spiegelhalter, 1988)."""

from libc.float cimport DBL_MIN
from libc.math cimport INFINITY, exp, log
from libc.stdlib cimport qsort
from libc.string cimport memcpy

import numpy as np

from hbcore._native.base.arena cimport Arena, data_of
from hbcore._native.graphical.projection cimport (ADD, LOG_SUM, MULTIPLY, SUM, Operation, Projection, breathe, fill,
                                                  plan, walk)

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


cdef struct Input:
    # What a clique's table is a product of. The last axes suffice to hold it, so it is applied before the table grows.
    Py_ssize_t clique
    Py_ssize_t source  # a view, or minus a child
    Projection projection


cdef Input input_of(Py_ssize_t clique, Py_ssize_t source, Projection p) noexcept:
    while p.n_outer and p.strides[p.n_outer - 1] == 0:
        p.n_outer -= 1
        p.n_cells //= p.lengths[p.n_outer]
    return Input(clique, source, p)


cdef int compare_inputs(const void* first, const void* second) noexcept nogil:
    """Children before their parents, and then the small before the large."""
    cdef const Input* a = <const Input*>first
    cdef const Input* b = <const Input*>second
    if a.clique != b.clique:
        return 1 if a.clique < b.clique else -1
    if a.projection.n_cells != b.projection.n_cells:
        return 1 if a.projection.n_cells > b.projection.n_cells else -1
    return (a.source > b.source) - (a.source < b.source)


cdef Py_ssize_t repeat(double* table, Py_ssize_t filled, Py_ssize_t wanted) except -1:
    """Extend a table to a multiple of its cells."""
    cdef Py_ssize_t period = filled, count
    while filled < wanted:
        period = filled if filled < 2048 else period
        count = min(period - filled % period, wanted - filled, 65536)
        memcpy(table + filled, table + filled % period, count * sizeof(double))
        filled += count
        breathe(count)
    return filled


cdef double largest(const double* x, Py_ssize_t n) noexcept:
    cdef double even = x[n - 1], odd = even
    cdef Py_ssize_t i
    for i in range(n >> 1):
        even, odd = max(even, x[2 * i]), max(odd, x[2 * i + 1])
    return max(even, odd)


cdef Py_ssize_t holder(const Py_ssize_t* homes, scope) except -1:
    """The clique of a complete set: that of its first variable to be eliminated, which is the latest made."""
    cdef Py_ssize_t v, latest = 0
    for v in scope:
        latest = max(latest, homes[v])
    return latest


cdef class Propagation:
    """The tree of some `steps` of elimination. Cliques come parents first, and clique 0 has an empty separator.

    A view is a margin of one clique: the factors' `scopes`, then the variables one by one, then those read `together`.
    `starts` lays their cells end to end.
    """

    cdef Arena arena
    cdef Clique* cliques
    cdef View* views
    cdef Input* inputs
    cdef Py_ssize_t n_cliques, n_factors, n_variables, n_cells, n_work, n_scratch
    cdef readonly list starts

    def __init__(self, sizes, list steps, scopes, together):
        self.arena, self.starts, self.n_scratch = Arena(), [0], max(sizes, default=1)
        self.n_factors, self.n_variables = len(scopes), len(sizes)
        self.cliques = <Clique*>self.arena.zeros((self.n_variables + 1) * sizeof(Clique))
        self.views = <View*>self.arena.zeros((self.n_factors + self.n_variables + 1) * sizeof(View))
        cdef Py_ssize_t* homes = self.arena.offsets(self.n_variables)
        cdef list members = [[]], separators = [[]], near
        cdef Py_ssize_t c, v
        cdef Clique* clique
        cdef View* view = self.views
        for v, near, _cells in reversed(steps):
            if sizes[v] > 1:
                c = holder(homes, near)
                if len(members[c]) > len(near):
                    self.cliques[len(members)].parent, c = c, len(members)
                    members.append(near)
                    separators.append(near)
                homes[v], members[c] = c, [v, *members[c]]  # first, so that the separator's cells are contiguous
        self.n_cliques = len(members)
        for c in range(self.n_cliques):
            clique = &self.cliques[c]
            plan(&clique.own, self.arena, sizes, members[c], separators[c])
            plan(&clique.parents, self.arena, sizes, members[clique.parent], separators[c])
            clique.table = self.n_cells
            self.n_cells += clique.own.n_cells
        self.n_work = self.n_cells
        for c in range(self.n_cliques):
            self.cliques[c].message = self.n_work
            self.n_work += self.cliques[c].own.n_margin
            self.n_scratch = max(self.n_scratch, self.cliques[c].own.n_margin)
        for scope in [*scopes, *[[v] for v in range(self.n_variables)], together]:
            view.clique, view.start = holder(homes, scope), self.starts[view - self.views]
            plan(&view.projection, self.arena, sizes, members[view.clique], scope)
            self.starts.append(view.start + view.projection.n_margin)
            view += 1
        cdef Py_ssize_t n_views = self.n_factors + self.n_variables, n_inputs = n_views + self.n_cliques - 1
        self.inputs = <Input*>self.arena.zeros((n_inputs + 1) * sizeof(Input))
        for v in range(n_views):
            self.inputs[v] = input_of(self.views[v].clique, v, self.views[v].projection)
        for c in range(1, self.n_cliques):
            self.inputs[n_views + c - 1] = input_of(self.cliques[c].parent, -c, self.cliques[c].parents)
        qsort(self.inputs, n_inputs, sizeof(Input), compare_inputs)
        self.inputs[n_inputs].clique = -1

    @property
    def n_bytes(self):
        """Of the workspace that `run` takes."""
        return 8.0 * (self.n_work + self.n_scratch)

    cdef inline int apply(self, Py_ssize_t v, Operation operation, double* work, double* margin) except -1:
        return walk(&self.views[v].projection, operation, work + self.cliques[self.views[v].clique].table, margin)

    cdef double send(self, const Clique* clique, double* work, bint logs) except? -1:
        """Leave a clique's message in the scratch, with a largest value of one. Returns the log of the divisor."""
        cdef double zero = -INFINITY if logs else 0, top
        cdef double* scratch = work + self.n_work
        cdef double* table = work + clique.table
        cdef double* message = work + clique.message
        cdef Py_ssize_t n = clique.own.n_margin, i
        fill(message, n, zero)
        walk(&clique.own, LOG_SUM if logs else SUM, table, message)
        top = largest(message, n)
        if top == zero:
            return -INFINITY
        if not logs:
            for i in range(n):
                scratch[i] = message[i] / top
            return log(top)
        for i in range(n):
            scratch[i] = 0 if message[i] == zero else -message[i]
        walk(&clique.own, ADD, table, scratch)
        for i in range(clique.own.n_cells):
            table[i] = exp(table[i])
            breathe(4)
        for i in range(n):
            scratch[i], message[i] = message[i] - top, 1
        return top

    cdef double collect(self, double* work, double* factors, const int* states, bint logs) except? -1:
        """The log of the total weight. Afterwards a table over its message is the distribution given the separator."""
        cdef double zero = -INFINITY if logs else 0, one = 0 if logs else 1, total = 0
        cdef const Input* given = self.inputs
        cdef double* margin
        cdef double* table
        cdef Py_ssize_t c, filled
        for c in reversed(range(self.n_cliques)):
            table, filled = work + self.cliques[c].table, 1
            table[0] = one
            while given.clique == c:
                margin = work + self.n_work
                if given.source < 0:
                    total += self.send(self.cliques - given.source, work, logs)
                    if total == -INFINITY:
                        return total
                elif given.source < self.n_factors:
                    margin = factors + self.views[given.source].start
                elif states[given.source - self.n_factors] >= 0:
                    fill(margin, given.projection.n_margin, zero)
                    margin[states[given.source - self.n_factors]] = one
                else:
                    margin = NULL
                if margin != NULL:
                    filled = repeat(table, filled, given.projection.n_cells)
                    walk(&given.projection, ADD if logs else MULTIPLY, table, margin)
                given += 1
            repeat(table, filled, self.cliques[c].own.n_cells)
        return total + self.send(self.cliques, work, logs)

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
        """Each case's log weight, and the weighted sum of the cases' marginals for the views from `first` to `last`.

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
        cdef double* distributions = arena.doubles(n_read)
        workspace, totals, sums = np.empty(self.n_work + self.n_scratch), np.empty(n), np.zeros(n_read)
        cdef double* work = data_of(workspace)
        cdef double* total = data_of(totals)
        cdef double* summed = data_of(sums)
        for v in range(first, last):
            needed[self.views[v].clique] = True
        for c in reversed(range(self.n_cliques)):
            needed[self.cliques[c].parent] |= needed[c]
        cdef bint subnormal = False  # such a factor can pass unflagged, and then dividing by it overflows
        for i in range(n_values):
            subnormal |= 0 < values[i] < DBL_MIN
        for row in range(n):
            feclearexcept(FE_UNDERFLOW)
            total[row] = self.collect(work, values, states, logs)
            if not logs and (subnormal or fetestexcept(FE_UNDERFLOW)):  # later evidence may favour a lost state
                if log_values == NULL:
                    log_values = arena.doubles(n_values)
                    for i in range(n_values):
                        log_values[i] = log(values[i])
                total[row] = self.collect(work, log_values, states, True)
            states += self.n_variables
            if total[row] > -INFINITY:
                self.distribute(work, needed)
                for v in range(first, last):
                    self.apply(v, SUM, work, distributions + self.views[v].start - offset)
                for i in range(n_read):
                    summed[i], distributions[i] = summed[i] + weight[row] * distributions[i], 0
        return totals, sums
