"""Passes over a pedigree. Parents are positions, or -1 if unknown; the caller has checked their range.

A = T D T', where T = (I - P)^-1, P has 1/2 for each parent, and D holds the variances of Mendelian sampling.
"""

cimport cython
cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from cpython.unicode cimport PyUnicode_AsUTF8AndSize
from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport qsort
from libc.string cimport memcpy, memset

from hbcore._native.base.arena cimport Arena, data_of
from hbcore._native.base.cache cimport prefetch
from hbcore._native.base.simd cimport axpy, cloned_void

import numpy as np


cdef extern from *:
    """
    #ifdef _MSC_VER
    #include <intrin.h>
    static int hb_top_bit(unsigned long long word) { unsigned long bit; _BitScanReverse64(&bit, word); return bit; }
    #else
    #define hb_top_bit(word) (63 - __builtin_clzll(word))
    #endif
    """
    int top_bit "hb_top_bit"(uint64_t word) noexcept nogil

cdef enum:
    LANES = 16  # columns of A computed together: two cache lines an animal
    SIGNAL_MASK = 0xFFFF
    UNSEEN = -1
    ON_PATH = -2


def plain_numbers(list texts, frozenset unknown):
    """The ids as int64, with 0 for unknown, if each is the plain digits of a number; otherwise None."""
    cdef Arena arena = Arena()
    cdef Py_ssize_t n = len(texts), i, j, size
    numbers = np.zeros(n, np.int64)
    cdef int64_t* number = <int64_t*>arena.hold(numbers, cnp.NPY_INT64, n)
    cdef const char* digits
    for i in range(n):
        if (i & SIGNAL_MASK) == 0:
            PyErr_CheckSignals()
        digits, j = PyUnicode_AsUTF8AndSize(texts[i], &size), 0
        while j < min(size, 18) and c"0" <= digits[j] <= c"9":
            number[i] = 10 * number[i] + (digits[j] - c"0")
            j += 1
        if j < size or (number[i] and digits[0] == c"0"):
            if texts[i] not in unknown:
                return None
            number[i] = 0
    return numbers


def generations(sires, dams):
    """Each animal's longest line of descent from a founder, and None; or None and a loop, from offspring to parent."""
    cdef Arena arena = Arena()
    cdef Py_ssize_t n = len(sires), start, length
    found, trail = np.full(n + 1, UNSEEN, np.intc), np.empty(n, np.intc)
    cdef int* sire = arena.hold_ints(sires, n)
    cdef int* dam = arena.hold_ints(dams, n)
    cdef int* depth = arena.hold_ints(found, n + 1) + 1
    cdef int* path = arena.hold_ints(trail, n)
    cdef int i, parent
    found[0] = 0  # the unknown parent, so founders count as 1 until the end
    for start in range(n):
        if (start & SIGNAL_MASK) == 0:
            PyErr_CheckSignals()
        path[0], length = start, depth[start] == UNSEEN
        while length:
            i = path[length - 1]
            depth[i] = ON_PATH
            parent = sire[i] if depth[sire[i]] < 0 else dam[i]
            if depth[parent] == ON_PATH:
                return None, trail[np.argmax(trail[:length] == parent):length]
            if depth[parent] == UNSEEN:
                path[length] = parent
                length += 1
            else:
                depth[i] = 1 + max(depth[sire[i]], depth[dam[i]])
                length -= 1
    return found[1:] - 1, None


def mark_ancestors(order, sires, dams, chosen, int limit):
    """Which animals are at most `limit` generations above a chosen one. In `order`, parents precede offspring."""
    cdef Arena arena = Arena()
    cdef Py_ssize_t n = len(order), k
    budgets = np.zeros(n + 1, np.intc)
    budgets[1:][chosen] = limit + 1
    cdef int* animal = arena.hold_ints(order, n)
    cdef int* sire = arena.hold_ints(sires, n)
    cdef int* dam = arena.hold_ints(dams, n)
    cdef int* budget = arena.hold_ints(budgets, n + 1) + 1
    cdef int i
    for k in range(n - 1, -1, -1):
        i = animal[k]
        budget[sire[i]] = max(budget[sire[i]], budget[i] - 1)
        budget[dam[i]] = max(budget[dam[i]], budget[i] - 1)
    return budgets[1:] > 0


def transmit(order, sires, dams, values, bint upward):
    """Multiply a C-contiguous float64 matrix in place by T, or by T' if `upward`."""
    cdef Arena arena = Arena()
    cdef Py_ssize_t n = len(order), width = values.shape[1], work = 0, k, i, side, parent
    cdef int* animal = arena.hold_ints(order, n)
    cdef int* parents[2]
    parents[0], parents[1] = arena.hold_ints(sires, n), arena.hold_ints(dams, n)
    cdef double* x = data_of(values)
    for k in range(n):
        work += width
        if work > SIGNAL_MASK:
            work = PyErr_CheckSignals()
        i = animal[n - 1 - k if upward else k]
        for side in range(2):
            parent = parents[side][i]
            if parent >= 0 and upward:
                axpy(0.5, x + i * width, x + parent * width, width)
            elif parent >= 0:
                axpy(0.5, x + parent * width, x + i * width, width)


def maternal_lines(order, sires, dams, marked, codes, keys):
    """For each animal, the oldest of its maternal line, or -2 for a sire, or -1 if `marked` or an ancestor of either.

    A line starts below such a dam. The other results count the records of each, whose animals are the `codes`, with one
    more for each animal; and give the largest of their `keys`. The oldest of a line has those of all the line.
    """
    cdef Arena arena = Arena()
    cdef Py_ssize_t n = len(order), n_records = len(codes), k, i
    cdef int* animal = arena.hold_ints(order, n)
    cdef int* sire = arena.hold_ints(sires, n)
    cdef int* dam = arena.hold_ints(dams, n)
    cdef int* code = arena.hold_ints(codes, n_records)
    cdef int* own_key = arena.hold_ints(keys, n_records)
    lines, sizes, largest = np.negative(marked, dtype=np.intc), np.ones(n, np.intc), np.zeros(n, np.intc)
    cdef int* line = arena.hold_ints(lines, n)
    cdef int* size = arena.hold_ints(sizes, n)
    cdef int* key = arena.hold_ints(largest, n)
    for k in range(n_records):
        size[code[k]], key[code[k]] = size[code[k]] + 1, own_key[k]
    for k in range(n - 1, -1, -1):
        i = animal[k]
        if sire[i] >= 0:
            line[sire[i]] = -2
        if line[i] < 0 and dam[i] >= 0:
            line[dam[i]] = min(line[dam[i]], -1)
    for k in range(n):
        i = animal[k]
        if line[i] < 0:
            continue
        line[i] = i if dam[i] < 0 or line[dam[i]] < 0 else line[dam[i]]
        if line[i] != i:
            size[line[i]], key[line[i]] = size[line[i]] + size[i], max(key[line[i]], key[i])
    return lines, sizes, largest


cdef int ascending(const void* a, const void* b) noexcept nogil:
    return ((<uint64_t*>a)[0] > (<uint64_t*>b)[0]) - ((<uint64_t*>a)[0] < (<uint64_t*>b)[0])


cdef inline void sort(uint64_t* keys, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t k, j
    cdef uint64_t key
    if count > 48:
        qsort(keys, count, sizeof(uint64_t), ascending)
        return
    for k in range(1, count):
        key, j = keys[k], k
        while j and keys[j - 1] > key:
            keys[j] = keys[j - 1]
            j -= 1
        keys[j] = key


cdef inline void post(uint64_t* keys, Py_ssize_t* end, int row, int column, Py_ssize_t term) noexcept nogil:
    keys[end[row]] = <uint64_t>column << 32 | term
    end[row] += 1


def inverse(sires, dams, weights):
    """The values, columns and row starts of (I - P)' diag(weights) (I - P), by Henderson's (1976) rules.

    An entry is first a key: its column, the offspring that it comes from, and whether it joins mates. Sorted keys sum
    in one order in both triangles, so the result is exactly symmetric. Values then overwrite the keys.
    """
    cdef Arena arena = Arena()
    cdef Py_ssize_t n = len(sires), i, k, side, first = 0, count = 0
    cdef int* parents[2]
    parents[0], parents[1] = arena.hold_ints(sires, n), arena.hold_ints(dams, n)
    cdef double* weight = arena.hold_doubles(weights, n)
    cdef double* diagonal = arena.doubles(n)
    starts = np.zeros(n + 2, np.intp)
    cdef Py_ssize_t* end = arena.hold_offsets(starts, n + 2) + 1
    cdef int parent, other, previous
    for i in range(n):
        end[i + 1] += 1
        for side in range(2):
            parent = parents[side][i]
            if parent >= 0:
                end[i + 1] += 1
                end[parent + 1] += 1 + (parents[1 - side][i] >= 0)
    np.cumsum(starts, out=starts)
    values, columns = np.empty(end[n]), np.empty(end[n], np.intc)
    cdef double* value = data_of(values)
    cdef uint64_t* keys = <uint64_t*>value
    cdef int* column = arena.hold_ints(columns, end[n])
    for i in range(n):
        if (i & SIGNAL_MASK) == 0:
            PyErr_CheckSignals()
        post(keys, end, i, i, 2 * i)
        for side in range(2):
            parent, other = parents[side][i], parents[1 - side][i]
            if parent >= 0:
                diagonal[parent] += 0.25 * weight[i]
                post(keys, end, i, parent, 2 * i)
                post(keys, end, parent, i, 2 * i)
                if other >= 0:
                    post(keys, end, parent, other, 2 * i + 1)
    cdef uint64_t key
    cdef double term, total = 0
    for i in range(n):
        if (i & 0xFFF) == 0:
            PyErr_CheckSignals()
        sort(keys + first, end[i] - first)
        previous = -1
        for k in range(first, end[i]):
            key = keys[k]
            other, term = key >> 32, weight[(key & 0xFFFFFFFFULL) >> 1]
            term = 0.25 * term if key & 1 else term + diagonal[i] if other == i else -0.5 * term
            total = total + term if other == previous else term
            count += other != previous
            column[count - 1] = previous = other
            memcpy(value + count - 1, &total, sizeof(double))
        first, end[i] = end[i], count
    return values[:count], columns[:count], starts[:n + 1]


cdef struct Node:
    int sire, dam
    int up, down  # its rows in the two passes; row 0 is zero


cdef cloned_void pass_up(
    Node* nodes, const int* members, Py_ssize_t count, const double* inbreeding, const double* loss, double* x
) noexcept nogil:
    """x = D T' x, over members listed youngest first."""
    cdef double half[LANES]
    cdef double variance
    cdef Node* node
    cdef Py_ssize_t k, j
    for k in range(1, count + 1):
        node = nodes + members[k]
        variance = 0.5 - 0.25 * (inbreeding[node.sire] + inbreeding[node.dam]) - loss[members[k]]
        for j in range(LANES):
            half[j] = 0.5 * x[k * LANES + j]
            x[k * LANES + j] *= variance
        axpy(1, half, x + <Py_ssize_t>nodes[node.sire].up * LANES, LANES)
        axpy(1, half, x + <Py_ssize_t>nodes[node.dam].up * LANES, LANES)
    memset(x, 0, LANES * sizeof(double))


cdef cloned_void pass_down(
    Node* nodes, const int* members, Py_ssize_t count, const double* x, double* y
) noexcept nogil:
    """y = T x, over members listed youngest first."""
    cdef double row[LANES]
    cdef Node* node
    cdef Py_ssize_t k, j, own, sire, dam
    for k in range(count, 0, -1):
        if k > 24:  # a large pedigree's nodes are far apart in memory
            prefetch(nodes + members[k - 24])
            prefetch(nodes + nodes[members[k - 12]].sire)
            prefetch(nodes + nodes[members[k - 12]].dam)
        node = nodes + members[k]
        node.down = k
        own, sire, dam = node.up, nodes[node.sire].down, nodes[node.dam].down
        for j in range(LANES):
            row[j] = x[own * LANES + j] + 0.5 * (y[sire * LANES + j] + y[dam * LANES + j])
        for j in range(LANES):
            y[k * LANES + j] = row[j]


@cython.final
cdef class Ancestry:
    """A set of animals as bits. Parents have lower numbers, so one downward scan closes it and sorts it."""

    cdef uint64_t* words
    cdef int* touched  # for each 64 words, so that a small set costs little in a large pedigree
    cdef Py_ssize_t n_blocks

    def __cinit__(self, Arena arena, Py_ssize_t n):
        self.n_blocks = (n >> 12) + 1
        self.words, self.touched = <uint64_t*>arena.zeros(512 * self.n_blocks), arena.ints(self.n_blocks)

    cdef inline void add(self, int i) noexcept:
        self.words[i >> 6] |= <uint64_t>1 << (i & 63)
        self.touched[i >> 12] = True

    cdef Py_ssize_t drain(self, const Node* nodes, int* members) noexcept:
        """Empty the set into members[1:], with all its ancestors, youngest first, and count them."""
        cdef Py_ssize_t count = 0, block, w
        cdef int i
        self.add(0)  # the unknown parent: always last, and not counted
        for block in range(self.n_blocks - 1, -1, -1):
            if self.touched[block]:
                for w in range(64 * block + 63, 64 * block - 1, -1):
                    while self.words[w]:
                        i = 64 * w + top_bit(self.words[w])
                        self.add(nodes[i].sire)
                        self.add(nodes[i].dam)
                        prefetch(nodes + nodes[i].dam)
                        self.words[w] ^= <uint64_t>1 << (i & 63)
                        count += 1
                        members[count] = i
                self.touched[block] = False
        return count - 1


def inbreeding(order, sires, dams, depths, starts, losses):
    """F of every animal: half the relationship between its parents.

    Colleau's (2002) indirect method gives a parent's column of A in two passes. As in Sargolzaei, Iwaisaki and Colleau
    (2005) one column serves all its offspring, and the passes visit only its ancestors and those of its mates. Here the
    parent with more offspring leads each mating, and LANES leaders share the passes. A leader's column needs F only of
    animals whose own leaders are two generations older, so a batch may span two generations.

    Metafounders, which count as unknown parents, add `starts` to F and take `losses` from D.
    """
    cdef Arena arena = Arena()
    cdef Py_ssize_t n = len(order), m = 0, k, j, first, lanes, count
    cdef int* animal = arena.hold_ints(order, n)
    cdef int* sire = arena.hold_ints(sires, n)
    cdef int* dam = arena.hold_ints(dams, n)
    cdef int* depth = arena.hold_ints(depths, n)
    cdef int* family = arena.ints(n + 1) + 1
    cdef int* number = arena.ints(n + 1) + 1  # parents alone are numbered, from 1, by generation
    cdef Node* nodes = <Node*>arena.zeros((n + 1) * sizeof(Node))
    cdef int* level = arena.ints(n + 1)
    cdef int i, leader
    for k in range(n):
        family[sire[k]] += 1
        family[dam[k]] += 1
    for k in range(n):
        i = animal[k]
        if family[i]:
            m += 1
            number[i], level[m] = m, depth[i]
            nodes[m].sire, nodes[m].dam = number[sire[i]], number[dam[i]]

    # The matings, bucketed by leader: those of p are start[p] to start[p + 1].
    cdef int* leaders = arena.ints(n)
    cdef int* start = arena.ints(m + 3)
    cdef int* child = arena.ints(n)
    cdef int* mate = arena.ints(n)
    for k in range(n):
        if sire[k] >= 0 and dam[k] >= 0:
            leaders[k] = number[sire[k] if family[sire[k]] >= family[dam[k]] else dam[k]]
            start[leaders[k] + 2] += 1
    for k in range(m + 2):
        start[k + 1] += start[k]
    PyErr_CheckSignals()
    for k in range(n):
        if leaders[k]:
            j = start[leaders[k] + 1]
            child[j], mate[j] = k, number[sire[k]] ^ number[dam[k]] ^ leaders[k]
            start[leaders[k] + 1] += 1

    result = np.array(starts, float).reshape(n)
    cdef double* f = data_of(result)
    cdef double* parent_f = arena.doubles(m + 1)
    cdef double* x = arena.doubles((m + 1) * LANES)
    cdef double* y = arena.doubles((m + 1) * LANES)
    cdef int* above = arena.ints(m + 2)
    cdef int* below = arena.ints(m + 2)
    cdef int batch[LANES]
    cdef Ancestry ancestry = Ancestry(arena, m)
    cdef double* loss = arena.hold_doubles(losses, n)
    cdef double* parent_loss = arena.doubles(m + 1)
    for k in range(n):
        parent_f[number[k]], parent_loss[number[k]] = f[k], loss[k]
    parent_f[0] = -1  # makes one formula for D serve unknown parents too
    leader = 1
    while leader <= m:
        PyErr_CheckSignals()
        first, lanes = leader, 0
        while leader <= m and lanes < LANES and level[leader] <= level[first] + 1:
            if start[leader] < start[leader + 1]:
                ancestry.add(leader)
                batch[lanes] = leader
                lanes += 1
            leader += 1
        count = ancestry.drain(nodes, above)
        memset(x, 0, (count + 1) * LANES * sizeof(double))
        for k in range(1, count + 1):
            nodes[above[k]].up = k
        for j in range(lanes):
            x[<Py_ssize_t>nodes[batch[j]].up * LANES + j] = 1
        pass_up(nodes, above, count, parent_f, parent_loss, x)
        for k in range(start[first], start[leader]):
            ancestry.add(mate[k])
        pass_down(nodes, below, ancestry.drain(nodes, below), x, y)
        for j in range(lanes):
            for k in range(start[batch[j]], start[batch[j] + 1]):
                f[child[k]] += 0.5 * y[<Py_ssize_t>nodes[mate[k]].down * LANES + j]
                if number[child[k]]:
                    parent_f[number[child[k]]] = f[child[k]]
        for k in range(1, count + 1):
            nodes[above[k]].up = 0
    return result
