"""What needs the inverse or the determinant of the equations on the records."""

import math
import zlib
from collections.abc import Callable
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np
from scipy import linalg, sparse

from hbcore._native.mme.iterative import TOLERANCE
from hbcore._native.mme.on_records import add_products
from hbcore.mixed.equations.reliabilities import ENDS, Sampled, step_lengths, sum_of_terms, tolerance_of_draws
from hbcore.mixed.fitting.on_records.equations import Iteration, RecordEquations, noise, octets
from hbcore.mixed.fitting.on_records.terms import Term

_RUNS = 8  # of levels times their columns, whose means are treated exactly
_LANCZOS_STEPS = 10
_PROBES = 32  # of the determinant
_RELATIVE = 10  # a variance may have so many times the error of a reliability, which leaves 2% in its root
_ONE = np.ones((1, 1))


class RecordInverse:
    """Offers what `hbcore.mixed.fitting.sparse_covariance.Inverse` does."""

    is_iterative = True

    def __init__(self, equations: RecordEquations) -> None:
        self.equations = equations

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
        terms = _Terms(self.equations, None, _ONE, sparse.csr_array(own, (rows.shape[0], self.equations.size)))
        return terms.total(lambda found, least: _RELATIVE * np.maximum(found - through_dense, least))[0]

    def index_errors(self, term: Term, weights: np.ndarray, priors: np.ndarray | None) -> np.ndarray:
        """The variances of `weights` @ u[level] over their standard errors, which are small beside any `priors`."""
        terms = _Terms(self.equations, term, weights * term.units, None)
        scales = None if priors is None else priors[term.order].ravel()
        found = terms.total(lambda found, least: _RELATIVE * np.maximum(found, least) if scales is None else scales)
        return np.reshape(found, (2, -1, len(weights))).take(term.ranks[: len(term.b)], axis=1)

    def log_determinant(self) -> tuple[float, float]:
        """That of the standard C and the random effects' covariance, and its standard error, by Lanczos quadrature."""
        equations = self.equations
        forms = equations.map([partial(self._log_forms, first=i) for i in range(0, _PROBES, max(equations.lanes, 1))])
        samples, total = np.concatenate(list(forms)), equations.log_pivots
        for term in equations.terms:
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
        for f, term in _kept(self.equations):
            own: np.ndarray = np.empty(term.equations.shape, np.uint8)
            for a in range(own.shape[1]):
                name = (
                    (term.group.factor.name, term.group.factor.columns[a])
                    if term.group
                    else (len(self.equations.terms) - f, a)
                )
                generator = np.random.default_rng([zlib.crc32(ascii(name).encode()), first])
                own[:, a] = octets(generator, len(own)).take(term.order)
            iteration.passes.draw(f, own.ravel())
            iteration.of(term, iteration.residual)[term.equations < 0] = 0
        squares = _norms(iteration)
        iteration.converge(squares, 1e-7 * squares)
        spectra = [linalg.eigh_tridiagonal(*iteration.lanczos(lane)) for lane in range(iteration.lanes)]
        return squares * [np.square(vectors[0]) @ np.log(values) for values, vectors in spectra]


def _kept(equations: RecordEquations) -> list[tuple[int, Term]]:
    return list(enumerate(equations.terms))[equations.absorbs :]


def _norms(iteration: Iteration) -> np.ndarray:
    """Of the residual, squared."""
    iteration.image[iteration.kept] = 0
    return iteration.passes.advance(0)


class _Terms:
    """Those of `hbcore._native.linalg.error_terms`, for the items `weights` @ x[level] of a term, or for `rows` @ x.

    An absorbed level's effects are a function of the others, plus noise whose covariance is its N.
    """

    def __init__(self, equations: RecordEquations, term: Term | None, weights: np.ndarray, rows: Any) -> None:
        self._equations, self._term, self._weights = equations, term, weights
        self._rows = rows if rows is None or not equations.lanes else rows.astype(np.float32)
        self._is_absorbed = equations.absorbs and term is equations.terms[0]
        self._squares = (weights[:, None] * weights[..., None]).reshape(len(weights), -1).T  # from blocks to items
        self._n_items = rows.shape[0] if term is None else len(term.b) * len(weights)
        self._animals = next(each for each in [term, *equations.terms] if each and each.pedigree is not None)
        self._seeds = np.random.SeedSequence(0)

    def total(self, scales: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        equations, batch = self._equations, max(self._equations.lanes, 1)
        (self._lengths,) = equations.map([self._find_lengths])
        known, n_steps = self._drift()
        kept = _kept(equations)
        # Noise from the animals and from all else have products of mean zero, which would be most of the first step's.
        sources = [[each for each in kept if (each[1] is self._animals) == own] for own in (True, False)]
        plans: list[tuple[Any, float, int, int]] = [(self._leading, 3, 64 // batch, batch)]
        if self._term and not self._is_absorbed:
            plans = [(self._inherited, 2, 128 // batch, 1)]
        plans += [(partial(self._steps, own, 0, 1), 5, 32 // batch, batch) for own in sources if own]
        plans += [(partial(self._steps, kept, a, b), 2 + 3 * b, 16 // batch, batch) for a, b in pairwise(ENDS[1:])]
        plans.append((self._rest, 10 + 3 * (ENDS[-1] + n_steps), 16 // batch, batch))
        parts = [
            Sampled(partial(self._sample, job, math.ceil(16 / cost)), cost * batch / 16, *others)
            for job, cost, *others in plans
        ]
        own = self._of_blocks(equations.terms[0].N) if self._is_absorbed else np.zeros(self._n_items)
        return sum_of_terms(parts, equations.size, own, known, scales, self._solve_for if self._term else None)

    def _solve_for(self, items: np.ndarray) -> np.ndarray:
        term, lanes = self._term, max(self._equations.lanes, 1)

        def solve(iteration: Iteration, items: np.ndarray) -> np.ndarray:
            assert term
            (levels, rows), each = np.divmod(items, len(self._weights)), np.arange(len(items))
            iteration.image[:] = 0
            iteration.of(term, iteration.image)[levels, :, each] = self._weights[rows]
            solved = iteration.of(term, iteration.solve(None, iteration.image, self._equations.tolerance_for(1e-4)))
            return np.vecdot(solved[levels, :, each], self._weights[rows])

        jobs = [partial(solve, items=items[first : first + lanes]) for first in range(0, len(items), lanes)]
        return np.concatenate(list(self._equations.map(jobs)))

    def _of_blocks(self, blocks: np.ndarray) -> np.ndarray:
        return np.dot(blocks[:-1].reshape(len(blocks) - 1, -1), self._squares).ravel()

    def _sample(self, job: Any, most: int, sums: np.ndarray, count: int) -> None:
        def run(iteration: Iteration, count: int, seed: np.random.SeedSequence) -> np.ndarray:
            own, generator = np.zeros(sums.shape), np.random.default_rng(seed)
            for _ in range(count):
                job(iteration, generator, own)
            return own

        n_jobs = min(2 * math.ceil(count / most / 2), count)
        pairs = zip(np.array_split(np.arange(count), n_jobs), self._seeds.spawn(n_jobs), strict=True)
        for own in self._equations.map([partial(run, count=len(part), seed=seed) for part, seed in pairs]):
            sums += own

    def _items(self, iteration: Iteration, vector: np.ndarray) -> np.ndarray:
        """What the weights multiply."""
        return (self._rows @ vector)[:, None] if self._term is None else iteration.of(self._term, vector)

    def _draw(self, iteration: Iteration, generator: np.random.Generator, sources: Any = None) -> None:
        for f, term in _kept(self._equations):
            if sources is None or (f, term) in sources:
                iteration.passes.draw(f, octets(generator, term.equations.size))
            else:
                iteration.residual[term.span] = 0

    def _find_lengths(self, iteration: Iteration) -> np.ndarray:
        self._draw(iteration, np.random.default_rng(0))
        squares = _norms(iteration)
        iteration.converge(squares, 1e-8 * squares, _LANCZOS_STEPS)
        return step_lengths(linalg.eigvalsh_tridiagonal(*iteration.lanczos(0))[-1])

    def _leading(self, iteration: Iteration, generator: np.random.Generator, sums: np.ndarray) -> None:
        """The variances under the preconditioner."""
        self._draw(iteration, generator)
        iteration.aim()
        if self._is_absorbed:
            iteration.passes.multiply(True)
        add_products(self._items(iteration, iteration.direction), self._weights, 1, 0, None, sums)

    def _inherited(self, iteration: Iteration, generator: np.random.Generator, sums: np.ndarray) -> None:
        """The same for a term's levels, with far less noise."""
        assert self._term
        blocks = iteration.scratch(self._term.N.shape, float)
        blocks[-1] = 0
        iteration.passes.variances(self._term.links[0].term, octets(generator, self._term.equations.size), blocks)
        sums[:, 0] += (items := self._of_blocks(blocks))
        sums[:, 1] += np.square(items, items)

    def _steps(self, sources: Any, begin: int, end: int, iteration: Iteration, generator: Any, sums: Any) -> None:
        """What the steps from `begin` to `end` add. The square of the last stands in for any later steps."""
        lengths, kept = self._lengths, iteration.scratch((2, len(sums), iteration.lanes), iteration.dtype)
        self._draw(iteration, generator, sources)
        for step in range(end + 1):
            iteration.aim()
            if step < end or self._is_absorbed:
                iteration.passes.multiply(self._is_absorbed)
            if step >= begin:
                square = lengths[step] - (step == begin) if step < end else end < len(lengths)
                items, product = self._items(iteration, iteration.direction), (step > begin) * lengths[step - 1]
                add_products(items, self._weights, square, product, kept, sums if step == end else None)
            if step < end:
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
        iteration.solution[iteration.kept] = 0
        iteration.converge(squares, tolerance**2 * first)
        iteration.direction[iteration.kept] = iteration.solution[iteration.kept]
        if self._is_absorbed:
            iteration.passes.multiply(True)
        return self._items(iteration, iteration.direction), means + self._means(iteration)

    def _means(self, iteration: Iteration) -> np.ndarray:
        own = iteration.of(self._animals, iteration.solution)
        sums = [own[first:stop].sum(axis=0, dtype=float) for first, stop in pairwise(self._bounds)]
        return np.tensordot(self._contrasts, sums, 1).reshape(-1, iteration.lanes)

    def _drift(self) -> tuple[np.ndarray, int]:
        """The part of the remainder that goes with means over runs of animals, which are generations; and its steps.

        Their errors are shared by all animals, so that sampling them would shift every reliability alike.
        """
        (m, k), lanes = self._animals.equations.shape, max(self._equations.lanes, 1)
        n_runs = min(max(_RUNS // k, 1), m)
        self._bounds, self._contrasts = np.arange(n_runs + 1) * m // n_runs, linalg.helmert(n_runs, full=True) / m

        def solve(iteration: Iteration, first: int) -> tuple[np.ndarray, np.ndarray, int]:
            side, of_runs = iteration.image, np.kron(self._contrasts, np.eye(k)).T
            side[:] = 0
            of_runs = (of_runs @ np.eye(n_runs * k, lanes, -first)).reshape(n_runs, k, lanes)
            iteration.of(self._animals, side)[:] = of_runs.astype(side.dtype).repeat(np.diff(self._bounds), axis=0)
            items, means = self._remainder(iteration, None, side, 1e-4)
            return items.copy(), means, len(iteration.history)

        items, means, steps = zip(
            *self._equations.map([partial(solve, first=j) for j in range(0, n_runs * k, lanes)]), strict=True
        )
        covariance = -np.hstack(means)[:, : n_runs * k]
        self._whitening = np.linalg.inv(np.linalg.cholesky((covariance + covariance.T) / 2))
        found = np.concatenate(items, axis=2)[..., : n_runs * k]
        self._modes = found.reshape(-1, n_runs * k) @ -self._whitening.T.astype(found.dtype)
        known = np.zeros((self._n_items, 2))
        for mode in self._modes.T:
            add_products(mode.astype(float).reshape(len(found), -1, 1), self._weights, 1, 0, None, known)
        return known[:, 0], max(steps)

    def _rest(self, iteration: Iteration, generator: np.random.Generator, sums: np.ndarray) -> None:
        y, side = noise(self._equations, iteration, generator)[:2]
        items, means = self._remainder(iteration, y, side, tolerance_of_draws(self._equations.size))
        items -= (self._modes @ (self._whitening @ means).astype(items.dtype)).reshape(items.shape)
        add_products(items, self._weights, 1, 0, None, sums)
