from typing import Any

from hbcore._native.base.rng import Stream
from hbcore._native.mcmc.sampler import Sampler

class GHSampler(Sampler):
    def __init__(self, stream: Stream, setup: Any) -> None: ...
