"""The mean response of a row, averaged over the effects of its unseen levels."""

from functools import cache

import numpy as np
from scipy import special

from hbcore._runtime import warn
from hbcore.formula import Encoded
from hbcore.mixed.analysis.draws import Draws
from hbcore.mixed.families import Family


def marginal_mean(draws: Draws, rows: Encoded) -> np.ndarray:
    """Shaped (draw, row). Given their mixing variables, the new effects add a normal term to the linear predictor.

    With the log link those variables are integrated out exactly. Otherwise each draw of the posterior takes one draw
    of them, always the same, which adds little to its Monte Carlo error.
    """
    family, eta = draws.engine.family, draws.predictor(rows)
    unseen = np.flatnonzero(np.any([factor.codes < 0 for factor in rows.factors], axis=0))
    if family.link == "identity" or not len(unseen):
        return family.mean(eta)
    tails, generator = {tail.owner: tail for tail in draws.engine.tails}, np.random.default_rng(0)
    centre, variance = eta[:, unseen], np.zeros((len(eta), len(unseen)))
    for factor in rows.factors:
        loadings = (factor.Z[unseen] * (factor.codes[unseen] < 0)[:, None]) @ draws.roots[factor.name]
        own = np.square(loadings).sum(axis=-1)
        if (tail := tails.get(factor.name)) is None:
            variance += own
            continue
        values, signed = [draws.values[name] for name in tail.names], np.copysign(np.sqrt(own), loadings[..., 0])
        if family.link == "log":
            centre += tail.log_mgf([value[:, None] for value in values], signed)
        else:
            shift, above = tail.draw(values, np.tile([0.0, 1.0], (len(eta), 1, 1)), generator).transpose(2, 0, 1)
            centre += signed * shift
            variance += own * (above - shift) ** 2
    means = family.mean(eta)
    means[:, unseen] = _NORMAL_MEANS[family.link](centre, variance)
    return means


def response_sd(link: str, centre: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """Of the inverse link of a normal predictor, whose variance is too large for the delta method."""
    mean = _NORMAL_MEANS[link](centre, variance)
    if link == "log":
        with np.errstate(over="ignore"):
            return mean * np.sqrt(np.expm1(variance))
    nodes, weights = np.polynomial.hermite_e.hermegauss(60)
    squares = np.zeros(len(mean))
    for node, weight in zip(nodes, weights / weights.sum(), strict=True):
        squares += weight * (Family("binomial", link).mean(centre + node * np.sqrt(variance)) - mean) ** 2
    return np.sqrt(squares)


def warn_if_infinite(means: np.ndarray) -> None:
    if np.isinf(means).any():
        warn(
            "The mean of an unseen level is infinite, because its effect has too heavy a tail for the log link; "
            "use groups=False for a typical level, or the limits of predict_interval."
        )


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


_NORMAL_MEANS = {
    "log": _lognormal_mean,
    "logit": _logit_normal_mean,
    "probit": lambda centre, variance: special.ndtr(centre / np.sqrt(1 + variance)),
}
