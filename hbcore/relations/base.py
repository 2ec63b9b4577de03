"""What pedigrees and relationship matrices have in common."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any

import numpy as np

from .ids import complete_ids, require, text_index


class Relation(ABC):
    """A covariance among ids. A subclass gives `_precision` with its `_log_determinant`, or else `_loadings`."""

    _labels: np.ndarray
    _noun = "relationship matrix"
    _way_out = "drop those rows, or add the ids to the matrix"

    def __len__(self) -> int:
        return len(self._labels)

    @cached_property
    def ids(self) -> Any:
        """The ids as text, in the order of the rows of every matrix."""
        return text_index(self._labels)

    def _family(self, ids: Any) -> Any:
        """If parents are known, a table of them, the offspring and the inbreeding, with `ids` in place of its own."""
        return None

    def _places(self, ids: Any, what: str, *, distinct: bool = False) -> np.ndarray:
        return require(self._labels, complete_ids(ids, what, distinct=distinct), what, self._noun, self._way_out)

    @abstractmethod
    def _times(self, places: np.ndarray | slice, values: np.ndarray) -> np.ndarray:
        """The covariance's columns at distinct `places`, times a matrix."""

    @cached_property
    def _precision(self) -> Any:
        return None

    @cached_property
    def _root(self) -> Any:
        return None

    @cached_property
    def _loadings(self) -> np.ndarray | None:
        return None

    @cached_property
    def _log_determinant(self) -> float | None:
        return None

    @cached_property
    def _scale(self) -> float:
        """The sd of a typical id. It is one where the variances are relative to a base population's."""
        return 1.0

    @property
    @abstractmethod
    def _diagonal(self) -> np.ndarray: ...
