"""The comparison of posteriors by leave-one-out."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hbcore.mcmc.loo import compare_by_loo
from hbcore.mixed.analysis.methods import PosteriorPredictive


def compare_posteriors(posteriors: Mapping[str, PosteriorPredictive]) -> Any:
    """Best first."""
    (first_name, first), *others = ((name, post._observations()) for name, post in posteriors.items())
    for name, other in others:
        if not (np.array_equal(other.y, first.y, equal_nan=True) and np.array_equal(other.trials, first.trials)):
            raise ValueError(f"{first_name!r} and {name!r} are of different rows or responses; sample from one table")
        if other.family.is_count != first.family.is_count:
            raise ValueError(f"{first_name!r} and {name!r} do not compare: only one has a discrete response")
    return compare_by_loo({name: p.loo() for name, p in posteriors.items()})
