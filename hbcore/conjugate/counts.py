"""The exponential families of successes, categories, counts and waiting times."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from hbcore.conjugate.family import ExponentialFamily
from hbcore.distributions import Beta, Dirichlet, Gamma, NegativeBinomial, compound
from hbcore.distributions.base import Shape, Values, finite, positive, require
from hbcore.distributions.compound import log_arrangements, log_multivariate_beta, whole

_MANY = 1000  # observations


class _Named(ExponentialFamily):
    """A family whose functions are its own static methods, so that its states can be pickled and merged."""

    def _start(self, statistics: Any, count: Values = 0.0, **options: Any) -> None:
        own: Any = type(self)
        distributions = {"posterior": own._posterior, "predictive": own._predictive}
        super().__init__(
            own._statistic, own._log_z, statistics, count, log_base=own._log_base, **distributions, **options
        )

    def _update_by_position(
        self, where: ArrayLike, data: Mapping[str, tuple[ArrayLike, Shape]], order: Any = slice(None)
    ) -> Self:
        """Many small integers are tallied, so that each distinct one is checked and summed once."""
        first, *others = (value for value, _ in data.values())
        is_plain = where is True and not (self.shape or self._event) and self._forgetting == 1
        if is_plain and (tally := _tally(first)) is not None and all(map(np.isscalar, others)):
            with suppress(ValueError):  # the long way names the place of the fault
                values = np.flatnonzero(tally)
                arrays = [values * 1.0, *(np.full(len(values), finite("data", each)) for each in others)]
                self._check(*arrays)
                return self._with(self._summarise(tally[values], *arrays), ())
        return super()._update_by_position(where, data, order)


def _tally(values: Any) -> np.ndarray | None:
    """How often 0, 1, 2 ... occur, if this is a long vector of nothing else."""
    if type(values) is not np.ndarray or values.dtype.kind not in "biu" or values.ndim != 1 or len(values) < _MANY:
        return None
    bits = int(np.bitwise_or.reduce(values))  # negative if any is, and less than twice the largest
    if bits in (0, 1):
        return np.array([len(values) - (ones := np.count_nonzero(values)), ones])
    return np.bincount(values.astype(np.intp, copy=False)) if 0 < bits < len(values) else None


def _log_gamma_integral(shape: Values, rate: Values) -> Values:
    return special.gammaln(shape) - shape * np.log(rate)


class BetaBinomial(_Named):
    """Successes in trials, with a Beta(a, b) prior for their probability. `predictive(trials=1)`."""

    def __init__(self, a: ArrayLike = 1.0, b: ArrayLike = 1.0) -> None:
        self._start(list(Beta(a, b).parameters.values()))

    def update(self, successes: ArrayLike, trials: ArrayLike = 1, *, where: ArrayLike = True) -> Self:
        return self._update(where, {"successes": (successes, ()), "trials": (trials, ())})

    def _check(self, successes: np.ndarray, trials: Values = 1.0) -> None:  # type: ignore[override]
        require(whole("successes", successes) <= whole("trials", trials), "successes", successes, "at most trials")

    @staticmethod
    def _statistic(successes: np.ndarray, trials: Values = 1.0) -> list[Values]:
        return [successes, trials - successes]

    @staticmethod
    def _log_base(successes: np.ndarray, trials: Values = 1.0) -> Values:
        if np.equal(trials, 1).all():
            return 0.0
        return log_arrangements(np.stack(np.broadcast_arrays(successes, trials - successes), axis=-1))

    @staticmethod
    def _log_z(statistics: np.ndarray, _: Values) -> Values:
        return special.betaln(*statistics)

    @staticmethod
    def _posterior(statistics: np.ndarray, _: Values) -> Beta:
        return Beta(*statistics)

    @staticmethod
    def _predictive(statistics: np.ndarray, _: Values, trials: ArrayLike = 1) -> compound.BetaBinomial:
        return compound.BetaBinomial(whole("trials", trials), *statistics)


class DirichletMultinomial(_Named):
    """Counts of categories along a last axis, with a Dirichlet(alpha) prior. `predictive(trials=1)`."""

    _event_axes: ClassVar = {"alpha": 1}

    def __init__(self, alpha: ArrayLike) -> None:
        checked = Dirichlet(alpha).alpha
        self._start(np.moveaxis(checked, -1, 0), event_shape=checked.shape[-1:])

    def update(self, counts: ArrayLike, *, where: ArrayLike = True) -> Self:
        return self._update(where, {"counts": (counts, self._event)})

    def _check(self, *data: np.ndarray) -> None:
        whole("counts", *data)

    @staticmethod
    def _statistic(counts: np.ndarray) -> np.ndarray:
        return np.moveaxis(counts, -1, 0)

    _log_base = staticmethod(log_arrangements)

    @staticmethod
    def _log_z(statistics: np.ndarray, _: Values) -> Values:
        return log_multivariate_beta(np.moveaxis(statistics, 0, -1))

    @staticmethod
    def _posterior(statistics: np.ndarray, _: Values) -> Dirichlet:
        return Dirichlet(np.moveaxis(statistics, 0, -1))

    @staticmethod
    def _predictive(statistics: np.ndarray, _: Values, trials: ArrayLike = 1) -> compound.DirichletMultinomial:
        return compound.DirichletMultinomial(whole("trials", trials), np.moveaxis(statistics, 0, -1))


class GammaPoisson(_Named):
    """Counts with mean exposure times a rate, which has a Gamma(shape, rate) prior. `predictive(exposure=1)`."""

    def __init__(self, shape: ArrayLike, rate: ArrayLike) -> None:
        self._start(list(Gamma(shape, rate).parameters.values()))

    def update(self, counts: ArrayLike, exposure: ArrayLike = 1.0, *, where: ArrayLike = True) -> Self:
        return self._update(where, {"counts": (counts, ()), "exposure": (exposure, ())})

    def _check(self, counts: np.ndarray, exposure: Values = 1.0) -> None:  # type: ignore[override]
        possible = (exposure > 0) | ((whole("counts", counts) == 0) & (exposure == 0))
        require(possible, "exposure", exposure, "positive, or zero where the count is")

    @staticmethod
    def _statistic(counts: np.ndarray, exposure: Values = 1.0) -> list[Values]:
        return [counts, exposure]

    @staticmethod
    def _log_base(counts: np.ndarray, exposure: Values = 1.0) -> Values:
        return special.xlogy(counts, exposure) - special.gammaln(counts + 1)

    @staticmethod
    def _log_z(statistics: np.ndarray, _: Values) -> Values:
        return _log_gamma_integral(*statistics)

    @staticmethod
    def _posterior(statistics: np.ndarray, _: Values) -> Gamma:
        return Gamma(*statistics)

    @staticmethod
    def _predictive(statistics: np.ndarray, _: Values, exposure: ArrayLike = 1.0) -> NegativeBinomial:
        shape, rate = statistics
        return NegativeBinomial(shape, rate / (rate + positive("exposure", exposure)))


class GammaExponential(_Named):
    """Exponential waiting times, with a Gamma(shape, rate) prior for their rate."""

    def __init__(self, shape: ArrayLike, rate: ArrayLike) -> None:
        prior = Gamma(shape, rate)
        self._start([prior.rate], prior.shape)

    def _check(self, *data: np.ndarray) -> None:
        require(data[0] >= 0, "x", data[0], "zero or positive")

    @staticmethod
    def _statistic(x: np.ndarray) -> list[Values]:
        return [x]

    _log_base = None

    @staticmethod
    def _log_z(statistics: np.ndarray, count: Values) -> Values:
        return _log_gamma_integral(count, *statistics)

    @staticmethod
    def _posterior(statistics: np.ndarray, count: Values) -> Gamma:
        return Gamma(count, *statistics)

    @staticmethod
    def _predictive(statistics: np.ndarray, count: Values) -> compound.Lomax:
        return compound.Lomax(count, *statistics)
