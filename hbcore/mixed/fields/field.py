"""What all fields have in common. Each kind is a subclass in a file of its own, and a line of `FIELDS`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from hbcore._native.terms.precision import Precision
from hbcore.formula import GroupingFactor

Conditionals = tuple[np.ndarray, np.ndarray]  # the effects less their means, (draw, level, column), and the variances


class Field(ABC):
    """It stands where a relation's `Structure` does. `places` has the position of each level of the formula's factor.

    `part` is the Precision. It may have more levels than the field shows, which follow those.
    """

    part: Precision
    places: np.ndarray
    needs_graph = False
    has_replicates = False  # whether it is a sample of independent series
    hidden: str | None = None  # the name of the further levels' effects
    scale = 1.0
    precision = root = loadings = relation = centred_diagonal = None

    def __init__(self, factor: GroupingFactor, graph: Any = None) -> None:
        self.factor, self.places = factor, np.arange(factor.n_levels, dtype=np.int32)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.factor, getattr(self, "graph", None))

    def __len__(self) -> int:
        return self.part.n_levels // (2 if self.hidden else 1)

    @property
    def rows(self) -> np.ndarray:
        """The level of each row of the data."""
        return self.places[self.factor.codes]

    @property
    def options(self) -> dict[str, Any]:
        assert self.factor.special
        return self.factor.special.options

    @property
    def columns(self) -> list[np.ndarray]:
        """Each variable's value at each level of the formula's factor."""
        levels, combinations = self.factor.variable_levels, self.factor.combinations
        return levels if combinations is None else [own[at] for own, at in zip(levels, combinations.T, strict=True)]

    @property
    def first_levels(self) -> np.ndarray:
        """Which of the formula's levels set the scale of the prior. After an update, those of the first rows."""
        if self.factor.n_first is None:
            return np.ones(self.factor.n_levels, bool)
        return np.bincount(self.factor.codes[: self.factor.n_first], minlength=self.factor.n_levels) > 0

    def labels(self) -> Any:
        """Of the levels, as a pandas Index. Where several values share one, it is named after the first."""
        return self.factor.levels[np.unique(self.places, return_index=True)[1]]

    @cached_property
    def diagonal(self) -> np.ndarray:
        """Of the covariance."""
        return np.ones(len(self)) if self.part.parameters else self.part.at().variances()

    def variance(self, recorded: np.ndarray) -> float:
        """What its variance is multiplied by in shares of variance."""
        return float(self.diagonal[recorded].mean())

    def are_independent(self, places: np.ndarray) -> bool:
        return self.part.n_entries == self.part.n_levels

    def conditionals(self, theta: np.ndarray, effects: np.ndarray, has_constant: bool) -> Conditionals:
        """Of each level given the others, for each draw of `theta` and of the `effects`, with any hidden ones last.

        With `has_constant`, the fixed effects can take up a change in the field's sum. A level that a constraint still
        ties to others has a variance of NaN.
        """
        deviations, variances = np.empty_like(effects), np.empty(effects.shape[:2])
        for draw, own in enumerate(theta):
            deviations[draw], variances[draw] = conditionals(self.part.at(own).relation()[0], effects[[draw]], True)
        return deviations, variances

    @abstractmethod
    def locate(self, columns: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """The positions of these values among the levels, or -1; and their coordinates."""


class ContinuousField(Field):
    """One that also has values between and beyond its levels."""

    points: np.ndarray  # the coordinates of the levels

    @abstractmethod
    def coordinates(self, columns: Sequence[np.ndarray]) -> np.ndarray:
        """Of any values of the variables, as in `points`. NaN where they have none."""

    def locate(self, columns: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        own, wanted = self.coordinates(self.columns), self.coordinates(columns)
        codes = np.unique(np.vstack([own, wanted]), axis=0, return_inverse=True)[1].ravel()
        places = np.full(codes.max() + 1, -1, np.int32)
        places[codes[: len(own)]] = self.places
        return places[codes[len(own) :]], wanted

    @abstractmethod
    def neighbours(self, targets: np.ndarray) -> np.ndarray:
        """For each new point, or in one row for all: the levels that say most about it."""

    @abstractmethod
    def krige(self, targets: np.ndarray, neighbours: np.ndarray, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The weights of the neighbours' effects in each new point's mean, and its variance given those effects."""

    @abstractmethod
    def extended(self, targets: np.ndarray) -> tuple[Precision, np.ndarray]:
        """The same field with new points too, and the positions in it of the levels and then of those points."""


def conditionals(precision: Any, effects: np.ndarray, is_free: np.ndarray | bool) -> Conditionals:
    variances = np.where(is_free, 1 / precision.diagonal(), np.nan)
    products = (precision @ effects.swapaxes(0, 1).reshape(len(variances), -1)) * variances[:, None]
    deviations = products.reshape(len(variances), len(effects), -1).swapaxes(0, 1)
    return deviations, np.broadcast_to(variances, effects.shape[:2])


def pinned(intrinsic: Any, null_vectors: np.ndarray, pins: np.ndarray, within: Any = True) -> Precision:
    """An intrinsic precision, with effects orthogonal to its null vectors over the levels `within`. The vectors are
    orthonormal there, and fixed by their values at the levels `pins`.
    """
    added = sparse.csr_array((intrinsic.diagonal()[pins], (pins, pins)), intrinsic.shape)
    return Precision(sparse.csr_array(intrinsic + added).sorted_indices(), null=(null_vectors, null_vectors * within))
