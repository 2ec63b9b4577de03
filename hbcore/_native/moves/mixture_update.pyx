"""The Gibbs update of a normal mixture that is the law of a mixed model's errors, or of one factor's effects.

Given the errors or effects, the scale, tail and skew move together with the mixing variables integrated out, and then
those are drawn. Given the mixing variables instead, the tail parameter could hardly move.
"""

cimport cython
from libc.math cimport INFINITY, log
from libc.string cimport memcpy

from hbcore._native.base.arena cimport copy_of
from hbcore._native.base.simd cimport axpy, dot
from hbcore._native.distributions.densities cimport N_PARAMETERS
from hbcore._native.distributions.densities cimport log_density as density_of
from hbcore._native.families.mixture cimport Mixing
from hbcore._native.linalg cimport dense
from hbcore._native.mcmc.covariance cimport log_prior as scale_prior
from hbcore._native.mme.gram cimport Gram
from hbcore._native.moves.mixed_sampler cimport Setup

from hbcore._native.mcmc.tracking import Tracking


@cython.final
cdef class MixtureUpdate(Target):
    """Its coordinates are the log of the law's width, and then the law's own. `priors` and `start` cover the latter.

    A skewed law's mean is far from its peak, so the intercept moves to keep the peak in place. That needs the fixed
    effects that give a `constant` one, and the items' values, `ones`, that do.
    """

    def __init__(self, Mixture law not None, Py_ssize_t factor, priors, start, constant=None, ones=None):
        cdef Py_ssize_t i
        self.arena, self.law, self.factor = Arena(), law, factor
        if factor < 0 and law.kind == Mixing.STUDENT_T:
            self.kernel = Tracking(2, 1, 2, False)
        else:  # whose densities change their shape too, and need every slice step
            self.kernel = Elliptical(1 + law.n_parameters, 1, min(law.n_parameters + 1, 3))
        self.sums = self.arena.doubles(law.n)
        for i in range(law.n_parameters):
            code, parameters = priors[i]._native()
            lower, upper = priors[i].support()
            self.priors[i] = ScaleLaw(code, False, lower, upper, self.arena.hold_doubles(parameters, N_PARAMETERS))
            law.values[i] = start[i]
        law.locate(self.kernel.x + 1)
        if constant is not None:
            self.constant = self.arena.hold_doubles(constant, len(constant))
            self.ones, self.held = self.arena.hold_doubles(ones, law.n), self.arena.doubles(law.n + len(constant))

    cdef int attach(self, MixedSampler sampler) except -1:
        cdef Setup setup = sampler.setup
        cdef Py_ssize_t f = self.factor, k = self.law.dimension, place, t, a, width
        self.cancelled, self.places = &sampler.cancelled, self.arena.offsets(k)
        self.fixed = sampler.u + setup.gram.first[setup.gram.n_factors]
        if f < 0:  # the sweep hands the last block's sigma to the first
            self.block, self.n_places = sampler.owned[sampler.n_blocks - 1], 1
            self.effects, self.precisions = self.law.along, self.arena.doubles(self.law.n)
            return 0
        self.block, self.effects = sampler.owned[sampler.block_of_factor[f]], sampler.u + setup.gram.first[f]
        self.precisions = self.block.gram.precisions[f].values
        self.whitened, self.lower = self.arena.doubles(self.law.n * k), self.arena.doubles(k * k)
        place = self.block.place_of(f)
        for t in range(setup.n_terms):
            width = setup.terms[t].prior.k if setup.terms[t].factor == f else 0
            for a in range(width):
                self.places[self.n_places] = place + a
                self.n_places += 1
            place += width * (width + 1) // 2
        return 0

    cdef double scale_in(self, Block block) noexcept nogil:
        """Of a law in one dimension."""
        return block.scalar if self.factor < 0 else block.unit * block.equations.roots[self.factor][0]

    cdef double log_prior(self, Py_ssize_t i, double value) noexcept nogil:
        if not self.priors[i].lower < value < self.priors[i].upper:
            return -INFINITY
        return density_of(self.priors[i].law, value, self.priors[i].parameters)

    cdef double follow_centre(self) noexcept nogil:
        """Trade the change in the law's centre between the items and the intercept. Returns beta's log prior."""
        cdef Py_ssize_t n = self.law.n, p = self.block.gram.width[self.block.gram.n_factors], i
        cdef double change = self.law.centre() * self.scale_in(self.block) - self.held_centre, total = 0
        for i in range(n):
            self.effects[i] = self.held[i] + change * self.ones[i]
        for i in range(p):
            self.fixed[i] = self.held[n + i] - change * self.constant[i]
        for i in range(p):
            total += self.fixed[i] * (self.block.setup.fixed_side[i]
                                      - 0.5 * dot(self.block.setup.fixed_precision + i * p, self.fixed, p))
        return total

    cdef double whiten(self) noexcept nogil:
        """Give the law the effects, whitened by the block's root. Returns the log of that map's Jacobian."""
        cdef Py_ssize_t k = self.law.dimension, m = self.law.n, i
        cdef double* root = self.block.equations.roots[self.factor]
        cdef double total = 0
        dense.multiply(root, False, root, True, k, self.lower)
        if not dense.cholesky(self.lower, k):
            return -INFINITY
        memcpy(self.whitened, self.effects, m * k * sizeof(double))
        dense.solve_lower(self.lower, k, self.whitened, m)
        for i in range(m):
            self.law.along[i] = self.whitened[i * k]
            self.law.across[i] = dot(self.whitened + i * k + 1, self.whitened + i * k + 1, k - 1)
        for i in range(k):
            total -= m * log(self.lower[i * k + i])
        return total

    cdef double log_density(self, const double* x) noexcept nogil:
        cdef double* own = self.block.kernel.x
        cdef Py_ssize_t i
        self.law.place(x + 1)
        cdef double first = x[0] - self.law.spread, total = self.law.log_jacobian
        if not -700 < first < 700:
            return -INFINITY
        for i in range(self.n_places - 1, -1, -1):
            own[self.places[i]] = first + (own[self.places[i]] - own[self.places[0]])
        if self.factor < 0:
            total += scale_prior(&self.block.setup.scalar, own, &self.block.scalar, self.block.scratch)
        else:
            total += Block.set_parameters(self.block, own, False)
        for i in range(self.law.n_parameters):
            total += self.log_prior(i, self.law.values[i])
        if self.constant != NULL:
            total += self.follow_centre()
        if self.factor >= 0:
            total += self.whiten()
        if not total > -INFINITY:
            return -INFINITY
        return total + self.law.log_likelihood(self.block.scalar if self.factor < 0 else 1)

    cdef void move(self, Rng* rng, bint settle, bint learn) noexcept nogil:
        """For the errors, the law must already hold them."""
        Block.set_parameters(self.block, self.block.kernel.x, False)
        if self.drift:
            self.law.values[1] = self.drift / self.scale_in(self.block)
        self.law.locate(self.kernel.x + 1)
        self.kernel.x[0] = self.block.kernel.x[self.places[0]] + self.law.spread
        if self.constant != NULL:
            self.held_centre = self.law.centre() * self.scale_in(self.block)
            memcpy(self.held, self.effects, self.law.n * sizeof(double))
            memcpy(self.held + self.law.n, self.fixed,
                   self.block.gram.width[self.block.gram.n_factors] * sizeof(double))
        if settle:
            self.kernel.find_mode(self)
        self.kernel.move(self, rng, True, learn)
        if not self.cancelled[0]:
            self.drift = self.law.skew * self.scale_in(self.block)
            self.law.draw_precisions(rng, self.block.scalar if self.factor < 0 else 1, self.precisions)

    cdef void record(self, double* parameters) noexcept nogil:
        cdef Py_ssize_t i
        memcpy(parameters, self.law.values, self.law.n_parameters * sizeof(double))
        self.n_recorded += 1
        if self.law.kind == Mixing.LAPLACE:  # where 1 / w has no mean
            for i in range(self.law.n):
                self.sums[i] += 1 / self.precisions[i]
        else:
            axpy(1, self.precisions, self.sums, self.law.n)

    cdef int exchange(self, Checkpoint kept) except -1:
        self.drift, self.n_recorded = kept.real(self.drift), kept.real(self.n_recorded)
        kept.doubles(self.law.values, self.law.n_parameters)
        kept.doubles(self.precisions, self.law.n)
        kept.doubles(self.sums, self.law.n)
        return self.kernel.exchange(kept)


@cython.final
cdef class Mixtures:
    """All of one chain's mixtures, with that of the errors first."""

    def __init__(self, list updates not None):
        cdef MixtureUpdate update
        self.arena, self.owned, self.n = Arena(), updates, len(updates)
        self.updates = <void**>self.arena.zeros(self.n * sizeof(void*))
        for i, update in enumerate(updates):
            self.updates[i] = <void*>update
            self.n_parameters += update.law.n_parameters
            self.moves_effects |= update.factor >= 0 and update.constant != NULL

    cdef int attach(self, MixedSampler sampler) except -1:
        cdef MixtureUpdate update
        cdef Gram gram = sampler.setup.gram
        self.shift = self.arena.doubles(gram.size)
        self.fixed_watches = <Watch*>self.arena.zeros(gram.width[gram.n_factors] * sizeof(Watch))
        sampler.n_parameters += self.n_parameters
        for update in self.owned:
            update.attach(sampler)
        return 0

    cdef double log_skew_prior(self, Block block) noexcept nogil:
        """The density of the drifts, which depends on the scales that the block moves."""
        cdef Py_ssize_t i, f
        cdef double total = 0, scale
        for i in range(self.n):
            f = (<MixtureUpdate>self.updates[i]).factor
            if (<MixtureUpdate>self.updates[i]).drift and (f < 0 or block.holds[f]):
                scale = (<MixtureUpdate>self.updates[i]).scale_in(block)
                total += (<MixtureUpdate>self.updates[i]).log_prior(1, (<MixtureUpdate>self.updates[i]).drift / scale)
                total -= log(scale)
        return total

    cdef bint displace(self, MixedSampler sampler, double sign, double* right_side) noexcept nogil:
        """Add sign x `shift` to the effects, and the Gram times that to the right side. False if there is no shift."""
        cdef Py_ssize_t i
        cdef bint shifted = False
        for i in range(self.n):
            shifted |= displace_one(<MixtureUpdate>self.updates[i], (<Block>sampler.blocks[0]).gram, sign, self.shift,
                                    right_side)
        return shifted

    cdef void find_whitened_effects(self, double* v) noexcept nogil:
        """v = inv(R) u for the factors that have a mixture."""
        cdef Py_ssize_t i
        for i in range(self.n):
            divide_by_root(<MixtureUpdate>self.updates[i], v)

    cdef void move(self, Rng* rng, bint settle, bint learn) noexcept nogil:
        cdef Py_ssize_t i
        for i in range(self.n):
            (<MixtureUpdate>self.updates[i]).move(rng, settle, learn)

    cdef void watch(self, MixedSampler sampler, Py_ssize_t count, bint last) noexcept nogil:
        """The mixing variables can also hold back the laws' own coordinates, and the fixed effects."""
        cdef Py_ssize_t n = sampler.setup.gram.n_factors, i
        sampler.follow(self.fixed_watches, sampler.u + sampler.setup.gram.first[n], sampler.setup.gram.width[n], count,
                       last)
        for i in range(self.n):
            sampler.follow((<MixtureUpdate>self.updates[i]).watches, (<MixtureUpdate>self.updates[i]).kernel.x,
                           (<MixtureUpdate>self.updates[i]).kernel.size, count, last)

    cdef void adapt(self, Py_ssize_t iteration, Py_ssize_t warmup) noexcept nogil:
        cdef Py_ssize_t i
        for i in range(self.n if iteration < warmup else 0):
            (<MixtureUpdate>self.updates[i]).kernel.adapt(iteration, warmup)

    cdef void record(self, double* end) noexcept nogil:
        """Write the last parameters before `end`."""
        cdef Py_ssize_t i
        for i in range(self.n - 1, -1, -1):
            end -= (<MixtureUpdate>self.updates[i]).law.n_parameters
            (<MixtureUpdate>self.updates[i]).record(end)

    cdef int exchange(self, Checkpoint kept) except -1:
        cdef MixtureUpdate update
        for update in self.owned:
            update.exchange(kept)
        return 0

    def tallies(self):
        """The number of draws recorded, and each mixture's sums of 1 / w over them; for the Laplace law, of w."""
        cdef MixtureUpdate update
        found = {"recorded": (<MixtureUpdate>self.owned[0]).n_recorded}
        for i, update in enumerate(self.owned):
            found[f"sums_{i}"] = copy_of(update.sums, update.law.n)
        return found


cdef bint displace_one(MixtureUpdate update, Gram gram, double sign, double* shift, double* right_side) noexcept nogil:
    cdef Py_ssize_t f = update.factor, i
    if f < 0 or not update.drift:
        return False
    for i in range(update.law.n):
        shift[gram.first[f] + i] = update.drift * (1 / update.precisions[i] - 1)
    axpy(sign, shift + gram.first[f], update.effects, update.law.n)
    for i in range(gram.n_factors + 1):
        gram.multiply(i, f, sign, shift, right_side)
    return True


cdef void divide_by_root(MixtureUpdate update, double* v) noexcept nogil:
    """inv(R) = R' inv(R R')."""
    cdef Py_ssize_t k = update.law.dimension, level, a, b
    cdef const double* root = update.block.equations.roots[update.factor]
    if update.whiten() == -INFINITY:
        return
    dense.solve_upper(update.lower, k, update.whitened, update.law.n)
    v += update.block.gram.first[update.factor]
    for level in range(update.law.n):
        for a in range(k):
            v[level * k + a] = 0
            for b in range(k):
                v[level * k + a] += root[b * k + a] * update.whitened[level * k + b]
