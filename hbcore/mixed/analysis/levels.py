"""The levels of a grouping factor, ranked by their effects."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

import numpy as np

from hbcore._checks import as_choice, as_real, listing
from hbcore.mixed.engines.engine import Engine
from hbcore.mixed.form.group import Group
from hbcore.mixed.form.known_covariance import SAMPLING
from hbcore.mixed.form.related import RelatedFactor

if TYPE_CHECKING:
    import pandas as pd


class LevelResults(ABC):
    """`group` names a grouping factor, and may be left out if there is only one, or only one with a relation."""

    _engine: Engine

    @abstractmethod
    def _predicted(self, group: Group) -> np.ndarray:
        """The effects, shaped (level, column)."""

    @abstractmethod
    def _errors(self, group: Group) -> tuple[np.ndarray, np.ndarray]:
        """The error variance of each effect, and the variance of each column."""

    @abstractmethod
    def _level_limits(self, group: Group, column: int, tail: float) -> dict[str, np.ndarray]:
        """The table's columns from `lower` on."""

    def ranking(self, group: str | None = None, effect: str | None = None, *, level: float = 0.95) -> "pd.DataFrame":
        """A league table of a factor's levels, from the highest effect down.

        The limits allow for the error in the variances. As in `breeding_values`, an animal's effect includes any fixed
        unknown-parent groups.

        Parameters
        ----------
        group : str, optional
            A grouping factor. It may be left out if there is only one, or only one with a relation.
        effect : str, optional
            One of its random columns or traits.
        level : float, default 0.95
            The probability of each interval.

        Returns
        -------
        DataFrame
            `estimate`, `se`, `lower`, `upper` and `rank`. A posterior adds `rank_lower` and `rank_upper`.
        """
        import pandas as pd

        chosen, tail = self._group(group), (1 - as_real("level", level, above=0, below=1)) / 2
        column = column_of(chosen, effect)
        return ranked(pd.DataFrame(self._league(chosen, column, tail), chosen.factor.levels), chosen, column)

    def _league(self, group: Group, column: int, tail: float) -> dict[str, np.ndarray]:
        table = {"estimate": self._predicted(group)[:, column], "se": np.sqrt(self._errors(group)[0][:, column])}
        return table | self._level_limits(group, column, tail)

    def _group(self, name: str | None) -> Group:
        groups = {group.factor.name: group for group in self._engine.form.groups if not group.factor.is_smooth}
        groups.pop(SAMPLING, None)
        if name not in groups and name in (self._engine.form.trait_names or ()):
            raise ValueError(f"{name!r} is a trait, not a group; pass effect={name!r}")
        if name is not None:
            return groups[as_choice("group", name, groups)]
        if len(found := [g for g in groups.values() if isinstance(g.factor, RelatedFactor)] or [*groups.values()]) != 1:
            raise ValueError(f"name the group, one of {listing(groups)}" if groups else "the model has no random terms")
        return found[0]


def ranked(table: "pd.DataFrame", group: Group, column: int, place: int | None = None) -> "pd.DataFrame":
    """With a `rank`, and in order of the first column. Where the group has several effects, the heading says which."""
    values, columns, places = table.iloc[:, 0].to_numpy(), group.factor.columns, np.arange(len(table))

    def firsts(in_order: np.ndarray) -> np.ndarray:
        """Where each one's run of equal values starts."""
        return np.maximum.accumulate(places * (np.diff(in_order, prepend=np.inf) != 0))

    order = np.argsort(-values)  # ties are put in order afterwards, as a stable sort is several times slower
    values = values[order]
    runs = firsts(values)
    tied = np.flatnonzero((runs < places) | np.roll(runs < places, -1))
    order[tied] = np.sort(runs[tied] * len(table) + order[tied]) % max(len(table), 1)
    table = table.take(order)
    rounded = (values / (np.abs(values).max(initial=0) or 1)).round(10)  # full sibs without records tie
    table.insert(len(table.columns) if place is None else place, "rank", 1 + firsts(rounded))
    table.columns.name = columns[column] if len(columns) > 1 else None
    return table


def rank_limits(draws: np.ndarray, tail: float) -> tuple[np.ndarray, np.ndarray]:
    """The best and the worst rank of each level, from draws shaped (draw, level)."""
    ranks = np.sort(1 + (-draws).argsort(axis=1).argsort(axis=1), axis=0)
    outside = max(int(tail * (len(draws) + 1)), 1)  # a further draw is below the k-th with probability k / (n + 1)
    return ranks[outside - 1], ranks[-outside]


def rank_limits_from_moments(
    means: np.ndarray, sds: np.ndarray, draws: np.ndarray, z: float
) -> tuple[np.ndarray, np.ndarray]:
    """As `rank_limits` for normal effects, whose own limits are `z` sds from their means, from however few draws.

    A rank counts the others above a level's limit. That count has the variance sum p (1 - p), where p is each other's
    chance of being above. For a normal effect p (1 - p) integrates to sd / sqrt(pi), so the sum is about the number of
    levels within half that of the limit.
    """
    pooled, near = np.sort(draws, axis=None), sds / (2 * np.sqrt(np.pi))
    starts, stops = np.sort(means - near), np.sort(means + near)

    def above(x: np.ndarray) -> np.ndarray:
        return (len(pooled) - pooled.searchsorted(x, "right") - (draws > x).sum(axis=0)) / len(draws)

    def reach(x: np.ndarray) -> np.ndarray:
        variance = (starts.searchsorted(x) - stops.searchsorted(x)) * (1 + 1 / len(draws))
        return np.sqrt((above(x) - centre) ** 2 + z**2 * np.maximum(variance, 0))

    centre = above(means)
    limits = 1 + centre + np.array([-reach(means + z * sds), reach(means - z * sds)])
    best, worst = np.clip(limits.round(), 1, len(means)).astype(int)
    return best, worst


def column_of(group: Group, effect: str | None) -> int:
    columns = group.factor.columns
    return 0 if effect is None else columns.index(as_choice("effect", effect, columns))
