import numpy as np

from hbcore._native.hierarchy.targets import Density

class Lbfgs:
    def __init__(self, target: Density, free: np.ndarray) -> None: ...
    def maximise(self, start: np.ndarray, enough: float, most_steps: int) -> tuple[np.ndarray, float]: ...
