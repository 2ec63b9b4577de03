from collections.abc import Sequence

import numpy as np

from hbcore._native.families.mixture import Mixture
from hbcore._native.fitting.mixed_objective import MixedObjective

class TailedEffects(MixedObjective):
    inner: MixedObjective
    def __init__(
        self,
        inner: MixedObjective,
        blocks: Sequence[Sequence[int]],
        factors: Sequence[int],
        mixtures: Sequence[Mixture],
        first: int,
        limits: np.ndarray,
    ) -> None: ...
    def weights(self, place: int) -> np.ndarray: ...
