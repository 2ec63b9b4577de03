import numpy as np

from hbcore._native.base.rng import Stream
from hbcore._native.families.outcomes import Outcomes
from hbcore._native.mme.rows import Rows
from hbcore._native.moves.mixed_sampler import MixedSampler, Setup

class ShrunkColumns: ...

class ConditionalGaussian(MixedSampler):
    def __init__(self, setup: Setup, rows: Rows, response: np.ndarray, weights: np.ndarray, stream: Stream) -> None: ...

class JointGaussian(ShrunkColumns):
    def __init__(self, sampler: ConditionalGaussian, p: int) -> None: ...

class WideGaussian(ShrunkColumns):
    def __init__(self, sampler: ConditionalGaussian, matrix: np.ndarray, few_rows: bool) -> None: ...

class ConditionalDiscrete(MixedSampler):
    def __init__(self, setup: Setup, rows: Rows, outcomes: Outcomes, start: np.ndarray, stream: Stream) -> None: ...

class DiscreteColumns(ShrunkColumns):
    def __init__(self, sampler: ConditionalDiscrete, matrix: np.ndarray, joint: bool, few_rows: bool) -> None: ...
