"""The symbolic Cholesky factorisation: which entries the factor holds, grouped into dense supernodes.

A matrix is described by nodes, each a few adjacent columns, and by cliques of nodes that are all coupled. An optional
border of dense columns comes last, as a supernode of its own.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.stdlib cimport free, malloc, qsort
from libc.string cimport memcpy

from hbcore._native.linalg.ordering cimport minimum_degree, transpose

from hbcore._runtime import require_memory

WAY_OUT = "drop or coarsen a crossed grouping factor; MixedModel.sample does not need this factor"


cdef inline double supernode_cost(double n_rows, double width) noexcept:
    cdef double cost = update_cost(n_rows, width) + width * width * (1 + 0.012 * width + 0.035 * n_rows)
    if width > 4:  # too wide for the unrolled loops; up to about 20 columns, calls and plain loops cost most
        cost += 100 + min(width, 20) * (15 + 3 * min(width, 20) + 2 * n_rows)
    return cost


cdef int compare_ints(const void* a, const void* b) noexcept nogil:
    return (<int*>a)[0] - (<int*>b)[0]


cdef void sort_distinct(int* items, Py_ssize_t n, int* marks) noexcept:
    """Items that lie close together are marked, and read back in order. The marks are zero before and after."""
    cdef Py_ssize_t e
    cdef int low = items[0] if n else 0, high = low, item
    for e in range(n):
        low, high = min(low, items[e]), max(high, items[e])
    if high - low > 32 * n:
        qsort(items, n, sizeof(int), compare_ints)
    elif n:
        for e in range(n):
            marks[items[e]] = 1
        e = 0
        for item in range(low, high + 1):
            items[e], e, marks[item] = item, e + marks[item], 0


cdef struct Tree:
    int* below      # the later nodes that this one is coupled to after fill
    int n_below
    int n_rows      # their columns, and the border's
    int own_width
    int width       # its columns, and those of the descendants merged into it
    int child, sibling
    int merged_into


@cython.final
cdef class Forest:
    """The elimination tree, with nodes numbered in elimination order."""

    cdef Arena arena
    cdef Py_ssize_t n, border
    cdef Tree* nodes
    cdef int* marks
    cdef int* found
    cdef double cost, n_values  # of the supernodes that are final

    def __dealloc__(self):
        cdef Py_ssize_t i
        if self.nodes != NULL:
            for i in range(self.n):
                free(self.nodes[i].below)

    cdef inline void reach(self, int j, int other) noexcept:
        if self.marks[other] != j + 1:
            self.marks[other] = j + 1
            self.found[self.nodes[j].n_below] = other
            self.nodes[j].n_below += 1

    cdef int finish(self, int j) except -1:
        """Add what node j's children reach, merge those children that make it cheaper, and attach it to its parent."""
        cdef Tree* node = self.nodes + j
        cdef Tree* child
        cdef Py_ssize_t e
        cdef int c = node.child, parent = self.n
        cdef double apart
        while c >= 0:
            for e in range(self.nodes[c].n_below):
                self.reach(j, self.nodes[c].below[e])
            c = self.nodes[c].sibling
        node.below = <int*>malloc((node.n_below + 1) * sizeof(int))
        if node.below == NULL:
            raise MemoryError("no memory to analyse the equations")
        memcpy(node.below, self.found, node.n_below * sizeof(int))
        node.n_rows = self.border
        for e in range(node.n_below):
            node.n_rows += self.nodes[node.below[e]].own_width
            parent = min(parent, node.below[e])
        c = node.child
        while c >= 0:
            child = self.nodes + c
            apart = supernode_cost(child.n_rows, child.width)
            if supernode_cost(node.n_rows, node.width + child.width) < apart + supernode_cost(node.n_rows, node.width):
                node.width += child.width
                child.merged_into = j
                free(child.below)
                child.below = NULL
            else:
                self.cost += apart
                self.n_values += <double>child.width * (child.width + child.n_rows)
            c = child.sibling
        if parent < self.n:
            node.sibling, self.nodes[parent].child = self.nodes[parent].child, j
        else:
            self.cost += supernode_cost(node.n_rows, node.width)
        return 0


cdef Pattern analyse(Lists cliques, Py_ssize_t n, const int* widths, Py_ssize_t border, double most_cost):
    """Order the nodes and find the factor's pattern. None as soon as it is clear that it costs over most_cost."""
    cdef Arena arena = Arena()
    cdef Forest forest = Forest()
    cdef Pattern pattern = Pattern()
    cdef int* order = arena.ints(n)
    cdef int* rank = arena.ints(n)
    cdef Lists earliest = Lists(cliques.n, arena.offsets(cliques.n + 1), arena.ints(cliques.n))
    cdef Lists starting
    cdef Py_ssize_t j, c, e, h
    cdef int least
    cdef double least_values, next_check = 1e7
    if not minimum_degree(cliques, n, widths, order, most_cost):
        return None
    forest.arena, forest.n, forest.border = arena, n, border
    forest.marks, forest.found = arena.ints(n), arena.ints(n)
    forest.nodes = <Tree*>arena.zeros(n * sizeof(Tree))
    for j in range(n):
        rank[order[j]] = j
        forest.nodes[j].own_width = forest.nodes[j].width = widths[order[j]]
        forest.nodes[j].child = forest.nodes[j].merged_into = -1
    # A clique need only enter at its earliest node: fill carries it to the others.
    for c in range(cliques.n):
        least = n
        for e in range(cliques.start[c], cliques.start[c + 1]):
            least = min(least, rank[cliques.items[e]])
        earliest.start[c + 1], earliest.items[c] = c + 1, least
    starting = transpose(earliest, n + 1, arena)
    for j in range(n):
        PyErr_CheckSignals()
        forest.marks[j] = j + 1
        for h in range(starting.start[j], starting.start[j + 1]):
            for e in range(cliques.start[starting.items[h]], cliques.start[starting.items[h] + 1]):
                forest.reach(j, rank[cliques.items[e]])
        forest.finish(j)
        # The rows below a node end up as a dense square, whatever happens later.
        if forest.cost + supernode_cost(0, forest.nodes[j].n_rows) > most_cost:
            return None
        least_values = forest.n_values + 0.5 * forest.nodes[j].n_rows * forest.nodes[j].n_rows
        if least_values > next_check:
            require_memory(8 * int(least_values), "the Cholesky factor, at the least,", WAY_OUT)
            next_check = 1.2 * least_values
    pattern.arena, pattern.border = Arena(), border
    pattern.cost = forest.cost + supernode_cost(0, border)
    if pattern.cost > most_cost:
        return None
    pattern.lay_out(forest, order)
    return pattern


cdef inline Py_ssize_t local_row(const Supernode* supernode, int row, Py_ssize_t low) noexcept nogil:
    """The place of a row in a supernode's storage, known to be at least `low`."""
    cdef Py_ssize_t length, half
    if row < supernode.first + supernode.width:
        return row - supernode.first
    low = max(low - supernode.width, 0)
    length = 1 if supernode.rows[low] == row else supernode.n_rows - low
    while length > 1:  # with no branch that depends on the rows
        half = length >> 1
        low, length = low + (half if supernode.rows[low + half] <= row else 0), length - half
    return supernode.width + low


cdef class Pattern:
    """The layout of a Cholesky factor. Immutable, so threads share it."""

    cdef int lay_out(self, tree, const int* order) except -1:
        cdef Forest forest = <Forest>tree
        cdef Py_ssize_t n = forest.n, j, s = 0, e, c, n_rows = 0, n_places = 0
        cdef int* column = forest.arena.ints(n)
        cdef int* end = forest.arena.ints(n)
        cdef int* node_at
        cdef int* marks
        cdef int* rows
        cdef Tree* node
        cdef Supernode* supernode
        for j in range(n):
            node = forest.nodes + j
            if node.merged_into < 0:
                self.size += node.width
                self.n_supernodes += 1
                end[j] = self.size
                n_rows += node.n_rows
        self.size += self.border
        self.n_supernodes += self.border > 0
        self.column_of_node, self.supernode_of_column = self.arena.ints(n), self.arena.ints(self.size)
        self.supernodes = <Supernode*>self.arena.zeros(self.n_supernodes * sizeof(Supernode))
        node_at, marks, rows = forest.arena.ints(self.size), forest.arena.ints(self.size), self.arena.ints(n_rows)
        # Fill each supernode from its end, so that merged nodes keep their order.
        for j in range(n - 1, -1, -1):
            node = forest.nodes + j
            if node.merged_into >= 0 and forest.nodes[node.merged_into].merged_into >= 0:
                node.merged_into = forest.nodes[node.merged_into].merged_into
            c = j if node.merged_into < 0 else node.merged_into
            end[c] -= node.own_width
            column[j] = self.column_of_node[order[j]] = end[c]
            node_at[column[j]] = j
        for j in range(n):
            node = forest.nodes + j
            if node.merged_into >= 0:
                continue
            self.supernodes[s] = Supernode(end[j], node.width, node.n_rows, rows, NULL, 0)
            s += 1
            for e in range(node.n_below):
                node.below[e] = column[node.below[e]]
            sort_distinct(node.below, node.n_below, marks)
            for e in range(node.n_below):
                for c in range(forest.nodes[node_at[node.below[e]]].own_width):
                    rows[0] = node.below[e] + c
                    rows += 1
            for c in range(self.border):
                rows[c] = self.size - self.border + c
            rows += self.border
        if self.border:
            self.supernodes[s] = Supernode(self.size - self.border, self.border, 0, rows, NULL, 0)

        for s in range(self.n_supernodes):
            supernode = self.supernodes + s
            supernode.offset, n_rows = self.n_values, supernode.n_rows
            self.n_values += supernode.width * (supernode.width + n_rows)
            self.widest = max(self.widest, supernode.width)
            self.largest_panel = max(self.largest_panel, supernode.width * n_rows)
            if suits_blas(n_rows, supernode.width):
                self.largest_update = max(self.largest_update, n_rows * n_rows)
            for c in range(supernode.width):
                self.supernode_of_column[supernode.first + c] = s
        for s in range(self.n_supernodes):
            n_places += self.make_stencil(self.supernodes[s].rows, self.supernodes[s].n_rows, NULL)
        require_memory(8 * (self.n_values + self.largest_update) + 4 * n_places, "the Cholesky factor", WAY_OUT)
        rows = self.arena.ints(n_places)
        for s in range(self.n_supernodes):
            PyErr_CheckSignals()
            self.supernodes[s].stencil = rows
            rows += self.make_stencil(self.supernodes[s].rows, self.supernodes[s].n_rows, rows)
        return 0

    cdef Py_ssize_t locate(self, int row, int column) noexcept nogil:
        """Where the factor stores an entry of the symmetric matrix, which must be in the pattern."""
        cdef Supernode* supernode
        if row < column:
            row, column = column, row
        supernode = self.supernodes + self.supernode_of_column[column]
        return supernode.offset + local_row(supernode, row, 0) * supernode.width + column - supernode.first

    cdef Py_ssize_t make_stencil(self, const int* rows, Py_ssize_t n_rows, int* stencil) noexcept nogil:
        """Record where the factor stores the square rows x rows, and return the record's length (all, if NULL).

        For each run of the rows within one supernode, the record holds that supernode, the end of the run, and the
        place in that supernode of every row from the run's start on.
        """
        cdef Py_ssize_t start = 0, stop, i, length = 0, place
        cdef int target
        while start < n_rows:
            target = self.supernode_of_column[rows[start]]
            stop = start + 1
            while stop < n_rows and self.supernode_of_column[rows[stop]] == target:
                stop += 1
            if stencil != NULL:
                stencil[length], stencil[length + 1] = target, stop
                place = -1
                for i in range(start, n_rows):
                    place = local_row(self.supernodes + target, rows[i], place + 1)
                    stencil[length + 2 + i - start] = place
            length += 2 + n_rows - start
            start = stop
        return length
