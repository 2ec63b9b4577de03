from collections.abc import Sequence

import numpy as np

from hbcore._native.gram import Gram
from hbcore._native.layout import Layout
from hbcore._native.outcomes import Outcomes
from hbcore._native.rows import Rows
from hbcore._native.terms import MixedObjective

class Laplace(MixedObjective):
    def __init__(
        self,
        layout: Layout,
        gram: Gram,
        blocks: Sequence[Sequence[int]],
        rows: Rows,
        outcomes: Outcomes,
        start: np.ndarray,
    ) -> None: ...
    n_nodes: int
    def use_nodes(self, n_nodes: int) -> None: ...

def gauss_hermite(n_nodes: int) -> tuple[np.ndarray, np.ndarray]: ...
