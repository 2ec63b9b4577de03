from typing import Any

from hbcore._native.mcmc.sweep import ChainState

def chain_of(level: float, phi: float, sigma: float, rho: float) -> dict[str, float]: ...

class VolatilityState(ChainState):
    def __init__(self, problem: Any) -> None: ...
