from hbcore._native.laplace import Laplace

class ExpectationPropagation(Laplace):
    is_laplace: bool
    tolerance: float
