"""Model matrices, with R's columns in R's order."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from math import prod

import numpy as np

from .._runtime import require_memory, run_interruptibly
from .contrasts import MAX_POLY_LEVELS, ORDERED, Contrast, contrast_matrix, contrast_names, contrast_rows
from .evaluate import Frame, about
from .factor import Factor, level_names, match_levels, plain
from .smooths import Smooth, distinct_points, row_products
from .sparse import Matrix, from_slots
from .specials import Special
from .structures import Structure, check_rank, is_serial, times_of
from .syntax import Call, Name, Node, label
from .table import examples
from .terms import Grouping, RandomTerm, TermList, smooth_of, term_label
from .times import kind_of_times
from .values import (
    Memo,
    categorical,
    level_position,
    numeric,
    refuse_misread_numbers,
    refuse_misread_times,
    whole_number,
)

_MANY_ROWS = 150_000  # from which one pass over a wide basis can outlast a user's patience after Ctrl-C
MAX_COLUMNS = 50_000  # dense ones
MAX_SPARSE_COLUMNS = 10_000_000
SPARSE_WIDTH = 200  # columns of one term from which X is sparse, however few its rows
_SPARSE_VALUES = 2**22  # or this many entries of one term
LEAST_SPARSE_WIDTH = 16  # a narrower term is stored in full even then
INTERCEPT = "Intercept"
CURVE = "curve"  # the one column of a smooth that has no `by`

ColumnName = tuple[str, ...]  # one part for each variable of the term


@dataclass(slots=True)
class Variable:
    """A predictor's values and its coding. `full` asks a factor for one indicator a level rather than contrasts."""

    name: str
    values: np.ndarray  # a factor's codes, or numbers shaped (columns, n)
    coding: Memo  # {"width"} or {"levels", "contrast", "omitted"}; perhaps with a "matrix" and the columns' "names"

    @property
    def is_factor(self) -> bool:
        return "levels" in self.coding

    def _matrix(self, full: bool) -> np.ndarray | None:
        """A coding that was changed to "sum" needs its matrix only if that is narrow, and then centred."""
        matrix = None if full else self.coding.get("matrix")
        if matrix is None or self.coding["contrast"] == "matrix":
            return matrix
        return matrix - matrix.mean(axis=1, keepdims=True) if len(matrix) < matrix.shape[1] - 1 else None

    def width(self, full: bool) -> int:
        if (matrix := self._matrix(full)) is not None:
            return len(matrix)
        return len(self.coding["levels"]) - (not full) if self.is_factor else len(self.values)

    def names(self, full: bool) -> list[str]:
        if self._matrix(full) is not None or (not self.is_factor and "names" in self.coding):
            return [f"{self.name}[{part}]" for part in self.coding["names"]]
        if self.is_factor:
            levels = level_names(self.coding["levels"])
            parts = levels if full else contrast_names(self.coding["contrast"], levels, self.coding["omitted"])
            return [f"{self.name}[{part}]" for part in parts]
        return [self.name] if len(self.values) == 1 else [f"{self.name}[{j + 1}]" for j in range(len(self.values))]

    def rows(self, full: bool) -> np.ndarray:
        if not self.is_factor:
            return self.values
        if (matrix := self._matrix(full)) is not None:
            return matrix.take(self.values, axis=1)
        n_levels = len(self.coding["levels"])
        if full:
            return self.values == np.arange(n_levels, dtype=np.int32)[:, None]
        return contrast_rows(self.coding["contrast"], self.values, n_levels, self.coding["omitted"])

    def has_indicators(self, full: bool) -> bool:
        return self.is_factor and (full or (self.coding["contrast"] == "treatment" and "matrix" not in self.coding))

    def mean_over_levels(self, full: bool) -> np.ndarray:
        """Of each column. Those of a number are zero."""
        if not self.is_factor:
            return np.zeros(len(self.values))
        n_levels = len(self.coding["levels"])
        if self.has_indicators(full):
            return np.full(self.width(full), 1 / n_levels)
        return replace(self, values=np.arange(n_levels, dtype=np.int32)).rows(full).mean(axis=1)


CodedTerm = list[tuple[Variable, bool]]  # each variable, and whether it is coded in full


class Matrices:
    """Builds X and Z on a frame. A variable that `codings` lacks is learnt from the frame and added to it."""

    def __init__(self, frame: Frame, codings: dict[str, Memo], contrasts: Mapping[str, Contrast]) -> None:
        self.frame, self.codings, self.contrasts = frame, codings, contrasts
        self.contrasts_used: set[str] = set()
        self.variables: dict[str, Variable] = {}
        self.basis_bytes = 0
        self.bases: dict[str, tuple[np.ndarray, np.ndarray]] = {}  # by smooth

    def fixed(self, terms: TermList) -> tuple[np.ndarray, list[str], dict[str, slice]]:
        rows, names, spans = run_interruptibly(lambda: self.transposed(terms), long=self.frame.n_rows > _MANY_ROWS)
        return rows.T, _distinct(names), spans

    def suits_sparse(self, terms: TermList) -> bool:
        widest = max(map(_n_indicators, self.coded(terms)), default=0)
        return widest >= SPARSE_WIDTH or widest * self.frame.n_rows >= _SPARSE_VALUES

    def sparse_fixed(self, terms: TermList, in_full: bool = False) -> Matrix:
        """X as `hbcore.formula.sparse` describes it. With `in_full`, its sparse terms have no reference level."""
        n_rows, coded = self.frame.n_rows, self.coded(terms)
        if in_full:
            coded = [[(v, full or v.has_indicators(full)) for v, full in t] if _n_indicators(t) else t for t in coded]
        widths = list(map(_width, coded))
        counts = [width // (_n_indicators(term) or 1) for term, width in zip(coded, widths, strict=True)]
        _require_room(n_rows, terms.intercept + sum(counts), terms, counts)
        if (width := terms.intercept + sum(widths)) > MAX_SPARSE_COLUMNS:
            raise ValueError(
                f"the model matrix would have {width:,} columns, over the limit of {MAX_SPARSE_COLUMNS:,}; "
                "interaction(a, b) has columns for only the cells that occur"
            )
        values = np.empty((n_rows, terms.intercept + sum(counts)))
        columns, slot, first = np.empty(values.shape, np.int32), int(terms.intercept), int(terms.intercept)
        values[:, :slot], columns[:, :slot] = 1, 0
        for nodes, term, count, size in zip(terms.terms, coded, counts, widths, strict=True):
            factors, places = _slots(term)
            rows = np.empty((count, n_rows))
            self._fill(nodes, factors, rows)
            values[:, slot : slot + count], columns[:, slot : slot + count] = rows.T, first + places
            slot, first = slot + count, first + size
        return from_slots(values, columns, width)

    def fixed_names(self, terms: TermList) -> tuple[list[str], dict[str, slice]]:
        names, spans = _names(terms, self.coded(terms))
        return _distinct(names), spans

    def offset(self, nodes: list[Node]) -> np.ndarray | None:
        return np.sum([self.frame.numbers(node) for node in nodes], axis=0) if nodes else None

    def random(self, grouping: Grouping) -> tuple[np.ndarray, list[str], tuple[int, ...], dict[int, Structure]]:
        """Z, its column names, its covariance blocks and their structures, from all the terms on one factor."""
        if grouping.special and (grouping.is_smooth or grouping.special.by):
            Z, curves = self.curves(grouping.special)
            return Z, curves, (1,) * len(curves), {}
        columns: dict[frozenset[str], tuple[ColumnName, np.ndarray]] = {}  # by set of parts: a:b is b:a
        blocks: dict[frozenset[frozenset[str]], str | None] = {}
        structures: dict[int, Structure] = {}
        for term in grouping.terms:
            rows, names, _ = self.transposed(term.effects, beside=len(columns))
            _distinct(names)
            for block in [range(len(names))] if term.correlated else [range(j, j + 1) for j in range(len(names))]:
                new = {frozenset(names[j]): (names[j], rows[j]) for j in block}
                if blocks.get(frozenset(new), "") == term.structure:
                    continue
                if repeated := [":".join(columns[key][0]) for key in new if key in columns]:
                    raise ValueError(
                        f"({term.source}) repeats {examples(repeated)} from an earlier term on {grouping.name!r}; "
                        f"write (x | {grouping.name}) alone for correlated effects, or (1 | {grouping.name}) + "
                        f"(0 + x | {grouping.name}) for independent ones"
                    )
                if term.structure:
                    structures[len(blocks)] = Structure(term.structure, self.times(term, len(names)), rank=term.rank)
                if term.rank:
                    check_rank(str(term.structure), len(names), term.rank)
                blocks[frozenset(new)] = term.structure
                columns |= new
        if len(grouping.terms) == 1:
            Z = np.ascontiguousarray(rows.T)
        else:
            Z = np.stack([row for _, row in columns.values()], axis=1)
        return Z, _distinct([name for name, _ in columns.values()]), tuple(map(len, blocks)), structures

    def times(self, term: RandomTerm, k: int) -> np.ndarray:
        """Of the k columns of a structured term."""
        name, variables = str(term.structure), list(map(self.variable, term.effects.variables()))
        if is_serial(name) and (term.effects.intercept or len(variables) != 1 or not variables[0].is_factor):
            raise ValueError(f"{name}({term.source}) needs a column for each time; write {name}(0 + factor(t) | g)")
        if k < 2:
            raise ValueError(f"{name}({term.source}) has one column, so it has no correlation; write ({term.source})")
        if not is_serial(name):
            return np.arange(float(k))
        with about(variables[0].name):
            return times_of(variables[0].coding["levels"], self.declared_levels(term.effects.terms[0][0]))

    def declared_levels(self, node: Node) -> np.ndarray | None:
        """Those of a column in their stated order, with the ones that have no rows and that factor() drops."""
        if isinstance(node, Call) and len(node.arguments) == 1:
            node = node.arguments[0][1]
        value = self.frame.column(node)
        return value.levels if isinstance(value, Factor) and value.declared else None

    def transposed(self, terms: TermList, beside: int = 0) -> tuple[np.ndarray, list[ColumnName], dict[str, slice]]:
        """The matrix with a row for each column, the columns' names, and the columns of each term."""
        n_rows = self.frame.n_rows
        require_memory(8 * n_rows * len(terms.terms), f"{len(terms.terms):,} terms", "use fewer")
        coded = self.coded(terms)
        widths = list(map(_width, coded))
        width = terms.intercept + sum(widths)
        if width + beside > MAX_COLUMNS or width * n_rows > 2**22:
            _require_room(n_rows, width + beside, terms, widths)
        names, spans = _names(terms, coded)
        if terms.intercept and not terms.terms:
            return self._ones, names, spans
        matrix = np.empty((width, n_rows))
        matrix[: terms.intercept] = 1
        for nodes, term in zip(terms.terms, coded, strict=True):
            self._fill(nodes, [variable.rows(full) for variable, full in term], matrix[spans[term_label(nodes)]])
        return matrix, names, spans

    @cached_property
    def _ones(self) -> np.ndarray:
        """One copy serves X and every Z that is only an intercept."""
        ones = np.ones((1, self.frame.n_rows))
        ones.flags.writeable = False
        return ones

    def coded(self, terms: TermList) -> list[CodedTerm]:
        return _code_terms([[self.variable(node) for node in term] for term in terms.terms], terms.intercept)

    def _fill(self, nodes: tuple[Node, ...], factors: list[np.ndarray], out: np.ndarray) -> None:
        if len(factors) == 1:
            out[:] = factors[0]
            return
        with about(term_label(nodes)):
            _multiply(factors, out)
            self.frame.finite(out.T, "the product")

    def variable(self, node: Node) -> Variable:
        key = str(node)
        if key not in self.variables and (term := smooth_of(node)):
            self.variables[key] = self._unpenalised(key, term)
        if key not in self.variables:
            with about(label(node)):
                value = self.frame.column(node)
                if isinstance(value, np.ndarray) and value.ndim == 2:  # many bases could fill memory before X does
                    self.basis_bytes += value.nbytes
                    require_memory(self.basis_bytes, "the model matrix", "use fewer columns")
                if key not in self.codings:
                    self.codings[key] = self.learn(node, value)
                self.variables[key] = Variable(label(node), _encode(value, self.codings[key]), self.codings[key])
        return self.variables[key]

    def smooth(self, term: Special) -> tuple[np.ndarray, np.ndarray]:
        """Each row's place among the distinct points, and the penalised basis at those."""
        if term.name not in self.bases:
            smooth, columns = Smooth(term, self.frame.memos.setdefault(term.name, {})), self.coordinates(term)
            with about(term.source):
                codes, points = distinct_points(columns)
                self.bases[term.name] = (codes, smooth.basis(points)) if smooth.memo else smooth.learn(codes, points)
        return self.bases[term.name]

    def curves(self, term: Special) -> tuple[np.ndarray, list[str]]:
        """What multiplies each curve or field of a term, and their names. An ordered `by`'s first level has none."""
        if term.by is None:
            return np.ones((self.frame.n_rows, 1)), [CURVE]
        by = self.variable(term.by)
        first = int(by.is_factor and by.coding["contrast"] == "poly")
        return np.ascontiguousarray(by.rows(True)[first:].T, float), by.names(True)[first:]

    def coordinates(self, term: Special) -> list[np.ndarray]:
        for node in term.variables:
            value = self.frame.table[node.name].values if isinstance(node, Name) else None
            if isinstance(value, Factor) and not kind_of_times(value):
                raise ValueError(
                    f"{term} needs numbers, but {node} holds labels; write (1 | {node}) for random effects, "
                    f"or s(x, by={node}) for a curve in each level"
                )
        return list(map(self.frame.numbers, term.variables))

    def _unpenalised(self, key: str, term: Special) -> Variable:
        if term.name not in self.frame.memos:
            self.smooth(term)
        by = None if term.by is None else self.variable(term.by)
        smooth, points = Smooth(term, self.frame.memos[term.name]), np.array(self.coordinates(term)).T
        columns, names = smooth.unpenalised(points, with_constant=by is not None and not by.is_factor)
        if by is not None:
            factors, curves = self.curves(term)
            columns, names = row_products(factors, columns), [f"{a}:{b}" for a in curves for b in names]
        coding = {"width": len(names)} | ({"names": names} if len(names) > 1 else {})
        return Variable(key, columns.T, self.codings.setdefault(key, coding))

    def learn(self, node: Node, value: np.ndarray | Factor) -> Memo:
        if isinstance(value, np.ndarray):
            if value.dtype != bool or value.ndim == 2:
                names = self.frame.memos.get(str(node), {}).get("names", ())
                return {"width": prod(value.shape[1:])} | ({"names": names} if len(names) > 1 else {})
            value, levels = Factor(value.astype(np.int32), np.array([False, True])), np.array([False, True])
        elif not value.declared and kind_of_times(value) and self.frame.table.clocks is not None:
            return {"width": 1}
        else:
            levels = plain(value.observed().levels)
        if not value.declared:
            if levels.dtype != object:  # dates held as objects
                return {"width": 1}
            refuse_misread_numbers(levels)
            if self.frame.table.clocks is not None:
                refuse_misread_times(levels)
        if len(levels) < 2:
            raise ValueError(
                f"its only level is {level_names(levels)[0]!r}, so it has no effect to estimate; remove it"
            )
        # contrasts={"g": ...} also reaches factor(g), relevel(g, ...) and the like
        inner = node
        while label(inner) not in self.contrasts and isinstance(inner, Call) and inner.arguments:
            inner = inner.arguments[0][1]
        self.contrasts_used.add(label(inner))
        own = None if value.contrast is ORDERED else value.contrast
        return _coding(own or self.contrasts.get(label(inner)) or value.contrast or Contrast(), levels)


def _coding(contrast: Contrast, levels: np.ndarray) -> Memo:
    if contrast.kind == "SAS":
        contrast = replace(contrast, kind="treatment", position=len(levels))
    omitted = _omitted_level(contrast, levels)
    if contrast.kind != "matrix" and contrast.scale == 1 and contrast.width in (None, len(levels) - 1):
        return {"levels": levels, "contrast": contrast.kind, "omitted": omitted}
    require_memory(24 * len(levels) ** 2, "the contrast matrix", "use fewer levels")
    matrix, names = contrast_matrix(contrast, level_names(levels), omitted)
    return {"levels": levels, "contrast": "matrix", "omitted": omitted, "matrix": matrix, "names": names}


def _omitted_level(contrast: Contrast, levels: np.ndarray) -> int:
    if contrast.kind == "poly" and len(levels) > MAX_POLY_LEVELS:
        raise ValueError(f"polynomial contrasts allow {MAX_POLY_LEVELS} levels, not {len(levels):,}; use poly(x, 3)")
    if contrast.reference is None and contrast.position is None:
        return len(levels) - 1 if contrast.kind == "sum" else 0
    if contrast.kind not in ("treatment", "sum"):
        raise ValueError(f"{contrast.kind} contrasts have no reference level")
    if contrast.position is not None:
        return whole_number(contrast.position, "base", 1, len(levels)) - 1
    return level_position(levels, contrast.reference)


def _encode(value: np.ndarray | Factor, coding: Memo) -> np.ndarray:
    if "levels" not in coding:
        rows = np.atleast_2d(numeric(value).T)
        if len(rows) != coding["width"]:
            raise ValueError(f"it has {len(rows)} columns, but had {coding['width']} in the fit")
        return rows
    factor = categorical(value)
    if factor.levels is coding["levels"]:  # just learnt
        return factor.codes
    positions = match_levels(coding["levels"], factor.levels)
    if (positions < 0).any():
        unseen, seen = level_names(factor.levels[positions < 0]), level_names(coding["levels"])
        raise ValueError(f"the fit has no estimate for the level {examples(unseen)}; its levels are {examples(seen)}")
    return positions.take(factor.codes)


def _code_terms(terms: list[list[Variable]], intercept: bool) -> list[CodedTerm]:
    """Pair each variable with whether it is coded in full.

    R's rule (Chambers and Hastie, Statistical Models in S): a factor takes contrasts if the rest of its term lies
    within an earlier term. Without an intercept, the first factor of all is coded in full to take its place.
    """
    earlier: defaultdict[int, set[int]] = defaultdict(set)  # the earlier terms that hold each variable
    whole_terms: set[frozenset[int]] = {frozenset()}
    coded = []
    for position, term in enumerate(terms):
        members, pairs = frozenset(map(id, term)), []
        for variable in term:
            full = False
            if variable.is_factor:
                rest = members - {id(variable)}
                spanned = rest in whole_terms or set.intersection(*(earlier[member] for member in rest))
                full, intercept = not (spanned and intercept), True
            pairs.append((variable, full))
        coded.append(pairs)
        whole_terms.add(members)
        for member in members:
            earlier[member].add(position)
    return coded


def _width(term: CodedTerm) -> int:
    return prod(variable.width(full) for variable, full in term)


def _names(terms: TermList, coded: list[CodedTerm]) -> tuple[list[ColumnName], dict[str, slice]]:
    """Of the columns, in which a term's first variable changes fastest; and the columns of each term."""
    names: list[ColumnName] = [(INTERCEPT,)] * terms.intercept
    spans = {INTERCEPT: slice(0, 1)} if terms.intercept else {}
    for nodes, term in zip(terms.terms, coded, strict=True):
        first = len(names)
        parts = [variable.names(full) for variable, full in term[::-1]]
        names += zip(*parts, strict=True) if len(parts) == 1 else [each[::-1] for each in product(*parts)]
        spans[term_label(nodes)] = slice(first, len(names))
    return names, spans


def _n_indicators(term: CodedTerm) -> int:
    """The number of a term's columns that share each slot of a sparse X, or zero if it is stored in full."""
    count = prod(variable.width(full) for variable, full in term if variable.has_indicators(full))
    return count if count >= LEAST_SPARSE_WIDTH else 0


def _slots(term: CodedTerm) -> tuple[list[np.ndarray], np.ndarray]:
    """The factors whose products are the values of a term's slots, and the column of each row in each slot."""
    factors, offsets, places, stride = [], np.zeros(1, np.int32), np.zeros(1, np.int32), 1
    is_sparse = _n_indicators(term) > 0
    for variable, full in term:
        if is_sparse and variable.has_indicators(full):
            codes, omitted = variable.values, len(variable.coding["levels"]) if full else variable.coding["omitted"]
            factors.append((codes != omitted)[None])
            places = places + stride * np.maximum(codes - (codes >= omitted), 0)
        else:
            factors.append(variable.rows(full))
            offsets = (offsets + stride * np.arange(variable.width(full), dtype=np.int32)[:, None]).ravel()
        stride *= variable.width(full)
    return factors, places[:, None] + offsets


def _multiply(factors: list[np.ndarray], out: np.ndarray) -> None:
    """Every product of one row from each of `factors`, the first changing fastest."""
    size = len(factors[0])
    out[:size] = factors[0]
    for rows in factors[1:]:
        np.multiply(
            rows[1:, None], out[:size], out=out[size : size * len(rows)].reshape(len(rows) - 1, *out[:size].shape)
        )
        out[:size] *= rows[0]
        size *= len(rows)


def _require_room(n_rows: int, width: int, terms: TermList, widths: list[int]) -> None:
    advice = "use fewer terms"
    if widths and max(widths) > 1:
        widest = term_label(terms.terms[widths.index(max(widths))])
        advice = f"{widest!r} has {max(widths):,} columns; give it treatment contrasts, or write it as (1 | g)"
    if width > MAX_COLUMNS:
        raise ValueError(f"the model matrix would have {width:,} columns, over the limit of {MAX_COLUMNS:,}; {advice}")
    require_memory(2 * 8 * n_rows * width, f"a model matrix of {n_rows:,} rows and {width:,} columns", advice)


def _distinct(names: list[ColumnName]) -> list[str]:
    joined = list(map(":".join, names))
    if len(set(joined)) < len(joined):
        raise ValueError(f"two columns would be named {Counter(joined).most_common(1)[0][0]!r}; rename one in the data")
    return joined
