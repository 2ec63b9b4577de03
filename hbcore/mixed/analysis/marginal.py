"""The mean response of a row, averaged over the effects of its unseen levels."""

import numpy as np

from hbcore._runtime import warn
from hbcore.formula import Encoded
from hbcore.mixed.analysis.draws import Draws
from hbcore.mixed.families.links import LINKS, normal_mean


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
    means[:, unseen] = family.link_function.normal_mean(centre, variance)
    return means


def response_sd(link: str, centre: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """Of the inverse link of a normal predictor, whose variance is too large for the delta method."""
    mean = LINKS[link].normal_mean(centre, variance)
    if link == "log":
        with np.errstate(over="ignore"):
            return mean * np.sqrt(np.expm1(variance))
    return np.sqrt(normal_mean(lambda eta: (LINKS[link].inverse(eta) - mean) ** 2, centre, variance))


def warn_if_infinite(means: np.ndarray) -> None:
    if np.isinf(means).any():
        warn(
            "The mean of an unseen level is infinite, because its effect has too heavy a tail for the log link; "
            "use groups=False for a typical level, or the limits of predict_interval."
        )
