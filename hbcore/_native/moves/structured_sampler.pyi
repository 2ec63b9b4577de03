from typing import Any

from hbcore._native.base.rng import Stream
from hbcore._native.mme.pieces import Pieces
from hbcore._native.moves.mixed_sampler import MixedSampler, Setup

class StructuredSampler(MixedSampler):
    def __init__(self, setup: Setup, pieces: Pieces, records: Any, joint: int, stream: Stream) -> None: ...
