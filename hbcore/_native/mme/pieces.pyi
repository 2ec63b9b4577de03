from typing import Any

import numpy as np

from hbcore._native.mme.gram import Gram
from hbcore._native.mme.rows import Rows

class Pieces:
    def __init__(
        self, rows: Rows, gram: Gram, records: Any, y: np.ndarray, scales: np.ndarray, traits: np.ndarray
    ) -> None: ...
    @property
    def cost(self) -> float: ...
