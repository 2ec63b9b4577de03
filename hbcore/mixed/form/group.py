"""A grouping factor in standard form."""

from dataclasses import dataclass

import numpy as np

from hbcore.formula import GroupingFactor


@dataclass(frozen=True, eq=False)
class Group:
    """A grouping factor and where it stands in the equations."""

    factor: GroupingFactor
    index: int  # among the Gram's factors, which run from the largest to the smallest
    equations: slice
    terms: list[slice]  # of its columns
    to_user: np.ndarray  # block-diagonal: a level's standard effects to those of the formula's columns
    loadings: np.ndarray | None = None  # from the effects in the equations to those of a relation's ids

    def __eq__(self, other: object) -> bool:
        """Not by identity, since a form that is unpickled builds its groups anew."""
        return isinstance(other, Group) and (self.index, self.factor.name) == (other.index, other.factor.name)

    def __hash__(self) -> int:
        return self.index
