"""The sums of a Gaussian mixed model, from chunks or from updates. The formula's terms are parsed again."""

from dataclasses import astuple
from functools import partial
from itertools import combinations_with_replacement
from typing import Any

import numpy as np

from hbcore.formula.cells import Cells, Key
from hbcore.formula.levels import Levels
from hbcore.formula.terms import Term, model_terms
from hbcore.mixed import CrossProducts
from hbcore.mixed.engines.growing import DesignSums
from hbcore.mixed.form.sums import Block, Reading, Sums, Totals
from hbcore.storage.kinds import expect, expect_codes, expect_numbers


def write_cross_products(products: CrossProducts) -> dict[str, Any]:
    return {
        "formula": products.formula,
        "weights": products._weights,
        "contrasts": products._contrasts,
        "n_input": products._n_input,
        "parts": list(map(_write_sums, products._parts)),
    }


def read_cross_products(formula: str, weights: Any, contrasts: Any, n_input: int, parts: list[Any]) -> CrossProducts:
    products = CrossProducts(formula, weights=weights, contrasts=contrasts)
    products._n_input, products._parts = n_input, tuple(_read_sums(formula, **part) for part in parts)
    return products


def _write_sums(sums: Sums) -> dict[str, Any]:
    reading = sums.reading
    return {
        "reading": [reading.terms.dot, reading.columns, reading.widths, reading.memos, reading.clocks],
        "totals": astuple(sums.totals),
        "predictors": {name: levels.columns for name, levels in sums.predictors.items()},
        "groups": [levels.columns for levels in sums.groups],
        "spellings": [levels.spellings for levels in [*sums.predictors.values(), *sums.groups]],
        "cells": [[list(map(tuple, own.keys)), own.centres, own.masses, own.root] for own in sums.cells],
        "blocks": _write_blocks(sums.blocks),
    }


def _read_sums(
    formula: str, reading: Any, totals: Any, predictors: Any, groups: Any, cells: Any, blocks: Any, spellings: Any = ()
) -> Sums:
    terms = model_terms(formula, reading[0])
    reading, spellings = Reading(terms, *reading[1:]), iter(spellings)
    levels_of = partial(_levels, legacy=reading.clocks is None)
    nodes = {str(node): node for node in terms.predictors(slopes=True)}
    sums = Sums(
        reading,
        Totals(*totals),
        {name: levels_of((nodes[name],), columns, next(spellings, {})) for name, columns in predictors.items()},
        [
            levels_of(grouping.variables, columns, next(spellings, {}))
            for grouping, columns in zip(terms.groupings, groups, strict=True)
        ],
        [Cells([Key(*key) for key in keys], *arrays) for keys, *arrays in cells],
        {pair: Block(*arrays) for pair, arrays in blocks.items()},
    )
    counts, widths = [levels.count for levels in sums.groups], [len(own.keys) for own in sums.cells]
    _check_blocks(sums.blocks, counts, widths, complete=True)
    return sums


def _check_blocks(blocks: dict[tuple[int, int], Block], n_levels: list[int], widths: list[int], complete: bool) -> None:
    """If they are `complete`, every level has rows."""
    counts = [*n_levels, 1]
    expect(set(blocks) == set(list(combinations_with_replacement(range(len(counts)), 2))[:-1]), "sums")
    for (f, g), block in blocks.items():
        n = len(block.values)
        expect_codes(block.left, n, counts[f], "sums")
        expect_codes(block.right, n, counts[g], "sums")
        expect_numbers(block.values, (n, widths[f], widths[g]), "sums")
        pairs = np.unique(block.left.astype(np.int64) * counts[g] + block.right)
        expect(len(pairs) == n, "sums")
        expect(f < g or np.array_equal(pairs, np.sort(block.right.astype(np.int64) * counts[g] + block.left)), "sums")
        expect(not complete or [len(np.unique(x)) for x in (block.left, block.right)] == [counts[f], counts[g]], "sums")


def write_design_sums(sums: DesignSums) -> dict[str, Any]:
    return vars(sums) | {"totals": astuple(sums.totals), "blocks": _write_blocks(sums.blocks)}


def read_design_sums(totals: Any, blocks: dict[Any, Any], **fields: Any) -> DesignSums:
    """Whether they suit a design is checked when the two meet."""
    sums = DesignSums(totals=Totals(*totals), blocks={pair: Block(*x) for pair, x in blocks.items()}, **fields)
    widths = [k for _, k in sums.shapes]
    expect(len(sums.roots) == len(sums.coefficients) <= len(widths) and sums.shapes[-1][0] == 1, "sums")
    whitened = [*widths[: len(sums.roots) - 1], widths[-1]]
    for root, coefficients, k in zip(sums.roots, sums.coefficients, whitened, strict=True):
        expect_numbers(root, (len(root), k), "sums")
        expect_numbers(coefficients, (k, coefficients.shape[-1]), "sums")
    expect_numbers(sums.response, (widths[-1],), "sums")
    _check_blocks(sums.blocks, [m for m, _ in sums.shapes[:-1]], widths, complete=False)
    return sums


def _write_blocks(blocks: dict[tuple[int, int], Block]) -> dict[tuple[int, int], list[np.ndarray]]:
    return {pair: [block.left, block.right, block.values] for pair, block in blocks.items()}


def _levels(term: Term, columns: dict[str, Any], spellings: dict[str, Any], legacy: bool) -> Levels:
    """They hold one example of each level."""
    levels = Levels.of_examples(term, columns, legacy)[0]
    expect(all(len(column) == levels.count for column in columns.values()), "levels")
    return Levels(term, columns, levels.count, legacy, spellings)
