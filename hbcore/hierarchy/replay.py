"""Taking a `Step` again, through the functions that users call and so through all their checks."""

from collections.abc import Callable, Sequence
from typing import Any

from hbcore.hierarchy import expression
from hbcore.hierarchy.expression import Expression
from hbcore.hierarchy.nodes import replay_node

OPERATIONS: dict[str, Callable[..., Any]] = {
    **expression.OPERATIONS,
    "node": lambda *operands: replay_node("node", operands),
}


def replay(operation: str, operands: Sequence[Any]) -> Expression:
    """The operands hold expressions in place of steps."""
    return OPERATIONS[operation](*operands)
