"""The passes of conjugate gradients on Henderson's equations, by iteration on the data (Schaeffer and Kennedy 1986).

No cross-product is formed. A step is one pass over the records and two over each factor's levels. The first factor may
be absorbed: its records are then adjacent, and its equations are solved within the pass.

Level i has the prior precision b G about the mean of its parents. Eliminating offspring before parents, and dropping
the fill between mates, gives the preconditioner inv(I - T) N inv(I - T)', with T = N b G / 2 on each parent. N is
block-diagonal, with a block for each level's traits. Without records it is exact; without parents it is block Jacobi.

A pass serves one right-hand side in double precision, or several in single precision for little more time.
"""

cimport cython
from libc.math cimport NAN, log
from libc.stdint cimport uint8_t
from libc.string cimport memcpy, memset

from hbcore._native.base.arena cimport Arena, copy_of, data_of
from hbcore._native.base.lanes cimport MOST_LANES, clear, n_lanes
from hbcore._native.base.simd cimport axpy
from hbcore._native.base.threads cimport run_parts
from hbcore._native.linalg cimport dense
from hbcore._native.mme.record_loops cimport (
    ABSORB, ADVANCE, AIM, DRAW, FIT, GATHER, INHERIT, MEASURE, NARROW, SCATTER, SPREAD, Link, Step, Task, Term, run)

import numpy as np

cdef enum:
    RUN = 512  # levels, whose terms of a sum may be added in single precision

N_LANES = n_lanes(True)


cdef char* address_of(array, dtype, Py_ssize_t size) except? NULL:
    """That of an array that is used in place, or NULL for None."""
    if array is None:
        return NULL
    if array.dtype != dtype or array.size != size or not array.flags.c_contiguous:
        raise ValueError(f"expected {size} contiguous values of {np.dtype(dtype)}")
    return <char*>data_of(array)


def add_products(x, weights, double square, double product, kept, sums):
    """For the items `weights` @ x[level], add `square` new^2 + `product` new old to a sum that starts if that is zero.

    `kept` holds the old items and the sum. With `sums`, shaped (item, 2), the sum instead ends there: they gain its
    total over the lanes and that of its squares.
    """
    cdef Arena arena = Arena()
    cdef bint is_single = x.dtype == np.float32
    cdef Term f
    cdef Step s
    cdef Py_ssize_t n_items = len(x) * len(weights), lanes = n_lanes(is_single), i
    dtype = np.float32 if is_single else float
    f.n_levels, f.k, both = len(x), weights.shape[1], np.array([square, product], dtype).repeat(lanes)
    f.G, f.direction = arena.hold_doubles(weights, weights.size), address_of(x, dtype, f.n_levels * f.k * lanes)
    if product or sums is None:
        f.heading, f.solution = address_of(kept[0], dtype, n_items * lanes), address_of(kept[1], dtype, n_items * lanes)
    s.t, s.has_kept, s.scratch = len(weights), product != 0, data_of(both)
    s.sums = <double*>address_of(sums, float, 2 * n_items)
    with nogil:
        for i in range((f.n_levels + RUN - 1) // RUN):
            s.first, s.stop = i * RUN, min((i + 1) * RUN, f.n_levels)
            run(MEASURE, &f, &s, is_single)


cdef inline bint sweep(double* block, Py_ssize_t k) noexcept nogil:
    """Invert it by Gauss-Jordan elimination, if it is positive definite. For a few rows that is the quickest way."""
    cdef Py_ssize_t j, a, c
    cdef double factor
    for j in range(k):
        if not block[j * k + j] > 0:
            return False
        factor, block[j * k + j] = 1 / block[j * k + j], 1
        for c in range(k):
            block[j * k + c] *= factor
        for a in range(k):
            if a != j:
                factor, block[a * k + j] = block[a * k + j], 0
                axpy(-factor, block + j * k, block + a * k, k)
    dense.mirror(block, k)
    return True


cdef inline double eliminate(Term f, double* N, double* roots, double* scratch, Py_ssize_t k) noexcept nogil:
    cdef Py_ssize_t i, a, c, area = k * k
    cdef double* own
    cdef double total = 0
    for i in range(f.n_levels - 1, -1, -1):
        own = N + i * area
        axpy(f.b[i], f.G, own, area)
        for a in range(k):
            own[a * k + a] += own[a * k + a] == 0  # a fixed level that has no record of this trait
        if roots != NULL:
            for a in range(k):
                for c in range(a + 1):
                    roots[i * area + a * k + c] = own[a * k + c]
            if not dense.cholesky(roots + i * area, k):
                return NAN
            for a in range(k):
                total += 2 * log(roots[i * area + a * k + a])
        if not sweep(own, k):
            return NAN
        if min(f.parents[2 * i], f.parents[2 * i + 1]) < f.n_levels:
            dense.multiply(own, False, f.G, False, k, scratch + area)
            dense.multiply(f.G, False, scratch + area, False, k, scratch)
            for a in range(area):
                scratch[a] = f.G[a] - f.b[i] * scratch[a]
            for a in range(2 * i, 2 * i + 2):
                axpy(f.b[i] / 4, scratch, N + f.parents[a] * area, area)
    return total


cdef struct Share:
    # Of the records, for one thread. The second has images of its own for terms with levels in both shares.
    Py_ssize_t first, stop  # chunks
    Term* terms
    Link* links
    Link* plain   # those of a pass
    char* nearby  # room for the image and the direction of a chunk's absorbed levels
    Py_ssize_t most_records
    Step step


cdef struct Job:
    # A pass over the records. See `Passes.multiply`.
    Share* shares
    const Py_ssize_t* starts
    Py_ssize_t first, stop, width  # the links to use, and the bytes of a Value
    bint absorbs, is_whole, is_single
    char* start
    char* scores


cdef void run_links(Task task, const Link* links, Py_ssize_t count, Step s, bint is_single) noexcept nogil:
    """Those that are not plain."""
    cdef Py_ssize_t j
    for j in range(count):
        if links[j].Z != NULL:
            s.links = links + j
            run(task, s.links.term, &s, is_single)


cdef void pass_records(void* argument, Py_ssize_t part) noexcept nogil:
    cdef Job job = (<Job*>argument)[0]
    cdef Share own = job.shares[part]
    cdef Step s = own.step, levels = s
    cdef Term absorbed = own.terms[0]
    cdef Link to_absorbed = Link(own.links.codes, own.links.Z, &absorbed)
    cdef Py_ssize_t chunk, j, size, row = s.t * job.width, count = job.stop - job.first
    s.links, s.absorbed = own.plain, to_absorbed.codes if job.absorbs and to_absorbed.Z == NULL else NULL
    for j in range(job.first, job.stop):
        own.plain[s.n_links] = own.links[j]
        s.n_links += own.links[j].Z == NULL
    for chunk in range(own.first, own.stop):
        s.first, s.stop = job.starts[chunk], job.starts[chunk + 1]
        s.fitted, size = NULL if job.start == NULL else job.start + s.first * row, (s.stop - s.first) * row
        if job.scores != NULL:
            s.weighted = job.scores + s.first * row
        if s.n_links < count:
            s.fitted = memset(levels.fitted, 0, size) if s.fitted == NULL else memcpy(levels.fitted, s.fitted, size)
            run_links(GATHER, own.links + job.first, count, s, job.is_single)
        levels.first, levels.stop = to_absorbed.codes[s.first], to_absorbed.codes[s.stop - 1] + 1
        if job.absorbs and not job.is_whole:  # then its vectors need not leave the cache
            absorbed.image = own.nearby - levels.first * absorbed.k * job.width
            absorbed.direction = <char*>absorbed.image + own.most_records * absorbed.k * job.width
        run(FIT, &absorbed, &s, job.is_single)
        s.fitted = NULL
        if job.absorbs:
            run_links(SCATTER, &to_absorbed, 1, s, job.is_single)
            run(ABSORB, &absorbed, &levels, job.is_single)
            if s.absorbed == NULL:
                s.fitted = memset(levels.fitted, 0, size)
                run_links(GATHER, &to_absorbed, 1, s, job.is_single)
        run(SPREAD, &absorbed, &s, job.is_single)
        run_links(SCATTER, own.links + job.first, count, s, job.is_single)


@cython.final
cdef class Passes:
    """The workspace of one thread, for `equations` as in `hbcore.mixed.fitting.on_records.equations`.

    `vectors` are the five of a `Term`, shaped (5, effect, lane). Each term's follow the last's, with a spare level.
    """

    cdef Arena arena
    cdef Share[2] shares
    cdef Term* terms
    cdef Py_ssize_t n_terms, n_links, n_shares, n_values, lanes, width, widest
    cdef bint is_absorbed, is_single
    cdef const Py_ssize_t* starts
    cdef object dtype

    def __init__(self, equations, vectors):
        cdef Arena arena = Arena()
        cdef Py_ssize_t m, k, f, size, n_chunks = len(equations.starts) - 1
        self.arena, self.n_terms, self.n_links = arena, len(equations.terms), len(equations.links)
        self.is_absorbed, self.is_single = equations.absorbs, vectors.dtype == np.float32
        self.dtype, self.lanes = np.float32 if self.is_single else float, n_lanes(self.is_single)
        self.width, self.n_values, self.widest = self.lanes * vectors.itemsize, equations.y.size, equations.y.shape[1]
        self.starts = arena.hold_offsets(equations.starts, n_chunks + 1)
        self.terms, size = <Term*>arena.zeros(self.n_terms * sizeof(Term)), equations.size * self.width
        cdef char* own = address_of(vectors, self.dtype, 5 * equations.size * self.lanes)
        arena.held.append(vectors)
        for f, term in enumerate(equations.terms):
            m, k = len(term.b), len(term.traits)
            self.terms[f] = Term(
                m, k, arena.hold_ints(term.traits, k), arena.hold_ints(term.parents, 2 * m),
                arena.hold_doubles(term.b, m), arena.hold_doubles(term.G, k * k),
                arena.hold_doubles(term.N, (m + 1) * k * k), NULL,
                own, own + size, own + 2 * size, own + 3 * size, own + 4 * size)
            if term.roots is not None:
                self.terms[f].roots = arena.hold_doubles(term.roots, m * k * k)
            own, self.widest = own + (m + 1) * k * self.width, max(self.widest, k)
        middle = n_chunks if self.is_single else equations.middle
        self.shares[0], self.n_shares = self.new_share(equations, 0, middle), 1 + (middle < n_chunks)
        if self.n_shares > 1:
            self.shares[1] = self.new_share(equations, middle, n_chunks)
            for f in equations.in_both_halves:
                self.shares[1].terms[f].image = arena.doubles(self.terms[f].n_levels * self.terms[f].k)

    cdef Share new_share(self, equations, Py_ssize_t first, Py_ssize_t stop) except *:
        cdef Arena arena = self.arena
        cdef Py_ssize_t n = len(equations.y), t = equations.y.shape[1], most = np.diff(equations.starts).max(), j
        cdef Step s = (<Step*>arena.zeros(sizeof(Step)))[0]
        cdef Link* links = <Link*>arena.zeros(2 * self.n_links * sizeof(Link))
        cdef Term* terms = <Term*>arena.zeros(self.n_terms * sizeof(Term))
        memcpy(terms, self.terms, self.n_terms * sizeof(Term))
        for j, link in enumerate(equations.links):
            links[j].term, links[j].codes = terms + <Py_ssize_t>link.term, arena.hold_ints(link.codes, n)
            if link.Z is not None:
                links[j].Z = arena.hold_doubles(link.Z, n * links[j].term.k)
        s.t, s.precisions = t, arena.hold_doubles(equations.precisions, equations.precisions.size)
        if equations.kinds is not None:
            s.kinds, s.weights = arena.hold_ints(equations.kinds, n), arena.hold_doubles(equations.weights, n)
        s.fitted, s.weighted = arena.zeros(most * t * self.width), arena.zeros(most * t * self.width)
        s.totals, s.scratch = arena.doubles(MOST_LANES), arena.zeros((2 + 3 * self.widest) * self.width)
        return Share(first, stop, terms, links, links + self.n_links,
                     <char*>arena.zeros(2 * most * terms.k * self.width), most, s)

    cdef void multiply_by(self, Py_ssize_t first, Py_ssize_t stop, bint absorbs, bint is_whole, char* start,
                          char* scores) noexcept nogil:
        cdef Job job = Job(&self.shares[0], self.starts, first, stop, self.width, absorbs, is_whole, self.is_single,
                           start, scores)
        cdef Term* term
        cdef Py_ssize_t f
        run_parts(pass_records, &job, self.n_shares)
        for f in range(self.n_terms):
            term = self.shares[self.n_shares - 1].terms + f
            if term.image != self.terms[f].image:
                axpy(1, <double*>term.image, <double*>self.terms[f].image, term.n_levels * term.k)
                clear(<double*>term.image, term.n_levels * term.k)

    cdef object take_totals(self):
        cdef Py_ssize_t part
        totals = np.zeros(self.lanes)
        for part in range(self.n_shares):
            totals += copy_of(self.shares[part].step.totals, self.lanes)
            clear(self.shares[part].step.totals, MOST_LANES)
        return totals

    def multiply(self, bint is_whole=False, start=None, scores=None):
        """Add W' inv(R) (`start` + W direction) to the images, and return the quadratic form.

        If `is_whole`, the absorbed term's image is used too, and its direction is left as it was solved for.
        `scores` get what W' multiplies. They and `start` are shaped (record, trait, lane).
        """
        cdef char* given = address_of(start, self.dtype, self.n_values * self.lanes)
        cdef char* found = address_of(scores, self.dtype, self.n_values * self.lanes)
        with nogil:
            self.multiply_by(self.is_absorbed, self.n_links, self.is_absorbed, is_whole, given, found)
        return self.take_totals()

    cdef Step step_with(self, length, kept):
        cdef Step s = self.shares[0].step
        both = np.zeros((2, self.lanes), self.dtype)
        both[0], both[1] = 0 if length is None else length, 0 if kept is None else kept
        memcpy(s.scratch, data_of(both), 2 * self.width)
        s.has_length, s.has_kept = length is not None, kept is not None
        return s

    cdef object pass_levels(self, bint aims, Step s):
        cdef Py_ssize_t f, n_runs, i
        with nogil:
            for f in range(self.is_absorbed, self.n_terms):
                n_runs = (self.terms[f].n_levels + RUN - 1) // RUN
                for i in range(n_runs):
                    s.first = RUN * (i if aims else n_runs - 1 - i)
                    s.stop = min(s.first + RUN, self.terms[f].n_levels)
                    run(AIM if aims else ADVANCE, self.terms + f, &s, self.is_single)
        return self.take_totals()

    def aim(self, length=None, kept=None):
        """Add `length` times the direction to the solution, and precondition the residual for a new one, which has
        `kept` times the old. Returns the prior's part of its quadratic form.
        """
        return self.pass_levels(True, self.step_with(length, kept))

    def advance(self, length):
        """Take `length` times the image from the residual, and return its squared norm under the preconditioner."""
        return self.pass_levels(False, self.step_with(length, None))

    cdef Step step_with_signs(self, Py_ssize_t term, const uint8_t[::1] octets) except *:
        cdef Step s = self.shares[0].step
        if self.terms[term].roots == NULL or len(octets) != self.terms[term].n_levels * self.terms[term].k:
            raise ValueError("a draw needs the roots, and a byte for each effect")
        s.first, s.stop, s.octets = 0, self.terms[term].n_levels, &octets[0]
        return s

    def draw(self, Py_ssize_t term, const uint8_t[::1] octets not None):
        """Give a term a residual with the covariance inv(N), from the signs in the bits of a byte for each effect."""
        cdef Step s = self.step_with_signs(term, octets)
        with nogil:
            run(DRAW, self.terms + term, &s, self.is_single)

    def variances(self, Py_ssize_t term, const uint8_t[::1] octets not None, blocks):
        """Set `blocks` to an unbiased estimate of the preconditioner's diagonal ones, and leave the spare level's zero.

        A level has N + T (V[sire] + V[dam] + K + K') T'. Only K, the covariance of the mates, is sampled.
        """
        cdef Step s = self.step_with_signs(term, octets)
        cdef Py_ssize_t area = self.terms[term].k * self.terms[term].k
        room = np.empty(3 * area)
        s.sums, s.blocks = <double*>address_of(blocks, float, (s.stop + 1) * area), data_of(room)
        with nogil:
            run(INHERIT, self.terms + term, &s, self.is_single)

    def add_information(self, Py_ssize_t j, Py_ssize_t column, bint is_nested):
        """Add to a column of its term's N that of a link's diagonal blocks. The vectors must be zero, and doubles.

        It is the image of a direction of one in that column of every level.
        """
        cdef Term f = self.shares[0].links[j].term[0]
        cdef Py_ssize_t i, c, k = f.k
        with nogil:
            for i in range(f.n_levels):
                (<double*>f.direction)[i * k + column] = 1
            self.multiply_by(j, j + 1, is_nested, False, NULL, NULL)
            for i in range(f.n_levels):
                for c in range(k):
                    (<double*>f.N)[(i * k + column) * k + c] += (<double*>f.image)[i * k + c]
                    (<double*>f.direction)[i * k + c] = (<double*>f.image)[i * k + c] = 0
        self.take_totals()

    def invert(self, Py_ssize_t term):
        """From the records' information on each level to N. A level passes b G - b G N b G to its parents.

        Returns NaN if a block is not positive definite, and otherwise, if there are roots, log det inv(N).
        """
        cdef Term f = self.terms[term]
        cdef double* scratch = self.arena.doubles(2 * f.k * f.k)
        cdef double total
        with nogil:
            if f.k == 1:
                total = eliminate(f, <double*>f.N, <double*>f.roots, scratch, 1)
            elif f.k == NARROW:
                total = eliminate(f, <double*>f.N, <double*>f.roots, scratch, NARROW)
            else:
                total = eliminate(f, <double*>f.N, <double*>f.roots, scratch, f.k)
        return total
