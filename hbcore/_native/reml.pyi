from collections.abc import Sequence

import numpy as np

from hbcore._native.layout import Layout

class Likelihood:
    variance: float
    n_evaluations: int
    def __init__(
        self,
        layout: Layout,
        blocks: Sequence[Sequence[int]],
        right_side: np.ndarray,
        total_squares: float,
        restricted: bool,
        known_scale: bool,
    ) -> None: ...
    def cancel(self) -> None: ...
    def maximise(self, tolerance: float, start: np.ndarray | None = None) -> tuple[np.ndarray, float, float]: ...
    def evaluate(self, point: np.ndarray) -> tuple[float, np.ndarray]: ...
    def error_blocks(self, point: np.ndarray) -> list[np.ndarray]: ...
    def state(self) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]: ...
    def ranks(self) -> list[int]: ...
