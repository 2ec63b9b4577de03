from hbcore._native.base.rng import Stream
from hbcore._native.mcmc.sweep import SweepSampler
from hbcore._native.moves.state import Move, State

class MixedSampler(SweepSampler):
    def __init__(self, state: State, moves: list[Move], stream: Stream) -> None: ...
