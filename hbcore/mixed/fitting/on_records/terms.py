"""An animal model's effects as the passes over its records read them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from hbcore._native.base.codes import look_up
from hbcore._native.pedigree.passes import by_maternal_line
from hbcore.mixed.form.group import Group
from hbcore.mixed.form.related import refines
from hbcore.mixed.form.solvers import pedigree_of

_ROUNDING = 1e-11  # within which a column is taken for a multiple of an indicator


@dataclass
class Link:
    """Record i adds Z[i] * u[codes[i]] to the `traits` of a term's columns. A Z of None is all ones."""

    codes: np.ndarray
    Z: Any
    term: int = 0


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

    def __post_init__(self) -> None:
        m, k = self.equations.shape
        self.size, self.span = (m + 1) * k, slice(0)  # among the vectors, with and without the spare level
        self.G, self.N = np.zeros((k, k)), np.empty(0)
        self.b, self.parents = np.ones(m), np.broadcast_to(np.intc(m), (m, 2))
        self.order = self.ranks = np.arange(m, dtype=np.intc)
        self.related_groups: tuple[np.ndarray, np.ndarray] | None = None  # their levels, and what b leaves out

    def put_in(self, order: np.ndarray) -> None:
        self.order, self.ranks = order, np.full(len(order) + 1, len(order), np.intc)
        self.ranks[order] = np.arange(len(order), dtype=np.intc)
        self.equations = self.equations.take(order, axis=0)
        for link in self.links:
            link.codes = look_up(link.codes, self.ranks)

    def follow_pedigree(self, herds: np.ndarray | int) -> None:
        """Each generation is in the order of its dams, who are then read from memory in turn.

        A maternal line tends to stay in its herd, so lines are put together by the `herds` of their records.
        """
        pedigree, depths, own = self.pedigree, self.pedigree._depths, np.zeros(len(self.b), np.intc)
        own[self.links[0].codes] = herds
        walk = by_maternal_line(
            pedigree._order, np.where(pedigree._dams < pedigree._n_animals, pedigree._dams, -1), own
        )
        self.put_in(walk.take(depths.astype(np.min_scalar_type(depths.max())).take(walk).argsort(kind="stable")))
        self.parents = self.ranks.take(np.column_stack([pedigree._sires, pedigree._dams]).take(self.order, axis=0))
        self.b = pedigree._weights.take(self.order)
        if pedigree._groups.covariance is not None:
            levels, among = self.ranks[pedigree._n_animals : -1], pedigree._group_root.T @ pedigree._group_root
            self.b[levels] = among.diagonal()
            if (among := among - np.diag(among.diagonal())).any():
                self.related_groups = levels, among

    @cached_property
    def mendelian(self) -> Any:
        """B, where B'B is the precision among the levels of a pedigree."""
        root = self.pedigree._root[self.order]
        root = sparse.csr_array((root.data, self.ranks.take(root.indices), root.indptr), root.shape)
        root.sum_duplicates()  # or it would be sorted on first use, perhaps by two threads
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


def terms_of(form: Any) -> tuple[list[Term], np.ndarray, bool]:
    """The random terms by size and then the fixed ones; the order of the records; and whether the first is absorbed.

    The records follow the largest pedigree, as far as those of each absorbed level can still be adjacent.
    """
    terms = [_random_term(form, group) for group in form.by_size] + _fixed_terms(form)
    observed = form.observed if form.records else np.ones((form.n, 1), bool)
    absorbs = form.by_size[0].factor.is_plain  # the largest such
    herds = max((term for term in terms[absorbs:] if term.pedigree is None), key=lambda term: len(term.b), default=None)
    for term in terms:
        term.drop_constants(observed)
        if term.pedigree is not None:
            term.follow_pedigree(herds.links[0].codes if herds else 0)
    order = _sorted(next(term for term in terms if term.pedigree is not None).links[0].codes)
    if absorbs:
        places = np.full(len(terms[0].b), len(order), np.intc)
        codes, each = terms[0].links[0].codes.take(order), np.arange(len(order), dtype=np.intc)
        places[codes] = each
        terms[0].put_in(np.r_[codes[places.take(codes) == each], np.flatnonzero(places == len(order))])
        codes = terms[0].links[0].codes.take(order)
        order = order if (codes[:-1] <= codes[1:]).all() else order.take(_sorted(codes))
    first = 0
    for f, term in enumerate(terms):
        term.span, first = slice(first, first + term.equations.size), first + term.size
        term.parents = np.ascontiguousarray(term.parents)
        for link in term.links:
            link.term, link.codes = f, link.codes.take(order)
            link.Z = None if link.Z is None else link.Z.take(order, axis=0)
    return terms, order, absorbs


def _sorted(codes: np.ndarray) -> np.ndarray:
    """A stable argsort, by a plain sort, which is several times faster."""
    keys = codes.astype(np.int64)
    keys <<= 32
    keys |= np.arange(len(codes))
    keys.sort()
    keys &= 2**32 - 1
    return keys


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
