"""Random effects whose mean trades off against an intercept.

The data fix only the sum of the two, so the mean varies with the effects' sd, and with few levels that makes a long
funnel. A chart therefore takes that sum as the intercept's coordinate, and leaves the mean non-centred.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from hbcore.hierarchy import centring, gaussian, ops
from hbcore.hierarchy.nodes import Part, ancestry
from hbcore.hierarchy.ops import Op
from hbcore.hierarchy.recipes import Support

_FEW_LEVELS = 20  # with more, the sd is known well enough for the metric to follow the mean
_MOST_COEFFICIENTS = 100
_MOST_ENTRIES = 1e7  # of their design matrix


class Intercept(NamedTuple):
    """Adding one to all the effects is the same, to the data, as adding `weights` to this part."""

    part: Part
    weights: np.ndarray
    precision: float  # roughly, of such a shift under the part's prior


def find(parts: Sequence[Part], terms: Sequence[Op], priors: Mapping[Part, Op]) -> dict[Part, Intercept]:
    """By random effect. Whatever is found, the chart is valid."""
    plain = [part for part in parts if _is_plain(part)]
    effects = [
        part
        for part in plain
        if 1 < part.variable.size <= _FEW_LEVELS and part.recipe.scale.size == 1 and part.recipe.scale.variables
    ]
    above = set(ancestry(effects))
    fixed = [
        part
        for part in plain
        if part.recipe.scale.code == ops.CONSTANT and part not in above and part.variable.size <= _MOST_COEFFICIENTS
    ]
    found = {}
    for effect in effects if fixed else []:
        path = centring.linear_path(effect.variable, [term for term in terms if term is not priors.get(effect)])
        for predictor in reversed(path):
            if intercept := _among(fixed, effect, predictor):
                found[effect] = intercept
                break
    return found


def _is_plain(part: Part) -> bool:
    recipe = part.recipe
    return recipe.support is Support.REAL and recipe.width == 1 and not (recipe.sparse or recipe.is_ordered)


def _among(fixed: Sequence[Part], effect: Part, predictor: Op) -> Intercept | None:
    for part in fixed:
        size = part.variable.size
        if part.variable not in predictor.variables or size * predictor.size > _MOST_ENTRIES:
            continue
        design = gaussian.entries(predictor, part.variable, effect.variable)
        if not design or design[2].code != ops.CONSTANT:
            continue
        rows, columns, numbers = design
        places = rows * (size + 1) + np.minimum(columns, size)  # the effects' columns are summed
        both = np.bincount(places, numbers.data, predictor.size * (size + 1)).reshape(-1, size + 1)
        if not np.isfinite(both).all():
            continue
        weights = np.linalg.lstsq(both[:, :-1], both[:, -1], rcond=None)[0]
        if np.abs(both[:, :-1] @ weights - both[:, -1]).max() < 1e-8 * np.abs(both[:, -1]).max():
            precision = float(np.sum((weights / part.recipe.scale.data) ** 2)) if part.recipe.draw else 0.0
            return Intercept(part, np.where(np.abs(weights) > 1e-10 * np.abs(weights).max(), weights, 0), precision)
    return None
