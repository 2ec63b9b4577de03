"""The evidence of a model from its posterior draws, by bridge sampling, and Bayes factors."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from hbcore._checks import RngLike, as_generator, numbers
from hbcore._report import format_number
from hbcore.mcmc.diagnostics import mcse, r_hat
from hbcore.mcmc.modes import Mode, find_modes, nearest

LogJoint = Callable[[np.ndarray], ArrayLike]

_FEWEST_DRAWS = 20
_LEAST_OVERLAP = 30  # effective draws
_LARGEST_R_HAT = 1.1
_LARGEST_ERROR = 0.3  # beyond it the error of the logarithm is itself unreliable
_LARGEST_MISMATCH = 6  # standard errors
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


class UnreliableEvidenceError(ValueError):
    """The draws cannot give the evidence to within an error that can be stated."""


class _Bridge(NamedTuple):
    """The log of an integral, its standard error, and why not to trust them, if there is a reason."""

    value: float
    se: float
    doubt: str | None = None


def bridge_sampling(draws: ArrayLike, log_joint: LogJoint, *, rng: RngLike = None) -> Estimate:
    """The log of the integral of exp(log_joint), from draws of the density that is proportional to it.

    `draws` is shaped (chain, draw, d), best in unconstrained coordinates. `log_joint` maps points shaped (n, d) to n
    values, with every normalising constant and Jacobian; it is asked for four points a draw.

    The bridge (Meng and Wong, 1996) joins a normal distribution to the posterior made symmetric about its mean (Meng
    and Schilling, 2002). Each half of the draws is bridged to the normal that was fitted to the other. Draws that have
    not mixed, are too few, or do not follow `log_joint` are refused. A mode that no chain found cannot be counted.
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
    parts: list[_Bridge] = []
    for index in sorted(groups, key=lambda index: -bounds[index]):
        if parts and bounds[index] < max(part.value for part in parts) - _NEGLIGIBLE:
            break
        if len(groups[index]) < _FEWEST_DRAWS:
            raise UnreliableEvidenceError(
                "the integrand has several modes, and some have too few draws to weigh; raise draws"
            )
        parts.append(_crossed_bridges(groups[index][None], partial(within, index), generator))
    return _total(parts)


def _crossed_bridges(draws: np.ndarray, log_joint: LogJoint, generator: np.random.Generator) -> _Bridge:
    first, second = np.array_split(draws, 2, axis=1)
    one, other = _bridge(first, second, log_joint, generator), _bridge(second, first, log_joint, generator)
    # The two halves' errors are dependent, so averaging them is not taken to reduce the error.
    se, gap = math.hypot(one.se, other.se) / math.sqrt(2), abs(one.value - other.value)
    doubt = one.doubt or other.doubt
    if not _have_mixed(draws):
        doubt = "the chains have not mixed"
    elif gap > _LARGEST_MISMATCH * math.sqrt(2) * se + 1e-6:
        doubt = doubt or f"the two halves of the draws give logs that differ by {gap:.2g}"
    return _Bridge((one.value + other.value) / 2, max(se, gap / 2), doubt)


def _have_mixed(draws: np.ndarray) -> bool:
    """R-hat may exceed its limit by what chance gives in short chains."""
    if len(draws) == 1:
        draws = draws[:, : draws.shape[1] // 2 * 2].reshape(2, -1, draws.shape[2])
    return bool(np.all(r_hat(draws) < _LARGEST_R_HAT + 10 / draws.shape[1]))


def _total(parts: list[_Bridge]) -> Estimate:
    """The sum of the integrals."""
    from scipy.special import logsumexp, softmax

    values, errors = np.array([part[:2] for part in parts]).T
    shares = softmax(values)
    doubted = [(share, part.doubt) for share, part in zip(shares, parts, strict=True) if part.doubt]
    if sum(share for share, _ in doubted) > 0.01:
        raise UnreliableEvidenceError(
            f"the evidence cannot be estimated, because {max(doubted)[1]}; use more draws, or less vague priors"
        )
    return Estimate(float(logsumexp(values)), math.hypot(*(shares * errors)[shares > 1e-9]), "bridge sampling")


class _Normal:
    """A normal distribution fitted to draws shaped (chain, draw, d).

    Each coordinate is regressed on those of the first k that come before it. Every estimated coefficient adds noise, so
    Akaike's criterion chooses k. Random effects that follow their hyperparameters then cost few coefficients.
    """

    def __init__(self, draws: np.ndarray) -> None:
        self.mean, self._sd = draws.mean(axis=(0, 1)), draws.std(axis=(0, 1))
        if not self._sd.all():
            raise ValueError(f"coordinate {np.argmin(self._sd)} of the draws never changes, so they have no density")
        chains = (draws - self.mean) / self._sd
        scaled = np.concatenate(chains)
        (n, d), lagged = scaled.shape, np.mean(np.square((chains[:, 1:] * chains[:, :-1]).mean(axis=(0, 1))))
        most = min(max(n // 10, 1), d)
        correlations = scaled.T @ scaled[:, :most] / n + 1e-12 * np.eye(d, most)
        columns = np.tril(np.linalg.solve(np.linalg.cholesky(correlations[:most]), correlations.T).T)
        # The residual variance of each coordinate (row) for each k (column).
        variances = np.maximum(1 + 1e-12 - np.cumsum(np.square(np.tril(columns, -1)), axis=1), 1e-12)
        # Halved, since the products of NUTS's draws are autocorrelated even where the draws are not.
        effective = n / 2 * max(1 - lagged, 0.01) / (1 + lagged)
        k = 1 + int(np.argmin(np.log(variances).sum(axis=0) / 2 + np.cumsum(d - 1 - np.arange(most)) / effective))
        self._columns, self._residual_sd = columns[:, :k], np.sqrt(variances[k:, k - 1])
        logs = np.log(np.concatenate([self._sd, np.diagonal(self._columns), self._residual_sd]))
        self.log_volume = logs.sum() + d / 2 * math.log(2 * math.pi)

    def whitened(self, points: np.ndarray) -> np.ndarray:
        white, k = (points - self.mean) / self._sd, self._columns.shape[1]
        white[:, :k] = np.linalg.solve(self._columns[:k], white[:, :k].T).T
        white[:, k:] = (white[:, k:] - white[:, :k] @ self._columns[k:].T) / self._residual_sd
        return white

    def coloured(self, white: np.ndarray) -> np.ndarray:
        k = self._columns.shape[1]
        scaled = white[:, :k] @ self._columns.T
        scaled[:, k:] += white[:, k:] * self._residual_sd
        return self.mean + self._sd * scaled


def _bridge(training: np.ndarray, draws: np.ndarray, log_joint: LogJoint, generator: np.random.Generator) -> _Bridge:
    """With the standard error of Frühwirth-Schnatter (2004)."""
    from scipy.special import logsumexp

    normal = _Normal(training)

    def log_ratios(points: np.ndarray, white: np.ndarray) -> np.ndarray:
        sides = np.array([np.asarray(log_joint(side), float) for side in (points, 2 * normal.mean - points)])
        if sides.shape != (2, len(points)):
            raise ValueError(f"log_joint must return one value for each of {len(points)} points, not {sides.shape[1:]}")
        return (
            np.logaddexp(*np.where(sides < np.inf, sides, -np.inf))
            - math.log(2)
            + normal.log_volume
            + np.square(white).sum(axis=1) / 2
        )

    points = np.concatenate(draws)
    of_draws = log_ratios(points, normal.whitened(points))
    white = generator.standard_normal(points.shape)
    of_normals = log_ratios(normal.coloured(white), white)
    if not (np.isfinite(of_draws).all() and np.isfinite(of_normals).any()):
        raise ValueError("log_joint is not finite at the draws or near them")

    value = float(np.median(of_draws))
    for _ in range(1000):
        step = logsumexp(-np.logaddexp(0, value - of_normals)) - logsumexp(-np.logaddexp(0, of_draws - value))
        value += step
        if abs(step) < 1e-10:
            break
    return _assessed(value, (of_draws - value).reshape(draws.shape[:2]), of_normals - value)


def _assessed(value: float, of_draws: np.ndarray, of_normals: np.ndarray) -> _Bridge:
    """From the log-ratios of the normalised density to the normal one, at the chains' draws and at the normal's."""
    from scipy.special import expit

    shares, others = expit(-of_draws), expit(of_normals)
    sparse = "the draws are too few for their dimension, or too far from normal"
    if not shares.sum() > 1e-100:
        return _Bridge(value, np.inf, sparse)

    def error(at_draws: np.ndarray, at_normals: np.ndarray) -> float:
        """Of the difference between the two means, relative to the mean share."""
        return math.hypot(mcse(at_draws), at_normals.std() / math.sqrt(at_normals.size)) / shares.mean()

    se = error(shares, others)
    if shares.sum() < _LEAST_OVERLAP / 2 or not se < _LARGEST_ERROR:
        return _Bridge(value, se, sparse)
    # Weighted by their shares, both samples have the same distribution of log-ratios (Bennett, 1976), if the draws
    # follow the density. The two means of a bounded function of the log-ratio test that.
    at_draws, at_normals = np.tanh(of_draws / 2), np.tanh(of_normals / 2)
    centre = np.average(at_draws, weights=shares)
    at_draws, at_normals = shares * (at_draws - centre), others * (at_normals - centre)
    mismatch = abs(at_draws.mean() - at_normals.mean()) / shares.mean()
    if mismatch > _LARGEST_MISMATCH * error(at_draws, at_normals) + 1e-6:
        return _Bridge(
            value, se, "the draws do not follow the density (the chains may be stuck, or a Jacobian missing)"
        )
    return _Bridge(value, se)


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
