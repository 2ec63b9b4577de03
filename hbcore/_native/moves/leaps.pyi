from hbcore._native.moves.mixed_sampler import Move, State

class Leaps(Move):
    def __init__(self, state: State, factor: int) -> None: ...
