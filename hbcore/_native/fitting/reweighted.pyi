from collections.abc import Container, Sequence

import numpy as np

from hbcore._native.fitting.reml import Likelihood
from hbcore._native.mme.gram import Gram
from hbcore._native.mme.layout import Layout
from hbcore._native.mme.rows import Rows

class Reweighted(Likelihood):
    def __init__(
        self,
        layout: Layout,
        gram: Gram,
        blocks: Sequence[Sequence[int]],
        rows: Rows,
        known_scale: bool,
        restricted: bool,
    ) -> None: ...
    @property
    def is_restricted(self) -> bool: ...
    def set_levels(self, f: int, precisions: np.ndarray | float, squares: float) -> None: ...
    def hold(self, factors: Container[int]) -> None: ...
    def set_rows(self, weights: np.ndarray, y: np.ndarray, shift: np.ndarray, squares: float) -> None: ...
    def moments(
        self, point: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, list[np.ndarray], list[float], float, np.ndarray]: ...
