"""How results print: headings, lines and tables, rendered as aligned text or as escaped HTML."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from html import escape
from numbers import Integral, Real
from typing import Self

_NUMERIC_CELL = re.compile(r"([<>]? ?-?[\d,]+|-?inf|nan|)((?:\.\d+)?(?:e[-+]\d+)?)")  # split at the decimal point


def format_number(value: float, error: float | None = None, digits: int = 4) -> str:
    """A number to `digits` significant digits, or to more where that is needed to show two digits of its `error`."""
    if value == 0 or not math.isfinite(value):
        return f"{value + 0.0:g}"
    exponent = int(f"{value:.{digits - 1}e}".partition("e")[2])
    if error is not None and 0 < error < math.inf:
        digits = min(max(digits, exponent - math.floor(math.log10(error)) + 2), 16)
    if -5 < exponent < max(digits, 7):
        return f"{value:.{max(digits - 1 - exponent, 0)}f}"
    return f"{value:.{digits - 1}e}"


def _cell(value: object) -> str:
    if isinstance(value, Real) and not isinstance(value, Integral):
        return format_number(float(value))
    # A user's label must not break the line or steer the terminal.
    return "" if value is None else "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value))


class _Line:
    def __init__(self, text: str, *, heading: bool = False) -> None:
        self.content = _cell(text)
        self.heading = heading

    def text(self) -> str:
        return f"\n{self.content}" if self.heading else self.content

    def html(self) -> str:
        content = escape(self.content)
        return f"<p><strong>{content}</strong></p>" if self.heading else f"<div>{content}</div>"


class _Column:
    def __init__(self, title: str, values: Iterable[object]) -> None:
        self.title = _cell(title)
        self.cells = [_cell(value) for value in values]
        self.parts = [match.groups() for cell in self.cells if (match := _NUMERIC_CELL.fullmatch(cell))]
        self.numeric = len(self.parts) == len(self.cells)

    def text(self) -> list[str]:
        cells = self.cells
        if self.numeric:
            places = max((len(fraction) for _, fraction in self.parts), default=0)
            cells = [whole + fraction.ljust(places) for whole, fraction in self.parts]
        cells = [self.title, *cells]
        width = max(map(len, cells))
        return [cell.rjust(width) if self.numeric else cell.ljust(width) for cell in cells]

    def html(self) -> list[str]:
        style = f'style="text-align: {"right" if self.numeric else "left"}"'
        return [f"<th {style}>{escape(self.title)}</th>", *(f"<td {style}>{escape(cell)}</td>" for cell in self.cells)]


class _Table:
    def __init__(self, columns: list[_Column]) -> None:
        self.columns = columns

    def text(self) -> str:
        rows = zip(*(column.text() for column in self.columns), strict=True)
        return "\n".join(f" {'  '.join(row)}".rstrip() for row in rows)

    def html(self) -> str:
        rows = zip(*(column.html() for column in self.columns), strict=True)
        head, *body = (f"<tr>{''.join(row)}</tr>" for row in rows)
        return f"<table><thead>{head}</thead><tbody>{''.join(body)}</tbody></table>"


class Report:
    """A printable summary, built by chained calls. Everything given to it is plain text."""

    def __init__(self) -> None:
        self._blocks: list[_Line | _Table] = []

    def heading(self, text: str) -> Self:
        self._blocks.append(_Line(text, heading=True))
        return self

    def line(self, text: str) -> Self:
        self._blocks.append(_Line(text))
        return self

    def table(self, columns: Mapping[str, Iterable[object]] | Iterable[tuple[str, Iterable[object]]]) -> Self:
        """Add columns by title (as pairs, if titles repeat). Floats go through `format_number`; None is a blank."""
        pairs = columns.items() if isinstance(columns, Mapping) else columns
        self._blocks.append(_Table([_Column(title, values) for title, values in pairs]))
        return self

    def __repr__(self) -> str:
        return "\n".join(block.text() for block in self._blocks).lstrip("\n")

    def _repr_html_(self) -> str:
        # The classes keep a notebook's MathJax from typesetting a label that has dollar signs.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(block.html() for block in self._blocks)}</div>'


class Reportable(ABC):
    """A result that prints, in a terminal and in a notebook, as its `_report()`."""

    @abstractmethod
    def _report(self) -> Report: ...

    def __repr__(self) -> str:
        return repr(self._report())

    def _repr_html_(self) -> str:
        return self._report()._repr_html_()
