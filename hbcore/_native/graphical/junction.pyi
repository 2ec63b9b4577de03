from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

class Propagation:
    starts: list[int]
    n_bytes: float
    def __init__(
        self,
        sizes: Sequence[int],
        steps: list[tuple[int, list[int], float]],
        scopes: Sequence[Sequence[int]],
        together: Sequence[int],
    ) -> None: ...
    def run(
        self, factors: np.ndarray, cases: np.ndarray, weights: ArrayLike, first: int, last: int, logs: bool = False
    ) -> tuple[np.ndarray, np.ndarray]: ...
