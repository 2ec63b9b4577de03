import numpy as np

from hbcore._native.terms.covariance import Covariance

class Unstructured(Covariance):
    def __init__(self, order: np.ndarray) -> None: ...
