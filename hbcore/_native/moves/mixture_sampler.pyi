import numpy as np

from hbcore._native.base.rng import Stream
from hbcore._native.families.outcomes import Outcomes
from hbcore._native.mme.gram import Gram
from hbcore._native.mme.rows import Rows
from hbcore._native.moves.mixed_sampler import MixedSampler, Setup
from hbcore._native.moves.mixture_update import Mixtures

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
