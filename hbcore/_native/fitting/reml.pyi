from collections.abc import Sequence

import numpy as np

from hbcore._native.fitting.mixed_objective import MixedObjective
from hbcore._native.mme.gram import Gram
from hbcore._native.mme.layout import Layout

class Likelihood(MixedObjective):
    variance: float
    stated_variance: float
    def by_log_variance(self) -> tuple[float, np.ndarray]: ...
    def __init__(
        self,
        layout: Layout,
        blocks: Sequence[Sequence[int]],
        right_side: np.ndarray,
        total_squares: float,
        restricted: bool,
        stated_variance: float,
        gram: Gram | None = None,
    ) -> None: ...
