"""Threshold traits among Gaussian ones: categories that are intervals of a normal liability (Wright, 1934).

The liability has a residual sd of one, and its first threshold is zero.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
from scipy import special

from hbcore._checks import as_choice, listing
from hbcore.families.family import Family
from hbcore.formula.design import ResponseReader
from hbcore.formula.values import Value
from hbcore.mixed.families.categories import Ordinal, read_categories

_THRESHOLD_FAMILIES = "binomial", "ordinal"


def trait_readers(families: Sequence[str], links: Any) -> list[ResponseReader | None]:
    """For each trait, the reader of its categories, or None if it is Gaussian."""
    if isinstance(links, str | None):
        links = [None if family == "gaussian" else links for family in families]
    for family, link in zip(families, links, strict=True):
        as_choice("the family of one of several traits", family, ["gaussian", *_THRESHOLD_FAMILIES])
        if link not in (None, only := "identity" if family == "gaussian" else "probit"):
            raise ValueError(f"residuals that are correlated are normal, so the link of a {family} trait is {only!r}")
    return [{"binomial": _read_binary, "ordinal": _read_ordered}.get(family) for family in families]


def _read_ordered(value: Value, name: str) -> tuple[np.ndarray, tuple[Any, ...]]:
    return read_categories(value, name, is_ordinal=True)


def _read_binary(value: Value, name: str) -> tuple[np.ndarray, tuple[Any, ...]]:
    scores, labels = read_categories(value, name, is_ordinal=False)
    if len(labels) > 2 or not np.isin(scores, [0, 1]).all():
        raise ValueError(
            f"a binomial trait is 0 or 1, or has two labels, but this has {listing(labels)}; use 'ordinal'"
        )
    return scores, labels


@dataclass(frozen=True)
class ThresholdFamily(Family):
    """That of the Gaussian traits and the liabilities. Arrays have the traits on their last axis but one.

    The thresholds of all the traits stand in one vector, along the last axis of `values["thresholds"]`.
    """

    labels: tuple[tuple[Any, ...], ...] = ()  # of each trait's categories; a Gaussian one has none

    @cached_property
    def ordinals(self) -> dict[int, Ordinal]:
        """By the place of each threshold trait."""
        return {a: Ordinal(labels, 0) for a, labels in enumerate(self.labels) if labels}

    @cached_property
    def spans(self) -> dict[int, slice]:
        """Of each one's thresholds."""
        ends = list(accumulate((max(len(labels) - 1, 0) for labels in self.labels), initial=0))
        return {a: slice(ends[a], ends[a + 1]) for a in self.ordinals}

    @property
    def is_linear(self) -> bool:
        return False

    @property
    def has_linked_mean(self) -> bool:
        return False

    def response_mean(self, eta: np.ndarray, values: Mapping[str, Any], added: Any = 0.0, power: int = 1) -> np.ndarray:
        """A threshold trait's is that of its score to this `power`, where the liability has `added` variance."""
        means, sds = eta.copy(), np.broadcast_to(np.sqrt(1 + added), eta.shape)
        for a, ordinal in self.ordinals.items():
            scores, thresholds = ordinal.scores**power, np.moveaxis(values["thresholds"][..., self.spans[a]], -1, 0)
            above = (special.ndtr((eta[..., a, :] - threshold) / sds[..., a, :]) for threshold in thresholds)
            means[..., a, :] = scores[0] + sum(step * share for step, share in zip(np.diff(scores), above, strict=True))
        return means
