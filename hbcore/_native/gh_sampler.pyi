from typing import Any

from hbcore._native.rng import Stream
from hbcore._native.sampler import Sampler

class GHSampler(Sampler):
    def __init__(self, stream: Stream, setup: Any) -> None: ...
