from hbcore._native.moves.state import Move, State

class Leaps(Move):
    def __init__(self, state: State, factor: int) -> None: ...
