from typing import Any

import numpy as np

class FamilyRows:
    def __init__(self, term: Any) -> None: ...
    def values(self, operands: list[np.ndarray]) -> np.ndarray: ...
