"""From a reduced density to the chain loop: which update moves each node, and the programs that the updates run."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from hbcore._checks import listing
from hbcore._kernels import Chain
from hbcore._native.base.rng import Stream
from hbcore._native.hierarchy.hierarchy_sampler import HierarchySampler
from hbcore._native.hierarchy.lbfgs import Lbfgs
from hbcore._native.hierarchy.tape import Machine
from hbcore._native.hierarchy.targets import Density
from hbcore._native.hierarchy.vector_math import Code
from hbcore._runtime import run_interruptibly
from hbcore.hierarchy import calculus, intercepts, ops, starts, sums
from hbcore.hierarchy.centring import find_multipliers
from hbcore.hierarchy.chart import Chart
from hbcore.hierarchy.conjugacy import FEW_VALUES, count_values
from hbcore.hierarchy.feasibility import Shortfall
from hbcore.hierarchy.nodes import Known, Part
from hbcore.hierarchy.ops import Op
from hbcore.hierarchy.recipes import Support
from hbcore.hierarchy.reduction import Reduction
from hbcore.hierarchy.starts import Maximum, RandomStarts, coordinates_of, hopeless_deficit, typical_deficit
from hbcore.hierarchy.tape import Tape
from hbcore.mcmc import ess_bulk

TARGET_ACCEPT = 0.92
_MOST_ELLIPTICAL = 10  # dimensions
_MOST_DISPERSED = 10  # dimensions; a start as low as the draws of more could lie on some far ledge
_JUMPS = {*ops.COMPARISONS, Code.FLOOR}
_UNROLLED = 500  # operations, beyond which a density is taken to hold a recursion
_OSCILLATING = {Code.SCAN, Code.SIN, Code.COS}
_LONG_WORK = 1e5
_MOST_STEPS = 400  # of one search for a maximum
_BRIEF_WARMUP = 100
_TRIAL = 300  # steps of warm-up


class NoStartError(ValueError):
    """No point of positive density was found."""


def no_start(parts: Sequence[Part]) -> NoStartError:
    names = listing(dict.fromkeys(part.name for part in parts))
    return NoStartError(
        f"no values {f'of {names} ' * bool(names)}were found that give the data a positive, finite density; "
        "check that each scale, rate and probability can take valid values, that the data are possible, "
        "and that the posterior is proper"
    )


class Setup:
    """What a `HierarchySampler` needs. Call `record` once before making any. `updates` describes each part's update."""

    def __init__(self, reduction: Reduction) -> None:
        self.reduction, self.tape, self.target_accept = reduction, Tape(), TARGET_ACCEPT
        multipliers = find_multipliers(reduction.left, reduction.terms, reduction.priors)
        shifts = intercepts.find(reduction.left, reduction.terms, reduction.priors)
        chart = Chart(reduction.left, reduction.known, adaptive=True, multipliers=multipliers, intercepts=shifts)
        self.chart = chart
        self._terms = terms = [*map(chart.express, reduction.terms), *chart.jacobians]
        self._same = sums.merged(terms)
        self.log_density, self._value = sums.total([self._same[term] for term in terms])

        self._may_oscillate = len(self._same) > _UNROLLED or any(op.code in _OSCILLATING for op in self._same)
        rough = {variable for op in self._same if op.code in _JUMPS for variable in op.variables}
        # The metric correlates the leading coordinates, so hyperparameters and fixed effects go first.
        self.order = sorted(reduction.left, key=lambda part: (chart.coordinates[part] in rough, part.variable.size))
        self.coordinates = [chart.coordinates[part] for part in self.order]
        self.smooth = smooth = [z for z in self.coordinates if z not in rough]
        self.sizes = [z.size for z in self.coordinates]
        self.position, self.n_smooth = self.tape.place(self.coordinates), sum(z.size for z in smooth)
        self.try_elliptical = self.n_smooth <= _MOST_ELLIPTICAL and len(smooth) == len(self.order)

        self._starts = RandomStarts(chart, self.order)
        self.updates: dict[Part, str] = {}
        self.effects: list[tuple[int, int, int]] = []
        self._compile_smooth(smooth)
        self.sites = [self._site(part, terms) for part in self.order[len(smooth) :]]

    def _compile_smooth(self, smooth: list[Op]) -> None:
        chart, tape = self.chart, self.tape
        slopes = calculus.gradients(self.log_density, set(smooth))

        def slope(op: Op, among: dict[Op, Op]) -> Op:
            return ops.spread(among.get(op, ops.lift(0.0)), op.size)

        self.result, assignments = tape.outputs([self._value, *(slope(z, slopes) for z in smooth)])
        method = "elliptical slice and Metropolis, with NUTS" if self.try_elliptical else "HMC, with NUTS"
        if self.try_elliptical and self.n_smooth == 1:
            method = "Metropolis from a table of its density, with NUTS"
        self.updates.update(dict.fromkeys(self.order[: len(smooth)], method))
        probes, placings = assignments[:1], []  # the density first, so that each system is solved before it is inverted
        for part, effect in chart.effects.items():
            if (z := chart.coordinates[part]) not in smooth:
                continue
            own = ops.total(chart.express(self.reduction.priors[part])) + ops.total(chart.constraints[part])
            whole = slope(self._same.get(effect.value, effect.value), slopes)
            likelihood = whole - slope(effect.value, calculus.gradients(own, {z}))
            wanted = ops.variable(z.size)
            self.effects.append((tape.address(z) - self.position, z.size, tape.place([*effect[:2], wanted])))
            shown = effect.value, likelihood, effect.spread, effect.multiplier
            probes += tape.outputs([ops.spread(op, z.size) for op in shown])[1]
            placings.append((z, effect.coordinates_at(wanted)))
            self.updates[part] += ", centred as far as its data warrant"
        self.value_program = tape.program(assignments[:1])
        self.cost = 0.6 * tape.work  # rough nanoseconds for one value
        self.gradient_program = tape.program(assignments)
        self.probe_program, self.placing_program = tape.program(probes if self.effects else []), tape.program(placings)

    def _site(self, part: Part, terms: list[Op]) -> tuple[Any, ...]:
        """The arguments of a `Sites`."""
        z = self.chart.coordinates[part]
        held = [term for term in terms if z in term.variables]
        split = calculus.by_cell(held, {z: np.arange(z.size)}, z.size) if z.size > 1 else None
        logs = split[0] if split else ops.add_all(map(ops.total, held))
        address, assignments = self.tape.outputs([logs])
        discrete = part.recipe.support is Support.COUNT
        count = count_values(part) if discrete else np.inf
        n_values = int(count) if count <= FEW_VALUES else 0
        least_width = (2 * count if count < np.inf else 3.0) * discrete  # a bounded count can jump anywhere
        how = "" if z.size == 1 else ", all entries at once" if split else ", entry by entry"
        self.updates[part] = ("Gibbs draw by enumeration" if n_values else "slice") + how
        return self.tape.program(assignments), self.tape.address(z), z.size, address, logs.size, n_values, least_width

    def record(self, parameters: Sequence[Op], latent: Sequence[Op], first: Sequence[tuple[Op, Op]] = ()) -> None:
        """Each draw makes the assignments `first`, and then records these values."""
        self.n_parameters, self.n_latent = sum(op.size for op in parameters), sum(op.size for op in latent)
        self.recorded, assignments = self.tape.outputs([*parameters, *latent])
        self.record_program = self.tape.program([*first, *assignments])

    def completion(self) -> list[tuple[Op, Op]]:
        """The assignments that give a value to every part: from its coordinates, or from its full conditional."""
        assignments = [(part.variable, value) for part, value in self.chart.values.items()]
        for elimination in reversed(self.reduction.eliminations):
            assignments += zip([part.variable for part in elimination.parts], elimination.draw(), strict=True)
        return assignments

    def evaluate(self, machine: Machine, points: np.ndarray) -> np.ndarray:
        """The log-density at rows of coordinates."""

        def run() -> np.ndarray:
            return machine.map(self.value_program, self.position, points, self.result, 1, None)[:, 0]

        return run() if len(points) * self.tape.work < 30 * _LONG_WORK else run_interruptibly(run, machine.cancel)

    def machine(self, inputs: dict[Op, np.ndarray]) -> Machine:
        addresses = [self.tape.address(variable) for variable in inputs]
        machine = self.tape.machine()
        for address, values in zip(addresses, inputs.values(), strict=True):
            machine.write(address, values)
        return machine

    @cached_property
    def _shortfall(self) -> Shortfall:
        return Shortfall(self.chart, self.order, self._terms)

    def random_start(
        self, inputs: dict[Op, np.ndarray], machine: Machine, generator: np.random.Generator
    ) -> np.ndarray:
        """A random point of positive density. The machine must hold the inputs."""
        log_density = partial(self.evaluate, machine)
        start = self._starts.find(log_density, generator)
        if start is None and self.order:
            start = self._shortfall.remove(inputs, log_density, generator)
        if start is None:
            raise no_start(self.order)
        return start

    @cached_property
    def _held(self) -> tuple[np.ndarray, np.ndarray]:
        """Masks of the smooth coordinates: the random effects, and all that a search leaves alone.

        A maximum over random effects, or over as many values as there are data, lies deep in the neck of a funnel.
        """
        count = len(self.smooth)
        sizes, effects = (
            np.array(self.sizes[:count], int),
            np.array([part in self.chart.effects for part in self.order[:count]], bool),
        )
        n_data = sum(part.variable.size for part in self.reduction.known if part.is_data)
        saturating = (sizes > _MOST_ELLIPTICAL) & (np.cumsum(sizes * ~effects) >= n_data)
        return np.repeat(effects, sizes), np.repeat(effects | saturating, sizes)

    def _search(self, machine: Machine, start: np.ndarray, enough: float = np.inf) -> Maximum | None:
        """Uphill until the log-density is `enough`. None if that fails, or leads to a singularity."""
        (effects, held), n = self._held, self.n_smooth
        if held.all():
            return None
        machine.write(self.position, start)
        lbfgs = Lbfgs(Density(self, machine), 1.0 * ~held)
        # Hold the random effects at a typical size, or their scales would drift to a vague prior's mode.
        for first in np.where(effects, np.copysign(0.5, start[:n]), start[:n]), start[:n]:
            run = partial(lbfgs.maximise, first, enough, _MOST_STEPS)
            point, value = run_interruptibly(run, machine.cancel, long=_MOST_STEPS * self.tape.work > 30 * _LONG_WORK)
            if np.isfinite(value):
                found = Maximum(np.concatenate([point, start[n:]]), value)
                return None if found.is_singular(partial(self.evaluate, machine)) else found
        return None

    def maximum(self, inputs: dict[Op, np.ndarray]) -> Maximum | None:
        """The highest point found, to which chains compare their starts. The seed is fixed, so all processes agree.

        None if some coordinates have no gradient, since heights then depend on the luck of their random values.
        """
        if self.sites or self._held[1].all():
            return None
        machine, generator = self.machine(inputs), np.random.default_rng(0)
        best = starts.highest(
            lambda: self._search(machine, self.random_start(inputs, machine, generator)),
            partial(starts.is_plateau, self.chart, self.order, partial(self.evaluate, machine)),
            self.n_smooth,
            self._may_oscillate,
        )
        if best and best.rivals and self.n_smooth <= _TRIAL / 3 and self._outweighs_rivals(best, inputs):
            return best._replace(stands_alone=True)
        return best

    def _outweighs_rivals(self, best: Maximum, inputs: dict[Op, np.ndarray]) -> bool:
        """By a short chain from each. Heights alone cannot tell, since a lower mode may be far wider."""
        trial = Setup(self.reduction)
        trial.record([*trial.coordinates, trial.log_density], [])

        def draws(found: Maximum, count: int) -> np.ndarray:
            sampler = trial.sampler(Stream(np.random.default_rng(0)), inputs, start=found.point)
            return trial.advance(sampler, count, count)

        own = draws(best, _TRIAL)
        return all(starts.is_negligible(draws(rival, _BRIEF_WARMUP), own) for rival in best.rivals)

    def improved(self, start: np.ndarray, machine: Machine, maximum: Maximum | None) -> np.ndarray:
        """A point uphill of a random one, and about as high as the draws will be."""
        if maximum and maximum.stands_alone:
            return maximum.point
        enough = maximum.value - typical_deficit(min(self.n_smooth, _MOST_DISPERSED)) if maximum else np.inf
        found = self._search(machine, start, enough)
        if maximum and not (found and found.value > maximum.value - hopeless_deficit(self.n_smooth)):
            return maximum.point
        return found.point if found else start

    def stated_start(self, values: Mapping[Part, np.ndarray], maximum: Maximum | None) -> np.ndarray:
        """Where these parts have these values. Those that are integrated out need none, and the others are found."""
        machine = self.machine({})
        start = maximum.point if maximum else self.random_start({}, machine, np.random.default_rng(0))
        point = dict(zip(self.order, np.split(start, np.cumsum(self.sizes)), strict=False))
        for part in self.chart.coordinates:  # each after those that its map depends on
            if part in values:
                point[part] = coordinates_of(self.chart, part, values[part], point)
        start = np.concatenate([start[:0], *point.values()])
        if not np.isfinite(self.evaluate(machine, start[None])[0]):
            raise ValueError("the posterior has no positive, finite density at init; give other values, or none")
        return start

    def sampler(
        self,
        stream: Stream,
        inputs: dict[Op, np.ndarray],
        maximum: Maximum | None = None,
        *,
        start: np.ndarray | None = None,
        recentre: bool = True,
    ) -> HierarchySampler:
        machine = self.machine(inputs)
        if start is None:
            start = self.random_start(inputs, machine, np.random.default_rng(stream.words))
            start = self.improved(start, machine, maximum)
        machine.write(self.position, start)
        return HierarchySampler(self, machine, stream, recentre)

    def advance(self, sampler: HierarchySampler, warmup: int, count: int) -> np.ndarray:
        """Run one chain, and return its draws of the parameters."""
        draws = np.empty((count, self.n_parameters))
        chain = Chain(sampler, draws, np.empty((count, self.n_latent)), warmup, 1, 1)
        run_interruptibly(lambda: chain.advance(np.inf), sampler.cancel)
        return draws


def likely_point(reduction: Reduction, inputs: dict[Op, np.ndarray]) -> dict[Part, np.ndarray]:
    """A point where the posterior is, in the coordinates of a chart that is not adaptive.

    It is the maximum if the search moves all coordinates, and otherwise a draw.
    """
    setup = Setup(reduction)
    maximum, effects = setup.maximum(inputs), setup.chart.effects
    if maximum and not setup._held[1].any():
        point = maximum.point
    else:
        setup.record(
            [effects[part].value if part in effects else setup.chart.coordinates[part] for part in setup.order], []
        )
        point = setup.advance(setup.sampler(Stream(np.random.default_rng(0)), inputs, maximum), _BRIEF_WARMUP, 1)[0]
    return dict(zip(setup.order, np.split(point, np.cumsum(setup.sizes)), strict=False))


def prepared(counted: Sequence[Part], known: Known, collapse: bool) -> Setup:
    """Where a short trial shows that unbounded counts hold the chain back, their likely values are summed out."""
    reduction = Reduction(counted, known, collapse)
    counts = [part for part in reduction.left if part.recipe.support is Support.COUNT and count_values(part) == np.inf]
    if not (collapse and counts):
        return Setup(reduction)
    trial = Setup(reduction)
    trial.record(trial.coordinates, [])
    # The seed is fixed so that every process makes the same plan. The draws are exact whatever the plan.
    draws = trial.advance(trial.sampler(Stream(np.random.default_rng(0)), {}, trial.maximum({})), _TRIAL, 2 * _TRIAL)
    if ess_bulk(draws[None]).min() > len(draws) / 6:
        return Setup(reduction)
    by_part = dict(zip(trial.order, np.hsplit(draws, np.cumsum(trial.sizes)[:-1]), strict=True))
    return Setup(Reduction(counted, known, collapse, {part: int(by_part[part].max()) for part in counts}))
