import numpy as np

from hbcore._native.mixed_sampler import MixedSampler, Setup
from hbcore._native.rng import Stream

class GaussianSampler(MixedSampler):
    def __init__(self, setup: Setup, right_side: np.ndarray, total_squares: float, stream: Stream) -> None: ...
