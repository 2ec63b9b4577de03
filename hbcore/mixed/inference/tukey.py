"""The studentised range of m means, for many degrees of freedom at once. SciPy takes 0.1 s for one quantile."""

from functools import cache

import numpy as np
from numpy.polynomial import Chebyshev
from scipy import interpolate, special

_WIDEST = 50.0  # a range of normals that no double can tell from impossible
_NODES = 24


@cache
def _log_normal_tail(m: int) -> interpolate.CubicSpline:
    """log P(range > w), by the trapezium rule over the largest value z: the others must not all be within w of it."""
    w = np.linspace(0, _WIDEST, 2001)[:, None]
    z = w / 2 + np.linspace(-9, 9, 181)
    with np.errstate(divide="ignore"):
        outside = -np.expm1((m - 1) * np.log1p(-special.ndtr(z - w) / special.ndtr(z)))
    density = m * np.exp(-z * z / 2) / np.sqrt(2 * np.pi) * special.ndtr(z) ** (m - 1)
    return interpolate.CubicSpline(w[:, 0], np.log(0.1 * (density * outside).sum(axis=1)))


def range_tail(q: np.ndarray, m: int, df: np.ndarray) -> np.ndarray:
    """P(range / s > q), averaging over log s by the trapezium rule."""
    df = np.minimum(df, 1e9)[:, None]
    x = np.linspace(-3.6, 1.6, 209)
    log_s = np.sinh(x) * 2 / np.sqrt(df)
    weights = np.exp(df * (log_s - np.expm1(2 * log_s) / 2)) * np.cosh(x)
    tails = np.exp(_log_normal_tail(m)(np.minimum(q[:, None] * np.exp(log_s), _WIDEST)))
    return np.minimum((weights * tails).sum(axis=1) / weights.sum(axis=1), 1)


def range_quantile(tail: float, m: int, df: np.ndarray) -> np.ndarray:
    """The q with P(range / s > q) = tail. Its logarithm is smooth in 1 / df, so many are interpolated from a few."""
    inverse = 1 / df
    known = inverse[~np.isnan(inverse)]
    if len(known) <= _NODES:
        return _bisect(tail, m, df)
    curve = Chebyshev.interpolate(lambda x: np.log(_bisect(tail, m, 1 / x)), _NODES, [known.min(), known.max() + 1e-3])
    return np.exp(curve(inverse))


def _bisect(tail: float, m: int, df: np.ndarray) -> np.ndarray:
    """Between the value for one pair and Bonferroni's bound."""
    low, high = (-np.sqrt(2) * special.stdtrit(df, tail / (2 * count)) for count in (1, m * (m - 1) / 2))
    for _ in range(26):
        middle = np.sqrt(low * high)
        short = range_tail(middle, m, df) > tail
        low, high = np.where(short, middle, low), np.where(short, high, middle)
    return np.sqrt(low * high)
