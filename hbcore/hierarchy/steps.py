"""What a user did to make each expression. Files and pickles hold these steps, and no graph of operations."""

from collections.abc import Callable, Iterable, Set
from itertools import count
from operator import attrgetter
from typing import Any

_serials = count()


class Step:
    """A named operation, with operands that are plain values or earlier steps.

    It unpickles as its result, which `replay` makes from the name and the operands' results.
    """

    __slots__ = ("operands", "operation", "replay", "serial")

    def __init__(self, replay: Callable[[str, Any], Any], operation: str, *operands: Any) -> None:
        self.replay, self.operation, self.operands, self.serial = replay, operation, operands, next(_serials)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.replay, (self.operation, self.operands)


def history(last: Iterable[Step], stop: Set[Step] = frozenset()) -> list[Step]:
    """These and all that they use, oldest first. Those in `stop` are neither included nor passed.

    Whatever stores them in this order has no need to recurse, and a replay sums its terms in the original's order.
    """
    found = set(last).difference(stop)
    waiting = list(found)
    while waiting:
        new = {operand for operand in waiting.pop().operands if isinstance(operand, Step)}
        new = {step for step in new if step not in found and step not in stop}
        found |= new
        waiting += new
    return sorted(found, key=attrgetter("serial"))
