from collections.abc import Sequence

import numpy as np

from hbcore._native.families.row_likelihood import RowLikelihood
from hbcore._native.fitting.mixed_objective import MixedObjective
from hbcore._native.mme.gram import Gram
from hbcore._native.mme.layout import Layout
from hbcore._native.mme.rows import Rows

class Laplace(MixedObjective):
    def __init__(
        self,
        layout: Layout,
        gram: Gram,
        blocks: Sequence[Sequence[int]],
        rows: Rows,
        likelihood: RowLikelihood,
        start: np.ndarray,
    ) -> None: ...
    n_nodes: int
    def gradient(self, point: np.ndarray, slack: float = 1e-5) -> np.ndarray: ...
    def start_flat(self, values: np.ndarray) -> None: ...
    def start_effects(self, values: np.ndarray) -> None: ...
    def restrict(self, restriction: Laplace) -> None: ...
    def posterior(self) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]: ...
    def use_nodes(self, n_nodes: int) -> None: ...
