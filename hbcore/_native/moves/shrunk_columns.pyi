import numpy as np

from hbcore._native.moves.state import State

class ShrunkColumns: ...

class JointGaussian(ShrunkColumns):
    def __init__(self, state: State, p: int) -> None: ...

class WideGaussian(ShrunkColumns):
    def __init__(self, state: State, matrix: np.ndarray, few_rows: bool) -> None: ...

class GlmColumns(ShrunkColumns):
    def __init__(self, state: State, matrix: np.ndarray, joint: bool, few_rows: bool) -> None: ...
