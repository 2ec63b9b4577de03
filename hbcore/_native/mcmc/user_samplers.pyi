from typing import Any

import numpy as np

from hbcore._native.base.rng import Stream
from hbcore._native.mcmc.sampler import Sampler

class Metropolis(Sampler):
    owner: object
    def log_densities(self, rows: np.ndarray) -> np.ndarray: ...
    def __init__(self, log_density: Any, takes_data: bool, start: np.ndarray, stream: Stream) -> None: ...

class RandomWalk(Metropolis): ...

class Hastings(Metropolis):
    def __init__(
        self,
        log_density: Any,
        takes_data: bool,
        start: np.ndarray,
        stream: Stream,
        draw: Any,
        log_q: Any,
        generator: np.random.Generator,
    ) -> None: ...

class Gibbs(Sampler):
    def __init__(
        self, steps: list[Any], state: dict[str, Any], size: int, generator: np.random.Generator, stream: Stream
    ) -> None: ...
