from collections.abc import Sequence

from hbcore._native.gram import Gram
from hbcore._native.pattern import Pattern

class Layout:
    gram: Gram
    pattern: Pattern
    members: tuple[int, ...]
    cost: float

def lay_out(gram: Gram, members: Sequence[int], pool: bool = False, most_cost: float = ...) -> Layout | None: ...
