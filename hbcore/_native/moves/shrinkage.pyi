from typing import Any

from hbcore._native.moves.mixed_sampler import Move
from hbcore._native.moves.shrunk_columns import ShrunkColumns

class ShrunkCoefficients(Move):
    def __init__(self, columns: ShrunkColumns, priors: Any, n_sweeps: int) -> None: ...

class CollapsedScales(Move):
    def __init__(self, coefficients: ShrunkCoefficients) -> None: ...
