from typing import Any

import numpy as np

from hbcore._native.base.rng import Stream
from hbcore._native.mcmc.sampler import Sampler

class PottsSampler(Sampler):
    def __init__(self, stream: Stream, bonds: Any, field: np.ndarray, shift: float, spins: bool) -> None: ...
