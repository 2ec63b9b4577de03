import numpy as np

from hbcore._native.gram import Gram
from hbcore._native.mixed_sampler import MixedSampler, Setup
from hbcore._native.mixture_update import Mixtures
from hbcore._native.outcomes import Outcomes
from hbcore._native.rng import Stream
from hbcore._native.rows import Rows

class MixtureSampler(MixedSampler):
    def __init__(
        self,
        setup: Setup,
        gram: Gram,
        mixtures: Mixtures,
        rows: Rows,
        right_side: np.ndarray,
        total_squares: float,
        y: np.ndarray,
        root_weights: np.ndarray,
        blur: np.ndarray,
        stream: Stream,
    ) -> None: ...

class DiscreteMixtureSampler(MixedSampler):
    def __init__(
        self,
        setup: Setup,
        gram: Gram,
        mixtures: Mixtures,
        rows: Rows,
        outcomes: Outcomes,
        start: np.ndarray,
        stream: Stream,
    ) -> None: ...
