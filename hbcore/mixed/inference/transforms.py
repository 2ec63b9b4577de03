"""The way back from a linear predictor to the response: the link, or a function around the response in the formula."""

import math

import numpy as np

from hbcore.families.links import LINKS, Link
from hbcore.formula.syntax import Call, Chain, Literal, Node, parse_formula
from hbcore.mixed.engines.engine import Engine

_LOG_OF_BASE = {"log": 1.0, "log1p": 1.0, "log2": math.log(2), "log10": math.log(10)}
_ROOT = LINKS["identity"]._replace(predictor=np.sqrt, inverse=lambda x: x.clip(0) ** 2, slope=lambda x: 2 * x.clip(0))


def way_back(engine: Engine) -> tuple[Link | None, str | None, str]:
    """A link whose inverse gives the response's units; the kind of comparison that suits it; and a note on the scale.

    The kind is None for a function with no known inverse.
    """
    family, response = engine.family, parse_formula(engine.form.design.formula)[0]
    if categories := engine.response.categories:
        ordinal, names = engine.response.ordinal, categories.names
        scale = f"{family.link} scale, above the threshold {ordinal.threshold_names[ordinal.anchor]}" if ordinal else ""
        note = f"The linear predictor is on the {scale or f'scale of log odds against {names[0]}'}"
        return None, None, f"{note}; average_predictions() gives the categories' probabilities."
    if family.link != "identity" or not family.has_linked_mean:
        note = f"The linear predictor is on the {family.link} scale"
        note += "." if family.has_linked_mean else f", and its inverse is not the mean of a {family.title} response."
        return family.link_function, {"log": "ratio", "logit": "odds_ratio"}.get(family.link, "difference"), note
    if isinstance(response, Call) and response.function == "Surv":
        response = next(node for name, node in response.arguments if name in (None, "time"))
    if not isinstance(response, Call) or response.function in ("I", "as.numeric"):
        return None, "difference", ""
    note, name = f"The linear predictor is on the scale of {response}.", response.function.removeprefix("np.")
    if len(response.arguments) != 1:
        return None, None, note
    shift = _shift(response.arguments[0][1]) + (name == "log1p")
    if name in _LOG_OF_BASE:
        return _shifted(LINKS["log"], _LOG_OF_BASE[name], shift), "difference" if shift else "ratio", note
    if name in ("qlogis", "sqrt"):
        link, kind = (LINKS["logit"], "odds_ratio") if name == "qlogis" else (_ROOT, "difference")
        return _shifted(link, 1, shift), "difference" if shift else kind, note
    return None, None, note


def _shift(node: Node) -> float:
    """The c of y + c. Any other argument is itself the response."""
    if isinstance(node, Chain) and [operator for operator, _ in node.rest] == ["+"]:
        for constant in node.first, node.rest[0][1]:
            if isinstance(constant, Literal) and not isinstance(constant.value, str):
                return float(constant.value)
    return 0.0


def _shifted(link: Link, unit: float, shift: float) -> Link:
    if unit == 1 and not shift:
        return link
    return link._replace(
        predictor=lambda y: link.predictor(y + shift) / unit,
        inverse=lambda eta: link.inverse(unit * eta) - shift,
        slope=lambda eta: unit * link.slope(unit * eta),
    )
