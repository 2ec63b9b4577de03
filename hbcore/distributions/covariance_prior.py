"""The prior of a covariance matrix, in the form that the compiled samplers read."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .base import Continuous


@dataclass(frozen=True, eq=False)
class TermPrior:
    """The prior of one covariance matrix, on columns of its own choosing."""

    to_standard: np.ndarray  # effects of those columns to standard ones
    start: np.ndarray  # plausible standard deviations
    scales: Sequence[Continuous] = ()  # of each column's standard deviation, or variance
    on_variance: bool = False
    eta: float = 1.0
    wishart: tuple[float, np.ndarray] | None = None  # df and the Cholesky factor of the scale, instead of the above
