"""Pedigree files: the comments, the separator, the title, the header and the rows."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from itertools import compress, repeat
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from .columns import ADVICE, candidates, choose, family_column
from .parentage import UNKNOWN, clean
from .suspects import MANGLED

_SAMPLE = 200  # lines that decide the layout
_WHOLE_FLOAT = re.compile(r"\s*[0-9]+\.0\s*")
_SPACES = "".join(filter(str.isspace, map(chr, range(0x3001))))  # U+3000 is the last
_FILLER = _SPACES + ',;|"\x1a'  # a line of these alone is an empty row
_FENCE = re.compile(r"\s*```\w*\s*")  # around text that was copied from Markdown
_LOST_ID = re.compile(rf"\s*(?:{MANGLED}|#N/A)")
_REMARK = re.compile(r"(?<!\s)\s+#\s+[^\d\s].*")  # at the end of a row; "Lot # 5" is an id
_PLINK = (1, 2, 3, 0)  # the positions of the id, the sire, the dam and the family


def read_columns(
    path: str | PathLike, columns: Sequence[Any] | None, header: bool | None, separator: str | None, encoding: str
) -> tuple[list[np.ndarray | None], np.ndarray]:
    """The ids, sires, dams and families as text, and the line number of each row."""
    try:
        text = Path(path).read_text(encoding)
    except UnicodeError as error:
        raise ValueError(f"{path} is not {encoding} text ({error}); state encoding=, such as 'cp1252'") from None
    if (place := text.find("\0")) >= 0:  # unseen in an editor, but it would make two animals of one
        line = text.count("\n", 0, place) + 1
        raise ValueError(f"line {line} of {path} has a NUL character; remove these, or state encoding= for UTF-16")
    lines, has_comments = text.split("\n"), "#" in text or "```" in text
    del text
    filled = np.fromiter(map(bool, map(str.strip, lines, repeat(_FILLER))), bool, len(lines))
    lines, numbers = list(compress(lines, filled.tolist())), np.flatnonzero(filled) + 1
    heading: list[str] = []
    if has_comments:
        rows = ~_comments(lines)
        heading = lines[: rows.argmax()]
        lines, numbers = list(compress(lines, rows.tolist())), numbers[rows]
    if not lines:
        raise ValueError(f"{path} is empty" + (", but for comments" if has_comments else ""))
    separator = separator or _separator([_REMARK.sub("", line) for line in lines[:_SAMPLE]])
    if has_comments:
        lines = _without_remarks(lines, separator)
    sample = [_split(line, separator) for line in lines[:_SAMPLE]]
    width = _usual_width(sample)
    if width < 2:
        raise ValueError(f"{path} has one column; state separator= if it is not a comma, semicolon, tab, bar or space")

    named = [k for k, row in enumerate(sample) if header is not False and _is_header(row, width, columns)]
    names, start = None, 0
    if named and (header or not _recurs(sample[named[0]], sample[named[0] + 1 :])):
        start, header = named[0], True
    elif header is not False and (names := _header_among(heading, separator, width, columns)):
        header = False
    elif not (header and len(sample[0]) == width - 1 and lines[0].startswith('"')):  # as R writes above row names
        start = next(k for k, row in enumerate(sample) if len(row) == width or not _is_title(row, sample[k + 1 :]))
        if header is None and _is_out_of_place(sample[start], sample[start + 1 :]):
            raise ValueError(
                f"line {numbers[start]} of {path}, {lines[start]!r:.80}, may be a title, a header or an animal; "
                f"pass header=False if it is an animal, and otherwise header=True and {ADVICE}"
            )
    body = np.arange(len(lines)) >= start
    if header:
        names = sample[start]
        if len(names) == width - 1 and _has_row_names(names, sample[start + 1 :], lines[start].startswith('"')):
            names = ["", *names]
            columns = columns and [k + 1 if isinstance(k, int) and k >= 0 else k for k in columns]
        body &= np.fromiter(map(lines[start].__ne__, lines), bool, len(lines))  # joined files repeat their header
    if names is None and columns is None and width < 3:
        raise ValueError(f"{path} has two columns and no header; {ADVICE}")
    chosen = choose(range(width), columns or (0, 1, 2)) if names is None else choose(names, columns)
    chosen.append(family_column(names or [], chosen))
    lines, numbers = list(compress(lines, body.tolist())), numbers[body]
    if not lines:
        raise ValueError(f"{path} has a header but no animals")
    table = _parse(lines, numbers, separator, width if names is None else len(names), path)
    if names is None and columns is None:
        chosen = list(_layout(table, Path(path).suffix.lower()))
    if table[-1, 0].strip(" :").lower() in ("total", "totals", "grand total", "sum"):
        raise ValueError(f"line {numbers[-1]} of {path} is a total, not an animal; remove it")
    ids = table[:, chosen[0]]
    if all(map(_WHOLE_FLOAT.fullmatch, ids)):  # numbers saved as floats; the parents are matched to them later
        ids[:] = [text.partition(".")[0] for text in ids]
    return [None if k is None else table[:, k] for k in chosen], numbers


def _comments(lines: list[str]) -> np.ndarray:
    """Lines that start with #, unless ids do: then one of them is also a parent."""
    marked = [k for k, line in enumerate(lines) if line.lstrip().startswith("#") and not _LOST_ID.match(line)]
    firsts = {k: first[0] for k in marked if (first := re.match(r"#\w+", lines[k].lstrip()))}
    if firsts:
        later = (line.lstrip()[1:] for line in lines if "#" in line)
        if not set(firsts.values()).isdisjoint(re.findall(r"#\w+", "\n".join(later))):
            marked = [k for k in marked if k not in firsts]
    found = np.zeros(len(lines), bool)
    found[marked + [k for k in (0, -1) if _FENCE.fullmatch(lines[k])]] = True
    return found


def _without_remarks(lines: list[str], separator: str) -> list[str]:
    """A remark is cut only if that leaves a whole row."""
    width = _usual_width([_split(_REMARK.sub("", line), separator) for line in lines[:_SAMPLE]])

    def cut(line: str) -> str:
        row = _REMARK.sub("", line)
        return row if row != line and not row.count('"') % 2 and len(_split(row, separator)) == width else line

    return [cut(line) if "#" in line else line for line in lines]


def _header_among(comments: list[str], separator: str, width: int, columns: Sequence[Any] | None) -> list[str] | None:
    """The names in an opening comment such as "#FID IID PAT MAT" or "# columns: id, dam, sire"."""
    for comment in reversed(comments):
        text = comment.rpartition(":")[2].lstrip("#" + _SPACES)
        for row in _split(text, separator), re.findall(r"[^\s,;|]+", text):
            if 0 < len(row) <= width and _is_header(row, width, columns):
                found = candidates(row)
                if columns or all(found) or (found[0] and len(row) == width):
                    return row + [""] * (width - len(row))
    return None


def _has_row_names(names: list[str], rows: list[list[str]], quoted: bool) -> bool:
    """Whether rows with a field more than the header start with R's row name, and do not end in a nameless column."""
    table = np.array([row for row in rows if len(row) == len(names) + 1], object)
    if not len(table) or not any(table[:, -1]) or len(set(table[:, 0])) < len(table):
        return False
    if quoted or not candidates(names)[0]:
        return True
    ids = table[:, 1 + candidates(names)[0][0]]
    if _unknown(ids).any() or len(set(ids)) < len(ids):
        return False
    return _counts_rows(table[:, 0]) or (table[:, 0] == ids).all() or not set(ids).isdisjoint(table[:, 2:3].flat)


def _layout(table: np.ndarray, suffix: str) -> tuple[int | None, ...]:
    """The columns of a file without a header, where a family or a row's number may come before the id."""
    width, plain = table.shape[1], (0, 1, 2, None)
    if suffix in (".fam", ".tfam") and width >= 5:
        return _PLINK
    if width < 4 or _unknown(table[:_SAMPLE, 1]).any() or (table[:, 1] == table[:, 2]).any():
        return plain
    has_sexes = width >= 6 and set(table[:, 4]) <= {"0", "1", "2", "-9"}
    if not (has_sexes or _counts_rows(table[:_SAMPLE, 0])) or _unknown(table[:, 1]).any():
        return plain
    # Read as sires, the second column would repeat and the first would not.
    if not pd.Index(table[:, 1]).is_unique and (pd.Index(table[:, 0]).is_unique or not has_sexes):
        return plain
    unrelated = has_sexes and _unknown(table[:, 2:4].ravel()).all()
    # Nor would the third, read as dams, name any of them.
    return _PLINK if unrelated or not set(table[:, 1]).isdisjoint(table[:, 2]) else plain


def _unknown(column: np.ndarray) -> np.ndarray:
    return clean(column, np.empty(0, object))[1]


def _counts_rows(column: np.ndarray) -> bool:
    return any(list(column) == list(map(str, range(first, first + len(column)))) for first in (0, 1))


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
