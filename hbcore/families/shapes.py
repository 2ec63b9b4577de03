"""The parameters of a distribution beyond its location and its scale."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from hbcore.distributions import Gamma, LogNormal, Normal, Uniform
from hbcore.distributions.base import Continuous


class ShapePrior(NamedTuple):
    distribution: Continuous
    start: float
    description: str


@dataclass(frozen=True)
class Shape:
    """Kernels take it as exp(-unbounded(value)), which is zero at its upper limit, such as normal errors."""

    name: str
    least: float
    start: float
    default: Continuous
    most: float = math.inf

    def unbounded(self, value: Any) -> Any:
        if self.least == -math.inf:
            return value
        above = np.log(np.maximum(value - self.least, 1e-300))
        return above if self.most == math.inf else above - np.log(np.maximum(self.most - value, 1e-300))

    def bounded(self, x: Any) -> Any:
        """The inverse of `unbounded`."""
        if self.most < math.inf:
            return self.least + (self.most - self.least) * special.expit(x)
        return x if self.least == -math.inf else self.least + np.exp(np.minimum(x, 700))

    def prior(self, name: str, stated: Mapping[str, Any]) -> ShapePrior:
        """That stated under `name`, or the default."""
        prior, start = stated.get(name, self.default), self.start
        if not isinstance(prior, Continuous) or prior.batch_shape:
            raise TypeError(f"the prior of {name} must be one continuous distribution, not {prior!r}")
        within = f"above {self.least:g}" + f" and below {self.most:g}" * (self.most < math.inf)
        if name in stated:
            beyond = prior.sf(self.most)
            if not (mass := prior.sf(self.least) - beyond) > 1e-12:
                raise ValueError(f"the prior of {name} must allow values {within}, unlike {prior!r}")
            start = float(np.clip(start, *prior.isf(beyond + mass * np.array([0.9, 0.1]))))
        is_cut = prior.support()[0] < self.least or prior.support()[1] > self.most
        return ShapePrior(prior, start, repr(prior) + f", {within}" * int(is_cut))


DF = Shape("df", 1.0, 5.0, Gamma(2.0, 0.1))  # above one, so that the distribution has a mean
SHAPE = Shape("shape", 0.0, 1.0, LogNormal(0.5, 1.5))
SKEW = Shape("skew", -math.inf, 0.0, Normal(0.0, 2.0))
LAM = Shape("lam", -math.inf, -0.5, Normal(0.0, 2.0))
POWER = Shape("power", 1.0, 1.5, Uniform(1.0, 2.0), 2.0)


def mixing_of(shape: Any, lam: Any = -0.5) -> tuple[Any, np.ndarray, np.ndarray]:
    """The lam, chi and psi of the GIG variable of mean one behind NIG and GH distributions."""
    from hbcore.distributions import log_kv

    mean = np.exp(log_kv(lam + 1, shape) - log_kv(lam, shape))
    return lam, shape / mean, shape * mean
