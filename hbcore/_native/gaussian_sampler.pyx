"""Collapsed Gibbs sampling of a Gaussian mixed model.

The grouping factors are split into blocks that factor cheaply, and every block also holds the fixed effects. Given
the other blocks' effects, a block's variances and sigma are drawn with its own effects integrated out, and then those
effects are drawn jointly (Papaspiliopoulos, Roberts and Zanella, 2020). With one block this is exact marginal sampling.
"""

cimport cython
from libc.math cimport INFINITY, log, sqrt
from libc.string cimport memcpy, memset

from hbcore._native cimport dense
from hbcore._native.arena cimport Arena
from hbcore._native.covariance cimport CovariancePrior, log_prior, read_prior, set_start
from hbcore._native.elliptical cimport Elliptical, Target
from hbcore._native.equations cimport Equations
from hbcore._native.gram cimport Gram
from hbcore._native.layout cimport Layout
from hbcore._native.rng cimport Rng, Stream, fill_normal, normal
from hbcore._native.sampler cimport Sampler
from hbcore._native.simd cimport cloned_void, dot

cdef enum:
    SETTLING_SWEEPS = 2  # of several blocks, each at its conditional mode, before the chain starts


cdef struct Term:
    Py_ssize_t factor, start
    CovariancePrior prior


@cython.final
cdef class Setup:
    """What all chains share. See `hbcore.mixed.sampling` for the arguments."""

    cdef Arena arena
    cdef Gram gram
    cdef list plan
    cdef double* right_side
    cdef double total_squares
    cdef Py_ssize_t n_terms, widest
    cdef Term* terms
    cdef bint known_scale
    cdef CovariancePrior sigma
    cdef double* fixed_precision
    cdef double* fixed_side
    cdef double** to_user  # for each factor and then the fixed effects
    cdef double* fixed_origin

    def __init__(self, list plan not None, right_side, double total_squares, term_priors, sigma_prior, fixed_precision,
                 fixed_side, to_user, fixed_origin):
        cdef Gram gram = plan[0][0].gram
        cdef Py_ssize_t f, t = 0, start, p = gram.width[gram.n_factors]
        self.arena, self.gram, self.plan, self.total_squares = Arena(), gram, plan, total_squares
        self.right_side = self.arena.hold_doubles(right_side, gram.size)
        self.n_terms, self.widest = sum(map(len, term_priors)), 1
        self.terms = <Term*>self.arena.zeros(self.n_terms * sizeof(Term))
        for f in range(gram.n_factors):
            start, self.widest = 0, max(self.widest, gram.width[f])
            for prior in term_priors[f]:
                self.terms[t] = Term(f, start, read_prior(prior, self.arena))
                t, start = t + 1, start + self.terms[t].prior.k
        self.known_scale = sigma_prior is None
        if not self.known_scale:
            self.sigma = read_prior(sigma_prior, self.arena)
        self.fixed_precision = self.arena.hold_doubles(fixed_precision, p * p)
        self.fixed_side = self.arena.hold_doubles(fixed_side, p)
        self.fixed_origin = self.arena.hold_doubles(fixed_origin, p)
        self.to_user = <double**>self.arena.zeros((gram.n_factors + 1) * sizeof(double*))
        for f in range(gram.n_factors + 1):
            self.to_user[f] = self.arena.hold_doubles(to_user[f], gram.width[f] * gram.width[f])


@cython.final
cdef class Block(Target):
    """The density of a block's variance parameters, sigma's coordinate first, given the other blocks' effects."""

    cdef Arena arena
    cdef Setup setup
    cdef Equations equations
    cdef Elliptical kernel
    cdef int* holds            # by factor
    cdef double sigma
    cdef double total_squares  # of y less the other blocks' effects
    cdef double own_squares    # u' Z'WZ u of this block's random effects
    cdef double* scratch

    def __init__(self, Setup setup not None, Layout layout not None, Py_ssize_t least_rounds, Py_ssize_t most_rounds):
        cdef Py_ssize_t f, t, size = not setup.known_scale
        self.arena, self.setup, self.equations = Arena(), setup, Equations(layout)
        self.holds, self.scratch = self.arena.ints(setup.gram.n_factors), self.arena.doubles(2 * setup.widest ** 2)
        for f in layout.members:
            self.holds[f] = True
        for t in range(setup.n_terms):
            size += self.holds[setup.terms[t].factor] * n_coordinates(setup.terms + t)
        self.kernel = Elliptical(size, least_rounds, most_rounds)

    cdef void start(self, Rng* rng) noexcept nogil:
        """At plausible values, scattered so that chains can reach different modes."""
        cdef double* x = self.kernel.x
        cdef Py_ssize_t t
        if not self.setup.known_scale:
            set_start(&self.setup.sigma, x)
            x += 1
        for t in range(self.setup.n_terms):
            if self.holds[self.setup.terms[t].factor]:
                set_start(&self.setup.terms[t].prior, x)
                x += n_coordinates(self.setup.terms + t)
        x = self.kernel.x
        for t in range(self.kernel.size):
            x[t] += 0.4 * normal(rng)

    cdef double log_density(self, const double* x) noexcept nogil:
        cdef Py_ssize_t t, a, b, k, width, p = self.equations.layout.pattern.border
        cdef double* root = self.scratch + self.setup.widest * self.setup.widest
        cdef double total = 0, variance, explained
        cdef Term* term
        self.sigma = 1
        if not self.setup.known_scale:
            total = log_prior(&self.setup.sigma, x, &self.sigma, self.scratch)
            x += 1
        for t in range(self.setup.n_terms):
            term = self.setup.terms + t
            if not self.holds[term.factor]:
                continue
            total += log_prior(&term.prior, x, root, self.scratch)
            x, k, width = x + n_coordinates(term), term.prior.k, self.setup.gram.width[term.factor]
            for a in range(k):
                for b in range(k):
                    self.equations.roots[term.factor][(term.start + a) * width + term.start + b] = \
                        root[a * k + b] / self.sigma
        variance = self.sigma * self.sigma
        if not total > -INFINITY or not self.equations.factor(self.setup.fixed_precision, variance):
            return -INFINITY
        explained = self.equations.forward(self.setup.fixed_side, variance)
        return (total - (self.setup.gram.n_rows - p) * log(self.sigma)
                - 0.5 * (self.equations.log_determinant + (self.total_squares - explained) / variance))

    cdef void subtract_others(self, const double* u, double* side) noexcept nogil:
        """side = this block's part of [Z X]' W (y - the other blocks' Z u)."""
        cdef Py_ssize_t n = self.setup.gram.n_factors, f, g
        cdef Py_ssize_t* first = self.setup.gram.first
        for f in range(n + 1):
            if f == n or self.holds[f]:
                memcpy(side + first[f], self.setup.right_side + first[f], (first[f + 1] - first[f]) * sizeof(double))
                for g in range(n):
                    if not self.holds[g]:
                        self.setup.gram.multiply(f, g, -1, u, side)

    cdef double inner_product(self, const double* x, const double* y) noexcept nogil:
        """Over this block's random effects."""
        cdef Py_ssize_t* first = self.setup.gram.first
        cdef Py_ssize_t f
        cdef double total = 0
        for f in range(self.setup.gram.n_factors):
            if self.holds[f]:
                total += dot(x + first[f], y + first[f], first[f + 1] - first[f])
        return total

    cdef void find_own_squares(self, const double* u, double* work) noexcept nogil:
        cdef Py_ssize_t* first = self.setup.gram.first
        cdef Py_ssize_t f, g
        for f in range(self.setup.gram.n_factors):
            if self.holds[f]:
                memset(work + first[f], 0, (first[f + 1] - first[f]) * sizeof(double))
                for g in range(f, self.setup.gram.n_factors):
                    if self.holds[g]:
                        self.setup.gram.multiply(f, g, 1 + (g != f), u, work)
        self.own_squares = self.inner_product(u, work)


cdef inline Py_ssize_t n_coordinates(const Term* term) noexcept nogil:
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


@cython.final
cdef class GaussianSampler(Sampler):
    """Records beta, sigma unless it is known, and each factor's sds and correlations; and, as latent, its effects.

    `order` lists the Gram's factors in the order in which they are recorded.
    """

    cdef Arena arena
    cdef Setup setup
    cdef list owned
    cdef Py_ssize_t n_blocks
    cdef void** blocks
    cdef int* order
    cdef int* block_of_factor
    cdef double squares  # of y - Z u
    cdef double* u
    cdef double* side
    cdef double* work

    def __init__(self, Setup setup not None, order, Stream stream not None):
        cdef Gram gram = setup.gram
        cdef Py_ssize_t f, b, n_parameters = gram.width[gram.n_factors] + (not setup.known_scale)
        cdef Block block
        for f in range(gram.n_factors):
            n_parameters += gram.width[f] * (gram.width[f] + 1)
        Sampler.__init__(self, stream, n_parameters, gram.first[gram.n_factors])
        self.arena, self.setup, self.n_blocks = Arena(), setup, len(setup.plan)
        self.owned = [Block(setup, *planned) for planned in setup.plan]
        self.blocks = <void**>self.arena.zeros(self.n_blocks * sizeof(void*))
        self.order, self.block_of_factor = self.arena.hold_ints(order, gram.n_factors), self.arena.ints(gram.n_factors)
        self.u, self.side = self.arena.doubles(gram.size), self.arena.doubles(gram.size)
        self.work = self.arena.doubles(max(gram.size, setup.widest * setup.widest))
        self.squares = setup.total_squares
        for b, block in enumerate(self.owned):
            self.blocks[b] = <void*>block
            block.cancelled = block.equations.reduced.cancelled = &self.cancelled
            block.start(self.rng)
            for f in block.equations.layout.members:
                self.block_of_factor[f] = b

    @property
    def kernels(self):
        return [(<Block>block).kernel for block in self.owned]

    cdef int update(self, Block block, Block previous, bint settle, bint learn) except -1 nogil:
        cdef bint shared = self.n_blocks > 1
        cdef Py_ssize_t i
        if shared or settle:
            block.subtract_others(self.u, self.side)
            block.total_squares = self.squares - block.own_squares + 2 * block.inner_product(self.u, self.side)
            block.equations.load(self.side)
        if shared and not self.setup.known_scale and not settle:
            block.kernel.x[0] = previous.kernel.x[0]
        if settle and not block.kernel.find_mode(block) and not self.cancelled:
            raise ValueError("the posterior density is zero at plausible variances; check the priors' scales")
        block.kernel.move(block, self.rng, shared or settle, learn)
        fill_normal(self.rng, self.work, block.equations.n_effects)
        for i in range(block.equations.n_effects):
            self.work[i] *= block.sigma
        block.equations.backward(self.work, self.u, NULL)
        if shared:
            block.find_own_squares(self.u, self.work)
            self.squares = block.total_squares + block.own_squares - 2 * block.inner_product(self.u, self.side)
        return 0

    cdef int sweep(self, bint settle, bint learn) except -1 nogil:
        cdef Py_ssize_t b
        for b in range(self.n_blocks):
            if not self.cancelled:
                self.update(<Block>self.blocks[b], <Block>self.blocks[(b + self.n_blocks - 1) % self.n_blocks], settle,
                            learn)
        return 0

    cdef int step(self, Py_ssize_t iteration, Py_ssize_t warmup) except -1 nogil:
        cdef Py_ssize_t b
        if iteration == 0:
            for b in range(SETTLING_SWEEPS if self.n_blocks > 1 else 1):
                self.sweep(True, False)
        elif iteration == warmup // 4 and self.n_blocks > 1:  # the other blocks' effects are typical by now
            self.sweep(True, False)
        self.sweep(False, iteration < warmup)
        for b in range(self.n_blocks if iteration < warmup else 0):
            (<Block>self.blocks[b]).kernel.adapt(iteration, warmup)
        return 0

    cdef void record(self, double* parameters, double* latent) noexcept nogil:
        cdef Py_ssize_t n = self.setup.gram.n_factors, k = self.setup.gram.width[n], i, f, a, b
        cdef Py_ssize_t* first = self.setup.gram.first
        cdef double* root = self.work
        cdef double sigma = (<Block>self.blocks[self.n_blocks - 1]).sigma, norm
        to_user_units(self.setup.to_user[n], k, self.u + first[n], 1, parameters)
        for a in range(k):
            parameters[a] += self.setup.fixed_origin[a]
        parameters += k
        if not self.setup.known_scale:
            parameters[0] = sigma / self.setup.sigma.to_standard[0]
            parameters += 1
        for i in range(n):
            f = self.order[i]
            k, sigma = self.setup.gram.width[f], (<Block>self.blocks[self.block_of_factor[f]]).sigma
            dense.multiply(self.setup.to_user[f], False,
                           (<Block>self.blocks[self.block_of_factor[f]]).equations.roots[f], False, k, root)
            for a in range(k):
                norm = sqrt(dot(root + a * k, root + a * k, k))
                parameters[a], parameters[k + a * k + a] = sigma * norm, 1
                for b in range(k):
                    root[a * k + b] /= norm
                for b in range(a):
                    parameters[k + a * k + b] = parameters[k + b * k + a] = dot(root + a * k, root + b * k, k)
            parameters += k * (k + 1)
            to_user_units(self.setup.to_user[f], k, self.u + first[f], self.setup.gram.n_levels[f], latent)
            latent += first[f + 1] - first[f]
