"""Taking a `Step` again, through the functions that users call and so through all their checks."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hbcore import distributions
from hbcore.hierarchy import laws
from hbcore.hierarchy.expression import FUNCTIONS, Expression, constant, stack, where
from hbcore.hierarchy.nodes import KINDS, Node


def _node(name: str, kind: str, size: Any, data: Any, *parameters: Any) -> Node:
    if kind not in KINDS:
        raise ValueError(f"a hierarchy takes no law named {kind!r}")
    return Node(name, (getattr(laws, kind, None) or getattr(distributions, kind))(*parameters), size, data)


def _sparse_product(shape: tuple[int, int], rows: Any, columns: Any, values: Any, x: Expression) -> Expression:
    from scipy import sparse

    return x.__rmatmul__(sparse.coo_array((values, (rows, columns)), shape))


OPERATIONS: dict[str, Callable[..., Any]] = {  # users' files depend on these names and arguments
    **FUNCTIONS,
    "node": _node,
    "constant": constant,
    "transpose": lambda x: x.T,
    "reshape": Expression.reshape,
    "sum": Expression.sum,
    "index": lambda x, *keys: Expression.__getitem__(x, tuple(... if isinstance(key, str) else key for key in keys)),
    "sparse_product": _sparse_product,
    "stack": lambda axis, *parts: stack(parts, axis),
    "concatenate": lambda axis, *parts: np.concatenate(parts, axis),
    "where": where,
}


def replay(operation: str, operands: Sequence[Any]) -> Expression:
    """The operands hold expressions in place of steps."""
    return OPERATIONS[operation](*operands)
