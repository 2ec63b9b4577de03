"""REML for a large animal model, by average-information steps on a Monte Carlo gradient.

With q(y, x) = y' P V_i P x for each parameter, the gradient is (q(y, y) - E q(y, y)) / 2, and the average information
is q(y, V_j P y) / 2. One solve of a simulated y samples every expectation at once (Matilainen et al. 2013), where the
general solver probes each column of each factor apart. The variance of such a sample is at most Fisher's information.
"""

import math
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from scipy import linalg

from hbcore.mixed.fitting.on_records.equations import Iteration, RecordEquations, among_levels, by_level, noise
from hbcore.mixed.parameters.table import Matrix, triangle, unpack

N_SAMPLES = 104  # which leave an error of a tenth of a standard error
_GUIDES = 8  # of those, at each step
_NEAR, _ENOUGH = 2.0, 5e-4  # gains in log-likelihood
_MOST_STEPS, _MOST_SHORT = 40, 5  # in all, and of those that a boundary cuts short
_ROUGH = 3e-3  # the tolerance of the solves for the average information
_RANGE = 1e6  # of the standard variances either way; the general equations cope with those near zero
_RUN = 4096  # levels whose products are summed at once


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

    def covariances(self, theta: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
        """Each group's standard one, and R for each residual group."""
        groups, found = self.likelihood.form.by_size, [(each, unpack(theta[each.entries])) for each in self.matrices]
        R = np.array([own for each, own in found if not each.group])
        R += self.likelihood.floor * np.eye(R.shape[1])
        return [linalg.block_diag(*(own for each, own in found if each.group is group)) for group in groups], R

    def are_interior(self, theta: np.ndarray) -> bool:
        point = self.of(self.point(theta))
        values = np.concatenate([np.linalg.eigvalsh(unpack(point[each.entries])) for each in self.matrices])
        return bool(1 / _RANGE < values.min() <= values.max() < _RANGE)


class AverageInformation:
    """The delta method for functions of the covariances alone. With so many records it is as good as the observed."""

    def __init__(self, parameters: Parameters, theta: np.ndarray) -> None:
        self._parameters, search = parameters, Search(parameters, RecordEquations(parameters.likelihood))
        search.gradient(theta, _ROUGH, 0)
        moves = 1e-3 * np.linalg.inv(np.linalg.cholesky(search.average_information()))
        self.estimates = self._at(theta)
        self._pairs = [(self._at(theta + move), self._at(theta - move)) for move in moves]

    def _at(self, theta: np.ndarray) -> Any:
        parameters, likelihood = self._parameters, self._parameters.likelihood
        pairs, unit = zip(likelihood.form.by_size, parameters.covariances(theta)[0], strict=True), likelihood.scale**2
        groups = [unit * group.to_user @ G @ group.to_user.T for group, G in pairs]
        residuals = likelihood.residuals_at(theta, unit * theta[-1] if parameters.has_own_variance else 1.0)
        return SimpleNamespace(groups=groups, residuals=residuals, phi=None, scalars={})

    def variance_of(self, function: Callable[[Any], np.ndarray]) -> np.ndarray:
        return np.square([(function(above) - function(below)) / 2e-3 for above, below in self._pairs]).sum(axis=0)


class Search:
    """Each matrix has scores h for which q(y, x) sums h(y)' E_i h(x), where E_i is the matrix's derivative."""

    def __init__(self, parameters: Parameters, equations: RecordEquations) -> None:
        self._parameters, self._equations = parameters, equations
        self._tolerance = 0.03 / math.sqrt(equations.form.n)  # a few hundredths of a standard error at worst
        self._sds = None if equations.weights is None else equations.weights[:, None, None] ** -0.5

    def maximise(self) -> np.ndarray | None:
        """None if the search makes for a boundary. A few samples guide it, and near the end the rest correct them."""
        parameters, theta = self._parameters, self._parameters.start()
        gain, n_short, correction, curvature = math.inf, 0, None, np.empty(0)
        for _ in range(_MOST_STEPS):
            is_far = gain > 1e-3 * self._equations.form.n and correction is None
            gradient = self.gradient(theta, max(self._tolerance, _ROUGH * is_far), _GUIDES)
            if gain > 1e-4 * self._equations.form.n:
                curvature = self.average_information()
            try:
                factor = linalg.cho_factor(curvature)
            except linalg.LinAlgError:
                return None
            if correction is None and not is_far and gradient @ linalg.cho_solve(factor, gradient) / 2 < _NEAR:
                others = sum(self._equations.map(self._samples(_GUIDES, N_SAMPLES, self._tolerance)))
                correction = (self._guide - (_GUIDES * self._guide + others) / N_SAMPLES) / 2
            gradient += 0 if correction is None else correction
            step = linalg.cho_solve(factor, gradient)
            if (gain := gradient @ step / 2) < _ENOUGH and correction is not None:
                return theta + step * parameters.are_interior(theta + step)
            # No matrix may shrink to less than a quarter in any direction.
            pairs = [(unpack(step[each.entries]), unpack(theta[each.entries])) for each in parameters.matrices]
            shrinkage = max(-linalg.eigvalsh(*pair)[0] for pair in pairs) / 0.75
            theta, n_short = theta + step / max(shrinkage, 1), n_short + (shrinkage > 1)
            if n_short > _MOST_SHORT or not parameters.are_interior(theta):
                return None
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
        self._scores = self._solve(iteration, self._equations.y[..., None], None, tolerance)
        self._pulls = [
            by_level(term.G, iteration.of(term, iteration.direction))[..., 0] / term.units
            for term in self._equations.random
        ]
        self._pulls.append((self._scores[-1] if self._sds is None else self._scores[-1] * self._sds)[..., 0])
        return self._forms([_squares(own) for own in self._scores])

    def _solve(self, iteration: Iteration, y: np.ndarray, side: Any, tolerance: float) -> list[np.ndarray]:
        """The scores of the groups and then of the residuals."""
        scores, found = np.empty_like(y), []
        effects = iteration.solve(y, side, tolerance, scores)
        for term in self._equations.random:
            own = by_level(term.G, iteration.of(term, effects))
            found.append(own if term.pedigree is None else among_levels(term.mendelian, own))
        return [*found, scores if self._sds is None else scores * self._sds.astype(y.dtype)]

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

        Such a response's effects are those of `noise`, less the true ones that the noise stands for.
        """

        def sample(iteration: Iteration, seed: int) -> np.ndarray:
            y, side, parts = noise(self._equations, iteration, np.random.default_rng(seed))
            scores = self._solve(iteration, y, side, tolerance)
            for own, part in zip(scores, parts, strict=False):
                own -= part
            return self._forms([_squares(own) for own in scores])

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
            y = np.zeros((lanes, *equations.y.T.shape), iteration.dtype)
            for own, (matrix, a, b) in zip(y, entries[first:], strict=False):
                for column, source in {(a, b), (b, a)}:
                    self._add_derivative(own, matrix, column, source)
            scores = self._solve(iteration, np.ascontiguousarray(y.T), None, _ROUGH)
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
    runs = (x[i : i + _RUN].reshape(-1, k * lanes).astype(float) for i in range(0, m, _RUN))
    return np.einsum("albl->ab", np.reshape(sum(run.T @ run for run in runs), (k, lanes, k, lanes)))
