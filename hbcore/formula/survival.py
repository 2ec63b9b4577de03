"""Surv(), the censored response of R's survival package."""

import numpy as np

from .evaluate import Frame, Memo, about, needed_names
from .factor import Factor
from .syntax import Call, Literal, Name, Node, label, parse_formula
from .table import examples
from .values import numeric

_TYPES = "right", "left", "interval", "interval2"
_CODINGS = "0 and 1, 1 and 2, or false and true throughout, of which the second means seen"


def is_censored(response: Node) -> bool:
    return isinstance(response, Call) and response.function == "Surv"


def has_censored_response(formula: object) -> bool:
    return isinstance(formula, str) and "Surv" in formula and is_censored(parse_formula(formula)[0])


def censoring_limits(frame: Frame, call: Node) -> np.ndarray:
    """Each row's lower and upper limit, which are equal if it was seen. NaN is no limit, so a missing row has two."""
    assert isinstance(call, Call)
    with about(label(call)):
        kind, nodes = _arguments(call)
        time, *others = (_values(frame, node) for node in nodes)
        if kind == "interval2":
            lower, upper = time, others[0]
        elif kind == "interval":
            code = _codes(others[1], [0, 1, 2, 3], "0 (right-censored), 1 (seen), 2 (left-censored) or 3 (an interval)")
            time = np.where(np.isnan(code) | ((code == 3) & np.isnan(others[0])), np.nan, time)
            lower = np.where(code == 2, np.nan, time)
            upper = np.select([np.isnan(time) | (code == 0), code == 3], [np.nan, others[0]], time)
        else:
            event = _seen(others[0], frame.memos, f"the event of {call}") if others else np.ones(len(time))
            time = np.where(np.isnan(event), np.nan, time)
            lower, upper = (time, np.where(event == 1, time, np.nan))[:: 1 if kind == "right" else -1]
        if (is_wrong := (lower > upper) | (lower == np.inf) | (upper == -np.inf)).any():
            row = int(is_wrong.argmax())
            raise ValueError(
                f"row {row} (counting from 0) runs from {lower[row]} to {upper[row]}; correct or remove it"
            )
        limits = np.column_stack([lower, upper])
        return np.where(np.isinf(limits), np.nan, limits)


def _arguments(call: Call) -> tuple[str, list[Node]]:
    """The type, and the columns in the order time, time2, event."""
    named = {keyword: node for keyword, node in call.arguments if keyword}
    free = [name for name in ("time", "time2", "event", "type") if name not in named]
    named |= zip(free, [node for keyword, node in call.arguments if not keyword], strict=False)
    if len(named) < len(call.arguments) or "time" not in named or named.keys() - {"time", "time2", "event", "type"}:
        raise ValueError("Surv() takes time, time2, event and type, each at most once")
    nodes = [named[name] for name in ("time", "time2", "event") if name in named]
    stated = named.get("type")
    kind = stated.value if isinstance(stated, Literal) else "counting" if len(nodes) == 3 else "right"
    if kind == "counting":
        raise ValueError("delayed entry, Surv(start, stop, event), is not covered; for intervals add type='interval'")
    if kind not in _TYPES or not isinstance(stated, Literal | None):
        raise ValueError(f"its type must be one of {', '.join(map(repr, _TYPES))}, in quotes")
    if len(nodes) not in {"interval": [3], "interval2": [2]}.get(str(kind), [1, 2]):
        wanted = {"interval": "time, time2, event", "interval2": "lower, upper"}.get(str(kind), "time, event")
        raise ValueError(f"write Surv({wanted}, type={kind!r})")
    return str(kind), nodes


def _values(frame: Frame, node: Node) -> np.ndarray:
    """NaN where an input is missing. A plain column may be infinite."""
    gaps = [frame.lacking(frame.table[name]) for name in needed_names([node]) if name in frame.columns]
    present = ~np.any([np.zeros(frame.n_rows, bool), *gaps], axis=0)
    values = np.full(frame.n_rows, np.nan)
    if present.any():
        own = frame.on_rows(present)
        is_column = isinstance(node, Name) and node.name in frame.columns
        found = own.keep(frame.table[node.name].values) if is_column else own.column(node)  # type: ignore[union-attr]
        if isinstance(found, Factor):
            raise ValueError(
                f"{label(node)} has the labels {examples(found.levels.tolist())}, not numbers; "
                f"write an event as a comparison, such as {label(node)} == 'dead'"
            )
        values[present] = numeric(found)
    return values


def _seen(event: np.ndarray, memos: dict[str, Memo], key: str) -> np.ndarray:
    """As 0 and 1. The first rows fix the coding, since later ones may be all censored."""
    has_two = bool((event == 2).any())
    if memos.setdefault(key, {"seen": 2 if has_two else 1})["seen"] == 2:
        return _codes(event, [1, 2], _CODINGS) - 1
    if has_two:
        raise ValueError(
            "its event is now coded 1 and 2, but the first rows had no 2, so their 1 was taken for seen; "
            "state the model again with a comparison, such as status == 2"
        )
    return _codes(event, [0, 1], _CODINGS)


def _codes(event: np.ndarray, allowed: list[int], meaning: str) -> np.ndarray:
    if not np.isin(seen := np.unique(event[~np.isnan(event)]), allowed).all():
        raise ValueError(
            f"its event has the values {examples(seen.tolist())}, but must be coded {meaning}; "
            "write a comparison, such as status == 2"
        )
    return event
