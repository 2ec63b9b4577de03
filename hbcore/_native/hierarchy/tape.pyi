from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hbcore._native.base.rng import Stream
from hbcore._native.linalg.pattern import Pattern

class Precision:
    pattern: Pattern
    def __init__(self, size: int, rows: np.ndarray, columns: np.ndarray) -> None: ...

class Machine:
    def __init__(
        self, size: int, code: np.ndarray, starts: list[int], constants: list[np.ndarray], tables: list[Any]
    ) -> None: ...
    def cancel(self) -> None: ...
    def read(self, address: int, size: int) -> np.ndarray: ...
    def write(self, address: int, values: ArrayLike) -> None: ...
    def map(
        self, program: int, source: int, rows: np.ndarray, result: int, width: int, stream: Stream | None
    ) -> np.ndarray: ...
