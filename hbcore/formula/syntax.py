"""The part of R's expression grammar that formulas use: a Pratt parser, and its inverse `str(node)`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

MAX_LENGTH = 500_000
MAX_DEPTH = 60
MAX_WORD = 1_000

_NAME = r"(?:[^\W\d]|\.(?!\d))[\w.]*"
_TOKEN = re.compile(
    rf"""\s*(?:
      (?:(?:base|stats|splines|MASS|lme4)::)?(?P<name>{_NAME}|`[^`]+`)
    | (?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?L?)
    | (?P<text>"[^"]*"|'[^']*')
    | (?P<symbol>%in%|%/%|%%|\*\*|\|\||&&|[<>=!]=|[-+*/:^~|&!<>=(),])
    | (?P<end>\Z)
    | (?P<stray>.))""",
    re.VERBOSE,
)
_PLAIN_NAME = re.compile(_NAME)

# R's operators, loosest first.
_LEVELS = ["~", "| ||", "& &&", "!", "== != < <= > >=", "+ -", "* /", "%in% %% %/%", ":", "sign", "^"]
_POWER = {symbol: power for power, level in enumerate(_LEVELS, 1) for symbol in level.split()}
_PREFIX_POWER = {"!": _POWER.pop("!"), **dict.fromkeys("+-", _POWER.pop("sign"))}


@dataclass(slots=True)
class Name:
    name: str

    def __str__(self) -> str:
        return self.name if _PLAIN_NAME.fullmatch(self.name) else f"`{self.name}`"


@dataclass(slots=True)
class Literal:
    value: int | float | str
    source: str

    def __str__(self) -> str:
        return self.source


@dataclass(slots=True)
class Parens:
    inner: "Node"

    def __str__(self) -> str:
        return f"({self.inner})"


@dataclass(slots=True)
class Prefix:
    operator: str
    operand: "Node"

    def __str__(self) -> str:
        return f"{self.operator}{self.operand}"


@dataclass(slots=True)
class Chain:
    """Operators of one precedence, applied left to right. Kept flat, so that a long sum is not a deep tree."""

    first: "Node"
    rest: list[tuple[str, "Node"]]

    def __str__(self) -> str:
        links = (f"{op}{node}" if op in ("^", ":") else f" {op} {node}" for op, node in self.rest)
        return f"{self.first}{''.join(links)}"


@dataclass(slots=True)
class Call:
    function: str
    arguments: list[tuple[str | None, "Node"]]  # (keyword or None, value)

    def __str__(self) -> str:
        arguments = (f"{keyword}={node}" if keyword else str(node) for keyword, node in self.arguments)
        return f"{self.function}({', '.join(arguments)})"


Node = Name | Literal | Parens | Prefix | Chain | Call


def label(node: Node) -> str:
    """What results call a variable: a bare column loses its backticks."""
    return node.name if isinstance(node, Name) else str(node)


def names_in(node: Node) -> Iterator[str]:
    """Every name that `node` reads, functions aside."""
    if isinstance(node, Name):
        yield node.name
    else:
        for operand in operands(node):
            yield from names_in(operand)


def operands(node: Node) -> list[Node]:
    match node:
        case Parens(inner) | Prefix(_, inner):
            return [inner]
        case Chain(first, rest):
            return [first, *(operand for _, operand in rest)]
        case Call(_, arguments):
            return [argument for _, argument in arguments]
    return []


def calls_in(node: Node) -> Iterator[Call]:
    if isinstance(node, Call):
        yield node
    for operand in operands(node):
        yield from calls_in(operand)


def parse_formula(formula: str) -> tuple[Node, Node]:
    """The two sides of `response ~ terms`."""
    if len(formula) > MAX_LENGTH:
        raise ValueError(f"the formula has {len(formula):,} characters; the limit is {MAX_LENGTH:,}")
    parser = _Parser(formula)
    if parser.token in ("~", ""):
        raise parser.error("a response, as in 'y ~ x + (1 | g)'")
    response = parser.expression(_POWER["~"])
    parser.expect("~", "'~' after the response, as in 'y ~ x + (1 | g)'")
    terms = parser.expression(_POWER["~"])
    parser.expect("", "an operator such as '+' (put a name with spaces or symbols in `backticks`)")
    return response, terms


class _Parser:
    def __init__(self, formula: str) -> None:
        self.formula = formula
        self.position = self.depth = 0
        self.advance()

    def advance(self) -> None:
        match = _TOKEN.match(self.formula, self.position)
        assert match is not None  # the pattern ends with a catch-all
        self.kind = str(match.lastgroup)
        self.start, self.position = match.span(self.kind)
        self.token = "^" if match[self.kind] == "**" else match[self.kind]
        if len(self.token) > MAX_WORD:
            raise self.error(f"a name, a number or a text of at most {MAX_WORD:,} characters")

    def error(self, expected: str) -> ValueError:
        found = repr(self.token[:40]) if self.token else "the end"
        before = self.formula[max(self.start - 40, 0) : self.start].strip()
        place = f"after {before!r}" if before else "at the start"
        return ValueError(f"cannot read the formula: found {found} {place}, but expected {expected}")

    def expect(self, token: str, description: str) -> None:
        if self.token != token:
            raise self.error(description)
        self.advance()

    def expression(self, floor: int) -> Node:
        """The longest expression whose operators bind tighter than `floor`."""
        depth = self.depth
        self.descend()
        node = self.operand()
        while (power := _POWER.get(self.token, 0)) > floor:
            self.descend()
            node = Chain(node, [])
            while _POWER.get(operator := self.token) == power:
                self.advance()
                node.rest.append((operator, self.expression(power - (operator == "^"))))  # ^ groups to the right
        self.depth = depth
        return node

    def descend(self) -> None:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise ValueError(f"the formula is nested more than {MAX_DEPTH} deep; compute part of it as a column")

    def operand(self) -> Node:
        kind, token = self.kind, self.token
        if kind not in ("name", "number", "text") and token != "(" and token not in _PREFIX_POWER:
            raise self.error("a name, a number or '('")
        self.advance()
        if kind == "name":
            return self.call(token) if self.token == "(" else Name(token.strip("`"))
        if kind == "number":
            digits = token.removesuffix("L")
            return Literal(int(digits) if digits.isdigit() and len(digits) < 20 else float(digits), token)
        if kind == "text":
            return Literal(token[1:-1], token)
        if token in _PREFIX_POWER:
            return Prefix(token, self.expression(_PREFIX_POWER[token]))
        inner = self.expression(_POWER["~"])
        self.expect(")", "an operator or ')'")
        return Parens(inner)

    def call(self, function: str) -> Call:
        self.advance()
        call = Call(function, [])
        while self.token != ")":
            if call.arguments:
                self.expect(",", "an operator, ',' or ')'")
            keyword, node = None, self.expression(_POWER["~"])
            if self.token == "=" and isinstance(node, Name):
                self.advance()
                keyword, node = node.name, self.expression(_POWER["~"])
            call.arguments.append((keyword, node))
        self.advance()
        return call
