from typing import Any

from hbcore._native.mcmc.sampler import Sampler
from hbcore._native.moves.shrunk_columns import ShrunkColumns

class ShrinkageSampler(Sampler):
    def __init__(self, columns: ShrunkColumns, priors: Any, n_sweeps: int) -> None: ...
