from collections.abc import Sequence
from typing import Any

import numpy as np

from hbcore._native.layout import Layout
from hbcore._native.pieces import Pieces
from hbcore._native.rows import Rows
from hbcore._native.terms import MixedObjective

class StructuredLikelihood(MixedObjective):
    def __init__(
        self,
        layout: Layout,
        blocks: Sequence[Sequence[int]],
        rows: Rows,
        pieces: Pieces,
        records: Any,
        start: np.ndarray,
        unseen: np.ndarray,
        floor: float,
        restricted: bool,
    ) -> None: ...
