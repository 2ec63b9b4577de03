"""An order in which to sum out the variables of a product of tables.

By the weighted min-fill heuristic, the next is the one whose new edges weigh least. An edge weighs the product of its
ends' sizes. The heuristics of networkx count variables, not cells.
"""

cimport cython
from libc.math cimport INFINITY
from libc.stdint cimport uint64_t
from libc.string cimport memcpy, memset

from hbcore._native.base.arena cimport Arena
from hbcore._native.graphical.projection cimport breathe

cdef double HOPELESS = 1e15  # cells in one table
cdef double CELLS_A_PROBE = 24  # further tries stop at about a fifth of the time of one propagation
cdef uint64_t GOLDEN = 0x9E3779B97F4A7C15ULL


cdef struct Vertex:
    double size
    double bulk  # the sum of the neighbours' sizes
    double fill  # the weight of the edges that the neighbours lack
    double bias  # multiplies the fill, so that tries differ
    int* near    # may still list those that are gone
    int n_near, room
    int place    # in the heap; -1 once gone
    bint changed


cdef struct Key:
    double fill, bulk
    int vertex


cdef inline bint precedes(Key a, Key b) noexcept:
    return a.fill < b.fill or a.fill == b.fill and (a.bulk < b.bulk or a.bulk == b.bulk and a.vertex < b.vertex)


@cython.final
cdef class Graph:
    cdef Arena arena
    cdef Py_ssize_t n, n_left, n_changed, n_edges, n_probes
    cdef Vertex* vertices
    cdef Key* heap
    cdef int* changed
    cdef uint64_t* edges  # a hash set of 2^bits slots
    cdef int bits
    cdef int* scopes      # each one's length, then its members; -1 ends them

    def __init__(self, sizes, scopes):
        cdef Py_ssize_t count = 0, first, v
        self.arena, self.n, self.bits = Arena(), len(sizes), 10
        self.vertices = <Vertex*>self.arena.zeros(self.n * sizeof(Vertex))
        self.heap, self.changed = <Key*>self.arena.zeros(self.n * sizeof(Key)), self.arena.ints(self.n)
        self.edges = <uint64_t*>self.arena.zeros(sizeof(uint64_t) << self.bits)
        self.scopes = self.arena.ints(sum(map(len, scopes)) + len(scopes) + 1)
        for v in range(self.n):
            self.vertices[v].size = sizes[v]
        for scope in scopes:
            first = count
            for v in scope:
                if self.vertices[v].size > 1:
                    count += 1
                    self.scopes[count] = v
            self.scopes[first], count = count - first, count + 1
        self.scopes[count] = -1

    cdef inline uint64_t* slot(self, uint64_t edge) noexcept:
        cdef uint64_t i = (edge * GOLDEN) >> (64 - self.bits)
        self.n_probes += 1
        while self.edges[i] != edge and self.edges[i] != 0:
            i = (i + 1) & ((1ULL << self.bits) - 1)
        return self.edges + i

    cdef inline bint meet(self, int a, int b) noexcept:
        return self.slot(edge_between(a, b))[0] != 0

    cdef int add_edge(self, int a, int b) except -1:
        cdef uint64_t* old = self.edges
        cdef Py_ssize_t i
        self.n_edges += 1
        if self.n_edges > 1LL << (self.bits - 2):
            self.bits += 1
            self.edges = <uint64_t*>self.arena.zeros(sizeof(uint64_t) << self.bits)
            for i in range(1LL << (self.bits - 1)):
                if old[i]:
                    self.slot(old[i])[0] = old[i]
        self.slot(edge_between(a, b))[0] = edge_between(a, b)
        self.add_neighbour(self.vertices + a, b)
        return self.add_neighbour(self.vertices + b, a)

    cdef int add_neighbour(self, Vertex* vertex, int other) except -1:
        cdef int* old = vertex.near
        if vertex.n_near == vertex.room:
            vertex.room = 2 * vertex.room + 15
            vertex.near = self.arena.ints(vertex.room)
            if old != NULL:
                memcpy(vertex.near, old, vertex.n_near * sizeof(int))
        vertex.near[vertex.n_near] = other
        vertex.n_near += 1
        vertex.bulk += self.vertices[other].size
        return 0

    cdef Vertex* pruned(self, int v) noexcept:
        """The vertex, listing only the neighbours that are left."""
        cdef Vertex* vertex = self.vertices + v
        cdef int count = 0, i
        for i in range(vertex.n_near):
            vertex.near[count] = vertex.near[i]
            count += self.vertices[vertex.near[i]].place >= 0
        vertex.n_near = count
        return vertex

    cdef inline void touch(self, int v) noexcept:
        if not self.vertices[v].changed:
            self.vertices[v].changed, self.changed[self.n_changed] = True, v
            self.n_changed += 1

    cdef int join(self, int a, int b) except -1:
        if self.vertices[a].bulk > self.vertices[b].bulk:  # a hub's long list is never read
            a, b = b, a
        cdef Vertex* one = self.pruned(a)
        cdef Vertex* other = self.vertices + b
        cdef double shared = 0
        cdef int c
        for c in one.near[:one.n_near]:
            if self.meet(b, c):
                self.vertices[c].fill -= one.size * other.size
                shared += self.vertices[c].size
                self.touch(c)
        one.fill += other.size * (one.bulk - shared)
        other.fill += one.size * (other.bulk - shared)
        breathe(4 * one.n_near)
        return self.add_edge(a, b)

    cdef int join_all(self, const int* members, Py_ssize_t count) except -1:
        cdef Py_ssize_t i, j
        for i in range(count):
            self.touch(members[i])
            for j in range(i):
                if members[i] != members[j] and not self.meet(members[i], members[j]):
                    self.join(members[i], members[j])
        return breathe(4 * count * count + 16)

    cdef void sift(self, Key key, Py_ssize_t place) noexcept:
        """Put the key in the heap, starting from a vacant place."""
        cdef Py_ssize_t other
        while True:
            other = (place - 1) >> 1
            if place == 0 or not precedes(key, self.heap[other]):
                other = 2 * place + 1
                other += other + 1 < self.n_left and precedes(self.heap[other + 1], self.heap[other])
                if other >= self.n_left or not precedes(self.heap[other], key):
                    break
            self.heap[place] = self.heap[other]
            self.vertices[self.heap[place].vertex].place, place = place, other
        self.heap[place], self.vertices[key.vertex].place = key, place

    cdef int take_cheapest(self) noexcept:
        cdef Vertex* vertex
        cdef int v
        for v in self.changed[:self.n_changed]:
            vertex = self.vertices + v
            vertex.changed = False
            if vertex.place >= 0:
                self.sift(Key(vertex.fill * vertex.bias, vertex.bulk, v), vertex.place)
        self.n_changed, self.n_left, v = 0, self.n_left - 1, self.heap[0].vertex
        self.sift(self.heap[self.n_left], 0)
        return v

    cdef int reset(self, uint64_t seed) except -1:
        """To the graph of the scopes. The seed 0 leaves the fills unbiased."""
        cdef const int* scope = self.scopes
        cdef Vertex* vertex
        cdef int v
        memset(self.edges, 0, sizeof(uint64_t) << self.bits)
        self.n_left, self.n_edges, self.n_changed = self.n, 0, 0
        for v in range(self.n):
            seed = (seed ^ (seed >> 29)) * GOLDEN
            vertex, self.heap[v] = self.vertices + v, Key(0, 0, v)
            vertex[0] = Vertex(vertex.size, 0, 0, 1 + (seed >> 54) / 1024.0, vertex.near, 0, vertex.room, v, False)
        while scope[0] >= 0:
            self.join_all(scope + 1, scope[0])
            scope += scope[0] + 1
        return 0

    cdef double run(self, uint64_t seed, double budget, list steps) except -1:
        """The cells of all the tables, or infinity on giving up. The steps are recorded if there is a list."""
        cdef Vertex* vertex
        cdef Vertex* other
        cdef double total = 0, cells
        cdef int v, a
        self.reset(seed)
        while self.n_left:
            v = self.take_cheapest()
            vertex = self.pruned(v)
            cells = vertex.size
            for a in vertex.near[:vertex.n_near]:
                cells *= self.vertices[a].size
            total += cells
            if steps is not None:
                steps.append((v, [a for a in vertex.near[:vertex.n_near]], cells))
            if total > budget or cells > HOPELESS:
                return INFINITY
            self.join_all(vertex.near, vertex.n_near)
            vertex.place = -1
            for a in vertex.near[:vertex.n_near]:
                other = self.vertices + a
                other.bulk -= vertex.size
                other.fill -= vertex.size * (other.bulk - vertex.bulk + other.size)
        return total


cdef inline uint64_t edge_between(int a, int b) noexcept:
    return <uint64_t>max(a, b) << 32 | <uint64_t>min(a, b)


def eliminate(sizes, scopes, double budget=INFINITY, Py_ssize_t most_tries=64):
    """For each step, the variable, its neighbours in the order in which they follow it, and the cells of their table.

    The list ends early with a step that passes the `budget` of cells, or that no memory could hold. While the tables
    are large enough to repay it, the search is repeated with biased weights.
    """
    cdef Graph graph = Graph(sizes, scopes)
    cdef list steps = []
    cdef double least = graph.run(0, budget, steps), total
    cdef Py_ssize_t best = 0, seed
    if least == INFINITY:
        return steps
    for seed in range(1, most_tries):
        if CELLS_A_PROBE * graph.n_probes > least:
            break
        total = graph.run(seed, least, None)
        if total < least:
            least, best = total, seed
    if best:
        steps = []
        graph.run(best, INFINITY, steps)
    turn = {step[0]: k for k, step in enumerate(steps)}.__getitem__
    for step in steps:
        step[1].sort(key=turn)
    return steps
