import numpy as np

from hbcore._native.mcmc.sampler import Sampler

class Chain:
    sampler: Sampler
    iteration: int
    n_draws: int
    moments: np.ndarray
    def __init__(
        self,
        sampler: Sampler,
        parameters: np.ndarray,
        latent: np.ndarray,
        warmup: int,
        thin: int,
        latent_thin: int,
        first: int = 0,
    ) -> None: ...
    @property
    def is_writing(self) -> bool: ...
    def advance(self, seconds: float) -> bool: ...
