"""REML for a large animal model, by average-information steps on a Monte Carlo gradient.

With q(y, x) = y' P V_i P x for each parameter, the gradient is (q(y, y) - E q(y, y)) / 2, and the average information
is q(y, V_j P y) / 2. One solve of a simulated y samples every expectation at once (Matilainen et al. 2013), where the
general solver probes each column of each factor apart. The variance of such a sample is at most Fisher's information.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from scipy import linalg

from hbcore._native.fitting.cone import best_step
from hbcore.mixed.fitting.on_records.equations import RUN, Iteration, RecordEquations, among_levels, by_level, noise
from hbcore.mixed.parameters.table import Matrix, triangle, unpack

N_SAMPLES = 104  # which leave an error of a tenth of a standard error
_GUIDES = 8  # of those, at each step
_NEAR, _STALE, _ENOUGH = 2.0, 5e-3, 5e-4  # gains in log-likelihood
_MOST_STEPS = 40
_ROUGH = 3e-3  # the tolerance of the solves for the average information
_RANGE = 1e6  # of the standard variances either way; the general equations cope with those near zero
_FLOOR = 1e-7  # of the eigenvalues of the terms' covariances, which the equations invert


class Parameters:
    """The likelihood's point, but for a lone sigma: its variance comes last, and the terms' are not relative to it."""

    def __init__(self, likelihood: Any) -> None:
        self.likelihood, table = likelihood, likelihood.table
        self.matrices, self.has_own_variance = list(table.matrices), not likelihood.form.records
        if self.has_own_variance:
            entries = slice(table.n_packed, table.n_packed + 1)
            self.matrices.append(Matrix(None, 0, slice(0, 1), [""], entries, np.eye(1), None, None))

    def of(self, point: np.ndarray, variance: float = 1.0) -> np.ndarray:
        return variance * np.r_[point, 1] if self.has_own_variance else point

    def point(self, theta: np.ndarray) -> np.ndarray:
        return theta[:-1] / theta[-1] if self.has_own_variance else theta

    def start(self) -> np.ndarray:
        if not self.has_own_variance:
            return self.likelihood.point
        widths = self.likelihood.form.widths
        return self.of(np.concatenate([np.eye(k)[triangle(k)] for k in widths]) / sum(widths), 0.5)

    def covariances(self, theta: np.ndarray, floor: float = _FLOOR) -> tuple[list[np.ndarray], np.ndarray]:
        """Each group's standard one, with no eigenvalue below the floor, and R for each residual group."""
        terms = [(each.group, unpack(theta[each.entries])) for each in self.matrices if each.group]
        terms = [
            (group, G + max(floor - np.linalg.eigvalsh(G)[0], 0) * bool(floor) * np.eye(len(G))) for group, G in terms
        ]
        R = np.array([unpack(theta[each.entries]) for each in self.matrices if not each.group])
        R += self.likelihood.floor * np.eye(R.shape[1])
        return [
            linalg.block_diag(*(G for own, G in terms if own is group)) for group in self.likelihood.form.by_size
        ], R

    def are_in_range(self, theta: np.ndarray) -> bool:
        """An estimate of a term's covariance may be singular, and a given one is then left to the general equations."""
        point, are_given = self.of(self.point(theta)), self.likelihood.table.holds_all
        spectra = [(each, np.linalg.eigvalsh(unpack(point[each.entries]))) for each in self.matrices]
        return all(x[-1] < _RANGE and (x[0] > 1 / _RANGE or (each.group and not are_given)) for each, x in spectra)

    def ranks(self, theta: np.ndarray) -> list[int]:
        return [int(np.sum(np.linalg.eigvalsh(unpack(theta[each.entries])) > _FLOOR)) for each in self.matrices]

    def roots(self, theta: np.ndarray, ranks: list[int]) -> list[np.ndarray]:
        """Of each matrix at its rank. They have orthogonal columns, of which the first are any zeros."""
        spectra = [np.linalg.eigh(unpack(theta[each.entries])) for each in self.matrices]
        pairs = zip(spectra, ranks, strict=True)
        return [axes * np.sqrt(np.abs(x)) * (np.arange(len(x)) >= len(x) - rank) for (x, axes), rank in pairs]

    def at_ranks(self, theta: np.ndarray, ranks: list[int]) -> np.ndarray:
        packed = np.concatenate([(root @ root.T)[triangle(len(root))] for root in self.roots(theta, ranks)])
        return np.r_[packed, theta[len(packed) :]]

    def free_directions(self, theta: np.ndarray) -> np.ndarray:
        """Columns that span the moves which keep each matrix's rank, to first order."""
        blocks = []
        for each, rank in zip(self.matrices, self.ranks(theta), strict=True):
            axes = np.linalg.eigh(unpack(theta[each.entries]))[1]
            a, b = np.argwhere(triangle(len(axes))).T
            moves = axes[a][:, a] * axes[b][:, b] + axes[a][:, b] * axes[b][:, a]
            blocks.append(moves[:, a >= len(axes) - rank])
        return linalg.block_diag(*blocks)


class DeltaMethod:
    """For functions of a point alone, whose errors are sums of the independent rows of `moves`."""

    def __init__(self, parameters: Parameters, theta: np.ndarray, moves: np.ndarray) -> None:
        self._parameters, ranks = parameters, parameters.ranks(theta)
        self.estimates = self._at(theta)
        self._pairs = [
            [self._at(parameters.at_ranks(theta + x, ranks)) for x in (move, -move)] for move in 1e-3 * moves
        ]

    def _at(self, theta: np.ndarray) -> Any:
        parameters, likelihood = self._parameters, self._parameters.likelihood
        pairs, unit = (
            zip(likelihood.form.by_size, parameters.covariances(theta, 0)[0], strict=True),
            likelihood.scale**2,
        )
        groups = [unit * group.to_user @ G @ group.to_user.T for group, G in pairs]
        residuals = likelihood.residuals_at(theta, unit * theta[-1] if parameters.has_own_variance else 1.0)
        extras = likelihood.extras_at(theta)
        return SimpleNamespace(groups=groups, residuals=residuals, phi=None, scalars=extras, extras=extras)

    def variance_of(self, function: Callable[[Any], np.ndarray]) -> np.ndarray:
        squares = (((function(above) - function(below)) / 2e-3) ** 2 for above, below in self._pairs)
        return sum(squares, np.zeros(np.shape(function(self.estimates))))


def errors_of_reml(parameters: Parameters, theta: np.ndarray) -> np.ndarray:
    """As `moves`, from the average information. With so many records it is as good as the observed."""
    search, free = Search(parameters, RecordEquations(parameters.likelihood)), parameters.free_directions(theta)
    search.gradient(theta, _ROUGH, 0)
    return np.linalg.solve(np.linalg.cholesky(free.T @ search.average_information() @ free), free.T)


class Search:
    """Each matrix has scores h for which q(y, x) sums h(y)' E_i h(x), where E_i is the matrix's derivative."""

    def __init__(self, parameters: Parameters, equations: RecordEquations) -> None:
        self._parameters, self._equations = parameters, equations
        self._tolerance = 0.03 / math.sqrt(equations.form.n)  # a few hundredths of a standard error at worst
        self._sds = None if equations.weights is None else equations.weights[:, None, None] ** -0.5

    def maximise(self) -> np.ndarray | None:
        """None if it fails, as where R loses rank. A few samples guide it, and near the end the rest correct them."""
        parameters, theta, n = self._parameters, self._parameters.start(), self._equations.form.n
        widths = [len(each.columns) for each in parameters.matrices]
        is_residual = np.arange(len(theta)) >= parameters.likelihood.table.n_of_terms
        gain, correction, curvature = math.inf, None, np.empty(0)
        for _ in range(_MOST_STEPS):
            is_far = gain > 1e-3 * n and correction is None
            gradient = self.gradient(theta, max(self._tolerance, _ROUGH * is_far), _GUIDES)
            if gain > 1e-4 * n:
                curvature = self.average_information()
            # Where the quadratic model may be poor, no matrix shrinks to less than a quarter in any direction.
            room = theta * np.where(is_residual | is_far, 0.75, 1)
            step, gain = best_step(widths, room, gradient + (0 if correction is None else correction), curvature)
            # A long step after a corrected one shows that the guides' error has changed, as it does for weak variances.
            if (not is_far and 0 <= gain < _NEAR) if correction is None else gain > _STALE:
                others = sum(self._equations.map(self._samples(_GUIDES, N_SAMPLES, self._tolerance)))
                correction = (self._guide - (_GUIDES * self._guide + others) / N_SAMPLES) / 2
                step, gain = best_step(widths, room, gradient + correction, curvature)
            if not (0 <= gain < math.inf and parameters.are_in_range(theta := theta + step)):
                return None
            if gain < _ENOUGH and correction is not None:
                return parameters.at_ranks(theta, parameters.ranks(theta))
        return None

    def gradient(self, theta: np.ndarray, tolerance: float, n_samples: int) -> np.ndarray:
        self._equations.move_to(*self._parameters.covariances(theta))
        jobs: list[Callable[[Iteration], np.ndarray]] = [
            partial(self._fit, tolerance=tolerance),
            *self._samples(0, n_samples, tolerance),
        ]
        own, *samples = self._equations.map(jobs, np.arange(len(jobs)) == 0)
        self._guide = sum(samples) / max(n_samples, 1)
        return (own - self._guide) / 2

    def _fit(self, iteration: Iteration, tolerance: float) -> np.ndarray:
        """Keeps each matrix's scores, and what its derivatives multiply in V P y."""
        equations = self._equations
        self._scores = list(self._solve(iteration, equations.y[..., None].copy(), None, tolerance))
        self._pulls = [iteration.of(term, iteration.direction)[..., 0] / term.units for term in equations.random]
        self._pulls.append((self._scores[-1] if self._sds is None else self._scores[-1] * self._sds)[..., 0])
        return self._forms(list(map(_squares, self._scores)))

    def _solve(self, iteration: Iteration, y: np.ndarray, side: Any, tolerance: float) -> Iterator[np.ndarray]:
        """The scores of the groups and then of the residuals, which overwrite y. The direction is left as u G."""
        least = min(np.linalg.eigvalsh(G)[0] for G in self._equations.covariances)  # whose inverse magnifies errors
        effects = iteration.solve(y, side, tolerance * min(10 * math.sqrt(least), 1), y)
        for term in self._equations.random:
            own = by_level(term.G, iteration.of(term, effects))
            yield own if term.pedigree is None else among_levels(term.mendelian, own)
        if self._sds is not None:
            y *= self._sds.astype(y.dtype)
        yield y

    def _forms(self, products: list[np.ndarray]) -> np.ndarray:
        """From the scores' products in the units of the iteration, over any last axis."""
        forms = []
        for matrix in self._parameters.matrices:
            units = self._equations.random[matrix.index].units if matrix.group else 1.0
            own = (products[matrix.index if matrix.group else -1].T / units / np.transpose(units)).T
            own = own[matrix.span, matrix.span]
            forms.append(((own + own.swapaxes(0, 1)).T * (1 - np.eye(len(own)) / 2)).T[triangle(len(own))])
        return np.concatenate(forms)

    def _samples(self, first: int, stop: int, tolerance: float) -> list[Callable[[Iteration], np.ndarray]]:
        """Jobs that sum q over responses with the model's covariance.

        Such a response's effects are those of `noise`, less the true ones that the noise stands for. They are the same
        in either precision, since the search may change it.
        """

        def sample(iteration: Iteration, seed: int) -> np.ndarray:
            y, side = noise(self._equations, iteration, np.random.default_rng(seed // 8), seed % 8, iteration.spare)
            parts = [iteration.of(term, iteration.spare) for term in self._equations.random]
            pairs = zip(self._solve(iteration, y, side, tolerance), [*parts, None], strict=True)
            return self._forms([_squares(own if part is None else np.subtract(own, part, part)) for own, part in pairs])

        return [partial(sample, seed=seed) for seed in range(first, stop, max(self._equations.lanes, 1))]

    def average_information(self) -> np.ndarray:
        """At the latest point."""
        equations, lanes = self._equations, max(self._equations.lanes, 1)
        entries = [
            (matrix, a, b)
            for matrix in self._parameters.matrices
            for a, b in np.argwhere(triangle(len(matrix.columns))) + matrix.span.start
        ]

        def columns(iteration: Iteration, first: int) -> np.ndarray:
            y = iteration.scratch((*equations.y.shape, lanes), iteration.dtype)
            own = np.zeros(y.T.shape, y.dtype)
            for lane, (matrix, a, b) in zip(own, entries[first:], strict=False):
                for column, source in {(a, b), (b, a)}:
                    self._add_derivative(lane, matrix, column, source)
            y[:] = own.T
            del own, lane
            scores = self._solve(iteration, y, None, _ROUGH)
            pairs = zip(self._scores, scores, strict=True)
            products = [left[..., 0].T.astype(y.dtype) @ right.reshape(len(right), -1) for left, right in pairs]
            return self._forms([own.reshape(len(own), len(own), lanes) for own in products])

        found = np.hstack(list(equations.map([partial(columns, first=j) for j in range(0, len(entries), lanes)])))
        return (found[:, : len(found)] + found[:, : len(found)].T) / 4

    def _add_derivative(self, y: np.ndarray, matrix: Matrix, column: int, source: int) -> None:
        """To a working response, shaped (trait, record)."""
        if not matrix.group:
            y[column] += self._pulls[-1][:, source]
            return
        term = self._equations.random[matrix.index]
        effects = self._pulls[matrix.index][:, source] / np.broadcast_to(term.units, (1, len(term.G)))[0, column]
        for link in term.links:
            y[term.traits[column]] += effects.take(link.codes) * (1 if link.Z is None else link.Z[:, column])


def _squares(x: np.ndarray) -> np.ndarray:
    """The products of the columns, summed over levels and lanes in double precision."""
    m, k, lanes = x.shape
    runs = (x[i : i + RUN].reshape(-1, k * lanes).astype(float) for i in range(0, m, RUN))
    return np.einsum("albl->ab", np.reshape(sum(run.T @ run for run in runs), (k, lanes, k, lanes)))
