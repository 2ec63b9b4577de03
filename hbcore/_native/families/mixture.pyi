from enum import IntEnum

import numpy as np

class Mixing(IntEnum):
    STUDENT_T = 0
    LAPLACE = 1
    NIG = 2
    GH = 3

class Mixture:
    kind: Mixing
    n: int
    dimension: int
    n_parameters: int
    skewed: bool
    skew: float
    spread: float
    def __init__(self, kind: Mixing, n: int, dimension: int) -> None: ...
    def observe(self, along: np.ndarray, across: np.ndarray) -> None: ...
    def move_to(self, x: np.ndarray) -> np.ndarray: ...
    def centre(self) -> float: ...
    def coordinates_of(self, values: np.ndarray) -> np.ndarray: ...
    def total(self, scale: float) -> float: ...
    def expectations(self, scale: float) -> tuple[np.ndarray, np.ndarray]: ...
