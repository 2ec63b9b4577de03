from typing import Any

from hbcore._native.mcmc.sweep import Transition
from hbcore._native.volatility.state import VolatilityState

class PathBlocks(Transition):
    def __init__(self, state: VolatilityState) -> None: ...

def day_moves(state: VolatilityState, problem: Any) -> list[Transition]: ...
