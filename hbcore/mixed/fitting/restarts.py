"""The search for the highest of a likelihood's maxima.

There can be several when a factor has few levels, when the estimate is on the boundary, when independent terms have
nearly collinear columns, as in (year || g), when the levels with little data disagree with the rest, or when a slope
within the levels differs from that between them.
"""

import math
from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import chain, islice

import numpy as np

from hbcore._native.fitting.laplace import Laplace
from hbcore._native.fitting.mixed_objective import MixedObjective
from hbcore.formula.structures import LOW_RANK
from hbcore.mixed.form.predictors import MEAN, predictor_of
from hbcore.mixed.parameters.chart import Chart, Root
from hbcore.mixed.parameters.table import Matrix, ParameterTable, hyperparameters_of, triangle, unpack

End = tuple[np.ndarray, float, float]  # a point, its value, and the gain that a further step promises

_FEW_LEVELS = 10
_COLLINEAR = 10  # variance inflation
_MOST_RESTARTS = 16
_STALLED, _CREEPING = 20, 200  # evaluations in a search that gave up, and in one that seemed to arrive
_GAIN_IN_ROOTS = 5e-7  # the tolerance after `_in_roots`, where rounding makes a smaller gain meaningless
_SMALL_GAIN = 1e-3
_PLAIN_CORRELATION = 25  # a gain in log-likelihood over independent residuals that leaves no doubt of its sign
_PLAIN_DISTANCE = 5  # the same for a GLMM's lone correlation, in standard errors from zero
_MOST_EVALUATIONS = 1000  # after which the searches of a GLMM, or on a chart, are creeping towards infinite variances
_MANY = 100  # affordable restarts, beyond which a model counts as cheap
_SLIGHT_MISFIT, _MISFIT = 0.06, 0.25  # see `MixedObjective.misfits`
_HAUSMAN = 0.25  # see `MixedObjective.hausman_statistics`
_LARGE = 60  # times a term's present variance plus the sampling variance of a level
_HUGE = 1000  # times that
_LARGE_ON_LINK = 30  # a variance beyond which a GLMM's outcomes are all but certain
_ROUGH_GAIN = 0.005  # for each level: a variance within about 15% of its maximum
_HOPELESS = 15  # of log-likelihood below the best, for a start at another range or correlation of a field
_ROUGHER = 100  # from one trial variance of a walk to the next
_ROUGH_FIELD_GAIN = 0.03
_ROUGH_LOADINGS = 0.01
_BUDGET = 3e6  # restarts times the nanoseconds of one factorisation


def maximise(table: ParameterTable, objective: MixedObjective, tolerance: float, cost: float) -> End:
    """As `objective.maximise`, which is left at the point returned. `cost` is that of one evaluation."""
    form = table.form
    best = local_maximum(table, objective, tolerance, None)
    if _is_spike(table, best):  # other starts would only find other spikes
        return best
    has_full_rank, misfits = objective.ranks() == form.widths, objective.misfits()
    # A large variance costs half a log for each level, and frees beta to follow the slope within the levels.
    limit = _HAUSMAN * getattr(objective, "variance", 1)
    is_plain = has_full_rank and not (objective.chart or table.fields)
    for place, gap in enumerate(objective.hausman_statistics()):
        misfits[place] = math.inf if gap > limit else misfits[place]
        is_plain &= misfits[place] <= _SLIGHT_MISFIT and form.inflations[place] <= _COLLINEAR
    if is_plain and table.fewest_levels >= _FEW_LEVELS:  # as for most refits; no test below would ask for a restart
        return best
    restarts = _Restarts(table, objective, cost, best)
    for start in chain(restarts.on_chart(), restarts.rougher(), restarts.scattered(), restarts.by_term(misfits)):
        # Loadings take most of their steps near the top, so their search is finished only if it passes the best.
        if objective.chart and objective.chart.low_rank:
            start, value, _ = restarts.roughly(_ROUGH_LOADINGS, start)
            if value <= restarts.best[1]:
                continue
        end = local_maximum(table, objective, tolerance, start)
        restarts.is_at_best = _is_higher(table, end, restarts.best)
        restarts.best = end if restarts.is_at_best else restarts.best
    if not restarts.is_at_best:
        objective.maximise(np.inf, restarts.best[0])
    return restarts.best


class _Restarts:
    """Each generator yields the starts from which a search is worth finishing, given the `best` end so far."""

    def __init__(self, table: ParameterTable, objective: MixedObjective, cost: float, best: End) -> None:
        self._table, self._objective, self.best, self.is_at_best = table, objective, best, True
        self._has_lost_rank, self._has_sigma = (
            objective.ranks() != table.form.widths,
            not isinstance(objective, Laplace),
        )
        self._affordable = int(_BUDGET / (cost + 30 * table.n_of_terms**3 + 1))

    def roughly(self, gain: float, start: np.ndarray) -> End:
        self.is_at_best = False
        return self._objective.maximise(gain, start)

    @property
    def _is_creeping(self) -> bool:
        return self._objective.n_evaluations > _MOST_EVALUATIONS and (
            not self._has_sigma or bool(self._objective.chart)
        )

    def on_chart(self) -> Iterator[np.ndarray]:
        table, objective = self._table, self._objective
        if not (objective.chart and (self._affordable or self._has_lost_rank)):
            return
        for start in _other_correlations(objective, self.best):
            if not table.hyperplaces or any(matrix.held for matrix in table.matrices):
                yield start
            elif self.roughly(np.inf, start)[1] > self.best[1] - _HOPELESS:
                end = self.roughly(_ROUGH_FIELD_GAIN, start)
                if _is_higher(table, end, self.best):
                    yield end[0]

    def rougher(self) -> Iterator[np.ndarray]:
        for start in _rougher_walks(self._table, self.best[0]):
            self.is_at_best = False
            if _is_higher(self._table, (start, self._objective.value(start), 0), self.best):
                yield start

    def scattered(self) -> Iterator[np.ndarray]:
        form, size = self._table.form, self._table.n_of_terms
        collinear = max(form.inflations, default=0) > _COLLINEAR
        has_few_levels = any(g.factor.n_levels < _FEW_LEVELS and not g.factor.is_smooth for g in form.groups)
        if collinear or self._has_lost_rank or has_few_levels:
            count = max(min(_MOST_RESTARTS, 3 * size - 1, self._affordable), 2 * collinear)
            for start in _first_starts(tuple(form.widths), tuple(form.inflations), count):
                if not self._is_creeping:
                    yield np.concatenate([start, self.best[0][size:]])

    def by_term(self, misfits: list[float]) -> Iterator[np.ndarray]:
        table, affordable, is_cheap = self._table, self._affordable, self._affordable > _MANY
        for matrix, sampling, misfit in zip(table.terms, self._objective.sampling_variances(), misfits, strict=True):
            # A large variance in any predictor but the mean flattens the mode, and Laplace's approximation fails there.
            # A term of low rank has had starts of its own.
            if matrix.is_held or predictor_of(matrix.columns[0]) != MEAN or matrix.structure in LOW_RANK:
                continue
            assert matrix.group
            is_doubtful = misfit > (_SLIGHT_MISFIT if is_cheap else _MISFIT) or (is_cheap and math.isnan(misfit))
            is_doubtful |= affordable > 0 and table.n_of_terms > 1 and matrix.group.factor.n_levels < _FEW_LEVELS
            has_directions = len(matrix.columns) > 1 and (self._has_sigma or not matrix.structure)
            if not (is_doubtful or (misfit > _SLIGHT_MISFIT and has_directions)):
                continue
            term, column_by_column = _Term(matrix, sampling), is_doubtful and affordable > 0 and not matrix.structure
            for covariance in term.departures(self.best[0], is_doubtful, column_by_column, self._has_sigma):
                if self._is_creeping:
                    return
                start = self.best[0].copy()
                start[term.entries] = covariance
                point, value, _ = self.roughly(_ROUGH_GAIN * term.n_levels, start)
                if value > self.best[1] or not term.is_alike(point, self.best[0]):
                    yield point


def _is_spike(table: ParameterTable, end: End) -> bool:
    """Whether a search gave up where the mode of a likelihood that is not log-concave becomes flat.

    Laplace's approximation rises without limit there, or jumps to another mode.
    """
    return bool(table.form.predictors) and end[2] > _SMALL_GAIN


def _is_higher(table: ParameterTable, end: End, best: End) -> bool:
    return end[1] > best[1] + 1e-6 and not _is_spike(table, end)


def _rougher_walks(table: ParameterTable, point: np.ndarray) -> Iterator[np.ndarray]:
    """Quick waves in a long series make a maximum at a far greater variance, which no slope at a small one shows."""
    for matrix in table.fields:
        if not (matrix.held or hyperparameters_of(table.form, matrix.group)) and len(matrix.columns) == 1:
            start = point.copy()
            while (variance := _ROUGHER * max(start[matrix.entries].item(), 1)) < table.stiffness(matrix):
                start = start.copy()
                start[matrix.entries] = variance
                yield start


def _other_correlations(objective: MixedObjective, best: End) -> Iterator[np.ndarray]:
    """A structure's likelihood can have a maximum at each sign of its correlation, and another at no variance."""
    chart = objective.chart
    if not (chart.low_rank or (chart.upper < np.inf).any()):
        return
    z = chart.locate(best[0])
    if chart.table.form.records and not any(matrix.held for matrix in chart.table.terms):
        gain = best[1] - chart.value(objective, chart.restarted(z, 0))
        objective.maximise(np.inf, best[0])
        if gain > _PLAIN_CORRELATION:
            return
    bounded = np.flatnonzero(chart.upper < np.inf)
    if isinstance(objective, Laplace) and len(bounded) == 1 and not chart.low_rank and (z > chart.lower).all():
        chart.value(objective, z)
        variance = np.linalg.pinv(np.nan_to_num(chart.derivatives(objective, True)[1])).diagonal()[bounded]
        if 0 < variance < (z[bounded] / _PLAIN_DISTANCE) ** 2 and z[bounded] < 0.99 and not chart.table.hyperparameters:
            return
    for share in (0.9, -0.6):
        yield chart.point(chart.restarted(z, share))


def local_maximum(table: ParameterTable, objective: MixedObjective, tolerance: float, start: np.ndarray | None) -> End:
    """The nearest maximum, by Newton's method and, if that stalls, by BFGS."""
    before = objective.n_evaluations
    end = objective.maximise(tolerance, start)
    slow = objective.n_evaluations - before > (_STALLED if end[2] > tolerance else _CREEPING)
    if not (slow and table.terms and np.isfinite(end[1])) or _is_spike(table, end) or objective.most_steps:
        return end
    start, (point, value, gain) = end[0], _in_roots(table, objective, end[0])
    end = objective.maximise(max(tolerance, _GAIN_IN_ROOTS), point)
    if not np.isfinite(end[1]):  # the variances are running away, beyond where the likelihood can be computed
        return objective.maximise(np.inf, start)
    # The roots cannot see a gain from a higher rank. Newton's steps can, but here they promise more than there is.
    return (*end[:2], min(end[2], gain + max(end[1] - value, 0))) if end[2] < _SMALL_GAIN else end


def _in_roots(table: ParameterTable, objective: MixedObjective, point: np.ndarray) -> End:
    """BFGS in the matrices' roots, for when Newton's steps creep.

    Where a matrix has lost rank and its levels are measured almost exactly, the average information overstates by far
    the cost of turning it. In the roots such a turn is smooth, and BFGS learns its curvature.
    """
    from scipy.optimize import minimize

    def free(matrix: Matrix) -> Root:
        values, axes = np.linalg.eigh(unpack(point[matrix.entries]))
        return Root(matrix.entries, axes * np.sqrt(np.maximum(values, 0)), np.eye(axes.size))

    def loss(x: np.ndarray) -> tuple[float, np.ndarray]:
        z, slopes = chart.folded(x)
        if not np.isfinite(value := chart.value(objective, z)):
            return np.inf, 0 * x
        gradient = chart.derivatives(objective, False)[0]
        return (-value, -gradient * slopes) if np.isfinite(gradient.sum()) else (np.inf, 0 * x)

    unit, floor = objective.chart.units if objective.chart else (1.0, 0.0)
    chart = Chart(table, objective, unit, floor, free)
    with np.errstate(all="ignore"):
        best = minimize(loss, chart.unfolded(chart.locate(point)), jac=True, options={"maxiter": 500})
    return chart.point(chart.folded(best.x)[0]), -best.fun, abs(best.jac @ best.hess_inv @ best.jac) / 2


class _Term:
    def __init__(self, matrix: Matrix, sampling_variance: float) -> None:
        assert matrix.group
        self.entries, self.to_user, self.sampling_variance = matrix.entries, matrix.to_user, sampling_variance
        self.diagonal = _diagonal(len(matrix.columns))  # the places of its variances among its entries
        self.n_levels = matrix.group.factor.n_levels

    def departures(
        self, point: np.ndarray, is_doubtful: bool, column_by_column: bool, has_sigma: bool
    ) -> Iterator[np.ndarray]:
        """Covariances to start from: large in every direction, large in one of the formula's columns, and zero.

        A large variance lets a term stand in for a fixed effect that the formula lacks, or absorb outlying levels.
        """
        own, k = point[self.entries], len(self.diagonal)
        largest = max(self._variances(point))
        large = _LARGE * (largest + self.sampling_variance)
        if not has_sigma:
            if largest > _LARGE_ON_LINK:
                return
            large = min(large, _LARGE_ON_LINK)
        raised = own.copy()
        raised[self.diagonal] += large
        yield raised
        if column_by_column and has_sigma:  # sigma may be tiny beside the effects
            raised[self.diagonal] += _HUGE * large
            yield raised
        if column_by_column and k > 1:
            for direction in [*np.linalg.inv(self.to_user).T, *(np.eye(k) if self.n_levels < _FEW_LEVELS else [])]:
                along = np.outer(direction, direction) / (direction @ direction)
                yield (0.01 * np.eye(k) + max(3 * large, 1000 * has_sigma) * along)[triangle(k)]
        if is_doubtful and own.any():
            yield 0 * own

    def is_alike(self, point: np.ndarray, other: np.ndarray) -> bool:
        """Whether the variances are so near that the points lie on one hill."""
        pairs = zip(self._variances(point), self._variances(other), strict=True)
        return all(abs(a - b) < min(a, b) + self.sampling_variance / math.sqrt(self.n_levels) for a, b in pairs)

    def _variances(self, point: np.ndarray) -> list[float]:
        return point[self.entries][self.diagonal].tolist()


@cache
def _diagonal(k: int) -> np.ndarray:
    return np.cumsum(np.arange(1, k + 1)) - 1


@lru_cache(maxsize=16)
def _first_starts(widths: tuple[int, ...], inflations: tuple[float, ...], count: int) -> list[np.ndarray]:
    return list(islice(_starts(widths, inflations), count))


def _starts(widths: tuple[int, ...], inflations: tuple[float, ...]) -> Iterator[np.ndarray]:
    """All variances large, then all small, then a fixed scatter of sizes and directions."""
    unit = [v * (a == b) for k, v in zip(widths, inflations, strict=True) for a in range(k) for b in range(a + 1)]
    for size in (10, 0.02):
        yield size * np.array(unit)
    generator = np.random.default_rng(0)
    while True:
        roots = [generator.normal(size=(k, k + 1)) * np.exp(generator.normal(-1, 2, k + 1)) for k in widths]
        yield np.concatenate([(root @ root.T)[triangle(len(root))] for root in roots])
