from typing import Any

from hbcore._native.hierarchy.tape import Machine

class Density:
    def __init__(self, setup: Any, machine: Machine) -> None: ...
