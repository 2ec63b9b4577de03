from typing import Any

import numpy as np

def lower_triangle(
    parts: list[tuple[Any, int, int, float]], order: np.ndarray, design: Any = None, weights: np.ndarray | None = None
) -> Any: ...
def expand_triangle(
    lower: Any, prior: Any, factors: np.ndarray, widths: np.ndarray, is_diagonal: bool
) -> tuple[Any, np.ndarray]: ...
