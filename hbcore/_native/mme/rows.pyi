from collections.abc import Sequence
from typing import Any

import numpy as np

from hbcore._native.mme.gram import Gram

class Rows:
    n: int
    size: int
    shapes: list[tuple[int, int]]
    patterns: dict[tuple[int, int], tuple[np.ndarray, np.ndarray]]
    def __init__(
        self, factors: Sequence[tuple[np.ndarray, int, np.ndarray]], X: np.ndarray, n_flat: int = 0
    ) -> None: ...
    def head(self, n: int, with_fixed: bool) -> Rows: ...
    def cross_products(self, weights: np.ndarray | None = None, relations: Sequence[Any] | None = None) -> Gram: ...
    def products(self, values: np.ndarray) -> np.ndarray: ...
    def add_product(self, effects: np.ndarray, total: np.ndarray) -> None: ...
    def residualise(
        self, y: np.ndarray, centre: float, weights: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray, float]: ...
