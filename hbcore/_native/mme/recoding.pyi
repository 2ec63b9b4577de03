from typing import Any

import numpy as np

from hbcore._native.linalg.sparse_system import SparseSystem

class Recoding:
    def __init__(
        self, products: Any, system: SparseSystem, to_user: Any, origin: np.ndarray, chosen: np.ndarray
    ) -> None: ...
