"""What a response with heavy-tailed errors needs of its standard form: that outliers and ties cannot spoil it."""

from contextlib import suppress

import numpy as np

from hbcore.mixed.form.standard import Response, StandardForm

_TIED_SHARE, _FEWEST_TIED = 0.2, 5  # rows with one value, from which a distribution could collapse onto it
_FENCE = 10  # times the range of the central 80% of the response
_FARTHEST = 1e30  # typical residuals; four squares of it must have a finite product


def _clipped(y: np.ndarray, fence: float) -> np.ndarray:
    low, high = np.quantile(y, [0.1, 0.9])
    return np.clip(y, low - fence * (high - low), high + fence * (high - low))


def resistant_response(form: StandardForm, y: np.ndarray) -> Response:
    """Take the origin and the scale from a clipped response if that fits most rows better, to keep their digits."""
    response, centred = form.standardise(y), y - form.offset
    clipped = _clipped(centred, _FENCE)
    if (clipped == centred).all():
        return response
    with suppress(ValueError):  # the clipped response may have no variance left
        other = form.standardise(clipped + form.offset)._replace(y=y)
        response = min(response, other, key=lambda each: np.median(np.abs(form.standard_values(each))) * each.scale)
    if (sizes := np.abs(form.standard_values(response))).max() > _FARTHEST:
        raise ValueError(
            f"{form.design.response_name} has the value {y[sizes.argmax()]:g}; if it means missing, use NaN"
        )
    return response


def resistant_spread(form: StandardForm, response: Response) -> float:
    """The response's spread about its centre, without what outlying rows add. Infinite if nothing else varies."""
    clipped = _clipped(response.y - form.offset, 1)
    if clipped.min() == clipped.max():
        return np.inf
    return float(np.sqrt(np.mean(clipped**2)) if form.constant is None else clipped.std())


def blur_ties(form: StandardForm, response: Response, has_pole: bool) -> tuple[np.ndarray, list[str]]:
    """A value that many rows share counts as rounded, in an interval as wide as the other rows are near.

    Returns the variance of each standard value's rounding, and the tied values in words. `has_pole` says whether the
    errors' density can be infinite.
    """
    y, blur, tied = response.y, np.zeros(form.n), []
    values, counts = np.unique(y, return_counts=True)
    least = min(max(_TIED_SHARE * len(y), _FEWEST_TIED), max(len(y) / 2, 2))
    if has_pole and len(counts) > 1:
        # Far fewer rows then suffice. If no value stands out, all are on a coarse grid.
        is_common = counts >= max(len(y) ** 0.5 / 2, 3)
        least = min(least, max(counts[is_common].min(initial=len(y)), 3 * np.partition(counts, -2)[-2]))
        if not form.groups and (is_common := is_common & (counts < least)).any():
            step = float(np.median(np.diff(values)))
            blur[np.isin(y, values[is_common])] = (step / response.scale) ** 2 / 12
            tied.append(f"the commonest (to {step:.3g})")
    for value in values[(counts >= least) & (counts < len(y))]:
        width = np.quantile(np.abs(y[y != value] - value), 0.25, method="lower")
        blur[y == value] = (width / response.scale) ** 2 / 12
        tied.append(f"{value:g} (to {width:.3g})")
    return blur, tied


def describe_ties(tied: list[str]) -> list[str]:
    return [f"Heavily tied values are taken as rounded: {', '.join(tied)}."] if tied else []
