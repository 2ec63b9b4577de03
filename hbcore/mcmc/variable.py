"""The description of one named array that a sampler records."""

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np

from hbcore._checks import as_choice

Labels = Sequence[Any]  # one sequence for each axis; None numbers that axis


@dataclass(frozen=True, eq=False)
class Variable:
    """A named array, recorded in C order.

    `labels` may be a function, called only when labels are shown or pickled. A latent variable is left out of
    default summaries and of the convergence check, and is thinned if memory is short.

    Summaries and the check cover the entries that carry information: of a "symmetric" matrix (the last two axes) the
    upper triangle, of a "correlation" matrix the part above the diagonal, and none where the mask `constant` is true.
    A `discrete` variable may keep one value throughout without being reported as stuck.
    """

    name: str
    shape: tuple[int, ...] = ()
    labels: Labels | Callable[[], Labels] | None = None
    latent: bool = False
    _: KW_ONLY
    matrix: Literal["symmetric", "correlation"] | None = None
    constant: np.ndarray | None = None
    discrete: bool = False

    def __post_init__(self) -> None:
        if self.matrix is not None:
            as_choice("matrix", self.matrix, ["symmetric", "correlation"])
            if len(self.shape) < 2 or self.shape[-1] != self.shape[-2]:
                raise ValueError(f"{self.name} has shape {self.shape}, so it is not a {self.matrix} matrix")

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "labels": self.axis_labels()}

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def axis_labels(self) -> list[Any]:
        """One sequence of labels for each axis."""
        given = self.labels() if callable(self.labels) else self.labels
        if given is None:
            return [range(n) for n in self.shape]
        axes = [range(n) if axis is None else axis for axis, n in zip(given, self.shape, strict=True)]
        if tuple(map(len, axes)) != tuple(self.shape):
            raise ValueError(f"the labels of {self.name} do not match its shape {self.shape}")
        return axes

    def free_entries(self) -> np.ndarray:
        """The flat indices of the entries that summaries show."""
        free = np.ones(self.shape, bool)
        if self.matrix is not None:
            free &= ~np.tri(self.shape[-1], k=0 if self.matrix == "correlation" else -1, dtype=bool)
        if self.constant is not None:
            free &= np.logical_not(self.constant)
        return np.flatnonzero(free)

    def row_labels(self, entries: np.ndarray) -> list[str]:
        """Such as `beta[Days]`, for each flat index."""
        if not self.shape:
            return [self.name] * len(entries)
        axes = [list(map(str, axis)) for axis in self.axis_labels()]
        places = np.unravel_index(entries, self.shape)
        columns = (map(axis.__getitem__, place.tolist()) for axis, place in zip(axes, places, strict=True))
        return [f"{self.name}[{', '.join(row)}]" for row in zip(*columns, strict=True)]
