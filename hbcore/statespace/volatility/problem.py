"""One series of returns with its model and priors, in the form that the fit and the sampler take."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.special import erf

from hbcore._checks import as_choice, as_flag, listing
from hbcore._labels import by_name
from hbcore._native.volatility.errors import describe_errors
from hbcore._runtime import warn
from hbcore.distributions import Continuous, Gamma, HalfNormal, LogNormal, Normal, Uniform
from hbcore.distributions.fitting import warn_if_rescaled
from hbcore.distributions.priors import as_priors, check_names
from hbcore.statespace.alignment import Span
from hbcore.statespace.data import Labels, joined_in_time, read_observations

ERRORS = {  # with the names of their parameters, in the order of the compiled `Tails`
    "normal": (),
    "student_t": ("df",),
    "skew_t": ("df", "skew"),
    "nig": ("shape", "skew"),
    "gh": ("shape", "lam", "skew"),
}
_LEAST_TIES = 5  # of a value other than zero, to stand for an unchanged price
_LEAST_BLURRED = 8  # values that differ from such a one by rounding error alone
_NEIGHBOURS = 10  # days on each side of a run of zeros, which show the volatility there


class Parameter(NamedTuple):
    slot: int  # as the compiled sampler numbers them
    domain: tuple[float, float]
    starts: tuple[float]
    prior: Any


PARAMETERS = {
    "mu": Parameter(0, (-np.inf, np.inf), (0,), None),
    "phi": Parameter(1, (-1, 1), (0.95,), Uniform(-1, 1)),
    "sigma": Parameter(2, (0, np.inf), (0.2,), HalfNormal(1)),
    "rho": Parameter(3, (-1, 1), (0,), Uniform(-1, 1)),
    "df": Parameter(4, (2, np.inf), (10,), Gamma(2, 0.1)),
    "shape": Parameter(4, (0, np.inf), (4,), LogNormal(1.5, 1.5)),
    "skew": Parameter(5, (-np.inf, np.inf), (0,), Normal(0, 1)),
    "lam": Parameter(6, (-np.inf, np.inf), (-0.5,), Normal(0, 3)),
}


@dataclass(frozen=True, eq=False)
class Problem:
    """`returns` has NaN on missing days. `design` has a column for each of `columns`, the intercept first."""

    returns: np.ndarray
    labels: Labels
    design: np.ndarray
    columns: Sequence[str]
    intercept: bool
    errors: str
    leverage: bool
    stated: Mapping[str, Any]

    def __post_init__(self) -> None:
        as_choice("errors", self.errors, ERRORS)
        as_flag("leverage", self.leverage)
        check_names(as_priors(self.stated), [*self.names, *["beta"] * bool(self.columns)])
        n, p = int(self.seen.sum()), len(self.columns)
        if np.count_nonzero(self._tidied[self.seen] - self._origin) < p + 2:
            raise ValueError(f"returns must have at least {p + 2} values that are neither missing nor zero")
        if not self.unit > 1e-12 * np.abs(self.returns[self.seen]).max():
            raise ValueError("the mean fits the returns exactly, so they have no volatility")
        offset = abs(np.mean(self.y[self.seen]))  # over the root mean square
        if not p and (offset > 0.9 or np.all(self.returns[self.seen] > 0) if n >= 20 else n >= 5 and offset > 0.99):
            raise ValueError(
                "these look like prices, for they are all on one side of zero; pass np.diff(np.log(prices)), "
                "or intercept=True if they do vary about a constant mean"
            )
        self.parameters, self.beta_prior  # noqa: B018  (they check the priors)

    def warn_if_misread(self, n_earlier: int = 0) -> None:
        """Of prices or gross returns, wild values, and later days in other units than the first `n_earlier`."""
        residuals = (self._tidied - self.design @ self.beta_start)[self.seen]
        earlier, later = np.split(np.abs(residuals), [np.count_nonzero(self.seen[:n_earlier])])
        if len(residuals) >= 20 and residuals[1:] @ residuals[:-1] > 0.9 * residuals @ residuals:
            warn(
                "These look like prices, for each is close to the one before, and the model takes them as "
                "uncorrelated; pass np.diff(np.log(prices)), or their lag among the regressors."
            )
            return
        warn_if_rescaled(earlier, later)
        if len(residuals) < 20:
            return
        values = self.returns[self.seen]
        if values.min() > 0 and abs(np.median(values) - 1) < 0.05:
            warn("These look like gross returns, and measures of risk take them for gains; pass their logarithms.")
        sizes = np.abs(residuals - np.quantile(residuals, 0.5, method="lower"))
        top = np.argsort(sizes)[-(np.count_nonzero(sizes) // 2 + 1) :]
        if len(gaps := np.flatnonzero(sizes[top[1:]] > 30 * sizes[top[:-1]])):
            wild = listing(f"{value:g}" for value in np.unique(values[top[gaps[0] + 1 :]]))
            warn(
                f"The returns include {wild}, over thirty times as far out as all the others. If that is a price, or "
                "a code for a missing day, make it NaN."
            )

    @property
    def kind(self) -> int:
        return list(ERRORS).index(self.errors)

    @property
    def title(self) -> str:
        return f"Stochastic volatility with {self.errors} errors{' and leverage' * self.leverage}"

    @property
    def names(self) -> list[str]:
        """Of the parameters, but for the coefficients."""
        return ["mu", "phi", "sigma", *["rho"] * self.leverage, *ERRORS[self.errors]]

    @cached_property
    def _tidied(self) -> np.ndarray:
        """The returns, with ties restored. Adjusted or single-precision prices turn a zero into 1e-7 or so."""
        values = np.sort(self.returns[~np.isnan(self.returns)])
        if len(values) < 2:
            return self.returns
        distinct = np.unique(values)
        size = np.quantile(np.abs(distinct - np.median(values)), 0.8, method="lower")
        counts = np.searchsorted(values, values + 6e-4 * size, "right") - np.arange(len(values))
        centre = values[counts.argmax() + counts.max() // 2]  # of the densest cluster
        distances = np.abs(self.returns - centre)
        close, near = distances <= 6e-4 * size, distances <= 2e-2 * size
        blurred = np.sum(close & (distances > 0))
        if blurred >= _LEAST_BLURRED and 2 * np.sum(near & ~close) < blurred:
            return np.where(close, centre * (abs(centre) > 6e-4 * size), self.returns)
        return np.where(np.abs(self.returns) < 1e-11 * size, 0, self.returns)

    @cached_property
    def _unchanged(self) -> float:
        """The return of a day on which the price did not change. Subtracting the mean, or adding one, moves it."""
        values, counts = np.unique(self._tidied[~np.isnan(self.returns)], return_counts=True)
        if len(values) < 2 or counts.max() < max(_LEAST_TIES, 2 * counts[values == 0].sum()):
            return 0.0
        return float(values[counts.argmax()])

    @cached_property
    def _traded(self) -> np.ndarray:
        """The returns, with NaN while trading was halted."""
        traded, days = self._tidied.copy(), np.flatnonzero(~np.isnan(self.returns))
        traded[days[_halted(traded[days] - self._unchanged)]] = np.nan
        return traded

    @cached_property
    def _origin(self) -> float:
        """A return that is a fair part of a tick from its mean makes no spike, and may stand as it is."""
        tick = _tick_at(self._traded - self._unchanged)
        return self._unchanged if self.columns or not tick or abs(self._unchanged) < tick / 4 else 0.0

    @cached_property
    def _tick(self) -> float:
        return _tick_at(self._traded - self._origin)

    @cached_property
    def seen(self) -> np.ndarray:
        """A zero that is not due to rounding is a day without trading, which says nothing of the variance."""
        return ~np.isnan(self._traded) & ((self._traded != self._origin) | bool(self._tick))

    @property
    def note_on_zeros(self) -> str:
        value, shut = self._unchanged, np.count_nonzero(~self.seen & ~np.isnan(self.returns))
        subject, place = (f"Returns of exactly {value:.3g}", "that") if value else ("Zeros", "zero")
        meanings = [
            (len(self.zeros), f"returns within {self._tick / 2:.2g} of {place}"),
            (shut, "days without trading, and so missing"),
        ]
        return " ".join(f"{subject} ({count:,}) are taken as {meaning}." for count, meaning in meanings if count)

    @cached_property
    def whitener(self) -> np.ndarray:
        """The design times this has orthogonal columns, whose mean square is one."""
        rows = self.design[self.seen]
        root = np.linalg.qr(rows, mode="r")
        if (aliased := np.abs(np.diag(root)) <= 1e-7 * np.linalg.norm(rows, axis=0)).any():
            raise ValueError(f"the regressors are collinear; leave out {listing(np.array(self.columns)[aliased])}")
        return np.linalg.inv(root) * np.sqrt(len(rows))

    @cached_property
    def beta_start(self) -> np.ndarray:
        """By least squares."""
        return self.whitener @ (self.returns[self.seen] @ (self.design[self.seen] @ self.whitener)) / self.seen.sum()

    @cached_property
    def unit(self) -> float:
        """The root mean square of the residuals. `y`, `X`, `origin` and `resolution` are divided by it."""
        return float(np.sqrt(np.mean((self.returns - self.design @ self.beta_start)[self.seen] ** 2)))

    @cached_property
    def zeros(self) -> np.ndarray:
        """The days whose returns were rounded to zero. A density there would be unbounded as the variance falls."""
        return np.flatnonzero((self._tidied == self._origin) & self.seen)

    @property
    def origin(self) -> float:
        return self._origin / self.unit

    @property
    def resolution(self) -> float:
        return self._tick / 2 / self.unit

    @cached_property
    def y(self) -> np.ndarray:
        """Zeros take values of the right mean square, with either sign in turn."""
        y = np.nan_to_num(self.returns) / self.unit
        y[self.zeros] += self.resolution / np.sqrt(3) * (-1) ** np.arange(len(self.zeros))
        return y

    @cached_property
    def X(self) -> np.ndarray:
        return self.design * self.seen[:, None] / self.unit

    @cached_property
    def priors(self) -> dict[str, Any]:
        defaults = {name: PARAMETERS[name].prior for name in self.names} | {"mu": Normal(2 * np.log(self.unit), 10)}
        if self.columns:  # a hundredth of the information in one day, about a mean of the returns' own size
            size = np.sqrt(np.nanmean(self.returns**2))
            defaults["beta"] = Normal(0, 10 * size * np.linalg.norm(self.whitener, axis=1))
        return defaults | dict(self.stated)

    def natural(self, name: str) -> Parameter:
        """With the range in which the model has a finite variance."""
        own = PARAMETERS[name]
        if name == "mu":
            return own._replace(starts=(2 * np.log(self.unit),))
        return own._replace(domain=(4, np.inf)) if (name, self.errors) == ("df", "skew_t") else own

    @cached_property
    def parameters(self) -> list[Parameter]:
        return [_with_prior(name, self.natural(name), self.priors[name]) for name in self.names]

    @property
    def mu_prior(self) -> tuple[float, float]:
        """Its centre and width."""
        low, centre, high = self.priors["mu"].ppf([0.16, 0.5, 0.84])
        return centre, (high - low) / 2

    @cached_property
    def beta_prior(self) -> np.ndarray:
        """The means and the sds."""
        prior, p = self.priors.get("beta", Normal(0, 1)), len(self.columns)
        if not isinstance(prior, Normal) or prior.batch_shape not in ((), (p,)):
            raise TypeError(f"the prior of beta must be a Normal, with one value or {p} for each parameter")
        return np.array([np.broadcast_to(x, p) for x in prior._by_name(self.columns, "beta").parameters.values()])

    def error_parameters(self, values: Mapping[str, Any]) -> tuple[np.ndarray, ...]:
        """For each set of values: lam, chi and psi of w, the skew, and the sd of skew (w - 1) + sqrt(w) z."""
        table = np.zeros((np.size(values["mu"]), 3))
        for name in ERRORS[self.errors]:
            table[:, PARAMETERS[name].slot - 4] = np.ravel(values[name])
        lam, chi, psi, sd = describe_errors(self.kind, table)
        return lam, chi, psi, table[:, 1], sd

    def later_design(self, regressors: Any, span: Span) -> np.ndarray:
        """For days after these."""
        names = self.columns[self.intercept :]
        if names and np.ndim(regressors) == 2:
            regressors = by_name(regressors, "regressors", names)
        return read_design(regressors, len(names), self.intercept, span)

    def followed_by(self, returns: Any, regressors: Any) -> "Problem":
        """With more days, and the same priors."""
        values, labels = read_returns(returns, self.labels)
        design = self.later_design(regressors, Span.following(self.labels, labels, values[None, :, None]))
        return replace(
            self,
            returns=np.concatenate([self.returns, values]),
            labels=joined_in_time(self.labels, labels, len(values)),
            design=np.vstack([self.design, design]),
            stated=self.priors,
        )


def _tick_at(changes: np.ndarray) -> float:
    """The step to which these were rounded, or zero if that cannot explain their k zeros.

    Rounding empties the band around zero, so the k smallest other returns are then of much the same size.
    Otherwise they spread evenly down to zero, and the kth is ten times the one a tenth as far along.
    """
    sizes = np.abs(changes[np.abs(changes) > 0])
    if not (k := min(int(np.sum(changes == 0)), (len(sizes) + 1) // 2)):
        return 0.0
    sizes.sort()
    return float(sizes[k - 1]) if sizes[k - 1] < 5 * sizes[k // 10] else 0.0


def _halted(changes: np.ndarray) -> np.ndarray:
    """Which are in a run of zeros that is too long for rounding, given the size of the changes on its calmer side.

    The log volatility during the run may be lower than there, by a normal amount with an sd of 0.4.
    """
    still = changes == 0
    starts, ends = np.flatnonzero(np.diff(np.r_[False, still, False])).reshape(-1, 2).T
    if not len(starts) or still.all():
        return still
    tick = _tick_at(np.r_[changes[~still], np.zeros(len(starts))])  # a run counts once
    sums, counts = (np.convolve(own, np.ones(_NEIGHBOURS)) for own in (changes**2, np.ones(len(changes))))
    means = np.r_[np.inf, sums / counts, np.inf]
    sds = np.sqrt(np.minimum(means[starts], means[ends + _NEIGHBOURS]))
    falls = np.linspace(0, 1.5, 13)[:, None]
    chances = erf(tick * np.exp(falls) / (np.sqrt(8) * sds)) ** (ends - starts - 1) * np.exp(-((falls / 0.4) ** 2) / 2)
    still[still] = np.repeat(chances.max(axis=0) < 1e-3, ends - starts) if tick else True
    return still


def _with_prior(name: str, parameter: Parameter, prior: Any) -> Parameter:
    """The prior is cut to the parameter's range, and the start is brought within its bulk."""
    if not isinstance(prior, Continuous) or prior.batch_shape:
        raise TypeError(f"the prior of {name} must be one distribution such as hb.Normal(0, 1), not {prior!r}")
    least, most = parameter.domain
    lower, upper = max(least, prior.support()[0]), min(most, prior.support()[1])
    below, above = prior.cdf([lower, upper])
    if not above - below > 1e-9:
        raise ValueError(f"{name} lies between {least:g} and {most:g}, but {prior!r} does not")
    start = np.clip(parameter.starts[0], *prior.ppf(below + (above - below) * np.array([1e-3, 1 - 1e-3])))
    return Parameter(parameter.slot, (float(lower), float(upper)), (float(start),), prior)


def read_returns(returns: Any, past: Labels) -> tuple[np.ndarray, Labels]:
    if np.ndim(returns) > 1 and np.shape(returns)[1:] != (1,):
        raise ValueError(f"returns must be one series here, but have the shape {np.shape(returns)}")
    values, labels = read_observations(returns if np.ndim(returns) else [returns], 1, False, past, name="returns")
    return values.ravel().copy(), labels


def read_design(regressors: Any, k: int, intercept: bool, span: Span) -> np.ndarray:
    """The intercept, if any, and k regressors."""
    ones = np.ones((span.n, int(intercept)))
    inputs = span.inputs(regressors, k, 1, False, "regressors")
    return ones if inputs is None else np.hstack([ones, inputs[0]])
