"""The standard form of a model with several traits or structured residuals.

A record stays one row, and each trait has a copy of the columns of X and Z that it uses, so a term's covariance across
traits is an ordinary unstructured one. Each trait is whitened and scaled on its own records, which frees the fit of its
units.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, compress, pairwise
from typing import Any, NamedTuple

import numpy as np

from hbcore._native.mme.gram import Gram
from hbcore._native.mme.mapped_rows import MappedPieces, MappedRows
from hbcore._native.mme.pieces import Pieces
from hbcore._runtime import require_memory
from hbcore.formula import Design, GroupingFactor
from hbcore.formula.design import CATEGORIES_OF_TRAITS
from hbcore.formula.sparse import Flat, is_sparse
from hbcore.mixed.equations.whitening import Whitened
from hbcore.mixed.form.correlated import VisitRecords
from hbcore.mixed.form.group import Group
from hbcore.mixed.form.outliers import blur_ties, resistant_response
from hbcore.mixed.form.records import Records
from hbcore.mixed.form.related import RelatedFactor
from hbcore.mixed.form.residual_formula import PLOTS, RESIDUAL
from hbcore.mixed.form.standard import MOST_PARAMETERS, Response, StandardForm
from hbcore.mixed.form.trait_designs import TraitsDesign

MOST_TRAITS = 30


class Trait(NamedTuple):
    """The regression of one trait on the fixed effects, in the rows that have it."""

    form: StandardForm
    response: Response


class TraitForm(StandardForm):
    """`n` counts the observed values, and `gram` holds the cross-products at R = I. Each `to_user` has the scales.

    A trait with `categories` stands for its liability, which keeps its units and whose values are filled in later.
    A `resistant` one is for heavy-tailed errors: `blur` is then the variance of each standard value's rounding.
    One whose records will each get a covariance of their own never `rotates` a dense relation.
    """

    def __init__(self, design: Design, resistant: bool = False, rotates: bool = True, has_pole: bool = False) -> None:
        self.resistant, self._recipe = resistant, (type(self), design, resistant, rotates, has_pole)
        self.names, t = design.response_names, len(design.response_names)
        if t > MOST_TRAITS:
            raise ValueError(f"the response has {t:,} traits, and the limit is {MOST_TRAITS}")
        y = design.y.reshape(-1, t)
        self.observed = ~np.isnan(y)
        self._shares_R = rotates and bool(self.observed.all()) and not (resistant or design.row_labels)
        self.records = _records(design, self.observed)
        self.trait_names, self.residual_groups = self.names if t > 1 else None, self.records.levels
        if (count := self.records.n_groups * t * (t + 1) // 2) > MOST_PARAMETERS:
            raise ValueError(
                f"variance_by gives {count:,} residual variances and covariances, and the limit is "
                f"{MOST_PARAMETERS:,}; merge small groups"
            )
        copies = 1 if isinstance(design, TraitsDesign) else t
        require_memory(16 * copies * design.X.size, "each trait's fixed effects", "use fewer traits or fixed effects")
        self._kept = [slice(None) if seen.all() else np.flatnonzero(seen) for seen in self.observed.T]
        designs = [design.of_trait(name) if isinstance(design, TraitsDesign) else design for name in self.names]
        ends = accumulate((own.X.shape[1] for own in designs), initial=0)
        columns = [np.arange(*span) for span in pairwise(ends)]
        if design.held is not None and t > 1:
            pairs = zip(designs, columns, strict=True)
            designs = [replace(own, held=None).holding(design.held.values[places]) for own, places in pairs]
        if design.flat:
            designs = [replace(own, flat=[f for f in design.flat if f.owner == a]) for a, own in enumerate(designs)]
        self.categories = tuple(map(tuple, design.encoder.memos.get(CATEGORIES_OF_TRAITS, {}).get("labels", [()] * t)))
        parts = zip(designs, self.names, y.T, self._kept, map(bool, self.categories), strict=True)
        self.traits: list[Trait] = []
        for a, (own, name, values, kept, is_latent) in enumerate(parts):
            is_alike = a > 0 and own is designs[0] and np.array_equal(self.observed[:, a], self.observed[:, 0])
            like = self.traits[0].form if is_alike else None
            self.traits.append(_regression(own, name, values, kept, is_latent, resistant, like))
        self.parts = [(trait.form, own) for trait, own in zip(self.traits, columns, strict=True)]
        self.scales = np.array([trait.response.scale for trait in self.traits])
        self._narrow = {factor.name: factor for factor in design.factors}
        self.places = {factor.name: _places(factor, _uses(design, factor)) for factor in design.factors}
        self._assemble(design)
        self.blur, self.tied = np.zeros(y.shape), list[str]()
        for a, trait in enumerate(self.traits if resistant else []):
            self.blur[self._kept[a], a], tied = blur_ties(*trait, has_pole)
            self.tied += [f"{self.names[a]} = {value}" for value in tied]
        # Of a standard residual of one, in a row of weight one.
        self.residual_units: np.ndarray = self.scales.repeat(len(self.records.labels) // t) * self.mean_weight**0.5
        self.log_jacobian = -self.observed.sum(axis=0) @ np.log(self.scales)
        if self.weights is not None:
            self.log_jacobian += np.log(self.weights) @ self.observed.sum(axis=1) / 2

    def _assemble(self, design: Design, fixed: Whitened | None = None) -> None:
        if fixed:  # each trait has as many further columns
            t, further = len(self.names), len(fixed.to_user) - self.p
            self.trait_of_fixed = np.r_[self.trait_of_fixed, np.arange(t).repeat(further // t)]
        super()._assemble(replace(design, factors=list(map(self._widen_factor, design.factors))), fixed)
        self.design, self.n = design, self.records.n_values

    def _wide_levels(self) -> list[Flat]:
        """The design has each on its trait's own rows, and in its units."""
        if not self.design.flat:
            return []
        from hbcore.mixed.form.flat import spread_over

        return [
            spread_over(each, len(self.y), self._kept[a], self.boosts[a])._replace(sd=each.sd / self.fixed_units[a])
            for each in self.design.flat
            for a in [each.owner]
        ]

    @property
    def fixed_units(self) -> np.ndarray:
        return self.scales * self.boosts

    @cached_property
    def boosts(self) -> np.ndarray:
        """What each trait's columns are multiplied by, to make X'WX = n I."""
        totals = np.array([trait.form.n * trait.form.mean_weight for trait in self.traits])
        return np.sqrt(self.records.n_values * self.mean_weight / totals)

    @cached_property
    def columns_of_traits(self) -> list[np.ndarray]:
        """Among those of the design's X. One trait's after another's, they are those of `column_names`."""
        if isinstance(self.design, TraitsDesign):
            return [own for _, own in self.parts]
        return [np.arange(self.design.X.shape[1])] * len(self.names)

    @cached_property
    def origin(self) -> np.ndarray:
        """Each trait's least-squares fit, as standard fixed effects."""
        return self.by_fixed([trait.response.origin for trait in self.traits])

    def by_fixed(self, values: list[np.ndarray]) -> np.ndarray:
        """From coefficients of each trait's own whitened X to standard fixed effects."""
        joined = np.concatenate([x / size for x, size in zip(values, self.fixed_units, strict=True)])
        return joined[self.fixed.order] if is_sparse(self.design.X) else joined

    def by_trait(self, name: str, values: np.ndarray) -> np.ndarray:
        """From a last axis over a group's columns to (trait, the design's column), zero where a trait has none."""
        return np.where(self.places[name] < 0, 0, values[..., self.places[name]])

    def sources(self, name: str) -> np.ndarray:
        """The other way: for each of a group's columns, its place in that table, read row by row."""
        return self.places[name].argsort(axis=None)[np.count_nonzero(self.places[name] < 0) :]

    def _label(self, columns: list[str]) -> list[str]:
        return columns if len(self.names) == 1 else [f"{name}:{column}" for name in self.names for column in columns]

    def _widen_factor(self, factor: GroupingFactor) -> GroupingFactor:
        if len(self.names) == 1:
            return factor
        uses = self.places[factor.name] >= 0
        traits, sources = np.divmod(self.sources(factor.name), len(factor.columns))
        for a in np.unique(traits) if not (isinstance(factor, RelatedFactor) or factor.is_smooth) else []:
            if np.bincount(factor.codes[self._kept[a]]).max() == 1:
                raise ValueError(
                    f"{factor.name} has one value of {self.names[a]} for each level, so its variance cannot be "
                    "identified apart from the residual variance; remove its term, or give relations"
                )
        suffixes = [""] if factor.columns == ["Intercept"] else [f":{column}" for column in factor.columns]
        columns = [self.names[a] + suffixes[source] for a, source in zip(traits, sources, strict=True)]
        Z = self.observed.take(traits, axis=1) * factor.Z.take(sources, axis=1)
        blocks = tuple(int(uses[:, term].sum()) for term in factor.terms)
        structures = {i: replace(own, n_traits=blocks[i] // factor.blocks[i]) for i, own in factor.structures.items()}
        wide = replace(factor, Z=Z, columns=columns, blocks=blocks, structures=structures)
        if isinstance(wide, RelatedFactor):
            wide.sources = sources
        if isinstance(wide, RelatedFactor) and wide.loadings is not None and len(factor.columns) == 1:
            # If all records share one residual covariance, one rotation makes Z' inv(R) Z block-diagonal for any R.
            wide.rotated = self._shares_R
        return wide

    def _whiten_fixed(self) -> tuple[Any, list[str]]:
        parts, self.y = [trait.form.fixed for trait in self.traits], np.zeros(self.observed.shape)
        for a, (trait, kept) in enumerate(zip(self.traits, self._kept, strict=True)):
            self.y[kept, a] = trait.form.standard_values(trait.response)
        names = self.design.fixed_names
        names = names if isinstance(self.design, TraitsDesign) else self._label(names)
        if is_sparse(self.design.X):
            from hbcore.mixed.form.flat import StackedFixed

            stacked = StackedFixed(parts, self._kept, len(self.y), self.records.n_values, self.boosts, self.scales)
            self.trait_of_fixed = stacked.traits
            return stacked, names
        ends = list(accumulate((len(part.to_user) for part in parts), initial=0))
        self.trait_of_fixed = np.arange(len(parts)).repeat([len(part.to_user) for part in parts])
        columns, to_user = np.zeros((len(self.observed), ends[-1])), np.zeros((ends[-1], ends[-1]))
        for a, (kept, boost) in enumerate(zip(self._kept, self.boosts, strict=True)):
            own = slice(ends[a], ends[a + 1])
            columns[kept, own] = boost * parts[a].columns
            to_user[own, own] = self.scales[a] * boost * parts[a].to_user
        kept_columns = np.concatenate([part.kept for part in parts])
        return Whitened(columns, to_user, kept_columns), names

    def _whiten_terms(self, factor: GroupingFactor, terms: list[slice]) -> tuple[np.ndarray, np.ndarray]:
        Z, to_user = np.zeros(factor.Z.shape), np.zeros((len(factor.columns),) * 2)
        for a, places, own in self._own_factors(factor):
            columns, part = self.traits[a].form._whiten_terms(own, own.terms)
            for place, column in zip(places, columns.T, strict=True):
                Z[self._kept[a], place] = self.boosts[a] * column
            to_user[places[:, None], places] = self.scales[a] * self.boosts[a] * part
        return Z, to_user

    def _own_factors(self, wide: GroupingFactor) -> Iterator[tuple[int, np.ndarray, GroupingFactor]]:
        """Each trait that has the factor, the places of its columns, and the factor on its own rows and columns."""
        narrow = self._narrow[wide.name]
        for a, places in enumerate(self.places[wide.name]):
            if (used := places >= 0).any():
                yield a, places[used], _with_columns(narrow, used, wide.Z[self._kept[a]][:, places[used]])

    def own_groups(self, group: Group) -> Iterator[tuple[np.ndarray, Group]]:
        """For each of its traits: the places of its columns, and the group as a model of that trait would whiten it."""
        for a, places, own in self._own_factors(group.factor):
            to_user = group.to_user[np.ix_(places, places)] / (self.scales[a] * self.boosts[a])
            yield places, replace(group, factor=own, terms=own.terms, to_user=to_user)

    def split_by_trait(
        self, beta: np.ndarray, effects: Iterable[tuple[str, np.ndarray]]
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """Shaped (..., trait, column) and (..., trait, level, column). A dropped column has no effect."""
        whole = np.zeros((*beta.shape[:-1], len(self.fixed.kept)))
        whole += 0 if self.design.held is None else np.nan_to_num(self.design.held.values)
        whole[..., self.fixed.kept] = beta
        table = np.zeros((*beta.shape[:-1], len(self.names), self.design.X.shape[1]))
        traits = np.arange(len(self.names)).repeat(list(map(len, self.columns_of_traits)))
        table[..., traits, np.concatenate(self.columns_of_traits)] = whole
        return table, [self.by_trait(name, u).swapaxes(-2, -3) for name, u in effects]

    def trait_of_column(self, name: str) -> np.ndarray:
        """For each column of a grouping factor."""
        return self.sources(name) // self.places[name].shape[1]

    def _cross_products(self, relations: list) -> Gram:
        factors: list[Any] = [group.factor for group in self.by_size]
        codes = [factor.codes for factor in [*factors, *self.flat]]
        patterns = self.rows.patterns if isinstance(self.rows, MappedRows) else self.records.patterns(self.rows, codes)
        gram = Gram(self.rows.shapes, self.records.n_values, patterns, relations)
        self._pieces = self.new_pieces(gram)
        return gram

    @property
    def pieces(self) -> Pieces:
        self.gram  # noqa: B018  (they are made with it)
        return self._pieces

    def new_pieces(self, gram: Gram, records: Records | None = None) -> Pieces:
        """With a y of their own. They set the Gram's values to those at R = I."""
        traits = [np.tile(self.trait_of_column(g.factor.name), g.factor.n_levels) for g in self.by_size]
        traits += [np.full(each.n_levels, each.owner) for each in self.design.flat]
        scales = np.sqrt(self.weighted(np.ones(len(self.y))))
        kind = MappedPieces if isinstance(self.rows, MappedRows) else self.records.pieces
        return kind(
            self.rows,
            gram,
            records or self.records,
            self.y.copy(),
            scales,
            np.concatenate([*traits, self.trait_of_fixed]),
        )


def _uses(design: Design, factor: GroupingFactor) -> np.ndarray:
    """Whether each trait has each column."""
    if not isinstance(design, TraitsDesign):
        return np.ones((len(design.response_names), len(factor.columns)), bool)
    return np.hstack([design.uses[each.name] for each in getattr(factor, "roles", [factor])])


def _places(factor: GroupingFactor, uses: np.ndarray) -> np.ndarray:
    """Where each trait's copy of each column stands, or -1: term by term, and within a term trait by trait.

    Within a structured term it is column by column, as `Kronecker` has them.
    """
    places, start = np.full(uses.shape, -1), 0
    for block, term in enumerate(factor.terms):
        own, used = (x[:, term].T if block in factor.structures else x[:, term] for x in (places, uses))
        own[used] = np.arange(start, start := start + used.sum())
    return places


def _with_columns(factor: GroupingFactor, used: np.ndarray, Z: np.ndarray) -> GroupingFactor:
    """Only the `used` ones, whose values are Z."""
    widths = {block: int(used[term].sum()) for block, term in enumerate(factor.terms) if used[term].any()}
    structures = {place: factor.structures[block] for place, block in enumerate(widths) if block in factor.structures}
    columns = list(compress(factor.columns, used))
    own = replace(factor, Z=Z, columns=columns, blocks=tuple(widths.values()), structures=structures)
    if isinstance(own, RelatedFactor) and len(own.roles) > 1:
        spans = [(role, used[: role.columns.start].sum(), used[: role.columns.stop].sum()) for role in own.roles]
        own.roles = [replace(role, columns=slice(start, stop)) for role, start, stop in spans if start < stop]
    return own


def _records(design: Design, observed: np.ndarray) -> Records:
    if RESIDUAL not in design.encoder.memos:
        return Records(design, observed)
    if design.encoder.memos[RESIDUAL]["name"] == PLOTS:
        from hbcore.mixed.form.plots import PlotRecords  # it imports scipy.ndimage

        return PlotRecords(design, observed)
    return VisitRecords(design, observed)


def _regression(
    design: Design,
    name: str,
    y: np.ndarray,
    kept: slice | np.ndarray,
    is_latent: bool,
    resistant: bool,
    like: StandardForm | None,
) -> Trait:
    """`like` is the form of another trait, if that has the same rows and columns."""
    own = replace(
        design,
        response_name=name,
        y=y[kept],
        offset=None if design.offset is None else design.offset[kept],
        X=like.design.X if like else design.X[kept],
        factors=[],
        row_values={key: values[kept] for key, values in design.row_values.items()},
        rows=np.arange(len(y))[kept] if design.rows is None else design.rows[kept],
    )
    if like:
        form = object.__new__(StandardForm)
        vars(form).update(vars(like), design=own)
    else:
        form = StandardForm(own)
    if is_latent:
        rough = form.offset + (own.y - own.y.mean()) / (own.y.std() or 1)
        return Trait(form, Response(rough, np.zeros(form.p), 1.0, np.zeros(form.p), 0.0))
    return Trait(form, resistant_response(form, own.y) if resistant else form.standardise(own.y))
