from collections.abc import Sequence
from typing import Any

import numpy as np

from hbcore._native.layout import Layout
from hbcore._native.rng import Stream
from hbcore._native.sampler import Sampler

class Setup:
    def __init__(
        self,
        plan: list[tuple[Layout, int, int]],
        right_side: np.ndarray,
        total_squares: float,
        term_priors: Sequence[Sequence[Any]],
        sigma_prior: Any,
        fixed_precision: np.ndarray,
        fixed_side: np.ndarray,
        to_user: Sequence[np.ndarray],
        fixed_origin: np.ndarray,
    ) -> None: ...

class GaussianSampler(Sampler):
    def __init__(self, setup: Setup, order: Sequence[int], stream: Stream) -> None: ...
