"""A response that is known only to lie between limits. `_native/families/density.pyx` has its likelihood."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from hbcore.families.conditional import Conditional

_MOST_LENDERS = 2000  # rows whose limits serve for simulations, which keeps the time linear in the rows


class Limits(NamedTuple):
    """They are equal if the response was seen, and infinite where there is none."""

    lower: np.ndarray
    upper: np.ndarray

    @classmethod
    def of(cls, y: np.ndarray, distribution: "Conditional") -> "Limits":
        """From the two columns of Surv(), in which NaN is no limit, or from values that were all seen."""
        lower, upper = np.broadcast_to(y.T, (2, len(y)))
        is_open = np.isnan(lower) | ((lower == 0) & (upper > 0) & (not distribution.is_additive))
        return cls(np.where(is_open, -np.inf, lower), np.where(np.isnan(upper), np.inf, upper))

    @property
    def recorded(self) -> np.ndarray:
        """The one finite limit, or the middle."""
        lower, upper = self
        return np.where(np.isinf(lower), upper, lower) / 2 + np.where(np.isinf(upper), lower, upper) / 2

    def describe(self) -> str:
        lower, upper = self
        counts = {
            "on the left": np.isinf(lower).sum(),
            "on the right": np.isinf(upper).sum(),
            "in intervals": (np.isfinite(upper - lower) & (lower < upper)).sum(),
        }
        return "Censored rows: " + (", ".join(f"{count:,} {side}" for side, count in counts.items() if count) or "none")

    def censor(self, draws: np.ndarray, generator: np.random.Generator) -> "Limits":
        """New responses, censored as these were: the conditional bootstrap of Davison and Hinkley (1997)."""
        lower, upper = self
        if (np.isfinite(upper - lower) & (lower < upper)).any():
            return _borrowed_intervals(self, draws, generator)
        if (lower < upper).all():  # each row was inspected once
            above = draws > self.recorded
            return Limits(np.where(above, self.recorded, -np.inf), np.where(above, np.inf, self.recorded))
        top = _censoring_points(self.recorded, np.isinf(upper), draws.shape, generator)
        bottom = -_censoring_points(-self.recorded, np.isinf(lower), draws.shape, generator)
        above, below = draws > top, draws < bottom
        draws = np.clip(draws, bottom, top)
        return Limits(np.where(below, -np.inf, draws), np.where(above, np.inf, draws))


def _borrowed_intervals(limits: Limits, draws: np.ndarray, generator: np.random.Generator) -> Limits:
    """Each draw takes the limits of a row that contain it.

    Under coarsening at random, a value is reported as a set that contains it with the chance (the share of the rows
    that have that set) / (the set's probability), as in Gill, van der Laan and Robins (1997). Any chance left is that
    of being seen; or if no row was, a draw in no set lies between the nearest limits.
    """
    order, pairs = draws.argsort(axis=None), generator.permutation(np.column_stack(limits))[:_MOST_LENDERS]
    values, is_seen = draws.ravel()[order], pairs[:, 0] == pairs[:, 1]
    cuts = np.unique(np.r_[-np.inf, pairs.ravel(), np.inf])
    places = cuts.searchsorted(values).clip(1)
    found, totals = np.column_stack([cuts[places - 1], cuts[places]]), np.zeros(len(values))
    for pair, count in zip(*np.unique(pairs[~is_seen], axis=0, return_counts=True), strict=True):
        start, stop = values.searchsorted(pair, "right")
        chance = count / len(pairs) * len(values) / max(stop - start, 1)
        totals[start:stop] += chance
        found[start:stop][generator.random(stop - start) * totals[start:stop] < chance] = pair
    if is_seen.any():
        found = np.where(generator.random((len(values), 1)) < totals[:, None], found, values[:, None])
    return Limits(*found[order.argsort()].T.reshape(2, *draws.shape))


def _censoring_points(
    values: np.ndarray, is_censored: np.ndarray, size: tuple[int, ...], generator: np.random.Generator
) -> np.ndarray:
    """A censored row keeps its own. Another draws one beyond its value from Kaplan and Meier's estimate of theirs."""
    points, counts = np.unique(values[is_censored], return_counts=True)
    at_risk = len(values) - np.sort(values).searchsorted(points, "right") + counts
    hazards = np.r_[0, np.cumsum(-np.log(np.maximum(1 - counts / at_risk, 1e-300)))]
    reached = hazards[points.searchsorted(values)] + generator.exponential(size=size)
    return np.where(is_censored, values, np.r_[points, np.inf][hazards[1:].searchsorted(reached)])
