"""From three columns of ids to distinct animals and the positions of their parents."""

import re
from typing import Any

import numpy as np
import pandas as pd

from .._native.pedigree import plain_numbers
from .._runtime import warn
from .ids import TEXT, as_text, examples, is_text, join, locate, read_ids

UNKNOWN = ["", ".", "*", "-", "?", "NA", "na", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None"]
UNKNOWN += ["none", "unknown", "Unknown", "UNKNOWN", "0.0", "0.00", "\\N"]
_MANGLED = r"\d(?:[.,]\d+)?[eE]\+\d+|#[A-Z/0]+[!?]"  # by a spreadsheet: 8.4E+14, #REF!


def clean(labels: np.ndarray, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Labels without surrounding space, and which of them mean "unknown"."""
    if not is_text(labels):
        numbers = [int(code) for code in codes if re.fullmatch(r"-?[1-9][0-9]{0,17}", code)]
        return labels, (labels == 0) | np.isin(labels, numbers)
    labels = np.fromiter(map(str.strip, labels), object, len(labels))
    zeros = np.strings.lstrip(labels.astype(TEXT), "0") == ""
    return labels, zeros | pd.Index(labels, dtype=object).isin([*UNKNOWN, *codes])


def link(ids: Any, sires: Any, dams: Any, unknown: Any, lines: np.ndarray | None = None) -> tuple[np.ndarray, ...]:
    """Labels, sires and dams. Parents without a row come last. Messages count rows from 0, or give a file's `lines`."""
    codes = as_text(read_ids([unknown] if np.isscalar(unknown) else list(unknown), "unknown")[0])
    labels, blank = read_ids(ids, "ids")
    n, unit, given = len(labels), "row" if lines is None else "line", [labels]
    rows = np.arange(n) if lines is None else lines
    for what, values in (("sires", sires), ("dams", dams)):
        given.append(np.zeros(n, np.int64) if values is None else read_ids(values, what)[0])
        if len(given[-1]) != n:
            raise ValueError(f"{what} has {len(given[-1]):,} values, but ids has {n:,}")
    (labels, nameless), *columns = (clean(column, codes) for column in _as_numbers(given, codes))
    if nameless.any():
        # An empty row says nothing. Nor does a file's row of zeros, but in an array 0 may be meant as an animal.
        empty = columns[0][1] & columns[1][1] & (lines is not None or blank)
        if (wrong := nameless & ~empty).any():
            raise ValueError(
                f"the id in {unit} {rows[wrong][0]} is {examples(given[0][wrong][:1])}, which means unknown; "
                "name every animal, and number them from 1"
            )
        labels, rows = labels[~nameless], rows[~nameless]
        columns = [(values[~nameless], absent[~nameless]) for values, absent in columns]
    if not len(labels):
        raise ValueError("the pedigree has no animals")

    index = pd.Index(labels, dtype=labels.dtype)
    own, labels = (None, labels.copy()) if index.is_unique else pd.factorize(labels)
    parents, n_listed = [], len(labels)
    for values, absent in columns:
        places = np.full(len(values), -1, np.int32)
        labels, places[~absent] = _find_or_add(labels, values[~absent])
        parents.append(places)
    _check_spelling(labels, n_listed)
    if own is not None:
        first = np.unique(own, return_index=True)[1]
        if (differs := (parents[0] != parents[0][first][own]) | (parents[1] != parents[1][first][own])).any():
            row = differs.argmax()
            raise ValueError(
                f"animal {examples(labels[own[[row]]])} has different parents in {unit}s {rows[first[own[row]]]} and "
                f"{rows[row]} (animals with such a conflict: {len(np.unique(own[differs])):,}); keep one {unit} each"
            )
        parents = [places[first] for places in parents]
    return labels, *(np.pad(places, (0, len(labels) - len(places)), constant_values=-1) for places in parents)


def _as_numbers(columns: list[np.ndarray], codes: np.ndarray) -> list[np.ndarray]:
    """All the columns as integers, if that loses nothing, or else all unchanged: "7" must not come to match "007"."""
    converted, unknown = [], frozenset([*UNKNOWN, *codes])
    for column in columns:
        if (numbers := plain_numbers(column.tolist(), unknown) if is_text(column) else column) is None:
            return columns
        converted.append(numbers)
    return converted


def _find_or_add(labels: np.ndarray, parents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    places = locate(labels, parents)
    if not (lacking := places < 0).any():
        return labels, places
    codes, new = pd.factorize(parents[lacking])
    text = pd.Series(as_text(new), dtype=object)
    if (floats := text.str.fullmatch(r"\d+\.0+")).any():  # a column with gaps, saved as floats
        text[floats] = text[floats].str.replace(r"\.0+$", "", regex=True)
        labels, found = _find_or_add(labels, text.to_numpy())
        places[lacking] = found[codes]
        return labels, places
    if (negative := text.str.fullmatch(r"-\d+(\.0+)?").to_numpy(bool)).any():
        raise ValueError(
            f"negative parents have no row of their own ({examples(new[negative])}); "
            "list them in unknown= if they are unknown, or give them rows if they are animals"
        )
    places[lacking] = len(labels) + codes
    return join(labels, new), places


def _check_spelling(labels: np.ndarray, n_listed: int) -> None:
    """Any text can be an id, so a damaged cell would otherwise become a founder in silence."""
    if not is_text(labels):
        return
    text = "\n".join(labels)
    if ("+" in text or "#" in text) and (mangled := re.findall(f"^(?:{_MANGLED})$", text, re.MULTILINE)):
        raise ValueError(
            f"a spreadsheet has rounded or lost some ids ({examples(np.array(mangled))}); export them again as text"
        )
    if "".join(labels[:n_listed]).isdecimal():
        odd = ~pd.Series(labels[n_listed:], dtype=object).str.fullmatch("[0-9]+").to_numpy(bool)
        if odd.any():
            warn(
                f"the animals are numbered, but the parents {examples(labels[n_listed:][odd])} are not, and have "
                "become founders; list them in unknown= if they are not animals, or give them rows"
            )
