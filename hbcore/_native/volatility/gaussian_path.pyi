from collections.abc import Sequence

import numpy as np

class GaussianPath:
    def __init__(self, n: int) -> None: ...
    def smooth(
        self, dynamics: Sequence[float], days: Sequence[np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]: ...
