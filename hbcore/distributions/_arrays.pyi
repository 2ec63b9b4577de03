from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

def prepared(law: int, shape: tuple[int, ...], arguments: Iterable[ArrayLike]) -> np.ndarray: ...
def logpdf(law: int, x: ArrayLike, parameters: np.ndarray) -> Any: ...
