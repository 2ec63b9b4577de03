"""The links, on arrays. `_native/families/links.pxd` has their derivatives for the likelihood."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from scipy import special

Function = Callable[[np.ndarray], np.ndarray]
NormalMean = Callable[[np.ndarray, np.ndarray], np.ndarray]

_STEP = 0.02  # of a table, whose relative error is then below 1e-8
_FEWEST = 2000  # values that repay one


class Link(NamedTuple):
    predictor: Function  # of a mean
    inverse: Function
    slope: Function  # of the inverse
    normal_mean: NormalMean  # of the inverse, for eta's mean and variance
    complement: Function | None = None  # one less the inverse, if that is a probability
    latent_variance: float | None = None  # of the error behind such a probability
    domain: tuple[float, float] = (-np.inf, np.inf)  # of eta; beyond it the mean stays at the edge of its range


def normal_mean(function: Function, centre: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """The mean of a smooth function of a normal variable, by the trapezium rule in steps of at most 0.4."""
    if not (sd := np.sqrt(variance)).any():
        return function(centre)
    nodes = np.linspace(-9, 9, 1 + int(np.clip(45 * np.max(sd, initial=0), 30, 2000)))
    weights = special.softmax(-(nodes**2) / 2)
    return np.asarray(sum(w * function(centre + node * sd) for node, w in zip(nodes, weights, strict=True)))


def _tabulated(mean: NormalMean) -> NormalMean:
    """The same, by cubic interpolation of its logarithm where many rows have one variance, as with new intercepts."""

    def found(centre: np.ndarray, variance: np.ndarray) -> np.ndarray:
        if np.ndim(centre) != 2 or centre.size < _FEWEST or np.shape(variance) != centre.shape:
            return mean(centre, variance)
        low, width = centre.min(axis=1, keepdims=True), np.ptp(centre, axis=1, keepdims=True)
        if not (low.min() > -500 and 2 * (width.max() / _STEP + 4) < centre.shape[1]) or np.ptp(variance, axis=1).any():
            return mean(centre, variance)
        count = int(width.max() / _STEP) + 1
        logs = np.log(mean(low + _STEP * np.arange(-1, count + 2), variance[:, :1])).ravel()
        steps = (centre - low) / _STEP
        cells = steps.astype(np.intp)
        t, cells = steps - cells, cells + (count + 3) * np.arange(len(centre))[:, None]
        first, second, third = (np.diff(logs, order) for order in (1, 2, 3))  # for Newton's form
        inner = (second / 2).take(cells) + (t + 1) * (third / 6).take(cells)
        return np.exp(logs[1:].take(cells) + t * (first[1:].take(cells) + (t - 1) * inner))

    return found


def _lognormal_mean(centre: np.ndarray, variance: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.exp(centre + variance / 2)


def _logit_normal_mean(centre: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """The logistic distribution is a scale mixture of normals (Stefanski, 1991), so this is a mixture of probits.

    Far in the lower tail that loses its relative accuracy. There expit(x) = exp(x) expit(-x) gives a reflection.
    """
    far = centre < -variance / 2
    reflected, total = np.where(far, -centre - variance, centre), np.zeros(centre.shape)
    for square, weight in zip(*_logistic_mixture(), strict=True):
        total += weight * special.ndtr(reflected / np.sqrt(square + variance))
    return total * np.exp(np.where(far, centre + variance / 2, 0))


@cache
def _logistic_mixture() -> tuple[np.ndarray, np.ndarray]:
    """Variances (2 k)^2 and their weights, by the trapezium rule in log k for Kolmogorov's distribution of k."""
    k, j = np.exp(np.arange(-1.2, 1.3, 0.2)), np.arange(1, 30)[:, None]
    weights = k**2 * np.sum((-1.0) ** (j - 1) * j**2 * np.exp(-2 * (j * k) ** 2), axis=0)
    return 4 * k**2, weights / weights.sum()


def _hazard(eta: np.ndarray) -> np.ndarray:
    return np.exp(np.minimum(eta, 700))


def _gumbel_cdf(eta: np.ndarray) -> np.ndarray:
    return -np.expm1(-_hazard(eta))


def _bounded(
    predictor: Function, inverse: Function, slope: Function, domain: tuple[float, float], is_chance: bool = False
) -> Link:
    def held(eta: np.ndarray) -> np.ndarray:
        return inverse(np.clip(eta, domain[0] + 1e-70, domain[1]))

    def slope_within(eta: np.ndarray) -> np.ndarray:
        own = np.clip(eta, domain[0] + 1e-70, domain[1])
        return np.where(own == eta, slope(own), 0)

    complement = (lambda eta: 1 - held(eta)) if is_chance else None
    return Link(predictor, held, slope_within, partial(normal_mean, held), complement, None, domain)


def _reciprocal(eta: np.ndarray) -> np.ndarray:
    return np.where(eta <= 0, np.inf, 1 / np.maximum(eta, 1e-70))


def _reciprocal_mean(centre: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """It is infinite, since eta can reach zero. Six sds from there, the bulk of the distribution has a mean."""
    is_far = centre > 6 * np.sqrt(variance)
    safe = np.where(is_far, centre, 1)
    return np.where(is_far, normal_mean(lambda eta: 1 / np.maximum(eta, safe / 10), safe, variance * is_far), np.inf)


_POSITIVE = 0, np.inf

LINKS = {
    "identity": Link(np.positive, np.positive, np.ones_like, lambda centre, _: centre),
    "log": Link(np.log, np.exp, np.exp, _lognormal_mean),
    "logit": Link(
        special.logit,
        special.expit,
        lambda eta: special.expit(eta) * special.expit(-eta),
        _tabulated(_logit_normal_mean),
        lambda eta: special.expit(-eta),
        np.pi**2 / 3,
    ),
    "probit": Link(
        special.ndtri,
        special.ndtr,
        lambda eta: np.exp(-(eta**2) / 2) / np.sqrt(2 * np.pi),
        lambda centre, variance: special.ndtr(centre / np.sqrt(1 + variance)),
        lambda eta: special.ndtr(-eta),
        1.0,
    ),
    "cloglog": Link(
        lambda mean: np.log(-special.log1p(-mean)),
        _gumbel_cdf,
        lambda eta: np.exp(eta - _hazard(eta)),
        _tabulated(partial(normal_mean, _gumbel_cdf)),
        lambda eta: np.exp(-_hazard(eta)),
        np.pi**2 / 6,
    ),
    "sqrt": _bounded(np.sqrt, np.square, lambda eta: 2 * eta, _POSITIVE),
    "inverse": _bounded(np.reciprocal, np.reciprocal, lambda eta: -(eta**-2), _POSITIVE)._replace(
        inverse=_reciprocal, normal_mean=_reciprocal_mean
    ),
    "positive identity": _bounded(np.positive, np.positive, np.ones_like, _POSITIVE),
    "identity of a chance": _bounded(np.positive, np.positive, np.ones_like, (0, 1), is_chance=True),
    "log of a chance": _bounded(np.log, np.exp, np.exp, (-np.inf, 0), is_chance=True),
}
