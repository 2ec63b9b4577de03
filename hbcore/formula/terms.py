"""Wilkinson and Rogers' term algebra with lme4's bars: from a parsed formula to lists of terms."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from .specials import MEMBERSHIP, SMOOTHS, SPECIALS, Special, read_special
from .structures import AMBIGUOUS, BARS, COVARIANCES, LOW_RANK
from .syntax import Call, Chain, Literal, Name, Node, Parens, Prefix, label, names_in, parse_formula

MAX_TERMS = 50_000
MAX_DEGREE = 32
MAX_STEPS = 1_000_000  # terms formed on the way, repeats included
UNPENALISED = "unpenalised"  # the function that gives a smooth's columns of X
_STRUCTURES = {*COVARIANCES, *LOW_RANK, *BARS, *AMBIGUOUS}

Term = tuple[Node, ...]  # the variables that are multiplied
_Terms = dict[frozenset[int], None]  # an ordered set of terms, each a set of variable numbers


@dataclass(slots=True)
class TermList:
    intercept: bool
    terms: list[Term]  # by degree, then as written

    def variables(self) -> Iterator[Node]:
        return (variable for term in self.terms for variable in term)


@dataclass(slots=True)
class RandomTerm:
    effects: TermList
    correlated: bool
    source: Node
    structure: str | None = None  # a key of `COVARIANCES` or `LOW_RANK`
    rank: int = 0


@dataclass(slots=True)
class Grouping:
    variables: Term
    terms: list[RandomTerm] = field(default_factory=list)
    special: Special | None = None

    @property
    def name(self) -> str:
        return self.special.name if self.special else term_label(self.variables)

    @property
    def is_smooth(self) -> bool:
        return self.special is not None and self.special.is_smooth


@dataclass(slots=True)
class ModelTerms:
    response: Node
    fixed: TermList
    offsets: list[Node]
    groupings: list[Grouping]
    names: list[str]  # every name written, and those that `.` stands for
    dot: list[str]

    def variables(self) -> list[Node]:
        """All that is evaluated, the response first."""
        return [self.response, *self.predictors(slopes=True), *(v for g in self.groupings for v in g.variables)]

    def predictors(self, *, slopes: bool) -> Iterator[Node]:
        """The variables behind X and the offset, and if asked those behind Z."""
        yield from self.fixed.variables()
        yield from self.offsets
        for grouping in self.groupings if slopes else ():
            for term in grouping.terms:
                yield from term.effects.variables()


def smooth_of(node: Node) -> Special | None:
    """The smooth whose unpenalised columns a fixed variable stands for, if it does."""
    match node:
        case Call(_, [(None, Special() as term)]):
            return term
    return None


def term_label(term: Term) -> str:
    return ":".join(map(label, term))


def model_terms(formula: str, columns: Iterable[str]) -> ModelTerms:
    """Expand `formula`. A `.` stands for those of `columns` that the response does not use.

    Calls share the result, so it must not be changed.
    """
    return _expanded(formula, tuple(columns) if "." in formula else ())


@lru_cache(maxsize=16)
def _expanded(formula: str, columns: tuple[str, ...]) -> ModelTerms:
    response, right = parse_formula(formula)
    in_response, names = dict.fromkeys(names_in(response)), dict.fromkeys(names_in(right))
    dot = []
    if "." in names:
        del names["."]
        dot = [column for column in columns if column not in in_response]
    expansion = _Expansion(dot, [MAX_STEPS])
    fixed = expansion.term_list(right)
    if misplaced := [node for node in fixed.variables() if isinstance(node, Special)]:
        raise ValueError(f"{misplaced[0]} is a grouping factor; write (1 | {misplaced[0]})")
    if any(len(term) == 1 and term[0] == response for term in fixed.terms):
        raise ValueError(f"the response {label(response)!r} is also on the right of '~'; remove it there")
    groupings: dict[frozenset[str], Grouping] = {}
    for bar, name, rank in expansion.bars:
        (operator, right), *more = bar.rest
        effects, groups = expansion.inside_bar(bar.first, bar), expansion.inside_bar(right, bar)
        if more or not groups.terms:
            raise ValueError(f"({bar}) needs one bar with a grouping column on its right, as in (1 | g)")
        if not (effects.intercept or effects.terms):
            raise ValueError(f"({bar}) has no effect on the left of its bar; write (1 | {right}) or remove it")
        structure = name if name in COVARIANCES or rank else None
        for variables in groups.terms:
            expansion.spend(len(effects.terms) + 1)
            grouping = groupings.setdefault(frozenset(map(str, variables)), Grouping(variables))
            grouping.terms.append(RandomTerm(effects, BARS.get(name, operator) == "|", bar, structure, rank))
    for grouping in groupings.values():
        grouping.terms = _with_specific_variances(grouping.terms)
    for special in expansion.specials.values():
        effects = TermList(special.by is None, [] if special.by is None else [(special.by,)])
        term = RandomTerm(effects, False, special)
        groupings[frozenset([special.name])] = Grouping(special.variables, [term], special)
    offsets = list(expansion.offsets.values())
    return ModelTerms(response, fixed, offsets, list(groupings.values()), [*in_response, *names, *dot], dot)


def _with_specific_variances(terms: list[RandomTerm]) -> list[RandomTerm]:
    """rr() and diag() on the same effects are one factor-analytic term."""
    for term in [term for term in terms if term.structure == "rr"]:
        if diagonal := [other for other in terms if not other.correlated and other.effects == term.effects]:
            term.structure, terms = "fa", [other for other in terms if other is not diagonal[0]]
    return terms


def _checked_rank(call: Call, bar: Chain) -> int:
    """The number of factors of a structure, or zero if it has none."""
    match call.arguments[1:] if call.function in LOW_RANK else None:
        case []:
            rank = 2
        case [(None | "d", Literal(int() as rank, _))] if rank > 0:
            call = Call(call.function, call.arguments[:1])
        case None:
            rank = 0
        case _:
            raise ValueError(f"{call} takes only its number of factors, as in {call.function}({bar}, d=2)")
    if call.function in AMBIGUOUS:
        several, one = AMBIGUOUS[call.function]
        raise ValueError(
            f"{call.function}() means opposite things in glmmTMB and SAS; write {several}({bar}) for a variance of "
            f"each column, or {one}({bar}) for one variance"
        )
    if len(call.arguments) > 1 or bar.rest[0][0] == "||":
        raise ValueError(f"{call} must hold one term with a single bar, as in {call.function}(0 + factor(t) | g)")
    return rank


class _Expansion:
    """One side of a tilde or of a bar. As in R, variables are numbered as they appear, which orders each term."""

    def __init__(self, dot: Sequence[str], steps_left: list[int]) -> None:
        self.dot, self.steps_left = dot, steps_left
        self.numbers: dict[str, int] = {}
        self.variables: list[Node] = []
        self.intercept = True
        self.offsets: dict[str, Node] = {}
        self.bars: list[tuple[Chain, str, int]] = []  # each with the name before its parentheses, and its rank
        self.specials: dict[str, Special] = {}

    def term_list(self, node: Node) -> TermList:
        terms = sorted(self.expand(node, adding=True, alone=True), key=len)
        return TermList(self.intercept, [tuple(self.variables[i] for i in sorted(term)) for term in terms])

    def inside_bar(self, node: Node, bar: Chain) -> TermList:
        inner = _Expansion(self.dot, self.steps_left)
        terms = inner.term_list(node)
        if inner.bars or inner.offsets or inner.specials:
            raise ValueError(f"({bar}) holds an offset or another random term; add that to the formula separately")
        return terms

    def expand(self, node: Node, adding: bool, alone: bool) -> _Terms:
        """`adding` is false under a minus, and `alone` is false inside a product."""
        match node:
            case Name("."):
                self.spend(len(self.dot))
                return self.limited({self.variable(Name(column)): None for column in self.dot})
            case Name():
                return {self.variable(node): None}
            case Chain(_, [("+" | "-", _), *_]):
                return self.sum(node, adding, alone)
            case Literal(0 | 1 as value):
                self.intercept = bool(value) == adding
            case Literal():
                raise ValueError(f"{node} is not a term; put arithmetic inside I() and a column's name in `backticks`")
            case Parens(Chain(_, [("|" | "||", _), *_]) as bar):
                self.require_added(node, adding and alone)
                self.bars.append((bar, "", 0))
            case Call(name, [(None, Chain(_, [("|" | "||", _), *_]) as bar), *_]) if name in _STRUCTURES:
                self.require_added(node, adding and alone)
                self.bars.append((bar, name, _checked_rank(node, bar)))
            case Call("mm", _):
                return {self.variable(read_special(node, MEMBERSHIP)): None}
            case Call(name, _) if name in SPECIALS:
                self.require_added(node, adding and alone)
                return self.special(read_special(node))
            case Call("offset", _):
                self.require_added(node, adding and alone)
                self.offsets[str(node)] = node
            case Parens(inner) | Prefix("+", inner):
                return self.expand(inner, adding, alone)
            case Prefix("-", inner):
                self.expand(inner, not adding, alone)
            case Chain(_, [("|" | "||", _), *_]):
                raise ValueError(f"put each random term in its own parentheses, as in y ~ x + (1 | g); found {node}")
            case Chain(base, [("^", exponent)]):
                return self.power(base, exponent, adding)
            case Chain(_, rest) if all(operator in ("*", "/", ":", "%in%") for operator, _ in rest):
                return self.product(node, adding)
            case _:
                return {self.variable(node): None}
        return {}

    def special(self, term: Special) -> _Terms:
        if self.specials.setdefault(term.name, term).options != term.options:
            raise ValueError(f"the formula has {term.name} twice, with different options; keep one")
        if term.is_smooth:
            return {self.variable(Call(UNPENALISED, [(None, term)])): None}
        # A field departs from a fixed effect of its `by`. The prior of rw2 is also flat along a straight line.
        terms = [] if term.by is None else [self.variable(term.by)]
        if term.function == "rw2":
            terms.append(self.variable(Call("as.numeric", [(None, term.variables[0])])).union(*terms))
        return dict.fromkeys(terms)

    def variable(self, node: Node) -> frozenset[int]:
        number = self.numbers.setdefault(str(node), len(self.variables))
        if number == len(self.variables):
            self.variables.append(node)
        return frozenset((number,))

    def sum(self, chain: Chain, adding: bool, alone: bool) -> _Terms:
        terms = self.expand(chain.first, adding, alone)
        for operator, node in chain.rest:
            if operator == "+":
                terms.update(self.expand(node, adding, alone))
                self.limited(terms)
            else:
                for term in self.expand(node, not adding, alone):
                    terms.pop(term, None)
        return terms

    def product(self, chain: Chain, adding: bool) -> _Terms:
        left = self.multiplicand(chain.first, adding)
        for operator, node in chain.rest:
            right = self.multiplicand(node, adding)
            if operator == ":":
                left = self.cross(left, right)
            elif operator == "*":
                left = left | right | self.cross(left, right)
            elif operator == "/":
                left = left | self.cross({frozenset().union(*left): None}, right)
            else:
                left = self.cross(left, {frozenset().union(*right): None})
            self.spend(len(left))
        return self.limited(left)

    def power(self, base: Node, exponent: Node, adding: bool) -> _Terms:
        if not (isinstance(exponent, Literal) and isinstance(exponent.value, int) and exponent.value >= 1):
            raise ValueError(f"'^' crosses terms and needs a whole number; for a power write I({base}^{exponent})")
        terms = crossed = self.multiplicand(base, adding)
        if len(terms) == 1 and exponent.value > 1:  # R would drop the power in silence
            raise ValueError(f"{base}^{exponent} crosses a term with itself; for a power write I({base}^{exponent})")
        for _ in range(min(exponent.value, len(terms)) - 1):
            crossed = self.cross(terms, crossed)
        return crossed

    def multiplicand(self, node: Node, adding: bool) -> _Terms:
        if terms := self.expand(node, adding, alone=False):
            return terms
        raise ValueError(f"{node} has no term to interact with; put arithmetic inside I()")

    def cross(self, left: _Terms, right: _Terms) -> _Terms:
        self.spend(len(left) * len(right))
        terms = self.limited(dict.fromkeys(a | b for a in left for b in right))
        if max(map(len, terms)) > MAX_DEGREE:
            raise ValueError(f"an interaction may have at most {MAX_DEGREE} variables")
        return terms

    def spend(self, steps: int) -> None:
        self.steps_left[0] -= steps
        if self.steps_left[0] < 0:
            raise ValueError(f"expanding the formula takes over {MAX_STEPS:,} products; use fewer interactions")

    @staticmethod
    def limited(terms: _Terms) -> _Terms:
        if len(terms) > MAX_TERMS:
            raise ValueError(f"the formula expands to more than {MAX_TERMS:,} terms; use fewer interactions")
        return terms

    @staticmethod
    def require_added(node: Node, added: bool) -> None:
        if not added:
            hint = "; a slope that varies by group is written (x | g)" if isinstance(node, Parens) else ""
            if isinstance(node, Call) and node.function in SMOOTHS:
                hint = "; a curve for each level of g is s(x, by=g), and a surface is te(x, z)"
            raise ValueError(f"{node} can only be added to the formula with '+'{hint}")
