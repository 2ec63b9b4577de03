from enum import IntEnum

import numpy as np
from numpy.typing import ArrayLike

class Kind(IntEnum):
    LOGIT = ...
    PROBIT = ...
    POISSON = ...
    NEGATIVE_BINOMIAL = ...

class Outcomes:
    kind: Kind
    n: int
    has_dispersion: bool
    def __init__(
        self,
        kind: Kind,
        events: np.ndarray,
        sizes: np.ndarray,
        offset: np.ndarray,
        base: float,
        distinct: ArrayLike = (),
        frequencies: ArrayLike = (),
    ) -> None: ...
    def expand(self, eta: np.ndarray, dispersion: float = 0) -> tuple[float, np.ndarray, np.ndarray]: ...
