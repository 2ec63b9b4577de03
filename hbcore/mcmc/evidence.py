"""The evidence of a model from its posterior draws, by bridge sampling, and Bayes factors."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hbcore._checks import RngLike, as_generator, numbers
from hbcore._report import format_number
from hbcore._runtime import ConvergenceWarning, warn
from hbcore.mcmc.diagnostics import mcse
from hbcore.mcmc.modes import Mode, find_modes, nearest

LogJoint = Callable[[np.ndarray], ArrayLike]

_FEWEST_DRAWS = 20
_LEAST_OVERLAP = 30  # effective draws
_NEGLIGIBLE = 12  # a bound on a mode's log-mass, below the greatest


@dataclass(frozen=True)
class Estimate:
    """A computed number and its error: a standard error for Monte Carlo, an error estimate for quadrature.

    Sums and differences take the errors to be independent.
    """

    value: float
    se: float = 0.0
    method: str = "closed form"

    def __float__(self) -> float:
        return self.value

    def __neg__(self) -> "Estimate":
        return Estimate(-self.value, self.se, self.method)

    def __add__(self, other: "Estimate") -> "Estimate":
        if not isinstance(other, Estimate):
            return NotImplemented
        return Estimate(
            self.value + other.value, math.hypot(self.se, other.se), max(self, other, key=lambda e: e.se).method
        )

    def __sub__(self, other: "Estimate") -> "Estimate":
        return self + -other

    def __repr__(self) -> str:
        value = format_number(self.value, max(self.se, 1e-5))
        return f"{value} ± {self.se:.2g} ({self.method})" if self.se else f"{value} ({self.method})"


class ImproperPriorError(ValueError):
    """The evidence was asked for under a prior that has no normalising constant."""


def bridge_sampling(draws: ArrayLike, log_joint: LogJoint, *, rng: RngLike = None) -> Estimate:
    """The log of the integral of exp(log_joint), from draws of the density that is proportional to it.

    `draws` is shaped (chain, draw, d), best in unconstrained coordinates. `log_joint` maps points shaped (n, d) to n
    values, with every normalising constant and Jacobian; it is asked for four points a draw.

    The bridge (Meng and Wong, 1996) joins a normal law to the posterior made symmetric about its mean (Meng and
    Schilling, 2002). Each half of the draws is bridged to the law that was fitted to the other. Chains that have
    settled in separate modes are refused; a mode that no chain found cannot be counted.
    """
    draws, generator = numbers("draws", draws), as_generator(rng)
    if draws.ndim != 3 or draws.shape[1] < _FEWEST_DRAWS or not draws.size:
        raise ValueError(f"draws must be shaped (chain, draw, d) with {_FEWEST_DRAWS} or more draws, not {draws.shape}")
    if not np.isfinite(draws).all():
        raise ValueError("draws must be finite")
    if len(modes := find_modes(draws)) > 1:
        raise ValueError(
            f"the chains have settled in {len(modes)} separate places, so the draws do not follow the posterior and "
            "cannot give its evidence; sample for longer, or state the model so that it has one mode"
        )
    return _total([_crossed_bridges(draws, log_joint, generator)])


def bridge_each_mode(draws: np.ndarray, log_joint: LogJoint, generator: np.random.Generator) -> Estimate:
    """The same integral from chains that between them visit every mode, in any proportions.

    Each mode has its own part of the space, within which the draws follow the density, and its own bridge.
    """
    if len(modes := find_modes(draws)) == 1:
        return _total([_crossed_bridges(draws, log_joint, generator)])

    def within(index: int, points: np.ndarray) -> np.ndarray:
        return np.where(nearest(modes, points) == index, log_joint(points), -np.inf)

    def bound(own: np.ndarray) -> float:
        return float(np.asarray(log_joint(own[::5].copy())).mean()) + Mode.of(own).log_volume

    points = draws.reshape(-1, draws.shape[2])
    owners = nearest(modes, points)
    groups = {index: points[owners == index] for index in np.unique(owners)}
    bounds = {index: bound(own) for index, own in groups.items()}
    parts: list[tuple[float, float, float]] = []
    for index in sorted(groups, key=lambda index: -bounds[index]):
        if parts and bounds[index] < max(parts)[0] - _NEGLIGIBLE:
            break
        if len(groups[index]) < _FEWEST_DRAWS:
            raise ValueError("the integrand has several modes, and some have too few draws to weigh; raise draws")
        parts.append(_crossed_bridges(groups[index][None], partial(within, index), generator))
    return _total(parts)


def _crossed_bridges(
    draws: np.ndarray, log_joint: LogJoint, generator: np.random.Generator
) -> tuple[float, float, float]:
    first, second = np.array_split(draws, 2, axis=1)
    values, errors, overlaps = np.transpose(
        [_bridge(*pair, log_joint, generator) for pair in [(first, second), (second, first)]]
    )
    # Each half's error depends on the other half, so their mean is not credited with a smaller one.
    return values.mean(), np.sqrt(np.square(errors).mean()), overlaps.sum()


def _total(parts: list[tuple[float, float, float]]) -> Estimate:
    """The sum of integrals, each given as `_bridge` gives it."""
    from scipy.special import logsumexp, softmax

    values, errors, overlaps = np.transpose(parts)
    shares = softmax(values)
    if shares[overlaps < _LEAST_OVERLAP].sum() > 0.01:
        warn(
            "The evidence is unreliable: the draws are too few, or too far from normal. Use more draws.",
            ConvergenceWarning,
        )
    return Estimate(float(logsumexp(values)), math.hypot(*(shares * errors)[shares > 1e-9]), "bridge sampling")


def _fit_normal(points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean, the sds, and the Cholesky factor of the correlations of as many coordinates as can be learnt."""
    mean, sd = points.mean(axis=0), points.std(axis=0)
    if not sd.all():
        raise ValueError(f"coordinate {np.argmin(sd)} of the draws never changes, so they have no density")
    scaled = ((points - mean) / sd)[:, : max(len(points) // 10, 1)]
    correlation = scaled.T @ scaled / len(points)
    return mean, sd, np.linalg.cholesky(correlation + 1e-12 * np.eye(len(correlation)))


def _bridge(
    training: np.ndarray, draws: np.ndarray, log_joint: LogJoint, generator: np.random.Generator
) -> tuple[float, float, float]:
    """The log evidence, its standard error (Frühwirth-Schnatter, 2004), and how many draws are effectively shared."""
    from scipy.special import expit, logsumexp

    d = draws.shape[2]
    mean, sd, root = _fit_normal(training.reshape(-1, d))
    k, volume = len(root), np.log(sd).sum() + np.log(np.diagonal(root)).sum() + d / 2 * math.log(2 * math.pi)

    def log_ratios(points: np.ndarray, white: np.ndarray) -> np.ndarray:
        sides = np.array([np.asarray(log_joint(side), float) for side in (points, 2 * mean - points)])
        if sides.shape != (2, len(points)):
            raise ValueError(f"log_joint must return one value for each of {len(points)} points, not {sides.shape[1:]}")
        return (
            np.logaddexp(*np.where(sides < np.inf, sides, -np.inf))
            - math.log(2)
            + volume
            + np.square(white).sum(axis=1) / 2
        )

    points = draws.reshape(-1, d)
    white = (points - mean) / sd
    white[:, :k] = np.linalg.solve(root, white[:, :k].T).T
    of_draws = log_ratios(points, white)
    white = generator.standard_normal(points.shape)
    of_normals = log_ratios(mean + sd * np.hstack([white[:, :k] @ root.T, white[:, k:]]), white)
    if not (np.isfinite(of_draws).all() and np.isfinite(of_normals).any()):
        raise ValueError("log_joint is not finite at the draws or near them")

    value = float(np.median(of_draws))
    for _ in range(1000):
        step = logsumexp(-np.logaddexp(0, value - of_normals)) - logsumexp(-np.logaddexp(0, of_draws - value))
        value += step
        if abs(step) < 1e-10:
            break
    shares, others = expit(value - of_draws), expit(of_normals - value)
    if not shares.sum() > 1e-100:
        return value, np.inf, 0
    variance = (mcse(shares.reshape(draws.shape[:2])) / shares.mean()) ** 2 + np.var(others / others.mean()) / len(
        others
    )
    return value, float(np.sqrt(variance)), float(shares.sum())


def bayes_factor(first: Any, second: Any, *, rng: RngLike = None) -> "BayesFactor":
    """The evidence of `first` over that of `second`: two posteriors or hierarchies for the same data, or estimates."""
    generator, counts = as_generator(rng), [getattr(model, "n_obs", None) for model in (first, second)]
    if None not in counts and counts[0] != counts[1]:
        raise ValueError(
            f"a Bayes factor needs the same data, but first has {counts[0]:,} observations and second {counts[1]:,}; "
            "drop the rows that either model lacks from both"
        )

    def evidence(name: str, model: Any) -> Estimate:
        if not isinstance(model, Estimate) and not hasattr(model, "log_evidence"):
            raise TypeError(f"{name} must be a posterior, a hierarchy or a log evidence, not {type(model).__name__}")
        return model if isinstance(model, Estimate) else model.log_evidence(rng=generator)

    return BayesFactor(evidence("first", first) - evidence("second", second))


@dataclass(frozen=True)
class BayesFactor:
    """`log` is the log of the factor, with its error."""

    log: Estimate

    @property
    def value(self) -> float:
        return math.exp(self.log.value) if self.log.value < 709 else math.inf

    @property
    def se(self) -> float:
        return self.value * self.log.se if self.log.se else 0.0

    def __repr__(self) -> str:
        return f"Bayes factor {self.value:.4g}; its log is {self.log}"
