import numpy as np

from hbcore._native.base.rng import Stream
from hbcore._native.families.outcomes import Outcomes
from hbcore._native.mme.rows import Rows
from hbcore._native.moves.mixed_sampler import MixedSampler, Setup

class DiscreteSampler(MixedSampler):
    def __init__(self, setup: Setup, rows: Rows, outcomes: Outcomes, start: np.ndarray, stream: Stream) -> None: ...
