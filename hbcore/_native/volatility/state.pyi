from typing import Any

from hbcore._native.mcmc.sweep import ChainState

class VolatilityState(ChainState):
    def __init__(self, problem: Any) -> None: ...
