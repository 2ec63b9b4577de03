"""How a GLMM's random effects are integrated out, and the search for a way that is accurate enough.

One random column is always integrated by adaptive quadrature. Other models start with Laplace's approximation, and
expectation propagation (EP) judges it. If they differ, EP takes over, and then quadrature if the factors are nested;
otherwise EP's own error is corrected. If several predictors have random terms, EP is no cheaper than quadrature, so
for nested factors that is the judge.
"""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any, cast

import numpy as np

from hbcore._native.fitting.expectation_propagation import ExpectationPropagation
from hbcore._native.fitting.laplace import Laplace
from hbcore._native.fitting.nested_quadrature import NestedQuadrature
from hbcore._native.fitting.quadrature import Quadrature
from hbcore._native.fitting.vector_propagation import MOST_PREDICTORS, VectorPropagation
from hbcore._native.mme.iterative import IterativeLayout
from hbcore.mixed.fitting.correction import corrected
from hbcore.mixed.fitting.restarts import End
from hbcore.mixed.form.predictors import MEAN, StackedForm, predictor_of
from hbcore.mixed.form.standard import StandardForm

Search = Callable[[np.ndarray | None], End]  # maximises from a point, or for None from starts of its own

METHODS = ("laplace", "ep", "quadrature")  # from the least accurate
MOST_NODES = 100
_RULES = (3, 5, 7, 11, 17, 25, 40, 64, MOST_NODES, 150)  # the last only checks the one before it
MOST_LAYERS = 4
_MOST_GRID = 6000  # nodes of all layers together, each of which costs a pass over the rows
_ROUGH_GAIN = 0.3
_GAIN_FOR_SITES = 0.02
_MOST_STEPS = 40  # of a search by quadrature over several predictors, which may otherwise wander along a ridge

# Distances between two estimates, in standard errors.
_LAPLACE_SUFFICES = 0.2  # from EP, which leaves room for its own error within a quarter
_WANDERING = 0.1
_FAR = 5  # from which a search may as well start afresh
_RULE_SUFFICES = 0.005
_GRID_SUFFICES = 0.03


def nesting(form: StandardForm) -> list[int] | None:
    """The factors from the coarsest to the finest, if quadrature can integrate them."""
    groups = sorted(form.by_size, key=lambda group: group.factor.n_levels)
    if not 0 < sum(form.widths) <= MOST_LAYERS or not all(group.factor.is_plain for group in groups):
        return None
    if isinstance(form.layout, IterativeLayout):
        return None
    for coarse, fine in pairwise(groups):
        if form.gram.n_pairs(*sorted([coarse.index, fine.index])) > fine.factor.n_levels:
            return None
    return [group.index for group in groups]


def has_ep(form: StandardForm) -> bool:
    return len(form.predictors) <= MOST_PREDICTORS


def has_one_random_predictor(form: StandardForm) -> bool:
    """Whether only the mean has random terms."""
    if getattr(form.design, "first_category", None):
        return False
    return all(predictor_of(name) == MEAN for group in form.groups for name in group.factor.columns)


class Integration:
    """`method` is None until the search has chosen one. `nodes` has the size of the rule for each random column.

    With `is_fixed` the rule is the user's, and stays as it is. Otherwise it is the least that the search may use.
    """

    def __init__(self, form: StandardForm, method: str | None, nodes: list[int] | None, is_fixed: bool) -> None:
        self._order, self._n_rows = nesting(form), form.n
        if method == "quadrature" and form.groups and self._order is None:
            raise ValueError(
                f"quadrature needs the direct solver, nested factors with unrelated levels, and at most {MOST_LAYERS} "
                "random effects a row; leave it out, and the fit chooses an accurate method"
            )
        self._form, self._has_ep, self._has_one = form, has_ep(form), has_one_random_predictor(form)
        if method == "ep" and not self._has_ep:
            raise ValueError(f"expectation propagation takes up to {MOST_PREDICTORS} predictors; leave the method out")
        self._most_grid = _MOST_GRID // max((1 if self._has_one else 2) * len(form.predictors), 1)
        self.correction: np.ndarray | None = None  # of EP, as `use_correction` takes it
        self._is_scalar = self._order is not None and form.widths == [1]
        self.method = "laplace" if not form.groups else method or ("quadrature" if self._is_scalar else None)
        self.nodes = nodes or [5] * sum(form.widths)
        self.is_fixed = is_fixed and (self._is_scalar or self.method == "laplace")
        self.is_accurate = True
        self._site_error = 5e-4 if isinstance(form.layout, IterativeLayout) else 1e-5  # of EP, in standard errors

    @property
    def in_words(self) -> str:
        if self.method == "quadrature":
            return f"adaptive quadrature, {' x '.join(map(str, self.nodes))} nodes"
        if self.method == "laplace":
            return "Laplace"
        return "expectation propagation" + ", corrected" * (self.correction is not None)

    def objective(
        self, arguments: tuple[Any, ...], flat: np.ndarray, effects: np.ndarray, point: np.ndarray | None
    ) -> Laplace:
        """To search with, or else as the search left it at `point`. `flat` and `effects` are those there."""
        if self._has_one and self._form.predictors:
            arguments[4].hold_further()
        objective = self._new_objective(arguments)
        objective.start_effects(effects)
        objective.start_flat(flat)
        if isinstance(objective, VectorPropagation) and self._has_ep and not self._has_one:
            objective.use_layers(cast(StackedForm, self._form).layers)
            objective.is_laplace = self.method != "ep"
        if isinstance(objective, ExpectationPropagation) and point is not None:
            objective.tolerance = self._site_error / math.sqrt(self._n_rows) / 100
            if self.correction is not None:
                objective.use_correction(self.correction)
        if isinstance(objective, NestedQuadrature) and point is not None:
            if not math.isfinite(objective.settle(point)):
                objective.is_laplace = True
                objective.settle(point)
            objective.use_rules(self.nodes)
            objective.start_flat(flat)
        return objective

    def _new_objective(self, arguments: tuple[Any, ...]) -> Laplace:
        if self.method == "laplace":
            return Laplace(*arguments)
        if self.method == "quadrature" and self._is_scalar:
            scalar = Quadrature(*arguments)
            scalar.use_nodes(self.nodes[0])
            return scalar
        if self.method == "ep" or self._order is None:
            return VectorPropagation(*arguments)
        return NestedQuadrature(self._order, *arguments)

    def maximise(self, objective: Laplace, search: Search, start: np.ndarray, has_maximum: bool) -> End:
        """Leaves the objective at the point returned. With no maximum there is nothing to be accurate about."""
        if isinstance(objective, Quadrature) and has_maximum and not self.is_fixed:
            return self._refined(
                objective, lambda: objective.use_nodes(self.nodes[0]), search, search(None), _RULE_SUFFICES
            )
        if not isinstance(objective, ExpectationPropagation):
            return search(None)
        objective.is_laplace = True
        by_laplace = search(None)
        is_judged = has_maximum and self._has_ep and (self._has_one or not isinstance(objective, NestedQuadrature))
        distance = self._distance(objective, by_laplace[0]) if is_judged else math.inf
        if has_maximum and not is_judged and self.method is None and isinstance(objective, NestedQuadrature):
            distance = 0 if self._rule_agrees(objective, by_laplace) else math.inf
        end = None
        if has_maximum and not (self.method is None and distance < _LAPLACE_SUFFICES):
            first = by_laplace[0] if distance < _FAR else start
            if isinstance(objective, NestedQuadrature):
                end, first = self._by_nested_rules(objective, search, by_laplace, first)
            if end is None and self._has_ep:
                end = self._propagated(objective, search, first)
                is_hopeless = end is None and is_judged and (distance < math.inf or objective.settle(start) > -math.inf)
                self.is_accurate = not is_hopeless  # unless EP fails everywhere, its variances have run away
        if end is not None:
            return end
        self.method, objective.is_laplace = "laplace", True
        return by_laplace[0], objective.settle(by_laplace[0]), by_laplace[2]

    def _distance(self, objective: ExpectationPropagation, point: np.ndarray) -> float:
        """From a point to EP's maximum, in standard errors. Infinite if counts are so large that EP fails."""
        objective.is_laplace, objective.tolerance = False, 0.05 / math.sqrt(self._n_rows)
        return math.sqrt(2 * objective.maximise(np.inf, point)[2])

    def _rule_agrees(self, objective: NestedQuadrature, by_laplace: End) -> bool:
        """Whether Laplace's maximum is as near to that of the first rule as one rule must be to the next."""
        objective.settle(by_laplace[0])
        objective.use_rules(self.nodes)
        _, value, gain = objective.maximise(np.inf, by_laplace[0])
        objective.use_rules(None)
        return 2 * gain < _GRID_SUFFICES**2 and abs(value - by_laplace[1]) < _GRID_SUFFICES

    def _propagated(self, objective: ExpectationPropagation, search: Search, start: np.ndarray) -> End | None:
        objective.is_laplace, objective.tolerance = False, self._site_error / math.sqrt(self._n_rows)
        end = objective.maximise(_GAIN_FOR_SITES, start)
        end = end if end[2] <= _GAIN_FOR_SITES else search(start)
        if not math.isfinite(end[1]):
            return None
        self.method, (end, self.correction) = "ep", corrected(objective, self._form, search, end)
        return end if math.isfinite(end[1]) else None

    def _by_nested_rules(
        self, objective: NestedQuadrature, search: Search, by_laplace: End, start: np.ndarray
    ) -> tuple[End | None, np.ndarray]:
        """The maximum, unless it needs too many nodes; and where to start EP then. The sites need only be rough."""
        point, value, _ = objective.maximise(_GAIN_FOR_SITES, start) if self._has_one else by_laplace
        has_sites = self._has_one and math.isfinite(value)
        if not has_sites:
            if not self._form.predictors:
                return None, start
            point, objective.is_laplace = by_laplace[0], True
            objective.settle(point)
        objective.most_steps = 0 if has_sites and not self._form.predictors else _MOST_STEPS
        unconverged = point, value, math.inf
        end = self._refined(objective, lambda: objective.use_rules(self.nodes), search, unconverged, _GRID_SUFFICES)
        if self.is_accurate:
            self.method = "quadrature"
            return end, point
        self.is_accurate, objective.most_steps = True, 0
        objective.use_rules(None)
        return None, point

    def _refined(self, objective: Laplace, use: Callable[[], None], search: Search, end: End, within: float) -> End:
        """Add nodes and maximise, in turn, until more nodes would not move the maximum. `use` applies `nodes`."""
        before = list(self.nodes) if math.isfinite(end[2]) else None
        is_rough = False
        while True:
            self.is_accurate = self._add_nodes(objective, use, end[0], within)
            use()
            is_done = self.nodes == before and not (is_rough and self.is_accurate)
            if is_done or not (self.is_accurate or self._is_scalar):
                return end[0], objective.settle(end[0]), end[2]
            before = list(self.nodes)
            if self.is_accurate:
                end, is_rough = search(end[0]), False
                is_wandering = objective.most_steps and end[2] > _WANDERING**2
                if is_wandering and 4 * math.prod(self.nodes) > self._most_grid:  # too costly to try a finer rule
                    return end
            else:  # a small rule may have led the variances astray, and a rough search shows that
                end, is_rough = objective.maximise(_ROUGH_GAIN, end[0]), True

    def _add_nodes(self, objective: Laplace, use: Callable[[], None], point: np.ndarray, within: float) -> bool:
        """False if the limits came first."""
        use()
        value, gradient, curvature = objective.expand(point)
        if not np.isfinite(value + gradient.sum() + curvature.sum()):
            return False
        covariance = np.linalg.pinv(curvature, hermitian=True)
        for layer in reversed(range(len(self.nodes))):
            for finer in (count for count in _RULES if count > self.nodes[layer]):
                coarser, self.nodes[layer] = self.nodes[layer], finer
                use()
                finer_value, finer_gradient = objective.evaluate(point)
                change = finer_gradient - gradient
                if change @ covariance @ change < within**2 and abs(finer_value - value) < within:
                    self.nodes[layer] = coarser
                    break
                if finer > MOST_NODES or math.prod(self.nodes) > self._most_grid:
                    self.nodes[layer] = coarser
                    return False
                value, gradient = finer_value, finer_gradient
        return True
