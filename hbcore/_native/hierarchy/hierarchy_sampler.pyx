"""One chain of a hierarchy: it moves the coordinates that were not integrated out, and tunes those moves.

Warm-up runs in windows. The early ones also choose how far each random effect is centred. In a few dimensions the
later ones try the elliptical transition, which needs no gradients, and it replaces NUTS if it mixes as well. With
nothing to centre it is also tried early, and kept if a single round suffices. The last windows try delayed
acceptance for it, with a polynomial fitted to the log-density.

The elliptical transition sees only what its fitted reference covers. So a tempered walk first looks for mass beyond
that. A further mode joins the reference. So does a tail or a funnel, and NUTS then follows every move, where otherwise
it follows a few. Wherever the reference is still thin, NUTS roams.

In one dimension a table of the density takes the place of the reference, unless it fits poorly.

Without the elliptical transition, HMC of a tuned length joins NUTS once the centring is fixed. Where they mix slowly,
each draw takes several transitions.
"""

from cpython.pyport cimport PY_SSIZE_T_MAX
from libc.math cimport INFINITY, fabs, sqrt
from libc.string cimport memcpy

from hbcore._native.base.arena cimport Arena
from hbcore._native.base.rng cimport Stream, next_bits, uniform
from hbcore._native.hierarchy.deflation cimport DeflatedMetric
from hbcore._native.hierarchy.outposts cimport add_outpost
from hbcore._native.hierarchy.sites cimport Sites
from hbcore._native.hierarchy.tabulated cimport Tabulated
from hbcore._native.hierarchy.tape cimport Machine
from hbcore._native.hierarchy.targets cimport Density, Standardised
from hbcore._native.hierarchy.tuned_lengths cimport TunedHmc
from hbcore._native.mcmc.checkpoint cimport Checkpoint
from hbcore._native.mcmc.delayed_acceptance cimport DelayedAcceptance
from hbcore._native.mcmc.reference cimport MOST_COMPONENTS
from hbcore._native.mcmc.sampler cimport Sampler

cdef double[10] WINDOW_ENDS = [0.02, 0.04, 0.07, 0.11, 0.17, 0.26, 0.44, 0.6, 0.82, 1]  # as shares of the warm-up

cdef enum:
    CENTRING_WINDOWS = 6
    SHALLOW_WINDOWS = 3
    PROBES = 8              # of each random effect in a window
    MOST_ROUNDS = 3
    EARLY_TRIAL = 3         # the window after which elliptical moves are tried, if all nodes are smooth
    EARLY_VERDICT = 5       # and that after which they are kept or given up
    MOST_HALVINGS = 7       # of one leapfrog step
    ROAMING = 8             # moves within a thin region; its square within a very thin one
    SURVEY = 48             # points of a thin region, to which a component is fitted
    MOST_REPEATS = 12
    MOST_COOLINGS = 20      # steps uphill from one of the tempered walk's points
    MOST_SEARCHES = 8       # for modes, from those points

cdef double CHEAP = 3e3  # rough nanoseconds for a value, below which the tempered walk may be longer
cdef double NEGLIGIBLE = 3e4  # rough nanoseconds of values for a transition, below which more are repeated
cdef double AFFORDABLE = 4e6  # rough nanoseconds of values for a draw, up to which they are repeated
cdef double NUTS_SHARE = 0.03  # of the elliptical moves, at least, are followed by NUTS
cdef double TABLE_SHARE = 0.01  # likewise of the moves from a table, which misses far less
cdef double FORGETTING = 0.03  # of a running mean
cdef double[2] TEMPERATURES = [3, 9]  # of the walk's two halves: to follow tails, and to cross valleys
cdef double LEAST_WEIGHT = 1e-4  # of a probe
cdef double THIN = 3        # log(target / reference), above the usual, at which proposals seldom come
cdef double RIM = 1         # likewise, where a thin region begins
cdef double FAR = 5         # sds of the reference
cdef double DEEPEST = 10    # how far below a typical draw's log-density a point can still stand for some mass


cdef struct Effect:
    # A node whose coordinates follow from its prior and a Gaussian approximation to its likelihood.
    # See hierarchy.centring.Effect.
    Py_ssize_t first, size  # among the coordinates
    double* precision       # of the approximation
    double* mean
    double* wanted          # the value at which the placing program puts the coordinates
    double* value           # the probe program's results
    double* slope           # of the log-likelihood
    double* spread
    double* multiplier
    double* step            # of a probe
    double* earlier_slope   # before it
    double* curvature_sum   # over a window's probes
    double* weight_sum
    double* value_sum       # weighted, as is the next
    double* slope_sum


cdef class HierarchySampler(Sampler):
    """`setup` is a hierarchy.sampling.Setup, and the machine holds the starting point."""

    cdef readonly Machine machine
    cdef Py_ssize_t divergences
    cdef readonly bint is_elliptical
    cdef readonly bint is_wary  # the reference misses some mass
    cdef double usual_ratio     # of the target to the reference, on the log scale
    cdef Arena arena
    cdef Density density
    cdef Standardised standardised
    cdef TunedHmc nuts
    cdef readonly DeflatedMetric metric
    cdef readonly double repeats      # of the transition by gradient, for the average draw
    cdef double cost                  # rough nanoseconds for a value
    cdef DelayedAcceptance elliptical
    cdef Tabulated table
    cdef list sites
    cdef void** site_updates
    cdef Effect* effects
    cdef Py_ssize_t probe_program, placing_program, record_program
    cdef Py_ssize_t n_sites, n_effects, window, n_probes, n_scouts
    cdef bint stale
    cdef double* recorded
    cdef double* scouts  # standardised points, each followed by its log-density
    cdef double* surveyed

    def __init__(self, setup, Machine machine not None, Stream stream, bint recentre):
        super().__init__(stream, setup.n_parameters, setup.n_latent)
        cdef Density density = Density(setup, machine)
        cdef Effect* effect
        cdef Py_ssize_t n = setup.n_smooth, i, size
        self.arena, self.machine, self.density, self.stale = Arena(), machine, density, True
        self.probe_program, self.placing_program = setup.probe_program, setup.placing_program
        self.record_program = setup.record_program
        self.recorded = machine.locate(setup.recorded, self.n_parameters + self.n_latent, [])
        self.nuts = TunedHmc(n, setup.target_accept)
        self.nuts.metric = self.metric = DeflatedMetric(n)
        self.repeats, self.cost, self.table = 1, setup.cost, Tabulated()
        memcpy(self.nuts.x, density.position, n * sizeof(double))
        self.sites = [Sites(machine, *arguments) for arguments in setup.sites]
        self.n_sites, self.n_effects = len(self.sites), len(setup.effects) if recentre else 0
        self.site_updates = <void**>self.arena.zeros(self.n_sites * sizeof(void*))
        for i in range(self.n_sites):
            self.site_updates[i] = <void*>self.sites[i]
        self.effects = <Effect*>self.arena.zeros(self.n_effects * sizeof(Effect))
        for i in range(self.n_effects):
            effect = self.effects + i
            effect.first, size, address = setup.effects[i]
            effect.size, effect.precision = size, machine.locate(address, 7 * size, [])
            effect.mean, effect.wanted = effect.precision + size, effect.precision + 2 * size
            effect.value, effect.slope = effect.wanted + size, effect.wanted + 2 * size
            effect.spread, effect.multiplier = effect.slope + size, effect.slope + 2 * size
            effect.step, effect.earlier_slope = self.arena.doubles(size), self.arena.doubles(size)
            effect.curvature_sum, effect.weight_sum = self.arena.doubles(size), self.arena.doubles(size)
            effect.value_sum, effect.slope_sum = self.arena.doubles(size), self.arena.doubles(size)
        if n and setup.try_elliptical:
            self.elliptical, self.standardised = DelayedAcceptance(n, cost=setup.cost), Standardised()
            self.standardised.density, self.standardised.cancelled = density, &machine.cancelled
            self.standardised.origin, self.standardised.scale = self.nuts.metric.points.means, self.nuts.metric.scale
            self.n_scouts = min(16 * n * max(n, 2), 256 if setup.cost < CHEAP else 128)
            self.scouts = self.arena.doubles((self.n_scouts + 2 * n) * (n + 1))
            self.surveyed = self.arena.doubles(SURVEY * n)

    def cancel(self):
        self.cancelled = self.machine.cancelled = True

    @property
    def n_modes(self):
        return self.elliptical.n_components if self.is_elliptical else 0

    @property
    def has_surrogate(self):
        return self.is_elliptical and self.elliptical.n_terms > 0

    @property
    def has_table(self):
        return self.table.count > 0

    @property
    def step_size(self):
        return self.nuts.step

    @property
    def leaps(self):
        """The mean length of a trajectory, at the end of warm-up."""
        return self.nuts.leaps

    def invalidate(self):
        """Say that the machine's inputs have been rewritten."""
        self.stale = True

    cdef int step(self, Py_ssize_t iteration, Py_ssize_t warmup) except -1 nogil:
        cdef Py_ssize_t count = <Py_ssize_t>(self.repeats + uniform(self.rng)) if self.repeats > 1 else 1, _repeat
        for _repeat in range(count):
            self.sweep(iteration, warmup)
        return 0

    cdef void sweep(self, Py_ssize_t iteration, Py_ssize_t warmup) noexcept nogil:
        cdef Py_ssize_t i
        cdef bint adapt = iteration < warmup
        for i in range(self.n_sites):
            (<Sites>self.site_updates[i]).move(self.rng, adapt)
        if not self.density.size:
            return
        if self.stale:
            self.table.count = 0
        if self.table.count:
            self.move_by_table(adapt)
        elif self.is_elliptical:
            self.elliptical.move(self.standardised, self.rng, self.stale, adapt)
            self.standardised.place(self.elliptical.x, self.nuts.x)
            if adapt:
                self.usual_ratio += FORGETTING * (self.elliptical.log_ratio - self.usual_ratio)
            if self.is_wary or uniform(self.rng) < NUTS_SHARE:
                self.follow_by_gradient(adapt)
            if not adapt:
                self.cross_thin_regions()
        else:
            self.move_by_gradient(iteration, warmup)
        self.stale = False
        if adapt and iteration + 1 >= WINDOW_ENDS[self.window] * warmup:
            self.end_window()
        memcpy(self.density.position, self.nuts.x, self.density.size * sizeof(double))

    cdef void move_by_table(self, bint adapt) noexcept nogil:
        """Its draws are all but independent, so warm-up needs them only to tune the step of NUTS."""
        cdef bint is_followed = uniform(self.rng) < (NUTS_SHARE if adapt else TABLE_SHARE)
        if is_followed or not adapt:
            self.table.move(self.standardised, self.rng, self.elliptical.x)
            self.standardised.place(self.elliptical.x, self.nuts.x)
        if is_followed:
            self.follow_by_gradient(adapt)
            self.table.enter(self.elliptical.x[0], self.nuts.value)

    cdef void move_by_gradient(self, Py_ssize_t iteration, Py_ssize_t warmup) noexcept nogil:
        cdef Py_ssize_t i
        if iteration == 0 and warmup and self.n_effects:
            self.probe()
            self.recentre()
        if self.stale or self.n_sites:
            self.nuts.refresh(self.density)
        if iteration == 0 and warmup:
            for i in range(self.density.size):
                self.nuts.metric.scale[i] = 1 / sqrt(1 + fabs(self.nuts.gradient[i]))
            self.nuts.find_step(self.density, self.rng)
        self.limit_effort(iteration < warmup and self.window < SHALLOW_WINDOWS)
        self.nuts.transition(self.density, self.rng, iteration < warmup)
        if iteration >= warmup:
            self.divergences += self.nuts.diverged
            return
        self.metric.observe(self.nuts.x, self.nuts.gradient)
        if self.metric.count % 4 == 0:
            self.metric.keep(self.nuts.x)
        if self.window < CENTRING_WINDOWS and self.is_time_to_probe(iteration, warmup):
            self.probe()

    cdef bint is_time_to_probe(self, Py_ssize_t iteration, Py_ssize_t warmup) noexcept nogil:
        """At the end of an early window, when the chain may be arriving, and throughout a later one."""
        cdef double end = WINDOW_ENDS[self.window] * warmup
        if self.window <= SHALLOW_WINDOWS:
            return iteration + PROBES >= end
        return (<Py_ssize_t>end - 1 - iteration) % (1 + warmup // 250) == 0

    cdef void choose_repeats(self) noexcept nogil:
        """Where the last window's draws were strongly autocorrelated, and further transitions are cheap."""
        cdef double nanoseconds = self.cost * self.nuts.leaps, progress = 1, wanted
        cdef Py_ssize_t i
        for i in range(self.n_sites):
            progress = min(progress, (<Sites>self.site_updates[i]).progress())
        wanted = self.nuts.slowness(progress) * (1.5 if nanoseconds < NEGLIGIBLE else 1)
        self.repeats = max(1, min(wanted, AFFORDABLE / nanoseconds, MOST_REPEATS))

    cdef void limit_effort(self, bint is_rough) noexcept nogil:
        self.nuts.most_depth, self.nuts.most_halvings = 6 if is_rough else 10, 0 if is_rough else MOST_HALVINGS

    cdef void follow_by_gradient(self, bint adapt) noexcept nogil:
        """After an elliptical move, whose reference and surrogate stay as they are."""
        self.limit_effort(False)
        self.nuts.refresh(self.density)
        self.nuts.move(self.density, self.rng)
        self.standardised.standardise(self.nuts.x, self.elliptical.x)
        if adapt:
            self.nuts.adapt_step()
        else:
            self.divergences += self.nuts.diverged
        self.elliptical.value, self.elliptical.is_refitted = self.nuts.value, True

    cdef void cross_thin_regions(self) noexcept nogil:
        """Every chain does, since the scouts can miss a tail. One that is not wary starts farther out."""
        cdef double rim = RIM if self.is_wary else self.misfit()
        self.elliptical.enter(self.standardised, self.rng, False)
        if not self.elliptical.log_ratio - self.usual_ratio > rim:
            return
        self.limit_effort(False)
        self.nuts.refresh(self.density)
        self.roam(self.elliptical.x, rim, ROAMING)
        self.roam(self.elliptical.x, rim + RIM, ROAMING * ROAMING)
        self.standardised.place(self.elliptical.x, self.nuts.x)
        self.elliptical.value, self.elliptical.is_refitted = self.nuts.value, True

    cdef void roam(self, double* point, double rim, Py_ssize_t count) noexcept nogil:
        """Where the reference is thinner than `rim`, make many NUTS moves, and reject those that leave that region.

        That keeps the target invariant, and lets one visit to a long tail or a funnel reach all of it. `point` is
        NUTS's, standardised.
        """
        cdef double* reached = self.elliptical.other
        cdef Py_ssize_t _move
        if not self.thinness(point, self.nuts.value) > rim:
            return
        for _move in range(count):
            self.nuts.move(self.density, self.rng)
            self.standardised.standardise(self.nuts.x, reached)
            if self.thinness(reached, self.nuts.value) > rim:
                memcpy(point, reached, self.density.size * sizeof(double))
            else:
                self.standardised.place(point, self.nuts.x)
                self.nuts.refresh(self.density)

    cdef void end_window(self) noexcept nogil:
        cdef bint early
        self.window += 1
        if self.table.count:
            return
        if self.window >= CENTRING_WINDOWS and not self.is_elliptical:
            self.nuts.review()
        if self.window <= CENTRING_WINDOWS:
            self.nuts.forget()
        if self.is_elliptical and self.window == 9:
            self.judge_reference()
        if self.window == 10 and self.is_wary and self.elliptical.n_components == MOST_COMPONENTS and self.cost < CHEAP:
            self.repeats = 3  # the components have run out, as in a funnel, whose neck a chain then seldom enters
        if self.is_elliptical and self.elliptical.n_terms:
            if not self.elliptical.works():
                self.elliptical.n_terms = 0
            elif self.window == 10:
                self.elliptical.train()
        elif self.is_elliptical:
            self.elliptical.refit()
            if self.window == EARLY_VERDICT and self.elliptical.rounds == 1:
                self.explore()
            if self.elliptical.rounds > (MOST_ROUNDS if self.window == 9 else INFINITY) or (
                    self.window == EARLY_VERDICT and (self.elliptical.rounds > 1 or self.elliptical.is_awkward)):
                self.is_wary = self.window == 9 and (self.is_wary or self.elliptical.n_components > 1)
                self.is_elliptical = self.is_wary
                self.nuts.refresh(self.density)
            elif self.window in (7, 9):
                self.elliptical.train()
        elif self.window == 10:
            self.choose_repeats()
        elif self.window != 8:
            self.nuts.metric.refit(self.window > CENTRING_WINDOWS or not self.n_effects)
            if self.window <= CENTRING_WINDOWS and self.n_effects:
                self.recentre()
                self.nuts.refresh(self.density)
                self.metric.n_kept = 0  # their coordinates have changed
            if self.window >= SHALLOW_WINDOWS and self.elliptical is None:
                if self.n_sites or not self.metric.n_kept:  # the density has changed since
                    self.metric.n_kept = 0
                    self.metric.keep(self.nuts.x)
                self.metric.deflate(self.density, self.rng)
            self.nuts.find_step(self.density, self.rng)
            early = self.window == EARLY_TRIAL and not (self.n_effects or self.n_sites)
            if (early or self.window == 7) and self.elliptical is not None:
                self.start_elliptical()

    cdef void start_elliptical(self) noexcept nogil:
        """It works in the metric's means and scales from the last window, which stay fixed while it runs."""
        self.standardised.standardise(self.nuts.x, self.elliptical.x)
        if self.density.size == 1:
            self.scout()
            self.table.fit(self.standardised, self.scouts, self.n_scouts)
            self.table.enter(self.elliptical.x[0], self.standardised.log_density(self.elliptical.x))
            self.standardised.place(self.elliptical.x, self.nuts.x)
            self.nuts.refresh(self.density)
            if self.table.count:
                return
        self.is_elliptical = self.stale = self.elliptical.find_mode(self.standardised)
        if self.is_elliptical and self.window != EARLY_TRIAL:
            self.explore()

    cdef void explore(self) noexcept nogil:
        self.standardised.place(self.elliptical.x, self.nuts.x)
        self.scout()
        self.add_modes()
        self.standardised.place(self.elliptical.x, self.nuts.x)

    cdef void scout(self) noexcept nogil:
        """Walk on the tempered density, whose valleys are shallow and whose tails are long."""
        cdef Py_ssize_t n = self.density.size, k
        cdef double step = self.nuts.step
        self.nuts.most_depth, self.nuts.most_halvings = 4, 3
        for k in range(self.n_scouts):
            if k % (self.n_scouts // 2) == 0:
                self.density.temperature = TEMPERATURES[k > 0]
                self.nuts.step = step * sqrt(self.density.temperature)
                self.nuts.refresh(self.density)
            self.nuts.move(self.density, self.rng)
            self.standardised.standardise(self.nuts.x, self.scouts + k * (n + 1))
            self.scouts[k * (n + 1) + n] = self.density.temperature * self.nuts.value
        self.density.temperature, self.nuts.step = 1, step

    cdef double log_ratio(self, const double* point, double log_density) noexcept nogil:
        """Of the target to the whole reference."""
        cdef double first = self.elliptical.standardise(self.elliptical.components, point, self.elliptical.proposal)
        return log_density - self.elliptical.log_mixture(point, 0, first)

    cdef void note_mode(self) noexcept nogil:
        self.elliptical.locate_mode(self.elliptical.components, self.elliptical.point)
        self.usual_ratio = self.log_ratio(self.elliptical.point, self.elliptical.components.peak)

    cdef double thinness(self, const double* point, double log_density) noexcept nogil:
        return self.log_ratio(point, log_density) - self.usual_ratio

    cdef double misfit(self) noexcept nogil:
        """The thinness that a good reference seldom has by chance."""
        return 1.6 + self.density.size / 8.0

    cdef bint is_missed(self, const double* scout) noexcept nogil:
        """Whether the point has some density, and the reference is too thin there."""
        cdef Py_ssize_t n = self.density.size
        return (scout[n] > self.elliptical.components.peak - 0.5 * n - DEEPEST
                and self.thinness(scout, scout[n]) > self.misfit())

    cdef bint is_beyond_valley(self, const double* scout) noexcept nogil:
        """Whether the log-density sags halfway to each known mode."""
        cdef Py_ssize_t n = self.density.size, c, i
        cdef double* halfway = self.elliptical.point
        for c in range(self.elliptical.n_components):
            self.elliptical.locate_mode(self.elliptical.components + c, halfway)
            for i in range(n):
                halfway[i] = 0.5 * (halfway[i] + scout[i])
            if self.standardised.log_density(halfway) > 0.5 * (scout[n] + self.elliptical.components[c].peak) - 1:
                return False
        return True

    cdef void add_modes(self) noexcept nogil:
        cdef Py_ssize_t n = self.density.size, n_searches = 0, k
        cdef const double* scout
        self.note_mode()
        for k in range(self.n_scouts):
            scout = self.scouts + k * (n + 1)
            if n_searches < MOST_SEARCHES and self.thinness(scout, scout[n]) > THIN and self.is_beyond_valley(scout):
                n_searches += 1
                if self.elliptical.add_mode(self.standardised, scout):
                    self.elliptical.is_awkward = self.elliptical.n_components > 1
                    self.elliptical.refit()
                    self.note_mode()

    cdef void cool(self, double* scout) noexcept nogil:
        """Take it uphill until the reference is seen to miss it, or it is nearly typical.

        A hot point seldom lies on a narrow ridge, but the first steps up bring it onto the one beside it.
        """
        cdef Py_ssize_t n = self.density.size, _step
        cdef double* moved = self.nuts.front.x
        cdef double* force = self.nuts.front.force
        cdef double length = self.nuts.step ** 2, value
        self.standardised.place(scout, self.nuts.x)
        self.nuts.refresh(self.density)
        for _step in range(MOST_COOLINGS):
            if self.is_missed(scout) or scout[n] > self.elliptical.components.peak - 0.5 * n - DEEPEST / 3:
                return
            memcpy(moved, self.nuts.x, n * sizeof(double))
            self.metric.pull_back(self.nuts.gradient, force)
            self.metric.colour(force, length, moved)
            value = self.density.with_gradient(moved, moved + n)
            length *= 1.5 if value > scout[n] else 0.3
            if value > scout[n]:
                memcpy(self.nuts.x, moved, 2 * n * sizeof(double))
                self.standardised.standardise(moved, scout)
                scout[n] = value

    cdef void cool_farthest(self) noexcept nogil:
        """In each half of the walk, the scouts at either end of each coordinate."""
        cdef Py_ssize_t n = self.density.size, half = self.n_scouts // 2, end, i, k
        cdef double* first
        cdef double* farthest
        cdef double sign
        for end in range(4):
            first, sign = self.scouts + (end >> 1) * half * (n + 1), 1 if end & 1 else -1
            for i in range(n):
                farthest = first
                for k in range(half):
                    if sign * first[k * (n + 1) + i] > sign * farthest[i]:
                        farthest = first + k * (n + 1)
                self.cool(farthest)

    cdef void scout_axes(self) noexcept nogil:
        """Further scouts, from far out in the reference along each coordinate. They do not rely on a walk's luck."""
        cdef Py_ssize_t n = self.density.size, k, j
        cdef const double* row
        cdef double* scout
        for k in range(2 * n):
            scout, row = self.scouts + (self.n_scouts + k) * (n + 1), self.elliptical.components.root + (k >> 1) * n
            for j in range(n):
                self.elliptical.other[j] = (FAR if k & 1 else -FAR) * row[j] if j <= k >> 1 else 0
            self.elliptical.place(self.elliptical.components, self.elliptical.other, scout)
            scout[n] = self.elliptical.evaluate(self.standardised, scout)
            self.cool(scout)

    cdef void judge_reference(self) noexcept nogil:
        """Once it is trained: where it still misses a scout, a further component is fitted to a walk from there."""
        cdef Py_ssize_t n = self.density.size, k, j
        cdef double* scout
        self.limit_effort(False)
        self.cool_farthest()
        self.scout_axes()
        for k in range(self.n_scouts + 2 * n):
            scout = self.scouts + k * (n + 1)
            if not self.is_missed(scout):
                continue
            self.is_wary = True
            if self.elliptical.n_components == MOST_COMPONENTS:
                break
            self.standardised.place(scout, self.nuts.x)
            self.nuts.refresh(self.density)
            for j in range(SURVEY):
                self.roam(scout, 1.5 * RIM, 2)
                memcpy(self.surveyed + j * n, scout, n * sizeof(double))
            self.elliptical.n_terms, self.elliptical.is_awkward = 0, True
            add_outpost(self.elliptical, self.surveyed, SURVEY)
        self.standardised.place(self.elliptical.x, self.nuts.x)

    cdef void hold_values(self) noexcept nogil:
        """Run the probe program at the chain's point, and want every effect to keep its value."""
        cdef Py_ssize_t e
        memcpy(self.density.position, self.nuts.x, self.density.size * sizeof(double))
        self.machine.run(self.probe_program, NULL)
        for e in range(self.n_effects):
            memcpy(self.effects[e].wanted, self.effects[e].value, self.effects[e].size * sizeof(double))

    cdef void probe(self) noexcept nogil:
        """Estimate the diagonal of the likelihood's Hessian from one small step. Random signs cancel the rest."""
        cdef Py_ssize_t e, i, end
        cdef Effect* effect
        cdef double change, weight
        cdef double* position = self.density.position
        self.n_probes += 1
        for e in range(self.n_effects):
            effect, end = self.effects + e, self.effects[e].first + self.effects[e].size
            self.hold_values()
            for i in range(effect.size):
                effect.earlier_slope[i] = effect.slope[i]
                # The prior's share of the precision. Where it is small, the effects can drift against an intercept.
                weight = max(1 - effect.precision[i] * (effect.spread[i] * effect.multiplier[i]) ** 2, LEAST_WEIGHT)
                effect.weight_sum[i] += weight
                effect.value_sum[i] += weight * effect.value[i] * effect.multiplier[i]
                effect.slope_sum[i] += weight * effect.slope[i] / effect.multiplier[i]
                effect.step[i] = effect.spread[i] * (1e-3 if next_bits(self.rng) >> 63 else -1e-3)
                effect.wanted[i] += effect.step[i]
            self.machine.run(self.placing_program, NULL)
            # The others keep their coordinates, so that the effects below this one follow it.
            memcpy(position, self.nuts.x, effect.first * sizeof(double))
            memcpy(position + end, self.nuts.x + end, (self.density.size - end) * sizeof(double))
            self.machine.run(self.probe_program, NULL)
            for i in range(effect.size):
                change = (effect.earlier_slope[i] - effect.slope[i]) / effect.multiplier[i]
                effect.curvature_sum[i] += change / (effect.step[i] * effect.multiplier[i])

    cdef void recentre(self) noexcept nogil:
        """Refit the Gaussian approximations, and move the coordinates to keep each node's value."""
        cdef Py_ssize_t e, i
        cdef Effect* effect
        cdef double precision, reach
        cdef bint keeps_probes = self.window == CENTRING_WINDOWS - 1  # the last fit has those of two windows
        self.hold_values()
        for e in range(self.n_effects):
            effect = self.effects + e
            for i in range(effect.size):
                precision = effect.curvature_sum[i] / self.n_probes
                effect.precision[i] = effect.mean[i] = 0
                if 0 < precision < INFINITY:
                    effect.precision[i], reach = precision, 3 / sqrt(precision)
                    effect.mean[i] = effect.value_sum[i] / effect.weight_sum[i]
                    effect.mean[i] += min(max(effect.slope_sum[i] / effect.weight_sum[i] / precision, -reach), reach)
                self.nuts.metric.scale[effect.first + i] = 1
                if not keeps_probes:
                    effect.curvature_sum[i] = effect.weight_sum[i] = effect.value_sum[i] = effect.slope_sum[i] = 0
        self.machine.run(self.placing_program, NULL)
        self.n_probes *= keeps_probes
        memcpy(self.nuts.x, self.density.position, self.density.size * sizeof(double))

    cdef void record(self, double* parameters, double* latent) noexcept nogil:
        """The program draws the nodes that were integrated out."""
        self.machine.run(self.record_program, self.rng)
        if self.n_parameters:
            memcpy(parameters, self.recorded, self.n_parameters * sizeof(double))
        if self.n_latent:
            memcpy(latent, self.recorded + self.n_parameters, self.n_latent * sizeof(double))

    cdef int exchange(self, Checkpoint kept) except -1:
        cdef Sites sites
        cdef Py_ssize_t e, use
        self.divergences, self.stale = kept.count(self.divergences, PY_SSIZE_T_MAX), kept.count(self.stale, 1)
        use = 3 if self.table.count else self.is_elliptical + self.is_wary
        use = kept.count(use, 0 if self.elliptical is None else 2 + (self.density.size == 1))
        self.is_elliptical, self.is_wary = 0 < use < 3, use == 2
        if use == 3:
            self.table.exchange(kept)
            kept.doubles(self.elliptical.x, 1)
        if self.is_elliptical:
            self.usual_ratio = kept.real(self.usual_ratio)
            self.elliptical.exchange(kept)
        for sites in self.sites:
            sites.exchange(kept)
        for e in range(self.n_effects):
            kept.doubles(self.effects[e].precision, 2 * self.effects[e].size)  # and the mean
        kept.doubles(self.density.position, self.density.size)
        self.repeats = kept.between(self.repeats, 1, MOST_REPEATS)
        self.metric.exchange(kept)
        return self.nuts.exchange(kept)

    def tallies(self):
        return {"divergences": self.divergences}
