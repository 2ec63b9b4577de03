from collections.abc import Sequence
from typing import Any

from hbcore._native.fitting.expectation_propagation import ExpectationPropagation

class NestedQuadrature(ExpectationPropagation):
    def __init__(self, coarse_to_fine: Sequence[int], *arguments: Any) -> None: ...
    def use_rules(self, counts: Sequence[int] | None) -> None: ...
