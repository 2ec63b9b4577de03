from collections.abc import Mapping, Sequence

import numpy as np

class Tridiagonal:
    def __init__(self, n: int) -> None: ...
    def smooth(
        self, chain: Mapping[str, float], arrays: Sequence[np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]: ...
