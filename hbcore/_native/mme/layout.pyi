from collections.abc import Sequence

from hbcore._native.linalg.pattern import Pattern
from hbcore._native.mme.gram import Gram

class Layout:
    gram: Gram
    pattern: Pattern
    members: tuple[int, ...]
    cost: float

def lay_out(gram: Gram, members: Sequence[int], pool: bool = False, most_cost: float = ...) -> Layout | None: ...
