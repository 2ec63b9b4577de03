"""Rounded and repeated values in an autoregression.

Every step that rounding has made zero lies on the line x[t] = x[t - 1], so a density gains by narrowing there as rho
nears 1. The likelihood is instead the probability that the path runs through the intervals that round to the data. Each
interval is cut into cells, which are the states of a hidden Markov chain.
"""

from collections.abc import Callable

import numpy as np
from scipy.interpolate import CubicSpline
from scipy.ndimage import minimum_filter1d

_MOST_CELLS = 12
_KNOTS = 400
_LEAST_MOVES = 30  # that must stay on a grid before it is taken for more than chance
_BLOCK = 4096  # steps whose matrices are held at once


def on_grid(series: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The series with near ties made exact, and the width of each value's interval, or zeros if there is no grid."""
    values, which = np.unique(series, return_inverse=True)
    distinct = np.r_[True, np.diff(values) > 1e-12 * np.median(np.abs(values))]  # as 0.3 - 0.1 and 0.2 are not
    values, which = values[distinct], distinct.cumsum()[which] - 1
    if len(values) < 2:
        raise ValueError("x is constant, but for rounding error")
    spaces = np.diff(values)
    tick = np.median(spaces[spaces < 1.5 * spaces.min()])
    if np.abs(spaces / tick - np.rint(spaces / tick)).max() < 0.01:
        return values[which], np.full(len(series), tick)
    if len(values) > 0.75 * (1 + np.count_nonzero(np.diff(which))):
        return values[which], np.zeros(len(series))
    # The series keeps returning to the same values, so the grid is uneven, as for the logarithms of rounded prices.
    widths = minimum_filter1d(np.r_[spaces, spaces[-1]], 4)[which]
    return values[which], np.minimum(widths, 4 * np.median(widths))


def coarser_stretches(series: np.ndarray) -> np.ndarray:
    """The coarsest customary tick of the stretch around each value, or 0. Old records often have fewer digits."""
    found, moved = np.zeros(len(series)), np.r_[False, np.diff(series) != 0]
    decades = 10 ** (np.floor(np.log10(np.median(np.abs(np.diff(series))[moved[1:]]))) + np.arange(-2.0, 2))
    for tick in np.outer(decades, [1, 1.25, 2.5, 5, 6.25]).ravel():
        fits = np.abs(series / tick - np.rint(series / tick)) < 1e-3
        stretches = np.cumsum(~fits)
        found[fits & (np.bincount(stretches, moved & fits)[stretches] >= _LEAST_MOVES)] = tick
    return found


def stale(series: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """Which values are carried forward, as over a holiday: the repeats beyond those that rounding explains.

    A grid that is much finer than the steps makes a step of zero about as common as one of a tick up, or one down.
    """
    steps, found = np.abs(np.diff(series)), np.zeros(len(series), bool)
    grids = np.rint(np.log(widths[1:] + 1e-300))
    for grid in np.unique(grids):
        ties, moved = np.flatnonzero((grids == grid) & (steps == 0)) + 1, (grids == grid) & (steps > 0)
        one_tick = np.count_nonzero(moved & (steps < 1.5 * widths[1:]))
        if one_tick < moved.sum() / 4 and len(ties) > one_tick + 3 * one_tick**0.5:
            found[ties] = True
            found[ties[np.linspace(0, len(ties), one_tick // 2, endpoint=False).astype(int)]] = False
    return found


def count_cells(widths: np.ndarray, distances: np.ndarray) -> int:
    """For each interval, given the steps' distances from their centre. It is 0 if the rounding is too fine to matter.

    Cells of width w add about w^2 / 6 to the variance of a step.
    """
    tick, scale = np.quantile(widths, 0.9), 2.4 * np.quantile(distances, 0.25)
    return 0 if 20 * tick <= scale else int(np.ceil(_MOST_CELLS * tick / max(2 * scale, tick)))


def transitions(
    logpdf: Callable[[np.ndarray], np.ndarray], peak: float, rho: float, before: np.ndarray, after: np.ndarray
) -> np.ndarray:
    """The chances (pair, i, j) of a step from anywhere in cell i to cell j, given each pair's rows of cell edges.

    The innovation has its `peak`, of that width, at 0. The chances are second differences of its density's second
    integral, which is taken from the nearer end so that a tail keeps its digits.
    """
    middle = before.mean(axis=1, keepdims=True)
    sources = rho * middle + np.copysign(max(abs(rho), 1e-3), rho) * (before - middle)
    corners = after[:, None, :] - sources[:, :, None]
    low, high = np.arcsinh(np.array([corners.min(), corners.max()]) / peak)
    knots = peak * np.sinh(np.linspace(low, high, _KNOTS))
    density = np.exp(logpdf(knots))
    if not (np.isfinite(density).all() and np.all(np.diff(knots) > 0)):
        return np.zeros_like(corners[:, 1:, 1:])
    above = corners[:, 0, 0] > knots[density.argmax()]
    for side, own in ((1, ~above), (-1, above)):
        corners[own] = CubicSpline(side * knots[::side], density[::side]).antiderivative(2)(side * corners[own])
    return np.maximum(-np.diff(np.diff(corners, axis=1), axis=2) / np.diff(sources)[:, :, None], 1e-300)


def log_chance(first: np.ndarray, matrices: np.ndarray, order: np.ndarray) -> float:
    """The log of the sum of first @ matrices[order[0]] @ matrices[order[1]] @ ..., with neighbours multiplied first."""
    total = 0.0
    for start in range(0, len(order), _BLOCK):
        stack = matrices[order[start : start + _BLOCK]]
        while len(stack):
            sizes = np.einsum("kij->k", stack)
            stack /= sizes[:, None, None]
            total += np.log(sizes).sum()
            if len(stack) % 2:
                first, stack = first @ stack[0], stack[1:]
                total, first = total + np.log(first.sum()), first / first.sum()
            stack = stack[::2] @ stack[1::2]
    return float(total)
