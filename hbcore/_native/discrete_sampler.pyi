import numpy as np

from hbcore._native.mixed_sampler import MixedSampler, Setup
from hbcore._native.outcomes import Outcomes
from hbcore._native.rng import Stream
from hbcore._native.rows import Rows

class DiscreteSampler(MixedSampler):
    def __init__(self, setup: Setup, rows: Rows, outcomes: Outcomes, start: np.ndarray, stream: Stream) -> None: ...
