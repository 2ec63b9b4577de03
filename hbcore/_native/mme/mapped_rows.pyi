from collections.abc import Sequence
from typing import Any

import numpy as np

from hbcore._native.mme.pieces import Pieces
from hbcore._native.mme.rows import Rows

class MappedPieces(Pieces): ...

class MappedRows(Rows):
    cost: float
    def __init__(
        self,
        inner: Rows,
        shapes: list[tuple[int, int]],
        patterns: dict[tuple[int, int], tuple[np.ndarray, np.ndarray]],
        parts: Sequence[tuple[int, np.ndarray | None]],
        transfers: Sequence[Any],
    ) -> None: ...
