import numpy as np

from hbcore._native.mme.gram import Gram
from hbcore._native.mme.layout import Layout
from hbcore._native.mme.rows import Rows
from hbcore._native.moves.state import Move, Setup, State

class GaussianState(State):
    def __init__(self, setup: Setup, gram: Gram, right_side: np.ndarray, total_squares: float) -> None: ...

class RowState(GaussianState):
    def __init__(self, setup: Setup, gram: Gram, rows: Rows, y: np.ndarray, weights: np.ndarray) -> None: ...

class GaussianBlock(Move):
    def __init__(self, state: State, planned: tuple[Layout, int, int], joint: bool = False) -> None: ...
