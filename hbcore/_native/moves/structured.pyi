from typing import Any

from hbcore._native.mme.gram import Gram
from hbcore._native.mme.pieces import Pieces
from hbcore._native.mme.rows import Rows
from hbcore._native.moves.gaussian import GaussianState
from hbcore._native.moves.state import Move, Setup, State

class StructuredState(GaussianState):
    def __init__(
        self, setup: Setup, gram: Gram, rows: Rows, pieces: Pieces, records: Any, own_pieces: bool
    ) -> None: ...

class ResidualCovariance(Move):
    def __init__(self, state: State, records: Any, joint: bool) -> None: ...
