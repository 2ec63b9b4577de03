from typing import Any

from hbcore._native.rng import Stream
from hbcore._native.sampler import Sampler
from hbcore._native.tape import Machine

class Density:
    def __init__(self, setup: Any, machine: Machine) -> None: ...

class HierarchySampler(Sampler):
    machine: Machine
    is_elliptical: bool
    @property
    def is_guided(self) -> bool: ...
    def __init__(self, setup: Any, machine: Machine, stream: Stream, recentre: bool) -> None: ...
    def invalidate(self) -> None: ...
