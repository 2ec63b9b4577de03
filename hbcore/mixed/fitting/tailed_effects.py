"""Heavy tails on top of another likelihood: a GLMM's, or one with a residual structure or a pedigree."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np

from hbcore._checks import as_choice
from hbcore._native.fitting.mixed_objective import MixedObjective
from hbcore._native.fitting.tailed_effects import TailedEffects
from hbcore._native.fitting.tailed_quadrature import TailedQuadrature
from hbcore._native.fitting.tailed_records import TailedRecords
from hbcore._native.mme.layout import Layout
from hbcore.mixed.engines.engine import Engine
from hbcore.mixed.engines.gaussian import ContinuousRows
from hbcore.mixed.engines.structured import StructuredRecords
from hbcore.mixed.fitting.estimate import Estimate
from hbcore.mixed.fitting.fixed_information import with_moves_of_beta
from hbcore.mixed.fitting.glmm import GlmmLikelihood
from hbcore.mixed.fitting.likelihood import CONVERGED_GAIN, Fields, MarginalLikelihood, Weights, takes_reml
from hbcore.mixed.fitting.restarts import End, local_maximum
from hbcore.mixed.fitting.structured import StructuredResiduals
from hbcore.mixed.form.contrasts import BetaCovariance
from hbcore.mixed.form.records import Apart
from hbcore.mixed.parameters.table import ParameterTable, triangle, unpack
from hbcore.mixed.priors.tails import Tail

# The least, first and greatest value of each parameter. At the ends a distribution is as good as its limit.
_RANGES = {"df": (1.01, 5, 1000), "shape": (1e-3, 1, 1e3), "skew": (-6, 0, 6), "lam": (-10, -0.5, 10)}
_IN_WORDS = {
    "quadrature": "quadrature",
    "ep": "expectation propagation",
    "laplace": "Laplace and expectation propagation",
}
_MOST_ONE_SIDED = 0.2  # share of a heavy-tailed factor's levels
_LEAST_GAIN = 1e-9  # that the sites' own tolerance leaves meaningful
_MOST_SEARCHES, _MOST_EVALUATIONS, _SLOW_GAIN = 10, 1000, 0.1


class _WithSites(StructuredResiduals):
    """The errors are normal given their sites."""

    def new_objective(self, layout: Layout) -> TailedRecords:
        form, gram = self.form, self.engine.own_gram()
        apart = form.new_pieces(gram, Apart(form.records, is_whole=False))
        model = layout, gram, form.blocks, form.rows, form.new_pieces(gram), form.records
        return TailedRecords(*model, self.point, self._unseen, self.floor, apart, form.blur, self.method == "reml")


class TailedEffectsLikelihood(MarginalLikelihood):
    """A point is that of the model with normal effects, with the tails' coordinates after the family's scalars.

    `normal` makes that model's likelihood.
    """

    def __init__(
        self, engine: Any, options: Fields, table: ParameterTable, normal: Callable[..., MarginalLikelihood]
    ) -> None:
        if engine.family.name == "laplace":
            raise ValueError("this fit needs the errors' curvature, and Laplace's density has a corner; use sample()")
        if isinstance(engine.response, ContinuousRows):  # whose own likelihood has sigma profiled out
            if engine.form.known_scale:
                raise ValueError("fit() of heavy-tailed effects on a pedigree takes no known_se; use sample()")
            records = StructuredRecords(replace(engine.form.design, y=engine.response.standard.y), engine.family, {})
            records.form.solver = engine.form.solver
            engine, normal = _with_tails(Engine(records), engine.tails), StructuredResiduals
            table = engine.parameters(table.stated)
        if engine.tails[0].group is None:
            normal, self.is_bound = _WithSites, bool(engine.form.tied)
        asked = options["method"]
        method = _read_method(engine, options | {"method": None if asked == "reml" else asked})
        self._has_quadrature = method == "quadrature"
        if engine.family.is_generalised:
            method = "ep" if self._has_quadrature else method
        else:
            method = "reml" if takes_reml(engine.form, asked) else "ml"

        self._own = {
            name: each for tail in engine.tails for name, each in zip(tail.names, tail.parameters, strict=True)
        }
        scalars = [scalar for scalar in table.scalars if scalar.name not in self._own]
        stated = table.stated and {name: value for name, value in table.stated.items() if name not in self._own}
        of_normal = ParameterTable(engine.form, engine.has_sigma, scalars, stated)
        self._normal, self._make_normal = normal(engine, {"method": method, "quadrature": None}, of_normal), normal
        if isinstance(self._normal, GlmmLikelihood):
            self._normal.is_restricted = self._normal.asks_for_reml(options)
        self._first = of_normal.n_packed + len(of_normal.places)
        self._span = slice(self._first, self._first + len(self._own))
        ranges = [[_coordinate(each.least, value) for value in _RANGES[each.name]] for each in self._own.values()]
        self._lowest, self._start, self._highest = np.reshape(ranges, (-1, 3)).T
        for scalar, low, high in zip(table.scalars[len(scalars) :], self._lowest, self._highest, strict=True):
            to_point = partial(_coordinate, self._own[scalar.name].least)
            limits = None if scalar.name in table.held else (low, high)
            scalars = [*scalars, replace(scalar, to_point=to_point, limits=limits)]
        super().__init__(engine, options, ParameterTable(engine.form, engine.has_sigma, scalars, table.stated))
        self.cost, self.constant = 5 * self._normal.cost, self._normal.constant
        self.has_fixed_in_point = self._normal.has_fixed_in_point

    def _inner(self, point: np.ndarray) -> np.ndarray:
        return np.delete(point, self._span)

    def _take(self, point: np.ndarray) -> None:
        self.point, self._normal.point, self.floor = point, self._inner(point), self._normal.floor
        rows = self._normal.integration.method if isinstance(self._normal, GlmmLikelihood) else None
        way = "quadrature" if self._has_quadrature else "laplace" if rows == "laplace" else "ep"
        is_restricted = self._normal.method == "reml"
        self.method = "reml" if is_restricted else way
        self.method_in_words = f"{'REML' if is_restricted else 'maximum likelihood'} ({_IN_WORDS[way]})"

    def new_objective(self, layout: Layout) -> TailedEffects:
        limits = np.array([self._lowest, self._highest])
        kind = TailedQuadrature if self._has_quadrature else TailedEffects
        objective = kind(self._normal.new_objective(layout), self.form.blocks, self.engine.tails, self._first, limits)
        objective.take_restriction()
        return objective

    def search(self, objective: MixedObjective, tolerance: float, start: np.ndarray | None = None) -> End:
        """From the maximum with normal effects, as the sites are at first: with heavy tails, and if need be without."""
        assert isinstance(objective, TailedEffects)
        tolerance = max(tolerance, _LEAST_GAIN)
        if start is None:
            if self._normal.table.is_constrained:
                objective.inner.chart = self._normal.chart(objective.inner)
            normal, value, gain = self._normal.search(objective.inner, max(tolerance, 1e-4))
            objective.take_restriction()
            start = np.insert(normal, self._first, self._start)
            if not math.isfinite(value):
                return start, value, gain
            best = self._ascend(objective, tolerance, self._narrowed(start, objective))
            # The errors' first sites are not normal ones, so that value is no rival.
            if not (best[1] > value - 0.01 if self.engine.tails[0].group else best[2] < CONVERGED_GAIN):
                start[self._span] = [
                    own if each.least == -np.inf else high
                    for each, own, high in zip(self._own.values(), self._start, self._highest, strict=True)
                ]
                best = max(best, self._ascend(objective, tolerance, start), key=lambda end: end[1])
                objective.settle(best[0])
        else:
            best = self._ascend(objective, tolerance, start)
        self._take(best[0])
        return best

    def _ascend(self, objective: MixedObjective, tolerance: float, start: np.ndarray) -> End:
        """The errors' sites do not match their variances, so the gradient is not quite that of the value.

        A search that is guided by values therefore cannot help Newton's steps where they are slow, as in leaving a
        saddle between the tails of the errors and those of the effects. They need only go on.
        """
        if self.engine.tails[0].group:
            return local_maximum(self.table, objective, tolerance, start)
        for _ in range(_MOST_SEARCHES):
            start, _, gain = end = objective.maximise(tolerance, start)
            is_slow = max(tolerance, CONVERGED_GAIN / 10) < gain < _SLOW_GAIN
            if not is_slow or objective.n_evaluations > _MOST_EVALUATIONS:
                break
        return end

    def _narrowed(self, point: np.ndarray, objective: MixedObjective) -> np.ndarray:
        """A scale is below the sd. It also starts away from zero, where the tails would have no slope."""
        point, tailed = point.copy(), {tail.owner for tail in self.engine.tails}
        for matrix, sampling in zip(self.table.terms, objective.sampling_variances(), strict=True):
            if self.form.by_size[matrix.index].factor.name in tailed:
                k = len(matrix.columns)
                point[matrix.entries] = (0.5 * unpack(point[matrix.entries]) + 0.05 * sampling * np.eye(k))[triangle(k)]
        return point

    def state(self, objective: MixedObjective) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
        assert isinstance(objective, TailedEffects)
        self._weights = {tail.owner: objective.weights(place) for place, tail in enumerate(self.engine.tails)}
        return self._normal.state(objective)

    @property
    def weights(self) -> Weights:
        return self._weights

    def _tail_parameters(self, point: np.ndarray) -> dict[str, float]:
        pairs = zip(self._own.items(), point[self._span].tolist(), strict=True)
        return {name: x if each.least == -np.inf else each.least + math.exp(x) for (name, each), x in pairs}

    def extras_at(self, point: np.ndarray) -> dict[str, float]:
        return self._normal.extras_at(self._inner(point)) | self._tail_parameters(point)

    def parameters(self, variance: float) -> Fields:
        return self._normal.parameters(variance) | self._tail_parameters(self.point)

    def other_steps(self) -> dict[int, float]:
        x = self.point[self._span]
        inside = np.flatnonzero((self._lowest + 1e-6 < x) & (x < self._highest - 1e-6))
        return self._normal.other_steps() | dict.fromkeys((self._first + inside).tolist(), 1.0)

    def approximation(self) -> Fields:
        return self._normal.approximation() | {"rows": self._normal.method}

    def restore(self, found: Fields, approximation: Fields) -> np.ndarray:
        own = self.scalars_in_point(found["parameters"])[self._first - self.table.n_packed :]
        normal = self._normal.restore(found | {"method": approximation["rows"]}, approximation)
        self._take(np.insert(normal, self._first, own))
        return self.point

    def with_options(self, options: Fields) -> Self:
        return type(self)(self.engine, options, self.table, self._make_normal)

    def with_response(self, y: np.ndarray) -> Self:
        engine = self._normal.with_response(y).engine  # whose form may be new, as its units follow the response
        return type(self)(_with_tails(engine, self.engine.tails), self.options, self.table, self._make_normal)

    def score(self, other: Self) -> np.ndarray:
        """Heavy tails leave no short list of sufficient statistics."""
        return np.empty(0)

    @property
    def n_free(self) -> int:
        return self._normal.n_free + len(self._own.keys() - self.table.held.keys())

    # The rest is as with normal effects.

    def standard_beta(self, solution: np.ndarray) -> np.ndarray:
        return self._normal.standard_beta(solution)

    def beta_covariance(self, estimate: Estimate) -> BetaCovariance:
        known = self._normal.beta_covariance(estimate)
        if self.has_fixed_in_point or not any(tail.skewed for tail in self.engine.tails):
            return known
        return with_moves_of_beta(estimate, known)  # the mean moves with the skew

    def residuals_at(self, point: np.ndarray, variance: float) -> np.ndarray:
        return self._normal.residuals_at(self._inner(point), variance)

    def phi_at(self, point: np.ndarray) -> float | None:
        return self._normal.phi_at(self._inner(point))

    @property
    def is_random_walk(self) -> bool:
        return self._normal.is_random_walk

    def other_roots(self) -> list[tuple[np.ndarray, int]]:
        return self._normal.other_roots()

    def failure(self) -> str:
        return self._normal.failure()

    def fault(self, estimate: Estimate) -> str | None:
        return self._normal.fault(estimate)

    def notes(self) -> list[str]:
        return self._normal.notes()


def _with_tails(engine: Engine, tails: Sequence[Tail]) -> Engine:
    """They are those of the same model in another form."""
    groups = {group.factor.name: group for group in engine.form.groups}
    return replace(engine, tails=[Tail(tail.name, engine.form, groups.get(tail.owner or "")) for tail in tails])


def _read_method(engine: Any, options: Fields) -> str:
    """By default the most accurate one that suits the model. Laplace's approximation is that of a GLMM's rows."""
    if options["quadrature"] not in (None, 1):
        raise ValueError("a number of nodes is for normal effects; leave quadrature out")
    methods = ["ep"]
    if engine.family.is_generalised:
        methods = ["quadrature"] * (engine.form.widths == [1] and not engine.tails[0].is_related) + ["ep", "laplace"]
        methods = ["laplace"] if options["quadrature"] or engine.form.predictors else methods
    method = as_choice(
        "the method of this model with heavy-tailed effects", options["method"] or "ml", ["ml", *methods]
    )
    if method == "ml" and not options["quadrature"] and methods[0] != "quadrature" and engine.family.is_count:
        _refuse_one_sided_levels(engine, methods[0])
    return methods[0] if method == "ml" else method


def _refuse_one_sided_levels(engine: Any, method: str) -> None:
    """A level with no events bounds its effect from one side only, which a Gaussian site takes for lighter tails."""
    observed = engine.response.observed
    for tail in engine.tails:
        factor = tail.group.factor
        codes = factor.codes[: len(observed.events)]
        events, trials = np.bincount(codes, observed.events), np.bincount(codes, observed.trials)
        share = np.mean((events == 0) | ((events == trials) & engine.family.distribution.has_trials), where=trials > 0)
        if share > _MOST_ONE_SIDED:
            raise ValueError(
                f"{share:.0%} of the levels of {factor.name} have no events or only events, so fit() would overstate "
                f"the scale and the df of their heavy-tailed effects; use sample(), or fit({method!r}) to accept that"
            )


def _coordinate(least: float, value: float) -> float:
    return value if least == -np.inf else math.log(value - least)
