from collections.abc import Sequence

import numpy as np

from hbcore._native.families.row_likelihood import RowLikelihood
from hbcore._native.fitting.laplace import Laplace
from hbcore._native.mme.gram import Gram
from hbcore._native.mme.layout import Layout
from hbcore._native.mme.rows import Rows

class Restriction(Laplace):
    def __init__(
        self,
        layout: Layout,
        gram: Gram,
        blocks: Sequence[Sequence[int]],
        rows: Rows,
        likelihood: RowLikelihood,
        start: np.ndarray,
        effects: np.ndarray,
        n_mean: int,
        constant: float,
    ) -> None: ...
    def add_terms(self, first_term: RowLikelihood, second_term: RowLikelihood) -> None: ...
    @property
    def error(self) -> float: ...
    def leverages(self) -> np.ndarray: ...
    def response(self, scores: np.ndarray) -> np.ndarray: ...
