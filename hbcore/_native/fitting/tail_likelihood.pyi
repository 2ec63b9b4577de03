from typing import Any

import numpy as np

from hbcore._native.families.mixture import Mixture

class TailLikelihood:
    start: np.ndarray
    def __init__(
        self,
        mixture: Mixture,
        coordinates: np.ndarray,
        tilts: np.ndarray,
        ones: np.ndarray | None,
        has_scale: bool,
        means: np.ndarray,
        variances: np.ndarray,
    ) -> None: ...
    def scale_at(self, x: np.ndarray) -> float: ...

class GivenMoments(TailLikelihood):
    def __call__(self, x: np.ndarray) -> float: ...

class GivenCavities(TailLikelihood):
    def __init__(self, unit: float, blur: np.ndarray, *arguments: Any) -> None: ...
    def __call__(self, x: np.ndarray) -> tuple[float, np.ndarray, float, np.ndarray]: ...
