import numpy as np

from hbcore._native.linalg.pattern import Pattern

class TooDearError(Exception): ...

class SparseSystem:
    pattern: Pattern
    def __init__(
        self,
        size: int,
        rows: np.ndarray,
        columns: np.ndarray,
        values: np.ndarray,
        border: int = 0,
        most_cost: float = ...,
    ) -> None: ...
    def cancel(self) -> None: ...
    def factor(self) -> float | None: ...
    def solve(self, right_sides: np.ndarray) -> np.ndarray: ...
    def invert(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray: ...
