"""Coordinates z for the free parameters, their map to the optimiser's point, and the chain rule back.

An objective knows only whole covariance matrices. A structure or a held value confines the point to a surface, and a
chart of that surface serves the search, the observed information and the profiles, whatever the family.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from scipy.linalg import lapack

from hbcore._native.fitting.charted import Charted
from hbcore._native.fitting.laplace import Laplace
from hbcore._native.fitting.mixed_objective import MixedObjective
from hbcore._native.mme.iterative import IterativeLayout
from hbcore._native.terms.factors import Factors
from hbcore.mixed.form.standard import MOST_PARAMETERS
from hbcore.mixed.parameters.factors import factorise
from hbcore.mixed.parameters.ridges import Ridge, Straightened, on_ridge
from hbcore.mixed.parameters.table import Matrix, ParameterTable, hyperparameters_of, triangle, unpack

_SPACING = 1e-5  # of differences of a correlation matrix by theta
_LEAST_BEND = 1e-3  # of a rotation of loadings, as a share of the curvature of one of them
_SAMPLED, _REMEMBERED = 100, 100  # levels, and steps, that the curvature of loadings comes from
_WIDE = 7  # columns of a structure for each coordinate
_LEAST_LOG_VARIANCE = math.log(1e-11)  # of a standard sigma^2; below it the sum of squares is rounding
_DWARFING = 2e6  # a level's variance given its neighbours, over sigma^2
_FIRST_SHARE = 0.4  # of the way from no correlation to the greatest, where a search starts


class Part:
    """Coordinates for some `entries` of the point. In this base class they are those entries themselves.

    `variance` is sigma^2 in standard units, if the point is relative to it, and otherwise one.
    """

    def __init__(self, entries: Any, size: int, lower: Any = -np.inf, upper: Any = np.inf) -> None:
        self.entries, self.size = entries, size
        self.lower, self.upper = np.empty((2, size))
        self.lower[:], self.upper[:] = lower, upper

    def locate(self, values: np.ndarray, variance: float) -> np.ndarray:
        return values

    def implied_variance(self, values: np.ndarray) -> float | None:
        """That at which these relative values give a held sd, if there is one."""
        return None

    def values(self, z: np.ndarray, variance: float) -> np.ndarray:
        return z

    def pull(self, z: np.ndarray, variance: float) -> Callable[[np.ndarray], tuple[np.ndarray, Any]]:
        """From derivatives by the entries, along the first axis, to those by z and by the log of the variance."""
        return lambda slopes: (slopes, 0.0)


class Root(Part):
    """A free matrix as Lambda Lambda', where Lambda = origin + the sum of z times the `moves`.

    With `is_linear` the chain rule is that at the origin.
    """

    def __init__(self, entries: slice, origin: np.ndarray, moves: np.ndarray, is_linear: bool = False) -> None:
        super().__init__(entries, len(moves))
        self._origin, self._moves, self._is_linear = origin, moves.reshape(len(moves), origin.size), is_linear

    def locate(self, values: np.ndarray, variance: float) -> np.ndarray:
        return np.zeros(self.size)

    def root(self, z: np.ndarray, variance: float) -> np.ndarray:
        return self._origin + (z @ self._moves).reshape(self._origin.shape)

    def values(self, z: np.ndarray, variance: float) -> np.ndarray:
        root = self.root(z, variance)
        return (root @ root.T)[triangle(len(root))]

    def pull(self, z: np.ndarray, variance: float) -> Callable[[np.ndarray], tuple[np.ndarray, Any]]:
        root = self._origin if self._is_linear else self.root(z, variance)

        def back(slopes: np.ndarray) -> tuple[np.ndarray, float]:
            by_matrix = unpack(slopes)
            return self._moves @ ((by_matrix + np.diag(by_matrix.diagonal())) @ root).ravel(), 0.0

        return back


class Constant(Part):
    """A matrix that is wholly held."""

    def __init__(self, matrix: Matrix, unit: float, floor: float) -> None:
        assert matrix.held
        super().__init__(matrix.entries, 0)
        held, k = matrix.held.for_fit, len(matrix.columns)
        self._root = np.linalg.solve(unit * matrix.to_user, held.column_sds[:, None] * held.correlation_root)
        self._values, self._floor = (self._root @ self._root.T)[triangle(k)], floor and floor * np.eye(k)[triangle(k)]

    def implied_variance(self, values: np.ndarray) -> float | None:
        largest = self._values.argmax()
        return self._values[largest] / max(values[largest], 1e-300) if self._values[largest] else None

    def locate(self, values: np.ndarray, variance: float) -> np.ndarray:
        return values[:0]

    def root(self, z: np.ndarray, variance: float) -> np.ndarray:
        return self._root / math.sqrt(variance)

    def values(self, z: np.ndarray, variance: float) -> np.ndarray:
        return self._values / variance - self._floor

    def pull(self, z: np.ndarray, variance: float) -> Callable[[np.ndarray], tuple[np.ndarray, Any]]:
        return lambda slopes: (slopes[:0], self._values @ slopes / -variance)


class Structured(Part):
    """A matrix with a structure or with held parts: its free sds, relative to sigma, and then its free theta.

    Where the matrix is linear in the variances they replace the sds, which at zero would have no slope.
    """

    def __init__(self, matrix: Matrix, unit: float, floor: float) -> None:
        assert matrix.held
        held = self._held = matrix.held.for_fit
        covariance, k, self._is_term = held.covariance, held.covariance.k, bool(matrix.group)
        self._free_sds, self._free_theta = np.isnan(held.sds), np.isnan(held.correlations)
        self.n_sds, self._floor = int(self._free_sds.sum()), floor * np.eye(k)[triangle(k)]
        self._sd_of_column = np.arange(k) % covariance.n_sds
        self._members = (self._sd_of_column == np.flatnonzero(self._free_sds)[:, None]).astype(float)  # of each free sd
        self._is_held = ~self._free_sds[self._sd_of_column]
        sizes = np.linalg.norm(matrix.to_user, axis=1) * unit  # the user's sds for standard ones
        self._sizes = np.sqrt(np.bincount(self._sd_of_column, sizes**2) / np.bincount(self._sd_of_column))
        self._to_user = unit * matrix.to_user / self._sizes[self._sd_of_column, None]
        self._from_user = np.linalg.inv(self._to_user)
        self._power = 2 if covariance.n_sds == 1 or not held.correlations.any() else 1
        lower = np.r_[np.full(self.n_sds, floor ** (self._power / 2)), covariance.lowest[self._free_theta]]
        super().__init__(matrix.entries, len(lower), lower, np.where(np.arange(len(lower)) < self.n_sds, np.inf, 1))

    def _correlation_root(self, free: np.ndarray) -> np.ndarray:
        """NaN if a held correlation is out of reach."""
        if not len(free):
            return self._held.correlation_root
        theta = self._held.start.copy()
        theta[self._free_theta] = free
        _, root, log_jacobian = self._held.covariance.solve(theta, self._held.correlations)
        return root if log_jacobian > -np.inf else root * np.nan

    def _sds(self, z: np.ndarray, variance: float) -> np.ndarray:
        sds = self._held.sds / self._sizes / math.sqrt(variance)
        sds[self._free_sds] = z[: self.n_sds] ** (1 / self._power)
        return sds[self._sd_of_column]

    def _scaled(self, values: np.ndarray) -> np.ndarray:
        return self._to_user @ unpack(values + self._floor) @ self._to_user.T

    def implied_variance(self, values: np.ndarray) -> float | None:
        sds = np.nan_to_num(self._held.sds / self._sizes)
        return sds.max() ** 2 / max(self._scaled(values).diagonal()[sds.argmax()], 1e-300) if sds.any() else None

    def locate(self, values: np.ndarray, variance: float) -> np.ndarray:
        """Exact on the surface, and otherwise a point that is like the given one."""
        G, (a, b), held = self._scaled(values), self._held.covariance.pairs.T, self._held
        variances = np.maximum(G.diagonal(), 0)
        stated = np.where(
            self._free_theta, G[a, b] / (np.sqrt(variances[a] * variances[b]) + 1e-300), held.correlations
        )
        theta = held.covariance.solve(held.start, stated)[0][self._free_theta]
        if np.isnan(self._correlation_root(theta)).any():
            theta = held.start[self._free_theta]
        variances = (np.bincount(self._sd_of_column, variances) / np.bincount(self._sd_of_column))[self._free_sds]
        z = np.clip(np.r_[variances ** (self._power / 2), theta], self.lower, self.upper)
        z[self.n_sds :][np.abs(theta) > 1 - 1e-12] = theta[np.abs(theta) > 1 - 1e-12].round()
        return z

    def restarted(self, z: np.ndarray, share: float) -> np.ndarray:
        """With theta at this share of its range on one side of zero, and a term's variance in a row near 1/2."""
        theta = np.where(share > 0, 1, -self.lower[self.n_sds :]) * share
        if np.isnan(self._correlation_root(theta)).any():
            return z
        sds = np.full(self.n_sds, (0.5 / self._held.covariance.k) ** (self._power / 2))
        return np.r_[sds if self._is_term else z[: self.n_sds], theta]

    def root(self, z: np.ndarray, variance: float) -> np.ndarray:
        return self._from_user @ (self._sds(z, variance)[:, None] * self._correlation_root(z[self.n_sds :]))

    def values(self, z: np.ndarray, variance: float) -> np.ndarray:
        root = self.root(z, variance)
        return (root @ root.T)[triangle(len(root))] - self._floor

    def _correlations(self, theta: np.ndarray) -> np.ndarray:
        root = self._correlation_root(theta)
        return root @ root.T

    def _by_theta(self, theta: np.ndarray, R: np.ndarray) -> Iterator[np.ndarray]:
        """By differences, which are one-sided at the edge of what is feasible."""
        for j, (value, lowest) in enumerate(zip(theta.tolist(), self.lower[self.n_sds :].tolist(), strict=True)):
            step, ends, other = _SPACING * max(min(value - lowest, 1 - value), 1e-3), [], theta.copy()
            for end in (max(value - step, lowest), min(value + step, 1)):
                other[j] = end
                moved = self._correlations(other)
                ends.append((value, R) if math.isnan(moved[0, 0]) else (end, moved))
            yield (ends[1][1] - ends[0][1]) / (ends[1][0] - ends[0][0] + 1e-300)

    def pull(self, z: np.ndarray, variance: float) -> Callable[[np.ndarray], tuple[np.ndarray, Any]]:
        sds, theta = self._sds(z, variance), z[self.n_sds :]
        R, members, count = self._correlations(theta), self._members, self.n_sds
        changes = np.empty((len(z) + 1, *R.shape))  # by each of z, and by the variance
        # Each change is U R V + V R U for diagonal U and V, or else D (dR) D.
        changes[:count] = members[:, :, None] * R * (members[:, None] / 2 if self._power == 2 else sds)
        changes[-1] = (sds * self._is_held / -2)[:, None] * R * sds
        for j, change in enumerate(self._by_theta(theta, R)):
            changes[count + j] = sds[:, None] * change * sds / 2
        changes = changes + changes.mT
        jacobian = (self._from_user @ changes @ self._from_user.T)[:, triangle(len(R))]
        return lambda slopes: (jacobian[:-1] @ slopes, jacobian[-1] @ slopes)


class LowRank(Structured):
    """The loadings, row by row, and then any specific variances. A rotation of the loadings changes nothing."""

    def __init__(self, matrix: Matrix, unit: float, floor: float) -> None:
        super().__init__(matrix, unit, floor)
        assert isinstance(self._held.covariance, Factors)
        self._factors = factors = self._held.covariance
        self._shape, self.n_loadings = (factors.k, factors.rank), factors.k * factors.rank
        lower = np.r_[np.full(self.n_loadings, -np.inf), np.zeros(factors.k * factors.has_specific)]
        Part.__init__(self, matrix.entries, len(lower), lower)

    def locate(self, values: np.ndarray, variance: float) -> np.ndarray:
        loadings, specific = factorise(self._scaled(values), self._factors)
        return np.r_[loadings.ravel(), np.where(specific > 1e-9 * specific.max(), specific, 0)][: self.size]

    def restarted(self, z: np.ndarray, share: float) -> np.ndarray:
        """At loadings that look random, and differ with the share."""
        loadings = np.sin(share * np.arange(1.0, self.n_loadings + 1) ** 2) / math.sqrt(self.n_loadings)
        return np.r_[loadings, np.full(self.size - self.n_loadings, 0.25 / self._shape[0])]

    def along(self, slopes: np.ndarray) -> np.ndarray:
        """A start with loadings in the directions in which the likelihood rises most."""
        z = self.restarted(slopes, 0)
        z[: self.n_loadings] = np.linalg.eigh(self._by_matrix(slopes))[1][:, : -self._shape[1] - 1 : -1].ravel()
        return z

    def root(self, z: np.ndarray, variance: float) -> np.ndarray:
        specific = (
            np.diag(np.sqrt(z[self.n_loadings :])) if self._factors.has_specific else np.zeros(self._to_user.shape)
        )
        wide = self._from_user @ np.hstack([z[: self.n_loadings].reshape(self._shape), specific])
        return np.linalg.qr(wide.T).R.T

    def values(self, z: np.ndarray, variance: float) -> np.ndarray:
        loadings = self._from_user @ z[: self.n_loadings].reshape(self._shape)
        G = loadings @ loadings.T
        if self._factors.has_specific:
            G += self._from_user * z[self.n_loadings :] @ self._from_user.T
        return G[triangle(len(G))]

    def _by_matrix(self, slopes: np.ndarray) -> np.ndarray:
        """From derivatives by the entries, on the first axis, to twice those by the scaled matrix, on the last."""
        k = self._shape[0]
        lower = np.zeros((*slopes.shape[1:], k, k))
        lower[..., triangle(k)] = slopes.T
        return self._from_user.T @ (lower + lower.mT) @ self._from_user

    def pull(self, z: np.ndarray, variance: float) -> Callable[[np.ndarray], tuple[np.ndarray, Any]]:
        def back(slopes: np.ndarray) -> tuple[np.ndarray, float]:
            by_matrix = self._by_matrix(slopes)
            by_loadings = (by_matrix @ z[: self.n_loadings].reshape(self._shape)).reshape(*slopes.shape[1:], -1)
            both = np.concatenate([by_loadings, by_matrix.diagonal(axis1=-2, axis2=-1) / 2], axis=-1)
            return both.T[: self.size], 0.0

        return back

    def information(self, z: np.ndarray, blocks: np.ndarray) -> np.ndarray:
        """Fisher's, as if the term were alone in a normal model whose levels have these blocks Z'WZ."""
        loadings, (k, d), sample = z[: self.n_loadings].reshape(self._shape), self._shape, len(blocks) // _SAMPLED + 1
        B = self._from_user.T @ blocks[::sample] @ self._from_user
        if self._factors.has_specific:
            B = np.linalg.solve(np.eye(k) + B * z[self.n_loadings :], B)
        across = B @ loadings
        PL = across @ np.linalg.inv(np.eye(d) + loadings.T @ across)  # P = Z' inv(V) Z, times the loadings
        P = B - PL @ across.mT
        among = np.tensordot(P, loadings.T @ PL, (0, 0)).transpose(0, 2, 1, 3)
        among = (among + np.tensordot(PL, PL, (0, 0)).transpose(0, 3, 2, 1)).reshape(k * d, -1)
        beside = np.einsum("lac,lcb->abc", P, PL).reshape(k * d, k)
        whole = np.block([[among, beside], [beside.T, np.square(P).sum(axis=0) / 2]])[: self.size, : self.size]
        whole = (whole + np.diag(_LEAST_BEND * whole.diagonal() + 1e-8)) * len(blocks) / len(B)
        return _made_positive(whole) if lapack.dpotrf(whole)[1] else whole


def structured_part(matrix: Matrix, unit: float = 1.0, floor: float = 0.0) -> Structured:
    assert matrix.held
    return (LowRank if isinstance(matrix.held.covariance, Factors) else Structured)(matrix, unit, floor)


class Chart:
    """z lists the free matrices, then the other parts, and last log sigma^2 if that is free but cannot be profiled.

    `unit` is a standard effect in the user's units. `floor` is what the objective adds to the residuals' variances.
    `free` makes the part for a free matrix from its entries; without it they are coordinates as they are.
    """

    def __init__(
        self,
        table: ParameterTable,
        objective: MixedObjective,
        unit: float = 1.0,
        floor: float = 0.0,
        free: Callable[[Matrix], Part] | None = None,
    ) -> None:
        self.table, self.units = table, (unit, floor)
        widths, n = objective.dimensions()
        self._base, held = np.zeros(n), table.held_in_point
        self._base[list(held)] = list(held.values())

        def part_of(matrix: Matrix) -> Part:
            if matrix.held:
                return (Constant if matrix.is_held else structured_part)(matrix, unit, 0.0 if matrix.group else floor)
            return free(matrix) if free else Part(matrix.entries, matrix.entries.stop - matrix.entries.start)

        self.of_matrix = {matrix: part_of(matrix) for matrix in table.matrices}
        self.widths = [len(matrix.columns) for matrix in table.matrices if not matrix.held]
        self.parts = [part for matrix, part in sorted(self.of_matrix.items(), key=lambda item: bool(item[0].held))]
        self._structured = [part for part in self.parts if isinstance(part, Structured)]
        self.low_rank = [part for part in self.parts if isinstance(part, LowRank)]
        rest = np.array(
            [place for place in [*table.hyperplaces.values(), *range(table.n_packed, n)] if place not in held], int
        )
        n_positive = len(widths) - len(table.matrices) - len(table.hyperplaces)
        self.rest = Part(rest, len(rest), np.where(rest < table.n_packed + n_positive, 0, -np.inf))
        for scalar in table.scalars:
            if scalar.limits:
                own = rest == table.places[scalar.name]
                self.rest.lower[own], self.rest.upper[own] = scalar.limits
        self._hyperparameters = [each for name, each in table.hyperparameters.items() if name not in table.held]
        for i, each in enumerate(self._hyperparameters):  # they come first among the rest
            self.rest.lower[i], self.rest.upper[i] = map(each.to_point, each.limits)
        self.parts.append(self.rest)

        self._states_variance = table.has_lone_sigma and table.fixes_scale
        self.has_variance = self._states_variance and "sigma" not in table.held
        is_held = self._states_variance and not self.has_variance
        self._variance = (table.held["sigma"] / unit) ** 2 / table.form.mean_weight if is_held else 1.0
        ends = list(accumulate(part.size for part in self.parts))
        self.spans = {part: slice(end - part.size, end) for part, end in zip(self.parts, ends, strict=True)}
        self.size = ends[-1] + self.has_variance
        self._entries = None  # of the point, if z is merely some of them
        if not self.has_variance and all(type(part) is Part for part in self.parts):
            self._entries = np.concatenate([np.arange(n)[part.entries] for part in self.parts])
        self.lower = np.concatenate([*(part.lower for part in self.parts), [_LEAST_LOG_VARIANCE] * self.has_variance])
        self.upper = np.concatenate([*(part.upper for part in self.parts), [np.inf] * self.has_variance])
        for matrix in table.fields if self.has_variance else ():
            if matrix.is_held and table.can_replace_residuals(matrix):  # stop before rounding hides sigma
                most = _DWARFING * table.stiffness(matrix)
                self.lower[-1] = math.log(max(min(self._held_variance(matrix), 1) / most, math.exp(self.lower[-1])))

        # The average information takes a solve for every entry of a matrix, which a wide structure does not repay.
        widest = max((len(matrix.columns) for matrix in table.terms if matrix.structure), default=0)
        is_wide = widest > _WIDE * (self.size - len(rest)) or table.n_packed > MOST_PARAMETERS
        self._by_differences = is_wide and not isinstance(table.form.layout, IterativeLayout)
        self._by_differences |= getattr(objective, "lacks_curvature", False)
        self._kept: tuple[np.ndarray, np.ndarray] | None = None
        self._path = deque[tuple[np.ndarray, np.ndarray]](maxlen=_REMEMBERED)

    @property
    def has_curvature(self) -> bool:
        """Whether the objective's own serves, through the chain rule."""
        return not (self.low_rank or self._by_differences)

    def _held_variance(self, matrix: Matrix) -> float:
        """The largest of a matrix that is wholly held, in standard units."""
        return float(self.of_matrix[matrix].values(np.empty(0), 1.0).max())

    def variance(self, z: np.ndarray) -> float:
        return math.exp(min(max(z[-1], -100), 100)) if self.has_variance else self._variance

    def locate(self, point: np.ndarray) -> np.ndarray:
        variance = self._variance
        if self.has_variance:  # the response has a standard variance of one, so a far greater sigma is no start
            implied = (part.implied_variance(point[part.entries]) for part in self.parts)
            variance = next(each for each in implied if each is not None)
            variance = max(variance, math.exp(self.lower[-1])) if variance < 100 else 1.0
        located = [part.locate(point[part.entries], variance) for part in self.parts]
        return np.concatenate([*located, [math.log(variance)] * self.has_variance])

    def point(self, z: np.ndarray) -> np.ndarray:
        point = self._base.copy()
        if self._entries is not None:
            point[self._entries] = z
            return point
        for part, span in self.spans.items():
            point[part.entries] = part.values(z[span], self.variance(z))
        return point

    def roots(self, z: np.ndarray) -> list[np.ndarray]:
        """Each factor's standard root, from a chart whose free matrices are `Root`s."""
        roots = [np.zeros_like(group.to_user) for group in self.table.form.by_size]
        for matrix in self.table.terms:
            part: Any = self.of_matrix[matrix]
            roots[matrix.index][matrix.span, matrix.span] = part.root(z[self.spans[part]], self.variance(z))
        return roots

    def place(self, objective: Any, z: np.ndarray) -> np.ndarray:
        """Tell the objective what sigma is, and return the point."""
        self._latest = z
        if self._states_variance:
            objective.stated_variance = self.variance(z)
        return self.point(z)

    def value(self, objective: MixedObjective, z: np.ndarray, exact: bool = False) -> float:
        if not self.has_curvature:  # secants and differences need exact slopes, and the information on beta
            objective.slack = 0  # type: ignore[attr-defined]
        point = self.place(objective, z)
        return objective.value(point, exact) if np.isfinite(point).all() else -np.inf

    def derivatives(self, objective: Any, with_curvature: bool) -> tuple[np.ndarray, Any]:
        """At the latest `value`: the gradient by z and, if asked, the Gauss-Newton curvature."""
        if with_curvature and self.low_rank:
            gradient = self.derivatives(objective, False)[0]
            return gradient, self._by_secants(objective, self._latest, gradient)
        if with_curvature and self._by_differences:
            gradient = self.derivatives(objective, False)[0]
            return gradient, self._differenced(objective, self._latest, gradient)
        back, (gradient, curvature) = self.chain_rule(self._latest), objective.derivatives(with_curvature)
        if self.has_variance:
            slope, row = objective.by_log_variance()
            gradient = np.append(gradient, slope)
            curvature = np.block([[curvature, row[:-1, None]], [row]]) if with_curvature else None
        return back(gradient), back(back(curvature).T) if with_curvature else None

    def chain_rule(self, z: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """From derivatives by the point, and then by any log of the variance, to those by z; along the first axis."""
        if self._entries is not None:
            return partial(np.ndarray.take, indices=self._entries, axis=0)
        pulls = [(part.entries, part.pull(z[span], self.variance(z))) for part, span in self.spans.items()]

        def back(slopes: np.ndarray) -> np.ndarray:
            pulled = [pull(slopes[entries]) for entries, pull in pulls]
            last = [[slopes[-1] + sum(by_variance for _, by_variance in pulled)]] if self.has_variance else []
            return np.concatenate([by_z for by_z, _ in pulled] + last)

        return back

    def _differenced(self, objective: MixedObjective, z: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """Minus the Hessian, made positive. It is kept until z has moved by a standard error."""
        if self._kept and (moved := z - self._kept[0]) @ self._kept[1] @ moved < 1:
            return self._kept[1]
        self._kept = z, self._differences(objective, z, gradient)
        return self._kept[1]

    def _by_secants(self, objective: MixedObjective, z: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """Loadings are too many for differences, and the average information misjudges how they turn. So their
        `information` is corrected by the latest steps, in BFGS updates with Powell's damping.
        """
        if not self._kept:
            self._path.clear()
            self._kept = z, self._differences(objective, z, gradient)
        self._path.append((z, gradient))
        curvature, gram, root = self._kept[1].copy(), objective.cross_products(), _fixed_root(objective)
        curvature[len(z) - len(root) :, len(z) - len(root) :] = root @ root.T
        for matrix, part in self.of_matrix.items():
            if isinstance(part, LowRank):
                blocks, span = gram.part(matrix.index, matrix.index)[:, matrix.span, matrix.span], self.spans[part]
                curvature[span, span] = part.information(z[span], blocks)
        for (start, before), (end, after) in pairwise(self._path):
            expected, seen = curvature @ (step := end - start), before - after
            if (bend := step @ expected) > 0:
                seen += (expected - seen) * max(1 - 0.8 * bend / max(bend - step @ seen, 0.8 * bend), 0)
                curvature += seen[:, None] * (seen / (step @ seen)) - expected[:, None] * (expected / bend)
        return curvature

    def _differences(self, objective: MixedObjective, z: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """With zeros for any loadings."""
        root, curvature, is_left = _fixed_root(objective), np.zeros((len(z), len(z))), np.zeros(len(z), bool)
        count = len(z) - len(root)
        for part in self.low_rank:
            is_left[self.spans[part]] = True
        for i in np.flatnonzero(~is_left[:count]):
            step = 1e-3 * min(abs(z[i]) + 0.01, max(self.upper[i] - z[i], 0.01)) * (-1 if z[i] > 0.5 else 1)
            step *= -1 if not self.lower[i] <= z[i] + step <= self.upper[i] else 1
            self.value(objective, z + step * (np.arange(len(z)) == i))
            curvature[i] = (gradient - self.derivatives(objective, False)[0]) / step
        self.value(objective, z)
        self.derivatives(objective, False)
        curvature[count:] = np.c_[curvature[:count, count:].T, root @ root.T]  # a GLMM's beta needs no differences
        if self.low_rank:  # beta's block will change, and must leave the whole positive
            curvature[count:, :count] = curvature[:count, count:] = 0
        return _made_positive(curvature)

    def restarted(self, z: np.ndarray, share: float) -> np.ndarray:
        z = z.copy()
        for part in self._structured:
            z[self.spans[part]] = part.restarted(z[self.spans[part]], share)
        turn = 0 if share == _FIRST_SHARE else 1 if share > 0 else -1
        straight = Straightened(self, list(self._ridges()) if turn else [], {})
        z = straight.from_chart(z)
        for i, each in enumerate(self._hyperparameters, self.spans[self.rest].start):
            z[i] = each.to_point(each.starts[turn % len(each.starts)])
        z = straight.to_chart(z)
        if self.has_variance and self._hyperparameters:  # near zero, log sigma has no slope to come back by
            z[-1] = math.log(0.5)
        for matrix, place, each in self._with_ridges():
            if matrix.is_held:
                z[place] = on_ridge(each, z[place], self._held_variance(matrix))
        return z

    def maximise(
        self, objective: MixedObjective, tolerance: float, start: np.ndarray, is_guess: bool
    ) -> tuple[np.ndarray, float, float]:
        """What `MixedObjective.maximise` calls."""
        z, self._kept = self.locate(start), None
        if not self.size:
            return self.point(z), self.value(objective, z), 0.0
        if is_guess:
            z = self.restarted(z, _FIRST_SHARE)
            z[-1] = math.log(0.5) if self.has_variance else z[-1]
            if self.low_rank and math.isfinite(self.value(objective, self.restarted(z, 0))):
                slopes = objective.derivatives(False)[0]
                for part in self.low_rank:
                    z[self.spans[part]] = part.along(slopes[part.entries])
        if self.table.fields or self.table.with_ridges:
            straight = Straightened(self, list(self._ridges()), self._lone_variances)
            z, value, gain = Charted(objective, straight).maximise(tolerance, straight.from_chart(z))
            z = straight.to_chart(z)
        else:
            z, value, gain = Charted(objective, self).maximise(tolerance, z)
        return self.place(objective, z), value, gain

    def _with_ridges(self) -> Iterator[tuple[Matrix, int, Any]]:
        """Each free hyperparameter that has one, after its matrix and its place."""
        for matrix in self.table.terms if self._hyperparameters else []:
            for each in hyperparameters_of(self.table.form, matrix.group).values():
                if each.ridge and each in self._hyperparameters:
                    yield matrix, self.spans[self.rest].start + self._hyperparameters.index(each), each

    def _ridges(self) -> Iterator[Ridge]:
        for matrix, place, each in self._with_ridges():
            if not matrix.held:
                ends = (-math.inf, math.inf) if each.is_log else each.domain
                yield Ridge(self.spans[self.of_matrix[matrix]], place, each.ridge, ends)
        for scalar in self.table.with_ridges:
            place = self.spans[self.rest].start + self.rest.entries.tolist().index(self.table.places[scalar.name])
            ends = (-math.inf if self.lower[place] else -1, math.inf)  # a coordinate that starts at zero is odds
            for matrix in self.table.matrices[len(self.table.terms) :]:
                if not matrix.held and scalar.ridge:
                    yield Ridge(self.spans[self.of_matrix[matrix]], place, scalar.ridge, ends)

    @cached_property
    def _lone_variances(self) -> dict[int, float]:
        """By place, how large each field's may be. One that can fit every row stops before rounding hides sigma."""
        table = self.table
        return {
            self.spans[self.of_matrix[matrix]].start: _DWARFING * table.stiffness(matrix)
            if table.can_replace_residuals(matrix)
            else 1e40
            for matrix in table.fields
            if len(matrix.columns) == 1 and not matrix.held
        }

    def unfolded(self, z: np.ndarray) -> np.ndarray:
        """The inverse of `folded`."""
        with np.errstate(invalid="ignore"):
            angles = np.arcsin(np.clip(2 * (z - self.lower) / (self.upper - self.lower) - 1, -1, 1))
            return np.where(self.upper < np.inf, angles, np.where(self.lower > -np.inf, np.sqrt(z - self.lower), z))

    def folded(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """z and its slopes, from coordinates x that have no bounds: by a square, or by a sine."""
        z, slopes, half, both = x.copy(), np.ones(len(x)), self.lower > -np.inf, self.upper < np.inf
        z[half], slopes[half] = self.lower[half] + x[half] ** 2, 2 * x[half]
        radii = (self.upper[both] - self.lower[both]) / 2
        z[both], slopes[both] = self.lower[both] + radii * (1 + np.sin(x[both])), radii * np.cos(x[both])
        return np.minimum(z, self.upper), slopes


def _fixed_root(objective: MixedObjective) -> np.ndarray:
    """Of the information on the part of beta that is in the point."""
    return np.tril(objective.state()[1]) if isinstance(objective, Laplace) else np.empty((0, 0))


def _made_positive(curvature: np.ndarray) -> np.ndarray:
    """With the sizes of its eigenvalues."""
    if not np.isfinite(curvature).all():
        return curvature
    curvature = curvature * np.outer(curvature.diagonal() != 0, curvature.diagonal() != 0)
    scales = np.sqrt(np.abs(curvature.diagonal())) + 1e-200
    sizes, axes = np.linalg.eigh((curvature + curvature.T) / 2 / scales / scales[:, None])
    return (axes * np.maximum(np.abs(sizes), 1e-8) @ axes.T) * scales * scales[:, None]
