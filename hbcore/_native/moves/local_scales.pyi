from typing import Any

import numpy as np

from hbcore._native.moves.state import Move, State

class ErrorScales(Move):
    def __init__(self, state: State, tail: Any, number: int, blur: np.ndarray) -> None: ...

class RecordScales(Move):
    def __init__(self, state: State, tail: Any, number: int, blur: np.ndarray) -> None: ...

class EffectScales(Move):
    def __init__(self, state: State, tail: Any, number: int) -> None: ...
