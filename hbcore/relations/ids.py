"""Ids and their matching. Ids are text; an int64 array stands for the plain digits of its numbers, and is faster."""

from typing import Any

import numpy as np
import pandas as pd

from .._checks import listing
from .._native.base.codes import look_up
from ..formula.factor import Factor, level_names, refuse_rounded_ids
from ..formula.table import read_column

TEXT = np.dtypes.StringDType()


def read_ids(values: Any, what: str) -> tuple[np.ndarray, np.ndarray]:
    """A column as int64 or as text objects, and where it is missing; there it holds 0 or empty text."""
    if isinstance(values, range | set | frozenset):
        values = list(values)
    if isinstance(values, np.ndarray | pd.Series | pd.Index | list) and len(getattr(values, "shape", [0])) == 1:
        declared = isinstance(values, np.ma.MaskedArray)
        if not declared and len(values) and pd.api.types.infer_dtype(values) == "string":  # spares sorting the text
            labels = np.asarray(values, object)
            missing = pd.isna(labels)
            return np.where(missing, "", labels), missing
    column, absent = read_column(values, what)
    missing = np.zeros(len(column), bool) if absent is None else absent
    if isinstance(column, Factor):
        levels = _plain(column.levels, what)
        return np.append(levels, np.array([""], object) if is_text(levels) else 0)[column.codes], missing
    if column.ndim != 1:
        raise ValueError(f"{what} must be one-dimensional, but its shape is {column.shape}")
    return _plain(column if absent is None else np.where(missing, np.zeros(1, column.dtype), column), what), missing


def _plain(labels: np.ndarray, what: str) -> np.ndarray:
    if labels.dtype.kind == "f":
        if (broken := labels != np.rint(labels)).any():
            raise ValueError(f"{what} must be whole numbers or text, not {labels[broken][0]}")
        refuse_rounded_ids(labels)
    if labels.dtype.kind in "if" or (labels.dtype.kind == "u" and labels.max(initial=0) < 2**63):
        return labels.astype(np.int64, copy=False)
    return np.array(level_names(labels), object)


def complete_ids(values: Any, what: str, *, distinct: bool = False) -> np.ndarray:
    labels, missing = read_ids(values, what)
    if missing.any():
        raise ValueError(f"{what} has a missing id at position {missing.argmax()}; drop it or name it")
    if distinct and not (index := _index(labels)).is_unique:
        raise ValueError(f"{what} repeats {examples(labels[index.duplicated()])}; give each id once")
    return labels.copy()


def is_text(labels: np.ndarray) -> bool:
    return labels.dtype == object


def as_text(labels: np.ndarray) -> np.ndarray:
    return labels if is_text(labels) else np.fromiter(map(str, labels.tolist()), object, len(labels))


def as_numbers(labels: np.ndarray) -> np.ndarray | None:
    """As int64, or None unless each is digits alone and no two spell one number."""
    if not is_text(labels):
        return labels
    text = labels.astype(TEXT)
    if np.strings.str_len(np.strings.lstrip(text, "0123456789")).any():
        return None
    try:
        numbers = text.astype(np.int64)
    except (OverflowError, ValueError):
        return None
    return numbers if _index(numbers).is_unique else None


def text_index(labels: np.ndarray) -> Any:
    dtype = pd.Index([""]).dtype
    if not is_text(labels) and getattr(dtype, "storage", None) == "pyarrow":  # spares a Python string for each id
        import pyarrow

        return pd.Index(pd.array(pyarrow.array(labels).cast(pyarrow.large_string()), dtype), name="id")
    return pd.Index(as_text(labels), name="id")


def join(*parts: np.ndarray) -> np.ndarray:
    return np.concatenate(list(map(as_text, parts)) if any(map(is_text, parts)) else parts)


def within_families(families: np.ndarray, *columns: np.ndarray) -> list[np.ndarray] | None:
    """Each column as FID_IID, which is PLINK's form, if an id of the first is in several families; otherwise None."""
    n_pairs = len(pd.MultiIndex.from_arrays([families, columns[0]]).unique())
    if n_pairs == len(pd.unique(columns[0])):
        return None
    prefixes = as_text(families) + "_"
    named = [prefixes + as_text(column) for column in columns]
    if len(pd.unique(named[0])) < n_pairs:
        raise ValueError("ids repeat across families, and still do when written as FID_IID; give each animal its own")
    return named


def examples(labels: np.ndarray) -> str:
    return listing(f"{label!r:.60}" for label in labels[:5].tolist()) + (", ..." if len(labels) > 5 else "")


def _index(labels: np.ndarray) -> Any:
    return pd.Index(labels, dtype=labels.dtype, copy=False)


def locate(known: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Positions among distinct `known`, or -1. A number matches text that spells it, with leading zeros or not."""
    if is_text(wanted):
        known = as_text(known)
    elif is_text(known):
        text = known.astype(TEXT)
        padded = np.strings.startswith(text, "0") & np.strings.isdigit(text)
        wanted, spelled = as_text(wanted), known.copy()
        spelled[padded] = np.strings.lstrip(text[padded], "0")
        spelled[padded & (spelled == "")] = "0"
        if padded.any() and (repeated := _index(spelled).duplicated(keep=False)).any():
            if (clash := _index(wanted).isin(spelled[repeated])).any():
                number = wanted[clash][0]
                raise ValueError(
                    f"the number {number} is ambiguous: it could be any of the ids "
                    f"{examples(known[spelled == number])}; read the ids as text"
                )
            return np.append(np.flatnonzero(~repeated), -1)[locate(spelled[~repeated], wanted)].astype(np.int32)
        known = spelled
    elif len(known) and (span := int(known.max()) - int(known.min()) + 1) <= 4 * len(known):
        table = np.full(span, -1, np.int32)
        table[known - known.min()] = np.arange(len(known), dtype=np.int32)
        return look_up(wanted, table, known.min())
    return _index(known).get_indexer(_index(wanted)).astype(np.int32)


def require(known: np.ndarray, wanted: np.ndarray, what: str, owner: str, way_out: str) -> np.ndarray:
    """As `locate`, where every id must be found."""
    places = locate(known, wanted)
    if len(lacking := pd.unique(wanted[places < 0])):
        count = "1 id" if len(lacking) == 1 else f"{len(lacking):,} ids"
        raise ValueError(f"{what} has {count} that the {owner} lacks ({examples(lacking)}); {way_out}")
    return places
