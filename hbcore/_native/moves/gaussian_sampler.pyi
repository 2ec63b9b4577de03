import numpy as np

from hbcore._native.base.rng import Stream
from hbcore._native.moves.mixed_sampler import MixedSampler, Setup

class GaussianSampler(MixedSampler):
    def __init__(self, setup: Setup, right_side: np.ndarray, total_squares: float, stream: Stream) -> None: ...
