"""The choice between factoring a Gaussian model's equations and iterating on them, and the layout for iterating."""

import math
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import scipy

from hbcore._native.linalg.pcg import N_LANES, Pcg
from hbcore._native.mme.gram import Gram
from hbcore._native.mme.iterative import IterativeLayout
from hbcore._native.mme.layout import Layout, lay_out
from hbcore._runtime import NotEnoughMemoryError, require_memory
from hbcore.mixed.equations.probes import most_direct_cost
from hbcore.mixed.form.group import Group
from hbcore.mixed.form.related import RelatedFactor

_MANY_LEVELS = 200_000
_MOST_VISITS = 3e8


class Form(Protocol):
    """What is read here of a `StandardForm`, which keeps the layout that is chosen."""

    solver: str
    groups: list[Group]
    by_size: list[Group]

    @property
    def gram(self) -> Gram: ...

    @property
    def n_dense(self) -> int: ...

    @property
    def is_absorbed(self) -> bool: ...

    @property
    def layout(self) -> Layout: ...


def pedigree_of(factor: Any) -> Any:
    """Its relation, if that is a pedigree."""
    relation = factor.structure.relation if type(factor) is RelatedFactor and factor.loadings is None else None
    return relation if hasattr(relation, "_order") else None


def is_animal_model(form: Form) -> bool:
    """Whether some factors follow a pedigree, and each row has one level of each other one, which follows nothing."""
    others = [group.factor for group in form.groups if pedigree_of(group.factor) is None]
    return len(others) < len(form.groups) and all(each.is_plain for each in others)


def iterates(form: Form) -> bool:
    """Whether the form's layout is iterative. For a large pedigree that is plain without making it."""
    if "layout" not in vars(form) and form.solver != "direct" and is_animal_model(form):
        precisions = (getattr(group.factor, "precision", None) for group in form.groups)
        if form.solver == "iterative" or any(map(_is_tangled, precisions)):
            return True
    return not form.is_absorbed and isinstance(form.layout, IterativeLayout)


def n_entries(gram: Gram) -> int:
    """Roughly those of the equations' lower triangle."""
    pairs = zip(gram.relations, gram.shapes, strict=False)
    return gram.n_values + sum(x[0].nnz * k * k // 2 for x, (_, k) in pairs if isinstance(x, tuple))


def affordable(form: Form, members: Sequence[int], pool: bool, most_cost: float) -> Layout | None:
    """The direct layout of these factors, unless the form's solver turns it down for its cost or its size."""
    dense = any(group.loadings is not None for group in form.groups)  # iterating on a dense block saves nothing
    if any(form.gram.precision(f) is not None for f in range(form.gram.n_random)):
        if form.solver == "iterative":
            raise ValueError("a field needs a factor for its constraints and its derivatives; leave solver= out")
        return lay_out(form.gram, members, pool)
    if form.solver == "direct" or not members or members[0] >= form.gram.n_random or dense:
        return lay_out(form.gram, members, pool)
    return None if form.solver == "iterative" else _within_cost(form.gram, members, pool, most_cost)


def factored_if_cheap(form: Form) -> Layout | None:
    """The direct layout of all the factors, if solver="auto" would choose it."""
    return _within_cost(form.gram, range(form.gram.n_factors), False, most_direct_cost(n_entries(form.gram)))


def _within_cost(gram: Gram, members: Sequence[int], pool: bool, most_cost: float) -> Layout | None:
    if any(_is_tangled(gram.relations[f]) for f in members):
        return None
    try:
        return lay_out(gram, members, pool, most_cost)
    except NotEnoughMemoryError:
        return None


def _is_tangled(relation: Any) -> bool:
    """Whether ordering it would plainly take too long, as when a sire's list is read for each of his offspring."""
    if not isinstance(relation, tuple) or relation[0].shape[0] < _MANY_LEVELS:
        return False
    return bool(np.square(np.diff(relation[0].indptr), dtype=float).sum() > _MOST_VISITS)


def choose_layout(form: Form) -> Layout:
    most_cost = most_direct_cost(n_entries(form.gram))
    return affordable(form, range(form.gram.n_factors), False, most_cost) or lay_out_iteratively(form)


def lay_out_iteratively(form: Form) -> IterativeLayout:
    """The rows are ordered so that the incomplete factorisation drops little.

    Factors come from the coarsest to the finest, as nesting would have them, and parents before their offspring.
    """
    from hbcore._native.linalg.normal_matrix import expand_triangle, lower_triangle  # it imports scipy.sparse

    gram, size = form.gram, form.gram.size - form.n_dense
    require_memory(
        44 * n_entries(gram) + 8 * size * (5 * N_LANES + 3 * form.n_dense), "the iterative solver", "use fewer rows"
    )
    groups, (counts, widths) = dict(enumerate(form.by_size)), np.array(gram.shapes, np.intc).T.copy()
    firsts, first_equations = np.r_[0, counts.cumsum()], np.r_[0, (counts * widths).cumsum()]
    factors = sorted(  # ties go by name, so that no other term changes the order of two factors
        range(gram.n_factors),
        key=lambda f: (
            gram.part(f, f).any(axis=(1, 2)).sum(),
            not isinstance(gram.relations[f], tuple),  # a permanent environment is then absorbed into its animal
            gram.shapes[f][0],
            groups[f].factor.name if f in groups else "",
        ),
    )
    data, prior, order = [], [], []  # among levels
    relations: list[Pcg | None] = [None] * len(factors)
    for place, f in enumerate(factors):
        first, m = firsts[f], counts[f]
        own = np.arange(m + 1), np.arange(m)
        levels, relation = (_levels_in_order(gram, groups[f]), gram.relations[f]) if f in groups else (own[1], None)
        order.append(levels)
        data.append((_places(gram, gram.part(f, f), own, m), first, first))
        if (f, f) in gram.patterns:
            data.append((_places(gram, gram.part(f, f, True), gram.patterns[f, f], m), first, first))
        for other in factors[:place]:
            low, high = sorted([f, other])
            block = _places(gram, gram.part(low, high), gram.patterns[low, high], counts[high])
            data.append((block if low == f else block.T.tocsr(), first, firsts[other]))
        if isinstance(relation, tuple):
            related = relations[f] = Pcg(lower_triangle([(relation[0], 0, 0, 1.0)], levels))
            if not related.factor():
                raise ValueError(f"the relation of {groups[f].factor.name} is not positive definite")
            prior.append((relation[0], first, first))
        else:
            prior.append((scipy.sparse.diags_array(np.ones(m) if relation is None else relation).tocsr(), first, first))
    rows = np.concatenate([firsts[f] + levels for f, levels in zip(factors, order, strict=True)])
    places = lower_triangle([(*part, 1.0) for part in data] + [(*part, 0.0) for part in prior], rows)
    del data
    precision = lower_triangle([(*part, 1.0) for part in prior], rows)
    owners = np.repeat(factors, counts[factors]).astype(np.intc)
    sources, priors = expand_triangle(places, precision, owners, widths, not any(relations))
    equations = [
        (first_equations[f] + widths[f] * levels[:, None] + np.arange(widths[f])).ravel()
        for f, levels in zip(factors, order, strict=True)
    ]
    return IterativeLayout(gram, sources, priors, np.concatenate(equations), relations)


def _places(gram: Gram, blocks: np.ndarray, pattern: tuple[np.ndarray, np.ndarray], n_columns: int) -> Any:
    """One more than where each block starts among the Gram's values, so that a layout serves for any weights."""
    first = (blocks.ctypes.data - gram.array.ctypes.data) // blocks.itemsize
    step = math.prod(blocks.shape[1:])
    places = np.arange(1 + first, 1 + first + step * len(blocks), step, dtype=float)
    start = pattern[0].astype(np.intc)  # or SciPy would widen the columns to match
    return scipy.sparse.csr_array((places, pattern[1], start), (len(start) - 1, n_columns))


def _levels_in_order(gram: Gram, group: Group) -> np.ndarray:
    """Animals with neither records nor offspring come last, where they are absorbed exactly."""
    precision, m = gram.relations[group.index], gram.shapes[group.index][0]
    relation = getattr(getattr(group.factor, "structure", None), "relation", None)
    pedigree: Any = getattr(relation, "_pedigree", relation)
    if (order := getattr(pedigree, "_order", None)) is None or not isinstance(precision, tuple):
        return np.arange(m)
    idle = (np.diff(precision[0].indptr) <= 3) & ~gram.part(group.index, group.index).any(axis=(1, 2))
    idle[np.r_[pedigree._sires[pedigree._sires >= 0], pedigree._dams[pedigree._dams >= 0]]] = False
    return order[np.argsort(idle[order], kind="stable")]


def expand_blocks(blocks: np.ndarray, pattern: tuple[np.ndarray, np.ndarray], n_columns: int) -> Any:
    """A matrix of blocks, given by level, as a CSR array that keeps the blocks' zeros."""
    (start, columns), (_, height, width) = pattern, blocks.shape
    shape = ((len(start) - 1) * height, n_columns * width)
    if height == width == 1:
        return scipy.sparse.csr_array((blocks.ravel(), columns, start), shape)
    return scipy.sparse.bsr_array((blocks, columns, start), shape).tocsr()
