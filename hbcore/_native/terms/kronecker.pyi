from hbcore._native.terms.covariance import Covariance

class Kronecker(Covariance):
    def __init__(self, columns: Covariance, traits: Covariance) -> None: ...
