from typing import Any

import numpy as np

from hbcore._native.rng import Stream
from hbcore._native.sampler import Sampler

class PottsSampler(Sampler):
    def __init__(self, stream: Stream, bonds: Any, field: np.ndarray, shift: float, spins: bool) -> None: ...
