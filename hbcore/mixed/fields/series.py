"""`ar1(t)` and `ar1(t, g)`: one stationary autoregression, or one for each level of g, at any times."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from hbcore._native.terms.precision import Precision
from hbcore._native.terms.serial import Serial
from hbcore.formula import GroupingFactor
from hbcore.formula.factor import Finder, plain
from hbcore.mixed.fields.field import ContinuousField
from hbcore.mixed.fields.hyperparameter import Hyperparameter, Tabulated
from hbcore.mixed.fields.times import check_times, elapsed, typical_gap

_RATE = np.log(2) / np.sqrt(-np.log(0.75))  # gives P(|phi| > 0.5) = 1/2
_HIGHEST = 1 - 1e-7  # of a search


class Series(ContinuousField):
    """`phi` is the correlation at a typical gap. It may be negative if all the gaps are whole multiples of that.

    A point is the number of its series, and its time in typical gaps.
    """

    def __init__(self, factor: GroupingFactor, graph: Any = None) -> None:
        check_times(factor.variable_levels[0], factor.name)
        self.factor, self._gap, self.has_replicates = factor, 1.0, len(factor.variable_levels) > 1
        points, places = np.unique(self.coordinates(self.columns), axis=0, return_inverse=True)
        gaps, first_gaps = _gaps(points), _gaps(points[np.bincount(places.ravel(), self.first_levels) > 0])
        if not len(gaps):
            raise ValueError(f"{factor.name} has only one time in each series, so it has no correlation to estimate")
        self._gap, self.places = typical_gap(first_gaps), places.ravel().astype(np.int32)
        self.points = points / [1, self._gap]
        may_alternate = _are_whole(first_gaps / self._gap)
        if may_alternate and not _are_whole(gaps / self._gap):
            raise ValueError(f"the new times of {factor.name} fall between the first steps, which its prior assumed")
        lowest, starts = (-1, (0.5, 0.95, -0.5)) if may_alternate else (0, (0.5, 0.95))
        words, limits = (
            "penalised complexity, with P(|phi| > 0.5) = 1/2",
            (max(_HIGHEST * lowest, 1e-9 + lowest), _HIGHEST),
        )
        self._phi = Hyperparameter("phi", (lowest, 1), limits, starts, partial(_prior, lowest), words, ridge=_ridge)
        self.part = self._precision(self.points)

    def coordinates(self, columns: Sequence[np.ndarray]) -> np.ndarray:
        levels, series = self.factor.variable_levels, np.zeros(len(columns[0]))
        if len(columns) > 1:
            series = Finder(plain(levels[1]))(plain(columns[1])).astype(float)
            new = np.flatnonzero(series < 0)
            series[new] = len(levels[1]) + np.unique(plain(columns[1])[new], return_inverse=True)[1]
        return np.column_stack([series, elapsed(levels[0], columns[0]) / self._gap])

    def _in_steps(self, gaps: np.ndarray) -> np.ndarray:
        return np.where(np.isclose(gaps, gaps.round(), 1e-6, 0), gaps.round(), gaps)

    def _precision(self, points: np.ndarray) -> Precision:
        return Serial(np.where(np.diff(points[:, 0]) == 0, self._in_steps(np.diff(points[:, 1])), np.inf), self._phi)

    def neighbours(self, targets: np.ndarray) -> np.ndarray:
        """Complex numbers sort by their real part first."""
        after = (self.points @ [1, 1j]).searchsorted(targets @ [1, 1j])
        return (after[:, None] + [-1, 0]).clip(0, len(self.points) - 1)

    def krige(self, targets: np.ndarray, neighbours: np.ndarray, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        gaps = self._in_steps((self.points[neighbours, 1] - targets[:, [1]]) * [-1, 1])
        exists = (self.points[neighbours, 0] == targets[:, [0]]) & (gaps >= 0)
        if theta[0] < 0 and (gaps != gaps.round())[exists].any():
            raise ValueError(f"{self.factor.name} has a negative correlation, so it has no value between its steps")
        r = np.where(exists, np.clip(theta[0], -1 + 1e-12, 1 - 1e-12) ** np.abs(gaps * exists), 0)
        across = 1 - np.square(r).prod(axis=1)
        return r * (1 - r[:, ::-1] ** 2) / across[:, None], (1 - r**2).prod(axis=1) / across

    def extended(self, targets: np.ndarray) -> tuple[Precision, np.ndarray]:
        points, places = np.unique(np.vstack([self.points, targets]), axis=0, return_inverse=True)
        return self._precision(points), places.ravel()


def _gaps(points: np.ndarray) -> np.ndarray:
    return np.diff(points[:, 1])[np.diff(points[:, 0]) == 0]


def _are_whole(steps: np.ndarray) -> bool:
    return np.allclose(steps, steps.round(), 1e-6, 0)


def _ridge(phi: float) -> tuple[float, float]:
    return -np.log1p(-(phi**2)), 2 * phi / (1 - phi**2)


def _prior(lowest: float) -> Tabulated:
    """Sorbye and Rue's (2017), from independence: the distance sqrt(-log(1 - phi^2)) is exponential."""
    x = np.arange(-12.05, 30, 0.1) if not lowest else np.arange(-30.05, 30.1, 0.1)
    share, rest = 1 / (1 + np.exp(-x)), 1 / (1 + np.exp(x))
    phi = lowest + (1 - lowest) * share
    squares = -np.log(4 * share * rest) if lowest else -np.where(x < 0, np.log1p(-(phi**2)), np.log(rest * (1 + phi)))
    return Tabulated(
        x[0], 0.1, np.log(np.abs(phi) * share * rest / np.sqrt(squares)) + squares - _RATE * np.sqrt(squares)
    )
