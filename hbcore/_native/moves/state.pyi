from collections.abc import Sequence
from typing import Any

import numpy as np

from hbcore._native.mcmc.sweep import ChainState, Transition
from hbcore._native.mme.layout import Layout
from hbcore._native.mme.recoding import Recoding

class Setup:
    priors: Any
    plan: list[tuple[Layout, int, int]]
    def __init__(
        self,
        plan: list[tuple[Layout, int, int]],
        priors: Any,
        to_user: Sequence[np.ndarray],
        fixed_origin: np.ndarray,
        order: Sequence[int],
        flat_roots: Sequence[float] = (),
        recoding: Recoding | None = None,
    ) -> None: ...

class State(ChainState): ...
class Move(Transition): ...
