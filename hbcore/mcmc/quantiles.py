"""Quantiles of draws that keep their coverage when the draws are few."""

from collections.abc import Sequence

import numpy as np
import scipy

ENOUGH_FOR_LIMITS = 400  # draws, from which a 95% limit has an error near an eighth of the posterior sd
ENOUGH_FOR_MEANS = 100
MANY_DRAWS = 1000  # draws, from which NumPy's default quantiles lose only 0.2% of coverage


def sorted_quantiles(ordered: np.ndarray, probabilities: Sequence[float], *, unbounded: bool = False) -> np.ndarray:
    """Of draws sorted along the last axis, with the probabilities along the first.

    A further draw falls below the k-th of n with probability k / (n + 1), whatever the distribution. If the values
    are `unbounded`, the quantiles go on past the first and the last as those of a normal prediction interval do.
    """
    n, p = ordered.shape[-1], np.asarray(probabilities, float)
    with np.errstate(invalid="ignore"):
        found = np.quantile(ordered, p, axis=-1, method="linear" if n >= MANY_DRAWS else "weibull")
    reached = np.clip(p, 1 / (n + 1), n / (n + 1))
    if unbounded and 1 < n < MANY_DRAWS and (reached != p).any():
        beyond = scipy.special.stdtrit(n - 1, p) - scipy.special.stdtrit(n - 1, reached)
        found += np.multiply.outer(beyond, ordered.std(axis=-1, ddof=1) * np.sqrt(1 + 1 / n))
    return found
