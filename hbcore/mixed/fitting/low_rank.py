"""The fit of a GLMM whose one random term is `rr()`, with d effects a level in place of k.

The search moves in x: beta, the loadings and the family's scalars. Results are those of any GLMM, at the point that x
gives, and prediction errors come from the usual equations there.
"""

import math
from functools import cached_property
from itertools import combinations, compress
from types import SimpleNamespace
from typing import Any

import numpy as np

from hbcore._checks import as_choice, as_integer, listing
from hbcore._native.families.row_likelihood import RowLikelihood
from hbcore._native.fitting.latent_factors import LatentFactors
from hbcore._native.fitting.mixed_objective import eigenvectors
from hbcore._native.mme.layout import Layout
from hbcore.mixed.engines.engine import Engine
from hbcore.mixed.engines.glmm import GlmRows
from hbcore.mixed.fitting.cubature import MOST_IN_PRODUCT, normal_rules
from hbcore.mixed.fitting.estimate import Estimate
from hbcore.mixed.fitting.glmm import GlmmLikelihood, read_request
from hbcore.mixed.fitting.information import STEP, Information, inverse_root
from hbcore.mixed.fitting.integration import MOST_NODES
from hbcore.mixed.fitting.likelihood import Fields
from hbcore.mixed.fitting.restarts import End
from hbcore.mixed.form.contrasts import BetaCovariance, DenseCovariance
from hbcore.mixed.form.predictors import DISPERSION
from hbcore.mixed.parameters.factors import principal_axes, rotated_to
from hbcore.mixed.parameters.table import ParameterTable, triangle, unpack

_COUNTS = (5, 7, 11, 17, 25, 40, 64, 100, 150)  # of a rule's nodes, as `normal_rules` counts them
_MOST_GRID = 4096
_RULE_SUFFICES, _RANDOM_RULE_SUFFICES = 0.05, 0.1  # standard errors that a finer rule may move the estimate by
_ROUGH_GAIN, _LEAST_GAIN = 0.02, 1e-10
_MOST_STEPS, _MOST_STAGES = 100, 8
_N_RESTARTS = 2
_FEW_ROWS = 10
_CHEAP_RESTARTS = 3e4  # rows times factors
_CHEAP_DIFFERENCES = 3e6  # rows times nodes times coordinates
_CHEAP_PRODUCTS, _BEARABLE_PRODUCTS = 3e8, 5e9  # for an exact curvature: at each step, and once
_MANY_LEVELS = 200  # beyond which the error of the loadings does not matter to beta's information
_STEP_LIKE = 5  # an sd on the scale of a link, from which a binary outcome is all but a step
_NEGLIGIBLE = 1e-7  # a standard variance


def has_low_rank(engine: Engine[GlmRows], options: Fields, table: ParameterTable) -> bool:
    """Whether this fit serves. Expectation propagation, and any further term or predictor, need all k effects."""
    form, terms = engine.form, table.terms
    if len(terms) != 1 or terms[0].structure != "rr" or not form.groups[0].factor.is_plain:
        return False
    if (held := terms[0].held) and terms[0].is_held:
        root = held.for_fit.column_sds[:, None] * held.for_fit.correlation_root
        if np.linalg.matrix_rank(root @ root.T, rtol=1e-9) > form.groups[0].factor.structures[0].rank:
            return False
    is_plain = type(engine.response.likelihood) is RowLikelihood and not (form.predictors or form.flat or engine.tails)
    method = read_request(engine.family, options["method"], options["quadrature"])[0]
    return is_plain and method != "ep" and options["method"] != "reml" and isinstance(form.layout, Layout)


def _sparse_basis(columns: np.ndarray, to_user: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Columns to compute with, and the map from standard coefficients to theirs.

    The formula's own are mostly zeros if they stand for items. They serve unless they are ill conditioned.
    """
    if len(to_user) and np.linalg.cond(to_user) < 1e3 and 0.03 < np.abs(to_user).max() < 1e3:
        return columns, to_user
    return columns @ to_user, np.eye(len(to_user))


class FactorObjective:
    """A `LatentFactors` that takes a GLMM's point, for those who read only the value and the state."""

    chart: Any = None
    x: np.ndarray  # of the latest point

    def __init__(self, likelihood: "LowRankLikelihood") -> None:
        form, (self._term,), group = likelihood.form, likelihood.table.terms, likelihood.form.groups[0]
        factor, X, kept = group.factor, form.design.X, form.fixed.kept
        X, self.to_beta = _sparse_basis(X if kept.all() else X[:, kept], form.fixed.to_user / form.unit)
        Z, self.to_loadings = _sparse_basis(factor.Z, group.to_user / form.unit)
        self.from_beta, self._from_loadings = np.linalg.inv(self.to_beta), np.linalg.inv(self.to_loadings)
        self.p, self.k, self.d, self.m = form.p, Z.shape[1], likelihood.rank, factor.n_levels
        self.loadings = slice(self.p, self.p + self.k * self.d)
        self._scalars = slice(self._term.entries.stop, self._term.entries.stop + len(likelihood.table.places))
        self.kernel = LatentFactors(likelihood.engine.response.likelihood, factor.codes, self.m, X, Z, self.d)
        self.kernel.most_steps, self.cancel = _MOST_STEPS, self.kernel.cancel
        self.kernel.is_positive = DISPERSION in likelihood.table.places and not likelihood.engine.family.is_count
        self._n_rows, self._fixed_root, self._axes = form.n, np.empty(0), np.empty(0)
        self.use_rule(likelihood.count)

    @property
    def n_evaluations(self) -> int:
        return self.kernel.n_evaluations

    def use_rule(self, count: int) -> None:
        nodes, weights = normal_rules(self.d, count)
        self.kernel.use_rules(nodes, weights)
        self.n_nodes = len(weights)
        self.exact_work = self.m * self.n_nodes * self.loadings.stop**2 if count > 1 else math.inf
        self.kernel.is_exact = self.exact_work < _CHEAP_PRODUCTS

    def locate(self, point: np.ndarray) -> np.ndarray:
        """The loadings are principal axes at the first point, and later ones are rotated towards those."""
        loadings = self.to_loadings @ principal_axes(unpack(point[self._term.entries]), self.d)
        loadings = rotated_to(loadings, self._axes) if self._axes.size else loadings
        self._axes = self._axes if self._axes.size else loadings
        beta = self.to_beta @ point[self._scalars.stop :]
        return np.concatenate([beta, loadings.ravel(), point[self._scalars]])

    def standard(self, x: np.ndarray) -> np.ndarray:
        return self._from_loadings @ x[self.loadings].reshape(self.k, self.d)

    def point(self, x: np.ndarray) -> np.ndarray:
        covariance = (self.standard(x) @ self.standard(x).T)[triangle(self.k)]
        return np.concatenate([covariance, x[self.loadings.stop :], self.from_beta @ x[: self.p]])

    def forget_axes(self) -> None:
        self._axes = np.empty(0)

    def dimensions(self) -> tuple[list[int], int]:
        return [self.k] + [1] * (self._scalars.stop - self._scalars.start), self._scalars.stop + self.p

    def settle(self, point: np.ndarray) -> float:
        self.x, self._packed = self.locate(point), point[self._term.entries].copy()
        return self.kernel.evaluate(self.x)[0]

    def ranks(self) -> list[int]:
        return [int((np.linalg.svd(self.standard(self.x), compute_uv=False) ** 2 > _NEGLIGIBLE).sum())]

    def state(self) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
        """The root is that of the usual equations, whose errors are relative to it."""
        loadings, (sizes, axes) = self.standard(self.x), eigenvectors(self._packed, self.k)
        root = axes * np.sqrt(np.where(sizes > _NEGLIGIBLE + 1e-13 * sizes.max(), sizes, 0))
        effects = np.concatenate([(self.kernel.scores() @ loadings.T).ravel(), np.zeros(self.p)])
        if self.m < _MANY_LEVELS or not self._fixed_root.size:
            sizes, axes = np.linalg.eigh(np.nan_to_num(self.to_beta.T @ self.kernel.fixed_information() @ self.to_beta))
            upper = np.linalg.qr((axes * np.sqrt(np.abs(sizes) + 1e-13 * sizes.max(initial=1e-100))).T).R
            self._fixed_root = upper.T * np.sign(upper.diagonal())
        return effects, self._fixed_root, [root]

    def information(self) -> np.ndarray:
        """Minus the Hessian by x at the latest point: by Louis's identity, or for few nodes or rows by differences."""
        x, kernel = self.x, self.kernel
        if self.n_nodes > 1 and self._n_rows * self.n_nodes * len(x) > _CHEAP_DIFFERENCES:
            return kernel.information(True)
        steps = 1e-5 / np.sqrt(np.abs(kernel.information(False).diagonal()) + 1 / (1 + x**2))
        gradient = kernel.evaluate(x)[1]
        rows = np.array([gradient - kernel.evaluate(x + step)[1] for step in np.diag(steps)]) / steps[:, None]
        return (rows + rows.T) / 2

    def anchored(self, information: np.ndarray, x: np.ndarray) -> np.ndarray:
        """With a stiff curvature added along each rotation of the loadings."""
        loadings, own = x[self.loadings].reshape(self.k, self.d), information[self.loadings, self.loadings]
        stiffness = 10 * np.abs(own.diagonal()).mean()
        for a, b in combinations(range(self.d), 2):
            turn = np.zeros_like(loadings)
            turn[:, a], turn[:, b] = loadings[:, b], -loadings[:, a]
            own += stiffness * np.outer(turn, turn) / (np.square(turn).sum() + _NEGLIGIBLE)
        return information

    def first_loadings(self, x: np.ndarray) -> np.ndarray:
        """From x without loadings: the principal components of the levels' scores, shrunk for their noise."""
        self.kernel.evaluate(x)
        scores, squares = self.kernel.moments()
        sizes, axes = np.linalg.eigh(np.nan_to_num(squares) / self.m)
        whiten = axes / np.sqrt(np.maximum(sizes, 1e-3 * sizes.max() + 1e-100))
        sizes, axes = np.linalg.eigh(np.nan_to_num(whiten.T @ (scores.T @ scores) @ whiten) / self.m)
        loadings = whiten @ (axes * np.sqrt(np.maximum(sizes - 1, 0.1)))[:, : -self.d - 1 : -1]
        return (loadings / np.maximum(np.linalg.norm(self._from_loadings @ loadings, axis=0), 1)).ravel()


class LowRankLikelihood(GlmmLikelihood):
    """`count` is the size of the rule of quadrature, and one for Laplace's approximation."""

    merges = False

    def __init__(self, engine: Engine[GlmRows], options: Fields, table: ParameterTable) -> None:
        method, count = read_request(engine.family, options["method"], options["quadrature"])
        super().__init__(engine, {"method": "laplace" if method == "laplace" else "ep", "quadrature": None}, table)
        self.options, self.rank = options, engine.form.groups[0].factor.structures[0].rank
        self.count = 1 if method == "laplace" else count or _COUNTS[0]

    def _name_method(self) -> None:
        nodes = len(normal_rules(self.rank, self.count)[1])
        self.method = "laplace" if self.count == 1 else "quadrature"
        words = "Laplace" if self.count == 1 else f"adaptive quadrature, {nodes} nodes"
        self.method_in_words = f"maximum likelihood ({words})"

    def with_options(self, options: Fields) -> Any:
        kind = LowRankLikelihood if has_low_rank(self.engine, options, self.table) else GlmmLikelihood
        return kind(self.engine, options, self.table)

    def new_objective(self, layout: Layout) -> Any:
        return FactorObjective(self)

    def surface(self) -> Any:
        objective = FactorObjective(self)
        objective.locate(self.point)
        return objective

    def objective(self) -> Any:
        """With all k effects, and with expectation propagation in place of quadrature."""
        return super().new_objective(self.form.layout)

    def search(self, objective: Any, tolerance: float, start: np.ndarray | None = None) -> End:
        point, count = self._start() if start is None else start.copy(), self.count
        point[list(self.table.held_in_point)] = list(self.table.held_in_point.values())
        if is_held := self.table.terms[0].is_held:
            entries = self.table.terms[0].entries
            point[entries] = objective.chart.point(np.zeros(objective.chart.size))[entries]
        x, loadings = objective.locate(point), objective.loadings
        held = np.zeros(len(x), bool)
        held[loadings], held[loadings.stop :] = is_held, [name in self.table.held for name in self.table.places]
        bounds = np.where(held, x, np.where(np.arange(len(x)) < loadings.stop, -np.inf, 0)), np.where(held, x, np.inf)

        def ascend(x: np.ndarray, gain: float = max(tolerance, _LEAST_GAIN)) -> End:
            """A continuous response's dispersion falls in stages, since near zero its likelihood is only rounding."""
            if not objective.kernel.is_positive or held[loadings.stop]:
                return objective.kernel.maximise(gain, x, *bounds)
            for _ in range(_MOST_STAGES):
                least = bounds[0][loadings.stop] = x[loadings.stop] / 10
                x, value, left = objective.kernel.maximise(gain, x, *bounds)
                if x[loadings.stop] > 1.001 * least:
                    return x, value, left
            return x, value, math.inf

        for first in self._rough_maxima(objective, x, ascend) if start is None and not is_held else [x]:
            objective.use_rule(count)
            self.count, is_rough = count, count == 1 or self._no_maximum()
            x, value, gain = ascend(first) if is_rough else self._refined(objective, first, ascend)
            if not self._runaways(objective.standard(x)):
                break
        self._name_method()
        if not math.isfinite(value):
            return point, value, gain
        objective.forget_axes()
        return (point := objective.point(x)), objective.settle(point), gain

    def _rough_maxima(self, objective: FactorObjective, x: np.ndarray, ascend: Any) -> list[np.ndarray]:
        """From the highest down; or the start, if none is found. Small data may have several.

        With few binary rows for each factor, Laplace's approximation favours loadings that are far too large.
        """
        is_coarse = self.engine.family.distribution.has_trials and self.form.n < _FEW_ROWS * objective.m * self.rank
        objective.use_rule(min(self.count, _COUNTS[0]) if is_coarse else 1)
        x[objective.loadings] = 0
        x[objective.loadings] = objective.first_loadings(x)
        ends, shape = [ascend(x, _ROUGH_GAIN)], (objective.k, objective.d)
        generator = np.random.default_rng(0)
        for _ in range(_N_RESTARTS if self.form.n * self.rank < _CHEAP_RESTARTS else 0):
            other = x.copy()
            other[objective.loadings] = (objective.to_loadings @ generator.normal(size=shape)).ravel()
            other[objective.loadings] /= math.sqrt(math.prod(shape))
            ends.append(ascend(other, _ROUGH_GAIN))
        ends = [end for end in ends if end[2] < 1]
        if len(ends) > 1 and self.count > 1:
            objective.use_rule(_COUNTS[2])
            ends = [(end[0], objective.kernel.evaluate(end[0])[0], end[2]) for end in ends]
        return [end[0] for end in sorted(ends, key=lambda end: -end[1])] or [x]

    def _refined(self, objective: FactorObjective, x: np.ndarray, ascend: Any) -> End:
        """Add nodes and maximise, in turn, until more would not move the maximum."""
        self._add_nodes(objective, x, is_exact=False)
        while True:
            before, end = self.count, ascend(x)
            x = end[0]
            self.integration.is_accurate = self._add_nodes(objective, x, objective.exact_work < _BEARABLE_PRODUCTS)
            if self.count == before:
                return end

    def _add_nodes(self, objective: FactorObjective, x: np.ndarray, is_exact: bool) -> bool:
        """False if the limit came first. Only an exact curvature shows how flat the likelihood is."""
        kernel, is_random = objective.kernel, self.rank > MOST_IN_PRODUCT
        value, gradient = kernel.evaluate(x)
        if not math.isfinite(value) or self._runaways(objective.standard(x)):
            return False
        root, is_enough = inverse_root(objective.anchored(kernel.information(is_exact), x))[0], False
        errors = np.linalg.norm(root, axis=1) + 1e-300
        for finer in (count for count in _COUNTS[:: 1 + is_random] if count > self.count):
            objective.use_rule(finer)
            finer_value, finer_gradient = kernel.evaluate(x)
            move, change = (finer_gradient - gradient) @ root, abs(finer_value - value)
            if is_random:  # its errors are independent, and their sum grows with the number of parameters
                is_enough = bool(np.abs(root @ move / errors).max() < _RANDOM_RULE_SUFFICES)
            else:
                is_enough = bool(np.linalg.norm(move) < _RULE_SUFFICES and change < _RULE_SUFFICES)
            if is_enough or finer > MOST_NODES or objective.n_nodes > _MOST_GRID:
                break
            self.count, value, gradient = finer, finer_value, finer_gradient
        objective.use_rule(self.count)
        return is_enough

    def _runaways(self, root: np.ndarray) -> list[str]:
        """From a root of the standard covariance. At such loadings a random rule's error can make a false maximum."""
        is_exposed = self.count > 1 and self.rank > MOST_IN_PRODUCT and self.engine.family.distribution.has_trials
        if not is_exposed or self.table.terms[0].is_held:
            return []
        group = self.form.groups[0]
        sds = np.linalg.norm(group.to_user @ root, axis=1) * self._typical_values / self.form.unit
        return list(compress(group.factor.columns, sds > _STEP_LIKE))

    def fault(self, estimate: Estimate) -> str | None:
        if names := self._runaways(estimate.roots[0]):
            return f"the loadings of {listing(names)} may be infinite (a Heywood case); lower d, or use sample()"
        return super().fault(estimate)

    @cached_property
    def _typical_values(self) -> np.ndarray:
        """Of each column, where it is not zero."""
        Z = self.form.groups[0].factor.Z
        return np.sqrt(np.einsum("ij,ij->j", Z, Z) / np.count_nonzero(Z, axis=0))

    def information(self, estimate: Estimate) -> Information:
        return _Information(estimate)

    @cached_property
    def hessian(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """x at the estimate, the information on it, and the map from its beta to the standard one."""
        objective = self.surface()

        def find() -> np.ndarray:
            objective.settle(self.point)
            return objective.anchored(objective.information(), objective.x)

        information = self.run(objective, find)
        return objective.x, information, objective.from_beta

    def beta_covariance(self, estimate: Estimate) -> BetaCovariance:
        if estimate.singular or self.table.held or self.table.terms[0].is_held or estimate.fault():
            return super().beta_covariance(estimate)
        x, information, from_beta = self.hessian
        is_free, steps = np.ones(len(x), bool), self.other_steps()
        is_free[len(x) - len(self.table.places) :] = [place in steps for place in self.table.places.values()]
        root = inverse_root(information[np.ix_(is_free, is_free)])[0]
        half = from_beta @ root[: self.form.p]
        if not np.isfinite(half).all():
            return super().beta_covariance(estimate)
        return DenseCovariance(self.form.fixed.to_user, half @ half.T)

    def approximation(self) -> Fields:
        return {"nodes": [self.count], "is_accurate": self.integration.is_accurate}

    def restore(self, found: Fields, approximation: Fields) -> np.ndarray:
        method = as_choice("method", found["method"], ["laplace", "quadrature"])
        self.count = as_integer("nodes", next(iter(approximation["nodes"]), 0), minimum=1, maximum=MOST_NODES)
        return super().restore(found | {"method": "ep" if method == "quadrature" else method}, approximation)


class _Information(Information):
    """From that on x, with no further gradients."""

    def _hessian(self, objective: Any) -> np.ndarray:
        estimate, chart, likelihood, changes = self._estimate, self._chart, self._estimate.likelihood, []
        assert isinstance(likelihood, LowRankLikelihood)
        self._pairs = []
        for i in np.flatnonzero(self._sizes).tolist():
            ends, places = [], []
            for step in STEP, -STEP:
                z = self._best + step * self._sizes * (np.arange(len(self._best)) == i)
                places.append(objective.locate(point := chart.point(z)))
                if is_moved := objective.m < _MANY_LEVELS:
                    objective.settle(point)
                ends.append(self._variances(point, 1.0, chart.roots(z), objective if is_moved else None))
            self._pairs.append((ends[0], ends[1]))
            changes.append((places[0] - places[1]) / (2 * STEP))
        (x, information, from_beta), p = likelihood.hessian, estimate.form.p
        jacobian = np.reshape(changes, (-1, len(x)))
        covariance, mixed = np.linalg.pinv(information[:p, :p], hermitian=True), information[:p] @ jacobian.T
        self._fixed: Any = SimpleNamespace(
            covariance=from_beta @ covariance @ from_beta.T, response=from_beta @ covariance @ mixed
        )
        return jacobian @ information @ jacobian.T - mixed.T @ covariance @ mixed
