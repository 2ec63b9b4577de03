from numpy.typing import ArrayLike

from hbcore._native.families.density import Density
from hbcore._native.families.row_likelihood import RowLikelihood

def density_by_row(binary: Density) -> Density: ...

class OrdinalLikelihood(RowLikelihood):
    def __init__(
        self,
        binary: Density,
        codes: ArrayLike,
        weights: ArrayLike,
        offset: ArrayLike,
        gaps: ArrayLike,
        anchor: int,
        has_scale: bool = False,
        with_pairs: bool = False,
    ) -> None: ...
