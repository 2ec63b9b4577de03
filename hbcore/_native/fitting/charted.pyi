from typing import Any

import numpy as np

from hbcore._native.fitting.mixed_objective import MixedObjective

class Charted:
    def __init__(self, inner: MixedObjective, chart: Any) -> None: ...
    def maximise(self, tolerance: float, start: np.ndarray) -> tuple[np.ndarray, float, float]: ...
