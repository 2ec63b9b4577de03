"""Junction trees: their construction, and sum-product propagation."""

from libc.float cimport DBL_MIN
from libc.math cimport INFINITY, exp, log

from heapq import heappop, heappush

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


cdef struct Vertex:
    double size
    double bulk  # the sum of the neighbours' sizes
    double fill  # the weight of the edges that the neighbours lack
    bint gone


cdef int join_all(Vertex* vertices, list near, list members, set changed) except -1:
    """Make the members complete. `changed` gains the common neighbours of each new edge."""
    cdef Py_ssize_t i, j, a, b, c
    cdef double shared
    for i in range(len(members)):
        for j in range(i):
            a, b, shared = members[i], members[j], 0
            if members[j] not in <set>near[a]:
                for common in <set>(near[a] & near[b]):
                    c = common
                    vertices[c].fill -= vertices[a].size * vertices[b].size
                    shared += vertices[c].size
                    changed.add(common)
                vertices[a].fill += vertices[b].size * (vertices[a].bulk - shared)
                vertices[b].fill += vertices[a].size * (vertices[b].bulk - shared)
                vertices[a].bulk += vertices[b].size
                vertices[b].bulk += vertices[a].size
                (<set>near[a]).add(members[j])
                (<set>near[b]).add(members[i])
    return breathe(64 * len(members) * len(members))


def eliminate(sizes, scopes):
    """Yield each variable, its neighbours when it is summed out, and the cells of their table.

    The next is the one whose new edges weigh least, an edge weighing the product of its ends' sizes. The heuristics of
    networkx count variables, not cells.
    """
    cdef Arena arena = Arena()
    cdef Py_ssize_t n = len(sizes), v, a
    cdef Vertex* vertices = <Vertex*>arena.zeros(n * sizeof(Vertex))
    cdef list near = [set() for _ in range(n)], members, queue
    cdef set changed = set()
    cdef double cost, bulk, cells
    for v in range(n):
        vertices[v].size = sizes[v]
    for scope in scopes:
        join_all(vertices, near, [a for a in scope if vertices[a].size > 1], changed)
    queue = sorted([(vertices[v].fill, vertices[v].bulk, v) for v in range(n)])
    while queue:
        cost, bulk, v = heappop(queue)
        if vertices[v].gone or cost != vertices[v].fill or bulk != vertices[v].bulk:
            continue
        members, cells, vertices[v].gone = sorted(near[v]), vertices[v].size, True
        for a in members:
            cells *= vertices[a].size
        yield v, members, cells
        changed = set(members)
        join_all(vertices, near, members, changed)
        for a in members:
            (<set>near[a]).remove(v)
            vertices[a].bulk -= vertices[v].size
            vertices[a].fill -= vertices[v].size * (vertices[a].bulk - bulk + vertices[a].size)
        for a in changed:
            if a != v:
                heappush(queue, (vertices[a].fill, vertices[a].bulk, a))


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
        for v, near in reversed(steps):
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

    @property
    def n_bytes(self):
        """Of the workspace that `run` takes."""
        return 8.0 * (self.n_work + self.n_scratch)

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
                    self.apply(v, SUM, work, laws + self.views[v].start - offset)
                for i in range(n_read):
                    summed[i], laws[i] = summed[i] + weight[row] * laws[i], 0
        return totals, sums
