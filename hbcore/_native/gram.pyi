from collections.abc import Sequence

import numpy as np

class Gram:
    n_rows: int
    n_factors: int
    size: int
    def __init__(
        self,
        factors: Sequence[tuple[np.ndarray, int, np.ndarray]],
        X: np.ndarray,
        fixed_square: np.ndarray,
        weights: np.ndarray | None,
    ) -> None: ...
    def residualise(self, y: np.ndarray, centre: float) -> tuple[np.ndarray, np.ndarray, float]: ...
    def diagonal(self, f: int) -> np.ndarray: ...
    def against_fixed(self, f: int) -> np.ndarray: ...
    def n_pairs(self, f: int, g: int) -> int: ...
