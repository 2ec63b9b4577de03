from typing import Any

from hbcore._native.laplace import Laplace

class Quadrature(Laplace):
    def __init__(self, n_nodes: int, *arguments: Any) -> None: ...
