"""Pedigree files: the separator, the title, the header and the rows."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from itertools import compress, repeat
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from .columns import ADVICE, candidates, choose
from .parentage import UNKNOWN

_SAMPLE = 200  # lines that decide the layout
_WHOLE_FLOAT = re.compile(r"\s*[0-9]+\.0\s*")
_SPACES = "".join(filter(str.isspace, map(chr, range(0x3001))))  # U+3000 is the last
_FILLER = _SPACES + ',;|"\x1a'  # a line of these alone is an empty row


def read_columns(
    path: str | PathLike, columns: Sequence[Any] | None, header: bool | None, separator: str | None, encoding: str
) -> tuple[list[np.ndarray | None], np.ndarray]:
    """The three columns as text, and the line number of each row."""
    try:
        text = Path(path).read_text(encoding)
    except UnicodeError as error:
        raise ValueError(f"{path} is not {encoding} text ({error}); state encoding=, such as 'cp1252'") from None
    if (place := text.find("\0")) >= 0:  # unseen in an editor, but it would make two animals of one
        line = text.count("\n", 0, place) + 1
        raise ValueError(f"line {line} of {path} has a NUL character; remove these, or state encoding= for UTF-16")
    lines = text.split("\n")
    del text
    filled = np.fromiter(map(bool, map(str.strip, lines, repeat(_FILLER))), bool, len(lines))
    lines, numbers = list(compress(lines, filled.tolist())), np.flatnonzero(filled) + 1
    if not lines:
        raise ValueError(f"{path} is empty")
    separator = separator or _separator(lines[:_SAMPLE])
    sample = [_split(line, separator) for line in lines[:_SAMPLE]]
    width = _usual_width(sample)
    if width < 2:
        raise ValueError(f"{path} has one column; state separator= if it is not a comma, semicolon, tab, bar or space")

    named = [k for k, row in enumerate(sample) if header is not False and _is_header(row, width, columns)]
    if named and (header or not _recurs(sample[named[0]], sample[named[0] + 1 :])):
        start, header = named[0], True
    else:
        start = next(k for k, row in enumerate(sample) if len(row) == width or not _is_title(row, sample[k + 1 :]))
        if header is None and _is_out_of_place(sample[start], sample[start + 1 :]):
            raise ValueError(
                f"line {numbers[start]} of {path}, {lines[start]!r:.80}, may be a title, a header or an animal; "
                f"pass header=False if it is an animal, and otherwise header=True and {ADVICE}"
            )
    if header:
        chosen = choose(sample[start], columns)
        body = np.fromiter(map(lines[start].__ne__, lines), bool, len(lines))  # joined files repeat their header
        body[:start] = False
    else:
        if columns is None and width < 3:
            raise ValueError(f"{path} has two columns and no header; {ADVICE}")
        chosen, body = choose(range(width), columns or (0, 1, 2)), np.arange(len(lines)) >= start
    expected = len(sample[start]) if header else width
    lines, numbers = list(compress(lines, body.tolist())), numbers[body]
    if not lines:
        raise ValueError(f"{path} has a header but no animals")
    table = _parse(lines, numbers, separator, expected, path)
    if table[-1, 0].strip(" :").lower() in ("total", "totals", "grand total", "sum"):
        raise ValueError(f"line {numbers[-1]} of {path} is a total, not an animal; remove it")
    ids = table[:, chosen[0]]
    if all(map(_WHOLE_FLOAT.fullmatch, ids)):  # numbers saved as floats; the parents are matched to them later
        ids[:] = [text.partition(".")[0] for text in ids]
    return [None if k is None else table[:, k] for k in chosen], numbers


def _parse(lines: list[str], numbers: np.ndarray, separator: str, width: int, path: str | PathLike) -> np.ndarray:
    try:
        delimiter = None if separator == " " else separator
        table = np.loadtxt(lines, object, comments=None, delimiter=delimiter, quotechar='"', ndmin=2)
        if table.shape == (len(lines), width) and '"' not in "".join(table[:_SAMPLE].ravel()):
            return table
    except ValueError:
        pass
    # Line by line, which finds the fault, and reads quotes that follow a space.
    rows = [_split(line, separator) for line in lines]
    for number, line, row in zip(numbers, lines, rows, strict=True):
        if line.count('"') % 2:
            raise ValueError(f"line {number} of {path} has an unclosed quote: {line!r:.80}")
        if len(row) < width or any(row[width:]):
            raise ValueError(
                f"line {number} of {path} has {len(row)} fields, not {width}: {line!r:.80}; "
                "write an unknown parent as 0, and remove lines that are not animals"
            )
    return np.array([row[:width] for row in rows], object)


def _split(line: str, separator: str) -> list[str]:
    line = " ".join(line.split()) if separator == " " else line
    try:
        return [field.strip() for field in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]
    except csv.Error as error:
        raise ValueError(f"cannot read the line {line!r:.80}: {error}") from None


def _usual_width(rows: list[list[str]]) -> int:
    return Counter(map(len, reversed(rows))).most_common(1)[0][0]


def _separator(lines: list[str]) -> str:
    """The mark that splits most lines alike. Commas come late, because they may be decimal or part of a name."""

    def agreement(mark: str) -> int:
        return max(Counter(n for line in lines if (n := len(_split(line, mark))) > 1).values(), default=0)

    best = max("\t;|,", key=agreement)
    if 2 * agreement(best) < len(lines):
        return " "
    aligned = best == "\t" and agreement(" ") > agreement(best)  # runs of tabs that line the columns up
    return " " if aligned else best


def _is_header(row: list[str], width: int, columns: Sequence[Any] | None) -> bool:
    if names := [column for column in columns or () if isinstance(column, str)]:
        return all(name in row for name in names)
    found = sum(map(bool, candidates(row)))
    return found >= 2 and len(row) <= width + 1 and not any(map(str.isdigit, row))


def _recurs(row: list[str], later: list[list[str]]) -> bool:
    return any(field and field in other for other in later if other != row for field in row)


def _is_title(row: list[str], later: list[list[str]]) -> bool:
    """For a line with an unusual number of fields, which might also be a damaged row."""
    return bool(re.search(r"^#|[^\W\d]{3}", row[0])) and not _recurs(row[:1], later)


def _is_out_of_place(row: list[str], later: list[list[str]]) -> bool:
    """Whether a first row is words that name no other animal, as an unfamiliar header or a padded title is."""
    words = [field for field in row[:3] if field not in UNKNOWN]
    if not later or not words or words[0].isdigit() or _recurs(words, later) or "0" in words:
        return False
    if all(other[0].isdigit() for other in later):
        return True
    return not re.search(r"\d", "".join(words)) if len(words) > 1 else " " in words[0]
