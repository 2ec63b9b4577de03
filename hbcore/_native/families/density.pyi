import numpy as np
from numpy.typing import ArrayLike

class Density:
    has_dispersion: bool
    is_truncated: bool
    is_inflated: bool
    def __init__(self, base: Density, truncate: bool = False, inflate: bool = False) -> None: ...
    def __call__(
        self,
        y: ArrayLike,
        trials: ArrayLike,
        eta: ArrayLike,
        log_dispersion: ArrayLike = 0.0,
        logit_of_zero: ArrayLike = 0.0,
    ) -> np.ndarray: ...
