"""A fit or a posterior in a breeder's terms."""

from abc import abstractmethod
from collections.abc import Callable, Iterable
from itertools import combinations
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy

from hbcore._checks import as_choice, as_names, listing
from hbcore.formula import GroupingFactor
from hbcore.mcmc import Posterior
from hbcore.mixed.analysis import prediction
from hbcore.mixed.analysis.indexes import Index
from hbcore.mixed.analysis.levels import LevelResults, ranked
from hbcore.mixed.form.group import Group
from hbcore.mixed.form.related import RelatedFactor, marker_prior, relation_of, relation_variance
from hbcore.mixed.form.standard import StandardForm
from hbcore.mixed.form.traits import TraitForm

if TYPE_CHECKING:
    import pandas as pd

    from hbcore.mixed.analysis.single_step import SingleStepValues

# From each group's covariance (..., k, k) and the residual variances (..., residual group, trait) to (..., rows).
OfVariances = Callable[[list[np.ndarray], Any], np.ndarray]


class BreedingResults(LevelResults):
    """`group` names a grouping factor, and may be left out if only one has a relation.

    Tables of variance ratios have the columns `estimate` and `se` for a fit, and a summary's for a posterior.
    """

    @abstractmethod
    def _tabulate(self, function: OfVariances, labels: Any) -> "pd.DataFrame": ...

    @abstractmethod
    def _index_values(self, index: Index) -> np.ndarray: ...

    @abstractmethod
    def _index_errors(self, index: Index) -> np.ndarray:
        """The error variance of each level's value."""

    @abstractmethod
    def _errors_given_variances(self, index: Index, centred: bool) -> tuple[np.ndarray, float]:
        """Those that come neither from the variances nor from fixed groups, and the index's own variance.

        If `centred`, they are the errors of each level's value less the mean of all.
        """

    def _league(self, group: Group, column: int, tail: float) -> dict[str, np.ndarray]:
        index = Index(self._engine.form, group, np.eye(len(group.factor.columns))[column])
        if index.pedigree is None:
            return super()._league(group, column, tail)
        index.warn_if_confounded()
        values, variances = self._index_values(index), self._index_errors(index)
        return {"estimate": values, "se": np.sqrt(variances)} | self._index_limits(index, values, variances, tail)

    def _index_limits(
        self, index: Index, values: np.ndarray, variances: np.ndarray, tail: float
    ) -> dict[str, np.ndarray]:
        """Of one column with its groups: normal ones, widened as the error in the variances widens the column's own."""
        own, z = super()._league(index.group, index.column or 0, tail), -scipy.special.ndtri(tail)
        reach = np.sqrt(np.maximum((own["upper"] - own["estimate"]) ** 2 - (z * own["se"]) ** 2, 0) + z**2 * variances)
        return {"lower": values - reach, "upper": values + reach}

    def heritability(self, group: str | None = None, *, exclude: Iterable[str] = (), at: Any = None) -> "pd.DataFrame":
        """The group's share of the phenotypic variance, with a row for each of its roles, such as animal and dam.

        That variance is the sum of the residual one and those of all factors but `exclude`, and a direct-maternal
        covariance. With random slopes it depends on the covariates, and `at` is a table of their values.
        A pedigree's variance is that of its founders; another relation's is that among the ids with records.

        Parameters
        ----------
        group : str, optional
            A grouping factor. It may be left out if there is only one, or only one with a relation.
        exclude : list of str, optional
            Factors to leave out of the phenotypic variance.
        at : table, optional
            Values of the random slopes' covariates.

        Returns
        -------
        DataFrame
            A fit's `estimate` and `se`, or a posterior's summary.
        """
        chosen = self._factor(group)
        return self._shares({name: [(chosen.name, own)] for name, own in _roles(chosen)}, exclude, at)

    def repeatability(self, group: str | None = None, *, exclude: Iterable[str] = (), at: Any = None) -> "pd.DataFrame":
        """As `heritability`, plus the share of any factor that groups the rows alike: the permanent environment."""
        chosen, form = self._factor(group), self._engine.form
        alike = [factor for factor in form.design.factors if not factor.is_smooth and form.are_alike(factor, chosen)]
        return self._shares({chosen.name: [(factor.name, _roles(factor)[0][1]) for factor in alike]}, exclude, at)

    def genetic_correlations(self, group: str | None = None) -> "pd.DataFrame":
        """A row for each pair of the group's correlated effects."""
        import pandas as pd

        chosen = self._group(group)
        pairs = [pair for term in chosen.terms for pair in combinations(range(term.start, term.stop), 2)]
        if not pairs:
            raise ValueError(f"{chosen.factor.name} has no correlated effects, only {listing(chosen.factor.columns)}")
        (a, b), names = np.transpose(pairs), np.array(chosen.factor.columns)

        def correlations(covariances: list[np.ndarray], _: Any) -> np.ndarray:
            own = covariances[chosen.index]
            with np.errstate(invalid="ignore"):
                return own[..., a, b] / np.sqrt(own[..., a, a] * own[..., b, b])

        return self._tabulate(correlations, pd.MultiIndex.from_arrays([names[a], names[b]], names=["effect", "with"]))

    def breeding_values(
        self, group: str | None = None, effect: Any = None, *, at: Any = None, among: str | None = None
    ) -> "pd.DataFrame":
        """Every id's breeding value, from the highest down.

        Reliability is 1 - PEV / (K_ii variance), where K_ii is the relation's diagonal: 1 + F for a pedigree. Under a
        dense relation with no founders, it is that of the difference from the mean of all ids. It is NaN for
        heavy-tailed effects. `value` and `se` include fixed unknown-parent groups, and `reliability` is within them.

        Parameters
        ----------
        group : str, optional
            A grouping factor. It may be left out if there is only one, or only one with a relation.
        effect : str or dict, optional
            One of the group's effects, or weights by name for an index such as {"milk": 1, "fat": 20}.
        at : table, optional
            Values of the random slopes' covariates. The value is the sum over its rows, such as a 305-day yield, and
            `effect` then names traits.
        among : {"sires", "dams"}, optional
            With a pedigree, rank only those.

        Returns
        -------
        DataFrame
            `value`, `se`, `reliability` and `rank`. A pedigree adds `sire`, `dam`, `offspring` and `inbreeding`.
        """
        import pandas as pd

        chosen = self._group(group)
        factor, index = chosen.factor, Index.of(self._engine.form, chosen, effect, at)
        structure = factor.structure if isinstance(factor, RelatedFactor) else None
        index.warn_if_confounded()
        reliability = np.full(len(factor.levels), np.nan)
        if not any(tail.owner == chosen.factor.name for tail in self._engine.tails):  # its scale need not be its sd
            centred = None if structure is None else structure.centred_diagonal
            if marker_prior(factor) is None:
                errors, variance = self._errors_given_variances(index, centred is not None)
            else:  # there is no BLUP
                errors, variance = self._index_errors(index), self._errors(chosen)[1] @ index.weights**2
            prior = variance * np.asarray(
                1 if structure is None else structure.diagonal if centred is None else centred
            )
            with np.errstate(divide="ignore", invalid="ignore"):
                reliability = np.where(prior > 0, np.maximum(1 - errors / prior, 0), 0)
        columns = {"value": self._index_values(index), "se": np.sqrt(self._index_errors(index))}
        table = pd.DataFrame(columns | {"reliability": reliability}, factor.levels)
        family = None if structure is None else structure.relation._family(factor.levels)
        table = table if family is None else table.join(family)
        if among is not None:
            parent = as_choice("among", among, ["sires", "dams"]).removesuffix("s")
            if family is None:
                raise ValueError(f"among needs a pedigree, and {factor.name} is not related by one")
            table = table[table.index.isin(family[parent].dropna())]
        table = ranked(table, chosen, index.column or 0, 3)
        name = "index" if index.column is None else table.columns.name
        return table.rename_axis(columns=name)

    def validation(
        self,
        partial: "BreedingResults",
        ids: Any = None,
        *,
        group: str | None = None,
        effect: Any = None,
        at: Any = None,
    ) -> "pd.Series":
        """How well a `partial` evaluation foresaw this whole one, by the LR method (Legarra and Reverter 2018).

        `ids` are the animals to judge by: by default those with records of the traits in question only here.
        `bias` should be 0 and `slope` 1. `correlation` is the ratio of the two accuracies, and `accuracy` that of the
        partial values among `ids`. With fixed groups, the origin is the mean of the animals recorded in both.
        """
        import pandas as pd

        if not isinstance(partial, BreedingResults):
            raise TypeError(f"partial must be a fit or a posterior, not {type(partial).__name__}")
        name = self._group(group).factor.name
        later, earlier = (Index.of(x._engine.form, x._group(name), effect, at) for x in (self, partial))
        factor, other = self._factor(name), partial._factor(name)
        if not (isinstance(factor, RelatedFactor) and isinstance(other, RelatedFactor)):
            raise ValueError(f"validation needs a relation for {name} in both evaluations")
        relation, before = factor.structure.relation, other.structure.relation
        recorded = np.flatnonzero(later.is_recorded)
        found = other.structure.locate(relation._labels[recorded], name)
        recorded, found = recorded[found >= 0], found[found >= 0]
        is_old = earlier.is_recorded[found]
        places = recorded[~is_old] if ids is None else relation._places(ids, "ids", distinct=True)
        if len(places) < 3:
            raise ValueError(
                "validation needs three or more animals that both relations have; call it on the whole evaluation, "
                "and name them as ids unless they have records only there"
            )
        whole, part = self._index_values(later), partial._index_values(earlier)
        if later.pedigree or earlier.pedigree:  # each has an origin of its own, in its reference group
            whole, part = whole - whole[recorded[is_old]].mean(), part - part[found[is_old]].mean()
        whole, part = whole[places], part[before._places(relation._labels[places], "ids")]
        variance = self._tabulate(
            lambda G, _: (G[later.group.index] @ later.weights @ later.weights)[..., None], [name]
        )
        (of_whole, shared), (_, of_part) = np.cov(whole, part)
        with np.errstate(divide="ignore", invalid="ignore"):
            statistics = {
                "animals": len(places),
                "bias": part.mean() - whole.mean(),
                "slope": shared / of_part,
                "correlation": shared / np.sqrt(of_whole * of_part),
                "accuracy": np.sqrt(max(shared, 0) / (variance.iloc[0, 0] * relation._spread(places))),
            }
        return pd.Series(statistics, name="validation")

    def single_step(self, genomic: Any, *, blend: float, tune: bool, group: str | None = None) -> "SingleStepValues":
        """The BLUP that `SingleStep(pedigree, genomic, blend=, tune=)` gives at the variances of this pedigree fit.

        No matrix among the genotyped animals is formed, so there may be any number of them. The result has the
        breeding `values` and the `marker_effects`, with a column for each effect or trait, and the `fixed` effects.
        """
        from hbcore.mixed.analysis.single_step import single_step

        if (estimate := getattr(self, "_estimate", None)) is None:
            raise ValueError("single_step() starts from a fit; to sample, relate the animals by a SingleStep")
        return single_step(estimate, self._group(group), genomic, blend, tune)

    def marker_effects(self, group: str | None = None, effect: Any = None, *, at: Any = None) -> "pd.Series":
        """The effect of one allele at each marker, where the relation is genomic or single-step.

        `effect` and `at` are as in `breeding_values`. Under `BayesC` and `BayesR` it is the posterior mean.
        """
        import pandas as pd

        chosen = self._group(group)
        factor, weights = chosen.factor, Index.of(self._engine.form, chosen, effect, at).weights
        if (prior := marker_prior(factor)) is not None:
            means = self._marker_draws(chosen).mean(f"markers_{factor.name}")
            return pd.Series(weights.item() * means, prior.genomic.markers, name="effect")
        if (solve := getattr(relation_of(factor), "marker_effects", None)) is None:
            raise ValueError(f"{factor.name} has no genotypes; relate it by a GenomicRelationship or a SingleStep")
        return solve(pd.Series(self._predicted(chosen) @ weights, factor.levels))

    def inclusion(self, group: str | None = None) -> "pd.Series":
        """Under `BayesC` or `BayesR`, the posterior probability that each marker has an effect."""
        import pandas as pd

        chosen = self._group(group)
        run = self._marker_draws(chosen)._run
        chances = run.total(f"included_{chosen.index}") / run.total("recorded")
        return pd.Series(chances, marker_prior(chosen.factor).genomic.markers, name="inclusion")

    def _marker_draws(self, group: Group) -> Posterior:
        if marker_prior(group.factor) is None or not isinstance(self, Posterior):
            raise ValueError(
                f"{group.factor.name} has no spike-and-slab prior; relate it by BayesC or BayesR, and sample"
            )
        return self

    def _shares(self, parts: dict[str, list[tuple[str, slice]]], exclude: Iterable[str], at: Any) -> "pd.DataFrame":
        """Each of `parts` lists factors and their columns, as the formula has them for one trait."""
        import pandas as pd

        engine, form = self._engine, self._engine.form
        latent_variance = engine.family.latent_variance
        if engine.tails or not (engine.has_sigma or latent_variance):
            raise ValueError("shares of variance need Gaussian effects, and a binary response or an estimated sigma")
        left_out = {self._group(name).factor.name for name in as_names(exclude)}
        if clash := left_out & {name for own in parts.values() for name, _ in own}:
            raise ValueError(f"exclude names {clash.pop()!r}, whose share is asked for")
        factors = [factor for factor in form.design.factors if factor.name not in left_out and not factor.is_smooth]
        units = {factor.name: relation_variance(factor) for factor in factors}
        residual_units = _mean_inverse_weights(form) if engine.has_sigma else latent_variance
        axes = {"trait": form.trait_names, "effect": list(parts), "residual": form.residual_groups}
        if form.records and form.records.name and form.records.n_sds > 1:
            raise ValueError("shares of variance need one residual variance for all visits; see `components`")
        if at is not None:
            axes["at"], rows = prediction.random_columns(form, at)
        elif sloped := [factor.name for factor in factors if _has_slopes(factor)]:
            raise ValueError(f"the variance of {sloped[0]} depends on covariates; give a table of their values as at=")
        else:
            rows = {factor.name: np.ones((1, len(factor.columns))) for factor in factors}
        places = (
            form.places if isinstance(form, TraitForm) else {f: np.arange(Z.shape[1])[None] for f, Z in rows.items()}
        )
        index = {group.factor.name: group.index for group in form.groups}

        def of_trait(covariances: list[np.ndarray], residuals: np.ndarray, trait: int) -> list[np.ndarray]:
            def between(name: str, a: slice, b: slice) -> np.ndarray:
                own = places[name][trait]
                Z = rows[name] * (own >= 0)
                block = units[name] * covariances[index[name]][..., own[a, None], own[b]]
                return np.einsum("na,...ab,nb->...n", Z[:, a], block, Z[:, b])[..., None, :]

            total = (residuals * residual_units)[..., trait, None]
            for factor in factors:  # an animal and its dam are related by a half, so their covariance counts once
                roles = [own for _, own in _roles(factor)]
                total = total + sum(between(factor.name, a, b) for i, a in enumerate(roles) for b in roles[i:])
            return [sum(between(name, a, a) for name, a in own) / total for own in parts.values()]

        def shares(covariances: list[np.ndarray], residuals: np.ndarray) -> np.ndarray:
            found = [x for trait in range(residuals.shape[-1]) for x in of_trait(covariances, residuals, trait)]
            return np.concatenate(found, axis=-2).reshape(*residuals.shape[:-2], -1)

        if form.trait_names and len(parts) == 1:
            del axes["effect"]
        axes = {name: axis for name, axis in axes.items() if axis is not None}
        labels = pd.MultiIndex.from_product(list(axes.values()), names=list(axes))
        return self._tabulate(shares, labels if len(axes) > 1 else labels.get_level_values(0))

    def _factor(self, group: str | None) -> GroupingFactor:
        name = self._group(group).factor.name
        return next(factor for factor in self._engine.form.design.factors if factor.name == name)


def _mean_inverse_weights(form: StandardForm) -> Any:
    """A row's residual variance is sigma^2 / weight. This is its mean over sigma^2, by residual group and trait."""
    if not isinstance(form, TraitForm) or form.weights is None:
        return form.mean_inverse_weight
    inverse, groups = 1 / (form.mean_weight * form.weights), form.records.by_group.codes
    return np.transpose([np.bincount(groups, inverse * seen) / np.bincount(groups, seen) for seen in form.observed.T])


def _roles(factor: GroupingFactor) -> list[tuple[str, slice]]:
    if isinstance(factor, RelatedFactor):
        return [(role.name, role.columns) for role in factor.roles]
    return [(factor.name, slice(None))]


def _has_slopes(factor: GroupingFactor) -> bool:
    return any(factor.columns[own] not in (["Intercept"], [name]) for name, own in _roles(factor))
