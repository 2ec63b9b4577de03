"""What the models' `priors=` share: how the dict is read, and the form in which samplers take a variance's prior."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._checks import hint, listing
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
    held: Any = None  # a structure and its held values, as in hbcore.mixed.parameters.given
    to_prior: np.ndarray | None = (
        None  # with those: from the columns to the ones that `scales` describe, if they differ
    )
    is_padded: bool = False  # whether held values keep their places among the coordinates


def as_priors(stated: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(stated, Mapping | None):
        raise TypeError(f"priors must be a dict of distributions by name, not {type(stated).__name__}")
    return dict(stated or {})


def check_names(stated: Mapping[str, Any], known: Collection[str]) -> None:
    for name in stated:
        if name not in known:
            raise ValueError(f"priors names {name!r}, but this model has {listing(known)}{hint(name, known)}")


def sd_or_variance(stated: Mapping[str, Any], sd_name: str, variance_name: str | None) -> str:
    """The name under which a scale has its prior: the standard deviation's, unless the variance's is stated."""
    if variance_name is None or variance_name not in stated:
        return sd_name
    if sd_name in stated:
        raise ValueError(f"priors has both {sd_name!r} and {variance_name!r}; give one")
    return variance_name
