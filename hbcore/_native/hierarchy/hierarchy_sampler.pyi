from typing import Any

from hbcore._native.base.rng import Stream
from hbcore._native.hierarchy.tape import Machine
from hbcore._native.mcmc.sampler import Sampler

class Density:
    def __init__(self, setup: Any, machine: Machine) -> None: ...

class HierarchySampler(Sampler):
    machine: Machine
    is_elliptical: bool
    is_wary: bool
    roams: bool
    repeats: float
    @property
    def step_size(self) -> float: ...
    @property
    def leaps(self) -> float: ...
    @property
    def n_modes(self) -> int: ...
    @property
    def has_surrogate(self) -> bool: ...
    def __init__(self, setup: Any, machine: Machine, stream: Stream, recentre: bool) -> None: ...
    def invalidate(self) -> None: ...
