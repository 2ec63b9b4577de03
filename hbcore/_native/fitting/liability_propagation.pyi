from typing import Any

from hbcore._native.families.residuals import Residuals
from hbcore._native.fitting.structured_reml import StructuredLikelihood

class SiteResiduals(Residuals): ...

class LiabilityLikelihood(StructuredLikelihood):
    lacks_curvature: bool
    is_probed: bool
    def __init__(self, *arguments: Any) -> None: ...
