from collections.abc import Sequence

import numpy as np

from hbcore._native.families.mixture import Mixture
from hbcore.distributions.base import Continuous

class MixtureUpdate:
    def __init__(
        self,
        law: Mixture,
        factor: int,
        priors: Sequence[Continuous],
        start: Sequence[float],
        constant: np.ndarray | None = None,
        ones: np.ndarray | None = None,
    ) -> None: ...

class Mixtures:
    def __init__(self, updates: list[MixtureUpdate]) -> None: ...
