"""What needs the inverse or the determinant of the equations on the records."""

import math
import zlib
from collections import deque
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy import linalg, sparse

from hbcore._native.mme.iterative import TOLERANCE
from hbcore._native.mme.on_records import add_products
from hbcore._runtime import drain
from hbcore.mixed.equations.reliabilities import ENDS, Exact, Sampled, step_lengths, sum_of_terms
from hbcore.mixed.fitting.on_records.equations import Iteration, RecordEquations, noise, octets
from hbcore.mixed.fitting.on_records.terms import Term

_RUNS = 8  # of levels times their columns, whose means are treated exactly
_LEAST_MODE = 1e-4  # the variance of a combination of those, as a share of the largest, that is not rounding
_DRAW_TOLERANCE = 5e-5
_TYPICAL_STEPS = 20  # of a solve
_PROBES = 32  # of the determinant
_RELATIVE = 10  # a variance may have so many times the error of a reliability, which leaves 2% in its root
_ONE = np.ones((1, 1))


class RecordInverse:
    """Offers what `hbcore.mixed.fitting.sparse_covariance.Inverse` does."""

    is_iterative = True

    def __init__(self, equations: RecordEquations, largest: float) -> None:
        """`largest` is about the largest eigenvalue under the preconditioner. Only the time depends on it."""
        self.equations, self.largest = equations, largest

    @cached_property
    def _places(self) -> tuple[np.ndarray, np.ndarray]:
        return self.equations.places()

    def solve(self, sides: np.ndarray, tolerance: float = TOLERANCE) -> np.ndarray:
        equations, (places, units) = self.equations, self._places

        def solve(iteration: Iteration, side: np.ndarray) -> np.ndarray:
            own = np.zeros((equations.size, 1))
            own[places, 0] = units * side
            return units * iteration.solve(None, own, equations.tolerance_for(tolerance)).take(places)

        return np.reshape(list(equations.map([partial(solve, side=side) for side in sides], True)), sides.shape)

    def with_dense(self) -> np.ndarray:
        size, count = self.equations.form.fixed_equations.stop, self.equations.form.n_dense
        return self.solve(np.eye(count, size, k=size - count)).T

    def sampled(self, rows: Any, through_dense: np.ndarray, is_rough: bool) -> np.ndarray:
        places, units = self._places
        own = rows.data * units[rows.indices], places[rows.indices], rows.indptr
        terms = _Terms(self, None, _ONE, sparse.csr_array(own, (rows.shape[0], self.equations.size)))
        return terms.total(lambda own, found, least: _RELATIVE * np.maximum(found - through_dense[own], least))[0]

    def index_errors(self, term: Term, weights: np.ndarray, priors: np.ndarray | None) -> np.ndarray:
        """Variances of `weights` @ u[level] over their standard errors, which are small beside any `priors` too."""
        terms = _Terms(self, term, weights * term.units, None)
        most = np.broadcast_to(np.inf, len(term.b) * len(weights)) if priors is None else priors[term.order].ravel()
        found = terms.total(lambda own, *both: np.minimum(_RELATIVE * np.maximum(*both), most[own]))
        return np.reshape(found, (2, -1, len(weights))).take(term.ranks, axis=1)

    def log_determinant(self, with_fixed: bool) -> tuple[float, float]:
        """That of the standard C and the random effects' covariance, and its standard error, by Lanczos quadrature."""
        equations = self.equations
        forms = equations.map([partial(self._log_forms, first=i) for i in range(0, _PROBES, max(equations.lanes, 1))])
        samples, total = np.concatenate(list(forms)), equations.log_pivots
        for term in equations.terms if with_fixed else equations.random:
            m, k = term.equations.shape
            if term.group is None:
                total -= 2 * np.log(np.abs(np.broadcast_to(term.units, (m, k))[term.equations >= 0])).sum()
            else:
                total -= m * np.linalg.slogdet(term.G)[1] + (
                    term.pedigree is not None and k * term.pedigree._log_determinant
                )
        return total + samples.mean(), samples.std(ddof=1) / math.sqrt(len(samples))

    def _log_forms(self, iteration: Iteration, first: int) -> np.ndarray:
        """An effect's signs depend only on its names and its level, so that two models' errors mostly cancel."""
        iteration.clear(iteration.residual)
        for f, term in _kept(self.equations):
            own: np.ndarray = np.empty((term.n_kept, len(term.traits)), np.uint8)
            for a in range(own.shape[1]):
                name = (
                    (term.group.factor.name, term.group.factor.columns[a])
                    if term.group
                    else (len(self.equations.terms) - f, a)
                )
                generator = np.random.default_rng([zlib.crc32(ascii(name).encode()), first])
                own[:, a] = octets(generator, len(term.b)).take(term.order[: len(own)])
            iteration.passes.draw(f, own.ravel())
            iteration.of(term, iteration.residual)[: len(own)][term.equations[: len(own)] < 0] = 0
        squares = _norms(iteration)
        iteration.converge(squares, 1e-7 * squares)
        spectra = [linalg.eigh_tridiagonal(*iteration.lanczos(lane)) for lane in range(iteration.lanes)]
        return squares * [np.square(vectors[0]) @ np.log(values) for values, vectors in spectra]


def _kept(equations: RecordEquations) -> list[tuple[int, Term]]:
    return list(enumerate(equations.terms))[equations.absorbs :]


def _norms(iteration: Iteration) -> np.ndarray:
    """Of the residual, squared."""
    iteration.clear(iteration.image)
    return iteration.passes.advance(0)


class _Terms:
    """Those of `hbcore._native.linalg.error_terms`, for the items `weights` @ x[level] of a term, or for `rows` @ x.

    The steps are among the kept levels. An absorbed level's effects are a function of those, plus noise of its own.
    """

    def __init__(self, inverse: RecordInverse, term: Term | None, weights: np.ndarray, rows: Any) -> None:
        equations, self._lengths = inverse.equations, step_lengths(inverse.largest)
        self._equations, self._term, self._weights = equations, term, weights
        self._rows = rows if rows is None or not equations.lanes else rows.astype(np.float32)
        self._is_absorbed = term is not None and term.n_kept == 0
        self._has_lines = term is not None and 0 < term.n_kept < len(term.b)
        self._squares = (weights[:, None] * weights[..., None]).reshape(len(weights), -1).T  # from blocks to items
        self._n_items = rows.shape[0] if term is None else len(term.b) * len(weights)
        self._animals = term if term and term.pedigree is not None else equations.animals
        self._seeds, self._of_means = np.random.SeedSequence(0), list[np.ndarray]()
        self._modes: Any = None
        self._spare: deque[np.ndarray] = deque()  # for a run's sums, since new pages cost as much as a pass
        self._n_matings = 1 if weights.shape[1] == 1 else 2  # draws for each pass of blocks, which then cost more

    def total(self, scales: Callable[[slice, np.ndarray, np.ndarray], np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """In a well connected population, four steps leave so little that a few exact draws serve for the rest."""
        equations, kept, every = self._equations, _kept(self._equations), slice(None)
        lengths, self._lengths = self._lengths, self._lengths[: ENDS[2]]
        is_inherited = self._term and not self._is_absorbed
        terms = [
            self._sampled(self._inherited, 1 + self._n_matings, 64, 1)
            if is_inherited
            else self._sampled(self._leading, 3, 64)
        ]
        # Noise from the animals and from all else have products of mean zero, which would be most of the first step's.
        animals, others = ([each for each in kept if (each[1] is self._animals) == own] for own in (True, False))
        if self._term and self._has_lines:  # the kept levels need far more draws, and half as many passes for each
            parts = [(slice(self._term.n_kept), 3), (slice(self._term.n_kept, None), 9)]
        else:
            parts = [(every, 5)]
        for levels, cost in parts:
            terms.append(self._sampled(partial(self._steps, animals, levels, 0, 1), cost, 32, levels=levels))
        terms += [self._sampled(partial(self._steps, others, every, 0, 1), 7, 32)] if others else []
        jobs = [(self._first_step, len(terms)), (self._solve_for, None)] if self._term else []
        ways = [Exact(partial(self._for_items, job), n_terms) for job, n_terms in jobs]

        def later(begin: int, end: int) -> Sampled:
            return self._sampled(partial(self._steps, kept, every, begin, end), 3 + 3 * end, 16)

        def split() -> tuple[list[Sampled], np.ndarray]:
            self._lengths = lengths
            known, n_steps = self._drift()
            return [later(*ENDS[2:]), self._sampled(self._rest, 10 + 3 * (ENDS[3] + n_steps), 16)], known

        terms += [later(*ENDS[1:3]), self._sampled(self._rest, 10 + 3 * (ENDS[2] + _TYPICAL_STEPS), 16)]
        own = self._of_blocks(equations.terms[0].N) if self._is_absorbed else np.zeros(self._n_items)
        return sum_of_terms(terms, equations.size, own, np.broadcast_to(0.0, len(own)), scales, ways, split)

    def _sampled(self, job: Any, cost: float, least: int, samples: int | None = None, levels: Any = None) -> Sampled:
        """A batch is two runs of the job, for two threads. A run has a sample in each lane, or so many `samples`."""
        lanes, most = max(self._equations.lanes, 1), math.ceil(24 / cost)
        sampler = partial(self._sample, job, most, levels or slice(None))
        return Sampled(sampler, cost * lanes / 8, least // (2 * lanes), 2 * (samples or lanes))

    def _for_items(self, job: Any, items: np.ndarray) -> np.ndarray:
        """The job has a side in the image for each of a few items, and a function for their directions."""
        term, lanes = self._term, max(self._equations.lanes, 1)

        def run(iteration: Iteration, items: np.ndarray) -> np.ndarray:
            assert term
            (levels, rows), each = np.divmod(items, len(self._weights)), np.arange(len(items))
            iteration.image[:] = 0
            iteration.of(term, iteration.image)[levels, :, each] = weights = self._weights[rows]
            return job(iteration, lambda: np.vecdot(iteration.of(term, iteration.direction)[levels, :, each], weights))

        jobs = [partial(run, items=items[first : first + lanes]) for first in range(0, len(items), lanes)]
        return np.concatenate(list(self._equations.map(jobs)))

    def _first_step(self, iteration: Iteration, directions: Callable[[], np.ndarray]) -> np.ndarray:
        """The terms up to the end of the first step, which have nearly all the noise, in two passes."""
        iteration.clear(iteration.direction, iteration.residual)
        self._extend(iteration, False, has_side=True)
        absorbed, squares, length = -directions(), iteration.passes.advance(1), self._lengths[0]
        iteration.aim()
        iteration.passes.multiply()
        of_step = length * (2 * squares - length * iteration.passes.form())
        return absorbed + (of_step + iteration.passes.advance(length))[: len(absorbed)]

    def _solve_for(self, iteration: Iteration, directions: Callable[[], np.ndarray]) -> np.ndarray:
        """Their errors are the squares of those of the solutions, unless there are modes that a rough solve hides."""
        tolerance = 0.015 if self._modes is None else self._equations.tolerance_for(1e-4)
        iteration.solve_kept(None, iteration.image, tolerance)
        self._extend(iteration, True, has_side=True)
        return -directions()

    def _of_blocks(self, blocks: np.ndarray) -> np.ndarray:
        return np.dot(blocks[:-1].reshape(len(blocks) - 1, -1), self._squares).ravel()

    def _sample(self, job: Any, most: int, levels: slice, sums: np.ndarray, count: int) -> None:
        sums = sums.reshape(-1, len(self._weights), 2)[levels].reshape(-1, 2)

        def run(iteration: Iteration, count: int, seed: np.random.SeedSequence) -> np.ndarray:
            room, generator = next(drain(self._spare), None), np.random.default_rng(seed)
            room = np.empty((self._n_items, 2)) if room is None else room
            room[: len(sums)] = 0
            for _ in range(count):
                job(iteration, generator, room[: len(sums)])
            return room

        shares = 2 * [len(part) for part in np.array_split(np.arange(count), math.ceil(count / most))]
        pairs = zip(sorted(shares), self._seeds.spawn(len(shares)), strict=True)
        for room in self._equations.map([partial(run, count=part, seed=seed) for part, seed in pairs]):
            sums += room[: len(sums)]
            self._spare.append(room)

    def _items(self, iteration: Iteration, vector: np.ndarray) -> np.ndarray:
        """What the weights multiply."""
        return (self._rows @ vector)[:, None] if self._term is None else iteration.of(self._term, vector)

    def _draw(self, iteration: Iteration, generator: np.random.Generator, sources: Any) -> None:
        iteration.clear(iteration.residual)
        for f, term in sources:
            iteration.passes.draw(f, octets(generator, term.n_kept * len(term.traits)))

    def _leading(self, iteration: Iteration, generator: np.random.Generator, sums: np.ndarray) -> None:
        """The variances under the preconditioner."""
        self._draw(iteration, generator, _kept(self._equations))
        iteration.aim()
        if self._is_absorbed:
            iteration.passes.multiply(is_whole=True, octets=octets(generator, self._animals.equations.size))
        add_products(self._items(iteration, iteration.direction), self._weights, sums)

    def _inherited(self, iteration: Iteration, generator: np.random.Generator, sums: np.ndarray) -> None:
        """The same for a term's levels, with far less noise."""
        assert self._term
        blocks, f = iteration.scratch(self._term.N.shape, float), self._term.links[0].term
        blocks[:] = 0
        for _ in range(self._n_matings):
            iteration.passes.add_mates(f, octets(generator, self._term.equations.size), self._term.depths, blocks)
        iteration.passes.variances(f, blocks, self._n_matings * iteration.lanes)
        sums[:, 0] += (items := self._of_blocks(blocks))
        sums[:, 1] += np.square(items, items)

    def _extend(self, iteration: Iteration, is_last: bool, has_side: bool = False, lines: Any = None) -> None:
        """A pass over the records that leaves the directions of absorbed items. Those of animals may go to `lines`."""
        if lines is None and self._term and self._has_lines:
            lines = iteration.of(self._term, iteration.direction)
        iteration.passes.multiply(has_side=has_side, is_whole=self._is_absorbed, lines=lines, is_last=is_last)

    def _steps(
        self, sources: Any, levels: slice, begin: int, end: int, iteration: Iteration, generator: Any, sums: Any
    ) -> None:
        """What the steps from `begin` to `end` add at these levels. The square after the first stands in for more."""
        lengths, term = self._lengths, self._term
        shape = (*(term.equations.shape if term else (len(sums), 1)), iteration.lanes)
        room = iteration.scratch((2 * math.prod(shape) + len(sums) * iteration.lanes,), iteration.dtype)
        (new, old), total = room[: 2 * math.prod(shape)].reshape(2, *shape), room[2 * math.prod(shape) :]
        has_lines = self._has_lines and levels.stop is None
        copied = slice(term.n_kept if term and self._has_lines else None)
        earlier: tuple[float, float] | None = None  # the multiples of the old items' square, and of their product
        has_total = False

        def add(square: float, product: float, is_last: bool = False) -> None:
            nonlocal new, old, earlier, has_total
            new[copied] = self._items(iteration, iteration.direction)[copied]
            if earlier:
                before = old[levels], *earlier, total, has_total
                add_products(new[levels], self._weights, sums if is_last else None, square * is_last, before)
            new, old, earlier, has_total = old, new, (square, product), earlier is not None

        self._draw(iteration, generator, sources)
        inherits = has_lines and begin == 0  # the leading term has only what the lines inherit
        if inherits and any(each is term for _, each in sources):
            iteration.aim()
            iteration.passes.descend(new)
            add(-1, 0)
        for step in range(end + 1):
            iteration.aim()
            if step >= begin and (has_lines or self._is_absorbed):
                self._extend(iteration, step == end, lines=new if has_lines else None)
            elif step < end:
                iteration.passes.multiply()
            if step == end:
                add(end == 1, 0, True)
                return
            if step >= begin:
                add(lengths[step] - (step == begin <= 1 and not inherits), lengths[step])
            iteration.passes.advance(lengths[step])

    def _remainder(self, iteration: Iteration, y: Any, side: np.ndarray, tolerance: float) -> tuple[Any, np.ndarray]:
        """The items of what all the steps leave of a solution, and the means of the whole of it."""
        squares = first = iteration.begin(y, side)
        length = None
        for length_now in self._lengths:
            iteration.aim(length)
            iteration.passes.multiply()
            squares, length = iteration.passes.advance(length_now), length_now
        iteration.aim(length)
        means = self._means(iteration)
        iteration.clear(iteration.solution)
        iteration.converge(squares, tolerance**2 * first)
        iteration.aim_at_solution()
        if self._is_absorbed or self._has_lines:
            self._extend(iteration, True)
        return self._items(iteration, iteration.direction), means + self._means(iteration)

    def _means(self, iteration: Iteration) -> np.ndarray:
        solution = np.concatenate(iteration.of_kept(iteration.solution), dtype=float)
        return np.reshape([own.T @ solution for own in self._of_means], (-1, iteration.lanes))

    def _drift(self) -> tuple[np.ndarray, int]:
        """The part of the remainder that goes with means over runs of animals, which are generations; and its steps.

        Their errors are shared by all animals, so that sampling them would shift every reliability alike.
        """
        animals, lanes = self._animals, max(self._equations.lanes, 1)
        m, k = animals.equations.shape
        n_runs = min(max(_RUNS // k, 1), m)
        runs, firsts = np.empty(m, np.intp), range(0, n_runs * k, lanes)
        runs[animals.ranks.take(animals.pedigree._order)] = np.arange(m) * n_runs // m

        def side(iteration: Iteration, first: int) -> np.ndarray:
            of_runs = np.kron(linalg.helmert(n_runs, full=True) / m, np.eye(k)).T @ np.eye(n_runs * k, lanes, -first)
            iteration.image[:] = 0
            iteration.of(animals, iteration.image)[:] = of_runs.reshape(n_runs, k, lanes).astype(iteration.dtype)[runs]
            return iteration.image

        def reduce(iteration: Iteration, first: int) -> np.ndarray:
            """The means as functions of the kept levels."""
            side(iteration, first)
            iteration.clear(iteration.direction)
            iteration.passes.multiply(has_side=True)
            return np.concatenate(iteration.of_kept(iteration.image), dtype=float)

        def solve(iteration: Iteration, first: int) -> tuple[np.ndarray, np.ndarray, int]:
            items, means = self._remainder(iteration, None, side(iteration, first), 1e-4)
            return items.copy(), means, len(iteration.history)

        self._of_means = list(self._equations.map([partial(reduce, first=j) for j in firsts]))
        items, means, steps = zip(*self._equations.map([partial(solve, first=j) for j in firsts]), strict=True)
        covariance = -np.hstack(means)
        variances, axes = np.linalg.eigh((covariance + covariance.T) / 2)
        self._whitening = (axes / np.sqrt(np.abs(variances) + 1e-300)).T[variances > _LEAST_MODE * variances[-1]]
        found = np.concatenate(items, axis=2)
        self._modes = found.reshape(-1, len(covariance)) @ -self._whitening.T.astype(found.dtype)
        known = np.zeros((self._n_items, 2))
        for mode in self._modes.T:
            add_products(mode.astype(float).reshape(len(found), -1, 1), self._weights, known)
        return known[:, 0], max(steps)

    def _rest(self, iteration: Iteration, generator: np.random.Generator, sums: np.ndarray) -> None:
        y, side = noise(self._equations, iteration, generator)
        # A mode that only the prior determines has a share of the residual's squares of one over these two counts.
        n_kept, n_values = sum(map(len, iteration.of_kept(side))), self._equations.y.size
        tolerance = min((n_kept * n_values) ** -0.5, _DRAW_TOLERANCE)
        items, means = self._remainder(iteration, y, side, tolerance)
        if self._modes is not None:
            items -= (self._modes @ (self._whitening @ means).astype(items.dtype)).reshape(items.shape)
        add_products(items, self._weights, sums)
