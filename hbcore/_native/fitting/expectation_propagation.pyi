from hbcore._native.fitting.laplace import Laplace

class ExpectationPropagation(Laplace):
    is_laplace: bool
    tolerance: float
