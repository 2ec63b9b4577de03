"""An animal model's effects as the passes over its records read them."""

from dataclasses import dataclass
from functools import cached_property
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from hbcore._native.base.codes import by_group, look_up, moved
from hbcore._native.pedigree.passes import maternal_lines
from hbcore.mixed.form.group import Group
from hbcore.mixed.form.related import refines
from hbcore.mixed.form.solvers import pedigree_of

_CHUNK = 1024  # records and animals, which stay in the cache
_ROUNDING = 1e-11  # within which a column is taken for a multiple of an indicator


@dataclass(eq=False)
class Link:
    """Record i adds Z[i] * u[codes[i]] to the `traits` of a term's columns. A Z of None is all ones."""

    codes: np.ndarray
    Z: Any
    term: int = 0
    is_tied: bool = False  # whether it is to the dam of the level of its term's first link

    def only(self, rows: np.ndarray, otherwise: Any, is_tied: bool) -> "Link":
        return Link(np.where(rows, self.codes, otherwise), self.Z * rows[:, None], is_tied=is_tied)


@dataclass(eq=False)
class Term:
    """Level j has the precision b[j] G about the mean of its `parents`, which come before it or are len(b) for unknown.

    `equations` has the place of each effect in the standard solution, or -1, and `units` its size there.
    """

    links: list[Link]
    traits: np.ndarray
    equations: np.ndarray
    group: Group | None = None
    pedigree: Any = None
    units: Any = 1.0
    roots: np.ndarray | None = None  # of the preconditioner's pivots
    ties: np.ndarray | None = None  # the records' block between each level and its dam
    n_to_lines: int = 0  # the first links, which alone reach absorbed animals

    def __post_init__(self) -> None:
        m, k = self.equations.shape
        self.size, self.span = (m + 1) * k, slice(0)  # among the vectors, with and without the spare level
        self.G, self.N, self.n_kept = np.zeros((k, k)), np.empty(0), m  # the first levels are kept, the rest absorbed
        self.b, self.parents = np.ones(m), np.broadcast_to(np.intc(m), (m, 2))
        self.related_groups: tuple[np.ndarray, np.ndarray] | None = None  # their levels, and what b leaves out

    @property
    def kept(self) -> slice:
        """Among the vectors."""
        return slice(self.span.start, self.span.start + self.n_kept * len(self.traits))

    @cached_property
    def ranks(self) -> np.ndarray:
        """The place here of each of the form's levels."""
        return np.arange(len(self.b), dtype=np.intc)

    @cached_property
    def order(self) -> np.ndarray:
        return moved(np.arange(len(self.b), dtype=np.intc), self.ranks)

    def move_levels(self, ranks: np.ndarray) -> None:
        self.ranks, self.equations = ranks, moved(self.equations, ranks)
        for link in self.links:
            link.codes = look_up(link.codes, self.ranks)

    def tie_to_dams(self) -> None:
        """Part a link to the records' own dams from one to any others, such as foster dams."""
        for own, other in permutations(self.links, 2):
            used, dams = other.Z.any(axis=1), look_up(own.codes, self.pedigree._dams)
            if 2 * np.sum(rows := used & (other.codes == dams)) > used.sum():
                rest = [link for link in self.links if link is not own and link is not other]
                rest += [other.only(used & ~rows, own.codes, False)] if (used & ~rows).any() else []
                self.links = [own, other.only(rows, own.codes, True), *rest]
                return

    def absorb_lines(self, n_kept: int) -> None:
        self.n_kept, self.n_to_lines = n_kept, int(n_kept < len(self.b))
        if self.n_to_lines and len(self.links) > 1 and (tied := self.links[1]).is_tied:
            rows, self.n_to_lines = tied.codes >= n_kept, 2
            self.links[1:2] = [tied.only(rows, self.links[0].codes, True), tied.only(~rows, 0, True)]

    def chunks_of_lines(self, herds: np.ndarray) -> tuple[np.ndarray, int]:
        """Each animal's chunk, and how many chunks come first and hold the animals that must be kept.

        The others hold whole maternal lines. A line tends to stay in its herd, so they follow the records' `herds`.
        """
        pedigree, marked = self.pedigree, np.arange(len(self.b)) >= self.pedigree._n_animals
        for link in self.links[1:]:
            if not link.is_tied:
                marked[link.codes[link.Z.any(axis=1)]] = True
        marked[pedigree._order[0]] = True  # so that there is something to iterate on
        parents = pedigree._order, pedigree._sires, pedigree._dams
        lines, sizes, keys = maternal_lines(*parents, marked, self.links[0].codes, herds)
        kept = pedigree._order[look_up(pedigree._order, lines) < 0]
        kept = kept[(2 * pedigree._depths[kept] + lines[kept]).argsort(kind="stable")]  # sires share cache lines
        oldest = np.flatnonzero(lines == np.arange(len(lines), dtype=np.intc))
        oldest, chunks = oldest[keys[oldest].argsort(kind="stable")], np.empty(len(lines), np.intc)
        of_kept = _cut(sizes[kept])
        chunks[oldest] = _cut(sizes[oldest]) + of_kept[-1] + 1
        chunks = look_up(lines, chunks)
        chunks[kept] = of_kept
        return chunks, of_kept[-1] + 1

    def follow_pedigree(self, places: np.ndarray) -> None:
        """`places` are for the pedigree's own order, and keep parents before their offspring."""
        pedigree, m = self.pedigree, len(places)
        self.move_levels(moved(places, pedigree._order))
        parents, table = np.empty((m, 2), np.intc), np.concatenate([[m], self.ranks], dtype=np.intc)
        for a, own in enumerate([pedigree._sires, pedigree._dams]):
            parents[:, a] = look_up(own, table, -1)
        self.parents, self.b = moved(parents, self.ranks), moved(pedigree._weights, self.ranks)
        if pedigree._groups.covariance is not None:
            levels, among = self.ranks[pedigree._n_animals :], pedigree._group_root.T @ pedigree._group_root
            self.b[levels] = among.diagonal()
            if (among := among - np.diag(among.diagonal())).any():
                self.related_groups = levels, among

    @cached_property
    def depths(self) -> np.ndarray:
        return np.zeros(len(self.b), np.intc) if self.pedigree is None else look_up(self.order, self.pedigree._depths)

    @cached_property
    def mendelian(self) -> Any:
        """B, where B'B is the precision among the levels of a pedigree."""
        m, scales = len(self.b), np.sqrt(self.b)
        levels, values = np.empty((m, 3), np.intc), np.empty((m, 3))
        levels[:, 2], values[:, 2] = np.arange(m, dtype=np.intc), scales
        for a, own in enumerate(self.parents.T):
            levels[:, a], values[:, a] = np.minimum(own, m - 1), -0.5 * scales * (own < m)
        root = sparse.csr_array((values.ravel(), levels.ravel(), np.arange(0, 3 * m + 1, 3)), (m, m))
        if self.related_groups:
            groups, among = self.related_groups[0], self.pedigree._group_root
            places = groups.repeat(len(groups)), np.tile(groups, len(groups))
            root += sparse.csr_array(((among - np.diag(scales[groups])).ravel(), places), (m, m))
        return root

    def drop_constants(self, observed: np.ndarray) -> None:
        """Take them into the units, if there is a column for each trait whose values are those of the levels alone."""
        (m, k), link = self.equations.shape, self.links[0]
        if len(self.links) > 1 or not np.array_equal(self.traits, np.arange(observed.shape[1])):
            return
        values = np.ones((1 if self.group else m, k))
        for a, seen in enumerate(observed.T):
            rows = slice(None) if seen.all() else np.flatnonzero(seen)
            column, codes = link.Z[rows, a], 0 if self.group else link.codes[rows].astype(np.intp)
            values[codes, a] = column[0] if self.group else column
            if not values[:, a].all() or (column != values[:, a].take(codes)).any():
                return
        link.Z, self.units = None, 1 / values


class Arrangement(NamedTuple):
    terms: list[Term]  # the random ones by size, and then the fixed ones
    animals: Term  # of the largest pedigree
    places: np.ndarray  # of the records
    starts: np.ndarray  # of each chunk and of the end: the first record, absorbed plain level and absorbed animal


def arrange(form: Any) -> Arrangement:
    """The maternal lines are absorbed, with the largest plain factor if it is nested in the animals.

    If it is not, as in a sire model, whichever of the two has more levels is absorbed.
    """
    terms = [_random_term(form, group) for group in form.by_size] + _fixed_terms(form)
    observed = form.observed if form.records else np.ones((form.n, 1), bool)
    for term in terms:
        term.drop_constants(observed)
    animals = next(term for term in terms if term.pedigree is not None)
    animals.tie_to_dams()
    plain = terms[0] if form.by_size[0].factor.is_plain else None
    is_nested = plain is not None and refines(plain.links[0].codes, animals.links[0].codes)
    herds = max((x for x in terms[is_nested:] if x.pedigree is None), key=lambda term: len(term.b), default=animals)
    chunks, n_first = animals.chunks_of_lines(herds.links[0].codes)
    of_records, starts = look_up(animals.links[0].codes, chunks), np.zeros((chunks.max() + 2, 3), np.intp)
    places, firsts = by_group(look_up(animals.pedigree._order, chunks), len(starts) - 1)
    for term in terms:
        if term.pedigree is not None:
            term.follow_pedigree(places if term is animals else np.arange(len(term.b), dtype=np.intc))
    if plain and not is_nested and len(plain.b) > len(animals.b) - firsts[n_first]:
        chunks = _cut(1 + np.bincount(plain.links[0].codes, minlength=len(plain.b)))
        of_records, starts = look_up(plain.links[0].codes, chunks), np.zeros((chunks[-1] + 2, 3), np.intp)
    else:
        animals.absorb_lines(int(firsts[n_first]))
        plain = plain if is_nested else None
        starts[:, 2] = np.maximum(firsts, animals.n_kept)
    if plain:
        chunks = np.zeros(len(plain.b), np.intc)
        chunks[plain.links[0].codes] = of_records
        places, starts[:, 1] = by_group(chunks, len(starts) - 1)
        plain.move_levels(places)
        plain.n_kept = 0
    places, starts[:, 0] = by_group(of_records, len(starts) - 1)
    first = 0
    for f, term in enumerate(terms):
        term.span, first = slice(first, first + term.equations.size), first + term.size
        for link in term.links:
            link.term, link.codes = f, moved(link.codes, places)
            link.Z = None if link.Z is None else moved(link.Z, places)
    return Arrangement(terms, animals, places, starts)


def _cut(sizes: np.ndarray) -> np.ndarray:
    """The chunk of each of a run of things."""
    return ((sizes.cumsum() - sizes) // _CHUNK).astype(np.intc)


def _random_term(form: Any, group: Group) -> Term:
    factor: Any = group.factor
    traits, pedigree = form.trait_of_column(factor.name), pedigree_of(factor)
    whitening = group.to_user / (form.scales[traits] if form.records else 1)
    is_diagonal = np.count_nonzero(whitening) == len(whitening)
    Z = factor.Z * whitening.diagonal() if is_diagonal else factor.Z @ whitening
    parts = [(factor.codes, Z)] if pedigree is None else [(x.codes, x.Z) for x in factor.parts(Z, None)[0]]
    equations = np.arange(group.equations.start, group.equations.stop).reshape(factor.n_levels, -1)
    return Term([Link(*part) for part in parts], traits, equations, group, pedigree)


def _fixed_terms(form: Any) -> list[Term]:
    """The dense columns are one level. Flat factors with the same levels, as of several traits, share their blocks."""
    first, stop, terms = form.fixed_equations.start, form.fixed_equations.stop, list[Term]()
    traits, dense = np.broadcast_to(form.trait_of_fixed, form.p), form.fixed.dense
    left = list(range(-form.n_dense, 0))  # the dense columns, counted from the end
    for flat in form.flat:
        equations = np.arange(first, first := first + flat.n_levels)
        link, trait = Link(flat.codes, flat.Z), traits[equations[0] - stop]
        column = next((j for j in left if traits[j] == trait), None)
        if column is not None and (whole := _with_reference(link, flat.n_levels, dense[:, column])):
            link, equations = whole, np.r_[equations, stop + column]
            left.remove(column)
        own = Term([link], np.array([trait]), equations[:, None])
        for place, other in enumerate(terms):
            if joint := _joined(other, own):
                terms[place] = joint
                break
        else:
            terms.append(own)
    if left:
        terms.append(Term([Link(np.zeros(len(dense), np.intc), dense[:, left])], traits[left], stop + np.array([left])))
    return terms


def _with_reference(link: Link, n_levels: int, column: np.ndarray) -> Link | None:
    """With one more level, if the column is the reference level's: what a lone factor leaves of the intercept."""
    sizes = np.abs(column)
    rows = np.flatnonzero(sizes > _ROUNDING * sizes.max())
    if link.Z[rows].any() or np.ptp(column[rows]) > _ROUNDING * sizes[rows[0]]:
        return None
    codes, Z = link.codes.copy(), link.Z.copy()
    codes[rows], Z[rows] = n_levels, column[rows[0]]
    return Link(codes, Z)


def _joined(first: Term, second: Term) -> Term | None:
    """One term with the columns of both, if the records that have both pair their levels off."""
    (one,), (other,), m = first.links, second.links, len(first.b)
    if m != len(second.b) or not np.array_equal(one.codes, codes := other.codes):
        has_first = one.Z.any(axis=1)
        both = has_first & (other.Z[:, 0] != 0)
        left, right = one.codes[both], other.codes[both]
        if not (both.any() and refines(left, right) and refines(right, left)):
            return None
        places = np.full(len(second.b), -1, np.intc)
        places[right] = left
        places[places < 0] = np.arange(m, m := m + int(np.sum(places < 0)))
        codes = np.where(has_first, one.codes, places[other.codes])
    else:
        places = np.arange(m, dtype=np.intc)
    equations = np.pad(first.equations, [(0, m - len(first.b)), (0, 1)], constant_values=-1)
    equations[places, -1] = second.equations[:, 0]
    return Term([Link(codes, np.hstack([one.Z, other.Z]))], np.r_[first.traits, second.traits], equations)
