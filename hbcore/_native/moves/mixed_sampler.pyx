"""What the Gibbs samplers of mixed models share: the priors, the blocks, the sweep, and the record of a draw.

The grouping factors are split into blocks that factor cheaply, and every block also holds the fixed effects
(Papaspiliopoulos, Roberts and Zanella, 2020). A subclass says how one block is updated given the others.
"""

from libc.math cimport ceil, sqrt
from libc.string cimport memcpy

from hbcore._native.base.rng cimport Stream, normal
from hbcore._native.base.simd cimport cloned_void, dot
from hbcore._native.linalg cimport dense
from hbcore._native.mcmc.covariance cimport log_prior, read_prior, set_start
from hbcore._native.mcmc.target cimport CORRELATION, LOG_SD, LOG_SLOPE_SD, UNKNOWN, Role
from hbcore._native.mme.layout cimport Layout


cdef enum:
    FEWEST_WATCHED = 80  # sweeps of the warm-up from which to judge the mixing

cdef double PROGRESS = 0.5  # one less the autocorrelation that a draw should reach


cdef inline Py_ssize_t n_coordinates(const TermPrior* term) noexcept nogil:
    return term.prior.k * (term.prior.k + 1) // 2


cdef inline void transform_levels(const double* matrix, Py_ssize_t k, const double* u, Py_ssize_t m,
                                  double* out) noexcept nogil:
    cdef Py_ssize_t level, a
    for level in range(m):
        for a in range(k):
            out[level * k + a] = dot(matrix + a * k, u + level * k, k)


cdef cloned_void to_user_units(const double* matrix, Py_ssize_t k, const double* u, Py_ssize_t m,
                               double* out) noexcept nogil:
    if k == 1:
        transform_levels(matrix, 1, u, m, out)
    elif k == 2:
        transform_levels(matrix, 2, u, m, out)
    else:
        transform_levels(matrix, k, u, m, out)


cdef class Setup:
    """What all chains share. `plan` lists each block's layout with its fewest and most rounds of variance updates.

    `priors` is a `hbcore.mixed.priors.stated.Priors`. `order` lists the Gram's factors as they are to be recorded.
    """

    def __init__(self, list plan not None, priors, to_user, fixed_origin, order):
        cdef Gram gram = plan[0][0].gram
        cdef Py_ssize_t f, t = 0, start, p = gram.width[gram.n_factors]
        self.arena = Arena()
        self.gram, self.plan, self.priors = gram, plan, priors
        self.order = self.arena.hold_ints(order, gram.n_factors)
        self.n_terms = sum(map(len, priors.terms))
        self.widest = 1
        self.terms = <TermPrior*>self.arena.zeros(self.n_terms * sizeof(TermPrior))
        for f in range(gram.n_factors):
            self.widest = max(self.widest, gram.width[f])
            start = 0
            for prior in priors.terms[f]:
                self.terms[t] = TermPrior(f, start, read_prior(prior, self.arena))
                start += self.terms[t].prior.k
                t += 1
        self.has_scalar = priors.scalar is not None
        if self.has_scalar:
            self.scalar = read_prior(priors.scalar, self.arena)
        self.fixed_precision = self.arena.hold_doubles(priors.fixed_precision, p * p)
        self.fixed_side = self.arena.hold_doubles(priors.fixed_side, p)
        self.fixed_origin = self.arena.hold_doubles(fixed_origin, p)
        self.to_user = <double**>self.arena.zeros((gram.n_factors + 1) * sizeof(double*))
        for f in range(gram.n_factors + 1):
            self.to_user[f] = self.arena.hold_doubles(to_user[f], gram.width[f] * gram.width[f])


cdef class Block(Target):
    """A density over a block's variance parameters, after the model's scalar and before `n_extra` other coordinates.

    `gram` is as in Equations.
    """

    def __init__(self, Setup setup not None, planned, Gram gram=None, Py_ssize_t n_extra=0):
        cdef Layout layout = planned[0]
        cdef Py_ssize_t f, t, size = setup.has_scalar + n_extra
        self.arena = Arena()
        self.setup = setup
        self.equations = Equations(layout, gram)
        self.gram = self.equations.gram
        self.scalar = 1
        self.holds = self.arena.ints(self.gram.n_factors + 1)
        self.scratch = self.arena.doubles(2 * setup.widest ** 2)
        for f in [*layout.members, self.gram.n_factors]:
            self.holds[f] = True
        for t in range(setup.n_terms):
            if self.holds[setup.terms[t].factor]:
                size += n_coordinates(setup.terms + t)
        self.kernel = Elliptical(size, *planned[1:])

    cdef void start(self, Rng* rng) noexcept nogil:
        """At plausible values, scattered so that chains can reach different modes."""
        cdef double* x = self.kernel.x
        cdef Py_ssize_t t
        if self.setup.has_scalar:
            set_start(&self.setup.scalar, x)
            x += 1
        for t in range(self.setup.n_terms):
            if self.holds[self.setup.terms[t].factor]:
                set_start(&self.setup.terms[t].prior, x)
                x += n_coordinates(self.setup.terms + t)
        x = self.kernel.x
        for t in range(self.kernel.size):
            x[t] += 0.4 * normal(rng)

    cdef double set_parameters(self, const double* x, bint relative) noexcept nogil:
        """Set the scalar, and the roots, `relative` to it or not. Returns the log prior density of x."""
        cdef Py_ssize_t t, a, b, k, width
        cdef double* root = self.scratch + self.setup.widest * self.setup.widest
        cdef double total = 0
        cdef TermPrior* term
        if self.setup.has_scalar:
            total = log_prior(&self.setup.scalar, x, &self.scalar, self.scratch)
            x += 1
        self.unit = self.scalar if relative else 1
        for t in range(self.setup.n_terms):
            term = self.setup.terms + t
            if not self.holds[term.factor]:
                continue
            total += log_prior(&term.prior, x, root, self.scratch)
            x += n_coordinates(term)
            k, width = term.prior.k, self.gram.width[term.factor]
            for a in range(k):
                for b in range(k):
                    self.equations.roots[term.factor][(term.start + a) * width + term.start + b] = \
                        root[a * k + b] / self.unit
        return total

    cdef Py_ssize_t place_of(self, Py_ssize_t factor) noexcept nogil:
        """Of a factor's first coordinate."""
        cdef Py_ssize_t place = self.setup.has_scalar, t
        for t in range(self.setup.n_terms):
            if self.setup.terms[t].factor < factor and self.holds[self.setup.terms[t].factor]:
                place += n_coordinates(self.setup.terms + t)
        return place

    cdef Role role_of(self, Py_ssize_t i) noexcept nogil:
        cdef Py_ssize_t t
        cdef TermPrior* term
        i -= self.setup.has_scalar
        if i < 0:
            return LOG_SD
        for t in range(self.setup.n_terms):
            term = self.setup.terms + t
            if not self.holds[term.factor]:
                continue
            if i < term.prior.k:
                return LOG_SD if self.gram.width[term.factor] == 1 else LOG_SLOPE_SD
            if i < n_coordinates(term):
                return CORRELATION
            i -= n_coordinates(term)
        return UNKNOWN

    cdef int find_mode(self) except -1 nogil:
        if not self.kernel.find_mode(self) and not self.cancelled[0]:
            raise ValueError("the posterior density is zero at plausible variances; check the priors' scales")
        return 0

    cdef void subtract_others(self, const double* right_side, const double* u, double* side) noexcept nogil:
        """side = this block's part of [Z X]' W (y - the other blocks' Z u)."""
        cdef Py_ssize_t n = self.gram.n_factors, f, g
        cdef Py_ssize_t* first = self.gram.first
        for f in range(n + 1):
            if self.holds[f]:
                memcpy(side + first[f], right_side + first[f], (first[f + 1] - first[f]) * sizeof(double))
                for g in range(n):
                    if not self.holds[g]:
                        self.gram.multiply(f, g, -1, u, side)

    cdef double inner_product(self, const double* x, const double* y) noexcept nogil:
        """Over this block's random effects."""
        cdef Py_ssize_t* first = self.gram.first
        cdef Py_ssize_t f
        cdef double total = 0
        for f in range(self.gram.n_factors):
            if self.holds[f]:
                total += dot(x + first[f], y + first[f], first[f + 1] - first[f])
        return total

    cdef int exchange(self, Checkpoint kept) except -1:
        """A Gram of the chain's own must have been restored first."""
        cdef Py_ssize_t f
        self.scalar, self.unit = kept.real(self.scalar), kept.real(self.unit)
        for f in self.equations.layout.members:
            kept.doubles(self.equations.roots[f], self.gram.width[f] * self.gram.width[f])
        if kept.restoring and self.gram is not self.setup.gram:
            self.equations.refresh()
        return self.kernel.exchange(kept)


cdef class MixedSampler(Sampler):
    """Records beta, the scalar, and each factor's sds and correlations; and, as latent, each factor's effects."""

    def __init__(self, Setup setup not None, list blocks not None, Stream stream not None):
        cdef Gram gram = setup.gram
        cdef Py_ssize_t f, b, n_parameters = gram.width[gram.n_factors] + setup.has_scalar
        cdef Block block
        for f in range(gram.n_factors):
            n_parameters += gram.width[f] * (gram.width[f] + 1)
        Sampler.__init__(self, stream, n_parameters, gram.first[gram.n_factors])
        self.arena = Arena()
        self.setup = setup
        self.owned = blocks  # keeps alive what `blocks` points to, for use without the GIL
        self.n_blocks = len(blocks)
        self.blocks = <void**>self.arena.zeros(self.n_blocks * sizeof(void*))
        self.block_of_factor = self.arena.ints(gram.n_factors)
        self.u = self.arena.doubles(gram.size)
        self.root = self.arena.doubles(setup.widest * setup.widest)
        self.n_sweeps = 1
        self.watches = <Watch*>self.arena.zeros(sum([block.kernel.size for block in blocks]) * sizeof(Watch))
        for b, block in enumerate(self.owned):
            self.blocks[b] = <void*>block
            block.cancelled = block.equations.reduced.cancelled = &self.cancelled
            block.start(self.rng)
            for f in block.equations.layout.members:
                self.block_of_factor[f] = b

    cdef int update(self, Block block, bint settle, bint learn) except -1 nogil:
        """Draw the block's variances and effects. To `settle` is to fit its kernel afresh first."""
        raise TypeError("a mixed model's sampler must define update")

    cdef int sweep(self, bint settle, bint learn) except -1 nogil:
        cdef Py_ssize_t b
        cdef double* x
        for b in range(self.n_blocks):
            if self.cancelled:
                break
            if self.setup.has_scalar and not settle:  # every block moves the same scalar
                x = (<Block>self.blocks[b]).kernel.x
                x[0] = (<Block>self.blocks[(b + self.n_blocks - 1) % self.n_blocks]).kernel.x[0]
            self.update(<Block>self.blocks[b], settle, learn)
        return 0

    cdef void follow(self, Watch* watches, const double* x, Py_ssize_t n, Py_ssize_t count, bint last) noexcept nogil:
        """Follow n values from sweep to sweep, and at last choose enough sweeps a draw for the slowest."""
        cdef Watch* watch
        cdef Py_ssize_t i
        cdef double gap, needed
        for i in range(n):
            watch = watches + i
            gap = x[i] - watch.mean
            watch.jumps += (x[i] - watch.latest) ** 2 * (count > 1)
            watch.latest, watch.mean = x[i], watch.mean + gap / count
            watch.squares += gap * (x[i] - watch.mean)
            if last and watch.jumps > 0:
                needed = ceil(PROGRESS * 2 * watch.squares / watch.jumps - 0.25)
                self.n_sweeps = max(self.n_sweeps, <Py_ssize_t>min(needed, MOST_SWEEPS))

    cdef void watch(self, Py_ssize_t count, bint last) noexcept nogil:
        """Follow what may be slow: here, the variances."""
        cdef Watch* watches = self.watches
        cdef Py_ssize_t b
        for b in range(self.n_blocks):
            self.follow(watches, (<Block>self.blocks[b]).kernel.x, (<Block>self.blocks[b]).kernel.size, count, last)
            watches += (<Block>self.blocks[b]).kernel.size

    cdef int settle(self, Py_ssize_t iteration, Py_ssize_t warmup) except -1 nogil:
        """Called before each sweep of the warm-up, and before the first in any case."""
        if iteration == 0:
            self.sweep(True, False)
        if self.n_blocks > 1 and iteration in (0, warmup // 4):  # by then the other blocks' effects are typical
            self.sweep(True, False)
        return 0

    cdef int step(self, Py_ssize_t iteration, Py_ssize_t warmup) except -1 nogil:
        cdef Py_ssize_t b
        if iteration == 0 or iteration < warmup:
            self.settle(iteration, warmup)
        for _ in range(self.n_sweeps):
            self.sweep(False, iteration < warmup)
        if warmup // 2 <= iteration < warmup and warmup // 2 >= FEWEST_WATCHED:
            self.watch(iteration + 1 - warmup // 2, iteration + 1 == warmup)
        if iteration < warmup:
            for b in range(self.n_blocks):
                (<Block>self.blocks[b]).kernel.adapt(iteration, warmup)
        return 0

    cdef void record(self, double* parameters, double* latent) noexcept nogil:
        cdef Py_ssize_t n = self.setup.gram.n_factors, k = self.setup.gram.width[n], i, f, a, b
        cdef Py_ssize_t* first = self.setup.gram.first
        cdef double* root = self.root
        cdef double unit, norm
        to_user_units(self.setup.to_user[n], k, self.u + first[n], 1, parameters)
        for a in range(k):
            parameters[a] += self.setup.fixed_origin[a]
        parameters += k
        if self.setup.has_scalar:
            parameters[0] = (<Block>self.blocks[self.n_blocks - 1]).scalar / self.setup.scalar.to_standard[0]
            parameters += 1
        for i in range(n):
            f = self.setup.order[i]
            k = self.setup.gram.width[f]
            unit = (<Block>self.blocks[self.block_of_factor[f]]).unit
            dense.multiply(self.setup.to_user[f], False,
                           (<Block>self.blocks[self.block_of_factor[f]]).equations.roots[f], False, k, root)
            for a in range(k):  # k standard deviations, then their k x k correlations
                norm = sqrt(dot(root + a * k, root + a * k, k))
                parameters[a] = unit * norm
                parameters[k + a * k + a] = 1
                for b in range(k):
                    root[a * k + b] /= norm
                for b in range(a):
                    parameters[k + a * k + b] = parameters[k + b * k + a] = dot(root + a * k, root + b * k, k)
            parameters += k * (k + 1)
            to_user_units(self.setup.to_user[f], k, self.u + first[f], self.setup.gram.n_levels[f], latent)
            latent += first[f + 1] - first[f]

    cdef int exchange(self, Checkpoint kept) except -1:
        cdef Block block
        self.n_sweeps = kept.count(self.n_sweeps, MOST_SWEEPS)
        for block in self.owned:
            block.exchange(kept)
        return kept.doubles(self.u, self.setup.gram.size)
