"""The mean response of a row, averaged over the effects of its unseen levels."""

from dataclasses import replace

import numpy as np

from hbcore._runtime import warn
from hbcore.families.links import LINKS, Link, normal_mean
from hbcore.formula import Encoded
from hbcore.mixed.analysis.draws import Draws
from hbcore.mixed.analysis.prediction import further_of, row_parameters
from hbcore.mixed.families import Family
from hbcore.mixed.form.predictors import DISPERSION, ZERO_INFLATION


def marginal_mean(draws: Draws, rows: Encoded) -> np.ndarray:
    """Shaped (draw, row). The predictors are independent given the parameters, so the chance of a zero factors out."""
    family = replace(draws.engine.family, is_inflated=False)
    mean = _mean_of_inverse_link(draws, rows)
    if not family.has_linked_mean:
        mean = mean + _beyond_inverse_link(family, draws, rows)
    return mean * (1 - further_mean(ZERO_INFLATION, draws, rows)) if draws.engine.family.is_inflated else mean


def further_mean(predictor: str, draws: Draws, rows: Encoded) -> np.ndarray:
    """The dispersion, or the chance of an extra zero."""
    centre, variance = _normal_predictor(draws, further_of(rows)[predictor])
    link = LINKS["log" if predictor == DISPERSION else "logit"]
    return link.normal_mean(centre, variance) if variance.any() else link.inverse(centre)


def _normal_predictor(draws: Draws, rows: Encoded) -> tuple[np.ndarray, np.ndarray]:
    """Its mean and variance over the effects of unseen levels."""
    eta = draws.predictor(rows)
    loadings = [draws.unseen_loadings(f) for f in rows.factors if (f.codes < 0).any()]
    return eta, sum((np.square(own).sum(axis=-1) for own in loadings), np.zeros_like(eta))


def _beyond_inverse_link(family: Family, draws: Draws, rows: Encoded) -> np.ndarray:
    """What the family adds to the mean, as truncation does."""
    if draws.engine.tails and any((factor.codes < 0).any() for factor in rows.factors):
        raise ValueError(f"the mean of a {family.title} over new heavy-tailed effects is unknown; use groups=False")
    predictor, dispersion = _normal_predictor(draws, rows), further_of(rows).get(DISPERSION)

    def added(values: dict[str, np.ndarray]) -> np.ndarray:
        def at(eta: np.ndarray) -> np.ndarray:
            own = family.at(eta, values)
            return family.distribution.mean(own) - own.mean

        return normal_mean(at, *predictor)

    if dispersion is None:
        return added(draws.scalars)
    centre, variance = _normal_predictor(draws, dispersion)
    if family.distribution.has_exponential_mean:  # exp(exp(x)) has no mean for a normal x
        return np.where(variance > 0, np.inf, added(row_parameters({DISPERSION: centre})))
    return normal_mean(lambda eta: added(row_parameters({DISPERSION: eta})), centre, variance)


def _mean_of_inverse_link(draws: Draws, rows: Encoded) -> np.ndarray:
    """Shaped (draw, row). Given their mixing variables, the new effects add a normal term to the linear predictor.

    With the log link those variables are integrated out exactly. Otherwise each draw of the posterior takes one draw
    of them, always the same, which adds little to its Monte Carlo error.
    """
    family, eta = draws.engine.family, draws.predictor(rows)
    unseen = np.flatnonzero(np.any([factor.codes < 0 for factor in rows.factors], axis=0))
    if family.is_linear or not len(unseen):
        return family.mean(eta)
    tails, generator = {tail.owner: tail for tail in draws.engine.tails}, np.random.default_rng(0)
    centre, variance = eta[:, unseen], np.zeros((len(eta), len(unseen)))
    for factor in rows.factors:
        loadings = draws.unseen_loadings(factor, unseen)
        own = np.square(loadings).sum(axis=-1)
        if (tail := tails.get(factor.name)) is None:
            variance += own
            continue
        values, signed = [draws.values[name] for name in tail.names], np.copysign(np.sqrt(own), loadings[..., 0])
        if family.link_function is LINKS["log"]:
            centre += tail.log_mgf([value[:, None] for value in values], signed)
        else:
            shift, above = tail.draw(values, np.tile([0.0, 1.0], (len(eta), 1, 1)), generator).transpose(2, 0, 1)
            centre += signed * shift
            variance += own * (above - shift) ** 2
    means = family.mean(eta)
    means[:, unseen] = family.link_function.normal_mean(centre, variance)
    return means


def response_sd(link: Link, centre: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """Of the inverse link of a normal predictor, whose variance is too large for the delta method."""
    mean = link.normal_mean(centre, variance)
    if link is LINKS["log"]:
        with np.errstate(over="ignore"):
            return mean * np.sqrt(np.expm1(variance))
    squares = normal_mean(lambda eta: (link.inverse(eta) - np.nan_to_num(mean, posinf=0)) ** 2, centre, variance)
    return np.where(np.isinf(mean), np.inf, np.sqrt(squares))


def warn_if_infinite(means: np.ndarray) -> None:
    if np.isinf(means).any():
        warn(
            "The mean of an unseen level is infinite, because its effect has too heavy a tail for this link; "
            "use groups=False for a typical level, or the limits of predict_interval."
        )
