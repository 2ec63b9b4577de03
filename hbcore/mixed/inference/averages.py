"""Means of the response, averaged over the rows of a table: population-averaged effects, and post-stratification."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from hbcore._checks import as_names, listing, numbers
from hbcore.formula import Encoded, EncodedFactor
from hbcore.formula.factor import Factor, combine
from hbcore.formula.sparse import from_slots
from hbcore.formula.syntax import names_in
from hbcore.formula.table import Table
from hbcore.formula.values import categorical
from hbcore.mixed.analysis import prediction
from hbcore.mixed.analysis.draws import Draws, batches, each_on_threads, some_rows, unseen_labels
from hbcore.mixed.analysis.groups import GroupsLike, factor_names, factors_with, read_groups
from hbcore.mixed.analysis.marginal import marginal_mean, warn_if_infinite
from hbcore.mixed.analysis.smooths import columns_of
from hbcore.mixed.engines.engine import Engine
from hbcore.mixed.fitting.information import Variances
from hbcore.mixed.form.group import Group
from hbcore.mixed.form.predictors import MEAN
from hbcore.mixed.form.related import FieldFactor, relation_scale
from hbcore.mixed.form.standard import StandardForm
from hbcore.mixed.form.survey import population_counts
from hbcore.mixed.inference.asymptotic import Asymptotic
from hbcore.mixed.inference.cells import Comparisons
from hbcore.mixed.inference.estimands import Drawn, Fitted
from hbcore.mixed.inference.grid import Predictors, in_words, read_names, stated_values, stepped
from hbcore.mixed.inference.transforms import way_back

_STEP = 1e-4  # of a linear predictor
_MOST_SCENARIOS = 10_000

Values = dict[str, np.ndarray]


class Scenario(NamedTuple):
    """The distinct rows of a table, and their shares of it."""

    rows: Encoded
    shares: np.ndarray
    category: int | None = None  # whose probability is averaged, in place of a mean

    def means(self, draws: Draws, rows: Encoded) -> np.ndarray:
        if self.category is None:
            return marginal_mean(draws, rows)
        from hbcore.mixed.analysis.categories import marginal_probabilities

        return marginal_probabilities(draws, rows)[..., self.category]


class Population:
    """A table whose columns can be set to one value in every row.

    By default the groups are new. But there is only one map or one series, of which the data show nearly all, so a
    field keeps its fitted effects. An average over its distribution would be one over other worlds.
    """

    def __init__(self, engine: Engine, data: Any, weights: Any, groups: GroupsLike | None) -> None:
        form = engine.form
        if data is None and weights is None:
            weights = population_counts(form.design, engine.response.frequencies)
        if form.trait_names:
            raise ValueError("averages cover one response; with several traits use predict()")
        designs = [own.design for own in form.predictors.values()] or [form.design]
        fields = [factor for factor in form.design.factors if isinstance(factor, FieldFactor)]
        if groups is None:
            single = [factor.name for factor in fields if not factor.structure.has_replicates]
            groups = {name: name in single or "new" for name in factor_names(form)} or "new"
        groups = read_groups(form, groups)
        self.form, self._kept = form, factors_with(True, form, groups)
        places = {f.name: f.special.variables for f in fields if f.special and f.name in self._kept}
        self._fields = {name: {x for node in nodes for x in names_in(node)} for name, nodes in places.items()}
        self._predictors = {name: own for own in map(Predictors, designs[::-1]) for name in own.table}
        if data is None:
            self.columns = {name: column for design in designs for name, column in design.predictors.items()}
            self._fitted = prediction.encode_for(form, None, groups) if self._kept else None
            self.columns |= {"": np.zeros(form.n)}  # which gives its length to a table without predictors
            rows = prediction.encode(form, None, False)
        else:
            table, names = (
                Table(data, form.design.encoder.clocks),
                {x for each in designs for x in each.encoder.columns},
            )
            self.columns, self._fitted = {name: table[name].marked() for name in table.keys if name in names}, None
            rows = prediction.encode_for(form, data, groups)
            self.columns[""] = np.zeros(rows.n_input)
        self._is_training, self._weights = data is None, _read_weights(form, rows, data, weights, "weights")
        if data is not None and rows.rows is not None:
            self.columns = {name: column[rows.rows] for name, column in self.columns.items()}
        self._groups = groups if isinstance(groups, dict) else dict.fromkeys(factor_names(form), groups)
        self._note = f"Averaged over {rows.n:,} rows{'' if weights is None else ', with their weights'}"
        if data is not None and rows.n < rows.n_input:
            self._note += f" ({rows.n_input - rows.n:,} with missing values are left out)"
        self._scale = way_back(engine)[2].replace("linear predictor", "mean") if engine.family.is_linear else ""
        ways: dict[bool | str, str] = {
            True: "at the fitted",
            False: "with zero for the",
            "new": "and over the distribution of the",
        }
        for choice, words in ways.items():
            if chosen := factors_with(choice, form, groups):
                self._note += f", {words} random effects" + f" of {listing(chosen)}" * isinstance(groups, dict)

    def notes(self, fixed: Mapping[str, np.ndarray]) -> list[str]:
        return [f"{self._note}.", *([f"At {in_words(fixed)}."] if fixed else []), *filter(None, [self._scale])]

    def settings(self, by: str | Sequence[str], at: Mapping[str, Any]) -> tuple[Values, Values]:
        """The values of the columns `by`, and the one value of each other column in `at`."""
        by, stated = read_names(self._predictors, by, at), {name: stated_values(name, at[name]) for name in at}
        values = {name: stated.pop(name) if name in at else self._predictors[name].each_value(name) for name in by}
        if several := [name for name, own in stated.items() if len(own) > 1]:
            raise ValueError(f"at gives {several[0]!r} several values, so name it in by")
        return values, stated

    def changes(self, names: list[str] | None) -> tuple[list[Scenario], Comparisons]:
        """The differences and slopes of these predictors, as combinations of scenarios."""
        if names is None:
            names = [name for name, own in self._predictors.items() if name in own.used]
        scenarios, labels, entries = list[Scenario](), [], []
        for name in read_names(self._predictors, names):
            own, first = self._predictors[name], len(scenarios)
            if own.is_discrete(name):
                values = own.each_value(name)
                scenarios += self.scenarios({name: values}, {})
                labels += [f"{name}: {value} - {values[0]}" for value in values[1:]]
                entries += [([place, first], 1.0) for place in range(first + 1, len(scenarios))]
            else:
                step = own.step(name)
                scenarios += [self.scenario({}, name, change) for change in (step, -step)]
                labels.append(name)
                entries.append(([first, first + 1], 1 / (2 * step)))
        if not entries:
            raise ValueError("the model has no predictor to vary")
        places, sizes = map(np.array, zip(*entries, strict=True))
        return scenarios, Comparisons(from_slots(np.c_[sizes, -sizes], places, len(scenarios)), labels)

    def scenario(self, settings: Mapping[str, Any], moved: str | None = None, step: float = 0.0) -> Scenario:
        """With each of `settings`, an array of one value, in every row, and with a step in the column `moved`."""
        columns = dict[str, Any](self.columns)
        columns |= {name: _repeated(value, len(self._weights)) for name, value in settings.items()}
        if moved:
            columns[moved] = stepped(columns[moved], step)
        labels = [] if self._fitted is None else [factor.codes for factor in self._fitted.factors]
        keys = [_codes(column) for column in [*columns.values(), *labels]]
        codes = combine([Factor(own, np.arange(own.max() + 1)) for own in keys])[0] if len(keys) > 1 else keys[0]
        firsts = np.unique(codes, return_index=True)[1]
        distinct = {name: column[firsts] for name, column in columns.items()}
        moving = [name for name, own in self._fields.items() if own & {*settings, moved}]
        in_place = [name for name in self._kept if self._is_training and name not in moving]  # which have no column
        try:
            groups = read_groups(self.form, self._groups | dict.fromkeys(in_place, "new") or False)
            rows = prediction.encode_for(self.form, distinct, groups)
        except ValueError as error:
            if self._is_training and "has no column" in str(error):
                raise ValueError(f"the fit keeps only its fixed predictors, so pass the table: {error}") from None
            raise
        if rows.rows is not None:
            raise ValueError(f"the predictors are missing or undefined with {listing([*settings, moved or ''])} so set")
        if self._fitted is not None:
            rows = _with_levels(self.form, rows, some_rows(self._fitted, firsts), in_place)
        return Scenario(rows, np.bincount(codes, self._weights) / self._weights.sum())

    def scenarios(self, values: Values, fixed: Values) -> list[Scenario]:
        """One for each combination of the values, of which the last runs fastest."""
        if (count := int(np.prod([float(len(own)) for own in values.values()]))) > _MOST_SCENARIOS:
            raise ValueError(
                f"that makes {count:,} averages, and the limit is {_MOST_SCENARIOS:,}; choose some with at="
            )
        places = np.ndindex(*map(len, values.values()))
        return [
            self.scenario(fixed | {name: values[name][[i]] for name, i in zip(values, at, strict=True)})
            for at in places
        ]


def by_category(index: pd.Index, form: StandardForm, first: int = 0) -> pd.Index:
    """Each label with each category of the response, from that place on."""
    labels, name = (form.design.response_labels or ())[first:], form.design.response_name
    if list(index) == ["overall"]:
        return pd.Index(labels, name=name)
    frame = index.repeat(len(labels)).to_frame(index=False)
    return pd.MultiIndex.from_arrays(
        [*(own for _, own in frame.items()), labels * len(index)], names=[*index.names, name]
    )


def _repeated(value: np.ndarray, n: int) -> np.ndarray | Factor:
    return Factor(np.zeros(n, np.int32), value.astype(object)) if value.dtype.kind in "OU" else value.repeat(n, axis=0)


def _codes(column: np.ndarray | Factor) -> np.ndarray:
    if isinstance(column, Factor):
        return np.unique(column.codes, return_inverse=True)[1].astype(np.int32)
    return np.unique(column, return_inverse=True, axis=None if column.ndim == 1 else 0)[1].ravel().astype(np.int32)


def _with_levels(form: StandardForm, rows: Encoded, fitted: Encoded, names: Collection[str]) -> Encoded:
    """The rows, in which these factors have new levels, with the fitted ones."""
    factors = [factor for factor in rows.factors if factor.name not in names]
    for whole in [factor for factor in form.design.factors if factor.name in names]:
        own, theirs = ([factor for factor in each.factors if factor.name == whole.name] for each in (rows, fitted))
        if all(column.endswith("Intercept") for column in whole.columns):
            factors += theirs
        elif len(own) == len(theirs):
            pairs = zip(own, theirs, strict=True)
            factors += [replace(new, codes=old.codes, Z=new.Z / relation_scale(whole)) for new, old in pairs]
        else:
            raise ValueError(f"the fit does not keep the columns of {whole.name}, so pass the table")
    if further := prediction.further_of(rows):
        further = {k: _with_levels(form, own, prediction.further_of(fitted)[k], names) for k, own in further.items()}
        return replace(rows, factors=factors, further=further)  # type: ignore[call-arg]
    return replace(rows, factors=factors)


def _read_weights(form: StandardForm, rows: Encoded, data: Any, weights: Any, name: str) -> np.ndarray:
    """For each of the complete `rows` of `data`, or of the training table if that is None."""
    if not rows.n:
        raise ValueError("the table has no complete row")
    if weights is None:
        return np.ones(rows.n)
    if data is None:
        if isinstance(weights, str):
            raise ValueError(f"{name} names a column, so it needs data")
        values = numbers(name, prediction.rows_in_use(form, weights))
        if values.shape not in ((rows.n,), (rows.n_input,)):
            raise ValueError(f"{name} must have one value for each of {rows.n_input:,} rows, not shape {values.shape}")
    else:
        table = Table(data)
        len(table)  # so that the weights must be as many
        values = numbers(name, (table[weights] if isinstance(weights, str) else table.read(weights, name)).marked())
    values = values if len(values) == rows.n else values[rows.rows]
    if not (valid := (values >= 0) & (values < 1e150)).all() or not values.any():
        raise ValueError(f"{name} must be finite and not negative, nor all zero, but one is {values[valid.argmin()]:g}")
    return values


def _average(draws: Draws, scenario: Scenario) -> np.ndarray:
    """For each draw. NaN if some row's mean cannot be estimated."""
    rows, total = scenario.rows, np.zeros(len(draws))
    if (estimable := getattr(rows, "estimable", None)) is not None and not estimable[scenario.shares > 0].all():
        return total + np.nan
    width = max([1, *(factor.Z.shape[1] for factor in rows.factors)])
    # Many rows at once may share a table of the link's means, but simulated new effects need all the draws at once.
    is_simulated = bool(draws.engine.tails) or scenario.category is not None
    for part in batches(rows.n, width * (len(draws) if is_simulated else 1)):
        own = some_rows(rows, part)
        for some in [slice(None)] if is_simulated else batches(len(draws), 16 * own.n * width):
            total[some] += scenario.means(draws[some], own) @ scenario.shares[part]
    return total


def _finite(averages: np.ndarray) -> np.ndarray:
    """An infinite mean has neither an error nor a difference from another, so it counts as one that is unknown."""
    warn_if_infinite(averages)
    return np.where(np.isinf(averages), np.nan, averages)


def of_posterior(draws: Draws, chains: int, scenarios: Sequence[Scenario]) -> Drawn:
    values = np.empty((len(draws), len(scenarios)))

    def fill(place: int) -> None:
        values[:, place] = _average(draws, scenarios[place])

    each_on_threads(fill, range(len(scenarios)))
    return Drawn(draws.engine.form, _finite(values).reshape(chains, -1, len(scenarios)))


def of_fit(distribution: Asymptotic, scenarios: Sequence[Scenario]) -> Fitted:
    """By the delta method in beta, the variances and the family's parameters together."""
    estimate = distribution.estimate
    form, point = estimate.form, Draws.of_estimate(estimate)

    def averages(draws: Draws) -> np.ndarray:
        return np.concatenate([_average(draws, scenario) for scenario in scenarios])

    def at_variances(at: Variances) -> np.ndarray:
        axes = {group.factor.name: np.linalg.eigh(at.groups[group.index]) for group in form.groups}
        roots = {name: (vectors * np.sqrt(np.abs(sizes)))[None] for name, (sizes, vectors) in axes.items()}
        values = point.values | {name: np.array([value]) for name, value in at.extras.items()}
        if ordinal := estimate.engine.response.ordinal:
            values["thresholds"] = ordinal.thresholds_at(at.extras)[None]
        effects = point.effects
        if M and not estimate.engine.tails:  # fitted effects make up for much of a change, as in the thresholds
            estimate.run(objective, lambda: objective.settle(at.point))
            effects = effects | {g.factor.name: estimate.effects_in(objective.state()[0], g)[None] for g in M}
        return np.nan_to_num(averages(replace(point, effects=effects, roots=roots, values=values)), posinf=0)

    groups, M = {group.factor.name: group for group in form.groups}, dict[Group, np.ndarray]()
    L, through = np.zeros((len(scenarios), form.p)), np.empty((len(scenarios), 0))
    means = _finite(averages(point))
    for i, (rows, shares, _) in enumerate(scenarios):
        for name, own in {MEAN: rows, **prediction.further_of(rows)}.items():
            slopes = shares
            if estimate.engine.family.is_generalised and not np.isnan(means[i]):
                above, below = (scenarios[i].means(point, _shifted(rows, name, step))[0] for step in (_STEP, -_STEP))
                slopes = shares * (above - below) / (2 * _STEP)
            L[i] += slopes @ own.X
            for factor in [factor for factor in own.factors if (factor.codes != -1).any()]:
                if (group := groups[factor.name]) not in M:
                    M[group] = np.zeros((len(L), point.effects[factor.name].size))
                M[group][i] += _weights_of_effects(point, factor, slopes)
    if estimate.engine.family.is_generalised and not estimate.given:
        objective = estimate.objective()
        through = estimate.information.errors_of(at_variances).T
    return Fitted(distribution, means, L, M, through)


def _weights_of_effects(point: Draws, factor: EncodedFactor, slopes: np.ndarray) -> np.ndarray:
    """In the sum of the rows' predictors times `slopes`."""
    if factor.basis is not None:
        return slopes @ columns_of(factor)

    def by_level(codes: np.ndarray, count: int) -> np.ndarray:
        return from_slots((slopes * (codes >= 0))[:, None], codes.clip(0)[:, None], count).T @ factor.Z

    weights = by_level(factor.codes, point.effects[factor.name].shape[1])
    if factor.unseen:
        weights += factor.unseen.weights(point.values)[0].T @ by_level(-2 - factor.codes, len(factor.unseen.points))
    return weights.ravel()


def _shifted(rows: Any, predictor: str, step: float) -> Encoded:
    if predictor != MEAN:
        return replace(rows, further=rows.further | {predictor: _shifted(rows.further[predictor], MEAN, step)})
    return replace(rows, offset=np.full(rows.n, step) + (0 if rows.offset is None else rows.offset))


def poststratified(
    draws: Draws, chains: int, census: Any, counts: Any, by: str | Sequence[str], generator: np.random.Generator
) -> tuple[Drawn, pd.Index, list[str]]:
    """The mean of each part of the census. In each draw an unseen level has one new effect, which its cells share."""
    form, family, by = draws.engine.form, draws.engine.family, as_names(by)
    if form.trait_names:
        raise ValueError("poststratify covers one response; with several traits use overall_effects()")
    rows, table = prediction.encode(form, census, True), Table(census)
    if rows.rows is not None:
        absent = np.setdiff1d(np.arange(rows.n_input), rows.rows)
        raise ValueError(f"the census lacks a predictor in row {absent[0]}; fill it in, or remove that cell")
    weights, codes, index = (
        _read_weights(form, rows, census, counts, "counts"),
        np.zeros(rows.n, int),
        pd.Index(["overall"]),
    )
    if by:
        for name in [name for name in by if table[name].missing is not None]:
            raise ValueError(f"the census lacks {name} in row {table[name].missing.argmax()}; fill it in")  # type: ignore[union-attr]
        factors = [categorical(table[name].values).observed() for name in by]
        keys, codes = np.unique(np.column_stack([f.codes for f in factors]), axis=0, return_inverse=True)
        index = pd.MultiIndex.from_arrays([f.levels[own] for f, own in zip(factors, keys.T, strict=True)], names=by)
        index, codes = index if len(by) > 1 else index.get_level_values(0), codes.ravel()
    totals, cells = np.bincount(codes, weights), np.flatnonzero(weights)
    shares = sparse.csr_array((weights[cells] / totals[codes[cells]], (codes[cells], cells)), (len(totals), rows.n))
    if categories := draws.engine.response.categories:
        index = by_category(index, form)
        shares, totals = sparse.kron(shares, np.eye(len(categories.names)), "csr"), totals.repeat(len(categories.names))
    labels, values = unseen_labels(form, census, rows), np.empty((len(draws), len(totals)))
    for part in batches(len(draws), rows.n):
        eta, parameters = draws[part].jointly(rows, generator, labels)
        means = (
            categories.probabilities(family.at(eta, parameters)).mT
            if categories
            else family.response_mean(eta, parameters)
        )
        values[part] = (shares @ prediction.spread(rows, means).T.reshape(-1, len(eta))).T
    values[:, totals == 0] = np.nan
    notes = [f"Weighted by the counts of {rows.n:,} cells."]
    if unseen := [f"{f.name} ({np.sum(f.codes < 0):,} cells)" for f in rows.factors if (f.codes < 0).any()]:
        notes.append(f"New effects were drawn for the unseen levels of {listing(unseen)}.")
    return Drawn(form, values.reshape(chains, -1, len(totals))), index, notes
