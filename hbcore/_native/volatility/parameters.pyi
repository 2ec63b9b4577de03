from typing import Any

from hbcore._native.mcmc.sweep import Transition
from hbcore._native.volatility.state import VolatilityState

class Parameters(Transition):
    def __init__(self, state: VolatilityState, problem: Any) -> None: ...
