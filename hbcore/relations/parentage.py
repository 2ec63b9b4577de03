"""From three columns of ids to distinct animals and the positions of their parents."""

from typing import Any

import numpy as np
import pandas as pd

from .ids import TEXT, as_text, examples, is_text, join, locate, read_ids

UNKNOWN = ["", ".", "*", "-", "?", "NA", "na", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None"]
UNKNOWN += ["none", "unknown", "Unknown", "UNKNOWN", "0.0", "0.00", "\\N"]


def clean(values: Any, what: str, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Labels without surrounding space, and which of them mean "unknown"."""
    labels, _ = read_ids(values, what)
    if not is_text(labels):
        numbers = pd.to_numeric(codes, errors="coerce")
        return labels, (labels == 0) | np.isin(labels, numbers[numbers == numbers].astype(np.int64))
    labels = np.fromiter(map(str.strip, labels), object, len(labels))
    zeros = np.strings.lstrip(labels.astype(TEXT), "0") == ""
    return labels, zeros | pd.Index(labels, dtype=object).isin([*UNKNOWN, *codes])


def link(ids: Any, sires: Any, dams: Any, unknown: Any, lines: np.ndarray | None = None) -> tuple[np.ndarray, ...]:
    """Labels, sires and dams. Parents without a row come last. Messages count rows from 0, or give a file's `lines`."""
    codes = as_text(read_ids([unknown] if np.isscalar(unknown) else list(unknown), "unknown")[0])
    labels, nameless = clean(ids, "ids", codes)
    n, unit = len(labels), "row" if lines is None else "line"
    rows = np.arange(n) if lines is None else lines
    columns = []
    for what, values in (("sires", sires), ("dams", dams)):
        columns.append(clean(np.zeros(n, np.int64) if values is None else values, what, codes))
        if len(columns[-1][0]) != n:
            raise ValueError(f"{what} has {len(columns[-1][0]):,} values, but ids has {n:,}")
    if nameless.any():
        # An empty row says nothing. Nor does a file's row of zeros, but in an array 0 may be meant as an animal.
        empty = columns[0][1] & columns[1][1] & (lines is not None or read_ids(ids, "ids")[1])
        if (wrong := nameless & ~empty).any():
            raise ValueError(
                f"the id in {unit} {rows[wrong][0]} is {examples(labels[wrong][:1])}, which means unknown; "
                "name every animal, and number them from 1"
            )
        labels, rows = labels[~nameless], rows[~nameless]
        columns = [(values[~nameless], absent[~nameless]) for values, absent in columns]
    if not len(labels):
        raise ValueError("the pedigree has no animals")

    index = pd.Index(labels, dtype=labels.dtype)
    own, labels = (None, labels.copy()) if index.is_unique else pd.factorize(labels)
    parents = []
    for values, absent in columns:
        places = np.full(len(values), -1, np.int32)
        labels, places[~absent] = _find_or_add(labels, values[~absent])
        parents.append(places)
    _refuse_mangled(labels)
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


def _refuse_mangled(labels: np.ndarray) -> None:
    if is_text(labels) and "E+" in "\n".join(labels).upper():
        rounded = pd.Series(labels, dtype=object).str.fullmatch(r"\d([.,]\d+)?[eE]\+\d+").to_numpy(bool)
        if rounded.any():
            raise ValueError(f"ids have been rounded as numbers ({examples(labels[rounded])}); export them as text")
