from collections.abc import Sequence
from typing import Any

import numpy as np

from hbcore._native.fitting.mixed_objective import MixedObjective

class TailedEffects(MixedObjective):
    inner: MixedObjective
    def __init__(
        self,
        inner: MixedObjective,
        blocks: Sequence[Sequence[int]],
        tails: Sequence[Any],
        first: int,
        limits: np.ndarray,
    ) -> None: ...
    def take_restriction(self) -> None: ...
    def weights(self, place: int) -> np.ndarray: ...
