"""The iterative solver's part in a fit: how many random probes it uses, and the numerical errors that they leave."""

import math
import zlib
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from scipy import linalg, sparse

from hbcore._checks import as_integer
from hbcore._native.fitting.laplace import Laplace
from hbcore._native.fitting.mixed_objective import MixedObjective
from hbcore._native.linalg.pcg import N_LANES
from hbcore._native.mme.iterative import TOLERANCE, IterativeLayout
from hbcore.mixed.equations import reliabilities
from hbcore.mixed.equations.probes import STALLED, converged, sample_variances, signs_of
from hbcore.mixed.fitting.restarts import End
from hbcore.mixed.fitting.solvers import Solver
from hbcore.mixed.form.group import Group
from hbcore.mixed.form.related import RelatedFactor
from hbcore.mixed.form.standard import StandardForm

if TYPE_CHECKING:
    from hbcore.mixed.fitting.estimate import Estimate
    from hbcore.mixed.fitting.likelihood import MarginalLikelihood

Aliases = Mapping[str, tuple[str, np.ndarray]]  # by factor: the name, and the order of its levels, that fix its probes

_WORK = 1e7  # probes times entries of the equations that are cheap enough to use whether needed or not
_MOST_PROBES = 256
_MOST_REPLICATES = 6  # of the gradient, from one batch of new probes each
_ACCURACY = 0.1  # the numerical error of the variances to aim for, as a share of their standard error
_SEARCH_TOLERANCE = 1e-5  # of the traces' solves; short differences of the gradient need more
_ROUGH_GAIN = 0.03  # of the log-likelihood, at which a search with few probes is as near as they can tell
_NEGLIGIBLE = 0.2  # a distance from the maximum, as a share of its numerical error
_LONGEST_STEP = 0.05  # of such a difference, in standard errors
_LEAST_MENDELIAN = 1e-7  # variance; the reliabilities' single-precision steps diverge at about a tenth of it


def _batches(count: float) -> int:
    return N_LANES * math.ceil(min(max(count, 1), _MOST_PROBES) / N_LANES)


def log_forms(
    form: StandardForm, order: np.ndarray, objective: MixedObjective, probes: range, aliases: Aliases
) -> np.ndarray:
    """At the latest point: each probe's estimate of the part of the log-determinant that the preconditioner misses."""
    batches = _named_probes(form, order, objective.state()[2], probes, aliases)
    return np.concatenate([converged(objective.equations.system.log_forms(batch)) for batch in batches])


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
        flat = octets[form.flat_equations]
        flat[:] = np.random.default_rng(first).integers(256, size=len(flat), dtype=np.uint8)
        signs = signs_of(octets[order])
        for group, root in zip(form.by_size, roots, strict=True):
            if len(root) > 1:  # the root's columns come in any order and sign; undo its rotation
                left, _, right = np.linalg.svd(root)
                rows = (group.equations.start <= order) & (order < group.equations.stop)
                signs[rows] = ((left @ right).T @ signs[rows].reshape(-1, len(root), N_LANES)).reshape(-1, N_LANES)
        yield signs


class IterativeSolver(Solver):
    """The maximum is where the probed gradient vanishes. The values, from other probes, only guard the steps."""

    name = "iterative"
    numerical_error: dict[str, float]

    def __init__(self, form: StandardForm) -> None:
        self._form = form
        self.numerical_error = {"effects": TOLERANCE, "variances": 0.0, "loglik": 0.0}

    @cached_property
    def _n_probes(self) -> int:
        return self._cheap_probes(_WORK)

    def _cheap_probes(self, work: float) -> int:
        return _batches(work / (self._layout.lower.nnz * sum(self._form.widths)))

    @property
    def _layout(self) -> IterativeLayout:
        """Read from the form each time, since a layout does not pickle."""
        return cast(IterativeLayout, self._form.layout)

    def prepared(self, objective: MixedObjective) -> MixedObjective:
        objective.equations.use_probes(self._n_probes, TOLERANCE)
        return objective

    def for_differences(self, objective: MixedObjective, step: float) -> float:
        """The step for differences of the gradient, in standard errors and at least `step`.

        With many levels the likelihood is all but quadratic, so a long step serves, and then rough solves do.
        """
        fewest = min(n_levels for n_levels, _ in self._form.gram.shapes[: len(self._form.groups)] or [(0, 0)])
        step = max(step, min(_LONGEST_STEP, 1e-5 * fewest))
        objective.equations.use_probes(self._n_probes, max(TOLERANCE, _SEARCH_TOLERANCE * (step / _LONGEST_STEP) ** 2))
        return step

    def search(self, likelihood: "MarginalLikelihood", objective: MixedObjective, tolerance: float) -> End:
        """Adds probes until the maximum is accurate."""
        point, errors = None, self.numerical_error
        accuracy = _ACCURACY if likelihood.is_plain else _ACCURACY / 2  # its error is then known less well
        if isinstance(objective, Laplace):  # its probes also serve the leverages, and it needs more evaluations
            self._n_probes = self._cheap_probes(_WORK / 4)
        if self.puts_off_value(likelihood):
            objective.equations.solve_only()
        objective.keep_curvature()
        is_expensive = self._n_probes <= 2 * N_LANES
        enough, is_judged = _ROUGH_GAIN if is_expensive else tolerance, likelihood.table.holds_all
        while True:
            objective.equations.use_probes(self._n_probes, _SEARCH_TOLERANCE)
            point, value, gain = likelihood.search(objective, enough, point)
            if not math.isfinite(value):
                if objective.equations.system.stalled:
                    raise ValueError(STALLED)
                return point, value, gain
            if not math.isfinite(gain):
                errors["variances"] = math.nan
            elif not is_judged:
                errors["variances"] = self._error_of_maximum(objective, point, likelihood.is_plain)
            asked, negligible = enough, (_NEGLIGIBLE * min(errors["variances"], accuracy)) ** 2 / 2
            enough = max(tolerance, negligible) if is_expensive else tolerance
            if errors["variances"] > accuracy and self._n_probes < _MOST_PROBES:
                self._n_probes = _batches(1.5 * self._n_probes * (errors["variances"] / accuracy) ** 2)
                if is_expensive and likelihood.is_plain and (end := self._last_step(objective, point, enough)):
                    point, value, gain = end
                    if errors["variances"] <= accuracy:
                        break
            elif asked < _ROUGH_GAIN or not enough < gain < math.inf:
                break
            else:  # finish a rough search with the same probes
                is_judged = True
        if is_expensive and gain <= (_NEGLIGIBLE * accuracy) ** 2 / 2:
            gain = min(gain, tolerance)  # the probes cannot tell this point from the maximum
        return point, value + (0 if self.puts_off_value(likelihood) else self._refine(objective)), gain

    def _last_step(self, objective: MixedObjective, point: np.ndarray, enough: float) -> End | None:
        """One Newton step with all the probes, if that is `enough`. A few can tell how it changes the gradient."""
        if objective.chart is not None or objective.ranks() != self._form.widths:
            return None
        objective.equations.use_probes(self._n_probes, _SEARCH_TOLERANCE)
        gradient, curvature = objective.expand(point)[1:]
        if not np.isfinite(curvature).all():
            return None
        self.numerical_error["variances"] = self._error_of_maximum(objective, point, True)
        objective.equations.use_probes(N_LANES, _SEARCH_TOLERANCE)
        before, moved = objective.evaluate(point)[1], point + np.linalg.solve(curvature, gradient)
        value, after = objective.evaluate(moved)
        left = gradient + after - before
        if objective.ranks() != self._form.widths or not np.isfinite([value, *left]).all():  # as at a boundary
            return None
        gain = float(left @ np.linalg.solve(curvature, left)) / 2
        return (moved, value, gain) if 0 <= gain <= enough else None

    def puts_off_value(self, likelihood: "MarginalLikelihood") -> bool:
        """In BLUP the probes for the determinant would cost several times as much as the effects."""
        engine = likelihood.engine
        return likelihood.table.holds_all and not (engine.family.is_generalised or engine.tails)

    def _error_of_maximum(self, objective: MixedObjective, point: np.ndarray, is_plain: bool) -> float:
        """The largest ratio of numerical to statistical standard error, among all combinations of the parameters."""
        if is_plain:  # the traces are all that is probed, and each probe has left its own
            samples = _gradient_samples(self._form, objective)
            return _largest(objective.kept_curvature(), samples - samples.mean(axis=0)) / math.sqrt(len(samples) - 1)
        equations, gradient, curvature = objective.equations, *objective.expand(point)[1:]
        changes, error = list[np.ndarray](), math.inf
        gradient_at = objective.gradient if isinstance(objective, Laplace) else lambda x: objective.evaluate(x)[1]
        equations.use_probes(N_LANES, _SEARCH_TOLERANCE)
        while len(changes) < (2 if error < _ACCURACY / 8 else _MOST_REPLICATES):
            equations.seed = len(changes) + 1
            changes.append(gradient_at(point) - gradient)
            error = _largest(curvature, np.array(changes)) / math.sqrt(1 + self._n_probes / N_LANES)
        equations.seed = 0
        equations.use_probes(self._n_probes, _SEARCH_TOLERANCE)
        objective.settle(point)
        return error

    def value_at(self, objective: MixedObjective, point: np.ndarray) -> float:
        value = objective.settle(point)
        if objective.equations.system.stalled:
            raise ValueError(STALLED)
        return value + self._refine(objective) if math.isfinite(value) else value

    def _refine(self, objective: MixedObjective) -> float:
        """What more probes add to the latest value, whose error is noted. Their number depends on the data alone."""
        system, count = objective.equations.system, _batches(max(_WORK / (4 * self._form.n), 4 * N_LANES))
        if system.size <= count:  # the unit vectors give the trace itself
            units = (np.eye(system.size, N_LANES, -first) for first in range(0, system.size, N_LANES))
            excess, error = sum(converged(system.log_forms(batch)).sum() for batch in units), 0.0
        else:
            forms = log_forms(self._form, self._layout.order, objective, range(count), {})
            excess, error = forms.mean(), float(forms.std(ddof=1)) / math.sqrt(count) / 2
        restriction = getattr(objective, "restriction", None)
        self.numerical_error["loglik"] = math.hypot(error, restriction.error if restriction else 0)
        return float(objective.equations.excess - excess) / 2

    def index_errors(self, estimate: "Estimate", group: Group, weights: np.ndarray) -> np.ndarray:
        layout, objective, roots = self._layout, *_settled(estimate)
        root = weights @ roots[group.index]
        rows = np.flatnonzero((group.equations.start <= layout.order) & (layout.order < group.equations.stop))
        levels = (layout.order[rows[:: root.shape[1]]] - group.equations.start) // root.shape[1]
        factor = group.factor
        diagonal = factor.structure.diagonal[levels] if isinstance(factor, RelatedFactor) else np.ones(len(levels))
        if _is_published(group) and _least_mendelian(factor) < _LEAST_MENDELIAN:
            raise ValueError(
                f"some parents in the pedigree of {factor.name} are too inbred for errors and reliabilities by "
                "iteration; use solver='direct', or give each pure line one id"
            )
        priors, found = np.outer(diagonal, np.square(root).sum(axis=1)), np.empty((2, len(levels), len(root)))

        def job() -> np.ndarray:
            found[:, levels] = reliabilities.error_variances(objective.whole.system, rows[0], root, priors)
            for column in self._through_fixed(objective):
                found[0, levels] += np.square(column[rows].reshape(len(levels), -1) @ root.T)
            return found

        return estimate.run(objective, job)

    def _through_fixed(self, objective: MixedObjective) -> np.ndarray:
        """Rows whose products the error in the dense fixed effects adds to inv(C), exactly."""
        if not self._form.n_dense:
            return np.empty((0, len(self._layout.order)))
        return linalg.solve_triangular(objective.state()[1], objective.whole.fixed_solutions(), lower=True)

    def error_variances(self, estimate: "Estimate", group: Group) -> dict[Group, np.ndarray]:
        if _is_published(group):
            return super().error_variances(estimate, group)
        form, layout, objective, roots = self._form, self._layout, *_settled(estimate)
        shapes = form.gram.shapes[:-1]
        parts = [sparse.kron(sparse.eye_array(m), root) for root, (m, _) in zip(roots, shapes, strict=False)]
        parts.append(sparse.csr_array((0, form.p - form.n_dense)))
        to_user = sparse.block_diag(parts, format="csr")[:, layout.order]
        widths = np.repeat([k for _, k in shapes], [m * k for m, k in shapes])[layout.order]

        def job() -> np.ndarray:
            variances, errors = sample_variances(objective.whole.system, layout.lower, to_user, widths)
            variances += np.square(to_user @ self._through_fixed(objective).T).sum(axis=1)
            return np.array([variances, errors])

        both = estimate.run(objective, job)
        return {g: both[:, g.equations].reshape(2, -1, len(g.to_user)) for g in form.by_size if not _is_published(g)}

    def notes(self, estimate: "Estimate") -> list[str]:
        errors = estimate.numerical_error
        variances = "" if estimate.given else f"; variances {errors['variances']:.2g} of their standard errors"
        return [
            f"Solved iteratively, with random probes. Numerical standard errors: "
            f"log-likelihood {errors['loglik']:.2g}{variances}."
        ]

    def approximation(self) -> dict[str, Any]:
        return super().approximation() | {"probes": self._n_probes, "numerical_error": dict(self.numerical_error)}

    def restore(self, approximation: dict[str, Any]) -> None:
        self._n_probes = _batches(as_integer("probes", approximation["probes"], minimum=1, maximum=_MOST_PROBES))
        self.numerical_error.update(
            {key: float(approximation["numerical_error"][key]) for key in ("variances", "loglik")}
        )


def _settled(estimate: "Estimate") -> tuple[MixedObjective, list[np.ndarray]]:
    """The equations at the estimate, and each group's root in the user's units, as they have it."""
    objective = estimate.objective()
    objective.equations.solve_only()
    estimate.run(objective, lambda: objective.settle(estimate.point))
    pairs = zip(estimate.form.by_size, objective.state()[2], strict=False)
    return objective, [estimate.variance**0.5 * estimate.table.user_root(*pair) for pair in pairs]


def _is_published(group: Group) -> bool:
    """Whether its errors make reliabilities, whose accuracy is judged against the prior variance."""
    return isinstance(group.factor, RelatedFactor) and group.factor.structure.relation._has_pedigree


def _least_mendelian(factor: Any) -> float:
    relation = factor.structure.relation
    return getattr(relation, "_pedigree", relation)._mendelian.min()


def _gradient_samples(form: StandardForm, objective: MixedObjective) -> np.ndarray:
    """Each probe's part of the latest gradient by the terms' covariances."""
    roots, samples = objective.equations.trace_samples()
    gradients, first = [], 0
    for group in form.by_size:
        k = len(group.to_user)
        root, traces = roots[first : first + k * k].reshape(k, k), samples[:, first : first + k * k].reshape(-1, k, k)
        inverse = root / np.square(root).sum(axis=0)  # transposed: the columns are orthogonal
        halves = inverse @ traces @ inverse.T * (1 - np.eye(k) / 2)
        gradients += [halves[:, term, term][:, np.tri(term.stop - term.start, dtype=bool)] for term in group.terms]
        first += k * k
    return np.hstack(gradients)


def _largest(curvature: np.ndarray, deviations: np.ndarray) -> float:
    """The root mean square, in standard errors, of the moves that these errors of the gradient cause, at its worst."""
    if not np.isfinite(deviations).all():
        return math.nan
    scales = np.sqrt(curvature.diagonal())
    values, vectors = np.linalg.eigh(curvature / scales / scales[:, None])
    whitened = deviations / scales @ vectors / np.sqrt(np.maximum(values, 1e-10))
    return float(np.linalg.norm(whitened, 2)) / math.sqrt(len(deviations))
