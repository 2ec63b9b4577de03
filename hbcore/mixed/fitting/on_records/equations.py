"""Henderson's equations on the records, and conjugate gradients for them. See `hbcore._native.mme.on_records`."""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from functools import cached_property, partial
from itertools import chain
from typing import Any, TypeVar, cast

import numpy as np

from hbcore._native.base.codes import moved
from hbcore._native.mme.iterative import tolerance_for
from hbcore._native.mme.on_records import N_LANES, Passes
from hbcore._runtime import WORKERS, drain, require_memory, run_on_threads, single_blas_thread, stop_if_abandoned
from hbcore.mixed.equations.probes import STALLED, signs_of
from hbcore.mixed.fitting.on_records.terms import Term, arrange
from hbcore.mixed.form.related import refines

T = TypeVar("T")

RUN = 4096  # levels that NumPy takes at once, so that no copy of all is made
_LEAST_SHARED = 100_000  # values
_MOST_STEPS = 5000
_MOST_STRENGTH = 1e4  # of a level's records over its prior, up to which single precision serves for samples
_SHARED_MEMORY = 1.5e9  # bytes, for the workspaces of more than two threads


class RecordEquations:
    """Those of an animal model. Records and levels are in the order of the iteration, as `y` is."""

    def __init__(self, likelihood: Any) -> None:
        self.form = form = likelihood.form
        if form.records:
            y = form.y
        else:
            response = likelihood.engine.response.standard
            y = (form.standard_values(response) * (response.scale / likelihood.scale))[:, None]
        size = len(y) * (form.n_dense + sum(form.widths) + 2 * len(form.flat)) + 2 * y.size
        size += form.fixed_equations.stop * (7 + max(form.widths))
        require_memory(8 * size, "the iteration on the records", "use fewer traits or rows")
        self.terms, self.animals, places, self.starts = arrange(form)
        self.absorbs, self.random = not self.terms[0].n_kept, self.terms[: len(form.groups)]
        in_turn = sorted(self.terms, key=lambda term: (term.n_kept > 0, term is not self.animals))
        self.links = [link for term in in_turn for link in term.links]
        self.y, self.size = moved(y, places), sum(term.size for term in self.terms)
        self.record_places, self.kinds = places, cast(Any, None)
        self.added: Any = None  # to the variance of each value, by the sites of threshold traits
        self.weights: Any = None
        if form.weights is not None or (form.records and len(form.records.counts) > 1):
            self.kinds = moved(form.records.kinds, places) if form.records else np.zeros(len(y), np.intc)
            self.weights = moved(form.weighted(np.ones(len(y))), places)
        self._is_nested = [False, self.absorbs and self.animals.n_to_lines > 0] + [False] * len(self.links)
        for j, link in enumerate(self.links[1:] if self.absorbs else [], 1):
            is_known = link.is_tied or (j == 1 and self._is_nested[1])
            self._is_nested[j] = self._is_nested[1] if is_known else refines(self.links[0].codes, link.codes)
        self.owners: np.ndarray | None = None  # the animal of each absorbed plain level
        if self.absorbs and self.animals.n_to_lines == 1 and all(link.Z is None for link in self.links[:2]):
            self.owners = np.zeros(len(self.terms[0].b), np.intc)
            self.owners[self.links[0].codes] = self.links[1].codes
        self._lock = threading.Lock()
        self.log_residuals = 0.0  # log det R, over all the records
        self.middle = (len(self.starts) - 1) // (1 + (y.size >= _LEAST_SHARED))  # two threads can share a large pass

    def move_to(
        self, covariances: list[np.ndarray], R: np.ndarray, for_draws: bool = False, holds_fixed: bool = False
    ) -> "Iteration":
        """Set each group's standard covariance, and R for each residual group. Returns a workspace of doubles.

        If it `holds_fixed`, the fixed effects stay zero in every solve, and take no part in the determinant.
        """
        records, self.R, self.covariances = self.form.records, R, covariances
        self.precisions = records.new_residuals().weights_at(R)[0].reshape(-1, *R.shape[1:]) if records else 1 / R
        if records:
            missing = np.eye(R.shape[1]) * (1 - records.present[:, None])
            self.log_residuals = -records.counts @ np.linalg.slogdet(self.precisions + missing)[1]
        if self.added is not None:
            self._add_sites()
        for term, covariance in zip(self.random, covariances, strict=True):
            term.G = np.linalg.inv(covariance) * term.units * np.transpose(term.units)
        for term in self.terms:
            m, k = term.equations.shape
            term.N, term.roots = np.zeros((m + 1, k, k)), np.zeros((m, k, k)) if for_draws else None
            term.ties = np.zeros((m, k, k)) if any(link.is_tied for link in term.links) else None
        iteration, self.log_pivots = Iteration(self), 0.0
        for f, term in enumerate(self.random if holds_fixed else self.terms):
            for j in [j for j, link in enumerate(self.links) if link.term == f]:
                for column in range(len(term.traits)):
                    for target in [j, self.absorbs][: 1 + self.links[j].is_tied]:
                        iteration.passes.add_information(j, target, column, self._is_nested[j])
            self.log_pivots += iteration.passes.invert(f)
            if math.isnan(self.log_pivots):
                raise ValueError(STALLED)
        sizes = zip(self.random, covariances, strict=True)
        self._strength = len(self.y) * max(G.trace() / len(term.b) for term, G in sizes) / np.linalg.eigvalsh(R).min()
        spectra = [np.linalg.eigvalsh(G) for G in covariances]
        condition = max(max(own[-1], 0.1) / own[0] for own in spectra)
        stiffness = max(term.b.max() for term in self.random)  # Mendelian sampling all but ends in inbred lines
        self.lanes = N_LANES if max(self._strength, condition, stiffness) < _MOST_STRENGTH else 0
        self._idle: deque[Iteration] = deque()
        self._rounded: dict[int, np.ndarray] = {}
        return iteration

    def rounded(self, blocks: np.ndarray) -> np.ndarray:
        """Some of the latest move's in single precision, which the workspaces share."""
        with self._lock:
            if id(blocks) not in self._rounded:
                self._rounded[id(blocks)] = np.ascontiguousarray(blocks, np.float32)
            return self._rounded[id(blocks)]

    def _add_sites(self) -> None:
        """Each record becomes a kind of its own, by Sherman and Morrison's formula for each trait that has sites."""
        Q = self.precisions.take(moved(self.form.records.kinds, self.record_places), axis=0)
        for a in np.flatnonzero(self.added.any(axis=0)):
            growth, column = 1 + self.added[:, a] * Q[:, a, a], Q[:, a].T.copy()
            for b, c in np.ndindex(Q.shape[1:]):
                if a in (b, c):  # without cancellation, as a site may have almost no information
                    Q[:, b, c] /= growth
                else:
                    Q[:, b, c] -= self.added[:, a] / growth * column[b] * column[c]
            self.log_residuals += np.log(growth).sum()
        self.precisions, self.kinds, self.weights = Q, np.arange(len(Q), dtype=np.intc), np.ones(len(Q))

    def tolerance_for(self, accuracy: float) -> float:
        return tolerance_for(self._strength, accuracy)

    def map(self, jobs: Sequence[Callable[["Iteration"], T]], is_exact: Any = False) -> Iterator[T]:
        """Their results in turn, each from a workspace. Threads take a few at a time, so that few results wait.

        `is_exact` says of all the jobs, or of each, whether it needs double precision.
        """
        n_threads = min(WORKERS.allowed(), max(2, int(_SHARED_MEMORY / (32 * (6 * self.size + 2 * self.y.size)))))
        pairs, stop = list(zip(jobs, np.broadcast_to(is_exact, len(jobs)), strict=True)), list[bool]()

        def run(job: Callable[[Iteration], T], is_exact: bool) -> T:
            iteration = None if is_exact else next(drain(self._idle), None)
            iteration = iteration or Iteration(self, 0 if is_exact else self.lanes)
            iteration.stop = stop
            with single_blas_thread():
                result = job(iteration)
            self._idle.extend([] if is_exact else [iteration])
            return result

        for first in range(0, len(pairs), n_threads):
            calls = [partial(run, *pair) for pair in pairs[first : first + n_threads]]
            yield from run_on_threads(calls, lambda: stop.append(True)) if len(calls) > 1 else [calls[0]()]

    def to_standard(self, effects: np.ndarray) -> np.ndarray:
        """From a vector of the iteration to the form's equations."""
        found = np.empty(self.form.fixed_equations.stop + 1)
        for term in self.terms:
            own = term.units * effects[term.span].reshape(term.equations.shape)
            if term.group:  # reading from the chunks in turn misses the cache less
                found[term.group.equations] = own.take(term.ranks, axis=0).ravel()
            else:
                found[term.equations] = own
        return found[:-1]

    def places(self) -> tuple[np.ndarray, np.ndarray]:
        """Where each of the form's equations is in a vector, and its units."""
        units = self.to_standard(np.ones(self.size))
        return np.rint(self.to_standard(np.arange(self.size, dtype=float)) / units).astype(np.intp), units


class Iteration:
    """One thread's workspace, whose vectors are shaped (effect, lane). With no `lanes` it has one, of doubles."""

    def __init__(self, equations: RecordEquations, lanes: int = 0) -> None:
        self.lanes, self.dtype = max(lanes, 1), np.dtype(np.float32 if lanes else float)
        n_bytes = 5 * equations.size * self.lanes * self.dtype.itemsize
        require_memory(n_bytes, "the iteration on the records", "use fewer traits or rows")
        memory = np.zeros(n_bytes + 64, np.uint8)
        vectors = memory[-memory.ctypes.data % 64 :][:n_bytes].view(self.dtype).reshape(5, -1, self.lanes)
        self.direction, self.image, _, self.residual, self.solution = vectors
        self.passes, self._terms, self.stop = Passes(equations, vectors), equations.terms, list[bool]()
        self._scratch = np.empty(0)

    @cached_property
    def spare(self) -> np.ndarray:
        """A vector that the passes leave alone."""
        return np.empty_like(self.image)

    def of_kept(self, vector: np.ndarray) -> list[np.ndarray]:
        """Its parts that are not absorbed."""
        return [vector[term.kept] for term in self._terms]

    def clear(self, *vectors: np.ndarray) -> None:
        for part in chain(*map(self.of_kept, vectors)):
            part[:] = 0

    def aim_at_solution(self) -> None:
        for direction, solution in zip(self.of_kept(self.direction), self.of_kept(self.solution), strict=True):
            direction[:] = solution

    def of(self, term: Term, vector: np.ndarray) -> np.ndarray:
        """Its part, shaped (level, column, lane)."""
        return vector[term.span].reshape(*term.equations.shape, self.lanes)

    def scratch(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        """The same memory each time, since new pages cost as much as a pass."""
        if len(self._scratch) < (n_bytes := math.prod(shape) * np.dtype(dtype).itemsize):
            self._scratch = np.empty(max(n_bytes, 3 * self.image.nbytes), np.uint8)  # pages are free until used
        return self._scratch[:n_bytes].view(dtype).reshape(shape)

    def fill(self, generator: np.random.Generator, lane: int, root: np.ndarray, out: np.ndarray) -> np.ndarray:
        """With the root times random signs for each level, which give quadratic forms less variance than normal values.

        The generator has eight lanes of them, of which these start at `lane`.
        """
        signs = signs_of(np.arange(256, dtype=np.uint8) << lane, self.dtype, self.lanes)
        signs *= root.item() if root.size == 1 else 1
        for first in range(0, len(out), RUN):
            own = out[first : first + RUN].reshape(-1, self.lanes)
            signs.take(octets(generator, len(own)), 0, own, "clip")
        return out if root.size == 1 else by_level(root, out)

    def aim(self, length: Any = None, kept: np.ndarray | None = None) -> None:
        if self.stop:
            raise CancelledError
        stop_if_abandoned()
        self.passes.aim(length, kept)
        for term in self._terms:
            if term.related_groups:
                levels, among = term.related_groups
                own = self.of(term, self.direction)[levels]
                self.of(term, self.image)[levels] += np.tensordot(among, term.G @ own, 1)

    def begin(self, y: np.ndarray | None, side: np.ndarray | None) -> np.ndarray:
        """Aim for minus the solution for W' inv(R) y + side. Returns the residual's squared norms."""
        self.clear(self.direction, self.residual, self.solution)
        if side is None:
            self.clear(self.image)
        else:
            self.image[:] = side
        self.passes.multiply(y, has_side=side is not None)
        return self.passes.advance(1)

    def converge(self, squares: np.ndarray, enough: np.ndarray) -> None:
        """Conjugate gradients, from a residual with these squared norms. A lane rests once it has `enough`."""
        self.history, length, kept = list[tuple[np.ndarray, np.ndarray]](), None, np.zeros(self.lanes)
        while True:
            self.aim(length, kept)
            is_active = ~(squares <= enough)
            if not is_active.any():
                return
            self.passes.multiply()
            form = self.passes.form()
            if len(self.history) == _MOST_STEPS or not ((form > 0) & (form < np.inf))[is_active].all():
                raise ValueError(STALLED)
            length = np.divide(squares, form, np.zeros(self.lanes), where=is_active)
            previous, squares = squares, self.passes.advance(length)
            kept = np.divide(squares, previous, np.zeros(self.lanes), where=is_active)
            self.history.append((length, kept))

    def lanczos(self, lane: int) -> tuple[np.ndarray, np.ndarray]:
        """The two diagonals of the latest `converge`'s Lanczos matrix."""
        steps = np.array([(length[lane], kept[lane]) for length, kept in self.history if length[lane]] or [(1, 0)])
        lengths, ratios = steps[:, 0], steps[:-1, 1]
        return 1 / lengths + np.r_[0, ratios / lengths[:-1]], np.sqrt(ratios) / lengths[:-1]

    def solve_kept(self, y: np.ndarray | None, side: np.ndarray | None, tolerance: float) -> None:
        """Leave minus the kept levels' effects in the direction."""
        squares = self.begin(y, side)
        self.converge(squares, tolerance**2 * squares)
        self.aim_at_solution()

    def solve(self, y: np.ndarray | None, side: np.ndarray | None, tolerance: float, scores: Any = None) -> np.ndarray:
        """The effects, which the next use overwrites. `scores` get inv(R) times the residuals, and may be y."""
        self.solve_kept(y, side, tolerance)
        self.passes.multiply(y, scores, side is not None, is_whole=True, is_last=True)
        self.direction *= -1
        return self.direction


def octets(generator: np.random.Generator, count: int) -> np.ndarray:
    return generator.bit_generator.random_raw(count // 8 + 1).astype("<u8", copy=False).view(np.uint8)[:count]


def by_level(matrix: np.ndarray, x: np.ndarray) -> np.ndarray:
    """matrix @ x in place, for x shaped (level, column, lane)."""
    if matrix.size == 1:
        return np.multiply(x, matrix.item(), x)
    wide, rows = np.kron(matrix.T, np.eye(x.shape[2])).astype(x.dtype), x.reshape(len(x), -1)
    for first in range(0, len(x), RUN):
        rows[first : first + RUN] = rows[first : first + RUN] @ wide
    return x


def among_levels(matrix: Any, x: np.ndarray) -> np.ndarray:
    """A sparse matrix times x, in the precision of x."""
    own = type(matrix)((matrix.data.astype(x.dtype, copy=False), matrix.indices, matrix.indptr), matrix.shape)
    return (own @ x.reshape(len(x), -1)).reshape(-1, *x.shape[1:])


def noise(equations: RecordEquations, iteration: Iteration, generator: Any, lane: int = 0, parts: Any = None) -> Any:
    """A y and a side whose solution has the covariance inv(C). `parts` get each random term's noise by level."""
    roots, fill = np.linalg.cholesky(equations.R), partial(iteration.fill, generator, lane)
    y = iteration.scratch((*equations.y.shape, iteration.lanes), iteration.dtype)
    fill(roots[0] if len(roots) == 1 else np.ones((1, 1)), y)
    if len(roots) > 1:
        y[:] = roots.astype(y.dtype)[equations.form.records.groups[equations.kinds]] @ y
    if equations.added is not None:
        for a in np.flatnonzero(equations.added.any(axis=0)):
            signs = fill(np.ones((1, 1)), np.empty(y[:, :1].shape, y.dtype))[:, 0]
            y[:, a] += np.multiply(signs, np.sqrt(equations.added[:, [a]]).astype(y.dtype), signs)
    elif equations.weights is not None:
        y /= np.sqrt(equations.weights).astype(y.dtype)[:, None, None]
    side = iteration.image
    side[equations.random[-1].span.stop :] = 0
    for term in equations.random:
        own = iteration.of(term, side)
        fill(np.linalg.cholesky(term.G), own)
        if parts is not None:
            iteration.of(term, parts)[:] = own
        if term.pedigree is not None:
            own[:] = among_levels(term.mendelian.T, own)
    return y, side
