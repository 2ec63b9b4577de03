from typing import Any

from hbcore._native.mixed_sampler import MixedSampler, Setup
from hbcore._native.pieces import Pieces
from hbcore._native.rng import Stream

class StructuredSampler(MixedSampler):
    def __init__(self, setup: Setup, pieces: Pieces, records: Any, joint: int, stream: Stream) -> None: ...
