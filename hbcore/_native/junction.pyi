from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

class Propagation:
    starts: list[int]
    def __init__(
        self,
        sizes: Sequence[int],
        cliques: Sequence[Sequence[int]],
        parents: Sequence[int],
        separators: Sequence[Sequence[int]],
        scopes: Sequence[Sequence[int]],
        homes: Sequence[int],
        n_factors: int,
    ) -> None: ...
    def run(
        self, factors: np.ndarray, cases: np.ndarray, weights: ArrayLike, first: int, last: int, logs: bool = False
    ) -> tuple[np.ndarray, np.ndarray]: ...
