"""Grouping factors whose levels are related, as by a pedigree."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from dataclasses import fields as dataclass_fields
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np

from hbcore._checks import hint, listing
from hbcore._runtime import require_memory, run_interruptibly
from hbcore.formula import Design, GroupingFactor
from hbcore.formula.membership import Members
from hbcore.formula.syntax import label
from hbcore.formula.table import Table
from hbcore.mixed.form.loadings import loadings_from_precision, orient
from hbcore.mixed.form.mapping import Part

if TYPE_CHECKING:
    from hbcore.mixed.fields.field import Field
    from hbcore.relations import Structure

Relations = Mapping[Any, Any]  # by a grouping factor's name, or a tuple of names

_DENSE = 0.2  # the share of a precision's entries from which one rotation costs less than its factorisations
_LARGE_PEDIGREE = 10_000
_FIRST_ROWS = 4096  # which often show that two factors are crossed


@dataclass(frozen=True, eq=False)
class Role:
    """A grouping column of the formula, such as the dam, with its codes among the ids and its columns of the factor."""

    name: str
    codes: np.ndarray
    columns: slice
    members: Members | None = None  # of mm(), among the ids

    def memberships(self, Z: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        return self.members.parts(Z) if self.members else [(self.codes, Z)]


@dataclass(eq=False)
class RelatedFactor(GroupingFactor):
    """Its `levels` are all the relation's ids, with or without rows. `codes` are those of the first role.

    `n_levels` counts the effects in the equations: those of the ids, or if there are `loadings`, their columns.
    """

    structure: "Structure"
    roles: list[Role]
    loadings: np.ndarray | None
    rotated: bool  # whether those are to be turned so that Z'WZ is diagonal
    sources: np.ndarray | None = field(default=None, kw_only=True)  # with traits, the roles' column behind each
    # Kept so that it is pickled: another machine may find other eigenvectors, and would misread effects in these.
    _oriented: tuple[np.ndarray, int] | None = field(default=None, init=False, repr=False)

    @cached_property
    def levels(self) -> Any:
        return self.structure.ids_like(self.variable_levels[0]).rename(self.name)

    @property
    def precision(self) -> tuple[Any, float] | None:
        """A CSR matrix and its log-determinant."""
        if self.loadings is not None or marker_prior(self) is not None:
            return None
        assert self.structure.log_determinant is not None
        return self.structure.precision, self.structure.log_determinant

    def records(self, role: Role) -> np.ndarray:
        """How many rows each id has in that role."""
        used = [codes[Z.any(axis=1)] for codes, Z in role.memberships(self.Z[:, role.columns])]
        return np.bincount(np.concatenate(used), minlength=len(self.structure))

    def in_role(self, Z: np.ndarray, role: Role) -> np.ndarray:
        """Z, whose columns may be repeated for each trait, with zeros in those of the other roles."""
        if len(self.roles) == 1:
            return Z
        own = np.zeros(self.roles[-1].columns.stop)
        own[role.columns] = 1
        return Z * (own if self.sources is None else own[self.sources])

    def by_id(self, Z: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """The codes among the ids, and the columns, of what each role adds to the rows."""
        return [part for role in self.roles for part in role.memberships(self.in_role(Z, role))]

    def parts(self, Z: np.ndarray, weights: np.ndarray | None) -> tuple[list[Part], np.ndarray | None]:
        """What each role adds to the rows, given the whitened Z, and the loadings as they are used in them."""
        parts = self.by_id(Z)
        if self.loadings is None:
            return [Part(*part) for part in parts], None
        distinct, columns = [np.unique(codes, return_inverse=True) for codes, _ in parts], [own for _, own in parts]
        information = np.bincount(distinct[0][1], Z[:, 0] ** 2 * (1 if weights is None else weights))
        turned, reached = self.oriented(np.unique(np.concatenate([ids for ids, _ in distinct])), information)
        pairs = zip(distinct, columns, strict=True)
        return [Part(codes, own, turned[ids, :reached], self.rotated) for (ids, codes), own in pairs], turned

    def oriented(self, seen: np.ndarray, information: np.ndarray) -> tuple[np.ndarray, int]:
        """The loadings as `orient` turns them, given the ids with rows and, if they are rotated, Z'WZ of each."""
        loadings: Any = self.loadings
        if self._oriented is None:
            self._oriented = run_interruptibly(lambda: orient(loadings, seen, information if self.rotated else None))
        return self._oriented


@dataclass(eq=False)
class FieldFactor(RelatedFactor):
    """A term such as `bym2(area)`. Its `n_levels` may count hidden effects too, which follow those of its `levels`."""

    structure: "Field"  # type: ignore[assignment]

    @cached_property
    def levels(self) -> Any:
        return self.structure.labels().rename(self.name)

    @property
    def precision(self) -> Any:
        return self.structure.part.at().relation()


def typical_precision(relation: tuple[Any, ...]) -> float:
    """Of a level given the others, from one of a Gram's `relations`."""
    return float(np.median(relation[0].diagonal()))


def has_one_level(factor: GroupingFactor) -> bool:
    """Whether it is a single field whose mean over the data is not constrained."""
    return isinstance(factor, FieldFactor) and not (
        factor.structure.has_replicates or len(factor.structure.part.constraints)
    )


def n_shown(factor: GroupingFactor) -> int | None:
    """How many of the effects in the equations results show, if not all."""
    return len(factor.structure) if isinstance(factor, FieldFactor) else None


def relation_of(factor: GroupingFactor) -> Any:
    """None for independent levels, and for a field."""
    return factor.structure.relation if isinstance(factor, RelatedFactor) else None


def marker_prior(factor: GroupingFactor) -> Any:
    """Its `BayesC` or `BayesR`, or None."""
    relation = factor.structure.relation if type(factor) is RelatedFactor else None
    return relation if relation is not None and relation._has_markers else None


def relation_scale(factor: GroupingFactor) -> float:
    """What the relation's units multiply the factor's standard deviations by."""
    return factor.structure.scale if isinstance(factor, RelatedFactor) else 1.0


def relation_variance(factor: GroupingFactor) -> float:
    """What the factor's variances are multiplied by in shares of variance, which frees them of the relation's units."""
    if not isinstance(factor, RelatedFactor):
        return 1.0
    return factor.structure.variance(np.flatnonzero(sum(factor.records(role) for role in factor.roles)))


def group_alike(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two sets of codes make the same groups of rows."""
    return refines(first, second) and refines(second, first)


def refines(fine: np.ndarray, coarse: np.ndarray) -> bool:
    """Whether the rows of each fine level share one coarse level."""
    within = np.empty(fine.max() + 1, coarse.dtype)
    for rows in slice(_FIRST_ROWS), slice(None):
        places = fine[rows].astype(np.intp)
        within[places] = coarse[rows]
        if not np.array_equal(within.take(places), coarse[rows]):
            return False
    return True


def _entries(relations: Relations | None) -> list[tuple[tuple[str, ...], Any]]:
    if relations is not None and not isinstance(relations, Mapping):
        raise TypeError(
            f"relations must be a dict by grouping factor, as {{'id': pedigree}}, not {type(relations).__name__}"
        )
    return [(key if isinstance(key, tuple) and key else (key,), value) for key, value in (relations or {}).items()]


def _fields(designs: Iterable[Design]) -> list[tuple[GroupingFactor, type["Field"], str | None]]:
    """Each term that is a field, its kind, and the key of its graph if it needs one."""
    if not (terms := [(f, f.special) for design in designs for f in design.factors if f.special and not f.is_smooth]):
        return []
    from hbcore.mixed.fields.registry import FIELDS  # it imports scipy.sparse and pandas

    kinds = [(factor, FIELDS.get(term.function), label(term.variables[0])) for factor, term in terms]
    return [(factor, kind, key if kind.needs_graph else None) for factor, kind, key in kinds if kind]


def read_relations(relations: Relations | None, designs: Iterable[Design] = ()) -> Relations | None:
    """A copy in which each table has become a Relationship, or a field's Graph. Keys that shared one still do."""
    if not (entries := _entries(relations)):
        return None
    from hbcore.relations.graphs import as_graph
    from hbcore.relations.structure import as_relation

    distinct = {id(relation): (relation, names[0]) for names, relation in reversed(entries)}
    graphs = {key for _, _, key in _fields(designs)}
    read = {key: as_graph(x) if name in graphs else as_relation(x, name) for key, (x, name) in distinct.items()}
    return {names: read[id(relation)] for names, relation in entries}


def optional_columns(data: Any, relations: Relations | None) -> list[str]:
    """Where several columns share a relation, all but the most complete may be unknown, as dams are."""
    sharing: dict[int, list[str]] = defaultdict(list)
    for names, relation in _entries(relations):
        sharing[id(relation)] += names
    if not (shared := [names for names in sharing.values() if len(names) > 1]):
        return []
    table = Table(data)

    def gaps(name: str) -> int:
        return 0 if name not in table.keys or (missing := table[name].missing) is None else int(missing.sum())

    return [name for names in shared for name in sorted(names, key=gaps)[1:]]


def relate(design: Design, relations: Relations | None, constant_weights: bool = False) -> Design:
    """The design with each related factor in the place of its first role.

    `constant_weights` promises that the rows will never be weighted anew, which lets loadings be rotated.
    """
    entries, fields = _entries(relations), _fields([design])
    if not (entries or fields):
        return design
    factors = {factor.name: factor for factor in design.factors}
    for factor, kind, key in fields:
        graph = next((relation for names, relation in entries if names == (key,)), None)
        if key and graph is None:
            raise ValueError(f"{factor.name} needs a graph of neighbours; pass relations={{{key!r}: graph}}")
        factors[factor.name] = _as_field(factor, kind(factor, graph))
    entries = [(names, relation) for names, relation in entries if names not in [(key,) for _, _, key in fields]]
    named = [name for names, _ in entries for name in names]
    for name in named:
        if name not in factors:
            raise ValueError(
                f"relations names {name!r}, but the grouping factors are {listing(factors)}{hint(name, factors)}"
            )
        if named.count(name) > 1:
            raise ValueError(f"relations names {name!r} twice; for a second effect, use a copy of the column")
    for names, relation in entries:
        if sum(other is relation for own, other in entries for _ in own) > 1:
            _clear_unknown(factors, names, relation)
    for names, relation in entries:
        factors[names[0]] = _join([factors[name] for name in names], relation, constant_weights)
        for name in names[1:]:
            del factors[name]
    return replace(design, factors=list(factors.values()))


def _as_field(factor: GroupingFactor, field: "Field") -> FieldFactor:
    codes = field.places.take(factor.codes)
    kept = {each.name: getattr(factor, each.name) for each in dataclass_fields(GroupingFactor)}
    kept |= {"codes": codes, "n_levels": field.part.n_levels}
    roles = [Role(factor.name, codes, slice(None))]
    return FieldFactor(**kept, structure=field, roles=roles, loadings=None, rotated=False)


def _clear_unknown(factors: dict[str, GroupingFactor], names: tuple[str, ...], relation: Any) -> None:
    """Give no effect to the levels that a pedigree would read as an unknown parent, here or in a copy of the column."""
    from hbcore.relations.structure import stand_for_unknown

    for factor in [factors[name] for name in names if factors[name].combinations is None and factors[name].is_plain]:
        unknown = stand_for_unknown(relation, factor.variable_levels[0], name=factor.name)
        if unknown.all():
            raise ValueError(f"{factor.name} is unknown in every row; remove its term")
        if not unknown.any():
            continue
        codes = np.maximum(np.cumsum(~unknown, dtype=np.int32) - 1, 0)[factor.codes]
        for name, other in factors.items():
            if np.array_equal(other.codes, factor.codes) and other.levels.equals(factor.levels):
                Z, levels = other.Z * ~unknown[factor.codes, None], factor.variable_levels[0][~unknown]
                factors[name] = replace(other, codes=codes, n_levels=len(levels), Z=Z, variable_levels=[levels])


def _join(members: list[GroupingFactor], relation: Any, constant_weights: bool) -> RelatedFactor:
    from hbcore.relations import resolve

    first = members[0]
    roles: list[Role] = []
    for member, stop in zip(members, accumulate(len(member.columns) for member in members), strict=True):
        structure = resolve(relation, member.levels, name=member.name)
        relation, codes = structure.relation, np.take(structure.places, member.codes)
        if roles:  # a row with no such relative then couples no levels
            codes = np.where(member.Z.any(axis=1), codes, roles[0].codes)
        own = slice(stop - len(member.columns), stop) if len(members) > 1 else slice(None)
        located = member.members and member.members._replace(codes=np.take(structure.places, member.members.codes))
        roles.append(Role(member.name, codes, own, located))
    Z, columns, blocks = first.Z, first.columns, first.blocks
    if len(members) > 1:
        if split := [member.name for member in members if len(member.blocks) > 1 or member.structures]:
            raise ValueError(
                f"the effects of {listing(member.name for member in members)} are all to be correlated, but {split[0]} "
                "has independent or structured terms; write one term with a single bar, or give each column its own key"
            )
        columns = columns + [f"{m.name}:{c}".removesuffix(":Intercept") for m in members[1:] for c in m.columns]
        if len(set(columns)) < len(columns):
            raise ValueError(f"the effects {listing(columns)} of {first.name} repeat a name; rename a column")
        Z, blocks = np.hstack([member.Z for member in members]), (len(columns),)
    loadings, m, simple = structure.loadings, len(structure), constant_weights and len(columns) == 1
    simple = simple and not (first.members or relation._has_markers)
    simple = simple and not (hasattr(relation, "_order") and m > _LARGE_PEDIGREE)  # its BLUP needs no precision
    if loadings is None and simple and structure.precision.nnz > _DENSE * m * m > 500:
        require_memory(32 * m * m, f"a dense relation among {m:,} ids", "use fewer ids")
        loadings = run_interruptibly(lambda: loadings_from_precision(structure.precision.toarray()))
    n_levels = m if loadings is None else loadings.shape[1]
    grouping = first.name, roles[0].codes, n_levels, Z, columns, blocks, first.variable_levels, first.combinations
    return RelatedFactor(
        *grouping, structure, roles, loadings, simple and loadings is not None, structures=first.structures
    )
