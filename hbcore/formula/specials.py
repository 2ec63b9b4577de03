"""Terms that are written as a call, such as `s(x, k=10)`. Each becomes a grouping factor of its own."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from hbcore._checks import hint

from .syntax import Call, Chain, Literal, Name, Node, Prefix, parse_formula


@dataclass(frozen=True)
class Signature:
    """The number of variables that a term takes, and its options with their defaults."""

    least: int
    most: int
    options: Mapping[str, Any] = field(default_factory=dict)


SPECIALS: dict[str, Signature] = {
    "s": Signature(1, 4, {"k": None, "bs": "tp", "m": None, "knots": None, "by": None}),
    "te": Signature(2, 4, {"k": None, "bs": "cr", "by": None}),
    **dict.fromkeys(["rw1", "rw2", "icar", "bym2", "car"], Signature(1, 1, {"by": None})),
    "ar1": Signature(1, 2, {"by": None}),
    "matern": Signature(1, 3, {"nu": 1.5, "by": None}),
}
MEMBERSHIP = Signature(2, 1000, {"weights": None, "scale": True})  # of mm(), which stands after a bar
_COLUMNS = ("by", "weights")  # the options that are read from the table
SMOOTHS = ("s", "te")


@dataclass(slots=True)
class Special(Call):
    """Its `arguments` are only those that are read from the table. It prints as its name."""

    options: dict[str, Any]  # constants, with the defaults filled in; c(...) is a tuple
    source: str

    def __str__(self) -> str:
        return str(Call(self.function, [each for each in self.arguments if each[0] != "weights"]))

    def column(self, option: str) -> Node | None:
        return next((node for keyword, node in self.arguments if keyword == option), None)

    @property
    def name(self) -> str:
        return str(self)

    @property
    def variables(self) -> tuple[Node, ...]:
        return tuple(node for keyword, node in self.arguments if keyword is None)

    @property
    def by(self) -> Node | None:
        return self.column("by")

    @property
    def is_smooth(self) -> bool:
        return self.function in SMOOTHS


def read_special(call: Call, signature: Signature | None = None) -> Special:
    signature = signature or SPECIALS[call.function]
    variables = [node for keyword, node in call.arguments if keyword is None]
    named = {keyword: node for keyword, node in call.arguments if keyword}
    if len(variables) + len(named) < len(call.arguments) or len(set(map(str, variables))) < len(variables):
        raise ValueError(f"{call} is given the same argument twice")
    for keyword in named:
        if keyword not in signature.options:
            known = f"its options are {', '.join(signature.options)}" if signature.options else "it has none"
            raise ValueError(f"{call} has no option {keyword!r}; {known}{hint(keyword, signature.options)}")
    if any(isinstance(node, Literal) for node in variables):
        raise ValueError(f"{call} has a constant among its variables; an option needs its name, as in s(x, k=10)")
    if not signature.least <= len(variables) <= signature.most:
        count = f"{signature.least} to {signature.most}" if signature.least < signature.most else signature.least
        raise ValueError(f"{call} has {len(variables)} variables, but {call.function}() takes {count}")
    arguments: list[tuple[str | None, Node]] = [(None, node) for node in variables]
    arguments += [(keyword, named.pop(keyword)) for keyword in _COLUMNS if keyword in named]
    options = {**signature.options, **{keyword: _constant(node, call) for keyword, node in named.items()}}
    return Special(call.function, arguments, options, str(call))


def parse_special(source: str) -> Special:
    """The inverse of `Special.source`."""
    call = parse_formula(f"y ~ {source}")[1]
    if not isinstance(call, Call) or call.function not in SPECIALS:
        raise ValueError(f"{source!r:.60} is not a term that this version of hbcore knows")
    return read_special(call)


def _constant(node: Node, call: Call) -> Any:
    match node:
        case Literal(value, _):
            return value
        case Name("TRUE" | "True" | "FALSE" | "False" as word):
            return word in ("TRUE", "True")
        case Prefix("-", Literal(int() | float() as number, _)):
            return -number
        case Chain(Literal(int() | float() as top, _), [("/", Literal(int() | float() as bottom, _))]) if bottom:
            return top / bottom
        case Call("c", arguments):
            return tuple(_constant(each, call) for _, each in arguments)
    raise ValueError(f"the options of {call} must be numbers, quoted text or c(...) of those, and {node} is not")
