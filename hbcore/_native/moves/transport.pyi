from hbcore._native.families.row_likelihood import RowLikelihood
from hbcore._native.mme.gram import Gram
from hbcore._native.mme.layout import Layout
from hbcore._native.mme.rows import Rows
from hbcore._native.moves.state import Move, Setup, State

class GlmState(State):
    def __init__(self, setup: Setup, gram: Gram, rows: Rows, likelihood: RowLikelihood) -> None: ...

class TransportBlock(Move):
    def __init__(self, state: State, planned: tuple[Layout, int, int]) -> None: ...
