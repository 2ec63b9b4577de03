"""All that a fit or a posterior needs in order to predict, without the rows of its data."""

from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, Self

import numpy as np

from hbcore._checks import as_choice
from hbcore._report import Report, Reportable
from hbcore._saveable import Saveable
from hbcore.formula import Encoded, Encoder
from hbcore.formula.factor import Finder
from hbcore.mixed.analysis import prediction
from hbcore.mixed.analysis.categories import by_predictor, mean_probabilities
from hbcore.mixed.analysis.draws import Draws, batches, some_rows
from hbcore.mixed.analysis.estimable import null_space
from hbcore.mixed.analysis.groups import GroupsLike, read_among
from hbcore.mixed.analysis.marginal import marginal_mean, warn_if_infinite
from hbcore.mixed.families import Family
from hbcore.mixed.form.contrasts import only_columns
from hbcore.mixed.form.known_covariance import SAMPLING
from hbcore.mixed.form.predictors import MEAN, JoinedEncoder, StackedForm
from hbcore.mixed.form.related import FieldFactor, RelatedFactor
from hbcore.mixed.form.traits import TraitForm


@dataclass(frozen=True, eq=False, repr=False)
class MixedPredictor(Saveable, Reportable):
    """What `save(path, rows=False)` writes: the estimates or draws, the levels' names and effects, and any knots."""

    _encoder: Encoder
    _family: Family
    _traits: list[str] | None
    _is_sparse: bool
    _beta: np.ndarray  # (trait, draw, column of X), with any held values
    _effects: dict[str, np.ndarray]  # (trait, draw, level, column)
    _roots: dict[str, np.ndarray]
    _values: dict[str, np.ndarray]
    _null: list[list[np.ndarray]]  # each trait's `null_space`
    _feeds: dict[str, dict[str, np.ndarray]]  # by predictor: which columns are its own, of each factor and of X ("")
    _roles: dict[str, dict[str, Any]]  # by related column: its "factor", "first" column there, "ids" and "scale"

    @classmethod
    def _of(cls, draws: Draws) -> Self:
        engine, form = draws.engine, draws.engine.form
        _refuse_what_needs_rows(draws)
        factors, beta, effects = (
            form.design.factors,
            draws.beta,
            {k: u for k, u in draws.effects.items() if k != SAMPLING},
        )
        if engine.family.is_linear:  # the means are enough
            beta, effects = beta.mean(axis=0)[None], {name: u.mean(axis=0)[None] for name, u in effects.items()}
        if isinstance(form, TraitForm) and form.trait_names:
            whole, split = form.split_by_trait(beta, effects.items())
            whole, effects = whole.swapaxes(0, 1), dict(zip(effects, (u.swapaxes(0, 1) for u in split), strict=True))
            null = [null_space(part) for part, _ in form.parts]
        else:
            whole = np.tile([form.held_beta.get(name, 0.0) for name in form.column_names], (1, len(beta), 1))
            whole[..., form.fixed.kept] = beta
            effects, null = {name: u[None] for name, u in effects.items()}, [null_space(form)]
        feeds = {}
        if isinstance(form, StackedForm):
            for name, (_, columns) in zip(form.predictors, form.parts, strict=False):
                feeds[name] = {f.name: form.feeds_of(f.columns) == name for f in factors}
                feeds[name][""] = np.isin(np.arange(whole.shape[-1]), np.arange(whole.shape[-1])[columns])
        roles = {
            role.name: {"factor": f.name, "first": role.columns.start or 0, "ids": f.levels.to_numpy()}
            | {"scale": float(f.structure.scale)}
            for f in factors
            if isinstance(f, RelatedFactor) and f.name != SAMPLING
            for role in f.roles
        }
        others = ({}, {}) if engine.family.is_linear else (dict(draws.roots), draws.values)
        return cls(
            form.design.encoder,
            engine.family,
            form.trait_names,
            bool(form.fixed.flat),
            whole,
            effects,
            *others,
            null,
            feeds,
            roles,
        )

    @property
    def categories(self) -> list[Any]:
        """Those of an ordinal or a categorical response, in the order of the columns of `predict`; otherwise none."""
        return list(getattr(self._family, "labels", ()))

    def predict(self, data: Any, *, groups: GroupsLike = True, scale: str = "response") -> np.ndarray:
        """As that of the fit or the posterior, but a subject's correlated residuals are not carried to its new rows."""
        is_link = as_choice("scale", scale, ["response", "link"]) == "link"
        rows, table = self._encode(data, groups), []
        for trait, (vectors, sizes, floors) in enumerate(self._null):
            effects = {name: u[trait] for name, u in self._effects.items()}
            engine: Any = SimpleNamespace(family=self._family, tails=())
            values = self._means(Draws(engine, self._beta[trait], effects, self._roots, self._values), rows, is_link)
            X = sum(own.X for own in by_predictor(rows).values()) if self._feeds else rows.X
            table.append(np.where((np.abs(X @ vectors) <= abs(X) @ sizes + floors).all(axis=1), values, np.nan))
        return prediction.spread(rows, np.array(table) if self._traits else table[0]).T

    def _means(self, draws: Draws, rows: Encoded, is_link: bool) -> np.ndarray:
        if self.categories and not is_link:
            return mean_probabilities(draws, rows)
        if is_link or self._family.is_linear:
            beta, effects = draws.beta.mean(axis=0), [draws.effects[f.name].mean(axis=0) for f in rows.factors]
            if self._family.name == "categorical":
                return np.array([prediction.linear_predictor(x, beta, effects) for x in by_predictor(rows).values()])
            return prediction.linear_predictor(rows, beta, effects) - (beta[0] if self.categories else 0)
        means = np.empty(rows.n)
        for part in batches(rows.n, len(draws) * max([1, *(factor.Z.shape[1] for factor in rows.factors)])):
            means[part] = marginal_mean(draws, some_rows(rows, part)).mean(axis=0)
        warn_if_infinite(means)
        return means

    def _encode(self, data: Any, groups: GroupsLike) -> Encoded:
        parts = self._encoder.parts if isinstance(self._encoder, JoinedEncoder) else {"": self._encoder}
        columns = {g.name for part in parts.values() for g in part._terms.groupings if not g.is_smooth}
        owners = {name: self._roles[name]["factor"] if name in self._roles else name for name in sorted(columns)}
        chosen = read_among(list(dict.fromkeys(owners.values())), groups)
        choices = {name: chosen[owner] if isinstance(chosen, dict) else chosen for name, owner in owners.items()}
        rows = self._encoder.encode(
            data,
            groups=bool(chosen),
            new=[name for name, choice in choices.items() if choice is not True],
            locators={name: Finder(role["ids"]) for name, role in self._roles.items()},
            sparse=self._is_sparse,
        )
        for f in rows.factors:
            f.Z = f.Z * bool(choices.get(f.name, True))
            if role := self._roles.get(f.name):
                after = self._effects[role["factor"]].shape[-1] - role["first"] - f.Z.shape[1]
                Z = f.Z * np.where(f.codes < 0, role["scale"], 1)[:, None]
                f.name, f.Z = role["factor"], np.pad(Z, [(0, 0), (role["first"], after)])
            levels, width = self._effects[f.name].shape[2:]
            if width != f.Z.shape[1] or (f.basis is None and f.codes.max(initial=-1) >= levels):
                raise ValueError(f"the saved effects of {f.name} do not fit its levels, so the file is damaged")
        if rows.X.shape[1] != self._beta.shape[-1]:
            raise ValueError("the saved coefficients do not fit the formula, so the file is damaged")
        if not self._feeds:
            return rows
        layers: dict[str, Encoded] = {}
        for (name, feeds), part in zip(self._feeds.items(), parts.values(), strict=True):
            offset = rows.offset
            if layers and (offset := (own := part.encode(data, groups=False)).offset) is not None:
                offset = prediction.spread(own, offset)[slice(None) if rows.rows is None else rows.rows]
            factors = [replace(f, Z=f.Z * feeds[f.name]) for f in rows.factors]
            layers[name] = replace(rows, X=only_columns(rows.X, feeds[""]), offset=offset, factors=factors)
        return prediction.Rows(**vars(layers.pop(MEAN)), further=layers)

    def _report(self) -> Report:
        report = Report().heading(f"Predictor of a {self._family.title} model, without its rows")
        return report.line(f"Formula: {' '.join(self._encoder.formula.split())}")


def _refuse_what_needs_rows(draws: Draws) -> None:
    engine, design = draws.engine, draws.engine.form.design
    encoders = design.encoder.parts.values() if isinstance(design.encoder, JoinedEncoder) else [design.encoder]
    margins = [margin for own in encoders for memo in own.memos.values() for margin in memo.get("margins", ())]
    if any("weights" in margin for margin in margins):
        raise ValueError("a thin-plate spline has a knot at each point of the data; for rows=False use bs='ps' or te()")
    parts = {
        "a field, which is predicted from the places of the data": any(
            isinstance(factor, FieldFactor) for factor in design.factors
        ),
        "parent groups or traits with their own formulas": any(type(own) is not Encoder for own in encoders),
        "heavy-tailed effects or several traits under a link": not engine.family.is_linear
        and (engine.tails or engine.form.trait_names),
    }
    if part := next((name for name, is_used in parts.items() if is_used), None):
        raise ValueError(f"rows=False does not cover {part}; save the whole result, or its predictions")
