"""The sufficient statistics of a Gaussian mixed model: those of one table, and the sum of two."""

from dataclasses import dataclass
from itertools import combinations_with_replacement
from typing import Any

import numpy as np
from scipy import sparse

from hbcore._native.mme.gram import Gram
from hbcore._native.mme.rows import Rows
from hbcore.formula.cells import Cells
from hbcore.formula.evaluate import Frame, about, check_contrast_names, needed_names
from hbcore.formula.factor import Factor, as_factor, plain
from hbcore.formula.functions import LEGACY_FUNCTIONS
from hbcore.formula.levels import ChunkFrame, Levels
from hbcore.formula.matrix import Matrices
from hbcore.formula.membership import membership_of
from hbcore.formula.syntax import Node, calls_in, label, names_in
from hbcore.formula.table import Table, complete_rows
from hbcore.formula.terms import ModelTerms, model_terms
from hbcore.formula.times import Clock, kind_of_times
from hbcore.formula.values import Memo, numeric

RESPONSE = "~"  # the name of the response less its offset, which no variable can have


@dataclass(frozen=True)
class Totals:
    """Of the weights, and without them of the response less its offset."""

    n: int
    weight: float
    log_weights: float
    low: float
    high: float
    mean: float
    squares: float  # about the mean
    inverse_weights: float = np.nan  # which the earliest saved files lack

    @classmethod
    def of(cls, y: np.ndarray, weights: np.ndarray | None) -> "Totals":
        n = len(y)
        sums = (n, 0, n) if weights is None else (weights.sum(), np.log(weights).sum(), (1 / weights).sum())
        return cls(n, *map(float, (*sums[:2], y.min(), y.max(), y.mean(), n * y.var(), sums[2])))

    def __add__(self, other: "Totals") -> "Totals":
        n, gap = self.n + other.n, other.mean - self.mean
        return Totals(
            n,
            self.weight + other.weight,
            self.log_weights + other.log_weights,
            min(self.low, other.low),
            max(self.high, other.high),
            self.mean + gap * (other.n / n),
            self.squares + other.squares + gap * gap * (self.n * other.n / n),
            self.inverse_weights + other.inverse_weights,
        )


@dataclass(frozen=True, eq=False)
class Reading:
    """How a table was read, on which all chunks must agree."""

    terms: ModelTerms
    columns: list[str]
    widths: dict[str, int | None]  # of each predictor; None for a factor
    memos: dict[str, Memo]
    clocks: dict[str, Clock] | None = None  # None in sums that version 0.1.0 saved

    def check_against(self, other: "Reading") -> None:
        if differ := set(self.columns) ^ set(other.columns):
            raise ValueError(f"only some of the chunks have the column {min(differ)!r}; give them all the same columns")
        if self.terms.dot != other.terms.dot:
            raise ValueError("the chunks have their columns in different orders, so '.' is ambiguous; name the columns")
        for name, width in self.widths.items():
            if width != other.widths[name]:
                kinds = [f"{k} column(s) of numbers" if k else "labels" for k in (width, other.widths[name])]
                raise ValueError(f"{name} holds {kinds[0]} in one chunk and {kinds[1]} in another; give it one type")
        if self.clocks is not None and other.clocks is not None:
            for name in self.clocks.keys() & other.clocks.keys():
                if self.clocks[name] != other.clocks[name]:
                    raise ValueError(f"{name} differs between chunks in its time zone or its type; give it one")
        elif (clocks := other.clocks if self.clocks is None else self.clocks) is not None:
            calls = {call.function for node in self.terms.variables() for call in calls_in(node)}
            if calls & LEGACY_FUNCTIONS.keys() or any(zone for _, zone in clocks.values()):
                raise ValueError("sums saved by version 0.1.0 read this formula differently; update() them instead")


@dataclass(frozen=True, eq=False)
class Block:
    """Z_f' W Z_g: a matrix for each pair of levels that share a row."""

    left: np.ndarray
    right: np.ndarray
    values: np.ndarray  # (pairs, columns of f, columns of g)

    @property
    def T(self) -> "Block":
        return Block(self.right, self.left, self.values.swapaxes(1, 2))

    def __getitem__(self, pairs: Any) -> "Block":
        return Block(self.left[pairs], self.right[pairs], self.values[pairs])


@dataclass(frozen=True, eq=False)
class Sums:
    """The grouping factors are numbered in the formula's order. Then come X and y, as a factor with one level."""

    reading: Reading
    totals: Totals
    predictors: dict[str, Levels]
    groups: list[Levels]
    cells: list[Cells]
    blocks: dict[tuple[int, int], Block]  # for f <= g, but for the last with itself, which its root gives

    @property
    def size(self) -> int:
        return self.cells[-1].root.size + sum(block.values.size for block in self.blocks.values())

    def __add__(self, other: "Sums") -> "Sums":
        self.reading.check_against(other.reading)
        predictors = {name: levels.union(other.predictors[name]) for name, levels in self.predictors.items()}
        renumbered = {name: places for name, (_, places) in predictors.items()}
        cells = [a.union(b, renumbered) for a, b in zip(self.cells, other.cells, strict=True)]
        groups = [a.union(b) for a, b in zip(self.groups, other.groups, strict=True)]
        places = [places for _, places in groups] + [[np.zeros(1, np.int32)] * 2]
        blocks = {}
        for f, g in self.blocks:
            blocks[f, g] = add_up(
                [
                    Block(
                        places[f][side][block.left],
                        places[g][side][block.right],
                        transform(block.values, cells[f][1][side], cells[g][1][side]),
                    )
                    for side, block in enumerate([self.blocks[f, g], other.blocks[f, g]])
                ]
            )
        return Sums(
            self.reading,
            self.totals + other.totals,
            {name: levels for name, (levels, _) in predictors.items()},
            [levels for levels, _ in groups],
            [own for own, _ in cells],
            blocks,
        )


def transform(values: np.ndarray, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """left' V right, for each V of a stack."""
    return np.tensordot(np.tensordot(values, left, (1, 0)), right, (1, 0))


def add_up(blocks: list[Block]) -> Block:
    left, right, values = map(np.concatenate, zip(*((own.left, own.right, own.values) for own in blocks), strict=True))
    if not len(values):
        return blocks[0]
    span, count = np.int64(right.max() + 1), len(values)
    pairs = as_factor(left * span + right)
    adder = sparse.csc_array((np.ones(count), pairs.codes, np.arange(count + 1)), (len(pairs.levels), count))
    left, right = (part.astype(np.int32) for part in np.divmod(pairs.levels, span))
    return Block(left, right, (adder @ values.reshape(count, -1)).reshape(len(left), *values.shape[1:]))


def summarise(
    formula: str, weight_column: str | None, data: Any, clocks: dict[str, Clock] | None
) -> tuple[int, Sums | None]:
    """The number of rows in a table, and the sums of the complete ones, if there are any."""
    table = Table(data, clocks)
    terms = model_terms(formula, table.keys)
    if specials := [
        grouping.name for grouping in terms.groupings if grouping.special or membership_of(grouping.variables)
    ]:
        raise ValueError(f"{specials[0]} is placed among all the rows, so it cannot be read in chunks; pass one table")
    variables = terms.variables()
    check_contrast_names(variables, table.keys)
    used = {name: table[name] for node in variables for name in names_in(node) if name in table.keys}
    needed = [used[name] for name in needed_names(variables) if name in used]
    rows = complete_rows([*needed, *([] if weight_column is None else [table[weight_column]])])
    rows = ChunkFrame(table, rows, used, {}, {}).rows_with_values(variables)
    frame = ChunkFrame(table, rows, used, {}, {})
    weights = np.ones(frame.n_rows)
    if weight_column is not None and frame.n_rows:
        weights, rows = _positive_weights(frame, weight_column)
        frame = ChunkFrame(table, rows, used, {}, {})
    if not frame.n_rows:
        return len(table), None

    y, offset = frame.numbers(terms.response), Matrices(frame, {}, {}).offset(terms.offsets)
    y = y if offset is None else y - offset
    lists = [[term.effects for term in grouping.terms] for grouping in terms.groupings] + [[terms.fixed]]
    values, predictors = dict[str, np.ndarray | Factor](), {}
    for name, node in {str(node): node for own in lists for each in own for node in each.variables()}.items():
        if (numbers := _numbers(frame, node)) is None:
            predictors[name], codes = Levels.find(frame, (node,))
            values[name] = Factor(codes, np.arange(predictors[name].count))
        else:
            values[name] = numbers
    widths = {name: None if name in predictors else len(value) for name, value in values.items()}
    spans = [[list(map(str, term)) for each in own for term in each.terms] for own in lists]
    spans[-1].append([RESPONSE])
    groups = [Levels.find(frame, grouping.variables) for grouping in terms.groupings]
    with np.errstate(all="ignore"):
        cells, columns = zip(*(Cells.expand(own, values | {RESPONSE: y[None]}, weights) for own in spans), strict=True)
        if not all(np.isfinite(np.square(own.root).sum()) for own in cells):
            raise ValueError(f"the squares of {label(terms.response)} or of a predictor overflow; rescale it")
    totals = Totals.of(y, weights)
    factors = [(codes, levels.count, Z) for (levels, codes), Z in zip(groups, columns, strict=False)]
    blocks = blocks_of(Rows(factors, columns[-1]).cross_products(None if weight_column is None else weights))
    reading = Reading(terms, list(used), widths, frame.memos, table.clocks)
    return len(table), Sums(reading, totals, predictors, [levels for levels, _ in groups], list(cells), blocks)


def _positive_weights(frame: Frame, name: str) -> tuple[np.ndarray, np.ndarray]:
    """And their rows: one of no weight is as good as missing."""
    with about("weights"):
        weights = numeric(frame.keep(frame.table[name].values))
        if weights.ndim != 1:
            raise ValueError(f"it must have one value a row, but its shape is {weights.shape}")
    rows = np.arange(len(weights)) if frame.rows is None else frame.rows
    weights, rows = weights[weights != 0], rows[weights != 0]
    if not (valid := (weights > 1e-150) & (weights < 1e150)).all():
        place = valid.argmin()
        raise ValueError(
            f"weights must be positive (from 1e-150 to 1e150), but row {rows[place]} has {weights[place]:g}"
        )
    return weights, rows


def _numbers(frame: Frame, node: Node) -> np.ndarray | None:
    """A predictor's columns as rows, or None if it is a factor."""
    with about(label(node)):
        value = frame.column(node)
        if isinstance(value, Factor):
            was_text = frame.table.clocks is None and plain(value.levels).dtype == object  # times of day and periods
            is_factor = value.declared or was_text or not kind_of_times(value)
        else:
            is_factor = value.dtype == bool and value.ndim == 1
        return None if is_factor else np.atleast_2d(numeric(value).T)


def blocks_of(gram: Gram) -> dict[tuple[int, int], Block]:
    """That of a factor with itself also has any pairs of different levels, in both orders."""
    blocks = {}
    for f, g in list(combinations_with_replacement(range(gram.n_factors + 1), 2))[:-1]:
        levels, parts = np.arange(gram.shapes[f][0], dtype=np.int32), []
        if g in (f, gram.n_factors):
            parts.append((levels, levels * (f == g), gram.part(f, g)))
        if (f, g) in gram.patterns:
            start, right = gram.patterns[f, g]
            parts.append((levels.repeat(np.diff(start)), right, gram.part(f, g, f == g)))
        blocks[f, g] = Block(*map(np.concatenate, zip(*parts, strict=True)))
    return blocks
