"""Responses that are categories, ordered or not: how a column is read as one, and its distribution."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np

from hbcore._checks import as_choice, listing
from hbcore._native.families.density import Density
from hbcore._native.families.multinomial import MOST_CATEGORIES
from hbcore._runtime import warn
from hbcore.families.conditional import Conditional, Parameters
from hbcore.families.family import Family
from hbcore.families.links import LINKS, Link
from hbcore.formula import Design
from hbcore.formula.factor import Factor, level_name, level_names, parse_number, plain
from hbcore.formula.values import Value, categorical, scores_of
from hbcore.mixed.form.predictors import DISPERSION

_MOST_ORDERED = 200


def read_categories(value: Value, name: str, is_ordinal: bool) -> tuple[np.ndarray, tuple[Any, ...]]:
    """Each row's score, and the categories that have rows, in order. `name` is the response's."""
    factor = categorical(value)
    if is_ordinal and isinstance(value, Factor) and not value.is_ordered:
        factor = _in_order_of_numbers(factor, name)
    count, most = len(factor.levels), _MOST_ORDERED if is_ordinal else MOST_CATEGORIES
    if not 1 < count <= most:
        advice = "so there is nothing to explain" if count < 2 else "so merge some with cut(), or use another family"
        raise ValueError(f"it has {count:,} distinct values, and there must be from 2 to {most}, {advice}")
    if isinstance(value, Factor) and value.declared and count < len(value.levels):
        seen = set(level_names(factor.levels))
        empty = [label for label in level_names(value.levels) if label not in seen]
        warn(
            f"No row of {name} is in {listing(empty)}, so the model leaves out such categories and never predicts them."
        )
    levels = factor.levels
    if levels.dtype.kind == "f" and not (levels % 1).any():  # as one missing value makes of whole numbers
        levels = levels.astype(np.int64)
    labels = tuple(levels.tolist() if levels.dtype.kind in "biuf" else level_names(levels))
    return scores_of(labels)[factor.codes], labels


def _in_order_of_numbers(factor: Factor, name: str) -> Factor:
    levels = plain(factor.levels)
    keys: list[Any] = list(map(parse_number, levels)) if levels.dtype == object else levels.tolist()
    if None in keys or len(set(keys)) < len(keys):
        example = ", ".join(map(repr, level_names(factor.levels)[:8]))
        raise ValueError(
            f"its labels have no stated order. List them from the lowest to the highest in the formula, as in "
            f"ordered({name}, levels=c({example})), or make the column pd.Categorical(..., categories=[...], "
            "ordered=True) or a Polars Enum. If they have no order, use family='categorical'"
        )
    return factor.reordered(sorted(range(len(keys)), key=keys.__getitem__))


class Categories(Conditional):
    """Its mean and variance are those of the scores."""

    has_linked_mean = peaks_at_response = False

    def __init__(self, labels: tuple[Any, ...]) -> None:
        self.names, self.scores = list(map(level_name, labels)), scores_of(labels)
        self.support = f"one of {listing(level_names(self.scores))}"

    def codes(self, y: Any) -> np.ndarray:
        """The positions of these scores."""
        order = self.scores.argsort()
        return order.take(self.scores[order].searchsorted(y), mode="clip")

    def allows(self, y: np.ndarray) -> np.ndarray:
        return self.scores[self.codes(y)] == y

    def log_constant(self, y: np.ndarray, trials: np.ndarray) -> np.ndarray:
        return np.zeros(np.shape(y))

    @abstractmethod
    def probabilities(self, at: Parameters) -> np.ndarray:
        """With the categories along a new last axis."""

    @abstractmethod
    def log_probability(self, y: np.ndarray, at: Parameters) -> np.ndarray: ...

    def mean(self, at: Parameters) -> np.ndarray:
        return self.probabilities(at) @ self.scores

    def variance(self, at: Parameters) -> np.ndarray:
        shares = self.probabilities(at)
        return np.vecdot(shares, np.square(self.scores - (shares @ self.scores)[..., None]))

    def sf(self, y: Any, at: Parameters) -> np.ndarray:
        return np.minimum(np.vecdot(self.probabilities(at), self.scores > np.expand_dims(y, -1)), 1)

    def draw(self, at: Parameters, generator: np.random.Generator) -> np.ndarray:
        below = self.probabilities(at)[..., :-1].cumsum(axis=-1)
        return self.scores[np.count_nonzero(below < generator.random((*below.shape[:-1], 1)), axis=-1)]


class Ordinal(Categories):
    """P(y <= k) = F((threshold k - eta) / dispersion). Its shapes are the thresholds.

    In the equations the threshold `anchor` is zero, and the intercept is minus its true value.
    """

    has_dispersion = True

    def __init__(self, labels: tuple[Any, ...], anchor: int) -> None:
        super().__init__(labels)
        self.anchor, self.threshold_names = anchor, [f"{low}|{high}" for low, high in pairwise(self.names)]
        self.gap_names = [f"gaps[{name}]" for name in self.names[1:-1]]

    def thresholds(self, gaps: Any, intercept: Any = 0.0) -> np.ndarray:
        """Over any leading axes."""
        gaps = np.asarray(gaps, float)
        sums = np.pad(gaps.cumsum(axis=-1), [(0, 0)] * (gaps.ndim - 1) + [(1, 0)])
        return sums - sums[..., [self.anchor]] - np.expand_dims(intercept, -1)

    def thresholds_at(self, values: Mapping[str, float], intercept: float = 0.0) -> np.ndarray:
        """From the gaps by name."""
        return self.thresholds([values[name] for name in self.gap_names], intercept)

    def with_intercept(self, beta: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
        """From the user's coefficients to those of the equations, over any leading axes."""
        return np.concatenate([-thresholds[..., [self.anchor]], beta], axis=-1)

    def _bounds(self, at: Parameters) -> np.ndarray:
        """The thresholds between two infinite ones, along a last axis."""
        return np.stack(np.broadcast_arrays(-np.inf, *at.shapes, np.inf), axis=-1)

    def probabilities(self, at: Parameters) -> np.ndarray:
        """Each from the nearer tail, as in `_mass`. They are found one by one, since a short last axis is slow."""
        assert at.link.complement
        shape = np.broadcast_shapes(*map(np.shape, (at.eta, at.dispersion, *at.shapes)))
        found, before, was_above = np.empty((len(at.shapes) + 1, *shape)), np.zeros(()), np.False_
        for place, threshold in enumerate(at.shapes):
            bound = (threshold - at.eta) / at.dispersion
            is_above = ~np.signbit(bound)
            if at.link is LINKS["cloglog"]:  # the distribution function, less one if it is above
                tail = np.where(is_above, -at.link.complement(bound), at.link.inverse(bound))
            else:
                tail = np.copysign(at.link.inverse(-np.abs(bound)), -bound)
            found[place] = np.abs(tail - before + (is_above ^ was_above))
            before, was_above = tail, is_above
        found[-1] = ~was_above - before
        return np.moveaxis(found, 0, -1)

    def log_probability(self, y: np.ndarray, at: Parameters) -> np.ndarray:
        bounds, codes = self._bounds(at), self.codes(y)
        bounds = np.broadcast_to(bounds, (*bounds.shape[:-2], len(y), bounds.shape[-1]))
        lower, upper = ((bounds[..., np.arange(len(y)), own] - at.eta) / at.dispersion for own in (codes, codes + 1))
        return np.log(np.maximum(_mass(at.link, lower, upper), 1e-300))

    def held(self, given: Any, columns: list[str]) -> Any:
        """`given` in the terms of the equations. `columns` are those of beta, the intercept first."""
        if not isinstance(given, Mapping):
            return given
        own = dict(given)
        if not isinstance(beta := own.get("beta", {}), Mapping):
            if np.shape(beta) != (len(columns) - 1,) and not hasattr(beta, "items"):
                raise ValueError(f"given['beta'] must hold one value for each of {listing(columns[1:])}, or be a dict")
            own["beta"] = dict(beta.items() if hasattr(beta, "items") else zip(columns[1:], beta, strict=True))
        if any(str(name).startswith("thresholds") for name in own):
            values = np.array(own.pop("thresholds", ()), ndmin=1)
            is_whole = values.dtype.kind in "iuf" and values.shape == (len(self.threshold_names),)
            if not (is_whole and (np.diff(values) > 0).all()):
                names = listing(self.threshold_names)
                raise ValueError(f"given['thresholds'] must be a list of rising numbers, one for each of {names}")
            own["beta[Intercept]"] = -float(values[self.anchor])
            own |= zip(self.gap_names, np.diff(values).tolist(), strict=True)
        return own


def _mass(link: Link, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """From the nearer tail, which keeps its digits."""
    assert link.complement
    if link is not LINKS["cloglog"]:  # the others are symmetric
        signs = np.where(lower > 0, -1.0, 1.0)
        return np.abs(link.inverse(signs * upper) - link.inverse(signs * lower))
    above = link.complement(lower) - link.complement(upper)
    return np.where(lower > 0, above, link.inverse(upper) - link.inverse(lower))


class Multinomial(Categories):
    """Each category but the first has a predictor, its log odds against the first. Its shapes are all but eta."""

    def _log_odds(self, at: Parameters) -> np.ndarray:
        """Less the greatest. The categories come first, since NumPy is slow along a short last axis."""
        odds = np.array(np.broadcast_arrays(0.0, at.eta, *at.shapes))
        odds -= odds.max(axis=0)
        return odds

    def probabilities(self, at: Parameters) -> np.ndarray:
        odds = np.exp(self._log_odds(at))
        return np.moveaxis(odds / odds.sum(axis=0), 0, -1)

    def log_probability(self, y: np.ndarray, at: Parameters) -> np.ndarray:
        odds = self._log_odds(at)
        return np.moveaxis(odds, 0, -1)[..., np.arange(len(y)), self.codes(y)] - np.log(np.exp(odds).sum(axis=0))


@dataclass(frozen=True)
class CategoryFamily(Family):
    """The ordinal or the categorical family. It has `labels` once it has seen the response."""

    labels: tuple[Any, ...] = ()
    anchor: int = 0  # see `Ordinal`

    @classmethod
    def chosen(cls, name: str, link: str | None, labels: Any = (), anchor: int = 0) -> Self:
        links = {"ordinal": ["logit", "probit", "cloglog"], "categorical": ["logit"]}[name]
        link = as_choice(f"the link of {name}", link or "logit", links)
        return cls(name, link, labels=tuple(labels), anchor=int(anchor))

    def read(self, value: Value, name: str) -> tuple[np.ndarray, tuple[Any, ...]]:
        return read_categories(value, name, self.is_ordinal)

    def fitted_to(self, design: Design, further: dict[str, Design]) -> tuple[Self, dict[str, Design]]:
        """With the response's categories; and the designs of the further predictors, from those of the formulas."""
        family = replace(self, labels=design.response_labels or ())
        if further.keys() - ({DISPERSION} if self.is_ordinal else set()):
            raise ValueError(f"the {self.name} family takes no {list(further)[-1]}= formula")
        if not self.is_ordinal:
            return family, dict.fromkeys(family.predictors[1:], design)
        if any("Intercept" not in each.fixed_terms for each in (design, *further.values())):
            raise ValueError("an ordinal model's thresholds stand for its intercepts, so leave out '0 +' and '- 1'")
        if scale := further.get(DISPERSION):
            if len(scale.fixed_names) == 1 and not scale.factors:
                raise ValueError("the thresholds set an ordinal model's overall scale, so dispersion= needs a term")
            further = {DISPERSION: scale.with_columns(np.arange(1, len(scale.fixed_names)))}
        counts = np.bincount(family.categories.codes(design.y), design.row_values.get("weights"))
        return replace(family, anchor=int(np.abs(counts.cumsum()[:-1] - counts.sum() / 2).argmin())), further

    @property
    def title(self) -> str:
        return "cumulative link" if self.is_ordinal else self.name

    @property
    def is_ordinal(self) -> bool:
        return self.name == "ordinal"

    @cached_property
    def ordinal(self) -> Ordinal:
        return Ordinal(self.labels, self.anchor)

    @cached_property
    def categories(self) -> Categories:
        return self.ordinal if self.is_ordinal else Multinomial(self.labels)

    @property
    def predictors(self) -> list[str]:
        """The names of the categories' own predictors."""
        return [] if self.is_ordinal else [f"{name}:" for name in self.categories.names[1:]]

    @property
    def distribution(self) -> Conditional:
        return self.categories

    @property
    def is_generalised(self) -> bool:
        return True

    @property
    def is_count(self) -> bool:
        return True

    @property
    def density(self) -> Density:
        """That of a binary outcome with the same link."""
        return Family("binomial", self.link).density

    @property
    def link_function(self) -> Link:
        return LINKS[self.link]

    @property
    def latent_variance(self) -> float | None:
        return self.link_function.latent_variance if self.is_ordinal or len(self.labels) == 2 else None

    def at(self, eta: np.ndarray, values: Mapping[str, Any], trials: Any = 1.0) -> Parameters:
        """`values` has the "thresholds" along a last axis and any dispersion, or else the further predictors."""
        if self.is_ordinal:
            shapes = tuple(np.moveaxis(values["thresholds"], -1, 0))
        else:
            shapes = tuple(values[name] for name in self.predictors[1:])
        return Parameters(self.link_function, eta, trials, values.get(DISPERSION, 1.0), shapes=shapes)


def category_family(family: Family) -> CategoryFamily:
    """The same object, for callers that know its kind."""
    assert isinstance(family, CategoryFamily)
    return family
