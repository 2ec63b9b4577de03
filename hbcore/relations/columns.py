"""Which columns of a table hold the animal, the sire and the dam."""

import re
from collections.abc import Sequence
from numbers import Integral
from typing import Any

from .._checks import hint, listing

_NAMES = {
    "id": "|animal|anim|individual|indiv|ind|iid|progeny|offspring|calf|child|label|tag|self",
    "sire": "sire|father|fath|dad|pat|paternal|bull|male|maleparent|parent1|p1|sid",
    "dam": "dam|mother|moth|mum|mom|mat|maternal|female|femaleparent|parent2|p2|did",
}
_PATTERNS = [re.compile(rf"(?:id)?(?:{names})(?:id|no|number|code|tag)?") for names in _NAMES.values()]
ADVICE = "name them with columns=(id, sire, dam), as names or positions, with None for a parent that is not recorded"


def candidates(names: Sequence[Any]) -> list[list[int]]:
    """For the animal, the sire and the dam, the positions whose names suit."""
    words = [re.sub(r"[\W_]", "", str(name).lower()) for name in names]
    return [[k for k, word in enumerate(words) if word and pattern.fullmatch(word)] for pattern in _PATTERNS]


def choose(names: Sequence[Any], columns: Sequence[Any] | None) -> list[int | None]:
    """The positions of the three columns, as the caller states them or else by their names."""
    names, shown = list(names), listing(f"{name!r:.40}" for name in names)
    if columns is None:
        found = candidates(names)
        spare = sorted(set(range(len(names))).difference(*found))
        if not found[0] and spare == [0]:  # a later column is more likely a date or a sex
            found[0], spare = spare, []
        # With one parent named, another column may be the other parent under a name that is not known here.
        if len(found[0]) != 1 or max(map(len, found)) > 1 or not (all(found) or (any(found[1:]) and not spare)):
            raise ValueError(f"cannot tell the animal, sire and dam among the columns {shown}; {ADVICE}")
        return [places[0] if places else None for places in found]
    if isinstance(columns, str) or len(columns) != 3 or columns[0] is None:
        raise ValueError(f"columns must have three entries, not {columns!r}; {ADVICE}")
    chosen: list[int | None] = []
    for column in columns:
        if column is None or (isinstance(column, Integral) and 0 <= int(column) < len(names)):
            chosen.append(None if column is None else int(column))
        elif names.count(column) == 1:
            chosen.append(names.index(column))
        else:
            raise ValueError(f"there is no single column {column!r} among {shown}{hint(column, map(str, names))}")
    return chosen
