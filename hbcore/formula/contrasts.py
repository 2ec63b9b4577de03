"""The columns that stand for a factor. They are those of R's contr.treatment, contr.sum, contr.helmert, contr.poly."""

from dataclasses import dataclass
from typing import Any

import numpy as np

KINDS = ("treatment", "sum", "helmert", "poly")
MAX_POLY_LEVELS = 95  # as in R: the polynomials of higher degree cannot be represented


@dataclass(frozen=True, slots=True)
class Contrast:
    kind: str = "treatment"
    reference: Any = None  # the level without a column of its own, by label ...
    position: int | None = None  # ... or counted from 1


def as_contrast(value: object) -> Contrast:
    if isinstance(value, Contrast):
        return value
    if isinstance(value, str) and (kind := value.removeprefix("contr.").lower()) in KINDS:
        return Contrast(kind)
    raise ValueError(f"a contrast is one of {', '.join(map(repr, KINDS))}, not {value!r:.60}")


def contrast_names(kind: str, levels: list[str], omitted: int) -> list[str]:
    if kind == "poly":
        return [(".L", ".Q", ".C")[degree - 1] if degree < 4 else f"^{degree}" for degree in range(1, len(levels))]
    return [f"{kind[0].upper()}.{level}" for i, level in enumerate(levels) if i != omitted]


def contrast_rows(kind: str, codes: np.ndarray, n_levels: int, omitted: int) -> np.ndarray:
    """The transposed columns, (n_levels - 1, n), without forming a matrix over the levels where none is needed."""
    if kind == "poly":
        return _polynomials(n_levels).take(codes, axis=1)
    kept = np.arange(n_levels - 1, dtype=np.int32)[:, None]
    kept[omitted:] += 1
    own = codes == kept
    if kind == "sum":
        return own.view(np.int8) - (codes == omitted)
    return own * kept - (codes < kept) if kind == "helmert" else own


def _polynomials(n: int) -> np.ndarray:
    """Orthonormal polynomials on n equally spaced points: Arnoldi's iteration, orthogonalised twice."""
    x = np.arange(n) - (n - 1) / 2
    basis = np.full((n, n), n**-0.5)
    for degree in range(1, n):
        row, lower = x * basis[degree - 1], basis[:degree]
        for _ in range(2):
            row -= lower @ row @ lower
        basis[degree] = row / np.linalg.norm(row)
    return basis[1:]
