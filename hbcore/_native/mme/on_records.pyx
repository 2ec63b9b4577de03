"""The passes of conjugate gradients on Henderson's equations, by iteration on the data (Schaeffer and Kennedy 1986).

No cross-product is formed. Most effects are absorbed, so that the iteration is on the Schur complement of a few. Given
the sires, their ancestors and the other factors, the maternal lines of a pedigree are independent trees, which one pass
from the youngest and one from the oldest solve exactly. So they do with a factor that is nested in the animals, as a
permanent environment is. A chunk holds whole lines and their records, and is solved while it is in the cache.

Level i has the prior precision b G about the mean of its parents. Eliminating offspring before parents, and dropping
the fill between mates, gives the preconditioner inv(I - T) N inv(I - T)', with T = N b G / 2 on each parent. N is
block-diagonal, with a block for each level's traits. In the lines N is exact; without parents it is block Jacobi.
With maternal effects the records tie a level to its dam by a block B, and the dam's T is less by N B.

A pass serves one right-hand side in double precision, or several in single precision for little more time.
"""

cimport cython
from libc.math cimport NAN, log
from libc.stdint cimport uint8_t
from libc.string cimport memcpy, memset

from hbcore._native.base.arena cimport Arena, copy_of, data_of
from hbcore._native.base.cache cimport prefetch
from hbcore._native.base.lanes cimport MOST_LANES, clear, n_lanes
from hbcore._native.base.simd cimport axpy
from hbcore._native.base.threads cimport run_parts
from hbcore._native.linalg cimport dense
from hbcore._native.mme.record_loops cimport (
    ABSORB, ADVANCE, AIM, CLIMB, DESCEND, DRAW, FORM, GATHER, INHERIT, LIFT, LOWER, MEASURE, NARROW, RELAY, SCATTER,
    Link, Step, Task, Term, run)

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


def add_products(x, weights, sums, double square=1, before=None):
    """Add to `sums`, shaped (item, 2), the totals over the lanes of a term and of its square.

    For the items `weights` @ x[level] the term is `square` new^2. `before` has an old x, the multiples of old^2 and of
    new old that join the term, a running total, and whether that joins it too. Without `sums` the term is put there.
    """
    cdef bint is_single = x.dtype == np.float32
    cdef Term f
    cdef Step s
    cdef Py_ssize_t n_items = len(x) * len(weights), lanes = n_lanes(is_single), i
    old, old_square, product, total, s.has_kept = before or (x, 0, 0, None, False)
    if total is None and (sums is None or s.has_kept):
        raise ValueError("expected a running total")
    dtype = np.float32 if is_single else float
    weights = np.ascontiguousarray(weights, dtype)
    multiples = np.array([square, product, old_square], dtype).repeat(lanes)
    f.n_levels, f.k, f.G = len(x), weights.shape[1], data_of(weights)
    f.direction, f.heading = address_of(x, dtype, f.n_levels * f.k * lanes), address_of(old, dtype, x.size)
    f.solution, s.sums = address_of(total, dtype, n_items * lanes), <double*>address_of(sums, float, 2 * n_items)
    s.t, s.scratch = len(weights), data_of(multiples)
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
    cdef const double* G = <double*>f.G
    cdef const double* ties = <double*>f.ties
    cdef double* own
    cdef double total = 0
    for i in range(f.n_levels - 1, -1, -1):
        own = N + i * area
        axpy(f.b[i], G, own, area)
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
            dense.multiply(own, False, G, False, k, scratch + area)
            dense.multiply(G, False, scratch + area, False, k, scratch)
            for a in range(area):
                scratch[a] = G[a] - f.b[i] * scratch[a]
            for a in range(2 * i, 2 * i + 2):
                axpy(f.b[i] / 4, scratch, N + f.parents[a] * area, area)
            if ties != NULL:  # the dam gains Y + Y' for Y = B' N (b G - B) / 2
                for a in range(area):
                    scratch[a] = (f.b[i] * G[a] - ties[i * area + a]) / 2
                dense.multiply(own, False, scratch, False, k, scratch + area)
                dense.multiply(ties + i * area, True, scratch + area, False, k, scratch)
                for a in range(k):
                    for c in range(k):
                        N[f.parents[2 * i + 1] * area + a * k + c] += scratch[a * k + c] + scratch[c * k + a]
    return total


cdef inline void pass_down(Term f, double* V, double share, double* scratch, Py_ssize_t k) noexcept nogil:
    """See `Passes.variances`. A tie adds Y + Y', where Y = (D V[dam] / 2 - T (V[dam] + K)) D' and D = N B."""
    cdef Py_ssize_t i, a, c, area = k * k
    cdef const double* G = <double*>f.G
    cdef const double* N = <double*>f.N
    cdef const double* ties = <double*>f.ties
    cdef double[4 * NARROW * NARROW] local
    cdef double* T = &local[0] if k <= NARROW else scratch
    cdef double* K = T + area
    cdef double* S = K + area
    cdef double* X = S + area
    cdef double* own
    cdef double* sire
    cdef double* dam
    for i in range(f.n_levels):
        own, sire, dam = V + i * area, V + f.parents[2 * i] * area, V + f.parents[2 * i + 1] * area
        dense.multiply(N + i * area, False, G, False, k, T)
        for a in range(area):
            T[a], K[a] = T[a] * f.b[i] / 2, share * own[a]
        for a in range(k):
            for c in range(k):
                S[a * k + c] = sire[a * k + c] + dam[a * k + c] + K[a * k + c] + K[c * k + a]
        dense.multiply(T, False, S, False, k, X)
        dense.multiply(X, False, T, True, k, own)
        axpy(1, N + i * area, own, area)
        if ties != NULL:
            axpy(1, dam, K, area)
            dense.multiply(T, False, K, False, k, S)
            dense.multiply(N + i * area, False, ties + i * area, False, k, K)
            dense.multiply(K, False, dam, False, k, X)
            axpy(-2, S, X, area)
            dense.multiply(X, False, K, True, k, S)
            for a in range(k):
                for c in range(k):
                    own[a * k + c] += (S[a * k + c] + S[c * k + a]) / 2


cdef struct Share:
    # Of the chunks, for one thread. The second has images of its own.
    Py_ssize_t first, stop
    Term* terms
    Link* links
    char* nearby[4]  # room for a chunk: the image and direction of its plain levels, its animals' image, its records
    Step step


cdef struct Job:
    # A pass over the records. See `Passes.multiply`.
    Share* shares
    const Py_ssize_t* starts  # for each chunk, its first record, absorbed plain level and absorbed animal
    Py_ssize_t first, stop    # the links to use besides
    Py_ssize_t targets        # the first of as many whose images are wanted
    Py_ssize_t n_lines        # how many of them reach the lines, or zero to take those as they are
    Py_ssize_t width          # the bytes of a Value
    bint absorbs, is_whole, has_side, is_single, is_last
    char* lines           # NULL, or where the animals' directions go
    char* start
    char* scores
    const uint8_t* octets


cdef void relay(const Link* sources, Py_ssize_t n_sources, const Link* targets, Py_ssize_t n_targets, Step s,
                const Job* job, const char* start) noexcept nogil:
    """From some links to others. The first plain one of each is served in the same loop."""
    cdef Py_ssize_t j, size = (s.stop - s.first) * s.t * job.width
    cdef const Link* source = NULL
    cdef const Link* target = NULL
    cdef void* fitted = NULL if start == NULL else memcpy(s.fitted, start, size)
    for j in range(n_sources):
        if source == NULL and sources[j].Z == NULL:
            source = sources + j
        else:
            fitted, s.source = memset(s.fitted, 0, size) if fitted == NULL else fitted, sources + j
            run(GATHER, s.source.term, &s, job.is_single)
    for j in range(n_targets):
        if target == NULL and targets[j].Z == NULL:
            target = targets + j
    s.source, s.target, s.fitted = source, target, fitted
    run(RELAY, sources.term, &s, job.is_single)
    for j in range(n_targets):
        if targets + j != target:
            s.source = targets + j
            run(SCATTER, s.source.term, &s, job.is_single)


cdef void* near_image(const Term* f, Step levels, char* room, const Job* job) noexcept nogil:
    """For these levels alone, so that it stays in the cache. It starts from the side, if there is one."""
    cdef Py_ssize_t before = levels.first * f.k * job.width, size = levels.stop * f.k * job.width - before
    if job.has_side:
        memcpy(room, <char*>f.image + before, size)
    else:
        memset(room, 0, size)
    return room - before


cdef inline void fetch(const void* values, Step levels, Py_ssize_t size) noexcept nogil:
    """The processor does not foresee a short run that is read backwards."""
    cdef Py_ssize_t line
    for line in range(levels.first * size // 64, levels.stop * size // 64 + 1):
        prefetch(<char*>values + 64 * line)


cdef void keep_lines(Step lines, Py_ssize_t size, char* out) noexcept nogil:
    memcpy(out + lines.first * size, <char*>lines.of_lines + lines.first * size, (lines.stop - lines.first) * size)


cdef void pass_chunk(const Job* job, const Share* own, const Py_ssize_t* starts) noexcept nogil:
    """The kept links go to the plain term, that to the lines, and those back the same way."""
    cdef Step s = own.step, levels = s, lines = s
    s.first, levels.first, lines.first = starts[0], starts[1], starts[2]
    s.stop, levels.stop, lines.stop = starts[3], starts[4], starts[5]
    cdef Py_ssize_t row = s.t * job.width, n_lines = job.n_lines * (lines.first < lines.stop), j
    cdef Term plain = own.terms[0], animals = own.links[job.first].term[0]
    cdef Link to_plain = own.links[0]
    cdef Link[2] to_animals
    cdef const Link* kept = own.links + job.first + n_lines
    cdef Py_ssize_t n_kept = job.stop - job.first - n_lines, n_sources = n_kept
    cdef const Link* sources = kept
    cdef const char* start = NULL if job.start == NULL else job.start + s.first * row
    cdef bint is_owned = n_lines and s.owners != NULL
    to_plain.term, lines.first_tied = &plain, lines.first
    s.relayed = memset(s.weighted, 0, (s.stop - s.first) * row)
    if not job.is_whole:
        plain.direction = own.nearby[1] - levels.first * plain.k * job.width
    if n_lines:
        for j in range(n_lines):
            to_animals[j] = Link(own.links[job.first + j].codes, own.links[job.first + j].Z, &animals)
        fetch(animals.parents, lines, 2 * sizeof(int))
        fetch(animals.b, lines, sizeof(double))
        fetch(animals.N, lines, animals.k * animals.k * (sizeof(float) if job.is_single else sizeof(double)))
        animals.image = lines.of_lines = near_image(job.shares.links[job.first].term, lines, own.nearby[2], job)
        if job.absorbs:
            plain.image = near_image(own.terms, levels, own.nearby[0], job)
            relay(sources, n_sources, &to_plain, 1, s, job, start)
            sources, n_sources, start, s.relayed = &to_plain, 1, NULL, own.nearby[3]  # it will be solved for again
            levels.of_lines, plain.residual = lines.of_lines, own.terms.image if job.has_side else NULL
            run(LIFT if is_owned else ABSORB, &plain, &levels, job.is_single)
        if not is_owned:
            relay(sources, n_sources, &to_animals[0], n_lines, s, job, start)
        run(CLIMB, &animals, &lines, job.is_single)
        if job.octets != NULL:
            animals.residual, lines.octets = animals.image, job.octets
            run(DRAW, &animals, &lines, job.is_single)
        run(DESCEND, own.links[job.first].term, &lines, job.is_single)
        if job.is_whole or job.lines != NULL:
            keep_lines(lines, animals.k * job.width, <char*>animals.direction if job.is_whole else job.lines)
        animals.direction = lines.of_lines
        sources, n_sources, start, s.relayed = &to_animals[0], n_lines, NULL, s.weighted
    if job.is_last and not job.is_whole:
        return
    if is_owned:
        plain.solution, plain.direction = plain.direction if job.is_whole else NULL, plain.image
        run(LOWER, &plain, &levels, job.is_single)
    elif job.absorbs:
        plain.image = near_image(own.terms, levels, own.nearby[0], job)
        relay(sources, n_sources, &to_plain, 1, s, job, start)
        run(ABSORB, &plain, &levels, job.is_single)
    if job.absorbs:
        sources, n_sources, start = &to_plain, 1, NULL
    if job.scores != NULL:
        s.relayed = job.scores + s.first * row
    elif job.is_last:
        return
    relay(sources, n_sources, own.links + job.targets + n_lines, n_kept, s, job, start)


cdef void pass_records(void* argument, Py_ssize_t part) noexcept nogil:
    cdef const Job* job = <Job*>argument
    cdef Py_ssize_t chunk
    for chunk in range(job.shares[part].first, job.shares[part].stop):
        pass_chunk(job, job.shares + part, job.starts + 3 * chunk)


@cython.final
cdef class Passes:
    """The workspace of one thread, for `equations` as in `hbcore.mixed.fitting.on_records.equations`.

    `vectors` are the five of a `Term`, shaped (5, effect, lane). Each term's follow the last's, with a spare level.
    """

    cdef Arena arena
    cdef Share[2] shares
    cdef Term* terms
    cdef Py_ssize_t n_terms, n_links, n_shares, n_values, lanes, width, widest, n_lines
    cdef bint is_absorbed, is_single
    cdef const Py_ssize_t* starts
    cdef object dtype, blocks

    def __init__(self, equations, vectors):
        cdef Arena arena = Arena()
        cdef Py_ssize_t m, k, f, size, n_chunks = len(equations.starts) - 1
        self.arena, self.n_terms, self.n_links = arena, len(equations.terms), len(equations.links)
        self.is_absorbed, self.is_single = equations.absorbs, vectors.dtype == np.float32
        self.dtype, self.lanes = np.float32 if self.is_single else float, n_lanes(self.is_single)
        self.width, self.n_values, self.widest = self.lanes * vectors.itemsize, equations.y.size, equations.y.shape[1]
        self.starts = arena.hold_offsets(equations.starts, 3 * (n_chunks + 1))
        self.n_lines = equations.animals.n_to_lines
        self.terms, size = <Term*>arena.zeros(self.n_terms * sizeof(Term)), equations.size * self.width
        cdef char* own = address_of(vectors, self.dtype, 5 * equations.size * self.lanes)
        arena.held.append(vectors)
        self.blocks = [(term.G, term.N, term.ties) for term in equations.terms]
        for f, term in enumerate(equations.terms):
            m, k = len(term.b), len(term.traits)
            self.terms[f] = Term(
                m, k, term.n_kept, arena.hold_ints(term.traits, k), arena.hold_ints(term.parents, 2 * m),
                arena.hold_doubles(term.b, m), self.hold(equations, term.G, k * k),
                self.hold(equations, term.N, (m + 1) * k * k), self.hold(equations, term.ties, m * k * k),
                self.hold(equations, term.roots, m * k * k),
                own, own + size, own + 2 * size, own + 3 * size, own + 4 * size)
            own, self.widest = own + (m + 1) * k * self.width, max(self.widest, k)
        middle = n_chunks if self.is_single else equations.middle
        self.shares[0], self.n_shares = self.new_share(equations, 0, middle), 1 + (middle < n_chunks)
        if self.n_shares > 1:
            self.shares[1] = self.new_share(equations, middle, n_chunks)
            for f in range(self.is_absorbed, self.n_terms):
                self.shares[1].terms[f].image = arena.doubles((self.terms[f].n_levels + 1) * self.terms[f].k)

    cdef const void* hold(self, equations, blocks, Py_ssize_t size) except? NULL:
        if blocks is not None:
            blocks = equations.rounded(blocks) if self.is_single else np.ascontiguousarray(blocks)
            self.arena.held.append(blocks)
        return address_of(blocks, self.dtype, size)

    cdef Share new_share(self, equations, Py_ssize_t first, Py_ssize_t stop) except *:
        cdef Arena arena = self.arena
        cdef Py_ssize_t n = len(equations.y), t = equations.y.shape[1], j
        cdef Py_ssize_t most = np.diff(equations.starts, axis=0).max() * self.widest * self.width
        cdef Step s = (<Step*>arena.zeros(sizeof(Step)))[0]
        cdef Link* links = <Link*>arena.zeros(self.n_links * sizeof(Link))
        cdef Term* terms = <Term*>arena.zeros(self.n_terms * sizeof(Term))
        memcpy(terms, self.terms, self.n_terms * sizeof(Term))
        for j, link in enumerate(equations.links):
            links[j].term, links[j].codes = terms + <Py_ssize_t>link.term, arena.hold_ints(link.codes, n)
            if link.Z is not None:
                links[j].Z = arena.hold_doubles(link.Z, n * links[j].term.k)
        s.t, s.precisions = t, self.hold(equations, equations.precisions, equations.precisions.size)
        if equations.owners is not None:
            s.owners = arena.hold_ints(equations.owners, terms[0].n_levels)
        if equations.kinds is not None:
            s.kinds, s.weights = arena.hold_ints(equations.kinds, n), arena.hold_doubles(equations.weights, n)
        s.fitted, s.weighted = arena.zeros(most), arena.zeros(most)
        s.totals, s.scratch = arena.doubles(MOST_LANES), arena.zeros((2 + 3 * self.widest) * self.width)
        cdef Share share
        share.first, share.stop, share.terms, share.links, share.step = first, stop, terms, links, s
        for j in range(4):
            share.nearby[j] = <char*>arena.zeros(most)
        return share

    cdef void pass_records(self, Job job) noexcept nogil:
        cdef Term* term
        cdef Py_ssize_t f, size
        job.shares, job.starts, job.width, job.is_single = &self.shares[0], self.starts, self.width, self.is_single
        run_parts(pass_records, &job, self.n_shares)
        for f in range(self.n_terms):
            term = self.shares[self.n_shares - 1].terms + f
            if term.image != self.terms[f].image:
                size = term.k * (term.n_kept if job.n_lines else term.n_levels)
                axpy(1, <double*>term.image, <double*>self.terms[f].image, size)
                clear(<double*>term.image, size)

    def multiply(self, start=None, scores=None, bint has_side=False, bint is_whole=False, octets=None,
                 lines=None, bint is_last=False):
        """Solve for the absorbed levels, and add W' inv(R) (`start` + W direction) to the images of the others.

        If it `has_side`, that is in the absorbed levels' images. Those levels' directions are left as they were
        solved for if it `is_whole`, or else the animals' go to any `lines`. If it `is_last`, no images are wanted.
        `scores` get what W' multiplies. They and `start` are shaped (record, trait, lane). With `octets` for all the
        animals, as in `draw`, the lines vary about their solution.
        """
        cdef Job job = Job(NULL, NULL, self.is_absorbed, self.n_links, self.is_absorbed, self.n_lines, 0,
                           self.is_absorbed, is_whole, has_side, False, is_last, NULL,
                           address_of(start, self.dtype, self.n_values * self.lanes),
                           address_of(scores, self.dtype, self.n_values * self.lanes), NULL)
        cdef const Term* animals = self.shares[0].links[self.is_absorbed].term
        job.lines = address_of(lines, self.dtype, animals.n_levels * animals.k * self.lanes)
        if octets is not None:
            job.octets = self.step_with_signs(animals - self.shares[0].terms, octets, animals.n_levels).octets
        with nogil:
            self.pass_records(job)

    def descend(self, lines not None):
        """Give the `lines` the directions that the preconditioner has them inherit. It spoils the image."""
        cdef Step s = self.shares[0].step
        cdef const Term* f = self.shares[0].links[self.is_absorbed].term
        cdef Py_ssize_t chunk, size = f.k * self.width
        cdef char* out = address_of(lines, self.dtype, f.n_levels * f.k * self.lanes)
        with nogil:
            for chunk in range(self.shares[self.n_shares - 1].stop):
                s.first, s.stop = self.starts[3 * chunk + 2], self.starts[3 * chunk + 5]
                s.of_lines = <char*>memset(self.shares[0].nearby[2], 0, (s.stop - s.first) * size) - s.first * size
                run(DESCEND, f, &s, self.is_single)
                keep_lines(s, size, out)

    cdef Step step_with(self, length, kept):
        cdef Step s = self.shares[0].step
        both = np.zeros((2, self.lanes), self.dtype)
        both[0], both[1] = 0 if length is None else length, 0 if kept is None else kept
        memcpy(s.scratch, data_of(both), 2 * self.width)
        s.has_length, s.has_kept = length is not None, kept is not None
        return s

    cdef object pass_levels(self, Task task, Step s):
        cdef Py_ssize_t f, n_runs, i
        with nogil:
            clear(s.totals, MOST_LANES)
            for f in range(self.n_terms):
                n_runs = (self.terms[f].n_kept + RUN - 1) // RUN
                for i in range(n_runs):
                    s.first = RUN * (n_runs - 1 - i if task == ADVANCE else i)
                    s.stop = min(s.first + RUN, self.terms[f].n_kept)
                    run(task, self.terms + f, &s, self.is_single)
        return copy_of(s.totals, self.lanes)

    def aim(self, length=None, kept=None):
        """Add `length` times the direction to the solution, and precondition the residual for a new one, which has
        `kept` times the old. The image starts from the kept levels' prior.
        """
        self.pass_levels(AIM, self.step_with(length, kept))

    def form(self):
        """The direction times its image."""
        return self.pass_levels(FORM, self.shares[0].step)

    def advance(self, length):
        """Take `length` times the image from the residual, and return its squared norm under the preconditioner."""
        return self.pass_levels(ADVANCE, self.step_with(length, None))

    cdef Step step_with_signs(self, Py_ssize_t term, const uint8_t[::1] octets, Py_ssize_t n_levels) except *:
        cdef Step s = self.shares[0].step
        if self.terms[term].roots == NULL or not 0 < len(octets) == n_levels * self.terms[term].k:
            raise ValueError("a draw needs the roots, and a byte for each effect")
        s.first, s.stop, s.octets = 0, n_levels, &octets[0]
        return s

    def draw(self, Py_ssize_t term, const uint8_t[::1] octets not None):
        """Add to the residual of a term's kept levels noise of covariance inv(N), from a byte for each effect."""
        cdef Step s = self.step_with_signs(term, octets, self.terms[term].n_kept)
        with nogil:
            run(DRAW, self.terms + term, &s, self.is_single)

    def add_mates(self, Py_ssize_t term, const uint8_t[::1] octets not None, const int[::1] depths not None, blocks):
        """Add to each level's block a sample, from each lane, of its sire's and dam's covariance under N and T."""
        cdef Step s = self.step_with_signs(term, octets, min(self.terms[term].n_levels, len(depths)))
        cdef Py_ssize_t area = self.terms[term].k * self.terms[term].k
        s.sums, s.depths = <double*>address_of(blocks, float, (s.stop + 1) * area), &depths[0]
        with nogil:
            run(INHERIT, self.terms + term, &s, self.is_single)

    def variances(self, Py_ssize_t term, blocks, Py_ssize_t n_samples):
        """From the sums of so many such samples K to the preconditioner's diagonal blocks V, without bias.

        A level has N + T (V[sire] + V[dam] + K + K') T'.
        """
        cdef Term f = self.terms[term]
        cdef double* V = <double*>address_of(blocks, float, (f.n_levels + 1) * f.k * f.k)
        room, (G, N, ties) = np.empty(4 * f.k * f.k), self.blocks[term]
        cdef double* scratch = data_of(room)
        G = np.ascontiguousarray(G)
        f.G, f.N, f.ties = data_of(G), data_of(N), address_of(ties, float, f.n_levels * f.k * f.k)
        with nogil:
            if f.k == 1:
                pass_down(f, V, 1.0 / n_samples, scratch, 1)
            elif f.k == 2:
                pass_down(f, V, 1.0 / n_samples, scratch, 2)
            elif f.k == NARROW:
                pass_down(f, V, 1.0 / n_samples, scratch, NARROW)
            else:
                pass_down(f, V, 1.0 / n_samples, scratch, f.k)

    def add_information(self, Py_ssize_t source, Py_ssize_t target, Py_ssize_t column, bint is_nested):
        """Add to a column of its term's N that of a link's diagonal blocks, or to its ties those from a second link.

        It is the image of a direction of one in that column of every level. The vectors must be zero, and doubles.
        """
        cdef Term f = self.shares[0].links[source].term[0]
        cdef double* blocks = <double*>(f.N if source == target else f.ties)
        cdef Py_ssize_t i, c, k = f.k
        with nogil:
            for i in range(f.n_levels):
                (<double*>f.direction)[i * k + column] = 1
            self.pass_records(Job(NULL, NULL, source, source + 1, target, 0, 0, is_nested, False, False, False, False,
                                  NULL, NULL, NULL, NULL))
            for i in range(f.n_levels):
                for c in range(k):
                    blocks[(i * k + c) * k + column] += (<double*>f.image)[i * k + c]
                    (<double*>f.direction)[i * k + c] = (<double*>f.image)[i * k + c] = 0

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
            elif f.k == 2:
                total = eliminate(f, <double*>f.N, <double*>f.roots, scratch, 2)
            elif f.k == NARROW:
                total = eliminate(f, <double*>f.N, <double*>f.roots, scratch, NARROW)
            else:
                total = eliminate(f, <double*>f.N, <double*>f.roots, scratch, f.k)
        return total
