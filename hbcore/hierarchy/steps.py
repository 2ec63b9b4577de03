"""What a user did to make each expression. Files and pickles hold these steps, and no graph of operations."""

from collections.abc import Iterable
from itertools import count
from operator import attrgetter
from typing import Any

_serials = count()


class Step:
    """One of `replay.OPERATIONS`, with operands that are plain values or earlier steps. It unpickles as its result."""

    __slots__ = ("operands", "operation", "serial")

    def __init__(self, operation: str, *operands: Any) -> None:
        self.operation, self.operands, self.serial = operation, operands, next(_serials)

    def __reduce__(self) -> tuple[Any, ...]:
        from hbcore.hierarchy.replay import replay

        return replay, (self.operation, self.operands)


def history(last: Iterable[Step]) -> list[Step]:
    """These and all that they use, oldest first.

    Whatever stores them in this order has no need to recurse, and a replay sums its terms in the original's order.
    """
    found = set(last)
    waiting = list(found)
    while waiting:
        new = {operand for operand in waiting.pop().operands if isinstance(operand, Step)} - found
        found |= new
        waiting += new
    return sorted(found, key=attrgetter("serial"))
