"""Which columns of a table hold the animal, the sire and the dam."""

import re
from collections.abc import Sequence
from numbers import Integral
from typing import Any

from .._checks import hint, listing

_NAMES = {
    "id": "|animal|anim|individual|indiv|ind|iid|progeny|offspring|calf|child|label|tag|self",
    "sire": "(?:sire|father|fath|dad|pat|paternal|bull|male|pollen)(?:parent)?|parent1|par1|p1|sid|pid",
    "dam": "(?:dam|mother|moth|mum|mom|mat|maternal|female)(?:parent)?|seedparent|parent2|par2|p2|did|mid",
}
_PATTERNS = [re.compile(rf"(?:id)?(?:{names})(?:id|no|number|code|tag)?") for names in _NAMES.values()]
# These name the individual only if nothing else does: beside an id, a line or a name is a trait of it.
_OTHER_ID = re.compile(
    "(?:accession|germplasm|genotype|geno|gid|clone|cultivar|variety|line|entry|hybrid|plant|tree|progeny|name)"
    "(?:id|no|number|code|name)?"
)
ADVICE = "name them with columns=(id, sire, dam), as names or positions, with None for a parent that is not recorded"


def candidates(names: Sequence[Any]) -> list[list[int]]:
    """For the animal, the sire and the dam, the positions whose names suit."""
    words = list(map(_word, names))
    found = [[k for k, word in enumerate(words) if word and pattern.fullmatch(word)] for pattern in _PATTERNS]
    for places, pattern in zip(found, _PATTERNS, strict=True):
        if not places:  # such as sire_name, where no column has the sire's number
            stems = (re.sub("(?:name|accession)$", "", word) for word in words)
            places += [k for k, stem in enumerate(stems) if stem and pattern.fullmatch(stem)]
    if not found[0] and (spare := _spare(names, found)) and _OTHER_ID.fullmatch(words[spare[0]]):
        found[0] = spare[:1]
    return found


def _word(name: Any) -> str:
    return re.sub(r"[\W_]", "", str(name).lower())


def _spare(names: Sequence[Any], found: list[list[int]]) -> list[int]:
    """The other positions, but for the nameless column of row names that R and pandas write first."""
    return sorted(set(range(names[0] == "" if names else 0, len(names))).difference(*found))


def family_column(names: Sequence[Any], chosen: Sequence[int | None]) -> int | None:
    """The position of PLINK's FID, within which its IID is unique."""
    words = list(map(_word, names))
    is_plink = "fid" in words and "iid" in words and words.index("iid") == chosen[0]
    return words.index("fid") if is_plink and words.index("fid") not in chosen else None


def choose(names: Sequence[Any], columns: Sequence[Any] | None) -> list[int | None]:
    """The positions of the three columns, as the caller states them or else by their names."""
    names, shown = list(names), listing(f"{name!r:.40}" for name in names)
    if columns is None:
        found = candidates(names)
        spare = _spare(names, found)
        if not found[0] and spare == [0]:  # a later column is more likely a date or a sex
            found[0], spare = spare, []
        elif not found[0] and not spare and names[:1] == [""]:  # the ids are the row names
            found[0] = [0]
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
