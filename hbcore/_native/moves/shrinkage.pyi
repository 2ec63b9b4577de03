from typing import Any

from hbcore._native.moves.shrunk_columns import ShrunkColumns
from hbcore._native.moves.state import Move

class ShrunkCoefficients(Move):
    def __init__(self, columns: ShrunkColumns, priors: Any, n_sweeps: int) -> None: ...

class CollapsedScales(Move):
    def __init__(self, coefficients: ShrunkCoefficients) -> None: ...
