"""A survey's design: sampling weights at each level, and the clusters and strata from which the errors come.

It is kept among the `row_values` of the model's design, so that files and subsets of the rows need nothing more.
"""

from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from hbcore._checks import as_choice, hint, listing, numbers
from hbcore.formula import Design, GroupingFactor
from hbcore.formula.table import Column, Table
from hbcore.formula.values import categorical

ROWS = "rows"  # their key among the weights by level

# Keys of `Design.row_values`. Codes count from one.
OVERALL = "sampling_weights"  # the product over the levels, with a mean of one
_SCALED = "sampling weights of {}"
_CLUSTER, _STRATUM, _DRAWN = "sampling cluster", "sampling stratum", "clusters drawn in the stratum"


def coarse_to_fine(factors: Iterable[GroupingFactor]) -> list[GroupingFactor]:
    return sorted({f.name: f for f in factors}.values(), key=lambda factor: (factor.n_levels, factor.name))


def _of_levels(codes: np.ndarray, values: np.ndarray) -> np.ndarray:
    """From a value for each row, one for each code."""
    found = np.zeros(codes.max() + 1, values.dtype)
    found[codes] = values
    return found


def _split_level(factor: GroupingFactor, values: np.ndarray) -> Any:
    """A level within which the values differ, or None."""
    differs = np.abs(_of_levels(factor.codes, values)[factor.codes] - values) > 1e-9 * values
    return factor.levels.tolist()[factor.codes[differs.argmax()]] if differs.any() else None


class StatedSurvey:
    """The options of `MixedModel`, read for every row of the table."""

    def __init__(self, data: Any, weights: Any, clusters: Any, strata: Any, scaling: str) -> None:
        self._scaling = as_choice("weight_scaling", scaling, ["size", "effective", "none"])
        self._table, self._clusters, self._strata = Table(data), clusters, strata
        ones, self._is_overall = np.ones(len(self._table)), not isinstance(weights, Mapping)
        stated = {ROWS: ones if weights is None else weights} if self._is_overall else {ROWS: ones, **weights}
        self._weights = {level: self._read_weights(own) for level, own in stated.items()}
        self._overall = np.prod([own / np.nanmax(own) for own in self._weights.values()], axis=0)

    def _column(self, stated: Any, what: str) -> Column:
        return self._table[stated] if isinstance(stated, str) else self._table.read(stated, what)

    def _read_weights(self, stated: Any) -> np.ndarray:
        values = numbers(OVERALL, self._column(stated, OVERALL).marked())
        if values.ndim != 1:
            raise ValueError(f"{OVERALL} must have one value a row, but their shape is {values.shape}")
        if (is_bad := (values < 0) | np.isinf(values)).any():
            row = is_bad.argmax()
            raise ValueError(f"{OVERALL} must be finite and not negative, but row {row} has {values[row]:g}")
        if not (values > 0).any():
            raise ValueError(f"all the {OVERALL} are zero or missing")
        return values

    @property
    def in_use(self) -> np.ndarray:
        """NaN for the rows that have no weight."""
        return np.where(self._overall > 0, 1.0, np.nan)

    def row_values(self, design: Design, further: Iterable[Design]) -> dict[str, np.ndarray]:
        factors = coarse_to_fine(factor for own in (design, *further) for factor in own.factors)
        used = np.arange(design.n_input) if design.rows is None else design.rows
        self._check(factors)
        overall = self._overall[used]
        return {OVERALL: overall / overall.mean()} | self._scaled(factors, used) | self._units(factors, used)

    def _check(self, factors: list[GroupingFactor]) -> None:
        names = [factor.name for factor in factors]
        for factor in factors:
            if not factor.is_plain:
                raise ValueError(
                    f"sampling weights need random terms whose levels were sampled, but {factor.name} ties levels "
                    "together; write it as fixed effects, such as ns(x, 4)"
                )
            if factor.name == ROWS:
                raise ValueError(f"{ROWS!r} is the key of the rows' sampling weights; rename that grouping column")
        for coarse, fine in pairwise(factors):
            if (level := _split_level(fine, coarse.codes + 1.0)) is not None:
                raise ValueError(
                    f"sampling weights need nested random terms, but the level {level!r} of {fine.name} is in several "
                    f"of {coarse.name}; nest them as (1 | a/b), or make one a fixed effect"
                )
        for name in self._weights.keys() - {ROWS, *names}:
            raise ValueError(
                f"{OVERALL} names {name!r}, but the model's levels are {listing([*names, ROWS])}"
                f"{hint(name, [*names, ROWS]) or '.'} Multiply the weights of any other stage into the next one's"
            )

    def _scaled(self, factors: list[GroupingFactor], used: np.ndarray) -> dict[str, np.ndarray]:
        """From the rows upwards, each stage's weights are scaled within the next (Pfeffermann et al., 1998).

        An overall weight passes its mean in each cluster on to that cluster, so none of it is lost.
        """
        found, codes, name = {}, np.arange(len(used)), ROWS
        weights = self._weights[ROWS][used]
        for factor in factors[::-1]:
            parents, relative = _of_levels(codes, factor.codes), weights / weights.max()
            sums, sizes = np.bincount(parents, relative), np.bincount(parents)
            scales = np.bincount(parents, relative**2) / sums if self._scaling == "effective" else sums / sizes
            found[_SCALED.format(name)] = (weights if self._scaling == "none" else relative / scales[parents])[codes]
            codes, name = factor.codes, factor.name
            if name not in self._weights:
                weights = sums / sizes if self._is_overall and self._scaling != "none" else np.ones(len(sums))
            elif (level := _split_level(factor, self._weights[name][used])) is not None:
                raise ValueError(f"the sampling weights of {name} must be one for each level, but vary in {level!r}")
            else:
                weights = _of_levels(codes, self._weights[name][used])
        weights = weights[codes] / weights.max()
        return found | {_SCALED.format(name): weights / weights.mean()}

    def _codes(self, stated: Any, what: str, used: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For every row of the table, with -1 where the label is missing; and the labels."""
        values, missing = self._column(stated, what)
        if missing is not None and missing[used].any():
            raise ValueError(f"{what} is missing in row {used[missing[used].argmax()]}, which the model uses")
        present, codes = np.ones(len(values), bool) if missing is None else ~missing, np.full(len(values), -1)
        labels = categorical(values[present])
        codes[present] = labels.codes
        return codes, labels.levels

    def _units(self, factors: list[GroupingFactor], used: np.ndarray) -> dict[str, np.ndarray]:
        """Clusters count as drawn even if the model uses none of their rows, as a subpopulation's errors need."""
        n, stated = len(self._overall), self._clusters
        strata, labels, clusters = np.zeros(n, int), None, np.arange(n)
        if self._strata is not None:
            strata, labels = self._codes(self._strata, "sampling_strata", used)
        if stated is None and factors and factors[0].name in self._table.keys:
            stated = factors[0].name
        if stated is not None:
            clusters = self._codes(stated, "sampling_clusters", used)[0]
        elif factors:
            clusters = np.full(n, -1)
            clusters[used] = factors[0].codes
        keys = strata * (width := clusters.max() + 1) + clusters
        drawn = np.bincount(np.unique(keys[(strata >= 0) & (clusters >= 0) & ~np.isnan(self._overall)]) // width)
        strata, codes = strata[used], np.unique(keys[used], return_inverse=True)[1] + 1.0
        if (is_lone := drawn[strata] < 2).any():
            if labels is None:
                raise ValueError("design-based errors need at least two clusters")
            raise ValueError(
                f"the stratum {labels.tolist()[strata[is_lone.argmax()]]!r} has only one cluster, so its variance is "
                "unknown; merge it with a similar stratum"
            )
        if codes.max() < 2:
            raise ValueError("design-based errors need at least two clusters, but the rows in use are all in one")
        if factors and (level := _split_level(factors[0], codes)) is not None:
            raise ValueError(
                f"the level {level!r} of {factors[0].name} is in several sampling clusters or strata, which are then "
                "not independent; name clusters and strata that hold whole levels"
            )
        return {_CLUSTER: codes, _STRATUM: strata + 1.0, _DRAWN: drawn[strata].astype(float)}


def has_survey(design: Design) -> bool:
    return _CLUSTER in design.row_values


def population_counts(design: Design, frequencies: np.ndarray | None) -> np.ndarray | None:
    """How much of the population each row stands for, unless all are alike."""
    if not has_survey(design):
        return frequencies
    return design.row_values[OVERALL] * (1 if frequencies is None else frequencies)


def refuse_survey(design: Design, what: str, instead: str) -> None:
    if has_survey(design):
        raise ValueError(f"with sampling weights the likelihood is not that of the data, which {what} needs; {instead}")


class Survey:
    """`within` has the rows' scaled weights, and `whole` those times the weights of their levels."""

    def __init__(self, design: Design) -> None:
        values, self.factors = design.row_values, coarse_to_fine(design.factors)
        self.within, of_levels = values[_SCALED.format(ROWS)], [values[_SCALED.format(f.name)] for f in self.factors]
        self.levels = {f.name: _of_levels(f.codes, own) for f, own in zip(self.factors, of_levels, strict=True)}
        self.whole = np.prod([self.within, *of_levels], axis=0)
        self.clusters = np.unique(values[_CLUSTER], return_inverse=True)[1]
        strata = np.unique(values[_STRATUM], return_inverse=True)[1]
        self._strata, self._drawn = _of_levels(self.clusters, strata), _of_levels(strata, values[_DRAWN])
        self.df = len(self._strata) - len(self._drawn)

    def residual_df(self, n_coefficients: int) -> float:
        """As in R's `svyglm`. It is cautious for a predictor that varies within the clusters."""
        return float(max(self.df + 1 - max(n_coefficients, 1), 1))

    def describe(self) -> str:
        units = "rows" if len(self._strata) == len(self.clusters) else "clusters"
        return f"{len(self._strata):,} {units}" + f" in {len(self._drawn):,} strata" * (len(self._drawn) > 1)

    @property
    def design_effect(self) -> float:
        """Kish's, from the unequal weights of the first stage, whose mean is about one."""
        weights = next(iter(self.levels.values()), self.within)
        return float(weights @ weights / weights.sum())

    def totals(self, of_rows: np.ndarray, of_levels: np.ndarray | None = None) -> np.ndarray:
        """For each cluster, from terms for the rows and for the levels of the coarsest factor."""
        totals = np.bincount(self.clusters, of_rows)
        if of_levels is None:
            return totals
        return totals + np.bincount(_of_levels(self.factors[0].codes, self.clusters), of_levels)

    def deviations(self, totals: np.ndarray) -> np.ndarray:
        """From a row for each cluster, rows whose cross-products are the covariance of the sum (Binder, 1983).

        Clusters count as drawn with replacement within their strata. Those with no row in use have totals of zero.
        """
        means = np.zeros((len(self._drawn), totals.shape[1]))
        np.add.at(means, self._strata, totals)
        means, factors = means / self._drawn[:, None], np.sqrt(self._drawn / (self._drawn - 1))[:, None]
        absent = np.sqrt(self._drawn - np.bincount(self._strata))[:, None]
        return np.vstack([(totals - means[self._strata]) * factors[self._strata], means * absent * factors])
