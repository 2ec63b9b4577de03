"""A field at times or places that the data lack: each is a weighted sum of the levels' effects, plus a residual."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import scipy

from hbcore.mixed.form.related import FieldFactor

if TYPE_CHECKING:
    from hbcore.mixed.fields.field import ContinuousField

_MOST_BINS = 64  # of draws that share their weights

Values = Mapping[str, Any]  # holds the hyperparameters by name, as numbers or by draw


class NewPoints:
    """An encoder calls `locate`, which gives the j-th of the `points` the code -2 - j."""

    points: np.ndarray

    def __init__(self, factor: FieldFactor) -> None:
        self._field, self._name = cast("ContinuousField", factor.structure), factor.name  # no other has new points
        self.points = np.empty((0, 0))

    def locate(self, *columns: np.ndarray) -> np.ndarray:
        codes, points = self._field.locate(columns)
        is_new = (codes < 0) & np.isfinite(points).all(axis=1)
        self.points, places = np.unique(points[is_new], axis=0, return_inverse=True)
        codes[is_new] = -2 - places.ravel()
        return codes

    @cached_property
    def _neighbours(self) -> np.ndarray:
        return self._field.neighbours(self.points)

    @cached_property
    def _extended(self) -> tuple[Any, np.ndarray]:
        return self._field.extended(self.points)

    def _bins(self, values: Values, count: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Draws whose hyperparameters are alike, and the medians of those. A value may cover several draws."""
        own = [np.ravel(values[f"{each.name}_{self._name}"]) for each in self._field.part.parameters]
        theta = np.reshape([each.repeat(count // len(each)) for each in own], (len(own), count)).T
        distinct, codes = np.unique(theta, axis=0, return_inverse=True)
        codes = codes.ravel() * min(_MOST_BINS, len(distinct)) // len(distinct)
        for code in range(codes.max() + 1):
            yield (draws := np.flatnonzero(codes == code)), np.median(theta[draws], axis=0)

    def _krige(self, chosen: np.ndarray, theta: np.ndarray) -> tuple[Any, np.ndarray]:
        near = self._neighbours if len(self._neighbours) == 1 else self._neighbours[chosen]
        weights, variances = self._field.krige(self.points[chosen], near, theta)
        if near.shape == (1, len(self._field)) and (np.diff(near) == 1).all():
            return weights, variances
        entries = (
            weights.ravel(),
            np.broadcast_to(near, weights.shape).ravel(),
            np.arange(len(chosen) + 1) * near.shape[1],
        )
        return scipy.sparse.csr_array(entries, (len(chosen), len(self._field))), variances

    def weights(self, values: Values) -> tuple[Any, np.ndarray]:
        """At one value of the hyperparameters: those of the levels in each point, and the variance that they leave."""
        return self._krige(np.arange(len(self.points)), next(self._bins(values, 1))[1])

    def means(self, codes: np.ndarray, effects: np.ndarray, values: Values) -> tuple[np.ndarray, np.ndarray]:
        """From effects shaped (draw, level, column): those of the points in use, and codes among them or else -1."""
        chosen, places = _in_use(codes)
        found = np.empty((len(effects), len(chosen), effects.shape[2]))
        for draws, theta in self._bins(values, len(effects)) if len(chosen) else ():
            found[draws] = _times(self._krige(chosen, theta)[0], effects[draws])
        return found, places

    def sds(self, codes: np.ndarray, values: Values, count: int) -> np.ndarray:
        """Shaped (draw, row): that of the residual over the term's sd, and one for a row that is at no new point."""
        chosen, places = _in_use(codes)
        found = np.ones((count, len(chosen) + 1))
        for draws, theta in self._bins(values, count) if len(chosen) else ():
            found[draws, :-1] = np.sqrt(self._krige(chosen, theta)[1])
        return found[:, places]

    def residuals(self, values: Values, count: int, width: int, generator: np.random.Generator) -> np.ndarray:
        """Joint draws, shaped (draw, point, column): those of a new field, less their own kriging."""
        (part, places), m = self._extended, len(self._field)
        found = np.empty((count, len(self.points), width))
        for draws, theta in self._bins(values, count):
            field = _correlated(part, theta, generator.standard_normal((len(draws), part.n_levels, width)))[:, places]
            found[draws] = field[:, m:] - _times(self._krige(np.arange(len(self.points)), theta)[0], field[:, :m])
        return found

    def redrawn(self, terms: np.ndarray, values: Values) -> np.ndarray:
        """From independent terms shaped (draw, level, column), new effects of the levels."""
        found = np.empty_like(terms)
        for draws, theta in self._bins(values, len(terms)):
            found[draws] = _correlated(self._field.part, theta, terms[draws])
        return found[:, : len(self._field)]


def _in_use(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    chosen = np.unique(-2 - codes[codes < -1])
    return chosen, np.where(codes < -1, chosen.searchsorted(-2 - codes), -1)


def _times(weights: Any, effects: np.ndarray) -> np.ndarray:
    by_level = effects.swapaxes(0, 1).reshape(effects.shape[1], -1)
    return (weights @ by_level).reshape(-1, len(effects), effects.shape[2]).swapaxes(0, 1)


def _correlated(part: Any, theta: np.ndarray, terms: np.ndarray) -> np.ndarray:
    return part.at(theta).correlate(terms.swapaxes(0, 1)).reshape(-1, len(terms), terms.shape[2]).swapaxes(0, 1)
