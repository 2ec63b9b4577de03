"""REML and ML estimates of a Gaussian model whose equations are solved by iteration, with their numerical errors."""

import math
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import linalg, sparse

from hbcore._native.linalg.pcg import N_LANES
from hbcore._native.mme.iterative import TOLERANCE, IterativeLayout
from hbcore._native.moves.iterative_models import ProbedLikelihood
from hbcore.mixed.engines.gaussian import GaussianEngine
from hbcore.mixed.equations.probes import STALLED, converged, sample_variances, signs_of, solve_columns
from hbcore.mixed.fitting.gaussian import GaussianEstimate
from hbcore.mixed.form.standard import Group, StandardForm
from hbcore.mixed.parameters.table import ParameterTable

Aliases = Mapping[str, tuple[str, np.ndarray]]  # by factor: the name, and the order of its levels, that fix its probes

_WORK = 1e7  # probes times entries of the equations that are cheap enough to use whether needed or not
_MOST_PROBES = 256
_ACCURACY = 0.1  # the numerical error of the variances to aim for, as a share of their standard error
_SEARCH_TOLERANCE = 1e-5  # of the traces' solves; differences of the gradient need more


@dataclass
class Probing:
    """How many probes the search needed, and the errors that they left."""

    count: int
    variances: float = 0.0
    loglik: float = 0.0
    done: bool = False


def _batches(count: float) -> int:
    return N_LANES * math.ceil(min(max(count, 1), _MOST_PROBES) / N_LANES)


def log_forms(
    form: StandardForm, layout: IterativeLayout, likelihood: ProbedLikelihood, probes: range, aliases: Aliases
) -> np.ndarray:
    """At the latest point: each probe's estimate of the part of the log-determinant that the preconditioner misses."""
    batches = _named_probes(form, layout.order, likelihood.state()[2], probes, aliases)
    return np.concatenate([converged(likelihood.iterative.system.log_forms(batch)) for batch in batches])


def _named_probes(
    form: StandardForm, order: np.ndarray, roots: list[np.ndarray], probes: range, aliases: Aliases
) -> Iterator[np.ndarray]:
    """An effect's signs depend only on its factor's name, its column's name and its level.

    So two models have the same probes for the terms that they share, and the errors of their likelihoods cancel.
    """
    octets = np.empty(len(order), np.uint8)
    for first in probes[::N_LANES]:
        for group in form.by_size:
            name, levels = aliases.get(group.factor.name, (group.factor.name, slice(None)))
            for place, column in enumerate(group.factor.columns):
                generator = np.random.default_rng([zlib.crc32(ascii((name, column)).encode()), first])
                own = octets[group.equations][place :: len(group.to_user)]
                own[levels] = generator.integers(256, size=len(own), dtype=np.uint8)
        signs = signs_of(octets[order])
        for group, root in zip(form.by_size, roots, strict=True):
            if len(root) > 1:  # the root's columns come in any order and sign; undo its rotation
                left, _, right = np.linalg.svd(root)
                rows = (group.equations.start <= order) & (order < group.equations.stop)
                signs[rows] = ((left @ right).T @ signs[rows].reshape(-1, len(root), N_LANES)).reshape(-1, N_LANES)
        yield signs


class AdaptiveLikelihood(ProbedLikelihood):
    """Adds probes until the maximum is accurate, and writes what it did to `probing`."""

    def __init__(self, form: StandardForm, arguments: tuple, probing: Probing) -> None:
        super().__init__(*arguments)
        self._form, self._layout, self._probing = form, arguments[0], probing
        self.iterative.use_probes(probing.count, TOLERANCE if probing.done else _SEARCH_TOLERANCE)

    def maximise(self, tolerance: float, start: np.ndarray | None = None) -> tuple[np.ndarray, float, float]:
        probing = self._probing
        while True:
            start, value, gain = super().maximise(tolerance, start)
            if not math.isfinite(value):
                if self.iterative.system.stalled:
                    raise ValueError(STALLED)
                return start, value, gain
            probing.variances = _error_of_maximum(self._form, self) if math.isfinite(gain) else math.nan
            if not probing.variances > _ACCURACY or probing.count == _MOST_PROBES:
                break
            probing.count = _batches(1.5 * probing.count * (probing.variances / _ACCURACY) ** 2)
            self.iterative.use_probes(probing.count, _SEARCH_TOLERANCE)
        return start, value + self.refine(), gain

    def settle(self, point: np.ndarray) -> float:
        value = self.solve_at(point)
        if self.iterative.system.stalled:
            raise ValueError(STALLED)
        return value + self.refine() if math.isfinite(value) else value

    def refine(self) -> float:
        """What more probes add to the latest value. Their number depends on the data alone, not on the model."""
        system, count = self.iterative.system, _batches(max(_WORK / (4 * self._form.n), 4 * N_LANES))
        if system.size <= count:  # the unit vectors give the trace itself
            units = (np.eye(system.size, N_LANES, -first) for first in range(0, system.size, N_LANES))
            excess, self._probing.loglik = sum(converged(system.log_forms(batch)).sum() for batch in units), 0.0
        else:
            forms = log_forms(self._form, self._layout, self, range(count), {})
            excess, self._probing.loglik = forms.mean(), float(forms.std(ddof=1)) / math.sqrt(count) / 2
        return float(self.iterative.excess - excess) / 2


def _error_of_maximum(form: StandardForm, likelihood: ProbedLikelihood) -> float:
    """The largest ratio of numerical to statistical standard error, among all combinations of the variances."""
    roots, samples = likelihood.iterative.trace_samples()
    gradients, first = [], 0
    for group in form.by_size:
        k = len(group.to_user)
        root, traces = roots[first : first + k * k].reshape(k, k), samples[:, first : first + k * k].reshape(-1, k, k)
        inverse = root / np.square(root).sum(axis=0)  # transposed: the columns are orthogonal
        halves = inverse @ traces @ inverse.T * (1 - np.eye(k) / 2)
        gradients += [halves[:, term, term][:, np.tri(term.stop - term.start, dtype=bool)] for term in group.terms]
        first += k * k
    curvature, deviations = likelihood.curvature(), np.hstack(gradients)
    scales = np.sqrt(curvature.diagonal())
    deviations = (deviations - deviations.mean(axis=0)) / scales
    values, vectors = np.linalg.eigh(curvature / scales / scales[:, None])
    whitened = deviations @ vectors / np.sqrt(np.maximum(values, 1e-10))
    return float(np.linalg.norm(whitened, 2)) / math.sqrt(len(samples) * (len(samples) - 1))


class IterativeEstimate(GaussianEstimate):
    solver = "iterative"

    def __init__(self, engine: GaussianEngine, restricted: bool, table: ParameterTable | None = None) -> None:
        layout = engine.form.layout
        assert isinstance(layout, IterativeLayout)
        self._probing = Probing(_batches(_WORK / (layout.lower.nnz * sum(engine.form.widths))))
        super().__init__(engine, restricted, table)
        self._probing.done = True

    def objective(self) -> AdaptiveLikelihood:
        return AdaptiveLikelihood(self.form, self._arguments(), self._probing)

    @property
    def numerical_error(self) -> dict[str, float]:
        return {"effects": TOLERANCE, "variances": self._probing.variances, "loglik": self._probing.loglik}

    def notes(self) -> list[str]:
        errors = self.numerical_error
        variances = "" if self.given else f"; variances {errors['variances']:.2g} of their standard errors"
        return [
            f"Solved iteratively, with random probes. Numerical standard errors: "
            f"log-likelihood {errors['loglik']:.2g}{variances}."
        ]

    @cached_property
    def _sampled(self) -> tuple[np.ndarray, ...]:
        """The error variances of all the effects, in the order of the equations, and their numerical errors."""
        form, layout, objective = self.form, self.form.layout, self.objective()
        assert isinstance(layout, IterativeLayout)
        shapes = form.gram.shapes[:-1]
        parts = [sparse.kron(sparse.eye_array(m), self.root(g)) for g, (m, _) in zip(form.by_size, shapes, strict=True)]
        to_user = sparse.block_diag(parts, format="csr")[:, layout.order]
        widths = np.repeat([k for _, k in shapes], [m * k for m, k in shapes])[layout.order]

        def job() -> tuple[np.ndarray, ...]:
            objective.solve_at(self.point)
            variances, errors = sample_variances(objective.iterative.system, layout.lower, to_user, widths)
            if form.p:  # what the error in the fixed effects adds is exact
                half = linalg.solve_triangular(objective.state()[1], objective.iterative.fixed_solutions(), lower=True)
                variances += np.square(to_user @ half.T).sum(axis=1)
            return variances, errors

        return self.run(objective, job)

    def error_variances(self, group: Group) -> np.ndarray:
        return self._sampled[0][group.equations].reshape(-1, len(group.to_user))

    def _covariances_with_mean_error(self, group: Group) -> np.ndarray:
        layout, objective, root, m = self.form.layout, self.objective(), self.root(group), group.factor.n_levels
        assert isinstance(layout, IterativeLayout)
        sides = np.zeros((len(layout.order), len(root)))
        sides[group.equations] = np.tile(root.T / m, (m, 1))
        sides = sides[layout.order]

        def job() -> np.ndarray:
            objective.solve_at(self.point)
            solved = solve_columns(objective.iterative.system, sides, TOLERANCE)
            if self.form.p:
                half = linalg.solve_triangular(objective.state()[1], objective.iterative.fixed_solutions(), lower=True)
                solved = solved + half.T @ (half @ sides)
            return solved[np.argsort(layout.order)][group.equations].reshape(m, len(root), len(root))

        return np.einsum("ab,lba->la", root, self.run(objective, job))

    def errors_of_error_variances(self, group: Group) -> np.ndarray:
        return self._sampled[1][group.equations].reshape(-1, len(group.to_user))
