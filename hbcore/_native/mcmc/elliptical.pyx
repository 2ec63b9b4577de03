"""A self-tuning transition for a smooth density in a few dimensions, such as that of variance parameters.

A reference distribution is fitted at the modes, and then to the warm-up. Each round makes an independence Metropolis
step from it, which crosses between modes, and then an elliptical slice step around the component that the chain is in
(Nishihara, Murray and Adams, 2014). Where the fit is good the first gives independent draws; where it is poor the
second still moves, and more rounds are made.

The component is an auxiliary variable, drawn in proportion to its part of the reference at x. Both steps then judge a
point by the ratio of the target to the whole reference.
"""

from libc.math cimport M_PI, ceil, cos, exp, log1p, sin, sqrt
from libc.string cimport memcpy, memset

from hbcore._native.base.rng cimport exponential, fill_normal, standard_gamma, uniform
from hbcore._native.base.simd cimport axpy, dot
from hbcore._native.mcmc.checkpoint cimport Checkpoint
from hbcore._native.mcmc.reference cimport MOST_COMPONENTS, Component
from hbcore._native.mcmc.slice cimport Slice, next_step, open_slice

cdef double DECAY = 1.6        # the rounds of a move should cut the autocorrelation to exp(-DECAY)
cdef double EVEN_SHARE = 0.2   # of the proposals go to all components alike, in case a mode's mass is misjudged
cdef double SETTLED = 20       # rounds
cdef double LAPLACE_WORTH = 10  # independent draws, for the mass of the modes


cdef class Elliptical(Reference):
    def __init__(self, Py_ssize_t size, Py_ssize_t least_rounds=1, Py_ssize_t most_rounds=1000):
        Reference.__init__(self, size)
        self.rounds = self.least_rounds = least_rounds
        self.most_rounds = min(most_rounds, 6 + 3 * size)
        self.is_held, self.duty = self.arena.ints(size), 1
        self.z, self.point = self.arena.doubles(size), self.arena.doubles(size)
        self.proposal, self.other = self.arena.doubles(size), self.arena.doubles(size)
        self.latest, self.totals = self.arena.doubles(size), self.arena.doubles(size)
        self.squares, self.jumps = self.arena.doubles(size), self.arena.doubles(size)

    cdef void choose(self, Py_ssize_t place, bint moves) noexcept nogil:
        """Say whether a coordinate is to move, or is left to another transition. `find_mode` must follow."""
        cdef Py_ssize_t i
        self.is_held[place], self.n, self.n_components = not moves, 0, 0
        for i in range(self.size):
            if not self.is_held[i]:
                self.places[self.n] = i
                self.n += 1

    cdef bint find_mode(self, Target target) noexcept nogil:
        """Fit the reference afresh, and put x at the heaviest mode. False if the density at x is zero."""
        # Of several fits in quick succession, while the rest of the state is not yet typical, only the first searches.
        cdef bint searches = self.n_seen >= SETTLED or not self.n_evaluations
        self.n_components, self.df = 0, 5 + 1.5 * self.n
        self.get_point(self.point)
        if not self.add_mode(target, self.point):
            return False
        if searches:
            self.search(target, self.point)
        # The reference then fits some small region poorly, which a warm-up may never visit. Heavier tails and a second
        # round keep the chain from sticking there.
        self.is_awkward = self.n_components > 1 or self.has_funnel(target)
        if self.is_awkward:
            self.df = max(5, 1 + self.n)
        self.locate_mode(self.components, self.point)
        self.set_point(self.point)
        self.value, self.rounds = self.components.peak, min(self.least_rounds, 2)
        self.n_seen = self.n_jumps = 0
        memset(self.totals, 0, self.n * sizeof(double))
        memset(self.squares, 0, self.n * sizeof(double))
        memset(self.jumps, 0, self.n * sizeof(double))
        self.refit()
        return True

    cdef void enter(self, Target target, Rng* rng, bint target_changed) noexcept nogil:
        """Draw the component, and set all that the steps know of x."""
        cdef double log_reference, left
        if not (target_changed or self.is_refitted):
            return
        self.is_refitted = False
        self.get_point(self.point)
        if target_changed:
            self.value = self.evaluate(target, self.point)
        log_reference = self.log_mixture(self.point, 0, self.standardise(self.components, self.point, self.z))
        self.log_ratio, self.current = self.value - log_reference, 0
        if self.n_components > 1:
            left = uniform(rng) - exp(self.densities[0] - log_reference)
            while left > 0 and self.current + 1 < self.n_components:
                self.current += 1
                left -= exp(self.densities[self.current] - log_reference)
            self.standardise(self.components + self.current, self.point, self.z)

    cdef void return_to_x(self, Target target) noexcept nogil:
        """After a rejection, since the target is to be left at the point that the move reached."""
        self.get_point(self.point)
        Reference.evaluate(self, target, self.point)

    cdef bint try_point(self, Target target, Py_ssize_t c, const double* proposal, double level) noexcept nogil:
        """Move to a point, given as component c standardises it, if log(target / reference) there exceeds the level."""
        cdef double log_reference = self.place(self.components + c, proposal, self.point)
        log_reference = self.log_mixture(self.point, c, log_reference)
        cdef double value = self.evaluate(target, self.point)
        if not value - log_reference > level:
            return False
        self.value, self.log_ratio, self.current = value, value - log_reference, c
        memcpy(self.z, proposal, self.n * sizeof(double))
        self.set_point(self.point)
        return True

    cdef void draw_standard(self, Rng* rng, double* out) noexcept nogil:
        """From the standard multivariate t distribution."""
        cdef double scale = sqrt(0.5 * self.df / standard_gamma(rng, 0.5 * self.df))
        cdef Py_ssize_t i
        fill_normal(rng, out, self.n)
        for i in range(self.n):
            out[i] *= scale

    cdef double draw_scale(self, Rng* rng) noexcept nogil:
        """A t distribution is a normal one with a random scale. This is that scale, given z."""
        return sqrt(0.5 * (self.df + dot(self.z, self.z, self.n)) / standard_gamma(rng, 0.5 * (self.df + self.n)))

    cdef void jump(self, Target target, Rng* rng) noexcept nogil:
        cdef Py_ssize_t c = 0
        cdef double left = uniform(rng) - self.components.weight if self.n_components > 1 else 0
        while left > 0 and c + 1 < self.n_components:
            c += 1
            left -= self.components[c].weight
        self.draw_standard(rng, self.proposal)
        self.try_point(target, c, self.proposal, self.log_ratio - exponential(rng))

    cdef void slide(self, Target target, Rng* rng) noexcept nogil:
        cdef Py_ssize_t i
        cdef double scale = self.draw_scale(rng), along, across
        cdef Slice angles = open_slice(rng, self.log_ratio, 2 * M_PI)
        cdef bint is_first = True
        fill_normal(rng, self.other, self.n)
        while is_first or next_step(&angles, rng):
            # The first angle is where the circle is cut open, so that its rejection shrinks nothing.
            along = cos(angles.high if is_first else angles.step)
            across = scale * sin(angles.high if is_first else angles.step)
            for i in range(self.n):
                self.proposal[i] = along * self.z[i] + across * self.other[i]
            if self.try_point(target, self.current, self.proposal, angles.level):
                return
            is_first = False
        self.return_to_x(target)

    cdef void observe(self, bint is_start) noexcept nogil:
        """Add x to the sums from which the reference is refitted, or at the start of a move only note where it is."""
        cdef Component* component = self.components + self.current
        cdef Py_ssize_t n = self.n, i
        self.get_point(self.point)
        self.standardise(self.components, self.point, self.standard)
        if not is_start:
            for i in range(n):
                self.jumps[i] += (self.warped[i] - self.latest[i]) ** 2
                self.totals[i] += self.warped[i]
                self.squares[i] += self.warped[i] ** 2
        memcpy(self.latest, self.warped, n * sizeof(double))
        if is_start:
            return
        if self.current:
            self.standardise(component, self.point, self.standard)
        self.n_seen, self.n_jumps, component.count = self.n_seen + 1, self.n_jumps + 1, component.count + 1
        for i in range(n):
            component.sums[i] += self.warped[i]
            axpy(self.warped[i], self.warped, component.products + i * n, i + 1)

    cdef void move(self, Target target, Rng* rng, bint target_changed, bint learn) noexcept nogil:
        """Update x, leaving the target invariant. Say if the target, or x, has changed since the last move."""
        cdef Py_ssize_t _round
        if not (self.n and self.n_components) or (self.duty < 1 and uniform(rng) > self.duty):
            self.return_to_x(target)
            return
        self.enter(target, rng, target_changed)
        if learn:
            self.observe(True)
        for _round in range(self.rounds):
            self.jump(target, rng)
            self.slide(target, rng)
            if learn:
                self.observe(False)

    cdef void choose_rounds(self, double progress) noexcept nogil:
        """Given one less the autocorrelation that a single round leaves."""
        cdef Py_ssize_t needed = <Py_ssize_t>ceil(DECAY / -log1p(-min(max(progress, 1e-4), 0.99)) - 0.2)
        needed = max(needed, 1 + self.is_awkward)
        if self.n < self.size:  # the held coordinates hold the others back, and more rounds cannot cure that
            needed = min(needed, 1 + self.n // 3)
        self.rounds = max(min(needed, self.most_rounds), min(self.least_rounds, 2 * needed))

    cdef void refit(self) noexcept nogil:
        """Choose the rounds for the slowest coordinate, and trust the draws by how many independent ones they equal."""
        cdef Py_ssize_t n = self.n, i
        cdef double slowest = 1, typical = 0, variance, progress, worth, share
        cdef Component* component
        if self.n_jumps >= 10:
            for i in range(n):
                variance = self.squares[i] / self.n_seen - (self.totals[i] / self.n_seen) ** 2
                progress = self.jumps[i] / (2 * self.n_jumps * variance) if variance > 0 else 0  # 1 - autocorrelation
                slowest, typical = min(slowest, progress), typical + progress / n
            self.choose_rounds(slowest * (1 + 1 / sqrt(self.n_jumps)))  # the least of noisy estimates is too low
            self.n_jumps = 0
            memset(self.jumps, 0, n * sizeof(double))
        self.is_refitted = True
        worth = min(typical, 1) / (2 - min(typical, 1))  # of one draw
        for i in range(self.n_components):
            component = self.components + i
            self.fit_scale(component, component.count * worth / (component.count * worth + 3 * max(n, 1)))
            share = (component.count * worth + LAPLACE_WORTH * component.share) / (self.n_seen * worth + LAPLACE_WORTH)
            self.set_weight(component, (1 - EVEN_SHARE) * share + EVEN_SHARE / self.n_components)

    cdef void adapt(self, Py_ssize_t iteration, Py_ssize_t warmup) noexcept nogil:
        """Call after each step of the warm-up."""
        if iteration + 1 in (warmup // 8, 3 * warmup // 8, 5 * warmup // 8, warmup):
            self.refit()

    cdef int exchange(self, Checkpoint kept) except -1:
        self.rounds = kept.count(self.rounds, max(self.least_rounds, self.most_rounds))
        self.value, self.duty = kept.real(self.value), kept.real(self.duty)
        self.is_refitted, self.log_ratio = kept.count(self.is_refitted, 1), kept.real(self.log_ratio)
        self.current = kept.count(self.current, MOST_COMPONENTS - 1)
        kept.doubles(self.z, self.size)
        return Reference.exchange(self, kept)
