from typing import Any

import numpy as np

from hbcore._native.families.residuals import Residuals
from hbcore._native.fitting.structured_reml import StructuredLikelihood

def tilted(
    thresholds: np.ndarray, bounds: np.ndarray, means: np.ndarray, variances: np.ndarray
) -> tuple[np.ndarray, np.ndarray]: ...

class SiteResiduals(Residuals): ...

class LiabilityLikelihood(StructuredLikelihood):
    lacks_curvature: bool
    is_probed: bool
    def __init__(self, *arguments: Any) -> None: ...
