"""The search for the highest of a likelihood's maxima.

With many levels to each variance there is one maximum. There can be several when a factor has few levels, when the
estimate is on the boundary, or when independent terms have nearly collinear columns, as in (year || g).
"""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from hbcore._native.terms import MixedObjective
from hbcore.mixed.form.standard import StandardForm

_FEW_LEVELS = 10
_COLLINEAR = 10  # variance inflation
_MOST_RESTARTS = 16
_BUDGET = 3e6  # restarts times the nanoseconds of one factorisation


def maximise(
    form: StandardForm, objective: MixedObjective, tolerance: float, cost: float
) -> tuple[np.ndarray, float, float]:
    """As `objective.maximise`, which is left at the point returned. `cost` is that of one evaluation."""
    best = latest = objective.maximise(tolerance)
    widths = form.widths
    collinear = max(form.inflations, default=0) > _COLLINEAR
    if collinear or objective.ranks() != widths or any(g.factor.n_levels < _FEW_LEVELS for g in form.groups):
        size = sum(k * (k + 1) // 2 for k in widths)
        count = min(_MOST_RESTARTS, 3 * size - 1, int(_BUDGET / (cost + 30 * size**3)))
        for start in islice(_starts(widths, form.inflations), max(count, 2 * collinear)):
            latest = objective.maximise(tolerance, np.r_[start, best[0][size:]])
            if latest[1] > best[1] + 1e-6:
                best = latest
    return best if latest is best else objective.maximise(tolerance, best[0])


def _starts(widths: list[int], inflations: list[float]) -> Iterator[np.ndarray]:
    """All variances large, then all small, then a fixed scatter of sizes and directions."""
    for size in (10, 0.02):
        yield np.concatenate(
            [size * v * np.eye(k)[np.tri(k, dtype=bool)] for k, v in zip(widths, inflations, strict=True)]
        )
    generator = np.random.default_rng(0)
    while True:
        roots = [generator.normal(size=(k, k + 1)) * np.exp(generator.normal(-1, 2, k + 1)) for k in widths]
        yield np.concatenate([(root @ root.T)[np.tri(len(root), dtype=bool)] for root in roots])
