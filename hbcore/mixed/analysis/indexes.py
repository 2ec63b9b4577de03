"""A weighted sum of each level's effects, such as a 305-day yield or a selection index, with its groups' part."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from hbcore._checks import as_choice, as_real, listing
from hbcore._runtime import warn
from hbcore.formula.table import Table
from hbcore.mixed.analysis import prediction
from hbcore.mixed.analysis.estimable import is_estimable
from hbcore.mixed.fitting.estimate import Estimate
from hbcore.mixed.form.group import Group
from hbcore.mixed.form.parent_groups import coefficient_name
from hbcore.mixed.form.related import FieldFactor, RelatedFactor, relation_of
from hbcore.mixed.form.standard import StandardForm
from hbcore.mixed.form.traits import TraitForm

_SOLVED_AT_ONCE = 8


@dataclass(frozen=True, eq=False)
class Index:
    """u[level] @ weights + Q[level] @ g, where g are the same sums of the effects of fixed unknown-parent groups."""

    form: StandardForm
    group: Group
    weights: np.ndarray

    @classmethod
    def of(cls, form: StandardForm, group: Group, effect: Any, at: Any) -> "Index":
        """`effect` is a name or weights by name: of the group's columns, or with `at`, of the traits."""
        if isinstance(group.factor, FieldFactor):
            raise ValueError(f"{group.factor.name} is a field, which has no breeding values; see ranking()")
        names = group.factor.columns if at is None else form.trait_names or [form.design.response_name]
        if not isinstance(effect, Mapping) and not hasattr(effect, "items"):
            effect = {names[0] if effect is None else effect: 1}
        weights = np.zeros(len(names))
        for name, weight in effect.items():
            weights[names.index(as_choice("effect", name, names))] += as_real(f"the weight of {name}", weight)
        if at is not None:
            factor, (rows, columns) = _narrow(form, group), prediction.random_columns(form, at)
            if len(rows) < len(Table(at)):
                raise ValueError("at has missing values; fill them in")
            Z = columns[factor.name]
            totals = (factor.in_role(Z, factor.roles[0]) if isinstance(factor, RelatedFactor) else Z).sum(axis=0)
            weights = np.outer(weights, totals).ravel()
            weights = weights[form.sources(factor.name)] if isinstance(form, TraitForm) else weights
        if not weights.any() or not np.isfinite(weights).all():
            raise ValueError("the weights of an index must be finite, and not all zero")
        return cls(form, group, weights)

    @property
    def column(self) -> int | None:
        """Of the group, if it is just that."""
        used = np.flatnonzero(self.weights)
        return int(used[0]) if len(used) == 1 and self.weights[used[0]] == 1 else None

    @property
    def is_recorded(self) -> np.ndarray:
        """For each id of a relation, whether it has a record of a trait in the index."""
        factor = _narrow(self.form, self.group)
        if isinstance(self.form, TraitForm):
            traits = self.form.trait_of_column(factor.name)[self.weights != 0]
            factor = replace(factor, Z=factor.Z * self.form.observed[:, traits].any(axis=1, keepdims=True))
        return factor.records(factor.roles[0]) > 0

    @cached_property
    def pedigree(self) -> Any:
        """If it has fixed groups."""
        relation = relation_of(self.group.factor)
        return None if relation is None else relation._grouped

    @cached_property
    def shares(self) -> np.ndarray:
        return self.pedigree._shares(np.arange(len(self.pedigree)))

    @cached_property
    def _over_columns(self) -> np.ndarray:
        """g as weights on all the columns of X. A reference group has no column."""
        form, factor, labels = self.form, _narrow(self.form, self.group), self.pedigree._groups.labels
        places, L = {name: j for j, name in enumerate(form.column_names)}, np.zeros((len(labels), len(form.fixed.kept)))
        by_trait = form.by_trait(factor.name, self.weights) if isinstance(form, TraitForm) else [self.weights]
        for trait, weights in enumerate(by_trait):
            for role in factor.roles:
                for column, weight in zip(factor.columns[role.columns], weights[role.columns], strict=True):
                    own = column if role is factor.roles[0] else column[len(role.name) + 1 :] or "Intercept"
                    for j, label in enumerate(labels):
                        if (name := form._label([coefficient_name(role.name, label, own)])[trait]) in places:
                            L[j, places[name]] += weight
        return L

    @property
    def contrasts(self) -> np.ndarray:
        """g as weights on the estimated fixed effects."""
        return self._over_columns[:, self.form.fixed.kept]

    def values(self, effects: np.ndarray, beta: np.ndarray) -> np.ndarray:
        """Over any leading axes."""
        if self.pedigree is None:
            return effects @ self.weights
        of_groups = beta @ self.contrasts.T + self.form.held_part(self._over_columns)
        return effects @ self.weights + of_groups @ self.shares.T

    def warn_if_confounded(self) -> None:
        """Groups that add up to other fixed effects only set the origin. Others leave comparisons arbitrary."""
        if self.pedigree is None or not self.form.dropped:
            return
        mix = np.random.default_rng(0).standard_normal(len(self.shares))
        if not is_estimable(self.form, ((mix - mix.mean()) @ self.shares @ self._over_columns)[None])[0]:
            used, dropped = np.abs(self._over_columns).sum(axis=0), set(self.form.dropped)
            names = [name for name, own in zip(self.form.column_names, used, strict=False) if own and name in dropped]
            warn(
                f"The records do not determine {listing(names)}, which count as zero, so some animals cannot be "
                "compared. Merge those groups with others, or make the groups random with group_variance=."
            )

    def errors(self, estimate: Estimate) -> np.ndarray:
        """The prediction error variance of each level's value."""
        variances = estimate.index_error_variances(self.group, self.weights)
        if self.pedigree is None:
            return variances
        fixed, rows = self.form.fixed_equations, self.contrasts @ self.form.fixed.to_user
        for start in range(0, len(rows), _SOLVED_AT_ONCE):
            part = slice(start, start + _SOLVED_AT_ONCE)
            solved, with_levels = self._covariances(estimate, fixed, rows[part])
            with_values = 2 * with_levels + self.shares @ (estimate.variance * rows @ solved[:, fixed].T)
            variances += np.einsum("ij,ij->i", with_values, self.shares[:, part])
        return np.maximum(variances, 0)

    def errors_within_groups(self, estimate: Estimate, centred: bool) -> tuple[np.ndarray, float]:
        """Those of u[level] @ weights, if `centred` less its mean over the levels; and its variance."""
        group, variances = self.group, estimate.index_error_variances(self.group, self.weights)
        if centred:
            m = group.factor.n_levels
            shares = np.full(m, 1 / m) if group.loadings is None else group.loadings.mean(axis=0)
            side = np.kron(shares, self.weights @ group.to_user)[None]
            with_mean = self._covariances(estimate, group.equations, side)[1][:, 0]
            variances = np.maximum(variances - 2 * with_mean + with_mean.mean(), 0)
        return variances, float(np.square(self.weights @ estimate.root(group)).sum())

    def _covariances(self, estimate: Estimate, equations: slice, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """inv(C) times combinations of these equations, and their errors' covariances with each level's sum."""
        sides = np.zeros((len(rows), self.form.fixed_equations.stop))
        sides[:, equations] = rows
        solved = estimate.error_products(sides)
        with_levels = np.column_stack([estimate.effects_in(own, self.group) @ self.weights for own in solved])
        return solved, estimate.variance / estimate.scale * with_levels


def _narrow(form: StandardForm, group: Group) -> Any:
    """The group's factor, with the columns of one trait."""
    return next(factor for factor in form.design.factors if factor.name == group.factor.name)
