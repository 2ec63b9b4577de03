from typing import Any

import numpy as np

from hbcore._native.base.rng import Stream
from hbcore._native.mcmc.sweep import SweepSampler

class VolatilitySampler(SweepSampler):
    def __init__(self, stream: Stream, problem: Any) -> None: ...
    def start_at(self, values: np.ndarray, beta: np.ndarray, h: np.ndarray) -> None: ...
